"""Each export is run by the language's own tools, and must agree with `predict`."""

import csv
import re
import shutil
import subprocess

import hostile
import numpy as np
import openpyxl
import pytest
from hostile import ROW_COUNT, TABLE, parse_formula

from bharal import Formula, InputError
from bharal.data.conversion import as_table
from bharal.data.schema import Feature, Schema, encode_inputs
from bharal.export import LANGUAGES, c, matlab
from bharal.export.codegen import Signature, create_identifiers
from bharal.expression.parser import parse_expression
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.models.formula.groups import ClassFormulas

FORMULAS = list(hostile.generate_primitive_formulas())
EXPECTED = np.array([formula.predict(TABLE) for formula in FORMULAS])
RULES, RULE_TABLE = hostile.create_rule_list()
CIRCUIT, BITS = hostile.create_circuit()
MANY_LEVELS, SITES = hostile.create_many_level_formula()

heavy = pytest.mark.heavy


@pytest.fixture
def run_shell(tmp_path):
    def run_shell(command, **files):
        for name, text in files.items():
            (tmp_path / name.replace("_dot_", ".")).write_text(text)
        process = subprocess.run(command, shell=True, cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout[-2000:] + process.stderr[-2000:]
        return process.stdout

    return run_shell


def assert_matches_formulas(output):
    values = np.array(output.split() if isinstance(output, str) else output, float)
    np.testing.assert_allclose(values.reshape(EXPECTED.shape), EXPECTED, rtol=1e-9, atol=1e-10)


def assert_matches_many_levels(output):
    values = np.array(output.split() if isinstance(output, str) else output, float)
    np.testing.assert_allclose(values, MANY_LEVELS.predict(SITES), rtol=1e-12, atol=1e-12)


def list_arguments(formula, table=TABLE):
    """Return the columns of `table` that the C or MATLAB export of `formula` takes."""
    inputs = {source.name: source for source in formula.schema.inputs}
    signature = Signature.from_formula(formula, lambda names: create_identifiers(names, ()))
    return [
        table[source.name].tolist()
        if source.category
        else encode_inputs(as_table(table), [inputs[source.name]])[0].tolist()
        for source in signature.arguments
    ]


def format_c_value(value):
    if isinstance(value, str):
        return '"' + "".join(f"\\x{byte:x}" for byte in value.encode()) + '"'
    return repr(value)


def format_octave_array(values):
    return (
        "{" + ", ".join(map(format_c_value, values)) + "}"
        if isinstance(values[0], str)
        else str(values)
    )


def list_rows(table):
    return [
        [getattr(cell, "item", lambda cell=cell: cell)() for cell in row]
        for row in zip(*table.values(), strict=True)
    ]


@pytest.mark.parametrize("language", LANGUAGES["formula"])
def test_every_language_writes_distinct_text_for_each_primitive(language):
    texts = {
        parse_formula(primitive.format_string.format("a", "b")).export(language)
        for primitive in PRIMITIVES.values()
    }
    assert len(texts) == len(Op)


@pytest.mark.parametrize("language", [c, matlab])
def test_identifier_never_shadows_a_function(language):
    names = {index: f"x{index}" for index in range(len(TABLE))}
    texts = (
        language.write_expression(formula.expression, names) for formula in FORMULAS[: len(Op)]
    )
    called = sorted({name for text in texts for name in re.findall(r"(\w+)\(", text)})
    assert "sqrt" in called
    assert not {*called} & {*language.create_safe_names(called)}


def test_python_matches_predict():
    def load_predictor(model):
        exec(model.export("python"), scope := {})
        return scope["predict"]

    assert_matches_formulas(
        [np.broadcast_to(load_predictor(formula)(TABLE), ROW_COUNT) for formula in FORMULAS]
    )
    assert_matches_many_levels(load_predictor(MANY_LEVELS)(SITES))
    labels = [
        load_predictor(RULES)(dict(zip(RULE_TABLE, row, strict=True)))
        for row in list_rows(RULE_TABLE)
    ]
    assert labels == RULES.predict(RULE_TABLE).tolist()
    assert len(set(labels)) == len(RULES.rules)
    columns = {
        feature.name: bits for feature, bits in zip(CIRCUIT.schema.features, BITS.T, strict=True)
    }
    assert np.array_equal(np.transpose(load_predictor(CIRCUIT)(columns)), CIRCUIT.predict(BITS))


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_c_matches_predict(run_shell):
    functions, calls = [], []
    for index, formula in enumerate(FORMULAS):
        functions.append(f"#define predict f{index}\n{formula.export('c')}#undef predict\n")
        values = [
            ", ".join(map(format_c_value, row))
            for row in zip(*list_arguments(formula), strict=True)
        ]
        values = values or [""] * ROW_COUNT
        calls += [f'printf("%.17g ", f{index}({row}));' for row in values]
    main = "#include <stdio.h>\nint main(void) {\n" + "\n".join(calls) + "}"
    assert_matches_formulas(
        run_shell("gcc -Wall -Werror main.c -lm && ./a.out", main_dot_c="".join(functions) + main)
    )

    pointers = ", ".join(f"y + {index}" for index in range(7))
    calls = [
        f"predict({', '.join(map(str, row))}, {pointers}); for (int i = 0; i < 7; i++) "
        f'printf("%d ", y[i]);'
        for row in BITS
    ]
    main = "#include <stdio.h>\nint main(void) { bool y[7];\n" + "\n".join(calls) + "}"
    output = run_shell("gcc -std=c99 main.c && ./a.out", main_dot_c=CIRCUIT.export("c") + main)
    assert np.array_equal(np.array(output.split(), int), CIRCUIT.predict(BITS).ravel())


def run_c(run_shell, formula, calls):
    lines = "".join(f'printf("%.17g ", predict({call}));' for call in calls)
    main = f"{formula.export('c')}#include <stdio.h>\nint main(void) {{ {lines} }}"
    return run_shell(
        "gcc -std=c99 -Wall -Wextra -pedantic -Werror main.c -lm && ./a.out", main_dot_c=main
    )


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_c_accepts_only_known_levels_by_name_or_number(run_shell):
    assert "predict(double x, const char *site, double lot)" in MANY_LEVELS.export("c")
    calls = [", ".join(map(format_c_value, row)) for row in list_rows(SITES)]
    assert_matches_many_levels(run_c(run_shell, MANY_LEVELS, calls))
    invalid_calls = ['0, "Site", 20', '0, "Site 1x", 20', '0, "", 20', "0, 0, 20", '0, "Site 1", 2']
    assert np.isnan(np.array(run_c(run_shell, MANY_LEVELS, invalid_calls).split(), float)).all()


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("text", ["min(a, b)", "max(a, b)"])
def test_c_min_and_max_propagate_nan(run_shell, text):
    assert run_c(run_shell, parse_formula(text), ["NAN, 1", "1, NAN"]).split() == ["nan", "nan"]


@heavy
def test_matlab_function_file_looks_up_levels(run_shell):
    def run_octave(formula, *calls):
        script = "".join(f"printf('%.17g ', predict_formula({call}));" for call in calls)
        files = {"main_dot_m": script, "predict_formula_dot_m": formula.export("matlab")}
        return run_shell("octave-cli --quiet main.m", **files)

    assert_matches_many_levels(
        run_octave(
            MANY_LEVELS, ", ".join(map(format_octave_array, list_arguments(MANY_LEVELS, SITES)))
        )
    )
    expected = MANY_LEVELS.predict({"x": [0, 1], "site": ["Site 1"] * 2, "lot": [0.5] * 2})
    one_level = run_octave(
        MANY_LEVELS, "[0; 1], 'Site 1', 0.5", "0, 1, 0.5", "0, 'Site 1', 2"
    ).split()
    np.testing.assert_allclose(np.array(one_level, float), [*expected, np.nan, np.nan])
    with_nan = run_octave(parse_formula("min(a, 1) + max(1, b)"), "[NaN 0 0], [0 NaN 0]")
    assert with_nan.split() == ["NaN", "NaN", "1"]


@heavy
def test_matlab_matches_predict(run_shell):
    script = ["1;"]
    for formula in FORMULAS:
        call = f"predict_formula({', '.join(map(format_octave_array, list_arguments(formula)))})"
        script += [formula.export("matlab"), f"printf('%.17g ', {call} + zeros(1, {ROW_COUNT}));"]
    assert_matches_formulas(run_shell("octave-cli --quiet main.m", main_dot_m="\n".join(script)))


@heavy
def test_r_matches_predict(run_shell, tmp_path):
    with (tmp_path / "data.csv").open("w") as file:
        csv.writer(file).writerows([list(TABLE), *list_rows(TABLE)])
    script = ['data <- read.csv("data.csv", check.names = FALSE, encoding = "UTF-8")']
    for formula in FORMULAS:
        script += [
            formula.export("r"),
            f'cat(sprintf("%.17g", rep_len(predict_formula(data), {ROW_COUNT})), "")',
        ]
    assert_matches_formulas(
        run_shell("LC_ALL=C.UTF-8 Rscript main.R", main_dot_R="\n".join(script))
    )

    with (tmp_path / "data.csv").open("w") as file:
        csv.writer(file).writerows([list(SITES), *list_rows(SITES)])
    script[1:] = [MANY_LEVELS.export("r"), 'cat(sprintf("%.17g", predict_formula(data)))']
    assert_matches_many_levels(
        run_shell("LC_ALL=C.UTF-8 Rscript - <main.R", main_dot_R="\n".join(script) + "\n")
    )


@heavy
def test_excel_matches_predict(run_shell, tmp_path):
    from openpyxl.formula.translate import Translator

    def calculate_cells(models, table):
        book = openpyxl.Workbook()
        book.active.append(["header"])
        texts = [formula.export("excel").partition("\n\n") for formula in models]
        formulas = [Translator(text.strip(), "AA2") for text, _, _ in texts]
        for number, row in enumerate(list_rows(table), 2):
            book.active.append(
                [*row, *(translator.translate_formula(f"AA{number}") for translator in formulas)]
            )
            for column, value in enumerate(row, 1):
                if isinstance(value, str):
                    book.active.cell(number, column).data_type = "s"
        levels = book.create_sheet("levels")
        for line in texts[0][2].splitlines():
            levels.append([x if x[0] in "=P" else float(x) for x in line.split("\t")])
        book.save(tmp_path / "in.xlsx")
        run_shell(
            f"soffice -env:UserInstallation=file://{tmp_path}/profile --headless --convert-to "
            f"xlsx --outdir out in.xlsx"
        )
        cells = openpyxl.load_workbook(tmp_path / "out/in.xlsx", data_only=True).active.values
        return np.array([row[len(table) :] for row in list(cells)[1:]], object).T

    assert_matches_formulas(calculate_cells(FORMULAS, TABLE))
    assert calculate_cells([RULES], RULE_TABLE)[0].tolist() == RULES.predict(RULE_TABLE).tolist()
    unknown = {"x": [0.5] * 3, "site": ["Site", None, "Site 1"], "lot": [20, 20, 2]}
    values = calculate_cells(
        [MANY_LEVELS], {name: [*SITES[name], *unknown[name]] for name in SITES}
    )[0]
    assert_matches_many_levels(values[:ROW_COUNT])
    assert not any(values[ROW_COUNT:])
    assert 0 not in values[ROW_COUNT:]


@heavy
def test_verilog_matches_predict(run_shell):
    ports = ", ".join([*(f"x[{5 - i}]" for i in range(6)), *(f"y[{6 - i}]" for i in range(7))])
    bench = f"""module bench; reg [5:0] x; wire [6:0] y; integer i; circuit c({ports});
        initial for (i = 0; i < 64; i = i + 1) begin x = i; #1 $display("%b", y); end endmodule"""
    output = run_shell(
        "iverilog -o sim c.v bench.v && vvp sim",
        c_dot_v=CIRCUIT.export("verilog"),
        bench_dot_v=bench,
    )
    assert np.array_equal([[*map(int, line)] for line in output.split()], CIRCUIT.predict(BITS))


@heavy
@pytest.mark.parametrize("suffix", ["blif", "v"])
def test_abc_proves_circuit_equivalent_to_truth_table(run_shell, suffix):
    lines = [
        "".join(map(str, x)) + " " + "".join(map(str, y))
        for x, y in zip(BITS, CIRCUIT.predict(BITS).astype(int), strict=True)
    ]
    files = {"t_dot_pla": "\n".join([".i 6", ".o 7", *lines, ".e\n"])}
    files[f"c_dot_{suffix}"] = CIRCUIT.export("blif" if suffix == "blif" else "verilog")
    assert "Networks are equivalent" in run_shell(
        f"berkeley-abc -c 'cec -n t.pla c.{suffix}'", **files
    )


@pytest.mark.skipif(not shutil.which("latex"), reason="needs LaTeX")
def test_latex_compiles(run_shell):
    equations = "\n".join(
        f"\\[{formula.export('latex')}\\]" for formula in [*FORMULAS, MANY_LEVELS, CIRCUIT]
    )
    text = r"\documentclass{article}\usepackage{amsmath}"
    text += r"\begin{document}" + equations + r"\end{document}"
    assert "Output written" in run_shell("latex -halt-on-error main.tex", main_dot_tex=text)


def test_sympy_substitutes_levels():
    for formula, table in (
        (MANY_LEVELS, SITES),
        *((formula, TABLE) for formula in FORMULAS[: 2 * len(Op)]),
    ):
        row = {name: column[3] for name, column in table.items()}
        levels = {
            feature.name: row.pop(feature.name)
            for feature in formula.schema.features
            if feature.levels
        }
        expression = formula.to_sympy(levels)
        value = expression.subs({symbol: row[symbol.name] for symbol in expression.free_symbols})
        assert float(value) == pytest.approx(formula.predict(table)[3])
    assert {*map(str, MANY_LEVELS.to_sympy({"lot": 20}).free_symbols)} == {
        "x",
        "a[site]",
        "k[site]",
    }
    with pytest.raises(InputError, match="never saw"):
        MANY_LEVELS.to_sympy({"lot": 2})


def test_latex_uses_mathematical_notation():
    names = ["theta", "x1", "50%_{x}"]
    formula = Formula(
        parse_expression("2.5e-7*sin(theta)/(pi*x1) + `50%_{x}`", names),
        Schema(tuple(map(Feature, names))),
        "E_k",
        0,
    )
    assert (
        formula.export("LaTeX") == r"E_{k} = \frac{2.5 \cdot 10^{-7} \sin{\left(\theta \right)}}"
        r"{\pi x_{1}} + \text{50\%\_\{x\}}" + "\n"
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cos(a - b - 1.3)", r"\cos{\left(a - b - 1.3 \right)}"),
        ("2.5*1.5**a", r"2.5 \cdot 1.5^{a}"),
        ("2*(1/a)*(-b)", r"2 \cdot \frac{1}{a} \left(-b\right)"),
        ("(-a)**2 - (a - b)", r"\left(-a\right)^{2} - \left(a - b\right)"),
        ("(a**b)**1e-7", r"\left(a^{b}\right)^{1 \cdot 10^{-7}}"),
    ],
)
def test_latex_preserves_precedence(text, expected):
    assert parse_formula(text).export("latex") == f"y = {expected}\n"
    assert parse_formula(text)._repr_latex_() == f"$y = {expected}$"


def test_excel_rejects_formula_over_nesting_limit():
    assert parse_formula("sin(" * 63 + "a" + ")" * 63).export("excel")
    with pytest.raises(InputError, match="64 levels of nested functions, and this needs 65"):
        parse_formula("sin(" * 64 + "a" + ")" * 64).export("excel")


@pytest.mark.parametrize("language", ["python", "c", "latex", "sql", "mysql", "matlab", "r"])
def test_classifier_export_names_log_odds_target(language):
    model = ClassFormulas((parse_formula("a - b"),), np.array(["no", "yes"]), "type")
    assert "log-odds of type = yes" in model.export(language)


def test_sanitized_identifiers_are_distinct():
    names = ["a b", "a_b", "a-b", "a_b_2", "温度", "压力", "x", "if"]
    identifiers = create_identifiers(names, ["if"])
    assert len(set(identifiers)) == len(names)
    assert (identifiers[1], identifiers[3], identifiers[6]) == ("a_b", "a_b_2", "x")


@pytest.mark.parametrize(
    ("language", "message"), [("verilog", "python, sql, excel"), ("sqll", "Did you mean 'sql'")]
)
def test_unsupported_language_error_lists_alternatives(language, message):
    with pytest.raises(InputError, match=message):
        RULES.export(language)
