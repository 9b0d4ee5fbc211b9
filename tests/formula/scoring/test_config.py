import numpy as np
import pytest
from problems import fit_template

from bharal.data.conversion import as_table
from bharal.formula.config import FormulaConfig, PenaltyRates, ScoringConfig
from bharal.formula.options import FormulaSettings
from bharal.formula.regression_run import RegressionRun
from bharal.formula.scoring import description_length
from bharal.formula.target import Target
from bharal.inference.fit_data import FitConfig

X = np.linspace(-1, 1, 40)
NOISE = np.random.default_rng(0).normal(0, 0.01, 40)


def fit_with_config(text, y, **fields):
    table, config = as_table({"x": X}), FormulaConfig(ScoringConfig(**fields))
    run = RegressionRun(table, table, Target("y", y), FormulaSettings(), config)
    return fit_template(text, run, a=1.0)


@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_singularity_rate_sets_validity_penalty(rate):
    rates = PenaltyRates(singularity=rate, extra_row_count=5.0)
    result = fit_with_config("a/x", 2 / X + NOISE, penalties=rates)
    assert result.score["validity_penalty"] == pytest.approx(rate * (40 + 5))


def test_changing_fit_config_changes_fit_without_recompiling():
    y = 2 * X + NOISE + 50 * (np.arange(40) == 7)
    assert fit_with_config("a*x", y).noise["outlier_count"] == 1
    signature_count = len(description_length._fit_and_score.signatures)
    result = fit_with_config("a*x", y, fit=FitConfig(outlier_iterations=0))
    assert result.noise["outlier_count"] == 0
    assert len(description_length._fit_and_score.signatures) == signature_count
