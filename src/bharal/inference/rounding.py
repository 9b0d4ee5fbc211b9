"""The printed form of fitted parameters: their names, their digits, and simple snapped values."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from itertools import count
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.expression.simplifier import build_quotient, negate_product, remove_identities
from bharal.expression.tree import Call, Expression, Parameter, ParameterKind, replace_parameters
from bharal.inference.snapping import SnapCandidates

_PI_COMPLEXITIES = {0: 1, 1: 3, -1: 3, 2: 12, -2: 12}  # by the exponent of pi
_FLOAT_ERROR = 1e-13  # the relative error that arithmetic leaves in an exact fit's parameters
_ROUNDING_TOLERANCE = 0.25  # standard errors, over all the parameters together


class SimpleValue(NamedTuple):
    """The number `numerator/denominator * pi**pi_exponent`."""

    complexity: int  # its logarithm is the value's cost in nats
    numerator: int
    denominator: int
    pi_exponent: int


@cache
def _list_simple_values() -> dict[float, SimpleValue]:
    return {
        p / q * math.pi**exponent: SimpleValue(p * q * complexity, p, q, exponent)
        for exponent, complexity in _PI_COMPLEXITIES.items()
        for p in range(1, 101)
        for q in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 32)
        if math.gcd(p, q) == 1 and p * q * complexity <= (400 if exponent else 100)
    }


@cache
def build_snap_candidates(snap: bool, free_cost: float, fixed_cost: float) -> SnapCandidates:
    """Return 0, 1 and, if `snap`, the integers, simple fractions and multiples of pi.

    `free_cost` and `fixed_cost` are the nats for a fitted and for a snapped coefficient.
    """
    simple = {value: s for value, s in _list_simple_values().items() if snap or value == 1}
    savings = [free_cost - fixed_cost - math.log(s.complexity) for s in simple.values()]
    coefficients = np.array([[0, *simple], [free_cost, *savings]])
    exponents = coefficients[:, [False, *(not s.pi_exponent for s in simple.values())]]
    return SnapCandidates(np.ascontiguousarray(exponents), coefficients, free_cost)


def snap_greedily(
    list_estimates: Callable[[], Iterable[tuple[Parameter, float]]],
    table: Floats,
    try_snap: Callable[[str, float, float], bool],
) -> set[float]:
    """Snap a model that is no flat program, by descending predicted gain. Return the magnitudes.

    `list_estimates` gives the free parameters with their current standard errors, and `table` is
    like `SnapCandidates.coefficients`. `try_snap(name, value, saving)` refits with one parameter
    fixed, and returns whether it adopted the result. A parameter that the user named stays free.
    """
    visited_names, snapped_values = set[str](), set[float]()
    while True:
        proposals = [
            (*_find_best_snap(p.value, error, *table), p.name)
            for p, error in list_estimates()
            if p.name not in visited_names and p.kind != ParameterKind.NAMED
            if 0 < error < math.inf
        ]
        if not (proposals := [proposal for proposal in proposals if proposal[0] > 0]):
            return snapped_values
        _, value, saving, name = max(proposals)
        visited_names.add(name)
        if try_snap(name, value, saving):
            snapped_values.add(abs(value))


def _find_best_snap(
    estimate: float, standard_error: float, values: Floats, savings: Floats
) -> tuple[float, float, float]:
    """Return the predicted gain in nats, the signed value and the saving of the best `values`."""
    parameter_cost = math.log1p((estimate / standard_error) ** 2) / 2
    gains = savings + parameter_cost - ((values - abs(estimate)) / standard_error) ** 2 / 2
    best = gains.argmax()
    return float(gains[best]), math.copysign(values[best], estimate) + 0.0, float(savings[best])


def round_parameters(
    parameters: Sequence[Parameter],
    information: Floats,
    min_digits: int,
    min_named_digits: int,
    reserved: Collection[str],
) -> dict[str, Parameter]:
    """Map the name of each scalar parameter to its rounded value, under its printed name.

    `information` is the diagonal of Fisher's information. No printed name is in `reserved`.
    """
    names, rounded = assign_printed_names(parameters, reserved), {}
    tolerances = compute_tolerances(information, len(parameters)).tolist()
    for p, tolerance in zip(parameters, tolerances, strict=True):
        digits = min_named_digits if p.kind == ParameterKind.NAMED else min_digits
        rounded[p.name] = Parameter(names[p.name], round_to_tolerance(p.value, tolerance, digits))
    return rounded


def compute_tolerances(information: Floats, parameter_count: int) -> Floats:
    """Return how far each parameter may be rounded, from the diagonal of Fisher's `information`."""
    return _ROUNDING_TOLERANCE / np.sqrt(information * parameter_count)


def round_to_tolerance(value: float, tolerance: float, min_digits: int) -> float:
    """Round `value` to the fewest digits, at least `min_digits`, that stay within `tolerance`."""
    roundings = (float(f"{value:.{digits}g}") for digits in range(min_digits, 18))
    return next((rounded for rounded in roundings if abs(rounded - value) <= tolerance), value)


def remove_rounding_error(value: float, is_exponent: bool = False) -> float:
    """Return 1 for a `value` such as 0.9999999999999978, and 0 for an exponent such as 1e-15."""
    if is_exponent and abs(value) < _FLOAT_ERROR:
        return 0.0
    rounded = float(f"{value:.6g}")
    return rounded if math.isclose(rounded, value, rel_tol=_FLOAT_ERROR) else value


def clean_literals(node: Expression, is_exponent: bool = False) -> Expression:
    """Return `node` with the floating-point error removed from its literals."""
    if isinstance(node, Call):
        args = (clean_literals(arg, (node.op, i) == (Op.POW, 1)) for i, arg in enumerate(node.args))
        return Call(node.op, tuple(args))
    return remove_rounding_error(node, is_exponent) if isinstance(node, float) else node


def set_parameter_values(node: Expression, values: Mapping[str, float]) -> Expression:
    """Return `node` with the parameters that `values` names set to those values."""
    return replace_parameters(node, lambda p: p._replace(value=values.get(p.name, p.value)))


def assign_printed_names(
    parameters: Sequence[Parameter], reserved: Collection[str] = ()
) -> dict[str, str]:
    """Map each name to itself if the user chose it, or else to c1, c2, ..., skipping `reserved`."""
    used = {*reserved, *(parameter.name for parameter in parameters)}
    unused = (f"c{number}" for number in count(1) if f"c{number}" not in used)
    return {p.name: p.name if p.kind == ParameterKind.NAMED else next(unused) for p in parameters}


def simplify_snapped(node: Expression, values: set[float]) -> Expression:
    """Remove the zeros and ones that snapping left in `node`, and expand the snapped `values`."""
    return expand_simple_values(remove_identities(node), values)


def expand_simple_values(node: Expression, values: set[float]) -> Expression:
    """Write the literals of `node` whose magnitude is in `values` as fractions and with pi."""
    numerator, denominator = _split_factors(node)
    for index, factor in enumerate(numerator):
        if isinstance(factor, float) and abs(factor) in values & _list_simple_values().keys():
            top, bottom = _factor_simple_value(abs(factor))
            del numerator[index]
            top += [expand_simple_values(other, values) for other in numerator]
            bottom += [expand_simple_values(other, values) for other in denominator]
            first, *others = top or [1.0]
            return build_quotient([negate_product(first) if factor < 0 else first, *others], bottom)
    if isinstance(node, Call):
        return Call(node.op, tuple(expand_simple_values(arg, values) for arg in node.args))
    return node


def _factor_simple_value(value: float) -> tuple[list[Expression], list[Expression]]:
    """Return the printed factors of the numerator and the denominator of a simple `value`."""
    _, numerator, denominator, exponent = _list_simple_values()[value]
    if not exponent and 1000 % denominator == 0:
        return [value] * (value != 1), []
    pi = [math.pi if abs(exponent) == 1 else Call(Op.SQUARE, (math.pi,))]
    top, bottom = ([float(integer)] * (integer != 1) for integer in (numerator, denominator))
    return [*top, *pi * (exponent > 0)], [*bottom, *pi * (exponent < 0)]


def _split_factors(node: Expression) -> tuple[list[Expression], list[Expression]]:
    """Return the factors of the numerator and the denominator of `node`."""
    if not isinstance(node, Call) or node.op not in (Op.MUL, Op.DIV):
        return [node], []
    (a, b), (c, d) = map(_split_factors, node.args)  # a/b and c/d
    return (a + c, b + d) if node.op == Op.MUL else (a + d, b + c)
