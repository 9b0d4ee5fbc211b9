"""Choosing the layers of a scikit-learn neural network, in 12 trials."""

import warnings

from sklearn.datasets import make_moons
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import cross_val_score
from sklearn.neural_network import MLPClassifier

import bharal

warnings.simplefilter("ignore", ConvergenceWarning)
X, y = make_moons(200, noise=0.2, random_state=0)
space = {
    "depth": bharal.Integer(1, 3),
    "widths": bharal.Integer(2, 24, size=3),
    "activation": bharal.Choice(["relu", "tanh"]),
    "alpha": bharal.Real(1e-4, 10, log=True),
}


def compute_accuracy(design):
    layers = design["widths"][: design["depth"]]
    network = MLPClassifier(
        layers,
        design["activation"],
        solver="lbfgs",
        alpha=design["alpha"],
        max_iter=60,
        random_state=0,
    )
    return cross_val_score(network, X, y, cv=3).mean()


result = bharal.maximize(compute_accuracy, space, max_evaluations=12)
print(f"accuracy {result.fun:.2f} with {result.x}")
