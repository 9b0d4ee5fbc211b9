"""Deciding which columns are inputs and which rows are fitted, for Python and commands alike.

Every decision that leaves out or reinterprets data is reported through `RoleOptions.notify`.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray
lazy from scipy.special import chdtrc

from bharal.data.conversion import parse_iso_date
from bharal.data.deduplication import find_distinct_rows
from bharal.data.identifiers import has_long_integers, is_group_identifier, is_row_identifier
from bharal.data.schema import MAX_LEVEL_COUNT, parse_number
from bharal.data.table import (
    Column,
    Floats,
    Table,
    Text,
    as_levels,
    find_missing,
    get_values,
    match_name,
    merge_levels,
)
from bharal.errors import InputError, Notify

_MAX_LEVEL_FRACTION = 2 / 3  # of the observed rows; text with more levels is names or comments
_MAX_MERGED_COUNT = 10 * MAX_LEVEL_COUNT  # free text with more spellings cannot merge to a category
_SAMPLE_LEVEL_COUNT = 200  # that are parsed to tell whether a text column holds numbers
_MAX_IDENTIFIER_INDEX = 2  # in a table with no header, an identifier is among the first columns
# A name in backticks, or an identifier that is neither called nor the exponent of a number.
_NAME = re.compile(r"`((?:[^`]|``)*)`|(?<![\w.])([^\W\d]\w*+)(?!\s*\()")

type Exclusions = Iterator[tuple[str, str]]  # a column's name, and the reason to leave it out
_SIGNIFICANCE_LEVEL = 1e-3
_MAX_ROW_COUNT = 4096
_MAX_COVARIATE_COUNT = 200
_MAX_BIN_COUNT = 8
_MIN_EXPECTED_CELL_COUNT = 5


def find_referenced_columns(
    column_names: Collection[str], expressions: Iterable[str], option_keys: Iterable[str] = ()
) -> set[str]:
    """Return the `column_names` that occur in `expressions`, or that `option_keys` match."""
    names = set()
    for expression in expressions:
        for quoted, identifier in _NAME.findall(expression):
            name = normalize("NFKC", identifier or quoted.replace("``", "`"))
            names |= {name, name.partition("=")[0]}  # `seal=worn` is a level of the column seal
    referenced = {name for name in column_names if normalize("NFKC", name) in names}
    return referenced.union(filter(None, (match_name(key, column_names) for key in option_keys)))


def require_no_target(target_names: Collection[str], expressions: Iterable[str]) -> None:
    """Refuse a template or guess that names a target, which would be fitted as a constant."""
    for expression in expressions:
        for name in sorted(find_referenced_columns(target_names, [expression])):
            raise InputError(
                f"The formula {expression[:200]!r} uses the target {name!r}, which cannot be an "
                f"input of its own formula. Solve the equation for {name!r}, predict another "
                "column, or rename it if it is meant as a constant."
            )


@dataclass(frozen=True, kw_only=True)
class RoleOptions:
    """What the job can use, and what the user said about the columns."""

    notify: Notify
    for_rules: bool  # rules test missing values and any number of levels; formulas cannot
    is_command: bool  # selects how messages spell options
    required: Collection[str] = ()  # inputs by the user's choice, whatever they look like
    categorical: Collection[str] = ()
    has_template: bool = False

    @property
    def features_option(self) -> str:
        """The name of the option that lists the inputs."""
        return "--features" if self.is_command else "`features`"


def select_inputs(table: Table, targets: Mapping[str, Column], options: RoleOptions) -> Table:
    """Return the columns of `table` that are inputs for predicting `targets`, with their types."""
    table = _infer_types(table, options)
    reasons: list[str] = []
    for find_exclusions in (_find_unusable, _find_unrelated, _find_sparse):
        excluded = dict(find_exclusions(table, targets, options))
        table = table.select(name for name in table.columns if name not in excluded)
        for name, reason in excluded.items():
            reasons.append(f"column {name!r}: {reason}")
            if table.columns:
                options.notify(f"Left out {reasons[-1]}")
        if not table.columns:
            causes = "".join(f" Left out {reason}" for reason in reasons[:3])
            raise InputError(f"There is no column to predict {next(iter(targets))!r} from.{causes}")
    for name in (name for name in table.columns if name in table.date_columns):
        options.notify(f"Column {name!r} holds dates, which are taken as days since 1970-01-01.")
    return table


def find_complete_rows(
    columns: Collection[tuple[str, Column]], source: str, notify: Notify
) -> NDArray[np.intp]:
    """Return the indices of the rows with a value in all the named `columns` of `source`."""
    masks = [(name, find_missing(column)) for name, column in columns]
    is_incomplete = np.any([mask for _, mask in masks], axis=0)
    if incomplete_count := int(is_incomplete.sum()):
        name, mask = max(masks, key=lambda item: item[1].sum())
        cause = f"column {name!r} has the most missing values ({mask.sum():,})"
        if is_incomplete.all():
            raise InputError(f"{source} has no complete row: {cause}. Fill it in or leave it out.")
        rows = "row" if incomplete_count == 1 else "rows"
        notify(f"Left out {incomplete_count:,} incomplete {rows} of {source}: {cause}.")
    return np.flatnonzero(~is_incomplete)


def _infer_types(table: Table, options: RoleOptions) -> Table:
    """Return `table` with levels merged, numeric text parsed and group identifiers as levels."""
    columns, date_columns = dict(table.columns), set(table.date_columns)
    for name, column in table.columns.items():
        is_declared = name in options.categorical
        if isinstance(column, Text):
            notices: list[str] = []
            is_too_many = len(column.levels) > _MAX_MERGED_COUNT and _is_free_text(column, options)
            merged = column if is_too_many else merge_levels(name, column, notices.append)
            if not _is_free_text(merged, options):
                columns[name] = merged
                for notice in notices:
                    options.notify(notice)
            elif not (is_declared or options.is_command):  # the file reader has parsed its cells
                columns[name], is_date = _parse_text(name, column, options.notify)
                date_columns |= {name} if is_date else set()
        if not (is_declared or name in options.required) and is_group_identifier(name, column):
            columns[name] = levels = as_levels(columns[name])
            if _is_free_text(levels, options):  # `_find_unusable` reports that
                continue
            remedy = f"give --group {name}" if options.is_command else "hold out whole groups"
            options.notify(
                f"Column {name!r} looks like an identifier that recurs, so its values are levels. "
                f"To score on new ones, {remedy}."
            )
    return replace(table, columns=columns, date_columns=frozenset(date_columns))


def _is_free_text(column: Text, options: RoleOptions) -> bool:
    """Return whether `column` has too many levels to be a category."""
    level_count = len(column.list_present_levels())
    if level_count > MAX_LEVEL_COUNT and not options.for_rules:
        return True
    return level_count > max(2, _MAX_LEVEL_FRACTION * np.count_nonzero(column.codes >= 0))


def _parse_text(name: str, column: Text, notify: Notify) -> tuple[Column, bool]:
    """Return `column` as numbers if most of its levels are numbers, and whether they are dates."""
    sample = column.levels[:: len(column.levels) // _SAMPLE_LEVEL_COUNT + 1]
    numerals = [level for level in sample if _is_number(level)]
    if 2 * len(numerals) <= len(sample):
        return column, False
    try:
        values = np.array([*map(parse_number, column.levels), np.nan])[column.codes]
    except ValueError as error:
        raise InputError(
            f"Column {name!r} holds numbers, but also text such as {error}. Correct that value, "
            "or replace it by NaN."
        ) from None
    with suppress(ValueError):
        parse_iso_date(numerals[0])
        return values, True
    notify(f"Column {name!r} is read as numbers: {numerals[0]!r} is {parse_number(numerals[0]):g}.")
    return values, False


def _is_number(text: str) -> bool:
    with suppress(ValueError):
        return bool(np.isfinite(parse_number(text)))
    return False


def _find_unusable(table: Table, _: Mapping[str, Column], options: RoleOptions) -> Exclusions:
    """Yield the columns that are empty, free text or row identifiers."""
    for name, column in table.columns.items():
        is_required = name in options.required
        column = as_levels(column) if name in options.categorical else column
        if find_missing(column).all() and not is_required:
            yield name, "it is empty."
        elif isinstance(column, Text) and _is_free_text(column, options):
            reason = f"it is text with {len(column.list_present_levels()):,} different values"
            if not is_required:
                yield name, f"{reason}."
            elif not options.for_rules:
                raise InputError(
                    f"Column {name!r} cannot be an input: {reason}, and a formula can use up to "
                    f"{MAX_LEVEL_COUNT:,} that recur. Convert it to numbers, or leave it out."
                )
        elif not is_required and len(table.columns) > 1 and is_row_identifier(name, column):
            yield name, f"it looks like an identifier. {options.features_option} overrules that."


def _find_unrelated(
    table: Table, targets: Mapping[str, Column], options: RoleOptions
) -> Exclusions:
    """Yield the dates and unnamed serial numbers that are not associated with any target."""
    suspects = {name: "holds dates" for name in table.columns if name in table.date_columns}
    if options.for_rules and not table.named:  # rules can memorize serial numbers; formulas cannot
        leading = list(table.columns)[: _MAX_IDENTIFIER_INDEX + 1]
        for name in (name for name in leading if has_long_integers(table.columns[name])):
            suspects[name] = "looks like an identifier"
    covariates = [column for name, column in table.columns.items() if name not in suspects]
    if not covariates:
        return
    for name, description in suspects.items():
        if name in options.required:
            continue
        column = np.asarray(table.columns[name])
        if not any(is_associated(column, target, covariates) for target in targets.values()):
            remedy = f"Name it in {options.features_option} to make it an input."
            yield name, f"it {description}, and adds nothing to the other inputs. {remedy}"


def _find_sparse(table: Table, targets: Mapping[str, Column], options: RoleOptions) -> Exclusions:
    """Yield the columns whose missing values would cost a formula too many rows.

    A column that the formula cannot use may cost none. Any other may cost up to half of the rows
    that have the targets, and up to half of those that the other inputs leave. One column stays.
    """
    if options.for_rules:
        return
    is_usable = ~np.any([*map(find_missing, targets.values())], axis=0)
    masks = {name: find_missing(column)[is_usable] for name, column in table.columns.items()}
    optional = [name for name in masks if masks[name].any() and name not in options.required]
    if not optional:
        return
    remedy = f"Name it in {options.features_option} to fit on fewer rows."
    too_costly = f"so it would cost most of the complete rows. {remedy}"

    def exclude(name: str, reason: str) -> tuple[str, str]:
        mask = masks.pop(name)
        return name, f"it has a value in {(~mask).sum():,} of {len(mask):,} rows, {reason}"

    for name in sorted(optional, key=lambda name: -masks[name].sum()):
        if len(masks) == 1:
            return
        if options.has_template:
            yield exclude(name, "and the template does not use it.")
        elif 2 * masks[name].sum() > len(masks[name]):
            yield exclude(name, too_costly)
        elif len(as_levels(table.columns[name]).list_present_levels()) < 2:
            yield exclude(name, "and always the same one.")
    for name in _find_sparse_block(masks, masks.keys() & optional):
        yield exclude(name, f"and with others like it would cost most of the rows. {remedy}")
    # Leaving out one column can make another decisive, so each pass counts the rows again.
    while len(masks) > 1 and (optional := [name for name in optional if name in masks]):
        missing_counts = np.sum([*masks.values()], axis=0)
        lost_counts = {name: masks[name][missing_counts == 1].sum() for name in optional}
        name = max(optional, key=lost_counts.__getitem__)
        if lost_counts[name] <= np.count_nonzero(missing_counts == 0):
            return
        yield exclude(name, too_costly)


def _find_sparse_block(masks: Mapping[str, NDArray[np.bool_]], optional: set[str]) -> list[str]:
    """Return the sparsest `optional` columns, if the complete cells more than double without them.

    `masks` marks each column's missing values. Columns that are missing together, such as the
    measurements of a follow-up visit, cost no row singly.
    """
    names = sorted(masks, key=lambda name: (name in optional) * masks[name].sum())
    is_incomplete = np.logical_or.accumulate([masks[name] for name in names])
    cell_counts = (~is_incomplete).sum(axis=1) * np.arange(1, len(names) + 1)
    first_index = max(len(names) - len(optional) - 1, 0)
    best_index = first_index + int(cell_counts[first_index:].argmax())
    return names[best_index + 1 :] if cell_counts[best_index] > 2 * cell_counts[-1] else []


def is_associated(column: Floats, target: Column, covariates: Sequence[Column]) -> bool:
    """Return whether `column` is associated with what `covariates` leave of `target` unexplained.

    The residuals of a linear model are tested for a trend in ranks, and for any other dependence
    by a contingency table of quantile bins. The result does not depend on the order of the rows.
    """
    is_observed = np.isfinite(column) & np.isfinite(get_values(target)) & ~find_missing(target)
    if not len(row_indices := np.flatnonzero(is_observed)):
        return False
    keys = [get_values(source)[row_indices] for source in (column, target, *covariates)]
    row_indices = row_indices[find_distinct_rows(keys, None, seed=0)[0][:_MAX_ROW_COUNT]]
    responses = _encode(target[row_indices])[:_MAX_BIN_COUNT]
    design = [term for covariate in covariates for term in _encode(covariate[row_indices])]
    design = design[: min(_MAX_COVARIATE_COUNT, len(row_indices) // 4)]
    matrix = np.transpose([np.ones(len(row_indices)), *design])
    ranks = _rank(column[row_indices])
    p_values = []
    for response in responses:
        residuals = response - matrix @ np.linalg.lstsq(matrix, response)[0]
        residual_ranks = _rank(np.round(residuals, 9))  # rounding error carries no information
        p_values += [_test_trend(ranks, residual_ranks), _test_contingency(ranks, residual_ranks)]
    return bool(p_values) and min(p_values) * len(p_values) < _SIGNIFICANCE_LEVEL


def _encode(column: Column) -> list[Floats]:
    """Return a column scaled to [-1, 1] with 0 where missing, or indicators of its levels."""
    if isinstance(column, Text):
        codes, row_counts = np.unique(column.codes, return_counts=True)
        commonest = codes[np.argsort(-row_counts, kind="stable")][:-1][:_MAX_COVARIATE_COUNT]
        return [(column.codes == code) * 1.0 for code in commonest]
    if not (is_finite := np.isfinite(column)).any():
        return []
    centered = np.where(is_finite, column / 2 - np.median(column[is_finite] / 2), 0.0)
    return [centered / np.abs(centered).max()] if centered.any() else []


def _rank(values: Floats) -> Floats:
    """Return each value's quantile in (0, 1). Equal values share their mean quantile."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse] / len(values)


def _test_trend(first_ranks: Floats, second_ranks: Floats) -> float:
    """Return the p-value of Spearman's correlation, by its likelihood-ratio statistic."""
    if not (np.ptp(first_ranks) and np.ptp(second_ranks)):
        return 1.0
    unexplained_fraction = max(1 - np.corrcoef(first_ranks, second_ranks)[0, 1] ** 2, 1e-3)
    return float(chdtrc(1, -max(len(first_ranks) - 3, 0) * math.log(unexplained_fraction)))


def _test_contingency(first_ranks: Floats, second_ranks: Floats) -> float:
    """Return the p-value of Pearson's chi-squared test of independence on quantile bins."""
    bin_count = min(_MAX_BIN_COUNT, math.isqrt(len(first_ranks) // _MIN_EXPECTED_CELL_COUNT))
    first_bins, second_bins = (_bin(ranks, bin_count) for ranks in (first_ranks, second_ranks))
    observed = np.zeros((first_bins.max() + 1, second_bins.max() + 1))
    np.add.at(observed, (first_bins, second_bins), 1)
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / observed.sum()
    degrees_of_freedom = first_bins.max() * second_bins.max()
    statistic = ((observed - expected) ** 2 / expected).sum()
    return float(chdtrc(degrees_of_freedom, statistic)) if degrees_of_freedom else 1.0


def _bin(ranks: Floats, bin_count: int) -> NDArray[np.intp]:
    """Return consecutive indices of the quantile bins that are not empty."""
    return np.unique((ranks * bin_count).astype(np.intp), return_inverse=True)[1]
