import contextlib
import errno
import gzip
import json
import os
import random
import shutil
import signal
import time
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jobs import (
    JOBS,
    X,
    Y,
    compute_rastrigin,
    run_formula,
    run_logic,
    run_optimum,
    run_rules,
    run_short_logic,
)

import bharal
from bharal import InputError
from bharal.formula.search.islands import FormulaSearch
from bharal.logic.search import LogicSearch
from bharal.optimize.search import ObjectiveSearch
from bharal.rules.search import RuleSearch
from bharal.runtime import checkpoint as checkpoints

BOUNDS = [(-5, 5)] * 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


@pytest.fixture
def write_every_round(monkeypatch):
    """Write after every round."""
    monkeypatch.setattr(checkpoints, "_MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_MAX_WRITE_FRACTION", 1e9)


def run_and_kill(run, seconds, during_write):
    """Run in a child that gets SIGKILL: after a while, or else in the middle of a write."""
    if not (child := os.fork()):
        try:
            start, sync = time.perf_counter(), os.fsync

            def kill_during_sync(file):
                if time.perf_counter() - start > seconds:
                    os.ftruncate(file, 100)
                    os.kill(os.getpid(), signal.SIGKILL)
                sync(file)

            os.fsync = kill_during_sync if during_write else sync
            run()
        finally:
            os._exit(0)
    if not during_write:
        time.sleep(seconds)
        os.kill(child, signal.SIGKILL)
    os.waitpid(child, 0)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("job", JOBS)
def test_resume_after_sigkill_matches_uninterrupted_run(job, tmp_path, write_every_round):
    expected, start = job(), time.perf_counter()
    assert job(checkpoint=tmp_path / "whole") == expected
    length, rng = time.perf_counter() - start, random.Random(0)
    for attempt in range(13):
        path = tmp_path / str(attempt // 2)
        run_and_kill(
            lambda path=path: job(checkpoint=path), rng.uniform(0, 0.6 * length), attempt % 3 == 0
        )
        if attempt % 2 or attempt == 12:
            assert job(checkpoint=path) == expected


@pytest.mark.parametrize("job", JOBS)
def test_finished_run_is_returned_again_and_continues_with_larger_budget(job, path):
    first = job(checkpoint=path)
    assert job(checkpoint=path, n_jobs=2) == first
    longer = job(budget_factor=2, checkpoint=path)
    assert longer[1] >= first[1] if job is run_short_logic else longer[1] == 2 * first[1]
    assert job(budget_factor=2, checkpoint=path) == longer


def test_robust_loss_and_classifier_resume(path):
    assert (
        run_formula(loss="robust", checkpoint=path)
        == run_formula(loss="robust", checkpoint=path)
        == run_formula(loss="robust")
    )
    model = bharal.SymbolicClassifier(max_evaluations=3000, checkpoint=f"{path}2")
    assert len({str(model.fit(X, np.digitize(Y, [0.8, 1.5])).model_) for _ in range(2)}) == 1


class CountingObjective:
    """Counts its calls on the class, so that the instance's digest does not change."""

    call_count = 0
    interrupt_at = None

    def __call__(self, x):
        type(self).call_count += 1
        if self.call_count == self.interrupt_at:
            raise KeyboardInterrupt
        return compute_rastrigin(x)


@pytest.mark.parametrize("budgets", [(60, 60), (60, 900), (900, 2000)])
def test_resume_repeats_no_evaluation(budgets, path, monkeypatch):
    monkeypatch.setattr(CountingObjective, "call_count", 0)
    monkeypatch.setattr(CountingObjective, "interrupt_at", 37)
    for budget in (budgets[0], *budgets):
        result = bharal.minimize(
            CountingObjective(), BOUNDS, max_evaluations=budget, checkpoint=path
        )
    assert (result.nfev, CountingObjective.call_count) == (budgets[1], budgets[1] + 1)


def test_new_revision_resumes_from_saved_best(path, monkeypatch):
    first = bharal.minimize(compute_rastrigin, BOUNDS, max_evaluations=3000, checkpoint=path)
    monkeypatch.setattr("bharal.optimize.checkpoint.REVISION", 99)
    later = bharal.minimize(compute_rastrigin, BOUNDS, max_evaluations=3010, checkpoint=path)
    assert (later.nfev, later.fun) == (3010, first.fun)


def make_shifted_objective(offset):
    return lambda x: compute_rastrigin(x - offset)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (run_formula, run_rules),
        (run_rules, lambda **options: run_rules(seed=1, **options)),
        (run_formula, lambda **options: run_formula(max_size=20, **options)),
        (run_formula, lambda **options: bharal.SymbolicRegressor(**options).fit(X, Y + 1)),
        (run_optimum, lambda **options: bharal.minimize(compute_rastrigin, BOUNDS, **options)),
        (run_optimum, lambda **options: bharal.maximize(compute_rastrigin, BOUNDS * 2, **options)),
        (
            run_optimum,
            lambda **options: bharal.minimize(make_shifted_objective(1), BOUNDS * 2, **options),
        ),
    ],
)
def test_a_checkpoint_of_another_problem_is_refused_and_kept(first, second, path):
    first(checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(InputError, match="another problem"):
        second(checkpoint=path)
    assert path.read_bytes() == before


def test_edited_objective_with_equal_values_is_accepted(path):
    text, _ = run_optimum(checkpoint=path)
    assert (
        str(
            bharal.minimize(
                make_shifted_objective(0), BOUNDS * 2, max_evaluations=700, checkpoint=path
            ).fun
        )
        in text
    )


@pytest.fixture(scope="module")
def saved_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run"
    run_rules(checkpoint=path)
    return path, path.read_bytes()


@given(st.data())
def test_truncated_or_corrupt_checkpoint_is_refused_and_unchanged(saved_checkpoint, data):
    path, content = saved_checkpoint
    offset = data.draw(st.integers(10, len(content) - 2))
    flipped = content[:offset] + bytes([content[offset] ^ 0xFF]) + content[offset + 1 :]
    with contextlib.suppress(EOFError, OSError, zlib.error):  # it may unpack to the same text
        assume(gzip.decompress(flipped) != gzip.decompress(content))
    path.write_bytes(damaged := data.draw(st.sampled_from([content[:offset], flipped])))
    with pytest.raises(InputError, match="cut off, damaged"):
        run_rules(checkpoint=path)
    assert path.read_bytes() == damaged


def test_a_checkpoint_is_versioned_json(saved_checkpoint, path):
    document = json.loads(gzip.decompress(saved_checkpoint[1]))
    path.write_bytes(gzip.compress(json.dumps(document | {"version": 99}).encode()))
    with pytest.raises(InputError, match="format version 99"):
        run_rules(checkpoint=path)


def test_two_runs_cannot_share_a_checkpoint(path):
    def start_second_run(_):
        with pytest.raises(InputError, match="Another run"):
            run_optimum(checkpoint=path)
        return True

    run_optimum(checkpoint=path, callback=start_second_run)
    assert run_optimum(checkpoint=path) == run_optimum()


@pytest.mark.parametrize("job", [run_rules, run_optimum])
def test_full_disk_is_reported_and_last_state_is_preserved(
    job, path, write_every_round, monkeypatch
):
    writes = iter(range(3))

    def fail_after_three_writes(_):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_after_three_writes)
        with pytest.raises(InputError, match="No space left"):
            job(checkpoint=path)
    assert path.stat().st_size
    assert job(checkpoint=path) == job()


@pytest.mark.parametrize("job", [run_formula, run_rules, run_logic, run_optimum])
def test_version1_checkpoint_opens_without_searching_again(job, path, monkeypatch):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / f"{job.__name__[4:]}-v1.checkpoint", path)
    job()  # so that nothing is left to compile
    with monkeypatch.context() as patch:
        for search in (FormulaSearch, RuleSearch, LogicSearch):
            patch.delattr(search, "step")
        patch.delattr(ObjectiveSearch, "_call_serially")
        resumed = job(checkpoint=path)
    assert job(budget_factor=2, checkpoint=path)[1] >= resumed[1]
