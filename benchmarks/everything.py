"""Every feature through each interface, from tiny inputs to huge. See docs/benchmarks.md.

The cases are in `cases/`. Each runs in a process of its own, after a small run that loads
its kernels.
"""

import harness  # isort: skip

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from cases import dynamics, formulas, logic, optima, rules  # noqa: F401  (these register cases)
from cases.inputs import CASES, Cost
from harness import print_header, print_row, time_call

MAX_CPU_SECONDS = 90  # of CPU, for one case at all its sizes
CLOCK_RESOLUTION_SECONDS = (
    0.004  # seconds; with a limit on CPU time set, its clock may be this coarse
)


def measure(function, size):
    """Return the CPU seconds and peak GB at `size`, and the time and error ratios to a peer."""
    run_bharal, *rest = function(size)
    result, seconds = time_call(run_bharal)
    if isinstance(result, Cost):
        return result, ["", ""]
    seconds = max(seconds, CLOCK_RESOLUTION_SECONDS)
    cost = Cost(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)
    if not rest:
        return cost, ["", ""]
    peer, compute_error = rest
    peer_result, peer_seconds = time_call(peer)
    return cost, [
        seconds / max(peer_seconds, CLOCK_RESOLUTION_SECONDS),
        (compute_error(result) + 1e-12) / (compute_error(peer_result) + 1e-12),
    ]


def run_case(name):
    """Run case `name` at increasing sizes, so that the peak memory is the latest size's."""
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    function, sizes = CASES[name]
    if "command" not in name:
        function(min(sizes[0] * 10, sizes[1]))[0]()
    costs = []
    for size in sizes:
        cost, ratios = measure(function, size)
        growth = np.divide(cost, costs[-1]) if size == sizes[-1] else ["", ""]
        print_row(name.replace("_", " "), f"{size:,}", *cost, *growth, *ratios)
        costs.append(cost)


def measure_sizes(options):
    """CPU seconds and peak GB; their growth from the size before; and both over the peer's"""
    growths, ratios = ("growth in time", "growth in memory"), ("time ratio", "error ratio")
    print_header("case", "size", "seconds", "GB", *growths, *ratios)
    for name in options.only.split(",") if options.only else CASES:
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, __file__, "--case", name]
            if subprocess.run(command, env=os.environ | {"TMPDIR": directory}).returncode:
                print_row(
                    name.replace("_", " "), f"failed, or took over {MAX_CPU_SECONDS} s", *[""] * 6
                )


def measure_starts(_):
    """wall seconds of each command with a minimal search: the first run ever, and a later one"""
    print_header("command", "first", "later")
    pump = harness.ROOT / "examples/pump.csv"
    fermenter = harness.ROOT / "examples/fermenter.csv"
    with tempfile.TemporaryDirectory() as directory:
        (gate := Path(directory) / "gate.csv").write_text("a,b,y\n0,0,0\n0,1,1\n1,0,1\n1,1,0\n")
        for arguments in (
            ("formula", pump, "--evaluations=1", "--save", model := f"{directory}/m.json"),
            ("rules", pump, "--target=seal", "--evaluations=1"),
            ("logic", gate, "--evaluations=1"),
            ("dynamics", fermenter, "--order=hours", "--group=batch", "--evaluations=1"),
            ("minimize", "x*x", "--var=x=0:1", "--evaluations=600"),
            ("predict", model, pump),
            ("export", model, "--to=c"),
        ):
            cache = f"{directory}/{arguments[0]}"
            times = [
                harness.run_python("-m", "bharal", *arguments, NUMBA_CACHE_DIR=cache)[1]
                for _ in range(4)
            ]
            print_row(arguments[0], times[0], min(times[1:]))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--case"]:
        run_case(sys.argv[2])
    else:
        harness.main(measure_sizes, measure_starts)
