"""The training rows: as columns, as binned attribute values, and as bitsets.

As in GABIL, a condition is a word with a bit for each value of its attribute. Bit 0 stands for a
missing value, and the other bits for the levels or the ordered bins.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bharal.data.bitsets import WORD_BIT_COUNT, Words, pack
from bharal.data.levels import match_levels
from bharal.data.schema import Feature
from bharal.data.table import Column, Floats, Text
from bharal.models.rules import conditions as matching
from bharal.models.rules.conditions import Condition, Conditions
from bharal.models.rules.model import compute_smoothed_frequencies
from bharal.rules.config import CostWeights, RuleConfig
from bharal.runtime.kernels.jit import Record
from bharal.runtime.kernels.selection import Indices

Mask = NDArray[np.bool_]
BinIndices = NDArray[np.uint8]

MAX_VALUE_COUNT = 62  # of an attribute, besides the missing value
NO_VALUE = 63  # a level too rare to have a bit, which passes no condition
NO_CLASS = -1
# For a numeric target, the class counts are replaced by the sums of its powers 0, 1 and 2.
WEIGHT, SUM, SQUARE_SUM = range(3)

# Rows of equal weight and target, in the words from `start` to `stop`, and their range of classes.
STRATUM = np.dtype([(name, "i8") for name in ("start", "stop", "start_class", "stop_class")], True)
ATTRIBUTE = np.dtype(
    [
        ("offset", np.int64),  # into `Examples.cumulative_sets`
        ("value_count", np.int64),
        ("domain", np.uint64),  # a bit for each value that occurs
        ("is_ordered", np.bool_),
        ("code_length", np.float64),  # of a condition, in nats
    ],
    align=True,
)


class RuleConstraints(NamedTuple):
    """The user's constraints on the list."""

    max_size: int  # in literals
    positive: int  # the class that every rule must predict, or NO_CLASS
    min_precision: float
    min_coverage: float  # in row weights


@dataclass(frozen=True)
class TrainingSet:
    """The rows in random order, as the columns on which a list is postprocessed."""

    columns: dict[str, Column]
    labels: Indices
    weights: Floats
    class_weights: Floats
    constraints: RuleConstraints

    def take(self, rows: slice | Indices) -> Self:
        """Return the subset at `rows`."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        return replace(self, columns=columns, labels=self.labels[rows], weights=self.weights[rows])

    def match(self, conditions: Conditions) -> Mask:
        """Return which rows pass all `conditions`."""
        return matching.match_conditions(conditions, self.columns, len(self.labels))

    def find_first_matches(self, rules: list[Conditions]) -> Indices:
        """Return the index of the first of `rules` that each row matches."""
        return matching.find_first_matches(rules, self.columns, len(self.labels))

    def count_classes(self, rules: list[Conditions]) -> Floats:
        """Return the weight of the rows that each of `rules` decides, by rule and class."""
        class_count = len(self.class_weights)
        cells = self.find_first_matches(rules) * class_count + self.labels
        return np.bincount(cells, self.weights, len(rules) * class_count).reshape(-1, class_count)

    def compute_log_loss(self, rules: list[Conditions]) -> float:
        """Return the code length of the labels under `rules`, in nats."""
        counts = self.count_classes(rules)
        return -float(np.sum(counts * np.log(compute_smoothed_frequencies(counts) + 1e-12)))

    def fit_row_losses(self, rules: list[Conditions]) -> Callable[[int | Indices], Floats]:
        """Return a function from the index of the rule that decides each row to its code length."""
        code_lengths = -np.log(compute_smoothed_frequencies(self.count_classes(rules)) + 1e-12)
        return lambda rule_indices: code_lengths[rule_indices, self.labels]


def count_literals(rules: list[Conditions]) -> int:
    """Return the number of literals in `rules`."""
    return sum(condition.size for rule in rules for condition in rule)


class BinnedAttribute(NamedTuple):
    """A feature. If it is numeric, `edges` has the upper edge of each bin but the last."""

    feature: Feature
    edges: Floats

    @classmethod
    def from_column(
        cls, name: str, column: Column, config: RuleConfig, order: tuple[str, ...] = ()
    ) -> BinnedAttribute:
        """Return quantile bins of a numeric `column`, or the commonest levels of a text one.

        An ordered category has all the levels of its `order` instead, lowest first.
        """
        if isinstance(column, Text):
            # A spelling that was merged into another level is no level of its own.
            matches = zip(order, match_levels(order, column.levels), strict=True)
            order = tuple(x for x, i in matches if x in column.levels or i == len(column.levels))
            if 2 < len(order) <= MAX_VALUE_COUNT:
                return cls(Feature(name, order, 1.0, float(len(order))), np.empty(0))
            counts = np.bincount(column.codes[column.codes >= 0], minlength=len(column.levels))
            commonest = np.sort(np.argsort(-counts, kind="stable")[:MAX_VALUE_COUNT])
            levels = tuple(column.levels[code] for code in commonest if counts[code])
            return cls(Feature(name, levels), np.empty(0))
        values = np.sort(column[~np.isnan(column)])
        if not len(values):
            return cls(Feature(name), values)
        edges = values[:-1][values[:-1] < values[1:]]
        if len(edges) >= config.bin_count:
            # Half are quantiles of the rows, and half of the distinct values, for a column that is
            # mostly one number. The tails get finer bins, since rare classes lie there.
            tails, half = np.array(config.tail_quantiles), config.bin_count // 2
            quantiles = np.r_[tails, np.linspace(0, 1, half + 1)[1:-1], 1 - tails]
            by_value = edges[((np.arange(half) + 0.5) / half * len(edges)).astype(int)]
            edges = np.r_[values[(quantiles * len(values)).astype(int)], by_value]
            edges = np.unique(edges[edges < values[-1]])
        return cls(Feature(name, None, float(values[0]), float(values[-1])), edges)

    @property
    def value_count(self) -> int:
        """The number of bins or levels."""
        return len(self.edges) + 1 if self.feature.levels is None else len(self.feature.levels)

    def encode_column(self, column: Column) -> BinIndices:
        """Return the bit index of each value. A text `column` must have the feature's codes."""
        if isinstance(column, Text):
            is_common = column.codes < self.value_count
            return np.where(is_common, column.codes + 1, NO_VALUE).astype(np.uint8)
        values = (~np.isnan(column)).astype(np.uint8)
        for edge in self.edges:  # with so few edges, this is faster than a binary search
            values += (column > edge).view(np.uint8)
        return values

    def decode_condition(self, bits: int) -> Condition:
        """Return the condition that admits the values in `bits`."""
        values = tuple(value for value in range(self.value_count) if bits >> (value + 1) & 1)
        if self.feature.levels is not None:
            return Condition(self.feature, levels=values, missing=bool(bits & 1))
        edges = [-math.inf, *self.edges.tolist(), math.inf]
        above, at_most = (edges[values[0]], edges[values[-1] + 1]) if values else (0.0, 0.0)
        return Condition(self.feature, above, at_most, missing=bool(bits & 1))

    def encode_condition(self, condition: Condition) -> int:
        """Return the bits of `condition`, with each threshold rounded up to an edge."""
        first, last = self.edges.searchsorted([condition.above, condition.at_most]).tolist()
        bins = range(first + (condition.above > -math.inf), last + 1)
        values = bins if self.feature.levels is None else condition.levels
        return sum(2 << value for value in values) + condition.missing


class SoftTargets(NamedTuple):
    """What the rules should predict: each row has the class probabilities of its cluster.

    For a numeric target, it has the cluster's means of the target's powers 0, 1 and 2.
    """

    clusters: Indices  # by row
    probabilities: Floats  # by cluster and class
    weights: Floats  # by row


class Examples(NamedTuple):
    """The rows as padded bitsets, ordered so that one pass counts a set's rows by class."""

    attributes: NDArray[np.void]
    cumulative_sets: Words  # by attribute and value: the rows with a lower value
    values: BinIndices  # by bit position and attribute
    all_rows: Words
    strata: NDArray[np.void]
    masses: Floats  # by stratum and class: the weight of one row
    weight_sum: float
    base_rates: Floats  # by class
    error_costs: Floats  # by class: of misclassifying one row; 1 on average
    sampling_weights: Floats  # by class: the table's rows per sampled row
    constraints: RuleConstraints
    cost_weights: CostWeights
    config: Record  # a `RuleKernelConfig`
    min_squared_error: float  # for a numeric target: what no list can remove. For classes, 0


def build_examples(
    attributes: list[BinnedAttribute],
    values: BinIndices,
    targets: SoftTargets,
    cost_weights: CostWeights,
    class_weights: Floats,
    sampling_weights: Floats,
    constraints: RuleConstraints,
    config: RuleConfig,
    min_variance: float = 0.0,
) -> Examples:
    """Return the bitsets of `values`, which is indexed by attribute and row.

    A numeric target has a positive `min_variance`: the mean squared error of a perfect list.
    """
    positions, strata, masses = assign_strata(targets, config.weight_resolution)
    rows = np.full(strata["stop"][-1] * WORD_BIT_COUNT, -1)  # by bit position
    rows[positions] = np.arange(len(positions))
    padded = values.take(rows, axis=1)
    padded[:, rows < 0] = NO_VALUE

    records, sets, offset = np.zeros(len(attributes), ATTRIBUTE), [], 0
    choice_length = math.log(max(len(attributes), config.min_attribute_count))
    base_length = config.base_code_length + config.attribute_code_factor * choice_length
    for index, (attribute, column) in enumerate(zip(attributes, padded, strict=True)):
        value_count, is_ordered = attribute.value_count, attribute.feature.is_ordered
        sets.append(pack(column < np.arange(value_count + 2, dtype=np.uint8)[:, None]))
        domain = (2 << value_count) - 2 + int(sets[-1][1].any())
        factor = config.threshold_code_factor if is_ordered else config.level_code_factor
        code_length = base_length + factor * math.log(max(value_count - is_ordered, 1))
        records[index] = offset, value_count, domain, is_ordered, code_length
        offset += value_count + 2

    clusters, probabilities, weights = targets
    totals = np.bincount(clusters, weights, len(probabilities)) @ probabilities
    costs = class_weights * sampling_weights
    total = float(totals[WEIGHT] if min_variance else totals.sum())
    costs *= total / (costs @ totals)
    bitsets = records, np.concatenate(sets), padded.T.copy(), pack(rows >= 0), strata, masses
    scoring = constraints, CostWeights(*map(float, cost_weights)), config.kernel.to_record()
    floor = total * min_variance
    return Examples(*bitsets, total, totals / total, costs, sampling_weights, *scoring, floor)


def assign_strata(targets: SoftTargets, resolution: int) -> tuple[Indices, NDArray[Any], Floats]:
    """Group rows by cluster and by weight, in `resolution` steps per doubling.

    Return each row's bit position, the word-aligned strata, and their masses.
    """
    clusters, probabilities, weights = targets
    steps = np.clip(np.rint(resolution * np.log2(weights)), -30, 90).astype(int) + 30
    row_keys = clusters * 128 + steps
    keys, inverse, sizes = np.unique(row_keys, return_inverse=True, return_counts=True)
    masses = probabilities[keys // 128] * (np.bincount(inverse, weights) / sizes)[:, None]
    strata, word_counts = np.zeros(len(sizes), STRATUM), -(-sizes // WORD_BIT_COUNT)
    strata["stop"] = word_counts.cumsum()
    strata["start"] = strata["stop"] - word_counts
    strata["start_class"] = (masses != 0).argmax(axis=1)
    strata["stop_class"] = masses.shape[1] - (masses[:, ::-1] != 0).argmax(axis=1)
    positions = np.empty(len(weights), np.intp)
    padding = strata["start"] * WORD_BIT_COUNT - sizes.cumsum() + sizes
    positions[inverse.argsort(kind="stable")] = np.arange(len(weights)) + padding.repeat(sizes)
    return positions, strata, masses
