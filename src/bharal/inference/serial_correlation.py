"""First-order autoregressive errors along a time, within each of several series.

Two successive rows of a series have the correlation `rho**(gap/typical gap)`.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats

_CORRELATIONS = 1 - np.geomspace(1, 1e-3, 70)  # the values of `rho` that are tried
_MIN_EFFECTIVE_ROW_COUNT = 12  # of any series, however autocorrelated
_RESIDUAL_CLIP = 2.5  # standard deviations
_CORRELATION_Z_SCORE = 2.0  # standard errors that are subtracted from an autocorrelation
_MIN_LAG = 0.01  # typical gaps; closer rows would have almost the same error


class TimeAxis(NamedTuple):
    """Each row's predecessor in its series, and its distance from that in typical gaps."""

    name: str
    predecessors: NDArray[np.intp]  # the first row of a series is its own
    lags: Floats  # infinite for the first row of a series; 0 for a tie
    max_correlation: float = 1.0

    @classmethod
    def from_times(cls, name: str, times: Floats, series: NDArray[np.intp]) -> TimeAxis:
        """Return the axis of the rows with these `times` and `series` labels."""
        order = np.lexsort([times, series])
        is_successor = series[order[1:]] == series[order[:-1]]
        rows, previous = order[1:][is_successor], order[:-1][is_successor]
        predecessors, lags = np.arange(len(times)), np.full(len(times), math.inf)
        gaps = times[rows] - times[previous]
        predecessors[rows] = previous
        lags[rows] = gaps / (np.median(gaps[gaps > 0]) if gaps.any() else 1.0)
        return cls(name, predecessors, lags)

    def limit_correlation(self, min_length: float) -> TimeAxis:
        """Return a copy on which a typical series counts as at least `min_length` rows."""
        length = len(self.lags) / np.isinf(self.lags).sum()
        return self._replace(max_correlation=max((length - min_length) / (length + min_length), 0))

    def compute_filter(self, correlation: float | Floats) -> tuple[Floats, Floats]:
        """Return the weights of each row and of its predecessor in the row's innovation."""
        lags = np.where(self.lags > 0, np.maximum(self.lags, _MIN_LAG), 1.0)
        coefficients = np.power(correlation, lags)
        scales = 1 / np.sqrt(1 - coefficients**2)
        return scales, -coefficients * scales

    def whiten(self, values: Floats, correlation: float | Floats) -> Floats:
        """Return the innovations of `values`, along their last axis, at unit marginal variance."""
        weights, lagged_weights = self.compute_filter(correlation)
        return weights * values + lagged_weights * values[..., self.predecessors]

    def estimate_correlation(self, residuals: Floats) -> tuple[float, float]:
        """Return the likeliest `rho` for `residuals`, and the nats that it gains over 0."""
        costs: dict[int, float] = {}

        def compute_cost(index: int) -> float:
            if index not in costs:
                innovations = self.whiten(residuals, _CORRELATIONS[index])
                log_jacobian = np.log(self.compute_filter(_CORRELATIONS[index])[0]).sum()
                costs[index] = len(residuals) * np.log(innovations @ innovations) / 2 - log_jacobian
            return costs[index]

        low, high = 0, int(_CORRELATIONS.searchsorted(self.max_correlation, "right")) - 1
        while low < high:  # bisection on the sign of the slope
            middle = (low + high) // 2
            is_falling = compute_cost(middle + 1) < compute_cost(middle)
            low, high = (middle + 1, high) if is_falling else (low, middle)
        return float(_CORRELATIONS[low]), compute_cost(0) - compute_cost(low)


def estimate_independent_fraction(residuals: Floats) -> float:
    """Return the effective sample size over the row count, for standardized `residuals` in order.

    That is (1 - r)/(1 + r), for their lag-1 autocorrelation r.
    """
    clipped = np.clip(residuals, -_RESIDUAL_CLIP, _RESIDUAL_CLIP)
    if (row_count := len(clipped)) <= _MIN_EFFECTIVE_ROW_COUNT:
        return 1.0
    observed = 1 - np.sum(np.diff(clipped) ** 2) / (2 * clipped @ clipped or 1.0)
    threshold = _CORRELATION_Z_SCORE / math.sqrt(row_count)
    correlation = max(observed - threshold, 0.0) / (1 - threshold)
    return float(max((1 - correlation) / (1 + correlation), _MIN_EFFECTIVE_ROW_COUNT / row_count))
