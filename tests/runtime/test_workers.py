import multiprocessing
import os
import socket
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, LocalCluster
from joblib import Parallel, delayed
from jobs import JOBS, X, Y, compute_rastrigin, run_formula
from sklearn.model_selection import cross_val_score

import bharal
from bharal.cli.app import app
from bharal.runtime.workers import connect_cluster, count_workers

BOUNDS = [(-5, 5)] * 3


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        yield client


@pytest.mark.parametrize("job", JOBS)
def test_result_is_independent_of_executor(job, client):
    with ThreadPoolExecutor(3) as threads:
        assert job() == job(n_jobs=2) == job(executor=threads) == job(executor=client)


def are_equal(a, b):
    return repr((a.x, a.fun, a.nfev, a.message)) == repr((b.x, b.fun, b.nfev, b.message))


@pytest.mark.parametrize(
    ("objective", "space", "options"),
    [
        (lambda x: x @ x, BOUNDS, {"max_evaluations": 41}),
        (lambda x: x @ x, BOUNDS, {"target": 1e-3}),
        (lambda x: (x[0] ** 2, (x - 1) @ (x - 1)), BOUNDS, {"max_evaluations": 4000}),
        (lambda x: (x**2).sum(axis=1), BOUNDS, {"max_evaluations": 900, "vectorized": True}),
        (lambda x: 1 / int(x[0] > 0) + x @ x, BOUNDS, {"max_evaluations": 600, "on_error": "skip"}),
        (
            lambda x: x.sum(),
            bharal.Bits(30),
            {"max_evaluations": 600, "constraints": lambda x: 4 - x.sum()},
        ),
    ],
)
def test_processes_take_lambdas_and_change_nothing(objective, space, options):
    assert are_equal(*(bharal.minimize(objective, space, n_jobs=n, **options) for n in (None, 2)))


def test_a_spawned_pool_takes_a_lambda():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        results = [
            bharal.minimize(lambda x: x @ x, BOUNDS, max_evaluations=20, executor=executor_option)
            for executor_option in (None, pool)
        ]
    assert are_equal(*results)


def test_workers_run_inside_other_parallel_loops():
    def find_minimum(jobs):
        return bharal.minimize(lambda x: x @ x, BOUNDS, max_evaluations=20, n_jobs=jobs).fun

    assert len(set(Parallel(2)(delayed(find_minimum)(jobs) for jobs in (1, 2)))) == 1


def test_an_estimator_with_an_executor_can_be_cloned():
    with ThreadPoolExecutor(2) as threads:
        scores = [
            cross_val_score(
                bharal.SymbolicRegressor(max_evaluations=3000, executor=executor_option), X, Y, cv=2
            )
            for executor_option in (None, threads)
        ]
    assert np.array_equal(*scores)


def test_an_exception_in_a_worker_reaches_the_caller_with_the_best_so_far():
    def raise_beyond_limit(x):
        return compute_rastrigin(x) / int(x[0] < 2)

    raised = []
    for jobs in (1, 2):
        with pytest.raises(ZeroDivisionError) as caught:
            bharal.minimize(raise_beyond_limit, BOUNDS, n_jobs=jobs)
        raised.append(caught.value)
    assert np.array_equal(raised[0].candidate, raised[1].candidate)
    assert are_equal(raised[0].result, raised[1].result)


def test_a_crash_in_the_objective_is_an_error_and_not_a_hang():
    with pytest.raises(bharal.WorkerError, match="worker process died"):
        bharal.minimize(lambda _: os._exit(3), BOUNDS, n_jobs=2)


def test_crash_in_executor_is_not_attributed_to_main_guard():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        for _ in range(2):  # the second call finds the executor already broken
            with pytest.raises(bharal.WorkerError, match="worker process died"):
                bharal.minimize(lambda _: os._exit(3), BOUNDS, executor=executor)


@pytest.mark.parametrize(("n_jobs", "expected"), [(None, 1), (9, 9), (-1, 5), (-2, 4), (-9, 1)])
def test_negative_n_jobs_follows_joblib_cpu_count(n_jobs, expected, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 5)
    assert count_workers(n_jobs) == expected


def test_objective_that_cannot_be_unpickled_raises_its_own_error():
    class Objective:
        def __call__(self, x):
            return x @ x

        def __reduce__(self):
            return __import__, ("not_installed",)

    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        bharal.minimize(Objective(), BOUNDS, n_jobs=2)


def test_idle_workers_cause_a_warning():
    with ThreadPoolExecutor(32) as threads, pytest.warns(UserWarning, match="population of 64"):
        bharal.minimize(
            lambda x: time.sleep(0) or x @ x, BOUNDS, max_evaluations=600, executor=threads
        )


def test_unreachable_scheduler_address_is_reported():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(bharal.InputError, match="No Dask scheduler"), connect_cluster(address):
            pass


@pytest.mark.parametrize(
    "arguments",
    [
        ["formula", str(Path(__file__).parents[2] / "examples/pump.csv"), "--evaluations=30000"],
        ["minimize", "--command=echo {x}", "--var=x=0:1", "--evaluations=10"],
    ],
)
def test_a_command_prints_the_same_on_a_cluster(arguments, client, capsys):
    printed = []
    for options in ([], ["--cluster", client.scheduler.address]):
        app([*arguments, *options], standalone_mode=False)
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] != ""


# Last, so that no test waits for the replacement worker to load the kernels.
def test_a_killed_dask_worker_changes_nothing(client):
    expected = run_formula(budget_factor=3)
    worker_pid = next(iter(client.run(os.getpid).values()))
    timer = threading.Timer(0.3, os.kill, (worker_pid, 9))
    timer.start()
    assert run_formula(budget_factor=3, executor=client) == expected
    assert not timer.is_alive()
