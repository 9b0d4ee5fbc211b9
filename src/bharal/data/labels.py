"""A column of class labels, of any type."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.conversion import as_array, as_column
from bharal.data.levels import map_spellings
from bharal.data.table import Text, match_name, require_finite
from bharal.errors import InputError, Notify, make_unknown_name_error

MAX_CLASS_COUNT = 200


class Labels(NamedTuple):
    """Each row's index into the sorted `classes`, which keep their original type."""

    codes: NDArray[np.intp]
    classes: NDArray[Any]

    def find_class_index(self, label: Any) -> int:
        """Return the index of the class `label`, which may differ in letter case."""
        for index, value in enumerate(self.classes.tolist()):
            if value == label:
                return index
        names = [str(value) for value in self.classes]
        if (name := match_name(str(label), names)) is None:
            raise make_unknown_name_error("class", label, names)
        return names.index(name)


def read_labels(name: str, values: Any) -> Labels:
    """Encode a `Text` column or an array-like of class labels, which must have no missing value."""
    if isinstance(values, Text):
        require_finite(f"The target {name!r}", values)
        present, codes = np.unique(values.codes, return_inverse=True)
        classes = np.array(values.levels, object)[present]
    else:
        values = as_array(values)
        if values.dtype.kind in "fcO":
            require_finite(f"The target {name!r}", column := as_column(name, values))
            require_classes(name, column)
        try:
            classes, codes = np.unique(values, return_inverse=True)
        except TypeError as error:
            raise InputError(f"The target {name!r} mixes types that cannot be sorted.") from error
    if len(classes) > MAX_CLASS_COUNT:
        raise InputError(
            f"The target {name!r} has {len(classes):,} classes, and the limit is "
            f"{MAX_CLASS_COUNT}. Merge the rare ones. If it is continuous, use `bharal formula` or "
            "SymbolicRegressor."
        )
    return Labels(codes, classes)


def merge_labels(name: str, values: NDArray[Any], notify: Notify) -> NDArray[Any]:
    """Return string labels with the spellings of each class merged, and other labels unchanged."""
    if values.dtype.kind not in "OU" or not all(isinstance(value, str) for value in values):
        return values
    mapping = map_spellings(name, Counter(values.tolist()), notify)
    return np.array([mapping[value] for value in values.tolist()], values.dtype)


def is_measurement(column: Any) -> bool:
    """Return whether `column` is numeric, with too many different values to be likely classes."""
    if isinstance(column, Text):
        return False
    observed = column[~np.isnan(column)]
    limit = len(observed) / 5 if (observed % 1).any() else max(len(observed) / 2, 4)
    return len(np.unique(observed)) > min(10, limit)


def require_classes(name: str, column: Any) -> None:
    """Refuse a numeric target that looks continuous: it has fractions, or seldom repeats."""
    if not isinstance(column, Text):
        observed = column[~np.isnan(column)]
        distinct_count = len(np.unique(observed))
        if (observed % 1).any() and is_measurement(observed):
            raise _make_continuous_error(name, "has fractions")
        if distinct_count > max(30, len(observed) / 5):
            raise _make_continuous_error(name, f"has {distinct_count:,} different values")


def _make_continuous_error(name: str, evidence: str) -> InputError:
    return InputError(
        f"Unknown label type: the target {name!r} {evidence}, so it looks continuous. To predict "
        "a number, use `bharal rules --mean` or RuleRegressor, or `bharal formula` or "
        "SymbolicRegressor."
    )
