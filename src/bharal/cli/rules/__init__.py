"""The command `bharal rules`: a rule list that predicts a class or a number."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from bharal.cli import options
from bharal.cli.options import make_option
from bharal.cli.terminal import show_progress
from bharal.errors import InputError
lazy from bharal.cli.classification_output import report_classifier
lazy from bharal.cli.loading import DatasetOptions, load_dataset
lazy from bharal.cli.rules.output import report_mean_rules
lazy from bharal.data.labels import read_labels
lazy from bharal.data.levels import match_levels
lazy from bharal.data.table import Table, Text, as_levels, find_name
lazy from bharal.models.rules.means import MeanRuleList
lazy from bharal.rules.api import RuleSettings, find_mean_rules, find_rules
lazy from bharal.rules.postprocessing import refine_thresholds
lazy from bharal.runtime.workers import connect_cluster
lazy from bharal.validation.cross_validation import ValidationResult
lazy from bharal.validation.dataset import get_weights


@options.flatten_option_groups
def run_rules(
    table: options.TablePath,
    *,
    target: Annotated[
        str | None, make_option("COLUMN", "The column to predict. [default: the last]")
    ] = None,
    ignore: options.Ignore = "",
    features: options.Features = "",
    categorical: options.Categorical = "",
    ordered: Annotated[
        options.Repeated,
        make_option("COLUMN=A,B", "A category's levels, from the lowest. Repeatable."),
    ] = None,
    mean: Annotated[
        bool, Option("--mean", help="Give a mean of the target, even if it has few values.")
    ] = False,
    max_size: Annotated[int | None, make_option("N", "The most literals in all.", min=0)] = None,
    positive: Annotated[
        str | None, make_option("CLASS", "The class that the rules describe.")
    ] = None,
    class_weight: Annotated[
        str | None, make_option("WEIGHTS", "balanced, or as in fraud=20,refund=5.")
    ] = None,
    min_precision: Annotated[
        float, make_option("SHARE", "The least for each rule.", min=0, max=1)
    ] = 0,
    min_coverage: Annotated[
        float, make_option("ROWS", "The minimum for each rule; a fraction if under 1.", min=0)
    ] = 0,
    run_options: options.RunOptions,
    validation: options.ValidationOptions,
    file_format: options.FileFormatOptions,
    outputs: options.OutputOptions,
) -> None:
    """Find a few if-then rules that predict one column of a table."""
    settings = RuleSettings(
        **run_options.as_settings(),
        max_size=max_size,
        class_weight=_parse_class_weights(class_weight),
        positive=positive,
        min_precision=min_precision,
        min_coverage=min_coverage,
        every_column=True,
    )
    outputs.check_paths([table, validation.test], run_options.checkpoint)
    has_class_options = positive is not None or class_weight is not None or min_precision > 0
    if mean and has_class_options:
        raise InputError(
            "--positive, --class-weight and --min-precision need classes. Drop them, or --mean."
        )
    has_classes = has_class_options if mean or has_class_options else None
    sources = table, file_format, validation, run_options, target, ignore, features, categorical
    dataset = load_dataset(DatasetOptions(*sources, for_rules=True, has_classes=has_classes))
    training, target = dataset.training, dataset.target
    inputs, column = (
        _order_levels(training.select(dataset.features), ordered or []),
        training[target],
    )
    progress = show_progress(lambda now: f"{now.size} literals, {now.evaluations:,} lists tried")
    with connect_cluster(run_options.cluster) as executor, progress as observer:
        arguments = get_weights(training), target, replace(settings, executor=executor), observer
        if isinstance(column, Text):
            model, run = find_rules(inputs, read_labels(target, column), *arguments)
        else:
            model, run = find_mean_rules(inputs, column, *arguments)
    if isinstance(model, MeanRuleList):
        outputs.save_model(model)
        report_mean_rules(ValidationResult.from_holdout(model, run, dataset), outputs)
        return
    refined = model
    if dataset.held_out.rows and not validation.test:
        refined = refine_thresholds(model, training, dataset.held_out)
    outputs.save_model(refined)
    result = ValidationResult.from_holdout(model, run, dataset)
    if refined is not model:
        note = "After they were scored, they moved thresholds between adjacent training rows."
        result = replace(result, model=refined, notes=[result.notes[0], note], is_refitted=True)
    report_classifier(result, outputs)


def _order_levels(inputs: Table, declarations: list[str]) -> Table:
    """Return `inputs` with the order of levels in each of `declarations`, as in `size=S,M,L`."""
    for declaration in declarations:
        name, _, text = declaration.partition("=")
        order = [level.strip() for level in text.split(",")]
        if len(order) < 2 or len(set(order) - {""}) < len(order):
            raise InputError(
                "--ordered must list a column's levels once each, as in size=S,M,L, but is "
                f"{declaration!r}."
            )
        column = as_levels(inputs[name := find_name(name.strip(), inputs.columns)])
        # Use the table's spelling of each level that it has.
        matches = zip(order, match_levels(order, column.levels), strict=True)
        order = [column.levels[i] if 0 <= i < len(column.levels) else x for x, i in matches]
        if unlisted := [level for level in column.list_present_levels() if level not in order]:
            raise InputError(f"--ordered omits the level {unlisted[0]!r} of {name!r}. Add it.")
        orders = {**inputs.level_orders, name: tuple(dict.fromkeys(order))}
        inputs = replace(inputs.with_categories([name]), level_orders=orders)
    return inputs


def _parse_class_weights(text: str | None) -> dict[str, float] | str | None:
    if text is None or text.lower() == "balanced":
        return text and "balanced"
    try:
        pairs = (item.rsplit("=", 1) for item in text.split(","))
        return {label.strip(): float(weight) for label, weight in pairs}
    except ValueError:
        message = f"--class-weight must be balanced, or as in fraud=20, but is {text!r}."
        raise InputError(message) from None
