"""Pickling of the user's functions and classes for another process, lazy imports included."""

import annotationlib
import builtins
import io
import pickle
import sys
from compression import zstd
from types import CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any, NoReturn, TypeAliasType

import cloudpickle

_COMPRESSION_LEVEL = 1  # the fastest
_FUNCTION_ATTRIBUTES = (
    "__defaults__ __dict__ __doc__ __kwdefaults__ __module__ __name__ __qualname__".split()
)


def serialize(value: Any) -> bytes:
    """Return `value` as compressed bytes. What cannot be imported is pickled by value."""
    stream = io.BytesIO()
    pickler = _LazyImportPickler(stream)
    pickler.dump(value)
    pickle.dump(pickler.find_used_submodules(), stream)
    return zstd.compress(stream.getbuffer(), _COMPRESSION_LEVEL)


def deserialize(payload: bytes) -> Any:
    """Return the value that `serialize` turned into `payload`."""
    stream = io.BytesIO(zstd.decompress(payload))
    value = pickle.load(stream)
    for submodule_name in pickle.load(stream):
        _declare_lazy_import(submodule_name)
    return value


class _LazyImportPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Resolves the lazy imports among a function's globals, which cloudpickle cannot pickle."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self._module_names: set[str] = set()
        self._code_names: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        """Reduce a lazy import, and record the names that `find_used_submodules` needs."""
        if isinstance(value, LazyImportType):
            try:
                return _return_argument, (value.resolve(),)
            except ImportError as error:  # an optional dependency, which the function may not use
                return _create_failing_import, (error,)
        if isinstance(value, annotationlib.ForwardRef):  # which holds all of its module's globals
            return annotationlib.ForwardRef, (value.__forward_arg__,)
        if isinstance(value, TypeAliasType) and value.__module__ == "__main__":
            return _create_type_alias, (value.__name__, value.__type_params__)
        if isinstance(value, ModuleType):
            self._module_names.add(value.__name__)
        elif isinstance(value, CodeType):
            self._code_names.update(value.co_names)
        elif isinstance(value, FunctionType):
            try:
                return super().reducer_override(value)
            except NameError, ImportError:  # cloudpickle evaluates deferred annotations
                return super().reducer_override(_copy_with_string_annotations(value))
        return super().reducer_override(value)

    def find_used_submodules(self) -> list[str]:
        """Return the submodules that the pickled code may read as attributes of a pickled module.

        `lazy import a.b` binds only `a`, and importing `a` in a worker does not provide `a.b`.
        """
        return [
            name
            for module_name in self._module_names
            for name in (*sys.modules, *sys.lazy_modules)
            if name.startswith(prefix := f"{module_name}.")
            and self._code_names.issuperset(name.removeprefix(prefix).split("."))
        ]


def _copy_with_string_annotations(function: FunctionType) -> FunctionType:
    """Return a copy of `function` whose annotations need no imports to evaluate."""
    copy = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in _FUNCTION_ATTRIBUTES:
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = annotationlib.get_annotations(
        function, format=annotationlib.Format.STRING
    )
    return copy


def _create_type_alias(name: str, type_params: tuple[Any, ...]) -> Any:
    """Return a substitute for a `type` alias of the main script, which a worker cannot import."""
    return TypeAliasType(name, Any, type_params=type_params)


def _return_argument(value: Any) -> Any:
    return value


def _create_failing_import(error: ImportError) -> LazyImportType:
    """Return a lazy import that raises `error` when it is used."""

    def raise_error(*_: Any) -> NoReturn:
        raise error

    return _declare_lazy_import("unavailable", __import__=raise_error)


def _declare_lazy_import(module_name: str, **builtin_overrides: Any) -> LazyImportType:
    """Run `lazy import module_name` with `builtin_overrides`, and return the object it binds."""
    namespace: dict[str, Any] = {"__name__": __name__}
    namespace["__builtins__"] = vars(builtins) | builtin_overrides
    exec(f"lazy import {module_name}", namespace)
    return namespace[module_name.partition(".")[0]]
