import numpy as np
import pytest

from bharal import InputError
from bharal.formula.target import Target, select_likelihood


@pytest.mark.parametrize("name", ["exposure", "trials"])
@pytest.mark.parametrize("size", [1e308, 1e-308])
def test_exposure_or_trials_that_would_overflow_is_rejected(name, size):
    target = Target("y", np.array([0.0, 1.0]), **{name: np.array([1.0, size])})
    with pytest.raises(InputError, match=rf"{name} must be from 1e-50 to 1e\+50, .* in row 1"):
        select_likelihood(target, "auto")
