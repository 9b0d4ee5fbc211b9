import naive
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal.expression import tree as trees
from bharal.expression.parser import parse_expression
from bharal.formula import interval_verification

BOX = {
    0: (np.float64(0), np.float64(3)),
    1: (np.float64(-2), np.float64(-0.5)),
    2: (np.float64(-1), np.float64(1)),
}
GRID = np.array(
    np.meshgrid(
        *(np.linspace(*BOX[i], point_count) for i, point_count in enumerate((60, 5, 5))),
        indexing="ij",
    )
)


@settings(max_examples=200)
@given(naive.generate_expressions(max_leaves=5), st.sampled_from([1, -1]))
def test_proven_properties_hold_on_a_grid(tree, direction):
    with np.errstate(all="ignore"):
        values = trees.evaluate(tree, GRID) + 0 * GRID[0]
    if interval_verification.is_bounded(tree, BOX, -5, 5):
        assert np.abs(values).max() <= 5 + 1e-9
        assert (
            not interval_verification.is_monotonic(tree, BOX, 0, direction)
            or (direction * np.diff(values, axis=0) > -1e-9).all()
        )


@pytest.mark.parametrize(
    "text",
    [
        "x/(0.1 + x)",
        "sqrt(x)",
        "x**2/(1 + x**2)",
        "1/(1 + exp(2 - 5*x))",
        "x*exp(-x/4)",
        "max(x, 1) - y*x",
    ],
)
def test_increasing_functions_are_proven_increasing_and_not_decreasing(text):
    tree = parse_expression(text, "xyz")
    assert interval_verification.is_monotonic(tree, BOX, 0, 1)
    assert not interval_verification.is_monotonic(tree, BOX, 0, -1)
