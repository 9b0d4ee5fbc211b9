"""One small problem for each job. Each function returns the printed result and a progress count."""

import itertools

import numpy as np

import bharal

_rng = np.random.default_rng(0)
X = _rng.uniform(1, 3, (200, 3))
Y = np.sin(X[:, 0] * X[:, 1]) + np.log(X[:, 2] + X[:, 0]) + _rng.normal(0, 0.02, 200)
X, Y = X.round(4), Y.round(4)  # the same on every machine, as the saved checkpoints need
BITS = np.array(list(itertools.product([0, 1], repeat=6)))
OUTPUTS = _rng.integers(0, 2, (64, 2))


def compute_rastrigin(x):
    return float(np.sum(x**2 - 3 * np.cos(6 * x)))


def run_formula(budget_factor=1, seed=0, **settings):
    model = bharal.SymbolicRegressor(
        max_evaluations=100_000 * budget_factor, random_state=seed, **settings
    )
    return str(model.fit(X, Y).front_), model.history_[-1].evaluations


def run_rules(budget_factor=1, seed=0, **settings):
    model = bharal.RuleClassifier(
        max_evaluations=30_000 * budget_factor, random_state=seed, **settings
    )
    return str(model.fit(X, np.digitize(Y, [0.8, 1.5])).rules_), model.history_[-1].evaluations


def run_logic(budget_factor=1, seed=0, **settings):
    circuit = bharal.synthesize(
        BITS, OUTPUTS, seed=seed, max_evaluations=int(20_000 * budget_factor), **settings
    )
    return str(circuit), -circuit.size


def run_short_logic(budget_factor=1, **settings):
    """Six rounds, where the saved checkpoint of `run_logic` has twelve."""
    return run_logic(budget_factor / 2, **settings)


def run_optimum(budget_factor=1, seed=0, **settings):
    bounds = [(-5, 5)] * 6
    result = bharal.minimize(
        compute_rastrigin, bounds, max_evaluations=700 * budget_factor, seed=seed, **settings
    )
    return f"{result.x.tolist()} {result.fun}", result.nfev


JOBS = [run_formula, run_rules, run_short_logic, run_optimum]
