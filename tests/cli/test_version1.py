"""Checkpoints of format version 1, for a table that is now parsed and split differently."""

import json
import shutil
from pathlib import Path

import awkward
import pandas as pd
import pytest

from bharal import RuleClassifier, load
from bharal.formula.search.islands import FormulaSearch
from bharal.rules.search import RuleSearch

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def table(bharal):
    awkward.write("t.csv")


def test_formula_search_resumes_with_version1_table_parsing(bharal):
    shutil.copy(FIXTURES / "formula-command-v1.checkpoint", "checkpoint")
    command = (
        "formula",
        "t.csv",
        "--ignore=grade",
        "--islands=2",
        "--checkpoint=checkpoint",
        "--json",
    )
    first = json.loads(bharal(*command, "--evaluations=3000", "--save=m.json").out)
    assert first["evaluations"] == 3000
    assert first["test"]["rmse"] < 0.035
    assert "of them are training rows too" in first["notes"][0]
    assert load("m.json").features[1].high > 90  # as 90% was read
    predicted = bharal("predict", "m.json", "t.csv").out.split()[1]
    assert float(predicted) == pytest.approx(3.5, abs=0.1)
    for budget in (4000, 5000):  # the second time, the file is in the current format
        run = bharal(*command, f"--evaluations={budget}")
        assert "Resuming" in run.err
        assert json.loads(run.out)["evaluations"] == budget


def test_finished_search_is_not_rerun(bharal, monkeypatch):
    options = "t.csv", "--evaluations=3000", "--checkpoint=checkpoint"
    bharal("formula", "t.csv", "--evaluations=10", "--holdout=0")  # so that it is compiled
    monkeypatch.delattr(FormulaSearch, "step")
    monkeypatch.delattr(RuleSearch, "step")
    shutil.copy(FIXTURES / "formula-command-v1.checkpoint", "checkpoint")
    assert (
        "y = 3.0005*dose + 0.1" in bharal("formula", *options, "--ignore=grade", "--islands=2").out
    )
    shutil.copy(FIXTURES / "rules-command-v1.checkpoint", "checkpoint")
    printed = bharal("rules", *options, "--target=grade", "--ignore=y").out
    assert "IF dose > 3 AND share > 30 THEN grade = high  [28 rows" in printed


def test_checkpoint_of_other_table_is_rejected_and_unchanged(bharal):
    original = FIXTURES / "rules-command-v1.checkpoint"
    shutil.copy(original, "checkpoint")
    Path("t.csv").write_text(Path("t.csv").read_text().replace("18%", "19%"))
    run = bharal("rules", "t.csv", "--target=grade", "--ignore=y", "--checkpoint=checkpoint")
    assert "another problem" in run.err
    assert Path("checkpoint").read_bytes() == original.read_bytes()


def test_estimator_resumes_without_merging_levels():
    shutil.copy(FIXTURES / "rules-spellings-v1.checkpoint", "checkpoint")
    frame = pd.read_csv("t.csv").dropna()
    model = RuleClassifier(max_evaluations=2000, checkpoint="checkpoint")
    with pytest.warns(UserWarning, match="Resuming"):
        model.fit(frame[["kind", "dose"]], frame.y > 15)
    assert "dose <= 4 AND kind in {Worn, worn}" in str(model.rules_)
