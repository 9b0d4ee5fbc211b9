"""`--derive` and `predict --solve-for`, and the warnings at the top of the report."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from bharal import load
from bharal.report import contents

ENZYME = Path(__file__).parents[3] / "examples" / "enzyme.csv"
FIT = "formula", ENZYME, "--template", "V[state]*conc/(K + conc)", "--evaluations=300"
RATIO = "V[treated]/V[control]"


@pytest.fixture
def without_figures(monkeypatch):
    """Leave only the captions of the report's figures, which take most of its time."""
    monkeypatch.setattr(contents, "render_figure", lambda _, caption="", *args, **options: caption)


def test_derived_quantity_is_in_json_text_and_report(bharal, without_figures):
    options = "--holdout=0", "--derive", f"<gain>={RATIO}", "--derive", "1/K", "--save", "m.json"
    derived = json.loads(bharal(*FIT, *options, "--json").out)["derived"]
    expected = load("m.json").estimate_quantity(RATIO)
    assert [*derived] == ["<gain>", "1/K"]
    assert derived["<gain>"] == {"expression": RATIO} | vars(expected)
    limits = f"{expected.low:.3f} to {expected.high:.3f}"
    assert limits in bharal(*FIT, *options, "--report", "page.html").out
    page = Path("page.html").read_text("utf-8")
    assert page.index(f"&lt;gain&gt; = {RATIO}") < page.index(limits) < page.index("formula over")


def test_unknown_constant_is_an_error_after_the_result(bharal):
    result = bharal(*FIT, "--holdout=0", "--derive", "half=1/Km")
    assert (result.status, "Chosen" in result.out) == (2, True)
    assert "Did you mean 'K'?" in result.err


@pytest.mark.parametrize("options", [["a="], ["=K"], ["a=K", "--derive", "a=V"]])
def test_malformed_definition_is_refused_before_the_search(bharal, options):
    result = bharal(*FIT, "--derive", *options)
    assert (result.status, result.out, "--derive" in result.err) == (2, "", True)


def test_median_lethal_dose_is_derived_from_log_odds(bharal):
    doses = np.linspace(0, 10, 80)
    is_dead = doses + np.random.default_rng(0).logistic(size=80) > 4
    rows = (f"{x},{'yes' if y else 'no'}" for x, y in zip(doses, is_dead, strict=True))
    Path("t.csv").write_text("\n".join(["dose,dead", *rows]))
    options = "--template", "a*dose + b", "--derive", "LD50=-b/a", "--evaluations=300", "--json"
    [entry] = json.loads(bharal("formula", "t.csv", "--holdout=0", *options).out)["formulas"]
    assert 2.5 < entry["derived"]["LD50"]["low"] < 4 < entry["derived"]["LD50"]["high"] < 5.5


def test_solve_for_keeps_rows_aligned_and_explains_each(bharal):
    bharal(*FIT, "--holdout=0", "--save", "m.json")
    Path("new.csv").write_text("state,rate\ntreated,100\ncontrol,180\ntreated,\nother,5\n")
    result = bharal("predict", "m.json", "new.csv", "--solve-for", "conc", "--interval", "0.9")
    header, solved, unsolved, *empty = csv.reader(result.out.splitlines())
    [expected] = load("m.json").predict_inverse([100], "conc", {"state": "treated"}, 0.9)
    assert header == ["conc", "conc_error", "conc_low", "conc_high", "conc_note"]
    assert [*map(float, solved[:4])] == pytest.approx([*vars(expected).values()][:4])
    assert (unsolved, empty) == (["", "", "", "", "no solution"], [[""] * 5] * 2)
    assert all(x in result.err for x in ("with no solution", "with no 'rate'", "never saw"))
    result = bharal("predict", "m.json", "new.csv", "--solve-for", "state")
    assert (result.status, "no numeric input" in result.err) == (2, True)


def test_failed_validation_precedes_the_formula(bharal, without_figures):
    Path("test.csv").write_text("conc,state,rate\n0.02,control,190\n2,treated,20\n")
    bharal(*FIT, "--test", "test.csv", "--report", "page.html")
    page = Path("page.html").read_text("utf-8")
    assert page.index("Validation failed: on the held-out rows") < page.index("<math")
    bharal(*FIT, "--holdout=0.3", "--report", "page.html")
    assert "Validation failed" not in Path("page.html").read_text("utf-8")
