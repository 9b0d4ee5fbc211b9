"""Any name compiles in pdfLaTeX, and different names look different."""

# ruff: noqa: RUF001  (the names are meant to look like ASCII)

import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import Circuit, Formula
from bharal.data.schema import Feature, Schema
from bharal.export.latex import write_symbols, write_texts
from bharal.expression.primitives import Op
from bharal.expression.tree import Parameter, Variable, call
from bharal.models.dynamics.model import System

NAMES = ["ΔT", "θ", "µg/m³", "T (°C)", "℃", "s⁻¹", "CO₂", "Größe", "Łódź", "Việt", "ąę", "x′", "½"]
NAMES += [
    "Температура",
    "温度",
    "压力",
    "온도",
    "データ",
    "🔥",
    "👩‍🔬",
    "שלום",
    "€",
    "a\0b",
    "\u0301",
]


def create_formula(name, other_name):
    """Return a formula with `name` as an input, a level and a constant, and in other names."""
    features = (Feature(name), Feature(f"{name} group", (name, other_name)))
    square = call(Op.SQUARE, Variable(0))
    expression = call(Op.MUL, Parameter(f"k{name}", 1.0, 1, (2.0, 3.0)), square)
    return Formula(expression, Schema(features), other_name, 0)


def create_system(name):
    state = Feature(name, None, 0.0, 1.0)
    rate = Formula(call(Op.SQUARE, Variable(0)), Schema((state,)), "rate", 0)
    return System({name: rate}, Schema((Feature("τ", None, 0.0, 1.0), state)), "τ", ())


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdfLaTeX")
def test_pdflatex_compiles_any_name(tmp_path):
    models = [
        *map(create_formula, NAMES, NAMES[1:] + NAMES[:1], strict=True),
        *map(create_system, NAMES),
    ]
    schema = Schema(tuple(Feature(name, None, 0, 1) for name in NAMES[:2]))
    models.append(Circuit((("xor", 0, "not", 1),), schema, ("温度",), False, True))
    equations = [model.export("latex") for model in models]
    code_points = [*range(0x530), *range(0x1D00, 0x2300), *range(0x3000, 0x3400, 3)]
    names = [f"{chr(code_point)}a{chr(code_point)}" for code_point in code_points]
    equations += [f"{symbol}^{{2}}" for symbol in write_symbols(names, False).values()]
    body = "\n".join(f"\\[{equation}\\]" for equation in equations)
    preamble = r"\documentclass{article}\usepackage{amsmath}\tracinglostchars=3"
    (tmp_path / "main.tex").write_text(
        rf"{preamble}\begin{{document}}{body}\end{{document}}", "ascii"
    )
    command = ["pdflatex", "-halt-on-error", "-draftmode", "main.tex"]
    process = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)
    assert process.returncode == 0, process.stdout[-2000:]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("θ", r"\theta"),
        ("σ_max", r"\sigma_{max}"),
        ("ΔT", r"{{\Delta}\text{T}}"),
        ("µm", r"{{\mu}\text{m}}"),
        ("℃", r"{{}^{{\circ}}\text{C}}"),
        ("s⁻¹", r"{\text{s}{}^{\text{-}\text{1}}}"),
        ("Größe", r"\text{Gr\"{o}{\ss}e}"),
        ("Масса", r"\text{Massa}"),
        ("🔥", r"\text{[fire]}"),
        ("温", r"\text{[U+6E29]}"),
    ],
)
def test_name_is_written_readably(name, expected):
    assert write_symbols([name], keep_unicode=False) == {name: expected}


@pytest.mark.parametrize(
    ("name", "similar_name", "expected"),
    [
        ("AB", "ΑB", r"\text{[U+0391]B}"),
        ("a b", "a  b", r"\text{a [U+0020]b}"),
        ("da", "да", r"\text{[U+0434][U+0430]}"),
    ],
)
def test_name_that_looks_like_another_shows_code_points(name, similar_name, expected):
    texts = write_texts([name, similar_name], keep_unicode=False)
    assert texts == {name: rf"\text{{{name}}}", similar_name: expected}


@settings(derandomize=True, deadline=None)
@given(st.sets(st.text("AΑАµμ eé\u0301\t\u200d2²-−", max_size=3) | st.text(), max_size=20))
def test_distinct_names_give_distinct_ascii(names):
    symbols = write_symbols(names, keep_unicode=False)
    assert len(set(symbols.values())) == len(names)
    assert all(symbol.isascii() for symbol in symbols.values())


def test_power_of_a_name_with_a_superscript_is_in_brackets():
    assert r"\right)^{2}" in create_formula("m²", "y").export("latex")


def test_xelatex_keeps_unicode():
    assert r"\text{温度}" in create_formula("温度", "y").export("xelatex")
    assert r"\text{温度}" in create_system("温度").export("xelatex")
