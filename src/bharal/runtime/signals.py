"""Turning the signals that stop a run into exceptions that reach the run."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

# The signals of `kill` and of a closed terminal. Windows lacks the latter.
TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
_RESEND_DELAY_SECONDS = 0.01
# These modules load kernels, and initialize Numba, which does not recover from an interruption.
_UNINTERRUPTIBLE_MODULES = ("llvmlite.", "numba.core.caching", "bharal.runtime.kernels.cache")


@contextmanager
def handle_signals() -> Iterator[None]:
    """Make SIGINT, SIGTERM and SIGHUP raise in the block, so that it can save and clean up.

    A signal without a handler raises `SystemExit`. Python discards an exception that is raised in
    a finalizer or a ctypes callback, so the signal is then sent again. It is also postponed while a
    kernel loads.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Any] = {}
    received_numbers: list[int] = []
    previous_hook = sys.unraisablehook

    def handle_signal(number: int, frame: FrameType | None) -> None:
        received_numbers.append(number)
        if _is_loading_kernel(frame):
            _resend_signal(number)
        elif callable(handlers[number]):
            handlers[number](number, frame)
        else:
            sys.exit(128 + number)

    def handle_unraisable(unraisable: Any) -> None:
        if received_numbers and issubclass(unraisable.exc_type, KeyboardInterrupt | SystemExit):
            _resend_signal(received_numbers[-1])
        else:
            previous_hook(unraisable)

    for number in (signal.SIGINT, *TERMINATION_SIGNALS):
        if signal.getsignal(number) not in (signal.SIG_IGN, None):  # None: set outside Python
            handlers[number] = signal.signal(number, handle_signal)
    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook
        for signal_number, handler in handlers.items():
            signal.signal(signal_number, handler)


def _is_loading_kernel(frame: FrameType | None) -> bool:
    modules = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
    return any(module.startswith(_UNINTERRUPTIBLE_MODULES) for module in modules)


def _resend_signal(number: int) -> None:
    """Send signal `number` to the main thread after a delay, which also wakes it from a wait."""
    if sys.platform == "win32":
        timer = threading.Timer(_RESEND_DELAY_SECONDS, signal.raise_signal, [number])
    else:
        arguments = [threading.main_thread().ident, number]
        timer = threading.Timer(_RESEND_DELAY_SECONDS, signal.pthread_kill, arguments)
    timer.start()
