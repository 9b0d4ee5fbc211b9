"""A table that one conjunction separates gives that rule, wherever the bins' edges are."""

import numpy as np
import pandas as pd
import pytest

from bharal.data.conversion import as_table
from bharal.data.labels import read_labels
from bharal.rules.api import RuleSettings, find_rules


def fit_rules(columns, y, **options):
    settings = RuleSettings(every_column=True, **{"max_evaluations": 2000} | options)
    return find_rules(as_table(columns), read_labels("y", np.asarray(y)), None, "y", settings)[0]


def assert_exact(columns, y, size, rule_count=1, **options):
    model = fit_rules(columns, y, **options)
    assert np.array_equal(model.predict(columns), y), str(model)
    assert (len(model.rules) - 1, model.size) == (rule_count, size), str(model)


@pytest.mark.parametrize("first_lethal", [5, 35, 160, 295])
def test_one_threshold_gives_one_rule(first_lethal):
    dose = np.arange(60) * 5
    assert_exact({"dose": dose}, dose >= first_lethal, size=1)


@pytest.mark.parametrize(("row_count", "seed"), [(100, 0), (100, 1), (3000, 2)])
def test_interval_or_conjunction_gives_one_rule(row_count, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(0, 100, (row_count, 3)), columns=["a", "b", "noise"])
    low, high = rng.uniform(10, 40), rng.uniform(60, 90)
    assert_exact(X, (X.a > low) & (X.a <= high), size=2)
    assert_exact(X, (X.a > low) & (X.b <= high), size=2)


def test_threshold_is_exact_on_rows_outside_the_sample():
    x = np.random.default_rng(0).uniform(0, 1000, 100_000)
    assert_exact({"x": x}, (x > 123.456) & (x <= 123.789), size=2, max_evaluations=1000)


def test_ordered_classes_give_one_threshold_each():
    x = np.arange(400) / 4
    grades = np.digitize(x, [3, 3.2, 20, 41, 41.5, 77, 90, 99])
    assert_exact({"x": x}, grades, size=8, rule_count=8)


def test_conjunction_may_test_levels_and_missing_values():
    rng = np.random.default_rng(0)
    x = np.where(rng.random(900) < 0.1, np.nan, rng.uniform(0, 100, 900))
    X = pd.DataFrame({"x": x, "site": rng.choice(["a", "b", "c"], 900)})
    assert_exact(X, ~(X.x <= 61.3) & (X.site == "b"), size=2)


def test_exact_list_satisfies_the_constraints():
    x = np.arange(200.0)
    y = (x > 50) & (x <= 70)
    assert fit_rules({"x": x}, y, max_size=1).size <= 1
    assert all(rule.coverage >= 30 for rule in fit_rules({"x": x}, y, min_coverage=30).rules[:-1])
    model = fit_rules({"x": x}, y, positive=False)
    assert not any(model.classes[rule.label] for rule in model.rules[:-1])


def test_single_outlier_gets_no_rule():
    x = np.arange(200.0)
    assert fit_rules({"x": x}, x == 77).size == 0
