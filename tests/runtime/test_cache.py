"""Compiled kernels never outlive their source, and a faulty cache only costs time."""

import contextlib
import io
import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numba
import pytest

import bharal
from bharal.runtime.kernels import cache
from bharal.runtime.kernels.jit import kernel

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

CALLER_SOURCE = """
from bharal.callee import get_value
from bharal.runtime.kernels.jit import kernel

@kernel
def get_answer():
    return get_value()
"""
CALLEE_SOURCE = """
from bharal.runtime.kernels.jit import jitable

@jitable
def get_value():
    return {value}
"""
PRINT_ANSWER = """
from bharal.caller import get_answer
print(get_answer(), len(get_answer.stats.cache_hits))
"""


@pytest.fixture
def package_directory(tmp_path):
    """A copy of the runtime, with a kernel whose callee is in another file and returns 1."""
    source_directory, directory = Path(bharal.__file__).parent, tmp_path / "source/bharal"
    ignore_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(source_directory / "runtime", directory / "runtime", ignore=ignore_bytecode)
    for file_name in ("__init__.py", "errors.py"):
        shutil.copy(source_directory / file_name, directory)
    (directory / "caller.py").write_text(CALLER_SOURCE)
    write_callee(directory, 1)
    return directory


def write_callee(package_directory, value):
    (package_directory / "callee.py").write_text(CALLEE_SOURCE.format(value=value))


def execute_script(script, import_path, environment):
    """Return the output of `script`, which imports the package again from `import_path`."""
    os.chdir(import_path.parent)
    os.environ.update(environment)
    numba.config.reload_config()
    sys.path.insert(0, str(import_path))
    sys.dont_write_bytecode = True
    for name in [name for name in sys.modules if name.partition(".")[0] == "bharal"]:
        del sys.modules[name]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        exec(script, {})
    return output.getvalue()


def run_script(script, import_path, **environment):
    """Call `execute_script` in a forked process, which saves the 2 s that Numba takes to start."""
    numba.njit(double_value)(1)  # initializes the compiler before the fork
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as executor:
        return executor.submit(execute_script, script, import_path, environment).result()


def run_kernel(import_path, setup_code=""):
    """Return the kernel's result and its number of cache hits in a new process."""
    cache_directory = str(import_path.parent / "cache")
    environment = {"NUMBA_CACHE_DIR": cache_directory, "XDG_CACHE_HOME": cache_directory}
    output = run_script(setup_code + PRINT_ANSWER, import_path, **environment)
    return tuple(map(int, output.split()))


def test_failed_write_after_callee_edit_leaves_no_stale_code(package_directory, tmp_path):
    import_path = package_directory.parent
    assert run_kernel(import_path) == (1, 0)
    write_callee(package_directory, 2)
    # Numba's index file would fit in 2,000 bytes, but the machine code does not.
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    assert run_kernel(import_path, limit_file_size) == (2, 0)
    assert [run_kernel(import_path), run_kernel(import_path)] == [(2, 0), (2, 1)]
    assert len(list(tmp_path.glob("cache/*/*"))) == 1


def test_cache_follows_source_in_zip_archive(package_directory, tmp_path):
    def build_archive():
        return Path(shutil.make_archive(tmp_path / "library", "zip", package_directory.parent))

    assert [run_kernel(build_archive()), run_kernel(build_archive())] == [(1, 0), (1, 1)]
    write_callee(package_directory, 2)
    assert run_kernel(build_archive()) == (2, 0)


def test_code_imported_before_edit_is_not_cached_as_edited_source(package_directory):
    edit_after_import = f"""
import pathlib, bharal.callee
pathlib.Path(bharal.callee.__file__).write_text({CALLEE_SOURCE.format(value=2)!r})
"""
    assert run_kernel(package_directory.parent, edit_after_import) == (1, 0)
    assert run_kernel(package_directory.parent) == (2, 0)


def test_code_imported_after_edit_does_not_load_earlier_kernel(package_directory):
    edit_before_import = f"""
import pathlib, bharal.runtime.kernels.cache
bharal.runtime.kernels.cache.get_source_digest()
pathlib.Path("source/bharal/callee.py").write_text({CALLEE_SOURCE.format(value=2)!r})
"""
    assert run_kernel(package_directory.parent) == (1, 0)
    assert run_kernel(package_directory.parent, edit_before_import) == (2, 0)


def double_value(x):
    return 2 * x


def get_item(array, index):
    return array[index]


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "get_source_digest", lambda: "first")
    return tmp_path


def count_cache_hits(argument=21):
    """Call a new dispatcher of `double_value`, as another process would."""
    dispatcher = kernel(double_value)
    assert dispatcher(argument) == 2 * argument
    return len(dispatcher.stats.cache_hits)


@pytest.mark.parametrize(
    "corrupt",
    [lambda _: b"", lambda content: content[:-100], lambda content: content[:-100] + bytes(100)],
    ids=["empty", "truncated", "overwritten"],
)
def test_corrupt_cache_file_is_replaced(cache_directory, corrupt):
    count_cache_hits()
    [path] = cache_directory.rglob("*.nbc")
    path.write_bytes(corrupt(path.read_bytes()))
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]


def test_unwritable_cache_file_is_ignored(cache_directory):
    count_cache_hits()
    [path] = cache_directory.rglob("*.nbc")
    path.unlink()
    path.mkdir()  # which not even root can write to
    assert count_cache_hits() == 0


def test_each_cpu_has_its_own_cache_file(cache_directory, monkeypatch):
    assert count_cache_hits() == 0
    codegen_type = type(kernel(double_value).targetctx.codegen())
    with monkeypatch.context() as patch:
        patch.setattr(codegen_type, "magic_tuple", lambda _: ("triple", "other-cpu", "+sse2"))
        assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    assert count_cache_hits() == 1


def test_kernel_without_bounds_checks_is_not_loaded_when_checks_are_on(cache_directory):
    script = f"""
import runpy, numpy
namespace = runpy.run_path({__file__!r})
try:
    print(namespace["kernel"](namespace["get_item"])(numpy.zeros(2)[:1], 1))
except IndexError:
    print("IndexError")
"""
    import_path = Path(bharal.__file__).parents[1]
    environment = {"NUMBA_CACHE_DIR": str(cache_directory)}
    outputs = [
        run_script(script, import_path, NUMBA_BOUNDSCHECK=flag, **environment).strip()
        for flag in "01"
    ]
    assert outputs == ["0.0", "IndexError"]
    assert len(list(cache_directory.rglob("*.nbc"))) == 2


def test_concurrent_writers_keep_their_own_signatures(cache_directory, monkeypatch):
    write_atomically = cache.write_atomically

    def write_after_other_writer(*arguments):
        monkeypatch.setattr(cache, "write_atomically", write_atomically)
        assert count_cache_hits(0.25) == 0
        write_atomically(*arguments)

    monkeypatch.setattr(cache, "write_atomically", write_after_other_writer)
    assert count_cache_hits(21) == 0
    assert [count_cache_hits(21), count_cache_hits(0.25)] == [1, 1]


def test_closures_of_one_function_are_cached_separately(cache_directory):
    def create_kernel(offset):
        return kernel(lambda x: x + offset)

    assert [create_kernel(offset)(0) for offset in (1, 2, 1)] == [1, 2, 1]


def test_saving_deletes_only_stale_files_of_same_module(cache_directory, monkeypatch):
    count_cache_hits()
    [stale_path] = cache_directory.rglob("*.nbc")
    stale_path.with_name(f"{stale_path.name}.0123").touch()  # left by a killed process
    stale_path.with_name("test_cache.removed_kernel-9.py311.nbi").touch()
    unrelated_names = {"other_module.function-9.py315.1.nbc", "test_cache.cpython-315.pyc"}
    for name in unrelated_names:
        stale_path.with_name(name).touch()
    monkeypatch.setattr(cache, "get_source_digest", lambda: "second")
    assert count_cache_hits() == 0
    names = {path.name for path in stale_path.parent.iterdir()}
    assert unrelated_names < names
    assert len(names) == 3
    assert stale_path.name not in names
