"""The sort keys of every discrete candidate evaluated so far, so that none is evaluated twice."""

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.optimize.genome import Genome
from bharal.runtime.kernels.jit import jitable, kernel
from bharal.runtime.kernels.rng import hash_counter
from bharal.runtime.kernels.selection import Indices

Hashes = NDArray[np.uint64]

_MAX_SAMPLE_SIZE = 2**16


class EvaluationCache:
    """An open-addressed table from a 64-bit hash of a candidate's genes to its sort keys."""

    def __init__(self) -> None:
        self.hashes: Hashes = np.zeros(1024, np.uint64)  # 0 marks a free slot
        # By slot: the sort keys, NaN while the score is pending; and last the violation or slack.
        self.table: Floats = np.zeros((1024, 2))
        self.entry_count = self.scored_count = 0

    def insert(self, hashes: Hashes, keys: Floats, violations: Floats) -> None:
        """Store the sort `keys` and `violations` of the candidates with these `hashes`."""
        self._ensure_capacity(len(hashes), keys.shape[1])
        added_count, scored_count = _insert(hashes, keys, violations, self.hashes, self.table)
        self.entry_count += added_count
        self.scored_count += scored_count

    def register(self, genes: Genes) -> tuple[Indices, Indices, Floats]:
        """Return the new rows of `genes`, the scored rows, and the sort keys of the scored rows.

        The new rows become pending. A row that was already pending is in neither result.
        """
        self._ensure_capacity(len(genes), 1)
        rows = np.empty((2, len(genes)), np.intp)
        keys = np.empty((len(genes), self.table.shape[1] - 1))
        new_count, scored_count = _register(genes, self.hashes, self.table, rows, keys)
        self.entry_count += new_count
        return rows[0, :new_count], rows[1, :scored_count], keys[:scored_count]

    def sample_unseen(self, genome: Genome, max_count: int, rng: np.random.Generator) -> Genes:
        """Return from 1 to `max_count` random candidates that have no entry, if there is any."""
        unseen, expansion = genome.encode([]), 0.0
        while not len(unseen) and self.entry_count < genome.candidate_count:
            size = max_count / (1 - self.entry_count / genome.candidate_count)
            genes = genome.canonicalize(
                genome.sample(int(min(size, _MAX_SAMPLE_SIZE)), rng, expansion)
            )
            expansion = 2 * expansion + 1  # a search interval may be exhausted before its bounds
            unseen = genes[self.are_new(genes)][:max_count]
        return unseen

    def are_new(self, genes: Genes) -> NDArray[np.bool_]:
        """Return which rows of `genes` have no entry."""
        is_new = np.empty(len(genes), bool)
        _find_new(genes, self.hashes, is_new)
        return is_new

    def _ensure_capacity(self, added_count: int, objective_count: int) -> None:
        min_slot_count = 2 * (self.entry_count + added_count)
        if min_slot_count > len(self.hashes) or objective_count >= self.table.shape[1]:
            is_used = self.hashes != 0
            slot_count = max(2 << min_slot_count.bit_length(), len(self.hashes))
            entries = self.hashes[is_used], self.table[is_used, :-1], self.table[is_used, -1]
            self.hashes = np.zeros(slot_count, np.uint64)
            self.table = np.zeros((slot_count, max(objective_count + 1, self.table.shape[1])))
            _insert(*entries, self.hashes, self.table)


def hash_rows(genes: Genes) -> Hashes:
    """Return the hash of each row of `genes`."""
    hashes = np.empty(len(genes), np.uint64)
    _fill_hashes(genes, hashes)
    return hashes


@jitable
def hash_candidate(genes: Genes) -> np.uint64:
    """Return a nonzero hash of one row of `genes`. Checkpoints store it, so it must not change."""
    total = np.uint64(0)
    for index in range(len(genes)):
        word = np.float64(genes[index] + 0.0).view(np.uint64)  # adding 0 turns -0.0 into 0.0
        total += hash_counter(word ^ (word >> np.uint64(32)), index + 1)
    return total | np.uint64(1 << 63)


@jitable
def find_slot(hashes: Hashes, hash_value: np.uint64) -> int:
    """Return the slot of `hashes` that holds `hash_value`, or else the free slot for it."""
    slot = int(np.int64(hash_value) & (len(hashes) - 1))
    while hashes[slot] and hashes[slot] != hash_value:
        slot = (slot + 1) & (len(hashes) - 1)
    return slot


@kernel
def _fill_hashes(genes: Genes, hashes: Hashes) -> None:
    for row in range(len(genes)):
        hashes[row] = hash_candidate(genes[row])


@kernel
def _insert(
    new_hashes: Hashes, keys: Floats, violations: Floats, hashes: Hashes, table: Floats
) -> tuple[int, int]:
    added_count = scored_count = 0
    for row in range(len(new_hashes)):
        slot = find_slot(hashes, new_hashes[row])
        added_count += hashes[slot] == 0
        scored_count += hashes[slot] == 0 or np.isnan(table[slot, 0])
        hashes[slot], table[slot, -1] = new_hashes[row], violations[row]
        for column in range(table.shape[1] - 1):
            table[slot, column] = keys[row, min(column, keys.shape[1] - 1)]
    return added_count, scored_count


@kernel
def _register(
    genes: Genes, hashes: Hashes, table: Floats, rows: Indices, keys: Floats
) -> tuple[int, int]:
    new_count = scored_count = 0
    for row in range(len(genes)):
        hash_value = hash_candidate(genes[row])
        slot = find_slot(hashes, hash_value)
        if not hashes[slot]:
            hashes[slot], table[slot, 0], rows[0, new_count] = hash_value, np.nan, row
            new_count += 1
        elif not np.isnan(table[slot, 0]):
            rows[1, scored_count] = row
            for column in range(keys.shape[1]):
                keys[scored_count, column] = table[slot, column]
            scored_count += 1
    return new_count, scored_count


@kernel
def _find_new(genes: Genes, hashes: Hashes, is_new: NDArray[np.bool_]) -> None:
    for row in range(len(genes)):
        is_new[row] = hashes[find_slot(hashes, hash_candidate(genes[row]))] == 0
