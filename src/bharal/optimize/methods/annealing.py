"""Hill climbing and simulated annealing, with one parent and a generation of mutants.

Annealing gives slack in the constraints a weight, so that it can accept a slightly worse value in
exchange for slack that allows a later gain. The weight adapts to the rate of infeasible mutants.
"""

import math

import numpy as np

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.optimize.cache import EvaluationCache, Hashes, find_slot, hash_candidate
from bharal.optimize.config import to_record_array
from bharal.optimize.context import Context
from bharal.optimize.genome import GeneKind
from bharal.optimize.methods import mutation
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch
from bharal.optimize.methods.mutation import mutate_candidate, record_changes, record_success
from bharal.optimize.scores import WORST_FEASIBLE_KEY
from bharal.runtime.kernels.jit import Record, copy_into, jitable, kernel
from bharal.runtime.kernels.rng import RandomState, draw_exponential, draw_state

# The parent's sort key and its slack, as a negative violation; the weight of slack; the
# temperature; and the target fraction of generations that accept a worse child.
_STATE_FIELDS = "key", "slack", "slack_weight", "temperature", "uphill_rate"
_STATE = np.dtype([(name, np.float64) for name in _STATE_FIELDS])
_OPERATOR, _THRESHOLD = range(2)  # a child's metadata; it is accepted up to `_THRESHOLD` worse
_EMPTY_CACHE = EvaluationCache()

# The `AnnealingConfig` as a record array, the genome's layout, the statistics, and the cache.
_Inputs = tuple[Record, mutation.GeneLayout, mutation.MutationStatistics, Hashes, Floats]


class _LocalSearch(Method):
    """Starts from `parent`, whose sort key is `key`, or `UNKNOWN_KEY`."""

    def __init__(self, context: Context, parent: Genes, key: float, budget: float) -> None:
        config, size = context.config.annealing, math.inf
        if context.budget.seconds is None:
            size = context.estimate_remaining_evaluations() / config.generation_count
        size = min(max(size, config.min_generation_size), config.max_generation_size)
        size = min(size, config.base_generation_size + context.genome.width)
        super().__init__(context, context.round_to_batches(size), budget)
        self.parent: Genes = parent.astype(context.genome.dtype)
        self.rng = draw_state(context.rng)
        self.config, self.state = to_record_array(config), np.zeros(1, _STATE)
        self.state["key"] = key
        if context.hints.mutation_statistics is None:
            context.hints.mutation_statistics = mutation.create_mutation_statistics(context)

    def propose(self, context: Context, size: int) -> Proposal:
        children = np.empty((size, len(self.parent)), self.parent.dtype)
        metadata, inputs = np.empty((size, 2)), self._get_inputs(context)
        _make_mutants(self.state, self.parent, inputs, self.rng, children, metadata)
        return children, metadata

    def _select(self, context: Context, scored: ScoredBatch) -> float:
        return _select_parent(self.state, self.parent, self._get_inputs(context), *scored[:3])

    def _get_inputs(self, context: Context) -> _Inputs:
        cache, statistics = context.cache or _EMPTY_CACHE, context.hints.mutation_statistics
        return self.config, context.genome.layout, statistics, cache.hashes, cache.table


class HillClimbing(_LocalSearch):
    """Accepts only children that are no worse, until `stagnation_limit` of them bring no gain.

    When several improve on different genes, their changes are also tried together.
    """

    def __init__(self, context: Context, parent: Genes, key: float, stagnation_limit: int) -> None:
        super().__init__(context, parent, key, math.inf)
        self.key, self.stagnation_limit, self.stagnation_count = float(key), stagnation_limit, 0
        self.can_merge = GeneKind.PERMUTATION not in context.genome.kinds
        self.merged = self.parent[:0]

    def propose(self, context: Context, size: int) -> Proposal:
        children, metadata = super().propose(context, size)
        if len(self.merged):
            children[-1], self.merged = self.merged, self.parent[:0]
        return children, metadata

    def update(self, context: Context, scored: ScoredBatch) -> None:
        improved = scored.genes[scored.sort_keys[:, 0] < self.key]
        self.stagnation_count = 0 if len(improved) else self.stagnation_count + self.generation_size
        if self.can_merge and len(improved) > 1:
            donors = (improved != self.parent).argmax(axis=0)
            self.merged = improved[donors, np.arange(len(self.parent))]
        self.key = self._select(context, scored)
        self.is_done = self.stagnation_count >= self.stagnation_limit


class SimulatedAnnealing(_LocalSearch):
    """Cools over `budget` evaluations. The temperature tracks a falling rate of uphill moves."""

    generation = 0
    max_proposal_ratio = math.inf  # it ends if duplicates raise its proposals per evaluation above

    def update(self, context: Context, scored: ScoredBatch) -> None:
        config = context.config.annealing
        if self.generation % config.cooling_interval == 0:
            spent, progress = self.count_spent(context), self.compute_progress(context)
            ratio = config.final_uphill_rate / config.initial_uphill_rate
            self.state["uphill_rate"] = config.initial_uphill_rate * ratio**progress
            self.is_done = self.proposed_count > self.max_proposal_ratio * max(spent, 1)
        self.generation += 1
        self._select(context, scored)


@kernel
def _make_mutants(
    states: Record,
    parent: Genes,
    inputs: _Inputs,
    rng: RandomState,
    children: Genes,
    metadata: Floats,
) -> None:
    state, (configs, layout, statistics, hashes, table) = states[0], inputs
    for row in range(len(children)):
        for _ in range(configs[0].max_redraw_count):
            copy_into(parent, children[row])
            metadata[row, _OPERATOR] = mutate_candidate(children[row], layout, statistics, rng)
            metadata[row, _THRESHOLD] = state.temperature * draw_exponential(rng)
            slot = find_slot(hashes, hash_candidate(children[row]))
            if not hashes[slot]:
                break
            delta = _compute_delta(state, table[slot, 0], table[slot, -1])
            if delta and delta <= metadata[row, _THRESHOLD]:
                break


@kernel
def _select_parent(
    states: Record, parent: Genes, inputs: _Inputs, children: Genes, metadata: Floats, keys: Floats
) -> float:
    """Overwrite `parent` with the child furthest below its threshold, if any. Return its key."""
    state, (configs, layout, statistics, hashes, table) = states[0], inputs
    winner, winner_margin, winner_delta, winner_slack = -1, 0.0, 0.0, 0.0
    config, min_uphill_delta, infeasible_count = configs[0], math.inf, 0
    for row in range(len(children)):
        slot = find_slot(hashes, hash_candidate(children[row]))
        slack = table[slot, -1] if hashes[slot] and table[slot, -1] < 0 else 0.0
        delta = _compute_delta(state, keys[row, 0], slack)
        margin = delta - metadata[row, _THRESHOLD]
        if margin <= winner_margin:
            winner, winner_margin, winner_delta, winner_slack = row, margin, delta, slack
        if keys[row, 0] >= WORST_FEASIBLE_KEY:
            infeasible_count += 1
        elif delta > 0:
            min_uphill_delta = min(min_uphill_delta, delta)
            if state.uphill_rate and not state.slack_weight and slack < state.slack < 0:
                state.slack_weight = config.initial_scale * delta / (state.slack - slack)

    if state.uphill_rate and min_uphill_delta < math.inf:
        factor = math.exp(config.temperature_gain * (state.uphill_rate - (winner_delta > 0)))
        initial_temperature = config.initial_scale * min_uphill_delta
        state.temperature = state.temperature * factor if state.temperature else initial_temperature
        excess = infeasible_count / len(children) - config.infeasible_fraction
        factor = math.exp(config.slack_weight_gain * excess)
        state.slack_weight = min(state.slack_weight * factor, 1e100)
    if winner >= 0:
        if winner_delta < 0:
            record_success(statistics, int(metadata[winner, _OPERATOR]))
        record_changes(parent, children[winner], layout, statistics[2])
        copy_into(children[winner], parent)
        state.key, state.slack = keys[winner, 0], winner_slack
    return state.key


@jitable
def _compute_delta(state: Record, key: float, slack: float) -> float:
    """Return how much worse than the parent a child is, including its weighted `slack`."""
    has_slack_term = state.slack_weight and -math.inf < slack <= 0
    return key - state.key + (state.slack_weight * (slack - state.slack) if has_slack_term else 0.0)
