"""The choice among systems by their free-run simulations.

A system with process noise is fitted to predict from row to row. If that noise stands for a missing
term, its errors build up over a run, and other constants or terms simulate far better. Those are
found by the same stepwise selection, with the process noise turned off.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bharal.data.table import Floats
from bharal.dynamics.estimation import SystemFit
from bharal.dynamics.problem import SystemProblem
from bharal.dynamics.selection import StepwiseSelection
from bharal.models.metrics import compute_rms
from bharal.runtime.budget import Budget

type Start = tuple[SystemProblem, SystemFit | None]


class FreeRun:
    """The simulation of the best system of `selection`, against the `measured` values."""

    def __init__(self, selection: StepwiseSelection, measured: Floats) -> None:
        self.selection, self._best, estimator = selection, selection.best, selection.estimator
        fit = self._best.fit
        simulated = estimator.simulate(fit, fit.path)[:, : measured.shape[1]]
        errors = np.nan_to_num(simulated, nan=np.inf, posinf=np.inf, neginf=np.inf) - measured
        is_varying = estimator.sample.state_sds > 0
        errors = errors.T[is_varying] / estimator.sample.state_sds[is_varying, None]
        self._errors = [column[~np.isnan(column)] for column in errors]
        self.rmses = np.array([*map(compute_rms, self._errors)])  # over each state's SD
        counts = [*map(len, self._errors)]
        nll = float(np.log(np.maximum(self.rmses, np.finfo(float).tiny)) @ counts)
        self.nll = nll if nll < math.inf and selection.can_simulate() else math.inf

    @cached_property
    def independent_fraction(self) -> float:
        """The effective sample size of the errors, over their count."""
        return min(map(self.selection.estimator.estimate_free_run_fraction, self._errors))

    @property
    def fitted_count(self) -> int:
        """The number of constants that were fitted to the free run."""
        return len(self._best.fit.parameters) * self._best.fit.noise.is_deterministic

    def is_worse_than(self, other: FreeRun) -> bool:
        """Return whether `other` has less error, by more than its further constants explain."""
        gain = other.independent_fraction * (self.nll - other.nll)
        return gain > max(other.fitted_count - self.fitted_count, 0)  # Akaike's criterion

    def compute_length(self, independent_fraction: float) -> float:
        """Return the description length in nats, of the constants only if they fit the free run."""
        fit, sample = self._best.fit, self.selection.estimator.sample
        run_lengths = np.diff(sample.series.bounds)
        start_cost = len(sample.hidden) * np.log1p(independent_fraction * run_lengths).sum() / 2
        length = independent_fraction * self.nll + sum(self._best.structure_costs) + start_cost
        return length + fit.noise.is_deterministic * fit.discount_parameter_cost(
            independent_fraction
        )


def _rank_free_runs(runs: Sequence[FreeRun]) -> list[FreeRun]:
    """Return the finite `runs` by description length. The whitest errors set the sample size."""
    if not (runs := [run for run in runs if run.nll < math.inf]):
        return []
    fraction = max(run.independent_fraction for run in runs)
    return sorted(runs, key=lambda run: run.compute_length(fraction))


def fit_free_run(problem: SystemProblem, fit: SystemFit | None) -> StepwiseSelection | None:
    """Return a selection that starts from `fit`, refitted without process noise."""
    if fit := fit and problem.estimator.fit_deterministic(fit.rates, fit):
        return StepwiseSelection(problem.estimator, problem.candidates, fit)
    return None


def choose_by_free_run(
    incumbent: StepwiseSelection, starts: Sequence[Start], plain: Sequence[Start], budget: Budget
) -> StepwiseSelection:
    """Return the system that simulates best for its cost, and no worse than the `plain` ones.

    That is `incumbent`, or else is grown from `starts` or `plain`. If no simulation follows the
    rows, as under chaos or when noise drives the process, free runs cannot tell systems apart, and
    the answer is `incumbent`.
    """
    config, measured = incumbent.config, incumbent.estimator.sample.series.values

    def simulate_starts(pairs: Sequence[Start]) -> list[FreeRun]:
        selections = (fit_free_run(*pair) for pair in pairs)
        return _rank_free_runs([FreeRun(x, measured) for x in selections if x])

    def is_following(run: FreeRun) -> bool:
        return bool(run.rmses.min() < config.max_free_run_error)

    def is_eligible(run: FreeRun) -> bool:
        """Return whether `run` is closer than the incumbent's, or is as close as matters."""
        is_negligible = run.rmses.max() < config.negligible_free_run_error
        return is_following(run) and (run.nll < first.nll or is_negligible)

    first, baselines = FreeRun(incumbent, measured), simulate_starts(plain)
    survivors = finalists = _rank_free_runs([*baselines, *simulate_starts(starts)])
    if not any(map(is_following, (first, *finalists))):
        return incumbent
    for survivor_count, work in config.free_run_rounds:
        improved = []
        for run in survivors[:survivor_count]:
            selection = run.selection.copy()
            selection.improve(work, budget)
            improved.append(FreeRun(selection, measured))
        survivors = _rank_free_runs(improved)
        finalists = [*finalists, *survivors]
    finalists = [first, *filter(is_eligible, finalists)]
    baselines = [run for run in baselines if run in finalists]
    finalists = [run for run in finalists if not any(map(run.is_worse_than, baselines))]
    return next((run.selection for run in _rank_free_runs(finalists)), incumbent)
