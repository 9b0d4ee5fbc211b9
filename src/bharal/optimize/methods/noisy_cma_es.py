"""CMA-ES under noise, guided by the optimum of a polynomial response surface.

The population and sigma grow while the variance of a generation is mostly noise.
"""

import itertools
import math
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.optimize import LinearConstraint, minimize

from bharal.data.table import Floats
from bharal.optimize.config import NoiseConfig
from bharal.optimize.context import Context
from bharal.optimize.genome import GeneKind
from bharal.optimize.methods.base import Proposal, ScoredBatch
from bharal.optimize.methods.cma_es import CMAES, MEAN, compute_default_population, invert_fold
from bharal.optimize.methods.noise import set_noise_estimate
from bharal.optimize.scores import MAX_SAFE_VALUE, stack_padded
from bharal.runtime.kernels.selection import Indices

_SAMPLE, _REPLICATE, _OPTIMUM = range(3)  # a candidate's role, in its last column of metadata


class NoisyCMAES(CMAES):
    """Varies all numeric genes. Each generation evaluates its mean twice, to measure the noise."""

    needs_scores = True

    def __init__(self, context: Context, center: Floats, sigma: float, budget: float) -> None:
        n, no_genes = len(context.genome.numeric_indices), context.genome.encode([])
        super().__init__(context, center, sigma, compute_default_population(n) + 2, budget=budget)
        max_size = budget / context.config.noise.min_generation_count
        self.max_size = max(max_size, self.generation_size)
        self.variances: Floats = np.empty(0)  # one for each pair of replicates
        self.points, self.sort_keys = np.empty((0, n)), np.empty(0)  # of the feasible evaluations
        self.constraint_rows = np.empty((0, n))  # the latest points, followed by their constraints
        self.means = np.empty((0, n))  # of the generations since noise first dominated
        self.optimum: Floats = np.empty(0)  # of the latest response surface, if it has one
        self.last_feasible = {_OPTIMUM: no_genes, _REPLICATE: no_genes}  # as they were evaluated
        self.due_replicate_count, self.fitted_at = 2, 0
        self.is_optimum_due = self.is_optimum_trusted = self.has_infeasible = False

    def get_varied_indices(self, context: Context) -> Indices:
        return context.genome.numeric_indices

    def propose(self, context: Context, size: int) -> Proposal:
        samples, roles = super().propose(context, size)[1], np.full(size, _SAMPLE)
        index = min(self.due_replicate_count, size)
        samples[:index], roles[:index] = self.vectors[MEAN], _REPLICATE
        self.due_replicate_count -= index
        if self.is_optimum_due and size > index:
            samples[index], roles[index], self.is_optimum_due = self.optimum, _OPTIMUM, False
        return self.to_genes(context, samples), np.c_[samples, roles]

    def update(self, context: Context, scored: ScoredBatch) -> None:
        config, keys = context.config.noise, scored.sort_keys[:, 0]
        is_valid, is_sample = np.abs(keys) < MAX_SAFE_VALUE, scored.metadata[:, -1] != _REPLICATE
        self.has_infeasible, self.due_replicate_count = not is_valid.all(), 2
        self._store_evaluations(context, scored, is_valid)
        self._measure_noise(context, scored.take(is_valid & ~is_sample))

        sigma, order = self.scalars["sigma"][0], keys[is_sample].argsort(kind="stable")
        metadata = scored.metadata[is_sample, :-1].copy()
        samples = ScoredBatch(scored.genes[is_sample], metadata, scored.sort_keys[is_sample])
        self.is_done = not self.adapt_distribution(context, samples, order)
        min_variance = config.min_signal_ratio * self._estimate_noise_variance()
        if is_noisy := is_valid.sum() > 2 and keys[is_valid].var(ddof=1) < min_variance:
            size = min(config.population_growth * self.generation_size, self.max_size)
            self.generation_size = context.round_to_batches(size)
            # Otherwise a larger sigma would only push the mean away from the constraints.
            if is_valid.mean() > config.min_feasible_fraction:
                sigma = min(config.sigma_growth * sigma, 1.0)
                self.scalars["sigma"] = max(self.scalars["sigma"][0], sigma)
        if is_noisy or len(self.means):
            self.means = np.r_[self.means, self.vectors[None, MEAN]][-config.max_window_size :]
        self._ensure_integer_variance(context)

        is_last = self.count_spent(context) + 2 * self.generation_size >= self.budget
        is_due = is_last or self.proposed_count >= config.refit_growth * self.fitted_at
        if is_due and not self.is_done:
            self._refit_surface(context)
        self._set_finalists(context)
        self.is_done |= context.is_on_target(np.median(keys))

    def _store_evaluations(self, context: Context, scored: ScoredBatch, is_valid: Any) -> None:
        assert scored.scores
        points = context.genome.to_unit(scored.genes)[:, self.indices]
        window = slice(-context.config.noise.max_window_size, None)
        self.points = np.r_[self.points, points[is_valid]][window]
        self.sort_keys = np.r_[self.sort_keys, scored.sort_keys[is_valid, 0]][window]
        rows = stack_padded([self.constraint_rows, np.c_[points, scored.scores.constraints]])
        self.constraint_rows = rows[-(len(points) + 4 * len(self.indices)) :]
        for role in self.last_feasible:
            if (has_role := is_valid & (scored.metadata[:, -1] == role)).any():
                self.last_feasible[role] = scored.genes[has_role][-1:]

    def _measure_noise(self, context: Context, replicates: ScoredBatch) -> None:
        genes, _, keys, scores = replicates.take(slice(2))
        if scores and len(genes) == 2 and np.allclose(genes[0], genes[1], rtol=1e-6, atol=0):
            self.variances = np.append(self.variances, keys[:, 0].var(ddof=1))
            if not context.noise.is_estimate_complete:  # which would be better than two samples
                set_noise_estimate(context, genes[:1], np.zeros(2), scores)
                standard_error = math.sqrt(self._estimate_noise_variance() / 2)
                context.noise.standard_errors = np.full((1, 1), standard_error)

    def _estimate_noise_variance(self) -> float:
        """Use only the later replicates, since the noise may shrink with the value."""
        recent = self.variances[-max(len(self.means), 5) :]
        return float(recent.mean()) if len(recent) else 0.0

    def _ensure_integer_variance(self, context: Context) -> None:
        genes, (covariance, factor) = context.genome.layout[self.indices], self.matrices
        if self.is_done or not (is_integer := genes["kind"] >= GeneKind.INTEGER).any():
            return
        value_counts = genes["high"] - genes["low"] + 1
        min_sds = is_integer * context.config.noise.min_integer_sd / value_counts
        variances = np.diag(covariance) if self.is_full else covariance[:, 0]
        scales = np.maximum(min_sds / (self.scalars["sigma"] * np.sqrt(variances)), 1)[:, None]
        covariance *= scales * (scales.T if self.is_full else scales)
        factor *= scales

    def _refit_surface(self, context: Context) -> None:
        """Queue the surface's optimum for evaluation, and move the mean there if it is trusted."""
        self.fitted_at, n, rows = self.proposed_count, len(self.indices), self.constraint_rows
        if not self.is_full or not len(self.sort_keys):
            return
        center = context.genome.to_unit(self.to_genes(context, self.vectors[None, MEAN]))[0]
        factor = self.scalars["sigma"] * self.matrices[1]
        surface = ResponseSurface(context.config.noise, center[self.indices], factor)
        planes = surface.linearize_constraints(rows[:, :n], rows[:, n:])
        point, self.is_optimum_trusted = surface.find_optimum(
            self.points, self.sort_keys, self._estimate_noise_variance(), planes
        )
        self.optimum, self.is_optimum_due = invert_fold(point), len(point) > 0
        if self.is_optimum_trusted and not self.has_infeasible and not context.is_repairing:
            self.vectors[MEAN] = self.optimum

    def _set_finalists(self, context: Context) -> None:
        """List the surface's optimum, the average of the later means, and the current mean."""
        later_means = self.means[len(self.means) // 2 :]
        samples = [self.optimum] if self.is_optimum_trusted else []
        samples += [later_means.mean(axis=0)] if len(later_means) else []
        context.noise.has_favorite = bool(samples)
        finalists = [self.to_genes(context, np.array([*samples, self.vectors[MEAN]]))]
        is_constrained = context.has_outcome_constraints or context.has_prechecks
        if is_constrained or self.has_infeasible or context.is_repairing:  # prefer known feasible
            optimum = self.last_feasible[_OPTIMUM][: self.is_optimum_trusted]
            best = context.get_best_genes()[None]
            finalists = [optimum, self.last_feasible[_REPLICATE], best, *finalists]
        context.noise.finalists = np.concatenate(finalists)


class _PolynomialFit(NamedTuple):
    degree: int
    coefficients: Floats
    whitener: Floats  # maps a row of terms to the errors of its prediction, in units of `sd`
    sd: float  # of the noise, or of the residuals if that is more
    offsets: Floats  # of the fitted points, by distance
    is_trusted: bool  # whether the noise explains the residual variance


class ResponseSurface(NamedTuple):
    """Polynomial regression about `center`, in offsets that whiten the search distribution."""

    config: NoiseConfig
    center: Floats
    factor: Floats  # the Cholesky factor of that distribution

    def linearize_constraints(self, points: Floats, constraints: Floats) -> Floats:
        """Return a row for each bound and constraint, which times (1, *offset) is <= 0 if met.

        A constraint is a plane fitted to its values at `points`, tightened by its mean error.
        """
        bounds = np.c_[self.center, self.factor]
        rows = [*-bounds, *(bounds - np.eye(1, bounds.shape[1]))]
        terms = np.c_[np.ones(len(points)), self._to_offsets(points)]
        for values in constraints.T:
            is_known = np.abs(values) < MAX_SAFE_VALUE
            if is_known.sum() > terms.shape[1] and (values[is_known] > 0).any():
                plane = np.linalg.lstsq(terms[is_known], values[is_known])[0]
                residuals = values[is_known] - terms[is_known] @ plane
                plane[0] += np.abs(residuals).mean() + 1e-6 * values[is_known].std()
                rows.append(plane)
        planes = np.array(rows)
        return planes / (np.linalg.norm(planes[:, 1:], axis=1, keepdims=True) + 1e-100)

    def find_optimum(
        self, points: Floats, keys: Floats, noise_variance: float, planes: Floats
    ) -> tuple[Floats, bool]:
        """Return the minimum within `planes`, empty if there is no fit; and whether it is trusted.

        Each degree is fitted to the widest neighborhood in which `noise_variance` explains its
        residuals, and the widest of those fits is used.
        """
        offsets, n, config = self._to_offsets(points), len(self.center), self.config
        order = (offsets**2).sum(axis=1).argsort(kind="stable")
        offsets, keys = offsets[order], keys[order] - np.median(keys[order[:20]])
        max_term_count = min(config.max_term_count, (len(keys) - 3) / config.min_points_per_term)
        with np.errstate(all="ignore"), suppress(np.linalg.LinAlgError):
            if fits := [
                fit
                for degree in range(2, config.max_degree + 1)
                if math.comb(n + degree, n) <= max_term_count
                if (fit := self._fit_widest(offsets, keys, degree, noise_variance))
            ]:
                best = max(fits, key=lambda fit: (fit.is_trusted, np.linalg.norm(fit.offsets[-1])))
                point = self.center + self.factor @ _minimize_polynomial(best, planes)
                if np.isfinite(point).all():
                    return point.clip(0, 1), best.is_trusted
        return np.empty(0), False

    def _to_offsets(self, points: Floats) -> Floats:
        return np.linalg.solve(self.factor, (points - self.center).T).T

    def _fit_widest(
        self, offsets: Floats, keys: Floats, degree: int, noise_variance: float
    ) -> _PolynomialFit | None:
        """If no fit is trusted, a quadratic keeps the narrowest, which still gives a direction."""
        size = math.comb(offsets.shape[1] + degree, degree)
        gram, moments, square_sum = np.zeros((size, size)), np.zeros(size), 0.0
        start, stop, widest = 0, int(self.config.min_points_per_term * size) + 3, None
        while start < len(keys):
            terms, values = _expand_polynomial(offsets[start:stop], degree), keys[start:stop]
            gram, moments = gram + terms.T @ terms, moments + values @ terms
            square_sum += values @ values
            regularized = gram + np.diag(1e-12 * np.diag(gram) + 1e-100)
            weights = np.linalg.solve(regularized, moments)
            residual_dof = start + len(values) - size
            variance = max(square_sum - weights @ moments, 0) / residual_dof
            max_ratio = self.config.max_variance_ratio + 2 / math.sqrt(residual_dof)
            is_trusted = bool(variance <= noise_variance * max_ratio)
            if is_trusted or (not start and degree == 2):
                widest = regularized, weights, max(variance, noise_variance), stop, is_trusted
            if variance > 4 * noise_variance:
                break
            start, stop = stop, int(self.config.neighborhood_growth * stop)
        if widest is None:
            return None
        gram, weights, variance, stop, is_trusted = widest
        whitener, sd = np.linalg.inv(np.linalg.cholesky(gram)).T, math.sqrt(variance) + 1e-100
        return _PolynomialFit(degree, weights, whitener, sd, offsets[:stop], is_trusted)


def _minimize_polynomial(fit: _PolynomialFit, planes: Floats) -> Floats:
    """Return the best offset among those where the prediction is as precise as one evaluation."""
    n = fit.offsets.shape[1]
    probes = np.r_[np.zeros((1, n)), 1e-5 * np.eye(n), -1e-5 * np.eye(n)]

    def compute_losses(offsets: Floats) -> Floats:
        terms = _expand_polynomial(offsets, fit.degree)
        leverage = np.linalg.norm(terms @ fit.whitener, axis=1)
        return np.arcsinh(terms @ fit.coefficients / fit.sd + leverage**8)

    def differentiate(offset: Floats) -> tuple[float, Floats]:
        losses = compute_losses(offset + probes)
        return losses[0], (losses[1 : n + 1] - losses[n + 1 :]) / 2e-5

    starts = fit.offsets[:: len(fit.offsets) // 100 + 1]
    start = starts[compute_losses(starts).argmin()]
    constraints = LinearConstraint(planes[:, 1:], ub=-planes[:, 0])
    settings = {"method": "SLSQP", "jac": True, "options": {"maxiter": 30, "ftol": 1e-7}}
    return minimize(differentiate, start, constraints=constraints, **settings).x


def _expand_polynomial(offsets: Floats, degree: int) -> Floats:
    """Return every product of up to `degree` columns of `offsets`."""
    columns = np.c_[np.ones(len(offsets)), offsets]
    first, *others = _list_factor_indices(columns.shape[1], degree)
    terms = columns.take(first, axis=1)
    for indices in others:
        terms *= columns.take(indices, axis=1)
    return terms


@cache
def _list_factor_indices(width: int, degree: int) -> Indices:
    return np.array([*itertools.combinations_with_replacement(range(width), degree)]).T.copy()
