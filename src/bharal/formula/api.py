"""The entry points of symbolic regression and classification, for estimators and the command."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from bharal.data.labels import Labels
from bharal.data.schema import Schema, encode_inputs
from bharal.data.table import Floats, Table, match_name, require_finite
from bharal.errors import InputError, warn_about_data
from bharal.expression.primitives import CLASSICAL_FUNCTIONS, DEFAULT_FUNCTIONS, parse_functions
from bharal.formula.config import DEFAULT_CONFIG
from bharal.formula.options import FormulaSettings, assign_column_types
from bharal.formula.regression_run import RegressionRun, precompile_search
from bharal.formula.search import version1
from bharal.formula.selection import unconstrained_baseline as baseline
from bharal.formula.selection.ranking import ScoredCandidate, assemble_formula
from bharal.formula.target import Target, select_likelihood
from bharal.gep.classical.algorithm import EvolutionResult
from bharal.gep.classical.regression import Classical
from bharal.models.formula.groups import ClassFormulas
from bharal.models.formula.model import Formula
from bharal.runtime import loop
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.compiler import pause_garbage_collection
from bharal.runtime.runner import Runner

CLASS_FUNCTIONS = ("add", "sub", "mul", "div", "exp", "log", "sqrt", "square", "min", "max")

_SHORT_SECONDS = 3.0  # a full garbage collection, at 0.1 s, would overrun a shorter limit


def find_formula(
    table: Table, target: Target, settings: FormulaSettings, observer: loop.Observer | None = None
) -> tuple[Formula, loop.Run]:
    """Search for a formula that predicts `target` from the columns of `table`."""
    problem = "formula", table, target.list_digested_fields()
    version1_problem = version1.select_digested_settings(settings), "formula", table, target[:4]
    with settings.open_runner(observer, *problem, version1_problem=version1_problem) as runner:
        version1.rename_runs(runner.checkpoint, ["formula"])
        return run_formula_search(table, target, settings, runner, "formula")


@np.errstate(all="ignore")  # a formula that overflows simply ranks last
def run_formula_search(
    table: Table, target: Target, settings: FormulaSettings, runner: Runner, key: str
) -> tuple[Formula, loop.Run]:
    """Search for one formula with an open `runner`, under the checkpoint `key`.

    A template or shape constraints are then tested against an unconstrained search.
    """
    precompile_search()
    budget = settings.create_budget()
    with pause_garbage_collection() if budget.is_out_of_time(_SHORT_SECONDS) else nullcontext():
        typed_table = assign_column_types(table, settings)
        regression = RegressionRun(table, typed_table, target, settings)
        reporter = regression.reporter
        is_constrained = bool(settings.template or regression.problem.spec.constraints.is_active)
        fraction = regression.problem.config.budget.baseline_fraction
        limits = budget.allocate(1 - fraction * is_constrained * (budget.seconds is not None))
        with budget.share_clock_with(limits):
            regression, ranked, run = _run_with_codes(regression, limits, runner, key)
        problem, typed_table = regression.problem, regression.typed_table
        formula = assemble_formula(ranked, problem, regression.prior, limits) if ranked else None
        if is_constrained and run.stop != loop.Stop.INTERRUPTED:
            free = RegressionRun(table, typed_table, target, baseline.remove_constraints(settings))
            runner = replace(runner, observer=None)
            free_ranked, _ = free.run(budget.allocate(fraction), runner, f"{key}, free", fraction)
            baseline.require_constraint_support(ranked, free_ranked, problem, free.problem)
            if formula:
                formula = baseline.add_baseline_to_front(formula, ranked, free_ranked, problem)
        if formula is None:
            raise baseline.build_infeasibility_error(problem, settings.max_size)
        if reporter:
            reporter.report(formula, is_final=True)
        return formula, run


def _run_with_codes(
    regression: RegressionRun, budget: Budget, runner: Runner, key: str
) -> tuple[RegressionRun, list[ScoredCandidate], loop.Run]:
    """Run `regression`, and again with likely integer codes as categories. Return the better."""
    if not (names := regression.find_code_columns(budget)):
        return regression, *regression.run(budget, runner, key)
    config = regression.problem.config
    fraction = config.budget.code_fraction
    limits = budget.allocate(1 - fraction * (budget.seconds is not None))
    with budget.share_clock_with(limits):
        ranked, run = regression.run(limits, runner, key)
    if run.stop in (loop.Stop.INTERRUPTED, loop.Stop.CALLBACK):
        return regression, ranked, run
    other, runner = regression.with_categories(names), replace(runner, observer=None)
    other_ranked, other_run = other.run(
        budget.allocate(fraction), runner, f"{key}, codes", fraction
    )
    run = other_run if other_run.stop == loop.Stop.INTERRUPTED else run
    lengths = [x[0].description_length if x else math.inf for x in (ranked, other_ranked)]
    if lengths[0] <= lengths[1] + config.search.ordinary.code_cost * len(names):
        return regression, ranked, run
    for name in names:
        warn_about_data(
            f"Column {name!r} is taken as a category, since its whole numbers fit far better as "
            "codes than as a quantity. To keep it a quantity, name it in a guess or a range."
        )
    return other, other_ranked, run


@np.errstate(all="ignore")
def refit_formula(
    formula: Formula, table: Table, target: Target, settings: FormulaSettings
) -> Formula:
    """Refit the parameters of `formula` and of its Pareto front to `table` and `target`."""
    typed_table = assign_column_types(table, settings)
    return RegressionRun(table, typed_table, target, settings).refit(formula)


def find_classical_formula(
    table: Table,
    target: Target,
    settings: FormulaSettings,
    algorithm: Classical,
    observer: loop.Observer | None = None,
) -> tuple[Formula, EvolutionResult]:
    """Search for a formula by Ferreira's GEP `algorithm`, with one-hot categorical columns."""
    has_sigma = bool(target._replace(groups=None, order=None).list_covariates())
    settings.reject_advanced_options("The classical algorithm", has_sigma)
    if settings.executor is not None or settings.checkpoint is not None:
        raise InputError("The classical algorithm cannot be combined with executor or checkpoint.")
    table = assign_column_types(table, settings, binary=False)
    schema, uses_default = Schema.from_table(table), settings.functions == DEFAULT_FUNCTIONS
    require_finite(f"The target {target.name!r}", target.values)
    data = np.stack(encode_inputs(table, schema.inputs)), target.values, target.weights
    ops = parse_functions(CLASSICAL_FUNCTIONS if uses_default else settings.functions)
    return algorithm.search(data, schema, target.name, (ops, settings.max_size), settings, observer)


def find_formulas(
    table: Table,
    targets: Sequence[Target],
    settings: Sequence[FormulaSettings],
    observer: loop.Observer | None = None,
) -> tuple[list[Formula], list[loop.Run]]:
    """Search for a formula for each of `targets`, all within the time limit of `settings[0]`."""
    if len(targets) == 1:
        formula, run = find_formula(table, targets[0], settings[0], observer)
        return [formula], [_adjust_stop_reason(run, formula)]
    for target, options in zip(targets, settings, strict=True):
        select_likelihood(target, options.loss)  # validate every target before the first search
    precompile_search()
    budget, digested = settings[0].create_budget(), [(x.target_unit, x.earlier) for x in settings]
    formulas: list[Formula] = []
    runs: list[loop.Run] = []
    target_fields = [target.list_digested_fields() for target in targets]
    with settings[0].open_runner(observer, "formulas", table, target_fields, digested) as runner:
        for index, (target, options) in enumerate(zip(targets, settings, strict=True)):
            options, runner = _allocate_search(options, runner, budget, runs, len(targets))
            formula, run = run_formula_search(table, target, options, runner, f"target {index}")
            formulas.append(formula)
            runs.append(_adjust_stop_reason(run, formula))
    return formulas, runs


def apply_warm_start(
    settings: Sequence[FormulaSettings], targets: Sequence[str], formulas: Sequence[Formula]
) -> list[FormulaSettings]:
    """Start each target's `settings` from the formula of its name, or from the only formula."""
    by_name, warm_settings = {formula.target: formula for formula in formulas}, []
    for target, options in zip(targets, settings, strict=True):
        name = formulas[0].target if len(formulas) == 1 else match_name(target, by_name)
        if name is None:
            message = f"The model to start from has no formula for {target!r}"
            raise InputError(f"{message}, only for {', '.join(by_name)}.")
        warm_settings.append(options.with_warm_start(by_name[name]))
    return warm_settings


def find_class_formulas(
    table: Table,
    labels: Labels,
    weights: Floats | None,
    name: str,
    settings: FormulaSettings,
    observer: loop.Observer | None = None,
) -> tuple[ClassFormulas, loop.Run]:
    """Search for the log-odds of the second of two classes, or for each class's score, twice.

    Given the other scores, a class's log-odds is its score minus an offset, so each search is one
    step of coordinate ascent on the multinomial likelihood.
    """
    if settings.loss != "auto":
        raise InputError(f"Classes use the multinomial likelihood. Remove loss={settings.loss!r}.")
    precompile_search()
    budget, class_count = settings.create_budget(), len(labels.classes)
    probabilities, scores = _smooth_labels(labels, weights), np.zeros((class_count, table.rows))
    schedule = [1] if class_count == 2 else [*range(class_count)] * (1 + (class_count > 2))
    evaluations = settings.max_evaluations or DEFAULT_CONFIG.budget.class_evaluations
    formulas: dict[int, Formula] = {}
    runs: list[loop.Run] = []
    functions = CLASS_FUNCTIONS[:8] if settings.functions == CLASS_FUNCTIONS else settings.functions
    problem = "class formulas", table, labels.codes, weights
    version1_problem = version1.select_digested_settings(settings, functions=functions), *problem
    with settings.open_runner(observer, *problem, version1_problem=version1_problem) as runner:
        version1.rename_runs(runner.checkpoint, [f"turn {i}" for i in range(len({*schedule}))])
        for i, label in enumerate(schedule):
            if label in formulas and _is_interrupted(runs):
                break
            options = settings.with_warm_start(formulas[label]) if label in formulas else settings
            if budget.seconds is None:
                limit = max(evaluations // schedule.count(label), 1)
                options = replace(options, max_evaluations=limit)
            options, runner = _allocate_search(options, runner, budget, runs, len(schedule))
            target = _build_class_target(name, probabilities, weights, scores, label)
            formulas[label], run = run_formula_search(table, target, options, runner, f"turn {i}")
            scores[label] = np.nan_to_num(formulas[label].predict(table))
            runs.append(run)
    model = ClassFormulas(tuple(formulas.values()), labels.classes, name)
    return model, loop.concatenate_runs(runs)


def refit_class_formulas(
    model: ClassFormulas,
    table: Table,
    labels: Labels,
    weights: Floats | None,
    settings: FormulaSettings,
) -> ClassFormulas:
    """Refit `model` to `table`, or return it unchanged if that fails or the classes differ."""
    if model.classes.tolist() != labels.classes.tolist():
        return model
    probabilities, formulas = _smooth_labels(labels, weights), []
    scores = model.scores(table, "typical").T
    for label, formula in enumerate(model.formulas, len(probabilities) - len(model.formulas)):
        target = _build_class_target(model.target, probabilities, weights, scores, label)
        if (refitted := refit_formula(formula, table, target, settings)) is formula:
            return model
        formulas.append(refitted)
        scores[label] = np.nan_to_num(refitted.predict(table))
    return replace(model, formulas=tuple(formulas))


def _is_interrupted(runs: list[loop.Run]) -> bool:
    return any(run.stop == loop.Stop.INTERRUPTED for run in runs)


def _allocate_search(
    settings: FormulaSettings, runner: Runner, budget: Budget, runs: list[loop.Run], run_count: int
) -> tuple[FormulaSettings, Runner]:
    """Return the settings and runner for the search that follows `runs`, of `run_count` in all."""
    if _is_interrupted(runs):
        evaluations = DEFAULT_CONFIG.budget.interrupted_evaluations
        return replace(settings, max_evaluations=evaluations), Runner()
    if budget.seconds is None:
        return settings, runner
    searched_seconds = sum(run.history[-1].seconds for run in runs if run.history)
    remaining = budget.seconds - max(searched_seconds, budget.get_elapsed_seconds())
    return replace(settings, max_time=max(remaining / (run_count - len(runs)), 1e-3)), runner


def _adjust_stop_reason(run: loop.Run, formula: Formula) -> loop.Run:
    """Report a stall if the search found an exact fit but a simpler `formula` was selected."""
    is_exact = formula.likelihood is not None and not formula.likelihood.deviation
    is_stalled = run.stop == loop.Stop.SOLVED and not is_exact
    return replace(run, stop=loop.Stop.STALLED) if is_stalled else run


def _build_class_target(
    name: str, probabilities: Floats, weights: Floats | None, scores: Floats, label: int
) -> Target:
    """Return the log-odds target of the class `label`, offset by the other classes' `scores`."""
    is_multiclass = len(probabilities) > 2
    offset = -np.logaddexp.reduce(np.delete(scores, label, axis=0)) if is_multiclass else None
    return Target(name, probabilities[label], weights, offset=offset, log_odds=True)


def _smooth_labels(labels: Labels, weights: Floats | None) -> Floats:
    """Smooth one-hot labels as in Platt scaling, so that separable classes have finite odds."""
    class_count = len(labels.classes)
    indicators = (labels.codes == np.arange(class_count)[:, None]) * 1.0
    smoothing = 1 / (np.bincount(labels.codes, weights, class_count) + 2) @ indicators / 2
    return indicators * (1 - smoothing) + smoothing / class_count
