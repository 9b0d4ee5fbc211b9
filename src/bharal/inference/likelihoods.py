"""The likelihoods of a target: their links, their ranges and their variance models.

A `Likelihood` owns all that depends on the family. It describes itself to the kernels of
`deviance` as `VARIANCE_MODEL` records, from which they compute its value, gradient and curvature.
"""

import math
from abc import ABC, abstractmethod
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.expression.tree import Expression, call
from bharal.inference.fit_data import EXACT_VARIANCE_RATIO, VARIANCE_MODEL, Deviance
from bharal.models.metrics import compute_rms

_RELATIVE_PRECISION = 1e-11  # of a formula's floating-point evaluation, over the target's SD
_FLOAT_PRECISION = 1e-15  # of the target itself, over its magnitude
_MAX_ROUNDED_DIGITS = 4  # a target with more significant digits is not treated as rounded
_COUNT_CORRECTION = 1 / 6  # added to a count in its variance, so that 0 has a finite likelihood


class Link(IntEnum):
    """The function of the mean that a linear predictor equals."""

    IDENTITY = 0
    LOG = 1
    LOGIT = 2

    def apply(self, means: Floats) -> tuple[Floats, Floats]:
        """Return the linear predictor for `means`, and the derivative of the mean by it."""
        if self == Link.IDENTITY:
            return means, np.ones_like(means)
        if self == Link.LOG:
            return np.log(means), means
        return np.log(means / (1 - means)), means * (1 - means)

    def build_inverse(self, predictor: Expression) -> Expression:
        """Return the expression for the mean, given that of the linear `predictor`."""
        if self == Link.LOGIT:
            return call(Op.DIV, 1.0, call(Op.ADD, 1.0, call(Op.EXP, call(Op.NEG, predictor))))
        return call(Op.EXP, predictor) if self == Link.LOG else predictor


class LikelihoodConfig(NamedTuple):
    """The priors of the variance models and of outliers. Costs are in nats."""

    asinh_quantiles: tuple[float, ...] = (0.9, 0.7, 0.5, 0.3, 0.1)  # of |y|, tried as asinh scales
    min_asinh_ratio: float = 2.0  # between successive asinh scales
    proportional_asinh_scale: float = 1e-3  # relative to the smallest |y|
    proportional_noise_cost: float = 3.0  # compared with constant variance
    mixed_noise_cost: float = 5.0  # for any intermediate asinh scale, or for counts
    heteroscedastic_rate: float = 0.02  # for each row, unless the noise is normal and of one size
    tail_dof: float = 4.0  # of Student's t
    heavy_tail_cost: float = 5.0  # for it, compared with constant variance
    min_rounding_sd: float = 0.03  # in units of a rounded target's last digit; closer is luck
    outlier_probability: float = 0.002  # for each row
    # The default loss excludes only isolated gross errors. Nearer rows are a heavy tail.
    min_outlier_ratio: float = 3.0  # of an outlier's distance from the formula to any inlier's
    max_outlier_fraction: float = 0.25  # of the rows


class Observations(NamedTuple):
    """Some rows of a target."""

    values: Floats
    weights: Floats  # frequencies
    sigma: Floats | None
    trials: Floats | None


class VarianceModels(NamedTuple):
    """The variance models of a likelihood on some rows. A fit selects one of them."""

    records: NDArray[np.void]  # `VARIANCE_MODEL`
    precisions: Floats  # `RowField.PRECISION`
    transformed: Floats  # `RowField.TRANSFORMED`, by record and row


class Likelihood(ABC):
    """A family of distributions of a target about a formula's value."""

    links: tuple[Link, ...] = (Link.IDENTITY,)  # that suit a linear predictor
    value_range = (-math.inf, math.inf)  # of the formula, anywhere within the inputs' ranges
    predicts_target = True  # whether the formula is on the target's scale

    @abstractmethod
    def build_variance_models(self, rows: Observations, is_screening: bool) -> VarianceModels:
        """Return the models for `rows`; if `is_screening`, approximations for poor starts."""


class NormalLikelihood(Likelihood):
    """Variance a² + b²·mean², for each ratio a/b that `loss` allows on the target `values`.

    With the loss `auto`, noise of one size may also have a heavy tail, and whole numbers that reach
    down to 0 or 1 may be overdispersed counts.
    """

    def __init__(
        self,
        values: Floats,
        loss: str,
        config: LikelihoodConfig,
        has_sigma: bool,
        is_censored: bool,
    ) -> None:
        self._loss, self._config = loss, config
        self._asinh_scales = [math.inf]
        self.links = (Link.IDENTITY, Link.LOG)[: 1 + bool(values.min() >= 0)]
        is_count = values.min() in (0, 1) and not (values % 1).any()
        self._allows_heavy_tail = loss == "auto" and not (has_sigma or is_censored)
        self._allows_counts = bool(is_count and self._allows_heavy_tail)
        if has_sigma or not len(sizes := np.abs(values[values != 0])):
            return
        self._typical_size = np.median(sizes)
        factor = config.proportional_asinh_scale if len(sizes) == len(values) else 1.0
        lowest, ratio = max(sizes.min() * factor, 1e-120 * sizes.max()), config.min_asinh_ratio
        if loss in ("relative", "log"):
            self._asinh_scales = [lowest]
        elif loss == "auto":
            for quantile in np.quantile(sizes, config.asinh_quantiles, method="lower"):
                if ratio * lowest < quantile < self._asinh_scales[-1] / ratio:
                    self._asinh_scales.append(float(quantile))
            self._asinh_scales.append(lowest)

    def build_variance_models(self, rows: Observations, is_screening: bool) -> VarianceModels:
        """Return the models from constant to proportional variance, and then the others.

        Screening uses the asinh transform, which agrees with the quasi-likelihood to first order,
        and is quadratic in the logarithm of an error of many orders of magnitude. It also
        excludes outliers more readily, since a poor formula does not isolate them.
        """
        values, config = rows.values, self._config
        sd = compute_rms(values - values.mean()) or compute_rms(values) or 1.0
        precisions = np.full(len(values), 1 / sd) if rows.sigma is None else 1 / rows.sigma
        records = _allocate_records(len(self._asinh_scales), Deviance.SQUARED)
        records["asinh_scale"] = self._asinh_scales
        fits_mean = self._loss == "auto" and not is_screening
        is_heteroscedastic = records["asinh_scale"] < math.inf
        records["deviance"][is_heteroscedastic] = (
            Deviance.QUADRATIC if fits_mean else Deviance.ASINH
        )
        transformed = [self._fill_record(record, rows, precisions, sd) for record in records]
        if fits_mean:
            records["min_outlier_ratio"] = config.min_outlier_ratio**2
        if self._allows_heavy_tail and not is_screening:
            records = np.r_[records, self._build_student_record(records[:1], rows.weights.sum())]
            transformed.append(transformed[0])
        if self._allows_counts and not is_screening:
            counts = PoissonLikelihood().build_variance_models(rows, is_screening)
            counts.records["nll_offset"] = config.mixed_noise_cost + rows.weights @ (
                np.log(values + _COUNT_CORRECTION) / 2 + config.heteroscedastic_rate
            )
            records, transformed = np.r_[records, counts.records], [*transformed, *counts[2]]
        return VarianceModels(records, precisions, np.array(transformed))

    def _build_student_record(self, normal: NDArray[np.void], row_count: float) -> NDArray[np.void]:
        """Return the record `normal`, of constant variance, with Student's t for its density."""
        record, config, dof = normal.copy(), self._config, self._config.tail_dof
        log_normalizer = math.lgamma(dof / 2) - math.lgamma((dof + 1) / 2) + math.log(dof / 2) / 2
        record["tail_dof"], row_cost = dof, log_normalizer + config.heteroscedastic_rate
        record["nll_offset"] += config.heavy_tail_cost + row_count * row_cost
        return record

    def _fill_record(
        self, record: np.void, rows: Observations, precisions: Floats, sd: float
    ) -> Floats:
        """Set the costs and variance limits of `record`, and return its transformed target."""
        values, config, scale = rows.values, self._config, record["asinh_scale"]
        rms = compute_rms(values) or 1.0
        resolution = max(_RELATIVE_PRECISION * sd, _FLOAT_PRECISION * rms)
        if scale == math.inf:
            transformed, unit = values * precisions, sd
            record["nll_offset"] = -rows.weights @ np.log(precisions)
            span = np.ptp(values) * np.median(precisions)
        else:
            # An exact 0 stands for a range of values, so its Jacobian is that of a typical row.
            sizes = np.where(values == 0, self._typical_size, values)
            transformed, unit = np.arcsinh(values / scale), math.hypot(rms, scale)
            is_mixed = scale != self._asinh_scales[-1]
            cost = config.mixed_noise_cost if is_mixed else config.proportional_noise_cost
            row_costs = np.log(np.hypot(sizes, scale)) + config.heteroscedastic_rate
            record["nll_offset"], span = cost + rows.weights @ row_costs, np.ptp(transformed)
        record["min_variance"], record["target_variance"] = 1.0, transformed.var()
        if rows.sigma is None:
            record["exact_variance"] = EXACT_VARIANCE_RATIO * (resolution / unit) ** 2
            rounding_sd = config.min_rounding_sd * _find_rounding_unit(values)
            record["min_variance"] = (max(resolution, rounding_sd) / unit) ** 2
        if self._loss in ("auto", "robust") and span:
            self._allow_outliers(record, rows, span)
        return transformed

    def _allow_outliers(self, record: np.void, rows: Observations, span: float) -> None:
        """Add a component that is uniform over `span`, the range of the transformed target."""
        config, row_count = self._config, rows.weights.sum()
        record["outlier_cost"] = math.log(span / config.outlier_probability / math.sqrt(math.tau))
        tied_fraction = (np.unique(rows.values, return_counts=True)[1].max() - 1) / len(rows.values)
        record["min_inlier_variance"] = tied_fraction**2 * record["target_variance"]
        record["max_outlier_count"] = config.max_outlier_fraction * row_count


class PoissonLikelihood(Likelihood):
    """Counts, whose variance is at least their mean."""

    links = (Link.IDENTITY, Link.LOG)
    value_range = (0.0, math.inf)

    def build_variance_models(self, rows: Observations, is_screening: bool) -> VarianceModels:
        """Return the one model. Only values that are not whole numbers may be underdispersed."""
        records, values = _allocate_records(1, Deviance.POISSON), rows.values
        records["min_variance"] = _RELATIVE_PRECISION if (values % 1).any() else 1.0
        saturated = _compute_x_log_x(values) - values
        return VarianceModels(records, np.ones(len(values)), saturated[None])


class BinomialLikelihood(Likelihood):
    """Proportions, whose variance is at least `mean*(1 - mean)/trials`."""

    links = (Link.LOGIT,)
    value_range = (0.0, 1.0)

    def build_variance_models(self, rows: Observations, is_screening: bool) -> VarianceModels:
        """Return the one model. Without trials, the dispersion stands for their reciprocal."""
        records, values = _allocate_records(1, Deviance.BINOMIAL), rows.values
        records["min_variance"] = 1.0
        if rows.trials is None and (values % 1).any():
            records["min_variance"] = _RELATIVE_PRECISION
        elif rows.trials is None:  # Bernoulli trials cannot be overdispersed
            records["max_variance"] = 1.0
        precisions = np.ones(len(values)) if rows.trials is None else np.sqrt(rows.trials)
        saturated = _compute_x_log_x(values) + _compute_x_log_x(1 - values)
        return VarianceModels(records, precisions, saturated[None])


class LogOddsLikelihood(BinomialLikelihood):
    """Class probabilities, of which the formula gives the log-odds."""

    links = (Link.IDENTITY,)
    value_range = (-math.inf, math.inf)
    predicts_target = False

    def build_variance_models(self, rows: Observations, is_screening: bool) -> VarianceModels:
        """Return the one model, whose dispersion is 1."""
        models = super().build_variance_models(rows, is_screening)
        models.records[["deviance", "min_variance", "max_variance"]] = Deviance.LOG_ODDS, 1.0, 1.0
        return models


def build_gaussian_record(min_variance: float, max_variance: float) -> NDArray[np.void]:
    """Return the single variance model of a weighted least-squares problem."""
    records = _allocate_records(1, Deviance.SQUARED)
    records[["min_variance", "max_variance"]] = min_variance, max_variance
    return records


def _allocate_records(record_count: int, deviance: Deviance) -> NDArray[np.void]:
    records = np.zeros(record_count, VARIANCE_MODEL)
    records["deviance"] = deviance
    for field in ("asinh_scale", "max_variance", "outlier_cost", "tail_dof"):
        records[field] = math.inf
    return records


def _compute_x_log_x(x: Floats) -> Floats:
    return x * np.log(np.where(x > 0, x, 1.0))


def _find_rounding_unit(values: Floats) -> float:
    """Return the unit of the last digit if `values` have few significant digits, or else 0."""
    exponent = math.floor(math.log10(np.abs(values).max() or 1.0))
    for unit in 10.0 ** np.arange(exponent, exponent - _MAX_ROUNDED_DIGITS, -1):
        if np.abs(values / unit - np.rint(values / unit)).max() < 1e-9:
            return float(unit)
    return 0.0
