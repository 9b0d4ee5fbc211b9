"""Text and JSON that describe any formula, whether for regression or for classification."""

import math
from typing import Any

from bharal.cli.terminal import format_table
from bharal.data.schema import Feature
from bharal.errors import format_list
from bharal.expression.parser import PLACEHOLDER_NAME
from bharal.expression.printer import format_number
from bharal.expression.tree import Parameter, list_parameters
from bharal.models.display import format_with_error, list_reported_values
from bharal.models.formula.model import TIE_THRESHOLD, Formula

_MAX_LISTED_LEVEL_COUNT = 12
_TRUNCATED_LEVEL_COUNT = 5  # levels that are listed if there are more than the maximum


def summarize_formula(formula: Formula) -> dict[str, Any]:
    """Return the `--json` fields on the constants, singularities and ties of `formula`."""
    return {
        "symbolic": formula.symbolic,
        "estimates": formula.estimates and formula.estimates.to_document(),
        "levels": {
            lookup.name: dict(zip(lookup.feature.levels or (), lookup.values, strict=True))
            for lookup in formula.lookups
        },
        "singularities": list(formula.singularities),
        "tie": formula.tie and formula.tie.to_document(),
    }


def describe_lookups(formula: Formula) -> list[str]:
    """Return a line with the exact values of each per-level constant of `formula`."""
    lines = []
    for lookup in formula.lookups:
        pairs = zip(lookup.feature.levels or (), lookup.values, strict=True)
        items = [f"{format_number(value)} for {level}" for level, value in pairs]
        if len(items) > _MAX_LISTED_LEVEL_COUNT:
            items[_TRUNCATED_LEVEL_COUNT:] = [f"... (--json has all {len(items):,})"]
        lines.append(f"    {lookup.name} is {', '.join(items)}")
    return lines


def describe_constants(formula: Formula) -> list[str]:
    """Return lines with `formula` in symbolic form, and each constant with its standard error."""
    if not (estimates := formula.estimates):
        return []
    lines = [f"{PLACEHOLDER_NAME} = {estimates.part}"] if estimates.part else []
    texts = (format_with_error(*estimate) for estimate in list_reported_values(estimates))
    if not formula.has_inference:
        texts = (format_number(constant.value) for constant in estimates.constants)
    tables: dict[int, dict[Parameter, list[str]]] = {}
    for parameter in list_parameters(formula.form):
        if parameter.by is None:
            lines.append(f"{parameter.name} = {next(texts)}")
        else:
            tables.setdefault(parameter.by, {})[parameter] = [next(texts) for _ in parameter.levels]
    for feature_index, columns in tables.items():
        lines += _format_level_table(formula.schema.features[feature_index], columns)
    is_exact = formula.likelihood and formula.likelihood.deviation == 0
    for snap in () if is_exact else estimates.snaps:  # an exact fit has no rounding to report
        lines.append(f"{format_with_error(snap.fitted, snap.error)} was snapped to {snap.text}")
    if estimates.reduced_chi2 is not None:
        lines.append(f"χ² per degree of freedom = {estimates.reduced_chi2:.3g}")
    subject = f"The constants of {formula.symbolic}" if estimates.constants else "The constants"
    heading = f"{subject}, with standard errors:" if formula.has_inference else f"{subject}:"
    return (
        [heading, *(f"  {line}" for line in lines), *_describe_shrinkage(formula)] if lines else []
    )


def _describe_shrinkage(formula: Formula) -> list[str]:
    estimates = formula.estimates
    if not (estimates and estimates.is_shrunk) or (
        formula.likelihood and not formula.likelihood.deviation
    ):
        return []
    parameters = list_parameters(formula.form)
    clauses = ["constants by level towards their mean"] * bool(formula.lookups)
    if names := [p.name for p in parameters if p.by is None and p.name in estimates.prior_sds]:
        clauses.append(f"{format_list(names)} towards 0")
    if not clauses:
        return []
    return [f"Shrunk as far as the rows leave them uncertain: {'; '.join(clauses)}."]


def _format_level_table(feature: Feature, columns: dict[Parameter, list[str]]) -> list[str]:
    """Return a table with a row per level of `feature`, and a column per parameter."""
    rows = [*zip(feature.levels or (), *columns.values(), strict=True)]
    if len(rows) > _MAX_LISTED_LEVEL_COUNT:
        ranges = (f"{min(column.levels):.4g} to {max(column.levels):.4g}" for column in columns)
        typical = (f"{parameter.value:.4g}" for parameter in columns)
        summary_rows = [(f"... {len(rows):,} in all", *ranges), ("typical", *typical)]
        rows[_TRUNCATED_LEVEL_COUNT:] = summary_rows
    return [*format_table([(feature.name, *(parameter.name for parameter in columns)), *rows])]


def describe_singularities(formula: Formula) -> list[str]:
    """Return a line for each condition under which `formula` may not be finite."""
    prefix = "Within the ranges of the data, the formula may not be finite where"
    return [f"{prefix} {condition}." for condition in formula.singularities]


def compare_user_formulas(chosen: Formula) -> list[str]:
    """Return lines that compare the user's guesses and template with the best of `chosen.front`."""
    best = min(chosen.front, key=lambda other: math.inf if other.behind is None else other.behind)
    best_name = "the chosen formula" if best is chosen else str(best)
    guesses = [formula for formula in chosen.front if formula.origin == "guess"]
    lines = []
    for formula in guesses + [chosen] * (chosen.origin == "template"):
        name = f"Your {formula.origin}" + f", fitted as {formula}," * (len(guesses) > 1)
        if (nats := formula.behind) is None and formula.score is not None:
            continue  # its loss is no likelihood, so there are no odds
        if nats is None:
            lines.append(f"{name} breaks a limit or a requirement, so it has no score.")
        elif not nats:
            lines.append(f"{name} scores best: the search found nothing better.")
        else:
            lines.append(f"{name} is {nats:,.1f} nats behind {best_name}: {_describe_odds(nats)}.")
    return lines


def _describe_odds(nats: float) -> str:
    if nats < TIE_THRESHOLD:
        return "too little to rule it out"
    odds = "over a million" if nats > math.log(1e6) else f"{float(f'{math.exp(nats):.2g}'):,.0f}"
    return f"odds of {odds} to 1 against it"
