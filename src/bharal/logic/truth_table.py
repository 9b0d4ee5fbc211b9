"""Truth tables, and the sensitivity of an output to each input."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.bitsets import Words
from bharal.data.conversion import as_table
from bharal.data.table import Table
from bharal.errors import InputError
from bharal.models.logic.model import Circuit, convert_to_bits
from bharal.runtime.kernels.bit_operations import NO_BITS
from bharal.runtime.kernels.jit import jitable, kernel
from bharal.runtime.kernels.selection import Indices

Bits = NDArray[np.bool_]
Int32s = NDArray[np.int32]

NO_INDEX = -1


class Specification(NamedTuple):
    """The values that a circuit must give."""

    inputs: Bits  # by row and input
    outputs: Bits  # by output and row
    care: Bits  # by output and row: False for a don't-care

    def iterate_outputs(self) -> Iterator[tuple[Bits, Bits]]:
        """Yield the inputs and the values of each output, without its don't-care rows."""
        for output, care in zip(self.outputs, self.care, strict=True):
            yield self.inputs[care], output[care]


class TruthTable(NamedTuple):
    """The user's validated truth table."""

    source: Table
    output_names: tuple[str, ...]
    is_flat: bool  # whether the outputs were one 1-D column
    bits: Specification

    @classmethod
    def from_columns(cls, inputs: Any, outputs: Any) -> TruthTable:
        """Read `inputs` and `outputs`, which hold 0 and 1. A NaN output is a don't-care."""
        source = as_table(inputs)
        is_flat = not isinstance(outputs, Table | dict) and np.ndim(outputs) == 1
        if is_flat:
            outputs = {str(getattr(outputs, "name", None) or "y"): outputs}
        table = as_table(outputs)
        names = tuple(name if table.named else f"y{i}" for i, name in enumerate(table.columns))
        if table.rows != source.rows or not source.rows:
            raise InputError(
                f"Expected a row of outputs for each of {source.rows} rows, but got {table.rows}."
            )
        input_bits = np.transpose([convert_to_bits(*item) for item in source.columns.items()])
        columns = list(table.columns.values())
        output_bits = [convert_to_bits(*item, True) for item in zip(names, columns, strict=True)]
        bits = Specification(input_bits, np.array(output_bits), ~np.isnan(np.array(columns)))
        return cls(source, names, is_flat, bits)

    @classmethod
    def from_circuit(cls, circuit: Circuit) -> TruthTable:
        """Evaluate `circuit` on every combination of its inputs."""
        features = circuit.schema.features
        rows = np.arange(2 ** len(features))
        inputs = as_table({feature.name: rows >> i & 1 for i, feature in enumerate(features)})
        values = circuit.predict(inputs).reshape(len(rows), -1)
        outputs = dict(zip(circuit.outputs, values.T, strict=True))
        return cls.from_columns(inputs, outputs)._replace(is_flat=circuit.flat)

    def deduplicate(self) -> Specification:
        """Merge the rows with equal inputs. Raise InputError if two differ in an output."""
        inputs, outputs, cares = self.bits
        packed = np.ascontiguousarray(np.packbits(inputs, axis=1))
        keys = packed.view(f"V{packed.shape[1]}").ravel()
        _, first_rows, groups = np.unique(keys, return_index=True, return_inverse=True)
        on_set, off_set = np.zeros((2, len(outputs), len(first_rows)), bool)
        for index, (output, care) in enumerate(zip(outputs, cares, strict=True)):
            on_set[index, groups[output]] = off_set[index, groups[care & ~output]] = True
            if (is_conflict := (on_set[index] & off_set[index])[groups] & care).any():
                in_group = care & (groups == groups[is_conflict.argmax()])
                low, high = sorted([(in_group & output).argmax(), (in_group & ~output).argmax()])
                raise InputError(
                    f"Rows {low} and {high}, counting from 0, contradict each other: they have "
                    f"the same inputs, but differ in {self.output_names[index]!r}."
                )
        is_used = (care := on_set | off_set).any(axis=0)
        return Specification(inputs[first_rows[is_used]], on_set[:, is_used], care[:, is_used])


def compute_sensitivity(inputs: Bits, output: Bits) -> Bits:
    """Return, by row and input, whether flipping that input gives a row with the other `output`."""
    keys = np.random.default_rng(0).integers(0, 2**63, inputs.shape[1], np.uint64)
    is_minority = output if 2 * output.sum() < len(output) else ~output
    slots = np.full(4 << len(output).bit_length(), NO_INDEX, np.int32)
    sensitivity, hashes = np.zeros(inputs.shape, bool), np.empty(len(output), np.uint64)
    _mark_sensitive(np.ascontiguousarray(inputs), is_minority, keys, hashes, slots, sensitivity)
    return sensitivity


def count_essential_inputs(inputs: Bits, output: Bits) -> int:
    """Return how many `inputs` alone change `output` between two rows: a lower bound on size."""
    if output.all() or not output.any():
        return 0
    sensitivity = compute_sensitivity(inputs, output)
    *_, influences = count_by_input(inputs, output, sensitivity, np.arange(len(output)))
    return max(int(np.count_nonzero(influences)), 1)


def count_by_input(inputs: Bits, output: Bits, sensitivity: Bits, rows: Indices) -> Indices:
    """Count the `rows` where each input is 1, where `output` is 1 too, and where it is sensitive.

    The result has those three rows, and a column for each input.
    """
    counts = np.zeros((3, inputs.shape[1]), np.intp)
    _add_counts(np.ascontiguousarray(inputs), output, sensitivity, rows, counts)
    return counts


@kernel
def _mark_sensitive(
    inputs: Bits, is_minority: Bits, keys: Words, hashes: Words, slots: Int32s, sensitivity: Bits
) -> None:
    """Look up each minority row's neighbors by Zobrist hash: the XOR of the `keys` of its ones."""
    for row in range(len(inputs)):
        row_hash = NO_BITS
        for column in range(len(keys)):
            row_hash ^= keys[column] * np.uint64(inputs[row, column])
        hashes[row] = row_hash
        if not is_minority[row]:
            slots[_find_slot(row_hash, hashes, slots)] = row
    for row in range(len(inputs)):
        if is_minority[row]:
            for column in range(len(keys)):
                neighbor = slots[_find_slot(hashes[row] ^ keys[column], hashes, slots)]
                if neighbor != NO_INDEX:
                    sensitivity[row, column] = sensitivity[neighbor, column] = True


@jitable
def _find_slot(row_hash: np.uint64, hashes: Words, slots: Int32s) -> int:
    """Return the slot of the row with `row_hash`, or else the empty slot for it."""
    slot = int(np.int64(row_hash) & (len(slots) - 1))
    while slots[slot] != NO_INDEX and hashes[slots[slot]] != row_hash:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def _add_counts(inputs: Bits, output: Bits, sensitivity: Bits, rows: Indices, out: Indices) -> None:
    for row in rows:
        for column in range(inputs.shape[1]):
            out[0, column] += inputs[row, column]
            out[1, column] += inputs[row, column] & output[row]
            out[2, column] += sensitivity[row, column]
