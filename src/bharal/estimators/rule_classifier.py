"""The rule search as a scikit-learn classifier."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

from bharal.data.table import Floats
from bharal.estimators.arguments import TrainingData, prepare_labels, take_weights
from bharal.estimators.base import Classifier
from bharal.estimators.rule_estimator import RuleEstimator
from bharal.rules.api import find_rules
from bharal.runtime.atomic_write import PathLike
lazy from bharal.validation.legacy import is_rule_identifier


class RuleClassifier(RuleEstimator, Classifier):
    """Finds a short ordered list of if-then rules. Text and missing values are allowed.

    Parameters
    ----------
    max_size
        A hard limit on the literals in the list. The search chooses the size within it.
    class_weight
        "balanced", or what a mistake on each class costs, by label. It changes which class a rule
        gives, and not the rule's probabilities.
    positive
        The class that every rule should describe. Other rows fall to the default.
    min_precision, min_coverage
        The least that each rule must reach on the training rows that it decides. A coverage under
        1 is a fraction of the rows.
    max_evaluations, max_time
        Lists to score, and seconds for the whole of `fit`. With neither, the search is as long as
        the size of its best list warrants.
    n_jobs
        Threads to use: `None` is one, and -1 is every core. It does not change the result.
    random_state
        The seed. The same seed gives the same rules, unless `max_time` is set.
    executor
        An `Executor` or a Dask `Client` to run the islands on. It does not change the result.
    checkpoint
        A file that saves the search periodically. The same call resumes from it.
    features
        The columns to use, whatever they look like. By default, a `DataWarning` names each column
        that is left out, such as an identifier or one that is mostly empty.
    categorical
        The names of columns whose numbers are only names, such as a branch's code.
    unseen
        `"error"` refuses a level that training never saw, and a missing value that decides the
        class in a column that had none. With `"typical"` they pass no test.

    Attributes
    ----------
    rules_
        The `RuleList`, which `predict` uses.
    history_
        After each round: `evaluations`, `seconds`, and the `best` cost with its `size`. The cost
        starts on a new scale if the search turns to smoothed labels.
    """

    def __init__(
        self,
        max_size: int | None = None,
        class_weight: Mapping[Any, float] | str | None = None,
        positive: Any = None,
        min_precision: float = 0.0,
        min_coverage: float = 0.0,
        max_evaluations: int | None = None,
        max_time: float | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        *,
        executor: Any = None,
        checkpoint: PathLike | None = None,
        categorical: Iterable[str] = (),
        unseen: str = "error",
        features: Iterable[str] | None = None,
    ) -> None:
        self.max_size = max_size
        self.class_weight = class_weight
        self.positive = positive
        self.min_precision = min_precision
        self.min_coverage = min_coverage
        self.max_evaluations = max_evaluations
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.executor = executor
        self.checkpoint = checkpoint
        self.categorical = categorical
        self.unseen = unseen
        self.features = features

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Search for rules that predict `y`. Integer weights that include 1 count rows."""
        settings, data = self._create_settings(), TrainingData.from_arguments(self, X, y)
        name, values, column = prepare_labels(y, data.table.rows)
        table, row_indices = data.select_for_rules(name, column)
        labels = data.encode_labels(name, values[row_indices])
        weights = take_weights(sample_weight, data.table.rows, row_indices)
        excluded = [
            key for key in table.columns if data.is_legacy and is_rule_identifier(table, key)
        ]
        self.rules_, run = find_rules(table, labels, weights, name, settings, excluded=excluded)
        self.classes_ = labels.classes
        self.history_ = run.history
        run.raise_if_interrupted()
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Return the class probabilities of each row's rule, regardless of `class_weight`."""
        table = self._align(X)
        return self.rules_.predict_proba(table, self.unseen)
