"""Resubstitution: expressing a function, given by its on-set and off-set, in known functions.

The known functions are the divisors. If a divisor g is 1 on the whole on-set, then f = g & rest,
and the rows where g is 0 are don't-cares of the rest. Other gates decompose f likewise, until a
divisor matches the rest. A signal is twice a row of `values`, and a literal is twice an index of
`divisors`; each is one more if it is inverted. Costs are in two-input gates.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.bitsets import Words
from bharal.data.table import Floats
from bharal.logic.config import LogicConfig
from bharal.logic.truth_table import NO_INDEX, Int32s
from bharal.runtime.kernels import rng as random
from bharal.runtime.kernels.bit_operations import ALL_BITS, NO_BITS, count_set_bits
from bharal.runtime.kernels.jit import Record, inline_jitable, jitable, to_int64
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_exponential, draw_uniform

UNBOUNDED = 2**20  # the cost of a step that the gates cannot make, or a depth with no limit
MAX_STEP_COUNT = 8
ON, OFF, PARTNER_ON, PARTNER_OFF = range(4)  # the rows of `Resubstitution.sets`

# `slack` is the maximum number of gates between a divisor and the result, under a depth limit.
DIVISOR = np.dtype([(name, np.int32) for name in ("row", "cost", "slack")], align=True)
STEP = np.dtype([("operation", np.int32), ("g", np.int32), ("h", np.int32)], align=True)
# The divisors from `start` to `stop` are in use, and those before `invertible_stop` may be
# inverted. `pivot` is the one to try first as the g of a pair.
WINDOW = np.dtype([(name, "i8") for name in ("start", "stop", "invertible_stop", "pivot")], True)


class StepKind(IntEnum):
    """How a decomposition step joins divisors g and h to the rest. The first five are opcodes."""

    AND = 0  # g & rest
    OR = 1  # g | rest
    XOR = 2  # g ^ rest
    MAJORITY = 3  # majority(g, h, rest)
    IF = 4  # if(g, h, rest)
    SUM = 5  # (g | h) & rest
    PRODUCT = 6  # (g & h) | rest
    MATCH = 7  # g, with no rest


class Resubstitution(NamedTuple):
    """A workspace. The caller fills ON and OFF of `sets`, `divisors` and `window`."""

    values: Words
    sets: Words
    divisors: NDArray[np.void]
    window: Record
    steps: NDArray[np.void]  # the result
    costs: Int32s  # by `StepKind`
    probabilities: Floats  # by `StepKind`: of trying each kind other than AND and OR
    noise: float  # as a fraction of a divisor's merit
    config: Record  # a `ResynthesisConfig`
    care_words: Int32s  # the indices of the words that have a care row
    literals: Int32s  # by `StepKind`: the best of the last scan
    merits: Floats  # of those literals
    slots: Int32s  # a hash table of divisors, for finding XOR pairs
    hashes: Words

    @classmethod
    def allocate(
        cls, values: Words, capacity: int, costs: Int32s, config: LogicConfig, is_network: bool
    ) -> Resubstitution:
        """Return a workspace with `capacity` divisors, for a network or else for a formula."""
        word_count = values.shape[1]
        probabilities, noise = config.formula_step_probabilities, config.formula_merit_noise
        if is_network:
            probabilities, noise = config.network_step_probabilities, config.network_merit_noise
        return cls(
            values=values,
            sets=np.zeros((4, word_count), np.uint64),
            divisors=np.zeros(capacity, DIVISOR),
            window=np.zeros(1, WINDOW)[0],
            steps=np.zeros(MAX_STEP_COUNT, STEP),
            costs=costs.astype(np.int32),
            probabilities=np.array(probabilities, float),
            noise=float(noise),
            config=config.resynthesis.to_record(),
            care_words=np.zeros(word_count + 1, np.int32),
            literals=np.zeros(len(StepKind), np.int32),
            merits=np.zeros(len(StepKind)),
            slots=np.zeros(8 * capacity + 64, np.int32),
            hashes=np.zeros(capacity, np.uint64),
        )


@inline_jitable
def get_inversion_mask(signal: int) -> np.uint64:
    """Return all ones if `signal` is inverted, and otherwise zero."""
    return ALL_BITS if signal & 1 else NO_BITS


@jitable
def resubstitute(workspace: Resubstitution, old_cost: int, budget: int, rng: RandomState) -> int:
    """Write `steps` that cost at most `budget`, to replace a subcircuit that costs `old_cost`.

    Return the number of steps, of which the last is a match; or 0 on failure.
    """
    divisors = workspace.divisors
    for depth in range(MAX_STEP_COUNT):
        _scan_divisors(workspace, ON, budget, depth, rng)
        step, match = workspace.steps[depth], to_int64(workspace.literals[StepKind.MATCH])
        # At depth 0, a match that saves nothing is usually skipped: it may be the old node itself.
        if match != NO_INDEX and (
            depth > 0
            or divisors[match >> 1].cost < old_cost
            or draw_bernoulli(rng, workspace.config.neutral_match_probability)
        ):
            step.operation, step.g = StepKind.MATCH, _to_signal(workspace, match)
            return depth + 1
        kind, g, h = _choose_step(workspace, depth, budget, rng)
        if g == NO_INDEX:
            return 0
        budget -= workspace.costs[kind] + divisors[g >> 1].cost
        budget -= divisors[h >> 1].cost if kind > StepKind.XOR else 0
        step.operation, step.g, step.h = kind, _to_signal(workspace, g), _to_signal(workspace, h)
        _apply_step(workspace, step)
    return 0


@inline_jitable
def _to_signal(workspace: Resubstitution, literal: int) -> int:
    return 2 * workspace.divisors[literal >> 1].row + (literal & 1)


@jitable
def _choose_step(
    workspace: Resubstitution, depth: int, budget: int, rng: RandomState
) -> tuple[int, int, int]:
    """Return a step kind and its literals g and h, after a scan. On failure, g is NO_INDEX."""
    costs, probabilities, window = workspace.costs, workspace.probabilities, workspace.window
    prefers_and = workspace.merits[StepKind.AND] > workspace.merits[StepKind.OR]
    fallback_kind = to_int64(StepKind.AND if prefers_and else StepKind.OR)
    fallback = to_int64(workspace.literals[fallback_kind])
    for kind in range(StepKind.MAJORITY, StepKind.MATCH):
        if costs[kind] <= budget and draw_bernoulli(rng, probabilities[kind]):
            index = window.pivot
            if depth:
                index = window.start + random.draw_integer(rng, window.stop - window.start)
            g = 2 * index + (index < window.invertible_stop and draw_bernoulli(rng, 0.5))
            remaining = budget - workspace.divisors[index].cost
            h = _find_partner(workspace, kind, g, remaining, depth, rng)
            if h != NO_INDEX:
                return kind, g, h
    xor = to_int64(StepKind.XOR)
    if costs[xor] <= budget and (fallback == NO_INDEX or draw_bernoulli(rng, probabilities[xor])):
        g = _find_xor_divisor(workspace, budget - costs[xor], depth, rng)
        if g != NO_INDEX:
            return xor, g, g
    return fallback_kind, fallback, fallback


@jitable
def _apply_step(workspace: Resubstitution, step: Record) -> None:
    """Remove the rows that `step` decides from ON and OFF. XOR swaps rows between them instead."""
    sets, values, kind = workspace.sets, workspace.values, step.operation
    for w in range(sets.shape[1]):
        g = values[step.g >> 1, w] ^ get_inversion_mask(step.g)
        h = values[step.h >> 1, w] ^ get_inversion_mask(step.h)
        care, swapped = ALL_BITS, NO_BITS
        if kind == StepKind.XOR:
            swapped = (sets[ON, w] | sets[OFF, w]) & g
        elif kind == StepKind.AND or kind == StepKind.SUM:
            care = g | h
        elif kind == StepKind.OR or kind == StepKind.PRODUCT:
            care = ~(g & h)
        else:
            care = ~g if kind == StepKind.IF else g ^ h
        sets[ON, w], sets[OFF, w] = sets[ON, w] & care ^ swapped, sets[OFF, w] & care ^ swapped


@jitable
def _find_partner(
    workspace: Resubstitution, kind: int, g: int, budget: int, depth: int, rng: RandomState
) -> int:
    """Return the literal h for a step with the literal `g`, from the rows that depend on h."""
    sets, signal = workspace.sets, _to_signal(workspace, g)
    for w in range(sets.shape[1]):
        value = workspace.values[signal >> 1, w] ^ get_inversion_mask(signal)
        on_mask = value if kind in (StepKind.IF, StepKind.PRODUCT) else ~value
        sets[PARTNER_ON, w] = sets[ON, w] & on_mask
        sets[PARTNER_OFF, w] = sets[OFF, w] & (~value if kind == StepKind.SUM else value)
    role, has_two_gates = StepKind.MATCH, kind > StepKind.IF
    if has_two_gates:
        role = StepKind.AND if kind == StepKind.SUM else StepKind.OR
    budget -= workspace.costs[kind] - has_two_gates
    _scan_divisors(workspace, PARTNER_ON, budget, depth + 1, rng)
    h = to_int64(workspace.literals[role])
    if h == NO_INDEX:
        h = to_int64(workspace.literals[StepKind.MATCH])
    if h == NO_INDEX or h >> 1 == g >> 1:
        return NO_INDEX
    a, b = workspace.divisors[g >> 1], workspace.divisors[h >> 1]
    has_constant = min(a.cost, b.cost) < 0
    return NO_INDEX if has_constant or min(a.slack, b.slack) <= depth + has_two_gates else h


@inline_jitable
def _list_care_words(workspace: Resubstitution, on_index: int) -> int:
    word_count = 0
    for w in range(workspace.sets.shape[1]):
        workspace.care_words[word_count] = w
        word_count += workspace.sets[on_index, w] != workspace.sets[on_index + 1, w]
    return word_count


@inline_jitable
def _count_rows(bitset: Words) -> tuple[int, np.uint32]:
    """Return the number of rows in `bitset`, and the index of its densest word."""
    total = max_count = densest = 0
    for w in range(len(bitset)):
        bit_count = count_set_bits(bitset[w])
        densest = w if bit_count > max_count else densest
        total, max_count = total + bit_count, max(max_count, bit_count)
    return total, np.uint32(densest)


@jitable
def _scan_divisors(
    workspace: Resubstitution, on_index: int, budget: int, depth: int, rng: RandomState
) -> None:
    """Set `literals` to the cheapest match, and to a good divisor for each of AND and OR."""
    values, on, off = workspace.values, workspace.sets[on_index], workspace.sets[on_index + 1]
    divisors, merits, config = workspace.divisors, workspace.merits, workspace.config
    word_count = _list_care_words(workspace, on_index)
    (on_count, on_word), (off_count, off_word) = _count_rows(on), _count_rows(off)
    on_sample, off_sample = on[on_word], off[off_word]
    for kind in range(len(merits)):
        workspace.literals[kind], merits[kind] = NO_INDEX, 0.0
    noise = workspace.noise * draw_exponential(rng)
    invertible_stop = workspace.window.invertible_stop
    for index in range(workspace.window.start, workspace.window.stop):
        # A divisor with errors on both sets is useless. One word of each rejects most of those.
        row, is_fixed = np.uint32(divisors[index].row), index >= invertible_stop
        on_0, off_1 = on_sample & ~values[row, on_word], off_sample & values[row, off_word]
        on_1 = on_sample ^ on_0 | get_inversion_mask(is_fixed)
        off_0 = off_sample ^ off_1 | get_inversion_mask(is_fixed)
        if min(on_0, on_1, off_0, off_1):
            continue
        cost, slack = divisors[index].cost, divisors[index].slack - depth
        if cost > budget or slack < 0:
            continue
        on_hits = off_hits = 0
        for position in range(word_count):
            w = np.uint32(workspace.care_words[position])
            on_hits += count_set_bits(on[w] & values[row, w])
            off_hits += count_set_bits(off[w] & values[row, w])
            on_0 |= on[w] & ~values[row, w]
            if is_fixed and on_0 and off_hits:
                break
        if is_fixed and on_0 and off_hits:
            continue
        for inversion in range(2 - is_fixed):
            if inversion:
                on_hits, off_hits = on_count - on_hits, off_count - off_hits
            if on_hits == on_count and not off_hits:
                kind = to_int64(StepKind.MATCH)
                merit = 1 / (cost + config.cost_offset + config.match_noise * draw_uniform(rng))
            elif on_hits == on_count or not off_hits:
                kind = to_int64(StepKind.AND if off_hits else StepKind.OR)
                if cost + workspace.costs[kind] > budget or not slack:
                    continue
                decided_fraction = 1 - off_hits / off_count if off_hits else on_hits / on_count
                merit = decided_fraction / math.sqrt(cost + config.cost_offset)
                if merit * (1 + config.noise_cutoff * noise) <= merits[kind]:
                    continue
                merit *= 1 + noise * draw_exponential(rng)
            else:
                continue
            if merit > merits[kind]:
                workspace.literals[kind], merits[kind] = 2 * index + inversion, merit


@inline_jitable
def _hash_word(state: np.uint64, word: np.uint64) -> np.uint64:
    """Add `word` to an xorshift hash, which is linear: hash(a ^ b) is hash(a) ^ hash(b)."""
    state ^= state << np.uint64(13)
    state ^= state >> np.uint64(7)
    return state ^ (state << np.uint64(17)) ^ word


@jitable
def _find_xor_divisor(workspace: Resubstitution, budget: int, depth: int, rng: RandomState) -> int:
    """Return one of two literals whose XOR matches, or else one that leaves an unbalanced rest."""
    on, off, window = workspace.sets[ON], workspace.sets[OFF], workspace.window
    divisors, slots, hashes = workspace.divisors, workspace.slots, workspace.hashes
    word_count = _list_care_words(workspace, ON)
    on_hash, care_hash, care_count = NO_BITS, NO_BITS, 0
    for position in range(word_count):
        w = workspace.care_words[position]
        on_hash, care_hash = _hash_word(on_hash, on[w]), _hash_word(care_hash, on[w] | off[w])
        care_count += count_set_bits(on[w] | off[w])
    slot_count, literal, best_cost, best_merit = 64, NO_INDEX, budget + 0.5, 0.0
    noise = draw_exponential(rng)
    while slot_count < 3 * (window.stop - window.start):
        slot_count *= 2
    for slot in range(slot_count):
        slots[slot] = NO_INDEX
    for index in range(window.start, window.stop):
        row, cost = divisors[index].row, divisors[index].cost
        if cost > budget or divisors[index].slack <= depth:
            continue
        value_hash, error_count = NO_BITS, 0
        for position in range(word_count):
            w = workspace.care_words[position]
            value = workspace.values[row, w] & (on[w] | off[w])
            value_hash = _hash_word(value_hash, value)
            error_count = error_count + count_set_bits(value ^ on[w])
        if not value_hash or value_hash == care_hash:  # it is constant on the care rows
            continue
        # XOR gives negation, so a function and its complement share a key.
        partner_key = min(value_hash ^ on_hash, value_hash ^ on_hash ^ care_hash)
        partner = slots[to_int64(random.hash_counter(partner_key, 1)) & (slot_count - 1)]
        if partner != NO_INDEX and hashes[partner] == partner_key:
            pair_cost = cost + divisors[partner].cost - draw_uniform(rng) / 2
            if pair_cost < best_cost:
                best_cost, best_merit, literal = pair_cost, math.inf, 2 * index
        imbalance = abs(2 * error_count - care_count) + 1
        merit = imbalance / math.sqrt(cost + workspace.config.cost_offset)
        merit *= 1 + noise * draw_uniform(rng)
        if merit > best_merit:
            best_merit, literal = merit, 2 * index
        hashes[index] = min(value_hash, value_hash ^ care_hash)
        slot = to_int64(random.hash_counter(hashes[index], 1)) & (slot_count - 1)
        if slots[slot] == NO_INDEX:
            slots[slot] = index
    return literal
