"""The fit of a program under the whole statistical model, including dependent errors.

Rows of one group share a random effect, which the formula does not print. Errors may also be
autoregressive along a time. A hypothesis that the user did not give must pay its cost.
"""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from bharal.expression.primitives import Op
from bharal.formula.dataset import RegressionProblem
from bharal.formula.dependence_structure import Labels
from bharal.formula.scoring.description_length import (
    ErrorDependence,
    FitResult,
    FitSettings,
    fit_program,
    predict_rows,
)
from bharal.formula.scoring.structure_prior import StructurePrior
from bharal.formula.scoring.working_fits import refit_to_objective
from bharal.inference.fit_data import FitData, RowField
from bharal.inference.likelihoods import build_gaussian_record
from bharal.inference.program import NO_INDEX, Program, append_random_effect
from bharal.inference.serial_correlation import TimeAxis
from bharal.runtime.kernels.jit import Record

_GROUP_NODE_COUNT = 2  # that `append_random_effect` adds


def fit_model(
    program: Program,
    data: FitData,
    problem: RegressionProblem,
    prior: StructurePrior,
    initial_noise: Record | None = None,
    settings: FitSettings | None = None,
) -> FitResult | None:
    """Fit and score a copy of `program` on `data`, the leading rows of `problem`.

    Return None if the fit fails or is infeasible. The score depends on no other candidate.
    """
    settings = settings or FitSettings()
    structure = problem.get_dependence_structure(data.fields.shape[1] - data.constraint_row_count)
    fit_rows = partial(_fit_independent_rows, problem=problem, prior=prior)
    if not problem.spec.is_likelihood:
        return fit_rows(program, data, initial_noise, settings)
    if structure.groups is None and not structure.has_given_order:
        fit = fit_rows(program, data, initial_noise, settings)
        return fit and _correct_for_correlation(fit, problem)

    # Snapping waits for the final weights.
    if not (fit := fit_rows(program, data, initial_noise, settings.without_snapping())):
        return None
    grouped = _fit_groups(fit, problem, prior, settings.without_snapping())
    fit = grouped or fit
    if not (result := _fit_generalized_least_squares(fit, problem, prior, settings)):
        result = fit_rows(fit.nodes, fit.data, fit.noise, settings)
        result = result and _correct_for_correlation(result, problem)
    if not (result and grouped):
        return result
    cost = problem.config.scoring.cluster_cost * (not structure.has_given_groups)
    return _remove_groups(result.with_nll(result.score["nll"] + cost), data)


def _fit_independent_rows(
    program: Program,
    data: FitData,
    noise: Record | None,
    settings: FitSettings,
    problem: RegressionProblem,
    prior: StructurePrior,
) -> FitResult | None:
    if problem.has_kernel_objective:
        return fit_program(program, data, prior, noise, *settings)
    start = fit_program(program, data, prior, noise, *settings.without_snapping())
    return start and refit_to_objective(start, problem, prior, settings)


def _fit_groups(
    fit: FitResult, problem: RegressionProblem, prior: StructurePrior, settings: FitSettings
) -> FitResult | None:
    """Return `fit` with the groups' random effect, unless there is none or it does not pay."""
    structure, config = problem.get_dependence_structure(len(fit.residuals)), problem.config.scoring
    if structure.groups is None or fit.is_exact:
        return None
    nodes, data = _add_groups(fit, structure.groups, config.group_variance_tolerance)
    if not (grouped := _fit_independent_rows(nodes, data, fit.noise, settings, problem, prior)):
        return None
    gain = fit.score["description_length"] - grouped.score["description_length"]
    is_kept = structure.has_given_groups or gain > config.cluster_cost
    return replace(grouped, nodes=_center_group_effect(grouped.nodes)) if is_kept else None


def _add_groups(fit: FitResult, groups: Labels, tolerance: float) -> tuple[Program, FitData]:
    """Return the program and the data of `fit` with a random effect of `groups`.

    The effect is a factor if the noise grows with the mean. Probe points get a level of their own.
    """
    data, group_count = fit.data, groups.max() + 1
    codes = np.full(data.codes.shape[1], group_count)
    codes[data.row_slice] = groups
    grouped = data._replace(
        codes=np.vstack([data.codes, codes]),
        level_counts=np.r_[data.level_counts, group_count + 1],
        config=data.config._replace(variance_tolerance=tolerance),
    )
    op, value = (Op.ADD, 0.0) if fit.deviance.has_additive_effects else (Op.MUL, 1.0)
    return append_random_effect(fit.nodes, op, value, len(data.level_counts)), grouped


def _center_group_effect(nodes: Program) -> Program:
    """Give a lognormal group effect the mean 1, so that the formula is the mean over groups."""
    nodes = nodes.copy()
    if (leaf := nodes[-_GROUP_NODE_COUNT])["lognormal"]:
        leaf["values"][0] = math.exp(-(leaf["random_effect_sd"] ** 2) / 2)
    return nodes


def _remove_groups(fit: FitResult, data: FitData) -> FitResult:
    """Return `fit` without the nodes of `_add_groups`, and with their SD."""
    score, nodes = fit.score.copy(), fit.nodes[:-_GROUP_NODE_COUNT]
    score["size"] -= _GROUP_NODE_COUNT
    group_sd, is_relative = (
        float(fit.nodes[len(nodes)]["random_effect_sd"]),
        fit.nodes[-1]["op"] == Op.MUL,
    )
    dependence = fit.dependence._replace(group_sd=group_sd, is_group_sd_relative=bool(is_relative))
    return replace(fit, nodes=nodes, data=data, score=score, dependence=dependence)


def _correct_for_correlation(fit: FitResult, problem: RegressionProblem) -> FitResult:
    """Return `fit` with the score and errors of autoregressive noise, if that pays its cost.

    The estimates stay as they are: they are consistent, and their predictions add up.
    """
    structure, config = problem.get_dependence_structure(len(fit.residuals)), problem.config.scoring
    is_possible = structure.has_given_order or problem.has_kernel_objective
    is_binary = fit.variance_model["max_variance"] < math.inf  # its residuals are far from normal
    if fit.is_exact or is_binary or not (structure.time_axes and is_possible):
        return fit
    residuals = np.sign(fit.residuals) * np.sqrt(np.abs(fit.deviances))  # which are nearly normal
    if fit.deviance.is_quasi_likelihood:
        residuals -= residuals.mean()
    products = [
        residuals * np.isfinite(x.lags) @ residuals[x.predecessors] for x in structure.time_axes
    ]
    if not max(products) > 0:
        return fit
    axis = structure.time_axes[np.argmax(products)]
    correlation, gain = axis.estimate_correlation(residuals)
    if not structure.has_given_order:
        gain -= config.correlation_cost + math.log(len(residuals)) / 2 + math.log(len(products))
    if gain <= 0:
        return fit
    inflation = (1 + correlation) / (1 - correlation)
    dependence = ErrorDependence(
        time_axis=axis, correlation=correlation, covariance_inflation=inflation
    )
    return replace(fit.with_nll(fit.score["nll"] - gain), dependence=dependence)


def _fit_generalized_least_squares(
    fit: FitResult, problem: RegressionProblem, prior: StructurePrior, settings: FitSettings
) -> FitResult | None:
    """Refit to the innovations along the user's order, as Prais and Winsten do.

    Return None unless the objective is quadratic, and neighbors have the same levels.
    """
    structure, nodes = problem.get_dependence_structure(len(fit.residuals)), fit.nodes
    is_quadratic = problem.has_kernel_objective and fit.deviance.is_least_squares
    if fit.is_exact or not (structure.has_given_order and structure.time_axes and is_quadratic):
        return None
    [axis], factors = structure.time_axes, nodes["factor_index"][nodes["op"] < 0]
    codes = fit.data.codes[factors[factors != NO_INDEX]][:, fit.data.row_slice]
    correlation = axis.estimate_correlation(fit.residuals)[0]
    if not correlation or (codes != codes[:, axis.predecessors]).any():
        return None
    unsnapped, data = settings.without_snapping(), _filter_data(fit, axis, 0.0)
    if not (independent := fit_program(nodes, data, prior, None, *unsnapped)):
        return None
    filtered = independent
    for round_settings in (unsnapped, settings):
        data = _filter_data(fit, axis, used := correlation)
        if not (refitted := fit_program(filtered.nodes, data, prior, None, *round_settings)):
            return None
        filtered, predicted = refitted, predict_rows(refitted.build_expression(), fit.data)
        residuals = fit.residuals + fit.derivatives * (fit.predicted - predicted)
        correlation = axis.estimate_correlation(residuals)[0]
    nll = fit.score["nll"] + filtered.score["nll"] - independent.score["nll"]
    noise, sd = fit.noise.copy(), math.sqrt(filtered.noise["variance"])
    noise["variance"] *= filtered.noise["variance"]
    return replace(
        filtered.with_nll(nll),
        data=fit.data,
        noise=noise,
        predicted=predicted,
        residuals=residuals / sd,
        derivatives=fit.derivatives / sd,
        dependence=fit.dependence._replace(time_axis=axis, correlation=used),
    )


def _filter_data(fit: FitResult, axis: TimeAxis, correlation: float) -> FitData:
    """Return the working problem of `fit` in which each row is its own innovation."""
    data, rows, point_count = fit.data, fit.data.row_slice, len(fit.data.quadrature_weights)
    weights, lagged_weights = axis.compute_filter(correlation)
    fields = data.fields[: RowField.TRANSFORMED + 1].copy()
    targets = fit.residuals + fit.derivatives * (fit.predicted - fields[RowField.OFFSET, rows])
    fields[[RowField.TARGET, RowField.TRANSFORMED], rows] = axis.whiten(targets, correlation)
    fields[RowField.WEIGHT, rows], fields[RowField.OFFSET, rows] = fit.derivatives != 0, 0.0
    fields[RowField.PRECISION, rows] = 1.0

    multipliers = data.quadrature_weights.reshape(-1, rows.stop)
    scaled = multipliers[:, rows] * fit.derivatives
    current, lagged = multipliers.copy(), np.zeros_like(multipliers)
    current[:, rows], lagged[:, rows] = (
        scaled * weights,
        scaled[:, axis.predecessors] * lagged_weights,
    )
    points = np.arange(point_count).reshape(-1, rows.stop)
    points[:, rows] = points[:, rows][:, axis.predecessors]
    indices = np.insert(np.arange(data.columns.shape[1]), point_count, points.ravel())

    limits = fit.variance_model["min_variance"], fit.variance_model["max_variance"]
    records = build_gaussian_record(*(limit / fit.noise["variance"] for limit in limits))
    records["nll_offset"] = -np.log(weights).sum()
    starts = {name: getattr(data.probes, name) + point_count for name in data.probes._fields[:3]}
    return data._replace(
        columns=data.columns.take(indices, axis=1),
        logs=data.logs.take(indices, axis=1),
        codes=data.codes.take(indices, axis=1),
        quadrature_weights=np.r_[current.ravel(), lagged.ravel()],
        fields=fields,
        variance_models=records,
        weight_sum=float(fields[RowField.WEIGHT].sum()),
        probes=data.probes._replace(**starts),
    )
