"""The standard saturating, sigmoid, decay and periodic curves, each with its starting values."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import batched, product
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.expression.normal_form import normalize
from bharal.expression.parser import parse_expression
from bharal.expression.primitives import Op
from bharal.expression.tree import Call, Expression, Parameter, ParameterKind, Variable, call
from bharal.formula.config import StructureCosts
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.description_length import fit_program
from bharal.formula.scoring.structure_prior import StructurePrior, build_search_snap_candidates
from bharal.formula.search.results import Candidate
from bharal.inference.fit_data import RowField
from bharal.inference.likelihoods import Link
from bharal.inference.program import NO_INDEX, ParameterRole, Program, compile_normal_form
from bharal.runtime.kernels.jit import Record

# Curves of height 1 in x, with a location m, widths w and v, an exponent p and a ratio k. The
# second entry says whether x must not be negative.
_SHAPES = [
    (parse_expression(text, ["x", "m", "w", "v", "p", "k"]), needs_nonnegative)
    for text, needs_nonnegative in (
        ("x/(w + x)", True),  # Michaelis-Menten
        ("1 - exp(-x/w)", True),
        ("exp(-x/w)", False),
        ("1/(1 + exp((m - x)/w))", False),
        ("1/(1 + exp((x - m)/w))", False),
        ("1/(1 + (x/w)**p)", True),  # Hill
        ("exp(-exp((m - x)/w))", False),  # Gompertz
        ("exp(-x/w) - exp(-x/v)", True),  # Bateman
        ("exp(-x/w) + k*exp(-x/v)", True),
    )
]
_SCALED_VARIABLES = {1, 2, 3}  # the indices of m, w and v, which have the unit of x
_EXPONENTS = (-4.1, -2.1, -1.1, 1.1, 2.1, 4.1)  # not simple values, which would be fixed
_RATIOS = (0.03, 0.1, 0.3)
_WIDTH_RANGE = (3e-3, 3.0)  # relative to the input's range


class _Curve(NamedTuple):
    """`height*shape + baseline`, where `leaves` replace the variables of `shape`."""

    shape: Expression
    leaves: dict[int, Expression]
    height: Expression
    baseline: Expression

    def build_program(self, factors: Sequence[int] = (), op: Op = Op.MUL) -> Program:
        """Return the curve's program, times the product or sum (`op`) of constants by `factors`."""
        shape = trees.replace_variables(self.shape, self.leaves.__getitem__)
        curve = call(Op.ADD, call(Op.MUL, self.height, shape), self.baseline)
        mean = 1 / len(factors) if op == Op.ADD else 1.0
        scales: list[Expression] = [_vary_by_level(mean, factor) for factor in factors]
        return compile_normal_form(
            normalize(call(Op.MUL, reduce(partial(call, op), scales or [1.0]), curve))
        )


def generate_curve_candidates(
    problem: RegressionProblem, prior: StructurePrior
) -> Iterator[Candidate]:
    """Yield the curves that fit a few rows best, if the table has one numeric input.

    Categories may multiply a curve, and the first may change its baseline, location or width.
    """
    if problem.numeric_feature_count != 1 or not problem.likelihood.predicts_target:
        return
    config = problem.config.search.ordinary
    data = problem.build_data(np.arange(min(problem.sample_size, config.curve_row_count)))
    factors = problem.search_factors[: config.max_curve_factor_count]

    def compute_length(curve: _Curve) -> float:
        fit = fit_program(curve.build_program(factors), data, prior)
        return fit.score["description_length"] if fit else math.inf

    for curve in sorted(_generate_curves(problem), key=compute_length)[: config.curve_count]:
        programs = [variant.build_program() for variant in _generate_variants(curve, problem)]
        programs += [curve.build_program(factors, op) for op in (Op.MUL, Op.ADD)[: len(factors)]]
        # The prior is uniform over the shapes, with and without a baseline, and over the variants.
        choice_cost = config.curve_family_cost + math.log(2 * len(_SHAPES) * len(programs))
        for program in programs:
            cost = choice_cost + _compute_constant_cost(program, prior.costs)
            yield Candidate(program, curve_cost=cost)
    if Op.SIN in problem.spec.ops:
        for link, has_trend in product(problem.likelihood.links, (False, True)):
            for expression, choice_cost in _generate_harmonic_curves(
                problem, prior, link, has_trend
            ):
                program = compile_normal_form(normalize(expression))
                cost = config.curve_family_cost + _compute_constant_cost(program, prior.costs)
                yield Candidate(program, curve_cost=cost + choice_cost)


def _generate_harmonic_curves(
    problem: RegressionProblem, prior: StructurePrior, link: Link, has_trend: bool
) -> Iterator[tuple[Expression, float]]:
    """Yield sums of 1, 2, ... sinusoids under `link`, each with the nats of its choices.

    Each frequency is the peak of the residuals' periodogram, among those that have no penalty.
    """
    data, index, config = problem.sample, problem.search_columns[-1], problem.config.search.ordinary
    x, y = _get_curve_rows(problem, index)
    response, rates = link.apply(y)[0], problem.config.scoring.penalties
    max_count = min(data.inputs["unique_count"][index] / rates.min_values_per_period, len(x))
    counts = np.arange(rates.min_period_count, max_count, 1 / config.frequency_oversampling)
    is_allowed = link == Link.IDENTITY or Op.EXP in problem.spec.ops
    if not (is_allowed and len(counts) and np.isfinite(response).all() and np.ptp(x)):
        return
    frequencies = math.tau * counts / np.ptp(x)
    phasors = np.exp(1j * np.outer(frequencies, x))
    basis, selected = [np.ones_like(x), x][: 1 + has_trend], list[float]()
    residuals = response - np.linalg.lstsq(np.transpose(basis), response)[0] @ basis
    frequency_cost, trend_count = math.log(max_count), len(basis)
    sinusoid_cost = frequency_cost + prior.function_costs[Op.ADD] + prior.costs.term
    while len(selected) < config.max_sinusoid_count:
        peak, previous_sum = np.abs(phasors @ residuals).argmax(), residuals @ residuals
        basis += phasors[peak].imag, phasors[peak].real
        coefficients = np.linalg.lstsq(np.transpose(basis), response)[0]
        residuals = response - coefficients @ basis
        if not len(x) / 2 * np.log(previous_sum / (residuals @ residuals)) > 2 * frequency_cost:
            return
        selected.append(float(frequencies[peak]))
        intercept, slope = [*coefficients[:trend_count].tolist(), 0.0][:2]
        total = call(Op.ADD, intercept, call(Op.MUL, slope, Variable(index)))
        for frequency, (a, b) in zip(
            selected, batched(coefficients[trend_count:], 2, strict=True), strict=True
        ):
            angle = call(Op.ADD, call(Op.MUL, frequency, Variable(index)), math.atan2(b, a))
            total = call(Op.ADD, total, call(Op.MUL, math.hypot(a, b), call(Op.SIN, angle)))
        cost = math.log(2 * len(problem.likelihood.links)) + len(selected) * sinusoid_cost
        yield link.build_inverse(total), cost


def _get_curve_rows(problem: RegressionProblem, index: int) -> tuple[Floats, Floats]:
    """Return the column at `index` and the target, on the rows that screen the curves."""
    data, row_count = problem.sample, problem.config.search.ordinary.curve_row_count
    y = (data.fields[RowField.TARGET] / data.quadrature_weights)[data.row_slice]
    return data.columns[index, data.row_slice][:row_count], y[:row_count]


def generate_power_law(
    program: Program, noise: Record, problem: RegressionProblem, prior: StructurePrior
) -> Iterator[Candidate]:
    """Yield a log-linear `program` with simple exponents, if it is a product of such powers."""
    if len(program) == 1:
        fit = fit_program(
            program, problem.sample, prior, noise, build_search_snap_candidates(prior)
        )
        if fit and not fit.nodes["roles"][0, 1 : fit.nodes["slot_count"][0]].any():
            yield Candidate(fit.nodes, fit.noise, curve_cost=fit.score["structure_cost"])


def _compute_constant_cost(program: Program, costs: StructureCosts) -> float:
    """Return the nats for the free constants and the random effects of `program`."""
    factors = program["factor_index"][program["factor_index"] != NO_INDEX].tolist()
    cost = costs.constant * np.sum(program["roles"] >= ParameterRole.FREE)
    cost += costs.repeated_random_effect * (len(factors) - len({*factors}))
    return float(cost + costs.random_effect * len(factors))


def _generate_curves(problem: RegressionProblem) -> Iterator[_Curve]:
    """Yield each shape with and without a baseline, at the best values on a grid."""
    data, index, config = problem.sample, problem.search_columns[0], problem.config.search.ordinary
    x, y = _get_curve_rows(problem, index)
    widths = np.ptp(x) * np.geomspace(*_WIDTH_RANGE, config.curve_grid_size)
    locations = np.linspace(x.min(), x.max(), len(widths))
    between_widths = np.sqrt(widths[1:] * widths[:-1])
    grids = dict(enumerate([locations, widths, between_widths, _EXPONENTS, _RATIOS], 1))
    for shape, needs_nonnegative in _SHAPES:
        ops = {node.op for node in trees.iter_nodes(shape) if isinstance(node, Call)}
        is_allowed = ops & {Op.EXP, Op.DIV} <= {*problem.spec.ops}
        if not is_allowed or (needs_nonnegative and data.inputs["low"][index] < 0):
            continue
        used = trees.list_variables(shape)[1:]
        trials = np.array([*product(*(grids[i] for i in used))])
        values = trees.evaluate(shape, {0: x} | dict(zip(used, trials.T[:, :, None], strict=True)))
        for has_baseline in (False, True):
            best, height, baseline = _fit_heights(values, y, has_baseline)
            leaves = {0: Variable(index)} | dict(zip(used, trials[best].tolist(), strict=True))
            yield _Curve(shape, leaves, height, baseline)


def _fit_heights(curves: Floats, y: Floats, has_baseline: bool) -> tuple[int, float, float]:
    """Return which row of `curves` fits `y` best by least squares, with its height and baseline."""
    means, y_mean = curves.mean(axis=1) * has_baseline, y.mean() * has_baseline
    centered = curves - means[:, None]
    products = centered @ (y - y_mean)
    heights = products / (centered**2).sum(axis=1)
    gains = heights * products * (1 + 1e-9 * (heights > 0))  # of mirrored curves, the upright one
    best = int(np.nan_to_num(gains, posinf=0.0).argmax())
    return best, float(heights[best]), float(y_mean - heights[best] * means[best])


def _generate_variants(curve: _Curve, problem: RegressionProblem) -> Iterator[_Curve]:
    """Yield `curve`, and the same with some constants that vary with the first category."""
    yield curve
    if problem.is_proportion and not curve.baseline:
        yield curve._replace(height=1.0)
    for factor in problem.search_factors[:1]:
        height = _vary_by_level(curve.height, factor)
        if curve.baseline:
            yield curve._replace(height=height)
            yield curve._replace(baseline=_vary_by_level(curve.baseline, factor))
        for index in sorted(curve.leaves.keys() & _SCALED_VARIABLES):
            leaves = curve.leaves | {index: _vary_by_level(curve.leaves[index], factor)}
            yield curve._replace(leaves=leaves)
            yield curve._replace(leaves=leaves, height=height)


def _vary_by_level(mean: Expression, factor: int) -> Parameter:
    assert isinstance(mean, float)
    return Parameter("", mean, factor, kind=ParameterKind.AUXILIARY)
