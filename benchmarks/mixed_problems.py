"""Small problems over mixed spaces, some with constraints: name -> (objective, space, constraints).

The engineering designs are the textbook ones. The rest are test functions with mixed variables.
"""

import math

import numpy as np

from bharal import Choice, Integer, Real


def make_reals(count, low, high):
    return {f"x{i}": Real(low, high) for i in range(count)}


def to_vector(p):
    return np.array([value for name, value in p.items() if name.startswith("x")], float)


def compute_vessel_cost(p):
    shell, head, r, length = p["shell"] / 16, p["head"] / 16, p["r"], p["length"]
    return (
        0.6224 * shell * r * length
        + 1.7781 * head * r**2
        + shell**2 * (3.1661 * length + 19.84 * r)
    )


def compute_vessel_constraints(p):
    r = p["r"]
    volume = math.pi * r**2 * (p["length"] + 4 / 3 * r)
    return 0.0193 * r - p["shell"] / 16, 0.00954 * r - p["head"] / 16, 1 - volume / 1_296_000


def compute_spring_constraints(p):
    d, coil, n = p["d"], p["coil"], p["n"]
    stress = (4 * coil**2 - d * coil) / (12566 * (coil * d**3 - d**4)) + 1 / (5108 * d**2)
    return 1 - coil**3 * n / (71785 * d**4), stress - 1, 1 - 140.45 * d / (coil**2 * n)


MATERIALS = {"steel": (7.8, 210, 1.0), "aluminium": (2.7, 70, 2.6), "titanium": (4.5, 115, 6.0)}
SECTIONS = {"solid": (1.0, 1.0), "box": (0.36, 0.59), "I": (0.28, 0.5)}


def compute_beam_cost(p):
    density, _, unit_cost = MATERIALS[p["material"]]
    return density * unit_cost * SECTIONS[p["section"]][0] * p["b"] * p["h"] + 4 * p["spans"]


def compute_beam_constraints(p):
    stiffness = MATERIALS[p["material"]][1] * SECTIONS[p["section"]][1] * p["b"] * p["h"] ** 3
    return 4e5 / p["spans"] ** 3 / stiffness - 1, p["h"] / p["b"] - 5


def compute_training_loss(p):
    best_rate = {"sgd": -1.3, "adam": -3.0, "rmsprop": -3.4}[p["method"]]
    rate = math.log10(p["rate"]) - best_rate - 0.15 * (math.log2(p["batch"]) - 6)
    shape = 0.02 * (p["layers"] - 4) ** 2 + 0.3 * (p["dropout"] - 0.05 * p["layers"]) ** 2
    return math.tanh(0.3 * rate**2) + shape + 0.04 * (p["method"] != "adam") + 2 / p["batch"]


def compute_reactor_loss(p):
    speed = {"A": 1.0, "B": 2.2, "C": 0.6, "D": 1.7}[p["catalyst"]] * p["load"] ** 0.6
    production_rate = speed * math.exp(12 - 4500 / p["T"])
    loss_rate = {"A": 1.0, "B": 3.1, "C": 0.3, "D": 1.2}[p["catalyst"]] * math.exp(
        17 - 7000 / p["T"]
    )
    residence_time = p["time"] / p["tanks"]
    return (
        0.01 * p["tanks"]
        + 0.03 * p["load"]
        - (1 - (1 + production_rate * residence_time) ** -p["tanks"]) / (1 + loss_rate * p["time"])
    )


def compute_ackley(p):
    x = to_vector(p) - {"a": 1.0, "b": -2.0, "c": 3.0}[p["shift"]]
    value = (
        20
        + math.e
        - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2)))
        - np.exp(np.cos(math.tau * x).mean())
    )
    return value + 0.5 * (p["shift"] != "b")


def compute_rastrigin(p):
    x = to_vector(p) - 1.0
    return float((x**2 + 10 - 10 * np.cos(math.tau * x)).sum())


def compute_rosenbrock(p):
    x = to_vector(p)
    return float((100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum())


def compute_branin(p):
    x, y = p["x"], p["y"]
    bowl = (y - 5.1 * x**2 / (4 * math.pi**2) + 5 * x / math.pi - 6) ** 2
    return (bowl + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10) * p["scale"] + (p["k"] - 7) ** 2


def compute_settings_cost(p):
    table = np.random.default_rng(0).random((6, 5, 5))
    choices = [p[f"c{i}"] for i in range(6)]
    return (
        sum(table[i, choices[i - 1], choices[i]] for i in range(6))
        + (p["x"] - 0.2 * choices[0]) ** 2
    )


def compute_styblinski(p):
    x = to_vector(p)
    return float((x**4 - 16 * x**2 + 5 * x).sum() / 2)


def compute_stock_cost(p):
    demand, size = np.array([120, 300, 80, 45.0]), to_vector(p)
    return float(
        (50 * demand / size + size * [1, 0.5, 3, 4]).sum() * (1 + (p["safety"] - 0.3) ** 2)
    )


PROBLEMS = {
    "vessel": (
        compute_vessel_cost,
        {
            "shell": Integer(1, 99),
            "head": Integer(1, 99),
            "r": Real(10, 200),
            "length": Real(10, 200),
        },
        compute_vessel_constraints,
    ),
    "spring": (
        lambda p: (p["n"] + 2) * p["coil"] * p["d"] ** 2,
        {"d": Real(0.05, 0.2), "coil": Real(0.25, 1.3), "n": Integer(2, 15)},
        compute_spring_constraints,
    ),
    "gears": (
        lambda p: (1 / 6.931 - p["x0"] * p["x1"] / (p["x2"] * p["x3"])) ** 2,
        {f"x{i}": Integer(12, 60) for i in range(4)},
        None,
    ),
    "beam": (
        compute_beam_cost,
        {"material": Choice(list(MATERIALS)), "section": Choice(list(SECTIONS))}
        | {"b": Real(0.5, 10), "h": Real(1, 30), "spans": Integer(1, 6)},
        compute_beam_constraints,
    ),
    "training": (
        compute_training_loss,
        {"method": Choice(["sgd", "adam", "rmsprop"]), "rate": Real(1e-6, 1, log=True)}
        | {"batch": Integer(8, 512), "layers": Integer(1, 10), "dropout": Real(0, 0.8)},
        None,
    ),
    "reactor": (
        compute_reactor_loss,
        {"catalyst": Choice(list("ABCD")), "T": Real(300, 450), "tanks": Integer(1, 8)}
        | {"time": Real(0.1, 50, log=True), "load": Real(0.05, 5, log=True)},
        None,
    ),
    "ackley": (
        compute_ackley,
        make_reals(4, -10, 10) | {"x4": Integer(-10, 10), "shift": Choice(list("abc"))},
        None,
    ),
    "rastrigin": (
        compute_rastrigin,
        make_reals(3, -5, 5) | {"x3": Integer(-5, 5), "x4": Integer(-5, 5)},
        None,
    ),
    "rosenbrock": (
        compute_rosenbrock,
        make_reals(4, -3, 3) | {"x4": Integer(-3, 3), "x5": Integer(-3, 3)},
        lambda p: to_vector(p) @ to_vector(p) - 9,
    ),
    "branin": (
        compute_branin,
        {"x": Real(-5, 10), "y": Real(0, 15), "scale": Choice([3, 1, 2]), "k": Integer(0, 20)},
        None,
    ),
    "settings": (
        compute_settings_cost,
        {f"c{i}": Choice(range(5)) for i in range(6)} | {"x": Real(0, 1)},
        None,
    ),
    "styblinski": (
        compute_styblinski,
        make_reals(6, -5, 5) | {f"x{i}": Integer(-5, 5) for i in range(6, 10)},
        None,
    ),
    "stock": (
        compute_stock_cost,
        {f"x{i}": Integer(1, 400) for i in range(4)} | {"safety": Real(0, 1)},
        lambda p: to_vector(p) @ [1, 0.4, 2, 3] / 200 + p["safety"] / 5 - 1,
    ),
}
