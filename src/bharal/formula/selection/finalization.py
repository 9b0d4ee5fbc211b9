"""From a candidate to the formula that users get: simplified, refitted, snapped and rounded."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.expression.parser import PLACEHOLDER
from bharal.expression.printer import format_expression
from bharal.expression.tree import Expression, Parameter, ParameterKind, Variable
from bharal.formula.config import SelectionConfig
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.dependence import fit_model
from bharal.formula.scoring.description_length import (
    NO_SNAP_CANDIDATES,
    FitResult,
    FitSettings,
    predict_rows,
)
from bharal.formula.scoring.structure_prior import StructurePrior
from bharal.formula.search.results import ModelStructure
from bharal.formula.selection.fitted_noise import FittedNoise
from bharal.formula.selection.fitted_parameters import FittedParameters
from bharal.formula.selection.simplification import simplify_expression
from bharal.formula.units import insert_unit_constants
from bharal.inference import rounding
from bharal.inference.fit_data import FitData, RowField
from bharal.inference.program import NodeOrigin, ParameterRole, copy_fitted_values, decode_program
from bharal.models.formula.estimates import Snap
from bharal.models.formula.model import Formula
from bharal.models.metrics import compute_rms

_EXACT_RMSE_RATIO = 1.01  # by which rounding may increase an exact fit's RMSE
_NEGLIGIBLE_RMSE = 1e-14  # relative to the target's RMS
_NEWTON_STEP_COUNT = 4  # to pass through required points


@dataclass(frozen=True)
class FinalizedModel:
    """A structure that has been fitted, snapped and rounded."""

    formula: Formula
    unsnapped: Formula  # with every parameter free and unrounded, for prediction intervals
    fitted: FitResult
    structure: ModelStructure  # with the unsnapped values
    expression: Expression  # of `formula`, in the search's columns


def _compute_rmse(expression: Expression, data: FitData) -> float:
    target = data.fields[RowField.TARGET, data.constraint_row_count :]
    return compute_weighted_rms(predict_rows(expression, data) - target, data)


def compute_weighted_rms(residuals: Floats, data: FitData) -> float:
    """Return the root mean square of `residuals`, with the row weights of `data`."""
    weights = data.fields[RowField.WEIGHT, data.constraint_row_count :]
    return compute_rms(np.nan_to_num(residuals) * np.sqrt(weights / weights.mean()))


def build_structure(fitted: FitResult, problem: RegressionProblem) -> ModelStructure | None:
    """Return the simplified structure of a fitted program, or None if its units are invalid."""
    nodes = fitted.nodes
    if problem.spec.template is None or problem.template is None:
        simplified = simplify_expression(decode_program(nodes), problem)
        return balance_units(ModelStructure(*simplified), problem)
    template = copy_fitted_values(problem.template, nodes)
    if not len(evolved := np.flatnonzero(nodes["origin"] != NodeOrigin.TEMPLATE)):
        return ModelStructure(template)
    subexpression, fixed_names = simplify_expression(decode_program(nodes, evolved[-1]), problem)
    expression = trees.replace_variables(
        template, lambda index: subexpression if index == PLACEHOLDER.position else Variable(index)
    )
    return ModelStructure(expression, fixed_names, subexpression)


def balance_units(structure: ModelStructure, problem: RegressionProblem) -> ModelStructure | None:
    """Insert a parameter wherever one must carry a unit. Return None if that is not allowed."""
    if not (units := problem.spec.units):
        return structure
    expanded = problem.inputs.expand_derived(structure.expression)
    input_units = units.inputs[problem.inputs.positions]
    balanced = insert_unit_constants(expanded, input_units, units.target, units.on_constants)
    return None if balanced is None else replace(structure, expression=balanced)


def finalize_structure(
    structure: ModelStructure,
    initial: FitResult,
    data: FitData,
    problem: RegressionProblem,
    prior: StructurePrior,
) -> FinalizedModel | None:
    """Fit `structure` to `data` from the noise of `initial`, and snap and round its parameters."""
    expression, config, noise = structure.expression, problem.config.selection, initial.noise
    if len(initial.effects) and noise["variance"] <= initial.variance_model["min_variance"]:
        data = data.remove_rounding_floor()  # or absent noise would shrink the random effects
    has_names = any(p.kind == ParameterKind.NAMED for p in trees.list_parameters(expression))
    solver = config.precise_solver if has_names or initial.is_exact else config.final_solver
    settings = FitSettings(NO_SNAP_CANDIDATES, *solver)
    free = fit_model(structure.build_program(problem), data, problem, prior, noise, settings)
    if free and not problem.spec.shrinkage:
        program = _remove_shrinkage(structure, free, config).build_program(problem)
        free = fit_model(program, data, problem, prior, noise, settings)
    if not free:
        return None
    fitted = free
    if problem.spec.is_likelihood and (free.nodes["roles"][:, 0] == ParameterRole.FREE).any():
        costs = prior.costs.constant, prior.costs.fixed_coefficient
        settings = FitSettings(rounding.build_snap_candidates(problem.spec.snap, *costs), *solver)
        fitted = fit_model(free.nodes, data, problem, prior, free.noise, settings) or free
    unsnapped, snapped = FittedParameters(expression, free), FittedParameters(expression, fitted)
    snaps = _list_snaps(unsnapped, snapped)
    rounded = snapped.round_expression(expression, snaps, config)
    if has_names and fitted.is_exact:
        rounded = _restore_exact_digits(rounded, snapped)
    rounded = _adjust_to_required_points(rounded, problem)
    formula = _build_formula(rounded, snapped, problem)
    assert formula.estimates
    estimates = replace(formula.estimates, snaps=snaps)
    if structure.subexpression is not None:
        inner = snapped.round_expression(structure.subexpression, snaps, config)
        inner = problem.inputs.to_schema_indices(_rename_parameters(inner, rounded))
        estimates = replace(estimates, part=str(Formula(inner, problem.schema, "", 0.0)))
    unrounded = trees.replace_parameters(expression, unsnapped.get_unrounded)
    return FinalizedModel(
        formula=replace(formula, estimates=estimates),
        unsnapped=_build_formula(unrounded, unsnapped, problem),
        fitted=fitted,
        structure=replace(structure, expression=unrounded),
        expression=rounded,
    )


def _remove_shrinkage(
    structure: ModelStructure, fitted: FitResult, config: SelectionConfig
) -> ModelStructure:
    """Return `structure`, at the values of `fitted`, with flat priors on its slopes and levels."""
    parameters = FittedParameters(structure.expression, fitted)
    estimates = map(parameters.get_unrounded, trees.list_parameters(structure.expression))
    sizes = {x.name: max(map(abs, x.levels)) or 1.0 for x in estimates if x.levels}
    sizes |= {
        x.name: 1.0
        for x in trees.list_parameters(structure.expression)
        if parameters.is_lognormal(x)
    }
    sds = {name: config.fixed_effect_sd_ratio * size for name, size in sizes.items()}
    expression = copy_fitted_values(structure.expression, fitted.nodes)
    return replace(structure, expression=expression, prior_sds=sds)


def _list_snaps(before: FittedParameters, after: FittedParameters) -> tuple[Snap, ...]:
    """Return the snaps that leave a literal in the formula."""
    snaps = []
    for parameter in filter(after.is_fixed, trees.list_parameters(before.expression)):
        if (value := after.get_unrounded(parameter).value) not in (0, 1, -1):
            text = format_expression(rounding.expand_simple_values(value, {abs(value)}), str)
            error = before.compute_standard_error(parameter)
            snaps.append(Snap(before.get_unrounded(parameter).value, error, value, text))
    return tuple(snaps)


def _restore_exact_digits(rounded: Expression, parameters: FittedParameters) -> Expression:
    """Undo rounding if the data determine more digits than the score's variance floor shows."""
    unrounded = trees.replace_parameters(rounded, parameters.get_unrounded)
    data = parameters.fitted.data
    negligible = _NEGLIGIBLE_RMSE * _compute_rmse(0.0, data)
    max_rmse = max(_EXACT_RMSE_RATIO * _compute_rmse(unrounded, data), negligible)
    return unrounded if _compute_rmse(rounded, data) > max_rmse else rounded


def _adjust_to_required_points(expression: Expression, problem: RegressionProblem) -> Expression:
    """Adjust the most influential parameters so that rounding misses no required point."""
    (columns, codes), expected = problem.probe_points.required, problem.probe_points.values
    for _ in range(_NEWTON_STEP_COUNT if len(expected) else 0):
        with np.errstate(all="ignore"):
            actual, gradient = trees.compute_gradient(expression, columns, codes)
        parameters = trees.list_parameters(expression)
        scalars = [parameter for parameter in parameters if parameter.by is None]
        if not scalars or not np.isfinite(actual).all():
            break
        jacobian = np.array([gradient[p.name] * p.value + 0 * expected for p in scalars])
        indices = np.argsort(-np.abs(jacobian).max(axis=1))[: np.linalg.matrix_rank(jacobian)]
        steps = np.linalg.lstsq(jacobian[indices].T, expected - actual)[0]
        values = {parameter.name: parameter.value for parameter in parameters}
        for index, step in zip(indices, steps, strict=True):
            values[scalars[index].name] *= 1 + step
        values = {name: float(f"{value:.13g}") for name, value in values.items()}
        expression = rounding.set_parameter_values(expression, values)
    return expression


def _rename_parameters(node: Expression, root: Expression) -> Expression:
    """Give the parameters of `node` the printed names that they have in `root`."""
    names = rounding.assign_printed_names(trees.list_parameters(root))
    return trees.replace_parameters(
        node,
        lambda p: (
            p._replace(name=names[p.name], kind=ParameterKind.NAMED) if p.name in names else p
        ),
    )


def _build_formula(
    expression: Expression, parameters: FittedParameters, problem: RegressionProblem
) -> Formula:
    fitted, data, schema = parameters.fitted, parameters.fitted.data, problem.schema
    named = problem.inputs.to_schema_indices(_rename_parameters(expression, expression))
    if problem.likelihood.predicts_target:
        rmse = _compute_rmse(expression, data)
    else:
        rmse = compute_weighted_rms(fitted.residuals * fitted.derivatives, data)
    labels = [feature.levels or () for feature in schema.features]
    noise = FittedNoise(fitted, problem)
    estimates = parameters.build_estimates(
        match_parameters(expression, named), labels, noise.covariance_factor
    )
    estimates = replace(
        estimates, reduced_chi2=noise.reduced_chi2, is_shrunk=problem.spec.shrinkage
    )
    return Formula(
        named, schema, problem.name, rmse, estimates=estimates, likelihood=noise.build_model()
    )


def find_outlier_indices(model: FinalizedModel, problem: RegressionProblem) -> tuple[int, ...]:
    """Return the rows of the user's table that the fit of `model` left out as gross errors."""
    fitted = model.fitted
    is_weighted = fitted.data.fields[RowField.WEIGHT, fitted.data.row_slice] > 0
    is_outlier = (fitted.derivatives == 0) & is_weighted & bool(fitted.noise["outlier_count"])
    return problem.find_table_rows(np.flatnonzero(is_outlier))


def remove_inference(formula: Formula) -> Formula:
    """Return `formula` without what only a likelihood gives: its noise, errors and evidence."""
    estimates = formula.estimates
    assert estimates
    constants = tuple(constant._replace(error=np.nan) for constant in estimates.constants)
    estimates = replace(
        estimates, constants=constants, with_anchors=estimates.with_anchors * np.nan
    )
    unknown: dict[str, Any] = dict.fromkeys(("likelihood", "behind", "evidence", "loo_error"))
    return replace(formula, estimates=estimates, **unknown)


def match_parameters(expression: Expression, renamed: Expression) -> dict[str, Parameter]:
    """Map each parameter name of `expression` to the corresponding parameter of `renamed`."""
    names = (parameter.name for parameter in trees.list_parameters(expression))
    return dict(zip(names, trees.list_parameters(renamed), strict=True))
