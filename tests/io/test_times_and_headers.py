"""Clock times are numbers in one unit, and a header may have two rows."""

import io
from datetime import time, timedelta

import numpy as np
import openpyxl
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bharal import InputError
from bharal.data.conversion import parse_clock_times
from bharal.data.schema import Feature, Schema
from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions


def make_csv(*cells):
    return ("t,y\n" + "".join(f"{cell},1\n" for cell in cells)).encode()


def make_parquet(*cells):
    pl.DataFrame({"t": cells, "y": 1}).write_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


def make_workbook(*cells):
    workbook = openpyxl.Workbook()
    for row in [("t", "y"), *((cell, 1) for cell in cells)]:
        workbook.active.append(row)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "expected", "unit"),
    [
        (make_csv("8:30", "08:10:30", "25:30", "NA"), [8.5, 8.175, 25.5, np.nan], "hours"),
        (make_csv("8:30 pm", "12:15 AM", "12:15p.m.", "9 am"), [20.5, 0.25, 12.25, 9], "hours"),
        (make_csv("-0:30", "100:00"), [-0.5, 100], "hours"),
        (make_csv("0:30", "59:30", "1:02:30"), [0.5, 59.5, 62.5], "minutes"),
        (make_csv("1:22.5", "1:30"), [1.375, 1.5], "minutes"),
        (make_parquet(time(8, 30), None), [8.5, np.nan], "hours"),
        (make_parquet("8:30", "25:30"), [8.5, 25.5], "hours"),
        (make_workbook(time(8, 30), timedelta(hours=25.5), "1:00 pm"), [8.5, 25.5, 13], "hours"),
    ],
    ids=range(8),
)
def test_clock_times_are_numbers(read, content, expected, unit):
    np.testing.assert_equal(read(content, notices := [])["t"], expected)
    assert len(notices) == 1
    assert f"in {unit}" in notices[0]


@given(st.times(), st.sampled_from(["%H:%M:%S.%f", "%I:%M:%S.%f %p"]))
def test_formatted_time_parses_to_its_hours(moment, time_format):
    [hours], _ = parse_clock_times([moment.strftime(time_format)])
    seconds = 3600 * moment.hour + 60 * moment.minute + moment.second + moment.microsecond / 1e6
    assert hours == pytest.approx(seconds / 3600, rel=1e-14)


def test_ratios_and_picometres_are_not_clock_times(read):
    assert read(make_csv("1:20", "1:40", "1:80"))["t"] == ["1:20", "1:40", "1:80"]
    assert read(make_csv("5 pm", "7 pm", "11 pm"))["t"] == [5, 7, 11]


def test_invalid_clock_time_names_its_line(read):
    with pytest.raises(InputError, match=r"line 8.*'8:75' is not a time"):
        read(make_csv(*(f"8:{minute}0" for minute in range(6)), "8:75"))


def read_for_prediction(tmp_path, training_content, new_content):
    (path := tmp_path / "table").write_bytes(training_content)
    sheet = read_sheet(path, print, ReadOptions())
    values = sheet.read_numbers("t")
    feature = Feature("t", low=values.min(), high=values.max())
    schema = Schema((feature,), reading=sheet.get_reading("y"))
    path.write_bytes(new_content)
    return read_sheet(path, print, ReadOptions(), schema).read_features([feature])["t"].tolist()


@pytest.mark.parametrize(
    ("training_content", "new_content", "expected"),
    [
        (make_csv("8:00", "9:00"), make_csv("8:30 pm"), [20.5]),
        (make_csv("8:00", "9:00"), make_csv("8.5"), [8.5]),
        (make_csv("8:00", "9:00"), make_workbook(timedelta(hours=25.5)), [25.5]),
        (make_csv("59:00", "1:02:00"), make_csv("1:30:00"), [90]),
        (make_csv("59:00", "1:02:00"), b"1:30:00,1\n", [90]),
        (make_parquet(timedelta(seconds=5)), make_csv("0:01:30"), [90]),
        (make_csv("5 s", "6 s", "7 s"), make_parquet(timedelta(seconds=90)), [90]),
    ],
    ids=range(7),
)
def test_prediction_uses_the_training_unit(tmp_path, training_content, new_content, expected):
    assert read_for_prediction(tmp_path, training_content, new_content) == expected


@pytest.mark.parametrize(
    ("training_cell", "new_cell", "message"),
    [("510", "8:30", "plain numbers in training"), ("2024-01-03", "45294", "serial number")],
)
def test_prediction_rejects_incompatible_unit(tmp_path, training_cell, new_cell, message):
    with pytest.raises(InputError, match=message):
        read_for_prediction(tmp_path, make_csv(training_cell), make_csv(new_cell))


@pytest.mark.parametrize(
    ("header", "expected_names"),
    [
        ("t,a,b\nhh:mm,kg,kg", "t a b"),
        ("t,a,b\nhh:mm,,", "t a b"),
        ("Time,Mass,Mass\nt,a,b", "t a b"),
        (",Mass,\nt,a,b\n,kg,kg", "t a b"),
        ("t,Mass,\n,a,b", "t a b"),
        (",Prey,Predator\nt,mass,mass", "t Prey_mass Predator_mass"),
        (",Mass,Mass\n,a,b\nt,,", "t a b"),
        ("t,Mass,Mass\nUnnamed: 0_level_1,a,b", "t a b"),
        ("", "x0 x1 x2"),
    ],
)
def test_header_may_have_several_rows(read, header, expected_names):
    expected = dict(zip(expected_names.split(), [[8, 8.5, 9], [1, 2, 3], [4, 5, 6]], strict=True))
    assert read(f"{header}\n8:00,1,4\n8:30,2,5\n9:00,3,6\n") == expected


def test_units_row_is_found_over_one_numeric_column(read):
    assert read("date,level\nyyyy-mm-dd,m\n2024-01-01,1\n2024-01-02,2\n")["level"] == [1, 2]
    assert read("site,level\nname,m\n" + "a,1\nb,2\n" * 2)["level"] == [1, 2, 1, 2]


@pytest.mark.parametrize(
    "cells",
    ["2024-01,2024-04", "1/2024,4/2024", "Jan 2024,April 2024", "2024Q1,2024Q2", "Q1 2024,Q2 2024"],
)
def test_months_and_quarters_are_dates_unless_they_recur(tmp_path, cells):
    path = tmp_path / "table.csv"
    for repeat_count in (1, 5):
        path.write_bytes(make_csv(*cells.split(",") * repeat_count, "NA"))
        sheet = read_sheet(path, print, ReadOptions())
        assert sheet.contains_dates("t") == (repeat_count == 1)
        np.testing.assert_equal(sheet.read_numbers("t"), [19723, 19814] * repeat_count + [np.nan])
