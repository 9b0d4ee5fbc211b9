import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import bharal
from bharal.data.schema import Feature, Schema
from bharal.expression import tree as trees
from bharal.expression.parser import parse_expression, parse_parametric
from bharal.models.dynamics.model import System, format_lag_name
from bharal.models.formula.model import Formula
from bharal.models.metrics import compute_simulation_scores

UNSAFE_NAME = 'a "b" */ \\ %\nstop()'


def create_system(rates, inputs=(), shared=(), lags=0, **options):
    columns = [*rates, *inputs]
    names = [format_lag_name(name, lag) for lag in range(lags + 1) for name in columns]
    variables = Schema(tuple(Feature(name, None, 0.0, 1.0) for name in names))
    formulas = {
        s: Formula(parse_expression(r, names), variables, f"d{s}/dt", 0.0) for s, r in rates.items()
    }
    schema = Schema(
        tuple(
            Feature(name, None, 0.0, 1.0)
            for name in ["t", *columns]
            if name not in options.get("hidden", ())
        )
    )
    terms = tuple(parse_expression(term, names) for term in shared)
    return System(formulas, schema, "t", tuple(inputs), shared=terms, lags=lags, **options)


def create_reaction(first="A"):
    rate = f"0.5*`{first}`*r1"
    return create_system(
        {first: f"u - {rate}", "r1": f"2*({rate}) - max(r1, 1)"}, ["u"], [rate], held=("u",)
    )


def test_shared_term_prints_once_with_unused_name():
    assert create_reaction().lines() == [
        "dA/dt = u - r2",
        "dr1/dt = 2*r2 - max(r1, 1)",
        "where r2 = 0.5*A*r1",
    ]


def test_simulation_starts_at_first_time():
    times = np.array([1e9, 1e9 + 0.5, 1e9 + 3])
    path = create_system({"x": "v", "v": "-4*x"}).simulate({"x": 1, "v": 0}, times)
    assert path[:, 0] == pytest.approx(np.cos(2 * (times - 1e9)), abs=1e-7)
    assert create_system({"x": "x"}).simulate({"x": 2}, [5]).tolist() == [[2]]


def test_divergence_gives_nan_and_stiff_system_is_solved():
    path = create_system({"x": "x**2"}).simulate({"x": 1}, [0, 0.5, 2, 3])[:, 0]
    assert path[1] == pytest.approx(2)
    assert np.isnan(path[2:]).all()
    assert create_system({"x": "1e9*(y - x)", "y": "-y"}).simulate({"x": 0, "y": 1}, [0, 1])[
        1
    ] == pytest.approx(1 / np.e)
    assert np.isnan(create_system({"x": "x*x"}, step=1.0).simulate({"x": 10}, np.arange(20))[-1, 0])


def test_inputs_may_be_numbers_values_or_functions():
    held, smooth = (create_system({"x": "u"}, ["u"], held=names) for names in (("u",), ()))
    times = [0, 1, 2, 3]
    assert held.simulate({"x": 0}, times, {"u": [0, 5, 0, 9]})[:, 0] == pytest.approx([0, 0, 5, 5])
    assert smooth.simulate({"x": 0}, times, {"u": [0, 1, 4, 9]})[-1] == pytest.approx(9)
    assert smooth.simulate({"x": 0}, times, {"u": np.cos})[-1] == pytest.approx(np.sin(3))
    assert smooth.simulate({"x": 0}, times, {"u": 2})[-1] == pytest.approx(6)


def test_discrete_time_counts_the_steps_between_times():
    fibonacci = create_system({"x": "x + x_lag1"}, lags=1, step=2.0)
    assert fibonacci.simulate({"x": 1, "x_lag1": 1}, [0, 2, 8])[:, 0].tolist() == [1, 2, 8]
    table = {"t": [0, 2, 4, 8], "x": [1, 1, np.nan, np.nan]}
    assert fibonacci.predict(table)[:, 0].tolist() == [1, 1, 2, 5]


def test_predict_preserves_row_order_and_restarts_each_run():
    table = {"t": [1, 0, 0, 1], "x": [np.nan, 1, 5, 0], "run": list("aabb")}
    assert create_system({"x": "2"}, group="run").predict(table)[:, 0] == pytest.approx(
        [3, 1, 5, 7]
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"A": 1}, [0, 1], {"u": 0}), "number for 'r1'"),
        (([1, 2], [0, 1], {"u": 0}), "must be a dict"),
        (({"A": 1, "r1": 1}, [0, 1]), "Give the input 'u'"),
        (({"A": 1, "r1": 1}, [0, 1], {"u": [1, 2, 3]}), "each of the 2 times"),
        (({"A": 1, "r1": 1}, [0, 1], {"w": 1}), "no input 'w'"),
        (({"A": 1, "r1": 1}, [1, 0], {"u": 0}), "must rise"),
        (({"A": 1, "r1": 1}, [], {"u": 0}), "one or more"),
    ],
)
def test_simulate_error_names_invalid_argument(arguments, message):
    with pytest.raises(bharal.InputError, match=message):
        create_reaction().simulate(*arguments)


def test_scores_cover_whole_runs_and_forecast_windows():
    times = np.arange(21.0)
    model = create_system({"x": "1.5"})
    series = model.series({"t": times, "x": times})
    scores = compute_simulation_scores(model, series, 0)["x"]
    assert scores["rmse"] == pytest.approx(0.5 * np.sqrt(np.mean(times[1:] ** 2)))
    assert scores["rmse_ahead"] == pytest.approx(0.5 * np.sqrt(38.5))
    assert compute_simulation_scores(None, series, 0)["x"]["rmse_ahead"] == pytest.approx(
        np.sqrt(38.5)
    )
    assert (
        compute_simulation_scores(create_system({"x": "1 + x**2"}), series, 0)["x"]["rmse"]
        == np.inf
    )


def test_missing_initial_value_does_not_affect_score():
    model = create_system({"x": "1"})
    series = model.series({"t": [0, 1, 2, 3], "x": [np.nan, 1, 2, 3]})
    assert compute_simulation_scores(model, series, 0)["x"]["rmse"] == pytest.approx(0, abs=1e-9)


def test_save_round_trips_and_load_rejects_corrupt_fields(tmp_path):
    model, path = create_reaction(UNSAFE_NAME.replace("\n", " ")), tmp_path / "system.json"
    model.save(path)
    assert bharal.load(path) == model
    document = json.loads(path.read_text())
    for change in (
        {"rates": []},
        {"lags": 1},
        {"inputs": []},
        {"step": -1},
        {"shared": [[{"input": 9}]]},
        {"time": "q"},
    ):
        path.write_text(json.dumps(document | change))
        with pytest.raises(bharal.InputError, match="damaged"):
            bharal.load(path)


EXPECTED_RATES = [7 - 3, 6 - 3]  # at A = 2, r1 = 3 and u = 7


def test_python_export_computes_rates():
    scope = {}
    exec(create_reaction(UNSAFE_NAME).export("python"), scope)
    assert scope["rates"](0, [2, 3], [7]).tolist() == EXPECTED_RATES
    exec(
        create_system({"x": "x - 2*x_lag1*u_lag1"}, ["u"], lags=1, step=1.0).export("python"), scope
    )
    assert scope["rates"](0, [1, 3], [5, 7]).tolist() == [-41]


def run_command(command, directory):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True).stdout


@pytest.mark.heavy
def test_c_r_latex_and_matlab_exports_run(tmp_path):
    model = create_reaction(UNSAFE_NAME)
    main = "int main(void) { double x[] = {2, 3}, u[] = {7}, o[2]; rates(0, x, u, o);"
    main += ' printf("%g %g", o[0], o[1]); }'
    (tmp_path / "m.c").write_text(f"#include <stdio.h>\n{model.export('c')}{main}")
    run_command(["gcc", "-Wall", "-Werror", "m.c", "-o", "m", "-lm"], tmp_path)
    assert run_command([str(tmp_path / "m")], tmp_path) == "4 3"
    (tmp_path / "m.R").write_text(model.export("r") + "cat(rates(0, c(2, 3), 7)[[1]])")
    assert run_command(["Rscript", "m.R"], tmp_path) == "4 3"
    page = "\\documentclass{article}\\usepackage{amsmath}\\begin{document}$%s$\\end{document}"
    (tmp_path / "m.tex").write_text(page % model.export("latex"))
    assert "Output written" in run_command(["pdflatex", "-halt-on-error", "m.tex"], tmp_path)
    (tmp_path / "rates.m").write_text(model.export("matlab"))
    assert (
        run_command(["octave", "-q", "--eval", "printf('%g ', rates(0, [2 3], 7))"], tmp_path)
        == "4 3 "
    )


def test_latex_writes_derivatives_or_step_indices():
    assert r"\frac{\mathrm{d}x}{\mathrm{d}t} &= -x" in create_system({"x": "-x"}).export("latex")
    assert "x[n+1] &= x[n] + x[n-1]" in create_system({"x": "x + x_lag1"}, lags=1, step=1.0).export(
        "latex"
    )
    with pytest.raises(bharal.InputError, match="cannot be exported to sql"):
        create_reaction().export("sql")


def create_spring():
    system = create_system({"x": "dx_dt", "dx_dt": "-4*x - 0*dx_dt**2"}, hidden={"dx_dt": 0.5})
    rates = system.rates | {"dx_dt": replace(system.rates["dx_dt"], target="d2x/dt2")}
    return replace(system, rates=rates, group="run")


def test_derivative_state_prints_as_second_order_and_exports_as_first_order():
    spring, scope = create_spring(), {}
    assert spring.lines() == ["d2x/dt2 = -4*x - 0*(dx/dt)**2"]
    latex = spring.export("latex")
    assert latex.count("&=") == 1
    assert r"\frac{\mathrm{d}^{2}x}{\mathrm{d}{t}^{2}} &=" in latex
    assert r"\left(\frac{\mathrm{d}x}{\mathrm{d}t}\right)^{2}" in latex
    exec(source := spring.export("python"), scope)
    assert scope["rates"](0, [1, 3]).tolist() == [3, -4]
    assert "x[1] is not measured. Its typical start is 0.5." in source


def test_hidden_start_is_estimated_for_each_run_from_its_first_50_rows():
    times = np.linspace(0, 9, 70)
    phases = np.r_[2 * times, 2 * times + 1]
    table = {"t": np.tile(times, 2), "x": np.cos(phases), "run": np.arange(2).repeat(70)}
    table["x"][50:70], table["x"][[70, 75]], table["x"][120:] = 99.0, np.nan, np.nan
    expected = np.c_[np.cos(phases), -2 * np.sin(phases)]
    assert create_spring().predict(table) == pytest.approx(expected, abs=1e-5)


def test_hidden_start_is_typical_if_no_row_determines_it():
    spring = create_spring()
    assert spring.predict({"t": [0, 1], "x": [1, np.nan]})[0].tolist() == [1, 0.5]
    assert spring.simulate({"x": 1}, [0, 1])[0].tolist() == [1, 0.5]
    with pytest.raises(bharal.InputError, match="first 50 rows, but 'x' has no value"):
        spring.predict({"t": np.arange(51), "x": [np.nan] * 50 + [1]})


def test_scores_with_hidden_states_use_only_the_start_rows():
    spring, times = create_spring(), np.linspace(0, 3, 12)
    series = spring.series({"t": times, "x": np.cos(2 * times) + (times > times[3])})
    assert compute_simulation_scores(spring, series, 3, True)["x"]["rmse"] == pytest.approx(1, 1e-5)


def test_constant_by_run_is_printed_simulated_saved_and_exported(tmp_path):
    system = create_system(
        {"x": "x"}, group="run", run_constants={"k": {"a": 1.0, UNSAFE_NAME: 3.0}}
    )
    form = trees.replace_parameters(
        parse_parametric("k", ["x"], {}), lambda p: p._replace(value=2.0)
    )
    system = replace(system, rates={"x": replace(system.rates["x"], form=form)})
    assert system.lines()[0] == "dx/dt = k[run]"
    assert system.lines()[1].startswith("where k[run] = 1 for a, 3 for ")
    system.save(tmp_path / "system.json")
    table = {"t": [0, 1, 0, 1], "x": [0, np.nan] * 2, "run": ["a", "a", "new", "new"]}
    assert bharal.load(tmp_path / "system.json").predict(table)[1::2, 0] == pytest.approx([1, 2])
    assert system.simulate({"x": 0, "k": 7}, [0, 1])[1, 0] == pytest.approx(7)
    exec(system.export("python"), scope := {})
    assert scope["rates"](0, [0], [5]).tolist() == [5]


def test_hidden_states_are_saved_and_older_files_open_without_them(tmp_path):
    create_spring().save(path := tmp_path / "system.json")
    assert bharal.load(path) == create_spring()
    document = json.loads(path.read_text())
    for change in ({"hidden": {"x": 1}}, {"hidden": {}}, {"run_constants": {"k": {"a": 1}}}):
        path.write_text(json.dumps(document | change))
        with pytest.raises(bharal.InputError, match="damaged"):
            bharal.load(path)
    create_reaction().save(path)
    document = json.loads(path.read_text())
    for key in ("hidden", "run_constants", "estimates"):
        del document[key]
    path.write_text(json.dumps(document))
    assert bharal.load(path) == create_reaction()
