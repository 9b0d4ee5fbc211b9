"""Sparse regression over the library of products, alone and inside the search."""

import numpy as np
import pytest

import bharal
from bharal.data.table import Table
from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.formula.config import SparseConfig
from bharal.formula.options import FormulaSettings
from bharal.formula.regression_run import RegressionRun
from bharal.formula.search.sparse.engine import SparseEngine, Trial
from bharal.formula.search.sparse.library import ProductLibrary
from bharal.formula.search.sparse.splits import Outer
from bharal.formula.target import Target
from bharal.inference.program import decode_program


def draw_columns(names, low=-2, high=2, row_count=300, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.uniform(low, high, row_count) for name in names}


def evaluate(text, columns):
    return eval(text, vars(np) | columns)


def run_trials(text, columns, numbers, **options):
    """Return the formulas of consecutive trials on one island."""
    y = evaluate(text, columns)
    table = Table(columns, len(y))
    run = RegressionRun(table, table, Target("y", y), FormulaSettings(**options))
    engine, trial = SparseEngine(run.problem, 0), Trial(0)
    for number in numbers:
        trial = trial.create_successor(number)
        while not trial.is_finished:
            trial, program = engine.run_round(trial)
            yield from [] if program is None else [decode_program(program)]


SUM, QUOTIENT, SPLITS = [0], [2], [1, 4, 5, 7, 8, 10]  # trial numbers


@pytest.mark.parametrize(
    ("text", "low", "numbers"),
    [
        ("1.3*a*b*sin(c) - 0.7*exp(b)/a + 2.1*cos(a*c) + 4", -2, SUM),
        ("(0.4*a*b - 1.5*a + 2.5*b + 1)/(1 + 0.2*(a**2 + b**2))", -2, QUOTIENT),
        ("-sqrt(3*a/b + 0.5*c**2 + 1.7*a*b*c)", 0.2, SPLITS),
        ("1/(2.2*a*b + 0.3*log(c) + 5/a + 4)", 0.2, SPLITS),
        ("3*exp(0.4*a*b - 0.9*c/a + sin(b))", 0.2, SPLITS),
        ("log(1.5*a*b + 0.3*c**2/a + 2)", 0.2, SPLITS),
        ("c**2/sqrt(0.7*a + 1.9*a*b + 3.1/b)", 0.2, SPLITS),
        ("c**3 - 1/c + sqrt(0.3*a/b + 0.2*b)", 0.2, SUM + SPLITS),
    ],
)
@np.errstate(invalid="ignore")
def test_each_relation_is_recovered_by_its_trials(text, low, numbers):
    new_columns = draw_columns("abc", low, seed=1)
    expected = evaluate(text, new_columns)
    assert any(
        np.abs(trees.evaluate(expression, [*new_columns.values()]) / expected - 1).max() < 1e-8
        for expression in run_trials(text, draw_columns("abc", low), numbers)
    )


@pytest.mark.parametrize("outer", Outer)
def test_outer_function_is_inverted_with_its_derivative(outer):
    x = np.linspace(0.3, 2.5, 9) + (outer == Outer.LOG)
    y = trees.evaluate(outer.apply(trees.Variable(0)), [x])
    arguments, derivatives = outer.invert(y)
    assert arguments == pytest.approx(x)
    assert derivatives == pytest.approx(np.abs(outer.invert(y + 1e-7)[0] - x) / 1e-7, rel=1e-4)


def test_trial_uses_only_the_allowed_functions():
    columns = draw_columns("ab", 0.2)
    expressions = run_trials(
        "a*sin(b) + log(a)", columns, SUM + SPLITS[:2], functions="add,mul,exp"
    )
    ops = {getattr(node, "op", None) for x in expressions for node in trees.iter_nodes(x)}
    assert Op.EXP in ops
    assert not ops & {Op.SIN, Op.COS, Op.LOG}


@np.errstate(all="ignore")
def test_screening_matches_one_regression_for_each_product():
    config = SparseConfig(term_count=30, multiplier_count=6, screened_count=10)
    columns, rng = (
        dict(enumerate(draw_columns("ab", 0.2, 3, 40).values())),
        np.random.default_rng(1),
    )
    library = ProductLibrary(columns, dict(config.op_costs), config)
    basis, target, weights = rng.normal(size=(2, 40)), rng.normal(size=40), rng.uniform(1, 2, 40)

    def compute_length(term):
        design = np.vstack([basis, library.evaluate([term])]) * weights
        residual_sum = np.linalg.lstsq(design.T, target * weights)[1][0]
        return 20 * np.log(residual_sum) + library.compute_costs([term])[0]

    products = [left + right for left in library.terms[:6] for right in library.terms]
    screened = library.screen([], basis, target, weights, np.arange(40))
    expected = sorted(map(compute_length, products))[:10]
    assert sorted(map(compute_length, screened)) == pytest.approx(expected)


@np.errstate(all="ignore")
def test_screening_of_targets_matches_forward_selection_for_each():
    config, rng = SparseConfig(term_count=30, screened_term_count=3), np.random.default_rng(1)
    columns = dict(enumerate(draw_columns("ab", 0.2, 3, 40).values()))
    library = ProductLibrary(columns, dict(config.op_costs), config)
    values, costs = library.evaluate(library.terms), library.compute_costs(library.terms)
    targets = rng.normal(size=(4, 3)) @ values[[2, 5, 9]] + rng.normal(0, 0.1, (4, 40))
    weights = rng.uniform(1, 2, (4, 40))

    def select_forward(target, weight):
        def compute_length(subset):
            residual_sum = np.linalg.lstsq((values[subset] * weight).T, target * weight)[1][0]
            return 20 * np.log(residual_sum) + costs[subset].sum() - np.log(weight).sum()

        subset = []
        for _ in range(3):
            larger = ([*subset, index] for index in range(len(values)) if index not in subset)
            subset = min(larger, key=compute_length)
            yield compute_length(subset)

    expected = [min(select_forward(*pair)) for pair in zip(targets, weights, strict=True)]
    assert library.screen_targets(targets, weights, np.arange(40)) == pytest.approx(expected)


@np.errstate(all="ignore")
def test_library_has_each_monomial_of_three_inputs_once():
    config, columns = SparseConfig(), dict(enumerate(draw_columns("abcd", 0.5).values()))
    library = ProductLibrary(columns, dict(config.op_costs), config)
    values = library.evaluate(library.terms)
    for exponents in [(1, -1, -1, 0), (0, 2, 1, -1), (1, 1, 0, 1), (2, 0, 0, 0)]:
        monomial = np.prod([columns[i] ** power for i, power in enumerate(exponents)], axis=0)
        assert np.isclose(values, monomial).all(axis=1).sum() == 1


def test_search_finds_a_sum_of_products_and_ratios_among_many_inputs():
    text = "2*x3*x17 - 0.8*x8/x20 + 1.5*x1*x2/x9 - 2.4*x11 + 1.1*x5*x6*x23"
    columns = draw_columns([f"x{index}" for index in range(24)])
    model = bharal.SymbolicRegressor(max_evaluations=1_200_000)
    formula = model.fit(columns, evaluate(text, columns)).formula_
    new_columns = draw_columns(columns, seed=1)
    assert formula.predict(new_columns) == pytest.approx(evaluate(text, new_columns), rel=1e-8)
    assert formula.size <= 31
