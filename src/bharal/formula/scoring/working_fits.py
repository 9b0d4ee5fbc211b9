"""Fits under objectives that no kernel computes, as a sequence of weighted least-squares fits.

These objectives are censoring, errors in the inputs, and the losses that are no likelihood.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
lazy from scipy.optimize import brentq

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.description_length import FitResult, FitSettings, fit_program
from bharal.formula.scoring.structure_prior import StructurePrior
from bharal.inference import losses
from bharal.inference.fit_data import FitData, RowField
from bharal.inference.likelihoods import build_gaussian_record
from bharal.inference.losses import RowLoss, WorkingProblem

type Linearization = Callable[[FitResult], tuple[float, FitData]]  # the objective, and new data

_DIFFERENCE_STEP = 1e-6  # relative to an input's range, for the formula's slope


def build_working_data(data: FitData, problem: WorkingProblem, weights: Floats) -> FitData:
    """Return `data` with the targets and known precisions of `problem`, and these row `weights`."""
    fields, rows = data.fields[: RowField.TRANSFORMED + 1].copy(), data.row_slice
    fields[RowField.TARGET, rows], fields[RowField.WEIGHT, rows] = problem.targets, weights
    fields[RowField.PRECISION, rows] = problem.precisions
    fields[RowField.TRANSFORMED, rows] = problem.targets * problem.precisions
    records = build_gaussian_record(1.0, 1.0)
    return data._replace(fields=fields, variance_models=records, weight_sum=float(weights.sum()))


def refit_to_objective(
    fit: FitResult, problem: RegressionProblem, prior: StructurePrior, settings: FitSettings
) -> FitResult | None:
    """Continue the kernel's `fit` to the optimum of the objective of `problem`."""
    if problem.observed.censoring is not None:
        return _refit_censored(fit, problem, prior, settings)
    if not problem.spec.is_likelihood:
        return _refit_to_loss(fit, problem, prior, settings)
    return _refit_with_input_errors(fit, problem, prior, settings)


def _iterate(
    fit: FitResult,
    linearize: Linearization,
    problem: RegressionProblem,
    prior: StructurePrior,
    settings: FitSettings,
) -> FitResult | None:
    """Return the working fit with the lowest objective, which replaces its `nll`."""
    config, best, stagnation_count = problem.config.scoring, None, 0
    iteration_count = min(
        config.iterations_per_step * settings.max_steps, config.max_iteration_count
    )
    data = linearize(fit)[1]
    for _ in range(max(iteration_count, 1)):
        if not (working := fit_program(fit.nodes, data, prior, None, *settings.without_snapping())):
            break
        prior_cost = working.score["nll"] - working.residuals @ working.residuals / 2
        value, data = linearize(fit := working)
        previous = best.score["nll"] if best else math.inf
        if value + prior_cost < previous:
            best = working.with_nll(value + prior_cost)
        if abs(value + prior_cost - previous) < settings.tolerance**2:
            break
        is_gain = value + prior_cost < previous - settings.tolerance
        stagnation_count = 0 if is_gain else stagnation_count + 1
        if stagnation_count > config.stagnation_fraction * iteration_count:
            break
    return best


def _snap_and_iterate(
    fit: FitResult,
    linearize: Linearization,
    problem: RegressionProblem,
    prior: StructurePrior,
    settings: FitSettings,
) -> FitResult | None:
    """As `_iterate`, and then snap under the converged weights."""
    working = _iterate(fit, linearize, problem, prior, settings)
    if working and settings.snap_candidates.coefficients.size:
        snapped = fit_program(working.nodes, working.data, prior, None, *settings)
        return (snapped and _iterate(snapped, linearize, problem, prior, settings)) or working
    return working


def _make_linearization(loss: RowLoss, data: FitData, weights: Floats) -> Linearization:
    def linearize(fit: FitResult) -> tuple[float, FitData]:
        working = loss.linearize(fit.predicted)
        return working.value, build_working_data(data, working, weights)

    return linearize


def _restore_data(working: FitResult, fit: FitResult, index: int, variance: float) -> FitResult:
    """Return `working` on the data of `fit`, with the `variance` of its model at `index`."""
    noise = working.noise.copy()
    noise["variance_model"], noise["variance"] = index, variance
    return replace(working, data=fit.data, noise=noise)


def _refit_censored(
    fit: FitResult, problem: RegressionProblem, prior: StructurePrior, settings: FitSettings
) -> FitResult | None:
    """Select the variance model at the predictions of `fit`, and maximize the likelihood."""
    data, row_count = fit.data, len(fit.predicted)
    assert problem.observed.censoring is not None
    observed, precisions = data.fields[[RowField.TARGET, RowField.PRECISION], data.row_slice]
    weights, censoring = problem.weights[:row_count], problem.observed.censoring[:row_count]
    options = {
        index: losses.CensoredLoss(observed, weights, censoring, precisions, record)
        for index, record in enumerate(data.variance_models)
        if index in (0, fit.noise["variance_model"], len(data.variance_models) - 1)
    }
    results = []
    for index, loss in options.items():
        linearize = _make_linearization(loss, data, weights)
        if working := _snap_and_iterate(fit, linearize, problem, prior, settings):
            _discount_unknown_sd(working, loss, prior)
            results.append(_restore_data(working, fit, index, loss.variance))
    return min(results, key=lambda result: result.score["description_length"], default=None)


def _discount_unknown_sd(
    working: FitResult, loss: losses.CensoredLoss, prior: StructurePrior
) -> None:
    """Reduce the information of `working` by what it shares with the SD, if it has no levels."""
    if len(working.effects) or working.nodes["prior_sd"].any():
        return
    precisions = loss.linearize(working.predicted).precisions
    derivatives = WorkingProblem(0.0, working.predicted + loss.step_derivatives, precisions)
    weights = working.data.fields[RowField.WEIGHT, working.data.row_slice]
    data = build_working_data(working.data, derivatives, weights)
    if loss.sd_information > 0 and (probe := fit_program(working.nodes, data, prior, max_steps=0)):
        working.information.subtract_outer_product(probe.gradient / math.sqrt(loss.sd_information))


def _refit_to_loss(
    fit: FitResult, problem: RegressionProblem, prior: StructurePrior, settings: FitSettings
) -> FitResult | None:
    """Minimize the loss. The cost and digits of the parameters remain those of least squares."""
    data, row_count, spec = fit.data, len(fit.predicted), problem.spec
    fields = [RowField.TARGET, RowField.WEIGHT, RowField.PRECISION]
    observed, weights, precisions = data.fields[fields, data.row_slice]
    resolution = math.sqrt(data.variance_models[0]["exact_variance"]) / precisions[0]
    loss: RowLoss = losses.MinimaxLoss(observed, weights, resolution)
    if spec.loss_expression is not None:
        columns = [observed, *problem.get_schema_columns(row_count, spec.loss_expression)]
        loss = losses.ExpressionLoss(spec.loss_expression, columns, weights, resolution)
    if fit.is_exact:
        return fit.with_nll(loss.linearize(fit.predicted).value)
    working = _iterate(fit, _make_linearization(loss, data, weights), problem, prior, settings)
    if not working:
        return None
    nll = working.score["nll"]
    residuals = (observed - working.predicted) * fit.derivatives
    working = replace(working, score=fit.score, residuals=residuals, derivatives=fit.derivatives)
    return _restore_data(working.with_nll(nll), fit, 0, fit.noise["variance"])


class _InputErrorLinearization:
    """Orthogonal distance regression, by the iteration of Britt and Luecke (1973).

    The formula is linearized about the estimated true inputs, which adds their errors to the
    target's. The target's own variance is estimated, unless `sigma` gives it.
    """

    def __init__(self, data: FitData, problem: RegressionProblem) -> None:
        self._data, self._problem, rows = data, problem, data.row_slice
        row_count, sigmas = rows.stop - rows.start, problem.observed.input_sigma or {}
        self._indices = [*map(problem.find_raw_column, sigmas)]
        self._variances = np.array([sigma[:row_count] ** 2 for sigma in sigmas.values()])
        self._shifts = np.zeros_like(self._variances)  # the true inputs minus the measured ones
        self.variance = 1.0  # of the target, in the units of the first variance model

    def _shift_inputs(self, shifts: Floats) -> Floats:
        columns = self._data.columns.copy()
        columns[self._indices, self._data.row_slice] += shifts
        return self._problem.inputs.fill_derived_columns(columns)

    def _compute_slopes(self, fit: FitResult) -> Floats:
        data, expression = self._data, fit.build_expression()
        widths = (data.inputs["high"] - data.inputs["low"])[self._indices]
        slopes = []
        for steps in np.diag(_DIFFERENCE_STEP * np.where(widths > 0, widths, 1.0)):
            high, low = (
                trees.evaluate(
                    expression, self._shift_inputs(self._shifts + x[:, None]), data.codes
                )
                + np.zeros(data.columns.shape[1])
                for x in (steps, -steps)
            )
            slopes.append((high - low)[data.row_slice] / (2 * steps.max()))
        return np.nan_to_num(slopes, posinf=0.0, neginf=0.0)

    def _estimate_variance(self, squares: Floats, propagated: Floats, dof: float) -> float:
        """Return the target's variance at which chi-squared equals its degrees of freedom."""
        weights = self._data.fields[RowField.WEIGHT, self._data.row_slice]

        def compute_excess(log_variance: float) -> float:
            return float(weights @ (squares / (math.exp(log_variance) + propagated)) - dof)

        low = math.log(max(self._data.variance_models[0]["min_variance"], 1e-12 * squares.mean()))
        if compute_excess(low) <= 0 or self._problem.observed.sigma is not None:
            return math.exp(low)
        return math.exp(brentq(compute_excess, low, math.log(2 * weights @ squares / dof)))

    def __call__(self, fit: FitResult) -> tuple[float, FitData]:
        data, rows, slopes = self._data, self._data.row_slice, self._compute_slopes(fit)
        fields = [RowField.TARGET, RowField.WEIGHT, RowField.PRECISION]
        observed, weights, precisions = data.fields[fields, rows]
        residuals = observed - fit.predicted + (slopes * self._shifts).sum(axis=0)
        propagated = (slopes**2 * self._variances).sum(axis=0)
        dof = max(data.weight_sum - fit.noise["model_dof"], 1.0)
        squares = (residuals * precisions) ** 2
        self.variance = self._estimate_variance(squares, propagated * precisions**2, dof)
        variances = self.variance / precisions**2 + propagated
        value = weights @ (residuals**2 / variances + np.log(variances)) / 2
        self._shifts = self._variances * slopes * residuals / variances
        targets = observed + (slopes * self._shifts).sum(axis=0)
        columns = self._shift_inputs(self._shifts)
        shifted = data._replace(columns=columns, logs=np.log(np.abs(columns)))
        working = WorkingProblem(value, targets, variances**-0.5)
        return value, build_working_data(shifted, working, weights)


def _refit_with_input_errors(
    fit: FitResult, problem: RegressionProblem, prior: StructurePrior, settings: FitSettings
) -> FitResult | None:
    """Iterate to the fixed point, which need not be the iterate of the lowest objective."""
    linearize, working = _InputErrorLinearization(fit.data, problem), fit
    value, data = linearize(fit)
    for _ in range(min(settings.max_steps, problem.config.scoring.max_iteration_count)):
        previous = value
        if not (
            refitted := fit_program(working.nodes, data, prior, None, *settings.without_snapping())
        ):
            return None
        value, data = linearize(working := refitted)
        if abs(value - previous) < settings.tolerance:
            break
    if not (snapped := fit_program(working.nodes, data, prior, None, *settings)):
        return None
    prior_cost = snapped.score["nll"] - snapped.residuals @ snapped.residuals / 2
    return _restore_data(snapped.with_nll(value + prior_cost), fit, 0, linearize.variance)
