"""The tuned numbers of the optimizer, nested by method. `n` is the number of real variables.

Kernels receive them at run time. Distances are in the unit cube, whose side is a variable's range.
Constants of published methods, numerical tolerances and input limits are in their own modules.
"""

from typing import Any, NamedTuple

import numpy as np


class PlanConfig(NamedTuple):
    """The initial sample, and the division of the budget into rounds."""

    base_sample_size: int = 5  # random candidates to start with, plus one for each gene
    max_sample_size: int = 20  # candidates
    max_gradient_dimension: int = 100  # n; beyond it, gradients and large populations cost too much
    round_growth: float = 2  # a round's evaluations, over those spent before it
    last_round_factor: float = 4  # with fewer rounds' evaluations left, a round takes them all
    exploration_fraction: float = 0.6  # of a round, in a mixed or constrained problem
    exploration_evaluations: int = 500  # per gene: the shortest such round, unless all are real
    max_exploration_bit_count: int = 40  # bits and choices; with more, exploration is by annealing
    proposals_per_evaluation: int = 20  # cached or rejected proposals that count as one evaluation


class SurrogateConfig(NamedTuple):
    """Bayesian optimization with Gaussian processes, for small budgets."""

    max_budget: int = 1000  # evaluations; its part of the budget falls to 0 as the budget nears it
    max_real_budget: int = 600  # the same, where gradients or CMA-ES soon do better
    unlimited_evaluations: int = 150  # its evaluations in a run that has no budget
    warm_start_evaluations: int = 50  # after more than this many, its best is a warm start
    max_gene_count: int = 40  # with more genes it is not used
    max_option_count: int = 1000  # nor with more options, over all choices
    max_training_size: int = 120  # trials in a global model
    offspring_count: int = 300  # mutants ranked for each proposal, besides 2/3 as many others
    refit_interval: int = 5  # proposals between fits of the hyperparameters
    global_evaluations: int = 15  # plus 2 per gene: evaluations before the first local model
    local_offspring_counts: tuple[int, int] = (8, 30)  # per candidate: 1 objective, and several
    local_offspring_factor: float = 50  # the largest log-uniform factor on those counts
    parent_rank_exponent: int = 4  # a parent's relative rank is a uniform draw to this power
    keep_gene_probability: float = 0.3  # that crossover keeps a gene of the first parent
    length_scale_prior_sd: float = 1.2  # of a log length scale
    noise_prior_sd: float = 5.0  # of the log noise variance
    trend_ridge: float = 0.02  # the ridge penalty on the linear trend of a constraint
    max_constraint_model_count: int = 8  # more constraints share one model, of their maximum
    feasibility_exponent: int = 2  # on P(feasible), which a vast hypervolume would outweigh
    prediction_draw_count: int = 6  # Monte Carlo draws for the expected hypervolume improvement
    prediction_draw_sd: float = 0.8  # of those draws, in predictive standard deviations
    ray_count: int = 64  # random directions that estimate a hypervolume of 3 or more objectives


class DescentConfig(NamedTuple):
    """BFGS, SQP and Levenberg-Marquardt on finite differences. A gradient is n + 1 evaluations."""

    budget_fraction: float = 0.15  # for the first descent, if differential evolution can follow
    max_budget_fraction: float = 0.5  # otherwise; and at most `probe_scale` / (n + 1)
    probe_scale: float = 10  # evaluations; a nonsmooth objective wastes more as n grows
    gradient_count_range: tuple[int, int] = (5, 250)  # of the first descent
    restart_gradient_count: int = 150  # the budget of a later descent, in units of n + 2
    base_restart_count: int = 12  # random restarts of BFGS, whose steps are slow to compute
    evaluations_per_restart: int = 10_000  # one more is allowed after this many evaluations
    max_rediscovery_count: int = 8  # consecutive restarts that may converge to the best point
    max_parallel_step_count: int = 4  # step lengths that are evaluated at once
    max_backtrack_count: int = 8  # rejected steps before a descent stalls
    backtrack_factor: float = 0.3  # on the step length, after a rejected step
    resend_factor: float = 0.9  # on the length of a move whose score is late
    bfgs_min_progress: float = 0.03  # of the excess over the best key, to gain in four steps
    gauss_newton_min_progress: float = 0.1  # the same, for residuals
    gauss_newton_bound_fraction: float = 0.8  # of the distance to a bound that a step may cover


class CMAESConfig(NamedTuple):
    """CMA-ES and its restarts. A sigma is an initial step size."""

    cold_sigma: float = 0.2  # of the first run, and the largest of a small restart
    warm_sigma: float = 0.05  # of the first run, after a warm start
    refinement_sigma: float = 0.02  # about the best point
    polish_sigma: float = 1e-3  # about the best point, if a learned covariance is unusable
    line_search_sigma: float = 1e-4  # after the coordinate search
    large_restart_sigma: float = 0.1  # of a restart with a doubled population
    large_restart_range: tuple[float, float] = (0.2, 0.8)  # of each coordinate of its mean
    max_population_factor: int = 200  # its largest population, in default populations
    restart_generations: tuple[int, int] = (90, 5)  # a + b * n, for which the budget must suffice
    smoothing_generations: tuple[int, int] = (90, 3)  # the same, after differential evolution
    max_smoothing_factor: int = 8  # the largest population there, in default populations
    small_sigma_ratio: float = 30  # the largest over the smallest sigma of a small restart
    best_start_probability: float = 0.3  # that a small restart begins at the best point
    small_growth_evaluations: int = 1000  # per variable, for its population to gain one default
    max_small_growth: int = 3  # default populations that it may gain
    max_full_covariance_dimension: int = 100  # with more genes, the covariance is diagonal
    min_relative_spread: float = 1e-3  # of the excess over the best key; less counts as converged
    stagnation_limit: tuple[int, int] = (40, 3)  # a + b * history length, in generations


class DifferentialEvolutionConfig(NamedTuple):
    """Differential evolution on real variables."""

    min_evaluations: int = 600  # per variable; with fewer left, restarts of CMA-ES do better
    round_evaluations: int = 2000  # per variable: the shortest round
    round_fraction: float = 0.75  # of a round that a run may use
    sufficient_evaluations: int = 180  # per n squared, after which restarts do better
    generation_count: tuple[int, int] = (30, 9)  # a + b * n, which sets the population size
    max_generation_count: int = 120  # the limit on that count
    max_population: tuple[int, int] = (20, 30)  # a + b * n
    extra_population: int = 4  # added to the population that those three give
    mixed_generation_count: int = 70  # in a mixed or constrained problem
    mixed_min_population: int = 14  # likewise
    final_population: int = 8  # at the end of the linear reduction
    covariance_interval: int = 4  # generations between updates of the principal axes
    max_rotated_dimension: int = 100  # with more numeric genes, crossover is only along the axes
    rugged_success_rate: float = 0.25  # on a unimodal function, the success rate stays above it


class StrategyConfig(NamedTuple):
    """How a run of differential evolution makes its trial vectors."""

    ordered_from: float  # the fraction of the run after which parents are sorted by key
    sparse_probability: float  # that a trial changes only one or two genes
    unimodal_until: float  # the fraction of the run after which CMA-ES takes a unimodal function
    initial_rate: float  # F and CR, until there are successes
    rotation_probability: float = 0.15  # that crossover is along the population's principal axes
    sparse_max_rate: float = 0.2  # the largest CR of a sparse trial
    resample_probability: float = 0.3  # of a non-numeric gene, times the root of their number


class AnnealingConfig(NamedTuple):
    """Hill climbing and simulated annealing."""

    min_generation_size: int = 8  # mutants; few waste fewer evaluations, and many less time
    max_generation_size: int = 64  # mutants
    base_generation_size: int = 16  # plus one for each gene: another upper limit
    generation_count: int = 1000  # that the remaining budget should hold
    base_stagnation_limit: int = 50  # mutants without improvement that end a climb, plus per gene:
    first_stagnation_factor: int = 10  # for the first climb
    final_stagnation_factor: int = 30  # for a climb that refines the best candidate
    round_evaluations: int = 100  # per gene: the shortest round of annealing
    initial_uphill_rate: float = 0.3  # the target fraction of generations that accept a worse child
    final_uphill_rate: float = 0.02  # the same, at the end of a round
    cooling_interval: int = 8  # generations between updates of that target
    initial_scale: float = 0.2  # the first temperature and slack weight, over the observed change
    temperature_gain: float = 0.05  # the change in log temperature, per unit of rate error
    slack_weight_gain: float = 0.01  # likewise, for the weight of slack in the constraints
    infeasible_fraction: float = 0.6  # of children; above it, that weight rises
    max_redraw_count: int = 10  # of a mutant that is cached and would be rejected


class DiscreteConfig(NamedTuple):
    """Annealing of combinatorial spaces. A step is a move that is drawn and scored on the models.

    An additive constraint is a sum over features and pairs of them, and any other is opaque. The
    scale is the objective's typical change.
    """

    max_label_count: int = 64  # values of an integer that may be only a label
    min_integer_gene_count: int = 10  # with fewer genes, integers are searched as numbers

    # Effort
    accepted_child_count: float = 1.5  # that a generation should have
    min_generation_size: int = 8  # children; few waste fewer evaluations, and many less time
    max_generation_size: int = 32  # children
    last_round_factor: float = 8  # with fewer rounds' work left, a round takes it all
    round_work: int = 100  # per gene: the shortest round
    steps_per_evaluation: int = 100  # steps that count as the work of one child
    steps_per_gene: int = 10  # the most steps for one child
    min_step_count: int = 50  # the lower limit on that number
    max_step_count: int = 1000  # its upper limit
    total_step_count: float = 1e7  # over a given budget of evaluations: another upper limit
    max_proposal_ratio: float = 1.3  # per evaluation; beyond it, a plain round on bits ends early
    max_redraw_count: int = 10  # of a child that is cached and would be rejected

    # Temperature
    uphill_linear: float = 0.8  # over the genes: the first target rate of accepted uphill steps
    uphill_quadratic: float = 80  # over their square, is added: a small space can afford more heat
    max_uphill_rate: float = 0.13  # the limit on that rate
    cooling_ratio: float = 0.2  # the target at the end of a round, over the first
    max_uphill_ratio: float = 8  # temperatures; a larger accepted rise is taken for a repair
    small_uphill_weight: float = 0.25  # a rise of less than the temperature counts as this many
    tiny_uphill_ratio: float = 0.01  # and one of less than this many temperatures
    tiny_uphill_weight: float = 4  # counts as this many
    cooling_interval: int = 8  # generations between updates of the target
    return_progress: float = 0.95  # the fraction of a round after which it returns to the best
    initial_scale: float = 0.2  # the first temperature, over the scale
    min_scale: float = 1e-12  # the lowest, likewise
    max_scale: float = 0.5  # the highest
    temperature_gain: float = 0.03  # the change in log temperature, per unit of relative rate error
    max_rate_error: float = 3.0  # in that unit
    min_new_fraction: float = 0.3  # of a generation; if more are cached, the temperature rises

    # Chains
    target_acceptance_rate: float = 0.25  # of children; above it, their chains grow
    trusted_acceptance_rate: float = 0.7  # above it, each child's chain continues the last one's
    acceptance_average_rate: float = 0.02  # the weight of one child in that moving average
    length_gain: float = 0.05  # the change in log chain length, per unit of rate error
    max_unguided_move_count: float = 2  # in a child, while the objective's model is not precise
    error_allowance: float = 1.0  # root mean square errors by which a first step may be too high
    correction_rate: float = 0.1  # of a child's error, which goes to a parent with no true value

    # Penalties, whose weights are in scales for a violation of a constraint's typical term
    weight_interval: float = 0.25  # steps between updates of the weights, per gene or constraint
    weight_rate: float = 0.003  # the relative rise in the weight of a violated additive constraint
    weight_decay_ratio: float = 10  # the fall in all their weights while all hold, over that rise
    opaque_weight_rate: float = 0.05  # the rise for an opaque constraint, in each generation
    opaque_decay_ratio: float = 0.1  # the fall, over that rise
    unguided_decay_ratio: float = (
        0.025  # both ratios, if prechecks hide values that are hard to predict
    )
    min_weight: float = 0.001
    max_weight: float = 1e9
    max_initial_weight: float = 3  # when the first candidate is scored

    # Moves
    history_length: int = 8  # accepted moves that are stored, per gene
    credit_decay: float = 0.998  # the factor on each move's credit, in each generation
    weight_floor: float = 0.05  # added to each move's fraction of the credit
    max_partner_draw_count: int = 16  # draws of the further genes of one move
    flip_probability: float = 0.25  # that a block of a permutation is reversed as it moves

    # Models
    probe_size: int = 64  # probes of the constraints that are proposed at once
    test_count: int = 48  # random candidates on which the constraints' terms are tested
    max_probe_fraction: float = 0.4  # of the remaining evaluations, for those probes
    min_pair_probe_count: int = 20  # per feature; if that fraction allows fewer, pairs get no terms
    max_pair_probe_count: int = 100  # per feature
    counterexample_count: int = 16  # mispredicted candidates that are reduced to pairs at once
    kept_edit_fraction: float = 2 / 3  # of a counterexample's edits, in an attempt to reduce it
    max_reduction_attempt_count: int = 48  # failed in a row, which shows a term of a higher order
    max_probe_cell_count: int = 20_000_000  # features times the larger of genes and constraints
    max_feature_count: int = 600_000  # of one encoding; with more, the objective has no model
    exploration_factor: float = 3  # differences per feature that a hot, unguided start collects
    min_rows_per_feature: float = 2  # if that start cannot have this many, there is no model
    max_exploration_fraction: float = 0.25  # of the budget, for that start
    rows_per_feature: int = 8  # differences between scores that are kept for replay
    max_row_count: int = 60_000  # the limit on their number
    max_row_length: int = 48  # twice the features of a difference that is kept
    replay_count: int = 4  # kept differences that are learned again, for each mispredicted one
    promising_replay_count: int = 100  # the same, for a model that may become precise
    max_promising_error: float = 0.5  # its mean squared error, over the mean squared difference
    min_precise_slope: float = 0.8  # of the differences on such a model's predictions
    precise_error_ratio: float = 0.2  # a precise model's root mean square error, over the scale
    learning_average_rate: float = 0.005  # the weight of one difference in a fit's moving averages
    trial_factor: float = 10  # differences per feature, after which an encoding counts as poor
    max_error_fraction: float = 0.9  # if its squared error is this fraction of the differences'
    max_error_ratio: float = 1.5  # and at any time, if it is this many times the best encoding's
    poor_fit_interval: int = 16  # a poor encoding learns from one difference in this many


class PriorityConfig(NamedTuple):
    """The evolution strategy on priorities. A sigma is a fraction of the permutation's length."""

    climb_evaluations: int = 5  # per gene, for the climb before the test for precedence
    test_size: int = 64  # candidates in that test, half of them rotated and half with shifts
    test_shift: float = 1.75  # indices by which each element moves, in a random direction
    min_win_fraction: float = 0.85  # of the pairs, in which shifts must cost less than a rotation
    budget_fraction: float = 0.75  # of the remaining evaluations
    evaluation_range: tuple[int, int] = (20, 600)  # per gene; with fewer, it does not run
    generation_count: int = 400  # that its budget should hold
    min_population: int = 40  # children in a generation
    parent_fraction: float = 0.25  # of a generation, whose weights fall with their log rank
    total_rate: float = 70  # the sum of the learning rates of all generations
    max_rate: float = 0.4  # of one generation
    initial_sigma: float = 0.12  # of the noise in the priorities
    final_sigma: float = 0.025  # the same, at the end of its budget
    phase_range: float = 1.8  # radians; its cosine is the noise correlation of the end occurrences
    independent_noise: float = 0.3  # of each occurrence, over the shared noise


class BudgetConfig(NamedTuple):
    """The default budget."""

    min_evaluations: int = 20_000  # and all that a space gets if it is not combinatorial
    max_evaluations: int = 300_000
    evaluations_per_squared_bit: int = 20  # for a space of 2**bits candidates
    improving_fraction: float = 0.5  # the last part of a run, in which a new best is reported


class MutationConfig(NamedTuple):
    """The adaptive mutation operator."""

    history_length: int = 8  # accepted changes that are stored, per gene
    history_probability: float = 0.7  # that a change is made where an accepted one was
    credit_decay: float = 0.98  # the factor on each operator's counts, at each improvement
    weight_floor: float = 0.1  # added to each operator's weight, as a fraction of the total
    max_step_sd: float = 0.5  # of a real gene's step
    step_log_range: float = 7.0  # the natural log of the largest over the smallest such sd
    integer_step_exponent: float = 1.5  # on a uniform draw; more favors short steps


class CoordinateSearchConfig(NamedTuple):
    """The separability test, and the global search along each coordinate."""

    pair_count: int = 4  # pairs of candidates in the test
    sample_count_range: tuple[int, int] = (20, 250)  # grid points on a line
    budget_divisor: int = 3  # the remaining budget, over the part of it that the lines may use
    refinement_evaluations: int = 50  # per line, reserved for the bisections
    minimum_count: int = 5  # the best local minima of a line, which are all refined
    refinement_count: int = 5  # bisections about each


class GeneticConfig(NamedTuple):
    """The genetic algorithm, where the user has given none."""

    generation_count: int = 25  # that the budget should hold
    min_population: int = 12  # candidates
    max_population: int = 100  # candidates
    many_objective_population: int = 80  # the same, from four objectives
    max_front_size: int = 500  # points; a larger Pareto front is thinned evenly
    front_sort_interval: int = 3000  # trials between removals of the dominated ones


class NoiseConfig(NamedTuple):
    """The search under noise, the race among its finalists, and the final estimate."""

    round_growth: int = 3  # the evaluations at a round's end, over those at its start
    time_safety_factor: float = 0.8  # on the evaluations that the remaining time should allow
    min_search_fraction: float = 0.25  # of the evaluations so far; a shorter search is skipped
    model_race_divisor: int = 25  # a round's evaluations over the race's, after a response surface
    race_divisor: int = 8  # the same, otherwise
    evaluations_per_finalist: int = 12  # in the race
    favorite_margin: float = 3  # standard errors by which a model's favorite must be beaten
    estimate_factor: float = 1.2  # the estimate's evaluations, over the root of the round's
    front_estimate_divisor: int = 5  # a round's evaluations over the estimate's, for a front
    evaluations_per_front_point: int = 8  # in that estimate
    max_front_point_count: int = 100  # likewise
    sigmas: tuple[float, float] = (0.2, 0.1)  # of CMA-ES: in the first round, and in later ones
    min_signal_ratio: float = 6.0  # a generation's variance over the noise's; below it:
    population_growth: float = 1.25  # the factor on the population
    sigma_growth: float = 1.2  # the factor on sigma
    min_feasible_fraction: float = 0.7  # of a generation, or sigma does not grow
    min_generation_count: int = 100  # that the budget must hold, at the largest population
    max_window_size: int = 4000  # the latest evaluations that a response surface may use
    refit_growth: float = 1.08  # the factor in the evaluations between two fits
    min_integer_sd: float = 0.4  # in steps of an integer, so that its neighbors are still tried
    max_degree: int = 4  # of the response surface
    max_term_count: int = 300  # of the response surface
    min_points_per_term: float = 1.3  # evaluations
    neighborhood_growth: float = 1.5  # the factor in the points between two nested fits
    max_variance_ratio: float = 1.3  # a trusted fit's residual variance, over that of the noise


class RepairConfig(NamedTuple):
    """Newton steps that move candidates onto equality constraints."""

    history_length: int = 400  # the latest trials, from which Jacobians are estimated
    max_neighbor_count: int = 30  # trials in one estimate; with a larger n, probes are used too
    max_step: float = 0.5  # along any coordinate
    integer_mobility: float = 1e-4  # relative to real genes, so that integers move only if needed
    max_pass_count: int = 4  # projections in one step, as genes are rounded or meet bounds
    max_precheck_step_count: int = 20  # steps for equalities that cost no evaluation
    steps_before_probing: int = 5  # the same, before finite differences are used
    max_retry_count: int = 6  # evaluations to bring a candidate onto an `Outcome`'s equalities


class RegionConfig(NamedTuple):
    """The search intervals of variables whose bounds are very wide."""

    max_relative_width: float = 1e6  # of ordinary bounds, in multiples of max(|start|, 1)
    radius: float = 10.0  # of an interval, in multiples of its center's magnitude
    log_radius: float = 1e6  # the same on a log scale, as a factor
    edge_fraction: float = 0.05  # of an interval: a best candidate this near to its end moves it
    max_oversize: float = 8.0  # an interval shrinks if it is this many times wider than needed
    uniform_sample_count: int = 5  # initial candidates from the whole interval
    max_scale_sample_count: int = 20  # and from different orders of magnitude
    front_check_growth: float = 1.2  # the factor in the trial count between two fits to a front


class StudyConfig(NamedTuple):
    """The handling of duplicate and rejected candidates."""

    readable_row_count: int = 1500  # the first trials: always stored, and all that methods read
    max_idle_proposal_count: int = 4  # with no new candidate; then unseen ones are sampled
    unseen_sample_size: int = 32  # candidates in such a sample
    min_rejection_count: int = 5000  # candidates rejected by prechecks, before a run may give up
    rejections_per_evaluation: int = 20  # and this many more for each evaluation of the budget


class DispatchConfig(NamedTuple):
    """The scheduling of evaluations. Only `portion_count` affects results."""

    portion_count: int = 8  # parts in which the scores of `batch_size` candidates reach the study
    task_seconds: float = 0.015  # a generous estimate of a scheduler's time for one task
    min_chunk_seconds: float = 0.1  # the shortest task that is worth sending to a worker
    serial_step_seconds: float = 0.05  # between returns to the run loop, within a batch
    quiet_step_seconds: float = 0.02  # the same, over batches that bring no improvement
    max_quiet_batch_count: int = 16  # such batches in one step


class OptimizerConfig(NamedTuple):
    """The tuned numbers of one optimization."""

    plan: PlanConfig = PlanConfig()
    surrogate: SurrogateConfig = SurrogateConfig()
    descent: DescentConfig = DescentConfig()
    cma_es: CMAESConfig = CMAESConfig()
    evolution: DifferentialEvolutionConfig = DifferentialEvolutionConfig()
    real_strategy: StrategyConfig = StrategyConfig(0.7, 0.1, 0.5, 1.0)
    mixed_strategy: StrategyConfig = StrategyConfig(0.0, 0.3, 1.0, 0.5)
    annealing: AnnealingConfig = AnnealingConfig()
    discrete: DiscreteConfig = DiscreteConfig()
    priority: PriorityConfig = PriorityConfig()
    budget: BudgetConfig = BudgetConfig()
    mutation: MutationConfig = MutationConfig()
    coordinate_search: CoordinateSearchConfig = CoordinateSearchConfig()
    genetic: GeneticConfig = GeneticConfig()
    noise: NoiseConfig = NoiseConfig()
    repair: RepairConfig = RepairConfig()
    region: RegionConfig = RegionConfig()
    study: StudyConfig = StudyConfig()
    dispatch: DispatchConfig = DispatchConfig()


DEFAULT_CONFIG = OptimizerConfig()


def to_record_array(config: Any) -> np.ndarray:
    """Return a flat `config` as an array of one record, which is cheap to pass to a kernel."""
    return np.array([tuple(config)], list(type(config).__annotations__.items()))
