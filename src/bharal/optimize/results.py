"""The `Result` of a study, and the reasons why it may not be a success."""

import math
from typing import Any

import numpy as np

from bharal.errors import format_list
from bharal.models.result import Result
from bharal.optimize.scores import UNKNOWN_KEY
from bharal.optimize.study import Study
from bharal.optimize.trials import TrialRows, build_evaluation_table, find_front_indices
from bharal.runtime.loop import Progress, Stop

_EQUALITY_HINT = "If they stand for an equality, state that as one. "


def build_result(study: Study, stop: str | None, history: list[Any], has_table: bool) -> Result:
    """Return the result of `study` so far. With `has_table`, it holds every evaluation."""
    trials, noise, genome = study.trials, study.context.noise, study.genome
    nfev = trials.evaluation_count
    if not trials.row_count:
        return Result(None, math.nan, nfev, False, "Nothing was scored.", history)
    rows, error = _select_answer(study)
    values, violations, constraints, equalities, _ = rows.scores
    tolerances = study.context.tolerances.compute_equality_tolerances(equalities.shape[1])
    message = failure = _describe_failure(study, rows, stop)
    if noise.is_present and not noise.estimate:
        message += "The objective is noisy and x was not scored again, so fun may be a lucky draw. "
    fields = genome.decode(rows.genes), values, constraints, equalities, error
    if trials.objective_count <= 1 or violations[0] > 0 or rows.sort_keys[0, 0] == UNKNOWN_KEY:
        fields = tuple(field[0] for field in fields)
    x, fun, constraints, equalities, error = fields
    if trials.objective_count <= 1:
        fun, error = fun.item(), error.item()
    constraints, equalities = study.name_constraints(rows.genes, [constraints, equalities])
    if violations[0] > 0:
        message += _list_broken_names(study, rows, constraints, tolerances)
    message += f"Stopped because {stop}." if stop else "Still running."
    is_recent = (
        trials.improved_at > (1 - study.context.config.budget.improving_fraction) * trials.row_count
    )
    is_discrete = not genome.real_count and not noise.is_present and trials.objective_count == 1
    if is_discrete and is_recent and stop in (Stop.EVALUATIONS, Stop.TIME, Stop.REJECTIONS):
        message += " The search was still improving, so a larger budget may find a better x."
    return Result(
        x,
        fun,
        nfev,
        not failure,
        message,
        history,
        max(float(violations[0]), 0.0),
        build_evaluation_table(genome, trials.get_stored_rows()) if has_table else None,
        study.names,
        constraints,
        equalities,
        error,
        noise.is_present,
        tolerances,
    )


def get_best_value(study: Study) -> float:
    """Return the best feasible value of the first objective in `study`, or else NaN."""
    if estimate := study.context.noise.estimate:
        index = estimate.sort_keys[:, 0].argmin()
        is_feasible = estimate.scores.violations[index] <= 0
        return estimate.scores.values.item(index, 0) if is_feasible else math.nan
    return study.trials.best_value


def measure_progress(study: Study) -> Progress:
    """Return an entry of the history for the current state of `study`."""
    budget, spent = study.context.budget, study.trials.evaluation_count
    seconds, fraction = budget.get_elapsed_seconds(), budget.compute_used_fraction(spent)
    return Progress(spent, seconds, fraction, get_best_value(study), None)


def _select_answer(study: Study) -> tuple[TrialRows, np.ndarray]:
    """Return the best row or the Pareto set, in new arrays, and each value's standard error."""
    noise = study.context.noise
    if noise.estimate and noise.standard_errors is not None:
        front = find_front_indices(noise.estimate.sort_keys)
        return noise.estimate.take(front), noise.standard_errors[front]
    rows = study.trials.get_optimal_rows()
    # One end of a front may be infinite, while the rest of it is valid.
    is_valid = np.isfinite(rows.scores.values).all(axis=1)
    is_valid &= ~study.region.find_diverged_rows(study.genome, rows.genes)
    rows = rows.take(np.flatnonzero(is_valid | ~is_valid.any()))
    return rows, np.full(rows.scores.values.shape, math.nan if noise.is_present else 0.0)


def _list_broken_names(study: Study, rows: TrialRows, constraints: Any, tolerances: Any) -> str:
    misses = np.abs(rows.scores.equalities[0]) - tolerances
    tables = constraints, study.name_constraints(rows.genes, [np.empty(0), misses])[1]
    items = (item for table in tables if isinstance(table, dict) for item in table.items())
    names = [str(name) for name, values in items if name is not None and (values > 0).any()]
    return f"It breaks {format_list(dict.fromkeys(names))}. " if names else ""


def _describe_failure(study: Study, rows: TrialRows, stop: str | None) -> str:
    context, violation = study.context, rows.scores.violations[0]
    if rows.sort_keys[0, 0] == UNKNOWN_KEY:
        return "Every score was NaN, or failed. "
    if violation > 0 and context.noise.estimate:
        return f"Scored again, x breaks the constraints by {violation:.3g}. "
    if violation > 0:
        hint = _EQUALITY_HINT if study.interior.has_tiny_violation.any() else ""
        if rows.scores.equalities.size and context.tolerances.absolute is None:
            hint += "To allow a larger miss of an equality, set tolerance. "
        return f"No candidate met the constraints; x breaks them least, by {violation:.3g}. {hint}"
    if not np.isfinite(values := rows.scores.values[0]).all():
        if (study.trials.sign * values == math.inf).any():
            return "No feasible candidate had a finite score. "
        return "The objective is unbounded: its value at x is infinite. "
    if study.region.find_diverged_rows(study.genome, rows.genes).any():
        return "x diverged towards an infinite bound, so there may be no finite optimum. "
    if context.target is not None:
        return "" if stop == Stop.SOLVED else f"The target of {context.target} was not reached. "
    if study.interior.is_missing:
        return f"The constraints leave no room around x, so it may be no optimum. {_EQUALITY_HINT}"
    # In a discrete space, most neighbors of a good candidate may be infeasible.
    has_given_up = stop == Stop.REJECTIONS and study.genome.real_count > 0
    return "The search gave up, so x may be far from the optimum. " * has_given_up
