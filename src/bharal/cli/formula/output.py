"""The output for a regression formula: the Pareto front, the constants and the scores."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from bharal.cli import formula_description as description
from bharal.cli.derived_quantities import DerivedQuantities, describe_quantities, format_quantities
from bharal.cli.options import OutputOptions
from bharal.cli.terminal import format_table, print_json, print_lines
from bharal.errors import format_count, format_list
from bharal.expression.printer import quote_name
from bharal.gep.classical.algorithm import EvolutionResult
from bharal.gep.classical.regression import Classical
from bharal.models.formula.model import Formula
from bharal.models.metrics import compute_rms
from bharal.runtime.loop import Run, Stop
from bharal.validation.cross_validation import ValidationResult, format_linear_model, score_formula
lazy from bharal.report.contents import render_formula
lazy from bharal.report.page import render_heading, render_paragraph

type Summary = dict[str, Any]  # the `--json` object of one formula

_MAX_FRONT_ROW_COUNT = 6  # evolved formulas to print; `--json` and the saved model have all
_MAX_SCORE_DIFFERENCE = 10.0  # nats behind the best, for a formula larger than the chosen one
_MAX_LISTED_LINE_COUNT = 20  # of outliers
_MAX_BASELINE_LENGTH = 1000  # characters
_EXACT_ERROR_RATIO = 1e-9  # to the target's SD; a smaller error is rounding
_FAILURE_ERROR_RATIO = 1.1  # to the test RMSE of the linear model; above it, validation has failed
_FRONT_FIELDS = "size", "rmse", "loo_error", "score", "behind", "evidence", "origin"
_SCALE_LABELS = {"log": "on the log scale", "asinh": "on the asinh scale"}
_STOP_REASONS = {
    Stop.SOLVED: "a formula fits exactly",
    Stop.EXHAUSTED: "the target or every input is constant",
}


def report_formulas(
    result: ValidationResult,
    runs: list[Run],
    outputs: OutputOptions,
    derived: DerivedQuantities,
    **extra_fields: Any,
) -> None:
    """Print and report the `FormulaSet` of `result`. `runs` has one search run per target."""
    formulas, targets = result.model.formulas, result.dataset.targets
    summaries = [
        _summarize_result(result, formula, run) | derived.summarize(formula)
        for formula, run in zip(formulas, runs, strict=True)
    ]
    is_multi_target = len(formulas) > 1
    if outputs.as_json and is_multi_target:
        overall = result.summarize(result.model, result.run)
        print_json(overall | {"target": targets, "formulas": summaries})
    elif outputs.as_json:
        print_json(summaries[0] | extra_fields)
    else:
        for formula, summary in zip(formulas, summaries, strict=True):
            print_lines(*_format_result(formula, summary, result), *[""] * is_multi_target)
        print_lines(*result.notes)

    def render_sections() -> Iterator[str]:
        for formula, summary in zip(formulas, summaries, strict=True):
            if is_multi_target:
                yield render_heading(f"The formula for {formula.target}")
            yield from _render_result(formula, summary, result)

    title = f"{'Formulas' if is_multi_target else 'A formula'} for {', '.join(targets)}"
    outputs.write_report(title, render_sections)


def _summarize_result(result: ValidationResult, chosen: Formula, run: Run) -> Summary:
    summary: Summary = result.summarize(chosen, run) | {"target": chosen.target}
    summary |= {key: {"train": None, "test": None} for key in ("linear", "fitted_scale")}
    for key, folds in result.folds_by_partition.items():
        scores = score_formula(chosen, folds, result.dataset)
        summary[key], summary["linear"][key], summary["fitted_scale"][key] = scores
    observed = np.asarray(result.dataset.training[chosen.target])
    target_sd = compute_rms(observed - observed.mean())
    front = []
    for formula in chosen.front:
        ratio = formula.rmse / target_sd if target_sd else 0.0
        extra = {"r2": 1 - ratio * ratio, "model": str(formula), "chosen": formula is chosen}
        front.append({name: getattr(formula, name) for name in _FRONT_FIELDS} | extra)
    reasons = _STOP_REASONS if chosen.likelihood else {}  # classical GEP has its own criteria
    message = f"The search stopped because {run.stop and reasons.get(run.stop, run.stop)}."
    summary |= description.summarize_formula(chosen)
    line_numbers = result.dataset.line_numbers
    summary["outlier_lines"] = [int(line_numbers[index]) for index in chosen.outlier_indices]
    errors = [
        scores and float(f"{scores['rmse']:.4g}")
        for scores in (summary["linear"]["test"], summary["test"])
    ]
    has_lost = summary["test"] and errors[0] < errors[1] > _EXACT_ERROR_RATIO * target_sd
    summary["better_linear_model"] = (
        format_linear_model(chosen, result.dataset) if has_lost else None
    )
    return summary | {"noise": chosen.noise, "front": front, "message": message}


def _describe_outliers(summary: Summary) -> list[str]:
    if not (lines := summary["outlier_lines"]):
        return []
    listed = format_list(map(str, lines), _MAX_LISTED_LINE_COUNT)
    return [f"Left out as outliers: line{'s' * (len(lines) > 1)} {listed}."]


def _describe_better_baseline(summary: Summary, label: str) -> list[str]:
    if not (text := summary["better_linear_model"]):
        return []
    linear, formula = summary["linear"]["test"]["rmse"], summary["test"]["rmse"]
    if len(text) > _MAX_BASELINE_LENGTH:
        text = f"{text[:_MAX_BASELINE_LENGTH].rpartition(' ')[0]} ... (--json has all of it)"
    return [
        f"The linear model predicts the {label} rows better, with an RMSE of {linear:.4g} against "
        f"{formula:.4g}:",
        f"  {quote_name(summary['target'])} = {text}",
    ]


def _list_validation_failures(summary: Summary, result: ValidationResult) -> Iterator[str]:
    """Yield a sentence for each way in which the formula failed on rows that it had not seen."""
    if not (scores := summary["test"]):
        if result.is_cross_validated:
            yield f"The formula is not validated. {result.notes[0]}"
        return
    prefix, linear_rmse = (
        f"Validation failed: on the {result.label} rows",
        summary["linear"]["test"]["rmse"],
    )
    if scores["r2"] <= 0 < scores["rmse"]:
        yield f"{prefix}, the formula does no better than their mean (R² = {scores['r2']:.3g})."
    if summary["better_linear_model"] and scores["rmse"] > _FAILURE_ERROR_RATIO * linear_rmse:
        yield (
            f"{prefix}, a linear model does better, with an RMSE of {linear_rmse:.4g} against "
            f"{scores['rmse']:.4g}."
        )
    if scores["undefined"]:
        yield f"{prefix}, {scores['undefined']:,} of the predictions were not finite."


def _render_result(formula: Formula, summary: Summary, result: ValidationResult) -> Iterator[str]:
    data, notes = result.dataset, _describe_better_baseline(summary, result.label)
    notes += description.compare_user_formulas(formula)
    notes += [*_describe_outliers(summary), summary["message"], *result.notes]
    for failure in _list_validation_failures(summary, result):
        yield render_paragraph(failure, "warning")
    if result.is_cross_validated:
        linear = summary["linear"] | {"test": None, "cross_validated": summary["linear"]["test"]}
        summary = summary | {"test": None, "cross_validated": summary["test"], "linear": linear}
    tables = {"train": data.training} | ({"test": data.held_out} if data.held_out.rows else {})

    def get_auxiliary(kind: str) -> dict[str, Any]:
        return {key: data.get_auxiliary(kind, formula.target, tables[key]) for key in tables}

    sizes = get_auxiliary("trials" if "trials" in data.auxiliary else "exposure")
    sigma, quantities = get_auxiliary("sigma"), [*format_quantities(summary)]
    yield from render_formula(formula, summary, tables, notes, sizes, sigma, quantities)


def _format_result(formula: Formula, summary: Summary, result: ValidationResult) -> Iterator[str]:
    qualifier = ", for each unit of exposure" * ("exposure" in result.dataset.auxiliary)
    qualifier += ", as a proportion of the trials" * ("trials" in result.dataset.auxiliary)
    yield from _format_front(formula)
    yield from ("", f"Chosen (*), with size {formula.size}{qualifier}:")
    yield f"  {quote_name(formula.target)} = {formula}"
    yield from description.describe_lookups(formula)
    details = description.describe_constants(formula)
    details += [f"Noise: {formula.noise}."] if formula.noise else []
    details += _describe_outliers(summary)
    details += description.describe_singularities(formula)
    comparisons = description.compare_user_formulas(formula)
    comparisons += formula.tie.lines() if formula.tie else []
    for paragraph in filter(None, [details, describe_quantities(summary), comparisons]):
        yield from ("", *paragraph)
    yield from ("", *format_table(_build_score_table(summary, result.label), (0, 1)), "")
    if undefined_count := summary["test"] and summary["test"]["undefined"]:
        yield (
            f"The scores leave out {format_count(undefined_count, f'{result.label} row')}, beyond "
            "the ranges of the other rows, where the formula fitted to those was not finite."
        )
    yield from _describe_better_baseline(summary, result.label)
    yield summary["message"]


def _format_front(chosen: Formula) -> Iterator[str]:
    """Yield a table of the user's guesses and of the other formulas with the best scores."""
    ranked = sorted(chosen.front, key=lambda formula: (formula is not chosen, formula.behind or 0))
    best_ids = [
        id(formula)
        for formula in ranked
        if formula.origin != "guess"
        and (formula.size <= chosen.size or (formula.behind or 0) < _MAX_SCORE_DIFFERENCE)
    ][:_MAX_FRONT_ROW_COUNT]
    has_mixed_origins = len({formula.origin for formula in chosen.front}) > 1
    rows, texts = [["", "size", "RMSE", "leave-one-out", "score", "evidence"]], ["formula"]
    for formula in chosen.front:
        if formula.origin == "guess" or formula.score is None or id(formula) in best_ids:
            row = ["*" * (formula is chosen), str(formula.size), f"{formula.rmse:.4g}"]
            row.append("" if formula.loo_error is None else f"{formula.loo_error:.4g}")
            row.append("" if formula.score is None else f"{formula.score:.1f}")
            rows.append([*row, _format_probability(formula.evidence)])
            shows_origin = has_mixed_origins and formula.origin != "search"
            texts.append(f"{formula}  ({formula.origin})" if shows_origin else str(formula))
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    yield from format_table([*zip(*columns, texts, strict=True)], left_aligned=[len(columns)])


def _format_probability(probability: float | None) -> str:
    """Return a percentage, but never 0% or 100%, which would claim certainty."""
    if probability is None:
        return ""
    return (
        "<1%" if probability < 0.005 else ">99%" if probability >= 0.995 else f"{probability:.0%}"
    )


def _build_score_table(summary: Summary, test_label: str) -> list[list[str]]:
    def format_scores(scores: dict[str, Any]) -> list[str]:
        return [f"{scores['r2']:.4f}", f"{scores['rmse']:.4g}", f"{scores['mae']:.4g}"]

    rows = [["", "", "R²", "RMSE", "MAE"]]
    for partition, label in (("train", "training"), ("test", test_label)):
        if scores := summary[partition]:
            size = format_count(scores["rows"], f"{label} row")
            rows.append([size, "formula", *format_scores(scores)])
            if scaled := summary["fitted_scale"][partition]:
                scale_label = _SCALE_LABELS.get(scaled["scale"], "by its deviance")
                rows.append(["", f"  {scale_label}", *format_scores(scaled)])
            rows.append(["", "linear model", *format_scores(summary["linear"][partition])])
    return rows


def summarize_evolution(
    algorithm: Classical, evolution: EvolutionResult, model: Formula
) -> dict[str, Any]:
    """Return the settings and the best chromosome of `evolution`, as a paper would report them."""
    program, language = evolution.program, evolution.program.language
    settings = vars(algorithm) | {
        "rates": vars(algorithm.rates.resolved(language)),
        "functions": [function.symbol for function in language.functions],
        "gene_length": language.gene_length,
    }
    input_names = (column.name for column in model.schema.inputs)
    return {
        "settings": settings,
        "terminals": dict(zip(language.terminals, input_names, strict=True)),
        "generations_run": evolution.generations,
        "fitness": evolution.fitness,
        "karva": str(program),
        "constants": program.constants,
        "trees": program.draw(),
    }


def format_evolution(summary: dict[str, Any]) -> Iterator[str]:
    """Yield the lines of text for a `summary` from `summarize_evolution`."""
    settings = dict(summary["settings"])
    rates = {f"{name} rate": f"{rate:.3g}" for name, rate in settings.pop("rates").items()}
    for name, value in (settings | rates | summary["terminals"]).items():
        yield f"{name.replace('_', ' '):<26}{' '.join(value) if isinstance(value, list) else value}"
    yield ""
    yield f"Fitness {summary['fitness']:.6g} after {summary['generations_run']} generations, from:"
    yield summary["karva"]
    for number, constants in enumerate(summary["constants"], 1):
        if constants:
            yield f"constants of gene {number}: {' '.join(f'{value:.7g}' for value in constants)}"
    yield from ("", *summary["trees"].split("\n"), "")


@contextmanager
def open_log(path: Path | None) -> Iterator[Callable[[Formula], None] | None]:
    """Yield a function that appends a formula to `path` as a JSON line, or None without a path."""
    if path is None:
        yield None
        return
    start_time = time.perf_counter()

    def write_entry(formula: Formula) -> None:
        entry = {"seconds": round(time.perf_counter() - start_time, 3), "target": formula.target}
        entry |= {"formula": str(formula), "size": formula.size}
        entry |= {"rmse": formula.rmse, "score": formula.score}
        print(json.dumps(entry), file=file, flush=True)

    with path.open("a", encoding="utf-8") as file:
        yield write_entry
