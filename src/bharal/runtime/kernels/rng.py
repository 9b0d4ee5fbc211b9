"""Random numbers for kernels (SplitMix64).

A state is an array of one integer, so it is copied and saved like the rest of a search's state.
"""

import math

import numpy as np
from numpy.typing import NDArray

from bharal.runtime.kernels.jit import inline_jitable, jitable

RandomState = NDArray[np.uint64]

_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def spawn_states(seed: int | None, count: int) -> list[RandomState]:
    """Return `count` independent states from `seed`, or from system entropy if it is None."""
    children = np.random.SeedSequence(seed).spawn(count)
    return [np.asarray(child.generate_state(1, np.uint64), np.uint64) for child in children]


@inline_jitable
def hash_counter(key: np.uint64, index: int) -> np.uint64:
    """Return the 64 random bits at `index` in the sequence of `key`. Loops over it vectorize."""
    bits = key + np.uint64(index) * _INCREMENT
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@jitable
def draw_bits(rng: RandomState) -> np.uint64:
    """Return 64 random bits."""
    rng[0] += _INCREMENT
    return hash_counter(rng[0], 0)


@jitable
def draw_uniform(rng: RandomState) -> float:
    """Return a uniform float in [0, 1)."""
    return int(np.int64(draw_bits(rng) >> np.uint64(11))) * 2.0**-53


@jitable
def draw_integer(rng: RandomState, stop: int) -> int:
    """Return a uniform integer in [0, `stop`)."""
    return int(draw_uniform(rng) * stop)


@jitable
def draw_bernoulli(rng: RandomState, probability: float) -> bool:
    """Return True with the given `probability`."""
    return draw_uniform(rng) < probability


@jitable
def draw_weighted_index(rng: RandomState, weights: NDArray[np.float64]) -> int:
    """Return an index with probability proportional to its entry in `weights`, in linear time."""
    total = 0.0
    for index in range(len(weights)):
        total += weights[index]
    remainder = draw_uniform(rng) * total
    for index in range(len(weights)):
        remainder -= weights[index]
        if remainder < 0:
            break
    return index


@jitable
def draw_exponential(rng: RandomState) -> float:
    """Return an exponential variate with mean 1."""
    return -math.log(1.0 - draw_uniform(rng))


@jitable
def draw_next_event(rng: RandomState, last: float, probability: float) -> float:
    """Return the first index after `last` of a Bernoulli process with `probability` per index.

    Start from -1. The result is a float, because a probability of 0 gives infinity.
    """
    return last + 1.0 + np.floor(draw_exponential(rng) / abs(math.log1p(-probability)))


@jitable
def draw_normal(rng: RandomState) -> float:
    """Return a standard normal variate."""
    return math.sqrt(2.0 * draw_exponential(rng)) * math.cos(math.tau * draw_uniform(rng))


def draw_state(generator: np.random.Generator) -> RandomState:
    """Return a state for one kernel call, drawn from a NumPy `generator`."""
    return generator.bit_generator.random_raw(1)


def draw_seed(rng: RandomState) -> int:
    """Advance `rng` from Python, and return a seed for a NumPy generator."""
    rng += _INCREMENT
    return int(rng[0]) >> 8
