"""The model that the dynamics search returns: a system of differential or difference equations."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from bharal.data import series as time_series
from bharal.data.schema import Feature, Schema
from bharal.data.series import Series, interpolate_input
from bharal.data.table import Floats, match_name
from bharal.errors import InputError, make_unknown_name_error
from bharal.expression import tree as trees
from bharal.expression.printer import format_number, format_with_names, quote_level, quote_name
from bharal.expression.tree import Call, Expression, Variable, count_nodes, list_variables
from bharal.models import display, storage
from bharal.models.dynamics.initial_state import START_ROW_COUNT, estimate_initial_state
from bharal.models.dynamics.simulation import integrate_rates, iterate_map
from bharal.models.formula.estimates import Estimates
from bharal.models.formula.model import Formula
lazy from bharal import export

MAX_LAG_COUNT = 24

_MAX_STEP_COUNT = 10_000_000  # of discrete time, in one simulation
_STORED_FIELDS = (
    "time",
    "inputs",
    "group",
    "step",
    "lags",
    "held",
    "noise",
    "doubts",
    "hidden",
    "run_constants",
)


def format_lag_name(name: str, lag: int) -> str:
    """Return the variable name for the value of the column `name`, `lag` steps earlier."""
    return f"{name}_lag{lag}" if lag else name


def format_derivative(name: str, time: str, order: int, separator: str = "/") -> str:
    """Return text such as `dx/dt` or `d2x/dt2`. With `separator="_"`, it is a state's name."""
    power = str(order) if order > 1 else ""
    return f"d{power}{name}{separator}d{time}{power}"


@dataclass(frozen=True, repr=False)
class System:
    """Differential or difference equations for some states. It simulates exactly what it prints."""

    rates: dict[str, Formula]  # by state: its derivative, or its next value in discrete time
    schema: Schema  # the time, the measured states and the inputs
    time: str
    inputs: tuple[str, ...] = ()
    _: KW_ONLY
    group: str | None = None
    step: float | None = None  # of discrete time
    lags: int = 0  # the number of earlier steps that the rates use
    held: tuple[str, ...] = ()  # the inputs that are piecewise constant between rows
    shared: tuple[Expression, ...] = ()  # the terms common to several rates
    hidden: dict[str, float] = field(default_factory=dict)  # the last states, with typical starts
    # By name and then by run: the constants that vary by run. `rates` have their typical values.
    run_constants: dict[str, dict[str, float]] = field(default_factory=dict)
    estimates: Estimates | None = field(default=None, compare=False)  # of all rates together
    noise: dict[str, str] = field(default_factory=dict, compare=False)  # by measured state
    doubts: tuple[str, ...] = field(default=(), compare=False)  # diagnostic warnings

    @property
    def states(self) -> list[str]:
        """The states' names, in the order of a simulation's columns."""
        return [*self.rates]

    @property
    def measured_states(self) -> list[str]:
        """The names of the states that are columns, which come first in `states`."""
        return [state for state in self.rates if state not in self.hidden]

    @property
    def derivatives(self) -> dict[str, tuple[str, int]]:
        """For each hidden state with a name such as `dx_dt`: the state `x`, and the order."""
        states, found = self.states, dict[str, tuple[str, int]]()
        for state, rate in self.rates.items():
            base, order = found.get(state, (state, 0))
            name = format_derivative(base, self.time, order + 1, "_")
            if name in self.hidden and rate.form == Variable(states.index(name)):
                found[name] = base, order + 1
        return found

    @property
    def discrete(self) -> bool:
        """Whether the rates are next values, and not derivatives."""
        return self.step is not None

    @property
    def variables(self) -> list[str]:
        """The names of the rates' variables: the states and inputs, at each lag in turn."""
        return [feature.name for feature in next(iter(self.rates.values())).schema.features]

    @property
    def features(self) -> list[Feature]:
        """The columns that a simulation needs."""
        return [*self.schema.features]

    @property
    def size(self) -> int:
        """The total node count of the printed equations."""
        return sum(count_nodes(tree) for _, tree in self._list_printed_equations()[0])

    def substitute_constants(self, form: Expression) -> Expression:
        """Return `form` with literals for constants, but variables for `run_constants`."""
        indices = {name: i for i, name in enumerate(self.run_constants, len(self.variables))}
        tree = trees.replace_parameters(
            form, lambda p: Variable(indices[p.name]) if p.name in indices else p.value
        )
        return trees.normalize_signs(tree)

    def equations(self) -> tuple[list[tuple[str, Expression]], list[str]]:
        """Return both sides of each rate and then of each shared term, and the variables' names.

        The names are `variables`, then those of `run_constants`, and then the shared terms'.
        """
        names = [*self.variables, *self.run_constants]
        candidates = (f"r{n}" for n in range(1, len(names) + len(self.shared) + 2))
        term_names = [x for x in candidates if x not in (*names, self.time)][: len(self.shared)]

        def replace_shared(node: Expression) -> Expression:
            if node in self.shared:
                return Variable(len(names) + self.shared.index(node))
            if isinstance(node, Call):
                return Call(node.op, tuple(map(replace_shared, node.args)))
            return node

        rates = (self.substitute_constants(rate.form) for rate in self.rates.values())
        equations = [
            (x.target, replace_shared(tree))
            for x, tree in zip(self.rates.values(), rates, strict=True)
        ]
        return [*equations, *zip(term_names, self.shared, strict=True)], names + term_names

    def is_definition(self, state: str) -> bool:
        """Return whether the rate of `state` only names its derivative, and so is not printed."""
        base, order = self.derivatives.get(state, (state, 0))
        return (base, order + 1) in self.derivatives.values()

    def _list_printed_equations(self) -> tuple[list[tuple[str, Expression]], dict[str, str]]:
        """Return `equations` without the definitions, and each variable's printed name by name."""
        equations, names = self.equations()
        time, printed = quote_name(self.time), {name: quote_name(name) for name in names}
        for name, (base, order) in self.derivatives.items():
            printed[name] = f"({format_derivative(quote_name(base), time, order)})"
        printed |= {name: f"{name}[{quote_name(self.group or '')}]" for name in self.run_constants}
        is_printed = [not self.is_definition(x) for x in self.rates] + [True] * len(self.shared)
        return [*compress(equations, is_printed)], printed

    def lines(self, symbolic: bool = False) -> list[str]:
        """Return the printed equations. With `symbolic`, they have the constants' names."""
        equations, names = self._list_printed_equations()
        if symbolic:
            rates = (rate for state, rate in self.rates.items() if not self.is_definition(state))
            return [f"{rate.target} = {self._format_form(rate.form, names)}" for rate in rates]
        lines = [f"{left} = {format_with_names(x, [*names.values()])}" for left, x in equations]
        rate_count = len(lines) - len(self.shared)
        for name, values in self.run_constants.items():
            cases = (f"{format_number(x)} for {quote_level(run)}" for run, x in values.items())
            lines.append(f"{names[name]} = {', '.join(cases)}")
        terms = [f"{'  and' if i else 'where'} {x}" for i, x in enumerate(lines[rate_count:])]
        return lines[:rate_count] + terms

    def _format_form(self, form: Expression, printed_names: Mapping[str, str]) -> str:
        constants = [parameter.name for parameter in trees.list_parameters(form)]
        names = [*self.variables, *constants]
        tree = trees.replace_parameters(
            form, lambda p: Variable(len(self.variables) + constants.index(p.name))
        )
        return format_with_names(tree, [printed_names.get(name, name) for name in names])

    def __str__(self) -> str:
        return "\n".join([*self.lines(), *(f"# {warning}" for warning in self.doubts)])

    def __repr__(self) -> str:
        return f"System({'; '.join(self.lines())})"

    def simulate(
        self, start: Mapping[str, Any], times: Any, inputs: Mapping[str, Any] | None = None
    ) -> Floats:
        """Return a row for each of `times` and a column for each state, from `start` at the first.

        `inputs` has a number, a value for each time, or a function of the time, for each input.
        With lags, `start` has earlier values too, such as `x_lag1`. A hidden state or a constant of
        `run_constants` has its typical value unless `start` has one. Rows after a blow-up are NaN.
        """
        times = time_series.as_times(times, "times")
        if times.ndim != 1 or not len(times) or not np.isfinite(times).all():
            raise InputError("times must be a list of one or more finite numbers or dates.")
        if (np.diff(times) <= 0).any():
            raise InputError("times must rise from each to the next.")
        inputs = {self.time: lambda t: t, **(inputs or {})}
        for name in inputs.keys() - {self.time, *self.inputs}:
            raise make_unknown_name_error("input", name, self.inputs)
        used = {index for rate in self.rates.values() for index in list_variables(rate.form)}
        column_count = len(self.rates) + len(self.inputs)
        used_columns = {index % column_count for index in used}
        functions = [
            self._make_input(name, inputs.get(name, None if i in used_columns else 0.0), times)
            for i, name in enumerate(self.inputs, len(self.rates))
        ]
        if not isinstance(start, Mapping) and not hasattr(start, "keys"):
            raise InputError(f"start must be a dict with a value for each of {self.states}.")
        constants = {x: _read_initial_value(start, x) for x in self.run_constants if x in start}
        start = self.hidden | dict(start)
        start |= {n: f(times[0]) for n, f in zip(self.inputs, functions, strict=True)}
        history = [
            _read_initial_value(start, name) if i < len(self.rates) or i in used else 0.0
            for i, name in enumerate(self.variables)
        ]
        initial = np.reshape(history, (-1, column_count))[::-1]
        return self._simulate_run(initial, times, functions, constants)

    def _make_input(self, name: str, value: Any, times: Floats) -> Any:
        """Return the input `name` as a function of the time."""
        if callable(value):
            return value
        try:
            values = np.broadcast_to(np.asarray(value, np.float64), times.shape)
        except TypeError, ValueError:
            values = np.array([np.nan])
        if np.isnan(values).all() or np.isinf(values).any():
            raise InputError(
                f"Give the input {name!r} in `inputs`: a number, one for each of the {len(times)} "
                "times, or a function of the time."
            )
        return interpolate_input(times, values, name in self.held or not np.ptp(values))

    def _simulate_run(
        self, history: Floats, times: Floats, inputs: Sequence[Any], constants: Mapping[str, float]
    ) -> Floats:
        """Simulate from `history`: the states and inputs on any earlier steps, and at the start."""
        state_count = len(self.rates)
        rates = [
            trees.replace_parameters(rate.form, lambda p: constants.get(p.name, p.value))
            for rate in self.rates.values()
        ]
        if self.step is None:
            step_functions = (f for f in inputs if hasattr(f, "c") and not f.c[:-1].any())
            jumps = np.concatenate([[], *(function.x for function in step_functions)])
            initial = history[-1, :state_count]
            return integrate_rates(rates, initial, times, inputs, jumps, self._scales)
        steps = np.r_[0, np.cumsum(time_series.count_steps(np.diff(times), self.step, self.time))]
        if steps[-1] > _MAX_STEP_COUNT:
            raise InputError(
                f"times span {steps[-1]:,} steps; a simulation has up to {_MAX_STEP_COUNT:,}."
            )
        grid = np.interp(np.arange(1, steps[-1] + 1), steps, times)
        forcing = np.reshape([[*map(f, grid)] for f in inputs], (len(inputs), len(grid))).T
        forcing = np.r_[history[:, state_count:], forcing]
        return iterate_map(rates, history[:, :state_count], forcing)[self.lags + steps]

    @property
    def _scales(self) -> Floats:
        """Each state's largest magnitude in the training runs."""
        features = next(iter(self.rates.values())).schema.features[: len(self.rates)]
        return np.array([max(abs(state.low), abs(state.high)) or 1.0 for state in features])

    def series(self, table: Any) -> Series:
        """Return the runs in `table`. Without the `group` column, it is one run."""
        table = time_series.as_time_series_table(table, self.time, self.group)
        group = self.group and match_name(self.group, table.columns)
        series = time_series.read_series(table, self.time, group, self.measured_states, self.inputs)
        return series.resample_to_steps(self.step) if self.step else series

    def follow(self, series: Series, bridge: bool = False) -> Floats:
        """Simulate each run of `series` from its first complete row. Earlier rows are NaN.

        With `bridge`, a missing state in a run's first row is filled from the later rows. With
        hidden states, each run begins at its first row, and its first 50 rows give its start.
        """
        path = np.full((len(series.times), len(self.rates)), np.nan)
        for label, run in zip(series.labels, series.iterate_runs(), strict=True):
            times, values = series.times[run], series.values[run]
            columns = zip(self.inputs, series.forcing[run].T, strict=True)
            inputs = [interpolate_input(times, x, name in self.held) for name, x in columns]
            constants = {name: x[label] for name, x in self.run_constants.items() if label in x}
            if self.hidden:
                start = 0
                states = self._estimate_start(times, values, inputs, constants, label)[None]
            else:
                values = time_series.interpolate_missing(times, values) if bridge else values
                start = self._find_start_row(values, label)
                states = values[start - self.lags : start + 1]
            initial = slice(start - self.lags, start + 1)
            history = np.column_stack([states, *(f(times[initial]) for f in inputs)])
            path[run][initial] = states
            path[run][start:] = self._simulate_run(history, times[start:], inputs, constants)
        return path

    def _find_start_row(self, values: Floats, label: str) -> int:
        """Return the first row of a run that has every state, as do the `lags` rows before it."""
        is_complete = ~np.isnan(values).any(axis=1)
        can_start = np.convolve(is_complete, np.ones(self.lags + 1))[: len(values)] > self.lags
        if not can_start.any():
            rows = f"{self.lags + 1} rows in a row" if self.lags else "a row"
            raise InputError(
                f"A simulation starts from {rows} with a value for every state "
                f"({', '.join(self.states)}), but there is none"
                f"{time_series.format_run_suffix(label)}."
            )
        return int(can_start.argmax())

    def _estimate_start(
        self,
        times: Floats,
        values: Floats,
        inputs: Sequence[Any],
        constants: Mapping[str, float],
        label: str,
    ) -> Floats:
        """Return every state on the first row of a run, whose measured states have `values`."""
        values, measured = values[:START_ROW_COUNT], self.measured_states
        for state in compress(measured, np.isnan(values).all(axis=0)):
            raise InputError(
                f"A run's start is estimated from its first {START_ROW_COUNT} rows, but {state!r} "
                f"has no value there{time_series.format_run_suffix(label)}."
            )

        def simulate_rows(start: Floats, row_count: int) -> Floats:
            return self._simulate_run(start[None], times[:row_count], inputs, constants)

        first_values = time_series.interpolate_missing(times[: len(values)], values)[0]
        guess = np.r_[first_values, [*self.hidden.values()]]
        noise_sds = np.array([self.rates[state].rmse for state in measured])
        return estimate_initial_state(simulate_rows, values, guess, self._scales, noise_sds)

    def predict(self, X: Any) -> Floats:
        """Simulate each run of `X` from its start, and return `states` on each row of `X`.

        The start is the first row that has every state. With hidden states, it is estimated from
        the measured ones in the run's first 50 rows. Later values are never used, and may be NaN.
        """
        series = self.series(X)
        order = np.argsort(series.rows)[np.count_nonzero(series.rows < 0) :]
        return self.follow(series)[order]

    def export(self, language: str) -> str:
        """Return source text in `language`: python, c, matlab, r or latex."""
        return export.export_model(self, "system", language)

    def typeset(self) -> str:
        """Return the equations in MathML."""
        equations, printed = self._list_printed_equations()
        names = [name if text == quote_name(name) else text for name, text in printed.items()]
        return "".join(display.render_equation(tree, names, left) for left, tree in equations)

    def _repr_latex_(self) -> str:
        return f"${self.export('xelatex').strip()}$"

    def save(self, path: storage.PathLike) -> None:
        """Write the system to a JSON file at `path`, which `bharal.load` reads."""
        body = {name: getattr(self, name) for name in _STORED_FIELDS} | {
            "variables": storage.serialize_schema(next(iter(self.rates.values())).schema),
            "rates": [[state, rate.to_document()] for state, rate in self.rates.items()],
            "shared": [*map(storage.to_prefix, self.shared)],
            "estimates": self.estimates and self.estimates.to_document(),
        }
        storage.write_document(path, "system", self.schema, body)

    @classmethod
    def from_document(cls, document: storage.Document) -> System:
        """Read the `document` that `save` wrote."""
        variables = storage.require_type(document["variables"], dict)
        noise = storage.require_type(document["noise"], dict)
        rates = {
            storage.require_type(state, str): Formula.from_document(variables | entry)
            for state, entry in document["rates"]
        }
        # Older files have no hidden states, constants by run, or joint estimates.
        by_run = storage.require_type(document.get("run_constants", {}), dict)
        run_constants = {name: _read_numbers(values) for name, values in by_run.items()}
        estimates = document.get("estimates")
        rate_schema = storage.read_schema(variables)
        term_schema = Schema((*rate_schema.features, *map(Feature, run_constants)))
        step, group = document["step"], document["group"]
        system = cls(
            rates,
            storage.read_schema(document),
            storage.require_type(document["time"], str),
            storage.read_strings(document["inputs"]),
            group=None if group is None else storage.require_type(group, str),
            step=None if step is None else storage.read_number(step),
            lags=storage.read_index(document["lags"], MAX_LAG_COUNT + 1 if step else 1),
            held=storage.read_strings(document["held"]),
            shared=tuple(storage.from_prefix(term, term_schema) for term in document["shared"]),
            hidden=_read_numbers(document.get("hidden", {})),
            run_constants=run_constants,
            estimates=None if estimates is None else Estimates.from_document(estimates),
            noise={state: storage.require_type(text, str) for state, text in noise.items()},
            doubts=storage.read_strings(document["doubts"]),
        )
        if step is not None and step <= 0:
            raise ValueError(f"step must be positive, but is {step}")
        names = [*rates, *system.inputs]
        lag_names = [format_lag_name(name, lag) for lag in range(system.lags + 1) for name in names]
        columns = [feature.name for feature in system.schema.features]
        measured = system.measured_states
        expected_columns = [system.time] * (system.time not in names) + measured + [*system.inputs]
        if system.states != [*measured, *system.hidden] or (system.hidden and system.discrete):
            raise ValueError("the hidden states must be the last states, in continuous time")
        constants = {p.name for rate in rates.values() for p in trees.list_parameters(rate.form)}
        if not run_constants.keys() <= constants - {*names}:
            raise ValueError("run_constants must name constants of the rates")
        if not measured or system.variables != lag_names or columns != expected_columns:
            raise ValueError("the rates do not match the columns")
        return system


def _read_initial_value(start: Mapping[str, Any], name: str) -> float:
    with suppress(KeyError, TypeError, ValueError):
        if np.isfinite(value := float(start[name])):
            return value
    raise InputError(f"start needs a finite number for {name!r}, but has {start.get(name)!r}.")


def _read_numbers(value: object) -> dict[str, float]:
    return {key: storage.read_number(x) for key, x in storage.require_type(value, dict).items()}
