"""Expressions, numbers and names as text that the parser reads back."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bharal.expression.primitives import PRIMITIVES, Op, Precedence
from bharal.expression.tree import Expression, fold


def format_number(value: float) -> str:
    """Return the shortest text that parses to exactly `value`."""
    plain = repr(value).removesuffix(".0")
    scientific = np.format_float_scientific(value, trim="-", exp_digits=1).replace("+", "")
    return scientific if "e" in plain or len(scientific) + 2 < len(plain) else plain


def quote_name(name: str) -> str:
    """Return the column `name`, in backticks unless it is an identifier."""
    return name if name.isidentifier() else "`" + name.replace("`", "``") + "`"


def quote_level(level: str) -> str:
    """Return the category `level`, in double quotes if it could be mistaken for syntax."""
    is_plain = level and all(character.isalnum() or character in "_-.+/" for character in level)
    return level if is_plain else '"' + level.replace('"', '""') + '"'


def format_expression(
    root: Expression,
    get_name: Callable[[int], str],
    pi_name: str | None = "pi",
    format_strings: Mapping[Op, str] | None = None,
) -> str:
    """Return `root` in Python's notation, with only the parentheses that keep its evaluation order.

    `get_name` maps an input's index to its name. `format_strings` overrides the notation of some
    primitives, and must include any parentheses that they need.
    """

    def on_number(value: float) -> tuple[str, Precedence]:
        if pi_name and value == math.pi:
            return pi_name, Precedence.ATOM
        return format_number(value), Precedence.SIGN if value < 0 else Precedence.ATOM

    def on_call(op: Op, args: list[tuple[str, Precedence]]) -> tuple[str, Precedence]:
        if format_strings and op in format_strings:
            return format_strings[op].format(*(text for text, _ in args)), Precedence.ATOM
        outer = PRIMITIVES[op].precedence
        operands = [
            f"({text})" if needs_parentheses(outer, inner, index) else text
            for index, (text, inner) in enumerate(args)
        ]
        return PRIMITIVES[op].format_string.format(*operands), outer

    return fold(root, on_number, lambda index: (get_name(index), Precedence.ATOM), on_call)[0]


def format_with_names(root: Expression, names: Sequence[str]) -> str:
    """Return `root` over the variables `names`, with π in digits if a variable is named `pi`."""
    return format_expression(root, names.__getitem__, None if "pi" in names else "pi")


def needs_parentheses(outer: Precedence, inner: Precedence, operand_index: int) -> bool:
    """Return whether an operand of precedence `inner` needs parentheses within `outer`."""
    if outer == Precedence.ATOM:  # a function call has them already
        return False
    if operand_index == 0 and outer <= Precedence.PRODUCT:
        return inner < outer
    return inner <= outer or inner == Precedence.SIGN
