"""Objectives in a user's main script: lazy imports, and the `__main__` guard."""

import subprocess
import sys

import pytest

LAZY_IMPORT_SCRIPT = """
import dataclasses, functools, multiprocessing, typing
from concurrent.futures import ProcessPoolExecutor
import bharal
lazy import colorsys
lazy import statistics as stats
lazy import xml.dom.minidom
lazy import xml.etree.ElementTree
lazy import wsgiref.util
lazy import not_installed
lazy from fractions import Fraction
if typing.TYPE_CHECKING:
    from numpy.typing import NDArray

def compute_mean(x: not_installed.Array):
    return stats.fmean(x)

def create_closure(scale):
    def parse_value(text):
        return float(xml.dom.minidom.parseString(text).documentElement.getAttribute("v"))
    return lambda x: scale * parse_value(xml.etree.ElementTree.canonicalize(f"<a v='{x[0]}'/>"))

type Vector[T] = list[T]

def use_optional_dependency(x: Vector[float]):
    try:
        return not_installed.evaluate(x)
    except ImportError:
        return x[0]

@dataclasses.dataclass
class Model:
    denominator: int
    weights: NDArray | None = None
    def __call__(self, x: NDArray) -> float:
        return float(Fraction(1, self.denominator)) * compute_mean(x)

OBJECTIVES = [
    lambda x: colorsys.rgb_to_yiq(x[0], 0, 0)[0],
    create_closure(2),
    use_optional_dependency,
    Model(3),
    lambda x: (lambda: wsgiref.util.is_hop_by_hop("upgrade"))() * x[0],
]

def evaluate_all(objectives, x):
    return sum(objective(x) for objective in objectives)

def minimize(**settings):
    objective = functools.partial(evaluate_all, OBJECTIVES)
    return bharal.minimize(objective, [(1, 2)], max_evaluations=8, **settings).fun

if __name__ == "__main__":
    wsgiref  # resolves the package, but not its submodule
    print(minimize(n_jobs=2))
    print(minimize())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        print(minimize(executor=executor))
"""
UNGUARDED_SCRIPT = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
import bharal

with ProcessPoolExecutor(1, multiprocessing.get_context({start_method!r})) as executor:
    bharal.minimize(lambda x: x[0], [(0, 1)], max_evaluations=8, executor=executor)
"""
DIGEST_SCRIPT = """
from bharal.runtime.checkpoint import compute_digest
lazy import colorsys
lazy import not_installed
lazy from math import sin as function

def objective(x):
    return function(x) + colorsys.ONE_THIRD if x else not_installed.value

print(compute_digest(objective))
objective(1)
print(compute_digest(objective))
lazy from math import cos as function
print(compute_digest(objective))
"""


def run_script(directory, source):
    (directory / "script.py").write_text(source)
    command = [sys.executable, "script.py"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=300)


def test_objectives_with_lazy_imports_give_same_result_in_workers(tmp_path):
    process = run_script(tmp_path, LAZY_IMPORT_SCRIPT)
    assert process.returncode == 0, process.stderr
    unresolved_result, serial_result, resolved_result = process.stdout.split()
    assert unresolved_result == serial_result == resolved_result


def test_digest_depends_on_lazy_import_target_but_not_on_its_resolution(tmp_path):
    unresolved, resolved, other_target = run_script(tmp_path, DIGEST_SCRIPT).stdout.split()
    assert unresolved == resolved != other_target


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_missing_main_guard_is_named(tmp_path, start_method):
    process = run_script(tmp_path, UNGUARDED_SCRIPT.format(start_method=start_method))
    [message] = [line for line in process.stderr.splitlines() if line.startswith("bharal.errors")]
    assert 'if __name__ == "__main__":' in message
