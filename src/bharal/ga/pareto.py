"""Survivor selection among several objectives, of which lower scores are better.

NSGA-II sorts by dominance and then by crowding distance. With many objectives nearly every
candidate is non-dominated, and crowding distance favors outliers. So, as in NSGA-III, each
reference direction from the ideal point then keeps its candidate with the lowest PBI distance.
"""

import itertools
import math
from functools import cache

import numpy as np

from bharal.data.table import Floats
from bharal.runtime.kernels.jit import jitable, kernel
from bharal.runtime.kernels.selection import Indices

_NO_INDEX = -1

MANY_OBJECTIVE_THRESHOLD = 4  # the objective count from which crowding distance is not used

_PBI_PENALTY = 5.0  # the weight of perpendicular against projected distance (Zhang and Li)
_EPSILON = 1e-3


def non_dominated_sort(scores: Floats, fronts: int | None = None) -> Indices:
    """Return the Pareto rank of each row of `scores`, from 0 up to a cap of `fronts`.

    A duplicate row counts as dominated by its first copy, which preserves diversity.
    """
    order = np.lexsort(scores.T[::-1])
    ranks, links = np.empty(len(scores), np.intp), np.empty((2, len(scores)), np.intp)
    _assign_ranks(np.ascontiguousarray(scores), order, fronts or len(scores), links, ranks)
    return ranks


def truncate_by_crowding(front: Floats, size: int) -> tuple[Indices, Floats]:
    """Drop the most crowded row of `front` until `size` remain. Return indices and distances."""
    orders = np.ascontiguousarray(front.argsort(axis=0, kind="stable").T)
    links, distances = np.empty((2, *orders.shape), np.intp), np.empty(len(front))
    _drop_crowded(np.ascontiguousarray(front), orders, size, links, distances)
    indices = np.flatnonzero(~np.isnan(distances))
    return indices, distances[indices]


def select_by_crowding(scores: Floats, size: int) -> tuple[Indices, Floats]:
    """Return the best `size` rows of `scores`, with a fitness by rank, then crowding distance."""
    ranks = non_dominated_sort(scores)
    last_rank = np.sort(ranks)[:size][-1]
    accepted, last_front = np.flatnonzero(ranks < last_rank), np.flatnonzero(ranks == last_rank)
    remainder, _ = truncate_by_crowding(scores[last_front], size - len(accepted))
    survivors = np.concatenate([accepted, last_front[remainder]])
    _, distances = truncate_by_crowding(scores[survivors], size)
    return survivors, np.arctan(distances) - 2.0 * ranks[survivors]


@kernel
def _assign_ranks(
    scores: Floats, order: Indices, max_rank: int, links: Indices, ranks: Indices
) -> None:
    """Add each row, in lexicographic `order`, to the first front that does not dominate it."""
    newest, previous, front_count = links[0], links[1], 0  # a linked list for each front
    for row in order:
        low, high = 0, front_count
        while low < high:
            middle = (low + high) // 2
            if _is_dominated(scores, row, newest[middle], previous):
                low = middle + 1
            else:
                high = middle
        ranks[row] = low
        if low < max_rank:
            previous[row] = newest[low] if low < front_count else _NO_INDEX
            newest[low], front_count = row, max(front_count, low + 1)


@jitable
def _is_dominated(scores: Floats, row: int, member: int, previous: Indices) -> bool:
    while member != _NO_INDEX:
        dominates = True
        for objective in range(1, scores.shape[1]):
            dominates &= scores[member, objective] <= scores[row, objective]
        if dominates or scores.shape[1] == 2:  # with two objectives, only the newest can dominate
            return dominates
        member = previous[member]
    return False


@kernel
def _drop_crowded(
    front: Floats, orders: Indices, size: int, links: Indices, distances: Floats
) -> None:
    """Write crowding `distances`, with NaN for dropped rows. `links` chains sorted neighbors."""
    predecessors, successors, row_count = links[0], links[1], len(front)
    for axis in range(len(orders)):
        for index in range(row_count):
            row = orders[axis, index]
            predecessors[axis, row] = orders[axis, index - 1] if index else _NO_INDEX
            successors[axis, row] = orders[axis, index + 1] if index < row_count - 1 else _NO_INDEX
    for row in range(row_count):
        distances[row] = _compute_crowding_distance(front, orders, links, row)
    for _ in range(row_count - size):
        dropped_row, min_distance = 0, np.inf
        for row in range(row_count):
            if distances[row] <= min_distance:
                dropped_row, min_distance = row, distances[row]
        distances[dropped_row] = np.nan
        for axis in range(len(orders)):
            left, right = predecessors[axis, dropped_row], successors[axis, dropped_row]
            if left != _NO_INDEX:
                successors[axis, left] = right
            if right != _NO_INDEX:
                predecessors[axis, right] = left
        for side in range(2):
            for axis in range(len(orders)):
                row = links[side, axis, dropped_row]
                if row != _NO_INDEX:
                    distances[row] = _compute_crowding_distance(front, orders, links, row)


@jitable
def _compute_crowding_distance(front: Floats, orders: Indices, links: Indices, row: int) -> float:
    distance = 0.0
    for axis in range(len(orders)):
        left, right = links[0, axis, row], links[1, axis, row]
        if left == _NO_INDEX or right == _NO_INDEX:
            return np.inf
        extent = front[orders[axis, -1], axis] - front[orders[axis, 0], axis]
        distance += (front[right, axis] - front[left, axis]) / extent if extent > 0 else 0.0
    return distance


@cache
def generate_directions(objective_count: int, max_count: int) -> Floats:
    """Return up to `max_count` unit vectors through Das and Dennis's simplex lattice.

    If the lattice is too coarse to have interior points, a smaller one is nested inside it.
    """
    points = _build_lattice(objective_count, max_count)
    remaining_count = max_count - len(points)
    if not (points > 0).all(axis=1).any() and remaining_count >= objective_count:
        inner_points = _build_lattice(objective_count, remaining_count)
        points = np.r_[points, (inner_points + 1 / objective_count) / 2]
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def select_by_directions(scores: Floats, size: int) -> tuple[Indices, Floats]:
    """Return the best `size` rows of `scores`, with a fitness by rank within their niche."""
    ranks = non_dominated_sort(scores)
    last_rank = np.sort(ranks)[:size][-1]
    candidates = np.flatnonzero(ranks <= last_rank)
    directions = generate_directions(scores.shape[1], size)
    with np.errstate(all="ignore"):  # scores may overflow
        points = _normalize_scores(scores[candidates], ranks[candidates] == 0)
        projections = points @ directions.T
        niches, projected = projections.argmax(axis=1), projections.max(axis=1)
        perpendicular = np.sqrt(np.maximum((points**2).sum(axis=1) - projected**2, 0))
    is_on_axis = directions[niches].max(axis=1) == 1  # these points determine the scales
    distances = projected + np.where(is_on_axis, 1 / _EPSILON, _PBI_PENALTY) * perpendicular
    order = np.lexsort((distances, niches))
    niche_ranks = np.empty(len(order))
    niche_ranks[order] = np.arange(len(order)) - niches[order].searchsorted(niches[order])
    niche_ranks += len(order) * ((ranks[candidates] == last_rank) & (last_rank > 0))
    selected = np.lexsort((distances, niche_ranks))[:size]
    return candidates[selected], -niche_ranks[selected]


def _normalize_scores(scores: Floats, is_non_dominated: Indices) -> Floats:
    """Map the ideal point to 0, and the intercepts of the extreme points' hyperplane to 1."""
    shifted, objective_count = scores - scores.min(axis=0), scores.shape[1]
    front = shifted[is_non_dominated]
    nadir = front.max(axis=0)
    scales = np.median(front, axis=0) + _EPSILON * nadir
    weights = np.where(np.eye(objective_count), 1, 1 / _EPSILON) / np.where(scales > 0, scales, 1)
    extreme_points = front[(front[:, None] * weights).max(axis=2).argmin(axis=0)]
    try:
        intercepts = 1 / np.linalg.solve(extreme_points, np.ones(objective_count))
    except np.linalg.LinAlgError:
        intercepts = np.zeros(objective_count)
    extents = np.minimum(intercepts, nadir) if (intercepts > 0).all() else nadir
    return shifted / np.where(extents > 0, extents, 1)


def _build_lattice(objective_count: int, max_count: int) -> Floats:
    """Return the finest simplex lattice with at most `max_count` points, or else the vertices."""
    division_count = 1
    while math.comb(division_count + objective_count, objective_count - 1) <= max_count:
        division_count += 1
    slot_count = division_count + objective_count - 1
    dividers = np.array(list(itertools.combinations(range(slot_count), objective_count - 1)))
    return (np.diff(dividers, axis=1, prepend=-1, append=slot_count) - 1) / division_count
