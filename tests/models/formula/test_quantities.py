"""Derived quantities agree with closed forms: the delta method, and Fieller's limits."""

import contextlib
import math
from dataclasses import astuple, replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import ndtri, stdtrit

import bharal
from bharal import InputError
from bharal.models.formula.estimates import Constant, Estimates
from bharal.models.formula.quantities import MAX_QUANTITY_LENGTH

FIXTURES = Path(__file__).parents[2] / "fixtures"
Z = ndtri(0.975)


def make_estimates(values, covariance):
    covariance = np.atleast_2d(covariance)
    constants = map(Constant, values, values.values(), np.sqrt(covariance.diagonal()), strict=True)
    return Estimates(tuple(constants), covariance, np.arange(len(values)), values)


ESTIMATES = make_estimates(
    {"k": 0.5, "K[a]": 2.0, "K[high dose]": 6.0, "K[x]y]": 1.0}, np.diag([0.01, 0.04, 0.09, 0.0])
)


def test_half_life_has_transformed_student_limits():
    t, quantity = stdtrit(9, 0.95), ESTIMATES.estimate_quantity("log(2)/k", 0.9, dof=9)
    expected = math.log(2) * np.array([2, 0.4, 1 / (0.5 + 0.1 * t), 1 / (0.5 - 0.1 * t)])
    assert astuple(quantity) == pytest.approx(expected)


@settings(max_examples=20)
@given(st.floats(-5, 5), st.floats(0.01, 3), st.floats(0.01, 0.48), st.floats(-0.99, 0.99))
def test_ratio_has_fieller_limits(a, a_error, b_error, correlation):
    covariance = correlation * a_error * b_error
    matrix = [[a_error**2, covariance], [covariance, b_error**2]]
    quantity = make_estimates({"a": a, "b": 1.0}, matrix).estimate_quantity("a/b")
    polynomial = 1 - (Z * b_error) ** 2, 2 * (Z**2 * covariance - a), a**2 - (Z * a_error) ** 2
    assert [quantity.low, quantity.high] == pytest.approx(sorted(np.roots(polynomial)), 1e-5, 1e-7)


@pytest.mark.parametrize(
    ("text", "low", "high"),
    [
        ("1/k", 1 / (1 + Z), math.inf),
        ("-1/-k", 1 / (1 + Z), math.inf),
        ("k**-2", (1 + Z) ** -2, math.inf),
        ("log(k)", -math.inf, math.log(1 + Z)),
        ("sqrt(k)", 0, math.sqrt(1 + Z)),
        ("(k - 1)**2", 0, Z**2),
        ("k**3", (1 - Z) ** 3, (1 + Z) ** 3),
        ("2*pi", 2 * math.pi, 2 * math.pi),
    ],
)
def test_limits_of_a_constant_that_may_be_zero(text, low, high):
    quantity = make_estimates({"k": 1.0}, 1.0).estimate_quantity(text)
    assert (quantity.low, quantity.high) == pytest.approx((low, high))


def test_levels_beyond_the_anchors_keep_their_own_variance():
    estimates = replace(ESTIMATES, with_anchors=ESTIMATES.covariance[:, :1], anchors=np.arange(1))
    quantity = estimates.estimate_quantity("K[high dose] - K[a]")
    assert (quantity.error, quantity.high) == pytest.approx((0.13**0.5, 4 + Z * 0.13**0.5))


def test_undetermined_constant_gives_only_a_value():
    estimates = make_estimates({"a": 2.0, "b": 3.0}, np.diag([np.nan, 0.01]))
    expected = 6, math.nan, math.nan, math.nan
    assert astuple(estimates.estimate_quantity("a*b")) == pytest.approx(expected, nan_ok=True)
    assert estimates.estimate_quantity("2*b").error == pytest.approx(0.2)


@pytest.mark.parametrize(
    "text",
    ["K[high dose]", "K [ 'High dose' ]", "K[`high dose`]", "`K[high dose]`*`K[x]y]`", "6e0"],
)
def test_spellings_of_a_level(text):
    assert ESTIMATES.estimate_quantity(text).value == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1/K", r"a value for each level. Name one, as in K\[a\]"),
        ("k[a]", "one value for all levels"),
        ("K[hihg dose]", r"Did you mean 'K\[high dose\]'"),
        ("tau", "no constant 'tau'"),
        ("__import__('os')", "no constant"),
        ("k +", "Cannot read"),
        (None, "A quantity is text"),
        pytest.param("k" + " " * MAX_QUANTITY_LENGTH, "10,000 characters", id="long"),
        pytest.param("+".join("k" * 501), "1,000 nodes", id="large"),
        pytest.param("-" * 201 + "k", "200 deep", id="deep"),
    ],
)
def test_invalid_quantity_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        ESTIMATES.estimate_quantity(text)


TOKENS = [*"kKae[]`'()+-*/^,. \0", "K[a]", "K[high dose]", "log(", "max(", "1", "1e999", "**"]
EXPRESSIONS = st.recursive(
    st.sampled_from(["k", "K[a]", "`K[x]y]`", "0", "-2", "0.5"]),
    lambda inner: (
        st.builds("({}){}({})".format, inner, st.sampled_from("+-*/^"), inner)
        | st.builds("{}({})".format, st.sampled_from(["log", "sqrt", "exp", "tan", "asin"]), inner)
    ),
    max_leaves=5,
)


@settings(max_examples=120)
@given(st.lists(st.sampled_from(TOKENS) | st.text(max_size=2)).map("".join) | EXPRESSIONS)
def test_any_text_gives_limits_around_the_value_or_an_input_error(text):
    with contextlib.suppress(InputError):
        quantity = ESTIMATES.estimate_quantity(text)
        if math.isfinite(quantity.value):
            assert quantity.low <= quantity.value <= quantity.high


@pytest.mark.parametrize("name", ["formula-estimates-v1", "formula-v2"])
def test_released_models_give_quantities(name):
    formula = bharal.load(FIXTURES / f"{name}.json")
    constant = formula.estimates.constants[0]
    quantity = formula.estimate_quantity(f"2*{constant.name}")
    t = stdtrit(formula.likelihood.spare, 0.975) if formula.likelihood else Z
    assert quantity.high - quantity.value == pytest.approx(2 * t * constant.error, 1e-4)
