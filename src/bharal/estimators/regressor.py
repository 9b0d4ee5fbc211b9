"""The formula search as a scikit-learn regressor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from bharal.data.conversion import as_numbers
from bharal.data.table import Floats, Table
from bharal.errors import InputError, warn_about_data
from bharal.estimators import arguments
from bharal.estimators.arguments import TrainingData, take_weights
from bharal.estimators.base import SearchEstimator
from bharal.expression.primitives import DEFAULT_FUNCTIONS
from bharal.formula.api import apply_warm_start, find_classical_formula, find_formulas
from bharal.formula.options import DEFAULT_ISLAND_COUNT, FormulaSettings
from bharal.formula.target import Target
from bharal.gep.classical.regression import Classical
from bharal.models.formula.groups import FormulaSet
from bharal.models.formula.model import Formula
from bharal.models.metrics import clip_to_limits
from bharal.runtime import loop
from bharal.runtime.atomic_write import PathLike
from bharal.validation.column_roles import find_complete_rows

type Measures = dict[str, dict[str, Floats]]  # by a field of `Target`, and then by target


class SymbolicRegressor(MultiOutputMixin, RegressorMixin, SearchEstimator):  # type: ignore[misc]
    """Finds a short formula that predicts `y` from the columns of `X`.

    Parameters
    ----------
    functions
        The functions that terms may use, by name or defined as in `"g(x) = x/(1 + x)"`. Terms
        are always scaled and summed.
    max_size
        A hard limit on the operators, variables and numbers in the formula. By default, an evolved
        formula has up to 60, and a linear model as many as the data need.
    max_parameters
        A hard limit on the fitted constants. One with a value for each level counts once.
    required_features
        Inputs that the formula must use.
    max_evaluations
        The number of genes to try for each target. With neither this nor `max_time`, the search
        picks a budget to suit the table, and stops sooner if the formula stops improving.
    max_time
        Seconds for the whole of `fit`, compilation aside.
    n_jobs
        Threads to use: `None` is one, and -1 is every core. It does not change the result.
    random_state
        The seed. The same seed gives the same formula, unless `max_time` is set.
    algorithm
        A `gep.Classical`, to run Ferreira's algorithm in place of the default search.
    loss
        With `"auto"`, the search finds out whether the noise is of one size, proportional or a mix,
        and whether it has outliers, and the formula is the mean. The others are `"squared"`,
        `"relative"`, `"robust"`, `"log"`, `"poisson"` (counts), `"binomial"` (proportions),
        `"absolute"`, `"minimax"`, and any expression in `observed`, `predicted` and the columns.
    units, target_unit
        Each column's unit, by name or in order, and that of `y`, as Pint reads them. Several
        targets may have a list of units.
    dimensionless_constants
        Forbid constants to carry units.
    guesses
        Formulas to start from, which stay on the front with their scores. With a template, they are
        guesses at its unknown part.
    template
        A formula with named constants to fit and at most one unknown part: `a*exp(-t/tau) + f(x)`.
        `V[state]` is a constant with a value for each level of the column `state`.
    starts, limits
        By name, the starting value and `(low, high)` of template constants. `None` is unbounded.
    monotonic
        By column, 1 if the formula may never fall as it rises, and -1 if it may never rise.
    bounds
        The `(low, high)` that the formula's value must stay within.
    through
        Points such as `[({"conc": 0}, 0)]`: the value there, whatever the other inputs are.
    ranges
        By column, the `(low, high)` over which the formula must stay finite and meet those three
        requirements, besides the range of the data.
    nesting
        By function, those that may not be anywhere inside it: `{"sin": ["sin", "cos"]}`.
    costs
        By function, the nodes that it counts as when formulas are compared. The default is 1.
    snap
        Set constants to integers, fractions and multiples of pi where the data cannot tell.
    features
        The columns to use, whatever they look like. By default, a `DataWarning` names each column
        that is left out, such as an identifier or one that is mostly empty.
    categorical
        Columns of numbers that are only names. Text, and columns of 0 and 1, are categories anyway;
        the latter may also be predicted between 0 and 1.
    shrinkage
        Shrink constants by level towards their mean, and a linear model's weak slopes towards 0.
    unseen
        A level that training never saw is an `"error"`, or gets the constants `"typical"` of the
        levels.
    warm_start
        Start from the front of the last fit.
    on_improvement
        Called with each new best `Formula`. If it returns true, the search stops.
    executor
        An `Executor` or a Dask `Client` to run the islands on. It does not change the result.
    checkpoint
        A file that saves the search periodically. The same call resumes from it.
    islands
        The most threads or workers that can be kept busy. It does change the result.

    Attributes
    ----------
    formula_
        The chosen `Formula`, which `predict` uses. Its `estimates` has the standard errors.
    formulas_
        A `Formula` for each column of `y`. With several, there is no `formula_` and no `front_`.
    model_
        What to print or save: `formula_`, or with several targets a `FormulaSet`.
    front_
        The best `Formula` at each size, and any guesses, smallest first.
    history_
        After each round: `evaluations`, `seconds`, and the `best` RMSE with its `size`.
    stop_reason_
        Why the search ended.
    program_
        After a classical search, the chromosome: it prints as Karva text, and draws its trees.
    """

    formula_: Formula
    formulas_: list[Formula]
    model_: Formula | FormulaSet
    _has_exposure = False

    # With metadata routing enabled, these reach `fit` and `score` without `set_*_request`.
    __metadata_request__fit: ClassVar = {
        **dict.fromkeys(("sigma", "exposure", "trials", "order", "censoring"), True),
        "groups": False,  # which usually is meant for the splitter alone
    }
    __metadata_request__score: ClassVar = {"exposure": True, "trials": True}

    def __init__(
        self,
        functions: Sequence[str] = DEFAULT_FUNCTIONS,
        max_size: int | None = None,
        max_evaluations: int | None = None,
        max_time: float | None = None,
        n_jobs: int | None = None,
        random_state: Any = 0,
        algorithm: Classical | None = None,
        *,
        loss: str = "auto",
        units: Mapping[str, str] | Sequence[str] | None = None,
        target_unit: str | Sequence[str] | None = None,
        dimensionless_constants: bool = False,
        guesses: Sequence[str] | None = None,
        template: str | None = None,
        ranges: Mapping[str, tuple[float, float]] | None = None,
        nesting: Mapping[str, Sequence[str]] | None = None,
        costs: Mapping[str, float] | None = None,
        snap: bool = True,
        categorical: Sequence[str] | None = None,
        unseen: str = "error",
        starts: Mapping[str, float] | None = None,
        limits: Mapping[str, tuple[float | None, float | None]] | None = None,
        monotonic: Mapping[str, int] | None = None,
        bounds: tuple[float | None, float | None] | None = None,
        through: Sequence[tuple[Mapping[str, float], float]] | None = None,
        warm_start: bool = False,
        executor: Any = None,
        checkpoint: PathLike | None = None,
        islands: int = DEFAULT_ISLAND_COUNT,
        features: Sequence[str] | None = None,
        shrinkage: bool = True,
        max_parameters: int | None = None,
        required_features: Sequence[str] | None = None,
        on_improvement: Callable[[Formula], object] | None = None,
    ) -> None:
        self.functions = functions
        self.max_size = max_size
        self.max_evaluations = max_evaluations
        self.max_time = max_time
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.algorithm = algorithm
        self.loss = loss
        self.units = units
        self.target_unit = target_unit
        self.dimensionless_constants = dimensionless_constants
        self.guesses = guesses
        self.template = template
        self.ranges = ranges
        self.nesting = nesting
        self.costs = costs
        self.snap = snap
        self.categorical = categorical
        self.unseen = unseen
        self.starts = starts
        self.limits = limits
        self.monotonic = monotonic
        self.bounds = bounds
        self.through = through
        self.warm_start = warm_start
        self.executor = executor
        self.checkpoint = checkpoint
        self.islands = islands
        self.features = features
        self.shrinkage = shrinkage
        self.max_parameters = max_parameters
        self.required_features = required_features
        self.on_improvement = on_improvement

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        sigma: Any = None,
        *,
        exposure: Any = None,
        trials: Any = None,
        groups: Any = None,
        order: Any = None,
        censoring: Any = None,
        input_sigma: Mapping[str, Any] | None = None,
    ) -> Self:
        """Search for a formula for `y`, or for each of its columns.

        `sigma` is the measurement error of `y`. With an `exposure`, `y` holds counts, and the
        formula is their rate. With `trials`, `y` holds proportions of that many trials. Each of
        the three is one number, one a row, or of the shape of `y`.

        Rows with one label in `groups` share a random effect, which the formula leaves out. `order`
        is each row's time, along which errors may be correlated. `censoring` is -1 where the true
        value is at most `y`, 1 where it is at least `y`, and otherwise 0. `input_sigma` has the
        measurement errors of inputs by name, each one number or one a row.
        """
        parameters = arguments.get_formula_settings(self)
        algorithm, warm_start, units = map(
            parameters.pop, ("algorithm", "warm_start", "target_unit")
        )
        data = TrainingData.from_arguments(
            self, X, y, sigma, exposure, trials, groups, order, censoring
        )
        values, limits = arguments.convert_numeric_targets(y, data.table.rows)
        if limits and censoring is not None:
            raise InputError("y has limits such as '<0.5', and censoring is given too. Keep one.")
        measures = _convert_measures(
            values,
            sigma=sigma,
            exposure=exposure,
            trials=trials,
            groups=None if groups is None else arguments.convert_groups(groups, data.table.rows),
            order=order,
            censoring=censoring,
        )
        if limits:
            measures["censoring"] = {name: limits.get(name, 0 * values[name]) for name in values}
        input_errors = arguments.convert_input_sigma(input_sigma, data.table)
        settings = [
            FormulaSettings(**parameters, target_unit=unit)
            for unit in _broadcast_target_units(units, len(values))
        ]
        if warm_start and hasattr(self, "formulas_"):
            settings = apply_warm_start(settings, list(values), self.formulas_)
        row_values = _sum_measures(measures) | {
            f"input_sigma of {k}": x for k, x in input_errors.items()
        }
        table, row_indices = data.select_for_formula(values, settings[0], row_values)
        settings = [data.filter_settings(setting, table) for setting in settings]
        weights = take_weights(sample_weight, data.table.rows, row_indices)
        targets = [
            Target(
                name,
                values[name][row_indices],
                weights,
                input_sigma={key: x[row_indices] for key, x in input_errors.items()} or None,
                row_indices=row_indices,
            )._replace(**_take_measures(measures, name, row_indices))
            for name in values
        ]
        self._has_exposure = exposure is not None
        if algorithm is None:
            formulas, runs = find_formulas(table, targets, settings)
        elif len(targets) > 1:
            raise InputError("The classical algorithm takes one target. Fit each by itself.")
        else:
            formula, evolved = find_classical_formula(table, targets[0], settings[0], algorithm)
            self.program_ = evolved.program
            formulas = [formula]
            runs = [evolved.run]
        self._store_results(formulas, run := loop.concatenate_runs(runs))
        run.raise_if_interrupted()
        return self

    def _store_results(self, formulas: list[Formula], run: loop.Run) -> None:
        self.formulas_ = formulas
        self.history_ = run.history
        self.stop_reason_ = run.stop
        if len(formulas) == 1:
            self.model_ = self.formula_ = formulas[0]
            self.front_ = self.formula_.front
        else:
            self.model_ = FormulaSet(tuple(formulas))
            for name in ("formula_", "front_"):
                self.__dict__.pop(name, None)

    def predict(self, X: Any, *, exposure: Any = None) -> Floats:
        """Return the formula's value on each row of `X`, multiplied by `exposure` if given."""
        table = self._align(X)
        values = self._get_model().predict(table, self.unseen)
        if exposure is None:
            return values
        return (values.T * arguments.convert_row_values("exposure", exposure, table.rows)).T

    def predict_interval(
        self,
        X: Any,
        level: float = 0.95,
        of: str = "row",
        *,
        exposure: Any = None,
        trials: Any = None,
    ) -> tuple[Floats, Floats]:
        """Return the bounds at `level` for a new row, or with `of="mean"` for the mean.

        New counts may have an `exposure`, and new proportions their `trials`: one, or one a row.
        """
        table = self._align(X)
        measures = {"exposure": exposure, "trials": trials}
        sizes = {
            name: arguments.convert_row_values(name, values, table.rows)
            for name, values in measures.items()
            if values is not None
        }
        low, high = self._get_model().predict_interval(table, level, of, self.unseen, **sizes)
        scale = sizes.get("exposure", 1.0) if of == "mean" else 1.0  # the curve is a rate
        return (low.T * scale).T, (high.T * scale).T

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        exposure: Any = None,
        trials: Any = None,
    ) -> float:
        """Return R² on the complete rows, averaged over the targets.

        As in `fit`, `y` holds counts if there is an `exposure`. With `trials`, `y` holds
        proportions, and each is weighted by its number of trials.
        """
        table = self._align(X)
        targets, limits = arguments.convert_numeric_targets(y, table.rows)
        measures = _convert_measures(targets, exposure=exposure, trials=trials)
        columns = arguments.get_needed_columns(table, self._get_model().features)
        columns += [*targets.items(), *_sum_measures(measures).items()]
        row_indices = find_complete_rows(columns, "the table", warn_about_data)
        observed = np.transpose([*targets.values()])[row_indices]
        if self._has_exposure and exposure is None and observed.any() and not (observed % 1).any():
            raise InputError(
                "The formula was fitted with an exposure, so it predicts a rate, but y holds "
                "counts. Pass `exposure` to score too; in cross-validation, first call "
                "sklearn.set_config(enable_metadata_routing=True). For rates, pass exposure=1."
            )
        predicted = self.predict(table.take(row_indices)).reshape(len(row_indices), -1)
        if predicted.shape != observed.shape:
            raise InputError(f"y must have {predicted.shape[1]} column(s), but has {len(targets)}.")
        weights = take_weights(sample_weight, table.rows, row_indices)
        scores = []
        for index, name in enumerate(targets):
            if name in limits:
                predicted[:, index] = clip_to_limits(
                    predicted[:, index], observed[:, index], limits[name][row_indices]
                )
            sizes = _take_measures(measures, name, row_indices)
            row_weights = sizes.get("trials", np.ones(len(row_indices)))
            scores.append(
                r2_score(
                    observed[:, index],
                    predicted[:, index] * sizes.get("exposure", 1.0),
                    sample_weight=row_weights if weights is None else row_weights * weights,
                )
            )
        return float(np.mean(scores))

    def _get_model(self) -> Formula | FormulaSet:
        """Return `formula_`, which the user may have replaced from `front_`, or else `model_`."""
        return getattr(self, "formula_", None) or self.model_

    def _align(self, X: Any) -> Table:
        check_is_fitted(self, ["formula_", "model_"], all_or_any=any)
        return arguments.align_formula_inputs(self, self._get_model().schema, X)


def _convert_measures(targets: dict[str, Floats], **measures: Any) -> Measures:
    """Return each of the `measures` that is not None, as a column for each of the `targets`."""
    row_count = len(next(iter(targets.values())))
    converted: Measures = {}
    for kind, measure in measures.items():
        if measure is not None:
            array = as_numbers(kind, measure)
            columns = (
                array.T if array.shape == (row_count, len(targets)) else [array] * len(targets)
            )
            converted[kind] = {
                name: arguments.broadcast_to_rows(kind, column, row_count)
                for name, column in zip(targets, columns, strict=True)
            }
    return converted


def _take_measures(measures: Measures, target_name: str, row_indices: Any) -> dict[str, Any]:
    return {kind: columns[target_name][row_indices] for kind, columns in measures.items()}


def _sum_measures(measures: Measures) -> dict[str, Floats]:
    """Return one column for each kind of measure, which is NaN where that of any target is."""
    return {kind: np.sum([*columns.values()], axis=0) for kind, columns in measures.items()}


def _broadcast_target_units(
    target_unit: str | Sequence[str] | None, target_count: int
) -> Sequence[str | None]:
    units = (
        [target_unit] * target_count
        if target_unit is None or isinstance(target_unit, str)
        else target_unit
    )
    if len(units) != target_count:
        raise InputError(
            f"target_unit must be one unit, or a list of {target_count}, but is {target_unit!r}."
        )
    return units
