"""The rule search, against CART, RIPPER and boosting. See docs/benchmarks.md."""

import harness  # isort: skip

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import rule_tables
from harness import print_header, print_row, time_call
from rule_peers import fit_boosting, fit_cart, fit_jrip
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.tree import DecisionTreeClassifier

from bharal import RuleClassifier, gabil


def read_tables(options):
    for path in harness.list_files(options, "classification/*.csv"):
        frame = pd.read_csv(path, keep_default_na=False, na_values=[""])
        yield path.stem, frame.iloc[:, :-1], frame.target


def iterate_folds(X, y, count=5, seed=0):
    for train, test in StratifiedKFold(count, shuffle=True, random_state=seed).split(X, y):
        yield X.iloc[train], y.iloc[train], X.iloc[test], y.iloc[test]


def fit_bharal(train, y_train, test):
    rules = RuleClassifier().fit(train, y_train).rules_
    return rules.predict_proba(test, unseen="typical"), rules.size


def cross_validate(learner, X, y):
    """Mean accuracy, AUC, log loss, size and CPU seconds. Small tables get three fold seeds."""
    scores = []
    for seed in range(3 if len(y) < 2000 else 1):
        for train, y_train, test, y_test in iterate_folds(X, y, seed=seed):
            (probabilities, size), seconds = time_call(learner, train, y_train, test)
            hits = y_test.to_numpy()[:, None] == np.unique(y_train)
            right = hits[np.arange(len(hits)), probabilities.argmax(axis=1)].mean()
            areas = [
                roc_auc_score(a, b) for a, b in zip(hits.T, probabilities.T, strict=True) if a.any()
            ]
            loss = -np.log(np.maximum((hits * probabilities).sum(axis=1), 1e-6)).mean()
            scores.append((100 * right, np.mean(areas), loss, size, seconds))
    return np.mean(scores, axis=0)


def score_peer(learner, name, X, y):
    """Return a peer's scores, cached in the directory BHARAL_PEERS if that is set."""
    if not (directory := os.environ.get("BHARAL_PEERS")):
        return cross_validate(learner, X, y)
    if not (path := Path(directory) / f"{name}-{learner.__name__}.npy").exists():
        np.save(path, cross_validate(learner, X, y))
    return np.load(path)


def compare(named_tables):
    """A row for each table, and then each learner's means."""
    RuleClassifier().fit([[0], [1]], [0, 1])  # compile before any timing
    print_header(
        "table", "accuracy", "CART", "JRip", "boosting", "size", "CART", "JRip", "s", "JRip s"
    )
    results = []
    for name, X, y in named_tables:
        peers = [score_peer(peer, name, X, y) for peer in (fit_cart, fit_jrip, fit_boosting)]
        results.append(scores := np.array([cross_validate(fit_bharal, X, y), *peers]))
        print_row(name, *scores[:, 0], *scores[:3, 3], *scores[[0, 2], 4])
    print()
    print_header("mean", "accuracy", "AUC", "log loss", "size")
    means, accuracies = np.mean(results, axis=0), np.array(results)[:, :, 0]
    for name, scores in zip(("bharal", "CART", "JRip", "boosting"), means, strict=True):
        print_row(name, *scores[:4])
    print_row(
        "of the way from CART to boosting", *((means[0] - means[1]) / (means[3] - means[1]))[:3], ""
    )
    margin = (accuracies[:, 0] - accuracies[:, 1:3].min(axis=1)).min()
    print(f"\nAt worst {margin:+.1f} points from the lower of CART and JRip.")


def measure_accuracy(options):
    """the UCI tables, in five folds"""
    compare(read_tables(options))


def measure_tuning(options):
    """the noisy tables that the constants were tuned on"""
    compare(rule_tables.read(rule_tables.TUNING))


def measure_unseen(options):
    """the noisy tables that were set aside"""
    compare(rule_tables.read(rule_tables.UNSEEN))


def measure_noise(options):
    """the list's size as a fraction of the labels is resampled, on tables of under 2,000 rows"""
    print_header("table", "0", "10%", "30%", "100%")
    rng, sizes = np.random.default_rng(0), []
    for name, X, y in read_tables(options):
        if len(y) < 2000:
            noisy = (
                y.mask(rng.random(len(y)) < fraction, rng.permutation(y))
                for fraction in (0, 0.1, 0.3, 1)
            )
            sizes.append([RuleClassifier().fit(X, labels).rules_.size for labels in noisy])
            print_row(name, *sizes[-1])
    print_row("mean", *np.mean(sizes, axis=0))


def measure_rare(options):
    """two-class tables with the smaller class thinned: average precision and size, three folds"""
    print_header("share", "tables", "bharal", "size", "weighted CART", "splits")
    for fraction in (0.05, 0.01):
        results = []
        for _, X, y in read_tables(options):
            common = y == y.value_counts().idxmax()
            count = round(common.sum() * fraction / (1 - fraction))
            if y.nunique() != 2 or count < 3:
                continue
            row_labels = y.index[common].union(y[~common].sample(count, random_state=0).index)
            coded = pd.get_dummies(X).astype(float)
            for train, y_train, test, y_test in iterate_folds(
                X.loc[row_labels], ~common[row_labels], 3
            ):
                model = RuleClassifier(unseen="typical").fit(train, y_train)
                tree = DecisionTreeClassifier(class_weight="balanced", random_state=0)
                grid = {"ccp_alpha": [0, 0.001, 0.003, 0.01, 0.03]}
                tree = GridSearchCV(
                    tree, grid, scoring="average_precision", cv=min(3, y_train.sum())
                )
                tree = tree.fit(coded.loc[train.index], y_train).best_estimator_
                probabilities = model.predict_proba(test), tree.predict_proba(coded.loc[test.index])
                precision, peer_precision = (
                    average_precision_score(y_test, predicted[:, 1]) for predicted in probabilities
                )
                results.append(
                    (precision, model.rules_.size, peer_precision, tree.get_n_leaves() - 1)
                )
        print_row(fraction, len(results) // 3, *np.mean(results, axis=0))


def measure_classical(options):
    """textbook GABIL, 50 generations of 50, with numbers in quartiles and 500 training rows"""
    results = []
    for _, X, y in read_tables(options):
        numeric = X.select_dtypes("number")
        binned = {
            name: pd.qcut(numeric[name], 4, duplicates="drop", labels=False) for name in numeric
        }
        X = X.assign(**binned).astype(object).fillna("?").astype(str)
        for train, y_train, test, y_test in iterate_folds(X, y):
            y_train = y_train.sample(min(len(y_train), 500), random_state=0)
            rules, _ = gabil.learn(
                train.loc[y_train.index], y_train, p=50, m=0.001, drop_rate=0.6, generations=50
            )
            results.append((100 * np.mean(rules.predict(test) == y_test), rules.size))
    print_header("accuracy", "size")
    print_row(*np.mean(results, axis=0))


def measure_scale(options):
    """the command, on one core, on 1,000,000 rows by 12 columns with 5% of the labels flipped"""
    import polars as pl

    rng = np.random.default_rng(0)
    X, kind = rng.random((1_000_000, 11)), rng.choice(list("abcdef"), 1_000_000)
    y = (((X[:, 0] > 0.7) & (kind == "c")) | (X[:, 5] < 0.15)) ^ (rng.random(len(X)) < 0.05)
    with tempfile.TemporaryDirectory() as directory:
        frame = pl.DataFrame(X).with_columns(kind=kind, y=y)
        frame.write_csv(path := Path(directory) / "table.csv", float_precision=6)
        output, seconds, memory = harness.run_python("-m", "bharal", "rules", path, "--jobs=1")
    print(f"{seconds:.1f} s and {memory:.2f} GB\n\n{output}")


if __name__ == "__main__":
    harness.main(
        measure_accuracy,
        measure_tuning,
        measure_unseen,
        measure_noise,
        measure_rare,
        measure_classical,
        measure_scale,
    )
