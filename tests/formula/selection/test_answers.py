"""The selected formula for small, realistic tables whose generating model is known."""

import re
from itertools import islice

import numpy as np
import pytest
from problems import search_formula
from scipy.integrate import solve_ivp

import bharal
from bharal import InputError

PERIODIC_TERM = re.compile(r"\b(sin|cos|tan)\(")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("additive_sd", "relative_sd", "pattern"),
    [
        (0.0, 0.02, r"^[12](\.\d)?% of the value$"),
        (40.0, 0.0, r"^[34]\d, of one size"),
        (2.0, 0.05, "combined with"),
    ],
)
def test_variance_model_is_identified_for_a_signed_target(additive_sd, relative_sd, pattern, rng):
    a, b = rng.lognormal(2, 1.5, 500) * rng.choice([-1, 1], 500), rng.lognormal(0, 1, 500)
    y = 3.1 * a * b + np.hypot(additive_sd, relative_sd * 3.1 * a * b) * rng.normal(size=500)
    formula = search_formula({"a": a, "b": b}, y, 40_000)
    assert formula.symbolic == "c1*a*b"
    assert re.search(pattern, formula.noise)


def test_target_spanning_thirty_decades_is_fitted_and_its_outliers_are_counted(rng):
    a, b = 10 ** rng.uniform(-5, 5, (2, 500))
    truth = 7.3 * a**2 / b * np.exp(-1e-5 * b)
    y = truth * (1 + 0.02 * rng.normal(size=500)) * np.where(np.arange(500) % 50, 1, 10)
    formula = search_formula({"a": a, "b": b}, y, 300_000)
    assert formula.predict({"a": a, "b": b}) == pytest.approx(truth, rel=0.02, abs=0)
    assert "10 outliers" in formula.noise


@pytest.mark.parametrize("loss", ["auto", "relative", "log"])
def test_noisy_allometry_gives_a_power_law(loss, rng):
    body = 10 ** rng.uniform(-2, 4, 60)
    formula = search_formula({"body": body}, 8.5 * body**0.7 * rng.lognormal(0, 0.6, 60), loss=loss)
    assert re.fullmatch(r"[\d.]+\*body\*\*0\.[67]\d*", str(formula))


def test_seven_sigmoid_rows_give_a_sigmoid():
    x = np.arange(400.0, 1601, 200)
    formula = search_formula({"x": x}, [0, 0, 0.13, 0.35, 0.75, 0.89, 0.91], 300_000)
    slopes = np.diff(formula.predict({"x": x}))
    assert slopes.min() >= 0
    assert slopes[2:4].max() > 3 * max(slopes[0], slopes[-1])


def test_pole_supported_on_both_sides_is_found_and_reported(rng):
    a, b = rng.uniform(-10, 10, (2, 50))
    y = 14.7 * a**2 / (a + 1) + 1.5 * b**2
    formula = search_formula({"a": a, "b": b}, y, None)
    assert formula.predict({"a": a + 30, "b": b}) == pytest.approx(
        14.7 * (a + 30) ** 2 / (a + 31) + 1.5 * b**2
    )
    assert formula.singularities in (("1 + a is 0",), ("a + 1 is 0",))


def search_finite_differences(state):
    """Search for the rate of one state of an oscillator, from its finite differences."""

    def compute_rates(_, s):
        return [-s[1], s[0] - s[1] + s[0] ** 2 * s[1]]

    times = np.linspace(0, 10, 400)
    path = solve_ivp(compute_rates, (0, 10), [0.9, 0.3], t_eval=times, rtol=1e-11, atol=1e-12).y
    return search_formula({"x": path[0], "y": path[1]}, np.gradient(path[state], times), 500_000)


@pytest.mark.xfail(
    raises=AssertionError,
    reason="On most seeds, selection keeps small terms that fit the differencing error.",
)
def test_finite_difference_error_of_a_linear_rate_is_not_fitted():
    formula = search_finite_differences(0)
    assert ([feature.name for feature in formula.features], formula.size <= 3) == (["y"], True)


@pytest.mark.xfail(
    raises=AssertionError,
    reason="The differencing error is a smooth function of the inputs, so more terms fit it.",
)
def test_finite_difference_error_of_a_cubic_rate_is_not_fitted():
    formula = search_finite_differences(1)
    assert formula.size <= 15
    assert formula.predict({"x": [1.5], "y": [1.0]}) == pytest.approx(2.75, rel=0.01)


def test_clustered_rows_do_not_select_cluster_level_covariates(rng):
    covariates, dose = (
        np.repeat(rng.uniform(1, 5, (3, 12)), 15, axis=1),
        np.tile(np.linspace(1, 9, 15), 12),
    )
    y = 2 * dose + np.repeat(rng.normal(0, 2, 12), 15) + rng.normal(0, 0.4, 180)
    formula = search_formula({"dose": dose} | dict(zip("abc", covariates, strict=True)), y, 300_000)
    assert [feature.name for feature in formula.features] == ["dose"]
    assert "between groups" in formula.noise


def test_seasonal_series_gives_its_period_and_harmonic(rng):
    month = np.arange(120.0)
    y = (
        50
        + 0.2 * month
        + 9 * np.sin(2 * np.pi * month / 12 + 1)
        + 4 * np.sin(4 * np.pi * month / 12 - 1)
    )
    formula = search_formula({"month": month}, y + rng.normal(0, 0.5, 120), 500_000)
    sinusoids = re.findall(r"(\d)\*pi\*month/(\d+)\b(?!\.)", str(formula))
    assert sorted(int(period) / int(multiple) * 2 for multiple, period in sinusoids) == [6, 12]


def test_two_gaussian_peaks_are_not_fitted_by_sinusoids(rng):
    x = np.arange(200.0)
    y = 5 + 80 * np.exp(-(((x - 60) / 14) ** 2)) + 45 * np.exp(-(((x - 130) / 22) ** 2))
    formula = search_formula({"x": x}, y + rng.normal(0, 1.5, 200), None)
    assert np.abs(formula.predict({"x": x}) - y).max() < 2
    assert not PERIODIC_TERM.search(str(formula))


def test_exponential_far_from_zero_is_printed_without_a_shift():
    x = np.linspace(90, 95, 30)
    assert str(search_formula({"x": x}, np.exp(x))) == "exp(x)"


def test_parameter_varies_by_level_and_an_unseen_level_can_use_the_mean(rng, tmp_path):
    conc, state = np.tile(np.geomspace(0.02, 1.1, 8), 4), np.repeat([0, 1], 16)
    columns = {"conc": conc, "state": state}
    search_formula(
        columns, np.where(state, 210, 160) * conc / (0.06 + conc) + rng.normal(0, 4, 32), 400_000
    ).save(tmp_path / "m")
    formula = bharal.load(tmp_path / "m")
    assert formula.symbolic == "c1[state]*conc/(c2 + conc)"
    assert [constant.value for constant in formula.estimates.constants] == pytest.approx(
        [160, 210, 0.06], rel=0.08
    )
    with pytest.raises(InputError, match=r"'state' has a level that training never saw"):
        formula.predict({"conc": [1.0], "state": [2]})
    assert formula.predict({"conc": [1e6], "state": [2]}, unseen="typical") == pytest.approx(
        185, rel=0.03
    )


def test_thousand_levels_are_shrunk_toward_their_mean(rng):
    site, x = np.arange(3000) % 1000, rng.uniform(0, 5, 3000)
    truth = rng.normal(10, 1, 1000)[site] + 2 * x
    y = truth + rng.normal(0, 1.5, 3000)
    formula = search_formula({"x": x, "site": site}, y, 30_000, categorical=["site"])
    unshrunk = np.bincount(site, y - 2 * x)[site] / 3 + 2 * x
    assert formula.size == 5
    assert np.std(formula.predict({"x": x, "site": site}) - truth) < 0.8 * np.std(unshrunk - truth)


def test_main_effect_of_a_factor_is_reported(rng):
    tension, wool = np.repeat(["L", "M", "H"], 18), np.tile(["A", "B"], 27)
    y = np.repeat([36, 26, 21], 18) + rng.normal(0, 9, 54)
    assert str(search_formula({"wool": wool, "tension": tension}, y, 30_000)) == "c1[tension]"


def test_e_in_a_template_is_a_parameter_unless_it_is_raised_to_a_power():
    x = np.geomspace(0.1, 30, 12)
    formula = search_formula(
        {"x": x}, 7 / (1 + (x / 3.3) ** 2) + np.exp(-x), template="d/(1 + (x/e)**b) + e**(-x)"
    )
    assert {constant.name: constant.value for constant in formula.estimates.constants} == {
        "d": 7,
        "e": 3.3,
        "b": 2,
    }


def test_guess_and_template_report_their_description_length_deficit(rng):
    x = np.linspace(0.5, 10, 30)
    y = 9 * x / (2 + x) + rng.normal(0, 0.1, 30)
    guessed, templated = (
        search_formula({"x": x}, y, guesses=["a + b*x"]),
        search_formula({"x": x}, y, template="a + b*x"),
    )
    [guess] = (member for member in guessed.front if member.origin == "guess")
    assert guess.symbolic == templated.symbolic == "a + b*x"
    assert min(guess.behind, templated.behind) > 5
    assert guessed.evidence > 0.3 > guess.evidence


def test_leave_one_out_error_matches_refitting(rng):
    x = rng.uniform(0, 9, 15)
    y = 2 * x + 1 + rng.normal(0, 1, 15)
    formula = search_formula({"x": x}, y, 5000, template="a*x + b", loss="squared")
    residuals = [
        np.polyval(np.polyfit(np.delete(x, i), np.delete(y, i), 1), x[i]) - y[i] for i in range(15)
    ]
    assert formula.loo_error == pytest.approx(np.sqrt(np.mean(np.square(residuals))), rel=1e-3)


def test_linear_intervals_match_the_closed_form(rng):
    from scipy import stats

    x = rng.uniform(0, 9, 12)
    y = 2 * x + 1 + rng.normal(0, 1, 12)
    formula = search_formula({"x": x}, y, 5000, template="a*x + b", loss="squared")
    new, line = np.array([4.0, 20.0]), np.polyfit(x, y, 1)
    deviation = np.std(y - np.polyval(line, x), ddof=2)
    leverage = 1 / 12 + (new - x.mean()) ** 2 / np.sum((x - x.mean()) ** 2)
    for of, variance in (("mean", leverage), ("row", 1 + leverage)):
        half_width = stats.t.ppf(0.95, 10) * deviation * np.sqrt(variance)
        expected = np.polyval(line, new) + np.array([-half_width, half_width])
        assert np.array(formula.predict_interval({"x": new}, 0.9, of)) == pytest.approx(
            expected, rel=1e-3
        )


def test_intervals_follow_proportional_noise_and_widen_beyond_the_data(rng):
    x = np.geomspace(1, 100, 40)
    formula = search_formula({"x": x}, 30 * x / (40 + x) * rng.lognormal(0, 0.08, 40))
    new = {"x": np.array([2.0, 50.0, 1000.0])}
    (low, high), (mean_low, mean_high) = (
        formula.predict_interval(new),
        formula.predict_interval(new, of="mean"),
    )
    assert (high / low)[:2] == pytest.approx(np.exp(4 * 0.08), rel=0.12)
    assert (mean_high / mean_low)[2] > 1.2 * (mean_high / mean_low)[1]


def test_counts_are_fitted_with_an_exposure(rng):
    x, years = rng.uniform(0, 3, 300), rng.uniform(1, 50, 300)
    counts = rng.poisson(years * 0.2 * np.exp(x))
    formula = search_formula({"x": x}, counts, given={"exposure": years})
    assert formula.predict({"x": x}) == pytest.approx(0.2 * np.exp(x), rel=0.15)
    low, high = formula.predict_interval({"x": x}, 0.9, exposure=years)
    assert 0.87 < np.mean((low <= counts) & (counts <= high)) < 0.98


def test_approximation_is_finite_just_outside_the_data(rng):
    x = rng.uniform(3.501, 3.8, (150, 2))
    x[0] = 3.501
    y = (x[:, 0] - 3.5) ** 0.4 * np.exp(x[:, 1]) + rng.normal(0, 0.5, 150)
    model = bharal.SymbolicRegressor(max_evaluations=100_000).fit(x, y)
    assert np.isfinite(model.predict([[3.495, 3.6], [3.6, 3.495]])).all()


@pytest.mark.parametrize(
    "law", ["a/(1 + b*sin(c)**2)", "a*(cos(b*c) + 2*cos(b*c)**2)", "a*sqrt(b**2 + c**2)"]
)
def test_nested_law_is_recovered_exactly(law, rng):
    columns = dict(zip("abc", rng.uniform(1, 3, (3, 300)), strict=True))
    y = eval(law, vars(np) | columns)
    # A third of the seeds miss the first law, and which ones depends on the processor.
    formulas = (search_formula(columns, y, 1_500_000, seed=seed) for seed in range(6))
    exact = (formula for formula in formulas if formula.rmse < 1e-12 and formula.size <= 20)
    assert len([*islice(exact, 2)]) == 2


def search_with_ripple(amplitude, seed):
    """Search a sum of two of six columns, plus a sinusoid of a third and noise of SD 1."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, (6, 400))
    y = x[0] + x[1] + amplitude * np.sin(3.3 * x[2]) + rng.normal(size=400)
    return search_formula({f"x{i}": column for i, column in enumerate(x)}, y, seed=seed)


@pytest.mark.parametrize("seed", range(3))
def test_weak_ripple_in_one_of_many_columns_gives_no_periodic_term(seed):
    assert not PERIODIC_TERM.search(str(search_with_ripple(0.5, seed)))


@pytest.mark.xfail(
    raises=AssertionError,
    reason="The search rarely finds an additive sinusoid of five periods in 100,000 evaluations.",
)
def test_strong_ripple_in_one_of_many_columns_gives_a_periodic_term():
    assert all(PERIODIC_TERM.search(str(search_with_ripple(3.5, seed))) for seed in range(3))


def test_template_supports_hundreds_of_levels(rng):
    site, dose = np.arange(3000) % 600, rng.uniform(0.2, 9, 3000)
    y = rng.uniform(5, 15, 600)[site] * dose / (2 + dose) + rng.normal(0, 0.05, 3000)
    columns = {"site": [f"s{index}" for index in site], "dose": dose}
    formula = search_formula(columns, y, 10_000, template="top[site]*dose/(half + dose)")
    assert formula.estimates.unrounded["half"] == pytest.approx(2, abs=0.02)


def test_exact_integer_targets_do_not_shrink_the_levels():
    x, dose = np.arange(12.0), np.array(["low", "high"] * 6)
    y = 2 * x + np.where(dose == "high", 5, 1)
    formula = search_formula({"x": x, "dose": dose}, y, 500, template="a*x + b[dose]")
    assert formula.predict({"x": x, "dose": dose}) == pytest.approx(y, abs=1e-9)
