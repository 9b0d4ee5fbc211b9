import numpy as np
import pytest
from scipy import stats

from bharal.runtime.kernels.selection import rank, roulette, stochastic_universal, tournament


def assert_frequencies(select, fitness, expected, **options):
    indices = select(np.array(fitness, float), 40_000, np.random.default_rng(0), **options)
    counts, expected = np.bincount(indices, minlength=len(fitness)), np.array(expected, float)
    assert not counts[expected == 0].any()
    if (expected > 0).sum() > 1:
        probabilities = expected[expected > 0] / expected.sum()
        assert stats.chisquare(counts[expected > 0], 40_000 * probabilities).pvalue > 1e-3


@pytest.mark.parametrize("select", [roulette, stochastic_universal])
@pytest.mark.parametrize(
    ("fitness", "expected"),
    [
        ([1, 0, 3, 6], [1, 0, 3, 6]),
        pytest.param([-2, -1, 2], [0, 1, 4], id="negative fitness is shifted, not clipped"),
        pytest.param([0, 0, 0], [1, 1, 1], id="all zero is uniform, not empty"),
        ([-5, -5], [1, 1]),
        ([np.nan, 1, 3], [0, 1, 3]),
        ([np.inf, 1, -np.inf], [1, 0, 0]),
        ([1e308, 1e308], [1, 1]),
    ],
)
def test_selection_is_proportional_to_fitness(select, fitness, expected):
    assert_frequencies(select, fitness, expected)


def test_clipping_is_an_option():
    assert_frequencies(roulette, [-2, 1, 3], [0, 1, 3], clip=True)


def test_rank_depends_only_on_position():
    assert_frequencies(rank, [1e9, -4, 0.5, 0.5], [4, 1, 2.5, 2.5])


@pytest.mark.parametrize("q", [1.0, 0.75, 0.5])
def test_a_tournament_takes_the_fitter_with_probability_q(q):
    expected = [1 + 2 * (worse_count * q + (3 - worse_count) * (1 - q)) for worse_count in range(4)]
    assert_frequencies(tournament, [np.nan, 2, 3, 4], expected, q=q)


def test_universal_sampling_counts_are_within_one_of_expectation():
    fitness = np.random.default_rng(0).random(30)
    counts = np.bincount(stochastic_universal(fitness, 100, np.random.default_rng(1)), minlength=30)
    assert np.abs(counts - 100 * fitness / fitness.sum()).max() < 1


@pytest.mark.parametrize("select", [roulette, stochastic_universal, rank, tournament])
def test_a_population_too_large_for_quadratic_selection_is_handled(select):
    fitness = np.arange(500_000.0)
    indices = select(fitness, len(fitness), np.random.default_rng(0))
    assert indices.mean() == pytest.approx(2 / 3 * len(fitness), rel=0.01)
