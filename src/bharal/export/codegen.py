"""Code generation that several languages share: identifiers, level keys, signatures and SymPy."""

import json
import math
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

lazy import sympy

from bharal.data.conversion import as_table
from bharal.data.levels import MISSING_TOKENS, index_levels
from bharal.data.schema import Feature, Input, Schema, read_level_codes
from bharal.data.table import DATE, HOURS, MINUTES, PERCENT, SECONDS, find_name
from bharal.expression.primitives import PRIMITIVES, Op, Precedence
from bharal.expression.tree import Expression, fold, list_variables
from bharal.models.dynamics.model import System
from bharal.models.formula.model import Formula, Lookup
from bharal.models.logic import gates
from bharal.models.logic.gates import Prefix, Token

# The default name of each primitive that prints as a call.
FUNCTION_NAMES = {
    op: primitive.format_string.partition("(")[0]
    for op, primitive in PRIMITIVES.items()
    if primitive.precedence == Precedence.ATOM
}
# The gates that NumPy and Verilog write alike, with ~ & | ^ on single bits.
BITWISE_FORMATS = {
    "and": "({0} & {1})",
    "or": "({0} | {1})",
    "xor": "({0} ^ {1})",
    "majority": "({0} & {1} | {2} & ({0} | {1}))",
}

_MAX_IDENTIFIER_LENGTH = 50
_MAX_OPERAND_LENGTH = 80  # characters; a longer operand of a gate is assigned to a wire
_CONVERSIONS = {
    DATE: "in days since 1970-01-01",
    PERCENT: "a share: 50% is 0.5",
    HOURS: "in hours: 8:30 is 8.5",
    MINUTES: "in minutes: 8:30 is 8.5",
    SECONDS: "in seconds",
}
_ASCII_LOWERCASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def create_identifiers(names: Iterable[str], reserved: Collection[str]) -> list[str]:
    """Return distinct ASCII identifiers for `names`, avoiding `reserved`. Valid names are kept."""
    pairs = [(name, _sanitize_name(name)) for name in names]
    valid_names = {name for name, stem in pairs if name == stem} - {*reserved}
    used, identifiers = {*reserved, *valid_names}, []
    for name, stem in pairs:
        identifier, suffix = stem, 1
        while name not in valid_names and identifier in used:
            identifier = f"{stem}_{(suffix := suffix + 1)}"
        valid_names.discard(name)
        used.add(identifier)
        identifiers.append(identifier)
    return identifiers


def _sanitize_name(name: str) -> str:
    ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    stem = "_".join(re.findall(r"[A-Za-z0-9]+", ascii_name))[:_MAX_IDENTIFIER_LENGTH].rstrip("_")
    return stem if stem[:1].isalpha() else f"x{stem}"


def quote_for_comment(name: str) -> str:
    """Return `name` in quotes, as one line of ASCII that cannot end a comment."""
    text = json.dumps(name)
    return text.replace("*/", "*\\/").replace("/*", "/\\u002a").replace("??", "?\\u003f")


def describe_model(model: Any) -> list[str]:
    """Return comment lines with the target of `model`, and the columns that need conversion."""
    pairs = ((feature, describe_conversion(model.schema, feature)) for feature in model.features)
    lines = [f"{quote_for_comment(feature.name)} is {text}." for feature, text in pairs if text]
    return [f"Predicts {quote_for_comment(model.target)}.", *lines]


def join_lines(lines: Iterable[str], indent: int) -> str:
    """Return `lines` as a block, each indented by `indent` spaces and ended by a newline."""
    return "".join(f"{' ' * indent}{line}\n" for line in lines)


class Argument(NamedTuple):
    """An argument of an exported function: a number, or a level of `category`."""

    identifier: str
    name: str
    category: Feature | None


class LevelLookup(NamedTuple):
    """A local variable that is looked up in the array `table` by the level in `argument`."""

    identifier: str
    table: str
    argument: str
    category: Feature
    values: list[float]


class Signature(NamedTuple):
    """The arguments of a formula as a C or MATLAB function, in column order.

    A category that a constant varies by is one argument. Any other is passed as its indicators.
    """

    arguments: list[Argument]
    lookups: list[LevelLookup]
    variables: dict[int, str]  # the identifier for each variable of the formula's expression

    @classmethod
    def from_formula(cls, model: Formula, name_all: Callable[[list[str]], list[str]]) -> Signature:
        """Return the signature of `model`. `name_all` converts names to distinct identifiers."""
        inputs = {index: model.inputs[index] for index in list_variables(model.expression)}
        categories = {lookup.feature for lookup in model.lookups}
        passed: dict[Feature | int, str] = {}  # each argument's name, by its category or input
        for feature in model.features:
            if feature in categories:
                passed[feature] = feature.name
            else:
                passed |= {i: x.name for i, x in inputs.items() if x.feature == feature}
        local = {
            index: source.constant if isinstance(source, Lookup) else source.name
            for index, source in inputs.items()
            if index not in passed
        }
        table_names = [f"{name}_table" for name in local.values()]
        remaining = iter(name_all([*passed.values(), *local.values(), *table_names]))
        identifiers = {key: next(remaining) for key in (*passed, *local)}
        arguments = [
            Argument(identifiers[key], name, None if isinstance(key, int) else key)
            for key, name in passed.items()
        ]
        lookups = []
        for i, table in zip(local, remaining, strict=True):
            feature, values = inputs[i].feature, list_level_values(inputs[i])
            argument = identifiers[feature]
            lookups.append(LevelLookup(identifiers[i], table, argument, feature, values))
        return cls(arguments, lookups, {index: identifiers[index] for index in inputs})


def write_gates(
    formulas: Sequence[Prefix],
    steps: Sequence[Prefix],
    leaves: Sequence[str],
    gate_formats: Mapping[str, str],
    wire_format: str,
) -> tuple[list[tuple[str, str]], list[str]]:
    """Return each wire with its Boolean expression, and an expression for each of `formulas`.

    `leaves` are the texts of the constants 0 and 1, and then of the inputs. A subexpression gets a
    wire if it is one of `steps`, is long, or occurs twice in its gate's format.
    """
    wires: list[tuple[str, str]] = []

    def assign_wire(value: str) -> str:
        wires.append((wire_format.format(len(wires)), value))
        return wires[-1][0]

    def on_gate(name: str, args: list[str]) -> str:
        for index, arg in enumerate(args):
            is_repeated = gate_formats[name].count(f"{{{index}}}") > 1 and " " in arg
            if is_repeated or len(arg) > _MAX_OPERAND_LENGTH:
                args[index] = assign_wire(arg)
        return gate_formats[name].format(*args)

    texts: dict[Token, str] = {"0": leaves[0], "1": leaves[1]}
    texts.update(enumerate(leaves[2:]))
    for index, step in enumerate(steps, len(leaves) - 2):
        texts[index] = assign_wire(gates.fold(step, texts.__getitem__, on_gate))
    return wires, [gates.fold(prefix, texts.__getitem__, on_gate) for prefix in formulas]


def write_rates(
    model: System,
    write_expression: Callable[[Expression, Mapping[int, str]], str],
    element_format: str,
    first_index: int,
) -> tuple[list[str], list[tuple[str, str]], list[str]]:
    """Return comment lines, the named shared terms, and the rates, over the arrays `x` and `u`.

    `x` has the hidden states last, and `u` has the constants that vary by run last.
    `element_format` takes an array's name and an index, which counts from `first_index`.
    """
    (equations, names), state_count = model.equations(), len(model.rates)
    indices, column_count = range(len(model.variables)), state_count + len(model.inputs)
    states = [index for index in indices if index % column_count < state_count]
    inputs = [index for index in indices if index % column_count >= state_count]
    inputs += range(len(indices), len(indices) + len(model.run_constants))
    variables = {
        index: element_format.format(array, element)
        for array, group in (("x", states), ("u", inputs))
        for element, index in enumerate(group, first_index)
    }
    result = "next value" if model.discrete else f"derivative by {quote_for_comment(model.time)}"
    comments = [f"Gives each state's {result}."]
    comments += [f"{text} is {quote_for_comment(names[i])}." for i, text in variables.items()]
    for index, start in enumerate(model.hidden.values(), len(model.measured_states)):
        comments.append(f"{variables[index]} is not measured. Its typical start is {start:.6g}.")
    for index, values in enumerate(model.run_constants.values(), len(indices)):
        for run, value in values.items():
            comments.append(f"{variables[index]} is {value!r} in the run {quote_for_comment(run)}.")
    variables |= {index: names[index] for index in range(len(variables), len(names))}
    texts = [(left, write_expression(tree, variables)) for left, tree in equations]
    return comments, texts[state_count:], [text for _, text in texts[:state_count]]


def fold_ascii_case(text: str) -> str:
    """Return `text` with only its ASCII letters in lower case."""
    return text.translate(_ASCII_LOWERCASE)


class LevelKeys(NamedTuple):
    """The lookup keys of a feature's levels, for a language that can only trim and lower text.

    A cell's key is its trimmed text in lower case; or unchanged, if that is in `case_sensitive`.
    """

    case_sensitive: list[str]
    by_level: list[list[str]]
    missing: list[str]  # the keys that denote a missing value

    @classmethod
    def from_feature(cls, feature: Feature) -> LevelKeys:
        """Return each spelling that loading a file may give a level, such as `3.0` or `true`."""
        levels = [level.strip() for level in feature.levels or ()]
        case_sensitive = [key for key, n in Counter(map(str.lower, levels)).items() if n > 1]
        codes: dict[str, int] = {}
        for key, code in index_levels(levels).items():
            # SQLite lowers only ASCII letters, and macOS may write decomposed accents.
            spellings = [key, *map(fold_ascii_case, (levels[code], key.upper(), key.title()))]
            spellings.append(unicodedata.normalize("NFD", key))
            spellings += [f"{key}.0"] * key.removeprefix("-").isdecimal()
            codes |= dict.fromkeys(spellings, code)
        for code, level in enumerate(levels):
            codes[level if level.lower() in case_sensitive else level.lower()] = code
        by_level: list[list[str]] = [[] for _ in levels]
        for key, code in codes.items():
            by_level[code].append(key)
        return cls(case_sensitive, by_level, [key for key in MISSING_TOKENS if key not in codes])

    def list_keys(self, codes: tuple[int, ...] | None = None) -> list[str]:
        """Return the keys of the levels with `codes`, or of all levels."""
        groups = self.by_level if codes is None else [self.by_level[code] for code in codes]
        return [key for keys in groups for key in keys]

    def map_values(self, values: list[float]) -> dict[str, float]:
        """Return a dict from each key to its level's entry in `values`."""
        return {key: x for keys, x in zip(self.by_level, values, strict=True) for key in keys}


def list_level_values(source: Input | Lookup) -> list[float]:
    """Return the value of `source` at each level of its feature; empty if that is numeric."""
    if isinstance(source, Lookup):
        return list(source.values)
    return [float(code == source.level) for code in range(len(source.feature.levels or ()))]


def get_unit(schema: Schema, feature: Feature) -> str:
    """Return the unit beside the numbers of `feature` in the training file, or `DATE`."""
    return dict(schema.reading.units).get(feature.name, "") if schema.reading else ""


def describe_conversion(schema: Schema, feature: Feature) -> str | None:
    """Return what the column `feature` must hold, if that differs from the training file's text."""
    return _CONVERSIONS.get(get_unit(schema, feature))


def convert_formula(model: Formula, levels: Mapping[str, Any]) -> Any:
    """Return `model` in SymPy, with numbers substituted for the categories fixed in `levels`."""
    categories = {f.name: f for f in model.schema.features if f.levels is not None}
    codes, inputs = {}, model.inputs
    for name, level in levels.items():
        feature = categories[find_name(name, categories)]
        codes[feature.name] = read_level_codes(as_table({feature.name: [level]}), feature)[0]

    def on_number(value: float) -> Any:
        if value == math.pi:
            return sympy.pi
        is_integer = value.is_integer() and abs(value) < 1e6
        return sympy.Integer(int(value)) if is_integer else sympy.Float(value)

    def on_variable(index: int) -> Any:
        source = inputs[index]
        if source.feature.name in codes and (values := list_level_values(source)):
            return on_number(values[codes[source.feature.name]])
        return sympy.Symbol(source.name)

    return fold(model.expression, on_number, on_variable, _apply_op)


def convert_for_printing(expression: Expression, names: Mapping[int, str]) -> Any:
    """Return `expression` in SymPy, with numbers as symbols so that none is rounded or folded."""

    def on_number(value: float) -> Any:
        symbol = sympy.Symbol(repr(abs(value)))
        return -symbol if value < 0 else symbol

    def on_call(op: Op, args: list[Any]) -> Any:
        with sympy.evaluate(PRIMITIVES[op].precedence != Precedence.ATOM):
            return _apply_op(op, args)

    return fold(expression, on_number, lambda index: sympy.Symbol(names[index]), on_call)


def _apply_op(op: Op, args: list[Any]) -> Any:
    return PRIMITIVES[op].sympy(sympy, *args)
