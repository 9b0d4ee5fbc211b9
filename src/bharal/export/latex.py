"""LaTeX for math mode, with amsmath.

The output is ASCII that pdfLaTeX compiles. With `keep_unicode`, names stay in Unicode, for XeLaTeX,
LuaLaTeX and MathJax.
"""

# ruff: noqa: RUF001  (the tables are of characters that look like ASCII)
import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum
from html.entities import name2codepoint
from itertools import compress
from typing import NamedTuple

from bharal.export.constant_tables import (
    ConstantEntry,
    ConstantTable,
    build_symbolic_expression,
    build_tables,
)
from bharal.expression.primitives import Op, Precedence
from bharal.expression.printer import format_number
from bharal.expression.tree import Expression, Parameter, fold, list_parameters, list_variables
from bharal.models.display import GREEK_LETTERS, get_function_name, round_to_error
from bharal.models.dynamics.model import System
from bharal.models.formula.model import Formula
from bharal.models.logic import gates
from bharal.models.logic.model import Circuit

# The functions that LaTeX has a command for.
_COMMANDS = "arccos arcsin arctan cos cosh cot csc exp ln max min sec sin sinh tan tanh".split()
_INFIX_GATES = {"and": r" \land ", "or": r" \lor ", "xor": r" \oplus "}
_MAX_ROW_COUNT = 25  # a longer table is split into panels, side by side
_MAX_COLUMN_COUNT = 6  # that fit across a page


class _Term(NamedTuple):
    text: str
    precedence: Precedence = Precedence.ATOM

    def as_operand(self, precedence: Precedence, allow_sign: bool = False) -> str:
        if self.precedence < precedence or (self.text.startswith("-") and not allow_sign):
            return rf"\left({self.text}\right)"
        return self.text


def write_formula(model: Formula, keep_unicode: bool = False) -> str:
    """Return `target = ...` with its terms in printed order, above the tables of its constants."""
    tree, features = build_symbolic_expression(model), model.schema.features
    inputs = {index: model.schema.inputs[index].name for index in list_variables(tree)}
    parameters = list_parameters(tree)
    names = [*inputs.values(), *(parameter.name for parameter in parameters), model.target]
    symbols = write_symbols(names, keep_unicode)
    categories = write_texts([feature.name for feature in features], keep_unicode)
    constants = {
        p.name: symbols[p.name] + ("" if p.by is None else f"[{categories[features[p.by].name]}]")
        for p in parameters
    }
    variables = {index: symbols[name] for index, name in inputs.items()}
    lines = [f"{symbols[model.target]} = {_write_expression(tree, variables, constants)}"]
    lines += [_write_table(x, symbols, categories, keep_unicode) for x in build_tables(model)]
    if len(lines) == 1:
        return lines[0] + "\n"
    return "\\begin{gathered}\n" + " \\\\[1ex]\n".join(lines) + "\n\\end{gathered}\n"


def write_circuit(model: Circuit, keep_unicode: bool = False) -> str:
    """Return an aligned equation for each step and each output."""
    names, equations = model.equations(model.ports)
    symbols = write_symbols([*names, *model.outputs], keep_unicode)

    # Each node gives its text, and its gate's name if that is an infix operator.
    def on_leaf(token: gates.Token) -> tuple[str, str]:
        return token if isinstance(token, str) else symbols[names[token]], ""

    def on_gate(name: str, args: list[tuple[str, str]]) -> tuple[str, str]:
        if name in _INFIX_GATES:
            operands = (text if infix in ("", name) else f"({text})" for text, infix in args)
            return _INFIX_GATES[name].join(operands), name
        arguments = ", ".join(text for text, _ in args)
        if name == "not":
            return rf"\overline{{{arguments}}}", ""
        return rf"\operatorname{{{name}}}({arguments})", ""

    texts = [(symbols[name], gates.fold(prefix, on_leaf, on_gate)[0]) for name, prefix in equations]
    return _align_equations(texts)


def write_system(model: System, keep_unicode: bool = False) -> str:
    """Return an aligned equation for each rate and each shared term."""
    equations, names = model.equations()
    column_count = len(model.rates) + len(model.inputs)
    names = [*names[:column_count], *names[len(model.variables) :], model.time]
    *symbols, time = map(write_symbols(names, keep_unicode).__getitem__, names)
    columns, terms = symbols[:column_count], symbols[column_count:]
    if model.discrete:
        left_sides = [f"{x}[n+1]" for x in columns]
        offsets = [f"-{lag}" if lag else "" for lag in range(model.lags + 1)]
        columns = [f"{x}[n{offset}]" for offset in offsets for x in columns]
    else:
        left_sides = [_write_derivative(x, time, 1) for x in columns]
    for name, (base, order) in model.derivatives.items():
        index, symbol = model.states.index(name), columns[model.states.index(base)]
        columns[index] = _write_derivative(symbol, time, order, is_factor=True)
        left_sides[index] = _write_derivative(symbol, time, order + 1)
    variables = dict(enumerate(columns + terms))
    right_sides = [_write_expression(tree, variables) for _, tree in equations]
    left_sides = left_sides[: len(model.rates)] + terms[len(model.run_constants) :]
    is_printed = [not model.is_definition(state) for state in model.rates] + [True] * len(
        model.shared
    )
    return _align_equations([*compress(zip(left_sides, right_sides, strict=True), is_printed)])


def _write_derivative(symbol: str, time: str, order: int, is_factor: bool = False) -> str:
    power = f"^{{{order}}}" if order > 1 else ""
    bottom = f"{{{time}}}{power}" if power else time  # `time` may have a superscript
    fraction = rf"\frac{{\mathrm{{d}}{power}{symbol}}}{{\mathrm{{d}}{bottom}}}"
    return rf"\left({fraction}\right)" if is_factor else fraction


def _align_equations(equations: list[tuple[str, str]]) -> str:
    body = " \\\\\n".join(f"{left} &= {right}" for left, right in equations)
    return f"\\begin{{aligned}}\n{body}\n\\end{{aligned}}\n"


def _write_expression(
    tree: Expression, variables: Mapping[int, str], constants: Mapping[str, str] | None = None
) -> str:
    def on_parameter(parameter: Parameter) -> _Term:
        return _Term(constants[parameter.name]) if constants else _write_number(parameter.value)

    def on_variable(index: int) -> _Term:
        has_superscript = "{}^" in variables[index]  # so that a power of m² is in parentheses
        return _Term(variables[index], Precedence.POWER if has_superscript else Precedence.ATOM)

    return fold(tree, _write_number, on_variable, _write_call, on_parameter).text


def _write_table(
    table: ConstantTable, symbols: dict[str, str], categories: dict[str, str], keep_unicode: bool
) -> str:
    if table.category is None:
        rows = [[f"{symbols[name]} = {_write_entry(row[0])}"] for name, row in table.rows.items()]
        header, alignments = [], "l"
    else:
        levels = write_texts(table.rows, keep_unicode)
        rows = [[levels[level], *map(_write_entry, row)] for level, row in table.rows.items()]
        header = [categories[table.category], *(symbols[name] for name in table.constants)]
        alignments = "l" + "r" * len(table.constants)
    max_panel_count = max(_MAX_COLUMN_COUNT // len(alignments), 1)
    panel_count = min(math.ceil(len(rows) / _MAX_ROW_COUNT), max_panel_count)
    height = math.ceil(len(rows) / panel_count)
    lines = [" & ".join(cell for row in rows[i::height] for cell in row) for i in range(height)]
    head = " & ".join(header * panel_count) + " \\\\ \\hline\n" if header else ""
    columns, body = "|".join([alignments] * panel_count), " \\\\\n".join(lines)
    return f"\\begin{{array}}{{{columns}}}\n{head}{body}\n\\end{{array}}"


def _write_entry(entry: ConstantEntry) -> str:
    value, error, exponent = round_to_error(entry.value, entry.error)
    text = rf"{value} \pm {error}" if error else value
    if exponent:
        text = (f"({text})" if error else text) + rf" \cdot 10^{{{exponent}}}"
    if not math.isfinite(entry.error):
        return rf"{text} \text{{ (not determined)}}"
    if entry.full_value is None:
        return text
    return rf"{text} \text{{ (in full: }} {_write_number(entry.full_value).text} \text{{)}}"


def _write_number(value: float) -> _Term:
    if value == math.pi:
        return _Term(r"\pi")
    digits, _, power = format_number(value).partition("e")
    return _Term(rf"{digits} \cdot 10^{{{power}}}", Precedence.PRODUCT) if power else _Term(digits)


def _write_call(op: Op, args: list[_Term]) -> _Term:
    a, b = args[0], args[-1]
    right = b.as_operand(Precedence.PRODUCT)
    match op:
        case Op.ADD | Op.SUB:
            return _Term(f"{a.text} {'+' if op == Op.ADD else '-'} {right}", Precedence.SUM)
        case Op.MUL:
            left = a.as_operand(Precedence.PRODUCT, allow_sign=True)
            # Side by side, two numbers would read as one, and a number and a fraction as a sum.
            if re.match(r"\d|\\frac", right):
                return _Term(rf"{left} \cdot {right}", Precedence.PRODUCT)
            space = r"\," if r"\text" in left + right else " "
            return _Term(left + space + right, Precedence.PRODUCT)
        case Op.DIV:
            return _Term(rf"\frac{{{a.text}}}{{{b.text}}}", Precedence.PRODUCT)
        case Op.NEG:
            return _Term(f"-{right}", Precedence.PRODUCT)
        case Op.SQUARE | Op.CUBE | Op.POW:
            power = {Op.SQUARE: "2", Op.CUBE: "3"}.get(op, b.text)
            return _Term(f"{a.as_operand(Precedence.ATOM)}^{{{power}}}", Precedence.POWER)
        case Op.SQRT:
            return _Term(rf"\sqrt{{{a.text}}}", Precedence.POWER)
        case Op.ABS:
            return _Term(rf"\left|{a.text}\right|")
    name, arguments = get_function_name(op), ", ".join(arg.text for arg in args)
    command = rf"\{name}" if name in _COMMANDS else rf"\operatorname{{{name}}}"
    return _Term(rf"{command}{{\left({arguments} \right)}}", Precedence.POWER)


class _Mode(Enum):
    """How a run of characters is set. The value is its format string."""

    TEXT = r"\text{{{}}}"
    MATH = "{}"
    SUPERSCRIPT = "{{}}^{{{}}}"
    SUBSCRIPT = "{{}}_{{{}}}"


class _Fragment(NamedTuple):
    mode: _Mode
    source: str


def _parse_table(text: str) -> dict[str, str]:
    """Return a dict from words that are each a character followed by its replacement."""
    return {word[0]: word[1:] for word in unicodedata.normalize("NFC", text).split()}


_ESCAPES = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_GREEK_COMMANDS = {chr(name2codepoint[name]): name for name in [*GREEK_LETTERS, "pi", "Pi"]}
_MATH_COMMANDS = _GREEK_COMMANDS | _parse_table("""
    ςvarsigma ϑvartheta ϕphi ϵepsilon ϱvarrho ϖvarpi ΥUpsilon ∆Delta ∂partial ∇nabla ∞infty ℏhbar
    ℓell ±pm ∓mp ×times ÷div ·cdot ⋅cdot •bullet ≤leq ≥geq ≠neq ≈approx ≡equiv ∼sim ∝propto √surd
    ∑Sigma ∫smallint ∈in ⊥perp ∥parallel ⊙odot ⊕oplus ¬neg ∧land ∨lor →rightarrow ←leftarrow
    ↑uparrow ↓downarrow ↔leftrightarrow ⟨langle ⟩rangle †dagger
""")
_SUPERSCRIPT_COMMANDS = _parse_table("°circ ′prime")
_TEXT_COMMANDS = _parse_table("""
    ßss æae ÆAE œoe ŒOE øo ØO łl ŁL ıi £pounds €texteuro ¥textyen ¢textcent ‰textperthousand
    –textendash —textemdash ‘textquoteleft ’textquoteright “textquotedblleft ”textquotedblright
    ¡textexclamdown ¿textquestiondown
""")
# ASCII for the characters that the default fonts lack: Greek that looks like Latin, and Cyrillic.
_TRANSLITERATIONS = _parse_table("""
    ΑA ΒB ΕE ΖZ ΗH ΙI ΚK ΜM ΝN ΟO ΡP ΤT ΧX οo −- ‐- ー- ⁄/ đd ĐD ðdh ÐDh þth ÞTh «" »" „"
""")
_CYRILLIC = _parse_table("""
    аa бb вv гg ґg дd ђdj еe єye жzh зz иi іi йy јj кk лl љlj мm нn њnj оo пp рr сs тt ћc уu фf
    хkh цts чch џdzh шsh щshch ъ" ыy ь' эe юyu яya
""")
_TRANSLITERATIONS |= _CYRILLIC | {key.upper(): text.title() for key, text in _CYRILLIC.items()}
# The command for each combining mark. The default fonts have no ogonek, so a cedilla replaces it.
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0326\u0327\u0328",
        "`'^~=u.\"rHvdccc",
        strict=True,
    )
)
_SCRIPT_MODES = {"<super>": _Mode.SUPERSCRIPT, "<sub>": _Mode.SUBSCRIPT}
_SYLLABLE = re.compile(r"(?:HANGUL SYLLABLE|(?:HIRAGANA|KATAKANA) LETTER(?: SMALL)?) (\w+)")
_SYMBOL = re.compile(
    rf"({'|'.join(GREEK_LETTERS)}|[A-Za-z{''.join(_GREEK_COMMANDS)}])(?:_([A-Za-z0-9]+)|([0-9]+))?"
)


def write_symbols(names: Iterable[str], keep_unicode: bool) -> dict[str, str]:
    """Return `names` as subscripted letters where those are unique, and else as text."""
    texts = write_texts(names, keep_unicode)
    symbols = {name: _write_symbol(name) for name in texts}
    symbol_counts = Counter(symbols.values())
    return {
        name: symbol if symbol and symbol_counts[symbol] == 1 else texts[name]
        for name, symbol in symbols.items()
    }


def write_texts(names: Iterable[str], keep_unicode: bool) -> dict[str, str]:
    """Return `names` as upright text. Names that would look alike show their code points."""
    texts = {name: _write_text(name, keep_unicode) for name in names}
    # TeX sets a run of spaces as one, and a space at either end cannot be seen.
    appearances = {name: _write_text(" ".join(name.split()), keep_unicode) for name in texts}
    appearance_counts = Counter(appearances.values())
    return {
        name: text if appearance_counts[appearances[name]] == 1 else _write_code_points(name)
        for name, text in texts.items()
    }


def _write_symbol(name: str) -> str | None:
    if not (match := _SYMBOL.fullmatch(name)):
        return None
    letter = _GREEK_COMMANDS.get(match[1], match[1])
    if letter == "pi":  # it would be read as the number
        return None
    letter = "\\" * (len(letter) > 1) + letter
    subscript = match[2] or match[3]
    return f"{letter}_{{{subscript}}}" if subscript else letter


def _write_text(name: str, keep_unicode: bool) -> str:
    if keep_unicode:
        visible = "".join(character if character.isprintable() else " " for character in name)
        return _join_fragments([_Fragment(_Mode.TEXT, _escape_text(visible))])
    return _join_fragments(_convert_text(unicodedata.normalize("NFC", name)))


def _write_code_points(name: str) -> str:
    """Return `name` with a code point for all but printable ASCII and single inner spaces."""
    text = re.sub(r"[^ -~]|^ | $|(?<= ) ", lambda match: _format_code_point(match[0]), name)
    return _write_text(text, keep_unicode=False)


def _format_code_point(character: str) -> str:
    return f"[U+{ord(character):04X}]"


def _escape_text(text: str) -> str:
    return "".join(_ESCAPES.get(character, character) for character in text)


def _join_fragments(fragments: list[_Fragment]) -> str:
    runs = []
    for mode, group in itertools.groupby(fragments, lambda fragment: fragment.mode):
        source = "".join(fragment.source for fragment in group)
        # An empty group prevents a ligature, which would make one dash of two hyphens.
        runs.append(mode.value.format(re.sub(r"(?<=-)(?=-)", "{}", source)))
    return runs[0] if len(runs) == 1 and fragments[0].mode is _Mode.TEXT else f"{{{''.join(runs)}}}"


def _convert_text(text: str) -> list[_Fragment]:
    fragments: list[_Fragment] = []
    for character in text:
        if character in _ACCENTS and fragments:
            mode, base = fragments[-1]
            if mode is _Mode.TEXT and len(base) == 1:  # TeX cannot stack two accents
                base = rf"\{base}" if base in ("i", "j") and character < "\u0323" else base
                fragments[-1] = _Fragment(mode, f"\\{_ACCENTS[character]}{{{base}}}")
        else:
            fragments += _convert_character(character)
    return fragments


def _convert_character(character: str) -> list[_Fragment]:
    """Return the glyph, its decomposition, a transliteration, or else its name or code point."""
    if character.isspace():
        return [_Fragment(_Mode.TEXT, " ")]
    if " " < character <= "~" or character in _TRANSLITERATIONS:
        return [_Fragment(_Mode.TEXT, _escape_text(_TRANSLITERATIONS.get(character, character)))]
    if character in _MATH_COMMANDS:  # in braces, an operator gets no space around it
        return [_Fragment(_Mode.MATH, rf"{{\{_MATH_COMMANDS[character]}}}")]
    if character in _SUPERSCRIPT_COMMANDS:
        return [_Fragment(_Mode.SUPERSCRIPT, rf"{{\{_SUPERSCRIPT_COMMANDS[character]}}}")]
    if character in _TEXT_COMMANDS:
        return [_Fragment(_Mode.TEXT, rf"{{\{_TEXT_COMMANDS[character]}}}")]
    unicode_name = unicodedata.name(character, "")
    if syllable := _SYLLABLE.fullmatch(unicode_name):
        return [_Fragment(_Mode.TEXT, syllable[1].lower())]
    if decomposition := unicodedata.decomposition(character).split():
        codes = (code for code in decomposition if not code.startswith("<"))
        fragments = _convert_text("".join(chr(int(code, 16)) for code in codes))
        if script_mode := _SCRIPT_MODES.get(decomposition[0]):
            return [_Fragment(script_mode, _join_fragments(fragments))]
        return fragments
    if unicode_name.startswith(("VARIATION SELECTOR", "ZERO WIDTH")):
        return []
    if not unicode_name or "IDEOGRAPH-" in unicode_name:
        return [_Fragment(_Mode.TEXT, _format_code_point(character))]
    short_name = re.sub(r"^\w+ (SMALL )?(LETTER|CHARACTER) ", "", unicode_name)
    return [_Fragment(_Mode.TEXT, f"[{short_name.lower()}]")]
