import math

import numpy as np
import pytest

from bharal.data.table import Table
from bharal.dynamics.prior import RatePrior
from bharal.expression.normal_form import get_signature, normalize
from bharal.expression.parser import parse_expression
from bharal.formula.regression import RegressionSearch
from bharal.formula.scoring.description_length import fit_program
from bharal.inference.program import compile_normal_form


def parse_terms(text):
    return normalize(parse_expression(text, ["x", "y"]))


@pytest.fixture(scope="module")
def search():
    x, y, target = np.random.default_rng(0).uniform([[0.5], [-1], [0]], 2, (3, 40))
    return RegressionSearch(Table({"x": x, "y": y}, 40), "rate", target)


@pytest.mark.parametrize("text", ["2*x", "3 - 2*x*y + 4*y**3", "2*x/(3 + x) - 5*sin(y)"])
def test_rate_costs_what_the_same_formula_does(search, text):
    terms, run = parse_terms(text), search._run
    fit = fit_program(compile_normal_form(terms), run.problem.sample, run.prior, max_steps=0)
    expected = fit.score["structure_cost"]
    assert RatePrior(search).compute_rate_cost(terms, ()) == pytest.approx(expected)


def test_shared_term_costs_as_a_variable_and_undefined_term_is_forbidden(search):
    prior, terms = RatePrior(search), parse_terms("2*x**2*y")
    expected = prior.compute_rate_cost(parse_terms("2*x"), ())
    assert prior.compute_rate_cost(terms, {*map(get_signature, terms)}) == expected
    assert prior.compute_rate_cost(parse_terms("2*sqrt(y)"), ()) == math.inf
