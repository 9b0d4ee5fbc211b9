"""The order in which methods run: a plan for each class of problem, and its schedule.

A plan is an opening and a cycle of stages. A stage returns a new method, or None to be skipped.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from bharal.ga.genes import Genes
from bharal.optimize.config import OptimizerConfig
from bharal.optimize.context import Context
from bharal.optimize.genome import GeneKind, Genome
from bharal.optimize.methods.annealing import HillClimbing, SimulatedAnnealing
from bharal.optimize.methods.base import Method, Proposal, RandomSampling
from bharal.optimize.methods.cma_es import CMAES, compute_default_population
from bharal.optimize.methods.constraint_probe import ConstraintProbe, list_probes
from bharal.optimize.methods.coordinate_search import CoordinateSearch, SeparabilityTest
from bharal.optimize.methods.descent import GaussNewton, QuasiNewton
from bharal.optimize.methods.differential_evolution import DifferentialEvolution
from bharal.optimize.methods.discrete_annealing import (
    DiscreteAnnealing,
    has_step_limit,
    has_used_all_steps,
)
from bharal.optimize.methods.genetic import GeneticSearch
from bharal.optimize.methods.mutation import generate_mutants
from bharal.optimize.methods.noise import FinalEstimation, NoiseCheck, SuccessiveHalving
from bharal.optimize.methods.noisy_cma_es import NoisyCMAES
from bharal.optimize.methods.priority_search import PrecedenceTest, PrioritySearch
from bharal.optimize.methods.surrogate import SurrogateSearch
from bharal.optimize.scores import WORST_FEASIBLE_KEY
from bharal.optimize.trials import truncate_front

_MAX_METHOD_COUNT = 1000


class ProblemClass(IntEnum):
    """What is known of a problem. It may change as scores arrive."""

    UNSAMPLED = 0
    USER_ALGORITHM = 1
    NOISY = 2
    MULTIOBJECTIVE = 3
    RESIDUALS = 4
    CONSTRAINED = 5
    REAL = 6
    DISCRETE = 7
    MIXED = 8


class StagePlan(NamedTuple):
    """Stages that run once, and stages that then repeat indefinitely."""

    opening: tuple[Callable[[Context], Method | None], ...]
    cycle: tuple[Callable[[Context], Method | None], ...]


def classify_problem(context: Context) -> ProblemClass:
    """Return the first class that fits the problem and the trials in `context`."""
    genome, trials = context.genome, context.trials
    if not context.algorithm and trials.row_count < _compute_sample_size(context):
        return ProblemClass.UNSAMPLED
    if context.noise.is_present:
        return ProblemClass.NOISY
    if context.algorithm:
        return ProblemClass.USER_ALGORITHM
    if trials.objective_count > 1:
        return ProblemClass.MULTIOBJECTIVE
    if genome.real_count and context.parser.residuals and _is_low_dimensional(context):
        return ProblemClass.RESIDUALS
    if genome.real_count and context.has_outcome_constraints and _can_use_gradients(context):
        return ProblemClass.CONSTRAINED
    if genome.is_all_real:
        return ProblemClass.REAL
    return ProblemClass.DISCRETE if is_combinatorial(genome, context.config) else ProblemClass.MIXED


def is_combinatorial(genome: Genome, config: OptimizerConfig) -> bool:
    """Return whether no gene is real, and any integer could be a label among many others."""
    layout, limits = genome.layout[genome.numeric_indices], config.discrete
    are_labels = (layout["high"] - layout["low"] < limits.max_label_count).all()
    is_long = not len(layout) or genome.width >= limits.min_integer_gene_count
    is_exact = (genome.layout["kind"] >= GeneKind.INTEGER).all() and not genome.is_infinite.any()
    return bool(are_labels and is_long and is_exact)


def compute_default_budget(genome: Genome, config: OptimizerConfig) -> int:
    """Return the evaluations for a run with no limit, which grow with a combinatorial space."""
    limits, bit_count = config.budget, 0.0
    if is_combinatorial(genome, config):
        bit_count = sum(space.count_bits() for _, space, _ in genome.variables)
    budget = round(limits.evaluations_per_squared_bit * bit_count**2, -3)
    return int(min(max(budget, limits.min_evaluations), limits.max_evaluations))


def is_noise_check_due(context: Context) -> bool:
    """Return whether the initial sample is scored, and the best trial has a value."""
    size = min(_compute_sample_size(context), context.genome.candidate_count)
    return (
        context.trials.row_count >= size and not np.isnan(context.trials.best.scores.values).any()
    )


# Stages for any space


def _compute_sample_size(context: Context) -> int:
    config = context.config.plan
    size = min(config.base_sample_size + context.genome.width, config.max_sample_size)
    return context.round_to_batches(size)


def _compute_round_budget(context: Context, minimum: float) -> float:
    """Return a multiple of the evaluations so far; or the remainder, if no later round fits."""
    config, remaining = context.config.plan, max(context.estimate_remaining_evaluations(), 1)
    budget = max(minimum, config.round_growth * context.trials.evaluation_count)
    return remaining if remaining < config.last_round_factor * budget else budget


def _compute_surrogate_budget(context: Context, max_budget: float) -> float:
    """A model costs milliseconds an evaluation, so its part falls to 0 at `max_budget` in all."""
    genome, config = context.genome, context.config.surrogate
    option_count = genome.layout["high"][genome.kinds == GeneKind.CHOICE].sum()
    if genome.width > config.max_gene_count or option_count > config.max_option_count:
        return 0
    if context.budget.is_unlimited():
        return config.unlimited_evaluations - context.committed_count
    total = context.estimate_total_evaluations()
    return min(total, max_budget - total) - context.committed_count


def _sample_randomly(context: Context) -> Method:
    return RandomSampling(context, _compute_sample_size(context))


def _run_surrogate(context: Context, has_reals: bool = False) -> Method | None:
    config = context.config.surrogate
    max_budget = config.max_real_budget if has_reals else config.max_budget
    if (budget := _compute_surrogate_budget(context, max_budget)) <= 0:
        return None
    context.hints.has_warm_start |= budget > config.warm_start_evaluations
    return SurrogateSearch(context, budget)


def _run_genetic(context: Context, budget: float = math.inf) -> Method:
    if context.algorithm:
        return GeneticSearch(context, context.algorithm.population, budget)
    config, has_many = context.config.genetic, context.trials.objective_count >= 4
    max_size = config.many_objective_population if has_many else config.max_population
    size = min(context.estimate_remaining_evaluations(), budget) / config.generation_count
    size = min(max(size, config.min_population), max_size)
    return GeneticSearch(context, context.round_to_batches(size), budget)


# Stages for discrete and mixed spaces


def _run_best_climb(context: Context, is_final: bool = False) -> Method | None:
    if context.genome.is_all_real:
        return None
    config = context.config.annealing
    factor = config.final_stagnation_factor if is_final else config.first_stagnation_factor
    limit = config.base_stagnation_limit + factor * context.genome.width
    return HillClimbing(context, context.get_best_genes(), context.trials.best_key, limit)


def _run_first_climb(context: Context) -> Method | None:
    return None if context.has_constraints else _run_best_climb(context)


def _compute_priority_budget(context: Context) -> float:
    """Return 0 unless the space is one unconstrained permutation, and the budget suffices."""
    genome, config = context.genome, context.config.priority
    is_permutation = len(genome.variables) == 1 and genome.kinds[0] == GeneKind.PERMUTATION
    minimum, maximum = (genome.width * limit for limit in config.evaluation_range)
    budget = min(config.budget_fraction * context.estimate_remaining_evaluations(), maximum)
    return budget if is_permutation and not context.has_constraints and budget >= minimum else 0


def _run_short_climb(context: Context) -> Method | None:
    if not _compute_priority_budget(context) or not (climb := _run_best_climb(context)):
        return None
    climb.budget = float(context.config.priority.climb_evaluations * context.genome.width)
    return climb


def _test_precedence(context: Context) -> Method | None:
    return PrecedenceTest(context) if _compute_priority_budget(context) else None


def _search_priorities(context: Context) -> Method | None:
    budget = context.hints.has_precedence and _compute_priority_budget(context)
    return PrioritySearch(context, budget) if budget else None


def _probe_constraints(context: Context) -> Method | None:
    if not context.has_constraints or not len(features := list_probes(context)):
        return None
    budget = context.config.discrete.max_probe_fraction * context.estimate_remaining_evaluations()
    is_affordable = len(features) - context.genome.width <= budget or context.has_prechecks
    return ConstraintProbe(context, features) if is_affordable else None


def _compute_annealing_work(context: Context) -> float:
    """Return a multiple of the work so far; or enough for the rest, if no later round would fit.

    A budget of evaluations says nothing of the rest while most work is on the models, or may be.
    """
    config, spent = context.config.discrete, context.hints.annealing_work
    growth, used = context.config.plan.round_growth, context.compute_used_fraction()
    budget = max(config.round_work * context.genome.width, growth * spent)
    if used >= 1 or (has_step_limit(context) and not 0 < spent <= context.committed_count):
        return budget
    work = max(spent, context.committed_count)
    is_last = config.last_round_factor * budget * used > (1 - used) * work
    return max(budget, growth * work * (1 - used) / used) if is_last else budget


def _run_annealing(context: Context) -> Method:
    """Run a round on the additive models, or one of plain annealing.

    Plain annealing takes far less time for each evaluation. It runs if the models are of no use,
    and after a round in which they found nothing better, unless there are equalities to keep.
    """
    config, hints, key = context.config.discrete, context.hints, context.trials.best_key
    method = DiscreteAnnealing(context, _compute_annealing_work(context))
    is_useful, has_equalities = (
        method.is_useful(context),
        context.trials.best.scores.equalities.size,
    )
    is_stagnant = is_useful and hints.annealing_start_key == key < WORST_FEASIBLE_KEY
    if is_useful and (not is_stagnant or context.has_default_budget or has_equalities):
        hints.annealing_start_key = key
        return method
    hints.annealing_start_key = key if is_stagnant and has_used_all_steps(context) else math.inf
    minimum = context.config.annealing.round_evaluations * context.genome.width
    budget = _compute_round_budget(context, max(minimum, is_stagnant * hints.annealing_work))
    plain = SimulatedAnnealing(context, context.get_best_genes(), key, budget)
    hints.has_annealed_plainly = True
    if not is_useful and method.is_useful(context):  # the next round can use the models again
        plain.max_proposal_ratio = config.max_proposal_ratio
    return plain


def _run_exploration(context: Context) -> Method:
    """Use differential evolution; or annealing, for permutations or many bits and choices."""
    genome, plan, config = context.genome, context.config.plan, context.config.evolution
    per_gene = config.round_evaluations if genome.is_all_real else plan.exploration_evaluations
    has_many_bits = (genome.kinds >= GeneKind.BIT).sum() > plan.max_exploration_bit_count
    if needs_annealing := has_many_bits or GeneKind.PERMUTATION in genome.kinds:
        per_gene = plan.exploration_evaluations
    budget = plan.exploration_fraction * _compute_round_budget(context, per_gene * genome.width)
    if needs_annealing:
        key = context.trials.best_key
        return SimulatedAnnealing(context, context.get_best_genes(), key, budget)
    size = max(budget / config.mixed_generation_count, config.mixed_min_population)
    size = min(size, _evaluate_line(config.max_population, genome.width))
    return DifferentialEvolution(context, size, budget, context.config.mixed_strategy)


# Stages for real variables


def _evaluate_line(coefficients: tuple[int, int], n: int) -> int:
    return coefficients[0] + coefficients[1] * n


def _is_low_dimensional(context: Context) -> bool:
    return context.genome.real_count <= context.config.plan.max_gradient_dimension


def _can_use_gradients(context: Context) -> bool:
    return not context.has_prechecks and _is_low_dimensional(context)


def _can_evolve(context: Context) -> bool:
    minimum = context.config.evolution.min_evaluations * context.genome.real_count
    return _is_low_dimensional(context) and context.estimate_remaining_evaluations() >= minimum


def _run_first_descent(context: Context) -> Method | None:
    """Run BFGS from the best point, which is the fastest method on a smooth objective."""
    config, probe_count = context.config.descent, context.genome.real_count + 1
    fraction = min(config.max_budget_fraction, config.probe_scale / probe_count)
    fraction = config.budget_fraction if _can_evolve(context) else fraction
    minimum, maximum = (probe_count * limit for limit in config.gradient_count_range)
    budget = min(fraction * context.estimate_remaining_evaluations(), maximum)
    if not _can_use_gradients(context) or budget < minimum:
        return None
    return QuasiNewton(context, context.get_best_point(), budget, math.inf)


def _run_first_cma_es(context: Context) -> Method | None:
    """Run CMA-ES from the best point, unless the budget suffices for differential evolution."""
    config, is_warm = context.config.cma_es, context.hints.has_warm_start
    can_evolve = _can_evolve(context) and _can_use_gradients(context)
    if can_evolve and context.budget.evaluations and not is_warm:
        return None
    # With many variables, the center of the cube is nearer to most points than a random one is.
    is_centered = not is_warm and not _is_low_dimensional(context)
    center = np.full(context.genome.width, 0.5) if is_centered else context.get_best_point()
    sigma = config.warm_sigma if is_warm else config.cold_sigma
    return CMAES(context, center, sigma, compute_default_population(context.genome.real_count))


def _compute_grid_size(context: Context) -> int:
    """Return the points on each line of a coordinate search, or 0 if there would be too few."""
    config, remaining = context.config.coordinate_search, context.estimate_remaining_evaluations()
    size = remaining / (config.budget_divisor * context.genome.width)
    size -= config.refinement_evaluations
    minimum, maximum = config.sample_count_range
    return int(min(size, maximum)) if size >= minimum + 1 else 0


def _test_separability(context: Context) -> Method | None:
    context.hints.is_separable = context.genome.width == 1
    is_useful = _compute_grid_size(context) and not context.is_repairing
    return SeparabilityTest(context) if is_useful and context.genome.width > 1 else None


def _search_coordinates(context: Context) -> Method | None:
    if not context.hints.is_separable or not (grid_size := _compute_grid_size(context)):
        return None
    return CoordinateSearch(context, context.get_best_point(), grid_size)


def _refine_best(context: Context, sigma: float | None = None, size: int = 0) -> CMAES | None:
    """Run CMA-ES on the real genes of the best candidate, with a population of `size`."""
    if not (n := context.genome.real_count):
        return None
    sigma = sigma or context.config.cma_es.refinement_sigma
    size = size or compute_default_population(n)
    return CMAES(context, context.get_best_point(), sigma, size, context.trials.best_key)


def _refine_coordinates(context: Context) -> Method | None:
    sigma = context.config.cma_es.line_search_sigma
    return _refine_best(context, sigma) if context.hints.is_separable else None


def _run_evolution(context: Context) -> Method | None:
    """Run differential evolution, with as large a population as can converge in its budget."""
    if not _can_evolve(context):
        return None
    config, n = context.config.evolution, context.genome.real_count
    sufficient = max(config.sufficient_evaluations * n * n, 2 * context.trials.evaluation_count)
    round_budget = _compute_round_budget(context, config.round_evaluations * n)
    budget = min(config.round_fraction * round_budget, sufficient)
    generation_count = min(_evaluate_line(config.generation_count, n), config.max_generation_count)
    size = min(budget / generation_count, _evaluate_line(config.max_population, n))
    size += config.extra_population
    return DifferentialEvolution(context, size, budget, context.config.real_strategy)


def _smooth_local_minima(context: Context) -> Method | None:
    """Run CMA-ES with a large population about the best point, to average over local minima."""
    if not context.hints.needs_smoothing:
        return None
    context.hints.needs_smoothing = False
    config, n = context.config.cma_es, context.genome.real_count
    generation_count = _evaluate_line(config.smoothing_generations, n)
    size = context.estimate_remaining_evaluations() / generation_count
    default = compute_default_population(n)
    size = min(max(size, default), config.max_smoothing_factor * default)
    return _refine_best(context, size=int(size))


def _refine_with_covariance(context: Context) -> Method | None:
    covariance, context.hints.covariance = context.hints.covariance, None
    if covariance is None or len(covariance) != context.genome.real_count:
        return None
    method = _refine_best(context, context.config.cma_es.polish_sigma)
    return method and method.with_covariance(covariance)


def _restart_bfgs(context: Context) -> Method | None:
    config, spent = context.config.descent, context.trials.evaluation_count
    max_count = config.base_restart_count + spent / config.evaluations_per_restart
    if context.hints.restart_count + 1 > max_count:
        return None
    context.hints.restart_count += 1
    is_affordable = _can_use_gradients(context) and _can_evolve(context)
    return _run_random_descent(context) if is_affordable else None


def _restart_large_cma_es(context: Context) -> Method:
    """Run CMA-ES from a random point, with twice the population each time."""
    config, n, hints = context.config.cma_es, context.genome.real_count, context.hints
    default = compute_default_population(n)
    size = context.estimate_remaining_evaluations() / _evaluate_line(config.restart_generations, n)
    size = min(max(size, 2 * default), config.max_population_factor * default)
    hints.large_population = size = int(min(size, 2 * (hints.large_population or 2 * default)))
    center = context.rng.uniform(*config.large_restart_range, context.genome.width)
    return CMAES(context, center, config.large_restart_sigma, size, context.trials.best_key)


def _restart_small_cma_es(context: Context) -> Method:
    """Run CMA-ES from a random point or the best, with a random sigma and a small population."""
    config, rng, n = context.config.cma_es, context.rng, context.genome.real_count
    is_from_best = rng.random() < config.best_start_probability
    center = context.get_best_point() if is_from_best else rng.random(context.genome.width)
    sigma = config.cold_sigma * config.small_sigma_ratio ** -rng.random()
    growth = context.trials.evaluation_count // (config.small_growth_evaluations * n)
    size = compute_default_population(n) * (1 + min(growth, config.max_small_growth))
    return CMAES(context, center, sigma, size, context.trials.best_key)


def _run_descent(context: Context, genes: Genes, incumbent_key: float) -> Method | None:
    """Run SQP or Levenberg-Marquardt, unless the latest restarts all found the best point."""
    config = context.config.descent
    if incumbent_key < math.inf and context.hints.rediscovery_count >= config.max_rediscovery_count:
        return None
    method_type = GaussNewton if context.parser.residuals else QuasiNewton
    budget = config.restart_gradient_count * (context.genome.real_count + 2)
    return method_type(context, context.genome.to_unit(genes), budget, incumbent_key)


def _run_best_descent(context: Context) -> Method | None:
    return _run_descent(context, context.get_best_genes(), math.inf)


def _run_random_descent(context: Context) -> Method | None:
    return _run_descent(context, context.genome.sample(1, context.rng)[0], context.trials.best_key)


def _run_basin_hop(context: Context) -> Method | None:
    genome, rng = context.genome, context.rng
    genes = generate_mutants(context, context.get_best_genes()[None], 1)[0]
    resampled = rng.choice(genome.real_indices, rng.integers(1, 3))
    genes[resampled] = genome.sample(1, rng)[0, resampled]
    return _run_descent(context, genes, context.trials.best_key)


# Stages under noise: each round is a search, a race among its finalists, and an estimate


def _compute_round_end(context: Context) -> float:
    """Return an evaluation count. A budget of evaluations is one round; otherwise rounds grow."""
    config, spent = context.config.noise, context.committed_count
    total = context.estimate_total_evaluations()
    end = max(config.round_growth * spent, context.config.surrogate.unlimited_evaluations)
    if context.budget.seconds is None:
        return end if context.budget.is_unlimited() else total
    if total != context.budget.evaluations:
        total = spent + config.time_safety_factor * (total - spent)
    return total if total < config.round_growth * end else end


def _compute_reserves(context: Context) -> tuple[int, int]:
    """Return the evaluations for the race, and for the estimate."""
    config, total = context.config.noise, context.hints.noise_round_end
    if context.trials.objective_count > 1:
        return 0, max(int(total / config.front_estimate_divisor), 4)
    has_model = context.genome.is_all_numeric and not context.algorithm
    divisor = config.model_race_divisor if has_model else config.race_divisor
    return int(total / divisor), max(int(config.estimate_factor * math.sqrt(total)), 3)


def _select_finalists(context: Context, max_count: int) -> Genes:
    genes = context.noise.finalists
    if not context.trials.row_count:
        genes = context.get_best_genes()[None]
    elif genes is None:
        rows = context.trials.get_readable_rows()
        genes = rows.genes[rows.sort_keys[:, 0].argsort(kind="stable")]
    genes = context.genome.canonicalize(genes)
    return genes[np.sort(np.unique(genes, axis=0, return_index=True)[1])[:max_count]]


def _search_under_noise(context: Context) -> Method | None:
    config, noise, spent = context.config, context.noise, context.committed_count
    context.hints.noise_round_end = end = _compute_round_end(context)
    budget = end - spent - sum(_compute_reserves(context))
    if budget < (config.noise.min_search_fraction * spent if noise.is_estimate_complete else 1):
        return None
    noise.has_favorite = False
    if context.algorithm:
        return _run_genetic(context, budget)
    if _compute_surrogate_budget(context, config.surrogate.max_real_budget) >= budget:
        return SurrogateSearch(context, budget)
    if context.trials.objective_count > 1 or not context.genome.is_all_numeric:
        return _run_genetic(context, budget)
    center = context.genome.to_unit(_select_finalists(context, 1)[0])
    return NoisyCMAES(context, center, config.noise.sigmas[noise.finalists is not None], budget)


def _run_race(context: Context) -> Method | None:
    budget, reserve = _compute_reserves(context)
    if (budget := int(min(budget, context.estimate_remaining_evaluations() - reserve))) < 4:
        return None
    max_count = max(budget // context.config.noise.evaluations_per_finalist, 2)
    finalists = _select_finalists(context, max_count)
    return SuccessiveHalving(context, finalists, budget) if len(finalists) > 1 else None


def _estimate_winner(context: Context) -> Method:
    """Evaluate the winner again, or points spread along the front."""
    config, budget = context.config.noise, _compute_reserves(context)[1]
    remaining = max(int(min(context.estimate_remaining_evaluations(), 2**40)), 1)
    if remaining < 2 * budget:
        budget = remaining
    if context.trials.objective_count <= 1:
        return FinalEstimation(context, _select_finalists(context, 1), budget)
    genes, keys, _ = context.trials.get_optimal_rows()
    size = max(budget // config.evaluations_per_front_point, 1)
    size = min(size, config.max_front_point_count, len(keys))
    return FinalEstimation(context, genes[truncate_front(keys, size)], budget)


_run_real_surrogate = partial(_run_surrogate, has_reals=True)
_FINISH = (_refine_best, partial(_run_best_climb, is_final=True))
_RESTARTS = (_restart_bfgs,) * 6
_MULTISTART = (*(_run_random_descent,) * 5, _run_basin_hop) * 6
_BASIN_HOPS = (_run_basin_hop, _run_random_descent) * 8
_COORDINATES = (_test_separability, _search_coordinates, _refine_coordinates)
_PRIORITIES = (_run_short_climb, _test_precedence, _search_priorities)
_EVOLUTION = (_run_evolution, _smooth_local_minima, _refine_with_covariance)

PLANS = {
    ProblemClass.UNSAMPLED: StagePlan((), (_sample_randomly,)),
    ProblemClass.USER_ALGORITHM: StagePlan((), (_run_genetic,)),
    ProblemClass.NOISY: StagePlan((), (_search_under_noise, _run_race, _estimate_winner)),
    ProblemClass.MULTIOBJECTIVE: StagePlan((_run_surrogate,), (_run_genetic,)),
    ProblemClass.RESIDUALS: StagePlan(
        (_run_best_descent,),
        (*_MULTISTART, _run_best_descent, _run_exploration, _run_best_descent, *_FINISH),
    ),
    ProblemClass.CONSTRAINED: StagePlan(
        (_run_real_surrogate, _run_best_descent, _run_random_descent),
        (_run_exploration, _run_best_descent, *_BASIN_HOPS, *_FINISH),
    ),
    ProblemClass.REAL: StagePlan(
        (_run_real_surrogate, _run_first_descent, _run_first_cma_es, *_COORDINATES),
        (*_EVOLUTION, *_RESTARTS, *(_restart_small_cma_es,) * 2, *_RESTARTS, _restart_large_cma_es),
    ),
    ProblemClass.DISCRETE: StagePlan(
        (_run_surrogate, *_PRIORITIES, _run_first_climb, _probe_constraints), (_run_annealing,)
    ),
    ProblemClass.MIXED: StagePlan((_run_surrogate,), (_run_exploration, *_FINISH, *_FINISH)),
}


# Running a plan


class StageSchedule:
    """The running methods. While all of them wait for scores, the next stage starts beside them."""

    def __init__(self) -> None:
        self.problem_class = ProblemClass.UNSAMPLED
        self.traits = (False, 0, False)  # those from which the class was last derived
        self.stage_index = 0  # of the next stage
        self.launch_count = 0
        self.methods: dict[int, Method] = {}  # by id, which is the order of their launch

    @property
    def has_completed_plan(self) -> bool:
        """Whether the opening and one whole cycle have been launched."""
        opening, cycle = PLANS[self.problem_class]
        return len(cycle) > 1 and self.stage_index > len(opening) + len(cycle)

    @property
    def is_restartable(self) -> bool:
        """Whether every running method may be canceled."""
        return all(method.is_restartable or method.is_done for method in self.methods.values())

    def restart(self, context: Context) -> None:
        """Cancel the methods, whose points or sort keys are stale, and start the plan again."""
        if self.is_restartable:
            self.stage_index = 0
        self.methods = {
            k: method for k, method in self.methods.items() if not method.is_restartable
        }
        hints = context.hints
        hints.covariance = None
        hints.rediscovery_count = hints.restart_count = hints.large_population = 0

    def ask(self, context: Context, size: int) -> tuple[int, Proposal]:
        """Return the id of the oldest method that can propose `size` candidates, and those."""
        noise, is_substitute = context.noise, False
        if noise.needs_check and is_noise_check_due(context):
            noise.needs_check = False
            return self._launch(NoiseCheck(context), context, size, is_substitute)
        traits = noise.is_present, context.trials.objective_count, context.has_outcome_constraints
        if traits != self.traits or self.problem_class == ProblemClass.UNSAMPLED:
            self.traits = traits
            if (problem_class := classify_problem(context)) != self.problem_class:
                self.problem_class, self.stage_index = problem_class, 0
                self.methods = {
                    k: method for k, method in self.methods.items() if method.is_verbatim
                }
        for method_id, method in [*self.methods.items()]:
            if method.has_ended(context):
                if method.is_done or not method.pending_count:  # else it awaits its last scores
                    del self.methods[method_id]
            elif proposal := method.ask(context, size, is_substitute):
                return method_id, proposal
            else:
                is_substitute = True
        opening, cycle = PLANS[self.problem_class]
        while True:
            index = self.stage_index - len(opening)
            stage = opening[self.stage_index] if index < 0 else cycle[index % len(cycle)]
            self.stage_index += 1
            if new_method := stage(context):
                return self._launch(new_method, context, size, is_substitute)

    def _launch(
        self, method: Method, context: Context, size: int, is_substitute: bool
    ) -> tuple[int, Proposal]:
        if len(self.methods) >= _MAX_METHOD_COUNT:  # the oldest one's scores may never arrive
            del self.methods[min(self.methods)]
        self.launch_count += 1
        self.methods[self.launch_count] = method
        proposal = method.ask(context, size, is_substitute)
        assert proposal
        return self.launch_count, proposal
