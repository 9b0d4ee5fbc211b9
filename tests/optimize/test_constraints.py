import math

import numpy as np
import pytest

from bharal import InputError, Integer, Mixture, Optimizer, Outcome, Real, maximize, minimize

BOX = [(-2, 2)] * 3
CENTER = np.array([0.5, 0.3, 0.2])


def solve(source, objective, space, equalities, **options):
    """Minimize with `equalities` as a function, or as part of each call's `Outcome`."""
    if source == "function":
        return minimize(objective, space, equalities=equalities, **options)
    return minimize(lambda x: Outcome(objective(x), (), equalities(x)), space, **options)


sources = pytest.mark.parametrize("source", ["function", "outcome"])


@sources
@pytest.mark.parametrize(
    ("objective", "equalities", "expected"),
    [
        (lambda x: x @ x, lambda x: x[0] + x[1] - 1, 0.5),
        (np.sum, lambda x: x @ x - 1, -math.sqrt(3)),
        (lambda x: x[0] + x[1], lambda x: [x @ x - 1, x[2] - 0.6], -0.8 * math.sqrt(2)),
        (lambda x: np.abs(x - CENTER).max(), lambda x: x.sum() - 1.3, 0.1),
    ],
    ids=["plane", "ball", "circle", "kink"],
)
def test_optimum_on_equalities_is_found(source, objective, equalities, expected):
    result = solve(source, objective, BOX, equalities, max_evaluations=1000)
    assert result.success
    assert result.fun == pytest.approx(expected, abs=1e-4)
    assert result.equalities == pytest.approx(np.ravel(equalities(result.x)))
    assert np.abs(result.equalities).max() <= 1e-6


def test_objective_is_called_only_where_the_equality_function_holds():
    def evaluate(x):
        assert abs(x @ x - 1) <= 1e-9
        return x.sum()

    result = minimize(
        evaluate, BOX, equalities=lambda x: x @ x - 1, tolerance=1e-9, max_evaluations=60
    )
    assert (result.nfev, result.fun) == (60, pytest.approx(-math.sqrt(3), abs=0.02))


@sources
def test_equalities_hold_in_a_mixed_integer_space(source):
    space = {"n": Integer(1, 20), "m": Integer(1, 20), "x": Real(0, 5)}
    result = solve(
        source,
        lambda p: (p["x"] - 1) ** 2 + (p["m"] - 3) ** 2,
        space,
        lambda p: [p["n"] * p["x"] - 10.5, p["n"] + p["m"] - 14],
        max_evaluations=1200,
    )
    assert (result.success, result.x["n"], result.x["m"]) == (True, 11, 3)


@sources
def test_equalities_hold_in_an_integer_space(source):
    target_value = np.array([10, 40, 25, 70])
    result = solve(
        source,
        lambda x: ((x - target_value) ** 2).sum(),
        Integer(0, 99, size=4),
        lambda x: x.sum() - 105,
        max_evaluations=1500,
        target=400,
    )
    assert result.x.tolist() == (target_value - 10).tolist()


@sources
def test_front_satisfies_its_equality(source):
    result = solve(source, lambda x: x[:2], BOX, lambda x: x @ x - 1, max_evaluations=2500)
    assert np.abs(result.equalities).max() <= 1e-6
    assert len(result.x) > 30
    assert np.median(np.linalg.norm(result.fun, axis=1)) > 0.99
    assert (result.fun.min(axis=0) < -0.98).all()


def test_function_and_outcome_equalities_hold_together():
    result = minimize(
        lambda x: Outcome(x[0] + x[1], [x[0] - 1], [x @ x - 1]),
        BOX,
        lambda x: x[1] - 1.5,
        equalities=lambda x: x[2] - 0.6,
        max_evaluations=1500,
    )
    assert result.fun == pytest.approx(-0.8 * math.sqrt(2), abs=1e-3)
    assert result.constraints == pytest.approx([result.x[1] - 1.5, result.x[0] - 1])


@pytest.mark.parametrize("is_in_outcome", [False, True])
@pytest.mark.parametrize("start", [None, [[1, 0, 0]]])
@pytest.mark.parametrize(
    ("objective", "constraints", "expected"),
    [
        (lambda x: x @ x, lambda x: abs(x[0] + x[1] - 1), 0.5),
        (lambda x: (x - CENTER) @ (x - CENTER), lambda x: [x.sum() - 1, 1 - x.sum()], 0),
    ],
    ids=["abs", "opposite"],
)
@pytest.mark.usefixtures("low_rejection_limit")
def test_equality_stated_as_inequalities_is_solved_or_reported(
    is_in_outcome, start, objective, constraints, expected
):
    functions = (
        (lambda x: Outcome(objective(x), constraints(x)), None)
        if is_in_outcome
        else (objective, constraints)
    )
    result = minimize(functions[0], BOX, functions[1], max_evaluations=600, start=start)
    assert not result.success or result.fun == pytest.approx(expected, abs=1e-6)
    assert result.success or "equality" in result.message


@pytest.mark.parametrize("budget", [40, 700])
def test_constraints_without_slack_can_have_an_interior(budget):
    space = {"x": Real(-2, 2), "y": Real(-2, 2), "n": Integer(0, 2)}

    def compute_constraints(p):
        return max(0, 0.5 - p["x"]), p["n"] - 1, 1 - p["n"], 0

    result = minimize(
        lambda p: Outcome(p["x"] ** 2 + p["y"] ** 2, compute_constraints(p)),
        space,
        max_evaluations=budget,
    )
    assert (result.success, result.fun) == (True, pytest.approx(0.25, abs=0.1))


@pytest.mark.usefixtures("low_rejection_limit")
def test_unsatisfiable_equality_is_a_failure():
    result = minimize(
        np.sum, BOX, equalities=lambda x: x @ x + 1, max_evaluations=20, tolerance=0.5
    )
    assert (result.success, result.nfev) == (False, 0)
    assert result.violation == pytest.approx(result.equalities[0] - 0.5)


@pytest.mark.usefixtures("low_rejection_limit")
def test_run_on_real_variables_that_is_ended_by_rejections_is_a_failure():
    result = maximize(
        sum, [(0, 1)] * 60, lambda x: x @ x - 1e-60, False, 5, start=[[0] * 60], noisy=False
    )
    assert (result.success, result.violation) == (False, 0)
    assert "gave up" in result.message


def test_sqp_meets_nonlinear_constraints_in_few_evaluations():
    """Hock and Schittkowski's problem 71."""

    def simulate(x):
        return Outcome(x[0] * x[3] * x[:3].sum() + x[2], 25 - x.prod(), x @ x - 40)

    assert minimize(simulate, [(1, 5)] * 4, max_evaluations=1000, target=17.01402).nfev < 500


@pytest.mark.parametrize("budget", [60, 1500])
def test_mixture_proportions_sum_to_1_and_can_be_0(budget):
    target_value = np.array([0.7, 0.5, -0.2, -0.3])

    def evaluate(x):
        assert (x.sum(), x.min() >= 0) == (pytest.approx(1, abs=1e-14), True)
        return (x - target_value) @ (x - target_value)

    result = minimize(evaluate, Mixture(4), max_evaluations=budget)
    assert result.x == pytest.approx([0.6, 0.4, 0, 0], abs=0.02 if budget < 100 else 1e-5)


def test_mixture_can_meet_an_additional_equality():
    strength, cost = np.array([1.0, 2, 4]), np.array([1.0, 3, 5])
    result = minimize(
        cost.dot, Mixture(3), equalities=lambda x: strength @ x - 2.5, max_evaluations=700
    )
    assert result.x == pytest.approx([0.5, 0, 0.5], abs=1e-4)


def test_ask_returns_only_feasible_candidates():
    optimizer = Optimizer(BOX, constraints=lambda x: -x[2], equalities=lambda x: x[0] - x[1] ** 2)
    for _ in range(5):
        candidates = optimizer.ask(4)
        assert (candidates[:, 2] >= 0).all()
        assert candidates[:, 0] == pytest.approx(candidates[:, 1] ** 2, abs=1e-6)
        optimizer.tell(candidates, candidates.sum(axis=1))


@pytest.mark.parametrize("options", [{"tolerance": 0}, {"equalities": 3}, {"noisy": "yes"}])
def test_invalid_option_is_named_in_the_error(options):
    with pytest.raises(InputError, match=next(iter(options))):
        minimize(np.sum, BOX, **options)


@pytest.mark.parametrize("space", [[(-3, 3)] * 100, Mixture(100)])
def test_nonlinear_equality_is_met_in_many_dimensions(space):
    target_value = 0.03 if isinstance(space, Mixture) else 100
    result = minimize(
        lambda x: x[::2].sum(),
        space,
        equalities=lambda x: x @ x - target_value,
        max_evaluations=100,
    )
    assert (result.success, result.nfev) == (True, 100)
    assert result.x @ result.x == pytest.approx(target_value, abs=1e-6)


def test_unsatisfiable_equality_in_many_dimensions_ends_the_run():
    result = minimize(sum, [(-3, 3)] * 40, equalities=lambda x: x @ x + 1, max_evaluations=10)
    assert (result.success, result.nfev) == (False, 0)
