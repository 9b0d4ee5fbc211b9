"""The disk cache of compiled kernels.

A cache file's name holds digests of everything that its machine code depends on, and there is no
index. A failed write or a concurrent process can therefore cause a miss, but never a stale hit.
"""

import functools
import hashlib
import importlib.resources
import os
import pickle
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl
from numba.core.serialize import dumps

from bharal.errors import InputError
from bharal.runtime import IMPORT_TIME_NS
from bharal.runtime.atomic_write import write_atomically

# The settings in `numba.config` that change the machine code, other than the CPU and its features.
CODEGEN_SETTINGS = ("BOUNDSCHECK", "DEBUGINFO_DEFAULT", "LOOP_VECTORIZE", "OPT", "SLP_VECTORIZE")

_PACKAGE_NAME = "bharal"
_CHECKSUM_SIZE = hashlib.sha256().digest_size


class KernelCache:
    """One kernel's cache, with the interface that Numba's dispatcher expects of `_cache`.

    Numba's own cache is stamped with the kernel's file alone, so it outlives an edit to a callee.
    It also writes its index before the data file, whose name it reuses.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        """Raise `RuntimeError` if Numba finds no cache directory for `function`."""
        self._function = function
        self._serializer = CompileResultCacheImpl(function)
        self._module_stamp = self._serializer.locator.get_source_stamp()
        self.cache_path = self._serializer.locator.get_cache_path()

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Return the compile result for `signature`, or None if no intact file holds it."""
        target_context.refresh()
        if (stamp := self._compute_stamp()) is None:
            return None
        try:
            content = self._build_path(stamp, signature, target_context.codegen()).read_bytes()
        except OSError:
            return None
        checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
        if hashlib.sha256(payload).digest() != checksum:
            return None
        stored_signature, reduced_result = pickle.loads(payload)
        if stored_signature != signature:  # two named tuple types may have one name
            return None
        return self._serializer.rebuild(target_context, reduced_result)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        """Store `compile_result`. A failed write is ignored: the next process compiles again."""
        stamp = self._compute_stamp()
        if stamp is None or not self._serializer.check_cachable(compile_result):
            return
        payload = dumps((signature, self._serializer.reduce(compile_result)))
        path = self._build_path(stamp, signature, compile_result.codegen)
        temporary_path = path.with_name(f"{path.name}.{secrets.token_hex(6)}")
        with suppress(OSError, InputError):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._delete_stale_files(stamp)
            write_atomically(path, hashlib.sha256(payload).digest() + payload, temporary_path)

    def _compute_stamp(self) -> str | None:
        """Return a digest of the source and the compiler's versions, or None to skip the cache."""
        if (source_digest := get_source_digest()) is None:
            return None
        versions = numba.__version__, llvmlite.__version__, np.__version__
        return _hash_values(source_digest, self._module_stamp, versions)

    def _build_path(self, stamp: str, signature: Any, codegen: Any) -> Path:
        """Return the file for one signature, CPU and set of code generation settings."""
        settings = [getattr(numba.config, name) for name in CODEGEN_SETTINGS]
        closure = dumps([cell.cell_contents for cell in self._function.__closure__ or ()])
        variant = _hash_values(signature, codegen.magic_tuple(), settings, closure)
        return Path(self.cache_path, f"{self._serializer.filename_base}.{stamp}.{variant}.nbc")

    def _delete_stale_files(self, stamp: str) -> None:
        """Delete the cache files of the kernel's module whose names lack `stamp`."""
        module_name = self._serializer.filename_base.partition(".")[0]
        for path in Path(self.cache_path).glob(f"{module_name}.*.py*.nb[ci]*"):
            if stamp not in path.name:
                with suppress(OSError):  # another process deleted it, or another user owns it
                    path.unlink()


def get_source_digest() -> str | None:
    """Return a digest of the package's source, or None if it may not match the imported modules."""
    try:
        source_digest = _hash_package()  # first, so that the check covers an edit during the read
        return None if _is_modified_since_import() else source_digest
    except OSError:  # an upgrade has removed a file
        return None


@functools.cache
def _hash_package() -> str:
    package_hash = hashlib.sha256()
    for file in _iterate_module_files(importlib.resources.files(_PACKAGE_NAME)):
        package_hash.update(b"%b\0%b\0" % (os.fsencode(file.name), file.read_bytes()))
    return package_hash.hexdigest()


def _iterate_module_files(directory: Traversable) -> Iterator[Traversable]:
    """Yield the modules under a directory or in a zip archive, including bytecode-only ones."""
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")):
            if entry.is_file():  # an editor's lock file may be a dangling link
                yield entry
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _iterate_module_files(entry)


def _is_modified_since_import() -> bool:
    """Return whether an imported module's file or zip archive changed after `IMPORT_TIME_NS`."""
    paths = {
        getattr(module.__spec__.loader, "archive", module.__file__)
        for name, module in sys.modules.copy().items()
        if name.startswith(f"{_PACKAGE_NAME}.") and module.__spec__ and module.__file__
    }
    statuses = [os.stat(path) for path in paths]  # noqa: PTH116  (Path objects triple the cost)
    now_ns = time.time_ns()  # a timestamp in the future comes from another clock, not from an edit
    return any(
        IMPORT_TIME_NS <= timestamp_ns <= now_ns
        for status in statuses
        for timestamp_ns in (status.st_mtime_ns, status.st_ctime_ns)
    )


def _hash_values(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
