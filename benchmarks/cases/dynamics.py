"""Systems of equations."""

import numpy as np
from scipy.integrate import solve_ivp

import bharal
from cases.inputs import WORK_DIRECTORY, make_command_call, register_case, write_table

ROWS = 30, 100_000, 1_000_000
EVALUATIONS = 200_000


def simulate_ring(row_count, state_count, run_count=1):
    """Each state is made at a steady rate, and used up faster as the one before it grows."""
    rng = np.random.default_rng(0)
    supply, times = rng.uniform(0.5, 2, state_count), np.linspace(0, 6, row_count)

    def run():
        def compute_rates(_, x):
            return supply - 0.4 * x * np.roll(x, 1)

        return solve_ivp(
            compute_rates, (0, 6), rng.uniform(0.2, 6, state_count), t_eval=times, rtol=1e-8
        ).y

    paths = np.hstack([run() for _ in range(run_count)])
    columns = {f"x{i}": path for i, path in enumerate(paths + rng.normal(0, 0.02, paths.shape))}
    return columns | {"t": np.tile(times, run_count), "run": np.arange(run_count).repeat(row_count)}


def find_system(table):
    return bharal.find_dynamics(table, group="run", max_evaluations=EVALUATIONS)


@register_case(ROWS)
def prepare_find_dynamics_rows(n):
    table = simulate_ring(n, 2)
    return (lambda: find_system(table),)


@register_case((2, 1000, 10_000))
def prepare_find_dynamics_runs(n):
    table = simulate_ring(20, 2, n)
    return (lambda: find_system(table),)


@register_case((1, 2, 20))
def prepare_find_dynamics_states(n):
    table = simulate_ring(50, n, 3)
    return (lambda: find_system(table),)


@register_case(ROWS)
def prepare_simulate_rows(n):
    system, times = find_system(simulate_ring(30, 2, 2)), np.linspace(0, n / 100, n)
    return (lambda: system.simulate({"x0": 1, "x1": 5}, times),)


@register_case(ROWS)
def prepare_dynamics_command_with_report_rows(n):
    options = "--order=t", "--group=run", "--jobs=1", f"--evaluations={EVALUATIONS}"
    return make_command_call(
        "dynamics",
        write_table(simulate_ring(n, 2), decimals=8),
        *options,
        "--report",
        WORK_DIRECTORY / "page.html",
    )
