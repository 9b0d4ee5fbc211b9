"""Parameter estimates, likelihoods and the score, against SciPy and dense linear algebra."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import build_run, build_template, fit_template
from scipy import integrate, optimize, stats

from bharal.expression import normal_form
from bharal.expression import tree as trees
from bharal.formula.config import StructureCosts
from bharal.formula.scoring.description_length import fit_program
from bharal.formula.scoring.structure_prior import build_search_snap_candidates
from bharal.formula.search.results import ModelStructure
from bharal.formula.selection.fitted_parameters import FittedParameters
from bharal.inference.fit_data import RowField
from bharal.inference.program import compile_normal_form, decode_program

RNG = np.random.default_rng(0)
X = np.sort(RNG.uniform(0.2, 8, 300))
CURVE = 7 * X / (1.5 + X)


def get_parameter_values(result):
    return result.nodes["values"][result.nodes["parameter_index"] >= 0, 0]


def restore_table_order(vector, run):
    return vector[run.problem.order.argsort()]


@pytest.mark.parametrize(
    ("loss", "y", "compute_nll"),
    [
        ("squared", CURVE + RNG.normal(0, 0.2, 300), lambda y, f: np.sum((y - f) ** 2)),
        ("log", CURVE * RNG.lognormal(0, 0.2, 300), lambda y, f: np.sum(np.log(y / f) ** 2)),
        ("poisson", RNG.poisson(CURVE), lambda y, f: -stats.poisson.logpmf(y, f).sum()),
    ],
)
def test_each_loss_matches_scipy_estimates(loss, y, compute_nll):
    result = fit_template("a*x/(b + x)", build_run({"x": X}, y, loss=loss), a=5, b=1)
    expected = optimize.minimize(
        lambda p: compute_nll(y, p[0] * X / (p[1] + X)), [7, 1.5], method="Nelder-Mead", tol=1e-10
    )
    assert get_parameter_values(result) == pytest.approx(expected.x, rel=1e-5)


@pytest.mark.parametrize("log_odds", [False, True])
def test_proportions_and_log_odds_maximize_binomial_likelihood(log_odds):
    trials = RNG.integers(1, 30, 300) * 1.0 if not log_odds else np.ones(300)
    counts = RNG.binomial(trials.astype(int), 1 / (1 + np.exp(3 - X)))
    target_options = {"log_odds": True} if log_odds else {"trials": trials}
    text = "b*x - a" if log_odds else "1/(1 + exp(a - b*x))"
    run = build_run({"x": X}, counts / trials, target_options)
    result = fit_template(text, run, a=1, b=0.5)

    def compute_nll(p):
        return -stats.binom.logpmf(counts, trials, 1 / (1 + np.exp(p[0] - p[1] * X))).sum()

    expected = optimize.minimize(compute_nll, [3, 1], method="Nelder-Mead", tol=1e-10).x
    assert sorted(get_parameter_values(result)) == pytest.approx(sorted(expected), rel=1e-4)


@pytest.mark.parametrize("constant_sd", [0.0, 0.3, 30.0])
def test_nll_is_quasi_likelihood_of_selected_variance_model(constant_sd):
    truth = np.exp(X)
    y = truth + np.hypot(constant_sd, 0.05 * truth * (constant_sd < 1)) * RNG.normal(size=300)
    run = build_run({"x": X}, y)
    result = fit_template("a*exp(b*x)", run, a=1, b=1)
    asinh_scale = result.data.variance_models[result.noise["variance_model"]]["asinh_scale"]
    assert (asinh_scale == np.inf, asinh_scale < y.min()) == (constant_sd > 1, constant_sd == 0)

    f = restore_table_order(result.predicted, run)
    compute_variance = lambda v: 1 + (v / asinh_scale) ** 2  # noqa: E731
    deviance = sum(
        2 * integrate.quad(lambda t, y=observed: (y - t) / compute_variance(t), mean, observed)[0]
        for mean, observed in zip(f, y, strict=True)
    )
    config = run.problem.config.scoring.likelihood
    dispersion = deviance / 298
    density = -np.log(2 * np.pi * dispersion * compute_variance(y)) / 2 - 298 / 300 / 2
    prior = {0.0: config.proportional_noise_cost, 0.3: config.mixed_noise_cost, 30.0: 0}[
        constant_sd
    ]
    expected = (
        -density.sum()
        - 300 * np.log(2 * np.pi) / 2
        + prior
        + config.heteroscedastic_rate * 300 * (prior > 0)
    )
    assert result.score["nll"] == pytest.approx(expected, abs=0.1)


def test_outliers_are_excluded_from_estimates():
    y = CURVE + RNG.normal(0, 0.05, 300)
    is_outlier = np.arange(300) % 25 == 0
    result = fit_template("a*x/(b + x)", build_run({"x": X}, y + 20 * is_outlier), a=5, b=1)
    expected = optimize.curve_fit(lambda x, a, b: a * x / (b + x), X[~is_outlier], y[~is_outlier])[
        0
    ]
    assert result.noise["outlier_count"] == is_outlier.sum()
    assert get_parameter_values(result) == pytest.approx(expected, rel=1e-6)


def test_description_length_sums_nll_parameter_cost_and_structure_cost():
    run = build_run({"x": X}, 3 * X**1.3 + RNG.normal(0, 0.5, 300), loss="squared")
    program = compile_normal_form(normal_form.normalize(build_template("2*x**1.1", run.problem)))
    result = fit_program(program, run.problem.sample, run.prior, tolerance=1e-10)
    f, x = result.predicted, run.problem.sample.columns[0, :300]
    residuals = run.problem.sample.fields[RowField.TARGET] - f
    jacobian = np.c_[0.25 * f, f * (np.log(x) - np.log(x).mean())] / np.sqrt(
        residuals @ residuals / 298
    )
    parameter_cost = np.linalg.slogdet(np.eye(2) + jacobian.T @ jacobian)[1] / 2
    costs = StructureCosts()
    structure_cost = costs.relation + costs.constant + costs.input + costs.free_power
    assert result.score["parameter_cost"] == pytest.approx(parameter_cost, abs=0.01)
    assert result.score["structure_cost"] == pytest.approx(structure_cost, abs=0.01)
    assert result.score["description_length"] == pytest.approx(
        result.score["nll"] + parameter_cost + structure_cost, abs=0.02
    )


@settings(max_examples=15)
@given(st.integers(0, 1000), st.integers(2, 40), st.integers(2, 6))
def test_random_effects_match_dense_mixed_model_solution(seed, g_level_count, h_level_count):
    rng = np.random.default_rng(seed)
    g, h = np.arange(600) % g_level_count, rng.permutation(600) % h_level_count
    x = rng.uniform(0, 1, 600)
    y = (
        rng.normal(5, 2, g_level_count)[g]
        + rng.normal(2, 1, g_level_count)[g] * x
        + rng.normal(1, 1, h_level_count)[h] * x**2
        + rng.normal(0, 0.3, 600)
    )
    run = build_run({"x": x, "g": g, "h": h}, y, loss="squared", categorical=["g", "h"])
    values = {"a": 4.0, "b": 1.0, "c": 1.0}
    result = fit_template("a[g] + b[g]*x + c[h]*x**2", run, **values)
    tree = build_template("a[g] + b[g]*x + c[h]*x**2", run.problem, **values)
    actual = np.concatenate(
        [
            FittedParameters(tree, result).get_unrounded(parameter).levels
            for parameter in trees.list_parameters(tree)
        ]
    )

    sizes, sds = (
        (g_level_count, g_level_count, h_level_count),
        result.nodes["random_effect_sd"][result.nodes["parameter_index"] >= 0],
    )
    design = np.c_[
        np.eye(g_level_count)[g],
        np.eye(g_level_count)[g] * x[:, None],
        np.eye(h_level_count)[h] * x[:, None] ** 2,
    ]
    prior = np.zeros((len(actual), len(actual)))
    for start, size, sd in zip(np.cumsum((0, *sizes)), sizes, sds, strict=False):
        prior[start : start + size, start : start + size] = (np.eye(size) - 1 / size) / sd**2
    variance = result.noise["variance"] * y.var()
    expected = np.linalg.solve(design.T @ design / variance + prior, design.T @ y / variance)
    assert actual == pytest.approx(expected, abs=0.01)


def test_quadrature_weights_sum_several_points_into_one_row():
    points, weights = RNG.uniform(0, 3, (3, 400)), RNG.uniform(0.1, 1, (3, 400))
    y = (weights * 2.5 * np.exp(-0.7 * points)).sum(axis=0)
    result = fit_template(
        "a*exp(-b*x)", build_run({"x": points.ravel()}, y, {"exposure": weights}), a=1, b=1
    )
    assert get_parameter_values(result) == pytest.approx([2.5, 0.7], rel=1e-9)


def test_parameter_stays_within_limits():
    run = build_run(
        {"x": X},
        CURVE + RNG.normal(0, 0.1, 300),
        template="a*x/(b + x)",
        limits={"b": (2, 9)},
        loss="squared",
    )
    a, b = get_parameter_values(fit_template("a*x/(b + x)", run, a=5, b=4))
    shape, y = run.problem.sample.columns[0, :300], run.problem.observed.values
    shape = shape / (2 + shape)
    assert (a, b) == pytest.approx((shape @ y / (shape @ shape), 2), rel=1e-6)


def test_snapping_fixes_simple_exponents_and_removes_irrelevant_inputs():
    x = RNG.uniform(1, 5, (3, 200))
    y = 3.7 * x[0] ** 2 / x[1] ** 0.37 * RNG.lognormal(0, 0.01, 200)
    run = build_run(x.T, y)
    program = compile_normal_form(
        normal_form.normalize(build_template("3*x0**1.9*x1**-0.3*x2**0.1", run.problem))
    )
    result = fit_program(
        program,
        run.problem.sample,
        run.prior,
        snap_candidates=build_search_snap_candidates(run.prior),
    )
    [(product, _)] = normal_form.normalize(decode_program(result.nodes)).items()
    assert [power for _, power in product] == [2, pytest.approx(-0.37, abs=0.01)]


@pytest.mark.parametrize(
    ("errors", "outlier_count"), [((0.06, 0.12, 0.25, 0.5), 0), ((0.06, 0.5), 1)]
)
def test_only_an_isolated_error_is_an_outlier(errors, outlier_count):
    x = np.linspace(0, 10, 200)
    y = x + 0.03 * np.sin(7 * np.arange(200))
    y[100 : 100 + len(errors)] += errors
    result = fit_template("a*x", build_run({"x": x}, y), a=1.0)
    assert result.noise["outlier_count"] == outlier_count


def test_shrunk_coefficients_and_evidence_match_the_conjugate_solution():
    x = RNG.normal(size=(2, 40))
    run = build_run(
        x.T, 0.3 * x[0] + RNG.normal(0, 0.8, 40), {"sigma": np.ones(40)}, loss="squared"
    )
    tree = build_template("a*x0 + b*x1", run.problem, a=0.1, b=0.1)
    program = ModelStructure(tree, prior_sds={"a": 0.2, "b": 0.1}).build_program(run.problem)
    result = fit_program(program, run.problem.sample, run.prior, tolerance=1e-12)
    design, y = run.problem.sample.columns[:, :40].T, run.problem.observed.values
    expected = np.linalg.solve(design.T @ design + np.diag([25, 100]), design.T @ y)
    assert get_parameter_values(result) == pytest.approx(expected, rel=1e-5)
    marginal = stats.multivariate_normal(cov=np.eye(40) + design * [0.04, 0.01] @ design.T)
    expected_cost = -marginal.logpdf(y) - 20 * np.log(2 * np.pi)
    assert result.score["nll"] + result.score["parameter_cost"] == pytest.approx(expected_cost)
