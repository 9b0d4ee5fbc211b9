"""Plots of a formula against observed rows: fitted curves, rivals and partial effects."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.lines import Line2D

from bharal.data.conversion import as_numbers, split_limits
from bharal.data.schema import Feature, Schema, read_feature
from bharal.data.table import DATE, PERCENT, Column, Floats, Table, Text, find_name, get_values
from bharal.errors import InputError
from bharal.export.codegen import get_unit
from bharal.models.display import sort_level_indices
from bharal.models.formula.model import Formula, Tie
from bharal.models.metrics import compute_rms
from bharal.report import style
from bharal.report.style import BLACK, BLUE, GRAY, LIGHT_GRAY, InputAxis, format_label, prepare_axes

MAX_POINT_COUNT = 1000  # in one plot
MAX_CURVE_COUNT = 6  # in one axes
_MIN_VARIANCE = 1e-12

type FeatureValues = dict[Feature, Any]  # numbers, or level codes for a categorical feature
_GRID_SIZE = 400  # points along a curve
_MAX_TICK_COUNT = 24  # levels that are labelled on an axis
_INDIVIDUAL_CURVE_COUNT = 25
_AVERAGED_ROW_COUNT = 200
_DASHES = "-", "--", "-.", ":"


def sample_indices(row_count: int, max_count: int = MAX_POINT_COUNT) -> Any:
    """Return a reproducible random sample of up to `max_count` indices below `row_count`."""
    return np.random.default_rng(0).permutation(row_count)[:max_count]


def build_table(columns: FeatureValues, row_count: int) -> Table:
    """Return a table of `columns`, each of which is broadcast to `row_count` rows."""

    def convert_column(feature: Feature) -> Column:
        values = np.broadcast_to(columns[feature], row_count)
        return Text(values.astype(np.int32), feature.levels) if feature.levels else values * 1.0

    return Table({feature.name: convert_column(feature) for feature in columns}, row_count)


def read_feature_values(formula: Formula, X: Any, extra: Iterable[Feature] = ()) -> FeatureValues:
    """Return the columns of `X` for the features that `formula` uses and for the `extra` ones."""
    table = formula.schema.align(X)
    columns = {feature: read_feature(table, feature) for feature in (*formula.features, *extra)}
    return {feature: get_values(x) for feature, x in columns.items()}


class Observations(NamedTuple):
    """Rows with their predictions. A count with an exposure is stored as a rate, as predicted."""

    formula: Formula
    columns: FeatureValues
    observed: Floats
    predicted: Floats
    sizes: Floats  # each row's exposure or trials, or 1
    sigma: Floats | None
    size_kind: str | None  # "exposure" or "trials"
    censoring: Floats  # -1 where the true value is at most the observed one, 1 where at least
    is_outlier: Any

    @classmethod
    def from_data(
        cls,
        formula: Formula,
        X: Any,
        y: Any,
        extra_features: Iterable[Feature] = (),
        exposure: Any = None,
        trials: Any = None,
        sigma: Any = None,
        censoring: Any = None,
        outlier_indices: Any = (),
    ) -> Observations:
        """Read `y`, and the columns of `X` that `formula` uses or `extra_features` names."""
        table, (observed, marks) = formula.schema.align(X), split_limits("y", y)
        if observed.shape != (table.rows,):
            raise InputError(f"X has {table.rows:,} rows, but y has the shape {observed.shape}.")

        def expand(column: Any) -> Floats:
            return np.broadcast_to(np.asarray(column, np.float64), table.rows)

        divisor = expand(1.0 if exposure is None else exposure)
        sizes = divisor if trials is None else expand(trials)
        sigma = None if sigma is None else expand(sigma) / divisor
        kind = "trials" if trials is not None else None if exposure is None else "exposure"
        columns = read_feature_values(formula, table, extra_features)
        codes = marks if censoring is None else as_numbers("censoring", censoring)
        if codes is not None and codes.shape != observed.shape:
            raise InputError(
                f"X has {table.rows:,} rows, but censoring has the shape {codes.shape}."
            )
        flags = (
            expand(0 if codes is None else codes),
            np.isin(np.arange(table.rows), outlier_indices),
        )
        predicted = formula.predict(table)
        return cls(formula, columns, observed / divisor, predicted, sizes, sigma, kind, *flags)

    @property
    def target_label(self) -> str:
        """The name of the observed quantity."""
        return self.formula.target + " per unit of exposure" * (self.size_kind == "exposure")

    def take(self, rows: Any) -> Observations:
        """Return the subset that the indices or mask `rows` select."""
        return self._replace(
            columns={feature: values[rows] for feature, values in self.columns.items()},
            observed=self.observed[rows],
            predicted=self.predicted[rows],
            sizes=self.sizes[rows],
            sigma=None if self.sigma is None else self.sigma[rows],
            censoring=self.censoring[rows],
            is_outlier=self.is_outlier[rows],
        )

    def sample(self, max_count: int = MAX_POINT_COUNT) -> Observations:
        """Return a reproducible random subset of up to `max_count` rows, outliers first."""
        indices = sample_indices(len(self.observed), len(self.observed))
        outliers = indices[self.is_outlier[indices]][: (max_count + 1) // 2]
        return self.take(np.r_[outliers, indices[~np.isin(indices, outliers)]][:max_count])

    def select_levels(self, levels: FeatureValues) -> Observations:
        """Return the rows that have the code in `levels` for each categorical feature there."""
        mask = np.ones(len(self.observed), bool)
        for feature, code in levels.items():
            mask &= self.columns[feature] == code if feature.levels else True
        return self.take(mask)

    def draw(
        self, ax: Axes, x: Any, y: Any, total_count: int, observed_axis: str = "y", **marks: Any
    ) -> None:
        """Draw the rows at `x` and `y`: outliers as crosses, and censored rows as arrows.

        An arrow points along `observed_axis`, to the side on which the true value lies.
        """
        color, is_plain = marks.get("color", BLUE), ~self.is_outlier & (self.censoring == 0)
        style.draw_points(ax, x[is_plain], y[is_plain], total_count, **marks)
        if self.is_outlier.any():
            style.draw_crosses(ax, x[self.is_outlier], y[self.is_outlier], color)
        for code in np.unique(self.censoring[self.censoring != 0]):
            rows, degrees = self.censoring == code, 180 * (code < 0) - 90 * (observed_axis == "x")
            style.draw_arrows(ax, x[rows], y[rows], color, degrees)

    def predict_with(self, overrides: FeatureValues) -> Floats:
        """Return each row's prediction, with `overrides` in place of those columns."""
        return self.formula.predict(build_table(self.columns | overrides, len(self.observed)))

    def add_residuals(self, baseline: Floats) -> Floats:
        """Return partial residuals: `baseline` plus each row's residual, on the noise's scale."""
        noise = self.formula.likelihood
        if noise is None:
            return baseline + self.observed - self.predicted
        if noise.family == "normal":
            shift = noise.to_fitted_scale(baseline) - noise.to_fitted_scale(self.predicted)
            return noise.from_fitted_scale(noise.to_fitted_scale(self.observed) + shift)
        if noise.family == "log-odds":
            raise InputError("This formula gives a log-odds, which its rows do not. Leave out y.")
        ratio = self._compute_sd(baseline) / self._compute_sd(self.predicted)
        values = baseline + (self.observed - self.predicted) * ratio
        return np.clip(values, 0, 1 if noise.family == "binomial" else None)

    def standardize_residuals(self) -> Floats | None:
        """Return the residuals in standard deviations of the noise, or None if that is unknown."""
        noise, observed, predicted = self.formula.likelihood, self.observed, self.predicted
        if self.sigma is not None:
            return (observed - predicted) / self.sigma
        if noise is None or not noise.deviation or noise.family == "log-odds":
            return None
        if noise.family == "normal":
            residuals = noise.to_fitted_scale(observed) - noise.to_fitted_scale(predicted)
            return residuals / noise.deviation
        return (observed - predicted) / self._compute_sd(predicted) / noise.deviation

    def _compute_sd(self, means: Floats) -> Floats:
        """Return the standard deviation of a rate or a proportion, without overdispersion."""
        is_binomial = self.formula.likelihood and self.formula.likelihood.family == "binomial"
        variances = means * (1 - means) if is_binomial else means
        return np.sqrt(np.maximum(variances, _MIN_VARIANCE) / self.sizes)


class InputSlice(NamedTuple):
    """A formula along `x_feature`, for each group of levels of `factors`, at `fixed` numbers."""

    x_feature: Feature
    factors: list[Feature]
    groups: Any  # a row of level codes for each combination that occurs
    fixed: FeatureValues

    @classmethod
    def choose(cls, data: Observations, x_feature: Feature | None = None) -> InputSlice:
        """Group by every category. By default `x_feature` is the most important numeric input."""
        ranked = rank_by_importance(data)
        numeric = [feature for feature in ranked if feature.levels is None]
        x_feature = x_feature or max(numeric[:1] or ranked, key=lambda x: len(x.levels or ()))
        factors = [feature for feature in ranked if feature.levels and feature != x_feature]
        others = [other for other in data.formula.features if other not in (x_feature, *factors)]
        fixed = {feature: _find_typical_value(data.columns[feature]) for feature in others}
        return cls(x_feature, factors, _find_level_combinations(data, factors)[0], fixed)

    def limit_groups(self, max_count: int, data: Observations) -> InputSlice:
        """Keep up to `max_count` groups: of several factors, the combinations with the most rows.

        The levels of one factor are evenly spaced in the rank of their mean prediction.
        """
        if len(self.groups) <= max_count:
            return self
        groups, group_indices = _find_level_combinations(data, self.factors)
        row_counts = np.bincount(group_indices)
        if len(self.factors) > 1:
            largest = np.argsort(-row_counts, kind="stable")[:max_count]
            return self._replace(groups=groups[np.sort(largest)])
        ranked = np.argsort(np.bincount(group_indices, data.predicted) / row_counts, kind="stable")
        indices = np.linspace(0, len(ranked) - 1, max_count).round().astype(int)
        return self._replace(groups=groups[ranked[indices]])

    def select_rows(self, group: Any, data: Observations) -> Observations:
        """Return the rows of `data` that have the levels of `group`."""
        return data.select_levels(dict(zip(self.factors, group, strict=True)))

    def build_inputs(self, group: Any, x: Any) -> Table:
        """Return the formula's inputs for `group` at the values `x` of `x_feature`."""
        levels = dict(zip(self.factors, group, strict=True))
        return build_table(self.fixed | levels | {self.x_feature: x}, len(x))

    def format_group(self, group: Any) -> str:
        """Return the names of the levels of `group`."""
        return ", ".join(map(format_feature_value, self.factors, group, strict=True))


def format_feature_value(feature: Feature, value: Any) -> str:
    """Return the level with the code `value` if `feature` is categorical, or else the number."""
    return feature.levels[value] if feature.levels else f"{value:.12g}"


def rank_levels(factor: Feature) -> Any:
    """Return the position of each level of `factor` in natural sort order."""
    return np.argsort(sort_level_indices(factor.levels or ()))


def rank_by_importance(data: Observations) -> list[Feature]:
    """Return the features of `data` in decreasing order of permutation importance."""
    data, noise = data.sample(), data.formula.likelihood
    permutation = sample_indices(len(data.observed))
    rescale = noise.to_fitted_scale if noise else np.asarray

    def measure_importance(feature: Feature) -> float:
        permuted = data.predict_with({feature: data.columns[feature][permutation]})
        changes = rescale(permuted) - rescale(data.predicted)
        return compute_rms(np.where(np.isfinite(changes), changes, 0.0))

    with np.errstate(invalid="ignore"):
        return sorted(data.columns, key=measure_importance, reverse=True)


def _find_level_combinations(data: Observations, factors: list[Feature]) -> tuple[Any, Any]:
    """Return the combinations of level codes in `data`, in natural order, and each row's index."""
    indices = np.zeros(len(data.observed), np.intp)
    for factor in factors:
        keys = indices * len(factor.levels or ()) + rank_levels(factor)[data.columns[factor]]
        indices = np.unique(keys, return_inverse=True)[1]
    first_rows = np.unique(indices, return_index=True)[1]
    codes = np.array([data.columns[factor][first_rows] for factor in factors], int)
    return codes.reshape(len(factors), len(first_rows)).T, indices


def _find_typical_value(values: Floats) -> float:
    """Return the median, rounded to within 1/200 of the range of `values`."""
    median = float(np.median(values))
    roundings = (float(f"{median:.{digit_count}g}") for digit_count in range(3, 18))
    return next(value for value in roundings if abs(value - median) <= np.ptp(values) / 200)


class _GroupStyle(NamedTuple):
    """How one group of levels is drawn."""

    color: str = BLUE
    marker: str = "o"
    offset: float = 0.0  # from a level's position on a categorical axis
    jitter_width: float = 0.5
    has_separate_panel: bool = True


def draw_curve(
    formula: Formula,
    X: Any,
    y: Any,
    column: str | None = None,
    ax: Axes | None = None,
    *,
    level: float = 0.95,
    exposure: Any = None,
    trials: Any = None,
    sigma: Any = None,
    censoring: Any = None,
    outlier_indices: Any = (),
) -> Axes:
    """Plot `formula` and its interval at `level` along `column`, by group, over `X` and `y`.

    By default `column` is the most important one. Other numeric inputs are held at typical values,
    and the points are partial residuals. Of many levels, six are drawn, each with its own rows.
    The rows at `outlier_indices` are crosses, and those with `censoring`, as in `fit`, are arrows.
    """
    feature = None if column is None else _find_feature(formula, column)
    extra_features = [feature] if feature else list_fallback_features(formula)
    data = Observations.from_data(
        formula, X, y, extra_features, exposure, trials, sigma, censoring, outlier_indices
    )
    return draw_overlay(data, InputSlice.choose(data, feature), ax, level)


def draw_effect(
    formula: Formula,
    X: Any,
    column: str,
    ax: Axes | None = None,
    *,
    y: Any = None,
    exposure: Any = None,
    trials: Any = None,
) -> Axes:
    """Plot the partial dependence on `column`: the mean over `X`, and thin lines for a few rows.

    With `y`, partial residuals are drawn around the mean in place of the thin lines.
    """
    feature = _find_feature(formula, column)
    if y is not None:
        data = Observations.from_data(formula, X, y, [feature], exposure, trials)
        return draw_partial_residuals(data, feature, ax)
    columns = read_feature_values(formula, X, [feature])
    ax = prepare_axes(ax, y_label=formula.target)
    values = np.r_[columns[feature], feature.low, feature.high]
    grid, positions = _make_grid(
        feature, np.arange(len(feature.levels)) if feature.levels else values
    )
    curves = _predict_on_grid(formula, columns, feature, grid)
    if feature.levels:
        ranks = curves.mean(axis=1) if _has_many_levels(feature) else rank_levels(feature)
        curves = curves[ranks.argsort()]
    ax.plot(
        positions, curves[:, :_INDIVIDUAL_CURVE_COUNT], color=LIGHT_GRAY, linewidth=0.5, alpha=0.6
    )
    ax.plot(
        positions, curves.mean(axis=1), "o-" if feature.levels else "-", color=BLUE, linewidth=2
    )
    _configure_x_axis(ax, formula.schema, feature, values)
    return ax


def list_fallback_features(formula: Formula) -> list[Feature]:
    """Return the first training column if `formula` is constant, so that a plot has an x axis."""
    return [] if formula.features else [*formula.schema.features[:1]]


def has_prediction_band(data: Observations) -> bool:
    """Return whether one prediction interval holds for all rows: their sizes and sigmas agree."""
    noise = data.formula.likelihood
    are_equal = np.ptp(data.sizes) == 0 and (data.sigma is None or np.ptp(data.sigma) == 0)
    return bool(noise and noise.deviation and are_equal)


def draw_overlay(
    data: Observations, full_slice: InputSlice, ax: Axes | None, level: float = 0.95
) -> Axes:
    """Draw the groups of `full_slice` in one axes, with intervals at `level`."""
    input_slice = full_slice.limit_groups(MAX_CURVE_COUNT, data)
    ax = prepare_axes(ax, y_label=_format_y_label(data))
    group_count, full_count = len(input_slice.groups), len(full_slice.groups)
    y_values, handles = [], []
    for index, group in enumerate(input_slice.groups):
        color, marker = style.GROUP_COLORS[index], style.GROUP_MARKERS[index]
        offset = 0.7 * (index - (group_count - 1) / 2) / group_count
        group_style = _GroupStyle(
            color, marker, offset, 0.4 / group_count, has_separate_panel=False
        )
        y_values += _draw_group(ax, data, input_slice, group, group_style, level)
        handles.append(Line2D([], [], color=color, marker=marker, markersize=5))
    _configure_axes(ax, data, input_slice.x_feature, y_values)
    if input_slice.factors:
        title = ", ".join(factor.name for factor in input_slice.factors)
        title += f" ({group_count} of {full_count:,})" * (group_count < full_count)
        style.draw_legend(ax, handles, map(input_slice.format_group, input_slice.groups), title)
    return ax


def draw_panels(data: Observations, full_slice: InputSlice, panels: Any) -> None:
    """Draw one group of `full_slice` in each of `panels`, a grid of axes with shared scales."""
    input_slice = full_slice.limit_groups(panels.size, data)
    group_count, y_values = len(input_slice.groups), []
    for index, (ax, group) in enumerate(zip(panels.flat, input_slice.groups, strict=False)):
        y_values += _draw_group(prepare_axes(ax), data, input_slice, group, _GroupStyle(), 0.95)
        title = format_label(input_slice.format_group(group), 18)
        ax.set_title(title, fontsize=9, pad=3, parse_math=False)
        ax.tick_params(labelsize=8, labelbottom=index + panels.shape[1] >= group_count)
    first, feature = panels.flat[0], input_slice.x_feature
    for ax in panels.flat[1:group_count]:
        _configure_x_axis(ax, data.formula.schema, feature, data.columns[feature])
        ax.set_xlabel("")
    _configure_axes(first, data, feature, y_values)
    first.figure.supxlabel(first.get_xlabel(), fontsize=9.5, parse_math=False)
    first.figure.supylabel(format_label(_format_y_label(data)), fontsize=9.5, parse_math=False)
    first.set_xlabel("")
    for ax in panels.flat[group_count:]:
        ax.remove()


def draw_rivals(data: Observations, tie: Tie, x_feature: Feature, ax: Axes) -> None:
    """Draw the formula and its rivals along `x_feature`, through the point that discriminates.

    `data` has every category of that point, and only the rows of its levels are drawn.
    """
    point = {
        feature: feature.levels.index(str(value)) if feature.levels else value
        for feature in data.formula.schema.features
        if (value := tie.place.get(feature.name)) is not None
    }
    point_x = point.pop(x_feature)
    prepare_axes(ax, y_label=_format_y_label(data))
    x_values = np.append(data.columns[x_feature], point_x)
    grid, positions = _make_grid(x_feature, x_values)
    inputs = build_table(point | {x_feature: grid}, len(grid))
    sample = data.select_levels(point).sample()
    y = sample.add_residuals(sample.predict_with(point))
    sample.draw(ax, sample.columns[x_feature], y, 4 * len(y), color=GRAY)
    formulas, lines = (data.formula, *tie.rivals), []
    for formula, color, dash in zip(formulas, style.GROUP_COLORS, _DASHES, strict=False):
        lines += ax.plot(positions, formula.predict(inputs), dash, color=color)
    ax.axvline(float(point_x), color=BLACK, linewidth=0.8)
    _configure_x_axis(ax, data.formula.schema, x_feature, x_values)
    curve: Any = np.ravel(lines[0].get_ydata()) if is_proven_finite(data.formula) else []
    _configure_y_axis(ax, data, np.r_[y, tie.values, curve])
    style.draw_legend(ax, lines, ["chosen", *(f"rival {n}" for n in range(1, len(formulas)))])


def draw_partial_residuals(
    data: Observations, feature: Feature, ax: Axes | None, by: InputSlice | None = None
) -> Axes:
    """Draw the mean prediction along `feature`, and each row of `data` at its residual from it.

    With `by`, which has up to `MAX_CURVE_COUNT` groups, each group has its own mean and color.
    """
    ax, y_values = prepare_axes(ax, y_label=_format_y_label(data)), []
    parts = [by.select_rows(group, data) for group in by.groups] if by else [data]
    for part, color, marker in zip(parts, style.GROUP_COLORS, style.GROUP_MARKERS, strict=False):
        sample = part.sample(MAX_POINT_COUNT // len(parts))
        x = sample.columns[feature]
        grid, positions = _make_grid(feature, data.columns[feature], part.columns[feature])
        points = np.union1d(grid, x)
        means = _predict_on_grid(data.formula, sample.columns, feature, points).mean(axis=1)
        y = sample.add_residuals(baseline := means[points.searchsorted(x)])
        if feature.levels:
            value_ranks = means.argsort().argsort()
            ranks = value_ranks if _has_many_levels(feature) else rank_levels(feature)[points]
            x = ranks[points.searchsorted(x)] + _draw_jitter(len(x), 0.4)
            ax.hlines(means, ranks - 0.35, ranks + 0.35, color=color, linewidth=2, zorder=3)
        else:
            line = means[points.searchsorted(grid)]
            ax.plot(positions, line, color=color, linewidth=1.8, zorder=3)
        point_color = color if len(parts) > 1 else GRAY
        sample.draw(ax, x, y, 4 * len(parts) * len(x), color=point_color, marker=marker)
        y_values += [y, baseline]
    _configure_axes(ax, data, feature, y_values)
    return ax


def is_proven_finite(formula: Formula) -> bool:
    """Return whether `formula` was verified to have no pole within the training ranges."""
    return formula.likelihood is not None and not formula.singularities


def _draw_group(
    ax: Axes,
    data: Observations,
    input_slice: InputSlice,
    group: Any,
    spec: _GroupStyle,
    level: float,
) -> list[Floats]:
    """Draw one group's curve, intervals and points, and return the y values to keep in view."""
    formula, feature, group_count = data.formula, input_slice.x_feature, len(input_slice.groups)
    members = input_slice.select_rows(group, data)
    sample = members.sample(MAX_POINT_COUNT // group_count)
    y = sample.add_residuals(baseline := sample.predict_with(input_slice.fixed))
    domain = members if np.ptp(members.columns[feature]) or feature.levels else data
    grid_size = _GRID_SIZE // (4 if spec.has_separate_panel else 1)
    grid, positions = _make_grid(feature, data.columns[feature], domain.columns[feature], grid_size)
    inputs, x, color = input_slice.build_inputs(group, grid), sample.columns[feature], spec.color
    predicted = formula.predict(inputs)
    has_noise = formula.likelihood and formula.likelihood.deviation
    interval = formula.predict_interval(inputs, level, "mean") if has_noise else None
    row_values, curve_values = [y, baseline], [predicted, *(interval or ())]
    if feature.levels is None:
        if interval is not None:
            ax.fill_between(positions, *interval, color=color, alpha=0.22, linewidth=0)
        if (spec.has_separate_panel or group_count == 1) and has_prediction_band(data):
            sizes = {sample.size_kind: sample.sizes[0]} if sample.size_kind else {}
            bounds = formula.predict_interval(inputs, level, "row", **sizes)
            low, high = (bound / sizes.get("exposure", 1.0) for bound in bounds)
            ax.fill_between(positions, low, high, color=color, alpha=0.09, linewidth=0)
            curve_values += [low, high]
        ax.plot(positions, predicted, color=color, linewidth=1.6, zorder=3)
    else:
        positions = _compute_level_positions(formula, input_slice) + spec.offset
        if interval is not None:
            width = 2 if len(grid) < 60 else 0.5
            ax.vlines(positions[grid], *interval, color=BLACK, linewidth=width, zorder=3)
        size = 8 + 25 * spec.jitter_width if len(grid) <= _MAX_TICK_COUNT else 2
        ax.plot(positions[grid], predicted, "_", color=BLACK, markersize=size, mew=2, zorder=3)
        x = positions[x] + _draw_jitter(len(y), spec.jitter_width)
    if sample.sigma is not None:
        ax.vlines(x, y - sample.sigma, y + sample.sigma, color=color, linewidth=0.6)
        row_values += [y - sample.sigma, y + sample.sigma]
    sample.draw(ax, x, y, group_count * len(y), color=color, marker=spec.marker)
    return row_values + curve_values * is_proven_finite(formula)


def _compute_level_positions(formula: Formula, input_slice: InputSlice) -> Any:
    """Return each level's x position. If too many to label, they are ranked by prediction."""
    feature = input_slice.x_feature
    if not _has_many_levels(feature):
        return rank_levels(feature)
    inputs = input_slice.build_inputs(input_slice.groups[0], np.arange(len(feature.levels or ())))
    return formula.predict(inputs).argsort().argsort()


def _has_many_levels(feature: Feature) -> bool:
    return len(feature.levels or ()) > _MAX_TICK_COUNT


def _find_feature(formula: Formula, column: str) -> Feature:
    features = {feature.name: feature for feature in formula.schema.features}
    return features[find_name(column, features)]


def _make_grid(
    feature: Feature, axis_values: Any, values: Any = None, size: int = _GRID_SIZE
) -> tuple[Any, Any]:
    """Return points over `values`, and where to draw them on the axis of all `axis_values`.

    They are the levels of a category, or `size` numbers. By default `values` are `axis_values`.
    """
    values = axis_values if values is None else values
    if feature.levels:
        return (levels := np.unique(values)), levels
    axis = InputAxis.choose(axis_values)
    return (grid := axis.make_grid(values, size)), axis.locate_grid(grid)


def _predict_on_grid(formula: Formula, columns: Any, feature: Feature, grid: Any) -> Floats:
    """Return predictions with a row per `grid` value of `feature`, and a column per sampled row."""
    sample = sample_indices(len(columns[feature]), _AVERAGED_ROW_COUNT)
    rows = np.tile(sample, len(grid))
    inputs = {key: columns[key][rows] for key in columns} | {feature: grid.repeat(len(sample))}
    return formula.predict(build_table(inputs, len(rows))).reshape(len(grid), -1)


def _draw_jitter(point_count: int, width: float) -> Floats:
    return np.random.default_rng(0).uniform(-width / 2, width / 2, point_count)


def _append_unit(label: str, schema: Schema, feature: Feature) -> str:
    unit = get_unit(schema, feature)
    return label if unit in ("", DATE, PERCENT) else f"{label} ({unit})"


def _format_y_label(data: Observations) -> str:
    return _append_unit(data.target_label, data.formula.schema, Feature(data.formula.target))


def _configure_axes(ax: Axes, data: Observations, feature: Feature, y_values: list[Floats]) -> None:
    _configure_x_axis(ax, data.formula.schema, feature, data.columns[feature])
    _configure_y_axis(ax, data, np.concatenate(y_values))


def _configure_x_axis(ax: Axes, schema: Schema, feature: Feature, values: Any) -> None:
    label, levels = _append_unit(feature.name, schema, feature), feature.levels or ()
    if _has_many_levels(feature):
        label = f"{format_label(label, 18)}: {len(levels):,} levels, ranked"
        ax.set_xticks([])
    elif levels:
        style.set_category_ticks(ax, [levels[code] for code in rank_levels(feature).argsort()])
    elif get_unit(schema, feature) == DATE:  # Matplotlib also counts days from 1970
        ax.xaxis.set_major_locator(locator := AutoDateLocator(maxticks=7))
        ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    else:
        InputAxis.choose(values).configure(ax)
    ax.set_xlabel(format_label(label), parse_math=False)


def _configure_y_axis(ax: Axes, data: Observations, values: Floats) -> None:
    """Fit the limits to `values`, which leave out a curve that may have a pole."""
    values, noise = values[np.isfinite(values)], data.formula.likelihood
    # Proportional noise is uniform on a log axis, which therefore suits a narrower range.
    min_ratio = 40 if noise and noise.scale == "log" else 100
    is_log = style.needs_log_scale(data.observed, min_ratio) and values.min(initial=1) > 0
    style.set_scale(ax, "y", is_log)
    if len(values) and np.ptp(values) > 1e-9 * np.abs(values).max():
        scaled = np.log(values) if is_log else values
        limits = np.array([scaled.min(), scaled.max()]) + np.ptp(scaled) * np.array([-0.08, 0.08])
        ax.set_ylim(*(np.exp(limits) if is_log else limits))
