"""Parsing of logic expressions and equations into a circuit. The text is never executed."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from bharal.data.schema import Feature, Schema
from bharal.errors import InputError, make_unknown_name_error
from bharal.expression.tree import MAX_DEPTH
from bharal.models.logic.gates import GATES, Netlist, Prefix, Token
from bharal.models.logic.model import Circuit

MAX_TEXT_LENGTH = 20_000
MAX_INPUT_COUNT = 20  # since every row of the truth table is generated
MAX_CELL_COUNT = 2**27  # those rows, times the inputs and the equations

_LEXEME = re.compile(r"`(?:[^`]|``)+`|\w+|&&|\|\||[^\s]|\n")
_OPERATORS = {"|": "or", "||": "or", "∨": "or", "^": "xor", "⊕": "xor"}  # noqa: RUF001
_OPERATORS |= {"&": "and", "&&": "and", "∧": "and", "~": "not", "!": "not", "¬": "not"}
_PRECEDENCES = {"or": 1, "xor": 2, "and": 3}
_CONSTANTS = {"0": "0", "1": "1", "false": "0", "true": "1"}
_TERMINATORS = (";", "\n", "")
_INDEX_LIST = re.compile(r"(?:[Σ∑Π∏]\s*)?([mMdD])\s*\(([\d\s,]*)\)", re.ASCII)
_FUNCTION_HEAD = re.compile(r"\s*(\w+)\s*(?:\(([\w\s,]*)\)\s*)?=")


class _Lexeme(NamedTuple):
    text: str
    offset: int

    @property
    def gate(self) -> str | None:
        """The gate that it denotes, as an operator or by name."""
        return _OPERATORS.get(self.text, self.text.lower() if self.text.lower() in GATES else None)

    @property
    def name(self) -> str | None:
        """The input or equation that it names."""
        if len(self.text) > 2 and self.text[0] == "`":
            return self.text[1:-1].replace("``", "`")
        is_reserved = self.gate or self.text.lower() in _CONSTANTS
        return self.text if self.text.isidentifier() and not is_reserved else None


_Tokens = list[Token | _Lexeme]  # a formula in prefix order, with a lexeme for each name


def parse_circuit(text: str, outputs: Sequence[str] = ()) -> Circuit:
    """Parse `text`: an expression, or equations separated by `;` or newlines.

    `outputs` defaults to the equations that no later equation uses.
    """
    if len(text) > MAX_TEXT_LENGTH:
        raise InputError(f"An expression may have at most {MAX_TEXT_LENGTH:,} characters.")
    equations = _CircuitParser(text).parse_equations()
    tokens = (token for formula in equations.values() for token in formula)
    used_names = dict.fromkeys(token.name for token in tokens if isinstance(token, _Lexeme))
    if not (inputs := [name for name in used_names if name and name not in equations]):
        raise InputError("The expression has no input. Write it as in a&b | ~c.")
    indices = {name: index for index, name in enumerate([*inputs, *equations])}
    if len(inputs) > MAX_INPUT_COUNT or len(indices) << len(inputs) > MAX_CELL_COUNT:
        raise InputError(
            f"With {len(inputs)} inputs and {len(equations)} equation(s), the truth table is past "
            f"the limit of {MAX_INPUT_COUNT} inputs or {MAX_CELL_COUNT:,} cells. Split the "
            "expression, or list the rows that matter in a file."
        )
    outputs = [*dict.fromkeys(outputs or (name for name in equations if name not in used_names))]
    for name in outputs:
        if name not in equations:
            raise make_unknown_name_error("equation", name, equations)
    prefixes: list[Prefix] = [
        tuple(indices[str(x.name)] if isinstance(x, _Lexeme) else x for x in formula)
        for formula in equations.values()
    ]
    netlist = Netlist.from_formulas(len(inputs), prefixes, [(indices[name],) for name in outputs])
    steps, formulas = netlist.sort_by_output().as_steps()
    schema = Schema(tuple(Feature(name, None, 0.0, 1.0) for name in inputs), True)
    return Circuit(formulas, schema, tuple(outputs), len(outputs) == 1, True, steps)


def parse_minterms(text: str, outputs: Sequence[str] = ()) -> tuple[dict[str, Any], Any] | None:
    """Return the input and output columns of `text` such as `f(a,b,c) = m(1,3) + d(0)`, or None.

    `m` lists the rows that are 1, `M` those that are 0, and `d` the don't-cares, which are NaN.
    The first input is the highest bit of a row's number.
    """
    head = _FUNCTION_HEAD.match(text[:MAX_TEXT_LENGTH])
    body = text[head.end() if head else 0 :].strip()
    if len(text) > MAX_TEXT_LENGTH or not _INDEX_LIST.match(body):
        return None
    lists = _INDEX_LIST.findall(body)
    rows = {kind.replace("D", "d"): re.findall(r"\d+", indices) for kind, indices in lists}
    has_one_kind = len(rows) == len(lists) and ("m" in rows) != ("M" in rows)
    if _INDEX_LIST.sub("", body).strip("+*·. ") or not has_one_kind:
        raise InputError(
            f"Cannot read {text[:200]!r}. Write one function, as in m(1,3,7) + d(0,2)."
        )
    # Nine digits are already past the last row, so a longer number need not be converted.
    indices = {kind: [int(x.lstrip("0")[:9] or 0) for x in items] for kind, items in rows.items()}
    last = max(max(items, default=0) for items in indices.values())
    names = re.findall(r"\w+", head[2] or "") if head else []
    input_count = len(names) or max(last.bit_length(), 1)
    if input_count > MAX_INPUT_COUNT or last >> input_count:
        limit = min(input_count, MAX_INPUT_COUNT)
        raise InputError(
            f"A list may have at most {MAX_INPUT_COUNT} inputs, and one of {limit} has only the "
            f"rows 0 to {2**limit - 1:,}."
        )
    output = head[1] if head else "y"
    names = names or [name for name in "abcdefghijklmnopqrstu" if name != output][:input_count]
    if len({*names, output}) <= len(names):
        raise InputError(f"Each input and the output need a name of their own in {text[:200]!r}.")
    for name in {*outputs} - {output}:
        raise make_unknown_name_error("equation", name, [output])
    listed, dont_cares = indices.get("m", indices.get("M", [])), indices.get("d", [])
    for row in {*listed} & {*dont_cares}:
        raise InputError(f"Row {row} is listed both with a value and as a don't-care.")
    values, numbers = np.full(2**input_count, float("M" in rows)), np.arange(2**input_count)
    values[listed], values[dont_cares] = "m" in rows, np.nan
    inputs = {name: numbers >> (input_count - 1 - index) & 1 for index, name in enumerate(names)}
    return inputs, {output: values}


class _CircuitParser:
    """A precedence-climbing parser."""

    def __init__(self, text: str) -> None:
        self.text = text
        lexemes = [_Lexeme(match[0], match.start()) for match in _LEXEME.finditer(text)]
        self.stack = [_Lexeme("", len(text)), *reversed(lexemes)]  # the next lexeme is on top

    def parse_equations(self) -> dict[str, _Tokens]:
        equations: dict[str, _Tokens] = {}
        seen: set[str | None] = set()
        while self.stack[-1].text:
            if self.stack[-1].text in _TERMINATORS:
                self.stack.pop()
                continue
            if name := self.stack[-1].name if self.stack[-2].text == "=" else None:
                del self.stack[-2:]
            formula = self._parse_expression(1, 0)
            if self.stack[-1].text not in _TERMINATORS:
                self._raise_syntax_error(self.stack[-1], "an operator")
            seen |= {token.name for token in formula if isinstance(token, _Lexeme)}
            if name in seen:
                raise InputError(
                    f"{name!r} is defined twice, or read before it is defined. Give each equation "
                    "a name of its own, and put it before those that read it."
                )
            if name is None and (equations or any(x.text not in _TERMINATORS for x in self.stack)):
                raise InputError("Each of several equations needs a name, as in s = a^b; c = a&b.")
            if name is None:
                name = next(x for x in ("y", *map("y{}".format, range(len(seen)))) if x not in seen)
            equations[name] = formula
            seen.add(name)
        return equations

    def _parse_expression(self, min_precedence: int, depth: int) -> _Tokens:
        gates: _Tokens = []
        operands = self._parse_operand(depth)
        while _PRECEDENCES.get(gate := self._get_lookahead().gate or "", 0) >= min_precedence:
            self.stack.pop()
            gates.append(gate)
            operands += self._parse_expression(_PRECEDENCES[gate] + 1, depth + 1)
        return [*reversed(gates), *operands]

    def _parse_operand(self, depth: int) -> _Tokens:
        if depth > MAX_DEPTH:
            raise InputError(f"The expression is nested over {MAX_DEPTH} deep.")
        if (lexeme := self._pop_lexeme()).name:
            if self.stack[-1].text == "(":
                raise make_unknown_name_error("gate", lexeme.name, GATES)
            return [lexeme]
        if lexeme.text.lower() in _CONSTANTS:
            return [_CONSTANTS[lexeme.text.lower()]]
        if lexeme.gate == "not":
            return ["not", *self._parse_operand(depth + 1)]
        if lexeme.text == "(":
            return self._parse_arguments(1, depth)
        if not (lexeme.gate and lexeme.text.isalpha()):
            self._raise_syntax_error(lexeme, "a name")
        self._require_lexeme("(")
        return [lexeme.gate, *self._parse_arguments(GATES[lexeme.gate].arity, depth)]

    def _parse_arguments(self, argument_count: int, depth: int) -> _Tokens:
        tokens = []
        for delimiter in "," * (argument_count - 1) + ")":
            tokens += self._parse_expression(1, depth + 1)
            self._require_lexeme(delimiter)
        return tokens

    def _get_lookahead(self) -> _Lexeme:
        """Return the next lexeme. A line that starts with an operator continues the last one."""
        if next(x for x in reversed(self.stack) if x.text != "\n").gate in _PRECEDENCES:
            self.stack.append(self._pop_lexeme())
        return self.stack[-1]

    def _pop_lexeme(self) -> _Lexeme:
        """Consume the next lexeme of an incomplete expression, where a newline is whitespace."""
        while self.stack[-1].text == "\n":
            self.stack.pop()
        return self.stack.pop() if self.stack[-1].text else self.stack[-1]

    def _require_lexeme(self, expected: str) -> None:
        if (lexeme := self._pop_lexeme()).text != expected:
            self._raise_syntax_error(lexeme, repr(expected))

    def _raise_syntax_error(self, lexeme: _Lexeme, expected: str) -> NoReturn:
        actual = f"{lexeme.text[:30]!r} at character {lexeme.offset + 1}"
        raise InputError(
            f"Cannot read the expression {self.text[:200]!r}: expected {expected}, but found "
            f"{actual if lexeme.text else 'its end'}. "
            "Write ~ for not, & for and, | for or and ^ for xor."
        )
