"""From the search's best hypothesis to readable rules with classes, counts and probabilities."""

import functools
import itertools
import math
import string
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bharal.data.levels import format_level
from bharal.data.schema import Feature
from bharal.data.table import Column, Floats, Table, Text, as_levels, find_missing
from bharal.models.rules.conditions import Condition, Conditions, find_first_matches, read_columns
from bharal.models.rules.model import Rule, RuleList
from bharal.rules.config import RuleConfig
from bharal.rules.dataset import NO_CLASS, BinnedAttribute, Mask, TrainingSet, count_literals
from bharal.rules.scoring import is_overstated
from bharal.rules.separation import find_exact_rules, merge_conditions
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.selection import Indices


class EnsemblePrior(NamedTuple):
    """The ensemble's class probabilities for some rows."""

    rows: Indices
    probabilities: Floats
    is_trusted: bool  # whether it predicts better than a list fitted to the labels


def simplify_rules(
    rules: list[Conditions],
    attributes: list[BinnedAttribute],
    data: TrainingSet,
    is_smoothed: bool,
    budget: Budget,
    config: RuleConfig,
) -> list[Conditions]:
    """Return `rules` with round thresholds, and without redundant columns and conditions."""
    features = [attribute.feature for attribute in attributes]
    edges = {attribute.feature.name: attribute.edges for attribute in attributes}
    head = data.take(slice(config.tuning_row_count))
    result = _merge_synonyms(rules, features, head, config)
    if any(condition.feature.levels is None for rule in result for condition in rule):
        result = tune_thresholds(result, head, edges, config)
        min_gain = config.min_condition_gains[is_smoothed]
        result = prune_rules(result, head, edges, min_gain, budget, config)
    if not _is_feasible(result, data, config):
        result = tune_thresholds(rules, head, {}, config)

    # A literal costs the nats for its column and side, and log(row count) / 2 for its threshold.
    literal_cost = math.log(2 * len(features)) + math.log(len(data.labels)) / 2

    def compute_sort_key(candidate: list[Conditions]) -> tuple[float, int]:
        cost = data.compute_log_loss(candidate) + literal_cost * count_literals(candidate)
        return round(cost, 6), len(candidate)

    if (
        (exact := find_exact_rules(features, data, budget, config.screening_row_count))
        and count_literals(exact) <= data.constraints.max_size
        and compute_sort_key(exact) < compute_sort_key(result)
        and _is_feasible(exact, data, config)
    ):
        result = tune_thresholds(exact, data, {}, config)
    return [
        tuple(_as_equality(c, data) for c in sorted(rule, key=_get_name_key)) for rule in result
    ]


def _get_name_key(condition: Condition) -> tuple[str, int, str]:
    """Return a key that sorts by the column's name, with `x2` before `x10`."""
    name = condition.feature.name
    return name.rstrip(string.digits), len(name), name


def finalize_rules(
    rules: list[Conditions], data: TrainingSet, prior: EnsemblePrior | None, config: RuleConfig
) -> tuple[Rule, ...]:
    """Fit each rule's class and statistics on `data`, and drop those that violate a constraint."""
    fitted = _fit_rules(rules, data, prior, config)
    while (index := _find_violation(fitted, data)) is not None:
        rules = rules[:index] + rules[index + 1 :]
        fitted = _fit_rules(rules, data, prior, config)
    head = data.take(slice(config.tuning_row_count))
    covers = np.array([head.match(rule) for rule in rules])
    for index, rule in enumerate(fitted[:-1]):
        dependencies = _find_dependencies(covers[: index + 1], rule.label, head, config)
        fitted[index] = rule._replace(depends_on=dependencies)
    return tuple(fitted)


def _merge_synonyms(
    rules: list[Conditions], features: list[Feature], data: TrainingSet, config: RuleConfig
) -> list[Conditions]:
    """Use one of two equivalent `features` (minutes and their charge), preferably the first."""
    pairs = [*itertools.combinations((f for f in features if _list_conditions(rules, f)), 2)]
    head, (margin, fraction) = data.take(slice(config.synonym_row_count)), config.max_synonym_loss
    for new, old in pairs + [pair[::-1] for pair in pairs]:
        if _list_conditions(rules, new) and (result := _restate(rules, old, new, head, config)):
            max_loss = margin + (1 + fraction) * data.compute_log_loss(rules)
            is_no_larger = count_literals(result) <= count_literals(rules)
            rules = result if is_no_larger and data.compute_log_loss(result) <= max_loss else rules
    return rules


def _list_conditions(rules: list[Conditions], feature: Feature) -> list[Condition]:
    return [condition for rule in rules for condition in rule if condition.feature is feature]


def _restate(
    rules: list[Conditions], old: Feature, new: Feature, data: TrainingSet, config: RuleConfig
) -> list[Conditions] | None:
    """Return `rules` with each condition on `old` restated on `new`, or None if one cannot be."""
    substitutes, column = {}, data.columns[new.name]
    for condition in _list_conditions(rules, old):
        passes = data.match((condition,))
        substitutes[condition] = _fit_condition(passes, new, column)
        error_count = (substitutes[condition].match_rows(column) != passes).sum()
        if error_count >= config.max_disagreement * min(passes.sum(), (~passes).sum()):
            return None
    result = [merge_conditions(substitutes.get(c, c) for c in rule) for rule in rules]
    return result if substitutes else None


def _fit_condition(passes: Mask, feature: Feature, column: Column) -> Condition:
    """Return the condition on `column` that agrees with `passes` on the most rows."""
    votes, is_missing = np.where(passes, 1.0, -1.0), find_missing(column)
    missing = bool(votes[is_missing].sum() > 0)
    if isinstance(column, Text):
        totals = np.bincount(column.codes[~is_missing], votes[~is_missing])[: len(column.levels)]
        return Condition.from_levels(feature, np.flatnonzero(totals > 0).tolist(), missing)
    values, inverse = np.unique(column[~is_missing], return_inverse=True)
    sums = np.r_[0, np.bincount(inverse, votes[~is_missing]).cumsum()]
    stop = int((sums - np.minimum.accumulate(sums)).argmax())  # of the maximum subarray
    if not stop:
        return Condition(feature, 0.0, 0.0, missing=missing)
    edges = [-math.inf, *values[:-1].tolist(), math.inf]
    return Condition(feature, edges[int(sums[:stop].argmin())], edges[stop], missing=missing)


def _as_equality(condition: Condition, data: TrainingSet) -> Condition:
    """Return `> 0` as `= 1`, and `<= 0` as `= 0`, if `condition` is on a column of 0 and 1."""
    column = data.columns[condition.feature.name]
    if isinstance(column, Text) or not np.isin(column[~np.isnan(column)], (0, 1)).all():
        return condition
    values = np.flatnonzero(condition.match_rows(np.array([0.0, 1.0])))
    if len(values) != 1:
        return condition
    return Condition(condition.feature, missing=condition.missing, equals=float(values[0]))


def _fit_rules(
    rules: list[Conditions], data: TrainingSet, ensemble: EnsemblePrior | None, config: RuleConfig
) -> list[Rule]:
    """Give each rule the class of lowest expected cost, with counts shrunk towards `ensemble`."""
    counts, strengths = data.count_classes(rules), np.array(config.prior_strengths)
    base_rates = counts.sum(axis=0) / counts.sum()
    sums = np.tile(base_rates, (len(rules), 1))
    if ensemble is not None:
        sample = data.take(ensemble.rows)
        masses = ensemble.probabilities * sample.weights[:, None] * (base_rates > 0)
        np.add.at(sums, sample.find_first_matches(rules), masses)
    prior = sums / sums.sum(axis=1, keepdims=True)
    # A list with no error keeps a prior of one row, so that no rule loses its class.
    if np.count_nonzero(counts, axis=1).max() > 1:
        is_trusted = ensemble and ensemble.is_trusted
        prior *= strengths[-1] if is_trusted else _select_strength(counts, prior, strengths)
    probabilities = (counts + prior) / (counts + prior).sum(axis=1, keepdims=True)
    gains, positive = probabilities * data.class_weights, data.constraints.positive
    if positive != NO_CLASS and len(base_rates) > 1:
        gains[:-1, positive], gains[-1, positive] = np.inf, -np.inf
    statistics = (map(tuple, array.tolist()) for array in (counts, probabilities))
    return [*map(Rule, rules, gains.argmax(axis=1).tolist(), *statistics, strict=True)]


def _select_strength(counts: Floats, prior: Floats, strengths: Floats) -> float:
    """Return the one of `strengths` for `prior` with the highest Dirichlet-multinomial evidence."""
    is_present, gammaln = counts.any(axis=0), np.vectorize(math.lgamma)
    counts, alphas = counts[:, is_present], strengths[:, None, None] * prior[:, is_present]
    evidence = (gammaln(counts + alphas) - gammaln(alphas)).sum(axis=2)
    evidence -= gammaln(counts.sum(axis=1) + strengths[:, None]) - gammaln(strengths[:, None])
    return float(strengths[evidence.sum(axis=1).argmax()])


def _is_feasible(rules: list[Conditions], data: TrainingSet, config: RuleConfig) -> bool:
    _, _, min_precision, min_coverage = data.constraints
    if min_precision:
        return _find_violation(_fit_rules(rules, data, None, config), data) is None
    return not min_coverage or bool((data.count_classes(rules)[:-1].sum(1) >= min_coverage).all())


def _find_violation(rules: list[Rule], data: TrainingSet) -> int | None:
    """Return the index of the first rule that decides no row or violates a constraint."""
    _, _, min_precision, min_coverage = data.constraints
    for index, rule in enumerate(rules[:-1]):
        if not (rule.coverage >= min_coverage and rule.precision >= min_precision):
            return index
    return None


def _find_dependencies(
    covers: Mask, label: int, data: TrainingSet, config: RuleConfig
) -> tuple[int, ...]:
    """Return a few earlier rules without whose `covers` the last rule is true when read alone."""
    cover = covers[-1]
    earlier, labels, weights = covers[:-1, cover], data.labels[cover], data.weights[cover]
    base_rate = data.weights @ (data.labels == label) / data.weights.sum()

    def evaluate_without(indices: list[int]) -> tuple[float, bool]:
        """Return the rule's precision, and whether `label` is its best class."""
        remains = ~earlier[indices].any(axis=0)
        counts = np.bincount(labels[remains], weights[remains], len(data.class_weights))
        gains = counts * data.class_weights
        return counts[label] / max(counts.sum(), 1e-300), gains[label] >= gains.max()

    overlapping = np.flatnonzero(earlier.any(axis=1)).tolist()
    list_precision, is_best_in_list = evaluate_without(overlapping)

    def is_sufficient(indices: list[int]) -> bool:
        precision, is_best = evaluate_without(indices)
        is_misleading = is_overstated(precision, list_precision, base_rate, config.kernel)
        return (is_best or not is_best_in_list) and not is_misleading

    return select_dependencies(overlapping, evaluate_without, is_sufficient)


def select_dependencies(
    overlapping: list[int],
    evaluate_without: Callable[[list[int]], Any],
    is_sufficient: Callable[[list[int]], bool],
) -> tuple[int, ...]:
    """Return a minimal sufficient subset of `overlapping`, grown by the highest evaluation."""
    selected: list[int] = []
    while not is_sufficient(selected):
        candidates = (index for index in overlapping if index not in selected)
        selected.append(max(candidates, key=lambda index: evaluate_without([*selected, index])))
    for index in selected[::-1]:
        if is_sufficient(subset := [other for other in selected if other != index]):
            selected = subset
    return tuple(sorted(selected))


# Thresholds: from a bin edge to the roundest number that fits about as well


def tune_thresholds(
    rules: list[Conditions], data: TrainingSet, edges: dict[str, Floats], config: RuleConfig
) -> list[Conditions]:
    """Move each threshold within its two adjacent bins; with no `edges`, across no row."""
    rules = list(rules)

    @functools.cache
    def sort_column(name: str) -> Floats:
        column = np.asarray(data.columns[name])
        return np.sort(column[~np.isnan(column)])

    def tune_bound(name: str, bound: float, values: Floats, gains: Floats) -> float:
        low, high = _find_best_interval(bound, values, gains, edges.get(name), config)
        return round_threshold(low, high, sort_column(name))

    for position, is_undecided, row_gains in _iterate_gains(rules, data):
        for index, condition in enumerate(rules[position]):
            if condition.feature.levels is not None or not condition.can_match_value():
                continue
            name, above, at_most = condition.feature.name, condition.above, condition.at_most
            others = rules[position][:index] + rules[position][index + 1 :]
            is_affected = is_undecided & data.match(others)
            values, gains = np.asarray(data.columns[name])[is_affected], row_gains[is_affected]
            if at_most < math.inf:
                at_most = tune_bound(name, at_most, values[values > above], gains[values > above])
            if above > -math.inf:
                passes = values <= at_most
                above = tune_bound(name, above, values[passes], -gains[passes])
            if above < at_most:
                tuned = condition._replace(above=above, at_most=at_most)
                rules[position] = (*others[:index], tuned, *others[index:])
    return rules


def prune_rules(
    rules: list[Conditions],
    data: TrainingSet,
    edges: dict[str, Floats],
    min_gain: float,
    budget: Budget,
    config: RuleConfig,
) -> list[Conditions]:
    """Drop the conditions and rules that save less than `min_gain` nats per condition.

    Such a rule often only corrects a coarse threshold, which has no reason to move while the rule
    is in the list. The list without the rule is therefore tuned again before the comparison.
    """
    rules = list(rules)
    for position, is_undecided, gains in _iterate_gains(rules, data):
        if budget.is_out_of_time():
            return rules
        for condition in rules[position]:
            others = tuple(other for other in rules[position] if other is not condition)
            is_excluded = is_undecided & data.match(others) & ~data.match((condition,))
            if others and gains[is_excluded].sum() > -min_gain:
                rules[position] = others
    loss = data.compute_log_loss(rules)
    for position, rule in enumerate(rules[:-1]):
        if budget.is_out_of_time():
            break
        rest = rules[:position] + rules[position + 1 :]
        if _has_adjacent_threshold(rule, rest, edges, config.adjacent_bin_count):
            rest = min(rest, tune_thresholds(rest, data, edges, config), key=data.compute_log_loss)
        if data.compute_log_loss(rest) - loss <= min_gain * len(rule):
            return prune_rules(rest, data, edges, min_gain, budget, config)
    return rules


def refine_thresholds(model: RuleList, training: Table, held_out: Table) -> RuleList:
    """Return `model` with each threshold moved to where it misclassifies fewest `held_out` rows.

    A threshold stays between the same two `training` rows, so no training count changes. Both
    tables have the target column. If no move helps, the result is `model` itself.
    """
    rules = [rule.conditions for rule in model.rules]
    rule_labels = np.array([rule.label for rule in model.rules])
    class_names = tuple(map(format_level, model.classes.tolist()))
    labels = as_levels(held_out[model.target]).map_to_levels(class_names)
    weights = np.array([*model.class_weights, 0.0])[labels]
    tables = [(read_columns(table, model.features), table.rows) for table in (training, held_out)]

    def with_bound(rule_index: int, index: int, field: str, bound: float) -> list[Conditions]:
        conditions = list(rules[rule_index])
        conditions[index] = conditions[index]._replace(**{field: bound})  # type: ignore[arg-type]
        return [*rules[:rule_index], tuple(conditions), *rules[rule_index + 1 :]]

    for rule_index, index, field, threshold in list(_iterate_bounds(rules)):
        name = rules[rule_index][index].feature.name
        values, new_values = (np.asarray(columns[name]) for columns, _ in tables)
        # The rule that each row fires if it lies above the threshold, and if it lies below.
        extremes = [with_bound(rule_index, index, field, bound) for bound in (-math.inf, math.inf)]
        fired, new_fired = ([find_first_matches(r, *table) for r in extremes] for table in tables)
        decided = values[fired[0] != fired[1]]
        low = decided[decided <= threshold].max(initial=-math.inf)
        high = decided[decided > threshold].min(initial=math.inf)
        inside = (low < new_values) & (new_values < high)
        if not (inside.any() and math.isfinite(high - low)):
            continue
        is_correct_above, is_correct_below = rule_labels[new_fired] == labels
        gains = weights * (is_correct_below * 1.0 - is_correct_above)
        distinct, inverse = np.unique(new_values[inside], return_inverse=True)
        totals = np.r_[0, np.bincount(inverse, gains[inside]).cumsum()]
        if totals[best := totals.argmax()] > totals[distinct.searchsorted(threshold, "right")]:
            ends = np.r_[low, distinct, high][best : best + 2].tolist()
            column = np.unique(np.r_[values, new_values])
            bound = round_threshold(ends[0], ends[1], column[~np.isnan(column)])
            rules = with_bound(rule_index, index, field, bound)
    refined = tuple(
        rule._replace(conditions=conditions)
        for rule, conditions in zip(model.rules, rules, strict=True)
    )
    return model if refined == model.rules else replace(model, rules=refined)


def _iterate_bounds(rules: list[Conditions]) -> Iterator[tuple[int, int, str, float]]:
    """Yield each finite bound's rule index, condition index, field name and value."""
    for rule_index, conditions in enumerate(rules):
        for index, condition in enumerate(conditions):
            is_interval = condition.feature.levels is None and condition.can_match_value()
            for operator, bound in condition.list_comparisons() if is_interval else ():
                if operator != "=":
                    yield rule_index, index, "above" if operator == ">" else "at_most", bound


def _has_adjacent_threshold(
    rule: Conditions, other_rules: list[Conditions], edges: dict[str, Floats], distance: int
) -> bool:
    """Return whether a threshold of `rule` is within `distance` bins of one of `other_rules`."""

    def find_bins(conditions: Iterable[Condition]) -> list[tuple[str, int]]:
        return [
            (condition.feature.name, int(edges[condition.feature.name].searchsorted(bound)))
            for condition in conditions
            for _, bound in condition.list_comparisons()
        ]

    pairs = itertools.product(find_bins(rule), find_bins(itertools.chain(*other_rules)))
    return any(
        name == other_name and abs(index - other_index) <= distance
        for (name, index), (other_name, other_index) in pairs
    )


def _iterate_gains(
    rules: list[Conditions], data: TrainingSet
) -> Iterator[tuple[int, Mask, Floats]]:
    """Yield each position, the rows that reach it, and the nats that each saves if decided there.

    The caller may change the rule at that position.
    """
    compute_losses = data.fit_row_losses(rules)
    is_undecided = np.ones(len(data.labels), bool)
    for index in range(len(rules) - 1):
        fallback = index + 1 + data.find_first_matches(rules[index + 1 :])
        savings = compute_losses(fallback) - compute_losses(index)
        yield index, is_undecided, data.weights * savings
        is_undecided &= ~data.match(rules[index])


def _find_best_interval(
    threshold: float, values: Floats, gains: Floats, edges: Floats | None, config: RuleConfig
) -> tuple[float, float]:
    """Return the interval of thresholds near `threshold` whose lower `values` gain about the most.

    Both of its ends are `threshold` if no two `values` are near enough.
    """
    distinct, inverse = np.unique(values, return_inverse=True)
    lows, highs = distinct[:-1], distinct[1:]  # of each interval between consecutive values
    is_near = is_current = (lows <= threshold) & (threshold < highs)
    if edges is not None:
        index, limits = edges.searchsorted(threshold), np.r_[-math.inf, edges, math.inf]
        is_near = (highs > limits[index]) & (lows < limits[min(index + 2, len(limits) - 1)])
    if not is_near.any():
        return threshold, threshold
    totals = np.where(is_near, np.bincount(inverse, gains).cumsum()[:-1], -math.inf)
    best = (totals + config.min_threshold_gain * is_current).argmax()
    worse = np.r_[-1, np.flatnonzero(totals < totals[best] - config.max_rounding_loss), len(totals)]
    first, last = worse[worse < best].max() + 1, worse[worse > best].min() - 1
    return float(lows[first]), float(highs[last])


def round_threshold(low: float, high: float, column: Floats) -> float:
    """Return the number with the fewest digits that splits the sorted `column` in `[low, high)`.

    It splits the same way whether the values are float64, float32 or text, since it differs from
    each of them in float32. The exception is a whole number, which every format holds exactly: it
    may equal a value, as in `calls > 3`. An empty interval stands for the two values around `low`.
    """
    if low == high:
        index = column.searchsorted(low, "right")
        if not 0 < index < len(column):
            return low
        low, high = column[index - 1 : index + 1].tolist()
    for dtype in (np.float32, np.float64):  # float32 may be too coarse to separate the values
        for candidate in _generate_round_numbers(low, high):
            if low <= candidate < high and _is_unambiguous(candidate, column, dtype):
                return candidate + 0.0  # -0.0 becomes 0.0
    return low


def _generate_round_numbers(low: float, high: float) -> Iterator[float]:
    """Yield the midpoint and `low`, rounded to ever more digits."""
    midpoint = low / 2 + high / 2
    magnitude = math.floor(math.log10(max(abs(low), abs(high))))
    for digit_count in range(-magnitude - 1, 17 - magnitude):
        yield round(midpoint, digit_count)
        yield round(low, digit_count)


def _is_unambiguous(threshold: float, column: Floats, dtype: type[np.floating]) -> bool:
    """Return whether the neighbors of `threshold` in `column` keep their sides in `dtype`."""
    index = column.searchsorted(threshold, "right")
    with np.errstate(over="ignore", under="ignore"):
        below, rounded, above = np.array(
            [column[index - 1], threshold, column[index]], dtype
        ).tolist()
    is_exact_integer = threshold.is_integer() and threshold == rounded
    return rounded < above and (below < rounded or is_exact_integer)
