"""The user's templates, read together: their hidden states, and their constants' options."""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from bharal.data.series import Series
from bharal.data.table import match_name
from bharal.dynamics.options import MAX_STATE_COUNT, DynamicsOptions
from bharal.dynamics.sample import HiddenState
from bharal.errors import InputError, make_unknown_name_error
from bharal.expression import parser
from bharal.expression import tree as trees
from bharal.expression.tree import Expression, Variable
from bharal.formula.regression import parse_bounds, parse_function_set
from bharal.models.dynamics.model import format_lag_name

MAX_RUN_COUNT = 100  # with a constant for each run

_PLACEHOLDER_CALL = re.compile(rf"\b{parser.PLACEHOLDER_NAME}\s*\(")


@dataclass(frozen=True)
class SystemTemplates:
    """A template is fitted on the weak form if possible, and otherwise by simulation alone."""

    hidden: tuple[HiddenState, ...] = ()
    texts: Mapping[str, str] = field(default_factory=dict)  # for the weak form, by state name
    rates: Mapping[int, Expression] = field(default_factory=dict)  # the others, by state index
    starts: Mapping[str, float] = field(default_factory=dict)  # by constant or hidden state
    limits: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # by constant

    @property
    def varies_by_run(self) -> bool:
        """Whether some constant has a value for each run."""
        return _has_run_constant(self.rates.values())

    @property
    def needs_simulation(self) -> bool:
        """Whether only a simulation can give starting values to `rates` or to the hidden states."""
        has_constant = any(map(trees.list_parameters, self.rates.values()))
        return has_constant or any(state.anchor is None for state in self.hidden)

    def build_formula_options(self, state: str, guesses: object) -> dict[str, Any]:
        """Return the template of `state`, and the options for its constants and for `guesses`."""
        text, hidden_names = self.texts.get(state), {hidden.name for hidden in self.hidden}
        names = _list_words(text, guesses) - hidden_names
        starts, limits = (
            {name: value for name, value in option.items() if name in names} or None
            for option in (self.starts, self.limits)
        )
        return {"template": text, "starts": starts, "limits": limits}


def _has_run_constant(rates: Collection[Expression]) -> bool:
    return any(p.by is not None for rate in rates for p in trees.list_parameters(rate))


def _list_words(*texts: object) -> set[str]:
    return {word for text in texts if text for word in re.findall(r"[^\W\d]\w*", str(text))}


def read_templates(options: DynamicsOptions, series: Series, lag_count: int) -> SystemTemplates:
    """Parse and validate the `templates`, `starts` and `limits` of `options`."""
    texts = {
        match_name(str(key), series.states) or str(key): str(text)
        for key, text in (options.templates or {}).items()
        if text is not None
    }
    hidden_names = [name for name in texts if name not in series.states]
    states = [*series.states, *hidden_names]
    _check_hidden_names(hidden_names, texts, options, series)
    starts, limits = _read_constant_options(options, texts, series)
    columns, lags = [*states, *series.inputs], range(lag_count + 1)
    variables = [format_lag_name(name, lag) for lag in lags for name in columns]
    factors = {options.group: 0} if options.group else {}
    definitions, rates = parse_function_set(options.functions)[1], {}
    for name, text in texts.items():
        if not options.group and "[" in re.sub("`[^`]*`", "", text):
            raise InputError(
                f"The template for {name!r} has a constant for each run, so name the column of "
                "runs as the group."
            )
        if not _PLACEHOLDER_CALL.search(text):
            rate = parser.parse_parametric(text, variables, factors, definitions)
            max_size = parser.MAX_DEFINITION_NODE_COUNT
            rates[states.index(name)] = parser.require_size_limit(rate, max_size, "The template")
    _require_consistent_constants(rates.values(), series)
    hidden = _build_hidden_states(states, len(series.states), rates)
    anchors = {state.anchor: 0.0 for state in hidden if state.anchor is not None}
    rates |= anchors
    constant_free = {i: rate for i, rate in rates.items() if not trees.list_parameters(rate)}
    if len(anchors) == len(hidden) and not _has_run_constant(rates.values()):
        rates = constant_free
    else:
        for name in (name for name in texts if states.index(name) not in rates):
            raise InputError(
                f"The template for {name!r} has an unknown part f(...), which cannot be combined "
                "with constants for each run, or with a hidden state that is not the derivative "
                "of another. Write that part out."
            )
    texts = {name: text for name, text in texts.items() if states.index(name) not in rates}
    return SystemTemplates(hidden, texts, rates, starts, limits)


def _check_hidden_names(
    names: list[str], texts: Mapping[str, str], options: DynamicsOptions, series: Series
) -> None:
    used = _list_words(*(text for name, text in texts.items() if name in series.states))
    for name in names:
        if name in (series.time, options.group, *series.inputs):
            raise InputError(f"Column {name!r} is not a state, so it cannot have a template.")
        if not name.isidentifier() or not used & {*names}:
            raise InputError(
                f"{make_unknown_name_error('column', name, series.states)} For a hidden state, "
                "choose a plain name, and use it in the template of a measured state."
            )
    if names and options.discrete:
        raise InputError(
            f"{make_unknown_name_error('column', names[0], series.states)} Discrete time has "
            "lags in place of hidden states."
        )
    if len(series.states) + len(names) > MAX_STATE_COUNT:
        raise InputError(f"A system has up to {MAX_STATE_COUNT} states, with the hidden ones.")
    if texts and options.hidden_states not in (None, len(names)):
        raise InputError(
            f"hidden_states={options.hidden_states}, but the templates name {len(names)}. Give a "
            "template for each hidden state, or drop hidden_states."
        )


def _read_constant_options(
    options: DynamicsOptions, texts: Mapping[str, str], series: Series
) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """Return `starts` and `limits`. A hidden state may have a start, but no limits."""
    words = _list_words(*texts.values(), *(options.guesses or {}).values())
    words -= {*series.states, *series.inputs, *parser.BUILT_IN_FUNCTIONS, options.group}
    constants, starts, limits = sorted(words - {*texts}), dict[str, float](), {}
    for name in (*(options.limits or ()), *(x for x in options.starts or () if x not in texts)):
        if not constants:
            raise InputError("starts and limits are for the constants of templates. Give one.")
        if name not in constants:
            raise make_unknown_name_error("constant in the templates named", name, constants)
    for name, bounds in (options.limits or {}).items():
        limits[name] = parse_bounds(f"The limits of {name!r}", bounds)
    for name, value in (options.starts or {}).items():
        low, high = limits.get(name, (-math.inf, math.inf))
        if name in series.states:
            raise InputError(f"{name!r} is measured, so its start is its first row. Drop it.")
        if not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
            raise InputError(
                f"The start of {name!r} must be a number from {low:g} to {high:g}, "
                f"but is {value!r}."
            )
        starts[name] = float(value)
    return starts, limits


def _require_consistent_constants(rates: Collection[Expression], series: Series) -> None:
    factors: dict[str, int | None] = {}
    for parameter in (p for rate in rates for p in trees.list_parameters(rate)):
        if factors.setdefault(parameter.name, parameter.by) != parameter.by:
            raise InputError(
                f"The constant {parameter.name!r} must vary by run in every template, or in none."
            )
    if _has_run_constant(rates) and len(series.labels) > MAX_RUN_COUNT:
        raise InputError(
            f"A constant for each run allows up to {MAX_RUN_COUNT} runs, but there are "
            f"{len(series.labels):,}. Fit fewer at a time."
        )


def _build_hidden_states(
    states: list[str], measured_count: int, rates: Mapping[int, Expression]
) -> tuple[HiddenState, ...]:
    """A hidden state that is the whole rate of a state with known values is its derivative."""
    hidden, sources = [], {state: state for state in range(measured_count)}
    for index in range(measured_count, len(states)):
        variable = Variable(index)
        anchor = next((state for state in sources if rates.get(state) == variable), None)
        if anchor is None:
            users = (
                i for i in range(measured_count) if index in trees.list_variables(rates.get(i, 0.0))
            )
            hidden.append(HiddenState(states[index], next(users, 0)))
        else:
            sources[index] = sources[anchor]
            hidden.append(HiddenState(states[index], sources[anchor], anchor, ((variable, 1.0),)))
    return tuple(hidden)
