"""The entry point for reading a table: from a file of any supported format to a `Sheet`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl

from bharal.data.schema import Schema
from bharal.data.table import FileFormat
from bharal.errors import InputError, Notify
from bharal.io import arff, delimited, layout, parquet, workbooks
from bharal.io.sheet import Sheet
from bharal.io.source import ReadOptions, decode_text, get_display_name, open_source

type BodyFinder = Callable[..., layout.TableBody]  # with the signature of `layout.find_body`


def read_sheet(
    path: Path, notify: Notify, options: ReadOptions, schema: Schema | None = None
) -> Sheet:
    """Read the table at `path`. A model's `schema` resolves ambiguities as in its training."""
    with open_source(path) as content:
        return parse_sheet(content, path, notify, options, schema)


def parse_sheet(
    content: bytes,
    path: Path,
    notify: Notify,
    options: ReadOptions,
    schema: Schema | None = None,
    find_body: BodyFinder = layout.find_body,
) -> Sheet:
    """Parse the `content` of `path` as a table, and detect its format from those bytes."""
    training = (schema and schema.reading) or FileFormat()
    make_sheet = partial(Sheet, get_display_name(path), options, schema, notify)
    if workbooks.is_workbook(content):
        grid = workbooks.read_workbook(content, options.sheet, training.sheet, notify)
        sheet = make_sheet(grid.cells, grid.line_numbers, FileFormat(sheet=grid.sheet_name))
        sheet = _crop_to_table(sheet, grid, find_body)
    elif parquet.is_parquet(content):
        cells, nominal, durations = parquet.read_parquet(content, notify)
        lines = np.arange(1, len(cells) + 1)
        sheet = make_sheet(cells, lines, FileFormat(), nominal, duration_columns=durations)
    elif arff.is_arff(text := decode_text(content, path, options, notify, training.encoding)):
        cells, lines, nominal, weights = arff.read_arff(text)
        sheet = make_sheet(cells, lines, FileFormat(encoding=options.encoding), nominal, weights)
    else:
        grid = delimited.read_delimited(text, options, schema)
        file_format = FileFormat(separator=grid.separator, encoding=options.encoding)
        sheet = make_sheet(grid.cells, grid.line_numbers, file_format)
        sheet = _crop_to_table(sheet, grid, find_body)
    if sheet.cells.is_empty():
        raise InputError("it has no rows.")
    return sheet


def _crop_to_table(sheet: Sheet, grid: layout.Grid, find_body: BodyFinder) -> Sheet:
    """Return `sheet`, which has all of `grid`, with only the table's rows and columns."""
    notify, schema = sheet.notify, sheet.schema
    start, has_header = layout.find_table_start(grid, sheet.options.header, schema)
    names, is_merged = None, False
    if has_header:
        start, names, is_merged = layout.read_header(grid, start)
    if is_merged:
        notify(f"The column names combine {grid.format_lines(slice(start - 1, start + 1))}.")
    if len(title_rows := np.flatnonzero(grid.filled_counts[: start - is_merged])):
        title = layout.get_first_cell(grid.cells, title_rows[0])[:40]
        notify(f"Left out {grid.format_lines(title_rows)} as a title: {title!r}.")
    if not has_header and sheet.options.header is None:
        notice = "has no header, so its columns are named x0, x1, ... --header overrules that."
        notify(f"{sheet.source_name} {notice}")
    columns = layout.select_columns(grid, start, names, schema, notify)
    body = find_body(grid, start + has_header, columns, has_header, schema, notify)
    rows = body.grid_rows
    durations = (name for name, key in columns.items() if key in grid.duration_columns)

    def crop(cells: pl.DataFrame) -> pl.DataFrame:
        cells = pl.DataFrame({name: cells[key] for name, key in columns.items()})
        is_contiguous = rows[-1] - rows[0] == len(rows) - 1
        return cells.slice(int(rows[0]), len(rows)) if is_contiguous else cells[rows]

    return replace(
        sheet,
        cells=crop(grid.cells),
        line_numbers=grid.line_numbers[rows],
        has_header=has_header,
        typed_numbers=None if grid.typed_numbers is None else crop(grid.typed_numbers),
        quoted=None if grid.quoted is None else crop(grid.quoted),
        duration_columns=frozenset(durations),
        column_indices={name: int(key) for name, key in columns.items()},
        row_positions=(body.display_rows, body.display_row_count),
    )
