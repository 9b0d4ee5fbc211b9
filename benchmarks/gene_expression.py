"""Classical GEP against Ferreira's figures and geppy, and SymbolicClassifier against its peers."""

import harness  # isort: skip

import operator

import numpy as np
import pandas as pd
from harness import print_header, print_row, time_call, time_fastest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bharal import SymbolicClassifier, gep

# The settings are from Ferreira (2001), Complex Systems 13(2):87-129, tables 1 to 4.
A, N = np.array([2.81, 6, 7.043, 8, 10, 11.38, 12, 14, 15, 20]), np.arange(1.0, 11)
SHARED = {
    "is_transposition": 0.1,
    "ris_transposition": 0.1,
    "gene_transposition": 0.1,
    "gene_recombination": 0.1,
}
QUARTIC = (
    gep.Language("+-*/", "a", head=6, genes=3),
    gep.selection_range(A, A**4 + A**3 + A**2 + A, span=100, precision=0.01),
    30,
    50,
    gep.Rates.only(mutation=0.051, one_point=0.2, two_point=0.5, **SHARED),
)
SEQUENCE = (
    gep.Language("+-*/", "a", head=6, genes=7),
    gep.selection_range(N, np.polyval([5, 4, 3, 2, 1], N), span=20, precision=1e-9, relative=True),
    50,
    100,
    gep.Rates.only(mutation=0.022, one_point=0.7, two_point=0.1, **SHARED),
)


def measure_ferreira(options):
    """successes in 100 runs"""
    print_header("problem", "bharal", "Ferreira")
    for name, settings, published in (("quartic", QUARTIC, 100), ("sequence", SEQUENCE, 83)):
        print_row(
            name, sum(gep.evolve(*settings, seed=seed).success for seed in range(100)), published
        )


def measure_speed(options):
    """generations a second on the quartic"""
    import geppy
    from deap import base, creator, tools

    symbols = geppy.PrimitiveSet("main", input_names=["a"])
    for function in (operator.add, operator.sub, operator.mul, operator.truediv):
        symbols.add_function(function, 2)
    creator.create("Highest", base.Fitness, weights=(1,))
    creator.create("Chromosome", geppy.Chromosome, fitness=creator.Highest)

    def evaluate(chromosome):
        with np.errstate(all="ignore"):
            errors = np.abs(geppy.compile_(chromosome, symbols)(A) - QUARTIC[1].target)
        return (1e-9 + np.nan_to_num(np.maximum(100 - errors, 0).sum()),)

    toolbox = geppy.Toolbox()
    toolbox.register("evaluate", evaluate)
    toolbox.register("select", tools.selRoulette)
    toolbox.register("mut_uniform", geppy.mutate_uniform, pset=symbols, ind_pb=0.051, pb=1)
    toolbox.register("mut_is", geppy.is_transpose, pb=0.1)
    toolbox.register("mut_ris", geppy.ris_transpose, pb=0.1)
    toolbox.register("mut_gene", geppy.gene_transpose, pb=0.1)
    toolbox.register("cx_one", geppy.crossover_one_point, pb=0.2)
    toolbox.register("cx_two", geppy.crossover_two_point, pb=0.5)
    toolbox.register("cx_gene", geppy.crossover_gene, pb=0.1)
    start = [
        creator.Chromosome(lambda: geppy.Gene(symbols, 6), 3, lambda *g: sum(g)) for _ in range(30)
    ]
    peer_rate = 50 / time_fastest(lambda: geppy.gep_simple(start, toolbox, 50, 1, verbose=False))
    bharal_rate = 50 / time_fastest(lambda: gep.evolve(*QUARTIC, target=np.inf), 20)
    print_header("bharal", "geppy", "ratio")
    print_row(round(bharal_rate), round(peer_rate), bharal_rate / peer_rate)


def measure_classifier(options):
    """five folds of the numeric tables; gplearn runs with its defaults"""
    from gplearn.genetic import SymbolicClassifier as Gplearn

    models = {
        "bharal": SymbolicClassifier(),
        "logistic": make_pipeline(StandardScaler(), LogisticRegression()),
        "gplearn": make_pipeline(StandardScaler(), OneVsRestClassifier(Gplearn(random_state=0))),
    }
    print_header("table", *(f"{name} {what}" for name in models for what in ("%", "log loss", "s")))
    SymbolicClassifier(max_evaluations=1).fit([[0], [1]], [0, 1])  # compile before any timing
    results = []
    for path in harness.list_files(options, "classification/*.csv"):
        frame = pd.read_csv(path, keep_default_na=False, na_values=[""])
        X, y = frame.iloc[:, :-1], frame.target.to_numpy()
        if X.select_dtypes("number").shape != X.shape:
            continue
        X, scores = X.fillna(X.median()).to_numpy(), []
        for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(X, y):
            for model in models.values():
                seconds = time_call(model.fit, X[train], y[train])[1]
                loss = log_loss(y[test], model.predict_proba(X[test]))
                scores.append((100 * model.score(X[test], y[test]), loss, seconds))
        results.append(np.reshape(scores, (5, -1)).mean(axis=0))
        print_row(path.stem, *results[-1])
    print_row("mean", *np.mean(results, axis=0))


if __name__ == "__main__":
    harness.main(measure_ferreira, measure_speed, measure_classifier)
