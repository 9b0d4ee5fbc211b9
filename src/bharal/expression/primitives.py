"""The primitive set: the functions that a formula may use."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from bharal.errors import InputError, make_unknown_name_error


class Op(IntEnum):
    """A primitive's opcode. Its name in lower case is the name that users type."""

    ADD = 0
    SUB = 1
    MUL = 2
    DIV = 3
    NEG = 4
    ABS = 5
    SQUARE = 6
    CUBE = 7
    SQRT = 8
    POW = 9
    EXP = 10
    LOG = 11
    SIN = 12
    COS = 13
    TAN = 14
    TANH = 15
    ASIN = 16
    ACOS = 17
    ATAN = 18
    MIN = 19
    MAX = 20


class Precedence(IntEnum):
    """Operator precedence, as in Python."""

    SUM = 1
    PRODUCT = 2
    SIGN = 3
    POWER = 4
    ATOM = 5


Derivative = Callable[[Any, Any, Any], Any]  # of the arguments `a` and `b`, and the value `v`


class Primitive(NamedTuple):
    """A function's evaluation, notation, SymPy form, derivatives and prior cost."""

    numpy: Callable[..., Any]
    format_string: str
    sympy: Callable[..., Any]  # takes the sympy module first, so that this one need not load it
    derivatives: tuple[Derivative, ...]  # with respect to each argument
    cost: float  # in nats; higher for functions that are rarer in published formulas
    precedence: Precedence = Precedence.ATOM
    size: int = 1  # the node count of its printed form, without its arguments

    @property
    def arity(self) -> int:
        """The number of arguments."""
        return len(self.derivatives)


_ONE = np.float32(1)  # a wider type would widen the kernels that share these derivatives
_SUM, _PRODUCT, _POWER = Precedence.SUM, Precedence.PRODUCT, Precedence.POWER

# fmt: off
PRIMITIVES: dict[Op, Primitive] = {
    Op.ADD: Primitive(np.add, "{} + {}", lambda _, a, b: a + b,
        (lambda a, b, v: _ONE, lambda a, b, v: _ONE), 1.5, _SUM),
    Op.SUB: Primitive(np.subtract, "{} - {}", lambda _, a, b: a - b,
        (lambda a, b, v: _ONE, lambda a, b, v: -_ONE), 1.5, _SUM),
    Op.MUL: Primitive(np.multiply, "{}*{}", lambda _, a, b: a * b,
        (lambda a, b, v: b, lambda a, b, v: a), 1.0, _PRODUCT),
    Op.DIV: Primitive(np.divide, "{}/{}", lambda _, a, b: a / b,
        (lambda a, b, v: _ONE / b, lambda a, b, v: -v / b), 1.0, _PRODUCT),
    Op.NEG: Primitive(np.negative, "-{}", lambda _, a: -a,
        (lambda a, b, v: -_ONE,), 0.0, Precedence.SIGN),
    Op.ABS: Primitive(np.abs, "abs({})", lambda s, a: s.Abs(a),
        (lambda a, b, v: np.copysign(_ONE, a),), 2.5),
    Op.SQUARE: Primitive(np.square, "{}**2", lambda _, a: a**2,
        (lambda a, b, v: a + a,), 1.0, _POWER, size=2),
    Op.CUBE: Primitive(lambda a: a * a * a, "{}**3", lambda _, a: a**3,
        (lambda a, b, v: (a + a + a) * a,), 2.0, _POWER, size=2),
    Op.SQRT: Primitive(np.sqrt, "sqrt({})", lambda s, a: s.sqrt(a),
        (lambda a, b, v: _ONE / (v + v),), 1.5),
    Op.POW: Primitive(np.power, "{}**{}", lambda _, a, b: a**b,
        (lambda a, b, v: b * v / a, lambda a, b, v: v * np.log(abs(a))), 1.5, _POWER),
    Op.EXP: Primitive(np.exp, "exp({})", lambda s, a: s.exp(a),
        (lambda a, b, v: v,), 0.5),
    Op.LOG: Primitive(np.log, "log({})", lambda s, a: s.log(a),
        (lambda a, b, v: _ONE / a,), 2.5),
    Op.SIN: Primitive(np.sin, "sin({})", lambda s, a: s.sin(a),
        (lambda a, b, v: np.cos(a),), 3.0),
    Op.COS: Primitive(np.cos, "cos({})", lambda s, a: s.cos(a),
        (lambda a, b, v: -np.sin(a),), 3.0),
    Op.TAN: Primitive(np.tan, "tan({})", lambda s, a: s.tan(a),
        (lambda a, b, v: _ONE + v * v,), 5.0),
    Op.TANH: Primitive(np.tanh, "tanh({})", lambda s, a: s.tanh(a),
        (lambda a, b, v: _ONE - v * v,), 5.0),
    Op.ASIN: Primitive(np.arcsin, "asin({})", lambda s, a: s.asin(a),
        (lambda a, b, v: _ONE / np.sqrt(_ONE - a * a),), 8.0),
    Op.ACOS: Primitive(np.arccos, "acos({})", lambda s, a: s.acos(a),
        (lambda a, b, v: -_ONE / np.sqrt(_ONE - a * a),), 8.0),
    Op.ATAN: Primitive(np.arctan, "atan({})", lambda s, a: s.atan(a),
        (lambda a, b, v: _ONE / (_ONE + a * a),), 8.0),
    Op.MIN: Primitive(np.minimum, "min({}, {})", lambda s, a, b: s.Min(a, b),
        (lambda a, b, v: _ONE * (a <= b), lambda a, b, v: _ONE * (a > b)), 4.5),
    Op.MAX: Primitive(np.maximum, "max({}, {})", lambda s, a, b: s.Max(a, b),
        (lambda a, b, v: _ONE * (a >= b), lambda a, b, v: _ONE * (a < b)), 4.5),
}
# fmt: on

PERIODIC_OPS = (Op.SIN, Op.COS, Op.TAN)

OPS_BY_NAME = {op.name.lower(): op for op in Op}

CLASSICAL_FUNCTIONS = ("add", "sub", "mul", "div", "exp", "log", "sqrt", "sin", "cos", "square")
DEFAULT_FUNCTIONS = (*CLASSICAL_FUNCTIONS, "tanh", "asin", "acos", "atan", "min", "max")


def parse_functions(names: str | Iterable[str]) -> list[Op]:
    """Return the sorted opcodes of `names`, a list or a comma-separated string."""
    ops = set()
    for name in names.split(",") if isinstance(names, str) else names:
        if (key := str(name).strip().lower()) not in OPS_BY_NAME:
            raise make_unknown_name_error("function", name, OPS_BY_NAME)
        ops.add(OPS_BY_NAME[key])
    if not ops:
        raise InputError("No functions were given. Name at least one, such as 'add' or 'mul'.")
    return sorted(ops)
