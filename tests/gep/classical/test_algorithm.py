import itertools

import gep_vectors
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import InputError, SymbolicRegressor, gep

ARITHMETIC = gep.Language("+-*/", "a", head=6, genes=3)
A = np.array([2.81, 6, 7.043, 8, 10, 11.38, 12, 14, 15, 20])
QUARTIC = A**4 + A**3 + A**2 + A


def record_generations(language, fitness, population, generations, rates=None, seed=0):
    history = []
    options = {"target": np.inf, "seed": seed, "watch": history.append}
    gep.evolve(language, fitness, population, generations, rates, **options)
    return history


@pytest.mark.parametrize(("text", "fitness"), gep_vectors.MAJORITY.items())
def test_hits_match_published_examples(text, fitness):
    rows = list(itertools.product([0, 1], repeat=3))
    program = gep.Program.from_karva(gep.Language("AON", "abc", 3, 2, "O"), text)
    assert gep.hits(rows, [sum(row) > 1 for row in rows])(program) == fitness
    assert str(program) == text


@pytest.mark.parametrize(("text", "fitness"), gep_vectors.RANGE_FITNESS.items())
def test_selection_range_matches_published_examples(text, fitness):
    cases = gep.selection_range(*np.transpose(gep_vectors.RANGE_CASES))
    assert cases(gep.Program.from_karva(ARITHMETIC, text)) == pytest.approx(fitness, abs=0.002)


def test_ternary_functions_match_published_truth_table():
    program = gep.Program.from_karva(gep.Language("NAOXDRIM", "cbau123", 15), gep_vectors.RULE)
    outputs = program(*np.transpose(list(itertools.product([0, 1], repeat=7))))
    assert "".join(str(int(output)) for output in outputs) == gep_vectors.RULE_TABLE


def test_mean_squared_and_relative_fitness_and_nested_division_by_zero():
    language = gep.Language("+-*/", "a", head=4)
    double = gep.Program.from_karva(language, "+aaaaaaaa")
    assert gep.mean_squared([1, 2], [2, 6])(double) == 1000 / 3
    assert gep.selection_range([1, 2], [2, 5], span=30, relative=True)(double) == 30 + 10
    nested_division = gep.Program.from_karva(gep.Language("+-*/", "a", head=5), "/a/a-aaaaaa")
    assert gep.mean_squared([1, 2], [0, 0])(nested_division) == 0


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from(["+", "*", "max"]))
def test_compiled_fitness_matches_program_calls_after_karva_round_trip(seed, link):
    language = gep.Language(
        ["+", "/", "Q", "cos", "max"], ["x", "y"], 4, 2, link, constants=(-2, 2)
    )
    rows = np.random.default_rng(seed).normal(size=(4, 2))
    last = record_generations(
        language, gep.mean_squared(rows, np.ones(4)), 12, 8, gep.Rates(*[0.5] * 12), seed
    )[-1]
    for program, fitness in zip(last.programs, last.fitness, strict=True):
        parsed = gep.Program.from_karva(language, str(program), program.constants)
        try:
            expected = 1000 / (1 + np.mean((parsed(x=rows[:, 0], y=rows[:, 1]) - 1) ** 2))
        except ArithmeticError:
            expected = 0
        assert fitness == pytest.approx(expected)


def test_kth_constant_uses_kth_domain_index():
    language = gep.Language("-", "a", head=2, constants=(0, 1))
    assert gep.Program.from_karva(language, "--??? 201", [[1, 20, 300]])(0) == (1 - 20) - 300


def test_elitism_preserves_last_best_individual():
    history = record_generations(ARITHMETIC, lambda program: str(program).count("+") // 4, 10, 40)
    for old, new in itertools.pairwise(history):
        assert str(new.programs[0]) == str(
            old.programs[np.flatnonzero(old.fitness == old.fitness.max())[-1]]
        )


def test_rate_is_fraction_of_distinct_chromosomes_changed():
    language = gep.Language("+-*/", "abcdefgh", head=6, genes=5)
    for seed in range(10):
        first, second = record_generations(
            language, lambda p: 1, 10, 1, gep.Rates.only(gene_transposition=0.7), seed
        )
        assert sum(str(program) not in map(str, first.programs) for program in second.programs) == 7


def test_program_renders_as_text_tree_and_graphviz():
    program = gep.Program.from_karva(gep.Language("+Q", 'a"', head=2), '+Qa"a')
    assert program.draw() == 'gene 1\n  +\n  ├─ Q\n  │  └─ "\n  └─ a'
    assert 'n1 -> n3;\n  n2 [label="a"];\n  n3 [label="\\""];' in program.to_graphviz()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("+aa", "ends at position 3"),
        ("+z+aaaa", "Position 1 has 'z'"),
        ("+++a+aa", "Position 4 .* tail"),
    ],
)
def test_invalid_karva_error_names_position(text, message):
    with pytest.raises(InputError, match=message):
        gep.Program.from_karva(gep.Language("+", "a", head=3), text)


def test_estimator_fits_with_classical_algorithm():
    algorithm = gep.Classical(head=6, constants=None, fitness="absolute")
    fitted = SymbolicRegressor(["add", "sub", "mul", "div"], algorithm=algorithm).fit(
        A[:, None], QUARTIC
    )
    np.testing.assert_allclose(fitted.predict([[3.0]]), [120])
    assert fitted.program_(3.0) == fitted.predict([[3.0]])[0]
    limited = SymbolicRegressor(max_size=15, algorithm=gep.Classical(head=3, generations=50))
    assert limited.fit(A[:, None], A * 2).formula_.size <= 15
