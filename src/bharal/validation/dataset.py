"""A training table with its column roles, split into training and held-out rows or into folds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.deduplication import hash_rows
from bharal.data.schema import (
    Schema,
    find_unseen_rows,
    get_unseen_level,
    read_feature,
    read_lower_vertex,
)
from bharal.data.table import Column, Floats, Table, Text, as_levels, find_missing, get_values
from bharal.errors import Notify, format_count
from bharal.models.rules.model import RuleList, find_undecided_rows

AUXILIARY_KINDS = "sigma", "exposure", "trials"
WEIGHT_COLUMN = "\0weights"  # a name that no file can contain
ROW_COLUMN = "\0rows"  # each row's index among the file's data rows
CENSORING_PREFIX = "\0censoring of "  # with a target's name, the column of its censoring codes
_MIN_FOLD_TRAINING_ROW_COUNT = 4  # a score from a fit to fewer rows is meaningless

type ValueSource = str | float  # a column name, or one value for all rows
type AuxiliarySources = dict[str, dict[str, ValueSource]]  # by kind, then by target
RowIndices = NDArray[np.intp]
Split = tuple[RowIndices, RowIndices]  # the training rows, and the held-out ones

FOLD_COUNT = 5
DEFAULT_HOLDOUT_FRACTION = 0.2
MIN_HOLDOUT_ROW_COUNT = 30  # by default; with fewer rows a test score is mostly noise


class SplitOptions(NamedTuple):
    """How to choose the rows on which a model is scored."""

    group: str | None = None  # a column whose levels are held out whole
    order: str | None = None  # a column whose largest values are held out
    holdout_fraction: float | None = None  # None selects the default
    seed: int = 0
    has_test_table: bool = False  # whether the held-out rows come from another table


@dataclass(frozen=True)
class Dataset:
    """The usable rows of a table, as `all_rows` and as `training` and possibly empty `held_out`."""

    targets: list[str]
    features: list[str]
    columns: list[str]  # all column names of the file
    auxiliary: AuxiliarySources
    split_options: SplitOptions
    notify: Notify
    all_rows: Table
    training: Table
    held_out: Table
    split_description: str = ""
    duplicate_count: int = 0  # held-out rows that equal a training row
    input_sigma: dict[str, ValueSource] = field(default_factory=dict)  # by input name
    line_numbers: Any = ()  # in the file, of each of its data rows

    @property
    def target(self) -> str:
        """The first target."""
        return self.targets[0]

    def get_auxiliary(self, kind: str, target: str, table: Table) -> Floats | None:
        """Return the sigma, exposure or trials (`kind`) of `target` for the rows of `table`."""
        return read_values(table, self.auxiliary[kind][target]) if kind in self.auxiliary else None

    def clear_holdout(self) -> Dataset:
        """Return a copy with every row in `training`."""
        return replace(self, training=self.all_rows, held_out=self.all_rows.take(np.arange(0)))

    def split_holdout(self, is_version1: bool) -> Dataset:
        """Hold out rows. Format version 1 always used a fixed fraction, and split duplicates."""
        table, options, duplicate_count = self.all_rows, self.split_options, 0
        fraction = options.holdout_fraction
        if is_version1 and table.rows < MIN_HOLDOUT_ROW_COUNT:
            fraction = 0
        elif is_version1 and fraction is None:
            fraction = DEFAULT_HOLDOUT_FRACTION
        if options.group:
            split = split_by_group(table[options.group], fraction, options.seed)
            description = "by group"
        elif options.order:
            split = split_by_time(np.asarray(table[options.order]), fraction)
            description = f"the latest by {options.order}"
        else:
            duplicates, description = self._find_duplicate_groups(), "at random"
            groups = np.arange(table.rows) if is_version1 else duplicates
            split = split_randomly(groups, fraction, options.seed)
            if is_version1:
                duplicate_count = int(np.isin(duplicates[split[1]], duplicates[split[0]]).sum())
        return replace(
            self,
            split_options=options._replace(holdout_fraction=fraction),
            training=table.take(split[0]),
            held_out=table.take(split[1]),
            split_description=description,
            duplicate_count=duplicate_count,
        )

    def make_folds(self) -> tuple[list[Split], str]:
        """Return cross-validation splits, or none if rows are too few, and a description."""
        table, options = self.all_rows, self.split_options
        if options.order and not options.group:
            folds = make_forward_folds(np.asarray(table[options.order]))
            description = f"the later half by {options.order}, from the rows before"
        elif options.group:
            groups = as_levels(table[options.group]).codes
            folds = make_random_folds(groups, [], options.seed)
            description = f"whole groups by {options.group}"
        else:
            columns = (table[name] for name in (self.target, *self.features))
            strata = [column.codes for column in columns if isinstance(column, Text)]
            folds = make_random_folds(self._find_duplicate_groups(), strata, options.seed)
            description = "at random"
        are_usable = all(len(training) >= _MIN_FOLD_TRAINING_ROW_COUNT for training, _ in folds)
        return folds if are_usable else [], description

    def describe_holdout(self) -> list[str]:
        """Return notes on which rows a model of `training` was fitted and scored on."""
        fraction, min_row_count = self.split_options.holdout_fraction, MIN_HOLDOUT_ROW_COUNT
        if self.held_out.rows:
            caveat = f", but {self.duplicate_count:,} of them are training rows too"
            return [
                "Neither the search nor the choice saw the held-out rows "
                f"({self.split_description}){caveat if self.duplicate_count else ''}.",
                "The model was not refitted on all rows, so the scores are the printed model's.",
            ]
        if fraction == 0:
            reason = "No rows were held out"
        elif fraction is None and self.training.rows < min_row_count:
            reason = f"There were too few rows to hold any out (under {min_row_count})"
        else:
            reason = f"There were too few different rows to hold any out {self.split_description}"
        return [f"{reason}, so the model was fitted on all rows."]

    def _find_duplicate_groups(self) -> Any:
        table = self.all_rows
        return find_duplicate_groups(table.select(self.features), table[self.target])


def get_weights(table: Table) -> Floats | None:
    """Return the row weights of a `Dataset`'s `table`, or None if its file has none."""
    return np.asarray(table[WEIGHT_COLUMN]) if WEIGHT_COLUMN in table.columns else None


def get_censoring(table: Table, target: str) -> Floats | None:
    """Return the censoring codes of `target` in a `Dataset`'s `table`, or None if it has none."""
    name = CENSORING_PREFIX + target
    return np.asarray(table[name]) if name in table.columns else None


def read_values(table: Table, source: ValueSource) -> Floats:
    """Return the column of `table` that `source` names, or the constant `source` for each row."""
    return np.asarray(table[source]) if isinstance(source, str) else np.full(table.rows, source)


def find_predictable_rows(
    model: Any, table: Table, consequence: str, unseen: str = "error", notify: Notify | None = None
) -> NDArray[np.intp]:
    """Return the indices of the rows of `table` that `model.predict` accepts under `unseen`.

    `notify` receives one message per reason for exclusion, which ends with `consequence`.
    """
    columns = {feature.name: read_lower_vertex(table, feature) for feature in model.features}
    is_predictable = np.ones(table.rows, bool)

    def exclude_rows(mask: NDArray[np.bool_], reason: str) -> None:
        if notify and (row_count := int((mask & is_predictable).sum())):
            notify(f"{format_count(row_count, 'row')} with {reason}, {consequence}.")
        is_predictable[mask] = False

    for feature in model.features if unseen == "error" else []:
        mask = find_unseen_rows(columns[feature.name])
        if mask.any() and feature.name not in model.schema.abridged:
            level = get_unseen_level(table, feature, int(mask.argmax()))
            exclude_rows(mask, f"a level of {feature.name!r} that training never saw ({level!r})")
    if not isinstance(model, RuleList):
        mask = sum(map(find_missing, columns.values()), np.zeros(table.rows, bool))
        exclude_rows(mask, "a missing input")
    elif unseen == "error":
        mask = find_undecided_rows(model, columns, table.rows)
        exclude_rows(mask, "a missing input that decides the class, where training had no gaps")
    return np.flatnonzero(is_predictable)


def find_duplicate_groups(inputs: Table, target: Column) -> RowIndices:
    """Return, for each row, the index of the first row that must be on the same side of a split.

    Equal rows stay together. If `target` has few values, so do rows with equal `inputs`; otherwise
    training would keep only a class's exceptions. A contingency table, such as passengers by class
    and sex, has no groups, because its rows repeat as new rows would.
    """
    columns = [*map(get_values, inputs.columns.values())]
    first_equal = _find_first_occurrences(hash_rows([*columns, get_values(target)], 0))
    is_repeat = first_equal != np.arange(inputs.rows)
    if not is_repeat.any() or not (isinstance(target, Text) or len(np.unique(target)) <= 10):
        return first_equal
    first_same_inputs = _find_first_occurrences(hash_rows(columns, 0))
    if _is_contingency_table(columns, np.unique(first_same_inputs), np.bincount(first_equal)):
        return np.arange(inputs.rows)
    return np.where(
        np.isin(first_same_inputs, first_same_inputs[is_repeat]), first_same_inputs, first_equal
    )


def _is_contingency_table(
    columns: list[Floats], distinct_rows: RowIndices, counts: RowIndices
) -> bool:
    """Return whether a few distinct integer rows cover most combinations, with unequal `counts`."""
    if len(distinct_rows) >= MIN_HOLDOUT_ROW_COUNT or len(set(counts.tolist()) - {0}) == 1:
        return False
    values = [np.unique(column[distinct_rows]) for column in columns]
    are_integers = not any((np.nan_to_num(levels) % 1).any() for levels in values)
    return are_integers and len(distinct_rows) > math.prod(map(len, values)) / 2


def find_shared_rows(table: Table, other: Table, schema: Schema) -> NDArray[np.bool_]:
    """Return a mask of the rows of `table` that equal a row of `other` on `schema`'s features."""
    hashes = (
        hash_rows([get_values(read_feature(source, feature)) for feature in schema.features], 0)
        for source in (table, other)
    )
    return np.isin(next(hashes), next(hashes))


def split_randomly(groups: RowIndices, fraction: float | None, seed: int) -> Split:
    """Hold out a random `fraction` of the rows, keeping each of the duplicate `groups` together."""
    group_count = np.count_nonzero(groups == np.arange(len(groups)))
    fraction = 0 if fraction is None and group_count < MIN_HOLDOUT_ROW_COUNT else fraction
    return split_by_time(np.random.default_rng(seed).permutation(len(groups))[groups], fraction)


def split_by_group(groups: Column, fraction: float | None, seed: int) -> Split:
    """Hold out random whole `groups`, with about a `fraction` of the rows."""
    distinct, inverse = np.unique(get_values(groups), return_inverse=True)
    return split_by_time(np.random.default_rng(seed).permutation(len(distinct))[inverse], fraction)


def split_by_time(times: Floats, fraction: float | None) -> Split:
    """Hold out about a `fraction` of the rows, with the latest `times`. Ties stay together."""
    if fraction is None:
        fraction = DEFAULT_HOLDOUT_FRACTION if len(times) >= MIN_HOLDOUT_ROW_COUNT else 0
    distinct, counts = np.unique(times, return_counts=True)
    is_held_out = np.zeros(len(times), bool)
    if fraction > 0 and len(distinct) > 1:
        later_counts = len(times) - np.cumsum(counts)[:-1]
        is_held_out = times > distinct[np.abs(later_counts - fraction * len(times)).argmin()]
    return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)


def _find_first_occurrences(keys: NDArray[np.uint64]) -> RowIndices:
    ordered = np.sort(keys)
    if (ordered[1:] != ordered[:-1]).all():  # the usual case, which sorting alone shows quickly
        return np.arange(len(keys))
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first_indices[inverse]


def make_random_folds(
    groups: NDArray[np.number], strata: Sequence[NDArray[np.int32]], seed: int
) -> list[Split]:
    """Return folds that keep the rows of each of `groups` together, stratified by `strata`."""
    _, first_rows, inverse = np.unique(groups, return_index=True, return_inverse=True)
    shuffled = np.random.default_rng(seed).permutation(len(first_rows))
    order = np.lexsort(np.vstack([shuffled, *(codes[first_rows] for codes in reversed(strata))]))
    fold = order.argsort()[inverse] % FOLD_COUNT
    fold_count = min(FOLD_COUNT, len(first_rows)) if len(first_rows) > 1 else 0
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(fold_count)]


def make_forward_folds(times: Floats) -> list[Split]:
    """Return folds that score consecutive blocks of the later half of `times` on earlier rows."""
    distinct = np.unique(times)
    blocks = np.array_split(distinct[(len(distinct) + 1) // 2 :], FOLD_COUNT)
    return [
        (np.flatnonzero(times < block[0]), np.flatnonzero(np.isin(times, block)))
        for block in blocks
        if len(block)
    ]
