"""The kernels, against the equations of Hansen's tutorial (2016) in plain NumPy."""

import numpy as np
import pytest

from bharal.optimize.methods import cma_es
from bharal.runtime.kernels.rng import spawn_states


def compute_parameters(n, population):
    """Return table 1 of the tutorial, with pycma's 3 for 5 in c_sigma and its 1/4 in c_mu."""
    raw = np.log((population + 1) / 2) - np.log(np.arange(1, population + 1))
    positive_raw, negative_raw = raw[raw > 0], raw[raw < 0]
    mueff, mueff_negative = (
        positive_raw.sum() ** 2 / (positive_raw**2).sum(),
        negative_raw.sum() ** 2 / (negative_raw**2).sum(),
    )
    c1 = 2 / ((n + 1.3) ** 2 + mueff)
    cmu = min(1 - c1, 2 * (0.25 + mueff + 1 / mueff - 2) / ((n + 2) ** 2 + mueff))
    limit = min(1 + c1 / cmu, 1 + 2 * mueff_negative / (mueff + 2), (1 - c1 - cmu) / (n * cmu))
    weights = np.where(raw > 0, raw / positive_raw.sum(), limit * raw / -negative_raw.sum())
    cs, cc = (mueff + 2) / (n + mueff + 3), (4 + mueff / n) / (n + 4 + 2 * mueff / n)
    return weights, mueff, cs, cc, c1, cmu, 1 + 2 * max(0, np.sqrt((mueff - 1) / (n + 1)) - 1) + cs


def update_reference(state, ranked, generation):
    mean, sigma, covariance, sigma_path, path = state
    population, n = ranked.shape
    weights, mueff, cs, cc, c1, cmu, damps = compute_parameters(n, population)
    y = (ranked - mean) / sigma
    z = y @ np.linalg.inv(np.linalg.cholesky(covariance)).T
    clip_factors = np.minimum(1, (np.sqrt(n) + 3) / np.linalg.norm(z, axis=1))[:, None]
    y, z, positive = clip_factors * y, clip_factors * z, np.maximum(weights, 0)
    sigma_path = (1 - cs) * sigma_path + np.sqrt(cs * (2 - cs) * mueff) * positive @ z
    path_length = np.linalg.norm(sigma_path) / (np.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2)))
    hsigma = path_length / np.sqrt(1 - (1 - cs) ** (2 * generation)) < 1.4 + 2 / (n + 1)
    path = (1 - cc) * path + hsigma * np.sqrt(cc * (2 - cc) * mueff) * positive @ y
    scaled = np.where(weights > 0, weights, weights * n / (z**2).sum(axis=1))
    covariance = (
        (1 + c1 * (1 - hsigma) * cc * (2 - cc) - c1 - cmu * weights.sum()) * covariance
        + c1 * np.outer(path, path)
        + cmu * sum(w * np.outer(step, step) for w, step in zip(scaled, y, strict=True))
    )
    change = np.exp(min(cs / damps * (path_length - 1), 1))
    return mean + sigma * positive @ y, sigma * change, covariance, sigma_path, path


@pytest.mark.parametrize(("n", "population"), [(1, 4), (2, 7), (6, 10), (9, 40)])
def test_update_matches_the_tutorial(n, population):
    rng = np.random.default_rng(n)
    expected = rng.random(n), 0.3, np.eye(n), np.zeros(n), np.zeros(n)
    scalars = np.array([(0.3, 0)], cma_es._SCALARS)
    vectors, matrices = np.array([expected[0], *expected[3:]]), np.array([np.eye(n)] * 2)
    samples, rng_state, scales = (
        np.empty((population, n)),
        spawn_states(0, 1)[0],
        np.logspace(0, 2, n),
    )
    for generation in range(1, 25):
        cma_es._sample(scalars, vectors, matrices, rng_state, samples)
        samples[0] += generation % 5 == 0  # as if from a much earlier generation
        order = ((np.cumsum(samples, axis=1) * scales) ** 2).sum(axis=1).argsort()
        cma_es._compute_steps(
            scalars, vectors, matrices, samples, steps := np.empty((2, population, n))
        )
        assert cma_es._update(
            *cma_es._compute_rates(n, population, True), order, steps, scalars, vectors, matrices
        )
        expected = update_reference(expected, samples[order], generation)
        assert scalars["sigma"][0] == pytest.approx(expected[1], rel=1e-5)
        assert vectors == pytest.approx(np.array([expected[0], *expected[3:]]), rel=1e-4, abs=1e-7)
        assert matrices == pytest.approx(
            np.array([expected[2], np.linalg.cholesky(expected[2])]), rel=1e-4, abs=1e-8
        )


@pytest.mark.parametrize("is_full", [True, False])
def test_samples_have_the_mean_and_covariance(is_full):
    covariance = (
        np.array([[4, 1, 0], [1, 1, 0.3], [0, 0.3, 2]]) if is_full else np.diag([4.0, 1, 2])
    )
    stored = covariance if is_full else np.diag(covariance)[:, None]
    matrices, vectors = np.array([stored, 0 * stored]), np.array([[1.0, 2, 3]] * 3)
    assert cma_es._refresh_factor(matrices) == 2
    samples, scalars = np.empty((20_000, 3)), np.array([(0.5, 0)], cma_es._SCALARS)
    cma_es._sample(scalars, vectors, matrices, spawn_states(0, 1)[0], samples)
    assert samples.mean(axis=0) == pytest.approx([1, 2, 3], abs=0.03)
    assert np.cov(samples.T) == pytest.approx(covariance / 4, abs=0.03)
    cma_es._compute_steps(
        scalars, vectors, matrices, samples, steps := np.empty((2, *samples.shape))
    )
    assert np.cov(steps[0].T) == pytest.approx(np.eye(3), abs=0.04)


def test_fold_stays_in_the_unit_interval_and_has_an_inverse():
    fractions, points = np.linspace(0, 1, 101)[:, None], np.empty((101, 1))
    cma_es._fold_samples(cma_es.invert_fold(fractions), np.zeros(1), np.arange(1), points)
    assert points == pytest.approx(fractions)
    cma_es._fold_samples(40 * fractions - 20, np.zeros(1), np.arange(1), points)
    assert 0 <= points.min() < points.max() <= 1
