"""The ranking of candidates that are given directly, with no search."""

import numpy as np
import pytest
from problems import build_run

from bharal.expression.normal_form import normalize
from bharal.expression.parser import parse_expression
from bharal.formula.search.results import Candidate
from bharal.formula.selection.ranking import rank_candidates
from bharal.inference.program import compile_normal_form
from bharal.runtime.budget import Budget


@pytest.mark.parametrize(("half_saturation", "is_kept"), [(30.0, True), (4e7, False)])
@np.errstate(all="ignore")
def test_standard_curve_that_has_flattened_into_a_line_is_dropped(half_saturation, is_kept):
    x, text = np.linspace(20, 70, 60), f"{3 * half_saturation}*x/({half_saturation} + x)"
    y = eval(text) * x**0.1 + np.random.default_rng(0).normal(0, 1, 60)
    run = build_run({"x": x}, y, loss="squared")
    program = compile_normal_form(normalize(parse_expression(text, ["x"])))
    candidates = [Candidate(program, curve_cost=6.0)]
    ranked = rank_candidates(candidates, run.problem, run.prior, Budget())
    assert any("+ x)" in str(candidate.formula) for candidate in ranked) == is_kept
