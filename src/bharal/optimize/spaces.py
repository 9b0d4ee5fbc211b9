"""Search spaces. Each converts rows of genes to the values that an objective receives.

The names of the classes and of their fields enter the digest of a checkpoint.
"""

import itertools
import math
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Integral
from numbers import Real as Number
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bharal.errors import InputError, require_count, require_positive
from bharal.ga.genes import Genes

MAX_GENE_COUNT = 1_000_000
_MAX_EXACT_INTEGER = 2**53  # in float64

type Size = int | tuple[int, ...] | None


class Space(ABC):
    """A variable, or an array of variables of one type, whose length or shape is `size`."""

    size: Size

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that an objective receives, or () for a single value."""
        if self.size is None:
            return ()
        return self.size if isinstance(self.size, tuple) else (self.size,)

    @property
    def width(self) -> int:
        """The number of genes."""
        return math.prod(self.shape)

    @property
    @abstractmethod
    def limits(self) -> tuple[Any, Any]:
        """The minimum and maximum of a gene: two numbers, or two arrays with one for each gene."""

    @property
    def infinite_bounds(self) -> tuple[Any, Any]:
        """Whether the lower and the upper bound are infinite. `limits` is finite even then."""
        return False, False

    @property
    def continuous(self) -> bool:
        """Whether genes are real numbers rather than integers."""
        return False

    def count(self) -> float:
        """Return the number of distinct candidates, or infinity from about 2**60."""
        low, high = self.limits
        if (self.continuous and np.any(low < high)) or self.count_bits() >= 60:
            return math.inf
        return int((np.broadcast_to(high - low, self.width).astype(np.int64) + 1).prod())

    def count_bits(self) -> float:
        """Return the base-2 logarithm of the number of candidates of a discrete space."""
        low, high = self.limits
        return float(np.broadcast_to(np.log2(high - low + 1.0), self.width).sum())

    def sample(self, count: int, rng: np.random.Generator) -> Genes:
        """Return the genes of `count` random candidates."""
        low, high = (np.asarray(limit, np.int64) for limit in self.limits)
        return rng.integers(low, high, (count, self.width), endpoint=True)

    def decode_genes(self, genes: Genes) -> NDArray[Any]:
        """Return a new array of the values that `genes` encode. Integers are int64."""
        return genes.astype(np.float64 if self.continuous else np.int64)

    def encode_values(self, values: Any) -> Genes:
        """Return the genes that encode `values`, which has an entry for each candidate."""
        values = np.asarray(values, np.float64)
        if len(self.shape) > 1 and values.shape[1:] != self.shape:
            raise InputError(f"Expected the shape {self.shape}, but got {values.shape[1:]}.")
        return values.reshape(len(values), -1) if self.shape else values

    def check_membership(self, genes: Genes) -> NDArray[np.bool_]:
        """Return which rows of `genes` are candidates of this space."""
        is_valid = (genes >= self.limits[0]) & (genes <= self.limits[1])
        is_valid &= self.continuous | (genes == np.floor(genes))
        return np.logical_and.reduce(is_valid, axis=1)


class _Interval(Space):
    """Numbers from `low` to `high`. An array of bounds is stored as a flat tuple."""

    low: Any
    high: Any
    log: bool
    step: Any

    @cached_property
    def bounds(self) -> tuple[Any, Any]:
        """`low` and `high`: two numbers, or two flat arrays."""
        is_array = isinstance(self.low, tuple)
        return (np.array(self.low), np.array(self.high)) if is_array else (self.low, self.high)

    @cached_property
    def limits(self) -> tuple[Any, Any]:
        if not isinstance(self.low, tuple):
            return self._compute_limits(self.low, self.high)
        pairs = map(self._compute_limits, self.low, self.high, strict=True)
        low, high = np.array([*pairs], np.float64).T.copy()
        return low, high

    @property
    def infinite_bounds(self) -> tuple[Any, Any]:
        return self.bounds[0] == -math.inf, self.bounds[1] == math.inf

    @abstractmethod
    def _compute_limits(self, low: Any, high: Any) -> tuple[float, float]:
        """Return `limits` for one pair of bounds."""

    @abstractmethod
    def _parse_bounds(self, low: Any, high: Any) -> tuple[Any, Any]:
        """Return one validated pair of bounds, with infinity for None."""

    def __post_init__(self) -> None:
        size, bounds = _parse_size("size", self.size), (self.low, self.high)
        arrays = [np.asarray(bound, object) for bound in bounds]
        if not any(array.ndim for array in arrays):
            low, high = self._parse_bounds(*(array.item() for array in arrays))
        else:
            shapes = [array.shape for array in arrays]
            try:
                shape = np.broadcast_shapes(*shapes) if size is None else size
                size = _parse_size("The shape of the bounds", shape)
                columns = [np.broadcast_to(array, shape).flat for array in arrays]
            except ValueError as error:
                message = f"Bounds of the shapes {shapes[0]} and {shapes[1]} do not fit"
                raise InputError(f"{message} size={self.size}: {error}") from error
            low, high = zip(*map(self._parse_bounds, *columns, strict=True), strict=True)
        for name, value in (("low", low), ("high", high), ("size", size)):
            object.__setattr__(self, name, value)

    def _require_order(self, low: Any, high: Any, number_type: type) -> tuple[Any, Any]:
        """Return `low` and `high`, which must be None or of `number_type`, and in order."""
        for bound, infinity in ((low, -math.inf), (high, math.inf)):
            is_finite = isinstance(bound, number_type) and math.isfinite(bound)  # type: ignore[arg-type]
            if not (
                is_finite or bound is None or (isinstance(bound, Number) and bound == infinity)
            ):
                expected = "whole numbers" if number_type is Integral else "numbers"
                raise InputError(f"Expected {expected} as bounds, but got {low!r} and {high!r}.")
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        if low == -math.inf and self.step != (1 if number_type is Integral else None):
            raise InputError(f"step={self.step} counts from low, so low must be finite.")
        if low > high:
            raise InputError(f"Expected low <= high, but got low={low!r} and high={high!r}.")
        if self.log and low <= 0:
            raise InputError(f"A log scale needs low > 0, but low is {low!r}.")
        return low, high


@dataclass(frozen=True)
class Real(_Interval):
    """A number from `low` to `high`, or an array of them whose length or shape is `size`.

    With `log`, it is searched uniformly in its logarithm. With `bits`, it lies on a grid of 2**bits
    points, which `GeneticAlgorithm` varies as a bit string, in Gray code if `gray`. With `step`,
    it is `low` plus a multiple of `step`. A bound may be infinite, or None for the same; or an
    array, which is broadcast to `size`.
    """

    low: Any
    high: Any
    size: Size = None
    log: bool = False
    bits: int | None = None
    gray: bool = False
    step: float | None = None

    def __post_init__(self) -> None:
        if self.bits is not None:
            require_count("bits", self.bits)
            if self.bits > math.log2(_MAX_EXACT_INTEGER):
                raise InputError(f"Expected at most 53 bits, but got {self.bits}.")
        if self.step is not None:
            require_positive("step", self.step)
            if self.log or self.bits:
                raise InputError(f"step={self.step} cannot go with log or bits. Remove one.")
        super().__post_init__()

    def _parse_bounds(self, low: Any, high: Any) -> tuple[Any, Any]:
        low, high = self._require_order(low, high, Number)
        if self.bits and not math.isfinite(float(high) - float(low)):
            raise InputError(f"bits needs a finite range, but got {low} to {high}.")
        if self.step and not 1 <= self._compute_limits(low, high)[1] <= _MAX_EXACT_INTEGER:
            raise InputError(
                f"Expected from 1 to 2**53 steps between {low} and {high}, but the step is "
                f"{self.step}."
            )
        return low, high

    def _compute_limits(self, low: Any, high: Any) -> tuple[float, float]:
        if self.step and high == math.inf:
            return 0, _MAX_EXACT_INTEGER
        if self.step:
            return 0, int((_to_decimal(high) - _to_decimal(low)) / _to_decimal(self.step))
        if self.bits:
            return 0, 2**self.bits - 1
        return max(low, -sys.float_info.max), min(high, sys.float_info.max)

    @property
    def continuous(self) -> bool:
        return self.bits is None and self.step is None

    @cached_property
    def _decimal_count(self) -> int:
        numbers = {*np.ravel(self.low).tolist(), self.step}
        return -min(int(_to_decimal(number).as_tuple().exponent) for number in numbers)

    def sample(self, count: int, rng: np.random.Generator) -> Genes:
        if not self.continuous:
            return super().sample(count, rng)
        return self.at(rng.random((count, self.width)))

    def decode_genes(self, genes: Genes) -> NDArray[Any]:
        if self.step:  # round to the decimals of `low` and `step`, so that 3 steps of 0.1 are 0.3
            values = np.round(self.bounds[0] + genes * float(self.step), self._decimal_count)
            return np.clip(values, *self.bounds)
        return self.at(genes / self.limits[1]) if self.bits else genes.astype(np.float64)

    def encode_values(self, values: Any) -> Genes:
        values = super().encode_values(values)
        if self.step:
            steps = (values - self.bounds[0]) / self.step
            return np.where(np.abs(steps - np.rint(steps)) < 1e-6, np.rint(steps) + 0.0, steps)
        return np.rint(self.share(values) * self.limits[1]) if self.bits else values

    def at(self, share: Genes) -> Genes:
        """Return the values at the fractions `share` of the way from `low` to `high`."""
        low, high = self.bounds
        values = low * (high / low) ** share if self.log else low + share * (high - low)
        return np.clip(values, low, high)

    def share(self, values: Genes) -> Genes:
        """Return the fractions of the way from `low` to `high` at which `values` lie."""
        low, high = self.bounds
        if self.log:
            return np.log(values / low) / (np.log(high / low) + (low == high))
        return (values - low) / (high - low + (low == high))


@dataclass(frozen=True)
class Integer(_Interval):
    """An integer from `low` to `high`, both included, or an array whose length or shape is `size`.

    With `log`, it is searched uniformly in its logarithm. With `step`, it is `low` plus a multiple
    of `step`. A bound may be infinite, or None for the same; or an array, broadcast to `size`.
    """

    low: Any
    high: Any
    size: Size = None
    log: bool = False
    step: int = 1

    def __post_init__(self) -> None:
        require_count("step", self.step)
        if self.log and self.step > 1:
            raise InputError(f"step={self.step} cannot go with log. Remove one.")
        super().__post_init__()

    def _parse_bounds(self, low: Any, high: Any) -> tuple[Any, Any]:
        low, high = self._require_order(low, high, Integral)
        if any(_MAX_EXACT_INTEGER < abs(bound) < math.inf for bound in (low, high)):
            raise InputError(f"Expected bounds within ±2**53, but got {low} and {high}.")
        return low, high

    def _compute_limits(self, low: Any, high: Any) -> tuple[float, float]:
        low, high = int(max(low, -_MAX_EXACT_INTEGER)), int(min(high, _MAX_EXACT_INTEGER))
        return low, low + (high - low) // self.step

    def sample(self, count: int, rng: np.random.Generator) -> Genes:
        if not self.log:
            return super().sample(count, rng)
        low, high = self.bounds
        values = low * ((high + 1) / low) ** rng.random((count, self.width))
        return np.minimum(np.floor(values), high)

    def decode_genes(self, genes: Genes) -> NDArray[Any]:
        values, low = genes.astype(np.int64), self.bounds[0]
        return values if self.step == 1 else low + (values - low) * self.step

    def encode_values(self, values: Any) -> Genes:
        values, low = super().encode_values(values), self.bounds[0]
        return values if self.step == 1 else low + (values - low) / self.step


def _to_decimal(number: Any) -> Decimal:
    return Decimal(repr(float(number)))


def _parse_size(name: str, size: Any) -> Size:
    """Return `size` as None, a length, or a tuple of two or more lengths."""
    if size is None:
        return None
    lengths = tuple(size) if isinstance(size, tuple | list) and size else (size,)
    for length in lengths:
        require_count(name, length)
    require_count("The number of variables", math.prod(map(int, lengths)), maximum=MAX_GENE_COUNT)
    return tuple(map(int, lengths)) if len(lengths) > 1 else int(lengths[0])


def _to_array(options: tuple[Any, ...]) -> NDArray[Any]:
    """Return `options` as numbers if they all have one numeric type, and else as objects."""
    is_numeric = set(map(type, options)) in ({bool}, {int}, {float})
    return np.array(options) if is_numeric else np.fromiter(options, object)


def _require_sequence(name: str, items: Any) -> None:
    if isinstance(items, str | set | frozenset) or not isinstance(items, Iterable):
        raise InputError(f"Expected a list of {name}, but got {items!r}.")


@dataclass(frozen=True, init=False)
class Choice(Space):
    """One of `options`, which may be any objects and have no order; or an array of `size`."""

    options: tuple[Any, ...]
    size: Size

    def __init__(self, options: Iterable[Any], size: Size = None) -> None:
        _require_sequence("options", options)
        object.__setattr__(self, "options", tuple(options))
        object.__setattr__(self, "size", _parse_size("size", size))
        if not self.options:
            raise InputError("Expected at least one option in a Choice, but got none.")

    @property
    def limits(self) -> tuple[float, float]:
        return 0, len(self.options) - 1

    @cached_property
    def _option_array(self) -> NDArray[Any]:
        return _to_array(self.options)

    def decode_genes(self, genes: Genes) -> NDArray[Any]:
        return self._option_array[genes.astype(np.intp)]

    def encode_values(self, values: Any) -> Genes:
        def encode(value: Any, depth: int) -> Any:
            return [encode(item, depth - 1) for item in value] if depth else self._find_index(value)

        return super().encode_values(encode(values, 1 + len(self.shape)))

    def _find_index(self, value: Any) -> int:
        for is_match in (lambda option: option is value, lambda option: np.all(option == value)):
            for index, option in enumerate(self.options):
                if is_match(option):
                    return index
        raise InputError(f"Expected one of {self.options!r}, but got {value!r}.")


class Box(Space):
    """An array of real numbers with separate `bounds`: `[(low, high), ...]`."""

    def __init__(self, bounds: Iterable[Any]) -> None:
        self.sides = []
        for pair in bounds:
            if not isinstance(pair, Iterable) or len(ends := tuple(pair)) != 2:
                raise InputError(f"Expected bounds as [(low, high), ...], but one is {pair!r}.")
            self.sides.append(Real(*ends))
        if not self.sides:
            raise InputError("Expected at least one pair of bounds, but got none.")
        self.size = len(self.sides)
        self.low, self.high = np.array([side.limits for side in self.sides], np.float64).T.copy()

    def __repr__(self) -> str:
        return repr([(side.low, side.high) for side in self.sides])

    @property
    def limits(self) -> tuple[Any, Any]:
        return self.low, self.high

    @property
    def infinite_bounds(self) -> tuple[Any, Any]:
        low, high = zip(*(side.infinite_bounds for side in self.sides), strict=True)
        return low, high

    @property
    def continuous(self) -> bool:
        return True

    def sample(self, count: int, rng: np.random.Generator) -> Genes:
        return np.minimum(rng.uniform(self.low, self.high, (count, self.width)), self.high)


@dataclass(frozen=True, init=False)
class Bits(Space):
    """An array of zeros and ones, whose length or shape is `n`, or `size`.

    A small `dtype` is faster, but its sums may overflow.
    """

    n: Size
    dtype: DTypeLike = np.int64

    def __init__(self, n: Size = None, dtype: DTypeLike = np.int64, *, size: Size = None) -> None:
        if (n is None) == (size is None):
            raise InputError(f"Expected either n or size for Bits, but got {n} and {size}.")
        size = _parse_size("The length of Bits", size if n is None else n)
        vars(self).update(n=size, size=size, dtype=dtype)
        try:
            is_numeric = np.dtype(self.dtype).kind in "biuf"
        except TypeError:
            is_numeric = False
        if not is_numeric:
            raise InputError(f"Expected a NumPy type of numbers as dtype, but got {self.dtype!r}.")

    @property
    def limits(self) -> tuple[float, float]:
        return 0, 1

    def decode_genes(self, genes: Genes) -> NDArray[Any]:
        return genes.astype(self.dtype)


@dataclass(frozen=True)
class Mixture(Space):
    """An array of `n` proportions, each from 0 to 1, that sum to 1."""

    n: int

    def __post_init__(self) -> None:
        require_count("The length of Mixture", self.n, minimum=2)
        object.__setattr__(self, "size", self.n)

    @property
    def limits(self) -> tuple[float, float]:
        return 0, 1

    @property
    def continuous(self) -> bool:
        return True

    def sample(self, count: int, rng: np.random.Generator) -> Genes:
        return rng.dirichlet(np.ones(self.n), count)

    def check_membership(self, genes: Genes) -> NDArray[np.bool_]:
        return super().check_membership(genes) & (np.abs(genes.sum(axis=1) - 1) <= 1e-6)

    def normalised(self, weights: Genes) -> Genes:
        """Return `weights` scaled to sum to 1 in each row. Rows that do so are unchanged."""
        weights = np.where(weights.any(axis=1, keepdims=True), weights, 1.0)
        totals = weights.sum(axis=1, keepdims=True)
        return weights / np.where(np.abs(totals - 1) < 1e-15, 1, totals)


@dataclass(frozen=True, init=False, repr=False)
class Permutation(Space):
    """An array of 0 to `n` - 1 in some order; or, given a sequence, an arrangement of its `items`.

    Items may repeat. A gene is the index of an item among the distinct ones.
    """

    n: int
    items: tuple[Any, ...] | None = None

    def __init__(self, n: Any = None, *, items: Iterable[Any] | None = None) -> None:
        if items is None and isinstance(n, Iterable):
            n, items = None, n
        if items is not None:
            _require_sequence("items", items)
            items = tuple(items.tolist() if isinstance(items, np.ndarray) else items)
            n = len(items) if n is None else n
        require_count("The length of Permutation", n, maximum=MAX_GENE_COUNT)
        try:
            counts = None if items is None else Counter(items)
        except TypeError as error:
            raise InputError(f"Expected hashable items in a Permutation: {error}.") from error
        if counts is not None and counts.total() != n:
            raise InputError(f"Expected {n} items in the Permutation, but got {counts.total()}.")
        vars(self).update(n=n, size=n, items=items, _counts=counts)

    def __repr__(self) -> str:
        return f"Permutation({f'n={self.n}' if self.items is None else list(self.items)})"

    @cached_property
    def sorted_genes(self) -> Genes:
        """The genes of any candidate, in ascending order."""
        if (counts := vars(self)["_counts"]) is None:
            return np.arange(self.n)
        return np.repeat(np.arange(len(counts)), [*counts.values()])

    @cached_property
    def _distinct_items(self) -> NDArray[Any]:
        return _to_array(tuple(dict.fromkeys(self.items or ())))

    @property
    def limits(self) -> tuple[float, float]:
        return 0, int(self.sorted_genes[-1])

    def count(self) -> float:
        if self.count_bits() >= 60:
            return math.inf
        counts = np.bincount(self.sorted_genes).tolist()
        return math.prod(map(math.comb, itertools.accumulate(counts), counts, strict=True))

    def count_bits(self) -> float:
        repeats = sum(map(math.lgamma, np.bincount(self.sorted_genes) + 1))
        return (math.lgamma(self.n + 1) - repeats) / math.log(2)

    def sample(self, count: int, rng: np.random.Generator) -> Genes:
        return rng.permuted(np.tile(self.sorted_genes, (count, 1)), axis=1)

    def decode_genes(self, genes: Genes) -> NDArray[Any]:
        indices = genes.astype(np.int64)
        return indices if self.items is None else self._distinct_items[indices]

    def encode_values(self, values: Any) -> Genes:
        if self.items is not None:
            indices = {item: index for index, item in enumerate(dict.fromkeys(self.items))}
            values = [[indices.get(item, -1) for item in row] for row in values]
        return super().encode_values(values)

    def check_membership(self, genes: Genes) -> NDArray[np.bool_]:
        return (np.sort(genes, axis=1) == self.sorted_genes).all(axis=1)


@dataclass(frozen=True)
class Subset(Space):
    """A sorted array of `k` distinct indices below `n`."""

    n: int
    k: int

    def __post_init__(self) -> None:
        require_count("n of Subset(n, k)", self.n, maximum=2**31 - 1)
        require_count("k of Subset(n, k)", self.k, maximum=min(self.n, MAX_GENE_COUNT))
        object.__setattr__(self, "size", self.k)

    @property
    def limits(self) -> tuple[float, float]:
        return 0, self.n - 1

    def count(self) -> float:
        return math.comb(self.n, self.k) if self.count_bits() < 60 else math.inf

    def count_bits(self) -> float:
        n, k = self.n, self.k
        return (math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)) / math.log(2)

    def sample(self, count: int, rng: np.random.Generator) -> Genes:
        rows = [rng.choice(self.n, self.k, replace=False) for _ in range(count)]
        return np.sort(np.reshape(rows, (count, self.k)), axis=1)

    def encode_values(self, values: Any) -> Genes:
        return np.sort(super().encode_values([[*row] for row in values]), axis=1)

    def check_membership(self, genes: Genes) -> NDArray[np.bool_]:
        return super().check_membership(genes) & np.diff(np.sort(genes, axis=1), axis=1).all(axis=1)

    def normalised(self, genes: Genes) -> Genes:
        """Return each row of `genes` sorted, with repeated indices moved to nearby free ones."""
        ranks = np.arange(self.k)
        gaps = np.maximum.accumulate(np.sort(genes, axis=1) - ranks, axis=1)
        return np.minimum(gaps, self.n - self.k) + ranks


@dataclass(frozen=True)
class When:
    """In a dict of spaces: a variable that exists only if an earlier `choice` has this `option`.

    `option` may be a list of several. Otherwise the objective's dict lacks the variable. A
    vectorized objective gets its lowest value in those rows, and should ignore it.
    """

    choice: Any
    option: Any
    space: Any
