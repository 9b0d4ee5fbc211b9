"""The records of the compiled rule search, and their conversion to and from conditions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.bitsets import Words
from bharal.data.table import Floats
from bharal.models.rules.conditions import Condition, Conditions
from bharal.rules.dataset import BinnedAttribute, Examples
from bharal.runtime.kernels.jit import Record, jitable
from bharal.runtime.kernels.rng import RandomState

MAX_CONDITION_COUNT = 12
MAX_RULE_COUNT = 120
SLOT_COUNT = MAX_RULE_COUNT + 2
DEFAULT_SLOT = SLOT_COUNT - 1  # the rule with no conditions, which ends every list
NO_INDEX = -1
CURRENT, BEST, MIGRANT = range(3)  # the hypotheses of an island

# GABIL's bits for the attributes that a rule tests; those of the others are all ones, and omitted.
# A rule has no class bits: it predicts the best class for the rows that it decides.
RULE = np.dtype(
    [
        ("length", np.int64),  # in conditions
        ("attributes", np.int64, MAX_CONDITION_COUNT),
        ("bits", np.uint64, MAX_CONDITION_COUNT),
        ("size", np.int64),  # in literals
        ("complexity", np.float64),
    ],
    align=True,
)
# The terms of the cost, summed over some rules. `scoring.compute_cost` combines them.
SCORE = np.dtype(
    [
        ("log_loss", np.float64),  # the code length of the labels in nats, or the squared error
        ("data_cost", np.float64),  # that, plus the cost of the misclassified rows
        ("complexity", np.float64),
        ("size", np.int64),
        ("misleading_count", np.int64),  # rules that are false when read alone
    ],
    align=True,
)
HYPOTHESIS = np.dtype(
    [
        ("length", np.int64),  # in rules
        ("cost", np.float64),
        ("unexplained_fraction", np.float64),  # its data cost over the empty list's
        ("score", SCORE),
        ("rules", RULE, MAX_RULE_COUNT),
    ],
    align=True,
)
# The list being annealed. Rules stay in their slots, and `order` lists the slots: the first
# `length` are in the list, and the next holds the child, which is the rule being tried.
CHAIN = np.dtype(
    [
        ("rules", RULE, SLOT_COUNT),
        ("order", np.int64, SLOT_COUNT),
        ("length", np.int64),
        ("scores", SCORE, SLOT_COUNT),  # by slot
        ("prefix_scores", SCORE, SLOT_COUNT),  # by position: the sum over the earlier rules
        ("trial_scores", SCORE, SLOT_COUNT),  # of the rules whose rows the last trial changed
        ("trial_slots", np.int64, SLOT_COUNT),
        ("change_count", np.int64),  # of those rules
        ("trial", SCORE),
        ("violation_count", np.int64),  # of the user's constraints, by the last trial
        ("null_cost", np.float64),  # the data cost of the empty list
        ("strictness", np.float64),
        ("cost", np.float64),
        ("evaluations", np.int64),
        ("growth_rules", RULE, 3),  # a growing rule, its best extension, and its best form so far
    ],
    align=True,
)

# A hypothesis in a checkpoint of format version 1.
_RULE_V1 = [("length", "<i8"), ("attributes", "<i8", 12), ("bits", "<u8", 12), ("unused", "V16")]
_HEADER_V1 = [("length", "<i8"), ("size", "<i8"), ("cost", "<f8"), ("unused", "V8")]
HYPOTHESIS_V1 = np.dtype([*_HEADER_V1, ("rules", _RULE_V1, 120)])


class RuleIsland(NamedTuple):
    """One annealing chain. `hypotheses` is indexed by CURRENT, BEST and MIGRANT."""

    hypotheses: NDArray[np.void]
    rng: RandomState


class RuleWorkspace(NamedTuple):
    """The working memory of one step."""

    chain: Record
    covers: Words  # by slot: the rows that a rule matches
    undecided: Words  # by position: the rows that no earlier rule matches
    remaining: Words  # the same during a trial, at its current position
    cover_counts: Floats  # by slot and class: the rows that a rule matches
    decided_counts: Floats  # by class: the rows that one rule decides

    @classmethod
    def allocate(cls, examples: Examples) -> RuleWorkspace:
        """Return a workspace for the rows and classes of `examples`."""
        covers, undecided = np.empty((2, SLOT_COUNT, len(examples.all_rows)), np.uint64)
        chain, counts = np.zeros(1, CHAIN)[0], np.empty((SLOT_COUNT, len(examples.base_rates)))
        return cls(chain, covers, undecided, covers[0].copy(), counts, counts[0].copy())


@jitable
def copy_rule(source: Record, target: Record) -> None:
    """Overwrite the rule `target` with `source`."""
    target.length, target.size, target.complexity = source.length, source.size, source.complexity
    for index in range(source.length):
        target.attributes[index], target.bits[index] = source.attributes[index], source.bits[index]


def decode_hypothesis(hypothesis: Record, attributes: list[BinnedAttribute]) -> list[Conditions]:
    """Return the conditions of each rule of `hypothesis`, and then the empty default rule."""
    rules = []
    for rule in hypothesis["rules"][: hypothesis["length"]]:
        pairs = zip(rule["attributes"][: rule["length"]], rule["bits"], strict=False)
        rules.append(tuple(attributes[index].decode_condition(int(bits)) for index, bits in pairs))
    return [*rules, ()]


def serialize_hypothesis(hypothesis: Record, attributes: list[BinnedAttribute]) -> list[Any]:
    """Return the conditions of `hypothesis` as a model file stores them, with columns by name."""
    return [
        [condition.to_document() | {"feature": condition.feature.name} for condition in rule]
        for rule in decode_hypothesis(hypothesis, attributes)[:-1]
    ]


def deserialize_hypothesis(
    rules: list[Any], attributes: list[BinnedAttribute], out: Record
) -> None:
    """Write `rules`, as `serialize_hypothesis` returns them, to the hypothesis `out`."""
    indices = {attribute.feature.name: index for index, attribute in enumerate(attributes)}
    out["length"] = len(rules)
    for position, documents in enumerate(rules):
        rule = out["rules"][position]
        rule["length"] = len(documents)
        for index, document in enumerate(documents):
            attribute = attributes[attribute_index := indices[document["feature"]]]
            bits = attribute.encode_condition(Condition.from_document(document, attribute.feature))
            rule["attributes"][index], rule["bits"][index] = attribute_index, bits
