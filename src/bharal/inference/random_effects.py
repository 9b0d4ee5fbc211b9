"""Random effects: coefficients that vary with the level of a grouping factor.

A level's coefficient is `value + sd * z`, or `value * exp(sd * z)` if it is lognormal, where z has
a standard normal prior. The z-scores are the leading unknowns of the normal equations.
"""

import math

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.gep.evaluator import fill_array
from bharal.inference.deviance import MIN_RESIDUAL_DOF
from bharal.inference.fit_data import RowVector
from bharal.inference.program import MUL, NO_INDEX, NodeOrigin, has_shrinkage_prior
from bharal.inference.workspace import FitContext
from bharal.runtime.kernels import elementary as fast
from bharal.runtime.kernels.jit import Record, jitable, jitable_reduction

_COEFFICIENT_EPSILON = 1e-150  # keeps a level's coefficient nonzero, so that it can be a divisor
_MAX_MASKED_LEVELS = 6  # up to this, one vectorized pass for each level beats one scatter pass

Codes = NDArray[np.int64]


@jitable
def allocate_levels(fit: FitContext) -> bool:
    """Assign each level a row of the normal equations; return False if the workspace is too small.

    The factor with the most levels goes first, level by level, so that its block is banded.
    """
    nodes, workspace, level_counts = fit.nodes, fit.workspace, fit.data.level_counts
    system, index = workspace.system, workspace.status.parameter_count
    widest, bandwidth, level_count, effect_count = NO_INDEX, 0, 0, 0
    for i in range(len(nodes)):
        factor = nodes[i].factor_index
        if nodes[i].op < 0 and factor != NO_INDEX:
            if widest == NO_INDEX or level_counts[factor] > level_counts[widest]:
                widest, bandwidth = factor, 0
            bandwidth += factor == widest
            level_count, effect_count = level_count + level_counts[factor], effect_count + 1
    if level_count > workspace.effects.shape[1] or index + effect_count > len(workspace.parameters):
        return False
    size, band_end = level_count + index, bandwidth * level_counts[widest] if effect_count else 0
    band_row, dense_row = 0, band_end
    for i in range(len(nodes) if effect_count else 0):
        factor = nodes[i].factor_index
        if nodes[i].op < 0 and factor != NO_INDEX:
            effect, workspace.parameter_indices[i] = workspace.parameters[index], index
            effect.node, effect.slot, index = i, 0, index + 1
            if factor == widest:
                effect.start, effect.stride, band_row = band_row, bandwidth, band_row + 1
            else:
                effect.start, effect.stride = dense_row, 1
                dense_row += level_counts[factor]
    for row in range(size + 1):
        system.first_columns[row] = row - row % bandwidth if row < band_end else 0
    workspace.status.effect_count = effect_count
    system.counts[0], system.counts[1] = level_count, size
    return True


@jitable
def reset_levels(fit: FitContext) -> None:
    """Set every z-score to 0, and make effects that multiply a nonnegative target lognormal."""
    nodes = fit.nodes
    for index in range(len(nodes)):
        nodes[index].scratch_bits = index == len(nodes) - 1 and fit.data.is_nonnegative
    for index in range(len(nodes) - 1 if fit.workspace.status.effect_count else -1, -1, -1):
        node = nodes[index]
        if node.scratch_bits and (node.op == MUL or node.op == Op.DIV):
            nodes[node.left].scratch_bits = nodes[node.right].scratch_bits = True
        elif node.scratch_bits and node.op == Op.ADD and _is_group_effect(nodes[node.right]):
            nodes[node.left].scratch_bits = True
        elif node.op < 0 and node.lognormal != node.scratch_bits:
            node.lognormal, node.random_effect_sd = node.scratch_bits, 0.0
        if node.op < 0 and node.prior_sd:
            node.random_effect_sd = node.prior_sd
    fill_array(fit.workspace.effects[0][: fit.workspace.system.counts[0]], 0.0)


@jitable
def _is_group_effect(node: Record) -> bool:
    """Return whether `node` is a random effect that is part of the noise, and not the formula."""
    is_unnamed = node.origin == NodeOrigin.TEMPLATE and node.parameter_index == NO_INDEX
    return node.op < 0 and node.factor_index != NO_INDEX and is_unnamed


@jitable
def apply_coefficients(fit: FitContext, index: int, start: int, out: Floats, divide: bool) -> None:
    """Multiply `out`, or `divide` it, by leaf `index`'s coefficient at each point from `start`."""
    leaf, workspace = fit.nodes[index], fit.workspace
    effect = workspace.parameters[workspace.parameter_indices[index]]
    codes, scores = fit.data.codes[leaf.factor_index][start:], workspace.effects[0][effect.start :]
    mean, sd, stride = leaf.values[0], leaf.random_effect_sd, effect.stride
    if leaf.lognormal:
        for i in range(len(out)):
            out[i] *= mean * fast.exp(sd * scores[stride * codes[i]])
        return
    for i in range(len(out)):
        coefficient = mean + sd * scores[stride * codes[i]] + _COEFFICIENT_EPSILON
        out[i] = out[i] / coefficient if divide else out[i] * coefficient


@jitable
def compute_prior_weight(fit: FitContext) -> float:
    """Return n/(n - k), by which a variance fitted with n - k degrees of freedom scales the NLL."""
    noise, weight_sum = fit.workspace.noise, fit.data.weight_sum
    model = fit.data.variance_models[noise.variance_model]
    is_fitted = model.min_variance < noise.variance < model.max_variance
    return weight_sum / max(weight_sum - noise.model_dof, MIN_RESIDUAL_DOF) if is_fitted else 1.0


@jitable
def accumulate_levels(fit: FitContext, index: int, start: int, length: int) -> None:
    """Add `length` rows from `start` to the normal equations of the random effect at `index`."""
    workspace, system = fit.workspace, fit.workspace.system
    effect, a = workspace.parameters[index], workspace.jacobian[index][:length]
    factor, stride = fit.nodes[effect.node].factor_index, effect.stride
    codes, level_count = fit.data.codes[factor][start:], fit.data.level_counts[factor]
    residuals, first_row = workspace.vectors[RowVector.RESIDUAL][start:], system.counts[0]
    for row in range(first_row, system.counts[1] + 1):
        b = residuals if row == system.counts[1] else workspace.jacobian[row - first_row]
        sums = system.matrix[row][effect.start :]
        if level_count <= _MAX_MASKED_LEVELS:
            for level in range(level_count):
                sums[stride * level] += _compute_masked_dot(a, b, codes, level, codes, level)
        else:
            for i in range(length):
                sums[stride * codes[i]] += a[i] * b[i]
    for other in range(workspace.status.parameter_count, index + 1):
        _accumulate_level_pairs(fit, index, other, start, length)


@jitable
def _accumulate_level_pairs(fit: FitContext, a: int, b: int, start: int, length: int) -> None:
    """Add the entries between the levels of the random effects at the indices `a` and `b`."""
    workspace, matrix, counts = fit.workspace, fit.workspace.system.matrix, fit.data.level_counts
    first, second = workspace.parameters[a], workspace.parameters[b]
    a_factor, b_factor = fit.nodes[first.node].factor_index, fit.nodes[second.node].factor_index
    a_start, a_stride, b_start, b_stride = first.start, first.stride, second.start, second.stride
    a_codes, b_codes = fit.data.codes[a_factor][start:], fit.data.codes[b_factor][start:]
    u, v = workspace.jacobian[a][:length], workspace.jacobian[b]
    if counts[a_factor] * counts[b_factor] <= _MAX_MASKED_LEVELS:
        for a_level in range(counts[a_factor]):
            for b_level in range(counts[b_factor]):
                i, j = a_start + a_stride * a_level, b_start + b_stride * b_level
                entry = _compute_masked_dot(u, v, a_codes, a_level, b_codes, b_level)
                matrix[max(i, j), min(i, j)] += entry
        return
    for row in range(length):
        i, j = a_start + a_stride * a_codes[row], b_start + b_stride * b_codes[row]
        matrix[max(i, j), min(i, j)] += u[row] * v[row]


@jitable_reduction
def _compute_masked_dot(
    a: Floats, b: Floats, a_codes: Codes, a_level: int, b_codes: Codes, b_level: int
) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i] * ((a_codes[i] == a_level) & (b_codes[i] == b_level))
    return total


@jitable
def update_variance_components(fit: FitContext) -> bool:
    """Apply MacKay's update to each effect's SD and to `model_dof`; return whether any changed."""
    workspace, status, system = fit.workspace, fit.workspace.status, fit.workspace.system
    tolerance, max_ratio = fit.data.config.variance_tolerance, fit.data.config.max_sd_ratio
    model_dof, is_changed = 0.0, False
    for row in range(system.counts[0], system.counts[1]):  # count the identifiable parameters
        information = system.factor[row, row] ** 2 - 1
        if has_shrinkage_prior(fit.nodes[workspace.parameters[row - system.counts[0]].node]):
            model_dof += 1 - 1 / information
        else:
            model_dof += information > 1e-10 * system.matrix[row, row]
    for index in range(status.parameter_count, status.parameter_count + status.effect_count):
        effect, dof, squared_norm = workspace.parameters[index], 0.0, 0.0
        leaf = fit.nodes[effect.node]
        level_count = fit.data.level_counts[leaf.factor_index]
        stop = effect.start + effect.stride * level_count
        for row in range(effect.start, stop, effect.stride):
            dof += (1 - 1 / system.factor[row, row] ** 2) * (1 - 1 / level_count)
            squared_norm += workspace.effects[0, row] ** 2
        model_dof += dof
        ratio = math.sqrt(squared_norm / dof) if dof > tolerance and not leaf.prior_sd else 1.0
        ratio = min(max(ratio, 1 / max_ratio), max_ratio)
        if abs(math.log(ratio)) > tolerance:
            leaf.random_effect_sd, is_changed = leaf.random_effect_sd * ratio, True
            for row in range(effect.start, stop, effect.stride):
                workspace.effects[0, row] /= ratio
    if abs(model_dof - workspace.noise.model_dof) > tolerance * math.sqrt(fit.data.weight_sum):
        workspace.noise.model_dof, is_changed = model_dof, True
    return is_changed
