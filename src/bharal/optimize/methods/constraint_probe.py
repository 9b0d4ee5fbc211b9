"""The measurement of the constraints' terms, before discrete annealing starts."""

import itertools

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.optimize.context import Context
from bharal.optimize.genome import GeneKind
from bharal.optimize.methods.additive_model import add_pair_terms, predict_constraints
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch
from bharal.optimize.methods.discrete_annealing import Annealer, create_annealer, start_from_best
from bharal.optimize.methods.moves import Integers
from bharal.optimize.scores import MAX_SAFE_VALUE, pad_columns

_NO_SLOT = -1


def list_probes(context: Context) -> Integers:
    """Return for each feature outside permutations its gene and its value, if they are few."""
    genome, layout = context.genome, context.genome.layout
    counts = layout["high"] - layout["low"] + 1
    counts *= (genome.kinds != GeneKind.SUBSET) | (layout["start"] == np.arange(genome.width))
    scores, config = context.trials.best.scores, context.config.discrete
    is_modeled = counts.sum() <= config.max_feature_count
    counts *= genome.kinds != GeneKind.PERMUTATION
    size = max(scores.constraints.shape[1] + scores.equalities.shape[1], genome.width)
    if counts.sum() * size > config.max_probe_cell_count or not is_modeled:
        return np.empty((0, 2), np.int64)
    indices = np.repeat(np.arange(genome.width), counts.astype(np.intp))
    ranks = np.arange(len(indices)) - indices.searchsorted(indices)
    return np.c_[indices, layout["low"][indices] + ranks].astype(np.int64)


class ConstraintProbe(Method):
    """Measures the terms of the constraints, by changing a random candidate one gene at a time.

    Other random candidates test the terms, since the search would never contradict a wrong term
    that forbids a feasible candidate. If they are mispredicted, a `PairSearch` follows.
    """

    allows_repair = False
    pair_search: PairSearch | None = None

    def __init__(self, context: Context, features: Integers) -> None:
        genome, config = context.genome, context.config.discrete
        super().__init__(context, context.round_to_batches(config.probe_size))
        self.samples = genome.canonicalize(genome.sample(1 + config.test_count, context.rng))
        base = self.samples[0]
        self.edits, self.references = features.copy(), np.full(len(features), -1)
        for _, _, span in genome.variables:
            if genome.kinds[span.start] == GeneKind.SUBSET:
                # A new element replaces the first; another member gives way to one new element.
                rows = np.flatnonzero(features[:, 0] == span.start)
                members = base[span].astype(np.intp)
                for outsider in np.setdiff1d(np.arange(len(rows)), members)[:1]:
                    self.references[rows[members[1:]]] = rows[outsider]
                    self.edits[rows[members[1:]], 0] += np.arange(1, len(members))
                    self.edits[rows[members[1:]], 1] = outsider
        # Each probe's row of `tables`. Those of `samples` come after one for each feature.
        changed = np.flatnonzero(base[self.edits[:, 0]] != self.edits[:, 1])
        self.rows = np.r_[len(features) + np.arange(len(self.samples)), changed]
        self.tables = [np.empty((len(features) + len(self.samples), 0)) for _ in range(3)]

    def ask(self, context: Context, size: int, is_substitute: bool = False) -> Proposal | None:
        if self.pair_search:
            return self.pair_search.propose(context)
        if (size := min(self.generation_size, len(self.rows) - self.proposed_count)) <= 0:
            return None
        proposal = self.propose(context, size)
        self.proposed_count += size
        self.pending_count += size
        return proposal

    def propose(self, context: Context, size: int) -> Proposal:
        rows = self.rows[self.proposed_count :][:size]
        genes, is_edit = self.samples[(rows - len(self.edits)).clip(0)], rows < len(self.edits)
        indices, values = self.edits[rows[is_edit]].T
        genes[is_edit.nonzero()[0], indices] = values
        return genes, rows[:, None].astype(np.float64)

    def tell(self, context: Context, scored: ScoredBatch | None, duplicate_count: int = 0) -> None:
        if self.is_done:
            return
        if scored and scored.scores:
            self.update(context, scored)
        if not self.pair_search:
            self.pending_count -= duplicate_count + (len(scored.genes) if scored else 0)
            if not self.pending_count and self.proposed_count == len(self.rows):
                self.pair_search = self._create_pair_search(context)
        if self.pair_search and self.pair_search.has_ended(context):
            context.hints.annealer, self.is_done = self.pair_search.build_annealer(context), True
            start_from_best(context)

    def update(self, context: Context, scored: ScoredBatch) -> None:
        assert scored.scores
        values, _, constraints, equalities, _ = scored.scores
        if self.pair_search:
            counts = [table.shape[1] for table in self.tables[1:]]
            parts = zip((constraints, equalities), counts, strict=True)
            table = np.hstack([pad_columns(part, count)[:, :count] for part, count in parts])
            self.pair_search.update(context, scored.genes, table, scored.metadata)
            return
        for index, table in enumerate((context.trials.sign * values, constraints, equalities)):
            self.tables[index] = pad_columns(self.tables[index], table.shape[1])
            self.tables[index][scored.metadata[:, 0].astype(np.intp), : table.shape[1]] = table

    def _create_pair_search(self, context: Context) -> PairSearch:
        """Return a search from the terms of single features, which has seen `samples`."""
        table = np.hstack([pad_columns(self.tables[0], 1)[:, :1], *self.tables[1:]])
        table[~(np.abs(table) < MAX_SAFE_VALUE)] = np.nan
        terms, count = np.zeros(table.shape), len(self.edits)
        terms[self.rows] = table[self.rows] - table[count]
        rows = np.flatnonzero(self.references >= 0)
        terms[rows] = terms[self.references[rows]] - terms[rows]
        split = self.tables[1].shape[1]
        annealer = create_annealer(
            context, self.samples[0], table[count, 1:], terms[:count, 1:], split
        )
        objective = annealer.objective
        if objective.summary["encoding"] == 0:
            objective.terms[:count] = np.nan_to_num(terms[:count, 0])
            is_complete = len(objective.fits) == 1 and not np.isnan(terms[:count, 0]).any()
            annealer.state["has_probed_values"] = is_complete
        return PairSearch(context, annealer, self.samples, table[count:, 1:])


class PairSearch:
    """Finds the terms of pairs of features, such as conflicts, by delta debugging.

    An edit is a gene that differs from `base`. A counterexample is a candidate whose constraints
    are mispredicted. Its edits are dropped while it stays so, and with two left, the errors are
    their pair's terms. An irreducible one has a term of a higher order, and ends the search.

    A probe's metadata is its slot in `counterexamples`, and whether it is a random sample.
    """

    def __init__(
        self, context: Context, annealer: Annealer, samples: Genes, values: Floats
    ) -> None:
        """`values` are the constraints at `samples`. `annealer` has the terms at the first one."""
        config, feature_count = context.config.discrete, len(annealer.constraints.starts) - 1
        self.annealer, self.base, self.base_values = annealer, samples[0], values[0]
        limit = config.max_probe_fraction * context.estimate_remaining_evaluations()
        self.remaining_count = min(limit, config.max_pair_probe_count * feature_count)
        self.remaining_count *= limit >= config.min_pair_probe_count * feature_count
        slot_count = context.round_to_batches(config.counterexample_count)
        self.counterexamples = np.tile(self.base, (slot_count, 1))
        self.values = np.tile(self.base_values, (slot_count, 1))  # at `counterexamples`
        self.is_wrong = np.zeros(self.values.shape, bool)  # which of those are mispredicted
        self.attempt_counts = np.zeros(slot_count, np.int64)  # since the last reduction
        self.queue = np.empty((0, 2, 2), np.int64)  # pairs of edits that are still to be probed
        self.sample_count = 0
        self.last_errors = np.zeros(len(self.base_values))  # `sample_count` then, by constraint
        slots = np.arange(len(samples)) % slot_count
        self.update(context, samples, values, np.c_[slots, np.ones(len(slots))])

    def propose(self, context: Context) -> Proposal:
        """Return pairs from `queue`, or else for each slot a reduction or, if free, a sample."""
        config, genome, rng = context.config.discrete, context.genome, context.rng
        if len(self.queue):
            pairs, self.queue = np.split(self.queue, [context.round_to_batches(config.probe_size)])
            genes = np.tile(self.base, (len(pairs), 1))
            genes[np.arange(len(pairs))[:, None], pairs[:, :, 0]] = pairs[:, :, 1]
            metadata = np.tile([_NO_SLOT, 0.0], (len(pairs), 1))
        else:
            # A cyclic range of the edits is kept, since most pairs are of genes that are near.
            is_edit = (self.counterexamples != self.base) & (genome.kinds < GeneKind.PERMUTATION)
            counts = is_edit.sum(axis=1, keepdims=True).clip(1)
            ranks = (is_edit.cumsum(axis=1) + rng.integers(counts)) % counts
            is_kept = is_edit & (ranks < config.kept_edit_fraction * counts)
            genes, is_free = (
                np.where(is_kept, self.counterexamples, self.base),
                ~self.is_wrong.any(1),
            )
            genes[is_free] = genome.sample(int(is_free.sum()), rng)
            self.attempt_counts += ~is_free
            metadata = np.c_[np.arange(len(genes), dtype=np.float64), is_free]
        self.remaining_count -= len(genes)
        return genes, metadata

    def update(self, context: Context, genes: Genes, values: Floats, metadata: Floats) -> None:
        """Learn that the constraints have these `values` at the probes `genes`."""
        errors, counts = self._compute_errors(genes, values), self._count_edits(context, genes)
        slots, is_sample = metadata[:, 0].astype(np.intp), metadata[:, 1] > 0
        self.sample_count += int(is_sample.sum())
        self.last_errors[errors[is_sample].any(axis=0)] = self.sample_count
        is_counterexample = errors.any(axis=1)
        if (is_pair := is_counterexample & (counts == 2)).any():
            rows, indices = (genes[is_pair] != self.base).nonzero()
            pairs = np.c_[indices, genes[is_pair][rows, indices]].astype(np.int64).reshape(-1, 2, 2)
            model, offsets = self.annealer.constraints, self.annealer.objective.offsets[0]
            model = add_pair_terms(model, offsets, pairs, errors[is_pair])
            self.annealer = self.annealer._replace(constraints=model)
            for pair in pairs[slots[is_pair] != _NO_SLOT]:
                self._enqueue_other_values(context, pair)
        limits = self._count_edits(context, self.counterexamples)
        limits = np.where(self.is_wrong.any(axis=1), limits, np.inf)
        is_reduced = is_counterexample & ~is_pair & (slots != _NO_SLOT) & (counts < limits[slots])
        slots = slots[is_reduced]
        self.counterexamples[slots], self.values[slots] = genes[is_reduced], values[is_reduced]
        self.is_wrong = self._compute_errors(self.counterexamples, self.values) != 0
        self.attempt_counts[slots] = 0

    def has_ended(self, context: Context) -> bool:
        """Return whether the model is confirmed or refuted, or the probes' budget is used.

        A constraint should pass as many samples in a row as it took to find its terms.
        """
        config = context.config.discrete
        return bool(
            self._list_confirmed(np.maximum(self.last_errors, config.test_count)).all()
            or self.attempt_counts.max() > config.max_reduction_attempt_count
            or self.remaining_count <= 0
            or context.compute_used_fraction() > config.max_probe_fraction
        )

    def build_annealer(self, context: Context) -> Annealer:
        """Return the annealer, in which each constraint that is not confirmed is opaque."""
        columns = self.annealer.constraints.columns
        columns["is_additive"] *= self._list_confirmed(context.config.discrete.test_count)
        return self.annealer

    def _list_confirmed(self, min_counts: Floats | int) -> NDArray[np.bool_]:
        """Return which constraints passed the last `min_counts` samples, with no counterexample."""
        return (self.sample_count - self.last_errors >= min_counts) & ~self.is_wrong.any(axis=0)

    def _count_edits(self, context: Context, genes: Genes) -> Integers:
        """An edit of a permutation or a subset counts as 3, so that it is in no pair."""
        return (genes != self.base) @ np.where(context.genome.kinds < GeneKind.PERMUTATION, 1, 3)

    def _compute_errors(self, genes: Genes, values: Floats) -> Floats:
        """Return `values` minus their predictions, or 0 where that is unknown or negligible."""
        model, layout = self.annealer.constraints, self.annealer.moves.layout
        origins = np.tile(self.base.astype(np.int64), (len(genes), 1))
        predicted = np.tile(self.base_values, (len(genes), 1))
        offsets = self.annealer.objective.offsets[0]
        predict_constraints(model, layout, offsets, origins, genes.astype(np.int64), predicted)
        errors = np.where(np.abs(values) < MAX_SAFE_VALUE, values, np.nan) - predicted
        is_error = (np.abs(errors) > model.columns["tolerance"]) & (
            model.columns["is_additive"] > 0
        )
        return np.where(is_error, errors, 0.0)

    def _enqueue_other_values(self, context: Context, pair: Integers) -> None:
        """Add to `queue` every other pair of edits of the same two genes."""
        edits = []
        for index in pair[:, 0].tolist():
            gene = context.genome.layout[index]
            values = range(int(gene["low"]), int(gene["high"]) + 1)
            edits.append([(index, value) for value in values if value != self.base[index]])
        pairs = np.array([*itertools.product(*edits)], np.int64)
        self.queue = np.concatenate([self.queue, pairs[(pairs != pair).any(axis=(1, 2))]])
