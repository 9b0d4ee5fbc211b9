"""Cores, clusters and checkpoints. These are wall times, so the machine must be idle."""

import harness  # isort: skip

import itertools
import pickle
import tempfile
import time
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from harness import print_header, print_row

import bharal
from bharal.formula.config import SchedulerConfig
from bharal.runtime.checkpoint import Checkpoint

BOUNDS = [(-5, 5)] * 10
RNG = np.random.default_rng(0)
X = RNG.uniform(1, 3, (2000, 6))
LAW = X[:, 0] * np.sin(X[:, 1] * X[:, 2]) / (1 + X[:, 3]) + np.log(X[:, 4] + X[:, 5])
NOISY, CLOSE = LAW + RNG.normal(0, 0.3, 2000), LAW + RNG.normal(0, 0.005, 2000)
BITS = np.array(list(itertools.product([0, 1], repeat=7)))
OUTPUT = RNG.integers(0, 2, 128)


def evaluate_slowly(x):
    until = time.process_time() + 0.01
    while time.process_time() < until:
        pass
    return float(np.sum(x**2 - np.cos(5 * x)))


def make_formula_job(y, evaluations):
    return lambda **settings: bharal.SymbolicRegressor(max_evaluations=evaluations, **settings).fit(
        X, y
    )


JOBS = {
    "formula, noisy table": make_formula_job(NOISY, 3_000_000),
    "formula, near a law": make_formula_job(CLOSE, 3_000_000),
    "rules": lambda **settings: bharal.RuleClassifier(max_evaluations=10**6, **settings).fit(
        X, NOISY > 1.4
    ),
    "logic": lambda **settings: bharal.synthesize(BITS, OUTPUT, max_evaluations=10**6, **settings),
    "10 ms objective": lambda **settings: bharal.minimize(
        evaluate_slowly, BOUNDS, max_evaluations=1500, **settings
    ),
}


def time_wall(function, **settings):
    start = time.perf_counter()
    function(**settings)
    return time.perf_counter() - start


def precompile():
    make_formula_job(NOISY, 1)()
    bharal.RuleClassifier(max_evaluations=1).fit(X, NOISY > 1.4)
    bharal.synthesize(BITS, OUTPUT, max_evaluations=1)
    bharal.minimize(np.sum, BOUNDS, max_evaluations=600)


@contextmanager
def start_cluster(workers, threads):
    from distributed import Client, LocalCluster

    options = {"n_workers": workers, "threads_per_worker": threads, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as local, Client(local) as client:
        yield client


def measure_cores(_):
    """seconds with one job and with two, start-up included"""
    precompile()
    print_header("job", "one", "two", "speed-up")
    for name, job in JOBS.items():
        one, two = time_wall(job, n_jobs=1), time_wall(job, n_jobs=2)
        print_row(name, one, two, one / two)


def measure_checkpoints(_):
    """the fraction of a run spent on its checkpoint"""
    precompile()
    save_seconds, save_run = [], Checkpoint.save_run
    Checkpoint.save_run = lambda *a, **k: save_seconds.append(time_wall(lambda: save_run(*a, **k)))
    print_header("job", "seconds", "share", "kB")
    for name, job in JOBS.items():
        with tempfile.TemporaryDirectory() as directory:
            save_seconds.clear()
            seconds = time_wall(job, checkpoint=(path := Path(directory) / "kept"))
            print_row(
                name, seconds, f"{sum(save_seconds) / seconds:.1%}", path.stat().st_size // 1000
            )
    Checkpoint.save_run = save_run


def measure_sleepers(_):
    """the fraction of the time that 32 Dask threads are in an objective that sleeps, ±25%"""
    precompile()
    print_header("seconds a call", "batch size", "busy")
    with start_cluster(4, 8) as client:
        for seconds, batch, calls in ((0.5, 64, 1024), (0.1, 128, 4096), (0.5, 32, 640)):

            def sleep_and_evaluate(x, seconds=seconds):
                time.sleep(seconds * np.random.default_rng().uniform(0.75, 1.25))
                return x @ x

            settings = {"max_evaluations": calls, "batch_size": batch, "executor": client}
            wall_seconds = time_wall(
                bharal.minimize, objective=sleep_and_evaluate, space=BOUNDS, **settings
            )
            print_row(seconds, batch, f"{calls * seconds / 32 / wall_seconds:.0%}")


def measure_steps(_):
    """milliseconds that one task adds on Dask, with one worker, to its time here"""
    precompile()
    print_header("task", "ms")
    with start_cluster(1, 1) as client:
        small = make_formula_job(NOISY, 300_000)
        small(executor=client)
        tasks = 4 * len(small().history_)
        print_row(
            "a step of a formula island",
            1000 * (time_wall(small, executor=client) - time_wall(small)) / tasks,
        )
        settings = {"objective": np.sum, "space": BOUNDS, "max_evaluations": 2000}
        bharal.minimize(**settings, callback=(batches := []).append)
        tasks = len(batches)
        extra = time_wall(bharal.minimize, **settings, executor=client) - time_wall(
            bharal.minimize, **settings
        )
        print_row("a chunk of objective calls", 1000 * extra / tasks)


class RecordingExecutor(Executor):
    """Runs each task at once, as a remote worker would, and records its bytes and CPU seconds."""

    def __init__(self):
        self.byte_counts, self.steps, self.last_time = [], [], time.process_time()

    def submit(self, function, shared, task):
        def run_task():
            return pickle.dumps(function(shared, pickle.loads(request)))

        request = pickle.dumps(task)
        reply, seconds = harness.time_call(run_task)
        (future := Future()).set_result(pickle.loads(reply))
        self.byte_counts.append((len(request), len(reply)))
        client_seconds = time.process_time() - self.last_time - seconds
        self.steps.append((task.content[1][1].index, client_seconds, seconds))
        self.last_time = time.process_time()
        return future

    def replay(self, worker_count, is_lagged):
        """Return the wall seconds with one client, and one worker for each island.

        The client's work before a round's first task needs the whole round before it, or with a lag
        the one before that.
        """
        clock, end_times = 0.0, np.zeros(worker_count)
        for steps in np.reshape(self.steps, (-1, worker_count, 3)):
            indices, client_seconds, seconds = steps.T
            clock = (clock if is_lagged else max(clock, end_times.max())) + client_seconds[0]
            for index in np.argsort(end_times):
                clock = max(clock, end_times[index]) + client_seconds[1:].sum() / worker_count
                end_times[index] = clock + seconds[indices == index][0]
        return end_times.max() + time.process_time() - self.last_time


def measure_replay(options):
    """a search on as many workers as islands, replayed from the CPU time of each step"""
    precompile()
    print_header("job", "workers", "CPU seconds", "speed-up", "kB sent", "kB returned")
    for name, y in {"noisy table": NOISY, "near a law": CLOSE}.items():
        for count in (4, 64) if options.only in name else ():
            executor = RecordingExecutor()
            job = make_formula_job(y, count * (options.evaluations or 1_000_000))
            job(islands=count, executor=executor)
            seconds = executor.replay(count, count > SchedulerConfig().max_synchronous_island_count)
            local_seconds = harness.time_call(job, islands=count)[1]
            kilobytes = np.median(executor.byte_counts, axis=0) / 1000
            print_row(name, count, local_seconds, local_seconds / seconds, *kilobytes)


if __name__ == "__main__":
    harness.main(
        measure_cores, measure_checkpoints, measure_sleepers, measure_steps, measure_replay
    )
