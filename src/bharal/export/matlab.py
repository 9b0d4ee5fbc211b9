"""Vectorized functions for MATLAB and Octave."""

from collections.abc import Iterable, Mapping

import sympy

from bharal.export import codegen
from bharal.export.codegen import (
    LevelKeys,
    LevelLookup,
    Signature,
    convert_for_printing,
    join_lines,
    quote_for_comment,
)
from bharal.expression.primitives import Op
from bharal.expression.tree import Expression, collect_ops
from bharal.models.dynamics.model import System
from bharal.models.formula.model import Formula

_RESERVED = """
break case catch classdef continue do else elseif end end_try_catch end_unwind_protect endarguments
endclassdef endenumeration endevents endfor endfunction endif endmethods endparfor endproperties
endspmd endswitch endwhile for function global if otherwise parfor persistent return spmd switch try
until unwind_protect unwind_protect_cleanup while nargin nargout varargin varargout predict_formula
smaller larger by_level native2unicode uint8
""".split()
_RESERVED += codegen.FUNCTION_NAMES.values()
_EXTREME_SOURCE = """
function value = {0}(a, b)
  % Unlike {1}, this does not pass over a NaN.
  value = {1}(a, b);
  value(isnan(a) | isnan(b)) = NaN;
end
"""
_LOOKUP_SOURCE = """
function values = by_level(levels, rows, cased)
  % The value at each level, which may be text, a category or a number. NaN if it is unseen.
  if isnumeric(levels) || islogical(levels)
    levels = arrayfun(@(x) sprintf('%.15g', double(x) + 0), levels, 'UniformOutput', false);
  end
  keys = strtrim(cellstr(levels));
  any_case = ~ismember(lower(keys), cased);
  keys(any_case) = lower(keys(any_case));
  [known, row] = ismember(keys, rows(:, 1));
  values = NaN(size(keys));
  values(known) = [rows{row(known), 2}];
end
"""


def write_formula(model: Formula) -> str:
    """Return `predict_formula(...)` of the columns that `model` uses, and its local functions."""
    arguments, lookups, variables = Signature.from_formula(model, create_safe_names)
    names = {argument.identifier: argument.name for argument in arguments}
    local_names = [name for lookup in lookups for name in (lookup.identifier, lookup.table)]
    [result] = codegen.create_identifiers([model.target], [*_RESERVED, *names, *local_names])
    comments = codegen.describe_model(model) + [
        f"{identifier} is {quote_for_comment(name)}"
        for identifier, name in (*names.items(), (result, model.target))
        if identifier != name
    ]
    level_comments = [
        f"{identifier} is a level, such as {quote_for_comment(category.levels[0])}, or an array of"
        " them. An unseen one gives NaN."
        for identifier, _, category in arguments
        if category and category.levels
    ]
    lines = [f"% {line}" for line in comments + level_comments]
    lines += [line for lookup in lookups for line in _write_lookup(lookup)]
    lines.append(f"{result} = {write_expression(model.expression, variables)};")
    helpers = _write_extremes([model.expression]) + _LOOKUP_SOURCE * bool(level_comments)
    header = f"function {result} = predict_formula({', '.join(names)})"
    return f"{header}\n{join_lines(lines, 2)}end\n{helpers}"


def write_system(model: System) -> str:
    """Return a function `rates(t, x, u)` for `ode45`."""
    comments, terms, rates = codegen.write_rates(model, write_expression, "{}({})", 1)
    lines = [*(f"% {line}" for line in comments), *(f"{name} = {text};" for name, text in terms)]
    lines.append(f"out = zeros({len(rates)}, 1);")
    lines += [f"out({index}) = {rate};" for index, rate in enumerate(rates, 1)]
    helpers = _write_extremes(rate.expression for rate in model.rates.values())
    return f"function out = rates(t, x, u)\n{join_lines(lines, 2)}end\n{helpers}"


def write_expression(tree: Expression, names: Mapping[int, str]) -> str:
    """Return `tree` as one expression over the arrays `names`."""
    functions = {"Min": "smaller", "Max": "larger"}
    return sympy.octave_code(convert_for_printing(tree, names), user_functions=functions)


def create_safe_names(names: Iterable[str]) -> list[str]:
    """Return distinct identifiers for `names` that are no keywords or functions."""
    return codegen.create_identifiers(names, _RESERVED)


def _write_extremes(expressions: Iterable[Expression]) -> str:
    """Return versions of `min` and `max` that propagate NaN, if `expressions` need them."""
    source = _EXTREME_SOURCE.format("smaller", "min") + _EXTREME_SOURCE.format("larger", "max")
    return source if collect_ops(*expressions) & {Op.MIN, Op.MAX} else ""


def _write_lookup(lookup: LevelLookup) -> list[str]:
    identifier, table, argument, feature, values = lookup
    keys = LevelKeys.from_feature(feature)
    rows = [f"  {_quote_string(key)}, {value!r}" for key, value in keys.map_values(values).items()]
    case_sensitive = ", ".join(map(_quote_string, keys.case_sensitive))
    call = f"by_level({argument}, {table}, {{{case_sensitive}}})"
    return [f"{table} = {{", *rows, "};", f"{identifier} = {call};"]


def _quote_string(text: str) -> str:
    """Return a literal. Single quotes have no escapes, so unprintable text is given as bytes."""
    if text.isprintable():
        return "'" + text.replace("'", "''") + "'"
    return f"native2unicode(uint8({list(text.encode())}), 'UTF-8')"
