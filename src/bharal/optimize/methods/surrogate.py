"""Bayesian optimization for small budgets: many offspring, ranked by Gaussian processes."""

import functools
from typing import Any

import numpy as np
lazy from scipy import linalg, optimize
lazy from scipy.special import log_ndtr, ndtr

from bharal.data.table import Floats
from bharal.ga import pareto
from bharal.ga.genes import Genes
from bharal.optimize.cache import hash_rows
from bharal.optimize.config import SurrogateConfig
from bharal.optimize.context import Context
from bharal.optimize.genome import GeneKind, Genome
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch, make_proposal
from bharal.optimize.methods.mutation import generate_mutants
from bharal.optimize.scores import MAX_SAFE_VALUE, UNKNOWN_KEY, WORST_FEASIBLE_KEY
from bharal.optimize.trials import TrialRows, find_front_indices
from bharal.runtime.kernels.selection import Indices


class GaussianProcess:
    """A model of standardized targets. `groups` holds the index of each feature's gene.

    `log_parameters` holds the logs of each inverse length scale, and last of the noise variance.
    """

    def __init__(
        self, config: SurrogateConfig, groups: Indices, log_parameters: Floats | None = None
    ) -> None:
        self._config, self._groups, width = config, groups, groups.max() + 1
        self._prior = np.append(np.full(width, np.log(2 / np.sqrt(width))), np.log(1e-4))
        self._prior_sd = np.r_[np.full(width, config.length_scale_prior_sd), config.noise_prior_sd]
        self.log_parameters = self._prior if log_parameters is None else log_parameters

    def fit(self, features: Floats, targets: Floats, refit: bool) -> None:
        """Condition on `targets`. With `refit`, first move `log_parameters` toward their mode."""
        if refit:
            self.log_parameters = optimize.minimize(
                self._compute_negative_log_posterior,
                self.log_parameters,
                (features, targets),
                method="L-BFGS-B",
                jac=True,
                bounds=[*((mean - 4, mean + 4) for mean in self._prior[:-1]), (np.log(1e-8), 0)],
                options={"maxfun": 12},
            ).x
        self._scaled = features * np.exp(self.log_parameters[self._groups])
        kernel = _compute_matern(self._scaled, self._scaled)[0]
        self._whitener = _invert_cholesky_factor(kernel, self.log_parameters[-1])
        self._whitened = self._whitener @ targets
        self._variance = max(self._whitened @ self._whitened / len(targets), 1e-6)

    def predict(self, features: Floats) -> tuple[Floats, Floats]:
        """Return the posterior mean and standard deviation at each row of `features`."""
        scaled = features * np.exp(self.log_parameters[self._groups])
        whitened = _compute_matern(scaled, self._scaled)[0] @ self._whitener.T
        unexplained = np.maximum(1 - np.einsum("ij,ij->i", whitened, whitened), 1e-12)
        return whitened @ self._whitened, np.sqrt(self._variance * unexplained)

    def _compute_negative_log_posterior(
        self, log_parameters: Floats, features: Floats, targets: Floats
    ) -> tuple[float, Floats]:
        """Return its value, with the signal variance profiled out, and its gradient."""
        scaled = features * np.exp(log_parameters[self._groups])
        kernel, derivative = _compute_matern(scaled, scaled)
        whitener = _invert_cholesky_factor(kernel, log_parameters[-1])
        inverse = whitener.T @ whitener
        weights = inverse @ targets
        variance = max(float(weights @ targets) / len(targets), 1e-6)
        by_kernel = inverse - np.outer(weights, weights) / variance  # twice that gradient
        by_distance = by_kernel * derivative
        cross_terms = ((by_distance @ scaled) * scaled).sum(axis=0)
        by_feature = 2 * (by_distance.sum(axis=0) @ scaled**2 - cross_terms)
        by_noise = np.trace(by_kernel) * np.exp(log_parameters[-1]) / 2
        gradient = np.append(np.bincount(self._groups, by_feature), by_noise)
        prior_gradient = (offsets := log_parameters - self._prior) / self._prior_sd**2
        value = len(targets) * np.log(variance) / 2 - np.log(np.diag(whitener)).sum()
        return value + prior_gradient @ offsets / 2, gradient + prior_gradient


class LinearTrendProcess(GaussianProcess):
    """A Gaussian process about a ridge regression, so that a trend extends beyond the data."""

    def fit(self, features: Floats, targets: Floats, refit: bool) -> None:
        self._center = features.mean(axis=0)
        centered = features - self._center
        gram = centered.T @ centered + self._config.trend_ridge * np.eye(len(self._center))
        self._slopes = np.linalg.solve(gram, centered.T @ targets)
        super().fit(features, targets - centered @ self._slopes, refit)

    def predict(self, features: Floats) -> tuple[Floats, Floats]:
        mean, deviation = super().predict(features)
        return mean + (features - self._center) @ self._slopes, deviation


def _compute_matern(first: Floats, second: Floats) -> tuple[Floats, Floats]:
    """Return the kernel between two sets of rows, and its derivative by their squared distance."""
    squares = (first**2).sum(axis=1)[:, None] + (second**2).sum(axis=1) - 2 * first @ second.T
    distance = np.sqrt(5 * np.maximum(squares, 0))
    decay = np.exp(-distance)
    return (1 + distance + distance**2 / 3) * decay, -5 / 6 * (1 + distance) * decay


def _invert_cholesky_factor(kernel: Floats, log_noise: float) -> Floats:
    factor = np.linalg.cholesky(kernel + np.exp(log_noise) * np.eye(len(kernel)))
    return linalg.lapack.dtrtri(factor, lower=True)[0]


class SurrogateSearch(Method):
    """Alternates models of the whole space with local ones.

    A local model covers only the neighbors of a good trial, so it resolves finer detail; and it
    ranks fewer offspring, so a wrong model cannot trap the search in one region.
    """

    def __init__(self, context: Context, budget: float) -> None:
        super().__init__(context, context.batch_size, budget)
        self.fit_counts = [0, 0]  # of the global models, and of the local ones
        self.hyperparameters: list[dict[str, Floats]] = [{}, {}]  # likewise
        self.proposed = context.genome.encode([])

    def propose(self, context: Context, size: int) -> Proposal:
        config, rng, noise = context.config.surrogate, context.rng, context.noise
        is_multiobjective = context.trials.objective_count > 1
        min_evaluations = config.global_evaluations + 2 * context.genome.width
        is_local = context.trials.evaluation_count > min_evaluations and not noise.is_present
        is_local &= sum(self.fit_counts) % (2 if is_multiobjective else 3) != 0
        trials = _select_training_rows(context, is_local)
        refit = self.fit_counts[is_local] % config.refit_interval == 0
        self.fit_counts[is_local] += 1
        model = Acquisition(context, trials, self.hyperparameters[is_local], refit)
        model.add_pending(self.proposed[len(self.proposed) - self.pending_count :])
        parents = trials.genes[_sort_trials(context, trials.sort_keys)]
        if noise.is_present and not is_multiobjective:
            is_feasible = trials.sort_keys[:, 0] < WORST_FEASIBLE_KEY
            means = np.where(is_feasible, model.predict_means(trials.genes)[:, 0], np.inf)
            noise.finalists = parents = trials.genes[means.argsort(kind="stable")]
            noise.has_favorite = True

        offspring = _generate_offspring(context, parents)
        if is_local:
            factor = config.local_offspring_factor ** rng.random()
            max_count = size * int(config.local_offspring_counts[is_multiobjective] * factor)
            offspring = rng.permutation(offspring[: -config.offspring_count // 3])[:max_count]
        for _ in range(0 if is_local else 2):  # mutate the most promising again
            best = self._filter(context, model.rank(offspring), 8 * size)
            offspring = np.r_[best, generate_mutants(context, best, config.offspring_count // 2)]
        chosen = self._choose_batch(context, model, offspring, size)
        self.proposed = np.concatenate([self.proposed, chosen])
        return make_proposal(chosen)

    def update(self, context: Context, scored: ScoredBatch) -> None:
        is_solved = context.noise.is_present and context.is_on_target(np.median(scored.sort_keys))
        self.is_done = self.proposed_count > 4 * self.budget or is_solved

    def _choose_batch(self, context: Context, model: Acquisition, pool: Genes, size: int) -> Genes:
        if context.trials.objective_count <= 1:
            stride = max(1, len(pool) // (8 * size)) if size > 1 else 1
            return self._filter(context, model.rank(pool)[::stride], size)
        chosen = pool[:0]
        for _ in range(size):
            pool = model.rank(pool)
            best = self._filter(context, pool, 1)
            model.add_pending(best)
            chosen = np.concatenate([chosen, best])
            if len(pool) > 1:
                pool = pool[(pool != best).any(axis=1)]
            pool = pool if len(pool) else best
        return chosen

    def _filter(self, context: Context, ranked: Genes, size: int) -> Genes:
        """Return the first `size` of `ranked` that are new and pass the prechecks."""
        ranked = context.genome.canonicalize(ranked)
        if not context.noise.is_present:
            seen = np.concatenate([context.trials.get_readable_rows().genes, self.proposed])
            ranked = ranked[~np.isin(hash_rows(ranked), hash_rows(seen))]
        chosen: list[Genes] = []
        for start in range(0, len(ranked), 8):
            chunk = ranked[start : start + 8]
            chosen += list(chunk[context.is_feasible(chunk)] if context.is_feasible else chunk)
            if len(chosen) >= size:
                break
        return np.array(chosen[:size]) if chosen else context.genome.sample(size, context.rng)


def _sort_trials(context: Context, keys: Floats) -> Indices:
    if keys.shape[1] == 1:
        return keys[:, 0].argsort(kind="stable")
    max_count = min(len(keys), 4 * context.config.surrogate.max_training_size)
    survivors, fitness = pareto.select_by_crowding(keys, max_count)
    return survivors[np.argsort(-fitness, kind="stable")]


def _select_training_rows(context: Context, is_local: bool) -> TrialRows:
    """Return the neighbors of a good trial; or the best, the latest and a sample of the rest."""
    rows, size = context.get_region_trials(), context.config.surrogate.max_training_size
    if context.is_feasible and context.trials.best_key < WORST_FEASIBLE_KEY:
        # What a precheck rejects needs no model.
        rows = rows.take(~((rows.scores.violations > 0) & np.isnan(rows.scores.values[:, 0])))
    order = _sort_trials(context, rows.sort_keys)
    is_multiobjective = context.trials.objective_count > 1
    if is_local:
        features, center = _encode_features(context.genome, rows.genes), order[0]
        if is_multiobjective:  # the ends and the sparse parts of the front come first
            front_size = min(len(find_front_indices(rows.sort_keys)), len(order))
            center = order[int(front_size * context.rng.random() ** 2)]
        distances = np.abs(features - features[center]).sum(axis=1)
        size //= 3 if is_multiobjective else 2
        return rows.take(distances.argsort(kind="stable")[:size])
    if len(order) <= size:
        return rows
    best = order[: size // (2 if is_multiobjective else 6)]
    latest = np.arange(len(rows.genes))[-size // 3 :]
    sample = context.rng.permutation(order)[: 2 * size // 3 - len(best)]
    return rows.take(np.unique(np.r_[best, latest, sample]))


def _generate_offspring(context: Context, parents: Genes) -> Genes:
    """Return mutants of the sorted `parents`, differential crosses, and random candidates."""
    genome, rng, config = context.genome, context.rng, context.config.surrogate
    size = config.offspring_count // 3
    ranks = len(parents) * rng.random((3, size)) ** config.parent_rank_exponent
    first, second, third = parents[ranks.astype(int)]
    differences = genome.to_unit(second) - genome.to_unit(third)
    points = genome.to_unit(first) + rng.random((size, 1)) * differences
    crossed = np.where(genome.kinds < GeneKind.BIT, genome.from_unit(points), second)
    is_kept = rng.random(first.shape) < config.keep_gene_probability
    crossed = np.where(is_kept | (genome.kinds >= GeneKind.PERMUTATION), first, crossed)
    originals = np.concatenate([parents[:1].repeat(size, 0), first])
    mutants = generate_mutants(context, originals, config.offspring_count)
    return np.concatenate([mutants, crossed.astype(genome.dtype), genome.sample(size, rng)])


class Acquisition:
    """Expected improvement, of the value or the hypervolume, times the probability of feasibility.

    `hyperparameters` holds those of each model by name. With `refit`, they are updated in it.
    """

    def __init__(
        self, context: Context, trials: TrialRows, hyperparameters: dict[str, Floats], refit: bool
    ) -> None:
        genome, config, sign = context.genome, context.config.surrogate, context.trials.sign
        self._genome, self._feasibility_exponent = genome, 1
        features = _encode_features(genome, trials.genes)
        feature_counts = np.where(genome.kinds == GeneKind.CHOICE, genome.layout["high"] + 1, 1)
        groups = np.repeat(np.arange(genome.width), feature_counts.astype(int))

        def fit_model(model_type: Any, name: str, rows: Any, targets: Floats) -> GaussianProcess:
            model = model_type(config, groups, hyperparameters.get(name))
            model.fit(features[rows], targets, refit or name not in hyperparameters)
            hyperparameters[name] = model.log_parameters
            return model

        values = sign * trials.scores.values
        is_feasible = trials.sort_keys[:, 0] < WORST_FEASIBLE_KEY
        is_scored = (np.abs(values) < MAX_SAFE_VALUE).all(axis=1)
        self._objectives: list[GaussianProcess] = []
        if (is_feasible & is_scored).any() and is_scored.sum() > 1:
            self._warp = _LogWarp(values[is_scored])
            targets = self._warp.transform(values[is_scored])
            for index, column in enumerate(targets.T):
                self._objectives += [fit_model(GaussianProcess, f"f{index}", is_scored, column)]
            if context.noise.is_present:  # the lowest observations are biased downward
                targets = self._predict(features[is_scored])[0]
            self._feasible_targets = front = targets[is_feasible[is_scored]]
        if len(self._objectives) > 1:
            optimal_values = sign * context.trials.get_optimal_rows().scores.values
            front = front if context.noise.is_present else self._warp.transform(optimal_values)
            self._hypervolume = Hypervolume(self._warp.invert(front), config.ray_count, context.rng)
            shape = config.prediction_draw_count // 2, 1, len(self._objectives)
            draws = config.prediction_draw_sd * context.rng.normal(size=shape)
            self._draws = np.r_[draws, -draws]
            self._feasibility_exponent = config.feasibility_exponent
        self._constraints: list[tuple[GaussianProcess, float]] = []  # each with its threshold
        for index, column in _scale_constraints(trials, config.max_constraint_model_count).items():
            rows = ~np.isnan(column)
            mean = column[rows].mean()
            model = fit_model(LinearTrendProcess, f"g{index}", rows, column[rows] - mean)
            self._constraints.append((model, -mean))

    def rank(self, offspring: Genes) -> Genes:
        """Return `offspring` sorted by the acquisition function, the best first."""
        features, log_value = _encode_features(self._genome, offspring), np.zeros(len(offspring))
        if len(self._objectives) == 1:
            mean, deviation = self._objectives[0].predict(features)
            z = (self._feasible_targets.min() - mean) / deviation
            improvement = deviation * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))
            log_value = np.log(np.maximum(improvement, 1e-300))
        elif self._objectives:  # those that add no volume come last, by their distance to the front
            means, deviations = self._predict(features)
            values = self._warp.invert(means + self._draws * deviations)
            gains = self._hypervolume.compute_improvements(values).mean(axis=0)
            distances = self._hypervolume.compute_distances(values.min(axis=0))
            log_value = np.where(gains > 0, np.log(np.maximum(gains, 1e-12)), -30 - distances)
        for model, threshold in self._constraints:
            mean, deviation = model.predict(features)
            log_value += self._feasibility_exponent * log_ndtr((threshold - mean) / deviation)
        return offspring[np.argsort(-log_value, kind="stable")]

    def add_pending(self, genes: Genes) -> None:
        """Extend the front by the predictions for `genes`, which are not yet scored."""
        if len(self._objectives) > 1 and len(genes):
            self._hypervolume.add_points(self._warp.invert(self.predict_means(genes)))

    def predict_means(self, genes: Genes) -> Floats:
        """Return each warped objective's mean at `genes`, or zeros if there is no model yet."""
        if not self._objectives:
            return np.zeros((len(genes), 1))
        return self._predict(_encode_features(self._genome, genes))[0]

    def _predict(self, features: Floats) -> tuple[Floats, Floats]:
        predictions = np.array([model.predict(features) for model in self._objectives])
        return predictions[:, 0].T, predictions[:, 1].T


class _LogWarp:
    """A transformation that compresses each objective's poor values, to mean 0 and variance 1."""

    def __init__(self, values: Floats) -> None:
        self._minimum = values.min(axis=0)
        median, extent = np.median(values - self._minimum, axis=0), np.ptp(values, axis=0)
        self._scale = np.where(median > 0, median, np.where(extent > 0, extent, 1))
        logs = self._compute_logs(values)
        self._mean, self._sd = logs.mean(axis=0), np.where(extent > 0, logs.std(axis=0), 1)

    def transform(self, values: Floats) -> Floats:
        return (self._compute_logs(values) - self._mean) / self._sd

    def invert(self, targets: Floats) -> Floats:
        """Return the excess of the values over their minimum, in units of the median excess."""
        return np.expm1(np.minimum(targets * self._sd + self._mean, 50))

    def _compute_logs(self, values: Floats) -> Floats:
        return np.log1p(np.clip((values - self._minimum) / self._scale, -0.999, 100))


def _scale_constraints(trials: TrialRows, max_count: int) -> dict[int, Floats]:
    """Return each constraint that was ever violated, on an asinh scale; and ±1 for failure."""
    table, scaled = trials.scores.constraints, {}
    if not table.shape[1] and not trials.scores.equalities.shape[1]:  # as from a table of starts
        table = trials.scores.violations[:, None]
    for index, column in enumerate(table.T):
        if (column > 0).any():
            magnitudes = np.abs(column[np.isfinite(column) & (column != 0)])
            scale = np.median(magnitudes) if len(magnitudes) else 1.0
            scaled[index] = np.arcsinh(np.clip(np.where(column == 0, -1, column / scale), -20, 20))
    if len(scaled) > max_count:
        scaled = {-2: np.fmax.reduce(list(scaled.values()))}
    if (has_failed := trials.sort_keys[:, 0] == UNKNOWN_KEY).any():
        scaled[-1] = np.where(has_failed, 1.0, -1.0)
    return scaled


def _encode_features(genome: Genome, genes: Genes) -> Floats:
    """Return numbers on the unit cube, one-hot choices, and the position of permuted elements."""
    points, columns = genome.to_unit(genes), []
    for _, space, span in genome.variables:
        if genome.kinds[span.start] == GeneKind.CHOICE:
            options = np.arange(space.limits[1] + 1)
            columns.append(0.5 * (genes[:, span, None] == options).reshape(len(genes), -1))
        elif genome.kinds[span.start] == GeneKind.PERMUTATION:
            columns.append(genes[:, span].argsort(axis=1, kind="stable") / space.width)
        else:
            columns.append(points[:, span])
    return np.concatenate(columns, axis=1)


class Hypervolume:
    """The volume that `values` dominate: exact for two objectives, else estimated on random rays.

    The reference point is at a random distance, so that a front is both filled in and extended.
    Values are minimized, and should be in units of their median excess over the minimum.
    """

    def __init__(self, values: Floats, ray_count: int, rng: np.random.Generator) -> None:
        self.front = values[find_front_indices(values)]
        self.extent = np.maximum(np.ptp(self.front, axis=0), 4 * 40 ** -rng.random())
        self.reference = self.front.max(axis=0) + self.extent * 10 ** -rng.random()
        rays = np.abs(rng.normal(size=(ray_count, values.shape[1]))) + 1e-9
        self._inverse_rays = np.linalg.norm(rays, axis=1) / rays.T

    def add_points(self, values: Floats) -> None:
        """Extend the front by the rows of `values`."""
        points = np.r_[self.front, np.minimum(values, self.reference)]
        self.front = points[find_front_indices(points)]

    def compute_improvements(self, values: Floats) -> Floats:
        """Return the volume that each point of `values` would add, up to a constant factor."""
        if (n := values.shape[-1]) == 2:  # one rectangle for each point of the front
            edges = np.r_[-np.inf, self.front[:, 0], self.reference[0]]
            heights = np.r_[self.reference[1], self.front[:, 1]] - values[..., 1:]
            widths = edges[1:] - np.maximum(edges[:-1], values[..., :1])
            return (np.maximum(widths, 0) * np.maximum(heights, 0)).sum(axis=-1)
        lengths = self._measure_rays(self.front).max(axis=0)
        return (np.maximum(self._measure_rays(values), lengths) ** n - lengths**n).mean(axis=-1)

    def compute_distances(self, values: Floats) -> Floats:
        """Return how far each row of `values` is from adding any volume."""
        distances = ((values[:, None] - self.front) / self.extent).min(axis=2).max(axis=1)
        return np.maximum(distances, ((values - self.reference) / self.extent).max(axis=1))

    def _measure_rays(self, values: Floats) -> Floats:
        """Return the length of each ray from the reference point that each point dominates."""
        offsets = np.moveaxis((self.reference - values) / self.extent, -1, 0)
        pairs = zip(offsets, self._inverse_rays, strict=True)
        return functools.reduce(np.minimum, (offset[..., None] * rays for offset, rays in pairs))
