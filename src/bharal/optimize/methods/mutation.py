"""Mutation of a candidate of any space, which learns which operators and genes are successful."""

import math
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.ga.permutations import draw_distinct_indices, move_element, reverse_segment
from bharal.optimize.config import to_record_array
from bharal.optimize.context import Context
from bharal.optimize.genome import GeneKind
from bharal.runtime.kernels.jit import Record, jitable, kernel
from bharal.runtime.kernels.rng import (
    RandomState,
    draw_bernoulli,
    draw_integer,
    draw_normal,
    draw_state,
    draw_uniform,
    draw_weighted_index,
)
from bharal.runtime.kernels.selection import Indices

GeneLayout = NDArray[np.void]

# The `MutationConfig` as a record array; the counts of each operator; and the history of accepted
# changes. That is a ring buffer after its first row, which counts them. An entry is the index of a
# gene, and for a permutation the two elements that became adjacent there.
MutationStatistics = tuple[Record, Floats, Indices]
_SUCCESSES, _TRIALS, _WEIGHT = range(3)  # the rows of the counts; the first two decay


class _Operator(IntEnum):
    """How many genes change."""

    ONE = 0  # in a permutation: an inversion
    TWO = 1  # of bits, one each way; in a permutation: an insertion
    THREE = 2  # in a permutation: a swap, or the move of a short segment
    MANY = 3  # in a permutation: two inversions


def create_mutation_statistics(context: Context) -> MutationStatistics:
    """Return uniform operator weights and an empty history of changes."""
    config = context.config.mutation
    changes = np.zeros((1 + config.history_length * context.genome.width, 3), np.intp)
    return to_record_array(config), np.ones((3, len(_Operator))), changes


def generate_mutants(context: Context, parents: Genes, mutant_count: int) -> Genes:
    """Return `mutant_count` mutants, of each of `parents` in turn, with no learned statistics."""
    genome, statistics = context.genome, create_mutation_statistics(context)
    children: Genes = parents[np.arange(mutant_count) % len(parents)].astype(genome.dtype)
    _mutate_rows(children, genome.layout, statistics, draw_state(context.rng))
    return children


@kernel
def _mutate_rows(
    children: Genes, layout: GeneLayout, statistics: MutationStatistics, rng: RandomState
) -> None:
    for row in range(len(children)):
        mutate_candidate(children[row], layout, statistics, rng)


@jitable
def mutate_candidate(
    child: Genes, layout: GeneLayout, statistics: MutationStatistics, rng: RandomState
) -> int:
    """Overwrite `child` with a mutant, and return the index of the operator."""
    configs, counts, changes = statistics
    operator = draw_weighted_index(rng, counts[_WEIGHT])
    direction = draw_integer(rng, 2)
    counts[_TRIALS, operator] += 1
    history = changes[1 : 1 + changes[0, 0]]
    is_fixed = operator < _Operator.MANY
    edit_count = operator + 1 if is_fixed else 2 + int(1 / (draw_uniform(rng) + 0.1))
    for edit in range(edit_count):
        # Bits flip in alternate directions, which keeps their sum steady.
        bit = -1 if operator == _Operator.ONE else (direction + edit) % 2
        index, entry = _choose_gene(child, layout, history, bit, configs[0], rng)
        gene = layout[index]
        if gene.kind != GeneKind.PERMUTATION:
            child[index] = _perturb_value(np.float64(child[index]), gene, configs[0], rng)
            continue
        pair = (history[entry, 1], history[entry, 2]) if entry >= 0 else (-1, -1)
        _mutate_order(child[gene.start : gene.stop], operator, pair, rng)
        if is_fixed or edit == 1:
            break
    return operator


@jitable
def record_success(statistics: MutationStatistics, operator: int) -> None:
    """Count an improvement by `operator`, and weight each operator by its success rate."""
    config, counts, total = statistics[0][0], statistics[1], 0.0
    counts[_SUCCESSES, operator] += 1
    for index in range(counts.shape[1]):
        counts[_SUCCESSES, index] *= config.credit_decay
        counts[_TRIALS, index] *= config.credit_decay
        total += counts[_SUCCESSES, index] / counts[_TRIALS, index]
    for index in range(counts.shape[1]):
        success_rate = counts[_SUCCESSES, index] / counts[_TRIALS, index]
        counts[_WEIGHT, index] = success_rate + config.weight_floor * total


@jitable
def record_changes(parent: Genes, child: Genes, layout: GeneLayout, changes: Indices) -> None:
    """Append to `changes` the differences between `parent` and the `child` that replaces it."""
    for index in range(len(child)):
        gene, is_unchanged = layout[index], child[index] == parent[index]
        if gene.kind == GeneKind.PERMUTATION:
            if index == gene.start or (is_unchanged and child[index - 1] == parent[index - 1]):
                continue
            order = parent[gene.start : gene.stop]
            is_unchanged = _are_adjacent(order, child[index - 1], child[index])
        if not is_unchanged:
            entry = changes[1 + changes[0, 0] % (len(changes) - 1)]
            entry[0], entry[1], entry[2] = index, child[index - 1], child[index]
            changes[0, 0] += 1


@jitable
def _choose_gene(
    child: Genes, layout: GeneLayout, history: Indices, bit: int, config: Record, rng: RandomState
) -> tuple[int, int]:
    """Return a gene's index, and its entry in `history` or -1. A bit should equal a `bit` >= 0."""
    uses_history = len(history) > 0 and draw_bernoulli(rng, config.history_probability)
    for _ in range(50):
        entry = draw_integer(rng, len(history)) if uses_history else -1
        index = history[entry, 0] if uses_history else draw_integer(rng, len(child))
        if layout[index].kind != GeneKind.BIT or bit < 0 or child[index] == bit:
            break
    return index, entry


@jitable
def _perturb_value(value: float, gene: Record, config: Record, rng: RandomState) -> float:
    """Return another value for `gene`. A number moves by a step of a random order of magnitude."""
    extent = gene.high - gene.low
    if gene.kind >= GeneKind.BIT:
        return (value + 1 + draw_integer(rng, int(extent))) % (extent + 1)
    if gene.kind >= GeneKind.INTEGER:
        max_step = extent if gene.kind == GeneKind.INTEGER else min(extent, 2 * value)
        step = np.floor((max_step + 1) ** (draw_uniform(rng) ** config.integer_step_exponent))
        is_upward = value == gene.low or (value < gene.high and draw_bernoulli(rng, 0.5))
        value += step if is_upward else -step
    else:
        step = config.max_step_sd * draw_normal(rng)
        step *= math.exp(-config.step_log_range * draw_uniform(rng) ** 2)
        is_log = gene.kind == GeneKind.LOG_REAL
        value = value * (gene.high / gene.low) ** step if is_log else value + step * extent
    return min(max(value, gene.low), gene.high)


@jitable
def _mutate_order(order: Genes, operator: int, pair: tuple[int, int], rng: RandomState) -> None:
    """Make the elements in `pair` adjacent, or two random elements if it is (-1, -1)."""
    source, target = draw_distinct_indices(rng, len(order))
    if pair[0] >= 0:
        side, anchor = draw_integer(rng, 2), 0
        for index in range(len(order)):
            source = index if order[index] == pair[side] else source
            anchor = index if order[index] == pair[1 - side] else anchor
        adjacent = anchor + (1 if source > anchor else -1)
        if adjacent == source:
            source, target = draw_distinct_indices(rng, len(order))
        else:
            target = anchor if operator == _Operator.TWO and draw_bernoulli(rng, 0.5) else adjacent
    if operator == _Operator.TWO:
        move_element(order, source, target)
    elif operator == _Operator.THREE and draw_bernoulli(rng, 0.5):
        order[source], order[target] = order[target], order[source]
    elif operator == _Operator.THREE:
        step = 1 if source > target else -1
        for offset in range(2 + draw_integer(rng, 2)):
            if 0 <= source + step * offset < len(order):
                move_element(order, source + step * offset, target + step * offset)
    else:
        reverse_segment(order, source, target)


@jitable
def _are_adjacent(order: Genes, first: float, second: float) -> bool:
    first_index = second_index = 0
    for index in range(len(order)):
        first_index += index * (order[index] == first)
        second_index += index * (order[index] == second)
    return abs(first_index - second_index) == 1
