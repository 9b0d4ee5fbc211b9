"""Laws with physical constants, in realistic ranges and noise. See docs/benchmarks.md."""

import harness  # isort: skip

import json

import numpy as np
import sympy
from harness import print_header, print_row, time_call

from bharal import SymbolicRegressor

SECONDS, ROW_COUNT = 3, 1000


def draw(law, rng, row_count):
    """Rows on which the law is finite and within the normal range of float32."""
    columns = []
    for variable in law["inputs"]:
        low, high, size = variable["low"], variable["high"], 30 * row_count
        if variable["spacing"] == "log":
            column = np.exp(rng.uniform(np.log(low), np.log(high), size))
        elif variable["spacing"] == "integer":
            column = rng.integers(low, high, size, endpoint=True) * 1.0
        else:
            column = rng.uniform(low, high, size)
        columns.append(
            column * {"+": 1, "-": -1, "both": rng.choice([-1, 1], size)}[variable["sign"]]
        )
    function = sympy.lambdify(sympy.symbols(f"x:{len(columns)}"), sympy.sympify(law["formula"]))
    with np.errstate(all="ignore"):
        y = function(*columns)
    row_indices = np.flatnonzero((np.abs(y) > 1.2e-38) & (np.abs(y) < 3.4e38))[:row_count]
    return np.transpose(columns)[row_indices], y[row_indices]


def count_nodes(expression):
    return sum(1 for _ in sympy.preorder_traversal(expression))


def run_laws(options, noise=0.0, outliers=0.0):
    """Every third law is the one tuned on; `--only tuned` or `--only aside` runs one part."""
    SymbolicRegressor(max_evaluations=1).fit([[0], [2]], [0, 1])  # compile before any timing
    print_header("law", "found", "seconds", "formula", "noise")
    results = {"tuned": [], "aside": []}
    for index, law in enumerate(json.loads((options.data / "laws/srsd.json").read_text())):
        part = "aside" if index % 3 else "tuned"
        if options.only and not {part, law["name"]} & {*options.only.split(",")}:
            continue
        rng = np.random.default_rng(index)
        X, y = draw(law, rng, ROW_COUNT)
        y = (
            y
            * (1 + noise * rng.normal(size=len(y)))
            * np.where(rng.random(len(y)) < outliers, 10, 1)
        )
        model, seconds = time_call(
            SymbolicRegressor(**harness.get_budget(options, SECONDS)).fit, X, y
        )
        X_test, y_test = draw(law, rng, ROW_COUNT)
        close = np.mean(np.abs(model.predict(X_test) / y_test - 1) < (noise or 1e-5)) >= 0.95
        small = (
            count_nodes(model.formula_.to_sympy())
            <= 2 * count_nodes(sympy.sympify(law["formula"])) + 2
        )
        results[part].append((bool(close and small), seconds))
        outcome = "yes" if close and small else f"no: {law['formula']}"
        print_row(law["name"], outcome, seconds, model.formula_, model.formula_.noise)
    print()
    print_header("laws", "found", "of", "mean seconds")
    for part, outcomes in results.items():
        if outcomes:
            print_row(
                part,
                sum(found for found, _ in outcomes),
                len(outcomes),
                np.mean([s for _, s in outcomes]),
            )


def measure_clean(options):
    """120 laws, clean"""
    run_laws(options)


def measure_proportional(options):
    """the same, with noise of 2% of the value"""
    run_laws(options, 0.02)


def measure_outliers(options):
    """the same, and one row in 50 is ten times too large"""
    run_laws(options, 0.02, 0.02)


def measure_pure_noise(options):
    """how often noise alone gives a constant"""
    kinds = {
        "one size": lambda rng, n: rng.normal(size=n),
        "2%": lambda rng, n: 7 * (1 + 0.02 * rng.normal(size=n)),
        "2%, outliers": lambda rng, n: (
            7 * (1 + 0.02 * rng.normal(size=n)) * np.where(rng.random(n) < 0.02, 10, 1)
        ),
        "log-normal": lambda rng, n: rng.lognormal(size=n),
    }
    print_header("rows", *kinds)
    for rows, repeats in {10: 10, 30: 6, 100: 4, 1000: 3, 10_000: 2}.items():
        cells = []
        for kind, noise in enumerate(kinds.values()):
            constant = 0
            for seed in range(repeats):
                rng = np.random.default_rng([rows, kind, seed])
                X = rng.uniform(1, 10, (rows, 1 + seed % 4))
                formula = (
                    SymbolicRegressor(**harness.get_budget(options))
                    .fit(X, noise(rng, rows))
                    .formula_
                )
                constant += not formula.features
            cells.append(f"{constant} of {repeats}")
        print_row(rows, *cells)


if __name__ == "__main__":
    harness.main(measure_clean, measure_proportional, measure_outliers, measure_pure_noise)
