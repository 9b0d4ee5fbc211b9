"""The command `bharal formula`: a formula for a column of numbers or of classes."""

from dataclasses import replace
from typing import Any

lazy import numpy as np

import bharal.cli.formula.options as options
from bharal.cli import options as shared_options
from bharal.cli.options import (
    OutputOptions,
    RunOptions,
    TablePath,
    flatten_option_groups,
    parse_mapping,
    split_at_commas,
)
from bharal.cli.terminal import print_lines, show_progress
from bharal.errors import InputError
lazy import bharal.cli.formula.settings as parsing
lazy from bharal.cli.classification_output import report_classifier
lazy from bharal.cli.derived_quantities import DerivedQuantities
lazy from bharal.cli.formula.output import (
    format_evolution,
    open_log,
    report_formulas,
    summarize_evolution,
)
lazy from bharal.cli.loading import DatasetOptions, load_dataset
lazy from bharal.data.labels import Labels, read_labels
lazy from bharal.data.table import Table, Text, as_levels
lazy from bharal.formula import api
lazy from bharal.formula.options import DEFAULT_ISLAND_COUNT, FormulaSettings, is_binary_column
lazy from bharal.formula.target import Target
lazy from bharal.models.formula.groups import ClassFormulas, FormulaSet
lazy from bharal.models.formula.model import Formula
lazy from bharal.runtime.loop import Progress, Run, concatenate_runs
lazy from bharal.runtime.workers import connect_cluster
lazy from bharal.validation.cross_validation import (
    SearchLimits,
    SearchProcedure,
    ValidationResult,
    search_and_validate,
)
lazy from bharal.validation.dataset import (
    AUXILIARY_KINDS,
    ROW_COLUMN,
    Dataset,
    get_censoring,
    get_weights,
    read_values,
)

_MAX_CLASS_COUNT = 20


@flatten_option_groups
def run_formula(
    table: TablePath,
    *,
    columns: options.FormulaColumnOptions,
    likelihood: options.LikelihoodOptions,
    seeds: options.SeedFormulaOptions,
    derive: options.Derive = None,
    constraints: options.ConstraintOptions,
    structure: options.StructureOptions,
    run_options: RunOptions,
    islands: options.Islands = None,
    validation: shared_options.ValidationOptions,
    file_format: shared_options.FileFormatOptions,
    outputs: OutputOptions,
    log: options.Log = None,
    classical_options: options.ClassicalOptions,
) -> None:
    """Find a short formula that predicts a column of a table, or separates its classes."""
    algorithm = parsing.parse_algorithm(classical_options)
    if algorithm and derive:
        raise InputError("--derive needs fitted constants, and --classical has none. Drop one.")
    derived = DerivedQuantities(derive or ())
    settings = FormulaSettings(
        **run_options.as_settings(),
        **parsing.parse_model_options(structure, seeds),
        islands=islands or DEFAULT_ISLAND_COUNT,
        loss=likelihood.loss,
        shrinkage=likelihood.shrinkage,
    )
    outputs.check_paths([table, validation.test, seeds.warm_start], run_options.checkpoint, log)
    dataset_options = replace(
        DatasetOptions(table, file_format, validation, run_options, **vars(columns)),
        **{kind: getattr(likelihood, kind) for kind in AUXILIARY_KINDS},
        censoring=likelihood.censoring,
        event=likelihood.event,
        input_sigma=parse_mapping("--input-sigma", split_at_commas(likelihood.input_sigma), "x=dx"),
        expressions=settings.get_expressions(),
        constrained_names=parsing.list_constrained_names(constraints),
        has_template=settings.template is not None,
    )
    dataset = load_dataset(dataset_options)
    settings = replace(settings, **parsing.parse_constraint_options(constraints, dataset))
    with connect_cluster(run_options.cluster) as executor, open_log(log) as write_entry:
        settings = replace(settings, executor=executor, on_improvement=write_entry)
        per_target = parsing.make_target_settings(settings, structure, seeds, dataset)
        texts = [name for name in dataset.targets if isinstance(dataset.all_rows[name], Text)]
        if len(dataset.targets) > 1 and (texts or algorithm):
            cause = f"{texts[0]!r} holds classes" if texts else "--classical takes one"
            raise InputError(f"--target names several columns, but {cause}. Name one at a time.")
        if algorithm and texts:
            raise InputError(f"--classical needs numbers, but the target {texts[0]!r} is text.")
        if algorithm:
            _run_classical(dataset, per_target[0], algorithm, outputs)
        elif texts:
            functions = api.CLASS_FUNCTIONS if structure.functions is None else settings.functions
            _run_classification(
                dataset, replace(per_target[0], functions=functions), outputs, derived
            )
        else:
            _run_regression(dataset, per_target, outputs, derived)
    derived.require_estimated()


def _run_regression(
    data: Dataset,
    settings: list[FormulaSettings],
    outputs: OutputOptions,
    derived: DerivedQuantities,
) -> None:
    runs: list[Run] = []  # of the main search, one per target

    def find_formulas(table: Table, limited: list[FormulaSettings], observer: Any = None) -> Any:
        targets = [_read_target(data, name, table) for name in data.targets]
        return api.find_formulas(table.select(data.features), targets, limited, observer)

    def search(table: Table, limits: SearchLimits) -> tuple[FormulaSet, Run]:
        limited = [_apply_limits(item, limits) for item in settings]
        with show_progress(_describe_progress) as observer:
            formulas, runs[:] = find_formulas(table, limited, observer)
        return FormulaSet(tuple(formulas)), concatenate_runs(runs)

    def fit_fold(table: Table, limits: SearchLimits) -> tuple[FormulaSet, Run]:
        limited = [_make_fold_settings(item, limits) for item in settings]
        formulas, fold_runs = find_formulas(table, limited)
        return FormulaSet(tuple(formulas)), concatenate_runs(fold_runs)

    def refit(model: FormulaSet, table: Table) -> FormulaSet:
        inputs, refitted = table.select(data.features), []
        for formula, target_settings in zip(model.formulas, settings, strict=True):
            target = _read_target(data, formula.target, table)
            refit_settings = _fix_categorical_columns(target_settings, formula, table)
            refitted.append(api.refit_formula(formula, inputs, target, refit_settings))
        has_failed = any(old is new for old, new in zip(model.formulas, refitted, strict=True))
        return model if has_failed else FormulaSet(tuple(refitted))

    def save_model(model: FormulaSet) -> None:
        outputs.save_model(model if len(model.formulas) > 1 else model.formulas[0])

    procedure = SearchProcedure(search, fit_fold, refit, _get_limits(settings[0]))
    report_formulas(search_and_validate(procedure, data, save_model), runs, outputs, derived)


def _run_classical(
    data: Dataset, settings: FormulaSettings, algorithm: Any, outputs: OutputOptions
) -> None:
    inputs = data.training.select(data.features)
    target = _read_target(data, data.target, data.training)
    with show_progress(lambda progress: f"fitness {progress.best:.6g}") as observer:
        model, evolution = api.find_classical_formula(inputs, target, settings, algorithm, observer)
    outputs.save_model(model)
    summary = summarize_evolution(algorithm, evolution, model)
    if not outputs.as_json:
        print_lines(*format_evolution(summary))
    result = ValidationResult.from_holdout(FormulaSet((model,)), evolution.run, data)
    report_formulas(result, [evolution.run], outputs, DerivedQuantities(), classical=summary)


def _run_classification(
    data: Dataset, settings: FormulaSettings, outputs: OutputOptions, derived: DerivedQuantities
) -> None:
    if settings.target_unit or settings.earlier:
        option = "--units" if settings.target_unit else "--warm-start"
        raise InputError(f"{option} is for a target of numbers, and {data.target!r} is text.")
    if data.input_sigma or get_censoring(data.all_rows, data.target) is not None:
        raise InputError(f"Censoring and --input-sigma need numbers, and {data.target!r} is text.")
    column = data.all_rows[data.target]
    assert isinstance(column, Text)
    levels = column.list_present_levels()
    if not 2 <= len(levels) <= min(_MAX_CLASS_COUNT, max(2, len(column) // 2)):
        raise InputError(
            f"The target {data.target!r} is text with {len(levels):,} different value(s), such as "
            f"{levels[0]!r}. With --target, name numbers, or 2 to {_MAX_CLASS_COUNT} classes."
        )

    def read_samples(table: Table) -> tuple[Table, Labels, Any]:
        labels = read_labels(data.target, table[data.target])
        if len(labels.classes) < 2:
            raise InputError(f"All of the training rows are of the class {labels.classes[0]!r}.")
        return table.select(data.features), labels, get_weights(table)

    def search(table: Table, limits: SearchLimits) -> tuple[ClassFormulas, Run]:
        limited = _apply_limits(settings, limits)
        with show_progress(_describe_progress) as observer:
            return api.find_class_formulas(*read_samples(table), data.target, limited, observer)

    def fit_fold(table: Table, limits: SearchLimits) -> tuple[ClassFormulas, Run]:
        limited = _make_fold_settings(settings, limits)
        return api.find_class_formulas(*read_samples(table), data.target, limited)

    def refit(model: ClassFormulas, table: Table) -> ClassFormulas:
        refit_settings = _fix_categorical_columns(settings, model.formulas[0], table)
        return api.refit_class_formulas(model, *read_samples(table), refit_settings)

    procedure = SearchProcedure(search, fit_fold, refit, _get_limits(settings))
    report_classifier(search_and_validate(procedure, data, outputs.save_model), outputs, derived)


def _describe_progress(now: Progress) -> str:
    return f"RMSE {now.best:.4g} at size {now.size}, {now.evaluations:,} genes tried"


def _read_target(dataset: Dataset, name: str, table: Table) -> Target:
    auxiliary = (dataset.get_auxiliary(kind, name, table) for kind in AUXILIARY_KINDS)
    group, order = dataset.split_options[:2]
    return Target(name, np.asarray(table[name]), get_weights(table), *auxiliary)._replace(  # type: ignore[arg-type]
        groups=as_levels(table[group]).codes * 1.0 if group else None,
        order=np.asarray(table[order]) if order else None,
        censoring=get_censoring(table, name),
        input_sigma={x: read_values(table, source) for x, source in dataset.input_sigma.items()}
        or None,
        row_indices=np.asarray(table[ROW_COLUMN], np.intp),
    )


def _get_limits(settings: FormulaSettings) -> SearchLimits:
    return SearchLimits(settings.max_evaluations, settings.max_time)


def _apply_limits(settings: FormulaSettings, limits: SearchLimits) -> FormulaSettings:
    return replace(settings, max_evaluations=limits.evaluations, max_time=limits.seconds)


def _make_fold_settings(settings: FormulaSettings, limits: SearchLimits) -> FormulaSettings:
    """Disable the warm start too, since its formulas may have been fitted on the test rows."""
    limited = _apply_limits(settings, limits)
    return replace(limited, checkpoint=None, executor=None, on_improvement=None, earlier=())


def _fix_categorical_columns(
    settings: FormulaSettings, formula: Formula, table: Table
) -> FormulaSettings:
    """Keep the categorical features of `formula`, even a 0/1 column that has a 2 in `table`."""
    names = [
        feature.name
        for feature in formula.schema.features
        if feature.levels is not None
        and not (feature.is_binary and is_binary_column(table[feature.name]))
    ]
    return replace(settings, categorical=names)
