"""The user's options for the search for dynamics, their validation, and its tuned numbers."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bharal.data.series import Series, format_run_suffix, read_series
from bharal.data.table import Table, Text, find_name
from bharal.errors import InputError, require_count
from bharal.expression.primitives import DEFAULT_FUNCTIONS
from bharal.formula.regression import parse_function_set
from bharal.models.dynamics.model import MAX_LAG_COUNT, format_lag_name
from bharal.runtime.runner import SearchSettings

MAX_STATE_COUNT = 30
MAX_HIDDEN_COUNT = 6
_MIN_STEP_COUNT = 3  # values of each state, after the first of each run
_FORMULA_OPTION_NAMES = (
    "seed max_evaluations max_time functions dimensionless_constants snap".split()
)
_MAX_MAGNITUDE = 1e28  # so that powers and products stay within the range of a float


class DynamicsConfig(NamedTuple):
    """The tuned numbers of the search for dynamics. Costs, gains and margins are in nats.

    Roughness is 1 minus a lag-1 autocorrelation. A noise ratio is the SD of a state's process noise
    over that of its measurement noise. Work is in estimated nanoseconds of simulation.
    """

    # Sampling.
    default_lag_count: int = 3  # steps before the present one, in discrete time
    rows_per_lag: int = 6  # rows that each lag needs, per column
    run_rows_per_lag: int = 3  # the same, of the shortest run
    max_value_count: int = 2400  # rows times states
    row_count_range: tuple[int, int] = (200, 1000)  # bounds on the resulting row count
    segment_count: int = 8  # segments that are taken from a long table
    max_bin_roughness: float = 0.03  # that binning may add; leaves about 25 rows per period
    bin_width_growth: float = 1.3  # the factor between the widths that are tried
    fast_roughness: float = 0.05  # above it, the densest rows give another starting point
    dense_interval_limit: tuple[float, float] = (1.5, 0.3)  # a multiple of an interval quantile
    unsmoothable_roughness: float = 0.2  # above it, smoothing takes oscillation for noise
    oscillation_roughness_ratio: float = 1.5  # at lag 2 over lag 1, which is 1 for white noise
    min_angle_range: float = 0.25  # radians, for a variable to count as an angle
    max_angle_step: tuple[float, float] = (0.75, 1.0)  # a quantile of its steps, and radians
    # The weak form.
    max_spline_dof: float = 0.9  # degrees of freedom per row, above which a spline finds no noise
    window_count_range: tuple[int, int] = (24, 200)  # integration windows
    windows_per_dof: float = 2.0  # windows per degree of freedom of the spline
    window_error_factor: float = 0.3  # scales errors down, as simulation resolves finer detail
    min_noise_scale: float = 0.2  # relative noise near 0: other states' noise does not vanish there
    min_complete_fraction: float = (
        0.25  # of discrete steps, to use only those with no missing value
    )
    # Estimation.
    asinh_scales: tuple[float, ...] = (math.inf, 1.0, 0.3, 0.1, 0.03, 0.01, 0.002)  # in state RMS
    initial_noise_sd: float = 0.1  # over the state's RMS
    exact_noise_factor: float = 3.0  # times the simulation's resolution, below which a fit is exact
    unmeasured_weight: float = 0.1  # regularizes a run's unmeasured first states, per their RMS
    min_noise_ratio: float = 0.01  # an exact process with noisy measurements
    mid_noise_ratio: float = 0.3  # a starting point between the extremes
    max_noise_ratio: float = 30.0  # a noisy process with exact measurements
    max_ratio_for_min_restart: float = 3.0  # above it, `min_noise_ratio` is not tried as a start
    min_ratio_restart_distance: float = 0.1  # log ratio from an extreme, to restart from it
    ratio_restart_margin: float = 10.0  # NLL increase per state, to abandon such a restart
    deterministic_ratios: tuple[float, ...] = (0.1, 0.01, 0.001)  # in turn, to approach a free run
    min_white_noise_fraction: float = 0.7  # the independent fraction of rows, for mere noise
    max_solver_steps: int = 25  # Levenberg-Marquardt steps per noise update
    dense_solver_steps: int = 60  # the same, to extend a fit from the densest rows to all
    solver_tolerance: float = 0.01  # the gain below which the solver stops
    noise_round_count: int = 4  # alternations of fitting and updating the noise
    min_noise_gain: float = 0.5  # from a noise update, for another round
    max_substep_count: int = 64  # Runge-Kutta steps per interval; more means too stiff
    initial_substeps: int = 2  # in an interval of the median duration
    max_substep_growth: int = 4  # the factor by which one round may increase them
    substep_refit_fraction: float = 0.7  # of their total, to which a decrease is worth a refit
    max_integration_error: float = 0.1  # in SDs of the process noise
    # The library of terms.
    half_saturations: tuple[float, ...] = (0.2, 0.6, 2.0)  # K, over the variable's mean
    saturation_widths: tuple[float, ...] = (0.1, 1.0)  # of tanh(x/K), over the variable's RMS
    breakpoint_fractions: tuple[float, ...] = (
        0.25,
        0.5,
        0.75,
        0.9,
    )  # of max(x - K, 0), in its range
    max_monomial_counts: tuple[float, ...] = (math.inf, math.inf, 140, 60, 10, 10)  # by degree
    max_nonlinear_variable_count: int = 5  # for saturations, and sines of differences
    # Stepwise selection.
    max_term_count: int = 10  # of one rate
    max_added_term_count: int = 4  # in one step
    max_effective_row_count: int = 30  # that the weak form's rows count as
    rows_per_term: int = 4  # of those rows, for each term after the first
    beam_width: int = 24  # subsets of each size
    proposal_count: int = 6  # predicted subsets that are fitted in each step
    proposal_margin: float = 6.0  # behind the best, within which a refit may still win
    refit_count: int = 2  # of the best proposals, whose noise ratios are estimated again
    process_noise_ratio: float = 0.02  # above it, such a refit may change their ranking
    min_unexplained_fraction: float = 1e-4  # of the residuals, that any predicted subset leaves
    restart_margin: float = 10.0  # behind the best, within which a rival is a new start
    min_gain: float = 0.3  # to replace the best system
    max_sweep_count: int = 8  # passes over all states
    # The search.
    work_per_state: float = 0.8e9  # for each stepwise selection
    start_work_fraction: float = 0.5  # of that, for the selection from each start
    max_restart_work: float = 4e9  # with many states, a single restart takes this much
    evaluations_per_state: int = 7_000_000  # of the formula search, by default
    precise_noise: float = 0.002  # noise SD over the state's RMS, below which all are spent
    noisy_budget_fraction: float = 1 / 7  # spent otherwise: noisy rows distinguish fewer formulas
    exact_budget_fraction: float = 0.05  # spent on a state that a few monomials fit exactly
    max_exact_term_count: int = 4  # the number of those monomials
    max_rate_size: int = 40  # nodes, in the formula search
    max_finalist_count: int = 20  # results that are taken from each formula search
    max_quadratic_variable_count: int = 5  # for a start with every term up to degree 2
    smoothing_time: float = 0.2  # the fraction of a time limit for smoothing
    selection_time: float = 0.25  # for each of the two stepwise selections
    formula_time: float = 0.4  # for the formula searches
    finalization_time: float = 0.1  # reserved for finalization
    outlier_round_count: int = 2  # times that outliers are removed
    outlier_window: int = 9  # rows of the running median of absolute residuals
    outlier_threshold: float = 8.0  # in those medians, which is 5.4 SDs
    min_outlier_residual: float = 2.0  # in SDs, which the outliers have inflated
    # Hidden states.
    default_hidden_count: int = 2  # the most that are tried
    rows_per_hidden_state: int = 8  # that the mean run needs, to try each
    max_plain_rate_cost: float = 14.0  # of a lone state's rate, above which one is tried anyway
    max_anchor_count: int = 2  # states that are tried as the anchor of each
    feedthrough_fraction: float = 0.1  # of an anchor's rate, at which each input's term starts
    measured_time: float = 0.25  # scales the times of the measured states' search, if they misfit
    hidden_selection_time: float = 0.1  # the fraction of a time limit for each choice of them
    hidden_formula_time: float = 0.25  # scales the times of the formula search for one
    # Templates that are fitted by simulation alone.
    template_start_count: int = 40  # random starting values
    template_work: float = 3e9  # after which no further start is tried
    template_frequencies: tuple[float, float] = (1.0, 40.0)  # of the states, per run duration
    template_start_spread: float = 1.0  # the SD of the log ratio of terms that are added
    user_start_spread: float = 0.3  # the log SD by which later attempts vary the user's starts
    default_magnitude_weight: float = (
        0.1  # pulls a hidden state to its source's; squared, a constant to 1
    )
    # The choice by free-run simulation.
    free_run_time: float = 0.25  # the fraction of a time limit that hidden states leave for it
    max_free_run_error: float = 0.7  # RMSE over a state's SD, for a simulation to follow the rows
    negligible_free_run_error: float = 0.02  # the same, below which a simpler system may lose some
    max_correlated_row_count: int = 60  # that a state's correlated errors count as
    undriven_row_count: int = 12  # the same for each run, if there are no inputs
    free_run_rounds: tuple[tuple[int, float], ...] = ((6, 0.5e9), (2, 2e9))  # survivors, and work
    # Finalization and diagnostics.
    tie_multiples: tuple[float, ...] = (1.0, 2.0, 0.5, 3.0)  # simple ratios of two terms
    max_tie_distance: float = 0.4  # log ratio between two terms and one of `tie_multiples`
    finalization_margin: float = 10.0  # NLL increase at which a tie or a snap is abandoned
    min_digits: int = 2  # significant digits of a printed parameter
    min_named_digits: int = 5  # the same for a parameter that the user named
    proportional_asinh_scale: float = 0.05  # below it, noise is described as purely proportional
    aliased_roughness: float = 1.0  # that of a sinusoid with four rows per period
    coarse_roughness: float = 0.5  # that of one with six
    max_resolved_noise: float = 0.1  # over the state's SD, for such a state to count as resolved
    max_step_change: float = 0.8  # the fraction of its range that a state may move in one step
    disturbed_noise_ratio: float = 0.5  # above it, process noise may be reported
    disturbance_gain: float = 5.0  # NLL that process noise must gain to be reported
    max_relative_error: float = 0.5  # of an identified constant, unless its variance inflation,
    max_variance_inflation: float = 100.0  # by the other constants, is at most this
    rival_margin: float = 2.0  # behind the best, within which a rival is reported


DEFAULT_CONFIG = DynamicsConfig()


@dataclass(frozen=True, kw_only=True)
class DynamicsOptions(SearchSettings):
    """The options of `find_dynamics`, which documents them."""

    time: str = "t"
    group: str | None = None
    inputs: Sequence[str] = ()
    discrete: bool = False
    lags: int | None = None
    functions: str | Collection[str] = DEFAULT_FUNCTIONS
    units: Mapping[str, str] | None = None
    dimensionless_constants: bool = False
    guesses: Mapping[str, str | Sequence[str]] | None = None
    templates: Mapping[str, str] | None = None
    snap: bool = True
    hidden_states: int | None = None
    starts: Mapping[str, float] | None = None
    limits: Mapping[str, tuple[float | None, float | None]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_function_set(self.functions)
        if self.lags is not None:
            require_count("lags", self.lags, minimum=0, maximum=MAX_LAG_COUNT)
            if not self.discrete:
                raise InputError(f"lags={self.lags} needs discrete time. Set that, or drop lags.")
        if self.hidden_states is not None:
            require_count("hidden_states", self.hidden_states, minimum=0, maximum=MAX_HIDDEN_COUNT)
            if self.hidden_states and self.discrete:
                raise InputError(
                    f"hidden_states={self.hidden_states} needs continuous time. In discrete time, "
                    "set lags instead."
                )
        for name in ("starts", "limits"):
            if not isinstance(value := getattr(self, name) or {}, Mapping):
                raise InputError(f"{name} must be a dict by constant, but is {value!r}.")
        for name in ("units", "guesses", "templates"):
            if not isinstance(value := getattr(self, name) or {}, Mapping):
                raise InputError(f"{name} must be a dict by column, but is {value!r}.")

    def read_series(self, table: Table) -> Series:
        """Return `table` as a series. Every numeric column that has no other role is a state."""
        time = find_name(self.time, table.columns)
        group = self.group and find_name(self.group, table.columns)
        names = [self.inputs] if isinstance(self.inputs, str) else self.inputs
        inputs = [*dict.fromkeys(find_name(name, table.columns) for name in names)]
        numeric = [name for name in table.columns if not isinstance(table[name], Text)]
        for name in (name for name in (time, *inputs) if name not in numeric):
            raise InputError(f"Column {name!r} holds text. The time and inputs must be numbers.")
        states = [name for name in numeric if name not in (time, group, *inputs)]
        if not 0 < len(states) <= MAX_STATE_COUNT:
            raise InputError(
                f"The table has {len(states)} columns of numbers beside the time and the inputs, "
                f"but a system has 1 to {MAX_STATE_COUNT} states."
            )
        series = read_series(table, time, group, states, inputs)
        _require_variation(series)
        _require_moderate_magnitudes(series)
        return series

    def choose_lag_count(self, series: Series, config: DynamicsConfig) -> int:
        """Return `lags`, or by default as many as the row count of `series` supports."""
        shortest, columns = np.diff(series.bounds).min(), [*series.states, *series.inputs]
        supported = len(series.find_step_rows()) // (config.rows_per_lag * len(columns)) - 1
        supported = min(supported, shortest // config.run_rows_per_lag)
        default = max(int(min(config.default_lag_count, supported)), 0)
        lags = default * self.discrete if self.lags is None else self.lags
        if lags + 2 > shortest:
            raise InputError(
                f"With {lags} lags a run needs {lags + 2} rows, but one has {shortest}."
            )
        lag_names = {format_lag_name(name, lag + 1) for name in columns for lag in range(lags)}
        for name in lag_names & {*columns}:
            raise InputError(f"Column {name!r} is named as a lag would be. Drop it, or rename it.")
        return lags

    def choose_max_hidden_count(self, series: Series, config: DynamicsConfig) -> int:
        """Return `hidden_states`, or by default as many as the runs of `series` support."""
        if self.hidden_states is not None:
            return self.hidden_states
        if self.discrete or self.templates:
            return 0
        supported = len(series.times) // (len(series.labels) * config.rows_per_hidden_state)
        return min(config.default_hidden_count, supported)

    def get_units(self, series: Series, hidden_units: Mapping[str, str | None]) -> dict[str, str]:
        """Return the units of the time, the states and the inputs. The user's replace each None."""
        names = [series.time, *series.states, *hidden_units, *series.inputs]
        units = {name: unit for name, unit in hidden_units.items() if unit}
        units |= {find_name(str(name), names): unit for name, unit in (self.units or {}).items()}
        for name in (name for name in names[self.discrete :] if name not in units):
            raise InputError(f"Column {name!r} has no unit. Give it one, or 1 if it has none.")
        return units

    def build_formula_options(
        self, series: Series, state: str, lag_count: int, hidden_units: Mapping[str, str | None]
    ) -> dict[str, Any]:
        """Return the options of the formula search for the rate of `state`, but for a template."""
        options = {name: getattr(self, name) for name in _FORMULA_OPTION_NAMES}
        if self.units is not None:
            units, names = self.get_units(series, hidden_units), [*series.states, *hidden_units]
            options["units"] = [units[name] for name in (*names, *series.inputs)] * (lag_count + 1)
            unit = units[state]
            options["target_unit"] = unit if self.discrete else f"({unit})/({units[series.time]})"
        guesses = {
            find_name(str(name), series.states): x for name, x in (self.guesses or {}).items()
        }
        return options | {"guesses": guesses.get(state)}


def _require_moderate_magnitudes(series: Series) -> None:
    names = (series.time, *series.states, *series.inputs)
    columns = (np.diff(series.times)[series.find_step_rows()], *series.values.T, *series.forcing.T)
    for name, column in zip(names, columns, strict=True):
        if (peak := np.nanmax(np.abs(column))) and not 1 / _MAX_MAGNITUDE < peak < _MAX_MAGNITUDE:
            raise InputError(
                f"The numbers of {name!r} are too large or too small to fit, at {peak:.1g}. "
                "Change their unit."
            )


def _require_variation(series: Series) -> None:
    """Raise `InputError` unless every state has enough values and some state changes."""
    has_change = False
    for label, run in zip(series.labels, series.iterate_runs(), strict=True):
        suffix = format_run_suffix(label)
        if run.stop - run.start == 1:
            raise InputError(f"There is a single row{suffix}. A run needs rows at several times.")
        for name, column in zip(series.states, series.values[run].T, strict=True):
            if np.isnan(column).all():
                raise InputError(f"The state {name!r} has no value{suffix}. Drop one of them.")
            has_change |= np.nanmax(column) > np.nanmin(column)
    if not has_change:
        raise InputError(f"No state changes with time ({', '.join(series.states)}).")
    for name, column in zip(series.states, series.values.T, strict=True):
        if (value_count := np.sum(~np.isnan(column))) < _MIN_STEP_COUNT + len(series.labels):
            raise InputError(
                f"The state {name!r} has only {value_count} values. An equation needs "
                f"{_MIN_STEP_COUNT} beside each run's first, and many more to be trusted."
            )
