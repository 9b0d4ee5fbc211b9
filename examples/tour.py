"""The shortest tour of 30 cities on a circle, scoring many tours in each call."""

import numpy as np

import bharal

cities = np.exp(2j * np.pi * np.random.default_rng(0).permutation(30) / 30)


def compute_tour_lengths(tours):
    return np.abs(cities[tours] - cities[np.roll(tours, 1, axis=1)]).sum(axis=1)


space = bharal.Permutation(30)
result = bharal.minimize(compute_tour_lengths, space, vectorized=True, max_evaluations=3000)
print(f"length {result.fun:.4f}: {result.x}")
