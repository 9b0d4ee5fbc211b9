"""A global search along one gene at a time, for additively separable objectives."""

import numpy as np

from bharal.data.table import Floats
from bharal.optimize.context import Context
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch
from bharal.optimize.scores import WORST_FEASIBLE_KEY


class SeparabilityTest(Method):
    """Tests whether the sum of two candidates' values is unchanged when they exchange genes."""

    is_synchronous = is_verbatim = True

    def __init__(self, context: Context) -> None:
        super().__init__(context, 4 * context.config.coordinate_search.pair_count)

    def propose(self, context: Context, size: int) -> Proposal:
        rng, genome, pair_count = context.rng, context.genome, self.generation_size // 4
        first, second = rng.random((2, pair_count, genome.width))
        masks = rng.permuted(np.tile(np.arange(genome.width) % 2 == 0, (pair_count, 1)), axis=1)
        points = [first, second, np.where(masks, first, second), np.where(masks, second, first)]
        return genome.from_unit(np.concatenate(points)), np.arange(float(size))[:, None]

    def update(self, context: Context, scored: ScoredBatch) -> None:
        keys = scored.sort_keys[scored.metadata[:, 0].argsort(), 0].reshape(4, -1)
        is_additive = np.abs(keys[0] + keys[1] - keys[2] - keys[3]) <= 1e-6 * np.ptp(keys, axis=0)
        context.hints.is_separable = bool(keys.max() < WORST_FEASIBLE_KEY and is_additive.all())
        self.is_done = True


class CoordinateSearch(Method):
    """Scans each gene on a grid of `grid_size` points, and bisects about the best local minima."""

    is_synchronous = is_verbatim = True

    def __init__(self, context: Context, point: Floats, grid_size: int) -> None:
        super().__init__(context, grid_size + 1)
        self.point, self.grid_size = point, grid_size
        self._start_line(context, 0)

    def _start_line(self, context: Context, gene: int) -> None:
        self.gene, self.refinement_count = gene, 0
        self.positions: Floats = np.empty(0)  # the sorted coordinates that have been scored
        self.sort_keys: Floats = np.empty(0)
        grid = (np.arange(self.grid_size) + context.rng.random()) / self.grid_size
        self.next_positions = np.append(grid, self.point[gene])

    def propose(self, context: Context, size: int) -> Proposal:
        points = np.tile(self.point, (size, 1))
        points[:, self.gene] = self.next_positions
        return context.genome.from_unit(points), self.next_positions[:, None]

    def update(self, context: Context, scored: ScoredBatch) -> None:
        config = context.config.coordinate_search
        positions = np.append(self.positions, scored.metadata)
        self.positions, order = np.unique(positions, return_index=True)
        self.sort_keys = np.append(self.sort_keys, scored.sort_keys[:, 0])[order]
        self.next_positions = _bisect_minima(self.positions, self.sort_keys, config.minimum_count)
        self.refinement_count += 1
        if self.refinement_count > config.refinement_count:
            self.point[self.gene] = self.positions[self.sort_keys.argmin()]
            self.is_done = self.gene == len(self.point) - 1
            self._start_line(context, (self.gene + 1) % len(self.point))
        self.generation_size = len(self.next_positions)


def _bisect_minima(positions: Floats, keys: Floats, minimum_count: int) -> Floats:
    """Return the midpoints on both sides of the `minimum_count` lowest local minima of `keys`."""
    padded_keys, edges = np.r_[np.inf, keys, np.inf], np.r_[0.0, positions, 1.0]
    minima = np.flatnonzero((keys <= padded_keys[:-2]) & (keys <= padded_keys[2:]))
    minima = minima[keys[minima].argsort(kind="stable")[:minimum_count]]
    return np.r_[edges[minima] + positions[minima], edges[minima + 2] + positions[minima]] / 2
