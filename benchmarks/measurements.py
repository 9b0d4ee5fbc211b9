"""Formulas on measurements: curves, intervals and small experiments. See docs/benchmarks.md."""

import harness  # isort: skip

import json

import numpy as np
import pandas as pd
import textbook_tables
from harness import print_header, print_row, time_call
from sklearn.model_selection import KFold

from bharal import SymbolicRegressor

STRONG_EVIDENCE = 6  # a difference of BIC


def read_certified_curves(options):
    SymbolicRegressor(max_evaluations=1).fit([[0], [2]], [0, 1])  # compile before any timing
    entries = json.loads((options.data / "curves/certified.json").read_text())
    by_name = {entry["name"]: entry for entry in entries}
    for path in harness.list_files(options, "curves/*.csv"):
        table = pd.read_csv(path)
        yield by_name[path.stem], table.iloc[:, :-1], table.iloc[:, -1]


def measure_curves(options):
    """the default formula's BIC, less that of the certified form"""
    print_header("curve", "BIC behind", "seconds", "formula")
    bic_differences = []
    for curve, X, y in read_certified_curves(options):
        model, seconds = time_call(SymbolicRegressor(**harness.get_budget(options)).fit, X, y)
        ratio = np.sum((model.predict(X) - y) ** 2) / curve["rss"]
        extra = len(model.formula_.estimates.constants) - len(curve["constants"])
        bic_differences.append(len(y) * np.log(ratio) + extra * np.log(len(y)))
        print_row(curve["name"], bic_differences[-1], seconds, model.formula_)
    win_count = sum(difference < STRONG_EVIDENCE for difference in bic_differences)
    print(f"\nLevel or ahead on {win_count} of {len(bic_differences)}.")


def measure_templates(options):
    """the certified form with no starting values: its sum of squares over the certified one"""
    print_header("curve", "ratio", "seconds")
    ratios = []
    for curve, X, y in read_certified_curves(options):
        model = SymbolicRegressor(
            template=curve["formula"], loss="squared", **harness.get_budget(options)
        )
        _, seconds = time_call(model.fit, X, y)
        ratios.append(np.sum((model.predict(X) - y) ** 2) / curve["rss"])
        print_row(curve["name"], f"{ratios[-1]:.6g}", seconds)
    print(f"\nWithin 0.01% on {sum(ratio < 1.0001 for ratio in ratios)} of {len(ratios)}.")


def measure_intervals(options):
    """the fraction of held-out rows within their 90% interval, over three folds"""
    entries = json.loads((options.data / "measurements/references.json").read_text())
    targets = {entry["name"]: entry["target"] for entry in entries}
    print_header("table", "covered")
    coverages = []
    for path in harness.list_files(options, "measurements/*.csv"):
        X = pd.read_csv(path)
        y, covered = X.pop(targets[path.stem]), []
        for train, test in KFold(3, shuffle=True, random_state=0).split(X):
            model = SymbolicRegressor(unseen="typical", **harness.get_budget(options))
            model.fit(X.iloc[train], y.iloc[train])
            low, high = model.predict_interval(X.iloc[test], 0.9)
            covered += list((low <= y.iloc[test]) & (y.iloc[test] <= high))
        coverages.append(np.mean(covered))
        print_row(path.stem, coverages[-1])
    print(f"\nThe mean is {np.mean(coverages):.3f}, and the least {min(coverages):.3f}.")


def measure_textbooks(options):
    """the default formula for each simulated experiment, to be read beside its model"""
    print_header("experiment", "tuned on", "model", "formula")
    for case, X in textbook_tables.generate_tables():
        y = X.pop("y")
        formula = SymbolicRegressor(**harness.get_budget(options)).fit(X, y).formula_
        print_row(case["name"], "yes" if case["tuned"] else "no", case["formula"], formula)


if __name__ == "__main__":
    harness.main(measure_curves, measure_templates, measure_intervals, measure_textbooks)
