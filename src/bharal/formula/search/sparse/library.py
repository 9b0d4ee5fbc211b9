"""An enumerated library of factors and their products, and its screening by matrix products."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression.primitives import PERIODIC_OPS, PRIMITIVES, Op
from bharal.expression.simplifier import build_quotient, build_sum
from bharal.expression.tree import Expression, Variable, call
from bharal.formula.config import SparseConfig
from bharal.inference.sparse_regression import Indices

type Term = tuple[int, ...]  # the sorted indices of its factors; () is the number 1

_FUNCTIONS = (Op.SQRT, Op.LOG, Op.EXP, Op.SIN, Op.COS)
_MIN_MAGNITUDE = 1e-300  # of a squared norm, so that a column of zeros has the gain 0
_MAX_MAGNITUDE = 1e100  # of a factor, or of its reciprocal
_MIN_RELATIVE_RANGE = 1e-9  # below which a column is constant
_DISTINCT_ROW_COUNT = 32  # on which products are compared, to remove duplicates
_MIN_RELATIVE_NORM = 1e-12  # of a column's squared norm; a smaller remainder is rounding error


def pack_terms(terms: Sequence[Term]) -> Indices:
    """Return `terms` as the rows of an array, each padded with -1."""
    width = max(map(len, terms), default=0) or 1
    padded = [term + (-1,) * (width - len(term)) for term in terms]
    return np.array(padded, np.intp).reshape(len(terms), width)


def unpack_terms(packed: Indices) -> list[Term]:
    """Invert `pack_terms`."""
    return [tuple(index for index in row if index >= 0) for row in packed.tolist()]


class _Factor(NamedTuple):
    expression: Expression
    values: Floats
    cost: float  # in nats
    is_plain: bool  # whether it suits a denominator: a power, logarithm or exponential of an input


class ProductLibrary:
    """The cheapest distinct terms in `columns`, whose keys are the variables' indices.

    `op_costs` has the cost in nats of each function that may be used.
    """

    def __init__(
        self, columns: Mapping[int, Floats], op_costs: Mapping[Op, float], config: SparseConfig
    ) -> None:
        self._op_costs, self._config = op_costs, config
        self.input_cost = config.input_cost + math.log(len(columns))
        factors = sorted(self._enumerate_factors(columns), key=lambda factor: factor.cost)
        distinct = find_distinct(np.array([factor.values for factor in factors]))
        self._factors = factors = [factors[index] for index in distinct]
        # The last entries pad the terms to one length.
        ones = np.ones_like(next(iter(columns.values())))
        self._values = np.array([*(factor.values for factor in factors), ones])
        self._costs = np.array([*(factor.cost for factor in factors), 0.0])

        self.terms: list[Term] = [(), *self._enumerate_terms()]
        self._term_costs = self.compute_costs(self.terms)
        values = self.evaluate(self.terms)
        self._term_values = np.ascontiguousarray(values.T) / np.abs(values).max(axis=1)  # by row
        self.plain_terms = [t for t in self.terms[1:] if all(factors[i].is_plain for i in t)]
        self._multiplier_count = max(config.multiplier_count, 2 * len(columns) + 1)

    def _enumerate_terms(self) -> list[Term]:
        """Return the cheapest distinct products, by multiplying those so far by one more factor."""
        config, terms = self._config, np.arange(len(self._factors))[:, None]
        factor_costs = self._costs[:-1][: config.paired_factor_count * (Op.MUL in self._op_costs)]
        values, costs = self._values[:, :_DISTINCT_ROW_COUNT], self._costs[:-1]
        for _ in range(1, config.max_factor_count):
            longer = costs[:, None] + factor_costs  # a term's indices descend, and padding is last
            longer[terms[:, -1:] < np.arange(len(factor_costs))] = np.inf
            limit = costs[config.term_count - 1 :].min(initial=np.inf)
            parents, factors = np.nonzero(longer < limit)
            padded = np.pad(terms, ((0, 0), (0, 1)), constant_values=-1)
            terms = np.vstack([padded, np.c_[terms[parents], factors]])
            costs = np.r_[costs, longer[parents, factors]]
            ranks = costs.argsort(kind="stable")[: 2 * config.term_count]
            ranks = ranks[find_distinct(values[terms[ranks]].prod(axis=1))[: config.term_count]]
            terms, costs = terms[ranks], costs[ranks]
        sums = {(i,) for i, x in enumerate(self._factors) if _is_sum(x.expression)}
        return [term[::-1] for term in unpack_terms(terms) if term not in sums]

    def _enumerate_factors(self, columns: Mapping[int, Floats]) -> list[_Factor]:
        """Return powers, sums and functions of one or two inputs, and their reciprocals."""
        config, cost = self._config, self.input_cost
        inputs = [_Factor(Variable(i), values, cost, True) for i, values in columns.items()]
        squares = [*self._apply([Op.SQUARE], inputs)]
        functions = [*self._apply(_FUNCTIONS, inputs)]
        factors = [*inputs, *squares, *self._apply([Op.CUBE], inputs), *functions]
        if len(inputs) <= config.max_nested_input_count:
            pairs = [*combinations(inputs, 2)]
            one, two = (_Factor(x, np.array(x), config.literal_cost, False) for x in (1.0, 2.0))
            offsets = [(one, x) for x in (*inputs, *squares)]
            sums = [*self._combine([Op.ADD, Op.SUB], pairs)]
            factors += self._apply([Op.SQUARE], sums)
            sums += self._combine([Op.ADD, Op.SUB], offsets)
            arguments = [*functions, *squares, *sums, *self._invert(inputs)]
            arguments += self._combine([Op.MUL, Op.DIV], pairs + [(x, two) for x in inputs])
            arguments += self._combine([Op.DIV], [pair[::-1] for pair in pairs])
            nested = (x._replace(cost=x.cost + config.nesting_cost) for x in arguments)
            factors += [
                *sums,
                *(x._replace(is_plain=False) for x in self._apply(_FUNCTIONS, nested)),
            ]
        sinusoids = [x for x in factors if getattr(x.expression, "op", None) in PERIODIC_OPS]
        factors += self._apply([Op.SQUARE], sinusoids)
        return [*factors, *self._invert(factors)]

    def _apply(self, ops: Iterable[Op], arguments: Iterable[_Factor]) -> Iterator[_Factor]:
        """Yield each finite function of each argument, and of its negative where that differs."""
        ops = [op for op in ops if op in self._op_costs]
        for expression, values, cost, is_plain in arguments:
            for op in ops:
                is_negative = op in (Op.SQRT, Op.LOG) and values.max() <= 0
                for sign in (1, -1) if op == Op.EXP else (-1 if is_negative else 1,):
                    results = PRIMITIVES[op].numpy(sign * values)
                    if np.abs(results).max() < _MAX_MAGNITUDE:
                        argument = expression if sign > 0 else call(Op.NEG, expression)
                        is_still_plain = is_plain and op not in PERIODIC_OPS and sign > 0
                        total = cost + self._op_costs[op]
                        yield _Factor(call(op, argument), results, total, is_still_plain)

    def _combine(
        self, ops: Iterable[Op], pairs: Sequence[tuple[_Factor, _Factor]]
    ) -> Iterator[_Factor]:
        for op in (op for op in ops if op in self._op_costs):
            for a, b in pairs:
                values, cost = PRIMITIVES[op].numpy(a.values, b.values), a.cost + b.cost
                expression = call(op, a.expression, b.expression)
                yield _Factor(expression, values, cost + self._op_costs[op], False)

    def _invert(self, factors: Iterable[_Factor]) -> Iterator[_Factor]:
        for expression, values, cost, _ in factors if Op.DIV in self._op_costs else ():
            is_rare = getattr(expression, "op", None) in (Op.LOG, *PERIODIC_OPS)
            cost += self._op_costs[Op.DIV] + is_rare * self._config.nesting_cost
            yield _Factor(call(Op.DIV, 1.0, expression), 1 / values, cost, False)

    def evaluate(self, terms: Sequence[Term]) -> Floats:
        """Return the values of `terms`, as terms by rows."""
        first, *others = pack_terms(terms).T
        values = self._values[first]
        for indices in others:
            values *= self._values[indices]
        return values

    def compute_costs(self, terms: Sequence[Term]) -> Floats:
        """Return the cost in nats of each of `terms`, with its coefficient."""
        return self._config.term_cost + self._costs[pack_terms(terms)].sum(axis=1)

    def build_sum(self, terms: Sequence[Term], coefficients: Floats) -> Expression:
        """Return the sum of `terms`, each times its entry of `coefficients`."""
        products = (
            build_quotient([coefficient, *(self._factors[i].expression for i in term)], [])
            for term, coefficient in zip(terms, coefficients.tolist(), strict=True)
        )
        return build_sum([0.0, *products])

    def screen(
        self,
        selected: Iterable[Term],
        basis: Floats,
        target: Floats,
        weights: Floats,
        rows: Indices,
    ) -> list[Term]:
        """Return the terms that would most improve the regression of `target` on `basis`.

        Each term of the library is tried times each of the cheapest, and times each of `selected`
        with up to one factor removed. `basis` has a column's values in each of its rows, and
        `weights` multiply the residuals. Only `rows` are used.
        """
        config = self._config
        parts = (term[:i] + term[i + 1 :] for term in selected for i in range(len(term) + 1))
        seeds = [*dict.fromkeys(parts)]
        multipliers = [*self.terms[: self._multiplier_count], *seeds]
        multipliers = multipliers if Op.MUL in self._op_costs else [()]
        lengths = self.score_products(self.evaluate(multipliers), basis, target, weights, rows)
        lengths += self.compute_costs(multipliers)[:, None]
        count = min(config.screened_count, lengths.size - 1)
        best = np.divmod(np.sort(lengths.argpartition(count, axis=None)[:count]), len(self.terms))
        products = (multipliers[i] + self.terms[j] for i, j in zip(*best, strict=True))
        return [*seeds, *((*sorted(product),) for product in products)]

    def score_products(
        self, multipliers: Floats, basis: Floats, target: Floats, weights: Floats, rows: Indices
    ) -> Floats:
        """Return the nats that each of `multipliers` times each term adds to a description.

        That is the term's cost, less its gain in the regression that `screen` describes.
        """
        weights = weights[rows]
        left, right = multipliers[:, rows] * weights, self._term_values[rows]
        left /= np.abs(left).max(axis=1, keepdims=True)
        axes = np.linalg.qr((basis[:, rows] * weights).T)[0].T
        residuals = target[rows] * weights
        residuals -= (axes @ residuals) @ axes
        norms = left**2 @ right**2
        remainders = norms.copy()
        for axis in axes:
            remainders -= np.square((left * axis) @ right)
        gains = np.square((left * (residuals / np.linalg.norm(residuals))) @ right)
        gains /= np.maximum(remainders, _MIN_RELATIVE_NORM * norms)
        fit_costs = len(rows) / 2 * np.log1p(-np.minimum(gains, self._config.max_screened_gain))
        return fit_costs + self._term_costs

    def screen_targets(self, targets: Floats, weights: Floats, rows: Indices) -> Floats:
        """Return the nats that describe each of `targets` after a short forward selection.

        `targets` and `weights`, which multiply the residuals, have a column for each of `rows`.
        Each step takes one matrix product for all the targets.
        """
        values, residuals = self._term_values[rows], targets * weights
        indices = np.arange(len(targets))
        norms = weights**2 @ values**2 + _MIN_MAGNITUDE
        remainders, products = norms.copy(), (residuals * weights) @ values
        factors, axes = np.exp(2 * self._term_costs / len(rows)), list[Floats]()
        costs, lengths = np.zeros(len(targets)), np.full(len(targets), np.inf)
        for _ in range(self._config.screened_term_count):
            gains = products**2 / np.maximum(remainders, _MIN_RELATIVE_NORM * norms)
            sums = np.vecdot(residuals, residuals)[:, None]
            best = (np.maximum(sums - gains, _MIN_RELATIVE_NORM * sums) * factors).argmin(axis=1)
            axis = values.T[best] * weights
            for other in axes:
                axis -= np.vecdot(axis, other)[:, None] * other
            axes.append(axis := axis / np.linalg.norm(axis, axis=1, keepdims=True))
            overlaps, coefficients = (axis * weights) @ values, np.vecdot(axis, residuals)[:, None]
            remainders -= overlaps**2
            products -= coefficients * overlaps
            remainders[indices, best] = np.inf
            residuals -= coefficients * axis
            costs += self._term_costs[best]
            fit_costs = len(rows) / 2 * np.log(np.vecdot(residuals, residuals))
            lengths = np.fmin(lengths, fit_costs + costs)
        return lengths - np.log(weights).sum(axis=1)


def _is_sum(expression: Expression) -> bool:
    return getattr(expression, "op", None) in (Op.ADD, Op.SUB)


def find_distinct(columns: Floats) -> Indices:
    """Return the indices of the finite, varying `columns`, without later multiples of one."""
    peaks = np.abs(columns).max(axis=1)
    is_usable = (peaks > 1 / _MAX_MAGNITUDE) & (peaks < _MAX_MAGNITUDE)
    is_usable &= np.ptp(columns, axis=1) > _MIN_RELATIVE_RANGE * peaks
    projections = np.abs(columns @ np.cos(np.arange(columns.shape[1]) ** 2)) / peaks
    keys = np.where(is_usable, np.round(np.log(projections), 9), np.nan)
    indices = np.sort(np.unique(keys, return_index=True)[1])
    return indices[is_usable[indices]]
