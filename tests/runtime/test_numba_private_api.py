"""Each undocumented name of Numba and llvmlite that bharal uses. Run this before raising the
upper bounds in pyproject.toml."""

import ast
import inspect
import pkgutil
import runpy
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import numba
import numpy as np
import pytest
from numba.core import event
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompilerBase

import bharal
from bharal.runtime.kernels import cache, compiler, jit
from bharal.runtime.kernels.jit import as_reference, jitable, kernel

# By module: each imported name, with the attributes that are read from it or overridden.
PRIVATE_NAMES = {
    "numba.core": {
        "cgutils": "alloca_once_value gep_inbounds raw_memmove",
        "event": "Listener.on_start Listener.on_end install_listener",
        "types": "Record Type.key Type.mangling_args",
    },
    "numba.core.caching": {
        "CompileResultCacheImpl": "check_cachable filename_base locator rebuild reduce"
    },
    "numba.core.codegen": {
        "JITCodeLibrary": "_finalized _optimize_final_module add_llvm_module codegen finalize "
        "enable_object_caching get_pointer_to_function"
    },
    "numba.core.compiler": {
        "CompilerBase": "compile_extra define_pipelines",
        "DefaultPassBuilder": "define_nopython_pipeline",
    },
    "numba.core.serialize": {"dumps": ""},
    "numba.core.types.containers": {"BaseNamedTuple": ""},
    "numba.core.typing.templates": {"AttributeTemplate": "resolve"},
}
QUALIFIED_NAMES = [
    f"{module_name}.{name}.{attribute}".rstrip(".")
    for module_name, attributes_by_name in PRIVATE_NAMES.items()
    for name, attributes in attributes_by_name.items()
    for attribute in attributes.split(" ")
]


class Arrays(NamedTuple):
    values: np.ndarray


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "get_source_digest", lambda: "digest")


def compile_kernel():
    """Compile and call a new kernel that passes a reference to a new callee."""

    @jitable
    def get_first_value(arrays):
        return arrays.values[0]

    dispatcher = kernel(lambda arrays: get_first_value(as_reference(arrays)))
    assert dispatcher(Arrays(np.array([7.0]))) == 7
    return dispatcher


def increment_value(x):
    return x + 1


def test_every_import_from_numba_core_is_listed():
    imported_names = {
        (node.module, alias.name)
        for path in Path(bharal.__file__).parent.rglob("*.py")
        if "numba.core" in (source := path.read_text(encoding="utf-8"))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("numba.core")
        for alias in node.names
    }
    assert imported_names == {
        (module_name, name) for module_name, names in PRIVATE_NAMES.items() for name in names
    }


@pytest.mark.parametrize(
    "name", [*QUALIFIED_NAMES, *(f"numba.core.config.{name}" for name in cache.CODEGEN_SETTINGS)]
)
def test_name_exists(name):
    pkgutil.resolve_name(name)  # raises ImportError or AttributeError


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (compiler._Library, "add_llvm_module"),
        (compiler._JitableLibrary, "finalize"),
        (compiler._JitableLibrary, "get_pointer_to_function"),
        (compiler._JitableLibrary, "codegen"),
        (compiler._KernelLibrary, "finalize"),
        (compiler._KernelLibrary, "_optimize_final_module"),
        (compiler.JitableCompiler, "compile_extra"),
        (compiler.JitableCompiler, "define_pipelines"),
        (compiler.KernelCompiler, "compile_extra"),
        (jit._Reference, "key"),
        (jit._Reference, "mangling_args"),
        (jit._MemberTemplate, "generic_resolve"),
        (cache.KernelCache, "load_overload"),
        (cache.KernelCache, "save_overload"),
    ],
)
def test_numba_calls_override(owner, name, monkeypatch):
    override, calls = vars(owner)[name], []
    is_property = isinstance(override, property)

    def record_call(*arguments):
        calls.append(arguments)
        return (override.fget if is_property else override)(*arguments)

    monkeypatch.setattr(owner, name, property(record_call) if is_property else record_call)
    compile_kernel()
    assert calls


def test_kernel_library_links_unoptimized_callees():
    [compile_result] = compile_kernel().overloads.values()
    library = compile_result.library
    assert type(library) is compiler._KernelLibrary
    assert compiler._JitableLibrary in map(type, library._linking_libraries)
    assert library._finalized
    assert isinstance(library._final_module, llvm.ModuleRef)
    assert isinstance(library._codegen._tm, llvm.TargetMachine)
    assert library._codegen._data_layout == library._final_module.data_layout
    linkages = {function.linkage for function in library._final_module.functions}
    assert llvm.Linkage.linkonce_odr not in linkages


def test_llvm_tuning_options_are_properties():
    for name in ("loop_vectorization", "loop_unrolling"):
        assert isinstance(inspect.getattr_static(llvm.PipelineTuningOptions, name), property)


def test_jit_options_disable_reference_counts_and_c_wrapper():
    dispatcher = kernel(lambda array: array[0])
    dispatcher(np.ones(1))
    [llvm_source] = dispatcher.inspect_llvm().values()
    assert "NRT_" not in llvm_source
    assert "@cfunc." not in llvm_source


def test_dispatcher_loads_kernel_from_assigned_cache():
    assert isinstance(numba.njit(increment_value)._cache, NullCache)
    first, second = kernel(increment_value), kernel(increment_value)
    assert (first(1), second(1)) == (2, 2)
    assert (len(first.stats.cache_hits), len(second.stats.cache_hits)) == (0, 1)
    [path] = Path(second.stats.cache_path).iterdir()
    assert path.match("test_numba_private_api.increment_value-*.py*.nbc")


def test_magic_tuple_identifies_cpu():
    triple, cpu_name, features = kernel(increment_value).targetctx.codegen().magic_tuple()
    assert triple == llvm.get_process_triple()
    assert cpu_name == (numba.config.CPU_NAME or llvm.get_host_cpu_name())
    assert isinstance(features, str)


def test_compile_event_fires_only_on_cache_miss_and_lock_event_on_every_load():
    for expected_miss_count in (1, 0):
        dispatcher = kernel(increment_value)
        with (
            event.install_recorder("numba:compile") as compile_events,
            event.install_recorder("numba:compiler_lock") as lock_events,
        ):
            dispatcher(1)
        dispatchers = [
            item.data["dispatcher"] for _, item in compile_events.buffer if item.is_start
        ]
        assert dispatchers.count(dispatcher) == expected_miss_count
        assert lock_events.buffer


@pytest.mark.parametrize(
    ("module", "owner", "name"),
    [
        (compiler, JITCodeLibrary, "_optimize_final_module"),
        (compiler, JITCodeLibrary, "add_llvm_module"),
        (compiler, JITCodeLibrary, "_finalized"),
        (compiler, CompilerBase, "compile_extra"),
        (jit, numba.types.Type, "mangling_args"),
    ],
)
def test_missing_overridden_name_fails_at_import(module, owner, name, monkeypatch):
    for base in owner.__mro__:
        if name in vars(base):
            monkeypatch.delattr(base, name)
    with pytest.raises(ImportError, match=f"does not support Numba .* lacks {name}"):
        runpy.run_path(module.__file__)


def test_missing_cache_attribute_fails_at_kernel_definition(monkeypatch):
    monkeypatch.setattr(jit.numba, "njit", lambda **_: lambda function: function)
    with pytest.raises(ImportError, match="lacks _cache"):
        kernel(increment_value)


def test_missing_compiler_pass_fails_at_compilation(monkeypatch):
    monkeypatch.setattr(compiler, "_UNUSED_PASSES", {"RenamedPass"})
    with pytest.raises(ImportError, match="lacks RenamedPass"):
        kernel(increment_value)(1)
