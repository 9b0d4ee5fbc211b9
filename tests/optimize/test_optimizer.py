import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import (
    Bits,
    Choice,
    GeneticAlgorithm,
    InputError,
    Integer,
    Optimizer,
    Outcome,
    Real,
    minimize,
)

BOX = [(-5, 5)] * 3
SMALL = {"a": Integer(0, 9), "b": Choice(["x", "y", "z"])}


def compute_sphere(x):
    return float(((x - 1) ** 2).sum())


def run_to_completion(optimizer, objective):
    sizes = []
    while not optimizer.done:
        candidates = optimizer.ask()
        optimizer.tell(candidates, [objective(x) for x in candidates])
        sizes.append(len(candidates))
    return sizes


@pytest.mark.parametrize("algorithm", [None, GeneticAlgorithm(20)])
def test_ask_and_tell_matches_minimize(algorithm):
    run_to_completion(
        optimizer := Optimizer(BOX, max_evaluations=900, algorithm=algorithm), compute_sphere
    )
    assert (
        optimizer.result.fun
        == minimize(compute_sphere, BOX, max_evaluations=900, algorithm=algorithm, batch_size=1).fun
    )
    assert (optimizer.result.nfev, len(optimizer.ask())) == (900, 0)


@pytest.mark.parametrize("space", [BOX, Bits(50)])
@pytest.mark.parametrize(("size", "budget"), [(1, 600), (8, 60), (64, 2000)])
def test_batches_have_the_requested_size(space, size, budget):
    sizes = run_to_completion(
        Optimizer(space, max_evaluations=budget, batch_size=size), compute_sphere
    )
    assert (set(sizes[:-1]), sum(sizes)) == ({size}, budget)


def test_constrained_maximization_needs_no_budget():
    optimizer = Optimizer(Real(0, 9), direction="maximize", target=2.999)
    run_to_completion(optimizer, lambda x: Outcome(x, [x - 3]))
    assert 2.999 <= optimizer.result.x <= 3


@settings(max_examples=10)
@given(
    st.randoms(use_true_random=True), st.sampled_from([None, 3, 7]), st.sampled_from([100, 5000])
)
def test_out_of_order_scores_cause_no_duplicate_candidates(random, size, budget):
    optimizer, pending, told = Optimizer(SMALL, max_evaluations=budget, batch_size=size), [], []
    while not optimizer.done:
        pending += optimizer.ask()
        random.shuffle(pending)
        returned = [pending.pop() for _ in range(random.randint(0, len(pending)))]
        optimizer.tell(returned, [x["a"] + (x["b"] != "y") for x in returned])
        told += returned
    assert len(told) - 2 == len(set(map(str, told))) == 30  # two repeats check for noise
    assert optimizer.result.x == {"a": 0, "b": "y"}


def test_unrequested_candidate_is_recorded():
    optimizer = Optimizer(BOX)
    assert not optimizer.result.success
    optimizer.tell([[1, 1, 1]], [0.0])
    optimizer.tell(candidates := optimizer.ask(), map(compute_sphere, candidates))
    assert optimizer.result.x.tolist() == [1, 1, 1]


def test_invalid_tell_is_rejected_and_can_be_repeated():
    optimizer = Optimizer(BOX, batch_size=4)
    candidates = optimizer.ask()
    with pytest.raises(InputError, match="Expected 4 scores, one a candidate, but got 3"):
        optimizer.tell(candidates, [1, 2, 3])
    optimizer.tell(candidates, np.arange(4))
    assert (optimizer.result.nfev, optimizer.result.fun) == (4, 0)


def run_out_of_order(optimizer, objective, pending_count, seed=0):
    pending, rng = [], np.random.default_rng(seed)
    while not optimizer.done:
        while len(pending) < pending_count and len(candidates := optimizer.ask(1)):
            pending.append(candidates[0])
        returned = pending.pop(rng.integers(len(pending)))
        optimizer.tell([returned], [objective(returned)])
    return optimizer.result


@pytest.mark.parametrize("objective", [compute_sphere, lambda x: np.abs(x - 1).sum() ** 2])
def test_search_converges_with_late_scores(objective):
    optimizer = Optimizer([(-5, 5)] * 10, max_evaluations=3000, target=1e-8)
    assert run_out_of_order(optimizer, objective, 8).fun < 1e-7


def test_rounded_or_lost_candidates_do_not_stall_the_search():
    optimizer = Optimizer(BOX, max_evaluations=1200, noisy=False)
    for round_number in range(150):
        returned = optimizer.ask(6).round(4)[round_number % 3 == 0 :]
        optimizer.tell(returned, map(compute_sphere, returned))
    assert (len(optimizer.pending), optimizer.result.fun < 1e-6) == (50, True)


@pytest.mark.parametrize(
    ("mechanism", "space", "budget"),
    [("pickle", BOX, 30), ("save", BOX, 2000), ("checkpoint", BOX, 2000), ("save", Bits(20), 2000)],
)
@pytest.mark.filterwarnings("ignore:Resuming")
def test_optimizer_resumes_with_its_pending_candidates(mechanism, space, budget, tmp_path):
    def create_optimizer(**options):
        return Optimizer(space, max_evaluations=budget, batch_size=3, **options)

    path = tmp_path / "checkpoint"
    uninterrupted, resumed = (
        create_optimizer(),
        create_optimizer(checkpoint=path) if mechanism == "checkpoint" else create_optimizer(),
    )
    for _ in range(9):
        assert np.array_equal(uninterrupted.ask(), resumed.ask())
        if mechanism == "save":
            resumed.save(path)
        resumed = (
            pickle.loads(pickle.dumps(resumed))
            if mechanism == "pickle"
            else create_optimizer(checkpoint=path)
        )
        for optimizer in (uninterrupted, resumed):
            optimizer.tell(returned := optimizer.pending[:-1], map(compute_sphere, returned))
    assert (resumed.result.fun, resumed.result.nfev) == (uninterrupted.result.fun, 26)
