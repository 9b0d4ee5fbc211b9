"""Shared gates, against ABC (Debian's berkeley-abc), which also checks every circuit with `cec`."""

import harness  # isort: skip

import re
import resource
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from harness import print_header, print_row, time_call

from bharal import synthesize
from bharal.io.source import ReadOptions
from bharal.io.truth_tables import ColumnSelection, read_truth_table

PLAIN = "and,or,not"
WITH_XOR = "and,or,not,xor"
SECONDS = 10
EVALUATIONS = 500_000
TEN = "5xp1 9sym con1 misex1 newill newtag rd53 sao2 squar5 xor5".split()

# `&deepsyn` calls this script by name, and Debian's package has no file that defines it.
ALIAS = (
    'alias compress2rs "balance -l; resub -K 6 -l; rewrite -l; resub -K 6 -N 2 -l; refactor -l; '
    "resub -K 8 -l; balance -l; resub -K 8 -N 2 -l; rewrite -l; resub -K 10 -l; rewrite -z -l; "
    "resub -K 10 -N 2 -l; balance -l; resub -K 12 -l; refactor -z -l; resub -K 12 -N 2 -l; "
    'rewrite -z -l; balance -l"'
)


def run_abc(commands, **files):
    """What ABC prints, and its CPU seconds. A file's name has `_` for its dot."""
    with tempfile.TemporaryDirectory() as directory:
        for name, text in (files | {"script_abc": "\n".join([ALIAS, *commands, ""])}).items():
            (Path(directory) / name.replace("_", ".")).write_text(text)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        done = subprocess.run(
            ["berkeley-abc", "-f", "script.abc"], cwd=directory, capture_output=True, text=True
        )
        return done.stdout, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def to_bits(numbers, count):
    return np.asarray(numbers)[:, None] >> np.arange(count) & 1


def make_truth_table(inputs, outputs, function):
    """A table of a function of two halves of the row's number, with its text as a PLA file."""
    numbers = np.arange(2**inputs)
    rows, values = (
        to_bits(numbers, inputs),
        to_bits(function(*divmod(numbers, 2 ** (inputs // 2))), outputs),
    )
    lines = ["".join(map(str, [*x, " ", *y])) for x, y in zip(rows, values, strict=True)]
    return rows, values, "\n".join([f".i {inputs}", f".o {outputs}", *lines, ".e\n"])


def read_tables(options):
    """Each of the ten files: its name, inputs, outputs and text."""
    for path in harness.list_files(options, "logic/*.pla"):
        if path.stem in TEN:
            yield (
                path.stem,
                *read_truth_table(path, ColumnSelection(), print, ReadOptions()),
                path.read_text(),
            )


def run_bharal(inputs, outputs, pla, gates=PLAIN, **limits):
    """A circuit that ABC has found equal to the PLA, and the CPU seconds of its search."""
    synthesize("a & b", cost="gates")  # compile before any timing
    circuit, seconds = time_call(synthesize, inputs, outputs, gates, cost="gates", **limits)
    printed, _ = run_abc(["cec -n t.pla c.blif"], t_pla=pla, c_blif=circuit.export("blif"))
    assert circuit.exact
    assert "Networks are equivalent" in printed, printed
    return circuit, seconds


def run_abc_script(pla, script):
    """ABC's gates, depth and CPU seconds."""
    printed, seconds = run_abc(["read t.pla", "strash", script, "print_stats"], t_pla=pla)
    gates, depth = re.findall(r"and =\s*(\d+)\s+lev =\s*(\d+)", printed)[-1]
    return int(gates), int(depth), seconds


ARITHMETIC = [
    ("full adder", "nand", 9, (3, 2, lambda a, b: a % 2 + a // 2 + b)),
    ("4-bit adder", WITH_XOR, 17, (8, 5, np.add)),
    ("4-bit multiplier", WITH_XOR, 64, (8, 8, np.multiply)),
]


def measure_arithmetic(options):
    """from truth tables, at 10 s each"""
    print_header("circuit", "gates allowed", "textbook", "gates", "depth", "seconds")
    for name, gates, textbook, shape in ARITHMETIC:
        circuit, seconds = run_bharal(*make_truth_table(*shape), gates, max_time=SECONDS)
        print_row(name, gates, textbook, circuit.gate_count, circuit.depth, seconds)


def measure_deepsyn(options):
    """two-input gates with free inverters, at 10 s a file for each of us"""
    print_header("file", "gates", "depth", "&deepsyn", "its depth", "our CPU time / its")
    totals = np.zeros(6)
    for name, inputs, outputs, pla in read_tables(options):
        circuit, seconds = run_bharal(inputs, outputs, pla, max_time=SECONDS)
        gates, depth, peer_seconds = run_abc_script(pla, f"&get; &deepsyn -T {SECONDS}; &put")
        totals += (circuit.gate_count, circuit.depth, gates, depth, seconds, peer_seconds)
        print_row(name, circuit.gate_count, circuit.depth, gates, depth, seconds / peer_seconds)
    print_row("total", *map(int, totals[:4]), totals[4] / totals[5])


def measure_work(options):
    """at 500,000 evaluations, which gives the same circuits whatever the clock"""
    print_header("table", "gates allowed", "gates", "depth", "ABC's dc2, three times", "seconds")
    tables = [(name, gates, *make_truth_table(*shape)) for name, gates, _, shape in ARITHMETIC]
    for name, gates, inputs, outputs, pla in tables + [
        (n, PLAIN, *t) for n, *t in read_tables(options)
    ]:
        circuit, seconds = run_bharal(inputs, outputs, pla, gates, max_evaluations=EVALUATIONS)
        peer = run_abc_script(pla, "dc2; dc2; dc2")[0] if gates == PLAIN else ""
        print_row(name, gates, circuit.gate_count, circuit.depth, peer, seconds)


if __name__ == "__main__":
    harness.main(measure_arithmetic, measure_deepsyn, measure_work)
