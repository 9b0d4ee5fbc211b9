"""A spreadsheet formula for row 2, to fill down, with its columns as in the training file."""

import re
from typing import Any

from bharal.data.levels import MISSING_TOKENS
from bharal.data.schema import Feature, Input, Schema
from bharal.data.table import DATE, HOURS, MINUTES, SECONDS, SECONDS_PER_UNIT
from bharal.errors import InputError
from bharal.export.codegen import FUNCTION_NAMES, LevelKeys, get_unit, join_lines, list_level_values
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.printer import format_expression, format_number
from bharal.expression.tree import list_variables
from bharal.models.formula.model import Formula, Lookup
from bharal.models.rules.conditions import Condition
from bharal.models.rules.model import Rule, RuleList
from bharal.models.storage import serialize_labels

LEVELS_SHEET_NAME = "levels"  # for the tables of levels that do not fit in the formula

# Excel's limits
_MAX_FORMULA_LENGTH = 8192
_MAX_NESTING_DEPTH = 64
_MAX_STRING_LENGTH = 255

_INSTRUCTION = "Paste from this line down at A1 of a sheet named {}; then the formula above."
_UNIX_EPOCH = 25_569  # the serial number of 1970-01-01
_STRING_LITERAL = re.compile(r'"(?:[^"]|"")*"')

_FORMATS = {op: PRIMITIVES[op].format_string.upper() for op in FUNCTION_NAMES} | {Op.LOG: "LN({})"}
# A spreadsheet parses -A2^2 as (-A2)^2.
_FORMATS |= {Op.SQUARE: "POWER({}, 2)", Op.CUBE: "POWER({}, 3)", Op.POW: "POWER({}, {})"}
# Without the addition, these would skip a cell that holds a Boolean, or a number as text.
_FORMATS |= {Op.MIN: "MIN(0+{}, 0+{})", Op.MAX: "MAX(0+{}, 0+{})"}


def write_formula(model: Formula) -> str:
    """Return a formula that is empty for a missing value or an unseen level, rather than using 0.

    If its levels make it too long for a cell, their tables follow it, for a separate sheet.
    """
    schema = model.schema
    inputs = {index: model.inputs[index] for index in list_variables(model.expression)}
    tests = {feature: _write_validity_test(schema, feature) for feature in model.features}
    values = {index: _write_input(schema, source) for index, source in inputs.items()}

    def write_cell() -> str:
        body = format_expression(model.expression, values.__getitem__, "PI()", _FORMATS)
        test = _combine_tests("AND", [*tests.values()])
        return _add_layout_guard(model, f'IF({test}, {body}, "")' if test else body)

    categories = [feature for feature in model.features if feature.levels is not None]
    if len(text := write_cell()) <= _MAX_FORMULA_LENGTH or not categories:
        return _require_limits(text) + "\n"
    lines = [_INSTRUCTION.format(LEVELS_SHEET_NAME)]
    for feature in categories:
        sources = {index: source for index, source in inputs.items() if source.feature == feature}
        header, *rows = _write_level_table(feature, [*sources.values()])
        first, last = len(lines) + 2, len(lines) + 1 + len(rows)
        letters = map(format_column_letters, range(len(sources) + 1))
        keys, *ranges = (f"{LEVELS_SHEET_NAME}!${x}${first}:${x}${last}" for x in letters)
        matches = f"EXACT({_write_key(schema, feature)}, {keys})"
        tests[feature] = f"SUMPRODUCT({matches}*1)>0"
        values |= {i: f"SUMPRODUCT({matches}*{x})" for i, x in zip(sources, ranges, strict=True)}
        lines += [header, *rows]
    return f"{_require_limits(write_cell())}\n\n{join_lines(lines, 0)}"


def write_rules(model: RuleList) -> str:
    """Return a formula of nested IFs, which is empty for a row that `model` leaves undecided."""
    schema, labels = model.schema, serialize_labels(model.classes)

    def write_test(rule: Rule, if_undefined: bool = False) -> str:
        tests = []
        for c in rule.conditions:
            if_missing = c.missing or (if_undefined and model.is_undefined_on_missing(c))
            tests.append(_write_condition(schema, c, if_missing))
        return _combine_tests("AND", tests) or "TRUE"

    blocks = model.group_rules()
    text = _write_literal(labels[blocks[-1].pop().label])  # the default rule
    for block in reversed(blocks):
        needs_guard = block is not blocks[-1] and model.can_be_undecided(block)
        inner = '""' if needs_guard else text
        for rule in reversed(block):
            inner = f"IF({write_test(rule)}, {_write_literal(labels[rule.label])}, {inner})"
        may_match = _combine_tests("OR", [write_test(rule, if_undefined=True) for rule in block])
        text = f"IF({may_match}, {inner}, {text})" if needs_guard else inner
    tests = [
        f"OR({_write_validity_test(schema, feature)}, {_write_missing_test(schema, feature)})"
        for feature in model.features
        if feature.name not in (schema.complete if feature.levels is None else schema.abridged)
    ]
    text = f'IF({_combine_tests("AND", tests)}, {text}, "")' if tests else text
    return _require_limits(_add_layout_guard(model, text)) + "\n"


def format_column_letters(index: int) -> str:
    """Return the name of the spreadsheet column with `index`, from A for 0."""
    quotient, remainder = divmod(index, 26)
    return (format_column_letters(quotient - 1) if quotient else "") + chr(ord("A") + remainder)


def format_cell_reference(schema: Schema, feature: Feature) -> str:
    """Return the reference of the first data cell of `feature`, such as `B2`."""
    return f"{format_column_letters(_find_column_index(schema, feature))}2"


def _find_column_index(schema: Schema, feature: Feature) -> int:
    """Return the index in the training file, or without one, among the features."""
    if schema.reading and feature.name in schema.reading.columns:
        return schema.reading.columns.index(feature.name)
    return schema.features.index(feature)


def _add_layout_guard(model: Formula | RuleList, body: str) -> str:
    """Return `=body`, made #N/A on a sheet of the features alone, if that shifts their columns."""
    schema = model.schema
    for feature in model.features:
        if (index := schema.features.index(feature)) != _find_column_index(schema, feature):
            header, name = f"${format_column_letters(index)}$1", _write_literal(feature.name)
            columns = schema.reading.columns if schema.reading else ()
            # The operator = ignores letter case, so it would take a header `T` for `t`.
            is_ambiguous = [*map(str.lower, columns)].count(feature.name.lower()) > 1
            test = f"EXACT({header}, {name})" if is_ambiguous else f"{header}={name}"
            return f"=IF({test}, NA(), {body})"
    return f"={body}"


def _write_level_table(feature: Feature, sources: list[Input | Lookup]) -> list[str]:
    """Return tab-separated lines. Text is written as a formula, so that pasting keeps it as is."""

    def write_text(text: str) -> str:
        return _require_limits(f"={_write_literal(text)}")

    keys = LevelKeys.from_feature(feature)
    columns = [_trim_keys(keys.map_values(list_level_values(source))) for source in sources]
    header = [write_text(source.name[: _MAX_STRING_LENGTH // 2]) for source in (feature, *sources)]
    rows = ([write_text(key), *(format_number(x[key]) for x in columns)] for key in columns[0])
    return ["\t".join(cells) for cells in (header, *rows)]


def _write_input(schema: Schema, source: Input | Lookup) -> str:
    """Return the value of `source`, assuming that its cell is valid."""
    if not (values := list_level_values(source)):
        return _write_number(schema, source.feature)
    table = _trim_keys(LevelKeys.from_feature(source.feature).map_values(values))
    table = {key: value for key, value in table.items() if value} or table
    matches = _write_matches(schema, source.feature, list(table))
    return f"SUMPRODUCT({matches}*{{{','.join(map(format_number, table.values()))}}})"


def _write_condition(schema: Schema, condition: Condition, if_missing: bool) -> str:
    feature = condition.feature
    if feature.levels is None:
        cell, value = format_cell_reference(schema, feature), _write_number(schema, feature)
        tests = [f"{value}+0{operator}{x!r}" for operator, x in condition.list_comparisons()]
        test = _combine_tests("AND", tests) or f"ISNUMBER({value}+0)"
        fallback = _write_literal(if_missing)  # also for text, since adding 0 to it is an error
        return f'IF({cell}="", {fallback}, IFERROR({test}, {fallback}))'
    level_keys = LevelKeys.from_feature(feature)
    keys = level_keys.list_keys(condition.levels)
    if if_missing and feature.name not in schema.abridged:  # a cell with no other level is missing
        other_keys = [key for key in level_keys.list_keys() if key not in keys]
        return f"NOT({_write_membership_test(schema, feature, other_keys)})"
    test = _write_membership_test(schema, feature, keys)
    return f"OR({_write_missing_test(schema, feature)}, {test})" if if_missing else test


def _write_number(schema: Schema, feature: Feature) -> str:
    cell, unit = format_cell_reference(schema, feature), get_unit(schema, feature)
    if unit == MINUTES:
        raise InputError(
            f"Column {feature.name!r} holds times as m:ss, which a spreadsheet would read as h:mm. "
            "Convert it to minutes and fit again, or export to another language."
        )
    # A spreadsheet stores a time in days. Durations from Parquet reach it as plain seconds.
    if unit == HOURS or (unit == SECONDS and schema.reading and schema.reading.sheet):
        return f"ROUND({cell}*{86_400 // SECONDS_PER_UNIT[unit]}, 10)"
    return f"({cell}-{_UNIX_EPOCH})" if unit == DATE else cell


def _write_validity_test(schema: Schema, feature: Feature) -> str:
    if feature.levels is None:
        return 'AND({0}<>"", ISNUMBER({0}+0))'.format(format_cell_reference(schema, feature))
    return _write_membership_test(schema, feature, LevelKeys.from_feature(feature).list_keys())


def _write_missing_test(schema: Schema, feature: Feature) -> str:
    keys = [*MISSING_TOKENS] if feature.levels is None else LevelKeys.from_feature(feature).missing
    return _write_membership_test(schema, feature, keys)


def _write_membership_test(schema: Schema, feature: Feature, keys: list[str]) -> str:
    return f"OR({_write_matches(schema, feature, keys)})" if keys else "FALSE"


def _write_matches(schema: Schema, feature: Feature, keys: list[str]) -> str:
    """Return an array with a Boolean for each of `keys`."""
    return f"EXACT({_write_key(schema, feature)}, {_write_array(keys)})"


def _write_key(schema: Schema, feature: Feature) -> str:
    """Return the lookup key of the cell of `feature`, as `LevelKeys` defines it."""
    cell = format_cell_reference(schema, feature)
    has_control_characters = any(c < " " for level in feature.levels or () for c in level)
    text = f"TRIM(CLEAN({cell}))" if has_control_characters else f"TRIM({cell})"
    if keys := LevelKeys.from_feature(feature).case_sensitive:
        return f"IF(OR(EXACT(LOWER({text}), {_write_array(keys)})), {text}, LOWER({text}))"
    return f"LOWER({text})"


def _write_array(keys: list[str]) -> str:
    return "{" + ",".join(map(_write_literal, _trim_keys(dict.fromkeys(keys)))) + "}"


def _trim_keys(table: dict[str, Any]) -> dict[str, Any]:
    """Apply CLEAN and TRIM to the keys of `table`: drop control characters and repeated spaces."""
    return {re.sub(" +", " ", re.sub("[\\x00-\\x1f]", "", key)): x for key, x in table.items()}


def _combine_tests(function: str, tests: list[str]) -> str:
    return f"{function}({', '.join(tests)})" if len(tests) > 1 else "".join(tests)


def _write_literal(value: Any) -> str:
    """Return a literal without control characters, since a pasted tab or newline ends the cell."""
    if not isinstance(value, str):
        return str(value).upper()
    pieces = (f'"&CHAR({ord(c)})&"' if c < " " else c for c in value.replace('"', '""'))
    return f'"{"".join(pieces)}"'


def _require_limits(formula: str) -> str:
    """Return `formula`, or raise `InputError` if it exceeds one of Excel's limits."""
    is_call: list[bool] = []  # for each open parenthesis
    depth = 0
    for token in re.findall(r"[A-Z]?\(|\)", _STRING_LITERAL.sub("", formula)):
        is_call = is_call[:-1] if token == ")" else [*is_call, len(token) > 1]
        depth = max(depth, sum(is_call))
    string_length = max((len(text) - 2 for text in _STRING_LITERAL.findall(formula)), default=0)
    for actual, limit, quantity in (
        (depth, _MAX_NESTING_DEPTH, "levels of nested functions"),
        (len(formula), _MAX_FORMULA_LENGTH, "characters"),
        (string_length, _MAX_STRING_LENGTH, "characters in one text"),
    ):
        if actual > limit:
            raise InputError(
                f"A spreadsheet formula can have {limit:,} {quantity}, and this needs {actual:,}. "
                "Export it to SQL."
            )
    return formula
