"""Linear regression on subsets of many columns, and selection among them.

`SubsetRegression` is for noisy data. Each coefficient has the prior N(0, ratio * noise variance),
as in ridge regression, and the intercept and the noise variance have flat priors. A subset's cost
is its negative log evidence. Precise data need the orthogonal least squares of the functions.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats

type Indices = NDArray[np.intp]
type Subset = tuple[float, list[int], Floats]  # description length, columns and coefficients
type RowTransform = Callable[[Floats], Floats]  # linear, along the last axis

PADDING = -1  # the index of a column of zeros, which fills blocks to one width
_MIN_RESIDUAL_FRACTION = 1e-12  # of the response's sum of squares; less is rounding error
_EXACT_RESIDUAL_FRACTION = 1e-28  # the same for orthogonalization, which does not square the error
_MIN_REMAINDER = 1e-18  # of a column's squared norm, outside the span of the selected columns


class Posterior(NamedTuple):
    """The regression on the columns at `indices`."""

    indices: Indices
    ratio: float  # of each coefficient's prior variance to the noise variance
    inverse_factor: Floats  # of the Cholesky factor of the coefficients' precision
    projections: Floats  # of the response on the columns, times `inverse_factor`
    residual_sum: float  # of squares, including the prior's
    occam_cost: float  # half the log of the prior's volume over the posterior's

    @property
    def coefficients(self) -> Floats:
        """The posterior mean of each column's coefficient."""
        return self.projections @ self.inverse_factor


class SubsetRegression:
    """The regression of `response` on any subset of the columns that `add_columns` has received.

    `whiten` makes the errors independent and of equal variance. `row_count` counts repeated rows.
    """

    def __init__(self, response: Floats, whiten: RowTransform, row_count: float) -> None:
        self._whiten, self._residual_dof = whiten, max(row_count - 1, 1)
        self.row_count = row_count
        self._intercept = whiten(np.ones_like(response))
        self._intercept /= np.linalg.norm(self._intercept)
        self._response = self._center(response)
        self._total_sum = float(self._response @ self._response) or 1.0
        self._columns = np.zeros((0, len(response)))
        self._gram, self._moments = np.zeros((1, 1)), np.zeros(1)  # both end with `PADDING`

    @property
    def column_count(self) -> int:
        """The number of columns that have been added."""
        return len(self._columns)

    @property
    def max_ratio(self) -> float:
        """The largest prior variance ratio at which collinear columns can be factorized."""
        return 1 / (_MIN_RESIDUAL_FRACTION * self.row_count)

    def _center(self, vectors: Floats) -> Floats:
        whitened = self._whiten(vectors)
        return whitened - np.multiply.outer(whitened @ self._intercept, self._intercept)

    def add_columns(self, columns: Floats) -> None:
        """Append `columns`, an array of columns by rows, which get the next indices."""
        added, old_count = self._center(columns), self.column_count
        self._columns = np.vstack([self._columns, added])
        self._gram, products = np.pad(self._gram, (0, len(added))), added @ self._columns.T
        self._gram[old_count:-1, :-1], self._gram[:-1, old_count:-1] = products, products.T
        self._moments = np.r_[self._moments[:-1], added @ self._response, 0.0]

    def condition(self, indices: Indices, ratio: float) -> Posterior:
        """Return the regression on the columns at `indices`, for the prior variance `ratio`."""
        precision = self._gram[indices[:, None], indices] + np.eye(len(indices)) / ratio
        inverse_factor = np.linalg.inv(np.linalg.cholesky(precision))
        projections = inverse_factor @ self._moments[indices]
        occam_cost = -np.log(inverse_factor.diagonal() / ratio**0.5).sum()
        residual_sum = self._total_sum - float(projections @ projections)
        return Posterior(indices, ratio, inverse_factor, projections, residual_sum, occam_cost)

    def compute_cost(self, posterior: Posterior) -> float:
        """Return the cost of `posterior` in nats."""
        return float(
            self._compute_fit_costs(np.array(posterior.residual_sum)) + posterior.occam_cost
        )

    def compute_block_costs(self, posterior: Posterior, blocks: Indices) -> Floats:
        """Return the cost in nats of `posterior` with each row of column indices in `blocks`."""
        overlaps = self._gram[blocks[:, :, None], posterior.indices] @ posterior.inverse_factor.T
        precisions = self._gram[blocks[:, :, None], blocks[:, None]] - overlaps @ overlaps.mT
        precisions += np.eye(blocks.shape[1]) / posterior.ratio
        moments = (self._moments[blocks] - overlaps @ posterior.projections)[:, :, None]
        explained_sums = (moments * np.linalg.solve(precisions, moments)).sum(axis=(1, 2))
        occam_costs = np.linalg.slogdet(precisions * posterior.ratio)[1] / 2 + posterior.occam_cost
        return self._compute_fit_costs(posterior.residual_sum - explained_sums) + occam_costs

    def compute_ratio_costs(self, indices: Indices, ratios: Floats) -> Floats:
        """Return the cost in nats of the columns at `indices`, for each of the prior's `ratios`."""
        eigenvalues, axes = np.linalg.eigh(self._gram[indices[:, None], indices])
        shrinkages = 1 + np.outer(ratios, np.maximum(eigenvalues, 0))
        explained_sums = ratios * ((self._moments[indices] @ axes) ** 2 / shrinkages).sum(axis=1)
        occam_costs = np.log(shrinkages).sum(axis=1) / 2
        return self._compute_fit_costs(self._total_sum - explained_sums) + occam_costs

    def estimate_noise_variance(self, posterior: Posterior) -> float:
        """Return the variance of the whitened errors under `posterior`."""
        floor = _MIN_RESIDUAL_FRACTION * self._total_sum
        return max(posterior.residual_sum, floor) / self._residual_dof

    def _compute_fit_costs(self, residual_sums: Floats) -> Floats:
        fractions = np.maximum(residual_sums / self._total_sum, _MIN_RESIDUAL_FRACTION)
        return self._residual_dof / 2 * np.log(fractions)


def _grow_subsets(
    columns: Floats, target: Floats, base_rss: float, row_count: float, costs: Floats, width: int
) -> Iterator[tuple[list[list[int]], Floats, Floats]]:
    """Yield the best `width` subsets of each size by orthogonal least squares, from size 1.

    Each beam comes with its lengths in nats and its sums of squares. `columns` have the norm 1.
    """
    subsets: list[list[int]] = [[]]
    # For each subset: the columns and then the target, orthogonalized against it.
    remainders, subset_costs = np.vstack([columns, target])[None], np.zeros(1)
    while True:
        squares = np.vecdot(remainders, remainders)
        is_usable, totals = squares[:, :-1] > _MIN_REMAINDER, squares[:, -1:]
        norms = np.where(is_usable, squares[:, :-1], 1.0)
        gains = np.matvec(remainders[:, :-1], remainders[:, -1]) ** 2 / norms
        rss = np.maximum(totals - gains, _MIN_RESIDUAL_FRACTION * totals) + base_rss
        lengths = row_count / 2 * np.log(rss) + subset_costs[:, None] + costs
        lengths[~is_usable] = np.inf
        beam: dict[frozenset[int], tuple[int, int]] = {}
        for index in lengths.argsort(axis=None, kind="stable")[: 3 * width].tolist():
            parent, column = divmod(index, len(costs))
            if len(beam) < width and lengths[parent, column] < np.inf:
                beam.setdefault(frozenset([*subsets[parent], column]), (parent, column))
        if not beam:
            return
        parents, added = np.transpose([*beam.values()])
        subsets, subset_costs = [*map(sorted, beam)], subset_costs[parents] + costs[added]
        yield subsets, lengths[parents, added], rss[parents, added]
        axes = remainders[parents, added] / np.sqrt(norms[parents, added])[:, None]
        remainders = remainders[parents]
        remainders -= np.matvec(remainders, axes)[:, :, None] * axes[:, None]


def _compute_laplace_terms(factors: Floats, coefficients: Floats, variances: Floats) -> Floats:
    """Return the nats for each regression's `coefficients`, given the R of its columns' QR.

    Each coefficient's prior SD is its own magnitude. `variances` are those of the noise.
    """
    singular_values = np.linalg.svdvals(factors * coefficients[..., None, :])
    return np.log1p(singular_values**2 / variances[..., None]).sum(axis=-1) / 2


def find_best_subsets(
    design: Floats,
    target: Floats,
    base_rss: float,
    row_count: float,
    costs: Floats,
    max_size: int,
    beam_width: int,
) -> Iterator[Subset]:
    """Yield the best subsets of the columns of `design` up to `max_size`, by forward beam search.

    `costs` is in nats per column. `base_rss` is a sum of squares that no column can explain, and
    `row_count` is the effective sample size.
    """
    norms = np.linalg.norm(design, axis=0)
    columns = design / np.where(norms > 0, norms, 1.0)
    if len(target) > design.shape[1] + 1:
        reduced = np.asarray(np.linalg.qr(np.c_[columns, target], mode="r"))
        columns, target = reduced[:, :-1], reduced[:, -1]
    yield row_count * np.log(target @ target + base_rss) / 2, [], np.zeros(0)
    beams = _grow_subsets(columns.T, target, base_rss, row_count, costs, beam_width)
    for subsets, lengths, rss in islice(beams, max_size):
        q, r = np.linalg.qr(columns[:, subsets].transpose(1, 0, 2))
        coefficients = np.linalg.solve(r, (target @ q)[..., None])[..., 0]
        lengths = lengths + _compute_laplace_terms(r, coefficients, rss / row_count)
        for length, subset, values in zip(lengths, subsets, coefficients, strict=True):
            yield float(length), subset, values / norms[subset]


def select_columns(
    columns: Floats, target: Floats, costs: Floats, max_count: int, forward_row_count: float
) -> Indices:
    """Return the subset of `columns`, an array of columns by rows, that best describes `target`.

    Forward selection takes `max_count` columns, so that later ones can make earlier ones redundant,
    and backward elimination then finds the shortest description. `costs` is in nats. Forward
    selection counts the rows as `forward_row_count`: with few, it takes cheap columns first.
    """
    row_count, floor = len(target), _EXACT_RESIDUAL_FRACTION * (target @ target)
    columns = np.nan_to_num(columns / np.linalg.norm(columns, axis=1, keepdims=True), posinf=0.0)
    beams, subset = _grow_subsets(columns, target, floor, forward_row_count, costs, 1), list[int]()
    for [subset], _, [rss] in islice(beams, min(max_count, row_count // 2)):  # noqa: B007
        if rss < 2 * floor:
            break

    best_length, best_subset = np.inf, np.zeros(0, np.intp)
    factor = np.c_[columns[subset].T, target]
    while subset:
        factor = np.linalg.qr(factor, mode="r")
        inverse, rss = np.linalg.inv(factor[:-1, :-1]), factor[-1, -1] ** 2 + floor
        coefficients = inverse @ factor[:-1, -1]
        losses = coefficients**2 / np.vecdot(inverse, inverse) / rss
        length = row_count / 2 * np.log(rss) + costs[subset].sum()
        length += _compute_laplace_terms(factor[:-1, :-1], coefficients, rss / row_count)
        if length < best_length:
            best_length, best_subset = length, np.array(subset)
        subset.pop(worst := int(np.argmin(row_count / 2 * np.log1p(losses) - costs[subset])))
        factor = np.delete(factor, worst, axis=1)
    return best_subset
