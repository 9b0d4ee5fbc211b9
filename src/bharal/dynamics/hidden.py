"""The hidden states that may be added to a system.

Each is a new term of its anchor's rate, and starts from the anchor's smoothed values `x`:

| Coupling | Start | Typical of |
|---|---|---|
| `dx/dt = h` | the derivative | mechanics and circuits, which are of second order |
| `dx/dt = x*h` | the relative growth rate | populations and epidemics |
| `dx/dt = h - k*x` | the inflow, with `k` from the linear model's poles | compartments and tanks |
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from bharal.data.table import Floats
from bharal.dynamics.candidates import get_structure_key
from bharal.dynamics.estimation import SystemFit
from bharal.dynamics.library import make_monomial
from bharal.dynamics.problem import SystemProblem
from bharal.dynamics.sample import HiddenState, SeriesSample
from bharal.expression import tree as trees
from bharal.expression.simplifier import expand_terms
from bharal.expression.tree import Expression, Variable


def list_anchors(problem: SystemProblem, fit: SystemFit) -> list[int]:
    """Return the states that may get a hidden state, the worst fitted first."""
    sample, is_misfit = problem.sample, problem.estimator.find_misfit_states(fit)
    sources, measured_count = sample.sources, len(sample.series.states)
    is_smooth = [*(sample.state_sds > 0), *(len(state.coupling) == 1 for state in sample.hidden)]
    states = [i for i in range(len(sources)) if is_smooth[i] and i not in sample.couplings]
    errors = fit.noise.sds[1] / np.where(is_smooth[:measured_count], sample.state_sds, np.inf)
    states.sort(key=lambda state: (not is_misfit[sources[state]], -errors[sources[state]]))
    misfit_count = sum(is_misfit[sources[state]] for state in states)
    return states[: min(max(misfit_count, 1), problem.config.max_anchor_count)]


def has_growth_rate(problem: SystemProblem, state: int) -> bool:
    """Return whether `state` is measured and positive, and no input may add to it."""
    series = problem.sample.series
    if state >= len(series.states) or series.inputs:
        return False
    return bool(np.nanmin(series.values[:, state]) > 0 and problem.initial.path[:, state].min() > 0)


def list_decay_rates(second_order: SystemProblem) -> list[float]:
    """Return the decay rates of the linear model's two modes, for the newest hidden state."""
    anchor, fit = second_order.sample.hidden[-1].anchor, second_order.linear_fit
    if not fit or anchor is None or anchor >= len(second_order.sample.series.states):
        return []
    terms = expand_terms(fit.rates[-1])
    damping, stiffness = (-terms.get(make_monomial([i]), 0.0) for i in (len(fit.rates) - 1, anchor))
    roots: Floats = np.roots([1.0, -damping, stiffness])
    return sorted({float(root.real) for root in roots if root.real > abs(root.imag)})


def add_hidden_state(
    problem: SystemProblem, fit: SystemFit, anchor: int, is_relative: bool, decay_rate: float = 0.0
) -> SystemProblem:
    """Return `problem` with one more hidden state. States but `anchor` start from `fit`."""
    sample, index = problem.sample, len(problem.sample.state_names)
    coupling = make_monomial([anchor, index] if is_relative else [index])
    name = next(_generate_unused_names(sample, problem.options.group))
    unit = None
    if problem.options.units is not None:
        units = problem.options.get_units(sample.series, {x.name: x.unit for x in sample.hidden})
        numerator = "1" if is_relative else units[sample.state_names[anchor]]
        unit = f"({numerator})/({units[sample.series.time]})"
    state = HiddenState(name, sample.sources[anchor], anchor, coupling, unit, decay_rate)
    extended = problem.with_sample(
        replace(sample, hidden=(*sample.hidden, state)), problem.smoothed
    )

    def shift_inputs(rate: Expression) -> Expression:
        return trees.replace_variables(rate, lambda i: Variable(i + (i >= index)))

    for other in (other for other in range(index) if other != anchor):
        rate, candidates = shift_inputs(fit.rates[other]), extended.candidates[other]
        user_cost = problem.candidates[other].user_costs.get(get_structure_key(fit.rates[other]))
        if user_cost is None:
            candidates.add_expression(rate)
        else:
            candidates.add_user_expression(rate, user_cost)
        extended.inherited[other] = rate if user_cost is None else candidates.expressions[-1]
    return extended


def _generate_unused_names(sample: SeriesSample, group: str | None) -> Iterator[str]:
    used = {*sample.variable_names, sample.series.time, group}
    return (f"h{number}" for number in count(1) if f"h{number}" not in used)
