"""Terminal output: results on standard output, notices and progress on standard error."""

import io
import json
import math
import os
import sys
from collections.abc import Buffer, Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import datetime, timedelta
from typing import Any, TextIO

lazy from rich import progress as rich_progress
lazy from rich.cells import cell_len
lazy from rich.console import Console

from bharal.errors import InputError
lazy from bharal.runtime.loop import Observer, Progress

_LOG_INTERVAL_SECONDS = 15


def escape_unprintable(text: str) -> str:
    """Escape the control characters of `text`, so that a column name cannot control a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def print_lines(*lines: str) -> None:
    """Print `lines` to standard output, escaping what its encoding cannot represent."""
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(escape_unprintable(line).encode(encoding, "backslashreplace").decode(encoding))


def notify(message: str) -> None:
    """Print `message` to standard error."""
    print(escape_unprintable(message), file=sys.stderr)


def format_table(
    rows: Sequence[Sequence[str]], left_aligned: Sequence[int] = (0,)
) -> Iterator[str]:
    """Yield an unwrapped line per row. Only the column indices `left_aligned` align left."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = []
        for index, (cell, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - cell_len(cell))
            cells.append(cell + padding if index in left_aligned else padding + cell)
        yield "  ".join(cells).rstrip()


def print_json(document: dict[str, Any]) -> None:
    """Print `document` as strict JSON, with null for any number that is not finite."""

    def sanitize(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: sanitize(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(sanitize, value)]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(sanitize(document), indent=2))


@contextmanager
def show_progress(describe: Callable[[Progress], str]) -> Iterator[Observer]:
    """Yield an observer that draws a progress bar, or logs periodically if there is no terminal."""

    def format_status(progress: Progress) -> str:
        seconds = progress.seconds * (1 / max(progress.share_used, 1e-4) - 1)
        remaining = timedelta(seconds=round(seconds))
        end_time = datetime.now() + remaining
        return f"{describe(progress)}, done in {remaining} or less, by {end_time:%a %H:%M}"

    if not sys.stderr.isatty():
        interval_count = 0

        def log_status(progress: Progress) -> None:
            nonlocal interval_count
            if progress.seconds > _LOG_INTERVAL_SECONDS * (interval_count + 1):
                interval_count = int(progress.seconds / _LOG_INTERVAL_SECONDS)
                notify(format_status(progress))

        yield log_status
        return

    text_column = rich_progress.TextColumn("{task.description}", markup=False)
    columns = rich_progress.BarColumn(20), text_column
    with rich_progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=1.0)

        def update_bar(progress: Progress) -> None:
            bar.update(task, completed=progress.share_used, description=format_status(progress))

        yield update_bar


class _CheckedWriter(io.RawIOBase):
    """An unbuffered writer to `stream`, which is None if its file descriptor is closed.

    A failed write raises `InputError` if `is_required`. Otherwise the data is discarded.
    """

    def __init__(self, stream: TextIO | None, is_required: bool) -> None:
        self._stream, self._is_required = stream, is_required

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._stream is not None and self._stream.isatty()

    def fileno(self) -> int:
        return super().fileno() if self._stream is None else self._stream.fileno()

    def write(self, data: Buffer) -> int:
        content = bytes(data)
        failure = self._write_all(content) if content else None
        if failure and self._is_required:
            raise InputError(
                f"Cannot write to standard output: {failure}. The output is incomplete."
            )
        return len(content)

    def _write_all(self, content: bytes) -> str | None:
        """Write and flush `content`. Return the cause of a failure, or None."""
        if self._stream is None:
            return "it is closed"
        try:
            while content:  # under `python -u` the buffer is a raw file, which may write a part
                content = content[self._stream.buffer.write(content) :]
            self._stream.buffer.flush()
        except OSError as error:
            # The interpreter flushes the stream at exit, which must not fail a second time.
            null_descriptor = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_descriptor, self._stream.fileno())
            os.close(null_descriptor)
            return error.strerror
        return None


@contextmanager
def check_standard_streams() -> Iterator[None]:
    """Make a failed write to `sys.stdout` raise `InputError`, within the block.

    A failed write to `sys.stderr` is ignored, so that the result is still printed.
    """
    with (
        redirect_stdout(_wrap_stream(sys.stdout, is_required=True)),
        redirect_stderr(_wrap_stream(sys.stderr, is_required=False)),
    ):
        yield


def _wrap_stream(stream: TextIO | None, is_required: bool) -> TextIO:
    encoding, errors = (stream.encoding, stream.errors) if stream else ("utf-8", "replace")
    writer = _CheckedWriter(stream, is_required)
    return io.TextIOWrapper(writer, encoding, errors, write_through=True)  # type: ignore[type-var]
