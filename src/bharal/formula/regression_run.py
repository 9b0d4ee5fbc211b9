"""One symbolic regression from start to end: its problem, its search and its ranked candidates."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np

from bharal.data.schema import Schema
from bharal.data.table import Table
from bharal.errors import InputError
from bharal.expression import tree as trees
from bharal.expression.normal_form import normalize
from bharal.formula import options
from bharal.formula.config import DEFAULT_CONFIG, FormulaConfig
from bharal.formula.dataset import RegressionProblem
from bharal.formula.options import DEFAULT_MAX_SIZE, FormulaSettings
from bharal.formula.scoring.dependence import fit_model
from bharal.formula.scoring.description_length import FitResult, fit_program
from bharal.formula.scoring.structure_prior import make_prior
from bharal.formula.search import scheduler, version1
from bharal.formula.search.islands import FormulaSearch
from bharal.formula.search.map_elites.engine import MapElitesEngine
from bharal.formula.search.multigene import design_matrix
from bharal.formula.search.multigene.engine import MultigeneEngine
from bharal.formula.search.multigene.genes import MultigeneIsland
from bharal.formula.search.ordinary.curves import generate_curve_candidates, generate_power_law
from bharal.formula.search.ordinary.integer_codes import find_code_columns
from bharal.formula.search.ordinary.linear_models import find_linear_models
from bharal.formula.search.results import Candidate, PortableResult
from bharal.formula.selection import ranking, refitting
from bharal.formula.selection.ranking import ScoredCandidate
from bharal.formula.target import Target
from bharal.inference.program import compile_normal_form, decode_program
from bharal.models.formula.model import Formula
from bharal.runtime import loop
from bharal.runtime.budget import Budget
from bharal.runtime.kernels import rng
from bharal.runtime.kernels.precompilation import announce_compilation, precompile_in_subprocess
from bharal.runtime.runner import Runner


@dataclass
class ImprovementReporter:
    """Passes the user's `callback` each formula that is new, and better than the `last` one."""

    callback: Callable[[Formula], object]
    last: Formula | None = None
    has_stopped: bool = False  # whether `callback` has asked to stop, after which it is not called

    def report(self, formula: Formula, is_final: bool = False) -> bool:
        """Report `formula` if it improves or `is_final`. Return whether the search should stop."""
        last = self.last
        is_better = last is None or is_final or (formula.score or 0.0) < (last.score or 0.0)
        if is_better and not self.has_stopped and str(formula) != str(last):
            self.last, self.has_stopped = formula, bool(self.callback(formula))
        return self.has_stopped


class RegressionRun:
    """The regression of `target` on `table`. `typed_table` has its column types assigned."""

    def __init__(
        self,
        table: Table,
        typed_table: Table,
        target: Target,
        settings: FormulaSettings,
        config: FormulaConfig = DEFAULT_CONFIG,
    ) -> None:
        schema, max_size = Schema.from_table(typed_table), settings.max_size
        self.settings, spec = settings, options.parse_model_spec(settings, schema)
        self.typed_table, self._table, self._target = typed_table, table, target
        self.earlier = options.parse_warm_start(settings.earlier, schema)
        row_count = scheduler.choose_search_row_count(settings, config.search.scheduler)
        self.problem = RegressionProblem(typed_table, schema, target, spec, row_count, config)
        self._has_inputs = bool(self.problem.search_columns or self.problem.search_factors)
        if spec.template and spec.template.placeholder_inputs and not self._has_inputs:
            raise InputError(
                "No argument of the template's unknown function varies between the rows. "
                "Replace the function by a parameter."
            )
        size = trees.count_nodes(spec.template.expression) if spec.template else 0
        if size > max_size != DEFAULT_MAX_SIZE:
            raise InputError(f"The template has {size} nodes, but {max_size=}. Raise max_size.")
        is_size_fixed = settings.is_size_fixed or max_size != DEFAULT_MAX_SIZE
        if 2 * size > max_size == DEFAULT_MAX_SIZE:  # the default limit excludes a long template
            max_size += size
        if not is_size_fixed:
            max_size = round(max_size * scheduler.compute_size_growth(settings, self.problem))
        self.prior = make_prior(self.problem, max_size, is_size_fixed)
        self._constant = ranking.fit_constant_model(self.problem, self.prior)
        self._is_target_constant = (
            self._constant.is_exact and not self._constant.noise["outlier_count"]
        )
        self.reporter = settings.on_improvement and ImprovementReporter(settings.on_improvement)
        self._linear_models: list[tuple[Candidate, FitResult]] | None = None
        self._version1_reader = version1.Version1Reader(table, target, settings, self.problem)

    def with_categories(self, names: list[str]) -> RegressionRun:
        """Return the same regression, with the columns `names` as categories."""
        typed_table = self.typed_table.with_categories(names)
        settings = replace(self.settings, on_improvement=None)
        return RegressionRun(self._table, typed_table, self._target, settings, self.problem.config)

    def run(
        self, budget: Budget, runner: Runner, key: str, default_fraction: float = 1.0
    ) -> tuple[list[ScoredCandidate], loop.Run]:
        """Search under the checkpoint `key`, and return the ranked candidates and the history.

        If `budget` has no limit, the search uses `default_fraction` of the default evaluations.
        """
        problem, prior, run = self.problem, self.prior, loop.Run([], 0, loop.Stop.EXHAUSTED)
        constant = self._constant
        evolved: Iterator[Candidate] = iter(())
        linear_models: list[Candidate] = []
        if problem.spec.template or (self._has_inputs and not self._is_target_constant):
            linear_models = [candidate for candidate, _ in self._find_linear_models(budget)]
            limits, reader = self._allocate_budget(budget, default_fraction), self._version1_reader
            fits = (fit_program(x.nodes, problem.sample, prior, x.noise) for x in linear_models[:1])
            length = min((fit.score["description_length"] for fit in fits if fit), default=math.inf)
            search = FormulaSearch(problem, prior, self.settings, limits, reader, constant, length)
            results = [PortableResult(expression).to_document() for expression in self.earlier]
            search.restore_from_results(results, 0)
            if self.reporter:
                runner = self._add_reporting(runner, search, linear_models[:1])
            with budget.share_clock_with(limits):
                run = runner.run(search, limits, key)
            evolved = chain(
                search.iter_candidates(), self._generate_plain_candidates(linear_models)
            )
        seconds = budget.seconds and max(budget.seconds - budget.get_elapsed_seconds(), 1e-3)
        if run.stop == loop.Stop.INTERRUPTED:
            seconds = problem.config.budget.interrupted_selection_seconds
        selection_budget = Budget(seconds=seconds)
        baseline = [] if problem.spec.template else [Candidate(constant.nodes, constant.noise)]
        guesses = refitting.generate_guess_candidates(problem, prior)
        candidates = chain(
            guesses, baseline, linear_models[:1], islice(evolved, 2), linear_models[1:], evolved
        )
        return ranking.rank_candidates(candidates, problem, prior, selection_budget), run

    def _add_reporting(
        self, runner: Runner, search: FormulaSearch, linear_models: list[Candidate]
    ) -> Runner:
        """Return `runner` with an observer that also reports each new best formula of `search`."""
        reported_length = math.inf

        def observe(progress: loop.Progress) -> bool:
            nonlocal reported_length
            should_stop, fit = bool(runner.observer and runner.observer(progress)), search.best_fit
            min_gain = self.problem.config.search.scheduler.min_length_improvement
            if self.reporter and fit.score["description_length"] < reported_length - min_gain:
                reported_length = fit.score["description_length"]
                candidates = [*linear_models, Candidate(fit.nodes, fit.noise)]
                for best in ranking.rank_candidates(candidates, self.problem, self.prior, Budget())[
                    :1
                ]:
                    score = best.description_length
                    should_stop |= self.reporter.report(replace(best.formula, score=score))
            return should_stop

        return replace(runner, observer=observe)

    def _find_linear_models(self, budget: Budget) -> list[tuple[Candidate, FitResult]]:
        """Return the ordinary linear models with their fits, the best first. Search only once."""
        problem, constant = self.problem, self._constant
        if (
            self._linear_models is None
            and problem.has_ordinary_models
            and not self._is_target_constant
        ):
            limits = budget.allocate(problem.config.budget.ordinary_fraction)
            null_fit = fit_model(
                constant.nodes, problem.sample, problem, self.prior, constant.noise
            )
            fits = find_linear_models(problem, self.prior, null_fit or constant, limits)
            self._linear_models = sorted(fits, key=lambda item: item[1].score["description_length"])
        return self._linear_models or []

    def find_code_columns(self, budget: Budget) -> list[str]:
        """Return the numeric inputs that may be categories, unless an option uses their numbers."""
        problem = self.problem
        if problem.spec.units or not (
            problem.has_ordinary_models and problem.likelihood.predicts_target
        ):
            return []
        fits = [fit for _, fit in self._find_linear_models(budget)] or [self._constant]
        names = find_code_columns(problem, fits[0])
        measured = {*(problem.observed.input_sigma or ())}
        return [
            x for x in names if not (x in measured or options.is_used_as_number(x, self.settings))
        ]

    def _generate_plain_candidates(self, linear_models: list[Candidate]) -> Iterator[Candidate]:
        """Yield the standard curves, and the best linear model with every number free to fit."""
        if self.problem.has_ordinary_models:
            yield from generate_curve_candidates(self.problem, self.prior)
        for model in linear_models[:1]:
            program = compile_normal_form(normalize(decode_program(model.nodes)))
            yield from generate_power_law(program, model.noise, self.problem, self.prior)
            yield Candidate(program, model.noise)

    def _allocate_budget(self, budget: Budget, default_fraction: float) -> Budget:
        """Return the search's part of `budget`, which leaves time for selection."""
        if budget.seconds is None:
            default = int(default_fraction * scheduler.compute_default_evaluations(self.problem))
            return replace(budget, evaluations=budget.evaluations or default)
        config, factor_count = self.problem.config.budget, len(self.problem.search_factors)
        reserve = config.selection_seconds + config.selection_seconds_per_factor * factor_count
        reserve += config.selection_fraction * budget.seconds
        reserve = min(reserve, config.max_selection_seconds, budget.seconds / 2)
        return replace(budget, seconds=budget.seconds - reserve)

    def refit(self, formula: Formula) -> Formula:
        """Refit the parameters of `formula` and of its Pareto front to this run's table."""
        return refitting.refit_front(formula, self.problem, self.prior)


@functools.cache
def precompile_search() -> None:
    """Compile or load the search's kernels, so that no time limit pays for them.

    MAP-Elites takes about as long to compile as all the rest, which a subprocess does meanwhile.
    """
    regression = _create_minimal_run()
    with announce_compilation():
        with precompile_in_subprocess(precompile_fitter_and_multigene):
            engine = MapElitesEngine(regression.problem, regression.prior)
            engine.step(engine.create_archive(), rng.spawn_states(0, 1)[0], 1.0)
        with np.errstate(all="ignore"):
            regression.run(Budget(evaluations=10), Runner(), "")


def precompile_fitter_and_multigene() -> None:
    """Compile all the search's kernels except those of MAP-Elites."""
    regression = _create_minimal_run()
    engine = MultigeneEngine(regression.problem, regression.prior)
    constant = ranking.fit_constant_model(regression.problem, regression.prior)
    data = design_matrix.linearize_likelihood(constant, engine.design_matrix, regression.problem)
    front, [state] = engine.create_front(), rng.spawn_states(0, 1)
    engine.step(MultigeneIsland(front[:1], front, state), data, 1, 1.0, False)


def _create_minimal_run() -> RegressionRun:
    table = Table({"x": np.arange(4.0)}, 4)
    return RegressionRun(table, table, Target("y", np.arange(4.0)), FormulaSettings())
