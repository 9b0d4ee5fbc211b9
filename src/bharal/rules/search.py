"""The rule search that the run loop drives: islands that cool together and exchange rules.

It first anneals against the observed labels. If the ensemble of `smoothing` predicts them better
than the best list does, a last pass anneals against the ensemble's probabilities.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.rules import dataset, smoothing, state
from bharal.rules.config import RuleConfig
from bharal.rules.dataset import BinnedAttribute, Examples, RuleConstraints, build_examples
from bharal.rules.evolution import anneal_rule_list
from bharal.rules.scoring import to_nats
from bharal.rules.state import BEST, CURRENT, RuleIsland
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.jit import Record
from bharal.runtime.kernels.rng import spawn_states
from bharal.runtime.loop import SearchStatus, Stop


class RuleProblem(NamedTuple):
    """The input of a rule search."""

    attributes: list[BinnedAttribute]
    observed: Examples
    smoothed: Examples
    ensemble_loss: float  # out of fold, in nats; infinite if it does not beat the base rates
    config: RuleConfig


def build_problem(
    attributes: list[BinnedAttribute],
    sample: smoothing.BinnedSample,
    class_weights: Floats,
    class_totals: Floats,
    constraints: RuleConstraints,
    seed: int | None,
    budget: Budget,
    config: RuleConfig,
) -> tuple[RuleProblem, Floats]:
    """Return the problem, and the ensemble's class probabilities for each row of `sample`.

    `class_totals` has the weight of each class in the whole table.
    """
    (values, _, labels, weights, _), class_count = sample, len(class_totals)
    smoothing_budget = budget.allocate(config.smoothing_time_fraction)
    smoothed = smoothing.smooth_labels(sample, class_count, seed, smoothing_budget, config)
    sample_totals, sources = np.bincount(labels, weights, class_count), smoothed.sources
    odds = np.empty((len(labels), class_count))
    odds[sources] = smoothed.probabilities[: len(sources)] * _divide(class_totals, sample_totals)

    groups = np.arange(class_count)
    if constraints.positive != dataset.NO_CLASS:  # the search sees that class against the rest
        groups, constraints = (groups == constraints.positive) * 1, constraints._replace(positive=1)
    labels, one_hot = groups[labels], np.eye(groups.max() + 1)[groups]
    group_weights = _divide((class_totals * class_weights) @ one_hot, class_totals @ one_hot)
    sampling_weights = _divide(class_totals @ one_hot, sample_totals @ one_hot)
    shared = group_weights, sampling_weights, constraints, config
    targets = dataset.SoftTargets(labels, np.eye(one_hot.shape[1]), weights)
    observed = soft = build_examples(attributes, values, targets, config.observed_weights, *shared)
    if not (constraints.min_precision or constraints.min_coverage):  # those hold on real rows only
        grouped, split_count = smoothed.probabilities @ one_hot, config.cluster_split_count
        targets = smoothing.build_soft_targets(grouped, smoothed.weights, split_count)
        scale = math.pow(weights.sum() / config.reference_row_count, config.row_count_power)
        cost_weights = config.smoothed_weights
        cost_weights = cost_weights._replace(complexity=cost_weights.complexity * scale)
        soft = build_examples(attributes, smoothed.values, targets, cost_weights, *shared)
    out_of_fold, row_weights = smoothed.out_of_fold @ one_hot, weights / np.bincount(sources)
    loss = smoothing.compute_cross_entropy(out_of_fold, labels[sources], row_weights[sources])
    base_rates = np.tile(observed.base_rates, (len(labels), 1))
    null_loss = smoothing.compute_cross_entropy(base_rates, labels, weights)
    loss = loss if loss < null_loss - config.min_ensemble_gain else math.inf
    problem = RuleProblem(attributes, observed, soft, loss, config)
    return problem, odds / odds.sum(axis=1, keepdims=True)


def _divide(numerator: Floats, denominator: Floats) -> Floats:
    return numerator / np.maximum(denominator, 1e-300)


class RuleSearch:
    """Anneals in passes. If `budget` is unlimited, the size of the lists sets a pass's length."""

    revision = 3
    mutable_fields = (
        "evaluations_per_step",
        "progress",
        "evaluations",
        "repeat_length",
        "previous_cost",
        "is_last_pass",
        "is_smoothed",
    )

    def __init__(
        self,
        problem: RuleProblem,
        seed: int | None,
        budget: Budget,
        column_names: Sequence[str] = (),
    ) -> None:
        self.column_names = (
            column_names  # in the user's order, in which format 1 numbers attributes
        )
        self.problem, self.budget, self.config = problem, budget, problem.config
        slowdown = 1 + len(problem.observed.all_rows) / self.config.halving_word_count
        self.max_length = int(self.config.max_pass_length / slowdown)
        rngs = spawn_states(seed, self.config.island_count)
        self.islands = [RuleIsland(np.zeros(3, state.HYPOTHESIS), rng) for rng in rngs]
        for island in self.islands:
            island.hypotheses["cost"] = np.inf
        self.evaluations_per_step = self.config.step_length_range[0]
        self.progress, self.evaluations = 0.0, 0  # the fraction of this pass; all passes' total
        self.repeat_length, self.previous_cost = 0, 0.0  # zero unless this pass is a repeat
        self.is_last_pass = self.is_smoothed = False

    @property
    def examples(self) -> Examples:
        """The examples on which the current pass scores lists."""
        return self.problem.smoothed if self.is_smoothed else self.problem.observed

    @property
    def best(self) -> Record:
        """The best hypothesis of all islands."""
        return min((island.hypotheses[BEST] for island in self.islands), key=lambda h: h["cost"])

    def step(self, island: RuleIsland, evaluation_budget: int) -> int:
        """Anneal `island` for `evaluation_budget` evaluations, and return that number."""
        self._anneal(island, evaluation_budget)
        return evaluation_budget

    def synchronize_islands(self, evaluations: int) -> SearchStatus:
        """Migrate the best lists around the ring, and advance the schedule to `evaluations`."""
        for index, island in enumerate(self.islands):
            self.islands[index - 1].hypotheses[state.MIGRANT] = island.hypotheses[BEST]
        length, config = max(self._estimate_pass_length(), self.repeat_length), self.config
        step_length = np.clip(length / config.steps_per_pass, *config.step_length_range)
        self.evaluations_per_step = int(step_length)
        self.progress += (evaluations - self.evaluations) / length
        self.evaluations = evaluations
        used_fraction = self.budget.compute_used_fraction(evaluations)
        if not self.is_last_pass:
            self.progress = max(self.progress, used_fraction / config.observed_budget_fraction)
            if self.progress >= 1:
                self._start_next_pass(used_fraction)
        elif not self.budget.is_unlimited():
            self.progress = used_fraction
        stop = Stop.STALLED if self.progress >= 1 and self.budget.is_unlimited() else None
        return SearchStatus(float(self.best["cost"]), int(self.best["score"]["size"]), stop)

    def is_ensemble_better(self) -> bool:
        """Return whether the ensemble should predict new rows better than a list fit to labels."""
        best, config = self.best, self.config
        fractions = 0, config.max_optimism_fraction
        optimism = np.interp(best["unexplained_fraction"], fractions, config.optimism_range)
        log_loss = to_nats(best["score"]["log_loss"], self.problem.observed)
        expected_loss = log_loss + optimism * best["score"]["complexity"]
        return self.is_smoothed or bool(self.problem.ensemble_loss < expected_loss)

    def export_results(self) -> dict[str, Any]:
        """Return the best list, and whether it is fitted to the smoothed labels."""
        rules = state.serialize_hypothesis(self.best, self.problem.attributes)
        return {"rules": rules, "smoothed": self.is_smoothed}

    def restore_from_results(self, results: dict[str, Any], evaluations: int) -> None:
        """Start every island from the list in `results`, after `evaluations` in total."""
        self.evaluations, attributes = evaluations, self.problem.attributes
        self.is_last_pass = self.is_smoothed = bool(results["smoothed"])
        for island in self.islands:
            state.deserialize_hypothesis(results["rules"], attributes, island.hypotheses[CURRENT])
        self._reset_best()

    def convert_version1_results(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Return the results of the saved islands, which each held their best hypothesis second."""
        buffers = (island.fields[0] for island in attributes["islands"])
        hypotheses = (np.frombuffer(buffer, state.HYPOTHESIS_V1)[1] for buffer in buffers)
        best = min(hypotheses, key=lambda hypothesis: hypothesis["cost"])
        by_name = {attribute.feature.name: attribute for attribute in self.problem.attributes}
        ordered = [by_name[name] for name in self.column_names if name in by_name]
        rules = state.serialize_hypothesis(best, ordered)
        for rule in rules:  # thresholds are tuned in this order
            rule.sort(key=lambda condition: self.column_names.index(condition["feature"]))
        return {"rules": rules, "smoothed": False}

    def _anneal(self, island: RuleIsland, evaluations: int) -> None:
        examples, config, progress = self.examples, self.config, min(self.progress, 1.0)
        if examples is self.problem.observed:
            offset, slope = config.initial_temperature
            start, end = offset + slope * math.sqrt(examples.weight_sum), config.final_temperature
        else:
            unit = examples.cost_weights.complexity
            start, end = (temperature * unit for temperature in config.smoothed_temperatures)
        temperature = start * (end / start) ** progress
        ramp_start, ramp_length = config.strictness_ramp
        strictness = min(1.0, max(0.0, (progress - ramp_start) / ramp_length))
        workspace = state.RuleWorkspace.allocate(examples)
        anneal_rule_list(island, workspace, examples, evaluations, temperature, strictness)

    def _reset_best(self) -> None:
        """Make each island's current list its best, scored on the current examples."""
        for island in self.islands:
            island.hypotheses["cost"][BEST] = np.inf
            self._anneal(island, 0)

    def _start_next_pass(self, used_fraction: float) -> None:
        """Follow a pass on the observed labels. If no pass follows, `progress` stays complete."""
        best, config = self.best, self.config
        if used_fraction < config.observed_budget_fraction and self._should_repeat():
            remaining = self.max_length - self.evaluations
            self.repeat_length = min(config.repeat_factor * self.evaluations, remaining)
            self.progress, self.previous_cost = 0.0, float(best["cost"])
            return
        self.is_last_pass, self.repeat_length = True, 0
        null_cost = best["score"]["data_cost"] / max(best["unexplained_fraction"], 1e-300)
        null_cost = to_nats(null_cost, self.problem.observed)
        is_noisy = bool(best["cost"] > config.noiseless_cost_fraction * null_cost)
        self.is_smoothed = self.is_ensemble_better() and is_noisy
        if self.is_smoothed:
            for island in self.islands:
                island.hypotheses[CURRENT] = island.hypotheses[BEST]
            self._reset_best()
        if self.is_smoothed or not self.budget.is_unlimited():
            self.progress = used_fraction

    def _should_repeat(self) -> bool:
        """Return whether a longer pass on the observed labels is likely to lower the cost.

        A short search can miss a concept over levels, since none of its parts helps alone. With
        numeric attributes, a longer search mostly finds thresholds that fit the noise.
        """
        if 2 * self.evaluations > self.max_length or self.examples.attributes["is_ordered"].any():
            return False
        if self.repeat_length:
            return bool(self.best["cost"] < self.previous_cost - self.config.min_repeat_gain)
        low, high = self.config.repeat_range
        return bool(low < self.best["unexplained_fraction"] < high)

    def _estimate_pass_length(self) -> float:
        """Return evaluations that grow with the lists' size times their explained fraction."""
        size = max(
            hypothesis["score"]["size"] * max(1 - hypothesis["unexplained_fraction"], 0)
            for island in self.islands
            for hypothesis in island.hypotheses
        )
        length = self.config.min_pass_length + self.config.pass_length_factor * float(size) ** 3
        return min(length, self.max_length)
