"""The whole search: the measured states, then hidden ones while they pay, then the free run."""

import math
from collections.abc import Iterator
from dataclasses import replace

from bharal.dynamics import free_run, hidden
from bharal.dynamics.options import DynamicsOptions
from bharal.dynamics.problem import SystemProblem
from bharal.dynamics.sample import SeriesSample
from bharal.dynamics.search import DynamicsSearch, allocate_time, smooth_states
from bharal.dynamics.selection import StepwiseSelection
from bharal.dynamics.templates import SystemTemplates
from bharal.errors import InputError
from bharal.runtime import loop
from bharal.runtime.budget import Budget
from bharal.runtime.runner import Runner


def _is_proven_better(extended: StepwiseSelection, simpler: StepwiseSelection) -> bool:
    """Return whether `extended` wins by a standard error of the gain, as in Vuong's test.

    A hidden state can stand in for any missing term, so a small gain is no evidence of one.
    """
    value_count = extended.estimator.is_measured.sum() * extended.best.fit.independent_fraction
    return extended.is_better_than(simpler, math.sqrt(value_count))


class OrderSelection:
    """A search for the system of `sample`, and for the number of its hidden states."""

    def __init__(
        self,
        sample: SeriesSample,
        options: DynamicsOptions,
        templates: SystemTemplates,
        budget: Budget,
    ) -> None:
        self._config, self._budget = sample.config, budget
        problem = SystemProblem(sample, smooth_states(sample, budget), options, templates, budget)
        self._best = DynamicsSearch(problem)
        self._searches = [self._best]  # one for each choice of hidden states that was tried
        self._min_hidden_count = options.hidden_states or 0
        self._max_hidden_count = options.choose_max_hidden_count(sample.series, sample.config)

    def run(self, runner: Runner) -> tuple[StepwiseSelection, loop.Run]:
        """Return the final selection, and the combined run of the formula searches."""
        config, search, selection, interruptions = self._config, self._best, None, []
        try:
            search.search_templates(runner)
            search.select(config.selection_time)
            search.remove_outliers(config.selection_time)
            time_fraction = config.measured_time if self._needs_another_state() else 1.0
            search.search_formulas(range(len(search.problem.candidates)), runner, time_fraction)
            while self._needs_another_state() and self._add_hidden_state(runner):
                pass
            if self._best is not search and not self._is_stopped():
                self._best.remove_outliers(config.hidden_selection_time)
            if self._best.selection.has_misfit() and not self._is_interrupted():
                selection = self._choose_by_free_run()
        except KeyboardInterrupt:
            if not self._best.has_selection:
                raise
            interruptions.append(loop.Run([], 0, loop.Stop.INTERRUPTED))
        runs = [run for search in self._searches for run in search.runs] + interruptions
        run = loop.concatenate_runs(runs or [loop.Run([], 0, loop.Stop.EXHAUSTED)])
        return selection or self._best.selection, run

    def _is_interrupted(self) -> bool:
        return any(search.is_interrupted for search in self._searches)

    def _is_stopped(self) -> bool:
        """Return whether the search for hidden states must end."""
        return self._is_interrupted() or self._best.is_out_of_time(self._config.free_run_time)

    def _needs_another_state(self) -> bool:
        """Return whether the user asks for one, or more than noise is left to explain."""
        hidden_count = len(self._best.problem.sample.hidden)
        if hidden_count < self._min_hidden_count:
            return not self._is_interrupted()
        is_allowed = hidden_count < self._max_hidden_count and not self._is_stopped()
        return is_allowed and (
            self._best.selection.has_misfit() or self._may_imitate_hidden_state()
        )

    def _may_imitate_hidden_state(self) -> bool:
        """Return whether a lone state's rate costs more than a hidden state might.

        Along a run that only rises or falls, any hidden state is a function of the measured one.
        """
        selection = self._best.selection
        cost, *other_costs = selection.best.structure_costs
        return not (other_costs or selection.is_exact()) and cost > self._config.max_plain_rate_cost

    def _add_hidden_state(self, runner: Runner) -> bool:
        """Search with one more hidden state, and return whether that replaces the best search."""
        parent, winner = self._best, None
        is_required = len(parent.problem.sample.hidden) < self._min_hidden_count
        for search in self._generate_extensions(parent):
            self._searches.append(search)
            # A disturbed state with no rate is a random walk, which only describes the noise.
            is_noise = search.selection.best.fit.rates[-1] == 0 and search.selection.has_misfit()
            is_best = not winner or search.selection.is_better_than(winner.selection)
            if is_best and (is_required or not is_noise):
                winner = search
            if self._is_stopped():
                break
        if not winner and is_required:
            raise InputError(
                f"No system with hidden_states={self._min_hidden_count} could be simulated. Ask "
                "for fewer, or give templates."
            )
        if not winner or not (is_required or _is_proven_better(winner.selection, parent.selection)):
            return False
        self._best, newest = winner, len(winner.problem.candidates) - 1
        winner.search_formulas([newest], runner, self._config.hidden_formula_time)
        return True

    def _generate_extensions(self, parent: DynamicsSearch) -> Iterator[DynamicsSearch]:
        """Yield a finished selection for each way to add a hidden state to `parent`."""
        problem, fit = parent.problem, parent.selection.best.fit
        may_be_last = len(problem.sample.hidden) + 1 >= self._min_hidden_count

        def select(anchor: int, is_relative: bool, decay_rate: float = 0.0) -> list[DynamicsSearch]:
            extended = hidden.add_hidden_state(problem, fit, anchor, is_relative, decay_rate)
            search = DynamicsSearch(extended)
            return [search] if search.try_select(self._config.hidden_selection_time) else []

        for anchor in hidden.list_anchors(problem, fit):
            yield from (derivatives := select(anchor, is_relative=False))
            # A growth rate can be no anchor, so it must not precede a required state.
            if hidden.has_growth_rate(problem, anchor) and may_be_last:
                yield from select(anchor, is_relative=True)
            # Compartments differ from a derivative only in which nonlinear terms are simple.
            for search in derivatives:
                if search.selection.has_misfit() and search.selection.is_better_than(
                    parent.selection
                ):
                    for decay_rate in hidden.list_decay_rates(search.problem):
                        yield from select(anchor, is_relative=False, decay_rate=decay_rate)

    def _choose_by_free_run(self) -> StepwiseSelection:
        """Compare only the orders that the score accepted, as free runs say little of order."""
        counts = range(self._min_hidden_count, len(self._best.problem.sample.hidden) + 1)
        searches = [x for x in self._searches if len(x.problem.sample.hidden) in counts]
        starts = [(search.problem, search.selection.best.fit) for search in searches]
        plain = [(search.problem, search.fit_plain_system()) for search in searches]
        budget = allocate_time(self._budget, 1.0, self._config)
        return free_run.choose_by_free_run(self._best.selection, starts, plain, budget)

    def fit_linear_baseline(self, selection: StepwiseSelection) -> StepwiseSelection | None:
        """Fit a linear state-space model with the hidden states of `selection`, with no time limit.

        It minimizes the error of the free run if `selection` does.
        """
        sample, problem = selection.estimator.sample, self._searches[0].problem
        measured, options = replace(problem.sample, hidden=()), DynamicsOptions()
        problem = SystemProblem(measured, problem.smoothed, options, SystemTemplates(), Budget())
        for _ in sample.hidden:
            if (fit := problem.linear_fit) and (anchors := hidden.list_anchors(problem, fit)):
                problem = hidden.add_hidden_state(problem, fit, anchors[0], is_relative=False)
        if selection.best.fit.noise.is_deterministic:
            return free_run.fit_free_run(problem, problem.linear_fit)
        fit = problem.linear_fit
        return StepwiseSelection(problem.estimator, problem.candidates, fit) if fit else None
