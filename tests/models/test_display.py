import math
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bharal.models.display import format_with_error, round_to_error


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (728.3, 107.2, "730 ± 110"),
        (0.05797, 0.0059, "0.058 ± 0.006"),
        (-2.0, 0.0249, "-2.000 ± 0.025"),
        (12.345, 0.097, "12.35 ± 0.10"),
        (12.345, 0.09996, "12.35 ± 0.10"),
        (-0.004, 0.5, "0.0 ± 0.5"),
        (3.0, 420.0, "0 ± 400"),
        (6.6743e-11, 4.6e-14, "(6.674 ± 0.005)e-11"),
        (1.989e30, 2.1e28, "(1.989 ± 0.021)e30"),
        (999_960.0, 800.0, "(1.0000 ± 0.0008)e6"),
        (1e-300, 1e300, "(0.0 ± 1.0)e300"),
        (9.81, 0.0, "9.81"),
        (6.674e-11, 1e-27, "6.674e-11"),
        (0.0, 0.0, "0"),
        (2.0**-24, 0.0, "5.960464477539063e-8"),
        (3.2, math.nan, "3.2 (not determined)"),
        (3e20, math.inf, "3e20 (not determined)"),
    ],
)
def test_format_with_error_follows_particle_data_group_rule(value, error, text):
    assert format_with_error(value, error) == text


@given(st.floats(-1e100, 1e100), st.floats(1e-100, 1e100))
def test_rounding_error_is_small_relative_to_standard_error(value, error):
    digits, error_digits, exponent = round_to_error(value, error)
    if error_digits:
        assert abs(float(Decimal(digits).scaleb(exponent)) - value) <= 0.15 * error
        assert float(Decimal(error_digits).scaleb(exponent)) == pytest.approx(error, rel=0.15)
    else:
        assert float(f"{digits}e{exponent}") == value
