"""The rule search's peers. Each gives class probabilities for the test rows, and its size."""

import functools
import os

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import KFold
from sklearn.tree import DecisionTreeClassifier


def _encode(train, test):
    both = pd.get_dummies(pd.concat([train, test])).to_numpy(np.float32, na_value=np.nan)
    return both[: len(train)], both[len(train) :]


def fit_cart(train, y_train, test):
    """Fit 4 to 64 leaves, by three-fold accuracy, with Laplace-smoothed probabilities."""
    X, X_test = _encode(train, test)
    y, parts = y_train.to_numpy(), list(KFold(3, shuffle=True, random_state=0).split(X))
    trees = [DecisionTreeClassifier(max_leaf_nodes=n, random_state=0) for n in (4, 8, 16, 32, 64)]
    tree = max(trees, key=lambda t: sum(t.fit(X[a], y[a]).score(X[b], y[b]) for a, b in parts))
    rows = tree.fit(X, y).tree_.n_node_samples[tree.apply(X_test), None]
    probabilities = (tree.predict_proba(X_test) * rows + 1) / (rows + len(tree.classes_))
    return probabilities, tree.get_n_leaves() - 1


def fit_boosting(train, y_train, test):
    """Small trees, stopped early where every class has rows to spare."""
    X, X_test = _encode(train, test)
    can_validate = bool(y_train.value_counts().min() >= 5)
    model = HistGradientBoostingClassifier(
        max_iter=200 if can_validate else 60,
        max_leaf_nodes=8,
        min_samples_leaf=10,
        l2_regularization=1.0,
        early_stopping=can_validate,
        validation_fraction=0.15,
        random_state=0,
    )
    return model.fit(X, y_train).predict_proba(X_test), np.nan


@functools.cache
def _start_weka():
    import jpype

    jar = os.environ.get("WEKA_JAR", "/usr/share/java/weka.jar")
    jpype.startJVM("-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", classpath=[jar])
    return jpype.JClass


def fit_jrip(train, y_train, test):
    """Weka's RIPPER, with its defaults."""
    java, frame = _start_weka(), pd.concat([train, test], ignore_index=True)
    labels = np.r_[np.unique(y_train, return_inverse=True)[1], np.zeros(len(test), int)]
    frame = frame.assign(target=labels.astype(str))
    lines = ["@relation table"]
    for index, (name, column) in enumerate(frame.items()):
        kind = "numeric"
        if column.dtype.kind not in "iuf":
            codes, levels = pd.factorize(column)
            frame[name] = (
                labels if name == "target" else pd.Series(codes, dtype="Int64").mask(codes < 0)
            )
            kind = "{" + ",".join(map(str, range(len(levels)))) + "}"
        lines.append(f"@attribute a{index} {kind}")
    text = "\n".join([*lines, "@data", frame.to_csv(header=False, index=False, na_rep="?")])
    rows = java("weka.core.Instances")(java("java.io.StringReader")(text))
    rows.setClassIndex(frame.shape[1] - 1)
    model = java("weka.classifiers.rules.JRip")()
    model.buildClassifier(java("weka.core.Instances")(rows, 0, len(train)))
    probabilities = [
        model.distributionForInstance(rows.instance(i)) for i in range(len(train), len(frame))
    ]
    return np.array(probabilities), str(model.toString()).count(
        " and "
    ) + model.getRuleset().size() - 1
