"""The final model is fitted on every row, and no row is scored by a search that saw it."""

import json

import numpy as np
import pandas as pd
import pytest

from bharal import InputError, SymbolicRegressor, load
from bharal.cli.loading import DatasetOptions, load_dataset
from bharal.cli.options import FileFormatOptions, RunOptions, ValidationOptions
from bharal.runtime.loop import Run, Stop
from bharal.validation import cross_validation
from bharal.validation.cross_validation import SearchLimits, SearchProcedure

SMALL_BUDGET = "--evaluations=10000"


def write_table(path, row_count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.uniform(1, 5, row_count), "day": np.arange(row_count) // 2})
    frame["site"] = rng.choice([*"pqrstuv"], row_count)
    frame["y"] = 1.37 * frame.x + rng.normal(0, 0.1, row_count)
    frame.to_csv(path, index=False)
    return frame


@pytest.fixture
def validate(tmp_path):
    """Validate a mock search whose model is its set of rows. A negative count doubles them."""

    def validate(
        row_count=60, group=None, order=None, limits=(None, None), stop=Stop.STALLED, error=None
    ):
        def search(table, limits):
            validate.limits.append(limits)
            return set(table["x"]), Run([], 0, stop)

        def fit_fold(table, limits):
            if error:
                raise error
            return search(table, limits)

        frame = write_table(path := tmp_path / "t.csv", abs(row_count))
        pd.concat([frame] * (1 + (row_count < 0))).to_csv(path, index=False)
        validation = ValidationOptions(group=group, order=order)
        dataset = load_dataset(DatasetOptions(path, FileFormatOptions(), validation, RunOptions()))
        validate.limits, validate.saved_models = [], []
        return cross_validation.search_and_validate(
            SearchProcedure(search, fit_fold, None, SearchLimits(*limits)),
            dataset,
            validate.saved_models.append,
        )

    return validate


@pytest.mark.parametrize("row_count", [6, 60, -60], ids=["few", "some", "each twice"])
def test_small_table_is_searched_whole_and_each_row_is_scored_once(validate, row_count):
    result = validate(row_count)
    assert result.model == set(result.dataset.all_rows["x"])
    assert validate.saved_models == [result.model]
    assert sorted(x for fold in result.folds for x in fold.test["x"]) == sorted(
        result.dataset.all_rows["x"]
    )
    assert not any(fold.model & set(fold.test["x"]) for fold in result.folds)


def test_every_fold_trains_on_every_level(validate):
    assert {len(fold.training["site"].list_present_levels()) for fold in validate().folds} == {7}


def test_group_is_never_in_both_partitions(validate):
    result = validate(group="site")
    assert sum(fold.test.rows for fold in result.folds) == 60
    for fold in result.folds:
        assert not set(fold.training["site"].codes) & set(fold.test["site"].codes)
    assert "whole groups by site" in result.notes[-1]


def test_ordered_rows_are_predicted_from_earlier_rows(validate):
    folds = validate(order="day").folds
    assert sum(fold.test.rows for fold in folds) == 30
    assert all(fold.training["day"].max() < fold.test["day"].min() for fold in folds)


def test_folds_share_time_limit_and_have_smaller_budget(validate):
    validate(limits=(1000, 6.0))
    assert sum(limits.seconds for limits in validate.limits) == pytest.approx(6.0)
    assert [limits.evaluations for limits in validate.limits] == [1000, *[500] * 5]


@pytest.mark.parametrize(
    "failure", [{"stop": Stop.INTERRUPTED}, {"error": KeyboardInterrupt()}, {"error": InputError()}]
)
def test_interrupt_or_fold_error_keeps_model_without_scores(validate, failure):
    result = validate(**failure)
    assert (result.folds, len(validate.saved_models[0])) == ([], 60)
    assert "not cross-validated" in result.notes[0]


@pytest.mark.parametrize(("row_count", "options"), [(600, []), (100, ["--holdout=0.2"])])
def test_held_out_rows_are_scored_before_refit(bharal, row_count, options):
    frame = write_table("t.csv", row_count)
    frame["y"] += 0.1 * frame.x * (late := frame.index >= 0.8 * row_count)
    frame.to_csv("t.csv", index=False)
    model_options = "--template=a*x", "--loss=squared", "--no-snap", "--features=x", "--order=day"
    run = bharal(
        "formula", "t.csv", SMALL_BUDGET, *model_options, *options, "--json", "--save=m.json"
    )
    summary, early = json.loads(run.out), frame[~late]
    assert (summary["refitted"], summary["train"]["rows"]) == (True, row_count)
    model = SymbolicRegressor(template="a*x", loss="squared", snap=False, max_evaluations=100)
    residuals = frame.y[late] - model.fit(early[["x"]], early.y, order=early.day).predict(
        frame[late][["x"]]
    )
    assert summary["test"]["mae"] == pytest.approx(residuals.abs().mean(), 1e-4)
    [constant] = load("m.json").estimates.constants
    [expected] = model.fit(frame[["x"]], frame.y, order=frame.day).formula_.estimates.constants
    assert constant.value == pytest.approx(expected.value, 1e-5)


def test_refit_adds_constant_for_level_only_in_held_out_rows(bharal):
    frame = write_table("t.csv", 100)
    frame["site"] = np.where(frame.index >= 90, "late", frame.site)
    frame["flag"] = np.where(frame.index >= 90, 2, frame.index % 2)
    frame["y"] += 5 * frame.site.map(len) + 3 * (frame.site == "p")
    frame.to_csv("t.csv", index=False)
    options = "--template=a*x + b[site]", "--target=y", "--order=day", "--holdout=0.2"
    bharal("formula", "t.csv", SMALL_BUDGET, *options, "--save=m.json")
    assert np.abs(load("m.json").predict(frame) - frame.y).max() < 0.5


@pytest.mark.parametrize(("row_count", "label"), [(90, "cross-validated"), (600, "held-out")])
def test_classifier_is_fitted_on_all_rows(bharal, row_count, label):
    frame = write_table("t.csv", row_count)
    frame.assign(y=pd.cut(frame.y, 3, labels=[*"abc"])).to_csv("t.csv", index=False)
    run = bharal("formula", "t.csv", "--evaluations=4000", "--features=x", "--json")
    summary = json.loads(run.out)
    assert (summary["train"]["rows"], summary["validation"]) == (row_count, label)
    assert summary["test"]["accuracy"] > 0.85
