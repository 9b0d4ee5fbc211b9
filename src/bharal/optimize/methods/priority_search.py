"""An evolution strategy on the priorities of a permutation's elements, for orders of precedence.

A child lists the elements by their priorities plus noise. The priorities then move towards the
elements' indices in the best children. Each update averages over a generation, so it finds a slope
where single moves meet plateaus, as when the objective is a maximum. It is of no use where the
objective depends on adjacent pairs or on exact indices, which `PrecedenceTest` detects.
"""

import numpy as np

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.optimize.context import Context
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch, make_proposal


class PrecedenceTest(Method):
    """Compares two perturbations of the best permutation, which should be better than most.

    A small shift of each element keeps most precedences, but few neighbors and few indices. A
    rotation keeps the neighbors, but few precedences and no index.
    """

    is_synchronous = True

    def __init__(self, context: Context) -> None:
        super().__init__(context, context.round_to_batches(context.config.priority.test_size))
        self.parent = context.get_best_genes().copy()

    def propose(self, context: Context, size: int) -> Proposal:
        config, rng, width = context.config.priority, context.rng, len(self.parent)
        shifts = rng.choice((-config.test_shift, config.test_shift), (size, width))
        jittered = (np.arange(width) + shifts).argsort(axis=1)
        offsets = rng.integers(width // 4, 3 * width // 4, (size, 1), endpoint=True)
        rotated = (np.arange(width) + offsets) % width
        is_rotated = (self.proposed_count + np.arange(size)[:, None]) % 2
        return self.parent[np.where(is_rotated, rotated, jittered)], is_rotated.astype(np.float64)

    def update(self, context: Context, scored: ScoredBatch) -> None:
        keys, is_rotated = scored.sort_keys[:, 0], scored.metadata[:, 0] > 0
        is_win = keys[~is_rotated, None] < keys[is_rotated]
        min_count = context.config.priority.min_win_fraction * is_win.size
        context.hints.has_precedence, self.is_done = bool(is_win.sum() > min_count), True


class PrioritySearch(Method):
    """Lowers the noise over `budget` evaluations. The space must be one permutation."""

    def __init__(self, context: Context, budget: float) -> None:
        config, width = context.config.priority, context.genome.width
        size = max(budget / config.generation_count, config.min_population)
        super().__init__(context, context.round_to_batches(size), budget)
        # An element that repeats has a priority for each occurrence. They start evenly spaced.
        self.elements = np.sort(context.get_best_genes()).astype(np.intp)
        occurrences = np.arange(width) - self.elements.searchsorted(self.elements)
        fractions = (occurrences + 0.5) / np.bincount(self.elements)[self.elements]
        self.priorities, self.phases = width * fractions, config.phase_range * fractions

    def propose(self, context: Context, size: int) -> Proposal:
        config, rng = context.config.priority, context.rng
        progress = self.compute_progress(context)
        sigma = config.initial_sigma * (config.final_sigma / config.initial_sigma) ** progress
        # An element's occurrences share most of their noise, and the nearer ones share more.
        shared = rng.standard_normal((2, size, self.elements[-1] + 1))[:, :, self.elements]
        noise = shared[0] * np.cos(self.phases) + shared[1] * np.sin(self.phases)
        noise += rng.normal(0, config.independent_noise, noise.shape)
        order = (self.priorities + sigma * len(self.elements) * noise).argsort(axis=1)
        children: Genes = self.elements[order].astype(context.genome.dtype)
        return make_proposal(children)

    def update(self, context: Context, scored: ScoredBatch) -> None:
        config, keys = context.config.priority, scored.sort_keys[:, 0]
        weights = np.maximum(np.log(config.parent_fraction / _compute_ranks(keys)), 0)
        if weights.any():
            rate = min(config.total_rate * len(keys) / self.budget, config.max_rate)
            indices = scored.genes.argsort(axis=1, kind="stable")
            self.priorities += rate * (weights / weights.sum() - 1 / len(keys)) @ indices


def _compute_ranks(keys: Floats) -> Floats:
    """Return the rank of each of `keys` as a fraction between 0 and 1. Ties share their mean."""
    ordered = np.sort(keys)
    return (ordered.searchsorted(keys) + ordered.searchsorted(keys, "right")) / (2 * len(keys))
