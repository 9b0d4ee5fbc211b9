import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, softmax

from bharal.rules.config import DEFAULT_CONFIG
from bharal.rules.smoothing import (
    BinnedSample,
    Booster,
    add_trees,
    build_soft_targets,
    smooth_labels,
)
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.rng import spawn_states


@settings(max_examples=30)
@given(st.integers(0, 2**32))
def test_tree_takes_a_damped_newton_step_in_each_leaf(seed):
    rng = np.random.default_rng(seed)
    values, labels = rng.integers(0, 9, (4, 300), np.uint8), rng.integers(0, 3, 200)
    is_ordered = np.array([True, True, False, False])
    sample = BinnedSample(values, is_ordered, labels, rng.uniform(0.5, 2, 200))
    before, training_rows = rng.normal(size=(300, 3)), np.arange(0, 200, 2)
    after, booster = before.copy(), Booster.allocate(values, 3, DEFAULT_CONFIG)
    booster.batch[:] = -1
    add_trees(sample, training_rows, after, booster, 1, spawn_states(seed, 1)[0])

    batch, config = booster.batch[booster.batch >= 0], DEFAULT_CONFIG.kernel
    assert set(batch) < set(training_rows)
    for leaf in set(booster.leaves):
        members = batch[booster.leaves[batch] == leaf]
        probabilities, weights = softmax(before[members], axis=1), sample.weights[members]
        gradient = weights @ (np.eye(3)[labels[members]] - probabilities)
        hessian = weights @ (probabilities * (1 - probabilities)).sum(axis=1)
        step = config.learning_rate * gradient / (hessian + config.ridge)
        assert np.allclose((after - before)[booster.leaves == leaf], step)


@settings(max_examples=10)
@given(st.integers(0, 2**32))
def test_tree_moves_each_leaf_towards_its_mean_response(seed):
    rng, config = np.random.default_rng(seed), DEFAULT_CONFIG.kernel
    values, weights = rng.integers(0, 9, (4, 200), np.uint8), rng.uniform(0.5, 2, 200)
    responses, before = rng.normal(size=200), rng.normal(size=(200, 1))
    sample = BinnedSample(values, np.ones(4, bool), np.zeros(200, int), weights, responses)
    after, booster = before.copy(), Booster.allocate(values, 1, DEFAULT_CONFIG)
    booster.batch[:] = -1
    add_trees(sample, np.arange(200), after, booster, 1, spawn_states(seed, 1)[0])
    batch = booster.batch[booster.batch >= 0]
    for leaf in set(booster.leaves):
        members = batch[booster.leaves[batch] == leaf]
        gradient = weights[members] @ (responses - before[:, 0])[members]
        step = config.learning_rate * gradient / (weights[members].sum() + config.ridge)
        assert np.allclose((after - before)[booster.leaves == leaf], step)


def test_smoothed_labels_approximate_the_true_probabilities():
    rng = np.random.default_rng(0)
    values = rng.integers(1, 21, (6, 800), np.uint8)
    expected = expit((values[0] * 1.0 - values[1] + 0.5 * values[2] - 5) / 7)
    labels = (rng.random(800) < expected) * 1
    sample = BinnedSample(values, np.ones(6, bool), labels, np.ones(800))
    smoothed = smooth_labels(sample, 2, 0, Budget(), DEFAULT_CONFIG)
    assert np.abs(smoothed.probabilities[:800, 1] - expected[smoothed.sources]).mean() < 0.07
    assert smoothed.weights.sum() == pytest.approx(800)


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(2, 5))
def test_clustering_preserves_class_totals_and_most_of_the_variance(seed, class_count):
    rng = np.random.default_rng(seed)
    probabilities, weights = rng.dirichlet(np.ones(class_count), 400), rng.uniform(0.5, 2, 400)
    targets = build_soft_targets(probabilities, weights, DEFAULT_CONFIG.cluster_split_count)
    centroids = targets.probabilities[targets.clusters]
    assert np.allclose(weights @ centroids, weights @ probabilities)
    assert ((centroids - probabilities) ** 2).mean() < 0.4 * probabilities.var(axis=0).mean()
