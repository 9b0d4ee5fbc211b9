"""The peers that have no build for Python 3.15. `peer_process.py` runs this script under 3.14.

It cannot import bharal, or use syntax newer than 3.14.
"""

import harness  # isort: skip

import functools
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

import minionpy
import numpy as np
import pygmo
import pyoperon
from pyoperon.sklearn import SymbolicRegressor

operon_models = []  # the caller refers to a fitted model by its index


def fit_operon(X, y, max_seconds):
    """Fit Operon at its most accurate settings. Return the model's index and its node count."""
    model = SymbolicRegressor(
        allowed_symbols="add,sub,mul,div,exp,log,sin,cos,sqrt,square,constant,variable",
        objectives=["r2"],
        population_size=500,
        max_length=50,
        max_depth=10,
        optimizer="lm",
        optimizer_iterations=5,
        tournament_size=5,
        generations=10**6,
        max_evaluations=10**9,
        max_time=max_seconds,
        n_threads=1,
        random_state=0,
    )
    operon_models.append(model.fit(np.asfortranarray(X), y))
    return len(operon_models) - 1, int(model.stats_["model_complexity"])


def predict_operon(model_index, X):
    return operon_models[model_index].predict(np.asfortranarray(X))


def format_operon(model_index, variable_names):
    model = operon_models[model_index]
    return model.get_model_string(model.model_, 12, variable_names)


def time_operon_evaluator(expressions, columns, repeat_count):
    """Return Operon's values of `expressions`, and the least CPU seconds of `repeat_count` passes.

    An expression is a postfix list of ("Constant", value), ("Variable", index) or (operator, None).
    """
    dataset = pyoperon.Dataset(np.asfortranarray(columns.T))
    hashes = {variable.Index: variable.Hash for variable in dataset.Variables}

    def create_node(kind, operand):
        if kind == "Constant":
            return pyoperon.Node.Constant(operand)
        if kind != "Variable":
            return getattr(pyoperon.Node, kind)()
        node = pyoperon.Node.Variable(1.0)
        node.HashValue = hashes[operand]
        return node

    trees = [
        pyoperon.Tree([create_node(*token) for token in expression]).UpdateNodes()
        for expression in expressions
    ]
    row_count = columns.shape[1]
    values = np.zeros(len(trees) * row_count, np.float32)
    arguments = trees, dataset, pyoperon.Range(0, row_count), values, 1
    return values, harness.time_fastest(lambda: pyoperon.EvaluateTrees(*arguments), repeat_count)


def create_pygmo_problem(objective, bounds, integer_count=0):
    class Problem:
        def fitness(self, x):
            return [objective(x)]

        def get_bounds(self):
            return bounds

        def get_nix(self):
            return integer_count

    return Problem()


def measure_pygmo_rate(objective, bounds, integer_count, population_size, generation_count):
    """Return the offspring per CPU second of pygmo's genetic algorithm."""
    problem = create_pygmo_problem(objective, bounds, integer_count)
    population = pygmo.population(problem, population_size)
    algorithm = pygmo.algorithm(pygmo.sga(generation_count))
    seconds = harness.time_fastest(lambda: algorithm.evolve(population), 3)
    return population_size * generation_count / seconds


def minimize_with_pygmo(objective, bounds, evaluation_count):
    """Return the least value that pygmo's self-adaptive differential evolution finds."""
    population = pygmo.population(create_pygmo_problem(objective, bounds), 20, seed=0)
    algorithm = pygmo.algorithm(pygmo.sade(evaluation_count // 20 - 1, ftol=0, xtol=0, seed=0))
    return algorithm.evolve(population).champion_f[0]


@functools.cache
def load_cec_2006(number):
    return pygmo.problem(pygmo.cec2006(number))


def describe_cec_2006(number):
    """Return a problem's bounds by variable, its best known value and its number of equalities."""
    problem = load_cec_2006(number)
    best_value = problem.fitness(pygmo.cec2006(number).best_known())[0]
    return np.transpose(problem.get_bounds()), best_value, problem.get_nec()


def evaluate_cec_2006(number, x):
    """Return the objective's value, then the equalities, then the inequalities."""
    return load_cec_2006(number).fitness(x)


@functools.cache
def load_cec_2022(number, dimension):
    return minionpy.CEC2022Functions(number, dimension)


def get_cec_2022_optimum(number, dimension):
    return load_cec_2022(number, dimension).f_opt


def evaluate_cec_2022(number, candidates):
    return load_cec_2022(number, candidates.shape[1])(candidates.tolist())


def minimize_with_minionpy(number, bounds, method, evaluation_count, seed):
    """Return the least value that `method` finds for a CEC 2022 function."""
    function = load_cec_2022(number, len(bounds))
    minimizer = minionpy.Minimizer(function, bounds, None, method, evaluation_count, seed=seed)
    return minimizer.optimize().fun


def serve_calls(connection):
    """Answer each (function name, arguments) with the result and its CPU seconds, until EOF."""
    connection.send(None)
    with suppress(EOFError):
        while True:
            function_name, arguments = connection.recv()
            connection.send(harness.time_call(globals()[function_name], *arguments))


if __name__ == "__main__":
    serve_calls(Connection(int(sys.argv[1])))
