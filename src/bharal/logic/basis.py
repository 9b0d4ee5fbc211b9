"""The search's own operations, and their translation into the user's gates.

A formula has negation only at its leaves, where it costs no literal. A gate's input may be tied to
0 or 1, so `nand(a, 1)` is NOT and `majority(a, b, 0)` is AND.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import accumulate
from typing import Any, NamedTuple

from bharal.models.logic.gates import Prefix, Token
from bharal.runtime.kernels.jit import jitable

_TOKENS: tuple[Token, ...] = ("and", "or", "xor", "majority", "if", "0", "1")  # by `Opcode`
_INVERTERS = ("not",), ("nand", "1"), ("nor", "0"), ("xor", "1"), ("xnor", "0"), ("if", "0", "1")


class Opcode(IntEnum):
    """The code of a formula node. A leaf's is LEAF + 2*input, plus one if it is negated."""

    AND = 0
    OR = 1
    XOR = 2
    MAJORITY = 3
    IF = 4
    FALSE = 5
    TRUE = 6
    LEAF = 7


class Basis(NamedTuple):
    """The operations that the gates give without repeating a literal, in `Opcode` order."""

    has_and: bool
    has_or: bool
    has_xor: bool
    has_majority: bool
    has_if: bool
    has_not: bool

    @classmethod
    def from_gates(cls, gates: frozenset[str]) -> Basis:
        """Return the basis of `gates`. With NOT, either of AND and OR gives the other."""
        has_not = find_inverter(gates) is not None
        has_both = bool(gates & {"nand", "nor", "majority", "if"})
        has_both |= has_not and bool(gates & {"and", "or"})
        has_and, has_or = has_both or "and" in gates, has_both or "or" in gates
        has_xor = bool(gates & {"xor", "xnor"})
        return cls(has_and, has_or, has_xor, "majority" in gates, "if" in gates, has_not)


def find_inverter(gates: frozenset[str]) -> Prefix | None:
    """Return the one of `gates` that inverts, and the constants that follow its argument."""
    return next((inverter for inverter in _INVERTERS if inverter[0] in gates), None)


@jitable
def get_arity(code: int) -> int:
    """Return the number of arguments of the opcode `code`."""
    if code <= Opcode.XOR:
        return 2
    return 3 if code <= Opcode.IF else 0


def to_prefix(codes: Sequence[int]) -> list[Token]:
    """Return the opcodes `codes` as the tokens that a model file stores."""
    tokens: list[Token] = []
    for code in codes:
        leaf, is_negated = divmod(code - Opcode.LEAF, 2)
        tokens += [_TOKENS[code]] if leaf < 0 else ["not", leaf] if is_negated else [leaf]
    return tokens


def from_prefix(tokens: Sequence[Token]) -> list[int]:
    """Invert `to_prefix`. Raise ValueError unless `tokens` are exactly one formula."""
    codes = [
        Opcode.LEAF + 2 * token + (previous == "not")
        if type(token) is int and token >= 0
        else _TOKENS.index(token)
        for previous, token in zip([None, *tokens], tokens, strict=False)
        if token != "not"
    ]
    open_argument_counts = [*accumulate((get_arity(code) - 1 for code in codes), initial=1)]
    if open_argument_counts.index(0) != len(codes) or to_prefix(codes) != [*tokens]:
        raise ValueError("the tokens are not one formula")
    return codes


def map_formula(codes: Sequence[int], gates: frozenset[str]) -> Prefix:
    """Rewrite the opcodes `codes`, in prefix order, as a formula that uses only `gates`."""
    inverter = find_inverter(gates)

    def negate(tree: Any) -> Any:
        return inverter and (inverter[0], tree, *inverter[1:])

    stack: list[tuple[Any, Any]] = []  # each subformula, and its negation
    for code in reversed(codes):
        args = [stack.pop() for _ in range(get_arity(code))]
        if code >= Opcode.LEAF:
            leaf, is_negated = divmod(code - Opcode.LEAF, 2)
            stack.append((negate(leaf), leaf) if is_negated else (leaf, negate(leaf)))
        elif code >= Opcode.FALSE:
            stack.append(("1", "0") if code == Opcode.TRUE else ("0", "1"))
        elif code <= Opcode.XOR and (constants := [arg for arg in args if arg[0] in ("0", "1")]):
            constant, other = constants[0], args[args[0] is constants[0]]  # constant folding
            if code == Opcode.XOR:
                stack.append(other[::-1] if constant[0] == "1" else other)
            else:
                stack.append(other if (constant[0] == "1") == (code == Opcode.AND) else constant)
        elif code <= Opcode.OR:
            positive = _map_and_or(code, args[0], args[1], gates)
            negative = _map_and_or(1 - code, args[0][::-1], args[1][::-1], gates)
            stack.append((positive or negate(negative), negative or negate(positive)))
        elif code == Opcode.XOR and "xnor" in gates:
            operands = args[0][0], args[1][0]
            negative = ("xnor", *operands)
            stack.append((("xor", *operands) if "xor" in gates else negate(negative), negative))
        else:
            positive = (_TOKENS[code], *(arg[0] for arg in args))
            stack.append((positive, negate(positive)))
    return _flatten_tree(stack[0][0])


def _map_and_or(code: int, a: Any, b: Any, gates: frozenset[str]) -> Any:
    """Return AND or OR of the (formula, negation) pairs `a` and `b` as one of `gates`, or None."""
    name, dual, constant = ("and", "nor", "0") if code == Opcode.AND else ("or", "nand", "1")
    forms = [(name, a[0], b[0]), (dual, a[1], b[1]), ("majority", a[0], b[0], constant)]
    multiplexer = ("if", a[0], b[0], "0") if code == Opcode.AND else ("if", a[0], "1", b[0])
    return next((form for form in (*forms, multiplexer) if form[0] in gates), None)


def _flatten_tree(root: Any) -> Prefix:
    tokens, pending = [], [root]
    while pending:
        tree = pending.pop()
        tokens.append(tree[0] if isinstance(tree, tuple) else tree)
        pending += tree[:0:-1] if isinstance(tree, tuple) else ()
    return tuple(tokens)
