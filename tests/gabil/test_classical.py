"""The worked example is from Mitchell, Machine Learning (1997), section 9.3."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bharal import gabil

TWO_BOOLEANS = gabil.Encoding([2, 2])
encodings = st.builds(
    gabil.Encoding, st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(2, 5)
)


def parse_bits(text):
    return np.array([int(digit) for digit in text.replace(" ", "")])


@pytest.mark.parametrize(
    ("cuts", "children"),
    [
        ((1, 3), ["11100", "000111111010010"]),
        ((1, 8), ["1111010000", "0001111110"]),
        ((6, 8), ["10000", "011101001111110"]),
    ],
)
def test_crossover_matches_published_example(cuts, children):
    assert gabil.matching_cuts((1, 8), 10, 5) == [(1, 3), (1, 8), (6, 8)]
    actual = gabil.swap_middles(parse_bits("1001111100"), parse_bits("0111010010"), (1, 8), cuts)
    assert ["".join(map(str, child)) for child in actual] == children


def test_first_matching_rule_classifies_and_zero_field_never_matches():
    examples = np.array([[0, 1], [0, 0], [1, 0], [1, 1]])
    hypothesis = parse_bits("00 11 0  10 01 1  11 10 0")
    assert TWO_BOOLEANS.classify(hypothesis, examples, default=7).tolist() == [1, 0, 0, 7]


@given(encodings, st.booleans(), st.integers(0, 2**32))
def test_children_consist_of_whole_rules(encoding, adaptive, seed):
    rule_sets, rng = gabil.RuleSets(encoding, 0.5, 0.5, adaptive), np.random.default_rng(seed)
    pair = rule_sets.random(rng), rule_sets.random(rng)
    total_length = sum(map(len, pair))
    for _ in range(10):
        pair = [
            rule_sets.adjust(rule_sets.mutate(child, rng), rng)
            for child in rule_sets.cross(*pair, rng)
        ]
        assert sum(map(len, pair)) == total_length
        for rules, _ in map(rule_sets.split, pair):
            assert len(rules) > 0 == len(rules) % encoding.length


def test_generalization_operators_change_only_attribute_bits():
    rng, before = np.random.default_rng(0), parse_bits("00 10 0")

    def sample_mutants(operator):
        return {"".join(map(str, operator(before, TWO_BOOLEANS, rng))) for _ in range(60)}

    assert sample_mutants(gabil.add_alternative) == {"10100", "01100", "00110"}
    assert sample_mutants(gabil.drop_condition) == {"11100", "00110"}


@pytest.mark.parametrize(("flags", "is_changed"), [("00", False), ("10", True), ("01", True)])
def test_adaptive_flags_enable_generalization_operators(flags, is_changed):
    rule_sets, before = (
        gabil.RuleSets(TWO_BOOLEANS, 1, 1, adaptive=True),
        parse_bits("00 00 0" + flags),
    )
    assert (rule_sets.adjust(before, np.random.default_rng(0)) != before).any() == is_changed


@pytest.mark.parametrize("seed", range(4))
def test_decoded_rules_have_same_fitness_as_bit_string(seed):
    X = np.array(list(itertools.product("abc", "de", "fgh")), object)
    y = np.random.default_rng(seed).choice(["p", "q", "r"], len(X))
    rules, result = gabil.learn(X, y, p=20, generations=10, adaptive=seed % 2 == 1, seed=seed)
    assert np.mean(rules.predict(X) == y) ** 2 == result.fun


@pytest.mark.parametrize("seed", range(4))
def test_defaults_learn_play_tennis(seed):
    """The days are those of Mitchell's table 3.2, by the first letter of each value."""
    columns = "ssorrrossrsoor", "hhhmcccmcmmmhm", "hhhhnnnhnnnhnh", "wswwwsswwwssws"
    days = dict(zip(("outlook", "heat", "humidity", "wind"), map(list, columns), strict=True))
    play = list("nnyyynynyyyyyn")
    rules, result = gabil.learn(days, play, seed=seed)
    assert result.success
    assert list(rules.predict(days)) == play
