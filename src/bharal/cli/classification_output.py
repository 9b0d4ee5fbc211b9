"""The output for a classifier: the model, its scores and its confusion matrix."""

import math
import shlex
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np

from bharal.cli import formula_description as description
from bharal.cli.derived_quantities import DerivedQuantities, describe_quantities, format_quantities
from bharal.cli.options import OutputOptions
from bharal.cli.terminal import format_table, print_json, print_lines
from bharal.errors import format_count
from bharal.models.metrics import LIFT_FRACTION
from bharal.models.rules.model import RuleList
from bharal.validation.cross_validation import ValidationResult, count_classes, score_classifier
lazy from bharal.report.contents import render_classifier, render_quantities


def report_classifier(
    result: ValidationResult, outputs: OutputOptions, derived: DerivedQuantities | None = None
) -> None:
    """Print `result.model` with its scores and those of the best constant, and write its report."""
    model, target, class_counts = result.model, result.dataset.target, count_classes(result)
    summary, labels = score_classifier(result, class_counts)
    formulas = () if isinstance(model, RuleList) else model.formulas
    if formulas:
        summary["formulas"] = [
            {"target": item.target, "model": str(item), **description.summarize_formula(item)}
            | (derived or DerivedQuantities()).summarize(item)
            for item in formulas
        ]
    table = _build_score_table(summary, result.label)
    notes = _list_notes(model, summary, class_counts)
    if outputs.as_json:
        print_json(summary)
    else:
        _print_model(model, formulas, summary.get("formulas", []))
        majority = f"The majority class is {summary['majority_class']}."
        print_lines("", f"Predicts {target}, with size {model.size}. {majority}")
        print_lines(*format_table(table), *notes, "")
        partition = result.label if summary["test"] else "training"
        print_lines(f"Confusion table of the {partition} rows:")
        confusion = _build_confusion_table(summary["test"] or summary["train"])
        print_lines(*format_table(confusion), "", *result.notes)
    title = f"{'Formulas' if formulas else 'Rules'} for {target}"
    notes += result.notes

    def render_sections() -> Iterator[str]:
        yield from render_classifier(model, summary, table, labels, notes)
        for entry in summary.get("formulas", ()):
            yield render_quantities([*format_quantities(entry)], f"from the {entry['target']}")

    outputs.write_report(title, render_sections)


def _print_model(model: Any, formulas: tuple[Any, ...], summaries: list[Any]) -> None:
    for line, formula in zip_longest(model.lines(), formulas):
        print_lines(line, *(description.describe_lookups(formula) if formula else ()))
    for formula, summary in zip(formulas, summaries, strict=True):
        lines = description.describe_constants(formula) + describe_quantities(summary)
        lines += description.describe_singularities(formula)
        lines += description.compare_user_formulas(formula)
        lines += formula.tie.lines() if len(formulas) == 1 and formula.tie else []
        if lines:
            print_lines("", *[f"The {formula.target}:"] * (len(formulas) > 1), *lines)


def _format_score(value: float, spec: str) -> str:
    return "-" if np.isnan(value) else format(value, spec)


def _build_score_table(summary: dict[str, Any], test_label: str) -> list[list[str]]:
    columns = [("accuracy", "accuracy", ".1%"), ("majority", "majority_accuracy", ".1%")]
    if summary["class_weights"]:
        constant = f"always {summary['best_constant']}"
        columns += [("cost per row", "cost", "#.3g"), (constant, "constant_cost", "#.3g")]
    columns += [("AUC", "auc", ".3f"), ("lift", "lift", ".1f")]
    rows = [["", *(heading for heading, _, _ in columns)]]
    for partition, label in (("train", "training"), ("test", test_label)):
        if scores := summary[partition]:
            cells = (_format_score(scores[key], spec) for _, key, spec in columns)
            rows.append([format_count(scores["rows"], f"{label} row"), *cells])
    return rows


def _build_confusion_table(scores: dict[str, Any]) -> list[list[str]]:
    rows = [["actual \\ predicted", *scores["classes"], "precision", "recall"]]
    for (label, rates), counts in zip(scores["classes"].items(), scores["confusion"], strict=True):
        percentages = (_format_score(rates[key], ".1%") for key in ("precision", "recall"))
        rows.append([label, *map(str, counts), *percentages])
    return rows


def _list_notes(model: Any, summary: dict[str, Any], class_counts: dict[Any, int]) -> list[str]:
    """Return notes that explain the scores, and advice on classes that are never predicted."""
    notes = [
        f"Lift compares the rate of {summary['rare_class']} in the {LIFT_FRACTION:.0%} of rows "
        "most at risk of it with its rate in all."
    ]
    if weights := summary["class_weights"]:
        costs = ", ".join(f"{weight:.3g} on {label}" for label, weight in weights.items())
        notes.append(f"A mistake costs {costs}.")
    for label in (unpredicted := summary["never_predicted"]):
        fraction = class_counts[label] / sum(class_counts.values())
        notes.append(f"The class {label} ({fraction:.1%} of the training rows) is never predicted.")
    if unpredicted and isinstance(model, RuleList):
        option = shlex.quote(f"{unpredicted[0]}={_find_decisive_weight(model, unpredicted[0])}")
        notes.append(
            "To flag the riskiest rows, say what missing one costs, as in --class-weight "
            f"{option}, or use --class-weight balanced."
        )
    elif unpredicted:
        notes.append("To rank rows by their risk, use `bharal predict --probability`.")
    return notes


def _find_decisive_weight(model: RuleList, label: Any) -> int:
    """Return an integer class weight at which some rule predicts `label`, with a 10% margin."""
    index = model.classes.tolist().index(label)
    competing = np.delete(model.probabilities * model.class_weights, index, axis=1).max(axis=1)
    return math.floor((competing / (model.probabilities[:, index] + 1e-9)).min() * 1.1) + 1
