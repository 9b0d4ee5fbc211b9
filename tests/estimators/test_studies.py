"""The default formula on simulated studies: noisy, skewed, grouped, and in any row order."""

import re

import numpy as np
import polars as pl
import pytest
from scipy import optimize, special, stats

import bharal


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def fit_formula(columns, y, fit_options=None, **options):
    model = bharal.SymbolicRegressor(**{"max_evaluations": 10_000} | options)
    return model.fit(columns, y, **fit_options or {}).formula_


def test_row_order_and_seed_do_not_change_an_ordinary_model(rng):
    table = pl.DataFrame({name: rng.uniform(1, 9, 120) for name in "abc"} | {"g": [*"uvw"] * 40})
    y = (table["a"] - 0.5 * table["b"]).to_numpy() + np.tile([2, 0, 0], 40) + rng.normal(0, 3, 120)
    orders = np.arange(120), y.argsort(), table["c"].arg_sort().to_numpy()
    texts = {str(fit_formula(table[x], y[x], random_state=seed)) for seed, x in enumerate(orders)}
    assert len(texts) == 1


def test_sorting_does_not_change_an_evolved_formula(rng):
    x = np.linspace(0, 10, 120)
    y = (4 + 800 * np.exp(-((x - 4) ** 2))) * rng.lognormal(0, 0.01, 120)
    order = rng.permutation(120)
    in_order, shuffled = (
        fit_formula({"x": x[i]}, y[i], max_evaluations=200_000) for i in (..., order)
    )
    assert str(in_order) == str(shuffled)
    assert in_order.rmse < 10


@pytest.mark.parametrize("kind", ["lognormal", "counts", "zeros"])
def test_predictions_of_a_skewed_target_add_up(kind, rng):
    columns = {"a": rng.uniform(1, 5, 400), "b": rng.uniform(0, 2, 400)}
    y = columns["a"] * np.exp(-columns["b"]) * rng.lognormal(0, 1, 400)
    y = {"lognormal": y, "counts": rng.poisson(y), "zeros": y * (rng.random(400) < 0.4)}[kind]
    formula = fit_formula(columns, y)
    assert formula.predict(columns).sum() == pytest.approx(y.sum(), rel=0.06)
    low, high = formula.predict_interval(columns, 0.9)
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(0.92, abs=0.05)


def test_outliers_are_named_by_their_rows_in_the_given_table(rng):
    x = rng.uniform(0, 9, 60)
    y = 3 * x + 1 + rng.normal(0, 0.2, 60)
    y[[7, 41]], x[3] = 200, np.nan
    with pytest.warns(bharal.DataWarning, match="1 incomplete row"):
        formula = fit_formula(pl.DataFrame({"x": x}), y)
    assert formula.outlier_indices == (7, 41)


@pytest.mark.parametrize("noise_sd", [0, 1])
def test_rare_level_of_a_long_table_is_an_effect_and_no_outlier(noise_sd, rng):
    columns = {
        "a": rng.uniform(0, 9, 50_000),
        "g": np.where(np.arange(50_000) < 15, "vip", "other"),
    }
    y = 2 * columns["a"] + 500 * (columns["g"] == "vip") + rng.normal(0, noise_sd, 50_000)
    formula = fit_formula(columns, y, max_evaluations=500)
    assert formula.predict({"a": [1.0], "g": ["vip"]}) == pytest.approx(502, abs=1)
    assert formula.outlier_indices == ()


def test_large_offset_loses_no_precision(rng):
    temperature = np.linspace(10, 40, 50)
    formula = fit_formula(
        {"T": temperature}, 9192631770 + 0.1 * temperature + rng.normal(0, 0.1, 50)
    )
    assert formula.predict({"T": [20.0]}) - 9192631770 == pytest.approx(2, abs=0.1)
    assert formula.likelihood.deviation == pytest.approx(0.1, rel=0.25)


def test_default_size_limit_yields_to_a_wide_linear_table(rng):
    X = rng.normal(size=(200, 30))
    y = X @ rng.uniform(1, 2, 30) + rng.normal(0, 0.1, 200)
    assert fit_formula(X, y).rmse < 0.11
    assert fit_formula(X, y, max_size=60).size <= 60


def test_many_weak_effects_are_kept_and_shrunk(rng):
    X = rng.normal(size=(60, 8))
    y = 0.3 * X.sum(axis=1) + rng.normal(0, 1, 60)
    formula = fit_formula(X, y)
    slopes = np.diff(formula.predict(np.r_[np.zeros((1, 8)), np.tri(8)]))
    least_squares = np.linalg.lstsq(np.c_[X, np.ones(60)], y)[0][:8]
    assert np.count_nonzero(slopes) >= 6
    assert np.linalg.norm(slopes) < 0.95 * np.linalg.norm(least_squares)


def test_proportions_stay_within_their_range_and_interval(rng):
    columns = {"dose": np.tile(np.arange(1.0, 9), 3), "kind": np.repeat([*"abc"], 8)}
    log_odds = 1.2 * columns["dose"] - np.repeat([1, 4, 7], 8)
    y = rng.binomial(20, 1 / (1 + np.exp(-log_odds))) / 20
    formula = fit_formula(columns, y, {"trials": 20})
    grid = {"dose": np.tile(np.linspace(1, 8, 50), 3), "kind": np.repeat([*"abc"], 50)}
    predicted, (low, high) = formula.predict(grid), formula.predict_interval(grid, of="mean")
    assert (np.diff([0 * low, low, predicted, high, 1 + 0 * high], axis=0) >= 0).all()


def test_integer_codes_become_a_category_if_that_is_likelier(rng):
    columns = {"x": rng.uniform(0, 5, 150), "site": np.arange(150) % 5 + 1}
    y = columns["x"] + np.array([0, 3, -2, 4, 0, 1.5])[columns["site"]] + rng.normal(0, 1, 150)
    with pytest.warns(bharal.DataWarning, match="'site' is taken as a category"):
        formula = fit_formula(columns, y)
    assert [lookup.feature.name for lookup in formula.lookups] == ["site"]


def test_integer_settings_of_a_smooth_curve_stay_a_quantity(rng):
    x = np.tile(np.arange(9.0), 5)
    formula = fit_formula(
        {"x": x}, 9 * np.exp(-((x - 4) ** 2) / 4) + rng.normal(0, 0.2, 45), max_evaluations=100_000
    )
    assert not formula.lookups


def test_groups_keep_their_traits_out_of_the_formula(rng):
    groups = np.repeat(np.arange(12), 15)
    columns = {"dose": rng.uniform(1, 9, 180), "trait": rng.uniform(1, 5, 12)[groups]}
    y = 2 * columns["dose"] + rng.normal(0, 2, 12)[groups] + rng.normal(0, 0.4, 180)
    formula = fit_formula(columns, y, {"groups": groups})
    assert [feature.name for feature in formula.features] == ["dose"]


def test_number_that_other_constants_make_redundant_stays_as_typed(rng):
    date = np.linspace(60, 75, 30)
    y = np.exp(1 + 0.1 * (date - 67)) * rng.lognormal(0, 0.03, 30)
    formula = fit_formula({"date": date}, y, guesses=["exp(a + b*(date - 67))"])
    [guess] = (member for member in formula.front if member.origin == "guess")
    assert guess.symbolic == "exp(a + b*(date - 67))"
    assert all(constant.error < 0.01 for constant in guess.estimates.constants)


def test_target_near_the_largest_float_gets_a_message_that_names_overflow():
    x = np.linspace(0, 698, 50)
    with pytest.raises(bharal.InputError, match=r"overflow: 'y' reaches 1.37e\+303"):
        fit_formula({"x": x}, np.exp(x), max_size=1)


def test_rows_that_dwarf_all_others_do_not_make_a_constant_exact(rng):
    x = np.r_[rng.uniform(1, 40, 97), 90, 95, 100]
    formula = fit_formula({"x": x}, 3 * np.exp(x) * rng.lognormal(0, 0.02, 100))
    assert formula.predict({"x": [2.0, 99.0]}) == pytest.approx(3 * np.exp([2, 99]), rel=0.05)


def test_more_groups_than_one_fit_holds_are_sampled(rng):
    groups, x = np.arange(60_000) // 2, rng.uniform(0, 9, 60_000)
    y = 2 * x + rng.normal(0, 1, 30_000)[groups] + rng.normal(0, 1, 60_000)
    formula = fit_formula({"x": x}, y, {"groups": groups}, template="a*x", max_evaluations=10)
    assert formula.likelihood.rows == 8192
    assert formula.likelihood.group_deviation == pytest.approx(1, abs=0.15)


def test_huge_frequency_weights_with_collinear_columns_are_fitted(rng):
    a = rng.uniform(1, 9, 40)
    columns = {"a": a, "b": 2 * a + 1, "g": [*"uv"] * 20}
    weights = rng.integers(1, 10**12, 40) * (np.arange(40) > 0) + 1
    assert fit_formula(columns, 3 * a, {"sample_weight": weights}).rmse < 1e-6


@pytest.mark.parametrize("row_count", [1, 3, 40])
def test_unknown_function_of_constant_columns_is_refused(row_count, rng):
    table = {"x": np.ones(row_count), "z": rng.normal(size=row_count)}
    regressor = bharal.SymbolicRegressor(template="a*f(x)", max_evaluations=300)
    with pytest.raises(bharal.InputError, match="unknown function"):
        regressor.fit(table, rng.normal(size=row_count))


def test_prediction_whose_variance_overflows_is_not_an_exact_fit(rng):
    x = rng.uniform(1, 5, 150)
    y = 3 * x * rng.gamma(40, 1 / 40, 150)
    regressor = bharal.SymbolicRegressor(guesses=["exp(400 + x)"], max_evaluations=2000)
    assert regressor.fit({"x": x}, y).score({"x": x}, y) > 0.7


def test_calendar_year_gets_a_trend_and_no_power(rng):
    columns = {"year": rng.integers(1935, 1955, 200), "value": rng.lognormal(5, 1, 200)}
    y = columns["value"] ** 0.6 * 1.05 ** (columns["year"] - 1935) * rng.lognormal(0, 0.2, 200)
    assert re.search(r"exp\(0\.0[45]\d*\*\(year - 193\d\)\)", str(fit_formula(columns, y)))


def test_dose_response_curves_differ_in_their_midpoint_alone(rng):
    columns = {"dose": np.tile(np.geomspace(0.01, 100, 9), 6), "drug": np.repeat([*"abc"], 18)}
    y = 5 + 90 / (1 + (np.repeat([0.3, 1, 6], 18) / columns["dose"]) ** 1.3)
    formula = fit_formula(columns, y + rng.normal(0, 2, 54), max_evaluations=1)
    assert str(formula).count("[drug]") == 1
    assert formula.predict({"dose": [0.3, 1, 6], "drug": [*"abc"]}) == pytest.approx(50, abs=3)


def test_absorption_and_elimination_are_a_standard_curve(rng):
    time = np.geomspace(0.2, 24, 40)
    expected = 9 * (np.exp(-time / 7) - np.exp(-time / 0.8))
    formula = fit_formula({"time": time}, expected + rng.normal(0, 0.1, 40), max_evaluations=1)
    assert str(formula).count("exp(") == 2
    assert formula.predict({"time": time}) == pytest.approx(expected, abs=0.15)


@pytest.mark.parametrize("row_count", [8, 20, 50])
def test_rounding_adds_under_a_thousandth_to_the_squared_error(row_count, rng):
    for y in rng.normal(3, 0.5, (10, row_count)):
        model = bharal.SymbolicRegressor(max_evaluations=1).fit({"x": np.ones(row_count)}, y)
        assert np.mean((y - model.predict({"x": [1.0]})) ** 2) < 1.0011 * y.var()


def test_effects_of_two_categories_may_add_up_to_the_height_of_a_curve(rng):
    dose = np.tile(np.geomspace(0.1, 30, 8), 12)
    soil, light = np.repeat([0, 1], 48), np.tile(np.repeat([0, 1], 24), 2)
    expected = (10 + 20 * soil + 15 * light) * dose / (2 + dose)
    columns = {"dose": dose, "soil": np.take(["a", "b"], soil), "light": np.take(["u", "v"], light)}
    formula = fit_formula(columns, expected + rng.normal(0, 0.5, 96), max_evaluations=1)
    assert re.search(r"\(c\d\[soil\] \+ c\d\[light\]\)", str(formula))
    assert formula.predict(columns) == pytest.approx(expected, abs=0.6)


def test_codes_in_the_order_of_the_target_are_judged_by_their_partial_effects(rng):
    firm = np.arange(120) % 6 + 1
    output = 10 * firm + rng.uniform(0, 10, 120)
    y = output + np.array([0, 2, -2, 1, 3, -3, 0])[firm] + rng.normal(0, 0.5, 120)
    with pytest.warns(bharal.DataWarning, match="'firm' is taken as a category"):
        formula = fit_formula({"firm": firm, "output": output}, y)
    assert [lookup.feature.name for lookup in formula.lookups] == ["firm"]


def test_units_of_a_balanced_panel_are_a_category_whatever_their_numbers(rng):
    district, x = np.repeat(rng.choice(90_000, 30, replace=False), 5), rng.uniform(0, 5, 150)
    y = x + np.repeat(rng.normal(0, 2, 30), 5) + rng.normal(0, 0.5, 150)
    with pytest.warns(bharal.DataWarning, match="'district' is taken as a category"):
        formula = fit_formula({"district": district, "x": x}, y)
    assert [lookup.feature.name for lookup in formula.lookups] == ["district"]


def test_noisy_product_of_powers_gets_simple_exponents(rng):
    a, b, c = rng.uniform(1, 5, (3, 200))
    formula = fit_formula({"a": a, "b": b, "c": c}, 2.7 * a * b / c * rng.gamma(11, 1 / 11, 200))
    assert str(formula).endswith("*a*b/c")


def test_heavy_tail_has_the_estimates_of_students_t(rng):
    x = rng.uniform(1, 9, 400)
    y = 2.3 * x - 11 + rng.standard_t(3, 400)
    formula = fit_formula({"x": x}, y, template="a*x + b")

    def compute_nll(values):
        return -stats.t.logpdf(y, 4, values[0] * x + values[1], values[2]).sum()

    expected = optimize.minimize(compute_nll, [2, -10, 1], method="Nelder-Mead").x
    slope, intercept = formula.estimates.constants
    actual = slope.value, intercept.value, formula.likelihood.deviation
    assert actual == pytest.approx(expected, rel=0.005)
    assert slope.error == pytest.approx(expected[2] * (7 / 5 / 400 / x.var()) ** 0.5, rel=0.05)
    assert formula.noise.endswith("Student's t with 4 degrees of freedom")
    low, high = formula.predict_interval({"x": x}, 0.99)
    assert np.median(high - low) / 2 == pytest.approx(stats.t.ppf(0.995, 4) * expected[2], rel=0.03)


def test_skewed_tail_keeps_the_mean(rng):
    x = rng.uniform(1, 9, 400)
    y = 2.3 * x - 14 + rng.gamma(0.7, 1, 400)
    formula = fit_formula({"x": x}, y, template="a*x + b")
    assert not formula.likelihood.tail_dof
    assert np.mean(y - formula.predict({"x": x})) == pytest.approx(0, abs=0.02)


def test_large_errors_in_one_region_are_misfit_and_no_heavy_tail(rng):
    x = rng.uniform(0, 10, 400)
    y = 2 * x - 10 + rng.normal(0, 0.1, 400) + np.sin(5 * x) * (abs(x - 5) < 1.25)
    formula = fit_formula({"x": x}, y, template="a*x + b")
    assert not formula.likelihood.tail_dof


@pytest.mark.parametrize(("noise_sd", "is_approximation"), [(0, True), (0.05, False)])
def test_smooth_residuals_are_reported_as_an_approximation(noise_sd, is_approximation, rng):
    a, b = rng.uniform(1, 3, (2, 300))
    y = special.j0(a + b / 3) * 3 + special.gamma(b) + rng.normal(0, noise_sd, 300)
    formula = fit_formula({"a": a, "b": b}, y)
    assert formula.noise.endswith("is an approximation") == is_approximation


def test_cycle_is_no_serial_correlation(rng):
    month = np.arange(160.0)
    y = 10 + 3 * np.sin(month / 1.9) + 2 * np.sin(month / 6.3 + 1) + rng.normal(0, 1.5, 160)
    formula = fit_formula({"month": month}, y, max_evaluations=1)
    assert len(re.findall("sin|cos", str(formula))) == 2
    assert formula.rmse < 1.6
