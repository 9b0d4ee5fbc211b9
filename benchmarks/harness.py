"""Timing and printing for every benchmark. Import it first, because it sets the thread counts."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

peer_cpu_seconds = 0.0  # the total that `peer_process.call_peer` has measured in its process


def time_call(function, *args, **kwargs):
    """Return a call's result and CPU seconds, including those spent in the peer process."""
    start = time.process_time() + peer_cpu_seconds
    return function(*args, **kwargs), time.process_time() + peer_cpu_seconds - start


def time_fastest(function, repeat_count=5):
    """Return the minimum CPU seconds of `repeat_count` calls of `function`."""
    return min(time_call(function)[1] for _ in range(repeat_count))


def run_python(*arguments, **environment):
    """Run Python in a new process. Returns its output, wall seconds and peak memory in GB."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed")
    return output, time.perf_counter() - start, usage.ru_maxrss / 2**20


def print_row(*cells):
    """Print one row of a Markdown table."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def main(*benchmarks):
    """Run the benchmarks named on the command line, or all. Each takes the parsed options."""
    by_name = {function.__name__.removeprefix("measure_"): function for function in benchmarks}
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(by_name))
    parser.add_argument("--data", type=Path, help="the directory of public data")
    parser.add_argument("--only", default="", help="table or problem names, with commas")
    parser.add_argument(
        "--evaluations", type=int, help="an evaluation budget, in place of a time limit"
    )
    parser.add_argument("--seeds", type=int, default=5, help="runs of each discrete problem")
    parser.add_argument("--alone", action="store_true", help="leave the slow peers out")
    options = parser.parse_args()
    for name in options.names or by_name:
        print(f"\n## {name}: {by_name[name].__doc__}\n")
        by_name[name](options)


def get_budget(options, seconds=None):
    """Return a formula search's limit: `--evaluations` if given, else `seconds`."""
    return (
        {"max_evaluations": options.evaluations} if options.evaluations else {"max_time": seconds}
    )


def list_files(options, pattern):
    """Return the files under `--data` that match the glob `pattern` and `--only`."""
    if options.data is None:
        raise SystemExit("This benchmark needs --data. See docs/benchmarks.md.")
    paths = sorted(options.data.glob(pattern))
    return [path for path in paths if not options.only or path.stem in options.only.split(",")]
