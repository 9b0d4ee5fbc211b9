import contextlib
import io
import json
import re
import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from bharal import load

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def frame(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": range(300), "x": rng.integers(0, 20, 300) * 1.0})
    frame.loc[:29, "x"] = np.nan
    frame["label"] = np.where(frame.x <= 6, "=low", "-1")
    frame.to_csv(tmp_path / "t.csv", index=False)
    return frame


def test_output_has_rules_baseline_and_confusion_matrix(bharal):
    result = bharal("rules", "t.csv", "--positive", "=LOW", "--class-weight", "-1=2")
    assert result.out.startswith('1. IF x <= 6 THEN label = "=low"  [')
    for expected in ("100% right", "60 held-out rows", "majority", "precision", "recall"):
        assert expected in result.out
    assert "'id': it looks like an identifier" in result.err


def test_saved_rules_predict_every_row_as_escaped_text(bharal, frame):
    summary = json.loads(bharal("rules", "t.csv", "--json", "--save", "m.json").out)
    assert (summary["rows"], summary["size"], summary["test"]["accuracy"]) == (300, 1, 1)
    assert np.trace(summary["test"]["confusion"]) == 60
    predicted = pd.read_csv(io.StringIO(bharal("predict", "m.json", "t.csv").out), dtype=str)
    assert predicted.label.tolist() == frame.label.replace("=low", "'=low").tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--target", "id", "--categorical", "id"], "bharal rules --mean"),
        (["--positive", "high"], "no class 'high'"),
        (["--class-weight", "x"], "balanced"),
    ],
)
def test_invalid_option_exits_with_status_2(bharal, arguments, message):
    result = bharal("rules", "t.csv", *arguments)
    assert result.status == 2
    assert message in result.err


@pytest.fixture
def claims(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"amount": rng.integers(0, 100, 2000), "days": rng.integers(0, 60, 2000)})
    frame["fraud"] = np.where(rng.random(2000) < np.where(frame.amount > 89, 0.3, 0.01), "y", "n")
    frame.to_csv(tmp_path / "claims.csv", index=False)
    return frame


def test_unpredicted_class_is_reported_with_effective_class_weight(bharal, claims):
    out = " ".join(bharal("rules", "claims.csv").out.split())
    assert re.search(r"The class y \(\d\.\d% of the training rows\) is never predicted", out)
    weight = re.search(r"--class-weight (y=\d+)", out)[1]
    weighted = bharal("rules", "claims.csv", "--class-weight", weight).out
    assert "THEN fraud = y" in weighted or "ELSE fraud = y" in weighted
    assert "never predicted" not in weighted


def test_summary_has_cost_baseline_cost_and_ranking_scores(bharal, claims):
    arguments = "rules", "claims.csv", "--class-weight", "y=10", "--holdout", 0
    summary = json.loads(bharal(*arguments, "--json", "--save", "m.json").out)
    model, fraud, scores = load("m.json"), claims.fraud == "y", summary["train"]
    is_misclassified = model.predict(claims) != claims.fraud
    assert scores["cost"] == pytest.approx(np.mean(is_misclassified * np.where(fraud, 10, 1)))
    assert (summary["best_constant"], scores["constant_cost"]) == ("n", 10 * fraud.sum() / 2000)
    assert scores["auc"] == pytest.approx(roc_auc_score(fraud, model.predict_proba(claims)[:, 1]))
    assert scores["lift"] > 5
    out = bharal(*arguments, "--report", "r.html").out
    for text in (out, Path("r.html").read_text("utf-8")):
        for expected in ("cost per row", "always n", "AUC", f"{scores['cost']:.3f}"):
            assert expected in text


def test_predict_adds_probabilities_and_reasons(bharal, claims):
    bharal("rules", "claims.csv", "--class-weight", "y=10", "--save", "m.json")
    out = bharal("predict", "m.json", "claims.csv", "--probability", "--reason").out
    table, model = pd.read_csv(io.StringIO(out)), load("m.json")
    assert list(table) == ["fraud", "P(fraud = n)", "P(fraud = y)", "reason"]
    np.testing.assert_allclose(table.iloc[:, 1:3], model.predict_proba(claims))
    assert table.reason.tolist() == model.explain(claims).tolist()


def test_missing_value_that_decides_only_rule_leaves_probability_empty(bharal, claims):
    bharal("rules", "claims.csv", "--save", "m.json")
    Path("new.csv").write_text("amount,days\n,3\n95,3\n")
    result = bharal("predict", "m.json", "new.csv", "--probability")
    assert result.out.splitlines()[1] == "n,,"
    assert result.out.splitlines()[2].startswith("n,0.")
    assert "1 row with no probability" in result.err


def test_class_formulas_have_probabilities_but_no_reasons(bharal):
    path = FIXTURES / "class-formulas-v1.json"
    model = load(path)
    rows = pd.DataFrame(
        {feature.name: [feature.low, feature.high] for feature in model.schema.features}
    )
    rows.to_csv("new.csv", index=False)
    table = pd.read_csv(io.StringIO(bharal("predict", path, "new.csv", "--probability").out))
    np.testing.assert_allclose(table.iloc[:, 1:], model.predict_proba(rows))
    assert "needs a list of rules" in bharal("predict", path, "new.csv", "--reason").err
    rejected = bharal("predict", FIXTURES / "formula-v1.json", "new.csv", "--probability")
    assert (rejected.status, "needs a model of classes" in rejected.err) == (2, True)


def test_export_supports_class_probability(bharal, claims):
    bharal("rules", "claims.csv", "--save", "m.json")
    query = bharal("export", "m.json", "--to", "sql", "--probability", "Y").out
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        claims.to_sql("data", database)
        probabilities = pd.read_sql(query, database)["P(fraud = y)"]
    np.testing.assert_allclose(probabilities, load("m.json").predict_proba(claims)[:, 1])
    assert "no class 'x'" in bharal("export", "m.json", "--to", "sql", "--probability", "x").err


@pytest.mark.parametrize(("cutoff", "seed"), [(35, 0), (100, 1), (155, 2), (240, 0), (35, 2)])
def test_separable_table_gives_exact_rule_for_any_holdout(bharal, cutoff, seed):
    table = pd.DataFrame({"dose": range(0, 300, 5)})
    table["dead"] = np.where(table.dose >= cutoff, "yes", "no")
    table.to_csv("doses.csv", index=False)
    summary = json.loads(bharal("rules", "doses.csv", f"--seed={seed}", "--save=m", "--json").out)
    assert summary["size"] == 1
    assert load("m").predict(table).tolist() == table.dead.tolist()
    assert summary["refitted"] == (summary["test"]["accuracy"] < 1)
