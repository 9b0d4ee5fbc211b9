"""The report's HTML for each kind of model and result."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from bharal.data.series import Series
from bharal.data.table import Floats, Table
from bharal.export import constant_tables
from bharal.export.codegen import describe_conversion
from bharal.expression.printer import quote_name
from bharal.expression.tree import Call, iter_nodes
from bharal.models.display import Markup, render_table
from bharal.models.dynamics.model import System
from bharal.models.dynamics.simulation import compile_rates
from bharal.models.formula.groups import ClassFormulas
from bharal.models.formula.model import Formula, Tie
from bharal.models.logic.model import Circuit
from bharal.models.rules.means import MeanRuleList
from bharal.models.rules.model import RuleList
from bharal.report import curves, diagrams, page, plots
from bharal.report.curves import MAX_CURVE_COUNT, MAX_POINT_COUNT, InputSlice, Observations
from bharal.report.diagrams import MAX_LEAF_COUNT, compute_schematic_size, compute_tree_size
from bharal.report.page import (
    render_answer,
    render_block,
    render_figure,
    render_heading,
    render_note,
    render_row,
)
from bharal.report.style import BLUE, LIGHT_GRAY, ORANGE, InputAxis, prepare_axes
from bharal.validation.dataset import ROW_COLUMN, get_censoring

_PARTITION_LABELS = {"train": "training", "cross_validated": "cross-validated", "test": "held-out"}
_MAX_SIDE_TABLE_LINE_COUNT = 13  # that fit beside the curve
_MAX_EFFECT_COUNT = 12
_MAX_PANEL_COUNT = 24
_COVERAGE_CAPTION = "The rows that each rule is the first to match."
_FRONT_EXPLANATION = (
    "The leave-one-out error is the RMSE with each row left out of the constants' fit in turn. "
    "The search saw those rows, so it may flatter a large formula. "
    "The score is a description length in nats, and lower is better: it counts the misfit, the "
    "form and the constants. A formula that is 3 behind is a twentieth as likely. "
    "Evidence is a share among all the formulas that the search found, listed here or not."
)
# Limits on what is drawn.
_MAX_TREE_COUNT, _MAX_GATE_COUNT, _MAX_RUN_COUNT, _MAX_STATE_COUNT = 16, 200, 8, 12
_MAX_RUN_POINT_COUNT = 600
_STREAMLINE_GRID_SIZE = 30  # points along each axis of the phase plane
_SMOOTH_TIME_COUNT = 400  # simulated times, for a smooth curve through a short run


def render_formula(
    model: Formula,
    summary: dict[str, Any],
    tables: Mapping[str, Table],
    notes: list[str],
    sizes: Mapping[str, Floats | None] | None = None,
    sigma: Mapping[str, Floats | None] | None = None,
    quantities: Sequence[Sequence[str]] = (),
) -> Iterator[str]:
    """Yield HTML for `model`, from its `--json` `summary` and `notes` on the validation method.

    `tables` has the rows, `sizes` their exposure or trials, and `sigma` their measurement errors,
    each under the key "train" or "test". `quantities` are the rows for `render_quantities`.
    """
    is_binomial = model.likelihood and model.likelihood.family == "binomial"
    partitions = {
        key: Observations.from_data(
            model,
            table.select(summary["features"]),
            table[model.target],
            curves.list_fallback_features(model),
            sigma=(sigma or {}).get(key),
            censoring=get_censoring(table, model.target),
            outlier_indices=_find_outlier_indices(model, table) if key == "train" else (),
            **{"trials" if is_binomial else "exposure": (sizes or {}).get(key)},
        )
        for key, table in tables.items()
    }
    input_slice = InputSlice.choose(training := partitions["train"])
    yield page.render_answer(constant_tables.render_equation(model))
    for condition in model.singularities:
        warning = f"Within the ranges of the data, it may not be finite where {condition}."
        yield page.render_paragraph(warning, "warning")
    yield render_quantities(quantities)
    yield from _render_curve_and_constants(training, input_slice)
    yield page.render_code(f"{quote_name(model.target)} = {model}")
    if model.tie is not None:
        categories = [x for x in model.schema.features if x.levels and x.name in model.tie.place]
        columns = curves.read_feature_values(model, tables["train"], categories)
        yield from _render_rivals(training._replace(columns=columns), model.tie, input_slice)
    yield from _render_fit(partitions, summary, notes)
    if input_slice.fixed or len(input_slice.groups) > _MAX_PANEL_COUNT:  # or the curve shows all
        yield from _render_effects(training, input_slice)
    yield from _render_front(model)
    leaf_count = sum(not isinstance(node, Call) for node in iter_nodes(model.expression))
    if 1 < leaf_count <= diagrams.MAX_LEAF_COUNT:
        yield render_heading("Its tree")
        yield render_figure(partial(plots.tree, model), size=diagrams.compute_tree_size(leaf_count))


def render_quantities(rows: Sequence[Sequence[str]], source: str = "") -> str:
    """Return a table of derived quantities: a definition, a value and limits in each of `rows`."""
    header = [f"derived quantity {source}".strip(), ">value", ">95% limits"]
    return render_row(render_table(header, rows)) if rows else ""


def _find_outlier_indices(model: Formula, table: Table) -> Any:
    """Return the outliers' indices in `table`, which may be a subset of the rows of its file."""
    rows = table.columns.get(ROW_COLUMN, np.arange(table.rows))
    return np.flatnonzero(np.isin(np.asarray(rows), model.outlier_indices))


def _render_curve_and_constants(data: Observations, input_slice: InputSlice) -> Iterator[str]:
    """Yield the curve, with the tables of constants beside it if they fit, or else below it."""
    model, curve = data.formula, _render_curve(data, input_slice)
    tables = constant_tables.render_tables(model)
    note = render_note(*constant_tables.list_notes(model))
    paragraphs = map(page.render_paragraph, _describe_units_and_noise(data))
    line_count = sum(len(table.rows) + 1 for table in constant_tables.build_tables(model))
    if line_count <= _MAX_SIDE_TABLE_LINE_COUNT:
        yield render_row(curve, render_block(*tables, note, *paragraphs))
    else:
        yield from (render_row(curve, render_block(*paragraphs)), render_row(*tables), note)


def _render_curve(data: Observations, input_slice: InputSlice) -> str:
    caption = " ".join(_describe_curve(data, input_slice))
    if (panel_count := min(len(input_slice.groups), _MAX_PANEL_COUNT)) <= MAX_CURVE_COUNT:
        return render_figure(partial(curves.draw_overlay, data, input_slice), caption, (6.1, 4.1))
    column_count, width = (4, 6.1) if panel_count <= 12 else (6, 9.5)
    row_count = math.ceil(panel_count / column_count)
    draw = partial(curves.draw_panels, data, input_slice)
    return render_figure(draw, caption, (width, 0.7 + 1.35 * row_count), (row_count, column_count))


def _describe_curve(data: Observations, input_slice: InputSlice) -> Iterator[str]:
    row_count, group_count = len(data.observed), len(input_slice.groups)
    subset = "some of " * (row_count > MAX_POINT_COUNT or group_count > _MAX_PANEL_COUNT)
    factors = " and ".join(factor.name for factor in input_slice.factors)
    yield f"The formula over {subset}the {row_count:,} rows{factors and ', by '}{factors}."
    if group_count > _MAX_PANEL_COUNT and len(input_slice.factors) > 1:
        yield f"Of {group_count:,} combinations, these {_MAX_PANEL_COUNT} have the most rows."
    elif group_count > _MAX_PANEL_COUNT:
        yield f"These are {_MAX_PANEL_COUNT} of its {group_count:,} levels, from low to high."
    has_noise = data.formula.likelihood and data.formula.likelihood.deviation
    if has_noise and input_slice.x_feature.levels:
        yield "Each bar is the 95% interval of a mean."
    elif curves.has_prediction_band(data) and not 1 < group_count <= MAX_CURVE_COUNT:
        yield "The darker band is the 95% interval of the curve, and the lighter that of a new row."
    elif has_noise:
        yield "A band is the 95% interval of its curve."
    if data.formula.singularities and not input_slice.x_feature.levels:
        yield "Near a pole, the curve leaves the plot."
    if (
        not (feature := input_slice.x_feature).levels
        and InputAxis.choose(data.columns[feature]).has_zero
    ):
        yield "The axis is logarithmic, with 0 shown apart."
    if data.is_outlier.any():
        yield "A cross is an outlier, which the fit left out."
    if data.censoring.any():
        yield "An arrow is a censored row: it starts at the limit, and points to the true value."
    if data.sigma is not None:
        yield "A row's bar is its given error, each way."
    if fixed := input_slice.fixed:
        values = (f"{x.name} = {curves.format_feature_value(x, fixed[x])}" for x in fixed)
        yield f"It is drawn at {', '.join(values)}, and each row is moved there with its residual."


def _describe_units_and_noise(data: Observations) -> Iterator[str]:
    estimates, noise = data.formula.estimates, data.formula.likelihood
    for feature in data.formula.features:
        if conversion := describe_conversion(data.formula.schema, feature):
            yield f"{feature.name} is {conversion}."
    if data.size_kind == "exposure":
        yield "The formula is a rate. Times the exposure, it gives the count."
    if noise:
        is_estimated_sd = noise.family == "normal" and noise.deviation and not noise.given
        yield f"Noise{' (standard deviation)' if is_estimated_sd else ''}: {noise}."
    if estimates and estimates.reduced_chi2 is not None:
        yield f"χ² per degree of freedom: {estimates.reduced_chi2:.3g}."


def _render_rivals(data: Observations, tie: Tie, input_slice: InputSlice) -> Iterator[str]:
    introduction, *_, advice = map(page.render_paragraph, tie.lines())
    equations = map(constant_tables.render_equation, tie.rivals)
    rows = [(f"rival {number}", Markup(equation)) for number, equation in enumerate(equations, 1)]
    feature, figure = input_slice.x_feature, ""
    if feature.levels is None and feature.name in tie.place:
        caption = "The upright line is where to measure."
        if levels := [f"{x.name} = {tie.place[x.name]}" for x in data.columns if x.levels]:
            caption += f" The curves and the rows are those of {', '.join(levels)}."
        if input_slice.fixed:
            caption += " Each row is moved to the other numeric inputs of that place."
        figure = render_figure(partial(curves.draw_rivals, data, tie, feature), caption, (4.6, 3.1))
    yield from (render_heading("Rival forms"), introduction)
    yield f'<div class="rivals">{render_table(["", ""], rows)}</div>'
    yield render_row(figure, render_block(advice))


def _render_fit(
    partitions: dict[str, Observations], summary: dict[str, Any], notes: list[str]
) -> Iterator[str]:
    def draw_partitions(draw: Any, ax: Axes) -> None:
        for (key, data), color in zip(partitions.items(), (BLUE, ORANGE), strict=False):
            draw(data, ax, color=color, label=_PARTITION_LABELS[key])
        if len(partitions) > 1:
            ax.legend(frameon=False)

    def format_scores(scores: dict[str, float]) -> tuple[str, ...]:
        return f"{scores['r2']:.4f}", _format_error(scores["rmse"]), _format_error(scores["mae"])

    rows = []
    for key, label in _PARTITION_LABELS.items():
        if scores := summary.get(key):
            rows.append((f"{scores['rows']:,} {label} rows", "formula", *format_scores(scores)))
            if linear := summary["linear"].get(key):
                rows.append(("", "linear model", *format_scores(linear)))
    yield render_heading("How well it fits")
    table = render_table(["", "", ">R²", ">RMSE", ">MAE"], rows)
    yield render_row(table, render_block(*map(render_note, notes)))
    draw_predictions = partial(draw_partitions, plots.draw_predictions)
    draw_residuals = partial(draw_partitions, partial(plots.draw_residuals, standardize=True))
    yield render_row(
        render_figure(draw_predictions, "A perfect prediction lies on the line."),
        render_figure(draw_residuals, "A pattern here is something that the formula misses."),
    )


def _render_effects(data: Observations, input_slice: InputSlice) -> Iterator[str]:
    features = curves.rank_by_importance(data)
    by = input_slice if 1 < len(input_slice.groups) <= MAX_CURVE_COUNT else None
    yield render_heading("The effect of each input")
    yield render_note(
        "The line is the mean prediction as one input varies, the strongest first. Each row stands "
        "at its residual from that line, so it should follow it.",
        *["Each level has its own line, in the color of its curve above."] * bool(by),
        *[f"These are {_MAX_EFFECT_COUNT} of {len(features)}."]
        * (len(features) > _MAX_EFFECT_COUNT),
    )
    size = (4.7, 3.1) if len(features) in (2, 4) else (3.1, 2.6)
    draws = [
        partial(curves.draw_partial_residuals, data, feature, by=None if feature.levels else by)
        for feature in features
    ]
    yield render_row(*(render_figure(draw, size=size) for draw in draws[:_MAX_EFFECT_COUNT]))


def _render_front(model: Formula) -> Iterator[str]:
    header = ">size", ">RMSE", ">leave-one-out", ">score", ">behind", ">evidence", "formula"
    all_columns = zip(header, *map(_format_front_row, model.front), strict=True)
    headings, *rows = zip(*(column for column in all_columns if any(column[1:])), strict=True)
    chosen_index = next(index for index, member in enumerate(model.front) if member is model)
    yield render_heading("The best formula of each size")
    yield render_table([*headings], rows, chosen_index)
    draws = [partial(plots.front, model)]
    if model.behind is not None:
        yield render_note(_FRONT_EXPLANATION)
        draws.append(partial(plots.draw_score_differences, model))
    if len(model.front) > 1:
        yield render_row(*(render_figure(draw, size=(4.7, 2.8)) for draw in draws))


def _format_front_row(formula: Formula) -> list[str]:
    errors = map(_format_error, (formula.rmse, formula.loo_error))
    scores = ("" if nats is None else f"{nats:,.1f}" for nats in (formula.score, formula.behind))
    evidence = formula.evidence
    percentage = "" if evidence is None else f"{evidence:.0%}" if evidence >= 0.01 else "< 1%"
    percentage = "> 99%" if percentage == "100%" else percentage
    prefix = "" if formula.origin == "search" else f"{formula.origin}: "
    return [str(formula.size), *errors, *scores, percentage, f"{prefix}{formula}"]


def _format_error(error: float | None) -> str:
    return "" if error is None else f"{float(f'{error:.4g}'):.6g}"


class _Trajectory(NamedTuple):
    """One run's measured and simulated values. Each array has the time first, then the states."""

    partition: str
    measured: Floats
    simulated: Floats


def render_classifier(
    model: RuleList | ClassFormulas,
    summary: dict[str, Any],
    score_table: list[list[str]],
    labels: tuple[Any, Any],
    notes: list[str],
) -> Iterator[str]:
    """Yield HTML for `model`. `labels` are the actual and predicted classes of the scored rows."""
    yield from _render_model_and_scores(model, score_table, notes)
    yield render_heading("Where it is right and wrong")
    inches = min(3.4 + 0.2 * len(model.classes), 8)
    caption = f"The confusion table of the {score_table[-1][0]}."
    figures = [render_figure(partial(plots.confusion, *labels), caption, (1.2 * inches, inches))]
    if isinstance(model, RuleList):
        figures.append(render_figure(partial(plots.coverage, model), _COVERAGE_CAPTION))
        caption = "The line is the share of all rows."
        figures.append(render_figure(partial(plots.draw_rule_probabilities, model), caption))
    yield render_row(*figures)
    rows = []
    for label, scores in (summary["test"] or summary["train"])["classes"].items():
        rates = scores["precision"], scores["recall"]
        rows.append((label, *("" if np.isnan(rate) else f"{rate:.1%}" for rate in rates)))
    yield render_table(["class", ">precision", ">recall"], rows)


def render_mean_rules(
    model: MeanRuleList, score_table: list[list[str]], notes: list[str]
) -> Iterator[str]:
    """Yield HTML for `model`, its scores, and each rule's mean and coverage."""
    yield from _render_model_and_scores(model, score_table, notes)
    yield render_heading("What each rule gives")
    caption = "Each rule's mean and standard deviation. The line is the mean of all rows."
    yield render_row(
        render_figure(partial(plots.draw_rule_means, model), caption),
        render_figure(partial(plots.coverage, model), _COVERAGE_CAPTION),
    )


def _render_model_and_scores(
    model: RuleList | ClassFormulas, score_table: list[list[str]], notes: list[str]
) -> Iterator[str]:
    header, *score_rows = score_table
    yield render_answer(model._repr_html_())
    footer_start = len(model.rules) if isinstance(model, RuleList) else -1
    yield render_note(*model.lines()[footer_start:])
    yield render_table(["", *(f">{heading}" for heading in header[1:])], score_rows)
    yield render_note(*notes)


def render_circuit(model: Circuit, row_count: int) -> Iterator[str]:
    """Yield HTML for the equations of `model`, and for any diagrams that are small enough."""
    yield render_answer(*map(page.render_code, model.lines()))
    gate_size = f"{model.gate_count:,} gates, {model.depth:,} deep"
    size = gate_size if model.steps else f"{model.size:,} literals"
    yield render_note(f"{size}, {'' if model.exact else 'NOT '}exact on {row_count:,} rows.")
    if model.steps and model.gate_count > _MAX_GATE_COUNT:
        yield render_note(f"A circuit of up to {_MAX_GATE_COUNT} gates is drawn.")
    elif model.steps:
        draw = partial(plots.circuit, model, None)
        yield render_figure(draw, "A ring inverts.", compute_schematic_size(model))
    else:
        sizes = model.sizes
        indices = [i for i, size in enumerate(sizes) if size <= MAX_LEAF_COUNT][:_MAX_TREE_COUNT]
        for index in indices:
            yield render_heading(model.outputs[index])
            draw = partial(plots.circuit, model, index)
            yield render_figure(draw, size=compute_tree_size(sizes[index]))
        if len(indices) < len(model.outputs):
            limits = f"Up to {_MAX_TREE_COUNT} outputs are drawn, of up to {MAX_LEAF_COUNT}"
            yield render_note(f"{limits} literals.")


def render_optimum(result: Any, draw_landscape: Any) -> Iterator[str]:
    """Yield HTML for `result`. `draw_landscape`, if not None, plots the objective on an axes."""
    yield render_answer(result._repr_html_())
    caption = "The best value of the first objective." if np.ndim(result.fun) else ""
    figures = [(partial(plots.convergence, result.history), caption)]
    if np.ndim(result.fun) == 2:
        pairs = [*combinations(range(result.fun.shape[1]), 2)][:6]
        figures[:0] = [(partial(plots.pareto, result, pair), "The Pareto front.") for pair in pairs]
    elif draw_landscape:
        figures.append((draw_landscape, "The dot is the best point."))
    yield render_row(*(render_figure(*figure) for figure in figures))


def render_system(
    system: System,
    partitions: Mapping[str, Series],
    score_table: Sequence[Sequence[str]],
    constants: Mapping[str, str],
    notes: Sequence[str],
) -> Iterator[str]:
    """Yield HTML for `system`, with its simulations of the training and held-out `partitions`."""
    yield render_answer(system.typeset())
    yield from map(page.render_code, system.lines())
    yield from (page.render_paragraph(diagnostic, "warning") for diagnostic in system.doubts)
    header, *score_rows = score_table
    tables = [render_table([*header[:2], *(f">{heading}" for heading in header[2:])], score_rows)]
    tables += [render_table(["constant", ">value"], constants.items())] if constants else []
    yield render_row(*tables)
    yield render_note(*notes)
    runs = [run for name in partitions for run in _simulate_runs(system, partitions[name], name)]
    yield render_heading("The runs and their simulations")
    origin = (
        "a start that its run's first rows give" if system.hidden else "its run's first row alone"
    )
    yield render_note(f"Dots are measured. Each line is simulated from {origin}.")
    columns = range(1, min(len(system.states), _MAX_STATE_COUNT) + 1)
    yield render_row(*(render_figure(partial(_draw_runs, system, runs, 0, y)) for y in columns))
    if len(system.states) == 2:
        yield render_heading("The phase plane")
        yield render_figure(partial(_draw_phase_plane, system, runs), size=(6.2, 5.0))


def _simulate_runs(system: System, series: Series, partition: str) -> Iterator[_Trajectory]:
    runs = [run for run in series.iterate_runs() if run.stop - run.start > system.lags + 1]
    for run in runs[:_MAX_RUN_COUNT]:
        rows = series.trim_to_complete_start(np.arange(run.start, run.stop), system.lags)
        segment = series.select_runs([rows[: 20 * _MAX_RUN_POINT_COUNT]])
        times, states = segment.times, system.follow(segment, bridge=True)
        unmeasured = np.full((len(times), len(system.hidden)), np.nan)
        measured = np.c_[times, segment.values, unmeasured][
            :: len(times) // _MAX_RUN_POINT_COUNT + 1
        ]
        if not (system.discrete or system.inputs) and len(times) < _SMOOTH_TIME_COUNT:
            times = np.linspace(times[0], times[-1], _SMOOTH_TIME_COUNT)
            start, label = dict(zip(system.states, states[0], strict=True)), segment.labels[0]
            start |= {name: x[label] for name, x in system.run_constants.items() if label in x}
            states = system.simulate(start, times)
        stride = len(times) // (4 * _MAX_RUN_POINT_COUNT) + 1
        yield _Trajectory(partition, measured, np.c_[times, states][::stride])


def _draw_runs(system: System, runs: list[_Trajectory], x: int, y: int, ax: Axes) -> None:
    """Plot column `y` against column `x`. A measured state's limits ignore its simulation."""
    names = system.time, *system.states
    prepare_axes(ax, names[x], names[y])
    labels = {run.partition: run.partition for run in runs}  # each is used once, for the legend
    colors = dict(zip(labels, (BLUE, ORANGE), strict=False))
    for partition, points, _ in runs:
        ax.plot(points[:, x], points[:, y], ".", color=colors[partition], alpha=0.45, markersize=4)
    if names[y] not in system.hidden:
        ax.set(xlim=ax.get_xlim(), ylim=ax.get_ylim())
    for partition, _, line in runs:
        label = labels.pop(partition, None)
        ax.plot(line[:, x], line[:, y], color=colors[partition], linewidth=1.2, label=label)
    if len(colors) > 1:
        ax.legend(frameon=False)


def _draw_phase_plane(system: System, runs: list[_Trajectory], ax: Axes) -> None:
    _draw_runs(system, runs, 1, 2, ax)
    if system.discrete or system.inputs or system.run_constants:
        return
    xs, ys = (np.linspace(*ends, _STREAMLINE_GRID_SIZE) for ends in (ax.get_xlim(), ax.get_ylim()))
    compute_rates = compile_rates([rate.expression for rate in system.rates.values()])
    with np.errstate(all="ignore"):
        field = np.ma.masked_invalid([[compute_rates([x, y]) for x in xs] for y in ys])
        ax.streamplot(xs, ys, field[..., 0], field[..., 1], 0.8, 0.6, LIGHT_GRAY, zorder=0)
