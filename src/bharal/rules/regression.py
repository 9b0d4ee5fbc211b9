"""A numeric target in the rule search: its examples, its code length, and each rule's mean.

The search counts rows by stratum. Rows with nearly the same target share a stratum, whose class
probabilities are replaced by the target's moments, from which a rule's squared error follows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bharal.data.schema import Schema
from bharal.data.table import Column, Floats
from bharal.models.metrics import compute_rms
from bharal.models.rules.conditions import Conditions
from bharal.models.rules.means import MeanRule, MeanRuleList
from bharal.rules import smoothing
from bharal.rules.config import CostWeights, RegressionConfig, RuleConfig
from bharal.rules.dataset import (
    BinIndices,
    BinnedAttribute,
    Examples,
    Mask,
    RuleConstraints,
    SoftTargets,
    TrainingSet,
    build_examples,
)
from bharal.rules.postprocessing import select_dependencies
from bharal.rules.scoring import to_nats
from bharal.rules.search import RuleProblem
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.selection import Indices

_MAX_DIGIT_COUNT = 14  # significant digits of a mean; the rest are the rounding error of its sum


@dataclass(frozen=True)
class NumericTrainingSet(TrainingSet):
    """Rows with a numeric target. Their `labels` are ranges of it."""

    responses: Floats  # the target, with a mean of 0 and a variance of 1
    min_variance: float

    @classmethod
    def from_values(
        cls,
        columns: dict[str, Column],
        values: Floats,
        weights: Floats,
        constraints: RuleConstraints,
        config: RegressionConfig,
    ) -> Self:
        """Return the rows whose target is `values`."""
        distinct, ranks = np.unique(values, return_inverse=True)
        class_count = min(config.class_count, len(distinct))
        labels, scaled = ranks * class_count // len(distinct), values / (np.abs(values).max() or 1)
        mean, deviation = _compute_moments(scaled, weights)
        numeric = (scaled - mean) / (deviation or 1), config.min_variance
        return cls(columns, labels, weights, np.ones(class_count), constraints, *numeric)

    def take(self, rows: slice | Indices) -> Self:
        """Return the subset at `rows`."""
        return replace(super().take(rows), responses=self.responses[rows])

    def compute_log_loss(self, rules: list[Conditions]) -> float:
        """Return the normal code length of the target under `rules` in nats, less a constant."""
        variance = self._fit_normal(rules)[1]
        return float(self.weights.sum() / 2 * math.log(variance / self.min_variance))

    def fit_row_losses(self, rules: list[Conditions]) -> Callable[[int | Indices], Floats]:
        """Return a function from the index of the rule that decides each row to its code length."""
        means, variance = self._fit_normal(rules)
        return lambda rule_indices: (self.responses - means[rule_indices]) ** 2 / (2 * variance)

    def _fit_normal(self, rules: list[Conditions]) -> tuple[Floats, float]:
        """Return each rule's mean, and the variance about those means."""
        indices = self.find_first_matches(rules)
        sums = np.bincount(indices, self.weights * self.responses, len(rules))
        means = sums / np.maximum(np.bincount(indices, self.weights, len(rules)), 1e-300)
        variance = np.average((self.responses - means[indices]) ** 2, weights=self.weights)
        return means, float(variance) + self.min_variance


def build_regression_problem(
    attributes: list[BinnedAttribute],
    sample: smoothing.BinnedSample,
    data: NumericTrainingSet,
    seed: int | None,
    budget: Budget,
    config: RuleConfig,
) -> RuleProblem:
    """Return the problem of `sample`, which has the first rows of `data`."""
    options, weights, total = config.regression, sample.weights, sample.weights.sum()
    responses = data.responses[: len(weights)]
    smoothing_budget = budget.allocate(config.smoothing_time_fraction)
    sample = sample._replace(responses=responses)
    smoothed = smoothing.smooth_labels(sample, 1, seed, smoothing_budget, config)
    sources = smoothed.sources
    residuals = smoothed.out_of_fold[:, 0] - responses[sources]
    squared_error = float((weights / np.bincount(sources))[sources] @ residuals**2)
    scales = np.array([data.weights.sum() / total, 0, 0])  # only the first moment counts rows

    def build(
        values: BinIndices, targets: SoftTargets, cost_weights: CostWeights, variance: float
    ) -> Examples:
        shared = scales, scales, data.constraints, config, variance + options.min_variance
        return build_examples(attributes, values, targets, cost_weights, *shared)

    def scale_weights(row_count: float) -> CostWeights:
        """Return the weights of the smoothed pass on `row_count` rows."""
        scale = math.pow(row_count / config.reference_row_count, options.row_count_power)
        scale *= math.pow(np.clip(squared_error / total, *options.noise_range), options.noise_power)
        complexity = options.smoothed_weights.complexity * scale
        return options.smoothed_weights._replace(complexity=complexity)

    targets = cluster_moments(responses, weights, options.cluster_split_count)
    observed = soft = build(sample.values, targets, options.observed_weights, 0.0)
    if not data.constraints.min_coverage:  # that holds on real rows only
        predicted, cost_weights = smoothed.probabilities[:, 0], scale_weights(total)
        targets = cluster_moments(predicted, smoothed.weights, options.cluster_split_count)
        # A list's error on a new row is its distance from the ensemble, plus the ensemble's error.
        soft = build(smoothed.values, targets, cost_weights, squared_error / total)
    loss = to_nats(squared_error, observed)
    max_loss = to_nats(weights @ responses**2, observed) - config.min_ensemble_gain
    min_gain = options.min_gain_fraction * scale_weights(data.weights.sum()).complexity
    config = config._replace(
        optimism_range=options.optimism_range,
        min_condition_gains=(max(config.min_condition_gains[0], min_gain), min_gain),
    )
    return RuleProblem(attributes, observed, soft, loss if loss < max_loss else math.inf, config)


def cluster_moments(responses: Floats, weights: Floats, split_count: int) -> SoftTargets:
    """Cluster `responses`, and return each cluster's means of their powers 0, 1 and 2."""
    clusters = smoothing.cluster_rows(responses[:, None], split_count)
    sums = np.column_stack([np.bincount(clusters, weights * responses**n) for n in range(3)])
    return SoftTargets(clusters, sums / sums[:, :1], weights)


def fit_means(
    rules: list[Conditions],
    data: NumericTrainingSet,
    values: Floats,
    schema: Schema,
    name: str,
    config: RuleConfig,
) -> MeanRuleList:
    """Give each of `rules` the mean of its `values`, and drop those that decide too few rows."""
    rules, options = list(rules), config.regression
    while True:
        indices = data.find_first_matches(rules)
        coverages = np.bincount(indices, data.weights, len(rules))
        is_small = (coverages == 0) | (coverages < data.constraints.min_coverage)
        if not coverages[-1]:  # the last rule with conditions becomes the default
            del rules[-2]
        elif is_small[:-1].any():
            del rules[is_small.argmax()]
        else:
            break
    masks = (indices == index for index in range(len(rules)))
    moments = [_compute_moments(values[mask], data.weights[mask]) for mask in masks]
    rmse = compute_rms(np.array(moments)[:, 1] * np.sqrt(coverages / coverages.mean()))
    head = data.take(slice(config.tuning_row_count))
    covers, fitted = np.array([head.match(rule) for rule in rules]), []
    for index, (rule, (mean, deviation)) in enumerate(zip(rules, moments, strict=True)):
        rounded = _round_mean(mean, min(rmse, max(abs(mean), deviation)), options.digit_count)
        depends_on = _find_dependencies(covers[: index + 1], head, options) if rule else ()
        fitted.append(MeanRule(rule, rounded, deviation, float(coverages[index]), depends_on))
    return MeanRuleList.from_rules(fitted, schema, name)


def _compute_moments(values: Floats, weights: Floats) -> tuple[float, float]:
    """Return the weighted mean and standard deviation of `values`, exactly if they are equal."""
    fractions, halves = weights / weights.sum(), values / 2 - values[0] / 2
    mean = fractions @ halves
    deviation = 2 * compute_rms((halves - mean) * np.sqrt(fractions * len(values)))
    return float(2 * (values[0] / 2 + mean)), deviation


def _round_mean(mean: float, scale: float, digit_count: int) -> float:
    """Round `mean` at the last of the first `digit_count` significant digits of `scale`."""
    if scale:
        mean = round(mean, digit_count - 1 - math.floor(math.log10(scale)))
    return float(f"{mean:.{_MAX_DIGIT_COUNT}g}") + 0.0  # -0.0 becomes 0.0


def _find_dependencies(
    covers: Mask, data: NumericTrainingSet, config: RegressionConfig
) -> tuple[int, ...]:
    """Return a few earlier rules without whose `covers` the last rule's mean is about right."""
    cover = covers[-1]
    earlier, responses, weights = covers[:-1, cover], data.responses[cover], data.weights[cover]

    def compute_moments_without(indices: list[int]) -> tuple[float, float]:
        remains = ~earlier[indices].any(axis=0)
        return _compute_moments(responses[remains], weights[remains]) if remains.any() else (0, 0)

    overlapping = np.flatnonzero(earlier.any(axis=1)).tolist()
    list_mean, deviation = compute_moments_without(overlapping)

    def measure_shift(indices: list[int]) -> float:
        return abs(compute_moments_without(indices)[0] - list_mean)

    return select_dependencies(
        overlapping,
        lambda indices: -measure_shift(indices),
        lambda indices: measure_shift(indices) <= min(config.max_mean_shift, deviation),
    )
