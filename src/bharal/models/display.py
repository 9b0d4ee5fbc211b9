"""Models for notebooks and the report: rounded values, HTML tables, and equations in MathML."""

import math
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from html import escape
from html.entities import name2codepoint
from typing import NamedTuple

from bharal.data.schema import Feature
from bharal.expression.primitives import Op, Precedence
from bharal.expression.printer import format_number
from bharal.expression.tree import Call, Expression, Parameter, count_nodes, fold
from bharal.models.formula.estimates import Estimates
from bharal.models.formula.quantities import Quantity

GREEK_LETTERS = """
alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi rho sigma tau upsilon phi
chi psi omega Gamma Delta Theta Lambda Xi Sigma Phi Psi Omega
""".split()
_MIN_RELATIVE_ERROR = 1e-10  # a smaller standard error comes from floating point, not the data
_FUNCTION_NAMES = {Op.LOG: "ln", Op.ASIN: "arcsin", Op.ACOS: "arccos", Op.ATAN: "arctan"}
_SIGNS = {Op.ADD: "+", Op.SUB: "\u2212"}
_EXPONENTS = {Op.SQUARE: "<mn>2</mn>", Op.CUBE: "<mn>3</mn>"}
_MAX_LINE_NODE_COUNT = 30  # a larger subexpression may not fit on a line


class RoundedValue(NamedTuple):
    """A value and its error, rounded to the same decimal. Both are times `10**exponent`."""

    value: str
    error: str  # empty if it is negligible or not determined
    exponent: int = 0

    def __float__(self) -> float:
        return float(f"{self.value}e{self.exponent}")


class Markup(str):
    """A table cell that is already HTML."""


def round_to_error(value: float, error: float) -> RoundedValue:
    """Round `value` as the Particle Data Group does: `error` has two digits up to 35, else one."""
    if not math.isfinite(error) or error <= _MIN_RELATIVE_ERROR * abs(value):
        digits, _, suffix = format_number(float(value)).partition("e")
        return RoundedValue(digits, "", int(suffix or 0))
    short = Decimal(f"{error:.2e}")
    quantum = short.adjusted() - (short.scaleb(-short.adjusted()) < Decimal("3.55"))
    pair = [Decimal(round(Decimal(x).scaleb(-quantum))).scaleb(quantum) for x in (value, short)]
    magnitude = max(map(abs, pair)).adjusted()
    power = 0 if -4 <= magnitude <= 5 else magnitude
    return RoundedValue(f"{pair[0].scaleb(-power):f}", f"{pair[1].scaleb(-power):f}", power)


def format_with_error(value: float, error: float) -> str:
    """Return text such as `730 ± 110` or `(6.674 ± 0.005)e-11`. A negligible `error` is omitted."""
    digits, error_digits, exponent = round_to_error(value, error)
    suffix = f"e{exponent}" if exponent else ""
    if not error_digits:
        return digits + suffix + ("" if math.isfinite(error) else " (not determined)")
    return f"({digits} ± {error_digits}){suffix}" if exponent else f"{digits} ± {error_digits}"


def format_limits(quantity: Quantity) -> str:
    """Return text such as `5.07 to 6.31`, to about the digits of the error; or "" for no limits."""
    if math.isnan(quantity.low) or not round_to_error(quantity.value, quantity.error).error:
        return ""

    def format_limit(limit: float) -> str:
        if math.isinf(limit):
            return "-∞" if limit < 0 else "∞"
        scale = min(quantity.error, abs(limit) / 3) or quantity.error
        digits, _, exponent = round_to_error(limit, scale)
        return f"{digits}e{exponent}" if exponent else digits

    return f"{format_limit(quantity.low)} to {format_limit(quantity.high)}"


def list_reported_values(estimates: Estimates) -> list[tuple[float, float]]:
    """Return each constant's value and error. The value is unrounded if the error is reported."""
    unrounded = estimates.unrounded
    return [
        (unrounded.get(name, value) if round_to_error(value, error).error else value, error)
        for name, value, error in estimates.constants
    ]


def format_constants(estimates: Estimates) -> dict[str, str]:
    """Return `value ± error` for each constant in `estimates`, by name."""
    pairs = zip(estimates.constants, list_reported_values(estimates), strict=True)
    return {constant.name: format_with_error(*pair) for constant, pair in pairs}


def sort_level_indices(levels: Sequence[str]) -> list[int]:
    """Return the indices of `levels` in natural sort order, with `s2` before `s10`."""

    def split_numbers(index: int) -> list[object]:
        pieces = re.split(r"([0-9]{1,30}(?:\.[0-9]{1,30})?)", levels[index])
        return [float(piece) if i % 2 else piece for i, piece in enumerate(pieces)]

    are_numbers = all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", level) for level in levels)
    key = (lambda index: [float(levels[index])]) if are_numbers else split_numbers
    return sorted(range(len(levels)), key=key)


def render_table(
    header: Sequence[str], rows: Iterable[Sequence[object]], marked_index: int | None = None
) -> str:
    """Return an HTML table, with the row at `marked_index` highlighted.

    Cells other than `Markup` are escaped. A column whose heading starts with `>` is right-aligned.
    """
    styles = [f"text-align:{'right' if name.startswith('>') else 'left'}" for name in header]

    def render_row(tag: str, cells: Iterable[object], is_marked: bool = False) -> str:
        texts = (cell if isinstance(cell, Markup) else escape(str(cell)) for cell in cells)
        pairs = zip(texts, styles, strict=True)
        content = "".join(f'<{tag} style="{style}">{text}</{tag}>' for text, style in pairs)
        return f'<tr class="marked">{content}</tr>' if is_marked else f"<tr>{content}</tr>"

    body = "".join(render_row("td", cells, i == marked_index) for i, cells in enumerate(rows))
    head = render_row("th", (type(name)(name.removeprefix(">")) for name in header))
    content = f"<thead>{head}</thead><tbody>{body}</tbody>"
    return f'<table class="tex2jax_ignore mathjax_ignore">{content}</table>'


class _Element(NamedTuple):
    text: str
    precedence: Precedence = Precedence.ATOM
    needs_dot: bool = False  # after another factor

    def as_operand(self, precedence: Precedence, allow_sign: bool = True) -> str:
        if self.precedence < precedence or (self.precedence == Precedence.SIGN and not allow_sign):
            return f"<mrow><mo>(</mo>{self.text}<mo>)</mo></mrow>"
        return self.text


def get_function_name(op: Op) -> str:
    """Return the name of `op` in mathematical notation, such as `ln`."""
    return _FUNCTION_NAMES.get(op, op.name.lower())


def render_equation(
    root: Expression, names: Sequence[str], target: str, features: Sequence[Feature] = ()
) -> str:
    """Return `target = root` as several `<math>` elements, between which a long equation can wrap.

    `names` are the variables' names, and `features` the columns that parameters may vary by.
    """

    def on_parameter(parameter: Parameter) -> _Element:
        symbol = render_constant_name(parameter.name)
        if parameter.by is None:
            return _Element(symbol)
        category = escape(features[parameter.by].name)
        return _Element(f"<mrow>{symbol}<mtext>[{category}]</mtext></mrow>")

    def render_pieces(node: Expression, context: Precedence, allow_sign: bool = True) -> list[str]:
        if isinstance(node, Call):
            is_sum, is_long = node.op in _SIGNS, count_nodes(node) > _MAX_LINE_NODE_COUNT
            if is_long and is_sum and context > Precedence.SUM:
                return _add_brackets("", render_pieces(node, Precedence.SUM))
            if (is_sum and context == Precedence.SUM) or (is_long and node.op == Op.MUL):
                precedence = Precedence.SUM if is_sum else Precedence.PRODUCT
                left = render_pieces(node.args[0], precedence, allow_sign)
                first, *rest = render_pieces(node.args[1], Precedence.PRODUCT, allow_sign=False)
                return [*left, f'<mo form="infix">{_SIGNS.get(node.op, "·")}</mo>{first}', *rest]
            if is_long and node.op in (Op.EXP, Op.LOG, Op.TANH):
                pieces = render_pieces(node.args[0], Precedence.SUM)
                return _add_brackets(f"<mi>{get_function_name(node.op)}</mi>", pieces)
        element = fold(
            node, _render_number, lambda i: _render_name(names[i]), _render_call, on_parameter
        )
        return [element.as_operand(context, allow_sign)]

    first, *rest = render_pieces(root, Precedence.SUM)
    pieces = (f"{_render_name(target).text}<mo>=</mo>{first}", *rest)
    return "<p>" + "<wbr>".join(f'<math displaystyle="true">{x}</math>' for x in pieces) + "</p>"


def render_constant_name(name: str) -> str:
    """Return `name` in MathML, with the digits of a name such as `c1` as a subscript."""
    if match := re.fullmatch(r"([A-Za-z])([0-9]+)", name):
        return f"<msub>{_render_name(match[1]).text}<mn>{match[2]}</mn></msub>"
    return _render_name(name).text


def _add_brackets(prefix: str, pieces: list[str]) -> list[str]:
    """Enclose `pieces` in brackets of a fixed size, since the pieces may differ in height."""
    render_bracket = '<mo stretchy="false" style="font-size:160%">{}</mo>'.format
    pieces[0] = prefix + render_bracket("[") + pieces[0]
    pieces[-1] += render_bracket("]")
    return pieces


def _render_number(value: float) -> _Element:
    if value == math.pi:
        return _Element("<mi>π</mi>")
    digits, _, exponent = format_number(value).replace("-", "\u2212").partition("e")
    text = f"<mn>{digits}</mn>"
    if exponent:
        text = f"<mrow>{text}<mo>\u00d7</mo><msup><mn>10</mn><mn>{exponent}</mn></msup></mrow>"
    precedence = Precedence.PRODUCT if exponent else Precedence.ATOM
    return _Element(text, Precedence.SIGN if value < 0 else precedence, needs_dot=True)


def _render_name(name: str) -> _Element:
    if name in GREEK_LETTERS:
        return _Element(f"<mi>{chr(name2codepoint[name])}</mi>")
    if name.isidentifier():
        text = f'<mi style="font-style:italic" mathvariant="normal">{escape(name)}</mi>'
        return _Element(text, needs_dot=len(name) > 2)
    return _Element(f"<mtext>[{escape(name)}]</mtext>", needs_dot=True)


def _render_call(op: Op, args: list[_Element]) -> _Element:
    a, b = args[0], args[-1]
    right = b.as_operand(Precedence.PRODUCT, allow_sign=False)
    match op:
        case Op.ADD | Op.SUB:
            return _Element(f"<mrow>{a.text}<mo>{_SIGNS[op]}</mo>{right}</mrow>", Precedence.SUM)
        case Op.MUL:
            separator = "<mo>·</mo>" if b.needs_dot else '<mspace width="0.25em"></mspace>'
            text = f"<mrow>{a.as_operand(Precedence.PRODUCT)}{separator}{right}</mrow>"
            is_signed = a.precedence == Precedence.SIGN
            return _Element(text, Precedence.SIGN if is_signed else Precedence.PRODUCT, a.needs_dot)
        case Op.DIV:
            return _Element(f"<mfrac>{a.text}{b.text}</mfrac>", Precedence.PRODUCT, True)
        case Op.NEG:
            return _Element(f"<mrow><mo>\u2212</mo>{right}</mrow>", Precedence.SIGN)
        case Op.SQUARE | Op.CUBE | Op.POW:
            text = f"<msup>{a.as_operand(Precedence.ATOM)}{_EXPONENTS.get(op, b.text)}</msup>"
            return _Element(text, Precedence.POWER, a.needs_dot)
        case Op.SQRT:
            return _Element(f"<msqrt>{a.text}</msqrt>", Precedence.POWER)
        case Op.ABS:
            return _Element(f"<mrow><mo>|</mo>{a.text}<mo>|</mo></mrow>")
    arguments = f"<mrow><mo>(</mo>{'<mo>,</mo>'.join(arg.text for arg in args)}<mo>)</mo></mrow>"
    return _Element(f"<mrow><mi>{get_function_name(op)}</mi>{arguments}</mrow>", Precedence.POWER)
