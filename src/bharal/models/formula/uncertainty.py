"""A formula's uncertainty: intervals, and the design point that discriminates it from its rivals.

A rival is another formula that fits about as well. The design point follows Box and Hill: it
maximizes the difference between predictions, relative to the noise and the parameter uncertainty.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np
lazy from scipy import stats
lazy from scipy.special import stdtrit

from bharal.data.schema import Feature
from bharal.data.table import Column, Floats, Table, Text
from bharal.errors import InputError, make_unknown_name_error
from bharal.expression import tree as trees
from bharal.expression.tree import Expression
from bharal.models.formula.estimates import Estimates
from bharal.models.formula.noise import NoiseModel
from bharal.models.formula.quantities import require_level

DECISIVE_SEPARATION = 2.0  # standard deviations; enough to stay within the training ranges

# The structure prior favors formulas that are worth printing, and true laws are often longer. So
# for structural uncertainty, a rival's weight is its evidence to this power.
_EVIDENCE_EXPONENT = 0.35
_MAX_DISTANCE_RATIO = 30.0  # caps a diverging rival's distance, relative to the rivals' median
_BLOCK_ROW_COUNT = 16_384  # so that intermediate values stay in the CPU cache
_CACHE_VALUE_COUNT = 2**16
_MIN_SEPARATION = 0.5  # standard deviations; formulas that never differ by more are equivalent
_EXTRAPOLATION_FRACTION = 0.5  # of a feature's range, on each side
_LOG_SPACING_RATIO = 30.0  # a range whose ends differ by this factor is sampled on a log scale
_POINT_COUNT = 2000  # candidates within the training ranges, and as many in wider ones
_MAX_RIVAL_COUNT = 2


class FittedFormula(Protocol):
    """The part of `Formula` that this module uses."""

    @property
    def form(self) -> Expression: ...
    @property
    def estimates(self) -> Estimates | None: ...
    @property
    def evidence(self) -> float | None: ...
    @property
    def behind(self) -> float | None: ...
    def read(self, table: Table, unseen: str) -> tuple[Any, Any]: ...


class DesignPoint(NamedTuple):
    """The inputs at which one measurement best discriminates a formula from its rivals."""

    rival_indices: list[int]
    inputs: dict[str, float | str]
    predictions: tuple[float, ...]  # the formula's, and then each rival's
    is_extrapolation: bool
    separation: float  # the largest difference, in standard deviations of one measurement


def iterate_blocks(row_count: int) -> Iterator[slice]:
    """Yield slices of `row_count` rows, each small enough for the CPU cache."""
    return (slice(i, i + _BLOCK_ROW_COUNT) for i in range(0, row_count, _BLOCK_ROW_COUNT))


def slice_inputs(inputs: tuple[Any, Any], rows: slice) -> list[dict[int, Any]]:
    """Return `rows` of the columns and level codes that `Formula.read` gave."""
    return [{index: values[rows] for index, values in mapping.items()} for mapping in inputs]


def get_noise_dof(noise: NoiseModel | None) -> float:
    """Return the degrees of freedom of the size of `noise`: infinite unless it was estimated."""
    if noise is None or noise.family == "log-odds":
        return math.inf
    if noise.family == "normal":
        return math.inf if noise.given and noise.sigma_factor == 1 else noise.spare
    return math.inf if noise.deviation == 1 else noise.spare


def compute_curve_variance(
    expression: Expression, estimates: Estimates, columns: Any, codes: Any
) -> tuple[Floats, Floats]:
    """Return the values of `expression`, and their delta-method variance under `estimates`."""
    row_count = max(map(len, (*columns.values(), *codes.values())), default=1)
    loadings, unique_variances = estimates.factors
    variances = np.zeros(row_count)
    terms = []  # for each parameter and row: the derivative, and the index in `estimates.constants`
    offset = 0
    with np.errstate(all="ignore"):
        values, derivatives = trees.compute_gradient(expression, columns, codes)
        for parameter in trees.list_parameters(expression):
            derivative = np.broadcast_to(derivatives[parameter.name], row_count)
            indices, level_count = np.broadcast_to(offset, row_count), len(parameter.levels)
            if parameter.by is not None:  # an unseen level varies as the known ones do
                is_unseen = codes[parameter.by] == level_count
                level_variance = np.var(parameter.levels, ddof=level_count > 1)
                variances += is_unseen * derivative**2 * level_variance * (1 + 1 / level_count)
                derivative = derivative * ~is_unseen
                indices = offset + codes[parameter.by] * ~is_unseen
            terms.append((derivative, indices))
            variances += derivative**2 * unique_variances[indices]
            offset += level_count or 1
        block_size = _CACHE_VALUE_COUNT // (loadings.shape[1] + 1) + 1
        for start in range(0, row_count if terms else 0, block_size):
            rows = slice(start, start + block_size)
            common = sum(derivative[rows, None] * loadings[i[rows]] for derivative, i in terms)
            variances[rows] += np.einsum("ij,ij->i", common, common)
    return np.broadcast_to(values, row_count), variances


def compute_interval(
    formulas: Sequence[FittedFormula],
    noise: NoiseModel | None,
    table: Table,
    level: float,
    kind: str,
    unseen: str,
    exposure: Any = 1.0,
    trials: Any = None,
) -> tuple[Floats, Floats]:
    """Return the bounds for `Formula.predict_interval`. `formulas` are a formula and its rivals."""
    if kind not in ("row", "mean"):
        raise make_unknown_name_error("kind of interval", kind, ("row", "mean"))
    require_level(level)
    if noise is None:
        raise InputError(
            "This formula has no likelihood, so it has no intervals. Fit it again with the default "
            "search, and a loss other than absolute, minimax or your own."
        )
    ensemble = [(formulas[0], formulas[0].read(table, unseen))]
    for rival in formulas[1:]:
        with suppress(InputError):  # it needs a column that is absent or has missing values
            ensemble.append((rival, rival.read(table, "typical")))
    means, variances = np.empty((2, table.rows))
    with np.errstate(all="ignore"):
        for rows in iterate_blocks(table.rows):
            means[rows], variances[rows] = _compute_moments(ensemble, rows, noise)
        add_noise = kind == "row" and noise.family != "log-odds"
        if noise.family == "poisson":
            return _compute_poisson_interval(noise, means, variances, level, add_noise, exposure)
        if noise.family == "binomial":
            low, high = _compute_binomial_interval(
                noise, means, variances, level, add_noise, trials
            )
            return np.fmin(low, means.clip(0, 1)), np.fmax(high, means.clip(0, 1))  # despite skew
        return _compute_normal_interval(noise, means, variances, level, add_noise)


def _compute_moments(
    ensemble: list[tuple[FittedFormula, Any]], rows: slice, noise: NoiseModel
) -> tuple[Floats, Floats]:
    """Return the first formula's values, and the rivals' mean squared distance, as transformed."""
    curves = []
    for formula, inputs in ensemble:
        assert formula.estimates
        block = slice_inputs(inputs, rows)
        curves.append(compute_curve_variance(formula.form, formula.estimates, *block))
    means, rivals = curves[0][0], slice(len(curves) > 1, None)
    evidence = np.array([formula.evidence or 1.0 for formula, _ in ensemble[rivals]])
    weights = evidence**_EVIDENCE_EXPONENT
    distances = [
        (noise.to_fitted_scale(values) - noise.to_fitted_scale(means)) ** 2
        + variances * noise.differentiate_scale(values) ** 2
        for values, variances in curves[rivals]
    ]
    squares = np.array(np.broadcast_arrays(*distances))
    is_undefined = np.isnan(squares).all(axis=0)  # as outside the formula's domain
    median = np.nanmedian(np.where(is_undefined, 0.0, squares), axis=0) + np.square(noise.deviation)
    squares = np.where(is_undefined, np.nan, np.fmin(squares, _MAX_DISTANCE_RATIO**2 * median))
    return means, weights @ squares / weights.sum()


def _compute_normal_interval(
    noise: NoiseModel, means: Floats, variances: Floats, level: float, add_noise: bool
) -> tuple[Floats, Floats]:
    tail = (1 - level) / 2
    if add_noise:  # outliers take up part of the tail probability
        variances = variances + np.square(noise.deviation) + np.square(noise.group_deviation)
        tail = max(tail - noise.outliers / max(noise.rows, 1) / 2, tail / 3)
    dof = get_noise_dof(noise)
    if add_noise and noise.tail_dof:
        dof = 1 / (1 / dof + 1 / noise.tail_dof)
    half_width = stdtrit(dof, 1 - tail) * np.sqrt(variances)
    centers = noise.to_fitted_scale(means)
    centers = centers + add_noise * noise.shift * np.tanh(centers)  # which vanishes near 0
    low, high = (noise.from_fitted_scale(centers + sign * half_width) for sign in (-1, 1))
    return np.minimum(low, means), np.maximum(high, means)  # despite rounding error


def _compute_poisson_interval(
    noise: NoiseModel,
    means: Floats,
    variances: Floats,
    level: float,
    add_noise: bool,
    exposure: Any,
) -> tuple[Floats, Floats]:
    """Match the moments to a gamma distribution, or with `add_noise` to a negative binomial."""
    means, variances = np.maximum(means, 1e-12), np.maximum(variances, 1e-12 * means)
    if not add_noise:
        return stats.gamma.interval(level, means**2 / variances, scale=variances / means)
    variances = variances + np.square(noise.group_deviation * means)
    means, variances = means * exposure, variances * np.square(exposure)
    p = means / np.maximum(np.square(noise.deviation) * means + variances, means * (1 + 1e-6))
    return stats.nbinom.interval(level, means * p / (1 - p), p)


def _compute_binomial_interval(
    noise: NoiseModel, means: Floats, variances: Floats, level: float, add_noise: bool, trials: Any
) -> tuple[Floats, Floats]:
    """Match the moments to a beta distribution, or with noise and `trials` to a beta-binomial."""
    dispersion, means = np.square(noise.deviation), np.clip(means, 1e-12, 1 - 1e-12)
    variances = variances + add_noise * np.square(noise.group_deviation * means)
    correlation = variances / (means * (1 - means))
    if add_noise and trials is None:
        correlation = correlation + dispersion
    elif add_noise:
        correlation = correlation + (dispersion - 1) / np.maximum(np.subtract(trials, 1), 1)
    concentration = 1 / np.clip(correlation, 1e-12, 1 - 1e-6) - 1
    alpha, beta = concentration * means, concentration * (1 - means)
    if not add_noise or trials is None:
        return stats.beta.interval(level, alpha, beta)
    low, high = stats.betabinom.interval(level, np.rint(trials), alpha, beta)
    return low / trials, high / trials


def find_design_point(
    formula: FittedFormula,
    rivals: Sequence[FittedFormula],
    features: list[Feature],
    noise: NoiseModel,
) -> DesignPoint | None:
    """Return where to measure `features`, or None if all `rivals` are equivalent to `formula`."""
    table = _sample_points(features)
    with np.errstate(all="ignore"):
        curves = [_predict_stabilized(model, table, noise) for model in (formula, *rivals)]
        values, centers, errors = map(np.array, zip(*curves, strict=True))
        separations = np.abs(centers[1:] - centers[0]) / np.hypot(errors[1:], errors[0])
    separations[~np.isfinite(separations)] = 0.0
    indices = np.flatnonzero(separations.max(axis=1) > _MIN_SEPARATION)[:_MAX_RIVAL_COUNT]
    if not len(indices):
        return None
    values, separations = values[np.r_[0, indices + 1]], separations[indices]
    odds = np.exp([-(rivals[index].behind or 0) for index in indices])
    information = odds @ np.log1p(separations**2) * np.isfinite(values).all(axis=0)
    row = int(information[:_POINT_COUNT].argmax())
    if separations[:, row].max() < DECISIVE_SEPARATION:
        row = int(information.argmax())
    inputs = {name: _get_cell(column, row) for name, column in table.columns.items()}
    predictions, separation = tuple(values[:, row].tolist()), float(separations[:, row].max())
    is_extrapolation = row >= _POINT_COUNT
    return DesignPoint(indices.tolist(), inputs, predictions, is_extrapolation, separation)


def _sample_points(features: list[Feature]) -> Table:
    """Return points within the ranges, and then as many in wider ones. Many lie on the boundary."""
    rng = np.random.default_rng(0)
    columns: dict[str, Column] = {}
    for feature in features:
        if feature.levels is None:
            inner, outer = np.clip(rng.uniform(-0.25, 1.25, (2, _POINT_COUNT)), 0, 1)
            outer = outer * (1 + 2 * _EXTRAPOLATION_FRACTION) - _EXTRAPOLATION_FRACTION
            columns[feature.name] = _interpolate_range(feature, np.r_[inner, outer])
        else:
            codes = rng.integers(len(feature.levels), size=2 * _POINT_COUNT, dtype=np.int32)
            columns[feature.name] = Text(codes, feature.levels)
    return Table(columns, 2 * _POINT_COUNT)


def _interpolate_range(feature: Feature, fractions: Floats) -> Floats:
    """Return round numbers at `fractions` of the range of `feature`, with the sign of its data."""
    low, high = feature.low, feature.high
    values = low + fractions * (high - low)
    if low > 0 and high > _LOG_SPACING_RATIO * low:
        values = np.where(fractions > 1, values, low * (high / low) ** np.clip(fractions, 0, 1))
        values = np.where(fractions < 0, low * (1 + fractions), values)
    values = np.clip(values, low / 2 if low >= 0 else -np.inf, high / 2 if high <= 0 else np.inf)
    magnitudes = np.minimum(np.abs(values), high - low)
    steps = 10.0 ** (np.floor(np.log10(np.where(magnitudes > 0, magnitudes, 1.0))) - 1)
    rounded = np.round(values / steps) * steps
    return np.where((fractions >= 0) & (fractions <= 1), np.clip(rounded, low, high), rounded)


def _predict_stabilized(formula: FittedFormula, table: Table, noise: NoiseModel) -> list[Floats]:
    """Return the predictions, their variance-stabilized values, and those values' standard errors.

    The errors include half the noise variance, so that two of them sum to one measurement's.
    """
    assert formula.estimates
    inputs = formula.read(table, "typical")
    values, variances = compute_curve_variance(formula.form, formula.estimates, *inputs)
    values, errors = np.broadcast_to(values, table.rows), np.sqrt(variances)
    low, center, high = (_to_stabilized_scale(values + k * errors, noise) for k in (-1, 0, 1))
    deviation = noise.deviation or 1e-6 * np.nanmedian(np.abs(center))
    return [values, center, np.hypot((high - low) / 2, deviation / np.sqrt(2))]


def _to_stabilized_scale(values: Floats, noise: NoiseModel) -> Floats:
    if noise.family == "normal":
        return noise.to_fitted_scale(values)
    if noise.family == "poisson":
        return 2 * np.sqrt(np.maximum(values, 0))
    p = 1 / (1 + np.exp(-values)) if noise.family == "log-odds" else np.clip(values, 0, 1)
    return 2 * np.arcsin(np.sqrt(p))


def _get_cell(column: Column, row: int) -> float | str:
    if isinstance(column, Text):
        return column.levels[column.codes[row]]
    return float(f"{column[row]:.12g}")
