import numpy as np
import pytest
from scipy.signal import lfilter

from bharal.inference.effective_size import estimate_bartlett_fraction


@pytest.mark.parametrize("correlation", [0.0, 0.9, -0.9])
def test_fraction_matches_bartletts_formula_for_autoregressive_errors(correlation):
    errors = lfilter([1], [1, -correlation], np.random.default_rng(0).standard_normal(20_000))
    expected = (1 - correlation**2) / (1 + correlation**2)
    assert estimate_bartlett_fraction(errors) == pytest.approx(expected, rel=0.1)


def test_errors_of_zero_count_in_full():
    assert estimate_bartlett_fraction(np.zeros(5)) == 1
