"""The noise of a fit, as the saved model describes it and as it scales the standard errors."""

import math
from functools import cached_property

import numpy as np
lazy from scipy.special import chdtrc

from bharal.expression import tree as trees
from bharal.formula.dataset import RegressionProblem
from bharal.formula.features import find_nearest_rows
from bharal.formula.scoring.description_length import FitResult
from bharal.inference.fit_data import RowField
from bharal.inference.program import decode_program
from bharal.models.formula.noise import NoiseModel
from bharal.models.metrics import rank_rows


class FittedNoise:
    """The scatter of the rows of `problem` about `fitted`."""

    def __init__(self, fitted: FitResult, problem: RegressionProblem) -> None:
        self._fitted, self._problem, self._model = fitted, problem, fitted.variance_model
        noise, self._sigma = fitted.noise, problem.observed.sigma
        self._row_count = problem.weights[: len(fitted.residuals)].sum()
        self._residual_dof = self._row_count - noise["model_dof"] - noise["outlier_count"]
        self._pearson_sum = float(fitted.residuals @ fitted.residuals * noise["variance"])

    @property
    def reduced_chi2(self) -> float | None:
        """Chi-squared per degree of freedom, if the rows' errors were given."""
        is_defined = self._sigma is not None and self._residual_dof > 0.5
        if not (is_defined and self._problem.has_kernel_objective):
            return None
        return float(self._pearson_sum / self._residual_dof)

    @cached_property
    def _variance(self) -> float:
        """The dispersion to report. A quasi-likelihood's is Pearson's, and not the deviance's."""
        fitted, model, dof = self._fitted, self._model, max(self._residual_dof, 1)
        if self._sigma is not None:
            p_value = chdtrc(dof, dof * fitted.noise["variance"])
            is_understated = p_value < self._problem.config.selection.overdispersion_p_value
            return float(fitted.noise["variance"]) if is_understated else 1.0
        if fitted.is_exact:  # the estimated variance is at its floor
            return self._pearson_sum / dof
        if fitted.deviance.is_quasi_likelihood and self._problem.has_kernel_objective:
            return float(
                np.clip(self._pearson_sum / dof, model["min_variance"], model["max_variance"])
            )
        return float(fitted.noise["variance"])

    @property
    def covariance_factor(self) -> float:
        """The multiple of the inverse of the fit's information that is the covariance."""
        factor = self._variance / self._fitted.noise["variance"]
        factor *= 1 + 2 / (self._model["tail_dof"] + 1)  # reweighting overstates t's information
        return float(factor * self._fitted.dependence.covariance_inflation)

    def build_model(self) -> NoiseModel:
        """Return the noise model that the formula stores."""
        fitted, model, data = self._fitted, self._model, self._fitted.data
        target, dependence = data.fields[RowField.TARGET, data.row_slice], fitted.dependence
        noise = NoiseModel(
            fitted.deviance.family,
            0.0 if fitted.is_exact else math.sqrt(self._variance),
            float(model["asinh_scale"]),
            float(np.abs(target[target != 0]).min(initial=1e308)),
            max(float(self._residual_dof), 1.0),
            round(fitted.noise["outlier_count"]),
            round(self._row_count),
            given=self._sigma is not None,
            correlation=dependence.correlation,
            tail_dof=float(np.nan_to_num(model["tail_dof"], posinf=0.0)),
            axis=dependence.time_axis.name if dependence.time_axis else "",
        )
        if self._sigma is not None:
            typical_error = float(np.median(self._sigma)) * noise.deviation
            noise = noise._replace(deviation=typical_error, sigma_factor=noise.deviation)
        elif fitted.deviance.is_least_squares:
            noise = noise._replace(deviation=noise.deviation / data.fields[RowField.PRECISION, -1])
        elif fitted.deviance.is_quasi_likelihood and noise.family == "normal" and noise.deviation:
            noise = self._move_to_asinh_scale(noise)
        return noise._replace(group_deviation=self._convert_group_sd(noise))

    def measure_smoothness(self) -> float:
        """Return the rank correlation of nearest rows' residuals, if it shows misfit, or else 0.

        That needs a close fit, and rows with distinct inputs that no group makes alike.
        """
        fitted, problem, config = self._fitted, self._problem, self._problem.config.selection
        if fitted.is_exact or fitted.dependence.group_sd or not problem.has_ordinary_models:
            return 0.0
        rows = slice(problem.config.scoring.neighbor_row_count)
        used = trees.list_variables(decode_program(fitted.nodes))
        if not used or fitted.unexplained_fraction > config.max_approximation_error:
            return 0.0
        points = fitted.data.columns[used, fitted.data.row_slice][:, rows]
        [neighbors] = find_nearest_rows(points, 1)
        [residuals] = rank_rows(fitted.residuals[None, rows])
        is_distinct = (points != points[:, neighbors]).any(axis=0)
        correlation = float(np.mean(residuals * residuals[neighbors] * is_distinct))
        is_significant = correlation * math.sqrt(len(residuals)) > config.smoothness_z_score
        return correlation if is_significant and correlation > config.min_smoothness else 0.0

    def _move_to_asinh_scale(self, noise: NoiseModel) -> NoiseModel:
        """Return `noise` with the center and SD of the residuals on the scale of its intervals."""
        fitted, data = self._fitted, self._fitted.data
        if not self._problem.has_kernel_objective:  # it was fitted on that scale
            return noise._replace(shift=-self._variance / 2)
        target, weights = data.fields[[RowField.TARGET, RowField.WEIGHT], data.row_slice]
        centers, weights = (
            noise.to_fitted_scale(fitted.predicted),
            weights * (fitted.derivatives != 0),
        )
        residuals, signs = noise.to_fitted_scale(target) - centers, np.tanh(centers)
        shift = weights @ (residuals * signs) / (weights @ signs**2 or 1.0)
        variance = weights @ (residuals - shift * signs) ** 2 / noise.spare
        return noise._replace(
            deviation=math.sqrt(max(variance, self._model["min_variance"])), shift=float(shift)
        )

    def _convert_group_sd(self, noise: NoiseModel) -> float:
        """Return the SD between groups as a size if the noise has one size, or else as a ratio."""
        sd, is_relative = self._fitted.dependence[:2]
        if is_relative == (noise.scale not in ("linear", "log-odds")) or not sd:
            return sd
        typical = float(np.abs(self._fitted.predicted).mean()) or 1.0
        return sd * typical if is_relative else sd / typical
