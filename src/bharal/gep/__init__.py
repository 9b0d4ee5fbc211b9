"""Gene expression programming: chromosomes, Karva notation, the operators and the evaluator."""

from bharal.gep.chromosome import (
    CONSTANT,
    LOCUS,
    Alphabet,
    coding_length,
    decode,
    random_chromosome,
    variable,
)
from bharal.gep.classical.algorithm import Rates, evolve, hits, mean_squared, selection_range
from bharal.gep.classical.program import Language, Program
from bharal.gep.classical.regression import Classical
from bharal.gep.evaluator import ARITY, evaluate
from bharal.gep.operators import (
    gene_recombination,
    gene_transposition,
    inversion,
    is_transposition,
    mutation,
    one_point_recombination,
    ris_transposition,
    two_point_recombination,
)
from bharal.runtime.kernels.rng import spawn_states as random_streams

__all__ = [
    "ARITY",
    "CONSTANT",
    "LOCUS",
    "Alphabet",
    "Classical",
    "Language",
    "Program",
    "Rates",
    "coding_length",
    "decode",
    "evaluate",
    "evolve",
    "gene_recombination",
    "gene_transposition",
    "hits",
    "inversion",
    "is_transposition",
    "mean_squared",
    "mutation",
    "one_point_recombination",
    "random_chromosome",
    "random_streams",
    "ris_transposition",
    "selection_range",
    "two_point_recombination",
    "variable",
]
