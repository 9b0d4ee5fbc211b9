"""The output of `bharal dynamics`: the equations, and the scores of their simulations."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bharal.cli.dynamics.time_series import SeriesSplit
from bharal.cli.options import OutputOptions
from bharal.cli.terminal import format_table, print_json, print_lines
from bharal.data.series import Series
from bharal.dynamics.api import DynamicsResult
from bharal.errors import format_count
from bharal.expression.printer import quote_name
from bharal.models.display import format_constants
from bharal.models.dynamics.model import System
from bharal.models.metrics import (
    FORECAST_HORIZON,
    choose_start_row_count,
    compute_simulation_scores,
)
lazy from bharal.report.contents import render_system

_LABELS = {"system": "these equations", "linear": "a linear system", "constant": "no change"}
_ERROR_KEYS = "rmse", "rmse_ahead"


def report_system(result: DynamicsResult, split: SeriesSplit, outputs: OutputOptions) -> None:
    """Score `result.system` on the held-out or else the training rows, then save and print it."""
    system = result.system
    models = {"system": system} | ({"linear": result.linear} if result.linear else {})
    lags = max(model.lags for model in models.values())
    partitions = {"training": system.series(split.training)}
    if split.held_out.rows and (test := _select_runs(system.series(split.held_out), lags)):
        partitions["held-out"] = test
    partition, series = [*partitions.items()][-1]
    if has_hidden := any(model.hidden for model in models.values()):
        lags = choose_start_row_count(series) - 1
    scores = {
        key: compute_simulation_scores(model, series, lags, has_hidden)
        for key, model in models.items()
    }
    scores["constant"] = compute_simulation_scores(None, series, lags, has_hidden)
    system = replace(system, doubts=(*system.doubts, *_check_baseline(system, scores, partition)))
    outputs.save_model(system)

    constants: dict[str, str] = {}
    for rate in system.rates.values():
        constants |= format_constants(rate.estimates) if rate.estimates else {}
    table, notes = _build_score_table(scores), [*_list_notes(system, split, partition, lags + 1)]
    if outputs.as_json:
        summary = _summarize_system(system) | {
            "rows": split.training.rows + split.held_out.rows,
            "train": scores if partition == "training" else None,
            "test": None if partition == "training" else scores,
            "evaluations": result.run.evaluations,
            "stopped": result.run.stop and result.run.stop.name.lower(),
        }
        print_json(summary)
    else:
        print_lines(*system.lines(), "")
        if system.doubts:
            print_lines(*(f"Take care: {diagnostic}" for diagnostic in system.doubts), "")
        print_lines(*format_table(table, (0, 1)), "")
        if constants:
            print_lines(*system.lines(symbolic=True))
            rows = [[f"  {name}", text] for name, text in constants.items()]
            print_lines(*format_table(rows, (0, 1)), "")
        print_lines(*notes)
    title = f"The dynamics of {', '.join(system.measured_states)}"
    outputs.write_report(title, lambda: render_system(system, partitions, table, constants, notes))


def _select_runs(series: Series, lags: int) -> Series | None:
    """Return the runs that are long enough to simulate and have a value of every state, if any."""
    runs = [
        np.arange(run.start, run.stop)
        for run in series.iterate_runs()
        if run.stop - run.start > lags + 1 and not np.isnan(series.values[run]).all(axis=0).any()
    ]
    return series.select_runs(runs) if runs else None


def _check_baseline(system: System, scores: dict[str, Any], partition: str) -> Iterator[str]:
    """Yield a diagnostic if a constant predicts some state at least as well as `system`."""
    fitted, constant = scores["system"], scores["constant"]
    names = ", ".join(
        quote_name(state)
        for state in system.measured_states
        if all(fitted[state][key] >= constant[state][key] > 0 for key in _ERROR_KEYS)
    )
    if names and not any(diagnostic.startswith("No equation") for diagnostic in system.doubts):
        yield f"On the {partition} rows, the equations do no better than a constant for {names}."


def _build_score_table(scores: dict[str, Any]) -> list[list[str]]:
    rows = [["state", "simulated by", "R²", "RMSE", f"RMSE, {FORECAST_HORIZON} rows ahead"]]
    for state in scores["system"]:
        for model, by_state in scores.items():
            errors = (_format_error(by_state[state][key]) for key in _ERROR_KEYS)
            r2 = _format_r2(by_state[state]["r2"])
            rows.append([state if model == "system" else "", _LABELS[model], r2, *errors])
    return rows


def _format_error(error: float) -> str:
    return "-" if math.isnan(error) else "blows up" if math.isinf(error) else f"{error:.3g}"


def _format_r2(r2: float) -> str:
    return "-" if not math.isfinite(r2) else "under -9" if r2 < -9 else f"{r2:.3f}"


def _list_notes(
    system: System, split: SeriesSplit, partition: str, start_row_count: int
) -> Iterator[str]:
    if partition == "training":
        yield "No rows were held out for the scores, so they are those of the training rows."
    else:
        row_count = split.held_out.rows
        yield f"The scores are those of {row_count:,} held-out rows ({split.description})."
        yield "The search never saw them. --holdout 0 fits all the rows."
    if system.hidden:
        rows = format_count(start_row_count, "row")
        yield f"The start of each simulation is estimated from {rows} that the scores leave out."
    else:
        yield "Each simulation starts from one measured row, with that row's noise."
    if compartments := [name for name in system.hidden if name not in system.derivatives]:
        yield f"Not measured: {', '.join(map(quote_name, compartments))}."
    for state, noise in system.noise.items():
        yield f"The noise in {quote_name(state)} is {noise}."


def _summarize_system(system: System) -> dict[str, Any]:
    return {
        "model": "\n".join(system.lines()),
        "rates": {state: str(rate) for state, rate in system.rates.items()},
        "size": system.size,
        "time": system.time,
        "states": system.states,
        "hidden_states": system.hidden,
        "inputs": [*system.inputs],
        "discrete": system.discrete,
        "lags": system.lags,
        "constants": {
            constant.name: {"value": constant.value, "error": constant.error}
            for rate in system.rates.values()
            for constant in (rate.estimates.constants if rate.estimates else ())
        },
        "noise": system.noise,
        "doubts": [*system.doubts],
    }
