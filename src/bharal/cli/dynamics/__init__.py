"""The command `bharal dynamics`: equations for the time series in a table."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from typer import Option

from bharal.cli import options
from bharal.cli.options import Repeated, make_option, parse_mapping, parse_pairs, split_at_commas
from bharal.cli.terminal import show_progress
lazy import bharal.cli.dynamics.time_series as time_series
lazy from bharal.cli.dynamics.output import report_system
lazy from bharal.cli.loading import read_training_sheet
lazy from bharal.dynamics.api import find_system
lazy from bharal.dynamics.options import DynamicsOptions
lazy from bharal.runtime.workers import connect_cluster


@dataclass(frozen=True)
class DynamicsColumnOptions:
    """The roles of the columns. Every other numeric column is a state."""

    order: Annotated[
        str | None,
        make_option("COLUMN", "The time: numbers, dates or clock times. [default: inferred]"),
    ] = None
    group: Annotated[str | None, make_option("COLUMN", "Names each row's run.")] = None
    inputs: Annotated[
        str, make_option("A,B", "Measured, but not modelled.", show_default=False)
    ] = ""
    ignore: options.Ignore = ""


@dataclass(frozen=True)
class EquationOptions:
    """The type, primitives, units, guesses and templates of the equations."""

    discrete: Annotated[
        bool, Option("--discrete", help="Find each next value from earlier ones.")
    ] = False
    hidden_states: Annotated[
        int | None, make_option("N", "States that are not measured. [default: up to 2]", min=0)
    ] = None
    lags: Annotated[
        int | None, make_option("N", "The most earlier steps to try. [default: 3]", min=0)
    ] = None
    functions: Annotated[str | None, make_option("add,mul,exp", "Those to use.")] = None
    units: Annotated[Repeated, make_option("t=s,x=m", "The units of all columns; 1 for none.")] = (
        None
    )
    dimensionless_constants: options.Dimensionless = False
    guess: Annotated[Repeated, make_option("STATE=RATE", "Try this rate too. May be repeated.")] = (
        None
    )
    template: Annotated[
        Repeated, make_option("STATE=RATE", 'As in "S=-beta*S*I". A new name is a hidden state.')
    ] = None
    start: Annotated[
        Repeated, make_option("a=1,tau=300", "Starting values of their constants.")
    ] = None
    limit: Annotated[Repeated, make_option("a=0:,tau=1:999", "Limits on their constants.")] = None
    snap: options.Snap = True


@options.flatten_option_groups
def run_dynamics(
    table: options.TablePath,
    *,
    columns: DynamicsColumnOptions,
    equations: EquationOptions,
    run_options: options.RunOptions,
    test: options.TestPath = None,
    holdout: options.Holdout = None,
    file_format: options.FileFormatOptions,
    outputs: options.OutputOptions,
) -> None:
    """Find equations for how the columns of a table change with time."""
    read_options = file_format.as_read_options()
    outputs.check_paths([table, test], run_options.checkpoint)
    sheet = read_training_sheet(table, read_options, run_options.checkpoint)
    all_rows, roles = time_series.read_time_series(sheet, **vars(columns))
    settings = _make_settings(equations, **run_options.as_settings(), **roles._asdict())
    if test:
        split = time_series.read_test_split(all_rows, settings, test, read_options)
    else:
        split = time_series.split_holdout(all_rows, settings, holdout)
    time_series.require_scorable(split, settings)
    progress = show_progress(lambda now: f"{now.evaluations:,} rates tried for a state")
    with connect_cluster(run_options.cluster) as executor, progress as observer:
        settings = replace(settings, executor=executor)
        result = find_system(split.training, settings, observer, linear=True)
    report_system(result, split, outputs)


def _make_settings(equations: EquationOptions, **other_settings: Any) -> DynamicsOptions:
    guesses: dict[str, list[str]] = {}
    for state, rate in parse_pairs("--guess", equations.guess, "x=-0.5*x"):
        guesses.setdefault(state, []).append(rate)
    starts, limits = options.parse_constant_options(equations.start, equations.limit)
    settings = DynamicsOptions(
        **other_settings,
        discrete=equations.discrete,
        lags=equations.lags,
        units=parse_mapping("--units", split_at_commas(equations.units), "t=s,x=m") or None,
        dimensionless_constants=equations.dimensionless_constants,
        guesses=guesses or None,
        templates=parse_mapping("--template", equations.template, "x=-k*x") or None,
        snap=equations.snap,
        hidden_states=equations.hidden_states,
        starts=starts or None,
        limits=limits or None,
    )
    return replace(settings, functions=equations.functions or settings.functions)
