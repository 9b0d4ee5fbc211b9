"""The plotted curve, interval and points agree with the formula and the data."""

from dataclasses import replace
from html import escape
from pathlib import Path

import hostile
import numpy as np
import pytest
from matplotlib.collections import LineCollection, PathCollection, PolyCollection
from matplotlib.figure import Figure

import bharal
from bharal import Formula, InputError
from bharal.data.conversion import as_table
from bharal.data.schema import Schema
from bharal.export import constant_tables
from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.expression.tree import Parameter, Variable, call
from bharal.models.formula.estimates import Constant, Estimates
from bharal.models.formula.model import Tie
from bharal.models.formula.noise import NoiseModel
from bharal.models.metrics import compute_regression_scores
from bharal.report import curves
from bharal.report.contents import render_formula
from bharal.report.curves import Observations

CONSTANT_NOISE = NoiseModel("normal", 0.1, np.inf, 1.0, 50.0)
PROPORTIONAL_NOISE = CONSTANT_NOISE._replace(crossover=1e-9)
RNG = np.random.default_rng(0)
X = {
    "x": RNG.uniform(1, 2, 60),
    "dose": np.geomspace(0.01, 100, 60),
    "kind": np.array(["$x^$\\", "_b", "</script>"] * 20, object),
    "site": np.array([f"s{i % 12 + 1}" for i in range(60)], object),
}
x, dose = Variable(0), Variable(1)
BY_KIND = Parameter("c1", 2.0, 2, (1.0, 2.0, 3.0))
BY_SITE = Parameter("c2", 2.0, 3, tuple(np.arange(1.0, 13).tolist()))


def make_formula(expression, noise=CONSTANT_NOISE, table=X, correlation=0.0):
    """Return a formula for `expression` whose constants all have a standard error of 0.02."""
    schema = table if isinstance(table, Schema) else Schema.from_table(as_table(table))
    values = {}
    for parameter in trees.list_parameters(expression):
        levels = () if parameter.by is None else schema.features[parameter.by].levels
        names = [f"{parameter.name}[{level}]" for level in levels] or [parameter.name]
        values |= dict(zip(names, parameter.levels or [parameter.value], strict=True))
    anchors = np.arange(min(len(values), 100))
    covariance = 0.02**2 * (correlation + (1 - correlation) * np.eye(len(values), len(anchors)))
    constants = tuple(Constant(name, value, 0.02) for name, value in values.items())
    estimates = Estimates(constants, covariance, anchors, values)
    return Formula(expression, schema, "y", 0.1, estimates=estimates, likelihood=noise)


def make_axes():
    return Figure().subplots()


def get_collections(ax, kind):
    return [collection for collection in ax.collections if isinstance(collection, kind)]


def get_points(ax):
    return np.concatenate(
        [collection.get_offsets().data for collection in get_collections(ax, PathCollection)]
    ).T


def render_report(formula, table, y, **options):
    rows = as_table(table | {formula.target: y})
    scores = {"train": compute_regression_scores(y, formula.predict(table))}
    summary = {"features": list(table), "linear": scores} | scores
    return "".join(
        render_formula(formula, summary, {"train": rows}, ["How it was got."], **options)
    )


def test_each_level_has_curve_interval_and_points():
    formula = make_formula(call(Op.MUL, BY_KIND, x))
    y = formula.predict(X) + RNG.normal(0, 0.1, 60)
    ax = bharal.plots.curve(formula, X, y, ax=make_axes(), level=0.9)
    levels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert sorted(levels) == sorted({*X["kind"]})
    for level, line, band in zip(
        levels, ax.lines, get_collections(ax, PolyCollection), strict=True
    ):
        inputs = {"x": line.get_xdata(), "kind": [level] * len(line.get_xdata())}
        assert line.get_ydata() == pytest.approx(formula.predict(inputs))
        edges = np.unique(band.get_paths()[0].vertices[:, 1])
        assert edges == pytest.approx(np.unique(formula.predict_interval(inputs, 0.9, "mean")))
    assert sorted(get_points(ax)[1]) == pytest.approx(sorted(y))
    assert (ax.get_xscale(), ax.get_yscale()) == ("linear", "linear")


def test_partial_residuals_keep_relative_error_on_log_axes():
    formula = make_formula(
        call(Op.MUL, Parameter("c1", 3.0), call(Op.MUL, dose, x)), PROPORTIONAL_NOISE
    )
    ax = bharal.plots.curve(formula, X, 1.2 * formula.predict(X), ax=make_axes())
    assert (ax.get_xlabel(), ax.get_xscale(), ax.get_yscale()) == ("dose", "log", "log")
    doses, y_values = get_points(ax)
    assert y_values == pytest.approx(1.2 * 3 * doses * np.median(X["x"]), rel=0.005)


def test_effect_plot_shows_partial_residuals():
    formula, residuals = make_formula(call(Op.ADD, x, dose)), RNG.normal(0, 0.1, 60)
    ax = bharal.plots.effect(formula, X, "x", make_axes(), y=formula.predict(X) + residuals)
    inputs, y_values = get_points(ax)
    expected = X["x"] + X["dose"].mean() + residuals
    assert y_values[inputs.argsort()] == pytest.approx(expected[X["x"].argsort()])


def test_levels_are_plotted_in_natural_order():
    formula = make_formula(BY_SITE)
    y = formula.predict(X)
    for ax in (
        bharal.plots.curve(formula, X, y, ax=make_axes()),
        bharal.plots.effect(formula, X, "site", make_axes(), y=y),
    ):
        names = np.array([label.get_text() for label in ax.get_xticklabels()], object)
        assert names.tolist() == [f"s{i}" for i in range(1, 13)]
        inputs, y_values = get_points(ax)
        assert y_values == pytest.approx(
            formula.predict({"site": names[inputs.round().astype(int)]})
        )
    assert bharal.plots.effect(formula, X, "site", make_axes()).lines[
        -1
    ].get_ydata() == pytest.approx(formula.predict({"site": names}))


def test_counts_are_plotted_as_rates():
    formula = make_formula(
        call(Op.MUL, Parameter("c1", 3.0), x), NoiseModel("poisson", 1.0, np.inf, 1, 50)
    )
    exposure = RNG.integers(5, 50, 60)
    y = RNG.poisson(formula.predict(X) * exposure)
    ax = bharal.plots.curve(formula, X, y, ax=make_axes(), exposure=exposure)
    assert sorted(get_points(ax)[1]) == pytest.approx(sorted(y / exposure))
    assert len(get_collections(ax, PolyCollection)) == 1  # no prediction band for unequal exposures
    ax = bharal.plots.curve(formula, X, y, ax=make_axes(), exposure=20)
    outer = get_collections(ax, PolyCollection)[1].get_paths()[0].vertices[:, 1]
    assert outer.max() == formula.predict_interval({"x": [X["x"].max()]}, exposure=20)[1] / 20
    assert "is a rate" in render_report(formula, X, y * 1.0, sizes={"train": exposure})


def test_sigma_gives_error_bars_and_scales_residuals():
    formula, sigma = make_formula(x, CONSTANT_NOISE._replace(given=True)), RNG.uniform(0.1, 0.5, 60)
    y = formula.predict(X) + 2 * sigma
    (bars,) = get_collections(
        bharal.plots.curve(formula, X, y, ax=make_axes(), sigma=sigma), LineCollection
    )
    assert sorted(np.ptp(segment[:, 1]) for segment in bars.get_segments()) == pytest.approx(
        sorted(2 * sigma)
    )
    assert Observations.from_data(
        formula, X, y, sigma=sigma
    ).standardize_residuals() == pytest.approx(2)


def test_each_combination_of_levels_has_only_its_own_rows():
    site = BY_SITE._replace(levels=tuple(10.0 * np.arange(12)))
    formula = make_formula(call(Op.ADD, site, call(Op.MUL, BY_KIND, x)))
    data = Observations.from_data(formula, X, y := formula.predict(X) + 0.01)
    panels = Figure().subplots(3, 4, sharex=True, sharey=True)
    curves.draw_panels(data, curves.InputSlice.choose(data), panels)
    for ax in panels.flat:
        rows = X["site"] == ax.get_title().partition(",")[0]
        assert sorted(get_points(ax)[1]) == pytest.approx(sorted(y[rows]))


def test_rivals_are_drawn_over_the_rows_of_one_level():
    formula = make_formula(call(Op.MUL, BY_KIND, x))
    tie = Tie((make_formula(x),), {"x": 1.5, "kind": "_b"}, (3.0, 1.5), False, 5.0)
    data = Observations.from_data(formula, X, y := formula.predict(X) + 0.01)
    curves.draw_rivals(data, tie, formula.schema.features[0], ax := make_axes())
    assert sorted(get_points(ax)[1]) == pytest.approx(sorted(y[X["kind"] == "_b"]))


@pytest.mark.parametrize(
    ("doses", "scale"),
    [
        ([0, 0.01, 0.1, 1, 10], "symlog"),
        ([0, 1, 2, 4, 8, 16], "symlog"),
        ([1, 2, 4, 8, 16], "log"),
        (range(201), "linear"),
        ([-1, 0.01, 0.1, 1, 10], "linear"),
    ],
)
def test_doses_have_a_log_axis_with_zero_apart(doses, scale):
    table = {"dose": np.array(doses, float)}
    formula = make_formula(call(Op.ADD, Parameter("c1", 1.0), x), table=table)
    ax = bharal.plots.curve(formula, table, formula.predict(table), ax=make_axes())
    assert ax.get_xscale() == scale
    assert sorted(get_points(ax)[0]) == [*doses]
    assert np.isnan(ax.lines[0].get_xdata()).any() == (scale == "symlog")  # the break in the curve


def test_outliers_and_censored_rows_are_marked_even_in_a_sample():
    table = {"x": np.linspace(1, 2, 5000)}
    formula, y = make_formula(x, table=table), table["x"].copy()
    y[7] = 9
    options = {"outlier_indices": [7], "censoring": -1 * (table["x"] > 1.9)}
    ax = bharal.plots.curve(formula, table, y, ax=make_axes(), **options)
    plain, crosses, arrows = get_collections(ax, PathCollection)
    assert crosses.get_offsets().tolist() == [[table["x"][7], 9]]
    assert plain.get_offsets().max() <= 1.9 < arrows.get_offsets().min()
    assert arrows.get_paths()[0].vertices[:, 1].max() == pytest.approx(0, abs=1e-9)  # downward


def test_bands_lie_within_the_axes():
    formula = make_formula(call(Op.MUL, Parameter("c1", 0.01), x))
    ax = bharal.plots.curve(formula, X, formula.predict(X), ax=make_axes())
    (low, high), limits = formula.predict_interval(X), ax.get_ylim()
    assert limits[0] < low.min() < high.max() < limits[1]


def test_target_of_wrong_length_is_rejected():
    with pytest.raises(InputError, match="60 rows"):
        bharal.plots.curve(make_formula(x), X, [1, 2], ax=make_axes())


@pytest.mark.parametrize(
    ("expression", "noise", "expected_text"),
    [
        (Parameter("c1", 2.0), CONSTANT_NOISE, "2.000 ± 0.020"),
        (call(Op.MUL, BY_KIND, BY_SITE), CONSTANT_NOISE, "95% interval of a mean"),
        (call(Op.MUL, BY_KIND, call(Op.MUL, BY_SITE, x)), PROPORTIONAL_NOISE, "10% of the value"),
        (
            call(Op.DIV, Parameter("c1", 0.9), x),
            NoiseModel("binomial", 1.0, np.inf, 0.1, 50),
            "proportions",
        ),
        (
            call(Op.MUL, Parameter("c1", 2.0), x),
            CONSTANT_NOISE._replace(deviation=0.0),
            "the fit is exact",
        ),
    ],
)
def test_page_starts_with_curve(expression, noise, expected_text):
    formula = make_formula(expression, noise)
    page = render_report(formula, X, formula.predict(X))
    assert (
        page.index("The formula over") < page.index("How well it fits") < page.index("How it was")
    )
    assert expected_text in page
    assert "</script>" not in page


def test_rivals_are_listed_and_plotted_to_discriminating_point():
    chosen = make_formula(call(Op.MUL, Parameter("c1", 1.0), x))
    rival = make_formula(call(Op.MUL, Parameter("c1", 1.25), call(Op.SQRT, x)))
    formula = replace(chosen, rivals=(chosen, replace(rival, behind=0.5)))
    page = render_report(formula, X, formula.predict(X))
    assert constant_tables.render_equation(rival) in page
    assert escape(formula.tie.lines()[-1]) in page
    assert "where to measure" in page


def test_singularity_is_reported_and_does_not_set_y_limits():
    formula = make_formula(call(Op.DIV, Parameter("c1", 1.0), call(Op.SUB, x, 1.5)))
    table = {"x": X["x"][np.abs(X["x"] - 1.5) > 0.1]}
    formula, y = replace(formula, singularities=("x - 1.5 is 0",)), formula.predict(table)
    assert "not be finite where x - 1.5 is 0" in render_report(formula, table, y)
    assert np.ptp(bharal.plots.curve(formula, table, y, ax=make_axes()).get_ylim()) < 1.5 * np.ptp(
        y
    )


def test_many_levels_are_subsampled_in_plot_and_all_listed():
    many, table = hostile.create_many_level_formula(level_count=150)
    formula = make_formula(many.form.args[0], table=many.schema)
    page = render_report(formula, table, formula.predict(table))
    assert "from low to high" in page
    assert all(f">{escape(level)}</td>" in page for level in many.schema.features[1].levels)


@pytest.mark.parametrize("name", ["formula-v1", "formula-estimates-v1"])
def test_version1_model_has_curve_without_interval(name):
    formula = bharal.load(Path(__file__).parents[1] / "fixtures" / f"{name}.json")
    table = {
        feature.name: RNG.choice(np.array(feature.levels, object), 30)
        if feature.levels
        else RNG.uniform(feature.low, feature.high, 30)
        for feature in formula.schema.features
    }
    page = render_report(formula, table, formula.predict(table))
    assert "The formula over the 30 rows" in page
    assert not any(word in page for word in ("95%", "evidence", "Noise"))
    assert ("±" in page) == bool(formula.estimates and formula.estimates.constants)


def test_latex_lists_constants_with_standard_errors():
    formula = make_formula(call(Op.DIV, BY_KIND, call(Op.ADD, Parameter("K", 0.5812), x)))
    assert formula.export("latex").splitlines() == [
        r"\begin{gathered}",
        r"y = \frac{c_{1}[\text{kind}]}{K + x} \\[1ex]",
        r"\begin{array}{l}",
        r"K = 0.581 \pm 0.020",
        r"\end{array} \\[1ex]",
        r"\begin{array}{lr}",
        r"\text{kind} & c_{1} \\ \hline",
        r"\text{\$x\textasciicircum{}\$\textbackslash{}} & 1.000 \pm 0.020 \\",
        r"\text{\textless{}/script\textgreater{}} & 2.000 \pm 0.020 \\",
        r"\text{\_b} & 3.000 \pm 0.020",
        r"\end{array}",
        r"\end{gathered}",
    ]


def test_exact_fit_keeps_numbers_inline():
    formula = make_formula(
        call(Op.ADD, x, Parameter("c1", -2.5)), CONSTANT_NOISE._replace(deviation=0.0)
    )
    assert formula.export("latex") == "y = x - 2.5\n"


@pytest.mark.parametrize(("correlation", "in_full"), [(0.0, False), (0.9999999, True)])
def test_correlated_constants_are_printed_in_full_precision(correlation, in_full):
    expression = call(Op.SUB, Parameter("a", 1.23449), call(Op.MUL, Parameter("b", 1.11151), x))
    formula = make_formula(expression, correlation=correlation)
    for text in (formula.export("latex"), formula._repr_html_()):
        assert "1.234" in text
        assert ("1.23449" in text) == in_full
    assert ("closely correlated" in text) == in_full


def test_sum_constrained_levels_need_no_extra_digits():
    formula = make_formula(BY_KIND._replace(levels=(1.00049, 2.00049, 2.99902)), correlation=-0.5)
    assert not any(word in formula._repr_html_() for word in ("in full", "correlated"))


def test_long_formula_has_line_breaks_inside_parentheses():
    total = x
    for power in range(2, 12):
        total = call(Op.ADD, total, call(Op.POW, x, float(power)))
    assert constant_tables.render_equation(make_formula(call(Op.EXP, total))).count("<wbr>") == 10
