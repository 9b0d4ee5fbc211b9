"""Inverse predictions solve the formula, and their limits invert its interval."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import stdtrit

from bharal import DataWarning, Formula, InputError
from bharal.data.schema import Feature, Schema
from bharal.expression.parser import parse_expression, parse_parametric
from bharal.expression.tree import replace_parameters
from bharal.models.formula.estimates import Constant, Estimates
from bharal.models.formula.noise import NoiseModel

SCHEMA = Schema((Feature("x", None, 0, 10), Feature("kind", ("a", "b")), Feature("z", None, 1, 2)))
NOISE = NoiseModel("normal", 0.1, math.inf, 1.0, 10.0)


def make_formula(text, noise=NOISE, schema=SCHEMA):
    expression = parse_expression(text, [source.name for source in schema.inputs])
    estimates = Estimates((), np.zeros((0, 0)), np.zeros(0, np.intp))
    return Formula(expression, schema, "y", 0.1, estimates=estimates, likelihood=noise)


@pytest.mark.parametrize(("of", "noise_count"), [("row", 1), ("mean", 0)])
def test_line_has_classical_calibration_limits(of, noise_count):
    values, errors, t = {"a": 2.0, "b": 1.0}, [0.3, 0.05], stdtrit(10, 0.95)
    form = parse_parametric("a*x + b", ["x"], {})
    constants = tuple(map(Constant, values, values.values(), errors, strict=True))
    formula = replace(
        make_formula("x"),
        form=replace_parameters(form, lambda node: node._replace(value=values[node.name])),
        estimates=Estimates(constants, np.diag(errors) ** 2, np.arange(2), values),
    )
    [result] = formula.predict_inverse(8.0, level=0.9, of=of)
    variance = 0.05**2 + noise_count * 0.1**2
    limits = np.roots([4 - (0.3 * t) ** 2, -28, 49 - t**2 * variance])
    assert [result.high, result.low] == pytest.approx(limits, 1e-6)
    assert (result.value, result.error) == pytest.approx((3.5, (1.05**2 + variance) ** 0.5 / 2))


@pytest.mark.parametrize(
    ("text", "y", "expected", "note"),
    [
        ("2*x", 0, 0, ""),
        ("2*x", 20, 10, ""),
        ("2*x + 1", 0, -0.5, "beyond the data"),
        ("2*x", 2000, 1000, "beyond the data"),
        ("x**2", 4, 2, ""),
        ("x**2 + 1", 1, 0, ""),
        ("1/(1 + (1e-8/x)**1.5)", 0.5, 1e-8, ""),
        ("1/(x - 3.3)", 2, 3.8, ""),
    ],
)
def test_single_solution(text, y, expected, note):
    [result] = make_formula(text).predict_inverse([y])
    assert (result.value, result.note) == (pytest.approx(expected, 1e-9, 1e-20), note)
    assert result.low <= result.value <= result.high


@pytest.mark.parametrize(
    ("text", "y"),
    [("5*x/(1 + x)", 6), ("exp(-x)", 0), ("exp(-(x - 5)**2)", 1.5), ("1/(x - 3.3)", 0)],
)
def test_no_solution_is_reported(text, y):
    with pytest.warns(DataWarning, match="1 row with no solution"):
        [result] = make_formula(text).predict_inverse([y])
    assert (math.isnan(result.value), result.solutions, result.note) == (True, (), "no solution")


@pytest.mark.parametrize(
    ("text", "y", "expected"), [("(x - 4)**2", 4, [2, 6]), ("max(x - 5, 0)", 0, [0, 5])]
)
def test_several_solutions_are_listed(text, y, expected):
    with pytest.warns(DataWarning, match="1 row with several solutions"):
        [result] = make_formula(text).predict_inverse([y])
    assert (math.isnan(result.value), result.note) == (
        True,
        "2 solutions: {}, {}".format(*expected),
    )
    assert [solution.value for solution in result.solutions] == pytest.approx(expected)


def test_limits_near_a_plateau_and_near_the_end_of_the_domain():
    near_zero, near_top = make_formula("5/(1 + (1/x)**1.5)").predict_inverse([0.05, 4.8])
    assert (near_zero.low, near_top.high) == (0, math.inf)
    assert 5 / (1 + near_top.low**-1.5) == pytest.approx(4.8 - 0.1 * stdtrit(10, 0.975))


def test_other_inputs_by_name_or_position():
    formula = make_formula("x*z + `kind=b`")
    for X in ({"kind": ["a", "b"], "z": 2}, [["a", 2], ["b", 2]], [[0, "a", 2], [0, "b", 2]]):
        assert [x.value for x in formula.predict_inverse(5, "x", X)] == pytest.approx([2.5, 2])


def test_count_is_over_its_exposure():
    formula = make_formula("3*x", NoiseModel("poisson", 1.0, math.inf, 1.0, 10.0))
    short, long = formula.predict_inverse([12, 1200], exposure=[1, 100])
    assert (short.value, long.value) == pytest.approx((4, 4))
    assert (long.low, long.high) == pytest.approx((4 - 0.226, 4 + 0.226), 0.005)
    assert short.low < 2.5 < 6.5 < short.high


def test_formula_without_likelihood_gives_only_the_value():
    [result] = make_formula("2*x", None).predict_inverse([3])
    assert [result.value, result.low] == pytest.approx([1.5, math.nan], nan_ok=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"solve_for": None}, "Name the input to solve for"),
        ({"solve_for": "kind"}, "no numeric input"),
        ({"X": None}, "also uses 'z'"),
        ({"X": {"z": [1, 2, 3]}}, "X has 3 rows, but y has 2"),
        ({"X": {"z": [1, math.nan]}}, "missing value .* in row 1,"),
        ({"y": [1, math.nan]}, "y has a missing value"),
        ({"level": 95}, "between 0 and 1"),
        ({"exposure": 0}, "above 0"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    defaults = {"y": [1, 2], "solve_for": "x", "X": {"z": 1}}
    with pytest.raises(InputError, match=message):
        make_formula("x*z").predict_inverse(**defaults | arguments)
