"""From a table and its target to a decision list, for the estimators and the command."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bharal.data.deduplication import find_distinct_rows, hash_rows
from bharal.data.labels import Labels
from bharal.data.schema import Feature, Schema
from bharal.data.table import Column, Floats, Table, get_values
from bharal.errors import InputError, require_count, require_fraction, require_positive
from bharal.models.rules.conditions import Conditions, read_columns
from bharal.models.rules.means import MeanRuleList
from bharal.models.rules.model import RuleList
from bharal.rules.config import DEFAULT_CONFIG, RuleConfig
from bharal.rules.dataset import NO_CLASS, BinnedAttribute, RuleConstraints, TrainingSet
from bharal.rules.postprocessing import EnsemblePrior, finalize_rules, simplify_rules
from bharal.rules.regression import NumericTrainingSet, build_regression_problem, fit_means
from bharal.rules.search import RuleSearch, build_problem
from bharal.rules.smoothing import BinnedSample
from bharal.rules.state import decode_hypothesis
from bharal.runtime import loop
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.precompilation import announce_compilation
from bharal.runtime.kernels.selection import Indices
from bharal.runtime.runner import Runner, SearchSettings


@dataclass(frozen=True)
class RuleSettings(SearchSettings):
    """The user's options, validated on construction."""

    max_size: int | None = None
    class_weight: Mapping[Any, float] | str | None = None
    positive: Any = None
    min_precision: float = 0.0
    min_coverage: float = 0.0  # a number of rows, or a fraction of them if under 1
    every_column: bool = False  # set by the command; only a checkpoint's digest depends on it

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_size is not None:
            require_count("max_size", self.max_size, minimum=0)
        require_fraction("min_precision", self.min_precision)
        if self.min_coverage != 0:
            require_positive("min_coverage", self.min_coverage)
        option = self.class_weight
        if not isinstance(option, Mapping) and option not in (None, "balanced"):
            raise InputError(f"class_weight must be 'balanced' or a dict, but is {option!r}.")

    def create_constraints(self, total_weight: float, positive: int) -> RuleConstraints:
        """Return the constraints on rows of `total_weight`, with the class index `positive`."""
        return RuleConstraints(
            2**40 if self.max_size is None else int(self.max_size),
            positive,
            float(self.min_precision),
            float(self.min_coverage * (total_weight if self.min_coverage < 1 else 1)),
        )


def find_rules(
    table: Table,
    labels: Labels,
    weights: Floats | None,
    name: str,
    settings: RuleSettings,
    observer: loop.Observer | None = None,
    excluded: Collection[str] = (),
    config: RuleConfig = DEFAULT_CONFIG,
) -> tuple[RuleList, loop.Run]:
    """Search for rules that predict `labels`, called `name`, from the columns not `excluded`."""
    _precompile()
    budget = settings.create_budget()
    open_runner = functools.partial(_open_runner, "rules", table, labels.codes, weights, settings)
    table, codes, weights, names = _canonicalize_table(table, labels.codes, weights, settings.seed)
    totals = np.bincount(codes, weights, len(labels.classes))
    class_weights = _compute_class_weights(settings.class_weight, labels, totals)
    positive = NO_CLASS if settings.positive is None else labels.find_class_index(settings.positive)
    constraints = settings.create_constraints(totals.sum(), positive)
    rows = _sample_rows(codes, len(totals), config)
    features, columns, attributes = _bin_columns(table, rows, names, excluded, config)
    data = TrainingSet(columns, codes, weights, class_weights, constraints)
    rules: list[Conditions] = [()]
    run, prior = loop.Run([], 0, loop.Stop.EXHAUSTED), None
    if attributes and np.count_nonzero(totals) > 1:
        sample = _encode_sample(data.take(rows), attributes)
        search_budget = _reserve_time(budget, table.rows, config)
        with open_runner(observer) as runner:
            options = constraints, settings.seed, search_budget, config
            problem, probabilities = build_problem(
                attributes, sample, class_weights, totals, *options
            )
            search = RuleSearch(problem, settings.seed, search_budget, [*table.columns])
            rules, run = _run_search(search, runner, data, budget)
        prior = EnsemblePrior(rows, probabilities, search.is_ensemble_better())

    fitted, schema = finalize_rules(rules, data, prior, config), Schema.from_table(table, features)
    return RuleList(fitted, labels.classes, tuple(class_weights.tolist()), schema, name), run


def find_mean_rules(
    table: Table,
    values: Floats,
    weights: Floats | None,
    name: str,
    settings: RuleSettings,
    observer: loop.Observer | None = None,
    config: RuleConfig = DEFAULT_CONFIG,
) -> tuple[MeanRuleList, loop.Run]:
    """Search for rules whose means predict the finite `values`, called `name`."""
    _precompile()
    budget = settings.create_budget()
    open_runner = functools.partial(_open_runner, "mean rules", table, values, weights, settings)
    table, values, weights, names = _canonicalize_table(table, values, weights, settings.seed)
    rows = np.arange(min(table.rows, config.sample_size))
    features, columns, attributes = _bin_columns(table, rows, names, (), config)
    constraints = settings.create_constraints(weights.sum(), NO_CLASS)
    data = NumericTrainingSet.from_values(columns, values, weights, constraints, config.regression)
    rules: list[Conditions] = [()]
    run = loop.Run([], 0, loop.Stop.EXHAUSTED)
    if attributes and data.labels[rows].any():
        sample = _encode_sample(data.take(rows), attributes)
        search_budget = _reserve_time(budget, table.rows, config)
        with open_runner(observer) as runner:
            options = settings.seed, search_budget, config
            problem = build_regression_problem(attributes, sample, data, *options)
            search = RuleSearch(problem, settings.seed, search_budget, [*table.columns])
            rules, run = _run_search(search, runner, data, budget)
    return fit_means(rules, data, values, Schema.from_table(table, features), name, config), run


def _canonicalize_table(
    table: Table, target: Floats, weights: Floats | None, seed: int | None
) -> tuple[Table, Floats, Floats, list[str]]:
    """Return the result of `_merge_rows`, and the column names in the order of the search.

    Neither order depends on that of `table`. Columns are sorted by a digest of their values with
    the target, and by name only if those are equal.
    """
    weights = _normalize_weights(weights)
    counts = np.ones(table.rows) if weights is None else np.ceil(weights.clip(max=2**53))
    multiplicities = counts.astype(np.uint64)

    def compute_sort_key(name: str) -> tuple[int, str]:
        return int(hash_rows([get_values(table.columns[name]), target], 0) @ multiplicities), name

    names = sorted(table.columns, key=compute_sort_key)
    return *_merge_rows(table, target, weights, names, seed), names


def _normalize_weights(weights: Floats | None) -> Floats | None:
    """Scale `weights` to a mean of 1, unless they are row counts: integers that include 1."""
    if weights is not None and weights.any() and ((weights % 1).any() or 1 not in weights):
        return weights / weights[weights > 0].mean()
    return weights


def _merge_rows(
    table: Table, target: Floats, weights: Floats | None, names: Iterable[str], seed: int | None
) -> tuple[Table, Floats, Floats]:
    """Return the distinct rows with their weights, shuffled by a hash of the columns `names`."""
    keys = [get_values(table.columns[name]) for name in names]
    rows, weights = find_distinct_rows([*keys, target], weights, seed)
    return table.take(rows), target[rows], weights


def _bin_columns(
    table: Table, rows: Indices, names: list[str], excluded: Collection[str], config: RuleConfig
) -> tuple[list[Feature], dict[str, Column], list[BinnedAttribute]]:
    """Return the features on `rows` and their columns; and the attributes, in the order `names`."""
    candidates = {
        name: BinnedAttribute.from_column(name, column, config, table.level_orders.get(name, ()))
        for name, column in table.take(rows).columns.items()
    }
    features = [attribute.feature for attribute in candidates.values()]
    columns = read_columns(table, features)

    def is_usable(attribute: BinnedAttribute) -> bool:
        column = columns[attribute.feature.name][: config.sample_size]
        varies = attribute.value_count > 1 or np.ptp(attribute.encode_column(column))
        return attribute.feature.name not in excluded and bool(varies)

    return features, columns, [candidates[name] for name in names if is_usable(candidates[name])]


def _encode_sample(data: TrainingSet, attributes: list[BinnedAttribute]) -> BinnedSample:
    values = np.array([a.encode_column(data.columns[a.feature.name]) for a in attributes])
    is_ordered = np.array([attribute.feature.is_ordered for attribute in attributes])
    return BinnedSample(values, is_ordered, data.labels, data.weights)


def _reserve_time(budget: Budget, row_count: int, config: RuleConfig) -> Budget:
    """Return a copy of `budget`, less the seconds for postprocessing `row_count` rows."""
    search_budget = replace(budget)
    if seconds := budget.seconds:
        reserve = config.reserved_seconds[0] + config.reserved_seconds[1] * row_count
        search_budget.seconds = seconds - min(reserve, config.max_reserved_fraction * seconds)
    return search_budget


def _open_runner(
    job: str,
    table: Table,
    target: Floats,
    weights: Floats | None,
    settings: RuleSettings,
    observer: loop.Observer | None,
) -> AbstractContextManager[Runner]:
    """Open the runner of `job`.

    Its checkpoint's identity has the distinct rows, as hashed in the user's order of the columns,
    and the order of any levels.
    """
    if settings.checkpoint is not None:
        weights = _normalize_weights(weights)
        table, target, weights = _merge_rows(table, target, weights, table.columns, settings.seed)
    orders = sorted(item for item in table.level_orders.items() if item[0] in table.columns)
    return settings.open_runner(observer, job, table, target, weights, *orders)


def _run_search(
    search: RuleSearch, runner: Runner, data: TrainingSet, budget: Budget
) -> tuple[list[Conditions], loop.Run]:
    """Run `search`, and simplify its best list on `data` in what remains of `budget`."""
    with budget.share_clock_with(search.budget):
        run = runner.run(search, search.budget)
    attributes, config = search.problem.attributes, search.config
    rules = decode_hypothesis(search.best, attributes)
    is_smoothed = search.examples is not search.problem.observed
    return simplify_rules(rules, attributes, data, is_smoothed, budget, config), run


def _compute_class_weights(class_weight: Any, labels: Labels, totals: Floats) -> Floats:
    if class_weight == "balanced":
        return totals.mean() / np.where(totals > 0, totals, totals.mean())
    weights = np.ones(len(totals))
    for label, weight in (class_weight or {}).items():
        require_positive(f"The weight of class {label!r}", weight)
        weights[labels.find_class_index(label)] = weight
    return weights


def _sample_rows(codes: Indices, class_count: int, config: RuleConfig) -> Indices:
    """Return the first rows of each class in `codes`, up to a quota that keeps rare ones whole."""
    quotas = np.bincount(codes, minlength=class_count) * config.sample_size / len(codes)
    quotas = np.maximum(quotas, config.sample_size / config.min_quota_divisor / class_count)
    rows = [np.flatnonzero(codes == code)[: math.ceil(quota)] for code, quota in enumerate(quotas)]
    return np.sort(np.concatenate(rows))


@functools.cache
def _precompile() -> None:
    """Compile the kernels, or load them from the cache, before the clock starts."""
    ones, constraints = np.ones(2), RuleConstraints(1, NO_CLASS, 0.0, 0.0)
    sample = BinnedSample(np.array([[1, 2]], np.uint8), np.ones(1, bool), np.arange(2), ones)
    arguments = [BinnedAttribute(Feature("x"), ones[:1])], sample, ones, ones, constraints, 0
    with announce_compilation():
        problem, _ = build_problem(*arguments, Budget(), DEFAULT_CONFIG)
        RuleSearch(problem, 0, Budget()).restore_from_results({"rules": [], "smoothed": False}, 0)
