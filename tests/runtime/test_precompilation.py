"""Kernels that two processes compile work together."""

import os
import subprocess
import sys

import pytest

from bharal.runtime.workers import count_workers

# Both callees have one name, and each is the first that its process compiles.
LONG = " + ".join(f"math.sin(n + {i})" for i in range(40))  # too long to inline
KERNELS = f"""
import math
from bharal.runtime.kernels.jit import jitable, kernel

def make(step):
    @jitable
    def add_step(n):
        return n + step + 0 * ({LONG})
    return add_step

one, other = make(1), make(1000)

@kernel
def parent_kernel(n):
    return one(n)

@kernel
def child_kernel(n):
    return other(n)

def compile_child_kernel():
    child_kernel(1)
"""
SCRIPT = """
from bharal.runtime.kernels.precompilation import precompile_in_subprocess
from kernels import compile_child_kernel, parent_kernel, child_kernel
with precompile_in_subprocess(compile_child_kernel):
    parent_kernel(1)
kernels = parent_kernel, child_kernel
print(*(kernel(3) for kernel in kernels), *(len(kernel.stats.cache_hits) for kernel in kernels))
"""


@pytest.mark.skipif(count_workers(-1) < 2, reason="one core compiles everything")
def test_kernels_cached_by_a_subprocess_link_their_own_callees(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", SCRIPT]
    printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert printed.split() == ["4.0", "1003.0", "0", "1"]
