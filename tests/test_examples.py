import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"

EXPECTED = {
    "approximate": "worst error 0.0014",
    "gep_custom": "gives 7",
    "gep_drift": "generation 100: 1 ancestor",
    "gep_homeotic": "gets 16 of 16",
    "gep_majority": "gets 8 of 8",
    "gep_transpositions": "RIS transposition\n  *a-*abbab-QQ/aaabbQ+abababb\n",
    "network_layers": "accuracy 0.9",
    "tennis": "fitness 1.0",
    "tour": "length 6.2717",
    "wave_maximum": "default: 13.049680689 at 7.910036",
}


@pytest.mark.parametrize("name", EXPECTED)
def test_example_prints_expected_result(name, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert EXPECTED[name] in capsys.readouterr().out


def test_knapsack_example_finds_the_optimum(capsys):
    example = runpy.run_path(str(EXAMPLES / "knapsack.py"))
    values, weights, capacity = example["values"], example["weights"], example["CAPACITY"]
    best_values = np.zeros(capacity + 1, int)  # by capacity, from dynamic programming
    for value, weight in zip(values, weights, strict=True):
        best_values[weight:] = np.maximum(best_values[weight:], best_values[:-weight] + value)
    is_packed = example["result"].x
    assert values @ is_packed == best_values[capacity]
    assert weights @ is_packed <= capacity
    assert f"worth {best_values[capacity]}," in capsys.readouterr().out


def test_pump_table_matches_its_generator(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["make_pump.py", str(tmp_path / "pump.csv")])
    runpy.run_path(str(EXAMPLES / "make_pump.py"))
    assert (tmp_path / "pump.csv").read_text() == (EXAMPLES / "pump.csv").read_text()


@pytest.mark.parametrize("name", ["seals", "enzyme", "fermenter"])
def test_example_table_matches_its_generator(name, capsys):
    runpy.run_path(str(EXAMPLES / f"make_{name}.py"))
    assert capsys.readouterr().out == (EXAMPLES / f"{name}.csv").read_text()
