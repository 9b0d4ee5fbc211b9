"""A table as time series: the states and measured inputs of each run, in order of time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from datetime import time as time_of_day
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import narwhals as nw
lazy from scipy.interpolate import CubicSpline, PPoly

from bharal.data import table as tables
from bharal.data.conversion import (
    as_array,
    as_table,
    get_labeled_columns,
    has_dates,
    is_clock_time,
    parse_clock_times,
    unwrap_midnight,
)
from bharal.data.identifiers import is_row_identifier
from bharal.data.schema import Feature, read_numbers
from bharal.data.table import Floats, Table, Text, as_levels, merge_levels, require_finite
from bharal.errors import InputError, Notify, warn_about_data

_DAY = np.timedelta64(1, "D")
_STEP_TOLERANCE = 0.25  # as a fraction of a step; months and years differ by less
_MAX_STEPS_PER_ROW = 10  # the largest ratio of time steps to rows

type Runs = list[NDArray[np.intp]]  # the row indices of each run, in the table's order


@dataclass(frozen=True)
class Series:
    """Rows sorted by run and then by time. A missing value is NaN."""

    time: str
    states: tuple[str, ...]
    inputs: tuple[str, ...]
    times: Floats
    values: Floats  # rows by states
    forcing: Floats  # rows by inputs
    bounds: NDArray[np.intp]  # the index of each run's first row, and then the row count
    labels: tuple[str, ...]  # of the runs; "" if the table has no group column
    rows: NDArray[np.intp]  # each row's index in the table; -1 for a skipped step

    def iterate_runs(self) -> Iterator[slice]:
        """Yield the slice of rows of each run."""
        return (slice(*ends) for ends in pairwise(self.bounds.tolist()))

    def get_run_indices(self) -> NDArray[np.intp]:
        """Return the index of each row's run."""
        return np.repeat(np.arange(len(self.labels)), np.diff(self.bounds))

    def find_step_rows(self, lags: int = 0) -> NDArray[np.intp]:
        """Return the indices of the rows with a successor and `lags` predecessors in their run."""
        runs = self.get_run_indices()
        rows = np.arange(len(self.times))
        return rows[(rows >= self.bounds[runs] + lags) & (rows + 1 < self.bounds[runs + 1])]

    def select_runs(self, parts: Sequence[NDArray[np.intp]]) -> Series:
        """Return a series with one run for each array of row indices in `parts`."""
        rows = np.concatenate(parts)
        runs = self.get_run_indices()
        return replace(
            self,
            times=self.times[rows],
            values=self.values[rows],
            forcing=self.forcing[rows],
            bounds=np.cumsum([0, *map(len, parts)]),
            labels=tuple(self.labels[runs[part[0]]] for part in parts),
            rows=self.rows[rows],
        )

    def trim_to_complete_start(self, rows: NDArray[np.intp], lags: int) -> NDArray[np.intp]:
        """Return `rows` from the first `lags + 1` consecutive ones with every state, if any."""
        is_complete = ~np.isnan(self.values[rows[:-1]]).any(axis=1)
        starts = np.flatnonzero(np.convolve(np.r_[is_complete, 0], np.ones(lags + 1)) > lags) - lags
        return rows[starts[0] :] if len(starts) else rows

    def describe_row(self, row_index: int) -> str:
        """Return the time and the run of a row, for an error message."""
        label = self.labels[self.get_run_indices()[row_index]]
        return f"{self.time} = {self.times[row_index]:.15g}{format_run_suffix(label)}"

    def estimate_time_step(self) -> float:
        """Return the mean of the shortest intervals between rows, which may vary as months do."""
        intervals = np.diff(self.times)[self.find_step_rows()]
        return float(intervals[intervals < intervals.min() * (1 + _STEP_TOLERANCE)].mean())

    def resample_to_steps(self, step: float) -> Series:
        """Return a series with a row of NaN for each skipped time step of length `step`."""
        counts = np.ones(len(self.times), np.intp)
        step_rows = self.find_step_rows()
        counts[step_rows] = count_steps(np.diff(self.times)[step_rows], step, self.time)
        if counts.sum() > _MAX_STEPS_PER_ROW * len(counts):
            raise InputError(
                f"The rows skip most of the steps of {step:.6g} in {self.time!r}. Start a new run "
                "after each long break, or do without discrete time."
            )
        row_indices = np.r_[0, np.cumsum(counts)]

        def expand(values: NDArray[Any], fill_value: float) -> NDArray[Any]:
            expanded = np.full((row_indices[-1], *values.shape[1:]), fill_value, values.dtype)
            expanded[row_indices[:-1]] = values
            return expanded

        return replace(
            self,
            times=np.interp(np.arange(row_indices[-1]), row_indices[:-1], self.times),
            values=expand(self.values, np.nan),
            forcing=expand(self.forcing, np.nan),
            bounds=row_indices[self.bounds],
            rows=expand(self.rows, -1),
        )


@np.errstate(over="ignore")
def count_steps(intervals: Floats, step: float, time: str) -> NDArray[np.intp]:
    """Return each of `intervals` as a multiple of `step`. `time` names the column in errors."""
    counts = np.minimum(np.rint(intervals / step), 1e9)
    if (is_uneven := np.abs(intervals / step - counts) > _STEP_TOLERANCE).any():
        raise InputError(
            f"Discrete time needs even steps, but {time!r} moves by {step:.6g} and by "
            f"{intervals[is_uneven][0]:.6g}."
        )
    return counts.astype(np.intp)


def split_runs(groups: Text | None, row_count: int) -> Runs:
    """Return the row indices of each level of `groups`, or all rows if it is None."""
    if groups is None:
        return [np.arange(row_count)]
    order = np.argsort(groups.codes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(groups.codes[order])) + 1)


def format_run_suffix(label: str) -> str:
    """Return ` in run 'label'` for an error message, or nothing if `label` is empty."""
    return f" in run {label!r}" if label else ""


def as_times(values: Any, name: str = "time") -> Floats:
    """Return numbers unchanged, dates as days since 1970, durations as days, and 8:30 as 8.5."""
    array = np.asarray(values)
    try:
        if array.dtype.kind in "OU":
            if _are_clock_times(array.ravel()):
                return parse_clock_times([*map(str, array.ravel())])[0]
            cells = [*map(_parse_time, array.ravel().tolist())]
            is_dated = any(isinstance(cell, date) for cell in cells)
            array = np.array(cells, "datetime64[us]" if is_dated else np.float64)
        if array.dtype.kind == "M":
            array = array.astype("datetime64[us]") - np.datetime64(0, "us")
        return array / _DAY if array.dtype.kind == "m" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{name!r} must hold numbers, dates such as 2024-03-31, or times such as 8:30: {error}."
        ) from error


def _are_clock_times(cells: Iterable[Any]) -> bool:
    return all(isinstance(cell, str | time_of_day) and is_clock_time(str(cell)) for cell in cells)


def _parse_time(cell: Any) -> Any:
    if isinstance(cell, str):
        try:
            return float(cell)
        except ValueError:
            cell = datetime.fromisoformat(cell)
    if isinstance(cell, datetime) and cell.tzinfo:
        return cell.astimezone(UTC).replace(tzinfo=None)
    return cell


def as_time_series_table(data: Any, time: str, group: str | None) -> Table:
    """As `as_table`, with the `time` as numbers. Other dates are dropped, unless they name runs."""
    if isinstance(data, Table) or (columns := get_labeled_columns(data)) is None:
        return as_table(data)
    if time not in columns and nw.dependencies.is_pandas_like_dataframe(data):
        columns |= {time: data.index} if data.index.name == time else {}
    time_name = tables.find_name(time, [*map(str, columns)])
    has_clock_times = False
    for key, column in [*columns.items()]:
        array = as_array(column)
        if str(key) == time_name:
            has_clock_times = _are_clock_times(array.ravel())
            columns[key] = as_times(array, time_name)
        elif array.dtype.kind == "m" or has_dates(array):
            if key == group:
                columns[key] = array.astype(str)
            else:
                del columns[key]
    table = as_table(columns)
    group_name = group and tables.match_name(group, table.columns)
    if group_name and isinstance(groups := table[group_name], Text):
        merged = merge_levels(group_name, groups, warn_about_data)
        table = replace(table, columns=table.columns | {group_name: merged})
    if not has_clock_times:
        return table
    runs = split_runs(as_levels(table[group_name]) if group_name else None, table.rows)
    hours = unwrap_midnight(np.asarray(table[time_name]), runs)
    return replace(table, columns=table.columns | {time_name: hours})


def select_states(candidates: Table, notify: Notify, group_option: str | None) -> Table:
    """Return the `candidates` that can be states, reporting each other one through `notify`.

    `group_option` names the option that tells runs apart, if the user has not yet given it.
    """
    states = []
    for name, column in candidates.columns.items():
        if isinstance(column, Text) or tables.find_missing(column).all():
            may_name_runs = group_option and isinstance(column, Text)
            remedy = f" If it names the runs, give it as {group_option}." if may_name_runs else ""
            notify(f"Left out column {name!r}: it holds no numbers.{remedy}")
        elif len(candidates.columns) > 1 and is_row_identifier(name, column):
            notify(f"Left out column {name!r}: it looks like an identifier.")
        else:
            states.append(name)
    return candidates.select(states)


def read_series(
    table: Table, time: str, group: str | None, states: Sequence[str], inputs: Sequence[str]
) -> Series:
    """Return the rows of `table` sorted by `group` and `time`, which must be unique in each run."""

    def read_matrix(names: Sequence[str]) -> Floats:
        columns = [read_numbers(table, Feature(name)) for name in names]
        for name, column in zip(names, columns, strict=True):
            require_finite(f"Column {name!r}", np.where(np.isnan(column), 0.0, column))
        return np.reshape(columns, (len(names), table.rows)).T

    if not table.rows:
        raise InputError("The table has no rows.")
    times = read_matrix([time])[:, 0]
    require_finite(f"The time {time!r}", times)
    runs = as_levels(table[group]) if group else Text(np.zeros(table.rows, np.int32), ("",))
    require_finite(f"Column {group!r}", runs)
    order = np.lexsort((times, runs.codes))
    codes, first_rows = np.unique(runs.codes[order], return_index=True)
    series = Series(
        time,
        tuple(states),
        tuple(inputs),
        times[order],
        read_matrix(states)[order],
        read_matrix(inputs)[order],
        np.r_[first_rows, table.rows],
        tuple(runs.levels[code] for code in codes),
        order,
    )
    steps = series.find_step_rows()
    for row_index in steps[np.diff(series.times)[steps] == 0][:1]:
        remedy = "" if group else ", or name the column that tells runs apart as the group"
        raise InputError(
            f"Two rows have the time {series.describe_row(row_index)}. Keep one of them{remedy}."
        )
    for label, run in zip(series.labels, series.iterate_runs(), strict=True):
        for column in np.flatnonzero(np.isnan(series.forcing[run]).all(axis=0)).tolist():
            raise InputError(
                f"The input {inputs[column]!r} has no value{format_run_suffix(label)}."
            )
    return series


def interpolate_missing(times: Floats, values: Floats) -> Floats:
    """Return one run's `values` with each NaN interpolated linearly over `times`."""
    filled = values.copy()
    for column in filled.T:
        if (is_observed := ~np.isnan(column)).any():
            column[~is_observed] = np.interp(
                times[~is_observed], times[is_observed], column[is_observed]
            )
    return filled


def is_piecewise_constant(values: Floats) -> bool:
    """Return whether an input's `values` change in fewer than half of the steps."""
    observed = values[~np.isnan(values)]
    return bool(2 * np.count_nonzero(np.diff(observed)) < len(observed))


def interpolate_input(times: Floats, values: Floats, is_held: bool) -> Any:
    """Return one run's input as a `PPoly`: a zero-order hold if `is_held`, else a cubic spline."""
    is_observed = ~np.isnan(values)
    if is_held or is_observed.sum() < 2:
        changes = np.r_[True, np.diff(values[is_observed]) != 0]
        edges, levels = times[is_observed][changes], values[is_observed][changes]
        return PPoly(np.r_[np.zeros((3, len(levels))), [levels]], np.r_[edges, edges[-1] + 1])
    padded = values.copy()  # constant beyond the observed values, where a cubic would diverge
    first, last = np.flatnonzero(is_observed)[[0, -1]]
    padded[:first], padded[last:] = values[first], values[last]
    return CubicSpline(times[~np.isnan(padded)], padded[~np.isnan(padded)])
