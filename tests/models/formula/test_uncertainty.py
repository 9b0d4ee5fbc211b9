import math
from dataclasses import replace

import numpy as np
import pytest

from bharal import Formula
from bharal.data.schema import Feature, Schema
from bharal.expression.parser import parse_expression
from bharal.models.formula.estimates import Estimates
from bharal.models.formula.noise import NoiseModel

SCHEMA = Schema((Feature("x", None, 0, 10), Feature("kind", ("a", "b"))))


def create_formula(text, *rivals, behind=1.0, deviation=0.1, family="normal"):
    def create_fitted(text, behind):
        return Formula(
            parse_expression(text, [source.name for source in SCHEMA.inputs]),
            SCHEMA,
            "y",
            deviation,
            estimates=Estimates((), np.zeros((0, 0)), np.zeros(0, np.intp)),
            likelihood=NoiseModel(family, deviation, math.inf, 1.0, 10.0),
            behind=behind,
        )

    best = create_fitted(text, 0.0)
    return replace(best, rivals=(best, *(create_fitted(rival, behind) for rival in rivals)))


def test_design_point_maximizes_separation():
    tie = create_formula("x", "x + exp(-(x - 4)**2)").tie
    assert (tie.place, tie.values, tie.beyond) == ({"x": 4}, (4, 5), False)
    assert tie.separation == pytest.approx(10)
    assert "measure at x = 4. There the chosen formula gives 4, and the other 5." in str(tie)


def test_design_point_extrapolates_when_formulas_agree_in_range():
    tie = create_formula("x", "x + 1e-6*x**5").tie
    assert (tie.place, tie.beyond) == ({"x": 15}, True)


def test_design_point_preserves_sign_of_feature():
    assert create_formula("x", "x + 0.1*exp(-x)").tie.place == {"x": 0}


def test_design_point_includes_categorical_level():
    assert create_formula("x", "x + x*`kind=b`").tie.place == {"x": 10, "kind": "b"}


def test_poisson_design_point_has_lowest_variance():
    assert create_formula("1 + x", "9 + x", deviation=1, family="poisson").tie.place == {"x": 0}


def test_equivalent_or_much_worse_rival_gives_no_tie():
    assert create_formula("x", "x + 0.01").tie is None
    assert create_formula("x", "x**2", behind=5.0).tie is None
    assert create_formula("x").tie is None
