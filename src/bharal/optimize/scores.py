"""The values that objectives and constraints return, validated, and their sort keys.

A lower sort key is better. Feasible candidates come first by value, then infeasible ones by
violation, then NaN. So a method need not know about constraints, and none needs a penalty weight.
"""

import math
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.errors import InputError
from bharal.runtime.kernels.jit import jitable, kernel

MAX_SAFE_VALUE = 1e100  # smaller values can be squared and summed without overflow
WORST_FEASIBLE_KEY = 1e200
MAX_UNCOMPRESSED_KEY = WORST_FEASIBLE_KEY / 1000
UNKNOWN_KEY = 1e300
_VIOLATION_KEY_SCALE = 1e250
_NO_CONSTRAINTS = ()
_SCALAR_TYPES = {float, np.float64, int}


@dataclass(frozen=True)
class Outcome:
    """A score, with the constraints found in the same run.

    Each of `constraints` is met when <= 0, and each of `equalities` when 0, within the tolerance.
    """

    fun: Any
    constraints: Any = ()
    equalities: Any = ()
    names: tuple[str, ...] = ()  # of the scores, for `Result.names`
    outputs: Mapping[str, Any] = field(default_factory=dict)  # anything else, for `on_evaluation`


class Scores(NamedTuple):
    """The objective and constraint values of candidates, one a row, with NaN where unknown."""

    values: Floats  # a column for each objective
    violations: Floats  # the total constraint violation, or else minus the smallest slack
    constraints: Floats
    equalities: Floats
    residuals: Floats

    @staticmethod
    def from_values(values: Floats) -> Scores:
        """Return scores with the objective `values` and no constraints."""
        zeros, empty = _get_blank_columns(len(values))
        return Scores(values, zeros, empty, empty, empty)

    def take(self, rows: Any) -> Scores:
        """Return the scores at the indices, mask or slice `rows`."""
        return Scores._make([take_rows(table, rows) for table in self])

    def merge_prechecks(self, prechecks: Scores | None) -> Scores:
        """Return these scores after the constraints in `prechecks`, which were evaluated first."""
        if prechecks is None:
            return self
        values, later, constraints, equalities, residuals = self
        if not constraints.size and not equalities.size:
            return Scores(values, *prechecks[1:4], residuals)
        earlier = prechecks.violations
        return Scores(
            values,
            np.where(later == 0, earlier, np.where(later < 0, np.maximum(later, earlier), later)),
            np.concatenate([prechecks.constraints, constraints], axis=1),
            np.concatenate([prechecks.equalities, equalities], axis=1),
            residuals,
        )

    def with_rows(self, rows: Any, replacements: Scores) -> Scores:
        """Return a copy with `replacements` at the indices `rows`."""
        order = np.arange(len(self.values))
        order[rows] = len(order) + np.arange(len(replacements.values))
        return concatenate_scores([self, replacements]).take(order)

    def to_outcome(self, row: int) -> Outcome:
        """Return what the objective returned for `row`."""
        fun = self.residuals[row] if self.residuals.size else self.values[row]
        return Outcome(fun, self.constraints[row], self.equalities[row])


def take_rows(table: Any, rows: Any) -> Any:
    """Return `table[rows]`. For an array of indices, `take` is several times as fast."""
    return table.take(rows, axis=0) if getattr(rows, "dtype", bool) == np.intp else table[rows]


def concatenate_scores(parts: Sequence[Scores]) -> Scores:
    """Return the rows of all `parts`, in order."""
    values, violations, *tables = zip(*parts, strict=True)
    return Scores(stack_padded(values), np.concatenate(violations), *map(stack_padded, tables))


def stack_padded(tables: Sequence[Floats]) -> Floats:
    """Stack `tables`, padding with NaN: a failed evaluation does not reveal the column count."""
    column_count = max(table.shape[1] for table in tables)
    return np.concatenate([pad_columns(table, column_count) for table in tables])


def pad_columns(table: Floats, column_count: int) -> Floats:
    """Return `table` with columns of NaN appended, up to `column_count`."""
    if (missing_count := column_count - table.shape[1]) <= 0:
        return table
    return np.concatenate([table, np.full((len(table), missing_count), np.nan)], axis=1)


@lru_cache(maxsize=256)
def _get_blank_columns(row_count: int) -> tuple[Floats, Floats]:
    return np.zeros(row_count), np.empty((row_count, 0))


def compute_sort_keys(scores: Scores, sign: float) -> Floats:
    """Return the sort keys for minimizing `sign` times each value of `scores`."""
    keys = np.empty(scores.values.shape)
    _fill_sort_keys(np.ascontiguousarray(scores.values), scores.violations, sign, keys)
    return keys


def stack_sort_keys(tables: Sequence[Floats]) -> Floats:
    """Stack `tables` of keys. One made before the objectives were counted has a single column."""
    width = max([table.shape[1] for table in tables])
    if width > 1:
        tables = [keys if keys.shape[1] == width else keys.repeat(width, axis=1) for keys in tables]
    return np.concatenate(tables)


@kernel
def _fill_sort_keys(values: Floats, violations: Floats, sign: float, keys: Floats) -> None:
    for row in range(len(keys)):
        is_unknown, is_worst = np.isnan(violations[row]), False
        for column in range(keys.shape[1]):
            is_unknown |= np.isnan(values[row, column]) and violations[row] <= 0
            is_worst |= sign * values[row, column] == np.inf
        for column in range(keys.shape[1]):
            if is_unknown:
                keys[row, column] = UNKNOWN_KEY
            elif violations[row] > 0:
                keys[row, column] = _VIOLATION_KEY_SCALE * min(max(violations[row], 1e-40), 1e40)
            elif is_worst:  # in every objective, so that each finite candidate dominates it
                keys[row, column] = WORST_FEASIBLE_KEY
            else:
                keys[row, column] = _compress_extreme_value(sign * values[row, column])


@jitable
def _compress_extreme_value(value: float) -> float:
    if abs(value) <= MAX_UNCOMPRESSED_KEY:
        return value
    return np.copysign(MAX_UNCOMPRESSED_KEY * min(np.log(abs(value)), 1000.0), value)


class ScoreParser(NamedTuple):
    """Converts what the user's functions return to `Scores`. `Tolerances` revises violations."""

    residuals: bool = False  # whether the objective returns residuals
    tolerance: float = 0.0  # absolute, of every equality

    def parse_list(self, results: Sequence[Any]) -> Scores:
        """Parse `results`, one a candidate. One NaN may stand for all values of a failed call."""
        if not self.residuals and set(map(type, results)) <= _SCALAR_TYPES:
            return Scores.from_values(np.array(results, np.float64)[:, None])
        if not any(isinstance(result, Outcome) for result in results):
            values = _parse_score_rows(results)
            return self._attach_values(Scores.from_values(values), values)
        outcomes = [item if isinstance(item, Outcome) else Outcome(item) for item in results]
        scores = self.parse_constraint_lists(
            [item.constraints for item in outcomes], [item.equalities for item in outcomes]
        )
        return self._attach_values(scores, _parse_score_rows([item.fun for item in outcomes]))

    def parse_batch(self, result: Any, row_count: int) -> Scores:
        """Parse the `result` of a vectorized objective for `row_count` candidates."""
        if not isinstance(result, Outcome):
            scores = Scores.from_values(_parse_table(result, row_count, "score"))
            return self._attach_values(scores, scores.values) if self.residuals else scores
        scores = self.parse_constraint_batch(result.constraints, result.equalities, row_count)
        return self._attach_values(scores, _parse_table(result.fun, row_count, "score"))

    def parse_constraint_lists(self, constraints: Any, equalities: Any) -> Scores:
        """Return scores with NaN values, from lists of each candidate's constraint values."""
        constraints, is_padding = _parse_ragged_rows(constraints)
        equalities, is_equality_padding = _parse_ragged_rows(equalities)
        if is_padding is False and is_equality_padding is False:
            return self._score_constraints(constraints, equalities)
        scores = self._score_constraints(
            np.where(is_padding, -np.inf, constraints), np.where(is_equality_padding, 0, equalities)
        )
        return scores._replace(constraints=constraints, equalities=equalities)

    def parse_constraint_batch(self, constraints: Any, equalities: Any, row_count: int) -> Scores:
        """Return scores with NaN values, from vectorized constraints of `row_count` candidates."""
        constraints, equalities = (
            _get_blank_columns(row_count)[1]
            if isinstance(result, list | tuple) and not result
            else _parse_table(result, row_count, "constraint")
            for result in (constraints, equalities)
        )
        return self._score_constraints(constraints, equalities)

    def _score_constraints(self, constraints: Floats, equalities: Floats) -> Scores:
        row_count = len(constraints)
        values, violations = np.empty((row_count, 1)), np.empty(row_count)
        _sum_violations(constraints, equalities, self.tolerance, values, violations)
        return Scores(values, violations, constraints, equalities, _get_blank_columns(row_count)[1])

    def _attach_values(self, scores: Scores, outputs: Floats) -> Scores:
        if not self.residuals:
            return Scores(outputs, *scores[1:])
        with np.errstate(over="ignore"):
            return scores._replace(values=(outputs**2).sum(axis=1)[:, None], residuals=outputs)


@kernel
def _sum_violations(
    constraints: Floats, equalities: Floats, tolerance: float, values: Floats, violations: Floats
) -> None:
    """Fill `violations`, and set `values` to NaN. A NaN constraint makes the violation NaN."""
    for row in range(len(violations)):
        total, largest = 0.0, -math.inf
        for value in constraints[row]:
            total += 0.0 if value <= 0 else value
            largest = max(largest, value)
        for value in equalities[row]:
            total += 0.0 if abs(value) <= tolerance else abs(value) - tolerance
        values[row, 0] = math.nan
        violations[row] = largest if total == 0 and largest > -math.inf else total


def _parse_score_rows(results: Sequence[Any]) -> Floats:
    with suppress(ValueError):  # some differ in shape or are not numbers, so examine each
        table = parse_numbers(results, "score")
        if table.ndim <= 2 and table.size:
            return table.reshape(len(results), -1)
    rows = [parse_numbers(result, "score") for result in results]
    widths = {row.size for row in rows if row.size != 1 or not math.isnan(row.item())}
    if len(widths) > 1 or 0 in widths or any(row.ndim > 1 for row in rows):
        shapes = " and ".join(sorted({str(row.shape) for row in rows}))
        raise InputError(f"Expected one score, or one for each objective, but got shapes {shapes}.")
    values = np.empty((len(rows), max(widths, default=1)))
    for index, row in enumerate(rows):
        values[index] = row
    return values


def _parse_ragged_rows(results: Sequence[Any]) -> tuple[Floats, Any]:
    """Return a row of constraints for each of `results`, and a mask of the padding or False."""
    try:
        if all(result is _NO_CONSTRAINTS for result in results):
            return _get_blank_columns(len(results))[1], False
        return parse_numbers(results, "constraint").reshape(len(results), -1), False
    except ValueError:  # the rows differ in length, or are all empty
        rows = [parse_numbers(result, "constraint").reshape(1, -1) for result in results]
    table = stack_padded(rows)
    return table, np.arange(table.shape[1]) >= np.array([[row.size] for row in rows])


def _parse_table(result: Any, row_count: int, noun: str) -> Floats:
    """Return `result` with one row for each candidate. A tuple of arrays is read as columns."""
    table = parse_numbers(result, noun)
    if noun == "constraint" and table.ndim > 2 and isinstance(result, np.ndarray):
        table = table.reshape(len(table), -1)
    may_be_columns = table.shape[1:] == (row_count,) and not isinstance(result, np.ndarray)
    if may_be_columns and (isinstance(result, tuple) or len(table) != row_count):
        table = np.ascontiguousarray(table.T)
    if table.ndim not in (1, 2) or len(table) != row_count or (noun == "score" and not table.size):
        raise InputError(
            f"Expected {noun}s of the shape ({row_count},) or ({row_count}, k), a row for each "
            f"candidate, but got {np.shape(result)}."
        )
    return table if table.ndim == 2 else table[:, None]


def parse_numbers(result: Any, noun: str) -> Floats:
    """Return a new float64 array. NumPy alone would read None as NaN, and text as numbers."""
    try:
        array = np.array(result)
        if array.dtype.kind == "O" and None not in array:
            return array.astype(np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected numbers as {noun}s, but got {reprlib.repr(result)}.") from error
    if array.dtype.kind == "b" and noun == "constraint":
        raise InputError("Expected constraints as numbers, <= 0 when met, but got True or False.")
    if array.dtype.kind not in "biuf":
        raise InputError(f"Expected numbers as {noun}s, but got {repr(result)[:80]}.")
    return array.astype(np.float64, order="C", copy=False)
