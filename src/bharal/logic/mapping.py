"""Technology mapping onto the user's gates, with tree balancing and phase assignment."""

import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.logic.basis import Opcode, find_inverter, get_arity
from bharal.logic.config import LogicConfig
from bharal.logic.network import GATE_WIDTH, Network, allocate_gate
from bharal.logic.resubstitution import StepKind
from bharal.logic.truth_table import Int32s
from bharal.models.logic.gates import FALSE, GATES, TRUE, Netlist
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.jit import jitable, to_int64
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_uniform

# Each of the user's gates as an opcode, and 1 if its result is negated.
_CODES = {name: (int(Opcode[name.upper()]), 0) for name in ("and", "or", "xor", "majority", "if")}
_CODES |= {"nand": (Opcode.AND, 1), "nor": (Opcode.OR, 1), "xnor": (Opcode.XOR, 1)}
_NAMES = {code: name for name, code in _CODES.items()}
_ASSOCIATIVE_GATES = ("and", "or", "xor")

# One gate that implements an operation. `args` are signals, of which 0 and 1 are the constants and
# 2, 4 and 6 the operands. `flip` is 1 if the gate's output must be inverted.
FORM = np.dtype([("code", "i4"), ("negation", "i4"), ("args", "i4", 3), ("flip", "i4")], align=True)


class GateLibrary(NamedTuple):
    """The forms of the opcode `code` are `forms[starts[code] : starts[code + 1]]`."""

    forms: NDArray[np.void]
    starts: Int32s


@functools.cache
def build_gate_library(gates: frozenset[str]) -> GateLibrary:
    """Return every form of each operation, found by trying each of `gates` on all arguments."""
    tables = [0x00, 0xFF, 0xAA, 0x55, 0xCC, 0x33, 0xF0, 0x0F]  # the truth table of each signal
    has_not = find_inverter(gates) is not None
    forms: list[tuple[object, ...]] = []
    starts = [0]
    for code in range(Opcode.IF + 1):
        stop = 2 + 2 * get_arity(code)
        expected = GATES[_NAMES[code, 0]].apply(*tables[2:stop:2]) & 0xFF
        signals = [signal for signal in range(stop) if has_not or signal == TRUE or ~signal & 1]
        for arity in (2, 3):
            if len(forms) > starts[-1]:
                break  # no input is tied to a constant if a smaller gate suffices
            for name in sorted(name for name in gates if GATES[name].arity == arity):
                choose = itertools.permutations if name == "if" else itertools.combinations
                for args, flip in itertools.product(choose(signals, arity), range(1 + has_not)):
                    actual = GATES[name].apply(*(tables[arg] for arg in args)) & 0xFF
                    if actual == expected ^ tables[flip]:
                        forms.append((*_CODES[name], (*args, FALSE)[:3], flip))
        starts.append(len(forms))
    return GateLibrary(np.array(forms, FORM), np.array(starts, np.int32))


@jitable
def map_steps(
    network: Network, library: GateLibrary, steps: NDArray[np.void], rng: RandomState
) -> int:
    """Add gates to `network` for the decomposition `steps`, and return their output signal."""
    rest = to_int64(steps[len(steps) - 1].g)
    for index in range(len(steps) - 2, -1, -1):
        step = steps[index]
        code, g, h = to_int64(step.operation), to_int64(step.g), to_int64(step.h)
        if code == StepKind.XOR and library.starts[code] == library.starts[code + 1]:
            # x ^ y is x & ~y | ~x & y, or the complement of x ^ ~y.
            flip = to_int64(draw_bernoulli(rng, 0.5))
            a = _add_gate(network, library, to_int64(Opcode.AND), (g, rest ^ flip ^ 1, rest), rng)
            b = _add_gate(network, library, to_int64(Opcode.AND), (g ^ 1, rest ^ flip, rest), rng)
            rest = _add_gate(network, library, to_int64(Opcode.OR), (a, b, rest), rng) ^ flip
            continue
        if code > StepKind.IF:
            code -= StepKind.SUM  # AND for a sum, and OR for a product
            g = _add_gate(network, library, 1 - code, (g, h, rest), rng)
        rest = _add_gate(network, library, code, (g, h if code > StepKind.XOR else rest, rest), rng)
    return rest


@jitable
def _add_gate(
    network: Network, library: GateLibrary, code: int, args: tuple[int, int, int], rng: RandomState
) -> int:
    """Add a random form of `code`, preferring few inversions, and return its signal."""
    signals, config = (to_int64(FALSE), *args), network.config
    best_cost, best_index = np.inf, 0
    for index in range(library.starts[code], library.starts[code + 1]):
        form = library.forms[index]
        cost = config.form_noise * draw_uniform(rng) + config.output_inversion_cost * form.flip
        for side in range(3):
            signal = signals[form.args[side] >> 1] ^ (form.args[side] & 1)
            cost += signal > TRUE and signal & 1
        if cost < best_cost:
            best_cost, best_index = cost, index
    node, form = allocate_gate(network), library.forms[best_index]
    gate = network.nodes[node]
    gate.code, gate.negation = form.code, form.negation
    for side in range(3):
        gate.args[side] = signals[form.args[side] >> 1] ^ (form.args[side] & 1)
    return 2 * node + form.flip


def encode_netlist(netlist: Netlist, gates: frozenset[str]) -> list[int]:
    """Return `netlist` as `load_network` reads it. An inverter becomes an inverted signal."""
    inverter = find_inverter(gates) or ("not",)
    signals = list(range(0, 2 + 2 * netlist.input_count, 2))
    codes: list[int] = []

    def map_signals(old_signals: Sequence[int]) -> list[int]:
        return [signals[signal >> 1] ^ signal & 1 for signal in old_signals]

    for name, args in netlist.gates:
        if (name, *map(str, args[1:])) == inverter:
            signals.append(map_signals(args)[0] ^ 1)
        else:
            signals.append(2 * (1 + netlist.input_count + len(codes) // GATE_WIDTH))
            codes += [*_CODES[name], *map_signals(args), FALSE][:GATE_WIDTH]
    return [*map_signals(netlist.outputs), *codes]


def decode_netlist(
    codes: list[int], input_count: int, output_count: int, gates: frozenset[str]
) -> Netlist:
    """Return the netlist over `gates` that `encode_netlist` turns into `codes`."""
    rows = np.reshape(codes[output_count:], (-1, GATE_WIDTH)).tolist()
    nodes = [(_NAMES[code, sign], tuple(args[: get_arity(code)])) for code, sign, *args in rows]
    netlist = Netlist(input_count, nodes, codes[:output_count])
    steps = netlist.as_steps(find_inverter(gates) or ("not",))
    return Netlist.from_formulas(input_count, *steps).sort_by_output()


def count_inversions(signals: Sequence[int]) -> int:
    """Return how many of `signals` are inverted and not constant."""
    return sum(signal % 2 for signal in signals if signal > TRUE)


def balance_netlist(netlist: Netlist) -> Netlist:
    """Rebuild each tree of one associative gate in `netlist`, lowest levels first, to cut depth."""
    first_gate = 1 + netlist.input_count
    fanout_counts = Counter(signal >> 1 for _, args in netlist.gates for signal in args)
    fanout_counts.update(signal >> 1 for signal in netlist.outputs)
    names = {2 * node: name for node, (name, _) in enumerate(netlist.gates, first_gate)}
    interior_signals = {
        arg
        for name, args in netlist.gates
        for arg in args
        if name in _ASSOCIATIVE_GATES and names.get(arg) == name and fanout_counts[arg >> 1] == 1
    }
    gates: list[tuple[str, tuple[int, ...]]] = []
    # By node: the (level, new signal) pairs that replace it. An interior node has several.
    replacements = [[(0, 2 * node)] for node in range(first_gate)]

    def add_gate(name: str, operands: list[tuple[int, int]]) -> tuple[int, int]:
        gates.append((name, tuple(signal for _, signal in operands)))
        return 1 + max(operands)[0], 2 * (netlist.input_count + len(gates))

    def map_signal(signal: int) -> list[tuple[int, int]]:
        return [(level, new ^ signal & 1) for level, new in replacements[signal >> 1]]

    for node, (name, args) in enumerate(netlist.gates, first_gate):
        operands = [operand for signal in args for operand in map_signal(signal)]
        if name not in _ASSOCIATIVE_GATES:
            operands = [add_gate(name, operands)]
        elif 2 * node not in interior_signals:
            heapq.heapify(operands)
            while len(operands) > 1:
                pair = [heapq.heappop(operands), heapq.heappop(operands)]
                heapq.heappush(operands, add_gate(name, pair))
        replacements.append(operands)
    outputs = [map_signal(signal)[0][1] for signal in netlist.outputs]
    return Netlist(netlist.input_count, gates, outputs)


def assign_phases(
    netlist: Netlist, gates: frozenset[str], budget: Budget, config: LogicConfig
) -> Netlist:
    """Complement gates of `netlist`, by local search, until no single change saves an inversion."""
    first_gate, library = 1 + netlist.input_count, build_gate_library(gates)
    nodes = dict(enumerate(netlist.gates, first_gate))
    forms = [(*form[:2], form[2].tolist(), form[3]) for form in library.forms.tolist()]
    phases = [0] * (first_gate + len(nodes))  # 1 for a node that computes its complement
    output_counts = Counter(netlist.outputs)
    fanouts: list[set[int]] = [set() for _ in phases]
    for node, (_, args) in nodes.items():
        for signal in args:
            fanouts[signal >> 1].add(node)

    def map_signal(signal: int) -> int:
        return signal ^ phases[signal >> 1]

    def find_best_form(node: int) -> tuple[float, tuple[str, tuple[int, ...]]]:
        """Return the fewest inversions with which `node` has its phase, and that gate."""
        (old_code, old_negation), old_args = _CODES[nodes[node][0]], nodes[node][1]
        operands = [FALSE, *map(map_signal, old_args)]
        start, stop = library.starts[old_code], library.starts[old_code + 1]
        options = [(np.inf, nodes[node])]
        for code, negation, args, flip in forms[start:stop]:
            if flip ^ old_negation == phases[node]:
                signals = tuple(operands[arg >> 1] ^ arg & 1 for arg in args[: get_arity(code)])
                options.append((count_inversions(signals), (_NAMES[code, negation], signals)))
        return min(options)

    def count_local_inversions(node: int) -> float:
        inverted_output_count = output_counts[map_signal(2 * node + 1)]
        return inverted_output_count + sum(find_best_form(n)[0] for n in (node, *fanouts[node]))

    def try_flip(node: int, accepts_ties: bool) -> bool:
        old_count = count_local_inversions(node)
        phases[node] ^= 1
        is_accepted = count_local_inversions(node) < old_count + accepts_ties
        phases[node] ^= not is_accepted
        return is_accepted

    # Flips that gain nothing may enable later ones that do.
    sweep_count = min(config.neutral_sweep_count, config.neutral_flip_count // max(len(nodes), 1))
    for sweep in range(sweep_count):
        if budget.is_out_of_time():
            break
        for node in reversed(nodes) if sweep % 2 else nodes:
            try_flip(node, accepts_ties=True)
    pending = dict.fromkeys(nodes)
    while pending and not budget.is_out_of_time():
        if try_flip(node := pending.popitem()[0], accepts_ties=False):
            neighbors = [node, *fanouts[node]]
            neighbors += [signal >> 1 for gate in neighbors for signal in nodes[gate][1]]
            pending |= dict.fromkeys(gate for gate in neighbors if gate in nodes)
    new_gates = [find_best_form(node)[1] for node in nodes]
    return Netlist(netlist.input_count, new_gates, [*map(map_signal, netlist.outputs)])
