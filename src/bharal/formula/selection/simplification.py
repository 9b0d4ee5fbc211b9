"""Choosing the shortest equivalent form of an expression, with parameters on the data's scale.

Parameters are written as the usual scales and locations: `exp(-t/tau)`, `(x/m)**b`, `(x - m)/s`.
"""

import math
import sys
from enum import Enum
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression import normal_form, simplifier
from bharal.expression import tree as trees
from bharal.expression.normal_form import Application, Base, Product, Sum, get_level_markers
from bharal.expression.primitives import PERIODIC_OPS, Op
from bharal.expression.tree import Call, Expression, Parameter, ParameterKind, Variable, call
from bharal.formula.dataset import RegressionProblem
from bharal.formula.options import ModelSpec
from bharal.inference.rounding import clean_literals


class _Context(Enum):
    """Where a sum occurs in an expression."""

    ROOT = 0
    PARENTHESES = 1
    ARGUMENT = 2
    ANGLE = 3


_CONTEXTS = dict.fromkeys(PERIODIC_OPS, _Context.ANGLE)  # any other function has an `ARGUMENT`
_CONTEXTS |= dict.fromkeys((Op.LOG, Op.MIN, Op.MAX), _Context.PARENTHESES)


class _Rendering(NamedTuple):
    """An expression for the normal form `terms`."""

    cost: float  # the node count plus the style cost
    expression: Expression
    fixed_names: frozenset[str]
    terms: Sum


def simplify_expression(
    expression: Expression, problem: RegressionProblem
) -> tuple[Expression, frozenset[str]]:
    """Return the shortest form found by greedy rewriting, and the names of its fixed parameters.

    Those are random effects with a mean of 0 or 1, beside another that carries the mean.
    """
    inputs, config = problem.inputs, problem.config.selection

    def expand_column(column: int) -> Sum | None:
        definition, statistics = inputs.get_definition(column), inputs.statistics[column]
        max_shift = config.max_expanded_shift * (statistics["high"] - statistics["low"])
        if column >= len(inputs.raw_columns) and sum(trees.list_literals(definition)) < max_shift:
            return normal_form.normalize(definition)
        return None

    def render(terms: Sum) -> _Rendering:
        renderer = _Renderer(problem, terms)
        rendered = renderer.render_sum(terms, _Context.ROOT)
        cost = trees.count_nodes(inputs.expand_derived(rendered)) + renderer.style_cost
        return _Rendering(cost, rendered, frozenset(renderer.fixed_names), terms)

    def is_valid(rendering: _Rendering) -> bool:
        if _collect_ops(rendering.expression) & forbidden_ops:
            return False
        return _are_close(trees.evaluate(rendering.expression, columns), expected)

    expression = expression if inputs.base is None else inputs.expand_derived(expression)
    columns = _build_test_columns(expression, problem)
    with np.errstate(all="ignore"):
        best = render(normal_form.normalize(expression))
        expected = np.atleast_1d(trees.evaluate(best.expression, columns))
        forbidden_ops = _find_restricted_ops(problem.spec) - _collect_ops(best.expression)
        cleaned = clean_literals(expression)
        if cleaned != expression and is_valid(other := render(normal_form.normalize(cleaned))):
            best = other
        while best.cost <= config.max_rewrite_size:
            rewrites = map(render, simplifier.generate_rewrites(best.terms, expand_column))
            cheaper = sorted((r for r in rewrites if r.cost < best.cost), key=lambda r: r.cost)
            if (improved := next(filter(is_valid, cheaper), None)) is None:
                break
            best = improved
    return best.expression, best.fixed_names


def _build_test_columns(expression: Expression, problem: RegressionProblem) -> dict[int, Floats]:
    """Return the points at which a rewrite must hold: the sample and the interior probe points."""
    observed = problem.sample.columns[:, : problem.sample.probes.interior_start]
    expanded = problem.inputs.expand_derived(expression)
    used = {*trees.list_variables(expression), *trees.list_variables(expanded)}
    return {i: np.r_[observed[i], problem.probe_points.interior.columns[i]] for i in used}


def _are_close(actual: Floats, expected: Floats) -> bool:
    """Compare wherever `expected` is finite, allowing for cancellation near its zeros."""
    is_finite = np.isfinite(expected)
    tolerance = 1e-14 * np.median(np.abs(expected[is_finite])) if is_finite.any() else 0.0
    return bool((np.isclose(actual, expected, 1e-7, tolerance) | ~is_finite).all())


def _collect_ops(expression: Expression) -> set[Op]:
    return {node.op for node in trees.iter_nodes(expression) if isinstance(node, Call)}


def _find_restricted_ops(spec: ModelSpec) -> set[Op]:
    """Return the functions that a rewrite could introduce, but that `spec` excludes or limits."""
    nested = {op for outer, inner in spec.forbidden_nesting.items() for op in (outer, *inner)}
    introduced = {*PERIODIC_OPS, Op.EXP}
    penalized = {op for op in introduced if spec.get_extra_cost(op.name.lower()) > 0}
    restricted = (introduced - {*spec.ops}) | (nested & {*introduced, Op.SQUARE}) | penalized
    return restricted if spec.can_express_power(2) else restricted | {Op.SQUARE}


def _is_round(value: float) -> bool:
    """Return whether `value` has at most 4 digits, as only an exact fit or a snap gives."""
    return math.isclose(float(f"{value:.4g}"), value, rel_tol=1e-9)


def _match_linear(terms: Sum) -> tuple[Variable, float] | None:
    """Return the variable and the slope, if `terms` is a line whose slope has no levels."""
    match [term for term in terms.items() if normal_form.strip_level_markers(term[0])]:
        case [(((Variable() as variable, 1.0),), slope)]:
            return variable, slope
    return None


def _list_frequencies(terms: Sum) -> list[tuple[Variable, float]]:
    frequencies = []
    for base in (base for product in terms for base, _ in product if isinstance(base, Application)):
        if base.op in PERIODIC_OPS and (line := _match_linear(dict(base.args[0]))):
            frequencies.append(line)
        frequencies += [pair for arg in base.args for pair in _list_frequencies(dict(arg))]
    return frequencies


def _list_inputs(product: Product) -> list[tuple[int, float]]:
    """Return the position and the exponent of each variable in `product`, at any depth."""
    inputs = []
    for base, exponent in product:
        if isinstance(base, Variable):
            inputs.append((base.position, exponent))
        elif isinstance(base, Application):
            inner = (pair for arg in base.args for term, _ in arg for pair in _list_inputs(term))
            inputs += [(position, math.inf) for position, _ in sorted(inner)]
    return inputs


def _list_factors(product: Product) -> list[int | None]:
    return [marker.by for marker in get_level_markers(product)]


def _group_by_coefficient(terms: Sum, context: _Context) -> list[Sum]:
    """Group terms of equal magnitude, in the order of their inputs and then of their exponents.

    The constant is first in parentheses, and last elsewhere.
    """

    def is_last(product: Product) -> bool:
        return bool(normal_form.strip_level_markers(product)) == (context == _Context.PARENTHESES)

    groups: dict[object, Sum] = {}
    for product in sorted(terms, key=lambda p: (is_last(p), _list_inputs(p), _list_factors(p))):
        value = terms[product]
        alone = abs(value) == 1 or get_level_markers(product) or (not product and _is_round(value))
        # Factoring out a value with no finite reciprocal would give the same group again.
        alone = alone or not sys.float_info.min < abs(value) < math.inf
        groups.setdefault(product if alone else f"{abs(value):.12g}", {})[product] = value
    return [*groups.values()]


class _Renderer:
    """Converts one normal form to a tree. Equal numbers become one parameter, and so stay tied.

    `by` is the factor with whose levels a parameter varies, or None.
    """

    def __init__(self, problem: RegressionProblem, root: Sum) -> None:
        self._statistics, self._config = problem.inputs.statistics, problem.config.selection
        self._frequencies = _list_frequencies(root)
        self._parameters: dict[tuple[str, int | None], Parameter] = {}
        self.fixed_names: set[str] = set()
        self.style_cost = 0.0  # in nodes

    def _make_parameter(self, value: float, by: int | None = None) -> Expression:
        if by is None and abs(value) == 1:
            return value
        new = Parameter(f"#{len(self._parameters)}", value, by, kind=ParameterKind.GENERATED)
        return self._parameters.setdefault((f"{value:.12g}", by), new)

    def _make_fixed_parameter(self, value: float, by: int | None) -> Expression:
        self.fixed_names.add(name := f"fixed {len(self.fixed_names)}")
        return Parameter(name, value, by, kind=ParameterKind.AUXILIARY)

    def render_sum(self, terms: Sum, context: _Context) -> Expression:
        """Return `terms` with equal coefficients factored out, and a positive term first."""
        line = _match_linear(terms)
        if line and context == _Context.ARGUMENT and len(terms) == 2 and not _is_round(line[1]):
            [intercept] = (p for p in terms if not normal_form.strip_level_markers(p))
            by = next((marker.by for marker in get_level_markers(intercept)), None)
            return self._render_centered(*line, terms[intercept], by)
        # Of the intercepts that vary by level, the first carries the mean of them all.
        if intercepts := [p for p in terms if len(p) == 1 and get_level_markers(p)]:
            mean = sum(terms[product] for product in intercepts)
            terms = terms | dict.fromkeys(intercepts, 0.0) | {intercepts[0]: mean}
        signed_terms = []
        for value, product in map(normal_form.factor_sum, _group_by_coefficient(terms, context)):
            if product in intercepts[1:]:
                by = get_level_markers(product)[0].by
                signed_terms.append((False, self._make_fixed_parameter(0.0, by)))
            else:
                signed_terms.append(self._render_term(value, product, context, () in terms))
        return simplifier.build_signed_sum(signed_terms, self._negate_leading_term)

    def _negate_leading_term(self, term: Expression) -> Expression:
        """Negate `term`, through its coefficient if that occurs only once."""
        self.style_cost += self._config.leading_minus_cost
        nodes = [*trees.iter_nodes(term)]
        first = next(node for node in nodes if getattr(node, "op", 0) not in (Op.MUL, Op.DIV))
        if isinstance(first, Parameter) and nodes.count(first) == 1:
            negated = self._make_parameter(-first.value, first.by)
            return trees.replace_parameters(term, lambda p: negated if p == first else p)
        return simplifier.negate_product(term)

    def _render_centered(
        self, x: Variable, slope: float, intercept: float, by: int | None
    ) -> Expression:
        """Return `slope*x + intercept` as `(x - m)/s`."""
        center = -intercept / slope
        location = self._make_parameter(center if slope < 0 else abs(center), by)
        op = Op.SUB if slope < 0 or center > 0 else Op.ADD
        distance = call(op, location, x) if slope < 0 else call(op, x, location)
        if abs(slope) == 1:
            return distance
        return call(Op.DIV, distance, self._make_parameter(1 / abs(slope)))

    def _render_term(
        self, value: float, product: Product, context: _Context, has_intercept: bool
    ) -> tuple[bool, Expression]:
        """Return whether the term `value*product` is negative, and the term without that sign."""
        markers, factors = get_level_markers(product), normal_form.strip_level_markers(product)
        magnitude = abs(value)
        if (magnitude != 1 or markers) and len(markers) <= 1 and len(factors) == 1:
            term = self._render_absorbed(magnitude, markers, *factors[0], context, has_intercept)
            if term:
                return value < 0, term
        numerator = [self._make_fixed_parameter(1.0, marker.by) for marker in markers[1:]]
        denominator: list[Expression] = []
        for base, exponent in factors:
            inner = self._render_base(base)
            if isinstance(base, Variable):
                self._add_division_cost(base, exponent, context == _Context.PARENTHESES)
                mean_log = self._statistics[base.position]["mean_log"]
                is_extreme = abs(exponent * mean_log) > 2 * self._config.extreme_log_magnitude
                if is_extreme and not normal_form.is_simple_exponent(exponent):
                    scale = float(f"{math.exp(mean_log):.1g}")
                    inner = call(Op.DIV, inner, scale)
                    magnitude *= float(np.float64(scale) ** exponent)
            power = simplifier.build_power(inner, abs(exponent), self._make_parameter)
            (numerator if exponent > 0 else denominator).append(power)
        if any(isinstance(base, Application) and base.op == Op.EXP for base, _ in factors):
            is_extreme = abs(np.log(magnitude)) > 2 * self._config.extreme_log_magnitude
            self.style_cost += is_extreme * self._config.extreme_coefficient_cost
        if markers:
            numerator.insert(
                0, self._make_parameter(math.copysign(magnitude, value), markers[0].by)
            )
        elif magnitude != 1 or not numerator:
            numerator.insert(0, self._make_parameter(magnitude))
        return value < 0 and not markers, simplifier.build_quotient(numerator, denominator)

    def _add_division_cost(self, x: Variable, exponent: float, is_inner: bool) -> None:
        if exponent < 0:
            zero_cost = self._config.zero_division_cost * self._statistics[x.position]["has_zero"]
            self.style_cost += self._config.inner_division_cost * is_inner + zero_cost

    def _render_absorbed(
        self,
        coefficient: float,
        markers: list[Parameter],
        base: Base,
        exponent: float,
        context: _Context,
        has_intercept: bool,
    ) -> Expression | None:
        """Absorb `coefficient` into `base**exponent` as a midpoint, a period or a scale."""
        is_round = _is_round(coefficient)
        if isinstance(base, Application) and base.op == Op.EXP:
            is_logistic = context == _Context.PARENTHESES and has_intercept and not is_round
            return self._render_exp(dict(base.args[0]), math.log(coefficient), markers, is_logistic)
        if context == _Context.ROOT or (is_round and not markers):
            return None
        if context != _Context.ANGLE:
            by = markers[0].by if markers else None
            return self._render_scaled(coefficient, by, base, exponent, context)
        if isinstance(base, Variable) and exponent == 1 and not markers:
            return self._render_angle(base, coefficient)
        return None

    def _render_exp(
        self, argument: Sum, offset: float, markers: list[Parameter], is_logistic: bool
    ) -> Expression | None:
        """Return `exp(argument + offset)` for a logistic, or if both are of extreme magnitude."""
        if len(argument) == 1 and (line := _match_linear(argument)):
            x, slope = line
            nearest = min(abs(slope * self._statistics[x.position][end]) for end in ("low", "high"))
            if is_logistic or min(nearest, abs(offset)) > self._config.extreme_log_magnitude:
                by = markers[0].by if markers else None
                return call(Op.EXP, self._render_centered(x, slope, offset, by))
        elif is_logistic:
            shift: Sum = {tuple((m, 1.0) for m in markers): offset or normal_form.NEARLY_ZERO}
            shifted = normal_form.add(argument, shift)
            return call(Op.EXP, self.render_sum(shifted, _Context.ARGUMENT))
        return None

    def _render_angle(self, x: Variable, frequency: float) -> Expression:
        """Return `frequency*x` as `2*pi*x/T`. A harmonic uses the period of its fundamental."""
        fundamental = min(
            abs(other)
            for variable, other in [*self._frequencies, (x, frequency)]
            if variable == x and _is_round(frequency / other)
            if round(frequency / abs(other), 6) % 1 == 0
        )
        numerator: list[Expression] = [2.0 * round(frequency / fundamental), math.pi, x]
        return simplifier.build_quotient(numerator, [self._make_parameter(math.tau / fundamental)])

    def _render_scaled(
        self, coefficient: float, by: int | None, base: Base, exponent: float, context: _Context
    ) -> Expression | None:
        """Return `coefficient*base**exponent` as `(x/m)**b`, `((x - m)/s)**2` or `t/tau`."""
        is_sum = isinstance(base, Application) and base.op is None
        is_peak = exponent == 2 and (is_sum or context == _Context.ARGUMENT)
        is_slow_rate = exponent == 1 and coefficient < 1 and context == _Context.ARGUMENT
        if not (is_sum or isinstance(base, Variable)):
            return None
        if normal_form.is_simple_exponent(exponent) and not (is_peak or is_slow_rate):
            return None
        scale = self._make_parameter(float(np.float64(coefficient) ** (-1 / exponent)), by)
        if isinstance(base, Variable):
            self._add_division_cost(base, exponent, is_inner=False)
        inner = self._render_base(base)
        ratio = call(Op.DIV, inner, scale) if exponent > 0 else call(Op.DIV, scale, inner)
        return simplifier.build_power(ratio, abs(exponent), self._make_parameter)

    def _render_base(self, base: Base) -> Expression:
        if not isinstance(base, Application):
            return base
        if base.op is None:
            return self.render_sum(dict(base.args[0]), _Context.PARENTHESES)
        context = _CONTEXTS.get(base.op, _Context.ARGUMENT)
        return Call(base.op, tuple(self.render_sum(dict(arg), context) for arg in base.args))
