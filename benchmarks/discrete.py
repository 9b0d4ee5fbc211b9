"""Assignments, rosters and schedules, against `milp` and two peers. See docs/benchmarks.md."""

import harness  # isort: skip

import itertools
import math
import random

import discrete_problems as problems
import numpy as np
from harness import print_header, print_row, time_call

import bharal

INSTANCE_SEED = 100  # tuning used the instances 0 and 1
ASSIGNMENTS = {
    "teams": lambda: problems.make_teams(INSTANCE_SEED),
    "integer_teams": lambda: problems.make_teams(INSTANCE_SEED, 120, 10, as_integers=True),
    "assignment_c": lambda: problems.make_assignment(INSTANCE_SEED, 100, 10),
    "assignment_d": lambda: problems.make_assignment(INSTANCE_SEED, 100, 5, is_correlated=True),
    "roster": lambda: problems.make_roster(INSTANCE_SEED),
    "roster_total": lambda: problems.make_roster(INSTANCE_SEED, as_total=True),
    "shift_roster": lambda: problems.make_shift_roster(INSTANCE_SEED),
}
PUBLISHED_OPTIMA = {"ft10": 930, "A-n32-k5": 784}


def run_bharal(problem, seed, as_outcome=False, max_evaluations=None):
    """Return the best feasible value. With `as_outcome`, each check costs an evaluation."""
    objective, space, constraints, equalities, *_ = problem

    def simulate(x):
        values = (function(x) if function else () for function in (constraints, equalities))
        return bharal.Outcome(objective(x), *values)

    options = {"seed": seed, "max_evaluations": max_evaluations}
    if as_outcome and (constraints or equalities):
        result = bharal.minimize(simulate, space, **options)
    else:
        result = bharal.minimize(objective, space, constraints, equalities=equalities, **options)
    return result.fun if result.success else math.inf


def compute_gap(values, optimum):
    return float(100 * (np.median(values) / optimum - 1))


def iterate_assignments(options):
    for name, make_problem in ASSIGNMENTS.items():
        if not options.only or name in options.only.split(","):
            yield name, (problem := make_problem()), problems.find_lower_bound(problem)


def iterate_schedules(options):
    for path in harness.list_files(options, "jobshop/ft10.txt"):
        yield path.stem, problems.read_job_shop(path), PUBLISHED_OPTIMA[path.stem]
    for path in harness.list_files(options, "routing/A-n32-k5.vrp"):
        yield path.stem, problems.read_routing(path), PUBLISHED_OPTIMA[path.stem]


def measure_assignments(options):
    """the median gap to milp's optimum or bound in per cent, with the default budget"""
    print_header("problem", "functions", "Outcome")
    for name, problem, optimum in iterate_assignments(options):
        runs = (
            [run_bharal(problem, seed, as_outcome) for seed in range(options.seeds)]
            for as_outcome in (False, True)
        )
        print_row(name, *(compute_gap(values, optimum) for values in runs))


def measure_schedules(options):
    """the median gap to the published optimum in per cent, and CPU seconds, by default"""
    print_header("problem", "gap", "seconds")
    for name, problem, optimum in iterate_schedules(options):
        run_bharal(problem, 0, max_evaluations=3000)  # compile
        runs = [time_call(run_bharal, problem, seed) for seed in range(options.seeds)]
        values, seconds = zip(*runs, strict=True)
        print_row(name, compute_gap(values, optimum), float(np.median(seconds)))


class PenalizedObjective:
    """The objective of a row of genes plus `weight` times its violation. It keeps the best."""

    def __init__(self, problem, weight):
        self.problem, self.weight, self.best = problem, weight, math.inf

    def __call__(self, genes):
        objective, space, constraints, equalities, *_ = self.problem
        x = space.decode_genes(genes).reshape(space.shape)
        value, violation = objective(x), np.abs(equalities(x)).sum() if equalities else 0
        violation += np.maximum(constraints(x), 0).sum() if constraints else 0
        self.best = self.best if violation else min(self.best, value)
        return value + self.weight * violation


def run_annealer(problem, seed, weight, temperature, evaluation_count):
    """Anneal by swaps and changes, or insertions and reversals, cooling tenfold."""
    space, evaluate, rng = problem.space, PenalizedObjective(problem, weight), random.Random(seed)
    genes = space.sample(1, np.random.default_rng(seed))[0]
    energy, is_ordered = evaluate(genes), isinstance(space, bharal.Permutation)
    for step in range(evaluation_count - 1):
        child = genes.copy()
        while (child == genes).all():
            i, j = sorted(rng.sample(range(len(genes)), 2))
            if (kind := rng.randrange(3 if is_ordered else 2)) == 0:
                child[i], child[j] = child[j], child[i]
            elif not is_ordered:
                child[rng.randrange(len(genes))] = rng.randint(*space.limits)
            else:
                segment = genes[i : j + 1]
                child[i : j + 1] = (
                    segment[::-1] if kind == 1 else np.roll(segment, rng.choice((-1, 1)))
                )
        threshold = temperature * 0.1 ** (step / evaluation_count) * rng.expovariate()
        if (value := evaluate(child)) <= energy + threshold:
            genes, energy = child, value
    return evaluate.best


def run_pymoo(problem, seed, weight, evaluation_count):
    """Run pymoo's GA: order crossover and inversion, or uniform crossover and random resets."""
    from pymoo.algorithms.soo.nonconvex.ga import GA
    from pymoo.core.mutation import Mutation
    from pymoo.core.problem import Problem
    from pymoo.operators.crossover.ox import OrderCrossover
    from pymoo.operators.crossover.ux import UniformCrossover
    from pymoo.operators.mutation.inversion import InversionMutation
    from pymoo.optimize import minimize

    space, evaluate = problem.space, PenalizedObjective(problem, weight)
    rng, is_ordered = np.random.default_rng(seed), isinstance(space, bharal.Permutation)

    class Adapter(Problem):
        def _evaluate(self, population, out, *args, **kwargs):
            rows = space.sorted_genes[population] if is_ordered else population
            out["F"] = np.array([evaluate(genes) for genes in rows], float)

    class ResetMutation(Mutation):
        def _do(self, problem, population, **kwargs):
            is_reset = rng.random(population.shape) < 2 / space.width
            return np.where(is_reset, space.sample(len(population), rng), population)

    operators = {"crossover": UniformCrossover(), "mutation": ResetMutation()}
    if is_ordered:
        operators = {"crossover": OrderCrossover(), "mutation": InversionMutation()}
    initial = (bharal.Permutation(space.width) if is_ordered else space).sample(50, rng)
    algorithm = GA(50, initial, eliminate_duplicates=False, **operators)
    minimize(Adapter(space.width), algorithm, ("n_eval", evaluation_count), seed=seed)
    return evaluate.best


def measure_equal_evaluations(options):
    """the median gap in per cent after 20,000 evaluations, each with its constraints"""
    print_header("problem", "bharal", "tuned annealer", "pymoo's GA")
    count, seeds = options.evaluations or 20_000, range(options.seeds)
    schedules = iterate_schedules(options) if options.data else ()
    for name, problem, optimum in itertools.chain(iterate_assignments(options), schedules):
        is_constrained = problem.constraints or problem.equalities
        weights = (3, 10, 40) if is_constrained else (0,)
        # The annealer's penalty and temperature are the best of a grid, on another seed.
        grid = itertools.product(weights, (2, 10, 40))
        weight, temperature = min(grid, key=lambda pair: run_annealer(problem, 99, *pair, count))
        runs = (
            [run_bharal(problem, seed, True, count) for seed in seeds],
            [run_annealer(problem, seed, weight, temperature, count) for seed in seeds],
            [run_pymoo(problem, seed, weights[-1], count) for seed in seeds],
        )
        print_row(name, *(compute_gap(values, optimum) for values in runs))


if __name__ == "__main__":
    harness.main(measure_assignments, measure_schedules, measure_equal_evaluations)
