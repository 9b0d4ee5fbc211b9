"""A missing-value token in a text column is a level only where the file gives evidence."""

import pytest

from bharal.data.schema import Schema
from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions


def make_csv(cells, last_number="7"):
    numbers = [*range(len(cells) - 1), last_number]
    return "kind,y\n" + "".join(f"{cell},{y}\n" for cell, y in zip(cells, numbers, strict=True))


@pytest.mark.parametrize(
    "levels",
    [
        "NA EU APAC",
        "NA EMEA LATAM",
        "NA EU",
        "NA EU APAC Other Unknown",
        "na eu apac",
        "NA ZA BW NO DE",
        "Na K Cl Fe",
        "Na Ca",
        "Nan Ann Bob",
        "NAN LAX SYD",
        "null alternative",
        "null wildtype het",
        "- + ++",
        "- * /",
    ],
)
def test_token_among_similar_levels_is_a_level(read, levels):
    cells = levels.split() * 2
    assert read(make_csv(cells), notices := [])["kind"] == cells
    assert len(notices) == 1
    assert f"{cells[0]!r} is read as a level" in notices[0]


@pytest.mark.parametrize(
    "levels",
    [
        "NA male female",
        "NA MALE FEMALE",
        "NA M F",
        "NA YES NO",
        "NA TRUE FALSE",
        "NA LOW MID HIGH",
        "NA A B C",
        "NA A B AB O",
        "NA AA AG GG",
        "NA I II III IV",
        "NA S M L XL",
        "NA Adelie Gentoo",
        "NA K Cl Fe",
        "NA Europe Asia",
        "N/A EU APAC",
        "NULL EU APAC",
        "NaN Ann Bob",
        "Nan Male Female",
        "null red blue",
        "- red blue",
        "? + ++",
    ],
)
def test_token_among_dissimilar_levels_is_missing(read, levels):
    _, *others = cells = levels.split()
    assert read(make_csv(cells * 2), notices := [])["kind"] == [None, *others] * 2
    assert not notices


def test_token_that_marks_missing_values_elsewhere_needs_peers(read):
    assert read(make_csv(["CA", "NA", "TX"], "NA"))["kind"] == ["CA", None, "TX"]
    assert read(make_csv(["CA", "NA", "TX"], ""))["kind"] == ["CA", "NA", "TX"]
    assert read(make_csv(["EU", "NA", "APAC"], "NA"))["kind"] == ["EU", "NA", "APAC"]
    assert read("state,sex,y\nCA,M,1\nNA,F,2\nTX,NA,3\n")["state"] == ["CA", None, "TX"]
    assert read("from,to,y\nZA,NA,1\nNA,BW,2\nBW,ZA,3\n")["from"] == ["ZA", "NA", "BW"]


@pytest.mark.parametrize(
    ("cells", "last_number", "expected"),
    [
        (['"ZA"', '"NA"', "NA", '"BW"'], "NA", ["ZA", "NA", None, "BW"]),  # R's write.csv
        (['"ZA"', "NA", '"BW"'], "7", ["ZA", None, "BW"]),
        (["ZA", '"NA"', "NA", "BW"], "NA", ["ZA", "NA", None, "BW"]),  # readr's write_csv
        (['"male"', '"NA"', '"female"'], '"NA"', ["male", None, "female"]),  # pandas' na_rep
        (['"male"', '"NA"', '"female"'], "7", ["male", None, "female"]),
        (['"male"', '"?"', '"female"'], "7", ["male", None, "female"]),
    ],
)
def test_quoting_distinguishes_level_from_missing_value(read, cells, last_number, expected):
    assert read(make_csv(cells, last_number))["kind"] == expected


@pytest.mark.parametrize(
    ("training_cells", "new_cells", "expected_codes"),
    [
        (["EU", "NA", "APAC"], ["NA", "NA"], [2, 2]),
        (["EU", "NA", "APAC"], ["na", "eu"], [2, 1]),
        (["K", "Na", "Cl"], ["Na", "NA"], [2, -1]),
        (['"ZA"', "NA", '"BW"'], ["ZA", "NA", "BW"], [1, -1, 0]),
    ],
)
def test_prediction_reads_tokens_as_training_did(
    tmp_path, training_cells, new_cells, expected_codes
):
    path = tmp_path / "table.csv"
    path.write_text(make_csv(training_cells))
    schema = Schema.from_table(read_sheet(path, print, ReadOptions()).read_table(["kind"]))
    path.write_text(make_csv(new_cells))
    column = read_sheet(path, print, ReadOptions(), schema).read_features(schema.features)["kind"]
    assert column.map_to_levels(schema.features[0].levels).tolist() == expected_codes
