"""The command `bharal predict`: a saved model's predictions for a table, as CSV."""

import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Annotated, Any

from typer import Option
lazy import numpy as np
lazy from numpy.typing import NDArray

from bharal.cli import options
from bharal.cli.options import make_option
from bharal.cli.terminal import notify
from bharal.errors import DataWarning, InputError, format_count
lazy from bharal.cli.auxiliary_columns import parse_source
lazy from bharal.cli.dynamics.time_series import read_matching_runs
lazy from bharal.data.schema import Feature, find_out_of_range_rows, read_lower_vertex, require_seen
lazy from bharal.data.table import Floats, Table
lazy from bharal.export.codegen import describe_conversion
lazy from bharal.io.delimited import write_csv
lazy from bharal.io.reader import read_sheet
lazy from bharal.io.sheet import Sheet
lazy from bharal.models.dynamics.model import System
lazy from bharal.models.formula.groups import ClassFormulas, FormulaSet
lazy from bharal.models.formula.inversion import describe_failures, find_unknown_feature
lazy from bharal.models.formula.model import Formula
lazy from bharal.models.loading import load
lazy from bharal.models.logic.model import Circuit
lazy from bharal.models.rules.conditions import read_columns
lazy from bharal.models.rules.model import RuleList, find_undecided_rows
lazy from bharal.validation.dataset import find_predictable_rows

type Columns = dict[str, NDArray[Any]]
type Predictions = tuple[Columns, NDArray[np.intp]]  # with the indices of their rows in the sheet

# By option: the likelihood family that it requires, and what such a formula predicts.
_FAMILIES = {"exposure": ("poisson", "counts"), "trials": ("binomial", "proportions")}
_DEFAULT_LEVEL = 0.95  # of the limits of --solve-for


class UnseenPolicy(StrEnum):
    """How to predict a row with a level that the training data did not contain."""

    EMPTY = "empty"
    ERROR = "error"
    TYPICAL = "typical"


@dataclass(frozen=True)
class ExtraColumnOptions:
    """The options that choose the columns of the predictions, or scale them."""

    solve_for: Annotated[
        str | None, make_option("COLUMN", "Find the value of this input that gives each target.")
    ] = None
    interval: Annotated[
        float | None, make_option("LEVEL", "Add the ends of an interval, such as 0.95.")
    ] = None
    of: Annotated[
        str | None, make_option("row|mean", "Of a new row, or of the curve. [default: row]")
    ] = None
    exposure: Annotated[
        str | None, make_option("COLUMN", "Predict counts over this, not a rate.")
    ] = None
    trials: Annotated[
        str | None, make_option("COLUMN", "The trials of each new proportion, for its interval.")
    ] = None
    probability: Annotated[
        bool, Option("--probability", help="Add each class's probability, for a model of classes.")
    ] = False
    reason: Annotated[
        bool, Option("--reason", help="Add the facts that settle each row's answer, for rules.")
    ] = False


@options.flatten_option_groups
def run_predict(
    model_path: options.ModelPath,
    table: options.TablePath,
    *,
    size: options.Size = None,
    unseen: Annotated[
        UnseenPolicy, Option(help="What a level that training never saw gets.")
    ] = UnseenPolicy.EMPTY,
    extras: ExtraColumnOptions,
    file_format: options.FileFormatOptions,
) -> None:
    """Print a saved model's predictions as CSV, one row for each row of a table."""
    model = load(model_path, size)
    _check_options(model, extras)
    sheet = read_sheet(table, notify, file_format.as_read_options(), model.schema)
    if isinstance(model, System):
        columns, rows = _simulate_runs(model, sheet)
    elif isinstance(model, Formula) and extras.solve_for is not None:
        columns, rows = _solve_rows(model, sheet, extras, unseen)
    else:
        columns, rows = _predict_columns(model, sheet, extras, unseen)
    row_count = len(sheet.line_numbers)
    positions, output_row_count = sheet.row_positions or (np.arange(row_count), row_count)
    write_csv(columns, positions[rows], output_row_count, sys.stdout.buffer)


def _check_options(model: Any, extras: ExtraColumnOptions) -> None:
    formulas = _list_formulas(model)
    if extras.probability and not hasattr(model, "predict_proba"):
        raise InputError("--probability needs a model of classes, and this one has none. Drop it.")
    if extras.reason and not isinstance(model, RuleList):
        raise InputError("--reason needs a list of rules, as `bharal rules` saves. Drop it.")
    if extras.solve_for is not None and not isinstance(model, Formula):
        raise InputError(
            "--solve-for needs a formula for one column of numbers, as `bharal formula` saves. "
            "Drop it."
        )
    if extras.interval is None and extras.solve_for is None and (extras.of or extras.trials):
        raise InputError(f"--{'of' if extras.of else 'trials'} needs --interval, such as 0.95.")
    if extras.interval is not None and not formulas:
        raise InputError("--interval needs a formula, as `bharal formula` saves. Drop it.")
    if extras.interval is not None and not 0 < extras.interval < 1:
        raise InputError(f"--interval is a probability, such as 0.95, but is {extras.interval:g}.")
    families = {formula.likelihood and formula.likelihood.family for formula in formulas}
    for kind, (family, noun) in _FAMILIES.items():
        if getattr(extras, kind) is not None and families != {family}:
            raise InputError(
                f"--{kind} needs a formula for {noun}, as `bharal formula --{kind}` saves. Drop it."
            )


def _list_formulas(model: Any) -> tuple[Formula, ...]:
    if isinstance(model, FormulaSet | ClassFormulas):
        return model.formulas
    return (model,) if isinstance(model, Formula) else ()


def _report_rows(mask: NDArray[np.bool_], description: str) -> None:
    if row_count := int(mask.sum()):
        notify(f"{format_count(row_count, 'row')} {description}.")


def _simulate_runs(system: System, sheet: Sheet) -> Predictions:
    """Simulate each run of `sheet` from its first row."""
    table, rows = read_matching_runs(sheet, system.schema, system.time, system.group)
    states = system.predict(table)
    is_undefined = np.isnan(states).any(axis=1)
    _report_rows(is_undefined, "before a run's start or after a blow-up, left empty")
    for diagnostic in system.doubts:
        notify(diagnostic)
    return dict(zip(system.states, states.T, strict=True)), rows


def _select_rows(model: Any, inputs: Table, policy: UnseenPolicy) -> tuple[NDArray[np.intp], str]:
    """Return the rows of `inputs` that can be predicted, and the `unseen` argument for them."""
    unseen = "typical" if policy == UnseenPolicy.TYPICAL else "error"
    for feature in model.features if policy == UnseenPolicy.ERROR else ():
        if feature.name not in model.schema.abridged:
            require_seen(inputs, feature, read_lower_vertex(inputs, feature))
    rows = find_predictable_rows(model, inputs, "left empty", unseen, notify)
    _report_rows(find_out_of_range_rows(inputs, model.features), "outside the training ranges")
    return rows, unseen


def _solve_rows(
    formula: Formula, sheet: Sheet, extras: ExtraColumnOptions, policy: UnseenPolicy
) -> Predictions:
    """Return the input `--solve-for` that gives each row's target, its limits, and a note."""
    unknown = find_unknown_feature(formula.features, extras.solve_for)
    others = sheet.read_features(feature for feature in formula.features if feature != unknown)
    placeholder = {unknown.name: np.full(others.rows, (unknown.low + unknown.high) / 2)}
    inputs = _add_rival_features(Table(others.columns | placeholder, others.rows), formula, sheet)
    rows, unseen = _select_rows(formula, inputs, policy)
    # The size of the predictions tells whether training had 50 or 0.5 for 50%.
    typical = np.fmax.reduce(formula.predict(inputs.take(rows), unseen), initial=0.0)
    y = np.asarray(sheet.read_features([Feature(formula.target, high=typical)])[formula.target])
    _report_rows(np.isnan(y[rows]), f"with no {formula.target!r}, left empty")
    sizes, rows = _read_sizes(sheet, extras, rows[~np.isnan(y[rows])])
    level, kind = extras.interval or _DEFAULT_LEVEL, extras.of or "row"
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        predictions = formula.predict_inverse(
            y[rows], unknown.name, inputs.take(rows), level, kind, unseen, **sizes
        )
    for failure in describe_failures(predictions):
        notify(failure)
    if conversion := describe_conversion(formula.schema, unknown):
        notify(f"{unknown.name} is {conversion}.")
    fields = {unknown.name: "value"}
    fields |= {f"{unknown.name}_{field}": field for field in ("error", "low", "high", "note")}
    return {key: np.array([getattr(x, fields[key]) for x in predictions]) for key in fields}, rows


def _predict_columns(
    model: Any, sheet: Sheet, extras: ExtraColumnOptions, policy: UnseenPolicy
) -> Predictions:
    inputs = sheet.read_features(model.features)
    rows, unseen = _select_rows(model, inputs, policy)
    if isinstance(model, Circuit):
        bits = model.predict(inputs.take(rows)).astype(int).reshape(len(rows), len(model.outputs))
        return dict(zip(model.outputs, bits.T, strict=True)), rows
    if extras.interval:
        inputs = _add_rival_features(inputs, model, sheet)
    if isinstance(model, Formula | FormulaSet):
        sizes, rows = _read_sizes(sheet, extras, rows)
        return _predict_values(model, inputs.take(rows), extras, unseen, sizes), rows
    return _predict_classes(model, inputs.take(rows), extras, unseen), rows


def _add_rival_features(inputs: Table, model: Any, sheet: Sheet) -> Table:
    """Add the features of rival formulas that `sheet` has, since rivals widen an interval."""
    rivals = (rival for formula in _list_formulas(model) for rival in formula.rivals)
    columns = dict(inputs.columns)
    for feature in {feature for rival in rivals for feature in rival.features}:
        with suppress(InputError):
            columns = sheet.read_features([feature]).columns | columns
    return replace(inputs, columns=columns)


def _read_sizes(sheet: Sheet, extras: ExtraColumnOptions, rows: NDArray[np.intp]) -> Predictions:
    """Return any exposure or trials by option name, and those of `rows` where it is positive."""
    for kind in (kind for kind in _FAMILIES if getattr(extras, kind) is not None):
        source = parse_source(sheet, kind, getattr(extras, kind))
        is_column = isinstance(source, str)
        sizes = sheet.read_numbers(str(source))[rows] if is_column else np.full(len(rows), source)
        _report_rows(~(sizes > 0), f"with no {kind} above 0, left empty")
        return {kind: sizes[sizes > 0]}, rows[sizes > 0]
    return {}, rows


def _predict_values(
    model: Any, table: Table, extras: ExtraColumnOptions, unseen: str, sizes: dict[str, Any]
) -> Columns:
    formulas, exposure, columns = _list_formulas(model), sizes.get("exposure", 1.0), {}
    targets = {formula.target for formula in formulas}
    for formula in formulas:
        columns[formula.target] = formula.predict(table, unseen) * exposure
        if extras.interval:
            kind = extras.of or "row"
            low, high = formula.predict_interval(table, extras.interval, kind, unseen, **sizes)
            factor = exposure if kind == "mean" else 1.0  # the interval of the mean is of a rate
            columns |= _label_interval(formula.target, low * factor, high * factor, targets)
    is_finite = np.isfinite([columns[target] for target in targets]).all(axis=0)
    _report_rows(~is_finite, "where the formula is not finite, left empty")
    return columns


def _predict_classes(model: Any, table: Table, extras: ExtraColumnOptions, unseen: str) -> Columns:
    columns = {model.target: model.predict(table, unseen=unseen)}
    if extras.probability or extras.interval:
        columns |= _predict_probabilities(model, table, unseen)
    if extras.interval:
        low, high = model.predict_interval(table, extras.interval, unseen)
        columns |= _label_interval([*columns][-1], low, high, set())
    if extras.reason:
        heading = "why" if model.target == "reason" else "reason"
        columns[heading] = model.explain(table, unseen=unseen)
    return columns


def _predict_probabilities(model: Any, table: Table, unseen: str) -> Columns:
    """Return a column per class, with NaN where a missing value decides which rule applies."""
    rows = np.arange(table.rows)
    if isinstance(model, RuleList) and unseen != "typical":
        by_rule = model.probability_of(model.classes[0])
        is_undecided = find_undecided_rows(by_rule, read_columns(table, model.features), table.rows)
        _report_rows(is_undecided, "with no probability, which a missing input decides")
        rows = rows[~is_undecided]
    probabilities = np.full((table.rows, len(model.classes)), np.nan)
    probabilities[rows] = model.predict_proba(table.take(rows), unseen=unseen)
    headings = (f"P({model.target} = {label})" for label in model.classes)
    return dict(zip(headings, probabilities.T, strict=True))


def _label_interval(prefix: str, low: Floats, high: Floats, targets: set[str]) -> Columns:
    """Return `low` and `high` under headings that start with `prefix` and are not in `targets`."""
    while targets & {f"{prefix}_low", f"{prefix}_high"}:
        prefix += "_"
    return {f"{prefix}_low": low, f"{prefix}_high": high}
