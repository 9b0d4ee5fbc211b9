"""The compilable form of each primitive: a value that vectorizes, and interval bounds.

Where a function has a pole or leaves its domain, at least one of its bounds is infinite or NaN.
"""

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from bharal.expression.primitives import Op
from bharal.runtime.kernels import elementary as fast
from bharal.runtime.kernels.jit import jitable

Interval = tuple[float, float]

UNDEFINED_INTERVAL = (math.nan, math.nan)


class PrimitiveKernel(NamedTuple):
    """A primitive's value and bounds, from two operands. A unary primitive ignores the second."""

    value: Callable[[Any, Any], Any]
    bounds: Callable[[Interval, Interval], Interval]


_VALUES_AND_BOUNDS: dict[Op, tuple[Callable[..., Any], Callable[..., Interval]]] = {
    Op.ADD: (lambda a, b: a + b, lambda a, b: (a[0] + b[0], a[1] + b[1])),
    Op.SUB: (lambda a, b: a - b, lambda a, b: (a[0] - b[1], a[1] - b[0])),
    Op.MUL: (lambda a, b: a * b, lambda a, b: _bound_product(a, b)),
    Op.DIV: (lambda a, b: a / b, lambda a, b: _bound_quotient(a, b)),
    Op.NEG: (lambda a, b: -a, lambda a, b: (-a[1], -a[0])),
    Op.ABS: (lambda a, b: abs(a), lambda a, b: _bound_abs(a)),
    Op.SQUARE: (lambda a, b: a * a, lambda a, b: _bound_square(a)),
    Op.CUBE: (lambda a, b: a * a * a, lambda a, b: (a[0] ** 3, a[1] ** 3)),
    Op.SQRT: (lambda a, b: np.sqrt(a), lambda a, b: (np.sqrt(a[0]), np.sqrt(a[1]))),
    Op.POW: (lambda a, b: fast.power(a, b), lambda a, b: _bound_power(a, b)),
    Op.EXP: (lambda a, b: fast.exp(a), lambda a, b: (np.exp(a[0]), np.exp(a[1]))),
    Op.LOG: (lambda a, b: fast.log(a), lambda a, b: (np.log(a[0]), np.log(a[1]))),
    Op.SIN: (lambda a, b: fast.sin(a), lambda a, b: _bound_sin(a)),
    Op.COS: (lambda a, b: fast.cos(a), lambda a, b: _bound_cos(a)),
    Op.TAN: (lambda a, b: fast.sin(a) / fast.cos(a), lambda a, b: _bound_tan(a)),
    Op.TANH: (lambda a, b: fast.tanh(a), lambda a, b: (np.tanh(a[0]), np.tanh(a[1]))),
    Op.ASIN: (lambda a, b: fast.arcsin(a), lambda a, b: (np.arcsin(a[0]), np.arcsin(a[1]))),
    Op.ACOS: (lambda a, b: fast.arccos(a), lambda a, b: (np.arccos(a[1]), np.arccos(a[0]))),
    Op.ATAN: (lambda a, b: fast.arctan(a), lambda a, b: (np.arctan(a[0]), np.arctan(a[1]))),
    Op.MIN: (lambda a, b: fast.minimum(a, b), lambda a, b: (min(a[0], b[0]), min(a[1], b[1]))),
    Op.MAX: (lambda a, b: -fast.minimum(-a, -b), lambda a, b: (max(a[0], b[0]), max(a[1], b[1]))),
}
PRIMITIVE_KERNELS = {op: PrimitiveKernel(*pair) for op, pair in _VALUES_AND_BOUNDS.items()}


def make_compilable(derivative: Any) -> Callable[..., Any]:
    """Return a primitive's `derivative` with vectorizable functions substituted for NumPy's."""
    return FunctionType(derivative.__code__, derivative.__globals__ | {"np": fast})


@jitable
def is_finite_interval(interval: Interval) -> bool:
    """Return whether both bounds of `interval` are finite."""
    return math.isfinite(interval[0]) and math.isfinite(interval[1])


@jitable
def _bound_product(a: Interval, b: Interval) -> Interval:
    p, q, r, s = a[0] * b[0], a[0] * b[1], a[1] * b[0], a[1] * b[1]
    return min(min(p, q), min(r, s)), max(max(p, q), max(r, s))


@jitable
def _bound_quotient(a: Interval, b: Interval) -> Interval:
    return UNDEFINED_INTERVAL if b[0] <= 0 <= b[1] else _bound_product(a, (1 / b[1], 1 / b[0]))


@jitable
def _bound_abs(a: Interval) -> Interval:
    return max(0.0, max(a[0], -a[1])), max(-a[0], a[1])


@jitable
def _bound_square(a: Interval) -> Interval:
    low, high = _bound_abs(a)
    return low * low, high * high


@jitable
def _bound_power(a: Interval, b: Interval) -> Interval:
    """Return bounds on `a`**`b`. A base that can be negative needs a fixed integer exponent."""
    if a[0] <= 0 <= a[1] and b[0] <= 0:
        return UNDEFINED_INTERVAL
    if a[0] < 0:
        if b[0] != b[1] or b[0] != np.floor(b[0]):
            return UNDEFINED_INTERVAL
        if b[0] % 2 == 0:
            a = _bound_abs(a)
    p, q, r, s = a[0] ** b[0], a[0] ** b[1], a[1] ** b[0], a[1] ** b[1]
    return min(min(p, q), min(r, s)), max(max(p, q), max(r, s))


@jitable
def _contains_angle(a: Interval, angle: float, period: float) -> bool:
    """Return whether `a` contains `angle` plus an integer multiple of `period`."""
    return np.ceil((a[0] - angle) / period) <= np.floor((a[1] - angle) / period)


@jitable
def _bound_sin(a: Interval) -> Interval:
    has_minimum = _contains_angle(a, -math.pi / 2, math.tau)
    has_maximum = _contains_angle(a, math.pi / 2, math.tau)
    if has_minimum and has_maximum:
        return -1.0, 1.0
    first, last = math.sin(a[0]), math.sin(a[1])
    return -1.0 if has_minimum else min(first, last), 1.0 if has_maximum else max(first, last)


@jitable
def _bound_cos(a: Interval) -> Interval:
    return _bound_sin((a[0] + math.pi / 2, a[1] + math.pi / 2))


@jitable
def _bound_tan(a: Interval) -> Interval:
    has_pole = _contains_angle(a, math.pi / 2, math.pi)
    return UNDEFINED_INTERVAL if has_pole else (math.tan(a[0]), math.tan(a[1]))
