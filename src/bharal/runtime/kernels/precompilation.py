"""Announcing compilation, sharing it with a subprocess, and excluding it from time limits."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from numba.core import event

from bharal.runtime.budget import Budget
from bharal.runtime.kernels import cache
from bharal.runtime.kernels.compiler import pause_garbage_collection
from bharal.runtime.workers import count_workers


class _CacheMissListener(event.Listener):  # type: ignore[misc]
    """Calls `callback` with the first kernel that is missing from the disk cache."""

    def __init__(self, callback: Callable[[Any], object]) -> None:
        self.pending = [callback]

    def on_start(self, cache_miss: Any) -> None:
        while self.pending:
            self.pending.pop()(cache_miss.data["dispatcher"])

    def on_end(self, _: Any) -> None:
        """Do nothing; Numba requires this method."""


@contextmanager
def announce_compilation() -> Iterator[None]:
    """Print one notice to standard error if the block compiles any kernel."""
    notice = "bharal is compiling its search. Later runs skip this."
    listener = _CacheMissListener(lambda _: print(notice, file=sys.stderr))
    with event.install_listener("numba:compile", listener):
        yield


@contextmanager
def precompile_in_subprocess(function: Callable[[], object]) -> Iterator[None]:
    """If the block misses the cache, call `function` in a subprocess to fill the cache meanwhile.

    Numba compiles on one thread. Any kernel that the subprocess fails to cache is compiled here on
    first use.
    """
    processes: list[subprocess.Popen[bytes]] = []

    def start_subprocess(kernel: Any) -> None:
        if kernel.stats.cache_path is None or cache.get_source_digest() is None:
            return
        if count_workers(-1) == 1:  # checked only on a cache miss, since it imports joblib
            return
        name, module = function.__name__, function.__module__
        program = f"import gc, os, {module}; gc.disable(); {module}.{name}(); os._exit(0)"
        path_variable = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        options: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with suppress(OSError):
            command = [sys.executable, "-P", "-c", program]
            processes.append(subprocess.Popen(command, env=os.environ | path_variable, **options))

    is_python = Path(sys.executable or "").name.lower().startswith("python")
    with ExitStack() as stack:
        stack.enter_context(pause_garbage_collection())
        if is_python:
            listener = _CacheMissListener(start_subprocess)
            stack.enter_context(event.install_listener("numba:compile", listener))
        try:
            yield
            for process in processes:
                process.wait()
        finally:
            for process in processes:
                process.kill()
                process.wait()


class _CompilationTimer(event.Listener):  # type: ignore[misc]
    def __init__(self, budget: Budget) -> None:
        self.budget, self.depth, self.start_time = budget, 0, 0.0

    def on_start(self, _: Any) -> None:
        self.start_time = self.start_time if self.depth else time.perf_counter()
        self.depth += 1

    def on_end(self, _: Any) -> None:
        self.depth -= 1
        self.budget.start_time += 0.0 if self.depth else time.perf_counter() - self.start_time


@contextmanager
def exclude_compilation_time(budget: Budget) -> Iterator[None]:
    """Do not charge `budget` for the time in which the block compiles or loads kernels."""
    with event.install_listener("numba:compiler_lock", _CompilationTimer(budget)):
        yield
