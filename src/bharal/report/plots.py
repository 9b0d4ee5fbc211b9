"""Plots of models and results. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from bharal.data.table import Floats
from bharal.errors import InputError
from bharal.models.formula.model import Formula
from bharal.models.metrics import compute_classification_scores
from bharal.models.rules.means import MeanRuleList
from bharal.models.rules.model import RuleList
from bharal.report import style
from bharal.report.curves import MAX_POINT_COUNT, Observations, sample_indices
from bharal.report.curves import draw_curve as curve
from bharal.report.curves import draw_effect as effect
from bharal.report.diagrams import draw_circuit as circuit
from bharal.report.diagrams import draw_formula as tree
from bharal.report.style import BLACK, BLUE, LIGHT_GRAY, ORANGE, format_label, prepare_axes

__all__ = ["circuit", "confusion", "convergence", "coverage", "curve", "effect", "evaluations"]
__all__ += ["front", "landscape", "pareto", "predictions", "residuals", "tree"]


def front(formula: Formula, ax: Axes | None = None) -> Axes:
    """Plot training and leave-one-out error against size, with the chosen `formula` marked."""
    ax = prepare_axes(ax, "size", "RMSE")
    by_origin: dict[str, list[Any]] = {}
    for member in formula.front:
        by_origin.setdefault(member.origin, []).append((member.size, member.rmse, member.loo_error))
    sizes, errors, loo_errors = np.array(by_origin.pop(formula.origin), float).T
    ax.plot(sizes, errors, "o-", color=BLUE, drawstyle="steps-post", markersize=4, label="training")
    if np.isfinite(loo_errors).any():
        ax.plot(sizes, loo_errors, "x", color=BLACK, markersize=5, label="leave-one-out")
    for origin, points in by_origin.items():
        color = style.GROUP_COLORS[2 + (origin == "search")]
        ax.plot(*np.array(points, float).T[:2], "s", color=color, label=origin)
    ax.plot(formula.size, formula.rmse, "o", color=ORANGE, markersize=9, label="chosen")
    style.set_scale(ax, "y", 0 < 20 * errors.min() < errors.max())
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.draw_legend(ax, *ax.get_legend_handles_labels())
    return ax


def draw_score_differences(formula: Formula, ax: Axes | None = None) -> Axes:
    """Plot description length relative to the best, in nats, against size for `formula.front`."""
    ax = prepare_axes(ax, "size", "score behind the best, in nats")
    sizes, nats = np.array([(member.size, member.behind) for member in formula.front], float).T
    ax.plot(sizes, nats, "o", color=BLUE, markersize=5)
    ax.plot(formula.size, formula.behind or 0, "o", color=ORANGE, markersize=9)
    ax.set_yscale("symlog", linthresh=10)
    ax.set_ylim(-1, max(2 * np.nanmax(nats), 12))
    ax.yaxis.set_major_formatter("{x:,.0f}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return ax


def predictions(formula: Formula, X: Any, y: Any, ax: Axes | None = None, **marks: Any) -> Axes:
    """Plot the predictions of `formula` for `X` against `y`. `marks` are passed to `scatter`."""
    return draw_predictions(Observations.from_data(formula, X, y), ax, **marks)


def residuals(formula: Formula, X: Any, y: Any, ax: Axes | None = None, **marks: Any) -> Axes:
    """Plot `y` minus the predictions for `X`, against the predictions."""
    return draw_residuals(Observations.from_data(formula, X, y), ax, **marks)


def draw_predictions(data: Observations, ax: Axes | None, **marks: Any) -> Axes:
    """Plot the predicted against the observed values of `data`, with the identity line."""
    ax = prepare_axes(ax, f"actual {format_label(data.target_label)}", "predicted")
    data = data.sample()
    data.draw(ax, data.observed, data.predicted, len(data.observed), "x", **marks)
    coordinates = np.concatenate([np.ravel(points.get_offsets()) for points in ax.collections])
    limits = [np.nanmin(data.observed), np.nanmax(data.observed)]
    ax.plot(limits, limits, color=LIGHT_GRAY, linewidth=1, zorder=0)
    for axis_name in "xy":
        style.set_scale(ax, axis_name, style.needs_log_scale(np.asarray(coordinates)))
    return ax


def draw_residuals(
    data: Observations, ax: Axes | None, standardize: bool = False, **marks: Any
) -> Axes:
    """Plot the residuals of `data`: with `standardize`, in units of the noise if that is known."""
    data = data.sample()
    standardized = data.standardize_residuals() if standardize else None
    y_label = "residual" if standardized is None else "residual, in standard deviations"
    ax = prepare_axes(ax, f"predicted {format_label(data.target_label)}", y_label)
    y = data.observed - data.predicted if standardized is None else standardized
    y = np.where(y * data.censoring < 0, 0.0, y)  # a prediction beyond a limit has no error
    data.draw(ax, data.predicted, y, len(y), **marks)
    ax.axhline(0, color=LIGHT_GRAY, linewidth=1, zorder=0)
    xs = np.concatenate([np.asarray(points.get_offsets())[:, 0] for points in ax.collections])
    style.set_scale(ax, "x", style.needs_log_scale(xs))
    return ax


def coverage(rules: RuleList, ax: Axes | None = None) -> Axes:
    """Plot the training rows that each of `rules` decides; for classes, as right and wrong."""
    ax = prepare_axes(ax, "training rows", "rule")
    correct = np.array([rule.counts[rule.label] for rule in rules.rules])
    wrong = [rule.coverage for rule in rules.rules] - correct
    positions = _configure_rule_axis(ax, rules)
    ax.barh(positions, correct, color=BLUE, label="right")
    if not isinstance(rules, MeanRuleList):
        ax.barh(positions, wrong, left=correct, color=ORANGE, label="wrong")
        ax.legend(frameon=False)
    return ax


def draw_rule_means(rules: MeanRuleList, ax: Axes | None = None) -> Axes:
    """Plot each rule's mean and standard deviation, with the mean of all training rows."""
    ax = prepare_axes(ax, rules.target, "rule")
    means, deviations = np.transpose([(rule.mean, rule.deviation) for rule in rules.statistics])
    ax.errorbar(means, _configure_rule_axis(ax, rules), xerr=deviations, fmt="o", color=BLUE)
    ax.axvline(rules.overall_mean, color=ORANGE)
    return ax


def draw_rule_probabilities(rules: RuleList, ax: Axes | None = None) -> Axes:
    """Plot each rule's probability of the rarest class, with that class's base rate."""
    ax = prepare_axes(ax, f"probability of {rules.classes[rules.rarest]}", "rule")
    class_counts = np.sum([rule.counts for rule in rules.rules], axis=0)
    ax.barh(_configure_rule_axis(ax, rules), rules.probabilities[:, rules.rarest], color=BLUE)
    ax.axvline(class_counts[rules.rarest] / class_counts.sum(), color=ORANGE)
    return ax


def confusion(actual: Any, predicted: Any, ax: Axes | None = None) -> Axes:
    """Plot the confusion matrix of the `actual` and `predicted` class labels."""
    scores = compute_classification_scores(np.asarray(actual), np.asarray(predicted), None)
    matrix, labels = np.array(scores["confusion"]), [*map(format_label, scores["classes"])]
    ax = prepare_axes(ax, "predicted", "actual")
    edges, font_size = np.arange(len(labels) + 1) - 0.5, 10 if len(labels) < 9 else 6
    ax.pcolormesh(edges, edges, matrix, cmap="Blues", vmin=0)
    for y, x in np.argwhere(matrix):
        color = "white" if matrix[y, x] > 0.6 * matrix.max() else BLACK
        ax.text(x, y, matrix[y, x], ha="center", va="center", color=color, fontsize=font_size)
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right"} if len("".join(labels)) > 25 else {}
    ax.set_xticks(range(len(labels)), labels, parse_math=False, **rotation)
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    ax.set_ylim(edges[-1], edges[0])
    return ax


def convergence(history: Sequence[Any], ax: Axes | None = None) -> Axes:
    """Plot the best score against evaluations, from the `history` of a result or an estimator."""
    ax = prepare_axes(ax, "evaluations", "best so far")
    counts = np.array([progress.evaluations for progress in history], np.float64)
    best = np.array([progress.best for progress in history], np.float64)
    indices = np.geomspace(1, max(len(best), 1), MAX_POINT_COUNT).round().astype(int) - 1
    indices = np.unique(indices)[: len(best)]
    ax.plot(counts[indices], best[indices], color=BLUE, drawstyle="steps-post")
    finite = best[np.isfinite(best)]
    ax.set_yscale("log" if len(finite) and 0 < 100 * finite.min() < finite.max() else "linear")
    ax.set_xscale("log" if len(counts) and 0 < 200 * counts[0] < counts[-1] else "linear")
    return ax


def pareto(result: Any, objectives: tuple[int, int] = (0, 1), ax: Axes | None = None) -> Axes:
    """Plot the Pareto front of `result` in the two objectives with the indices `objectives`."""
    if np.ndim(result.fun) != 2:
        raise InputError("This result has one objective, and so no Pareto front.")
    names = [result.names[i] if result.names else f"objective {i + 1}" for i in objectives]
    ax = prepare_axes(ax, *names)
    points = result.fun[sample_indices(len(result.fun))][:, objectives]
    ax.scatter(points[:, 0], points[:, 1], 14, BLUE, linewidths=0)
    return ax


def landscape(
    function: Callable[[dict[str, Floats]], Any],
    axes_values: Mapping[str, Floats],
    best: Mapping[str, float],
    ax: Axes | None = None,
) -> Axes:
    """Plot `function` of one or two named columns on the grid `axes_values`, and mark `best`."""
    if len(names := list(axes_values)) not in (1, 2):
        raise InputError(f"axes_values must have one or two variables, but has {len(names)}.")
    grids = np.meshgrid(*axes_values.values())
    columns = {name: grid.ravel() for name, grid in zip(names, grids, strict=True)}
    values = np.ma.masked_invalid(np.reshape(function(columns), grids[0].shape))
    ax = prepare_axes(ax, names[0], names[1] if len(names) == 2 else "value")
    if len(names) == 1:
        ax.plot(grids[0], values, color=BLUE)
        best_y = np.ravel(function({names[0]: np.array([best[names[0]]])}))[0]
    else:
        best_y = best[names[1]]
        levels = np.unique(np.quantile(values.compressed().tolist() or [0], np.linspace(0, 1, 13)))
        if len(levels) > 1:
            colors = colormaps["Blues"](np.linspace(0.05, 0.95, len(levels) - 1))
            contours = ax.contourf(*grids, values, levels, colors=colors)
            ax.figure.colorbar(contours, ax=ax, label="value", format="%.3g")
    _mark_optimum(ax, best[names[0]], best_y)
    return ax


def evaluations(result: Any, ax: Axes | None = None) -> Axes:
    """Plot every candidate of a `result` with `keep_evaluations` and one or two named variables."""
    if not result.evaluations or not isinstance(result.x, dict) or len(result.x) > 2:
        raise InputError("This plot needs keep_evaluations=True, and one or two named variables.")
    (x_name, xs), *others, (_, scores), _ = result.evaluations.items()
    y_name, ys = others[0] if others else ("value", scores)
    ax = prepare_axes(ax, x_name, y_name)
    points = ax.scatter(xs, ys, 16, scores if others else BLUE, linewidths=0)
    if others:
        ax.figure.colorbar(points, ax=ax, label="value")
    _mark_optimum(ax, result.x[x_name], result.x[y_name] if others else result.fun)
    return ax


def _configure_rule_axis(ax: Axes, rules: RuleList) -> Any:
    """Number `rules` downward on the y axis, and return their positions."""
    ax.set_ylim(len(rules.rules) + 0.6, 0.4)
    ax.yaxis.set_major_locator(MaxNLocator(integer=True))
    return np.arange(1, len(rules.rules) + 1)


def _mark_optimum(ax: Axes, x: float, y: float) -> None:
    ax.plot(x, y, "o", color=ORANGE, markeredgecolor="white", markersize=9, clip_on=False)
