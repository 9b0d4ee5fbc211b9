"""Finding a system of equations from a table, for `find_dynamics` and `bharal dynamics`."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bharal.data.series import as_time_series_table, select_states
from bharal.data.table import Table, find_name
from bharal.dynamics.assembly import assemble_baseline, assemble_system
from bharal.dynamics.estimation import SystemEstimator
from bharal.dynamics.finalization import SystemFinalizer
from bharal.dynamics.options import DEFAULT_CONFIG, DynamicsConfig, DynamicsOptions
from bharal.dynamics.order_selection import OrderSelection
from bharal.dynamics.sample import take_sample
from bharal.dynamics.templates import read_templates
from bharal.errors import warn_about_data
from bharal.expression.primitives import DEFAULT_FUNCTIONS
from bharal.formula.regression import RegressionSearch
from bharal.models.dynamics.model import System
from bharal.runtime import loop
from bharal.runtime.atomic_write import PathLike
from bharal.runtime.checkpoint import VERSION, get_original_version
from bharal.runtime.kernels.precompilation import announce_compilation


class DynamicsResult(NamedTuple):
    """A system, the run that found it, and a linear baseline if one was requested and fitted."""

    system: System
    run: loop.Run
    linear: System | None


def find_dynamics(
    table: Any,
    time: str = "t",
    group: str | None = None,
    inputs: Sequence[str] = (),
    discrete: bool = False,
    max_time: float | None = None,
    seed: int | None = 0,
    *,
    hidden_states: int | None = None,
    lags: int | None = None,
    functions: str | Collection[str] = DEFAULT_FUNCTIONS,
    units: Mapping[str, str] | None = None,
    dimensionless_constants: bool = False,
    guesses: Mapping[str, str | Sequence[str]] | None = None,
    templates: Mapping[str, str] | None = None,
    starts: Mapping[str, float] | None = None,
    limits: Mapping[str, tuple[float | None, float | None]] | None = None,
    snap: bool = True,
    max_evaluations: int | None = None,
    n_jobs: int | None = None,
    executor: Any = None,
    checkpoint: PathLike | None = None,
) -> System:
    """Find equations for how the columns of a table change with time.

    Every numeric column is a state, except the time, the group and the inputs.

    Parameters
    ----------
    table
        A data frame or a dict of columns. Rows may be uneven and unsorted, and have
        missing values.
    time
        The column of times. Dates count in days.
    group
        The column that names each row's run, if there are several.
    inputs
        Columns that are measured but not modelled. Name the time too, to let rates use it.
    discrete
        Find each state's next value, in place of its derivative.
    max_time
        A limit in seconds.
    seed
        The same seed gives the same system.
    hidden_states
        The number of states that are not measured. By default up to 2 are tried.
    lags
        In discrete time, how many steps before the present one to try. By default up to 3.
    functions
        Those that a rate may use, as for `SymbolicRegressor`.
    units
        By column, the time included.
    dimensionless_constants
        With `units`: no constant may carry a unit.
    guesses
        By state: one or more rates to try.
    templates
        By state: the form of its rate, such as `"-beta*S*I"` or `"f(x) - k*v"`. A name that several
        templates use is one constant, and `k[run]` has a value for each run, where `run` is the
        `group`. A key that is no column is a hidden state.
    starts
        By name: the starting value of a template's constant, or the rough size of a hidden state.
    limits
        By name: the lowest and highest value of a template's constant. None is no limit.
    snap
        Whether a constant may become a simple value that the rows cannot tell it from.
    max_evaluations
        A limit on the formula searches' work, over all states.
    n_jobs
        The cores for the formula searches.
    executor
        Where to run those searches instead, such as a Dask client.
    checkpoint
        A file that keeps them, so that the same call resumes.
    """
    options = DynamicsOptions(
        max_evaluations,
        max_time,
        n_jobs,
        seed,
        executor=executor,
        checkpoint=checkpoint,
        time=time,
        group=group,
        inputs=inputs,
        discrete=discrete,
        lags=lags,
        functions=functions,
        units=units,
        dimensionless_constants=dimensionless_constants,
        guesses=guesses,
        templates=templates,
        snap=snap,
        hidden_states=hidden_states,
        starts=starts,
        limits=limits,
    )
    table = as_time_series_table(table, time, group)
    if table.rows and get_original_version(checkpoint) == VERSION:  # version 1 kept every column
        table = _drop_unusable_columns(table, options)
    result = find_system(table, options)
    result.run.raise_if_interrupted()
    return result.system


def _drop_unusable_columns(table: Table, options: DynamicsOptions) -> Table:
    """Return `table` without the columns that are no state and have no other role."""
    inputs = [options.inputs] if isinstance(options.inputs, str) else options.inputs
    names = filter(None, (options.time, options.group, *inputs))
    reserved = {find_name(name, table.columns) for name in names}
    candidates = table.select(name for name in table.columns if name not in reserved)
    states = select_states(candidates, warn_about_data, None if options.group else "`group`")
    return table.select(name for name in table.columns if name in {*reserved, *states.columns})


def find_system(
    table: Table,
    options: DynamicsOptions,
    observer: loop.Observer | None = None,
    linear: bool = False,
    config: DynamicsConfig = DEFAULT_CONFIG,
) -> DynamicsResult:
    """Search on the weak form, select by simulation, and finalize. `linear` adds a baseline."""
    series = options.read_series(table)
    time_step = series.estimate_time_step() if options.discrete else None
    series = series.resample_to_steps(time_step) if time_step else series
    lag_count = options.choose_lag_count(series, config)
    templates = read_templates(options, series, lag_count)
    compile_simulation()
    budget = options.create_budget()
    with options.open_runner(observer, "dynamics", table) as runner, np.errstate(all="ignore"):
        sample = take_sample(series, time_step, lag_count, config, templates.varies_by_run)
        search = OrderSelection(
            replace(sample, hidden=templates.hidden), options, templates, budget
        )
        selection, run = search.run(runner)
        finalizer = SystemFinalizer(selection, budget)
        finalizer.merge_shared_terms()
        finalizer.snap_parameters()
        system = assemble_system(selection, finalizer.fit, finalizer.round_rates(), table, options)
        baseline = search.fit_linear_baseline(selection) if linear else None
        linear_system = assemble_baseline(baseline, table, options) if baseline else None
        return DynamicsResult(system, run, linear_system)


@functools.cache
def compile_simulation() -> None:
    """Compile the kernels, or load them from disk, before any clock starts."""
    RegressionSearch.precompile()
    values = np.arange(4.0)
    series = DynamicsOptions().read_series(Table({"t": values, "x": values}, 4))
    estimator = SystemEstimator(take_sample(series, None, 0))
    with announce_compilation():
        estimator.fit([1.0], estimator.create_initial_fit(values[:, None], np.full(1, np.inf), 1.0))
