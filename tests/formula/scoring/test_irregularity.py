"""The prior odds against an evolved formula, and its margin over the best ordinary model."""

import numpy as np
import pytest
from problems import build_run

from bharal.expression.normal_form import normalize
from bharal.expression.parser import parse_expression
from bharal.formula.scoring.description_length import fit_program
from bharal.formula.scoring.irregularity import compute_irregularity_cost, compute_unproven_gain
from bharal.inference.program import compile_normal_form

INPUTS = np.random.default_rng(1).uniform(1, 3, (200, 3))
X = np.linspace(0, 10, 200)
NOISE = np.random.default_rng(0).normal(0, 1, 200)


def compute_cost(text, noise_sd, input_count=3):
    y = 2 * np.exp(-0.5 * INPUTS[:, 0]) + noise_sd * NOISE
    run = build_run(INPUTS[:, :input_count], y, loss="squared")
    program = compile_normal_form(normalize(parse_expression(text, ["a", "b", "c"])))
    fit = fit_program(program, run.problem.sample, run.prior)
    return compute_irregularity_cost(fit, run.problem)


def test_cost_vanishes_with_the_noise():
    noisy, precise = (compute_cost("2.1*exp(-0.4*a)", sd) for sd in (0.2, 1e-9))
    assert noisy > 7
    assert precise == pytest.approx(0, abs=0.01)


def test_cost_grows_with_the_form():
    assert compute_cost("2.1*exp(-0.4*a) + 0.1*log(b + 0.3*c)", 0.2) > 1.5 * compute_cost(
        "2.1*exp(-0.4*a)", 0.2
    )


@pytest.mark.parametrize(("text", "input_count"), [("2.1", 3), ("2.1*exp(-0.4*a)", 1)])
def test_constant_or_curve_of_one_input_has_no_cost(text, input_count):
    assert compute_cost(text, 0.2, input_count) == 0


def compare_with_line(y, text):
    """Return the gain in likelihood of the formula `text`, its unproven part, and both fits."""
    run = build_run(X[:, None], y, loss="squared")
    programs = (
        compile_normal_form(normalize(parse_expression(source, ["x"])))
        for source in ("2.1*x + 1.1", text)
    )
    line, other = (fit_program(program, run.problem.sample, run.prior) for program in programs)
    gain = line.score["nll"] - other.score["nll"]
    return gain, compute_unproven_gain(other, line, run.problem), line, other


def test_margin_is_two_standard_errors_of_the_log_likelihood_ratio():
    y = 2 * X + 0.2 * X**2 + NOISE
    gain, unproven, line, other = compare_with_line(y, "2.1*x + 0.3*x**2 + 1.1")
    ratios = [(a**2 - b**2) / 2 for a, b in zip(line.residuals, other.residuals, strict=True)]
    assert unproven == pytest.approx(2 * np.std(ratios) * len(X) ** 0.5)
    assert unproven < gain / 3


def test_gain_from_one_row_is_all_unproven():
    y = 2 * X + NOISE + 6 * (X == 10)
    gain, unproven, *_ = compare_with_line(y, "2.1*x + 1.1 + 1e-29*x**30")
    assert unproven == gain > 3


def test_formula_that_fits_worse_pays_no_margin():
    gain, unproven, *_ = compare_with_line(2 * X + 5 + NOISE, "2.1*x")
    assert gain < unproven == 0
