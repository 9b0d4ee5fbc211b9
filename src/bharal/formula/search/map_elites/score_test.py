"""Rao's score test: a mutation's first-order gain in fit, for a fraction of the cost of fitting.

The parent's residuals, and the mutation's change to them, are orthogonalized against the Jacobian
of the parent's parameters. What remains shows whether the mutation adds what the parent lacks.
"""

import math

from bharal.data.table import Floats
from bharal.formula.search.map_elites.builder import FIXED
from bharal.formula.search.map_elites.generators import MutationContext
from bharal.gep.evaluator import run_backward_pass, run_forward_pass
from bharal.inference.estimation import evaluate_monomial
from bharal.inference.fit_data import RowVector
from bharal.inference.program import LEAF
from bharal.inference.workspace import FitContext
from bharal.runtime.kernels.jit import compute_dot, copy_into, jitable

_RANK_TOLERANCE = 1e-14  # of a vector's squared norm; a smaller remainder may be rounding error
_MAX_BASIS_SIZE = 24  # the basis occupies the first rows of the workspace's Jacobian
_CHANGE_ROW, _RESIDUAL_ROW = _MAX_BASIS_SIZE, _MAX_BASIS_SIZE + 1


@jitable
def build_basis(fit: FitContext, context: MutationContext, include_input_powers: bool) -> None:
    """Compute each node's adjoint and an orthonormal basis of the Jacobian, after `compute_cost`.

    With `include_input_powers`, the basis also spans multiplying the root by powers of the inputs.
    """
    (nodes, data, workspace), state = fit, context.state
    tape, row_count, root = workspace.tape, state.row_count, len(nodes) - 1
    for index in range(len(nodes)):
        tape.steps[index].needs_gradient = True
    copy_into(workspace.vectors[RowVector.DERIVATIVE][:row_count], tape.adjoints[root])
    run_backward_pass(tape, len(nodes), data.columns, 0, row_count)
    state.basis_size = 0
    ones = tape.values[len(nodes)]
    for index in range(len(nodes)):
        node = nodes[index]
        for slot in range(node.slot_count if node.op < 0 else 0):
            if slot == 0 or node.roles[slot] != FIXED:
                _extend_basis(fit, context, index, data.logs[node.inputs[slot]] if slot else ones)
    for column in range(min(len(data.logs), _MAX_BASIS_SIZE) if include_input_powers else 0):
        _extend_basis(fit, context, root, data.logs[column])
    residuals = workspace.jacobian[_RESIDUAL_ROW][:row_count]
    copy_into(workspace.vectors[RowVector.RESIDUAL][:row_count], residuals)
    _project_out(residuals, workspace.jacobian, state.basis_size)
    work_per_row = len(nodes) + context.config.basis_work * state.basis_size**2
    workspace.status.work += work_per_row * row_count


@jitable
def _extend_basis(fit: FitContext, context: MutationContext, node: int, change: Floats) -> None:
    """Add to the basis the effect of a relative `change` in the values of `node`."""
    state, tape = context.state, fit.workspace.tape
    if state.basis_size < _MAX_BASIS_SIZE:
        vector = fit.workspace.jacobian[state.basis_size][: state.row_count]
        adjoints, values = tape.adjoints[node], tape.values[node]
        for i in range(len(vector)):
            vector[i] = adjoints[i] * values[i] * change[i]
        squared_norm = _project_out(vector, fit.workspace.jacobian, state.basis_size)
        if squared_norm:
            inverse_norm = 1 / math.sqrt(squared_norm)
            for i in range(len(vector)):
                vector[i] *= inverse_norm
            state.basis_size += 1


@jitable
def _project_out(vector: Floats, basis: Floats, basis_size: int) -> float:
    """Apply Gram-Schmidt to `vector`. Return its squared norm, or 0 if `basis` spans it."""
    min_squared_norm = _RANK_TOLERANCE * compute_dot(vector, vector)
    for index in range(basis_size):
        basis_vector = basis[index]
        projection = compute_dot(vector, basis_vector)
        for i in range(len(vector)):
            vector[i] -= projection * basis_vector[i]
    squared_norm = compute_dot(vector, vector)
    return squared_norm if min_squared_norm < squared_norm < math.inf else 0.0


@jitable
def estimate_gain(
    fit: FitContext, context: MutationContext, old: int, new: int
) -> tuple[float, float]:
    """Return the largest drop in squared error on the line from `old` to `new`, and its step.

    `old` is a node of the parent, and `new` its replacement in the builder.
    """
    workspace, tape, config = fit.workspace, fit.workspace.tape, context.config
    row_count, basis_size = context.state.row_count, context.state.basis_size
    _evaluate_new_nodes(fit, context, new)
    change = workspace.jacobian[_CHANGE_ROW][:row_count]
    adjoints, old_values, new_values = tape.adjoints[old], tape.values[old], tape.values[new]
    for i in range(row_count):
        change[i] = adjoints[i] * (new_values[i] - old_values[i])
    information = _project_out(change, workspace.jacobian, basis_size)
    workspace.status.work += config.trial_work + config.projection_work * basis_size * row_count
    score = compute_dot(change, workspace.jacobian[_RESIDUAL_ROW])
    return (score * score / information, score / information) if information else (0.0, 1.0)


@jitable
def _evaluate_new_nodes(fit: FitContext, context: MutationContext, root: int) -> None:
    """Evaluate the builder's nodes that `root` depends on, after the parent's on the tape."""
    nodes, is_needed, tape = context.builder.nodes, context.builder.index_map, fit.workspace.tape
    start, row_count = len(fit.nodes), context.state.row_count
    for index in range(start, root + 1):
        is_needed[index] = index == root
    for index in range(root, start - 1, -1):
        node, step = nodes[index], tape.steps[index]
        step.op = node.op if is_needed[index] else LEAF
        step.left, step.right = node.left, node.right
        if step.op >= 0:
            is_needed[node.left] = is_needed[node.right] = True
        elif is_needed[index]:
            evaluate_monomial(node, fit.data, 0, tape.values[index][:row_count])
        fit.workspace.status.work += is_needed[index] * row_count
    for index in range(start):
        tape.steps[index].op = LEAF
    run_forward_pass(tape.steps[: root + 1], tape.values, fit.data.columns, 0, row_count)
