"""Stepwise selection of each state's rate, by the description length of the simulated system.

One rate changes at a time: to a result of the formula search, or to a sum of candidate terms. The
normal equations predict each sum's description length, and the best predictions are fitted.
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from bharal.data.table import Floats
from bharal.dynamics.candidates import (
    RateCandidates,
    Signatures,
    build_rate,
    get_structure_key,
    list_signatures,
)
from bharal.dynamics.estimation import SystemEstimator, SystemFit
from bharal.dynamics.shooting import list_system_parameters
from bharal.expression import tree as trees
from bharal.expression.normal_form import Product, Sum, get_signature, is_monomial
from bharal.expression.primitives import Op
from bharal.expression.simplifier import build_sum, expand_terms
from bharal.expression.tree import Expression, Parameter, ParameterKind, call
from bharal.inference.sparse_regression import find_best_subsets
from bharal.runtime.budget import Budget


@dataclass(frozen=True, eq=False)
class ScoredSystem:
    """A fitted system, with the structure cost of each rate in nats."""

    fit: SystemFit
    structure_costs: tuple[float, ...]
    terms: list[Sum]  # of each rate, multiplied out

    @property
    def signatures(self) -> list[Signatures]:
        """The signatures of each rate's terms."""
        return [*map(list_signatures, self.terms)]

    def compare(self, other: ScoredSystem) -> float:
        """Return this system's description length minus that of `other`, in nats."""
        return self.fit.compare(sum(self.structure_costs), other.fit, sum(other.structure_costs))


def _expand_rate(rate: Expression) -> Sum:
    """Return the terms of `rate`. A parameter that varies by run has its typical value."""
    return expand_terms(trees.replace_parameters(rate, lambda parameter: parameter.value))


class StepwiseSelection:
    """A local search from `initial`, over sums of terms and, if `uses_expressions`, whole rates.

    If `requires_simulation`, every step must simulate from each run's start. Otherwise the search
    may pass through systems that do not, and takes on that requirement if it ends at one.
    """

    def __init__(
        self,
        estimator: SystemEstimator,
        candidates: Sequence[RateCandidates],
        initial: SystemFit,
        uses_expressions: bool = True,
        requires_simulation: bool = False,
    ) -> None:
        self.estimator, self.candidates, self.config = estimator, candidates, estimator.config
        self._uses_expressions, self._requires_simulation = uses_expressions, requires_simulation
        self._checked: tuple[ScoredSystem | None, bool] = None, False  # by `can_simulate`
        # By state and signatures: each other rate that was tried, after its nats behind the best.
        self.rivals: list[dict[Signatures, tuple[float, Expression]]] = [{} for _ in candidates]
        self.best = self._score(estimator.refine(initial) or initial)

    def _score(self, fit: SystemFit) -> ScoredSystem:
        """Add the structure costs. Only the first rate that has a term pays its full cost."""
        costs, shared, sums = [], set[str](), [*map(_expand_rate, fit.rates)]
        for rate, terms, candidates in zip(fit.rates, sums, self.candidates, strict=True):
            user_costs = candidates.user_costs
            cost = user_costs.get(get_structure_key(rate)) if user_costs else None
            costs.append(
                candidates.prior.compute_rate_cost(terms, shared) if cost is None else cost
            )
            shared |= {*map(get_signature, terms)}
        return ScoredSystem(fit, tuple(costs), sums)

    def copy(self) -> StepwiseSelection:
        """Return a selection that continues from this one without changing it."""
        other = copy.copy(self)
        other.rivals = [*self.rivals]
        return other

    def can_simulate(self) -> bool:
        """Return whether the best system simulates from each run's start."""
        if self._checked[0] is not self.best:
            self._checked = self.best, self.estimator.can_simulate(self.best.fit)
        return self._checked[1]

    def is_better_than(self, other: StepwiseSelection | None, margin: float = 0.0) -> bool:
        """Return whether only this best system simulates, or it beats `other` by `margin`."""
        if other and self.can_simulate() == other.can_simulate():
            return self.best.compare(other.best) < -max(margin, self.config.min_gain)
        return not other or self.can_simulate()

    def _accept_if_better(self, system: ScoredSystem) -> bool:
        is_better = system.compare(self.best) < -self.config.min_gain
        if self._requires_simulation and (is_better or not self.can_simulate()):
            is_better = self.estimator.can_simulate(system.fit)
        if is_better:
            self.best = system
        return is_better

    def _fit_with_rate(
        self, state: int, rate: Expression, margin: float = math.inf
    ) -> SystemFit | None:
        fit = self.best.fit
        return self.estimator.fit([*fit.rates[:state], rate, *fit.rates[state + 1 :]], fit, margin)

    def has_misfit(self) -> bool:
        """Return whether the best system leaves more than measurement noise unexplained."""
        return bool(self.estimator.find_misfit_states(self.best.fit).any())

    def is_exact(self) -> bool:
        """Return whether the best system fits every state exactly."""
        return bool(self.estimator.find_exact_states(self.best.fit.noise).all())

    def improve(self, work: float, budget: Budget, first_state: int = 0) -> None:
        """Search until no rate changes, or `work` or `budget` is spent. End at a valid system."""
        fallback = self.best if self.can_simulate() else None
        self._sweep(work, budget, first_state)
        if not (self.can_simulate() or self._requires_simulation):
            self.best, self._requires_simulation = fallback or self.best, True
            self._sweep(work, budget, first_state)
        if fallback and not self.can_simulate():
            self.best = fallback

    def _sweep(self, work: float, budget: Budget, first_state: int) -> None:
        estimator, max_work = self.estimator, self.estimator.work + work
        state_count, stagnation = len(self.candidates), 0
        for step in range(self.config.max_sweep_count * state_count):
            if stagnation == state_count or estimator.work > max_work or budget.is_out_of_time():
                break
            if step % state_count == 0:
                self.best = self._score(estimator.optimize_variance_model(self.best.fit))
            has_changed = self._improve_rate((first_state + step) % state_count, budget)
            stagnation = 0 if has_changed else stagnation + 1

    def restart_from_rivals(self, work: float, budget: Budget) -> None:
        """Search from each state's closest rivals, since two rates may have to change together."""
        estimator, max_work, visited = self.estimator, self.estimator.work + work, set()
        while estimator.work < max_work and not budget.is_out_of_time():
            starts = [
                (behind, state, signatures, rate)
                for state, rivals in enumerate(self.rivals)
                for signatures, (behind, rate) in rivals.items()
                if (state, signatures) not in visited and behind < self.config.restart_margin
            ]
            if len(self.candidates) == 1 or not starts or self.is_exact():
                return
            _, state, signatures, rate = min(starts, key=lambda start: start[:2])
            visited.add((state, signatures))
            if fit := self._fit_with_rate(state, rate):
                restart = StepwiseSelection(estimator, self.candidates, fit, uses_expressions=False)
                restart.improve(max_work - estimator.work, budget, state + 1)
                if restart.can_simulate() and self._accept_if_better(restart.best):
                    self.improve(max_work - estimator.work, budget)

    def _improve_rate(self, state: int, budget: Budget) -> bool:
        best, config, trials = self.best, self.config, []
        expressions = self.candidates[state].expressions if self._uses_expressions else []
        margin = config.proposal_margin + best.structure_costs[state] + best.fit.parameter_cost
        must_change = self._requires_simulation and not self.can_simulate()
        margin = math.inf if must_change else margin / best.fit.independent_fraction
        for rate in (*self._propose_sums(state), *self._propose_deletions(state), *expressions):
            if not budget.is_out_of_time() and (fit := self._fit_with_rate(state, rate, margin)):
                trials.append((self._score(fit).compare(best), fit))
        trials.sort(key=lambda trial: trial[0])
        if self._requires_simulation:
            trials = [trial for trial in trials if self.estimator.can_simulate(trial[1])]
        rates = [(behind, fit.rates[state]) for behind, fit in reversed(trials)]
        rivals = {list_signatures(_expand_rate(rate)): (behind, rate) for behind, rate in rates}
        rivals.pop(best.signatures[state], None)
        # A better structure may win only after its noise ratios are estimated again.
        has_process_noise = (best.fit.noise.ratios > config.process_noise_ratio).any()
        max_behind, has_changed = config.proposal_margin * has_process_noise, False
        for behind, fit in trials[: config.refit_count]:
            if (must_change or behind < max_behind) and (refined := self.estimator.refine(fit)):
                has_changed |= self._accept_if_better(self._score(refined))
        self.rivals[state] = {} if has_changed else rivals
        return has_changed

    def _propose_deletions(self, state: int) -> Iterator[Expression]:
        """Drop each term in turn. Nonlinear parameters, which predictions fix, may compensate."""
        terms = self.best.terms[state]
        if self.candidates[state].terms and len(terms) > 1 and not all(map(is_monomial, terms)):
            for dropped in terms:
                yield build_rate({p: c for p, c in terms.items() if p != dropped}, state)

    def _propose_sums(self, state: int) -> Iterator[Expression]:
        """Yield the sums with the best predictions, with the other rates' parameters free."""
        current, config = self.best.terms[state], self.config
        current_length, ranked = self._predict_sums(state)
        visited, is_settled = {list_signatures(current)}, not self.has_misfit()
        for length, terms in ranked:
            if len(visited) > config.proposal_count:
                break
            is_close = length <= current_length + config.proposal_margin
            if is_close and (signatures := list_signatures(terms)) not in visited:
                visited.add(signatures)
                # Near an adequate fit, the prediction for added monomials is a reliable score test.
                added = terms.keys() - current.keys()
                is_extension = terms.keys() > current.keys() and all(map(is_monomial, added))
                if not (is_settled and is_extension and length > current_length):
                    yield build_rate(terms, state)

    def _predict_sums(self, state: int) -> tuple[float, list[tuple[float, Sum]]]:
        """Return the current rate's predicted length, and sums with theirs, the best first."""
        candidates, current, config = self.candidates[state], self.best.terms[state], self.config
        if not candidates.terms:
            return math.inf, []
        others = [p for index, terms in enumerate(self.best.terms) if index != state for p in terms]
        allowed = filter(candidates.is_allowed, (*candidates.terms, *others))
        products, source = (
            [*dict.fromkeys([*current, *allowed])],
            self.estimator.sample.sources[state],
        )
        value_count = float(self.estimator.is_measured[:, source].sum())
        if not (linearized := self._linearize(state, products, value_count)):
            return math.inf, []
        (design, target, base_rss), shared = linearized, {*map(get_signature, others)}
        costs = np.array([candidates.prior.compute_term_cost(p, shared) for p in products])
        # A better rate may remove the correlation of one-step errors, but not of a free run's.
        exponent = 1.0 if self.best.fit.noise.is_deterministic else 0.5
        row_count = value_count * self.best.fit.independent_fraction**exponent
        max_size = min(len(current) + config.max_added_term_count, config.max_term_count)

        def rank_sums(columns: list[int], beam_width: int) -> list[tuple[float, Sum]]:
            regression = design[:, columns], target, base_rss, row_count, costs[columns]
            sums = []
            for length, indices, values in find_best_subsets(*regression, max_size, beam_width):
                terms = (products[columns[index]] for index in indices)
                sums.append((length, dict(zip(terms, values.tolist(), strict=True))))
            return sorted(sums, key=itemgetter(0))

        ranked = rank_sums([*range(len(products))], config.beam_width)
        if not all(map(is_monomial, current)):
            # Predictions omit the cost of constants inside terms, so a polynomial goes first.
            monomials = [index for index, product in enumerate(products) if is_monomial(product)]
            ranked[:0] = rank_sums(monomials, config.beam_width)[:1]
        own = rank_sums([*range(len(current))], 1)  # the beam may have missed the current terms
        return next((x for x, terms in own if len(terms) == len(current)), math.inf), ranked

    def _linearize(
        self, state: int, products: list[Product], value_count: float
    ) -> tuple[Floats, Floats, float] | None:
        """Return the design, target and base RSS for the coefficients of `products` in a rate."""
        fit = self.best.fit
        scales, terms = zip(*map(self.candidates[state].get_scaled_term, products), strict=True)
        summands = [trees.replace_parameters(fit.rates[state], lambda parameter: parameter.value)]
        for index, term in enumerate(terms):
            coefficient = Parameter(f"+{index}", 0.0, kind=ParameterKind.AUXILIARY)
            summands.append(call(Op.MUL, coefficient, term))
        rates = [*fit.rates[:state], build_sum(summands), *fit.rates[state + 1 :]]
        if not (linearization := self.estimator.linearize(rates, fit)):
            return None
        root, projected_residuals = linearization
        is_added = np.zeros(len(root), bool)  # parameters are in order of first appearance
        is_added[len(list_system_parameters(fit.rates[:state])) :][: len(products)] = True
        nuisance_count = len(root) - len(products)
        augmented = np.c_[root[:, ~is_added], root[:, is_added] / scales, projected_residuals]
        reduced = np.asarray(np.linalg.qr(augmented, mode="r"))[nuisance_count:, nuisance_count:]
        design, residuals = reduced[:, :-1], reduced[:, -1]
        current = np.array([self.best.terms[state].get(product, 0.0) for product in products])
        min_rss = self.config.min_unexplained_fraction * value_count
        base_rss = max(value_count - residuals @ residuals, min_rss)
        return design, residuals + design @ current, base_rss
