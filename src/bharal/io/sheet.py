"""A table's unparsed cells under their column names. A column is typed when it is requested."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import polars as pl

from bharal.data import table
from bharal.data.levels import BOOLEAN_VALUES, format_level, match_levels
from bharal.data.schema import Feature, Schema
from bharal.data.table import HOURS, MINUTES, SECONDS, Column, FileFormat, Floats, Table, Text
from bharal.errors import InputError, Notify
from bharal.export.excel import format_column_letters
from bharal.io import parsing
from bharal.io.layout import IndexArray
from bharal.io.parsing import SAMPLE_ROW_COUNT, NumericColumn
from bharal.io.source import ReadOptions
from bharal.io.workbooks import UNCOMPUTED

_FORMULA_ERRORS = [*"#DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC!".split(), UNCOMPUTED]
_SERIAL_DATE_OF_EPOCH = 25_569  # 1970-01-01, as a spreadsheet counts days
_SERIAL_DATE_MARGIN = 3653  # days; ten years
_TIME_NOTICES = {
    HOURS: "holds clock times, which are taken in hours: 8:30 is 8.5",
    MINUTES: "holds times as m:ss, which are taken in minutes: 8:30 is 8.5",
    SECONDS: "holds durations, which are taken in seconds",
}


@dataclass(frozen=True)
class Sheet:
    """The cells of a table: text, or numbers if the file stores them as such."""

    source_name: str
    options: ReadOptions
    schema: Schema | None  # of the model that the file is read for
    notify: Notify
    cells: pl.DataFrame
    line_numbers: IndexArray
    base_format: FileFormat  # what is known before any column is parsed
    nominal_columns: frozenset[str] = frozenset()  # declared as categorical by the file
    weights: Floats | None = None
    has_header: bool = True
    typed_numbers: pl.DataFrame | None = None  # the cells that a workbook stores as numbers
    duration_columns: frozenset[str] = frozenset()  # stored as durations, and now in seconds
    quoted: pl.DataFrame | None = None  # whether each cell of a text file was quoted
    column_indices: dict[str, int] = field(default_factory=dict)  # in the file
    row_positions: tuple[IndexArray, int] | None = None  # indices and count, with non-data rows
    _units: dict[str, str] = field(default_factory=dict)
    _date_orders: set[str] = field(default_factory=set)
    _notices: set[str] = field(default_factory=set)

    @property
    def column_names(self) -> list[str]:
        """The column names, in file order."""
        return self.cells.columns

    def copy_without_notices(self) -> Sheet:
        """Return a copy for trial reads, which emit no notice and do not affect `get_reading`."""
        return replace(self, notify=lambda _: None, _units={}, _date_orders=set(), _notices=set())

    def get_reading(self, target: str) -> FileFormat:
        """Return the format of the columns read so far, to store with a model of `target`."""
        names = {self.column_indices.get(name, i): name for i, name in enumerate(self.column_names)}
        inferred_order = min(self._date_orders) if len(self._date_orders) == 1 else None
        return self.base_format._replace(
            decimal=self._decimal_resolver.used_mark,
            dates=self.options.date_order or inferred_order,
            century=self.options.pivot_year,
            units=tuple(self._units.items()),
            columns=tuple(names.get(index, "") for index in range(max(names) + 1)),
            target=target,
        )

    def find_column(self, name: str) -> str:
        """Return this file's spelling of the column `name`."""
        try:
            return table.find_name(name, self.column_names)
        except InputError as error:
            raise InputError(f"{self.source_name}: {error}") from None

    def find_feature(self, name: str) -> str:
        """Return the column of the training feature `name`, by position if there is no header."""
        if self.has_header:
            return self.find_column(name)
        if name not in (training_names := self._infer_training_names()):
            raise InputError(f"{self.source_name} has no header, and no column for {name!r}.")
        return self.column_names[training_names.index(name)]

    def read_table(self, names: Iterable[str]) -> Table:
        """Return the columns `names`, with inferred types."""
        columns = {name: self.read_column(self.find_column(name)) for name in names}
        return Table(columns, len(self.line_numbers), self.has_header)

    def read_features(self, features: Iterable[Feature]) -> Table:
        """Return the columns of `features`, with the types and units of training."""
        columns: dict[str, Column] = {}
        for feature in features:
            name = self.find_feature(feature.name)
            if feature.levels is None or feature.is_binary:
                columns[feature.name] = self._read_numeric_feature(name, feature)
            else:
                columns[feature.name] = self._read_categorical_feature(name, feature.levels)
        return Table(columns, len(self.line_numbers))

    def read_column(self, name: str) -> Column:
        """Return column `name` as numbers, or as text if it is categorical or has dates."""
        if name in self.nominal_columns or self.contains_dates(name):
            return self.read_text(name)
        parsed = self._parse_column(name)
        return self.read_text(name) if parsed.is_categorical() else self._to_floats(name, parsed)

    def read_categories(self, name: str) -> Text:
        """Return column `name` as categories. Numeric levels are in numeric order."""
        parsed = None if name in self.nominal_columns else self._parse_column(name)
        if parsed is None or parsed.is_text.any() or parsed.unit not in ("", SECONDS):
            return self.read_text(name)
        return table.as_levels(parsed.values.to_numpy())

    def read_numbers(self, name: str) -> Floats:
        """Return column `name` as numbers. Dates become days since 1970, and TRUE is 1."""
        cells = self.cells[name]
        if self.contains_dates(name) or self._contains_periods(name):
            self._units[name] = table.DATE
            with self._locate_errors(name):
                days, order = parsing.parse_dates(cells, self.options, self._training_format)
            self._date_orders.update([order] if order else [])
            return days
        parsed = self._parse_column(name)
        if parsed.is_text.any():
            booleans = cells.str.to_lowercase().replace_strict(BOOLEAN_VALUES, default=None)
            is_text = parsed.is_text & booleans.is_null()
            parsed = parsed._replace(values=parsed.values.fill_null(booleans), is_text=is_text)
        return self._to_floats(name, parsed)

    def read_time_of_day(self, name: str) -> Floats:
        """Return the clock times of column `name` as fractions of a day, to add to dates."""
        parsed = parsing.parse_clock_column(self._as_text(name), HOURS)
        hours = self._to_floats(name, parsed._replace(unit=""))
        self._units[name] = table.TIME_OF_DAY
        return hours / 24

    def read_text(self, name: str, known_levels: tuple[str, ...] = ()) -> Text:
        """Return column `name` as text levels. A token in `known_levels` is never missing."""
        cells = self._mask_missing_tokens(name, known_levels)
        values = cells.drop_nulls().unique()
        self._reject_formula_errors(name, cells, values)
        levels = sorted(sorted(values.to_list()), key=str.casefold)
        codes = list(range(len(levels)))
        encoded = cells.replace_strict(levels, codes, default=-1, return_dtype=pl.Int32)
        return Text(encoded.to_numpy(), tuple(levels))

    def contains_dates(self, name: str) -> bool:
        """Return whether column `name` has dates. Recurring months or quarters are categories."""
        cells = self.cells[name]
        if self._contains_periods(name):
            return 2 * cells.n_unique() > cells.count()
        return cells.dtype == pl.String and parsing.are_dates(cells.head(10 * SAMPLE_ROW_COUNT))

    def contains_clock_times(self, name: str) -> bool:
        """Return whether column `name` has times with no date, such as 8:10 pm or 25:30."""
        return self.cells[name].dtype == pl.String and parsing.are_clock_times(self.cells[name])

    def get_unit(self, name: str) -> str:
        """Return the unit found when column `name` was read, or "" for none or a time unit."""
        return "" if (unit := self._units.get(name, "")) in _TIME_NOTICES else unit

    def describe_cell(self, name: str, row_index: int) -> str:
        """Return the location and text of column `name` at `row_index`, for a message."""
        return f"{self._locate_cell(name, row_index)}: {str(self.cells[name][row_index])[:40]!r}"

    def _locate_cell(self, name: str, row_index: int) -> str:
        letters = format_column_letters(self.column_indices.get(name, 0))
        prefix = "line " if self.typed_numbers is None else f"cell {letters}"
        return f"{self.source_name}, {prefix}{self.line_numbers[row_index]}, column {name!r}"

    @contextmanager
    def _locate_errors(self, name: str) -> Iterator[None]:
        """Convert a `CellError` in column `name` to an `InputError` that names the cell."""
        try:
            yield
        except parsing.CellError as error:
            raise InputError(f"{self.describe_cell(name, error.row_index)} {error}") from None

    @property
    def _training_format(self) -> FileFormat:
        return (self.schema and self.schema.reading) or FileFormat()

    @cached_property
    def _decimal_resolver(self) -> parsing.DecimalMarkResolver:
        def iter_text_columns() -> Iterator[pl.Series]:
            typed = self.typed_numbers
            for cells in self.cells.select(pl.col(pl.String)):
                yield cells if typed is None else cells.filter(typed[cells.name].is_null())

        separator, user_mark = self.base_format.separator, self.options.decimal
        training = self.schema.reading if self.schema else None
        return parsing.DecimalMarkResolver(iter_text_columns, separator, user_mark, training)

    def _infer_training_names(self) -> list[str]:
        """Return the training name of each column of a file with no header, by their count."""
        assert self.schema
        all_names = [*filter(None, self._training_format.columns)]
        input_names = [name for name in all_names if name != self._training_format.target]
        features = [feature.name for feature in self.schema.features]
        for names in (all_names, input_names, features, [] if all_names else [*features, ""]):
            if len(names) == self.cells.width:
                return names
        raise InputError(
            f"{self.source_name} has no header, and {self.cells.width} columns where the model "
            f"has {len(features)}. Add a first line that names them."
        )

    def _read_numeric_feature(self, name: str, feature: Feature) -> Floats:
        values = self.read_numbers(name)
        unit = self._units.get(name, "")
        training_unit = dict(self._training_format.units).get(feature.name, "")
        units, seconds = {unit, training_unit}, table.SECONDS_PER_UNIT
        if units <= seconds.keys() and unit != training_unit:
            return values * seconds[unit] / seconds[training_unit]
        if SECONDS in units and units <= {SECONDS, "", "s", "sec", "second"}:
            return values
        if training_unit == table.DATE and not unit:
            self._reject_serial_dates(name, values, feature)
        # Training values above 1.5 suggest that they were percentage points: 50 for 50%.
        had_points = unit == table.PERCENT and not training_unit and feature.high > 1.5
        if had_points and self._training_format.whole_percents:
            return np.round(values * 100, 12)
        if unit in (HOURS, MINUTES) and not training_unit:
            reason = "a clock time, but this column had plain numbers in training. "
            reason += "Convert it to their unit."
        elif (all(units) and len(units) > 1) or (had_points and feature.high > 10):
            scale = f"went up to {feature.high:g}, and 50% is 0.5"
            scale = f"had {training_unit}" if training_unit else scale
            reason = f"not in the unit of training, where this column {scale}. Convert it."
        else:
            return values
        first_cell = self.describe_cell(name, int(np.isfinite(values).argmax()))
        raise InputError(f"{first_cell} is {reason}")

    def _reject_serial_dates(self, name: str, values: Floats, feature: Feature) -> None:
        """Reject `values` that are near the training dates only as a spreadsheet's serial dates."""
        low, high = feature.low - _SERIAL_DATE_MARGIN, feature.high + _SERIAL_DATE_MARGIN
        days = values - _SERIAL_DATE_OF_EPOCH
        if (is_serial := (low <= days) & (days <= high) & (values > high)).any():
            raise InputError(
                f"{self.describe_cell(name, int(is_serial.argmax()))} looks like a spreadsheet's "
                "serial number for a date. Format the column as dates, and save the file again."
            )

    def _read_categorical_feature(self, name: str, levels: tuple[str, ...]) -> Text:
        """Return column `name` as text. Numeric training `levels` match any notation, as 1,5."""
        column = self.read_text(name, levels)
        has_unseen_level = len(levels) in match_levels(column.levels, levels)
        if not has_unseen_level or not all(map(parsing.is_number, levels)):
            return column
        values = self._parse_column(name).values.to_numpy()
        is_unseen = column.map_to_levels(levels) == len(levels)
        spellings = list(column.levels)
        for code, row_index in zip(*np.unique(column.codes, return_index=True), strict=True):
            if is_unseen[row_index] and not np.isnan(values[row_index]):
                spellings[code] = format_level(values[row_index])
        return Text(column.codes, tuple(spellings))

    def _mask_missing_tokens(self, name: str, known_levels: tuple[str, ...]) -> pl.Series:
        """Return column `name` as text, with null for each missing-value token that is no level."""
        cells = self._as_text(name)
        values = cells.drop_nulls().unique()
        tokens = values.filter(parsing.find_missing_cells(values))
        if name in self.nominal_columns or tokens.is_empty():
            return cells
        is_escaped = False
        if self.quoted is not None:
            cells, is_escaped = parsing.apply_quoting(self.cells, self.quoted, name)
        other_columns = self.cells.drop(name).select(pl.col(pl.String))
        level_tokens = parsing.find_level_tokens(cells, other_columns) + ["NA"] * is_escaped
        for token in level_tokens:
            self._notify_in_training(
                f"In column {name!r}, {token!r} is read as a level, not as a missing value. "
                "Leave a cell empty if its value is missing."
            )
        masked_tokens = [token for token in tokens if token not in (*level_tokens, *known_levels)]
        return cells.set(cells.is_in(masked_tokens).fill_null(False), None)

    def _notify_in_training(self, notice: str) -> None:
        """Emit `notice` once, unless the file is read for an existing model."""
        if self.schema is None and notice not in self._notices:
            self._notices.add(notice)
            self.notify(notice)

    def _as_text(self, name: str) -> pl.Series:
        if (cells := self.cells[name]).dtype.is_float():
            return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        return cells.cast(pl.String)

    def _contains_periods(self, name: str) -> bool:
        cells = self.cells[name]
        return cells.dtype == pl.String and parsing.expand_periods(cells) is not None

    def _parse_column(self, name: str) -> NumericColumn:
        cells = self.cells[name]
        if self.contains_clock_times(name):
            return parsing.parse_clock_column(cells, self._get_clock_unit(name))
        if cells.dtype == pl.String:
            parsed = self._parse_text(name, cells)
        else:
            parsed = NumericColumn(cells.cast(pl.Float64), cells.is_null() & False)
        return parsed._replace(unit=SECONDS) if name in self.duration_columns else parsed

    def _parse_text(self, name: str, cells: pl.Series) -> NumericColumn:
        typed_numbers = None if self.typed_numbers is None else self.typed_numbers[name]
        with self._locate_errors(name):
            return parsing.parse_numbers(cells, self._decimal_resolver, typed_numbers)

    def _get_clock_unit(self, name: str) -> str | None:
        """Return the unit of clock times that training or the column's `name` implies, if any."""
        training_name, units = name, dict(self._training_format.units)
        if self.schema is not None and not self.has_header:
            training_name = self._infer_training_names()[self.column_names.index(name)]
        if (unit := units.get(table.match_name(training_name, units) or "")) in (HOURS, MINUTES):
            return unit
        return MINUTES if re.search(r"(?i)(?<![:m])mm?:ss", name) else None

    def _to_floats(self, name: str, parsed: NumericColumn) -> Floats:
        """Return the `parsed` values and record their unit, or reject text and infinities."""
        values, unit = parsed.values.to_numpy(), parsed.unit
        if (is_invalid := parsed.is_text.to_numpy() | np.isinf(values)).any():
            cells = self._as_text(name)
            self._reject_formula_errors(name, cells, cells.filter(is_invalid).unique())
            expected = "time such as 8:30" if unit in _TIME_NOTICES else f"number in {unit}"
            expected = f"{expected}, as the others are" if unit else "finite number"
            cell = self.describe_cell(name, int(is_invalid.argmax()))
            raise InputError(f"{cell} is not a {expected}. Correct it, or leave the cell empty.")
        if unit:
            self._units[name] = unit
        if unit in _TIME_NOTICES:
            self._notify_in_training(f"Column {name!r} {_TIME_NOTICES[unit]}.")
        return values

    def _reject_formula_errors(self, name: str, cells: pl.Series, candidates: pl.Series) -> None:
        if not candidates.is_in(_FORMULA_ERRORS).any():
            return
        row_index = int(cells.is_in(_FORMULA_ERRORS).arg_true()[0])
        if cells[row_index] == UNCOMPUTED:
            raise InputError(
                f"{self._locate_cell(name, row_index)} is a formula with no stored value. "
                "Open the workbook in a spreadsheet, and save it again."
            )
        raise InputError(
            f"{self.describe_cell(name, row_index)} is the error of a spreadsheet's formula. "
            "Correct the formula, or leave the cell empty."
        )
