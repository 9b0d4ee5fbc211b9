"""Loading a command's table file as a `Dataset`, with a notice for everything that is dropped."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path

import numpy as np

from bharal.cli import auxiliary_columns
from bharal.cli.options import FileFormatOptions, RunOptions, ValidationOptions
from bharal.cli.terminal import notify
from bharal.data.labels import is_measurement, require_classes
from bharal.data.schema import Schema
from bharal.data.table import DATE, PERCENT, Column, Table, Text, merge_levels
from bharal.errors import InputError, format_count
from bharal.io.reader import read_sheet
from bharal.io.sheet import Sheet
from bharal.io.source import ReadOptions
from bharal.runtime.checkpoint import VERSION, get_original_version
from bharal.validation import column_roles, legacy
from bharal.validation.column_roles import RoleOptions, find_referenced_columns
from bharal.validation.dataset import (
    CENSORING_PREFIX,
    ROW_COLUMN,
    WEIGHT_COLUMN,
    Dataset,
    SplitOptions,
    find_shared_rows,
)


@dataclass(frozen=True)
class DatasetOptions:
    """The options that select the columns and rows of the table at `path`."""

    path: Path
    file_format: FileFormatOptions
    validation: ValidationOptions
    run: RunOptions
    target: str | None = None
    ignore: str = ""
    features: str = ""
    categorical: str = ""
    sigma: str | None = None  # a column name or a number, as are `exposure` and `trials`
    exposure: str | None = None
    trials: str | None = None
    censoring: str | None = None  # a column name, as is `event`
    event: str | None = None
    input_sigma: Mapping[str, str] = field(default_factory=dict)  # a column or a number, by input
    expressions: Sequence[str] = ()  # the template and the guesses
    constrained_names: Sequence[str] = ()  # the column names in constraints and ranges, as typed
    has_template: bool = False
    for_rules: bool = False  # allow missing values and many levels
    has_classes: bool | None = None  # for rules: whether the target has classes; None detects it


def read_training_sheet(path: Path, options: ReadOptions, checkpoint: Path | None) -> Sheet:
    """Read `path`, as an earlier format version did if `checkpoint` was created by one."""
    if (version := get_original_version(checkpoint)) == VERSION:
        return read_sheet(path, notify, options)
    notify(
        "An earlier release began the checkpoint, so the table is read and split as it was then."
    )
    return legacy.read_legacy_sheet(path, notify, options, version)


def parse_column_list(sheet: Sheet, text: str) -> list[str]:
    """Return the columns of `sheet` that the comma-separated `text` names."""
    if text in sheet.column_names:  # one name, which may contain a comma
        return [text]
    return [sheet.find_column(name.strip()) for name in text.split(",") if name.strip()]


def load_dataset(options: DatasetOptions) -> Dataset:
    """Read the table, drop its unusable columns and rows, and hold out rows for scoring."""
    test_path, group, order, holdout = astuple(options.validation)
    if options.for_rules and sum(value is not None for value in (test_path, group, order)) > 1:
        raise InputError("Give only one of --test, --group and --order.")
    read_options = options.file_format.as_read_options()
    sheet = read_training_sheet(options.path, read_options, options.run.checkpoint)
    targets = _find_targets(sheet, options)
    group, order = (name and sheet.find_column(name) for name in (group, order))
    split = SplitOptions(group, order, holdout, options.run.seed, bool(test_path))
    auxiliary = auxiliary_columns.parse_sources(sheet, targets, vars(options))
    input_sigma = {
        sheet.find_column(name): auxiliary_columns.parse_source(sheet, "input-sigma", text)
        for name, text in options.input_sigma.items()
    }
    auxiliary_names = auxiliary_columns.list_source_columns(auxiliary | {"inputs": input_sigma})
    auxiliary_names += [sheet.find_column(x) for x in (options.censoring, options.event) if x]
    sheet, extra_columns = _read_censoring(sheet, targets, options)
    table, features = _read_columns(sheet, options, split, targets, auxiliary_names)
    table = replace(
        table, columns=table.columns | extra_columns | {ROW_COLUMN: np.arange(table.rows) * 1.0}
    )

    required = [*targets, *filter(None, [group, order])] if options.for_rules else [*table.columns]
    table = _drop_incomplete_rows(table, required, sheet)
    table = auxiliary_columns.drop_unobserved_rows(table, auxiliary)
    count_targets = auxiliary_columns.detect_success_counts(table, auxiliary)
    table = auxiliary_columns.convert_to_proportions(table, auxiliary, count_targets)

    names = sheet.column_names
    dataset = Dataset(targets, features, names, auxiliary, split, notify, table, table, table)
    dataset = replace(dataset, input_sigma=input_sigma, line_numbers=sheet.line_numbers)
    if test_path:
        return _attach_test_table(dataset, test_path, options, required, count_targets)
    return dataset.split_holdout(isinstance(sheet, legacy.Version1Sheet))


def _read_censoring(
    sheet: Sheet, targets: list[str], options: DatasetOptions
) -> tuple[Sheet, dict[str, Column]]:
    """Return `sheet` without the marks of any limits, and the columns of censoring codes."""
    if options.censoring and options.event:
        raise InputError("--censoring and --event are two codings of one thing. Give only one.")
    source, columns = options.censoring or options.event, dict[str, Column]()
    classes = targets if options.for_rules else parse_column_list(sheet, options.categorical)
    for target in (name for name in targets if name not in classes):
        sheet, codes = auxiliary_columns.split_limits(sheet, target)
        if source and codes is not None:
            raise InputError(
                f"Column {target!r} marks its limits, so leave out --censoring and --event."
            )
        if source:
            name = sheet.find_column(source)
            codes = auxiliary_columns.read_censoring(sheet, name, bool(options.event))
        columns |= {} if codes is None else {CENSORING_PREFIX + target: codes}
    return sheet, columns


def _find_targets(sheet: Sheet, options: DatasetOptions) -> list[str]:
    """Return the targets: by default the last non-empty column, since an empty one is a note."""
    if options.target and options.for_rules:
        return [sheet.find_column(options.target)]
    non_empty = [column.name for column in sheet.cells if column.count()] or sheet.column_names
    return [*dict.fromkeys(parse_column_list(sheet, options.target or ""))] or non_empty[-1:]


def _read_columns(
    sheet: Sheet,
    options: DatasetOptions,
    split: SplitOptions,
    targets: list[str],
    auxiliary: list[str],
) -> tuple[Table, list[str]]:
    """Return every column that has a role, typed for that role, and the names of the inputs."""
    categorical = parse_column_list(sheet, options.categorical)
    columns = sheet.read_table([*targets, *filter(None, [split.group])]).columns
    text_targets = [name for name in targets if name in categorical]
    if options.for_rules:
        has_classes = True if text_targets else options.has_classes
        is_numeric = _is_numeric_target(sheet, targets[0], columns[targets[0]], has_classes)
        columns |= {targets[0]: sheet.read_numbers(targets[0])} if is_numeric else {}
        text_targets = [] if is_numeric else targets
    columns |= {name: sheet.read_text(name) for name in text_targets}
    if not isinstance(sheet, legacy.LegacySheet):
        texts = {name: column for name, column in columns.items() if isinstance(column, Text)}
        columns |= {name: merge_levels(name, text, notify) for name, text in texts.items()}
    reserved = {*columns, *auxiliary, *parse_column_list(sheet, options.ignore)}
    inputs = _select_inputs(sheet, options, {name: columns[name] for name in targets}, reserved)

    columns = inputs.columns | columns
    columns |= {name: sheet.read_numbers(name) for name in [*auxiliary, split.order] if name}
    if sheet.weights is not None:
        columns[WEIGHT_COLUMN] = sheet.weights
    for name in (name for name, column in columns.items() if not isinstance(column, Text)):
        if (unit := sheet.get_unit(name)) == PERCENT:
            notify(f"Column {name!r} holds percentages, and 50% is taken as 0.5.")
        elif unit not in ("", DATE):
            notify(f"Column {name!r} is taken as numbers in {unit}.")
    table = Table(columns, inputs.rows, inputs.named, sheet.get_reading(targets[0]))
    return table, [*inputs.columns]


def _is_numeric_target(sheet: Sheet, name: str, column: Column, has_classes: bool | None) -> bool:
    """Return whether rules should give means of the target `column`, rather than its classes."""
    if has_classes is False:
        return True
    if has_classes or isinstance(sheet, legacy.LegacySheet) or not is_measurement(column):
        require_classes(name, column)
        return False
    notify(
        f"Column {name!r} looks like a measurement, so each rule gives a mean. If its numbers are "
        "classes, name it in --categorical."
    )
    return True


def _select_inputs(
    sheet: Sheet, options: DatasetOptions, targets: dict[str, Column], reserved: set[str]
) -> Table:
    """Return the inputs: those of `--features`, or else the usable columns not in `reserved`."""
    features, all_names = parse_column_list(sheet, options.features), sheet.column_names
    for name in reserved.intersection(features):
        raise InputError(
            f"--features names {name!r}, which is the target, is ignored or has another use."
        )
    if not (names := features or [name for name in all_names if name not in reserved]):
        target = next(iter(targets))
        raise InputError(f"{sheet.source_name} has no column to predict {target!r} from.")
    referenced = find_referenced_columns(all_names, options.expressions, options.constrained_names)
    role_options = RoleOptions(
        notify=notify,
        for_rules=options.for_rules,
        is_command=True,
        required={*features, *referenced},
        categorical=parse_column_list(sheet, options.categorical),
        has_template=options.has_template,
    )
    table = _read_candidates(sheet, names, role_options)
    if isinstance(sheet, legacy.LegacySheet):
        if features:
            return table
        return legacy.select_command_inputs(table, options.for_rules, sheet.version)
    column_roles.require_no_target(targets, options.expressions)
    for name in sorted(find_referenced_columns(all_names, options.expressions) - {*names}):
        notify(f"Column {name!r} is not an input, so {name} in a formula is a constant to fit.")
    return column_roles.select_inputs(table, targets, role_options)


def _read_candidates(sheet: Sheet, names: Collection[str], options: RoleOptions) -> Table:
    """Return the columns `names` in the file's order, with dates as days since 1970-01-01.

    A column whose dates are ambiguous is dropped with a notice, unless it is required.
    """
    columns: dict[str, Column] = {}
    for name in (name for name in sheet.column_names if name in names):
        if name in options.categorical:
            columns[name] = sheet.read_categories(name)
        elif not sheet.contains_dates(name):
            columns[name] = sheet.read_column(name)
        else:
            try:
                columns[name] = sheet.read_numbers(name)
            except InputError as error:
                if name in options.required or len(names) == 1:
                    raise
                notify(f"Left out column {name!r}, whose dates cannot be read: {error}")
    dates = frozenset(filter(sheet.contains_dates, columns.keys() - {*options.categorical}))
    return Table(columns, len(sheet.line_numbers), sheet.has_header, date_columns=dates)


def _attach_test_table(
    dataset: Dataset, path: Path, options: DatasetOptions, required: list[str], counts: list[str]
) -> Dataset:
    """Hold out the rows of the file at `path`, in which the targets `counts` count successes."""
    auxiliary = {kind: sources for kind, sources in dataset.auxiliary.items() if kind != "sigma"}
    auxiliary_names = auxiliary_columns.list_source_columns(auxiliary)
    training = dataset.training.select([*dataset.features, *dataset.targets, *auxiliary_names])
    schema = Schema.from_table(training)
    sheet = read_sheet(path, notify, options.file_format.as_read_options(), schema)
    codes: dict[str, Column] = {}
    if sheet.has_header and any(name.startswith(CENSORING_PREFIX) for name in required):
        sheet, codes = _read_censoring(sheet, [*map(sheet.find_column, dataset.targets)], options)
    required = [name for name in required if name in training.columns]
    test = sheet.read_features(schema.features)
    test = _drop_incomplete_rows(replace(test, columns=test.columns | codes), required, sheet)
    test = auxiliary_columns.drop_unobserved_rows(test, auxiliary)
    test = auxiliary_columns.convert_to_proportions(test, auxiliary, counts)
    if duplicate_count := int(find_shared_rows(test, training, schema).sum()):
        notify(
            f"{duplicate_count:,} of the {format_count(test.rows, 'row')} of {sheet.source_name} "
            "are in the training table too, so its scores flatter the model."
        )
    return replace(
        dataset, held_out=test, split_description=f"from {path}", duplicate_count=duplicate_count
    )


def _drop_incomplete_rows(table: Table, required: list[str], sheet: Sheet) -> Table:
    columns = [(name, table[name]) for name in required]
    row_indices = column_roles.find_complete_rows(columns, sheet.source_name, notify)
    return table if len(row_indices) == table.rows else table.take(row_indices)
