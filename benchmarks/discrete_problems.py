"""Generated assignments, rosters, job shops and routing problems, as plain Python functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.optimize import LinearConstraint, milp

import bharal


class DiscreteProblem(NamedTuple):
    """`rows` are the constraints on one-hot variables, with `costs`, where `milp` can solve it."""

    objective: Callable
    space: Any
    constraints: Callable | None = None
    equalities: Callable | None = None
    costs: Any = None
    rows: Any = None


def find_lower_bound(problem, seconds=20):
    """Return the optimum that `milp` finds, or its lower bound if `seconds` do not suffice."""
    costs = problem.costs.ravel()
    result = milp(
        costs,
        integrality=np.ones(len(costs)),
        bounds=(0, 1),
        constraints=problem.rows,
        options={"time_limit": seconds},
    )
    return result.fun if result.status == 0 else result.mip_dual_bound


def make_rows(function, shape, low, high):
    """Return the linear `function` of a 0/1 array of this `shape` as a constraint for `milp`."""
    units = np.eye(np.prod(shape)).reshape(-1, *shape)
    return LinearConstraint(np.array([np.ravel(function(unit)) for unit in units]).T, low, high)


def make_teams(seed, size=60, team_count=6, as_integers=False):
    """People join teams of equal size, each at their own cost."""
    costs = np.random.default_rng(seed).integers(1, 100, (size, team_count))
    people, quota = np.arange(size), size // team_count
    space = bharal.Choice(range(team_count), size)
    return DiscreteProblem(
        lambda x: costs[people, x].sum(),
        bharal.Integer(0, team_count - 1, size) if as_integers else space,
        None,
        lambda x: np.bincount(x, minlength=team_count) - quota,
        costs,
        [
            make_rows(lambda z: z.sum(axis=1), costs.shape, 1, 1),
            make_rows(lambda z: z.sum(axis=0), costs.shape, quota, quota),
        ],
    )


def make_assignment(seed, size=100, agent_count=5, is_correlated=False):
    """The generalised assignment problem: Chu and Beasley's type C, or D if `is_correlated`."""
    rng, jobs, shape = np.random.default_rng(seed), np.arange(size), (size, agent_count)
    loads, costs = rng.integers(5, 26, shape), rng.integers(10, 51, shape)
    if is_correlated:
        loads = rng.integers(1, 101, shape)
        costs = 111 - loads + rng.integers(-10, 11, shape)
    capacities = np.floor(0.8 * loads.sum(axis=0) / agent_count)
    return DiscreteProblem(
        lambda x: costs[jobs, x].sum(),
        bharal.Choice(range(agent_count), size),
        lambda x: np.bincount(x, loads[jobs, x], agent_count) - capacities,
        None,
        costs,
        [
            make_rows(lambda z: z.sum(axis=1), shape, 1, 1),
            make_rows(lambda z: (z * loads).sum(axis=0), shape, -np.inf, capacities),
        ],
    )


def make_roster(seed, as_total=False):
    """20 people by 28 days: 11 to 13 on each day, at most 18 days each, and 4 in a row.

    With `as_total`, the constraints are one sum of violations, which is not additive.
    """
    rng = np.random.default_rng(seed)
    costs, demand = rng.integers(1, 10, (20, 28)), rng.integers(11, 14, 28)
    limits = np.r_[-demand, np.full(20, 18), np.full(20 * 24, 4)]

    def count_shifts(x):
        runs = x[:, :-4] + x[:, 1:-3] + x[:, 2:-2] + x[:, 3:-1] + x[:, 4:]
        return np.concatenate([-x.sum(axis=0), x.sum(axis=1), runs.ravel()])

    def compute_excess(x):
        excess = count_shifts(x) - limits
        return np.maximum(excess, 0).sum() if as_total else excess

    rows = make_rows(count_shifts, costs.shape, -np.inf, limits)
    space = bharal.Bits(costs.shape)
    return DiscreteProblem(lambda x: (costs * x).sum(), space, compute_excess, None, costs, rows)


def make_shift_roster(seed):
    """20 people by 28 days by 3 shifts, with no early shift after a night: not additive."""
    rng, people, days = np.random.default_rng(seed), *np.ogrid[:20, :28]
    costs = rng.integers(1, 10, (20, 28, 4)) * (np.arange(4) > 0)
    demand, shifts = np.array([5, 4, 3])[:, None], np.arange(1, 4)[:, None, None]

    def compute_excess(x):
        x = np.asarray(x)
        cover, is_working = (x == shifts).sum(axis=1), x > 0
        runs = sliding_window_view(is_working, 6, axis=1).sum(axis=2)
        turnarounds = ((x[:, :-1] == 3) & (x[:, 1:] == 1)).sum(axis=1)
        parts = (demand - cover).ravel(), is_working.sum(axis=1) - 18, runs.ravel() - 5
        return np.concatenate([*parts, turnarounds])

    def count_runs(z):
        return sliding_window_view(z[:, :, 1:].sum(axis=2), 6, axis=1).sum(axis=2)

    rows = [
        make_rows(lambda z: z.sum(axis=2), costs.shape, 1, 1),
        make_rows(lambda z: z.sum(axis=0).T[1:], costs.shape, demand.repeat(28), np.inf),
        make_rows(lambda z: z[:, :, 1:].sum(axis=(1, 2)), costs.shape, 0, 18),
        make_rows(count_runs, costs.shape, 0, 5),
        make_rows(lambda z: z[:, :-1, 3] + z[:, 1:, 1], costs.shape, 0, 1),
    ]
    space = bharal.Choice(range(4), (20, 28))
    return DiscreteProblem(
        lambda x: costs[people, days, x].sum(), space, compute_excess, None, costs, rows
    )


def read_job_shop(path):
    """Read OR-Library's format: the job and machine counts, then pairs of machine and duration."""
    job_count, machine_count, *numbers = map(int, path.read_text().split())
    operations = np.reshape(numbers, (job_count, machine_count, 2)).tolist()

    def compute_makespan(order):
        steps, job_ends, machine_ends = [0] * job_count, [0] * job_count, [0] * machine_count
        for job in order.tolist():
            machine, duration = operations[job][steps[job]]
            end = max(job_ends[job], machine_ends[machine]) + duration
            job_ends[job] = machine_ends[machine] = end
            steps[job] += 1
        return max(job_ends)

    items = [job for job in range(job_count) for _ in range(machine_count)]
    return DiscreteProblem(compute_makespan, bharal.Permutation(items))


def read_routing(path):
    """Read CVRPLIB's format. Zeros separate the routes, whose count ends the file's name."""
    text = path.read_text()
    capacity = int(text.split("CAPACITY")[1].replace(":", " ").split()[0])
    points, demands = text.split("NODE_COORD_SECTION")[1].split("DEMAND_SECTION")
    points = np.array(points.split(), float).reshape(-1, 3)[:, 1:]
    demands = [*map(int, demands.split("DEPOT_SECTION")[0].split()[1::2])]
    distances = np.rint(np.linalg.norm(points[:, None] - points, axis=2)).tolist()

    def compute_length(order):
        length = last = 0
        for stop in order.tolist():
            length, last = length + distances[last][stop], stop
        return length + distances[last][0]

    def compute_overloads(order):
        loads = [-capacity]
        for stop in order.tolist():
            if stop:
                loads[-1] += demands[stop]
            else:
                loads.append(-capacity)
        return loads

    separators = [0] * (int(path.stem.rpartition("k")[2]) - 1)
    space = bharal.Permutation([*range(1, len(points)), *separators])
    return DiscreteProblem(compute_length, space, compute_overloads)
