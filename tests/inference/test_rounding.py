import numpy as np

from bharal.expression.tree import Parameter, ParameterKind
from bharal.inference.rounding import round_parameters, snap_greedily


def make_generated(name, value):
    return Parameter(name, value, kind=ParameterKind.GENERATED)


def test_snaps_are_tried_once_each_in_descending_order_of_gain():
    estimates = [
        (make_generated("rejected", -1.01), 0.05),
        (make_generated("certain", 2.0001), 0.001),
        (make_generated("distant", 1.5), 0.001),
        (Parameter("named", 2.0), 0.001),
    ]
    attempts = []

    def try_snap(name, value, saving):
        attempts.append((name, value, saving))
        return name != "rejected"

    table = np.array([[1.0, 2.0], [0.5, 0.25]])
    assert snap_greedily(lambda: estimates, table, try_snap) == {2.0}
    assert attempts == [("certain", 2.0, 0.25), ("rejected", -1.0, 0.5)]


def test_parameters_keep_the_digits_that_their_information_requires():
    parameters = [make_generated("a", np.pi), make_generated("b", np.pi), Parameter("k", np.pi)]
    rounded = round_parameters(parameters, np.array([1.0, 1e4, 1.0]), 2, 5, reserved=["c1"])
    assert rounded == {
        "a": Parameter("c2", 3.1),
        "b": Parameter("c3", 3.142),
        "k": Parameter("k", 3.1416),
    }
