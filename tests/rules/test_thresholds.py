import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import RuleClassifier
from bharal.data.schema import Feature
from bharal.models.rules.conditions import Condition
from bharal.rules.config import DEFAULT_CONFIG
from bharal.rules.dataset import NO_CLASS, RuleConstraints, TrainingSet
from bharal.rules.postprocessing import prune_rules, round_threshold, tune_thresholds
from bharal.runtime.budget import Budget


def test_coarse_threshold_is_tuned_and_its_correcting_rule_pruned():
    x, values = Feature("x"), np.random.default_rng(0).uniform(0, 100, 2000)
    constraints = RuleConstraints(9, NO_CLASS, 0.0, 0.0)
    data = TrainingSet({"x": values}, (values > 50) * 1, np.ones(2000), np.ones(2), constraints)
    rules = [(Condition(x, 53),), (Condition(x, 47, 53),), ()]
    edges = {"x": np.array([41.0, 47, 53, 59])}
    tuned = tune_thresholds(rules, data, edges, DEFAULT_CONFIG)
    expired = Budget(seconds=1, start_time=-np.inf)
    assert prune_rules(tuned, data, edges, 1.0, expired, DEFAULT_CONFIG) == tuned
    pruned = prune_rules(tuned, data, edges, 1.0, Budget(), DEFAULT_CONFIG)
    assert pruned == [(Condition(x, 50),), ()]


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(2.43, 2.61, 2.5), (97, 131, 100), (-0.3, 0.01, 0), (4, 5, 4), (1.23e-30, 1.41e-30, 1.3e-30)],
)
def test_threshold_has_the_fewest_digits_in_its_interval(low, high, expected):
    assert round_threshold(low, high, np.array([low, high], float)) == expected


@given(st.lists(st.floats(-1e300, 1e300), min_size=2, max_size=2, unique=True).map(sorted))
def test_rounded_threshold_separates_its_neighbors(bounds):
    assert bounds[0] <= round_threshold(*bounds, np.array(bounds)) < bounds[1]


def test_rule_that_blocks_threshold_tuning_is_pruned():
    x, values = Feature("x"), np.arange(60) * 5.0
    constraints = RuleConstraints(9, NO_CLASS, 0.0, 0.0)
    data = TrainingSet({"x": values}, (values >= 100) * 1, np.ones(60), np.ones(2), constraints)
    rules = [(Condition(x, at_most=85),), (Condition(x, 105),), ()]
    edges = {"x": np.array([85.0, 105])}
    [[condition], _] = prune_rules(rules, data, edges, 1.0, Budget(), DEFAULT_CONFIG)
    assert 95 <= condition.list_comparisons()[0][1] < 100


@settings(derandomize=True)
@given(
    st.sets(st.integers(-99_999, 99_999) | st.integers(-9, 9), min_size=2, max_size=6).map(sorted),
    st.integers(-8, 8),
    st.sampled_from([np.float32, np.float64]),
)
def test_threshold_splits_identically_in_float32_and_float64(mantissas, exponent, training_dtype):
    decimals = np.array([float(f"{mantissa}e{exponent}") for mantissa in mantissas])
    column = decimals.astype(training_dtype).astype(float)
    threshold = round_threshold(*column[[0, -1]].tolist(), column)
    single = decimals.astype(np.float32)
    for values in (decimals, single, single.astype(float)):
        assert np.array_equal(values > threshold, column > threshold)
    assert threshold.is_integer() or threshold not in decimals


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("first_positive", [1, 3, 7, 9])
def test_fitted_threshold_is_strictly_between_the_decimal_values(dtype, first_positive):
    tenths = np.arange(100) % 10
    X = pd.DataFrame({"v": (tenths / 10).astype(dtype)})
    rule, _ = RuleClassifier(max_evaluations=2000).fit(X, tenths >= first_positive).rules_.rules
    [(_, threshold)] = rule.conditions[0].list_comparisons()
    assert (first_positive - 1) / 10 < threshold < first_positive / 10 or threshold == 0
