"""Any space, with any kind of objective and any settings, respects the budget and constraints."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import (
    Bits,
    Choice,
    GeneticAlgorithm,
    Integer,
    Mixture,
    Optimizer,
    Outcome,
    Permutation,
    Real,
    When,
    minimize,
)
from bharal.optimize.genome import Genome

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "40"))
SPACES = [
    Real(1e-3, 9, log=True),
    [(-2, 2), (1, 1), (0, 1e6)],
    Integer(0, 3, size=2),
    Integer(1, 999, size=2, log=True),
    Bits(9),
    Mixture(3),
    {"x": Real(0, 1), "order": Permutation(3), "n": Integer(0, 5)},
    {"c": Choice(["a", "b"]), "x": When("c", "a", Real(0, 1, size=2)), "t": Real(0, 1, step=0.25)},
]
OBJECTIVES = {
    "quadratic": lambda u: u @ u,
    "flat": lambda u: 1.0,
    "steps": lambda u: np.floor(3 * u[0]),
    "nan": lambda u: np.nan if u[0] < 0.4 else u.sum(),
    "huge": lambda u: np.inf if u[0] > 0.8 else 10 ** (300 * u[-1]),
    "two objectives": lambda u: np.nan if u[-1] > 0.9 else (u[0], 1 - u.mean()),
    "five objectives": lambda u: np.cos(np.arange(5) + 3 * u.sum()),
}
CASES = {
    "space": st.sampled_from(SPACES),
    "objective_name": st.sampled_from(list(OBJECTIVES)),
    "constraint_kind": st.sampled_from(
        [None, None, "function", "outcome", "function equality", "outcome equality"]
    ),
    "budget": st.sampled_from([1, 3, 14, 30, 1000]),
    "options": st.fixed_dictionaries(
        {},
        optional={
            "batch_size": st.sampled_from([1, 5, 40]),
            "noisy": st.booleans(),
            "residuals": st.just(True),
            "algorithm": st.just(GeneticAlgorithm(10)),
            "seed": st.integers(0, 99),
        },
    ),
}


def build_problem(space, objective_name, constraint_kind):
    genome = Genome(space)

    def to_unit(x):
        return genome.to_unit(genome.encode([x]))[0]

    def compute_constraint(x):
        return (
            to_unit(x)[0] - to_unit(genome.decode(genome.sample(1, np.random.default_rng(0)))[0])[0]
        )

    def evaluate(x):
        fun, is_in_outcome = (
            OBJECTIVES[objective_name](to_unit(x)),
            constraint_kind and constraint_kind.startswith("outcome"),
        )
        return (
            Outcome(fun, *[()] * ("equality" in constraint_kind), compute_constraint(x))
            if is_in_outcome
            else fun
        )

    prechecks = {
        "function": {"constraints": compute_constraint},
        "function equality": {"equalities": compute_constraint},
    }
    return evaluate, prechecks.get(constraint_kind, {}), compute_constraint


@pytest.mark.filterwarnings("ignore:The search asks")
@settings(max_examples=EXAMPLES)
@given(**CASES)
def test_budget_and_constraints_hold_with_any_workers(
    space, objective_name, constraint_kind, budget, options
):
    evaluate, prechecks, compute_constraint = build_problem(space, objective_name, constraint_kind)
    result = minimize(evaluate, space, max_evaluations=budget, **prechecks, **options)
    assert result.nfev == budget or "budget" not in result.message
    if result.success and constraint_kind:
        for x in result.x if np.ndim(result.fun) == 2 else [result.x]:
            assert (
                abs(compute_constraint(x)) <= 1e-6
                if "equality" in constraint_kind
                else compute_constraint(x) <= 0
            )
    if "batch_size" in options:
        with ThreadPoolExecutor(3) as executor:
            parallel_result = minimize(
                evaluate, space, max_evaluations=budget, executor=executor, **prechecks, **options
            )
        assert repr(parallel_result) == repr(result)


@settings(max_examples=EXAMPLES // 2)
@given(**CASES)
def test_run_ends_when_scores_arrive_out_of_order(
    space, objective_name, constraint_kind, budget, options
):
    evaluate, prechecks, _ = build_problem(space, objective_name, constraint_kind)
    optimizer, rng = (
        Optimizer(space, max_evaluations=budget, **prechecks, **options),
        np.random.default_rng(0),
    )
    told_count = 0
    while not optimizer.done:
        optimizer.ask()
        pending = optimizer.pending
        assert len(pending) or optimizer.done
        returned = [pending[row] for row in rng.permutation(len(pending))[: len(pending) // 2 + 1]]
        optimizer.tell(returned, map(evaluate, returned))
        told_count += len(returned)
    assert optimizer.result.nfev == told_count <= budget
