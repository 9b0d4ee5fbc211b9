import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

from bharal import (
    Bits,
    Choice,
    GeneticAlgorithm,
    InputError,
    Integer,
    Optimizer,
    Outcome,
    Permutation,
    Real,
    Subset,
    minimize,
)
from bharal.optimize.config import DEFAULT_CONFIG
from bharal.optimize.genome import Genome
from bharal.optimize.plans import compute_default_budget

COSTS = np.random.default_rng(0).integers(1, 100, (24, 4))
SPACES = [
    Subset(9, 4),
    Permutation("a b a c b a".split()),
    Bits(size=(2, 5)),
    Choice([(1, 2), None, "c"], (2, 3)),
    Integer([0, 5, -3], [[2, 7, 2], [7, 12, 7]], step=2),
    Real([0.5, 10], [1, 1e4], (2, 2), log=True),
    Real([0, 0.25], 1, step=0.25),
    {"sites": Subset(6, 2), "order": Permutation([0, 0, 1]), "grid": Real(0, [[1, 2], [3, 4]])},
]


def compute_team_cost(x):
    return COSTS[np.arange(24), np.asarray(x)].sum()


def count_surplus(x):
    return np.bincount(np.asarray(x), minlength=4) - 6


@pytest.mark.parametrize(
    ("space", "form"),
    [
        (Integer(0, 3, 24), "constraints"),
        (Choice(range(4), 24), "equalities"),
        (Integer(0, 3, 24), "equalities"),
        (Choice(range(4), 24), "outcome"),
    ],
)
def test_teams_are_optimal_however_the_constraints_are_given(space, form):
    seats = COSTS.repeat(6, axis=1)
    expected = seats[optimize.linear_sum_assignment(seats)].sum()

    def evaluate(x):
        if form == "outcome":
            return Outcome(compute_team_cost(x), equalities=count_surplus(x))
        assert not count_surplus(x).any()
        return compute_team_cost(x)

    options = {} if form == "outcome" else {form: count_surplus}
    assert minimize(evaluate, space, target=expected, **options).success


def test_large_penalty_in_the_objective_does_not_hide_the_costs():
    def evaluate(x):
        return compute_team_cost(x) + 1e7 * np.abs(count_surplus(x)).sum()

    seats = COSTS.repeat(6, axis=1)
    target = 1.03 * seats[optimize.linear_sum_assignment(seats)].sum()
    assert minimize(evaluate, Choice(range(4), 24), target=target).success


def test_both_kinds_of_constraint_hold_with_candidates_in_flight():
    def simulate(x):
        assert sorted(x["order"]) == [0, 1, 1, 2]
        return Outcome(compute_team_cost(x["teams"]) + x["order"][0], 1 - x["order"][0])

    space = {"teams": Choice(range(4), 24), "order": Permutation([0, 1, 1, 2])}
    seats = COSTS.repeat(6, axis=1)
    target = seats[optimize.linear_sum_assignment(seats)].sum() + 1
    options = {
        "equalities": lambda x: count_surplus(x["teams"]),
        "batch_size": 16,
        "max_evaluations": 3000,
    }
    assert minimize(simulate, space, target=target, **options).success


def test_constraint_that_is_not_additive_is_met_at_the_optimum():
    values = np.random.default_rng(1).integers(1, 30, 30)
    taken = skipped = 0
    for value in values:  # no two neighbors
        taken, skipped = skipped + value, max(taken, skipped)
    result = minimize(
        lambda x: -values @ x, Bits(30), lambda x: x[1:] * x[:-1], target=-max(taken, skipped)
    )
    assert result.success


def test_teams_are_near_the_optimum_under_one_total_of_violations():
    def simulate(x):
        return Outcome(compute_team_cost(x), count_surplus(x).clip(0).sum())

    seats = COSTS.repeat(6, axis=1)
    target = 1.03 * seats[optimize.linear_sum_assignment(seats)].sum()
    assert minimize(simulate, Choice(range(4), 24), target=target, max_evaluations=3000).success


def test_constrained_subset_is_optimal():
    values, weights = np.random.default_rng(2).integers(1, 100, (2, 24))
    subsets = np.array([*itertools.combinations(range(24), 5)])
    expected = values[subsets[weights[subsets].sum(axis=1) >= 350]].sum(axis=1).min()
    result = minimize(
        lambda x: values[x].sum(), Subset(24, 5), lambda x: 350 - weights[x].sum(), target=expected
    )
    assert result.success


@pytest.mark.usefixtures("low_rejection_limit")
def test_feasible_answer_is_a_success_when_proposals_run_out():
    result = minimize(np.sum, Bits(40), lambda x: x.sum(), max_evaluations=50, start=[[0] * 40])
    assert (result.success, result.fun) == (True, 0)
    assert result.nfev < 50


@pytest.mark.parametrize("algorithm", [None, GeneticAlgorithm(10)], ids=["default", "GA"])
@pytest.mark.parametrize("space", SPACES, ids=range(len(SPACES)))
def test_candidates_lie_in_their_space_and_survive_a_table(space, algorithm):
    genome = Genome(space)

    def score(x):
        genes = genome.encode([x])[0]  # raises if x is outside the space
        assert str(genome.decode(genes[None])[0]) == str(x)
        return np.sin(genes @ np.arange(1, len(genes) + 1))

    result = minimize(
        score, space, max_evaluations=25, algorithm=algorithm, keep_evaluations=True, noisy=False
    )
    optimizer = Optimizer(space, start=pd.DataFrame(result.evaluations))
    assert (str(optimizer.result.x), optimizer.result.fun) == (str(result.x), result.fun)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (Subset(7, 3), itertools.combinations(range(7), 3)),
        (Subset(3, 3), [(0, 1, 2)]),
        (Permutation([5, 5, 2, 2, 9]), itertools.permutations([5, 5, 2, 2, 9])),
        (Integer([0, 4], [2, 5]), itertools.product([0, 1, 2], [4, 5])),
    ],
)
def test_small_space_is_enumerated_once(space, expected):
    seen = []
    minimize(lambda x: seen.append(tuple(x.tolist())) or x[0], space, noisy=False)
    assert sorted(seen) == sorted(set(expected))


def test_vectorized_functions_get_a_leading_axis_before_the_shape():
    def evaluate(x):
        assert x.shape[1:] == (3, 4)
        return -x.sum(axis=(1, 2))

    result = minimize(evaluate, Bits((3, 4)), lambda x: x[:, 1:] + x[:, :-1] - 1, True, target=-8)
    assert result.x.tolist() == [[1] * 4, [0] * 4, [1] * 4]


def test_default_budget_grows_with_a_combinatorial_space():
    spaces = [(0, 1)] * 50, Integer(0, 999, 50), Bits(20), Bits(50), Permutation(100)
    budgets = [compute_default_budget(Genome(space), DEFAULT_CONFIG) for space in spaces]
    assert budgets == [20_000, 20_000, 20_000, 50_000, 300_000]


def test_message_says_whether_the_search_was_still_improving():
    unfinished, finished = (minimize(np.sum, Bits(n), max_evaluations=1100) for n in (2000, 14))
    assert "still improving" in unfinished.message
    assert "still improving" not in finished.message


@pytest.mark.filterwarnings("ignore:Resuming")
def test_interrupted_annealing_resumes_to_the_same_run(tmp_path):
    def run(**options):
        options |= {"max_evaluations": 1100, "keep_evaluations": True}
        return minimize(simulate, Choice(range(4), 24), **options)

    def simulate(x):
        return Outcome(
            compute_team_cost(x) + 30 * np.sin(np.asarray(x) @ COSTS[:, 0]), count_surplus(x)
        )

    for stop in (50, 700):  # among the probes, and then in a round
        run(checkpoint=tmp_path / "run", callback=lambda result, n=stop: result.nfev > n)
    assert (
        run(checkpoint=tmp_path / "run").evaluations["fun"].tolist()
        == run().evaluations["fun"].tolist()
    )


@pytest.mark.parametrize(
    "constraints",
    [
        [lambda x: 1 - x[0], {"type": "eq", "fun": lambda x, total: x.sum() - total, "args": [3]}],
        ({"type": "ineq", "fun": lambda x: x[0] - 1}, optimize.LinearConstraint([1, 1], 3, 3)),
        optimize.NonlinearConstraint(lambda x: [x[0], x.sum()], [1, 3], [np.inf, 3]),
        optimize.LinearConstraint([[-1, 0], [1, 1]], [-9, 3], [-1, 3]),
    ],
    ids=["functions", "dicts", "nonlinear", "linear"],
)
def test_scipy_forms_of_arguments_and_constraints(constraints):
    result = minimize(
        lambda x, weights: x @ weights, Integer(0, 5, 2), constraints, args=([2, 1],), noisy=False
    )
    assert result.x.tolist() == [1, 2]


@pytest.mark.parametrize("vectorized", [False, True])
def test_dict_names_the_constraints_in_the_result_and_its_message(vectorized):
    constraints = {"each": lambda x: x - 9, "total": lambda x: 20 - x.sum(axis=-1)}
    result = minimize(pytest.fail, Integer(0, 3, 2), constraints, vectorized)
    assert {name: list(values) for name, values in result.constraints.items()} == {
        "each": [-6, -6],
        "total": [14],
    }
    assert "It breaks total." in result.message


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Subset(3, 4), "k of Subset.* at most 3"),
        (lambda: Permutation([]), "at least 1"),
        (lambda: Permutation([[1], [2]]), "hashable"),
        (lambda: Bits(), "either n or size"),
        (lambda: Bits((2, 0)), "at least 1"),
        (lambda: Real(0, [1, 2], (10**5, 10**5, 2)), "at most 1,000,000"),
        (lambda: Real([0, 0], [1, 1, 1]), r"shapes \(2,\) and \(3,\)"),
        (lambda: Integer([0, 3], 2), "low=3 and high=2"),
        (lambda: minimize(sum, Subset(5, 2), start=[[1, 1]]), r"but got \[1, 1\]"),
        (lambda: minimize(sum, Permutation([0, 0, 1]), start=[[0, 1, 1]]), r"got \[0, 1, 1\]"),
        (lambda: minimize(sum, Bits((2, 3)), start=[np.ones((3, 2))]), r"shape \(2, 3\)"),
        (lambda: minimize(sum, Bits(2), [3]), "Expected a function as constraints"),
        (lambda: minimize(sum, Bits(2), {"type": "less", "fun": sum}), "no constraint type"),
        (lambda: minimize(sum, Bits(2), [lambda x: x[0] < 1]), "True or False"),
    ],
)
def test_invalid_space_or_constraint_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
