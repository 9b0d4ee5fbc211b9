"""Simulated annealing of a combinatorial space, with adaptive penalties and delayed acceptance.

Each child is the end of a short Markov chain on the additive models, which costs no evaluation.
Its scores then accept or reject it by what the models did not predict. The chains grow while their
children are accepted, and shrink to one move, which is plain annealing, where the models fail.

A constraint that is no sum over features and pairs of them is opaque: only a child's scores reveal
it.

Each constraint has a penalty weight, which rises while it is violated and falls while all hold. So
the parent may be infeasible. If a precheck withholds its value, the predicted one is used.
"""

import math
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.optimize.cache import EvaluationCache, Hashes, find_slot, hash_candidate
from bharal.optimize.config import to_record_array
from bharal.optimize.context import Context
from bharal.optimize.genome import GeneKind
from bharal.optimize.methods import additive_model, moves
from bharal.optimize.methods.additive_model import (
    NO_PARTNER,
    ConstraintModel,
    ObjectiveModel,
    advance_constraints,
    learn_difference,
    measure_violation,
    predict_move,
    replace_feature,
    update_scale,
)
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch
from bharal.optimize.methods.moves import (
    SUMMARY_SIZE,
    Integers,
    MoveGenerator,
    apply_move,
    draw_move,
    record_move,
    update_move_weights,
)
from bharal.optimize.scores import MAX_SAFE_VALUE, WORST_FEASIBLE_KEY, Scores, pad_columns
from bharal.runtime.kernels.jit import Record, as_reference, copy_into, jitable, kernel
from bharal.runtime.kernels.rng import RandomState, draw_exponential, draw_state

_STATE_FIELDS = (
    "value",  # of the parent, to be minimized
    "is_predicted",  # whether that value is only a prediction
    "anchor_value",  # of the latest parent that was scored, or NaN
    "best_value",  # of the best feasible trial
    "record_value",  # the same, or a lower prediction in this generation
    "temperature",  # 0 until two scores have differed
    "uphill_rate",  # the target fraction of steps that accept a worse value
    "uphill_count",  # such steps in this generation
    "trial_count",  # steps in this generation that the penalties alone would accept
    "step_count",  # all steps in this generation
    "new_fraction",  # of this generation's children that are not in the cache
    "steps_since_update",  # of the additive constraints' weights
    "max_step_count",  # for one child
    "move_count",  # the accepted moves that make a child
    "acceptance_rate",  # of children, as a moving average
    "winner_rank",  # of the child that has replaced the parent in this generation
    "is_trusted",  # whether it is so high that each child continues the last one's chain
    "has_probed_values",  # whether the probes gave the objective's terms
    "has_prechecks",
    "inequality_count",
    "violated_count",  # of the additive constraints, at `current`
    "predicted_value",  # at `current`
)
# A child's metadata, after its last move's summary. It is accepted if its value plus the penalty of
# the constraints that are not additive is at most its `_LEVEL`.
_LEVEL, _PREDICTED, _MOVE_COUNT, _TRIAL_COUNT, _RANK, _METADATA_SIZE = range(
    SUMMARY_SIZE, SUMMARY_SIZE + 6
)
_PARENT, _CURRENT, _ANCHOR = range(3)  # the rows of `Annealer.genes`; `values` has the first two
_EMPTY_CACHE = EvaluationCache()


class Annealer(NamedTuple):
    """The state that all rounds of annealing share."""

    config: Record  # an array of one record
    state: Record  # likewise
    genes: Integers
    values: Floats  # of the constraints
    moves: MoveGenerator
    objective: ObjectiveModel
    constraints: ConstraintModel
    rng: RandomState


def create_annealer(
    context: Context, genes: Genes, base: Floats, terms: Floats, split: int
) -> Annealer:
    """The constraints have the values `base` at `genes`. The first `split` are inequalities."""
    config, genome = context.config.discrete, context.genome
    tolerance = context.tolerances.absolute or 0
    state = np.zeros(1, [(name, np.float64) for name in _STATE_FIELDS])
    state["anchor_value"], state["best_value"] = math.nan, math.inf
    state["move_count"], state["acceptance_rate"] = 1, config.target_acceptance_rate
    state["max_step_count"] = config.min_step_count
    state["has_prechecks"], state["inequality_count"] = context.has_prechecks, split
    # A model that has not seen most features would hide good moves, but prechecks need one.
    limit = config.max_exploration_fraction * context.estimate_total_evaluations()
    limit = math.inf if len(base) or len(terms) else limit / config.min_rows_per_feature
    objective = additive_model.create_objective_model(genome, config, limit)
    return Annealer(
        to_record_array(config),
        state,
        np.tile(genes.astype(np.int64), (3, 1)),
        np.tile(np.nan_to_num(base), (2, 1)),
        moves.create_move_generator(genome.layout, config.history_length * genome.width),
        objective,
        additive_model.create_constraint_model(base, terms, split, tolerance),
        draw_state(context.rng),
    )


def start_from_best(context: Context) -> None:
    """Make the best trial the parent."""
    genes, keys, scores = context.trials.best
    metadata = np.zeros((1, _METADATA_SIZE))
    metadata[0, [_LEVEL, _RANK]] = math.inf
    _tell_annealer(context, ScoredBatch(genes, metadata, keys, scores))


def _tell_annealer(context: Context, scored: ScoredBatch) -> None:
    """Pass on `scored`, to a new annealer if there is none or if it has too few constraints."""
    genes, metadata, keys, scores = scored
    is_new, sign, annealer = scores is not None, context.trials.sign, context.hints.annealer
    if scores is None:  # from the cache, which has the values of feasible candidates only
        scores = Scores.from_values(np.where(keys < WORST_FEASIBLE_KEY, sign * keys, np.nan))
    if annealer and _select_parent(
        annealer, genes.astype(np.int64), metadata, scores[:4], sign, is_new
    ):
        return
    parent, table, split = genes[0], np.empty((1, 0)), 0
    if annealer:  # keep the sums over single features, whose values are the first row of `table`
        model, split = annealer.constraints, int(annealer.state["inequality_count"][0])
        parent, table = annealer.genes[_PARENT], np.zeros((len(model.starts), len(model.columns)))
        rows = np.arange(1, len(table)).repeat(np.diff(model.starts))
        table[0], table[rows, model.column_indices] = annealer.values[_PARENT], model.terms
        table[0, model.columns["is_additive"] == 0] = np.nan
        table[0, model.column_indices[model.partners[:, 0] != NO_PARTNER]] = np.nan
    inequalities = pad_columns(table[:, :split], scores.constraints.shape[1])
    table = np.hstack([inequalities, pad_columns(table[:, split:], scores.equalities.shape[1])])
    split = inequalities.shape[1]
    context.hints.annealer = create_annealer(context, parent, table[0], table[1:], split)
    start_from_best(context)


def has_step_limit(context: Context) -> bool:
    """Return whether the budget counts only evaluations, so that it does not bound the steps."""
    return context.budget.seconds is None and not context.has_default_budget


def has_used_all_steps(context: Context) -> bool:
    """Return whether a run with a limit of `total_step_count` steps has reached it."""
    config = context.config.discrete
    step_count = context.hints.annealing_work * config.steps_per_evaluation
    return has_step_limit(context) and step_count >= config.total_step_count


class DiscreteAnnealing(Method):
    """One round, which starts hot from the best trial and cools over `budget` units of work.

    A unit of work is a child, or `steps_per_evaluation` steps of a chain. The round also cools in
    step with what remains of the run's own budget.
    """

    allows_repair = False

    def __init__(self, context: Context, budget: float) -> None:
        config = context.config.discrete
        super().__init__(context, context.round_to_batches(config.min_generation_size), budget)
        self.initial_work = context.hints.annealing_work
        self.initial_fraction = min(context.compute_used_fraction(), 1 - 1e-9)
        self.generation, self.has_returned = 0, False
        start_from_best(context)

    def is_useful(self, context: Context) -> bool:
        """Return whether there is a constraint, or a model of the objective that may be of use.

        Where the model fails, the moves still help to keep counts and to avoid duplicates. So it
        gives way only on bits, and only to one round of plain annealing.
        """
        objective, config = context.hints.annealer.objective, context.config.discrete
        encoding = objective.summary["encoding"][0]
        fit = objective.fits[encoding]
        has_failed = (
            fit["count"] > config.exploration_factor * fit["feature_count"]
            and fit["error"] > config.max_error_fraction * fit["actual_square"]
            and not context.hints.has_annealed_plainly
            and (context.genome.kinds == GeneKind.BIT).all()
        )
        return context.has_constraints or bool(encoding >= 0 and not has_failed)

    def count_spent(self, context: Context) -> float:
        return context.hints.annealing_work - self.initial_work

    def propose(self, context: Context, size: int) -> Proposal:
        if self.generation % context.config.discrete.cooling_interval == 0:
            self._update_schedule(context)
            self.is_done = not self.is_useful(context)
        self.generation += 1
        children = np.empty((size, context.genome.width), np.int64)
        metadata, cache = np.empty((size, _METADATA_SIZE)), context.cache or _EMPTY_CACHE
        context.hints.annealing_work += _make_children(
            context.hints.annealer, cache.hashes, cache.table, children, metadata
        )
        return children.astype(context.genome.dtype), metadata

    def tell(self, context: Context, scored: ScoredBatch | None, duplicate_count: int = 0) -> None:
        resolved_count = duplicate_count + (len(scored.genes) if scored else 0)
        self.pending_count -= resolved_count
        if scored:
            self.update(context, scored)

    def update(self, context: Context, scored: ScoredBatch) -> None:
        _tell_annealer(context, scored)

    def _update_schedule(self, context: Context) -> None:
        """Set the target rate of uphill steps and the effort, by the progress of the round."""
        config, annealer = context.config.discrete, context.hints.annealer
        state, width, used = annealer.state, context.genome.width, context.compute_used_fraction()
        progress = (used - self.initial_fraction) / (1 - self.initial_fraction)
        progress = min(max(progress, self.count_spent(context) / self.budget), 1)
        rate = config.uphill_linear / width + config.uphill_quadratic / width**2
        rate = min(rate, config.max_uphill_rate)
        state["uphill_rate"] = rate * config.cooling_ratio**progress

        summary = annealer.objective.summary[0]
        fit = annealer.objective.fits[summary["encoding"]]
        needs_rows = fit["count"] < config.exploration_factor * fit["feature_count"]
        can_explore = not state["has_probed_values"] and used < config.max_exploration_fraction
        annealer.moves.move["is_exploring"] = needs_rows and can_explore

        step_count: float = min(config.steps_per_gene * width, config.max_step_count)
        if has_step_limit(context) and used:
            step_count = min(step_count, config.total_step_count * used / context.trials.row_count)
            step_count *= not has_used_all_steps(context)  # duplicates may have used them up
        state["max_step_count"] = max(step_count, config.min_step_count)
        # Only one child becomes the parent, unless each continues the last one's chain.
        min_size, max_size = config.min_generation_size, config.max_generation_size
        size = config.accepted_child_count / max(state["acceptance_rate"][0], 1 / max_size)
        size = max_size if state["is_trusted"] else min(max(size, min_size), max_size)
        self.generation_size = context.round_to_batches(size)
        if progress > config.return_progress and not self.has_returned:
            self.has_returned = True
            start_from_best(context)


# Making children


@kernel
def _make_children(
    annealers: Annealer, hashes: Hashes, table: Floats, children: Integers, metadata: Floats
) -> float:
    """Fill `children` and their `metadata`, and return the work that they took."""
    annealer = as_reference(annealers)
    state, config = annealer.state[0], annealer.config[0]
    _adapt_to_generation(annealer)
    is_trusted = state.is_trusted > 0
    penalty = _compute_penalty(annealer, annealer.values[_PARENT])
    for row in range(len(children)):
        stop, entry = state.step_count + state.max_step_count, metadata[row]
        trial_count = state.trial_count
        for _ in range(config.max_redraw_count):
            if not is_trusted or row == 0:  # else assume that the last child will be accepted
                _reset_current(annealer)
            _run_chain(annealer, stop, penalty * (row % 2), is_trusted, children[row], entry)
            entry[_LEVEL] += penalty
            entry[_RANK] = row if is_trusted else math.nan
            slot = find_slot(hashes, hash_candidate(children[row]))
            is_useful = not hashes[slot] or (
                not is_trusted and state.value != table[slot, 0] <= entry[_LEVEL]
            )
            if is_useful or state.step_count >= stop:
                break
        entry[_TRIAL_COUNT] *= state.trial_count - trial_count
        state.new_fraction += (hashes[slot] == 0) / len(children)
    return float(len(children) + state.step_count / config.steps_per_evaluation)


@jitable
def _reset_current(annealer: Annealer) -> None:
    state, columns = annealer.state[0], annealer.constraints.columns
    copy_into(annealer.genes[_PARENT], annealer.genes[_CURRENT])
    state.predicted_value, state.violated_count = state.value, 0
    for index in range(len(columns)):
        value = annealer.values[_CURRENT, index] = annealer.values[_PARENT, index]
        is_violated = measure_violation(columns[index], value) > 0
        state.violated_count += is_violated and columns[index].is_additive > 0


@jitable
def _run_chain(
    annealer: Annealer, stop: float, refund: float, is_trusted: bool, child: Integers, entry: Floats
) -> None:
    """Advance `current` by Metropolis steps on the models, until it is worth an evaluation.

    If no step is accepted by the step count `stop`, `child` has the move that came nearest.
    """
    state, config, rng = annealer.state[0], annealer.config[0], annealer.rng
    genes, temperature = annealer.genes[_CURRENT], state.temperature or config.initial_scale
    unit = annealer.objective.summary[0].scale or 1.0
    allowance = config.error_allowance * annealer.objective.summary[0].error
    is_guided = state.move_count > config.max_unguided_move_count or is_trusted
    allowance = (0.0 if is_guided else allowance) + refund
    needs_feasible = is_trusted or state.has_prechecks > 0
    move_count, overdraft, best_margin, best_rng = 0.0, 0.0, -math.inf, rng[0]
    leftover, halfway = 0.0, (state.step_count + stop) / 2
    while state.step_count < stop:
        _count_step(annealer)
        saved_rng = rng[0]
        draw_move(annealer.moves, genes, config, rng)
        change = predict_move(annealer.objective, annealer.moves, genes)
        delta = change + unit * _add_edits(annealer, False)
        margin = temperature * draw_exponential(rng) - delta
        state.trial_count += margin + change >= 0
        if margin + allowance < 0:
            _add_edits(annealer, True)
            if margin > best_margin:
                best_margin, best_rng = margin, saved_rng
            continue
        apply_move(annealer.moves, genes)
        state.predicted_value += change
        move_count += 1
        if is_guided and margin >= 0:
            _count_uphill(annealer, min(change, delta), annealer.objective.summary[0].error)
        allowance = 0.0
        overdraft += max(-margin, 0.0)
        leftover = max(margin + (min(delta, 0.0) if move_count > 1 else 0.0), 0.0)
        copy_into(annealer.moves.summary, entry)
        if is_trusted and change:
            record_move(annealer.moves, entry, abs(change))
        is_due = move_count + 1 > state.move_count or state.step_count >= halfway
        if state.predicted_value < state.record_value and not state.violated_count:
            state.record_value, is_due = state.predicted_value, is_due or is_guided
        if is_due and not (needs_feasible and state.violated_count):
            break
    copy_into(genes, child)
    entry[_PREDICTED], entry[_LEVEL] = state.predicted_value, leftover - overdraft
    entry[_MOVE_COUNT], entry[_TRIAL_COUNT] = move_count, not is_guided
    if not move_count:
        saved_rng, rng[0] = rng[0], best_rng
        draw_move(annealer.moves, genes, config, rng)
        entry[_PREDICTED] += predict_move(annealer.objective, annealer.moves, genes)
        entry[_LEVEL], rng[0] = best_margin, saved_rng
        copy_into(annealer.moves.summary, entry)
        apply_move(annealer.moves, child)
    entry[_LEVEL] += entry[_PREDICTED]


@jitable
def _count_uphill(annealer: Annealer, change: float, noise: float) -> None:
    """Count an accepted `change`. One below the temperature counts less, and not within `noise`."""
    state, config = annealer.state[0], annealer.config[0]
    if state.temperature < change < config.max_uphill_ratio * state.temperature:
        state.uphill_count += 1
    elif (
        noise + config.min_scale * annealer.objective.summary[0].scale < change <= state.temperature
    ):
        # Far smaller changes mean that the objective has a finer scale, as under a large penalty.
        is_tiny = not noise and change < config.tiny_uphill_ratio * state.temperature
        state.uphill_count += config.tiny_uphill_weight if is_tiny else config.small_uphill_weight


@jitable
def _count_step(annealer: Annealer) -> None:
    state, config = annealer.state[0], annealer.config[0]
    state.step_count += 1
    state.steps_since_update += 1
    size = max(annealer.genes.shape[1], annealer.values.shape[1])
    if state.steps_since_update >= config.weight_interval * size:
        state.steps_since_update = 0
        _update_weights(annealer, annealer.values[_CURRENT], True)


@jitable
def _add_edits(annealer: Annealer, is_undo: bool) -> float:
    """Add the latest move's effect to the constraints, or undo it. Return that on the penalty."""
    penalty, edits, genes = 0.0, annealer.moves.edits, annealer.genes[_CURRENT]
    edit_count = annealer.moves.move[0].edit_count if len(annealer.constraints.terms) else 0
    for edit in range(edit_count):  # a pair's term depends on the earlier edits
        index, value = edits[edit, 0], edits[edit, 1]
        offset = annealer.objective.offsets[0, index]
        old, new = (value, genes[index]) if is_undo else (genes[index], value)
        features = offset + old, offset + new
        change = replace_feature(annealer.constraints, features, genes, annealer.values[_CURRENT])
        penalty += change[0]
        annealer.state[0].violated_count += change[1]
        genes[index], edits[edit, 1] = value, genes[index]
    for edit in range(edit_count):
        index = edits[edit, 0]
        genes[index], edits[edit, 1] = edits[edit, 1], genes[index]
    return penalty


# Adaptation


@jitable
def _compute_penalty(annealer: Annealer, values: Floats) -> float:
    """Return the penalty of the constraints that are not additive, if they have these `values`."""
    total = 0.0
    for index in range(len(values)):
        column = annealer.constraints.columns[index]
        violation = measure_violation(column, values[index])
        if violation and not column.is_additive:
            column.scale = column.scale or violation
            total += column.weight / column.scale * violation
    return float(total * (annealer.objective.summary[0].scale or 1.0))


@jitable
def _update_weights(annealer: Annealer, values: Floats, is_additive: bool) -> None:
    """Among the additive constraints, or the others, raise the violated or else lower all."""
    state, config, columns = annealer.state[0], annealer.config[0], annealer.constraints.columns
    is_feasible = True
    rate = config.weight_rate if is_additive else config.opaque_weight_rate
    for index in range(len(columns)):
        column = columns[index]
        if bool(column.is_additive) == is_additive and measure_violation(column, values[index]):
            column.weight, is_feasible = min(column.weight * (1 + rate), config.max_weight), False
    ratio = config.weight_decay_ratio if is_additive else config.opaque_decay_ratio
    if state.has_prechecks and not annealer.objective.summary[0].is_precise:
        ratio = config.unguided_decay_ratio  # a poor prediction is no guide while infeasible
    decay = rate * ratio
    for index in range(len(columns) if is_feasible else 0):
        if bool(columns[index].is_additive) == is_additive:
            columns[index].weight = max(columns[index].weight * (1 - decay), config.min_weight)


@jitable
def _adapt_to_generation(annealer: Annealer) -> None:
    """Update the temperature and the weights by the last generation, and start a new one."""
    state, config, scale = (
        annealer.state[0],
        annealer.config[0],
        annealer.objective.summary[0].scale,
    )
    expected = state.uphill_rate * max(state.trial_count, 0.0)
    error = max((expected - state.uphill_count) / max(expected, 1.0), -config.max_rate_error)
    if state.new_fraction < config.min_new_fraction:  # the chain is frozen
        error = 1.0
    temperature = state.temperature * math.exp(config.temperature_gain * error)
    temperature = temperature or config.initial_scale * scale
    if annealer.moves.move[0].is_exploring:  # hot and unguided, to learn the objective's terms
        temperature, state.move_count, state.acceptance_rate = scale, 1.0, 0.0
    is_precise = annealer.objective.summary[0].is_precise > 0
    state.is_trusted = is_precise and state.acceptance_rate > config.trusted_acceptance_rate
    state.temperature = min(max(temperature, config.min_scale * scale), config.max_scale * scale)
    state.uphill_count = state.trial_count = state.step_count = state.new_fraction = 0
    state.winner_rank = -math.inf
    state.record_value = state.best_value - config.min_scale * scale
    _update_weights(annealer, annealer.values[_PARENT], False)
    update_move_weights(annealer.moves, config.credit_decay, config.weight_floor)


# Accepting children


@kernel
def _select_parent(
    annealers: Annealer,
    children: Integers,
    metadata: Floats,
    scores: tuple[Floats, Floats, Floats, Floats],
    sign: float,
    is_new: bool,
) -> bool:
    """Learn from `children`, and make the best accepted one the parent.

    Returns False, and does nothing, if `scores` has more constraints than the annealer.
    """
    annealer = as_reference(annealers)
    state, config, values = annealer.state[0], annealer.config[0], annealer.values[_CURRENT]
    split = int(state.inequality_count)
    if scores[2].shape[1] > split or scores[3].shape[1] > len(values) - split:
        return False
    for row in range(len(children)):
        child, entry, violation = children[row], metadata[row], scores[1][row]
        value = sign * scores[0][row, 0]
        is_scored, is_start = abs(value) < MAX_SAFE_VALUE, entry[_LEVEL] == math.inf
        is_valid = is_scored or (violation > 0 and math.isnan(value))
        is_valid |= math.isnan(state.anchor_value)  # so that it can leave a region that fails
        _read_constraints(annealer, child, scores[2][row], scores[3][row], violation <= 0)
        is_first = is_scored and math.isnan(state.anchor_value)
        if is_scored and is_new and not (is_first or is_start):
            pair, difference = (annealer.genes[_ANCHOR], child), value - state.anchor_value
            layout = annealer.moves.layout
            update_scale(
                annealer.objective, difference / max(entry[_MOVE_COUNT], 1.0) ** 0.5, config
            )
            learn_difference(annealer.objective, layout, pair, difference, config, annealer.rng)
        for column in annealer.constraints.columns[: len(values) * is_first]:
            column.weight = min(column.weight, config.max_initial_weight)
        if is_scored and violation <= 0:
            state.best_value = min(state.best_value, value)
        value = value if is_scored else entry[_PREDICTED]
        penalty = _compute_penalty(annealer, values)
        margin = entry[_LEVEL] - value - penalty
        is_accepted = is_first or is_start or (is_valid and margin >= 0)
        if is_new and not is_start:
            _record_outcome(annealer, entry, value, is_scored, is_accepted)
            state.trial_count -= entry[_TRIAL_COUNT] * (penalty > 0 and not is_accepted)
        rank = math.inf if is_first else margin if math.isnan(entry[_RANK]) else entry[_RANK]
        if is_accepted and rank >= state.winner_rank:
            state.winner_rank, state.value, state.is_predicted = rank, value, not is_scored
            copy_into(child, annealer.genes[_PARENT])
            copy_into(values, annealer.values[_PARENT])
            if is_scored:
                state.anchor_value = value
                copy_into(child, annealer.genes[_ANCHOR])
        elif is_scored and state.is_predicted:  # the error is partly in the parent's prediction
            state.value += config.correction_rate * (value - entry[_PREDICTED])
    return True


@jitable
def _read_constraints(
    annealer: Annealer,
    child: Integers,
    inequalities: Floats,
    equalities: Floats,
    is_feasible: bool,
) -> None:
    """Write the values at `child` to `current`. A mispredicted constraint becomes opaque."""
    model, values, genes = annealer.constraints, annealer.values[_CURRENT], annealer.genes[_CURRENT]
    copy_into(annealer.genes[_PARENT], genes)
    copy_into(annealer.values[_PARENT], values)
    offsets = annealer.objective.offsets[0]
    advance_constraints(model, annealer.moves.layout, offsets, genes, child, values)
    split = int(annealer.state[0].inequality_count)
    for index in range(len(values)):
        column, actual = model.columns[index], math.nan
        if index < len(inequalities) or 0 <= index - split < len(equalities):
            actual = inequalities[index] if index < split else equalities[index - split]
        if not math.isnan(actual):
            if abs(actual - values[index]) > column.tolerance:
                column.is_additive = False
            values[index] = min(max(actual, -MAX_SAFE_VALUE), MAX_SAFE_VALUE)
        if is_feasible and not column.is_additive:
            values[index] = 0


@jitable
def _record_outcome(
    annealer: Annealer, entry: Floats, value: float, is_scored: bool, is_accepted: bool
) -> None:
    """Adapt the chains' length to whether a child with this `value` `is_accepted`."""
    state, config = annealer.state[0], annealer.config[0]
    change, move_count = value - state.value, entry[_MOVE_COUNT]
    is_precise = annealer.objective.summary[0].is_precise > 0
    if is_accepted:
        if entry[_TRIAL_COUNT]:
            is_exact = is_scored and not state.is_predicted
            _count_uphill(
                annealer, change, 0.0 if is_exact else annealer.objective.summary[0].error
            )
        if change and math.isnan(entry[_RANK]):
            record_move(annealer.moves, entry, abs(change))
    if move_count:
        state.acceptance_rate += config.acceptance_average_rate * (
            is_accepted - state.acceptance_rate
        )
        error = is_accepted - config.target_acceptance_rate
        length = state.move_count * math.exp(config.length_gain * error)
        limit = state.max_step_count if is_precise else config.max_unguided_move_count
        state.move_count = max(
            min(length, limit if is_accepted else min(limit, 2 * move_count)), 1.0
        )
