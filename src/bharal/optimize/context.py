"""The state that the methods of one optimization share."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.optimize.cache import EvaluationCache
from bharal.optimize.config import OptimizerConfig
from bharal.optimize.genome import Genome
from bharal.optimize.scores import ScoreParser
from bharal.optimize.tolerances import Tolerances
from bharal.optimize.trials import TrialRows, Trials
from bharal.runtime.budget import Budget

MAX_BATCH_SIZE = 1_000_000


@dataclass
class NoiseState:
    """What is known of the noise in the objective, and the recommended candidates."""

    is_present: bool = False
    needs_check: bool = False  # whether evaluations are still to be repeated, to detect noise
    scale: float = math.inf  # a rough standard deviation, from the first repeats
    finalists: Genes | None = None  # the likeliest to be best comes first
    has_favorite: bool = False  # whether a model of many evaluations ranked the first finalist
    estimate: TrialRows | None = None  # the recommendation, with the means of its repeats
    standard_errors: Floats | None = None  # of those means
    is_estimate_complete: bool = False  # whether it has all the repeats that were planned


@dataclass
class StageHints:
    """What one stage of a plan has learned, for later stages."""

    has_warm_start: bool = False  # whether the best trial is likely to be near an optimum
    is_separable: bool = False  # whether the objective is a sum over its variables
    has_precedence: bool = False  # whether it depends on which elements come earlier than others
    needs_smoothing: bool = False  # whether differential evolution ended where CMA-ES may gain
    noise_round_end: float = 0  # the evaluation count at which the round under noise ends
    mutation_statistics: Any = None  # shared by all climbs and annealing runs
    annealer: Any = None  # shared by all rounds of `DiscreteAnnealing`
    annealing_work: float = 0  # of those rounds
    annealing_start_key: float = math.inf  # the best sort key before the last of them
    has_annealed_plainly: bool = False  # whether `SimulatedAnnealing` has replaced one of them
    # `StageSchedule.restart` resets the rest.
    covariance: Floats | None = None  # about the best point, from the method that found it
    rediscovery_count: int = 0  # consecutive descents that converged to the best point
    restart_count: int = 0  # of BFGS
    large_population: int = 0  # of the last large restart of CMA-ES


@dataclass
class Context:
    """The problem, trials and random generator of one optimization."""

    config: OptimizerConfig
    genome: Genome
    trials: Trials
    budget: Budget
    rng: np.random.Generator
    parser: ScoreParser
    tolerances: Tolerances
    noise: NoiseState
    target: float | None
    batch_size: int  # populations are rounded up to a multiple of this
    algorithm: Any  # the user's `GeneticAlgorithm`, if any
    cache: EvaluationCache | None
    # A precheck is a constraint that is evaluated first. A candidate that fails one gets no value.
    has_prechecks: bool
    has_default_budget: bool = False  # if so, the work of annealing counts against it too
    is_feasible: Callable[[Genes], NDArray[np.bool_]] | None = None  # by inequality prechecks
    has_outcome_constraints: bool = False  # whether the objective has returned constraints
    is_repairing: bool = False  # whether candidates are being moved onto equalities
    is_out_of_order: bool = False  # whether scores have arrived in another order than proposals
    pending_count: int = 0  # candidates that were proposed and are not yet scored
    hints: StageHints = field(default_factory=StageHints)

    @property
    def committed_count(self) -> int:
        """The number of evaluations that are complete or pending."""
        return self.trials.evaluation_count + self.pending_count

    @property
    def has_constraints(self) -> bool:
        """Whether there are prechecks, or the objective has returned constraints."""
        return self.has_prechecks or self.has_outcome_constraints

    def estimate_remaining_evaluations(self) -> float:
        """Return the uncommitted evaluations. Under a time limit, extrapolate the rate so far."""
        spent, seconds = self.trials.evaluation_count, self.budget.seconds
        remaining = self.budget.count_remaining_evaluations(spent)
        if seconds is not None and spent:
            elapsed = self.budget.get_elapsed_seconds()
            remaining = min(remaining, spent * (seconds - elapsed) / elapsed)
        return remaining - self.pending_count

    def compute_used_fraction(self) -> float:
        """Return the used fraction of the budget, from 0 to 1."""
        work = self.hints.annealing_work if self.has_default_budget else 0
        return self.budget.compute_used_fraction(max(self.committed_count, int(work)))

    def estimate_total_evaluations(self) -> float:
        """Return the expected evaluation count of the whole run."""
        return self.committed_count + self.estimate_remaining_evaluations()

    def round_to_batches(self, size: float) -> int:
        """Return `size` rounded up to a multiple of `batch_size`."""
        return math.ceil(size / self.batch_size) * self.batch_size

    def is_on_target(self, key: float) -> bool:
        """Return whether there is a target, and the sort `key` reaches it."""
        return self.target is not None and key <= self.trials.sign * self.target

    def get_region_trials(self) -> TrialRows:
        """Return the readable trials that are in the search region, and the best."""
        rows, genome = self.trials.get_readable_rows(), self.genome
        if not len(genome.wide_indices):
            return rows
        genes = genome.mask_absent(rows.genes)
        is_outside = (genes < genome.layout["low"]) | (genes > genome.layout["high"])
        return rows.take(~is_outside.any(axis=1) | (rows.sort_keys[:, 0] <= self.trials.best_key))

    def get_best_genes(self) -> Genes:
        """Return the genes of the best trial, or random genes if there is no trial."""
        if not self.trials.row_count:
            return self.genome.sample(1, self.rng)[0]
        return self.trials.best.genes[0]

    def get_best_point(self) -> Floats:
        """Return `get_best_genes` as a point of the unit cube."""
        return self.genome.to_unit(self.get_best_genes())
