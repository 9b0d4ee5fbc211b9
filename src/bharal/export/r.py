"""R functions. Column names appear only inside comments and string literals."""

from collections.abc import Iterable, Mapping
from itertools import batched

import sympy

from bharal.data.schema import Feature
from bharal.export.codegen import (
    LevelKeys,
    convert_for_printing,
    describe_model,
    join_lines,
    list_level_values,
    write_rates,
)
from bharal.expression.printer import format_number
from bharal.expression.tree import Expression, list_variables
from bharal.models.dynamics.model import System
from bharal.models.formula.model import Formula

# read.csv changes names such as `bill (mm)`, and a factor's numeric values are only its codes.
# It loads `a b` and `a-b` as `a.b` and `a.b.1`, in the order of the file.
_COLUMN_SOURCE = """\
  column <- function(name) {
    found <- intersect(c(name, make.names(name)), names(data))
    if (length(found) == 0) stop("There is no column ", name)
    if (found[1] != name && paste0(found[1], ".1") %in% names(data))
      stop("Several columns may be ", name, ". Read the file with check.names = FALSE.")
    if (is.factor(data[[found[1]]])) as.character(data[[found[1]]]) else data[[found[1]]]
  }
"""
_LOOKUP_SOURCE = """\
  lookup <- function(cells, keys, values, cased = NULL) {
    text <- if (is.numeric(cells)) sprintf("%.15g", as.double(cells)) else trimws(cells)
    values[match(ifelse(tolower(text) %in% cased, text, tolower(text)), keys)]
  }
"""


def write_formula(model: Formula) -> str:
    """Return `predict_formula(data)`, which gives NA for a missing value or an unseen level."""
    names = {index: f"x{index}" for index in list_variables(model.expression)}
    lines = [f"  # {line}\n" for line in describe_model(model)] + [_COLUMN_SOURCE] * bool(names)
    lines += [_LOOKUP_SOURCE] * any(feature.levels is not None for feature in model.features)
    for index, name in names.items():
        if values := list_level_values(source := model.inputs[index]):
            lines.append(f"  {name} <- {_write_lookup(source.feature, values)}\n")
        else:
            lines.append(f"  {name} <- as.double(column({_quote_string(source.name)}))\n")
    body = _write_expression(model.expression, names)
    return f"predict_formula <- function(data) {{\n{''.join(lines)}  {body}\n}}\n"


def write_system(model: System) -> str:
    """Return a function `rates(t, x, u)` for deSolve's `ode`."""
    comments, terms, rates = write_rates(model, _write_expression, "{}[[{}]]", 1)
    lines = [*(f"# {line}" for line in comments), *(f"{name} <- {text}" for name, text in terms)]
    lines += ["list(c(", *(f"  {rate}," for rate in rates[:-1]), f"  {rates[-1]}", "))"]
    return f"rates <- function(t, x, u = NULL) {{\n{join_lines(lines, 2)}}}\n"


def _write_expression(tree: Expression, names: Mapping[int, str]) -> str:
    functions = {"Max": "pmax", "Min": "pmin"}
    return sympy.rcode(convert_for_printing(tree, names), user_functions=functions)


def _write_lookup(feature: Feature, values: list[float]) -> str:
    keys = LevelKeys.from_feature(feature)
    table = keys.map_values(values)
    vectors = [map(_quote_string, table), map(format_number, table.values())]
    vectors += [map(_quote_string, keys.case_sensitive)] * bool(keys.case_sensitive)
    arguments = ", ".join(map(_write_vector, vectors))
    return f"lookup(column({_quote_string(feature.name)}), {arguments})"


def _write_vector(items: Iterable[str]) -> str:
    """Return `c(...)` with ten `items` a line, since R's console cuts a line at 4,096 bytes."""
    return "c(" + ",\n    ".join(map(", ".join, batched(items, 10, strict=False))) + ")"


def _quote_string(text: str) -> str:
    escaped = (c if " " <= c <= "~" and c not in '"\\' else f"\\U{{{ord(c):x}}}" for c in text)
    return f'"{"".join(escaped)}"'
