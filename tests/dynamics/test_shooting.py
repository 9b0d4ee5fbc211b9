"""The kernels, against SciPy's solver and dense linear algebra."""

import math
from dataclasses import replace

import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import curve_fit

from bharal.data.conversion import as_table
from bharal.dynamics.estimation import SystemEstimator
from bharal.dynamics.options import DynamicsOptions
from bharal.dynamics.sample import take_sample
from bharal.dynamics.shooting import solve_shooting_problem
from bharal.expression import tree as trees
from bharal.expression.parser import parse_parametric
from bharal.inference.levenberg_marquardt import SolverOptions

ROW_COUNT = 9


def build_problem(texts, lag_count, discrete):
    """Return a sample of two runs with a missing value, the rates, and their shooting problem."""
    rng = np.random.default_rng(0)
    times = np.arange(ROW_COUNT) if discrete else np.cumsum(rng.uniform(0.05, 0.3, ROW_COUNT))
    table = dict(zip("xyu", rng.uniform(0.5, 1.5, (3, ROW_COUNT)), strict=True))
    path = np.c_[table["x"], table["y"]] + 0.01
    table["y"][2] = np.nan
    table |= {"t": times, "run": np.arange(ROW_COUNT) > 4}
    series = DynamicsOptions(group="run", inputs=["u"]).read_series(as_table(table))
    estimator = SystemEstimator(take_sample(series, 1.0 if discrete else None, lag_count))
    initial = estimator.create_initial_fit(path, np.array([np.inf, 0.3]), 0.5)
    initial = replace(initial, substep_counts=initial.substep_counts * 12)
    rates = [parse_parametric(text, estimator.sample.variable_names, {}) for text in texts]
    rates = [
        trees.replace_parameters(rate, lambda p: p._replace(value={"a": 0.7, "b": 1.9}[p.name]))
        for rate in rates
    ]
    problem = estimator._build_problem(rates, initial)
    problem.weights[:] = estimator._compute_weights(initial.noise).reshape(2, -1)
    return estimator.sample, rates, problem


def compute_naive_residuals(sample, rates, weights, observed, unknowns):
    path, values = unknowns[:-2].reshape(ROW_COUNT, 2), dict(zip("ab", unknowns[-2:], strict=True))
    rates = [trees.replace_parameters(rate, lambda p: values[p.name]) for rate in rates]
    series, defects = sample.series, np.zeros_like(path)
    for row in series.find_step_rows(sample.lag_count):
        if sample.time_step:
            variables = np.c_[path, series.forcing][row - sample.lag_count : row + 1][::-1].ravel()
            end = [trees.evaluate(rate, variables) for rate in rates]
        else:
            [curve] = sample.input_curves[series.get_run_indices()[row]]

            def compute_rates(t, x, curve=curve):
                return [trees.evaluate(rate, [*x, curve(t)]) for rate in rates]

            span = series.times[row : row + 2]
            end = solve_ivp(compute_rates, span, path[row], "DOP853", rtol=1e-12, atol=1e-12).y[
                :, -1
            ]
        defects[row + 1] = path[row + 1] - end
    return (weights * [observed - path.ravel(), defects.ravel()]).ravel()


@pytest.mark.parametrize(
    ("texts", "lag_count", "discrete"),
    [
        (["a*x - x*y/(b + x)", "sin(x)*u - a*y**2"], 0, False),
        (["a*x_lag1*y + u", "b*y_lag1 - x*u_lag1"], 1, True),
    ],
)
def test_linearization_matches_finite_differences_of_naive_residuals(texts, lag_count, discrete):
    sample, rates, problem = build_problem(texts, lag_count, discrete)
    point = np.r_[problem.path, problem.equations.parameters]

    def compute_residuals(unknowns):
        return compute_naive_residuals(sample, rates, problem.weights, problem.observed, unknowns)

    expected, step_scales = (
        compute_residuals(point),
        np.r_[np.ones(2 * ROW_COUNT), problem.step_scales],
    )
    jacobian = (
        np.transpose(
            [expected - compute_residuals(point + 1e-6 * step) for step in np.diag(step_scales)]
        )
        / 1e-6
    )
    cost = solve_shooting_problem(problem, SolverOptions(0, math.inf, 0.0, 0.0))
    assert cost == pytest.approx(expected @ expected / 2, rel=1e-6)
    assert problem.residuals.ravel() == pytest.approx(expected, abs=1e-5)

    size = len(point)
    in_envelope = np.tri(size + 1, size, dtype=bool) & (
        np.arange(size) >= problem.system.first_columns[: size + 1, None]
    )
    factor = np.where(in_envelope, problem.system.factor[: size + 1, :size], 0.0)
    assert factor[:-1] @ factor[:-1].T == pytest.approx(jacobian.T @ jacobian, rel=1e-3, abs=0.02)
    assert factor[:-1] @ factor[-1] == pytest.approx(jacobian.T @ expected, rel=1e-3, abs=0.02)
    hat = jacobian[:, :-2] @ np.linalg.pinv(jacobian[:, :-2])
    assert problem.leverages.ravel() == pytest.approx(hat.diagonal(), abs=1e-4)


def test_diverging_system_has_infinite_cost():
    *_, problem = build_problem(["a*exp(exp(9*x))", "b*y"], 0, False)
    assert solve_shooting_problem(problem, SolverOptions(10, math.inf, 0.01, 1.0)) == math.inf


def create_estimator(text, limits=None):
    """Return an estimator for two noisy decays, a fit to start from, and the rate `text`."""
    times, rng = np.linspace(0, 2, ROW_COUNT), np.random.default_rng(0)
    values = np.r_[2 * np.exp(-0.5 * times), 3 * np.exp(-1.5 * times)]
    values += 0.01 * rng.standard_normal(len(values))
    table = {"t": np.tile(times, 2), "x": values, "run": np.arange(2).repeat(ROW_COUNT)}
    series = DynamicsOptions(group="run").read_series(as_table(table))
    estimator = SystemEstimator(take_sample(series, None, 0), limits=limits)
    rate = trees.replace_parameters(
        parse_parametric(text, ["x"], {"run": 0}),
        lambda p: p._replace(value=1.0, levels=() if p.by is None else (1.0, 1.0)),
    )
    return estimator, estimator.create_initial_fit(values[:, None], np.full(1, np.inf), 1.0), rate


def fit_decay(estimator, run):
    """Return SciPy's estimate of one run's decay constant, and its variance for unit noise."""
    series = estimator.sample.series
    times, values = (x.reshape(2, -1)[run] for x in (series.times, series.values))

    def compute_decay(t, start, k):
        return start * np.exp(-k * t)

    estimates, covariance = curve_fit(compute_decay, times, values, absolute_sigma=True)
    return estimates[1], covariance[1, 1]


def test_constant_by_run_matches_a_separate_fit_of_each_run():
    estimator, initial, rate = create_estimator("-k[run]*x")
    fit = estimator.fit_deterministic([rate], initial)
    values, variances = np.transpose([fit_decay(estimator, run) for run in range(2)])
    assert [parameter.value for parameter in fit.parameters] == pytest.approx(values, rel=2e-3)
    expected = np.diag(variances) * fit.noise.sds[0] ** 2 / fit.independent_fraction
    assert fit.covariance == pytest.approx(expected, rel=0.02, abs=1e-9)


def test_active_limit_holds_one_constant_and_leaves_the_other_free():
    estimator, initial, rate = create_estimator("-k[run]*x", {"k": (0.0, 1.48)})
    first, second = estimator.fit_deterministic([rate], initial).parameters
    assert (first.value, second.value) == (pytest.approx(fit_decay(estimator, 0)[0], 2e-3), 1.48)


def test_fixing_a_constant_at_one_standard_error_costs_half_a_nat():
    estimator, initial, rate = create_estimator("-k[run]*x")
    fit = estimator.fit_deterministic([rate], initial)
    value = fit.parameters[1].value + math.sqrt(fit.covariance[1, 1] * fit.independent_fraction)
    fixed = estimator.fit_with_fixed(fit, "k[1]", value)
    assert fixed.parameters[1].value == value
    assert fixed.nll - fit.nll == pytest.approx(0.5, abs=0.1)


def test_free_run_matches_the_analytic_solution():
    estimator, initial, rate = create_estimator("-k*x**2")
    fit = replace(initial, rates=(rate,), substep_counts=4 * initial.substep_counts)
    starts, times = initial.path[[0, ROW_COUNT]], np.linspace(0, 2, ROW_COUNT)
    expected = starts / (1 + starts * times)
    assert estimator.simulate(fit, fit.path).ravel() == pytest.approx(expected.ravel(), rel=1e-5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("k - x", True), ("k*sqrt(x)", False), ("k/x**0.014", False), ("k + x**2", False)],
)
def test_system_must_leave_a_start_at_zero_and_stay_finite(text, expected):
    times = np.linspace(0, 2, ROW_COUNT)
    series = DynamicsOptions().read_series(as_table({"t": times, "x": 1 - np.exp(-times)}))
    estimator = SystemEstimator(take_sample(series, None, 0))
    initial = estimator.create_initial_fit(series.values + 1e-6, np.full(1, np.inf), 1.0)
    rate = trees.replace_parameters(parse_parametric(text, ["x"], {}), lambda _: 2.0)
    assert estimator.can_simulate(replace(initial, rates=(rate,))) == expected
