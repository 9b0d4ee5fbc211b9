"""The search region: the part of very wide bounds that the unit cube is mapped to.

Methods work in the unit cube, which cannot resolve a value of 1 between bounds of 1e30. So each
wide gene is searched in an interval at the scale of the best candidate, which moves with it.
"""

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.errors import InputError
from bharal.ga.genes import Genes
from bharal.optimize.config import DEFAULT_CONFIG, RegionConfig
from bharal.optimize.genome import GeneKind, Genome
from bharal.optimize.spaces import Integer, Real

_SENTINEL_BOUND = 1e20  # with a start, a larger bound stands for infinity, as in LP solvers
_SENTINEL_INTEGER = 2**52
_MAX_SAMPLED_MAGNITUDE = 1e40  # without a start, larger values are reached only by descent
_MAX_MAGNITUDE = 1e300  # keeps the width of an interval finite


class SearchRegion:
    """The intervals of the wide genes. `apply_to` writes them into the genome's layout."""

    def __init__(self, genome: Genome, starts: Genes, config: RegionConfig) -> None:
        self.config = config
        low, high = genome.bounds
        self.has_start = len(starts) > 0
        if not self.has_start:
            _require_finite_bounds(genome)
        starts = genome.mask_absent(starts)
        magnitudes = np.fmax.reduce(np.abs(starts), axis=0, initial=0)
        widths = high / config.max_relative_width - low / config.max_relative_width
        is_wide = (genome.kinds == GeneKind.REAL) & (widths > np.maximum(magnitudes, 1))
        is_wide |= genome.is_log & (high / _MAX_SAMPLED_MAGNITUDE**2 > low)
        is_wide |= genome.is_infinite.any(axis=0)
        self.indices = np.flatnonzero(is_wide)
        self.is_log = genome.is_log[is_wide]
        self.is_integer = genome.kinds[is_wide] >= GeneKind.INTEGER
        self.bounds = np.clip(genome.bounds[:, is_wide], -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        magnitudes = magnitudes[is_wide]
        self.min_scales = np.where(self.is_integer | (magnitudes == 0), 1, magnitudes.clip(max=1))
        self.start_scales = magnitudes.clip(min=1)
        self.is_global = False  # whether the intervals are held at their widest for one plan
        self.next_front_check = 0  # a trial count
        self.intervals = self._compute_local_intervals(starts[:, is_wide])
        if not self.has_start:
            self.intervals = self._compute_global_intervals(self.intervals)
        self.apply_to(genome)

    def apply_to(self, genome: Genome) -> None:
        """Make `genome` map the unit cube to the current intervals."""
        genome.set_intervals(self.indices, self.intervals)

    def sample_scales(self, genome: Genome, budget: float, rng: np.random.Generator) -> Genes:
        """Return uniform candidates, then one for each of several orders of magnitude."""
        low, high = self.intervals
        largest = max(float((high - low).max()), 10.0)
        max_count = self.config.max_scale_sample_count
        scale_count = int(np.clip(min(np.log10(largest) / 2, budget / 5), 2, max_count))
        genes = genome.sample(self.config.uniform_sample_count + scale_count, rng)
        origin, radii = np.clip(0, low, high), np.geomspace(1, largest, scale_count + 1)[:-1, None]
        scaled = rng.uniform(np.maximum(origin - radii, low), np.minimum(origin + radii, high))
        genes[-scale_count:, self.indices[~self.is_log]] = scaled[:, ~self.is_log]
        return genome.canonicalize(genes)

    def refit_intervals(self, best: Genes) -> bool:
        """Refit the intervals that do not suit the rows of `best`. Return whether any changed."""
        values = best[:, self.indices]
        target = self._compute_local_intervals(values)
        low, high = self._to_search_scale(self.intervals)
        positions = self._to_search_scale(values)
        margin = self.config.edge_fraction * (high - low)
        is_stale = (positions < low + margin).any(axis=0) & (target[0] < self.intervals[0])
        is_stale |= (positions > high - margin).any(axis=0) & (target[1] > self.intervals[1])
        if not self.is_global:
            target_widths = np.ptp(self._to_search_scale(target), axis=0)
            is_stale |= (high - low) / self.config.max_oversize > target_widths
        self.intervals = np.where(is_stale, target, self.intervals)
        return bool(is_stale.any())

    def toggle_global_search(self, best: Genes) -> bool:
        """Switch between the widest and the local intervals. Return whether any changed."""
        self.is_global, previous = not self.is_global, self.intervals
        self.intervals = self._compute_local_intervals(best[:, self.indices])
        if self.is_global:
            self.intervals = self._compute_global_intervals(self.intervals)
        return not np.array_equal(previous, self.intervals)

    def find_diverged_rows(self, genome: Genome, genes: Genes) -> NDArray[np.bool_]:
        """Return which rows of `genes` have run far from the start towards an infinite bound."""
        values = genome.mask_absent(genes)[:, self.indices]
        is_infinite = genome.is_infinite[:, self.indices]
        is_extreme = np.abs(values) / _MAX_SAMPLED_MAGNITUDE > self.start_scales
        is_extreme |= self.is_integer & (np.abs(values) >= _SENTINEL_INTEGER)
        return np.asarray((is_extreme & np.where(values < 0, *is_infinite)).any(axis=1))

    def _compute_local_intervals(self, values: Floats) -> Floats:
        """Return the low and high ends of an interval around each column of `values`.

        NaN is ignored. A column with no other value gets an interval around the origin.
        """
        is_empty = np.isnan(values).all(axis=0)
        origin = np.clip(self.is_log * 1.0, *self.bounds)
        values = np.vstack([values, np.where(is_empty, origin, np.nan)])
        values = values.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
        radius = self.config.radius * np.maximum(np.maximum(-low, high), self.min_scales)
        log_interval = [low / self.config.log_radius, high * self.config.log_radius]
        return self._clip(np.where(self.is_log, log_interval, [low - radius, high + radius]))

    def _compute_global_intervals(self, local: Floats) -> Floats:
        """Return the bounds, with a multiple of `local` instead of a bound that is too large."""
        floor = np.where(self.is_log, 1 / _MAX_SAMPLED_MAGNITUDE, -_MAX_SAMPLED_MAGNITUDE)
        outer = self.bounds.clip(floor, _MAX_SAMPLED_MAGNITUDE)
        if self.has_start:
            sentinels = np.where(self.is_integer, _SENTINEL_INTEGER, _SENTINEL_BOUND)
            is_sentinel = np.abs(self.bounds) >= sentinels
            outer = np.where(is_sentinel, self._compute_local_intervals(local), outer)
        return self._clip(np.array([np.fmin(outer[0], local[0]), np.fmax(outer[1], local[1])]))

    def _clip(self, intervals: Floats) -> Floats:
        return np.where(self.is_integer, np.rint(intervals), intervals).clip(*self.bounds)

    def _to_search_scale(self, values: Floats) -> Floats:
        return np.log(values, out=values.astype(np.float64), where=self.is_log)


def compute_local_bounds(space: Real | Integer, value: float) -> tuple[float, float]:
    """Return the bounds of `space`, narrowed to the scale of `value` if they are wide."""
    genome = Genome(Real(space.low, space.high, log=space.log))
    SearchRegion(genome, np.array([[value]], np.float64), DEFAULT_CONFIG.region)
    return genome.layout["low"].item(), genome.layout["high"].item()


def _require_finite_bounds(genome: Genome) -> None:
    for name, _, span in genome.variables:
        if genome.is_infinite[:, span].any():
            raise InputError(
                f"{name} has an infinite bound, so the search needs a start to set its scale. "
                "Pass start=[candidate] (--start in a command), or use finite bounds."
            )
