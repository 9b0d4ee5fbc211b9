"""CMA-ES (Hansen, 2016) on some genes of the unit cube, with a Cholesky factor for sampling.

An update measures each point from the current mean, whatever distribution it was drawn from. So
late and repaired points are used like the others (Hansen's injection, 2011). Symbols such as
`mueff`, `cs`, `y` and `z` are those of the tutorial.
"""

import math
from functools import lru_cache

import numpy as np

from bharal.data.table import Floats
from bharal.optimize.context import Context
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch
from bharal.optimize.scores import WORST_FEASIBLE_KEY
from bharal.runtime.kernels.jit import Record, compute_dot, copy_into, jitable, kernel
from bharal.runtime.kernels.rng import RandomState, draw_normal, draw_state
from bharal.runtime.kernels.selection import Indices

_MARGIN = 0.05  # the width of the quadratic part of the boundary transformation, as in pycma
_MAX_STEP_EXCESS = 3.0  # a step is clipped to this many standard deviations over its usual length

_RATES = np.dtype([(name, np.float64) for name in ("mueff", "cs", "cc", "c1", "cmu", "damps")])
_SCALARS = np.dtype([("sigma", np.float64), ("generation", np.float64)])
MEAN, _SIGMA_PATH, _COVARIANCE_PATH = range(3)  # the rows of `vectors`


def compute_default_population(dimension: int) -> int:
    """Return Hansen's default population size for `dimension` variables."""
    return 4 + int(3 * math.log(dimension))


class CMAES(Method):
    """Adapts a normal distribution over the real genes until it converges or stagnates.

    The other genes stay as in `center`. It ends early if its keys settle far above `incumbent_key`.
    """

    def __init__(
        self,
        context: Context,
        center: Floats,
        sigma: float,
        population: int,
        incumbent_key: float = math.inf,
        budget: float = math.inf,
    ) -> None:
        super().__init__(context, context.round_to_batches(population), budget)
        self.center, self.incumbent_key = center, float(incumbent_key)
        self.indices = self.get_varied_indices(context)
        self.rng = draw_state(context.rng)
        n = len(self.indices)
        self.scalars = np.array([(sigma, 0)], _SCALARS)
        self.vectors = np.zeros((3, n))
        self.vectors[MEAN] = invert_fold(center[self.indices])
        # The covariance and its factor; or, for many genes, their diagonals as one column.
        self.is_full = n <= context.config.cma_es.max_full_covariance_dimension
        self.matrices = np.array([np.eye(n) if self.is_full else np.ones((n, 1))] * 2)
        # The best key of each recent generation.
        self.key_history = np.full(10 + 30 * n // self.generation_size, math.inf)
        self.best_key, self.initial_spread = math.inf, 0.0
        self.generation = self.stagnation_count = 0

    def with_covariance(self, covariance: Floats) -> CMAES:
        """Start from `covariance`, if it is positive definite and narrower than the cube."""
        matrices = np.array([covariance + np.diag(1e-12 * np.diag(covariance)), 0 * covariance])
        if _refresh_factor(matrices) < 1:
            self.matrices, self.scalars["sigma"] = matrices, 1.0
        return self

    def get_varied_indices(self, context: Context) -> Indices:
        """Return the indices of the genes that the distribution covers."""
        return context.genome.real_indices

    def propose(self, context: Context, size: int) -> Proposal:
        samples = np.empty((size, len(self.indices)))
        _sample(self.scalars, self.vectors, self.matrices, self.rng, samples)
        return self.to_genes(context, samples), samples

    def to_genes(self, context: Context, samples: Floats) -> Floats:
        """Return the genes of unbounded `samples` of the distribution."""
        points = np.empty((len(samples), len(self.center)))
        _fold_samples(samples, self.center, self.indices, points)
        return context.genome.from_unit(points)

    def update(self, context: Context, scored: ScoredBatch) -> None:
        config, keys, history = context.config.cma_es, scored.sort_keys[:, 0], self.key_history
        order = keys.argsort(kind="stable")
        is_stable = self.adapt_distribution(context, scored, order)
        best, median = keys.item(order[0]), keys.item(order[len(order) // 2])
        history[self.generation % len(history)] = best
        self.stagnation_count = 0 if best < self.best_key else self.stagnation_count + 1
        self.best_key = min(self.best_key, best)
        if not 0 < self.initial_spread < WORST_FEASIBLE_KEY:
            self.initial_spread = median - best
        min_spread = config.min_relative_spread * (best - self.incumbent_key)
        tolerance = max(1e-16 * min(self.initial_spread, 1e3), 4e-16 * abs(best), min_spread)
        is_flat = median - best <= tolerance and self.generation > 5
        is_flat = is_flat and np.ptp(history[history < math.inf]) <= 10 * tolerance
        base_limit, factor = config.stagnation_limit
        has_stagnated = self.stagnation_count > base_limit + factor * len(history)
        self.is_done = bool(is_flat) or not is_stable or has_stagnated

    def adapt_distribution(self, context: Context, scored: ScoredBatch, order: Indices) -> bool:
        """Move toward the first rows in `order`. Return False if the distribution degenerates."""
        self.generation += 1
        if len(order) < 4:  # the rest were duplicates
            return True
        samples = scored.metadata
        if context.is_repairing:
            samples = invert_fold(context.genome.to_unit(scored.genes)[:, self.indices])
        rates, weights = _compute_rates(len(self.indices), len(order), self.is_full)
        steps = np.empty((2, *samples.shape))
        _compute_steps(self.scalars, self.vectors, self.matrices, samples, steps)
        return _update(rates, weights, order, steps, self.scalars, self.vectors, self.matrices)


@lru_cache(maxsize=256)
def _compute_rates(n: int, population: int, is_full: bool) -> tuple[Record, Floats]:
    """Return the learning rates, and a weight for each rank: negative for the worse half."""
    raw = math.log((population + 1) / 2) - np.log(np.arange(1, population + 1))
    positive, negative = np.maximum(raw, 0), np.minimum(raw, 0)
    mueff, mueff_negative = (part.sum() ** 2 / (part @ part) for part in (positive, negative))
    speedup = 1.0 if is_full else (n + 2) / 3
    c1 = speedup * 2 / ((n + 1.3) ** 2 + mueff)
    cmu = min(1 - c1, speedup * 2 * (mueff - 1.75 + 1 / mueff) / ((n + 2) ** 2 + mueff))
    alpha = min(1 + c1 / cmu, 1 + 2 * mueff_negative / (mueff + 2), (1 - c1 - cmu) / (n * cmu))
    # With many genes, the usual horizon of n generations would leave the step size far behind.
    horizon = n if is_full else 1.5 * math.sqrt(n)
    cs = (mueff + 2) / (horizon + mueff + 3)
    cc = (4 + mueff / n) / (n + 4 + 2 * mueff / n)
    damps = 1 + 2 * max(0, math.sqrt((mueff - 1) / (n + 1)) - 1) + cs
    rates = np.array([(mueff, cs, cc, c1, cmu, damps)], _RATES)
    return rates, positive / positive.sum() - alpha * negative / negative.sum()


@jitable
def _fold(x: float) -> float:
    """Reflect `x` into [0, 1], with a parabola near each edge so that there is no kink."""
    period = 2 + 4 * _MARGIN
    if not -_MARGIN <= x <= 1 + _MARGIN:
        x = abs((x + _MARGIN + period / 2) % period - period / 2) - _MARGIN
    if x < _MARGIN:
        return (x + _MARGIN) ** 2 / (4 * _MARGIN)
    return x if x <= 1 - _MARGIN else 1 - (1 + _MARGIN - x) ** 2 / (4 * _MARGIN)


def invert_fold(point: Floats) -> Floats:
    """Return the unbounded sample that the boundary transformation maps to `point`."""
    distance = np.clip(np.minimum(point, 1 - point), 0, None)
    distance = np.where(distance < _MARGIN, np.sqrt(4 * _MARGIN * distance) - _MARGIN, distance)
    return np.where(point < 0.5, distance, 1 - distance)


@kernel
def _fold_samples(samples: Floats, center: Floats, indices: Indices, points: Floats) -> None:
    for k in range(len(points)):
        copy_into(center, points[k])
        for i in range(len(indices)):
            points[k, indices[i]] = _fold(samples[k, i])


@kernel
def _sample(
    scalars: Record, vectors: Floats, matrices: Floats, rng: RandomState, samples: Floats
) -> None:
    factor, n = matrices[1], samples.shape[1]
    for z in samples:
        for i in range(n):
            z[i] = draw_normal(rng)
        for i in range(n - 1, -1, -1):  # backward, since each element needs the normals before it
            y = compute_dot(factor[i, : i + 1], z) if factor.shape[1] == n else factor[i, 0] * z[i]
            z[i] = vectors[MEAN, i] + scalars[0].sigma * y


@kernel
def _compute_steps(
    scalars: Record, vectors: Floats, matrices: Floats, samples: Floats, steps: Floats
) -> None:
    """Set `steps[1]` to (sample - mean) / sigma, and `steps[0]` to the same whitened."""
    factor, z, y, n = matrices[1], steps[0], steps[1], samples.shape[1]
    for i in range(n):
        diagonal = i if factor.shape[1] == n else 0
        for k in range(len(samples)):
            y[k, i] = (samples[k, i] - vectors[MEAN, i]) / scalars[0].sigma
            z[k, i] = (y[k, i] - compute_dot(factor[i, :diagonal], z[k])) / factor[i, diagonal]
    for k in range(len(samples)):
        scale = (math.sqrt(n) + _MAX_STEP_EXCESS) / math.sqrt(compute_dot(z[k], z[k]))
        for i in range(n if scale < 1 else 0):
            z[k, i] *= scale
            y[k, i] *= scale


@kernel
def _update(
    rate_array: Record,
    weights: Floats,
    order: Indices,
    steps: Floats,
    scalars: Record,
    vectors: Floats,
    matrices: Floats,
) -> bool:
    """Update the mean, the paths, the covariance and sigma. Return False if they degenerate."""
    rates, state, z, y, n = rate_array[0], scalars[0], steps[0], steps[1], vectors.shape[1]
    sigma_path, path, cs, cc = vectors[_SIGMA_PATH], vectors[_COVARIANCE_PATH], rates.cs, rates.cc
    state.generation += 1
    expected_norm = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))
    for i in range(n):
        step = _recombine(z, i, weights, order)
        sigma_path[i] = (1 - cs) * sigma_path[i] + math.sqrt(cs * (2 - cs) * rates.mueff) * step
    path_length = math.sqrt(compute_dot(sigma_path, sigma_path)) / expected_norm
    hsigma = path_length / math.sqrt(1 - (1 - cs) ** (2 * state.generation)) < 1.4 + 2 / (n + 1)
    for i in range(n):
        step = _recombine(y, i, weights, order)
        vectors[MEAN, i] += state.sigma * step
        path[i] = (1 - cc) * path[i] + hsigma * math.sqrt(cc * (2 - cc) * rates.mueff) * step

    weight_sum = 0.0
    for rank in range(len(order)):
        weight_sum += weights[rank]
    decay = 1 - rates.c1 * (1 - (not hsigma) * cc * (2 - cc)) - rates.cmu * weight_sum
    _add_outer_product(matrices[0], decay, rates.c1, path)
    for rank in range(len(order)):
        k = order[rank]
        scale = 1.0 if weights[rank] > 0 else n / (compute_dot(z[k], z[k]) + 1e-9)
        _add_outer_product(matrices[0], 1.0, rates.cmu * (weights[rank] * scale), y[k])
    state.sigma *= math.exp(min(cs / rates.damps * (path_length - 1), 1.0))
    return 1e-15 < _factorize(matrices[0], matrices[1]) * state.sigma < 1e3


@kernel
def _refresh_factor(matrices: Floats) -> float:
    return _factorize(matrices[0], matrices[1])


@jitable
def _recombine(steps: Floats, gene: int, weights: Floats, order: Indices) -> float:
    total = 0.0
    for rank in range(len(order) // 2):
        total += weights[rank] * steps[order[rank], gene]
    return total


@jitable
def _add_outer_product(covariance: Floats, decay: float, weight: float, vector: Floats) -> None:
    """Set `covariance` to `decay * covariance + weight * outer(vector, vector)`."""
    is_full = covariance.shape[1] == len(vector)
    for i in range(len(vector)):
        row, others, scaled = covariance[i], vector[0 if is_full else i :], weight * vector[i]
        for j in range(len(row)):
            row[j] = decay * row[j] + scaled * others[j]


@jitable
def _factorize(covariance: Floats, factor: Floats) -> float:
    """Fill the Cholesky `factor`. Return the largest standard deviation, or NaN on failure."""
    is_full, max_variance = covariance.shape[1] == len(covariance), 0.0
    for i in range(len(covariance)):
        diagonal = i if is_full else 0
        for j in range(diagonal):
            factor[i, j] = (covariance[i, j] - compute_dot(factor[i, :j], factor[j])) / factor[j, j]
        pivot = covariance[i, diagonal] - compute_dot(factor[i, :diagonal], factor[i])
        if not pivot > 1e-15 * covariance[i, diagonal]:
            return math.nan
        factor[i, diagonal] = math.sqrt(pivot)
        max_variance = max(max_variance, covariance[i, diagonal])
    return math.sqrt(max_variance)
