"""The tolerance of each constraint, estimated in that constraint's own units.

- An equality on real variables holds if a small relative change of them would make it exact.
- On discrete variables a constraint takes separated values, and no search can approach its
  boundary more closely. A violation far below that separation, its resolution, is a rounding error.
- Inequalities whose feasible set has no interior are an equality that only rounding can meet.
"""

import math
from typing import Any

import numpy as np

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.optimize.genome import Genome
from bharal.optimize.scores import Scores, stack_padded
from bharal.runtime.checkpoint import pack_array, unpack_array
from bharal.runtime.kernels.jit import jitable, kernel

# An equality's tolerance is the nominal one, clipped to a range of fractions of its scale. The
# upper fraction is attainable by a simulator that works in float32, or prints six digits.
NOMINAL_TOLERANCE = 1e-6
_MIN_RELATIVE_TOLERANCE, _MAX_RELATIVE_TOLERANCE = 1e-9, 1e-6
WARMUP_ROW_COUNT = 64  # until then, resolutions are recomputed from every row and may increase
_MAX_SCALE_DRIFT = 4.0  # the factor by which an estimate must differ to replace a scale
# The range of a rounding error, as fractions of the resolution. Cancellation leaves no less.
_MIN_ROUNDING_FRACTION, _MAX_ROUNDING_FRACTION = 1e-18, 1e-11
_MAX_ROUNDING_ERROR = 0.01  # so that a violation in integer arithmetic never counts as rounding
_TINY_VIOLATION_FRACTION = 1e-9  # of a constraint's median magnitude


class Tolerances:
    """Columns are ordered as in `Scores`: the user's functions first, then the `Outcome`.

    `absolute` is the user's tolerance for all equalities, or None to estimate each.
    """

    def __init__(self, absolute: float | None) -> None:
        self.absolute = absolute
        self.scales: Floats = np.empty(0)  # of each equality: sum(|x| * |slope|) over real genes
        self.may_increase = True  # false once a smaller tolerance has made the best infeasible
        self.has_rounding_error = False  # whether any violation has counted as one
        # Each list holds the inequalities, then the equalities. A resolution of 0 is unknown.
        self.resolutions: list[Floats] = [np.empty(0), np.empty(0)]
        self.warmup_rows: list[Floats] = [np.empty((0, 0)), np.empty((0, 0))]

    def compute_equality_tolerances(self, column_count: int) -> Floats:
        """Return the largest error that each of the first `column_count` equalities allows."""
        if self.absolute is not None:
            return np.full(column_count, self.absolute)
        scales = _resize_array(self.scales, column_count)
        relative = np.clip(
            NOMINAL_TOLERANCE, _MIN_RELATIVE_TOLERANCE * scales, _MAX_RELATIVE_TOLERANCE * scales
        )
        return np.maximum(relative, self._compute_rounding_errors(1, column_count))

    def update_violations(self, scores: Scores) -> Scores:
        """Return `scores` with the violations that the current tolerances give."""
        constraints, equalities = scores.constraints, scores.equalities
        if not equalities.size and not len(self.resolutions[0]):
            return scores
        violations = scores.violations.copy()
        _sum_violations(
            np.ascontiguousarray(constraints),
            self._compute_rounding_errors(0, constraints.shape[1]),
            np.ascontiguousarray(equalities),
            self.compute_equality_tolerances(equalities.shape[1]),
            violations,
        )
        return scores._replace(violations=violations)

    def update_resolutions(self, scores: Scores) -> bool:
        """Lower each resolution to the smallest magnitude in `scores` that is not rounding.

        Returns whether `scores` may have a violation that is only a rounding error.
        """
        has_rounding_error = False
        for kind, values in enumerate((scores.constraints, scores.equalities)):
            if not values.size:
                continue
            if values.shape[1] > len(self.resolutions[kind]):
                self.resolutions[kind] = _resize_array(self.resolutions[kind], values.shape[1])
            if len(self.warmup_rows[kind]) < WARMUP_ROW_COUNT:
                values = stack_padded([self.warmup_rows[kind], values])
                self.warmup_rows[kind] = values[:WARMUP_ROW_COUNT]
                self.resolutions[kind][:] = 0
            has_rounding_error |= _refine_resolutions(values, self.resolutions[kind])
        self.has_rounding_error |= has_rounding_error
        return has_rounding_error

    def update_scales(self, first_column: int, estimates: Floats, may_increase: bool) -> bool:
        """Replace the scales that are far from `estimates`. Return whether a tolerance changed."""
        end = first_column + len(estimates)
        self.scales = _resize_array(self.scales, max(end, len(self.scales)))
        scales = self.scales[first_column:end]
        is_stale = (estimates < scales / _MAX_SCALE_DRIFT) | (scales == 0)
        is_stale |= may_increase & (estimates > _MAX_SCALE_DRIFT * scales)
        is_stale &= (estimates > 0) & (estimates < math.inf)
        previous = self.compute_equality_tolerances(end)
        scales[is_stale] = estimates[is_stale]
        return not np.array_equal(previous, self.compute_equality_tolerances(end))

    def to_json(self) -> dict[str, Any]:
        """Return the estimates for the portable tier of a checkpoint."""
        return {
            "absolute": self.absolute,
            "scales": pack_array(self.scales),
            "resolutions": [pack_array(resolutions) for resolutions in self.resolutions],
        }

    def load_json(self, saved: dict[str, Any]) -> None:
        """Restore the result of `to_json`."""
        self.absolute = None if saved["absolute"] is None else float(saved["absolute"])
        self.scales, inequalities, equalities = (
            unpack_array(array).astype(np.float64).ravel()
            for array in (saved["scales"], *saved["resolutions"])
        )
        self.resolutions = [inequalities, equalities]

    def _compute_rounding_errors(self, kind: int, column_count: int) -> Floats:
        errors = _MAX_ROUNDING_FRACTION * _resize_array(self.resolutions[kind], column_count)
        return np.minimum(errors, _MAX_ROUNDING_ERROR)


def _resize_array(array: Floats, length: int) -> Floats:
    """Return a copy that is truncated, or padded with zeros, to `length`."""
    resized = np.zeros(length)
    resized[: len(array)] = array[:length]
    return resized


@jitable
def _is_rounding_error(magnitude: float, resolution: float) -> bool:
    limit = min(_MAX_ROUNDING_FRACTION * resolution, _MAX_ROUNDING_ERROR)
    return _MIN_ROUNDING_FRACTION * resolution <= magnitude <= limit


@kernel
def _refine_resolutions(values: Floats, resolutions: Floats) -> bool:
    """Reduce each of `resolutions` to its column's smallest magnitude that is no rounding error.

    Return whether `values` has a rounding error. An unknown resolution starts from the largest
    finite magnitude in its column.
    """
    has_rounding_error = False
    for column in range(values.shape[1]):
        if resolutions[column] == 0:
            for row in range(len(values)):
                if resolutions[column] < abs(values[row, column]) < math.inf:
                    resolutions[column] = abs(values[row, column])
        has_changed = True
        while has_changed:
            has_changed = False
            for row in range(len(values)):
                magnitude, resolution = abs(values[row, column]), resolutions[column]
                if 0 < magnitude < resolution and not _is_rounding_error(magnitude, resolution):
                    resolutions[column], has_changed = magnitude, True
        for row in range(len(values)):
            has_rounding_error |= 0 < abs(values[row, column]) < resolutions[column]
    return has_rounding_error


@kernel
def _sum_violations(
    constraints: Floats,
    constraint_tolerances: Floats,
    equalities: Floats,
    equality_tolerances: Floats,
    violations: Floats,
) -> None:
    """Overwrite `violations`, except for rows where it is NaN or that have no known column."""
    for row in range(len(violations)):
        total, largest, is_known = 0.0, -math.inf, False
        for column in range(constraints.shape[1]):
            value = constraints[row, column]
            if value > constraint_tolerances[column]:
                total += value
            if not math.isnan(value):
                largest, is_known = max(largest, min(value, 0.0)), True
        for column in range(equalities.shape[1]):
            value = equalities[row, column]
            if not math.isnan(value):
                total += max(abs(value) - equality_tolerances[column], 0.0)
                is_known = True
        if is_known and not math.isnan(violations[row]):
            violations[row] = largest if total == 0 and largest > -math.inf else total


class InteriorDetector:
    """Detects whether the feasible set of the inequalities has an interior.

    Slack in a constraint is evidence of one. A constraint such as `max(0, g)` has no slack, so its
    evidence is to hold at two unrelated points, before any violates it by only a rounding error.
    """

    def __init__(self) -> None:
        self.is_confirmed = False
        self.rounding_errors: Floats = np.empty(0)  # this and the next two are by constraint
        self.has_tiny_violation = np.empty(0, bool)
        self.has_interior = np.empty(0, bool)
        self.first_feasible: Floats = np.empty(0)  # the real genes of the first feasible trial

    @property
    def is_missing(self) -> bool:
        """Whether the constraints were met, but only ever exactly."""
        return bool(len(self.first_feasible)) and not self.is_confirmed

    def update(self, genome: Genome, genes: Genes, constraints: Floats) -> None:
        """Add the evidence of trials with these `genes` and values of the `constraints`."""
        self.is_confirmed = not genome.real_count  # integers meet an equality with no rounding
        is_finite, column_count = np.isfinite(constraints).all(axis=1), constraints.shape[1]
        if self.is_confirmed or not is_finite.any() or column_count < len(self.rounding_errors):
            return
        reals, constraints = genes[is_finite][:, genome.real_indices], constraints[is_finite]
        if column_count > len(self.rounding_errors):
            self.rounding_errors = np.zeros(column_count)
            self.has_tiny_violation, self.has_interior = np.zeros((2, column_count), bool)
        estimates = _TINY_VIOLATION_FRACTION * np.median(abs(constraints), 0)
        errors = np.where(self.rounding_errors, self.rounding_errors, estimates)
        self.rounding_errors = errors
        self.has_tiny_violation |= ((constraints > 0) & (constraints <= errors)).any(axis=0)
        if (is_feasible := (constraints <= 0).all(axis=1)).any():
            reals, layout = reals[is_feasible], genome.layout[genome.real_indices]
            self.first_feasible = self.first_feasible if len(self.first_feasible) else reals[0]
            is_inside = (reals > layout["low"]) & (reals < layout["high"])
            is_unrelated = (is_inside & (reals != self.first_feasible)).all(axis=1)
            self.has_interior |= (constraints[is_feasible] < 0).any(axis=0)
            self.has_interior |= ~self.has_tiny_violation & is_unrelated.any()
            self.is_confirmed = bool(self.has_interior.all())
