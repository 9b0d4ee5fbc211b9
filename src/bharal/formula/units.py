"""Physical units: parsing with Pint, Buckingham's groups, and dimensional consistency.

A dimension is a vector of exponents of the base dimensions. `inputs` has one row for each input.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial, reduce
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import pint

from bharal.data.schema import Schema
from bharal.data.table import Floats, find_name
from bharal.errors import InputError
from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.expression.tree import Call, Expression, Parameter, ParameterKind, Variable, call

_MAX_MONOMIAL_COUNT = 60
_MAX_INPUTS_FOR_LONG_MONOMIALS = 12  # with more, a monomial has up to 2 inputs instead of 4
_OP_EXPONENTS = {Op.NEG: 1.0, Op.ABS: 1.0, Op.SQUARE: 2.0, Op.CUBE: 3.0, Op.SQRT: 0.5}
_MAX_UNIT_LENGTH = 200  # characters
_NUMERIC_POWER = re.compile(r"\d[\s)]*(\^|\*\*|[⁰¹²³⁴-⁹])")  # Pint would evaluate 9**9**9
_SYMBOL = re.compile(r"[^\W\d⁰¹²³⁴-⁹][^\W⁰¹²³⁴-⁹]*")
# `W/mK`, `kg/ms` and `J/kg K` usually mean a product in the denominator, but not to Pint.
_AMBIGUOUS_DIVISOR = re.compile(r"/[\s(]*mK\b|g\s*/[\s(]*ms\b|/\s*[^\s()*/·]+(\s+|\s*·\s*)[^\W\d]")
_LOG_SCALE = re.compile(r"\bp(H|OH|Ka?)\b")  # dimensionless, and not picohenry
# Pint accepts any prefix on any of its thousand units, so that `pct` is a picocarat.
_PREFIXABLE = """
meter gram second ampere kelvin mole candela hertz newton pascal joule watt coulomb volt farad ohm
siemens weber tesla henry lumen lux becquerel gray sievert katal radian steradian liter metric_ton
electron_volt bar calorie watt_hour ampere_hour volt_ampere dalton molar bit byte parsec year poise
stokes torr gauss curie rem arcsecond pound_force_per_square_inch enzyme_unit erg dyne meter_Hg
meter_H2O
""".split()
_PREFIXES = "femto pico nano micro milli centi deci deca hecto kilo mega giga tera".split()
_YARN_COUNTS = ("number_meter", "number_english")
_PLURALS = ("hrs", "yrs", "lbs", "kgs")  # any other short symbol ending in s is a product, like Pas


class ParsedUnit(NamedTuple):
    """A unit's exponents by base dimension, and its name in words."""

    dimensions: dict[str, float]
    meaning: str


class UnitDimensions(NamedTuple):
    """The dimensions of the inputs and of the target."""

    inputs: Floats
    target: Floats
    on_constants: bool  # whether constants may have units


def parse_units(
    units: Mapping[str, str] | Sequence[str] | None,
    target_unit: str | None,
    on_constants: bool,
    schema: Schema,
) -> UnitDimensions | None:
    """Parse `units`, by column name or in column order. Categorical columns need none."""
    if units is None and target_unit is None and on_constants:
        return None
    if units is None or target_unit is None or isinstance(units, str):
        message = "Give the units of the columns, by name or in order, and the target's unit too"
        raise InputError(f"{message}: {units=}, {target_unit=}.")
    names = [feature.name for feature in schema.features]
    if not isinstance(units, Mapping) and len(units) != len(names):
        raise InputError(f"There are {len(names)} columns, but {len(units)} units.")
    pairs = units.items() if isinstance(units, Mapping) else zip(names, units, strict=True)
    dimensions = {
        find_name(str(name), names): parse_unit(unit, f"column {name!r}", on_constants).dimensions
        for name, unit in pairs
    }
    for name, feature in zip(names, schema.features, strict=True):
        if feature.levels is None and name not in dimensions:
            raise InputError(f"Column {name!r} has no unit. Give it one, or 1 if it has none.")
    rows = [dimensions.get(column.feature.name, {}) for column in schema.inputs]
    rows.append(parse_unit(target_unit, "the target", on_constants).dimensions)
    bases = sorted({base for row in rows for base in row}) or [""]
    exponents = np.array([[row.get(base, 0) for base in bases] for row in rows], np.float64)
    return UnitDimensions(exponents[:-1], exponents[-1], on_constants)


def parse_unit(unit: object, owner: str, on_constants: bool = True) -> ParsedUnit:
    """Parse the `unit` of `owner`; raise `InputError` if Pint's reading is probably unintended."""
    registry, original = _load_registry(), str(unit).strip()
    text = "" if original in ("1", "-") else _LOG_SCALE.sub("dimensionless", original)
    subject = f"The unit {original[:_MAX_UNIT_LENGTH]!r} of {owner}"
    try:
        if len(text) > _MAX_UNIT_LENGTH or _NUMERIC_POWER.search(text):
            raise ValueError(text)
        parsed = registry.parse_units(text)
        dimensions, meaning = dict(parsed.dimensionality), str(parsed)
    except Exception as error:  # Pint propagates whatever its tokenizer raises
        advice = "Write a product with *, as in N*m or kg*m/s**2, and 1 for no unit."
        raise InputError(f"{subject} is not known. {advice}") from error
    for is_ambiguous, spelling in (
        (_AMBIGUOUS_DIVISOR.search(text), "a product as in W/(m*K)"),
        (any(map(_is_improbable, _SYMBOL.findall(text))), "a product as in N*m or Pa*s"),
        (text in ("C", "F") and "temp" in owner.lower(), "degC or degF"),
    ):
        if is_ambiguous:
            raise InputError(f"{subject} would be {meaning}. Write {spelling}, or spell that out.")
    zero, one, two = (registry.Quantity(x, parsed).to_base_units().m for x in (0.0, 1.0, 2.0))
    if zero and dimensions and not on_constants:
        raise InputError(
            f"{subject} has no true zero, so no law with dimensionless constants holds in it. "
            "Convert the column, to K or W for example; or write delta_degC for a difference."
        )
    if not np.isclose(two - one, one - zero, rtol=1e-6, atol=0):  # a logarithmic unit
        return ParsedUnit({}, f"{meaning}, a pure number")
    return ParsedUnit(dimensions, meaning)


def _is_improbable(symbol: str) -> bool:
    """Return whether a short `symbol` parses only as a plural, a yarn count or a rare prefix."""
    readings = _load_registry().parse_unit_name(symbol)
    if not readings or len(symbol) > 4:
        return False
    prefix, name, _ = readings[0]
    is_plural = symbol.endswith("s") and not name.endswith("second")
    if is_plural and symbol not in _PLURALS and not (len(symbol) == 4 and symbol.islower()):
        return True
    is_common_prefix = prefix in _PREFIXES and name in _PREFIXABLE
    return name in _YARN_COUNTS or bool(prefix and not is_common_prefix)


@cache
def _load_registry() -> Any:
    return pint.UnitRegistry()


def find_monomials(inputs: Floats, dimension: Floats) -> Floats:
    """Return the exponents of the simplest monomials in `inputs` that have `dimension`."""
    max_length = 4 if len(inputs) <= _MAX_INPUTS_FOR_LONG_MONOMIALS else 2
    columns, counts = [], Counter[tuple[float, ...]]()
    for index, key in enumerate(map(tuple, inputs.tolist())):
        counts[key] += 1
        if counts[key] <= _MAX_MONOMIAL_COUNT + max_length:  # later inputs would be cut off anyway
            columns.append(index)
    monomials: list[dict[int, int]] = []
    for length in range(1, max_length + 1):
        powers = np.array(list(product((1, -1, 2, -2), repeat=length)))
        powers = powers if dimension.any() else powers[(np.abs(powers) == 1).any(axis=1)]
        monomials += _iter_monomials(inputs[columns], dimension, powers)
    monomials.sort(key=lambda monomial: sum(map(abs, monomial.values())))
    exponents = np.zeros((min(len(monomials), _MAX_MONOMIAL_COUNT), len(inputs)))
    for row, monomial in zip(exponents, monomials, strict=False):
        row[[columns[index] for index in monomial]] = [*monomial.values()]
    return exponents


def _iter_monomials(
    inputs: Floats, dimension: Floats, powers: NDArray[np.int64]
) -> Iterator[dict[int, int]]:
    """Yield the first monomials of `dimension` for each row of `powers`, as exponents by input."""
    counts = np.zeros(len(powers), int)
    for indices in map(list, combinations(range(len(inputs)), powers.shape[1] - 1)):
        start = indices[-1] + 1 if indices else 0
        remainder = dimension - powers[:, :-1] @ inputs[indices]
        errors = np.abs(powers[:, -1:] * inputs[start:, None] - remainder).max(axis=2)
        for last, row in np.argwhere((errors < 1e-9) & (counts < _MAX_MONOMIAL_COUNT)).tolist():
            counts[row] += 1
            yield dict(zip([*indices, start + last], powers[row].tolist(), strict=True))


def find_buckingham_groups(inputs: Floats, target: Floats) -> tuple[Floats, Floats] | None:
    """Return a monomial of dimension `target` and independent dimensionless groups, or None."""
    pivots = _find_independent_rows(inputs)

    def solve_exponents(dimensions: Floats) -> Floats:
        exponents = np.zeros((len(dimensions), len(inputs)))
        exponents[:, pivots] = np.linalg.lstsq(inputs[pivots].T, dimensions.T)[0].T
        return np.round(12 * exponents) / 12 + 0.0

    base = np.r_[find_monomials(inputs, target), solve_exponents(target[None])][0] * target.any()
    if np.abs(base @ inputs - target).max() > 1e-9:
        return None
    simple_groups = find_monomials(inputs, 0 * target)
    groups = np.r_[simple_groups, np.eye(len(inputs)) - solve_exponents(inputs)]
    # A group is independent if it has an input that no other group has.
    is_shared = np.count_nonzero(simple_groups, axis=0) > 0
    is_shared[pivots] = True
    is_independent = np.count_nonzero(groups[:, ~is_shared], axis=1) > 0
    undecided = np.flatnonzero(~is_independent)
    is_independent[undecided[_find_independent_rows(groups[undecided][:, is_shared])]] = True
    return base, groups[is_independent]


def _find_independent_rows(matrix: Floats) -> list[int]:
    """Return the indices of the rows that are independent of earlier rows, by Gram-Schmidt."""
    residuals, indices = matrix.copy(), []
    for index, row in enumerate(residuals):
        if (norm := np.linalg.norm(row)) > 1e-9:
            indices.append(index)
            residuals[index + 1 :] -= np.outer(residuals[index + 1 :] @ row, row) / norm**2
    return indices


def build_monomial(exponents: Floats) -> Expression:
    """Return the product of the inputs raised to `exponents`."""
    powers = [call(Op.POW, Variable(i), p) for i, p in enumerate(exponents.tolist()) if p]
    one: Expression = 1.0
    return reduce(partial(call, Op.MUL), powers, one)


class _Quantity(NamedTuple):
    expression: Expression
    dimension: Floats | None  # None if a constant in it can supply any dimension


def insert_unit_constants(
    expression: Expression, inputs: Floats, target: Floats, on_constants: bool
) -> Expression | None:
    """Insert the `UNIT` parameters that give `expression` the dimension `target`.

    Returns None if any is needed and `on_constants` is false.
    """
    dimensionless = 0 * target
    inserted: list[Parameter] = []

    def convert_dimension(quantity: _Quantity, dimension: Floats) -> Expression:
        if quantity.dimension is None or np.allclose(quantity.dimension, dimension):
            return quantity.expression
        inserted.append(Parameter(f"unit {len(inserted)}", 1.0, kind=ParameterKind.UNIT))
        return call(Op.MUL, inserted[-1], quantity.expression)

    def infer_dimension(node: Expression, expected: Floats | None) -> _Quantity:
        if isinstance(node, Variable):
            return _Quantity(node, inputs[node.position])
        if not isinstance(node, Call):
            return _Quantity(node, None if on_constants or node == 0 else dimensionless)
        is_additive = node.op in (Op.ADD, Op.SUB, Op.MIN, Op.MAX)
        args = [infer_dimension(arg, expected if is_additive else None) for arg in node.args]
        a, b, last = args[0].dimension, args[-1].dimension, args[-1].expression
        unchanged = call(node.op, *(arg.expression for arg in args))
        if node.op in (Op.MUL, Op.DIV):
            sign = 1 if node.op == Op.MUL else -1
            return _Quantity(unchanged, None if a is None or b is None else a + sign * b)
        if node.op in _OP_EXPONENTS or (node.op == Op.POW and not trees.list_variables(last)):
            power = _OP_EXPONENTS.get(node.op) or trees.evaluate(last, {})
            return _Quantity(unchanged, None if a is None else a * power)
        if node.op == Op.LOG and on_constants:  # a change of unit only adds a constant
            return _Quantity(unchanged, dimensionless)
        known = [x for x in (expected, a, b) if x is not None] if is_additive else [dimensionless]
        if not known:
            return _Quantity(unchanged, None)
        return _Quantity(call(node.op, *(convert_dimension(x, known[0]) for x in args)), known[0])

    result = convert_dimension(infer_dimension(expression, target), target)
    return result if on_constants or not inserted else None
