"""Estimating the start of a run, of which some states are hidden, from its first rows."""

from collections.abc import Callable

import numpy as np
lazy from scipy.optimize import least_squares

from bharal.data.table import Floats

START_ROW_COUNT = 50  # the rows of a run from which its start is estimated

# The rows with values that are fitted in turn. A short simulation is nearly linear in its start.
_HORIZONS = (4, 14, START_ROW_COUNT)
_PRIOR_SD = 3.0  # of a start about its guess, over the state's scale
_DIFFERENCE_STEP = 1e-4  # over the state's scale, which is far above the integration's error
_MAX_ERROR = 1e3  # over the state's scale; stands for a simulation that fails
_MAX_EVALUATION_COUNT = 25  # for each horizon
_TOLERANCE = 1e-4


def estimate_initial_state(
    simulate: Callable[[Floats, int], Floats],
    measured: Floats,
    guess: Floats,
    scales: Floats,
    noise_sds: Floats,
) -> Floats:
    """Return the states on the first row whose simulation is closest to the rows `measured`.

    `simulate(start, row_count)` gives the first rows of all states, with the measured ones first.
    `guess` stands wherever the rows say nothing. `scales` are the states' typical magnitudes.
    """
    rows = np.flatnonzero(~np.isnan(measured).all(axis=1))
    measured_scales, offsets = scales[: measured.shape[1]], np.zeros(len(guess))
    if len(rows) < 2:
        return guess
    # Residuals are in units of the smallest relative noise, so that exact states stay finite.
    relative_sds = np.maximum(noise_sds / measured_scales, _DIFFERENCE_STEP**2)
    weights = relative_sds.min() / relative_sds
    prior_weight = relative_sds.min() / _PRIOR_SD

    def compute_residuals(shifted: Floats, row_count: int) -> Floats:
        path = simulate(guess + (shifted - 1) * scales, row_count)[:, : measured.shape[1]]
        errors = (np.nan_to_num(path, nan=np.inf) - measured[:row_count]) / measured_scales
        errors = weights * errors.clip(-_MAX_ERROR, _MAX_ERROR)
        return np.r_[errors[~np.isnan(errors)], prior_weight * (shifted - 1)]

    for row_count in sorted({int(rows[:horizon][-1]) + 1 for horizon in _HORIZONS}):
        # The unknowns are 1 plus the offsets, since SciPy's steps are relative to them.
        solution = least_squares(
            compute_residuals,
            1 + offsets,
            args=(row_count,),
            diff_step=_DIFFERENCE_STEP,
            ftol=_TOLERANCE,
            xtol=_DIFFERENCE_STEP**2,
            gtol=None,
            max_nfev=_MAX_EVALUATION_COUNT,
        )
        offsets = solution.x - 1
    return guess + offsets * scales
