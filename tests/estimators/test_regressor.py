import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from bharal import SymbolicRegressor, load
from bharal.formula import api
from bharal.runtime.loop import Stop

RNG = np.random.default_rng(0)
X = RNG.uniform(1, 4, (80, 3))
Y = 2 * X[:, 0] * X[:, 1] + X[:, 2] + RNG.normal(0, 0.05, 80)


def make_regressor(**settings):
    return SymbolicRegressor(**{"max_evaluations": 15_000} | settings)


@parametrize_with_checks([make_regressor(max_evaluations=300)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_pipelines_grid_search_and_pickling_work():
    grid = {"symbolicregressor__max_size": [1, 30]}
    search = GridSearchCV(make_pipeline(StandardScaler(), make_regressor()), grid, cv=2).fit(X, Y)
    assert search.best_params_ == {"symbolicregressor__max_size": 30}
    assert (pickle.loads(pickle.dumps(search)).predict(X) == search.predict(X)).all()


def test_the_seed_alone_decides_the_result():
    one, two, other = (
        make_regressor(**settings).fit(X, Y + np.sin(3 * X[:, 0] * X[:, 2]))
        for settings in ({}, {"n_jobs": 2}, {"random_state": 1})
    )
    assert one.front_ == two.front_ != other.front_


def test_the_callers_data_is_not_changed():
    arrays = X.copy(), Y.copy(), np.ones(len(Y))
    for array in arrays:
        array.flags.writeable = False
    predicted = make_regressor().fit(*arrays).predict(arrays[0])
    assert not np.shares_memory(predicted, arrays[0])


@pytest.mark.parametrize(
    ("inputs", "target"),
    [
        pytest.param(np.c_[X, np.ones(80), X], Y, id="constant and repeated columns"),
        pytest.param(np.c_[X, RNG.random((80, 100))], Y, id="more columns than rows"),
        pytest.param((X * 100).astype(int), (Y * 100).astype(int), id="integers"),
        pytest.param(X > 2, (X[:, 0] > 2) & (X[:, 1] > 2), id="Booleans"),
        pytest.param(X.astype(np.float32), Y.astype(np.float32), id="float32"),
        pytest.param(np.asfortranarray(X), Y, id="Fortran order"),
        pytest.param(X * 1e-30, Y * 1e30, id="tiny inputs"),
        pytest.param(X * [1e30, 1, 1e-30], Y * 1e-30, id="mixed scales"),
        pytest.param(X + [1.7e9, 0, 0], Y + 1e9, id="timestamps"),  # noqa: RUF005
    ],
)
def test_degenerate_and_badly_scaled_data_fit(inputs, target):
    assert make_regressor(max_evaluations=40_000).fit(inputs, target).score(inputs, target) > 0.995


def test_a_constant_target_or_constant_inputs_give_a_number():
    assert str(make_regressor().fit(X, np.full(80, 2.5)).formula_) == "2.5"
    mean = make_regressor(loss="squared").fit(np.ones((80, 2)), Y).formula_
    assert mean.estimates.unrounded["c1"] == pytest.approx(Y.mean(), abs=1e-3)
    assert mean.predict([[1, 1]]) == [round(Y.mean())]  # its standard error is 0.7


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_any_names_and_text_columns_are_used_and_matched_by_name(frame):
    names = ["lambda", "flow rate (m³/s)", "温度"]
    columns = dict(zip(names, X.T, strict=True)) | {"sex": ["male", "female"] * 40}
    target = Y + np.tile([5, 0], 40)
    fitted = make_regressor(max_evaluations=200_000).fit(frame(columns), target)
    [by_sex] = {str(symbol) for symbol in fitted.formula_.to_sympy().free_symbols} ^ {*names}
    assert by_sex.endswith("[sex]")
    assert fitted.score(frame(dict(reversed(columns.items()))), target) > 0.995
    with pytest.raises(ValueError, match="no column 'sex'"):
        fitted.predict(frame(columns)[names])


def test_weights_decide_which_rows_count():
    target, weights = np.where(X[:, 2] > 3, 0.0, Y), np.where(X[:, 2] > 3, 1e-9, 1.0)
    assert make_regressor().fit(X, target, weights).score(X, Y) > 0.99


def replace_item(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({}, (replace_item(X, (7, 1), np.nan), Y), r"'x1' has a missing value \(NaN\) in row 7"),
        ({}, (X, replace_item(Y, 3, np.inf)), r"'y' has infinity \(inf\) in row 3"),
        ({}, (X, Y, replace_item(Y, 5, -1)), "sample_weight is negative in row 5"),
        ({}, (X, Y[:9]), r"shape \(80,\), but has \(9,\)"),
        ({}, (pd.DataFrame({"id": [f"r{i}" for i in range(80)]}), Y), "'id': it is text with 80"),
        ({"functions": ["add", "sine"]}, (X, Y), "no function 'sine'. Did you mean 'sin'"),
        ({"max_size": 0}, (X, Y), "max_size must be"),
        ({"n_jobs": 0}, (X, Y), "number of jobs"),
    ],
)
def test_invalid_input_is_reported(settings, data, message):
    with pytest.raises(ValueError, match=message):
        make_regressor(**settings).fit(*data)


def test_each_column_of_a_target_gets_the_formula_that_it_would_alone(tmp_path):
    observed = pd.DataFrame({"sum": Y, "root": np.sqrt(X[:, 0])})
    both = make_regressor(checkpoint=tmp_path / "kept").fit(
        X, observed, sigma=np.tile([0.05, 1e-3], (80, 1))
    )
    assert both.formulas_[1] == make_regressor().fit(X, observed.root, sigma=1e-3).formula_
    assert both.score(X, observed) > 0.99
    assert not hasattr(both, "formula_")
    both.model_.save(tmp_path / "m.json")
    assert (load(tmp_path / "m.json").predict(X) == both.predict(X)).all()
    assert [bounds.shape for bounds in both.predict_interval(X)] == [(80, 2)] * 2
    with pytest.warns(UserWarning, match="Resuming"):
        again = clone(both).fit(X, observed, sigma=np.tile([0.05, 1e-3], (80, 1)))
    assert again.formulas_ == both.formulas_


def test_several_targets_share_one_time_limit(monkeypatch):
    limits, search = [], api.run_formula_search

    def record_time_limit(table, target, settings, *rest):
        limits.append(settings.max_time)
        return search(table, target, settings, *rest)

    monkeypatch.setattr(api, "run_formula_search", record_time_limit)
    make_regressor(max_time=900, max_evaluations=100).fit(X, np.c_[Y, Y, Y])
    assert limits == pytest.approx([300, 450, 900], 0.05)


def test_counts_are_predicted_over_their_exposure():
    hours = RNG.uniform(5, 50, 80)
    counts = RNG.poisson(3 * X[:, 0] * hours)
    fitted = make_regressor().fit(X, counts, exposure=hours)
    np.testing.assert_allclose(fitted.predict(X, exposure=hours), 3 * X[:, 0] * hours, 0.05)
    low, high = fitted.predict_interval(X, 0.9, exposure=hours)
    assert 0.8 < np.mean((low <= counts) & (counts <= high)) < 1


def test_proportions_of_more_trials_have_narrower_intervals():
    fitted = make_regressor().fit(X, RNG.binomial(50, X[:, 0] / 5) / 50, trials=50)
    wide, narrow = (np.subtract(*fitted.predict_interval(X, trials=n)[::-1]) for n in (10, 1000))
    assert (narrow < wide / 2).all()


def test_the_goal_is_reached_only_by_an_exact_fit():
    assert SymbolicRegressor().fit(X, X[:, 0] * X[:, 1]).stop_reason_ == Stop.SOLVED
    shares = [0, 0, 0.13, 0.35, 0.75, 0.89, 0.91]
    fitted = SymbolicRegressor().fit(np.arange(400, 1601, 200)[:, None], shares)
    assert fitted.stop_reason_ != Stop.SOLVED
