"""Worker pools: threads, our own processes, the user's executor, or a Dask cluster."""

import asyncio
import concurrent.futures
import functools
import logging
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future, InvalidStateError
from contextlib import contextmanager, suppress
from numbers import Integral
from typing import Any, NamedTuple

lazy import joblib
lazy from distributed import Client
lazy from joblib.externals.loky import ProcessPoolExecutor

from bharal.errors import ClusterLostError, InputError, WorkerError
lazy from bharal.runtime.serialization import deserialize, serialize

_MAX_INLINE_PAYLOAD_BYTES = 20_000  # on Dask, a smaller payload is cheaper to resend than to fetch
_CONNECT_TIMEOUT_SECONDS = 4
# These log a traceback for each task when the scheduler dies. `ClusterLostError` reports it once.
_DASK_LOGGERS = ("distributed", "distributed.client", "tornado.application", "concurrent.futures")

_worker_payload: list[bytes] = []  # filled only in the processes of `open_process_pool`


def count_workers(n_jobs: int | None) -> int:
    """Read `n_jobs` as scikit-learn does: `None` is 1, -1 is `joblib.cpu_count()`, -2 one fewer.

    That count respects CPU affinity, a container's CPU quota and `LOKY_MAX_CPU_COUNT`.
    """
    if n_jobs is None:
        return 1
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise InputError(f"The number of jobs must be 1 or more, or -1 for all, but is {n_jobs!r}.")
    return n_jobs if n_jobs > 0 else max(1, joblib.cpu_count() + 1 + n_jobs)


@contextmanager
def open_thread_pool(thread_count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` over `thread_count` threads. Exiting waits for the calls that have started."""
    if thread_count == 1:
        yield map
        return
    pool = concurrent.futures.ThreadPoolExecutor(thread_count, thread_name_prefix="bharal")
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def require_executor(executor: Any) -> None:
    """Refuse an `executor` that is not an `Executor`, a Dask client or None."""
    if not (executor is None or isinstance(executor, Executor) or _is_dask(executor)):
        raise InputError(
            f"executor must be a concurrent.futures.Executor or a Dask Client, but is {executor!r}."
        )


def _is_dask(executor: Any) -> bool:
    return hasattr(executor, "get_executor") and hasattr(executor, "nthreads")


class SerializedPayload:
    """A value that is pickled once, by cloudpickle, whichever pickler the executor uses."""

    def __init__(self, content: Any, data: bytes | None = None) -> None:
        self.content, self._data = content, data

    def to_bytes(self) -> bytes:
        """Return `content` serialized, or raise `InputError` if it cannot be pickled."""
        try:
            self._data = self._data or serialize(self.content)
        except (pickle.PickleError, TypeError) as error:
            raise InputError(
                f"Cannot send this to another process: {error}. Use a ThreadPoolExecutor."
            ) from error
        return self._data

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_payload, (self.to_bytes(),)


def _load_payload(data: bytes) -> SerializedPayload:
    return SerializedPayload(deserialize(data), data)


class Pool:
    """Runs `function(shared, *arguments)` on workers, without sending `shared` with every task."""

    def __init__(self, executor: Executor, shared: Any, count_workers: Callable[[], int]) -> None:
        self._executor, self._shared, self.count_workers = executor, shared, count_workers
        self._futures: set[Future[SerializedPayload]] = set()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[SerializedPayload]:
        """Schedule `function(shared, *arguments)`."""
        task = SerializedPayload((function, arguments))
        with _translate_worker_errors():
            future = self._executor.submit(_call, self._shared, task)
        self._futures.add(future)
        return future

    def wait_for_result(self, future: Future[SerializedPayload]) -> Any:
        """Return the result of `future`, which `submit` returned."""
        with _translate_worker_errors():
            content = future.result().content
        self._futures.discard(future)
        return content

    def cancel(self) -> None:
        """Cancel the calls that have not started."""
        for future in self._futures:
            future.cancel()

    def cancel_waits(self) -> None:
        """Make every pending `wait_for_result` raise. Any thread may call this."""
        for future in self._futures.copy():
            with suppress(InvalidStateError):  # it has already completed
                future.set_exception(CancelledError())


@contextmanager
def _translate_worker_errors() -> Iterator[None]:
    try:
        yield
    except (Exception, asyncio.CancelledError) as error:
        if _is_cluster_lost(error):
            raise ClusterLostError("The connection to the Dask scheduler was lost.") from error
        if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
            raise WorkerError(
                "A worker process died during its work: it crashed, ran out of memory or was "
                f"killed. Run without workers to see why. ({str(error).splitlines()[0][:200]})"
            ) from error
        raise


def _is_cluster_lost(error: BaseException) -> bool:
    """Return whether `error` is Dask cancelling running tasks or refusing new ones."""
    is_cancelled = isinstance(error, CancelledError | asyncio.CancelledError)
    return is_cancelled or type(error).__name__ in ("CommClosedError", "ClosedClientError")


@contextmanager
def open_executor_pool(executor: Any, shared: Any) -> Iterator[Pool]:
    """Yield a pool on the user's `executor` or Dask client, which is not shut down."""
    payload, done = SerializedPayload(shared), threading.Event()
    if _is_dask(executor):
        # As a task's result, unlike scattered data, it is recomputed if its worker dies.
        is_large = len(payload.to_bytes()) > _MAX_INLINE_PAYLOAD_BYTES
        with _translate_worker_errors():
            handle = (
                executor.submit(_load_payload, payload.to_bytes(), pure=False)
                if is_large
                else payload
            )
        pool = Pool(executor.get_executor(pure=False), handle, lambda: _count_threads(executor))
        threading.Thread(target=_poll_client, args=(executor, pool, done), daemon=True).start()
    else:
        if isinstance(executor, concurrent.futures.ProcessPoolExecutor):
            _require_worker_startup(executor)
        pool = Pool(executor, payload, lambda: getattr(executor, "_max_workers", count_workers(-1)))
    try:
        yield pool
    finally:
        done.set()
        pool.cancel()


def _require_worker_startup(executor: Executor) -> None:
    """Run a trivial task, to tell a worker that cannot start from one that crashes in a call."""
    with _translate_worker_errors():  # `submit` raises if the pool broke in earlier work
        try:
            startup_error = executor.submit(os.getpid).exception()
        except (EOFError, ConnectionError) as error:  # the fork server exited
            startup_error = error
    if startup_error is not None:
        raise WorkerError(
            "A worker of the ProcessPoolExecutor exited during start-up, when it imports the main "
            'script. Put the script\'s top-level code under `if __name__ == "__main__":`, or use '
            "n_jobs, which needs no guard. If the guard is there, see the worker's traceback above."
        ) from startup_error


def _poll_client(client: Any, pool: Pool, done: threading.Event) -> None:
    """Cancel the waits on `pool` if `client` disconnects, since Dask would never complete them."""
    while not done.wait(0.2):
        if client.status != "running":
            pool.cancel_waits()


def _count_threads(client: Any) -> int:
    """Return the cluster's thread count, or 1 if `client` is disconnected."""
    with suppress(OSError, AttributeError):  # a client that has closed has no `scheduler`
        return max(sum(client.nthreads().values()), 1)
    return 1


@contextmanager
def open_process_pool(process_count: int, shared: Any) -> Iterator[Pool]:
    """Yield a pool of `process_count` new processes, which exit with the block or their parent."""
    initargs = SerializedPayload(shared).to_bytes(), os.getpid()
    executor = ProcessPoolExecutor(process_count, initializer=_initialize_worker, initargs=initargs)
    try:
        yield Pool(executor, None, lambda: process_count)
    finally:
        executor.shutdown(kill_workers=True)


def _initialize_worker(data: bytes, parent_pid: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    threading.Thread(target=exit_with_parent, daemon=True).start()
    _worker_payload.append(data)


@functools.cache
def _load_worker_payload() -> SerializedPayload:
    """Unpickle in the first task. A failure in the initializer would be reported as a crash."""
    return _load_payload(_worker_payload[0])


def _call(shared: SerializedPayload | None, task: SerializedPayload) -> SerializedPayload:
    function, arguments = task.content
    return SerializedPayload(function((shared or _load_worker_payload()).content, *arguments))


@contextmanager
def connect_cluster(address: str | None) -> Iterator[Any]:
    """Yield a client of the Dask scheduler at `address`, or None if `address` is None."""
    if address is None:
        yield None
        return
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except ImportError:
        raise InputError("A cluster needs Dask. Install bharal with its extra, [dask].") from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Start one, or check the address."
        ) from error
    for name in _DASK_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    with client:
        yield client


class CallFailure(NamedTuple):
    """The exception that a call raised, in place of its result."""

    error: Exception


def call_batch(function: Callable[[Any], Any], arguments: Iterable[Any]) -> tuple[list[Any], float]:
    """Return the result or `CallFailure` for each of `arguments`, and the total seconds."""
    results, start_time = [], time.perf_counter()
    for argument in arguments:
        try:
            results.append(function(argument))
        except Exception as error:
            results.append(CallFailure(_make_picklable(error)))
    return results, time.perf_counter() - start_time


def _make_picklable(error: Exception) -> Exception:
    """Return `error`, or a `RuntimeError` if it cannot be pickled, with its traceback as a note."""
    traceback_text = "".join(traceback.format_exception(error))
    try:
        error = deserialize(serialize(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(f"In the worker:\n{traceback_text}")
    return error
