"""Model distillation: class probabilities from gradient boosting, for the search to fit.

On a noisy table, the list that best fits the labels also fits their sampling noise, and another
sample gives another list. An ensemble's probabilities vary far less, and it also labels synthetic
rows near the real ones. Its trees are oblivious, with one split for each level, and none is stored.
A split is the best of a few random ones, as in extremely randomized trees, so the sum is smooth.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.models.formula.groups import compute_softmax
from bharal.rules.config import RuleConfig
from bharal.rules.dataset import BinIndices, Mask, SoftTargets
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.bit_operations import NO_BITS, ONE_BIT, make_bit_mask
from bharal.runtime.kernels.jit import Record, jitable, kernel
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_integer, draw_state
from bharal.runtime.kernels.selection import Indices


class BinnedSample(NamedTuple):
    """Labeled rows. `values` may continue with unlabeled rows, which are only scored."""

    values: BinIndices  # by attribute and row
    is_ordered: Mask  # by attribute
    labels: Indices
    weights: Floats
    responses: Floats = np.empty(0)  # a standardized numeric target, of which `labels` are ranges


class SmoothedSample(NamedTuple):
    """The real rows and then the synthetic ones, with the ensemble's class probabilities.

    For a numeric target, the probabilities are one column of predicted values.
    """

    sources: Indices  # by real row: its index in the original sample
    values: BinIndices  # by attribute and row
    probabilities: Floats  # by row and class
    weights: Floats  # with the same sum as the original sample's
    out_of_fold: Floats  # the real rows' probabilities under the trees not trained on them


class Booster(NamedTuple):
    """The settings and the working memory for growing trees."""

    batch: Indices
    gradients: Floats  # by row of the batch: the gradient for each class, and then the Hessian
    leaf_sums: Floats  # of `gradients`, by leaf
    leaves: BinIndices  # by row
    split_count: int  # random splits tried at each level
    config: Record  # a `RuleKernelConfig`

    @classmethod
    def allocate(cls, values: BinIndices, class_count: int, config: RuleConfig) -> Booster:
        """Return a workspace for `values`, which is indexed by attribute and row."""
        batch, leaves = np.empty(config.kernel.batch_size, np.intp), np.empty_like(values[0])
        gradients = np.empty((len(batch), class_count + 1))
        sums = np.empty((2**config.kernel.max_tree_depth, class_count + 1))
        split_count = np.clip(len(values) // config.attributes_per_split, *config.split_count_range)
        return cls(batch, gradients, sums, leaves, int(split_count), config.kernel.to_record())


def smooth_labels(
    sample: BinnedSample, class_count: int, seed: int | None, budget: Budget, config: RuleConfig
) -> SmoothedSample:
    """Boost once per fold of `sample`, with early stopping, and average the folds' scores.

    A sample with `responses` has a `class_count` of 1, and is fitted by least squares.
    """
    rng, fold_count = np.random.default_rng(seed), config.fold_count
    # A row of high weight becomes several rows, so that the folds can share it.
    scale = min(1, config.max_repeated_row_count / sample.weights.sum())
    repeats = np.maximum(np.rint(sample.weights * scale), 1).astype(int)
    sources = rng.permutation(np.arange(len(repeats)).repeat(repeats))
    labels, weights = sample.labels[sources], (sample.weights / repeats)[sources]
    values, parents = _add_synthetic_rows(sample.values[:, sources], labels, rng, config)
    responses = sample.responses[sources] if class_count == 1 else sample.responses
    augmented = BinnedSample(values, sample.is_ordered, labels, weights, responses)
    rows, folds = np.arange(len(labels)), np.empty(len(labels), int)
    folds[labels.argsort(kind="stable")] = rows % fold_count

    prior = np.log(np.bincount(labels, weights, class_count)[:class_count] + 0.5)
    predict: Callable[[Floats], Floats] = np.asarray if class_count == 1 else compute_softmax
    scores = np.tile(prior - prior.max(), (fold_count, len(parents), 1))
    booster, state = Booster.allocate(values, class_count, config), draw_state(rng)
    split_work = min(len(rows), len(booster.batch)) * 2 * booster.split_count
    tree_work = fold_count * (class_count + 1) * (split_work + len(parents))
    max_work = max(config.boosting_work[0], config.boosting_work[1] * len(rows))
    best_loss, stagnation, round_size = math.inf, 0, config.trees_per_round
    for _ in range(math.ceil(min(max_work / tree_work, config.max_tree_count) / round_size)):
        for fold in range(fold_count):
            add_trees(augmented, rows[folds != fold], scores[fold], booster, round_size, state)
        probabilities = predict(scores[folds, rows])
        stagnation += 1
        if (loss := _compute_loss(probabilities, augmented)) < best_loss:
            best_loss, stagnation, out_of_fold, mean = loss, 0, probabilities, scores.mean(axis=0)
        if stagnation == config.boosting_stagnation_limit or budget.is_out_of_time():
            break
    scaled_weights = weights[parents] * (weights.sum() / weights[parents].sum())
    return SmoothedSample(sources, values, predict(mean), scaled_weights, out_of_fold)


def _compute_loss(predictions: Floats, sample: BinnedSample) -> float:
    if len(sample.responses):
        return float(sample.weights @ (predictions[:, 0] - sample.responses) ** 2)
    return compute_cross_entropy(predictions, sample.labels, sample.weights)


def compute_cross_entropy(probabilities: Floats, labels: Indices, weights: Floats) -> float:
    """Return the weighted code length of `labels` under `probabilities`, in nats."""
    return -float(weights @ np.log(probabilities[np.arange(len(labels)), labels] + 1e-300))


def build_soft_targets(probabilities: Floats, weights: Floats, split_count: int) -> SoftTargets:
    """Return the clusters of `cluster_rows`, with their mean `probabilities`."""
    clusters = cluster_rows(probabilities, split_count)
    sums = np.transpose([np.bincount(clusters, weights * column) for column in probabilities.T])
    centroids = np.ascontiguousarray(sums / sums.sum(axis=1, keepdims=True))
    return SoftTargets(clusters, centroids, weights)


def cluster_rows(probabilities: Floats, split_count: int) -> Indices:
    """Cluster rows by likeliest class, then split the widest cluster `split_count` times."""
    clusters = np.unique(probabilities.argmax(axis=1), return_inverse=True)[1]

    def compute_scatter(cluster: int) -> Floats:
        members = probabilities[clusters == cluster]
        return len(members) * members.var(axis=0)

    scatters = [compute_scatter(cluster) for cluster in range(clusters.max() + 1)]
    for _ in range(split_count):
        widest = int(np.sum(scatters, axis=1).argmax())
        if scatters[widest].sum() < 1e-9:
            break
        column, is_member = probabilities[:, scatters[widest].argmax()], clusters == widest
        clusters[is_member & (column > column[is_member].mean())] = len(scatters)
        scatters[widest] = compute_scatter(widest)
        scatters.append(compute_scatter(len(scatters)))
    return clusters


def _add_synthetic_rows(
    values: BinIndices, labels: Indices, rng: np.random.Generator, config: RuleConfig
) -> tuple[BinIndices, Indices]:
    """Append uniform crossovers of two rows of one class. Also return each row's first parent."""
    row_count, sizes = len(labels), np.bincount(labels)
    parents = np.resize(np.arange(row_count), max(row_count, config.min_augmented_row_count))
    classes = labels[parents[row_count:]]
    ranks = (sizes.cumsum() - sizes)[classes] + rng.integers(sizes[classes])
    is_swapped = rng.random((len(values), len(ranks)), np.float32) < config.swap_probability
    mates = labels.argsort(kind="stable")[ranks]
    synthetic = np.where(is_swapped, values[:, mates], values[:, parents[row_count:]])
    return np.ascontiguousarray(np.hstack([values, synthetic])), parents


@kernel
def add_trees(
    sample: BinnedSample,
    rows: Indices,
    scores: Floats,
    booster: Booster,
    tree_count: int,
    rng: RandomState,
) -> None:
    """Grow `tree_count` trees on the `rows` of `sample`, and add them to every row's `scores`."""
    class_count, sums, config = scores.shape[1], booster.leaf_sums, booster.config
    for _ in range(tree_count):
        batch_size = _draw_batch(sample, rows, scores, booster, rng)
        for row in range(len(booster.leaves)):
            booster.leaves[row] = 0
        depth = 1 + draw_integer(rng, config.max_tree_depth)
        for level in range(depth):
            _add_level(sample, rows, booster, batch_size, 2 << level, rng)
        for leaf in range(1 << depth):  # a damped Newton step
            for label in range(class_count):
                sums[leaf, label] *= config.learning_rate / (sums[leaf, class_count] + config.ridge)
        for row in range(len(booster.leaves)):
            for label in range(class_count):
                scores[row, label] += sums[booster.leaves[row], label]


@jitable
def _draw_batch(
    sample: BinnedSample, rows: Indices, scores: Floats, booster: Booster, rng: RandomState
) -> int:
    """Draw a batch from `rows`, compute the derivatives of its loss, and return its size."""
    class_count, gradients, capacity = scores.shape[1], booster.gradients, len(booster.batch)
    size, stride = 0, max(1, len(rows) // capacity)  # the rows are in random order
    inclusion_probability = min(booster.config.batch_fraction, capacity * stride / len(rows))
    for index in range(draw_integer(rng, stride), len(rows), stride):
        if size == capacity or not draw_bernoulli(rng, inclusion_probability):
            continue
        row, total, hessian = rows[index], 0.0, 0.0
        if len(sample.responses):
            residual, hessian = sample.responses[row] - scores[row, 0], 1.0
            gradients[size, 0] = sample.weights[row] * residual
        else:
            for label in range(class_count):
                gradients[size, label] = math.exp(scores[row, label])
                total += gradients[size, label]
            for label in range(class_count):
                predicted, observed = gradients[size, label] / total, label == sample.labels[row]
                gradients[size, label] = sample.weights[row] * (observed - predicted)
                hessian += predicted * (1 - predicted)
        booster.batch[size], gradients[size, class_count] = row, sample.weights[row] * hessian
        size += 1
    return size


@jitable
def _add_level(
    sample: BinnedSample,
    rows: Indices,
    booster: Booster,
    batch_size: int,
    leaf_count: int,
    rng: RandomState,
) -> None:
    """Apply one split to every leaf, and set `leaf_sums` for the `leaf_count` new leaves."""
    best_gain, best_attribute, best_bits = -1.0, 0, NO_BITS
    for _ in range(booster.split_count):
        attribute = draw_integer(rng, len(sample.is_ordered))
        value = int(np.int64(sample.values[attribute, rows[draw_integer(rng, len(rows))]]))
        bits = make_bit_mask(value)
        if sample.is_ordered[attribute] and value:  # up to `value`, with or without missing values
            bits = (bits << ONE_BIT) - make_bit_mask(draw_integer(rng, 2))
        gain = _compute_gain(sample.values[attribute], bits, booster, batch_size, leaf_count)
        if gain > best_gain:
            best_gain, best_attribute, best_bits = gain, attribute, bits
    values, leaves = sample.values[best_attribute], booster.leaves
    _compute_gain(values, best_bits, booster, batch_size, leaf_count)
    for row in range(len(leaves)):
        leaves[row] = 2 * leaves[row] + np.uint8(best_bits >> values[row] & ONE_BIT)


@jitable
def _compute_gain(
    values: BinIndices, bits: np.uint64, booster: Booster, batch_size: int, leaf_count: int
) -> float:
    """Return the second-order decrease of the loss if `bits` splits `values`; set `leaf_sums`."""
    sums, width, gain = booster.leaf_sums, booster.leaf_sums.shape[1], 0.0
    ridge = booster.config.ridge  # read inside the loop below, it slows boosting by a third
    for leaf in range(leaf_count):
        for column in range(width):
            sums[leaf, column] = 0.0
    for index in range(batch_size):
        row = np.uint64(booster.batch[index])
        child = np.uint64(2) * booster.leaves[row] + (bits >> values[row] & ONE_BIT)
        for column in range(width):
            sums[child, column] += booster.gradients[index, column]
    for leaf in range(leaf_count):
        for label in range(width - 1):
            gain += sums[leaf, label] ** 2 / (sums[leaf, width - 1] + ridge)
    return gain
