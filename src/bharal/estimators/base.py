"""The base classes of the estimators."""

import copy
from abc import abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin

from bharal.data.conversion import as_column
from bharal.data.table import Column, Table, as_levels
from bharal.errors import warn_about_data
from bharal.estimators.arguments import prepare_labels, take_weights
from bharal.validation.column_roles import find_complete_rows


class SearchEstimator(BaseEstimator):  # type: ignore[misc]
    """An estimator whose `executor` is a live resource, which is neither copied nor pickled."""

    executor: Any
    _is_clone = False

    def __sklearn_clone__(self) -> Self:
        clone = BaseEstimator.__sklearn_clone__(copy.copy(self))
        clone.executor = self.executor
        clone._is_clone = True  # clones must not all write to one checkpoint file
        return clone

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"executor": None}


class Classifier(ClassifierMixin, SearchEstimator):  # type: ignore[misc]
    """A classifier whose `score` compares labels, and skips rows, in the way that `fit` does."""

    classes_: NDArray[Any]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the rows that have a label and every input that is needed."""
        table = self._align(X)
        name, _, labels = prepare_labels(y, table.rows)
        columns = [*self._get_needed_columns(table), (name, labels)]
        row_indices = find_complete_rows(columns, "the table", warn_about_data)
        classes = as_levels(as_column(name, self.classes_)).levels
        predicted = as_levels(as_column(name, self.predict(table.take(row_indices))))
        is_correct = (
            predicted.map_to_levels(classes)
            == as_levels(labels).map_to_levels(classes)[row_indices]
        )
        weights = take_weights(sample_weight, table.rows, row_indices)
        return float(np.average(is_correct, weights=weights))

    @abstractmethod
    def _align(self, X: Any) -> Table:
        """Return the input columns of `X`, under their training names."""

    def _get_needed_columns(self, table: Table) -> list[tuple[str, Column]]:
        """Return the named columns of `table` in which a missing value prevents a prediction."""
        return []
