"""The output for rules that give means: the list and its scores."""

import numpy as np

from bharal.cli.options import OutputOptions
from bharal.cli.terminal import format_table, print_json, print_lines
from bharal.errors import format_count
from bharal.models.metrics import compute_regression_scores, compute_rms
from bharal.validation.cross_validation import ValidationResult
lazy from bharal.report.contents import render_mean_rules

_SCORE_COLUMNS = {  # by heading: the key of the score, and its format
    "R2": ("r2", ".3f"),
    "RMSE": ("rmse", ".5g"),
    "MAE": ("mae", ".5g"),
    "RMSE of the mean": ("constant_rmse", ".5g"),
}


def report_mean_rules(result: ValidationResult, outputs: OutputOptions) -> None:
    """Print `result.model` with its scores and that of the training mean, and write its report."""
    model, dataset = result.model, result.dataset
    summary, table = result.summarize(model, result.run), [["", *_SCORE_COLUMNS]]
    summary["rules"] = [
        {"conditions": [*map(str, conditions)], "mean": mean, "deviation": sd, "coverage": coverage}
        for conditions, mean, sd, coverage, _ in model.statistics
    ]
    for partition, (fold,) in result.folds_by_partition.items():
        observed = np.asarray(fold.test[dataset.target])
        scores = compute_regression_scores(observed, model.predict(fold.test))
        summary[partition] = scores | {"constant_rmse": compute_rms(observed - model.overall_mean)}
        cells = (format(summary[partition][key], spec) for key, spec in _SCORE_COLUMNS.values())
        label = "training" if partition == "train" else result.label
        table.append([format_count(len(observed), f"{label} row"), *cells])
    if outputs.as_json:
        print_json(summary)
    else:
        print_lines(*model.lines(), "", f"Predicts {dataset.target}, with size {model.size}.")
        print_lines(*format_table(table), "", *result.notes)
    title = f"Rules for {dataset.target}"
    outputs.write_report(title, lambda: render_mean_rules(model, table, result.notes))
