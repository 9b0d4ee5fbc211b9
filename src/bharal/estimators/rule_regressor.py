"""The rule search as a scikit-learn regressor."""

from collections.abc import Iterable
from typing import Any, Self

from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from bharal.data.conversion import as_numbers
from bharal.data.table import Floats
from bharal.errors import warn_about_data
from bharal.estimators import arguments
from bharal.estimators.arguments import TrainingData, take_weights
from bharal.estimators.rule_estimator import RuleEstimator
from bharal.rules.api import find_mean_rules
from bharal.runtime.atomic_write import PathLike
from bharal.validation.column_roles import find_complete_rows


class RuleRegressor(RegressorMixin, RuleEstimator):  # type: ignore[misc]
    """Finds a short ordered list of if-then rules, each of which gives the mean of its rows.

    Text and missing values are allowed. The parameters are those of `RuleClassifier`, without the
    three that concern classes.

    Attributes
    ----------
    rules_
        The `MeanRuleList`, which `predict` uses.
    history_
        As for `RuleClassifier`.
    """

    def __init__(
        self,
        max_size: int | None = None,
        *,
        min_coverage: float = 0.0,
        max_evaluations: int | None = None,
        max_time: float | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        executor: Any = None,
        checkpoint: PathLike | None = None,
        categorical: Iterable[str] = (),
        unseen: str = "error",
        features: Iterable[str] | None = None,
    ) -> None:
        self.max_size, self.min_coverage = max_size, min_coverage
        self.max_evaluations, self.max_time = max_evaluations, max_time
        self.n_jobs, self.random_state = n_jobs, random_state
        self.executor, self.checkpoint = executor, checkpoint
        self.categorical, self.unseen, self.features = categorical, unseen, features

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search for rules that predict `y`. Integer weights that include 1 count rows."""
        settings, data = self._create_settings(), TrainingData.from_arguments(self, X, y)
        name, values = _prepare_target(y, data.table.rows)
        table, row_indices = data.select_for_rules(name, values)
        weights = take_weights(sample_weight, data.table.rows, row_indices)
        self.rules_, run = find_mean_rules(table, values[row_indices], weights, name, settings)
        self.history_ = run.history
        run.raise_if_interrupted()
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return R² on the rows that have a value of `y`."""
        table = self._align(X)
        name, values = _prepare_target(y, table.rows)
        row_indices = find_complete_rows([(name, values)], "the table", warn_about_data)
        predicted = self.predict(table.take(row_indices))
        weights = take_weights(sample_weight, table.rows, row_indices)
        return float(r2_score(values[row_indices], predicted, sample_weight=weights))


def _prepare_target(y: Any, row_count: int) -> tuple[str, Floats]:
    """Return the name of `y`, and its numbers with NaN where one is missing."""
    name = arguments.get_target_name(y)
    values = as_numbers(f"The target {name!r}", arguments.convert_labels(y, row_count))
    return name, values
