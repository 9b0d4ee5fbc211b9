import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from bharal import Choice, Permutation, Real, ga
from bharal.ga import pareto
from bharal.optimize.methods.genetic import CROSSOVERS, MUTATIONS

given_seed_and_length = given(st.integers(0, 2**32), st.integers(1, 9))


def sample_parents(space, seed, size=10):
    rng = np.random.default_rng(seed)
    return space.sample(size, rng), space.sample(size, rng), rng


def cross_by_order_naively(parent, mate, start, stop):
    remainder = [city for city in mate[stop:] + mate[:stop] if city not in parent[start:stop]]
    suffix_length = len(parent) - stop
    return remainder[suffix_length:] + parent[start:stop] + remainder[:suffix_length]


def cross_by_mapping_naively(parent, mate, start, stop):
    def map_city(city):
        while city in parent[start:stop]:
            city = mate[parent.index(city)]
        return city

    return [parent[i] if start <= i < stop else map_city(mate[i]) for i in range(len(parent))]


@pytest.mark.parametrize(
    ("crossover", "reference"),
    [
        (ga.order_crossover, cross_by_order_naively),
        (ga.partially_mapped_crossover, cross_by_mapping_naively),
    ],
)
@given_seed_and_length
def test_segment_crossovers_match_naive_implementations(crossover, reference, seed, length):
    first, second, rng = sample_parents(Permutation(length), seed)
    rows = (array.tolist() for array in (first, second, *crossover(first, second, rng)))
    for a, b, *children in zip(*rows, strict=True):
        spans = itertools.combinations(range(length + 1), 2)
        assert children in [[reference(a, b, *span), reference(b, a, *span)] for span in spans]


def test_edge_crossover_introduces_few_new_edges():
    def collect_edges(tour):
        return {frozenset(pair) for pair in zip(tour, np.roll(tour, 1), strict=True)}

    first, second, rng = sample_parents(Permutation(50), 0, 40)
    children = ga.edge_crossover(first, second, rng)[0]
    new_edge_counts = [
        len(collect_edges(c) - collect_edges(a) - collect_edges(b))
        for a, b, c in zip(first, second, children, strict=True)
    ]
    assert np.mean(new_edge_counts) < 4


@pytest.mark.parametrize("family", ["permutations", "numbers", "choices"])
@given_seed_and_length
def test_offspring_are_in_the_space_and_parents_are_unmodified(family, seed, length):
    space = {
        "permutations": Permutation(length),
        "numbers": Real(-1, 2, length),
        "choices": Choice([*"abc"], length),
    }[family]
    first, second, rng = sample_parents(space, seed)
    before = np.array([first, second])
    for crossover in CROSSOVERS[family].values():
        assert space.check_membership(np.concatenate(crossover(first, second, rng, space))).all()
    for mutation in MUTATIONS[family].values():
        assert space.check_membership(mutation(first, rng, space)).all()
    assert (before == [first, second]).all()


@pytest.mark.parametrize(
    ("mutation", "expected"),
    [
        (ga.swap_mutation, "1023 2103 3120 0213 0321 0132"),
        (ga.inversion_mutation, "1023 2103 3210 0213 0321 0132"),
        (ga.insertion_mutation, "1023 1203 1230 0213 0231 2013 0132 3012 0312"),
    ],
)
def test_permutation_mutation_generates_exactly_its_neighborhood(mutation, expected):
    mutants = mutation(np.tile(np.arange(4), (500, 1)), np.random.default_rng(0), rate=1)
    assert {"".join(map(str, mutant)) for mutant in mutants} == set(expected.split())


def test_simulated_binary_crossover_preserves_mean_and_has_debs_distribution():
    first = np.ones((4000, 5))
    first_children, second_children = ga.simulated_binary_crossover(
        first, -first, np.random.default_rng(0), Real(-1e6, 1e6, 5), eta=2
    )
    np.testing.assert_allclose(first_children + second_children, 0, atol=1e-9)
    beta = np.abs(first_children[first_children != 1])
    assert len(beta) == pytest.approx(10_000, abs=300)
    assert stats.kstest(beta, lambda b: np.where(b < 1, b**3 / 2, 1 - b**-3 / 2)).pvalue > 1e-3


def test_real_mutations_and_blend_crossover_have_expected_distributions():
    rng, space, zeros = np.random.default_rng(0), Real(-50, 50, 10), np.zeros((3000, 10))
    steps = ga.polynomial_mutation(zeros, rng, space)
    assert (steps != 0).mean() == pytest.approx(0.1, abs=0.01)
    assert stats.kstest(np.abs(steps[steps != 0]) / 100, lambda d: 1 - (1 - d) ** 21).pvalue > 1e-3
    assert ga.gaussian_mutation(zeros, rng, space, 0.01, rate=1).std() == pytest.approx(1, abs=0.02)
    blended = ga.blend_crossover(zeros, zeros + 1, rng, space)[0].ravel()
    assert stats.kstest(blended, "uniform", (-0.5, 2)).pvalue > 1e-3


@given(st.integers(2, 4).flatmap(lambda m: arrays(float, (25, m), elements=st.integers(0, 6))))
def test_non_dominated_sort_matches_naive_front_removal(scores):
    def is_dominating(i, j):  # a row dominates its later duplicates
        return (scores[i] <= scores[j]).all() and ((scores[i] < scores[j]).any() or i < j)

    expected, dominated = np.zeros(25, int), set(range(25))
    while dominated := {j for j in dominated if any(is_dominating(i, j) for i in dominated)}:
        expected[list(dominated)] += 1
    assert ga.non_dominated_sort(scores).tolist() == expected.tolist()


@given(st.integers(0, 2**32), st.integers(2, 3), st.integers(8, 20))
def test_crowding_truncation_matches_recomputing_all_distances(seed, objectives, size):
    front = np.random.default_rng(seed).random((20, objectives))

    def compute_distances(rows):
        total = np.zeros(len(rows))
        for column, extent in zip(front[rows].T, np.ptp(front, axis=0), strict=True):
            padded = np.r_[-np.inf, np.sort(column), np.inf]
            total[column.argsort()] += (padded[2:] - padded[:-2]) / extent
        return total

    rows = list(range(20))
    while len(rows) > size:
        del rows[compute_distances(rows).argmin()]
    survivors, crowding = pareto.truncate_by_crowding(front, size)
    assert survivors.tolist() == rows
    np.testing.assert_allclose(crowding, compute_distances(rows))
