"""Insertions of library terms into a formula."""

import numpy as np
import pytest
from problems import build_run

from bharal.expression import tree as trees
from bharal.expression.normal_form import normalize
from bharal.expression.parser import parse_expression
from bharal.formula.search.sparse.engine import SparseEngine
from bharal.formula.search.sparse.insertions import InsertionSearch
from bharal.inference.program import compile_normal_form, decode_program

INPUTS = np.random.default_rng(0).uniform(1, 3, (120, 3))


def build_search(text):
    y = trees.evaluate(parse_expression(text, [*"abc"]), INPUTS.T)
    run = build_run(INPUTS, y)
    sparse = SparseEngine(run.problem, 0)
    return InsertionSearch(run.problem, run.prior, sparse, run.problem.sample), sparse, y


@pytest.mark.parametrize(
    ("law", "parent"),
    [
        ("a + sqrt(b + 0.3*a/c)", "1.1*a + sqrt(1.1*b + 0.3)"),
        ("exp(0.7*a*(1 + 0.2*sin(c)))/b", "1.1*exp(0.8*a)/b"),
    ],
)
def test_chain_finds_a_term_inside_a_function(law, parent):
    search, _, y = build_search(law)
    program = compile_normal_form(normalize(parse_expression(parent, [*"abc"])))
    variants = (decode_program(x) for seed in range(8) for x in search.run_chain(program, seed))
    assert any(trees.evaluate(x, INPUTS.T) == pytest.approx(y, rel=1e-7) for x in variants)


@np.errstate(all="ignore")  # the library tries every function of every input
def test_score_of_each_product_matches_a_regression():
    _, sparse, _ = build_search("a*sin(b*c)")
    library, (a, b, c), target = sparse.library, sparse.columns.values(), sparse.target
    multipliers, basis, weights = np.array([a / b, np.cos(c)]), np.array([a, b * c]), 1 / c
    lengths = library.score_products(multipliers, basis, target, weights, np.arange(120))

    def compute_error(*columns):
        return np.linalg.lstsq((np.vstack(columns) * weights).T, target * weights)[1][0]

    for index in range(0, len(library.terms), 97):
        term = library.terms[index : index + 1]
        errors = [compute_error(basis, x * library.evaluate(term)) for x in multipliers]
        expected = 60 * np.log(errors / compute_error(basis)) + library.compute_costs(term)
        assert lengths[:, index] == pytest.approx(expected, rel=1e-4)
