"""Crossover and mutation of real-valued genes. Children are clipped to the space's limits."""

import numpy as np
from numpy.random import Generator

from bharal.data.table import Floats
from bharal.ga.bits import resolve_mutation_rate
from bharal.ga.genes import Children, Genes, GeneSpace
from bharal.runtime.kernels import elementary
from bharal.runtime.kernels.elementary import HALF, ONE, TWO
from bharal.runtime.kernels.jit import inline_jitable, kernel
from bharal.runtime.kernels.rng import (
    RandomState,
    draw_bits,
    draw_next_event,
    draw_state,
    draw_uniform,
    hash_counter,
)


def simulated_binary_crossover(
    first: Genes, second: Genes, rng: Generator, space: GeneSpace, eta: float = 15
) -> Children:
    """Apply Deb and Agrawal's SBX to half of the genes. A larger `eta` gives a smaller spread."""
    children, betas = np.empty((2, *first.shape)), np.empty(first.shape, np.float32)
    _draw_spread_factors(np.float32(1 / (eta + 1)), draw_state(rng), betas.ravel())
    _apply_spread_factors(first, second, betas, *_get_bound_arrays(space), children)
    return children[0], children[1]


def blend_crossover(
    first: Genes, second: Genes, rng: Generator, space: GeneSpace, alpha: float = 0.5
) -> Children:
    """Apply BLX: draw genes uniformly from the parents' interval, widened by `alpha` each side."""
    weights = rng.uniform(-alpha, 1 + alpha, (2, *first.shape))
    children = np.clip(first + weights * (second - first), *space.limits)
    return children[0], children[1]


def polynomial_mutation(
    population: Genes, rng: Generator, space: GeneSpace, eta: float = 20, rate: float | None = None
) -> Genes:
    """Apply Deb's mutation to each gene with probability `rate`. Steps shrink as `eta` grows."""
    mutants, rate = population.astype(float, order="C"), resolve_mutation_rate(population, rate)
    _perturb_genes(mutants, *_get_bound_arrays(space), 1 / (eta + 1), rate, draw_state(rng))
    return mutants


def gaussian_mutation(
    population: Genes,
    rng: Generator,
    space: GeneSpace,
    sigma: float = 0.1,
    rate: float | None = None,
) -> Genes:
    """Add normal noise of `sigma` times its range to each gene, with probability `rate`."""
    low, high = space.limits
    mask = rng.random(population.shape) < resolve_mutation_rate(population, rate)
    return np.clip(population + mask * rng.normal(0, sigma, mask.shape) * (high - low), low, high)


def _get_bound_arrays(space: GeneSpace) -> tuple[Floats, Floats]:
    low, high = space.limits
    if isinstance(low, np.ndarray):
        return low, high
    return np.full(space.width, low, np.float64), np.full(space.width, high, np.float64)


@inline_jitable
def _clip(value: float, low: float, high: float) -> float:
    return low if value < low else (high if value > high else value)


@kernel
def _draw_spread_factors(exponent: np.float32, rng: RandomState, betas: Floats) -> None:
    """Fill `betas`. A beta of 1 leaves a gene unchanged, and a negative one swaps the children."""
    key = draw_bits(rng)
    for index in range(len(betas)):
        bits = np.int32(hash_counter(key, index) >> np.uint64(33))
        uniform = (np.float32(np.int32(bits >> 8)) + HALF) * np.float32(2.0**-23)
        base = TWO * uniform if uniform < HALF else TWO * (ONE - uniform)
        power = elementary.log(base) * exponent
        beta = elementary.exp(power if uniform < HALF else -power)
        signed_beta = beta if bits & 2 else -beta
        betas[index] = ONE if bits & 1 else signed_beta


@kernel
def _apply_spread_factors(
    first: Genes, second: Genes, betas: Floats, low: Floats, high: Floats, children: Genes
) -> None:
    for pair in range(len(first)):
        for index in range(len(low)):
            first_gene, second_gene = first[pair, index], second[pair, index]
            step = 0.5 * (betas[pair, index] - 1.0) * (first_gene - second_gene)
            children[0, pair, index] = _clip(first_gene + step, low[index], high[index])
            children[1, pair, index] = _clip(second_gene - step, low[index], high[index])


@kernel
def _perturb_genes(
    genes: Genes, low: Floats, high: Floats, exponent: float, rate: float, rng: RandomState
) -> None:
    flat_index = draw_next_event(rng, -1.0, rate)
    while flat_index < genes.size:
        row, index = divmod(int(flat_index), len(low))
        uniform = 2.0 * draw_uniform(rng) - 1.0
        relative_step = np.copysign(1.0 - (1.0 - abs(uniform)) ** exponent, uniform)
        step = relative_step * (high[index] - low[index])
        genes[row, index] = _clip(genes[row, index] + step, low[index], high[index])
        flat_index = draw_next_event(rng, flat_index, rate)
