"""A normal form for expressions: a sum of products of powers.

SymPy does far more, but takes longer to import than many searches take to run.
"""

import math
from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.tree import Expression, Parameter, ParameterKind, Variable, fold


class Application(NamedTuple):
    """A function applied to sums, or one sum in parentheses if `op` is None."""

    op: Op | None
    args: tuple[FrozenSum, ...]


# A nameless parameter is a level marker: the term's coefficient varies with its factor's level.
Base = Variable | Parameter | Application
Product = tuple[tuple[Base, float], ...]  # bases with their exponents; () is the number 1
Sum = dict[Product, float]  # products with their nonzero coefficients
FrozenSum = tuple[tuple[Product, float], ...]

POWER_EXPONENTS = {Op.SQUARE: 2.0, Op.CUBE: 3.0, Op.SQRT: 0.5}
NEARLY_ZERO = 1e-30  # replaces a mean of 0, so that a term that varies by level is not dropped
_PARITY = {Op.COS: 1, Op.ABS: 1, Op.SIN: -1, Op.TAN: -1, Op.TANH: -1, Op.ASIN: -1, Op.ATAN: -1}
_MAX_LOG_COEFFICIENT = 600.0  # exp of a larger constant is not folded, since it could overflow


@np.errstate(all="ignore")
def normalize(expression: Expression) -> Sum:
    """Fold constants, collect terms, merge powers, and move scale factors outward.

    The result equals `expression`, up to rounding, wherever `expression` is finite.
    """

    def convert_variable(index: int) -> Sum:
        return make_atom(Variable(index))

    def convert_parameter(parameter: Parameter) -> Sum:
        if parameter.by is None:
            return make_constant(parameter.value)
        marker = Parameter("", 1.0, parameter.by, kind=ParameterKind.AUXILIARY)
        return {((marker, 1.0),): float(parameter.value or NEARLY_ZERO)}

    return fold(expression, make_constant, convert_variable, apply_primitive, convert_parameter)


def make_constant(value: float) -> Sum:
    """Return the sum that equals `value`."""
    return {(): float(value)} if value else {}


def make_atom(base: Base) -> Sum:
    """Return the sum that equals `base`."""
    return {((base, 1.0),): 1.0}


def _make_call(op: Op | None, *args: Sum) -> Product:
    return ((Application(op, tuple(tuple(arg.items()) for arg in args)), 1.0),)


def get_level_markers(product: Product) -> list[Parameter]:
    """Return one marker for each factor with whose levels the coefficient of `product` varies."""
    return [base for base, _ in product if isinstance(base, Parameter)]


def strip_level_markers(product: Product) -> Product:
    """Return `product` without its level markers."""
    return tuple(factor for factor in product if not isinstance(factor[0], Parameter))


def is_simple_exponent(exponent: float) -> bool:
    """Return whether `exponent` is a small multiple of 1/4, and so structure, not a parameter."""
    return (4 * exponent).is_integer() and abs(exponent) < 10


def _is_constant(terms: Sum) -> bool:
    return not any(terms)


def apply_primitive(op: Op, args: list[Sum]) -> Sum:
    """Return the normal form of `op` applied to `args`."""
    a, b = args[0], args[-1]
    bases = {base for arg in args for product in arg for base, _ in product}
    if len(bases) <= 1 and all(isinstance(base, Parameter) for base in bases):
        value = float(PRIMITIVES[op].numpy(*(np.float64(sum(arg.values())) for arg in args)))
        return scale(make_atom(*bases), value or NEARLY_ZERO) if bases else make_constant(value)
    match op:
        case Op.ADD | Op.SUB:
            return add(a, b if op == Op.ADD else scale(b, -1.0))
        case Op.NEG:
            return scale(a, -1.0)
        case Op.MUL | Op.DIV:
            return multiply(a, b if op == Op.MUL else raise_to_power(b, -1.0))
        case Op.SQUARE | Op.CUBE | Op.SQRT:
            return raise_to_power(a, POWER_EXPONENTS[op])
        case Op.POW if _is_constant(b):
            return raise_to_power(a, b.get((), 0.0))
        case Op.EXP:
            return _apply_exp(a)
        case Op.MIN | Op.MAX if (factor := abs(factor_sum(b if _is_constant(a) else a)[0])) != 1:
            return scale({_make_call(op, scale(a, 1 / factor), scale(b, 1 / factor)): 1.0}, factor)
        case _ if op in _PARITY and next(value for product, value in a.items() if product) < 0:
            return scale(apply_primitive(op, [scale(a, -1.0)]), _PARITY[op])
        case Op.SIN | Op.COS if abs(phase := a.get((), 0.0)) > math.pi / 2:
            half_periods = round(phase / math.pi)
            angle = add(a, make_constant(-half_periods * math.pi))
            return {_make_call(op, angle): (-1.0) ** (half_periods % 2)}
    return {_make_call(op, *args): 1.0}


def _apply_exp(terms: Sum) -> Sum:
    """Return `exp(c + p*log(u) + v)` as `exp(c) * u**p * exp(v)`."""
    outside = make_constant(1.0)
    inside: Sum = {}
    for product, value in terms.items():
        match product:
            case () if abs(value) < _MAX_LOG_COEFFICIENT:
                outside = scale(outside, math.exp(value))
            case ((Application(Op.LOG, (argument,)), 1.0),):
                outside = multiply(outside, raise_to_power(dict(argument), value))
            case _:
                inside[product] = value
    return multiply(outside, {_make_call(Op.EXP, inside): 1.0}) if inside else outside


def add(a: Sum, b: Sum) -> Sum:
    """Return `a + b`. A term with a level marker absorbs the same term without it."""
    total = {product: a.get(product, 0.0) + b.get(product, 0.0) for product in a | b}
    for product in [product for product in total if len(get_level_markers(product)) == 1]:
        absorbed = total.pop(strip_level_markers(product), 0.0)
        total[product] = total[product] + absorbed or NEARLY_ZERO
    return {product: value for product, value in total.items() if value}


def scale(terms: Sum, factor: float) -> Sum:
    """Return `terms*factor`. A coefficient within rounding error of 1 or -1 becomes exact."""
    scaled = ((product, value * factor) for product, value in terms.items() if value * factor)
    return {p: math.copysign(1.0, c) if abs(abs(c) - 1) < 1e-13 else c for p, c in scaled}


def factor_sum(terms: Sum) -> tuple[float, Product]:
    """Split `terms` into a coefficient and a product like `K + x`, `x - y` or `1 + exp(u)`."""
    if len(terms) == 1:
        [(product, coefficient)] = terms.items()
        return coefficient, product
    magnitudes = {p: abs(value) for p, value in terms.items() if not get_level_markers(p)}
    counts = Counter(f"{value:.12g}" for value in magnitudes.values())
    repeated = [value for value in magnitudes.values() if counts[f"{value:.12g}"] > 1]
    polynomial = [value for p, value in magnitudes.items() if p and _is_polynomial_like(p)]
    constant = [magnitudes[()]] if () in magnitudes else []
    divisor = [*repeated, *polynomial, *constant, *magnitudes.values(), 1.0][0]  # by preference
    divisor *= -1.0 if max(terms.values()) < 0 else 1.0
    return divisor, _make_call(None, scale(terms, 1 / divisor))


def _is_polynomial_like(product: Product) -> bool:
    """Return whether `product` has only simple positive powers of variables, `min` and `max`."""
    return all(is_simple_exponent(exponent) and exponent > 0 for _, exponent in product) and all(
        isinstance(base, Variable) or getattr(base, "op", None) in (Op.MIN, Op.MAX)
        for base, _ in product
    )


def multiply(a: Sum, b: Sum) -> Sum:
    """Return `a*b`. A constant is distributed over a sum, but other sums stay in parentheses."""
    if _is_constant(a):
        return scale(b, a.get((), 0.0))
    if _is_constant(b):
        return scale(a, b.get((), 0.0))
    (left_coefficient, left), (right_coefficient, right) = factor_sum(a), factor_sum(b)
    exponents: dict[Base, float] = {}
    exp_argument: Sum = {}
    for base, exponent in left + right:
        if isinstance(base, Application) and base.op == Op.EXP:
            exp_argument = add(exp_argument, dict(base.args[0]))
        else:
            previous = 0.0 if isinstance(base, Parameter) else exponents.get(base, 0.0)
            exponents[base] = round(previous + exponent, 14) if previous else exponent
    if exp_argument:
        exponents.update(_make_call(Op.EXP, exp_argument))
    factors = sorted((factor for factor in exponents.items() if factor[1]), key=_get_sort_key)
    return scale(_unwrap_product(tuple(factors)), left_coefficient * right_coefficient)


def _unwrap_product(product: Product) -> Sum:
    match product:
        case ((Application(None, (inside,)), 1.0),):
            return dict(inside)
    return {product: 1.0}


def _get_sort_key(factor: tuple[Base, float]) -> float:
    """Order level markers first, then variables, and then sums and functions."""
    if isinstance(base := factor[0], Variable):
        return base.position
    return -1 if isinstance(base, Parameter) else math.inf


def raise_to_power(terms: Sum, exponent: float) -> Sum:
    """Return `terms**exponent`."""
    if _is_constant(terms) or exponent == 0:
        return make_constant(np.float64(terms.get((), 0.0)) ** exponent)
    if exponent == 1:
        return terms
    coefficient, product = factor_sum(terms)
    factors = strip_level_markers(product)
    # A root is distributed over a product only if that cannot lose a sign, as sqrt(x**2) = x would.
    preserves_sign = coefficient > 0 and len(factors) == 1 and factors[0][1] % 2 != 0
    if not (exponent.is_integer() or preserves_sign):
        coefficient = abs(coefficient)
        product = _make_call(None, scale(terms, 1 / coefficient))
    result = make_constant(np.float64(coefficient) ** exponent)
    for base, inner_exponent in product:
        if isinstance(base, Application) and base.op == Op.EXP:
            result = multiply(result, _apply_exp(scale(dict(base.args[0]), exponent)))
        else:
            combined = 1.0 if isinstance(base, Parameter) else inner_exponent * exponent
            result = multiply(result, _unwrap_product(((base, combined),)))
    return result


def is_monomial(product: Product) -> bool:
    """Return whether `product` has only positive integer powers of variables."""
    return all(isinstance(base, Variable) and p > 0 and p % 1 == 0 for base, p in product)


@lru_cache(4096)
def get_signature(product: Product) -> str:
    """Return a key that is equal for products that differ only in their constants' magnitudes."""
    factors = []
    for base, exponent in product:
        power = f"{exponent:g}" if is_simple_exponent(exponent) else "p"
        if isinstance(base, Application):
            args = (
                sorted("+-"[c < 0] + "c" * (abs(c) != 1) + get_signature(p) for p, c in arg)
                for arg in base.args
            )
            factors.append(f"{base.op!r}({', '.join(map(''.join, args))})^{power}")
        else:
            factors.append(f"{base[0]}^{power}")
    return f"[{' '.join(sorted(factors))}]"
