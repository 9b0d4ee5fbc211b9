import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from bharal import load

SMALL_BUDGET = ("--evaluations", 10_000)


@pytest.fixture(autouse=True)
def frame(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"name": [f"p{i}" for i in range(100)], "x": rng.uniform(1, 5, 100)})
    frame["sex"] = rng.choice(["male", "female"], 100)
    frame["y"] = frame.x**2 + 3 * (frame.sex == "male") + rng.normal(0, 0.1, 100)
    frame.loc[[3, 9], "x"] = np.nan
    frame.to_csv(tmp_path / "t.csv", index=False)
    return frame


def test_output_has_front_chosen_formula_scores_and_notices(bharal):
    result = bharal("formula", "t.csv", *SMALL_BUDGET)
    assert result.status == 0
    [chosen] = [line for line in result.out.splitlines() if line.startswith("*")]
    assert "[sex]" in chosen
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert lines[0] == "size RMSE leave-one-out score evidence formula"
    for start in ("y = ", "female ", "Noise: ", "98 training rows", "98 cross-validated rows"):
        assert any(line.startswith(start) for line in lines), start
    assert "Left out 2 incomplete rows" in result.err
    assert "Left out column 'name'" in result.err


def test_json_scores_match_saved_model(bharal, frame):
    frame[:30].assign(y=frame.y + 1).to_csv("test.csv", index=False)
    arguments = "--test", "test.csv", "--save", "m.json", "--json"
    summary = json.loads(bharal("formula", "t.csv", *SMALL_BUDGET, *arguments).out)
    model, test = load("m.json"), pd.read_csv("test.csv").dropna()
    assert (summary["model"], summary["size"]) == (str(model), model.size)
    assert (summary["target"], summary["features"], summary["rows"]) == ("y", ["x", "sex"], 126)
    assert summary["test"]["mae"] == pytest.approx(np.abs(model.predict(test) - test.y).mean())
    assert (summary["refitted"], summary["validation"]) == (False, "held-out")
    assert summary["train"]["r2"] > summary["linear"]["train"]["r2"] > 0.9


def test_predict_prints_one_row_per_input_row(bharal, frame):
    bharal("formula", "t.csv", *SMALL_BUDGET, "--save", "m.json")
    frame.loc[0, "x"] = 50.0
    frame[["sex", "x"]].to_csv("new.csv", index=False)
    result = bharal("predict", "m.json", "new.csv")
    predicted = pd.read_csv(io.StringIO(result.out)).y
    assert predicted.isna().tolist() == frame.x.isna().tolist()
    np.testing.assert_allclose(predicted.dropna(), load("m.json").predict(frame.dropna()))
    assert "2 rows with a missing input" in result.err
    assert "outside the training ranges" in result.err
    assert len(set(bharal("predict", "m.json", "new.csv", "--size", 1).out.split()[1:])) == 1


def test_column_names_are_escaped_in_terminal_and_csv(bharal, frame):
    frame.rename(columns={"x": "[red]\x1b[2J", "y": "=1+1"}).to_csv("t.csv", index=False)
    assert r"`[red]\x1b[2J`" in bharal("formula", "t.csv", *SMALL_BUDGET, "--save", "m.json").out
    assert bharal("predict", "m.json", "t.csv").out.startswith("'=1+1\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv"], "Cannot read absent.csv"),
        (["t.csv", "--target", "sexx"], "Did you mean 'sex'"),
        (["t.csv", "--functions", "add,foo"], "no function 'foo'"),
        (["t.csv", "--time", "-1"], "time limit"),
        (["t.csv", "--censoring", "x", "--event", "x"], "only one"),
        (["t.csv", "--time", "600", "--save", "no/such/m.json"], "Cannot write"),
        (["t.csv", "--save", "./t.csv"], "would be overwritten"),
    ],
)
def test_invalid_option_exits_with_status_2(bharal, arguments, message):
    result = bharal("formula", *arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], {"numpy", "polars"}),
        (["predict", "m.json", "t.csv"], {"numba", "sklearn", "sympy"}),
        (["formula", "t.csv", "--evaluations", "10"], {"sklearn", "sympy"}),
    ],
)
def test_command_imports_only_required_libraries(bharal, arguments, forbidden_modules):
    if "m.json" in arguments:
        bharal("formula", "t.csv", "--evaluations=1000", "--holdout=0", "--save", "m.json")
    command = [sys.executable, "-X", "importtime", "-m", "bharal", *arguments]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not forbidden_modules & {line.split("|")[-1].strip() for line in log.splitlines()}


def test_text_target_gives_classification_formula(bharal, frame):
    result = bharal("formula", "t.csv", "--target=sex", "--evaluations=50000", "--save=m.json")
    assert result.out.startswith("log-odds(sex = male) = ")
    predicted = pd.read_csv(io.StringIO(bharal("predict", "m.json", "t.csv").out)).sex
    assert (predicted == frame.sex).sum() >= 95


def test_classical_search_reports_settings_and_chromosome(bharal):
    arguments = "--classical", "--head=4", "--genes=2", "--generations=20", "--rates=one-point=0.7"
    lines = bharal("formula", "t.csv", *arguments).out.splitlines()
    assert {"head 4", "one point rate 0.7", "d1 sex=male", "gene 2"} <= {
        " ".join(line.split()) for line in lines
    }
    report = json.loads(bharal("formula", "t.csv", *arguments, "--json").out)["classical"]
    assert report["karva"] in lines
    assert "needs --classical" in bharal("formula", "t.csv", "--head=4").err


def test_constant_text_target_is_rejected(bharal, frame):
    frame.assign(remarks="checked").to_csv("t.csv", index=False)
    result = bharal("formula", "t.csv")
    assert result.status == 2
    assert "'remarks' is text with 1 different" in result.err


def write_decay(path):
    rng = np.random.default_rng(0)
    t, x = rng.uniform(0, 900, 200), rng.uniform(1, 2, 200)
    error = rng.uniform(0.01, 0.03, 200)
    y = 4.2 * np.exp(-t / 370) + x**2 + error * rng.normal(size=200)
    np.savetxt(path, np.c_[t, x, error, y], delimiter=",", header="t,x,dy,y", comments="")


def test_model_options_are_passed_to_search(bharal):
    write_decay("decay.csv")
    options = "--sigma dy --units t=s,x=m,y=m**2 --range x=0:9 --nesting exp=exp --cost sin=9"
    template = "--template", "a*exp(-t/tau) + f(x)", "--guess", "x^2", "--evaluations=20000"
    run = bharal("formula", "decay.csv", *options.split(), *template, "--save=m.json")
    assert "  f = x**2" in run.out
    assert "  tau = 3" in run.out
    assert "χ² per degree of freedom = " in run.out
    warm_run = bharal(
        "formula", "decay.csv", "--sigma=dy", "--warm-start=m.json", "--evaluations=9", "--json"
    )
    assert json.loads(warm_run.out)["estimates"]["reduced_chi2"] < 1.3
    assert json.loads(warm_run.out)["features"] == ["t", "x"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--units=t=s,x=m,dy=m", "unit of the target"),
        ("--units=t", "Write --units as in"),
        ("--range=x=9", "range of 'x'"),
        ("--cost=sin=much", "cost of 'sin'"),
        ("--sigma=dz", "no column 'dz'"),
        ("--sigma=y", "which is the target"),
        ("--exposure=0", "a number above 0"),
        ("--loss=cubic", "no loss 'cubic'"),
        ("--bounds=5", "Write --bounds as"),
        ("--bounds=5:1", "Write --bounds as"),
        ("--through=x=0", "Write --through as"),
        ("--through=z=0:1", "no column 'z'"),
        ("--increasing=y", "not an input"),
        ("--increasing=x --decreasing=t,X", "contradict"),
        ("--bounds=0: --through=x=0:-1", "contradict"),
        ("--template=a*X**b", "Did you mean 'x'"),
        ("--start=a=1", "constants of a --template"),
        ("--template=a*x --start=b=1", "named 'b'"),
        ("--template=a*x --limit=a=1", "such as a=0:1"),
        ("--target=x,y --sigma=1,2,3", "one for each target"),
        ("--target=x,y --classical", "one at a time"),
    ],
)
def test_invalid_model_option_is_named_in_error(bharal, option, message):
    write_decay("decay.csv")
    run = bharal("formula", "decay.csv", *option.split())
    assert run.status == 2
    assert message in run.err
