"""The kernels, compared with naive implementations."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal.data.bitsets import pack, unpack
from bharal.logic import mapping
from bharal.logic import network as networks
from bharal.logic.config import LogicConfig
from bharal.logic.resubstitution import OFF, ON, Resubstitution, StepKind, resubstitute
from bharal.models.logic.gates import GATES, Netlist
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.jit import kernel
from bharal.runtime.kernels.rng import spawn_states

INPUTS = (np.arange(128) >> np.arange(7)[:, None] & 1).astype(bool)
GATE_NAMES = sorted(set(GATES) - {"not"})
SEEDS = st.integers(0, 2**32)


def make_random_netlist(rng, gate_names=GATE_NAMES):
    gates = []
    for name in rng.choice(gate_names, 20).tolist():
        args = rng.integers(2, 2 * (8 + len(gates)), GATES[name].arity)
        gates.append((name, tuple(args.tolist())))
    return Netlist(7, gates, rng.integers(48, 56, 3).tolist()).sort_by_output()


def simulate_netlist(netlist, flipped=None):
    """Return the values of every signal, with the gate at index `flipped` inverted."""
    signals = [value for row in (INPUTS[0] & False, *INPUTS) for value in (row, ~row)]
    for index, (name, args) in enumerate(netlist.gates):
        value = GATES[name].apply(*(signals[signal] for signal in args)) ^ (index == flipped)
        signals += [value, ~value]
    return np.array(signals)


@kernel
def run_network_kernels(network, codes, position, sets, stored):
    networks.load_network(network, codes)
    networks.compute_care_sets(network, position, sets)
    networks.store_network(network, stored)
    return networks.measure_network(network)


@pytest.mark.parametrize("inverter", ["not", "nand"])
@settings(max_examples=40, deadline=None)
@given(SEEDS)
def test_network_round_trip_care_sets_and_cost_match_naive_simulation(inverter, seed):
    rng = np.random.default_rng(seed)
    netlist, output_care = make_random_netlist(rng), rng.random((3, 128)) < 0.7
    codes = np.array(mapping.encode_netlist(netlist, frozenset([inverter])), np.int32)
    network = networks.Network.allocate(
        pack(INPUTS), pack(output_care), 30, frozenset([inverter]), LogicConfig()
    )
    network.status["max_depth"] = 4
    position = rng.integers(len(netlist.gates))
    sets, stored = np.zeros((2, 2), np.uint64), codes * 0
    cost = run_network_kernels(network, codes, position, sets, stored)
    assert np.array_equal(stored, codes)

    before, after = simulate_netlist(netlist), simulate_netlist(netlist, position)
    care = ((before != after)[netlist.outputs] & output_care).any(axis=0)
    value = before[2 * (8 + position)]
    assert np.array_equal(unpack(sets[[ON, OFF]], 128), [care & value, care & ~value])

    signals = [*netlist.outputs, *(signal for _, args in netlist.gates for signal in args)]
    inverted = [signal for signal in signals if signal % 2]
    levels = [0, 0] + [0, int(inverter != "not")] * 7
    for _, args in netlist.gates:
        level = 1 + max(levels[signal] for signal in args)
        levels += [level, level + (inverter != "not")]
    depth = max(levels[signal] for signal in netlist.outputs)
    gate_count = len(netlist.gates) + len(set(inverted)) * (inverter != "not")
    assert (*cost[:3], cost.excess_depth > 0) == (gate_count, depth, len(inverted), depth > 4)


@given(SEEDS, st.sets(st.sampled_from(GATE_NAMES), min_size=1, max_size=3))
def test_balancing_and_phase_assignment_preserve_outputs_and_raise_no_cost(seed, gate_names):
    def compute_costs(netlist):
        signals = [*netlist.outputs, *(signal for _, args in netlist.gates for signal in args)]
        return np.array([len(netlist.gates), netlist.depth, sum(signal % 2 for signal in signals)])

    old = make_random_netlist(np.random.default_rng(seed), sorted(gate_names))
    for new in (
        mapping.balance_netlist(old),
        mapping.assign_phases(old, frozenset({*gate_names, "not"}), Budget(), LogicConfig()),
        old.canonicalize(),
    ):
        assert np.array_equal(
            simulate_netlist(new)[new.outputs], simulate_netlist(old)[old.outputs]
        )
        assert (compute_costs(new) <= compute_costs(old)).all()
        assert {name for name, _ in new.gates} <= gate_names


OPERATIONS = {
    StepKind.AND: lambda g, h, rest: g & rest,
    StepKind.OR: lambda g, h, rest: g | rest,
    StepKind.XOR: lambda g, h, rest: g ^ rest,
    StepKind.MAJORITY: GATES["majority"].apply,
    StepKind.IF: GATES["if"].apply,
    StepKind.SUM: lambda g, h, rest: (g | h) & rest,
    StepKind.PRODUCT: lambda g, h, rest: g & h | rest,
    StepKind.MATCH: lambda g, h, rest: g,
}


@kernel
def run_resubstitution(workspace, budget, rng_state):
    return resubstitute(workspace, 0, budget, rng_state)


def test_resubstitution_matches_the_care_set_within_budget_and_slack():
    rng, [rng_state], used_kinds = np.random.default_rng(0), spawn_states(0, 1), set()
    step_costs = np.array([1, 1, 1, 1, 1, 2, 2])
    config = LogicConfig(network_step_probabilities=(0.2,) * 8, network_merit_noise=0.5)
    for _ in range(150):
        signals = simulate_netlist(make_random_netlist(rng))
        divisor_count = len(signals) // 2 - 1
        expected, care = signals[-1], rng.random(128) < 0.3
        workspace = Resubstitution.allocate(
            pack(signals[::2]), divisor_count, step_costs, config, True
        )
        workspace.divisors["row"] = range(divisor_count)
        workspace.divisors["cost"] = rng.integers(0, 2, divisor_count)
        workspace.divisors["slack"] = rng.integers(1, 5, divisor_count)
        workspace.window["stop"] = workspace.window["invertible_stop"] = divisor_count
        for _ in range(10):
            workspace.window["pivot"], budget = rng.integers(divisor_count), int(rng.integers(6))
            workspace.sets[[ON, OFF]] = pack(np.array([care & expected, care & ~expected]))
            steps = workspace.steps[: run_resubstitution(workspace, budget, rng_state)].tolist()
            value, total_cost = expected, 0
            for depth, (kind, g, h) in reversed(list(enumerate(steps))):
                has_pair = StepKind.XOR < kind < StepKind.MATCH
                value = OPERATIONS[kind](signals[g], signals[h] if has_pair else None, value)
                divisors = workspace.divisors[[g >> 1, h >> 1][: 1 + has_pair]]
                total_cost += divisors["cost"].sum() + [*step_costs, 0][kind]
                assert divisors["slack"].min() >= depth + [*step_costs, 0][kind]
                used_kinds.add(kind)
            assert np.array_equal(value[care], expected[care])
            assert total_cost <= budget
    assert used_kinds == set(StepKind)
