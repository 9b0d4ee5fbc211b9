"""Formulas: finding them, with and without what the user knows, and using them."""

import numpy as np
import polars as pl

import bharal
from cases.inputs import (
    COLUMNS,
    ROWS,
    WORK_DIRECTORY,
    make_command_call,
    make_table,
    register_case,
    write_csv_table,
    write_table,
)

LEVELS, TARGETS = (3, 100, 1000), (1, 2, 20)
EVALUATIONS = 200_000  # a tenth of the default, so that what a feature adds stands out
TEMPLATE = "top[site]*dose/(half + dose)"


def make_regression_calls(row_count, column_count):
    from formulas import fit_operon

    (X, y), (X_test, y_test) = (
        make_table(row_count, column_count),
        make_table(2000, column_count, 1),
    )
    return (
        lambda: bharal.SymbolicRegressor().fit(X, y).predict,
        lambda: fit_operon(X[:10_000], y[:10_000], 5)[0],
        lambda predict: np.mean((predict(X_test) - y_test) ** 2),
    )


def fit_small_formula(column_count):
    return (
        bharal.SymbolicRegressor(max_evaluations=20_000)
        .fit(*make_table(500, column_count))
        .formula_
    )


def make_regressor(**settings):
    return bharal.SymbolicRegressor(max_evaluations=EVALUATIONS, **settings)


def make_dose_table(row_count, level_count):
    """A response that saturates, at a height of each site's own."""
    rng = np.random.default_rng(0)
    site, dose = rng.permutation(row_count) % level_count, rng.uniform(0.1, 9, row_count)
    X = pl.DataFrame({"dose": dose, "age": rng.uniform(1, 4, row_count), "site": site})
    y = (
        rng.lognormal(2, 0.4, level_count)[site]
        * dose
        / (1.7 + dose)
        * rng.lognormal(0, 0.05, row_count)
    )
    return X.with_columns(site="site " + pl.col("site").cast(str)), y


def make_fit_call(X, y, **settings):
    return (lambda: make_regressor(**settings).fit(X, y),)


def make_constrained_fit(row_count, column_count):
    X, y = make_table(row_count, column_count)
    through = [({"x0": 2.5}, 0)]
    return make_fit_call(X, y, monotonic={"x0": 1}, bounds=(-3, 3), through=through)


def with_units(row_count, column_count):
    """A speed from a length and a time, among columns of other kinds."""
    rng = np.random.default_rng(0)
    X = rng.uniform(1, 4, (row_count, column_count))
    y = X[:, 0] / X[:, 1] * rng.lognormal(0, 0.05, row_count)
    units = np.resize(["m", "s", "kg", "m/s**2", "N", "K", "Pa"], column_count).tolist()
    return make_fit_call(X, y, units=units, target_unit="m/s")


@register_case(ROWS)
def prepare_regressor_rows(n):
    return make_regression_calls(n, 6)


@register_case(COLUMNS)
def prepare_regressor_columns(n):
    return make_regression_calls(500, n)


@register_case(ROWS)
def prepare_classifier_rows(n):
    X, y = make_table(n, 6)
    return (lambda: bharal.SymbolicClassifier().fit(X, y > 0.5),)


@register_case(LEVELS)
def prepare_regressor_levels(n):
    return make_fit_call(*make_dose_table(10 * n, n))


@register_case(ROWS)
def prepare_regressor_rows_of_levels(n):
    return make_fit_call(*make_dose_table(n, min(n // 5, 300)))


@register_case(TARGETS)
def prepare_regressor_targets(n):
    X, y = make_table(1000, 6)
    return make_fit_call(X, np.transpose([y * X[:, i % 6] + i for i in range(n)]))


@register_case(ROWS)
def prepare_requirements_rows(n):
    return make_constrained_fit(n, 6)


@register_case(COLUMNS)
def prepare_requirements_columns(n):
    return make_constrained_fit(500, n)


@register_case(ROWS)
def prepare_template_rows(n):
    return make_fit_call(*make_dose_table(n, 4), template=TEMPLATE)


@register_case(LEVELS)
def prepare_template_levels(n):
    return make_fit_call(*make_dose_table(10 * n, n), template=TEMPLATE)


@register_case(ROWS)
def prepare_units_rows(n):
    return with_units(n, 6)


@register_case(COLUMNS)
def prepare_units_columns(n):
    return with_units(500, n)


@register_case(ROWS)
def prepare_predict_rows(n):
    formula, X = fit_small_formula(6), make_table(n, 6)[0]
    return (lambda: formula.predict(X),)


@register_case(ROWS)
def prepare_predict_interval_rows(n):
    formula, X = fit_small_formula(6), make_table(n, 6)[0]
    return (lambda: formula.predict_interval(X),)


@register_case(LEVELS)
def prepare_predict_interval_levels(n):
    model, X = make_regressor().fit(*make_dose_table(10 * n, n)), make_dose_table(100 * n, n)[0]
    return (lambda: model.predict_interval(X),)


def make_export_call(formula):
    def run():
        formula.save(WORK_DIRECTORY / "model.json")
        loaded = bharal.load(WORK_DIRECTORY / "model.json")
        return [*map(loaded.export, ("python", "c", "latex", "excel", "sql", "matlab", "r"))]

    return (run,)


@register_case(COLUMNS)
def prepare_save_load_and_export_columns(n):
    return make_export_call(fit_small_formula(n))


@register_case(LEVELS)
def prepare_save_load_and_export_levels(n):
    return make_export_call(make_regressor().fit(*make_dose_table(10 * n, n)).formula_)


@register_case(ROWS)
def prepare_formula_command_with_report_rows(n):
    return make_command_call(
        "formula", write_csv_table(n, 12), "--jobs=1", "--report", WORK_DIRECTORY / "page.html"
    )


@register_case(COLUMNS)
def prepare_formula_command_columns(n):
    return make_command_call("formula", write_csv_table(500, n), "--jobs=1")


@register_case(LEVELS)
def prepare_formula_command_with_report_levels(n):
    X, y = make_dose_table(10 * n, n)
    options = "--jobs=1", f"--evaluations={EVALUATIONS}", "--report", WORK_DIRECTORY / "page.html"
    return make_command_call("formula", write_table(X.with_columns(y=y)), *options)


@register_case(ROWS)
def prepare_predict_command_rows(n):
    fit_small_formula(12).save(WORK_DIRECTORY / "model.json")
    return make_command_call("predict", WORK_DIRECTORY / "model.json", write_csv_table(n, 12))


@register_case(ROWS)
def prepare_predict_command_with_interval_rows(n):
    fit_small_formula(12).save(WORK_DIRECTORY / "model.json")
    return make_command_call(
        "predict", WORK_DIRECTORY / "model.json", write_csv_table(n, 12), "--interval=0.95"
    )
