"""The optimiser on what simulators bring: constraints, noise, residuals, and few calls.

No figure here but `busy` depends on the clock. See docs/benchmarks.md.
"""

import harness  # isort: skip

import functools
import itertools
import json
import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
from harness import print_header, print_row
from peer_process import call_peer

import bharal

SEEDS = range(5)


def select_names(options, names):
    return [name for name in names if not options.only or name in options.only.split(",")]


def measure_cec_2022(options):
    """CEC 2022 in 10 and 20 dimensions: the median error of three seeds, with a margin of 5%"""
    peers, errors = ("ARRDE", "jSO", "BIPOP_aCMAES"), []
    print_header("function", "dimension", "bharal", *peers)
    numbers = map(int, select_names(options, map(str, range(1, 13))))
    for number, n in itertools.product(numbers, (10, 20)):
        objective = functools.partial(call_peer, "evaluate_cec_2022", number)
        bounds = [(-100.0, 100.0)] * n
        runs = [
            [
                bharal.minimize(objective, bounds, None, True, 2000 * n, seed=seed).fun,
                *(
                    call_peer("minimize_with_minionpy", number, bounds, peer, 2000 * n, seed)
                    for peer in peers
                ),
            ]
            for seed in (1, 2, 3)
        ]
        optimum = call_peer("get_cec_2022_optimum", number, n)
        errors.append(np.maximum(np.median(runs, axis=0) - optimum, 1e-8))
        print_row(number, n, *errors[-1].tolist())
    ours, *theirs = np.transpose(errors)
    for peer, other in zip(peers, theirs, strict=True):
        print(f"{peer}: {(ours < 0.95 * other).sum()} wins, {(other < 0.95 * ours).sum()} losses")


def measure_cec_2006(options):
    """CEC 2006 by `Outcome`, 20,000 evaluations: seeds of five within 1e-4 of the best known"""
    print_header("problem", "solved", "median evaluations", "median error")
    for name in select_names(
        options, [f"g{number:02}" for number in range(1, 25)][: 24 if options.only else 13]
    ):
        number = int(name[1:])
        bounds, best, equality_count = call_peer("describe_cec_2006", number)

        def simulate(x, number=number, equality_count=equality_count):
            fun, *limits = call_peer("evaluate_cec_2006", number, x)
            return bharal.Outcome(fun, limits[equality_count:], limits[:equality_count])

        results = [
            bharal.minimize(simulate, bounds, tolerance=1e-4, target=best + 1e-4, seed=seed)
            for seed in SEEDS
        ]
        calls, errors = np.median([(result.nfev, result.fun - best) for result in results], axis=0)
        print_row(name, sum(result.success for result in results), int(calls), float(errors))


def compute_ellipsoid(x):
    return float(np.logspace(0, 4, len(x)) @ (x - 1) ** 2)


NOISY = {
    "sphere": lambda x: float((x - 1) @ (x - 1)),
    "ellipsoid": compute_ellipsoid,
    "rosenbrock": lambda x: float((100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()),
}


def with_noise(function, spread, seed):
    rng = np.random.default_rng(seed)
    return lambda x: function(x) + spread * rng.normal()


def run_noisy_pycma(objective, n, seed):
    """The better of pycma's two answers is taken: its mean, or its best draw."""
    import cma

    settings = {"bounds": [-5, 5], "maxfevals": 3000, "seed": seed + 1, "verbose": -9}
    start = np.random.default_rng(seed).uniform(-4, 4, n)
    result = cma.fmin2(objective, start, 2, settings, noise_handler=cma.NoiseHandler(n))[1].result
    return result.xfavorite, result.xbest


def measure_noise(options):
    """normal noise of 0.5, 3,000 evaluations: the true value at the answer, by the median seed"""
    print_header("function", "dimension", "bharal", "pycma", "ratio", "fun within two errors")
    firsts = itertools.count(0, 10)  # so that no two rows share their noise
    for name, n in ((name, n) for name in select_names(options, NOISY) for n in (2, 5, 10)):
        true, bounds, first = NOISY[name], [(-5, 5)] * n, next(firsts)
        ours = [
            bharal.minimize(with_noise(true, 0.5, seed), bounds, max_evaluations=3000, seed=seed)
            for seed in range(first, first + 10)
        ]
        theirs = [min(map(true, run_noisy_pycma(with_noise(true, 0.5, s), n, s))) for s in SEEDS]
        bharal_median, other = (
            float(np.median([true(result.x) for result in ours])),
            float(np.median(theirs)),
        )
        covered_count = sum(
            abs(result.fun - true(result.x)) <= 2 * result.fun_error for result in ours
        )
        print_row(name, n, bharal_median, other, bharal_median / other, f"{covered_count} of 10")


LATE = NOISY | {"cone": lambda x: float(np.abs(x - 1).max())}


def count_calls_to_target(function, seed, is_asynchronous):
    """With 8 in flight: as whole batches, or replaced one at a time in a random order."""
    optimizer = bharal.Optimizer([(-5, 5)] * 10, seed, max_evaluations=20_000, target=1e-8)
    out, order = [], random.Random(seed)
    while not optimizer.done:
        out += list(optimizer.ask(8 - len(out)))
        back, out = ([out.pop(order.randrange(len(out)))], out) if is_asynchronous else (out, [])
        optimizer.tell(back, map(function, back))
    return optimizer.result.nfev


def measure_late(options):
    """evaluations to reach 1e-8 in 10 dimensions with 8 in flight, by the median of three seeds"""
    print_header("function", "batches of 8", "one at a time", "ratio")
    for name in select_names(options, LATE):
        whole, single = (
            int(
                np.median(
                    [count_calls_to_target(LATE[name], seed, is_asynchronous) for seed in range(3)]
                )
            )
            for is_asynchronous in (False, True)
        )
        print_row(name, whole, single, single / whole)


def measure_busy(options):
    """the fraction of time that 32 threads spend in calls that average 0.5 s and vary tenfold"""
    print_header("call times", "batch size", "busy")
    bharal.minimize(NOISY["rosenbrock"], [(-5, 5)] * 10, max_evaluations=2000, batch_size=64)
    for name, draw in (
        ("uniform", lambda: random.uniform(1, 10) / 11),
        ("log-uniform", lambda: 0.128 * 10 ** random.random()),
    ):
        slept = []

        def sleep_and_evaluate(x, draw=draw, slept=slept):
            slept.append(seconds := draw())
            time.sleep(seconds)
            return NOISY["rosenbrock"](x)

        with ThreadPoolExecutor(32) as threads:
            start = time.perf_counter()
            bharal.minimize(
                sleep_and_evaluate,
                [(-5, 5)] * 10,
                max_evaluations=2000,
                batch_size=64,
                executor=threads,
            )
            print_row(name, 64, f"{sum(slept) / 32 / (time.perf_counter() - start):.0%}")


# Thousands of pelts from 1900 to 1920, from the records of the Hudson's Bay Company.
HARES = "30 47.2 70.2 77.4 36.3 20.6 18.1 21.4 22 25.4 27.1 40.3 57 76.6 52.3 19.5 11.2 7.6"
HARES += " 14.6 16.2 24.7"
LYNXES = "4 6.1 9.8 35.2 59.4 41.7 19 13 8.3 9.1 7.4 8 12.3 19.5 45.7 51.1 29.7 15.8 9.7 10.1 8.6"
PELTS = np.array([HARES.split(), LYNXES.split()], float).T


@numba.njit
def _simulate_lotka_volterra(b):
    """By leapfrog steps on the logarithms, which stay finite."""
    path, hares, lynxes, step = np.empty((21, 2)), np.log(b[4]), np.log(b[5]), 0.02
    for year in range(21):
        path[year, 0], path[year, 1] = np.exp(hares), np.exp(lynxes)
        for _ in range(50):
            hares += step / 2 * (b[0] - b[1] * np.exp(lynxes))
            lynxes += step * (b[3] * np.exp(hares) - b[2])
            hares += step / 2 * (b[0] - b[1] * np.exp(lynxes))
    return path


def iterate_fits(options):
    """Each fit's name, residuals, bounds, and least sum of squares."""
    bounds = [(0.01, 3), (0.001, 0.3), (0.01, 3), (0.001, 0.3), (1, 100), (1, 100)]
    yield "lynx", lambda b: (_simulate_lotka_volterra(b) - PELTS).ravel(), np.array(bounds), 594.7
    [listing] = harness.list_files(
        type(options)(data=options.data, only=""), "curves/certified.json"
    )
    functions = {name: getattr(np, name) for name in ("exp", "log", "sin", "cos", "pi", "arctan")}
    for curve in json.loads(listing.read_text()):
        table = np.genfromtxt(listing.with_name(f"{curve['name']}.csv"), delimiter=",", names=True)
        names = (
            functions
            | {"atan": np.arctan}
            | {name: table[name].copy() for name in table.dtype.names}
        )
        code = compile(curve["formula"], curve["name"], "eval")

        def compute_residuals(b, code=code, names=names, constants=curve["constants"]):
            return eval(code, names | dict(zip(constants, b, strict=True))) - names["y"]

        bounds = np.sort(np.outer(list(curve["constants"].values()), [0, 10]))
        yield curve["name"], compute_residuals, bounds, max(curve["rss"], 1e-20)


def run_restarted_least_squares(residuals, bounds, goal, seed):
    from scipy.optimize import least_squares

    rng, sums = np.random.default_rng(seed), []

    def count_call(b):
        values = residuals(b)
        sums.append(values @ values)
        if sums[-1] <= goal or len(sums) == 2000:
            raise TimeoutError
        return values

    while True:
        try:
            least_squares(count_call, rng.uniform(*bounds.T), bounds=bounds.T, x_scale="jac")
        except TimeoutError:
            return sums[-1] <= goal
        except ValueError, np.linalg.LinAlgError:
            continue


def measure_calibration(options):
    """seeds of five within 0.1% of the least sum of squares in 2,000 calls, from wide bounds"""
    print_header("fit", "bharal", "restarted least_squares")
    totals = np.zeros(2, int)
    for name, residuals, bounds, best_sum in iterate_fits(options):
        if not select_names(options, [name]):
            continue
        goal, settings = 1.001 * best_sum, {"residuals": True, "max_evaluations": 2000}
        with np.errstate(all="ignore"):
            solved = [
                sum(
                    bharal.minimize(residuals, bounds, target=goal, seed=s, **settings).success
                    for s in SEEDS
                ),
                sum(run_restarted_least_squares(residuals, bounds, goal, seed) for seed in SEEDS),
            ]
        totals += solved
        print_row(name, *solved)
    print_row("all", *totals)


def _unwrap_problem(problem):
    """A pymoo problem's objectives and constraints for rows, without pymoo's own wrapping."""

    def simulate(x):
        problem._evaluate(x, out := {})
        parts = out["F"], out.get("G", np.empty((len(x), 0)))
        return [
            np.column_stack(part) if isinstance(part, list) else part.reshape(len(x), -1)
            for part in parts
        ]

    return simulate


def run_optuna(problem, seed):
    import optuna

    def score(trial):
        x = [
            trial.suggest_float(str(i), *ends)
            for i, ends in enumerate(zip(*problem.bounds(), strict=True))
        ]
        [values], [limits] = _unwrap_problem(problem)(np.array([x]))
        for index, limit in enumerate(limits):
            trial.set_constraint(str(index), limit)
        feasible.extend([values] * bool((limits <= 0).all()))
        return values.tolist()

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    feasible, study = [], optuna.create_study(directions=["minimize"] * 2)
    study.sampler = type(study.sampler)(seed=seed)
    study.optimize(score, 300)
    return np.reshape(feasible, (-1, 2))


def find_front(problem, evaluations, seed):
    result = bharal.minimize(
        lambda x: bharal.Outcome(*_unwrap_problem(problem)(x)),
        np.transpose(problem.bounds()),
        vectorized=True,
        max_evaluations=evaluations,
        seed=seed,
    )
    return result.fun if result.success else np.empty((0, problem.n_obj))


TWO_OBJECTIVES = {name: {"n_var": 6} for name in ("zdt1", "zdt2", "zdt3", "zdt6")}
TWO_OBJECTIVES |= {name: {} for name in ("osy", "welded_beam", "bnh", "tnk", "truss2d", "kursawe")}
TWO_OBJECTIVES |= {"dtlz2": {"n_var": 6, "n_obj": 2}, "dtlz7": {"n_var": 6, "n_obj": 2}}


def make_hypervolume(problem):
    """Hypervolume from 1.1 on each axis, where the front of a long run spans 0 to 1."""
    from pymoo.indicators.hv import HV

    front = find_front(problem, 30_000, 0)
    low, extent = front.min(axis=0), np.ptp(front, axis=0)
    return lambda values: HV(np.full(2, 1.1))((values - low) / extent) if len(values) else 0.0


def measure_few_calls(options):
    """two objectives: the median hypervolume of three seeds, against Optuna's default"""
    from pymoo.problems import get_problem

    print_header("problem", "bharal, 100", "Optuna, 300")
    for name in select_names(options, TWO_OBJECTIVES):
        problem = get_problem(name, **TWO_OBJECTIVES[name])
        volume = make_hypervolume(problem)
        runs = [
            (volume(find_front(problem, 100, s)), volume(run_optuna(problem, s))) for s in range(3)
        ]
        print_row(name, *np.median(runs, axis=0).tolist())


def measure_many_objectives(options):
    """five objectives, 20,000 evaluations: the median IGD of three seeds, against NSGA-III"""
    from pymoo.algorithms.moo.nsga3 import NSGA3
    from pymoo.indicators.igd import IGD
    from pymoo.optimize import minimize
    from pymoo.problems import get_problem
    from pymoo.util.ref_dirs import get_reference_directions

    print_header("problem", "bharal", "NSGA-III, 126 directions", "NSGA-III, 210")
    for name in select_names(options, ["dtlz1", "dtlz2", "dtlz3", "dtlz4"]):
        problem = get_problem(name, n_var=9 if name == "dtlz1" else 14, n_obj=5)
        directions = [get_reference_directions("das-dennis", 5, n_partitions=n) for n in (5, 6, 13)]
        distance = IGD(problem.pareto_front(directions[2]))
        runs = [
            [
                distance(find_front(problem, 20_000, seed)),
                *(
                    distance(
                        minimize(problem, NSGA3(direction_set), ("n_eval", 20_000), seed=seed).F
                    )
                    for direction_set in directions[:2]
                ),
            ]
            for seed in range(3)
        ]
        print_row(name, *np.median(runs, axis=0).tolist())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    harness.main(
        measure_cec_2022,
        measure_cec_2006,
        measure_noise,
        measure_late,
        measure_busy,
        measure_calibration,
        measure_few_calls,
        measure_many_objectives,
    )
