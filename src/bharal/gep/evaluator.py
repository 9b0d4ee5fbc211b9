"""The compiled evaluator: values and reverse-mode derivatives of a tape of steps.

It runs one step at a time, on blocks of rows that fit in the CPU cache, in float32 or float64.
`columns` always has one input variable per row, and no operator is protected.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bharal.expression.primitives import PRIMITIVES, Op
from bharal.gep.chromosome import CONSTANT, Gene, coding_length, get_column_index
from bharal.gep.primitives import PRIMITIVE_KERNELS, make_compilable
from bharal.runtime.kernels.jit import copy_into, inline_always, jitable, kernel, make_jump_table

FloatArray = NDArray[Any]
Steps = NDArray[np.void]

BLOCK_SIZE = 1024  # rows
ARITY = np.array([PRIMITIVES[op].arity for op in Op], np.int32)
# An operand is the index of an earlier step, or `~c` for column c. A step with a negative `op` is
# a leaf, whose values the caller writes. Adjoints propagate only to steps with `needs_gradient`.
STEP = np.dtype([(name, np.int64) for name in ("op", "left", "right", "needs_gradient")])

_CACHE_LINE_BYTES = 64
_FIRST_DERIVATIVE_INDEX = np.cumsum(ARITY) - ARITY  # by opcode, in the jump table


class Tape(NamedTuple):
    """The steps of an expression, with their values and adjoints on one block of rows."""

    steps: Steps
    values: FloatArray
    adjoints: FloatArray  # the derivative of the last step with respect to each step


def allocate_aligned(row_count: int, length: int, dtype: DTypeLike = np.float32) -> FloatArray:
    """Return `row_count` by `length` zeros, aligned so that no vector load spans cache lines."""
    byte_count = row_count * length * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(row_count, length)


def allocate_tape(size: int, dtype: DTypeLike = np.float32, block_size: int = BLOCK_SIZE) -> Tape:
    """Return a tape for `size` steps and `block_size` rows."""
    padding = _CACHE_LINE_BYTES // np.dtype(dtype).itemsize  # puts steps in different cache sets
    buffer = allocate_aligned(2 * size, block_size + padding, dtype)
    return Tape(np.zeros(size, STEP), buffer[:size], buffer[size:])


def _make_value_loop(op: Op) -> Callable[..., None]:
    compute_value = inline_always(PRIMITIVE_KERNELS[op].value)

    @jitable
    def compute_values(a: FloatArray, b: FloatArray, out: FloatArray) -> None:
        for i in range(len(out)):
            out[i] = compute_value(a[i], b[i])

    return compute_values


def _make_adjoint_loop(derivative: Callable[..., Any]) -> Callable[..., None]:
    compute_derivative = inline_always(make_compilable(derivative))

    @jitable
    def add_adjoints(
        a: FloatArray, b: FloatArray, values: FloatArray, adjoints: FloatArray, out: FloatArray
    ) -> None:
        for i in range(len(out)):
            out[i] += adjoints[i] * compute_derivative(a[i], b[i], values[i])

    return add_adjoints


VALUE_LOOPS = [_make_value_loop(op) for op in Op]
_ADJOINT_LOOPS = [_make_adjoint_loop(rule) for op in Op for rule in PRIMITIVES[op].derivatives]
_apply_primitive, _apply_chain_rule = make_jump_table(VALUE_LOOPS), make_jump_table(_ADJOINT_LOOPS)


@inline_always
def _get_operand(index: int, values: FloatArray, columns: FloatArray, start: int) -> FloatArray:
    return values[index] if index >= 0 else columns[~index][start:]


@jitable
def fill_array(values: FloatArray, number: float) -> None:
    """Set every entry of `values` to `number`."""
    for i in range(len(values)):
        values[i] = number


@jitable
def run_forward_pass(
    steps: Steps, values: FloatArray, columns: FloatArray, start: int, row_count: int
) -> None:
    """Compute the `values` of `steps` on `row_count` rows of data from row `start`."""
    for index in range(len(steps)):
        step = steps[index]
        if step.op >= 0:
            a = _get_operand(step.left, values, columns, start)
            b = _get_operand(step.right, values, columns, start)
            _apply_primitive(step.op, (a, b, values[index][:row_count]))


@jitable
def run_backward_pass(
    tape: Tape, step_count: int, columns: FloatArray, start: int, row_count: int
) -> None:
    """After a forward pass, propagate the adjoint that the caller wrote for the last step."""
    steps, values, adjoints = tape.steps, tape.values, tape.adjoints
    for index in range(step_count - 1):
        if steps[index].needs_gradient:
            fill_array(adjoints[index][:row_count], 0.0)
    for index in range(step_count - 1, -1, -1):
        step = steps[index]
        if step.op >= 0 and step.needs_gradient:
            a = _get_operand(step.left, values, columns, start)
            b = _get_operand(step.right, values, columns, start)
            for side in range(ARITY[step.op]):
                child = step.right if side else step.left
                if child >= 0 and steps[child].needs_gradient:
                    vectors = a, b, values[index], adjoints[index], adjoints[child][:row_count]
                    _apply_chain_rule(_FIRST_DERIVATIVE_INDEX[step.op] + side, vectors)


@jitable
def _record_gene(gene: Gene, tape: Tape, row_count: int) -> int:
    """Write `gene` and its constants to `tape`, last locus first, and return the step count."""
    step_count = coding_length(gene, ARITY)
    child_position = step_count
    for position in range(step_count - 1, -1, -1):
        index = step_count - 1 - position
        symbol, step = gene[position].symbol, tape.steps[index]
        step.op, step.needs_gradient = symbol, symbol == CONSTANT
        if symbol == CONSTANT:
            fill_array(tape.values[index][:row_count], np.float64(gene[position].number))
        elif symbol >= 0:
            child_position -= ARITY[symbol]
            for side in range(ARITY[symbol]):
                argument = gene[child_position + side].symbol
                child_index = step_count - 1 - child_position - side
                step.needs_gradient |= tape.steps[child_index].needs_gradient
                step.right = ~get_column_index(argument) if argument < CONSTANT else child_index
                step.left = step.left if side else step.right
    return step_count


@inline_always
def _evaluate_block(
    steps: Steps, values: FloatArray, columns: FloatArray, start: int, out: FloatArray
) -> None:
    run_forward_pass(steps, values, columns, start, len(out))
    root = ~get_column_index(steps[-1].op) if steps[-1].op < CONSTANT else len(steps) - 1
    copy_into(_get_operand(root, values, columns, start)[: len(out)], out)


@inline_always
def evaluate_gene(gene: Gene, columns: FloatArray, tape: Tape, out: FloatArray) -> None:
    """Write the value of `gene` on each row of data to `out`."""
    steps = tape.steps[: _record_gene(gene, tape, min(BLOCK_SIZE, len(out)))]
    for start in range(0, len(out), BLOCK_SIZE):
        _evaluate_block(steps, tape.values, columns, start, out[start : start + BLOCK_SIZE])


@inline_always
def compute_jacobian(gene: Gene, columns: FloatArray, tape: Tape, jacobian: FloatArray) -> int:
    """Write a row of `jacobian` per constant of `gene`, in Karva order, and return their count."""
    step_count, constant_count = _record_gene(gene, tape, min(BLOCK_SIZE, jacobian.shape[1])), 0
    for start in range(0, jacobian.shape[1], BLOCK_SIZE):
        row_count, constant_count = min(BLOCK_SIZE, jacobian.shape[1] - start), 0
        run_forward_pass(tape.steps[:step_count], tape.values, columns, start, row_count)
        fill_array(tape.adjoints[step_count - 1][:row_count], 1.0)
        run_backward_pass(tape, step_count, columns, start, row_count)
        for index in range(step_count - 1, -1, -1):
            if tape.steps[index].op == CONSTANT:
                copy_into(tape.adjoints[index][:row_count], jacobian[constant_count][start:])
                constant_count += 1
    return constant_count


@kernel
def _evaluate_genes(genes: Gene, columns: FloatArray, tape: Tape, out: FloatArray) -> None:
    for index in range(len(genes)):
        evaluate_gene(genes[index], columns, tape, out[index])


def evaluate(genes: Gene, columns: FloatArray) -> FloatArray:
    """Return the values of `genes` on `columns` (variables by rows), in the dtype of `columns`."""
    out = np.empty((len(genes), columns.shape[1]), columns.dtype)
    tape = allocate_tape(genes.shape[1], columns.dtype)
    _evaluate_genes(np.ascontiguousarray(genes), np.ascontiguousarray(columns), tape, out)
    return out


@kernel
def _evaluate_genes_strictly(genes: Gene, columns: FloatArray, tape: Tape, out: FloatArray) -> None:
    for index in range(len(genes)):
        for start in range(0, out.shape[1], BLOCK_SIZE):
            block = out[index][start : start + BLOCK_SIZE]
            step_count = _record_gene(genes[index], tape, len(block))
            _evaluate_block(tape.steps[:step_count], tape.values, columns, start, block)
            for step in range(step_count - 1):
                for i in range(len(block) if tape.steps[step].op >= 0 else 0):
                    block[i] += 0 * tape.values[step, i]


def evaluate_strictly(genes: Gene, columns: FloatArray) -> FloatArray:
    """Return the float64 values of `genes`, with NaN where any node is not finite, as 1/(1/0)."""
    out = np.empty((len(genes), columns.shape[1]))
    tape = allocate_tape(genes.shape[1], np.float64, min(BLOCK_SIZE, out.shape[1]))
    _evaluate_genes_strictly(genes, columns, tape, out)
    return out
