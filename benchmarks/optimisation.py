"""The optimiser, against cma, pygmo, DEAP, pymoo and Optuna. See docs/benchmarks.md."""

import harness  # isort: skip

import json
import random

import bbob
import numpy as np
from harness import print_header, print_row, time_call, time_fastest
from mixed_problems import PROBLEMS
from objectives import compute_rastrigin, count_ones
from peer_process import call_peer

import bharal


def measure_reference(options):
    """seeds of 100 that come within 1e-7 of the maximum of x + 5 sin 5x + 2 cos 3x"""

    def evaluate_reference(x):
        return x + 5 * np.sin(5 * x) + 2 * np.cos(3 * x)

    results = (
        bharal.maximize(evaluate_reference, bharal.Real(0, 9), seed=seed) for seed in range(100)
    )
    print(sum(abs(result.fun - 13.049680689) < 1e-7 for result in results))


def measure_black_box(options):
    """BBOB's 24 functions, instances 21 to 23: the fraction of targets reached"""
    print_header("dimension", "bharal", "IPOP-CMA-ES", "CPU ratio")
    runs = [(function, instance) for function in range(1, 25) for instance in (21, 22, 23)]

    def measure_mean_fraction(solver, dimension):
        return float(
            np.mean([bbob.measure_target_fraction(solver, *run, dimension) for run in runs])
        )

    measure_mean_fraction(bbob.run_bharal, 2)  # compile
    for dimension in (2, 5, 10, 20):
        ours, our_time = time_call(measure_mean_fraction, bbob.run_bharal, dimension)
        theirs, their_time = time_call(measure_mean_fraction, bbob.run_ipop_cma_es, dimension)
        print_row(dimension, ours, theirs, f"1/{their_time / our_time:.0f}")


def time_bharal_ga(objective, space, population, generations):
    algorithm, count = bharal.GeneticAlgorithm(population), population * generations
    settings = {"vectorized": True, "max_evaluations": count, "algorithm": algorithm}
    return count / time_fastest(lambda: bharal.minimize(objective, space, **settings))


def time_deap_ga(compute_length, cities, population, generations):
    from deap import algorithms, base, creator, tools

    creator.create("Shortest", base.Fitness, weights=(-1.0,))
    creator.create("Tour", list, fitness=creator.Shortest)
    toolbox = base.Toolbox()
    toolbox.register("evaluate", lambda tour: (compute_length(np.array(tour)),))
    toolbox.register("mate", tools.cxOrdered)
    toolbox.register("mutate", tools.mutInversion)
    toolbox.register("select", tools.selTournament, tournsize=2)
    tours = [creator.Tour(random.sample(range(cities), cities)) for _ in range(population)]
    seconds = time_fastest(
        lambda: algorithms.eaSimple(tours, toolbox, 0.9, 0.5, generations, verbose=False), 3
    )
    return population * generations / seconds


def make_tour_length(points):
    distances = np.rint(np.linalg.norm(points[:, None] - points, axis=2))
    following, flat = np.roll(np.arange(len(points)), -1), distances.ravel()
    return lambda tour: flat.take(tour * len(points) + tour.take(following, axis=-1)).sum(axis=-1)


def measure_throughput(options):
    """GeneticAlgorithm's thousand offspring a second, with a vectorised objective"""
    print_header("problem", "population", "bharal", "peer", "ratio", "the objective alone")
    compute_length = make_tour_length(np.random.default_rng(0).uniform(0, 4000, (100, 2)))
    bits, bounds = ([0] * 1000, [1] * 1000), ([-5.12] * 30, [5.12] * 30)
    on_bits = call_peer("measure_pygmo_rate", count_ones, bits, 1000, 100, 200)
    for label, objective, space, population, peer in (
        (
            "1,000 bits (pygmo)",
            count_ones,
            bharal.Bits(1000),
            100,
            on_bits,
        ),
        ("the same as uint8", count_ones, bharal.Bits(1000, np.uint8), 100, on_bits),
        (
            "30 reals (pygmo)",
            compute_rastrigin,
            bharal.Real(-5.12, 5.12, 30),
            100,
            call_peer("measure_pygmo_rate", compute_rastrigin, bounds, 0, 100, 300),
        ),
        (
            "30 reals (pygmo)",
            compute_rastrigin,
            bharal.Real(-5.12, 5.12, 30),
            1000,
            call_peer("measure_pygmo_rate", compute_rastrigin, bounds, 0, 1000, 100),
        ),
        (
            "100 cities (DEAP)",
            compute_length,
            bharal.Permutation(100),
            100,
            time_deap_ga(compute_length, 100, 100, 50),
        ),
    ):
        ours = time_bharal_ga(objective, space, population, 300)
        batch = space.decode_genes(space.sample(population, np.random.default_rng(0)))
        alone = (
            200 * population / time_fastest(lambda f=objective, x=batch: [f(x) for _ in range(200)])
        )
        print_row(
            label, population, round(ours / 1e3), round(peer / 1e3), ours / peer, alone / peer
        )


def measure_overhead(options):
    """microseconds an evaluation, beyond a plain Python objective's own, over 20,000"""
    print_header("space", "default", "GeneticAlgorithm")
    weights = np.random.default_rng(0).random(100)
    mixed = {"a": bharal.Real(0, 1), "b": bharal.Integer(0, 99), "c": bharal.Choice([1, 2, 3])}
    for label, objective, space in (
        ("2 reals", lambda x: x @ x, [(-5, 5)] * 2),
        ("10 reals", lambda x: x @ x, [(-5, 5)] * 10),
        ("30 reals", compute_rastrigin, [(-5, 5)] * 30),
        ("100 bits", lambda x: np.sin(x @ weights), bharal.Bits(100)),
        (
            "100 cities",
            make_tour_length(np.random.default_rng(0).random((100, 2)) * 999),
            bharal.Permutation(100),
        ),
        ("3 mixed", lambda p: (p["a"] - 0.3) ** 2 + abs(p["b"] - 7) * p["c"], mixed),
    ):
        x = bharal.minimize(objective, space, max_evaluations=1).x
        objective_seconds = time_fastest(lambda f=objective, x=x: [f(x) for _ in range(20_000)])
        totals = (
            time_fastest(
                lambda f=objective, s=space, a=algorithm: bharal.minimize(
                    f, s, max_evaluations=20_000, algorithm=a
                ),
                3,
            )
            for algorithm in (None, bharal.GeneticAlgorithm())
        )
        print_row(label, *((total - objective_seconds) / 20_000 * 1e6 for total in totals))


def measure_fronts(options):
    """several objectives, 25,000 evaluations: hypervolume from 1.1 on each axis, against NSGA-II"""
    from pymoo.algorithms.moo.nsga2 import NSGA2
    from pymoo.indicators.hv import HV
    from pymoo.optimize import minimize
    from pymoo.problems import get_problem

    def evaluate_problem(problem, x):
        problem._evaluate(x, out := {})  # the bare function, without pymoo's own wrapping
        return out["F"]

    print_header("problem", "hypervolume", "pymoo's", "speed ratio")
    for name in ("zdt1", "zdt2", "zdt3", "dtlz2"):
        problem = get_problem(name)
        space, volume = [(0, 1)] * problem.n_var, HV(np.full(problem.n_obj, 1.1))

        def run(problem=problem, space=space):
            return bharal.minimize(
                lambda x: evaluate_problem(problem, x), space, None, True, 25_000
            )

        theirs, seconds = time_call(minimize, problem, NSGA2(100), ("n_eval", 25_000), seed=0)
        print_row(
            name, f"{volume(run().fun):.4f}", f"{volume(theirs.F):.4f}", seconds / time_fastest(run)
        )


def run_optuna(objective, space, constraints, evaluations, seed):
    import optuna

    def sample_variable(trial, name, variable):
        if isinstance(variable, bharal.Choice):
            return trial.suggest_categorical(name, variable.options)
        if isinstance(variable, bharal.Integer):
            return trial.suggest_int(name, variable.low, variable.high)
        return trial.suggest_float(name, variable.low, variable.high, log=variable.log)

    def score(trial):
        candidate = {
            name: sample_variable(trial, name, variable) for name, variable in space.items()
        }
        constraint_values = np.atleast_1d(constraints(candidate) if constraints else []).tolist()
        for index, value in enumerate(constraint_values):
            trial.set_constraint(str(index), value)
        trial.set_user_attr("is_feasible", all(value <= 0 for value in constraint_values))
        return objective(candidate)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(score, evaluations)
    values = [trial.value if trial.user_attrs["is_feasible"] else np.inf for trial in study.trials]
    return np.minimum.accumulate(values)


def run_bharal(objective, space, constraints, evaluations, seed):
    """Constraints come back with the score, so each check costs an evaluation, as for Optuna."""

    def simulate(candidate):
        return bharal.Outcome(objective(candidate), constraints(candidate) if constraints else ())

    result = bharal.minimize(simulate, space, max_evaluations=evaluations, seed=seed)
    return result.fun if result.success else np.inf


def measure_small_budgets(options):
    """the median best of 5 seeds after 100 and 300 evaluations, against Optuna's TPE"""
    print_header("problem", "100", "Optuna", "300", "Optuna")
    wins = np.zeros(2, int)
    for name, problem in PROBLEMS.items():
        theirs = np.median(
            [run_optuna(*problem, 300, seed)[[99, 299]] for seed in range(5)], axis=0
        )
        ours = [np.median([run_bharal(*problem, n, seed) for seed in range(5)]) for n in (100, 300)]
        wins += ours < theirs
        print_row(name, *(f"{value:.5g}" for value in (ours[0], theirs[0], ours[1], theirs[1])))
    print(f"\nBetter on {wins[0]} and {wins[1]} of {len(PROBLEMS)}.")


def read_knapsack(path):
    numbers = np.array(path.read_text().split(), float)
    count = int(numbers[0])
    if path.stem.startswith("knapPI"):
        return numbers[1:-1:2], numbers[None, 2:-1:2], numbers[-1:]
    limits = int(numbers[1])
    return (
        numbers[3 : 3 + count],
        numbers[3 + count : -limits].reshape(limits, -1),
        numbers[-limits:],
    )


def measure_combinatorial(options):
    """the gap to the optimum in per cent after 5 s, with a plain Python objective"""
    print_header("problem", "gap", "evaluations")
    bharal.minimize(lambda x: x[0], bharal.Permutation(50), max_evaluations=5000)  # compile
    bharal.minimize(lambda x: x[0], bharal.Bits(50), max_evaluations=5000)
    for path in harness.list_files(options, "tsplib/*.tsp") + harness.list_files(
        options, "knapsack/*.txt"
    ):
        optima = json.loads((path.parent / "optima.json").read_text())
        optimum = optima[path.stem]["optimum"]
        if path.suffix == ".tsp":
            lines = path.read_text().split("NODE_COORD_SECTION")[1].replace("EOF", "")
            points = np.array(lines.split(), float).reshape(-1, 3)[:, 1:]
            result = bharal.minimize(
                make_tour_length(points), bharal.Permutation(len(points)), max_time=5
            )
        else:
            profits, weights, capacities = read_knapsack(path)

            def compute_excess(x, weights=weights, capacities=capacities):
                return weights @ x - capacities

            result = bharal.maximize(
                profits.dot, bharal.Bits(len(profits)), compute_excess, max_time=5
            )
        print_row(path.stem, 100 * abs(result.fun / optimum - 1), result.nfev)


if __name__ == "__main__":
    harness.main(
        measure_reference,
        measure_black_box,
        measure_throughput,
        measure_overhead,
        measure_fronts,
        measure_small_budgets,
        measure_combinatorial,
    )
