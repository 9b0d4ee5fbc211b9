"""Properties of the lists that the rule search returns."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from bharal import RuleClassifier, RuleRegressor, load
from bharal.data.conversion import as_table
from bharal.data.labels import read_labels
from bharal.models.rules.conditions import match_conditions, read_columns
from bharal.rules.api import RuleSettings, find_rules
from bharal.rules.config import CostWeights, RuleConfig, RuleKernelConfig
from bharal.rules.evolution import anneal_rule_list
from bharal.rules.smoothing import add_trees


def make_churn_table(row_count, seed):
    rng = np.random.default_rng(seed)
    minutes, voicemail = rng.normal(180, 54, row_count).round(1), (rng.random(row_count) < 0.3) * 1
    X = pd.DataFrame(
        {
            "minutes": minutes,
            "charge": (0.17 * minutes).round(2),
            "voicemail": voicemail,
            "has_box": np.where(voicemail, "y", "n"),
            "calls": rng.poisson(1.8, row_count),
            "noise": rng.random(row_count),
        }
    )
    risk = np.where((minutes > 250) & (voicemail == 0), 0.9, 0.03)
    risk = np.where(X.calls > 3, np.where(minutes < 160, 0.9, 0.25), risk)
    return X, pd.Series(np.where(rng.random(row_count) < risk, "yes", "no"), name="churn")


def make_loan_table(row_count, seed):
    """Return a table with many weak effects, which no short list fits exactly."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 10))
    return X, (rng.random(row_count) < expit(X[:, :5] @ [1.1, 0.8, 0.6, 0.4, 0.3] - 1.2)) * 1


@pytest.mark.parametrize("seed", range(2))
def test_each_rule_keeps_its_precision_when_read_alone(seed):
    X, y = make_churn_table(3000, seed)
    model = RuleClassifier().fit(X, y).rules_
    columns = read_columns(as_table(X), model.features)
    for rule, line in zip(model.rules[:-1], model.lines(), strict=False):
        is_matched = match_conditions(rule.conditions, columns, len(X))
        for earlier in rule.depends_on:
            is_matched &= ~match_conditions(model.rules[earlier].conditions, columns, len(X))
        assert np.mean(y[is_matched] == model.classes[rule.label]) >= rule.precision - 0.15
        assert ("given" in line) == bool(rule.depends_on)


@pytest.mark.parametrize("seed", range(2))
def test_list_uses_one_of_two_equivalent_columns(seed):
    model = RuleClassifier().fit(*make_churn_table(1000, seed)).rules_
    used_names = {feature.name for feature in model.features}
    assert len(used_names & {"minutes", "charge"}) == 1
    assert len(used_names & {"voicemail", "has_box"}) <= 1


@pytest.mark.parametrize("estimator", [RuleClassifier, RuleRegressor])
def test_list_does_not_depend_on_the_order_of_the_columns(estimator):
    X, y = make_loan_table(300, 0)
    y = y if estimator is RuleClassifier else y + X[:, 5]
    frame, order = pd.DataFrame(X).add_prefix("c"), np.random.default_rng(0).permutation(10)
    original, reordered, unnamed = (
        estimator(max_evaluations=2000).fit(table, y)
        for table in (frame, frame.iloc[:, order], X[:, order])
    )
    assert original.rules_.size > 1
    assert str(reordered.rules_) == str(original.rules_)
    assert unnamed.rules_.apply(X[:, order]).tolist() == original.rules_.apply(frame).tolist()


def test_binary_column_is_tested_for_equality(tmp_path):
    X = pd.DataFrame({"flag": [0, 1] * 50, "share": [0, 0, 0.5, 0.5, 1] * 20})
    RuleClassifier(positive=True).fit(X, (X.flag == 1) & (X.share > 0)).rules_.save(tmp_path / "m")
    model = load(tmp_path / "m")
    assert "IF flag = 1 AND share > 0 THEN" in str(model)
    assert model.predict({"flag": [1, 0, 2], "share": [1, 1, 1]}).tolist() == [True, False, False]


@pytest.mark.parametrize("weights", [None, "balanced", {1: 8}])
def test_probabilities_are_calibrated_under_any_class_weights(weights):
    classifier, (X, y) = (
        RuleClassifier(class_weight=weights).fit(*make_loan_table(1500, 0)),
        make_loan_table(20_000, 1),
    )
    probabilities = classifier.predict_proba(X)
    errors = (
        pd.Series(y - probabilities[:, 1]).groupby(classifier.rules_.apply(X)).transform("mean")
    )
    assert errors.abs().mean() < 0.035
    assert (
        classifier.predict(X) == (probabilities * classifier.rules_.class_weights).argmax(axis=1)
    ).all()


def test_list_outperforms_a_tree_of_equal_size_on_small_noisy_tables():
    (X, y), gains = make_loan_table(5000, 99), []
    for seed in range(5):
        classifier = RuleClassifier().fit(*make_loan_table(300, seed))
        tree = DecisionTreeClassifier(
            max_leaf_nodes=classifier.rules_.size + 1, min_samples_leaf=10
        )
        predicted = classifier.predict_proba(X)[:, 1]
        baseline = tree.fit(*make_loan_table(300, seed)).predict_proba(X)[:, 1].clip(0.03, 0.97)
        gains.append(
            [metric(y, predicted) - metric(y, baseline) for metric in (roc_auc_score, log_loss)]
        )
    auc, loss = np.mean(gains, axis=0)
    assert auc > 0.01
    assert loss < -0.02


def test_saved_list_round_trips_its_text_and_probabilities(tmp_path):
    X, y = make_churn_table(3000, 0)
    model = RuleClassifier(class_weight="balanced").fit(X, y).rules_
    model.save(tmp_path / "m.json")
    loaded = load(tmp_path / "m.json")
    assert (loaded.rules, str(loaded)) == (model.rules, str(model))


def test_categorical_numbers_are_tested_as_sets():
    X = pd.DataFrame({"branch": [11, 12, 13, 14, 15] * 40})
    classifier = RuleClassifier(categorical=["branch"], positive=True).fit(X, X.branch % 2 == 0)
    assert "branch in {12, 14}" in str(classifier.rules_)
    assert classifier.score(X, X.branch % 2 == 0) == 1


@pytest.mark.parametrize("seed", range(3))
def test_constraints_are_satisfied_on_a_noisy_table(seed):
    classifier = RuleClassifier(positive=1, min_precision=0.55, min_coverage=40).fit(
        *make_loan_table(800, seed)
    )
    *rules, _ = classifier.rules_.rules
    assert rules
    assert all(rule.precision >= 0.55 and rule.coverage >= 40 for rule in rules)


def test_config_changes_the_search_without_recompiling():
    X, y = make_loan_table(300, 0)
    arguments = as_table(X), read_labels("y", y), None, "y", RuleSettings(max_evaluations=5000)
    baseline, _ = find_rules(*arguments)
    signatures = anneal_rule_list.signatures + add_trees.signatures
    weights = CostWeights(complexity=1000)
    config = RuleConfig(RuleKernelConfig(ridge=1), weights, weights._replace(leave_one_out=0))
    model, _ = find_rules(*arguments, config=config)
    assert model.size == 0 < baseline.size
    assert anneal_rule_list.signatures + add_trees.signatures == signatures
