import numpy as np
import pytest

from bharal import (
    Bits,
    Choice,
    GeneticAlgorithm,
    Integer,
    Optimizer,
    Outcome,
    Real,
    maximize,
    minimize,
)
from bharal.optimize.config import DEFAULT_CONFIG
from bharal.optimize.methods.noisy_cma_es import ResponseSurface

BOX = [(-5, 5)] * 3


def compute_sphere(x):
    return float(((x - 1) ** 2).sum())


def add_noise(function, sd, seed=0):
    rng = np.random.default_rng(seed)
    return lambda x: function(x) + sd * rng.normal(size=np.shape(function(x)))


def is_within_error(result, compute_true_value):
    return abs(result.fun - compute_true_value(result.x)) < 3.5 * result.fun_error


def test_deterministic_objective_is_repeated_twice_and_has_no_error():
    result = minimize(compute_sphere, BOX, max_evaluations=50, keep_evaluations=True)
    assert (result.noisy, result.fun_error) == (False, 0)
    assert len(set(result.evaluations["fun"])) == 48


def test_rounding_is_not_noise():
    assert not minimize(
        add_noise(lambda x: 1e6 + compute_sphere(x), 1e-9), BOX, max_evaluations=20
    ).noisy


@pytest.mark.parametrize(("budget", "error"), [(80, 0.4), (1000, 0.02)])
def test_noise_is_detected_and_averaged(budget, error):
    result = minimize(add_noise(compute_sphere, 0.5), BOX, max_evaluations=budget)
    assert (result.noisy, result.success, result.nfev) == (True, True, budget)
    assert compute_sphere(result.x) < error
    assert is_within_error(result, compute_sphere)
    assert result.history[-1].best == result.fun


def test_estimate_is_unbiased_and_its_standard_error_is_calibrated():
    results = [
        maximize(add_noise(lambda x: -abs(x), 1, seed), Real(-3, 3), max_evaluations=100, seed=seed)
        for seed in range(20)
    ]
    z_scores = np.array([(result.fun + abs(result.x)) / result.fun_error for result in results])
    assert abs(z_scores.mean()) < 0.6
    assert 0.6 < z_scores.std() < 1.5


def test_slight_noise_does_not_slow_the_search():
    assert (
        compute_sphere(minimize(add_noise(compute_sphere, 1e-7), BOX, max_evaluations=1000).x)
        < 1e-7
    )


def test_small_space_is_not_exhausted_under_noise():
    def compute_quadratic(x):
        return float(((x - [4, 9]) ** 2).sum())

    result = minimize(add_noise(compute_quadratic, 3), Integer(0, 14, size=2), max_evaluations=1500)
    assert (result.x.tolist(), result.nfev) == ([4, 9], 1500)
    assert is_within_error(result, compute_quadratic)


@pytest.mark.parametrize("algorithm", [None, GeneticAlgorithm(30)])
def test_bits_and_choices_are_searched_under_noise(algorithm):
    space = {"bits": Bits(8), "kinds": Choice(["a", "b", "c"], size=3)}

    def compute_true_value(p):
        return p["bits"].sum() + (p["kinds"] == "b").sum()

    result = maximize(
        add_noise(compute_true_value, 1),
        space,
        max_evaluations=2000,
        algorithm=algorithm,
        noisy=True,
    )
    assert compute_true_value(result.x) >= (
        10 if algorithm else 11
    )  # the user's operators mutate more
    assert is_within_error(result, compute_true_value)


def test_single_noisy_value_does_not_reach_the_target():
    result = minimize(add_noise(compute_sphere, 1), BOX, max_evaluations=700, target=-1, noisy=True)
    assert not result.success
    result = minimize(add_noise(compute_sphere, 0.1), BOX, max_evaluations=5000, target=0.5)
    assert (result.success, compute_sphere(result.x) < 0.5, result.nfev < 2000) == (
        True,
        True,
        True,
    )


@pytest.mark.parametrize("is_in_outcome", [False, True])
def test_recommendation_meets_the_constraints(is_in_outcome):
    objective = add_noise(compute_sphere, 0.2)
    functions = (
        (lambda x: Outcome(objective(x), x[0]), None)
        if is_in_outcome
        else (objective, lambda x: x[0])
    )
    result = minimize(functions[0], BOX, functions[1], max_evaluations=1000)
    assert (result.success, result.x[0] <= 0, compute_sphere(result.x) < 1.2) == (True, True, True)


def test_recommendation_meets_an_equality():
    result = minimize(
        add_noise(np.sum, 0.2), BOX, equalities=lambda x: x @ x - 3, max_evaluations=600
    )
    assert (result.success, result.x.sum() < -2.95) == (True, True)


def test_front_is_evaluated_again():
    def compute_objectives(x):
        return np.array([x**2, (x - 2) ** 2])

    result = minimize(add_noise(compute_objectives, 0.3), Real(-4, 4), max_evaluations=1500)
    z_scores = (result.fun - compute_objectives(np.array(result.x)).T) / result.fun_error
    assert len(result.x) > 5
    assert abs(z_scores.mean()) < 1


def test_stopped_run_has_an_unbiased_estimate_or_reports_none():
    result = minimize(
        add_noise(compute_sphere, 1), BOX, callback=lambda partial: partial.nfev > 300
    )
    assert is_within_error(result, compute_sphere)
    result = minimize(add_noise(sum, 1), Bits(30), callback=lambda partial: partial.nfev > 300)
    assert np.isnan(result.fun_error)
    assert "lucky draw" in result.message


@pytest.mark.parametrize("algorithm", [None, GeneticAlgorithm(10)])
def test_time_limited_run_has_an_early_estimate(algorithm):
    result = minimize(
        add_noise(sum, 1),
        Bits(30),
        max_time=600,
        noisy=True,
        algorithm=algorithm,
        callback=lambda partial: partial.nfev > 500,
    )
    assert is_within_error(result, sum)


def test_optimizer_without_a_budget_estimates_periodically():
    optimizer, objective = Optimizer(BOX), add_noise(compute_sphere, 0.3)
    for _ in range(120):
        optimizer.tell(candidates := optimizer.ask(5), map(objective, candidates))
    assert compute_sphere(optimizer.result.x) < 0.2
    assert is_within_error(optimizer.result, compute_sphere)


def test_response_surface_finds_the_minimum_of_a_curved_valley():
    rng = np.random.default_rng(0)
    x, y = (points := rng.random((800, 2))).T
    keys = 50 * (y - x**2) ** 2 + 5 * (x - 0.6) ** 2 + rng.normal(0, 0.05, 800)
    surface = ResponseSurface(DEFAULT_CONFIG.noise, np.full(2, 0.4), 0.1 * np.eye(2))
    inactive, active = (
        surface.linearize_constraints(points, points[:, :1] - bound) for bound in (9, 0.5)
    )
    point, _ = surface.find_optimum(points, keys, 0.05**2, active)
    assert point == pytest.approx([0.5, 0.25], abs=0.01)
    point, is_trusted = surface.find_optimum(points, keys, 0.05**2, inactive)
    assert (point, is_trusted) == (pytest.approx([0.6, 0.36], abs=0.01), True)
