"""Snapping: fixing fitted parameters at simple values wherever that shortens the description.

A free parameter costs its Laplace term. A snapped one costs the prior of its value, plus the loss
of likelihood. The normal equations predict both, and a refit verifies the prediction.
"""

import math
from typing import NamedTuple

from bharal.data.table import Floats
from bharal.inference import estimation
from bharal.inference.estimation import compute_parameter_cost, run_levenberg_marquardt
from bharal.inference.levenberg_marquardt import SolverOptions, factorize_cholesky
from bharal.inference.linear_algebra import apply_sweep_operator
from bharal.inference.program import LEAF, NO_INDEX, ParameterRole
from bharal.inference.workspace import FitContext
from bharal.runtime.kernels.jit import compute_dot, copy_into, jitable

_MIN_PRECISION = 1e-4  # of a parameter that the data do not identify
_MAX_PRECISION = 1e9  # of any parameter, so that rounding error does not identify the others


class SnapCandidates(NamedTuple):
    """Simple values in row 0, and in row 1 the nats that each saves against a free parameter."""

    exponents: Floats
    coefficients: Floats  # absolute values
    redundant_saving: float  # nats for a coefficient that can be 1 with no loss of likelihood


@jitable
def snap_parameters(fit: FitContext, candidates: SnapCandidates, temperature: float) -> None:
    """Snap a fitted program, for the likelihood raised to `temperature`: lower snaps more."""
    workspace, system, config = fit.workspace, fit.workspace.system, fit.data.config
    tolerance = config.snap_tolerance / temperature
    damping = config.snap_damping * fit.data.weight_sum
    batch_size, failure_count = len(workspace.parameters), 0
    while failure_count < config.max_snap_failures:
        cost = run_levenberg_marquardt(fit, system, SolverOptions(0, math.inf, tolerance, damping))
        cost = temperature * cost + compute_parameter_cost(fit, temperature)
        copy_into(fit.nodes, workspace.saved_nodes[1])
        snap_count, saving, first = _snap_batch(fit, candidates, temperature, batch_size)
        if not snap_count:
            break
        node, slot = workspace.parameters[first].node, workspace.parameters[first].slot
        estimation.list_free_parameters(fit)
        limit = cost + saving
        options = SolverOptions(config.snap_steps, limit / temperature, tolerance, damping)
        trial = temperature * run_levenberg_marquardt(fit, system, options)
        if trial < math.inf and trial + compute_parameter_cost(fit, temperature) < limit:
            batch_size *= 2
            continue
        copy_into(workspace.saved_nodes[1][: len(fit.nodes)], fit.nodes)
        if snap_count == 1:
            fit.nodes[node].roles[slot] = ParameterRole.UNSNAPPABLE
        estimation.list_free_parameters(fit)
        copy_into(workspace.effects[2][: system.counts[0]], workspace.effects[0])
        batch_size, failure_count = (snap_count + 2) // 3, failure_count + 1


@jitable
def _snap_batch(
    fit: FitContext, candidates: SnapCandidates, temperature: float, batch_size: int
) -> tuple[int, float, int]:
    """Snap up to `batch_size` parameters by priority, and move the rest to their conditional means.

    Returns the number snapped, the nats that they save, and the index of the first.
    """
    workspace, level_count = fit.workspace, fit.workspace.system.counts[0]
    parameters = workspace.parameters[: workspace.status.parameter_count]
    covariance, steps = workspace.covariance, workspace.system.step[level_count:]
    copy_into(workspace.effects[0][:level_count], workspace.effects[2])
    if not _compute_covariance(fit, temperature):
        return 0, 0.0, NO_INDEX
    for i in range(len(parameters)):  # multiplicative steps are exact along redundant directions
        leaf, is_first_slot = fit.nodes[parameters[i].node], parameters[i].slot == 0
        is_coefficient = is_first_slot and leaf.op == LEAF
        parameters[i].geometric = is_coefficient and leaf.factor_index == NO_INDEX
    snap_count, total_saving, first = 0, 0.0, NO_INDEX
    while snap_count < batch_size:
        chosen, best = NO_INDEX, (-math.inf, 0.0, 0.0, 0.0)
        for i in range(len(parameters)):
            proposal = _propose_value(fit, candidates, i)
            if proposal[0] > best[0]:
                chosen, best = i, proposal
        if chosen == NO_INDEX:
            break
        _, value, change, saving = best
        parameters[chosen].snapped_value, parameters[chosen].role = value, ParameterRole.FIXED
        variance = covariance[chosen, chosen]
        for i in range(len(parameters)):
            slope = covariance[i, chosen] / variance
            steps[i] += slope * change
            for j in range(len(parameters) if i != chosen else 0):
                covariance[i, j] -= slope * covariance[chosen, j]
        estimation.apply_step(fit)
        first = chosen if snap_count == 0 else first
        snap_count, total_saving = snap_count + 1, total_saving + saving
    for i in range(len(parameters)):
        if parameters[i].role == ParameterRole.FIXED:
            leaf, slot = fit.nodes[parameters[i].node], parameters[i].slot
            leaf.values[slot], leaf.roles[slot] = parameters[i].snapped_value, ParameterRole.FIXED
            for slot in range(0 if leaf.values[0] else leaf.slot_count):
                leaf.roles[slot] = ParameterRole.FIXED
    return snap_count, total_saving, first


@jitable
def _compute_covariance(fit: FitContext, temperature: float) -> bool:
    """Invert the information, with random effects integrated out; return False if singular."""
    system, covariance = fit.workspace.system, fit.workspace.covariance
    offset, parameter_count = system.counts[0], fit.workspace.status.parameter_count
    factorize_cholesky(system, 1.0)
    for row in range(offset, offset + parameter_count):
        temperature = min(temperature, _MAX_PRECISION / system.matrix[row, row])
    for i in range(parameter_count):
        for j in range(i + 1):
            explained = compute_dot(system.factor[offset + i][:offset], system.factor[offset + j])
            information = temperature * (system.matrix[offset + i, offset + j] - explained)
            covariance[i, j] = covariance[j, i] = information
        covariance[i, i] += _MIN_PRECISION
    return apply_sweep_operator(covariance, parameter_count, parameter_count, 0.0)


@jitable
def _propose_value(
    fit: FitContext, candidates: SnapCandidates, index: int
) -> tuple[float, float, float, float]:
    """Return the priority, value, step and saving of the best candidate for parameter `index`."""
    workspace, config, best = fit.workspace, fit.data.config, (-math.inf, 0.0, 0.0, 0.0)
    parameter, variance = workspace.parameters[index], workspace.covariance[index, index]
    leaf, slot, row = fit.nodes[parameter.node], parameter.slot, workspace.system.counts[0] + index
    has_random_effect = leaf.factor_index != NO_INDEX and slot == 0
    if parameter.role != ParameterRole.FREE or not variance > 0 or has_random_effect:
        return best
    current = leaf.values[slot]
    free_cost = estimation.compute_laplace_term(fit, index, 1 / variance)
    is_redundant = variance > config.redundant_variance
    is_redundant &= workspace.system.matrix[row, row] > config.redundant_information
    table = candidates.coefficients if parameter.geometric else candidates.exponents
    has_negative_base = slot > 0 and fit.data.inputs[leaf.inputs[slot]].low < 0
    awaits_exponents = parameter.geometric and _has_free_exponent(fit, index)
    for option in range(table.shape[1]):
        value, saving = table[0, option], table[1, option]
        change = value - current
        if parameter.geometric:
            if (awaits_exponents and value) or (is_redundant and value != 1):
                continue
            change = math.log(value / abs(current)) if value else -1.0
            value = math.copysign(value, current) + 0.0
            saving = candidates.redundant_saving if is_redundant else saving
        elif has_negative_base:  # only an integer power is defined
            saving = -math.inf if value % 1 else saving + fit.data.weight_sum
        loss = change * change / variance / 2
        # The most certain snap goes first, since it reduces the variance of the others.
        distance = min(abs(change), config.max_snap_distance)
        priority = saving - 2 * loss - config.snap_distance_cost * distance
        if loss < saving + free_cost and priority > best[0]:
            best = priority, value, change, saving
    return best


@jitable
def _has_free_exponent(fit: FitContext, index: int) -> bool:
    parameters, node = fit.workspace.parameters, fit.workspace.parameters[index].node
    for later in range(index + 1, fit.workspace.status.parameter_count):
        if parameters[later].node == node and parameters[later].role >= ParameterRole.FREE:
            return True
    return False
