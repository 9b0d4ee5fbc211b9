import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal.data.bitsets import pack, unpack
from bharal.data.conversion import as_table
from bharal.models.rules.conditions import find_first_matches, match_conditions
from bharal.rules import scoring, state
from bharal.rules.config import DEFAULT_CONFIG, CostWeights
from bharal.rules.dataset import (
    NO_CLASS,
    BinnedAttribute,
    RuleConstraints,
    SoftTargets,
    assign_strata,
    build_examples,
)
from bharal.rules.evolution import anneal_rule_list
from bharal.rules.regression import cluster_moments
from bharal.rules.state import CURRENT, HYPOTHESIS, RuleIsland, RuleWorkspace
from bharal.runtime.kernels.rng import spawn_states

ROW_COUNT = 150


@given(st.lists(st.booleans(), max_size=200))
def test_bitset_packing_round_trips(members):
    assert unpack(pack(np.array(members, bool)), len(members)).tolist() == members


def anneal_random_list(seed, is_smoothed, is_numeric=False):
    """Return a list annealed at a high temperature, so that it is long and irregular."""
    rng, ones = np.random.default_rng(seed), np.ones(3)
    numbers = np.where(rng.random(ROW_COUNT) < 0.1, np.nan, rng.normal(size=ROW_COUNT))
    levels = rng.choice(np.array([*"abcde", None]), ROW_COUNT)
    columns = as_table({"x": numbers, "n": rng.integers(0, 4, ROW_COUNT), "w": levels}).columns
    probabilities = rng.dirichlet(ones, 5) if is_smoothed else np.eye(3)
    clusters = rng.integers(0, len(probabilities), ROW_COUNT)
    targets = SoftTargets(clusters, probabilities, rng.choice([1.0, 2.0], ROW_COUNT))
    class_weights, min_variance = ones, 0.0
    if is_numeric:
        responses = rng.normal(size=5)[clusters] + np.nan_to_num(np.sign(numbers))
        targets = cluster_moments(responses, targets.weights, 20)
        class_weights, min_variance = np.array([1.0, 0, 0]), 0.1
    attributes = [BinnedAttribute.from_column(*item, DEFAULT_CONFIG) for item in columns.items()]
    values = np.array(
        [*map(BinnedAttribute.encode_column, attributes, columns.values(), strict=True)]
    )
    cost_weights = CostWeights(leave_one_out=1.0 - is_smoothed)
    constraints = RuleConstraints(40, NO_CLASS, 0.0, 0.0)
    options = class_weights, ones, constraints, DEFAULT_CONFIG, min_variance
    examples = build_examples(attributes, values, targets, cost_weights, *options)
    island = RuleIsland(np.zeros(3, HYPOTHESIS), spawn_states(seed, 1)[0])
    workspace = RuleWorkspace.allocate(examples)
    anneal_rule_list(island, workspace, examples, 1000, 30.0, 0.0)
    return island.hypotheses[CURRENT], workspace, examples, attributes, columns, targets


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.booleans())
def test_incremental_covers_and_scores_match_naive_evaluation(seed, is_smoothed):
    hypothesis, workspace, examples, attributes, columns, targets = anneal_random_list(
        seed, is_smoothed
    )
    rules = state.decode_hypothesis(hypothesis, attributes)
    positions = assign_strata(targets, DEFAULT_CONFIG.weight_resolution)[0]
    for conditions, slot in zip(rules[:-1], workspace.chain["order"], strict=False):
        covered = unpack(workspace.covers[slot], len(examples.values))[positions]
        assert (covered == match_conditions(conditions, columns, ROW_COUNT)).all()

    first_matches, loss, errors = find_first_matches(rules, columns, ROW_COUNT), 0.0, 0.0
    masses = targets.probabilities[targets.clusters] * targets.weights[:, None]
    prior = examples.base_rates + 1 / 3
    for rule in set(first_matches):
        counts = masses[first_matches == rule].sum(axis=0)
        total, correct = counts.sum(), counts.max()
        if is_smoothed:
            loss -= counts @ np.log((counts + prior / 2) / (total + 1))
            errors += total - correct
        else:
            loss -= counts @ np.log((np.maximum(counts - 1, 0) + prior / 2) / total)
            errors += (total - correct) * correct / total
    score = hypothesis["score"]
    assert score["size"] == sum(condition.size for rule in rules for condition in rule) <= 40
    assert (score["log_loss"], score["data_cost"]) == pytest.approx((loss, loss + 2 * errors))


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.booleans())
def test_incremental_squared_error_matches_naive_leave_one_out(seed, is_smoothed):
    hypothesis, _, examples, attributes, columns, targets = anneal_random_list(
        seed, is_smoothed, is_numeric=True
    )
    rules = state.decode_hypothesis(hypothesis, attributes)
    # Each cluster has one value, and a row of weight 2 is two rows.
    repeats, expected = targets.weights.astype(int), 0.0
    responses = targets.probabilities[targets.clusters, 1].repeat(repeats)
    first_matches = find_first_matches(rules, columns, ROW_COUNT).repeat(repeats)
    for row, response in enumerate(responses):
        is_member = first_matches == first_matches[row]
        is_member[row] = is_smoothed
        expected += (response - np.mean([*responses[is_member], 0.0])) ** 2
    score, row_count = hypothesis["score"], len(responses)
    assert score["data_cost"] == pytest.approx(expected)
    nats = row_count / 2 * np.log(1 + expected / row_count / 0.1)
    assert scoring.to_nats(score["data_cost"], examples) == pytest.approx(nats)


@settings(max_examples=20)
@given(st.integers(0, 2**32))
def test_hypothesis_round_trips_through_serialization(seed):
    hypothesis, _, _, attributes, _, _ = anneal_random_list(seed, False)
    restored = np.zeros(1, HYPOTHESIS)[0]
    documents = state.serialize_hypothesis(hypothesis, attributes)
    state.deserialize_hypothesis(documents, attributes, restored)
    expected = state.decode_hypothesis(hypothesis, attributes)
    assert state.decode_hypothesis(restored, attributes) == expected
