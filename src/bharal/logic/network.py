"""The network being annealed: a directed acyclic graph of gates, with their values on every row.

Nodes and signals are numbered as in a `Netlist`, but a gate may occupy any free node. If `not` is
not among the user's gates, a node that is read inverted costs one more gate, such as `nand(a, 1)`.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.bitsets import Words
from bharal.logic.basis import Opcode, find_inverter
from bharal.logic.config import LogicConfig
from bharal.logic.resubstitution import OFF, ON, get_inversion_mask
from bharal.logic.truth_table import NO_INDEX, Int32s
from bharal.runtime.kernels.bit_operations import NO_BITS
from bharal.runtime.kernels.jit import Record, copy_into, inline_jitable, jitable, to_int64

GATE_WIDTH = 5  # integers in a stored gate: opcode, 1 for NAND or NOR, and three signals or zeros
UNUSED = -1  # the height of a node that no output depends on

NODE = np.dtype(
    [
        ("code", np.int32),
        ("negation", np.int32),
        ("args", np.int32, 3),
        ("row", np.int32),  # of `values`: the second one while the node depends on a flipped gate
        ("height", np.int32),  # gates on the longest path to an output
        ("inversion_count", np.int32),  # inverted reads of the node
        ("path_count", np.float32),  # paths to the outputs that have that height
        ("level", np.int32),  # gates on the longest path from an input
        ("cost", np.int32),  # as a divisor
        ("stored_index", np.int32),
    ],
    align=True,
)
_COUNTS = "gate_count", "active_count", "fanout_count", "free_count"
STATUS = np.dtype([(name, np.int64) for name in ("first_gate", "max_depth", *_COUNTS)], align=True)


class Network(NamedTuple):
    """An editable network. The node before `first_gate` is a placeholder for a removed gate."""

    nodes: NDArray[np.void]
    values: Words  # two rows for each node
    outputs: Int32s
    care: Words  # by output: its care rows
    status: Record
    order: Int32s  # the gates in use, in topological order
    active: Int32s  # the gates that do not depend on the one being replaced, and then new gates
    fanout: Int32s  # the gates that do: its transitive fanout
    free: Int32s
    has_not: bool
    inverter_cost: int  # in gates
    config: Record  # a `ResynthesisConfig`

    @classmethod
    def allocate(
        cls, inputs: Words, care: Words, capacity: int, gates: frozenset[str], config: LogicConfig
    ) -> Network:
        """Return an empty network for `capacity` gates, over the bitsets `inputs`."""
        status = np.zeros(1, STATUS)[0]
        status["first_gate"] = len(inputs) + 2
        nodes = np.zeros(status["first_gate"] + capacity, NODE)
        nodes["row"] = np.arange(len(nodes))
        values = np.zeros((2 * len(nodes), inputs.shape[1]), np.uint64)
        values[1 : 1 + len(inputs)] = inputs
        outputs = np.zeros(len(care), np.int32)
        order, active, fanout, free = np.zeros((4, capacity), np.int32)
        arrays = nodes, values, outputs, care, status, order, active, fanout, free
        has_not = find_inverter(gates) is not None
        inverter_cost = int(has_not and "not" not in gates)
        return cls(*arrays, has_not, inverter_cost, config.resynthesis.to_record())


class NetworkCost(NamedTuple):
    """The measures of a network that the search minimizes."""

    gate_count: int
    depth: int
    inversion_count: int
    excess_depth: float  # 0 within the depth limit; grows with the levels and paths beyond it


@jitable
def _simulate_gate(network: Network, node: int, row: int) -> None:
    """Compute the values of the gate `node` from its arguments, into `row` of `values`."""
    nodes, gate, values = network.nodes, network.nodes[node], network.values
    code, flip = gate.code, get_inversion_mask(gate.negation)
    i, flip_a = nodes[gate.args[0] >> 1].row, get_inversion_mask(gate.args[0])
    j, flip_b = nodes[gate.args[1] >> 1].row, get_inversion_mask(gate.args[1])
    if code > Opcode.XOR:
        k, flip_c = nodes[gate.args[2] >> 1].row, get_inversion_mask(gate.args[2])
        for w in range(values.shape[1]):
            a, b, c = values[i, w] ^ flip_a, values[j, w] ^ flip_b, values[k, w] ^ flip_c
            values[row, w] = a & b | (~a & c if code == Opcode.IF else c & (a | b))
        return
    and_mask = get_inversion_mask(code != Opcode.XOR)  # a | b is (a & b) ^ (a ^ b)
    xor_mask = get_inversion_mask(code != Opcode.AND)
    for w in range(values.shape[1]):
        a, b = values[i, w] ^ flip_a, values[j, w] ^ flip_b
        values[row, w] = (a & b & and_mask) ^ ((a ^ b) & xor_mask) ^ flip


@jitable
def load_network(network: Network, codes: Int32s) -> None:
    """Reset `network` to `codes`: the output signals and then the gates of a `Netlist`."""
    status, output_count, first = network.status, len(network.outputs), network.status.first_gate
    status.gate_count, status.free_count = (len(codes) - output_count) // GATE_WIDTH, 0
    for index in range(output_count):
        network.outputs[index] = codes[index] + 2 * (codes[index] >> 1 >= first - 1)
    for index in range(status.gate_count):
        node, offset = first + index, output_count + GATE_WIDTH * index
        gate, network.order[index] = network.nodes[node], node
        gate.code, gate.negation = codes[offset], codes[offset + 1]
        for side in range(3):
            signal = codes[offset + 2 + side]
            gate.args[side] = signal + 2 * (signal >> 1 >= first - 1)
        _simulate_gate(network, node, node)
    for node in range(len(network.nodes) - 1, first + status.gate_count - 1, -1):
        _free_node(network, node)


@jitable
def store_network(network: Network, codes: Int32s) -> int:
    """Write `network` to `codes` as `load_network` reads it, and return the length."""
    nodes, first, offset = network.nodes, network.status.first_gate, len(network.outputs)
    for node in range(first):
        nodes[node].stored_index = node
    for index in range(network.status.gate_count):
        gate = nodes[network.order[index]]
        codes[offset], codes[offset + 1] = gate.code, gate.negation
        gate.stored_index = first - 1 + index
        for side in range(3):
            signal = gate.args[side]
            codes[offset + 2 + side] = 2 * nodes[signal >> 1].stored_index + (signal & 1)
        offset += GATE_WIDTH
    for index in range(len(network.outputs)):
        signal = network.outputs[index]
        codes[index] = 2 * nodes[signal >> 1].stored_index + (signal & 1)
    return offset


@jitable
def compute_care_sets(network: Network, position: int, sets: Words) -> None:
    """Set ON and OFF of `sets` to the values of the gate at `position`, where it is observable.

    Those are the rows where flipping it changes an output. The other gates are partitioned into
    `active` and `fanout`.
    """
    nodes, values, status = network.nodes, network.values, network.status
    target, shift = network.order[position], len(nodes)  # a node's second row is `shift` later
    for w in range(values.shape[1]):
        values[target + shift, w], sets[ON, w] = ~values[target, w], NO_BITS
    nodes[target].row = target + shift
    active_count, fanout_count = position, 0
    copy_into(network.order[:position], network.active)
    for index in range(position + 1, status.gate_count):
        node = to_int64(network.order[index])
        args = nodes[node].args
        if max(nodes[args[0] >> 1].row, nodes[args[1] >> 1].row, nodes[args[2] >> 1].row) < shift:
            network.active[active_count] = node
            active_count += 1
        else:
            _simulate_gate(network, node, node + shift)
            nodes[node].row, network.fanout[fanout_count] = node + shift, node
            fanout_count += 1
    status.active_count, status.fanout_count = active_count, fanout_count
    for index in range(len(network.outputs)):
        output = network.outputs[index] >> 1
        for w in range(values.shape[1] if nodes[output].row >= shift else 0):
            sets[ON, w] |= (values[output, w] ^ values[output + shift, w]) & network.care[index, w]
    for w in range(values.shape[1]):
        care = sets[ON, w]
        sets[ON, w], sets[OFF, w] = care & values[target, w], care & ~values[target, w]
    nodes[target].row = target
    for index in range(fanout_count):
        nodes[network.fanout[index]].row = network.fanout[index]


@inline_jitable
def _substitute_signal(signal: int, old: int, new: int) -> int:
    return new ^ (signal & 1) if signal >> 1 == old else to_int64(signal)


@inline_jitable
def _record_read(network: Network, signal: int, height: int, path_count: float) -> None:
    node = network.nodes[signal >> 1]
    height += signal & network.inverter_cost
    surviving_count = node.path_count * (node.height >= height)
    node.path_count = surviving_count + path_count * (height >= node.height)
    node.height = max(node.height, height)
    node.inversion_count += signal & 1


@jitable
def measure_replacement(network: Network, old: int, new: int) -> NetworkCost:
    """Return the cost of `active` and `fanout` if the signal `new` replaced the node `old`.

    It sets each node's height, which is UNUSED if the replacement would remove the node.
    """
    nodes, status, active = network.nodes, network.status, network.active
    for node in range(status.first_gate):
        nodes[node].height, nodes[node].inversion_count = UNUSED, 0
    total = status.active_count + status.fanout_count
    for index in range(status.fanout_count):
        active[status.active_count + index] = network.fanout[index]
    for index in range(total):
        nodes[active[index]].height, nodes[active[index]].inversion_count = UNUSED, 0
    for index in range(len(network.outputs)):
        _record_read(network, _substitute_signal(network.outputs[index], old, new), 0, 1.0)
    gate_count, depth, inversion_count, excess_depth = 0, 0, 0, 0.0
    for index in range(total - 1, -status.first_gate, -1):  # the gates, and then the inputs
        gate = nodes[active[index] if index >= 0 else -index]
        if gate.height == UNUSED:
            continue
        gate_count += (index >= 0) + (network.inverter_cost and gate.inversion_count > 0)
        depth = max(depth, gate.height)
        inversion_count = inversion_count + gate.inversion_count
        if gate.height > status.max_depth:
            path_term = network.config.excess_path_weight * math.log(gate.path_count)
            excess_depth += gate.height - status.max_depth + path_term
        if index >= 0:
            height, paths = gate.height + 1, gate.path_count
            _record_read(network, _substitute_signal(gate.args[0], old, new), height, paths)
            _record_read(network, _substitute_signal(gate.args[1], old, new), height, paths)
            if gate.code > Opcode.XOR:
                _record_read(network, _substitute_signal(gate.args[2], old, new), height, paths)
    return NetworkCost(gate_count, depth, inversion_count, excess_depth)


@jitable
def measure_network(network: Network) -> NetworkCost:
    """Return the cost of `network` with no replacement."""
    network.status.active_count, network.status.fanout_count = network.status.gate_count, 0
    copy_into(network.order[: network.status.gate_count], network.active)
    return measure_replacement(network, to_int64(NO_INDEX), to_int64(NO_INDEX))


@jitable
def allocate_gate(network: Network) -> int:
    """Append a free node to `active` and return its index. The caller sets its fields."""
    status = network.status
    status.free_count -= 1
    node = network.active[status.active_count] = network.free[status.free_count]
    status.active_count += 1
    return to_int64(node)


@jitable
def discard_replacement(network: Network, first_new: int) -> None:
    """Free the gates in `active` from the index `first_new` on."""
    for index in range(first_new, network.status.active_count):
        _free_node(network, to_int64(network.active[index]))


@jitable
def apply_replacement(network: Network, old: int, new: int, first_new: int) -> None:
    """Apply the replacement last measured, whose gates are in `active` from `first_new` on."""
    nodes, status, values, active = network.nodes, network.status, network.values, network.active
    for index in range(first_new, status.active_count):
        _simulate_gate(network, to_int64(active[index]), to_int64(active[index]))
    changed_rows = NO_BITS
    for w in range(values.shape[1]):
        changed_rows |= values[old, w] ^ values[new >> 1, w] ^ get_inversion_mask(new)
    for index in range(status.fanout_count):
        node = to_int64(network.fanout[index])
        for side in range(3):
            nodes[node].args[side] = _substitute_signal(nodes[node].args[side], old, new)
        if changed_rows:
            _simulate_gate(network, node, node)
    for index in range(len(network.outputs)):
        network.outputs[index] = _substitute_signal(network.outputs[index], old, new)
    status.gate_count = 0
    _free_node(network, old)
    for index in range(status.active_count + status.fanout_count):
        node = to_int64(active[index])
        if nodes[node].height == UNUSED:
            _free_node(network, node)
        else:
            network.order[status.gate_count] = node
            status.gate_count += 1


@inline_jitable
def _free_node(network: Network, node: int) -> None:
    network.free[network.status.free_count] = node
    network.status.free_count += 1
