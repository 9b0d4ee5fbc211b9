"""Per-row quantities that qualify a target: its sigma, exposure, trials and censoring codes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from bharal.cli.options import try_parse_float
from bharal.cli.terminal import notify
from bharal.data.conversion import LIMIT_PREFIX
from bharal.data.table import Floats, Table, Text
from bharal.errors import InputError, format_count
from bharal.io.sheet import Sheet
from bharal.validation.dataset import AUXILIARY_KINDS, AuxiliarySources, ValueSource, read_values

_MIN_DISTINCT_COUNT = 3  # of unmarked numbers; with fewer, `<5` and `>5` are names of classes


def parse_sources(sheet: Sheet, targets: list[str], options: Mapping[str, Any]) -> AuxiliarySources:
    """Parse the auxiliary `options`, which name one source for all `targets` or one per target."""
    auxiliary = {}
    for kind in AUXILIARY_KINDS:
        if (text := options[kind]) is None:
            continue
        items = [text] if text in sheet.column_names or len(targets) == 1 else text.split(",")
        if len(items) not in (1, len(targets)):
            raise InputError(
                f"--{kind} needs one column, or one for each target, but has {text!r}."
            )
        sources = [parse_source(sheet, kind, item) for item in items] * (len(targets) // len(items))
        for name in set(sources) & set(targets):
            raise InputError(f"--{kind} names {name!r}, which is the target. Give --target too.")
        auxiliary[kind] = dict(zip(targets, sources, strict=True))
    if {"exposure", "trials"} <= auxiliary.keys():
        raise InputError("--exposure is for counts, and --trials for proportions. Give only one.")
    return auxiliary


def parse_source(sheet: Sheet, kind: str, text: str) -> ValueSource:
    """Return the column of `sheet` that `text` names, or else `text` as a positive number."""
    if text in sheet.column_names:
        return sheet.find_column(text)
    if not isinstance(number := try_parse_float(text), float):
        return sheet.find_column(text.strip())
    if not 0 < number < np.inf:
        raise InputError(f"--{kind} must be a column, or a number above 0, but is {text}.")
    return number


def list_source_columns(auxiliary: AuxiliarySources) -> list[str]:
    """Return the distinct column names among the sources in `auxiliary`."""
    sources = (source for by_target in auxiliary.values() for source in by_target.values())
    return [*dict.fromkeys(source for source in sources if isinstance(source, str))]


def drop_unobserved_rows(table: Table, auxiliary: AuxiliarySources) -> Table:
    """Drop rows with a target of 0 and no exposure or trials, and reject other values <= 0."""
    is_unobserved = np.zeros(table.rows, bool)
    for kind, sources in auxiliary.items():
        for target, source in sources.items():
            if isinstance(table[target], Text):
                raise InputError(f"--{kind} is for a target of numbers, and {target!r} is text.")
            values, observed = read_values(table, source), read_values(table, target)
            is_empty = (values == 0) & (observed == 0) & (kind != "sigma")
            for row in np.flatnonzero((values <= 0) & ~is_empty):
                raise InputError(
                    f"--{kind} must be above 0, but column {source!r} has {values[row]:g} where "
                    f"{target!r} is {observed[row]:g}. Correct that row."
                )
            is_unobserved |= is_empty
    if not (row_count := int(is_unobserved.sum())):
        return table
    notify(f"Left out {format_count(row_count, 'row')} with no exposure or trials.")
    return table.take(np.flatnonzero(~is_unobserved))


def detect_success_counts(table: Table, auxiliary: AuxiliarySources) -> list[str]:
    """Return the targets that have trials and only integer values, and so count successes."""
    targets = auxiliary.get("trials", ())
    names = [name for name in targets if not (read_values(table, name) % 1).any()]
    for name in names:
        notify(
            f"Column {name!r} counts successes, so the formula is for their share of the trials."
        )
    return names


def convert_to_proportions(table: Table, auxiliary: AuxiliarySources, names: list[str]) -> Table:
    """Return `table` with the success counts in the columns `names` divided by their trials."""
    proportions = {}
    for name in names:
        counts, trials = read_values(table, name), read_values(table, auxiliary["trials"][name])
        for row in np.flatnonzero((counts < 0) | (counts > trials)):
            raise InputError(
                f"Column {name!r} has {counts[row]:g} successes in {trials[row]:g} trials. Correct "
                "that row. If the column holds percentages, write them as 50% or 0.5."
            )
        proportions[name] = counts / trials
    return replace(table, columns=table.columns | proportions)


def split_limits(sheet: Sheet, name: str) -> tuple[Sheet, Floats | None]:
    """Return `sheet` without the `<` and `>` of the numbers in column `name`, and their codes."""
    if (cells := sheet.cells[name]).dtype != pl.String:
        return sheet, None
    marks = cells.str.extract(LIMIT_PREFIX)
    if (
        not marks.count()
        or cells.filter(marks.is_null()).drop_nulls().n_unique() < _MIN_DISTINCT_COUNT
    ):
        return sheet, None
    stripped = replace(sheet, cells=sheet.cells.with_columns(cells.str.replace(LIMIT_PREFIX, "")))
    if isinstance(stripped.copy_without_notices().read_column(name), Text):
        return sheet, None
    sheet.notify(
        f"Column {name!r} has {format_count(marks.count(), 'limit')} such as "
        f"{cells.filter(marks.is_not_null())[0][:40]!r}, which are taken as censored values."
    )
    codes = marks.is_in(["<", "≤"]).cast(pl.Float64) * -2 + 1
    return stripped, codes.fill_null(0.0).to_numpy()


def read_censoring(sheet: Sheet, name: str, is_event: bool) -> Floats:
    """Return the censoring codes in column `name`. An event is 1 beside 0, or 2 beside 1."""
    values = sheet.read_numbers(name)
    if is_event and 2 in values and 0 not in values:
        values = values - 1
    allowed = (0, 1) if is_event else (-1, 0, 1)
    for row in np.flatnonzero(~np.isin(values, allowed) & ~np.isnan(values)):
        rule = (
            "--event needs 1 for an event and 0 for a censored time"
            if is_event
            else "--censoring needs -1 (at most the value), 0 (exactly it) or 1 (at least it)"
        )
        raise InputError(f"{rule}. Correct {sheet.describe_cell(name, int(row))}.")
    return 1 - values if is_event else values
