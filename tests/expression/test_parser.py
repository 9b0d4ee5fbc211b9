import numpy as np
import pytest

from bharal import InputError
from bharal.expression import tree as expression
from bharal.expression.parser import parse_expression


@pytest.mark.parametrize("signs", ["+-", "*/"])
@pytest.mark.parametrize("operand_count", [65, 200, 2000])
def test_bisected_sum_or_product_preserves_signs(signs, operand_count):
    rng = np.random.default_rng(operand_count)
    values, inverted = (
        rng.uniform(1, 1.1, operand_count),
        np.r_[0, rng.integers(2, size=operand_count - 1)],
    )
    text = "".join(f" {signs[sign]} (1.0*x{i} - 0.0)**1" for i, sign in enumerate(inverted))
    tree = parse_expression(text[2:], [f"x{i}" for i in range(operand_count)])
    powers = 1 - 2 * inverted
    expected = values @ powers if signs == "+-" else np.prod(values**powers)
    assert expression.evaluate(tree, values) == pytest.approx(expected, rel=1e-10)
    assert expression.is_within_limits(tree, 10 * operand_count)


@pytest.mark.parametrize(
    "text", ["x+" * 40_000 + "x", "-" * 300 + "x", "x+x*(" * 120 + "x" + ")" * 120], ids=len
)
def test_parser_rejects_expression_over_depth_limit(text):
    with pytest.raises(InputError, match="nested"):
        parse_expression(text, ["x"])


@pytest.mark.parametrize(("operator", "expected"), [("+", 5000), ("-", -4998), ("*", 1), ("/", 1)])
def test_operand_limit_is_exact_and_applies_to_each_group(operator, expected):
    text = operator.join("x" * 5000)
    assert expression.evaluate(parse_expression(text, ["x"]), np.ones(1)) == expected
    grouped = parse_expression(f"x + ({text}) + ({text})", ["x"])
    assert expression.evaluate(grouped, np.ones(1)) == 1 + 2 * expected
    with pytest.raises(InputError, match="more than 5,000 operands"):
        parse_expression(f"sin({text}{operator}x)", ["x"])
