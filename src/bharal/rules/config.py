"""The tuned numbers of the rule search. Changing one compiles nothing."""

from typing import NamedTuple

import numpy as np

from bharal.runtime.kernels.jit import Record


class CostWeights(NamedTuple):
    """The weights in a list's cost. The defaults are for observed labels.

    There a rule must save its own code length, or it may fit only sampling noise.
    """

    leave_one_out: float = 1.0  # rows left out of a rule's counts when one label is coded: 0 or 1
    error: float = 2.0  # nats per misclassified row
    complexity: float = 0.8  # nats per unit of complexity
    noise: float = 1.2  # the scale of the nats added to that as the unexplained fraction grows
    code_length: float = 1.0  # complexity per nat of a rule's code length
    literal: float = 0.0  # complexity per literal
    interval: float = 5.0  # complexity per two-sided interval, which usually only corrects a rule
    misleading: float = 4.0  # complexity per rule that is false when read alone


class RegressionConfig(NamedTuple):
    """The numbers that differ for a numeric target. Variances are fractions of the target's."""

    observed_weights: CostWeights = CostWeights(1.0, 0.0, 0.8, 1.2, 1.0, 0.0, 5.0, 0.0)
    smoothed_weights: CostWeights = CostWeights(0.0, 0.0, 5.0, 0.0, 0.025, 1.0, 1.0, 0.0)
    row_count_power: float = 0.4  # the smoothed complexity weight grows as this power of the rows
    noise_power: float = 0.6  # and as this power of the ensemble's mean squared error
    noise_range: tuple[float, float] = (0.15, 1.0)  # the limits on that error
    min_gain_fraction: float = 0.5  # of that weight: the nats a condition must save on real rows
    optimism_range: tuple[float, float] = (0.5, 9.0)  # replaces that of `RuleConfig`
    min_variance: float = 1e-4  # added to the mean squared error, so that its logarithm is bounded
    class_count: int = 8  # ranges of the target, which stratify the folds and the synthetic rows
    cluster_split_count: int = 20  # clusters of the target, beyond the first
    max_mean_shift: float = 0.5  # of a rule read alone, in the target's SD; and at most its own SD
    digit_count: int = 3  # significant digits of the RMSE, to which a rule's mean is rounded


class RuleKernelConfig(NamedTuple):
    """The numbers that kernels read, as a record."""

    # Scoring. With u the unexplained fraction, the noise term is min(slope*u, 1) + weight*u**power.
    noise_slope: float = 2.0
    pure_noise_weight: float = 0.6  # for labels that are all noise, where some rule seems to fit
    pure_noise_power: int = 20
    condition_fraction: float = 0.3  # of an attribute's code length, paid once by a condition
    literal_fraction: float = 0.7  # of it, paid by each literal
    missing_code_length: float = 0.5  # nats for `is missing`, with or without another test
    present_code_length: float = 1.0  # nats for `is not missing`, which is harder to read
    missing_interval_fraction: float = 0.25  # of the interval weight, for the same
    order_discount: float = 0.7  # of log(n!) nats saved, since n conditions have no order
    precision_tolerance: float = 0.15  # precision that a rule may lose when read alone
    rare_precision_tolerance: float = 0.05  # the same, if it then falls under its class's base rate
    # Variation.
    move_weights: tuple[float, ...] = (0.57, 0.13, 0.05, 0.215, 0.015, 0.02)  # by `RuleMove`
    regrow_in_situ_probability: float = 0.7  # that a regrown rule keeps its position
    flip_probability: float = 0.4  # that a mutation changes one condition's values
    missing_flip_probability: float = 0.15  # that such a change toggles `or is missing`
    shift_power: int = 2  # a threshold moves by (bin count)**(uniform**this) bins
    covered_seed_probability: float = 0.7  # that a new condition's seed row matches the old rule
    seed_distance_power: float = 1.5  # a new threshold lies uniform**this of the way to the end
    single_level_probability: float = 0.6  # that a new condition admits one level, not all but one
    migrant_probability: float = 0.3  # that crossover takes its second parent from the migrant
    whole_rule_probability: float = 0.5  # that it then copies the rule whole
    growth_candidate_count: int = 8  # conditions tried for each that a growing rule gains
    growth_stagnation_limit: int = 3  # conditions added without a gain before growth stops
    # Gradient boosting.
    max_tree_depth: int = 3  # levels, up to 8; each tree draws its depth
    learning_rate: float = 0.2  # the fraction of a Newton step
    ridge: float = 5.0  # added to a leaf's Hessian, in row weights
    batch_size: int = 1000  # rows that one tree is grown on, at most
    batch_fraction: float = 0.7  # of the training rows, at most

    def to_record(self) -> Record:
        """Return the fields as a NumPy record, whose type does not depend on their values."""
        return np.array([tuple(self)], _RECORD)[0]


_DEFAULTS = {name: np.array(value) for name, value in RuleKernelConfig._field_defaults.items()}
_RECORD = np.dtype([(name, x.dtype, x.shape) for name, x in _DEFAULTS.items()], align=True)


class RuleConfig(NamedTuple):
    """The tuned numbers of one rule search."""

    kernel: RuleKernelConfig = RuleKernelConfig()
    observed_weights: CostWeights = CostWeights()
    # Smoothed labels have little sampling noise, so a literal need only be worth reading.
    smoothed_weights: CostWeights = CostWeights(0.0, 0.6, 0.58, 0.0, 0.025, 1.0, 1.0, 0.7)
    reference_row_count: int = 600  # rows at which the smoothed complexity weight is as above
    row_count_power: float = 0.77  # that weight grows as this power of the rows
    regression: RegressionConfig = RegressionConfig()
    # Encoding.
    sample_size: int = 30_000  # rows; a longer table is sampled, with rare classes kept whole
    min_quota_divisor: int = 5  # a class's quota is at least sample_size / this / class count
    bin_count: int = 48  # of a numeric column, besides those of its tails; at most 54
    tail_quantiles: tuple[float, ...] = (0.002, 0.005, 0.01, 0.02)  # extra edges at each end
    weight_resolution: int = 3  # row weights within a factor of 2**(1/this) count as their mean
    base_code_length: float = 0.3  # nats, for any condition
    attribute_code_factor: float = 0.8  # times log(attribute count) nats, for its attribute
    min_attribute_count: int = 4  # in that logarithm
    threshold_code_factor: float = 0.5  # times log(edge count) nats, for its threshold
    level_code_factor: float = 0.4  # times log(level count) nats, for its level
    # Smoothing.
    smoothing_time_fraction: float = 0.3  # of the search's time limit
    fold_count: int = 5
    trees_per_round: int = 10  # in each fold, between checks of the held-out loss
    max_tree_count: int = 600  # in each fold
    boosting_stagnation_limit: int = 4  # rounds without a lower held-out loss
    boosting_work: tuple[float, float] = (1.5e8, 1.5e4)  # additions: the more of total, per row
    attributes_per_split: int = 3  # attributes for each split that a tree level tries
    split_count_range: tuple[int, int] = (8, 64)  # splits that it tries
    min_augmented_row_count: int = 2000  # synthetic rows are added up to this total
    swap_probability: float = 0.2  # that a synthetic row's value is from its second parent
    max_repeated_row_count: int = 30_000  # rows into which weighted rows are expanded
    cluster_split_count: int = 12  # clusters of class probabilities, beyond one per class
    min_ensemble_gain: float = 2.0  # nats over the base rates, or the ensemble fits only noise
    # Annealing.
    island_count: int = 2
    initial_temperature: tuple[float, float] = (2.0, 0.05)  # nats, plus nats per sqrt(rows)
    final_temperature: float = 0.6  # nats
    smoothed_temperatures: tuple[float, float] = (1.25, 0.125)  # initial and final, in literals
    strictness_ramp: tuple[float, float] = (0.2, 0.3)  # start and length, as fractions of a pass
    min_pass_length: int = 20_000  # evaluations
    pass_length_factor: int = 12  # evaluations added per cubed literal
    max_pass_length: int = 750_000  # evaluations, on few rows
    halving_word_count: int = 160  # 64-row words that halve that maximum
    steps_per_pass: int = 60
    step_length_range: tuple[int, int] = (1000, 10_000)  # evaluations
    observed_budget_fraction: float = 0.5  # of the user's budget, for the passes before the last
    repeat_factor: int = 4  # a repeated pass's length, as a multiple of the evaluations so far
    min_repeat_gain: float = 3.0  # nats that a repeated pass must gain to be repeated again
    repeat_range: tuple[float, float] = (0.1, 0.97)  # unexplained fractions: solved, pure noise
    optimism_range: tuple[float, float] = (0.5, 1.2)  # nats of overfit per unit of complexity
    max_optimism_fraction: float = 0.1  # the unexplained fraction at which optimism peaks
    noiseless_cost_fraction: float = 0.06  # of the empty list's cost; under it, no smoothed pass
    # Postprocessing.
    reserved_seconds: tuple[float, float] = (0.03, 2e-6)  # of a time limit: fixed, per row
    max_reserved_fraction: float = 0.5  # of the time limit
    tuning_row_count: int = 200_000  # rows on which thresholds are tuned
    min_threshold_gain: float = 1.5  # nats that a move must gain, lest it follow single rows
    max_rounding_loss: float = 0.3  # nats that a rounder threshold may lose
    adjacent_bin_count: int = 2  # bins within which one threshold may be correcting another
    min_condition_gains: tuple[float, float] = (1.0, 0.1)  # nats: observed, smoothed labels
    synonym_row_count: int = 2000  # rows on which two columns are compared
    max_disagreement: float = 0.05  # between two conditions, as a fraction of the rarer outcome
    max_synonym_loss: tuple[float, float] = (2.0, 0.002)  # nats, plus a fraction of the log loss
    screening_row_count: int = 1000  # rows on which exact separation is tried first
    prior_strengths: tuple[float, ...] = tuple(np.geomspace(2, 64, 6))  # candidates, in rows


DEFAULT_CONFIG = RuleConfig()
