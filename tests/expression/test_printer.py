import naive
import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from bharal.expression import tree as expression
from bharal.expression.parser import parse_expression
from bharal.expression.primitives import Op
from bharal.expression.printer import format_expression, format_number

COLUMNS = np.random.default_rng(0).uniform([[0.2], [-2], [-0.9]], [[3], [-0.5], [0.9]], (3, 20))


def format_tree(tree):
    return format_expression(tree, "xyz".__getitem__)


def parse_tree(text):
    return parse_expression(text, "xyz")


@given(naive.generate_expressions())
def test_printed_text_preserves_value_and_node_count(tree):
    assume(all(n.op != Op.NEG or not isinstance(n.args[0], float) for n in list_calls(tree)))
    reparsed = parse_tree(format_tree(tree))
    np.testing.assert_allclose(
        naive.evaluate_tree(reparsed, COLUMNS), naive.evaluate_tree(tree, COLUMNS), 1e-9
    )
    assert len(list(expression.iter_nodes(reparsed))) == expression.count_nodes(tree)


def list_calls(tree):
    return [node for node in expression.iter_nodes(tree) if isinstance(node, expression.Call)]


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_format_number_round_trips(value):
    assert float(format_number(value)) == value
