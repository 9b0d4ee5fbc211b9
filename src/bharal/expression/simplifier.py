"""Rewrite rules for normal forms, and the functions that build simplified trees from them."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial, reduce
from itertools import starmap

import numpy as np

from bharal.expression import normal_form as forms
from bharal.expression.normal_form import (
    Application,
    Base,
    Product,
    Sum,
    add,
    multiply,
    raise_to_power,
    scale,
)
from bharal.expression.primitives import PERIODIC_OPS, Op
from bharal.expression.tree import (
    Call,
    Expression,
    Parameter,
    ParameterKind,
    Variable,
    call,
    list_parameters,
)

ColumnExpander = Callable[[int], Sum | None]  # gives a derived column's definition, by its index

_TOLERANCE = 1e-10  # of an angle or a ratio from an exact fit
_POWER_OPS = {exponent: op for op, exponent in forms.POWER_EXPONENTS.items()}


def generate_rewrites(terms: Sum, expand_column: ColumnExpander | None) -> Iterator[Sum]:
    """Yield each result of applying one rule to `terms` at any depth, unless a number overflows.

    Some rules hold only for some signs of the inputs, so the caller must check the values.
    """
    yield from _extract_common_factors(terms)
    yield from _apply_half_angle_identities(terms)
    for product, value in terms.items():
        others = _remove_terms(terms, product)
        for merged in _merge_roots(product):
            yield add(others, scale(merged, value))
        for index, (base, exponent) in enumerate(product):
            cofactor = {product[:index] + product[index + 1 :]: value}
            with suppress(ArithmeticError):
                for term in _rewrite_factor(cofactor, base, exponent, expand_column):
                    yield add(others, term)


def expand_terms(expression: Expression) -> Sum:
    """Return the normal form of `expression`, multiplied out unless that repeats a parameter."""
    return _expand_sum(forms.normalize(expression))


def _expand_sum(terms: Sum) -> Sum:
    return reduce(add, starmap(_expand_term, terms.items()), {})


def _expand_term(product: Product, value: float) -> Sum:
    sums = [
        base for base, p in product if isinstance(base, Application) and (base.op, p) == (None, 1)
    ]
    others = tuple(factor for factor in product if factor[0] not in sums)
    if not sums or list_parameters(build_term(1.0, others)):
        return {product: value}
    cofactor = tuple(factor for factor in product if factor[0] != sums[0])
    return _expand_sum(_multiply_terms(dict(sums[0].args[0]), {cofactor: value}))


def _remove_terms(terms: Sum, *products: Product) -> Sum:
    return {product: value for product, value in terms.items() if product not in products}


def _extract_common_factors(terms: Sum) -> Iterator[Sum]:
    common_factors: dict[tuple[Product, ...], list[tuple[Base, float]]] = {}
    for base in dict.fromkeys(base for product in terms for base, _ in product):
        products = tuple(product for product in terms if base in dict(product))
        exponents = [dict(product)[base] for product in products]
        has_one_sign = min(exponents) * max(exponents) > 0
        if len(products) > 1 and has_one_sign and not isinstance(base, Parameter):
            common_factors.setdefault(products, []).append((base, min(exponents, key=abs)))
    for products, factors in common_factors.items():
        common = {tuple(factors): 1.0}
        inside = _multiply_terms({p: terms[p] for p in products}, raise_to_power(common, -1.0))
        yield add(multiply(common, inside), _remove_terms(terms, *products))


def _apply_half_angle_identities(terms: Sum) -> Iterator[Sum]:
    """Rewrite `1 ± cos(u)`, `1 - sin(u)**2` and `1 - cos(u)**2` as squares.

    Also rewrite `1 - tanh(u)` as the logistic `2/(1 + exp(2*u))`, and likewise `1 + tanh(u)`.
    """
    for product, value in terms.items():
        for index, (base, exponent) in enumerate(product):
            if not (isinstance(base, Application) and base.op in (Op.SIN, Op.COS, Op.TANH)):
                continue
            cofactor = product[:index] + product[index + 1 :]
            coefficient = terms.get(cofactor, 0.0)
            if forms.get_level_markers(cofactor) or abs(abs(coefficient / value) - 1) > _TOLERANCE:
                continue
            angle, is_plus = dict(base.args[0]), coefficient / value > 0
            if exponent == 1 and base.op == Op.TANH:
                inner = forms.apply_primitive(Op.EXP, [scale(angle, -2.0 if is_plus else 2.0)])
                new, multiple = raise_to_power(add(forms.make_constant(1.0), inner), -1.0), 2
            elif exponent == 1 and base.op == Op.COS:
                inner = forms.apply_primitive(Op.COS if is_plus else Op.SIN, [scale(angle, 0.5)])
                new, multiple = raise_to_power(inner, 2.0), 2
            elif exponent == 2 and base.op != Op.TANH and not is_plus:
                inner = forms.apply_primitive(Op.SIN if base.op == Op.COS else Op.COS, [angle])
                new, multiple = raise_to_power(inner, 2.0), 1
            else:
                continue
            others = _remove_terms(terms, product, cofactor)
            yield add(others, multiply({cofactor: multiple * coefficient}, new))


def _merge_roots(product: Product) -> Iterator[Sum]:
    """Rewrite `sqrt(a)*sqrt(b)/sqrt(c)` as `sqrt(a*b/c)`, and likewise any fractional power."""
    for degree in dict.fromkeys(abs(p) for _, p in product if p % 1):
        roots = [(base, p) for base, p in product if abs(p) == degree]
        if len(roots) > 1:
            exponent = max(p for _, p in roots)
            radicand = _multiply_powers((base, p / exponent) for base, p in roots)
            cofactor = tuple(factor for factor in product if factor not in roots)
            yield multiply({cofactor: 1.0}, raise_to_power(radicand, exponent))


def _multiply_powers(factors: Iterable[tuple[Base, float]]) -> Sum:
    powers = (raise_to_power(forms.make_atom(base), exponent) for base, exponent in factors)
    return reduce(multiply, powers, forms.make_constant(1.0))


def _multiply_terms(terms: Sum, factor: Sum) -> Sum:
    """Distribute `factor` over `terms`."""
    return reduce(add, (multiply({product: value}, factor) for product, value in terms.items()), {})


def _rewrite_factor(
    cofactor: Sum, base: Base, exponent: float, expand_column: ColumnExpander | None
) -> Iterator[Sum]:
    """Yield other forms of `cofactor * base**exponent`."""

    def substitute(new_base: Sum) -> Sum:
        return multiply(cofactor, raise_to_power(new_base, exponent))

    if isinstance(base, Variable) and expand_column and (source := expand_column(base.position)):
        yield _multiply_terms(source, cofactor) if exponent == 1 else substitute(source)
    if not isinstance(base, Application):
        return
    args = [dict(arg) for arg in base.args]
    if base.op is None:
        yield from _rewrite_parenthesized(cofactor, args[0], exponent)
    yield from map(substitute, _rewrite_function(base.op, args[0]))
    for index, arg in enumerate(args):
        for new in generate_rewrites(arg, None if base.op in PERIODIC_OPS else expand_column):
            new_args = [*args[:index], new, *args[index + 1 :]]
            yield substitute(new if base.op is None else forms.apply_primitive(base.op, new_args))


def _rewrite_parenthesized(cofactor: Sum, inside: Sum, exponent: float) -> Iterator[Sum]:
    """Yield other forms of `cofactor * (inside)**exponent`."""
    [(outside, coefficient)] = cofactor.items()
    if exponent == 1 and not forms.get_level_markers(outside):
        yield _multiply_terms(inside, cofactor)
    for monomial in _list_extractable_monomials(inside, outside, exponent):
        extracted = {tuple((base, p * exponent) for base, p in monomial): 1.0}
        quotient = _multiply_terms(inside, raise_to_power({monomial: 1.0}, -1.0))
        yield multiply(multiply(cofactor, extracted), raise_to_power(quotient, exponent))
    if exponent == 1 and all(map(forms.get_level_markers, inside)):
        yield multiply({outside: 1.0}, scale(inside, coefficient))
    if exponent % 2 == 1:
        yield multiply(scale(cofactor, -1.0), raise_to_power(scale(inside, -1.0), exponent))
    if len(inside) == 1:
        yield from (multiply(cofactor, power) for power in _rewrite_power(inside, exponent))


def _rewrite_power(term: Sum, exponent: float) -> Iterator[Sum]:
    """Rewrite `1/sqrt(u**-2)` as `sqrt(u**2)`, and that as `u` and as `-u`."""
    [(product, value)] = term.items()
    if all(p < 0 for _, p in product):
        yield raise_to_power(raise_to_power(term, -1.0), -exponent)
    if value == 1 and not _has_level_markers(term):  # signs are checked only at the typical level
        distributed = _multiply_powers((base, p * exponent) for base, p in product)
        yield from (distributed, scale(distributed, -1.0))


def _has_level_markers(terms: Sum) -> bool:
    bases = [base for product in terms for base, _ in product]
    args = (dict(arg) for base in bases if isinstance(base, Application) for arg in base.args)
    return any(map(forms.get_level_markers, terms)) or any(map(_has_level_markers, args))


def _rewrite_function(op: Op | None, argument: Sum) -> Iterator[Sum]:
    """Move a factor or a power out of a logarithm, or remove a phase of k*pi/2 from a sinusoid."""
    if op == Op.LOG and (factor := abs(forms.factor_sum(argument)[0])) != 1:
        logarithm = forms.apply_primitive(Op.LOG, [scale(argument, 1 / factor)])
        yield add(logarithm, forms.make_constant(math.log(factor)))
    if op == Op.LOG and len(argument) == 1 and (degree := next(iter(argument))[-1][1]) != 1:
        [(product, value)] = argument.items()  # its bases are assumed to be positive
        with np.errstate(over="raise", under="raise"):
            coefficient = float(np.abs(value) ** (1 / degree))
        root = {tuple((base, round(p / degree, 9)) for base, p in product): coefficient}
        yield scale(forms.apply_primitive(Op.LOG, [root]), degree)
    if op in (Op.SIN, Op.COS) and 0 < abs(phase := argument.get((), 0.0)) < math.inf:
        quarter_periods = round(phase / (math.pi / 2))
        if abs(phase - quarter_periods * math.pi / 2) < _TOLERANCE:
            half_periods, is_cosine = divmod(quarter_periods + (op == Op.COS), 2)
            angle = add(argument, forms.make_constant(-phase))
            sinusoid = forms.apply_primitive(Op.COS if is_cosine else Op.SIN, [angle])
            yield scale(sinusoid, (-1.0) ** half_periods)


def _list_extractable_monomials(inside: Sum, outside: Product, exponent: float) -> list[Product]:
    """Return each term's monomial, their lowest powers, and the one that cancels `outside`."""

    def get_powers(product: Product) -> dict[Base, float]:
        return {base: p for base, p in product if isinstance(base, Variable)}

    terms = [get_powers(product) for product in inside]
    lowest = {base: min(other.get(base, 0.0) for other in terms) for term in terms for base in term}
    monomials = [lowest, *terms, {base: -p / exponent for base, p in get_powers(outside).items()}]
    monomials += [{base: p} for base, p in lowest.items()]
    products = (tuple(sorted((base, p) for base, p in term.items() if p)) for term in monomials)
    return [product for product in dict.fromkeys(products) if product]


def remove_identities(node: Expression) -> Expression:
    """Return `node` without additions of 0, multiplications by 0 or 1, and trivial powers."""
    if not isinstance(node, Call):
        return node
    args = tuple(map(remove_identities, node.args))
    match node.op, args:
        case (Op.ADD | Op.SUB, (a, 0.0)) | (Op.MUL | Op.DIV | Op.POW, (a, 1.0)):
            return a
        case (Op.ADD, (0.0, a)) | (Op.MUL, (1.0, a)):
            return a
        case (Op.SUB, (0.0, a)) | (Op.MUL, (-1.0, a)):
            return -a if isinstance(a, float) else call(Op.NEG, a)
        case (Op.MUL | Op.DIV, (0.0, _)) | (Op.MUL, (_, 0.0)):
            return 0.0
        case Op.POW, (_, 0.0):
            return 1.0
        case Op.POW, (a, 0.5 | 2.0 as exponent):
            return call(Op.SQUARE if exponent == 2 else Op.SQRT, a)
    return Call(node.op, args)


def build_power(
    base: Expression, exponent: float, make_parameter: Callable[[float], Expression]
) -> Expression:
    """Return `base**exponent`, with `make_parameter(exponent)` unless `exponent` is simple."""
    if exponent in _POWER_OPS or exponent == 1:
        return base if exponent == 1 else call(_POWER_OPS[exponent], base)
    is_simple = forms.is_simple_exponent(exponent)
    return call(Op.POW, base, exponent if is_simple else make_parameter(exponent))


def build_quotient(numerator: list[Expression], denominator: list[Expression]) -> Expression:
    """Return the product of `numerator`, divided by the product of `denominator` if it has any."""
    product = reduce(partial(call, Op.MUL), numerator)
    return call(Op.DIV, product, build_quotient(denominator, [])) if denominator else product


def build_sum(terms: Iterable[Expression]) -> Expression:
    """Return the sum of `terms`, or 0 if there are none."""
    return reduce(partial(call, Op.ADD), [*terms] or [0.0])


def build_signed_sum(
    terms: list[tuple[bool, Expression]], negate: Callable[[Expression], Expression]
) -> Expression:
    """Add `(is_negative, term)` pairs, starting with a positive one, or else `negate` the first."""
    terms = [*terms] or [(False, 0.0)]
    first = next((i for i, (is_negative, _) in enumerate(terms) if not is_negative), 0)
    is_negative, total = terms.pop(first)
    total = negate(total) if is_negative else total
    for is_negative, term in terms:
        total = call(Op.SUB if is_negative else Op.ADD, total, term)
    return total


def build_term(coefficient: Expression, product: Product, prefix: str | None = "") -> Expression:
    """Return the tree of `coefficient*product`.

    Equal numbers in `product` become one parameter, named with `prefix`, or literals if it is None.
    """
    parameters: dict[str, Parameter] = {}

    def build_number(value: float) -> Expression:
        if prefix is None or abs(value) == 1:
            return value
        new = Parameter(f"{prefix}.{len(parameters)}", abs(value), kind=ParameterKind.GENERATED)
        parameter = parameters.setdefault(f"{abs(value):.12g}", new)
        return parameter if value > 0 else call(Op.NEG, parameter)

    def build_base(base: Base) -> Expression:
        if not isinstance(base, Application):
            return base
        args = [build_sum(apply_factors(build_number(c), p) for p, c in arg) for arg in base.args]
        return args[0] if base.op is None else Call(base.op, tuple(args))

    def apply_factors(result: Expression, factors: Product) -> Expression:
        for base, exponent in factors:
            power = build_power(build_base(base), abs(exponent), build_number)
            op = Op.MUL if exponent > 0 else Op.DIV
            result = power if result == 1.0 and op == Op.MUL else call(op, result, power)
        return result

    return apply_factors(coefficient, product)


def negate_product(node: Expression, atoms: Collection[Expression] = ()) -> Expression:
    """Return `-node`, with the sign on the first factor, but never inside one of `atoms`."""
    if isinstance(node, Call) and node.op in (Op.MUL, Op.DIV) and node not in atoms:
        return Call(node.op, (negate_product(node.args[0], atoms), node.args[1]))
    return -node if isinstance(node, float) and node != math.pi else call(Op.NEG, node)
