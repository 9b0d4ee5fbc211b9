"""The conditions that rules consist of, and the rows that match them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.schema import Feature, read_feature
from bharal.data.table import Column, Table, Text, require_finite
from bharal.expression.printer import format_number, quote_level, quote_name
from bharal.models.storage import Document, read_index, read_number, require_type

_MAX_LISTED_LEVEL_COUNT = 4  # above it, a condition prints its excluded levels if they are fewer


class Condition(NamedTuple):
    """A test of one column: `above < number <= at_most`, or a level whose code is in `levels`.

    A binary column is tested by `equals` instead. A missing value matches only if `missing`. A
    level that the feature lacks never matches.
    """

    feature: Feature
    above: float = -math.inf
    at_most: float = math.inf
    levels: tuple[int, ...] = ()
    missing: bool = False
    equals: float | None = None

    @property
    def size(self) -> int:
        """The literal count: the finite bounds, or the fewer of included and excluded levels."""
        if self.feature.levels is not None:
            if self._is_level_range():
                return max(1, (self.levels[0] > 0) + (self.levels[-1] + 1 < self.feature.high))
            return max(1, min(len(self.levels), len(self.feature.levels) - len(self.levels)))
        if self.above >= self.at_most:
            return 1
        return max(1, math.isfinite(self.above) + math.isfinite(self.at_most))

    @classmethod
    def from_levels(cls, feature: Feature, codes: Sequence[int], missing: bool) -> Condition:
        """Return the narrowest test that the sorted `codes` pass: a range, if they are ordered."""
        codes = range(codes[0], codes[-1] + 1) if codes and feature.is_ordered else codes
        return cls(feature, levels=tuple(codes), missing=missing)

    def list_comparisons(self) -> list[tuple[str, float]]:
        """Return each operator and bound to test. They contradict if no number matches."""
        if self.equals is not None:
            return [("=", self.equals)]
        if self.above >= self.at_most:
            return [(">", 0.0), ("<=", 0.0)]
        pairs = (">", self.above), ("<=", self.at_most)
        return [(operator, float(bound)) for operator, bound in pairs if math.isfinite(bound)]

    def list_categories(self) -> list[str]:
        """Return the names of the matching levels."""
        return [(self.feature.levels or ())[code] for code in self.levels]

    def match_rows(self, column: Column) -> NDArray[np.bool_]:
        """Return the mask of matching rows. A text `column` must use the feature's level codes."""
        if isinstance(column, Text):
            matches_code = np.zeros(len(column.levels) + 2, bool)
            matches_code[list(self.levels)] = True
            matches_code[-1] = self.missing
            return matches_code[column.codes]
        mask = (column > self.above) & (column <= self.at_most)
        if self.equals is not None:
            mask = column == self.equals
        return mask | np.isnan(column) if self.missing else mask

    def can_match_value(self) -> bool:
        """Return whether any value that is not missing matches."""
        return self.above < self.at_most if self.feature.levels is None else bool(self.levels)

    def to_document(self) -> Document:
        """Return the fields that are set, except `feature`, as JSON."""
        omitted = (math.inf, -math.inf, None, self.feature)
        return {key: value for key, value in self._asdict().items() if value not in omitted}

    @classmethod
    def from_document(cls, document: Document, feature: Feature) -> Condition:
        """Read what `to_document` wrote for a condition on `feature`."""
        keys = document.keys() & {"above", "at_most", "equals"}
        bounds = {key: read_number(document[key]) for key in keys}
        levels = tuple(read_index(code, len(feature.levels or ())) for code in document["levels"])
        missing = require_type(document["missing"], bool)
        return cls(feature, levels=levels, missing=missing, **bounds)

    def __and__(self, other: Condition) -> Condition:
        """Return the intersection with `other`, a condition on the same column."""
        missing = self.missing and other.missing
        above, at_most = max(self.above, other.above), min(self.at_most, other.at_most)
        points = {self.equals, other.equals} - {None}
        if len(points) == 1 and (point := points.pop()) is not None and above < point <= at_most:
            return Condition(self.feature, missing=missing, equals=point)
        if above >= at_most or self.equals is not None or other.equals is not None:
            above = at_most = 0.0
        levels = tuple(code for code in self.levels if code in other.levels)
        return Condition(self.feature, above, at_most, levels, missing)

    def __str__(self) -> str:
        name, is_numeric = quote_name(self.feature.name), self.feature.levels is None
        if not (text := self._format_range(name) if is_numeric else self._format_levels(name)):
            return f"{name} is missing"
        return f"({text} or is missing)" if self.missing else text

    def _format_range(self, name: str) -> str:
        if self.equals is not None:
            return f"{name} = {format_number(self.equals)}"
        if self.above >= self.at_most:
            return ""
        lower = format_number(self.above) if self.above > -math.inf else None
        if self.at_most == math.inf:
            return f"{name} > {lower}" if lower else f"{name} is not missing"
        return f"{lower} < " * bool(lower) + f"{name} <= {format_number(self.at_most)}"

    def _is_level_range(self) -> bool:
        """Return whether the condition admits consecutive levels of an ordered category."""
        codes = self.levels
        is_consecutive = bool(codes) and codes == tuple(range(codes[0], codes[-1] + 1))
        return self.feature.is_ordered and is_consecutive

    def _format_levels(self, name: str) -> str:
        included = [*map(quote_level, self.list_categories())]
        if len(included) <= 1:
            return "".join(f"{name} = {level}" for level in included)
        if self._is_level_range() and len(included) < self.feature.high:
            if self.levels[-1] + 1 == self.feature.high:
                return f"{name} >= {included[0]}"
            return f"{included[0]} <= " * (self.levels[0] > 0) + f"{name} <= {included[-1]}"
        levels = enumerate(self.feature.levels or ())
        excluded = [quote_level(level) for code, level in levels if code not in self.levels]
        if len(included) <= max(_MAX_LISTED_LEVEL_COUNT, len(excluded)):
            return f"{name} in {{{', '.join(included)}}}"
        exceptions = f" other than {{{', '.join(excluded)}}}" if excluded else ""
        return f"{name} is a known value{exceptions}"


Conditions = tuple[Condition, ...]


def read_columns(table: Table, features: list[Feature]) -> dict[str, Column]:
    """Return the columns of `features` by name. Missing values are allowed, but not infinities."""
    columns = {feature.name: read_feature(table, feature) for feature in features}
    for name, column in columns.items():
        if not isinstance(column, Text) and np.isinf(column).any():
            require_finite(f"Column {name!r}", np.where(np.isnan(column), 0, column))
    return columns


def match_conditions(
    conditions: Iterable[Condition], columns: dict[str, Column], row_count: int
) -> NDArray[np.bool_]:
    """Return the mask of the rows of `columns` that match all `conditions`."""
    mask = np.ones(row_count, bool)
    for condition in conditions:
        mask &= condition.match_rows(columns[condition.feature.name])
    return mask


def find_first_matches(
    rules: Sequence[Conditions], columns: dict[str, Column], row_count: int
) -> NDArray[np.intp]:
    """Return each row's index of the first of `rules` that matches. The last matches every row."""
    is_unmatched = np.ones(row_count, bool)
    indices = np.zeros(row_count, np.min_scalar_type(len(rules)))  # a narrow type is faster
    for conditions in rules[:-1]:
        is_unmatched &= ~match_conditions(conditions, columns, row_count)
        indices += is_unmatched
    return indices.astype(np.intp)
