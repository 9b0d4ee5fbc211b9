"""SQL queries on a table named `data`, for SQLite, DuckDB, PostgreSQL and MySQL.

An inner query reads each column as `predict` does, whether it was loaded as numbers or as text.
The outer query is the model, which is NULL where `predict` leaves a cell empty.

A database aborts a query where floating point gives NaN, infinity or underflow. So each function
is guarded: it is NULL outside its domain, and 0 where it would underflow.
"""

import re
import string
from collections.abc import Callable
from typing import Any

from bharal.data.levels import MISSING_TOKENS
from bharal.data.schema import Feature, Schema
from bharal.data.table import DATE, PERCENT
from bharal.errors import InputError
from bharal.export.codegen import (
    LevelKeys,
    create_identifiers,
    describe_model,
    fold_ascii_case,
    get_unit,
    join_lines,
    list_level_values,
)
from bharal.expression import tree as trees
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.printer import format_number, needs_parentheses
from bharal.expression.tree import Call, Expression, Variable
from bharal.models.formula.model import Formula
from bharal.models.rules.conditions import Condition
from bharal.models.rules.model import RuleList
from bharal.models.storage import serialize_labels

_AND = "\n        AND "
_MAX_EXPONENT = 307  # of ten; PostgreSQL aborts the query on a numeral outside a double's range
_MAX_LENGTH = 1_000_000  # characters; a guard repeats its argument, so nesting multiplies them
_MAX_LOGARITHM = 690  # of about 1e300, which leaves a margin for a factor
_MAX_SAFE_POWER = 8  # up to which a column's power stays in range
_FORMATS = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0}*{1}",
    Op.DIV: "{0}/NULLIF({1}, 0)",
    Op.NEG: "-{0}",
    Op.SQRT: "CASE WHEN {0} >= 0 THEN sqrt({0}) END",
    Op.LOG: "CASE WHEN {0} > 0 THEN ln({0}) END",
    Op.ASIN: "CASE WHEN abs({0}) <= 1 THEN asin({0}) END",
    Op.ACOS: "CASE WHEN abs({0}) <= 1 THEN acos({0}) END",
    # These two are NULL if either argument is, and no database spells them differently.
    Op.MIN: "CASE WHEN {0} < {1} THEN {0} WHEN {0} >= {1} THEN {1} END",
    Op.MAX: "CASE WHEN {0} > {1} THEN {0} WHEN {0} <= {1} THEN {1} END",
}
_TANH_FORMAT = "CASE WHEN abs({0}) > 20 THEN sign({0}) ELSE 1 - 2/(exp(2*({0})) + 1) END"
_OPERATORS = (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG)


def write_formula(model: Formula, dialect: str = "sql") -> str:
    """Return a query for the value of `model`. `dialect` is sql, postgresql or mysql."""
    return _DIALECTS[dialect].write_formula(model)


def write_rules(model: RuleList, dialect: str = "sql") -> str:
    """Return a query with a CASE branch for each rule. `dialect` is sql, postgresql or mysql."""
    return _DIALECTS[dialect].write_rules(model)


class _Dialect:
    """The SQL that SQLite, PostgreSQL and DuckDB share."""

    quote_character = '"'
    double_type = "DOUBLE PRECISION"
    has_tanh = True

    def write_formula(self, model: Formula) -> str:
        self._require_unambiguous_columns(model)
        inputs = {f.name: self._write_input(model.schema, f) for f in model.features}
        names: dict[int, str] = {}
        lookups: dict[str, str] = {}  # a separate layer, since guards repeat their arguments
        for index in trees.list_variables(model.expression):
            source = model.inputs[index]
            names[index] = source.feature.name
            if values := list_level_values(source):
                names[index] = _create_alias(source.name, [*inputs, *lookups])
                lookups[names[index]] = self._write_lookup(source.feature, values)
        body = _write_node(model.expression, lambda i: self._quote_name(names[i]), self.has_tanh)
        numeric = {name: self._quote_name(name) for name in inputs if name in names.values()}
        return self._write_query(model, body, inputs, numeric | lookups if lookups else {})

    def write_rules(self, model: RuleList) -> str:
        self._require_unambiguous_columns(model)
        labels = serialize_labels(model.classes)
        inputs, invalid_tests = self._write_rule_inputs(model)
        lines = [f"WHEN {test} THEN NULL" for test in invalid_tests]
        for block in (blocks := model.group_rules()):
            tests = [
                " AND ".join(self._write_condition(model, c) for c in rule.conditions) or "1 = 1"
                for rule in block
            ]
            label = self._write_literal(labels[block[0].label])
            lines += [f"WHEN {test} THEN {label}" for test in tests]
            if block is not blocks[-1] and model.can_be_undecided(block):
                lines.append(f"WHEN ({' OR '.join(tests)}) IS NULL THEN NULL")
        if len(lines) > 1:
            lines[-1] = lines[-1].replace("WHEN 1 = 1 THEN", "ELSE", 1)
        return self._write_query(model, f"CASE\n{join_lines(lines, 2)}END", inputs)

    def _require_unambiguous_columns(self, model: Formula | RuleList) -> None:
        """Raise `InputError` if a column that `model` reads could resolve to another column.

        The other column need not be one that the model uses. DuckDB loads `T` and `t` as `T` and
        `t_1`, and then resolves both names to `T`; a column named `t_1` is displaced in turn.
        """
        schema = model.schema
        column_names = [feature.name for feature in schema.features]
        column_names += schema.source_names
        if schema.reading:
            column_names.append(schema.reading.target or model.target)
        column_names.append(model.target)
        used_names = [self._fold_name(feature.name) for feature in model.features]
        first_names: dict[str, str] = {}
        for name in column_names:
            folded_name = self._fold_name(name)
            first_name = first_names.setdefault(folded_name, name)
            pattern = f"{re.escape(folded_name)}(_[0-9]+)*"
            if first_name != name and any(re.fullmatch(pattern, used) for used in used_names):
                raise InputError(
                    f"The column names {first_name!r} and {name!r} differ only in letter case, "
                    "which DuckDB, SQLite and MySQL ignore, so the query could read the wrong "
                    "column. Rename one and fit again, or export to postgresql."
                )

    def _write_lookup(self, feature: Feature, values: list[float]) -> str:
        """Return the entry of `values` for each row's level; NULL if it is missing or unseen."""
        pairs = LevelKeys.from_feature(feature).map_values(values).items()
        cases = (f"WHEN {self._write_literal(key)} THEN {_write_number(x)}" for key, x in pairs)
        column = self._quote_name(feature.name)
        return f"CAST(CASE {column} {' '.join(cases)} END AS {self.double_type})"

    def _write_rule_inputs(self, model: RuleList) -> tuple[dict[str, str], list[str]]:
        """Return the columns, with NULL for missing values, and the tests for invalid cells."""
        inputs, invalid_tests, malformed_tests = {}, [], []
        for feature in model.features:
            name, value = self._quote_name(feature.name), self._write_input(model.schema, feature)
            if feature.levels is not None:
                keys = LevelKeys.from_feature(feature)
                tokens = self._write_list(keys.missing)
                value = f"CASE WHEN {value} NOT IN {tokens} THEN {value} END"
                if feature.name not in model.schema.abridged:
                    invalid_tests.append(f"{name} NOT IN {self._write_list(keys.list_keys())}")
            elif feature.name not in model.schema.complete:  # otherwise NULL decides nothing
                text, tokens = self._write_text(feature), self._write_list(MISSING_TOKENS)
                malformed_tests.append(f"{value} IS NULL AND lower({text}) NOT IN {tokens}")
            inputs[feature.name] = value
        if malformed_tests:
            alias = _create_alias("unreadable", [*inputs])
            inputs[alias] = "\n      OR ".join(malformed_tests)
            invalid_tests.append(self._quote_name(alias))
        return inputs, invalid_tests

    def _write_condition(self, model: RuleList, condition: Condition) -> str:
        """Return a test, which is NULL on a missing value in a column that had none in training."""
        column = self._quote_name(condition.feature.name)
        if condition.feature.levels is None:
            tests = [f"{column} {op} {_write_number(x)}" for op, x in condition.list_comparisons()]
            test = " AND ".join(tests) or f"{column} = {column}"
        else:
            keys = LevelKeys.from_feature(condition.feature).list_keys(condition.levels)
            test = f"{column} IN {self._write_list(keys)}" if keys else f"{column} <> {column}"
        if condition.missing:
            return f"({column} IS NULL OR {test})"
        return test if model.is_undefined_on_missing(condition) else f"({test}) IS TRUE"

    def _write_query(self, model: Any, body: str, *layers: dict[str, str]) -> str:
        """Select `body` from nested subqueries. Each of `layers` maps column names to values."""
        comments = "".join(f"-- {line}\n" for line in describe_model(model))
        source = "data"
        for layer, alias in zip(filter(None, layers), ("inputs", "by_level"), strict=False):
            columns = (f"    {value} AS {self._quote_name(name)}" for name, value in layer.items())
            source = f"(\n  SELECT\n{',\n'.join(columns)}\n  FROM {source}\n) AS {alias}"
        return f"SELECT {body} AS {self._quote_name(model.target)}\n{comments}FROM {source};\n"

    def _write_input(self, schema: Schema, feature: Feature) -> str:
        """Return the column `feature` as a number, or as a level's key."""
        if feature.levels is None:
            return self._write_numeric_input(schema, feature)
        text = self._write_text(feature)
        if not (keys := LevelKeys.from_feature(feature).case_sensitive):
            return f"lower({text})"
        test = f"lower({text}) IN {self._write_list(keys)}"
        return f"CASE WHEN {test} THEN {text} ELSE lower({text}) END"

    def _write_numeric_input(self, schema: Schema, feature: Feature) -> str:
        """Return a double, or NULL for text that SQLite and MySQL would cast to 0 or truncate."""
        text, unit = self._write_text(feature), get_unit(schema, feature)
        if (feature.low, feature.high) == (0, 1):  # PostgreSQL cannot cast Booleans to numbers
            branches = [f"WHEN lower({text}) = 'true' THEN 1 WHEN lower({text}) = 'false' THEN 0"]
            branches.append(self._write_cast_branch(text, text))
        else:
            branches = [self._write_cast_branch(text, self._write_column(feature))]
        numeral, extra_tests = text, []
        if unit not in ("", DATE):
            # A unit between digits, as in 1h30, leaves a space, which no numeral has.
            signed = f"replace({text}, {self._write_literal('-' + unit)}, '-')"
            numeral = f"trim(replace({signed}, {self._write_literal(unit)}, ' '))"
        if schema.reading and schema.reading.decimal == "," and unit != DATE:
            extra_tests.append(_write_grouping_test(numeral))
            numeral = f"replace(replace({numeral}, '.', ''), ',', '.')"
        if numeral != text:
            branch = self._write_cast_branch(numeral, numeral, *extra_tests)
            branches.append(branch + "/100" * (unit == PERCENT))
        return "\n      ".join(["CASE", *branches]) + "\n    END"

    def _write_cast_branch(self, text: str, value: str, *extra_tests: str) -> str:
        """Return a WHEN that casts `value` to a double if `text` is a numeral.

        Outside the range of a double, the result is 0 for underflow and NULL for overflow.
        """
        numeral, cast = f"lower({text})", f"CAST({value} AS {self.double_type})"
        return (
            f"WHEN {_AND.join([self._write_numeral_test(numeral), *extra_tests])}\n"
            f"        THEN CASE WHEN {self._extract_exponent(numeral)} <= {_MAX_EXPONENT}\n"
            f"          THEN {cast} WHEN {numeral} LIKE '%e-%' THEN 0 END"
        )

    def _write_column(self, feature: Feature) -> str:
        """Return a qualified name, since SQLite takes an unknown plain one for a string."""
        return f"data.{self._quote_name(feature.name)}"

    def _write_text(self, feature: Feature) -> str:
        return f"trim({self._cast_to_text(self._write_column(feature))})"

    def _write_list(self, values: Any) -> str:
        return f"({', '.join(map(self._write_literal, values))})"

    def _fold_name(self, name: str) -> str:
        """Return the key by which the database compares column names."""
        return fold_ascii_case(name)

    def _cast_to_text(self, value: str) -> str:
        """Return `value` as text with a binary collation."""
        return f"CAST({value} AS VARCHAR)"

    def _write_numeral_test(self, text: str) -> str:
        """Return a test that lower-case `text` is a decimal numeral, such as -1.5e-3.

        The three engines share no regular expressions, so it is built of trims.
        """
        tests = [
            f"rtrim({_strip_mantissa(text)}, '{string.digits}') IN ('', 'e', 'e+', 'e-')",
            f"rtrim({text}, 'e+-') = {text}",  # an exponent has a digit
            f"ltrim({text}, '+-.') || 'e' NOT LIKE 'e%'",  # so has the mantissa
            f"substr({text}, 2, 1) NOT IN ('+', '-')",
            f"{text} NOT LIKE '%.%.%'",
        ]
        return _AND.join(tests)

    def _extract_exponent(self, numeral: str) -> str:
        """Return the absolute value of the exponent of a lower-case `numeral`; 0 if it has none."""
        return f"CAST('0' || ltrim({_strip_mantissa(numeral)}, 'e+-') AS {self.double_type})"

    def _quote_name(self, name: str) -> str:
        if "\0" in name:
            raise InputError(f"The name {name!r} holds a NUL character, which SQL cannot.")
        quote = self.quote_character
        return quote + name.replace(quote, quote * 2) + quote

    def _write_literal(self, value: Any) -> str:
        return f"'{value.replace("'", "''")}'" if isinstance(value, str) else str(value).upper()


class _PostgreSQL(_Dialect):
    """The same SQL, for the one engine whose quoted names are case-sensitive."""

    def _fold_name(self, name: str) -> str:
        return name


class _MySQL(_Dialect):
    """MySQL and MariaDB, where `"a"` is a string, and the default collation ignores accents."""

    quote_character = "`"
    double_type = "DOUBLE"
    has_tanh = False

    def _fold_name(self, name: str) -> str:
        return name.lower()

    def _cast_to_text(self, value: str) -> str:
        return f"CONVERT({value} USING utf8mb4) COLLATE utf8mb4_bin"

    def _write_numeral_test(self, text: str) -> str:
        return f"{text} REGEXP '^[+-]?([0-9]+[.]?|[.][0-9])[0-9]*(e[+-]?[0-9]+)?$'"

    def _extract_exponent(self, numeral: str) -> str:
        return f"CAST(concat('0', regexp_replace({numeral}, '^[^e]*e?[+-]?', '')) AS DOUBLE)"

    def _write_literal(self, value: Any) -> str:
        if isinstance(value, str) and "\\" in value:  # an escape or not, by the server's mode
            return f"_utf8mb4 X'{value.encode().hex()}'"
        return super()._write_literal(value)


_DIALECTS = {"sql": _Dialect(), "postgresql": _PostgreSQL(), "mysql": _MySQL()}


def _strip_mantissa(text: str) -> str:
    return f"ltrim(ltrim({text}, '+-'), '{string.digits}.')"


def _write_grouping_test(text: str) -> str:
    """Return a test that each point in `text` separates thousands, as in 1.234.567,8."""
    pattern = text
    replacements = [(digit, "0") for digit in string.digits[1:]]
    for old, new in [*replacements, (".0000", ".."), ("0000.", ".."), (".000", "")]:
        pattern = f"replace({pattern}, '{old}', '{new}')"
    return f"{pattern} NOT LIKE '%.%'{_AND}{text} NOT LIKE '%,%.%'"


def _create_alias(name: str, column_names: list[str]) -> str:
    """Return an identifier like `name` that differs from `column_names` in any letter case."""
    [identifier] = create_identifiers([name], ())
    return create_identifiers([identifier.lower()], [*map(str.lower, column_names)])[0]


def _write_number(value: float) -> str:
    """Return a literal, with an exponent if it is long, or DuckDB would round it twice."""
    text = format_number(value)
    return f"{text}e0" if len(text) > 15 and "e" not in text else text


def _write_node(
    node: Expression, get_name: Callable[[int], str], has_tanh: bool, saturates: bool = False
) -> str:
    """Return guarded arithmetic. `saturates` is whether a huge value here acts as infinity."""
    if isinstance(node := _fold_constants(node), Variable):
        return get_name(node.position)
    if not isinstance(node, Call):
        return _write_number(float(trees.evaluate(node, {})))
    operands = []
    for index, arg in enumerate(node.args):
        text = _write_node(arg, get_name, has_tanh, _can_saturate(node.op, index, saturates))
        operands.append(f"({text})" if _needs_parentheses(node, index) else text)
    template = _TANH_FORMAT if node.op == Op.TANH and not has_tanh else _get_format(node, saturates)
    if len(text := template.format(*operands)) > _MAX_LENGTH:
        raise InputError(f"As SQL this formula is over {_MAX_LENGTH:,} characters. Use a smaller.")
    return text


def _fold_constants(node: Expression) -> Expression:
    """Evaluate a constant `node`, for which a database would use integers or decimals."""
    if not isinstance(node, Call):
        return node
    if all(isinstance(descendant, Call | float) for descendant in trees.iter_nodes(node)):
        return float(trees.evaluate(node, {}))
    if node.op in (Op.SQUARE, Op.CUBE):
        return trees.call(Op.POW, node.args[0], 2.0 if node.op == Op.SQUARE else 3.0)
    return Call(node.op, tuple(map(_fold_constants, node.args))) if node.op == Op.POW else node


def _get_format(node: Call, saturates: bool) -> str:
    def add_range_guard(logarithm: str, value: str, domain_guard: str = "") -> str:
        overflow = "1e300" if saturates else "NULL"
        return (
            f"CASE {domain_guard}WHEN {logarithm} < -{_MAX_LOGARITHM} THEN 0 "
            f"WHEN {logarithm} > {_MAX_LOGARITHM} THEN {overflow} ELSE {value} END"
        )

    log_first, log_second = "ln(abs({0}) + 1e-305)", "ln(abs({1}) + 1e-305)"
    if node.op == Op.EXP:
        return add_range_guard("{0}", "exp({0})")
    if node.op == Op.POW:
        base, power = node.args
        if isinstance(power, float):
            undefined = ["{0} < 0"] * (not power.is_integer()) + ["{0} = 0"] * (power < 0)
        else:
            undefined = ["{0} < 0 AND {1} <> floor({1})", "{0} = 0 AND {1} < 0"]
            undefined *= not (isinstance(base, float) and base > 0)
        guard = f"WHEN {' OR '.join(undefined)} THEN NULL " if undefined else ""
        if _can_overflow(node):
            return add_range_guard(f"({{1}})*{log_first}", "power({0}, {1})", guard)
        return f"CASE {guard}ELSE power({{0}}, {{1}}) END" if guard else "power({0}, {1})"
    if node.op in (Op.MUL, Op.DIV) and all(map(_can_overflow, node.args)):
        sign, guard = ("+", "") if node.op == Op.MUL else ("-", "WHEN {1} = 0 THEN NULL ")
        return add_range_guard(f"{log_first} {sign} {log_second}", _FORMATS[node.op], guard)
    return _FORMATS.get(node.op, PRIMITIVES[node.op].format_string)


def _can_overflow(node: Expression) -> bool:
    """Return whether ordinary inputs can make `node` overflow or underflow."""
    if not isinstance(node, Call):
        return False
    if node.op == Op.POW:
        base, power = node.args
        return not isinstance(power, float) or abs(power) > _MAX_SAFE_POWER or _can_overflow(base)
    return node.op == Op.EXP or any(map(_can_overflow, node.args))


def _can_saturate(op: Op, operand_index: int, parent_saturates: bool) -> bool:
    """Return whether a huge operand of `op` has the effect of infinity, as in 1/(1 + x)."""
    if op in (Op.EXP, Op.TANH, Op.ATAN) or (op, operand_index) == (Op.DIV, 1):
        return True
    return parent_saturates and op in (*_OPERATORS, Op.SQUARE, Op.CUBE, Op.POW)


def _needs_parentheses(node: Call, index: int) -> bool:
    if node.op not in _OPERATORS:
        return False
    if isinstance(arg := _fold_constants(node.args[index]), float):
        return arg < 0 and (index == 1 or node.op == Op.NEG)
    if not isinstance(arg, Call) or arg.op not in _OPERATORS or (node.op, index) == (Op.DIV, 1):
        return False
    return needs_parentheses(PRIMITIVES[node.op].precedence, PRIMITIVES[arg.op].precedence, index)
