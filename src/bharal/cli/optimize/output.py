"""The output of an optimization: the printed result, its plot, and the `--log` file."""

import csv
import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from bharal.cli.optimize.formulation import STRICT_VIOLATION, Difference, ProblemFormulation
from bharal.cli.terminal import format_table, print_json, print_lines
from bharal.data.table import Floats
from bharal.errors import InputError, format_count
from bharal.expression.printer import format_number
from bharal.models.result import Result
from bharal.optimize.region import compute_local_bounds
from bharal.optimize.scores import Outcome, ScoreParser
from bharal.optimize.spaces import Integer, Real, Subset
lazy from bharal.io.delimited import write_csv
lazy from bharal.report import plots

_RESIDUAL_NAMES = ("sum of squares",)
_LAST_LOG_COLUMNS = ("violation", "failure")


def restore_names(result: Result, formulation: ProblemFormulation, residuals: bool) -> Result:
    """Return `result` with the user's variable names, objective names and objective signs."""
    if result.x is None:
        return result
    expand = formulation.variables.expand_mixtures
    x = [*map(expand, result.x)] if isinstance(result.x, list) else expand(result.x)
    if residuals:
        return replace(result, x=x, names=_RESIDUAL_NAMES)
    names = formulation.objective_names if len(formulation.objectives) > 1 else result.names
    return replace(result, x=x, fun=formulation.align_signs(result.fun), names=names)


def make_landscape_plot(
    formulation: ProblemFormulation, result: Result, has_program: bool
) -> Callable[[Any], None] | None:
    """Return a function that plots the objective, if it has only one or two numeric variables.

    A program is too expensive to call again, so its past evaluations are plotted instead.
    """
    spaces = formulation.variables.space
    numeric = {name: space for name, space in spaces.items() if isinstance(space, Real | Integer)}
    if not len(spaces) == len(numeric) <= 2 or not isinstance(result.x, dict):
        return None

    def evaluate_feasible(columns: dict[str, Floats]) -> Floats:
        values = formulation.evaluate_objectives(columns)
        values = (values**2).sum(axis=1) if result.names == _RESIDUAL_NAMES else values[:, 0]
        is_infeasible = (formulation.evaluate_inequalities(columns) > 0).any(axis=1)
        return np.where(is_infeasible, np.nan, values)

    def make_grid(name: str, space: Real | Integer) -> Floats:
        low, high = compute_local_bounds(space, result.x[name])
        point_count = 600 if len(spaces) == 1 else 90
        grid = (np.geomspace if space.log else np.linspace)(low, high, point_count)
        return np.unique(grid.round()) if isinstance(space, Integer) else grid

    def draw_landscape(ax: Any) -> None:
        if has_program:
            plots.evaluations(result, ax)
        else:
            grids = {name: make_grid(name, space) for name, space in numeric.items()}
            plots.landscape(evaluate_feasible, grids, result.x, ax)
        for set_scale, space in zip((ax.set_xscale, ax.set_yscale), numeric.values(), strict=False):
            set_scale("log" if space.log else "linear")

    return draw_landscape


def count_failures(result: Result) -> int:
    """Return the number of feasible evaluations in `result.evaluations` that have no score."""
    if not result.evaluations:
        return 0
    *_, scores, violations = result.evaluations.values()
    return int((np.isnan(scores) & (violations == 0)).sum())


def print_result(result: Result, formulation: ProblemFormulation, as_json: bool) -> None:
    """Print the best candidate with its constraint values, or the Pareto set."""
    inequalities, equalities = formulation.all_constraints
    summary = {
        "x": _restore_subsets(result.x, formulation),
        "fun": np.asarray(result.fun).tolist(),
        "scores": [*result.names] or ["value"],
        **{name: getattr(result, name) for name in ("nfev", "success", "message")},
        "failures": count_failures(result),
        "constraints": _label_values(inequalities, result.constraints, "constraint"),
        "equalities": _label_values(equalities, result.equalities, "equality"),
        "tolerances": _label_values(equalities, result.tolerances, "equality"),
        "noisy": result.noisy,
        "fun_error": np.asarray(result.fun_error).tolist(),
    }
    if as_json:
        print_json(summary)
        return
    # Rounded to 12 digits, a solution of x > 3 would be printed as 3.
    is_exact = any(inequality.is_strict for inequality in inequalities)
    if isinstance(result.x, list):
        names = formulation.variables.names
        rows = [[*names, *summary["scores"]]]
        for x, scores, errors in zip(result.x, result.fun, result.fun_error, strict=True):
            cells = [_format_value(x.get(name, ""), is_exact) for name in names]
            rows.append([*cells, *map(_format_score, scores, errors, strict=True)])
        print_lines(*format_table(rows, left_aligned=()))
    elif result.x is not None:
        print_lines(*_format_optimum(result, summary, is_exact))
    has_errors = result.noisy and np.isfinite(result.fun_error).all()
    noise = "The scores are noisy. ± is the standard error of fresh calls. " if has_errors else ""
    cost = format_count(result.nfev, "evaluation")
    cost += f", of which {summary['failures']:,} failed" if summary["failures"] else ""
    print_lines(f"{noise}{result.message} It took {cost}.")


def _restore_subsets(x: Any, formulation: ProblemFormulation) -> Any:
    """Return the candidate or the list of candidates `x`, with each subset as a list."""
    if not isinstance(x, dict):
        return x and [_restore_subsets(candidate, formulation) for candidate in x]
    subsets = (name for name in x if isinstance(formulation.variables.get_space(name), Subset))
    return x | {name: [*map(int, x[name].split(","))] for name in subsets}


def _format_optimum(result: Result, summary: dict[str, Any], is_exact: bool) -> Iterator[str]:
    for name, value in result.x.items():
        yield f"{name} = {_format_value(value, is_exact)}"
    scores, errors = np.ravel(result.fun), np.ravel(result.fun_error)
    for name, score, error in zip(summary["scores"], scores, errors, strict=False):
        yield f"{name} = {_format_score(score, error)}"
    for text, value in summary["constraints"].items():
        if value == STRICT_VIOLATION:
            yield f"{text}: broken, since both sides are equal"
        elif np.isfinite(value):
            is_violated = value > 0 and result.violation > 0
            yield f"{text}: {'broken by' if is_violated else 'met, with slack'} {abs(value):.3g}"
    for text, value in summary["equalities"].items():
        if np.isfinite(value):
            is_violated = abs(value) > summary["tolerances"][text]
            yield f"{text}: {'broken by' if is_violated else 'met, to'} {abs(value):.3g}"


def _label_values(constraints: list[Difference], values: Any, noun: str) -> dict[str, Any]:
    """Key each column of `values` by its constraint's text, or else by `noun` and a number."""
    labels, columns = [constraint.text for constraint in constraints], np.transpose(values).tolist()
    labels += [f"{noun} {number}" for number in range(1, len(columns) - len(labels) + 1)]
    return dict(zip(labels, columns, strict=False))


def _format_score(score: float, error: float) -> str:
    return f"{score:.6g} ± {error:.2g}" if error > 0 else _format_value(score)


def _format_value(value: Any, is_exact: bool = False) -> str:
    if not isinstance(value, float):
        return str(value)
    return format_number(value) if is_exact else f"{value:.12g}"


class EvaluationLog:
    """A callback that appends each evaluation to the CSV file at `path`, which may exist already.

    The columns are the variables, the outputs, the objectives, the violation, and any failure.
    """

    def __init__(
        self, path: Path, formulation: ProblemFormulation, residuals: bool, tolerance: float | None
    ) -> None:
        self._path, self._formulation, self._parser = path, formulation, ScoreParser(residuals)
        self._tolerances: Any = tolerance or 0.0  # one for all, or one per equality of the program
        self._pending: list[dict[str, Any]] = []  # failures wait until a call reveals the outputs
        self._header = self._read_existing_header()

    def update_tolerances(self, result: Result) -> None:
        """Use the current tolerances in `result` for the violations of later rows."""
        skipped_count = len(self._formulation.variable_constraints.equalities)
        self._tolerances = result.tolerances[skipped_count:]

    def __call__(self, candidates: Any, result: Any) -> None:
        formulation, variables = self._formulation, self._formulation.variables
        columns = variables.expand_mixtures(candidates)
        if isinstance(result, Outcome):
            violations = np.abs(result.equalities)
            if np.shape(self._tolerances) in ((), violations.shape):
                violations = np.maximum(violations - self._tolerances, 0)
            scores = self._parser.parse_list([replace(result, equalities=violations)])
            names = result.names
            scalars = {name: value for name, value in result.outputs.items() if not np.ndim(value)}
            columns = {name: [value] for name, value in (scalars | columns).items()}
        else:
            scores = self._parser.parse_batch(result, len(result))
            names = formulation.objective_names
            columns |= {
                name: np.where(variables.is_active(name, columns), columns[name], None)
                for name in columns.keys() & variables.parents
            }
        if "failure" not in columns:
            residuals = self._parser.residuals
            values = scores.values if residuals else formulation.align_signs(scores.values)
            columns |= dict(zip(_RESIDUAL_NAMES if residuals else names, values.T, strict=True))
            columns["violation"] = np.maximum(scores.violations, 0)
        self._pending.append(columns)
        if self._header or "failure" not in columns:
            self.flush()

    def flush(self) -> None:
        """Append the pending rows, after the header if the file is new."""
        for columns in self._pending:
            if is_new := not self._header:
                outputs = (name for name in self._pending[-1] if name not in _LAST_LOG_COLUMNS)
                names = dict.fromkeys([*self._formulation.variables.names, *outputs])
                self._header = [*names, *_LAST_LOG_COLUMNS]
            row_count = len(next(iter(columns.values())))
            empty = [None] * row_count
            cells = {
                name: _to_cells(columns.get(name, columns.get(name.removeprefix("'"), empty)))
                for name in self._header
            }
            write_csv(cells, np.arange(row_count), row_count, text := io.BytesIO())
            try:
                with self._path.open("ab") as file:
                    file.write(text.getvalue() if is_new else text.getvalue().partition(b"\n")[2])
            except OSError as error:
                raise InputError(f"Cannot write {self._path}: {error.strerror}.") from error
        self._pending = []

    close = flush

    def _read_existing_header(self) -> list[str]:
        if not self._path.exists() or not self._path.stat().st_size:
            return []
        with self._path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
            header = next(csv.reader([file.readline(2**16).replace("\0", "")]), [])
        names = self._formulation.variables.names
        objectives = () if self._parser.residuals else self._formulation.objective_names
        has_layout = header[: len(names)] == names and (*header[-2:],) == _LAST_LOG_COLUMNS
        if not has_layout or not {*objectives} <= {name.removeprefix("'") for name in header}:
            raise InputError(
                f"{self._path} is no log of this problem. It was left as it is. Name another file."
            )
        return header


def _to_cells(values: Any) -> Any:
    """Return `values` as an array for `write_csv`, in which each None becomes an empty cell."""
    if isinstance(values, np.ndarray) and values.dtype.kind != "O":
        return values
    if all(value is None for value in values):
        return np.full(len(values), np.nan)
    cells = ["" if value is None else value for value in values]
    return np.array(cells, object if None in [*values] else None)
