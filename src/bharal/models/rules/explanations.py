"""The implicit conditions of a rule: those that follow from failing the earlier rules."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from bharal.data.schema import Feature, Schema
from bharal.data.table import Column, Text
from bharal.expression.printer import quote_name
from bharal.models.rules.conditions import Condition, Conditions

Facts = dict[str, Condition]  # the conditions known to hold, by column name


def describe_implied_conditions(
    conditions: Conditions, earlier_rules: Sequence[Conditions], schema: Schema
) -> list[str]:
    """Return short clauses stating that a row which matches `conditions` fails `earlier_rules`."""
    stated = _index_by_column(conditions)
    facts, implied = dict(stated), {}
    while True:  # unit propagation: a rule with one undetermined condition must fail that one
        rules = [_drop_implied(rule, facts) for rule in earlier_rules if _can_match(rule, facts)]
        negations = (_negate_condition(rule[0], facts, schema) for rule in rules if len(rule) == 1)
        if (fact := next(filter(None, negations), None)) is None:
            break
        facts[fact.feature.name] = implied[fact.feature.name] = fact
    clauses = [str(_drop_stated_bound(fact, stated.get(name))) for name, fact in implied.items()]
    return clauses + [f"NOT ({' AND '.join(map(str, x))})" for x in dict.fromkeys(rules) if x]


def explain_rows(
    rules: Sequence[Conditions],
    labels: Sequence[int],
    columns: dict[str, Column],
    rule_indices: NDArray[np.intp],
) -> tuple[list[tuple[int, list[str]]], NDArray[np.intp]]:
    """Return the explanations, each a rule index and clauses, and each row's explanation index.

    The clauses are sufficient for the class: the conditions of the rule in `rule_indices`, and
    enough more to fail every earlier rule with another label.
    """
    explanations: list[tuple[int, list[str]]] = []
    explanation_indices = np.empty_like(rule_indices)
    for index in np.unique(rule_indices).tolist():
        rows, stated = np.flatnonzero(rule_indices == index), _index_by_column(rules[index])
        other_class_rules = (rules[i] for i in range(index) if labels[i] != labels[index])
        competitors = [rule for rule in other_class_rules if _can_match(rule, stated)]
        conditions = [condition for rule in competitors for condition in rule]
        examples, groups = _group_equivalent_rows(conditions, columns, rows)
        explanation_indices[rows] = len(explanations) + groups
        failures = {c: _list_failures(c, columns[c.feature.name][examples]) for c in conditions}
        by_competitor = [[(c.feature.name, failures[c]) for c in rule] for rule in competitors]
        describe = functools.cache(_describe_facts)
        for group in range(len(examples)):
            causes = [{name: c for name, x in rule if (c := x[group])} for rule in by_competitor]
            names = _find_hitting_set(causes, stated)
            facts = {name: [condition] for name, condition in stated.items()}
            for cause_by_name in causes:
                name = next(name for name in names if name in cause_by_name)
                facts.setdefault(name, []).append(cause_by_name[name])
            explanations.append((index, [describe(*on_column) for on_column in facts.values()]))
    return explanations, explanation_indices


def _group_equivalent_rows(
    conditions: list[Condition], columns: dict[str, Column], rows: NDArray[np.intp]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return a row of each group that `conditions` cannot distinguish, and each row's group."""
    groups = np.zeros_like(rows)
    for name in _index_by_column(conditions):
        bins = _assign_bins(columns[name][rows], [c for c in conditions if c.feature.name == name])
        groups = np.unique(groups * (bins.max() + 1) + bins, return_inverse=True)[1]
    return rows[np.unique(groups, return_index=True)[1]], groups


def _assign_bins(column: Column, conditions: list[Condition]) -> NDArray[np.intp]:
    """Return a bin for each row, such that a bin's rows fail `conditions` in the same way."""
    if isinstance(column, Text):
        return column.codes.astype(np.intp) + 1
    if any(condition.equals is not None for condition in conditions):
        return np.unique(column, return_inverse=True)[1]
    bounds = [bound for condition in conditions for bound in (condition.above, condition.at_most)]
    return np.unique([*bounds, math.inf]).searchsorted(column)  # NaN sorts last


def _list_failures(condition: Condition, column: Column) -> list[Condition | None]:
    """Return, for each row, the fact by which it fails `condition`, or None if it matches."""
    bins = _assign_bins(column, [condition])
    _, examples, bins = np.unique(bins, return_index=True, return_inverse=True)
    pairs = zip(examples, condition.match_rows(column[examples]), strict=True)
    failures = [None if ok else _explain_failure(condition, column, row) for row, ok in pairs]
    return [failures[index] for index in bins.tolist()]


def _explain_failure(condition: Condition, column: Column, row: int) -> Condition:
    """Return the fact by which `row` fails `condition`. For an unseen level it has no levels."""
    feature = condition.feature
    if isinstance(column, Text):
        if (code := int(column.codes[row])) >= len(column.levels):
            return Condition(feature)
        return _make_missing_test(feature) if code < 0 else Condition(feature, levels=(code,))
    if math.isnan(value := float(column[row])):
        return _make_missing_test(feature)
    if condition.equals is not None:
        return Condition(feature, equals=value)
    return next(side for side in _list_complement(condition) if side.above < value <= side.at_most)


def _describe_facts(*facts: Condition) -> str:
    fact = functools.reduce(operator.and_, facts)
    if fact.can_match_value() or fact.missing:
        return str(fact)
    return f"{quote_name(fact.feature.name)} is none of the known values"


def _index_by_column(conditions: Sequence[Condition]) -> Facts:
    return {condition.feature.name: condition for condition in conditions}


def _drop_stated_bound(fact: Condition, stated: Condition | None) -> Condition:
    if stated is None or fact.feature.levels is not None or fact.size < 2:
        return fact
    if fact.above == stated.above and fact.at_most != stated.at_most:
        return fact._replace(above=-math.inf)
    return fact._replace(at_most=math.inf) if fact.at_most == stated.at_most else fact


def _can_match(rule: Conditions, facts: Facts) -> bool:
    intersections = (c & facts[c.feature.name] for c in rule if c.feature.name in facts)
    return all(condition.can_match_value() or condition.missing for condition in intersections)


def _drop_implied(rule: Conditions, facts: Facts) -> Conditions:
    return tuple(c for c in rule if (fact := facts.get(c.feature.name)) is None or fact & c != fact)


def _negate_condition(condition: Condition, facts: Facts, schema: Schema) -> Condition | None:
    """Return the fact that holds of a column that fails `condition`, if it is one condition."""
    feature = condition.feature
    if feature.name in schema.abridged and feature.name not in facts:
        return None  # no condition matches its rare levels
    if feature.levels is not None:
        codes = (code for code in range(len(feature.levels)) if code not in condition.levels)
        sides = [Condition(feature, levels=tuple(codes))]
    elif condition.equals is not None:
        sides = [Condition(feature, equals=1 - condition.equals)]
    else:
        sides = _list_complement(condition)
    may_be_missing = not condition.missing and feature.name not in schema.complete
    sides = [side._replace(missing=may_be_missing) for side in sides]
    if fact := facts.get(feature.name):
        sides = [side & fact for side in sides]
    nonempty = [side for side in sides if side.can_match_value()]
    return None if len(nonempty) > 1 else (nonempty or sides)[0]


def _list_complement(condition: Condition) -> list[Condition]:
    """Return the intervals of numbers that fail `condition`, in ascending order."""
    feature, above, at_most = condition[:3]
    if above >= at_most:
        return [Condition(feature)]
    sides = [Condition(feature, at_most=above), Condition(feature, above=at_most)]
    return [side for side in sides if side.can_match_value()] or [_make_missing_test(feature)]


def _make_missing_test(feature: Feature) -> Condition:
    bounds = (0.0, 0.0) if feature.levels is None else (-math.inf, math.inf)
    return Condition(feature, *bounds, missing=True)


def _find_hitting_set(sets: Sequence[Iterable[str]], preferred: Facts) -> list[str]:
    """Return a minimal hitting set of `sets`, chosen greedily with the `preferred` names first."""
    masks: dict[str, int] = {}  # by name, a bit for each set that contains it
    for index, names in enumerate(sets):
        for name in names:
            masks[name] = masks.get(name, 0) | 1 << index
    selected, uncovered = [], (1 << len(sets)) - 1
    while uncovered:
        gains = {name: (mask & uncovered).bit_count() for name, mask in masks.items()}
        selected.append(max(filter(gains.get, gains), key=lambda x: (x in preferred, gains[x])))
        uncovered &= ~masks[selected[-1]]
    for name in selected[::-1]:
        covered = functools.reduce(operator.or_, (masks[x] for x in selected if x != name), 0)
        if not masks[name] & ~covered:
            selected.remove(name)
    return selected
