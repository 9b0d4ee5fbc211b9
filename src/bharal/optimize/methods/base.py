"""The base class of methods. Scores may arrive late and in any portions; updates use full sets."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.optimize.context import Context
from bharal.optimize.scores import Scores, concatenate_scores, stack_sort_keys

# Candidates, and for each a row of metadata that is returned to the method with its score.
Proposal = tuple[Genes, Floats]


class ScoredBatch(NamedTuple):
    """A method's candidates with their sort keys."""

    genes: Genes  # as they were evaluated, after any repair
    metadata: Floats
    sort_keys: Floats
    scores: Scores | None = None  # None for candidates that were found in the cache

    def take(self, rows: Any) -> ScoredBatch:
        """Return the candidates at the indices or mask `rows`."""
        scores = self.scores and self.scores.take(rows)
        return ScoredBatch(self.genes[rows], self.metadata[rows], self.sort_keys[rows], scores)


def concatenate_batches(batches: list[ScoredBatch], keep_scores: bool) -> ScoredBatch:
    """Return the rows of all `batches`. Without `keep_scores`, `scores` may be dropped."""
    if len(batches) == 1:
        return batches[0]
    genes, metadata, keys, scores = zip(*batches, strict=True)
    arrays = np.concatenate(genes), np.concatenate(metadata), stack_sort_keys(keys)
    return ScoredBatch(*arrays, concatenate_scores(scores) if keep_scores else None)


def make_proposal(genes: Genes) -> Proposal:
    """Return a proposal of `genes` with no metadata."""
    return genes, np.empty((len(genes), 0))


class Method(ABC):
    """A search method that may use `budget` evaluations. Its attributes are all of its state."""

    is_synchronous: ClassVar[bool] = False  # whether it waits for all scores of a generation
    is_verbatim: ClassVar[bool] = False  # whether its candidates bypass repair and the cache
    needs_scores: ClassVar[bool] = False  # besides sort keys
    is_restartable: ClassVar[bool] = True  # whether a new search region or tolerance cancels it
    allows_repair: ClassVar[bool] = True  # whether its candidates are moved onto equalities
    allows_retries: ClassVar[bool] = True  # whether evaluations may be repeated after a repair

    def __init__(self, context: Context, generation_size: int, budget: float = math.inf) -> None:
        self.generation_size = generation_size  # the scores that one update needs
        self.budget = float(budget)
        self.launched_at = context.committed_count
        self.is_done = False
        self.proposed_count = self.pending_count = self.received_count = 0
        self.received: list[ScoredBatch] = []

    @abstractmethod
    def propose(self, context: Context, size: int) -> Proposal:
        """Return `size` candidates."""

    @abstractmethod
    def update(self, context: Context, scored: ScoredBatch) -> None:
        """Learn from `scored`. Some of its candidates may predate the last update."""

    def ask(self, context: Context, size: int, is_substitute: bool = False) -> Proposal | None:
        """Return the rest of the generation, or `size` candidates if that is more; or None to wait.

        While it `is_substitute` for an older method that waits, it returns no more than it must.
        """
        missing_count = self.generation_size - self.received_count - self.pending_count
        if self.is_synchronous:
            if (size := missing_count) <= 0:
                return None
        elif not is_substitute:
            size = max(missing_count, size)
        genes, metadata = self.propose(context, size)
        self.pending_count += len(genes)
        self.proposed_count += len(genes)
        return genes, metadata

    def tell(self, context: Context, scored: ScoredBatch | None, duplicate_count: int = 0) -> None:
        """Receive `scored`. Another `duplicate_count` candidates will never be scored."""
        resolved_count = duplicate_count
        if scored is not None:
            self.received.append(scored)
            resolved_count += len(scored.genes)
        self.pending_count -= resolved_count
        self.received_count += resolved_count
        if self.received_count >= self.generation_size:
            batches, self.received, self.received_count = self.received, [], 0
            if batches and not self.is_done:
                self.update(context, concatenate_batches(batches, self.needs_scores))

    def count_spent(self, context: Context) -> float:
        """Return how much of `budget` is used. Proposals count a little, so that it always ends."""
        if self.is_synchronous:  # other methods may have run while it waited
            return self.proposed_count
        spent = context.trials.evaluation_count + context.pending_count - self.launched_at
        return max(spent, self.proposed_count / context.config.plan.proposals_per_evaluation)

    def compute_progress(self, context: Context) -> float:
        """Return the used fraction of `budget`, or of what the run leaves of it if that is less."""
        spent, remaining = self.count_spent(context), context.estimate_remaining_evaluations()
        return spent and spent / min(self.budget, spent + max(remaining, 0))

    def has_ended(self, context: Context) -> bool:
        """Return whether the method is done, or has used its `budget`."""
        return self.is_done or (self.budget < math.inf and self.count_spent(context) >= self.budget)


class RandomSampling(Method):
    """One generation of random candidates."""

    allows_retries = False

    def propose(self, context: Context, size: int) -> Proposal:
        return make_proposal(context.genome.sample(size, context.rng))

    def update(self, context: Context, scored: ScoredBatch) -> None:
        self.is_done = True
