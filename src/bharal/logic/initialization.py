"""Exact circuits to start from: built from the truth table, or translated from the user's own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.logic.basis import Basis, Opcode, get_arity, map_formula
from bharal.logic.config import LogicConfig
from bharal.logic.truth_table import Bits, compute_sensitivity, count_by_input
from bharal.models.logic.gates import Netlist

Codes = list[int]  # a formula as opcodes in prefix order

# Returns a weight near 1 for each input, which breaks ties between inputs to split on. If the
# weights are constant, equal functions get equal formulas, which a network can share.
WeightSource = Callable[[], Floats]

_MAX_CODE_COUNT = 100_000  # expanding shared steps and XORs can grow a formula exponentially


class InexpressibleError(Exception):
    """No formula over the basis fits. The message names the functions that the basis gives."""


def build_initial_formula(
    inputs: Bits, output: Bits, basis: Basis, draw_weights: WeightSource, config: LogicConfig
) -> Codes:
    """Return a formula over `basis` that gives `output` on the distinct rows `inputs`."""
    if output.all() or not output.any():
        return [Opcode.TRUE if output.any() else Opcode.FALSE]
    if basis.has_xor and (codes := _solve_parity(inputs, output, draw_weights())):
        return codes
    if basis.has_and and basis.has_or:
        if basis.has_not:
            codes = _build_decision_tree(inputs, output, basis, draw_weights, config)
            return codes if basis.has_xor else _expand_xors(codes)
        return _build_monotone_formula(inputs[output], inputs[~output], draw_weights)
    if basis.has_xor:
        raise InexpressibleError("parities of some inputs")
    if basis.has_not:
        literals = np.stack([inputs, ~inputs], axis=2).reshape(len(inputs), -1)
        for literal in np.flatnonzero((literals == output[:, None]).all(axis=0)):
            return [Opcode.LEAF + int(literal)]
        raise InexpressibleError("one input or its negation")
    identity, code = (True, Opcode.AND) if basis.has_and else (False, Opcode.OR)
    support = np.flatnonzero((inputs[output == identity] == identity).all(axis=0))
    if ((inputs[:, support] == identity).all(axis=1) != (output == identity)).any():
        raise InexpressibleError(f"one {code.name} of some inputs")
    return _join_leaves(code, [*map(_encode_leaf, support)])


def _encode_leaf(index: Any, is_negated: bool = False) -> int:
    return Opcode.LEAF + 2 * int(index) + bool(is_negated)


def _join_leaves(code: Opcode, leaves: Codes) -> Codes:
    return [int(code)] * (len(leaves) - 1) + leaves


def _solve_parity(inputs: Bits, output: Bits, weights: Floats) -> Codes:
    """Return an XOR of `inputs` that equals `output`, by Gaussian elimination; empty if none."""
    pivots: dict[int, tuple[int, int]] = {}  # by leading bit: a vector, and its mask of inputs

    def reduce_column(column: Bits, mask: int) -> tuple[int, int]:
        vector = int.from_bytes(np.packbits(column).tobytes())
        while pivot := pivots.get(vector.bit_length()):
            vector, mask = vector ^ pivot[0], mask ^ pivot[1]
        return vector, mask

    one = inputs.shape[1]  # the index that stands for the constant 1
    for index in [one, *weights.argsort().tolist()]:
        vector, mask = reduce_column(inputs[:, index] if index < one else output | True, 1 << index)
        if vector:
            pivots[vector.bit_length()] = vector, mask
    remainder, mask = reduce_column(output, 0)
    support = [] if remainder else [index for index in range(one) if mask >> index & 1]
    leaves = [_encode_leaf(index, index == support[0] and mask >> one > 0) for index in support]
    return _join_leaves(Opcode.XOR, leaves)


def _build_decision_tree(
    inputs: Bits, output: Bits, basis: Basis, draw_weights: WeightSource, config: LogicConfig
) -> Codes:
    """Split recursively on the input with the most influence on `output`, or the purest split."""
    inputs = np.ascontiguousarray(inputs)
    sensitivity = compute_sensitivity(inputs, output)
    codes: Codes = []
    pending: list[Any] = [np.arange(len(output))]  # opcodes, and arrays of rows still to split
    while pending:
        if isinstance(rows := pending.pop(), int):
            codes.append(rows)
            continue
        high_counts, joint_counts, influences = count_by_input(inputs, output, sensitivity, rows)
        row_count, on_count = len(rows), np.count_nonzero(output[rows])
        variances = high_counts * (row_count - high_counts)
        covariances = joint_counts * row_count - high_counts * on_count
        purities = covariances**2.0 / np.maximum(variances, 1) / row_count
        merits = (influences + config.purity_weight * purities + 0.01) * draw_weights()
        best = int(np.where(variances > 0, merits, -1).argmax())

        is_high = inputs[rows, best]
        high, low = rows[is_high], rows[~is_high]
        positive, negative = _encode_leaf(best), _encode_leaf(best, True)
        # The value of each cofactor if it is constant, and otherwise None.
        high_value = {0: 0, len(high): 1}.get(joint_counts[best])
        low_value = {0: 0, len(low): 1}.get(on_count - joint_counts[best])
        parts: list[Any]
        if high_value is not None and low_value is not None:
            parts = [positive if high_value else negative]
        elif high_value is not None:
            parts = [Opcode.OR, positive, low] if high_value else [Opcode.AND, negative, low]
        elif low_value is not None:
            parts = [Opcode.OR, negative, high] if low_value else [Opcode.AND, positive, high]
        elif influences[best] == row_count:
            parts = [Opcode.XOR, positive, low]
        elif basis.has_if:
            parts = [Opcode.IF, positive, high, low]
        else:
            parts = [Opcode.OR, Opcode.AND, positive, high, Opcode.AND, negative, low]
        pending += reversed(parts)
    return codes


def _expand_xors(codes: Codes) -> Codes:
    """Rewrite the XORs in `codes` with AND and OR. Each doubles its operands: smallest first."""

    def join_operands(operands: list[tuple[Codes, Codes]]) -> tuple[Codes, Codes]:
        while len(operands) > 1:
            (a, not_a), (b, not_b), *rest = sorted(operands, key=lambda pair: len(pair[0]))
            xor = [Opcode.OR, Opcode.AND, *a, *not_b, Opcode.AND, *not_a, *b]
            operands = [(xor, [Opcode.OR, Opcode.AND, *a, *b, Opcode.AND, *not_a, *not_b]), *rest]
        return operands[0]

    stack: list[list[tuple[Codes, Codes]]] = []  # the operands of XORs, each with its negation
    for code in reversed(codes):
        args = [stack.pop() for _ in range(get_arity(code))]
        if code == Opcode.XOR:
            stack.append(args[0] + args[1])
        elif code == Opcode.IF:
            (test, _), (a, not_a), (b, not_b) = map(join_operands, args)
            stack.append([([code, *test, *a, *b], [code, *test, *not_a, *not_b])])
        elif args:
            (a, not_a), (b, not_b) = map(join_operands, args)
            stack.append([([code, *a, *b], [1 - code, *not_a, *not_b])])
        else:
            stack.append([([code], [Opcode.LEAF + ((code - Opcode.LEAF) ^ 1)])])
    return join_operands(stack[0])[0]


def _build_monotone_formula(on_set: Bits, off_set: Bits, draw_weights: WeightSource) -> Codes:
    """Separate the rows `on_set` from `off_set` without negation, as f = (x & f1) | f0."""
    codes: Codes = []
    pending: list[Any] = [(on_set, off_set)]  # opcodes, and pairs of sets still to separate
    while pending:
        if isinstance(task := pending.pop(), int):
            codes.append(task)
            continue
        on_set, off_set = task
        merits = on_set.sum(axis=0) * (~off_set).sum(axis=0) * draw_weights()
        if not merits.any():
            raise InexpressibleError("outputs that never fall when an input rises")
        best = int(merits.argmax())
        high, rest = (on_set[on_set[:, best]], off_set[off_set[:, best]]), on_set[~on_set[:, best]]
        parts = [Opcode.AND, _encode_leaf(best), high] if len(high[1]) else [_encode_leaf(best)]
        pending += reversed([Opcode.OR, *parts, (rest, off_set)] if len(rest) else parts)
    return codes


class _OpcodeTree(NamedTuple):
    code: int
    args: tuple[_OpcodeTree, ...] = ()
    node_count: int = 1


class _DualRail(NamedTuple):
    """A function and its negation. Each is None if the basis cannot express it."""

    positive: _OpcodeTree | None
    negative: _OpcodeTree | None

    def to_codes(self) -> Codes:
        codes, pending = [], [self.positive] if self.positive else []
        while pending:
            codes.append((tree := pending.pop()).code)
            pending += reversed(tree.args)
        return codes

    def __invert__(self) -> _DualRail:
        return _DualRail(self.negative, self.positive)


def translate_to_formulas(netlist: Netlist, basis: Basis) -> list[Codes]:
    """Return each output of `netlist` as a formula, which is empty if `basis` lacks a gate."""
    nodes = _create_leaves(netlist.input_count, basis)
    for name, args in netlist.gates:
        nodes.append(_translate_gate(name, [_get_signal(nodes, arg) for arg in args], basis))
    return [_get_signal(nodes, signal).to_codes() for signal in netlist.outputs]


def translate_netlist(netlist: Netlist, gates: frozenset[str]) -> Netlist | None:
    """Return `netlist` with each gate rewritten in `gates`, or None if one cannot be."""
    basis = Basis.from_gates(gates)
    nodes = _create_leaves(netlist.input_count + len(netlist.gates), basis)
    parts = [
        _translate_gate(name, [_get_signal(nodes, arg) for arg in args], basis).to_codes()
        for name, args in netlist.gates
    ]
    parts += [_get_signal(nodes, signal).to_codes() for signal in netlist.outputs]
    if not all(parts):
        return None
    formulas = [map_formula(codes, gates) for codes in parts]
    steps, outputs = formulas[: len(netlist.gates)], formulas[len(netlist.gates) :]
    return Netlist.from_formulas(netlist.input_count, steps, outputs).sort_by_output()


def _create_leaves(input_count: int, basis: Basis) -> list[_DualRail]:
    nodes = [_DualRail(_OpcodeTree(Opcode.FALSE), _OpcodeTree(Opcode.TRUE))]
    for code in map(_encode_leaf, range(input_count)):
        nodes.append(_DualRail(_OpcodeTree(code), _OpcodeTree(code + 1) if basis.has_not else None))
    return nodes


def _get_signal(nodes: list[_DualRail], signal: int) -> _DualRail:
    return ~nodes[signal >> 1] if signal % 2 else nodes[signal >> 1]


def _translate_gate(name: str, args: list[_DualRail], basis: Basis) -> _DualRail:
    def join(code: Opcode, *operands: _OpcodeTree | None) -> _OpcodeTree | None:
        trees = tuple(filter(None, operands))
        node_count = 1 + sum(tree.node_count for tree in trees)
        is_valid = basis[code] and len(trees) == len(operands) and node_count < _MAX_CODE_COUNT
        return _OpcodeTree(code, trees, node_count) if is_valid else None

    def make_and(x: _DualRail, y: _DualRail) -> _DualRail:
        negative = join(Opcode.OR, x.negative, y.negative)
        return _DualRail(join(Opcode.AND, x.positive, y.positive), negative)

    def make_or(x: _DualRail, y: _DualRail) -> _DualRail:
        return ~make_and(~x, ~y)

    a, b, c = args[0], args[1], args[-1]
    if name == "xnor":
        return ~_translate_gate("xor", args, basis)
    if name == "xor" and basis.has_xor:
        return _DualRail(*(join(Opcode.XOR, a.positive, rail) for rail in b))
    if name == "majority" and basis.has_majority:
        return _DualRail(*(join(Opcode.MAJORITY, *rails) for rails in zip(a, b, c, strict=True)))
    if name == "majority":
        return make_or(make_and(a, b), make_and(c, make_or(a, b)))
    if name in ("xor", "if"):
        high = ~b if name == "xor" else b
        if basis.has_if:
            return _DualRail(*(join(Opcode.IF, a.positive, high[i], c[i]) for i in range(2)))
        return make_or(make_and(a, high), make_and(~a, c))
    result = make_and(a, b) if name in ("and", "nand") else make_or(a, b)
    return ~result if name in ("nand", "nor") else result
