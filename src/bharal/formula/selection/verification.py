"""Checks on a finalized model: its constraints, singularities, extrapolation and LOO error."""

import math
from dataclasses import replace

import numpy as np

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.expression.tree import Call, Expression
from bharal.formula.dataset import RegressionProblem
from bharal.formula.interval_verification import Box, find_singularities, is_bounded, is_monotonic
from bharal.formula.scoring.description_length import predict_rows
from bharal.formula.selection import finalization
from bharal.formula.selection.finalization import FinalizedModel
from bharal.formula.selection.required_inputs import list_missing_inputs
from bharal.inference.fit_data import RowField
from bharal.inference.program import Program, decode_program
from bharal.models.formula.model import Formula
from bharal.models.formula.uncertainty import compute_curve_variance

_POINT_TOLERANCE = 1e-9  # at a required point, relative to the target's mean magnitude
_SINGULAR_CONDITIONS = {
    Op.DIV: "is 0",
    Op.ASIN: "is beyond ±1",
    Op.ACOS: "is beyond ±1",
    Op.EXP: "is very large",
    Op.TAN: "is a right angle",
}


def verify_model(
    model: FinalizedModel, problem: RegressionProblem, max_size: int
) -> FinalizedModel | None:
    """Return `model` with its singularities listed, or None if it violates a constraint."""
    if (
        not is_printable(model.formula, max_size)
        or count_constants(model.formula) > problem.spec.max_parameter_count
        or list_missing_inputs(model.expression, problem)
        or not _matches_fit(model, problem)
        or _has_forbidden_nesting(model.expression, problem)
        or not is_feasible(model.expression, problem)
        or (singularities := _describe_singularities(model, problem)) is None
    ):
        return None
    return replace(model, formula=replace(model.formula, singularities=singularities))


def count_constants(formula: Formula) -> int:
    """Count the fitted constants of `formula`. One with a value for each level counts once."""
    return len(trees.list_parameters(formula.form))


def _matches_fit(model: FinalizedModel, problem: RegressionProblem) -> bool:
    """Return whether the printed formula is within one noise SD of the fit that was scored.

    Snapping can break that, as with the exponent of 0**p. Some fits predict more than the formula.
    """
    fitted = model.fitted
    if fitted.is_exact or fitted.dependence.group_sd or problem.observed.input_sigma:
        return True
    differences = predict_rows(model.expression, fitted.data) - fitted.predicted
    return bool(np.sum(np.square(differences * fitted.derivatives)) <= fitted.data.weight_sum)


def is_printable(formula: Formula, max_size: int) -> bool:
    """Return whether `formula` has at most `max_size` nodes and an RMSE that did not overflow."""
    return formula.size <= max_size and formula.rmse < 1e300


def _build_box(problem: RegressionProblem) -> Box:
    """Return the range of each input, and of each factor's level codes with the typical level."""
    box = {column: (low, high) for column, (low, high) in enumerate(problem.inputs.boxes[0])}
    return box | {~i: (0.0, float(count)) for i, count in enumerate(problem.inputs.level_counts)}


def is_feasible(expression: Expression, problem: RegressionProblem) -> bool:
    """Return whether interval arithmetic proves the constraints and the likelihood's range."""
    constraints, box = problem.spec.constraints, _build_box(problem)
    expression, get_column = (
        problem.inputs.expand_derived(expression),
        problem.inputs.positions.index,
    )
    bounds = problem.bounds
    if bounds != (-math.inf, math.inf) and not is_bounded(expression, box, *bounds):
        return False
    tolerance = _POINT_TOLERANCE * np.abs(problem.observed.values).mean()
    for point in constraints.points:
        fixed = {get_column(i): (np.float64(x), np.float64(x)) for i, x in point.inputs.items()}
        low, high = point.value - tolerance, point.value + tolerance
        if not is_bounded(expression, {**box, **fixed}, low, high):
            return False
    directions = constraints.directions.items()
    return all(is_monotonic(expression, box, get_column(i), sign) for i, sign in directions)


def _has_forbidden_nesting(expression: Expression, problem: RegressionProblem) -> bool:
    forbidden = problem.spec.forbidden_nesting
    return any(
        getattr(inner, "op", None) in forbidden[node.op]
        for node in trees.iter_nodes(expression)
        if isinstance(node, Call) and node.op in forbidden
        for arg in node.args
        for inner in trees.iter_nodes(arg)
    )


@np.errstate(all="ignore")
def _evaluate_on_sample(expression: Expression, problem: RegressionProblem) -> Floats:
    data, point_count = problem.sample, len(problem.sample.quadrature_weights)
    return trees.evaluate(expression, data.columns[:, :point_count], data.codes[:, :point_count])


def _describe_singularities(
    model: FinalizedModel, problem: RegressionProblem
) -> tuple[str, ...] | None:
    """Describe where `model` may not be finite. Return None if too few rows support a pole."""
    inputs, descriptions = problem.inputs, []
    expression = (
        model.expression if inputs.base is None else inputs.expand_derived(model.expression)
    )
    printed = finalization.match_parameters(expression, model.formula.form)
    for node in find_singularities(expression, _build_box(problem)):
        argument = node.args[-1] if node.op == Op.DIV else node.args[0]
        values = _evaluate_on_sample(argument, problem)
        support_row_count = min(np.sum(values < 0), np.sum(values > 0))
        is_unsupported = 0 < support_row_count < problem.config.selection.min_support_row_count
        if problem.spec.ranges or not np.any(values) or is_unsupported:
            return None
        named = trees.replace_parameters(
            inputs.to_schema_indices(argument), lambda parameter: printed[parameter.name]
        )
        condition = _SINGULAR_CONDITIONS.get(node.op, "is 0 or below")
        descriptions.append(f"{Formula(named, problem.schema, '', 0.0)} {condition}")
    return tuple(dict.fromkeys(descriptions))


@np.errstate(all="ignore")
def has_unsupported_boundary(
    model: FinalizedModel, program: Program, problem: RegressionProblem
) -> bool:
    """Return whether an inexact `model` becomes undefined just outside the data, without evidence.

    Only a small formula in unshifted inputs may. A large one approximates, and shifts are
    arbitrary. `program` is the model before simplification, which may have expanded a shift.
    """
    inputs, variables = problem.inputs, trees.list_variables(decode_program(program))
    is_shifted = inputs.base is None and any(index >= inputs.raw_count for index in variables)
    is_large = model.formula.size > problem.config.selection.max_law_size
    if model.fitted.is_exact or not (is_large or is_shifted):
        return False
    return not np.isfinite(trees.evaluate(model.expression, *problem.probe_points.margin)).all()


def _predict_with_variance(
    model: FinalizedModel, problem: RegressionProblem, columns: Floats, codes: Floats
) -> tuple[Floats, Floats]:
    formula = model.unsnapped
    assert formula.estimates
    numeric = dict(zip(problem.inputs.positions, columns, strict=False))
    categorical = dict(zip(problem.inputs.categories, codes, strict=True))
    return compute_curve_variance(formula.form, formula.estimates, numeric, categorical)


def compute_loo_error(model: FinalizedModel, problem: RegressionProblem) -> float:
    """Return the leave-one-out RMSE of `model` to first order, from the PRESS residuals."""
    fitted, data = model.fitted, model.fitted.data
    rows = slice(data.constraint_row_count, data.fields.shape[1])
    exposures = data.quadrature_weights.reshape(-1, rows.stop).sum(axis=0)[rows]
    _, variances = _predict_with_variance(
        model, problem, data.columns[:, rows], data.codes[:, rows]
    )
    leverages = variances * (exposures * fitted.derivatives) ** 2
    leverages = np.nan_to_num(leverages / data.fields[RowField.WEIGHT, rows])
    if not problem.likelihood.predicts_target:
        residuals = fitted.residuals * fitted.derivatives
    else:
        residuals = data.fields[RowField.TARGET, rows] - fitted.predicted
    return finalization.compute_weighted_rms(residuals / np.maximum(1 - leverages, 1e-3), data)


def compute_extrapolation_penalty(model: FinalizedModel, problem: RegressionProblem) -> float:
    """Return the nats for uncertain or out-of-range predictions between and just beyond the rows.

    It is large if terms cancel only on the rows, or if a single row determines a parameter.
    """
    noise, probes = model.unsnapped.likelihood, problem.probe_points
    assert noise
    if noise.family != "normal" or not noise.deviation:
        return 0.0
    points = map(np.hstack, zip(probes.interpolated, probes.margin, strict=True))
    values, variances = _predict_with_variance(model, problem, *points)
    with np.errstate(all="ignore"):
        precisions = np.square(noise.differentiate_scale(values) / noise.deviation)
        leverages = np.nan_to_num(variances * precisions, nan=1e3, posinf=1e9)
    inner_count, config = probes.interpolated.codes.shape[1], problem.config.selection
    inner, outer = slice(inner_count), slice(inner_count, None)
    is_positive = problem.observed.values.min() > 0
    is_invalid = ((values < 0) & is_positive) | ((values > 1) & problem.is_proportion)
    is_invalid[inner] |= (values[inner] == 0) & is_positive
    uncertainty = math.log1p(leverages[inner].max() / 2) + math.log1p(leverages[outer].mean()) / 2
    violations = is_invalid[inner].any() + is_invalid[outer].any() / config.margin_violation_divisor
    return uncertainty + config.range_violation_penalty * violations
