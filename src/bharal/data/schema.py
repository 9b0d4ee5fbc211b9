"""A model's training columns, and reading the same columns from new data."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data import table as tables
from bharal.data.conversion import as_table, is_clock_time, parse_clock_times, parse_iso_date
from bharal.data.levels import BOOLEAN_VALUES, MISSING_TOKENS, fold_text
from bharal.data.table import (
    Column,
    FileFormat,
    Floats,
    SourceColumns,
    Table,
    Text,
    as_levels,
    match_name,
)
from bharal.errors import InputError, make_unknown_name_error

MAX_LEVEL_COUNT = 1000  # of a category in a formula
MAX_VERTEX_COUNT = 2**22  # in addition to the table's rows


class Feature(NamedTuple):
    """A training column: numeric from `low` to `high`, or categorical with `levels`.

    If the levels are ordered, `low` and `high` are their ranks: 1 and their count.
    """

    name: str
    levels: tuple[str, ...] | None = None
    low: float = 0.0
    high: float = 0.0

    @property
    def is_binary(self) -> bool:
        """Whether the column had the numbers 0 and 1, and was fitted as a category."""
        return self.levels == ("0", "1") and self.high == 1

    @property
    def is_ordered(self) -> bool:
        """Whether the column is numeric, or its `levels` run from the lowest to the highest."""
        return self.levels is None or (self.low, self.high) == (1, len(self.levels))


class Input(NamedTuple):
    """A variable of a formula: a numeric feature, or the indicator of one `level` of a category."""

    feature: Feature
    level: int | None = None

    @property
    def category(self) -> str | None:
        """The level for which this indicator is 1, or None for a numeric feature."""
        return None if self.level is None else (self.feature.levels or ())[self.level]

    @property
    def name(self) -> str:
        """The printed name, such as `height` or `sex=male`."""
        return self.feature.name + ("" if self.category is None else f"={self.category}")


@dataclass(frozen=True)
class Schema:
    """The training columns, in order."""

    features: tuple[Feature, ...]
    named: bool = True
    reading: FileFormat | None = field(default=None, metadata={"digest": False})
    # The columns with no missing value in training; and those with more levels than their feature
    # lists, for which a new level is treated as a rare one.
    complete: tuple[str, ...] = field(default=(), metadata={"digest": False})
    abridged: tuple[str, ...] = field(default=(), metadata={"digest": False})
    source_columns: SourceColumns | None = field(default=None, metadata={"digest": False})

    @classmethod
    def from_table(cls, table: Table, features: Iterable[Feature] | None = None) -> Schema:
        """Describe a training `table`. A job may pass `features` that list fewer levels."""
        full = {name: _describe_column(name, column) for name, column in table.columns.items()}
        features = tuple(full.values() if features is None else features)
        complete = tuple(name for name in full if not tables.find_missing(table[name]).any())
        abridged = tuple(
            name
            for name, levels, *_ in features
            if {*(full[name].levels or ())} - {*(levels or ())}
        )
        is_redundant = table.source_columns == SourceColumns(tuple(full))
        source = None if is_redundant else table.source_columns
        return cls(features, table.named, table.reading, complete, abridged, source)

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        """One input for a numeric feature or one with two levels; otherwise one for each level."""
        inputs = []
        for feature in self.features:
            if feature.levels is None:
                inputs.append(Input(feature))
            else:
                first = 1 if len(feature.levels) == 2 else 0
                inputs += [Input(feature, level) for level in range(first, len(feature.levels))]
        return tuple(inputs)

    @property
    def source_names(self) -> tuple[str, ...]:
        """The names of all columns of the training file or data frame, if they were recorded."""
        if self.reading and self.reading.columns:
            return self.reading.columns
        return self.source_columns.names if self.source_columns else ()

    def align(self, data: Any) -> Table:
        """Return `data` as a table whose columns have their training names.

        Columns are matched by name, or by integer label, if both sides have them. Otherwise they
        are matched by position: against all training columns, or against the inputs alone.
        """
        table = as_table(data)
        input_names = tuple(feature.name for feature in self.features)
        source = self.source_columns or SourceColumns(input_names)
        if table.named and (self.named or not set(source.names).isdisjoint(table.columns)):
            return table
        labels = table.source_columns.labels if table.source_columns else None
        columns = list(table.columns.values())
        if labels and source.labels and _should_match_labels(labels, source.labels):
            label_of = dict(zip(source.names, source.labels, strict=True))
            column_of = dict(zip(labels, columns, strict=True))
            for label in (label_of[name] for name in input_names):
                if label not in column_of:
                    raise make_unknown_name_error("column", label, map(str, labels))
            columns = [column_of[label_of[name]] for name in input_names]
        names = input_names if len(columns) == len(input_names) else source.names
        if len(columns) != len(names):
            raise InputError(
                f"Expected {len(names)} columns ({', '.join(names[:10])}), but got {len(columns)}."
            )
        return replace(table, columns=dict(zip(names, columns, strict=True)), named=True)


def _should_match_labels(labels: tuple[int, ...], training_labels: tuple[int, ...]) -> bool:
    """Return False if the labels differ and either side has the default labels 0, 1, ...

    Such a data frame merely wraps an array, so its labels are positions.
    """
    is_default = any(side == tuple(range(len(side))) for side in (labels, training_labels))
    return not is_default or set(training_labels) <= set(labels)


def read_feature(table: Table, feature: Feature) -> Column:
    """Return the column of `feature` in `table`. A category is coded by the feature's levels."""
    if feature.levels is None:
        return read_numbers(table, feature)
    return Text(as_levels(table[feature.name]).map_to_levels(feature.levels), feature.levels)


def read_numbers(table: Table, feature: Feature) -> Floats:
    """Return the values of a numeric or binary `feature` in `table`, parsing any text."""
    column = table[feature.name]
    if isinstance(column, Text):
        present = set(column.list_present_levels())
        try:
            values = [parse_number(level) if level in present else 0.0 for level in column.levels]
        except ValueError as error:
            raise InputError(
                f"Column {feature.name!r} held numbers in training, but has text such as {error}."
            ) from None
        return np.array([*values, np.nan])[column.codes]
    return column


def parse_number(text: str) -> float:
    """Parse a cell of a numeric column that pandas left as text, such as `?`, a date or a time.

    A missing-value token gives NaN. Anything else raises a `ValueError` that quotes `text`.
    """
    with suppress(ValueError):
        folded = fold_text(text)
        return np.nan if folded in MISSING_TOKENS else float(BOOLEAN_VALUES.get(folded, text))
    with suppress(ValueError):
        return parse_iso_date(text)
    if is_clock_time(text):
        return float(parse_clock_times([text], tables.HOURS)[0][0])
    raise ValueError(repr(text))


def find_unseen_rows(column: Column) -> NDArray[np.bool_]:
    """Return a mask of the levels not seen in training, in a `column` from `read_feature`."""
    if isinstance(column, Text):
        return column.codes == len(column.levels)
    return np.zeros(len(column), bool)


def get_unseen_level(table: Table, feature: Feature, row_index: int) -> str:
    """Return the level of `feature` that `table` has at `row_index`."""
    column = as_levels(table[feature.name][row_index : row_index + 1])
    return column.levels[column.codes[0]]


def require_seen(table: Table, feature: Feature, column: Column) -> None:
    """Refuse a level not seen in training, in a `column` from `read_feature`."""
    if (is_unseen := find_unseen_rows(column)).any():
        index = int(is_unseen.argmax())
        level = get_unseen_level(table, feature, index)
        error = make_unknown_name_error("level", level, feature.levels or ())
        remedy = " To fit it as a number, give it a range." if feature.is_binary else ""
        raise InputError(
            f"Column {feature.name!r} has a level that training never saw, in row {index}, "
            f"counting from 0. {error}{remedy}"
        )


def encode_inputs(table: Table, inputs: Iterable[Input], unseen: str = "error") -> list[Floats]:
    """Return the finite values of `inputs`. With `unseen="error"`, refuse unseen levels."""
    columns: dict[str, Column] = {}
    encoded = []
    for feature, level in inputs:
        if feature.name not in columns:
            columns[feature.name] = _read_valid_feature(table, feature, unseen)
        column = columns[feature.name]
        encoded.append((column.codes == level) * 1.0 if isinstance(column, Text) else column)
    return encoded


def read_level_codes(table: Table, feature: Feature, unseen: str = "error") -> NDArray[np.int32]:
    """Return each row's index into the levels of `feature`, or their count for an unseen level."""
    return as_levels(_read_valid_feature(table, feature, unseen)).codes


def _read_valid_feature(table: Table, feature: Feature, unseen: str) -> Column:
    column = read_feature(table, feature)
    tables.require_finite(f"Column {feature.name!r}", column)
    if unseen == "error":
        require_seen(table, feature, column)
    return column


def find_out_of_range_rows(table: Table, features: Iterable[Feature]) -> NDArray[np.bool_]:
    """Return a mask of the rows in which one of `features` is outside its training range."""
    is_outside = np.zeros(table.rows, bool)
    for feature in features:
        if feature.levels is None:
            column = read_numbers(table, feature)
            is_outside |= (column < feature.low) | (column > feature.high)
    return is_outside


def _describe_column(name: str, column: Column) -> Feature:
    if isinstance(column, Text):
        is_binary = isinstance(column, tables.Switch)
        return Feature(name, column.list_present_levels(), 0.0, float(is_binary))
    if not len(finite := column[np.isfinite(column)]):
        return Feature(name)
    return Feature(name, None, float(finite.min()), float(finite.max()))


class InterpolationVertices(NamedTuple):
    """Rows whose binary features are all 0 or 1, of which a table's rows are weighted sums.

    The original rows come first. A row with a value such as 0.3 has a copy for the upper level. A
    value such as 2 is an unseen level, since it could be a third category as well as a larger dose.
    """

    table: Table
    row_indices: NDArray[np.intp]  # the original row that each vertex contributes to
    weights: Floats

    def interpolate(self, values: Floats) -> Floats:
        """Return each original row's weighted sum of the vertices' `values`."""
        return np.bincount(self.row_indices, self.weights * values)


def read_lower_vertex(table: Table, feature: Feature) -> Column:
    """As `read_feature`, but a binary `feature` between 0 and 1 is read as 0."""
    if feature.is_binary:
        values = read_numbers(table, feature)
        table = Table({feature.name: np.where(_is_between(values), 0.0, values)}, table.rows)
    return read_feature(table, feature)


def _is_between(values: Floats) -> NDArray[np.bool_]:
    return (values > 0) & (values < 1)


def build_interpolation_vertices(
    table: Table, features: Iterable[Feature]
) -> InterpolationVertices | None:
    """Return the vertices of `table`, or None if no binary feature lies strictly inside (0, 1)."""
    present = {name: f for f in features if (name := match_name(f.name, table.columns))}
    values = {name: read_numbers(table, f) for name, f in present.items() if f.is_binary}
    masks = {name: mask for name in values if (mask := _is_between(values[name])).any()}
    if not masks:
        return None
    extra_vertex_count = (2.0 ** np.sum([*masks.values()], axis=0) - 1).sum()
    if extra_vertex_count > max(MAX_VERTEX_COUNT, 3 * table.rows):
        raise InputError(
            f"The columns {', '.join(map(repr, masks))} had only 0 and 1 in training, and too "
            "many of them lie between those at once. Predict fewer rows at a time, or give 0 or 1."
        )
    row_indices, weights = np.arange(table.rows), np.ones(table.rows)
    columns: dict[str, Floats] = {}
    for name, mask in masks.items():
        copied = np.flatnonzero(mask[row_indices])
        fractions = values[name][row_indices[copied]]
        columns = {key: np.concatenate([column, column[copied]]) for key, column in columns.items()}
        lower = np.where(mask, 0.0, values[name])[row_indices]
        columns[name] = np.concatenate([lower, np.ones(len(copied))])
        weights = np.concatenate([weights, weights[copied] * fractions])
        weights[copied] *= 1 - fractions
        row_indices = np.concatenate([row_indices, row_indices[copied]])
    vertices = table.select(present).take(row_indices)
    vertices = replace(vertices, columns=vertices.columns | columns)
    return InterpolationVertices(vertices, row_indices, weights)
