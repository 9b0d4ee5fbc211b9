"""The searches that the run loop drives: for the fewest literals, and for the fewest gates."""

import contextlib
import copy
import math
import threading
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np

from bharal.data.bitsets import WORD_BIT_COUNT, pack
from bharal.errors import InputError
from bharal.logic import annealing, mapping
from bharal.logic.annealing import BEST, CURRENT, LEVEL_COST, SPARE_NODE_COUNT, LogicIsland
from bharal.logic.basis import Basis, Opcode, from_prefix, to_prefix
from bharal.logic.config import LogicConfig
from bharal.logic.initialization import Codes, build_initial_formula
from bharal.logic.network import GATE_WIDTH, Network, NetworkCost
from bharal.logic.resubstitution import UNBOUNDED, Resubstitution, StepKind
from bharal.logic.tree import FormulaTree, build_library
from bharal.logic.truth_table import Bits, Specification, count_essential_inputs
from bharal.models.logic.gates import GATES, Netlist
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.rng import spawn_states
from bharal.runtime.loop import SearchStatus, Stop

_MAX_WORD_COUNT = 2**26  # of node values on one island; a larger circuit is not optimized
_MIN_SPARE_NODE_COUNT = 20  # that a restart's formula must leave free
_MIN_STEP_EVALUATION_COUNT = 4


class LogicOptions(NamedTuple):
    """The arguments that both searches take."""

    gates: frozenset[str]
    max_depth: int | None
    seed: int | None
    stops_on_stagnation: bool  # true if the user set no budget
    config: LogicConfig


class EncodedCircuit(NamedTuple):
    """A formula or a network, as an island stores it."""

    codes: Codes
    cost: float


class CoolingSchedule(NamedTuple):
    """The annealing schedule for a circuit of some size. Lengths and limits are in evaluations."""

    temperatures: tuple[float, float]  # at the start and at the end of a cycle
    cycle_length: float
    stagnation_limit: float  # without an improvement, if the user set no budget
    evaluation_limit: float  # in total, if the user set no budget


class LogicSearch(ABC):
    """Islands that cool in cycles. After each, one resumes from the best and one restarts."""

    revision = 3
    mutable_fields = "_capacity", "_temperature", "_phase", "_evaluations", "_record", "_rng_state"
    _min_size: int  # a lower bound

    def __init__(self, options: LogicOptions, row_count: int) -> None:
        self._options, self._config = options, options.config
        self._basis = Basis.from_gates(options.gates)
        self._word_count = -(-row_count // WORD_BIT_COUNT)
        self._rng = np.random.default_rng(options.seed)
        self._workspaces: dict[int, Any] = {}

    def _create_islands(self, initial: EncodedCircuit, capacity: int, island_count: int) -> None:
        self._capacity = capacity  # the maximum length of a circuit's codes
        self.islands = [
            LogicIsland(np.zeros((2, capacity), np.int32), np.zeros(2, np.int32), np.zeros(2), rng)
            for rng in spawn_states(self._options.seed, island_count)
        ]
        self._restart(initial, 0)

    def _restart(self, circuit: EncodedCircuit, evaluations: int) -> None:
        for island in self.islands:
            _store_circuit(island, CURRENT, circuit)
            _store_circuit(island, BEST, circuit)
        self._temperature = self._compute_schedule(evaluations).temperatures[0]
        self._phase, self._evaluations = 0.0, evaluations
        self._record = int(circuit.cost), evaluations  # the best size, and when it was reached

    @property
    def best(self) -> EncodedCircuit:
        """The best circuit of all islands."""
        return _load_best(min(self.islands, key=lambda island: island.costs[BEST]))

    @property
    def best_size(self) -> int:
        """The literals or gates of the best circuit."""
        cost = min(island.costs[BEST] for island in self.islands)
        return int(cost) % int(annealing.INFEASIBLE_LEVEL_COST)

    def step(self, island: LogicIsland, evaluation_budget: int) -> int:
        """Anneal `island` for `evaluation_budget` evaluations, and return that number."""
        self._anneal(island, evaluation_budget)
        return evaluation_budget

    def synchronize_islands(self, evaluations: int) -> SearchStatus:
        """Update the temperature after `evaluations` in total, and check for termination."""
        best, schedule = self.best, self._compute_schedule(evaluations)
        self._record = min(self._record, (int(best.cost), evaluations))
        self._phase += (evaluations - self._evaluations) / schedule.cycle_length
        self._evaluations = evaluations
        if self._phase >= 1:
            self._phase = 0.0
            _store_circuit(self.islands[0], CURRENT, best)
            if len(self.islands) > 1 and (circuit := self._create_restart()):
                _store_circuit(self.islands[1], CURRENT, circuit)
        start, end = schedule.temperatures
        self._temperature = start * (end / start) ** self._phase

        size, improved_at = self._record
        limit = min(improved_at + schedule.stagnation_limit, schedule.evaluation_limit)
        stop = Stop.STALLED if self._options.stops_on_stagnation and evaluations > limit else None
        stop = Stop.SOLVED if size <= self._min_size else stop
        return SearchStatus(self.best_size, self.best_size, stop)

    def restore_from_results(self, results: Any, evaluations: int) -> None:
        """Start a new cycle from the saved `results`, unless the initial circuit is better."""
        saved, initial = self._parse_results(results), self.best
        if len(saved.codes) > self._capacity:
            self._create_islands(initial, 2 * len(saved.codes), len(self.islands))
        self._restart(saved if saved.cost <= initial.cost else initial, evaluations)

    def release_workspaces(self) -> None:
        """Free the working memory after the run."""
        self._workspaces.clear()

    def _get_workspace(self) -> Any:
        if (thread := threading.get_ident()) not in self._workspaces:
            self._workspaces[thread] = self._create_workspace()
        return self._workspaces[thread]

    @property
    def _rng_state(self) -> Any:
        return self._rng.bit_generator.state

    @_rng_state.setter
    def _rng_state(self, state: Any) -> None:
        self._rng = np.random.default_rng(0)
        self._rng.bit_generator.state = state

    @abstractmethod
    def _parse_results(self, results: Any) -> EncodedCircuit: ...
    @abstractmethod
    def _compute_schedule(self, evaluations: int) -> CoolingSchedule: ...
    @abstractmethod
    def _create_restart(self) -> EncodedCircuit | None: ...
    @abstractmethod
    def _create_workspace(self) -> Any: ...
    @abstractmethod
    def _anneal(self, island: LogicIsland, evaluation_count: int) -> None: ...


class LiteralSearch(LogicSearch):
    """Minimizes the literals in one output's formula, starting from `user_formula` if smaller."""

    def __init__(
        self, inputs: Bits, output: Bits, user_formula: Codes, options: LogicOptions
    ) -> None:
        super().__init__(options, len(output))
        self._inputs, self._output = inputs, output
        self._min_size = count_essential_inputs(inputs, output)
        self._evaluation_work = self._config.formula_overhead + self._word_count
        initial = self._build_formula()
        if user_formula and _encode_formula(user_formula).cost <= initial.cost:
            initial = _encode_formula(user_formula)
        length = len(initial.codes)
        capacity = length + min(length, SPARE_NODE_COUNT) + SPARE_NODE_COUNT
        self._create_islands(initial, capacity, self._config.island_count)

    @property
    def evaluations_per_step(self) -> int:
        """The evaluations of one step, which must amortize loading the formula."""
        minimum = self._capacity // self._config.nodes_per_evaluation
        return max(self._config.formula_step_work // self._evaluation_work, minimum)

    def should_run(self) -> bool:
        """Return whether the formula may be improvable and its values fit in memory."""
        fits_memory = self._capacity * self._word_count <= _MAX_WORD_COUNT
        return self.best_size > self._min_size and fits_memory

    def export_results(self) -> Any:
        """Return the best formula as a model file stores it."""
        return to_prefix(self.best.codes)

    def convert_version1_results(self, attributes: dict[str, Any]) -> Any:
        """Return the best formula of islands stored as codes, lengths and literal counts."""
        islands = (island.fields for island in attributes["islands"])
        codes, lengths, *_ = min(islands, key=lambda fields: fields[2][1])
        return to_prefix(codes[1, : lengths[1]].tolist())

    def _parse_results(self, results: Any) -> EncodedCircuit:
        return _encode_formula(from_prefix(results))

    def _build_formula(self) -> EncodedCircuit:
        def draw_weights() -> Any:
            return self._rng.uniform(1, self._config.max_input_weight, self._inputs.shape[1])

        table, config = (self._inputs, self._output), self._config
        return _encode_formula(build_initial_formula(*table, self._basis, draw_weights, config))

    def _create_restart(self) -> EncodedCircuit | None:
        if self.best_size >= self._config.restart_size:
            return None
        formula = self._build_formula()
        return formula if len(formula.codes) < self._capacity - _MIN_SPARE_NODE_COUNT else None

    def _compute_schedule(self, evaluations: int) -> CoolingSchedule:
        size, config = max(self.best_size, 1), self._config
        is_large = size >= config.large_formula_size
        divisor = config.formula_cycle_divisors[size > config.small_formula_size]
        return CoolingSchedule(
            config.large_formula_temperatures if is_large else config.formula_temperatures,
            config.formula_cycle_factor * size + evaluations / divisor,
            config.formula_stagnation_factor * size**config.stagnation_exponent,
            config.formula_max_work / self._evaluation_work,
        )

    def _anneal(self, island: LogicIsland, evaluation_count: int) -> None:
        formula, workspace = self._get_workspace()
        temperature = float(self._temperature)
        annealing.anneal_formula(island, formula, workspace, evaluation_count, temperature)

    def _create_workspace(self) -> tuple[FormulaTree, Resubstitution]:
        basis, config, all_rows = self._basis, self._config, pack(np.ones(len(self._output)))
        library = build_library(pack(self._inputs.T), all_rows, basis, config)
        formula = FormulaTree.allocate(library, self._capacity, basis.has_not)
        # A step costs one literal for each of its divisors, whose own costs omit one literal.
        costs = np.where([*basis[:5], False, False], [1, 1, 1, 2, 2, 2, 2], UNBOUNDED)
        capacity = annealing.LOCAL_DIVISOR_COUNT + len(library.nodes)
        workspace = Resubstitution.allocate(formula.pool.values, capacity, costs, config, False)
        divisors = workspace.divisors[annealing.LOCAL_DIVISOR_COUNT :]
        divisors["row"], divisors["cost"] = range(len(divisors)), library.nodes["size"] - 1
        divisors["slack"] = UNBOUNDED
        return formula, workspace


class GateSearch(LogicSearch):
    """Minimizes the gates in one network for all outputs, from the best of the exact `netlists`."""

    def __init__(self, table: Specification, netlists: list[Netlist], options: LogicOptions):
        super().__init__(options, len(table.inputs))
        self._table, self._gates = table, options.gates
        self._max_depth = min(options.max_depth or UNBOUNDED, UNBOUNDED)
        max_arity = max(2, *(GATES[name].arity for name in options.gates))
        support_size = max(count_essential_inputs(*pair) for pair in table.iterate_outputs())
        if support_size > max_arity ** min(self._max_depth, support_size):
            raise InputError(
                f"A maximum depth of {self._max_depth} is too small: an output depends on "
                f"{support_size} inputs, and a gate reads at most {max_arity}. Allow more depth."
            )
        self._min_size = math.ceil((support_size - 1) / (max_arity - 1))
        circuits = (self._encode(mapping.balance_netlist(netlist)) for netlist in netlists)
        self._initial = min(circuits, key=lambda circuit: circuit.cost)
        length = len(self._initial.codes)
        is_large = length > GATE_WIDTH * self._config.large_network_size
        island_count = 1 if is_large else self._config.island_count
        self._create_islands(self._initial, length + GATE_WIDTH * SPARE_NODE_COUNT, island_count)

    @property
    def _gate_capacity(self) -> int:
        return (self._capacity - len(self._table.outputs)) // GATE_WIDTH

    @property
    def _evaluation_work(self) -> int:
        extra_gates, extra_words = self._config.network_overhead
        return (self.best_size + extra_gates) * (extra_words + self._word_count)

    @property
    def evaluations_per_step(self) -> int:
        """The evaluations of one step, each of which visits every gate."""
        evaluation_count = int(self._config.network_step_work / self._evaluation_work)
        return max(evaluation_count, _MIN_STEP_EVALUATION_COUNT)

    def should_run(self) -> bool:
        """Return whether the network has a gate to replace and its values fit in memory."""
        fits_memory = 2 * self._gate_capacity * self._word_count <= _MAX_WORD_COUNT
        return len(self.best.codes) > len(self._table.outputs) and fits_memory

    def export_results(self) -> Any:
        """Return the best network as a model file stores it."""
        return dict(zip(("steps", "formulas"), self._decode(self.best).as_steps(), strict=True))

    def finalize_netlist(self, evaluations: int, budget: Budget) -> Netlist:
        """Return the best network after a run of `evaluations`, polished within `budget`."""
        best, config, work = self.best, self._config, self._evaluation_work
        should_polish = self.should_run() and best.cost < annealing.INFEASIBLE_LEVEL_COST
        polish_length = max(
            min(config.polish_work / work, config.polish_factor * self.best_size),
            min(config.polish_evaluation_fraction * evaluations, config.network_max_work / work),
        )
        if should_polish and polish_length > self.best_size:
            best = self._optimize_depth_and_inversions(polish_length, budget)
        netlist = mapping.balance_netlist(self._decode(best))
        if netlist.depth > self._max_depth:
            raise InputError(
                f"No circuit was found within a depth of {self._max_depth}: the shallowest has "
                f"{netlist.depth}. Allow more depth, more time or more kinds of gate."
            )
        if should_polish and "not" in self._gates:
            netlist = mapping.assign_phases(netlist, self._gates, budget, config)
        return netlist.canonicalize()

    def _optimize_depth_and_inversions(self, length: float, budget: Budget) -> EncodedCircuit:
        """Anneal for `length` evaluations: under a lower depth limit, then too cold to deepen."""
        config, [rng] = self._config, spawn_states(self._options.seed, 1)
        island = copy.deepcopy(self.islands[0])._replace(rng=rng)
        _store_circuit(island, BEST, self.best)
        cold = tuple(annealing.INVERSION_COST * count for count in config.inversion_temperatures)
        depth_cycle_count, inversion_cycle_count = config.polish_cycle_counts
        cycles = [config.depth_temperatures] * depth_cycle_count + [cold] * inversion_cycle_count
        stages = [stage for cycle in cycles for stage in enumerate(cycle)]
        stage_length = math.ceil(length / len(stages))
        probabilities = config.exclusion_probability, config.inversion_exclusion_probability
        with contextlib.suppress(KeyboardInterrupt):  # as in a run, the best so far is returned
            for index, temperature in stages:
                if budget.is_out_of_time(config.phase_seconds_per_gate * self.best_size):
                    break
                best, is_cold = _load_best(island), temperature < LEVEL_COST
                if index == 0:
                    _store_circuit(island, CURRENT, best)
                depth = round(best.cost % 1 / LEVEL_COST) - (not is_cold)
                self._run_kernel(island, depth, stage_length, temperature, probabilities[is_cold])
        return _load_best(island)

    def _decode(self, circuit: EncodedCircuit) -> Netlist:
        inputs, outputs, _ = self._table
        return mapping.decode_netlist(circuit.codes, inputs.shape[1], len(outputs), self._gates)

    def _encode(self, netlist: Netlist) -> EncodedCircuit:
        signals = [*netlist.outputs, *(signal for _, args in netlist.gates for signal in args)]
        excess = max((depth := netlist.depth) - self._max_depth, 0)
        measures = NetworkCost(len(netlist.gates), depth, mapping.count_inversions(signals), excess)
        cost = annealing.compute_penalized_cost(measures)
        return EncodedCircuit(mapping.encode_netlist(netlist, self._gates), cost)

    def _parse_results(self, results: Any) -> EncodedCircuit:
        steps, formulas = results["steps"], results["formulas"]
        return self._encode(Netlist.from_formulas(self._table.inputs.shape[1], steps, formulas))

    def _create_restart(self) -> EncodedCircuit:
        return self._initial

    def _compute_schedule(self, evaluations: int) -> CoolingSchedule:
        size, config = max(self.best_size, 1), self._config
        return CoolingSchedule(
            config.network_temperatures,
            config.network_cycle_factor * size + evaluations / config.network_cycle_divisor,
            config.network_stagnation_factor * size**config.stagnation_exponent,
            config.network_max_work / self._evaluation_work,
        )

    def _anneal(self, island: LogicIsland, evaluation_count: int) -> None:
        probability = self._config.exclusion_probability
        self._run_kernel(island, self._max_depth, evaluation_count, self._temperature, probability)

    def _run_kernel(
        self, island: LogicIsland, depth: int, length: int, temperature: float, probability: float
    ) -> None:
        network, workspace = self._get_workspace()
        network.status["max_depth"] = depth
        library = mapping.build_gate_library(self._gates)
        arguments = length, float(temperature), float(probability)
        annealing.anneal_network(island, network, workspace, library, *arguments)

    def _create_workspace(self) -> tuple[Network, Resubstitution]:
        (inputs, _, care), basis, config = self._table, self._basis, self._config
        # With the rows shuffled, one word of them is enough to reject most divisors.
        order = np.random.default_rng(0).permutation(len(inputs))
        bitsets = pack(inputs[order].T), pack(care[:, order])
        network = Network.allocate(*bitsets, self._gate_capacity, self._gates, config)
        has_both = basis.has_and and basis.has_or
        costs = np.where([*basis[:5], has_both, has_both], [1, 1, 1, 1, 1, 2, 2], UNBOUNDED)
        if has_both and basis.has_not and not basis.has_xor:
            costs[StepKind.XOR] = 1 if basis.has_if else 3
        capacity = len(network.nodes)
        return network, Resubstitution.allocate(network.values, capacity, costs, config, True)


def _encode_formula(codes: Codes) -> EncodedCircuit:
    return EncodedCircuit(codes, float(np.count_nonzero(np.array(codes) >= Opcode.LEAF)))


def _store_circuit(island: LogicIsland, slot: int, circuit: EncodedCircuit) -> None:
    island.codes[slot, : len(circuit.codes)] = circuit.codes
    island.lengths[slot], island.costs[slot] = len(circuit.codes), circuit.cost


def _load_best(island: LogicIsland) -> EncodedCircuit:
    codes = island.codes[BEST, : island.lengths[BEST]].tolist()
    return EncodedCircuit(codes, float(island.costs[BEST]))
