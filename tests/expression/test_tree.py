import naive
import numpy as np
import pytest
from hypothesis import given

from bharal.expression import tree as expression
from bharal.expression.primitives import PRIMITIVES, Op

COLUMNS = np.random.default_rng(0).uniform([[0.2], [-2], [-0.9]], [[3], [-0.5], [0.9]], (3, 20))


@given(naive.generate_expressions((Op.ADD, Op.SUB, Op.MUL, Op.SIN, Op.TANH, Op.SQUARE, Op.ATAN)))
def test_gradient_matches_finite_differences(tree):
    parametric = naive.convert_literals_to_parameters(tree)
    _, derivatives = expression.compute_gradient(parametric, COLUMNS)
    for parameter in expression.list_parameters(parametric):
        up, down = (
            expression.evaluate(naive.perturb_parameter(parametric, parameter.name, step), COLUMNS)
            for step in (1e-6, -1e-6)
        )
        np.testing.assert_allclose(
            *np.broadcast_arrays(derivatives[parameter.name], (up - down) / 2e-6), 1e-4, 1e-4
        )


@pytest.mark.parametrize("op", Op)
def test_sympy_primitive_matches_numpy(op):
    import sympy

    args = [0.3, 0.8][: PRIMITIVES[op].arity]
    value = PRIMITIVES[op].sympy(sympy, *map(sympy.Float, args))
    assert float(value) == pytest.approx(PRIMITIVES[op].numpy(*args))
