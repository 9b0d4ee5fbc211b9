"""The README's first formula is found with any seed, and so on any processor.

`test_docs.py` runs the command itself.
"""

from pathlib import Path

import polars as pl
import pytest

from bharal import SymbolicRegressor

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("seed", [1, 2, 3, 4])
def test_first_example_is_found_with_any_seed_and_a_tenth_of_the_budget(seed):
    table = pl.read_csv(ROOT / "examples/pump.csv")
    estimator = SymbolicRegressor(max_evaluations=250_000, random_state=seed)
    formula = estimator.fit(table.drop("power"), table["power"]).formula_
    readme = (ROOT / "README.md").read_text("utf-8")
    assert f"  power = {formula}\n" in readme
    assert "is {} for new, {} for worn\n".format(*formula.lookups[0].values) in readme
    assert formula.evidence > 0.7
    assert formula.tie is None
