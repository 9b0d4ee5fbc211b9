"""Column roles, through `select_inputs` and through both interfaces that call it."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bharal import DataWarning, InputError, RuleClassifier, SymbolicRegressor, load
from bharal.data.conversion import as_table
from bharal.data.table import Text
from bharal.validation.column_roles import (
    RoleOptions,
    find_complete_rows,
    is_associated,
    select_inputs,
)

RNG = np.random.default_rng(0)
X = RNG.uniform(1, 5, 60)
NOISE = RNG.normal(0, 0.01, 60)
DATES = pd.date_range("2024-01-01", periods=60)


def select(columns, target=2 * X, for_rules=False, **options):
    notices = []
    options = RoleOptions(notify=notices.append, for_rules=for_rules, is_command=False, **options)
    return select_inputs(as_table(columns), {"y": target}, options), notices


def keep_first(values, count, fill=np.nan):
    return [value if index < count else fill for index, value in enumerate(values)]


@pytest.fixture(params=["python", "command"])
def fit(request, bharal):
    """Return a function that fits a frame's last column, and returns the model and the notices."""

    def fit_frame(job, frame, template=None):
        if request.param == "command":
            frame.to_csv("t.csv", index=False)
            options = [f"--template={template}"] if template else []
            run = bharal(job, "t.csv", "--holdout=0", "--evaluations=9000", "--save=m", *options)
            if run.status:
                raise InputError(run.err)
            return load("m"), run.err
        is_formula = job == "formula"
        estimator = SymbolicRegressor(template=template) if is_formula else RuleClassifier()
        with warnings.catch_warnings(record=True, action="always") as caught:
            estimator.set_params(max_evaluations=9000).fit(frame.iloc[:, :-1], frame.iloc[:, -1])
        notices = [str(warning.message) for warning in caught if warning.category is DataWarning]
        return estimator.model_ if is_formula else estimator.rules_, "\n".join(notices)

    return fit_frame


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("temp", np.arange(101)),
        ("income", np.sort(RNG.choice(900_000, 101, replace=False)) + 100_000),
        ("heat_index", np.arange(101) + 20),
        ("number of visits", np.arange(101)),
    ],
)
def test_sorted_integers_that_predict_the_class_are_an_input(fit, name, values):
    frame = pd.DataFrame({name: values, "other": RNG.random(101), "fail": values > values[70]})
    model, notices = fit("rules", frame)
    assert model.size == 1
    assert (model.predict(frame).astype(str) == frame.fail.astype(str)).all()
    assert "Left out" not in notices


@pytest.mark.parametrize("job", ["formula", "rules"])
@pytest.mark.parametrize("name", ["id", "CustomerID", "order no", "rownames", "#"])
def test_a_named_identifier_is_left_out_with_a_notice(fit, job, name):
    frame = pd.DataFrame({name: range(60), "x": X, "y": (np.arange(60) > 30) * 1})
    model, notices = fit(job, frame)
    assert [feature.name for feature in model.schema.features] == ["x"]
    assert f"Left out column {name!r}" in notices


def test_features_overrules_the_roles_in_python():
    frame = pd.DataFrame({"id": range(60), "x": X, "z": X})
    model = RuleClassifier(features=["ID", "x"]).fit(frame, frame.id > 30)
    assert [feature.name for feature in model.rules_.schema.features] == ["id", "x"]
    assert model.score(frame, frame.id > 30) == 1


def test_unnamed_long_integers_are_an_input_only_if_they_predict():
    serial_numbers = RNG.choice(10**7, 60, replace=False) + 10**6
    array = np.c_[serial_numbers, X]
    assert list(select(array, for_rules=True)[0].columns) == ["x1"]
    assert list(select(array, serial_numbers * X, for_rules=True)[0].columns) == ["x0", "x1"]
    assert list(select(array)[0].columns) == ["x0", "x1"]


@pytest.mark.parametrize(
    "sparse",
    [
        keep_first(["ok", "redo", "ok", "redo", "ok"] * 12, 5, None),
        keep_first([f"note {index}" for index in range(60)], 5, None),
        keep_first(RNG.random(60), 5),
        keep_first(RNG.random(60), 29),
        keep_first(["checked"] * 60, 50, None),
    ],
)
def test_a_sparse_column_is_left_out_and_costs_no_row(fit, sparse):
    frame = pd.DataFrame({"x": X, "comment": sparse, "y": 2 * X})
    model, notices = fit("formula", frame)
    assert "Left out column 'comment'" in notices
    assert "incomplete" not in notices
    assert model.predict(frame) == pytest.approx(2 * X)


def test_a_few_missing_values_cost_their_rows(fit):
    frame = pd.DataFrame({"x": keep_first(X, 57), "z": NOISE, "y": 2 * X})
    frame.loc[0, "y"] = np.nan
    model, notices = fit("formula", frame)
    assert "Left out 4 incomplete rows" in notices
    assert str(model) == "2*x"


def test_a_column_that_the_template_does_not_use_costs_no_row(fit):
    frame = pd.DataFrame({"x": X, "z": keep_first(NOISE, 58), "y": 2 * X + NOISE})
    _, notices = fit("formula", frame, template="a*x + b")
    assert "the template does not use it" in notices
    assert "incomplete" not in notices


def test_a_sparse_column_that_the_template_uses_is_kept(fit):
    frame = pd.DataFrame({"x": keep_first(X, 20), "z": NOISE, "y": 2 * X})
    model, notices = fit("formula", frame, template="a*x")
    assert str(model) == "2*x"
    assert "Left out 40 incomplete rows" in notices


@given(st.lists(st.floats(0, 1), min_size=2, max_size=6), st.integers(0, 99))
def test_no_remaining_column_costs_most_of_the_rows(missing_fractions, seed):
    rng = np.random.default_rng(seed)
    columns = {"x": X} | {
        f"c{index}": np.where(rng.random(60) < fraction, np.nan, rng.random(60))
        for index, fraction in enumerate(missing_fractions)
    }
    table, notices = select(columns)
    assert "x" in table.columns
    assert len(notices) == len(columns) - len(table.columns)
    for name in table.columns:
        others = table.select(other for other in table.columns if other != name)
        assert 2 * len(table.find_complete_rows()) >= len(others.find_complete_rows())


def test_columns_that_are_missing_together_are_left_out_together():
    columns = {name: RNG.random(60) for name in "abcdef"}
    for visit in (0, 1):
        is_missed = (np.arange(60) - 28 * visit) % 60 < 28
        columns |= {f"{name}{visit}": np.where(is_missed, np.nan, X) for name in "uv"}
    assert list(select(columns)[0].columns) == list("abcdef")


def test_no_complete_row_is_an_error_that_names_the_column():
    with pytest.raises(InputError, match="no complete row: column 'a'"):
        find_complete_rows([("a", np.full(3, np.nan)), ("b", np.ones(3))], "t.csv", print)


@pytest.mark.parametrize("dates", [DATES, DATES.strftime("%Y-%m-%d"), DATES.date])
def test_dates_are_an_input_if_there_is_no_other(fit, dates):
    frame = pd.DataFrame({"date": dates, "sales": 100 + 3.0 * np.arange(60)})
    model, notices = fit("formula", frame)
    assert model.predict(frame) == pytest.approx(frame.sales, rel=1e-3)
    assert "days since 1970" in notices


def test_dates_beside_other_inputs_are_an_input_if_they_add_something():
    columns = {"date": DATES, "x": X}
    assert list(select(columns, 50 * X + NOISE)[0].columns) == ["x"]
    assert list(select(columns, 50 * X + np.arange(60) / 99 + NOISE)[0].columns) == ["date", "x"]


def test_association_has_few_false_positives_and_ignores_row_order():
    rng = np.random.default_rng(1)
    assert sum(is_associated(X, rng.normal(size=60), [NOISE]) for _ in range(300)) <= 1
    times, order = np.arange(200.0), rng.permutation(200)
    assert is_associated(times, np.cos(times / 32), [])
    assert is_associated(times[order], np.cos(times / 32)[order], [])


def test_a_group_identifier_is_a_category_in_python_too():
    table, notices = select({"Subject": np.repeat(np.arange(300, 310), 6), "x": X})
    assert isinstance(table["Subject"], Text)
    assert "identifier that recurs" in notices[0]


def test_numbers_that_pandas_left_as_text_are_numbers():
    table, _ = select({"x": ["?", *map(str, X[1:])]})
    np.testing.assert_array_equal(table["x"], [np.nan, *X[1:]])
    with pytest.raises(InputError, match=r"'x' holds numbers, but also text such as '<0\.1'"):
        select({"x": ["<0.1", *map(str, X[1:])], "z": X})


def test_levels_that_are_both_common_stay_distinct(fit):
    frame = pd.DataFrame({"gas": ["CO", "Co", "Fe"] * 30, "class": ["NO", "No", "Ni"] * 30})
    model, notices = fit("rules", frame)
    assert model.predict(frame).tolist() == frame["class"].tolist()
    assert model.predict({"gas": ["CO"] * 30 + ["Co"]})[-1] == "No"
    assert notices.count("differ only in letter case") == 2


def test_a_rare_spelling_is_merged_with_a_notice(fit):
    frame = pd.DataFrame({"seal": ["new", "worn"] * 30, "class": ["dry", "wet"] * 30})
    frame.iloc[1] = "WORN", "Wet"
    model, notices = fit("rules", frame)
    assert model.classes.tolist() == ["dry", "wet"]
    assert "'WORN' as 'worn'" in notices
    assert "'Wet' as 'wet'" in notices


@pytest.mark.parametrize("template", ["M + ecc*sin(E)", "k*`E` + M"])
def test_a_template_may_not_use_the_target(fit, template):
    with pytest.raises(InputError, match="uses the target 'E'"):
        fit("formula", pd.DataFrame({"M": X, "E": X + NOISE}), template=template)


def test_a_function_or_an_exponent_is_not_taken_for_the_target(fit):
    for target in ("exp", "E3"):
        frame = pd.DataFrame({"x": X, target: np.exp(X)})
        assert fit("formula", frame, template="a*exp(x)/1.E3")[0].rmse < 1e-6


def test_a_column_that_is_no_input_is_named_if_a_template_uses_it(bharal):
    pd.DataFrame({"x": X, "z": X, "y": 2 * X}).to_csv("t.csv", index=False)
    run = bharal("formula", "t.csv", "--ignore=z", "--template=z*x", "--holdout=0", "--json")
    assert "so z in a formula is a constant" in run.err
    assert json.loads(run.out)["model"] == "2*x"


def test_an_array_is_matched_by_position_after_a_column_is_left_out(tmp_path):
    array = np.c_[keep_first(NOISE, 5), X]
    with pytest.warns(DataWarning, match="Left out column 'x0'") as caught:
        model = SymbolicRegressor(units=["s", "m"], target_unit="m").fit(array, 2 * X)
    assert caught[0].filename == __file__
    model.formula_.save(tmp_path / "m.json")
    for predictor in (model, load(tmp_path / "m.json")):
        assert predictor.predict(array) == pytest.approx(2 * X)
