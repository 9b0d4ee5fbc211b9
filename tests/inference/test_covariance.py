import tracemalloc

import numpy as np
import pytest

from bharal.expression.primitives import Op
from bharal.expression.tree import Parameter, Variable, call
from bharal.inference.covariance import BlockCovariance, SparseJacobian
from bharal.inference.levenberg_marquardt import EnvelopeMatrix
from bharal.models.formula.estimates import Constant, Estimates
from bharal.models.formula.uncertainty import compute_curve_variance


@pytest.mark.parametrize(
    ("block_count", "block_size", "scalar_count"), [(0, 1, 3), (5, 1, 2), (4, 3, 5), (3, 2, 1)]
)
def test_covariance_matches_a_dense_inverse(block_count, block_size, scalar_count):
    rng, size = np.random.default_rng(0), block_count * block_size + scalar_count
    jacobian = rng.normal(size=(200, size)) * 10 ** rng.uniform(-3, 3, size)
    if block_count:
        jacobian[:, :-scalar_count] *= rng.integers(block_count, size=(200, 1)) == np.arange(
            block_count
        ).repeat(block_size)
    information = jacobian.T @ jacobian
    indices = np.c_[rng.integers(size, size=9), np.full(9, size - 1)]
    values = SparseJacobian(indices, rng.normal(size=(9, 2)))
    dense = np.einsum("ij,ijk->ik", values.derivatives, np.eye(size)[indices])
    expected = dense @ np.linalg.inv(information) @ dense.T

    rows = np.arange(len(information))
    first_columns = np.where(rows < block_count * block_size, rows - rows % block_size, 0)
    covariance = BlockCovariance(
        EnvelopeMatrix(information, first_columns), block_count, block_size
    )
    for _ in ("free", "with the mean of three values known"):
        assert covariance.compute_covariances(values, values) == pytest.approx(expected, rel=1e-6)
        assert covariance.compute_variances(values) == pytest.approx(np.diag(expected), rel=1e-6)
        assert not covariance.find_unidentified(values).any()
        with np.errstate(all="ignore"):
            covariance.fix_mean(values.take(slice(3)))
            mean_covariances = expected[:3].mean(axis=0)
            expected = (
                expected
                - np.outer(mean_covariances, mean_covariances) / mean_covariances[:3].mean()
            )


def test_collinear_parameters_are_unidentified():
    jacobian = np.array([[1.0, 2, 0], [2, 4, 1], [3, 6, 0]])
    values = SparseJacobian(np.array([[0, 0], [0, 1], [0, 2]]), np.array([[0, 1.0]] * 3))
    covariance = BlockCovariance(
        EnvelopeMatrix(jacobian.T @ jacobian, np.zeros(jacobian.shape[1], int)), 0, 1
    )
    assert covariance.find_unidentified(values).tolist() == [True, True, False]


def test_curve_variance_allocates_no_matrix_of_rows_by_levels():
    row_count, level_count = 50_000, 100
    x, codes = np.linspace(1, 2, row_count), np.arange(row_count) % level_count
    covariance = np.diag(np.arange(1.0, level_count + 1)) + 1
    constants = tuple(Constant("", 1.0, error) for error in np.sqrt(np.diag(covariance)))
    estimates = Estimates(constants, covariance, np.arange(level_count))
    expression = call(Op.MUL, Parameter("a", 1.0, 0, (1.0,) * level_count), Variable(0))
    tracemalloc.start()
    variances = compute_curve_variance(expression, estimates, {0: x}, {0: codes})[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(variances, x**2 * (codes + 2))
    assert peak < 20 * x.nbytes
