"""The BBOB functions: the fraction of 51 targets, from 1e2 to 1e-8, that a run reaches."""

import numpy as np

TARGETS = np.logspace(2, -8, 51)
EVALUATIONS_PER_DIMENSION = 2000


def measure_target_fraction(solver, function, instance, dimension):
    import ioh

    problem = ioh.get_problem(function, instance, dimension)
    budget = EVALUATIONS_PER_DIMENSION * dimension
    solver(problem, dimension, budget, problem.optimum.y + TARGETS[-1], instance)
    assert problem.state.evaluations <= budget
    return np.mean(problem.state.current_best.y - problem.optimum.y <= TARGETS)


def run_bharal(problem, dimension, budget, target, seed):
    import bharal

    space = [(-5, 5)] * dimension
    bharal.minimize(problem, space, max_evaluations=budget, target=target, seed=seed)


def run_ipop_cma_es(problem, dimension, budget, target, seed):
    """The `cma` package, restarted from random points with twice the population each time."""
    import cma

    rng, population = np.random.default_rng(seed), 4 + int(3 * np.log(dimension))
    while True:
        settings = {"bounds": [-5, 5], "popsize": population, "verbose": -9}
        settings["seed"] = int(rng.integers(1, 2**31))
        strategy = cma.CMAEvolutionStrategy(rng.uniform(-4, 4, dimension), 2, settings)
        while not strategy.stop():
            candidates = strategy.ask()
            scores = [problem(x) for x in candidates[: budget - problem.state.evaluations]]
            if problem.state.evaluations == budget or min(scores) <= target:
                return
            strategy.tell(candidates, scores)
        population *= 2
