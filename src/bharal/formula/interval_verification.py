"""Proofs of boundedness and monotonicity, by interval arithmetic with bisection."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from bharal.expression import tree as trees
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.tree import Call, Expression, Parameter, Variable
from bharal.gep.primitives import PRIMITIVE_KERNELS, UNDEFINED_INTERVAL, Interval
from bharal.gep.primitives import is_finite_interval as is_finite

# Axis i is the range of input i, and axis ~j is the first and last level of grouping factor j.
Box = Mapping[int, Interval]

_MAX_WORK = 20_000  # boxes times nodes, for one proof
_MAX_BISECTIONS = 30  # of each axis
_ZERO_MARGIN = 1e-30  # of a range from 0, where a derivative such as that of sqrt need not exist
_OPS_BY_UFUNC = {primitive.numpy: op for op, primitive in PRIMITIVES.items()}


@dataclass(frozen=True)
class _Enclosure(np.lib.mixins.NDArrayOperatorsMixin):
    """An interval that NumPy's operators accept, so that the primitives' derivatives apply."""

    bounds: Interval

    def __array_ufunc__(self, ufunc: Any, _: str, *operands: Any) -> _Enclosure:
        args = [_make_enclosure(operand) for operand in operands]
        a, b = args[0].bounds, args[-1].bounds
        if ufunc == np.copysign:
            return _Enclosure((np.copysign(1, b[0]), np.copysign(1, b[1])))
        if ufunc not in _OPS_BY_UFUNC:  # a comparison, whose value is 0 or 1
            results = ufunc(a[0], b[1]) * 1.0, ufunc(a[1], b[0]) * 1.0
            return _Enclosure((min(results), max(results)))
        is_square = ufunc == np.multiply and args[0] is args[1]
        return _apply_op(Op.SQUARE if is_square else _OPS_BY_UFUNC[ufunc], args)


_Dual = tuple[_Enclosure, _Enclosure | None]  # a value, and its derivative unless that is 0


def is_bounded(expression: Expression, box: Box, low: float, high: float) -> bool:
    """Return whether `expression` is proven finite and between `low` and `high` on `box`."""

    def check_box(subbox: Box) -> bool:
        bounds = _compute_enclosure(expression, subbox, None)[0].bounds
        return is_finite(bounds) and low <= bounds[0] and bounds[1] <= high

    use_counts = _count_axis_uses(expression)
    repeated_axes = [axis for axis in use_counts if use_counts[axis] > 1]  # the others are tight
    return _prove(expression, {axis: box[axis] for axis in use_counts}, check_box, repeated_axes)


def is_monotonic(expression: Expression, box: Box, position: int, direction: int) -> bool:
    """Return whether the derivative by input `position`, times `direction`, is proven ≥ 0."""

    def check_box(subbox: Box) -> bool:
        if (derivative := _compute_enclosure(expression, subbox, position)[1]) is None:
            return True
        return is_finite(derivative.bounds) and min(direction * x for x in derivative.bounds) >= 0

    interior = {}
    for axis in _count_axis_uses(expression):
        low, high = box[axis]
        interior[axis] = (low or _ZERO_MARGIN * high, high) if axis >= 0 else (low, high)
    return _prove(expression, interior, check_box, [*interior])


def find_singularities(node: Expression, box: Box) -> list[Call]:
    """Return the innermost subexpressions of `node` that are not proven finite on `box`."""
    if not isinstance(node, Call):
        return []
    if inner := [singularity for arg in node.args for singularity in find_singularities(arg, box)]:
        return inner
    return [] if _is_total(node.op) or is_bounded(node, box, -math.inf, math.inf) else [node]


def _make_enclosure(x: Any) -> _Enclosure:
    return x if isinstance(x, _Enclosure) else _Enclosure((np.float64(x), np.float64(x)))


def _apply_op(op: Op, args: list[_Enclosure]) -> _Enclosure:
    a, b = args[0].bounds, args[-1].bounds
    is_defined = is_finite(a) and is_finite(b)
    return _Enclosure(PRIMITIVE_KERNELS[op].bounds(a, b) if is_defined else UNDEFINED_INTERVAL)


def _compute_enclosure(expression: Expression, box: Box, position: int | None) -> _Dual:
    """Bound the value on `box`, and the derivative with respect to the input at `position`."""

    def bound_variable(index: int) -> _Dual:
        return _Enclosure(box[index]), _make_enclosure(1) if index == position else None

    def bound_parameter(parameter: Parameter) -> _Dual:
        if parameter.by is None:
            return _make_enclosure(parameter.value), None
        first, last = box[~parameter.by]
        values = [*parameter.levels, parameter.value][int(first) : int(last) + 1]
        return _Enclosure((np.float64(min(values)), np.float64(max(values)))), None

    def bound_call(op: Op, args: list[_Dual]) -> _Dual:
        value, derivative = _apply_op(op, [arg for arg, _ in args]), None
        for rule, (_, inner) in zip(PRIMITIVES[op].derivatives, args, strict=True):
            if inner is not None:
                term = inner * rule(args[0][0], args[-1][0], value)
                derivative = term if derivative is None else derivative + term
        return value, derivative

    visitors = bound_variable, bound_call, bound_parameter
    return trees.fold(expression, lambda x: (_make_enclosure(x), None), *visitors)


@np.errstate(all="ignore")
def _prove(expression: Expression, box: Box, check: Callable[[Box], bool], axes: list[int]) -> bool:
    """Bisect `box` along `axes` until `check` passes on every subbox, or fails at a midpoint."""
    stack = [(dict(box), 0)]  # depth first, so that a pole is found early
    for _ in range(_MAX_WORK // trees.count_nodes(expression) + 1):
        subbox, depth = stack.pop()
        if not check(subbox):
            open_axes = [axis for axis in axes if subbox[axis][0] < subbox[axis][1]]
            if not open_axes or depth > _MAX_BISECTIONS * len(axes):
                return False
            halves = {axis: _bisect_axis(axis, *bounds) for axis, bounds in subbox.items()}
            if not check({axis: (lower[1], lower[1]) for axis, (lower, _) in halves.items()}):
                return False
            axis = open_axes[depth % len(open_axes)]
            stack += [(subbox | {axis: half}, depth + 1) for half in halves[axis]]
        if not stack:
            return True
    return False


def _bisect_axis(axis: int, low: float, high: float) -> tuple[Interval, Interval]:
    if axis < 0:  # levels are integers
        middle = np.float64(low / 2 + high / 2) // 1
        return (low, middle), (middle + 1, high)
    middle = np.float64(math.sqrt(low) * math.sqrt(high) if low > 0 else low / 2 + high / 2)
    return (low, middle), (middle, high)


def _count_axis_uses(expression: Expression) -> dict[int, int]:
    counts = Counter[int]()
    for node in trees.iter_nodes(expression):
        if isinstance(node, Variable):
            counts[node.position] += 1
        elif isinstance(node, Parameter) and node.by is not None:
            counts[~node.by] += 1
    return dict(sorted(counts.items()))


@cache
@np.errstate(all="ignore")
def _is_total(op: Op) -> bool:
    """Return whether `op` is finite for all arguments of any plausible magnitude."""
    domain = np.float64(-1e50), np.float64(1e50)
    return is_finite(PRIMITIVE_KERNELS[op].bounds(domain, domain))
