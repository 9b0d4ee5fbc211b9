import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from jobs import X, Y
from sklearn.model_selection import GridSearchCV

import bharal
from bharal.formula.search.islands import FormulaSearch
from bharal.runtime.signals import handle_signals


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_exited(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return not state.strip() or state.startswith("Z")


def start_python(directory, *arguments):
    return subprocess.Popen(
        [sys.executable, *arguments], cwd=directory, stdout=subprocess.PIPE, text=True
    )


@pytest.mark.parametrize(
    ("number", "expected"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
@pytest.mark.parametrize("context", ["finalizer", "callback", "llvmlite"])
def test_signal_in_uninterruptible_code_is_raised_afterwards(number, expected, context):
    def send_signal(*_):
        signal.raise_signal(number)

    actions = {
        "finalizer": type("Finalized", (), {"__del__": send_signal}),
        "callback": ctypes.CFUNCTYPE(None)(send_signal),
        "llvmlite": lambda: eval("send()", {"__name__": "llvmlite.ir", "send": send_signal}),
    }
    steps = []

    def run():
        with handle_signals():
            actions[context]()
            steps.append("returned")
            threading.Event().wait(60)

    original = signal.signal(number, signal.default_int_handler if number == 2 else signal.SIG_DFL)
    with pytest.raises(expected):
        run()
    signal.signal(number, original)
    assert steps == ["returned"]


def test_ctrl_c_keeps_the_fit_and_stops_a_grid_search(monkeypatch):
    bharal.SymbolicRegressor(max_evaluations=1).fit(X, Y)  # a process's first fit adds a warm-up
    synchronize, statuses = FormulaSearch.synchronize_islands, []

    def raise_interrupt(search, evaluations):
        statuses.append(synchronize(search, evaluations))
        raise KeyboardInterrupt

    monkeypatch.setattr(FormulaSearch, "synchronize_islands", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        (model := bharal.SymbolicRegressor()).fit(X, Y)
    assert model.score(X, Y) > 0.5
    with pytest.raises(KeyboardInterrupt):
        GridSearchCV(model, {"max_size": [10, 20]}).fit(X, Y)
    assert len(statuses) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_a_command_with_its_result_printed_and_saved(number, tmp_path):
    np.savetxt(tmp_path / "t.csv", np.c_[X, Y], delimiter=",", header="a,b,c,y", comments="")
    options = "formula t.csv --time 600 --checkpoint checkpoint --save m.json --json"
    with start_python(tmp_path, "-m", "bharal", *options.split()) as process:
        wait_until((tmp_path / "checkpoint").exists)
        process.send_signal(number)
        printed = json.loads(process.stdout.read())
    assert (process.returncode, printed["stopped"]) == (128 + number, "interrupted")
    assert str(bharal.load(tmp_path / "m.json")) == printed["model"]


def test_concurrent_programs_are_killed_with_the_command(tmp_path):
    (tmp_path / "slow").write_text(
        'if [ -e first ]; then touch pid-$$; sleep 600; fi; touch first; echo "$1"'
    )
    options = "minimize", "--command", "sh slow {x}", "--var=x=0:1", "--jobs=2", "--json"
    with start_python(tmp_path, "-m", "bharal", *options) as process:
        wait_until(lambda: len([*tmp_path.glob("pid-*")]) == 2)
        process.terminate()
        assert "nfev" in json.loads(process.stdout.read())
    assert all(has_exited(path.name[4:]) for path in tmp_path.glob("pid-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_worker_outlives_its_parent(number, tmp_path):
    script = """if True:
        import os, signal, time, bharal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        slow = lambda x: (open(f"pid-{os.getpid()}", "w"), time.sleep(600))
        bharal.minimize(slow, [(0, 1)], n_jobs=2)
    """
    with start_python(tmp_path, "-c", script) as process:
        wait_until(lambda: len([*tmp_path.glob("pid-*")]) == 2)
        os.kill(process.pid, number)
    assert process.returncode == {1: 129, 2: 0, 15: 143, 9: -9}[number]
    wait_until(lambda: all(has_exited(path.name[4:]) for path in tmp_path.glob("pid-*")))
