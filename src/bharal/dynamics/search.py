"""The search for one problem's rates: sums of library terms first, and then formula searches."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from bharal.dynamics import weak_form
from bharal.dynamics.candidates import RateCandidates
from bharal.dynamics.estimation import SystemFit
from bharal.dynamics.options import DynamicsConfig
from bharal.dynamics.problem import SystemProblem
from bharal.dynamics.sample import SeriesSample, is_undersampled, select_dense_rows
from bharal.dynamics.selection import StepwiseSelection
from bharal.errors import InputError
from bharal.expression.normal_form import is_monomial
from bharal.expression.tree import Expression
from bharal.runtime import loop
from bharal.runtime.budget import Budget
from bharal.runtime.runner import Runner


def allocate_time(budget: Budget, fraction: float, config: DynamicsConfig) -> Budget:
    """Return a budget with `fraction` of the time limit, which ends before finalization."""
    search_fraction = 1 - config.finalization_time
    seconds = budget.seconds and search_fraction * budget.seconds
    return replace(budget, seconds=seconds).allocate(fraction / search_fraction)


def smooth_states(sample: SeriesSample, budget: Budget | None) -> list[weak_form.SmoothedState]:
    """Smooth each measured state. Interpolate it if `budget` is None, or the rows are sparse."""
    config = sample.config
    should_smooth = budget and not is_undersampled(sample)
    budget = (
        allocate_time(budget, config.smoothing_time, config) if budget and should_smooth else None
    )
    return [weak_form.smooth_state(sample, i, budget) for i in range(len(sample.series.states))]


class DynamicsSearch:
    """A search on `problem`. Each `time_fraction` is of the whole job's time limit."""

    def __init__(self, problem: SystemProblem) -> None:
        self.problem, self.config, self.budget = problem, problem.config, problem.budget
        self.runs: list[loop.Run] = []  # of the formula searches
        self._work = self.config.work_per_state * len(problem.candidates)
        self._start_work = self.config.start_work_fraction * self._work
        self._selection: StepwiseSelection | None = None

    @property
    def has_selection(self) -> bool:
        """Whether some system has been fitted."""
        return self._selection is not None

    @property
    def selection(self) -> StepwiseSelection:
        """The best selection so far, which also serves after Ctrl-C."""
        assert self._selection
        return self._selection

    @property
    def is_interrupted(self) -> bool:
        """Whether the user has interrupted a formula search."""
        return any(run.stop == loop.Stop.INTERRUPTED for run in self.runs)

    def is_out_of_time(self, reserved_fraction: float = 0.0) -> bool:
        """Return whether only the time for finalization is left, and a `reserved_fraction`."""
        fraction = self.config.finalization_time + reserved_fraction
        return self.budget.is_out_of_time(fraction * (self.budget.seconds or 0))

    def _allocate_time(self, time_fraction: float) -> Budget:
        if self.is_interrupted:
            return Budget(seconds=1e-3)
        return allocate_time(self.budget, time_fraction, self.config)

    def search_templates(self, runner: Runner) -> None:
        """Fit the templates on the weak form, as their states have no other rate to start from."""
        for state, candidates in enumerate(self.problem.candidates):
            if candidates.search.has_template:
                self._search_formulas(state, [], 1.0, 1.0, runner)

    def select(self, time_fraction: float) -> None:
        """As `try_select`, but raise `InputError` if no system can be fitted."""
        if not self.try_select(time_fraction):
            raise InputError(
                "No equations could be simulated from one row to the next. Check any template, and "
                "that the numbers are not extremely large or small."
            )

    def try_select(self, time_fraction: float) -> bool:
        """Select from several starts, until two of them agree. Return whether any can be fitted."""
        problem, budget = self.problem, self._allocate_time(time_fraction)
        incumbent: StepwiseSelection | None = None
        for fit in self._generate_starts(budget):
            selection = StepwiseSelection(problem.estimator, problem.candidates, fit)
            self._selection = incumbent or selection
            selection.improve(self._start_work, budget)
            has_converged = incumbent and selection.best.signatures == incumbent.best.signatures
            if not incumbent or selection.is_better_than(incumbent):
                self._selection = incumbent = selection
            if incumbent.can_simulate() and (has_converged or incumbent.is_exact()):
                break
        # The null model has constant states.
        if null := problem.fit_sums(
            lambda c: c.fit_polynomial(0) if problem.sample.time_step else {}
        ):
            is_fallback = bool(incumbent and not incumbent.can_simulate())
            selection = StepwiseSelection(
                problem.estimator, problem.candidates, null, requires_simulation=is_fallback
            )
            if selection.is_better_than(incumbent):
                self._selection = incumbent = selection
                selection.improve(self._start_work, budget)
        return incumbent is not None

    def remove_outliers(self, time_fraction: float) -> None:
        """Remove the best system's outliers and select again. Templates keep their candidates."""
        for _ in range(self.config.outlier_round_count):
            previous, mask = self.problem, self._find_outliers(self.selection.best.fit)
            if self.is_interrupted or self.is_out_of_time() or not mask.any():
                break
            sample = previous.sample.remove_outliers(mask)
            self.problem = previous.with_sample(sample, smooth_states(sample, self.budget))
            for state, candidates in enumerate(previous.candidates):
                if candidates.search.has_template:
                    self.problem.candidates[state] = candidates
                elif not candidates.has_template:
                    self.problem.candidates[state].inherit(candidates)
            self.select(time_fraction)

    def _find_outliers(self, fit: SystemFit) -> NDArray[np.bool_]:
        """Mark, by row and state, the measurement residuals far larger than their neighbors."""
        config, mask = self.config, np.zeros(fit.residuals[0].shape, bool)
        for state, residuals in enumerate(np.abs(fit.residuals[0]).T):
            rows = np.flatnonzero(residuals)
            if len(rows) > 2 * config.outlier_window and fit.noise.ratios[state] < 1:
                local = median_filter(residuals[rows], config.outlier_window, mode="mirror")
                scales = np.maximum(local, np.median(residuals[rows]))
                mask[rows, state] = residuals[rows] > config.outlier_threshold * scales
        return mask & (np.abs(fit.residuals[0]) > config.min_outlier_residual)

    def _generate_starts(self, budget: Budget) -> Iterator[SystemFit]:
        """Yield the weak form's best subsets, a fit that needs less smoothing, and a quadratic."""
        problem = self.problem
        if fit := problem.fit_sums(RateCandidates.fit_best_subset):
            yield fit
        if all(candidates.has_template for candidates in problem.candidates):
            return
        if problem.sample.hidden:
            fit = self.fit_plain_system()
        else:
            fit = None if budget.is_out_of_time() else self._fit_dense_rows(budget)
        if fit:
            yield fit
        if not budget.is_out_of_time() and (fit := _fit_quadratic(problem)):
            yield fit

    def fit_plain_system(self) -> SystemFit | None:
        """Fit the linear state-space model, with any templates in place of their states' rates."""
        problem = self.problem
        if problem.templates.needs_simulation:
            return problem.initial
        if problem.linear_rates and not any(c.has_template for c in problem.candidates):
            return problem.linear_fit
        return problem.fit_sums(lambda candidates: candidates.fit_polynomial(1))

    def _fit_dense_rows(self, budget: Budget) -> SystemFit | None:
        """Select on the densest rows, since smoothing and long intervals hide fast dynamics."""
        problem, dense = self.problem, select_dense_rows(self.problem.sample)
        if not dense or any(candidates.has_template for candidates in problem.candidates):
            return None
        other = problem.with_sample(dense, smooth_states(dense, None))
        if not (fit := _fit_quadratic(other) or other.fit_sums(RateCandidates.fit_best_subset)):
            return None
        selection = StepwiseSelection(other.estimator, other.candidates, fit)
        selection.improve(self._start_work, budget)
        fit, values, initial = selection.best.fit, problem.sample.series.values, problem.initial
        path = np.where(np.isnan(values), initial.path, values)
        noise = fit.noise._replace(reference_path=path).with_ratios(np.maximum(fit.noise.ratios, 1))
        initial = replace(
            initial, path=path, noise=noise, substep_counts=2 * initial.substep_counts
        )
        return problem.estimator.fit(fit.rates, initial, max_steps=self.config.dense_solver_steps)

    def search_formulas(self, states: Iterable[int], runner: Runner, time_fraction: float) -> None:
        """Add the results of a formula search for each of `states`, and select again."""
        config, selection = self.config, self.selection
        for state in states:
            if self.is_interrupted or self.problem.candidates[state].has_template:
                continue
            if self.is_out_of_time():
                self.runs.append(loop.Run([], 0, loop.Stop.TIME))
                break
            seeds, fraction = [selection.best.fit.rates[state]], self._choose_fraction(state)
            self._search_formulas(state, seeds, fraction, time_fraction, runner)
        if not self.is_interrupted:
            budget = self._allocate_time(time_fraction * config.selection_time)
            selection.improve(self._work, budget)
            selection.restart_from_rivals(min(self._work, config.max_restart_work), budget)

    def _choose_fraction(self, state: int) -> float:
        """Return the fraction of a full formula search's budget to spend on `state`."""
        best, config, sample = self.selection.best, self.config, self.problem.sample
        noise, terms, source = best.fit.noise, best.terms[state], sample.sources[state]
        is_simple = len(terms) <= config.max_exact_term_count and all(map(is_monomial, terms))
        is_solved = is_simple and self.problem.estimator.find_exact_states(noise)[source]
        fraction = config.exact_budget_fraction if is_solved else 1.0
        is_precise = noise.total_sds[source] < config.precise_noise * sample.state_scales[source]
        is_reduced = self.budget.is_unlimited() and not is_precise
        return fraction * config.noisy_budget_fraction if is_reduced else fraction

    def _search_formulas(
        self,
        state: int,
        seeds: list[Expression],
        fraction: float,
        time_fraction: float,
        runner: Runner,
    ) -> None:
        """Run a `fraction` of the formula search for `state`, and add its results as candidates."""
        candidates, config = self.problem.candidates[state], self.config
        state_count = len(self.problem.candidates)
        evaluations = (self.budget.evaluations or 0) / state_count
        if self.budget.is_unlimited():
            evaluations = config.evaluations_per_state
        budget = allocate_time(
            self.budget, time_fraction * fraction * config.formula_time / state_count, config
        )
        budget = replace(budget, evaluations=math.ceil(fraction * evaluations) or None)
        with self.budget.share_clock_with(budget):
            results, run = candidates.search.run(budget, runner, seeds)
        self.runs.append(run)
        for rank, result in enumerate(results):
            if result.is_user_defined:
                candidates.add_user_expression(result.expression, result.structure_cost)
            elif rank < config.max_finalist_count and not result.is_singular:
                candidates.add_expression(result.expression)
        if candidates.search.has_template and not candidates.expressions:
            name = candidates.search.name
            raise InputError(
                f"The template for {name!r} is not finite on the rows, whatever its constants."
            )


def _fit_quadratic(problem: SystemProblem) -> SystemFit | None:
    """Fit every term up to degree 2, unless there are too many."""
    if len(problem.sample.variable_names) > problem.config.max_quadratic_variable_count:
        return None
    return problem.fit_sums(lambda candidates: candidates.fit_polynomial(2))
