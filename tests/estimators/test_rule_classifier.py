import itertools
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.metrics import average_precision_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from bharal import RuleClassifier, load

FIXTURE = Path(__file__).parents[1] / "fixtures" / "rules-v1.json"


def make_customers(row_count, noise=0.0, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.uniform(18, 90, row_count),
            "debt": np.where(rng.random(row_count) < 0.15, np.nan, rng.exponential(900, row_count)),
            "plan": rng.choice(["basic", "plus", "pro"], row_count),
            "luck": rng.random(row_count),
        }
    )
    has_churned = ((frame.age > 65) & (frame.plan == "basic")) | frame.debt.isna()
    return frame, pd.Series(
        np.where(has_churned ^ (rng.random(row_count) < noise), "yes", "no"), name="left"
    )


X, Y = make_customers(1500)


@parametrize_with_checks([RuleClassifier(max_evaluations=1000)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_concept_is_found_with_round_threshold_and_missing_value_test():
    fitted = RuleClassifier().fit(X, Y)
    assert fitted.rules_.size == 3
    assert "65 AND" in str(fitted.rules_)
    assert "debt is missing THEN left = yes" in str(fitted.rules_)
    assert fitted.score(*make_customers(3000, seed=1)) == 1
    for text, label in zip(fitted.explain(X[:50]), Y[:50], strict=True):
        assert text.endswith(label)


def test_noise_gives_few_rules_or_none():
    assert RuleClassifier().fit(*make_customers(600, noise=0.25)).rules_.size <= 5
    sizes = [
        RuleClassifier().fit(*make_customers(600, 0.5, seed)).rules_.size for seed in range(20)
    ]
    assert sizes.count(0) >= 17


def test_concept_without_marginal_effects_is_found():
    rows = np.array(list(itertools.product("abc", repeat=5)), object)
    assert (
        RuleClassifier().fit(rows, rows[:, 0] == rows[:, 3]).score(rows, rows[:, 0] == rows[:, 3])
        == 1
    )


def test_threads_do_not_change_the_rules():
    one, two = (RuleClassifier(n_jobs=n).fit(*make_customers(500, noise=0.1)) for n in (1, 2))
    assert one.rules_.rules == two.rules_.rules


@pytest.mark.parametrize("limit", [0, 1, 2])
def test_max_size_is_a_hard_limit(limit):
    assert RuleClassifier(max_size=limit, max_evaluations=4000).fit(X, Y).rules_.size in {
        limit,
        min(limit, 1),
    }


def make_rare_events():
    rng = np.random.default_rng(0)
    x = rng.random((5000, 3))
    return x, (rng.random(5000) < np.where(x[:, 1] > 0.97, 0.3, 0.002)).astype(int)


def test_a_rare_class_is_ranked_by_default_and_predicted_when_weighted():
    x, y = make_rare_events()
    assert average_precision_score(y, RuleClassifier().fit(x, y).predict_proba(x)[:, 1]) > 0.2
    assert RuleClassifier(class_weight="balanced").fit(x, y).predict(x)[y == 1].mean() > 0.75


def test_rules_satisfy_class_precision_and_coverage_constraints():
    x, y = make_rare_events()
    *rules, default = (
        RuleClassifier(positive=1, min_precision=0.2, min_coverage=80).fit(x, y).rules_.rules
    )
    assert (len(rules) > 0, default.label) == (True, 0)
    assert all(rule.label == 1 and rule.precision >= 0.2 and rule.coverage >= 80 for rule in rules)


@pytest.mark.parametrize("classes", [[False, True], [7, -1], [0.5, 2.5], ["a b", "温"]])
def test_label_types_survive_save_and_load(classes, tmp_path):
    labels = np.array(classes)[(Y == "yes") * 1]
    RuleClassifier(max_evaluations=6000).fit(X[:400], labels[:400]).rules_.save(
        tmp_path / "rules.json"
    )
    predicted = load(tmp_path / "rules.json").predict(X[:400]).tolist()
    assert predicted == labels[:400].tolist()
    assert type(predicted[0]) is type(classes[0])


def test_a_file_of_version_1_opens():
    assert (load(FIXTURE).predict(X) == Y).all()


@pytest.mark.parametrize(
    "frame",
    [
        X.convert_dtypes(),
        X.astype({"plan": "category"}).assign(empty=np.nan, nothing=None),
        X.assign(flag=pd.array([True, None, False] * 500), n=pd.array([1, None, 2] * 500)),
        X.assign(town=[f"t{i % 700}" for i in range(1500)]),
        pl.DataFrame(X.to_dict("list")).fill_nan(None).cast({"plan": pl.Categorical}),
    ],
)
def test_frames_with_unusual_dtypes_fit(frame):
    assert RuleClassifier(max_evaluations=6000).fit(frame, Y).score(frame, Y) == 1


def test_one_class_or_a_class_of_one_row_fits():
    assert str(RuleClassifier().fit(X, ["a"] * 1500).rules_).startswith("1. ALWAYS y = a")
    assert RuleClassifier().fit(X, ["odd", *Y[1:]]).predict_proba(X).shape == (1500, 3)


def test_a_new_category_passes_no_test_if_that_is_asked_for():
    letters = pd.DataFrame({"c": list("abcdefgh") * 20})
    rules = RuleClassifier(positive=True).fit(letters, letters.c != "a").rules_
    assert "c is a known value other than {a}" in str(rules)
    assert rules.predict({"c": ["b", "z", None]}, unseen="typical").tolist() == [True, False, False]


@pytest.mark.parametrize(
    "ids", [np.arange(200), np.arange(200) * 37 + 10**6, [f"r{i}" for i in range(200)]]
)
def test_an_identifier_never_ends_up_in_a_rule(ids):
    frame = pd.DataFrame({"ref": ids, "x": np.random.default_rng(0).random(200)})
    assert RuleClassifier().fit(frame, np.arange(200) < 90).rules_.size == 0


def test_exported_python_predicts_the_same():
    frame, labels = make_customers(2000, noise=0.02)
    rules, namespace = RuleClassifier().fit(frame, labels).rules_, {}
    exec(rules.export("python"), namespace)
    assert (
        list(map(namespace["predict"], frame.to_dict("records"))) == rules.predict(frame).tolist()
    )


def test_continuous_target_error_suggests_formula():
    with pytest.raises(ValueError, match="bharal formula"):
        RuleClassifier().fit(X, X.age)


def test_large_weights_do_not_count_as_more_rows():
    frame, noise = make_customers(300, 0.5)
    assert RuleClassifier().fit(frame, noise, np.full(300, 1000)).rules_.size == 0


def test_irrelevant_columns_add_no_conditions():
    for seed in range(2):
        wide = np.random.default_rng(seed).random((500, 300))
        assert RuleClassifier().fit(wide, wide[:, 5] > 0.5).rules_.size == 1


def test_a_concept_with_no_short_list_gets_a_longer_search():
    X = np.array(list(itertools.product("abc", "abc", "ab", "abc", "abcd", "ab")))
    y = (X == "a").sum(axis=1) == 2
    assert RuleClassifier().fit(X, y).score(X, y) > 0.97
