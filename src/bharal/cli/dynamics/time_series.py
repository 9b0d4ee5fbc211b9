"""Reading a table as time series: choosing the time column, and holding out rows."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.cli.loading import parse_column_list
from bharal.cli.terminal import notify
from bharal.data.conversion import unwrap_midnight
from bharal.data.schema import Schema
from bharal.data.series import Runs, read_series, select_states, split_runs
from bharal.data.table import TIME_OF_DAY, Floats, Table, Text, match_name, merge_levels
from bharal.errors import InputError, format_count
from bharal.io.reader import read_sheet
from bharal.io.sheet import Sheet
from bharal.io.source import ReadOptions
from bharal.models.dynamics.model import MAX_LAG_COUNT
from bharal.validation.dataset import (
    DEFAULT_HOLDOUT_FRACTION,
    MIN_HOLDOUT_ROW_COUNT,
    split_by_group,
    split_by_time,
)
from bharal.validation.legacy import LegacySheet
lazy from bharal.dynamics.options import DynamicsOptions
lazy from bharal.dynamics.templates import read_templates

# To hold out whole runs. With fewer, every initial condition is needed to identify the terms.
_MIN_HOLDOUT_RUN_COUNT = 4
_TIME_NAME = re.compile(
    r"(?:t|(?i:time|timestamp|datetime|date|zeit|temps|tiempo|elapsed|year|month|week|day|hour"
    r"|minute|second|step|generation)s?)(?:[ _(\[].*)?"
)
_INDEX_NAME = re.compile(r"(?i)(?:.*[ _])?(?:id|index|row|no\.?|nr\.?)")


class SeriesRoles(NamedTuple):
    """The columns that are not states, spelled as in the file."""

    time: str
    group: str | None
    inputs: tuple[str, ...]


class SeriesSplit(NamedTuple):
    """Training rows and possibly empty held-out rows."""

    training: Table
    held_out: Table
    description: str


class _TimeEvidence(NamedTuple):
    """The evidence that a column is the time, from the strongest to the weakest."""

    is_valid_time: bool = False  # `is_time_like`, with no value twice in a run
    is_evenly_spaced: bool = False
    is_time_like: bool = False  # dates, a name such as `time`, or increasing clock times
    is_increasing: bool = False
    has_clock_times: bool = False
    is_numeric: bool = False


def read_time_series(
    sheet: Sheet, order: str | None, group: str | None, inputs: str, ignore: str
) -> tuple[Table, SeriesRoles]:
    """Read `sheet` by the options of the same names, with a notice for anything dropped."""
    group = group and sheet.find_column(group)
    excluded = [group, *parse_column_list(sheet, ignore)]
    input_names = parse_column_list(sheet, inputs)
    names = [name for name in sheet.column_names if name not in excluded] or sheet.column_names
    groups = {group: merge_levels(group, sheet.read_categories(group), notify)} if group else {}
    runs = split_runs(groups.get(group or ""), len(sheet.line_numbers))
    if order:
        time = sheet.find_column(order)
        candidates = [name for name in names if name not in input_names]
        time_of_day = _find_time_of_day(sheet, time, candidates, runs)
    elif isinstance(sheet, LegacySheet):
        time, time_of_day = names[0], None
    else:
        time, time_of_day = _choose_time_column(sheet, names, runs)
        notify(f"Column {time!r} is taken as the time. --order names another.")
    if sheet.contains_dates(time):
        notify(f"Column {time!r} holds dates, so the time counts in days.")
    if time_of_day:
        notify(f"Column {time_of_day!r} is added to the dates of {time!r} as the time of day.")
    columns = {name: sheet.read_numbers(name) for name in (time, *input_names)}
    columns[time] = _complete_times(sheet, time, columns[time], time_of_day, runs)
    remaining = sheet.read_table(name for name in names if name not in (*columns, time_of_day))
    states = select_states(remaining, notify, None if group else "--group").columns
    reading = sheet.get_reading(time)._replace(target=None)
    table = Table({**columns, **states, **groups}, remaining.rows, reading=reading)
    rows = _find_timed_rows(table, time, group, sheet)
    return table.take(rows), SeriesRoles(time, group, tuple(input_names))


def read_matching_runs(
    sheet: Sheet, schema: Schema, time: str, group: str | None
) -> tuple[Table, NDArray[np.intp]]:
    """Read `sheet` by a training `schema`. Return the rows that have a time, and their indices."""
    table, names = sheet.read_features(schema.features), sheet.column_names
    column = group and match_name(group, names)
    groups = merge_levels(column, sheet.read_categories(column), notify) if column else None
    units = schema.reading.units if schema.reading else ()
    time_of_day = next((match_name(key, names) for key, unit in units if unit == TIME_OF_DAY), None)
    runs, times = split_runs(groups, table.rows), np.asarray(table[time])
    times = _complete_times(sheet, sheet.find_feature(time), times, time_of_day, runs)
    columns = {time: times} | ({} if groups is None else {str(group): groups})
    table = replace(table, columns=table.columns | columns)
    rows = _find_timed_rows(table, time, group if column else None, sheet)
    return table.take(rows), rows


def read_test_split(
    table: Table, settings: DynamicsOptions, path: Path, options: ReadOptions
) -> SeriesSplit:
    """Return a split that trains on all of `table`, and holds out the file at `path`."""
    series = settings.read_series(table)
    names = dict.fromkeys([series.time, *series.states, *series.inputs])
    schema = Schema.from_table(table.select(names))
    sheet = read_sheet(path, notify, options, schema)
    held_out, _ = read_matching_runs(sheet, schema, series.time, settings.group)
    return SeriesSplit(table, held_out, f"from {path}")


def split_holdout(table: Table, settings: DynamicsOptions, fraction: float | None) -> SeriesSplit:
    """Hold out `fraction` of `table`: whole runs if there are enough, else the end of each run."""
    series = settings.read_series(table)
    templates = read_templates(settings, series, MAX_LAG_COUNT * settings.discrete)
    has_spare_runs = len(series.labels) >= _MIN_HOLDOUT_RUN_COUNT and not templates.varies_by_run
    if settings.group and has_spare_runs:
        training, test = split_by_group(table[settings.group], fraction, settings.seed or 0)
        return SeriesSplit(table.take(training), table.take(test), "whole runs")
    if fraction is None:
        fraction = DEFAULT_HOLDOUT_FRACTION * (table.rows >= MIN_HOLDOUT_ROW_COUNT)
    is_test = np.zeros(table.rows, bool)
    for run in series.iterate_runs():
        is_test[series.rows[run][split_by_time(series.times[run], fraction)[1]]] = True
    training, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    description = "the latest of each run" if settings.group else "the latest"
    return SeriesSplit(table.take(training), table.take(test), description)


def require_scorable(split: SeriesSplit, settings: DynamicsOptions) -> None:
    """Raise `InputError`, before the search, if `split.held_out` could not be simulated."""
    if not split.held_out.rows:
        return
    training = settings.read_series(split.training)
    group = settings.group and match_name(settings.group, split.held_out.columns)
    try:
        test = read_series(split.held_out, training.time, group, training.states, training.inputs)
        if settings.discrete:
            test.resample_to_steps(training.estimate_time_step())
    except InputError as error:
        raise InputError(f"In the held-out rows ({split.description}): {error}") from error


def _find_timed_rows(table: Table, time: str, group: str | None, sheet: Sheet) -> NDArray[np.intp]:
    """Return the indices of the rows that have a value of `time`, and of `group` if it is set."""
    names = [time, *filter(None, [group])]
    rows = table.select(names).find_complete_rows()
    if len(rows) < table.rows:
        dropped = f"{format_count(table.rows - len(rows), 'row')} of {sheet.source_name}"
        notify(f"Left out {dropped} with no {' or '.join(map(repr, names))}.")
    return rows


def _choose_time_column(sheet: Sheet, names: list[str], runs: Runs) -> tuple[str, str | None]:
    """Return the most likely time column among `names`, and any column with its time of day.

    Ties go to the leftmost column.
    """
    sheet = sheet.copy_without_notices()
    for name in filter(sheet.contains_dates, names):
        if time_of_day := _find_time_of_day(sheet, name, names, runs):
            return name, time_of_day
    return max(names, key=lambda name: _collect_evidence(sheet, name, runs)), None


def _find_time_of_day(sheet: Sheet, time: str, names: Iterable[str], runs: Runs) -> str | None:
    """Return the column among `names` whose clock times complete the dates of column `time`."""
    clock_names = [name for name in names if sheet.contains_clock_times(name)]
    if not (clock_names and sheet.contains_dates(time)):
        return None
    days = sheet.read_numbers(time)
    if np.nansum(days % 1):
        return None
    time_names = [name for name in clock_names if _TIME_NAME.fullmatch(name)]
    candidates = time_names or ([] if _are_distinct(days, runs) else clock_names)
    return candidates[0] if candidates else None


def _complete_times(
    sheet: Sheet, time: str, values: Floats, time_of_day: str | None, runs: Runs
) -> Floats:
    """Return the `values` of column `time`, plus any `time_of_day`, or unwrapped at midnight."""
    if time_of_day:
        return np.floor(values) + sheet.read_time_of_day(time_of_day)
    if not sheet.contains_clock_times(time):
        return values
    unwrapped = unwrap_midnight(values, runs)
    if not np.array_equal(unwrapped, values, equal_nan=True):
        notify(f"Column {time!r} passes midnight, so 24 hours are added for each new day.")
    return unwrapped


def _collect_evidence(sheet: Sheet, name: str, runs: Runs) -> _TimeEvidence:
    has_dates, has_clock_times = sheet.contains_dates(name), sheet.contains_clock_times(name)
    has_time_name = bool(_TIME_NAME.fullmatch(name))
    values = None
    with suppress(InputError):  # it is raised again if the column is used
        values = sheet.read_numbers(name) if has_dates else sheet.read_column(name)
    if values is None or isinstance(values, Text):
        is_unreadable_time = has_dates or (has_time_name and values is None)
        return _TimeEvidence(is_unreadable_time, is_time_like=has_dates or has_time_name)
    values = unwrap_midnight(values, runs) if has_clock_times else values
    steps = np.concatenate([np.diff(_drop_missing(values[rows])) for rows in runs])
    if not steps.any():
        return _TimeEvidence(is_time_like=has_time_name and not has_dates, is_numeric=True)
    is_increasing = bool((steps >= 0).all())
    is_time_like = has_dates or has_time_name or (has_clock_times and is_increasing)
    is_index = bool(_INDEX_NAME.fullmatch(name))
    return _TimeEvidence(
        is_valid_time=is_time_like and _are_distinct(values, runs),
        is_evenly_spaced=is_increasing and np.allclose(steps, steps[0], atol=0) and not is_index,
        is_time_like=is_time_like,
        is_increasing=is_increasing and not is_index,
        has_clock_times=has_clock_times,
        is_numeric=True,
    )


def _are_distinct(values: Floats, runs: Runs) -> bool:
    """Return whether no run has a value twice."""
    return all(np.diff(np.sort(_drop_missing(values[rows]))).all() for rows in runs)


def _drop_missing(values: Floats) -> Floats:
    return values[~np.isnan(values)]
