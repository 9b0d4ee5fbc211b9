"""The weighted least-squares problem that approximates a likelihood around a fit, under a link."""

import numpy as np

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.description_length import FitResult
from bharal.inference.fit_data import RowField
from bharal.inference.likelihoods import Link


@np.errstate(all="ignore")
def compute_working_response(
    fit: FitResult, problem: RegressionProblem, link: Link
) -> tuple[Floats, Floats]:
    """Return the response and the weights of iteratively reweighted least squares."""
    data, rows, multipliers = fit.data, fit.data.row_slice, fit.data.quadrature_weights
    if problem.inputs.base is not None:
        columns = data.columns[:, : len(multipliers)]
        multipliers = multipliers * trees.evaluate(problem.inputs.base, columns)
    multipliers = multipliers.reshape(-1, rows.stop).sum(axis=0)[rows]
    means = (fit.predicted - data.fields[RowField.OFFSET, rows]) / multipliers
    means = np.clip(means, 1e-9, 1 - 1e-9) if link == Link.LOGIT else means
    linear, derivatives = link.apply(means)
    derivatives = derivatives * multipliers * fit.derivatives
    weights, gradients = derivatives**2, derivatives * fit.residuals
    if link != Link.IDENTITY or not problem.likelihood.predicts_target:
        max_step = problem.config.scoring.max_working_residual
        weights = np.maximum(weights, np.abs(gradients) / max_step)
    response = linear + np.nan_to_num(gradients / weights)
    is_finite = np.isfinite(response) & np.isfinite(weights)
    return np.where(is_finite, response, 0.0), np.where(is_finite, weights, 0.0)
