"""Finding the numeric columns that may be codes for categories, such as 1, 2 and 3."""

import numpy as np

from bharal.data.schema import MAX_LEVEL_COUNT
from bharal.data.table import Floats
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.description_length import FitResult, predict_rows


def find_code_columns(problem: RegressionProblem, linear_fit: FitResult) -> list[str]:
    """Return the inputs that may label rows, and whose levels explain what `linear_fit` misses.

    The levels' partial effects must not follow their numeric order, as those of a quantity do.
    """
    config, inputs, data = problem.config.search.ordinary, problem.inputs, problem.sample
    residuals, names = linear_fit.residuals, []
    for index in (i for i in problem.search_columns if i < inputs.raw_count):
        if not _may_be_code(index, problem):
            continue
        _, codes, sizes = np.unique(data.columns[index, data.row_slice], False, True, True)
        within = residuals - (np.bincount(codes, residuals) / sizes)[codes]
        gain = len(residuals) * np.log(residuals @ residuals / (within @ within)) / 2
        if gain > config.code_cost + len(sizes):
            effects = np.bincount(codes, _compute_partial_residuals(index, linear_fit, problem))
            if _is_unordered(effects / sizes):
                names.append(problem.schema.inputs[inputs.positions[index]].name)
    return names


def _may_be_code(index: int, problem: RegressionProblem) -> bool:
    """Return whether the column at `index` has recurring whole numbers, as labels do.

    They must count from 0 or 1, or else be about equally frequent, as the units of a panel are.
    A column that is far from its origin, as years are, is no such label.
    """
    config, inputs = problem.config.search.ordinary, problem.inputs
    low, high, level_count = inputs.statistics[["low", "high", "unique_count"]][index]
    max_count = min(MAX_LEVEL_COUNT, problem.sample_size / config.min_code_row_count)
    if not 3 <= level_count <= max_count or (inputs.raw_columns[index] % 1).any():
        return False
    if low in (0, 1) and level_count == high - low + 1:
        return True
    sizes = np.unique(inputs.raw_columns[index], return_counts=True)[1]
    derived = (i for i in problem.search_columns if i >= inputs.raw_count)
    return bool(
        problem.config.scoring.min_cluster_count <= len(sizes) <= max_count
        and np.mean(sizes == np.median(sizes)) >= config.min_balanced_fraction
        and index not in inputs.find_raw_columns(derived)
    )


def _compute_partial_residuals(index: int, fit: FitResult, problem: RegressionProblem) -> Floats:
    """Return the standardized residuals of `fit`, plus the effect of the column at `index`."""
    columns = fit.data.columns.copy()
    columns[index] = np.median(columns[index, fit.data.row_slice])
    data = fit.data._replace(columns=problem.inputs.fill_derived_columns(columns))
    differences = fit.predicted - predict_rows(fit.build_expression(), data)
    return fit.residuals + np.nan_to_num(fit.derivatives * differences)


def _is_unordered(effects: Floats) -> bool:
    """Return whether `effects` are not monotonic, and are rough by von Neumann's ratio.

    The ratio is about 2 for exchangeable values, and near 0 along a smooth curve.
    """
    steps = np.diff(effects)
    return bool(steps.min() < 0 < steps.max() and steps @ steps > len(effects) * effects.var())
