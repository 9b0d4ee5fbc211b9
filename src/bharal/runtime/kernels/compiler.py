"""A Numba pipeline that compiles a kernel and all its callees as one LLVM module.

Numba optimizes and emits each function, and then does both again inside every caller, which
dominates the first run. This pipeline overrides private names of Numba. That would have no effect
if Numba dropped one, so each is checked at run time.
"""

import gc
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase, DefaultPassBuilder


def require_names(owner_name: str, actual_names: Collection[str], expected: Iterable[str]) -> None:
    """Raise `ImportError` unless `actual_names` includes every name in `expected`."""
    if missing_names := sorted(name for name in expected if name not in actual_names):
        raise ImportError(
            f"bharal does not support Numba {numba.__version__}: {owner_name} lacks "
            f"{', '.join(missing_names)}. Reinstall bharal to get the Numba version it requires."
        )


def require_attributes(owner: object, *names: str) -> None:
    """Raise `ImportError` unless the Numba class or instance `owner` has each attribute."""
    owner_type = owner if isinstance(owner, type) else type(owner)
    require_names(owner_type.__name__, dir(owner), names)


require_attributes(JITCodeLibrary, "_finalized", "_optimize_final_module", "add_llvm_module")
require_attributes(JITCodeLibrary, "codegen", "finalize", "get_pointer_to_function")
require_attributes(CompilerBase, "compile_extra", "define_pipelines")

# Numba's passes for what no kernel has: `with`, closures, array expressions and reference counts.
_UNUSED_PASSES = {"WithLifting", "InlineClosureLikes", "NopythonRewrites", "IRLegalization"}


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable garbage collection in the block, where Numba keeps most objects it creates."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Library(JITCodeLibrary):  # type: ignore[misc]
    """LLVM code that is optimized only after linking."""

    def add_llvm_module(self, module: Any) -> None:
        """Link `module` in, or adopt it if it is the first."""
        module.data_layout = self._codegen._data_layout
        if any(True for _ in self._final_module.functions):  # type: ignore[has-type]
            self._final_module.link_in(module)  # type: ignore[has-type]
        else:
            self._final_module = module


class _JitableLibrary(_Library):
    """The unoptimized LLVM code of a function that only kernels call."""

    def finalize(self) -> None:
        """Defer optimization and code generation to the calling kernel."""
        self._finalized = True

    def get_pointer_to_function(self, _: str) -> int:
        """Return a null pointer, since this library has no machine code."""
        self.finalize()
        return 0

    @property
    def codegen(self) -> Any:
        """The code generator, or a stub once finalized, since there is no environment to set."""
        return SimpleNamespace(set_env=lambda *_: None) if self._finalized else self._codegen


class _KernelLibrary(_Library):
    """A kernel with all its callees."""

    def finalize(self) -> None:
        """Link each callee after all its callers, since LLVM links only referenced symbols."""
        order: dict[Any, None] = {}

        def visit(libraries: list[Any]) -> None:
            for library in libraries:
                if library not in order:
                    visit(
                        library._linking_libraries if isinstance(library, _JitableLibrary) else []
                    )
                    order[library] = None

        visit(self._linking_libraries)  # type: ignore[has-type]
        self._linking_libraries = [*reversed(order)]
        super().finalize()

    def _optimize_final_module(self) -> None:
        """Run one pass where Numba runs two. Unrolling would double the code for no gain."""
        options = llvm.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization, options.loop_unrolling = True, False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)
        # A callee's name has a serial number, which another process may reuse for another callee.
        for function in self._final_module.functions:
            if function.linkage == llvm.Linkage.linkonce_odr:
                function.linkage = llvm.Linkage.internal


class JitableCompiler(CompilerBase):  # type: ignore[misc]
    """Compiles a function that only kernels call."""

    library = _JitableLibrary

    def define_pipelines(self) -> list[Any]:
        """Return Numba's nopython pipeline without `_UNUSED_PASSES`."""
        pipeline = DefaultPassBuilder.define_nopython_pipeline(self.state)
        pass_names = [compiler_pass.__name__ for compiler_pass, _ in pipeline.passes]
        require_names("the nopython pipeline", pass_names, _UNUSED_PASSES)
        pipeline.passes = [row for row in pipeline.passes if row[0].__name__ not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: Any) -> Any:
        """Compile `function` into an instance of `library`."""
        require_names("the compiler's state", self.state, ["library"])
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class KernelCompiler(JitableCompiler):
    """Compiles a function that Python calls."""

    library = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        """Compile `function` with its callees, while garbage collection is paused."""
        with pause_garbage_collection():
            return super().compile_extra(function)
