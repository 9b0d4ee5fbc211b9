"""Splitting a target into `offset + monomial*outer(sum)`, where only the sum remains to be found.

Regressions suggest the offset's terms and the monomial's exponents. What is left of the target,
with the outer function inverted, is often a short sum even though the target is not.
"""

import zlib
from collections.abc import Collection, Iterator, Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.expression.simplifier import build_quotient
from bharal.expression.tree import Expression, Variable, call
from bharal.formula.config import SparseConfig
from bharal.formula.search.sparse.library import ProductLibrary, Term, pack_terms, unpack_terms
from bharal.inference.sparse_regression import Indices, select_columns


class Outer(IntEnum):
    """The function that is applied to the sum."""

    IDENTITY = 0
    RECIPROCAL = 1
    SQRT = 2
    RECIPROCAL_SQRT = 3
    SQUARE = 4
    EXP = 5
    LOG = 6

    @property
    def is_positive(self) -> bool:
        """Whether the function has no negative values."""
        return Outer.SQRT <= self <= Outer.EXP

    def invert(self, values: Floats) -> tuple[Floats, Floats]:
        """Return the arguments for `values`, and the magnitudes of their derivatives by those."""
        if self == Outer.EXP:
            return np.log(np.abs(values)), 1 / np.abs(values)
        if self == Outer.LOG:
            return np.exp(values), np.exp(values)
        power = (1, -1, 2, -2, 0.5)[self]
        bases = np.abs(values) if self.is_positive else values
        return bases**power, abs(power) * np.abs(values) ** (power - 1)

    def apply(self, argument: Expression) -> Expression:
        """Return the function of `argument`."""
        for op in _OUTER_OPS[self]:
            argument = call(op, 1.0, argument) if op == Op.DIV else call(op, argument)
        return argument


# By `Outer`, from the innermost. `Op.DIV` stands for the reciprocal.
_OUTER_OPS = (), (Op.DIV,), (Op.SQRT,), (Op.SQRT, Op.DIV), (Op.SQUARE,), (Op.EXP,), (Op.LOG,)


class Split(NamedTuple):
    """The known parts of a formula. Terms are packed, so that checkpoints hold them."""

    outer: int = 0  # an `Outer`
    offset_terms: Indices = pack_terms([])
    offset_coefficients: Floats = np.zeros(0)
    exponents: Floats = np.zeros(1)  # of the monomial, by input; a single 0 stands for all

    def compute_hash(self) -> int:
        """Return a number that identifies the split, in every process."""
        used = np.flatnonzero(self.exponents)
        arrays = self.offset_terms, self.offset_coefficients, used, self.exponents[used]
        return zlib.crc32(b"".join(array.tobytes() for array in arrays), self.outer)


class Response(NamedTuple):
    """The values that the sum of a split must have."""

    values: Floats
    weights: Floats  # the reciprocals of their errors, up to a common factor
    log_jacobians: Floats  # of `values` with respect to the target
    mean_sign: float  # of the outer function in the formula, over the rows

    @classmethod
    def from_remainder(cls, remainder: Floats, monomial: Floats, outer: Outer) -> Response:
        """Return the response for `remainder = monomial*outer(values)`, with relative errors."""
        values, derivatives = outer.invert(scaled := remainder / monomial)
        magnitude = np.median(np.abs(values)) or np.abs(values).mean()
        weights = 1 / np.hypot(values * (outer != Outer.EXP), magnitude)
        mean_sign = float(np.sign(scaled).mean()) if outer.is_positive else 1.0
        return cls(values, weights, np.log(derivatives / np.abs(monomial)), mean_sign)


class Splitter:
    """Chooses and evaluates splits of `target`, whose inputs are `columns` by variable index.

    Offsets are made of the terms of `library`, and only the primitives `ops` are used.
    """

    def __init__(
        self,
        target: Floats,
        columns: Mapping[int, Floats],
        library: ProductLibrary,
        ops: Collection[Op],
        config: SparseConfig,
    ) -> None:
        self._target, self._library, self._config = target, library, config
        self._indices, self._columns = [*columns], np.array([*columns.values()])
        self._outers = [outer for outer in Outer if {*_OUTER_OPS[outer]} <= {*ops}]
        self._has_products = Op.MUL in ops and Op.DIV in ops
        logs = np.log(np.abs(self._columns))
        logs[~np.isfinite(logs).all(axis=1)] = 0.0  # an input with a zero gets the exponent 0
        self._log_projector = np.linalg.pinv((logs - logs.mean(axis=1, keepdims=True)).T)
        self._has_roots = (self._columns > 0).all(axis=1) & (Op.SQRT in ops)

    def _subtract_offset(self, split: Split) -> Floats:
        terms = self._library.evaluate(unpack_terms(split.offset_terms))
        return self._target - split.offset_coefficients @ terms

    def _evaluate_monomial(self, split: Split) -> Floats:
        used = np.flatnonzero(split.exponents)
        return np.prod(self._columns[used] ** split.exponents[used, None], axis=0)

    def compute_response(self, split: Split) -> Response:
        """Return what `split` leaves of the target."""
        remainder, monomial = self._subtract_offset(split), self._evaluate_monomial(split)
        return Response.from_remainder(remainder, monomial, Outer(split.outer))

    def build_expression(self, split: Split, sign: float, total: Expression) -> Expression:
        """Return the formula of `split`, with `total` as its sum."""
        powers = [
            call(Op.POW, Variable(self._indices[index]), float(split.exponents[index]))
            for index in np.flatnonzero(split.exponents)
        ]
        product = build_quotient([sign, *powers, Outer(split.outer).apply(total)], [])
        terms = unpack_terms(split.offset_terms)
        return call(Op.ADD, self._library.build_sum(terms, split.offset_coefficients), product)

    def choose_split(
        self, terms: list[Term], tried: Indices, rng: np.random.Generator
    ) -> Split | None:
        """Return the best of some random splits, by a short selection of terms for each.

        Offsets are made of `terms`. The splits whose hashes are in `tried` are passed over.
        """
        config, library, hashes = self._config, self._library, {*tried.tolist()}
        rows = rng.permutation(len(self._target))[: config.split_row_count]
        splits, responses, costs = [], [], []
        for base in self._draw_splits(terms, rng):
            parts = self._subtract_offset(base)[rows], self._evaluate_monomial(base)[rows]
            cost = library.compute_costs(unpack_terms(base.offset_terms)).sum()
            cost += library.input_cost * np.count_nonzero(base.exponents)
            for outer in self._outers:
                if (key := (split := base._replace(outer=int(outer))).compute_hash()) in hashes:
                    continue
                hashes.add(key)
                response = Response.from_remainder(*parts, outer)
                is_finite = np.isfinite(response.values.std() + response.log_jacobians.sum())
                if is_finite and abs(response.mean_sign) >= config.min_mean_sign:
                    splits.append(split)
                    responses.append(response)
                    costs.append(config.split_cost_factor * cost - response.log_jacobians.sum())
        if not splits:
            return None
        targets, weights, _, _ = map(np.array, zip(*responses, strict=True))
        lengths = library.screen_targets(targets, weights, rows) + costs
        return splits[np.nan_to_num(lengths, nan=np.inf).argmin()]

    def _draw_splits(self, terms: list[Term], rng: np.random.Generator) -> Iterator[Split]:
        """Yield splits without an outer function: first none at all, and then random ones."""
        config, fitted = self._config, self._fit_robustly(terms, rng)
        yield Split()
        for _ in range(config.split_draw_count):
            has_offset = rng.random() < config.offset_probability
            split = self._draw_offset(*fitted, rng) if has_offset else Split()
            is_scaled = not len(split.offset_terms) or rng.random() < config.monomial_probability
            if is_scaled and self._has_products:
                split = split._replace(exponents=self._draw_exponents(split, rng))
            yield split

    def _fit_robustly(
        self, terms: list[Term], rng: np.random.Generator
    ) -> tuple[list[Term], Floats]:
        """Return the strong effects among `terms`, by a regression with Cauchy's weights."""
        config, target, library = self._config, self._target, self._library
        values, costs = library.evaluate(terms), library.compute_costs(terms)
        costs *= config.offset_cost_factor * rng.lognormal(0, config.offset_cost_log_sd)
        residuals = target - np.median(target)
        for _ in range(config.offset_iteration_count):
            weights = 1 / np.hypot(residuals, np.median(np.abs(residuals)) + 1e-300)
            columns = values * weights
            limits = config.max_kept_count, [config.split_row_count]
            selected = select_columns(columns, target * weights, costs, *limits)
            coefficients = np.linalg.lstsq(columns[selected].T, target * weights)[0]
            residuals = target - coefficients @ values[selected]
        return [terms[index] for index in selected], coefficients

    def _draw_offset(self, terms: list[Term], fitted: Floats, rng: np.random.Generator) -> Split:
        """Keep the terms whose `fitted` coefficients are near simple values, at those values.

        The remainder biases the coefficients of its own inputs, so one of those may be added.
        """
        config, simple = self._config, np.array(self._config.simple_coefficients)
        distances = np.abs(np.log(np.abs(fitted)[:, None] / simple)) * config.simple_weights
        values = np.copysign(simple[distances.argmin(axis=1)], fitted).tolist()
        is_kept = distances.min(axis=1) < np.exp(rng.uniform(*np.log(config.simple_distances)))
        is_kept &= rng.random(len(terms)) > config.omission_probability
        offset = {terms[index]: values[index] for index in np.flatnonzero(is_kept)}
        if rng.random() < config.extra_input_probability:
            term = self._library.terms[1 + rng.integers(len(self._columns))]
            offset.setdefault(term, rng.choice([-1.0, 1.0]))
        return Split(0, pack_terms([*offset]), np.array([*offset.values()]))

    def _draw_exponents(self, split: Split, rng: np.random.Generator) -> Floats:
        """Round the exponents of a power law through what the offset of `split` leaves."""
        logs = np.log(np.abs(self._subtract_offset(split)))
        logs = np.where(np.isfinite(logs), logs, np.median(logs))
        fitted = np.nan_to_num(self._log_projector @ logs, posinf=0.0, neginf=0.0)
        steps = np.where(self._has_roots & rng.choice([False, True]), 0.5, 1.0)
        rounded = np.rint(fitted / steps) * steps
        tolerance = self._config.exponent_tolerance * rng.lognormal(0, 1, len(fitted))
        return np.where(np.abs(fitted - rounded) < tolerance, rounded, 0.0) + 0.0
