"""The regression target, and the likelihood that a loss gives it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats, require_finite
from bharal.errors import InputError
from bharal.inference import likelihoods
from bharal.inference.likelihoods import Likelihood, LikelihoodConfig

LIKELIHOOD_LOSSES = ("auto", "squared", "relative", "robust", "log", "poisson", "binomial")
LOSSES = (*LIKELIHOOD_LOSSES, "absolute", "minimax")
_MIN_SIZE, _MAX_SIZE = 1e-50, 1e50  # of `exposure` and `trials`, so that a fit cannot overflow
_MIN_UNCENSORED_COUNT = 3


class Target(NamedTuple):
    """The values to predict, as `offset` plus the formula times `exposure` if those are given.

    An `exposure` of shape (k, n) makes value i a weighted sum over the table rows i, n + i, and so
    on, which fits an integral by quadrature.
    """

    name: str
    values: Floats
    weights: Floats | None = None
    sigma: Floats | None = None  # each row's measurement error
    exposure: Floats | None = None
    trials: Floats | None = None  # the denominator of each proportion
    offset: Floats | None = None
    log_odds: bool = False  # the values are probabilities, and the formula gives their log-odds
    groups: Floats | None = None  # a code for each row; rows of one code share a random effect
    order: Floats | None = None  # each row's time, for serially correlated errors
    censoring: Floats | None = None  # -1 if the true value is at most `values`; 1 if at least
    input_sigma: Mapping[str, Floats] | None = None  # measurement errors, by input name
    row_indices: NDArray[np.intp] | None = None  # in the user's table, if rows were left out

    def take_rows(self, rows: NDArray[np.intp]) -> Target:
        """Return the target at the indices `rows`."""
        fields: list[Any] = [x[..., rows] if isinstance(x, np.ndarray) else x for x in self]
        input_sigma = self.input_sigma and {name: x[rows] for name, x in self.input_sigma.items()}
        return Target(*fields)._replace(input_sigma=input_sigma)

    def list_covariates(self) -> list[Floats]:
        """Return the columns, other than the inputs and the weights, that tell two rows apart."""
        columns = [self.sigma, self.exposure, self.trials, self.offset, self.groups, self.order]
        columns += [self.censoring, *(self.input_sigma or {}).values()]
        return [column for column in columns if column is not None]

    def list_digested_fields(self) -> tuple[Any, ...]:
        """Return the fields that identify the target in a checkpoint: those that a search uses."""
        fields = self[: self._fields.index("groups")]
        return fields if self.censoring is None else (*fields, self.censoring)


def select_likelihood(
    target: Target, loss: str, config: LikelihoodConfig | None = None
) -> Likelihood:
    """Return the likelihood for `loss`; raise `InputError` if `target` does not suit it.

    A loss that is no likelihood is searched for by least squares.
    """
    values = target.values

    def require_all(is_valid: NDArray[np.bool_], column: Floats, rule: str) -> None:
        if not is_valid.all():
            row = int(is_valid.argmin())
            raise InputError(f"{rule}, but is {column[row]:g} in row {row}, counting from 0.")

    require_finite(f"The target {target.name!r}", values)
    for name in ("sigma", "exposure", "trials"):
        if (column := getattr(target, name)) is not None and column.ndim == 1:
            require_finite(name, column)
            require_all(column > 0, column, f"{name} must be above 0")
            if name != "sigma":
                is_valid = (column >= _MIN_SIZE) & (column <= _MAX_SIZE)
                require_all(is_valid, column, f"{name} must be from {_MIN_SIZE:g} to {_MAX_SIZE:g}")
    if target.sigma is not None and loss not in ("auto", "squared", "robust"):
        raise InputError(f"sigma sets each row's error, and so does loss={loss!r}. Remove one.")
    if target.trials is not None and loss not in ("auto", "binomial"):
        raise InputError(f"trials are for the binomial loss, but the loss is {loss!r}.")
    if loss == "relative":
        require_all(values != 0, values, "The relative loss divides by the target: it may not be 0")
    if loss == "log":
        require_all(values > 0, values, "The log loss needs a target above 0")
    if (censoring := target.censoring) is not None:
        require_all(np.isin(censoring, (-1, 0, 1)), censoring, "censoring must be -1, 0 or 1")
        if (observed_count := np.count_nonzero(censoring == 0)) < _MIN_UNCENSORED_COUNT:
            raise InputError(
                f"A fit needs {_MIN_UNCENSORED_COUNT} rows that are not censored, but "
                f"{target.name!r} has {observed_count}. Check the coding: 0 means observed."
            )
        if loss not in LIKELIHOOD_LOSSES or loss == "robust" or target.input_sigma:
            conflict = "input_sigma" if target.input_sigma else f"loss={loss!r}"
            raise InputError(f"censoring cannot be combined with {conflict}. Remove one.")
    for name, column in (target.input_sigma or {}).items():
        require_all(column >= 0, column, f"The input_sigma of {name!r} must be 0 or more")
        if loss not in ("auto", "squared"):
            raise InputError(f"input_sigma cannot be combined with loss={loss!r}. Remove one.")
    is_count = target.exposure is not None and target.exposure.ndim == 1 and target.sigma is None
    if loss == "binomial" or target.trials is not None:
        is_valid = (values >= 0) & (values <= 1)
        require_all(is_valid, values, "A binomial target is a proportion from 0 to 1")
        likelihood: Likelihood = likelihoods.BinomialLikelihood()
    elif loss == "poisson" or (loss == "auto" and is_count):
        require_all(values >= 0, values, "A Poisson target is a count of 0 or more")
        likelihood = likelihoods.PoissonLikelihood()
    elif target.log_odds:
        likelihood = likelihoods.LogOddsLikelihood()
    else:
        is_least_squares = loss not in LIKELIHOOD_LOSSES or bool(target.input_sigma)
        return likelihoods.NormalLikelihood(
            values,
            "squared" if is_least_squares else loss,
            config or LikelihoodConfig(),
            has_sigma=target.sigma is not None,
            is_censored=target.censoring is not None,
        )
    if target.censoring is not None or target.input_sigma:
        raise InputError(
            "Censoring and input errors need normal noise, and cannot be combined with counts or "
            "proportions. Remove exposure and trials, or give loss='squared'."
        )
    return likelihood
