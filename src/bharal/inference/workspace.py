"""The preallocated buffers of a fit."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.gep.evaluator import Tape, allocate_aligned, allocate_tape
from bharal.inference.fit_data import NOISE_STATE, FitData, RowVector
from bharal.inference.levenberg_marquardt import NormalEquations, allocate_normal_equations
from bharal.inference.program import NODE, Program
from bharal.runtime.kernels.jit import Record

BLOCK_SIZE = 256  # points evaluated at a time

# A free coefficient or exponent, or a random effect.
FREE_PARAMETER = np.dtype(
    [
        ("node", np.int64),
        ("slot", np.int64),
        ("step_scale", np.float64),  # the change in value for a step of 1
        ("geometric", np.int64),  # whether a step multiplies the value by exp(step) instead
        ("start", np.int64),  # the row of a random effect's first level in the normal equations
        ("stride", np.int64),  # the number of rows from one level to the next
        ("snapped_value", np.float64),
        ("role", np.int64),  # FIXED once `snapped_value` is chosen
    ]
)
FIT_STATUS = np.dtype(
    [
        ("parameter_count", np.int64),  # free coefficients and exponents
        ("effect_count", np.int64),  # coefficients that have a random effect
        ("geometric", np.int64),  # whether all coefficients take multiplicative steps
        ("nll", np.float64),  # the negative log-likelihood, with random effects integrated out
        ("work", np.float64),  # a deterministic estimate of the time used, in nanoseconds
    ]
)


class FitWorkspace(NamedTuple):
    """Scratch buffers, which hold the results of a fit until the next fit starts."""

    status: Record
    noise: Record
    tape: Tape
    system: NormalEquations
    parameters: NDArray[np.void]  # the free parameters, then the random effects
    parameter_indices: NDArray[np.int64]  # for each node with a random effect, into `parameters`
    jacobian: Floats
    vectors: Floats  # `RowVector` by rows
    effects: Floats  # each level's z-score: current, at the linearization point, and before a snap
    saved_nodes: NDArray[np.void]  # the program at the linearization point, and before a snap
    covariance: Floats


class FitContext(NamedTuple):
    """A program, with the data and the workspace for fitting it."""

    nodes: Program
    data: FitData
    workspace: FitWorkspace


def allocate_fit_workspace(
    node_count: int, parameter_count: int, level_count: int, row_count: int
) -> FitWorkspace:
    """Allocate a workspace for programs and data that do not exceed these counts."""
    return FitWorkspace(
        np.zeros(1, FIT_STATUS)[0],
        np.zeros(1, NOISE_STATE)[0],
        allocate_tape(node_count + 1, np.float64, BLOCK_SIZE),
        allocate_normal_equations(parameter_count + level_count),
        np.zeros(parameter_count, FREE_PARAMETER),
        np.zeros(node_count, np.int64),
        allocate_aligned(parameter_count, BLOCK_SIZE + 8, np.float64),
        allocate_aligned(len(RowVector), row_count + -row_count % 8 + 8, np.float64),
        np.zeros((3, level_count)),
        np.zeros((2, node_count), NODE),
        np.zeros((parameter_count, parameter_count)),
    )
