"""The effective sample size of errors whose autocorrelation has any shape."""

import math

import numpy as np

from bharal.data.table import Floats

_WHITE_NOISE_MARGIN = 8.0  # over the root of the count: about 2 SDs of the sum for white noise


def estimate_bartlett_fraction(errors: Floats) -> float:
    """Return the effective sample size over the count of `errors`, which are in order of time.

    The size is that for a regressor with the errors' own spectrum. By Bartlett's formula, it is the
    count over the sum of the squared autocorrelations at all lags, positive and negative. Sampling
    error doubles that sum on average.
    """
    if not (peak := np.abs(errors).max(initial=0.0)):
        return 1.0
    powers = np.abs(np.fft.fft(errors / peak, 2 * len(errors))) ** 2
    total = len(powers) * (powers @ powers) / powers.sum() ** 2
    return 2 / max(float(total) - _WHITE_NOISE_MARGIN / math.sqrt(len(errors)), 2.0)
