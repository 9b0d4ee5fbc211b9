"""Runs that release 89f78a8 began, on a table whose columns now have other roles.

Running this file with that release writes the checkpoints `fixtures/*-v2.checkpoint`.
"""

import subprocess
import sys
from pathlib import Path

import jobs
import numpy as np
import pandas as pd

import bharal

FIXTURES = Path(__file__).parent / "fixtures"
COMMANDS = {
    "formula-command": "formula t.csv --ignore=grade --holdout=0 --islands=2",
    "rules-command": "rules t.csv --ignore=y --target=grade",
    "dynamics-command": "dynamics decay.csv",
}


def write_tables():
    index = np.arange(120)
    dose = 1 + index * 37 % 41 / 10
    pd.DataFrame(
        {
            "id": index,
            "temp": index + 10,
            "date": pd.date_range("2024-01-01", periods=120),
            "shift": np.array(["8:10", "16:30"])[index % 2],
            "gas": np.array(["CO", "Co", "Fe"])[index % 3],
            "region": np.array(["EU", "NA", "APAC", "EU", "APAC"])[index % 5],
            "score": np.where(index % 7 < 3, index * 13 % 17, np.nan),
            "dose": dose.round(1),
            "grade": np.where((dose > 3) & (index > 20), "high", "low"),
            "y": (3 * dose + index / 50 + index * 7 % 11 / 100).round(2),
        }
    ).to_csv("t.csv", index=False)
    times = index[:60] / 10
    pd.DataFrame({"t": times, "x": (5 * np.exp(-times / 2)).round(3)}).to_csv(
        "decay.csv", index=False
    )


def run_formula(evaluation_count, checkpoint):
    frame = pd.read_csv("t.csv")
    model = bharal.SymbolicRegressor(max_evaluations=evaluation_count, islands=2)
    model.set_params(checkpoint=checkpoint).fit(frame[["id", "gas", "dose"]], frame.y)
    return str(model.formula_)


def run_rules(evaluation_count, checkpoint):
    frame = pd.read_csv("t.csv")
    model = bharal.RuleClassifier(max_evaluations=evaluation_count, checkpoint=checkpoint)
    return str(model.fit(frame[["id", "temp", "gas", "dose"]], frame.grade).rules_)


def run_dynamics(evaluation_count, checkpoint):
    frame = pd.read_csv("decay.csv").assign(note="ok")
    return str(
        bharal.find_dynamics(frame, "t", max_evaluations=evaluation_count, checkpoint=checkpoint)
    )


def run_logic(evaluation_count, checkpoint):
    settings = {"max_evaluations": evaluation_count, "checkpoint": checkpoint}
    return bharal.synthesize(jobs.BITS, jobs.OUTPUTS[:, 0], **settings)


def run_optimum(evaluation_count, checkpoint):
    settings = {"max_evaluations": evaluation_count // 10, "checkpoint": checkpoint}
    return bharal.minimize(jobs.compute_rastrigin, [(-5, 5)] * 3, **settings)


FUNCTIONS = {
    "formula": run_formula,
    "rules": run_rules,
    "dynamics": run_dynamics,
    "logic": run_logic,
    "optimum": run_optimum,
}

if __name__ == "__main__":
    write_tables()
    for name, run in FUNCTIONS.items():
        print(run(3000, FIXTURES / f"{name}-v2.checkpoint"))
    for name, command in COMMANDS.items():
        options = ["--evaluations=3000", f"--checkpoint={FIXTURES / name}-v2.checkpoint"]
        subprocess.run([sys.executable, "-m", "bharal", *command.split(), *options], check=True)
