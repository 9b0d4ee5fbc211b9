"""Levenberg-Marquardt minimization of a negative log-likelihood, on sparse normal equations.

Parameters are scaled to be of order 1, and residuals to have variance 1. The damping is therefore
proportional to the error, as Fan and Yuan advise.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.runtime.kernels.jit import compute_dot, jitable

_PIVOT_EPSILON = 1e-13  # relative to the diagonal entry; a smaller pivot is rounding error
_DAMPING_DECREASE, _DAMPING_INCREASE = 5, 8  # factors after an accepted and a rejected step
_MIN_DAMPING, _RESTART_DAMPING = 1e-3, 0.1  # a step rejected below the first restarts at the second
_MAX_SLOW_STEPS = 2  # consecutive steps whose improvement is too slow to reach the cost threshold


class NormalEquations(NamedTuple):
    """Normal equations in envelope form, in which row i is zero before `first_columns[i]`.

    Random-effect levels come first, so that a thousand of them cost little more than their data
    rows. They have a prior, and so are not damped.
    """

    matrix: Floats  # the lower triangle, then the right-hand side as one more row
    factor: Floats  # the Cholesky factor
    step: Floats
    first_columns: NDArray[np.int64]
    counts: NDArray[np.int64]  # the number of levels, and the size of the whole system


class EnvelopeMatrix:
    """A compact copy of a symmetric `matrix`: row i from `first_columns[i]` to the diagonal."""

    def __init__(self, matrix: Floats, first_columns: NDArray[np.int64]) -> None:
        rows = np.arange(len(first_columns))
        widths = rows - first_columns + 1
        self._offsets = widths.cumsum() - widths - first_columns
        columns = np.arange(widths.sum()) - self._offsets.repeat(widths)
        self._entries = matrix[rows.repeat(widths), columns]
        self.diagonal = self.get_entries(rows, rows)

    def get_entries(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Floats:
        """Return the entries at `rows` and `columns`, which must lie inside the envelope."""
        return self._entries[self._offsets[np.maximum(rows, columns)] + np.minimum(rows, columns)]

    def subtract_outer_product(self, vector: Floats) -> None:
        """Subtract the outer product of `vector` with itself. The envelope must be full."""
        rows, columns = np.tril_indices(len(vector))
        self._entries[self._offsets[rows] + columns] -= vector[rows] * vector[columns]
        self.diagonal = self.diagonal - vector**2


class SolverOptions(NamedTuple):
    """The stopping criteria and the initial damping of one Levenberg-Marquardt run."""

    max_steps: int
    cost_threshold: float  # stop when the remaining steps are unlikely to reach this cost
    tolerance: float  # stop when a step's predicted cost reduction is smaller
    damping: float


def allocate_normal_equations(size: int) -> NormalEquations:
    """Allocate a system of up to `size` unknowns. Memory outside the envelope is never touched."""
    matrix, factor = np.empty((2, size + 1, size + 1))
    first_columns, counts = np.zeros(size + 1, np.int64), np.zeros(2, np.int64)
    return NormalEquations(matrix, factor, np.zeros(size + 1), first_columns, counts)


@jitable
def factorize_cholesky(system: NormalEquations, ridge: float) -> float:
    """Factorize `system` with `ridge` added to its diagonal; return the predicted cost decrease."""
    matrix, factor, first = system.matrix, system.factor, system.first_columns
    level_count, size = system.counts[0], system.counts[1]
    for i in range(size + 1):
        row = factor[i]
        for j in range(first[i], i):
            start = max(first[i], first[j])
            row[j] = (matrix[i, j] - compute_dot(row[start:j], factor[j][start:])) / factor[j, j]
        squared_norm = compute_dot(row[first[i] : i], row[first[i] :])
        if i == size:
            break
        regularizer = _PIVOT_EPSILON * matrix[i, i] + (ridge if i >= level_count else 0.0)
        row[i] = math.sqrt(max(matrix[i, i] - squared_norm, 0.0) + regularizer)
    return squared_norm / 2


@jitable
def _solve_triangular(system: NormalEquations) -> None:
    factor, step, size = system.factor, system.step, system.counts[1]
    for i in range(size):
        step[i] = factor[size, i]
    for i in range(size - 1, -1, -1):
        step[i] /= factor[i, i]
        for j in range(system.first_columns[i], i):
            step[j] -= factor[i, j] * step[i]


def make_levenberg_marquardt(
    compute_cost: Any, linearize: Any, apply_step: Any
) -> Callable[[Any, NormalEquations, SolverOptions], float]:
    """Return a jitable solver, which leaves a problem at its best point and returns that cost.

    Each callback takes the problem. `compute_cost` evaluates the current point, `linearize` then
    fills the system and saves the point, and `apply_step` moves from there by `system.step`.
    """

    @jitable
    def minimize(problem: Any, system: NormalEquations, options: SolverOptions) -> float:
        best_cost, damping, slow_steps = math.inf, options.damping, 0
        for step in range(options.max_steps + 1):
            cost = compute_cost(problem)
            is_improved = cost < best_cost
            if is_improved:
                projected_gain = (best_cost - cost) * (options.max_steps - step)
                slow_steps = slow_steps + 1 if projected_gain < cost - options.cost_threshold else 0
                best_cost, damping = cost, damping / _DAMPING_DECREASE
                linearize(problem)
            elif step == 0:
                return math.inf
            elif damping > _MIN_DAMPING:
                damping = max(_DAMPING_INCREASE * damping, 1.0)
            else:
                damping = _RESTART_DAMPING
            if step == options.max_steps or slow_steps > _MAX_SLOW_STEPS:
                break
            predicted_gain = factorize_cholesky(system, damping)
            if is_improved and predicted_gain < options.tolerance:  # possibly overdamped
                damping = min(damping, _MIN_DAMPING)
                predicted_gain = factorize_cholesky(system, damping)
            if not predicted_gain > options.tolerance:
                break
            _solve_triangular(system)
            apply_step(problem)
        for i in range(system.counts[1]):
            system.step[i] = 0.0
        apply_step(problem)
        return best_cost

    return minimize
