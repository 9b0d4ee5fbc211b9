"""The checkpoint file, from which an identical call resumes a job's runs.

It is gzipped JSON with a format name, a version, a digest of the problem, a checksum, and each run
under a key. A run has two tiers. The portable tier, stored as `lasting`, has the history and the
best solutions in forms that every later release reads. The search's state gives an exact resume,
and is discarded if the search's revision has changed. It is stored as named arrays, so that the
file has no class name and no field order.
"""

import base64
import dataclasses
import functools
import hashlib
import json
import re
import time
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Set
from compression import gzip, zlib
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from numpy.typing import NDArray
lazy import filelock

from bharal.errors import InputError
from bharal.runtime.atomic_write import PathLike, require_writable, write_atomically

State = dict[str, NDArray[Any]]

MAX_BYTE_COUNT = 2**30  # bytes of a checkpoint or of an array in it, after decompression

FORMAT = "bharal checkpoint"
VERSION = 3

# What a damaged but well-formed document can cause.
_CONTENT_ERRORS = (
    ArithmeticError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)
_HEADER_BYTE_COUNT = 100  # enough for the format name and the versions
_VERSION_FIELD = re.compile(rb'"(?:version|begun)": ?([1-9]\d*)')
_MIN_INTERVAL_SECONDS = 0.1
_MAX_WRITE_FRACTION = 0.007  # of the run's time that writing may take
_MAX_DIGEST_DEPTH = 12


def flatten_state(fields: dict[str, Any]) -> State:
    """Return the leaves of nested lists, dicts, named tuples and dataclasses, by dotted path."""
    return dict(leaf for name, value in fields.items() for leaf in _iterate_leaves(name, value))


def rebuild_state(template: dict[str, Any], state: State) -> dict[str, Any]:
    """Invert `flatten_state`, taking the nesting from `template`. Array shapes may differ."""
    return {name: _rebuild_value(name, value, state) for name, value in template.items()}


def describe_layout(state: State) -> dict[str, Any]:
    """Return the record dtype of each array. A state is restored only if these all match."""
    return {name: array.dtype.names and array.dtype.descr for name, array in state.items()}


def pack_array(array: NDArray[Any]) -> list[Any]:
    """Return `array` as JSON values: its dtype, its shape and its compressed bytes."""
    content = base64.b64encode(zlib.compress(array.tobytes(), 1)).decode()
    return [dtype_to_descr(array.dtype), array.shape, content]


def unpack_array(packed: list[Any]) -> NDArray[Any]:
    """Invert `pack_array`."""
    description, shape, content = packed
    raw = bytearray(decompress(base64.b64decode(content)))
    return np.frombuffer(raw, descr_to_dtype(_restore_description(description))).reshape(shape)


def decompress(compressed: bytes) -> bytes:
    """Return the zlib stream `compressed` as bytes, up to `MAX_BYTE_COUNT` of them."""
    stream = zlib.decompressobj()
    raw = stream.decompress(compressed, MAX_BYTE_COUNT)
    if not stream.eof:
        raise ValueError("an array is truncated or too large")
    return raw


def _restore_description(description: Any) -> Any:
    """Return a dtype's `description` with the tuples that JSON turned into lists."""
    if isinstance(description, str):
        return description
    return [
        (name, _restore_description(field), *map(tuple, shape))
        for name, field, *shape in description
    ]


def _get_members(value: Any) -> dict[Any, Any] | None:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return value if isinstance(value, dict) else None


def _iterate_leaves(name: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
    if (children := _get_members(value)) is not None:
        for key, child in children.items():
            yield from _iterate_leaves(f"{name}.{key}", child)
    else:  # a generator's state has integers of any size
        yield name, np.asarray(str(value) if type(value) is int else value)


def _rebuild_value(name: str, template: Any, state: State) -> Any:
    if (children := _get_members(template)) is None:
        saved = state[name]
        if isinstance(template, np.ndarray):  # kernels are compiled for the identical dtype
            return saved.view(template.dtype) if template.dtype.names else saved
        is_integer = saved.dtype.kind == "U" and not isinstance(template, str)
        return int(saved.item()) if is_integer else saved.item()
    values = {key: _rebuild_value(f"{name}.{key}", child, state) for key, child in children.items()}
    if isinstance(template, dict):
        return values
    return (
        type(template)(values.values())
        if type(template) in (list, tuple)
        else type(template)(**values)
    )


class SavedRun(NamedTuple):
    """Both tiers of one run."""

    portable_results: Any  # JSON values
    revision: int
    state: State


class SharedPath(NamedTuple):
    """A checkpoint path that several fits share, as the folds of a cross-validation do."""

    path: PathLike

    def __fspath__(self) -> str:
        return str(Path(self.path))

    def resolve_path(self, limits: Any, *problem: Any) -> PathLike:
        """Return `path` if it holds `problem`, else a sibling named by `problem` and `limits`."""
        digest = compute_digest(*problem)
        with suppress(InputError):
            if _read(Path(self.path), digest):
                return self.path
        return f"{Path(self.path)}.{compute_digest(digest, limits)[:12]}"


class Checkpoint:
    """An open checkpoint, locked against other runs."""

    def __init__(self, path: Path, problem_digest: str, version1_digest: str) -> None:
        self.path = path
        self.problem_digest = problem_digest
        self.runs: dict[str, Any] = _read(path, problem_digest, version1_digest)
        self._original_version = get_original_version(path)
        self._is_dirty = False
        self._next_write_time = time.perf_counter() + _MIN_INTERVAL_SECONDS

    def load_run(self, key: str, from_version1: Callable[[Any], Any]) -> SavedRun | None:
        """Return the run saved under `key`, if any. `from_version1` converts one of that format."""
        if (run := self.runs.get(key)) is None:
            return None
        with self.report_damage():
            if "version1" in run:
                return SavedRun(from_version1(run["version1"]), 0, {})
            state = {name: unpack_array(packed) for name, packed in run["state"].items()}
            return SavedRun(run["lasting"], run["revision"], state)

    def save_run(self, key: str, export_run: Callable[[], SavedRun], final: bool = False) -> None:
        """Store a run under `key` if a write is due. A `final` one is kept for the next write."""
        start_time = time.perf_counter()
        if final or start_time >= self._next_write_time:
            portable_results, revision, state = export_run()
            arrays = {name: pack_array(array) for name, array in state.items()}
            self.runs[key] = {"lasting": portable_results, "revision": revision, "state": arrays}
            self._is_dirty = True
        if start_time >= self._next_write_time:
            self.write()
            interval = (time.perf_counter() - start_time) / _MAX_WRITE_FRACTION
            self._next_write_time = start_time + max(_MIN_INTERVAL_SECONDS, interval)

    def write(self) -> None:
        """Write the file if a run has changed. After a failure it keeps its previous content."""
        if not self._is_dirty:
            return
        self._is_dirty = False
        runs = json.dumps(self.runs)
        header = {"format": FORMAT, "version": VERSION, "begun": self._original_version}
        header |= {"problem": self.problem_digest, "checksum": compute_digest(runs)}
        content = gzip.compress(f'{json.dumps(header)[:-1]}, "runs": {runs}}}'.encode(), 1)
        try:
            write_atomically(self.path, content, self.path.with_name(f"{self.path.name}.draft"))
        except InputError as error:
            raise InputError(
                f"{error} The checkpoint keeps its last state; fix the cause, and run again."
            ) from error

    @contextmanager
    def report_damage(self) -> Iterator[None]:
        """Report an error that the block raises on saved content as a damaged checkpoint."""
        try:
            yield
        except (*_CONTENT_ERRORS, zlib.error) as error:
            raise _make_unusable_error(self.path, "is damaged") from error


@contextmanager
def open_checkpoint(
    path: PathLike | None,
    *problem: Any,
    version1_problem: tuple[Any, ...] = (),
    resuming: bool = True,
) -> Iterator[Checkpoint | None]:
    """Lock and yield the checkpoint of `problem` at `path`, or None if `path` is None."""
    if path is None:
        yield None
        return

    require_writable(path)
    file = Path(path).resolve()
    lock = filelock.FileLock(file.with_name(f"{file.name}.lock"))
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise InputError(
            f"Another run is using the checkpoint {path}. Wait for it, or name another file."
        ) from None
    try:
        checkpoint = Checkpoint(file, compute_digest(*problem), compute_digest(*version1_problem))
        if checkpoint.runs and resuming:  # with no registry, so the warning is never deduplicated
            message = f"Resuming from the checkpoint {path}. To start afresh, delete it."
            warnings.warn_explicit(message, UserWarning, "bharal", 0)
        try:
            yield checkpoint
        finally:
            checkpoint.write()
    finally:
        lock.release()


def get_original_version(path: PathLike | None) -> int:
    """Return the format version in which the checkpoint at `path` was first written.

    A run must resume with the table as that version read it. With no checkpoint, this is `VERSION`.
    """
    if path is not None and Path(path).is_file():
        with suppress(EOFError, OSError, zlib.error), gzip.open(path) as file:
            return min([VERSION, *map(int, _VERSION_FIELD.findall(file.read(_HEADER_BYTE_COUNT)))])
    return VERSION


def _read(path: Path, problem_digest: str, version1_digest: str = "") -> dict[str, Any]:
    if not path.exists() or not path.stat().st_size:
        return {}
    try:
        with gzip.open(path) as file:
            has_format_name = FORMAT.encode() in file.peek(_HEADER_BYTE_COUNT)[:_HEADER_BYTE_COUNT]
            document = json.loads(file.read(MAX_BYTE_COUNT) if has_format_name else b"")
            checksum = compute_digest(json.dumps(document["runs"]))
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (EOFError, OSError, zlib.error, *_CONTENT_ERRORS) as error:
        raise _make_unusable_error(path, "is cut off, damaged, or not a checkpoint") from error
    if (version := document.get("version")) not in range(1, VERSION + 1):
        raise _make_unusable_error(
            path, f"has format version {version!r}, and this bharal reads up to {VERSION}"
        )
    if document.get("checksum") != checksum or document.get("format") != FORMAT:
        raise _make_unusable_error(path, "is damaged")  # kernels do not check array indices
    if document.get("problem") not in (
        problem_digest,
        version1_digest if version == 1 else problem_digest,
    ):
        raise _make_unusable_error(
            path, "is the checkpoint of another problem: the data, seed or settings differ"
        )
    runs = document["runs"]
    if not isinstance(runs, dict) or not all(isinstance(run, dict) for run in runs.values()):
        raise _make_unusable_error(path, "is damaged")
    return {key: {"version1": run} for key, run in runs.items()} if version == 1 else runs


def _make_unusable_error(path: Path, reason: str) -> InputError:
    return InputError(f"{path} {reason}. It was left as it is. Name another file, or delete it.")


class Instance(NamedTuple):
    """An object as format version 1 stored it: by class name `kind`, and fields in order."""

    kind: str
    fields: list[Any]


def decode_value(value: Any) -> Any:
    """Return a JSON `value` of format version 1 as Python objects.

    A record array is returned as bytes, because only its job knows the dtype.
    """
    if isinstance(value, list):
        return [decode_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "array":
        description, shape, is_compressed, text = content
        raw = base64.b64decode(text)
        raw = decompress(raw) if is_compressed else raw
        if description == "record":
            return bytearray(raw)
        return np.frombuffer(bytearray(raw), descr_to_dtype(description)).reshape(shape)
    items = decode_value(content)
    if kind == "dict":
        return dict(items)
    return tuple(items) if kind == "tuple" else Instance(kind, items)


def convert_version1_run(
    stored_run: Any, convert_results: Callable[[dict[str, Any]], Any]
) -> dict[str, Any]:
    """Return a version 1 run's portable tier. `convert_results` takes the search's attributes."""
    run = decode_value(stored_run)
    return {
        "history": pack_array(run["history"]),
        "stop": run["stop"] and run["stop"].fields[0],
        "limits": run["limits"],
        "results": convert_results(run["search"]),
    }


def compute_digest(*values: Any) -> str:
    """Return a hex digest of `values`, equal in every process. A function's includes its code."""
    hasher = hashlib.sha256()
    for chunk in _iterate_chunks(values, 0, set()):
        hasher.update(len(chunk).to_bytes(8) + chunk)
    return hasher.hexdigest()[:32]


def _iterate_chunks(value: Any, depth: int, ancestor_ids: set[int]) -> Iterator[bytes]:
    if isinstance(value, types.LazyImportType):  # the digest must not change on its first use
        try:
            value = value.resolve()
        except ImportError:
            value = repr(value)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | complex | str | bytes | range | PurePath):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (f"{value.dtype.str}{value.shape}".encode(), value.tobytes())
    elif isinstance(value, type | types.ModuleType | types.BuiltinFunctionType | np.ufunc):
        yield value.__name__.encode()
    elif isinstance(value, Set):
        yield from sorted(compute_digest(element).encode() for element in value)
    elif depth < _MAX_DIGEST_DEPTH and id(value) not in ancestor_ids:
        yield b"("
        for child in _get_children(value):
            yield from _iterate_chunks(child, depth + 1, ancestor_ids | {id(value)})
        yield b")"


def _get_children(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, types.FunctionType):
        return _get_function_children(value)
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if hasattr(value, "__array__"):
        return [np.asarray(value)]
    if dataclasses.is_dataclass(value):  # a setting left at its default may be one added later
        fields = (
            field for field in dataclasses.fields(value) if field.metadata.get("digest", True)
        )
        items = ((field, getattr(value, field.name)) for field in fields)
        return [
            type(value),
            *((field.name, item) for field, item in items if item is not field.default),
        ]
    return type(value), getattr(value, "__dict__", None), vars(type(value)).get("__call__")


def _get_function_children(function: types.FunctionType) -> list[Any]:
    """Identify a library's `function` by its name, and the user's by everything it references."""
    code, namespace = function.__code__, function.__globals__
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    if "site-packages" in code.co_filename or str(function.__module__).startswith("bharal."):
        return [function.__name__, cells]
    used_globals = {name: namespace[name] for name in _iterate_names(code) if name in namespace}
    return [code, function.__defaults__, function.__kwdefaults__, cells, used_globals]


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)
