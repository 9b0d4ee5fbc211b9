import copy
import itertools
import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import (
    Bits,
    Choice,
    GeneticAlgorithm,
    InputError,
    Integer,
    Outcome,
    Permutation,
    Real,
    maximize,
    minimize,
)
from bharal.optimize.genome import Genome

MIXED = {
    "rate": Real(1e-4, 1, log=True),
    "n": Integer(-3, 3),
    "kind": Choice(["a", None, (1, 2)]),
    "order": Permutation(4),
    "mask": Bits(3),
    "grid": Real(0, 1, size=2, bits=5, gray=True),
}
SPACES = [
    [(-1, 2), (5, 5), (0, 1e-9)],
    Real(-3, 3),
    Real(1, 100, size=3, log=True),
    Real(0, 9, bits=17),
    Integer(0, 50, size=4),
    Choice([1.5, 2.5, 7.0], size=9),
    Bits(30),
    Permutation(12),
    MIXED,
    {"a": Real(0, 1), "b": Integer(1, 9), "c": Choice(["x", "y"])},
]
BOX = [(-5, 5)] * 3
algorithms = pytest.mark.parametrize(
    "algorithm", [None, GeneticAlgorithm(15)], ids=["default", "GA"]
)


def compute_sphere(x):
    return ((x - 1) ** 2).sum(axis=-1)


class RecordingObjective:
    """Scores any candidate, records it, and then overwrites its arrays."""

    def __init__(self, space):
        self.genome, self.candidates, self.scores = Genome(space), [], []

    def score(self, x):
        genes = self.genome.encode([x])[0]  # raises if x is outside the space
        return float(np.sin(genes @ np.arange(1, len(genes) + 1)))

    def __call__(self, x):
        self.candidates.append(copy.deepcopy(x))
        self.scores.append(self.score(x))
        for value in x.values() if isinstance(x, dict) else [x]:
            if isinstance(value, np.ndarray):
                value.fill(-99)
        return self.scores[-1]


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize(
    ("algorithm", "budget"),
    [(None, 1), (None, 27), (None, 1000), (GeneticAlgorithm(15), 1), (GeneticAlgorithm(15), 97)],
)
def test_budget_and_bounds_hold_and_the_best_is_returned(algorithm, space, budget):
    recorder = RecordingObjective(space)
    result = minimize(recorder, space, max_evaluations=budget, algorithm=algorithm)
    assert result.nfev == len(recorder.candidates) == budget
    assert result.fun == min(recorder.scores) == recorder.score(result.x) == result.history[-1].best
    minimize(
        repeated := RecordingObjective(space), space, max_evaluations=budget, algorithm=algorithm
    )
    assert repeated.scores == recorder.scores


@algorithms
def test_values_have_their_types_and_reach_both_bounds(algorithm):
    minimize(
        recorder := RecordingObjective(MIXED), MIXED, max_evaluations=1000, algorithm=algorithm
    )
    assert {(type(x["rate"]), type(x["n"])) for x in recorder.candidates} == {(float, int)}
    assert {x["n"] for x in recorder.candidates} == set(range(-3, 4))
    assert {x["kind"] for x in recorder.candidates} == {"a", None, (1, 2)}
    assert {(x["order"].dtype.name, x["mask"].dtype.name) for x in recorder.candidates} == {
        ("int64", "int64")
    }


@pytest.mark.parametrize(
    ("space", "candidate_count"),
    [
        (Bits(1), 2),
        (Integer(4, 4), 1),
        ([(2, 2)], 1),
        (Permutation(1), 1),
        (Permutation(4), 24),
        (Permutation(5), 120),
        (Bits(10), 1024),
        ({"a": Choice(["x", "y", "z"]), "b": Integer(1, 200), "c": Real(3, 3)}, 600),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("budget", "noisy", "repeat_count"), [(60, None, 2), (20_000, None, 2), (20_000, False, 0)]
)
def test_small_space_is_exhausted_with_only_the_noise_check_repeated(
    space, candidate_count, budget, noisy, repeat_count
):
    result = minimize(
        recorder := RecordingObjective(space), space, max_evaluations=budget, noisy=noisy
    )
    assert (
        result.nfev
        == len(set(map(str, recorder.candidates))) + repeat_count
        == min(candidate_count + repeat_count, budget)
    )
    assert result.success


def test_budget_equal_to_the_space_evaluates_every_candidate():
    minimize(recorder := RecordingObjective(Bits(4)), Bits(4), max_evaluations=16)
    assert len(set(map(str, recorder.candidates))) == 16


@pytest.mark.parametrize(
    ("objective", "space", "best"),
    [
        (lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(), [(-3, 3)] * 8, 0),
        (lambda x: (x * x + 10 - 10 * np.cos(2 * np.pi * x)).sum(), [(-5, 6)] * 8, 0),
        (lambda x: x.sum(), [(1, 2)] * 5, 5),
        (compute_sphere, Real(-5, 5, size=120), 0),
        (lambda x: -sum(x), Bits(500), -500),
        (lambda x: np.abs(x - np.arange(25)).sum(), Permutation(25), 0),
        (lambda x: compute_sphere(x - 700), Integer(0, 1000, size=6), 0),
        (lambda p: math.log(p["rate"] / 0.003) ** 2 + p["n"] + p["order"][0], MIXED, -3),
    ],
)
def test_default_plan_solves_every_problem_class(objective, space, best):
    assert minimize(objective, space, max_evaluations=40_000, target=best + 1e-8).success


def test_sphere_is_solved_on_a_small_budget():
    assert minimize(compute_sphere, BOX, max_evaluations=60).fun < 0.01


@algorithms
def test_vectorized_objective_gives_the_same_run(algorithm):
    scalar, vectorized = (
        minimize(compute_sphere, BOX, None, is_vectorized, 999, algorithm=algorithm)
        for is_vectorized in (False, True)
    )
    assert (scalar.x == vectorized.x).all()


def test_no_evaluation_follows_the_one_that_reaches_the_target():
    result = maximize(recorder := RecordingObjective(BOX), BOX, target=0.99)
    assert recorder.scores[-1] == result.fun >= 0.99 > max(recorder.scores[:-1])
    assert not maximize(RecordingObjective(BOX), BOX, target=2, max_evaluations=600).success


@algorithms
@pytest.mark.parametrize("search", [minimize, maximize])
def test_nan_ranks_last(search, algorithm):
    result = search(
        lambda x: np.nan if abs(x) > 1 else x, Real(-50, 50), None, False, 900, algorithm=algorithm
    )
    assert 0.5 < abs(result.fun) <= 1
    result = search(lambda x: np.nan, BOX, max_evaluations=600, algorithm=algorithm)
    assert not result.success
    assert "Every score was NaN" in result.message


@pytest.mark.parametrize("budget", [80, 3000])
def test_infeasible_candidate_is_not_evaluated(budget):
    def evaluate(x):
        assert x @ x <= 1
        return x.sum()

    result = minimize(evaluate, [(-2, 2)] * 2, lambda x: [x @ x - 1, -9], max_evaluations=budget)
    assert (result.nfev, result.success) == (budget, True)
    assert result.fun == pytest.approx(-math.sqrt(2), abs=0.02 if budget < 100 else 1e-7)


@pytest.mark.parametrize("vectorized", [False, True])
def test_objective_can_return_its_constraints(vectorized):
    result = maximize(lambda x: Outcome(x, x - 3), Real(0, 9), None, vectorized, 1000)
    assert 3 - 1e-6 < result.x <= 3


@algorithms
@pytest.mark.parametrize("space", [Real(0, 9), Integer(0, 10**6)])
@pytest.mark.parametrize("budget", [30, 1000])
@pytest.mark.usefixtures("low_rejection_limit")
def test_infeasible_problem_returns_the_minimum_violation(algorithm, space, budget):
    result = minimize(
        pytest.fail, space, lambda x: x + 1, max_evaluations=budget, algorithm=algorithm
    )
    assert (result.success, result.nfev) == (False, 0)
    assert result.violation == result.x + 1 == pytest.approx(1, abs=0.01)


def test_tight_knapsack_is_solved_optimally():
    values, weights = np.random.default_rng(0).integers(1, 100, (2, 80))
    best = np.zeros(301)
    for value, size in zip(values, weights, strict=True):
        best[size:] = np.maximum(best[size:], best[:-size] + value)
    result = maximize(values.dot, Bits(80), lambda x: weights @ x - 300, target=best[-1])
    assert (result.fun, result.success) == (best[-1], True)


@algorithms
@pytest.mark.parametrize("vectorized", [False, True])
def test_several_objectives_give_a_pareto_set(algorithm, vectorized):
    def compute_objectives(x):
        return x**2, (x - 2) ** 2

    result = minimize(
        compute_objectives,
        Real(-90, 90),
        lambda x: abs(x - 1) - 0.9,
        vectorized,
        3000,
        algorithm=algorithm,
    )
    assert np.allclose(result.fun.T, compute_objectives(np.array(result.x)))
    assert np.diff(np.r_[0.1, np.sort(result.x), 1.9]).max() < 0.1


def test_front_of_a_small_space_is_complete():
    result = maximize(lambda x: (x[:3].sum(), 3 - x.sum()), Bits(5))
    assert sorted(result.fun.tolist()) == [[0, 3], [1, 2], [2, 1], [3, 0]]


def test_exception_carries_its_candidate_and_the_partial_result():
    recorder = RecordingObjective(BOX)

    def fail_on_call_51(x):
        return 1 / (len(recorder.candidates) - 50) * 0 + recorder(x)

    with pytest.raises(ZeroDivisionError) as caught:
        minimize(fail_on_call_51, BOX)
    assert (caught.value.result.fun, caught.value.result.nfev) == (min(recorder.scores), 51)
    assert repr(caught.value.candidate) in caught.value.__notes__[0]


def test_skipped_errors_rank_last():
    result = minimize(math.sqrt, Real(-9, 9), max_evaluations=800, on_error="skip")
    assert 0 <= result.x < 1e-3
    assert result.nfev == 800


def test_interrupt_and_callback_stop_with_the_best_so_far():
    recorder = RecordingObjective(BOX)

    def interrupt_on_call_46(x):
        if len(recorder.candidates) == 45:
            raise KeyboardInterrupt
        return recorder(x)

    assert minimize(interrupt_on_call_46, BOX).fun == min(recorder.scores)
    result = minimize(compute_sphere, BOX, callback=lambda partial: partial.fun < 0.1)
    assert result.history[-2].best >= 0.1 > result.fun


@algorithms
def test_starts_are_evaluated_first_unless_they_have_scores(algorithm):
    start = [[1, 1, 1], [0.1, 0.2, 0.3]]
    minimize(
        recorder := RecordingObjective(BOX),
        BOX,
        start=start,
        max_evaluations=30,
        algorithm=algorithm,
    )
    assert np.array(recorder.candidates[:2]).tolist() == start
    result = minimize(
        compute_sphere,
        BOX,
        start=start,
        start_scores=[5, -1],
        max_evaluations=30,
        algorithm=algorithm,
    )
    assert (result.x.tolist(), result.fun, result.nfev) == (start[1], -1, 30)


def test_run_starts_from_an_earlier_evaluation_table():
    space = {"fun": Integer(0, 9), "kind": Choice(["a", "b"]), "mask": Bits(2)}
    first = minimize(
        recorder := RecordingObjective(space),
        space,
        max_evaluations=30,
        keep_evaluations=True,
        noisy=False,
    )
    table = pd.DataFrame(first.evaluations)
    assert list(table) == ["fun", "kind", "mask[0]", "mask[1]", "fun_", "violation_"]
    assert table.fun_.tolist() == recorder.scores
    assert minimize(recorder, space, start=table, noisy=False).nfev == 50
    assert len(set(map(str, recorder.candidates))) == 80


@settings(max_examples=20)
@given(
    st.integers(2, 9),
    st.integers(0, 1),
    st.sampled_from(["roulette", "rank", "stochastic_universal"]),
)
def test_genetic_algorithm_evaluates_every_offspring(population, elitism, selection):
    sizes = []

    def evaluate(x):
        sizes.append(len(x))
        return np.where(x[:, 0], x.sum(axis=1), np.nan)

    algorithm = GeneticAlgorithm(population, selection, "two_point", "point", elitism)
    minimize(evaluate, Bits(2), None, True, 100, algorithm=algorithm)
    assert sizes[0] == population
    assert set(sizes[1:-1]) == {population - elitism}


def test_custom_operator_is_called_and_validated():
    def increment_genes(population, rng, space):
        return population + 1

    assert (
        maximize(
            sum, BOX, max_evaluations=2000, algorithm=GeneticAlgorithm(mutation=increment_genes)
        ).fun
        == 15
    )
    with pytest.raises(InputError, match=r"Expected Permutation\(n=5\) from mutation"):
        minimize(sum, Permutation(5), algorithm=GeneticAlgorithm(mutation=increment_genes))


widths = itertools.cycle([1, 2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Real(2, 1), "low <= high, but got low=2 and high=1"),
        (lambda: Real(0, 1, log=True), "low > 0"),
        (lambda: Real(0, np.nan), "numbers as bounds"),
        (lambda: Integer(0, 2.5), "whole numbers"),
        (lambda: Choice([]), "at least one option"),
        (lambda: minimize(compute_sphere, [(0, 1), (3, 2)]), "low=3 and high=2"),
        (lambda: minimize(compute_sphere, [0, 1]), r"\[\(low, high\), ...\], but one is 0"),
        (lambda: minimize(compute_sphere, {}), "at least one variable"),
        (lambda: minimize(np.sum, BOX, vectorized=True), r"shape \(8,\) or \(8, k\).* got \(\)"),
        (lambda: minimize(lambda x: None, BOX), "Expected numbers as scores, but got None"),
        (lambda: minimize(lambda x: np.eye(2), BOX), r"got shapes \(2, 2\)"),
        (lambda: minimize(lambda x: x[: next(widths)], BOX), r"got shapes \(1,\) and \(2,\)"),
        (lambda: minimize(compute_sphere, BOX, lambda x: x[0] < 1), "True or False"),
        (lambda: minimize(compute_sphere, BOX, start=[[9, 0, 0]]), r"but got \[9, 0, 0\]"),
        (
            lambda: minimize(compute_sphere, BOX, algorithm=GeneticAlgorithm(crossover="order")),
            "for numbers",
        ),
    ],
)
def test_input_error_states_the_expected_and_actual_values(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("start", [3, 0.5, np.float64(2)])
def test_number_as_start_is_refused_with_the_list_to_pass(start):
    with pytest.raises(InputError, match=rf"list of candidates as start, such as \[{start}\]"):
        minimize(abs, Real(0, 9), start=start)
