"""The table of cases, and the inputs that several jobs share."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import harness
import numpy as np
import polars as pl

ROWS, COLUMNS = (20, 100_000, 1_000_000), (2, 200, 2000)
WORK_DIRECTORY = Path(tempfile.gettempdir())
CASES = {}

# A child's peak of memory starts from its parent's, so a command's parent must be small.
_LAUNCHER = """
import resource, subprocess, sys
command = [sys.executable, "-m", "bharal", *sys.argv[1:]]
subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20)
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def register_case(sizes):
    """Register a case, which returns the call to time, and optionally a peer's and a metric."""

    def register(function):
        CASES[function.__name__.removeprefix("prepare_")] = function, sizes
        return function

    return register


def make_table(row_count, column_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(1, 4, (row_count, column_count))
    return X, np.tanh(X[:, 0] - 2.5) * np.sqrt(X[:, -1]) + rng.normal(0, 0.1, row_count)


def make_command_call(*arguments):
    def run():
        output = harness.run_python("-c", _LAUNCHER, *arguments)[0]
        return Cost(*map(float, output.split()))

    return (run,)


def write_table(columns, decimals=5):
    pl.DataFrame(columns).write_csv(WORK_DIRECTORY / "table.csv", float_precision=decimals)
    return WORK_DIRECTORY / "table.csv"


def write_csv_table(row_count, column_count, classes=False):
    X, y = make_table(row_count, column_count)
    return write_table({f"x{i}": x for i, x in enumerate(X.T)} | {"y": y > 0.5 if classes else y})
