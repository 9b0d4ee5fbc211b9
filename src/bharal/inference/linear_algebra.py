"""Single-precision vector operations and the sweep operator, for least squares in kernels."""

import numpy as np

from bharal.data.table import Floats
from bharal.gep.evaluator import FloatArray
from bharal.runtime.kernels.jit import jitable, jitable_reduction


@jitable_reduction
def compute_dot_product(a: FloatArray, b: FloatArray) -> float:
    """Return the dot product of `a` and `b`, accumulated in float32."""
    total = np.float32(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return np.float64(total)


@jitable
def assign_scaled(target: FloatArray, factor: float, source: FloatArray) -> None:
    """Set `target` to `factor * source`."""
    for i in range(len(target)):
        target[i] = np.float32(factor) * source[i]


@jitable
def add_scaled(target: FloatArray, factor: float, source: FloatArray) -> None:
    """Add `factor * source` to `target`."""
    for i in range(len(target)):
        target[i] += np.float32(factor) * source[i]


@jitable_reduction
def center_and_weight(values: FloatArray, mean: float, root_weights: FloatArray) -> float:
    """Set `values` to `(values - mean) * root_weights`, and return their sum of squares."""
    total = np.float32(0)
    for i in range(len(values)):
        values[i] = (values[i] - np.float32(mean)) * root_weights[i]
        total += values[i] * values[i]
    return np.float64(total)


@jitable
def scale_in_place(values: FloatArray, factor: float) -> None:
    """Multiply `values` by `factor`."""
    for i in range(len(values)):
        values[i] *= np.float32(factor)


@jitable
def apply_sweep_operator(matrix: Floats, pivot_count: int, size: int, min_pivot: float) -> bool:
    """Sweep the first `pivot_count` of `size` rows in place; return False at a pivot ≤ `min_pivot`.

    The leading block becomes its inverse. With a right-hand side as one more row and column, that
    column becomes the solution, and the corner becomes the residual sum of squares.
    """
    for k in range(pivot_count):
        pivot_row = matrix[k][:size]
        if not pivot_row[k] > min_pivot:
            return False
        reciprocal = 1.0 / pivot_row[k]
        pivot_row[k] = 1.0
        for j in range(size):
            pivot_row[j] *= reciprocal
        for i in range(size):
            if i != k:
                factor, matrix[i, k] = matrix[i, k], 0.0
                for j in range(size):
                    matrix[i, j] -= factor * pivot_row[j]
    return True
