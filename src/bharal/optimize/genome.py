"""The encoding of a user's space as one row of genes, and its map to the unit cube."""

import itertools
import math
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.errors import InputError, make_unknown_name_error, require_count
from bharal.ga.genes import Genes
from bharal.optimize.overflow import CheckedArray, can_overflow
from bharal.optimize.spaces import (
    MAX_GENE_COUNT,
    Bits,
    Box,
    Choice,
    Integer,
    Mixture,
    Permutation,
    Real,
    Space,
    Subset,
    When,
)
from bharal.runtime.kernels.jit import kernel
from bharal.runtime.kernels.selection import Indices

# For kernels: each gene's kind, its search interval, and the genes `start:stop` of its variable.
_GENE = np.dtype(
    [("kind", np.int64), ("low", float), ("high", float), ("start", np.int64), ("stop", np.int64)],
    align=True,
)


class GeneKind(IntEnum):
    """The type of a gene. Real kinds come first, then integer kinds, then unordered ones."""

    REAL = 0
    LOG_REAL = 1
    INTEGER = 2
    LOG_INTEGER = 3
    BIT = 4
    CHOICE = 5
    PERMUTATION = 6
    SUBSET = 7


class GenomeVariable(NamedTuple):
    """A variable, and the slice of a row that holds its genes."""

    name: Any
    space: Space
    span: slice


class Genome:
    """The concatenated genes of one `space`, or of a dict of them."""

    def __init__(self, space: Any) -> None:
        self.is_named = isinstance(space, Mapping)
        spaces = dict(space) if self.is_named else {"x": space}
        if not spaces:
            raise InputError("Expected at least one variable, but got an empty dict.")
        self.conditions = {name: when for name, when in spaces.items() if isinstance(when, When)}
        spaces |= {name: when.space for name, when in self.conditions.items()}
        spaces = {k: _parse_space(v, k if self.is_named else None) for k, v in spaces.items()}
        ends = [0, *itertools.accumulate(space.width for space in spaces.values())]
        spans = itertools.starmap(slice, itertools.pairwise(ends))
        self.variables = list(map(GenomeVariable, spaces, spaces.values(), spans, strict=True))
        self.width: int = ends[-1]
        require_count("The number of variables", self.width, maximum=MAX_GENE_COUNT)
        self._by_name = {variable.name: variable for variable in self.variables}
        self._enabling_genes = {name: self._encode_condition(name) for name in self.conditions}
        roots = (name for name in spaces if name not in self.conditions)
        self.candidate_count = math.prod(map(self._count_candidates, roots))
        self._normalized = [
            (space, span)
            for _, space, span in self.variables
            if isinstance(space, Mixture | Subset)
        ]
        self._checked_names = {name for name in spaces if _needs_overflow_check(spaces[name])}

        self.layout = np.zeros(self.width, _GENE)
        self.is_infinite = np.zeros((2, self.width), bool)  # of the lower and the upper bounds
        for _, space, span in self.variables:
            genes = self.layout[span]
            genes["kind"], genes["start"], genes["stop"] = _get_kind(space), span.start, span.stop
            genes["low"], genes["high"] = space.limits
            self.is_infinite[0, span], self.is_infinite[1, span] = space.infinite_bounds
        self.bounds = np.array([self.layout["low"], self.layout["high"]])
        self.wide_indices = np.empty(0, np.intp)  # the genes whose interval is not their bounds
        self.kinds = kinds = self.layout["kind"]
        self.is_log = np.isin(kinds, (GeneKind.LOG_REAL, GeneKind.LOG_INTEGER))
        self._log_indices = np.flatnonzero(self.is_log)
        is_variable = self.layout["low"] < self.layout["high"]
        self.real_indices = np.flatnonzero(is_variable & (kinds < GeneKind.INTEGER))
        self.numeric_indices = np.flatnonzero(is_variable & (kinds < GeneKind.BIT))
        self.real_count = len(self.real_indices)
        self.is_all_real = self.real_count == is_variable.sum() > 0
        self.is_all_numeric = len(self.numeric_indices) == is_variable.sum() > 0
        self.dtype: type = np.float64
        if len(spaces) == 1 and kinds[0] in (GeneKind.BIT, GeneKind.PERMUTATION):
            self.dtype = np.uint8 if kinds[0] == GeneKind.BIT else np.int32

    def set_intervals(self, indices: Indices, intervals: Floats) -> None:
        """Search the genes at `indices` from `intervals[0]` to `intervals[1]`."""
        self.wide_indices = indices
        self.layout["low"][indices], self.layout["high"][indices] = intervals

    def is_wide(self, span: slice) -> bool:
        """Return whether some gene in `span` has a search interval other than its bounds."""
        return bool(((self.wide_indices >= span.start) & (self.wide_indices < span.stop)).any())

    def sample(self, row_count: int, rng: np.random.Generator, expansion: float = 0.0) -> Genes:
        """Return `row_count` random rows. Wide intervals gain `expansion` widths on each side."""
        if not len(self.wide_indices):
            return self._join([space.sample(row_count, rng) for _, space, _ in self.variables])
        layout = self.layout.copy()
        if expansion:
            margin = np.ceil(expansion * (layout["high"] - layout["low"]))
            layout["low"] = np.maximum(layout["low"] - margin, self.bounds[0])
            layout["high"] = np.minimum(layout["high"] + margin, self.bounds[1])
        genes = np.empty((row_count, self.width))
        _map_from_unit(rng.random(genes.shape), layout, genes)
        for _, space, span in self.variables:
            if not self.is_wide(span):
                genes[:, span] = space.sample(row_count, rng)
        return genes

    def canonicalize(self, genes: Genes) -> Genes:
        """Return `genes` with valid mixtures and subsets, and absent variables at placeholders."""
        for space, span in self._normalized:
            genes = genes.copy()
            genes[:, span] = space.normalised(genes[:, span])
        if not self.conditions:
            return genes
        if len(self.wide_indices):  # a placeholder is the lower bound, which may be far outside
            genes = np.where(genes == self.bounds[0], self.layout["low"], genes)
        return self._reset_absent(genes)

    def find_absent(self, genes: Genes) -> dict[Any, NDArray[np.bool_]]:
        """Return which rows lack each conditional variable. `genes` may end after the choices."""
        is_absent: dict[Any, NDArray[np.bool_]] = {}
        for name, when in self.conditions.items():
            if (index := self._by_name[when.choice].span.start) < genes.shape[1]:
                is_disabled = ~np.isin(genes[:, index], self._enabling_genes[name])
                is_absent[name] = is_disabled | is_absent.get(when.choice, False)
        return is_absent

    def mask_absent(self, genes: Genes) -> Floats:
        """Return a float64 copy of `genes`, with NaN for the variables that a row lacks."""
        masked = genes.astype(np.float64)
        for name, is_absent in self.find_absent(genes).items():
            masked[is_absent, self._by_name[name].span] = np.nan
        return masked

    def decode_batch(self, genes: Genes, check_overflow: bool = False) -> Any:
        """Return the argument of a vectorized objective. It shares no memory with `genes`.

        With `check_overflow`, arithmetic on its integer arrays raises an error on overflow.
        """
        columns = {}
        for name, space, span in self.variables:
            values = space.decode_genes(genes[:, span])
            if check_overflow and name in self._checked_names:
                values = values.view(CheckedArray)
            columns[name] = values.reshape(len(values), *space.shape)
        return columns if self.is_named else columns["x"]

    def decode(self, genes: Genes, check_overflow: bool = False) -> Any:
        """Return the objective's argument for each row of `genes`, with Python's own scalars."""
        batch = self.decode_batch(genes, check_overflow)
        if not self.is_named:
            return batch if batch.ndim > 1 else batch.tolist()
        columns = [column if column.ndim > 1 else column.tolist() for column in batch.values()]
        candidates = [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
        for name, is_absent in self.find_absent(genes).items():
            for row in np.flatnonzero(is_absent):
                del candidates[row][name]
        return candidates

    def encode(self, candidates: Iterable[Any]) -> Genes:
        """Return the genes of `candidates`. Raise `InputError` for one outside the space."""
        if not (candidates := list(candidates)):
            return np.empty((0, self.width), self.dtype)
        blocks: list[Genes] = []
        for name, space, _ in self.variables:
            try:
                values = self._get_column(name, candidates, blocks) if self.is_named else candidates
                with np.errstate(all="ignore"):
                    blocks.append(space.encode_values(values).reshape(len(values), space.width))
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise InputError(
                    f"Expected a list of candidates with {name} in {space}, but got "
                    f"{candidates[:2]!r}: {error}"
                ) from error
            if not (is_valid := space.check_membership(blocks[-1])).all():
                actual = values[is_valid.argmin()]
                raise InputError(f"Expected {name} in {space}, but got {actual!r}.")
        return self._reset_absent(self._join(blocks))

    def from_unit(self, points: Floats) -> Genes:
        """Return the genes at `points` of the unit cube. Each integer gets an equal interval."""
        genes = np.empty(points.shape)
        _map_from_unit(points, self.layout, genes)
        return genes

    def to_unit(self, genes: Genes) -> Floats:
        """Return the points of the unit cube for `genes`, clipped to their search intervals."""
        values, low, high = genes.astype(float), self.layout["low"].copy(), self.layout["high"]
        if len(self.wide_indices):
            values = values.clip(low, high)
        is_discrete = self.kinds >= GeneKind.INTEGER
        values, high = values + is_discrete / 2, high + is_discrete
        for array in (values, low, high):
            array[..., self._log_indices] = np.log(array[..., self._log_indices])
        return (values - low) / np.where(high > low, high - low, 1)

    def _join(self, blocks: list[Genes]) -> Genes:
        return np.concatenate(blocks, axis=1).astype(self.dtype)

    def _reset_absent(self, genes: Genes) -> Genes:
        """Give absent variables their placeholders, so that equal candidates have equal genes."""
        genes = genes.copy()
        for name, is_absent in self.find_absent(genes).items():
            _, space, span = self._by_name[name]
            genes[is_absent, span] = _make_placeholder(space)
        return genes

    def _get_column(self, name: Any, candidates: list[Any], blocks: list[Genes]) -> list[Any]:
        """Return each candidate's value of `name`. `blocks` has the earlier variables' genes."""
        if name not in self.conditions:
            return [candidate[name] for candidate in candidates]
        space = self._by_name[name].space
        [placeholder] = space.decode_genes(_make_placeholder(space)[None])
        placeholder = placeholder.reshape(space.shape)[()]
        pairs = zip(candidates, self.find_absent(np.concatenate(blocks, axis=1))[name], strict=True)
        return [placeholder if is_absent else candidate[name] for candidate, is_absent in pairs]

    def _count_candidates(self, name: Any) -> float:
        """Count the joint values of the variable `name` and of all that depend on it."""
        value_count = self._by_name[name].space.count()
        dependents = [other for other, when in self.conditions.items() if when.choice == name]
        if not dependents:
            return value_count
        counts = [(self._count_candidates(key), self._enabling_genes[key]) for key in dependents]
        return sum(
            math.prod(candidate_count for candidate_count, options in counts if option in options)
            for option in range(int(value_count))
        )

    def _encode_condition(self, name: Any) -> list[float]:
        """Return the genes of the options for which the variable `name` exists."""
        when = self.conditions[name]
        if when.choice not in self._by_name:
            raise make_unknown_name_error("variable", when.choice, map(str, self._by_name))
        _, choice, span = self._by_name[when.choice]
        is_earlier = span.start < self._by_name[name].span.start
        if not (isinstance(choice, Choice) and choice.size is None and is_earlier):
            raise InputError(
                f"{name!r} depends on {when.choice!r}, which must be one Choice, named before it."
            )
        options = when.option if isinstance(when.option, list | set) else [when.option]
        return choice.encode_values(options).ravel().tolist()


@kernel
def _map_from_unit(points: Floats, layout: Genes, genes: Genes) -> None:
    for row in range(len(points)):
        for column in range(len(layout)):
            gene, fraction = layout[column], points[row, column]
            if gene.kind == GeneKind.REAL:
                value = gene.low + fraction * (gene.high - gene.low)
            elif gene.kind == GeneKind.LOG_REAL:
                value = gene.low * (gene.high / gene.low) ** fraction
            elif gene.kind == GeneKind.LOG_INTEGER:
                value = np.floor(gene.low * ((gene.high + 1) / gene.low) ** fraction)
            else:
                value = gene.low + np.floor(fraction * (gene.high - gene.low + 1))
            genes[row, column] = min(value, gene.high) if value > gene.low else gene.low


def _parse_space(space: Any, name: Any) -> Space:
    if isinstance(space, Space):
        return space
    if hasattr(space, "lb") and hasattr(space, "ub"):  # SciPy's `Bounds`
        return Real(space.lb, space.ub)
    if isinstance(space, Iterable) and not isinstance(space, str | Mapping):
        items = list(space)
        is_pair = isinstance(space, tuple) and len(items) == 2
        is_interval = is_pair and all(item is None or np.isscalar(item) for item in items)
        return Real(*items) if is_interval else Box(items)
    raise InputError(
        f"Expected {'the space' if name is None else repr(name)} to be [(low, high), ...], Real, "
        f"Integer, Choice, Bits, Permutation, Subset or Mixture, but got {space!r}."
    )


def _make_placeholder(space: Space) -> Genes:
    if isinstance(space, Permutation):
        return space.sorted_genes
    if isinstance(space, Subset):
        return np.arange(space.width)
    return np.full(space.width, 1 / space.width if isinstance(space, Mixture) else space.limits[0])


def _needs_overflow_check(space: Space) -> bool:
    if isinstance(space, Integer):
        return can_overflow(float(np.abs(space.bounds).max()), space.width)
    if isinstance(space, Choice) and all(type(option) is int for option in space.options):
        magnitude = max(map(abs, space.options))
        return magnitude < 2**63 and can_overflow(magnitude, space.width)
    return False


def _get_kind(space: Space) -> GeneKind:
    if space.continuous:
        return GeneKind.LOG_REAL if getattr(space, "log", False) else GeneKind.REAL
    if isinstance(space, Integer) and space.log:
        return GeneKind.LOG_INTEGER
    kinds = {Bits: GeneKind.BIT, Choice: GeneKind.CHOICE, Permutation: GeneKind.PERMUTATION}
    return (kinds | {Subset: GeneKind.SUBSET}).get(type(space), GeneKind.INTEGER)
