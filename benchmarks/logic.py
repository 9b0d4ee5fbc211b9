"""The logic search. ABC's and Espresso's sizes are the recorded ones. See docs/benchmarks.md."""

import harness  # isort: skip

import json

import numpy as np
from harness import print_header, print_row, time_call

from bharal import synthesize
from bharal.io.source import ReadOptions
from bharal.io.truth_tables import ColumnSelection, read_truth_table

PLAIN = ("and", "or", "not")
WITH_XOR = (*PLAIN, "xor")


def enumerate_rows(inputs):
    return np.arange(2**inputs)[:, None] >> np.arange(inputs) & 1


def measure_minimum(options):
    """200 random functions of 4 inputs, with default settings: how many reach the proven minimum"""
    print_header("gates", "at the minimum", "mean seconds", "most seconds")
    synthesize([[0], [1]], [0, 1])  # compile before any timing
    for name, gates in (("and_or", PLAIN), ("and_or_xor", WITH_XOR)):
        minimum_sizes = np.loadtxt(options.data / f"logic/min4_{name}.txt", int)
        reached, times = 0, []
        for function in np.random.default_rng(1).choice(2**16, 200, replace=False):
            circuit, seconds = time_call(
                synthesize, enumerate_rows(4), function >> np.arange(16) & 1, gates
            )
            reached += circuit.exact and circuit.size == minimum_sizes[function]
            times.append(seconds)
        print_row(", ".join(gates), reached, np.mean(times), max(times))


def measure_files(options):
    """literals in all, at 1 s an output"""
    recorded = json.loads((options.data / "logic/peers.json").read_text())
    print_header("file", "and, or, not", "with xor", "ABC", "Espresso")
    totals = np.zeros(4, int)
    for path in harness.list_files(options, "logic/*.pla") + harness.list_files(
        options, "logic/*.truth"
    ):
        inputs, outputs = read_truth_table(path, ColumnSelection(), print, ReadOptions())
        circuits = [
            synthesize(inputs, outputs, gates, len(outputs.columns)) for gates in (PLAIN, WITH_XOR)
        ]
        assert all(circuit.exact for circuit in circuits)
        peers = (
            sum(recorded[path.stem][f"{peer}_literals"]) for peer in ("abc_factored", "espresso")
        )
        totals += (sizes := [*(circuit.size for circuit in circuits), *peers])
        print_row(path.stem, *sizes)
    print_row("total", *map(int, totals))


def draw_formula(rows, literals, rng):
    """No part is constant or repeats an argument, or most would collapse to a few literals."""
    if literals == 1:
        return rows[:, rng.integers(rows.shape[1])] ^ rng.integers(2)
    while True:
        left, gate = (
            rng.integers(1, literals),
            rng.choice([np.bitwise_and, np.bitwise_or, np.bitwise_xor]),
        )
        a, b = draw_formula(rows, left, rng), draw_formula(rows, literals - left, rng)
        if np.ptp(value := gate(a, b)) and (value != a).any() and (value != b).any():
            return value


def measure_hidden(options):
    """20 random formulas of 16 literals on 7 inputs, and the 11-multiplexer, at 5 s each"""
    rng, rows, sizes = np.random.default_rng(1), enumerate_rows(7), []
    for _ in range(20):

        def is_small_enough(progress):
            return progress.size <= 16

        sizes.append(
            synthesize(
                rows, draw_formula(rows, 16, rng), WITH_XOR, 5, observer=is_small_enough
            ).size
        )
    print(f"Matched or bettered: {sum(size <= 16 for size in sizes)} of 20. Sizes: {sizes}")
    rows = enumerate_rows(11)
    selected = rows[np.arange(2048), 3 + rows[:, :3] @ [1, 2, 4]]
    print(f"The 11-multiplexer: {synthesize(rows, selected, max_time=5).size} literals.")


def measure_scale(options):
    """default settings on large tables"""
    print_header("table", "literals", "exact", "seconds")
    rng = np.random.default_rng(0)
    full, sparse = enumerate_rows(16), rng.integers(0, 2, (10_000, 64))
    for label, rows, output in (
        ("16 inputs, random", full, rng.integers(0, 2, 2**16)),
        ("16 inputs, a > b", full, np.arange(2**16) % 256 > np.arange(2**16) // 256),
        ("64 inputs, 10,000 rows, random", sparse, rng.integers(0, 2, 10_000)),
        ("64 inputs, 10,000 rows, 12 literals", sparse, draw_formula(sparse, 12, rng)),
    ):
        circuit, seconds = time_call(synthesize, rows, output, WITH_XOR)
        print_row(label, circuit.size, circuit.exact, seconds)


if __name__ == "__main__":
    harness.main(measure_minimum, measure_files, measure_hidden, measure_scale)
