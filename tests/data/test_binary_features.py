"""A 0/1 column is fitted by level, and `predict` interpolates between the levels."""

import itertools

import numpy as np
import pytest

from bharal import InputError, SymbolicRegressor, load
from bharal.data.schema import Feature, build_interpolation_vertices
from bharal.data.table import Table

_rng = np.random.default_rng(0)
X = np.c_[_rng.uniform(1, 3, 80), _rng.integers(0, 2, 80)]
Y = 2 * X[:, 0] + 5 * X[:, 1] + _rng.normal(0, 0.01, 80)
BINARY_FEATURES = [Feature(f"s{i}", ("0", "1"), 0.0, 1.0) for i in range(30)]


@pytest.fixture(scope="module")
def model():
    return SymbolicRegressor(template="a*x0 + b[x1]", max_evaluations=500).fit(X, Y)


def test_fractional_value_interpolates_between_levels(model, tmp_path):
    rows = np.array([[2, 0.3], [1, 1], [3, 0.9], X.mean(axis=0)])
    assert model.predict(rows) == pytest.approx(rows @ [2, 5], abs=0.05)
    model.formula_.save(tmp_path / "m.json")
    assert load(tmp_path / "m.json").predict(rows).tolist() == model.predict(rows).tolist()


def test_interval_contains_the_prediction(model):
    rows = np.array([[2, 0], [2, 0.3], [2, 1]])
    low, high = model.predict_interval(rows, of="mean")
    assert ((low < model.predict(rows)) & (model.predict(rows) < high)).all()
    assert low[1] == pytest.approx(0.7 * low[0] + 0.3 * low[2])


def test_a_column_that_is_named_as_a_category_has_no_other_levels():
    named = SymbolicRegressor(template="a*x0 + b[x1]", categorical=["x1"], max_evaluations=500)
    with pytest.raises(InputError, match="never saw"):
        named.fit(X, Y).predict([[2, 0.3]])


def test_a_number_beyond_the_levels_needs_a_range(model):
    with pytest.raises(InputError, match=r"never saw, in row 1.*give it a range"):
        model.predict([[2, 0.3], [2, 2]])
    ranged = SymbolicRegressor(ranges={"x1": (0, 2)}, max_evaluations=3000).fit(X, Y)
    assert ranged.predict([[2, 2]]) == pytest.approx(14, abs=0.1)


def test_missing_value_is_refused_with_its_row_index(model):
    with pytest.raises(InputError, match="in row 1"):
        model.formula_.predict([[2, 0.3], [2, np.nan]])


def test_interpolation_equals_sum_over_all_vertices():
    def evaluate_model(a, b, c):
        return np.exp(a - 2 * b) / (1 + c + a * b)

    rows = np.random.default_rng(1).choice([0, 1, 0.25, 0.6], (40, 3))
    vertices = build_interpolation_vertices(
        Table({f"s{i}": column for i, column in enumerate(rows.T)}, 40), BINARY_FEATURES
    )
    expected = sum(
        evaluate_model(*vertex) * np.where(vertex, rows, 1 - rows).prod(axis=1)
        for vertex in itertools.product([0, 1], repeat=3)
    )
    assert vertices.interpolate(evaluate_model(*vertices.table.columns.values())) == pytest.approx(
        expected
    )


def test_too_many_vertices_are_refused():
    with pytest.raises(InputError, match="too many"):
        build_interpolation_vertices(
            Table({feature.name: np.array([0.5]) for feature in BINARY_FEATURES}, 1),
            BINARY_FEATURES,
        )
