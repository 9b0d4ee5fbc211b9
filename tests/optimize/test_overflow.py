import json
import math
import pickle

import numba
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import Choice, InputError, Integer, Optimizer, minimize
from bharal.optimize.overflow import CheckedArray

LARGE = Integer(1, 10**6, size=2)


def square_twice_in_place(x):
    x *= x
    x *= x
    return x.sum()


POLYNOMIALS = [
    lambda x: (x[0] * x[1] - 123456) ** 2,
    lambda x: (x**4).sum(),
    lambda x: (7 - x.prod()) ** 2,
    lambda x: math.prod(x) ** 2,
    lambda x: (x @ x) ** 2,
    lambda x: np.dot(x * x, x * x),
    lambda x: (x * x).dot(x * x),
    lambda x: np.sum(np.diff(x) ** 4),
    lambda x: np.cumprod(np.concatenate([x, x]))[-1],
    lambda x: abs(-x[0]) ** 3 * x[1],
    lambda x: (x[0] ** 2 * np.array([1, 10**8], x.dtype)).sum(),
    square_twice_in_place,
]


@settings(max_examples=150, derandomize=True)
@given(st.sampled_from(POLYNOMIALS), st.lists(st.integers(1, 10**6), min_size=2, max_size=2))
def test_checked_arithmetic_is_exact_or_raises(polynomial, values):
    expected = polynomial(np.array(values, object))
    checked = np.array(values).view(CheckedArray)
    if expected < 2**63:
        assert polynomial(checked) == expected
    else:
        with pytest.raises(InputError, match="overflow"):
            polynomial(checked)


@pytest.mark.parametrize(
    ("objective", "space", "options"),
    [
        (POLYNOMIALS[0], LARGE, {}),
        (lambda x: (x[:, 0] * x[:, 1] - 5) ** 2 / 1e9, LARGE, {"vectorized": True}),
        (lambda p: p["n"] ** 4, {"n": Integer(1, 10**6)}, {"vectorized": True}),
        (np.sum, LARGE, {"constraints": lambda x: 5 - x.prod() ** 2}),
        (np.sum, LARGE, {"equalities": lambda x: 5 - x.prod() ** 2}),
        (lambda x: np.log(np.prod(x)), Integer(1, 9, size=40), {}),
        (lambda x: (2**x).sum(), Integer(0, 100, size=3), {}),
        (np.prod, Choice([10**7, 10**8], size=3), {}),
    ],
)
def test_overflow_is_an_input_error(objective, space, options):
    with pytest.raises(InputError, match=r"overflow.*astype\(float\)"):
        minimize(objective, space, **options)


def test_optimizer_candidates_are_checked():
    with pytest.raises(InputError, match="overflow"):
        Optimizer(LARGE).ask(5) ** 4


@pytest.mark.parametrize("convert", [lambda x: x.astype(float), lambda x: x.tolist()])
def test_converted_candidates_do_not_overflow(convert):
    result = minimize(lambda x: POLYNOMIALS[0](convert(x)), LARGE, max_evaluations=1000)
    assert (result.success, type(result.x)) == (True, np.ndarray)
    assert result.fun == POLYNOMIALS[0](result.x.tolist())


def test_checked_array_behaves_as_int64():
    x = np.array([1, 2]).view(CheckedArray)
    assert (repr(x), repr(x[0]), f"{x[0]:03d}") == ("array([1, 2])", "np.int64(1)", "001")
    assert ("abc"[x[0]], [0] * x[1], "a" * x[1], {1: 5}[x[0]]) == ("b", [0, 0], "aa", 5)
    assert (x[0] / x[1], x[1] ** 0.5, 0.5 * x[1], pow(3, x[1])) == (0.5, math.sqrt(2), 1, 9)
    assert json.dumps(pickle.loads(pickle.dumps(x)).tolist()) == "[1, 2]"
    assert numba.njit(lambda array, scalar: array.sum() + scalar)(x, x[1]) == 5
