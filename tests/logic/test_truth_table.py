import numpy as np
import pytest

from bharal.logic.truth_table import compute_sensitivity, count_by_input, count_essential_inputs


@pytest.mark.parametrize(
    ("input_count", "on_probability"), [(1, 0.5), (5, 0.2), (7, 0.9), (80, 0.5)]
)
def test_sensitivity_and_counts_match_pairwise_comparison(input_count, on_probability):
    rng = np.random.default_rng(input_count)
    inputs = np.unique(rng.random((100, input_count)) < min(2 / input_count, 0.5), axis=0)
    output = rng.random(len(inputs)) < on_probability
    differs = inputs[:, None] != inputs
    is_sensitive_pair = (differs.sum(axis=2) == 1) & (output[:, None] != output)
    sensitivity = (differs & is_sensitive_pair[..., None]).any(axis=1)
    assert np.array_equal(compute_sensitivity(inputs, output), sensitivity)
    rows = np.arange(0, len(inputs), 2)
    expected = [bits[rows].sum(axis=0) for bits in (inputs, inputs & output[:, None], sensitivity)]
    assert np.array_equal(count_by_input(inputs, output, sensitivity, rows), expected)


def test_input_that_is_sensitive_on_one_row_is_essential():
    inputs = (np.arange(2**17)[:, None] >> np.arange(17) & 1).astype(bool)
    assert count_essential_inputs(inputs, inputs.all(axis=1)) == 17
