"""The covariance of a fit's unknowns, in time linear in the level count of its largest factor.

Two levels of that factor share no row, so their part of the information is block diagonal. By the
Schur complement for the other unknowns, the inverse is block diagonal plus low rank.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.inference.levenberg_marquardt import EnvelopeMatrix

_RIDGE = 1e-15  # per unknown, relative to a unit diagonal
_MAX_VARIANCE_INFLATION = 1e13  # a larger factor is determined by rounding error alone


class SparseJacobian(NamedTuple):
    """The derivatives of some values, one a row, by two unknowns each: a level and a scalar."""

    indices: NDArray[np.intp]  # of the two unknowns
    derivatives: Floats  # 0 where the value has no level, or its scalar is fixed

    def take(self, rows: slice | NDArray[np.intp]) -> SparseJacobian:
        """Return the Jacobian of the values at `rows`."""
        return SparseJacobian(self.indices[rows], self.derivatives[rows])


class BlockCovariance:
    """The inverse of Fisher's `information`, stored as `blocks + basis @ core @ basis.T`.

    `information` starts with `block_count` diagonal blocks of `block_size` unknowns.
    """

    def __init__(self, information: EnvelopeMatrix, block_count: int, block_size: int) -> None:
        size, level_count = len(information.diagonal), block_count * block_size
        scales = np.sqrt(np.where(information.diagonal > 0, information.diagonal, 1.0))

        def get_scaled(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Floats:
            entries = information.get_entries(rows, columns)
            return entries / scales[rows] / scales[columns] + (rows == columns) * _RIDGE * size

        levels = np.arange(level_count).reshape(block_count, block_size, 1)
        others = np.arange(level_count, size)
        blocks, border = np.linalg.inv(get_scaled(levels, levels.mT)), get_scaled(levels, others)
        solved = (blocks @ border).reshape(level_count, len(others))
        complement = get_scaled(others[:, None], others) - border.reshape(solved.shape).T @ solved
        self._core = np.linalg.inv(complement)
        self._basis = np.r_[-solved, np.eye(len(others))] / scales[:, None]
        self._block_size = block_size
        self._blocks = np.zeros((size, block_size))  # row i has its block's entries, or zeros
        blocks = blocks / scales[levels] / scales[levels.mT]
        self._blocks[:level_count] = blocks.reshape(level_count, block_size)

        indices = np.arange(size)
        variances = self._get_block_entries(indices, indices) + self._compute_diagonal(self._basis)
        self._unidentified = np.flatnonzero(~(abs(variances * scales**2) < _MAX_VARIANCE_INFLATION))

    def fix_mean(self, jacobian: SparseJacobian) -> None:
        """Condition the covariance on the mean of the values that `jacobian` describes."""
        size, width, (indices, derivatives) = len(self._basis), self._block_size, jacobian
        gradient = np.bincount(indices.ravel(), derivatives.ravel(), size) / len(derivatives)
        block_columns = np.arange(size)[:, None] // width * width + np.arange(width)
        covariances = (self._blocks * gradient.take(block_columns, mode="clip")).sum(axis=1)
        covariances += self._basis @ (self._core @ (gradient @ self._basis))
        self._basis = np.c_[self._basis, covariances]
        self._core = np.pad(self._core, (0, 1))
        self._core[-1, -1] = -1 / (gradient @ covariances)

    def compute_variances(self, jacobian: SparseJacobian) -> Floats:
        """Return the variance of each value that `jacobian` describes."""
        if not jacobian.derivatives.any():
            return np.zeros(len(jacobian.derivatives))
        levels = jacobian.indices[:, 0]
        block_part = jacobian.derivatives[:, 0] ** 2 * self._get_block_entries(levels, levels)
        return block_part + self._compute_diagonal(self._project(jacobian))

    def compute_covariances(self, first: SparseJacobian, second: SparseJacobian) -> Floats:
        """Return the covariance of each value of `first` with each value of `second`."""
        if not first.derivatives.any():
            return np.zeros((len(first.derivatives), len(second.derivatives)))
        entries = self._get_block_entries(first.indices[:, :1], second.indices[:, 0])
        low_rank_part = self._project(first) @ self._core @ self._project(second).T
        return first.derivatives[:, :1] * entries * second.derivatives[:, 0] + low_rank_part

    def find_unidentified(self, jacobian: SparseJacobian) -> NDArray[np.bool_]:
        """Return a mask of the values that depend on an unknown that the data do not identify."""
        return (np.isin(jacobian.indices, self._unidentified) & (jacobian.derivatives != 0)).any(1)

    def _get_block_entries(self, rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Floats:
        in_same_block = rows // self._block_size == columns // self._block_size
        return np.where(in_same_block, self._blocks[rows, columns % self._block_size], 0.0)

    def _project(self, jacobian: SparseJacobian) -> Floats:
        return np.einsum("ij,ijk->ik", jacobian.derivatives, self._basis[jacobian.indices])

    def _compute_diagonal(self, basis: Floats) -> Floats:
        """Return the diagonal of `basis @ core @ basis.T`."""
        return (basis @ self._core * basis).sum(axis=1)
