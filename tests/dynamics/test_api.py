from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from dynamical_systems import (
    compute_epidemic,
    compute_lorenz,
    compute_predation,
    fit_system,
    list_constants,
    list_structures,
    simulate,
    stack_runs,
)

import bharal
from bharal.data.conversion import as_table
from bharal.dynamics import search
from bharal.dynamics.api import find_system
from bharal.dynamics.options import DynamicsOptions
from bharal.dynamics.problem import SystemProblem
from bharal.dynamics.sample import take_sample
from bharal.dynamics.selection import StepwiseSelection
from bharal.dynamics.templates import SystemTemplates
from bharal.expression.tree import Variable
from bharal.formula.regression import RegressionSearch

TIMES = np.linspace(0, 15, 100)
PREDATION_STRUCTURES = ["c*x - c*x*y", "c*x*y - c*y"]


def simulate_decay(noise=0.01, row_count=60):
    return simulate(lambda _, x: -0.37 * x, {"x": 5.0}, np.linspace(0, 8, row_count), noise)


def test_exact_data_give_the_exact_equations():
    system = fit_system(simulate(compute_predation, {"x": 6.0, "y": 1.0}, TIMES))
    assert str(system) == "dx/dt = 1.13*x - 0.43*x*y\ndy/dt = 0.17*x*y - 0.61*y"


def test_system_from_noisy_data_predicts_a_new_initial_condition():
    system = fit_system(simulate(compute_predation, {"x": 6.0, "y": 1.0}, TIMES, 0.03))
    expected = simulate(compute_predation, {"x": 2.0, "y": 4.0}, TIMES)
    assert list_structures(system) == PREDATION_STRUCTURES
    path = system.simulate({"x": 2, "y": 4}, TIMES)
    assert path == pytest.approx(np.c_[expected["x"], expected["y"]], rel=0.1)
    assert all(description.endswith("% of the value") for description in system.noise.values())


def test_standard_errors_cover_the_true_constants():
    z_scores = []
    for seed in range(5):
        table = simulate(compute_predation, {"x": 6.0, "y": 1.0}, TIMES, 0.03, seed)
        system = fit_system(table, templates={"x": "a*x - b*x*y", "y": "c*x*y - d*y"})
        estimates = [c for rate in system.rates.values() for c in rate.estimates.constants]
        z_scores += [
            (c.value - v) / c.error
            for c, v in zip(estimates, (1.13, 0.43, 0.17, 0.61), strict=True)
        ]
    assert 0.6 < np.std(z_scores) < 1.5


@pytest.mark.usefixtures("limit_restarts")
def test_uneven_times_missing_values_and_shuffled_runs_are_handled():
    rng = np.random.default_rng(1)
    starts = {"x": 6.0, "y": 1.0}, {"x": 2.0, "y": 2.0}
    table = stack_runs(
        *(
            simulate(compute_predation, initial, np.sort(rng.uniform(0, 15, 60)), 0.02)
            for initial in starts
        )
    )
    table["y"][rng.random(120) < 0.4] = np.nan
    order = rng.permutation(120)
    shuffled = {name: column[order] for name, column in table.items()}
    before = shuffled["y"].copy()
    system = fit_system(shuffled, group="run")
    assert list_structures(system) == PREDATION_STRUCTURES
    assert str(system) == str(fit_system(table, group="run"))
    np.testing.assert_array_equal(shuffled["y"], before)


@pytest.mark.usefixtures("limit_restarts")
def test_lorenz_system_is_recovered_from_sparse_samples():
    times = np.sort(np.random.default_rng(0).permutation(240)[:150]) * 0.05
    system = fit_system(simulate(compute_lorenz, {"x": 3.0, "y": 5.0, "z": 20.0}, times, 0.02))
    for rate, expected in zip(system.rates.values(), compute_lorenz(0, (4, -3, 15)), strict=True):
        assert rate.predict({"x": [4], "y": [-3], "z": [15]}) == pytest.approx(expected, rel=0.02)


def test_rate_outside_the_term_library_comes_from_the_formula_search():
    starts = {"x": 3.0}, {"x": -1.0}
    table = stack_runs(*(simulate(lambda _, x: 1.7 * np.exp(-0.6 * x), s, TIMES) for s in starts))
    rate = fit_system(table, group="run", max_evaluations=100_000).rates["x"]
    assert rate.predict({"x": [12.0]}) == pytest.approx(1.7 * np.exp(-7.2), rel=1e-3)


@pytest.mark.parametrize("noise", [0, 0.02])
def test_shared_terms_are_tied_and_conserve_the_total(noise):
    system = fit_system(simulate(compute_epidemic, {"S": 990.0, "I": 10.0, "R": 0.0}, TIMES, noise))
    assert system.lines()[:3] == ["dS/dt = -r1", "dI/dt = r1 - r2", "dR/dt = r2"]
    assert list_structures(system)[1] == "c*S*I - c*I"
    assert system.simulate({"S": 400, "I": 5, "R": 50}, TIMES).sum(axis=1) == pytest.approx(455)


def test_tied_terms_keep_integer_stoichiometry():
    def compute_dimerization(_, z):
        return -2 * 0.37 * z[0] ** 2, 0.37 * z[0] ** 2

    system = fit_system(simulate(compute_dimerization, {"A": 2.0, "B": 0.1}, TIMES / 3, 0.01))
    assert len(system.shared) == 1
    path = system.simulate({"A": 1, "B": 0}, TIMES)
    assert path[:, 0] + 2 * path[:, 1] == pytest.approx(1)


def test_smooth_and_piecewise_constant_inputs_are_recovered():
    def compute_heater(t):
        return np.floor(np.asarray(t) / 3) % 2

    times = np.arange(0, 18, 0.25)
    table = simulate(
        lambda t, x: 1.3 * np.sin(t) + 2.2 * compute_heater(t) - 0.7 * x, {"x": 1.0}, times
    )
    table |= {"wave": np.sin(times), "heater": compute_heater(times)}
    table["x"] = table["x"] + 0.01 * np.random.default_rng(0).standard_normal(len(times))
    system = fit_system(table, inputs=["wave", "heater"])
    assert system.held == ("heater",)
    estimates = sorted(system.rates["x"].estimates.constants, key=lambda estimate: estimate.value)
    for estimate, expected in zip(estimates, (0.7, 1.3, 2.2), strict=True):
        assert abs(estimate.value - expected) < 3 * estimate.error < 0.03 * expected
    assert system.predict(table)[:, 0] == pytest.approx(table["x"], abs=0.05)


def test_the_time_may_be_an_input():
    table = simulate(lambda t, x: -0.23 * t * x, {"x": 2.0}, TIMES / 3)
    system = fit_system(table, inputs="t")
    assert str(system) == "dx/dt = -0.23*x*t"
    assert system.simulate({"x": 1}, [0, 2])[1] == pytest.approx(np.exp(-0.46))


@pytest.mark.parametrize("date_type", ["naive", "zoned", "text", "index"])
def test_dates_count_in_days(date_type):
    dates = pd.date_range(
        "2024-02-20", periods=40, freq="12h", tz="CET" if date_type == "zoned" else None
    )
    frame = pd.DataFrame({"day": dates.astype(str) if date_type == "text" else dates, "note": "a"})
    frame["x"] = 5 * np.exp(-0.37 * np.arange(40) / 2)
    system = fit_system(frame.set_index("day") if date_type == "index" else frame, time="day")
    assert str(system) == "dx/dday = -0.37*x"
    assert system.simulate({"x": 5}, dates)[:, 0] == pytest.approx(frame["x"].to_numpy())


def test_discrete_time_selects_the_lag_count():
    x = [0.1, 0.2]
    for _ in range(100):
        x.append(1 - 1.4 * x[-1] ** 2 + 0.3 * x[-2])
    system = fit_system({"t": np.arange(102), "x": x}, discrete=True)
    assert (system.lags, str(system)) == (1, "next x = 1 + 0.3*x_lag1 - 1.4*x**2")
    path = system.simulate({"x": x[1], "x_lag1": x[0]}, np.arange(20))
    assert path[:, 0] == pytest.approx(x[1:21])


def test_noisy_logistic_map_is_recovered_with_missing_months():
    rng, x = np.random.default_rng(0), [0.3]
    for _ in range(119):
        x.append(3.8 * x[-1] * (1 - x[-1]))
    months = np.arange("2010-01", "2020-01", dtype="datetime64[M]")
    is_measured = rng.random(120) > 0.1
    table = {"t": months[is_measured], "x": (x + 0.005 * rng.standard_normal(120))[is_measured]}
    system = fit_system(table, discrete=True)
    assert system.lags == 0
    assert system.rates["x"].predict({"x": [0.2, 0.5]}) == pytest.approx([0.608, 0.95], rel=0.005)


def test_autoregressive_process_matches_least_squares():
    rng, x = np.random.default_rng(0), [0.0, 0.0]
    for _ in range(300):
        x.append(1.4 * x[-1] - 0.7 * x[-2] + rng.standard_normal())
    system = fit_system({"t": np.arange(302), "x": x}, discrete=True)
    assert list_structures(system) == ["c*x - c*x_lag1"]
    least_squares = np.linalg.lstsq(np.c_[x[1:-1], x[:-2]], x[2:])[0]
    assert list_constants(system) == pytest.approx(np.abs(least_squares), abs=0.02)


def test_templates_share_equally_named_parameters():
    table = simulate(compute_epidemic, {"S": 990.0, "I": 10.0, "R": 0.0}, TIMES, 0.02)
    system = fit_system(table, templates={"S": "-beta*S*I", "I": "beta*S*I - gamma*I"})
    first, second = (system.rates[state].estimates.unrounded for state in "SI")
    assert first["beta"] == second["beta"] == pytest.approx(0.00137, rel=0.01)
    assert second["gamma"] == pytest.approx(0.31, rel=0.01)
    assert list_structures(system)[2] == "c*I"


def test_template_placeholder_is_recovered():
    table = simulate(
        lambda _, z: (z[1], -2.3 * z[0] ** 3 - 0.21 * z[1]), {"x": 1.5, "v": 0.0}, TIMES, 0.01
    )
    rate = fit_system(table, templates={"v": "f(x) - k*v"}, max_evaluations=200_000).rates["v"]
    assert rate.estimates.unrounded["k"] == pytest.approx(0.21, rel=0.02)
    assert rate.predict({"x": [2.0], "v": [0.0]}) == pytest.approx(-18.4, rel=0.02)


def test_guess_is_selected_only_if_it_fits():
    table = simulate(lambda _, x: 0.8 * (1 - x) ** 1.7, {"x": 0.0}, TIMES / 3, 0.005)
    assert fit_system(table, guesses={"x": "k*(1 - x)**n"}).rates["x"].symbolic == "k*(1 - x)**n"
    assert fit_system(table, guesses={"x": "0.5*x"}).rates["x"].predict(
        {"x": [0.0]}
    ) == pytest.approx(0.8, rel=0.05)


@pytest.mark.usefixtures("limit_restarts")
def test_only_the_allowed_functions_are_used():
    table = simulate(lambda _, z: (z[1], -np.sin(z[0])), {"x": 2.5, "v": 0.0}, TIMES, 0.01)
    assert "sin(x)" in str(fit_system(table))
    assert "sin" not in str(fit_system(table, functions="add,sub,mul"))


@pytest.mark.usefixtures("limit_restarts")
def test_constant_that_carries_a_unit_is_not_snapped():
    table = simulate(lambda _, z: (z[1], -z[0]), {"x": 1.0, "v": 0.0}, TIMES)
    assert list_structures(fit_system(table)) == ["v", "-x"]
    units = {"t": "s", "x": "m", "v": "m/s"}
    assert list_structures(fit_system(table, units=units)) == ["v", "-c*x"]
    strict = fit_system(table, units=units, dimensionless_constants=True)
    assert list_structures(strict)[1] != "-c*x"
    assert strict.doubts


@pytest.mark.parametrize(("state_scale", "time_scale"), [(1e-9, 1e6), (1e12, 1e-7)])
@pytest.mark.usefixtures("limit_restarts")
def test_structure_is_invariant_to_scaling(state_scale, time_scale):
    table = simulate(compute_predation, {"x": 6.0, "y": 1.0}, TIMES, 0.02)
    assert (
        list_structures(
            fit_system(
                {"t": table["t"] * time_scale, "x": table["x"] * state_scale, "y": table["y"]}
            )
        )
        == PREDATION_STRUCTURES
    )


@pytest.mark.usefixtures("limit_restarts")
def test_constant_state_has_a_zero_rate():
    system = fit_system(simulate_decay() | {"k": np.full(60, 3.0), "z": np.zeros(60)})
    assert (list_structures(system), system.doubts) == (["-c*x", "0", "0"], ())


@pytest.mark.usefixtures("limit_restarts")
def test_outliers_are_removed_and_add_no_term():
    table = simulate(compute_predation, {"x": 6.0, "y": 1.0}, TIMES, 0.02)
    table["x"][[20, 61]] *= 3
    table["y"][40] = 0
    system = fit_system(table)
    assert list_structures(system) == PREDATION_STRUCTURES
    assert list_constants(system) == pytest.approx([1.13, 0.43, 0.17, 0.61], rel=0.02)
    assert "2 outliers" in system.noise["x"]


@pytest.mark.usefixtures("limit_restarts")
def test_long_table_is_binned():
    system = fit_system(
        simulate(compute_predation, {"x": 6.0, "y": 1.0}, np.linspace(0, 40, 30_000), 0.05)
    )
    assert list_constants(system) == pytest.approx([1.13, 0.43, 0.17, 0.61], rel=0.002)
    assert float(system.noise["x"].split("%")[0]) == pytest.approx(5, rel=0.15)


@pytest.mark.parametrize("discrete", [False, True])
def test_white_noise_is_reported_as_unexplained(discrete):
    table = {"t": np.arange(100), "x": 5 + np.random.default_rng(0).standard_normal(100)}
    assert "No equation does better than a constant for x" in str(
        fit_system(table, discrete=discrete)
    )


@pytest.mark.usefixtures("limit_restarts")
def test_undersampling_is_reported():
    assert "too far apart" in str(
        fit_system(simulate(compute_lorenz, {"x": 3.0, "y": 5.0, "z": 20.0}, np.arange(40) * 0.7))
    )
    assert "too far apart" in str(
        fit_system(simulate(lambda _, x: 40 - 20 * x, {"x": 9.0}, TIMES[::4], 0.01))
    )


def test_process_noise_is_reported():
    rng, x = np.random.default_rng(0), [8.0]
    for _ in range(300):
        x.append(x[-1] * np.exp(-0.05) + 0.2 * rng.standard_normal())
    system = fit_system({"t": np.arange(301) / 10, "x": x})
    assert list_constants(system) == pytest.approx([0.5], rel=0.3)
    assert "disturbed" in str(system)


def test_few_rows_are_no_evidence_of_process_noise():
    system = fit_system({"t": [0, 1, 2, 3, 4], "x": [5, 3.1, 1.8, 1.1, 0.68]})
    assert list_structures(system) == ["-c*x"]
    assert "disturbed" not in str(system)


@pytest.mark.usefixtures("limit_restarts")
def test_states_that_are_never_measured_together_are_recovered():
    table = simulate(compute_predation, {"x": 6.0, "y": 1.0}, TIMES, 0.02)
    table["x"][::2] = table["y"][1::2] = np.nan
    assert list_structures(fit_system(table)) == PREDATION_STRUCTURES


@pytest.mark.usefixtures("limit_restarts")
def test_result_is_independent_of_executor_and_checkpoint(tmp_path):
    table = simulate(compute_predation, {"x": 6.0, "y": 1.0}, TIMES[:60], 0.01)
    path = tmp_path / "checkpoint"
    expected = str(fit_system(table))
    with ThreadPoolExecutor(2) as pool:
        assert str(fit_system(table, executor=pool)) == expected
    assert str(fit_system(table, n_jobs=2, checkpoint=path)) == expected
    with pytest.warns(UserWarning, match="Resuming"):
        assert str(fit_system(table, checkpoint=path)) == expected
    with pytest.raises(bharal.InputError, match="checkpoint"):
        fit_system(simulate_decay(), checkpoint=path)


def test_interrupt_during_selection_is_propagated(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(StepwiseSelection, "improve", raise_interrupt)
    monkeypatch.setattr(RegressionSearch, "run", lambda *_: pytest.fail("the formula search ran"))
    result = find_system(as_table(simulate_decay()), DynamicsOptions())
    assert (list_structures(result.system), result.run.stop.name) == (["-c*x"], "INTERRUPTED")
    with pytest.raises(KeyboardInterrupt):
        fit_system(simulate_decay())


def test_expired_time_limit_skips_the_formula_search_and_returns_a_system(monkeypatch):
    monkeypatch.setattr(
        search.DynamicsSearch, "_search_formulas", lambda *_: pytest.fail("the formula search ran")
    )
    assert fit_system(simulate_decay(), max_time=1e-6, max_evaluations=None).states == ["x"]


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"t": [0, 1, 1, 2], "x": [1, 2, 3, 4]}, {}, "Two rows have the time t = 1"),
        ({"t": [0, 0], "x": [1, 2], "g": ["a", "a"]}, {"group": "g"}, "t = 0 in run 'a'"),
        ({"t": [0], "x": [1]}, {}, "single row"),
        ({"t": [], "x": []}, {}, "no rows"),
        ({"t": [0, 1, 2, 3], "x": [2, 2, 2, 2]}, {}, "No state changes"),
        ({"t": [0, 1], "x": [1, 2]}, {}, "only 2 values"),
        ({"t": [0, 1, 2, 3], "x": list("abcd")}, {}, "0 columns of numbers"),
        ({"t": [0, 1, np.nan, 3], "x": [1, 2, 3, 4]}, {}, "The time 't' has a missing value"),
        ({"t": [0, 1, 2, 3], "x": [1, 2, np.inf, 4]}, {}, "infinity"),
        ({"t": list("abcd"), "x": [1, 2, 3, 4]}, {}, "'t' must hold numbers, dates"),
        ({"t": [0, 1, 2.5, 3.5], "x": [1, 2, 3, 4]}, {"discrete": True}, "even steps"),
        (simulate_decay() | {"y": np.full(60, 1e200)}, {}, "too large or too small"),
        (simulate_decay(), {"time": "time"}, "no column 'time'"),
        (simulate_decay(), {"inputs": ["u"]}, "no column 'u'"),
        (simulate_decay(), {"lags": 2}, "discrete time"),
        (simulate_decay(), {"templates": "-k*x"}, "dict by column"),
        (simulate_decay(), {"templates": {"y": "-k*x"}}, "no column 'y'"),
        (simulate_decay(), {"units": {"x": "m"}}, "'t' has no unit"),
        (
            stack_runs(*(simulate_decay() | {"y": np.full(60, y)} for y in (1.5, np.nan))),
            {"group": "run"},
            "'y' has no value in run 'run 1'",
        ),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(table, options, message):
    with pytest.raises(bharal.InputError, match=message):
        fit_system(table, **options)


def test_column_without_values_is_dropped_with_a_warning():
    with pytest.warns(UserWarning, match="Left out column 'y'"):
        system = fit_system(simulate_decay() | {"y": np.full(60, np.nan)})
    assert system.states == ["x"]


def test_library_for_many_states_includes_products_with_the_state():
    rng = np.random.default_rng(0)
    table = as_table({"t": np.arange(12.0)} | {f"x{i}": rng.uniform(1, 2, 12) for i in range(16)})
    options = DynamicsOptions()
    sample = take_sample(options.read_series(table), None, 0)
    smoothed, budget = search.smooth_states(sample, None), options.create_budget()
    candidates = SystemProblem(sample, smoothed, options, SystemTemplates(), budget).candidates
    for state, rate in enumerate(candidates):
        products = [product for product in rate.terms if sum(power for _, power in product) == 2]
        assert sum(Variable(state) in dict(product) for product in products) >= 16
