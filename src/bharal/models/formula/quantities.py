"""Derived quantities: functions of fitted constants, with standard errors and confidence limits.

The limits are the function's extremes over the constants' confidence ellipsoid, whose radius is a
quantile of Student's t. For a ratio these are Fieller's limits, and for a monotonic function of one
constant they are the function of that constant's limits.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

import numpy as np
lazy from scipy.special import stdtrit

from bharal.data.table import Floats, match_name
from bharal.errors import InputError, make_unknown_name_error
from bharal.expression import tree as trees
from bharal.expression.parser import parse_expression, require_size_limit
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.printer import quote_name
from bharal.expression.tree import Call, Expression, Parameter, Variable, call

MAX_QUANTITY_LENGTH = 10_000  # characters
MAX_QUANTITY_NODE_COUNT = 1000

_MAX_ASCENT_STEP_COUNT = 200
_STEP_SIZES = np.r_[1e6, 2.0 ** np.arange(1, -40, -1)]  # in radii; the first ends on the gradient
_UNBOUNDED_RATIO = 1e9  # of a limit's distance from the value, to the standard error
# A name in backticks, or a name that is not called, with any level in brackets.
_REFERENCE = re.compile(
    r"`(?P<quoted>(?:[^`]|``)*+)`"
    r"|(?<![\w.])(?P<name>[^\W\d]\w*+)(?!\s*\()(?:\s*+\[(?P<level>[^\[\]]*+)\])?"
)


@dataclass(frozen=True)
class Quantity:
    """An estimate, with its standard `error` and its confidence limits `low` and `high`.

    A limit that the data do not bound is infinite. Whatever is not determined is NaN.
    """

    value: float
    error: float = math.nan
    low: float = math.nan
    high: float = math.nan


def require_level(level: object) -> None:
    """Refuse a confidence `level` that is not a number strictly between 0 and 1."""
    if not isinstance(level, float) or not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, such as 0.95, but is {level!r}.")


def compute_critical_value(level: float, dof: float) -> float:
    """Return the two-sided quantile at `level` of Student's t with `dof` degrees of freedom."""
    require_level(level)
    return float(stdtrit(dof, (1 + level) / 2))


def parse_quantity(text: str, names: Sequence[str]) -> Expression:
    """Parse `text` such as `K[treated]/K[control]`. Its variables index the constants' `names`."""
    if not isinstance(text, str):
        raise InputError(f"A quantity is text, such as 'log(2)/k', but this is {text!r}.")
    if len(text) > MAX_QUANTITY_LENGTH:
        raise InputError(f"The quantity is longer than {MAX_QUANTITY_LENGTH:,} characters.")
    if not names:
        raise InputError("The formula has no fitted constants. Name them in a template.")

    def resolve_reference(match: re.Match[str]) -> str:
        name, level = normalize("NFKC", match["name"] or ""), match["level"]
        if level is not None:
            return quote_name(_find_level_constant(name, level, names))
        name = name or match["quoted"].replace("``", "`")
        if name in names or match[0] in ("pi", "e"):
            return match[0]
        for known in (known for known in names if known.startswith(f"{name}[")):
            raise InputError(f"{name!r} has a value for each level. Name one, as in {known}.")
        raise make_unknown_name_error("constant", name, names)

    expression = parse_expression(_REFERENCE.sub(resolve_reference, text), names)
    return require_size_limit(expression, MAX_QUANTITY_NODE_COUNT, "The quantity")


def _find_level_constant(name: str, level: str, names: Sequence[str]) -> str:
    """Return the one of `names` for the constant `name` at `level`, which may be in quotes."""
    candidates = [known for known in names if known.startswith(f"{name}[")]
    for spelling in (level, level.strip(), level.strip().strip("\"'`")):
        if match := match_name(f"{name}[{spelling}]", candidates):
            return match
    if name in names:
        raise InputError(f"{name!r} has one value for all levels. Write it without [{level}].")
    raise make_unknown_name_error("constant", f"{name}[{level}]", candidates or names)


@np.errstate(all="ignore")
def propagate_uncertainty(
    expression: Expression, values: Floats, loadings: Floats, radius: float
) -> Quantity:
    """Return `expression` at `values`, and its range within `radius` standard deviations of them.

    The covariance of `values` is `loadings @ loadings.T`.
    """
    value, gradient = _differentiate(expression, values)
    if not (math.isfinite(value) and np.isfinite(loadings).all()):
        return Quantity(value)
    error, clamped = math.hypot(*gradient @ loadings), _clamp_to_domain(expression, values)
    limits = []
    for sign in (-1.0, 1.0):
        maximum = _maximize_in_ellipsoid(call(Op.MUL, sign, clamped), values, radius * loadings)
        is_unbounded = maximum - sign * value > _UNBOUNDED_RATIO * error > 0
        limits.append(sign * (math.inf if is_unbounded else maximum))
    return Quantity(value, error, *limits)


def _differentiate(expression: Expression, values: Floats) -> tuple[float, Floats]:
    """Return the value of `expression` at the variables' `values`, and its gradient."""
    parametric = trees.replace_variables(expression, lambda i: Parameter(str(i), values[i]))
    value, derivatives = trees.compute_gradient(parametric, {})
    return float(value), np.array([derivatives.get(str(i), 0.0) for i in range(len(values))])


def _clamp_to_domain(expression: Expression, values: Floats) -> Expression:
    """Return `expression` with each divisor, base and argument of a root or log clamped at 0.

    Each keeps the sign that it has at `values`, so beyond a pole the result stays infinite.
    """

    def on_call(op: Op, args: list[tuple[Expression, Any]]) -> tuple[Expression, Any]:
        nodes, arg_values = map(list, zip(*args, strict=True))
        exponent = arg_values[-1]
        is_root_or_reciprocal = op == Op.POW and (exponent < 0 or exponent % 1)
        if op in (Op.DIV, Op.LOG, Op.SQRT) or is_root_or_reciprocal:
            index = int(op == Op.DIV)
            clamp, zero = (Op.MIN, -0.0) if arg_values[index] < 0 else (Op.MAX, 0.0)
            nodes[index] = call(clamp, nodes[index], zero)
        return Call(op, tuple(nodes)), PRIMITIVES[op].numpy(*arg_values)

    return trees.fold(expression, lambda x: (x, x), lambda i: (Variable(i), values[i]), on_call)[0]


def _maximize_in_ellipsoid(expression: Expression, center: Floats, axes: Floats) -> float:
    """Return the maximum of `expression` at `center + axes @ z`, for `z` in the unit ball.

    This is projected gradient ascent. Its first step also tries each variable's own extremes.
    """
    point, maximum = np.zeros(axes.shape[1]), -math.inf
    extremes = np.nan_to_num(axes / np.linalg.norm(axes, axis=1, keepdims=True))
    starts = np.vstack([point, extremes, -extremes])
    for _ in range(_MAX_ASCENT_STEP_COUNT):
        gradient = _differentiate(expression, center + axes @ point)[1] @ axes
        direction = gradient / (math.hypot(*gradient) or 1.0)
        candidates = np.vstack([starts, point + np.outer(_STEP_SIZES, direction)])
        candidates /= np.maximum(np.linalg.norm(candidates, axis=1, keepdims=True), 1.0)
        values = trees.evaluate(expression, center[:, None] + axes @ candidates.T)
        values = np.fmax(np.broadcast_to(values, len(candidates)), -math.inf)
        if values.max() <= maximum:
            break
        point, maximum, starts = candidates[values.argmax()], float(values.max()), starts[:0]
    return maximum
