"""Incremental least squares over a chromosome's genes, so that trying one more gene is cheap.

The score is the description length of the linearized likelihood, over half the row count:

    log(error) + structure cost / residual dof

The structure cost is that of the prior and the validity penalties, in units of chi-squared.
"""

import math

import numpy as np

from bharal.expression.primitives import PRIMITIVES, Op
from bharal.formula.scoring import penalties
from bharal.formula.search.multigene import genes
from bharal.formula.search.multigene.genes import SLOT_COUNT, MultigeneWorkspace, RegressionData
from bharal.gep.chromosome import CONSTANT, coding_length, get_column_index
from bharal.gep.evaluator import ARITY, compute_jacobian, evaluate_gene
from bharal.inference import linear_algebra
from bharal.inference.linear_algebra import add_scaled, assign_scaled, compute_dot_product
from bharal.inference.program import NO_INDEX
from bharal.runtime.kernels.jit import Record, copy_into, inline_always, jitable

ERROR_FLOOR = 1e-11  # float32 cannot tell smaller errors apart

_COLLINEARITY_TOLERANCE = 3e-5  # of a term's variance, which the others must leave unexplained
_MIN_RELATIVE_DEVIATION = 1e-4  # of a term's mean; with less, the term is mostly rounding error
_MIN_DAMPING = 3e-6  # above the rounding error of float32 dot products
_MIN_DIVISOR = 0.01  # for the residual degrees of freedom
_PRINTED_SIZES = np.array([PRIMITIVES[op].size for op in Op])


@jitable
def evaluate_term(workspace: MultigeneWorkspace, data: RegressionData, slot: int) -> bool:
    """Compute the term and costs of the gene in `slot`. Return False if it is invalid.

    A gene is invalid if its nesting is forbidden, or it is constant or unbounded on `data.box`.
    """
    model, tree, config = workspace.model, workspace.tree, data.config
    gene, tree.node_count = model.genes[slot], 0
    root = genes.decode_gene(tree, gene, data.wide_box)
    if _has_forbidden_nesting(tree, data):
        return False
    is_bounded = genes.is_bounded(tree, root)
    if not is_bounded:
        tree.node_count = 0
        if not genes.is_bounded(tree, genes.decode_gene(tree, gene, data.box)):
            return False
    evaluate_gene(gene, data.columns, workspace.tape, workspace.terms[slot])
    if not _standardize_term(workspace, data, slot, is_bounded):
        return False

    _compute_gene_costs(model, tree, data, slot)
    model.structure_costs[slot] += 0.0 if is_bounded else config.unbounded_cost * data.row_count
    return True


@jitable
def _standardize_term(
    workspace: MultigeneWorkspace, data: RegressionData, term: int, keep_probes: bool
) -> bool:
    """Center, weight and normalize `term`. Return False if it is constant or not finite."""
    values = workspace.terms[term]
    if not keep_probes:
        for row in range(data.row_count, len(values)):
            values[row] = values[0]
    mean = compute_dot_product(values, data.weights)
    deviation = math.sqrt(linear_algebra.center_and_weight(values, mean, data.sqrt_weights))
    if not max(_MIN_RELATIVE_DEVIATION * abs(mean), 1e-15) < deviation < math.inf:
        return False
    linear_algebra.scale_in_place(values, 1.0 / deviation)
    workspace.model.means[term], workspace.model.deviations[term] = mean, deviation
    return True


@jitable
def _has_forbidden_nesting(tree: Record, data: RegressionData) -> bool:
    for node in range(tree.node_count):
        symbol, tree.op_mask[node] = tree.symbol[node], 0
        if symbol >= 0:
            operand_mask = tree.op_mask[tree.left[node]] | tree.op_mask[tree.right[node]]
            if operand_mask & data.forbidden_nesting[symbol]:
                return True
            tree.op_mask[node] = operand_mask | 1 << symbol
    return False


@jitable
def _compute_gene_costs(model: Record, tree: Record, data: RegressionData, slot: int) -> None:
    """Set the size, constant count and structure cost of the gene in `slot`, from its `tree`."""
    size, constant_count, cost, unique_count = genes.LINK_SIZE, 0, data.costs.term, 0.0
    rates = data.penalty_rates
    for node in range(tree.node_count):
        symbol = tree.symbol[node]
        if symbol == CONSTANT:
            size += 1
            constant_count += 1
        elif symbol < CONSTANT:
            size += int(data.input_statistics[get_column_index(symbol), 0])
            unique_count = max(unique_count, data.input_statistics[get_column_index(symbol), 1])
            cost += data.costs.input
        else:
            size += _PRINTED_SIZES[symbol]
            cost += data.costs.functions[symbol]
            if Op.SIN <= symbol <= Op.TAN:
                phase_range = genes.get_width(tree, tree.left[node])
                weight = 1.0 if constant_count else model.error
                rate = penalties.compute_periodic_penalty(phase_range, unique_count, weight, rates)
                cost += 2 * data.row_count * rate
    cost += data.costs.parameter * (constant_count + 1)
    model.sizes[slot], model.constant_counts[slot] = size, constant_count
    model.structure_costs[slot] = cost


@jitable
def _update_gram(workspace: MultigeneWorkspace, term: int) -> None:
    model = workspace.model
    for position in range(model.gene_count):
        member = model.slots[position]
        product = compute_dot_product(workspace.terms[term], workspace.terms[member])
        model.gram[term, member] = model.gram[member, term] = product
    model.gram[term, term] = 1.0


@jitable
def project_term(workspace: MultigeneWorkspace, term: int) -> None:
    """Regress `term` on the members, and take its dot product with the residual."""
    model, terms = workspace.model, workspace.terms
    _update_gram(workspace, term)
    model.residual_products[term] = compute_dot_product(terms[term], terms[genes.RESIDUAL])
    for position in range(model.gene_count):
        total = 0.0
        for other in range(model.gene_count):
            total += model.inverse_gram[position, other] * model.gram[term, model.slots[other]]
        model.projections[term, position] = total


@jitable
def _compute_partial_covariance(model: Record, term: int, other: int) -> float:
    """Return the dot product of two projected terms, after regressing both on the members."""
    total = model.gram[term, other]
    for position in range(model.gene_count):
        total -= model.projections[term, position] * model.gram[other, model.slots[position]]
    return total


@jitable
def _fit_coefficients(workspace: MultigeneWorkspace, data: RegressionData) -> bool:
    """Fit the members' coefficients and set the residual. Return False if they are collinear."""
    model, gene_count = workspace.model, workspace.model.gene_count
    inverse = model.inverse_gram
    model.size, model.parameter_count, model.structure_cost = 1, 1, 0.0
    for position in range(gene_count):
        slot = model.slots[position]
        model.size += model.sizes[slot]
        model.parameter_count += 1 + model.constant_counts[slot]
        model.structure_cost += model.structure_costs[slot]
        for other in range(gene_count):
            inverse[position, other] = model.gram[slot, model.slots[other]]
        inverse[position, gene_count] = inverse[gene_count, position] = model.target_products[slot]
    tolerance = _COLLINEARITY_TOLERANCE / 2
    if not linear_algebra.apply_sweep_operator(inverse, gene_count, gene_count + 1, tolerance):
        return False
    residual = workspace.terms[genes.RESIDUAL]
    assign_scaled(residual, 1.0, data.target)
    for position in range(gene_count):
        model.coefficients[position] = inverse[position, gene_count]
        add_scaled(residual, -model.coefficients[position], workspace.terms[model.slots[position]])
    model.error = compute_dot_product(residual, residual)
    return True


@jitable
def compute_error_without(model: Record, position: int) -> float:
    """Return the training error that would remain without the member at `position`."""
    return model.error + model.coefficients[position] ** 2 / model.inverse_gram[position, position]


@jitable
def _compute_log_error(error: float) -> float:
    return math.log(max(error, 0.0) + ERROR_FLOOR)


@jitable
def count_excess_nodes(model: Record, size: int, gene_count: int) -> int:
    """Return by how much `size` exceeds the limit for a chromosome of `gene_count` genes."""
    return max(0, size - model.max_size - (genes.SINGLE_GENE_SAVING if gene_count == 1 else 0))


@jitable
def compute_score(
    model: Record, data: RegressionData, error: float, dropped: int, added: int
) -> float:
    """Return the score at `error`, without the member at position `dropped` and with slot `added`.

    Either may be `NO_INDEX`.
    """
    size, gene_count, parameter_count = model.size, model.gene_count, model.parameter_count
    structure_cost = model.structure_cost
    for sign, slot in ((-1, NO_INDEX if dropped == NO_INDEX else model.slots[dropped]), (1, added)):
        if slot != NO_INDEX:
            gene_count += sign
            size += sign * model.sizes[slot]
            parameter_count += sign * (1 + model.constant_counts[slot])
            structure_cost += sign * model.structure_costs[slot]
    if gene_count >= genes.MAX_GENE_COUNT:
        return math.inf
    size_penalty = data.config.excess_node_penalty * count_excess_nodes(model, size, gene_count)
    penalty = structure_cost / max(data.row_count - parameter_count, _MIN_DIVISOR)
    return _compute_log_error(error) + model.penalty_fraction * penalty + size_penalty


@jitable
def compute_training_score(model: Record, data: RegressionData) -> float:
    """Return the score of the members, without the penalty for violated shape constraints."""
    return compute_score(model, data, model.error, NO_INDEX, NO_INDEX)


@jitable
def find_best_position(model: Record, data: RegressionData, slot: int) -> tuple[int, float]:
    """Return the best position for the projected offspring in `slot`, and its training score.

    It may replace any member, or join them at position `gene_count`.
    """
    variance = _compute_partial_covariance(model, slot, slot)
    best_position, best_score, product = model.gene_count, math.inf, model.residual_products[slot]
    if variance > _COLLINEARITY_TOLERANCE:
        best_score = compute_score(model, data, model.error - product**2 / variance, NO_INDEX, slot)
    for position in range(model.gene_count):
        weight = model.projections[slot, position] / model.inverse_gram[position, position]
        new_variance = variance + weight * model.projections[slot, position]
        gain = (product + weight * model.coefficients[position]) ** 2 / new_variance
        error = compute_error_without(model, position) - gain
        score = compute_score(model, data, error, position, slot)
        if new_variance > _COLLINEARITY_TOLERANCE and score < best_score:
            best_position, best_score = position, score
    return best_position, best_score


@jitable
def _score_members(workspace: MultigeneWorkspace, data: RegressionData) -> None:
    """Score the fitted members, including any shape constraint that they violate at the probes."""
    model, terms, probes, row_count = workspace.model, workspace.terms, data.probes, data.row_count
    model.score = compute_training_score(model, data)
    penalty = model.score - _compute_log_error(model.error)
    model.waived_penalty = penalty * (1.0 / model.penalty_fraction - 1.0)
    predictions, residual = terms[genes.SCRATCH][row_count:], terms[genes.RESIDUAL]
    assign_scaled(predictions, -1 / data.sqrt_weights[row_count], residual[row_count:])
    constrained = predictions[probes.line_start - row_count if len(probes.signs) else 0 :]
    violation_count = penalties.count_violations(constrained, probes.signs, probes)
    violation_fraction = violation_count / len(predictions)
    model.score += 2 * penalties.compute_violation_penalty(violation_fraction, data.penalty_rates)


@jitable
def _refit_members(workspace: MultigeneWorkspace, data: RegressionData) -> None:
    """Fit and score the members, dropping the last for as long as they are collinear."""
    while not _fit_coefficients(workspace, data):
        workspace.model.gene_count -= 1
    _score_members(workspace, data)


@jitable
def _swap_positions(model: Record, first: int, second: int) -> None:
    model.slots[first], model.slots[second] = model.slots[second], model.slots[first]


@jitable
def load_individual(workspace: MultigeneWorkspace, data: RegressionData, source: Record) -> None:
    """Fit the individual `source` as the model, without any invalid or collinear genes."""
    model = workspace.model
    model.gene_count = 0
    for slot in range(SLOT_COUNT):
        model.slots[slot] = slot
    for index in range(source.gene_count):
        slot = model.slots[model.gene_count]
        copy_into(source.genes[index], model.genes[slot])
        if evaluate_term(workspace, data, slot):
            _update_gram(workspace, slot)
            model.target_products[slot] = compute_dot_product(workspace.terms[slot], data.target)
            model.gene_count += 1
    _refit_members(workspace, data)


@jitable
def store_individual(model: Record, individual: Record) -> None:
    """Copy the scored `model` into `individual`."""
    individual.intercept = 0.0
    for position in range(model.gene_count):
        slot = model.slots[position]
        copy_into(model.genes[slot], individual.genes[position])
        individual.coefficients[position] = model.coefficients[position] / model.deviations[slot]
        individual.intercept -= individual.coefficients[position] * model.means[slot]
    individual.gene_count, individual.size = model.gene_count, model.size
    individual.error, individual.score = model.error, model.score + model.waived_penalty


@jitable
def insert_offspring(
    workspace: MultigeneWorkspace, data: RegressionData, position: int, tolerance: float
) -> bool:
    """Put the offspring at `position` and return True, unless the score rises by `tolerance`."""
    model = workspace.model
    gene_count, old_score, waived_penalty = model.gene_count, model.score, model.waived_penalty
    slot = model.slots[gene_count]
    model.target_products[slot] = compute_dot_product(workspace.terms[slot], data.target)
    _swap_positions(model, position, gene_count)
    model.gene_count = max(gene_count, position + 1)
    if _fit_coefficients(workspace, data):
        _score_members(workspace, data)
        if model.score < old_score + tolerance:
            return True
    _swap_positions(model, position, gene_count)
    model.gene_count, model.score, model.waived_penalty = gene_count, old_score, waived_penalty
    _fit_coefficients(workspace, data)
    return False


@jitable
def prune_terms(workspace: MultigeneWorkspace, data: RegressionData, enforce_size: bool) -> None:
    """Drop members while that improves the score, or with `enforce_size` while it is too large."""
    model = workspace.model
    while model.gene_count:
        weakest, best_score = 0, math.inf
        for position in range(model.gene_count):
            error = compute_error_without(model, position)
            score = compute_score(model, data, error, position, NO_INDEX)
            if score < best_score:
                weakest, best_score = position, score
        must_shrink = enforce_size and count_excess_nodes(model, model.size, model.gene_count) > 0
        if best_score > compute_training_score(model, data) and not must_shrink:
            break
        model.gene_count -= 1
        _swap_positions(model, weakest, model.gene_count)
        _refit_members(workspace, data)


@inline_always
def tune_constants(workspace: MultigeneWorkspace, data: RegressionData) -> None:
    """Take one Gauss-Newton step on all the inner constants, and keep it if the score improves."""
    model, original, tuned = workspace.model, workspace.buffers[0], workspace.buffers[1]
    if model.parameter_count > model.gene_count + 1:
        store_individual(model, original)
        positions, config = (0, model.gene_count), data.config
        error = step_gauss_newton(workspace, data, positions, NO_INDEX, config.member_damping)
        is_promising = error < config.tuning_error_ratio * model.error
        if is_promising:
            store_individual(model, tuned)
            load_individual(workspace, data, tuned)
        if not (is_promising and model.score + model.waived_penalty < original.score):
            load_individual(workspace, data, original)


@jitable
def step_gauss_newton(
    workspace: MultigeneWorkspace,
    data: RegressionData,
    positions: tuple[int, int],
    dropped: int,
    damping: float,
) -> float:
    """Update the constants of the genes in the range `positions`, and return the predicted error.

    The outer coefficients are projected out. The range holds members, or only the projected
    offspring, which replaces the member at `dropped`. The genes must then be evaluated again.
    """
    model, system = workspace.model, workspace.model.normal_equations
    size = _project_derivatives(workspace, data, positions)
    _build_normal_equations(workspace, size, dropped, damping)
    if not linear_algebra.apply_sweep_operator(system, size, size + 1, 1e-9):
        return math.inf
    for row in range(size):
        term = model.free_terms[row]
        model.steps[term] = system[row, size] / model.deviations[term]

    term = SLOT_COUNT
    for position in range(*positions):
        slot = model.slots[position]
        if term + model.constant_counts[slot] > genes.TERM_COUNT:
            break
        gene, coefficient = model.genes[slot], model.steps[slot]
        if position < model.gene_count:
            coefficient = model.coefficients[position] / model.deviations[slot]
        for locus in range(coding_length(gene, ARITY)):
            if gene[locus].symbol == CONSTANT:
                gene[locus].number += model.steps[term] / coefficient
                term += 1
    return system[size, size]


@inline_always
def _project_derivatives(
    workspace: MultigeneWorkspace, data: RegressionData, positions: tuple[int, int]
) -> int:
    """List any offspring and each nonconstant derivative in `free_terms`. Return their count."""
    model, term_count, end = workspace.model, 0, SLOT_COUNT
    for position in range(*positions):
        slot = model.slots[position]
        start, end = end, end + model.constant_counts[slot]
        if end > genes.TERM_COUNT:
            break
        if position == model.gene_count:
            model.free_terms[0], term_count = slot, 1
        if end > start:
            derivatives = workspace.terms[start:]
            compute_jacobian(model.genes[slot], data.columns, workspace.tape, derivatives)
        for term in range(start, end):
            model.steps[term] = 0.0
            if _standardize_term(workspace, data, term, False):
                project_term(workspace, term)
                model.free_terms[term_count] = term
                term_count += 1
    return term_count


@jitable
def _build_normal_equations(
    workspace: MultigeneWorkspace, size: int, dropped: int, damping: float
) -> None:
    """Regress the residual on `size` free terms, given every member but the one at `dropped`."""
    model, system, position = workspace.model, workspace.model.normal_equations, max(dropped, 0)
    is_dropped = dropped != NO_INDEX
    system[size, size] = compute_error_without(model, dropped) if is_dropped else model.error
    for row in range(size):
        term, weight = model.free_terms[row], 0.0
        if is_dropped:
            weight = model.projections[term, dropped] / model.inverse_gram[dropped, dropped]
        for column in range(row + 1):
            other = model.free_terms[column]
            product = compute_dot_product(workspace.terms[term], workspace.terms[other])
            model.gram[term, other] = product
            covariance = _compute_partial_covariance(model, term, other)
            covariance += weight * model.projections[other, position]
            system[row, column] = system[column, row] = covariance
        covariance = model.residual_products[term] + weight * model.coefficients[position]
        system[row, size] = system[size, row] = covariance
        if term >= SLOT_COUNT:
            system[row, row] = system[row, row] * (1.0 + damping) + _MIN_DAMPING
