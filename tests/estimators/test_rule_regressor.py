import json
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.utils.estimator_checks import check_estimator

from bharal import DataWarning, InputError, RuleClassifier, RuleRegressor, load

SIZES = ["S", "M", "L", "XL", "XXL"]


def make_table(seed, row_count=300, noise=0.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.integers(0, 100, row_count),
            "kind": rng.choice(["a", "b'<i>", "c"], row_count),
            "size": pd.Categorical(rng.choice(SIZES, row_count), SIZES, ordered=True),
            "other": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(size=row_count)),
        }
    )
    means = np.select([(X.age > 60) & (X.kind == "b'<i>"), X["size"] >= "L"], [20.25, 12], -5)
    return X, pd.Series(means + noise * rng.normal(size=row_count), name="cost")


@pytest.fixture(scope="module")
def fitted():
    X, y = make_table(0, noise=2.0)
    return RuleRegressor().fit(X, y), X, y


def test_noise_free_steps_are_recovered_exactly():
    X, y = make_table(1)
    model = RuleRegressor().fit(X, y)
    assert model.predict(X).tolist() == y.tolist()
    assert model.rules_.size == 3
    assert "THEN cost = 20.25  [" in model.rules_.lines()[0]


def test_noisy_steps_give_the_true_rules(fitted):
    model, _, _ = fitted
    X, means = make_table(2)
    assert model.rules_.size == 3
    assert np.median(np.abs(model.predict(X) - means)) < 0.4
    assert model.score(X, means) > 0.95


@settings(max_examples=8)
@given(st.integers(0, 2**32), st.integers(0, 6), st.sampled_from([0, 15]), st.integers(-150, 150))
def test_rules_give_printed_weighted_means_within_the_constraints(seed, size, coverage, exponent):
    X, y = make_table(seed, 80, noise=3.0)
    weights = np.r_[1, np.random.default_rng(seed).integers(0, 3, 79)]
    y *= 10.0**exponent
    model = RuleRegressor(size, min_coverage=coverage, max_evaluations=2000).fit(X, y, weights)
    rules, indices = model.rules_, model.rules_.apply(X)
    assert rules.size <= size
    for index, (rule, line) in enumerate(zip(rules.statistics, rules.lines(), strict=False)):
        values = y[indices == index].repeat(weights[indices == index])
        assert rule.coverage == len(values) >= (coverage if rule.conditions else 1)
        assert abs(rule.mean - values.mean()) <= 0.01 * y.repeat(weights).std()
        assert rule.deviation / 10.0**exponent == pytest.approx(values.std(ddof=0) / 10.0**exponent)
        printed = float(line.split("cost = ")[1].split()[0])
        assert set(model.predict(X)[indices == index]) == {printed}


def test_rules_do_not_depend_on_row_order_or_threads(fitted):
    model, X, y = fitted
    assert str(RuleRegressor(n_jobs=2).fit(X[::-1], y[::-1]).rules_) == str(model.rules_)


def test_noise_or_a_constant_gives_no_rule():
    X, y = make_table(3)
    noise = np.random.default_rng(0).lognormal(size=len(y))
    assert RuleRegressor().fit(X, noise).rules_.size == 0
    assert str(RuleRegressor().fit(X, 0 * y + 0.1).rules_).startswith("1. ALWAYS cost = 0.1  [")


def test_rule_that_misleads_alone_states_what_it_assumes():
    x = np.arange(300.0)
    model = RuleRegressor().fit({"x": x}, np.select([x < 100, x < 200], [0, 50], 100))
    assert " (given x " in model.rules_.lines()[1]
    assert model.explain({"x": [150]})[0].endswith("x <= 199 THEN y = 50")


def test_saved_and_exported_rules_predict_the_same(fitted, tmp_path):
    model, X, _ = fitted
    model.rules_.save(path := tmp_path / "m.json")
    loaded, expected = load(path), model.predict(X).tolist()
    assert (str(loaded), loaded.predict(X).tolist()) == (str(model.rules_), expected)
    exec(loaded.export("python"), namespace := {})
    assert [*map(namespace["predict"], X.to_dict("records"))] == expected
    assert all(f"{mean:g}" in loaded.export("excel") for mean in expected)
    database = sqlite3.connect(":memory:")
    X.to_sql("data", database)
    assert [row[-1] for row in database.execute(loaded.export("sql"))] == expected
    database.close()
    assert "&lt;i&gt;" in loaded._repr_html_()
    with pytest.raises(InputError, match="no class probabilities"):
        loaded.export("sql", probability=12)
    document = json.loads(path.read_text())
    document["rules"][0]["mean"] = "high"
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match="damaged"):
        load(path)


def test_model_file_of_version_2_opens():
    X, y = make_table(4)
    rules = load(Path(__file__).parents[1] / "fixtures" / "mean-rules-v2.json")
    assert rules.predict(X).tolist() == y.tolist()
    assert "size >= L" in str(rules) or "size <= M" in str(rules)


@pytest.mark.filterwarnings("ignore:Resuming")
def test_checkpoint_resumes_and_rejects_another_target(fitted, tmp_path):
    _, X, y = fitted
    model = RuleRegressor(max_evaluations=4000, checkpoint=tmp_path / "checkpoint")
    expected = str(model.fit(X, y).rules_), model.history_
    assert (str(model.fit(X, y).rules_), model.history_) == expected
    with pytest.raises(InputError, match="checkpoint"):
        model.fit(X, y + 1)


@pytest.mark.parametrize("estimator", [RuleRegressor, RuleClassifier])
@pytest.mark.parametrize("is_polars", [False, True])
def test_ordered_category_gets_a_threshold_that_covers_absent_levels(estimator, is_polars):
    def make_frame(levels, is_ordered=True):
        if is_polars:
            return pl.DataFrame({"size": pl.Series(levels, dtype=pl.Enum(SIZES))})
        return pd.DataFrame({"size": pd.Categorical(levels, SIZES, ordered=is_ordered)})

    levels, y = SIZES[:4] * 20, [0, 0, 1, 1] * 20
    model = estimator(max_evaluations=2000).fit(make_frame(levels), y)
    assert str(model.rules_.rules[0].conditions[0]) in ("size <= M", "size >= L")
    assert model.rules_.size == 1
    assert model.predict({"size": SIZES}).tolist() == [0, 0, 1, 1, 1]
    if not is_polars:
        assert "size in {" in str(model.fit(make_frame(levels, is_ordered=False), y).rules_)


def test_target_must_be_finite_numbers_but_may_have_gaps(fitted):
    _, X, y = fitted
    for target, message in (
        (X.kind, "must hold numbers"),
        (y.mask(y > 20, np.inf), "infinity"),
        (np.c_[y, y], r"shape \(300,\)"),
    ):
        with pytest.raises(InputError, match=message):
            RuleRegressor().fit(X, target)
    with pytest.warns(DataWarning, match="Left out 1 incomplete row"):
        rules = RuleRegressor(max_evaluations=1000).fit(X, y.mask(y.index == 0)).rules_
    assert sum(rule.coverage for rule in rules.rules) == len(y) - 1


def test_scikit_learn_conventions():
    check_estimator(RuleRegressor(max_evaluations=1000))
