"""Random degenerate data and settings. Every formula of the front must be finite and as printed."""

import os
import re

import numpy as np
import pytest

from bharal import InputError, SymbolicRegressor
from bharal.expression import tree as trees
from bharal.expression.parser import parse_expression
from bharal.expression.primitives import OPS_BY_NAME

COLUMNS = [
    lambda rng, n: rng.uniform(1, 5, n),
    lambda rng, n: rng.normal(0, 1, n),
    lambda rng, n: rng.integers(0, 2, n) * 1.0,
    lambda rng, n: rng.integers(0, 6, n) * 1.0,
    lambda rng, n: -rng.uniform(1, 5, n),
    lambda rng, n: 10 ** rng.uniform(-12, 12, n),
    lambda rng, n: rng.uniform(1, 2, n) * 10.0 ** rng.integers(-60, 60),
    lambda rng, n: 1.7e9 + rng.uniform(0, 99, n),
    lambda rng, n: np.full(n, 3.0),
]
LAWS = ["x0*x1", "x0/(1 + x1*x1)", "sin(x0) + x1", "x0 + 1e-9*x1", "sqrt(abs(x0))*1e30", "x0*0"]
SETTINGS = [
    {},
    {},
    {"loss": "robust"},
    {"loss": "relative"},
    {"template": "a*x0 + f(x1)"},
    {"template": "a*exp(-x0/b)"},
    {"guesses": ["x0**2/(x1 - x1)", "0", "log(-x0)**x1", "(0*x0)**-1"]},
    {"functions": ["mul", "g(u, v) = u/(1 + v*v)"]},
    {"ranges": {"x0": (-9, 9)}},
    {"units": ["m", "s"], "target_unit": "m/s"},
    {"units": ["m", "1"], "target_unit": "m**2", "dimensionless_constants": True},
]


@pytest.mark.parametrize("seed", [*range(int(os.environ.get("FUZZ_EXAMPLES", 40))), 622, 652])
def test_the_front_is_finite_within_its_size_and_as_printed(seed):
    rng = np.random.default_rng(seed)
    row_count = int(rng.choice([2, 3, 7, 30, 200]))
    X = np.transpose([COLUMNS[index](rng, row_count) for index in rng.integers(0, len(COLUMNS), 2)])
    y = trees.evaluate(parse_expression(rng.choice(LAWS), ["x0", "x1"]), X.T)
    y = y * (1 + rng.choice([0, 0.01, 1]) * rng.normal(size=row_count))
    functions = rng.choice(list(OPS_BY_NAME), rng.integers(1, 12)).tolist()
    settings = {"max_size": int(rng.choice([1, 5, 20, 60]))} | SETTINGS[seed % len(SETTINGS)]
    settings = ({"functions": functions} if seed % 3 == 0 else {}) | settings
    sigma = np.abs(y).max() * 0.01 + 1e-300 if seed % 7 == 0 else None
    try:
        model = SymbolicRegressor(max_evaluations=25_000, **settings).fit(X, y, sigma=sigma)
    except InputError:
        assert {"template", "loss", "units"} & {*settings}
        return
    for formula in model.front_:
        assert formula.size <= settings["max_size"]
        assert np.isfinite(predicted := formula.predict(X)).all()
        tables = [
            np.take(lookup.values, X[:, int(lookup.feature.name[1])].astype(int))
            for lookup in formula.lookups
        ]
        text = re.sub(r"(c\d+)\[x\d\]", r"\1", str(formula))
        names = ["x0", "x1", *(lookup.constant for lookup in formula.lookups)]
        with np.errstate(all="ignore"):
            printed = trees.evaluate(parse_expression(text, names), [*X.T, *tables])
        assert predicted == pytest.approx(np.broadcast_to(printed, row_count), rel=1e-12, abs=0)
