"""Templates under each statistical model, against direct optimization with SciPy."""

import numpy as np
import pytest
from scipy import optimize, stats

import bharal
from bharal import InputError
from bharal.export.constant_tables import render_formula

X = np.linspace(0.5, 10, 80)
CURVE = 7 * X / (1.5 + X)
TEMPLATE = "a*x/(b + x)"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fit_template(y, template=TEMPLATE, x=X, loss="auto", **fit_options):
    model = bharal.SymbolicRegressor(template=template, loss=loss, max_evaluations=2000)
    return model.fit({"x": x}, y, **fit_options).formula_


def get_estimates(formula):
    """Return the values and the standard errors of the constants."""
    return np.array([constant[1:] for constant in formula.estimates.constants]).T


def maximize_likelihood(compute_nll, start):
    """Return the minimizer, and standard errors from the numerical Hessian."""
    optimum = optimize.minimize(compute_nll, start, method="Nelder-Mead", tol=1e-9).x
    gradient = lambda p: optimize.approx_fprime(p, compute_nll, 1e-5)  # noqa: E731
    hessian = optimize.approx_fprime(optimum, gradient, 1e-5)
    return optimum, np.sqrt(np.diag(np.linalg.inv(hessian)))


@pytest.mark.parametrize(("low", "high"), [(4.5, np.inf), (-np.inf, 5.6), (4.0, 5.3)])
def test_censored_template_matches_tobit_regression(low, high, rng):
    true_y = CURVE + rng.normal(0, 0.4, 80)
    y, censoring = true_y.clip(low, high), 1 * (true_y > high) - 1 * (true_y < low)

    def compute_nll(p):
        z = (y - p[0] * X / (p[1] + X)) / p[2]
        tails = stats.norm.logsf(censoring * z)
        return -np.where(censoring, tails, stats.norm.logpdf(z) - np.log(p[2])).sum()

    expected, errors = maximize_likelihood(compute_nll, [7, 1.5, 0.4])
    values, actual_errors = get_estimates(fit_template(y, loss="squared", censoring=censoring))
    assert values == pytest.approx(expected[:2], rel=1e-3)
    assert actual_errors == pytest.approx(errors[:2], rel=0.1)


def test_limits_in_text_are_censoring(rng):
    y = np.round(CURVE + rng.normal(0, 0.4, 80), 2)
    cells = np.where(y < 4.5, "<4.5", y.astype(str))
    expected = fit_template(y.clip(4.5), censoring=-1 * (y < 4.5))
    assert str(fit_template(cells)) == str(expected)


def test_search_recovers_a_line_whose_lower_half_is_censored(rng):
    y = 2 * X - 10 + rng.normal(0, 1, 80)
    model = bharal.SymbolicRegressor(max_evaluations=5000)
    model.fit({"x": X}, y.clip(0), censoring=-1 * (y < 0))
    assert model.predict({"x": [2.0, 9.0]}) == pytest.approx([-6, 8], abs=1)


def test_input_errors_match_orthogonal_distance_regression(rng):
    x, y = X + 1 + rng.normal(0, 0.4, 80), 7 * (X + 1) / (2.5 + X) + rng.normal(0, 0.1, 80)

    def compute_residuals(p):
        return np.r_[(y - p[0] * p[2:] / (p[1] + p[2:])) / 0.1, (x - p[2:]) / 0.4]

    expected = optimize.least_squares(compute_residuals, np.r_[7, 1.5, x])
    errors = np.sqrt(np.diag(np.linalg.inv(expected.jac.T @ expected.jac)))
    values, actual_errors = get_estimates(fit_template(y, x=x, sigma=0.1, input_sigma={"x": 0.4}))
    assert values == pytest.approx(expected.x[:2], rel=1e-3)
    assert actual_errors == pytest.approx(errors[:2], rel=0.02)


def solve_generalized_least_squares(y, x, build_covariance, start):
    """Return a line's estimates and errors, and the covariance parameters, by REML."""
    design = np.c_[x, np.ones(len(x))]

    def solve(parameters):
        precision = np.linalg.inv(build_covariance(*parameters))
        information = design.T @ precision @ design
        values = np.linalg.solve(information, design.T @ precision @ y)
        residuals = y - design @ values
        cost = residuals @ precision @ residuals - np.linalg.slogdet(precision)[1]
        errors = np.sqrt(np.diag(np.linalg.inv(information)))
        return cost + np.linalg.slogdet(information)[1], values, errors

    parameters = optimize.minimize(lambda p: solve(p)[0], start, method="Nelder-Mead").x
    return *solve(parameters)[1:], np.abs(parameters)


def test_groups_match_a_mixed_model(rng):
    groups = rng.integers(12, size=80)
    x = X + groups / 3
    y = 2 * x + 30 + rng.normal(0, 3, 12)[groups] + rng.normal(0, 1, 80)

    def build_covariance(within, between):
        return within**2 * np.eye(80) + between**2 * (groups == groups[:, None])

    expected, errors, sds = solve_generalized_least_squares(y, x, build_covariance, [1, 3])
    formula = fit_template(y, "a*x + b", x, groups=[f"g{label}" for label in groups])
    values, actual_errors = get_estimates(formula)
    assert values == pytest.approx(expected, rel=2e-3)
    assert actual_errors == pytest.approx(errors, rel=0.05)
    noise = formula.likelihood
    assert (noise.deviation, noise.group_deviation) == pytest.approx(sds, rel=0.05)
    assert "between groups" in formula.noise
    low, high = formula.predict_interval({"x": [5.0]})
    assert (high - low)[0] > 4 * np.hypot(*sds)


def test_order_matches_generalized_least_squares(rng):
    times, x = rng.permutation(80), rng.uniform(0, 9, 80)
    distances = np.abs(times - times[:, None])
    y = 2 * x + 30 + np.linalg.cholesky(0.7**distances) @ rng.normal(size=80)

    def build_covariance(sd, angle):
        return sd**2 * np.tanh(angle) ** distances

    expected, errors, _ = solve_generalized_least_squares(y, x, build_covariance, [1, 0.8])
    formula = fit_template(y, "a*x + b", x, order=times)
    values, actual_errors = get_estimates(formula)
    assert values == pytest.approx(expected, rel=2e-3)
    assert actual_errors == pytest.approx(errors, rel=0.1)
    assert "correlated by 0." in formula.noise


@pytest.mark.parametrize(
    ("loss", "compute_loss"),
    [
        ("absolute", lambda r: np.abs(r).mean()),
        ("minimax", lambda r: np.abs(r).max()),
        ("abs(observed - predicted)**1.5", lambda r: np.mean(np.abs(r) ** 1.5)),
        ("x*(observed - predicted)**4", lambda r: np.mean(X * r**4)),
        (
            "max(0.9*(observed - predicted), 0.1*(predicted - observed))",
            lambda r: np.maximum(0.9 * r, -0.1 * r).mean(),
        ),
    ],
)
def test_other_losses_reach_their_minimum_and_claim_no_inference(loss, compute_loss, rng, tmp_path):
    y = CURVE + rng.exponential(0.4, 80)
    objective = lambda p: compute_loss(y - p[0] * X / (p[1] + X))  # noqa: E731
    expected = optimize.minimize(objective, [7, 1.5], method="Nelder-Mead", tol=1e-10).fun
    fit_template(y, loss=loss).save(tmp_path / "model.json")
    formula = bharal.load(tmp_path / "model.json")
    assert compute_loss(y - formula.predict({"x": X})) <= 1.005 * expected
    assert (formula.evidence, formula.noise) == (None, None)
    assert np.isnan(get_estimates(formula)[1]).all()
    for text in (formula.typeset(), render_formula(formula)):
        assert "not determined" not in text
        assert "standard error" not in text
    with pytest.raises(InputError, match="no likelihood"):
        formula.predict_interval({"x": X})


@pytest.mark.parametrize(
    ("true_ratio", "description"), [(1.0, "as given"), (1.7, "times the given")]
)
def test_understated_sigma_is_estimated_and_used(true_ratio, description, rng):
    sigma = 0.05 * (1 + X)
    y = CURVE + rng.normal(0, true_ratio * sigma)
    _, covariance = optimize.curve_fit(
        lambda x, a, b: a * x / (b + x), X, y, sigma=sigma, absolute_sigma=true_ratio == 1
    )
    formula = fit_template(y, sigma=sigma)
    assert description in formula.noise
    assert get_estimates(formula)[1] == pytest.approx(np.sqrt(np.diag(covariance)), rel=0.01)


def test_levels_are_fixed_effects_without_shrinkage(rng):
    site = np.arange(30) % 10
    y = rng.normal(5, 1, 10)[site] + rng.normal(0, 1, 30)
    options = {"template": "m[site]", "categorical": ["site"], "max_evaluations": 100}
    fixed, shrunk = (
        bharal.SymbolicRegressor(loss="squared", shrinkage=shrinkage, **options)
        .fit({"site": site}, y)
        .predict({"site": np.arange(10)})
        for shrinkage in (False, True)
    )
    assert fixed == pytest.approx(np.bincount(site, y) / 3, rel=1e-4)
    assert shrunk.std() < 0.9 * fixed.std()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"censoring": 2}, "censoring must be -1, 0 or 1, but is 2"),
        ({"censoring": 1}, "needs 3 rows that are not censored, but 'y' has 0"),
        ({"censoring": 0, "loss": "minimax"}, "cannot be combined with loss='minimax'"),
        ({"censoring": 0, "exposure": 1}, "need normal noise"),
        ({"input_sigma": {"z": 1}}, "no column 'z'"),
        ({"input_sigma": {"x": -1}}, "must be 0 or more"),
        ({"input_sigma": 0.1}, "must be a dict"),
        ({"groups": [1, 2]}, r"groups must have the shape \(80,\)"),
        ({"loss": "absolut"}, "Did you mean 'absolute'"),
        ({"loss": "abs(observd - predicted)"}, "In the loss .* 'observd'"),
    ],
)
def test_invalid_statistical_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        fit_template(CURVE, **options)
