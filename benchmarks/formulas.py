"""The formula search, against Operon, forests and ridge regression. See docs/benchmarks.md."""

import harness  # isort: skip

import time

import numpy as np
import pandas as pd
import polars as pl
import regression_tables
from harness import print_header, print_row, time_call
from peer_process import call_peer
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.metrics import mean_squared_error, r2_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bharal import SymbolicRegressor, gep
from bharal.expression.primitives import Op

TUNED = """abalone airfoil ccpp concrete dow_chemical energy_cooling flow_stress nasa_battery
nikuradse_1 nikuradse_2 wine_red yacht""".split()
NOISE_DOMINATED = "abalone", "auto_mpg", "ccpp", "wine_red", "wine_white"  # mostly noise is left


def iterate_tables(options):
    SymbolicRegressor(max_evaluations=1).fit([[0], [1]], [0, 1])  # compile before any timing
    for path in harness.list_files(options, "regression/*.csv"):
        values = pl.read_csv(path, infer_schema_length=None).to_numpy().astype(float)
        yield path.stem, values[:, :-1], values[:, -1]


def fit_operon(X, y, seconds):
    """Operon on standardised data. Returns its predict function and its size."""
    scaler = StandardScaler().fit(X)
    standardised = scaler.transform(X), (y - y.mean()) / y.std()
    model_index, size = call_peer("fit_operon", *standardised, seconds)

    def predict(X_test):
        return (
            call_peer("predict_operon", model_index, scaler.transform(X_test)) * y.std() + y.mean()
        )

    return predict, size


def measure_quality(options):
    """test error in 0.3 s, against Operon's in 30 s, at no larger size"""
    print_header("table", "R²", "Operon R²", "MSE ratio", "size", "Operon size", "CPU ratio")
    ratios = []
    for name, X, y in iterate_tables(options):
        X, X_test, y, y_test = train_test_split(X, y, random_state=0)
        (predict, size), peer_seconds = time_call(fit_operon, X, y, 30)
        model, bharal_seconds = time_call(SymbolicRegressor(max_size=size, max_time=0.3).fit, X, y)
        scores = (
            r2_score(y_test, model.predict(X_test)),
            r2_score(y_test, np.nan_to_num(predict(X_test))),
        )
        ratios.append((1 - scores[0]) / (1 - scores[1]))
        cells = (f"{score:.4f}" for score in scores)
        print_row(
            name,
            *cells,
            ratios[-1],
            model.formula_.size,
            size,
            f"1/{peer_seconds / bharal_seconds:.1f}",
        )
    wins = sum(ratio <= 1 for ratio in ratios)
    print(f"\nNo worse on {wins} of {len(ratios)}; the worst ratio is {max(ratios):.2f}.")


def compute_best_peer_error(X, y, X_test, y_test):
    """Return the lowest test MSE of boosting, extra trees and ridge regression."""
    peers = (
        HistGradientBoostingRegressor(
            learning_rate=0.05,
            max_iter=400,
            min_samples_leaf=10,
            early_stopping=True,
            random_state=0,
        ),
        ExtraTreesRegressor(200, random_state=0),
        make_pipeline(StandardScaler(), RidgeCV()),
    )
    return min(mean_squared_error(y_test, peer.fit(X, y).predict(X_test)) for peer in peers)


def measure_ceiling(options):
    """a default fit's test RMSE, over the best of boosting, extra trees and ridge regression"""
    print_header("table", "tuned on", "ratio", "size", "CPU seconds")
    groups = {True: [], False: []}
    all_tables = [
        *((*table, table[0] in TUNED) for table in iterate_tables(options)),
        *((*table, True) for table in regression_tables.read(regression_tables.TUNING)),
        *((*table, False) for table in regression_tables.read(regression_tables.UNSEEN)),
    ]
    for name, X, y, tuned in all_tables:
        dummies = pd.get_dummies(pd.DataFrame(X)).to_numpy(float)
        X, X_test, dummies, dummies_test, y, y_test = train_test_split(
            X, dummies, y, random_state=0
        )
        model, seconds = time_call(SymbolicRegressor(unseen="typical").fit, X, y)
        error = mean_squared_error(y_test, model.predict(X_test))
        groups[tuned].append(
            (error / compute_best_peer_error(dummies, y, dummies_test, y_test)) ** 0.5
        )
        print_row(name, tuned, groups[tuned][-1], model.formula_.size, seconds)
    print()
    print_header("tuned on", "tables", "median", "worst")
    for tuned, ratios in groups.items():
        print_row(tuned, len(ratios), float(np.median(ratios)), max(ratios))


def measure_longer_search(options):
    """test MSE after 10 s over that after 1 s, on the tables that are not at their noise floor"""
    print_header("table", "ratio", "size at 1 s", "at 10 s")
    ratios = []
    for name, X, y in iterate_tables(options):
        if name not in NOISE_DOMINATED:
            X, X_test, y, y_test = train_test_split(X, y, random_state=0)
            short, long = (SymbolicRegressor(max_time=seconds).fit(X, y) for seconds in (1, 10))
            ratios.append((1 - long.score(X_test, y_test)) / (1 - short.score(X_test, y_test)))
            print_row(name, ratios[-1], short.formula_.size, long.formula_.size)
    print(f"\nThe median is {np.median(ratios):.2f}.")


def measure_collapse(options):
    """default fits on 150 rows, 6 seeds a table; test MSE over ridge regression's"""
    print_header("table", "median ratio", "worst ratio")
    ratios, undefined = [], 0
    for name, X, y in iterate_tables(options):
        for seed in range(6):
            train, X_test, y_train, y_test = train_test_split(
                X, y, train_size=150, random_state=seed
            )
            model = SymbolicRegressor(random_state=seed).fit(train, y_train)
            ridge = make_pipeline(StandardScaler(), RidgeCV()).fit(train, y_train)
            error = np.nan_to_num(
                np.mean((model.predict(X_test) - y_test) ** 2), nan=np.inf, posinf=np.inf
            )
            ratios.append(error / mean_squared_error(y_test, ridge.predict(X_test)))
            inside = np.random.default_rng(0).uniform(
                train.min(0), train.max(0), (10**4, X.shape[1])
            )
            binary = np.isin(train, (0, 1)).all(0)  # these are categories
            inside[:, binary] = inside[:, binary].round()
            undefined += not np.isfinite(model.predict(inside)).all()
        print_row(name, float(np.median(ratios[-6:])), float(max(ratios[-6:])))
    print(f"\nOver 2: {sum(ratio > 2 for ratio in ratios)} of {len(ratios)} fits.")
    print(f"Not finite somewhere inside the training ranges: {undefined}.")


def measure_defaults(options):
    """a default fit, and the wall time of fits with max_time of 0.3 s and 2 s"""
    print_header("table", "CPU seconds", "R²", "size", "0.3 s", "2 s")
    for name, X, y in iterate_tables(options):
        X, X_test, y, y_test = train_test_split(X, y, random_state=0)
        model, seconds = time_call(SymbolicRegressor().fit, X, y)
        wall_seconds = []
        for limit in (0.3, 2):
            start = time.perf_counter()
            SymbolicRegressor(max_time=limit).fit(X, y)
            wall_seconds.append(time.perf_counter() - start)
        print_row(
            name, seconds, f"{model.score(X_test, y_test):.4f}", model.formula_.size, *wall_seconds
        )


def measure_evaluator(options):
    """billion node-rows a second, on the same 200 random expressions of 15 to 41 nodes"""

    def convert_terminal(symbol, value):
        if symbol == gep.CONSTANT:
            return [("Constant", float(value))]
        return [("Variable", int(gep.variable(0) - symbol))]

    def convert_function(op, args):  # postfix, with the first argument last
        return [*(token for arg in reversed(args) for token in arg), (Op(op).name.title(), None)]

    arithmetic = [Op.ADD, Op.SUB, Op.MUL, Op.DIV]
    sets = {"arithmetic": arithmetic * 4, "with exp, log, sin, cos": arithmetic * 3}
    sets["with exp, log, sin, cos"] += [Op.EXP, Op.LOG, Op.SIN, Op.COS]
    print_header("functions", "rows", "bharal", "Operon", "ratio")
    for label, functions in sets.items():
        terminals = np.array([gep.CONSTANT, *map(gep.variable, range(5))], np.int32)
        alphabet = gep.Alphabet(np.array(functions, np.int32), terminals, gep.ARITY, 20)
        genes = gep.random_chromosome(2000, alphabet, gep.random_streams(0, 1)[0])
        genes = genes[[gep.coding_length(gene, gep.ARITY) >= 15 for gene in genes]][:200]
        node_count = sum(gep.coding_length(gene, gep.ARITY) for gene in genes)
        expressions = [
            gep.decode(gene, gep.ARITY, convert_terminal, convert_function) for gene in genes
        ]
        for row_count in (1000, 10_000):
            columns = np.random.default_rng(0).uniform(0.5, 2, (5, row_count)).astype(np.float32)
            out, peer_seconds = call_peer("time_operon_evaluator", expressions, columns, 50)
            bharal_seconds = harness.time_fastest(lambda g=genes, c=columns: gep.evaluate(g, c), 50)
            same = np.isclose(gep.evaluate(genes, columns).ravel(), out, 1e-2, 1e-3, equal_nan=True)
            assert same.mean() > 0.97, "the two evaluators were given different expressions"
            print_row(
                label,
                row_count,
                node_count * row_count / bharal_seconds / 1e9,
                node_count * row_count / peer_seconds / 1e9,
                peer_seconds / bharal_seconds,
            )


if __name__ == "__main__":
    harness.main(
        measure_quality,
        measure_ceiling,
        measure_longer_search,
        measure_collapse,
        measure_defaults,
        measure_evaluator,
    )
