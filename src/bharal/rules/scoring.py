"""The cost of a rule list in nats, and its incremental evaluation.

    cost = log loss + misclassification cost + complexity, weighted by `CostWeights`

The log loss rewards a rule that only makes a class likelier, and the misclassification cost one
that changes the prediction. For a numeric target, the rules' squared errors are summed instead, and
`to_nats` converts their total.

A trial removes the rule at the position `source` and inserts the child before `target`. Only the
rules whose rows it changes are counted again.
"""

import math

import numpy as np

from bharal.data.bitsets import Words
from bharal.data.table import Floats
from bharal.rules import state
from bharal.rules.dataset import NO_CLASS, SQUARE_SUM, SUM, WEIGHT, Examples
from bharal.rules.state import DEFAULT_SLOT, NO_INDEX, RuleWorkspace
from bharal.runtime.kernels import bit_operations
from bharal.runtime.kernels.bit_operations import NO_BITS, ONE_BIT, count_set_bits, find_lowest_bit
from bharal.runtime.kernels.jit import Record, copy_into, inline_jitable, jitable, to_int64


@inline_jitable
def compute_cost(score: Record, null_cost: float, strictness: float, examples: Examples) -> float:
    """Return the cost of `score`. Complexity costs more as the data cost nears `null_cost`."""
    weights, config = examples.cost_weights, examples.config
    unexplained = min(score.data_cost / null_cost, 1.0)
    pure_noise = config.pure_noise_weight * unexplained**config.pure_noise_power
    noise_weight = weights.noise * (min(config.noise_slope * unexplained, 1.0) + pure_noise)
    complexity = score.complexity + strictness * weights.misleading * score.misleading_count
    data_cost = to_nats(score.data_cost, examples)
    return data_cost + complexity * (weights.complexity + strictness * noise_weight)


@inline_jitable
def to_nats(data_cost: float, examples: Examples) -> float:
    """Return `data_cost`, or if it is a squared error, the normal code length of that error."""
    if not examples.min_squared_error:
        return data_cost
    return examples.weight_sum / 2 * math.log1p(data_cost / examples.min_squared_error)


@inline_jitable
def _from_nats(nats: float, examples: Examples) -> float:
    if not examples.min_squared_error:
        return nats
    return examples.min_squared_error * math.expm1(2 * nats / examples.weight_sum)


@inline_jitable
def compute_chain_cost(chain: Record, strictness: float, examples: Examples) -> float:
    """Return the cost of the list in `chain`, at a `strictness` from 0 to 1."""
    total = chain.prefix_scores[chain.length + 1]
    return compute_cost(total, chain.null_cost, strictness, examples)


@jitable
def _measure_rule(rule: Record, examples: Examples) -> None:
    """Set the size and the complexity of `rule`."""
    weights, config = examples.cost_weights, examples.config
    size, interval_count, code_length = 0, 0.0, 1.0
    for index in range(rule.length):
        attribute, bits = examples.attributes[rule.attributes[index]], rule.bits[index]
        literal_count, missing_bit = _count_literals(attribute, bits), bits & ONE_BIT
        size += literal_count
        interval_count += attribute.is_ordered and literal_count == 2
        interval_count += config.missing_interval_fraction * missing_bit * (bits > ONE_BIT)
        factor = config.condition_fraction + config.literal_fraction * literal_count
        code_length += attribute.code_length * factor + config.missing_code_length * missing_bit
        code_length += config.present_code_length * (bits | ONE_BIT == attribute.domain)
        code_length -= config.order_discount * math.log(index + 1)
    complexity = weights.code_length * code_length + weights.literal * size
    rule.size, rule.complexity = size, complexity + weights.interval * interval_count


@inline_jitable
def _count_literals(attribute: Record, bits: np.uint64) -> int:
    """Return the `Condition.size` of the condition `bits` on `attribute`."""
    value_count = count_set_bits(bits >> ONE_BIT)
    if attribute.is_ordered and value_count:
        ends = bit_operations.make_bit_mask(1), bit_operations.make_bit_mask(attribute.value_count)
        return max(1, 2 - count_set_bits(bits & ends[0]) - count_set_bits(bits & ends[1]))
    return max(1, min(value_count, attribute.value_count - value_count))


@inline_jitable
def _compute_log_loss(counts: Floats, examples: Examples) -> float:
    """Return the code length in nats of the labels of one rule, whose class `counts` are given."""
    omitted, total, log_loss = examples.cost_weights.leave_one_out, 0.0, 0.0
    for label in range(len(counts)):
        weight = counts[label]
        if weight:
            total += weight
            prior = (examples.base_rates[label] + 1 / len(counts)) / 2
            log_loss -= weight * math.log(max(weight - omitted, 0.0) + prior)
    return log_loss + total * math.log(max(total - omitted, 0.0) + 1)


@inline_jitable
def _compute_squared_error(moments: Floats, examples: Examples) -> float:
    """Return one rule's squared error, if its mean has one more row at the overall mean of 0."""
    omitted = min(examples.cost_weights.leave_one_out, moments[WEIGHT])
    divisor = moments[WEIGHT] - omitted + 1
    # A row with the value y has the residual factor*y - offset.
    factor, offset = 1 + omitted / divisor, moments[SUM] / divisor
    error = factor * (factor * moments[SQUARE_SUM] - 2 * offset * moments[SUM])
    return max(error + moments[WEIGHT] * offset * offset, 0.0)


@inline_jitable
def _compute_error_cost(counts: Floats, examples: Examples) -> float:
    weights, total, correct = examples.cost_weights, 0.0, 0.0
    for label in range(len(counts)):
        total += counts[label] * examples.error_costs[label]
        correct = max(correct, counts[label] * examples.error_costs[label])
    # Any split lowers the observed errors by chance, so they are weighted by the precision.
    discount = correct / total if weights.leave_one_out and total else 1.0
    return weights.error * discount * (total - correct)


@inline_jitable
def _is_misleading(decided: Floats, covered: Floats, examples: Examples) -> bool:
    """Return whether a rule with the class counts `decided` is false on its `covered` rows."""
    label = _find_best_class(decided, examples)
    if _find_best_class(covered, examples) != label:
        return True
    alone, in_list = covered[label] / _sum_counts(covered), decided[label] / _sum_counts(decided)
    return is_overstated(alone, in_list, examples.base_rates[label], examples.config)


@inline_jitable
def is_overstated(alone: float, in_list: float, base_rate: float, config: Record) -> bool:
    """Return whether a rule's precision `in_list` is well above its precision `alone`."""
    if alone < base_rate:
        return base_rate < in_list or alone < in_list - config.rare_precision_tolerance
    return alone < in_list - config.precision_tolerance


@inline_jitable
def _is_feasible(counts: Floats, examples: Examples) -> bool:
    """Return whether a rule with the class `counts` satisfies the user's constraints."""
    _, positive, min_precision, min_coverage = examples.constraints
    if positive == NO_CLASS and not min_precision and not min_coverage:
        return True
    coverage, label = 0.0, _find_best_class(counts, examples)
    for index in range(len(counts)):
        coverage += counts[index] * examples.sampling_weights[index]
    if positive != NO_CLASS:
        if label != positive and not min_precision:
            return False
        label = positive
    correct = counts[label] * examples.sampling_weights[label]
    return coverage >= min_coverage and correct >= min_precision * coverage


@inline_jitable
def _find_best_class(counts: Floats, examples: Examples) -> int:
    best_label, best_gain = 0, 0.0
    for label in range(len(counts)):
        gain = counts[label] * examples.error_costs[label]
        if gain > best_gain:
            best_label, best_gain = label, gain
    return best_label


@inline_jitable
def _sum_counts(counts: Floats) -> float:
    total = 0.0
    for label in range(len(counts)):
        total += counts[label]
    return total


@jitable
def compute_cover(workspace: RuleWorkspace, slot: int, examples: Examples) -> None:
    """Find the rows that the rule in `slot` matches, and its size and complexity."""
    rule, cover, matched = workspace.chain.rules[slot], workspace.covers[slot], workspace.remaining
    copy_into(examples.all_rows, cover)
    for index in range(rule.length):
        offset, bits = examples.attributes[rule.attributes[index]].offset, rule.bits[index]
        # A run of ones matches the rows below its end, less the rows below its start.
        edges = bits ^ (bits << ONE_BIT)
        copy_into(examples.cumulative_sets[offset + find_lowest_bit(edges)], matched)
        for _ in range(count_set_bits(edges) - 1):
            edges &= edges - ONE_BIT
            lower_rows = examples.cumulative_sets[offset + find_lowest_bit(edges)]
            for word in range(len(cover)):
                matched[word] ^= lower_rows[word]
        for word in range(len(cover)):
            cover[word] &= matched[word]
    _count_intersection(cover, cover, examples, workspace.cover_counts[slot])
    _measure_rule(rule, examples)


@jitable
def score_trial(
    workspace: RuleWorkspace, examples: Examples, source: int, target: int, limit: float
) -> float:
    """Return the cost of a trial, or infinity as soon as that must exceed `limit`."""
    chain, remaining, trial = workspace.chain, workspace.remaining, workspace.chain.trial
    child, has_child = chain.order[chain.length], _has_child(chain, source)
    first, last = target if source == NO_INDEX else min(source, target), max(source, target)
    if has_child:
        compute_cover(workspace, child, examples)
    chain.evaluations += 1
    chain.change_count = chain.violation_count = 0
    _copy_score(chain.prefix_scores[first], trial)
    copy_into(workspace.undecided[first], remaining)
    complexity = 0.0  # it is known in advance, so it counts against the limit from the start
    for position in range(chain.length + has_child):
        complexity += (position != source) * chain.rules[chain.order[position]].complexity
    limit = _from_nats(limit - examples.cost_weights.complexity * complexity, examples)

    for position in range(first, chain.length + 1):
        if position == target and has_child:
            _rescore_rule(workspace, child, examples)
        if position == source:
            continue
        slot = chain.order[position] if position < chain.length else DEFAULT_SLOT
        cover = workspace.covers[slot]
        differs, differs_in_cover = _compare_sets(remaining, workspace.undecided[position], cover)
        if not differs and position >= last:
            _add_unchanged_suffix(chain, position)
            break
        if differs_in_cover:
            _rescore_rule(workspace, slot, examples)
            if trial.data_cost > limit:
                return math.inf
        else:
            _add_scores(trial, chain.scores[slot], trial)
            _subtract_set(remaining, cover, remaining)
    chain.violation_count += trial.size > examples.constraints.max_size
    return compute_cost(trial, chain.null_cost, chain.strictness, examples)


@jitable
def accept_trial(workspace: RuleWorkspace, examples: Examples, source: int, target: int) -> None:
    """Make the last trial the current list. A removed rule's slot holds the next child."""
    chain, order, undecided = workspace.chain, workspace.chain.order, workspace.undecided
    for index in range(chain.change_count):
        _copy_score(chain.trial_scores[index], chain.scores[chain.trial_slots[index]])
    first = target if source == NO_INDEX else min(source, target)
    if _has_child(chain, source):
        for index in range(chain.length, target, -1):
            order[index], order[index - 1] = order[index - 1], order[index]
        chain.length += 1
        source += source >= target
    if source != NO_INDEX:
        chain.length -= 1
        for index in range(source, chain.length):
            order[index], order[index + 1] = order[index + 1], order[index]
    sums = chain.prefix_scores
    for index in range(first, chain.length):
        _subtract_set(undecided[index], workspace.covers[order[index]], undecided[index + 1])
        _add_scores(sums[index], chain.scores[order[index]], sums[index + 1])
    _add_scores(sums[chain.length], chain.scores[DEFAULT_SLOT], sums[chain.length + 1])
    chain.cost = compute_chain_cost(chain, chain.strictness, examples)


@jitable
def load_hypothesis(workspace: RuleWorkspace, examples: Examples, hypothesis: Record) -> None:
    """Load `hypothesis` into a new `workspace`, without the rules that violate a constraint."""
    chain, no_source = workspace.chain, to_int64(NO_INDEX)
    for slot in range(state.SLOT_COUNT):
        chain.order[slot] = slot
    copy_into(examples.all_rows, workspace.covers[DEFAULT_SLOT])
    copy_into(examples.all_rows, workspace.undecided[0])
    copy_into(examples.all_rows, workspace.remaining)
    _rescore_rule(workspace, chain.order[DEFAULT_SLOT], examples)
    chain.null_cost = max(chain.trial.data_cost, 1e-300)
    accept_trial(workspace, examples, no_source, chain.length)
    for position in range(hypothesis.length):
        state.copy_rule(hypothesis.rules[position], chain.rules[chain.order[chain.length]])
        score_trial(workspace, examples, no_source, chain.length, math.inf)
        if not chain.violation_count:
            accept_trial(workspace, examples, no_source, chain.length)
    chain.evaluations = 0


@jitable
def store_hypothesis(chain: Record, examples: Examples, hypothesis: Record) -> None:
    """Write the list in `chain` to `hypothesis`, with its cost at full strictness."""
    for position in range(chain.length):
        state.copy_rule(chain.rules[chain.order[position]], hypothesis.rules[position])
    _copy_score(chain.prefix_scores[chain.length + 1], hypothesis.score)
    hypothesis.length, hypothesis.cost = chain.length, compute_chain_cost(chain, 1.0, examples)
    hypothesis.unexplained_fraction = hypothesis.score.data_cost / chain.null_cost


@jitable
def _rescore_rule(workspace: RuleWorkspace, slot: int, examples: Examples) -> None:
    """Score the rule in `slot` on the trial's remaining rows, and remove those that it decides."""
    chain, counts, remaining = workspace.chain, workspace.decided_counts, workspace.remaining
    rule, score = chain.rules[slot], chain.trial_scores[chain.change_count]
    chain.trial_slots[chain.change_count] = slot
    chain.change_count += 1
    _count_intersection(remaining, workspace.covers[slot], examples, counts)
    _subtract_set(remaining, workspace.covers[slot], remaining)
    score.complexity, score.size, score.misleading_count = rule.complexity, rule.size, 0
    if examples.min_squared_error:
        score.log_loss = score.data_cost = _compute_squared_error(counts, examples)
    else:
        score.log_loss = _compute_log_loss(counts, examples)
        score.data_cost = score.log_loss + _compute_error_cost(counts, examples)
        if slot != DEFAULT_SLOT:
            score.misleading_count = _is_misleading(counts, workspace.cover_counts[slot], examples)
    if slot != DEFAULT_SLOT:
        chain.violation_count += not _is_feasible(counts, examples)
    _add_scores(chain.trial, score, chain.trial)


@inline_jitable
def _count_intersection(a: Words, b: Words, examples: Examples, counts: Floats) -> None:
    """Set `counts` to the weight of the rows in both `a` and `b`, by class."""
    for label in range(len(counts)):
        counts[label] = 0.0
    for index in range(len(examples.strata)):
        stratum, row_count = examples.strata[index], 0
        for word in range(np.uint64(stratum.start), np.uint64(stratum.stop)):
            row_count += count_set_bits(a[word] & b[word])
        if row_count:
            for label in range(np.uint64(stratum.start_class), np.uint64(stratum.stop_class)):
                counts[label] += row_count * examples.masses[np.uint64(index), label]


@inline_jitable
def _compare_sets(a: Words, b: Words, mask: Words) -> tuple[bool, bool]:
    """Return whether `a` and `b` differ, and whether they differ within `mask`."""
    difference = masked_difference = NO_BITS
    for word in range(len(a)):
        difference |= a[word] ^ b[word]
        masked_difference |= (a[word] ^ b[word]) & mask[word]
    return difference != NO_BITS, masked_difference != NO_BITS


@inline_jitable
def _subtract_set(a: Words, b: Words, out: Words) -> None:
    for word in range(len(a)):
        out[word] = a[word] & ~b[word]


@inline_jitable
def _add_scores(a: Record, b: Record, out: Record) -> None:
    out.log_loss, out.data_cost = a.log_loss + b.log_loss, a.data_cost + b.data_cost
    out.complexity, out.size = a.complexity + b.complexity, a.size + b.size
    out.misleading_count = a.misleading_count + b.misleading_count


@inline_jitable
def _copy_score(score: Record, out: Record) -> None:
    out.log_loss, out.data_cost, out.complexity = score.log_loss, score.data_cost, score.complexity
    out.size, out.misleading_count = score.size, score.misleading_count


@inline_jitable
def _add_unchanged_suffix(chain: Record, position: int) -> None:
    """Add the current list's scores from `position` on to the trial's."""
    total, prefix = chain.prefix_scores[chain.length + 1], chain.prefix_scores[position]
    chain.trial.log_loss += total.log_loss - prefix.log_loss
    chain.trial.data_cost += total.data_cost - prefix.data_cost
    chain.trial.complexity += total.complexity - prefix.complexity
    chain.trial.size += total.size - prefix.size
    chain.trial.misleading_count += total.misleading_count - prefix.misleading_count


@inline_jitable
def _has_child(chain: Record, source: int) -> bool:
    """Return whether the trial inserts the child, which needs a condition and a free slot."""
    has_free_slot = chain.length - (source != NO_INDEX) < state.MAX_RULE_COUNT
    return has_free_slot and chain.rules[chain.order[chain.length]].length > 0
