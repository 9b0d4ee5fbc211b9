"""The exact list of a table in which one conjunction separates each class, in closed form.

The search sees a number only as one of a few dozen bins, on a sample of the rows. A class boundary
inside a bin is a noisy region to it, which it either misses or spends extra rules on. A class's
bounding box has no such limit, and no conjunction separates the class unless that box does.
"""

import math
from collections.abc import Iterable

import numpy as np

from bharal.data.schema import Feature
from bharal.data.table import Column, Text, find_missing
from bharal.models.rules.conditions import Condition, Conditions
from bharal.rules.dataset import NO_CLASS, Mask, TrainingSet, count_literals
from bharal.rules.state import MAX_CONDITION_COUNT, MAX_RULE_COUNT
from bharal.runtime.budget import Budget


def find_exact_rules(
    features: list[Feature], data: TrainingSet, budget: Budget, screening_row_count: int
) -> list[Conditions] | None:
    """Return a list with one rule per class and no error on `data`, or None if none is found."""
    if len(data.labels) > screening_row_count:  # a few rows refute most tables
        head = data.take(slice(screening_row_count))
        if _separate_classes(features, head, budget) is None:
            return None
    rules = _separate_classes(features, data, budget)
    if rules is None or len(rules) > MAX_RULE_COUNT or max(map(len, rules)) > MAX_CONDITION_COUNT:
        return None
    return rules


def _separate_classes(
    features: list[Feature], data: TrainingSet, budget: Budget
) -> list[Conditions] | None:
    """Remove the classes with the shortest rules, the rarest first, until one class is left."""
    rules: list[Conditions] = []
    positive = data.constraints.positive
    while True:
        class_totals = np.bincount(data.labels, data.weights)
        labels = sorted(np.flatnonzero(class_totals).tolist(), key=class_totals.__getitem__)
        if len(labels) < 2 or (positive != NO_CLASS and positive not in labels):
            return [*rules, ()]
        rules_by_size: dict[int, list[Conditions]] = {}
        for label in labels if positive == NO_CLASS else [positive]:
            if budget.is_out_of_time():
                return None
            if rule := _separate_class(features, data, data.labels == label):
                rules_by_size.setdefault(count_literals([rule]), []).append(rule)
            if 1 in rules_by_size:
                break
        if not rules_by_size:
            return None
        shortest_rules = rules_by_size[min(rules_by_size)][: len(labels) - 1]
        rules += shortest_rules
        is_undecided = data.find_first_matches([*shortest_rules, ()]) == len(shortest_rules)
        data = data.take(np.flatnonzero(is_undecided))


def _separate_class(features: list[Feature], data: TrainingSet, is_member: Mask) -> Conditions:
    """Return a short conjunction that only the rows in `is_member` pass; empty if there is none."""
    bounds = [
        bound
        for feature in features
        for bound in _find_bounds(feature, data.columns[feature.name], is_member)
    ]
    is_other = ~is_member
    # By bound and row of another class.
    excludes = np.array([~data.match((bound,))[is_other] for bound in bounds], bool)
    if not bounds or not excludes.any(axis=0).all():
        return ()
    # Greedy set cover. The row that the fewest bounds exclude narrows each choice.
    selected: list[int] = []
    sizes = np.array([bound.size for bound in bounds])
    while (is_admitted := ~excludes[selected].any(axis=0)).any():
        remaining = excludes[:, is_admitted]
        is_candidate = remaining[:, remaining.sum(axis=0).argmin()]
        selected.append(int((is_candidate * remaining.sum(axis=1) / sizes).argmax()))
    for index in selected.copy():
        if excludes[[other for other in selected if other != index]].any(axis=0).all():
            selected.remove(index)
    return merge_conditions(bounds[index] for index in sorted(selected))


def merge_conditions(conditions: Iterable[Condition]) -> Conditions:
    """Return the conjunction of `conditions`, with one condition for each feature."""
    merged: dict[str, Condition] = {}
    for condition in conditions:
        merged[condition.feature.name] = merged.get(condition.feature.name, condition) & condition
    return tuple(merged.values())


def _find_bounds(feature: Feature, column: Column, is_member: Mask) -> Conditions:
    """Return the tightest one-sided conditions on `column` that all rows in `is_member` pass."""
    is_missing = find_missing(column)
    has_missing = bool(is_missing[is_member].any())
    if isinstance(column, Text):
        levels = np.unique(column.codes[is_member & ~is_missing]).tolist()
        if levels and levels[-1] >= len(feature.levels or ()):  # a rare level passes no condition
            return ()
        return (Condition.from_levels(feature, levels, has_missing),)
    values = column[is_member & ~is_missing]
    if not len(values):
        return (Condition(feature, 0.0, 0.0, missing=True),)
    # With no value beyond it, a bound is infinite and excludes only the missing values.
    above = float(column[column < values.min()].max(initial=-math.inf))
    at_most = float(values.max()) if (column > values.max()).any() else math.inf
    return (
        Condition(feature, above=above, missing=has_missing),
        Condition(feature, at_most=at_most, missing=has_missing),
    )
