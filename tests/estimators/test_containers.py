"""The containers and column types that `fit`, `predict` and `score` accept."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from sklearn.model_selection import cross_val_score

from bharal import (
    DataWarning,
    InputError,
    RuleClassifier,
    SymbolicClassifier,
    SymbolicRegressor,
    load,
)
from bharal.data.conversion import as_table

RNG = np.random.default_rng(0)
X = RNG.uniform(1, 4, (80, 3))
Y = 2 * X[:, 0] + X[:, 2]


def make_regressor(**parameters):
    return SymbolicRegressor(max_evaluations=20_000, **parameters)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, dict])
def test_each_kind_of_frame_gives_the_same_formula(make_frame):
    frame = make_frame(dict(zip("abc", X.T, strict=True)))
    model = make_regressor().fit(frame, pa.chunked_array([Y]))
    assert str(model.formula_) == "2*a + c"
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    assert model.score(frame, pl.Series(Y)) == pytest.approx(1)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array([1, None, 3]), [1, np.nan, 3]),
        (pa.array([True, None, False]), [1, np.nan, 0]),
        (pa.array([decimal.Decimal("1.5"), None]), [1.5, np.nan]),
        (pa.array([datetime.date(1970, 1, 3), None]), [2, np.nan]),
        (pa.array([150, None], pa.duration("ns")), [1.5e-7, np.nan]),
        (pa.array([datetime.time(8, 30), None]), [8.5, np.nan]),
    ],
)
def test_typed_columns_become_numbers_with_their_nulls(values, expected):
    table = pa.table({"a": values})
    for frame in (table, table.to_pandas(), pl.from_arrow(table)):
        np.testing.assert_allclose(as_table(frame)["a"], expected)


def test_a_null_in_a_dictionary_column_is_missing():
    table = as_table(pa.table({"a": pa.array([1, None, 2]).dictionary_encode()}))
    assert table["a"].codes.tolist() == [0, -1, 1]


def mask_rows(values, row_count=10):
    values = values.copy()
    values[:row_count] = -9999
    return np.ma.masked_equal(values, -9999)


@pytest.mark.parametrize(
    ("inputs", "target", "measures"),
    [(mask_rows(X), Y, {}), (X, mask_rows(Y), {}), (X, Y, {"sigma": mask_rows(Y / 1e3)})],
)
def test_masked_values_are_missing(inputs, target, measures):
    with pytest.warns(DataWarning, match="Left out 10 incomplete rows"):
        model = make_regressor().fit(inputs, target, **measures)
    assert model.predict(X) == pytest.approx(Y)
    for predictor in (model, model.formula_):
        with pytest.raises(InputError, match="missing value"):
            predictor.predict(mask_rows(X))


def test_masked_labels_and_inputs_are_missing_for_rules():
    with pytest.warns(DataWarning, match="Left out 10 incomplete rows"):
        model = RuleClassifier().fit(mask_rows(X, 20), mask_rows((X[:, 0] > 2) * 1))
    assert model.classes_.tolist() == [0, 1]
    assert model.rules_.schema.features[0].low >= 1


@pytest.mark.parametrize("labels", [[0, 1, 2], [2020, 2021, 2022], [2, 0, 1]])
def test_integer_column_labels_are_matched_by_name(labels, tmp_path):
    frame = pd.DataFrame(X, columns=labels)
    model = make_regressor().fit(frame, Y)
    model.formula_.save(tmp_path / "m.json")
    for predictor in (model, load(tmp_path / "m.json")):
        for new_rows in (frame[labels[::-1]], frame[sorted(labels)], X):
            assert predictor.predict(new_rows) == pytest.approx(Y)


def test_other_integer_labels_are_refused_unless_one_side_wraps_an_array():
    model = make_regressor().fit(pd.DataFrame(X, columns=[10, 20, 30]), Y)
    assert model.predict(pd.DataFrame(X)) == pytest.approx(Y)
    with pytest.raises(InputError, match="no column 20"):
        model.predict(pd.DataFrame(X, columns=[10, 30, 40]))


@pytest.mark.parametrize("estimator", [RuleClassifier(), SymbolicClassifier(max_evaluations=9000)])
def test_intervals_are_class_labels(estimator, tmp_path):
    labels = pd.qcut(pd.Series(X[:, 0]), 2)
    assert (estimator.fit(X, labels).predict(X) == labels.to_numpy()).mean() > 0.95
    assert estimator.score(X, labels) > 0.95
    (getattr(estimator, "rules_", None) or estimator.model_).save(tmp_path / "m.json")
    assert load(tmp_path / "m.json").classes.tolist() == [*map(str, labels.cat.categories)]


def test_intervals_are_levels_of_an_input():
    frame = pd.DataFrame({"band": pd.qcut(X[:, 0], 4)})
    assert (
        RuleClassifier()
        .fit(frame, frame.band.cat.codes > 1)
        .score(frame, X[:, 0] > np.median(X[:, 0]))
        == 1
    )


@pytest.mark.parametrize("estimator", [SymbolicRegressor(), SymbolicClassifier(), RuleClassifier()])
@pytest.mark.parametrize(
    "data", [(X, Y + 1j), (X, list(Y + 1j)), (X + 1j, Y > 7), (X, pd.Series(Y + 1j, dtype=object))]
)
def test_complex_numbers_get_a_short_error(estimator, data):
    with pytest.raises(InputError, match=r"^Complex data not supported.{,120}$"):
        estimator.fit(*data)


def test_score_takes_the_exposure_directly_and_by_metadata_routing():
    hours = RNG.uniform(5, 500, 80)
    counts = RNG.poisson(3 * X[:, 0] * hours)
    model = make_regressor().fit(X, counts, exposure=hours)
    assert model.score(X, counts, exposure=hours) > 0.99
    assert model.score(X, counts / hours) > 0.9
    with pytest.raises(InputError, match="Pass `exposure` to score"):
        model.score(X, counts)
    with sklearn.config_context(enable_metadata_routing=True):
        assert min(cross_val_score(model, X, counts, cv=2, params={"exposure": hours})) > 0.99


def test_score_weights_proportions_by_their_trials():
    trials = RNG.integers(5, 500, 80)
    proportions = RNG.binomial(trials, X[:, 0] / 5) / trials
    model = make_regressor().fit(X, proportions, trials=trials)
    expected = sklearn.metrics.r2_score(proportions, model.predict(X), sample_weight=trials)
    assert model.score(X, proportions, trials=trials) == pytest.approx(expected)
