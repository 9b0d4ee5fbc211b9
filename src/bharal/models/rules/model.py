"""The model that the rule search returns: a decision list."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.labels import Labels
from bharal.data.schema import Feature, Schema, require_seen
from bharal.data.table import Column, Floats, Table, find_missing
from bharal.errors import InputError, format_count
from bharal.expression.printer import quote_level, quote_name
from bharal.models import display, storage
from bharal.models.rules.conditions import Condition, Conditions, find_first_matches, read_columns
from bharal.models.rules.explanations import describe_implied_conditions, explain_rows
lazy from bharal import export


class Rule(NamedTuple):
    """A conjunction of conditions, the class that it predicts, and its training counts."""

    conditions: Conditions
    label: int
    counts: tuple[float, ...]  # the sample weight of each class, among the rows that it decided
    probabilities: tuple[float, ...] = ()  # for a new row; if empty, they are derived from `counts`
    depends_on: tuple[int, ...] = ()  # the earlier rules without which this one would mislead

    @property
    def coverage(self) -> float:
        """The weight of the training rows that this rule was the first to match."""
        return sum(self.counts)

    @property
    def precision(self) -> float:
        """The fraction of `coverage` that it classified correctly."""
        return self.counts[self.label] / self.coverage if self.coverage else math.nan


@dataclass(frozen=True, repr=False, eq=False)
class RuleList:
    """The first rule that matches a row gives its class. The last rule has no conditions."""

    rules: tuple[Rule, ...]
    classes: NDArray[Any]
    class_weights: tuple[float, ...]
    schema: Schema
    target: str

    def __str__(self) -> str:
        return "\n".join(self.lines())

    __repr__ = __str__

    def lines(self) -> list[str]:
        """Return each rule with its coverage and its other statistics, and then any notes."""
        lines = []
        for index, statistics in enumerate(self._format_statistics()):
            coverage = format_count(round(self.rules[index].coverage), "row")
            lines.append(f"{self._format_rule(index)}  [{coverage}{statistics}]")
        names = {feature.name for feature in self.features}
        if names.intersection(self.schema.abridged):
            lines.append("A rare or new category passes no test.")
        if names.difference(self.schema.complete):
            lines.append("A missing value passes a test only where the test says so.")
        return lines

    @property
    def size(self) -> int:
        """The number of literals."""
        return sum(condition.size for rule in self.rules for condition in rule.conditions)

    @property
    def features(self) -> list[Feature]:
        """The columns that the rules use."""
        features = (condition.feature for rule in self.rules for condition in rule.conditions)
        return list({feature.name: feature for feature in features}.values())

    @property
    def probabilities(self) -> Floats:
        """The class probabilities of a new row that each rule decides, as rules by classes."""
        if all(rule.probabilities for rule in self.rules):
            return np.array([rule.probabilities for rule in self.rules])
        return compute_smoothed_frequencies(np.array([rule.counts for rule in self.rules]))

    @property
    def rarest(self) -> int:
        """The index of the class with the fewest training rows; the last, if several tie."""
        totals = np.sum([rule.counts for rule in self.rules], axis=0)
        return len(totals) - 1 - int(totals[::-1].argmin())

    def probability_of(self, label: Any) -> RuleList:
        """Return the same rules with the probability of the class `label` as their prediction."""
        probabilities = self.probabilities
        index = Labels(np.empty(0, np.intp), self.classes).find_class_index(label)
        counts = np.diag([rule.coverage for rule in self.rules]).tolist()  # each rule is a class
        rules = (Rule(rule.conditions, i, tuple(counts[i])) for i, rule in enumerate(self.rules))
        target, values = f"P({self.target} = {self.classes[index]})", probabilities[:, index]
        return RuleList(tuple(rules), values, (1.0,) * len(values), self.schema, target)

    def apply(self, X: Any, unseen: str = "error") -> NDArray[np.intp]:
        """Return, for each row of `X`, the index in `rules` of the first rule that matches."""
        table = self.schema.align(X)
        columns = read_columns(table, self.features)
        _require_decidable_rows(self, table, columns, unseen)
        return find_first_matches([rule.conditions for rule in self.rules], columns, table.rows)

    def predict(self, X: Any, unseen: str = "error") -> NDArray[Any]:
        """Return the class of each row of `X`, in the type of the training labels."""
        return self.classes[[rule.label for rule in self.rules]][self.apply(X, unseen)]

    def predict_proba(self, X: Any, unseen: str = "error") -> Floats:
        """Return the probabilities for `X`, with a column for each class, without class weights."""
        return self.probabilities[self.probability_of(self.classes[0]).apply(X, unseen)]

    def explain(self, X: Any, unseen: str = "error") -> NDArray[np.object_]:
        """Return, for each row of `X`, its rule's number and the conditions that decide it."""
        table = self.schema.align(X)
        rule_indices, columns = self.apply(table, unseen), read_columns(table, self.features)
        rules, labels = zip(*(rule[:2] for rule in self.rules), strict=True)
        explanations, explanation_indices = explain_rows(rules, labels, columns, rule_indices)
        texts = [
            f"{index + 1}. IF {' AND '.join(clauses)} THEN {self._format_consequent(index)}"
            if clauses
            else self._format_rule(index)
            for index, clauses in explanations
        ]
        return np.array(texts, object)[explanation_indices]

    def export(self, language: str, probability: Any = None) -> str:
        """Return python, sql or excel source for the class, or for one class's `probability`."""
        model = self if probability is None else self.probability_of(probability)
        return export.export_model(model, "rules", language)

    def _repr_html_(self) -> str:
        rows = []
        for index, (rule, _, percentage) in enumerate(self._iterate_probabilities()):
            antecedent = self._format_antecedent(index) or "otherwise"
            label, coverage = self.classes[rule.label], f"{rule.coverage:,.0f}"
            precision = f"{rule.precision:.0%}" if rule.coverage else ""
            rows.append((index + 1, antecedent, label, coverage, precision, percentage))
        last = f">P({self.classes[self.rarest]})" if len(self.classes) == 2 else ">probability"
        header = [">", "the first rule that holds", f" {self.target}", ">rows", ">right", last]
        return display.render_table(header, rows)

    def save(self, path: storage.PathLike) -> None:
        """Write the rules to a JSON file at `path`, which `bharal.load` reads."""

        def serialize_rule(rule: Rule, probabilities: list[float]) -> storage.Document:
            entries = serialize_conditions(rule.conditions, self.schema)
            return rule._asdict() | {"conditions": entries, "probabilities": probabilities}

        rules = [*map(serialize_rule, self.rules, self.probabilities.tolist(), strict=True)]
        body: storage.Document = {"target": self.target}
        body["classes"] = storage.serialize_labels(self.classes)
        body |= {"class_weights": self.class_weights, "rules": rules}
        storage.write_document(path, "rules", self.schema, body)

    @classmethod
    def from_document(cls, document: storage.Document) -> RuleList:
        """Read the `document` that `save` wrote."""
        schema, classes = storage.read_schema(document), storage.read_labels(document["classes"])

        def read_class_values(values: Any) -> tuple[float, ...]:
            numbers = tuple(map(storage.read_number, values))
            if len(numbers) != len(classes) or min(numbers) < 0:
                raise ValueError("expected a non-negative number for each class")
            return numbers

        rules = tuple(
            Rule(
                conditions,
                storage.read_index(entry["label"], len(classes)),
                read_class_values(entry["counts"]),
                read_class_values(entry["probabilities"]) if "probabilities" in entry else (),
                depends_on,
            )
            for entry, conditions, depends_on in read_antecedents(document["rules"], schema)
        )
        weights = read_class_values(document["class_weights"])
        return cls(rules, classes, weights, schema, storage.require_type(document["target"], str))

    def group_rules(self) -> list[list[Rule]]:
        """Return blocks of consecutive rules with one label. The last block matches every row."""
        return [list(block) for _, block in groupby(self.rules, key=lambda rule: rule.label)]

    def is_undefined_on_missing(self, condition: Condition) -> bool:
        """Return whether `condition` is undefined on a missing value, since training had none."""
        return condition.feature.name in self.schema.complete and not condition.missing

    def can_be_undecided(self, block: list[Rule]) -> bool:
        """Return whether a missing value can leave it undefined whether `block` matches."""
        return any(self.is_undefined_on_missing(c) for rule in block for c in rule.conditions)

    def _format_statistics(self) -> Iterator[str]:
        """Yield what follows the coverage in each rule's brackets."""
        for rule, label, percentage in self._iterate_probabilities():
            precision = f", {rule.precision:.0%} right" if rule.coverage else ""
            yield f"{precision}; P({quote_level(str(label))}) = {percentage}"

    def _iterate_probabilities(self) -> Iterator[tuple[Rule, Any, str]]:
        """Yield each rule, a class and its percentage: the rarer of two, or else the rule's."""
        rarest = self.rarest
        for rule, probabilities in zip(self.rules, self.probabilities, strict=True):
            p = probabilities[label := rarest if len(self.classes) == 2 else rule.label]
            yield rule, self.classes[label], f"{p:.0%}" if 0.03 <= p <= 0.97 else f"{p:.1%}"

    def _format_rule(self, index: int) -> str:
        antecedent, consequent = self._format_antecedent(index), self._format_consequent(index)
        if not antecedent:
            return f"{index + 1}. {'ELSE' if index else 'ALWAYS'} {consequent}"
        return f"{index + 1}. {'ELSE IF' if index else 'IF'} {antecedent} THEN {consequent}"

    def _format_antecedent(self, index: int) -> str:
        rule = self.rules[index]
        earlier = [self.rules[i].conditions for i in rule.depends_on]
        implied = " AND ".join(describe_implied_conditions(rule.conditions, earlier, self.schema))
        return " AND ".join(map(str, rule.conditions)) + (implied and f" (given {implied})")

    def _format_consequent(self, index: int) -> str:
        label = self.classes[self.rules[index].label]
        return f"{quote_name(self.target)} = {quote_level(str(label))}"


def serialize_conditions(conditions: Conditions, schema: Schema) -> list[storage.Document]:
    """Return `conditions` as JSON, each with the index of its feature in `schema`."""
    indices = {feature.name: index for index, feature in enumerate(schema.features)}
    return [{"feature": indices[c.feature.name]} | c.to_document() for c in conditions]


def read_antecedents(
    entries: list[storage.Document], schema: Schema
) -> Iterator[tuple[storage.Document, Conditions, tuple[int, ...]]]:
    """Yield each of a saved list's `entries`, with its conditions and its `depends_on`."""

    def read_condition(entry: storage.Document) -> Condition:
        feature = schema.features[storage.read_index(entry["feature"], len(schema.features))]
        return Condition.from_document(entry, feature)

    if not entries or entries[-1]["conditions"]:
        raise ValueError("the last rule must have no conditions")
    for index, entry in enumerate(entries):
        depends_on = tuple(storage.read_index(i, index) for i in entry.get("depends_on", ()))
        yield entry, tuple(map(read_condition, entry["conditions"])), depends_on


def compute_smoothed_frequencies(counts: Floats) -> Floats:
    """Return each rule's class proportions in `counts`, after adding one row at the base rates."""
    smoothed = counts + counts.sum(axis=0) / counts.sum()
    return smoothed / smoothed.sum(axis=1, keepdims=True)


def find_undecided_rows(
    model: RuleList, columns: dict[str, Column], row_count: int
) -> NDArray[np.bool_]:
    """Return the mask of rows whose class depends on a missing value where training had none."""
    is_missing = {name: find_missing(column) for name, column in columns.items()}
    is_pending, is_undecided = np.zeros((2, row_count), bool)
    for name in is_missing.keys() & model.schema.complete:
        is_pending |= is_missing[name]
    for block in model.group_rules()[:-1] if is_pending.any() else []:
        must_match, may_match = np.zeros((2, row_count), bool)
        for rule in block:
            is_certain, is_possible = np.ones((2, row_count), bool)
            for condition in rule.conditions:
                mask = condition.match_rows(columns[name := condition.feature.name])
                is_certain &= mask
                is_possible &= mask | (is_missing[name] & model.is_undefined_on_missing(condition))
            must_match |= is_certain
            may_match |= is_possible
        is_undecided |= is_pending & may_match & ~must_match
        is_pending &= ~may_match
    return is_undecided


def _require_decidable_rows(
    model: RuleList, table: Table, columns: dict[str, Column], unseen: str
) -> None:
    """Reject values that training never saw. With `unseen="typical"`, they match no condition."""
    if unseen not in ("error", "typical"):
        raise InputError(f"unseen must be 'error' or 'typical', but is {unseen!r}.")
    if unseen == "typical":
        return
    for feature in model.features:
        if feature.name not in model.schema.abridged:
            require_seen(table, feature, columns[feature.name])
    if (is_undecided := find_undecided_rows(model, columns, table.rows)).any():
        row, names = int(is_undecided.argmax()), model.schema.complete
        name = next(name for name in names if name in columns and find_missing(columns[name])[row])
        raise InputError(
            f"Column {name!r} has a missing value (NaN) in row {row}, counting from 0. It had none "
            "in training, and the answer depends on it. Fill it in, or pass unseen='typical'."
        )
