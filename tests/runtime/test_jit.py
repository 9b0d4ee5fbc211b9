import numpy as np
import pytest

from bharal.gep.primitives import make_compilable
from bharal.runtime.kernels.jit import copy_into, inline_always, kernel


def test_kernel_runs_without_a_cache_directory():
    # With no source file Numba finds no cache directory, just as when none is writable.
    exec("def double(x):\n    return 2 * x", namespace := {})
    compiled = kernel(namespace["double"])
    assert compiled(21) == 42
    assert compiled.stats.cache_path is None


def test_copy_into_copies_every_byte():
    def copy(source, target):
        copy_into(source, target)

    compiled = kernel(copy)
    for dtype in (np.dtype("i8, (3,)f8, i1"), np.dtype(float)):
        source = np.frombuffer(bytearray(range(3 * dtype.itemsize)), dtype)
        target = np.zeros(4, dtype)
        compiled(source, target)
        assert target.tobytes() == source.tobytes() + bytes(dtype.itemsize)


def test_function_without_vectorized_form_falls_back_to_numpy():
    derivative = inline_always(make_compilable(lambda a, b, v: np.cosh(a)))
    assert derivative(1.0, 0.0, 0.0) == pytest.approx(np.cosh(1.0))
