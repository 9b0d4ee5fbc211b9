"""Autoregressive errors, against their dense correlation matrix."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal.inference.serial_correlation import TimeAxis


@settings(max_examples=20)
@given(st.integers(0, 1000), st.floats(0, 0.99))
def test_filter_whitens_uneven_shuffled_series(seed, correlation):
    rng = np.random.default_rng(seed)
    times, series = rng.permutation(40)[:15] * 1.0, np.arange(15) % 2
    axis = TimeAxis.from_times("t", times, series)
    gaps = np.concatenate([np.diff(np.sort(times[series == label])) for label in (0, 1)])
    matrix = correlation ** (np.abs(times - times[:, None]) / np.median(gaps))
    whitened = axis.whiten(
        axis.whiten(matrix * (series == series[:, None]), correlation).T, correlation
    )
    assert whitened == pytest.approx(np.eye(15), abs=1e-9)


@pytest.mark.parametrize("correlation", [0.0, 0.5, 0.9])
def test_correlation_is_recovered(correlation):
    errors = np.random.default_rng(0).normal(size=2000)
    for index in range(1, 2000):
        errors[index] += correlation * errors[index - 1]
    axis = TimeAxis.from_times("t", np.arange(2000.0), np.zeros(2000, int))
    assert axis.estimate_correlation(errors)[0] == pytest.approx(correlation, abs=0.05)
