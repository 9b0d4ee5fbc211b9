"""Each export is run on a file as its language's users load it, and must agree with `predict`."""

import csv
import datetime
import io
import itertools
import shutil
import subprocess

import databases
import hostile
import numpy as np
import openpyxl
import pandas as pd
import pytest
from hostile import parse_formula

from bharal import Formula, InputError, RuleList
from bharal.data.schema import Feature, Schema
from bharal.data.table import HOURS, MINUTES, SECONDS, FileFormat
from bharal.expression.parser import parse_expression
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.tree import Parameter, Variable, call
from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions
from bharal.models.rules.conditions import Condition
from bharal.models.rules.model import Rule
from bharal.validation.dataset import find_predictable_rows

heavy = pytest.mark.heavy

COLUMNS = {
    "speed (rpm)": ["9", "10", "100", "", "25.5", "7000", "3"],
    "load": ["1.5", "NA", "20", "?", "-3e-2"],
    "seal": ["worn", "WORN", " new", "Écru", "ÉCRU", "ecru", "wron", "", "NA", "new", "Worn"],
    "on": ["TRUE", "FALSE"],
    "flag": ["TRUE", "FALSE", "FALSE"],
    "tree": ["1", "2.0", "", "100000", "1", "2", "7", "1", "2", "1", "100000", "2", "1"],
    "gene": ["AA", "aa", "aa", "AA", "AA", "aa", "aa", "AA", "Aa"],
    "paid": ["yes", "no", "no", "yes"],
}
FEATURES = (
    Feature("speed (rpm)", None, 3, 7000),
    Feature("load", None, -1, 20),
    Feature("seal", ("new", "worn", "Écru")),
    Feature("on", ("FALSE", "TRUE")),
    Feature("flag", None, 0, 1),
    Feature("tree", ("1", "2", "100000")),
    Feature("gene", ("AA", "aa")),
    Feature("paid", ("no", "yes")),
)
SCHEMA = Schema(FEATURES, complete=("speed (rpm)", "seal", "on", "flag", "gene", "paid"))
FORMULAS = [
    Formula(parse_expression(text, [source.name for source in SCHEMA.inputs]), SCHEMA, "y", 0)
    for text in (
        "`speed (rpm)`/4 + min(load, 2)",
        "`seal=worn` + 2*`seal=Écru`",
        "`on=TRUE`/3 + 2*flag + 4*`paid=yes`",
        "`tree=2` + 2*`tree=100000` + 4*`gene=aa`",
    )
]
BY_LEVEL = [
    Formula(expression, SCHEMA, "y", 0)
    for expression in (
        call(Op.MAX, Parameter("Load", 1.0, 2, (0.0, 2.5, -1e-7)), Variable(1)),
        call(Op.MUL, Parameter("a", 1.0, 3, (2.0, 3.0)), Parameter("A", 1.0, 7, (5.0, 7.0))),
        call(Op.DIV, Parameter("a", 1.0, 5, (1.0, 2.0, 3.0)), Parameter("b", 1.0, 6, (4.0, 7.0))),
        call(Op.SUB, Parameter("c", 1.0, 2, (1.0, 2.0, 4.0)), Variable(3)),
    )
]
FORMULAS += BY_LEVEL


def create_rule_list(*specs):
    rules = [
        Rule(tuple(conditions), label, (1.0, i, 2.0))
        for i, (label, *conditions) in enumerate(specs)
    ]
    return RuleList(tuple(rules), np.array(["a", "b", "c"], object), (1.0,) * 3, SCHEMA, "y")


speed, load, seal, on, flag, tree, gene, paid = FEATURES
RULES = [
    create_rule_list(
        (0, Condition(speed, 20), Condition(seal, levels=(1, 2))),
        (0, Condition(load, at_most=0), Condition(on, levels=(1,))),
        (1, Condition(load, 10, missing=True), Condition(flag, 0.5)),
        (2, Condition(speed, at_most=9), Condition(paid, levels=(0,))),
        (1,),
    ),
    create_rule_list(
        (0, Condition(tree, levels=(1,), missing=True)), (1, Condition(gene, levels=(0,))), (2,)
    ),
]
RULES.append(create_rule_list((0, Condition(flag, equals=1.0)), (1, Condition(speed, 20)), (2,)))
MODELS = [*FORMULAS, *RULES, *(model.probability_of(model.classes[1]) for model in RULES)]


def write_csv(path, columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [list(columns), *zip(*columns.values(), strict=True)]
        )
    return path


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    columns = {name: [*itertools.islice(itertools.cycle(c), 200)] for name, c in COLUMNS.items()}
    return write_csv(tmp_path_factory.mktemp("exports") / "data.csv", columns)


def assert_matches_predict(model, path, values):
    """Compare `values` with the output of `bharal predict`, where None is an empty cell."""
    table = read_sheet(path, print, ReadOptions(), model.schema).read_features(model.features)
    rows, expected = find_predictable_rows(model, table, "left empty"), np.full(table.rows, None)
    expected[rows] = model.predict(table.take(rows))
    assert len(rows) > table.rows / 3
    if isinstance(model, RuleList) and model.classes.dtype != float:
        assert [value or None for value in values] == expected.tolist()
    else:
        actual, reference = (np.array(array, float) for array in (values, expected))
        actual, reference = (
            np.where(np.isinf(array), np.nan, array) for array in (actual, reference)
        )
        np.testing.assert_allclose(actual, reference, 1e-9, 1e-12, err_msg=str(model))


@pytest.fixture(
    scope="module",
    params=["sqlite", "duckdb", *(pytest.param(x, marks=heavy) for x in ("postgresql", "mariadb"))],
)
def database(request):
    with getattr(databases, f"open_{request.param}")() as database:
        yield database


@pytest.mark.parametrize("infer_types", [False, True])
def test_sql_matches_predict(database, path, infer_types):
    database.load(path, infer_types)
    for model in MODELS:
        assert_matches_predict(model, path, database.predict(model))


def test_sql_handles_every_primitive_and_special_characters(database, tmp_path):
    rules, table = hostile.create_rule_list()
    database.load(write_csv(tmp_path / "data.csv", table), infer_types=True)
    assert database.predict(rules) == rules.predict(table).tolist()
    database.load(write_csv(tmp_path / "data.csv", hostile.TABLE), infer_types=True)
    for formula in hostile.generate_primitive_formulas():
        values = np.array(database.predict(formula), float)
        np.testing.assert_allclose(values, formula.predict(hostile.TABLE), 1e-9, 1e-10)


def test_sql_handles_1000_levels(database, tmp_path):
    formula, table = hostile.create_many_level_formula()
    database.load(write_csv(tmp_path / "data.csv", table), infer_types=True)
    values = np.array(database.predict(formula), float)
    np.testing.assert_allclose(values, formula.predict(table), 1e-12, 1e-12)


@pytest.mark.parametrize(
    "text",
    [
        "exp(-a**2)",
        "3e-9*exp(-a**2)*exp(-b**2)",
        "exp(-a**2)**3 + 0.5**(a*b*b)",
        "1/(1 + 5*exp(-40*a))",
        "exp(-exp(40*a))",
        "exp(-a*a)/(1 + exp(b*b))",
        "exp(a*a)",
        "tanh(40*a)",
        "log(a) + sqrt(b)",
        "1/a + a**-1.5",
        "asin(a/20) + a**b + 1/3",
        *(primitive.format_string.format("(40*a)", "b") for primitive in PRIMITIVES.values()),
    ],
)
def test_sql_does_not_abort_on_overflow_or_domain_error(database, tmp_path, text):
    a, b = np.transpose([*itertools.product([-30, -2, 0, 1, 3, 20, 30], [-20, 0.5, 2, 20, 30])])
    database.load(path := write_csv(tmp_path / "data.csv", {"a": a, "b": b}), infer_types=True)
    assert_matches_predict(parse_formula(text), path, database.predict(parse_formula(text)))


def test_sql_raises_on_absent_column(database, tmp_path):
    database.load(write_csv(tmp_path / "data.csv", {"a": [1], "c": [2]}), infer_types=True)
    with pytest.raises(Exception, match=r"(?i)column"):
        database.predict(parse_formula("a + b"))


def create_formula(text, column_names, target="y", reading=None):
    schema = Schema(tuple(map(Feature, column_names)), reading=reading)
    return Formula(parse_expression(text, column_names), schema, target, 0)


def create_threshold_rules(schema, column_name, target="y"):
    condition = Condition(
        next(feature for feature in schema.features if feature.name == column_name), 2.5
    )
    rules = (Rule((condition,), 0, (1.0, 0.0)), Rule((), 1, (0.0, 1.0)))
    return RuleList(rules, np.array(["high", "low"], object), (1.0, 1.0), schema, target)


def test_sql_parses_exactly_the_valid_numerals(database, tmp_path):
    def parse_numeral(text):
        try:
            return value if np.isfinite(value := float(text)) else None
        except ValueError:
            return None

    cells = ["".join(cell) for n in range(1, 6) for cell in itertools.product("1.e+- ", repeat=n)]
    cells += ["10-20", "1.2.3", "2024-03-01", "5E", "-1.5E-03", "1e5.5", "1e+-5", "0x10", "inf"]
    cells += ["1e999", "5e1234", "1e-999", "1e300", "1e-300", "1e0005"]
    database.load(
        write_csv(tmp_path / "data.csv", {"a": cells, "b": [0] * len(cells)}), infer_types=False
    )
    expected = {cell: parse_numeral(cell) for cell in cells}
    actual = dict(zip(cells, database.predict(parse_formula("a")), strict=True))
    assert actual == expected


@pytest.mark.parametrize(
    ("decimal", "unit", "expected"),
    [
        (".", "h", {"2 h": 2, "1.5h": 1.5, "1h30": None, "10-20 h": None, "h": None}),
        (".", "$", {"$5": 5, "-$5": -5, "$10-$20": None, "$1.2.3": None}),
        (".", "%", {"50%": 0.5, "0.25": 0.25, "10-20%": None, "5e%": None}),
        (",", "", {"1,5": 1.5, "1.234,5": 1234.5, "-1.234.567": -1234567, "1,2,3": None}),
        (",", "", {"1.2.3": None, "01.02.2024": None, "1.2345.678": None, "1,2.345": None}),
        (".", "(date)", {"19000": 19000, "2024-03-01": None, "1.3.2024": None}),
    ],
)
def test_sql_reads_units_and_decimal_commas_strictly(database, tmp_path, decimal, unit, expected):
    formula = create_formula("a", ["a"], reading=FileFormat(decimal=decimal, units=(("a", unit),)))
    database.load(
        write_csv(tmp_path / "data.csv", {"a": expected, "b": expected}), infer_types=False
    )
    assert database.predict(formula) == list(expected.values())


def test_sql_rules_give_null_for_a_malformed_numeral(database, tmp_path):
    cells = ["10-20", "1.2.3", "5e", "5e0", "1"]
    database.load(write_csv(tmp_path / "data.csv", {"a": cells, "b": cells}), infer_types=False)
    rules = create_threshold_rules(parse_formula("a").schema, "a")
    assert database.predict(rules) == [None, None, None, "high", "low"]


@pytest.mark.parametrize(
    ("column_names", "used_name", "target", "file_columns"),
    [
        (["T", "t"], "t", "y", ()),
        (["T", "t"], "T", "y", ()),
        (["T", "t", "t_1"], "t_1", "y", ()),
        (["t"], "t", "T", ()),
        (["dose"], "dose", "y", ("Dose", "dose", "y")),
    ],
)
def test_sql_rejects_column_names_that_differ_only_in_case(
    column_names, used_name, target, file_columns
):
    formula = create_formula(used_name, column_names, target, FileFormat(columns=file_columns))
    for model in (formula, create_threshold_rules(formula.schema, used_name, target)):
        for language in ("sql", "duckdb", "sqlite", "mysql"):
            with pytest.raises(InputError, match="differ only in letter case"):
                model.export(language)
        assert f'data."{used_name}"' in model.export("postgresql")


@pytest.mark.parametrize(
    ("text", "column_names", "target", "languages"),
    [
        ("T - 2*t", ["T", "t"], "y", ["postgresql"]),
        ("`Δ` - 2*`δ`", ["Δ", "δ"], "y", ["postgresql", "sql"]),
        ("2*y - data*inputs", ["y", "data", "inputs"], "y", ["postgresql", "sql", "mysql"]),
    ],
)
def test_sql_with_similar_column_names_is_correct_or_rejected(
    database, tmp_path, text, column_names, target, languages
):
    formula = create_formula(text, column_names, target)
    if database.language not in languages:
        with pytest.raises(InputError, match="differ only in letter case"):
            formula.export(database.language)
        return
    table = {name: [index + 1.5, 7.0 * index] for index, name in enumerate(column_names)}
    database.load(write_csv(tmp_path / "data.csv", table), infer_types=True)
    assert database.predict(formula) == formula.predict(table).tolist()


def test_sql_accepts_case_collisions_among_unused_columns(tmp_path):
    formula = create_formula("2*x", ["T", "t", "x"])
    with databases.open_duckdb() as database:
        database.load(
            write_csv(tmp_path / "data.csv", {"T": [1], "t": [2], "x": [3]}), infer_types=True
        )
        assert database.predict(formula) == [6]


@heavy
def test_r_does_not_confuse_columns_that_read_csv_renames(tmp_path):
    path = write_csv(tmp_path / "data.csv", {"a b": [1], "a-b": [5]})
    function = create_formula("`a-b` - `a b`", ["a b", "a-b"]).export("r")

    def run_script(check_names):
        call = f'cat(predict_formula(read.csv("{path}", check.names = {check_names})))\n'
        return subprocess.run(
            ["Rscript", "-"], input=function + call, text=True, capture_output=True
        )

    assert run_script("FALSE").stdout == "4"
    assert "Read the file with check.names = FALSE" in run_script("TRUE").stderr


@pytest.mark.parametrize("loader", ["pandas", "csv"])
def test_python_matches_predict(path, loader):
    frame = pd.read_csv(path, **({"dtype": str, "na_filter": False} if loader == "csv" else {}))
    for model in MODELS:
        exec(model.export("python"), scope := {})
        if isinstance(model, RuleList):
            assert_matches_predict(model, path, [*map(scope["predict"], frame.to_dict("records"))])
        else:
            assert_matches_predict(model, path, scope["predict"](frame))


def test_predict_accepts_frame_from_read_csv(path):
    assert_matches_predict(FORMULAS[2], path, FORMULAS[2].predict(pd.read_csv(path)))


@heavy
@pytest.mark.parametrize("factors", ["TRUE", "FALSE"])
def test_r_matches_predict(path, factors):
    script = [f'data <- read.csv("{path}", encoding = "UTF-8", stringsAsFactors = {factors})']
    for formula in FORMULAS:
        script += [formula.export("r"), r'cat(sprintf("%.17g", predict_formula(data)), "\n")']
    output = subprocess.check_output(
        "LC_ALL=C.UTF-8 Rscript -", shell=True, input="\n".join(script) + "\n", text=True
    )
    for model, line in zip(FORMULAS, output.splitlines(), strict=True):
        assert_matches_predict(model, path, line.replace("NA", "nan").split())


@pytest.mark.parametrize("language", ["c", pytest.param("matlab", marks=heavy)])
@pytest.mark.parametrize("model", BY_LEVEL)
def test_function_accepts_level_spellings_from_file(path, tmp_path, model, language):
    if language == "c" and not shutil.which("gcc"):
        pytest.skip("needs gcc")
    frame = pd.read_csv(path, dtype=str, na_filter=False)
    columns = [
        [f'"{cell}"' for cell in frame[feature.name]]
        if feature.levels and feature.name != "tree"
        else [*map(str, pd.to_numeric(frame[feature.name], errors="coerce"))]
        for feature in model.features
    ]
    calls = [", ".join(row) for row in zip(*columns, strict=True)]
    if language == "c":
        lines = "".join(f'printf("%.17g ", predict({x.replace("nan", "NAN")}));' for x in calls)
        main = f"#include <stdio.h>\nint main(void) {{ {lines} }}"
        (tmp_path / "main.c").write_text(model.export("c") + main, "utf-8")
        command = "gcc main.c -lm && ./a.out"
    else:
        lines = "".join(f'printf("%.17g ", predict_formula({call}));' for call in calls)
        (tmp_path / "predict_formula.m").write_text(model.export("matlab"), "utf-8")
        (tmp_path / "main.m").write_text(lines, "utf-8")
        command = "octave-cli --quiet main.m"
    assert_matches_predict(
        model, path, subprocess.check_output(command, shell=True, cwd=tmp_path).decode().split()
    )


def evaluate_workbook(book, directory):
    """Return the rows below the header of `book`, with its formulas evaluated by LibreOffice."""
    book.save(directory / "in.xlsx")
    profile = f"-env:UserInstallation=file://{directory}/profile"
    options = "--headless --convert-to xlsx --outdir out in.xlsx".split()
    subprocess.run(["soffice", profile, *options], cwd=directory, check=True)
    return list(openpyxl.load_workbook(directory / "out/in.xlsx", data_only=True).active.values)[1:]


@heavy
def test_excel_converts_times_and_distinguishes_letter_case_in_headers(tmp_path):
    units = (("t", HOURS), ("wait", SECONDS))
    reading = FileFormat(sheet="Sheet", units=units, columns=("T", "t", "wait"))
    text = create_formula("t + wait", ["t", "wait"], reading=reading).export("excel").strip()
    book = openpyxl.Workbook()
    book.active.append(reading.columns)
    book.active.append([300, datetime.time(8, 30), datetime.timedelta(seconds=90), text])
    assert evaluate_workbook(book, tmp_path)[0][3] == pytest.approx(98.5)


def test_excel_rejects_times_in_minutes():
    with pytest.raises(InputError, match="m:ss"):
        create_formula("t", ["t"], reading=FileFormat(units=(("t", MINUTES),))).export("excel")


@heavy
def test_excel_matches_predict(path, tmp_path):
    from openpyxl.formula.translate import Translator

    def parse_cell(text):
        number = pd.to_numeric(text, errors="coerce")
        return {"TRUE": True, "FALSE": False, "": None}.get(
            text, text if pd.isna(number) else number
        )

    book = openpyxl.Workbook()
    formulas = [Translator(model.export("excel").strip(), "Z2") for model in MODELS]
    for line, row in enumerate(csv.reader(io.StringIO(path.read_text("utf-8"))), 1):
        filled = (
            [translator.translate_formula(f"Z{line}") for translator in formulas]
            if line > 1
            else []
        )
        book.active.append([*map(parse_cell, row), *filled])
    rows = evaluate_workbook(book, tmp_path)
    for index, model in enumerate(MODELS, len(COLUMNS)):
        assert_matches_predict(
            model, path, [None if row[index] == "" else row[index] for row in rows]
        )
