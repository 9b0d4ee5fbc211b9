"""Ranking candidates by description length, and assembling the Pareto front and the rivals."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from bharal.errors import InputError
from bharal.expression import tree as trees
from bharal.expression.normal_form import normalize
from bharal.expression.primitives import Op
from bharal.formula.config import SelectionConfig
from bharal.formula.dataset import MAX_SEARCH_ROW_COUNT, RegressionProblem
from bharal.formula.scoring import penalties
from bharal.formula.scoring.dependence import fit_model
from bharal.formula.scoring.description_length import (
    FitResult,
    FitSettings,
    fit_program,
    predict_rows,
)
from bharal.formula.scoring.irregularity import compute_irregularity_cost, compute_unproven_gain
from bharal.formula.scoring.structure_prior import StructurePrior, build_search_snap_candidates
from bharal.formula.search.results import Candidate, ModelStructure
from bharal.formula.selection import finalization, verification
from bharal.formula.selection.finalization import FinalizedModel, finalize_structure
from bharal.formula.selection.fitted_noise import FittedNoise
from bharal.formula.selection.required_inputs import add_missing_inputs, list_missing_inputs
from bharal.formula.selection.simplification import simplify_expression
from bharal.inference import program as programs
from bharal.inference.fit_data import RowField
from bharal.models.formula.model import Formula, select_from_front
from bharal.runtime.budget import Budget

_DESCRIPTION_LENGTH = attrgetter("description_length")


@dataclass(eq=False)
class ScoredCandidate:
    """A candidate that has been fitted on the search sample."""

    fitted: FitResult
    description_length: float
    guess: ModelStructure | None = None
    ordinary: ModelStructure | None = None
    curve_cost: float = math.inf
    finalized: FinalizedModel | None = None
    finalization_seconds: float = 0.0

    @property
    def is_evolved(self) -> bool:
        """Whether the candidate is neither a guess, a linear model nor a standard curve."""
        return not (self.guess or self.ordinary or self.curve_cost < math.inf)

    @property
    def formula(self) -> Formula:
        """The printed formula of a finalized candidate."""
        assert self.finalized
        return self.finalized.formula


def fit_constant_model(problem: RegressionProblem, prior: StructurePrior) -> FitResult:
    """Fit the formula with a single constant, ignoring the shape constraints."""
    data, base = problem.sample, problem.inputs.base or 1.0
    fields = data.fields[:, data.constraint_row_count :]
    with np.errstate(all="ignore"):
        base_values = predict_rows(base, data) - fields[RowField.OFFSET]
        ratios = fields[RowField.TARGET] / base_values
    initial = 0.1
    if problem.likelihood.predicts_target:
        average = np.nanmedian if problem.likelihood.value_range[0] < 0 else np.nanmean
        initial = float(average(ratios)) or float(np.nanmean(ratios)) or 1e-300
    program = programs.compile_normal_form(normalize(trees.call(Op.MUL, initial, base)))
    program["roles"][-1, 0] = programs.ParameterRole.FREE
    prior = prior._replace(singularity_rate=0.0, max_parameter_count=math.inf)
    if not (fitted := fit_program(program, data, prior)):
        raise InputError(
            f"The numbers of {problem.name!r} are too large or too small to fit. Change their unit."
        )
    return fitted


def rank_candidates(
    candidates: Iterable[Candidate],
    problem: RegressionProblem,
    prior: StructurePrior,
    budget: Budget,
) -> list[ScoredCandidate]:
    """Return the distinct, finalized `candidates` in order of description length.

    Pass the most promising first: the last are skipped if `budget` runs out.
    """
    config = problem.config.selection
    scored = _score_candidates(
        candidates, problem, prior, budget.allocate(config.refit_time_fraction)
    )
    finalized: list[ScoredCandidate] = []
    for candidate in sorted(scored, key=_DESCRIPTION_LENGTH):
        if finalized and not candidate.guess:
            seconds = max(other.finalization_seconds for other in finalized)
            seconds += _estimate_refit_seconds(finalized[0], problem, len(problem.order))
            if not _is_competitive(candidate, finalized, config) or budget.is_out_of_time(seconds):
                continue
        start_time = budget.get_elapsed_seconds()
        if finalize_candidate(candidate, problem, prior):
            candidate.finalization_seconds = budget.get_elapsed_seconds() - start_time
            finalized.append(candidate)
    return _deduplicate(sorted(finalized, key=_DESCRIPTION_LENGTH), config)


def _score_candidates(
    candidates: Iterable[Candidate],
    problem: RegressionProblem,
    prior: StructurePrior,
    budget: Budget,
) -> list[ScoredCandidate]:
    """Fit `candidates` on the sample, and add snapped versions of the best evolved ones."""
    config, scored = problem.config.selection, list[ScoredCandidate]()
    for nodes, noise, guess, linear, curve_cost in candidates:
        is_due = guess or len(scored) < config.min_refit_count or not budget.is_out_of_time()
        if is_due and (fitted := fit_model(nodes, problem.sample, problem, prior, noise)):
            length = _compute_length(fitted, curve_cost)
            scored.append(ScoredCandidate(fitted, length, guess, linear, curve_cost))
    ordinary = (candidate for candidate in scored if not (candidate.is_evolved or candidate.guess))
    best_ordinary = min(ordinary, key=_DESCRIPTION_LENGTH, default=None)

    def rescore(candidate: ScoredCandidate, fitted: FitResult) -> ScoredCandidate:
        length = _compute_length(fitted, candidate.curve_cost)
        if candidate.is_evolved:
            length += compute_irregularity_cost(fitted, problem)
            if best_ordinary:
                length += compute_unproven_gain(fitted, best_ordinary.fitted, problem)
        return replace(candidate, fitted=fitted, description_length=length)

    scored = [rescore(candidate, candidate.fitted) for candidate in scored]
    for candidate in sorted(scored, key=_DESCRIPTION_LENGTH)[: config.resnap_count]:
        is_snappable = not (candidate.guess or candidate.ordinary or budget.is_out_of_time())
        if is_snappable and (snapped := _snap_candidate(candidate.fitted, problem, prior)):
            scored.append(rescore(candidate, snapped))
    return scored


def _compute_length(fit: FitResult, curve_cost: float) -> float:
    """Return the description length of `fit`, with its structure coded in the cheaper way."""
    return float(fit.score["description_length"] + min(curve_cost - fit.score["structure_cost"], 0))


def _snap_candidate(
    old: FitResult, problem: RegressionProblem, prior: StructurePrior
) -> FitResult | None:
    """Snap the parameters of `old` on the whole sample, and simplify the result."""
    settings = FitSettings(
        build_search_snap_candidates(prior), problem.config.selection.resnap_max_steps
    )
    new = fit_model(old.nodes, old.data, problem, prior, old.noise, settings)
    if not new or (new.nodes["origin"] != programs.NodeOrigin.EVOLVED).any():
        return new
    if (parameter_count := new.score["parameter_count"]) == old.score["parameter_count"]:
        return new
    program = programs.compile_normal_form(normalize(programs.decode_program(new.nodes)))
    shorter = len(program) < len(new.nodes) and fit_model(
        program, old.data, problem, prior, new.noise
    )
    return shorter if shorter and shorter.score["parameter_count"] <= parameter_count else new


def _is_competitive(
    candidate: ScoredCandidate, finalized: list[ScoredCandidate], config: SelectionConfig
) -> bool:
    """Return whether `candidate` may be a rival or on the front, by its estimated size."""
    size, nll = candidate.fitted.score["size"], candidate.fitted.score["nll"]
    length, best = candidate.description_length, min(finalized, key=_DESCRIPTION_LENGTH)
    if (
        candidate.fitted.is_exact
        and candidate.fitted.noise["outlier_count"] < best.fitted.noise["outlier_count"]
    ):
        return True
    is_rival = length < best.description_length + config.rival_margin
    if is_rival and len(finalized) < config.max_rival_count:
        smaller = (other for other in finalized if other.fitted.score["size"] <= size)
        return not any(_are_equivalent(candidate, other, config) for other in smaller)
    if size > best.formula.size and length > best.description_length + config.front_margin:
        return False
    max_size, max_nll = size + config.ranking_size_slack, nll + config.dominance_margin
    scores = (other.fitted.score for other in finalized)
    return not any(score["size"] <= max_size and score["nll"] <= max_nll for score in scores)


def _are_equivalent(a: ScoredCandidate, b: ScoredCandidate, config: SelectionConfig) -> bool:
    """Return whether `a` and `b` are parameterizations of one family of curves."""
    forms = [model.unsnapped.symbolic for model in (a.finalized, b.finalized) if model]
    first, second = a.fitted, b.fitted
    if (len(forms) == 2 and forms[0] == forms[1]) or (first.is_exact and second.is_exact):
        return True
    is_close = np.abs(first.residuals - second.residuals).max() < config.duplicate_tolerance
    has_equal_count = first.score["parameter_count"] == second.score["parameter_count"]
    return bool(is_close and (first.is_exact or has_equal_count))


def _deduplicate(ranked: list[ScoredCandidate], config: SelectionConfig) -> list[ScoredCandidate]:
    """Keep the smallest of equivalent candidates, with the best description length among them.

    Of two exact fits, one that explains the other's outliers is better at any size.
    """
    get_cost = attrgetter("formula.likelihood.outliers", "formula.size")
    distinct: list[ScoredCandidate] = []
    for candidate in ranked:
        match = next((c for c in distinct if _are_equivalent(candidate, c, config)), None)
        if match is None or (candidate.guess and match.guess):
            distinct.append(candidate)
        elif match.ordinary and not (candidate.guess or match.fitted.is_exact):
            continue  # the same terms without shrinkage, which have not earned its score
        elif not match.guess and (candidate.guess or get_cost(candidate) < get_cost(match)):
            candidate.description_length = match.description_length
            distinct[distinct.index(match)] = candidate
    return distinct


def finalize_candidate(
    candidate: ScoredCandidate, problem: RegressionProblem, prior: StructurePrior
) -> bool:
    """Finalize `candidate` and add its printed form's penalties. Return False if infeasible."""
    fitted, guess, data = candidate.fitted, candidate.guess, problem.sample
    size_limit = prior.max_ordinary_size if candidate.ordinary else prior.max_size
    max_size = size_limit + problem.config.selection.finalization_size_slack
    structure = guess or candidate.ordinary
    if structure:
        structure = structure.with_expression(
            programs.copy_fitted_values(structure.expression, fitted.nodes)
        )
        structure = structure if guess else finalization.balance_units(structure, problem)
    else:
        structure = finalization.build_structure(fitted, problem)
    missing_count = len(list_missing_inputs(structure.expression, problem)) if structure else 0
    if structure and missing_count and not (guess or problem.template):
        structure = finalization.balance_units(add_missing_inputs(structure, problem), problem)
    if not structure or (not guess and trees.count_nodes(structure.expression) > max_size):
        return False
    if not (model := finalize_structure(structure, fitted, data, problem, prior)):
        return False
    parameters = trees.list_parameters(structure.expression)
    if not (guess or problem.spec.template):
        was_snapped = model.fitted.score["parameter_count"] < len(parameters)
        if was_snapped and not candidate.ordinary and (merged := _merge_terms(model, problem)):
            model = finalize_structure(merged, fitted, data, problem, prior) or model
        if verification.has_unsupported_boundary(model, fitted.nodes, problem):
            return False
    if candidate.curve_cost < math.inf and _is_degenerate(model.formula, problem.config.selection):
        return False  # it is a simpler form, which must compete as that
    if not (verified := verification.verify_model(model, problem, size_limit)):
        candidate.description_length = math.inf
        if not (guess and verification.is_printable(model.formula, prior.max_size)):
            return False
    candidate.finalized = model = verified or model
    unit_count = sum(parameter.kind == trees.ParameterKind.UNIT for parameter in parameters)
    penalty = _compute_finalization_penalty(candidate, model, problem)
    penalty += missing_count * problem.config.selection.missing_input_cost
    candidate.description_length += prior.costs.constant * unit_count + penalty
    return True


def _merge_terms(model: FinalizedModel, problem: RegressionProblem) -> ModelStructure | None:
    """Return a smaller structure for `model`, if its snapped values allow terms to merge."""
    structure = ModelStructure(*simplify_expression(model.expression, problem))
    size = trees.count_nodes(problem.inputs.expand_derived(structure.expression))
    return finalization.balance_units(structure, problem) if size < model.formula.size else None


def _compute_finalization_penalty(
    candidate: ScoredCandidate, model: FinalizedModel, problem: RegressionProblem
) -> float:
    """Return the nats for snapping, for poles that the probes misjudged, and for extrapolation."""
    old, new = candidate.fitted.score, model.fitted.score
    allowance = new["parameter_cost"] * problem.config.selection.snap_loss_allowance
    snap_loss = max(new["nll"] - old["nll"] - allowance, 0.0) * problem.spec.shrinkage
    rates = problem.config.scoring.penalties
    pole_cost = penalties.scale_penalty(rates.singularity, problem.sample.weight_sum, rates)
    pole_change = bool(model.formula.singularities) - old["is_singular"]
    extrapolation_cost = verification.compute_extrapolation_penalty(model, problem)
    return snap_loss + pole_change * pole_cost + extrapolation_cost


def assemble_formula(
    ranked: list[ScoredCandidate], problem: RegressionProblem, prior: StructurePrior, budget: Budget
) -> Formula:
    """Return the formula of the first of `ranked`, with its Pareto front and its rivals."""
    best, config = ranked[0], problem.config.selection
    odds = np.exp([best.description_length - candidate.description_length for candidate in ranked])
    evidence = dict(zip(ranked, (odds / odds.sum()).tolist(), strict=True))
    front = [
        c
        for c in ranked
        if c is best or c.guess or not any(_is_dominated(c, by, best, config) for by in ranked)
    ]
    front_row_count = min(len(problem.order), config.front_sample_factor * MAX_SEARCH_ROW_COUNT)
    formulas = []
    for candidate in front:
        row_count = len(problem.order) if candidate is best else front_row_count
        seconds = _estimate_refit_seconds(candidate, problem, row_count)
        has_time = candidate is best or not budget.is_out_of_time(seconds)
        if row_count > problem.sample_size and has_time:
            _refit_on_rows(candidate, problem, prior, row_count)
        assert candidate.finalized
        length, noise = candidate.description_length, candidate.formula.likelihood
        if noise and candidate is best:
            smoothness = FittedNoise(candidate.finalized.fitted, problem).measure_smoothness()
            noise = noise._replace(smoothness=smoothness)
        formula = replace(
            candidate.formula,
            likelihood=noise,
            score=length if length < math.inf else None,
            behind=length - best.description_length if length < math.inf else None,
            evidence=evidence[candidate],
            loo_error=verification.compute_loo_error(candidate.finalized, problem),
            outlier_indices=finalization.find_outlier_indices(candidate.finalized, problem),
            origin=(
                "guess" if candidate.guess else "template" if problem.spec.template else "search"
            ),
        )
        formulas.append(formula)
    rivals = []
    for candidate in ranked[: config.max_rival_count]:
        behind = candidate.description_length - best.description_length
        if (model := candidate.finalized) and behind < config.rival_margin:
            if candidate is not best and _is_degenerate(model.unsnapped, config):
                continue
            rivals.append(replace(model.unsnapped, evidence=evidence[candidate], behind=behind))
    if not problem.spec.is_likelihood:
        return select_from_front([*map(finalization.remove_inference, formulas)], 0)
    return replace(select_from_front(formulas, 0), rivals=tuple(rivals))


def _is_degenerate(formula: Formula, config: SelectionConfig) -> bool:
    """Return whether a scalar constant is undetermined, as when a curve has become a line."""
    names = {x.name for x in trees.list_parameters(formula.form) if x.by is None}
    constants = formula.estimates.constants if formula.estimates else ()
    scalars = (constant for constant in constants if constant.name in names)
    return not all(x.error <= config.max_relative_error * abs(x.value) for x in scalars)


def _is_dominated(
    candidate: ScoredCandidate, by: ScoredCandidate, best: ScoredCandidate, config: SelectionConfig
) -> bool:
    size = candidate.formula.size
    if by is candidate or by.description_length == math.inf or by.formula.size > size:
        return False
    if by.formula.size == size:
        key = attrgetter("description_length", "formula.rmse")
        return by is best or key(by) < key(candidate)
    return bool(by.fitted.score["nll"] <= candidate.fitted.score["nll"] + config.dominance_margin)


def _estimate_refit_seconds(
    candidate: ScoredCandidate, problem: RegressionProblem, row_count: int
) -> float:
    """Estimate the time to refit on `row_count` rows. Starting near the optimum halves it."""
    ratio = row_count / problem.sample_size
    return candidate.finalization_seconds * ratio / 2 if ratio > 1 else 0.0


def _refit_on_rows(
    candidate: ScoredCandidate, problem: RegressionProblem, prior: StructurePrior, row_count: int
) -> None:
    """Refit `candidate` on `row_count` rows, unless the result fails verification."""
    assert candidate.finalized
    structure, fitted = candidate.finalized.structure, candidate.finalized.fitted
    data = problem.build_data_for(structure.expression, row_count)
    model = finalize_structure(structure, fitted, data, problem, prior)
    size_limit = prior.max_ordinary_size if candidate.ordinary else prior.max_size
    if model and (verified := verification.verify_model(model, problem, size_limit)):
        candidate.finalized = verified
