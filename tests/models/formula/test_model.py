import json
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sympy
from hypothesis import given
from hypothesis import strategies as st

import bharal
from bharal.data.schema import Feature, Schema
from bharal.expression.primitives import Op
from bharal.expression.tree import Variable, call
from bharal.models.formula.model import Formula, select_from_front

FLOW = "flow rate (m³/s)"
SCHEMA = Schema(
    (Feature("E", None, 1, 9), Feature(FLOW, None, 1, 4), Feature("sex", ("f", "male")))
)
RATIO = call(Op.DIV, Variable(0), call(Op.SQRT, Variable(1)))
TREES = [2.5, RATIO, call(Op.ADD, RATIO, call(Op.MUL, 0.5, Variable(2)))]
MODEL = select_from_front([Formula(tree, SCHEMA, "y", 3.0 - i) for i, tree in enumerate(TREES)], 2)
DATA = {"sex": ["male", "f", "MALE"], FLOW: [4.0, 1.0, 4.0], "E": [1, 2, 3], "other": [0, 0, 0]}
EXPECTED = [1.0, 2.0, 2.0]
FIXTURE = Path(__file__).parents[2] / "fixtures" / "formula-v1.json"


def test_formula_prints_column_names():
    assert str(MODEL) == "E/sqrt(`flow rate (m³/s)`) + 0.5*`sex=male`"
    assert MODEL.size == 8
    energy, flow, male = (sympy.Symbol(name) for name in ("E", FLOW, "sex=male"))
    assert MODEL.to_sympy() == energy / sympy.sqrt(flow) + 0.5 * male


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pl.DataFrame])
def test_named_columns_are_matched_by_name(kind):
    assert MODEL.predict(kind(DATA)).tolist() == EXPECTED


def test_array_is_matched_by_position():
    assert MODEL.predict([[1, 4, "male"]]).tolist() == [1.0]
    with pytest.raises(ValueError, match=r"Expected 3 columns .* got 2"):
        MODEL.predict(np.ones((1, 2)))


def test_no_operator_is_protected():
    predicted = MODEL.predict(DATA | {FLOW: [0.0, -1.0, 1.0]})
    np.testing.assert_equal(predicted, [np.inf, np.nan, 3.5])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"E": [1], "sex": ["f"]}, "no column 'flow rate"),
        (DATA | {"E": [1, None, 2]}, "'E' has a missing value .* row 1"),
        (DATA | {"E": [1, 2, np.inf]}, "'E' has infinity .* row 2"),
        (DATA | {"E": ["a", "b", "c"]}, "'E' held numbers in training"),
    ],
)
def test_invalid_input_error_names_column(data, message):
    with pytest.raises(bharal.InputError, match=message):
        MODEL.predict(data)


def test_exported_python_matches_predict():
    namespace = {}
    exec(MODEL.export("python"), namespace)
    assert namespace["predict"](pd.DataFrame(DATA)[:2]).tolist() == EXPECTED[:2]


def test_save_and_load_preserve_pareto_front(tmp_path):
    MODEL.save(path := tmp_path / "model.json")
    assert bharal.load(path) == MODEL
    assert bharal.load(path).front == MODEL.front
    assert [bharal.load(path, size=size).size for size in (1, 3, 4, 99)] == [1, 1, 4, 8]
    assert list(tmp_path.iterdir()) == [path]


def test_version_1_file_loads():
    assert bharal.load(FIXTURE).predict(DATA).tolist() == EXPECTED


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "model.json").write_text("old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(bharal.InputError, match="No space left"):
        MODEL.save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:50], "not JSON"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: '{"weights": []}', "not a bharal model"),
        (lambda text: text.replace('"version": 1', '"version": 99'), "upgrade bharal"),
        (lambda text: text.replace('"sqrt"', '"system"'), "'system' is missing or unknown"),
        (lambda text: text.replace("[2.5]", "[NaN]"), "finite"),
        (lambda text: text.replace("[2.5]", "[" + '"neg", ' * 5000 + "1]"), "nested"),
    ],
)
def test_corrupt_or_unsupported_file_raises_input_error(tmp_path, corrupt, message):
    (path := tmp_path / "model.json").write_text(corrupt(FIXTURE.read_text("utf-8")), "utf-8")
    with pytest.raises(bharal.InputError, match=message):
        bharal.load(path)


invalid_values = st.sampled_from(
    [None, True, -1, 7, 10**400, 0.5, "", "add", [], [[]], {}, {"input": -1}]
)


@given(st.data())
def test_corrupt_field_gives_valid_model_or_input_error(tmp_path, data):
    parent = document = json.loads(FIXTURE.read_text("utf-8"))
    while True:
        key = data.draw(
            st.sampled_from(list(parent if type(parent) is dict else range(len(parent))))
        )
        if not isinstance(parent[key], dict | list):
            break
        parent = parent[key]
    parent[key] = data.draw(invalid_values)
    (path := tmp_path / "model.json").write_text(json.dumps(document))
    try:
        predicted = bharal.load(path).predict(DATA)
    except bharal.InputError:
        return
    assert predicted.shape == (3,)


def test_version_1_estimates_load():
    formula = bharal.load(FIXTURE.with_name("formula-estimates-v1.json"))
    assert formula.estimates.constants[0].name == "a"
    assert formula.estimates.constants[0].value == pytest.approx(2.37, rel=1e-3)
    assert "x1" in formula.estimates.part
