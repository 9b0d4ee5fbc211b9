import numpy as np
import pytest
from problems import build_run

from bharal.expression import normal_form
from bharal.expression.parser import parse_expression
from bharal.expression.primitives import Op
from bharal.expression.printer import format_expression
from bharal.expression.simplifier import (
    build_sum,
    build_term,
    expand_terms,
    generate_rewrites,
    negate_product,
)
from bharal.expression.tree import Variable, call, evaluate
from bharal.formula.selection.simplification import simplify_expression


@pytest.mark.parametrize("exponent", [-0.09, 0.09, 2.0])
@pytest.mark.parametrize("coefficient", [2.6e38, 3.0, 2.6e-38])
def test_logarithm_rewrites_neither_overflow_nor_underflow(coefficient, exponent):
    inside = call(Op.MUL, coefficient, call(Op.POW, Variable(0), exponent))
    rewrites = list(generate_rewrites(normal_form.normalize(call(Op.LOG, inside)), None))
    assert rewrites
    for terms in rewrites:
        for base, _ in (factor for product in terms for factor in product):
            assert all(0 < value < np.inf for _, value in base.args[0])


@pytest.mark.parametrize(("sign", "expected"), [("-", "a/(1 + exp(b))"), ("+", "a/(1 + exp(-b))")])
def test_shifted_tanh_is_rewritten_as_a_logistic(sign, expected):
    a, b = np.random.default_rng(0).uniform(1, 3, (2, 20))
    problem = build_run({"a": a, "b": b}, a + b).problem
    simplified, _ = simplify_expression(
        parse_expression(f"0.5*a {sign} 0.5*a*tanh(0.5*b)", ["a", "b"]), problem
    )
    assert format_expression(simplified, "ab".__getitem__) == expected


@pytest.mark.parametrize(
    ("text", "term_count"),
    [
        ("2*x*(1 - x/7)*(y - 3)", 4),
        ("x*y/(2 + x) - 3*(x - y)", 3),
        ("(1 + 2*x)/(3 + y)", 1),
        ("0", 0),
    ],
)
def test_expansion_gives_the_expected_term_count_and_preserves_values(text, term_count):
    expression = parse_expression(text, ["x", "y"])
    columns = np.random.default_rng(0).uniform(1, 2, (2, 5))
    terms = expand_terms(expression)
    assert len(terms) == term_count
    rebuilt = build_sum(build_term(value, product) for product, value in terms.items())
    assert evaluate(rebuilt, columns) == pytest.approx(evaluate(expression, columns))


def test_signature_ignores_the_magnitudes_of_constants():
    def get_signature(text):
        [product] = expand_terms(parse_expression(text, ["x", "y"]))
        return normal_form.get_signature(product)

    assert (
        get_signature("3*x/(2 + x)") == get_signature("x/(0.5*x + 7)") != get_signature("x/(2 + y)")
    )
    assert get_signature("x/(2 + x)") != get_signature("x/(x - 2)")


def test_negation_moves_to_the_first_factor_but_not_into_an_atom():
    atom = call(Op.MUL, 2.0, Variable(0))
    product = call(Op.DIV, atom, Variable(1))
    assert negate_product(product) == call(Op.DIV, call(Op.MUL, -2.0, Variable(0)), Variable(1))
    assert negate_product(product, [atom]) == call(Op.DIV, call(Op.NEG, atom), Variable(1))
