"""int64 arguments for the user's functions that raise an error where NumPy would wrap around.

NumPy reports no overflow in array arithmetic or in scalar powers. These subclasses repeat each
operation that can overflow in float64, and pass the check on to their int64 results.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from bharal.errors import InputError

_INT64_LIMIT = 2.0**63
_MAX_EXPECTED_DEGREE = 12  # of a polynomial in one variable
_OVERFLOWING_UFUNCS = {np.add, np.subtract, np.multiply, np.square, np.power, np.matmul, np.vecdot}
_OVERFLOWING_FUNCTIONS = {np.dot, np.vdot, np.inner, np.outer, np.polyval, np.einsum, np.convolve}


def can_overflow(magnitude: float, size: int) -> bool:
    """Return whether a power or the product of `size` integers up to `magnitude` exceeds int64."""
    return bool(max(size, _MAX_EXPECTED_DEGREE) * np.log2(max(magnitude, 1.0)) >= 63)


class CheckedArray(np.ndarray):
    """An int64 array whose arithmetic raises `InputError` on overflow."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        operands = [_remove_check(operand) for operand in inputs]
        function, outputs = getattr(ufunc, method), options.pop("out", None)
        if "where" in options:
            options["where"] = _remove_check(options["where"])
        if method == "at":
            return function(*operands, **options)
        if ufunc in _OVERFLOWING_UFUNCS and method != "reduceat":
            result = function(*operands, **options)
            _require_no_overflow(result, function, operands, options)
            if outputs is None:
                return _add_check(result)
        if outputs is None:
            return _add_check(function(*operands, **options))
        function(*operands, out=tuple(map(_remove_check, outputs)), **options)
        return outputs[0] if len(outputs) == 1 else outputs

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in _OVERFLOWING_FUNCTIONS or "out" in kwargs:
            return _add_check(super().__array_function__(function, types, args, kwargs))
        operands = [_remove_check(operand) for operand in args]
        result = super().__array_function__(function, types, tuple(operands), kwargs)
        _require_no_overflow(result, function, operands, kwargs)
        return _add_check(result)

    def __getitem__(self, index: Any) -> Any:
        return _add_check(super().__getitem__(index))

    def __repr__(self) -> str:
        return repr(self.view(np.ndarray))

    def dot(self, other: Any, out: Any = None) -> Any:
        """Return `np.dot(self, other)`. The inherited method bypasses both override protocols."""
        return np.dot(self, other) if out is None else np.dot(self, other, out=out)


class CheckedInteger(np.int64):
    """An int64 scalar whose arithmetic raises `InputError` on overflow."""

    def __repr__(self) -> str:
        return repr(np.int64(int(self)))


def _define_operator(name: str, function: Callable[..., Any], can_wrap: bool) -> None:
    def apply(*inputs: Any) -> Any:
        if any(isinstance(operand, np.ndarray) for operand in inputs):
            return function(*(np.asarray(operand).view(CheckedArray) for operand in inputs))
        operands = [_remove_check(operand) for operand in inputs]
        if can_wrap and all(isinstance(operand, int | np.integer) for operand in operands):
            _require_int64_range(function(*map(np.float64, operands)))
        return _add_check(function(*operands))

    setattr(CheckedInteger, f"__{name}__", lambda *inputs: apply(*inputs))
    setattr(CheckedInteger, f"__r{name}__", lambda self, other: apply(other, self))


for _name in ("add", "sub", "mul", "pow", "floordiv", "mod", "neg", "abs"):
    _define_operator(_name, getattr(operator, _name), _name in ("add", "sub", "mul", "pow"))


def _add_check(value: Any) -> Any:
    if type(value) is np.int64:
        return CheckedInteger(value)
    if type(value) is np.ndarray and value.dtype == np.int64:
        return value.view(CheckedArray)
    return value


def _remove_check(value: Any) -> Any:
    if type(value) is CheckedArray:
        return value.view(np.ndarray)
    return np.int64(int(value)) if type(value) is CheckedInteger else value


def _require_no_overflow(
    result: Any, function: Callable[..., Any], operands: list[Any], options: dict[str, Any]
) -> None:
    """Repeat the call in float64 if `result` is int64."""
    if isinstance(result, np.ndarray | np.generic) and result.dtype == np.int64:
        floats = [
            operand if isinstance(operand, str) else np.asarray(operand, np.float64)
            for operand in operands
        ]
        options = {name: value for name, value in options.items() if name != "dtype"}
        with np.errstate(all="ignore"):
            _require_int64_range(np.abs(function(*floats, **options)).max(initial=0.0))


def _require_int64_range(estimate: float) -> None:
    if abs(estimate) >= _INT64_LIMIT:
        raise InputError(
            f"Integer overflow in the objective or a constraint: an int64 result of magnitude "
            f"{abs(estimate):.3g} exceeds 2**63. Convert the candidate first, with "
            "x.astype(float), or with x.tolist() for exact Python integers."
        )
