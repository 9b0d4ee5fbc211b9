"""The classical genetic algorithms, and the operators that they and `GeneticAlgorithm` use."""

from bharal.ga.bits import (
    bits_for,
    mask_crossover,
    point_mutation,
    reset_mutation,
    single_point_crossover,
    to_bits,
    to_integers,
    to_reals,
    two_point_crossover,
    uniform_crossover,
)
from bharal.ga.classical import GA, BitStrings, Generation, simple_ga
from bharal.ga.pareto import non_dominated_sort
from bharal.ga.permutations import (
    edge_crossover,
    insertion_mutation,
    inversion_mutation,
    order_crossover,
    partially_mapped_crossover,
    swap_mutation,
)
from bharal.ga.reals import (
    blend_crossover,
    gaussian_mutation,
    polynomial_mutation,
    simulated_binary_crossover,
)
from bharal.runtime.kernels.selection import rank, roulette, stochastic_universal, tournament

__all__ = [
    "GA",
    "BitStrings",
    "Generation",
    "bits_for",
    "blend_crossover",
    "edge_crossover",
    "gaussian_mutation",
    "insertion_mutation",
    "inversion_mutation",
    "mask_crossover",
    "non_dominated_sort",
    "order_crossover",
    "partially_mapped_crossover",
    "point_mutation",
    "polynomial_mutation",
    "rank",
    "reset_mutation",
    "roulette",
    "simple_ga",
    "simulated_binary_crossover",
    "single_point_crossover",
    "stochastic_universal",
    "swap_mutation",
    "to_bits",
    "to_integers",
    "to_reals",
    "tournament",
    "two_point_crossover",
    "uniform_crossover",
]
