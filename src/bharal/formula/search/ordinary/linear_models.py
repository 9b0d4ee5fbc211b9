"""Generalized linear models as candidates: term selection under each link, and their formulas.

Selection alternates with the common fitter, which supplies the weights, the outliers and any
dependence. Coefficients keep the ridge prior under which their terms were selected.
"""

import math
from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.expression.simplifier import build_sum
from bharal.expression.tree import Call, Expression, Parameter, ParameterKind, call
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.dependence import fit_model
from bharal.formula.scoring.description_length import ErrorDependence, FitResult
from bharal.formula.scoring.structure_prior import StructurePrior
from bharal.formula.scoring.working_response import compute_working_response
from bharal.formula.search.ordinary.stepwise import LinearModel, StepwiseSearch
from bharal.formula.search.ordinary.terms import (
    Term,
    TermLibrary,
    get_typical_argument,
    list_indices,
)
from bharal.formula.search.results import Candidate, ModelStructure
from bharal.inference.fit_data import RowField
from bharal.inference.likelihoods import Link
from bharal.inference.program import copy_fitted_values
from bharal.inference.sparse_regression import Indices, SubsetRegression
from bharal.runtime.budget import Budget


class _Selection(NamedTuple):
    """A linear `model`, with the round that selected it."""

    stage: _SelectionRound
    model: LinearModel
    candidate: Candidate
    fit: FitResult


def find_linear_models(
    problem: RegressionProblem, prior: StructurePrior, constant: FitResult, budget: Budget
) -> list[tuple[Candidate, FitResult]]:
    """Return the best linear model under each link, and submodels of the best of those.

    `constant` is the fit of the formula with no input.
    """
    links = [
        x for x in problem.likelihood.links if x == Link.IDENTITY or Op.EXP in problem.spec.ops
    ]
    library = TermLibrary(problem, constant.residuals, budget.allocate(1 / (1 + len(links))))
    results: list[_Selection] = []
    max_count, prior = prior.max_parameter_count, prior._replace(max_parameter_count=math.inf)
    for link in links if library.input_count or _find_wide_factor(problem) is not None else ():
        if results and budget.is_out_of_time():
            break
        if result := _select_model(problem, prior, library, link, constant, budget):
            results.append(result)
    if not results:
        return []
    stage, model, _, _ = min(results, key=lambda result: result.fit.score["description_length"])
    fits = [(candidate, fit) for _, _, candidate, fit in results]
    for submodel in stage.generate_submodels(model):
        if not budget.is_out_of_time() and (fitted := stage.fit(submodel, prior)):
            fits.append(fitted)
    return [x for x in fits if x[1].score["parameter_count"] <= max_count]


def _select_model(
    problem: RegressionProblem,
    prior: StructurePrior,
    library: TermLibrary,
    link: Link,
    constant: FitResult,
    budget: Budget,
) -> _Selection | None:
    """Return the best model under `link`, or None if that has no input."""
    response, weights = _compute_initial_response(constant, problem, link)
    model, best = LinearModel({}, {}), None
    # A trend looks like a correlation to the constant, so the first round assumes none.
    dependence = constant.dependence._replace(time_axis=None)
    residuals = response
    for round_index in range(problem.config.search.ordinary.round_count):
        if not weights.any() or (best and budget.is_out_of_time()):
            break
        stage = _SelectionRound(problem, library, link, response, weights, residuals, dependence)
        starts = [model] if round_index else stage.search.list_starting_models()
        models = [stage.search.improve(start, budget) for start in starts]
        model = min(models, key=lambda option: stage.search.fit(option)[0])
        if not (fitted := stage.fit(model, prior)):
            break
        candidate, fit = fitted
        if not best or fit.score["description_length"] < best.fit.score["description_length"]:
            best = _Selection(stage, model, candidate, fit)
        response, weights = compute_working_response(fit, problem, link)
        residuals, dependence = response - stage.predict_slopes(model), fit.dependence
    return best


def _compute_initial_response(
    constant: FitResult, problem: RegressionProblem, link: Link
) -> tuple[Floats, Floats]:
    """Return the link of each target itself, moved inside the link's domain, and its weight."""
    data, frequencies = problem.sample, problem.weights[: problem.sample_size]
    target = data.fields[RowField.TARGET, data.row_slice]
    exposure = data.quadrature_weights[data.row_slice]
    if link == Link.IDENTITY:  # the constant's outliers count, since an input may explain them
        response, weights = compute_working_response(constant, problem, link)
        response = np.where(weights > 0, response, target / exposure)
        return response, np.where(weights > 0, weights, np.median(weights))
    mean = np.average(target, weights=frequencies) / np.average(exposure, weights=frequencies)
    rates, is_logit = target / exposure, link == Link.LOGIT
    if is_logit or not rates.all():
        trials = data.fields[RowField.PRECISION, data.row_slice] ** 2 if is_logit else 1.0
        rates = (trials * rates + mean) / (trials + 1)
    response, derivatives = link.apply(rates)
    return np.nan_to_num(response), frequencies * (derivatives if is_logit else 1.0)


def _find_wide_factor(problem: RegressionProblem) -> int | None:
    """Return the factor with the most levels, if they are too many to be regression columns."""
    level_counts = problem.sample.level_counts
    widest = max(problem.search_factors, key=level_counts.__getitem__, default=None)
    max_count = problem.config.search.ordinary.max_level_count
    return widest if widest is not None and level_counts[widest] > max_count else None


class _SelectionRound:
    """The selection of terms for one working `response` and its `weights`.

    `residuals` and `dependence` are those of the last round.
    """

    def __init__(
        self,
        problem: RegressionProblem,
        library: TermLibrary,
        link: Link,
        response: Floats,
        weights: Floats,
        residuals: Floats,
        dependence: ErrorDependence,
    ) -> None:
        self._problem, self._library, self._link = problem, library, link
        self._config, self._response = problem.config.search.ordinary, response
        row_count = float(problem.weights[: problem.sample_size] @ (weights > 0))
        weights = weights / weights.max()
        self._weights, self._dependence = weights * (row_count / weights.sum()), dependence
        self._wide_factor, self._groups = _find_wide_factor(problem), None
        if dependence.group_sd:
            self._groups = problem.get_dependence_structure(problem.sample_size).groups
        elif self._wide_factor is not None:
            self._groups = library.codes[self._wide_factor]
        if self._groups is not None:
            self._mean_fractions = _estimate_mean_fractions(residuals, self._weights, self._groups)
        self._regression = SubsetRegression(response, self._whiten, row_count)
        self.search = StepwiseSearch(library, self._regression, self._config)

    def _whiten(self, columns: Floats) -> Floats:
        if (groups := self._groups) is not None:
            sums = np.apply_along_axis(partial(np.bincount, groups), -1, columns * self._weights)
            columns = columns - (sums * self._mean_fractions)[..., groups]
        columns = columns * np.sqrt(self._weights)
        axis, correlation = self._dependence.time_axis, self._dependence.correlation
        return axis.whiten(columns, correlation) if axis else columns

    def predict_slopes(self, model: LinearModel) -> Floats:
        """Return the linear predictor of `model` on each row, without its intercept."""
        coefficients = self.search.fit(model)[1].coefficients
        columns = [self._library.columns[index] for index in list_indices(model.terms)]
        return coefficients @ np.reshape(columns, (len(columns), len(self._response)))

    def generate_submodels(self, model: LinearModel) -> Iterator[LinearModel]:
        """Yield `model` with its strongest 1, 2, 4, ... inputs alone, or as many as it may have."""
        ranked = self.search.rank_inputs(model)
        counts = {2**exponent for exponent in range(len(ranked).bit_length())}
        if (max_count := self._problem.spec.max_parameter_count) < math.inf:
            counts |= {*range(int(max_count) // 2, min(int(max_count), len(ranked)))}
        for count in sorted(counts - {0, len(ranked)}):
            yield reduce(LinearModel.remove_input, ranked[count:], model)

    def fit(self, model: LinearModel, prior: StructurePrior) -> tuple[Candidate, FitResult] | None:
        """Return `model` as a candidate with its fit, or None if it is empty or infeasible."""
        if not model.effects and self._wide_factor is None:
            return None
        posterior, problem = self.search.fit(model)[1], self._problem
        prior_sd = math.sqrt(posterior.ratio * self._regression.estimate_noise_variance(posterior))
        intercept = np.average(self._response - self.predict_slopes(model), weights=self._weights)
        builder = _FormulaBuilder(problem, self._link, float(intercept))
        coefficients = dict(zip(posterior.indices.tolist(), posterior.coefficients, strict=True))
        for term in model.terms:
            builder.add_term(
                term, coefficients[term.indices[0]] / term.scale, prior_sd / term.scale
            )
        if self._wide_factor is not None:
            builder.add_term(Term(1.0, self._wide_factor, (), 0.0, 1.0), 0.0, 0.0)
        structure = builder.build_structure()
        program = structure.build_program(problem)
        cost = self.search.compute_prior_cost(model, posterior.ratio)
        cost += self._config.relation_cost / self._regression.row_count
        cost += math.log(len(problem.likelihood.links))
        # The kernel adds the evolved formulas' cost for having an input.
        program["structure_cost"][-1] = cost - prior.costs.relation * builder.has_numeric_term
        if not (fit := fit_model(program, problem.sample, problem, prior)):
            return None
        structure = structure.with_expression(copy_fitted_values(structure.expression, fit.nodes))
        return Candidate(fit.nodes, fit.noise, ordinary=structure), fit


def _estimate_mean_fractions(residuals: Floats, weights: Floats, groups: Indices) -> Floats:
    """Return the multiple of each group's weighted sum whose subtraction whitens its rows.

    The variances within and between groups are the moment estimates of a one-way analysis.
    """
    sizes = np.maximum(np.bincount(groups, weights), 1e-300)
    means = np.bincount(groups, weights * residuals) / sizes
    group_count, total = np.count_nonzero(sizes > 1e-300), weights.sum()
    within = weights @ (residuals - means[groups]) ** 2 / max(total - group_count, 1)
    between = sizes @ (means - sizes @ means / total) ** 2 - (group_count - 1) * within
    ratio = max(between, 0) / max(total - sizes @ sizes / total, 1) / (within or 1e-300)
    return (1 - 1 / np.sqrt(1 + sizes * ratio)) / sizes


class _FormulaBuilder:
    """Writes a linear predictor under `link` as it is usually printed.

    Under the log link, the formula is a product of constants by level, powers and one exponential.
    """

    def __init__(self, problem: RegressionProblem, link: Link, intercept: float) -> None:
        self._problem, self._link, self._intercept = problem, link, intercept
        self._config = problem.config.search.ordinary
        self._summands: list[Expression] = []
        self._powers: list[Expression] = []
        self._level_effects: list[
            tuple[int | None, float]
        ] = []  # each factor, with its prior SD or 0
        self._prior_sds: dict[str, float] = {}
        self._fixed_names: set[str] = set()
        self._parameter_count = 0

    @property
    def has_numeric_term(self) -> bool:
        """Whether the formula has a numeric input."""
        return bool(self._summands or self._powers)

    def _make_parameter(
        self, value: float, prior_sd: float, factor: int | None = None, is_fixed: bool = False
    ) -> Parameter:
        name, self._parameter_count = f"#{self._parameter_count}", self._parameter_count + 1
        self._prior_sds |= {name: prior_sd} if prior_sd else {}
        self._fixed_names |= {name} if is_fixed else set()
        return Parameter(name, float(value), factor, kind=ParameterKind.AUXILIARY)

    def add_term(self, term: Term, coefficient: float, prior_sd: float) -> None:
        """Add `term` times `coefficient`. Levels start from their common mean."""
        if term.factor is not None:
            prior_sd *= len(term.indices) <= self._config.max_pooled_level_count
            if term.expression == 1.0:
                self._level_effects.append((term.factor, prior_sd))
            else:
                slope = self._make_parameter(0.0, prior_sd, term.factor, is_fixed=True)
                self._summands.append(_multiply(slope, term.expression))
            return
        sign = -1.0 if self._link == Link.LOGIT else 1.0  # the formula has exp(-predictor)
        parameter = self._make_parameter(sign * coefficient, prior_sd)
        self._intercept -= coefficient * term.mean
        match term.expression:
            case Call(Op.LOG, (base,)) if self._link == Link.LOG:
                if abs(coefficient * term.mean) > self._config.max_log_magnitude:
                    typical = get_typical_argument(term)
                    base = call(Op.DIV, base, typical)
                    self._intercept += coefficient * math.log(typical)
                self._powers.append(call(Op.POW, base, parameter))
            case _:
                self._summands.append(_multiply(parameter, term.expression))

    def build_structure(self) -> ModelStructure:
        """Return the formula. Its first constant by level, if any, carries the intercept."""
        is_log = self._link == Link.LOG
        intercept = -self._intercept if self._link == Link.LOGIT else self._intercept
        mean = float(np.exp(intercept)) if is_log else intercept or 1e-300
        # The fitter takes a lone constant of a nonnegative target as lognormal, under any link.
        is_lone_factor = self._link == Link.IDENTITY and self._problem.sample.is_nonnegative
        is_lone_factor &= len(self._level_effects) == 1 and not self._summands
        constants: list[Expression] = []
        for factor, prior_sd in self._level_effects or [(None, 0.0)]:
            value = float(is_log) if constants else mean
            scaled_sd = prior_sd / abs(value) if is_lone_factor else prior_sd
            constants.append(self._make_parameter(value, scaled_sd, factor, bool(constants)))
        expression = build_sum([*self._summands, *constants])
        if is_log:
            exponentials = [call(Op.EXP, build_sum(self._summands))] * bool(self._summands)
            expression = reduce(partial(call, Op.MUL), [*constants, *self._powers, *exponentials])
        elif self._link == Link.LOGIT:
            expression = call(Op.DIV, 1.0, call(Op.ADD, 1.0, call(Op.EXP, expression)))
        return ModelStructure(expression, frozenset(self._fixed_names), prior_sds=self._prior_sds)


def _multiply(coefficient: Parameter, expression: Expression) -> Expression:
    """Return the product with `coefficient` as its first factor, and with no needless bracket."""
    match expression:
        case Call(Op.DIV, (1.0, divisor)):
            return call(Op.DIV, coefficient, divisor)
        case Call(Op.MUL, (first, second)):
            return call(Op.MUL, _multiply(coefficient, first), second)
    return call(Op.MUL, coefficient, expression)
