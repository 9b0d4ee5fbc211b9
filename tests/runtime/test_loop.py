import time

import numpy as np
import pytest
from scipy import stats

from bharal import InputError
from bharal.runtime.budget import Budget
from bharal.runtime.kernels import rng
from bharal.runtime.kernels.jit import kernel
from bharal.runtime.loop import SearchStatus, Stop, run_search


class RandomSearch:
    """Minimizes over uniform random samples."""

    evaluations_per_step = 10

    def __init__(self, target=-1.0, interrupt_after=np.inf):
        self.islands = [{"rng": np.random.default_rng(i), "samples": []} for i in range(3)]
        self.target, self.interrupt_after = target, interrupt_after

    def step(self, island, evaluation_budget):
        if len(island["samples"]) >= self.interrupt_after:
            raise KeyboardInterrupt
        island["samples"] += island["rng"].random(evaluation_budget).tolist()
        return evaluation_budget

    def list_samples(self):
        return [sample for island in self.islands for sample in island["samples"]]

    def synchronize_islands(self, evaluations):
        best = min(self.list_samples())
        return SearchStatus(best, stop=Stop.SOLVED if best < self.target else None)


@pytest.mark.parametrize("evaluations", [1, 2, 30, 101])
def test_run_uses_exactly_its_budget(evaluations):
    result = run_search(search := RandomSearch(), Budget(evaluations))
    assert result.evaluations == len(search.list_samples()) == evaluations
    assert (result.stop, result.history[-1].share_used) == (Stop.EVALUATIONS, 1.0)


def test_threads_do_not_change_the_history():
    one, two = (run_search(RandomSearch(), Budget(500), n_jobs).history for n_jobs in (1, 2))
    assert [(p.evaluations, p.best) for p in one] == [(p.evaluations, p.best) for p in two]


def test_a_search_or_an_observer_can_stop_the_run():
    assert run_search(RandomSearch(target=0.01), Budget()).stop == Stop.SOLVED
    result = run_search(
        RandomSearch(), Budget(), observer=lambda progress: progress.evaluations >= 60
    )
    assert (result.stop, result.evaluations) == (Stop.CALLBACK, 60)


def test_run_past_its_time_limit_takes_one_step():
    result = run_search(RandomSearch(), Budget(seconds=1, start_time=time.perf_counter() - 5))
    assert (result.stop, result.evaluations) == (Stop.TIME, 10)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_keyboard_interrupt_keeps_best_result(n_jobs):
    result = run_search(search := RandomSearch(interrupt_after=20), Budget(), n_jobs)
    assert result.stop == Stop.INTERRUPTED
    assert result.history[-1].best == min(search.list_samples())


@pytest.mark.parametrize("limits", [(0, None), (1.5, None), (None, 0), (None, np.nan), (None, "1")])
def test_invalid_budget_is_refused(limits):
    with pytest.raises(InputError, match="must be"):
        Budget(*limits)


@kernel
def draw_samples(state, weights, out):
    for i in range(out.shape[1]):
        out[0, i], out[1, i] = rng.draw_uniform(state), rng.draw_normal(state)
        out[2, i], out[3, i] = (
            rng.draw_exponential(state),
            rng.draw_weighted_index(state, weights),
        )


def test_random_states_follow_their_distributions_and_are_independent():
    first, second = np.zeros((2, 4, 20_000))
    for state, out in zip(rng.spawn_states(0, 2), (first, second), strict=True):
        draw_samples(state, np.array([1.0, 0.0, 3.0]), out)
    for values, name in zip(first, ["uniform", "norm", "expon"], strict=False):
        assert stats.kstest(values, name).pvalue > 1e-3
    assert np.bincount(first[3].astype(int)) / 20_000 == pytest.approx([0.25, 0, 0.75], abs=0.01)
    assert abs(np.corrcoef(first[0], second[0])[0, 1]) < 0.03
