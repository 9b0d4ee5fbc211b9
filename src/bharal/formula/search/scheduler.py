"""How the search divides its work between its generators, and when it stops.

An evaluation is one offspring gene. Other work counts as the genes that would take as long.
"""

import math
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from bharal.data.table import Floats
from bharal.formula.config import SchedulerConfig
from bharal.formula.dataset import MAX_SEARCH_ROW_COUNT, RegressionProblem
from bharal.formula.options import FormulaSettings
from bharal.formula.scoring.description_length import FitResult
from bharal.formula.search.archive import UNTEMPERED
from bharal.runtime.kernels.jit import Record
from bharal.runtime.loop import Stop

_NOISE_FIELDS = ("variance_model", "allow_outliers")


class Generator(IntEnum):
    """A source of formulas. All but the first feed the MAP-Elites archive."""

    MULTIGENE = 0
    MAP_ELITES = 1
    SPARSE = 2
    INSERTION = 3


def choose_search_row_count(settings: FormulaSettings, config: SchedulerConfig) -> int:
    """Return how many rows to search: fewer under a short time limit, unless it may be resumed."""
    seconds = settings.create_budget().seconds
    if seconds is None or settings.checkpoint is not None:
        return MAX_SEARCH_ROW_COUNT
    row_count = int(config.rows_per_sqrt_second * math.sqrt(seconds))
    return min(max(row_count, config.min_row_count), MAX_SEARCH_ROW_COUNT)


def compute_evaluation_cost(problem: RegressionProblem) -> int:
    """Return the cost of one evaluation on `problem`, in rows."""
    return problem.config.search.scheduler.evaluation_overhead + problem.sample.fields.shape[1]


def compute_default_evaluations(problem: RegressionProblem) -> int:
    """Return the evaluation budget for `problem` if the user sets none: about two seconds."""
    config = problem.config.search.scheduler
    cap = config.max_evaluations_per_row * (len(problem.order) + config.budget_row_offset)
    return min(int(config.default_row_evaluations / compute_evaluation_cost(problem)), cap)


def compute_size_growth(settings: FormulaSettings, problem: RegressionProblem) -> float:
    """Return the factor on the default size limit, which is over 1 for a long search."""
    config = problem.config.search.scheduler
    evaluations = (settings.max_evaluations or math.inf) * compute_evaluation_cost(problem)
    seconds = settings.max_time or math.inf
    ratio = min(evaluations / config.default_row_evaluations, seconds / config.default_seconds)
    growth = ratio**config.size_growth_exponent if ratio < math.inf else 1.0
    return min(max(growth, 1.0), config.max_size_growth)


@dataclass
class SchedulerState:
    """The division of work, the best formula at the last comparison, and each engine's progress."""

    is_applicable: Floats  # 1 or 0, by `Generator`
    # Each generator's part in the recent improvements. What they leave of 1 follows the prior.
    credits: Floats = field(default_factory=lambda: np.zeros(len(Generator)))
    round_count: int = 0
    next_comparison_round: int = 1
    temperature: float = 1.0
    response_count: int = 0  # changes of the chromosomes' working response
    is_thorough: bool = False  # whether MAP-Elites has changed to more screening rows
    # The best formula at the last comparison.
    rmse: float = math.inf
    size: int = 1
    is_exact: bool = False
    is_law_plausible: bool = True
    is_multigene_leading: bool = False
    is_trailing: bool = False  # whether an ordinary model would be selected
    noise: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_NOISE_FIELDS, 0))
    # Each engine's best score, and the evaluation count at which it was reached.
    map_elites_length: float = math.inf
    map_elites_improved_at: int = 0
    multigene_score: float = math.inf
    multigene_improved_at: int = 0

    def compute_work_fractions(self, config: SchedulerConfig) -> Floats:
        """Return each generator's fraction of the next step."""
        prior = self.is_applicable * config.prior_fractions[self.is_law_plausible]
        earned = config.max_earned_fraction * self.credits
        return earned + (1 - earned.sum()) * prior / prior.sum()

    def credit_gains(self, gains: Floats, config: SchedulerConfig) -> None:
        """Credit the generator that gained the most nats in the last round, if any gained enough.

        The evolutionary engine that trails earns nothing, since it is only catching up. Credits
        fade more slowly as a search goes on.
        """
        trailing = Generator.MAP_ELITES if self.is_multigene_leading else Generator.MULTIGENE
        gains = np.where(np.arange(len(Generator)) == trailing, 0.0, gains)
        self.credits *= 1 - 1 / (1 + self.round_count)
        if gains.max() > config.min_length_improvement:
            self.credits *= 1 - config.gain_credit
            self.credits[gains.argmax()] += config.gain_credit

    def advance_round(self, used_fraction: float, config: SchedulerConfig) -> bool:
        """Cool down to suit `used_fraction` of the budget. Return whether to compare the engines.

        Comparisons hold the GIL, so they become rarer.
        """
        self.round_count += 1
        self.temperature = 1 - (1 - config.final_temperature) * used_fraction
        if is_due := self.round_count >= self.next_comparison_round:
            interval = 1 + self.round_count // config.comparison_backoff
            self.next_comparison_round = self.round_count + interval
        return is_due

    def record_comparison(
        self, elite: FitResult | None, best: FitResult, error: float, problem: RegressionProblem
    ) -> None:
        """Store the outcome of comparing the best `elite` with the `best` fit of either engine.

        `error` is the fraction of the variance that the best chromosome leaves unexplained.
        """
        config = problem.config.search.scheduler
        self.noise = {name: int(best.noise[name]) for name in _NOISE_FIELDS}
        self.is_exact = best.is_exact
        max_length = best.score["description_length"] + config.lead_margin
        self.is_multigene_leading = not (elite and elite.score["description_length"] < max_length)
        is_narrow = problem.numeric_feature_count <= config.law_feature_count
        self.is_law_plausible = bool(error < config.law_error or is_narrow or not self.is_trailing)

    def check_termination(
        self,
        elite: Record,
        individual: Record,
        row_count: int,
        evaluation_count: int,
        config: SchedulerConfig,
    ) -> Stop | None:
        """Return why to stop, given each engine's best. A larger formula gets longer to improve."""
        length, score = float(elite["description_lengths"][UNTEMPERED]), float(individual["score"])
        if length < self.map_elites_length - config.min_length_improvement:
            self.map_elites_length, self.map_elites_improved_at = length, evaluation_count
        if score < self.multigene_score - config.min_score_improvement / row_count:
            is_only_rescored = self.multigene_score == math.inf and self.multigene_improved_at
            self.multigene_score = score
            if not is_only_rescored:
                self.multigene_improved_at = evaluation_count
        limit = config.map_elites_stagnation_factor * elite["structure_cost"] ** 3
        map_elites_wait = self.map_elites_improved_at + limit - evaluation_count
        limit = config.multigene_stagnation_factor * individual["size"] ** 2
        multigene_wait = self.multigene_improved_at + limit - evaluation_count
        is_exact = elite["is_exact"] or (self.is_exact and multigene_wait <= 0)
        if is_exact and map_elites_wait <= 0 and elite["parameter_count"] < row_count - 1:
            return Stop.SOLVED
        fraction = self.compute_work_fractions(config)[Generator.MULTIGENE]
        waits = (map_elites_wait, 1 - fraction), (multigene_wait, fraction)
        wait = max(wait for wait, fraction in waits if fraction > config.min_awaited_fraction)
        wait += config.inexact_stagnation_limit
        wait += config.stagnation_per_parameter * elite["parameter_count"]
        return Stop.STALLED if wait <= 0 else None
