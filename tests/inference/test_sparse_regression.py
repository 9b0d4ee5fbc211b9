"""The evidence of column subsets, against the marginal normal density."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal.inference.sparse_regression import (
    PADDING,
    SubsetRegression,
    find_best_subsets,
    select_columns,
)


def compute_dense_cost(columns, response, weights, ratio):
    """Integrate the coefficients out of the covariance, and project the intercept away."""
    roots = np.sqrt(weights)
    basis = np.linalg.svd(roots[None])[2][1:]
    design, target = basis @ (columns * roots).T, basis @ (response * roots)
    covariance = np.eye(len(target)) + ratio * design @ design.T
    fraction = target @ np.linalg.solve(covariance, target) / (target @ target)
    return (len(target) * np.log(fraction) + np.linalg.slogdet(covariance)[1]) / 2


@settings(max_examples=20)
@given(st.integers(0, 1000), st.floats(0.01, 100))
def test_every_route_to_the_cost_matches_the_dense_one(seed, ratio):
    rng = np.random.default_rng(seed)
    columns, weights = rng.normal(size=(5, 12)), rng.uniform(0.5, 2, 12)
    response = columns[0] - columns[3] + rng.normal(size=12)
    regression = SubsetRegression(response, lambda x: x * np.sqrt(weights), 12)
    regression.add_columns(columns[:2])
    regression.add_columns(columns[2:])
    posterior = regression.condition(np.array([0, 2]), ratio)
    actual = [
        regression.compute_cost(posterior),
        *regression.compute_block_costs(posterior, np.array([[1, PADDING], [3, 4]])),
        *regression.compute_ratio_costs(np.array([1, 4]), np.array([ratio])),
    ]
    subsets = [0, 2], [0, 2, 1], [0, 2, 3, 4], [1, 4]
    expected = [compute_dense_cost(columns[x], response, weights, ratio) for x in subsets]
    assert actual == pytest.approx(expected, abs=1e-7)


def test_coefficients_are_those_of_ridge_regression():
    rng = np.random.default_rng(0)
    columns, response = rng.normal(size=(3, 20)), rng.normal(size=20)
    regression = SubsetRegression(response, lambda x: x, 20)
    regression.add_columns(columns)
    centered = columns - columns.mean(axis=1, keepdims=True)
    expected = np.linalg.solve(centered @ centered.T + np.eye(3) / 0.3, centered @ response)
    assert regression.condition(np.arange(3), 0.3).coefficients == pytest.approx(expected)


@settings(max_examples=20)
@given(st.integers(0, 1000))
def test_selection_drops_a_decoy_that_forward_selection_takes_first(seed):
    rng = np.random.default_rng(seed)
    columns = rng.normal(size=(12, 60))
    target = columns[3] + columns[7] + columns[10]
    columns[0] = target + 0.3 * rng.normal(size=60)
    assert select_columns(columns, target, np.full(12, 3.0), 12, 60).tolist() == [3, 7, 10]


@settings(max_examples=20)
@given(st.integers(0, 1000))
def test_beam_search_finds_the_best_pair_and_its_coefficients(seed):
    rng = np.random.default_rng(seed)
    design, target = (
        rng.standard_normal((30, 6)) * 10.0 ** rng.integers(-3, 3, 6),
        rng.standard_normal(30),
    )
    pairs = {
        tuple(s): c for _, s, c in find_best_subsets(design, target, 0.0, 30, np.ones(6), 2, 24)
    }
    fits = {pair: np.linalg.lstsq(design[:, pair], target) for pair in combinations(range(6), 2)}
    best = min(fits, key=lambda pair: fits[pair][1][0])
    assert pairs[best] == pytest.approx(fits[best][0])
