"""A table of named numeric and categorical columns, and the format of its source file."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data import levels as spellings
from bharal.data.levels import fold_text, format_level
from bharal.errors import InputError, Notify, make_unknown_name_error

# The values of `FileFormat.units` that are not plain suffixes.
DATE = "(date)"
PERCENT = "%"
HOURS = "decimal hours"  # of clock times: 8:30 is 8.5
MINUTES = "decimal minutes"  # of a stopwatch's readings: 8:30 is 8.5, and 1:08:30 is 68.5
SECONDS = "elapsed seconds"  # of the durations that a workbook or Parquet types as such
SECONDS_PER_UNIT = {HOURS: 3600, MINUTES: 60, SECONDS: 1}
TIME_OF_DAY = "(time of day)"  # of clock times that are added to the dates of a time series


class FileFormat(NamedTuple):
    """How a training file was parsed, to resolve ambiguities in later files. None is unknown."""

    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None  # dmy or mdy
    century: int | None = None  # the first of the hundred years that a two-digit year lies in
    encoding: str | None = None
    sheet: str | None = None
    units: tuple[tuple[str, str], ...] = ()  # each column's name, and the unit in its cells
    whole_percents: bool = False  # whether 50% was read as 50, as in model format version 1
    columns: tuple[str, ...] = ()  # every column of the file, with "" for one that was left out
    target: str | None = None


Floats = NDArray[Any]  # of floating-point numbers; NumPy's stubs lose track of which


@dataclass(frozen=True)
class Text:
    """A categorical column. Each code is an index into `levels`, or -1 where missing."""

    codes: NDArray[np.int32]
    levels: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Any) -> Text:
        return replace(self, codes=self.codes[rows])

    def list_present_levels(self) -> tuple[str, ...]:
        """Return the levels that occur in at least one row."""
        return tuple(compress(self.levels, np.bincount(self.codes + 1)[1:].tolist()))

    def count_levels(self) -> dict[str, int]:
        """Return the row count of each level."""
        row_counts = np.bincount(self.codes + 1, minlength=len(self.levels) + 1)[1:]
        return dict(zip(self.levels, row_counts.tolist(), strict=True))

    def map_to_levels(self, levels: tuple[str, ...]) -> NDArray[np.int32]:
        """Return each row's index into `levels`: -1 if missing, and `len(levels)` if not found."""
        return np.array([*spellings.match_levels(self.levels, levels), -1], np.int32)[self.codes]


class Switch(Text):
    """A binary column of 0 and 1, fitted as a category. New rows may have values in between."""


Column = Floats | Text  # numbers are NaN where missing


class SourceColumns(NamedTuple):
    """Every column of the array or data frame that a table came from, in its original order."""

    names: tuple[str, ...]
    labels: tuple[int, ...] | None = None  # a data frame's integer column labels


@dataclass(frozen=True)
class Table:
    """Columns of `rows` values each. If not `named`, they are called x0, x1, ... by position."""

    columns: dict[str, Column]
    rows: int
    named: bool = True
    reading: FileFormat | None = field(default=None, metadata={"digest": False})  # of its file
    source_columns: SourceColumns | None = field(default=None, metadata={"digest": False})
    # The columns that were converted from dates to days since 1970-01-01.
    date_columns: frozenset[str] = field(default=frozenset(), metadata={"digest": False})
    # The levels of each ordered category, from the lowest to the highest.
    level_orders: Mapping[str, tuple[str, ...]] = field(
        default_factory=dict, metadata={"digest": False}
    )

    def __getitem__(self, name: str) -> Column:
        return self.columns[find_name(name, self.columns)]

    def take(self, row_indices: NDArray[Any]) -> Table:
        """Return the rows at `row_indices`."""
        columns = {name: column[row_indices] for name, column in self.columns.items()}
        return replace(self, columns=columns, rows=len(row_indices))

    def select(self, names: Iterable[str]) -> Table:
        """Return the columns `names`, in that order."""
        return replace(self, columns={name: self[name] for name in names})

    def with_categories(self, names: Iterable[str]) -> Table:
        """Return a copy in which the columns `names` are categorical."""
        converted = {find_name(name, self.columns): as_levels(self[name]) for name in names}
        return replace(self, columns=self.columns | converted)

    def find_complete_rows(self) -> NDArray[np.intp]:
        """Return the indices of the rows with no missing value."""
        is_complete = np.ones(self.rows, bool)
        for column in self.columns.values():
            is_complete &= ~find_missing(column)
        return np.flatnonzero(is_complete)


def find_missing(column: Column) -> NDArray[np.bool_]:
    """Return a mask of the missing values of `column`."""
    return column.codes < 0 if isinstance(column, Text) else np.isnan(column)


def as_levels(column: Column) -> Text:
    """Return `column` as categorical. Numbers become levels such as `3`, in ascending order."""
    if isinstance(column, Text):
        return column
    values = np.unique(column[~np.isnan(column)])
    codes = np.where(np.isnan(column), -1, values.searchsorted(column)).astype(np.int32)
    return Text(codes, tuple(map(format_level, values.tolist())))


def match_name(name: str, names: Iterable[str]) -> str | None:
    """Return `name` if in `names`, else the only one equal but for case and whitespace, or None."""
    if name in names:
        return name
    matches = [other for other in names if fold_text(other) == fold_text(name)]
    return matches[0] if len(matches) == 1 else None


def find_name(name: str, columns: Iterable[str]) -> str:
    """As `match_name`, but raise `InputError` if none of `columns` matches `name`."""
    if (match := match_name(name, columns)) is None:
        raise make_unknown_name_error("column", name, columns)
    return match


def require_distinct(names: Iterable[str]) -> None:
    """Refuse duplicates among the column `names`."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}. Give each its own name.")


def require_finite(label: str, column: Column) -> None:
    """Refuse a missing or infinite value in `column`, which the message calls `label`."""
    is_invalid = find_missing(column) if isinstance(column, Text) else ~np.isfinite(column)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        problem = "a missing value (NaN)" if find_missing(column)[index] else "infinity (inf)"
        raise InputError(
            f"{label} has {problem} in row {index}, counting from 0. Drop that row or fill it in."
        )


def merge_levels(name: str, column: Text, notify: Notify) -> Text:
    """Return `column` with the spellings of each level merged, as `map_spellings` decides."""
    return apply_level_mapping(column, spellings.map_spellings(name, column.count_levels(), notify))


def apply_level_mapping(column: Text, mapping: Mapping[str, str]) -> Text:
    """Return `column` with each level replaced by its entry in `mapping`, keeping their order."""
    levels = tuple(level for level in column.levels if mapping[level] == level)
    if len(levels) == len(column.levels):
        return column
    level_codes = {level: code for code, level in enumerate(levels)}
    new_codes = np.array([*(level_codes[mapping[level]] for level in column.levels), -1], np.int32)
    return Text(new_codes[column.codes], levels)


def get_values(column: Column) -> Floats:
    """Return the numbers of `column`, or its level codes if it is categorical."""
    return column.codes if isinstance(column, Text) else column
