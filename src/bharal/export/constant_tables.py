"""A formula in publication form: an equation with named constants, and tables of their values."""

from html import escape
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression.printer import format_number
from bharal.expression.tree import Expression, Variable, list_parameters, replace_variables
from bharal.models import display
from bharal.models.display import Markup, format_with_error
from bharal.models.formula.estimates import Estimates
from bharal.models.formula.model import Formula

_HIGH_CORRELATION = 0.95
_MIN_EIGENVALUE = 1e-11  # a smaller one reflects a constraint, such as levels that sum to 0
_MAX_VISIBLE_ROW_COUNT = 12  # a longer table scrolls


class ConstantEntry(NamedTuple):
    """One constant, or its value at one level."""

    value: float
    error: float  # 0 for an exact fit, and NaN if the constant is not identifiable
    full_value: float | None  # what the formula computes with, if rounding would degrade the fit


class ConstantTable(NamedTuple):
    """A row for each scalar constant; or for each level of `category`, with its `constants`."""

    category: str | None
    constants: list[str]
    rows: dict[str, list[ConstantEntry]]


def build_symbolic_expression(formula: Formula) -> Expression:
    """Return the tree to typeset. An exact fit has literals for scalars, except in a template."""
    if not _is_exact(formula) or formula.origin == "template":
        return formula.form
    by_level = (node for node in list_parameters(formula.form) if node.by is not None)
    lookups: dict[int, Expression] = dict(enumerate(by_level, len(formula.schema.inputs)))
    return replace_variables(formula.expression, lambda index: lookups.get(index, Variable(index)))


def build_tables(formula: Formula) -> list[ConstantTable]:
    """Return the table of the named scalar constants of `formula`, and then each category's."""
    scalars, entries = ConstantTable(None, [], {}), iter(_list_entries(formula))
    names = {parameter.name for parameter in list_parameters(build_symbolic_expression(formula))}
    by_category: dict[int, ConstantTable] = {}
    for parameter in list_parameters(formula.form):
        if parameter.by is None:
            entry = next(entries)
            scalars.rows.update({parameter.name: [entry]} if parameter.name in names else {})
            continue
        feature = formula.schema.features[parameter.by]
        table = by_category.setdefault(parameter.by, ConstantTable(feature.name, [], {}))
        table.constants.append(parameter.name)
        levels = feature.levels or ()
        level_entries = [next(entries) for _ in levels]
        for code in display.sort_level_indices(levels):
            table.rows.setdefault(levels[code], []).append(level_entries[code])
    return [table for table in (scalars, *by_category.values()) if table.rows]


def list_notes(formula: Formula) -> list[str]:
    """Return the notes that must accompany the tables of `formula`."""
    if (estimates := formula.estimates) is None or _is_exact(formula):
        return []
    notes = ["Each ± is one standard error, given this form."] * bool(estimates.constants)
    if _has_high_correlation(estimates):
        notes.append("Some are closely correlated, so the curve is better known than they are.")
    if list_parameters(formula.form) and _needs_full_precision(estimates):
        notes.append("Rounded, they would spoil the fit: compute with them in full.")
    return notes + [
        f"{snap.text} stands for a fitted {format_with_error(snap.fitted, snap.error)}."
        for snap in estimates.snaps
    ]


def render_equation(formula: Formula) -> str:
    """Return `formula` in MathML, with its constants by name."""
    tree, names = build_symbolic_expression(formula), [x.name for x in formula.schema.inputs]
    return display.render_equation(tree, names, formula.target, formula.schema.features)


def render_tables(formula: Formula) -> list[str]:
    """Return each table of the constants of `formula` in HTML."""
    estimates = formula.estimates
    if estimates and estimates.constants and not list_parameters(formula.form):  # format version 1
        rows = display.format_constants(estimates).items()
        return [display.render_table(["constant", ">value"], rows)]
    return [*map(_render_table, build_tables(formula))]


def render_formula(formula: Formula) -> str:
    """Return the equation, tables and notes of `formula` in HTML, for a notebook."""
    notes = escape(" ".join(list_notes(formula)))
    paragraph = notes and f'<p class="note">{notes}</p>'
    return "".join([render_equation(formula), *render_tables(formula), paragraph])


def _is_exact(formula: Formula) -> bool:
    noise = formula.likelihood
    return formula.estimates is None or (noise is not None and not noise.deviation)


def _list_entries(formula: Formula) -> list[ConstantEntry]:
    """Return the entries in the order of the parameters, and of their levels."""
    if (estimates := formula.estimates) is None or _is_exact(formula):
        values = (x for node in list_parameters(formula.form) for x in node.levels or [node.value])
        return [ConstantEntry(value, 0.0, None) for value in values]
    in_full = _needs_full_precision(estimates)
    pairs = zip(estimates.constants, display.list_reported_values(estimates), strict=True)
    return [ConstantEntry(*reported, c.value if in_full else None) for c, reported in pairs]


@np.errstate(over="ignore")
def _needs_full_precision(estimates: Estimates) -> bool:
    """Return whether rounding moves the constants over a standard error along a principal axis.

    It does when they are highly correlated, as the coefficients of a polynomial in the year are.
    """
    indices, correlations = _compute_correlations(estimates)
    reported, constants = display.list_reported_values(estimates), estimates.constants
    shifts = [
        (float(display.round_to_error(*reported[i])) - constants[i].value) / reported[i][1]
        for i in indices
    ]
    eigenvalues, axes = np.linalg.eigh(correlations)
    return bool((((shifts @ axes) ** 2 > eigenvalues) & (eigenvalues > _MIN_EIGENVALUE)).any())


def _has_high_correlation(estimates: Estimates) -> bool:
    """Return whether two constants, other than two levels of one, are highly correlated."""
    indices, correlations = _compute_correlations(estimates)
    names = np.array([estimates.constants[index].name.partition("[")[0] for index in indices])
    return bool(((np.abs(correlations) > _HIGH_CORRELATION) & (names[:, None] != names)).any())


@np.errstate(over="ignore")
def _compute_correlations(estimates: Estimates) -> tuple[list[int], Floats]:
    """Return the indices of the anchors that have an error, and their correlation matrix."""
    errors = np.array([estimates.constants[index].error for index in estimates.anchors])
    has_error = errors > 0
    indices, errors = estimates.anchors[has_error], errors[has_error]
    covariance = estimates.with_anchors[indices][:, has_error]
    return indices.tolist(), np.nan_to_num(covariance / errors / errors[:, None])


def _render_table(table: ConstantTable) -> str:
    def render_symbol(name: str) -> Markup:
        return Markup(f"<math>{display.render_constant_name(name)}</math>")

    in_full = [">in full"] * (next(iter(table.rows.values()))[0].full_value is not None)
    header = ["constant", ">value", *in_full]
    if table.category is not None:
        header = [Markup(escape(table.category))]
        for name in table.constants:
            header += [Markup(f">{render_symbol(name)}"), *in_full]
    rows = []
    for name, entries in table.rows.items():
        rows.append(cells := [name if table.category else render_symbol(name)])
        for value, error, full_value in entries:
            cells.append(format_with_error(value, error))
            cells += [] if full_value is None else [format_number(full_value)]
    html = display.render_table(header, rows)
    scrolling = f'<div class="long" style="max-height:24em;overflow:auto">{html}</div>'
    return scrolling if len(rows) > _MAX_VISIBLE_ROW_COUNT else html
