"""The kernels of every likelihood: its value, and its gradient and curvature by row.

Each is an extended quasi-likelihood (Nelder and Pregibon, 1987): half the deviance over a fitted
dispersion, plus half the log of each row's variance. Outliers are uniform over the target's range.
A heavy tail is Student's t, fitted by iterative reweighting (Lange, Little and Taylor, 1989).
"""

import math

import numpy as np

from bharal.data.table import Floats
from bharal.inference.fit_data import Deviance, FitData, RowField, RowVector
from bharal.runtime.kernels import elementary as fast
from bharal.runtime.kernels.jit import Record, compute_dot, jitable, jitable_reduction

MIN_RESIDUAL_DOF = 0.5  # keeps the variance estimate finite in a saturated model
_ROOT_MOMENT = 0.457  # E[sqrt|z|]**4 for a standard normal z
_MEAN_EPSILON = 1e-12  # added to a Poisson or binomial mean, which may be exactly 0
_MAX_SERIES_RESIDUAL = 1e-4  # below it, the closed form of a deviance loses half of its digits


@jitable
def compute_negative_log_likelihood(data: FitData, noise: Record, vectors: Floats) -> float:
    """Return it in nats for the predictions in `vectors`, and store the fitted `noise` state."""
    model, fields = data.variance_models[noise.variance_model], data.fields
    if model.deviance <= Deviance.ASINH:
        _compute_normal_residuals(fields, noise, model.asinh_scale, vectors)
    elif model.deviance == Deviance.QUADRATIC:
        _compute_quadratic_residuals(fields, model.asinh_scale, vectors)
    else:
        _compute_count_residuals(fields, noise, model.deviance, vectors)
    deviances, weights = vectors[RowVector.DEVIANCE][: fields.shape[1]], fields[RowField.WEIGHT]
    weight, deviance = _sum_inliers(deviances, weights, math.inf)
    if not (weight > data.weight_sum * (1 - 1e-9) and deviance < math.inf):
        return math.inf
    variance = _estimate_variance(model, deviance, weight - noise.model_dof)
    nll = (weight * math.log(variance) + deviance / variance) / 2
    noise.variance, noise.outlier_threshold, noise.outlier_count = variance, math.inf, 0.0

    if model.tail_dof < math.inf:
        nll = _fit_student_scale(data, noise, deviances)
    elif noise.allow_outliers and model.outlier_cost < math.inf:
        nll = _exclude_outliers(data, noise, deviances, nll)
    if model.deviance == Deviance.QUADRATIC:  # the error of Stirling's formula in a gamma density
        nll += data.weight_sum * math.log1p(noise.variance / 6) / 2
    for row in range(data.constraint_row_count):
        residual = fields[RowField.TARGET, row] - vectors[RowVector.PREDICTED, row]
        nll += (residual * fields[RowField.PRECISION, row]) ** 2 / 2
    return nll + model.nll_offset


@jitable
def _exclude_outliers(data: FitData, noise: Record, deviances: Floats, nll: float) -> float:
    """Return the lower of `nll` and its value with outliers, and update `noise` to match."""
    model, weights = data.variance_models[noise.variance_model], data.fields[RowField.WEIGHT]
    variance = _estimate_robust_variance(deviances, weights)  # or outliers would mask themselves
    for _ in range(data.config.outlier_iterations):
        variance = max(variance, model.min_variance, model.min_inlier_variance)
        threshold = variance * (2 * model.outlier_cost - math.log(variance))
        if model.min_outlier_ratio > 1:
            threshold = _include_tail(data, deviances, threshold, model.min_outlier_ratio)
        weight, deviance = _sum_inliers(deviances, weights, threshold)
        variance = _estimate_variance(model, deviance, weight - noise.model_dof)
        variance, excluded = max(variance, model.min_inlier_variance), data.weight_sum - weight
        trial = (weight * math.log(variance) + deviance / variance) / 2
        trial += excluded * model.outlier_cost
        if trial < nll and 0 < excluded <= model.max_outlier_count:
            nll, noise.variance = trial, variance
            noise.outlier_threshold, noise.outlier_count = threshold, excluded
    return nll


@jitable
def _fit_student_scale(data: FitData, noise: Record, deviances: Floats) -> float:
    """Set `noise.variance` to the squared scale of Student's t, and return its unshifted NLL."""
    model, weights = data.variance_models[noise.variance_model], data.fields[RowField.WEIGHT]
    variance, dof = _estimate_robust_variance(deviances, weights), model.tail_dof
    for _ in range(data.config.scale_iterations):
        variance = max(variance, model.min_variance)
        weight, deviance = _sum_student_weights(deviances, deviances, weights, dof * variance)
        variance = deviance / weight * data.weight_sum
        variance = _estimate_variance(model, variance, data.weight_sum - noise.model_dof)
    noise.variance = max(variance, model.min_inlier_variance)
    log_sum = _sum_student_logs(deviances, weights, dof * noise.variance)
    return (data.weight_sum * math.log(noise.variance) + (dof + 1) * log_sum) / 2


@jitable
def is_admissible(data: FitData, noise: Record, vectors: Floats) -> bool:
    """Return False if Student's t would move the formula off the mean, or would excuse misfit.

    The first is Hausman's test. Call it after `compute_negative_log_likelihood`.
    """
    dof, weights = data.variance_models[noise.variance_model].tail_dof, data.fields[RowField.WEIGHT]
    if dof == math.inf:
        return True
    residuals, width = vectors[RowVector.RESIDUAL][: len(weights)], dof * noise.variance
    deviances = vectors[RowVector.DEVIANCE][: len(weights)]
    weight, total = _sum_student_weights(residuals, deviances, weights, width)
    center = total / weight * (dof + 3) / (dof + 1)  # one step of Fisher scoring
    difference = compute_dot(residuals, weights) - center * data.weight_sum
    if difference**2 > data.config.max_asymmetry_z_score**2 * compute_dot(deviances, weights):
        return False
    observed, mean, products, squares = deviances[data.constraint_row_count :], 0.0, 0.0, 0.0
    for i in range(len(data.neighbors)):
        mean += 1 / (width + observed[i]) / len(data.neighbors)
    for i in range(len(data.neighbors)):
        deviation = 1 / (width + observed[i]) - mean
        products += deviation * (1 / (width + observed[data.neighbors[i]]) - mean)
        squares += deviation**2
    return products * math.sqrt(len(data.neighbors)) <= data.config.max_clustering_z_score * squares


@jitable
def _include_tail(data: FitData, deviances: Floats, threshold: float, ratio: float) -> float:
    """Raise `threshold` until every larger deviance is `ratio` times any that is not."""
    largest = 0.0
    for _ in range(data.config.max_tail_iterations):
        previous = largest
        for i in range(len(deviances)):
            largest = max(largest, deviances[i] if deviances[i] <= threshold else 0.0)
        if largest == previous:
            return threshold
        threshold = max(threshold, ratio * largest)
    return math.inf


@jitable
def standardize_residuals(data: FitData, noise: Record, vectors: Floats) -> None:
    """Scale the residuals and derivatives in `vectors` to variance 1, and those of outliers to 0.

    Call it after `compute_negative_log_likelihood`.
    """
    fields, deviances = data.fields, vectors[RowVector.DEVIANCE]
    residuals, derivatives = vectors[RowVector.RESIDUAL], vectors[RowVector.DERIVATIVE]
    weights, threshold = fields[RowField.WEIGHT], noise.outlier_threshold
    tail = 1 / data.variance_models[noise.variance_model].tail_dof
    for i in range(len(weights)):
        weight = weights[i] * (1 + tail) / (noise.variance + tail * deviances[i])
        scale = math.sqrt(weight) if deviances[i] <= threshold else 0.0
        residuals[i] *= scale
        derivatives[i] *= scale
    for i in range(data.constraint_row_count):
        derivatives[i] = scale = fields[RowField.PRECISION, i]
        residuals[i] = (fields[RowField.TARGET, i] - vectors[RowVector.PREDICTED, i]) * scale


@jitable
def is_scale_free(model: Record) -> bool:
    """Return whether any positive multiple of a valid prediction estimates a valid target."""
    return model.deviance < Deviance.BINOMIAL


@jitable
def _estimate_variance(model: Record, deviance: float, residual_dof: float) -> float:
    variance = deviance / max(residual_dof, MIN_RESIDUAL_DOF)
    return min(max(variance, model.min_variance), model.max_variance)


@jitable
def _compute_normal_residuals(fields: Floats, noise: Record, scale: float, vectors: Floats) -> None:
    target, ignore_sign = fields[RowField.TRANSFORMED + noise.variance_model], noise.ignore_sign
    predicted, precision = vectors[RowVector.PREDICTED], fields[RowField.PRECISION]
    residuals, derivatives = vectors[RowVector.RESIDUAL], vectors[RowVector.DERIVATIVE]
    deviances = vectors[RowVector.DEVIANCE]
    if scale == math.inf:
        for i in range(len(target)):
            residuals[i], derivatives[i] = predicted[i] * precision[i], precision[i]
    else:
        reciprocal = 1 / scale
        for i in range(len(target)):
            ratio = predicted[i] * reciprocal
            root = math.sqrt(1 + ratio * ratio)
            residuals[i] = np.copysign(fast.log(abs(ratio) + root), ratio)  # asinh(ratio)
            derivatives[i] = reciprocal / root
    for i in range(len(target)):
        observed = np.copysign(target[i], residuals[i]) if ignore_sign else target[i]
        residuals[i] = observed - residuals[i]
        deviances[i] = residuals[i] * residuals[i]


@jitable
def _compute_quadratic_residuals(fields: Floats, scale: float, vectors: Floats) -> None:
    """The deviance is twice the integral of (y - t)/(scale² + t²) from the mean to y."""
    target, predicted = fields[RowField.TARGET], vectors[RowVector.PREDICTED]
    residuals, derivatives = vectors[RowVector.RESIDUAL], vectors[RowVector.DERIVATIVE]
    deviances = vectors[RowVector.DEVIANCE]
    for i in range(len(target)):
        y, mean = target[i] / scale, predicted[i] / scale
        variance = 1 + mean * mean
        sd = math.sqrt(variance)
        residual = (target[i] - predicted[i]) / (scale * sd)
        angle = fast.arctan((y - mean) / (1 + y * mean))  # atan(y) - atan(mean), modulo pi
        angle += np.copysign(math.pi, y) if 1 + y * mean < 0 else 0.0
        closed_form = 2 * y * angle - fast.log((1 + y * y) / variance)
        series = residual * residual * (1 - 2 / 3 * residual * mean / sd)
        deviance = series if abs(residual) < _MAX_SERIES_RESIDUAL else closed_form
        deviances[i] = deviance if variance < math.inf else math.inf  # else the residual is 0
        residuals[i], derivatives[i] = residual, 1 / (scale * sd)


@jitable
def _compute_count_residuals(fields: Floats, noise: Record, kind: int, vectors: Floats) -> None:
    """The transformed target is the log-likelihood of the saturated model."""
    target, saturated = fields[RowField.TARGET], fields[RowField.TRANSFORMED + noise.variance_model]
    predicted, precisions = vectors[RowVector.PREDICTED], fields[RowField.PRECISION]
    residuals, derivatives = vectors[RowVector.RESIDUAL], vectors[RowVector.DERIVATIVE]
    deviances = vectors[RowVector.DEVIANCE]
    is_poisson, is_logit = kind == Deviance.POISSON, kind == Deviance.LOG_ODDS
    for i in range(len(target)):
        precision = 1.0 if is_poisson else precisions[i]  # the root of the trial count
        mean = 1 / (1 + fast.exp(-predicted[i])) if is_logit else predicted[i]
        complement = 1.0 if is_poisson else 1 - mean + _MEAN_EPSILON
        second_term = -mean if is_poisson else (1 - target[i]) * fast.log(complement)
        log_likelihood = target[i] * fast.log(mean + _MEAN_EPSILON) + second_term
        sd = math.sqrt((mean + _MEAN_EPSILON) * complement)
        deviances[i] = 2 * (saturated[i] - log_likelihood) * precision**2
        residuals[i] = (target[i] - mean) / sd * precision
        derivatives[i] = (sd if is_logit else 1 / sd) * precision


@jitable_reduction
def _sum_inliers(deviances: Floats, weights: Floats, threshold: float) -> tuple[float, float]:
    """Return the weight and the deviance of the rows up to `threshold`, which excludes NaN."""
    weight, deviance = 0.0, 0.0
    for i in range(len(deviances)):
        weight += weights[i] if deviances[i] <= threshold else 0.0
        deviance += weights[i] * deviances[i] if deviances[i] <= threshold else 0.0
    return weight, deviance


@jitable_reduction
def _estimate_robust_variance(deviances: Floats, weights: Floats) -> float:
    """Return the variance of normal errors whose roots have the mean of these errors' roots."""
    weight, total = 0.0, 0.0
    for i in range(len(deviances)):
        weight += weights[i]
        total += weights[i] * math.sqrt(math.sqrt(abs(deviances[i])))
    return (total / weight) ** 4 / _ROOT_MOMENT


@jitable_reduction
def _sum_student_weights(
    values: Floats, deviances: Floats, weights: Floats, width: float
) -> tuple[float, float]:
    """Return the sum of `weights/(width + deviances)`, and that of `values` times those."""
    weight, total = 0.0, 0.0
    for i in range(len(deviances)):
        weight += weights[i] / (width + deviances[i])
        total += weights[i] / (width + deviances[i]) * values[i]
    return weight, total


@jitable_reduction
def _sum_student_logs(deviances: Floats, weights: Floats, width: float) -> float:
    total = 0.0
    for i in range(len(deviances)):
        total += weights[i] * fast.log(1 + deviances[i] / width)
    return total
