"""The MAP-Elites loop: select a parent, mutate it, screen it on a few rows, score and archive it.

It also decides which of an offspring's parameters are free, and where their fit starts.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.formula.config import MapElitesConfig
from bharal.formula.scoring import structure_prior
from bharal.formula.scoring.description_length import fit_parameters, score_program
from bharal.formula.scoring.structure_prior import INFEASIBLE_COST, compute_structure_cost
from bharal.formula.search import archive
from bharal.formula.search.archive import CELL_COUNT, CELLS_PER_BIN, TEMPERED, UNTEMPERED, Archive
from bharal.formula.search.map_elites import builder as build
from bharal.formula.search.map_elites import generators, mutations
from bharal.formula.search.map_elites.builder import EVOLVED, FIXED, FREE
from bharal.inference import estimation
from bharal.inference.deviance import is_scale_free
from bharal.inference.fit_data import FitData, RowField, RowVector
from bharal.inference.levenberg_marquardt import SolverOptions
from bharal.inference.program import ADD, LEAF, MUL, NO_INDEX, POW, NodeOrigin, Program, scale_leaf
from bharal.inference.snapping import SnapCandidates
from bharal.inference.workspace import BLOCK_SIZE, FitContext, FitWorkspace
from bharal.runtime.kernels import elementary, jit
from bharal.runtime.kernels import rng as random
from bharal.runtime.kernels.jit import Record, copy_into, jitable
from bharal.runtime.kernels.rng import draw_bernoulli, draw_integer, draw_uniform

_IS_OUTER, _IS_COEFFICIENT, _IS_ANGLE = 1, 2, 4  # flags in a node's `scratch_bits`
_OUTER_LEAVES, _NEW_LEAVES, _ALL_LEAVES = 1, 2, 4  # flags in the `scope` of `_free_exponents`
_EXACT_VARIANCE_RATIO = 100  # a residual variance below this multiple of the floor is rounding


class EvolutionContext(NamedTuple):
    """The data and buffers of one step. Only `archive` outlives the step."""

    archive: Archive
    mutation: generators.MutationContext
    screening_data: FitData  # the rows on which every offspring is fitted
    scoring_data: FitData  # the rows on which a promising one is scored
    workspace: FitWorkspace
    prior: structure_prior.StructurePrior
    snap_candidates: SnapCandidates
    offspring: Program
    entry: Record  # the offspring's
    score: Record
    config: MapElitesConfig  # packed by `pack_config`


@jit.kernel
def evolve(context_value: EvolutionContext, work: float, migrants: Archive) -> None:
    """Insert `migrants` into the archive, then evolve it for `work`, about a nanosecond a unit."""
    context = jit.as_reference(context_value)
    context.workspace.status.work = 0.0
    for index in range(len(migrants.entries)):
        _insert_migrant(context, migrants.entries[index], migrants.programs[index])
    while context.workspace.status.work < work:
        _try_offspring(context)


@jitable
def _insert_migrant(context: EvolutionContext, migrant: Record, nodes: Program) -> None:
    """Score and archive `migrant`. One with no `screening_nll` skips screening."""
    noise, offspring = context.workspace.noise, context.offspring[: migrant.node_count]
    noise.variance_model, noise.allow_outliers = migrant.variance_model, migrant.allow_outliers
    context.entry.node_count = migrant.node_count
    context.mutation.state.row_count = min(context.screening_data.fields.shape[1], BLOCK_SIZE)
    copy_into(nodes[: migrant.node_count], offspring)
    generators.resample_template_parameters(context.mutation, offspring, 1.0, 0.0)
    _insert_offspring(context, migrant.screening_nll == math.inf, 1.0)


@jitable
def _try_offspring(context: EvolutionContext) -> None:
    entries, rng, config = context.archive.entries, context.mutation.rng, context.config
    context.workspace.status.work += config.offspring_work
    archive_index, skip_screening = TEMPERED, False
    is_large = context.scoring_data.weight_sum > config.tempered_row_count
    if is_large and draw_bernoulli(rng, config.untempered_probability):
        archive_index = UNTEMPERED
        skip_screening = draw_bernoulli(rng, config.skip_screening_probability)
    parent = archive.select_parent(entries, archive_index, rng, config)
    if not entries[parent].node_count or draw_bernoulli(rng, config.random_individual_probability):
        parent = NO_INDEX
    if not _create_offspring(context, parent):
        return
    if skip_screening:
        nll_threshold = _compute_scoring_threshold(context)
    else:
        nll_threshold = _compute_screening_threshold(context, archive_index, parent)
    if _fit_offspring(context, skip_screening, nll_threshold) < nll_threshold:
        row_count = math.inf  # the effective count: with fewer rows, more parameters snap
        if archive_index == TEMPERED and draw_bernoulli(rng, config.tempered_snap_probability):
            row_count = config.tempered_row_count / 2 ** (config.snap_octaves * draw_uniform(rng))
        temperature = min(row_count / context.screening_data.weight_sum, 1.0)
        _insert_offspring(context, skip_screening, temperature)


@jit.inline_always
def _make_fit(context: EvolutionContext, skip_screening: bool) -> FitContext:
    data = context.scoring_data if skip_screening else context.screening_data
    return FitContext(context.offspring[: context.entry.node_count], data, context.workspace)


@jitable
def _create_offspring(context: EvolutionContext, parent: int) -> bool:
    """Write `context.offspring` and choose its noise model. Return whether it is usable."""
    mutation, entry, noise = context.mutation, context.entry, context.workspace.noise
    rng, state, data, config = mutation.rng, mutation.state, context.screening_data, context.config
    state.row_count, noise.ignore_sign = min(data.fields.shape[1], BLOCK_SIZE), False
    state.anchor_row = row = draw_integer(rng, state.row_count)
    if parent == NO_INDEX:
        mutation.builder.node_count[0] = state.parent_node_count = state.donor_node_count = 0
        target = data.fields[RowField.TARGET, row]
        root = generators.create_random_individual(mutation, target / data.quadrature_weights[row])
        _emit_offspring(context, root, NO_INDEX, NO_INDEX)
        nodes = context.offspring[: entry.node_count]
        generators.resample_template_parameters(mutation, nodes, target, draw_uniform(rng) ** 2)
        noise.variance_model = draw_integer(rng, len(data.variance_models))
        noise.allow_outliers = draw_bernoulli(rng, config.initial_outliers_probability)
    else:
        elite = context.archive.entries[parent]
        entry.node_count, noise.variance_model = elite.node_count, elite.variance_model
        inherit_probability = config.inherit_outliers_probability
        noise.allow_outliers = elite.allow_outliers and draw_bernoulli(rng, inherit_probability)
        copy_into(context.archive.programs[parent][: elite.node_count], context.offspring)
        for index in range(elite.node_count):
            context.offspring[index].is_new = False
        if draw_bernoulli(rng, config.round_exponents_probability):
            _round_exponents(context.offspring[: elite.node_count], data.inputs)
        while _mutate_offspring(context) and draw_bernoulli(rng, config.repeat_probability):
            pass
        if draw_bernoulli(rng, config.variance_model_probability):
            noise.variance_model = draw_integer(rng, len(data.variance_models))
    nodes = context.offspring[: entry.node_count]
    max_size = config.offspring_size_ratio * context.prior.max_size + config.offspring_size_slack
    if not len(nodes) or structure_prior.estimate_printed_size(nodes, data.inputs) > max_size:
        return False
    cost = compute_structure_cost(nodes, context.prior, data.inputs)
    entry.structure_cost = cost % INFEASIBLE_COST
    archive.compute_descriptors(nodes, entry, config)
    return True


@jitable
def _emit_offspring(context: EvolutionContext, root: int, old: int, new: int) -> bool:
    """Write the program at `root`, with `new` in place of `old`. Return whether it fits."""
    builder = context.mutation.builder
    context.entry.node_count = build.emit_program(builder, (root, old, new), context.offspring)
    return context.entry.node_count > 0


@jitable
def _mutate_offspring(context: EvolutionContext) -> bool:
    """Apply one mutation. On failure, return False and leave the offspring empty."""
    mutation, config, fit = context.mutation, context.config, _make_fit(context, False)
    builder, rng, state = mutation.builder, mutation.rng, mutation.state
    editable_root, context.entry.node_count = _find_editable_root(fit.nodes), 0
    if editable_root == NO_INDEX or (
        mutation.primitives.has_template and draw_bernoulli(rng, config.resample_probability)
    ):
        target = fit.data.fields[RowField.TARGET, state.anchor_row]
        generators.resample_template_parameters(mutation, fit.nodes, target, draw_uniform(rng) ** 2)
        context.entry.node_count = len(fit.nodes)
        return True
    if not estimation.initialize_fit(fit) or estimation.compute_cost(fit) == math.inf:
        return False
    vectors, anchor = context.workspace.vectors, state.anchor_row
    residuals = vectors[RowVector.RESIDUAL][: state.row_count]
    for _ in range(draw_integer(rng, config.anchor_tournament_size)):
        row = draw_integer(rng, state.row_count)
        anchor = row if abs(residuals[row]) > abs(residuals[anchor]) else anchor
    residual = residuals[anchor] / vectors[RowVector.DERIVATIVE, anchor]
    residual /= fit.data.quadrature_weights[anchor]
    is_usable = editable_root == len(fit.nodes) - 1 and math.isfinite(residual)
    state.anchor_row, state.anchor_residual = anchor, residual if is_usable else 0.0

    builder.node_count[0] = 0
    root = build.load_program(builder, fit.nodes, state.arguments[:])
    mate = archive.select_parent(context.archive.entries, TEMPERED, rng, config)
    mate_nodes = context.archive.programs[mate][: context.archive.entries[mate].node_count]
    build.load_program(builder, mate_nodes, state.arguments[:])
    state.parent_node_count, state.donor_node_count = root + 1, builder.node_count[0]
    state.basis_size = NO_INDEX
    for _ in range(config.mutation_attempts):
        if len(mutation.primitives.inputs) and draw_bernoulli(rng, config.periodogram_probability):
            old, new = mutations.add_periodic_term(mutation, editable_root, residuals)
        else:
            old, new = mutations.mutate(fit, mutation, editable_root)
        if new != NO_INDEX:
            return _emit_offspring(context, root, old, new)
    return False


@jitable
def _get_best_length(entries: NDArray[np.void]) -> float:
    return entries[archive.find_best_index(entries, UNTEMPERED)].description_lengths[UNTEMPERED]


@jitable
def _compute_scoring_threshold(context: EvolutionContext) -> float:
    """Return the negative log-likelihood on the scoring data below which a cell may be won."""
    entries, entry = context.archive.entries, context.entry
    incumbent = entries[archive.find_replacement_index(entries, UNTEMPERED, entry)]
    max_length = _get_best_length(entries) + context.config.scoring_margin
    return min(incumbent.description_lengths[UNTEMPERED], max_length) - entry.structure_cost


@jitable
def _compute_screening_threshold(
    context: EvolutionContext, archive_index: int, parent: int
) -> float:
    """Return the negative log-likelihood on the screening data that the offspring must beat.

    It must improve on the cell that it competes for, far simpler elites, and a simpler parent.
    """
    entries, entry, config = context.archive.entries, context.entry, context.config
    incumbent = entries[archive.find_replacement_index(entries, archive_index, entry)]
    threshold, row_count = math.inf, context.scoring_data.weight_sum
    if incumbent.node_count:
        if archive_index == TEMPERED:
            row_count = min(config.tempered_row_count, row_count)
        saving = incumbent.structure_cost - entry.structure_cost
        threshold = incumbent.screening_nll + saving * context.screening_data.weight_sum / row_count
        threshold -= config.incumbent_margin
    slack = config.mean_complexity_slack * random.draw_exponential(context.mutation.rng)
    max_complexity = entry.complexity - slack
    if archive_index == TEMPERED:
        for index in range(CELL_COUNT, CELL_COUNT + entry.complexity_bin * CELLS_PER_BIN):
            if entries[index].complexity < max_complexity:
                threshold = min(threshold, entries[index].screening_nll)
    if parent != NO_INDEX and entry.complexity > entries[parent].complexity:
        growth = entry.complexity - entries[parent].complexity
        parent_threshold = entries[parent].screening_nll - config.parent_margin
        threshold = min(threshold, parent_threshold - config.parent_growth_rate * growth)
    return threshold


@jitable
def _fit_offspring(context: EvolutionContext, skip_screening: bool, nll_threshold: float) -> float:
    """Fit with some exponents free. Return the negative log-likelihood, penalized for those."""
    fit, rng, config = _make_fit(context, skip_screening), context.mutation.rng, context.config
    status, noise = context.workspace.status, context.workspace.noise
    keep_snapped = draw_bernoulli(rng, config.keep_snapped_probability)
    _free_coefficients(fit.nodes, keep_snapped, draw_bernoulli(rng, config.keep_angles_probability))
    if not estimation.initialize_fit(fit):
        return math.inf
    coefficient_count = status.parameter_count
    scope = random.draw_weighted_index(rng, config.exponent_scope_weights[:])
    _rescale_to_target(fit)
    _free_exponents(context.mutation, fit.nodes, scope)
    _fix_exponents_of_negative_bases(fit, config.sign_check_row_count)
    if not estimation.list_free_parameters(fit):
        return math.inf
    exponent_count = status.parameter_count - coefficient_count
    penalty = config.free_exponent_penalty + config.penalty_per_exponent * exponent_count
    penalty = penalty if exponent_count else 0.0
    is_signed = context.mutation.primitives.is_target_signed
    noise.ignore_sign = is_signed and draw_bernoulli(rng, config.ignore_sign_probability)
    status.geometric = draw_bernoulli(rng, config.geometric_step_probability)
    effort = 1 if skip_screening or _find_editable_root(fit.nodes) == NO_INDEX else 0
    max_steps, tolerance = config.solver_steps[effort], config.solver_tolerances[effort]
    damping = config.solver_dampings[effort] * fit.data.weight_sum
    options = SolverOptions(max_steps, nll_threshold - penalty, tolerance, damping)
    nll = estimation.run_levenberg_marquardt(fit, context.workspace.system, options)
    if noise.ignore_sign and nll < nll_threshold:
        noise.ignore_sign = False
        _rescale_to_target(fit)
    return nll + penalty


@jitable
def _insert_offspring(context: EvolutionContext, skip_screening: bool, temperature: float) -> None:
    """Snap the offspring's parameters at likelihood `temperature`, then score and archive it."""
    context.workspace.noise.ignore_sign, context.workspace.status.geometric = False, False
    for _ in range(2):
        is_valid = _snap_offspring(context, skip_screening, temperature)
        if not (is_valid and _score_offspring(context, skip_screening)):
            return
        max_length = _get_best_length(context.archive.entries) + context.config.resnap_margin
        is_elite = archive.insert_elite(context.archive, context.entry, context.offspring)
        is_far_behind = context.entry.description_lengths[UNTEMPERED] > max_length
        if skip_screening or not is_elite or is_far_behind:
            return
        skip_screening, temperature = True, 1.0  # more rows tell better which values are simple


@jitable
def _snap_offspring(context: EvolutionContext, skip_screening: bool, temperature: float) -> bool:
    fit, mutation = _make_fit(context, skip_screening), context.mutation
    steps, tolerance = context.config.snap_steps, context.config.refit_tolerance
    _free_coefficients(fit.nodes, False, True)
    nll = fit_parameters(fit, context.snap_candidates, temperature, steps, tolerance, True)
    if nll == math.inf:
        return False
    mutation.builder.node_count[0] = 0
    root = build.load_program(mutation.builder, fit.nodes, mutation.state.arguments[:])
    return _emit_offspring(context, root, NO_INDEX, NO_INDEX)


@jitable
def _refit(context: EvolutionContext, fit: FitContext) -> float:
    steps, tolerance = context.config.refit_steps, context.config.refit_tolerance
    return fit_parameters(fit, context.snap_candidates, 1.0, steps, tolerance, False)


@jitable
def _score_offspring(context: EvolutionContext, skip_screening: bool) -> bool:
    """Fill in the entry of a snapped offspring. Return False if it is infeasible or too poor."""
    entry, noise, config = context.entry, context.workspace.noise, context.config
    fit = _make_fit(context, True)
    inputs = context.screening_data.inputs
    entry.structure_cost = compute_structure_cost(fit.nodes, context.prior, inputs)
    entry.screening_nll = context.workspace.status.nll
    archive.compute_descriptors(fit.nodes, entry, config)
    threshold = _compute_screening_threshold(context, TEMPERED, NO_INDEX)
    threshold = max(threshold, _compute_screening_threshold(context, UNTEMPERED, NO_INDEX))
    if not skip_screening and entry.screening_nll > threshold + config.snapped_margin:
        return False
    if entry.structure_cost >= INFEASIBLE_COST or _refit(context, fit) == math.inf:
        return False
    for archive_index in (TEMPERED, UNTEMPERED):
        row_count = config.tempered_row_count if archive_index == TEMPERED else math.inf
        temperature = min(row_count / fit.data.weight_sum, 1.0)
        if not score_program(fit, context.prior, temperature, context.score):
            return False
        entry.description_lengths[archive_index] = context.score.description_length
    entry.variance_model, entry.allow_outliers = noise.variance_model, noise.outlier_count > 0
    min_variance = fit.data.variance_models[entry.variance_model].min_variance
    entry.is_exact = noise.variance < _EXACT_VARIANCE_RATIO * min_variance
    entry.parameter_count, entry.is_new = context.score.parameter_count, True
    if skip_screening:
        backup = context.mutation.builder.nodes[: entry.node_count]
        copy_into(fit.nodes, backup)
        entry.screening_nll = _refit(context, _make_fit(context, False))
        copy_into(backup, context.offspring)
    return context.score.size <= context.prior.max_size + config.elite_size_slack


@jitable
def _find_editable_root(nodes: Program) -> int:
    """Return the root; with a template, the root of its placeholder or `NO_INDEX`."""
    root = len(nodes) - 1
    while root >= 0 and nodes[root].origin == NodeOrigin.TEMPLATE:
        root -= 1
    return root


@jitable
def _mark_outer_leaves(nodes: Program) -> bool:
    """Flag the coefficients of the top-level terms. Return False if some term has none."""
    is_scalable, editable_root = True, _find_editable_root(nodes)
    for index in range(len(nodes)):
        nodes[index].scratch_bits = index in (editable_root, len(nodes) - 1)
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.scratch_bits and node.op in (ADD, MUL):
            nodes[node.left].scratch_bits = _IS_OUTER
            nodes[node.right].scratch_bits |= node.op == ADD
        elif node.scratch_bits:
            is_scalable &= node.op == LEAF and node.origin == EVOLVED
    return is_scalable


@jitable
def _free_coefficients(nodes: Program, keep_snapped: bool, keep_angles: bool) -> None:
    """Free every coefficient but the 1 of `1 + u`, and optionally snapped inner ones or angles."""
    _mark_outer_leaves(nodes)
    structure_prior.mark_contexts(nodes)
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.op == MUL:
            nodes[node.left].scratch_bits |= _IS_COEFFICIENT
        if Op.SIN <= node.op <= Op.TAN or (node.op == ADD and node.scratch_bits & _IS_ANGLE):
            nodes[node.left].scratch_bits |= _IS_ANGLE
            nodes[node.right].scratch_bits |= _IS_ANGLE
    for index in range(len(nodes)):
        node, flags = nodes[index], nodes[index].scratch_bits
        if node.op >= 0 or node.origin != EVOLVED:
            continue
        for slot in range(node.slot_count):
            node.roles[slot] = min(node.roles[slot], FREE)
        is_argument = node.context == structure_prior.NodeContext.ARGUMENT
        is_structural = node.slot_count == 1 and not flags & ~_IS_ANGLE and not is_argument
        is_kept = (keep_snapped or (keep_angles and flags & _IS_ANGLE)) and not flags & _IS_OUTER
        if node.op == LEAF and not (is_structural or is_kept) and node.values[0]:
            node.roles[0] = FREE


@jitable
def _free_exponents(mutation: generators.MutationContext, nodes: Program, scope: int) -> None:
    """Free the exponents of the leaves in `scope`, adding absent inputs with an exponent of 0."""
    inputs, rng, config = mutation.primitives.inputs, mutation.rng, mutation.config
    is_wide = len(inputs) > config.max_free_input_count
    _mark_outer_leaves(nodes)
    for index in range(len(nodes)):
        node, is_outer = nodes[index], nodes[index].scratch_bits
        leaf_flags = _ALL_LEAVES | _OUTER_LEAVES * is_outer | _NEW_LEAVES * node.is_new
        if node.op >= 0 or node.origin != EVOLVED or not scope & leaf_flags:
            continue
        if node.op != LEAF:  # the exponent of a sum or a function
            if draw_bernoulli(rng, config.free_power_probability):
                node.roles[0] = FREE
        elif node.roles[0] >= FREE and (
            node.slot_count > 1 or is_outer or draw_bernoulli(rng, config.free_constant_probability)
        ):
            for slot in range(1, node.slot_count):
                node.roles[slot] = FREE
            for i in range(config.sampled_free_input_count if is_wide else len(inputs)):
                column = inputs[draw_integer(rng, len(inputs)) if is_wide else i]
                if not mutation.input_statistics[column].has_zero:
                    build.multiply_leaf(node, column, 0.0, FREE)


@jitable
def _round_exponents(nodes: Program, input_statistics: NDArray[np.void]) -> None:
    """Round and fix the fitted exponents, which often only approximate a missing subexpression."""
    for index in range(len(nodes)):
        node = nodes[index]
        for slot in range(1, node.slot_count if node.origin == EVOLVED else 0):
            if node.op == LEAF and node.roles[slot] != FIXED:
                rounded = np.rint(node.values[slot])
                change = rounded - node.values[slot]
                node.values[slot], node.roles[slot] = rounded, FIXED
                scale_leaf(node, math.exp(-change * input_statistics[node.inputs[slot]].mean_log))


@jitable
def _fix_exponents_of_negative_bases(fit: FitContext, row_count: int) -> None:
    """Fix the exponent of each base that the last prediction made negative in `row_count` rows."""
    for index in range(len(fit.nodes)):
        node = fit.nodes[index]
        if node.op == POW and fit.nodes[node.right].origin == EVOLVED:
            for row in range(min(len(fit.data.quadrature_weights), row_count)):
                if fit.workspace.tape.values[node.left, row] < 0:
                    fit.nodes[node.right].roles[0] = FIXED


@jitable
def _rescale_to_target(fit: FitContext) -> None:
    """Predict every row, then multiply the program by the factor that best matches the target."""
    estimation.predict_rows(fit)
    nodes, data, workspace = fit
    model = data.variance_models[workspace.noise.variance_model]
    if not (is_scale_free(model) and _mark_outer_leaves(nodes)):
        return
    target, predicted = data.fields[RowField.TARGET], workspace.vectors[RowVector.PREDICTED]
    linear, geometric = _estimate_ratios(target, predicted, data.fields[RowField.PRECISION])
    is_additive = model.asinh_scale == math.inf
    factor = linear if is_additive else geometric
    for index in range(len(nodes) if 0 < abs(factor) < math.inf else 0):
        if nodes[index].scratch_bits and nodes[index].op == LEAF:
            scale_leaf(nodes[index], factor)


@jit.jitable_reduction
def _estimate_ratios(target: Floats, predicted: Floats, precision: Floats) -> tuple[float, float]:
    """Return `target/predicted` by least squares, and as a geometric mean of the majority sign."""
    product_sum, square_sum, log_sum, finite_count, sign_sum = 0.0, 0.0, 0.0, 0.0, 0.0
    for i in range(len(target)):
        product_sum += target[i] * precision[i] * predicted[i] * precision[i]
        square_sum += (predicted[i] * precision[i]) ** 2
        log_ratio = elementary.log(abs(target[i] / predicted[i]))
        log_sum += log_ratio if abs(log_ratio) < math.inf else 0.0
        finite_count += 1.0 if abs(log_ratio) < math.inf else 0.0
        sign_sum += np.sign(target[i]) * np.sign(predicted[i])
    return product_sum / square_sum, math.copysign(math.exp(log_sum / finite_count), sign_sum)
