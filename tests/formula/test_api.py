import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import build_run

import bharal
from bharal.data.conversion import as_table
from bharal.expression import tree
from bharal.expression.primitives import OPS_BY_NAME, Op
from bharal.formula.api import find_formula
from bharal.formula.options import FormulaSettings
from bharal.formula.target import Target
from bharal.runtime.loop import Stop


def run_search(columns, target, observer=None, **options):
    return find_formula(
        as_table(columns), Target("y", target), FormulaSettings(**options), observer
    )


def generate_irregular_data(seed, row_count=60):
    """Return skewed inputs of both signs, and a target that no short formula explains."""
    rng = np.random.default_rng(seed)
    a, b = rng.lognormal(0, 1, row_count), rng.normal(0, 2, row_count)
    c = rng.integers(0, 4, row_count)
    return np.c_[a, b, c], 1 / (0.1 + np.abs(b - c)) + np.log(a) + rng.normal(0, 0.1, row_count)


@pytest.mark.parametrize("seed", range(3))
def test_noise_free_law_is_recovered_and_stops_the_search(seed):
    length = np.array([0.1, 0.25, 0.5, 0.8, 1.0, 1.5, 2.0])
    gravity = np.array([9.81, 1.62, 3.71, 9.81, 24.8, 8.87, 10.4])
    period = 2 * np.pi * np.sqrt(length / gravity)
    formula, run = run_search({"L": length, "g": gravity}, period, seed=seed, max_time=600)
    assert str(formula) == "2*pi*sqrt(L/g)"
    assert formula.predict({"L": [3.0], "g": [5.0]}) == pytest.approx([2 * np.pi * np.sqrt(0.6)])
    assert (formula.size, run.stop) == (8, Stop.SOLVED)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("unit", "size"), [(1.0, 3), (1.496e11, 5)])
def test_keplers_law_is_recovered_in_any_unit(seed, unit, size):
    axis = np.array([0.387, 0.723, 1.0, 1.524, 5.203, 9.537, 19.19, 30.07])
    formula, _ = run_search({"a": axis * unit}, axis**1.5, seed=seed)
    assert str(formula).endswith("a**1.5")
    assert formula.size == size


def test_nonlinear_parameter_is_fitted_to_full_precision():
    time = np.linspace(0, 60, 40)
    formula, _ = run_search({"t": time}, 3.5 * np.exp(-0.0427 * time) + 20)
    assert str(formula) == "3.5*exp(-0.0427*t) + 20"


def test_pure_noise_yields_a_constant():
    rng = np.random.default_rng(0)
    formula, _ = run_search(rng.random((300, 4)), rng.normal(size=300), max_evaluations=50_000)
    assert formula.size == 1


def test_three_relevant_columns_are_selected_from_five_hundred():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 500))
    target = x[:, 17] * x[:, 230] + np.sin(x[:, 411]) + rng.normal(0, 0.05, 500)
    formula, _ = run_search(x, target, max_evaluations=100_000)
    assert [feature.name for feature in formula.features] == ["x17", "x230", "x411"]


@settings(max_examples=25)
@given(
    st.integers(0, 1000),
    st.integers(1, 70),
    st.sets(st.sampled_from(list(OPS_BY_NAME)), min_size=1),
)
def test_front_respects_limits_and_is_finite_inside_input_ranges(seed, max_size, functions):
    x, y = generate_irregular_data(seed)
    formula, _ = run_search(
        x, y, max_size=max_size, functions=functions, max_evaluations=6000, loss="squared"
    )
    corners = np.array(list(itertools.product(*zip(x.min(0), x.max(0), strict=True))))
    points = np.r_[corners, np.random.default_rng(0).uniform(x.min(0), x.max(0), (2000, 3))]
    structural_ops = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.SQUARE, Op.CUBE, Op.SQRT, Op.POW}
    for model in formula.front:
        assert model.size <= max_size
        assert model.singularities or np.isfinite(model.predict(points)).all()
        assert model.rmse == pytest.approx(np.sqrt(np.mean((model.predict(x) - y) ** 2)), rel=1e-5)
        used_ops = {n.op for n in tree.iter_nodes(model.expression) if isinstance(n, tree.Call)}
        assert used_ops <= structural_ops | {OPS_BY_NAME[name] for name in functions}
    for smaller, larger in itertools.pairwise(formula.front):
        assert smaller.size < larger.size
        assert smaller.rmse > larger.rmse or larger is formula  # which may be shrunk


@pytest.mark.parametrize("seed", range(3))
def test_formula_extrapolates_to_zero_just_outside_training_range(seed):
    rng = np.random.default_rng(0)
    strain = rng.integers(1, 300, 150) * 1.0
    y = np.log(strain + 0.5) + rng.normal(0, 0.05, 150)
    formula, _ = run_search({"s": strain}, y, seed=seed)
    assert formula.predict({"s": [0.0]})[0] == pytest.approx(np.log(0.5), abs=0.2)


@pytest.mark.parametrize(
    ("values", "may_be_zero"),
    [
        (np.repeat(np.arange(14.0, 600, 8), 2), True),
        (np.repeat(np.arange(40.0, 600, 20), [3, *[1] * 27]), False),
        (np.repeat(np.arange(50.0, 600, 8), 2), False),
        (np.geomspace(4, 9000, 150).round(), False),
        (np.linspace(9, 600, 150), False),
    ],
)
def test_only_a_rounded_and_evenly_spread_column_near_zero_may_reach_it(values, may_be_zero):
    for sign in (1, -1):
        inputs = build_run({"x": sign * values}, np.arange(len(values)) + 0.5).problem.inputs
        assert (0 in inputs.boxes[1][0]) == may_be_zero


def test_keyboard_interrupt_returns_best_formula_so_far():
    def raise_interrupt(progress):
        if progress.evaluations > 5000:
            raise KeyboardInterrupt

    x, y = generate_irregular_data(0)
    formula, run = run_search(x, y, raise_interrupt, max_time=600)
    assert run.stop == Stop.INTERRUPTED
    assert formula.rmse < 0.9 * y.std()


def test_score_does_not_depend_on_parameter_name():
    x = np.linspace(1, 5, 30)
    y = 2.3 * x + 1.7 + np.random.default_rng(0).normal(0, 0.1, 30)
    models = [
        bharal.SymbolicRegressor(template=f"{name}*x0 + b", max_evaluations=2000).fit(x[:, None], y)
        for name in ("cost", "unit_cost")
    ]
    assert models[0].formula_.score == models[1].formula_.score
