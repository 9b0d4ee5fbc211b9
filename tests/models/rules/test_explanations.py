import itertools
import math
import re

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import RuleList
from bharal.data.schema import Feature, Schema
from bharal.models.rules.conditions import Condition
from bharal.models.rules.model import Rule

a, b, flag, kind = FEATURES = *map(Feature, ("a", "b", "flag")), Feature("kind", ("p", "q", "r"))
NUMBERS = [0, 1, 2, 3, math.nan]
GRID = pd.DataFrame(
    itertools.product(NUMBERS, NUMBERS, [0, 1, math.nan], ["p", "q", "r", None]),
    columns=[feature.name for feature in FEATURES],
)
RANGES = [(-math.inf, math.inf), *itertools.combinations([-math.inf, 0, 1, 2, math.inf], 2)]


def create_rule_list(*specs, complete=()):
    rules = (
        Rule(tuple(conditions), label, (1.0, 1.0), (), earlier)
        for conditions, label, earlier in specs
    )
    schema = Schema(FEATURES, complete=complete)
    return RuleList(tuple(rules), np.array(["no", "yes"]), (1.0, 1.0), schema, "y")


@st.composite
def draw_condition(draw, feature):
    missing = draw(st.booleans())
    if feature is kind:
        levels = draw(st.sets(st.integers(0, 2), min_size=1 - missing, max_size=2))
        return Condition(kind, levels=tuple(sorted(levels)), missing=missing)
    if feature is flag:
        return Condition(flag, missing=missing, equals=draw(st.sampled_from([0.0, 1.0])))
    return Condition(feature, *draw(st.sampled_from(RANGES + [(0, 0)] * missing)), missing=missing)


@st.composite
def draw_rule_list(draw):
    """Draw a rule list in which each rule depends on all earlier ones."""
    rules = []
    for index in range(draw(st.integers(1, 5))):
        features = draw(st.lists(st.sampled_from(FEATURES), min_size=1, max_size=3, unique=True))
        conditions = [draw(draw_condition(feature)) for feature in features]
        rules.append((conditions, draw(st.integers(0, 1)), tuple(range(index))))
    return create_rule_list(*rules, ((), 0, ()))


def evaluate_clauses(text):
    """Return the mask of the rows of `GRID` that satisfy the printed conditions `text`."""
    text = re.sub(r"\((\S+ < )?(\w+)([^()]*) or is missing\)", r"(\1\2\3 or \2 is missing)", text)
    text = re.sub(r"(\w+) is not missing", r"\1.notna()", text)
    text = re.sub(r"(\w+) is missing", r"\1.isna()", text)
    text = re.sub(r"\b([pqr])\b", r"'\1'", text).replace("{", "[").replace("}", "]")
    text = re.sub(r"kind in (\[.*?\])", r"kind.isin(\1)", text)
    text = text.replace(" = ", " == ").replace("AND", "and").replace("NOT", "not")
    return GRID.eval(text, engine="python").to_numpy()


@settings(max_examples=40)
@given(draw_rule_list())
def test_explanation_holds_for_its_row_and_determines_the_class(model):
    explanations, predicted = model.explain(GRID), model.predict(GRID)
    for explanation in sorted(set(explanations))[::3]:
        facts = re.match(r"\d+\. IF (.*) THEN", explanation)
        described = evaluate_clauses(facts[1]) if facts else np.ones(len(GRID), bool)
        assert described[explanations == explanation].all()
        assert set(predicted[described]) == {explanation.split()[-1]}


@settings(max_examples=60)
@given(draw_rule_list())
def test_rule_with_implied_conditions_matches_exactly_its_rows(model):
    rule_indices = model.apply(GRID)
    for index in set(rule_indices) - {len(model.rules) - 1}:
        antecedent = re.search(r"IF (.*) THEN", model.lines()[index])[1]
        assert (
            evaluate_clauses(antecedent.replace("(given ", "AND (")) == (rule_indices == index)
        ).all()


def test_explanation_includes_implied_condition():
    model = create_rule_list(
        ([Condition(flag, equals=1.0)], 1, ()),
        ([Condition(b, at_most=2)], 0, ()),
        ([Condition(a, at_most=1)], 1, (1,)),
        ((), 0, ()),
        complete=("a", "b", "flag"),
    )
    assert model.lines()[2].startswith("3. ELSE IF a <= 1 (given b > 2) THEN y = yes")
    rows = {"a": [0, 3], "b": [3, 3], "flag": [0, 0], "kind": ["p", "p"]}
    assert model.explain(rows).tolist() == [
        "3. IF a <= 1 AND b > 2 THEN y = yes",
        "4. IF flag = 0 AND a > 1 THEN y = no",
    ]
