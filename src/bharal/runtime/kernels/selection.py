"""Parent selection. Each operator takes `fitness` (higher is better) and returns indices."""

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.runtime.kernels.jit import kernel
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_integer, draw_state

Indices = NDArray[np.intp]
Generator = np.random.Generator


def roulette(fitness: Floats, count: int, rng: Generator, clip: bool = False) -> Indices:
    """Select individuals with probability proportional to `fitness`.

    If some fitness is negative, the minimum is subtracted from all; with `clip`, it counts as 0.
    """
    return _compute_cumulative_probabilities(fitness, clip).searchsorted(
        rng.random(count), side="right"
    )


def stochastic_universal(fitness: Floats, count: int, rng: Generator) -> Indices:
    """Select by roulette with evenly spaced pointers, so each count is within 1 of its mean."""
    pointers = (rng.random() + np.arange(count)) / max(count, 1)
    return rng.permutation(
        _compute_cumulative_probabilities(fitness, False)[:-1].searchsorted(pointers, side="right")
    )


def rank(fitness: Floats, count: int, rng: Generator) -> Indices:
    """Select with probability proportional to rank: 1 for the worst, and the mean rank for ties."""
    ordered = np.sort(fitness := _replace_nan(fitness))
    doubled_ranks = ordered.searchsorted(fitness) + ordered.searchsorted(fitness, side="right") + 1
    return roulette(doubled_ranks / 2, count, rng)


def tournament(
    fitness: Floats, count: int, rng: Generator, size: int = 2, q: float = 1.0
) -> Indices:
    """Select the fittest of `size` random individuals with probability `q`, else the least fit."""
    winners = np.empty(count, np.intp)
    _run_tournaments(_replace_nan(fitness), size, float(q), draw_state(rng), winners)
    return winners


@kernel
def _run_tournaments(
    fitness: Floats, size: int, q: float, rng_state: RandomState, winners: Indices
) -> None:
    for index in range(len(winners)):
        sign = 1.0 if q == 1.0 or draw_bernoulli(rng_state, q) else -1.0
        winner = draw_integer(rng_state, len(fitness))
        for _ in range(size - 1):
            opponent = draw_integer(rng_state, len(fitness))
            winner = opponent if sign * fitness[opponent] > sign * fitness[winner] else winner
        winners[index] = winner


def _replace_nan(fitness: Floats) -> Floats:
    return np.fmax(fitness, -np.inf, dtype=np.float64)


def _compute_cumulative_probabilities(fitness: Floats, clip: bool) -> Floats:
    """Return the roulette wheel of `fitness`, which is uniform if all its weights are 0."""
    fitness = _replace_nan(fitness)
    is_valid = fitness > -np.inf
    if fitness.max() == np.inf:
        weights = (fitness == np.inf) * 1.0
    else:
        weights = np.maximum(fitness - (0 if clip else fitness[is_valid].min(initial=0)), 0)
    if not weights.any():
        weights = is_valid * 1.0 if is_valid.any() else np.ones(len(fitness))
    totals = np.cumsum(weights / weights.max())
    return totals / totals[-1]
