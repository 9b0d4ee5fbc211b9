"""Repeated evaluations: to detect noise, to choose among finalists, and to estimate the winner."""

import math

import numpy as np

from bharal.data.table import Floats
from bharal.ga.genes import Genes
from bharal.optimize.context import Context
from bharal.optimize.methods import base
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch
from bharal.optimize.scores import MAX_SAFE_VALUE, Scores, compute_sort_keys
from bharal.optimize.trials import TrialRows

NOISE_CHECK_COUNT = 2
_ROUNDING_TOLERANCE = 1e-12  # relative; sums taken in another order differ by less


class NoiseCheck(Method):
    """Evaluates the best candidate again. Any difference beyond rounding is noise."""

    is_synchronous = is_verbatim = needs_scores = True
    is_restartable = False

    def __init__(self, context: Context) -> None:
        super().__init__(context, NOISE_CHECK_COUNT)
        self.genes, _, (self.values, *_) = context.trials.best
        self.is_start = context.trials.improved_at < context.trials.start_count  # perhaps rounded

    def propose(self, context: Context, size: int) -> Proposal:
        return base.make_proposal(self.genes.repeat(size, axis=0))

    def update(self, context: Context, scored: ScoredBatch) -> None:
        assert scored.scores
        self.is_done = True
        reference = scored.scores.values[:1] if self.is_start else self.values
        with np.errstate(invalid="ignore"):
            differences = np.abs(scored.scores.values - reference)
            if (differences > _ROUNDING_TOLERANCE * np.abs(reference)).any():
                context.noise.is_present, context.cache = True, None
                context.noise.scale = float(np.nanmax(differences))


class _Resampling(Method):
    """Evaluates the active rows of `genes` in rotation. A candidate's metadata is its row."""

    is_verbatim = needs_scores = True
    is_restartable = False

    def __init__(self, context: Context, genes: Genes, generation_size: int, budget: float) -> None:
        super().__init__(context, generation_size, budget)
        self.genes, self.active_rows = genes, np.arange(len(genes))
        self.samples: list[ScoredBatch] = []

    def propose(self, context: Context, size: int) -> Proposal:
        rows = self.active_rows[(self.proposed_count + np.arange(size)) % len(self.active_rows)]
        return self.genes[rows], rows[:, None].astype(np.float64)

    def _accumulate_samples(self, scored: ScoredBatch) -> ScoredBatch:
        self.samples = [base.concatenate_batches([*self.samples, scored], keep_scores=True)]
        return self.samples[0]


class SuccessiveHalving(_Resampling):
    """A race among `finalists`.

    A model's favorite rests on far more evaluations than the race has, and must be clearly beaten.
    """

    def __init__(self, context: Context, finalists: Genes, budget: float) -> None:
        round_count = max(math.ceil(math.log2(len(finalists))), 1)
        super().__init__(context, finalists, max(int(budget / round_count), len(finalists)), budget)
        self.has_favorite = context.noise.has_favorite

    def update(self, context: Context, scored: ScoredBatch) -> None:
        samples, means = self._accumulate_samples(scored), np.empty(len(self.active_rows))
        for index, row in enumerate(self.active_rows):
            keys = samples.sort_keys[samples.metadata[:, 0] == row, 0]
            valid = keys[np.abs(keys) < MAX_SAFE_VALUE]
            is_feasible = 2 * len(valid) > len(keys)  # in most of its evaluations
            means[index] = valid.mean() if is_feasible else keys.max(initial=math.inf)
            if self.has_favorite and row == 0 and len(valid) > 1:
                margin = context.config.noise.favorite_margin
                means[index] -= margin * valid.std(ddof=1) * math.sqrt(2 / len(valid))
        order = self.active_rows[means.argsort(kind="stable")]
        context.noise.finalists = self.genes[order]
        self.active_rows = np.sort(order[: math.ceil(len(order) / 2)])
        self.is_done = len(self.active_rows) == 1


class FinalEstimation(_Resampling):
    """New evaluations of the recommended `genes`, which have no part in choosing them."""

    def __init__(self, context: Context, genes: Genes, budget: float) -> None:
        super().__init__(context, genes, context.round_to_batches(len(genes)), budget)

    def update(self, context: Context, scored: ScoredBatch) -> None:
        samples = self._accumulate_samples(scored)
        assert samples.scores
        self.is_done = len(samples.genes) >= self.budget
        repeat_count = len(samples.genes) / len(self.genes)
        if context.noise.is_estimate_complete:  # an earlier round's, which stands until this ends
            is_better = self.is_done and repeat_count >= 3
        else:
            is_better = self.is_done or repeat_count >= 2
        if is_better:
            set_noise_estimate(context, self.genes, samples.metadata[:, 0], samples.scores)
            context.noise.is_estimate_complete = self.is_done


def set_noise_estimate(context: Context, genes: Genes, rows: Floats, scores: Scores) -> None:
    """Recommend `genes`, with their mean `scores`. `rows` maps each score to a row of `genes`."""
    is_member = rows == np.arange(len(genes))[:, None]

    def compute_means(table: Floats) -> Floats:
        is_finite = np.isfinite(table)
        return is_member @ np.where(is_finite, table, 0) / (is_member @ is_finite.astype(float))

    with np.errstate(all="ignore"):
        means = Scores(*map(compute_means, scores))
        sample_counts = is_member @ np.isfinite(scores.values).astype(np.float64)
        squared_errors = (scores.values - means.values[rows.astype(np.intp)]) ** 2
        context.noise.standard_errors = np.sqrt(compute_means(squared_errors) / (sample_counts - 1))
    means = context.tolerances.update_violations(means)
    context.noise.estimate = TrialRows(genes, compute_sort_keys(means, context.trials.sign), means)
