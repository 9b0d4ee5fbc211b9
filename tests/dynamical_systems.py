"""Simulated runs of known systems, for the tests of dynamics."""

import numpy as np
from scipy.integrate import solve_ivp

import bharal
from bharal.expression import tree as trees
from bharal.expression.printer import format_expression


def simulate(rates, initial, times, noise=0.0, seed=0):
    """Return a table with the time `t`. `initial` is by state, and `noise` is a relative SD."""
    span, values = times[[0, -1]], [*initial.values()]
    path = solve_ivp(rates, span, values, "DOP853", times, rtol=1e-11, atol=1e-13).y
    path = path * (1 + noise * np.random.default_rng(seed).standard_normal(path.shape))
    return {"t": times, **dict(zip(initial, path, strict=True))}


def stack_runs(*tables):
    """Return one table, whose column `run` identifies each of `tables`."""
    labels = [np.full(len(table["t"]), f"run {index}") for index, table in enumerate(tables)]
    columns = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
    return {"run": np.concatenate(labels)} | columns


def fit_system(table, **options):
    return bharal.find_dynamics(table, **{"max_evaluations": 20_000} | options)


def format_structure(rate):
    """Return the text of `rate`, with `c` for each fitted parameter."""
    names = [column.name for column in rate.schema.inputs] + ["c"]
    tree = trees.replace_parameters(rate.form, lambda _: trees.Variable(len(names) - 1))
    return format_expression(tree, names.__getitem__)


def list_structures(system):
    return [format_structure(rate) for rate in system.rates.values()]


def list_constants(system):
    return [c.value for rate in system.rates.values() for c in rate.estimates.constants]


def compute_predation(_, z):
    return 1.13 * z[0] - 0.43 * z[0] * z[1], 0.17 * z[0] * z[1] - 0.61 * z[1]


def compute_epidemic(_, z):
    infection, recovery = 0.00137 * z[0] * z[1], 0.31 * z[1]
    return -infection, infection - recovery, recovery


def compute_lorenz(_, z):
    return 9.7 * (z[1] - z[0]), z[0] * (27.3 - z[2]) - z[1], z[0] * z[1] - 2.6 * z[2]
