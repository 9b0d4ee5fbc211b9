"""Small simulated experiments, each from a model that textbooks fit. See docs/benchmarks.md."""

import re

import numpy as np
import pandas as pd
import sympy

# The model, its constants, each input's design, the replicate count, and the noise: a fraction
# of the value on the log scale, and else of the largest value. Every other one was tuned on.
MODELS = {
    "enzyme": ("V*x/(K + x)", {"V": 87, "K": 3.1}, {"x": (0.4, 30, 8, "log")}, 2, 0.03, "plain"),
    "charging": (
        "A*(1 - exp(-k*x))",
        {"A": 4.8, "k": 0.37},
        {"x": (0.5, 10, 14)},
        1,
        0.02,
        "plain",
    ),
    "cooling": (
        "a + b*exp(-k*x)",
        {"a": 21, "b": 63, "k": 0.07},
        {"x": (0, 45, 16)},
        1,
        0.01,
        "plain",
    ),
    "allometry": ("a*x**b", {"a": 3.4, "b": 0.68}, {"x": (0.02, 900, 35, "log")}, 1, 0.25, "log"),
    "growth": (
        "A/(1 + exp((m - x)/s))",
        {"A": 640, "m": 9, "s": 1.9},
        {"x": (0, 20, 21)},
        1,
        0.025,
        "plain",
    ),
    "tumour": (
        "A*exp(-b*exp(-k*x))",
        {"A": 2.7, "b": 5.5, "k": 0.21},
        {"x": (1, 26, 18)},
        1,
        0.02,
        "plain",
    ),
    "dose": (
        "A/(1 + (x/m)**b)",
        {"A": 96, "m": 4.2, "b": 1.7},
        {"x": (0.1, 100, 9, "log")},
        3,
        0.04,
        "plain",
    ),
    "assay": (
        "c + A/(1 + (m/x)**b)",
        {"c": 0.11, "A": 2.3, "m": 37, "b": 1.3},
        {"x": (0.5, 2000, 10, "log")},
        2,
        0.015,
        "plain",
    ),
    "drug": (
        "a*exp(-k*x) + b*exp(-r*x)",
        {"a": 41, "k": 2.2, "b": 9, "r": 0.17},
        {"x": (0.1, 16, 14, "log")},
        2,
        0.06,
        "log",
    ),
    "tablet": (
        "A*(exp(-k*x) - exp(-r*x))",
        {"A": 13, "k": 0.13, "r": 1.1},
        {"x": (0.2, 24, 12, "log")},
        2,
        0.025,
        "plain",
    ),
    "rate": ("exp(a - b/x)", {"a": 19, "b": 6400}, {"x": (290, 380, 9)}, 1, 0.05, "log"),
    "decay": ("A*exp(-k*x)", {"A": 530, "k": 0.043}, {"x": (0, 90, 12)}, 1, 0.07, "log"),
    "spring": ("a + b*x", {"a": 1.3, "b": 0.41}, {"x": (1, 12, 8)}, 1, 0.03, "plain"),
    "yield": (
        "a + b*x + c*x**2",
        {"a": 31, "b": 0.62, "c": -0.0021},
        {"x": (0, 220, 7)},
        3,
        0.035,
        "plain",
    ),
    "peak": (
        "c + A*exp(-((x - m)/w)**2)",
        {"c": 12, "A": 75, "m": 512, "w": 21},
        {"x": (440, 600, 41)},
        1,
        0.03,
        "plain",
    ),
    "isotherm": (
        "V[g]*x/(K + x)",
        {"V": 24, "K": 11},
        {"x": (2, 90, 7, "log"), "g": 4},
        1,
        0.03,
        "plain",
    ),
    "seedlings": (
        "A[g]/(1 + exp((m - x)/s))",
        {"A": 31, "m": 33, "s": 8},
        {"x": (7, 77, 9), "g": 6},
        1,
        0.03,
        "plain",
    ),
    "sleep": ("a[g] + b[g]*x", {"a": 250, "b": 11}, {"x": (0, 9, 10), "g": 10}, 1, 0.04, "plain"),
    "output": (
        "a*x**b*z**c",
        {"a": 1.9, "b": 0.36, "c": 0.61},
        {"x": (3, 400, 7, "log"), "z": (5, 90, 5, "log")},
        1,
        0.1,
        "log",
    ),
    "flow": (
        "a*x/(z + b)",
        {"a": 27, "b": 6},
        {"x": (10, 200, 6), "z": (8, 90, 4)},
        1,
        0.015,
        "plain",
    ),
    "learning": ("a + b*log(x)", {"a": 42, "b": 9.5}, {"x": (1, 200, 15, "log")}, 1, 0.02, "plain"),
    "season": (
        "a + b*x + c*sin(2*pi*x/12 + p)",
        {"a": 50, "b": 0.2, "c": 9, "p": 0.8},
        {"x": (1, 72, 72)},
        1,
        0.025,
        "plain",
    ),
    "inhibition": (
        "V*x/(K + x + x**2/J)",
        {"V": 50, "K": 2.2, "J": 35},
        {"x": (0.3, 150, 12, "log")},
        2,
        0.025,
        "plain",
    ),
    "fish": (
        "L[g]*(1 - exp(-k*(x - t)))",
        {"L": 71, "k": 0.28, "t": -0.6},
        {"x": (1, 12, 12), "g": 2},
        2,
        0.03,
        "plain",
    ),
    "leaves": ("a[g]*x**b", {"a": 0.7, "b": 1.84}, {"x": (2, 30, 9, "log"), "g": 5}, 1, 0.1, "log"),
    "light": ("a/(x + b)**2", {"a": 4100, "b": 2.4}, {"x": (3, 60, 13)}, 1, 0.03, "log"),
}


def generate_tables(seed=0):
    """Each experiment's description, and its rows."""
    for index, (name, (formula, constants, design, repeats, noise, scale)) in enumerate(
        MODELS.items()
    ):
        rng = np.random.default_rng([seed, index])
        axes = {
            column: [f"g{level}" for level in range(axis)]
            if isinstance(axis, int)
            else (np.geomspace if axis[3:] else np.linspace)(*axis[:3]).round(3)
            for column, axis in reversed(design.items())
        }
        frame = pd.MultiIndex.from_product(axes.values(), names=axes).to_frame(index=False)
        frame = pd.concat([frame] * repeats, ignore_index=True)
        values = {column: frame[column].to_numpy() for column in frame if column != "g"} | constants
        for constant in re.findall(r"(\w+)\[g\]", formula):
            levels = np.exp(rng.normal(0, 0.25, design["g"])) * constants[constant]
            values[constant] = levels[frame["g"].str[1:].astype(int)]
        symbols = {key: sympy.Symbol(key) for key in values}
        truth = sympy.lambdify(
            [*symbols.values()], sympy.sympify(formula.replace("[g]", ""), symbols)
        )(*values.values())
        errors = noise * rng.normal(size=len(frame))
        frame["y"] = truth * np.exp(errors) if scale == "log" else truth + errors * truth.max()
        case = {"name": name, "target": "y", "formula": formula, "start": constants}
        yield case | {"scale": scale, "along": "x", "tuned": index % 2 == 0}, frame
