"""Delimited text in common dialects is parsed correctly, or rejected with the cause."""

import csv
import io

import numpy as np
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from numpy import nan

from bharal import InputError
from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions


def join_lines(text):
    return text.replace(" / ", "\n") + "\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        # Separators
        ("x,mass / 1,12 kg / 2,25 kg / 3,75 kg", {"x": [1, 2, 3], "mass": [12, 25, 75]}),
        ("bill (mm)\ty / 1.5\t / \t2 / 3\t4", {"bill (mm)": [1.5, nan, 3], "y": [nan, 2, 4]}),
        ("x / 1,5 / 2,25 / 3,75", {"x": [1.5, 2.25, 3.75]}),
        ("flow rate / 1,5 / 2 / 3,75", {"flow rate": [1.5, 2, 3.75]}),
        ("x y / 1,5 2,5 / 2,25 3,5", {"x": [1.5, 2.25], "y": [2.5, 3.5]}),
        ("1,5 2,5 / 2,25 3,5", {"x0": [1.5, 2.25], "x1": [2.5, 3.5]}),
        ("1,5;2,5 / 2,25;3,5", {"x0": [1.5, 2.25], "x1": [2.5, 3.5]}),
        ("Länge, cm;y / 1,5;2 / 2,5;3", {"Länge, cm": [1.5, 2.5], "y": [2, 3]}),
        ("n,tags / 1,a;b / 2,c;d", {"n": [1, 2], "tags": ["a;b", "c;d"]}),
        ("city / New York / San Jose / Rome", {"city": ["New York", "San Jose", "Rome"]}),
        ("mass / 12 kg / 25 kg", {"mass": [12, 25]}),
        ("x / 1 200 / 2 500", {"x": [1200, 2500]}),
        ("bill (mm)   kind / 1.5   a b / 2.5   c", {"bill (mm)": [1.5, 2.5], "kind": ["a b", "c"]}),
        ("| a | b | / |---|---| / | 1 | 2 | / | 3 | 4 |", {"a": [1, 3], "b": [2, 4]}),
        # Quotation marks
        (
            'k,y / 2" steel,40 / 3" tin,5 / "a, b" ,6',
            {"k": ['2" steel', '3" tin', "a, b"], "y": [40, 5, 6]},
        ),
        ("k,y / it's,1 / 'tis,2", {"k": ["it's", "'tis"], "y": [1, 2]}),
        # Numbers
        ("a;b / 1.000;0,5 / 750;2", {"a": [1000, 750], "b": [0.5, 2]}),
        ("a;b / 1.000;0.5 / 750;2", {"a": [1, 750], "b": [0.5, 2]}),
        ("a,b / 1.000,1 / 750,2", {"a": [1, 750], "b": [1, 2]}),
        (
            "a;b / " + "1.000;1 / " * 300 + "2;0,5",
            {"a": [1000] * 300 + [2], "b": [1] * 300 + [0.5]},
        ),
        ("a;b / 1.234,5;1 / 2.000;2 / 3,5;3", {"a": [1234.5, 2000, 3.5], "b": [1, 2, 3]}),
        ("p,y / 50%,1 / 1.1 %,2 / 0,3", {"p": [0.5, 0.011, 0], "y": [1, 2, 3]}),
        ("t,y / 47 C,1 / NA,2 / -3.5 C,3", {"t": [47, nan, -3.5], "y": [1, 2, 3]}),
        ("t,y / 47°C,1 / 5°C,2 / 1e2°C,3", {"t": [47, 5, 100], "y": [1, 2, 3]}),
        ("t,y / $5,1 / (6),2 / 7-,3 / -$8,4", {"t": [5, -6, -7, -8], "y": [1, 2, 3, 4]}),
        ("t,y / 1 year,1 / 2 years,2 / 5 years,3", {"t": [1, 2, 5], "y": [1, 2, 3]}),
        ("t,p / 5 mg per l,EUR 5 / 2.5 mg per l,EUR 7", {"t": [5, 2.5], "p": [5, 7]}),
        ("at,y / 12 Main St,1 / 4 Elm,2", {"at": ["12 Main St", "4 Elm"], "y": [1, 2]}),
        ("drive,y / 2WD,1 / 4WD,2", {"drive": ["2WD", "4WD"], "y": [1, 2]}),
        ("pay,y / >50K,1 / <=50K,2", {"pay": [">50K", "<=50K"], "y": [1, 2]}),
        ("x,y / 1,- / 2,+ / 3,- / 4,NA", {"x": [1, 2, 3, 4], "y": ["-", "+", "-", None]}),
        # Rows
        (
            "1,,,1 / 0,1,1,1 / 0,0,1,0",
            {"x0": [1, 0, 0], "x1": [nan, 1, 0], "x2": [nan, 1, 1], "x3": [1, 1, 0]},
        ),
        ("a,b,c / p,, / q,1,2 / p,3,4", {"a": ["p", "q", "p"], "b": [nan, 1, 3], "c": [nan, 2, 4]}),
        ("Name,Ann / Run,12 /  / x,y / 1,2 / 3,4 / 5,6", {"x": [1, 3, 5], "y": [2, 4, 6]}),
        ("# made today, by hand / x,y / 1,2 / # pause / 3,4", {"x": [1, 3], "y": [2, 4]}),
        ("k,y / a,1 / b,2 / Total,3 / Total,3", {"k": ["a", "b"], "y": [1, 2]}),
        (
            "k,y / a,1 / b,2 / Total A,3 / c,4 / d,5 / Total B,9",
            {"k": [*"abcd"], "y": [1, 2, 4, 5]},
        ),
        (
            "k,y / a,1 / total,7 / b,2 / total,5",
            {"k": ["a", "total", "b", "total"], "y": [1, 7, 2, 5]},
        ),
        ("k,a,b / ,-,- / p,1,2 / q,3,4", {"k": ["p", "q"], "a": [1, 3], "b": [2, 4]}),
        ("a,b / NA,NA / 1,2 / 3,4", {"a": [nan, 1, 3], "b": [nan, 2, 4]}),
        ("a,b / p,q / a,b / r,s", {"a": ["p", "r"], "b": ["q", "s"]}),
        ("k,y / p,1 / q,2 / Source: our own count", {"k": ["p", "q"], "y": [1, 2]}),
        (
            "a,b,c / 1,2 / 3,4 / 5,6 / 7,8,9",
            {"a": [1, 3, 5, 7], "b": [2, 4, 6, 8], "c": [nan] * 3 + [9]},
        ),
        # Columns
        ("a,b,, / 1,2,,see me / 3,4,, / 5,6,,", {"a": [1, 3, 5], "b": [2, 4, 6]}),
        ("a,b,,Checked / 1,2,, / 3,4,, / 5,6,,", {"a": [1, 3, 5], "b": [2, 4, 6]}),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_file_parses_to_expected_columns(read, text, expected):
    header = {"header": True} if text.startswith("a,b / p") else {}
    np.testing.assert_equal(read(join_lines(text), **header), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("km;preis / 500;10 / 750;15 / 1.000;20 / 1.500;30", r"line 4.*'1.000'.*--decimal"),
        ("km\tpreis / 1.000\t20 / 1.500\t30", r"line 2.*--decimal"),
        ("km / 750 / 1.000", r"line 3.*--decimal"),
        ("a;b / 1.5;1 / 3,125;2 / 2.25;3", r"line 3, column 'a': '3,125'"),
        ("a;b / 1,5;1 / 3.125;2 / 2,25;3", r"line 3, column 'a': '3.125'"),
        ("a;b / 1,5;1 / 3.5;2 / 2,25;3", r"line 3, column 'a': '3.5'"),
        ("p,q;r / s,t;u / v,w;x", "--separator"),
        ("a,b,c / 1,2,3 / 4,5 / 6,7,8", "line 3 has 2 cells"),
        ('a,b,c / "p / q",2,3 / r,5 / s,7,8', "line 4 has 2 cells"),
        ("bill (mm) y / 1 2 / 3 4", "blanks in quotes"),
        ("a,b / " + "1,2 / " * 300 + "1,2,3,4,5", "line 302 has a value in column 3"),
        ("x,y / 1,2,5 / 2,3,5 / 3,4,5", "line 2 has a value in column 3"),
        ('a,b / 1,2 / "3,4 / 5,6', "line 3 opens a quotation mark"),
        ("dose,y / " + "1,1 / 2,1 / 7,1 / <0.01,1 / " * 5, "line 5, column 'dose': '<0.01'"),
        ("dose,y / " + "1,1 / 2,1 / <0.01,1 / control,1 / " * 5, "'<0.01'"),
        ("dose,y / 1,1 / " + "ND,1 / " * 5, "'ND'"),
        ("m,y / 12 kg,1 / 13 kg,1 / 500 g,1", "'500 g' is not a number in kg"),
        ("p,y / 50%,1 / 60%,1 / 70,1", "'70' is not a number in %"),
        ("k,y / a,1 / #REF!,1 / b,1", "line 3.*error of a spreadsheet's formula"),
    ],
    ids=lambda value: value[:40],
)
def test_ambiguous_or_invalid_file_raises_input_error(read, text, message):
    with pytest.raises(InputError, match=message):
        read(join_lines(text))


def test_long_column_with_units_and_missing_values_is_parsed(read):
    actual = read("t,y\n" + "47 C,5%\nNA,0\n-3.5 C,\n" * 7000)
    np.testing.assert_equal(actual, {"t": [47, nan, -3.5] * 7000, "y": [0.05, 0, nan] * 7000})


def test_options_override_separator_detection(read):
    assert read(join_lines("p,q;r / s,t;u"), separator=";", header=True) == {
        "p,q": ["s,t"],
        "r": ["u"],
    }
    assert read(join_lines("1,5 / 2,25"), decimal=",") == {"x0": [1.5, 2.25]}


def test_every_omitted_row_has_a_notice(read):
    read(join_lines("Results / t,v / s,m/s / 1,2 / , / 3,4 / Total,6 / See the log"), notices := [])
    all_notices = " ".join(notices)
    for part in ("1 as a title", "3 as a row of units", "on line 5", "7 as a summ", "8 as a note"):
        assert part in all_notices


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_wide_encodings_need_no_byte_order_mark(read, encoding):
    assert read("größe,y\n1,2\n".encode(encoding)) == {"größe": [1], "y": [2]}


def test_two_digit_years_and_dotted_date_order(tmp_path):
    def read_date(cell, dates=None):
        (tmp_path / "t.csv").write_text(f"when,y\n{cell},1\n")
        [days] = read_sheet(tmp_path / "t.csv", print, ReadOptions(dates=dates)).read_numbers(
            "when"
        )
        return str(np.datetime64(int(days), "D"))

    with pytest.raises(InputError, match=r"line 2.*two-digit year.*--dates dmy,1930"):
        read_date("25/03/50")
    assert [read_date("25/03/50", value) for value in ("dmy,1930", "2000")] == [
        "1950-03-25",
        "2050-03-25",
    ]
    assert [read_date(value) for value in ("25/03/24", "25/03/99", "2050-03-25", "25/03/2050")] == [
        "2024-03-25",
        "1999-03-25",
        "2050-03-25",
        "2050-03-25",
    ]
    assert [read_date("01.02.2020", value) for value in (None, "mdy")] == [
        "2020-02-01",
        "2020-01-02",
    ]


NAMES = ["x", "flow rate", "bill (mm)", "Länge, cm", 'size 2"', "a;b", "y"]
LEVELS = ["red", "New York", "a, b", '2" steel', "it's", "p;q", "größe"]
NUMBERS = st.builds(round, st.floats(-2e4, 2e4) | st.floats(0, 9), st.integers(0, 4))


@st.composite
def draw_table(draw):
    row_count = draw(st.integers(2, 8))
    names = draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True))
    strategies = [
        NUMBERS,
        *(draw(st.sampled_from([NUMBERS, st.sampled_from(LEVELS)])) for _ in names[1:]),
    ]
    strategies[1:] = [
        strategy | st.none() if draw(st.booleans()) else strategy for strategy in strategies[1:]
    ]
    columns = [
        draw(st.lists(strategy, min_size=row_count, max_size=row_count)) for strategy in strategies
    ]
    return dict(zip(names, columns, strict=True))


@st.composite
def draw_dialect(draw):
    separator = draw(st.sampled_from(",;\t| "))
    decimal = draw(st.sampled_from(".," if separator != "," else "."))
    return {
        "separator": separator,
        "marks": {ord("."): decimal, ord(","): draw(st.sampled_from(["", ",."[decimal == ","]]))},
        "missing_token": draw(st.sampled_from(["NA", "?"] + [""] * (separator != " "))),
        "quoting": draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        "line_ending": draw(st.sampled_from(["\n", "\r\n"])),
        "encoding": draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])),
    }


@settings(max_examples=50)
@given(draw_table(), draw_dialect())
def test_random_table_round_trips_or_raises_input_error(read, table, dialect):
    def format_cell(cell):
        if isinstance(cell, float):
            return f"{cell:,.4f}".rstrip("0").rstrip(".").translate(dialect["marks"])
        return dialect["missing_token"] if cell is None else cell

    # Without a delimiter, only quotes show that a comma or semicolon is inside a cell.
    has_no_delimiter = dialect["separator"] == " " or len(table) == 1
    has_punctuation = any(
        set(",;") & set(str(cell)) for name in table for cell in (name, *table[name])
    )
    quoting = csv.QUOTE_ALL if has_no_delimiter and has_punctuation else dialect["quoting"]
    csv_options = {"delimiter": dialect["separator"], "quoting": quoting}
    writer = csv.writer(
        output := io.StringIO(), lineterminator=dialect["line_ending"], **csv_options
    )
    writer.writerows(
        [list(table), *([*map(format_cell, row)] for row in zip(*table.values(), strict=True))]
    )
    try:
        actual = read(output.getvalue().encode(dialect["encoding"]))
    except InputError as error:
        event("refused")
        assert "--decimal" in str(error) or "--separator" in str(error)  # noqa: PT017
    else:
        with_nulls = {k: [None if x != x else x for x in column] for k, column in actual.items()}
        assert with_nulls == table
