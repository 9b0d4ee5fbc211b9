"""`predict` parses a file as training did, and its output rows align with the input rows."""

import shutil
from pathlib import Path

import pytest

from bharal import Formula
from bharal.cli.loading import DatasetOptions, load_dataset
from bharal.cli.options import FileFormatOptions, RunOptions, ValidationOptions
from bharal.data.schema import Feature, Schema
from bharal.expression.parser import parse_expression

ROOT = Path(__file__).parents[2]


def write_table(name, text, encoding="utf-8"):
    Path(name).write_text(text.replace(" / ", "\n") + "\n", encoding)
    return name


def save_formula(text, formula, encoding="utf-8", features="", decimal=None):
    """Save `formula` with the schema that a command derives from a training file of `text`."""
    path = Path(write_table("train.csv", text, encoding))
    file_format = FileFormatOptions(
        encoding=None if encoding == "utf-8" else encoding, decimal=decimal
    )
    groups = file_format, ValidationOptions(holdout=0), RunOptions()
    dataset = load_dataset(DatasetOptions(path, *groups, features=features))
    schema = Schema.from_table(dataset.training.select(dataset.features))
    Formula(
        parse_expression(formula, [column.name for column in schema.inputs]), schema, "y", 0
    ).save("m.json")


@pytest.fixture
def predict(bharal):
    Formula(parse_expression("4*x", ["x"]), Schema((Feature("x", None, 1, 90),)), "y", 0).save(
        "m.json"
    )

    def predict(text=None, *options):
        result = bharal(
            "predict", "m.json", write_table("new.csv", text) if text else "train.csv", *options
        )
        predict.notices = result.err
        cells = result.out.replace('""', "").splitlines()[1:]
        return result.err if result.status else [float(cell) if cell else None for cell in cells]

    return predict


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x,mass / 1,12 kg / 2,25 kg / 3,75 kg", [4, 8, 12]),
        ("x / 1,5 / 2,25 / 3,75", [6, 9, 15]),
        ("x,a,b / 1,2,3 / ,, / 2,3,4 / ,,", [4, None, 8, None]),
        ("x,a,b,c / 1,,, / 2,3,4,5", [4, 8]),
        ("x,a / , / 2,3", [None, 8]),
        ("x / 1 /  / 2", [4, None, 8]),
        ("x,a / 1,2 /  / 2,3", [4, 8]),
        ("k,x,a,n / ,-,-, / p,1,2,q", [4]),
        ("k,x / a,1 / b,2 / Total,3 / c,4 / d,5 / Total,9", [4, 8, None, 16, 20]),
    ],
)
def test_output_rows_align_with_input_rows(predict, text, expected):
    assert predict(text) == expected


def test_ambiguous_file_is_rejected_with_option_to_set(predict):
    assert "--decimal" in predict("1,5 / 2,25")
    assert predict("1,5 / 2,25", "--decimal", ",") == [6, 9]
    assert "50% is 0.5" in predict("x / 50%")


def test_model_stores_decimal_mark(predict):
    save_formula("km;y / 750;1 / 1.000;2 / 1.500;3", "km", decimal=",")
    assert predict() == [750, 1000, 1500]
    assert predict("km;y / 1.250;1") == [1250]
    assert predict("km,y / 1.250,1") == [1.25]
    assert predict("km;y / 1.25;1") == [1.25]
    assert "--decimal" in predict("km / 1.250")


def test_model_stores_date_order_encoding_and_units(predict):
    save_formula("day,y / 01/02/1970,1 / 01/13/1970,2", "day", features="day")
    assert predict("day / 01/03/1970") == [2]
    save_formula("масса,y / 1,1 / 2,2", "масса", "cp1251")
    assert predict() == [1, 2]
    assert predict("масса / 3") == [3]
    save_formula("t,y / 47 C,1 / 50 C,2", "t")
    assert predict("t / 3 C") == predict("t / 3") == [3]
    assert "had C" in predict("t / 120 F")


def test_headerless_file_uses_training_column_order(predict):
    rows = " / ".join(f"{10**6 + 7 * n},{n},{n % 3},{n}.5" for n in range(25))
    save_formula(rows, "x1", features="x1,x2")
    assert predict()[:3] == [0, 1, 2]
    assert predict("1000999,5,1") == predict("5,1") == [5]


def test_level_resembling_missing_value_or_total_is_level(predict):
    save_formula(
        "k,y / average,1 / +,2 / -,3 / +,2 / -,3 / average,1 / +,2", "`k=-` + 2*`k=average`"
    )
    assert predict("k,z / +,1 / -,1 / average,1") == [0, 1, 2]


def test_first_row_with_level_and_missing_values_is_data(predict):
    save_formula("k,a,b,y / p,1,2,3 / q,2,3,4", "`k=q`")
    assert predict("q,, / p,1,2 / p,5,9") == [1, 0, 0]
    assert predict("q,70,") == [1]


def test_excel_export_references_training_file_columns(bharal):
    save_formula(",note,a,y / 0,p,1,2 / 1,q,2,4", "2*a", features="a")
    result = bharal("export", "m.json", "--to", "excel")
    assert result.out == '=IF($A$1="a", NA(), IF(AND(C2<>"", ISNUMBER(C2+0)), 2*C2, ""))\n'
    assert result.err.endswith("C2 is 'a'.\n")


def test_unseen_level_gives_empty_cell_and_notice(predict):
    save_formula("seal,y / new,1 / worn,2", "`seal=worn`")
    assert predict("seal / Worn / wron / new") == [1, None, 0]
    assert "'seal' that training never saw ('wron')" in predict.notices
    assert predict("seal,n / ,1 / NA,2") == predict("seal,n / ,1 / ,2") == [None, None]


def test_numeric_levels_match_in_any_notation(predict):
    schema = Schema((Feature("dose", ("0.5", "1", "2")),))
    Formula(
        parse_expression("`dose=0.5`", [column.name for column in schema.inputs]), schema, "y", 0
    ).save("m.json")
    assert predict("dose;n / 0,5;1 / 1,0;1 / 2;1 / 3;1") == [1, 0, 0, None]


def test_version1_model_reads_50_percent_as_50(predict):
    Path("m.json").write_text(Path("m.json").read_text().replace('"version": 2', '"version": 1'))
    assert predict("x / 50%") == [200]


def test_missing_value_that_decides_class_gives_empty_cell_and_notice(bharal):
    shutil.copy(ROOT / "examples/seals.csv", "seals.csv")
    bharal("rules", "seals.csv", "--save", "m.json")
    text = "material,hours,temperature,vibration / carbon,7000,50, / carbon,100,50, / ,,,"
    result = bharal("predict", "m.json", write_table("new.csv", text))
    assert result.out.split() == ["leaks", '""', "no", '""']
    assert "1 row with a missing input that decides" in result.err


def test_binary_feature_accepts_fractions(bharal):
    rows = [f"{x},{x % 2},{2 * x + 5 * (x % 2)}" for x in range(12)]
    Path("t.csv").write_text("\n".join(["x,dose,y", *rows]))
    options = "--template=a*x + b[dose]", "--evaluations=500", "--holdout=0"
    bharal("formula", "t.csv", *options, "--save=m.json")
    Path("new.csv").write_text("x,dose\n1,0.2\n1,TRUE\n1,2\n")
    run = bharal("predict", "m.json", "new.csv")
    assert [*map(float, run.out.split()[1:3])] == pytest.approx([3, 7], abs=1e-3)
    assert "1 row with a level of 'dose' that training never saw ('2')" in run.err
