"""A decision list for a numeric target."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bharal.data.schema import Schema
from bharal.data.table import Floats
from bharal.errors import InputError
from bharal.expression.printer import format_number, quote_name
from bharal.models import display, storage
from bharal.models.rules.conditions import Conditions
from bharal.models.rules.model import Rule, RuleList, read_antecedents, serialize_conditions


class MeanRule(NamedTuple):
    """A conjunction of conditions, and statistics of the training rows that it decided."""

    conditions: Conditions
    mean: float  # the prediction, as printed
    deviation: float  # the root mean square of the rows' differences from their mean
    coverage: float  # their weight
    depends_on: tuple[int, ...] = ()


@dataclass(frozen=True, repr=False, eq=False)
class MeanRuleList(RuleList):
    """A `RuleList` whose rules each give a mean. Its `classes` are the distinct means."""

    statistics: tuple[MeanRule, ...]  # by rule

    @classmethod
    def from_rules(cls, rules: Iterable[MeanRule], schema: Schema, target: str) -> MeanRuleList:
        """Return the list of `rules`, which predicts the column `target`."""
        statistics = tuple(rules)
        means, labels = np.unique([rule.mean for rule in statistics], return_inverse=True)
        counts = np.eye(len(means))[labels] * [[rule.coverage] for rule in statistics]
        labeled = tuple(
            Rule(rule.conditions, label, tuple(row), depends_on=rule.depends_on)
            for rule, label, row in zip(statistics, labels.tolist(), counts.tolist(), strict=True)
        )
        return cls(labeled, means, (1.0,) * len(means), schema, target, statistics)

    @property
    def overall_mean(self) -> float:
        """The mean prediction on the training rows."""
        coverages = np.array([rule.coverage for rule in self.statistics])
        return float(coverages / coverages.sum() @ [rule.mean for rule in self.statistics])

    @property
    def probabilities(self) -> Floats:
        """Not available: it raises `InputError`."""
        raise InputError(
            f"The rules give a mean of {self.target!r}, so they have no class probabilities."
        )

    def save(self, path: storage.PathLike) -> None:
        """Write the rules to a JSON file at `path`, which `bharal.load` reads."""
        rules = [
            rule._asdict() | {"conditions": serialize_conditions(rule.conditions, self.schema)}
            for rule in self.statistics
        ]
        body = {"target": self.target, "rules": rules}
        storage.write_document(path, "mean rules", self.schema, body)

    @classmethod
    def from_document(cls, document: storage.Document) -> MeanRuleList:
        """Read the `document` that `save` wrote."""
        schema, rules = storage.read_schema(document), []
        for entry, conditions, depends_on in read_antecedents(document["rules"], schema):
            mean, deviation, coverage = (storage.read_number(entry[key]) for key in _NUMBER_KEYS)
            if min(deviation, coverage) < 0:
                raise ValueError("expected a non-negative deviation and coverage")
            rules.append(MeanRule(conditions, mean, deviation, coverage, depends_on))
        return cls.from_rules(rules, schema, storage.require_type(document["target"], str))

    def _repr_html_(self) -> str:
        rows = []
        for index, rule in enumerate(self.statistics):
            numbers = format_number(rule.mean), f"{rule.coverage:,.0f}", _format_deviation(rule)
            rows.append((index + 1, self._format_antecedent(index) or "otherwise", *numbers))
        header = [">", "the first rule that holds", f">{self.target}", ">rows", ">SD"]
        return display.render_table(header, rows)

    def _format_statistics(self) -> Iterator[str]:
        return (f", SD {_format_deviation(rule)}" for rule in self.statistics)

    def _format_consequent(self, index: int) -> str:
        return f"{quote_name(self.target)} = {format_number(self.statistics[index].mean)}"


_NUMBER_KEYS = "mean", "deviation", "coverage"


def _format_deviation(rule: MeanRule) -> str:
    return format_number(float(f"{rule.deviation:.2g}"))
