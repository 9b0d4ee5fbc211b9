"""Equations of motion: ODEBench beside PySINDy, measured systems, and large tables.

`--only tuned` takes the half of the systems that the search was tuned on, and `--only others` the
rest. `--evaluations` is for each state. If DYNAMICS_PEER_CACHE names a directory, PySINDy's results
are kept there.
"""

import itertools
import json
import os
import sys
import warnings
from pathlib import Path

import harness
import numpy as np
import sympy
from scipy.integrate import solve_ivp
from scipy.signal import savgol_filter

TIMES = np.linspace(0, 10, 150)
DEGREES, THRESHOLDS = (1, 2, 3), (0.01, 0.05, 0.1, 0.5)
# Two tanks that overflow at 10. Part of the upper one's overflow reaches y.
TANK_TEMPLATES = {
    "templates": {
        "y": "a*sqrt(max(x, 0)) + m*x - b*sqrt(y) + d*y + g*max(x - 10, 0) - 0.5*max(y - 10, 0)",
        "x": "k*u + n*x - c*sqrt(max(x, 0)) - 0.5*max(x - 10, 0)",
    },
    "starts": {"a": 0.05, "b": 0.05, "k": 0.04, "c": 0.04, "g": 0.4, "x": 5}
    | dict.fromkeys("dmn", 0.001),
}


class DivergenceError(Exception):
    """A simulation that left all bounds, or took too many steps."""


def simulate(rates, start, times, tolerance=1e-10, max_call_count=200_000):
    """Integrate SymPy `rates` in x0, x1, ... by LSODA. Return NaN on failure."""
    function = sympy.lambdify([sympy.symbols(f"x:{len(rates)}")], rates, "math")
    calls = itertools.count()

    def compute_rates(_, x):
        if next(calls) > max_call_count or not np.abs(x).max() < 1e9:
            raise DivergenceError
        return [*map(float, function(x.tolist()))]

    try:
        span = times[0], times[-1]
        solution = solve_ivp(
            compute_rates, span, start, "LSODA", times, rtol=tolerance, atol=tolerance / 100
        )
    except DivergenceError, ArithmeticError, ValueError, TypeError:
        solution = None
    return (
        solution.y.T if solution and solution.success else np.full((len(times), len(start)), np.nan)
    )


def compute_r2(truth, simulated):
    """Return R² over all states, each weighted by its variance."""
    return np.nan_to_num(
        1 - ((truth - simulated) ** 2).sum() / truth.var(0).sum() / len(truth), nan=-9
    )


def simulate_runs(system, noise, uses_both_starts):
    """Each run's times and values. With `both` starts, half of the rows are dropped."""
    rng, runs = np.random.default_rng(system["id"]), []
    for start in system["starts"][: 1 + uses_both_starts]:
        values = simulate(system["rates"], start, TIMES)
        values = values * (1 + noise * rng.standard_normal(values.shape))
        rows = np.sort(rng.permutation(len(TIMES))[: len(TIMES) // (1 + uses_both_starts)])
        runs.append((TIMES[rows], values[rows]))
    return runs


def list_term_shapes(rate):
    """Return the expanded terms of `rate`, without any number but integer exponents."""

    def describe_shape(node):
        if node.is_number:
            return "c"
        if node.is_Mul:
            factors = sorted(describe_shape(child) for child in node.args if not child.is_number)
            return "*".join(factors)
        if node.is_Pow:
            whole = node.exp.is_number and float(node.exp) % 1 == 0
            exponent = int(node.exp) if whole else describe_shape(node.exp)
            return f"({describe_shape(node.base)})^{exponent}"
        parts = "+".join(sorted(map(describe_shape, node.args)))
        return f"{node.func.__name__}({parts})" if node.args else str(node)

    def split(node):
        if node.func == sympy.sin and node.args[0] / 2 in node.free_symbols:
            return [sympy.expand_trig(node)]
        if node.is_Pow and node.base.is_Add and node.exp in (2, 3):
            return [a * b for a in split(node.base) for b in split(node.base ** (node.exp - 1))]
        if node.is_Mul:
            return [sympy.Mul(*child) for child in itertools.product(*map(split, node.args))]
        return [part for child in node.args for part in split(child)] if node.is_Add else [node]

    return sorted(
        describe_shape(child)
        for child in sympy.Add.make_args(sympy.Add(*split(rate)))
        if child != 0
    )


def find_system(runs, options):
    import bharal

    values = np.concatenate([item for _, item in runs])
    table = {f"x{i}": column for i, column in enumerate(values.T)}
    table["t"] = np.concatenate([times for times, _ in runs])
    table["run"] = np.concatenate([np.full(len(t), i) for i, (t, _) in enumerate(runs)])
    work = options.evaluations and options.evaluations * values.shape[1]
    return bharal.find_dynamics(table, group="run", max_evaluations=work)


def fit_bharal(runs, options):
    """Return the rates in SymPy. Those of any hidden states follow those of the measured ones."""
    return [sympy.sympify(str(rate)) for rate in find_system(runs, options).rates.values()]


def fit_sindy(runs, weak):
    """The best of three degrees and four thresholds, by a simulation of the runs."""
    import pysindy

    states, candidates = runs[0][1].shape[1], []
    symbols = sympy.symbols(f"x:{states}")
    for degree in DEGREES:
        library = pysindy.PolynomialLibrary(degree).fit(runs[0][1])
        monomials = [
            sympy.prod(map(pow, symbols, map(int, item), strict=True)) for item in library.powers_
        ]
        parts = [(build_weak_rows if weak else build_derivative_rows)(*run, degree) for run in runs]
        design, target = (np.concatenate(item) for item in zip(*parts, strict=True))
        for threshold in THRESHOLDS:
            coefficients = pysindy.STLSQ(threshold).fit(design, target).coef_
            rates = [
                sympy.Add(*(c * m for c, m in zip(row, monomials, strict=True) if c))
                for row in coefficients
            ]
            score = sum(compute_r2(x, simulate(rates, x[0], t, 1e-6, 10_000)) for t, x in runs)
            candidates.append((score, rates))
    return max(candidates, key=lambda item: item[0])[1]


def build_derivative_rows(times, values, degree):
    import pysindy

    if np.ptp(np.diff(times)) < 1e-9:
        slopes = savgol_filter(values, 9, 3, deriv=1, delta=times[1] - times[0], axis=0)
    else:
        slopes = pysindy.SmoothedFiniteDifference(smoother_kws={"window_length": 9})(values, times)
    return np.asarray(pysindy.PolynomialLibrary(degree).fit_transform(values)), np.asarray(slopes)


def build_weak_rows(times, values, degree):
    import pysindy

    np.random.seed(0)  # noqa: NPY002, for the library's windows
    # Its default half-width; or more, since it fails on a window with under two rows.
    half = max(np.ptp(times) / 20, 0.51 * (times[2:] - times[:-2]).max())
    library = pysindy.WeakPDELibrary(
        pysindy.PolynomialLibrary(degree), spatiotemporal_grid=times, K=100, H_xt=half
    )
    grid = pysindy.AxesArray(values, {"ax_time": 0, "ax_coord": 1})
    return np.asarray(library.fit_transform([grid])[0]), np.asarray(
        library.convert_u_dot_integral(grid)
    )


def run_peer(runs, weak, key):
    """PySINDy's rates and CPU seconds."""
    directory = os.environ.get("DYNAMICS_PEER_CACHE")
    path = directory and Path(directory, f"{key}-{'weak' if weak else 'slopes'}.json")
    if path and path.exists():
        rates, seconds = json.loads(path.read_text())
        return sympy.sympify(rates), seconds
    with warnings.catch_warnings(action="ignore"):
        rates, seconds = harness.time_call(fit_sindy, runs, weak)
    if path:
        path.write_text(json.dumps([[*map(str, rates)], seconds]))
    return rates, seconds


def read_systems(options):
    if options.data is None:
        raise SystemExit("This benchmark needs --data. See docs/benchmarks.md.")
    for system in json.loads((options.data / "dynamics/odebench.json").read_text()):
        part = "tuned" if system["id"] % 2 else "others"
        if not options.only or {part, str(system["id"])} & {*options.only.split(",")}:
            yield system | {"rates": sympy.sympify(system["rates"]), "part": part}


def compare(options, name, noise, uses_both_starts):
    from bharal.dynamics.api import compile_simulation

    compile_simulation()
    harness.print_header("system", "ours", "PySINDy", "weak PySINDy", "CPU s a state", "our rates")
    results, false_hidden_ids = [], []
    for system in read_systems(options):
        runs, key = simulate_runs(system, noise, uses_both_starts), f"{name}-{system['id']}"
        fits = [
            harness.time_call(fit_bharal, runs, options),
            *(run_peer(runs, weak, key) for weak in (() if options.alone else (False, True))),
        ]
        if uses_both_starts:
            wins = [
                [*map(list_term_shapes, rates)] == [*map(list_term_shapes, system["rates"])]
                for rates, _ in fits
            ]
        else:
            start = system["starts"][1]
            truth = simulate(system["rates"], start, TIMES)
            wins = [
                len(rates) == len(start)
                and compute_r2(truth, simulate(rates, start, TIMES, 1e-9)) > 0.9
                for rates, _ in fits
            ]
        false_hidden_ids += [system["id"]] * (len(fits[0][0]) > len(system["rates"]))
        seconds = [item / len(system["rates"]) for _, item in fits]
        results.append((system["part"], wins, seconds))
        harness.print_row(
            system["id"], *("yes" if item else "no" for item in wins), seconds[0], fits[0][0]
        )
    print(f"\nSystems with a false hidden state, which count as failures: {false_hidden_ids}\n")
    harness.print_header("systems", "ours", "PySINDy", "weak PySINDy", "CPU s a state, for each")
    print_totals(results)


def print_totals(results):
    """Print each half's wins and mean seconds, from each system's half, wins and seconds."""
    for part in ("tuned", "others", "all"):
        if selected := [item[1:] for item in results if part in ("all", item[0])]:
            wins, seconds = (np.sum(column, axis=0) for column in zip(*selected, strict=True))
            harness.print_row(
                f"{part}, {len(selected)}", *map(int, wins), (seconds / len(selected)).round(2)
            )


def measure_clean(options):
    """Fitted to the first start's run, and followed from the second with R² over 0.9."""
    compare(options, "clean", 0.0, False)


def measure_noisy(options):
    """The same with 2% noise."""
    compare(options, "noisy", 0.02, False)


def measure_sparse(options):
    """Both starts, 5% noise and half of the rows: the true terms and no others."""
    compare(options, "sparse", 0.05, True)


def measure_hidden(options):
    """Two states, the first measured with 1% noise: a new run followed from its first 50 rows."""
    from bharal.dynamics.api import compile_simulation

    compile_simulation()
    harness.print_header("system", "followed", "R²", "R² of the later rows", "CPU s", "equations")
    results = []
    for system in (system for system in read_systems(options) if len(system["rates"]) == 2):
        [(times, values)] = simulate_runs(system, 0.01, False)
        model, seconds = harness.time_call(find_system, [(times, values[:, :1])], options)
        truth = simulate(system["rates"], system["starts"][1], TIMES)[:, :1]
        noise = 0.01 * np.random.default_rng([system["id"], 1]).standard_normal(len(TIMES))
        given = np.where(np.arange(len(TIMES)) < 50, truth[:, 0] * (1 + noise), np.nan)
        predicted = model.predict({"t": TIMES, "x0": given})[:, :1]
        r2, later_r2 = (compute_r2(truth[row:], predicted[row:]) for row in (0, 50))
        results.append((system["part"], [r2 > 0.9, later_r2 > 0.9], [seconds]))
        verdict = "yes" if r2 > 0.9 else "no"
        harness.print_row(system["id"], verdict, r2, later_r2, seconds, "; ".join(model.lines()))
    print()
    harness.print_header("systems", "followed", "on the later rows alone", "CPU s")
    print_totals(results)


def measure_measured(options):
    """Measured systems: the free-run RMSE on the test record, from its first 50 outputs."""
    import bharal
    from bharal.dynamics.api import compile_simulation

    compile_simulation()
    harness.print_header("system", "templates", "test RMSE", "CPU s", "equations")
    for name, templates in (("tanks", {}), ("tanks", TANK_TEMPLATES), ("silverbox", {})):
        training, test = (
            dict(zip("tuy", np.loadtxt(path, delimiter=",", skiprows=1).T, strict=True))
            for part in ("train", "test")
            for path in [options.data / f"measured_dynamics/{name}_{part}.csv"]
        )
        model, seconds = harness.time_call(
            bharal.find_dynamics, training, inputs=["u"], **templates
        )
        given = np.where(np.arange(len(test["y"])) < 50, test["y"], np.nan)
        rmse = np.sqrt(np.mean((model.predict(test | {"y": given})[:, 0] - test["y"]) ** 2))
        harness.print_row(
            name, "yes" if templates else "no", rmse, seconds, "; ".join(model.lines())
        )


def make_large_table(name):
    """With 2% noise: Lorenz's system on 100,000 rows, or his ring of 10 states on 1,000."""
    if name == "long":
        x = sympy.symbols("x:3")
        rates = [10 * (x[1] - x[0]), x[0] * (28 - x[2]) - x[1], x[0] * x[1] - 8 * x[2] / 3]
        times, start = np.arange(100_000) * 0.002, [1, 1, 20]
    else:
        x = sympy.symbols("x:10")
        rates = [(x[(i + 1) % 10] - x[i - 2]) * x[i - 1] - x[i] + 8 for i in range(10)]
        times, start = np.arange(1000) * 0.03, np.cos(np.arange(10)) * 4
    values = simulate(rates, start, times, max_call_count=10**7)
    return (
        rates,
        times,
        values * (1 + 0.02 * np.random.default_rng(0).standard_normal(values.shape)),
    )


def measure_large(options):
    """100,000 rows, and 10 states, each in a process of its own."""
    harness.print_header("table", "true terms", "CPU s", "GB")
    for name in options.only.split(",") if options.only else ("long", "wide"):
        output, _, memory = harness.run_python(__file__, "--large", name, options.evaluations or 0)
        harness.print_row(name, *output.split(), memory)


def fit_large(name, evaluations):
    from bharal.dynamics.api import compile_simulation

    compile_simulation()
    rates, times, values = make_large_table(name)
    options = harness.argparse.Namespace(evaluations=int(evaluations) or None)
    fitted, seconds = harness.time_call(fit_bharal, [(times, values)], options)
    pairs = zip(fitted, rates, strict=False)
    match_count = sum(list_term_shapes(a) == list_term_shapes(b) for a, b in pairs)
    print(f"{match_count}/{len(rates)}", round(seconds, 1))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--large"]:
        fit_large(*sys.argv[2:])
    else:
        harness.main(
            measure_clean,
            measure_noisy,
            measure_sparse,
            measure_hidden,
            measure_measured,
            measure_large,
        )
