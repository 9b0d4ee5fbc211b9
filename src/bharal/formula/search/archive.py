"""The MAP-Elites archive: the best program for each of a few skeletons in each complexity bin.

There are two sub-archives. The untempered one ranks programs by description length. But until a
program is the true one its residuals are not noise, and each free exponent appears to pay for
itself many times over. So the tempered one scales the likelihood down to a small row count. It
keeps the simple programs, from which the true one is more often a single mutation away.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.formula.config import MapElitesConfig
from bharal.inference import program
from bharal.inference.program import ADD, MUL, NO_INDEX, NODE, NodeOrigin, ParameterRole, Program
from bharal.runtime.kernels import rng as random
from bharal.runtime.kernels.jit import Record, copy_into, jitable, kernel, set_item, to_int64
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_integer, hash_counter

UNTEMPERED, TEMPERED = to_int64(0), to_int64(1)  # the values of `archive_index`
BIN_COUNT, CELLS_PER_BIN = 20, 6
CELL_COUNT = BIN_COUNT * CELLS_PER_BIN  # in each sub-archive

_MIN_IMPROVEMENT = 1e-3  # nats

ENTRY = np.dtype(
    [
        ("description_lengths", np.float64, 2),  # nats, by `archive_index`
        ("structure_cost", np.float64),
        ("screening_nll", np.float64),  # the negative log-likelihood on the screening data
        ("parameter_count", np.int64),
        ("is_exact", np.int64),  # whether the residuals are only rounding error
        ("skeleton_hash", np.uint64),
        ("complexity", np.float64),  # `structure_cost`, plus a flat cost for each free parameter
        ("complexity_bin", np.int64),
        ("node_count", np.int64),  # 0 in an empty cell
        ("variance_model", np.int64),
        ("allow_outliers", np.int64),
        ("is_new", np.int64),  # whether it has yet to be sent to the other islands
    ]
)


class Archive(NamedTuple):
    """Cells in order of `archive_index`, then complexity bin; or a plain list of programs."""

    entries: NDArray[np.void]
    programs: NDArray[np.void]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the nodes in use, which are a small part of `programs`."""
        width = self.programs.shape[1]
        nodes = self.programs[np.arange(width) < self.entries["node_count"][:, None]]
        is_unused = np.arange(program.MAX_SLOT_COUNT) >= nodes["slot_count"][:, None]
        is_unused |= nodes["op"][:, None] >= 0
        for name in ("values", "inputs", "roles"):
            nodes[name][is_unused] = 0
        nodes["scratch_bits"] = 0
        return _unpack_archive, (self.entries, nodes, width)

    def get_program(self, index: int) -> Program:
        """Return the nodes in use in the cell at `index`."""
        return self.programs[index, : self.entries["node_count"][index]]

    def get_best_entry(self) -> Record:
        """Return the entry with the smallest untempered description length."""
        return self.entries[self.entries["description_lengths"][:CELL_COUNT, UNTEMPERED].argmin()]

    def list_elite_indices(self, best_count: int) -> list[int]:
        """Return the indices of the `best_count` best cells, then of the best cell of each bin."""
        lengths = self.entries["description_lengths"]
        indices = [*lengths[:CELL_COUNT, UNTEMPERED].argsort(kind="stable")[:best_count]]
        for start in range(0, 2 * CELL_COUNT, CELLS_PER_BIN):
            indices.append(start + lengths[start:, start // CELL_COUNT][:CELLS_PER_BIN].argmin())
        distinct = {lengths[index, UNTEMPERED]: int(index) for index in indices}
        return [index for index in distinct.values() if self.entries["node_count"][index]]

    def clear(self) -> None:
        """Mark every cell as empty."""
        self.entries["description_lengths"] = self.entries["screening_nll"] = math.inf
        self.entries["node_count"] = self.entries["complexity_bin"] = 0


def _unpack_archive(entries: NDArray[np.void], nodes: Program, width: int) -> Archive:
    programs = np.zeros((len(entries), width), NODE)
    programs[np.arange(width) < entries["node_count"][:, None]] = nodes
    return Archive(entries, programs)


def allocate_archive(max_node_count: int, cell_count: int = 2 * CELL_COUNT) -> Archive:
    """Return `cell_count` empty cells for programs of up to `max_node_count` nodes."""
    archive = Archive(np.zeros(cell_count, ENTRY), np.zeros((cell_count, max_node_count), NODE))
    archive.clear()
    return archive


@jitable
def compute_descriptors(nodes: Program, entry: Record, config: MapElitesConfig) -> None:
    """Set the complexity bin and skeleton hash of `entry`, whose `structure_cost` is already set.

    The hash depends on how `nodes` are nested, but not on their inputs or the order of operands.
    """
    parameter_count = 0
    for index in range(len(nodes)):
        node = nodes[index]
        left = nodes[node.left]
        left_hash = np.uint64(left.scratch_bits)
        right_hash = np.uint64(nodes[node.right].scratch_bits)
        if node.op < 0:  # signs distinguish the local optima of a template
            keeps_sign = node.origin == NodeOrigin.TEMPLATE or node.op != program.LEAF
            is_negative = keeps_sign and node.values[0] < 0
            leaf_key = 4 * node.parameter_index + 2 * (node.slot_count > 1) + is_negative
            node_hash = hash_counter(np.uint64(node.factor_index + 1), leaf_key)
        elif node.op == MUL and left.op < 0 and left.factor_index == NO_INDEX:
            node_hash = right_hash + left_hash if node.origin else right_hash
        elif node.op in (ADD, MUL):
            node_hash = left_hash + right_hash + np.uint64(node.op)
        else:
            node_hash = hash_counter(left_hash ^ hash_counter(right_hash, 1), node.op)
        node.scratch_bits = np.int64(node_hash)
        if node.op < 0 and node.origin == NodeOrigin.EVOLVED:
            for slot in range(node.slot_count):
                parameter_count += node.roles[slot] != ParameterRole.FIXED
    entry.node_count = len(nodes)
    entry.skeleton_hash = np.uint64(nodes[-1].scratch_bits)
    entry.complexity = entry.structure_cost + config.parameter_complexity * parameter_count
    log_complexity = math.log1p(entry.complexity / config.complexity_scale)
    entry.complexity_bin = min(int(config.bins_per_log_complexity * log_complexity), BIN_COUNT - 1)


@jitable
def find_replacement_index(entries: NDArray[np.void], archive_index: int, candidate: Record) -> int:
    """Return the index of the cell that `candidate` competes for, in its complexity bin.

    That is the cell with the same `skeleton_hash`, or else the largest description length.
    """
    worst = start = archive_index * CELL_COUNT + candidate.complexity_bin * CELLS_PER_BIN
    for index in range(start, start + CELLS_PER_BIN):
        entry, worst_length = entries[index], entries[worst].description_lengths[archive_index]
        if entry.node_count and entry.skeleton_hash == candidate.skeleton_hash:
            return index
        if entry.description_lengths[archive_index] > worst_length:
            worst = index
    return worst


@jitable
def insert_elite(archive: Archive, candidate: Record, nodes: Program) -> bool:
    """Store `candidate` in each sub-archive that it improves. Return whether the untempered did."""
    for archive_index in (TEMPERED, UNTEMPERED):
        index = find_replacement_index(archive.entries, archive_index, candidate)
        threshold = archive.entries[index].description_lengths[archive_index] - _MIN_IMPROVEMENT
        is_inserted = candidate.description_lengths[archive_index] < threshold
        if is_inserted:
            set_item(archive.entries, index, candidate)
            copy_into(nodes[: candidate.node_count], archive.programs[index])
    return is_inserted


@kernel
def merge_elites(archive: Archive, new_elites: Archive) -> None:
    """Insert each of `new_elites` into `archive`."""
    for index in range(len(new_elites.entries)):
        insert_elite(archive, new_elites.entries[index], new_elites.programs[index])


@jitable
def find_best_index(entries: NDArray[np.void], archive_index: int) -> int:
    """Return the index of the smallest description length in sub-archive `archive_index`."""
    best = archive_index * CELL_COUNT
    for index in range(best, best + CELL_COUNT):
        best_length = entries[best].description_lengths[archive_index]
        if entries[index].description_lengths[archive_index] < best_length:
            best = index
    return best


@jitable
def select_parent(
    entries: NDArray[np.void], archive_index: int, rng: RandomState, config: MapElitesConfig
) -> int:
    """Return the index of a random parent. Long programs are slow to fit, so they are rarer."""
    best = find_best_index(entries, archive_index)
    elitism = config.elitism_probabilities[archive_index]
    if not entries[best].node_count or draw_bernoulli(rng, elitism):
        return best
    while True:
        if archive_index == TEMPERED:
            winner = _run_pareto_tournament(entries, rng, config)
        else:
            bin_count = min(entries[best].complexity_bin + config.parent_bin_margin, BIN_COUNT)
            winner = _run_bin_tournament(entries, draw_integer(rng, bin_count), rng, config)
        node_count = entries[winner].node_count
        if node_count and draw_bernoulli(rng, config.short_parent_node_count / node_count):
            return winner


@jitable
def _run_pareto_tournament(
    entries: NDArray[np.void], rng: RandomState, config: MapElitesConfig
) -> int:
    """Return a tempered cell that wins at a random trade-off between likelihood and complexity."""
    nll_weight = config.min_nll_weight * 2 ** (config.nll_weight_octaves * random.draw_uniform(rng))
    winner, min_cost = CELL_COUNT, math.inf
    for _ in range(config.pareto_tournament_size):
        index = CELL_COUNT + draw_integer(rng, CELL_COUNT)
        cost = nll_weight * entries[index].screening_nll + entries[index].complexity
        if cost < min_cost or not entries[winner].node_count:
            winner, min_cost = index, cost
    return winner


@jitable
def _run_bin_tournament(
    entries: NDArray[np.void], complexity_bin: int, rng: RandomState, config: MapElitesConfig
) -> int:
    winner = complexity_bin * CELLS_PER_BIN + draw_integer(rng, CELLS_PER_BIN)
    for _ in range(config.bin_tournament_size - 1):
        index = complexity_bin * CELLS_PER_BIN + draw_integer(rng, CELLS_PER_BIN)
        winner_length = entries[winner].description_lengths[UNTEMPERED]
        if entries[index].description_lengths[UNTEMPERED] < winner_length:
            winner = index
    return winner
