"""The score test, against NumPy's least squares."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import build_run

from bharal.expression.normal_form import normalize
from bharal.expression.parser import parse_expression
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.formula.search.map_elites.builder import load_program, make_call
from bharal.formula.search.map_elites.engine import MapElitesEngine
from bharal.formula.search.map_elites.score_test import build_basis, estimate_gain
from bharal.gep import evaluator
from bharal.inference.estimation import compute_cost, initialize_fit
from bharal.inference.program import compile_normal_form
from bharal.inference.workspace import FitContext


def parse_program(text):
    return compile_normal_form(normalize(parse_expression(text, ["a", "b"])))


def apply_primitive(op, vectors):
    a, b, out = vectors
    out[:] = PRIMITIVES[op].numpy(*(a, b)[: PRIMITIVES[op].arity])[: len(out)]


def apply_chain_rule(rule_index, vectors):
    a, b, value, adjoint, out = (vector[: len(vectors[-1])] for vector in vectors)
    derivatives = [derivative for op in Op for derivative in PRIMITIVES[op].derivatives]
    out += adjoint * derivatives[rule_index](a, b, value)


def as_records(value):
    """Return `value` with record fields that read as attributes, as they do in a kernel."""
    if isinstance(value, tuple):
        return type(value)(*map(as_records, value))
    if isinstance(value, np.void):
        return value.base.view(np.recarray)[0]
    return value.view(np.recarray) if getattr(value, "dtype", np.dtype(int)).names else value


@settings(max_examples=10)
@given(seed=st.integers(0, 1000), include_input_powers=st.booleans())
def test_gain_equals_that_of_one_more_column_in_a_linear_fit(seed, include_input_powers):
    rng = np.random.default_rng(seed)
    run = build_run(dict(zip("ab", rng.uniform(1, 3, (2, 40)), strict=True)), rng.normal(size=40))
    context = MapElitesEngine(run.problem, run.prior).get_context()
    data, parent = context.screening_data, parse_program("0.7*a**1.3 + 0.2*exp(0.4*b)")
    fit = as_records(FitContext(parent, data, context.workspace))
    mutation = as_records(context.mutation)
    mutation.state.row_count = 40

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(evaluator, "_apply_primitive", apply_primitive)  # to run as plain Python
        patch.setattr(evaluator, "_apply_chain_rule", apply_chain_rule)
        patch.setattr(evaluator, "_get_operand", evaluator._get_operand.py_func)
        assert initialize_fit(fit)
        compute_cost(fit)
        old = load_program(mutation.builder, fit.nodes, None)
        factor = load_program(mutation.builder, as_records(parse_program("cos(2*a*b)")), None)
        new = make_call(mutation.builder, Op.MUL, old, factor)
        build_basis(fit, mutation, include_input_powers)
        gain, step = estimate_gain(fit, mutation, old, new)

    (a, b), y, precision = data.columns[:, :40], data.fields[0], data.fields[2, 0]
    first, second = 0.7 * a**1.3, 0.2 * np.exp(0.4 * b)
    predicted = first + second
    jacobian = [first, first * np.log(a), second, second * b]
    jacobian += [predicted * np.log(a), predicted * np.log(b)] * include_input_powers
    change = predicted * (np.cos(2 * a * b) - 1)
    _, old_error, *_ = np.linalg.lstsq(np.transpose(jacobian), y - predicted)
    steps, new_error, *_ = np.linalg.lstsq(np.transpose([*jacobian, change]), y - predicted)
    assert gain == pytest.approx((old_error - new_error)[0] * precision**2, rel=1e-5, abs=1e-9)
    assert step == pytest.approx(steps[-1], rel=1e-5, abs=1e-9)
