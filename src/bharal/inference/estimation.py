"""Maximum-likelihood estimation of a program's parameters, noise model and variance components."""

import math

import numpy as np

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.gep.evaluator import fill_array, run_backward_pass, run_forward_pass
from bharal.inference import deviance, random_effects
from bharal.inference import levenberg_marquardt as solver
from bharal.inference.fit_data import FitData, RowField, RowVector
from bharal.inference.program import (
    LEAF,
    NO_INDEX,
    ParameterRole,
    has_free_parameter,
    has_shrinkage_prior,
    scale_leaf,
)
from bharal.inference.workspace import BLOCK_SIZE, FitContext
from bharal.runtime.kernels import elementary as fast
from bharal.runtime.kernels.jit import Record, compute_dot, copy_into, jitable

_MAX_MULTIPLIED_POWER = 4  # an integer power up to this is computed by repeated multiplication
_BOUND_STIFFNESS = 1e12  # multiplies the curvature of a coefficient whose bound is active
_LOOP_OVERHEAD_ROWS = 40  # starting a loop takes about as long as this many rows
_NODE_WORK = 0.3  # nanoseconds for one node at one point


@jitable
def list_free_parameters(fit: FitContext) -> bool:
    """Lay out the tape and the normal equations; return False if the workspace is too small."""
    nodes, parameters, parameter_count = fit.nodes, fit.workspace.parameters, 0
    for index in range(len(nodes)):
        _write_tape_step(fit, index)
        node = nodes[index]
        for slot in range(node.slot_count if node.op < 0 else 0):
            if node.roles[slot] >= ParameterRole.FREE:
                if parameter_count == len(parameters):
                    return False
                parameter = parameters[parameter_count]
                parameter.node, parameter.slot, parameter.role = index, slot, node.roles[slot]
                parameter_count += 1
    fit.workspace.status.parameter_count = parameter_count
    return random_effects.allocate_levels(fit)


@jitable
def _write_tape_step(fit: FitContext, index: int) -> None:
    """Fixed powers of -1, 2 and 0.5 get cheaper opcodes. The step after the root holds ones."""
    node, steps = fit.nodes[index], fit.workspace.tape.steps
    step, exponent = steps[index], fit.nodes[node.right]
    step.op, step.left, step.right = node.op, node.left, node.right
    if node.op < 0:
        step.needs_gradient = has_free_parameter(node)
    else:
        step.needs_gradient = steps[node.left].needs_gradient | steps[node.right].needs_gradient
    steps[len(fit.nodes)].needs_gradient = False
    is_constant_power = node.op == Op.POW and exponent.op < 0 and exponent.slot_count == 1
    if is_constant_power and not has_free_parameter(exponent):
        if exponent.values[0] == -1:
            step.op, step.left, step.right = Op.DIV, len(fit.nodes), node.left
        elif exponent.values[0] == 2:
            step.op = Op.SQUARE
        elif exponent.values[0] == 0.5:
            step.op = Op.SQRT


@jitable
def evaluate_block(fit: FitContext, start: int, length: int) -> None:
    """Write every node's values at `length` points from `start` to the tape, up to one block."""
    nodes, tape, status = fit.nodes, fit.workspace.tape, fit.workspace.status
    for index in range(len(nodes)):
        if nodes[index].op < 0:
            out = tape.values[index][:length]
            evaluate_monomial(nodes[index], fit.data, start, out)
            if nodes[index].factor_index != NO_INDEX:
                random_effects.apply_coefficients(fit, index, start, out, False)
    fill_array(tape.values[len(nodes)][:length], 1.0)
    run_forward_pass(tape.steps[: len(nodes)], tape.values, fit.data.columns, start, length)
    status.work += (_NODE_WORK * len(nodes) + status.effect_count) * (length + _LOOP_OVERHEAD_ROWS)


@jitable
def evaluate_monomial(leaf: Record, data: FitData, start: int, out: Floats) -> None:
    """Write the values of `leaf` from point `start` to `out`, omitting a coefficient that varies.

    A fractional power of a negative input has the sign of the nearest integer power.
    """
    coefficient, uses_logs = leaf.values[0] if leaf.factor_index == NO_INDEX else 1.0, False
    for slot in range(1, leaf.slot_count):
        power, logs = leaf.values[slot], data.logs[leaf.inputs[slot]][start:]
        if not _is_small_integer(power):
            for i in range(len(out)):
                out[i] = (out[i] if uses_logs else 0.0) + power * logs[i]
            uses_logs = True
    if uses_logs:
        for i in range(len(out)):
            out[i] = coefficient * fast.exp(out[i])
    else:
        fill_array(out, coefficient)
    for slot in range(1, leaf.slot_count):
        power, column = leaf.values[slot], data.columns[leaf.inputs[slot]][start:]
        if _is_small_integer(power):
            for _ in range(int(power)):
                for i in range(len(out)):
                    out[i] *= column[i]
            for _ in range(int(-power)):
                for i in range(len(out)):
                    out[i] /= column[i]
        elif data.inputs[leaf.inputs[slot]].low < 0 and int(np.rint(power)) & 1:
            for i in range(len(out)):
                out[i] *= np.copysign(1.0, column[i])


@jitable
def _is_small_integer(power: float) -> bool:
    return power == np.rint(power) and abs(power) <= _MAX_MULTIPLIED_POWER


@jitable
def predict_rows(fit: FitContext) -> None:
    """Write each row's prediction to the workspace's `RowVector.PREDICTED`."""
    data, row_count = fit.data, fit.data.fields.shape[1]
    values = fit.workspace.tape.values[len(fit.nodes) - 1]
    for start in range(0, row_count, BLOCK_SIZE):
        out = fit.workspace.vectors[RowVector.PREDICTED][start : min(start + BLOCK_SIZE, row_count)]
        for point in range(start, len(data.quadrature_weights), row_count):
            evaluate_block(fit, point, len(out))
            weights = data.quadrature_weights[point:]
            partial_sums = data.fields[RowField.OFFSET][start:] if point == start else out
            for i in range(len(out)):
                out[i] = partial_sums[i] + weights[i] * values[i]


@jitable
def compute_cost(fit: FitContext) -> float:
    """Return the negative log-likelihood plus the negative log of the normal priors, in nats."""
    workspace = fit.workspace
    predict_rows(fit)
    workspace.status.work += 2 * (fit.data.fields.shape[1] + _LOOP_OVERHEAD_ROWS)
    nll = deviance.compute_negative_log_likelihood(fit.data, workspace.noise, workspace.vectors)
    return nll + random_effects.compute_prior_weight(fit) * _sum_squared_z_scores(fit) / 2


@jitable
def _sum_squared_z_scores(fit: FitContext) -> float:
    """Sum over the levels of the random effects, and the coefficients that are shrunk."""
    z_scores = fit.workspace.effects[0][: fit.workspace.system.counts[0]]
    total = compute_dot(z_scores, z_scores)
    for index in range(fit.workspace.status.parameter_count):
        leaf = fit.nodes[fit.workspace.parameters[index].node]
        total += (leaf.values[0] / leaf.prior_sd) ** 2 if has_shrinkage_prior(leaf) else 0.0
    return total


@jitable
def build_normal_equations(fit: FitContext) -> None:
    """Fill the Gauss-Newton system at the point that `compute_cost` last evaluated."""
    workspace, status, system = fit.workspace, fit.workspace.status, fit.workspace.system
    matrix, level_count, size = system.matrix, system.counts[0], system.counts[1]
    row_count, point_count = fit.data.fields.shape[1], len(fit.data.quadrature_weights)
    _save_linearization_point(fit)
    deviance.standardize_residuals(fit.data, workspace.noise, workspace.vectors)
    for row in range(size + 1):
        fill_array(matrix[row][system.first_columns[row] : row + 1], 0.0)
    for level in range(level_count):
        matrix[level, level], matrix[size, level] = 1.0, -workspace.effects[0, level]
    for start in range(0, row_count, BLOCK_SIZE):
        length = min(BLOCK_SIZE, row_count - start)
        for point in range(start, point_count, row_count):
            if point_count > length:  # otherwise the tape still holds the values
                evaluate_block(fit, point, length)
            _accumulate_jacobian(fit, start, point, length)
        _accumulate_normal_equations(fit, start, length)
    for index in range(status.parameter_count):
        parameter, row = workspace.parameters[index], level_count + index
        node = fit.nodes[parameter.node]
        if has_shrinkage_prior(node):
            matrix[row, row] += 1.0
            matrix[size, row] -= node.values[0] / node.prior_sd
        direction = matrix[size, row] * parameter.step_scale
        if parameter.slot == 0 and node.values[0] == (node.high if direction > 0 else node.low):
            matrix[row, row] *= _BOUND_STIFFNESS
    # A timing model, in nanoseconds: the passes over the points, then the factorization.
    width = status.parameter_count + 8 * status.effect_count
    point_work = _NODE_WORK * len(fit.nodes) + 0.04 * width * (width + 12)
    point_work += 1.5 * status.effect_count * (status.parameter_count + status.effect_count + 2)
    solve_work = 3 * size + 0.1 * size**2
    status.work += point_work * (point_count + _LOOP_OVERHEAD_ROWS) + solve_work * (width + 12)


@jitable
def _save_linearization_point(fit: FitContext) -> None:
    """Also choose each parameter's step scale, which for a coefficient is its own magnitude."""
    workspace, status = fit.workspace, fit.workspace.status
    copy_into(fit.nodes, workspace.saved_nodes[0])
    copy_into(workspace.effects[0][: workspace.system.counts[0]], workspace.effects[1])
    for index in range(status.parameter_count + status.effect_count):
        parameter = workspace.parameters[index]
        node = fit.nodes[parameter.node]
        has_additive_effect = node.factor_index != NO_INDEX and not node.lognormal
        parameter.step_scale, parameter.geometric = 1.0, False
        if index >= status.parameter_count:
            parameter.step_scale = node.random_effect_sd
        elif has_shrinkage_prior(node):
            parameter.step_scale = node.prior_sd
        elif parameter.slot == 0 and node.op == LEAF and has_additive_effect:
            parameter.step_scale = abs(node.values[0]) + node.random_effect_sd
        elif parameter.slot == 0 and node.op == LEAF:
            parameter.step_scale, parameter.geometric = node.values[0], status.geometric
        elif parameter.slot and _is_centered(node) and not has_additive_effect:
            for earlier in range(max(index - node.slot_count, 0), index):
                other = workspace.parameters[earlier]
                if other.node == parameter.node and other.slot == 0:
                    other.geometric = True  # a monomial's logarithm is linear in its exponents


@jitable
def _is_centered(leaf: Record) -> bool:
    """Return whether a step in an exponent preserves the leaf's value at the geometric mean."""
    return leaf.roles[0] >= ParameterRole.FREE


@jitable
def _accumulate_jacobian(fit: FitContext, start: int, point: int, length: int) -> None:
    """Add the points from `point` to the Jacobian of the `length` rows from `start`."""
    nodes, data, workspace = fit
    tape, status = workspace.tape, workspace.status
    root_adjoints, weights = tape.adjoints[len(nodes) - 1], data.quadrature_weights[point:]
    derivatives = workspace.vectors[RowVector.DERIVATIVE][start:]
    for i in range(length):
        root_adjoints[i] = derivatives[i] * weights[i]
    run_backward_pass(tape, len(nodes), data.columns, point, length)
    partials = tape.adjoints[len(nodes)][:length]  # of a leaf, with respect to one parameter
    for index in range(status.parameter_count + status.effect_count):
        parameter, out = workspace.parameters[index], workspace.jacobian[index]
        node, scale = nodes[parameter.node], parameter.step_scale
        adjoints, values = tape.adjoints[parameter.node], tape.values[parameter.node]
        if parameter.slot:
            column = node.inputs[parameter.slot]
            logs = data.logs[column][point:]
            center = data.inputs[column].mean_log if _is_centered(node) else 0.0
            for i in range(length):
                partials[i] = values[i] * (logs[i] - center)
        elif node.factor_index != NO_INDEX and node.lognormal:
            scale = scale if index >= status.parameter_count else 1.0
            for i in range(length):
                partials[i] = values[i] * scale
        elif node.slot_count == 1:
            fill_array(partials, scale)
        else:
            scale /= node.values[0] if node.factor_index == NO_INDEX else 1.0
            for i in range(length):
                partials[i] = values[i] * scale
            if node.factor_index != NO_INDEX:
                random_effects.apply_coefficients(fit, parameter.node, point, partials, True)
        for i in range(length):
            entry = adjoints[i] * partials[i]  # 0 * inf, as at sqrt(0), counts as 0
            out[i] = (out[i] if point != start else 0.0) + (entry if abs(entry) < math.inf else 0.0)


@jitable
def _accumulate_normal_equations(fit: FitContext, start: int, length: int) -> None:
    status, system, jacobian = fit.workspace.status, fit.workspace.system, fit.workspace.jacobian
    matrix, level_count, size = system.matrix, system.counts[0], system.counts[1]
    residuals = fit.workspace.vectors[RowVector.RESIDUAL][start : start + length]
    for i in range(status.parameter_count):
        column = jacobian[i][:length]
        matrix[size, level_count + i] += compute_dot(column, residuals)
        for j in range(i + 1):
            matrix[level_count + i, level_count + j] += compute_dot(column, jacobian[j])
    for index in range(status.parameter_count, status.parameter_count + status.effect_count):
        random_effects.accumulate_levels(fit, index, start, length)


@jitable
def apply_step(fit: FitContext) -> None:
    """Set the parameters to the linearization point plus the step of the normal equations."""
    workspace, steps = fit.workspace, fit.workspace.system.step
    level_count = workspace.system.counts[0]
    for level in range(level_count):
        workspace.effects[0, level] = workspace.effects[1, level] + steps[level]
    for index in range(workspace.status.parameter_count):  # a coefficient precedes its exponents
        parameter, step = workspace.parameters[index], steps[level_count + index]
        node, saved = fit.nodes[parameter.node], workspace.saved_nodes[0, parameter.node]
        change = parameter.step_scale * (math.expm1(step) if parameter.geometric else step)
        node.values[parameter.slot] = saved.values[parameter.slot] + change
        if parameter.slot == 0:
            node.values[0] = min(max(node.values[0], node.low), node.high)
            node.random_effect_sd = saved.random_effect_sd
        elif _is_centered(node):
            mean_log = fit.data.inputs[node.inputs[parameter.slot]].mean_log
            scale_leaf(node, math.exp(-step * mean_log))


run_levenberg_marquardt = solver.make_levenberg_marquardt(
    compute_cost, build_normal_equations, apply_step
)


@jitable
def initialize_fit(fit: FitContext) -> bool:
    """Prepare the workspace for a new program or new data; return False if it is too small."""
    if not list_free_parameters(fit):
        return False
    random_effects.reset_levels(fit)
    fit.workspace.noise.model_dof = fit.workspace.status.parameter_count
    if fit.workspace.status.effect_count:
        _initialize_variance_components(fit)
    return True


@jitable
def _initialize_variance_components(fit: FitContext) -> None:
    """Give each random effect that has no SD one that would explain all the residual variance."""
    system, status, needs_sd = fit.workspace.system, fit.workspace.status, False
    effects = fit.workspace.parameters[status.parameter_count :]
    for index in range(status.effect_count):
        leaf = fit.nodes[effects[index].node]
        leaf.scratch_bits = not leaf.random_effect_sd
        if leaf.scratch_bits:
            leaf.random_effect_sd = 1.0 if leaf.lognormal else abs(leaf.values[0]) or 1.0
            needs_sd = True
    linearize_only = solver.SolverOptions(0, math.inf, 0.0, 0.0)
    if not needs_sd or run_levenberg_marquardt(fit, system, linearize_only) == math.inf:
        return
    for index in range(status.effect_count):
        effect, leaf, information = effects[index], fit.nodes[effects[index].node], 0.0
        for level in range(fit.data.level_counts[leaf.factor_index] if leaf.scratch_bits else 0):
            row = effect.start + effect.stride * level
            information += system.matrix[row, row] - 1
        if information > 1e-9:
            leaf.random_effect_sd *= math.sqrt(fit.data.weight_sum / information)


@jitable
def estimate_parameters(fit: FitContext, max_steps: int, tolerance: float) -> float:
    """Alternate between the parameters and the noise model; return the marginal NLL in nats.

    Call it after `initialize_fit`. If `max_steps` is 0, only the noise model is fitted.
    """
    status, system, config = fit.workspace.status, fit.workspace.system, fit.data.config
    step_limit, damping = max_steps, config.initial_damping * fit.data.weight_sum
    for _ in range(min(max_steps, config.max_rounds) or config.max_rounds):
        options = solver.SolverOptions(step_limit, math.inf, tolerance, damping)
        status.nll = run_levenberg_marquardt(fit, system, options)
        if status.nll == math.inf:
            break
        solver.factorize_cholesky(system, 1.0)
        status.nll -= (
            (random_effects.compute_prior_weight(fit) - 1) * _sum_squared_z_scores(fit) / 2
        )
        for level in range(system.counts[0]):
            status.nll += math.log(system.factor[level, level])
        if not (random_effects.update_variance_components(fit) | _select_variance_model(fit)):
            break
        step_limit = max_steps // config.later_step_divisor  # later rounds start near the optimum
        step_limit = max(step_limit, min(max_steps, config.min_later_steps))
    return status.nll


@jitable
def _select_variance_model(fit: FitContext) -> bool:
    """Select the most likely variance model, allowing outliers; return whether the fit changes."""
    data, noise, vectors = fit.data, fit.workspace.noise, fit.workspace.vectors
    predict_rows(fit)
    previous, allowed_outliers = noise.variance_model, noise.allow_outliers
    best, best_nll, noise.allow_outliers = previous, math.inf, True
    for index in range(len(data.variance_models)):
        noise.variance_model = index
        nll = deviance.compute_negative_log_likelihood(data, noise, vectors)
        if nll < best_nll and deviance.is_admissible(data, noise, vectors):
            best, best_nll = index, nll
    noise.variance_model = best
    deviance.compute_negative_log_likelihood(data, noise, vectors)
    fit.workspace.status.work += 3 * len(data.variance_models) * len(data.quadrature_weights)
    return best != previous or (noise.outlier_count > 0 and not allowed_outliers)


@jitable
def compute_parameter_cost(fit: FitContext, temperature: float) -> float:
    """Return the Laplace complexity term in nats, for the likelihood raised to `temperature`."""
    system, total = fit.workspace.system, 0.0
    _add_prior_precisions(fit, -1.0)  # the ridge stands for every parameter's prior
    solver.factorize_cholesky(system, 1 / temperature)
    _add_prior_precisions(fit, 1.0)
    for row in range(system.counts[0], system.counts[1]):
        information = max(temperature * system.factor[row, row] ** 2 - 1, 0.0)
        total += compute_laplace_term(fit, row - system.counts[0], information)
    return total


@jitable
def _add_prior_precisions(fit: FitContext, precision: float) -> None:
    """Add `precision` to the diagonal entry of each coefficient that is shrunk."""
    system = fit.workspace.system
    for row in range(system.counts[0], system.counts[1]):
        if has_shrinkage_prior(fit.nodes[fit.workspace.parameters[row - system.counts[0]].node]):
            system.matrix[row, row] += precision


@jitable
def compute_laplace_term(fit: FitContext, index: int, information: float) -> float:
    """Return the nats that encode parameter `index`, given its Fisher `information`.

    A coefficient has a narrower prior than an exponent, since the data's ranges suggest its size.
    """
    parameter = fit.workspace.parameters[index]
    leaf = fit.nodes[parameter.node]
    is_coefficient = parameter.slot == 0 and leaf.op == LEAF and not has_shrinkage_prior(leaf)
    prior_sd = fit.data.config.coefficient_prior_sd if is_coefficient else 1.0
    return math.log1p(information * prior_sd**2) / 2
