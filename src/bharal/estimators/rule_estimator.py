"""What the estimators of rule lists share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted

from bharal.data.table import Table
from bharal.estimators import arguments
from bharal.estimators.base import SearchEstimator
from bharal.models.rules.model import RuleList
from bharal.rules.api import RuleSettings


class RuleEstimator(SearchEstimator):
    """An estimator whose fitted model is the list `rules_`."""

    rules_: RuleList
    unseen: str

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the class or mean of the first rule that matches each row of `X`."""
        table = self._align(X)
        return self.rules_.predict(table, self.unseen)

    def explain(self, X: Any) -> NDArray[np.object_]:
        """Return each row's rule number and the conditions that decide its prediction."""
        table = self._align(X)
        return self.rules_.explain(table, self.unseen)

    def _create_settings(self) -> RuleSettings:
        parameters = arguments.get_search_settings(self)
        del parameters["categorical"]
        return RuleSettings(**parameters)

    def _align(self, X: Any) -> Table:
        check_is_fitted(self, "rules_")
        return arguments.align_inputs(self, self.rules_.schema, X)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
