"""Folds use separate checkpoints, and a lost cluster or terminal loses nothing."""

import asyncio
import json
import os
import pty
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Worker
from jobs import X, Y
from sklearn.model_selection import cross_val_score

import bharal
from bharal.runtime.workers import open_executor_pool

PUMP = str(Path(__file__).parents[2] / "examples/pump.csv")


def wait_for_file(path, process):
    while not path.exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)


def test_folds_use_separate_checkpoints(tmp_path):
    def compute_scores(**options):
        model = bharal.RuleClassifier(max_evaluations=2000, **options)
        return cross_val_score(model, X, Y > 1, cv=3, error_score="raise").tolist()

    assert compute_scores(checkpoint=tmp_path / "checkpoint") == compute_scores()
    with pytest.warns(UserWarning, match="Resuming") as caught:
        assert compute_scores(checkpoint=tmp_path / "checkpoint") == compute_scores()
    assert len(caught) == 3


def test_a_command_saves_its_model_when_its_terminal_closes(tmp_path):
    master_fd, slave_fd = pty.openpty()
    options = ["formula", PUMP, *"--time 600 --checkpoint checkpoint --save m.json".split()]
    command = [sys.executable, "-m", "bharal", *options]
    with subprocess.Popen(
        command, cwd=tmp_path, preexec_fn=lambda: os.login_tty(slave_fd)
    ) as process:
        os.close(slave_fd)
        while not (tmp_path / "checkpoint").exists():
            os.read(master_fd, 2**16)
        os.close(master_fd)
    assert process.returncode == 129
    assert bharal.load(tmp_path / "m.json").target == "power"


SCHEDULER = """if True:
    import time, distributed
    options = dict(n_workers=0, scheduler_port=0, dashboard_address=None)
    cluster = distributed.LocalCluster(host="127.0.0.1", protocol="tcp", **options)
    print(cluster.scheduler_address, flush=True)
    time.sleep(600)
"""


def start_worker_thread(address):
    """Run a Dask worker in this process, which has the kernels, until its scheduler exits."""

    async def serve():
        async with Worker(address, host="127.0.0.1", nthreads=1, memory_limit=0) as worker:
            await worker.finished()

    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    return thread


@pytest.mark.parametrize(
    "arguments",
    [["formula", PUMP, "--save", "m.json"], ["minimize", "--command=echo {x}", "--var=x=0:1"]],
)
def test_the_best_so_far_is_printed_and_saved_when_the_scheduler_dies(arguments, tmp_path):
    pipes = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", SCHEDULER], **pipes | {"stderr": None}
    ) as scheduler:
        try:
            address = scheduler.stdout.readline().strip()
            worker_thread = start_worker_thread(address)
            options = ["--cluster", address, "--checkpoint=checkpoint"]
            command = [sys.executable, "-m", "bharal", *arguments, *options, "--time=600", "--json"]
            process = subprocess.Popen(command, **pipes)
            wait_for_file(tmp_path / "checkpoint", process)
        finally:
            scheduler.kill()
    try:
        out, err = process.communicate(timeout=100)
    finally:
        process.kill()
        worker_thread.join(100)
    assert "Traceback" not in err, err
    assert (process.returncode, "scheduler was lost" in err) == (1, True)
    if "m.json" in arguments:
        assert str(bharal.load(tmp_path / "m.json")) == json.loads(out)["model"]
    else:
        assert np.isfinite(json.loads(out)["fun"])


def test_pending_task_of_disconnected_client_raises():
    unresponsive_executor = SimpleNamespace(submit=lambda *_: Future())
    client = SimpleNamespace(
        status="connecting", nthreads=dict, get_executor=lambda pure: unresponsive_executor
    )
    with (
        open_executor_pool(client, None) as pool,
        pytest.raises(bharal.WorkerError, match="was lost"),
    ):
        pool.wait_for_result(pool.submit(print))
