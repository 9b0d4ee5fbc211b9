"""The run loop: step every island, synchronize the islands, and check for termination."""

import copy
import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple, Protocol

from bharal.errors import ClusterLostError, ClusterWarning
from bharal.runtime import workers
from bharal.runtime.budget import Budget

_ROUNDS_BEFORE_GROWTH = 100  # after these, a step is 1/100 of the island's evaluations so far
_MAX_STEP_GROWTH = 20


class Stop(StrEnum):
    """The reason that a run ended."""

    SOLVED = "the goal was reached"
    STALLED = "the answer stopped improving"
    EXHAUSTED = "every candidate was tried"
    EVALUATIONS = "the budget of evaluations was used"
    REJECTIONS = "too many candidates broke the constraints"
    TIME = "the time limit was reached"
    CALLBACK = "the callback asked to stop"
    INTERRUPTED = "it was interrupted"


class SearchStatus(NamedTuple):
    """The score and size of a search's best solution, and its reason to stop, if any."""

    best: float
    size: int | None = None
    stop: Stop | None = None


class Progress(NamedTuple):
    """One entry of a run's history. `share_used` is the used fraction of the budget."""

    evaluations: int
    seconds: float
    share_used: float
    best: float
    size: int | None


class Search[Island](Protocol):
    """A state that is split into islands, each with its own random state.

    To run on an executor or save a checkpoint, a search also lists in `mutable_fields` the
    attributes, other than `islands`, that `synchronize_islands` changes. It may set
    `rounds_before_growth`. If `synchronize_islands` changes no island, it may also set `is_lagged`:
    each step then sees those attributes as they were one round earlier, and waits for no other.
    """

    islands: list[Island]

    @property
    def evaluations_per_step(self) -> int:
        """The evaluation count of one step, which should take about 10 ms."""

    def step(self, island: Island, evaluation_budget: int) -> int:
        """Advance `island` by at most `evaluation_budget` evaluations, and return their count."""

    def synchronize_islands(self, evaluation_count: int) -> SearchStatus:
        """Exchange migrants, after a total of `evaluation_count`, and return the status."""


@dataclass
class Run:
    """A run's history and outcome. The best solution stays in the search."""

    history: list[Progress]
    evaluations: int
    stop: Stop | None
    failure: Exception | None = None  # the cause of an interruption other than Ctrl-C

    def raise_if_interrupted(self) -> None:
        """Raise the interruption again, once the result is stored, to stop the caller's loop."""
        if self.stop == Stop.INTERRUPTED:
            raise self.failure or KeyboardInterrupt


def concatenate_runs(runs: list[Run]) -> Run:
    """Return consecutive `runs` as one, with cumulative evaluation counts and seconds."""
    history: list[Progress] = []
    total = 0
    for run in runs:
        seconds = history[-1].seconds if history else 0.0
        history += [
            entry._replace(evaluations=total + entry.evaluations, seconds=seconds + entry.seconds)
            for entry in run.history
        ]
        total += run.evaluations
    is_interrupted = any(run.stop == Stop.INTERRUPTED for run in runs)
    failure = next((run.failure for run in runs if run.failure), None)
    return Run(history, total, Stop.INTERRUPTED if is_interrupted else runs[-1].stop, failure)


type Observer = Callable[[Progress], object]  # called after each round; a true result stops the run
type Stepper = Callable[[int], int]  # from the evaluations so far, to those of one more round


def run_search[Island](
    search: Search[Island],
    budget: Budget,
    n_jobs: int | None = None,
    observer: Observer | None = None,
    executor: Any = None,
    resumed: Run | None = None,
    on_checkpoint: Callable[[Run], None] | None = None,
) -> Run:
    """Advance `search` until it stops, `budget` is used, or the user presses Ctrl-C.

    Islands interact only in `synchronize_islands`, so the result does not depend on `n_jobs` or
    `executor`. `on_checkpoint` is called after each round, when the state is consistent.
    """
    run = resumed or Run([], 0, None)
    if executor is not None:
        stepper = _create_executor_stepper(search, budget, executor)
    elif getattr(search, "is_lagged", False):
        stepper = _create_lagged_thread_stepper(search, budget, n_jobs)
    else:
        stepper = _create_thread_stepper(search, budget, n_jobs)
    with stepper as step_all:
        try:
            while run.stop is None:
                total = run.evaluations + step_all(run.evaluations)
                best, size, stop = search.synchronize_islands(total)
                usage = budget.get_elapsed_seconds(), budget.compute_used_fraction(total)
                run.history.append(progress := Progress(total, *usage, best, size))
                run.evaluations, run.stop = total, stop or find_reached_limit(budget, total)
                if on_checkpoint:
                    on_checkpoint(run)
                if observer is not None and observer(progress):
                    run.stop = stop or Stop.CALLBACK
        except KeyboardInterrupt:
            run.stop = Stop.INTERRUPTED
        except ClusterLostError as error:
            run.stop, run.failure = Stop.INTERRUPTED, error
            warnings.warn(f"{error} The result is the best so far.", ClusterWarning, 1)
    return run


def _divide_budget(search: Search[Any], budget: Budget, evaluation_count: int) -> list[int]:
    """Return each island's evaluations for the next step, after a total of `evaluation_count`.

    Steps grow during a run, so that the overhead of sending them to a cluster falls.
    """
    island_count, step_size = len(search.islands), search.evaluations_per_step
    if island_count > 1:
        round_count = getattr(search, "rounds_before_growth", _ROUNDS_BEFORE_GROWTH)
        growth = evaluation_count // (island_count * step_size * round_count)
        step_size *= min(max(growth, 1), _MAX_STEP_GROWTH)
    total = min(budget.count_remaining_evaluations(evaluation_count), step_size * island_count)
    quotient, remainder = divmod(int(total), island_count)
    return [quotient + (index < remainder) for index in range(island_count)]


def find_reached_limit(budget: Budget, evaluation_count: int) -> Stop | None:
    """Return the limit of `budget` that is reached after `evaluation_count`, if any."""
    if budget.count_remaining_evaluations(evaluation_count) <= 0:
        return Stop.EVALUATIONS
    return Stop.TIME if budget.is_out_of_time() else None


@contextmanager
def _create_thread_stepper(search: Any, budget: Budget, n_jobs: int | None) -> Iterator[Stepper]:
    def step(island: Any, evaluation_budget: int) -> int:
        is_late = budget.is_out_of_time() and island is not search.islands[0]
        return 0 if is_late or evaluation_budget == 0 else search.step(island, evaluation_budget)

    thread_count = min(workers.count_workers(n_jobs), len(search.islands))
    with workers.open_thread_pool(thread_count) as map_in_threads:
        divide_budget = partial(_divide_budget, search, budget)
        yield lambda total: sum(map_in_threads(step, search.islands, divide_budget(total)))


def copy_mutable_fields(search: Any) -> dict[str, Any]:
    """Return a deep copy of the attributes of `search` that `mutable_fields` names."""
    return copy.deepcopy({name: getattr(search, name) for name in search.mutable_fields})


class _PoolStepper:
    """Steps copies of the islands of `search` on `pool`, with `step_copy` as the task.

    A lagged search's `lagged_fields` are the mutable ones that its next round sees.
    """

    def __init__(
        self, search: Any, budget: Budget, pool: workers.Pool, step_copy: Callable[..., Any]
    ) -> None:
        self._search, self._budget, self._pool = search, budget, pool
        self._submit = partial(pool.submit, step_copy)
        self._futures: dict[Future[Any], int] = {}  # the running steps, with their islands' indices

    def __call__(self, evaluation_count: int) -> int:
        search, is_lagged = self._search, getattr(self._search, "is_lagged", False)
        budgets = _divide_budget(search, self._budget, evaluation_count)
        fields = workers.SerializedPayload(copy_mutable_fields(search))
        if not self._futures:
            seen = workers.SerializedPayload(search.lagged_fields) if is_lagged else fields
            pairs = enumerate(zip(search.islands, budgets, strict=True))
            self._futures = {self._submit(seen, *pair): index for index, pair in pairs}
        next_budgets = _divide_budget(search, self._budget, evaluation_count + sum(budgets))
        futures, self._futures, islands, total = self._futures, {}, [*search.islands], 0
        for future in as_completed(futures):
            index = futures[future]
            islands[index], count = self._pool.wait_for_result(future)
            total += count
            if is_lagged and any(next_budgets):
                self._futures[self._submit(fields, islands[index], next_budgets[index])] = index
        search.islands = islands
        if is_lagged:
            search.lagged_fields = fields.content
        return total


def _copy_without_islands(search: Any) -> Any:
    shared = copy.copy(search)
    shared.islands, shared.lagged_fields = [], None
    return shared


@contextmanager
def _create_lagged_thread_stepper(
    search: Any, budget: Budget, n_jobs: int | None
) -> Iterator[Stepper]:
    step_numbers = itertools.count()

    def step_copy(shared: Any, changed: Any, island: Any, evaluation_budget: int) -> Any:
        is_late = next(step_numbers) and budget.is_out_of_time()
        return _step_copy(shared, changed, island, 0 if is_late else evaluation_budget)

    with (
        ThreadPoolExecutor(workers.count_workers(n_jobs), "bharal") as executor,
        workers.open_executor_pool(executor, _copy_without_islands(search)) as pool,
    ):
        yield _PoolStepper(search, budget, pool, step_copy)


@contextmanager
def _create_executor_stepper(search: Any, budget: Budget, executor: Any) -> Iterator[Stepper]:
    """Send `search` with its table once, and only its mutable state with each step."""
    is_first = True

    def step_all(evaluation_count: int) -> int:
        nonlocal is_first
        start_time, count = time.perf_counter(), stepper(evaluation_count)
        if is_first:  # the workers' start-up and compilation do not count towards the time limit
            budget.start_time += time.perf_counter() - start_time
        is_first = False
        return count

    startup_time = time.perf_counter()
    with workers.open_executor_pool(executor, _copy_without_islands(search)) as pool:
        budget.start_time += time.perf_counter() - startup_time
        stepper = _PoolStepper(search, budget, pool, _step_copy)
        yield step_all


def _step_copy[Island](
    shared: Any, changed: workers.SerializedPayload, island: Island, evaluation_budget: int
) -> tuple[Island, int]:
    """Step copies of `shared` and `island`, so that the task can be retried if its worker dies."""
    search, island = copy.copy(shared), copy.deepcopy(island)
    for name, value in changed.content.items():
        setattr(search, name, value)
    return island, evaluation_budget and search.step(island, evaluation_budget)
