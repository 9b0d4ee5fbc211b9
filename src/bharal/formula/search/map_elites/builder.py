"""Editing a program. Nodes are only ever appended, and the constructors simplify as they go.

A term is a monomial leaf, or a leaf times some factors. A factor is a function call, a sum, or a
power of either. Nodes are passed and returned as indices into `ProgramBuilder.nodes`.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.inference import program
from bharal.inference.program import ADD, EXP, EXPONENT, LEAF, MUL, NO_INDEX, POW, Program
from bharal.runtime.kernels.jit import Record, jitable, set_item, to_int64

# Plain integers, so that passing one compiles no second version of the callee.
FIXED, FREE = to_int64(program.ParameterRole.FIXED), to_int64(program.ParameterRole.FREE)
EVOLVED = to_int64(program.NodeOrigin.EVOLVED)

_CAPACITY_FACTOR = 8  # program lengths: for a parent, a mate, new nodes, and the rebuilt program


class ProgramBuilder(NamedTuple):
    """An append-only node buffer. Once it is full, the last node is overwritten and edits fail."""

    nodes: Program
    node_count: NDArray[np.int64]  # one element
    index_map: NDArray[np.int64]  # scratch: each node's new index, while a program is copied


def allocate_builder(max_node_count: int) -> ProgramBuilder:
    """Return an empty builder for programs of up to `max_node_count` nodes."""
    nodes = np.zeros(_CAPACITY_FACTOR * max_node_count, program.NODE)
    return ProgramBuilder(nodes, np.zeros(1, np.int64), np.zeros(len(nodes), np.int64))


@jitable
def copy_node(builder: ProgramBuilder, node: Record) -> int:
    """Append a copy of the record `node`."""
    index = min(builder.node_count[0], len(builder.nodes) - 1)
    set_item(builder.nodes, index, node)
    builder.node_count[0] = index + 1
    return index


@jitable
def make_call(builder: ProgramBuilder, op: int, left: int, right: int) -> int:
    """Append `op(left, right)` without simplifying. A unary `op` takes its operand twice."""
    index = copy_node(builder, builder.nodes[0])
    node = builder.nodes[index]
    program.clear_node(node)
    node.op, node.left, node.right, node.is_new = op, left, right, True
    return index


@jitable
def make_constant(builder: ProgramBuilder, value: float) -> int:
    """Append a free parameter whose initial value is `value`."""
    index = make_call(builder, LEAF, 0, 0)
    builder.nodes[index].values[0], builder.nodes[index].roles[0] = value, FREE
    return index


@jitable
def make_fixed(builder: ProgramBuilder, value: float) -> int:
    """Append the number `value`, which is not fitted."""
    index = make_constant(builder, value)
    builder.nodes[index].roles[0] = FIXED
    return index


@jitable
def make_variable(builder: ProgramBuilder, column: int) -> int:
    """Append input `column`, with a free coefficient of 1."""
    index = make_constant(builder, 1.0)
    multiply_leaf(builder.nodes[index], column, 1.0, FIXED)
    return index


@jitable
def multiply_leaf(leaf: Record, column: int, exponent: float, role: int) -> bool:
    """Multiply `leaf` by input `column` to the power `exponent`. Return False if it is full."""
    for slot in range(1, leaf.slot_count):
        if leaf.inputs[slot] == column:
            leaf.values[slot] += exponent
            leaf.roles[slot] = max(leaf.roles[slot], role)
            return True
    slot = leaf.slot_count
    if slot == program.MAX_SLOT_COUNT:
        return False
    leaf.inputs[slot], leaf.values[slot], leaf.roles[slot] = column, exponent, role
    leaf.slot_count += 1
    return True


@jitable
def compact_leaf(leaf: Record) -> None:
    """Remove the inputs on which the value of `leaf` does not depend."""
    end = 1
    for slot in range(1, leaf.slot_count if leaf.values[0] or leaf.factor_index != NO_INDEX else 0):
        if leaf.values[slot]:
            leaf.inputs[end], leaf.values[end] = leaf.inputs[slot], leaf.values[slot]
            leaf.roles[end], end = leaf.roles[slot], end + 1
    leaf.slot_count = end


@jitable
def is_editable(builder: ProgramBuilder, index: int, op: int) -> bool:
    """Return whether node `index` has opcode `op`, and is outside any template or user function."""
    return builder.nodes[index].op == op and builder.nodes[index].origin == EVOLVED


@jitable
def is_constant(builder: ProgramBuilder, index: int) -> bool:
    """Return whether node `index` is an editable leaf with no inputs and no random effect."""
    node = builder.nodes[index]
    is_leaf = is_editable(builder, index, LEAF)
    return is_leaf and node.slot_count == 1 and node.factor_index == NO_INDEX


@jitable
def _is_zero(builder: ProgramBuilder, index: int) -> bool:
    return is_constant(builder, index) and builder.nodes[index].values[0] == 0


@jitable
def split_term(builder: ProgramBuilder, term: int) -> tuple[int, int]:
    """Return the leaf of `term` and the product of its factors. Either may be `NO_INDEX`."""
    node = builder.nodes[term]
    if is_editable(builder, term, LEAF):
        return term, NO_INDEX
    if is_editable(builder, term, MUL) and is_editable(builder, node.left, LEAF):
        return node.left, node.right
    return NO_INDEX, term


@jitable
def _join_factors(builder: ProgramBuilder, a: int, b: int) -> int:
    return max(a, b) if NO_INDEX in (a, b) else make_call(builder, MUL, a, b)


@jitable
def multiply(builder: ProgramBuilder, a: int, b: int) -> int:
    """Append `a*b`, with the two leaves merged into one at the front."""
    (a_leaf, a_factors), (b_leaf, b_factors) = split_term(builder, a), split_term(builder, b)
    if a_leaf == NO_INDEX or b_leaf == NO_INDEX:
        leaf = max(a_leaf, b_leaf)
    else:
        leaf = copy_node(builder, builder.nodes[a_leaf])
        merged, other = builder.nodes[leaf], builder.nodes[b_leaf]
        a_group, b_group = merged.factor_index, other.factor_index
        can_merge = min(a_group, b_group) == NO_INDEX or a_group == b_group
        for i in range(1, other.slot_count):
            can_merge &= multiply_leaf(merged, other.inputs[i], other.values[i], other.roles[i])
        program.scale_leaf(merged, other.values[0])
        if a_group == NO_INDEX:
            sd_scale = 1.0 if other.lognormal else abs(builder.nodes[a_leaf].values[0])
            merged.lognormal = other.lognormal
            merged.random_effect_sd = other.random_effect_sd * sd_scale
        merged.roles[0] = max(merged.roles[0], other.roles[0])
        merged.factor_index = max(a_group, b_group)
        merged.is_new |= other.is_new
        compact_leaf(merged)
        if not can_merge:
            leaf, b_factors = a_leaf, b
    if leaf != NO_INDEX and _is_zero(builder, leaf):
        return leaf
    return _join_factors(builder, leaf, _join_factors(builder, a_factors, b_factors))


@jitable
def add(builder: ProgramBuilder, a: int, b: int) -> int:
    """Append `a + b`, folding constants and dropping a zero."""
    if _is_zero(builder, a) or _is_zero(builder, b):
        return b if _is_zero(builder, a) else a
    if is_constant(builder, a) and is_constant(builder, b):
        return make_constant(builder, builder.nodes[a].values[0] + builder.nodes[b].values[0])
    return make_call(builder, ADD, a, b)


@jitable
def make_power(builder: ProgramBuilder, base: int, exponent: float) -> int:
    """Append `base` to the fixed power `exponent`. A leaf stays a leaf if no sign can be lost."""
    node, is_integer = builder.nodes[base], exponent % 1 == 0
    if exponent == 1 or exponent == 0:
        return base if exponent else make_fixed(builder, 1.0)
    is_plain_leaf = is_editable(builder, base, LEAF) and node.factor_index == NO_INDEX
    if is_plain_leaf and (node.slot_count == 1 or is_integer):
        leaf = copy_node(builder, node)
        builder.nodes[leaf].values[0] = node.values[0] ** exponent
        for slot in range(1, node.slot_count):
            builder.nodes[leaf].values[slot] *= exponent
        return leaf
    if is_editable(builder, base, POW) and builder.nodes[node.right].op == EXPONENT and is_integer:
        base, exponent = node.left, exponent * builder.nodes[node.right].values[0]
    exponent_index = make_fixed(builder, exponent)
    builder.nodes[exponent_index].op = EXPONENT
    return base if exponent == 1 else make_call(builder, POW, base, exponent_index)


@jitable
def scale(builder: ProgramBuilder, u: int, coefficient: float) -> int:
    """Append `coefficient*u`, where `coefficient` is a free parameter."""
    return multiply(builder, make_constant(builder, coefficient), u)


@jitable
def add_one(builder: ProgramBuilder, u: int) -> int:
    """Append `1 + u`."""
    return add(builder, make_fixed(builder, 1.0), u)


@jitable
def invert_one_plus(builder: ProgramBuilder, u: int) -> int:
    """Append `1/(1 + u)`."""
    return make_power(builder, add_one(builder, u), -1.0)


@jitable
def _rebuild_call(builder: ProgramBuilder, index: int, left: int, right: int) -> int:
    """Append the function of node `index` applied to `left` and `right`, simplified."""
    node, operand = builder.nodes[index], builder.nodes[right]
    if node.origin == EVOLVED:
        if node.op == ADD:
            return add(builder, left, right)
        if node.op == MUL:
            return multiply(builder, left, right)
        if node.op == POW and operand.op == EXPONENT and operand.roles[0] == FIXED:
            return make_power(builder, left, operand.values[0])
        if is_constant(builder, left) and (is_constant(builder, right) or operand.op == EXPONENT):
            value = builder.nodes[left].values[0]  # only an initial value: the fit corrects it
            return make_constant(builder, math.exp(value) if node.op == EXP else 1.0)
    new = copy_node(builder, node)
    builder.nodes[new].left, builder.nodes[new].right = left, right
    return new


@jitable
def load_program(builder: ProgramBuilder, nodes: Program, arguments: NDArray[np.int64]) -> int:
    """Append `nodes`, with `arguments` substituted for their placeholders. Return the root."""
    index_map = builder.index_map
    for index in range(len(nodes)):
        if nodes[index].op == program.ARGUMENT:
            index_map[index] = arguments[nodes[index].left]
            continue
        index_map[index] = copy_node(builder, nodes[index])
        node = builder.nodes[index_map[index]]
        if node.op >= 0:
            node.left, node.right = index_map[node.left], index_map[node.right]
        else:
            compact_leaf(node)
    return index_map[len(nodes) - 1]


@jitable
def emit_program(builder: ProgramBuilder, edit: tuple[int, int, int], out: Program) -> int:
    """Write the first loaded program to `out`, simplified. Return its length, or 0 on overflow.

    `edit` holds the program's root, a node to replace, and that node's replacement.
    """
    (root, old, new), nodes, index_map = edit, builder.nodes, builder.index_map
    for index in range(root + 1):
        node = nodes[index]
        if index == old or node.op < 0:
            index_map[index] = new if index == old else index
        else:
            left, right = index_map[node.left], index_map[node.right]
            index_map[index] = _rebuild_call(builder, index, left, right)
    if builder.node_count[0] == len(nodes):
        return 0
    root, is_reachable = index_map[root], index_map  # the two share one buffer
    for index in range(root + 1):
        is_reachable[index] = index == root
    for index in range(root, -1, -1):
        if is_reachable[index] and nodes[index].op >= 0:
            is_reachable[nodes[index].left] = is_reachable[nodes[index].right] = 1
    node_count = 0
    for index in range(root + 1):
        if is_reachable[index]:
            if node_count == len(out):
                return 0
            set_item(out, node_count, nodes[index])
            node, index_map[index] = out[node_count], node_count
            node.left = index_map[node.left] if node.op >= 0 else 0
            node.right = index_map[node.right] if node.op >= 0 else 0
            node_count += 1
    return node_count
