"""From the arguments of `fit` and `predict` to the columns and rows that a job receives."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_array, column_or_1d

from bharal.data.conversion import (
    as_array,
    as_column,
    as_numbers,
    as_table,
    get_labeled_columns,
    split_limits,
)
from bharal.data.labels import Labels, merge_labels, read_labels
from bharal.data.schema import Feature, Schema, read_lower_vertex
from bharal.data.table import (
    Column,
    Floats,
    Table,
    as_levels,
    find_missing,
    find_name,
    require_finite,
)
from bharal.errors import InputError, warn_about_data
from bharal.formula.options import FormulaSettings
from bharal.runtime.checkpoint import VERSION, SharedPath, get_original_version
from bharal.validation import column_roles
lazy from bharal.validation.legacy import merge_all_spellings


def convert_inputs(X: Any, exact_spelling: bool = False) -> Table:
    """Return `X` as a table. Unless it has column labels, it must be a dense 2-D array."""
    if isinstance(X, Table):
        return X
    if not sparse.issparse(X):
        if (columns := get_labeled_columns(X)) is not None:
            return as_table(columns, exact_spelling)
        X = np.array(X, dtype=object) if isinstance(X, list) else as_array(X)
    if X.dtype.kind != "c":  # `as_table` refuses complex numbers with a shorter message
        X = check_array(X, dtype=None, ensure_all_finite=False)
    return as_table(X, exact_spelling)


def align_inputs(estimator: Any, schema: Schema, X: Any) -> Table:
    """Return the columns of `X` that were the inputs of the fitted `estimator`."""
    table = convert_inputs(X)
    valid_widths = estimator.n_features_in_, len(schema.features)
    if is_plain_array(X) and len(table.columns) not in valid_widths:
        raise InputError(
            f"X has {len(table.columns)} features, but {type(estimator).__name__} is expecting "
            f"{estimator.n_features_in_} features as input."
        )
    return schema.align(table).select(feature.name for feature in schema.features)


def is_plain_array(data: Any) -> bool:
    """Return whether `data` has no notion of a missing value, unlike a data frame or a mask.

    As elsewhere in scikit-learn, NaN in such an array is an error wherever it would cost a row.
    """
    if isinstance(data, np.ndarray):
        return not (np.ma.isMaskedArray(data) or data.dtype.names)
    return data is None or isinstance(data, list | tuple | Real)


def align_formula_inputs(estimator: Any, schema: Schema, X: Any) -> Table:
    """As `align_inputs`. A plain array must be finite, even where the formula ignores it."""
    table = align_inputs(estimator, schema, X)
    for name, column in table.columns.items() if is_plain_array(X) else ():
        require_finite(f"Column {name!r}", column)
    return table


def get_needed_columns(table: Table, features: Iterable[Feature]) -> list[tuple[str, Column]]:
    """Return the name and values of each of a formula's `features`, as it reads them."""
    return [(feature.name, read_lower_vertex(table, feature)) for feature in features]


def require_row_count(label: str, values: Any, row_count: int) -> None:
    """Refuse `values` unless it has the shape `(row_count,)`."""
    if values.shape != (row_count,):
        raise InputError(f"{label} must have the shape ({row_count},), but has {values.shape}.")


def broadcast_to_rows(label: str, values: Any, row_count: int) -> Floats:
    """Return a float for each row, from a scalar or an array-like. Missing values become NaN."""
    numbers = as_numbers(label, values)
    numbers = np.full(row_count, numbers) if numbers.ndim == 0 else numbers
    require_row_count(label, numbers, row_count)
    return numbers


def convert_row_values(label: str, values: Any, row_count: int) -> Floats:
    """Return a finite float for each row, from a scalar or an array-like."""
    numbers = broadcast_to_rows(label, values, row_count)
    require_finite(label, numbers)
    return numbers


def convert_sample_weight(sample_weight: Any, row_count: int) -> Floats | None:
    """Return the weights as finite, non-negative floats, or None if there are none."""
    if sample_weight is None:
        return None
    weights = convert_row_values("sample_weight", sample_weight, row_count)
    if (weights < 0).any():
        raise InputError(f"sample_weight is negative in row {weights.argmin()}, counting from 0.")
    return weights


def convert_numeric_targets(y: Any, row_count: int) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Return each column of `y` by name, and the censoring codes of those with cells like `<0.5`.

    Missing values become NaN.
    """
    labeled = get_labeled_columns(y)
    if labeled is None:
        values = as_array(y)
        if values.ndim not in (1, 2) or not values.size:
            raise InputError(f"y must have the shape ({row_count},), but has {values.shape}.")
        labeled = dict(enumerate(values.reshape(len(values), -1).T))
    names = [str(label) for label in labeled]
    if all(isinstance(label, Integral) for label in labeled):
        names = [f"y{i}" for i in range(len(names))] if len(names) > 1 else [get_target_name(y)]
    targets, censoring = dict[str, Floats](), dict[str, Floats]()
    for name, column in zip(names, labeled.values(), strict=True):
        numbers, codes = split_limits(name, column)
        require_row_count("y", numbers, row_count)
        targets[name] = np.ascontiguousarray(numbers)
        censoring |= {} if codes is None else {name: codes}
    return targets, censoring


def convert_groups(groups: Any, row_count: int) -> Floats:
    """Return a code for each row's label in `groups`, or NaN if it is missing."""
    require_row_count("groups", labels := as_array(groups), row_count)
    codes = as_levels(as_column("groups", labels)).codes
    return np.where(codes < 0, np.nan, codes)


def convert_input_sigma(input_sigma: Any, table: Table) -> dict[str, Floats]:
    """Return each row's measurement errors, by the column names of `table`."""
    if not isinstance(input_sigma, Mapping | None):
        raise InputError(f"input_sigma must be a dict by column name, but is {input_sigma!r}.")
    return {
        find_name(str(name), table.columns): broadcast_to_rows("input_sigma", errors, table.rows)
        for name, errors in (input_sigma or {}).items()
    }


def convert_labels(y: Any, row_count: int) -> NDArray[Any]:
    """Return `y` as a 1-D array of labels or numbers, which may have missing values."""
    values = as_array(y)
    if values.shape[1:] == (1,):
        values = column_or_1d(values, warn=True)
    require_row_count("y", values, row_count)
    return values


def get_target_name(y: Any) -> str:
    """Return the name of a series, or else `y`."""
    name = getattr(y, "name", None)
    return name if isinstance(name, str) and name else "y"


def convert_random_state(random_state: Any) -> int | None:
    """Return a seed, from any of the forms that scikit-learn's `random_state` takes."""
    if random_state is None:
        return None
    if isinstance(random_state, Integral):
        return int(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    return int(check_random_state(random_state).randint(2**31))


def get_search_settings(estimator: Any) -> dict[str, Any]:
    """Return the parameters of `estimator` that its job takes, under the job's names."""
    settings = estimator.get_params(deep=False)
    settings["seed"] = convert_random_state(settings.pop("random_state"))
    del settings["unseen"], settings["features"]
    if settings["checkpoint"] is not None and estimator._is_clone:
        settings["checkpoint"] = SharedPath(settings["checkpoint"])
    return settings


def get_formula_settings(estimator: Any) -> dict[str, Any]:
    """As `get_search_settings`, for a formula. A `max_size` of None is the default limit."""
    settings = get_search_settings(estimator)
    max_size = settings.pop("max_size")
    return (
        settings if max_size is None else settings | {"max_size": max_size, "is_size_fixed": True}
    )


class TrainingData(NamedTuple):
    """Every row of `X`, before its columns have roles."""

    table: Table
    features: list[str] | None  # the estimator's `features`, as `X` spells them
    categorical: list[str]
    allows_incomplete_rows: bool
    is_legacy: bool  # whether it resumes a checkpoint of an earlier format version

    @classmethod
    def from_arguments(cls, estimator: Any, X: Any, y: Any, *measures: Any) -> TrainingData:
        """Convert `X`, and set `n_features_in_` and `feature_names_in_` on `estimator`."""
        if y is None:
            raise InputError(
                f"{type(estimator).__name__} requires y to be passed, but the target y is None."
            )
        version = get_original_version(None if estimator._is_clone else estimator.checkpoint)
        table = convert_inputs(X, exact_spelling=version == 1)
        if not table.rows:
            raise InputError("The table has no rows.")
        estimator.n_features_in_ = len(table.columns)
        vars(estimator).pop("feature_names_in_", None)
        if table.named:
            estimator.feature_names_in_ = np.array(list(table.columns), object)
        return cls(
            merge_all_spellings(table) if version == 2 else table,
            None if estimator.features is None else _find_names(estimator.features, table),
            _find_names(estimator.categorical, table),
            not all(map(is_plain_array, (X, y, *measures))),
            version < VERSION,
        )

    def select_for_formula(
        self,
        targets: Mapping[str, Column],
        settings: FormulaSettings,
        row_values: Mapping[str, Column],
    ) -> tuple[Table, NDArray[np.intp]]:
        """Return the input columns on the complete rows, and the indices of those rows.

        `row_values` has any other columns that each row needs, such as its `sigma`.
        """
        table = self.table
        if not self.is_legacy:
            expressions = settings.get_expressions()
            column_roles.require_no_target(targets.keys() - table.columns.keys(), expressions)
            referenced = column_roles.find_referenced_columns(
                table.columns, [*expressions, *settings.earlier], settings.get_constrained_names()
            )
            table = self._select_inputs(targets, False, referenced, settings.template is not None)
        row_indices = self._find_rows(table.columns, {**targets, **row_values})
        return (table if len(row_indices) == table.rows else table.take(row_indices)), row_indices

    def select_for_rules(self, name: str, labels: Column) -> tuple[Table, NDArray[np.intp]]:
        """Return the input columns on the rows that have a label, and the indices of those rows."""
        table = replace(self.table, level_orders={})  # as earlier format versions read it
        table = table if self.is_legacy else self._select_inputs({name: labels}, True)
        row_indices = self._find_rows({}, {name: labels})
        categorical = [name for name in self.categorical if name in table.columns]
        return table.with_categories(categorical).take(row_indices), row_indices

    def filter_settings(self, settings: FormulaSettings, inputs: Table) -> FormulaSettings:
        """Return `settings` without the units and types of the columns that are not `inputs`."""
        if inputs.columns.keys() == self.table.columns.keys():
            return settings
        names, units = list(self.table.columns), settings.units
        if units is not None and not isinstance(units, str | Mapping) and len(units) == len(names):
            units = dict(zip(names, units, strict=True))
        if isinstance(units, Mapping):
            units = {
                key: units[key] for key in units if find_name(str(key), names) in inputs.columns
            }
        categorical = [name for name in self.categorical if name in inputs.columns]
        return replace(settings, units=units, categorical=categorical or None)

    def encode_labels(self, name: str, values: NDArray[Any]) -> Labels:
        """Return the classes of the complete rows' `values`, with their spellings merged."""
        merged = values if self.is_legacy else merge_labels(name, values, warn_about_data)
        return read_labels(name, merged)

    def _select_inputs(
        self,
        targets: Mapping[str, Column],
        for_rules: bool,
        referenced: Iterable[str] = (),
        has_template: bool = False,
    ) -> Table:
        table = self.table
        if self.features is not None:
            table = table.select(name for name in table.columns if name in self.features)
        options = column_roles.RoleOptions(
            notify=warn_about_data,
            for_rules=for_rules,
            is_command=False,
            required={*referenced, *(self.features or ())},
            categorical=self.categorical,
            has_template=has_template,
        )
        return column_roles.select_inputs(table, targets, options)

    def _find_rows(
        self, inputs: Mapping[str, Column], outputs: Mapping[str, Column]
    ) -> NDArray[np.intp]:
        """Return the indices of the complete rows. Errors give a row's index in `X`."""
        columns = [*inputs.items(), *outputs.items()]
        for name, column in columns:
            if not self.allows_incomplete_rows:
                require_finite(f"Column {name!r}", column)
            elif isinstance(column, np.ndarray):
                require_finite(f"Column {name!r}", np.where(find_missing(column), 0.0, column))
        return column_roles.find_complete_rows(columns, "the table", warn_about_data)


def prepare_labels(y: Any, row_count: int) -> tuple[str, NDArray[Any], Column]:
    """Return the name of the class labels `y`, their array, and the same labels as a column."""
    name, values = get_target_name(y), convert_labels(y, row_count)
    return name, values, as_column(name, values)


def take_weights(
    sample_weight: Any, row_count: int, row_indices: NDArray[np.intp]
) -> Floats | None:
    """Return the validated weights of the rows at `row_indices`, or None if there are none."""
    weights = convert_sample_weight(sample_weight, row_count)
    return None if weights is None else weights[row_indices]


def _find_names(names: str | Iterable[Any] | None, table: Table) -> list[str]:
    """Return the columns that a parameter lists, as `table` spells them."""
    names = [names] if isinstance(names, str) else () if names is None else names
    return [find_name(str(name), table.columns) for name in names]
