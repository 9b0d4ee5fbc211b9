"""The usual terms of a rate, which are candidates whatever the formula search finds."""

import math
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, combinations_with_replacement

import numpy as np

from bharal.data.table import Floats
from bharal.dynamics.sample import SeriesSample
from bharal.expression import tree as trees
from bharal.expression.normal_form import Product, normalize
from bharal.expression.primitives import Op
from bharal.expression.tree import Expression, Variable, call
from bharal.models.metrics import compute_rms


def make_monomial(variables: Sequence[int]) -> Product:
    """Return the product of `variables`, which are indices and may repeat."""
    return tuple((Variable(i), float(variables.count(i))) for i in sorted({*variables}))


class TermLibrary:
    """The usual terms for the rate of `state`, whose variables have the values `columns`."""

    def __init__(self, sample: SeriesSample, state: int, columns: Sequence[Floats]) -> None:
        self._sample, self._config, self._state, self._columns = (
            sample,
            sample.config,
            state,
            columns,
        )
        self._variables = [index for index, column in enumerate(columns) if np.ptp(column)]
        self.monomials = [*self._generate_monomials()]

    def list_terms(self, ops: Collection[Op]) -> list[Product]:
        """Return the terms that need no function but `ops`."""
        can_multiply, functions = Op.MUL in ops, [*self._generate_sinusoids()]
        if len(self._variables) <= self._config.max_nonlinear_variable_count:
            functions += self._generate_saturations()
            functions += self._generate_limiters() if self._sample.series.inputs else ()
        terms = [p for p in self.monomials if can_multiply or sum(dict(p).values()) < 2]
        terms += [next(iter(normalize(x))) for x in functions if trees.collect_ops(x) <= {*ops}]
        if can_multiply and self._state in self._variables:  # with many states, degree 2 is missing
            terms += [make_monomial([self._state, other]) for other in self._variables]
        return [*dict.fromkeys(terms)]

    def _generate_monomials(self) -> Iterator[Product]:
        for degree, max_count in enumerate(self._config.max_monomial_counts):
            if math.comb(len(self._variables) + degree, degree) > max_count:
                return
            yield from map(make_monomial, combinations_with_replacement(self._variables, degree))

    def _generate_sinusoids(self) -> Iterator[Expression]:
        angles = [*map(Variable, self._sample.angle_indices)]
        for angle in angles:
            sine, cosine = call(Op.SIN, angle), call(Op.COS, angle)
            yield from (sine, cosine, call(Op.MUL, sine, cosine))
        if len(angles) <= self._config.max_nonlinear_variable_count:
            yield from (call(Op.SIN, call(Op.SUB, a, b)) for a, b in combinations(angles, 2))

    def _generate_saturations(self) -> Iterator[Expression]:
        """Yield Michaelis-Menten, Hill and Gompertz terms of the nonnegative variables."""
        amounts = [index for index in self._variables if self._columns[index].min() >= 0]
        for index in amounts:
            x, mean = Variable(index), float(self._columns[index].mean())
            for k in (mean * factor for factor in self._config.half_saturations):
                saturation, square = call(Op.DIV, x, call(Op.ADD, k, x)), call(Op.MUL, x, x)
                yield saturation
                yield call(Op.DIV, square, call(Op.ADD, k * k, square))
                if index == self._state:
                    yield call(Op.MUL, x, call(Op.LOG, call(Op.DIV, x, k)))
                for other in (i for i in amounts if i != index and self._state in (i, index)):
                    yield call(Op.MUL, Variable(other), saturation)

    def _generate_limiters(self) -> Iterator[Expression]:
        """Yield the terms of driven systems: outflows, overflows, saturations and friction."""
        for index in self._variables:
            x, column = Variable(index), self._columns[index]
            if column.min() >= 0:
                yield call(Op.SQRT, x)
            elif column.max() > 0:
                for width in self._config.saturation_widths:
                    yield call(Op.TANH, call(Op.DIV, x, width * compute_rms(column)))
            for fraction in self._config.breakpoint_fractions:
                threshold = float(column.min() + fraction * np.ptp(column))
                yield call(Op.MAX, call(Op.SUB, x, threshold), 0.0)
