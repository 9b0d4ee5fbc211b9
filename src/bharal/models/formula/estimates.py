"""The estimates of a formula's constants, with their standard errors and covariance."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.models.formula import quantities
from bharal.models.formula.quantities import Quantity
from bharal.models.storage import Document, read_index, read_number, require_type

MAX_ANCHOR_COUNT = 100


class Constant(NamedTuple):
    """A fitted constant, as printed. One for a level is named as in `V[treated]`."""

    name: str
    value: float
    error: float  # the standard error; NaN if the constant is not identifiable


class Snap(NamedTuple):
    """A constant that was set to a simple `value`, from which it did not differ significantly."""

    fitted: float
    error: float
    value: float
    text: str  # such as `2/3` or `4*pi`


@dataclass(frozen=True, eq=False)
class Estimates:
    """Constants and their errors, conditional on the formula's structure and snapped constants.

    `unrounded` has each constant by name, at full precision. With many levels, only the covariances
    with the constants at the indices `anchors` are stored: the rest are conditionally independent.
    """

    constants: tuple[Constant, ...]
    with_anchors: Floats  # the covariance of each constant with each anchor
    anchors: NDArray[np.intp]
    unrounded: dict[str, float] = field(default_factory=dict)
    snaps: tuple[Snap, ...] = ()
    reduced_chi2: float | None = None  # chi-squared per degree of freedom, if `sigma` was given
    part: str | None = None  # the expression found for a template's placeholder
    prior_sds: dict[str, float] = field(default_factory=dict)  # of a linear model's ridge prior
    is_shrunk: bool = True  # False if constants by level are fixed effects

    @cached_property
    def covariance(self) -> Floats:
        """The covariance matrix of `constants`."""
        if len(self.anchors) == len(self.constants):
            return self.with_anchors
        loadings, unique_variances = self.factors
        return loadings @ loadings.T + np.diag(unique_variances)

    @cached_property
    def factors(self) -> tuple[Floats, Floats]:
        """`R` and `d`, where the covariance is `R @ R.T + diag(d)`. Undetermined entries are 0."""
        errors = np.nan_to_num([constant.error for constant in self.constants])
        scales = np.where(errors > 0, errors, 1.0)
        correlations = np.nan_to_num(self.with_anchors / scales[:, None] / scales[self.anchors])
        eigenvalues, axes = np.linalg.eigh(correlations[self.anchors])
        used = eigenvalues > 1e-15 * len(eigenvalues)
        loadings = scales[:, None] * (correlations @ axes[:, used]) / np.sqrt(eigenvalues[used])
        unique_variances = np.maximum(errors**2 - (loadings**2).sum(axis=1), 0.0)
        unique_variances[self.anchors] = 0.0
        return loadings, unique_variances

    def estimate_quantity(self, text: str, level: float = 0.95, dof: float = math.inf) -> Quantity:
        """Return a function of the constants, such as `log(2)/k`, with its limits at `level`.

        `dof` is the degrees of freedom with which the noise was estimated.
        """
        radius = quantities.compute_critical_value(level, dof)
        expression = quantities.parse_quantity(text, [x.name for x in self.constants])
        indices = trees.list_variables(expression)
        expression = trees.replace_variables(expression, lambda i: trees.Variable(indices.index(i)))
        used = [self.constants[index] for index in indices]
        values = np.array([self.unrounded.get(name, value) for name, value, _ in used])
        common, unique_variances = self.factors
        loadings = np.c_[common[indices], np.diag(np.sqrt(unique_variances[indices]))]
        loadings[np.isnan([constant.error for constant in used])] = np.nan
        return quantities.propagate_uncertainty(expression, values, loadings, radius)

    def to_document(self) -> Document:
        """Return the estimates as JSON, with null for NaN."""
        constants = [
            c._asdict() | {"error": _encode_nan(c.error), "unrounded": self.unrounded[c.name]}
            for c in self.constants
        ]
        return {
            "constants": constants,
            "covariance": [[*map(_encode_nan, row)] for row in self.with_anchors.tolist()],
            "anchors": self.anchors.tolist(),
            "snaps": [snap._asdict() for snap in self.snaps],
            "reduced_chi2": self.reduced_chi2,
            "part": self.part,
            "prior_sds": self.prior_sds,
            "is_shrunk": self.is_shrunk,
        }

    @classmethod
    def from_document(cls, document: Document) -> Estimates:
        """Read what `to_document` wrote. Format 1 has neither anchors nor unrounded values."""
        entries, chi2, part = document["constants"], document["reduced_chi2"], document["part"]
        indices = document.get("anchors", range(len(entries)))
        anchors = [read_index(index, len(entries)) for index in indices]
        covariance = np.array([[*map(_decode_nan, row)] for row in document["covariance"]])
        return cls(
            tuple(map(_read_constant, entries)),
            covariance.reshape(len(entries), len(anchors)),
            np.array(anchors, np.intp),
            {item["name"]: read_number(item.get("unrounded", item["value"])) for item in entries},
            tuple(map(_read_snap, document["snaps"])),
            None if chi2 is None else read_number(chi2),
            None if part is None else require_type(part, str),
            {name: read_number(sd) for name, sd in document.get("prior_sds", {}).items()},
            require_type(document.get("is_shrunk", True), bool),
        )


def _read_constant(fields: Document) -> Constant:
    name = require_type(fields["name"], str)
    return Constant(name, read_number(fields["value"]), _decode_nan(fields["error"]))


def _read_snap(fields: Document) -> Snap:
    fitted, error, value = (read_number(fields[key]) for key in ("fitted", "error", "value"))
    return Snap(fitted, error, value, require_type(fields["text"], str))


def _encode_nan(value: float) -> float | None:
    return value if np.isfinite(value) else None


def _decode_nan(value: Any) -> float:
    return np.nan if value is None else read_number(value)
