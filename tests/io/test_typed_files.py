"""Workbooks, Parquet and ARFF keep their types."""

import io
import zipfile
from datetime import datetime, timedelta

import numpy as np
import openpyxl
import polars as pl
import pytest
from numpy import nan

from bharal import InputError
from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions


def make_workbook(*rows, customize=lambda workbook: None, **cells):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for name, value in cells.items():
        workbook.active[name] = value
    customize(workbook)
    workbook.save(output := io.BytesIO())
    return output.getvalue()


ROWS = ["a", "y"], [1, 2], [3, 4], [5, 6]
CLEAN = {"a": [1, 3, 5], "y": [2, 4, 6]}


@pytest.mark.parametrize("decimal", [None, ","])
def test_typed_numbers_are_not_reparsed(read, decimal):
    content = make_workbook(["a", "p"], [1.125, 0.5], [2.375, "7%"], ["1,5", "1,1%"])
    assert read(content, decimal=decimal) == {"a": [1.125, 2.375, 1.5], "p": [0.5, 0.07, 0.011]}


def test_merged_cell_fills_each_row(read):
    rows = [None, "k", "y"], [None, "p", 1], [None, None, 2], [None, "q", 3]
    content = make_workbook(
        [], *rows, customize=lambda workbook: workbook.active.merge_cells("B3:B4")
    )
    assert read(content) == {"k": ["p", "p", "q"], "y": [1, 2, 3]}


def test_merged_ods_cell_fills_each_row(read):
    def format_row(*cells):
        return f"<table:table-row>{''.join(cells)}</table:table-row>"

    def format_cell(text, attributes=""):
        start = f'<table:table-cell office:value-type="string" {attributes}>'
        return f"{start}<text:p>{text}</text:p></table:table-cell>"

    rows = format_row(format_cell("k"), format_cell("y")) + format_row(
        format_cell("p", 'table:number-rows-spanned="2"'), format_cell(1)
    )
    rows += format_row("<table:covered-table-cell/>", format_cell(2))
    namespaces = " ".join(
        f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"'
        for prefix in ("office", "table", "text")
    )
    with zipfile.ZipFile(output := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="S">{rows}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    assert read(output.getvalue()) == {"k": ["p", "p"], "y": [1, 2]}


def test_cover_sheet_is_skipped(read):
    cover = make_workbook(
        *ROWS, customize=lambda workbook: workbook.create_sheet("About", 0).append(["Our export"])
    )
    assert read(cover) == CLEAN


def test_first_visible_sheet_is_read(read):
    def insert_hidden_sheet(workbook):
        hidden_sheet = workbook.create_sheet("Old", 0)
        hidden_sheet.append(["b"]), hidden_sheet.append([9])
        hidden_sheet.sheet_state, workbook.active = "hidden", 1

    assert read(make_workbook(*ROWS, customize=insert_hidden_sheet)) == CLEAN
    assert read(make_workbook(*ROWS, customize=insert_hidden_sheet), sheet="Old") == {"b": [9]}


@pytest.mark.parametrize("address", ["C3", "D1", "D3", "F9", "XFD2", "A9"])
def test_note_beside_table_is_omitted(read, address):
    assert read(make_workbook(*ROWS, **{address: "ask Bo"}), notices := []) == CLEAN
    assert "'ask Bo'" in notices[0]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"XFD1048576": "note"}, "stray cell"),
        ({"B3": "#DIV/0!"}, r"cell B3, column 'y': '#DIV/0!' is the error of a"),
        ({"B3": "=A3*2"}, r"cell B3, column 'y' is a formula with no stored value"),
        ({"B2": "=1", "B3": "=2", "B4": "=3"}, r"cell B2, column 'y' is a formula with no stored"),
    ],
)
def test_invalid_cell_error_names_address_and_cause(read, cells, message):
    with pytest.raises(InputError, match=message):
        read(make_workbook(*ROWS, **cells))


def test_durations_are_seconds_and_strings_stay_text(read):
    frame = pl.DataFrame({"t": [timedelta(minutes=1.5), None], "zip": ["01", "NA"], "l": [[1], []]})
    frame.write_parquet(output := io.BytesIO())
    np.testing.assert_equal(read(output.getvalue()), {"t": [90, nan], "zip": ["01", "NA"]})
    assert read(make_workbook(["t"], [timedelta(hours=25)])) == {"t": [90_000]}


ARFF = """% a comment
@relation 'two words'
@attribute 'the n'\tINTEGER % as a real
@attribute kind {NA, 'a b', 5%, 'it\\'s', '?'}
@attribute day date "dd/MM/yyyy 'at' HH:mm"
@data
1.7\tNA\t"01/02/2020 at 12:00"
?, 5%, ?, {2.5} % a weight
{0 3, 2 '02/02/2020 at 00:00'}
{1 'it\\'s'}, {3}
4,'?',?
"""


def test_arff_follows_specification(read, tmp_path):
    columns = read(ARFF)
    np.testing.assert_equal(columns["the n"], [1.7, nan, 3, 0, 4])
    assert columns["kind"] == ["NA", "5%", "NA", "it's", "?"]
    sheet = read_sheet(tmp_path / "table.csv", print, ReadOptions())
    day = (datetime(2020, 2, 1) - datetime(1970, 1, 1)).days
    np.testing.assert_equal(sheet.read_numbers("day"), [day + 0.5, nan, day + 1, nan, nan])
    assert sheet.weights.tolist() == [1, 2.5, 1, 3, 1]


@pytest.mark.parametrize(
    ("row", "message"),
    [("5%,NA,?", "'5%', which is no number"), ("1,x,?", "no level"), ("1,NA", "2 values for 3")],
)
def test_arff_error_names_line(read, row, message):
    with pytest.raises(InputError, match=f"line 12 .*{message}"):
        read(ARFF + row)
