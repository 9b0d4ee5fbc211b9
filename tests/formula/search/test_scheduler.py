"""The division of work, the size limit of a long search, and steps that lag."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from problems import build_run

import bharal
from bharal.formula.config import SchedulerConfig
from bharal.formula.search.scheduler import Generator, SchedulerState
from bharal.runtime.checkpoint import Checkpoint

CONFIG = SchedulerConfig()
INPUTS = np.random.default_rng(0).uniform(1, 3, (60, 3))
TARGET = np.sin(INPUTS[:, 0] * INPUTS[:, 1]) / (1 + INPUTS[:, 2]) ** 0.3


def run_rounds(state, winner, round_count):
    """Return the work fractions after rounds in which only `winner` gains."""
    for _ in range(round_count):
        state.advance_round(0.0, CONFIG)
        state.credit_gains(5.0 * (np.arange(len(Generator)) == winner), CONFIG)
    return state.compute_work_fractions(CONFIG)


@pytest.mark.parametrize("winner", [Generator.SPARSE, Generator.INSERTION])
def test_work_follows_the_gains_and_then_returns_to_the_prior(winner):
    state = SchedulerState(np.ones(len(Generator)))
    prior, fractions = run_rounds(state, None, 20), run_rounds(state, winner, 20)
    assert fractions.sum() == pytest.approx(1)
    assert fractions[winner] > 0.5
    assert (fractions >= prior / 2).all()
    assert run_rounds(state, None, 2000) == pytest.approx(prior, abs=0.01)


def test_trailing_or_inapplicable_generator_earns_no_work():
    state = SchedulerState(np.array([1.0, 1, 0, 0]))
    prior = run_rounds(state, None, 1)
    assert run_rounds(state, Generator.MULTIGENE, 5) == pytest.approx(prior)
    assert not prior[Generator.SPARSE :].any()


def test_default_size_limit_grows_with_the_budget_and_a_given_one_does_not():
    def get_limit(**options):
        return build_run(INPUTS, TARGET, **options).prior.max_size

    assert get_limit() == get_limit(max_time=1) == get_limit(max_evaluations=10**6) == 60
    assert 60 < get_limit(max_time=10) < get_limit(max_time=60) < get_limit(max_time=1e5) == 240
    assert get_limit(max_time=60, max_size=60, is_size_fixed=True) == 60


@pytest.mark.filterwarnings("ignore:Resuming")
def test_lagged_search_is_independent_of_workers_and_of_a_resume(tmp_path, monkeypatch):
    def fit_history(**options):
        model = bharal.SymbolicRegressor(islands=5, max_evaluations=90_000, **options)
        model.fit(INPUTS, TARGET)
        return model.front_, [(x.evaluations, x.best, x.size) for x in model.history_]

    expected, save_run = fit_history(), Checkpoint.save_run
    assert len(expected[1]) > 2
    with ThreadPoolExecutor(3) as threads:
        assert fit_history(executor=threads) == expected

    def save_and_interrupt(checkpoint, key, export_run, final):
        save_run(checkpoint, key, export_run, True)
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "save_run", save_and_interrupt)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit_history(checkpoint=tmp_path / "run")
    monkeypatch.undo()
    assert fit_history(checkpoint=tmp_path / "run", n_jobs=2) == expected
