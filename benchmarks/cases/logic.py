"""Circuits."""

import numpy as np

import bharal
from cases.inputs import ROWS, make_command_call, register_case, write_table

EVALUATIONS = 2000  # fixed, since the default is a fixed amount of work


def sample_truth_table(row_count):
    x = np.random.default_rng(0).integers(0, 2, (row_count, 24))
    return x, x[:, 0] & x[:, 3] | x[:, 5] & ~x[:, 9] & x[:, 20]


@register_case(ROWS)
def prepare_synthesize_rows(n):
    x, y = sample_truth_table(n)
    return (lambda: bharal.synthesize(x, y),)


@register_case(ROWS)
def prepare_synthesize_gates_rows(n):
    x, y = sample_truth_table(n)
    return (lambda: bharal.synthesize(x, y, cost="gates", max_evaluations=EVALUATIONS),)


@register_case((2, 20, 200))
def prepare_synthesize_gates_outputs(n):
    """Random functions of 8 inputs, each of about 130 gates at first."""
    x = np.arange(256)[:, None] >> np.arange(8) & 1
    y = np.random.default_rng(0).integers(0, 2, (256, n))
    return (lambda: bharal.synthesize(x, y, cost="gates", max_evaluations=EVALUATIONS),)


@register_case(ROWS)
def prepare_logic_command_rows(n):
    x, y = sample_truth_table(n)
    path = write_table({f"x{i}": column for i, column in enumerate(x.T)} | {"y": y})
    return make_command_call(
        "logic", path, "--cost=gates", "--jobs=1", f"--evaluations={EVALUATIONS}"
    )
