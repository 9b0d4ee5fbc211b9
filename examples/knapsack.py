"""A 0/1 knapsack: which of 60 items to pack, within a weight limit."""

import numpy as np

import bharal

CAPACITY = 500
values, weights = np.random.default_rng(0).integers(1, 100, (2, 60))
result = bharal.maximize(
    lambda is_packed: values @ is_packed,
    bharal.Bits(60),
    constraints=lambda is_packed: weights @ is_packed - CAPACITY,
    max_evaluations=1000,
)
print(f"worth {result.fun:.0f}, weight {weights @ result.x}, items {np.flatnonzero(result.x)}")
