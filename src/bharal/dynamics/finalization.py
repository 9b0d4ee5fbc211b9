"""From the selected system to the reported one: tied terms, and snapped and rounded parameters."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.dynamics.candidates import build_free_term, get_structure_key
from bharal.dynamics.estimation import SystemFit, add_couplings
from bharal.dynamics.selection import StepwiseSelection
from bharal.dynamics.shooting import set_system_values
from bharal.expression import tree as trees
from bharal.expression.normal_form import get_signature, is_monomial
from bharal.expression.primitives import Op
from bharal.expression.simplifier import build_signed_sum, negate_product, remove_identities
from bharal.expression.tree import Call, Expression, Parameter, ParameterKind, call
from bharal.inference import rounding
from bharal.models.formula.estimates import Constant, Estimates
from bharal.runtime.budget import Budget


class _Term(NamedTuple):
    """The term `multiple*body` of a rate, or the whole of a user's rate, which has no signature."""

    is_negative: bool
    body: Expression
    signature: str = ""
    multiple: Expression = 1.0


_Terms = list[list[_Term]]  # by state


class RoundedSystem(NamedTuple):
    """The printed form of a system. A constant that varies by run has its typical value."""

    rates: list[Expression]  # with the hidden states' couplings
    shared: list[Expression]  # the terms common to several rates
    estimates: Estimates  # of all the constants; one for a run is named as in `k[label]`
    run_constants: dict[str, dict[str, float]]  # by name, and then by the run's label


def _join_terms(terms: Sequence[_Term], shared: Sequence[Expression] = ()) -> Expression:
    """Add `terms`, the positive ones first. A sign never moves inside one of the `shared` terms."""
    signed_terms = [
        (is_negative, body if multiple == 1 else call(Op.MUL, multiple, body))
        for is_negative, body, _, multiple in sorted(terms, key=lambda term: term.is_negative)
    ]
    return build_signed_sum(signed_terms, lambda term: negate_product(term, shared))


def _replace_parameters(terms: _Terms, replacement: Callable[[Parameter], Expression]) -> _Terms:
    def convert(term: _Term) -> _Term:
        body, multiple = (
            trees.replace_parameters(x, replacement) for x in (term.body, term.multiple)
        )
        return term._replace(body=body, multiple=multiple)

    return [[*map(convert, rate)] for rate in terms]


class SystemFinalizer:
    """Ties, snaps and rounds the best system of `selection`. `fit` is the current fit."""

    def __init__(self, selection: StepwiseSelection, budget: Budget) -> None:
        self._selection, self._config, self._budget = selection, selection.config, budget
        self._searches = [candidates.search for candidates in selection.candidates]
        self._snapped_values: set[float] = set()
        self.fit = best = selection.best.fit
        self._terms = [[_Term(False, rate)] for rate in best.rates]
        max_nll = best.nll + self._config.finalization_margin / best.independent_fraction
        for simplify in (True, False):  # simplified terms are used if they fit as well
            terms = [self._split_rate(state, simplify) for state in range(len(best.rates))]
            fit = selection.estimator.fit([*map(_join_terms, terms)], best)
            if fit and (not simplify or fit.nll < max_nll):
                self._store(terms, fit)
                break

    def _split_rate(self, state: int, simplify: bool) -> list[_Term]:
        best, terms = self._selection.best, []
        if get_structure_key(best.fit.rates[state]) in self._selection.candidates[state].user_costs:
            return [_Term(False, best.fit.rates[state])]
        for index, (product, value) in enumerate(best.terms[state].items()):
            body = build_free_term(abs(value), product, name := f"#{state}.{index}")
            if simplify and not is_monomial(product):
                body = trees.replace_parameters(
                    self._searches[state].simplify(body),
                    lambda p: p._replace(name=name + p.name, kind=ParameterKind.GENERATED),
                )
            terms.append(_Term(value < 0, body, get_signature(product)))
        return terms

    def _store(self, terms: _Terms, fit: SystemFit) -> None:
        values = {parameter.name: parameter.value for parameter in fit.parameters}
        self._terms = _replace_parameters(terms, lambda p: set_system_values(p, values))
        self.fit = fit

    def _accept_if_shorter(self, terms: _Terms, cost: float) -> bool:
        """Adopt `terms` if they need no unit constant, and shorten the description by `cost`."""
        for rate, search in zip(terms, self._searches, strict=True):
            simplified = [term._replace(body=remove_identities(term.body)) for term in rate]
            nodes = trees.iter_nodes(joined := _join_terms(simplified))
            divisors = [x.args[1] for x in nodes if isinstance(x, Call) and x.op == Op.DIV]
            if 0 in divisors or search.count_unit_constants(joined) != 0:
                return False
        if self._budget.is_out_of_time():
            return False
        old = self.fit
        margin = (self._config.finalization_margin + old.parameter_cost) / old.independent_fraction
        new = self._selection.estimator.fit([*map(_join_terms, terms)], old, margin)
        if not new or new.compare(cost, old, 0.0) >= 0:
            return False
        if self._selection.can_simulate() and not self._selection.estimator.can_simulate(new):
            return False
        self._store(terms, new)
        return True

    def merge_shared_terms(self) -> None:
        """Make similar terms of different states one term, wherever the description shortens."""
        signatures = {
            (state, index): term.signature
            for state, rate in enumerate(self._terms)
            for index, term in enumerate(rate)
            if term.signature
        }
        counts, tied = Counter(signatures.values()), set[tuple[int, int]]()
        for first, second in combinations(signatures, 2):
            state, index = second
            source, target = self._terms[first[0]][first[1]], self._terms[state][index]
            if first[0] == state or source.signature != target.signature or {first, second} & tied:
                continue
            # Among many similar terms some agree by chance, so a tie pays to name its source.
            index_cost = math.log(counts[source.signature] - 1)
            for multiple, cost in self._propose_multiples(source, target, state, index):
                terms = [[*rate] for rate in self._terms]
                terms[state][index] = target._replace(body=source.body, multiple=multiple)
                if self._accept_if_shorter(terms, cost + index_cost):
                    tied.add(second)
                    break

    def _propose_multiples(
        self, source: _Term, target: _Term, state: int, index: int
    ) -> Iterator[tuple[Expression, float]]:
        """Yield each plausible ratio of `target` to `source`, with its cost in nats."""
        columns, bodies = self._searches[state].columns, (target.body, source.body)
        target_norm, source_norm = (np.sum(np.abs(trees.evaluate(x, columns))) for x in bodies)
        ratio, max_distance = float(target_norm / source_norm), self._compute_tie_distance(bodies)
        search = self._searches[state]
        savings = dict(zip(search.snap_values.tolist(), search.snap_savings.tolist(), strict=True))
        for multiple in self._config.tie_multiples:
            if ratio > 0 and abs(math.log(ratio / multiple)) < max_distance and multiple in savings:
                # A tie drops a coefficient, as a snap to 0 does, and pays for any ratio but 1.
                yield multiple, savings[1.0] - savings[multiple] - savings[0.0]
        if len(trees.list_parameters(source.body)) > 1:
            yield Parameter(f"#{state}.{index} times", ratio, kind=ParameterKind.GENERATED), 0.0

    def _compute_tie_distance(self, bodies: Sequence[Expression]) -> float:
        """Return how far the log ratio of two `bodies` can move for less than a tie may save."""
        max_distance, margin = self._config.max_tie_distance, self._config.finalization_margin
        names = [[parameter.name for parameter in trees.list_parameters(body)] for body in bodies]
        if any(len(body_names) != 1 for body_names in names):
            return max_distance
        relative_error = sum(
            error / abs(parameter.value) if parameter.value else math.inf
            for parameter, error in self._list_standard_errors()
            if [parameter.name] in names
        )
        if not 0 < relative_error < max_distance:
            return max_distance
        return min(
            relative_error * math.sqrt(2 * (margin - math.log(relative_error))), max_distance
        )

    def snap_parameters(self) -> None:
        """Set parameters to simple values, wherever the description shortens."""

        def try_snap(name: str, value: float, saving: float) -> bool:
            terms = _replace_parameters(self._terms, lambda p: value if p.name == name else p)
            return self._accept_if_shorter(terms, -saving)

        table = np.array([self._searches[0].snap_values, self._searches[0].snap_savings])
        self._snapped_values |= rounding.snap_greedily(self._list_standard_errors, table, try_snap)

    def _list_standard_errors(self) -> list[tuple[Parameter, float]]:
        errors = np.sqrt(self.fit.covariance.diagonal()).tolist()
        return [*zip(self.fit.parameters, errors, strict=True)]

    def round_rates(self) -> RoundedSystem:
        """Return the system with rounded constants, under their printed names."""
        parameters, sample = self.fit.parameters, self._selection.estimator.sample
        information = (self.fit.information_root**2).sum(axis=0)
        min_digits = self._config.min_digits, self._config.min_named_digits
        reserved = sample.variable_names
        rounded = rounding.round_parameters(parameters, information, *min_digits, reserved)
        values = {name: parameter.value for name, parameter in rounded.items()}
        run_constants: dict[str, dict[str, float]] = {}

        def round_parameter(parameter: Parameter) -> Expression:
            if not parameter.levels:
                return rounded[parameter.name]
            updated = set_system_values(parameter, values)
            assert isinstance(updated, Parameter)
            run_constants[updated.name] = dict(zip(sample.run_labels, updated.levels, strict=True))
            return Parameter(updated.name, updated.value)

        terms = []
        for rate in _replace_parameters(self._terms, round_parameter):
            simplified = (rounding.simplify_snapped(t.body, self._snapped_values) for t in rate)
            pairs = zip(rate, simplified, strict=True)
            terms.append([term._replace(body=body) for term, body in pairs if body != 0])
        counts = Counter(term.body for rate in terms for term in rate if term.signature)
        repeated = (body for body in counts if counts[body] > 1)
        shared: list[Expression] = [
            body for body in repeated if isinstance(body, Call) and trees.list_variables(body)
        ]
        for anchor, coupling in enumerate(add_couplings([0.0] * len(terms), sample)):
            terms[anchor][:0] = [_Term(False, coupling)] * (coupling != 0)
        labels = {
            f"{name}[{run}]": f"{name}[{label}]"
            for name in run_constants
            for run, label in enumerate(sample.run_labels)
        }
        printed = [p._replace(name=labels.get(p.name, p.name)) for p in rounded.values()]
        rates = [_join_terms(rate, shared) for rate in terms]
        return RoundedSystem(rates, shared, self._build_estimates(printed), run_constants)

    def _build_estimates(self, printed: Sequence[Parameter]) -> Estimates:
        """Return the estimates of the `printed` constants. An unidentified one has no error."""
        covariance, is_unidentified = self.fit.covariance.copy(), self._find_unidentified()
        covariance[is_unidentified] = covariance[:, is_unidentified] = np.nan
        errors = np.sqrt(covariance.diagonal()).tolist()
        constants = (Constant(p.name, p.value, x) for p, x in zip(printed, errors, strict=True))
        unrounded = {p.name: x.value for p, x in zip(printed, self.fit.parameters, strict=True)}
        return Estimates(tuple(constants), covariance, np.arange(len(printed)), unrounded)

    def _find_unidentified(self) -> NDArray[np.bool_]:
        """Mark the user's constants that have no effect, or whose effect the others can undo."""
        fit, config = self.fit, self._config
        values, variances = np.array([p.value for p in fit.parameters]), fit.covariance.diagonal()
        information = (fit.information_root**2).sum(axis=0) * fit.independent_fraction
        is_vague = variances > (config.max_relative_error * values) ** 2
        is_confounded = variances * information > config.max_variance_inflation
        is_named = np.array([p.kind == ParameterKind.NAMED for p in fit.parameters], bool)
        return is_named & is_vague & (is_confounded | fit.find_inert_parameters())
