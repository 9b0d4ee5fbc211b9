"""Locating a table in a grid of cells: its header, its columns and its data rows.

A notice reports every row or column that is omitted.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bharal.data.levels import MISSING_TOKENS, fold_text
from bharal.data.schema import Schema
from bharal.data.table import require_distinct
from bharal.errors import InputError, Notify
from bharal.io import parsing
from bharal.io.parsing import SAMPLE_ROW_COUNT
from bharal.io.source import WHITESPACE, WIDE_WHITESPACE

type IndexArray = NDArray[np.intp]
type BoolArray = NDArray[np.bool_]
type RawNames = list[str | None]  # for each column of a grid: its name, if it has one

_SAMPLE_COLUMN_COUNT = 50
_LABEL_COLUMN_COUNT = 3  # the leading columns that may have a label such as `Total`
_MAX_TRAILING_SUMMARY_COUNT = 5  # more such rows are a category, such as `average`
_MAX_SUBTOTAL_COUNT = 1000
_CLOCK_TIME = r"(?i)^-?\d+(:\d\d){1,2}([.,]\d+)?\s*([ap]\.?m\.?)?$"
_DATE_OR_CLOCK_TIME = rf"{parsing.DATE_PATTERN}|{parsing.PERIOD_PATTERN}|{_CLOCK_TIME}"
_TOTAL = r"(?:grand |sub-?)?totals?|summe|gesamt|zwischensumme|totale|合计|总计|小计"
_SUMMARY_LABEL = rf"(?i)^(?:(?:.+ )?(?:{_TOTAL})(?: .+)?|sum|average|avg|mean|mittelwert)[:.]?$"
_HORIZONTAL_RULE = re.compile(r":?[-=\u2013\u2014]+:?")
_PANDAS_PLACEHOLDER = re.compile(r"Unnamed: \d+_level_\d+")


@dataclass(frozen=True)
class Grid:
    """All cells of a file, as trimmed text or null. A column's name is its index, from "0"."""

    cells: pl.DataFrame
    line_numbers: IndexArray  # the first line of each row, from 1
    widths: IndexArray | None = None  # text file: the cell count of each row, with empty cells
    separator: str | None = None
    quoted: pl.DataFrame | None = None  # text file: whether each cell is quoted, if any is
    typed_numbers: pl.DataFrame | None = None  # workbook: the cells that are stored as numbers
    sheet_name: str | None = None
    duration_columns: frozenset[str] = frozenset()  # workbook: the columns stored as durations

    @cached_property
    def filled_counts(self) -> IndexArray:
        """The number of non-empty cells in each row."""
        return count_filled_cells(self.cells)

    def format_lines(self, rows: IndexArray | slice) -> str:
        """Return the line numbers of `rows`, as in `line 4` or `lines 4, 7, 9 and 20 more`."""
        numbers = self.line_numbers[rows]
        remainder = f" and {len(numbers) - 3:,} more" if len(numbers) > 3 else ""
        return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:3]))}{remainder}"


class CellSample:
    """Masks of the cell types in some rows, by row and column. Sparse columns are omitted."""

    def __init__(self, cells: pl.DataFrame) -> None:
        dense_columns = [column for column in cells if column.count() > 0.2 * len(cells)]
        self.columns = (dense_columns or cells.get_columns())[:_SAMPLE_COLUMN_COUNT]
        flat_cells = pl.concat(self.columns)

        def to_matrix(mask: pl.Series) -> BoolArray:
            return mask.to_numpy().reshape(len(self.columns), -1).T

        self.is_missing = to_matrix(parsing.find_missing_cells(flat_cells))
        # Dates and clock times count as numbers in a column of them. Elsewhere they may be names.
        is_time = to_matrix(flat_cells.str.contains(_DATE_OR_CLOCK_TIME).fill_null(False))
        is_time_column = 2 * is_time.sum(axis=0) > (~self.is_missing).sum(axis=0)
        self.is_number = to_matrix(parsing.find_numbers(flat_cells)) | (is_time & is_time_column)
        self.is_text = ~self.is_number & ~self.is_missing
        self.is_numeric_column = self.is_number.sum(axis=0) > 0.5 * self.is_text.sum(axis=0)


class TableBody(NamedTuple):
    """The data rows of a grid, and their positions among the rows that a spreadsheet shows."""

    grid_rows: IndexArray
    display_rows: IndexArray
    display_row_count: int


def count_filled_cells(cells: pl.DataFrame) -> IndexArray:
    """Return the number of non-null `cells` in each row."""
    return cells.select(pl.sum_horizontal(pl.all().is_not_null())).to_series().to_numpy()


def get_first_cell(cells: pl.DataFrame, row_index: int) -> str:
    """Return the first non-empty cell in row `row_index` of `cells`."""
    return next(filter(None, cells.row(int(row_index))))


def _collect_levels(schema: Schema | None) -> set[str]:
    features = schema.features if schema else ()
    return {fold_text(level) for feature in features for level in feature.levels or ()}


# The header


def find_table_start(grid: Grid, header: bool | None, schema: Schema | None) -> tuple[int, bool]:
    """Return the index of the table's first row, below any title, and whether it is a header.

    `header` is the user's option, and `schema` is that of the model that will use the table.
    """
    rows = np.flatnonzero(grid.filled_counts)[:SAMPLE_ROW_COUNT]
    if not len(rows):
        raise InputError("it is empty.")
    cells = grid.cells[rows]
    if schema and header is not False:  # a row that names most of the features is the header
        names = {fold_text(feature.name) for feature in schema.features}
        for index, row in enumerate(cells.head(50).iter_rows()):
            if len(names.intersection(map(fold_text, filter(None, row)))) > len(names) / 2:
                return int(rows[index]), True
    sample = CellSample(cells)
    start = _find_first_full_row(grid, rows, sample)
    if schema and not header:  # a row whose text is all known levels is data
        levels = _collect_levels(schema)
        for index, row in enumerate(cells.head(start + 1).iter_rows()):
            texts = {fold_text(cell) for cell in row if cell and not parsing.is_number(cell)}
            if (texts := texts - {*MISSING_TOKENS}) and texts <= levels:
                return int(rows[index]), False
    if header is None and schema and schema.reading and not schema.named:  # no training header
        header = _has_text_above_numbers(CellSample(cells[start:]))
    if _has_header(CellSample(cells[start:])) if header is None else header:
        return int(rows[start]), True
    while start and _is_data_row(sample, start - 1):
        start -= 1
    return int(rows[start]), False


def read_header(grid: Grid, start: int) -> tuple[int, RawNames, bool]:
    """Return the last row of the header at row `start`, its names, and whether two rows merged.

    The upper row of two names groups of columns. It supplies a name that the lower row lacks,
    and is the prefix of one that the lower row repeats.
    """
    start += _is_group_header(grid.cells[start : start + SAMPLE_ROW_COUNT])
    row = grid.cells.row(start)
    names = [None if _PANDAS_PLACEHOLDER.fullmatch(cell or "") else cell for cell in row]
    if not start or grid.filled_counts[start - 1] < 2:
        return start, names, False
    name_counts = Counter(names)
    merged_names, group = [], None
    for name, upper_cell, column in zip(names, grid.cells.row(start - 1), grid.cells, strict=True):
        group = upper_cell or group
        if name is None:
            merged_names.append(upper_cell if column[start + 1 :].count() else None)
        else:
            merged_names.append(f"{group}_{name}" if group and name_counts[name] > 1 else name)
    if merged_names[0] is None and grid.filled_counts[start + 1 : start + 2].sum() == 1:
        index_name = grid.cells[start + 1, 0]  # pandas writes it on a separate row
        merged_names[0] = None if parsing.is_number(index_name or "0") else index_name
    present_names = [*filter(None, merged_names)]
    is_merged = merged_names != names and len(set(present_names)) == len(present_names)
    return start, merged_names if is_merged else names, is_merged


def _is_group_header(cells: pl.DataFrame) -> bool:
    """Return whether the first row lacks or repeats names, and the second has text for them."""
    if len(cells) < 3:
        return False
    present_names = [*filter(None, cells.row(0))]
    lacks_names = any(
        name and not group and name.lower() not in ("unit", "units") and column[2:].count()
        for group, name, column in zip(cells.row(0), cells.row(1), cells, strict=True)
    )
    if not lacks_names and len(set(present_names)) == len(present_names):
        return False
    sample = CellSample(cells[1:])
    return bool(sample.is_text[0, sample.is_numeric_column].any() and not sample.is_number[0].any())


def _find_first_full_row(grid: Grid, rows: IndexArray, sample: CellSample) -> int:
    """Return the index in `rows` of the first full row, or of a distinct later row of names."""
    counts = grid.filled_counts[rows]
    typical_count = float(max(np.median(counts), np.median(counts[len(counts) // 2 :])))
    start = int(np.argmax(counts >= max(typical_count - 1, min(typical_count, 2))))
    for index in range(start + 1, len(rows) - 1):
        if _is_data_row(sample, index - 1) and sample.is_number[index - 1].any():
            break
        follows_blank = rows[index] > rows[index - 1] + 1
        if sample.is_numeric_column.any():
            follows_comment = get_first_cell(grid.cells, rows[index - 1]).startswith("#")
            is_distinct = follows_blank or follows_comment or counts[index] > counts[index - 1]
            if is_distinct and sample.is_text[index].all() and counts[index] >= typical_count:
                start = index
        elif index == start + 1 and follows_blank and counts[index] > counts[start]:
            start = index
    return start


def _is_data_row(sample: CellSample, row: int) -> bool:
    """Return whether `row` has no text in a numeric column, and has numbers or recurring text."""
    if (sample.is_text[row] & sample.is_numeric_column).any():
        return False
    text_columns = [sample.columns[index] for index in np.flatnonzero(sample.is_text[row])]
    if not text_columns:
        return any(column[row] is not None for column in sample.columns)
    has_number = bool(sample.is_number[row].any())
    return has_number or all(column[row] in column[row + 1 :] for column in text_columns)


def _find_numeric_below(sample: CellSample) -> BoolArray:
    """Return a mask of the columns that have over 30% numbers below the first row."""
    return sample.is_number[1:].sum(axis=0) > 0.3 * len(sample.is_number)


def _has_text_above_numbers(sample: CellSample) -> bool:
    return bool((sample.is_text[0] & _find_numeric_below(sample)).any())


def _has_header(sample: CellSample) -> bool:
    """Return whether the first row differs from the others as names differ from values."""
    columns = sample.columns
    if not sample.is_text[0].any():  # pandas numbers unnamed columns 0, 1, ...
        names = [column[0] for column in columns if column[0] is not None]
        is_numbered = len(names) > 1 and names == [*map(str, range(len(names)))]
        fraction_counts = (column.str.contains(r"\.\d*[1-9]").sum() for column in columns)
        return is_numbered and any(count > len(sample.is_text) / 2 for count in fraction_counts)
    if _has_text_above_numbers(sample):
        return True
    votes = [_is_first_text_typical(columns[index]) for index in np.flatnonzero(sample.is_text[0])]
    if any(vote is not None for vote in votes):
        return votes.count(True) <= votes.count(False)
    numeric_columns = [columns[index] for index in np.flatnonzero(_find_numeric_below(sample))]
    return not numeric_columns or not all(map(_is_first_number_typical, numeric_columns))


def _is_first_text_typical(column: pl.Series) -> bool | None:
    """Return whether the first cell resembles the others, or None if those are mostly unique."""
    others = column[1:].drop_nulls()
    if parsing.are_dates(others):
        return parsing.are_dates(column[:1])
    return column[0] in others or (False if others.n_unique() <= len(others) / 2 else None)


def _is_first_number_typical(column: pl.Series) -> bool:
    """Return whether the first number is near the others, which a year in a header is not."""
    values = parsing.estimate_numbers(column)
    if np.isnan(values[1:]).all():  # dates or clock times
        return True
    low, high = np.nanmin(values[1:]), np.nanmax(values[1:])
    return not abs(values[0] - (low + high) / 2) > 2 * (high - low)


# The columns


def select_columns(
    grid: Grid, start: int, header_names: RawNames | None, schema: Schema | None, notify: Notify
) -> dict[str, str]:
    """Return the grid column for each column name of the table that begins at row `start`."""
    body = grid.cells[start + bool(header_names) :]
    names = dict(zip(body.columns, header_names or [None] * body.width, strict=True))
    keys = [key for key in body.columns if body[key].count() or names[key]]
    if not any(column.count() for column in body):
        raise InputError("it has a header, but no rows.")
    if header_names and _has_unnamed_index(grid, start, body.select(keys)):
        names = dict(zip(keys, [None, *(names[key] for key in keys[:-1])], strict=True))
    for key in _find_note_columns(grid, start, body.select(keys), names if header_names else None):
        row = int(grid.cells[key][start:].is_not_null().arg_true()[0]) + start
        text = grid.cells[key][row][:40]
        notify(f"Left out a note beside the table, on line {grid.line_numbers[row]}: {text!r}.")
        keys.remove(key)
    if not header_names:  # empty columns are kept, since features are matched by position
        first = int(keys[0]) if grid.widths is None or grid.separator == "|" else 0
        last = max(int(keys[-1]), _count_inputs(schema) - 1 if grid.widths is not None else 0)
        keys = [key for key in body.columns if first <= int(key) <= last]
        return {f"x{index}": key for index, key in enumerate(keys)}
    if names[keys[0]] in (None, "Unnamed: 0") and len(keys) > 1:
        notify("The first column has no name, and was left out as a row index.")
        keys.pop(0)
    for key in (key for key in keys if names[key] is None):
        line = grid.line_numbers[start + 1 + body[key].is_not_null().arg_true()[0]]
        raise InputError(f"line {line} has a value in column {int(key) + 1}, which has no name.")
    column_names = [str(names[key]) for key in keys]
    if grid.widths is not None and start:
        column_names[0] = column_names[0].removeprefix("# ")
    require_distinct(column_names)
    return dict(zip(column_names, keys, strict=True))


def _find_note_columns(
    grid: Grid, start: int, body: pl.DataFrame, names: dict[str, str | None] | None
) -> list[str]:
    """Return the sparse columns that are unnamed, or that an empty column separates."""
    max_count = max(column.count() for column in body)
    dense_indices = [int(column.name) for column in body if column.count() > max_count / 2]
    used_indices = set(map(int, body.columns))

    def is_note(column: pl.Series) -> bool:
        index = int(column.name)
        if column.count() > max_count / 2 or _is_beyond_row(grid, start, index):
            return False
        between = {*range(index, dense_indices[0]), *range(dense_indices[-1], index)}
        is_separated = not between <= used_indices
        if names is not None:
            return names[column.name] is None or (is_separated and column.count() <= 3)
        return is_separated and not parsing.find_numbers(column).any()

    return [column.name for column in body if is_note(column)]


def _count_inputs(schema: Schema | None) -> int:
    """Return the number of columns in the training file of `schema`, without its target."""
    named_count = sum(map(bool, schema.reading.columns)) if schema and schema.reading else 0
    return max(len(schema.features), named_count - 1) if schema else 0


def _is_beyond_row(grid: Grid, row_index: int, column_index: int) -> bool:
    return grid.widths is not None and column_index >= grid.widths[row_index]


def _has_unnamed_index(grid: Grid, start: int, body: pl.DataFrame) -> bool:
    """Return whether the names are shifted left by one column, as R's write.table writes them."""
    names = grid.cells.select(body.columns).row(start)
    if names[-1] or not names[0] or not _is_beyond_row(grid, start, int(body.columns[-1])):
        return False
    body = body.filter(pl.any_horizontal(pl.all().is_not_null()))
    first, last = body.to_series(0), body.to_series(-1)
    numbers = first.cast(pl.Float64, strict=False)
    is_index = not numbers.count() or (
        numbers[0] in (0, 1) and numbers.is_sorted() and not (numbers % 1).sum()
    )
    # With commas, the extra cell is more likely the fractional part of a number such as 1,5.
    is_fraction = grid.separator == "," and bool(last.str.contains(r"^\d+$").all())
    is_unique = first.n_unique() == len(first) > 1
    return is_index and is_unique and not (last.null_count() or is_fraction)


# The data rows


def find_body(
    grid: Grid,
    start: int,
    columns: dict[str, str],
    has_header: bool,
    schema: Schema | None,
    notify: Notify,
) -> TableBody:
    """Return the data rows of `columns` from row `start`, without units, notes and summaries."""
    cells = grid.cells.select(*columns.values())
    counts = grid.filled_counts if cells.width == grid.cells.width else count_filled_cells(cells)
    rows = start + np.flatnonzero(counts[start:])
    if not len(rows):
        raise InputError("it has a header, but no rows.")
    sample = CellSample(cells[rows[:SAMPLE_ROW_COUNT]])
    numeric_keys = [sample.columns[i].name for i in np.flatnonzero(sample.is_numeric_column)]

    def drop_rows(dropped_rows: IndexArray, reason: str) -> IndexArray:
        if not len(dropped_rows):
            return rows
        text = get_first_cell(cells, dropped_rows[0])[:40]
        notify(f"Left out {grid.format_lines(dropped_rows)} as {reason}: {text!r}.")
        return rows[~np.isin(rows, dropped_rows)]

    if has_header and len(rows) > 1 and _has_units_row(sample):
        start = int(rows[0]) + 1
        rows = drop_rows(rows[:1], "a row of units")
    last_filled_row = int(rows[-1])
    if cells.width > 1:
        rows = drop_rows(_find_note_rows(grid, cells, rows, counts, numeric_keys), "a note")
    if has_header:
        rows = drop_rows(_find_repeated_headers(cells, rows, [*columns]), "a repeat of the header")
    rows = drop_rows(_find_summary_rows(cells, rows, numeric_keys, schema), "a summary")
    if not len(rows):
        raise InputError("it has a header, but no rows.")
    _check_widths(grid, rows, max(map(int, columns.values())), notify)

    is_displayed = np.zeros(len(cells), bool)
    is_displayed[start : rows[-1] + 1] = True
    if grid.widths is not None and cells.width > 1:
        is_displayed[last_filled_row + 1 :] = rows[-1] == last_filled_row
        is_displayed &= (grid.widths > 1) | (counts > 0)  # a blank line is not a row in CSV
    if len(empty_rows := np.flatnonzero(counts[start : rows[-1]] == 0) + start):
        notify(f"Found nothing on {grid.format_lines(empty_rows)}.")
    return TableBody(rows, np.cumsum(is_displayed)[rows] - 1, int(is_displayed.sum()))


def _has_units_row(sample: CellSample) -> bool:
    """Return whether the first row has units or dashes above the numbers, and no data value."""
    cells = [column[0] or "" for column in sample.columns]
    if all(len(cell) > 2 and _HORIZONTAL_RULE.fullmatch(cell) for cell in cells):  # Markdown
        return True
    is_numeric = sample.is_number[1:].sum(axis=0) > 0.5 * sample.is_text[1:].sum(axis=0)
    units = [cells[index] for index in np.flatnonzero(is_numeric)]
    text_columns = [sample.columns[index] for index in np.flatnonzero(~is_numeric)]
    if (sample.is_number[0] & (np.array(cells) != "1")).any() or sample.is_number[0].all():
        return False
    if any(column[0] is not None and column[0] in column[1:] for column in text_columns):
        return False
    text_count = int((sample.is_text[0] & is_numeric).sum())
    if sample.is_number[0].any():  # 1 is the unit of a dimensionless number
        return text_count > 1
    has_only_units = bool(sample.is_missing[0][~is_numeric].all())
    if not text_count:
        return has_only_units and len(cells) > 1 and any(map(_HORIZONTAL_RULE.fullmatch, units))
    if len(units) > 1 or units[0][0] in "([":
        return True
    # The first cell of a text column is known not to be a level only if the levels recur.
    levels_recur = all(2 * column[1:].n_unique() <= len(column) for column in text_columns)
    return bool(text_columns) and (has_only_units or levels_recur)


def _find_note_rows(
    grid: Grid, cells: pl.DataFrame, rows: IndexArray, counts: IndexArray, numeric_keys: list[str]
) -> IndexArray:
    """Return the `rows` with one cell that are comments, or remarks below the table."""
    single_rows, full_rows = rows[counts[rows] == 1], rows[counts[rows] > 1]
    texts = cells[single_rows].select(pl.coalesce(pl.all())).to_series()
    is_comment = texts.str.contains(r"^#($|[ #])").to_numpy()
    if not len(full_rows) or single_rows[-1:].sum() < full_rows[-1]:
        return single_rows[is_comment]
    is_prose = (texts.str.contains(r"\p{L}.*[ :]") & ~parsing.find_numbers(texts)).to_numpy()
    numeric_cells = cells[single_rows].select(numeric_keys)
    is_among_numbers = count_filled_cells(numeric_cells) > 0 if numeric_keys else False
    has_no_separator = False if grid.widths is None else grid.widths[single_rows] == 1
    is_below = single_rows > full_rows[-1]
    follows_blank = np.maximum.accumulate(is_below & (counts[single_rows - 1] == 0))
    is_remark = is_prose & (is_among_numbers | has_no_separator)
    is_remark |= follows_blank & texts.str.contains(r"\p{L}").to_numpy()
    return single_rows[is_comment | (is_remark & is_below)]


def _find_repeated_headers(cells: pl.DataFrame, rows: IndexArray, names: list[str]) -> IndexArray:
    """Return the `rows` equal to `names`, from concatenated files. One name may be a value."""
    matches = np.flatnonzero((cells.to_series(0) == names[0]).fill_null(False).to_numpy())
    matches = matches[np.isin(matches, rows)] if min(len(names), len(matches)) > 1 else matches[:0]
    return matches[[list(row) == names for row in cells[matches].iter_rows()]]


def _find_summary_rows(
    cells: pl.DataFrame, rows: IndexArray, numeric_keys: list[str], schema: Schema | None
) -> IndexArray:
    """Return the `rows` with a label such as `Total` that are last, or that contain sums."""
    levels = _collect_levels(schema)
    summary_indices: set[int] = set()
    for column_index, column in enumerate(cells[:, :_LABEL_COLUMN_COUNT]):
        is_numeric = column.name in numeric_keys
        if column_index and is_numeric:
            continue
        has_label = column.str.contains(_SUMMARY_LABEL).fill_null(False).to_numpy()[rows]
        if not 0 < has_label.sum() <= min(_MAX_SUBTOTAL_COUNT, len(rows) - 1):
            continue
        labels = {i: fold_text(column[int(rows[i])]) for i in np.flatnonzero(has_label).tolist()}
        labels = {index: label for index, label in labels.items() if label not in levels}
        confirmed = set(labels) if is_numeric else _find_sums(cells[rows], numeric_keys, [*labels])
        end = len(rows)
        while end - 1 in labels:
            end -= 1
        data_labels = {labels[index] for index in labels.keys() - confirmed if index < end}
        has_data = end > (0 if schema else 1) and cells.width > 1
        if has_data and len(rows) - end <= _MAX_TRAILING_SUMMARY_COUNT:
            # `Total` is a summary, as are the labeled rows after it. `Total War` alone is a name.
            for index in range(end, len(rows)):
                is_one_word = " " not in labels[index].removeprefix("grand ")
                follows_summary = index > end and index - 1 in confirmed
                if follows_summary or (is_one_word and labels[index] not in data_labels):
                    confirmed.add(index)
        summary_indices |= confirmed
    return rows[np.array(sorted(summary_indices), np.intp)]


def _find_sums(cells: pl.DataFrame, numeric_keys: list[str], candidates: list[int]) -> set[int]:
    """Return the `candidates` that sum all earlier rows, or those since the previous candidate."""
    sum_indices = set()
    for key in numeric_keys[-_LABEL_COLUMN_COUNT:] if candidates else []:
        values = np.nan_to_num(parsing.estimate_numbers(cells[key]))
        totals = values[candidates]
        values[candidates] = 0
        prefix_sums = np.cumsum(values)
        for index, previous, total in zip(candidates, [-1, *candidates], totals, strict=False):
            subtotal = prefix_sums[index] - (prefix_sums[previous] if previous >= 0 else 0)
            sums = [subtotal] * (index - previous > 2) + [prefix_sums[index]] * (index > 1)
            if total and np.isclose(sums, total, rtol=1e-3, atol=0).any():
                sum_indices.add(index)
    # A level such as `total` occasionally equals a sum by chance.
    return sum_indices if len(sum_indices) > len(candidates) / 2 else set()


def _check_widths(grid: Grid, rows: IndexArray, last_column: int, notify: Notify) -> None:
    """Reject short `rows`, unless the file consistently omits trailing missing values."""
    if grid.widths is None or not len(short_rows := rows[grid.widths[rows] <= last_column]):
        return
    uses_whitespace = grid.separator in (WHITESPACE, WIDE_WHITESPACE)
    has_explicit_nulls = grid.cells[str(last_column)].gather(rows).null_count() > len(short_rows)
    is_rare = len(short_rows) < max(3, 0.05 * len(rows))
    if uses_whitespace or has_explicit_nulls or last_column < 2 or is_rare:
        raise InputError(
            f"line {grid.line_numbers[short_rows[0]]} has {grid.widths[short_rows[0]]} cells, "
            f"where the table has {last_column + 1}. Write NA for a missing value"
            + (", and put a name that holds blanks in quotes." if uses_whitespace else ".")
        )
    notify(f"The last cells are missing on {grid.format_lines(short_rows)}, and taken as gaps.")
