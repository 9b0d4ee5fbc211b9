"""The formula search as a scikit-learn classifier."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from bharal.data.table import Column, Floats, Table
from bharal.estimators import arguments
from bharal.estimators.arguments import TrainingData, prepare_labels, take_weights
from bharal.estimators.base import Classifier
from bharal.formula.api import CLASS_FUNCTIONS, find_class_formulas
from bharal.formula.options import DEFAULT_ISLAND_COUNT, FormulaSettings
from bharal.runtime.atomic_write import PathLike


class SymbolicClassifier(Classifier):
    """Finds short formulas that separate classes.

    The parameters are those of `SymbolicRegressor`. `max_size` and `max_evaluations` hold for each
    formula, and `max_time` for them all. A template, guesses and requirements refer to the log-odds
    of the second class; with more than two classes, of each class's score.

    Attributes
    ----------
    formulas_
        For two classes, one `Formula`: the log-odds of the second. For more, one for each class,
        whose softmax gives the probabilities. Each has its standard errors in `estimates`.
    model_
        The formulas with their classes, as one model that can be printed and saved.
    """

    def __init__(
        self,
        functions: Sequence[str] = CLASS_FUNCTIONS,
        max_size: int | None = None,
        max_evaluations: int | None = None,
        max_time: float | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        *,
        guesses: Sequence[str] | None = None,
        template: str | None = None,
        starts: Mapping[str, float] | None = None,
        limits: Mapping[str, tuple[float | None, float | None]] | None = None,
        monotonic: Mapping[str, int] | None = None,
        bounds: tuple[float | None, float | None] | None = None,
        through: Sequence[tuple[Mapping[str, float], float]] | None = None,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        categorical: Sequence[str] | None = None,
        unseen: str = "error",
        executor: Any = None,
        checkpoint: PathLike | None = None,
        islands: int = DEFAULT_ISLAND_COUNT,
        features: Sequence[str] | None = None,
    ) -> None:
        self.functions = functions
        self.max_size = max_size
        self.max_evaluations = max_evaluations
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.guesses = guesses
        self.template = template
        self.starts = starts
        self.limits = limits
        self.monotonic = monotonic
        self.bounds = bounds
        self.through = through
        self.ranges = ranges
        self.categorical = categorical
        self.unseen = unseen
        self.executor = executor
        self.checkpoint = checkpoint
        self.islands = islands
        self.features = features

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search for the formulas that maximize the likelihood of the class labels `y`."""
        settings = FormulaSettings(**arguments.get_formula_settings(self))
        data = TrainingData.from_arguments(self, X, y)
        name, values, column = prepare_labels(y, data.table.rows)
        table, row_indices = data.select_for_formula({name: column}, settings, {})
        labels = data.encode_labels(name, values[row_indices])
        weights = take_weights(sample_weight, data.table.rows, row_indices)
        settings = data.filter_settings(settings, table)
        self.model_, run = find_class_formulas(table, labels, weights, name, settings)
        self.formulas_ = list(self.model_.formulas)
        self.classes_ = labels.classes
        self.history_ = run.history
        run.raise_if_interrupted()
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable class of each row of `X`."""
        table = self._align(X)
        return self.model_.predict(table, self.unseen)

    def predict_proba(self, X: Any) -> Floats:
        """Return the probability of each class for each row of `X`."""
        table = self._align(X)
        return self.model_.predict_proba(table, self.unseen)

    def predict_interval(self, X: Any, level: float = 0.95) -> tuple[Floats, Floats]:
        """With two classes, return the bounds at `level` for the second's probability."""
        table = self._align(X)
        return self.model_.predict_interval(table, level, self.unseen)

    def _align(self, X: Any) -> Table:
        check_is_fitted(self, "model_")
        return arguments.align_formula_inputs(self, self.model_.schema, X)

    def _get_needed_columns(self, table: Table) -> list[tuple[str, Column]]:
        return arguments.get_needed_columns(table, self.model_.features)
