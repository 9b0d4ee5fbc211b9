"""The rows, variance models and tuned numbers of a fit, in the form that kernels read."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats

EXACT_VARIANCE_RATIO = 100  # of the variance of an exact fit to that of floating-point error


INPUT_STATISTICS = np.dtype(
    [
        ("mean_log", np.float64),  # the mean of log|x|
        ("low", np.float64),
        ("high", np.float64),
        ("unique_count", np.float64),
        ("has_zero", np.int64),
        ("is_shifted", np.int64),  # whether it is a raw column minus a round number
        ("size", np.int64),  # its node count when printed
    ]
)
VARIANCE_MODEL = np.dtype(
    [
        ("deviance", np.int64),
        ("asinh_scale", np.float64),  # a/b, for a variance of a² + b²·mean²; otherwise infinite
        ("nll_offset", np.float64),  # its prior cost plus the transform's log Jacobian, in nats
        ("target_variance", np.float64),  # after the transform; 0 for counts and proportions
        ("exact_variance", np.float64),  # a smaller residual variance is floating-point error
        ("min_variance", np.float64),
        ("max_variance", np.float64),
        ("min_inlier_variance", np.float64),  # keeps tied values from passing for an exact fit
        ("outlier_cost", np.float64),  # nats for each outlier; infinite if none is allowed
        ("max_outlier_count", np.float64),
        ("min_outlier_ratio", np.float64),  # of an outlier's deviance to that of every inlier
        (
            "tail_dof",
            np.float64,
        ),  # of Student's t, whose squared scale is the variance; or infinite
    ]
)
NOISE_STATE = np.dtype(
    [
        ("variance_model", np.int64),  # an index into `FitData.variance_models`
        ("allow_outliers", np.int64),
        ("ignore_sign", np.int64),  # compare magnitudes only, so that a fit can cross poles
        ("model_dof", np.float64),
        ("variance", np.float64),
        ("outlier_threshold", np.float64),  # a row with a larger deviance is an outlier
        ("outlier_count", np.float64),
    ]
)


class Deviance(IntEnum):
    """How a variance model measures the distance from a prediction to an observation."""

    SQUARED = 0  # constant variance, or each row's given variance
    ASINH = 1  # squared after an asinh transform; the prediction is then the median
    QUADRATIC = 2  # the quasi-likelihood of the variance `asinh_scale**2 + mean**2`
    POISSON = 3
    BINOMIAL = 4
    LOG_ODDS = 5  # binomial, for a prediction of the log-odds

    @property
    def family(self) -> str:
        """The name of the distribution, as the model file stores it."""
        return self.name.lower().replace("_", "-") if self >= Deviance.POISSON else "normal"

    @property
    def is_least_squares(self) -> bool:
        """Whether the deviance is quadratic in the prediction, which no variance depends on."""
        return self == Deviance.SQUARED

    @property
    def is_quasi_likelihood(self) -> bool:
        """Whether the variance is a function of the mean, so that the residuals are skewed."""
        return self >= Deviance.QUADRATIC

    @property
    def has_additive_effects(self) -> bool:
        """Whether a group's random effect is added to the prediction, and does not multiply it."""
        return self in (Deviance.SQUARED, Deviance.LOG_ODDS)


class RowField(IntEnum):
    """Indices into the first axis of `FitData.fields`."""

    TARGET = 0
    WEIGHT = 1  # the frequency weight
    PRECISION = 2  # the reciprocal of the row's standard error, up to a common factor
    OFFSET = 3  # added to the program's value
    TRANSFORMED = 4  # the first of the transformed targets, one for each variance model


class RowVector(IntEnum):
    """Indices into the first axis of the `vectors` matrix, which has a column for each row."""

    PREDICTED = 0
    RESIDUAL = 1
    DERIVATIVE = 2  # minus the derivative of the residual with respect to the prediction
    DEVIANCE = 3


class FitConfig(NamedTuple):
    """The tuned numbers of parameter estimation and snapping."""

    max_tail_iterations: int = 6  # extensions of the inliers, after which no row is an outlier
    outlier_iterations: int = 3  # alternations between the inlier set and its variance
    scale_iterations: int = 5  # of the fixed point for the scale of Student's t
    max_asymmetry_z_score: float = 1.5  # of the mean residual about the center of Student's t
    max_clustering_z_score: float = 3.5  # of the correlation of neighbors' weights under it
    max_rounds: int = 8  # alternations between the parameters and the variance components
    later_step_divisor: int = 4  # divides the step limit after the first round
    min_later_steps: int = 5  # the lower bound on that reduced limit
    initial_damping: float = 0.01  # of Levenberg-Marquardt, for each row
    coefficient_prior_sd: float = 0.25  # relative to the coefficient; an exponent's is 1
    variance_tolerance: float = 0.1  # a smaller change in a random effect's log SD is convergence
    max_sd_ratio: float = 5.0  # by which one round may multiply or divide a random effect's SD
    snap_damping: float = 1e-4  # of the refit after a snap, for each row
    snap_tolerance: float = 0.01  # of that refit, in nats
    snap_steps: int = 12  # the step limit of that refit
    max_snap_failures: int = 6  # rejected batches, after which snapping stops
    snap_distance_cost: float = 2.0  # nats of priority for each scaled unit that a value moves
    max_snap_distance: float = 2.0  # the cap on that distance
    redundant_variance: float = 300.0  # a larger scaled variance marks a redundant coefficient,
    redundant_information: float = 30.0  # if its own Fisher information is also larger than this


class ProbeLayout(NamedTuple):
    """The index at which each kind of probe point starts, and the constraints to test there."""

    interior_start: int  # points inside the input ranges
    margin_start: int  # points slightly outside them
    line_start: int  # increasing steps along each input that has a monotonicity constraint
    signs: Floats  # the required sign of each step's change; 0 at the end of a line
    low: float  # bounds on the program's value
    high: float


class FitData(NamedTuple):
    """Rows for kernels. A prediction is an offset plus a weighted sum of values at some points.

    Row i of n has the points i, n + i, ..., usually only the first. The probe points come last.
    """

    columns: Floats  # inputs by points
    logs: Floats  # log|columns|
    codes: NDArray[np.int64]  # level codes, as grouping factors by points
    level_counts: NDArray[np.int64]  # of each grouping factor
    quadrature_weights: Floats  # of each point in its row's sum
    fields: Floats  # `RowField` by rows
    inputs: NDArray[np.void]  # `INPUT_STATISTICS`
    variance_models: NDArray[np.void]
    constraint_row_count: int  # the leading rows are points that the formula must pass through
    weight_sum: float
    is_nonnegative: bool  # whether no target value is negative
    neighbors: NDArray[np.int64]  # of some leading observed rows, the nearest other one of those
    probes: ProbeLayout
    config: FitConfig

    def remove_rounding_floor(self) -> FitData:
        """Return a copy whose minimum variances ignore the rounding of the target."""
        models = self.variance_models.copy()
        floors = models["exact_variance"] / EXACT_VARIANCE_RATIO
        models["min_variance"] = np.where(floors > 0, floors, models["min_variance"])
        return self._replace(variance_models=models)

    @property
    def row_slice(self) -> slice:
        """The columns of `fields` that are observed rows, and not constraint points."""
        return slice(self.constraint_row_count, self.fields.shape[1])

    def with_variance_model(self, index: int) -> FitData:
        """Return a copy that has only the variance model at `index`."""
        fields = self.fields[[*range(RowField.TRANSFORMED), RowField.TRANSFORMED + index]]
        return self._replace(fields=fields, variance_models=self.variance_models[index : index + 1])
