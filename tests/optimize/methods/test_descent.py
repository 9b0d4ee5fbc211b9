import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal.optimize.methods.descent import solve_constrained_step


def enumerate_active_sets(hessian, gradient, jacobian, values):
    """Return the point that meets the conditions of Karush, Kuhn and Tucker, if any does."""
    n = len(gradient)
    for size in range(n + 1):
        for active in map(list, itertools.combinations(range(len(values)), size)):
            system = np.block(
                [[hessian, jacobian[active].T], [jacobian[active], np.zeros((size, size))]]
            )
            solution, multipliers = (
                np.linalg.solve(system, -np.r_[gradient, values[active]]),
                0 * values,
            )
            multipliers[active] = solution[n:]
            if (multipliers >= 0).all() and (values + jacobian @ solution[:n] <= 1e-9).all():
                return solution[:n], multipliers
    return None


@settings(max_examples=30)
@given(st.integers(1, 3), st.integers(1, 5), st.integers(0, 9999))
def test_step_and_multipliers_satisfy_the_kkt_conditions(n, constraint_count, seed):
    rng = np.random.default_rng(seed)
    factor = np.triu(rng.normal(size=(n, n)), 1) + np.diag(rng.uniform(0.5, 2, n))
    arguments = (
        rng.normal(size=n),
        rng.normal(size=(constraint_count, n)),
        rng.normal(size=constraint_count),
    )
    actual, expected = (
        solve_constrained_step(factor, *arguments),
        enumerate_active_sets(factor.T @ factor, *arguments),
    )
    assert (actual is None) == (expected is None)
    for actual_array, expected_array in zip(actual or (), expected or (), strict=True):
        assert actual_array == pytest.approx(expected_array, rel=1e-5, abs=1e-8)
