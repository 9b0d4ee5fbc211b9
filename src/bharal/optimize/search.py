"""The evaluation of a study's candidates, in this process or on workers, as steps of the run loop.

The study is told of batches in the order in which it proposed them, and is asked for more when
only `lag` candidates are pending. So what it knows at each proposal is the same with any number of
workers, while a slow evaluation delays only the candidates a whole window after it.
"""

import math
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bharal.errors import WorkerError
from bharal.ga.genes import Genes
from bharal.models.result import Result
from bharal.optimize import scores as scoring
from bharal.optimize.context import Context
from bharal.optimize.results import build_result, get_best_value
from bharal.optimize.scores import WORST_FEASIBLE_KEY, Outcome, Scores
from bharal.optimize.study import PendingBatch, Study
from bharal.runtime.loop import SearchStatus, Stop
from bharal.runtime.workers import CallFailure, Pool, SerializedPayload, call_batch

_MONITORED_BATCH_COUNT = 8  # before a warning of idle workers
_WORKER_COUNT_TTL_SECONDS = 1.0  # on Dask, counting is a round trip
_SCALAR_TYPES = (float, int, np.integer, np.floating)


@dataclass(eq=False)
class BatchCalls:
    """The results of a batch. The study gets them all at once, so their timing changes nothing."""

    batch: PendingBatch
    results: list[Any] = field(default_factory=list)  # of the first rows
    out_of_order: dict[int, Any] = field(default_factory=dict)  # by row, after the first missing
    is_submitted: bool = False  # to workers

    def get_successes(self, in_any_order: bool = True) -> dict[int, Any]:
        """Return the results that are not exceptions, by ascending row."""
        results = dict(enumerate(self.results)) | (self.out_of_order if in_any_order else {})
        rows = (row for row in sorted(results) if not isinstance(results[row], CallFailure))
        return {row: results[row] for row in rows}

    def split(self, index: int) -> tuple[BatchCalls, BatchCalls]:
        """Return the rows before `index`, and the rest."""
        results = dict(enumerate(self.results)) | self.out_of_order
        head = {row: result for row, result in results.items() if row < index}
        tail = {row - index: result for row, result in results.items() if row >= index}
        first, second = self.batch.take(slice(index)), self.batch.take(slice(index, None))
        return BatchCalls(first, [], head), BatchCalls(second, [], tail)


class CallDispatcher:
    """Submits evaluations to `pool` in chunks, and returns the results as they arrive."""

    def __init__(self, pool: Pool, context: Context) -> None:
        self.pool, self.genome, self.config = pool, context.genome, context.config.dispatch
        self._tasks: dict[Future[SerializedPayload], tuple[BatchCalls, list[int]]] = {}
        self._call_seconds = math.inf
        self._queue_sizes: list[int] = []
        self._worker_count, self._counted_at = 1, -math.inf

    def submit(self, queue: Iterable[BatchCalls]) -> None:
        """Start the evaluations in `queue` that have no result and were not yet submitted."""
        queue_size = sum(len(calls.batch.genes) for calls in queue)
        for calls in (calls for calls in queue if not calls.is_submitted):
            remaining = range(len(calls.results), len(calls.batch.genes))
            if rows := [row for row in remaining if row not in calls.out_of_order]:
                calls.is_submitted = True
                for chunk in np.array_split(rows, self._count_chunks(len(rows), queue_size)):
                    candidates = self.genome.decode(calls.batch.genes[chunk], check_overflow=True)
                    self._tasks[self.pool.submit(call_batch, candidates)] = calls, chunk.tolist()

    def wait_for_results(self) -> Iterator[tuple[BatchCalls, int, Any]]:
        """Wait until some evaluations have ended, and yield the batch, row and result of each."""
        for future in wait(self._tasks, return_when=FIRST_COMPLETED).done:
            calls, rows = self._tasks.pop(future)
            results, seconds = self.pool.wait_for_result(future)
            self._call_seconds = seconds / len(results)
            yield from ((calls, *pair) for pair in zip(rows, results, strict=True))

    def evaluate_vectorized(self, genes: Genes) -> list[tuple[Genes, Any]]:
        """Send one part of `genes` to each worker. Return each part with its result."""
        parts = np.array_split(genes, min(len(genes), self._count_workers()))
        arguments = (self.genome.decode_batch(part, check_overflow=True) for part in parts)
        futures = [self.pool.submit(call_batch, [argument]) for argument in arguments]
        results = [self.pool.wait_for_result(future)[0][0] for future in futures]
        for result in results:
            if isinstance(result, CallFailure):
                raise result.error
        return list(zip(parts, results, strict=True))

    def _count_workers(self) -> int:
        if time.perf_counter() > self._counted_at + _WORKER_COUNT_TTL_SECONDS:
            self._worker_count, self._counted_at = self.pool.count_workers(), time.perf_counter()
        return self._worker_count

    def _count_chunks(self, call_count: int, queue_size: int) -> int:
        """Return a multiple of the batch's workers, with tasks long enough for the scheduler."""
        worker_count, sizes = self._count_workers(), self._queue_sizes
        if len(sizes) < _MONITORED_BATCH_COUNT:
            sizes.append(queue_size)
            if len(sizes) == _MONITORED_BATCH_COUNT and max(sizes[2:]) < 0.6 * worker_count:
                message = f"The search asks for {max(sizes[2:])} candidates at a time, so most of "
                message += f"the {worker_count} workers are idle. Use a batch size or a population "
                warnings.warn(f"{message}of {2 * worker_count}.", stacklevel=1)
        assigned_count = math.ceil(worker_count * call_count / queue_size)
        min_seconds = max(self.config.min_chunk_seconds, self.config.task_seconds * worker_count)
        per_worker = min(call_count * self._call_seconds / assigned_count / min_seconds, call_count)
        return min(call_count, assigned_count * max(1, int(per_worker)))


class Objective(NamedTuple):
    """The user's objective, and the options of `minimize` that concern its calls."""

    function: Callable[[Any], Any]
    vectorized: bool
    skip_errors: bool
    on_evaluation: Callable[[Any, Any], object] | None
    callback: Callable[[Result], object] | None
    keep_evaluations: bool


class ObjectiveSearch:
    """Evaluates `objective` on the candidates of `study`, on the workers of `pool` if any."""

    evaluations_per_step = 2**40  # a step ends with a batch

    def __init__(self, study: Study, objective: Objective, pool: Pool | None) -> None:
        self.islands, self.study, self.context = [study], study, study.context
        self.objective, self.config = objective, study.context.config.dispatch
        self.dispatcher = CallDispatcher(pool, self.context) if pool else None
        size, portion_count = self.context.batch_size, self.config.portion_count
        self.lag = 0 if objective.vectorized else max(size - 2, 0) + size // portion_count
        self.portion = math.inf  # the most candidates that are told at once
        self.window = size if size > 2 else 1  # the candidates that should be pending
        if self.lag:
            self.portion = max(size // portion_count, 2)
            self.window = self.lag + self.portion
        self.queue: deque[BatchCalls] = deque()
        self.spent_count = study.trials.evaluation_count  # plus the results of the first batch
        self.untold_best_key = math.inf  # among those results
        self.failed_candidate: Any = None  # or the batch, on which the objective raised
        self.aborted_count = 0  # evaluations that ended in that exception, or in an interruption
        self.has_new_scores = False  # since the last callback
        self.is_updating = False  # whether the study is in an inconsistent state
        self.deferred_handler: Callable[[], object] | None = None  # of a signal, until it is not

    def step(self, study: Study, max_evaluations: int) -> int:
        """Evaluate a batch; and some more, while they are fast and bring no improvement."""
        trials, start, best_key = study.trials, self.spent_count, study.trials.best_key
        deadline = time.perf_counter() + self.config.quiet_step_seconds
        limit = start + max_evaluations if max_evaluations < self.evaluations_per_step else math.inf
        is_quiet = not (self.objective.callback or self.context.noise.is_present)
        for _ in range(self.config.max_quiet_batch_count if is_quiet else 1):
            self._advance(study, limit - trials.evaluation_count)
            untold_count = len(self.queue[0].results) if self.queue else 0
            self.spent_count = trials.evaluation_count + untold_count
            if trials.best_key < best_key or self.spent_count - start >= max_evaluations:
                break
            if time.perf_counter() > deadline or study.stop:
                break
        return self.spent_count - start

    def synchronize_islands(self, evaluations: int) -> SearchStatus:
        """Return the best value, and stop when the study has ended or the callback asks."""
        study, callback = self.study, self.objective.callback
        stop, best = study.stop, get_best_value(study)
        if callback and self.has_new_scores:
            self.has_new_scores = False
            if callback(build_result(study, None, [], self.objective.keep_evaluations)):
                stop = stop or Stop.CALLBACK
        if self.untold_best_key < min(study.trials.best_key, WORST_FEASIBLE_KEY):
            best = study.trials.sign * self.untold_best_key
        return SearchStatus(best, None, stop)

    def list_untold(self, in_any_order: bool = True) -> list[tuple[PendingBatch, Scores]]:
        """Return the results that the study has not been told, by batch."""
        return [
            (calls.batch.take([*results]), self.context.parser.parse_list([*results.values()]))
            for calls in (self.queue if in_any_order else [*self.queue][:1])
            if (results := calls.get_successes(in_any_order))
        ]

    def _advance(self, study: Study, capacity: float) -> None:
        """Ask for candidates if too few are pending, and evaluate the first batch."""
        context, queue = self.context, self.queue
        if context.pending_count <= self.lag and context.pending_count < capacity:
            self.is_updating = True
            has_more = study.propose(self.window - context.pending_count)
            self._finish_update()
            if has_more and context.pending_count <= self.lag and context.pending_count < capacity:
                return
        if study.ready:
            self.is_updating = True
            capacity -= sum(len(calls.batch.genes) for calls in queue) if queue else 0
            while study.ready and capacity > 0:
                queue.append(BatchCalls(study.pop_batch(min(capacity, self.portion))))
                capacity -= len(queue[-1].batch.genes)
            self._finish_update()
        if queue and self.objective.vectorized:
            self._tell(self._evaluate_vectorized(queue[0]))
        elif queue:
            self._evaluate_rows(queue[0])

    def _evaluate_rows(self, calls: BatchCalls) -> None:
        results, context, size = calls.results, self.context, len(calls.batch.genes)
        start = len(results)
        if calls.out_of_order or self.dispatcher:
            self._collect_results(calls)
        else:
            self._call_serially(calls, size)
        if results and not self.study.names and isinstance(results[-1], Outcome):
            self.study.names = next((r.names for r in results if getattr(r, "names", ())), ())
        stop, may_pass_target = len(results), context.target is not None and self.dispatcher
        has_unchecked = stop > start and (stop < size or may_pass_target)
        if has_unchecked and not context.noise.is_present and self._check_target(calls, start):
            return
        if stop == size:
            self._tell(context.parser.parse_list(results))
        elif isinstance(failure := calls.out_of_order.get(stop), CallFailure):
            self._record_failure(calls, 1)
            raise failure.error

    def _check_target(self, calls: BatchCalls, start: int) -> bool:
        """End the batch at the first result from `start` that reaches the target, if any does."""
        context = self.context
        scores = context.parser.parse_list(calls.results[start:])
        keys = scoring.compute_sort_keys(scores, context.trials.sign)[:, 0]
        self.untold_best_key = min(self.untold_best_key, keys.min())
        if is_reached := context.is_on_target(keys.min()):
            stop = start + 1 + [context.is_on_target(key) for key in keys].index(True)
            first, rest = self.queue.popleft().split(stop)
            self.queue.extendleft([rest, first] if len(rest.batch.genes) else [first])
            self._tell(context.parser.parse_list(calls.results[:stop]))
        return is_reached

    def _tell(self, scores: Scores) -> None:
        self.is_updating = True
        self.study.tell(self.queue.popleft().batch, scores)
        self.has_new_scores, self.untold_best_key = True, math.inf
        self._finish_update()

    def _finish_update(self) -> None:
        self.is_updating = False
        if handler := self.deferred_handler:
            self.deferred_handler = None
            handler()

    def _collect_results(self, calls: BatchCalls) -> None:
        """Append the results that are next in order, from workers or from a checkpoint."""
        results, arrived = calls.results, calls.out_of_order
        if self.dispatcher:
            self.dispatcher.submit(self.queue)
        if len(results) not in arrived and not self.dispatcher:
            self._call_serially(calls, len(results) + 1)
        elif len(results) not in arrived and self.dispatcher:
            for owner, row, result in self.dispatcher.wait_for_results():
                is_skipped = isinstance(result, CallFailure) and self.objective.skip_errors
                owner.out_of_order[row] = result = math.nan if is_skipped else result
                if not isinstance(result, CallFailure):
                    self._notify_listener(owner, row, result)
        while (row := len(results)) in arrived and not isinstance(arrived[row], CallFailure):
            results.append(arrived.pop(row))

    def _call_serially(self, calls: BatchCalls, stop: int) -> None:
        """Evaluate up to row `stop`, until a step's time is up or a result may be on target."""
        function, results, clock = self.objective.function, calls.results, time.perf_counter
        is_monitored = self.objective.on_evaluation or self.context.target is not None
        deadline = clock() + self.config.serial_step_seconds
        genes = calls.batch.genes[len(results) : stop]
        for candidate in self.study.genome.decode(genes, check_overflow=True):
            try:
                results.append(function(candidate))
            except Exception:
                if not self.objective.skip_errors:
                    self._record_failure(calls, 1)
                    raise
                results.append(math.nan)
            except KeyboardInterrupt:
                self.aborted_count = 1
                raise
            if (is_monitored and self._report_last_result(calls)) or clock() > deadline:
                break

    def _report_last_result(self, calls: BatchCalls) -> bool:
        """Notify the listener. Return whether the result may have reached the target."""
        result, context = calls.results[-1], self.context
        self._notify_listener(calls, len(calls.results) - 1, result)
        if context.target is None or context.noise.is_present:
            return False
        fun = result.fun if isinstance(result, Outcome) else result
        is_scalar = isinstance(fun, _SCALAR_TYPES) and not context.parser.residuals
        return not is_scalar or context.is_on_target(context.trials.sign * float(fun))

    def _notify_listener(self, calls: BatchCalls, row: int, result: Any) -> None:
        if listener := self.objective.on_evaluation:
            listener(self.study.genome.decode(calls.batch.genes[row : row + 1])[0], result)

    def _evaluate_vectorized(self, calls: BatchCalls) -> Scores:
        genes, genome, objective = calls.batch.genes, self.study.genome, self.objective
        try:
            if self.dispatcher:
                parts = self.dispatcher.evaluate_vectorized(genes)
            else:
                parts = [(genes, objective.function(genome.decode_batch(genes, True)))]
        except WorkerError:
            raise
        except Exception:
            if not objective.skip_errors:
                self._record_failure(calls, len(genes))
                raise
            parts = [(genes, np.full(len(genes), np.nan))]
        scores = [self.context.parser.parse_batch(result, len(part)) for part, result in parts]
        self.study.names = self.study.names or getattr(parts[0][1], "names", ())
        if objective.on_evaluation:
            for part, result in parts:
                objective.on_evaluation(genome.decode_batch(part), result)
        return scores[0] if len(scores) == 1 else scoring.concatenate_scores(scores)

    def _record_failure(self, calls: BatchCalls, row_count: int) -> None:
        genes, genome = calls.batch.genes[len(calls.results) :][:row_count], self.study.genome
        is_batch, self.aborted_count = self.objective.vectorized, row_count
        self.failed_candidate = genome.decode_batch(genes) if is_batch else genome.decode(genes)[0]
