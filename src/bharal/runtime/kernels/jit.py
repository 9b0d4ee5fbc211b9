"""The decorators that compile kernels, and the intrinsics that kernels share."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import cgutils, types
from numba.core.types.containers import BaseNamedTuple
from numba.core.typing.templates import AttributeTemplate
from numba.extending import intrinsic, overload, register_jitable

from bharal.runtime.kernels.cache import KernelCache
from bharal.runtime.kernels.compiler import JitableCompiler, KernelCompiler, require_attributes

# An element of a structured array. Kernels read and write its fields as attributes.
Record = Any

# Makes a narrow or literal integer an int64, so that a callee is not compiled again for it.
to_int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]

# Kernels allocate nothing, so they do without reference counts (`_nrt`), which would otherwise
# cost two atomic operations for every array in every call. Full fastmath would hide NaN.
KERNEL_OPTIONS: dict[str, Any] = {
    "error_model": "numpy",
    "fastmath": {"contract"},
    "no_cfunc_wrapper": True,
    "nogil": True,
    "_nrt": False,
}
JITABLE_OPTIONS = KERNEL_OPTIONS | {"pipeline_class": JitableCompiler}


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a function that Python calls. It releases the GIL, and is cached on disk."""
    compiled = numba.njit(pipeline_class=KernelCompiler, **KERNEL_OPTIONS)(function)
    if not numba.config.DISABLE_JIT:
        require_attributes(compiled, "_cache")
        with suppress(RuntimeError):  # no writable cache directory: every process compiles
            compiled._cache = KernelCache(function)
    return compiled


def jitable[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from kernels. Called from Python, it runs uncompiled."""
    return register_jitable(**JITABLE_OPTIONS)(function)


def inline_jitable[F: Callable[..., Any]](function: F) -> F:
    """As `jitable`, but always inlined by LLVM, so that a loop around it can vectorize."""
    return register_jitable(forceinline=True, **JITABLE_OPTIONS)(function)


def inline_always[F: Callable[..., Any]](function: F) -> F:
    """Inline `function` in Numba's IR. Unlike a `jitable` one, it may return an array view."""
    return numba.njit(inline="always", **KERNEL_OPTIONS)(function)


def jitable_reduction[F: Callable[..., Any]](function: F) -> F:
    """As `jitable`, but sums may be reassociated, so that they can vectorize."""
    options = JITABLE_OPTIONS | {"fastmath": {"contract", "reassoc", "nsz"}}
    return register_jitable(**options)(function)


@intrinsic
def _move_bytes(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, records: Any) -> Any:
        size = context.get_constant(types.intp, source.size)
        cgutils.raw_memmove(builder, *records, size, itemsize=1)
        return context.get_dummy_value()

    return types.void(target, source), generate


def set_item(array: Any, index: int, item: Any) -> None:
    """Set `array[index] = item`. Numba's own assignment copies a record byte by byte."""
    array[index] = item


@overload(set_item, jit_options=JITABLE_OPTIONS, strict=False)
def _compile_set_item(array: Any, index: Any, item: Any) -> Any:
    if isinstance(item, types.Record):
        return lambda array, index, item: _move_bytes(array[index], item)
    return set_item


@jitable
def copy_into(source: Any, target: Any) -> None:
    """Copy `source` to the start of `target`. Slice assignment would allocate."""
    for index in range(len(source)):
        set_item(target, index, source[index])


@jitable_reduction
def compute_dot(a: Any, b: Any) -> float:
    """Return the float64 dot product over the length of `a`, without BLAS."""
    total = 0.0
    for index in range(len(a)):
        total += a[index] * b[index]
    return total


def make_jump_table(cases: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    """Return an intrinsic `call(index, args)` that evaluates `cases[index](*args)` in a kernel.

    The `cases` are `jitable` functions with one return type. Numba can also call through function
    pointers, but cannot then cache the caller on disk.
    """

    @intrinsic
    def call(typing: Any, index: Any, args: Any) -> Any:
        functions = [typing.resolve_value_type(case) for case in cases]
        signatures = [function.get_call_type(typing, tuple(args), {}) for function in functions]

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            arguments = [builder.extract_value(values[1], i) for i in range(len(args))]
            blocks = [builder.append_basic_block() for _ in cases]
            end = builder.append_basic_block()
            table = builder.switch(values[0], blocks[0])
            with builder.goto_block(end):
                result = builder.phi(context.get_value_type(signatures[0].return_type))
            for case_index, block in enumerate(blocks):
                table.add_case(case_index, block)
                builder.position_at_end(block)
                case = context.get_function(functions[case_index], signatures[case_index])
                result.add_incoming(case(builder, arguments), builder.block)
                builder.branch(end)
            builder.position_at_end(end)
            return result

        return signatures[0].return_type(types.intp, args), generate

    return call


require_attributes(types.Type, "key", "mangling_args")


class _Reference(types.Type):
    """A pointer to a named tuple. A member that is a named tuple is read as another pointer."""

    def __init__(self, referent: Any) -> None:
        self.referent = referent
        super().__init__(f"&{referent.instance_class.__name__}")

    @property
    def key(self) -> Any:
        """The value by which Numba compares types."""
        return self.referent

    @property
    def mangling_args(self) -> tuple[str, tuple[Any, ...]]:
        """A short name for this type in symbols."""
        return self.referent.instance_class.__name__, ()


extending.register_model(_Reference)(extending.models.OpaqueModel)
_POINTER = ir.IntType(8).as_pointer()


@extending.infer_getattr
class _MemberTemplate(AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        """Return the type of the member `name`."""
        member = reference.referent[reference.referent.fields.index(name)]
        return _Reference(member) if isinstance(member, BaseNamedTuple) else member


@extending.lower_getattr_generic(_Reference)
def _load_member(context: Any, builder: Any, reference: _Reference, value: Any, name: str) -> Any:
    index = reference.referent.fields.index(name)
    pointer = builder.bitcast(value, context.get_value_type(reference.referent).as_pointer())
    member = cgutils.gep_inbounds(builder, pointer, 0, index)
    if isinstance(reference.referent[index], BaseNamedTuple):
        return builder.bitcast(member, _POINTER)
    return builder.load(member)


@intrinsic
def as_reference(_: Any, named_tuple: Any) -> Any:
    """In a kernel, return a pointer to `named_tuple` that is valid until the kernel returns.

    Numba passes a tuple by value, which costs nine words for each matrix in it at every call.
    """

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, args[0]), _POINTER)

    return _Reference(named_tuple)(named_tuple), generate
