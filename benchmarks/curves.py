"""The coverage of the limits of derived quantities and inverse predictions, on simulated curves.

See docs/benchmarks.md.
"""

import harness  # isort: skip

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from harness import print_header, print_row

from bharal import SymbolicRegressor

FITS_PER_SEED = {12: 100, 100: 50}  # by row count
INVERSE_COUNT, EVALUATION_COUNT = 10, 300  # for each fit
LEAST_SQUARES = {"loss": "squared", "shrinkage": False}


class Study(NamedTuple):
    """A template with its true curve, and a quantity and an input to recover."""

    template: str
    curve: Callable  # of `x`, and of whether each row is treated
    design: Callable  # gives `x` for a row count
    add_noise: Callable
    quantity: str
    true_quantity: float
    unknown_range: tuple[float, float]  # of the `x` of a new row


def make_normal_noise(sd):
    return lambda rng, means: rng.normal(means, sd)


STUDIES = {
    "line": Study(
        "a*x + b",
        lambda x, _: 2 * x + 3,
        lambda n: np.linspace(0, 10, n),
        make_normal_noise(1.5),
        "-b/a",
        -1.5,
        (1, 9),
    ),
    "decay": Study(
        "a*exp(-k*x) + c",
        lambda x, _: 10 * np.exp(-0.4 * x) + 2,
        lambda n: np.linspace(0, 10, n),
        make_normal_noise(0.4),
        "log(2)/k",
        np.log(2) / 0.4,
        (0.5, 4),
    ),
    "proportional": Study(
        "a*exp(-k*x)",
        lambda x, _: 100 * np.exp(-0.4 * x),
        lambda n: np.linspace(0, 10, n),
        lambda rng, means: means * rng.lognormal(-0.005, 0.1, len(means)),
        "a/k",
        250,
        (1, 9),
    ),
    "saturation": Study(
        "V*x/(K[state] + x)",
        lambda x, is_treated: 100 * x / (1 + is_treated + x),
        lambda n: np.geomspace(0.2, 20, n // 2).repeat(2),
        make_normal_noise(4),
        "K[treated]/K[control]",
        2,
        (0.5, 5),
    ),
    "dose-response": Study(
        "bottom + (top - bottom)/(1 + (K[state]/x)**h)",
        lambda x, is_treated: 10 + 90 / (1 + ((1 + 2 * is_treated) / x) ** 1.2),
        lambda n: np.geomspace(0.03, 100, n // 2).repeat(2),
        make_normal_noise(3),
        "K[treated]/K[control]",
        3,
        (1, 8),
    ),
}


def run_trial(study, row_count, rng, settings):
    """Return the coverage of the quantity, of new rows' `x`, and of the `x` of exact values."""
    x, is_treated = study.design(row_count), np.arange(row_count) % 2
    X = {"x": x}
    if "[state]" in study.template:
        X["state"] = np.where(is_treated, "treated", "control")
    model = SymbolicRegressor(
        template=study.template, max_evaluations=EVALUATION_COUNT, n_jobs=1, **settings
    )
    formula = model.fit(X, study.add_noise(rng, study.curve(x, is_treated))).formula_
    unknowns = rng.uniform(*study.unknown_range, INVERSE_COUNT)
    means, levels = study.curve(unknowns, 1), {"state": "treated"}
    of_rows = formula.predict_inverse(study.add_noise(rng, means), "x", levels)
    of_means = formula.predict_inverse(means, "x", levels, of="mean")
    return (
        compute_coverage([formula.estimate_quantity(study.quantity)], [study.true_quantity]),
        compute_coverage(of_rows, unknowns),
        compute_coverage(of_means, unknowns),
    )


def compute_coverage(estimates, truths):
    return np.mean([x.low <= truth <= x.high for x, truth in zip(estimates, truths, strict=True)])


def print_coverage(options, names, row_counts, settings):
    warnings.simplefilter("ignore")  # an inverse with no solution counts as a miss
    print_header("curve", "quantity", "rows", "derived", "inverse of a row", "inverse of the mean")
    for name in options.only.split(",") if options.only else names:
        for row_count in row_counts:
            seeds = range(options.seeds * FITS_PER_SEED[row_count])
            generators = (np.random.default_rng([row_count, seed]) for seed in seeds)
            coverage = [run_trial(STUDIES[name], row_count, rng, settings) for rng in generators]
            print_row(name, STUDIES[name].quantity, row_count, *100 * np.mean(coverage, axis=0))


def measure_default(options):
    """the percentage of 95% limits that hold the truth, with default settings"""
    print_coverage(options, STUDIES, FITS_PER_SEED, {})


def measure_least_squares(options):
    """the same for 12 rows in two levels, with a squared loss and no shrinkage"""
    print_coverage(options, ["saturation", "dose-response"], [12], LEAST_SQUARES)


if __name__ == "__main__":
    harness.main(measure_default, measure_least_squares)
