"""The distribution of observations about a formula's values."""

import math
from typing import Any, NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.models.storage import Document, read_number, require_type

FAMILIES = ("normal", "poisson", "binomial", "log-odds")


class NoiseModel(NamedTuple):
    """A fitted noise distribution. Its field names are keys of the model file.

    Normal noise has the variance `a² + b²·y²`, which is constant on the scale `asinh(b·y/a)`. That
    covers homoscedastic noise (`crossover` is infinite), proportional noise, and their sum.
    """

    family: str
    deviation: float  # on that scale; for counts and proportions, the square root of the dispersion
    crossover: float  # a/b: the value at which the two variance components are equal
    least: float  # the smallest nonzero magnitude of the target
    spare: float  # the residual degrees of freedom
    outliers: int = 0
    rows: int = 0
    independent: float = 1.0  # the effective sample size, as a fraction of `rows`
    given: bool = False  # whether the user gave each row's error; `deviation` is then a typical one
    shift: float = 0.0  # of the rows' center from the formula on that scale, as the mean is skewed
    sigma_factor: float = 1.0  # by which the scatter exceeds the given errors
    group_deviation: float = (
        0.0  # between groups; on that scale, or for counts relative to the mean
    )
    correlation: float = 0.0  # between neighboring rows, in the order of the column `axis`
    tail_dof: float = 0.0  # if not 0, the noise is Student's t, and `deviation` is its scale
    smoothness: float = 0.0  # if not 0, the correlation of nearest rows' residuals: it is misfit
    axis: str = ""

    @property
    def scale(self) -> str:
        """The name of the fitted scale."""
        if self.family != "normal":
            return self.family
        if self.crossover == math.inf:
            return "linear"
        return "log" if self.crossover < self.least else "asinh"

    @property
    def _is_transformed(self) -> bool:
        return self.family == "normal" and self.crossover != math.inf

    def to_fitted_scale(self, values: Floats) -> Floats:
        """Return `values` transformed to the scale on which the formula was fitted."""
        return np.arcsinh(values / self.crossover) if self._is_transformed else values

    def from_fitted_scale(self, values: Floats) -> Floats:
        """Return `values` transformed back from the fitted scale."""
        return np.sinh(values) * self.crossover if self._is_transformed else values

    def differentiate_scale(self, values: Floats) -> Any:
        """Return the derivative of `to_fitted_scale` at `values`."""
        return 1 / np.hypot(values, self.crossover) if self._is_transformed else 1.0

    def __str__(self) -> str:
        clauses = [self._describe_distribution()]
        if self.tail_dof:
            clauses.append(f"times Student's t with {self.tail_dof:g} degrees of freedom")
        if self.outliers:
            clauses.append(f"with {self.outliers:,} outlier{'s' * (self.outliers > 1)} left out")
        if self.group_deviation:
            clauses.append(f"and {self._format_size(self.group_deviation)} between groups")
        if self.correlation:
            correlation = f"{self.correlation:.{3 if self.correlation > 0.99 else 2}f}"
            clauses.append(f"correlated by {correlation} between neighbors in {self.axis}")
        if self.smoothness:
            clauses.append("and smooth in the inputs, so the formula is an approximation")
        if self.independent < 1:  # only in a model of an earlier release
            row_count = self.independent * self.rows
            clauses.append(f"correlated from row to row, so that they count as {row_count:,.0f}")
        return ", ".join(clauses)

    def _format_size(self, deviation: float) -> str:
        if self.scale in ("linear", "log-odds"):
            return _format_two_digits(deviation)
        return f"{_format_two_digits(100 * deviation)}% of the value"

    def _describe_distribution(self) -> str:
        if self.family == "log-odds":
            return "that of a class, given its odds"
        if self.family != "normal":
            name = "Poisson counts" if self.family == "poisson" else "binomial proportions"
            ratio = f", with {_format_two_digits(self.deviation**2)} times their usual variance"
            if self.family == "binomial" and self.deviation < 1:  # `trials` was not given
                return f"{name}, as if of {self.deviation**-2:,.0f} trials each"
            return name + ratio * (abs(self.deviation**2 - 1) > 0.05)
        if self.given:
            factor = _format_two_digits(self.sigma_factor)
            return "as given" if self.sigma_factor == 1 else f"{factor} times the given errors"
        if not self.deviation:
            return "none: the fit is exact"
        if self.scale == "linear":
            return f"{_format_two_digits(self.deviation)}, of one size on every row"
        relative = self._format_size(self.deviation)
        if self.scale == "log":
            return relative
        return f"{_format_two_digits(self.deviation * self.crossover)} combined with {relative}"

    def to_document(self) -> Document:
        """Return the fields as JSON, with null for an infinite `crossover`."""
        return self._asdict() | ({"crossover": None} if self.crossover == math.inf else {})

    @classmethod
    def from_document(cls, document: Document) -> NoiseModel:
        """Read and validate what `to_document` wrote."""
        noise = cls(
            FAMILIES[FAMILIES.index(document["family"])],
            read_number(document["deviation"]),
            math.inf if document["crossover"] is None else read_number(document["crossover"]),
            read_number(document["least"]),
            read_number(document["spare"]),
            require_type(document["outliers"], int),
            require_type(document["rows"], int),
            read_number(document["independent"]),
            require_type(document["given"], bool),
        )
        added: dict[str, Any] = {
            key: read_number(document[key]) for key in cls._fields[9:-1] if key in document
        }
        noise = noise._replace(**added, axis=require_type(document.get("axis", ""), str))
        if (
            min(noise.crossover, noise.spare, noise.independent) <= 0
            or min(noise.deviation, noise.tail_dof) < 0
        ):
            raise ValueError("the noise has a parameter that is not positive")
        if not 0 <= noise.outliers <= noise.rows < 2**63:
            raise ValueError(f"the noise has {noise.outliers} outliers in {noise.rows} rows")
        return noise


def _format_two_digits(value: float) -> str:
    return f"{float(f'{value:.2g}'):g}"
