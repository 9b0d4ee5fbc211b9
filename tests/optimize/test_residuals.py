import numpy as np
import pytest

from bharal import InputError, Integer, Outcome, Real, maximize, minimize

T = np.linspace(0, 4, 42)
Y = 300 * np.exp(-0.4 * T) + 40 * np.exp(-6 * T)
WIDE_BOUNDS = [(0, 5000), (0, 2), (0, 5000), (2, 100)]
TRUE_PARAMETERS = [300, 0.4, 40, 6]


def compute_residuals(b):
    return b[..., :1] * np.exp(-b[..., 1:2] * T) + b[..., 2:3] * np.exp(-b[..., 3:] * T) - Y


@pytest.mark.parametrize("options", [{}, {"vectorized": True}, {"batch_size": 16}])
def test_fit_from_wide_bounds_needs_few_evaluations(options):
    result = minimize(
        compute_residuals, WIDE_BOUNDS, residuals=True, max_evaluations=600, target=1e-16, **options
    )
    assert result.x == pytest.approx(TRUE_PARAMETERS, rel=1e-7)
    assert result.fun == pytest.approx(compute_residuals(result.x) @ compute_residuals(result.x))


def test_residuals_rounded_to_six_digits_give_a_usable_jacobian():
    def round_residuals(b):
        return [float(f"{residual:.6g}") for residual in compute_residuals(b)]

    assert minimize(
        round_residuals, WIDE_BOUNDS, residuals=True, max_evaluations=600
    ).x == pytest.approx(TRUE_PARAMETERS, rel=1e-3)


@pytest.mark.parametrize("is_in_outcome", [False, True])
def test_fit_meets_its_constraints(is_in_outcome):
    def compute_constraint(b):
        return b[0] + b[1] - 2

    functions = (
        (lambda b: Outcome(b - [3, 1], compute_constraint(b)), None)
        if is_in_outcome
        else (lambda b: b - [3, 1], compute_constraint)
    )
    result = minimize(
        functions[0], [(-9, 9)] * 2, functions[1], max_evaluations=200, residuals=True
    )
    assert result.x == pytest.approx([2, 0], abs=1e-4)


def test_fit_allows_integers_and_failed_evaluations():
    space = {"a": Real(-100, 100), "n": Integer(1, 6)}

    def compute_power_residuals(p):
        return np.nan if p["a"] < 0 else p["a"] * T ** p["n"] - 2.5 * T**3

    result = minimize(compute_power_residuals, space, residuals=True, max_evaluations=400)
    assert result.x == {"a": pytest.approx(2.5), "n": 3}


def test_residuals_without_the_option_are_reported():
    with pytest.raises(InputError, match=r"42 numbers.*residuals=True"):
        minimize(compute_residuals, WIDE_BOUNDS)
    with pytest.raises(InputError, match="only be minimised"):
        maximize(compute_residuals, WIDE_BOUNDS, residuals=True)
