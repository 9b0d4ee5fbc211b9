import numpy as np
import pytest

from bharal.optimize.config import DEFAULT_CONFIG, to_record_array
from bharal.optimize.methods.differential_evolution import (
    _cross_along_axes,
    _make_trials,
    _update_history,
)
from bharal.runtime.kernels.rng import spawn_states

RNG = np.random.default_rng(0)


def make_strategy(is_ordered):
    return to_record_array(
        DEFAULT_CONFIG.real_strategy._replace(ordered_from=0.0 if is_ordered else 1.0)
    )


def test_crossover_along_axes_equals_crossover_in_the_rotated_basis():
    axes, numeric = np.linalg.qr(RNG.normal(size=(3, 3)))[0], np.array([0, 2, 3])
    move, is_crossed = RNG.normal(size=4), np.array([1, 1, 0, 1])
    step = move * is_crossed
    expected = axes.T @ (axes @ move[numeric] * is_crossed[numeric])
    _cross_along_axes(move, numeric, axes, step)
    assert step[numeric] == pytest.approx(expected)


@pytest.mark.parametrize("is_ordered", [False, True])
def test_trial_is_its_target_plus_two_scaled_differences(is_ordered):
    newest, elite = (
        np.c_[0.45 + 0.1 * RNG.random((5, 3)), np.sort(RNG.random(5))] for _ in range(2)
    )
    arrays = newest, np.arange(5), elite, np.full((5, 2), 0.6), np.arange(3), np.empty((0, 0))
    points, metadata = np.empty((30, 3)), np.empty((30, 6))
    _make_trials(
        arrays, make_strategy(is_ordered), (0.2, 0.5), spawn_states(0, 1)[0], points, metadata
    )
    members = np.r_[newest, elite][:, :3]
    sums = (members[:, None, None] + members[:, None] - members).reshape(-1, 3)
    for point, (*stored_point, target_key, scale, rate) in zip(points, metadata, strict=True):
        [target] = newest[newest[:, 3] == target_key, :3]
        is_crossed = point != target
        mutants = target + scale * (sums - target)
        assert np.isclose(mutants[:, is_crossed], point[is_crossed]).all(axis=1).any()
        assert (stored_point, rate >= is_crossed.mean()) == (point.tolist(), True)


def test_trials_stay_in_the_unit_cube():
    members = np.c_[RNG.integers(0, 2, (9, 4)), np.arange(9.0)]
    arrays = members, np.arange(9), members, np.ones((5, 2)), np.arange(3), np.eye(3)
    _make_trials(
        arrays,
        make_strategy(False),
        (1.0, 0.5),
        spawn_states(0, 1)[0],
        points := np.empty((99, 4)),
        np.empty((99, 7)),
    )
    assert 0 <= points.min() < points.max() <= 1


def test_history_stores_lehmer_means_of_successful_rates():
    metadata, keys, history = RNG.random((20, 5)), RNG.random((20, 1)), RNG.random((5, 2))
    gains, rates, previous = (
        np.maximum(metadata[:, 2] - keys[:, 0], 0),
        metadata[:, 3:],
        history.copy(),
    )
    scale, rate = gains @ rates**2 / (gains @ rates)
    _update_history(metadata, keys, history)
    assert history == pytest.approx(np.r_[[[scale, (rate + previous[-1, 1]) / 2]], previous[:-1]])
