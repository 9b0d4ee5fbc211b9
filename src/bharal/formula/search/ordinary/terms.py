"""The terms of ordinary models: transforms of each input, levels, hinges and interactions."""

import math
from collections.abc import Iterator
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.expression.tree import Call, Expression, Variable, call
from bharal.formula.dataset import RegressionProblem
from bharal.inference.sparse_regression import PADDING, Indices
from bharal.runtime.budget import Budget

_TYPICAL_MAX_Z_SCORE = 2.5  # of a column with no long tail


class Shape(IntEnum):
    """The form of one input's effect on the linear predictor."""

    LINEAR = 0
    LOG = 1
    SQRT = 2
    RECIPROCAL = 3
    SQUARE = 4
    QUADRATIC = 5
    LOG_QUADRATIC = 6
    HINGE = 7  # constant on one side of a knot
    BROKEN_LINE = 8
    LEVELS = 9  # of a category, which has no other shape


class Term(NamedTuple):
    """A coefficient times `expression`. With a `factor`, each level has its own coefficient."""

    expression: Expression
    factor: int | None
    indices: tuple[int, ...]  # of its columns in the library: one, or one for each level
    mean: float  # of `expression`, which was subtracted from its column if it has no factor
    scale: float  # by which its columns were divided


class Effect(NamedTuple):
    """The terms by which one input enters a model."""

    shape: Shape
    terms: tuple[Term, ...]
    cost: float  # in nats, besides the shape's


class InputEffects(NamedTuple):
    """The effects among which an input has at most one. The first is the plainest."""

    effects: list[Effect]
    blocks: Indices  # each effect's column indices, padded to one width


class TermLibrary:
    """The standardized columns of every term on the sample of `problem`.

    `response` ranks the inputs, if there are too many to offer them all. Inputs that remain when
    `budget` has no time left get only their linear effect.
    """

    def __init__(self, problem: RegressionProblem, response: Floats, budget: Budget) -> None:
        data, self._problem = problem.sample, problem
        self._config = config = problem.config.search.ordinary
        self._inputs, self.codes = data.columns[:, data.row_slice], data.codes[:, data.row_slice]
        self._weights = problem.weights[: problem.sample_size]
        self._weights = self._weights / self._weights.sum()
        self.columns: list[Floats] = []
        self._interactions: dict[tuple[Term, Term], Term | None] = {}
        numeric = [i for i in problem.search_columns if i < problem.inputs.raw_count]
        factors = [
            i for i in problem.search_factors if data.level_counts[i] <= config.max_level_count
        ]
        self.input_count = len(numeric) + len(factors)
        numeric = self._screen(numeric, [self._inputs[i] for i in numeric], response)
        level_means = [self._compute_level_means(self.codes[i], response) for i in factors]
        effects = [self._list_effects(i, budget) for i in numeric]
        factors = self._screen(factors, level_means, response)
        self.is_required = [i in problem.required_inputs for i in numeric + [~i for i in factors]]
        for factor in factors:
            effects.append([Effect(Shape.LEVELS, (self._add_term(1.0, factor),), 0.0)])
        self.inputs = [InputEffects(x, pad_blocks([effect.terms for effect in x])) for x in effects]

    def _compute_level_means(self, codes: Indices, values: Floats) -> Floats:
        return (np.bincount(codes, values) / np.maximum(np.bincount(codes), 1))[codes]

    def _screen(self, indices: list[int], columns: list[Floats], response: Floats) -> list[int]:
        """Return the `indices` whose `columns` correlate most with `response`, in their order."""
        if len(indices) <= self._config.max_input_count:
            return indices
        centered = np.array(columns) - np.mean(columns, axis=1, keepdims=True)
        strengths = np.nan_to_num(np.abs(centered @ response) / np.linalg.norm(centered, axis=1))
        ranks = np.argsort(-strengths, kind="stable")[: self._config.max_input_count]
        return [indices[rank] for rank in sorted(ranks)]

    def _add_term(self, expression: Expression, factor: int | None = None) -> Term:
        """A long tail enlarges a column's scale, so that its extreme rows get more shrinkage."""
        values = trees.evaluate(expression, self._inputs) + np.zeros(len(self._weights))
        mean, columns = float(self._weights @ values), values[None]
        if factor is not None:
            levels = np.arange(self._problem.sample.level_counts[factor])
            columns = (self.codes[factor] == levels[:, None]) * values
        centered = columns - (columns @ self._weights)[:, None]
        peak = np.abs(centered).max()
        scale = peak * math.sqrt(((centered / peak) ** 2 @ self._weights).sum())
        if factor is None:
            columns = centered
            scale *= max(peak / scale / _TYPICAL_MAX_Z_SCORE, 1)
        indices = (*range(len(self.columns), len(self.columns) + len(columns)),)
        self.columns += [*np.nan_to_num(columns / scale, posinf=0.0, neginf=0.0)]
        return Term(expression, factor, indices, mean, scale if 0 < scale < math.inf else math.inf)

    def _generate_effects(self, index: int) -> Iterator[Effect]:
        """Yield the effects that the functions allow for the raw column at `index`."""
        inputs, spec, x = self._problem.inputs, self._problem.spec, Variable(index)
        values = self._inputs[index]
        shifted = (
            i for i in self._problem.search_columns if inputs.find_raw_columns([i]) == {index}
        )
        line = self._add_term(Variable(line_index := max(shifted)))
        # Far from its origin, as years are, every transform of a column is nearly its line.
        low = inputs.boxes[1][index, 0] if line_index == index else -math.inf

        def make_effect(shape: Shape, *terms: Term, cost: float = 0.0) -> Effect:
            nodes = (node for term in terms for node in trees.iter_nodes(term.expression))
            names = (node.op.name.lower() for node in nodes if isinstance(node, Call))
            node_cost = self._problem.config.scoring.structure.node
            return Effect(shape, terms, cost + node_cost * sum(map(spec.get_extra_cost, names)))

        yield make_effect(Shape.LINEAR, line)
        if (unique_count := inputs.statistics["unique_count"][index]) < 3:
            return
        has_square = spec.can_express_power(2) and unique_count > 3
        if has_square:
            yield make_effect(
                Shape.QUADRATIC, line, self._add_term(call(Op.SQUARE, self._center(line)))
            )
        if low >= 0:
            powers = [(Shape.SQRT, 0.5, call(Op.SQRT, x)), (Shape.SQUARE, 2, call(Op.SQUARE, x))]
            powers += [(Shape.RECIPROCAL, -1, call(Op.DIV, 1.0, x))] * bool(low > 0)
            for shape, exponent, expression in powers:
                if spec.can_express_power(exponent):
                    yield make_effect(shape, self._add_term(expression))
        if Op.LOG in spec.ops and low > 0:
            yield make_effect(Shape.LOG, logarithm := self._add_term(call(Op.LOG, x)))
            if has_square:
                curvature = self._add_term(call(Op.SQUARE, self._center(logarithm)))
                yield make_effect(Shape.LOG_QUADRATIC, logarithm, curvature)
        elif Op.LOG in spec.ops and low == 0:
            shift = float(f"{values[values > 0].min():.1g}") if (values % 1).any() else 1.0
            logarithm = self._add_term(call(Op.LOG, call(Op.ADD, x, shift)))
            yield make_effect(Shape.LOG, logarithm, cost=self._config.zero_log_cost)
        knots = self._list_knots(values)
        for knot in knots:
            hinges = [
                self._add_term(call(op, _subtract(x, knot), 0.0))
                for op in (Op.MAX, Op.MIN)
                if op in spec.ops
            ]
            for hinge in hinges:
                yield make_effect(Shape.HINGE, hinge, cost=math.log(len(knots) * len(hinges)))
            for hinge in hinges[:1]:
                yield make_effect(Shape.BROKEN_LINE, line, hinge, cost=math.log(len(knots)))

    def _list_knots(self, values: Floats) -> list[float]:
        config, frequencies = self._config, self._problem.weights[: len(values)]
        quantiles = np.quantile(
            values, config.knot_quantiles, method="inverted_cdf", weights=frequencies
        )
        knots = {_round_to_scale(value, np.ptp(quantiles) / 10) for value in quantiles}
        sides = {
            knot: min(frequencies @ (values < knot), frequencies @ (values > knot))
            for knot in {*knots, 0.0}
        }
        return sorted(knot for knot in sides if sides[knot] >= config.min_knot_row_count)

    def _list_effects(self, index: int, budget: Budget) -> list[Effect]:
        """Return the linear effect of the raw column at `index`, and any others that are finite."""
        max_count = 1 if budget.is_out_of_time() else None
        line, *others = islice(self._generate_effects(index), max_count)
        return [line, *(x for x in others if all(term.scale < math.inf for term in x.terms))]

    def _center(self, term: Term) -> Expression:
        """Return the expression of `term` about a round number near its mean."""
        match expression := term.expression:
            case Call(Op.LOG, (argument,)):
                return call(Op.LOG, call(Op.DIV, argument, get_typical_argument(term)))
            case Call(Op.MAX | Op.MIN, _):  # it is 0 at its knot
                return expression
            case Variable(index):
                expression = Variable(*self._problem.inputs.find_raw_columns([index]))
        mean = self._weights @ trees.evaluate(expression, self._inputs)
        return _subtract(expression, _round_to_scale(mean, term.scale))

    def find_interaction(self, first: Term, second: Term) -> Term | None:
        """Return the product of the centered terms, or None if two such terms cannot interact."""
        if (first, second) not in self._interactions:
            parts = [self._center(term) for term in (first, second) if term.factor is None]
            level_count, term = len(first.indices) * len(second.indices), None
            if len(parts) == 2 and Op.MUL in self._problem.spec.ops:
                term = self._add_term(call(Op.MUL, *parts))
            elif len(parts) == 1 and level_count <= self._config.max_interacting_level_count:
                term = self._add_term(
                    parts[0], second.factor if first.factor is None else first.factor
                )
            self._interactions[first, second] = term if term and term.scale < math.inf else None
        return self._interactions[first, second]


def get_typical_argument(term: Term) -> float:
    """Return a round number near the geometric mean of x, for the `term` of log(x)."""
    return _round_to_scale(math.exp(term.mean), math.exp(term.mean) * min(term.scale, 1))


def _subtract(expression: Expression, value: float) -> Expression:
    return call(Op.SUB if value > 0 else Op.ADD, expression, abs(value)) if value else expression


def list_indices(terms: tuple[Term, ...] | list[Term]) -> Indices:
    """Return the library's column indices for all of `terms`."""
    return np.array([index for term in terms for index in term.indices], np.intp)


def pad_blocks(alternatives: list[tuple[Term, ...]]) -> Indices:
    """Return the column indices of each of `alternatives` as a row, padded to the longest."""
    rows = [list_indices(terms) for terms in alternatives]
    blocks = np.full((len(rows), max(map(len, rows))), PADDING)
    for block, row in zip(blocks, rows, strict=True):
        block[: len(row)] = row
    return blocks


def _round_to_scale(value: float, scale: float) -> float:
    """Round `value` to a multiple of the largest power of 10 that does not exceed `scale`."""
    digit_count = -math.floor(math.log10(scale)) if 0 < scale < math.inf else 17
    return round(float(value), digit_count) + 0.0
