import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from bharal.models.metrics import compute_auc, compute_lift, compute_misclassification_cost


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4)), max_size=30))
def test_auc_matches_scikit_learn(rows):
    is_positive, probabilities = map(np.array, zip(*rows, (True, 2), (False, 2), strict=True))
    assert compute_auc(is_positive, probabilities / 4) == pytest.approx(
        roc_auc_score(is_positive, probabilities)
    )


def test_lift_prorates_tied_rows():
    is_positive = np.array([True, True, False, False] + [False] * 14 + [True] * 2)
    assert compute_lift(is_positive, np.r_[[0.5] * 4, [0.1] * 16]) == pytest.approx(0.5 / 0.2)
    assert compute_lift(is_positive, np.full(20, 0.2)) == pytest.approx(1)


def test_auc_and_lift_are_nan_without_positives():
    assert math.isnan(compute_auc(np.zeros(3, bool), np.ones(3)))
    assert math.isnan(compute_lift(np.zeros(3, bool), np.ones(3)))


def test_misclassification_cost_uses_weight_of_observed_class():
    observed = np.array(["bad", "good", "good", "good"], object)
    assert compute_misclassification_cost(observed, "good", {"bad": 5}) == 5 / 4
    assert compute_misclassification_cost(observed, "bad", {"bad": 5}) == 3 / 4
