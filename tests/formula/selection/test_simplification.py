from functools import cache

import naive
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from problems import build_run, build_template, fit_template

from bharal.expression import normal_form
from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.expression.printer import format_expression
from bharal.expression.simplifier import build_sum, remove_identities
from bharal.formula import interval_verification
from bharal.formula.scoring.description_length import fit_program
from bharal.formula.selection.fitted_parameters import FittedParameters
from bharal.formula.selection.simplification import simplify_expression
from bharal.inference.program import ParameterRole, compile_normal_form, decode_program

COLUMNS = np.random.default_rng(0).uniform([[0.2], [-2], [-0.9]], [[3], [-0.5], [0.9]], (3, 20))
BOX = {i: (column.min(), column.max()) for i, column in enumerate(COLUMNS)}


@cache
def get_run():
    return build_run(dict(zip("xyz", COLUMNS, strict=True)), np.arange(20.0), loss="squared")


def is_moderate(tree):
    return all(
        interval_verification.is_bounded(node, BOX, -1e4, 1e4) for node in trees.iter_nodes(tree)
    )


@settings(max_examples=300)
@given(naive.generate_expressions())
def test_normal_form_program_and_simplified_form_preserve_values(tree):
    assume(is_moderate(tree))
    expected = naive.evaluate_tree(tree, COLUMNS)
    program = compile_normal_form(normal_form.normalize(tree))
    for other in (decode_program(program), simplify_expression(tree, get_run().problem)[0]):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(
                trees.evaluate(other, COLUMNS) + 0 * expected, expected, 1e-6, 1e-6
            )
    program["roles"] = ParameterRole.FIXED
    result = fit_program(program, get_run().problem.sample, get_run().prior)
    np.testing.assert_allclose(result.predicted, expected[get_run().problem.order], 1e-6, 1e-6)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x + x + 0*y", "2*x"),
        ("x*sqrt(x)", "x**1.5"),
        ("2*(3*x*(y/4))/x", "1.5*y"),
        ("2*(1/(4*x + 2))", "0.5/(0.5 + x)"),
        ("1 + -2*x", "1 - 2*x"),
        ("2*(x - y)", "2*(x - y)"),
        ("cos(-x) - sin(-2*y)", "cos(x) + sin(2*y)"),
        ("sqrt(z*z)", "sqrt(z**2)"),
        ("7.1/(1 + 0.3/x)", "7.1*x/(0.3 + x)"),
        ("3*exp(-x/370)", "3*exp(-x/370)"),
        ("7/(1 + exp(9/1.7)*exp(-x/1.7))", "7/(1 + exp((9 - x)/1.7))"),
        ("7/(1 + x**1.3/2.2**1.3)", "7/(1 + (x/2.2)**1.3)"),
        ("5*exp(-(x/0.7 - 2/0.7)**2)", "5*exp(-((x - 2)/0.7)**2)"),
        ("sin(2*pi*x/1.3) + sin(4*pi*x/1.3)", "sin(2*pi*x/1.3) + sin(4*pi*x/1.3)"),
        ("exp(2*log(x) + 1)", "2.718*x**2"),
        ("sin(2*x*y + 1.570796326794898)", "cos(2*x*y)"),
        (
            "sin(x - pi/2) + cos(y + pi/2) + cos(z + 3.141592653589795)",
            "-cos(x) - sin(y) - cos(z)",
        ),
        ("sin(x + 1.57)", "sin(x + 1.57)"),
        ("0.5*x*(1 + sin(2*(y - z) + pi/2))", "x*cos(y - z)**2"),
        ("0.5 - 0.5*cos(2*x)", "sin(x)**2"),
        ("y - y*sin(x)**2", "y*cos(x)**2"),
        ("1 - cos(x)", "1 - cos(x)"),
        ("sqrt(x)*sqrt(1 + z)*sqrt(tanh(x*y*y))", "sqrt(x*(1 + z)*tanh(x*y**2))"),
        ("y*exp(z)/(sqrt(x)*sqrt(1 + z))", "y*exp(z)/sqrt(x*(1 + z))"),
        ("sqrt(x)/sqrt(1 + z)", "sqrt(x/(1 + z))"),
        ("1/sqrt((x - y)**-2)", "x - y"),
        ("1/sqrt((y + z*z/2)**-2)", "-(y + 0.5*z**2)"),
        ("1/sqrt((x + y)**-2)", "sqrt((x + y)**2)"),
        ("0.9999999999999978*y*x**-1.9e-15", "y"),
    ],
)
def test_expression_is_simplified_to_its_conventional_form(before, after):
    simplified = simplify_expression(build_template(before, get_run().problem), get_run().problem)[
        0
    ]
    rounded = trees.replace_parameters(
        simplified, lambda parameter: float(f"{parameter.value:.4g}")
    )
    assert format_expression(rounded, "xyz".__getitem__) == after


@pytest.mark.parametrize("options", [{"functions": "add,mul,sin"}, {"nesting": {"exp": "cos"}}])
def test_rewriting_introduces_no_excluded_function(options):
    problem = build_run({"x": COLUMNS[0]}, np.arange(20.0), **options).problem
    simplified = simplify_expression(build_template("exp(sin(x + pi/2))", problem), problem)[0]
    assert "cos" not in format_expression(simplified, str)


def test_root_of_a_square_is_kept_if_one_row_changes_sign():
    x = np.r_[np.linspace(1, 2, 999), 0.9999]
    problem = build_run({"x": x}, x, loss="squared").problem
    simplified = simplify_expression(build_template("sqrt((x - 0.99995)**2)", problem), problem)[0]
    assert trees.evaluate(simplified, [x]).min() > 0


def test_parameters_within_rounding_error_of_0_and_1_are_removed():
    values = {"a": 0.9999999999999978, "b": -1.9e-15, "c": 2.5000000000000013, "d": 1e-15}
    text = "a*y*x**b*c + d"
    result = fit_template(text, get_run(), steps=0, **values)
    tree = build_template(text, get_run().problem, **values)
    tree = trees.replace_parameters(
        tree, lambda parameter: parameter._replace(kind=trees.ParameterKind.GENERATED)
    )
    parameters = FittedParameters(tree, result)
    assert [*map(parameters.is_fixed, trees.list_parameters(tree))] == [True, True, False, False]
    simplified = remove_identities(
        trees.replace_parameters(tree, lambda parameter: parameters.get_unrounded(parameter).value)
    )
    assert format_expression(simplified, "xyz".__getitem__) == "y*2.5 + 1e-15"


@pytest.mark.parametrize("text", ["sin(x + sqrt(-1))", "cos(x + log(-2))"])
def test_nan_phase_is_left_unchanged(text):
    assert trees.list_variables(
        simplify_expression(build_template(text, get_run().problem), get_run().problem)[0]
    ) == [0]


EXTREME_VALUES = st.sampled_from([5e-324, -1e-310, 1e-200, 1e200, 1.7e308, np.inf, np.nan, 3.0])


@settings(max_examples=300)
@given(naive.generate_expressions(), naive.generate_expressions(), EXTREME_VALUES, EXTREME_VALUES)
def test_simplification_terminates_for_tied_extreme_coefficients(first, second, inner, outer):
    terms = (trees.call(Op.MUL, inner, term) for term in (first, second, trees.Variable(0)))
    tree = trees.call(Op.MUL, outer, build_sum(terms))
    assert set(trees.list_variables(simplify_expression(tree, get_run().problem)[0])) <= {0, 1, 2}
