"""Seeded runs of all five jobs, to check on one machine that a refactoring changes no result.

python benchmarks/golden.py record golden.json          # before the change
python benchmarks/golden.py compare golden.json rules   # after it; a prefix selects cases
"""

import contextlib
import difflib
import functools
import io
import itertools
import json
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.integrate import odeint

import bharal
from bharal.cli.app import main

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.uniform(1, 4, (200, 4)), columns=list("abcd"))
A, B, C, D = FRAME.to_numpy().T
NOISE = RNG.normal(size=200)
LEVELS = RNG.integers(5, size=200)
GROUPED = FRAME[["a", "b"]].assign(site=np.array(list("pqrst"))[LEVELS], on=(C > 2.5) * 1)
WIDE = pd.DataFrame(RNG.normal(size=(1500, 10))).add_prefix("v")
WIDE_TARGET = np.tanh(WIDE.v0 * WIDE.v1) + WIDE.v2.abs() + WIDE.v3 / 2 + RNG.normal(0, 0.2, 1500)
COUNTS, SUCCESSES = RNG.poisson(A * B * D), RNG.binomial(30, 1 / (1 + np.exp(5 - 2 * A)))
BITS = np.array(list(itertools.product([0, 1], repeat=6)))
OUTPUTS = RNG.integers(0, 2, (64, 2))
TIMES = np.linspace(0, 10, 120)


def fit_formula(X, y, evaluation_count=150_000, fit_options=None, **parameters):
    estimator = bharal.SymbolicRegressor(max_evaluations=evaluation_count, **parameters)
    estimator.fit(X, y, **fit_options or {})
    return [
        [
            (formula.front, formula.noise, formula.estimates.constants)
            for formula in estimator.formulas_
        ],
        np.round(estimator.predict_interval(X[:2]), 9).tolist(),
        estimator.history_[-1].evaluations if estimator.history_ else 0,
    ]


def fit_classifier(estimator, X, y):
    estimator.fit(X, y)
    model = getattr(estimator, "rules_", None) or estimator.model_
    return [str(model), estimator.predict_proba(X[:3]).round(9).tolist()]


def fit_dynamics(compute_rates, start, noise_fraction, **options):
    states = odeint(compute_rates, start, TIMES)
    states *= 1 + noise_fraction * np.random.default_rng(1).normal(size=states.shape)
    table = dict(zip("xyz", states.T, strict=False)) | {"t": TIMES}
    return str(bharal.find_dynamics(table, "t", max_evaluations=60_000, **options))


def synthesize(outputs, **options):
    return str(bharal.synthesize(BITS, outputs, max_evaluations=20_000, **options))


def minimize(objective, space, *arguments, max_evaluations=3000, **options):
    result = bharal.minimize(
        objective, space, *arguments, max_evaluations=max_evaluations, **options
    )
    return [result.x, result.fun, result.nfev, result.success, result.message]


def minimize_noisy():
    rng = np.random.default_rng(0)
    return minimize(lambda x: x @ x + rng.normal(0, 0.1), [(-3, 3)] * 3, max_evaluations=1500)


def compute_rastrigin(x):
    return float(np.sum(x**2 - 3 * np.cos(6 * x)))


def compute_predation(state, _):
    return [1.2 * state[0] - 0.6 * state[0] * state[1], 0.6 * state[0] * state[1] - 0.8 * state[1]]


def run_commands(*command_lines):
    """Return everything that the commands print, run in order in a temporary directory."""
    output = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for path in EXAMPLES.glob("*.csv"):
            path.copy(path.name)
        for command_line in command_lines:
            sys.argv = ["bharal", *shlex.split(command_line)]
            with (
                contextlib.redirect_stdout(output),
                contextlib.redirect_stderr(output),
                contextlib.suppress(SystemExit),
            ):
                main()
    lines = output.buffer.getvalue().decode().splitlines()
    return "\n".join(line for line in lines if "is compiling" not in line)


def list_exports(languages):
    return [f"export m.json --to {language}" for language in languages.split()]


case = functools.partial
UNITS = {"units": ["m", "s", "m", "kg"], "target_unit": "kg*m/s**2"}
CASES = {
    "formula law": case(fit_formula, FRAME, A * B / np.sqrt(C**2 + D**2)),
    "formula periodic": case(fit_formula, FRAME, 2 * np.sin(3 * A) * np.exp(-B / 2) + NOISE / 50),
    "formula proportional": case(fit_formula, FRAME, 3 * A**1.7 / B * np.exp(NOISE / 20)),
    "formula outliers": case(fit_formula, FRAME, A + B * C + NOISE / 20 + 9 * (NOISE > 1.8)),
    "formula levels": case(fit_formula, GROUPED, A * (1 + LEVELS) + GROUPED.on + NOISE / 10),
    "formula wide": case(fit_formula, WIDE, WIDE_TARGET, 300_000),
    "formula default budget": case(fit_formula, FRAME[:30], (np.log(A) + NOISE / 9)[:30], None),
    "formula units": case(fit_formula, FRAME, D * (A + C) / B**2, **UNITS),
    "formula dimensionless": case(
        fit_formula, FRAME, D * A * np.exp(-C / A) / B**2, dimensionless_constants=True, **UNITS
    ),
    "formula template": case(
        fit_formula,
        GROUPED,
        (2 + LEVELS) * A / (1.5 + A) + B**2 + NOISE / 20,
        template="V[site]*a/(K + a) + f(b)",
    ),
    "formula guesses": case(fit_formula, FRAME, A**2 + NOISE / 5, guesses=["2*a", "k*exp(a)"]),
    "formula constraints": case(
        fit_formula,
        FRAME,
        np.tanh(A - 2) + NOISE / 9,
        monotonic={"a": 1},
        bounds=(-1, 1.2),
        through=[({"a": 2}, 0)],
    ),
    "formula counts": case(fit_formula, FRAME, COUNTS, fit_options={"exposure": D}),
    "formula proportions": case(fit_formula, FRAME, SUCCESSES / 30, fit_options={"trials": 30}),
    "formula targets": case(
        fit_formula, FRAME + 2000, np.c_[A**2, B / C], 40_000, {"sigma": 0.01}, random_state=3
    ),
    "formula classes": case(
        fit_classifier,
        bharal.SymbolicClassifier(max_evaluations=40_000),
        FRAME,
        np.digitize(A * B + NOISE / 2, [4, 8]),
    ),
    "dynamics predation": case(fit_dynamics, compute_predation, [2, 1], 0.02),
    "dynamics logistic": case(fit_dynamics, lambda x, _: 0.9 * x * (1 - x / 7), [0.3], 0.0),
    "dynamics pendulum": case(fit_dynamics, lambda s, _: [s[1], -2 * np.sin(s[0])], [2, 0], 0.01),
    "dynamics template": case(
        fit_dynamics, lambda x, _: -2 * x / (1.5 + x), [9], 0.01, templates={"x": "-V*x/(K + x)"}
    ),
    "dynamics discrete": case(fit_dynamics, compute_predation, [2, 1], 0.001, discrete=True),
    "rules clean": case(fit_classifier, bharal.RuleClassifier(), GROUPED, (A > 2) & (LEVELS < 3)),
    "rules noisy": case(fit_classifier, bharal.RuleClassifier(), WIDE, WIDE_TARGET > 1),
    "rules classes": case(
        fit_classifier,
        bharal.RuleClassifier(class_weight="balanced"),
        FRAME.where(FRAME < 3.8),
        np.digitize(A * B, [3, 8]),
    ),
    "rules constrained": case(
        fit_classifier,
        bharal.RuleClassifier(6, positive=True, min_precision=0.8),
        WIDE,
        WIDE_TARGET > 2,
    ),
    "logic literals": case(synthesize, OUTPUTS),
    "logic gates": case(synthesize, OUTPUTS, cost="gates"),
    "logic depth": case(synthesize, BITS.sum(axis=1) > 3, cost="gates", max_depth=7),
    "logic nand": case(synthesize, np.where(BITS[:, 0], np.nan, OUTPUTS[:, 0]), gates=["nand"]),
    "optimize reals": case(minimize, compute_rastrigin, [(-5, 5)] * 6, max_evaluations=12_000),
    "optimize surrogate": case(minimize, compute_rastrigin, [(-2, 2)] * 2, max_evaluations=40),
    "optimize constrained": case(
        minimize, np.sum, [(-2, 2)] * 4, lambda x: x[0] - x[1], equalities=lambda x: x @ x - 1
    ),
    "optimize bits": case(minimize, lambda x: abs(x @ NOISE[:40] - 1), bharal.Bits(40)),
    "optimize permutation": case(
        minimize, lambda order: np.abs(np.diff(A[order])).sum(), bharal.Permutation(15)
    ),
    "optimize mixed": case(
        minimize,
        lambda v: (v["n"] - 7.2) ** 2 + abs(v["x"] - len(v["kind"])),
        {"n": bharal.Integer(0, 99), "x": bharal.Real(0, 9), "kind": bharal.Choice(["ab", "c"])},
    ),
    "optimize front": case(
        minimize, lambda x: (x @ x, (x - 1) @ (x - 1)), [(-2, 2)] * 3, max_evaluations=600
    ),
    "optimize residuals": case(
        minimize, lambda p: p[0] * np.exp(p[1] * A) - B, [(-3, 3)] * 2, residuals=True
    ),
    "optimize noisy": minimize_noisy,
    "command formula": case(
        run_commands,
        "formula pump.csv --evaluations 60000 --save m.json",
        "predict m.json pump_new.csv --interval 0.9",
        *list_exports("python c r matlab latex sql mysql excel"),
    ),
    "command template": case(
        run_commands, "formula enzyme.csv --evaluations 20000 --holdout 0 --json"
    ),
    "command classical": case(run_commands, "formula pump.csv --classical --evaluations 3000"),
    "command rules": case(
        run_commands,
        "rules seals.csv --save m.json",
        "predict m.json seals.csv --reason",
        *list_exports("python sql excel"),
    ),
    "command logic": case(
        run_commands,
        "logic 'a&b | a&c | b^c' --save m.json",
        *list_exports("verilog blif c python"),
    ),
    "command dynamics": case(
        run_commands,
        "dynamics fermenter.csv --order hours --group batch --evaluations 30000 --save m.json",
        *list_exports("python c r matlab latex"),
    ),
    "command optimize": case(
        run_commands, "minimize '(x-1)^2+n' --var x=0:3 --var n=0:9:int --constraint 'n > 2*x'"
    ),
}

if __name__ == "__main__":
    action, path, *prefixes = sys.argv[1:]
    results = {
        name: str(run()) for name, run in CASES.items() if name.startswith(tuple(prefixes) or "")
    }
    if action == "record":
        Path(path).write_text(json.dumps(results, indent=1))
        sys.exit()
    expected = json.loads(Path(path).read_text())
    changed = [name for name in results if results[name] != expected[name]]
    for name in changed:
        lines = expected[name].splitlines(), results[name].splitlines()
        print(*difflib.unified_diff(*lines, name, name, n=0, lineterm=""), sep="\n")
    print(f"{len(results) - len(changed)} of {len(results)} results are unchanged.")
    sys.exit(bool(changed))
