"""Which rows may have dependent errors: those of one group, and neighbors in time.

Both come from the rows' values, and never from their position in the table.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.deduplication import hash_rows
from bharal.data.table import Floats
from bharal.formula.config import ScoringConfig
from bharal.formula.target import Target
from bharal.inference.serial_correlation import TimeAxis

type Labels = NDArray[np.intp]  # a code from 0 for each row

ORDER_NAME = "order"  # of the time axis that the user gives


class DependenceStructure(NamedTuple):
    """The hypotheses about dependent errors. Those that the user did not give have a cost."""

    groups: Labels | None
    has_given_groups: bool
    time_axes: list[TimeAxis]
    has_given_order: bool


def find_dependence_structure(
    target: Target,
    columns: Mapping[str, Floats],
    level_codes: Sequence[NDArray[Any]],
    config: ScoringConfig,
) -> DependenceStructure:
    """Return the groups and the order of `target`, or else any that the numeric `columns` imply.

    A series is the rows of one group, and if their times tie, of one level of each category.
    """
    row_count = len(target.values)
    if target.groups is None:
        groups = _find_clusters(columns.values(), config)
    else:
        groups = _label_rows([target.groups])
    keys = [np.zeros(row_count) if groups is None else groups]
    partitions = _label_rows(keys), _label_rows([*keys, *level_codes])

    def build_axis(name: str, times: Floats) -> TimeAxis:
        axis = TimeAxis.from_times(name, times, partitions[0])
        return axis if axis.lags.all() else TimeAxis.from_times(name, times, partitions[1])

    axes = []
    if target.order is not None:
        axes = [build_axis(ORDER_NAME, target.order)]
    elif row_count >= config.min_series_row_count:
        is_only = len(columns) == 1
        axes = [
            build_axis(*item) for item in columns.items() if is_only or _is_grid(item[1], config)
        ]
        min_length = config.min_effective_series_length
        axes = [axis.limit_correlation(min_length) for axis in axes if axis.lags.all()]
    axes = [axis for axis in axes if np.isfinite(axis.lags).any()]
    if groups is not None and not 1 < groups.max() + 1 < row_count:
        groups = None  # one group is the intercept, and one for each row is the noise
    return DependenceStructure(groups, target.groups is not None, axes, target.order is not None)


def _label_rows(columns: Sequence[NDArray[Any]]) -> Labels:
    return np.unique(hash_rows(columns, 0), return_inverse=True)[1]


def _is_grid(values: Floats, config: ScoringConfig) -> bool:
    """Return whether the distinct `values` are many and evenly spaced, as times are."""
    gaps = np.diff(np.unique(values))
    if len(gaps) + 1 < config.min_series_row_count:
        return False
    is_typical = np.abs(gaps / np.median(gaps) - 1) < config.even_gap_tolerance
    return bool(is_typical.mean() >= config.min_even_fraction)


def _find_clusters(columns: Iterable[Floats], config: ScoringConfig) -> Labels | None:
    """Return the finest partition that two of `columns` make alike, as traits of specimens do."""
    partitions: dict[bytes, Labels] = {}
    clusters = []
    for column in columns:
        _, first_rows, labels = np.unique(column, return_index=True, return_inverse=True)
        max_count = min(len(column) / config.min_cluster_size, config.sampled_group_count)
        if config.min_cluster_count <= len(first_rows) <= max_count:
            other = partitions.setdefault(first_rows[labels].tobytes(), labels)
            changes = np.diff(other[first_rows])
            if changes.min() < 0 < changes.max():  # or one is a mere transform of the other
                clusters.append(labels)
    return max(clusters, key=np.max, default=None)
