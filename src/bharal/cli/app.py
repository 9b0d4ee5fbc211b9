"""The entry point. Commands import the library lazily, so that `--help` starts quickly."""

import atexit
import errno
import gc
import os
import signal
import sys
import warnings
from typing import Annotated

import typer

from bharal import __version__
from bharal.cli import dynamics, export, formula, logic, optimize, predict, rules
from bharal.cli.terminal import check_standard_streams
from bharal.errors import ClusterWarning, InputError, WorkerError
from bharal.runtime.signals import handle_signals

_GC_THRESHOLD = 100_000  # net allocations between garbage collections

app = typer.Typer(
    help="Evolve answers that people can read.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command("formula")(formula.run_formula)
app.command("dynamics")(dynamics.run_dynamics)
app.command("rules")(rules.run_rules)
app.command("logic")(logic.run_logic)
for direction in ("minimize", "maximize"):
    # An expression may begin with a minus sign, which must not be parsed as an option.
    app.command(
        direction,
        help=f"{direction.title()} an expression, or the score that a program prints.",
        context_settings={"ignore_unknown_options": True},
    )(optimize.run_optimization)
app.command("predict")(predict.run_predict)
app.command("export")(export.run_export)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"bharal {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, help="Print the version and exit."),
    ] = False,
) -> None:
    """Declare the options that precede a command. Their callbacks implement them."""


@check_standard_streams()
def main() -> None:
    """Run a command. Invalid input or a failed write ends with one message and exit status 2.

    SIGINT, SIGTERM, SIGHUP or the loss of a cluster stops the search. Its result is still printed
    and saved, and the exit status reports the cause.
    """
    # Collecting among Numba's many objects, at import and at exit, takes half a second.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    exit_statuses: list[int] = []
    terminal_descriptors = [*filter(os.isatty, (1, 2))]

    def handle_signal(signal_number: int, _: object) -> None:
        exit_statuses.append(128 + signal_number)
        for descriptor in terminal_descriptors:
            if not os.isatty(descriptor):  # it has closed, and a failed write would lose the result
                os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        raise KeyboardInterrupt

    def show_warning(message: Warning | str, *_: object, **__: object) -> None:
        if isinstance(message, ClusterWarning):
            exit_statuses.append(1)
        print(message, file=sys.stderr)

    signals = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not nohup
        signals.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signals}
    try:
        with handle_signals(), warnings.catch_warnings():
            warnings.showwarning = show_warning
            app(prog_name="bharal")
    except (InputError, WorkerError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        path = error.filename or "a temporary file"
        print(f"Error: Cannot write {path}: {error.strerror}.", file=sys.stderr)
        sys.exit(2)
    except SystemExit as system_exit:
        sys.exit(exit_statuses[0] if exit_statuses else system_exit.code)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
