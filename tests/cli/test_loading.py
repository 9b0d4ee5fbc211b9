"""Which columns a command takes, and which rows it holds out."""

import numpy as np
import pandas as pd
import pytest

from bharal import InputError
from bharal.cli.loading import DatasetOptions, load_dataset
from bharal.cli.options import FileFormatOptions, RunOptions, ValidationOptions
from bharal.data.labels import read_labels
from bharal.data.table import Text

rng = np.random.default_rng(0)


@pytest.fixture
def load(tmp_path):
    def load(columns, holdout=None, test=False, for_rules=False, **extra_options):
        pd.DataFrame(columns).to_csv(path := tmp_path / "t.csv", index=False)
        validation = ValidationOptions(test=path if test else None, holdout=holdout)
        groups = FileFormatOptions(), validation, RunOptions()
        return load_dataset(DatasetOptions(path, *groups, for_rules=for_rules, **extra_options))

    return load


@pytest.mark.parametrize("for_rules", [False, True])
def test_duplicate_rows_stay_in_one_partition(load, for_rules):
    columns = {"a": np.tile(rng.random(30), 10), "y": np.tile(rng.integers(0, 2, 30), 10)}
    dataset = load(columns, for_rules=for_rules)
    assert dataset.held_out.rows == 60
    assert not set(dataset.held_out["a"]) & set(dataset.training["a"])


def test_rows_that_repeat_by_chance_are_split_randomly(load):
    columns = {name: rng.choice(["p", "q"], 200) for name in "aby"}
    assert load(columns, for_rules=True).held_out.rows == 40


def test_few_distinct_rows_are_not_held_out(load):
    dataset = load(
        {"a": [*range(20)] * 10, "y": [*rng.choice(["p", "q"], 20)] * 10}, for_rules=True
    )
    assert dataset.training.rows == 200
    assert "too few different rows" in dataset.describe_holdout()[0]


def test_explicit_holdout_fraction_applies_to_small_table(load):
    columns = {"a": rng.random(19), "y": rng.random(19)}
    assert [load(columns, holdout).held_out.rows for holdout in (None, 0.25)] == [0, 5]


def test_test_table_that_overlaps_training_rows_is_reported(load, capsys):
    dataset = load({"a": rng.random(9), "k": [*"pqr"] * 3, "y": rng.random(9)}, test=True)
    assert "9 of the 9 rows" in capsys.readouterr().err
    assert "training rows too" in dataset.describe_holdout()[0]


@pytest.mark.parametrize("name", ["patient_id", "SubjectID", "Subject", "store id"])
def test_repeated_identifier_is_categorical(load, capsys, name):
    dataset = load({name: np.repeat(np.arange(12), 15), "a": rng.random(180), "y": rng.random(180)})
    assert isinstance(dataset.training[name], Text)
    assert f"--group {name}" in capsys.readouterr().err


def test_categorical_option_converts_columns_to_levels(load):
    columns = {"Tree": [10, 2] * 3, "kids": ["1", "2", ">2"] * 2, "y": range(6)}
    table = load(columns, categorical="tree,kids").training
    assert (table["Tree"].levels, table["kids"].levels) == (("2", "10"), ("1", "2", ">2"))


def test_empty_last_column_is_not_default_target(load):
    assert load({"a": [1, 2, 3], "y": [2, 4, 7], "checked by Bo": None}).target == "y"


def test_class_count_limit_is_named_in_error():
    with pytest.raises(InputError, match="250 classes, and the limit is 200"):
        read_labels("y", np.array([f"c{index}" for index in range(250)] * 2, object))


def test_arff_weights_are_passed_to_search(bharal, tmp_path):
    rows = "1,p,{9}\n1,q\n1,q\n"
    (tmp_path / "t.arff").write_text(
        f"@relation r\n@attribute a real\n@attribute y {{p,q}}\n@data\n{rows}"
    )
    assert "ALWAYS y = p" in bharal("rules", "t.arff").out


@pytest.mark.parametrize("option", ["--report", "--save", "--checkpoint"])
def test_warm_start_model_is_not_overwritten(bharal, tmp_path, option):
    (tmp_path / "m.json").write_text("{}")
    result = bharal("formula", "t.csv", "--warm-start", "m.json", option, "m.json")
    assert (result.status, (tmp_path / "m.json").read_text()) == (2, "{}")
    assert "would be overwritten" in result.err
