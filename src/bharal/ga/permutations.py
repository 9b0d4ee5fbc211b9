"""Crossover and mutation of permutations of 0 to n - 1."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np
from numpy.random import Generator

from bharal.ga.genes import Children, Genes, GeneSpace
from bharal.runtime.kernels.jit import copy_into, jitable, kernel, to_int64
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_integer, draw_state

_DEFAULT_RATE = 0.5  # the probability that an individual mutates


class _PermutationMutation(IntEnum):
    SWAP, INSERTION, INVERSION = range(3)


def order_crossover(
    first: Genes, second: Genes, rng: Generator, space: GeneSpace | None = None
) -> Children:
    """Apply Davis's OX: keep a segment of one parent, and continue in the other parent's order."""
    return _run_crossover(_cross_by_order, first, second, rng)


def partially_mapped_crossover(
    first: Genes, second: Genes, rng: Generator, space: GeneSpace | None = None
) -> Children:
    """Apply Goldberg's PMX: keep a segment of one parent, and the other's positions if possible."""
    return _run_crossover(_cross_by_mapping, first, second, rng)


def edge_crossover(
    first: Genes, second: Genes, rng: Generator, space: GeneSpace | None = None
) -> Children:
    """Apply Whitley's edge recombination: build tours mostly from the parents' edges."""
    return _run_crossover(_cross_by_edges, first, second, rng)


def swap_mutation(
    population: Genes, rng: Generator, space: GeneSpace | None = None, rate: float = _DEFAULT_RATE
) -> Genes:
    """Swap two elements of each individual, with probability `rate`."""
    return _run_mutation(_PermutationMutation.SWAP, population, rate, rng)


def insertion_mutation(
    population: Genes, rng: Generator, space: GeneSpace | None = None, rate: float = _DEFAULT_RATE
) -> Genes:
    """Move one element of each individual to another index, with probability `rate`."""
    return _run_mutation(_PermutationMutation.INSERTION, population, rate, rng)


def inversion_mutation(
    population: Genes, rng: Generator, space: GeneSpace | None = None, rate: float = _DEFAULT_RATE
) -> Genes:
    """Reverse a segment of each individual, with probability `rate`."""
    return _run_mutation(_PermutationMutation.INVERSION, population, rate, rng)


def _run_crossover(
    cross: Callable[..., None], first: Genes, second: Genes, rng: Generator
) -> Children:
    parents = np.array([first, second], np.int32)
    children = np.empty_like(parents)
    cross(parents, children, np.empty((5, first.shape[1] + 1), np.int32), draw_state(rng))
    return children[0], children[1]


def _run_mutation(kind: int, population: Genes, rate: float, rng: Generator) -> Genes:
    _mutate_rows(mutants := population.copy(), int(kind), float(rate), draw_state(rng))
    return mutants


@jitable
def draw_distinct_indices(rng: RandomState, length: int) -> tuple[int, int]:
    """Return two distinct indices below `length` in random order, or (0, 0) if `length` is 1."""
    first = draw_integer(rng, length)
    return first, (first + 1 + draw_integer(rng, length - 1)) % length


@jitable
def reverse_segment(order: Genes, first_index: int, second_index: int) -> None:
    """Reverse `order` in place between `first_index` and `second_index`, inclusive."""
    start, end = min(first_index, second_index), max(first_index, second_index)
    for offset in range((end - start + 1) // 2):
        order[start + offset], order[end - offset] = order[end - offset], order[start + offset]


@jitable
def move_element(order: Genes, source: int, target: int) -> None:
    """Move `order[source]` to the index `target`, and shift the elements between."""
    element, step = order[source], 1 if target > source else -1
    for index in range(source, target, step):
        order[index] = order[index + step]
    order[target] = element


@kernel
def _mutate_rows(population: Genes, kind: int, rate: float, rng: RandomState) -> None:
    for row in range(len(population)):
        if draw_bernoulli(rng, rate):
            order = population[row]
            i, j = draw_distinct_indices(rng, len(order))
            if kind == _PermutationMutation.SWAP:
                order[i], order[j] = order[j], order[i]
            elif kind == _PermutationMutation.INSERTION:
                move_element(order, i, j)
            else:
                reverse_segment(order, i, j)


@kernel
def _cross_by_order(parents: Genes, children: Genes, workspace: Genes, rng: RandomState) -> None:
    length, is_free, remainder = parents.shape[2], workspace[0], workspace[1]
    for pair in range(parents.shape[1]):
        i, j = draw_distinct_indices(rng, length + 1)
        start, stop = min(i, j), max(i, j)
        for side in range(2):
            parent, mate, child = parents[side, pair], parents[1 - side, pair], children[side, pair]
            # Unsigned indices and no branch, since this loop takes most of a generation's time.
            for index in range(length):
                is_free[np.uint32(parent[index])] = not start <= index < stop
            free_count = np.uint32(0)
            for segment in (mate[stop:], mate[:stop]):
                for index in range(len(segment)):
                    remainder[free_count] = segment[index]
                    free_count = np.uint32(free_count + is_free[np.uint32(segment[index])])
            copy_into(parent[start:stop], child[start:])
            copy_into(remainder[: length - stop], child[stop:])
            copy_into(remainder[length - stop : free_count], child[:start])


@kernel
def _cross_by_mapping(parents: Genes, children: Genes, workspace: Genes, rng: RandomState) -> None:
    length, index_of = parents.shape[2], workspace[0]
    for pair in range(parents.shape[1]):
        i, j = draw_distinct_indices(rng, length + 1)
        for side in range(2):
            parent, mate, child = parents[side, pair], parents[1 - side, pair], children[side, pair]
            for index in range(length):
                child[index], index_of[mate[index]] = mate[index], index
            for index in range(min(i, j), max(i, j)):
                inherited, displaced = parent[index], child[index]
                child[index_of[inherited]], child[index] = displaced, inherited
                index_of[displaced], index_of[inherited] = index_of[inherited], index


@kernel
def _cross_by_edges(parents: Genes, children: Genes, workspace: Genes, rng: RandomState) -> None:
    length, neighbors, is_visited = parents.shape[2], workspace[:4], workspace[4]
    for pair in range(parents.shape[1]):
        for side in range(2):
            tour = parents[side, pair]
            for index in range(length):
                neighbors[2 * side, tour[index]] = tour[index - 1]
                neighbors[2 * side + 1, tour[index - 1]] = tour[index]
        for side in range(2):
            for city in range(length):
                is_visited[city] = False
            city = to_int64(parents[side, pair, 0])
            for index in range(length):
                children[side, pair, index], is_visited[city] = city, True
                if index < length - 1:
                    city = _choose_next_city(neighbors, is_visited[:length], city, rng)


@jitable
def _choose_next_city(neighbors: Genes, is_visited: Genes, city: int, rng: RandomState) -> int:
    """Return the unvisited neighbor of `city` with minimum degree, or any unvisited city."""
    best_city, min_degree, offset = -1, 5, draw_integer(rng, 4)
    for index in range(4):
        candidate, degree = neighbors[(index + offset) % 4, city], 0
        for edge in range(4):
            neighbor = neighbors[edge, candidate]
            is_duplicate = edge >= 2 and (
                neighbor == neighbors[0, candidate] or neighbor == neighbors[1, candidate]
            )
            degree += not (is_visited[neighbor] or is_duplicate)
        if not is_visited[candidate] and degree < min_degree:
            best_city, min_degree = candidate, degree
    if best_city < 0:
        best_city = draw_integer(rng, len(is_visited))
        while is_visited[best_city]:
            best_city = (best_city + 1) % len(is_visited)
    return best_city
