import numpy as np
import pytest
from dynamical_systems import compute_predation, fit_system, list_structures, simulate, stack_runs

import bharal
from bharal.data.conversion import as_table
from bharal.dynamics.options import DynamicsOptions
from bharal.dynamics.sample import take_sample

pytestmark = pytest.mark.usefixtures("limit_restarts")

TIMES = np.linspace(0, 10, 60)
INFUSION_TEMPLATES = {"c": "u/V - k*c + m*p", "p": "q*c - m*p"}


def select_columns(table, *names):
    return {name: table[name] for name in ("t", *names)}


def simulate_spring(position=1.0, speed=0.0):
    initial = {"x": position, "v": speed}
    return simulate(lambda _, z: (z[1], -2.3 * z[0] - 0.21 * z[1]), initial, TIMES, 0.01)


def simulate_infusion(elimination=0.9, seed=0):
    """Return the concentration `c` in the first of two compartments, under the infusion `u`."""

    def compute_rates(t, z):
        return (t < 4) * 10 / 2.5 - elimination * z[0] + 0.3 * z[1], 0.5 * z[0] - 0.3 * z[1]

    times = np.arange(41) / 2
    table = simulate(compute_rates, {"c": 0.0, "p": 0.0}, times, 0.01, seed)
    return select_columns(table, "c") | {"u": 10.0 * (times < 4)}


def test_position_alone_gives_a_second_order_equation():
    system = fit_system(select_columns(simulate_spring(), "x"))
    assert (system.states, list_structures(system)) == (["x", "dx_dt"], ["dx_dt", "-c*x - c*dx_dt"])
    [line] = system.lines()
    assert line.startswith("d2x/dt2 = -2.3")
    other = simulate_spring(-0.5, 2.0)
    predicted = system.predict(select_columns(other, "x"))
    assert predicted == pytest.approx(np.c_[other["x"], other["v"]], abs=0.06)


def test_prey_alone_gives_a_hidden_growth_rate():
    table = simulate(compute_predation, {"x": 6.0, "y": 1.0}, 1.5 * TIMES, 0.005)
    system = fit_system(select_columns(table, "x"))
    assert system.lines()[0] == "dx/dt = x*h1"
    other = simulate(compute_predation, {"x": 2.0, "y": 4.0}, 1.5 * TIMES)
    given = select_columns(other) | {"x": np.where(TIMES < 3, other["x"], np.nan)}
    assert system.predict(given)[:, 0] == pytest.approx(other["x"], rel=0.05)


def test_hidden_state_count_can_be_forced_or_forbidden():
    assert not fit_system(select_columns(simulate_spring(), "x"), hidden_states=0).hidden
    decay = simulate(lambda _, x: -0.37 * x, {"x": 5.0}, TIMES[:20], 0.01)
    assert len(fit_system(decay, hidden_states=1).hidden) == 1


def test_infusion_is_followed_from_a_start_at_zero():
    table = simulate_infusion()
    system = fit_system(table, inputs=["u"])
    assert len(system.hidden) == 1
    path = system.simulate({"c": 0}, table["t"], {"u": table["u"]})
    assert path[:, 0] == pytest.approx(table["c"], rel=0.05)


def test_unmodeled_saturation_is_fitted_by_free_run():
    times = np.linspace(0, 60, 120)

    def compute_input(t):
        return np.sin(0.9 * t) + np.sin(0.23 * t)

    table = simulate(lambda t, x: np.tanh(2 * compute_input(t)) - 0.4 * x, {"x": 0.0}, times, 0.001)
    table["u"] = compute_input(times)
    system = fit_system(table, inputs=["u"], templates={"x": "b*u - k*x"})

    def compute_error(b, k):
        path = simulate(lambda t, x: b * compute_input(t) - k * x, {"x": 0.0}, times)["x"]
        return np.mean((path - table["x"]) ** 2)

    b, k = map(system.estimates.unrounded.get, "bk")
    neighbors = [(1.05 * b, k), (0.95 * b, k), (b, 1.05 * k), (b, 0.95 * k)]
    assert compute_error(b, k) < min(compute_error(*pair) for pair in neighbors)


def test_binning_keeps_the_integral_of_a_held_input():
    times = np.arange(5000.0)
    pump = 1.0 * (times % 1531 < 702)
    table = as_table({"t": times, "x": np.cumsum(pump) - pump, "u": pump})
    series = take_sample(DynamicsOptions(inputs=["u"]).read_series(table), None, 0).series
    assert len(series.times) <= 1000
    assert series.forcing[:-1, 0] * np.diff(series.times) == pytest.approx(
        np.diff(series.values[:, 0])
    )


def test_two_compartment_template_recovers_its_constants():
    system = fit_system(simulate_infusion(), inputs=["u"], templates=INFUSION_TEMPLATES)
    assert (system.states, system.doubts) == (["c", "p"], ())
    for constant, expected in zip(system.estimates.constants, (2.5, 0.9, 0.3, 0.5), strict=True):
        assert abs(constant.value - expected) < 3 * constant.error < 0.1 * expected


def test_constants_that_trade_off_with_a_hidden_scale_are_named():
    templates = {"c": "u/V - k*c + a*p", "p": "b*c - m*p"}
    system = fit_system(simulate_infusion(), inputs=["u"], templates=templates)
    assert system.doubts[0].startswith("The rows do not identify a, b:")
    errors = {constant.name: constant.error for constant in system.estimates.constants}
    assert [name for name in errors if np.isnan(errors[name])] == ["a", "b"]


def test_constant_varies_by_run_within_its_limits():
    table = stack_runs(simulate_infusion(0.7), simulate_infusion(1.2, 1))
    templates = INFUSION_TEMPLATES | {"c": "u/V - k[run]*c + m*p"}
    options = {"starts": {"V": 3, "p": 1}, "limits": {"V": (2.51, None)}}
    system = fit_system(table, group="run", inputs=["u"], templates=templates, **options)
    assert system.run_constants == {"k": pytest.approx({"run 0": 0.7, "run 1": 1.2}, rel=0.03)}
    assert system.estimates.unrounded["V"] == 2.51
    assert system.predict(table)[:, 0] == pytest.approx(table["c"], abs=0.1)


def test_discrete_template_combines_lags_with_a_constant_for_each_run():
    runs = []
    for gain in (0.9, 0.5):
        x = [1.0, 2.0]
        for _ in range(14):
            x.append(gain * x[-1] - 0.4 * x[-2])
        runs.append({"t": np.arange(16), "x": np.array(x)})
    templates = {"x": "a[run]*x - b*x_lag1"}
    system = fit_system(stack_runs(*runs), group="run", discrete=True, templates=templates)
    assert system.lines() == [
        "next x = a[run]*x - 0.4*x_lag1",
        'where a[run] = 0.9 for "run 0", 0.5 for "run 1"',
    ]


def test_template_may_name_a_derivative_and_give_it_units():
    templates, units = {"x": "v", "v": "-k*x - d*v"}, {"t": "s", "x": "m", "v": "m/s"}
    system = fit_system(select_columns(simulate_spring(), "x"), templates=templates, units=units)
    assert system.lines(symbolic=True) == ["dx/dt = v", "dv/dt = -k*x - d*v"]
    assert system.estimates.unrounded == pytest.approx({"k": 2.3, "d": 0.21}, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_states": -1}, "hidden_states"),
        ({"hidden_states": 1, "discrete": True}, "needs continuous time"),
        ({"templates": INFUSION_TEMPLATES, "hidden_states": 2}, "templates name 1"),
        ({"templates": INFUSION_TEMPLATES, "discrete": True}, "lags in place of hidden states"),
        ({"templates": {"c": "-k*c", "p": "c"}}, "use it in the template of a measured state"),
        ({"templates": {"u": "-k*c"}}, "'u' is not a state"),
        ({"templates": {"c": "-k[run]*c"}}, "name the column of runs"),
        ({"templates": {"c": "f(c) + m*p", "p": "c - p"}}, "Write that part out"),
        ({"templates": {"c": "m*p + log(-c)", "p": "c - p"}}, "could not be simulated"),
        ({"templates": INFUSION_TEMPLATES, "starts": {"W": 1}}, "no constant .* 'W'"),
        ({"templates": INFUSION_TEMPLATES, "starts": {"c": 1}}, "'c' is measured"),
        ({"templates": INFUSION_TEMPLATES, "limits": {"k": (1, 0)}}, "low and a higher end"),
        ({"templates": {"c": "-k*c"}, "starts": {"k": 5}, "limits": {"k": (0, 1)}}, "from 0 to 1"),
        ({"starts": {"k": 1}}, "constants of templates"),
    ],
)
def test_invalid_option_raises_an_error_that_names_the_cause(options, message):
    with pytest.raises(bharal.InputError, match=message):
        fit_system(simulate_infusion(), inputs=["u"], **options)
