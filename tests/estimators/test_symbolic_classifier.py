from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.utils.estimator_checks import parametrize_with_checks

from bharal import InputError, SymbolicClassifier, load

FIXTURE = Path(__file__).parents[1] / "fixtures" / "class-formulas-v1.json"
RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (3000, 3))
RINGS = np.array(["core", "ring", "rim"])[np.digitize(np.hypot(X[:, 0], X[:, 1]), [1, 1.7])]


@parametrize_with_checks([SymbolicClassifier(max_evaluations=300)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_probabilities_are_calibrated_and_the_formula_is_their_log_odds():
    probability = 1 / (1 + np.exp(-2 * X[:, 0] * X[:, 1]))
    fitted = SymbolicClassifier(max_evaluations=30_000).fit(X, RNG.random(3000) < probability)
    predicted = fitted.predict_proba(X)[:, 1]
    assert np.abs(predicted - probability).mean() < 0.04
    np.testing.assert_allclose(
        np.log(predicted / (1 - predicted)), fitted.formulas_[0].predict(X), atol=1e-9
    )


def test_several_classes_are_separated_saved_and_loaded(tmp_path):
    fitted = SymbolicClassifier(max_size=40, max_evaluations=60_000).fit(X[:600], RINGS[:600])
    assert [formula.size <= 40 for formula in fitted.formulas_] == [True] * 3
    fitted.model_.save(tmp_path / "m.json")
    assert (load(tmp_path / "m.json").predict_proba(X) == fitted.predict_proba(X)).all()
    for model in (fitted, load(FIXTURE)):
        assert np.mean(model.predict(X) == RINGS) > 0.9


def test_a_template_gives_the_constants_and_errors_of_logistic_regression():
    classes = RNG.random(3000) < 1 / (1 + np.exp(0.4 - 1.3 * X[:, 0]))
    fitted = SymbolicClassifier(max_evaluations=3000, template="a*x0 + b").fit(X, classes)
    reference = LogisticRegression(C=1e9).fit(X[:, :1], classes)
    design, probability = np.c_[X[:, 0], np.ones(3000)], reference.predict_proba(X[:, :1])[:, 1]
    errors = np.sqrt(np.linalg.inv(design.T * probability * (1 - probability) @ design).diagonal())
    _, values, actual_errors = zip(*fitted.formulas_[0].estimates.constants, strict=True)
    assert values == pytest.approx([reference.coef_[0, 0], reference.intercept_[0]], abs=0.01)
    assert actual_errors == pytest.approx(errors, 0.05)
    low, high = fitted.predict_interval(X)
    assert ((low < probability) & (probability < high)).all()


def test_monotonic_constraint_holds_for_an_unseen_level():
    inputs = {"dose": X[:600, 0], "ward": np.tile([1, 5, 9], 200)}
    odds = np.exp(2 * inputs["dose"] + 3 * (inputs["ward"] == 5))
    settings = {"monotonic": {"dose": 1}, "categorical": ["ward"], "max_evaluations": 20_000}
    fitted = SymbolicClassifier(**settings).fit(
        pd.DataFrame(inputs), RNG.random(600) < odds / (1 + odds)
    )
    new = pd.DataFrame({"dose": np.linspace(-1.9, 1.9, 99), "ward": 2})
    with pytest.raises(InputError, match="never saw"):
        fitted.predict(new)
    assert (np.diff(fitted.set_params(unseen="typical").predict_proba(new)[:, 1]) >= 0).all()
