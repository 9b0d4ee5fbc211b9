"""The smallest sum of products or product of sums: all prime implicants, then an exact cover."""

import warnings

import numpy as np
lazy from scipy.optimize import LinearConstraint, milp

from bharal.errors import InputError
from bharal.logic.truth_table import Bits
from bharal.models.logic.gates import Prefix, Token
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.selection import Indices

FORMS = ("sop", "pos")
MAX_INPUT_COUNT = 16  # since a table of all 3**n cubes is made
MAX_COVER_CELL_COUNT = 2**27  # prime implicants times the rows to cover
MAX_CORE_PRIME_COUNT = 1000  # of those among which there is a choice
_MAX_NODE_COUNT = 1000  # of the branch and bound
_FREE = 2  # a cube's digit for an input that it does not test


def minimize_two_level(inputs: Bits, output: Bits, form: str, budget: Budget) -> Prefix:
    """Return the `form` with the fewest literals, and then terms, that gives `output` on `inputs`.

    The rows of `inputs` are distinct, and all others are don't-cares.
    """
    _require_size("inputs", inputs.shape[1], MAX_INPUT_COUNT)
    is_dual = form == "pos"  # a product of sums is the complement of a sum of products
    on_rows, off_rows = inputs[output != is_dual], inputs[output == is_dual]
    if not len(on_rows) or not len(off_rows):
        return ("1" if output.any() else "0",)
    primes = find_prime_implicants(on_rows, off_rows)
    outer, inner = ("and", "or") if is_dual else ("or", "and")
    cubes = primes[_select_cover(primes, on_rows, budget)].tolist()
    tokens: list[Token] = [outer] * (len(cubes) - 1)
    for cube in cubes:
        tokens += [inner] * (len(cube) - cube.count(_FREE) - 1)
        for index, digit in enumerate(cube):
            tokens += [] if digit == _FREE else ["not", index] if digit == is_dual else [index]
    return tuple(tokens)


def find_prime_implicants(on_rows: Bits, off_rows: Bits) -> Indices:
    """Return the maximal cubes that hold some of `on_rows` and none of `off_rows`, as digits."""
    is_implicant = ~_mark_cubes(off_rows)
    is_prime = _mark_cubes(on_rows) & is_implicant
    for axis in range(is_prime.ndim):
        before = (slice(None),) * axis
        is_prime[*before, :_FREE] &= ~is_implicant[*before, _FREE:]
    cell_count = int(np.count_nonzero(is_prime)) * len(on_rows)
    _require_size("prime implicants times rows", cell_count, MAX_COVER_CELL_COUNT)
    return np.argwhere(is_prime)


def _mark_cubes(rows: Bits) -> Bits:
    """Return an array with an axis of 3 for each input: whether that cube holds any of `rows`."""
    table = np.zeros((2,) * rows.shape[1], bool)
    table[*rows.T.astype(np.intp)] = True
    for axis in reversed(range(table.ndim)):
        table = np.concatenate([table, table.any(axis, keepdims=True)], axis)
    return table


def _select_cover(primes: Indices, rows: Bits, budget: Budget) -> Bits:
    """Return which of `primes` make up the cheapest cover of `rows`."""
    powers = 1 << np.arange(primes.shape[1])
    masks, values, codes = (bits @ powers for bits in (primes != _FREE, primes == 1, rows))
    covers = np.array([codes & mask == value for mask, value in zip(masks, values, strict=True)])
    is_chosen = covers[:, covers.sum(axis=0) == 1].any(axis=1)  # the essential ones
    covers = covers[:, ~covers[is_chosen].any(axis=0)]
    if not len(core := np.flatnonzero(covers.any(axis=1))):
        return np.asarray(is_chosen)
    _require_size("prime implicants to choose among", len(core), MAX_CORE_PRIME_COUNT)
    costs = (len(core) + 1) * (primes[core] != _FREE).sum(axis=1) + 1
    options = {"node_limit": _MAX_NODE_COUNT, "mip_rel_gap": 0.0}
    if budget.seconds is not None:
        options["time_limit"] = max(budget.seconds - budget.get_elapsed_seconds(), 0.0)
    constraint = LinearConstraint(np.unique(covers[core].T, axis=0), lb=1)
    result = milp(costs, integrality=1, bounds=(0, 1), constraints=constraint, options=options)
    is_used = np.ones(len(core), bool) if result.x is None else result.x > 0.5
    if not result.success:
        warnings.warn("The two-level form is exact, but may not be the smallest.", stacklevel=1)
        for index in np.argsort(-costs, kind="stable"):  # drop each redundant term
            is_used[index] &= (covers[core[is_used]].sum(axis=0)[covers[core[index]]] == 1).any()
    is_chosen[core] = is_used
    return np.asarray(is_chosen)


def _require_size(noun: str, count: int, limit: int) -> None:
    if count > limit:
        raise InputError(
            f"A two-level form may have at most {limit:,} {noun}, but this has {count:,}. Leave "
            "out the form, to get a formula of any depth."
        )
