"""Differential evolution that adapts to its success rate, on the unit cube.

It follows L-SRTDE (Stanovov and Semenkin, 2024). One population holds the newest successes, and
another the best. Both shrink as the budget is used. Late in the run three parents are sorted by
key, so that each difference points downhill, as in RDE (Tao and others, 2024).
"""

import math
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.optimize.config import StrategyConfig, to_record_array
from bharal.optimize.context import Context
from bharal.optimize.genome import GeneKind
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch
from bharal.runtime.kernels.jit import Record, copy_into, inline_always, jitable, kernel
from bharal.runtime.kernels.rng import (
    RandomState,
    draw_bernoulli,
    draw_integer,
    draw_normal,
    draw_state,
    draw_uniform,
)
from bharal.runtime.kernels.selection import Indices

_HISTORY_LENGTH = 5

# A population's row is a point and its sort key. A trial's metadata is its point, and then these.
_KEY = -1
_TARGET_KEY, _SCALE, _RATE = range(-3, 0)  # the key to beat, F and CR

_Donors = tuple[Floats, Floats, Floats, float, float]  # p-best, a difference's two ends, F and CR


class _Populations(NamedTuple):
    newest: Floats
    ranking: Indices  # of `newest`
    elite: Floats  # sorted by key
    history: Floats  # of successful F and CR, the latest first
    numeric_indices: Indices
    axes: Floats  # the principal axes of `elite`, one a row


class DifferentialEvolution(Method):
    """Evolves a random population for `budget` evaluations, or until it converges.

    It sets the hints `covariance`, while it has the best trial, and `needs_smoothing`.
    """

    def __init__(
        self, context: Context, population: float, budget: float, strategy: StrategyConfig
    ) -> None:
        super().__init__(context, context.round_to_batches(population), budget)
        self.strategy, self.unimodal_until = to_record_array(strategy), strategy.unimodal_until
        self.initial_size = self.generation_size
        self.rng = draw_state(context.rng)
        self.newest = self.elite = np.empty((0, context.genome.width + 1))
        self.history = np.full((_HISTORY_LENGTH, 2), strategy.initial_rate)
        self.axes = np.empty((0, 0))
        self.numeric_indices = np.flatnonzero(context.genome.kinds < GeneKind.BIT)
        dimension = len(self.numeric_indices)
        self.is_rotating = 1 < dimension <= context.config.evolution.max_rotated_dimension
        self.covariance = np.eye(dimension * self.is_rotating)  # scaled to a mean variance of 1
        self.success_rate = self.mean_success_rate = 0.5
        self.progress, self.generation = 0.0, 0
        self.incumbent_key, self.is_rugged = context.trials.best_key, False

    def propose(self, context: Context, size: int) -> Proposal:
        points = np.empty((size, context.genome.width))
        metadata = np.empty((size, context.genome.width + 3))
        if len(self.elite):
            ranking = self.newest[:, _KEY].argsort(kind="stable")
            arrays = self.newest, ranking, self.elite, self.history, self.numeric_indices, self.axes
            status = self.success_rate, self.progress
            _make_trials(arrays, self.strategy, status, self.rng, points, metadata)
        else:
            metadata[:, :_TARGET_KEY] = context.rng.random(out=points)
            metadata[:, _TARGET_KEY:] = (math.inf, 0, 0)
        return context.genome.from_unit(points), metadata

    def update(self, context: Context, scored: ScoredBatch) -> None:
        config, metadata, keys = context.config.evolution, scored.metadata, scored.sort_keys[:, 0]
        trials = metadata[:, : _TARGET_KEY + 1].copy()
        trials[:, _KEY] = keys
        if context.is_repairing:
            trials[:, :_KEY] = context.genome.to_unit(scored.genes)
        successes = trials.compress(keys <= metadata[:, _TARGET_KEY], axis=0)
        if len(self.elite):
            self.success_rate = len(successes) / len(keys)
            _update_history(metadata, scored.sort_keys, self.history)
        self.progress = min(self.count_spent(context) / self.budget, 1.0)
        size = self.initial_size + (config.final_population - self.initial_size) * self.progress
        self.generation_size = min(context.round_to_batches(size), self.generation_size)
        self._insert(successes)
        if self.is_rotating and self.generation % config.covariance_interval == 0:
            self._update_covariance(context)
        self.generation += 1
        self._check_termination(context)

    def _insert(self, successes: Floats) -> None:
        """Let `successes` replace the oldest members of `newest` and the worst of `elite`."""
        capacity, size = len(self.newest) or len(successes), self.generation_size
        self.newest = np.concatenate([self.newest, successes])[-capacity:]
        if capacity > size:
            survivors = self.newest[:, _KEY].argsort(kind="stable")[:size]
            self.newest = self.newest.take(np.sort(survivors), axis=0)
        pool = np.concatenate([successes, self.elite])
        self.elite = pool.take(pool[:, _KEY].argsort(kind="stable")[:size], axis=0)

    def _update_covariance(self, context: Context) -> None:
        points = self.elite.take(self.numeric_indices, axis=1)
        points -= points.sum(axis=0) / len(points)
        scatter = points.T @ points
        if (scale := scatter.trace() / len(scatter)) > 0:
            learning_rate = min(self.generation_size / len(scatter) / 5, 1)
            self.covariance += learning_rate * (scatter / scale - self.covariance)
            self.axes = np.ascontiguousarray(np.linalg.eigh(self.covariance)[1].T)
            if self.elite[0, _KEY] <= context.trials.best_key:
                context.hints.covariance = self.covariance * (scale / len(points))

    def _check_termination(self, context: Context) -> None:
        best, worst = self.elite.item(0, _KEY), self.elite.item(-1, _KEY)
        has_converged = self.generation > 10 and not worst - best > 1e-10 * abs(best)
        self.mean_success_rate += (self.success_rate - self.mean_success_rate) / 5
        self.is_rugged |= self.mean_success_rate < context.config.evolution.rugged_success_rate
        self.is_done = has_converged or (self.progress > self.unimodal_until and not self.is_rugged)
        is_promising = self.is_rugged or best <= self.incumbent_key
        context.hints.needs_smoothing = is_promising and not has_converged


@kernel
def _make_trials(
    arrays: tuple[Floats, ...],
    strategies: Record,
    status: tuple[float, float],
    rng: RandomState,
    points: Floats,
    metadata: Floats,
) -> None:
    """Fill `points` by current-to-pbest/1 mutation and binomial crossover of the newest members."""
    populations, strategy, width = _Populations(*arrays), strategies[0], points.shape[1]
    numeric, (success_rate, progress) = populations.numeric_indices, status
    resample_probability = strategy.resample_probability / math.sqrt(max(width - len(numeric), 1))
    for row in range(len(points)):
        step, move = points[row], metadata[row]  # scratch: the mutation after and before crossover
        target = populations.newest[draw_integer(rng, len(populations.newest))]
        if progress < strategy.ordered_from:
            pbest, first, second, scale, rate = _draw_donors(populations, success_rate, rng)
        else:
            pbest, first, second, scale, rate = _draw_ordered_donors(populations, progress, rng)
        if draw_bernoulli(rng, strategy.sparse_probability):
            rate = strategy.sparse_max_rate * draw_uniform(rng)
            scale = 0.4 + 0.6 * draw_uniform(rng)
        forced_gene, numeric_index, crossed_count = draw_integer(rng, width), 0, 0
        for gene in range(width):
            if numeric_index < len(numeric) and numeric[numeric_index] == gene:
                move[gene] = scale * (pbest[gene] - target[gene] + first[gene] - second[gene])
                numeric_index += 1
            else:  # the gene has no order, so it is copied or resampled
                donor = pbest[gene] if draw_bernoulli(rng, 0.5) else first[gene]
                value = draw_uniform(rng) if draw_bernoulli(rng, resample_probability) else donor
                move[gene] = value - target[gene]
            is_crossed = gene == forced_gene or draw_bernoulli(rng, rate)
            step[gene] = move[gene] if is_crossed else 0.0
            crossed_count += is_crossed
        if len(populations.axes) and draw_bernoulli(rng, strategy.rotation_probability):
            _cross_along_axes(move, numeric, populations.axes, step)
        for gene in range(width):
            step[gene] = _apply_bounded_step(target[gene], step[gene], progress, rng)
        copy_into(step, move)
        move[_TARGET_KEY], move[_SCALE], move[_RATE] = target[_KEY], scale, crossed_count / width


@inline_always
def _draw_donors(populations: _Populations, success_rate: float, rng: RandomState) -> _Donors:
    """Follow L-SRTDE: a lower `success_rate` gives a smaller F and a larger p-best pool."""
    elite, ranking = populations.elite, populations.ranking
    pool_size = min(max(2, int(0.7 * len(elite) * math.exp(-7 * success_rate))), len(elite))
    rank = -math.log(1 - 0.95 * draw_uniform(rng)) / 3  # from 0 to 1, and more often low
    first = populations.newest[ranking[int(rank * len(ranking))]]
    scale = 0.4 + 0.25 * math.tanh(5 * success_rate) + 0.02 * draw_normal(rng)
    rate = populations.history[draw_integer(rng, _HISTORY_LENGTH), 1] + 0.05 * draw_normal(rng)
    pbest = elite[draw_integer(rng, pool_size)]
    return pbest, first, elite[draw_integer(rng, len(elite))], scale, rate


@inline_always
def _draw_ordered_donors(populations: _Populations, progress: float, rng: RandomState) -> _Donors:
    """Follow RDE. F and CR are drawn about past successes, or about 0.9, as in jSO."""
    elite, ranking, history = populations.elite, populations.ranking, populations.history
    size = len(elite)
    a = elite[draw_integer(rng, min(max(2, int(0.17 * size * (1 - progress / 2))), size))]
    b = populations.newest[ranking[int(len(ranking) * (1 - math.sqrt(1 - draw_uniform(rng))))]]
    c = elite[int(size * (1 - math.sqrt(1 - draw_uniform(rng))))]
    a, b = (a, b) if a[_KEY] <= b[_KEY] else (b, a)
    b, c = (b, c) if b[_KEY] <= c[_KEY] else (c, b)
    a, b = (a, b) if a[_KEY] <= b[_KEY] else (b, a)
    age = draw_integer(rng, _HISTORY_LENGTH + 1)
    scale, rate = (history[age, 0], history[age, 1]) if age < _HISTORY_LENGTH else (0.9, 0.9)
    scale = min(abs(scale + 0.1 * math.tan(math.pi * draw_uniform(rng))), 1.0)
    return a, b, c, scale, rate + 0.1 * draw_normal(rng)


@jitable
def _apply_bounded_step(start: float, step: float, progress: float, rng: RandomState) -> float:
    """Replace a point outside [0, 1]: at random early in the run, half way to the bound later."""
    if 0 <= start + step <= 1:
        return start + step
    return (start + (step > 0)) / 2 if draw_bernoulli(rng, progress) else draw_uniform(rng)


@kernel
def _update_history(metadata: Floats, keys: Floats, history: Floats) -> None:
    """Push the Lehmer means of the successful F and CR, weighted by their improvements."""
    scales = squared_scales = rates = squared_rates = 0.0
    for row in range(len(metadata)):
        gain = metadata[row, _TARGET_KEY] - keys[row, 0]
        if 0 < gain < math.inf:
            scale, rate = metadata[row, _SCALE], metadata[row, _RATE]
            scales, squared_scales = scales + gain * scale, squared_scales + gain * scale**2
            rates, squared_rates = rates + gain * rate, squared_rates + gain * rate**2
    if scales > 0:
        rate = (history[-1, 1] + squared_rates / rates) / 2
        for age in range(len(history) - 1, 0, -1):
            copy_into(history[age - 1], history[age])
        history[0, 0], history[0, 1] = squared_scales / scales, rate


@jitable
def _cross_along_axes(move: Floats, numeric: Indices, axes: Floats, step: Floats) -> None:
    """Repeat the crossover in `step` in the basis of `axes`, for correlated variables."""
    for axis in range(len(numeric)):
        component = 0.0
        for index in range(len(numeric) if step[numeric[axis]] else 0):
            component += move[numeric[index]] * axes[axis, index]
        step[numeric[axis]] = component
    for index in range(len(numeric)):
        move[numeric[index]] = 0.0
        for axis in range(len(numeric)):
            move[numeric[index]] += step[numeric[axis]] * axes[axis, index]
    for gene in numeric:
        step[gene] = move[gene]
