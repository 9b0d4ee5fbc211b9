"""The formula being annealed: a tree of linked nodes, with their values at 64 rows to a word.

Its pool of nodes starts with a library of small formulas, enumerated for the truth table in order
of size, with one for each distinct function. The nodes of the tree follow.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.bitsets import Words
from bharal.logic.basis import Basis, Opcode, get_arity
from bharal.logic.config import LogicConfig
from bharal.logic.resubstitution import OFF, ON, StepKind, get_inversion_mask
from bharal.logic.truth_table import NO_INDEX, Bits, Int32s
from bharal.runtime.kernels.bit_operations import NO_BITS
from bharal.runtime.kernels.jit import Record, copy_into, jitable, kernel, to_int64
from bharal.runtime.kernels.rng import hash_counter
from bharal.runtime.kernels.selection import Indices

_MAX_LIBRARY_LITERAL_COUNT = 32

# `size` is the number of literals in the node's subtree.
NODE = np.dtype([("code", "i4"), ("size", "i4"), ("parent", "i4"), ("args", "i4", 3)], align=True)
STATUS = np.dtype([(name, np.int64) for name in ("library_size", "root", "node_count")], align=True)


class NodePool(NamedTuple):
    """Nodes and their values. Node 0 is false, node 1 is true, and the leaves come next."""

    nodes: NDArray[np.void]
    values: Words


class FormulaTree(NamedTuple):
    """A formula that can be edited in place."""

    pool: NodePool
    status: Record
    order: Int32s  # the pool's nodes after the library, those in use first
    positions: Int32s  # the inverse permutation of `order`
    stack: Int32s
    leaves: Int32s  # the library's node for each opcode from FALSE on
    replacement: Int32s  # opcodes in prefix order
    has_not: bool

    @classmethod
    def allocate(cls, library: NodePool, capacity: int, has_not: bool) -> FormulaTree:
        """Return an empty tree for `capacity` nodes after those of `library`."""
        nodes = np.concatenate([library.nodes, np.zeros(capacity, NODE)], dtype=NODE)
        pool = NodePool(nodes, np.zeros((len(nodes), library.values.shape[1]), np.uint64))
        pool.values[: len(library.values)] = library.values
        codes = library.nodes["code"] - Opcode.FALSE
        leaves = np.zeros(codes.max() + 1, np.int32)
        leaves[codes[codes >= 0]] = np.flatnonzero(codes >= 0)
        status = np.array([(len(codes), 0, 0)], STATUS)[0]
        order, positions, stack = np.zeros((3, capacity), np.int32)
        replacement = np.zeros(10 * capacity, np.int32)
        return cls(pool, status, order, positions, stack, leaves, replacement, has_not)


def build_library(inputs: Words, all_rows: Words, basis: Basis, config: LogicConfig) -> NodePool:
    """Return the constants, the literals of `inputs`, and as many formulas as `config` allows."""
    word_count = len(all_rows)
    literal_values = np.stack([inputs, ~inputs & all_rows], axis=1).reshape(-1, word_count)
    literals = np.arange(0, len(literal_values), 1 if basis.has_not else 2)
    stop = 2 + len(literals)
    capacity = stop + min(config.library_size, config.library_word_count // word_count)
    pool = NodePool(np.zeros(capacity, NODE), np.zeros((capacity, word_count), np.uint64))
    pool.nodes["code"][:stop] = Opcode.FALSE, Opcode.TRUE, *(Opcode.LEAF + literals)
    pool.nodes["size"][2:stop] = 1
    pool.values[1], pool.values[2:stop] = all_rows, literal_values[literals]
    starts = np.zeros(_MAX_LIBRARY_LITERAL_COUNT + 2, np.intp)
    starts[1:3] = 2, stop
    hashes = np.zeros(2 << capacity.bit_length(), np.uint64)
    stop = _enumerate_formulas(pool, np.array(basis[:5]), starts, hashes, int(config.library_work))
    return NodePool(pool.nodes[:stop], pool.values[:stop])


@kernel
def _enumerate_formulas(
    pool: NodePool, is_allowed: Bits, starts: Indices, hashes: Words, max_work: int
) -> int:
    """Fill `pool` and return its node count. `starts[size]` is the first node of each size."""
    node_count, work = starts[2], 0
    for index in range(node_count):
        _insert_if_new(pool.values[index], hashes)
    for size in range(2, len(starts) - 1):
        for code in range(len(is_allowed)):
            for i in range(2, starts[size] if is_allowed[code] else 0):
                rest_size = size - pool.nodes[i].size
                start = starts[rest_size] if code <= Opcode.XOR else 2
                stop = starts[rest_size + 1] if code <= Opcode.XOR else starts[rest_size]
                for j in range(start if code == Opcode.IF else max(start, i + 1), stop):
                    last_size = rest_size - pool.nodes[j].size
                    for k in range(starts[last_size], starts[last_size + 1] if last_size else 1):
                        node = pool.nodes[node_count]
                        node.code, node.args[0], node.args[1], node.args[2] = code, i, j, k
                        _simulate_node(pool, node_count)
                        node_count += _insert_if_new(pool.values[node_count], hashes)
                        work += 1 + pool.values.shape[1] // 4
                        if node_count == len(pool.nodes) or work > max_work:
                            return node_count
        starts[size + 1] = node_count
    return node_count


@jitable
def _insert_if_new(values: Words, hashes: Words) -> bool:
    key = NO_BITS
    for w in range(len(values)):
        key += hash_counter(values[w], w + 1)
    slot = np.int64(key) & (len(hashes) - 1)
    while hashes[slot] and hashes[slot] != key:
        slot = (slot + 1) & (len(hashes) - 1)
    is_new, hashes[slot] = hashes[slot] != key, key
    return is_new


@jitable
def _simulate_node(pool: NodePool, index: int) -> None:
    """Compute the size and values of the gate at `index` from those of its arguments."""
    node, out = pool.nodes[index], pool.values[index]
    i, j, k = node.args[0], node.args[1], node.args[2]
    a, b = pool.values[i], pool.values[j]
    node.size = pool.nodes[i].size + pool.nodes[j].size
    if node.code > Opcode.XOR:
        node.size += pool.nodes[k].size
        c = pool.values[k]
        for w in range(len(out)):
            choice, majority = a[w] & b[w] | ~a[w] & c[w], a[w] & b[w] | c[w] & (a[w] | b[w])
            out[w] = choice if node.code == Opcode.IF else majority
        return
    and_mask = get_inversion_mask(node.code != Opcode.XOR)  # a | b is (a & b) ^ (a ^ b)
    xor_mask = get_inversion_mask(node.code != Opcode.AND)
    for w in range(len(out)):
        out[w] = (a[w] & b[w] & and_mask) ^ ((a[w] ^ b[w]) & xor_mask)


@jitable
def write_formula(tree: FormulaTree, signal: int, out: Int32s, offset: int) -> int:
    """Write the opcodes of `signal` to `out` from `offset` on, and return the end offset."""
    stack, depth = tree.stack, 1
    stack[0] = signal
    while depth:
        depth -= 1
        node, negation = tree.pool.nodes[stack[depth] >> 1], stack[depth] & 1
        code = to_int64(node.code)
        for side in range(get_arity(code) - 1, -1, -1):
            keeps_sign = side == 0 and (code == Opcode.XOR or code == Opcode.IF)
            stack[depth] = 2 * node.args[side] + (0 if keeps_sign else negation)
            depth += 1
        if negation and code <= Opcode.OR:
            code ^= 1
        elif negation and code >= Opcode.FALSE:
            code = ((code - 1) ^ 1) + 1
        out[offset] = code
        offset += 1
    return offset


@jitable
def load_formula(tree: FormulaTree, codes: Int32s) -> None:
    """Reset `tree` to the opcodes `codes`, in prefix order."""
    for position in range(len(tree.order)):
        tree.order[position] = tree.status.library_size + position
        tree.positions[position] = position
    tree.status.node_count = 0
    tree.status.root = _build_subtree(tree, codes)


@jitable
def _build_subtree(tree: FormulaTree, codes: Int32s) -> int:
    """Allocate nodes for the opcodes `codes`, and return the index of their root."""
    pool, stack, depth = tree.pool, tree.stack, 0
    for position in range(len(codes) - 1, -1, -1):
        index = tree.order[tree.status.node_count]
        tree.status.node_count += 1
        node = pool.nodes[index]
        node.code, node.parent = codes[position], NO_INDEX
        for side in range(get_arity(node.code)):
            depth -= 1
            node.args[side], pool.nodes[stack[depth]].parent = stack[depth], index
        if get_arity(node.code):
            _simulate_node(pool, to_int64(index))
        else:
            leaf = tree.leaves[node.code - Opcode.FALSE]
            node.size = pool.nodes[leaf].size
            copy_into(pool.values[leaf], pool.values[index])
        stack[depth] = index
        depth += 1
    return to_int64(stack[0])


@jitable
def replace_subtree(tree: FormulaTree, old: int, steps: NDArray[np.void]) -> None:
    """Replace the node `old` by the decomposition `steps`, unless that exceeds the capacity."""
    pool, parent, codes, length = tree.pool, tree.pool.nodes[old].parent, tree.replacement, 0
    for index in range(len(steps)):
        kind = steps[index].operation
        if kind == StepKind.SUM or kind == StepKind.PRODUCT:
            codes[length], codes[length + 1] = kind - StepKind.SUM, StepKind.PRODUCT - kind
            length += 2
        elif kind != StepKind.MATCH:
            codes[length] = kind
            length += 1
        length = write_formula(tree, to_int64(steps[index].g), codes, length)
        if StepKind.XOR < kind < StepKind.MATCH:
            length = write_formula(tree, to_int64(steps[index].h), codes, length)
    if tree.status.node_count + length - pool.nodes[old].size >= len(tree.order):
        return
    _free_subtree(tree, old)
    new = _build_subtree(tree, codes[:length])
    pool.nodes[new].parent = parent
    if parent == NO_INDEX:
        tree.status.root = new
    else:
        gate = pool.nodes[parent]
        for side in range(get_arity(gate.code)):
            gate.args[side] = new if gate.args[side] == old else gate.args[side]
    while parent != NO_INDEX:
        _simulate_node(pool, to_int64(parent))
        parent = pool.nodes[parent].parent


@jitable
def _free_subtree(tree: FormulaTree, root: int) -> None:
    stack, depth, status, first = tree.stack, 1, tree.status, tree.status.library_size
    stack[0] = root
    while depth:
        depth -= 1
        index = stack[depth]
        status.node_count -= 1
        last, position = tree.order[status.node_count], tree.positions[index - first]
        tree.order[position], tree.order[status.node_count] = last, index
        tree.positions[last - first], tree.positions[index - first] = position, status.node_count
        node = tree.pool.nodes[index]
        for side in range(get_arity(node.code)):
            stack[depth] = node.args[side]
            depth += 1


@jitable
def compute_care_sets(tree: FormulaTree, target: int, sets: Words) -> None:
    """Set ON and OFF of `sets` to the values of the node `target`, where it is observable."""
    (nodes, values), care, index = tree.pool, sets[ON], target
    copy_into(values[1], care)
    while nodes[index].parent != NO_INDEX:
        gate, side = nodes[nodes[index].parent], 0
        arity = get_arity(gate.code)
        while gate.args[side] != index:
            side += 1
        a, b = values[gate.args[(side + 1) % arity]], values[gate.args[(side + 2) % arity]]
        for w in range(len(care) if gate.code != Opcode.XOR else 0):
            if gate.code <= Opcode.OR:
                care[w] &= a[w] if gate.code == Opcode.AND else ~a[w]
            elif gate.code == Opcode.MAJORITY or side == 0:
                care[w] &= a[w] ^ b[w]
            else:
                care[w] &= b[w] if side == 1 else ~a[w]
        index = to_int64(nodes[index].parent)
    for w in range(len(care)):
        sets[ON, w], sets[OFF, w] = care[w] & values[target, w], care[w] & ~values[target, w]
