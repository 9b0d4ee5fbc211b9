import math
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import (
    Choice,
    GeneticAlgorithm,
    InputError,
    Integer,
    Optimizer,
    Outcome,
    Real,
    When,
    minimize,
)


@pytest.mark.parametrize(
    ("high", "log"),
    [(1e12, False), (1e30, True), (sys.float_info.max, False), (np.inf, True), (None, False)],
)
def test_optimum_is_found_at_the_scale_of_the_start(high, log):
    space = Real(1e-300, high, log=log)
    result = minimize(lambda x: x + 1 / x, space, start=[1500], max_evaluations=700)
    assert (result.success, result.x) == (True, pytest.approx(1, rel=1e-5))


@settings(max_examples=6, derandomize=True, deadline=None)
@given(st.integers(-12, 12), st.integers(-4, 4), st.sampled_from([-1, 1]))
def test_optimum_is_found_orders_of_magnitude_from_the_start(exponent, offset, sign):
    expected = sign * np.array([3.0, -7.0]) * 10.0**exponent
    result = minimize(
        lambda x: ((x / expected - 1) ** 2).sum(),
        [(None, None)] * 2,
        start=[[10.0 ** (exponent + offset)] * 2],
        max_evaluations=1000,
    )
    assert result.x == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize(
    ("bound", "expected"), [(1e9, 3), (1e9, 7e8), (1e30, 3), (1e30, 2e25), (1e308, 3), (1e308, 5e9)]
)
def test_wide_finite_bounds_need_no_start(bound, expected):
    result = minimize(
        lambda x: ((x - expected) ** 2).sum(), [(-bound, bound)] * 3, max_evaluations=1000
    )
    assert result.x == pytest.approx([expected] * 3, rel=1e-5)


def test_distant_basin_within_finite_bounds_is_found():
    def evaluate(x):
        return min(abs(x - 2), abs(x - 7e8) / 1e6 - 5)

    result = minimize(evaluate, Real(0, 1e9), start=[1], max_evaluations=8000)
    assert result.x == pytest.approx(7e8)


def test_infinite_bounds_give_the_objective_no_extreme_value():
    result = minimize(
        lambda x: math.exp(x) - 2 * x, Real(None, None), start=[1], max_evaluations=5000
    )
    assert result.x == pytest.approx(math.log(2))


@pytest.mark.parametrize(
    ("space", "expected"),
    [(Integer(0, None), 12345), (Integer(-math.inf, 5), -777), (Real(0, None, step=0.5), 432.5)],
)
def test_discrete_variables_may_be_unbounded(space, expected):
    assert (
        minimize(lambda n: abs(n - expected), space, start=[1], max_evaluations=1000).x == expected
    )


def test_absent_variable_does_not_move_the_search_region():
    def evaluate(candidate):
        assert abs(candidate.get("x", 0)) < 1e6
        return abs(candidate.get("x", 0) - 300)

    space = {"kind": Choice(["a", "b"]), "x": When("kind", "a", Real(None, None))}
    result = minimize(evaluate, space, start=[{"kind": "b"}], max_evaluations=1000)
    assert (result.success, result.x) == (True, {"kind": "a", "x": pytest.approx(300, abs=0.1)})


def test_constraints_far_from_the_start_are_met():
    result = minimize(
        lambda x: Outcome(x @ x, 3000 - x[0], x[0] + x[1] - 1e4),
        [(0, None)] * 2,
        start=[[1, 1]],
        max_evaluations=1000,
    )
    assert (result.success, result.x) == (True, pytest.approx([5000, 5000], rel=1e-4))


def test_front_extends_beyond_the_first_region():
    result = minimize(
        lambda x: (x**2, (x - 500) ** 2), Real(None, None), start=[1], max_evaluations=1000
    )
    assert [min(result.x), max(result.x)] == pytest.approx([0, 500], abs=15)


def test_genetic_algorithm_searches_infinite_bounds():
    result = minimize(
        lambda x: abs(x - 40).sum(),
        Real(0, None, size=2),
        start=[[1, 1]],
        algorithm=GeneticAlgorithm(20),
        max_evaluations=2000,
    )
    assert result.x == pytest.approx([40, 40], abs=1)


@pytest.mark.filterwarnings("ignore:Resuming")
def test_optimizer_resumes_in_its_search_region(tmp_path):
    def run(**options):
        optimizer = Optimizer({"x": (0, None)}, max_evaluations=700, start=[{"x": 1}], **options)
        for _ in range(30):
            candidates = optimizer.ask()
            optimizer.tell(candidates, [(p["x"] - 900) ** 2 for p in candidates])
            if options:
                optimizer = Optimizer(
                    {"x": (0, None)}, max_evaluations=700, start=[{"x": 1}], **options
                )
        return optimizer.result.x

    assert run() == run(checkpoint=tmp_path / "run") == {"x": pytest.approx(900, rel=1e-3)}


def test_unbounded_objective_is_a_failure():
    result = minimize(lambda x: -x, Real(0, None), start=[1], max_evaluations=1000)
    assert (result.success, "diverged" in result.message) == (False, True)


@pytest.mark.parametrize("space", [Real(0, np.inf), [(0, 1), (None, 0)], {"n": Integer(0, None)}])
def test_infinite_bound_requires_a_start(space):
    with pytest.raises(InputError, match="needs a start"):
        minimize(float, space)


@pytest.mark.parametrize(
    "options",
    [
        {"low": np.inf, "high": np.inf},
        {"low": 0, "high": np.nan},
        {"low": None, "high": 0, "step": 0.5},
        {"low": 0, "high": None, "bits": 8},
    ],
    ids=str,
)
def test_invalid_infinite_bounds_are_refused(options):
    with pytest.raises(InputError):
        Real(**options)
