import io
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest

from bharal import InputError
from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions

CLEAN = "größe,sex,y\n1.5,male,1200\n2.25,female,\n-3,male,30\n"
EXPECTED = {"größe": [1.5, 2.25, -3], "sex": ["male", "female", "male"], "y": [1200, np.nan, 30]}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CLEAN.replace("1200", '"1,200"'),
        CLEAN.replace("1200", '"$1,200.00"'),
        CLEAN.replace("female,", "female,NA"),
        CLEAN.replace("-3,male", "\u22123,Male"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,\n"),
        "Results for March\n\n" + CLEAN,
        "Results for March,,\n,,\n" + CLEAN,
        ",größe,sex,y\n0,1.5,male,1200\n1,2.25,female,\n2,-3,male,30\n",
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
    ],
)
def test_csv_variants_equal_clean_file(read, content):
    np.testing.assert_equal(read(content), EXPECTED)


def test_spellings_of_one_category_are_merged(read):
    assert set(read("a,y\ncafé,1\ncafé,2\ncafe\u0301,3\nCAFÉ,4\n")["a"]) == {"café"}


def test_numeric_first_line_is_data(read):
    assert read("1,2\n3,4\n", notices := []) == {"x0": [1, 3], "x1": [2, 4]}
    assert "no header" in notices[0]


def test_integer_codes_with_frequent_text_are_categorical(read):
    assert set(read("doors,y\n" + "2,1\n4,1\n5more,1\n" * 3)["doors"]) == {"2", "4", "5more"}


def test_decimal_option_resolves_ambiguous_comma(read):
    content = "a;b\n1,234;1\n5,678;2\n"
    with pytest.raises(InputError, match=r"line 2, column 'a': '1,234'.*--decimal"):
        read(content)
    assert read(content, decimal=",")["a"] == [1.234, 5.678]
    assert read(content, decimal=".")["a"] == [1234, 5678]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,a\n1,2\n", "2 columns are named 'a'"),
        ("a,b\n1,2\n\noops,3\n4,5\n", "line 4, column 'a': 'oops'"),
        ("a,b\n1,2\ninf,3\n", "line 3, column 'a': 'inf'"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9\n", "line 4 has a value in column 3"),
        (bytes(range(256)) * 9, "not a text file"),
    ],
)
def test_invalid_file_error_names_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    "content",
    [
        "größe  sex     y\n 1.5   male    1200\n 2.25  female  NA\n-3     male    30\n",
        "größe sex y\n1,5 male 1200\n2,25 female ?\n-3 male 30\n",
        '"größe" "sex" "y"\n"1" 1.5 "male" 1200\n"2" 2.25 "female" NA\n"3" -3 "male" 30\n',
        "Results for March\n\n# größe sex y\n1.5 male 1200\n2.25 female nan\n-3 male 30\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("female", "'female'").replace(",male", ",'male'"),
        "% a comment\r\n@RELATION r\r\n@attribute größe real\r\n@attribute sex {male, female}\r\n"
        "@attribute y numeric\r\n@data\r\n1.5, male, 1200\r\n2.25, female, ?\r\n-3, male, 30\r\n",
    ],
)
def test_whitespace_quoted_and_arff_variants_equal_clean_file(read, content):
    np.testing.assert_equal(read(content), EXPECTED)


def test_workbook_and_parquet_equal_clean_file(read):
    with pd.ExcelWriter(workbook := io.BytesIO()) as writer:
        pd.DataFrame(EXPECTED).to_excel(writer, sheet_name="Data", startrow=2)
        pd.DataFrame({"tiny": [1.23e-12], "y": [1.234]}).to_excel(
            writer, sheet_name="Other", index=False
        )
    np.testing.assert_equal(read(workbook.getvalue(), notices := []), EXPECTED)
    assert "--sheet" in notices[0]
    assert read(workbook.getvalue(), sheet="other", decimal=",") == {
        "tiny": [1.23e-12],
        "y": [1.234],
    }
    with pytest.raises(InputError, match="Did you mean 'Other'"):
        read(workbook.getvalue(), sheet="Otter")

    pl.DataFrame(EXPECTED, strict=False).write_parquet(parquet := io.BytesIO())
    np.testing.assert_equal(read(parquet.getvalue()), EXPECTED)
    for file in (workbook, parquet):
        with pytest.raises(InputError, match="damaged"):
            read(file.getvalue()[:300])


def test_arff_nominal_column_is_categorical(read):
    assert read("@relation r\n@attribute a {1,2}\n@data\n1\n2\n") == {"a": ["1", "2"]}


@pytest.mark.parametrize(
    ("content", "first_name"),
    [
        ("red,big\nblue,big\nred,small\nblue,small\nred,big\n", "x0"),
        ("colour,size\nblue,big\nred,small\nblue,small\nred,big\n", "colour"),
        ("Ann,1.5,yes\nBo,2.5,no\nCy,3,yes\nDi,1,no\n", "x0"),
        ("country,2019,2020\nPeru,1.5,3\nChad,2.5,4\nFiji,3,5\n", "country"),
        ("0,1\n1.5,2.5\n3.5,4.5\n2.5,1.5\n", "0"),
        ("0,1\n1,0\n1,1\n", "x0"),
    ],
)
def test_header_is_distinguished_from_data_row(read, content, first_name):
    assert next(iter(read(content))) == first_name


def test_header_and_encoding_options_override_detection(read):
    assert read("1,2\n3,4\n", header=True) == {"1": [3], "2": [4]}
    assert list(read("температура,y\n1,2\n".encode("cp1251"), encoding="cp1251")) == [
        "температура",
        "y",
    ]
    with pytest.raises(InputError, match="no encoding 'klingon'"):
        read(CLEAN, encoding="klingon")


def read_days(tmp_path, cells, **options):
    (tmp_path / "t.csv").write_text("when;y\n" + "".join(f"{cell};1\n" for cell in cells))
    return (
        read_sheet(tmp_path / "t.csv", print, ReadOptions(**options)).read_numbers("when").tolist()
    )


@pytest.mark.parametrize(
    "date_format",
    [
        "%Y-%m-%d",
        "%Y/%m/%d",
        "%d.%m.%Y",
        "%d/%m/%y",
        "%m/%d/%Y",
        "%d %b %Y",
        "%B %d, %Y",
        "%d-%b-%y",
        "%Y-%m-%dT%H:%M:%SZ",
        "%m/%d/%Y %I:%M %p",
    ],
)
def test_date_formats_parse_to_same_day(tmp_path, date_format):
    cells = [datetime(2024, *month_day).strftime(date_format) for month_day in ((1, 2), (3, 31))]
    assert read_days(tmp_path, cells) == [19724, 19813]


def test_dates_option_resolves_day_month_order(tmp_path):
    with pytest.raises(InputError, match=r"line 2.*--dates"):
        read_days(tmp_path, ["01/02/2024", "03/03/2024"])
    assert read_days(tmp_path, ["01/02/2024", "03/03/2024"], dates="mdy")[0] == 19724


def test_units_row_and_total_row_are_omitted(read):
    content = "```csv\nt,v\ns,m/s\n" + "\uff11,2\n3,4\n" * 12 + "Total,36\n```\n"
    assert read(content, notices := []) == {"t": [1, 3] * 12, "v": [2, 4] * 12}
    assert len(notices) == 2
