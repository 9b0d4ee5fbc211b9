"""Newton steps that move candidates onto equality constraints, in the unit cube.

Jacobians come from the nearest recent trials, as in a secant method, and so cost no evaluation. A
candidate that is still infeasible is itself the nearest trial for its next step. With many
variables the trials span too few directions, so prechecked equalities use finite differences too.
A Jacobian has a row for each gene and a column for each equality.
"""

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.optimize.config import RepairConfig
from bharal.optimize.context import Context
from bharal.optimize.genome import GeneKind, Genome
from bharal.optimize.scores import MAX_SAFE_VALUE, Scores

_DIFFERENCE_STEP = 1e-7
_DIFFERENCE_BATCH_SIZE = 256
_MAGNITUDE_FLOOR = 1e-8  # of a coordinate, whose precision is relative to itself


class SecantModel:
    """A local linear model of equalities, from their values at recent points."""

    def __init__(self, config: RepairConfig) -> None:
        self.config = config
        self.points: Floats = np.empty((0, 0))
        self.values: Floats = np.empty((0, 0))
        self.jacobian: Floats = np.empty((0, 0))  # the prior for the next estimate

    def add_trials(self, points: Floats, values: Floats) -> None:
        """Store the `values` of the equalities at `points`."""
        is_finite = (np.abs(values) < MAX_SAFE_VALUE).all(axis=1)
        if values.shape[1] != self.values.shape[1]:
            self.points, self.values = points[:0], values[:0]
            self.jacobian = np.zeros((points.shape[1], values.shape[1]))
        capacity = max(self.config.history_length, len(points))
        self.points = np.concatenate([self.points, points[is_finite]])[-capacity:]
        self.values = np.concatenate([self.values, values[is_finite]])[-capacity:]

    def linearize(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the predicted values and the Jacobian at each of `points`."""
        size = min(2 * points.shape[1] + 4, self.config.max_neighbor_count, len(self.points))
        neighbors = self._find_neighbors(points, size)
        origins, values = self.points[neighbors[:, 0]], self.values[neighbors[:, 0]]
        offsets = self.points[neighbors[:, 1:]] - origins[:, None]
        residuals = self.values[neighbors[:, 1:]] - values[:, None] - offsets @ self.jacobian
        lengths = np.sqrt((offsets**2).sum(axis=2, keepdims=True)) + 1e-30
        offsets /= lengths
        # A secant is less informative if it is long, or so short that rounding matters.
        ridge = 0.1 * lengths**2 + (1e-13 / lengths) ** 2 + 1e-10
        gram = offsets @ offsets.mT + ridge * np.eye(size - 1)
        jacobians = self.jacobian + offsets.mT @ np.linalg.solve(gram, residuals / lengths)
        self.jacobian = jacobians.mean(axis=0)
        return values + ((points - origins)[:, None] @ jacobians)[:, 0], jacobians

    def estimate_jacobian(self, point: Floats, min_distance: float) -> Floats:
        """Return the Jacobian at `point`, leaving this model unchanged.

        Secants shorter than `min_distance` are not used: rounded outputs make them unreliable.
        """
        distances = np.linalg.norm(self.points - point, axis=1)
        is_used = distances >= min_distance
        is_used[distances.argmin()] = True
        if is_used.sum() < 2:
            return np.zeros(self.jacobian.shape)
        model = copy(self)
        model.points, model.values = self.points[is_used], self.values[is_used]
        return model.linearize(point[None])[1][0]

    def _find_neighbors(self, points: Floats, neighbor_count: int) -> Floats:
        """Return indices by distance. Center first: squares about a far origin lose digits."""
        stored, queries = self.points - self.points[-1], points - self.points[-1]
        approximate = (stored**2).sum(axis=1) - 2 * queries @ stored.T
        neighbors = approximate.argpartition(neighbor_count - 1, axis=1)[:, :neighbor_count]
        distances = ((self.points[neighbors] - points[:, None]) ** 2).sum(axis=2)
        return np.take_along_axis(neighbors, distances.argsort(axis=1, kind="stable"), axis=1)


class BroydenModel:
    """A separate Jacobian for each candidate, corrected by Broyden's update after each step."""

    def __init__(self, points: Floats, values: Floats, jacobians: Floats) -> None:
        self.points, self.values, self.jacobians = points, values, jacobians

    def update(self, points: Floats, values: Floats, is_active: NDArray[np.bool_]) -> None:
        """Move to `points`, where the equalities have `values`. Keep the rows of `is_active`."""
        steps, jacobians = (points - self.points)[is_active], self.jacobians[is_active]
        residuals = (values - self.values)[is_active] - (steps[:, None] @ jacobians)[:, 0]
        directions = steps / ((steps**2).sum(axis=1, keepdims=True) + 1e-30)
        self.jacobians = jacobians + directions[:, :, None] * residuals[:, None]
        self.points, self.values = points[is_active], values[is_active]

    def linearize(self, points: Floats) -> tuple[Floats, Floats]:
        """Return the values and the Jacobians at `points`, which must be the current ones."""
        return self.values, self.jacobians


def differentiate_equalities(
    genome: Genome, point: Floats, values: Floats, evaluate: Callable[[Genes], Scores]
) -> Floats:
    """Return the finite-difference Jacobian at `point`, where `evaluate` gives `values`."""
    jacobian = np.zeros((len(point), len(values)))
    for start in range(0, genome.real_count, _DIFFERENCE_BATCH_SIZE):
        indices = genome.real_indices[start : start + _DIFFERENCE_BATCH_SIZE]
        steps = np.where(point[indices] < 0.5, _DIFFERENCE_STEP, -_DIFFERENCE_STEP)
        points = np.tile(point, (len(indices), 1))
        points[np.arange(len(indices)), indices] += steps
        changes = evaluate(genome.canonicalize(genome.from_unit(points))).equalities - values
        jacobian[indices] = np.where(abs(changes) < MAX_SAFE_VALUE, changes, 0.0) / steps[:, None]
    return jacobian


def compute_magnitudes(genome: Genome, genes: Genes) -> Floats:
    """Return |x| for each real gene of one candidate, in the unit cube's units.

    It has a floor, so that the scale of an equality is not 0 at the origin.
    """
    layout, values = genome.layout[genome.real_indices], genes[genome.real_indices]
    floors = _MAGNITUDE_FLOOR * (genome.to_unit(genes)[genome.real_indices] + _MAGNITUDE_FLOOR)
    magnitudes = np.abs(values) / (layout["high"] - layout["low"]) + floors
    is_log = layout["kind"] == GeneKind.LOG_REAL
    magnitudes[is_log] = 1 / np.log(layout["high"][is_log] / layout["low"][is_log])
    return np.minimum(magnitudes, 1)


def project_onto_equalities(
    context: Context, genes: Genes, models: Sequence[SecantModel | BroydenModel]
) -> Genes:
    """Return the candidates nearest to `genes` at which `models` predict every equality to hold."""
    genome, config, numeric = context.genome, context.config.repair, context.genome.numeric_indices
    models = [model for model in models if isinstance(model, BroydenModel) or len(model.points) > 1]
    if not models or not len(numeric):
        return genes
    start = genome.to_unit(genes)
    linearizations = zip(*(model.linearize(start) for model in models), strict=True)
    values, jacobians = (np.concatenate(arrays, axis=-1) for arrays in linearizations)
    norms = np.sqrt((jacobians**2).sum(axis=1)) + 1e-100
    values, jacobians = values / norms, jacobians / norms[:, None]

    integers = numeric[genome.kinds[numeric] >= GeneKind.INTEGER]
    mobility, points = np.zeros(start.shape), start.copy()
    mobility[:, genome.real_indices], mobility[:, integers] = 1, config.integer_mobility
    for _ in range(config.max_pass_count):  # a gene that is rounded or clipped is then fixed
        residuals = values + ((points - start)[:, None] @ jacobians)[:, 0]
        weighted = jacobians * mobility[:, :, None]
        gram = jacobians.mT @ weighted + 1e-12 * np.eye(residuals.shape[1])
        steps = -(weighted @ np.linalg.solve(gram, residuals[:, :, None]))[:, :, 0]
        points += steps / np.maximum(np.abs(steps).max(axis=1, keepdims=True) / config.max_step, 1)
        is_outside = (points < 0) | (points > 1)
        points, mobility[is_outside] = points.clip(0, 1), 0
        if mobility[:, integers].any():  # round at random
            spans = genome.layout["high"][integers] - genome.layout["low"][integers] + 1
            jitter = context.rng.random((len(points), len(integers))) - 0.5
            points[:, integers] += jitter * 0.99 / spans
            points, mobility[:, integers] = genome.to_unit(genome.from_unit(points)), 0
        elif not is_outside.any():
            break
    return genome.canonicalize(genome.from_unit(points))
