import numpy as np
import pytest

from bharal import Integer, Outcome, Real, minimize
from bharal.ga import pareto


def test_front_is_found_in_few_evaluations():
    def compute_convex_front(x):
        return x[0], 1 - np.sqrt(x[0]) + 5 * x[1:].sum()

    first, second = minimize(compute_convex_front, [(0, 1)] * 4, max_evaluations=70).fun.T
    assert (np.diff(first, append=1) * (1 - second).clip(0)).sum() > 0.6  # of 2/3


def test_constrained_mixed_integer_front_is_found_in_few_evaluations():
    space = {"x": Real(0, 1), "n": Integer(0, 30)}
    result = minimize(
        lambda p: Outcome([p["x"], 1 - p["x"] + abs(p["n"] - 7)], 0.5 - p["x"]),
        space,
        max_evaluations=50,
    )
    assert (result.constraints <= 0).all()
    assert sum(x["n"] == 7 for x in result.x) > 10


def test_five_objectives_converge_and_spread():
    def compute_spherical_front(x):
        weights = x[:, :5] + 1e-9
        return (
            weights
            / np.linalg.norm(weights, axis=1)[:, None]
            * (1 + 20 * (x[:, 5:] ** 2).sum(axis=1))[:, None]
        )

    front = minimize(compute_spherical_front, [(0, 1)] * 5 + [(-1, 1)] * 4, None, True, 6000).fun
    expected = pareto.generate_directions(5, 126)
    assert np.linalg.norm(expected[:, None] - front, axis=2).min(axis=1).mean() < 0.13


@pytest.mark.parametrize(
    ("objective_count", "max_count", "expected_count"), [(3, 91, 91), (5, 130, 126), (8, 160, 156)]
)
def test_directions_are_das_dennis_lattices(objective_count, max_count, expected_count):
    rays = pareto.generate_directions(objective_count, max_count)
    assert len(np.unique(rays.round(9), axis=0)) == expected_count
    assert np.linalg.norm(rays, axis=1) == pytest.approx(1)


def test_best_point_of_every_direction_survives_at_any_scale():
    rays = pareto.generate_directions(4, 35)
    plane = rays / rays.sum(axis=1)[:, None]
    dominated = np.random.default_rng(0).dirichlet(np.ones(4), 200) * 1.001
    survivors, _ = pareto.select_by_directions(np.r_[plane, dominated] * [1, 10, 1e3, 1e-2] + 7, 35)
    assert sorted(survivors) == list(range(35))
