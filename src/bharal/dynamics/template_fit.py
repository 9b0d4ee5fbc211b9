"""Fitting templates by simulation alone, from many starting values.

Nothing measured says how large a hidden state is, or a constant beside it. So each start solves for
magnitudes at which the terms of every sum are comparable, the arguments of functions are near 1,
and each state changes within the span of a run. Those conditions are linear in the logarithms.
"""

import math
from dataclasses import replace

import numpy as np

from bharal.data.table import Floats
from bharal.dynamics.estimation import SystemEstimator, SystemFit, add_couplings
from bharal.dynamics.shooting import list_system_parameters
from bharal.dynamics.templates import SystemTemplates
from bharal.errors import InputError
from bharal.expression import tree as trees
from bharal.expression.normal_form import POWER_EXPONENTS
from bharal.expression.primitives import Op
from bharal.expression.simplifier import build_sum
from bharal.expression.tree import Call, Expression, Parameter, ParameterKind, Variable, call
from bharal.models.metrics import compute_rms


class MagnitudeBalance:
    """The conditions on the log magnitudes of `unknowns`: constants' names and variables' indices.

    `magnitudes` has the known ones, and a weak default for any unknown, by the same keys. A log
    magnitude is a linear form: a vector over the unknowns, and then a constant.
    """

    def __init__(self, unknowns: list[str | int], magnitudes: dict[str | int, float]) -> None:
        self._unknowns, self._magnitudes = unknowns, magnitudes
        self._basis = np.eye(len(unknowns) + 1)
        self._balances: list[Floats] = []  # forms that should be 0
        self._log_frequencies: list[Floats] = []  # of each state

    def add_rate(self, state: int, rate: Expression) -> None:
        """Add the conditions of `rate`, which is that of `state`."""
        if rate != 0:
            self._log_frequencies.append(self._convert(rate) - self._convert(Variable(state)))

    def _convert(self, node: Expression) -> Floats:
        match node:
            case Variable(key) | Parameter(key) if key in self._unknowns:
                return self._basis[self._unknowns.index(key)]
            case Variable(key) | Parameter(key):
                return self._convert(self._magnitudes[key])
            case Call(Op.ADD | Op.SUB | Op.MIN | Op.MAX, (0.0, other) | (other, 0.0)):
                return self._convert(other)
            case Call(Op.ADD | Op.SUB | Op.MIN | Op.MAX, (left, right)):
                forms = self._convert(left), self._convert(right)
                self._balances.append(forms[0] - forms[1])
                return (forms[0] + forms[1]) / 2
            case Call(Op.MUL | Op.DIV as op, (left, right)):
                return self._convert(left) + (1 if op == Op.MUL else -1) * self._convert(right)
            case Call(Op.POW, (base, float(exponent))):
                return exponent * self._convert(base)
            case Call(Op.POW, (base, exponent)):
                self._balances.append(self._convert(exponent))
                return self._convert(base)
            case Call(op, (argument,)) if op in (Op.NEG, Op.ABS, *POWER_EXPONENTS):
                return POWER_EXPONENTS.get(op, 1.0) * self._convert(argument)
            case Call(_, arguments):
                self._balances += [*map(self._convert, arguments)]
                return 0 * self._basis[-1]
        assert isinstance(node, float)
        return math.log(abs(node) or 1.0) * self._basis[-1]

    def draw_magnitudes(
        self, rng: np.random.Generator, frequency: float, spread: float, default_weight: float
    ) -> dict[str | int, float]:
        """Return magnitudes at which states change at `frequency`, up to a log SD of `spread`."""
        forms = [*self._balances, *(x - self._convert(frequency) for x in self._log_frequencies)]
        forms = [form + rng.normal(0, spread) * self._basis[-1] for form in forms]
        for index, key in enumerate(self._unknowns):
            default = self._convert(self._magnitudes.get(key, 1.0))
            weight = default_weight if key in self._magnitudes else default_weight**2
            forms.append(weight * (self._basis[index] - default))
        matrix = np.reshape(forms, (-1, len(self._basis)))
        logs = np.linalg.lstsq(matrix[:, :-1], -matrix[:, -1])[0]
        return dict(zip(self._unknowns, np.exp(logs).tolist(), strict=True))


def fit_templates(
    estimator: SystemEstimator, templates: SystemTemplates, initial: SystemFit, seed: int | None
) -> SystemFit:
    """Return the best free-run fit of `templates.rates`. Any other state gets a linear rate."""
    sample, config, rng = estimator.sample, estimator.config, np.random.default_rng(seed)
    rates = [
        templates.rates[state] if state in templates.rates else _build_linear_rate(estimator, state)
        for state in range(len(sample.state_names))
    ]
    uncoupled = {
        index: state.name
        for index, state in enumerate(sample.hidden, len(sample.series.states))
        if state.anchor is None
    }
    balance = _build_balance(estimator, rates, initial.path, uncoupled, templates)
    runs, best = sample.series.iterate_runs(), None
    duration = float(np.median([np.ptp(sample.series.times[run]) for run in runs]))
    max_work = estimator.work + config.template_work
    for attempt in range(config.template_start_count):
        if best and (estimator.work > max_work or estimator.budget.is_out_of_time()):
            break
        frequency = math.exp(rng.uniform(*np.log(config.template_frequencies))) / duration
        spread = config.template_start_spread, config.default_magnitude_weight
        values = balance.draw_magnitudes(rng, frequency, *spread)
        for name, value in templates.starts.items():  # exact in the first attempt of each kind
            values[name] = value * rng.lognormal(0, config.user_start_spread * (attempt > 1))
        for name, limits in templates.limits.items():
            if name in values and name not in templates.starts:
                values[name] = _move_within_limits(values[name], limits, rng)
        path = initial.path.copy()
        for index, name in uncoupled.items():
            path[:, index] = values.get(name) or values[index]
        start = replace(
            initial, rates=tuple(_set_values(rate, values) for rate in rates), path=path
        )
        # Process noise finds oscillations from afar, but lets a hidden state shrink into a noise
        # source. So every other attempt has none, and begins with a simulation.
        if attempt % 2 == 0 and np.isfinite(simulated := estimator.simulate(start, path)).all():
            noise = start.noise.with_ratios(config.deterministic_ratios[-1])
            start = replace(start, path=simulated, noise=noise)
        fit = estimator.fit_deterministic(start.rates, start)
        if fit and (not best or fit.nll < best.nll - config.min_gain):
            best = fit
    if best and templates.varies_by_run:
        run_count = len(sample.run_labels)
        best = estimator.fit_deterministic([_split_by_run(x, run_count) for x in best.rates], best)
    if not best:
        raise InputError(
            "The templates could not be simulated from any starting values of their constants. "
            "Check that they are finite on the rows, or give `starts`."
        )
    return best


def _build_linear_rate(estimator: SystemEstimator, state: int) -> Expression:
    """Return a rate that decays, and that each other variable raises."""
    terms = []
    for index in range(len(estimator.sample.variable_names)):
        coefficient = Parameter(f"#{state}.{index}", math.nan, kind=ParameterKind.GENERATED)
        term = call(Op.MUL, coefficient, Variable(index))
        terms.append(call(Op.NEG, term) if index == state else term)
    return build_sum(terms)


def _build_balance(
    estimator: SystemEstimator,
    rates: list[Expression],
    path: Floats,
    uncoupled: dict[int, str],
    templates: SystemTemplates,
) -> MagnitudeBalance:
    sample, starts = estimator.sample, templates.starts
    columns = [*np.c_[path, sample.series.forcing].T] * (sample.lag_count + 1)
    magnitudes: dict[str | int, float] = {i: compute_rms(x) or 1.0 for i, x in enumerate(columns)}
    magnitudes |= starts.items()
    for index, name in uncoupled.items():
        magnitudes[index] = starts.get(name) or magnitudes[sample.sources[index]]
    unknowns: list[str | int] = [index for index, name in uncoupled.items() if not starts.get(name)]
    unknowns += [p.name for p in list_system_parameters(rates) if p.name not in starts]
    balance = MagnitudeBalance(unknowns, magnitudes)
    for state, rate in enumerate(add_couplings(rates, sample)):
        balance.add_rate(state, rate)
    return balance


def _move_within_limits(
    magnitude: float, limits: tuple[float, float], rng: np.random.Generator
) -> float:
    low, high = limits
    for value in (magnitude, -magnitude):
        if low < value < high:
            return value
    if math.isfinite(high - low):
        return rng.uniform(low, high)
    return low + magnitude if math.isfinite(low) else high - magnitude


def _set_values(rate: Expression, values: dict[str | int, float]) -> Expression:
    return trees.replace_parameters(rate, lambda p: p._replace(value=values[p.name]))


def _split_by_run(rate: Expression, run_count: int) -> Expression:
    """Return `rate`, with the pooled value for each run of a constant that varies by run."""
    return trees.replace_parameters(
        rate, lambda p: p if p.by is None else p._replace(levels=(p.value,) * run_count)
    )
