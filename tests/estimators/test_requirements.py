"""The options `max_parameters`, `required_features` and `on_improvement`."""

import numpy as np
import pytest

import bharal
from bharal.runtime.loop import Stop

RNG = np.random.default_rng(0)
COLUMNS = {name: RNG.uniform(1, 5, 150) for name in "abcdt"} | {"g": np.tile([*"uvw"], 50)}
NOISE = RNG.normal(0, 1, 150)
LINEAR = 3.3 * COLUMNS["a"] - 2.2 * COLUMNS["b"] + 1.1 * COLUMNS["c"] + 0.7 * COLUMNS["d"] + 9.4
LAW = 2.7 * COLUMNS["a"] / (1.3 + COLUMNS["b"] ** 2)


def fit_model(y, columns=COLUMNS, **options):
    return bharal.SymbolicRegressor(**{"max_evaluations": 20_000} | options).fit(columns, y)


@pytest.mark.parametrize("limit", [1, 2, 3, 4])
def test_every_formula_of_the_front_has_at_most_max_parameters(limit):
    numeric_columns = {name: COLUMNS[name] for name in "abcdt"}
    model = fit_model(LINEAR + 0.1 * NOISE, numeric_columns, max_parameters=limit)
    counts = [len(formula.estimates.constants) for formula in model.front_]
    assert max(counts) <= limit
    assert len(model.formula_.features) >= limit - 1


def test_max_parameters_of_zero_leaves_only_simple_numbers():
    assert str(fit_model(COLUMNS["a"] * COLUMNS["b"], max_parameters=0).formula_) == "a*b"


def test_template_with_too_many_constants_is_refused():
    with pytest.raises(bharal.InputError, match="at most 1 fitted constants"):
        fit_model(LINEAR + NOISE, template="p*a + q", max_parameters=1)


@pytest.mark.parametrize(
    ("y", "evaluations"), [(LINEAR + NOISE, 5000), (LAW + 0.01 * NOISE, 80_000), (NOISE, 5000)]
)
@pytest.mark.parametrize("name", ["t", "g"])
def test_required_feature_without_an_effect_is_in_every_formula(y, evaluations, name):
    model = fit_model(y, required_features=[name.upper()], max_evaluations=evaluations)
    for formula in model.front_:
        assert name in [feature.name for feature in formula.features]
    assert model.formula_.rmse < 1.05 * fit_model(y, max_evaluations=evaluations).formula_.rmse


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"required_features": ["speed"]}, "speed"),
        ({"required_features": ["k"]}, "'k' has the same value on every row"),
        ({"max_parameters": -1}, "max_parameters"),
        ({"on_improvement": "log.txt"}, "on_improvement must be a function"),
    ],
)
def test_invalid_requirement_is_named(options, message):
    with pytest.raises(bharal.InputError, match=message):
        fit_model(LINEAR, COLUMNS | {"k": np.full(150, 2.0)}, **options)


def test_callback_gets_improving_formulas_and_does_not_change_the_result():
    formulas, y = [], LAW + np.sin(COLUMNS["c"] * COLUMNS["d"] / 3) + 0.01 * NOISE
    model = fit_model(y, on_improvement=formulas.append, max_evaluations=200_000)
    assert str(formulas[-1]) == str(model.formula_)
    assert str(model.formula_) == str(fit_model(y, max_evaluations=200_000).formula_)
    assert formulas[0].score > formulas[-1].score
    assert formulas[0].predict(COLUMNS).shape == (150,)


def test_callback_that_returns_true_stops_the_search():
    formulas = []
    model = fit_model(
        LAW + NOISE, on_improvement=lambda x: not formulas.append(x), max_evaluations=10**9
    )
    assert (model.stop_reason_, len(formulas), len(model.history_)) == (Stop.CALLBACK, 1, 1)
