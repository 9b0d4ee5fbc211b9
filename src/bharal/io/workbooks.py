"""Reading one sheet of a workbook: .xlsx, .xls or .ods."""

import io
import re
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from typing import Any
from xml.etree import ElementTree

import numpy as np
import polars as pl
lazy import python_calamine as calamine

from bharal.data.levels import format_level
from bharal.data.table import match_name
from bharal.errors import InputError, Notify, make_unknown_name_error
from bharal.io.layout import Grid
from bharal.io.source import MAX_FILE_BYTES

UNCOMPUTED = "#UNCOMPUTED!"  # replaces a formula that was saved without its value

_MAX_CELL_COUNT = 50_000_000  # in the bounding rectangle of a sheet's non-empty cells
_MAX_COVER_ROW_COUNT = 10
_TOO_LARGE_MESSAGE = (
    f"its sheet spans over {_MAX_CELL_COUNT:,} cells. If the table is smaller, delete the stray "
    "cell far from it, which Ctrl+End finds. If not, save it as CSV."
)
_FORMULA_CELL = re.compile(
    rb'<c r="([A-Z]+)(\d+)"([^>]*)><f[^>]*?(?:/>|>[^<]*</f>)(?:<v>([^<]*)</v>|<v ?/>)?</c>'
)
_WORKBOOK_XML = "xl/workbook.xml"
_ODS_PREFIX = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def is_workbook(content: bytes) -> bool:
    """Return whether `content` is a zip archive (.xlsx, .ods) or an OLE container (.xls)."""
    return content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))


def read_workbook(content: bytes, name: str | None, default: str | None, notify: Notify) -> Grid:
    """Return the sheet `name`; else the sheet `default`, or the first visible one with a table."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(content)) if content.startswith(b"PK") else None
        sizes = {info.filename: info.file_size for info in archive.infolist()} if archive else {}
        if sum(sizes.values()) > MAX_FILE_BYTES:
            raise InputError(f"unzipped, it is over {MAX_FILE_BYTES >> 30} GB.")
        workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        is_ods, is_xlsx = "content.xml" in sizes, _WORKBOOK_XML in sizes
        sheet = _select_sheet(workbook, _list_candidate_sheets(workbook, name, default), is_ods)
        if sheet.width * sheet.height > _MAX_CELL_COUNT:
            raise InputError(_TOO_LARGE_MESSAGE)
        if archive and is_ods:
            merges = list(_find_ods_merges(archive.read("content.xml"), sheet.name))
        else:
            merges = [(first[0], last[0], first[1]) for first, last in sheet.merged_cell_ranges]
        uncomputed = _find_uncomputed(archive, sheet.name) if archive and is_xlsx else []
        values = np.array(sheet.to_python(preserve_errors=True, empty_as_none=True), object)
    except calamine.PasswordError as error:
        raise InputError("it is locked with a password. Save a copy without one.") from error
    except (calamine.CalamineError, zipfile.BadZipFile, ElementTree.ParseError, KeyError) as error:
        message = f"it is a damaged workbook, or some other archive ({error})."
        raise InputError(_TOO_LARGE_MESSAGE if "limit exceeded" in message else message) from error
    if name is None and len(workbook.sheet_names) > 1:
        all_names = ", ".join(map(repr, workbook.sheet_names))
        notify(f"Read the sheet {sheet.name!r}, of {all_names}. --sheet picks another.")
    top, left = sheet.start or (0, 0)
    for first, last, column in merges:
        if 0 <= first - top < sheet.height and 0 <= column - left < sheet.width:
            values[first - top : last - top + 1, column - left] = values[first - top, column - left]
    for row, column in uncomputed:
        if 0 <= row - top < sheet.height and 0 <= column - left < sheet.width:
            values[row - top, column - left] = UNCOMPUTED
    return _build_grid(values, top, left, sheet.name)


def _list_candidate_sheets(workbook: Any, name: str | None, default: str | None) -> list[str]:
    if name is not None:
        if (match := match_name(name, workbook.sheet_names)) is None:
            raise make_unknown_name_error("sheet", name, workbook.sheet_names)
        return [match]
    visible = calamine.SheetVisibleEnum.Visible
    names = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == visible]
    return [default, *names] if default is not None and default in workbook.sheet_names else names


def _select_sheet(workbook: Any, names: list[str], is_ods: bool) -> Any:
    """Return the first non-empty sheet of `names`, skipping covers: short columns of text."""
    covers = []
    for name in names:
        if not (sheet := workbook.get_sheet_by_name(name, load_merged_cells=not is_ods)).width:
            continue
        is_small = sheet.width == 1 and sheet.height <= _MAX_COVER_ROW_COUNT
        if not is_small or not all(isinstance(cell, str) for [cell] in sheet.to_python()):
            return sheet
        covers.append(sheet)
    if not covers:
        raise InputError("it is empty.")
    return covers[0]


def _build_grid(values: Any, top: int, left: int, sheet_name: str) -> Grid:
    """Return `values`, which start at (`top`, `left`), as a grid. Durations become seconds."""
    texts, numbers, durations = {}, {}, set()
    for index in np.flatnonzero(np.not_equal(values, None).any(axis=0)):  # type: ignore[call-overload]
        key, cells = str(left + index), list(values[:, index])
        cell_types = set(map(type, cells))
        if time in cell_types:
            cells = [*map(_format_clock_time, cells)]
        elif timedelta in cell_types:
            cells = [cell.total_seconds() if type(cell) is timedelta else cell for cell in cells]
            durations.add(key)
        floats = [cell if type(cell) in (float, int) else None for cell in cells]
        numbers[key] = pl.Series(floats, dtype=pl.Float64)
        cells = [getattr(cell, "value", cell) for cell in cells]  # an error cell has a `value`
        strings = [None if cell is None else format_level(cell) or None for cell in cells]
        texts[key] = pl.Series(strings, dtype=pl.String)
    if not texts:
        raise InputError("it is empty.")
    return Grid(
        pl.DataFrame(texts),
        np.arange(len(values)) + top + 1,
        typed_numbers=pl.DataFrame(numbers),
        sheet_name=sheet_name,
        duration_columns=frozenset(durations),
    )


def _format_clock_time(cell: object) -> object:
    """Return a `cell` among times of day as h:mm:ss if it is one of 24 hours or more."""
    if isinstance(cell, date) and cell.year == 1900:  # the year of a spreadsheet's day 1
        cell = datetime.fromisoformat(cell.isoformat()) - datetime(1899, 12, 31)
    if not isinstance(cell, timedelta):
        return cell
    minutes, seconds = divmod(abs(cell.total_seconds()), 60)
    return f"{'-' * (cell.days < 0)}{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:09.6f}"


def _find_uncomputed(archive: zipfile.ZipFile, name: str) -> list[tuple[int, int]]:
    """Return the row and column of each formula saved with no value, or with a placeholder 0."""
    workbook_xml = archive.read(_WORKBOOK_XML)
    sheets = ElementTree.fromstring(workbook_xml).iterfind(".//{*}sheet")
    attributes = [item for sheet in sheets if sheet.get("name") == name for item in sheet.items()]
    ids = [value for key, value in attributes if key.endswith("}id")]
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    paths = [link.get("Target", "") for link in relationships if link.get("Id") in ids]
    xml = b"".join(archive.read(path[1:] if path[:1] == "/" else f"xl/{path}") for path in paths)
    formulas = _FORMULA_CELL.findall(xml) if b"<f" in xml else []
    are_all_zero = all(value == b"0" for *_, value in formulas)
    has_placeholders = are_all_zero and b'fullCalcOnLoad="1"' in workbook_xml
    return [
        (int(row) - 1, sum((code - 64) * 26**power for power, code in enumerate(letters[::-1])) - 1)
        for letters, row, cell_attributes, value in formulas
        if has_placeholders or not (value or b't="str"' in cell_attributes)
    ]


def _find_ods_merges(xml: bytes, name: str) -> Iterator[tuple[int, int, int]]:
    """Yield each merged cell's first row, last row and column. Calamine omits these for ODS."""
    if b"rows-spanned" not in xml:
        return
    tables = ElementTree.fromstring(xml).iter(f"{_ODS_PREFIX}table")
    for table in (table for table in tables if table.get(f"{_ODS_PREFIX}name") == name):
        row_index = 0
        for row in table.iter(f"{_ODS_PREFIX}table-row"):
            column_index = 0
            for cell in row:
                if (row_count := int(cell.get(f"{_ODS_PREFIX}number-rows-spanned", 1))) > 1:
                    yield row_index, row_index + row_count - 1, column_index
                column_index += int(cell.get(f"{_ODS_PREFIX}number-columns-repeated", 1))
            row_index += int(row.get(f"{_ODS_PREFIX}number-rows-repeated", 1))
