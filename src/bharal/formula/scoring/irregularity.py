"""The prior odds against an evolved formula, compared with an ordinary regression model.

Precise data are often a law's, in any form. A noisy study of several inputs seldom is, and the best
of a million unusual forms fits it well by chance, differently for each seed.
"""

import math

import numpy as np

from bharal.data.table import Floats
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.description_length import FitResult
from bharal.inference.program import NO_INDEX


def compute_irregularity_cost(fit: FitResult, problem: RegressionProblem) -> float:
    """Return the nats that the evolved formula of `fit` pays, besides its description length.

    The odds fall to 0 with the noise, and are 0 for one input, which allows few forms. A large
    form must also lower the error by a fixed factor, however many rows make a smaller gain
    significant.
    """
    leaves, config = fit.nodes[fit.nodes["op"] < 0], problem.config.scoring
    is_constant = ((leaves["slot_count"] == 1) & (leaves["factor_index"] == NO_INDEX)).all()
    if is_constant or not (problem.has_ordinary_models and problem.numeric_feature_count):
        return 0.0
    input_count = problem.numeric_feature_count + len(problem.search_factors)
    model_cost = fit.score["structure_cost"] + fit.score["parameter_cost"]
    ratio, row_count = model_cost / config.large_model_cost, fit.data.weight_sum
    complexity = min(ratio, math.sqrt(ratio))
    large_form_cost = config.large_form_cost + config.large_form_rate * row_count
    cost = config.irregular_cost + complexity * large_form_cost
    return float(cost * fit.unexplained_fraction**config.irregular_exponent * (1 - 1 / input_count))


def compute_unproven_gain(fit: FitResult, ordinary: FitResult, problem: RegressionProblem) -> float:
    """Return the nats of the likelihood of `fit`, beyond that of `ordinary`, that may be chance.

    This is the margin of Vuong's (1989) test. A gain from a few rows has a large standard error, so
    a form earns little by bending toward an outlier. Categories alone allow no such form.
    """
    if not problem.numeric_feature_count:
        return 0.0
    weights = problem.weights[: len(fit.residuals)]
    differences = _compute_row_costs(fit, weights) - _compute_row_costs(ordinary, weights)
    differences -= np.average(differences, weights=weights)
    # Against a very poor ordinary model, the differences measure only its misfit.
    variance = min(weights @ differences**2, weights.sum())
    margin = problem.config.scoring.gain_z_score * math.sqrt(variance)
    return float(np.clip(ordinary.score["nll"] - fit.score["nll"], 0.0, margin))


def _compute_row_costs(fit: FitResult, weights: Floats) -> Floats:
    """Return each row's negative log-likelihood, without the log of its noise SD."""
    outlier_cost = fit.variance_model["outlier_cost"] - math.log(fit.noise["variance"]) / 2
    is_outlier = (fit.derivatives == 0) & bool(fit.noise["outlier_count"])
    costs = fit.residuals**2 / weights / 2
    if (dof := fit.variance_model["tail_dof"]) < math.inf:
        costs = (dof + 1) / 2 * np.log1p(fit.deviances / fit.noise["variance"] / dof)
    return np.where(is_outlier, outlier_cost, costs)
