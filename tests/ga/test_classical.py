"""The worked examples are from Mitchell, Machine Learning (1997), table 9.2."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bharal import InputError, ga

ALGORITHMS = [ga.GA, ga.simple_ga]


def parse_bits(*texts):
    return np.array([list(map(int, text)) for text in texts])


def record_generations(
    algorithm, p, *rates, generation_count=1, fitness=np.sum, length=12, **options
):
    evaluated = []

    def record_fitness(hypothesis):
        evaluated.append(hypothesis)
        return fitness(hypothesis)

    algorithm(
        record_fitness,
        np.inf,
        p,
        *rates,
        hypotheses=length,
        generations=generation_count,
        **options,
    )
    return np.array(evaluated).reshape(generation_count + 1, p, length)


@pytest.mark.parametrize(
    ("mask", "children"),
    [
        ("11111000000", ("11101010101", "00001001000")),
        ("00111110000", ("00101000101", "11001011000")),
        ("10011010011", ("10001000100", "01101011001")),
    ],
)
def test_mask_crossover_matches_published_examples(mask, children):
    actual = ga.mask_crossover(
        parse_bits("11101001000"), parse_bits("00001010101"), parse_bits(mask) == 1
    )
    assert np.concatenate(actual).tolist() == parse_bits(*children).tolist()


def test_point_mutation_flips_exactly_one_bit_at_any_index():
    before = parse_bits("11101001000").repeat(300, axis=0)
    after = ga.point_mutation(before, np.random.default_rng(0))
    assert ((before != after).sum(axis=1) == 1).all()
    assert (before != after).any(axis=0).all()
    assert parse_bits("11101011000")[0].tolist() in after.tolist()


@pytest.mark.parametrize(
    ("crossover", "masks"),
    [
        (ga.single_point_crossover, {"1000", "1100", "1110"}),
        (
            ga.two_point_crossover,
            {
                "0" * i + "1" * (j - i) + "0" * (4 - j)
                for i, j in itertools.combinations(range(5), 2)
            },
        ),
        (ga.uniform_crossover, {f"{n:04b}" for n in range(16)}),
    ],
)
def test_crossover_draws_every_mask_and_preserves_gene_indices(crossover, masks):
    first = np.tile(np.arange(1, 5), (500, 1))
    first_children, second_children = crossover(first, -first, np.random.default_rng(0))
    assert {"".join(str(int(gene > 0)) for gene in child) for child in first_children} == masks
    assert (np.abs(first_children) == first).all()
    assert (second_children == -first_children).all()


def test_bits_for_returns_minimum_bit_count():
    assert [ga.bits_for(0, 9, step) for step in (1e-3, 1e-4, 9, 3, 2.9)] == [14, 17, 1, 2, 3]


@pytest.mark.parametrize(
    ("function", "code", "x", "y"),
    [
        (
            lambda x: x + 5 * np.sin(5 * x),
            "11100000111111101",
            7.910010604939307,
            13.049680651060763,
        ),
        (
            lambda x: 5 * x * np.sin(5 * x),
            "11011111101110000",
            7.865172311190118,
            39.33144872825606,
        ),
    ],
)
def test_best_17_bit_grid_point_matches_reference_values(function, code, x, y):
    grid = ga.to_reals(ga.to_bits(np.arange(2**17), 17), 0, 9)
    values = function(grid) + 2 * np.cos(3 * grid)
    assert values.argmax() == int(code, 2)
    assert (grid[values.argmax()], values.max()) == pytest.approx((x, y), abs=1e-12)


@given(st.integers(0, 2**20 - 2))
def test_adjacent_gray_codes_differ_in_one_bit(number):
    codes = ga.to_bits([number, number + 1], 20, gray=True)
    assert (codes[0] != codes[1]).sum() == 1
    assert ga.to_integers(codes, gray=True).tolist() == [number, number + 1]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize(("p", "rate"), [(7, 1.0), (7, 0.6), (1, 0.5), (10, 0.0)])
def test_population_size_is_constant(algorithm, p, rate):
    assert record_generations(algorithm, p, rate, 0.1, generation_count=5).shape == (6, p, 12)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_parents_are_paired_across_the_whole_population(algorithm):
    pairs = []

    def record_parents(first, second, rng):
        pairs.append((first.tobytes(), second.tobytes()))
        return first, second

    evaluated = []
    representation = ga.BitStrings(60, record_parents)
    algorithm(
        lambda genes: evaluated.append(genes.tobytes()) or 1,
        2,
        400,
        1,
        0,
        hypotheses=representation,
        generations=1,
    )
    halves = [(evaluated.index(a) // 200, evaluated.index(b) // 200) for a, b in pairs]
    assert all(
        30 < halves.count(combination) < 70 for combination in itertools.product((0, 1), repeat=2)
    )


def test_fractional_mutant_count_is_rounded_without_bias():
    def select_all(fitness, size, rng):
        return np.arange(size)

    history = record_generations(ga.GA, 10, 0, 0.01, generation_count=3000, selection=select_all)
    assert (history[1:] != history[:-1]).sum() == pytest.approx(300, abs=55)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_best_hypothesis_of_any_generation_is_returned(algorithm):
    scores = []

    def compute_fitness(hypothesis):
        scores.append(int(ga.to_integers(hypothesis)) - 5000)
        hypothesis[:] = 0
        return scores[-1]

    result = algorithm(compute_fitness, np.inf, 4, 1.0, 1.0, hypotheses=12, generations=200)
    assert result.fun == max(scores) == ga.to_integers(result.x) - 5000
    assert (result.nfev, result.success) == (len(scores), False)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_run_stops_at_fitness_threshold(algorithm):
    result = algorithm(sum, 20, 40, 0.6, 0.2, hypotheses=20, selection=ga.tournament)
    assert result.success
    assert result.x.all()
    assert result.history[-2].best < 20


def test_rate_above_one_raises_input_error():
    with pytest.raises(InputError, match="r must be a number from 0 to 1, but is 60"):
        ga.GA(sum, 1, 10, 60, 0.1, hypotheses=5)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_watch_receives_copies_of_every_generation_with_its_mean(algorithm):
    generations = []

    def watch(generation):
        generations.append((generation.number, np.sum(generation.population), generation))
        generation.population[0].fill(9)

    options = {"hypotheses": 12, "generations": 5}
    result = algorithm(np.sum, np.inf, 10, 0.6, 0.3, watch=watch, **options)
    assert [number for number, _, _ in generations] == list(range(6))
    assert result.mean_fitness == tuple(total / 10 for _, total, _ in generations)
    assert all(item.mean_fitness == item.fitness.mean() for _, _, item in generations)
    assert result.mean_fitness == algorithm(np.sum, np.inf, 10, 0.6, 0.3, **options).mean_fitness


@pytest.mark.parametrize(("per_bit", "expected"), [(False, 0.25), (True, 0.25 * 12)])
def test_simple_ga_mutates_each_child_or_each_bit(per_bit, expected):
    def select_first(fitness, count, rng):
        return np.zeros(count, int)

    parents, children = record_generations(
        ga.simple_ga, 1000, 0, 0.25, selection=select_first, per_bit=per_bit
    )
    assert (children != parents[0]).sum(axis=1).mean() == pytest.approx(expected, rel=0.15)
