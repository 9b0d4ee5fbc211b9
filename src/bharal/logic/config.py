"""The tuned numbers of the logic search. Changing one compiles nothing.

Sizes and temperatures are in literals for a formula, and in gates for a network. Work is in 64-bit
words of simulated values, of which 4e6 take about 10 ms.
"""

from typing import NamedTuple

import numpy as np

from bharal.runtime.kernels.jit import Record


class ResynthesisConfig(NamedTuple):
    """The numbers that kernels read, as a record, while they propose a replacement for a node."""

    ascent_count: int = 3  # draws that may move the replaced formula node to its parent
    ascent_probability: float = 0.4  # of that move, in one draw
    window_height: int = 4  # levels; a formula's divisors lie under an ancestor fewer above
    pivot_descent_probability: float = 0.5  # that the pivot divisor moves to one of its fanins
    neutral_match_probability: float = 0.2  # of accepting a single divisor that saves nothing
    cost_offset: float = 1.01  # gates added to a divisor's cost in its merit; over 1
    match_noise: float = 0.9  # gates of uniform noise in the cost of a matching divisor
    noise_cutoff: float = 8.0  # mean noise draws; a divisor further behind the best is skipped
    form_noise: float = 2.5  # inversions of uniform noise in the choice of a gate form
    output_inversion_cost: float = 0.5  # inversions that a form's inverted output counts as
    excess_depth_cost: float = 2.0  # gates per level beyond the depth limit
    excess_path_weight: float = 0.25  # levels per unit of log(paths beyond the depth limit)

    def to_record(self) -> Record:
        """Return the fields as a NumPy record, whose type does not depend on their values."""
        return np.array([tuple(self)], _RECORD)[0]


_RECORD = np.dtype([*ResynthesisConfig.__annotations__.items()], align=True)


class LogicConfig(NamedTuple):
    """The tuned numbers of one logic search."""

    resynthesis: ResynthesisConfig = ResynthesisConfig()
    island_count: int = 2
    max_input_weight: float = 1.3  # random weights from 1 to this break ties between inputs
    purity_weight: float = 4.0  # rows of influence per unit of purity, in the decision tree
    stagnation_exponent: float = 1.5  # the stagnation limit grows as this power of the size
    # The search for the fewest literals. Step probabilities are indexed by `StepKind`.
    formula_step_probabilities: tuple[float, ...] = (0, 0, 0.4, 0.1, 0.1, 0, 0, 0)
    formula_merit_noise: float = 0.3  # as a fraction of a divisor's merit
    formula_temperatures: tuple[float, float] = (1.6, 0.4)  # at a cycle's start and end
    large_formula_temperatures: tuple[float, float] = (0.2, 0.2)
    large_formula_size: int = 500  # literals from which those apply
    small_formula_size: int = 25  # literals up to which cycles grow slowly
    formula_cycle_factor: int = 200  # evaluations in a cycle, per literal
    formula_cycle_divisors: tuple[int, int] = (30, 3)  # plus evaluations so far / this: small, not
    formula_stagnation_factor: int = 1000  # evaluations without a gain, at size 1
    restart_size: int = 100  # literals under which an island restarts from a new formula
    formula_overhead: int = 15  # words of fixed work in one evaluation
    formula_step_work: int = 30_000  # evaluations times words, in one step
    formula_max_work: float = 2e7  # the same, in a run with no budget
    nodes_per_evaluation: int = 20  # a step has at least one evaluation per this much capacity
    library_size: int = 30_000  # enumerated formulas, at most
    library_word_count: int = 400_000  # words of their values, at most
    library_work: int = 6_000_000  # enumerated formulas times (1 + words / 4), at most
    search_time_fraction: float = 0.97  # of `max_time`; the rest is for the last step and check
    # The search for the fewest gates.
    network_step_probabilities: tuple[float, ...] = (0, 0, 0.2, 0.2, 0.2, 0.1, 0.1, 0)
    network_merit_noise: float = 0.6  # as a fraction of a divisor's merit
    network_temperatures: tuple[float, float] = (1.8, 0.45)  # at a cycle's start and end
    exclusion_probability: float = 0.9  # that a replacement may not use one of the gate's fanins
    large_network_size: int = 300  # initial gates above which there is only one island
    network_cycle_factor: int = 300  # evaluations in a cycle, per gate
    network_cycle_divisor: int = 2  # plus the evaluations so far divided by this
    network_stagnation_factor: int = 5000  # evaluations without a gain, at size 1
    network_overhead: tuple[int, int] = (5, 18)  # gates and words added in an evaluation's work
    network_step_work: float = 4e6  # in one step
    network_max_work: float = 2e9  # in a run with no budget, or in polishing
    # Polishing, which reduces the best network's depth and then its inversions.
    polish_work: float = 4e7  # after a short run
    polish_factor: int = 2000  # evaluations per gate after a short run, at most
    polish_evaluation_fraction: float = 0.04  # of a long run's evaluations
    polish_time_fractions: tuple[float, float] = (0.07, 1 / 3)  # of `max_time`: usual, maximum
    min_polish_seconds: float = 0.15  # unless that exceeds the maximum fraction
    depth_temperatures: tuple[float, ...] = (0.6, 0.4, 0.3, 0.2)  # one cycle, in gates
    inversion_temperatures: tuple[float, ...] = (2, 1, 0.5, 0.3)  # one cycle, in inversions
    polish_cycle_counts: tuple[int, int] = (4, 3)  # of those two kinds
    inversion_exclusion_probability: float = 0.4  # `exclusion_probability` in the second kind
    phase_seconds_per_gate: float = 5e-5  # of `max_time`, reserved for phase assignment
    neutral_sweep_count: int = 5  # sweeps of phase assignment that accept flips with no gain
    neutral_flip_count: int = 5000  # flips tried in all those sweeps, at most


DEFAULT_CONFIG = LogicConfig()
