"""How often the formula search finds the true law. See docs/benchmarks.md."""

import harness  # isort: skip

import json
import signal
import zlib
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import sympy
from harness import print_header, print_row, time_call
from nested_laws import LAWS as NESTED
from other_laws import LAWS
from peer_process import call_peer

from bharal import SymbolicRegressor
from bharal.expression import tree as trees
from bharal.expression.parser import parse_expression

SECONDS = 3
IRRELEVANT_COLUMNS = {"idle1": (1, 10), "idle2": (-1, 1)}


class LawProblem(NamedTuple):
    name: str
    formula: str
    ranges: dict
    tuned_on: bool
    units: list | None = None  # the target's is last
    rows: dict | None = None  # if they are given, not drawn

    def evaluate(self, columns):
        with np.errstate(all="ignore"):
            return trees.evaluate(
                parse_expression(self.formula, [*self.ranges]), [*columns.values()]
            )

    def draw(self, rng, row_count, margin=0.0):
        """Return `row_count` rows from the ranges, each widened by the fraction `margin`."""
        columns = {}
        for name, (low, high, *log) in self.ranges.items():
            ends = low - margin * abs(low), high + margin * abs(high)
            drawn = rng.uniform(*(np.log(ends) if log else ends), row_count)
            columns[name] = np.exp(drawn) if log else drawn
        return columns


def read_feynman_problems(options):
    def convert_unit(text):
        last = text.split(", ")[-1]
        return "" if last == "Dimensionless" else last.replace("T^", "K^")

    for index, entry in enumerate(json.loads((options.data / "laws/feynman.json").read_text())):
        ranges = {v["name"]: (v["low"], v["high"]) for v in entry["variables"]}
        units = [
            *(convert_unit(v["units"]) for v in entry["variables"]),
            convert_unit(entry["target_units"]),
        ]
        yield LawProblem(entry["name"], entry["formula"], ranges, index % 3 == 0, units)


def read_strogatz_problems(options):
    directory = options.data / "laws/strogatz"
    for index, entry in enumerate(json.loads((directory / "formulas.json").read_text())):
        table = pl.read_csv(directory / f"{entry['name']}.csv")
        rows = {name: table[name].to_numpy() for name in entry["variables"]}
        ranges = {name: (column.min(), column.max()) for name, column in rows.items()}
        formula = entry["formula"].replace("cot(y)", "(cos(y)/sin(y))")
        yield LawProblem(entry["name"], formula, ranges, index % 3 == 0, rows=rows)


def list_other_problems(_):
    for index, (name, (formula, ranges)) in enumerate(LAWS.items()):
        yield LawProblem(name, formula, ranges | IRRELEVANT_COLUMNS, index % 2 == 0)


def fit_bharal(options, columns, y, sigma, units):
    options_used = {"units": units[:-1], "target_unit": units[-1]} if units else {}
    model = SymbolicRegressor(**harness.get_budget(options, SECONDS), **options_used)
    formula = model.fit(pl.DataFrame(columns), y, sigma=sigma).formula_
    return formula.to_sympy(), formula.size


def fit_operon(columns, y, sigma, units):
    """On the raw columns, since standardising would hide every product."""
    model_index, size = call_peer("fit_operon", np.c_[*columns.values()], y, SECONDS)
    names = [f"v{index}_" for index in range(len(columns))]
    text = call_peer("format_operon", model_index, names).replace("^", "**")
    symbols = dict(zip(names, map(sympy.Symbol, columns), strict=True))
    return sympy.sympify(text, symbols), size


def is_srbench_solution(problem, model):
    """La Cava et al. (2021). SymPy gets five seconds."""

    def round_numbers(expression):
        numbers = expression.atoms(sympy.Float)
        return expression.xreplace({x: 0 if abs(x) < 1e-4 else round(x, 3) for x in numbers})

    def raise_timeout(*_):
        raise TimeoutError

    symbols = {
        name: sympy.Symbol(name, positive=r[0] >= 0 or None) for name, r in problem.ranges.items()
    }
    truth = sympy.sympify(problem.formula, symbols | {"arcsin": sympy.asin, "ln": sympy.log})
    truth, model = (
        round_numbers(truth),
        round_numbers(model.xreplace({sympy.Symbol(n): s for n, s in symbols.items()})),
    )
    if not model.free_symbols or model.has(sympy.nan, sympy.zoo):
        return False
    signal.signal(signal.SIGALRM, raise_timeout)
    signal.alarm(5)
    try:
        truth, model = (sympy.nsimplify(entry, rational=True) for entry in (truth, model))
        points = [
            {s: 1 + (0.37 * k + 0.211 * i) % 1 for i, s in enumerate(symbols.values())}
            for k in (1, 2)
        ]
        for form in (model / truth, truth - model):
            a, b = (complex(form.evalf(subs=point)) for point in points)
            if abs(a - b) < 1e-9 * (1 + abs(a)) and not sympy.simplify(form).free_symbols:
                return True
        return False
    except TimeoutError, TypeError:
        return False
    finally:
        signal.alarm(0)


def compute_relative_error(problem, model, columns, largest):
    """The RMS error over the law's own RMS, where the law is finite and not far above `largest`."""
    truth = problem.evaluate(columns)
    with np.errstate(all="ignore"):
        predicted = sympy.lambdify([*map(sympy.Symbol, columns)], model)(*columns.values())
        is_valid = np.abs(truth) < 10 * largest
        return np.sqrt(np.mean((predicted - truth)[is_valid] ** 2) / np.mean(truth[is_valid] ** 2))


def run_problem(problem, fit, noise=0.0, row_count=1000, relative=False, units=False):
    """Return both tests' outcomes, the size ratio to the law, the CPU seconds and the model."""
    rng = np.random.default_rng(zlib.crc32(problem.name.encode()))
    columns = problem.rows or problem.draw(rng, row_count)
    y = problem.evaluate(columns)
    sigma = noise * (np.abs(y) if relative else np.sqrt(np.mean(y**2)))
    measured = y + sigma * rng.normal(size=len(y))
    options_used = sigma if relative else None, problem.units if units else None
    (model, size), seconds = time_call(fit, columns, measured, *options_used)

    size_ratio = size / trees.count_nodes(parse_expression(problem.formula, [*problem.ranges]))
    error = compute_relative_error(problem, model, problem.draw(rng, 5000, 0.2), np.abs(y).max())
    irrelevant = {symbol.name for symbol in model.free_symbols} & set(IRRELEVANT_COLUMNS)
    numeric = bool(error < max(noise, 1e-6)) and size_ratio <= 2 and not irrelevant
    has_low_error = (
        compute_relative_error(
            problem, model, problem.rows or problem.draw(rng, 1000), np.abs(y).max()
        )
        < 0.5
    )
    return (
        bool(has_low_error and is_srbench_solution(problem, model)),
        numeric,
        size_ratio,
        seconds,
        model,
    )


def run_problems(options, problems, **conditions):
    """Operon runs on every third problem, to keep the pass short."""
    SymbolicRegressor(max_evaluations=1).fit([[0], [1]], [0, 1])  # compile before any timing
    print_header("problem", "SRBench", "numeric", "size ratio", "seconds", "formula", "Operon")
    groups = {"all": [], "set aside": [], "beside Operon": [], "Operon": []}
    for index, problem in enumerate(problems):
        part = "tuned" if problem.tuned_on else "aside"
        if options.only and not {part, problem.name} & {*options.only.split(",")}:
            continue
        result, peer_result = run_problem(problem, partial(fit_bharal, options), **conditions), None
        if index % 3 == 1 and not conditions.get("units") and not options.alone:
            peer_result = run_problem(problem, fit_operon, **conditions)
            groups["beside Operon"].append(result)
            groups["Operon"].append(peer_result)
        for group in ["all"] + ["set aside"] * (not problem.tuned_on):
            groups[group].append(result)
        print_row(problem.name, *result, peer_result[:2] if peer_result else "")
    print()
    print_header("problems", "count", "SRBench", "numeric", "largest size ratio", "mean seconds")
    for group, results in groups.items():
        if results:
            exact, numeric, size_ratio, seconds, _ = zip(*results, strict=True)
            print_row(
                group, len(results), sum(exact), sum(numeric), max(size_ratio), np.mean(seconds)
            )


def measure_feynman(options):
    """119 laws, clean"""
    run_problems(options, read_feynman_problems(options))


def measure_feynman_noisy(options):
    """119 laws, with 1% noise"""
    run_problems(options, read_feynman_problems(options), noise=0.01)


def measure_feynman_units(options):
    """119 laws, clean, with units"""
    run_problems(options, read_feynman_problems(options), units=True)


def measure_strogatz(options):
    """14 right-hand sides of differential equations, clean"""
    run_problems(options, read_strogatz_problems(options))


def measure_others(options):
    """30 laws from other fields, with two idle columns, clean"""
    run_problems(options, list_other_problems(options))


def measure_others_noisy(options):
    """the same, with 1% noise"""
    run_problems(options, list_other_problems(options), noise=0.01)


def measure_others_small(options):
    """the same, from 40 rows with a known 5% error"""
    run_problems(options, list_other_problems(options), noise=0.05, row_count=40, relative=True)


def measure_nested(options):
    """37 deeply nested laws, clean"""
    run_problems(options, (LawProblem(name, *law, True) for name, law in NESTED.items()))


if __name__ == "__main__":
    harness.main(
        measure_feynman,
        measure_feynman_noisy,
        measure_feynman_units,
        measure_strogatz,
        measure_others,
        measure_others_noisy,
        measure_others_small,
        measure_nested,
    )
