"""Out-of-sample validation of a search, whose final model is still fitted on every row.

A small table is searched whole, and the search is cross-validated. A larger one is searched without
its held-out rows, scored on them, and then refitted with them.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bharal.data.schema import Input, encode_inputs
from bharal.data.table import Floats, Table, Text
from bharal.errors import InputError, format_count
from bharal.expression.printer import quote_name
from bharal.models import metrics
from bharal.models.formula.model import Formula
from bharal.models.rules.model import RuleList
from bharal.runtime.loop import Run, Stop
from bharal.validation.dataset import Dataset, find_predictable_rows, get_censoring

_MAX_CROSS_VALIDATED_ROW_COUNT = 500
_MAX_FOLD_EVALUATIONS = 250_000  # about a tenth of a default search
_FOLDS_TIME_FRACTION = 1 / 3  # of a time limit, for all folds together
_MAX_FOLDS_SECONDS = 3.0

type OnModel = Callable[[Any], None]
_MAX_INDICATOR_CELL_COUNT = 2 * 10**7  # above this, the linear model omits categorical inputs


class SearchLimits(NamedTuple):
    """The budget of one search."""

    evaluations: int | None
    seconds: float | None


class SearchProcedure(NamedTuple):
    """The functions that fit a model to some rows of a table, and their total budget."""

    search: Callable[[Table, SearchLimits], tuple[Any, Run]]
    fit_fold: Callable[[Table, SearchLimits], tuple[Any, Run]]  # `search` without side effects
    refit: Callable[[Any, Table], Any]  # returns the same object if it cannot refit the constants
    limits: SearchLimits


class Fold(NamedTuple):
    """A model, the rows that it was fitted on, and the rows that it is scored on."""

    model: Any
    training: Table
    test: Table


@dataclass(frozen=True)
class ValidationResult:
    """The final model, whose constants were fitted on `dataset.training`, and its test folds."""

    model: Any
    run: Run
    dataset: Dataset
    folds: list[Fold] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on the validation method
    is_cross_validated: bool = False
    is_refitted: bool = False

    @classmethod
    def from_holdout(cls, model: Any, run: Run, dataset: Dataset) -> ValidationResult:
        """Validate `model`, without refitting, on the held-out rows that it can predict."""
        table, consequence = dataset.held_out, "left out of the held-out scores"
        table = table.take(find_predictable_rows(model, table, consequence, notify=dataset.notify))
        dataset = replace(dataset, held_out=table)
        folds = [Fold(model, dataset.training, table)] if table.rows else []
        return cls(model, run, dataset, folds, dataset.describe_holdout())

    @property
    def label(self) -> str:
        """The adjective for the test rows of the folds."""
        return "cross-validated" if self.is_cross_validated else "held-out"

    @property
    def folds_by_partition(self) -> dict[str, list[Fold]]:
        """The folds to score under "train" and, if there are any, under "test"."""
        training_fold = Fold(self.model, self.dataset.training, self.dataset.training)
        return {"train": [training_fold]} | ({"test": self.folds} if self.folds else {})

    def summarize(self, model: Any, run: Run) -> dict[str, Any]:
        """Return the `--json` fields of any `model`. The caller fills in "train" and "test"."""
        return {
            "model": str(model),
            "size": model.size,
            "target": self.dataset.target,
            "features": self.dataset.features,
            "rows": self.dataset.training.rows + self.dataset.held_out.rows,
            "train": None,
            "test": None,
            "refitted": self.is_refitted,
            "evaluations": run.evaluations,
            "stopped": run.stop and run.stop.name.lower(),
            "validation": self.label if self.folds else None,
            "notes": self.notes,
        }


def search_and_validate(
    procedure: SearchProcedure, dataset: Dataset, on_model: OnModel
) -> ValidationResult:
    """Run and validate `procedure`. `on_model` receives the final model as soon as it exists."""
    options = dataset.split_options
    is_holdout_requested = options.holdout_fraction is not None or options.has_test_table
    if is_holdout_requested or dataset.all_rows.rows > _MAX_CROSS_VALIDATED_ROW_COUNT:
        return _run_holdout(procedure, dataset, on_model)
    return _cross_validate(procedure, dataset, on_model)


def _run_holdout(procedure: SearchProcedure, data: Dataset, on_model: OnModel) -> ValidationResult:
    model, run = procedure.search(data.training, procedure.limits)
    refitted = model
    can_refit = data.held_out.rows and not data.split_options.has_test_table
    if can_refit and run.stop != Stop.INTERRUPTED:
        try:
            refitted = procedure.refit(model, data.all_rows)
        except KeyboardInterrupt:
            data.notify("The refit on all rows was interrupted.")
    on_model(refitted)
    result = ValidationResult.from_holdout(model, run, data)
    if refitted is model:
        return result
    notes = [result.notes[0]] if result.folds else []
    notes.append("The constants were then refitted on all rows.")
    data = data.clear_holdout()
    return replace(result, model=refitted, dataset=data, notes=notes, is_refitted=True)


def _cross_validate(
    procedure: SearchProcedure, dataset: Dataset, on_model: OnModel
) -> ValidationResult:
    evaluations, seconds = procedure.limits
    splits, description = dataset.make_folds()
    fold_seconds = seconds
    if seconds and splits:
        reserved_seconds = min(_FOLDS_TIME_FRACTION * seconds, _MAX_FOLDS_SECONDS)
        seconds, fold_seconds = seconds - reserved_seconds, reserved_seconds / len(splits)
    model, run = procedure.search(dataset.all_rows, SearchLimits(evaluations, seconds))
    on_model(model)
    fold_evaluations = math.ceil(evaluations / 2) if evaluations else _MAX_FOLD_EVALUATIONS
    limits = SearchLimits(min(fold_evaluations, _MAX_FOLD_EVALUATIONS), fold_seconds)
    folds = [] if run.stop == Stop.INTERRUPTED else _fit_folds(procedure, dataset, splits, limits)
    if folds:
        notes = [
            "The formula and its constants come from all rows.",
            "For the cross-validated scores, a shorter search was run without each of "
            f"{format_count(len(folds), 'fold')} ({description}).",
        ]
    elif splits:
        notes = ["The search saw all rows, and was not cross-validated."]
    else:
        reason = f"There were too few rows to hold any out {description}"
        notes = [f"{reason}, so the model was fitted on all."]
    dataset = dataset.clear_holdout()
    return ValidationResult(model, run, dataset, folds, notes, is_cross_validated=True)


def _fit_folds(
    procedure: SearchProcedure, dataset: Dataset, splits: list[Any], limits: SearchLimits
) -> list[Fold]:
    """Return all folds or none, since a score that omits the hardest fold would be optimistic."""
    folds = []
    try:
        for split in splits:
            training, test = map(dataset.all_rows.take, split)
            model, run = procedure.fit_fold(training, limits)
            if run.stop == Stop.INTERRUPTED:
                return []
            folds.append(Fold(model, training, test))
    except KeyboardInterrupt:
        return []
    except InputError as error:
        size = format_count(training.rows, "row")
        dataset.notify(f"Cross-validation failed, on {size} of the table: {error}")
        return []
    return folds


def score_formula(formula: Formula, folds: list[Fold], dataset: Dataset) -> tuple[Any, Any, Any]:
    """Return the scores over `folds` of `formula`, a linear model, and `formula` on its own scale.

    Each fold's model is a `FormulaSet`, whose formula for the same target makes the predictions.
    """
    target, likelihood = formula.target, formula.likelihood

    def get_sizes(kind: str, table: Table) -> Floats:
        values = dataset.get_auxiliary(kind, target, table)
        return np.ones(table.rows) if values is None else values

    def predict_fold(fold: Fold) -> list[Floats]:
        model, training, test = fold.model[target], fold.training, fold.test
        rates = np.asarray(training[target]) / get_sizes("exposure", training)
        slopes, intercept = metrics.solve_linear_model(
            _encode_inputs(model, training, dataset), rates
        )
        exposure = get_sizes("exposure", test)
        predicted = model.predict(test.select(dataset.features), "typical") * exposure
        linear = (intercept + slopes @ _encode_inputs(model, test, dataset)) * exposure
        observed = np.asarray(test[target])
        if (censoring := get_censoring(test, target)) is not None:
            predicted, linear = (
                metrics.clip_to_limits(x, observed, censoring) for x in (predicted, linear)
            )
        return [observed, predicted, linear, get_sizes("trials", test)]

    observed, predicted, linear, trials = np.hstack([*map(predict_fold, folds)])
    scaled = likelihood and metrics.compute_scaled_scores(observed, predicted, likelihood, trials)
    scores = metrics.compute_regression_scores(observed, predicted)
    return scores, metrics.compute_regression_scores(observed, linear), scaled


def format_linear_model(formula: Formula, dataset: Dataset) -> str:
    """Return the linear baseline for the target of `formula`, fitted on the training rows.

    A level's coefficient is its difference from the first level of its category.
    """
    table, inputs = dataset.training, _list_inputs(formula, dataset)
    exposure = dataset.get_auxiliary("exposure", formula.target, table)
    rates = np.asarray(table[formula.target]) / (1.0 if exposure is None else exposure)
    inputs = [column for column in inputs if column.level != 0]
    columns = np.array(encode_inputs(table, inputs, "typical") or [np.zeros(table.rows)])
    coefficients, intercept = metrics.solve_linear_model(columns, rates)
    pairs = zip(coefficients, inputs, strict=False)
    terms = [f"{value:.6g}*{quote_name(column.name)}" for value, column in pairs if value]
    return " + ".join([*terms, f"{intercept:.6g}"]).replace(" + -", " - ")


def _list_inputs(formula: Formula, dataset: Dataset) -> list[Input]:
    numeric = [column for column in formula.schema.inputs if column.level is None]
    cell_count = (len(formula.schema.inputs) - len(numeric)) * dataset.all_rows.rows
    return [*formula.schema.inputs] if cell_count <= _MAX_INDICATOR_CELL_COUNT else numeric


def _encode_inputs(formula: Formula, table: Table, dataset: Dataset) -> Floats:
    columns = encode_inputs(table, _list_inputs(formula, dataset), "typical")
    return np.array(columns or [np.zeros(table.rows)])


def count_classes(result: ValidationResult) -> dict[Any, int]:
    """Return the number of training rows of each class of `result.model`."""
    classes = tuple(result.model.classes.tolist())
    labels = _read_labels(result.dataset.training, result.dataset.target, classes)
    return dict.fromkeys(classes, 0) | Counter(labels.tolist())


def score_classifier(
    result: ValidationResult, class_counts: dict[Any, int]
) -> tuple[dict[str, Any], tuple[Any, Any]]:
    """Return the `--json` fields, and the actual and predicted labels of the last partition."""
    model = result.model
    classes = tuple(model.classes.tolist())
    weights = dict(zip(classes, getattr(model, "class_weights", ()), strict=False))
    majority = max(classes, key=class_counts.__getitem__)
    rarest = min(classes[::-1], key=class_counts.__getitem__)
    constant = max(classes, key=lambda label: class_counts[label] * weights.get(label, 1))
    summary = result.summarize(model, result.run) | {
        "majority_class": majority,
        "rare_class": rarest,
        "class_weights": weights if len(set(weights.values())) > 1 else None,
        "best_constant": constant,
    }
    for partition, folds in result.folds_by_partition.items():
        predictions = (_classify_fold(fold, result.dataset, classes) for fold in folds)
        actual, predicted, probabilities = map(np.concatenate, zip(*predictions, strict=True))
        one_hot = actual[:, None] == np.array(classes, object)
        scores = metrics.compute_classification_scores(actual, predicted, majority)
        scores |= metrics.compute_ranking_scores(one_hot, probabilities, classes.index(rarest))
        for key, labels in (("cost", predicted), ("constant_cost", constant)):
            scores[key] = metrics.compute_misclassification_cost(actual, labels, weights)
        summary[partition] = scores
        if partition == "train":
            used_labels = set(predicted.tolist())
            summary["never_predicted"] = [label for label in classes if label not in used_labels]
    return summary, (actual, predicted)


def _read_labels(table: Table, target: str, classes: tuple[str, ...]) -> Any:
    """Return each row's label, spelled as in `classes` if it is one of them."""
    column = table[target]
    assert isinstance(column, Text)
    codes = column.map_to_levels(classes)
    original = np.array(column.levels, object)[column.codes]
    return np.where(codes < len(classes), np.array([*classes, ""], object)[codes], original)


def _classify_fold(fold: Fold, dataset: Dataset, classes: tuple[str, ...]) -> tuple[Any, Any, Any]:
    """Return actual labels, predicted labels and probabilities. `fold.model` may lack `classes`.

    For rules, a missing value that cannot change the class fails every condition, so that every
    row has a probability.
    """
    model, inputs = fold.model, fold.test.select(dataset.features)
    class_mapping = model.classes[:, None] == np.array(classes, object)
    probabilities = model.predict_proba(inputs, "typical") @ class_mapping
    predicted = model.predict(inputs, "error" if isinstance(model, RuleList) else "typical")
    return _read_labels(fold.test, dataset.target, classes), predicted, probabilities
