"""Moves on a discrete candidate. A move is drawn first, so that it can be scored before it is made.

The kind of a move and the source of its genes are both drawn in proportion to their recent credit.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.optimize.genome import GeneKind
from bharal.optimize.methods.mutation import GeneLayout
from bharal.runtime.kernels.jit import Record, inline_jitable, jitable
from bharal.runtime.kernels.rng import (
    RandomState,
    draw_bernoulli,
    draw_integer,
    draw_uniform,
    draw_weighted_index,
)

type Integers = NDArray[np.int64]


class MoveKind(IntEnum):
    """What a move does to genes with independent values, and to a permutation."""

    CHANGE = 0  # one gene takes a new value; a reversal
    SWAP = 1  # two genes exchange their values
    CHAIN = 2  # an ejection chain: each gene takes the value that the next gives up; an insertion
    DOUBLE = 3  # two swaps at the same distance, as on a rectangle; the insertion of a block
    STEP = 4  # one gene rises or falls by 1, and perhaps another the other way; a swap of blocks


class MoveSource(IntEnum):
    """Where a move's genes come from."""

    UNIFORM = 0
    DISTANCE = 1  # a gene and a distance from accepted moves, which finds the rows of a table
    PAIR = 2  # two genes from accepted moves; in a permutation, two elements that were adjacent


# What is remembered of an accepted move: its first gene, the distance to its second, and the two
# elements that it made adjacent in a permutation, or exchanged in a subset.
SUMMARY_SIZE = 6
KIND, SOURCE, INDEX, DISTANCE, FIRST, SECOND = range(SUMMARY_SIZE)
CREDIT, TRIALS, WEIGHT = range(3)  # the rows of `MoveGenerator.credits`
_MAX_EDIT_COUNT = 4

# A move has either edits, or a `direction`. Then, from `origin` in that direction, a permutation
# has a head, a middle and a tail of these lengths, and the head and the tail change places.
_MOVE_FIELDS = (
    "edit_count origin direction head middle tail is_flipped history_count is_exploring".split()
)


class MoveGenerator(NamedTuple):
    """The latest move, and the statistics from which the next is drawn."""

    layout: GeneLayout
    move: Record  # an array of one record
    edits: Integers  # a row for each edit: the gene's index and its new value
    summary: Integers
    history: Integers  # a ring buffer of summaries
    credits: Floats  # a column for each `MoveKind`, then for each `MoveSource`
    scratch: Integers


def create_move_generator(layout: GeneLayout, history_length: int) -> MoveGenerator:
    """Return a generator with equal weights, which remembers `history_length` accepted moves."""
    return MoveGenerator(
        layout,
        np.zeros(1, [(name, np.int64) for name in _MOVE_FIELDS]),
        np.zeros((_MAX_EDIT_COUNT, 2), np.int64),
        np.zeros(SUMMARY_SIZE, np.int64),
        np.zeros((history_length, SUMMARY_SIZE), np.int64),
        np.outer([0.0, 1, 1], np.ones(len(MoveKind) + len(MoveSource))),
        np.zeros(len(layout), np.int64),
    )


_KIND_COUNT = len(MoveKind)


@jitable
def draw_move(moves: MoveGenerator, genes: Integers, config: Record, rng: RandomState) -> None:
    """Overwrite `moves.move` and `moves.summary` with a move on `genes`, which may be empty."""
    move, summary = moves.move[0], moves.summary
    kind = summary[KIND] = draw_weighted_index(rng, moves.credits[WEIGHT, :_KIND_COUNT])
    source = draw_weighted_index(rng, moves.credits[WEIGHT, _KIND_COUNT:])
    source = summary[SOURCE] = source if move.history_count else 0
    moves.credits[TRIALS, kind] += 1
    moves.credits[TRIALS, _KIND_COUNT + source] += 1
    entry = _draw_entry(moves, rng)
    is_uniform = not source or move.is_exploring
    index = draw_integer(rng, len(genes)) if is_uniform else moves.history[entry, INDEX]
    summary[INDEX] = index
    move.edit_count = move.direction = summary[DISTANCE] = 0
    if moves.layout[index].kind == GeneKind.PERMUTATION:
        _draw_rearrangement(moves, genes, entry, config, rng)
    elif moves.layout[index].kind == GeneKind.SUBSET:
        _draw_replacements(moves, genes, config, rng)
    else:
        _draw_edits(moves, genes, config, rng)


@jitable
def apply_move(moves: MoveGenerator, genes: Integers) -> None:
    """Make the latest move on `genes`."""
    move = moves.move[0]
    for edit in range(move.edit_count):
        genes[moves.edits[edit, 0]] = moves.edits[edit, 1]
    gene = moves.layout[moves.summary[INDEX]]
    if gene.kind == GeneKind.SUBSET:  # an insertion sort
        for index in range(gene.start + 1, gene.stop):
            while index > gene.start and genes[index - 1] > genes[index]:
                genes[index - 1], genes[index] = genes[index], genes[index - 1]
                index -= 1
    length = move.head + move.middle + move.tail if move.direction else 0
    for offset in range(length):
        moves.scratch[offset] = genes[move.origin + move.direction * find_source(move, offset)]
    for offset in range(length):
        genes[move.origin + move.direction * offset] = moves.scratch[offset]


@inline_jitable
def find_source(move: Record, offset: int) -> int:
    """Return the offset from `move.origin` of the element that `move` brings to `offset`."""
    if offset < 0 or offset >= move.head + move.middle + move.tail:
        return offset
    if offset < move.tail:
        return move.head + move.middle + (move.tail - 1 - offset if move.is_flipped else offset)
    offset -= move.tail
    return move.head + offset if offset < move.middle else offset - move.middle


@jitable
def record_move(moves: MoveGenerator, summary: Floats, credit: float) -> None:
    """Add an accepted move's `summary` to the history, and `credit` its kind and its source."""
    move = moves.move[0]
    moves.credits[CREDIT, int(summary[KIND])] += credit
    moves.credits[CREDIT, _KIND_COUNT + int(summary[SOURCE])] += credit
    entry = moves.history[move.history_count % len(moves.history)]
    for field in range(SUMMARY_SIZE):
        entry[field] = summary[field]
    if move.history_count % 2 and 0 <= entry[INDEX] + entry[DISTANCE] < len(moves.layout):
        entry[INDEX], entry[DISTANCE] = entry[INDEX] + entry[DISTANCE], -entry[DISTANCE]
    move.history_count += 1


@jitable
def update_move_weights(moves: MoveGenerator, decay: float, floor: float) -> None:
    """Weight each kind and source by its credit per trial, plus `floor` times their total."""
    credits = moves.credits
    for start, stop in ((0, _KIND_COUNT), (_KIND_COUNT, credits.shape[1])):
        total = 0.0
        for arm in range(start, stop):
            credits[CREDIT, arm] *= decay
            credits[TRIALS, arm] = credits[TRIALS, arm] * decay + (1 - decay)
            total += credits[CREDIT, arm] / credits[TRIALS, arm]
        for arm in range(start, stop if total > 0 else start):
            credits[WEIGHT, arm] = credits[CREDIT, arm] / credits[TRIALS, arm] / total + floor


@inline_jitable
def _draw_entry(moves: MoveGenerator, rng: RandomState) -> int:
    return draw_integer(rng, min(moves.move[0].history_count, len(moves.history)))


@inline_jitable
def _draw_partner(moves: MoveGenerator, index: int, source: int, rng: RandomState) -> int:
    """Return the index of a second gene for the gene `index`. It may be out of range."""
    if source == MoveSource.UNIFORM:
        return draw_integer(rng, len(moves.layout))
    entry = _draw_entry(moves, rng)
    if source == MoveSource.PAIR:
        return int(moves.history[entry, INDEX])
    return int(index + moves.history[entry, DISTANCE] * (2 * draw_integer(rng, 2) - 1))


@inline_jitable
def _add_edit(moves: MoveGenerator, index: int, value: int) -> None:
    move = moves.move[0]
    moves.edits[move.edit_count, 0], moves.edits[move.edit_count, 1] = index, value
    move.edit_count += 1


@inline_jitable
def _can_edit(moves: MoveGenerator, index: int, value: int) -> bool:
    """Return whether the gene `index` has no edit yet, and can take `value` by itself."""
    if not 0 <= index < len(moves.layout):
        return False
    gene = moves.layout[index]
    is_free = gene.kind < GeneKind.PERMUTATION and gene.low <= value <= gene.high
    for edit in range(moves.move[0].edit_count):
        is_free &= moves.edits[edit, 0] != index
    return bool(is_free)


@inline_jitable
def _draw_other_value(gene: Record, value: int, rng: RandomState) -> int:
    other = int(gene.low) + draw_integer(rng, int(gene.high - gene.low))
    return other + (value <= other < gene.high)


@jitable
def _add_swap(moves: MoveGenerator, genes: Integers, index: int, partner: int) -> bool:
    """Add the swap of two genes if it is valid and changes them, and return whether it is."""
    if (
        not (0 <= index < len(genes) and 0 <= partner < len(genes))
        or genes[index] == genes[partner]
    ):
        return False
    if not (_can_edit(moves, index, genes[partner]) and _can_edit(moves, partner, genes[index])):
        return False
    _add_edit(moves, index, genes[partner])
    _add_edit(moves, partner, genes[index])
    return True


@jitable
def _draw_edits(moves: MoveGenerator, genes: Integers, config: Record, rng: RandomState) -> None:
    move, summary = moves.move[0], moves.summary
    kind, source, index = summary[KIND], summary[SOURCE], summary[INDEX]
    if kind == MoveKind.SWAP or kind == MoveKind.DOUBLE:
        for _ in range(config.max_partner_draw_count):
            if move.edit_count:  # look for the other side of the rectangle
                other = _draw_partner(moves, index, source, rng)
                is_opposite = 0 <= other < len(genes) and genes[other] != genes[index]
                if is_opposite and _add_swap(moves, genes, other, other + summary[DISTANCE]):
                    break
            elif _add_swap(moves, genes, index, _draw_partner(moves, index, source, rng)):
                summary[DISTANCE] = moves.edits[1, 0] - index
                if kind == MoveKind.SWAP:
                    break
        if move.edit_count:
            return
    step = 2 * draw_integer(rng, 2) - 1
    step = step if _can_edit(moves, index, genes[index] + step) else -step
    value = genes[index] + step
    if kind != MoveKind.STEP or not _can_edit(moves, index, value):
        value = _draw_other_value(moves.layout[index], genes[index], rng)
    _add_edit(moves, index, value)
    edit_count = 2 + draw_integer(rng, 2) if kind == MoveKind.CHAIN else 1
    edit_count = 1 + draw_integer(rng, 2) if kind == MoveKind.STEP else edit_count
    for _ in range(config.max_partner_draw_count):
        if move.edit_count == edit_count:
            break
        partner = _draw_partner(moves, moves.edits[move.edit_count - 1, 0], source, rng)
        if not 0 <= partner < len(genes) or (kind == MoveKind.CHAIN and genes[partner] != value):
            continue
        other = genes[partner] - step
        if kind == MoveKind.CHAIN:  # a chain of three may close into a cycle, which keeps counts
            other = _draw_other_value(moves.layout[partner], value, rng)
            is_closed = move.edit_count == 2 and value != genes[index] and draw_bernoulli(rng, 0.5)
            other = genes[index] if is_closed else other
        if _can_edit(moves, partner, other):
            _add_edit(moves, partner, other)
            value = other
            summary[DISTANCE] = moves.edits[1, 0] - index


@jitable
def _draw_replacements(
    moves: MoveGenerator, genes: Integers, config: Record, rng: RandomState
) -> None:
    """Replace one element of a subset, or two for `MoveKind.DOUBLE`."""
    move, summary = moves.move[0], moves.summary
    gene = moves.layout[summary[INDEX]]
    for _ in range(config.max_partner_draw_count):
        index = gene.start + draw_integer(rng, gene.stop - gene.start)
        value = draw_integer(rng, int(gene.high) + 1)
        if summary[KIND] == MoveKind.STEP:
            value = genes[index] + 2 * draw_integer(rng, 2) - 1
        elif summary[SOURCE] == MoveSource.PAIR:
            value = moves.history[_draw_entry(moves, rng), FIRST + draw_integer(rng, 2)]
        is_new = 0 <= value <= gene.high
        if move.edit_count:
            is_new &= index != moves.edits[0, 0] and value != moves.edits[0, 1]
        for member in range(gene.start, gene.stop):
            is_new &= genes[member] != value
        if is_new:
            _add_edit(moves, index, value)
            summary[FIRST], summary[SECOND] = value, genes[index]
            if move.edit_count > (summary[KIND] == MoveKind.DOUBLE):
                break


@jitable
def _find_element(genes: Integers, gene: Record, element: int, rng: RandomState) -> int:
    """Return an index of `element` in the permutation of `gene`, searching from a random one."""
    first = gene.start + draw_integer(rng, gene.stop - gene.start)
    for start, stop in ((first, gene.stop), (gene.start, first)):
        for index in range(start, stop):
            if genes[index] == element:
                return index
    return int(first)


@jitable
def _draw_rearrangement(
    moves: MoveGenerator, genes: Integers, entry: int, config: Record, rng: RandomState
) -> None:
    """Bring the element at a second index to the first, in the way that the move's kind says."""
    move, summary = moves.move[0], moves.summary
    kind, origin = summary[KIND], summary[INDEX]
    gene, other = moves.layout[origin], -1
    if summary[SOURCE] == MoveSource.PAIR:
        side = draw_integer(rng, 2)
        origin = _find_element(genes, gene, moves.history[entry, FIRST + side], rng)
        other = _find_element(genes, gene, moves.history[entry, SECOND - side], rng)
        origin += np.sign(other - origin)
    elif summary[SOURCE] == MoveSource.DISTANCE:
        other = _draw_partner(moves, origin, summary[SOURCE], rng)
    for _ in range(config.max_partner_draw_count):
        if gene.start <= other < gene.stop and genes[other] != genes[origin]:
            break
        other = gene.start + draw_integer(rng, gene.stop - gene.start)
    if other == origin:
        return
    direction, distance = 1 if other > origin else -1, abs(other - origin)
    max_tail = gene.stop - other if direction > 0 else other - gene.start + 1
    move.origin, move.direction = origin, direction
    move.head, move.tail, move.is_flipped = kind == MoveKind.SWAP, 1, False
    if kind == MoveKind.DOUBLE or kind == MoveKind.STEP:  # log-uniform lengths
        move.tail = min(int(1.5 * (max_tail + 1) ** draw_uniform(rng)), max_tail)
        move.is_flipped = draw_bernoulli(rng, config.flip_probability)
    if kind == MoveKind.STEP:
        move.head = min(int((distance + 1) ** draw_uniform(rng)), distance)
    move.middle = distance - move.head
    if kind == MoveKind.CHANGE:
        move.middle, move.tail, move.is_flipped = 0, distance + 1, True
    neighbor = min(max(origin - direction, gene.start), gene.stop - 1)
    summary[INDEX], summary[DISTANCE], summary[FIRST] = origin, other - origin, genes[neighbor]
    summary[SECOND] = genes[origin + direction * find_source(move, 0)]
