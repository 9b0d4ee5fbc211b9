"""Objectives that no kernel computes, fitted by iteratively reweighted least squares.

Each takes predictions, and returns its value in nats with a working problem: the weighted least
squares whose gradient there equals its own.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np
lazy from scipy.optimize import minimize_scalar
lazy from scipy.special import log_ndtr

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.expression.tree import Expression, Parameter, Variable
from bharal.inference.fit_data import Deviance

_MIN_RESIDUAL_RATIO = 1e-6  # to the mean absolute residual; it bounds a row's working weight
_MIN_CURVATURE = 1e-12  # of a censored row, relative to an observed one
_MIN_MINIMAX_WEIGHT = 1e-9  # relative to the mean, so that any row can become extremal again
_DIFFERENCE_STEP = 1e-3  # relative to a residual, for a loss's second derivative


class WorkingProblem(NamedTuple):
    """An objective's `value` in nats, and the least-squares problem that approximates it."""

    value: float
    targets: Floats
    precisions: Floats  # reciprocal standard errors, before frequency weights


class RowLoss(Protocol):
    """An objective that is a function of the rows' predictions."""

    def linearize(self, predicted: Floats) -> WorkingProblem:
        """Return the objective at `predicted`, and the problem whose solution should lower it."""


class CensoredLoss:
    """The normal likelihood of `observed`, on the scale of the variance model `record`.

    `censoring` is -1 for a true value at most the observed one, 1 for one at least it, or else 0.
    """

    def __init__(
        self,
        observed: Floats,
        weights: Floats,
        censoring: Floats,
        precisions: Floats,
        record: np.void,
    ) -> None:
        self._weights, self._censoring, self._record = weights, censoring, record
        self._precisions, self._asinh_scale = precisions, float(record["asinh_scale"])
        self._transformed = self._transform(observed)[0]
        self.variance = 0.0  # on the transformed scale, as last estimated
        # There, the derivative of each row's working step by the log of the SD; and the information
        # on that log. The parameters' errors depend on both.
        self.step_derivatives, self.sd_information = np.zeros(len(observed)), 1.0

    def _transform(self, values: Floats) -> tuple[Floats, Floats]:
        """Return `values` on the scale of constant variance, and the derivative there."""
        if (scale := self._asinh_scale) == math.inf:
            return values * self._precisions, self._precisions
        return np.arcsinh(values / scale), 1 / np.hypot(values, scale)

    def linearize(self, predicted: Floats) -> WorkingProblem:
        """Estimate the variance, and return Newton's step."""
        is_mean = self._record["deviance"] == Deviance.QUADRATIC
        median_ratio = math.exp(-self.variance / 2) if is_mean else 1.0
        centers, derivatives = self._transform(median_ratio * predicted)
        residuals, is_censored = self._transformed - centers, self._censoring != 0
        weights, signs = self._weights[is_censored], self._censoring[is_censored]
        observed_weights = self._weights * ~is_censored
        row_count, square_sum = observed_weights.sum(), observed_weights @ residuals**2

        def compute_value(log_sd: float) -> float:
            tails = log_ndtr(-signs * residuals[is_censored] / math.exp(log_sd))
            return row_count * log_sd + square_sum / math.exp(2 * log_sd) / 2 - weights @ tails

        low = math.log(self._record["min_variance"]) / 2
        high = max(math.log(np.abs(residuals).max() or 1.0) + 2, low + 1)
        optimum = minimize_scalar(compute_value, bounds=(low, high), method="bounded")
        sd, self.variance = math.exp(optimum.x), math.exp(2 * optimum.x)
        steps, curvatures = residuals / sd, np.ones(len(residuals))
        z_scores = signs * steps[is_censored]  # of the limit; positive if it is violated
        hazards = np.exp(-(z_scores**2) / 2 - log_ndtr(-z_scores)) / math.sqrt(math.tau)
        curvatures[is_censored] = np.clip(hazards * (hazards - z_scores), _MIN_CURVATURE, 1)
        cross_terms = 2 * steps
        cross_terms[is_censored] = signs * (hazards + curvatures[is_censored] * z_scores)
        self.sd_information = float(self._weights @ (cross_terms * steps))
        steps[is_censored] = signs * hazards / curvatures[is_censored]
        scales = sd / (median_ratio * derivatives)
        self.step_derivatives = cross_terms / curvatures * scales
        value = optimum.fun + self._record["nll_offset"]
        return WorkingProblem(value, predicted + steps * scales, np.sqrt(curvatures) / scales)


class MinimaxLoss:
    """The largest absolute error, by Lawson's algorithm. Errors under `resolution` count as it."""

    def __init__(self, observed: Floats, weights: Floats, resolution: float) -> None:
        self._observed, self._weights, self._resolution = observed, weights, resolution
        self._multipliers = np.ones(len(observed))

    def linearize(self, predicted: Floats) -> WorkingProblem:
        """Multiply each row's weight by its error. The value is that of uniform noise."""
        errors = np.maximum(np.abs(self._observed - predicted), self._resolution)
        self._multipliers *= errors
        self._multipliers /= self._multipliers.mean()
        self._multipliers = np.maximum(self._multipliers, _MIN_MINIMAX_WEIGHT)
        precisions = np.sqrt(self._multipliers / self._weights) / errors.max()
        return WorkingProblem(
            self._weights.sum() * math.log(errors.max()), self._observed, precisions
        )


class ExpressionLoss:
    """The mean of `expression`, whose variables are `columns` and then the prediction.

    The first column is the observed value. Errors under `resolution` are rounding error.
    """

    def __init__(
        self, expression: Expression, columns: list[Floats], weights: Floats, resolution: float
    ) -> None:
        predicted = Parameter("predicted", 0.0, 0)  # with a level for each row
        self._expression = trees.replace_variables(
            expression, lambda index: predicted if index == len(columns) else Variable(index)
        )
        self._columns, self._weights, self._resolution = columns, weights, resolution
        # Subtracting each row's loss at a perfect prediction leaves a mean that is not negative.
        self._baselines = np.nan_to_num(self._evaluate(columns[0])[0], posinf=0.0, neginf=0.0)
        self._min_loss = abs(self._compute_mean(self._evaluate(columns[0] + resolution)[0]))

    @np.errstate(all="ignore")
    def _evaluate(self, predicted: Floats) -> tuple[Floats, Floats]:
        levels = (*predicted.tolist(),)
        tree = trees.replace_parameters(self._expression, lambda p: p._replace(levels=levels))
        losses, gradient = trees.compute_gradient(tree, self._columns, [slice(len(predicted))])
        return losses, gradient["predicted"] + np.zeros(len(predicted))

    def _compute_mean(self, losses: Floats) -> float:
        return float(np.average(losses - self._baselines, weights=self._weights))

    @np.errstate(all="ignore")
    def linearize(self, predicted: Floats) -> WorkingProblem:
        """The curvature is the secant to the observed value, or the second derivative if larger.

        The value is the negative log-likelihood that squared errors of the same mean would have.
        """
        losses, gradients = self._evaluate(predicted)
        mean_loss = max(self._compute_mean(losses), self._min_loss, 1e-300)
        errors = predicted - self._columns[0]
        min_error = max(_MIN_RESIDUAL_RATIO * np.abs(errors).mean(), self._resolution)
        errors = np.copysign(np.maximum(np.abs(errors), min_error), errors)
        steps = _DIFFERENCE_STEP * errors
        shifted_gradients = self._evaluate(predicted + steps)[1]
        curvatures = np.maximum(
            np.abs(shifted_gradients / errors), (shifted_gradients - gradients) / steps
        )
        curvatures = np.maximum(curvatures, _MIN_CURVATURE * curvatures.mean())
        targets = predicted - np.nan_to_num(gradients / curvatures)
        value = self._weights.sum() * math.log(mean_loss) / 2
        return WorkingProblem(value, targets, np.sqrt(curvatures / (2 * mean_loss)))
