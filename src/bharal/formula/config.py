"""The tuned numbers of the formula search.

Kernels receive them at run time, so changing a value compiles nothing. Changing the length of a
tuple does. A probability applies only once the branches before it have been passed over. Work is in
units of about a nanosecond.
"""

from typing import Any, NamedTuple

import numpy as np

from bharal.expression.primitives import Op
from bharal.inference.fit_data import FitConfig
from bharal.inference.likelihoods import LikelihoodConfig

Vector = Any  # a tuple of numbers here, and an array in a kernel


class StructureCosts(NamedTuple):
    """The weights of the structure prior, in nats unless stated."""

    relation: float = 2.3  # once, if the formula has any input
    constant: float = 1.0  # for each free coefficient, in addition to its Laplace term
    term: float = 0.6  # for each term and e-fold of the row count: more rows reveal weaker effects
    fixed_coefficient: float = 4.0  # for a simple value where any value was possible
    input: float = 1.0  # for each occurrence of an input, plus the log of the input count
    random_effect: float = 1.0  # for each, plus the log of the grouping factor count
    repeated_random_effect: float = 2.5  # for each further one on the same grouping factor
    intercept: float = 0.7  # for adding a constant, instead of the cost of `add`
    free_power: float = 1.0  # for a fitted exponent
    high_power: float = 6.0  # a larger exponent costs more, as it imitates an exponential or a step
    reciprocal: float = 0.4  # for a negative simple exponent
    node: float = 1.0  # for each unit of the `costs` option
    snapped_coefficient: float = 1.0  # for a coefficient of 2 or 1/2, compared with 1
    # The nesting costs, which count less in a wide table, since that has no conventional form.
    nesting: float = 3.0  # for a nonlinear function of another, except a sigmoid or a peak
    inner_power: float = 2.5  # for a power of a sum, or of an input inside a function
    inner_discount: float = 0.5  # multiplies those two for a reciprocal or a fitted exponent
    modulation: float = 1.5  # for a nonlinear function times an input
    reuse: float = 1.5  # for each repetition of a subexpression with tied parameters
    shifted_power: float = 6.0  # for a power of an input minus a round number
    compounding_scale: float = 12.0  # nesting costs grow quadratically: this total counts double
    nested_periodic: float = 6.0  # for a function of a periodic term; double if both are periodic


class PenaltyRates(NamedTuple):
    """The weights of the validity penalty, in nats for each row unless stated."""

    singularity: float = 0.5  # for a pole or a domain boundary inside the input ranges
    margin_singularity: float = 0.15  # for one slightly outside them
    periodic: float = 0.7  # for a periodic term that is chirped, does not repeat, or is aliased
    violation: float = 3.0  # for violating a shape constraint at every probe point
    min_period_count: float = 3.0  # periods over the data range that count as repetition
    min_values_per_period: float = 2.5  # unique input values; with fewer, a term is aliased
    extra_row_count: float = 10.0  # added to the row count, so that a small table is penalized too


class ScoringConfig(NamedTuple):
    """The tuned numbers of the likelihood, the structure prior and the penalties."""

    fit: FitConfig = FitConfig()
    likelihood: LikelihoodConfig = LikelihoodConfig()
    structure: StructureCosts = StructureCosts()
    penalties: PenaltyRates = PenaltyRates()
    # Simple exponents, by their cost in nats.
    power_costs: tuple[tuple[float, tuple[float, ...]], ...] = (
        *((0.0, (1,)), (1.2, (2,)), (2.2, (1 / 2,)), (2.5, (3,)), (3.5, (3 / 2, 4))),
        (5.0, (5, 6, 5 / 2, 1 / 3, 2 / 3, 1 / 4, 3 / 4)),
    )
    free_term_row_count: int = 30  # up to this many rows, `structure.term` is not charged
    conventional_input_count: int = 2  # with more inputs, the nesting costs are discounted
    wide_cost_increase: float = 0.3  # relative, for very many inputs; it normalizes the prior
    constraint_precision: float = 1e4  # of a `through` point, relative to the target's RMS
    max_working_residual: float = 6.0  # in logs or log-odds
    max_ordinary_size: int = 500  # nodes in a linear model, unless the user sets a limit
    # The prior odds against an evolved form in a noisy study; see `compute_irregularity_cost`.
    irregular_cost: float = 7.0  # nats
    irregular_exponent: float = 0.25  # of the unexplained variance fraction, which scales the odds
    large_model_cost: float = 60.0  # nats of structure and parameters, from which a form is large
    large_form_cost: float = 80.0  # further nats for a large form; fewer for a smaller one
    large_form_rate: float = 0.1  # and further nats for each row
    gain_z_score: float = 2.0  # standard errors by which an evolved form's gain is discounted

    # Input ranges and probe points. Interior and margin points must fit in one block together.
    shift_range_ratio: float = 5.0  # a column this many ranges from 0 is also offered shifted
    tail_row_count: int = 10  # the extreme rows whose span is a column's margin
    min_margin_fraction: float = 0.1  # of a column's range, in a small table
    zero_gap_ratio: float = 1.5  # a rounded column this many of its steps above 0 may reach 0
    zero_tail_gap_count: float = 4.0  # and so may an evenly spread one, this many row gaps above 0,
    zero_range_fraction: float = 0.03  # up to this fraction of its range
    min_tail_gap_ratio: float = 0.4  # of the gaps near 0 to the mean gap, in such a column
    min_bound_fractions: tuple[float, float] = (1 / 2, 1 / 8)  # of a bound; short and long tail
    interior_probe_count: int = 96
    margin_probe_count: int = 96
    uniform_probe_probability: float = 0.7  # that a probe's input is not copied from a data row
    probe_line_count: int = 12  # for each monotonic input
    point_repeat_count: int = 6  # of a `through` point, with other values of its unnamed inputs
    interpolated_row_count: int = 128  # rows that have probes toward their two nearest neighbors
    neighbor_row_count: int = 512  # rows among which neighbors' residuals are compared
    interpolation_weights: tuple[float, ...] = (0.2, 0.5)  # of the row, against its neighbor
    # Dependent errors.
    min_series_row_count: int = 12  # below which serial correlation along an input is not tried
    min_even_fraction: float = 0.8  # of an input's gaps that are typical, if it may be a time
    even_gap_tolerance: float = 0.15  # relative; months differ by a tenth
    min_effective_series_length: float = 4.0  # rows; a higher correlation would mimic a trend
    correlation_cost: float = 2.0  # nats, besides its Laplace term and the choice of the input
    min_cluster_count: int = 8  # fewer are the settings of a designed experiment
    min_cluster_size: int = 3  # rows, on average
    sampled_group_count: int = 512  # in the search sample; a fit's memory grows as its square
    max_group_count: int = 4096  # in the final fit
    cluster_cost: float = 2.0  # nats, for a random intercept by a cluster that the inputs imply
    group_variance_tolerance: float = 0.01  # in the log of the SD between groups
    iterations_per_step: int = (
        5  # of reweighted least squares, for each step that a solver may take
    )
    max_iteration_count: int = 500  # the cap on those iterations
    stagnation_fraction: float = 0.1  # of those, without a gain, after which they stop
    min_sampled_level_row_count: int = 4  # of each level, in a sample of a long table
    cluster_pool_size: int = 32_768  # rows from which a sample with recurring levels is drawn


class BudgetConfig(NamedTuple):
    """How a job divides its budget between searches and selection."""

    baseline_fraction: float = 0.2  # of the budget, for the search without template or constraints
    code_fraction: float = 0.4  # of the budget, for the search with integer codes as categories
    ordinary_fraction: float = 0.3  # of a time limit, at most, for the ordinary models
    class_evaluations: int = 200_000  # the default for each class, as labels carry less information
    interrupted_evaluations: int = 2000  # for each target or class that remains after Ctrl-C
    interrupted_selection_seconds: float = 0.3
    selection_seconds: float = 0.05  # reserved from a time limit for selection,
    selection_seconds_per_factor: float = 0.005  # plus this for each grouping factor,
    selection_fraction: float = 0.06  # plus this fraction of the limit,
    max_selection_seconds: float = 1.0  # up to this and half the limit


class SchedulerConfig(NamedTuple):
    """Budgets, the division of work, and stopping. An evaluation is one offspring gene."""

    evaluation_overhead: int = 1000  # rows that cost as much as creating and scoring a gene
    default_row_evaluations: float = 3.2e9  # the default budget: evaluations times rows
    max_evaluations_per_row: int = 30_000  # its cap: a small table tells few formulas apart
    budget_row_offset: int = 30  # rows added to the table's, for that cap
    default_seconds: float = 2.0  # about what that budget takes
    size_growth_exponent: float = 0.35  # of a larger budget, in the default size limit
    max_size_growth: float = 4.0
    rows_per_sqrt_second: float = 2400.0  # rows searched under a time limit
    min_row_count: int = 1024  # rows searched under any time limit
    local_searches_per_step: int = 25  # on a small table
    work_per_row_evaluation: float = 0.45  # MAP-Elites work in the time of one gene on one row
    thorough_work: float = 5e8  # after which MAP-Elites screens on more rows
    max_synchronous_island_count: int = 4  # with more, a step's shared state lags by one round
    steps_before_growth: int = 120  # of all islands, after which steps grow longer,
    min_rounds_before_growth: int = 4  # but not before these
    migration_interval: int = 5  # rounds between migrations of chromosomes
    max_migrant_gene_count: int = 5  # in a chromosome that is sent to MAP-Elites
    seed_count: int = 4  # guesses and earlier results that seed the archive
    best_elite_count: int = 12  # elites that become candidates, besides each bin's best
    candidate_stride: int = 3  # one chromosome in this many is ranked before the other elites
    final_temperature: float = 0.3  # of annealing, which starts at 1
    comparison_backoff: int = 3  # the interval between comparisons is the round count over this
    comparison_steps: int = 4  # solver steps, to refit each engine's best for a comparison
    comparison_tolerance: float = 0.1  # nats, for that refit
    # Each `Generator`'s fraction of the work, without gains: in a study, and if a law is plausible.
    prior_fractions: Vector = ((0.55, 0.2, 0.2, 0.05), (0.06, 0.36, 0.2, 0.38))
    max_earned_fraction: float = 0.5  # of the work, that goes to the generators with recent gains
    gain_credit: float = 0.25  # the part of that which one gain earns
    lead_margin: float = 5.0  # nats behind, at which MAP-Elites still counts as leading
    law_error: float = 0.02  # an unexplained variance fraction below which a law is plausible
    law_feature_count: int = 3  # numeric inputs up to which a law is plausible
    library_delay_work: float = 3e6  # before a generator needs the library: short laws need none
    trailing_fraction: float = 0.3  # of the default budget, if an ordinary model is still ahead
    trailing_cost_weight: float = 0.6  # on the irregularity cost, in that comparison
    min_awaited_fraction: float = 0.2  # of the work; an engine with no more cannot delay stopping
    min_length_improvement: float = 1.0  # nats that count as progress for MAP-Elites
    min_score_improvement: float = 2.0  # chi-squared that counts as progress for multigene
    map_elites_stagnation_factor: float = 4.0  # evaluations to wait, per structure cost cubed
    multigene_stagnation_factor: int = 1000  # evaluations to wait, per size squared
    inexact_stagnation_limit: int = 500_000  # further evaluations to wait, if the fit is inexact
    stagnation_per_parameter: int = 150_000  # and for each parameter, since they make local optima


class MutationWeights(NamedTuple):
    """The relative frequency of each operator in `map_elites.mutations`."""

    toggle_random_effect: float = 3.0  # only on a table with categorical inputs
    add_curve: float = 0.0  # see `add_curve_probability`
    add_term: float = 4.0
    add_rescaled_term: float = 0.6
    add_mirrored_term: float = 0.6
    multiply_by_factor: float = 4.0
    replace_factors: float = 1.5
    wrap_variable_in_function: float = 2.0
    combine_variable_pair: float = 1.6
    wrap_subtree: float = 1.0
    prune_subtree: float = 2.5
    substitute_factor: float = 2.0
    mutate_monomial: float = 1.0
    expand_product: float = 0.2
    factor_sum: float = 0.4


class MapElitesConfig(NamedTuple):
    """The tuned numbers of `map_elites` and `archive`. A tuple of choices is sampled uniformly."""

    # Data and islands.
    screening_row_count: int = 64  # rows on which every offspring is fitted
    grouped_screening_row_count: int = 160  # the same, on a table with categorical inputs
    thorough_row_count: int = 192  # the same later in a search, and the tempered row count then
    scoring_row_count: int = 1024  # rows on which a promising offspring is scored
    initial_value_work: float = 1e8  # spent on finding the initial values of a given formula
    restart_work: float = 4e7  # without improvement, after which an island restarts
    restart_doubling_count: float = 10.0  # restarts after which that has doubled
    restart_work_ratio: float = 1.3  # plus this multiple of the work up to the last improvement
    restart_min_improvement: float = 1.0  # nats that count as an improvement
    emigrant_count: int = 2  # elites that a restart island reports after a step
    emigrant_margin: float = 10.0  # nats by which they may trail its best
    offspring_work: float = 3000.0  # counted for creating an offspring
    trial_work: float = 500.0  # counted for one score test
    projection_work: float = 0.3  # and for each of its basis vectors and rows
    basis_work: float = 0.2  # counted for each row and pair of vectors, to build a basis
    # The archive.
    tempered_row_count: float = 64.0  # the effective row count of the tempered likelihood
    parameter_complexity: float = 3.0  # nats for a free parameter, whatever its precision
    complexity_scale: float = 20.0  # nats; bins are about 3 nats wide at first, and later 10
    bins_per_log_complexity: float = 9.3  # per e-fold of 1 + complexity/complexity_scale
    offspring_size_ratio: float = 1.2  # of `max_size`, that an unfitted offspring may reach
    offspring_size_slack: float = 4.0  # nodes on top of that
    elite_size_slack: int = 2  # nodes by which an elite's estimated size may exceed `max_size`
    # Parent selection.
    untempered_probability: float = 0.3  # of a parent from the untempered archive
    elitism_probabilities: Vector = (0.25, 0.08)  # of the best elite: untempered, tempered
    bin_tournament_size: int = 3  # cells compared in an untempered bin
    parent_bin_margin: int = 3  # bins, from the best elite's upward, that supply parents
    pareto_tournament_size: int = 5  # cells compared in the tempered archive
    min_nll_weight: float = 0.08  # of the likelihood against complexity, in that tournament
    nll_weight_octaves: float = 3.0  # doublings of that weight, drawn uniformly
    short_parent_node_count: float = 5.0  # a longer winner is accepted in inverse proportion
    # Offspring.
    random_individual_probability: float = 0.06  # of an offspring with no parent
    initial_outliers_probability: float = 0.3  # that it allows outliers
    inherit_outliers_probability: float = 0.7  # that a parent's allowing outliers is inherited
    variance_model_probability: float = 0.15  # of redrawing the variance model
    round_exponents_probability: float = 0.1  # of rounding the parent's exponents first
    resample_probability: float = 0.2  # of redrawing a template's parameters, and not mutating
    repeat_probability: float = 0.04  # of one more mutation
    anchor_tournament_size: int = 6  # the most rows compared, for an anchor with a large residual
    mutation_attempts: int = 8  # until one applies
    # Fitting and screening.
    skip_screening_probability: float = 0.08  # for an untempered parent, so that weak effects show
    keep_snapped_probability: float = 0.5  # that snapped inner coefficients stay fixed
    keep_angles_probability: float = 0.8  # that snapped frequencies stay fixed
    # Of freeing the exponents in no leaves, outer ones, new ones, outer and new ones, and all.
    exponent_scope_weights: Vector = (1.5, 2.0, 1.0, 5.0, 2.0)
    free_power_probability: float = 0.3  # of freeing the exponent of a sum or a function
    free_constant_probability: float = 0.3  # of letting inputs into an inner constant
    max_free_input_count: int = 8  # inputs that may all enter a monomial at once
    sampled_free_input_count: int = 4  # inputs drawn for a monomial, from a wider table
    sign_check_row_count: int = 32  # rows checked for a negative base
    free_exponent_penalty: float = 3.0  # nats, for freeing any exponent
    penalty_per_exponent: float = 0.7  # nats, for each one
    ignore_sign_probability: float = 0.5  # of fitting magnitudes, if the target takes both signs
    geometric_step_probability: float = 0.5  # of multiplicative steps on the coefficients
    solver_steps: Vector = (25, 200)  # when screening; when not, or for a template's parameters
    solver_tolerances: Vector = (0.1, 0.01)  # nats, for the same two cases
    solver_dampings: Vector = (0.03, 0.1)  # initial damping per row, for the same two cases
    incumbent_margin: float = 0.1  # nats by which an offspring must beat its cell's elite
    parent_margin: float = 1.0  # nats by which it must beat a simpler parent
    parent_growth_rate: float = 0.8  # and further nats, per nat of added complexity
    mean_complexity_slack: float = 8.0  # nats of complexity by which it may trail as good a fit
    scoring_margin: float = 75.0  # nats by which an unscreened offspring may trail the best elite
    snapped_margin: float = 1.0  # nats by which snapping may take it past its threshold
    resnap_margin: float = 15.0  # nats from the best, within which it is snapped on all rows too
    tempered_snap_probability: float = 0.6  # of snapping under a tempered likelihood
    snap_octaves: float = 2.0  # halvings of `tempered_row_count` for that, drawn uniformly
    snap_steps: int = 20  # solver steps before and after snapping
    refit_steps: int = 5  # solver steps on other rows
    refit_tolerance: float = 0.01  # nats, for both
    # Primitives.
    max_function_weight: int = 12  # the frequency of a function that costs nothing, or the user's
    function_cost_scale: float = 3.0  # nats of cost that lower that frequency by a factor of e
    # The choices for the exponent of a sum, of a function and of an input; for the input count of a
    # monomial; and for a simple coefficient.
    sum_exponents: Vector = (*[1.0] * 3, *[-1.0] * 4, 0.5, 0.5, -0.5, -0.5, 2.0, -2.0, 1.5, -1.5)
    function_exponents: Vector = (1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 2.0, 2.0, -1.0, -2.0)
    input_exponents: Vector = (1.0, 1.0, 1.0, 1.0, -1.0, -1.0, -1.0, 2.0, -2.0)
    monomial_input_counts: Vector = (1, 1, 1, 2, 2, 2, 3, 4)
    simple_coefficients: Vector = (1.0, 1.0, 1.0, 1.0, 2.0, 0.5)
    # Random monomials.
    donor_input_probability: float = 0.4  # of looking for an input among the donors
    donor_input_attempts: int = 4  # donor nodes looked at
    compatible_input_attempts: int = 8  # redraws, for an input of the right dimension
    donor_sign_probability: float = 0.7  # that a donor's monomial is not inverted
    donor_normalization_probability: float = 0.6  # that its largest exponent is scaled to 1
    dimensionless_group_probability: float = 0.75  # of a dimensionless monomial, given units
    pole_avoidance_probability: float = 0.8  # of a positive exponent, on an input that can be 0
    small_monomial_min: float = 0.2  # the lower limit of a small monomial's largest magnitude
    small_monomial_range: float = 0.6  # the width of that magnitude's uniform distribution
    small_monomial_row_count: int = 64  # rows on which it is measured
    unit_monomial_log_sd: float = 0.7  # of a unit monomial's value on the anchor row
    max_snapped_log_coefficient: float = 5.0  # e-folds from 1, beyond which none is made simple
    term_snap_probability: float = 0.3  # of a simple coefficient on a new term
    argument_snap_probability: float = 0.4  # on a monomial inside a factor
    angle_snap_probability: float = 0.85  # on an angle
    sum_argument_snap_probability: float = 0.8  # on each variable of an argument x + y
    # Random arguments.
    variable_angle_probability: float = 0.5  # of an angle in one input, and not a monomial
    single_angle_probability: float = 0.75  # of one angle, and not a difference of two
    angle_log_mean: float = 0.5  # of an angle on the anchor row, in radians
    sum_argument_probability: float = 0.15  # of f(x + y)
    log1p_probability: float = 0.35  # of log(1 + m), and not log(m)
    small_argument_probability: float = 0.25  # of a small monomial, and not a unit one
    negative_argument_probability: float = 0.6  # of f(-m)
    # Random factors.
    donor_factor_probability: float = 0.6  # of reusing a donor node that is a factor
    curve_factor_probability: float = 0.3  # of a curve, over the square root of the input count
    periodic_factor_probability: float = 0.3  # of a factor with a sinusoid
    function_factor_probability: float = 0.4  # of a power of a function
    function_summand_probability: float = 0.3  # of a power of 1 + c*f
    unit_coefficient_probability: float = 0.5  # that c is 1 in magnitude, and not 1/2
    monomial_coefficient_probability: float = 0.4  # that c is a monomial
    small_summand_probability: float = 0.5  # of a power of 1 + m, with a small m
    positive_summand_probability: float = 0.75  # that a unit m is added, and not subtracted
    sine_probability: float = 0.4  # of a sine, and not a cosine
    tangent_probability: float = 0.08  # of a tangent or a cotangent
    sinusoid_power_probability: float = 0.5  # of a power of the sinusoid w, and not of 1 + c*w
    monomial_depth_probability: float = 0.3  # that this c is a small monomial
    modulation_depth: float = 0.9  # its magnitude otherwise
    plain_modulation_probability: float = 0.3  # that 1 + c*w gets no exponent
    saturation_curve_probability: float = 0.25  # that a curve is x/(K + x)
    curve_thresholds: Vector = (0.3, 0.65, 0.8, 0.9)  # cumulative: Gaussian, sigmoid, hinge, Cauchy
    curve_width_log_mean: float = -2.0  # of a curve's width, as a fraction of its input's range
    curve_width_log_sd: float = 0.8  # of the same
    curve_center_sd: float = 0.1  # widths between its center and the anchor row
    # Random individuals.
    initial_rescale_probability: float = 0.6  # that a template's placeholder gets a random scale
    initial_monomial_probability: float = 0.5  # of a monomial
    initial_line_probability: float = 0.3  # of a + b*x
    initial_slope_scale: float = 0.1  # b*x over a, on the anchor row
    initial_factor_probability: float = 0.8  # of c*f, and not a constant
    initial_random_effect_probability: float = 0.5  # of a random effect on the coefficient
    initial_logistic_probability: float = 0.5  # of a logistic function of that, for a proportion
    centered_logistic_probability: float = 0.5  # that its argument is a centered input instead
    # A template's random parameter values.
    target_scale_probability: float = 0.3  # of starting from the target, and not 1
    input_scale_probability: float = 0.55  # of scaling by one more input
    input_product_probability: float = 0.55  # of multiplying by it, and not dividing
    jitter_probability: float = 0.6  # of a lognormal factor
    jitter_log_mean: float = -0.5  # of that factor
    jitter_log_sd: float = 1.2  # of that factor
    same_sign_probability: float = 0.8  # that the value is not negated
    # The choice of a mutation.
    mutation_weights: Vector = MutationWeights()  # relative frequencies
    periodogram_probability: float = 0.02  # of `add_periodic_term`
    add_curve_probability: float = 0.15  # of `add_curve`, over the input count
    root_probability: float = 0.25  # of mutating the root, and not a random node
    root_curve_probability: float = 0.8  # the same, for `add_curve`
    unscreened_probability: float = 0.1  # of skipping the score test
    power_basis_probability: float = 0.6  # that the test discounts powers of the inputs
    min_trial_count: int = 2  # trials that it ranks
    trial_count_range: int = 70  # the exclusive limit of a uniform number of further trials
    blend_probability: float = 0.4  # that the best trial is mixed with the node that it replaces
    # Mutations that add a term or a factor.
    new_term_scale: float = 0.3  # a new term over the mutated node, on the anchor row
    small_term_scale: float = 0.03  # the same, for a small term
    large_term_probability: float = 0.7  # that a term is not small
    residual_term_probability: float = 0.7  # that a term at the root cancels the anchor's residual
    constant_term_probability: float = 0.2  # of u + c
    unit_term_probability: float = 0.3  # that c starts at 1 or -1
    factor_term_probability: float = 0.35  # of a term with a factor
    constant_leaf_probability: float = 0.7  # that it is c*f, and not m*f
    sibling_term_probability: float = 0.5  # of a small monomial times the last term's leaf
    linear_term_probability: float = 0.35  # of c*x, and not a monomial
    curve_product_probability: float = 0.25  # that a curve multiplies, and is not added
    rescale_log_mean: float = 1.5  # of the ratio between the inner coefficients of two copies
    rescale_log_sd: float = 0.5  # of that ratio
    second_swap_probability: float = 0.3  # that a mirrored term swaps two pairs of inputs
    symmetric_term_probability: float = 0.6  # that it has the original's coefficient
    input_transfer_probability: float = 0.5  # that a new factor's inputs leave the leaf
    # `toggle_random_effect`.
    effect_change_probability: float = 0.3  # of changing an existing random effect
    effect_removal_probability: float = 0.6  # that it is removed, and not regrouped
    random_exponent_probability: float = 0.15  # of a random effect on an exponent
    random_intercept_probability: float = 0.25  # of an added random effect, and not a factor
    random_intercept_scale: float = 0.01  # its mean over the mutated node, on the anchor row
    # `wrap_variable_in_function` and `wrap_subtree`.
    wrap_unit_exponent_probability: float = 0.6  # that a wrapped monomial gets no exponent
    wrap_single_input_probability: float = 0.6  # of wrapping one of the term's inputs
    wrap_saturation_probability: float = 0.25  # that the function is z/(1 + z)
    wrap_function_probability: float = 0.45  # of a function of a subtree, and not a power
    moderate_range: Vector = (0.3, 3.0)  # a subtree's largest magnitude that may need no scaling
    wrap_unscaled_probability: float = 0.5  # that it then gets none
    wrap_operand_peak: float = 0.9  # its largest magnitude after scaling
    wrap_termwise_probability: float = 0.7  # that v + w becomes a power of a sum of their roots
    # `combine_variable_pair`.
    pair_term_input_probability: float = 0.7  # that x is an input of the term
    pair_linear_probability: float = 0.7  # of x + y, and not x**2 + y**2
    pair_offset_probability: float = 0.15  # of x + c
    pair_offset_log_mean: float = -1.0  # of c over x, on the anchor row
    pair_unit_offset_probability: float = 0.2  # that c is 1
    pair_function_probability: float = 0.25  # of a function of the pair
    pair_function_term_probability: float = 0.5  # that this is a new term, and not a factor
    pair_quadratic_term_probability: float = 0.3  # of a new term of degree 2
    pair_unscaled_term_probability: float = 0.5  # that its coefficient is 1
    pair_old_exponent_probability: float = 0.3  # that the pair inherits the input's exponent
    pair_square_probability: float = 0.15  # that the pair is squared
    # Mutations that rearrange or prune.
    prune_to_constant_probability: float = 0.3  # of a constant, and not an operand
    power_to_log_probability: float = 0.2  # that a power becomes a logarithm
    linearization_probability: float = 0.7  # that a sum or exp(v) is matched to first order
    power_to_exp_probability: float = 0.4  # that the match for a sum is exp(v)
    function_swap_probability: float = 0.6  # of another function of the same argument
    monomial_edit_weights: Vector = (2.0, 1.0, 1.0, 1.0)  # add an input, round, redraw, new sign
    common_factor_probability: float = 0.5  # of (v + m)*f, and not m*(f + v/m)
    # `add_periodic_term`.
    harmonic_probability: float = 0.5  # of the sum of two existing angles
    harmonic_phase_sd: float = 3.0  # radians
    frequency_count: int = 48  # frequencies in one periodogram
    frequency_oversampling: int = 4  # frequencies for each period over the input's range
    sibling_sinusoid_probability: float = 0.7  # of adding it beside an existing sinusoid
    additive_sinusoid_probability: float = 0.5  # of adding it to the root, and not multiplying
    seasonal_amplitude: float = 0.1  # c, in the factor 1 + c*w or exp(c*w)
    seasonal_exp_probability: float = 0.5  # of exp(c*w)


class MultigeneConfig(NamedTuple):
    """The tuned numbers of `multigene`. Costs are in units of chi-squared."""

    # The score.
    prior_weight: float = 0.4  # on the structure prior, so that the front extends past the answer
    laplace_cost: float = 1.0  # nats; the Laplace term of a typical parameter
    unbounded_cost: float = 2.0  # per row, for a pole or a domain's edge just outside the data
    excess_node_penalty: float = 0.01  # log error per node over the size limit
    pareto_error_ratio: float = 0.99  # of a smaller individual's error, that a candidate must beat
    # The design matrix and the working response.
    backfitting_sweeps: int = 6  # for the effects of categorical levels
    relinearization_threshold: float = 0.15  # the change in response, over the residuals' norm
    # The local search.
    population_size: int = 4  # individuals on each island
    local_search_steps: int = 350  # offspring for one chromosome, while its terms are in the cache
    recombination_probability: float = 0.3  # that it first gets a gene of a mate
    deletion_probability: float = 0.4  # that it first loses one more gene
    offspring_chi_squared: float = 0.3  # the mean loss that is accepted for an offspring gene
    annealing_tolerance: float = 0.005  # the mean rise in log error accepted for a chromosome
    annealing_chi_squared: float = 3.0  # and the mean loss on top of that
    replace_worst_probability: float = 0.05  # of replacing the worst individual afterwards
    small_search_probability: float = 0.12  # of a search under a lower size limit
    small_search_rows: float = 10.0  # over the row count, is added to that probability
    max_small_search_probability: float = 0.7  # the cap on the sum
    small_size_per_row: int = 2  # nodes per row, in the cap on the lower size limit
    small_size_base: int = 8  # nodes added to that cap
    small_size_skew: float = 1.5  # the exponent on a uniform fraction of the cap
    small_parent_size_range: int = 4  # nodes below the limit that the parent may be
    full_penalty_row_count: float = 80.0  # rows below which such a search waives some penalties
    # Fitting constants.
    tuning_probability: float = 0.3  # of fitting a rejected offspring's constants
    tuning_steps: int = 3  # Gauss-Newton steps for an offspring
    replace_parent_probability: float = 0.7  # that it is fitted in place of its parent
    offspring_damping: float = 1e-3  # relative, for an offspring
    member_damping: float = 0.01  # relative, for a whole chromosome
    tuning_error_ratio: float = 0.999  # of the error, that a step on a chromosome must promise
    # Variation. First, the relative frequency of some functions in genes.
    function_weights: Vector = ((Op.MUL, 8), (Op.DIV, 4), (Op.ADD, 4), (Op.SIN, 1), (Op.COS, 1))
    other_function_weight: int = 2  # the relative frequency of any other function
    origin_weights: Vector = (0.2, 0.07, 0.16, 0.57)  # random, mate's, GEP operator, subtree edit
    gep_operator_weights: Vector = (0.5, 0.1, 0.15, 0.05, 0.1, 0.1)  # see `variation._GepOperator`
    subtree_edit_weights: Vector = (0.32, 0.16, 0.24, 0.08, 0.08, 0.12)  # see `_SubtreeEdit` there
    mate_probability: float = 0.5  # that the donor gene is a mate's
    gep_operator_attempts: int = 20  # operators applied until the coding region changes
    point_mutation_count: float = 2.0  # expected loci changed by one point mutation
    max_growth_steps: int = 2  # fragments that may join a random gene
    growth_probability: float = 0.4  # of each
    wrap_root_probability: float = 0.15  # of a function around a random gene
    root_probability: float = 0.15  # of editing the root, and not a random subtree
    fragment_probability: float = 0.7  # of a new fragment, and not a donor's subtree
    wrap_variable_probability: float = 0.3  # that a fragment is f(x)
    shift_variable_probability: float = 0.15  # that it is x + c
    positive_shift_probability: float = 0.5  # that this c makes x positive, and does not center it
    positive_edit_probability: float = 0.3  # the same, for shifting a subtree
    increasing_shift_probability: float = 0.7  # of u + c, and not c - u, to make u positive
    margin_log_mean: float = -1.5  # of its distance from 0, over its width
    margin_log_sd: float = 1.5  # of the same
    scale_operand_probability: float = 0.8  # of u + c*v, and not u + v
    operand_scale_sd: float = 0.3  # of the width of c*v over that of u
    swap_operands_probability: float = 0.2  # that the new operand comes first
    arity_attempts: int = 10  # draws, for a function of the right arity
    shift_positive_probability: float = 0.3  # of shifting a log's or root's positive argument
    centering_probabilities: Vector = (0.25, 0.7)  # of centering an argument; a scale-free one
    exponent_sd: float = 2.0  # of a new exponent
    moderate_widths: Vector = (0.3, 30.0)  # of an argument that may need no scaling
    unscaled_probability: float = 0.3  # that it then gets none
    width_log_mean: float = 1.2  # of a scaled argument's width
    positive_scale_probability: float = 0.4  # that its scale is positive


class OrdinaryConfig(NamedTuple):
    """The prior over ordinary regression models, and the limits of the search among them."""

    # Any input at all costs this many nats over the row count, since few rows leave the noise
    # uncertain. The input count is then beta-binomial.
    relation_cost: float = 12.0
    inclusion_weights: tuple[float, float] = (2.0, 1.0)  # the beta prior's parameters
    # The inputs' shapes are Dirichlet-multinomial, so that one shape for them all is cheap.
    shape_weights: tuple[float, ...] = (10, 8, 0.5, 0.3, 0.2, 0.5, 0.3, 0.3, 0.3)  # by `Shape`
    shape_concentration: float = 2.0
    zero_log_cost: float = 1.0  # nats, for log(x + c) where x may be 0
    detail_rate: float = 0.002  # nats for each row, for an interaction or an input's second term
    interaction_probability: float = 0.1  # of each further interaction
    # The coefficients' common prior variance, over the noise's: Student's t in its logarithm.
    typical_variance_ratio: float = 0.5
    variance_ratio_scale: float = 0.6
    variance_ratio_dof: float = 1.0  # a heavy tail, so that precise data cost few nats more
    variance_ratio_range: tuple[float, float] = (1e-3, 1e9)
    variance_ratios_per_decade: int = 4
    max_pooled_level_count: int = 8  # a factor with more levels has a variance of its own

    knot_quantiles: tuple[float, ...] = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
    min_knot_row_count: int = 8  # on each side
    max_input_count: int = 64  # the inputs most associated with the target are kept
    max_level_count: int = 64  # of a factor whose levels are columns of the regression
    max_interacting_count: int = 8  # the strongest effects, whose pairs may interact
    max_interacting_level_count: int = 24
    max_sweep_count: int = 4  # over the inputs, from each starting model
    round_count: int = 2  # of selection, each with the weights of the last round's fit
    max_log_magnitude: float = 7.0  # of a power's typical value, beyond which its base is scaled
    curve_family_cost: float = 1.1  # nats; a curve is as likely as a linear model or any other form
    curve_grid_size: int = 12  # trial values of each nonlinear parameter of a standard curve
    curve_row_count: int = 256  # on which the standard curves are screened
    curve_count: int = 4  # that pass the screening
    max_sinusoid_count: int = 3  # in a periodic curve
    frequency_oversampling: int = 8  # of the periodogram that suggests them
    max_curve_factor_count: int = 3  # categories that multiply one curve
    min_code_row_count: int = 3  # for each level, on average, of a column that may be a code
    min_balanced_fraction: float = 0.5  # of its levels that have the median size, in a panel
    code_cost: float = 5.0  # nats, for taking a column of whole numbers as a category


class SparseConfig(NamedTuple):
    """The tuned numbers of `sparse`. Costs are in nats, and only steer its own selection."""

    # The library.
    row_count: int = 512
    min_row_count: int = 20  # below which the engine does not run
    input_count: int = 100  # those most associated with the target are kept
    max_nested_input_count: int = 12  # up to which a function's argument may be compound
    input_cost: float = 1.0  # plus the log of the input count
    term_cost: float = 2.0
    literal_cost: float = 2.0  # of the 1 in 1 + x, or the 2 in 2*x
    nesting_cost: float = 1.2  # for a compound argument, or a reciprocal of log, sin or cos
    op_costs: tuple[tuple[Op, float], ...] = (
        *((Op.MUL, 0.0), (Op.DIV, 0.5), (Op.ADD, 1.0), (Op.SUB, 1.0), (Op.SQUARE, 1.2)),
        *((Op.SQRT, 2.0), (Op.CUBE, 2.5), (Op.LOG, 3.5), (Op.EXP, 3.5)),
        *((Op.SIN, 3.5), (Op.COS, 3.5)),
    )
    paired_factor_count: int = 110  # the cheapest factors, whose pairs may be terms
    max_factor_count: int = 4  # in a term
    term_count: int = 2200  # the cheapest terms
    # The choice of a split.
    split_draw_count: int = 24  # pairs of an offset and a monomial, tried with each outer function
    split_row_count: int = 96  # on which they are compared,
    screened_term_count: int = 8  # after selecting this many terms for each
    split_cost_factor: float = 2.0  # on the costs of an offset and a monomial, in that comparison
    min_mean_sign: float = 0.95  # of the rows' remainders, for a function that cannot be negative
    offset_probability: float = 0.7
    monomial_probability: float = 0.3  # if there is an offset; otherwise there is always one
    offset_cost_factor: float = 4.0  # on the costs in the robust regression that suggests offsets
    offset_cost_log_sd: float = 0.5  # of a random factor on that
    offset_iteration_count: int = 3  # of that regression
    simple_coefficients: tuple[float, ...] = (1, 2, 0.5, 3)  # of an offset's terms
    simple_weights: tuple[float, ...] = (1, 5, 5, 5)  # on the log distance to each of them
    simple_distances: tuple[float, float] = (0.004, 0.3)  # the range of a log-uniform limit on it
    omission_probability: float = 0.05  # of leaving out a term that is within that limit
    extra_input_probability: float = 0.4  # of adding or subtracting a random input
    exponent_tolerance: float = 0.15  # the median limit on an exponent's distance from a simple one
    # A round.
    round_work: float = 1.2e7
    screening_row_count: int = 160
    multiplier_count: int = 48  # the cheapest terms, which multiply every term in screening
    max_screened_gain: float = 1 - 1e-6  # of the residual variance; more may be rounding error
    screened_count: int = 120  # products that pass screening
    cheap_count: int = 70  # the cheapest terms, which always pass
    recent_count: int = 40  # terms of earlier rounds, which pass too
    selection_row_count: int = 250
    # A trial.
    # Its regressions: for a sum and for a quotient, each without and with a split.
    round_counts: tuple[tuple[int, int], ...] = ((4, 2), (6, 4))
    forward_row_counts: tuple[int, ...] = (4, 8, 2)  # of a second forward selection, in a cycle
    first_term_count: int = 6  # forward selection takes these, and more in each round
    term_count_step: int = 3
    max_term_count: int = 16
    max_kept_count: int = 10  # a longer sum forgets terms before the next round
    forgetting_sd: float = 3.0  # of the noise on the costs by which it chooses them
    robust_scale: float = 3.0  # median residuals, beyond which a row's weight falls
    max_quotient_term_count: int = 24
    divisor_count: float = 4.0  # the plain terms that may be in a denominator,
    divisor_growth: float = 1.45  # times this in each round
    min_denominator: float = 0.01  # relative to its median, in the weights


class InsertionConfig(NamedTuple):
    """The tuned numbers of `sparse.insertions`."""

    work: float = 6e6  # counted for each insertion of a chain
    parent_count: int = 4  # best elites that may start a chain, besides each bin's best
    deletion_probability: float = 0.5  # that the parent first loses some terms
    survival_probabilities: tuple[float, float] = (0.25, 0.9)  # of a term: compound, or a monomial
    max_chain_length: int = 4
    size_quantiles: tuple[float, float] = (0.05, 1.0)  # of |y|, above which errors are relative
    robust_probability: float = 0.5  # of discounting the rows that the formula misses
    row_count: int = 64  # on which the library is screened
    max_site_count: int = 16  # besides the root
    terms_per_site: int = 4  # that pass screening
    max_joint_count: int = 3  # terms that one variant inserts together
    single_count: int = 3  # further variants, with one term each
    solver: tuple[int, float] = (15, 0.1)  # maximum steps, and tolerance in nats


class SearchConfig(NamedTuple):
    """The tuned numbers of the scheduler and the search engines."""

    scheduler: SchedulerConfig = SchedulerConfig()
    map_elites: MapElitesConfig = MapElitesConfig()
    multigene: MultigeneConfig = MultigeneConfig()
    sparse: SparseConfig = SparseConfig()
    insertion: InsertionConfig = InsertionConfig()
    ordinary: OrdinaryConfig = OrdinaryConfig()
    wide_input_count: int = 16  # with more inputs, those associated with the target are favored


class SelectionConfig(NamedTuple):
    """The tuned numbers of the ranking and finalization of candidates. NLLs are in nats."""

    # Ranking.
    refit_time_fraction: float = 0.4  # of the selection's time limit, for refitting candidates
    min_refit_count: int = 3  # candidates that are refitted even when that time is spent
    resnap_count: int = 4  # top candidates that are snapped again on the whole sample
    resnap_max_steps: int = 100  # solver steps of that fit
    max_rival_count: int = 12  # formulas whose disagreement widens the prediction intervals
    rival_margin: float = 12.0  # nats behind the best, within which a formula is a rival
    max_relative_error: float = 30.0  # of a constant; beyond it, a curve or rival is degenerate
    front_margin: float = 40.0  # nats behind the best, beyond which a larger formula is dropped
    dominance_margin: float = 1.0  # NLL that a larger formula must gain to be on the front
    duplicate_tolerance: float = 0.01  # noise SDs within which two fits' residuals are equal
    ranking_size_slack: int = 1  # nodes by which an estimated size may be too small
    front_sample_factor: int = 8  # rows for refitting the front, in maximum search samples
    # Finalization.
    finalization_size_slack: int = 8  # nodes beyond max_size, which snapping may yet remove
    final_solver: tuple[int, float] = (40, 1e-3)  # maximum steps, and tolerance in nats
    precise_solver: tuple[int, float] = (2000, 1e-9)  # for exact fits and named parameters
    min_digits: int = 2  # significant digits of a printed parameter
    overdispersion_p_value: float = 0.01  # below which the scatter beyond `sigma` is believed
    fixed_effect_sd_ratio: float = 1e3  # of an unshrunk level's prior SD to the estimated one
    min_named_digits: int = 7  # the same for a parameter that the user named
    # Simplification. Style costs are in nodes.
    max_rewrite_size: int = 45  # nodes; a larger expression is not rewritten
    max_expanded_shift: float = 1e3  # input ranges; expanding a larger shift would cancel digits
    extreme_log_magnitude: float = 10.0  # |log| of a factor's value, above which it is rescaled
    extreme_coefficient_cost: float = 3.0  # of one that an exponential's origin would absorb
    leading_minus_cost: float = 0.01  # of a sum that starts with a minus sign
    inner_division_cost: float = 0.1  # of dividing by an input inside parentheses
    zero_division_cost: float = 10.0  # of dividing by an input that is 0 on some row
    # Verification and penalties.
    min_support_row_count: int = 2  # rows on each side of a pole
    max_law_size: int = 35  # nodes; a larger inexact formula is treated as an approximation
    snap_loss_allowance: float = 0.25  # of the parameter cost: the NLL that snapping may add
    missing_input_cost: float = 8.0  # nats, for a term that is added only to use a required input
    range_violation_penalty: float = 6.0  # nats, for a prediction outside the target's range
    margin_violation_divisor: float = 3.0  # divides that penalty outside the inputs' ranges
    # Reporting an approximation, by the rank correlation of nearest rows' residuals.
    max_approximation_error: float = 0.01  # the unexplained fraction of the variance
    min_smoothness: float = 0.4
    smoothness_z_score: float = 5.0  # mutual neighbors count twice, so this is about 4 errors
    # The unconstrained baseline.
    violation_nll_per_row: float = 0.4  # NLL that constraints may cost: 1.5 times the error
    violation_tolerance: float = 3.0  # baseline RMSEs by which a constraint counts as violated


class FormulaConfig(NamedTuple):
    """The tuned numbers of one formula search, by stage."""

    scoring: ScoringConfig = ScoringConfig()
    search: SearchConfig = SearchConfig()
    selection: SelectionConfig = SelectionConfig()
    budget: BudgetConfig = BudgetConfig()


DEFAULT_CONFIG = FormulaConfig()


def pack_config[T: (MapElitesConfig, MultigeneConfig)](config: T) -> T:
    """Return `config` as one NumPy record, whose fields a kernel reads as attributes.

    Each field takes the type of its default, so that new values compile nothing.
    """
    fields = [
        (name, np.asarray(default).dtype, np.shape(getattr(config, name)))
        for name, default in config._field_defaults.items()
    ]
    return np.array([tuple(config)], fields)[0]
