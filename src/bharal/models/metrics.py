"""Goodness-of-fit metrics for regression, classification and simulation."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bharal.data.series import Series, interpolate_missing
from bharal.data.table import Floats
from bharal.models.dynamics.initial_state import START_ROW_COUNT
from bharal.models.dynamics.model import System
from bharal.models.formula.noise import NoiseModel

LIFT_FRACTION = 0.1  # of the rows with the highest probabilities, on which lift is measured
FORECAST_HORIZON = 10  # rows; a chaotic system diverges in a long simulation, even if it is right

_MAX_WINDOW_COUNT = 100
_MAX_ESTIMATED_WINDOW_COUNT = 10  # with hidden states, where each start takes many simulations
_START_FRACTION = 1 / 3  # of a short run, from which the start of hidden states is estimated


def compute_rms(values: Floats) -> float:
    """Return the root mean square of `values`, without overflow."""
    peak = float(np.abs(values).max())
    return peak * float(np.sqrt(np.mean((values / peak) ** 2))) if 0 < peak < np.inf else peak


def clip_to_limits(predicted: Floats, observed: Floats, censoring: Floats) -> Floats:
    """Return `predicted`, or `observed` where that is a limit which the prediction respects."""
    return np.where(censoring * (predicted - observed) > 0, observed, predicted)


def compute_regression_scores(observed: Floats, predicted: Floats) -> dict[str, Any]:
    """Return R², RMSE and MAE. Rows where `predicted` is not finite are counted and excluded."""
    is_defined = np.isfinite(predicted)
    counts = {"rows": len(observed), "undefined": int((~is_defined).sum())}
    if is_defined.any():
        observed, predicted = observed[is_defined], predicted[is_defined]
    return _score_residuals(predicted - observed, observed - observed.mean()) | counts


def compute_scaled_scores(
    observed: Floats, predicted: Floats, noise: NoiseModel, trials: Floats
) -> dict[str, Any] | None:
    """Return R², RMSE and MAE on the scale of `noise`; None if that is linear or the fit exact.

    Counts and proportions use deviance residuals weighted by `trials`: R² is deviance explained.
    """
    if noise.scale == "linear" or not noise.deviation:
        return None
    if noise.family == "normal":
        observed, predicted = noise.to_fitted_scale(observed), noise.to_fitted_scale(predicted)
        return compute_regression_scores(observed, predicted) | {"scale": noise.scale}
    rows = np.isfinite(predicted) if np.isfinite(predicted).any() else slice(None)
    observed, predicted, trials = observed[rows], predicted[rows], trials[rows]

    def compute_residuals(means: Any) -> Floats:
        half_deviances = _compute_half_deviance(observed, means)
        if noise.family == "binomial":
            half_deviances += _compute_half_deviance(1 - observed, 1 - means)
        return np.sqrt(2 * trials * np.maximum(half_deviances, 0))

    null_residuals = compute_residuals(np.average(observed, weights=trials))
    return _score_residuals(compute_residuals(predicted), null_residuals) | {"scale": noise.scale}


def _compute_half_deviance(values: Floats, means: Any) -> Floats:
    """Return half the Poisson deviance of each of `values`, with `means` clipped to be positive."""
    means = np.maximum(means, 1e-12)
    return values * np.log(np.where(values > 0, values / means, 1.0)) - values + means


def _score_residuals(residuals: Floats, null_residuals: Floats) -> dict[str, Any]:
    rmse, null_rmse = compute_rms(residuals), compute_rms(null_residuals)
    r2 = 1 - (rmse / null_rmse) * (rmse / null_rmse) if null_rmse else float(rmse == 0)
    return {"r2": r2, "rmse": rmse, "mae": float(np.abs(residuals).mean())}


def solve_linear_model(columns: Floats, target: Floats) -> tuple[Floats, float]:
    """Fit `target` to `columns` (inputs by rows) by least squares; return slopes and intercept."""
    centers, ranges = columns.mean(axis=1, keepdims=True), np.ptp(columns, axis=1, keepdims=True)
    ranges[ranges == 0] = np.inf
    scaled, intercept = (columns - centers) / ranges, target.mean()
    coefficients = np.linalg.lstsq(scaled @ scaled.T, scaled @ (target - intercept), 1e-12)[0]
    slopes = coefficients / ranges[:, 0]
    return slopes, float(intercept - slopes @ centers[:, 0])


def compute_classification_scores(observed: Any, predicted: Any, majority: Any) -> dict[str, Any]:
    """Return accuracy, precision and recall by class, and the confusion matrix by observed row."""
    codes = {label: code for code, label in enumerate(sorted({*observed, *predicted}))}
    confusion = np.zeros((len(codes), len(codes)), int)
    np.add.at(confusion, ([codes[x] for x in observed], [codes[x] for x in predicted]), 1)
    with np.errstate(invalid="ignore"):
        precision, recall = (confusion.diagonal() / confusion.sum(axis=axis) for axis in (0, 1))
    rates = {label: {"precision": precision[i], "recall": recall[i]} for label, i in codes.items()}
    return {
        "rows": len(observed),
        "accuracy": float(confusion.trace() / len(observed)),
        "majority_accuracy": float(np.mean(observed == majority)),
        "classes": rates,
        "confusion": confusion.tolist(),
    }


def compute_auc(is_positive: NDArray[np.bool_], probabilities: Floats) -> float:
    """Return the area under the ROC curve. A tie counts half, and with one class it is NaN."""
    positives, negatives = _count_by_probability(is_positive, probabilities)
    if not (pair_count := positives.sum() * negatives.sum()):
        return math.nan
    return float(negatives @ (positives.cumsum() - positives / 2) / pair_count)


def compute_lift(is_positive: NDArray[np.bool_], probabilities: Floats) -> float:
    """Return the positive rate in the top `LIFT_FRACTION` over the base rate, prorating ties."""
    positives, negatives = _count_by_probability(is_positive, probabilities)
    row_counts, gains = np.r_[0, (positives + negatives).cumsum()], np.r_[0, positives.cumsum()]
    top_gain = np.interp(LIFT_FRACTION * row_counts[-1], row_counts, gains)
    return float(top_gain / (LIFT_FRACTION * gains[-1])) if gains[-1] else math.nan


def compute_ranking_scores(
    is_member: NDArray[np.bool_], probabilities: Floats, lift_class: int
) -> dict[str, float]:
    """Return the mean one-vs-rest AUC, and the lift of `lift_class`. Arrays are rows by classes."""
    aucs = [compute_auc(*pair) for pair in zip(is_member.T, probabilities.T, strict=True)]
    aucs = [auc for auc in aucs if not math.isnan(auc)]
    lift = compute_lift(is_member[:, lift_class], probabilities[:, lift_class])
    return {"auc": sum(aucs) / len(aucs) if aucs else math.nan, "lift": lift}


def compute_misclassification_cost(
    observed: NDArray[Any], predicted: Any, weights: dict[Any, float]
) -> float:
    """Return the mean cost per row. An error costs the `weights` of its observed class, or 1."""
    labels, counts = np.unique(observed[observed != predicted], return_counts=True)
    return float(counts @ np.array([weights.get(label, 1.0) for label in labels]) / len(observed))


def _count_by_probability(is_positive: NDArray[np.bool_], probabilities: Floats) -> list[Floats]:
    """Return the counts of positives and of negatives at each probability, in descending order."""
    ranks = np.unique(-probabilities, return_inverse=True)[1]
    return [np.bincount(ranks, is_positive), np.bincount(ranks, ~is_positive)]


def choose_start_row_count(series: Series) -> int:
    """Return how many rows of each run give the start of hidden states, and so are not scored."""
    run_length = np.median(np.diff(series.bounds))
    return int(min(math.ceil(_START_FRACTION * run_length), START_ROW_COUNT))


def compute_simulation_scores(
    system: System | None, series: Series, lags: int, has_hidden_states: bool = False
) -> dict[str, Any]:
    """Return, by state, the RMSE and R² over whole runs, and the RMSE over short windows.

    Without a `system`, each state keeps its initial value. The first `lags` + 1 rows of a run or a
    window are its initial condition, and are not scored. A failed simulation has infinite error.
    `has_hidden_states` says whether any of the systems that are compared has some.
    """
    runs = [np.arange(run.start, run.stop) for run in series.iterate_runs()]
    runs = [run for run in runs if len(run) > lags + 1]
    windows = [
        run[start : start + lags + 1 + FORECAST_HORIZON]
        for run in runs
        for start in range(0, len(run) - lags - 1, FORECAST_HORIZON)
    ]
    window_count = _MAX_ESTIMATED_WINDOW_COUNT if has_hidden_states else _MAX_WINDOW_COUNT
    indices = np.unique(np.linspace(0, len(windows) - 1, window_count, dtype=int))
    observed, run_residuals = _simulate_segments(system, series, runs, lags)
    _, window_residuals = _simulate_segments(system, series, [windows[i] for i in indices], lags)
    scores = {}
    for index, state in enumerate(series.states):
        values, rmse = observed[:, index], _compute_nan_rms(run_residuals[:, index])
        null_rmse = _compute_nan_rms(values - np.nansum(values) / max(np.isfinite(values).sum(), 1))
        r2 = 1 - (rmse / null_rmse) * (rmse / null_rmse) if null_rmse else math.nan
        forecast_rmse = _compute_nan_rms(window_residuals[:, index])
        scores[state] = {"rmse": rmse, "r2": r2, "rmse_ahead": forecast_rmse}
    return scores


def _simulate_segments(
    system: System | None, series: Series, segments: list[Any], lags: int
) -> tuple[Floats, Floats]:
    """Return the observations after each segment's initial rows, and the simulation's residuals."""

    def fill_runs(values: Floats) -> Floats:
        runs = series.iterate_runs()
        return np.concatenate([interpolate_missing(series.times[run], values[run]) for run in runs])

    filled = replace(series, values=fill_runs(series.values), forcing=fill_runs(series.forcing))
    lag_count = (lags if system.hidden else system.lags) if system else 0
    if not (system and system.hidden):
        segments = [series.trim_to_complete_start(x, lags)[lags - lag_count :] for x in segments]
    runs = filled.select_runs(segments)
    first_rows = runs.bounds[runs.get_run_indices()]
    scored_rows = runs.find_step_rows(lag_count) + 1
    if system:
        runs.values[scored_rows] = np.nan
    path = system.follow(runs)[:, : len(series.states)] if system else runs.values[first_rows]
    observed = series.values[np.concatenate(segments)][scored_rows]
    return observed, np.where(np.isnan(path[scored_rows]), np.inf, path[scored_rows]) - observed


def _compute_nan_rms(values: Floats) -> float:
    values = values[~np.isnan(values)]
    return compute_rms(values) if len(values) else math.nan


def rank_rows(matrix: Floats) -> Floats:
    """Return the standardized ranks within each row of `matrix`."""
    ranks = np.array([np.sort(row).searchsorted(row) for row in matrix], np.float64)
    return standardize_rows(ranks.reshape(matrix.shape))


def standardize_rows(matrix: Floats) -> Floats:
    """Return each row of `matrix` with the mean 0 and, unless it is constant, the SD 1."""
    centered = matrix - matrix.mean(axis=1, keepdims=True)
    return centered / np.maximum(centered.std(axis=1, keepdims=True), 1e-9)
