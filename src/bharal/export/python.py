"""Python source that needs only NumPy. Column names appear only inside string literals."""

from collections.abc import Iterable, Mapping
from typing import Any

from bharal.data import levels
from bharal.data.schema import Feature, Schema
from bharal.data.table import DATE
from bharal.export import codegen
from bharal.export.codegen import get_unit, list_level_values
from bharal.expression.primitives import PRIMITIVES
from bharal.expression.printer import format_expression
from bharal.expression.tree import Expression, collect_ops, list_variables
from bharal.models.dynamics.model import System
from bharal.models.formula.model import Formula
from bharal.models.logic.model import Circuit
from bharal.models.rules.conditions import Condition
from bharal.models.rules.model import Rule, RuleList
from bharal.models.storage import serialize_labels

_NUMBER_SOURCE = f'''
GAPS = {{*{[*levels.MISSING_TOKENS, "nat"]!a}}}


def number(value, unit="", decimal="."):
    """A cell as a number, or NaN for a gap."""
    text = str(value).strip().lower()
    if value is None or text in GAPS:
        return float("nan")
    if not isinstance(value, str):
        return float(value)
    scale = 100 if unit == "%" and unit in text else 1
    text = {levels.BOOLEAN_VALUES!r}.get(text, text.replace(unit.lower(), ""))
    if decimal == "," and "," in value:
        text = text.replace(".", "").replace(",", ".")
    return float(text) / scale
'''
_LEVEL_SOURCE = '''

def level(value, levels, keys):
    """The one of `levels` that a cell spells; None for a gap, and False if it is unseen."""
    text = str(value).strip()
    if value is None or (text not in levels and text.lower() in GAPS):
        return None
    key = unicodedata.normalize("NFKC", text).casefold()
    if whole := re.fullmatch(r"([+-]?[0-9]{1,30})([.]0*)?", key):
        key = str(int(whole[1]))
    elif re.fullmatch(r"[+-]?[0-9]*[.][0-9]+", key):
        key = str(float(key))
    return text if text in levels else keys.get(key, False)
'''
_COLUMN_SOURCE = """

def numbers(column, *how):
    column = np.asarray(column)
    if column.dtype.kind == "M":
        return (column - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    if column.dtype.kind in "biuf":
        return column.astype(float)
    return np.vectorize(lambda cell: number(cell, *how), [float])(column)
"""
_LOOKUP_SOURCE = '''

def lookup(column, values, keys):
    """Each cell's value, by its level; NaN for a gap or an unseen level."""
    value = np.vectorize(lambda cell: values.get(level(cell, values, keys), np.nan), [float])
    return value(np.asarray(column, object))
'''
_TEXT_IMPORTS = "import re\nimport unicodedata\n"
_GATE_FORMATS = codegen.BITWISE_FORMATS | {"not": "(~{0})", "if": "np.where({0}, {1}, {2})"}
_GATE_FORMATS |= {"nand": "(~({0} & {1}))", "nor": "(~({0} | {1}))", "xnor": "(~({0} ^ {1}))"}


def write_formula(model: Formula) -> str:
    """Return a function `predict(columns)`, where `columns` is a data frame or a dict of arrays."""
    names = {index: f"x{index}" for index in list_variables(model.expression)}
    lines = []
    for index, name in names.items():
        feature = model.inputs[index].feature
        column = f"columns[{feature.name!r}]"
        if values := list_level_values(model.inputs[index]):
            table = dict(zip(feature.levels or (), values, strict=True))
            lines.append(f"{name} = lookup({column}, {table!r}, {_map_keys(feature)!r})")
        else:
            lines.append(f"{name} = numbers({column}{_write_options(model.schema, feature)})")
    lines.append(f"return {_write_expression(model.expression, names)}")
    preamble = _write_imports([model.expression]) + _NUMBER_SOURCE
    if any(feature.levels is not None for feature in model.features):
        preamble = f"{_TEXT_IMPORTS}\n{preamble}{_LEVEL_SOURCE}{_COLUMN_SOURCE}{_LOOKUP_SOURCE}"
    else:
        preamble += _COLUMN_SOURCE
    return preamble + _write_function(model, "columns", lines)


def write_rules(model: RuleList) -> str:
    """Return a function `predict(row)` of a dict, which gives the class, or None if undecided."""
    labels = serialize_labels(model.classes)
    names = {feature.name: f"x{index}" for index, feature in enumerate(model.features)}
    lines = []
    for feature, name in zip(model.features, names.values(), strict=True):
        cell = f"row[{feature.name!r}]"
        if feature.levels is None:
            lines.append(f"{name} = number({cell}{_write_options(model.schema, feature)})")
        else:
            lines.append(f"{name} = level({cell}, {feature.levels!r}, {_map_keys(feature)!r})")
            if feature.name not in model.schema.abridged:
                lines += [f"if {name} is False:", "    return None"]

    def write_test(rule: Rule, if_undefined: bool = False) -> str:
        tests = []
        for c in rule.conditions:
            if_missing = c.missing or (if_undefined and model.is_undefined_on_missing(c))
            tests.append(_write_condition(names[c.feature.name], c, if_missing))
        return " and ".join(tests)

    for block in (blocks := model.group_rules()):
        for rule in block:
            statement, test = f"return {labels[rule.label]!r}", write_test(rule)
            lines += [f"if {test}:", f"    {statement}"] if test else [statement]
        if block is not blocks[-1] and model.can_be_undecided(block):
            test = " or ".join(write_test(rule, if_undefined=True) or "True" for rule in block)
            lines += [f"if {test}:", "    return None  # a gap decides"]
    return _TEXT_IMPORTS + _NUMBER_SOURCE + _LEVEL_SOURCE + _write_function(model, "row", lines)


def write_circuit(model: Circuit) -> str:
    """Return a function `predict(columns)`, which gives a Boolean array for each output."""
    inputs = {f"x{index}": feature.name for index, feature in enumerate(model.schema.features)}
    leaves = ["np.zeros_like(x0)", "np.ones_like(x0)", *inputs]
    wires, outputs = codegen.write_gates(model.formulas, model.steps, leaves, _GATE_FORMATS, "w{}")
    lines = [f"{x} = np.asarray(columns[{name!r}]) == 1" for x, name in inputs.items()]
    lines += [*(f"{wire} = {value}" for wire, value in wires), f"return [{', '.join(outputs)}]"]
    return f"import numpy as np\n\n\ndef predict(columns):\n{codegen.join_lines(lines, 4)}"


def write_system(model: System) -> str:
    """Return a function `rates(t, x, u)` for SciPy's `solve_ivp`."""
    comments, terms, rates = codegen.write_rates(model, _write_expression, "{}[{}]", 0)
    lines = [*(f"# {line}" for line in comments), *(f"{name} = {text}" for name, text in terms)]
    lines += ["return np.array([", *(f"    {rate}," for rate in rates), "], float)"]
    imports = _write_imports(rate.expression for rate in model.rates.values())
    return f"{imports}\n\ndef rates(t, x, u=()):\n{codegen.join_lines(lines, 4)}"


def _write_expression(tree: Expression, names: Mapping[int, str]) -> str:
    return format_expression(tree, names.__getitem__)


def _write_imports(expressions: Iterable[Expression]) -> str:
    """Import NumPy, and each function in `expressions` under its printed name."""
    names = ["pi"]
    for op in collect_ops(*expressions) & codegen.FUNCTION_NAMES.keys():
        name, alias = PRIMITIVES[op].numpy.__name__, codegen.FUNCTION_NAMES[op]
        names.append(name if name == alias else f"{name} as {alias}")
    return f"import numpy as np\nfrom numpy import {', '.join(sorted(names))}\n"


def _write_condition(name: str, condition: Condition, if_missing: bool) -> str:
    if condition.feature.levels is not None:
        return f"{name} in {[*condition.list_categories(), *[None] * if_missing]!r}"
    tests = [f"{name} {'==' if op == '=' else op} {x!r}" for op, x in condition.list_comparisons()]
    test = " and ".join(tests) or f"{name} == {name}"
    return f"({name} != {name} or {test})" if if_missing else test


def _map_keys(feature: Feature) -> dict[str, str]:
    """Return a dict from each normalized spelling to its level."""
    names = feature.levels or ()
    return {key: names[code] for key, code in levels.index_levels(names).items()}


def _write_options(schema: Schema, feature: Feature) -> str:
    """Return the `unit` and `decimal` arguments of the generated function `number`."""
    unit = "" if get_unit(schema, feature) == DATE else get_unit(schema, feature)
    if schema.reading and schema.reading.decimal == ",":
        return f", {unit!r}, ','"
    return f", {unit!r}" if unit else ""


def _write_function(model: Any, argument: str, lines: list[str]) -> str:
    comments = [f"# {line}" for line in codegen.describe_model(model)]
    return f"\n\ndef predict({argument}):\n{codegen.join_lines(comments + lines, 4)}"
