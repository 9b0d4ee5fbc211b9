"""Simulated annealing: replace nodes by resubstitutions that agree wherever they are observable.

A replacement may cost more, by an exponential draw whose mean is the temperature. A formula pays
for the literals of each divisor that it copies, while a network shares a divisor at no cost.
"""

from typing import NamedTuple

from bharal.data.table import Floats
from bharal.logic import mapping, tree
from bharal.logic import network as networks
from bharal.logic.basis import get_arity
from bharal.logic.network import UNUSED, Network, NetworkCost
from bharal.logic.resubstitution import MAX_STEP_COUNT, UNBOUNDED, Resubstitution, resubstitute
from bharal.logic.tree import FormulaTree
from bharal.logic.truth_table import NO_INDEX, Int32s
from bharal.runtime.kernels import rng as random
from bharal.runtime.kernels.jit import inline_jitable, jitable, kernel, to_int64
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_exponential, draw_integer

CURRENT, BEST = range(2)
SPARE_NODE_COUNT = 400  # the capacity for growth beyond the initial circuit
LOCAL_DIVISOR_COUNT = 150  # the capacity for a formula's own nodes, which precede the library's

# A network's cost is its gate count. Depth breaks ties, and then the number of inversions.
LEVEL_COST, INVERSION_COST = 1e-4, 1e-9
INFEASIBLE_LEVEL_COST = 1e7  # added for each level of a network that exceeds the depth limit


class LogicIsland(NamedTuple):
    """One annealing chain. The arrays are indexed by CURRENT and BEST."""

    codes: Int32s
    lengths: Int32s
    costs: Floats
    rng: RandomState


@kernel
def anneal_formula(
    island: LogicIsland,
    formula: FormulaTree,
    workspace: Resubstitution,
    evaluation_count: int,
    temperature: float,
) -> None:
    """Try `evaluation_count` replacements on `island`, at a `temperature` in literals."""
    rng, nodes, status, config = island.rng, formula.pool.nodes, formula.status, workspace.config
    tree.load_formula(formula, island.codes[CURRENT, : island.lengths[CURRENT]])
    for _ in range(evaluation_count):
        node = to_int64(formula.order[draw_integer(rng, status.node_count)])
        for _ in range(config.ascent_count):  # half of all nodes are leaves, which gain less
            if nodes[node].parent != NO_INDEX and draw_bernoulli(rng, config.ascent_probability):
                node = to_int64(nodes[node].parent)
        tree.compute_care_sets(formula, node, workspace.sets)
        max_growth = (len(formula.order) - status.node_count) / 4 - 2
        cost = nodes[node].size - 1
        budget = cost + max(int(min(temperature * draw_exponential(rng), max_growth)), 0)
        _collect_formula_divisors(formula, workspace, node, budget, rng)
        step_count = resubstitute(workspace, cost, budget, rng)
        if step_count:
            tree.replace_subtree(formula, node, workspace.steps[:step_count])
            is_small = status.node_count < 4 * SPARE_NODE_COUNT  # and so cheap to store
            if nodes[status.root].size < island.costs[BEST] and is_small:
                _store_formula(island, formula, BEST)
    _store_formula(island, formula, CURRENT)
    if island.costs[CURRENT] < island.costs[BEST]:
        _store_formula(island, formula, BEST)


@jitable
def _store_formula(island: LogicIsland, formula: FormulaTree, slot: int) -> None:
    root = formula.status.root
    island.lengths[slot] = tree.write_formula(formula, 2 * root, island.codes[slot], 0)
    island.costs[slot] = formula.pool.nodes[root].size


@inline_jitable
def _set_divisor(workspace: Resubstitution, index: int, row: int, cost: int, slack: int) -> None:
    divisor = workspace.divisors[index]
    divisor.row, divisor.cost, divisor.slack = row, cost, slack


@jitable
def _collect_formula_divisors(
    formula: FormulaTree, workspace: Resubstitution, node: int, budget: int, rng: RandomState
) -> None:
    """Select the subtrees near `node`, and a random prefix of the library within `budget`."""
    nodes, size, leaf_count = formula.pool.nodes, formula.status.library_size, len(formula.leaves)
    growth = (size / leaf_count) ** (random.draw_uniform(rng) ** 2)
    low, high = 0, min(int(leaf_count * growth) + 1, size)
    while low < high:  # the library is sorted by size
        middle = (low + high) // 2
        low, high = (middle + 1, high) if nodes[middle].size <= budget + 1 else (low, middle)
    for _ in range(draw_integer(rng, workspace.config.window_height)):
        node = node if nodes[node].parent == NO_INDEX else to_int64(nodes[node].parent)
    start = cursor = LOCAL_DIVISOR_COUNT - 1
    _set_divisor(workspace, start, node, nodes[node].size - 1, UNBOUNDED)
    while cursor >= start >= 3:  # breadth first, towards index 0
        gate = nodes[workspace.divisors[cursor].row]
        cursor -= 1
        for side in range(get_arity(gate.code)):
            cost = nodes[gate.args[side]].size - 1
            if cost > 0:
                start -= 1
                _set_divisor(workspace, start, gate.args[side], cost, UNBOUNDED)
    window = workspace.window
    window.start, window.stop = start, LOCAL_DIVISOR_COUNT + low
    window.invertible_stop = LOCAL_DIVISOR_COUNT * formula.has_not
    window.pivot = LOCAL_DIVISOR_COUNT + draw_integer(rng, min(leaf_count, low))


@kernel
def anneal_network(
    island: LogicIsland,
    network: Network,
    workspace: Resubstitution,
    library: mapping.GateLibrary,
    evaluation_count: int,
    temperature: float,
    exclusion_probability: float,
) -> None:
    """Try `evaluation_count` replacements on `island`, at a `temperature` in gates.

    With `exclusion_probability`, a fanin of the old gate is no divisor, which forces a change.
    """
    rng, status, excess_cost = island.rng, network.status, network.config.excess_depth_cost
    networks.load_network(network, island.codes[CURRENT, : island.lengths[CURRENT]])
    current = networks.measure_network(network)
    for _ in range(evaluation_count):
        if not status.gate_count:
            break
        position = draw_integer(rng, status.gate_count)
        node = to_int64(network.order[position])
        networks.compute_care_sets(network, position, workspace.sets)
        rest = networks.measure_replacement(network, node, 2 * (status.first_gate - 1))
        growth = temperature * draw_exponential(rng)
        cost, first_new = current.gate_count - rest.gate_count, status.active_count
        extra = excess_cost * draw_exponential(rng) if current.excess_depth else 0
        _collect_network_divisors(network, workspace, node, exclusion_probability, rng)
        step_count = resubstitute(workspace, cost, cost + int(growth + extra), rng)
        if not step_count or (step_count > 1 and status.free_count < 3 * MAX_STEP_COUNT):
            continue
        signal = mapping.map_steps(network, library, workspace.steps[:step_count], rng)
        trial = networks.measure_replacement(network, node, signal)
        excess_change = trial.excess_depth - current.excess_depth
        if _combine_costs(trial) - _combine_costs(current) + excess_cost * excess_change > growth:
            networks.discard_replacement(network, first_new)
            continue
        networks.apply_replacement(network, node, signal, first_new)
        current = trial
        if compute_penalized_cost(current) < island.costs[BEST]:
            _store_network(island, network, current, BEST)
    _store_network(island, network, current, CURRENT)


@jitable
def _combine_costs(cost: NetworkCost) -> float:
    return cost.gate_count + LEVEL_COST * cost.depth + INVERSION_COST * cost.inversion_count


@jitable
def compute_penalized_cost(cost: NetworkCost) -> float:
    """Return `cost` as one number, which ranks a network beyond the depth limit last."""
    return _combine_costs(cost) + (INFEASIBLE_LEVEL_COST * cost.depth if cost.excess_depth else 0.0)


@jitable
def _store_network(island: LogicIsland, network: Network, cost: NetworkCost, slot: int) -> None:
    island.lengths[slot] = networks.store_network(network, island.codes[slot])
    island.costs[slot] = compute_penalized_cost(cost)


@jitable
def _collect_network_divisors(
    network: Network, workspace: Resubstitution, node: int, probability: float, rng: RandomState
) -> None:
    """Select the inputs and the gates that do not depend on `node`, less a fanin by `probability`.

    A gate is free unless only `node` keeps it in use, so measure the network without `node` first.
    """
    nodes, status, window = network.nodes, network.status, workspace.window
    for index in range(status.active_count):
        gate = nodes[network.active[index]]
        a, b, c = nodes[gate.args[0] >> 1], nodes[gate.args[1] >> 1], nodes[gate.args[2] >> 1]
        gate.level = 1 + max(a.level, b.level, c.level)
        gate.cost = 0 if gate.height != UNUSED else min(1 + a.cost + b.cost + c.cost, UNBOUNDED)
    # On a path that exceeds the depth limit, the replacement's level must fall or stay the same.
    level, height = 0, nodes[status.first_gate - 1].height
    for side in range(3):
        level = max(level, nodes[nodes[node].args[side] >> 1].level)
    max_level = max(level + draw_integer(rng, 2), status.max_depth - height)

    excluded = _draw_fanin(network, node, rng) if draw_bernoulli(rng, probability) else NO_INDEX
    pivot, descent = _draw_fanin(network, node, rng), network.config.pivot_descent_probability
    while pivot >= status.first_gate and draw_bernoulli(rng, descent):
        pivot = _draw_fanin(network, pivot, rng)
    stop = window.pivot = 0
    for index in range(1 - status.first_gate, status.active_count):  # inputs and 0, then gates
        row = to_int64(network.active[index]) if index >= 0 else -1 - index
        slack = max_level - nodes[row].level
        if row != excluded and slack >= 0:
            window.pivot = stop if row == pivot else window.pivot
            _set_divisor(workspace, stop, row, to_int64(nodes[row].cost), slack)
            stop += 1
    window.stop, window.invertible_stop = stop, stop * network.has_not


@inline_jitable
def _draw_fanin(network: Network, node: int, rng: RandomState) -> int:
    gate = network.nodes[node]
    return to_int64(gate.args[draw_integer(rng, get_arity(gate.code))] >> 1)
