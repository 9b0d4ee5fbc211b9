import numpy as np
import pytest

from bharal import InputError, RuleList, load
from bharal.data.conversion import as_table
from bharal.data.schema import Schema
from bharal.models.rules.conditions import Condition
from bharal.models.rules.model import Rule


def create_rule_list(speeds):
    schema = Schema.from_table(
        as_table({"speed": speeds, "temperature": [0, 9], "seal": ["new", "worn"]})
    )
    speed, temperature, seal = schema.features
    antecedents = [
        (Condition(speed, 5), Condition(seal, levels=(1,))),
        (Condition(temperature, 5),),
        (),
    ]
    rules = tuple(Rule(conditions, int(bool(conditions)), (1.0, 1.0)) for conditions in antecedents)
    return RuleList(rules, np.array(["no", "yes"], object), (1.0, 1.0), schema, "fails")


def create_row(speed, temperature, seal):
    return {"speed": [speed], "temperature": [temperature], "seal": [seal]}


def test_unexpected_missing_value_raises_only_if_it_affects_the_class(tmp_path):
    create_rule_list([0, 9]).save(tmp_path / "m.json")
    model = load(tmp_path / "m.json")
    assert model.predict(create_row(None, 1, "new")).tolist() == ["no"]
    assert model.predict(create_row(None, 9, "worn")).tolist() == ["yes"]
    with pytest.raises(InputError, match="'speed' has a missing value"):
        model.predict(create_row(None, 1, "worn"))
    assert model.predict(create_row(None, 1, "worn"), unseen="typical").tolist() == ["no"]


def test_missing_value_seen_in_training_matches_no_condition():
    assert create_rule_list([None, 9]).predict(create_row(None, 1, "worn")).tolist() == ["no"]


def test_unseen_level_raises_unless_unseen_is_typical():
    with pytest.raises(InputError, match=r"'seal'.*'wron'"):
        create_rule_list([0, 9]).predict(create_row(9, 1, "wron"))
    assert create_rule_list([0, 9]).predict(
        create_row(9, 1, "wron"), unseen="typical"
    ).tolist() == ["no"]
