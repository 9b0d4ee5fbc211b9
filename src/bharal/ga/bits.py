"""Mask crossovers and mutations of discrete genes, and binary and Gray coding of numbers."""

import math
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

from bharal.errors import require_positive
from bharal.ga.genes import Children, Genes, GeneSpace
from bharal.runtime.kernels.jit import kernel
from bharal.runtime.kernels.rng import RandomState, draw_integer, draw_next_event, draw_state


def mask_crossover(first: Genes, second: Genes, masks: NDArray[np.bool_]) -> Children:
    """Return children that swap the genes of `first` and `second` where `masks` is false."""
    children = np.empty((2, *first.shape), first.dtype)
    _cross_by_mask(first.ravel(), second.ravel(), masks.ravel(), children.reshape(2, -1))
    return children[0], children[1]


def single_point_crossover(
    first: Genes, second: Genes, rng: Generator, space: GeneSpace | None = None
) -> Children:
    """Return children that swap the genes of `first` and `second` after a random cut."""
    pair_count, length = first.shape
    cuts = rng.integers(1, max(length, 2), (pair_count, 1))
    return mask_crossover(first, second, np.arange(length) < cuts)


def two_point_crossover(
    first: Genes, second: Genes, rng: Generator, space: GeneSpace | None = None
) -> Children:
    """Return children that swap the genes of `first` and `second` outside a random segment."""
    pair_count, length = first.shape
    ends, indices = np.sort(rng.integers(0, length, (pair_count, 2))), np.arange(length)
    return mask_crossover(first, second, (ends[:, :1] <= indices) & (indices <= ends[:, 1:]))


def uniform_crossover(
    first: Genes, second: Genes, rng: Generator, space: GeneSpace | None = None
) -> Children:
    """Return children that swap each gene of `first` and `second` with probability 1/2."""
    random_bytes = rng.bit_generator.random_raw(first.size // 64 + 1).view(np.uint8)
    return mask_crossover(first, second, np.unpackbits(random_bytes)[: first.size].view(bool))


def point_mutation(population: Genes, rng: Generator, space: GeneSpace | None = None) -> Genes:
    """Return `population` with one random bit flipped in each individual."""
    mutants = population.copy()
    mutants[np.arange(len(mutants)), rng.integers(0, mutants.shape[1], len(mutants))] ^= 1
    return mutants


def reset_mutation(
    population: Genes, rng: Generator, space: GeneSpace | None = None, rate: float | None = None
) -> Genes:
    """Give each gene a different value with probability `rate`: by default, 1 / gene count."""
    low, high = space.limits if space else (0, 1)
    mutants, rate = population.copy(), resolve_mutation_rate(population, rate)
    _reset_genes(mutants.ravel(), int(low), int(high), rate, draw_state(rng))
    return mutants


def resolve_mutation_rate(population: Genes, rate: float | None) -> float:
    """Return the per-gene `rate`, or by default 1 / gene count, capped at 1/2."""
    return 1 / max(population.shape[1], 2) if rate is None else float(rate)


@kernel
def _cross_by_mask(first: Genes, second: Genes, mask: NDArray[np.bool_], children: Genes) -> None:
    first_child, second_child = children[0], children[1]
    for index in range(len(first)):
        first_gene, second_gene = first[index], second[index]
        first_child[index] = first_gene if mask[index] else second_gene
        second_child[index] = second_gene if mask[index] else first_gene


@kernel
def _reset_genes(genes: Genes, low: int, high: int, rate: float, rng: RandomState) -> None:
    index = draw_next_event(rng, -1.0, rate)
    while index < len(genes) and low < high:
        value = low + draw_integer(rng, high - low)
        genes[int(index)] = value + (value >= genes[int(index)])
        index = draw_next_event(rng, index, rate)


def bits_for(low: float, high: float, precision: float) -> int:
    """Return the minimum bit count for a grid from `low` to `high` with steps <= `precision`."""
    require_positive("precision", precision)
    return max(1, math.ceil(round((high - low) / precision, 6)).bit_length())


def to_integers(bits: ArrayLike, gray: bool = False) -> NDArray[np.int64]:
    """Decode the last axis of `bits` as binary or `gray` code, most significant bit first."""
    digits = np.asarray(bits, np.int64)
    digits = np.bitwise_xor.accumulate(digits, axis=-1) if gray else digits
    return digits @ (1 << np.arange(digits.shape[-1])[::-1])


def to_bits(integers: ArrayLike, length: int, gray: bool = False) -> NDArray[np.uint8]:
    """Encode `integers` as `length` bits along a new last axis: the inverse of `to_integers`."""
    codes = np.asarray(integers, np.int64)
    codes = codes ^ (codes >> 1) if gray else codes
    return (codes[..., None] >> np.arange(length)[::-1] & 1).astype(np.uint8)


def to_reals(bits: ArrayLike, low: float, high: float, gray: bool = False) -> Any:
    """Decode the last axis of `bits` as a point of the uniform grid from `low` to `high`."""
    return low + to_integers(bits, gray) / (2 ** np.shape(bits)[-1] - 1) * (high - low)
