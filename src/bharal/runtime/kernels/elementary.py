"""Elementary functions that LLVM can vectorize, unlike those of libm.

Each reduces its argument to a short interval and sums a Taylor series, with only branches that
become selects. Errors stay within a few ulps in float32 and float64. Called from Python, each is
NumPy's function of the same name.
"""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic, overload

from bharal.runtime.kernels.jit import JITABLE_OPTIONS, inline_jitable

# These are float32, so that they never promote the other operand.
ZERO, HALF, ONE, TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)
NAN, INFINITY = np.float32(np.nan), np.float32(np.inf)

# In radians. A larger angle has lost the precision of its phase, so its sine is NaN.
MAX_ANGLE = {np.float32: 2.0**13, np.float64: 2.0**28}

_PI = Decimal("3.14159265358979323846264338327950288")


def __getattr__(name: str) -> Any:
    """Return NumPy's ufunc for any `name` that this module does not define."""
    if not isinstance(ufunc := getattr(np, name, None), np.ufunc):
        raise AttributeError(name)
    return ufunc


class _FloatFormat:
    """A floating-point type, with the constants and series that suit its precision."""

    def __init__(self, float_type: Any, int_type: Any) -> None:
        self.float_type, self.int_type, self.limits = float_type, int_type, np.finfo(float_type)
        self.digits, self.bias = self.limits.nmant, self.limits.maxexp - 1
        # Adding this rounds to an integer, and leaves that integer in the low bits.
        self.rounder = float_type(1.5 * 2.0**self.digits)

    def split_constant(self, constant: Decimal, term_count: int) -> list[Any]:
        """Return `term_count` floats that sum to `constant`; the leading ones multiply exactly."""
        terms = []
        for index in range(1, term_count):
            resolution = 2 ** (index * (self.digits // 2 - 2))
            terms.append(self.float_type(round(constant * resolution) / resolution))
            constant -= Decimal(float(terms[-1]))
        return [*terms, self.float_type(constant)]

    def build_series(self, coefficient: Callable[[int], float], radius: float) -> Any:
        """Return an intrinsic for a power series on abs(x) <= `radius`, by Horner's rule."""
        terms = [coefficient(k) for k in range(30)]
        terms = [c for k, c in enumerate(terms) if abs(c) * radius**k > self.limits.eps / 8]

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            total, *rest = (context.get_constant(signature.return_type, c) for c in terms[::-1])
            for term in rest:
                product = builder.fmul(total, args[0], flags=["contract"])
                total = builder.fadd(product, term, flags=["contract"])
            return total

        return intrinsic(lambda _, x: (x(x), generate))


_FORMATS = {
    types.float32: _FloatFormat(np.float32, np.int32),
    types.float64: _FloatFormat(np.float64, np.int64),
}


def _define_vectorized(reference: Callable[..., Any]) -> Callable[[Any], Callable[..., Any]]:
    """Return a decorator for a builder of compiled code. In Python, the result is `reference`."""

    def register_builder(build: Any) -> Callable[..., Any]:
        def call_numpy(x: Any) -> Any:
            return reference(x)

        options = JITABLE_OPTIONS | {"forceinline": True}
        overload(call_numpy, jit_options=options, strict=False)(lambda x: build(_FORMATS[x]))
        return call_numpy

    return register_builder


@intrinsic
def _cast_bits(_: Any, x: Any) -> Any:
    """Reinterpret the bits of a float as an integer, or the reverse."""
    kind = "float" if isinstance(x, types.Integer) else "int"
    result = getattr(types, f"{kind}{x.bitwidth}")

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(result))

    return result(x), generate


@_define_vectorized(np.exp)
def exp(float_format: _FloatFormat) -> Any:
    """Build exp(x) = 2**k * exp(r), where x = k*log(2) + r."""
    int_type, digits, bias, rounder = (
        float_format.int_type,
        float_format.digits,
        float_format.bias,
        float_format.rounder,
    )
    limit, inverse_log2 = (
        float_format.float_type(0.7 * (bias + digits + 2)),
        float_format.float_type(1 / math.log(2)),
    )
    head, tail = float_format.split_constant(Decimal(2).ln(), 2)
    series = float_format.build_series(lambda k: 1 / math.factorial(k), math.log(2) / 2)

    def evaluate(x: Any) -> Any:
        x = -limit if x < -limit else x
        x = limit if x > limit else x
        k = (x * inverse_log2 + rounder) - rounder
        # In two factors, so that overflow and gradual underflow need no special case.
        half = k * HALF + rounder
        rest = k - (half - rounder) + rounder
        first = _cast_bits(int_type((_cast_bits(half) + bias) << digits))
        second = _cast_bits(int_type((_cast_bits(rest) + bias) << digits))
        return series(x - k * head - k * tail) * first * second

    return evaluate


@_define_vectorized(np.log)
def log(float_format: _FloatFormat) -> Any:
    """Build log(x) = k*log(2) + 2*atanh((m - 1)/(m + 1)), where x = 2**k * m and m is near 1."""
    float_type, int_type, digits, min_normal = (
        float_format.float_type,
        float_format.int_type,
        float_format.digits,
        float_format.limits.tiny,
    )
    subnormal_scale, ln2, root_half = (
        float_type(2.0**digits),
        float_type(math.log(2)),
        float_type(0.5**0.5).view(int_type),
    )
    series = float_format.build_series(lambda k: 2 / (2 * k + 1), 0.03)

    def evaluate(x: Any) -> Any:
        shifted = int_type(_cast_bits(x * (subnormal_scale if x < min_normal else ONE)) - root_half)
        k = float_type(np.int32(shifted >> digits)) - (
            float_type(digits) if x < min_normal else ZERO
        )
        m = _cast_bits(int_type((shifted & ((1 << digits) - 1)) + root_half))
        s = (m - ONE) / (m + ONE)
        value = k * ln2 + s * series(s * s)
        value = value if x < INFINITY else x
        return value if x > ZERO else (-INFINITY if x == ZERO else NAN)

    return evaluate


def _build_sine(float_format: _FloatFormat, phase: Any) -> Any:
    """Build sin(x + phase*pi) = (-1)**k * sin(r), where x + phase*pi = k*pi + r."""
    int_type, rounder, sign_bit = (
        float_format.int_type,
        float_format.rounder,
        float_format.limits.bits - 1,
    )
    inverse_pi, max_angle = (
        float_format.float_type(1 / math.pi),
        float_format.float_type(MAX_ANGLE[float_format.float_type]),
    )
    head, middle, tail = float_format.split_constant(_PI, 3)
    series = float_format.build_series(lambda k: (-1) ** k / math.factorial(2 * k + 1), 2.5)

    def evaluate(x: Any) -> Any:
        rounded = x * inverse_pi + phase + rounder
        multiple = rounded - rounder - phase
        r = x - multiple * head - multiple * middle - multiple * tail
        bits = _cast_bits(r * series(r * r)) ^ (_cast_bits(rounded) << sign_bit)
        return _cast_bits(int_type(bits)) if abs(x) <= max_angle else NAN

    return evaluate


sin = _define_vectorized(np.sin)(lambda float_format: _build_sine(float_format, ZERO))
cos = _define_vectorized(np.cos)(lambda float_format: _build_sine(float_format, HALF))


@_define_vectorized(np.tanh)
def tanh(float_format: _FloatFormat) -> Any:
    """Build tanh from exp, or from the series of sinh near 0, where the former cancels."""
    series = float_format.build_series(lambda k: 1 / math.factorial(2 * k + 1), 1.0)

    def evaluate(x: Any) -> Any:
        sinh = x * series(x * x)
        near_zero = sinh / np.sqrt(ONE + sinh * sinh)
        elsewhere = ONE - TWO / (exp(x + x) + ONE)
        return near_zero if abs(x) < ONE else elsewhere

    return evaluate


@_define_vectorized(np.arctan)
def arctan(float_format: _FloatFormat) -> Any:
    """Build arctan, reducing the angle by 0, pi/4 or pi/2 first."""
    quarter_pi, low, high = float_format.float_type(
        [math.pi / 4, math.sqrt(2) - 1, math.sqrt(2) + 1]
    )
    series = float_format.build_series(lambda k: (-1) ** k / (2 * k + 1), float(low) ** 2)

    def evaluate(x: Any) -> Any:
        magnitude = abs(x)
        numerator = (
            -ONE if magnitude > high else (magnitude - ONE if magnitude > low else magnitude)
        )
        denominator = (
            magnitude if magnitude > high else (magnitude + ONE if magnitude > low else ONE)
        )
        offset = TWO * quarter_pi if magnitude > high else (quarter_pi if magnitude > low else ZERO)
        r = numerator / denominator
        return np.copysign(offset + r * series(r * r), x)

    return evaluate


@inline_jitable
def arcsin(x: Any) -> Any:
    """Return arcsin(x), computed through arctan."""
    return arctan(x / np.sqrt((ONE - x) * (ONE + x)))


@inline_jitable
def arccos(x: Any) -> Any:
    """Return arccos(x), computed by the half-angle formula."""
    return TWO * arctan(np.sqrt((ONE - x) / (ONE + x)))


@_define_vectorized(np.rint)
def rint(float_format: _FloatFormat) -> Any:
    """Build rounding to the nearest integer, valid while abs(x) is below half of 2**digits."""
    rounder = float_format.rounder
    return lambda x: (x + rounder) - rounder


@inline_jitable
def power(base: Any, exponent: Any) -> Any:
    """Return `base**exponent`. The relative error grows with abs(exponent*log(base))."""
    magnitude = ONE if (exponent == ZERO) | (base == ONE) else exp(exponent * log(abs(base)))
    half = abs(exponent) * HALF
    fraction = half - rint(half)  # 0 if even, a half if odd
    sign = ONE if fraction == ZERO else (-ONE if abs(fraction) == HALF else NAN)
    return magnitude * sign if base < ZERO else magnitude


@inline_jitable
def minimum(a: Any, b: Any) -> Any:
    """Return the smaller of `a` and `b`, or NaN if either is NaN."""
    return a if (a < b) | (a != a) else b
