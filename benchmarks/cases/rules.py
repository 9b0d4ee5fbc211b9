"""Rule lists."""

import numpy as np
import polars as pl

import bharal
from cases.inputs import (
    COLUMNS,
    ROWS,
    make_command_call,
    make_table,
    register_case,
    write_csv_table,
)


def make_classification_calls(row_count, column_count):
    from sklearn.tree import DecisionTreeClassifier

    (X, y), (X_test, y_test) = (
        make_table(row_count, column_count),
        make_table(2000, column_count, 1),
    )
    return (
        lambda: bharal.RuleClassifier().fit(X, y > 0.5),
        lambda: DecisionTreeClassifier(max_leaf_nodes=16).fit(X, y > 0.5),
        lambda model: 1 - model.score(X_test, y_test > 0.5),
    )


@register_case(ROWS)
def prepare_rules_rows(n):
    return make_classification_calls(n, 6)


@register_case(COLUMNS)
def prepare_rules_columns(n):
    return make_classification_calls(500, n)


@register_case((3, 1000, 10_000))
def prepare_rules_levels(n):
    X, y = make_table(10 * n, 2)
    site = np.random.default_rng(1).zipf(1.3, len(y)) % n
    columns = pl.DataFrame({"a": X[:, 0], "b": X[:, 1], "site": [f"site {i}" for i in site]})
    return (lambda: bharal.RuleClassifier().fit(columns, y + site % 3 > 1.5),)


@register_case(ROWS)
def prepare_rules_command_rows(n):
    return make_command_call("rules", write_csv_table(n, 12, classes=True), "--jobs=1")
