"""C99 functions, with an argument for each input."""

import re
from collections.abc import Iterable, Mapping

lazy import sympy

from bharal.data.levels import format_level
from bharal.data.schema import Feature
from bharal.export import codegen
from bharal.export.codegen import (
    LevelKeys,
    LevelLookup,
    Signature,
    convert_for_printing,
    create_identifiers,
    join_lines,
)
from bharal.expression.primitives import Op
from bharal.expression.tree import Expression, collect_ops
from bharal.models.dynamics.model import System
from bharal.models.formula.model import Formula
from bharal.models.logic.model import Circuit

_FUNCTION_NAMES = codegen.FUNCTION_NAMES | {Op.ABS: "fabs", Op.MIN: "smaller", Op.MAX: "larger"}
_RESERVED = """
alignas alignof asm auto bool break case char const constexpr continue default do double else enum
extern false float for goto if inline int long nullptr register restrict return short signed sizeof
static static_assert struct switch thread_local true typedef typeof union unsigned void volatile
while catch class delete explicit friend namespace new operator private protected public template
this throw try typename using virtual and not or xor linux unix i386 math_errhandling predict
fmax fmin pow isnan by_name by_number named_level numbered_level
""".split()
_RESERVED += _FUNCTION_NAMES.values()
_MACRO = re.compile(r"(M|FP|MATH|HUGE)_|(NAN|INFINITY|MAXFLOAT|NULL)$|BHARAL_")
_NUMERAL = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_GATE_FORMATS = {
    "not": "!{0}",
    "and": "({0} && {1})",
    "or": "({0} || {1})",
    "xor": "(({0}) != ({1}))",
    "nand": "!({0} && {1})",
    "nor": "!({0} || {1})",
    "xnor": "(({0}) == ({1}))",
    "majority": "({0} + {1} + {2} > 1)",
    "if": "({0} ? {1} : {2})",
}

_HELPER_SOURCES = {
    "EXTREMES": """\
/* Unlike fmin and fmax, these do not pass over a NaN. */
static inline double smaller(double a, double b) { return a < b || isnan(a) ? a : b; }
static inline double larger(double a, double b) { return a > b || isnan(a) ? a : b; }
""",
    "BY_NAME": """\
struct named_level { const char *name; double value; int any_case; };

/* The value at a level, whose outer blanks do not count. NAN if there is no such level. */
static inline double by_name(const char *level, const struct named_level *table, int count)
{
    while (level && *level == ' ') level++;
    for (; level && count--; table++) {
        const char *a = level, *b = table->name;
        while (*b && (*a == *b || (table->any_case && *a >= 'A' && *a <= 'Z' && *a + 32 == *b)))
            a++, b++;
        while (*a == ' ') a++;
        if (!*a && !*b) return table->value;
    }
    return NAN;
}
""",
    "BY_NUMBER": """\
struct numbered_level { double number, value; };

/* The value at a level. NAN if there is no such level. */
static inline double by_number(double level, const struct numbered_level *table, int count)
{
    for (; count--; table++)
        if (table->number == level) return table->value;
    return NAN;
}
""",
}


def write_formula(model: Formula) -> str:
    """Return `double predict(...)`. A level is passed as a string, unless all are numbers."""
    arguments, lookups, variables = Signature.from_formula(model, create_safe_names)
    declarations = _write_declarations(
        ("const char *" if _has_text_levels(category) else "double ", identifier, name)
        for identifier, name, category in arguments
    )
    helpers = ["BY_NAME" if _has_text_levels(x.category) else "BY_NUMBER" for x in lookups]
    lines = [line for lookup in lookups for line in _write_lookup(lookup)]
    lines.append(f"return {write_expression(model.expression, variables)};")
    comments = codegen.describe_model(model) + ["An unseen level gives NAN."] * bool(helpers)
    return (
        f"{_write_preamble([model.expression], helpers)}/* {' '.join(comments)} */\n"
        f"double predict({declarations})\n{{\n{join_lines(lines, 4)}}}\n"
    )


def write_circuit(model: Circuit) -> str:
    """Return `void predict(...)`, which takes every input and then a pointer to each output."""
    ports, input_count = create_safe_names(model.ports), len(model.schema.features)
    leaves = ["false", "true", *ports[:input_count]]
    wires, values = codegen.write_gates(model.formulas, model.steps, leaves, _GATE_FORMATS, "w{}_")
    lines = [f"const bool {wire} = {value};" for wire, value in wires]
    lines += [f"*{port} = {text};" for port, text in zip(ports[input_count:], values, strict=True)]
    types = ["bool "] * input_count + ["bool *"] * len(values)
    declarations = _write_declarations(zip(types, ports, model.ports, strict=True))
    return f"#include <stdbool.h>\n\nvoid predict({declarations})\n{{\n{join_lines(lines, 4)}}}\n"


def write_system(model: System) -> str:
    """Return `void rates(t, x, u, out)`."""
    comments, terms, rates = codegen.write_rates(model, write_expression, "{}[{}]", 0)
    lines = ["(void)t, (void)x, (void)u;", *(f"const double {name} = {x};" for name, x in terms)]
    lines += [f"out[{index}] = {rate};" for index, rate in enumerate(rates)]
    preamble = _write_preamble(rate.expression for rate in model.rates.values())
    return (
        f"{preamble}/* {'\n   '.join(comments)} */\n"
        "void rates(double t, const double x[], const double u[], double out[])\n"
        f"{{\n{join_lines(lines, 4)}}}\n"
    )


def write_expression(tree: Expression, names: Mapping[int, str]) -> str:
    """Return `tree` as one expression over the doubles `names`."""
    functions = {"Min": _FUNCTION_NAMES[Op.MIN], "Max": _FUNCTION_NAMES[Op.MAX]}
    return sympy.ccode(convert_for_printing(tree, names), math_macros={}, user_functions=functions)


def create_safe_names(names: Iterable[str]) -> list[str]:
    """Return distinct identifiers for `names` that are no keywords, functions or macros."""
    identifiers = create_identifiers(names, _RESERVED)
    return create_identifiers((f"x_{x}" if _MACRO.match(x) else x for x in identifiers), _RESERVED)


def _write_preamble(expressions: Iterable[Expression], helpers: Iterable[str] = ()) -> str:
    """Return the header and `helpers`, guarded so that a file can include several exports."""
    has_extremes = bool(collect_ops(*expressions) & {Op.MIN, Op.MAX})
    return "#include <math.h>\n\n" + "".join(
        f"#ifndef BHARAL_{name}\n#define BHARAL_{name}\n{_HELPER_SOURCES[name]}#endif\n\n"
        for name in dict.fromkeys([*["EXTREMES"] * has_extremes, *helpers])
    )


def _write_lookup(lookup: LevelLookup) -> list[str]:
    identifier, table, argument, feature, values = lookup
    if _has_text_levels(feature):
        struct, function, keys = "named_level", "by_name", LevelKeys.from_feature(feature)
        rows = [
            f"{_quote_string(key)}, {value!r}, {int(key.lower() not in keys.case_sensitive)}"
            for key, value in keys.map_values(values).items()
        ]
    else:
        struct, function, levels = "numbered_level", "by_number", feature.levels or ()
        rows = [f"{float(level)!r}, {value!r}" for level, value in zip(levels, values, strict=True)]
    lines = [f"static const struct {struct} {table}[] = {{", *(f"    {{{x}}}," for x in rows), "};"]
    return [*lines, f"const double {identifier} = {function}({argument}, {table}, {len(rows)});"]


def _has_text_levels(category: Feature | None) -> bool:
    """Return whether a level is not the canonical text of a number, as `007` is not."""
    levels = category.levels or () if category else ()
    return not all(_NUMERAL.fullmatch(x) and format_level(float(x)) == x for x in levels)


def _quote_string(text: str) -> str:
    """Return a UTF-8 literal. A question mark is escaped because it may start a trigraph."""
    pieces = (chr(b) if 32 <= b < 127 and b not in b'"?\\' else f"\\{b:03o}" for b in text.encode())
    return f'"{"".join(pieces)}"'


def _write_declarations(parameters: Iterable[tuple[str, str, str]]) -> str:
    declarations = (
        c_type + identifier + f" /* {codegen.quote_for_comment(name)} */" * (identifier != name)
        for c_type, identifier, name in parameters
    )
    return ", ".join(declarations) or "void"
