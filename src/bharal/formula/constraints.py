"""Shape constraints: monotonicity, bounds, and points that a formula must pass through."""

import math
from collections.abc import Mapping
from itertools import combinations
from numbers import Real
from typing import Any, NamedTuple

from bharal.data.schema import Schema
from bharal.data.table import find_name
from bharal.errors import InputError


class PointConstraint(NamedTuple):
    """The required `value` where some `inputs`, by position, have given values."""

    inputs: dict[int, float]
    value: float


class ShapeConstraints(NamedTuple):
    """The parsed options `monotonic`, `bounds` and `through`."""

    directions: dict[int, int]  # by input position: 1 for increasing, -1 for decreasing
    low: float
    high: float
    points: tuple[PointConstraint, ...]

    @property
    def is_active(self) -> bool:
        """Whether there is any constraint."""
        return bool(self.directions or self.points or self.low > -math.inf or self.high < math.inf)


def parse_constraints(
    monotonic: Any, bounds: Any, through: Any, schema: Schema
) -> ShapeConstraints:
    """Parse the three options; raise `InputError` if they are malformed or contradictory."""
    if not isinstance(monotonic or {}, Mapping):
        raise InputError(f"monotonic must be a dict such as {{'x': 1}}, but is {monotonic!r}.")
    directions: dict[int, int] = {}
    for name, direction in (monotonic or {}).items():
        if not isinstance(direction, Real) or direction not in (1, 0, -1):
            raise InputError(f"monotonic needs 1 or -1 for {name!r}, but has {direction!r}.")
        if direction:
            directions[find_numeric_input(name, schema)] = int(float(direction))
    low, high = parse_bounds("bounds", (None, None) if bounds is None else bounds)
    constraints = ShapeConstraints(directions, low, high, _parse_points(through, schema))
    _require_consistency(constraints, [column.name for column in schema.inputs])
    return constraints


def parse_bounds(option: str, bounds: Any) -> tuple[float, float]:
    """Parse the pair `bounds`, in which None is unbounded. `option` names it in errors."""
    try:
        low, high = bounds
        low = -math.inf if low is None else float(low)
        high = math.inf if high is None else float(high)
    except TypeError, ValueError:
        low = high = math.nan
    if not low < high:
        rule = "must be a low and a higher end, such as (0, None)"
        raise InputError(f"{option} {rule}, but is {bounds!r}.")
    return low, high


def find_numeric_input(name: object, schema: Schema) -> int:
    """Return the position of the numeric column `name` among the inputs of `schema`."""
    column_name = find_name(str(name), [feature.name for feature in schema.features])
    for position, column in enumerate(schema.inputs):
        if column.feature.name == column_name and column.level is None:
            return position
    raise InputError(f"Column {column_name!r} is a category, so it has no order and no range.")


def describe_point(point: PointConstraint, names: list[str]) -> str:
    """Return text such as `through 0 at conc = 0`, given the input `names`."""
    location = ", ".join(f"{names[position]} = {x:g}" for position, x in point.inputs.items())
    return f"through {point.value:g} at {location}"


def _parse_points(through: Any, schema: Schema) -> tuple[PointConstraint, ...]:
    error = InputError(f"through must be a list such as [({{'x': 0}}, 0)], but is {through!r}.")
    try:
        pairs = [({n: float(x) for n, x in dict(at).items()}, float(y)) for at, y in through or ()]
    except TypeError, ValueError:
        raise error from None
    if not all(inputs and math.isfinite(value + sum(inputs.values())) for inputs, value in pairs):
        raise error
    return tuple(
        PointConstraint({find_numeric_input(name, schema): x for name, x in inputs.items()}, value)
        for inputs, value in pairs
    )


def _require_consistency(constraints: ShapeConstraints, names: list[str]) -> None:
    directions, low, high, points = constraints
    prefix = "The requirements contradict each other:"
    for point in points:
        if not low <= point.value <= high:
            text = describe_point(point, names)
            raise InputError(f"{prefix} {text} is outside the bounds {low:g} to {high:g}.")
    for pair in combinations(points, 2):
        lower, upper = sorted(pair, key=lambda point: point.value)
        steps = {i: upper.inputs[i] - x for i, x in lower.inputs.items() if i in upper.inputs}
        changed = [i for i, step in steps.items() if step]
        if lower.value < upper.value and all(steps[i] * directions.get(i, 0) < 0 for i in changed):
            text = f"{describe_point(lower, names)} and {describe_point(upper, names)}"
            text += f" and be monotonic in {', '.join(names[i] for i in changed)}" * bool(changed)
            raise InputError(f"{prefix} no formula can pass {text}.")
