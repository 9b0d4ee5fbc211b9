import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import Choice, Integer, Optimizer, Outcome, Real, maximize, minimize

sources = pytest.mark.parametrize("source", ["function", "outcome"])


def solve(source, objective, space, constraints=None, equalities=None, **options):
    """Minimize with the constraints as functions, or as part of each call's `Outcome`."""
    if source == "function":
        return minimize(objective, space, constraints, equalities=equalities, **options)

    def simulate(x):
        return Outcome(objective(x), *(f(x) if f else () for f in (constraints, equalities)))

    return minimize(simulate, space, **options)


def compute_area(x):
    return 2 * math.pi * x[0] * (x[0] + x[1])


@sources
@pytest.mark.parametrize(("volume", "high"), [(1e-6, 0.05), (1e-12, 1e-3), (1e12, 1e5)])
def test_equality_holds_at_its_own_scale(source, volume, high):
    radius = (volume / 2 / math.pi) ** (1 / 3)
    result = solve(
        source,
        compute_area,
        [(radius / 50, high)] * 2,
        equalities=lambda x: math.pi * x[0] ** 2 * x[1] - volume,
        max_evaluations=700,
    )
    assert result.success
    assert result.x == pytest.approx([radius, 2 * radius], rel=1e-3)
    assert abs(result.equalities[0]) <= result.tolerances[0] <= 1e-5 * volume


@sources
def test_tolerance_follows_the_solution_and_not_the_bounds(source):
    result = solve(
        source,
        compute_area,
        [(1e-4, 10)] * 2,
        equalities=lambda x: math.pi * x[0] ** 2 * x[1] - 1e-6,
        max_evaluations=700,
    )
    assert result.success
    assert abs(result.equalities[0]) < 1e-3 * 1e-6


@sources
@pytest.mark.parametrize(("low", "expected"), [(0, 1e-12), (-1, 1e-9), (-1, 0)])
def test_equality_far_below_the_range_of_its_variable_holds(source, low, expected):
    result = solve(source, float, Real(low, 1), None, lambda x: x - expected, max_evaluations=40)
    assert (result.success, result.x) == (True, pytest.approx(expected, abs=1e-13))


@sources
def test_result_is_invariant_to_rescaling_an_equality(source):
    results = [
        solve(
            source,
            np.sum,
            [(-2, 2)] * 3,
            equalities=lambda x, factor=factor: factor * (x @ x - 1),
            max_evaluations=700,
        )
        for factor in (2.0**-40, 2.0**-20, 1e12)
    ]
    for result in results:
        assert (result.success, result.fun) == (True, pytest.approx(-math.sqrt(3), abs=1e-5))
    assert results[0].x.tolist() == results[1].x.tolist()


@sources
def test_equalities_of_different_scales_hold_together(source):
    result = solve(
        source,
        lambda x: x[0] + x[1],
        [(-2, 2)] * 3,
        equalities=lambda x: [1e12 * (x @ x - 1), 1e-12 * (x[2] - 0.6)],
        max_evaluations=1000,
    )
    assert result.success
    assert result.x == pytest.approx([-0.8 / math.sqrt(2)] * 2 + [0.6], abs=1e-3)


@sources
@pytest.mark.parametrize("kind", ["constraints", "equalities"])
@pytest.mark.usefixtures("low_rejection_limit")
def test_tiny_unsatisfiable_constraint_is_a_failure(source, kind):
    functions = {kind: lambda x: 1e-12 * (x @ x + 1)}
    assert not solve(source, np.sum, [(-2, 2)] * 2, max_evaluations=3, **functions).success


@sources
def test_equality_computed_in_float32_is_met(source):
    result = solve(
        source,
        lambda x: x[0] + 2 * x[1],
        [(0.1, 5)] * 2,
        equalities=lambda x: float(np.float32(x[0] * x[1] ** 2)) - 1.234,
        max_evaluations=700,
    )
    assert (result.success, result.fun) == (True, pytest.approx(3 * 1.234 ** (1 / 3), rel=1e-4))


def test_explicit_tolerance_is_absolute():
    result = minimize(
        lambda x: Outcome(x, (), 1e-6 * (x - 1)), Real(0, 2), tolerance=1e-7, max_evaluations=700
    )
    assert (result.x, result.tolerances.tolist()) == (pytest.approx(0.9, abs=1e-3), [1e-7])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.sampled_from(["function", "outcome"]),
    st.sampled_from(["constraints", "equalities"]),
    st.integers(1, 12),
    st.integers(-12, 12),
)
def test_rounding_on_stepped_variables_is_no_violation(source, kind, tenths, exponent):
    functions = {kind: lambda x: 10.0**exponent * (x[0] + x[1] - tenths / 10)}
    result = solve(source, lambda x: -x.sum(), Real(0, 0.6, 2, step=0.1), **functions)
    assert (result.success, result.fun) == (True, pytest.approx(-tenths / 10))


@sources
def test_start_on_the_boundary_is_feasible(source):
    space = {"a": Choice([0.0, 0.1]), "b": Choice([0.0, 0.1, 0.2])}
    result = solve(
        source,
        lambda p: -p["a"] - p["b"],
        space,
        lambda p: p["a"] + p["b"] - 0.3,
        start=[{"a": 0.1, "b": 0.2}],
    )
    assert (result.success, result.x) == (True, {"a": 0.1, "b": 0.2})


@sources
@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        (lambda n: 1e-15 * (n - 3), 3),
        (lambda n: n - 3 + 1e-9, 2),
        (lambda n: (n - 3) * 10**12 + 1, 2),
        (lambda n: 1e30 if n > 5 else 1e-3 * (n - 3), 3),
        (lambda n: 1e-6 * (n**7 - 3**7), 3),
    ],
    ids=["tiny", "epsilon", "large integers", "sentinel", "steep"],
)
def test_small_real_violation_is_not_rounding(source, constraint, expected):
    result = solve(source, lambda n: -n, Integer(0, 999), constraint, max_evaluations=1000)
    assert (result.success, result.x) == (True, expected)


def test_start_with_a_score_must_meet_the_constraints():
    result = maximize(float, Integer(0, 9), lambda n: n - 3, start=[9], start_scores=[9.0])
    assert (result.success, result.x) == (True, 3)


@pytest.mark.parametrize("search", [minimize, maximize])
@pytest.mark.parametrize(
    "score", [math.inf, -math.inf, math.nan, (math.inf, 1), (1, -math.inf), (math.nan, 1)], ids=str
)
def test_objective_that_is_never_finite_is_a_failure(search, score):
    assert not search(lambda x: score, [(0, 1)] * 2, max_evaluations=12).success


def test_optimizer_told_only_infinity_reports_a_failure():
    optimizer = Optimizer([(0, 1)], max_evaluations=4)
    optimizer.tell(optimizer.ask(4), [math.inf] * 4)
    assert (optimizer.result.success, "finite" in optimizer.result.message) == (False, True)


@pytest.mark.parametrize("infinity", [math.inf, -math.inf])
def test_front_excludes_infinite_points(infinity):
    result = minimize(lambda n: (n, -n if n else infinity), Integer(-1, 3))
    assert result.success
    assert np.isfinite(result.fun).all()
