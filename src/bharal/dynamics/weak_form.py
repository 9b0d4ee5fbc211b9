"""Each state's equation as a regression problem, through smoothing splines and the weak form.

The weak form says that a state's change over a window is the integral of its rate, so it needs no
derivatives: the rate is evaluated at Gauss-Legendre nodes. In discrete time the target is the next
value. The spline has a knot at each row, and its penalty and noise model maximize the restricted
likelihood (REML).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline, make_interp_spline
from scipy.linalg import LinAlgError, cho_solve_banded, cholesky_banded

from bharal.data.table import Floats, Table
from bharal.dynamics.sample import SeriesSample
from bharal.inference.likelihoods import LikelihoodConfig
from bharal.models.metrics import compute_rms
from bharal.runtime.budget import Budget

_DEGREE, _PENALTY_ORDER = 5, 3  # of the spline, and of the derivative that is penalized
_PENALTY_WEIGHTS = 10.0 ** np.arange(-4, 12, 0.75)
_MIN_SPLINE_ROW_COUNT = 8
_NODE_COUNT = 3  # of the quadrature in each window
_QUADRATURE_ERROR = 1e-6  # relative, at best
PROPORTIONAL_NOISE_COST = LikelihoodConfig().proportional_noise_cost  # nats, as for a formula


class SmoothedState(NamedTuple):
    """A smooth estimate of one state."""

    curves: list[Any]  # for each run, a function of the time and the order of the derivative
    noise_sd: float = 0.0  # where the state equals its RMS; 0 if the curves interpolate
    asinh_scale: float = math.inf  # a/b for a variance of a² + b²·x², in units of the state's RMS
    dof_per_row: float = 1.0  # the curves' effective degrees of freedom


def compute_noise_scale(values: Floats, asinh_scale: Any) -> Floats:
    """Return the noise SD at `values` of a state, relative to that at 1."""
    proportional_fraction = 1 / (1 + np.square(asinh_scale))
    return np.sqrt(1 - proportional_fraction + proportional_fraction * values * values)


def smooth_state(sample: SeriesSample, state: int, budget: Budget | None) -> SmoothedState:
    """Smooth `state`, or interpolate it if `budget` is None or it shows no noise.

    Once `budget` runs out, the noise is assumed to be constant.
    """
    series, config, scale = sample.series, sample.config, sample.state_scales[state]
    is_measured = ~np.isnan(series.values[:, state])
    times = [series.times[run][is_measured[run]] for run in series.iterate_runs()]
    values = [series.values[run, state][is_measured[run]] for run in series.iterate_runs()]
    curves = [*map(_interpolate, times, values, strict=True)]
    runs = [run for run in range(len(times)) if len(times[run]) >= _MIN_SPLINE_ROW_COUNT]
    if budget is None or not runs or not any(map(np.ptp, values)):
        return SmoothedState(curves)
    time_unit = np.median(np.concatenate([np.diff(times[run]) for run in runs]))
    knots, bases, penalties = zip(
        *(_build_spline(times[run], time_unit) for run in runs), strict=True
    )
    basis, penalty = (sparse.block_diag(blocks, "csr") for blocks in (bases, penalties))
    observed = np.concatenate([values[run] for run in runs]) / scale
    fits = []
    for asinh_scale in config.asinh_scales:
        if asinh_scale == math.inf or not budget.is_out_of_time():
            noise_scales = compute_noise_scale(observed, asinh_scale)
            cost = PROPORTIONAL_NOISE_COST * (asinh_scale < math.inf)
            fit = _fit_spline(basis, penalty, observed, noise_scales, cost, len(runs))
            fits.append((*fit, asinh_scale))
    _, coefficients, noise_sd, dof_per_row, asinh_scale = min(fits, key=lambda fit: fit[0])
    if dof_per_row > config.max_spline_dof:
        return SmoothedState(curves)
    splits = np.split(coefficients * scale, np.cumsum([block.shape[1] for block in bases])[:-1])
    for run, run_knots, run_coefficients in zip(runs, knots, splits, strict=True):
        curves[run] = _clamp_curve(BSpline(run_knots, run_coefficients, _DEGREE), times[run])
    return SmoothedState(curves, noise_sd * scale, asinh_scale, dof_per_row)


def differentiate_state(
    sample: SeriesSample, state: SmoothedState, decay_rate: float = 0.0
) -> SmoothedState:
    """Return `dx/dt + decay_rate*x`, for the smoothed `state` x."""

    def differentiate(curve: Any) -> Any:
        return lambda time, order=0: curve(time, order + 1) + decay_rate * curve(time, order)

    interval = float(np.median(np.diff(sample.series.times)[sample.series.find_step_rows()]))
    noise_sd = state.noise_sd * math.hypot(state.dof_per_row / interval, decay_rate)
    curves = [*map(differentiate, state.curves)]
    return SmoothedState(curves, noise_sd, math.inf, state.dof_per_row)


def divide_states(top: SmoothedState, bottom: SmoothedState, bottom_scale: float) -> SmoothedState:
    """Return `top/bottom`, whose curves have no derivatives. `bottom_scale` is an RMS."""

    def divide(numerator: Any, denominator: Any) -> Any:
        return lambda time: numerator(time) / denominator(time)

    curves = [*map(divide, top.curves, bottom.curves, strict=True)]
    return top._replace(curves=curves, noise_sd=top.noise_sd / bottom_scale)


def interpolate_path(sample: SeriesSample, values: Floats, source: SmoothedState) -> SmoothedState:
    """Return a state with `values` on the rows, and the degrees of freedom of `source`."""
    runs = sample.series.iterate_runs()
    curves = [_interpolate(sample.series.times[run], values[run]) for run in runs]
    return SmoothedState(curves, dof_per_row=source.dof_per_row)


def _clamp_curve(curve: Any, times: Floats) -> Any:
    """Return `curve`, extended by constants outside the range of `times`."""
    return lambda time, order=0: curve(np.clip(time, times[0], times[-1]), order)


def _interpolate(times: Floats, values: Floats) -> Any:
    degree = _DEGREE if len(times) >= _MIN_SPLINE_ROW_COUNT else min(len(times) - 1, 2)
    if not degree:
        return lambda time, order=0: np.full(np.shape(time), 0.0 if order else values[0])
    return _clamp_curve(make_interp_spline(times, values, degree), times)


def _build_spline(times: Floats, time_unit: float) -> tuple[Floats, Any, Any]:
    """Return the knots, the basis at `times`, and the penalty's difference operator."""
    knots = np.r_[[times[0]] * _DEGREE, times, [times[-1]] * _DEGREE]
    penalty = sparse.eye_array(len(knots) - _DEGREE - 1)
    for order in range(1, _PENALTY_ORDER + 1):
        spans = (knots[_DEGREE + 1 : -order] - knots[order : -_DEGREE - 1]) / time_unit
        factors, shape = (_DEGREE + 1 - order) / spans, (len(spans), len(spans) + 1)
        penalty = sparse.diags_array([-factors, factors], offsets=[0, 1], shape=shape) @ penalty
    basis = BSpline.design_matrix(times, knots, _DEGREE)
    return knots, basis, sparse.diags_array(np.sqrt(spans / _PENALTY_ORDER)) @ penalty


def _compute_banded_gram(matrix: Any) -> Floats:
    gram = matrix.T @ matrix
    return np.array([np.r_[gram.diagonal(-k), np.zeros(k)] for k in range(_DEGREE + 1)])


def _fit_spline(
    basis: Any, penalty: Any, observed: Floats, noise_scales: Floats, cost: float, run_count: int
) -> tuple[float, Floats, float, float]:
    """Return the lowest REML criterion plus `cost`, its coefficients, noise SD and dof per row."""
    design, target = sparse.diags_array(1 / noise_scales) @ basis, observed / noise_scales
    gram, penalty_gram = _compute_banded_gram(design), _compute_banded_gram(penalty)
    moments, null_dof = design.T @ target, _PENALTY_ORDER * run_count
    residual_dof, cost = len(observed) - null_dof, np.log(noise_scales).sum() + cost
    fits, log_determinants = [(math.inf, moments, 0.0)], []
    for weight in _PENALTY_WEIGHTS:
        try:
            factor = cholesky_banded(gram + weight * penalty_gram, lower=True, check_finite=False)
        except LinAlgError:
            break
        beta = cho_solve_banded((factor, True), moments, check_finite=False)
        squares = np.sum((target - design @ beta) ** 2) + weight * np.sum((penalty @ beta) ** 2)
        log_determinants.append(2 * np.log(factor[0]).sum())
        variance = squares / residual_dof + 1e-30
        deviance = residual_dof * math.log(variance) + log_determinants[-1]
        deviance -= penalty.shape[0] * math.log(weight)
        fits.append((deviance / 2 + cost, beta, math.sqrt(variance)))
    if len(log_determinants) < 2:
        return *fits[0], 1.0
    best = min(range(len(fits)), key=lambda index: fits[index][0])
    log_weights = np.log(_PENALTY_WEIGHTS[: len(log_determinants)])
    dof = len(moments) - np.gradient(log_determinants, log_weights)[best - 1]
    return *fits[best], max(dof, null_dof) / len(observed)


def build_regression_problem(
    sample: SeriesSample, smoothed: Sequence[SmoothedState], state: int
) -> tuple[Table, Floats, Floats | None, Floats | None]:
    """Return the variables, target, standard errors and quadrature weights for `state`'s rate."""
    if sample.time_step:
        return *_build_discrete_problem(sample, estimate_path(sample, smoothed), state), None, None
    series, config = sample.series, sample.config
    (min_count, max_count), step_count = config.window_count_range, len(series.find_step_rows())
    curves, noise_sd, asinh_scale, dof_per_row = smoothed[state]
    window_count = np.clip(config.windows_per_dof * dof_per_row * step_count, min_count, step_count)
    width = max(round(step_count / window_count), 1)
    nodes, weights = np.polynomial.legendre.leggauss(_NODE_COUNT)
    points, endpoints, spans, source = [], [], [], sample.sources[state]
    for index, run in enumerate(series.iterate_runs()):
        times = series.times[run][~np.isnan(series.values[run, source])]
        times = times if len(times) > 1 else series.times[run]
        edges = times[np.linspace(0, len(times) - 1, -(-(len(times) - 1) // width) + 1, dtype=int)]
        node_times = edges[:-1] + np.diff(edges) * (1 + nodes[:, None]) / 2
        variables = [other.curves[index] for other in smoothed] + sample.input_curves[index]
        points.append([curve(node_times) for curve in variables])
        endpoints.append([curves[index](edges[:-1]), curves[index](edges[1:])])
        spans.append(np.diff(edges))
    windows = np.unique(np.linspace(0, sum(map(len, spans)) - 1, max_count, dtype=int))
    columns, durations = np.concatenate(points, 2)[..., windows], np.concatenate(spans)[windows]
    starts, ends = np.concatenate(endpoints, 1)[:, windows]
    mean_rates = (ends - starts) / durations

    magnitudes = np.maximum(np.abs(starts), np.abs(ends)) / sample.state_scales[source]
    noise_scales = np.maximum(compute_noise_scale(magnitudes, asinh_scale), config.min_noise_scale)
    # The spline's error is shared among the windows within its correlation time.
    correlated_count = max(1 / (dof_per_row * width), 1.0)
    errors = noise_sd * noise_scales * math.sqrt(2 * dof_per_row / correlated_count) / durations
    sigma = config.window_error_factor * errors + _QUADRATURE_ERROR * (compute_rms(mean_rates) or 1)
    table = _build_table(sample, columns.reshape(len(columns), -1))
    return table, mean_rates, sigma, np.repeat(weights[:, None] / 2, len(windows), axis=1)


def estimate_path(sample: SeriesSample, smoothed: Sequence[SmoothedState]) -> Floats:
    """Return each state on each row. In discrete time, smoothing only fills in missing values."""
    series, runs = sample.series, enumerate(sample.series.iterate_runs())
    path = np.hstack([[s.curves[i](series.times[run]) for s in smoothed] for i, run in runs]).T
    return np.where(np.isnan(series.values), path, series.values) if sample.time_step else path


def _build_discrete_problem(sample: SeriesSample, path: Floats, state: int) -> tuple[Table, Floats]:
    series, lags = sample.series, range(sample.lag_count + 1)
    rows, is_missing = series.find_step_rows(sample.lag_count), np.isnan(series.values)
    has_missing_input = np.any([is_missing[rows - lag] for lag in lags], (0, 2))
    is_complete = ~is_missing[rows + 1, state] & ~has_missing_input
    rows = rows[is_complete] if is_complete.mean() > sample.config.min_complete_fraction else rows
    variables = np.c_[path, series.forcing]
    columns = np.hstack([variables[rows - lag] for lag in lags]).T
    return _build_table(sample, columns), path[rows + 1, state]


def _build_table(sample: SeriesSample, columns: Floats) -> Table:
    named_columns = zip(sample.variable_names, np.ascontiguousarray(columns), strict=True)
    return Table(dict(named_columns), columns.shape[1])
