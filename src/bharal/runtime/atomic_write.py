"""Writing a file atomically, and checking beforehand that it can be written."""

import os
import secrets
from collections.abc import Iterable
from pathlib import Path

from bharal.errors import InputError

PathLike = str | os.PathLike[str]


def write_atomically(path: PathLike, content: bytes, temporary_path: Path | None = None) -> None:
    """Replace `path` by `content` through `temporary_path`, so that a crash leaves no partial file.

    A device or a pipe, such as /dev/stdout, is written to and never replaced.
    """
    target = Path(path).resolve()
    temporary_path = temporary_path or target.with_name(f".bharal-{secrets.token_hex(6)}.tmp")
    try:
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(content)
            return
        temporary_path.unlink(missing_ok=True)  # left by a run that was killed
        with temporary_path.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def require_writable(path: PathLike, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse, before a long search, a `path` that cannot be written or is one of `inputs`."""
    target = Path(path).resolve()
    if target.exists() and any(file.exists() and target.samefile(file) for file in inputs if file):
        raise InputError(f"{path} is an input, and would be overwritten. Use another name.")
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a plain file. Name a file instead.")
    try:
        probe = target.with_name(f".bharal-{secrets.token_hex(6)}.tmp")
        probe.touch(exist_ok=False)
        probe.unlink()
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def require_outputs(outputs: Iterable[PathLike | None], inputs: Iterable[Path | None]) -> None:
    """Apply `require_writable` to the `outputs` that are not None, and refuse duplicate paths."""
    paths = [Path(output).resolve() for output in outputs if output is not None]
    for path in paths:
        require_writable(path, inputs)
        if paths.count(path) > 1:
            raise InputError(f"Two outputs would both be written to {path}. Name them apart.")
