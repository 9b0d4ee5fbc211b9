"""Distinct rows, in an order that depends only on their values and a seed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.errors import InputError


def find_distinct_rows(
    columns: Sequence[NDArray[Any]], weights: Floats | None, seed: int | None
) -> tuple[NDArray[np.intp], Floats]:
    """Return one index for each distinct row with weight, shuffled, and each row's total weight.

    A row of weight 2 is therefore equivalent to two copies of it in any positions.
    """
    keys = hash_rows(columns, seed)
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    totals = np.bincount(inverse, weights).astype(np.float64)
    if not totals.any():
        raise InputError("There are no rows to fit, or every sample weight is zero.")
    return first_indices[totals > 0], totals[totals > 0]


def hash_rows(columns: Sequence[NDArray[Any]], seed: int | None) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each row of `columns`, salted with `seed`."""
    hashes = np.full(len(columns[0]), np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])
    for column in columns:
        hashes ^= np.add(column, 0.0, dtype=np.float64).view(np.uint64)  # -0.0 becomes 0.0
        for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            hashes ^= hashes >> np.uint64(32)
            hashes *= np.uint64(multiplier)
    return hashes
