import numpy as np
import pytest
from problems import search_formula

from bharal import InputError

X = np.linspace(0.5, 10, 20)


@pytest.mark.parametrize("seed", range(3))
def test_constraints_hold_over_ranges_for_whole_front(seed):
    y = 9 * X / (2 + X) + np.random.default_rng(seed).normal(0, 0.5, 20)
    constraints = {"monotonic": {"x": 1}, "bounds": (0, 12), "through": [({"x": 0}, 0)]}
    formula = search_formula({"x": X}, y, ranges={"x": (0, 60)}, **constraints)
    grid = np.linspace(0, 60, 10_001)
    assert np.abs(formula.predict({"x": grid}) - 9 * grid / (2 + grid)).max() < 2
    for model in formula.front:
        values = model.predict({"x": grid})
        assert values[0] == pytest.approx(0, abs=1e-8)
        assert np.diff(values).min() >= -1e-12
        assert values.max() <= 12


def test_point_constraint_holds_for_all_values_of_other_inputs():
    rng = np.random.default_rng(0)
    z, kind = rng.uniform(1, 3, 60), rng.choice(["a", "b"], 60)
    t = rng.uniform(1, 9, 60)
    y = 100 * np.exp(-t * z / np.where(kind == "a", 9, 14)) + rng.normal(0, 1, 60)
    formula = search_formula({"t": t, "z": z, "kind": kind}, y, 200_000, through=[({"t": 0}, 100)])
    assert formula.predict({"t": 0 * t, "z": z, "kind": kind}) == pytest.approx(100, abs=1e-6)
    assert formula.rmse < 1.5


def test_point_constraint_ties_template_parameters():
    y = 20 + 70 * np.exp(-X / 3) + np.random.default_rng(0).normal(0, 1, 20)
    formula = search_formula({"x": X}, y, template="a + b*exp(-x/tau)", through=[({"x": 0}, 91)])
    assert formula.predict({"x": [0.0]}) == pytest.approx([91], abs=1e-7)


@pytest.mark.parametrize(
    ("constraints", "message"),
    [
        ({"monotonic": {"x": -1}}, "defies the requirement: decreasing in x"),
        ({"bounds": (None, 5)}, "defies the requirement: the bounds -inf to 5"),
        ({"through": [({"x": 5}, 90)]}, "defies the requirement: through 90 at x = 5"),
        ({"bounds": (0, None), "through": [({"x": 0}, -1)]}, "contradict.*outside the bounds"),
        (
            {"monotonic": {"x": 1}, "through": [({"x": 0}, 3), ({"x": 1}, 2)]},
            "contradict.*monotonic in x",
        ),
        ({"through": [({"x": 0}, 3), ({"x": 0}, 2)]}, "contradict"),
        ({"monotonic": {"x": 2}}, "1 or -1"),
        ({"monotonic": {"z": 1}}, "no column 'z'"),
        ({"bounds": (3, 1)}, "a low and a higher end"),
        ({"through": [{"x": 0}]}, "must be a list such as"),
    ],
)
def test_unsatisfiable_constraint_is_named_in_error(constraints, message):
    with pytest.raises(InputError, match=message):
        search_formula(
            {"x": X}, 2 * X + 1 + np.random.default_rng(0).normal(0, 0.3, 20), 40_000, **constraints
        )
