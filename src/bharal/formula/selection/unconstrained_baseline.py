"""Comparing a template or shape constraints with the result of a search without them."""

import math
from dataclasses import replace

import numpy as np

from bharal.errors import InputError
from bharal.expression import tree as trees
from bharal.formula.constraints import describe_point
from bharal.formula.dataset import RegressionProblem
from bharal.formula.features import generate_probe_points
from bharal.formula.options import FormulaSettings
from bharal.formula.scoring import penalties
from bharal.formula.selection import verification
from bharal.formula.selection.ranking import ScoredCandidate
from bharal.models.formula.model import Formula


def remove_constraints(settings: FormulaSettings) -> FormulaSettings:
    """Return `settings` without the template, guesses, shape constraints and warm start."""
    names = "template", "guesses", "starts", "limits", "monotonic", "bounds", "through", "ranges"
    return replace(settings, earlier=(), on_improvement=None, **dict.fromkeys(names))  # type: ignore[arg-type]


def require_constraint_support(
    ranked: list[ScoredCandidate],
    baselines: list[ScoredCandidate],
    problem: RegressionProblem,
    unconstrained: RegressionProblem,
) -> None:
    """Raise `InputError` if the first of `baselines` fits far better and violates a constraint."""
    if not baselines or not (model := baselines[0].finalized):
        return
    config, row_count = problem.config.selection, problem.sample.weight_sum
    rates = problem.config.scoring.penalties
    nll = min((candidate.fitted.score["nll"] for candidate in ranked), default=math.inf)
    max_gain = penalties.scale_penalty(config.violation_nll_per_row, row_count, rates)
    if nll - baselines[0].fitted.score["nll"] < max_gain:
        return
    tolerance = config.violation_tolerance * model.formula.rmse
    if violations := _find_violations(model.expression, tolerance, problem, unconstrained):
        raise InputError(
            f"The data defies the requirement: {'; '.join(violations)}. Without it, "
            f"{model.formula} fits far better. Drop the requirement, or check the rows."
        )


def _find_violations(
    expression: trees.Expression,
    tolerance: float,
    problem: RegressionProblem,
    unconstrained: RegressionProblem,
) -> list[str]:
    """Describe the constraints that `expression`, of `unconstrained`, violates by `tolerance`."""
    constraints, names = problem.spec.constraints, [column.name for column in problem.schema.inputs]
    sample_points = unconstrained.get_points(np.arange(unconstrained.sample_size))
    probes = generate_probe_points(unconstrained.inputs, sample_points, constraints)
    with np.errstate(all="ignore"):
        interior, lines, required = (
            trees.evaluate(expression, *points) + np.zeros(points.codes.shape[1])
            for points in (probes.interior, probes.lines, probes.required)
        )
    violations = []
    if np.any((interior < constraints.low - tolerance) | (interior > constraints.high + tolerance)):
        violations.append(f"the bounds {constraints.low:g} to {constraints.high:g}")
    reversals = np.maximum(-probes.signs * np.diff(lines, append=0), 0)
    for index, (position, sign) in enumerate(constraints.directions.items()):
        steps = np.split(reversals, len(constraints.directions))[index]
        if np.nansum(steps) / np.count_nonzero(probes.signs[: len(steps)] == 0) > tolerance:
            violations.append(f"{'increasing' if sign > 0 else 'decreasing'} in {names[position]}")
    unmatched = probes.values[np.abs(required - probes.values) > tolerance]
    points = (point for point in constraints.points if point.value in unmatched)
    return violations + [describe_point(point, names) for point in points]


def add_baseline_to_front(
    formula: Formula,
    ranked: list[ScoredCandidate],
    baselines: list[ScoredCandidate],
    problem: RegressionProblem,
) -> Formula:
    """Add the first of `baselines` to a template's front, if it is feasible and scores better."""
    if not (problem.spec.template and problem.spec.is_likelihood and baselines):
        return formula
    best, baseline = ranked[0], baselines[0]
    if (model := baseline.finalized) and not verification.is_feasible(model.expression, problem):
        return formula
    if (gain := best.description_length - baseline.description_length) <= 0:
        return formula
    probability = math.exp(-np.logaddexp(0, gain))  # posterior, of the template

    def adjust_rank(member: Formula) -> Formula:
        behind = None if member.behind is None else member.behind + gain
        return replace(member, behind=behind, evidence=(member.evidence or 0.0) * probability)

    assert formula.score is not None
    score = formula.score - gain
    added = replace(baseline.formula, score=score, behind=0.0, evidence=1 - probability)
    return replace(adjust_rank(formula), others=(*map(adjust_rank, formula.others), added))


def build_infeasibility_error(problem: RegressionProblem, max_size: int) -> InputError:
    """Return the error for a search that found no feasible formula within `max_size` nodes."""
    spec = problem.spec
    if spec.required_features or spec.max_parameter_count < math.inf:
        limits = [f"uses {', '.join(spec.required_features)}"] * bool(spec.required_features)
        limits += [f"has at most {spec.max_parameter_count} fitted constants"] * (
            spec.max_parameter_count < math.inf
        )
        reason = f"{' and '.join(limits)}. Drop a requirement, or allow more time"
    elif problem.spec.constraints.is_active:
        reason = "could be proven to meet the requirements. Drop one, or allow more time"
    elif problem.spec.template:
        reason = "has the template's form and is finite on these rows. "
        reason += "Give starting values, or check it"
    elif problem.spec.units:
        reason = "is dimensionally consistent. Check the units, or raise max_size"
    else:
        peak = np.abs(problem.observed.values).max()
        reason = (
            f"does not overflow: {problem.name!r} reaches {peak:.3g}. Fit its logarithm instead"
        )
    return InputError(f"No formula within {max_size} nodes was found that {reason}.")
