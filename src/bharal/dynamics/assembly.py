"""From fitted rates to the `System` that the user gets."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from bharal.data.schema import Feature, Schema
from bharal.data.table import Table, find_name
from bharal.dynamics import diagnostics
from bharal.dynamics.estimation import SystemFit, add_couplings
from bharal.dynamics.finalization import RoundedSystem
from bharal.dynamics.options import DynamicsOptions
from bharal.dynamics.sample import SeriesSample
from bharal.dynamics.selection import StepwiseSelection
from bharal.expression import tree as trees
from bharal.expression.printer import quote_name
from bharal.expression.tree import Expression, Variable
from bharal.models.dynamics.model import System, format_derivative, format_lag_name
from bharal.models.formula.estimates import Estimates
from bharal.models.formula.model import Formula


def assemble_system(
    selection: StepwiseSelection,
    fit: SystemFit,
    rounded: RoundedSystem,
    table: Table,
    options: DynamicsOptions,
) -> System:
    """Return the system `rounded`, with the estimates, noise and warnings of its `fit`."""
    sample, estimates = selection.estimator.sample, rounded.estimates
    system = _build_system(rounded.rates, fit, sample, table, options)
    untrimmed = _build_system(rounded.rates, fit, sample, table, options, trim_lags=False).rates
    noise_sds = (fit.noise.total_sds * sample.noise_reduction)[sample.sources].tolist()
    rates = {
        state: replace(rate, rmse=rmse, estimates=_select_estimates(estimates, rate.form))
        for (state, rate), rmse in zip(system.rates.items(), noise_sds, strict=True)
    }
    noise = diagnostics.describe_noise(selection.estimator, fit)
    doubts = diagnostics.generate_diagnostics(
        selection, fit, [*untrimmed.values()], estimates.constants
    )
    system = replace(
        system,
        rates=rates,
        run_constants=rounded.run_constants,
        estimates=estimates,
        noise=dict(zip(sample.series.states, noise, strict=True)),
        doubts=tuple(doubts),
    )
    return replace(system, shared=tuple(map(system.substitute_constants, rounded.shared)))


def assemble_baseline(
    selection: StepwiseSelection, table: Table, options: DynamicsOptions
) -> System:
    """Return the best system of `selection`, with unrounded constants and no estimates."""
    fit, sample = selection.best.fit, selection.estimator.sample
    rates = [
        trees.replace_parameters(x, lambda p: p.value) for x in add_couplings(fit.rates, sample)
    ]
    return _build_system(rates, fit, sample, table, options)


def _select_estimates(estimates: Estimates, rate: Expression) -> Estimates:
    """Return the part of `estimates` that is for the constants of `rate`."""
    indices = [
        index
        for parameter in trees.list_parameters(rate)
        for index, constant in enumerate(estimates.constants)
        if constant.name.partition("[")[0] == parameter.name
    ]
    constants = tuple(estimates.constants[index] for index in indices)
    unrounded = {constant.name: estimates.unrounded[constant.name] for constant in constants}
    block = estimates.covariance[np.ix_(indices, indices)]
    return Estimates(constants, block, np.arange(len(indices)), unrounded)


def _name_states(
    rates: Sequence[Expression], sample: SeriesSample, options: DynamicsOptions
) -> tuple[list[str], list[str]]:
    """Return the states' names, and the left sides of their equations.

    A hidden state that the search added is named as a derivative if it is its anchor's whole rate.
    """
    names, time = sample.state_names, sample.series.time
    derivatives = [(name, 0) for name in names]  # each state as a derivative of some order
    for index, hidden in enumerate(sample.hidden, len(sample.series.states)):
        if hidden.anchor is None or options.templates or rates[hidden.anchor] != Variable(index):
            continue
        base, order = derivatives[hidden.anchor]
        name = format_derivative(base, time, order + 1, "_")
        if name not in (*names, *sample.series.inputs, time, options.group):
            names[index], derivatives[index] = name, (base, order + 1)
    if sample.time_step:
        return names, [f"next {quote_name(name)}" for name in names]
    return names, [
        format_derivative(quote_name(x), quote_name(time), n + 1) for x, n in derivatives
    ]


def _build_system(
    rates: Sequence[Expression],
    fit: SystemFit,
    sample: SeriesSample,
    table: Table,
    options: DynamicsOptions,
    trim_lags: bool = True,
) -> System:
    """Return the model with `rates`. With `trim_lags`, it has only the lags that they use."""
    series, columns = sample.series, [*sample.series.states, *sample.series.inputs]
    schema = Schema.from_table(table.select([series.time] * (series.time not in columns) + columns))
    (names, targets), measured_count = _name_states(rates, sample, options), len(series.states)
    paths = dict(zip(names[measured_count:], fit.path.T[measured_count:], strict=True))
    features = [*schema.features[-len(columns) :]]
    features[measured_count:measured_count] = [
        Feature(name, None, float(path.min()), float(path.max())) for name, path in paths.items()
    ]
    last_variable = max((i for rate in rates for i in trees.list_variables(rate)), default=0)
    lag_count = last_variable // len(features) if trim_lags else sample.lag_count
    lags = range(lag_count + 1)
    variables = Schema(
        tuple(x._replace(name=format_lag_name(x.name, lag)) for lag in lags for x in features)
    )
    formulas = (
        Formula(rate, variables, target, 0.0) for rate, target in zip(rates, targets, strict=True)
    )
    return System(
        dict(zip(names, formulas, strict=True)),
        schema,
        series.time,
        series.inputs,
        group=options.group and find_name(options.group, table.columns),
        step=sample.time_step,
        lags=lag_count,
        held=tuple(compress(series.inputs, sample.is_held)),
        hidden={name: float(np.median(path[series.bounds[:-1]])) for name, path in paths.items()},
    )
