"""Running a job's searches with the user's settings, and resuming them from a checkpoint."""

import dataclasses
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any, Protocol

import numpy as np

from bharal.errors import InputError, require_count
from bharal.runtime import checkpoint as checkpoints
from bharal.runtime import loop
from bharal.runtime.atomic_write import PathLike
from bharal.runtime.budget import Budget
from bharal.runtime.checkpoint import SavedRun
from bharal.runtime.loop import Observer, Progress
from bharal.runtime.signals import handle_signals
from bharal.runtime.workers import count_workers, require_executor

_FIRST_DRAW_SECONDS = 1.0  # a shorter run shows nothing
_REDRAW_SECONDS = 0.25
_MAY_DIFFER_ON_RESUME = (
    "max_evaluations",
    "max_time",
    "n_jobs",
    "executor",
    "checkpoint",
    "is_size_fixed",
    "on_improvement",
)


@contextmanager
def _show_notebook_progress() -> Iterator[Observer | None]:
    """Yield an observer that draws a progress bar in a Jupyter cell, or None outside one."""
    ipython = sys.modules.get("IPython")
    is_main_thread = threading.current_thread() is threading.main_thread()
    if ipython is None or not is_main_thread or not hasattr(ipython.get_ipython(), "kernel"):
        yield None
        return
    handle: Any = None
    next_draw_time = time.perf_counter() + _FIRST_DRAW_SECONDS

    def draw(progress: Progress) -> None:
        nonlocal handle, next_draw_time
        if time.perf_counter() < next_draw_time:
            return
        size = "" if progress.size is None else f" at size {progress.size}"
        text = f"best {progress.best:.4g}{size}, {progress.evaluations:,} evaluations"
        content = {
            "text/plain": text,
            "text/html": f'<progress value="{progress.share_used:.3f}"></progress> {text}',
        }
        if handle:
            handle.update(content, raw=True)
        else:
            handle = ipython.display.display(content, raw=True, display_id=True)
        next_draw_time = time.perf_counter() + _REDRAW_SECONDS

    try:
        yield draw
    finally:
        if handle:
            handle.update({"text/plain": ""}, raw=True)


class Resumable(Protocol):
    """The interface of a search that a checkpoint can save and restore."""

    revision: int  # from 1; raise it when the meaning of `islands` or `mutable_fields` changes
    mutable_fields: tuple[str, ...]

    def export_results(self) -> Any:
        """Return the best solutions as JSON values that every later release can read."""

    def restore_from_results(self, results: Any, evaluation_count: int) -> None:
        """Continue from exported `results` after `evaluation_count`, without the exact state."""

    def convert_version1_results(self, attributes: dict[str, Any]) -> Any:
        """Return exported results from the search's `attributes` in a version 1 checkpoint."""


@dataclass(frozen=True)
class Runner:
    """Runs a job's searches on threads or an executor, and saves each in the checkpoint."""

    n_jobs: int | None = None
    executor: Any = None
    observer: loop.Observer | None = None
    checkpoint: checkpoints.Checkpoint | None = None

    def run(self, search: Any, budget: Budget, key: str = "") -> loop.Run:
        """Run `search`. With a checkpoint it must be `Resumable`, and is stored under `key`."""
        checkpoint, limits = self.checkpoint, [budget.evaluations, budget.seconds]
        arguments = search, budget, self.n_jobs, self.observer, self.executor
        if checkpoint is None:
            return loop.run_search(*arguments)

        def export_run(run: loop.Run) -> SavedRun:
            history = checkpoints.pack_array(np.array(run.history, np.float64))
            results = search.export_results()
            portable = {"history": history, "stop": run.stop, "limits": limits, "results": results}
            return SavedRun(
                portable, search.revision, checkpoints.flatten_state(_get_mutable_state(search))
            )

        def save_run(run: loop.Run) -> None:
            checkpoint.save_run(key, lambda: export_run(run), final=run.stop is not None)

        return loop.run_search(*arguments, _resume(search, checkpoint, key, budget), save_run)


def _get_mutable_state(search: Resumable) -> dict[str, Any]:
    lagged = ["lagged_fields"] if getattr(search, "is_lagged", False) else []
    return {name: getattr(search, name) for name in ("islands", *search.mutable_fields, *lagged)}


def _resume(
    search: Resumable, checkpoint: checkpoints.Checkpoint, key: str, budget: Budget
) -> loop.Run | None:
    """Restore the exact state of `search` if its layout still matches, or else its results."""
    saved = checkpoint.load_run(
        key, lambda run: checkpoints.convert_version1_run(run, search.convert_version1_results)
    )
    if saved is None:
        return None
    with checkpoint.report_damage():
        run, initial = _restore_run(saved.portable_results, budget), _get_mutable_state(search)
        layout = checkpoints.describe_layout(checkpoints.flatten_state(initial))
        if saved.revision == search.revision and checkpoints.describe_layout(saved.state) == layout:
            for name, value in checkpoints.rebuild_state(initial, saved.state).items():
                setattr(search, name, value)
        else:
            search.restore_from_results(saved.portable_results["results"], run.evaluations)
    return run


def _restore_run(portable: dict[str, Any], budget: Budget) -> loop.Run:
    """Return a saved run, and charge its seconds to `budget`. New limits reopen an unsolved run."""
    rows = checkpoints.unpack_array(portable["history"]).tolist()
    history = [loop.Progress(int(row[0]), row[1], row[2], row[3], int(row[4])) for row in rows]
    evaluation_count = history[-1].evaluations
    budget.start_time += budget.get_elapsed_seconds() - history[-1].seconds
    stop = portable["stop"] and loop.Stop(portable["stop"])
    if portable["limits"] != [budget.evaluations, budget.seconds] and stop != loop.Stop.SOLVED:
        stop = loop.find_reached_limit(budget, evaluation_count)
    return loop.Run(history, evaluation_count, stop)


@dataclass(frozen=True)
class SearchSettings:
    """The settings that every search on a table has, validated on construction."""

    max_evaluations: int | None = None
    max_time: float | None = None
    n_jobs: int | None = None
    seed: int | None = 0
    _: KW_ONLY
    executor: Any = None
    checkpoint: PathLike | None = None

    def __post_init__(self) -> None:
        self.create_budget()
        count_workers(self.n_jobs)
        require_executor(self.executor)
        if self.seed is not None:
            require_count("The seed", self.seed, minimum=0)
        elif self.checkpoint is not None:
            raise InputError("A checkpoint needs a seed, so that the same call can resume it.")

    def create_budget(self) -> Budget:
        """Return a budget of `max_evaluations` and `max_time` that starts now."""
        return Budget(self.max_evaluations, self.max_time)

    @contextmanager
    def open_runner(
        self, observer: loop.Observer | None, *problem: Any, version1_problem: tuple[Any, ...] = ()
    ) -> Iterator[Runner]:
        """Yield a runner whose checkpoint is identified by these settings and `problem`.

        `version1_problem` has both as format version 1 digested them, if that differs.
        """
        non_defaults = {
            field.name: value
            for field in dataclasses.fields(self)
            if field.name not in _MAY_DIFFER_ON_RESUME
            and not _is_default(value := getattr(self, field.name), field.default)
        }
        path, problem = self.checkpoint, (non_defaults, *problem)
        if isinstance(path, checkpoints.SharedPath):
            path = path.resolve_path((self.max_evaluations, self.max_time), *problem)
        with (
            handle_signals(),
            checkpoints.open_checkpoint(
                path, *problem, version1_problem=version1_problem
            ) as opened,
            _show_notebook_progress() as progress_bar,
        ):
            yield Runner(self.n_jobs, self.executor, observer or progress_bar, opened)


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default
