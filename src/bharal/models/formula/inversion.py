"""Inverse prediction: the value of one input at which a formula gives each value of its target.

The limits invert the formula's interval: they enclose the inputs, around a solution, whose interval
contains the target's value. For a line these are the classical calibration limits.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.conversion import as_numbers, as_table
from bharal.data.schema import Feature, Schema
from bharal.data.table import Floats, Table, match_name, require_finite
from bharal.errors import InputError, format_count, format_list, make_unknown_name_error
from bharal.models.formula.quantities import Quantity

type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]

_GRID_SIZE = 513  # evenly spaced points in the training range
_POINTS_PER_DECADE = 8  # towards 0, and away from the training range
_MAX_EXTRAPOLATION = 1e6  # in widths of the training range
_MIN_MAGNITUDE = 1e-12  # of a grid point or a step, relative to that range
_BLOCK_ROW_COUNT = 256
_SECTION_COUNT = 16  # into which each round divides a bracket
_ROOT_ROUND_COUNT, _LIMIT_ROUND_COUNT = 13, 6
_MAX_RESIDUAL_RATIO = 1e-6  # of a root, to the rise across its grid cell; more is a pole or a step
_ROUNDING_TOLERANCE = 1e-13
_STEP_GROWTH = 1.5  # in the search for a limit


@dataclass(frozen=True)
class InversePrediction(Quantity):
    """The input that gives one value of the target. Without exactly one solution, it is NaN."""

    solutions: tuple[Quantity, ...] = ()  # all of them, in increasing order
    note: str = ""  # says if there is no solution, several, or one beyond the training range


class InverseProblem(NamedTuple):
    """An equation for each row of `table`: at which value of `feature` is the target `y`?"""

    feature: Feature
    table: Table  # the other inputs
    y: Floats
    counts: dict[str, Floats]  # each row's exposure or trials

    @classmethod
    def from_arguments(
        cls,
        schema: Schema,
        used: Sequence[Feature],
        y: Any,
        solve_for: str | None,
        X: Any,
        counts: Mapping[str, Any],
    ) -> InverseProblem:
        """Read the arguments of `Formula.predict_inverse`, for a formula of the `used` features."""
        feature, targets = find_unknown_feature(used, solve_for), np.atleast_1d(as_numbers("y", y))
        if targets.ndim > 1:
            raise InputError(f"y must have one dimension, but has the shape {targets.shape}.")
        require_finite("y", targets)
        table = _read_other_inputs(schema, feature, X, len(targets))
        for name in (other.name for other in used if other != feature):
            if name not in table.columns:
                raise InputError(f"The formula also uses {name!r}. Give its values in X.")
        if 1 not in (table.rows, len(targets)) and table.rows != len(targets):
            raise InputError(f"X has {table.rows:,} rows, but y has {len(targets):,} values.")
        rows, targets = np.broadcast_arrays(np.arange(table.rows), targets)
        sizes = {kind: _read_sizes(kind, values, len(rows)) for kind, values in counts.items()}
        return cls(feature, table.take(rows), targets, sizes)

    def get_counts(self, rows: Indices) -> dict[str, Floats]:
        """Return the exposure or trials of the equations at `rows`, by keyword."""
        return {kind: sizes[rows] for kind, sizes in self.counts.items()}

    def build_inputs(self, rows: Indices, x: Floats) -> Table:
        """Return the formula's inputs for the equations at `rows`, with `feature` set to `x`."""
        return Table(self.table.take(rows).columns | {self.feature.name: x}, len(rows))


class ForwardModel(NamedTuple):
    """A formula's prediction and interval, as functions of an equation's index and its unknown."""

    predict: Callable[[Indices, Floats], Floats]
    predict_interval: Callable[[Indices, Floats], Sequence[Floats]] | None
    critical_value: float  # the interval's half-width, in standard errors


def find_unknown_feature(features: Sequence[Feature], name: str | None) -> Feature:
    """Return the numeric one of `features` with `name`; or without a name, the only numeric one."""
    numeric = {feature.name: feature for feature in features if feature.levels is None}
    if not numeric:
        raise InputError("The formula uses no numeric input, so there is none to solve for.")
    if name is None and len(numeric) > 1:
        raise InputError(f"Name the input to solve for, with solve_for: {format_list(numeric)}.")
    if name is None:
        return next(iter(numeric.values()))
    if match := match_name(str(name), numeric):
        return numeric[match]
    raise make_unknown_name_error("numeric input of the formula called", name, numeric)


def _read_other_inputs(schema: Schema, unknown: Feature, X: Any, row_count: int) -> Table:
    """Return the training columns in `X` but `unknown`. A dict's scalars apply to every row."""
    if isinstance(X, Mapping):
        length = max((len(column) for column in X.values() if np.ndim(column)), default=1)
        X = {name: x if np.ndim(x) else [x] * length for name, x in X.items()} or None
    if X is None:
        return Table({}, row_count)
    table, others = as_table(X), tuple(other for other in schema.features if other != unknown)
    if len(table.columns) == len(others):  # an array may omit the unknown's column
        schema = replace(schema, features=others, source_columns=None)
    table = schema.align(table)
    return table.select(other.name for other in others if match_name(other.name, table.columns))


def _read_sizes(kind: str, values: Any, row_count: int) -> Floats:
    if kind not in ("exposure", "trials"):
        raise make_unknown_name_error("argument", kind, ("exposure", "trials"))
    sizes = as_numbers(kind, values).ravel()
    if len(sizes) not in (1, row_count) or not (sizes > 0).all():
        raise InputError(f"{kind} must be a number above 0, or one for each of {row_count:,} rows.")
    return np.broadcast_to(sizes, row_count)


@np.errstate(all="ignore")
def solve_inverse(problem: InverseProblem, model: ForwardModel) -> list[InversePrediction]:
    """Return the solutions of each equation of `problem`, with their limits."""
    feature, row_count = problem.feature, len(problem.y)
    model.predict(np.arange(row_count), np.full(row_count, feature.low))  # errors name their row
    grid, solutions = _make_grid(feature), [list[Quantity]() for _ in range(row_count)]
    for start in range(0, row_count, _BLOCK_ROW_COUNT):
        block = np.arange(start, min(start + _BLOCK_ROW_COUNT, row_count))
        rows, roots = _find_roots(problem, model, block, grid)
        columns = _compute_limits(problem, model, rows, roots) if len(rows) else []
        for row, *fields in zip(rows, *(x.tolist() for x in (roots, *columns)), strict=True):
            solutions[row].append(Quantity(*fields))
    return [_summarize_solutions(feature, quantities) for quantities in solutions]


def describe_failures(predictions: Sequence[InversePrediction]) -> list[str]:
    """Return a sentence on the `predictions` with no solution, and one on those with several."""
    counts = [len(prediction.solutions) for prediction in predictions]
    row_counts = {"no solution": counts.count(0), "several solutions": sum(x > 1 for x in counts)}
    return [
        f"{format_count(count, 'row')} with {failure}, as each one's note says."
        for failure, count in row_counts.items()
        if count
    ]


def _summarize_solutions(feature: Feature, quantities: list[Quantity]) -> InversePrediction:
    solutions = tuple(sorted(quantities, key=lambda quantity: quantity.value))
    if len(solutions) == 1:
        note = "" if feature.low <= solutions[0].value <= feature.high else "beyond the data"
        return InversePrediction(**vars(solutions[0]), solutions=solutions, note=note)
    values = format_list(f"{solution.value:.6g}" for solution in solutions)
    note = f"{len(solutions):,} solutions: {values}" if solutions else "no solution"
    return InversePrediction(math.nan, solutions=solutions, note=note)


def _get_width(feature: Feature) -> float:
    return feature.high - feature.low or abs(feature.high) or 1.0


def _make_grid(feature: Feature) -> Floats:
    """Return sorted points: even within the range of `feature`, and geometric near 0 and beyond."""

    def make_ratios(low: float, high: float) -> Floats:
        return np.geomspace(low, high, round(_POINTS_PER_DECADE * math.log10(high / low)))

    width, inner = _get_width(feature), np.linspace(feature.low, feature.high, _GRID_SIZE)
    small = width * make_ratios(_MIN_MAGNITUDE, 0.1)
    outer = width * make_ratios(1 / _GRID_SIZE, _MAX_EXTRAPOLATION)
    return np.unique(np.r_[inner, 0.0, small, -small, feature.low - outer, feature.high + outer])


def _find_roots(
    problem: InverseProblem, model: ForwardModel, block: Indices, grid: Floats
) -> tuple[Indices, Floats]:
    """Return each root of the equations in `block`, after the index of its equation.

    An equation with no root in the training range is solved beyond it, as far as the curve stays
    finite and monotonic.
    """
    first, last = grid.searchsorted([problem.feature.low, problem.feature.high])
    curves = model.predict(block.repeat(len(grid)), np.tile(grid, len(block)))
    curves = curves.reshape(len(block), len(grid))
    for tail in (curves[:, : first + 2][:, ::-1], curves[:, max(last - 1, 0) :]):
        tail[:, 2:][~_find_monotonic_prefix(tail)[:, 1:]] = np.nan
    residuals = curves - problem.y[block, None]

    # A root may be a grid point. Of a flat segment within the range, only the two ends are listed.
    is_zero = np.pad(residuals[:, first : last + 1] == 0, ((0, 0), (1, 1)))
    zero_rows, points = np.nonzero(is_zero[:, 1:-1] & ~(is_zero[:, :-2] & is_zero[:, 2:]))
    zeros = grid[first + points]
    is_distinct = np.diff(zero_rows, prepend=-1) != 0
    is_distinct |= np.diff(zeros, prepend=0) > math.sqrt(_MIN_MAGNITUDE) * _get_width(
        problem.feature
    )

    # Elsewhere a root is a change of sign, which excludes an asymptote that rounds to `y`.
    indices, points = np.nonzero(residuals != 0)
    values = residuals[indices, points]
    cells = np.flatnonzero((np.diff(indices) == 0) & (np.abs(np.diff(np.sign(values))) == 2))
    rows, left, right = block[indices[cells]], points[cells], points[cells + 1]
    y, signs = problem.y[rows], np.sign(values[cells])

    def is_left(indices: Indices, x: Floats) -> Mask:
        return np.sign(model.predict(rows[indices], x) - y[indices]) == signs[indices]

    roots = _narrow_brackets(is_left, grid[left], grid[right], _ROOT_ROUND_COUNT)[1]
    rise = np.abs(values[cells + 1] - values[cells])
    tolerance = _MAX_RESIDUAL_RATIO * np.nan_to_num(rise, posinf=0) + _ROUNDING_TOLERANCE * abs(y)
    is_root = np.abs(model.predict(rows, roots) - y) <= tolerance
    is_root &= (right == left + 1) | (right <= first) | (left >= last)  # or it is one of `zeros`
    rows = np.r_[block[zero_rows[is_distinct]], rows[is_root]]
    roots = np.r_[zeros[is_distinct], roots[is_root]]
    is_inside = (roots >= problem.feature.low) & (roots <= problem.feature.high)
    is_kept = is_inside | ~np.isin(rows, rows[is_inside])
    return rows[is_kept], roots[is_kept]


def _find_monotonic_prefix(curves: Floats) -> Mask:
    """Return whether each row of `curves` is finite and monotonic up to the end of each step."""
    steps = np.diff(np.where(np.isfinite(curves), curves, np.nan))
    tolerances = _ROUNDING_TOLERANCE * np.abs(curves[:, :-1])
    is_rising = np.logical_and.accumulate(steps >= -tolerances, axis=1)
    return is_rising | np.logical_and.accumulate(steps <= tolerances, axis=1)


def _narrow_brackets(
    predicate: Callable[[Indices, Floats], Mask], true_x: Floats, false_x: Floats, round_count: int
) -> tuple[Floats, Floats]:
    """Return the section of each bracket in which `predicate` first fails, after `round_count`.

    `predicate` takes the indices of brackets and points in them. It holds at `true_x` only.
    """
    indices, fractions = np.arange(len(true_x)), np.linspace(0, 1, _SECTION_COUNT + 1)
    for _ in range(round_count if len(indices) else 0):
        points = true_x[:, None] + np.outer(false_x - true_x, fractions)
        is_true = predicate(indices.repeat(_SECTION_COUNT - 1), points[:, 1:-1].ravel())
        sections = np.logical_and.accumulate(is_true.reshape(len(indices), -1), axis=1).sum(axis=1)
        true_x, false_x = points[indices, sections], points[indices, sections + 1]
    return true_x, false_x


def _compute_limits(
    problem: InverseProblem, model: ForwardModel, rows: Indices, roots: Floats
) -> list[Floats]:
    """Return the standard errors and the lower and upper limits of `roots`, if they have any."""
    if (predict_interval := model.predict_interval) is None:
        return []
    width = _get_width(problem.feature)
    delta = 1e-5 * np.where(roots == 0, width, np.minimum(np.abs(roots), width))
    left, center, right = (model.predict(rows, roots + k * delta) for k in (-1, 0, 1))
    slopes = np.where(np.isfinite(left), (right - left) / 2, right - center) / delta
    low, high = predict_interval(rows, roots)
    errors = (high - low) / (2 * model.critical_value * np.abs(slopes))

    def is_covered(indices: Indices, x: Floats) -> Mask:
        low, high = predict_interval(rows[indices], x)
        return (low <= problem.y[rows[indices]]) & (problem.y[rows[indices]] <= high)

    # Step away from each root, in both directions, until its interval excludes `y`.
    steps = np.fmin(errors, width / 16).clip(_MIN_MAGNITUDE * width)
    rows, inside, steps = np.tile(rows, 2), np.tile(roots, 2), np.r_[-steps, steps]
    active = np.arange(len(rows))
    while len(active := active[np.abs(steps[active]) < _MAX_EXTRAPOLATION * width]):
        if not len(active := active[is_covered(active, inside[active] + steps[active])]):
            break
        inside[active] += steps[active]
        steps[active] *= _STEP_GROWTH
    limits, outside = _narrow_brackets(is_covered, inside, inside + steps, _LIMIT_ROUND_COUNT)
    limits[limits * outside <= 0] = 0.0  # where the domain of a power or a logarithm ends
    limits = np.where(np.abs(steps) < _MAX_EXTRAPOLATION * width, limits, steps * np.inf)
    return [errors, *limits.reshape(2, -1)]
