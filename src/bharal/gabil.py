"""GABIL as De Jong, Spears and Gordon (1993) state it, on Mitchell's GA."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from bharal import ga
from bharal.data.conversion import as_table
from bharal.data.labels import read_labels
from bharal.data.schema import Feature, Schema
from bharal.data.table import Text, require_finite
from bharal.errors import InputError
from bharal.ga.genes import Children
from bharal.models.result import Result
from bharal.models.rules.conditions import Condition, find_first_matches, read_columns
from bharal.models.rules.model import Rule, RuleList

__all__ = [
    "Encoding",
    "RuleSets",
    "add_alternative",
    "crossover",
    "drop_condition",
    "learn",
    "matching_cuts",
    "swap_middles",
]

BitString = NDArray[Any]

MAX_RULE_COUNT = 64  # a crossover that would exceed it returns the parents unchanged


@dataclass(frozen=True)
class Encoding:
    """The bit layout of a rule: a bit for each value of each attribute, then a binary class."""

    sizes: Sequence[int]  # the number of values of each attribute
    classes: int = 2

    @cached_property
    def starts(self) -> NDArray[np.intp]:
        """The bit offset of each attribute in a rule, followed by that of the class."""
        return np.cumsum([0, *self.sizes])

    @cached_property
    def length(self) -> int:
        """The number of bits in one rule."""
        return int(self.starts[-1]) + max(1, (self.classes - 1).bit_length())

    def rules(self, hypothesis: BitString) -> BitString:
        """Return a view of `hypothesis` with one rule per row."""
        return hypothesis.reshape(-1, self.length)

    def conclusions(self, hypothesis: BitString) -> NDArray[np.int64]:
        """Return the class of each rule in `hypothesis`. Unused codes wrap around."""
        return ga.to_integers(self.rules(hypothesis)[:, self.starts[-1] :]) % self.classes

    def classify(self, hypothesis: BitString, examples: NDArray[Any], default: int) -> NDArray[Any]:
        """Return the first matching rule's class, or `default`, for rows of value indices."""
        matches = self.rules(hypothesis).astype(bool)[:, examples + self.starts[:-1]].all(axis=2)
        classes = self.conclusions(hypothesis)[matches.argmax(axis=0)]
        return np.where(matches.any(axis=0), classes, default)

    def field(self, hypothesis: BitString, rng: Generator) -> BitString:
        """Return a view of the bits of a random attribute in a random rule of `hypothesis`."""
        rules, attribute = self.rules(hypothesis), rng.integers(len(self.sizes))
        return rules[rng.integers(len(rules)), self.starts[attribute] : self.starts[attribute + 1]]


def matching_cuts(cuts: tuple[int, int], length: int, rule_length: int) -> list[tuple[int, int]]:
    """Return the cut pairs in `length` bits that have the offsets of `cuts` within their rules."""
    starts, stops = (range(cut % rule_length, length + 1, rule_length) for cut in cuts)
    return [(start, stop) for start in starts for stop in stops if start < stop]


def swap_middles(
    first: BitString, second: BitString, cuts: tuple[int, int], other: tuple[int, int]
) -> Children:
    """Swap the segment of `first` between `cuts` with that of `second` between `other`."""
    return (
        np.concatenate([first[: cuts[0]], second[other[0] : other[1]], first[cuts[1] :]]),
        np.concatenate([second[: other[0]], first[cuts[0] : cuts[1]], second[other[1] :]]),
    )


def crossover(first: BitString, second: BitString, encoding: Encoding, rng: Generator) -> Children:
    """Apply GABIL's two-point crossover. The children have whole rules, in varying numbers."""
    while True:
        start, stop = sorted(rng.choice(len(first) + 1, 2, replace=False).tolist())
        if candidates := matching_cuts((start, stop), len(second), encoding.length):
            second_cuts = candidates[rng.integers(len(candidates))]
            children = swap_middles(first, second, (start, stop), second_cuts)
            is_too_long = max(map(len, children)) > MAX_RULE_COUNT * encoding.length
            return (first, second) if is_too_long else children


def add_alternative(hypothesis: BitString, encoding: Encoding, rng: Generator) -> BitString:
    """Return a copy of `hypothesis` with one random attribute bit changed from 0 to 1."""
    mutant = hypothesis.copy()
    attribute_bits = encoding.rules(mutant)[:, : encoding.starts[-1]]
    if len(zero_indices := np.argwhere(attribute_bits == 0)):
        attribute_bits[*zero_indices[rng.integers(len(zero_indices))]] = 1
    return mutant


def drop_condition(hypothesis: BitString, encoding: Encoding, rng: Generator) -> BitString:
    """Return a copy of `hypothesis` with all bits of one random attribute set to 1."""
    encoding.field(mutant := hypothesis.copy(), rng)[:] = 1
    return mutant


@dataclass(frozen=True)
class RuleSets:
    """GABIL's representation of hypotheses, for `ga.GA`.

    If `adaptive`, a hypothesis ends with two bits that enable AddAlternative and DropCondition.
    """

    encoding: Encoding
    add_rate: float = 0.01
    drop_rate: float = 0.6
    adaptive: bool = False

    def split(self, hypothesis: BitString) -> tuple[BitString, BitString]:
        """Return the rule bits of `hypothesis`, and its adaptive flags if it has any."""
        end = len(hypothesis) - 2 * self.adaptive
        return hypothesis[:end], hypothesis[end:]

    def random(self, rng: Generator) -> BitString:
        return rng.integers(0, 2, rng.integers(1, 5) * self.encoding.length + 2 * self.adaptive)

    def cross(self, first: BitString, second: BitString, rng: Generator) -> Children:
        (first, first_flags), (second, second_flags) = self.split(first), self.split(second)
        first, second = crossover(first, second, self.encoding, rng)
        return np.concatenate([first, first_flags]), np.concatenate([second, second_flags])

    def mutate(self, hypothesis: BitString, rng: Generator) -> BitString:
        return ga.point_mutation(hypothesis[None], rng)[0]

    def adjust(self, hypothesis: BitString, rng: Generator) -> BitString:
        rules, flags = self.split(hypothesis)
        can_add, can_drop = flags if self.adaptive else (True, True)
        if can_add and rng.random() < self.add_rate:
            rules = add_alternative(rules, self.encoding, rng)
        if can_drop and rng.random() < self.drop_rate:
            rules = drop_condition(rules, self.encoding, rng)
        return np.concatenate([rules, flags])


def learn(
    X: Any,
    y: Any,
    p: int = 100,
    r: float = 0.6,
    m: float = 0.3,
    *,
    add_rate: float = 0.01,
    drop_rate: float = 0.1,
    adaptive: bool = False,
    generations: int = 200,
    seed: int | None = 0,
) -> tuple[RuleList, Result]:
    """Return the best rules for the labels `y`, and the GA's result, which has their bits.

    `X` must be categorical with no missing values. `p`, `r` and `m` are as in `ga.GA`. Fitness is
    accuracy squared, and the run ends early if that reaches 1.
    """
    table, target = as_table(X), str(getattr(y, "name", None) or "y")
    labels, classes = read_labels(target, y)
    schema = Schema.from_table(table)
    columns = read_columns(table, list(schema.features))
    level_codes = []
    for name, column in columns.items():
        require_finite(f"Column {name!r}", column)
        if not isinstance(column, Text):
            raise InputError(f"Classical GABIL needs categories, but {name!r} is numeric. Bin it.")
        level_codes.append(column.codes)
    if len(labels) != table.rows:
        raise InputError(f"Expected {table.rows} labels, but got {len(labels)}.")
    encoding = Encoding([len(feature.levels or ()) for feature in schema.features], len(classes))
    rule_sets = RuleSets(encoding, add_rate, drop_rate, adaptive)
    examples, majority_class = np.transpose(level_codes), int(np.bincount(labels).argmax())

    def compute_fitness(hypothesis: BitString) -> float:
        rule_bits, _ = rule_sets.split(hypothesis)
        return np.mean(encoding.classify(rule_bits, examples, majority_class) == labels) ** 2

    result = ga.GA(
        compute_fitness, 1.0, p, r, m, hypotheses=rule_sets, generations=generations, seed=seed
    )
    rule_bits, _ = rule_sets.split(result.x)
    premises, conclusions = _decode_rules(rule_bits, encoding, schema.features, majority_class)
    class_counts = np.zeros((len(premises), len(classes)))
    np.add.at(class_counts, (find_first_matches(premises, columns, table.rows), labels), 1)
    rules = tuple(map(Rule, premises, conclusions, map(tuple, class_counts.tolist()), strict=True))
    return RuleList(rules, classes, (1.0,) * len(classes), schema, target), result


def _decode_rules(
    bits: BitString, encoding: Encoding, features: Sequence[Feature], default_class: int
) -> tuple[list[Any], list[int]]:
    """Return each satisfiable rule's conditions and class, up to the first unconditional one."""
    premises, conclusions = [], []
    for rule, label in zip(encoding.rules(bits), encoding.conclusions(bits).tolist(), strict=True):
        fields = np.split(rule, encoding.starts[1:])[:-1]
        if all(field.any() for field in fields):
            conditions = tuple(
                Condition(feature, levels=tuple(np.flatnonzero(field).tolist()))
                for feature, field in zip(features, fields, strict=True)
                if not field.all()
            )
            premises.append(conditions)
            conclusions.append(label)
            if not conditions:
                return premises, conclusions
    return [*premises, ()], [*conclusions, default_class]
