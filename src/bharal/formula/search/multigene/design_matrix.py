"""The least-squares problem that approximates the likelihood, for the multigene kernels.

This is iteratively reweighted least squares, as for a generalized linear model: the genes sum to
the link function of the formula's value, and the best formula so far sets the weights.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.expression.tree import Expression, Parameter, ParameterKind, Variable, call
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.description_length import FitResult
from bharal.formula.scoring.working_response import compute_working_response
from bharal.formula.search.multigene.genes import PROBE_SQRT_WEIGHT
from bharal.gep.evaluator import FloatArray, allocate_aligned
from bharal.inference.fit_data import RowField
from bharal.inference.likelihoods import Link
from bharal.models.metrics import compute_rms, rank_rows, standardize_rows

_ROW_ALIGNMENT = 64  # rows are padded to a multiple of this, so that no vector loop has a remainder
# The limits of float32.
_MAX_MAGNITUDE = 1e4  # a column is rescaled if it differs from 1 by more than this factor
_MAX_OFFSET = 100  # ranges from zero; a column further away is used only shifted to its origin
_MIN_RELATIVE_WEIGHT = 1e-10


class DesignMatrix:
    """The inputs of the genes in float32: the rows, then margin probes, then probes along lines.

    A categorical input is encoded by each level's effect on the target. Wherever a gene uses it,
    the final formula has a random effect.
    """

    def __init__(self, problem: RegressionProblem) -> None:
        data, inputs, factors = problem.sample, problem.inputs, problem.search_factors
        margin, lines = problem.probe_points.margin, problem.probe_points.lines
        start, end, indices = data.constraint_row_count, data.fields.shape[1], _list_inputs(problem)
        self.base, self.bounds = inputs.base, np.array([data.probes.low, data.probes.high])
        self.row_count, self.signs = end - start, problem.probe_points.signs
        margin_count = _ROW_ALIGNMENT + -(self.row_count + len(self.signs)) % _ROW_ALIGNMENT
        self.line_start = self.row_count + margin_count

        weights = np.abs(data.quadrature_weights.reshape(-1, end))
        points = data.columns[indices, : weights.size].reshape(len(indices), *weights.shape)
        values = ((points * weights).sum(axis=1) / weights.sum(axis=0))[:, start:]
        codes = data.codes[factors, start:end]
        effects = _estimate_level_effects(values, codes, problem) if factors else []
        probes = np.arange(margin_count) % margin.codes.shape[1]
        values = np.hstack([values, margin.columns[indices][:, probes], lines.columns[indices]])
        codes = np.hstack([codes, margin.codes[factors][:, probes], lines.codes[factors]])

        magnitudes = np.abs(inputs.boxes[0][indices]).max(axis=1)
        is_extreme = (magnitudes > _MAX_MAGNITUDE) | (magnitudes < 1 / _MAX_MAGNITUDE)
        scales = 10.0 ** np.floor(np.log10(np.where(is_extreme, magnitudes, 1.0)))[:, None]
        self.columns = allocate_aligned(len(indices) + len(effects), values.shape[1])
        self.columns[:] = np.vstack([values / scales, *map(np.take, effects, codes, strict=True)])
        effect_ranges = np.reshape([(effect.min(), effect.max()) for effect in effects], (-1, 2))
        self.boxes = [np.r_[box[indices] / scales, effect_ranges] for box in inputs.boxes]
        sizes = [*inputs.statistics["size"][indices], *[1] * len(effects)]
        unique_counts = [*inputs.statistics["unique_count"][indices], *[0.0] * len(effects)]
        self.input_statistics = np.c_[sizes, unique_counts]
        self.definitions: list[Expression] = [  # of each column
            call(Op.DIV, Variable(index), float(scale))
            for index, (scale,) in zip(indices, scales, strict=True)
        ]
        self.definitions += [Parameter("", 1.0, i, kind=ParameterKind.AUXILIARY) for i in factors]


class WorkingResponse(NamedTuple):
    """The standardized working response of IRLS, and its weights."""

    vectors: FloatArray  # the `target`, `weights` and `sqrt_weights` of `RegressionData`
    link: int
    mean: float
    deviation: float

    def build_prediction(self, gene_sum: Expression, design: DesignMatrix) -> Expression:
        """Return the formula for the target, given `gene_sum` for the standardized response."""
        linear = call(Op.ADD, self.mean, call(Op.MUL, self.deviation, gene_sum))
        prediction = Link(self.link).build_inverse(linear)
        return prediction if design.base is None else call(Op.MUL, design.base, prediction)

    def transform_bounds(self, design: DesignMatrix) -> list[float]:
        """Return the lower and upper bounds of the prediction on the standardized scale."""
        with np.errstate(all="ignore"):
            bounds = (Link(self.link).apply(design.bounds)[0] - self.mean) / self.deviation
        is_unbounded = np.isnan(bounds) | np.isinf(design.bounds) | (design.base is not None)
        return np.where(is_unbounded, [-np.inf, np.inf], bounds).tolist()


def linearize_likelihood(
    fit: FitResult, design: DesignMatrix, problem: RegressionProblem
) -> WorkingResponse:
    """Return the working response around `fit`, under the link that best suits a linear model."""
    links = [Link.IDENTITY]
    is_heteroscedastic = not fit.deviance.is_least_squares
    if Op.EXP in problem.spec.ops and Link.IDENTITY not in problem.likelihood.links:
        links = [*problem.likelihood.links]
    elif Op.EXP in problem.spec.ops and is_heteroscedastic and (fit.predicted > 0).all():
        links += [Link.LOG] * problem.likelihood.predicts_target
    responses = {link: compute_working_response(fit, problem, link) for link in links}
    if len(links) > 1:
        links.sort(key=lambda link: _compute_linear_model_error(design, *responses[link]))
    values, weights = responses[links[0]]

    weights = np.maximum(weights / (weights.max() or 1.0), _MIN_RELATIVE_WEIGHT)
    weights /= weights.sum()
    mean, sqrt_weights = float(weights @ values), np.sqrt(weights)
    deviation = compute_rms((values - mean) * sqrt_weights) * len(values) ** 0.5 or 1.0
    target = (values - mean) / deviation * sqrt_weights
    vectors = allocate_aligned(3, design.columns.shape[1])
    vectors[2] = PROBE_SQRT_WEIGHT / np.sqrt(design.row_count)
    vectors[:, : design.row_count] = target, weights, sqrt_weights
    return WorkingResponse(vectors, int(links[0]), mean, deviation)


def compute_input_weights(columns: Floats, target: Floats, wide_count: int) -> NDArray[np.int64]:
    """Return how often to draw each of `columns`: equally, unless there are over `wide_count`.

    Then half of the draws go to the inputs that shift the mean or the variance of `target`. The
    variance reveals a factor whose effect averages out, as in `x*y` around zero.
    """
    if len(columns) <= wide_count:
        return np.ones(len(columns), np.int64)
    x, y = rank_rows(columns), rank_rows(target[None])
    responses = np.concatenate([y, standardize_rows(y**2)]).T
    chi_squared = sum(
        ((basis @ responses) ** 2).sum(axis=1) for basis in (x, standardize_rows(x**2))
    )
    null_maximum = 4 + 2 * np.log(len(columns))  # of that statistic, with 4 degrees of freedom
    evidence = np.sqrt(np.maximum(chi_squared / len(target) - null_maximum, 0))
    return 1 + (len(columns) * evidence / max(evidence.sum(), 1)).astype(np.int64)


def _list_inputs(problem: RegressionProblem) -> list[int]:
    """Return the search columns, with a raw column or its shifted copy, as suits float32."""
    inputs = problem.inputs
    low, high = inputs.statistics["low"], inputs.statistics["high"]
    needs_shift, excluded = np.abs(low) > _MAX_OFFSET * (high - low), set()
    for index, definition in enumerate(inputs.derived, len(inputs.raw_columns)):
        if inputs.base is None:
            [raw] = trees.list_variables(definition)
            excluded.add(raw if needs_shift[raw] else index)
    return [index for index in problem.search_columns if index not in excluded]


def _estimate_level_effects(
    columns: Floats, codes: NDArray[np.int64], problem: RegressionProblem
) -> list[Floats]:
    """Return each level's shrunken effect on the target's rank, given `columns`, scaled near 1."""
    target = problem.sample.fields[RowField.TARGET, problem.sample.constraint_row_count :]
    residuals, basis = rank_rows(target[None])[0], np.linalg.qr(rank_rows(columns).T)[0]
    effects = [np.zeros(size) for size in problem.inputs.level_counts[problem.search_factors]]
    for _ in range(problem.config.search.multigene.backfitting_sweeps):
        residuals -= basis @ (basis.T @ residuals) * (2 * len(columns) < len(target))
        for effect, levels in zip(effects, codes, strict=True):
            residuals += effect[levels]
            level_sizes = np.bincount(levels, minlength=len(effect))
            effect[:] = np.bincount(levels, residuals, len(effect)) / (level_sizes + 1)
            residuals -= effect[levels]
    return [1 + effect / (2 * np.abs(effect).max() or 1.0) for effect in effects]


def _compute_linear_model_error(design: DesignMatrix, response: Floats, weights: Floats) -> float:
    """Return the weighted squared error of a linear model in the inputs and their logarithms."""
    columns = design.columns[:, : design.row_count].astype(np.float64)
    logs = np.log(columns[(columns > 0).all(axis=1)])
    features = standardize_rows(np.vstack([columns, logs]))[: design.row_count // 4]
    basis = np.vstack([np.ones(design.row_count), features]) * np.sqrt(weights)
    target = response * np.sqrt(weights)
    residuals = target - np.linalg.lstsq(basis @ basis.T, basis @ target)[0] @ basis
    return float(residuals @ residuals)
