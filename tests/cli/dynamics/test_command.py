import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from dynamical_systems import compute_epidemic, compute_predation, simulate

from bharal import load
from bharal.cli.dynamics import time_series
from bharal.cli.loading import read_training_sheet
from bharal.data.series import as_time_series_table
from bharal.io.source import ReadOptions

FERMENTER = Path(__file__).parents[3] / "examples/fermenter.csv"
SMALL_BUDGET = "--evaluations", "20000", "--jobs", "1"


def test_example_recovers_shared_rate_and_beats_linear_system(bharal, tmp_path):
    options = "--order", "hours", "--group", "batch", "--save", "m.json", "--report", "r.html"
    result = json.loads(bharal("dynamics", FERMENTER, *options, "--json", *SMALL_BUDGET).out)
    assert "where r1 = " in result["model"]
    values = sorted(constant["value"] for constant in result["constants"].values())
    assert values == pytest.approx([0.035, 0.43, 2.4, 11], rel=0.05)
    for state in result["states"]:
        assert result["test"]["system"][state]["rmse"] < result["test"]["linear"][state]["rmse"] / 3
    page = (tmp_path / "r.html").read_text()
    assert "The phase plane" in page
    assert page.count("<svg") == 3

    (tmp_path / "new.csv").write_text("hours,yeast,sugar\n0,1,25\n5,,\n,,\n10,,\n")
    predicted = pd.read_csv(io.StringIO(bharal("predict", "m.json", "new.csv").out))
    path = load(tmp_path / "m.json").simulate({"yeast": 1, "sugar": 25}, [0, 5, 10])
    assert predicted.dropna().to_numpy() == pytest.approx(path)
    assert "def rates(t, x" in bharal("export", "m.json", "--to", "python").out


def test_date_column_is_time_and_latest_rows_are_held_out(bharal, tmp_path):
    frame = pd.DataFrame(simulate(compute_predation, {"x": 6.0, "y": 1.0}, np.arange(60) / 4, 0.01))
    frame["t"], frame["note"] = pd.date_range("2024-03-01", periods=60, freq="6h"), "fine"
    frame.to_csv(tmp_path / "t.csv", index=False)
    result = bharal("dynamics", "t.csv", "--template", "x=a*x - b*x*y", *SMALL_BUDGET)
    assert result.out.startswith("dx/dt = 1.1")
    assert "12 held-out rows (the latest)" in result.out
    assert "dx/dt = a*x - b*x*y" in result.out
    assert "counts in days" in result.err
    assert "Left out column 'note'" in result.err


def test_epidemic_is_fitted_to_its_cases_alone(bharal, tmp_path):
    table = simulate(compute_epidemic, {"S": 990.0, "I": 10.0, "R": 0.0}, np.arange(40) / 2, 0.02)
    pd.DataFrame({"t": table["t"], "I": table["I"]}).to_csv(tmp_path / "t.csv", index=False)
    templates = "--template", "S=-beta*S*I", "--template", "I=beta*S*I - gamma*I"
    options = "--limit", "beta=0:", "--start", "gamma=1", "--save", "m.json", "--report", "r.html"
    result = json.loads(bharal("dynamics", "t.csv", *templates, *options, "--json").out)
    values = {name: constant["value"] for name, constant in result["constants"].items()}
    assert values == pytest.approx({"beta": 0.00137, "gamma": 0.31}, rel=0.03)
    assert result["hidden_states"] == pytest.approx({"S": 990}, rel=0.03)
    assert result["test"]["system"]["I"]["r2"] > 0.9
    assert (tmp_path / "r.html").read_text().count("<svg") == 3
    predicted = pd.read_csv(io.StringIO(bharal("predict", "m.json", "t.csv").out))
    assert predicted.columns.tolist() == ["I", "S"]
    assert predicted["I"].to_numpy() == pytest.approx(table["I"], rel=0.08)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("t,x\n0,1\n1,2\n1,3\n", (), "Two rows have the time t = 1"),
        ("t,x\n0,1\n", (), "single row"),
        ("t,x\n0,1\n1,1\n2,1\n", (), "No state changes"),
        ("t,x\n0,1\n1,2\n", ("--template", "k*x"), "Write --template as in"),
        ("t,x\n0,1\n1,2\n", ("--inputs", "u"), "no column 'u'"),
    ],
)
def test_invalid_input_exits_with_status_2(bharal, tmp_path, text, options, message):
    (tmp_path / "t.csv").write_text(text)
    result = bharal("dynamics", "t.csv", "--order", "t", *options)
    assert result.status == 2
    assert message in result.err


@pytest.mark.parametrize(
    ("text", "expected_time", "expected_steps"),
    [
        ("level,date / 1,2024-01-01 / 2,2024-01-03 / 3,2024-01-04", "date", [2, 1]),
        ("level,when / m,yyyy-mm-dd / 1,2024-01-03 / 2,2024-01-01", "when", [-2]),
        ("level,at / 1,8:00 / 2,8:30 / 3,1:00 pm", "at", [0.5, 4.5]),
        ("level,at / 1,23:00 / 2,23:30 / 3,0:30", "at", [0.5, 1]),
        ("level,time (s) / 1,0 / 2,5 / 3,7", "time (s)", [5, 2]),
        ("level,s / 1,0 / 2,5 / 4,10", "s", [5, 5]),
        ("id,s,level / 1,0,5 / 2,5,4 / 3,7,6", "s", [5, 2]),
        ("s,level / 3,1 / 1,5 / 2,4", "s", [-2, 1]),
        ("s,level,date / 0,3,2024-01-01 / 1,5,2024-01-01 / 3,4,2024-01-01", "s", [1, 2]),
        ("date,at,level / 2024-01-01,6:00,1 / 2024-01-01,18:00,2", "date", [0.5]),
    ],
)
def test_time_column_is_inferred(tmp_path, text, expected_time, expected_steps):
    (path := tmp_path / "table.csv").write_text(text.replace(" / ", "\n"))
    sheet = read_training_sheet(path, ReadOptions(), None)
    table, roles = time_series.read_time_series(sheet, order=None, group=None, inputs="", ignore="")
    assert roles.time == expected_time
    assert np.diff(table[roles.time]).tolist() == expected_steps
    assert table.columns.keys() - {"id"} == {expected_time, "level"}


@pytest.mark.parametrize(
    ("header", "time_format", "expected_rate"),
    [("at\n,hh:mm", "%H:%M", "-0.1*level"), ("date,at", "%Y-%m-%d,%H:%M", "-2.4*level")],
)
def test_clock_times_cross_midnight_in_training_and_prediction(
    bharal, tmp_path, header, time_format, expected_rate
):
    times = pd.date_range("2024-03-01 18:00", periods=25, freq="30min").strftime(time_format)
    levels = 50 * np.exp(-0.05 * np.arange(25))
    rows = [f"{level},{time}" for level, time in zip(levels, times, strict=True)]
    (tmp_path / "t.csv").write_text("\n".join([f"level,{header}", *rows]))
    result = bharal(
        "dynamics", "t.csv", "--template", "level=k*level", "--save", "m.json", *SMALL_BUDGET
    )
    assert result.out.splitlines()[0].endswith(f"= {expected_rate}")
    predicted = pd.read_csv(io.StringIO(bharal("predict", "m.json", "t.csv").out))
    assert predicted["level"].to_numpy() == pytest.approx(levels, rel=1e-4)


@pytest.mark.parametrize("make_table", [dict, pd.DataFrame, pa.table])
def test_python_time_column_takes_clock_times(make_table):
    columns = {"t": ["23:00", "0:30", "22:00", "23:30"], "x": [1, 2, 3, 4], "run": [*"aabb"]}
    table = as_time_series_table(make_table(columns), "t", "run")
    assert table["t"].tolist() == [23, 24.5, 22, 23.5]
