"""`minimize` and `maximize`: a search, run through exceptions, signals and checkpoints."""

import math
import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any, Literal

import numpy as np

from bharal.errors import InputError, make_unknown_name_error
from bharal.models.result import Result
from bharal.optimize.checkpoint import MAX_SAVED_BYTE_COUNT, ProblemFingerprint, StudyStore
from bharal.optimize.config import DEFAULT_CONFIG
from bharal.optimize.genome import Genome
from bharal.optimize.methods.genetic import GeneticAlgorithm
from bharal.optimize.plans import compute_default_budget
from bharal.optimize.problem import OptimizationProblem, call_with_args, require_function
from bharal.optimize.results import build_result, measure_progress
from bharal.optimize.search import BatchCalls, Objective, ObjectiveSearch
from bharal.runtime import loop, workers
from bharal.runtime.atomic_write import PathLike
from bharal.runtime.kernels.precompilation import exclude_compilation_time
from bharal.runtime.runner import Runner, SearchSettings
from bharal.runtime.signals import TERMINATION_SIGNALS

DEFAULT_BATCH_SIZE = 2


def _make_entry_point(maximize: bool) -> Callable[..., Result]:
    def optimize(
        objective: Callable[..., Any],
        space: Any,
        constraints: Any = None,
        vectorized: bool = False,
        max_evaluations: int | None = None,
        max_time: float | None = None,
        target: float | None = None,
        seed: int | None = 0,
        algorithm: GeneticAlgorithm | None = None,
        n_jobs: int | None = None,
        executor: Any = None,
        checkpoint: PathLike | None = None,
        callback: Callable[[Result], object] | None = None,
        *,
        args: Any = (),
        equalities: Any = None,
        tolerance: float | None = None,
        noisy: bool | None = None,
        residuals: bool = False,
        batch_size: int = DEFAULT_BATCH_SIZE,
        start: Any = None,
        start_scores: Any = None,
        keep_evaluations: bool = False,
        on_error: Literal["raise", "skip"] = "raise",
        on_evaluation: Callable[[Any, Any], object] | None = None,
        depends_on: Iterable[Any] = (),
        observer: loop.Observer | None = None,
    ) -> Result:
        """Find the candidate of a space for which an objective is best.

        Parameters
        ----------
        objective
            Returns a number, one for each of several objectives, or an `Outcome`.
        space
            `[(low, high), ...]`, a `Real`, `Integer`, `Choice`, `Bits`, `Permutation`, `Subset`
            or `Mixture`, or a dict of them by name, in which `When` makes one depend on a choice.
            A bound may be infinite, or None, if there is a `start`.
        constraints
            Returns one or more numbers, each <= 0 when satisfied. It runs first, and a candidate
            that violates it costs no call of the objective. It may also be one of SciPy's
            constraints, or a list of several, or a dict that names them.
        args
            Further arguments of the objective. As in SciPy, the constraints do not get them.
        equalities, tolerance
            Likewise, but each number must be 0. Candidates are moved onto them. `tolerance` is the
            absolute error allowed, for an `Outcome`'s equalities too. With `None`, each equality
            may be off by 1e-9 to 1e-6 of its own scale.
        noisy
            Whether the same candidate may score otherwise next time. `None` finds out with two
            repeated calls, unless `algorithm` is given.
        residuals
            Whether the objective returns residuals, whose sum of squares is to be minimized.
        vectorized
            Whether the functions take many candidates at once, one a row.
        max_evaluations, max_time
            The budget, in candidates scored and in seconds. With neither, it is 20,000 candidates,
            or up to 300,000 for a large combinatorial space.
        target
            A score that is good enough to stop at.
        seed
            The same seed gives the same result, unless `max_time` is set.
        algorithm
            A `GeneticAlgorithm`, or `None` for methods that suit the space and the budget.
        n_jobs, executor
            Where the objective is called: in this many processes, or on an `Executor` or a Dask
            `Client`. Neither changes the result.
        checkpoint, depends_on
            A file that keeps every evaluation, from which the same call resumes; and whatever else
            the scores depend on, where a `Path` stands for that file's contents.
        batch_size
            How many candidates are pending at once. For many workers, make it twice their
            number. It does change the result.
        callback
            Given the result so far after each generation. A true answer stops the run.
        start, start_scores
            A list of candidates to begin with, and their scores if known; or the `evaluations` of
            an earlier result.
        keep_evaluations
            Whether the result should hold every evaluation, as a table.
        on_error
            With "raise", the objective's exception reaches the caller, with the attributes
            `candidate` and `result` added. With "skip", that candidate ranks last.
        on_evaluation
            Given each candidate and what the objective returned, in this process, as the call ends.
        observer
            Given each new entry of the history, for drawing progress.
        """
        require_function("objective", objective)
        if args := args if isinstance(args, tuple) else (args,):
            objective = partial(call_with_args, objective, args)
        if on_error not in ("raise", "skip"):
            raise make_unknown_name_error("on_error", on_error, ["raise", "skip"])
        genome = Genome(space)
        if is_default := max_evaluations is None and max_time is None:
            max_evaluations = DEFAULT_CONFIG.budget.min_evaluations
            if algorithm is None:
                max_evaluations = compute_default_budget(genome, DEFAULT_CONFIG)
        settings = SearchSettings(
            max_evaluations, max_time, n_jobs, seed, executor=executor, checkpoint=checkpoint
        )
        problem = OptimizationProblem(
            genome,
            maximize,
            constraints=constraints,
            equalities=equalities,
            tolerance=tolerance,
            noisy=noisy,
            residuals=residuals,
            vectorized=vectorized,
            algorithm=algorithm,
            batch_size=batch_size,
            target=target,
            start=start,
            start_scores=start_scores,
        )
        if max_time is not None:  # a lazy import by a method would use up a short time limit
            import_module("scipy.optimize")
            import_module("scipy.special")
        capacity = 0 if checkpoint is None else MAX_SAVED_BYTE_COUNT
        budget = settings.create_budget()
        study = problem.create_study(
            budget, seed, math.inf if keep_evaluations else capacity, is_default
        )
        callbacks = on_evaluation, callback
        options = Objective(objective, vectorized, on_error == "skip", *callbacks, keep_evaluations)
        with (
            settings.open_runner(observer, "optimum", *problem.list_digest_inputs()) as runner,
            _open_pool(settings, objective) as pool,
        ):
            search, store = ObjectiveSearch(study, options, pool), None
            if runner.checkpoint:
                store = StudyStore(study, ProblemFingerprint(problem, objective, depends_on))
            return _run_search(search, runner, store)

    optimize.__name__ = optimize.__qualname__ = "maximize" if maximize else "minimize"
    return optimize


minimize, maximize = _make_entry_point(False), _make_entry_point(True)


def _open_pool(settings: SearchSettings, objective: Any) -> AbstractContextManager[Any]:
    if settings.executor is not None:
        return workers.open_executor_pool(settings.executor, objective)
    worker_count = workers.count_workers(settings.n_jobs)
    if worker_count == 1 or multiprocessing.current_process().daemon:  # which can have no children
        return nullcontext()
    return workers.open_process_pool(worker_count, objective)


def _run_search(search: ObjectiveSearch, runner: Runner, store: StudyStore | None) -> Result:
    """Run or resume `search`. An exception in the objective gains `candidate` and `result`."""
    observer, checkpoint = runner.observer, runner.checkpoint
    if store and checkpoint:
        _restore_queue(search, store.load(checkpoint))
    budget, spent = search.context.budget, search.spent_count
    stop = search.study.stop or (loop.find_reached_limit(budget, spent) if spent else None)
    run = loop.Run(store.history if store else [], spent, stop)

    def save(_: Any, force: bool = False) -> None:
        if store and checkpoint:
            store.save(checkpoint, lambda: _export_queue(search), force)

    try:
        try:
            with exclude_compilation_time(budget), _defer_signals(search):
                saver = save if store else None
                loop.run_search(search, budget, observer=observer, resumed=run, on_checkpoint=saver)
        finally:
            save(run, force=True)
    except Exception as error:
        if (candidate := search.failed_candidate) is not None:
            result = _finish_search(search, "the objective raised an exception", run.history)
            error.candidate, error.result = candidate, result  # type: ignore[attr-defined]
            error.add_note(
                f"bharal called the objective with {candidate!r}. This exception's `result` "
                f"holds the best so far, which scored {result.fun}."
            )
        raise
    return _finish_search(search, run.stop, run.history)


def _finish_search(search: ObjectiveSearch, stop: str | None, history: list[Any]) -> Result:
    """Count out-of-order results only if the run's end depended on timing anyway."""
    study, is_timed = search.study, stop in (loop.Stop.TIME, loop.Stop.INTERRUPTED)
    for batch, scores in search.list_untold(in_any_order=is_timed):
        study.record(batch.genes, scores.merge_prechecks(batch.prechecks))
        study.trials.evaluation_count += len(batch.genes)
    if is_timed and study.trials.evaluation_count > (history[-1].evaluations if history else 0):
        history.append(measure_progress(study))
    study.trials.evaluation_count += search.aborted_count
    return build_result(study, stop, history, search.objective.keep_evaluations)


def _export_queue(search: ObjectiveSearch) -> tuple[list[Any] | None, list[Any]]:
    try:
        untold = search.list_untold()
    except InputError:  # a result cannot be parsed, and the run is ending with that error
        return None, []
    pending, scores = [], (scores for _, scores in untold)
    for calls in search.queue:
        rows = np.array([*calls.get_successes()], np.intp)
        pending.append((calls.batch, rows, next(scores) if len(rows) else None))
    return None if search.is_updating else pending, untold


def _restore_queue(search: ObjectiveSearch, pending: list[Any]) -> None:
    """Queue the `pending` batches with their results, split where the budget ends."""
    search.spent_count = search.study.trials.evaluation_count
    remaining = search.context.budget.count_remaining_evaluations(search.spent_count)
    for batch, rows, scores in pending:
        results = {row: scores.to_outcome(index) for index, row in enumerate(rows.tolist())}
        calls, size = BatchCalls(batch, [], results), len(batch.genes)
        search.queue.extend(calls.split(int(remaining)) if 0 < remaining < size else [calls])
        remaining -= size


@contextmanager
def _defer_signals(search: ObjectiveSearch) -> Iterator[None]:
    """Defer a signal that arrives while the study is updating, so that it stays consistent."""
    handlers: dict[int, Any] = {}

    def handle_signal(number: int, frame: Any) -> None:
        if search.is_updating and not search.deferred_handler:  # a second signal does not wait
            search.deferred_handler = lambda: handlers[number](number, frame)
        else:
            handlers[number](number, frame)

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, *TERMINATION_SIGNALS):
            if callable(signal.getsignal(number)):
                handlers[number] = signal.signal(number, handle_signal)
    try:
        yield
    finally:
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)
