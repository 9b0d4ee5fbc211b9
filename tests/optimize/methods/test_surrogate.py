"""The model and its acquisition, against the textbook's formulas (Rasmussen and Williams, 2006)."""

import itertools

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from scipy.stats import multivariate_normal

from bharal.optimize.config import DEFAULT_CONFIG
from bharal.optimize.methods import surrogate
from bharal.optimize.methods.surrogate import GaussianProcess, LinearTrendProcess

CONFIG = DEFAULT_CONFIG.surrogate
RNG = np.random.default_rng(0)
GROUPS = np.array([0, 1, 1, 2])
X = RNG.random((25, 4))
TARGETS = np.sin(5 * X[:, 0]) + X[:, 1] - X[:, 2]
LOG_PARAMETERS = np.array([0.9, 0.1, -0.7, -5.0])


def compute_kernel(first, second, log_parameters):
    def compute_matern(a, b):
        r = np.sqrt(5) * np.linalg.norm((a - b) * np.exp(log_parameters[GROUPS]))
        return (1 + r + r * r / 3) * np.exp(-r)

    return np.array([[compute_matern(a, b) for b in second] for a in first])


def compute_covariance(log_parameters):
    covariance = compute_kernel(X, X, log_parameters) + np.exp(log_parameters[-1]) * np.eye(len(X))
    return covariance, TARGETS @ np.linalg.solve(covariance, TARGETS) / len(X)


def test_predictions_equal_the_conditional_normal():
    model, queries = GaussianProcess(CONFIG, GROUPS, LOG_PARAMETERS), RNG.random((7, 4))
    model.fit(X, TARGETS, refit=False)
    (covariance, variance), cross_covariance = (
        compute_covariance(LOG_PARAMETERS),
        compute_kernel(queries, X, LOG_PARAMETERS),
    )
    explained = np.diag(cross_covariance @ np.linalg.inv(covariance) @ cross_covariance.T)
    mean, deviation = model.predict(queries)
    assert mean == pytest.approx(cross_covariance @ np.linalg.inv(covariance) @ TARGETS)
    assert deviation == pytest.approx(np.sqrt(variance * (1 - explained)))


def test_fit_uses_the_log_posterior_and_its_gradient():
    model = GaussianProcess(CONFIG, GROUPS)
    prior = model.log_parameters

    def compute_reference(log_parameters):
        covariance, variance = compute_covariance(log_parameters)
        likelihood = multivariate_normal(cov=variance * covariance).logpdf(TARGETS)
        return -likelihood + (((log_parameters - prior) / [1.2, 1.2, 1.2, 5]) ** 2).sum() / 2

    (value, gradient), (at_prior, _) = (
        model._compute_negative_log_posterior(row, X, TARGETS) for row in (LOG_PARAMETERS, prior)
    )
    assert value - at_prior == pytest.approx(
        compute_reference(LOG_PARAMETERS) - compute_reference(prior)
    )
    assert gradient == pytest.approx(
        approx_fprime(LOG_PARAMETERS, compute_reference, 1e-6), abs=1e-3
    )
    model.fit(X, TARGETS, refit=True)
    assert compute_reference(model.log_parameters) < compute_reference(prior)
    assert model.log_parameters[:3].argsort().tolist() == [
        2,
        1,
        0,
    ]  # the last feature has no effect


@pytest.mark.parametrize("objective_count", [2, 3])
def test_improvement_is_the_hypervolume_that_a_point_adds(objective_count):
    rng = np.random.default_rng(1)
    front, queries = (
        rng.dirichlet(np.ones(objective_count), 5),
        rng.uniform(0, 0.6, (8, objective_count)),
    )
    volume = surrogate.Hypervolume(front[:3], 30_000, rng)
    volume.add_points(front[3:])

    def compute_volume(points):
        points = np.minimum(points, volume.reference)
        edges = map(np.unique, np.r_[points, [volume.reference]].T)
        cells = map(np.transpose, itertools.product(*map(itertools.pairwise, edges)))
        return sum((high - low).prod() for low, high in cells if (points <= low).all(axis=1).any())

    unit = 1 if objective_count == 2 else np.pi / 6 * volume.extent.prod()  # an eighth of a ball
    expected = np.array(
        [compute_volume(np.r_[front, [row]]) - compute_volume(front) for row in queries]
    )
    assert unit * volume.compute_improvements(queries) == pytest.approx(
        expected, rel=0.05, abs=1e-3
    )
    assert (volume.compute_distances(queries) < 0).tolist() == (expected > 1e-12).tolist()


def test_linear_trend_is_extrapolated():
    model = LinearTrendProcess(CONFIG, GROUPS, LOG_PARAMETERS + np.array([2, 2, 2, 0]))
    targets = X @ [1, 2, 0, -1]
    model.fit(X, targets - targets.mean(), refit=False)
    assert model.predict(np.full((1, 4), 3.0))[0] + targets.mean() == pytest.approx(6, rel=0.05)
