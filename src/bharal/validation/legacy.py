"""Reading a table, and choosing its inputs, as checkpoint format versions 1 and 2 did.

A checkpoint identifies its table by a digest, so a resumed run needs exactly the same values.
"""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from bharal.data.levels import fold_text, map_to_commonest
from bharal.data.table import (
    Column,
    FileFormat,
    Floats,
    Table,
    Text,
    apply_level_mapping,
    find_missing,
    get_values,
)
from bharal.errors import Notify
from bharal.io import layout, parquet, parsing, source
from bharal.io.reader import parse_sheet
from bharal.io.sheet import Sheet

_TOTAL = re.compile(r"((grand )?totals?|sum|summe|gesamt|average|mean|合计|总计):?", re.IGNORECASE)
_MAX_LEVEL_COUNTS = {1: 20, 2: 1000}  # of a category in a formula, by format version
_MIN_ROW_COUNT = 20
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|idx|serial)([\W_]|$)|^(index|key|no|nr|row)\W*$)|[a-z]I[dD]$"
)
_NUMBERING_NAME = re.compile(r"(?i:(^|[\W_])(key|index|no|nr|number|code|row)([\W_]|$))")
_RECURRING_NAME = re.compile(
    r"(?i:(^|[\W_])(id|serial)([\W_]|$)|^(subj|subject|patient|participant|customer|user)"
    r"[\W_]?(id|no|nr|num|number|code|key)?\W*$)|[a-z]I[dD]$"
)
_MIN_LONG_INTEGER = 100_000


class LegacySheet(Sheet):
    """As in version 2: `NA` is always missing, `8:10` is text, and letter cases are merged."""

    version = 2

    def contains_clock_times(self, name: str) -> bool:
        return False

    def read_text(self, name: str, known_levels: tuple[str, ...] = ()) -> Text:
        column = super().read_text(name, known_levels)
        if name in self.nominal_columns:
            return column
        return apply_level_mapping(column, map_to_commonest(column.count_levels()))

    def _mask_missing_tokens(self, name: str, known_levels: tuple[str, ...]) -> pl.Series:
        cells = self._as_text(name)
        if name in self.nominal_columns:
            return cells
        if cells.str.contains(parsing.SIGN_LEVEL_PATTERN).any():
            known_levels += parsing.DASHES
        is_missing = parsing.find_missing_cells(cells) & ~cells.is_in(known_levels)
        return cells.set(is_missing.fill_null(False), None)


class Version1Sheet(LegacySheet):
    """As in version 1: 50% is 50, `47 C` is text, and case distinguishes only single letters."""

    version = 1

    def get_reading(self, target: str) -> FileFormat:
        return super().get_reading(target)._replace(whole_percents=True)

    def read_column(self, name: str) -> Column:
        if name in self.nominal_columns or self.contains_dates(name):
            return self.read_text(name)
        values, is_text, *_ = self._parse_column(name)
        text_count = int(is_text.sum())
        text_fraction = text_count / max(text_count + values.count(), 1)
        has_codes = values.n_unique() <= parsing.MAX_CODE_COUNT and text_count > 2
        is_categorical = text_fraction > (0.05 if has_codes else 0.5)
        return self.read_text(name) if is_categorical else self.read_numbers(name)

    def read_text(self, name: str, known_levels: tuple[str, ...] = ()) -> Text:
        cells = self._as_text(name)
        counts = cells.filter(~parsing.find_missing_cells(cells)).value_counts(name="\0")
        spellings = counts.sort(["\0", name])[name]  # the most common is last
        keys = {text: fold_text(text) if len(text) > 1 else text for text in spellings}
        level_by_key = {key: text for text, key in keys.items()}
        levels = sorted(sorted(level_by_key.values()), key=str.casefold)
        code_by_level = {level: code for code, level in enumerate(levels)}
        codes = [code_by_level[level_by_key[key]] for key in keys.values()]
        encoded = cells.replace_strict([*keys], codes, default=-1, return_dtype=pl.Int32)
        return Text(encoded.to_numpy(), tuple(levels))

    def _parse_column(self, name: str) -> parsing.NumericColumn:
        if (cells := self.cells[name]).dtype != pl.String:
            return super()._parse_column(name)
        numerals, units = parsing.split_units(cells)
        numerals = numerals.set(~units.is_in([*"%$€£¥"]).fill_null(True), "a word")
        return self._parse_text(name, cells.zip_with(units.is_null(), numerals))


def read_legacy_sheet(
    path: Path, notify: Notify, options: source.ReadOptions, version: int
) -> LegacySheet:
    """Read `path` as format `version` did. Version 1 ignored weights and Parquet's string type."""
    with source.open_source(path) as content:
        if version == 2:
            return LegacySheet(**vars(parse_sheet(content, path, notify, options)))
        sheet = parse_sheet(content, path, notify, options, find_body=_find_version1_body)
        nominal_columns = frozenset() if parquet.is_parquet(content) else sheet.nominal_columns
    return Version1Sheet(**vars(replace(sheet, nominal_columns=nominal_columns, weights=None)))


def _find_version1_body(
    grid: layout.Grid, start: int, columns: dict[str, str], has_header: bool, *_: object
) -> layout.TableBody:
    """Return the non-empty rows, except a first row of units and a last row of totals."""
    cells = grid.cells.select(*columns.values())
    rows = start + np.flatnonzero(layout.count_filled_cells(cells)[start:])
    if has_header and len(rows) >= 4:
        sample = layout.CellSample(cells[rows[: parsing.SAMPLE_ROW_COUNT]])
        is_numeric = sample.is_number[1:].mean(axis=0) > 0.9
        has_units = is_numeric.sum() > 1 and sample.is_text[0, is_numeric].any()
        if has_units and not sample.is_number[0].any():
            rows = rows[1:]
        labels = next(column for column in cells[rows] if column[-1] is not None)
        if _TOTAL.fullmatch(labels[-1]) and labels[-1] not in labels[:-1]:
            rows = rows[:-1]
    return layout.TableBody(rows, np.arange(len(rows)), len(rows))


def select_command_inputs(table: Table, for_rules: bool, version: int) -> Table:
    """Return the columns of `table` that a command took as inputs without `--features`."""
    table = table.select(name for name in table.columns if name not in table.date_columns)
    recurring = [name for name in table.columns if _is_recurring_identifier(table, name)]
    table = table.with_categories(recurring if version > 1 else [])

    def is_input(name: str, column: Column) -> bool:
        if find_missing(column).all():
            return False
        if for_rules:
            return not is_rule_identifier(table, name)
        if isinstance(column, Text):
            max_level_count = min(_MAX_LEVEL_COUNTS[version], max(2, len(column) // 2))
            return len(column.list_present_levels()) <= max_level_count
        return not _is_formula_identifier(table, name)

    return table.select(name for name, column in table.columns.items() if is_input(name, column))


def merge_all_spellings(table: Table) -> Table:
    """Return `table` with every letter case of a level merged, as in format version 2."""
    columns = dict(table.columns)
    for name, column in table.columns.items():
        if isinstance(column, Text):
            columns[name] = apply_level_mapping(column, map_to_commonest(column.count_levels()))
    return replace(table, columns=columns)


def is_rule_identifier(table: Table, name: str) -> bool:
    """Return whether column `name` is mostly distinct text, or integers that number the rows."""
    column = table.columns[name]
    if isinstance(column, Text):
        row_count = int((~find_missing(column)).sum())
        return len(column.list_present_levels()) > max(row_count / 2, min(row_count - 1, 10), 2)
    if len(table.columns) == 1 or not len(observed := _get_distinct_integers(column)):
        return False
    if _is_formula_identifier(table, name) or _NUMBERING_NAME.search(name):
        return True
    in_order = bool((np.diff(observed) > 0).all())
    return len(np.unique(observed)) == len(observed) and (
        in_order or float(np.ptp(observed)) < 2 * len(observed)
    )


def _is_formula_identifier(table: Table, name: str) -> bool:
    """Return whether the column has an identifier's name, or is the only long integers."""

    def is_long(column: Column) -> bool:
        return bool(
            len(observed := _get_distinct_integers(column))
            and np.median(observed) > _MIN_LONG_INTEGER
        )

    if len(table.columns) == 1:
        return False
    if table.named:
        return bool(
            _IDENTIFIER_NAME.search(name) and len(_get_distinct_integers(table.columns[name]))
        )
    others = (column for other, column in table.columns.items() if other != name)
    return (
        name in ("x0", "x1", "x2")
        and is_long(table.columns[name])
        and not any(map(is_long, others))
    )


def _is_recurring_identifier(table: Table, name: str) -> bool:
    """Return whether column `name` is like a `patient_id` with several rows for each patient."""
    if not (table.named and _RECURRING_NAME.search(name)):
        return False
    column = table.columns[name]
    observed = get_values(column)[~find_missing(column)]
    return not (observed % 1).any() and 2 < len(np.unique(observed)) <= 0.9 * len(observed)


def _get_distinct_integers(column: Column) -> Floats:
    """Return the observed values if they are mostly distinct integers; otherwise no values."""
    if isinstance(column, Text) or (np.nan_to_num(column[:1000]) % 1).any():
        return np.zeros(0)
    observed = column[~find_missing(column)]
    return (
        observed
        if len(observed) >= _MIN_ROW_COUNT and len(np.unique(observed)) > 0.9 * len(observed)
        else observed[:0]
    )
