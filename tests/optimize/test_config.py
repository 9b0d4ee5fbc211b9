import numpy as np
import pytest

from bharal import Bits, minimize
from bharal.optimize.config import DEFAULT_CONFIG, to_record_array


def compute_rugged(x):
    return float(np.sin(x @ np.arange(1, len(x) + 1)) + x @ x)


def test_record_array_has_the_fields_and_types_of_its_config():
    [record] = to_record_array(DEFAULT_CONFIG.mutation)
    assert record.dtype.names == DEFAULT_CONFIG.mutation._fields
    assert record.item() == DEFAULT_CONFIG.mutation
    assert record["history_length"].dtype == np.int64


@pytest.mark.parametrize(
    ("space", "section", "changes"),
    [
        (Bits(40), "mutation", {"history_probability": 0.1}),
        (Bits(40), "annealing", {"max_redraw_count": 1}),
        ([(-5, 5)] * 2, "real_strategy", {"sparse_probability": 0.9}),
        ([(-5, 5)] * 2, "plan", {"base_sample_size": 9}),
    ],
    ids=str,
)
def test_config_is_read_at_run_time(space, section, changes, monkeypatch):
    def list_values():
        result = minimize(compute_rugged, space, max_evaluations=2000, keep_evaluations=True)
        return result.evaluations["fun"].tolist()

    default_values = list_values()
    replacement = {section: getattr(DEFAULT_CONFIG, section)._replace(**changes)}
    monkeypatch.setattr(
        "bharal.optimize.problem.DEFAULT_CONFIG", DEFAULT_CONFIG._replace(**replacement)
    )
    assert list_values() != default_values
