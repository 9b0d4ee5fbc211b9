"""Trials of sparse regression: each seeks one relation between the target and a sum of terms.

A trial may first split off parts of the target. It then alternates between screening the library
and selecting among the terms that pass. Between rounds it reweights the rows and forgets some
terms, which an exact relation survives and an approximation does not.
"""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression.normal_form import normalize
from bharal.expression.primitives import Op
from bharal.expression.tree import Expression, call
from bharal.formula.dataset import RegressionProblem
from bharal.formula.search.multigene.design_matrix import compute_input_weights
from bharal.formula.search.sparse.library import ProductLibrary, Term, pack_terms, unpack_terms
from bharal.formula.search.sparse.splits import Split, Splitter
from bharal.inference.fit_data import RowField
from bharal.inference.program import Program, compile_normal_form
from bharal.inference.sparse_regression import Indices, select_columns

_POWERS = {Op.SQUARE: 2, Op.CUBE: 3, Op.SQRT: 0.5, Op.DIV: -1}
_UNSPLIT_HASH = Split().compute_hash()
_RESOLUTION = 1e-15  # of a float, relative to its magnitude


class _Relation(NamedTuple):
    """What a trial seeks."""

    is_split: bool = False  # whether it regresses what a split leaves of the target
    is_quotient: bool = False  # of two sums, and not one sum
    is_relative: bool = True  # whether errors are first taken to grow with the sum's magnitude


# By trial number, in a cycle. Its length is odd, so that each island has every kind of trial.
_SPLIT = _Relation(is_split=True)
_RELATIONS = (
    *(_Relation(), _SPLIT, _Relation(is_quotient=True), _Relation(is_relative=False)),
    *(_SPLIT, _SPLIT, _Relation(is_split=True, is_quotient=True), _SPLIT, _SPLIT),
)


class Trial(NamedTuple):
    """The state of a trial between its rounds. Terms are packed, so that checkpoints hold them."""

    number: int
    round_index: int = 0
    is_finished: bool = False
    split: Split = Split()
    terms: Indices = pack_terms([()])
    divisors: Indices = pack_terms([])  # the terms of a quotient's denominator, besides 1
    recent_terms: Indices = pack_terms([])
    weight_factors: Floats = np.ones(1)  # by row, on the relation's initial weights
    # What earlier trials on the island have left.
    target_terms: Indices = pack_terms([])  # from regressions of the target itself
    tried_hashes: Indices = np.array([_UNSPLIT_HASH])  # of splits

    def create_successor(self, number: int) -> Trial:
        """Return a new trial that remembers what this one and its predecessors have learned."""
        return Trial(number, target_terms=self.target_terms, tried_hashes=self.tried_hashes)


class _Regression(NamedTuple):
    """A round's result: `response*(1 - slopes @ (divisors - means)) = coefficients @ terms`."""

    terms: list[Term]
    coefficients: Floats
    divisors: list[Term]
    slopes: Floats
    means: Floats
    residuals: Floats


class SparseEngine:
    """The rows on which trials run. The library is built on first use, in each process."""

    def __init__(self, problem: RegressionProblem, seed: int) -> None:
        self.config = config = problem.config.search.sparse
        data, spec, self._seed = problem.sample, problem.spec, seed
        rows = np.flatnonzero(data.fields[RowField.WEIGHT] > 0)[: config.row_count]
        target = data.fields[RowField.TARGET, rows] - data.fields[RowField.OFFSET, rows]
        self.target = target / data.quadrature_weights[rows]
        indices = np.array([i for i in problem.search_columns if i < problem.inputs.raw_count], int)
        columns = data.columns[indices[:, None], rows]
        ranks = np.argsort(-compute_input_weights(columns, target, config.input_count), stable=True)
        self.columns = {int(indices[i]): columns[i] for i in sorted(ranks[: config.input_count])}

        ops = {*spec.ops, *(op for op, power in _POWERS.items() if spec.can_express_power(power))}
        node_cost = problem.config.scoring.structure.node
        self._op_costs = {
            op: cost + node_cost * spec.get_extra_cost(op.name.lower())
            for op, cost in config.op_costs
            if op in ops
        }
        self.is_applicable = bool(
            problem.has_ordinary_models
            and problem.likelihood.predicts_target
            and len(rows) >= config.min_row_count
            and self.columns
            and 0 < np.ptp(self.target) < math.inf
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("library", "_splitter")
        }

    @cached_property
    def library(self) -> ProductLibrary:
        return ProductLibrary(self.columns, self._op_costs, self.config)

    @cached_property
    def _splitter(self) -> Splitter:
        return Splitter(self.target, self.columns, self.library, self._op_costs, self.config)

    @np.errstate(all="ignore")
    def run_round(self, trial: Trial) -> tuple[Trial, Program | None]:
        """Return `trial` after one more round, and its formula if that round was a regression."""
        config, relation = self.config, _RELATIONS[trial.number % len(_RELATIONS)]
        if Op.DIV not in self._op_costs:
            relation = relation._replace(is_quotient=False)
        rng = np.random.default_rng([self._seed, trial.number, trial.round_index])
        with suppress(np.linalg.LinAlgError):
            if relation.is_split and trial.split.compute_hash() == _UNSPLIT_HASH:
                return self._choose_split(trial, rng), None
            response = self._splitter.compute_response(trial.split)
            weights = response.weights
            weights = weights if relation.is_relative else np.full_like(weights, weights.max())
            round_count = config.round_counts[relation.is_quotient][relation.is_split]
            round_index = trial.round_index + 1
            trial = trial._replace(round_index=round_index, is_finished=round_index >= round_count)
            rows = rng.permutation(len(weights))
            result = self._regress(trial, relation, response.values, weights, rows)
            sign, total = math.copysign(1, response.mean_sign), self._build_total(result)
            expression = self._splitter.build_expression(trial.split, sign, total)
            result = result._replace(residuals=result.residuals * weights)
            trial = self._advance_trial(trial, result, relation, rng)
            return trial, compile_normal_form(normalize(expression))
        return trial._replace(is_finished=True), None

    def _choose_split(self, trial: Trial, rng: np.random.Generator) -> Trial:
        """Give `trial` a split that its island has not tried, or finish it if there is none."""
        terms = self.library.terms[: self.config.cheap_count] + unpack_terms(trial.target_terms)
        split = self._splitter.choose_split([*dict.fromkeys(terms)], trial.tried_hashes, rng)
        if split is None:
            return trial._replace(is_finished=True)
        hashes = np.append(trial.tried_hashes, split.compute_hash())
        return trial._replace(split=split, tried_hashes=hashes)

    def _regress(
        self, trial: Trial, relation: _Relation, response: Floats, weights: Floats, rows: Indices
    ) -> _Regression:
        """Screen the library on the first of `rows`, select on more of them, and fit on all.

        Multiplied by its denominator, a quotient is linear. Centering the divisors gives that
        denominator the mean 1, which excludes the trivial solution 0 = 0.
        """
        config, library, weights = self.config, self.library, weights * trial.weight_factors
        divisor_count = config.divisor_count * config.divisor_growth**trial.round_index
        divisors = library.plain_terms[: round(divisor_count) * relation.is_quotient]
        values = library.evaluate(divisors)
        means = np.average(values, axis=1, weights=trial.weight_factors + 0 * response)
        products = (values - means[:, None]) * response

        previous, previous_divisors = unpack_terms(trial.terms), unpack_terms(trial.divisors)
        is_previous = [term in previous_divisors for term in divisors]
        basis = np.vstack([library.evaluate(previous), products[is_previous]])
        screened = library.screen(
            previous, basis, response, weights, rows[: config.screening_row_count]
        )
        cheapest, recent = library.terms[: config.cheap_count], unpack_terms(trial.recent_terms)
        terms = [*dict.fromkeys([*previous, *recent, *cheapest, *divisors, *screened])]

        columns = np.vstack([library.evaluate(terms), products]) * weights
        max_count = config.first_term_count + config.term_count_step * trial.round_index
        max_count = min(max_count, config.max_term_count)
        max_count = config.max_quotient_term_count if relation.is_quotient else max_count
        rows, target = rows[: config.selection_row_count], response * weights
        costs = library.compute_costs(terms + divisors)
        index = (trial.number + trial.round_index) % len(config.forward_row_counts)
        row_counts = config.forward_row_counts[index], len(rows)
        selected = select_columns(columns[:, rows], target[rows], costs, max_count, row_counts)
        selected.sort()

        norms = np.linalg.norm(columns[selected], axis=1)
        solution = np.linalg.lstsq(columns[selected].T / norms, target, _RESOLUTION)[0] / norms
        count = selected.searchsorted(len(terms))
        divisor_indices = selected[count:] - len(terms)
        return _Regression(
            [terms[index] for index in selected[:count]],
            solution[:count],
            [divisors[index] for index in divisor_indices],
            solution[count:],
            means[divisor_indices],
            (target - solution @ columns[selected]) / weights,
        )

    def _advance_trial(
        self, trial: Trial, result: _Regression, relation: _Relation, rng: np.random.Generator
    ) -> Trial:
        """Choose the terms and the row weights from which the next round starts.

        A quotient's weights undo the multiplication by its denominator. A sum forgets its costlier
        terms if it is long, and discounts the rows that it misses in every other round.
        """
        config, library, terms = self.config, self.library, result.terms
        recent = [*dict.fromkeys(terms + unpack_terms(trial.recent_terms))][: config.recent_count]
        if relation.is_quotient:
            centered = library.evaluate(result.divisors) - result.means[:, None]
            sizes = np.abs(1 - result.slopes @ centered)
            factors = 1 / np.hypot(sizes, config.min_denominator * np.median(sizes))
        else:
            scale = config.robust_scale * np.median(np.abs(result.residuals)) + _RESOLUTION
            factors = 1 / np.hypot(result.residuals / scale * (trial.round_index % 2), 1)
            if len(terms) > config.max_kept_count:
                ranks = rng.normal(library.compute_costs(terms), config.forgetting_sd).argsort()
                terms = [terms[rank] for rank in ranks[: rng.integers(2, config.max_kept_count)]]
        if not (relation.is_split or relation.is_quotient):
            known = dict.fromkeys(result.terms + unpack_terms(trial.target_terms))
            trial = trial._replace(target_terms=pack_terms([*known][: config.recent_count]))
        return trial._replace(
            terms=pack_terms(terms),
            divisors=pack_terms(result.divisors),
            recent_terms=pack_terms(recent),
            weight_factors=factors,
        )

    def _build_total(self, result: _Regression) -> Expression:
        total = self.library.build_sum(result.terms, result.coefficients)
        values = np.r_[1 + result.slopes @ result.means, -result.slopes]
        return call(Op.DIV, total, self.library.build_sum([(), *result.divisors], values))
