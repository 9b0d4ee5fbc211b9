"""Noise models, constraints, counts, proportions and multiple targets, through to `predict`."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from bharal import load

SMALL_BUDGET = "--evaluations=10000", "--holdout=0"


@pytest.fixture(autouse=True)
def frame(tmp_path):
    rng = np.random.default_rng(0)
    x, batch = rng.uniform(1, 9, 120).round(2), np.tile([3, 7, 8], 40)
    frame = pd.DataFrame({"x": x, "batch": batch, "n": rng.integers(20, 60, 120)})
    frame["y"] = (batch**2 % 7 + 1) * x / (2 + x) + rng.normal(0, 0.03, 120)
    frame["growth"] = 3 * np.exp(x) * rng.lognormal(0, 0.05, 120)
    frame["events"] = rng.poisson(0.2 * x * frame.n)
    frame["cured"] = rng.binomial(frame.n, x / 10)
    frame["sick"] = np.where(rng.random(120) < 1 / (1 + np.exp(5 - x)), "yes", "no")
    frame.to_csv(tmp_path / "t.csv", index=False)
    return frame


@pytest.fixture
def fit(bharal):
    def fit(options, *extra_options):
        run = bharal(
            "formula", "t.csv", *SMALL_BUDGET, "--save=m.json", *options.split(), *extra_options
        )
        assert run.status == 0, run.err
        return json.loads(run.out) if "--json" in options else run.out

    return fit


@pytest.fixture
def predict(bharal):
    def predict(options="", table="t.csv"):
        run = bharal("predict", "m.json", table, *options.split())
        return run.err if run.status else pd.read_csv(io.StringIO(run.out))

    return predict


BY_BATCH = "--target=y --features=x,batch --categorical=batch --template=V[batch]*x/(K+x)"


def test_per_level_constants_are_printed_with_standard_errors(fit):
    lines = [
        " ".join(line.split()) for line in fit(BY_BATCH, "--start=K=1", "--no-snap").split("\n")
    ]
    [lookup] = load("m.json").lookups
    assert "V[batch] is {} for 3, {} for 7, {} for 8".format(*lookup.values) in lines
    rows = lines[lines.index("batch V") + 1 :][:3]
    assert [float(row.split()[1]) for row in rows] == pytest.approx([3, 1, 2], abs=0.05)
    assert all(" ± 0.0" in row for row in rows)
    assert any(line.startswith("Your template ") for line in lines)


def test_long_level_table_is_truncated_except_in_json(fit, frame):
    frame.assign(
        batch=[f"b{i % 40}" for i in range(120)], y=frame.x + np.arange(120) % 40 * 1.1
    ).to_csv("t.csv")
    options = "--target=y --features=x,batch --template=a[batch]+k*x"
    assert "... 40 in all" in (out := fit(options))
    assert len(out.splitlines()) < 35
    assert len(fit(f"{options} --json")["levels"]["a[batch]"]) == 40


def test_e_is_free_parameter_unless_it_is_base_of_power(fit):
    fit("--target=growth --features=x --template=a*e**(b*x)")
    assert load("m.json").estimates.unrounded == pytest.approx({"a": 3, "b": 1}, 0.02)
    assert "e = " in fit("--target=y --features=x --template=d*x+e")


def test_limit_bounds_parameter(fit):
    fit(BY_BATCH, "--limit=K=2.5:")
    assert load("m.json").estimates.unrounded["K"] == pytest.approx(2.5)


def test_poor_guess_is_listed_with_score_difference(fit):
    out = fit("--target=growth --features=x --guess=2*x")
    assert "*x  (guess)" in out
    assert "nats behind the chosen formula: odds of over a million to 1 against it" in out


def test_proportional_noise_is_reported_and_scored_on_log_scale(fit, frame):
    summary = fit("--target=growth --features=x --json")
    assert "% of the value" in summary["noise"]
    residuals = np.log(load("m.json").predict(frame) / frame.growth)
    assert summary["fitted_scale"]["train"]["rmse"] == pytest.approx(
        np.sqrt((residuals**2).mean()), 1e-3
    )
    assert (
        fit("--target=growth --features=x --json --loss=squared")["fitted_scale"]["train"] is None
    )


def test_shape_constraints_hold_outside_training_range(fit):
    fit("--target=events --features=x --increasing=X --bounds=0: --through=x=0:0 --range=x=0:50")
    values = load("m.json").predict({"x": np.linspace(0, 50, 999)})
    assert values[0] == pytest.approx(0, abs=1e-6)
    assert (np.diff(values) >= 0).all()
    assert values[-1] > 0


def test_predicted_interval_matches_saved_model(fit, predict, frame):
    fit(BY_BATCH)
    for interval_kind in ("row", "mean"):
        printed = predict(f"--interval=0.9 --of={interval_kind}")
        assert list(printed) == ["y", "y_low", "y_high"]
        expected = load("m.json").predict_interval(frame, 0.9, interval_kind)
        np.testing.assert_allclose(printed[["y_low", "y_high"]].T, expected)


def test_unseen_level_follows_unseen_option(fit, predict):
    fit(BY_BATCH)
    Path("new.csv").write_text("x,batch\n2,3\n2,99\n")
    assert predict("", "new.csv").y.isna().tolist() == [False, True]
    assert "'99'" in predict("--unseen=error", "new.csv")
    typical = predict("--unseen=typical --interval=0.9", "new.csv")
    assert typical.y.tolist() == pytest.approx([1.5, 6 ** (1 / 3) / 2], abs=0.05)  # geometric mean
    widths = typical.y_high - typical.y_low
    assert widths[1] > 5 * widths[0]


def test_predicted_count_is_rate_times_exposure(fit, predict, frame):
    summary = fit("--target=events --features=x --exposure=n --json")
    assert summary["train"]["r2"] > 0.8
    assert 0.8 < summary["fitted_scale"]["train"]["rmse"] < 1.2
    np.testing.assert_allclose(predict().events, 0.2 * frame.x, 0.1)
    counts = predict("--exposure=n --interval=0.9")
    np.testing.assert_allclose(counts.events, predict().events * frame.n)
    assert 0.85 < frame.events.between(counts.events_low, counts.events_high).mean() < 0.99
    curve = predict("--exposure=n --interval=0.9 --of=mean")
    assert curve.events.between(curve.events_low, curve.events_high).all()


def test_zero_exposure_row_is_dropped_only_if_count_is_zero(bharal, fit, frame):
    frame.loc[0, ["n", "events"]] = 0
    frame.to_csv("t.csv", index=False)
    assert fit("--target=events --features=x --exposure=n --json")["rows"] == 119
    assert "'n' has 0 where 'y' is" in bharal("formula", "t.csv", "--target=y", "--exposure=n").err


def test_success_counts_are_converted_to_proportions(fit, predict, frame):
    summary = fit("--target=cured --features=x --trials=n --test=t.csv --json")
    assert summary["test"]["rmse"] == summary["train"]["rmse"] < 0.1
    proportions = predict("--trials=n --interval=0.9")
    inside = (frame.cured / frame.n).between(
        proportions.cured_low - 1e-9, proportions.cured_high + 1e-9
    )
    assert 0.85 < inside.mean() < 0.99


def test_multiple_targets_are_saved_predicted_and_exported(bharal, fit, predict, frame):
    summary = fit("--target=growth,y --features=x,batch --categorical=batch --json --checkpoint=c")
    model = load("m.json")
    assert [formula["model"] for formula in summary["formulas"]] == [*map(str, model.formulas)]
    printed = predict("--interval=0.9")
    assert list(printed) == ["growth", "growth_low", "growth_high", "y", "y_low", "y_high"]
    np.testing.assert_allclose(printed[["growth", "y"]], model.predict(frame))
    assert bharal("export", "m.json", "--to=c", "--target=Y").out == model["y"].export("c")
    assert "--target" in bharal("export", "m.json", "--to=c").err
    assert model["y"].export("latex") in bharal("export", "m.json", "--to=latex").out
    Path("m.json").rename("old.json")
    out = fit(
        "--target=y,growth --features=x,batch --categorical=batch --warm-start=old.json",
        "--report=p.html",
    )
    assert out.index("\n  y = ") < out.index("\n  growth = ")
    assert "The formula for growth" in Path("p.html").read_text()


def test_classification_supports_template_and_probability_intervals(fit, predict):
    out = fit("--target=sick --features=x --template=k*(x-m) --increasing=x")
    assert "\n  k = " in out
    assert load("m.json").formulas[0].estimates.unrounded["m"] == pytest.approx(5, abs=0.7)
    printed = predict("--interval=0.95")
    probability, low, high = (printed[f"P(sick = yes){suffix}"] for suffix in ("", "_low", "_high"))
    assert ((low > 0) & (low < probability) & (probability < high) & (high < 1)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--interval=95", "such as 0.95"),
        ("--of=mean", "needs --interval"),
        ("--interval=0.9 --of=means", "Did you mean 'mean'"),
        ("--exposure=n", "a formula for counts"),
        ("--probability", "a model of classes"),
    ],
)
def test_predict_rejects_unsupported_option(fit, predict, options, message):
    fit("--target=y --features=x --evaluations=100")
    assert message in predict(options)


def test_parsed_units_are_printed(bharal, tmp_path):
    (table := tmp_path / "rows.csv").write_text("a,y\n1,2\n2,4\n3,7\n")
    notices = bharal("formula", table, "--units", "a=C,y=N*m", "--evaluations", 9).err
    assert "The unit of 'a' is read as coulomb." in notices
    assert "The unit of 'y' is read as meter * newton." in notices


def test_limits_in_cells_match_both_censoring_options(fit, frame, tmp_path):
    frame["true"] = (2 * frame.x + np.random.default_rng(1).normal(0, 1, 120)).round(2)
    frame["time"], frame["died"] = frame.true.clip(upper=12), 1 * (frame.true <= 12)
    frame["code"], frame["cell"] = (
        1 - frame.died,
        frame.time.astype(str).where(frame.died == 1, "> 12"),
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    options = "--target=cell", "--target=time --event=died", "--target=time --censoring=code"
    [model] = {fit(f"{option} --features=x --template=a*x --json")["model"] for option in options}
    assert float(model.removesuffix("*x")) == pytest.approx(2, abs=0.04)


def test_outliers_are_named_by_line(fit, frame, tmp_path):
    frame.loc[10, "growth"], frame.loc[3, "x"] = 1e7, np.nan
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert "Left out as outliers: line 12." in fit("--target=growth --features=x")


def test_groups_input_errors_and_shrinkage_reach_the_output(fit):
    assert "between groups" in fit("--target=y --features=x --group=batch --order=x")
    options = "--target=y --features=x,batch --categorical=batch --template=a[batch]*x/(b+x)"
    assert "Shrunk" in fit(options)
    assert "Shrunk" not in fit(options, "--no-shrinkage")
    assert fit(options, "--input-sigma=x=0.05") != fit(options)


def test_loss_that_is_no_likelihood_prints_no_errors_or_evidence(fit):
    output = fit("--target=growth --features=x --template=a*exp(x) --loss=minimax --report=r.html")
    assert "The constants of a*exp(x):" in output
    assert not any(text in output for text in ("±", "evidence", "Noise", "not determined"))


def test_linear_baseline_is_printed_when_it_predicts_better(fit):
    output = fit("--target=events --features=x,n --template=a*x --holdout=0.3")
    assert "The linear model predicts the held-out rows better" in output
    assert re.search(r"  events = [\d.]+\*x \+ [\d.]+\*n - [\d.]+\n", output)


def test_log_has_a_line_for_each_improvement_of_the_main_search(fit, tmp_path):
    fit("--target=y --features=x,n --require=N --max-parameters=3 --log=log.jsonl")
    entries = [*map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())]
    formula = load(tmp_path / "m.json")
    assert (entries[-1]["formula"], entries[-1]["target"]) == (str(formula), "y")
    assert [feature.name for feature in formula.features] == ["x", "n"]
    assert len(formula.estimates.constants) <= 3


def test_log_may_not_be_the_table(bharal):
    run = bharal("formula", "t.csv", "--target=y", "--log=t.csv")
    assert (run.status, "t.csv" in run.err) == (2, True)
