"""Simulated annealing of one island's rule list, with GABIL's mutation and crossover operators.

The bits of a numeric condition stay contiguous, so that it reads as an interval.
"""

import math
from enum import IntEnum

import numpy as np

from bharal.data.bitsets import WORD_BIT_COUNT, Words
from bharal.rules import scoring, state
from bharal.rules.dataset import NO_VALUE, Examples
from bharal.rules.state import BEST, CURRENT, NO_INDEX, RuleIsland, RuleWorkspace, copy_rule
from bharal.runtime.kernels import bit_operations
from bharal.runtime.kernels import rng as random
from bharal.runtime.kernels.bit_operations import ONE_BIT, count_set_bits, make_bit_mask
from bharal.runtime.kernels.jit import Record, jitable, kernel, to_int64
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_integer, draw_uniform


class RuleMove(IntEnum):
    """A variation operator on a list."""

    MUTATE = 0  # change one rule's bits
    SHIFT = 1  # move a rule to another position
    DELETE = 2
    CROSS = 3  # insert a mutated crossover of two rules
    GROW = 4  # insert a rule grown greedily around a seed row
    REGROW = 5  # replace a rule by one grown from some of its conditions


@kernel
def anneal_rule_list(
    island: RuleIsland,
    workspace: RuleWorkspace,
    examples: Examples,
    evaluations: int,
    temperature: float,
    strictness: float,
) -> None:
    """Score about `evaluations` lists on `island`, at a `temperature` in nats.

    A `strictness` below 1 makes rules cheaper, so that a concept can form even if none of its
    parts lowers the cost alone.
    """
    (hypotheses, rng), chain, config = island, workspace.chain, examples.config
    chain.strictness = strictness
    scoring.load_hypothesis(workspace, examples, hypotheses[CURRENT])
    if hypotheses[BEST].cost == math.inf:
        scoring.store_hypothesis(chain, examples, hypotheses[BEST])
    while chain.evaluations < evaluations:
        move = to_int64(RuleMove.GROW.value)
        if chain.length:
            move = random.draw_weighted_index(rng, config.move_weights)
        source, target = draw_integer(rng, chain.length), draw_integer(rng, chain.length + 1)
        child = chain.rules[chain.order[chain.length]]
        copy_rule(chain.rules[chain.order[source]], child)
        if move == RuleMove.MUTATE:
            _mutate_rule(child, workspace, source, examples, rng)
            target = source
        elif move == RuleMove.DELETE:
            child.length = 0
        elif move == RuleMove.CROSS:
            _cross_rules(child, chain, hypotheses[state.MIGRANT], examples, rng)
            _mutate_rule(child, workspace, target, examples, rng)
            source = NO_INDEX
        elif move == RuleMove.GROW:
            child.length, source = 0, NO_INDEX
        elif move == RuleMove.REGROW:
            for _ in range(1 + draw_integer(rng, child.length)):
                _drop_condition(child, draw_integer(rng, child.length))
            target = source if draw_bernoulli(rng, config.regrow_in_situ_probability) else target
        if move >= RuleMove.GROW:
            _grow_child(workspace, examples, source, target, rng)

        limit = chain.cost + temperature * random.draw_exponential(rng)
        cost = scoring.score_trial(workspace, examples, source, target, limit)
        if cost < limit and not chain.violation_count:
            scoring.accept_trial(workspace, examples, source, target)
            if scoring.compute_chain_cost(chain, 1.0, examples) < hypotheses[BEST].cost - 1e-9:
                scoring.store_hypothesis(chain, examples, hypotheses[BEST])
    scoring.store_hypothesis(chain, examples, hypotheses[CURRENT])


@jitable
def _mutate_rule(
    rule: Record, workspace: RuleWorkspace, position: int, examples: Examples, rng: RandomState
) -> None:
    """Change one condition of `rule`; or drop a condition, add one, or both."""
    chain, config = workspace.chain, examples.config
    if rule.length and draw_bernoulli(rng, config.flip_probability):
        _mutate_condition(rule, draw_integer(rng, rule.length), examples, rng)
        return
    variant = draw_integer(rng, 4)  # 0 adds, 3 drops, and the others do both
    if rule.length and variant > 0:
        _drop_condition(rule, draw_integer(rng, rule.length))
    if variant < 3:
        mask = examples.all_rows
        if position < chain.length and draw_bernoulli(rng, config.covered_seed_probability):
            mask = workspace.covers[chain.order[position]]
        seed_row = _draw_row(workspace.undecided[position], mask, examples, rng)
        if seed_row >= 0:
            _add_random_condition(rule, seed_row, examples, rng)


@jitable
def _cross_rules(
    child: Record, chain: Record, migrant: Record, examples: Examples, rng: RandomState
) -> None:
    """Copy a rule of `migrant` to `child`, or apply two-point crossover with another rule."""
    donor = chain.rules[chain.order[draw_integer(rng, chain.length)]]
    if migrant.length and draw_bernoulli(rng, examples.config.migrant_probability):
        donor = migrant.rules[draw_integer(rng, migrant.length)]
        if draw_bernoulli(rng, examples.config.whole_rule_probability):
            copy_rule(donor, child)
            return
    start = draw_integer(rng, len(examples.attributes) + 1)
    stop = draw_integer(rng, len(examples.attributes) + 1)
    for index in range(child.length - 1, -1, -1):
        if start <= child.attributes[index] < stop:
            _drop_condition(child, index)
    for index in range(donor.length):
        if start <= donor.attributes[index] < stop:
            _add_condition(child, donor.attributes[index], donor.bits[index], examples)


@jitable
def _grow_child(
    workspace: RuleWorkspace, examples: Examples, source: int, target: int, rng: RandomState
) -> None:
    """Extend the child around a seed row, each time by the best of a few random conditions."""
    chain, slot = workspace.chain, workspace.chain.order[workspace.chain.length]
    child, buffers = chain.rules[slot], chain.growth_rules
    parent, extension, best = buffers[0], buffers[1], buffers[2]
    scoring.compute_cover(workspace, slot, examples)
    undecided = workspace.undecided[target if source == NO_INDEX else min(source, target)]
    seed_row = _draw_row(undecided, workspace.covers[slot], examples, rng)
    copy_rule(child, parent)
    copy_rule(child, best)
    best_cost, stagnation = math.inf, 0
    while seed_row >= 0 and stagnation < examples.config.growth_stagnation_limit:
        extension_cost, is_feasible = math.inf, False
        for _ in range(examples.config.growth_candidate_count):
            copy_rule(parent, child)
            _add_random_condition(child, seed_row, examples, rng)
            cost = scoring.score_trial(workspace, examples, source, target, extension_cost)
            if child.length and child.size > parent.size and cost < extension_cost:
                extension_cost, is_feasible = cost, not chain.violation_count
                copy_rule(child, extension)
        if extension_cost == math.inf:
            break
        copy_rule(extension, parent)
        stagnation += 1
        if is_feasible and extension_cost < best_cost:
            best_cost, stagnation = extension_cost, 0
            copy_rule(extension, best)
    copy_rule(best, child)


@jitable
def _drop_condition(rule: Record, index: int) -> None:
    last = rule.length = rule.length - 1
    rule.attributes[index], rule.bits[index] = rule.attributes[last], rule.bits[last]


@jitable
def _mutate_condition(rule: Record, index: int, examples: Examples, rng: RandomState) -> None:
    """Flip one bit (GABIL's AddAlternative or its reverse), or move one end of an interval."""
    attribute, bits = examples.attributes[rule.attributes[index]], rule.bits[index]
    value_count, value_bits, config = attribute.value_count, bits & ~ONE_BIT, examples.config
    if attribute.domain & ONE_BIT and draw_bernoulli(rng, config.missing_flip_probability):
        bits ^= ONE_BIT
    elif attribute.is_ordered and value_bits:
        start = bit_operations.find_lowest_bit(value_bits)
        stop = start + count_set_bits(value_bits)
        shift = int(value_count ** (draw_uniform(rng) ** config.shift_power))
        shift *= 1 if draw_bernoulli(rng, 0.5) else -1
        if start > 1 and (stop > value_count or draw_bernoulli(rng, 0.5)):
            start = min(max(start + shift, 1), stop - 1)
        else:
            stop = min(max(stop + shift, start + 1), value_count + 1)
        bits = (bits & ONE_BIT) | (make_bit_mask(stop) - make_bit_mask(start))
    else:
        bits ^= make_bit_mask(1 + draw_integer(rng, value_count))
    _set_condition(rule, index, bits, examples)


@jitable
def _add_random_condition(rule: Record, row: int, examples: Examples, rng: RandomState) -> None:
    """Add a random condition that the seed `row` passes."""
    index, config = draw_integer(rng, len(examples.attributes)), examples.config
    attribute, value = examples.attributes[index], to_int64(examples.values[row, index])
    if value == NO_VALUE:
        return
    last, bits = attribute.value_count, make_bit_mask(value)
    if attribute.is_ordered and value:
        distance = draw_uniform(rng) ** config.seed_distance_power
        if value == last or (value > 1 and draw_bernoulli(rng, 0.5)):
            bits = make_bit_mask(last + 1) - make_bit_mask(value - int(distance * (value - 1)))
        else:
            bits = make_bit_mask(value + 1 + int(distance * (last - value))) - make_bit_mask(1)
    elif not (
        attribute.is_ordered or last < 3 or draw_bernoulli(rng, config.single_level_probability)
    ):
        bits |= ~ONE_BIT & ~make_bit_mask(1 + draw_integer(rng, last))
    _add_condition(rule, index, bits & attribute.domain, examples)


@jitable
def _add_condition(rule: Record, attribute_index: int, bits: np.uint64, examples: Examples) -> None:
    """Intersect `rule` with the condition `bits` on the attribute at `attribute_index`."""
    for index in range(rule.length):
        if rule.attributes[index] == attribute_index:
            _set_condition(rule, index, rule.bits[index] & bits, examples)
            return
    if rule.length < state.MAX_CONDITION_COUNT:
        rule.attributes[rule.length] = attribute_index
        rule.length += 1
        _set_condition(rule, rule.length - 1, bits, examples)


@jitable
def _set_condition(rule: Record, index: int, bits: np.uint64, examples: Examples) -> None:
    rule.bits[index] = bits
    if not bits or bits == examples.attributes[rule.attributes[index]].domain:
        _drop_condition(rule, index)


@jitable
def _draw_row(rows: Words, mask: Words, examples: Examples, rng: RandomState) -> int:
    """Return a row in `rows` and `mask`, or NO_INDEX. Drawing a stratum first aids rare classes."""
    stratum = examples.strata[draw_integer(rng, len(examples.strata))]
    first_word = stratum.start + draw_integer(rng, stratum.stop - stratum.start)
    for step in range(len(rows)):
        word = (first_word + step) % len(rows)
        members = rows[word] & mask[word]
        if members:
            for _ in range(draw_integer(rng, count_set_bits(members))):
                members &= members - ONE_BIT
            return word * WORD_BIT_COUNT + bit_operations.find_lowest_bit(members)
    return NO_INDEX
