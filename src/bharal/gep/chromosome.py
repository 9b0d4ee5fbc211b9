"""Chromosomes as arrays, and their decoding from Karva notation.

A chromosome has one gene per row. A locus has a symbol, and a number that is used if the symbol
is a constant. A gene lists a tree breadth-first, and its remaining loci are non-coding.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.runtime.kernels.jit import jitable, kernel
from bharal.runtime.kernels.rng import RandomState, draw_integer, draw_normal

# A symbol is a function's code (0 or more), CONSTANT, or a variable (below CONSTANT).
CONSTANT = -1
LOCUS = np.dtype([("symbol", np.int32), ("number", np.float32)], align=True)

Gene = NDArray[np.void]  # loci
Chromosome = NDArray[np.void]  # genes by loci


class Alphabet(NamedTuple):
    """The symbols that genes may contain. A symbol listed twice is drawn twice as often."""

    functions: NDArray[np.int32]
    terminals: NDArray[np.int32]
    arity: NDArray[np.int32]  # by function code
    head: int  # the number of leading loci that may have a function

    @property
    def gene_length(self) -> int:
        """The length of the head and of a tail that gives every function its arguments."""
        return self.head * int(self.arity[self.functions].max()) + 1


@jitable
def variable(index: int) -> int:
    """Return the symbol of the input column `index`."""
    return CONSTANT - 1 - index


@jitable
def get_column_index(symbol: int) -> int:
    """Return the input column of the variable `symbol`."""
    return CONSTANT - 1 - symbol


@jitable
def resample_symbol(gene: Gene, position: int, alphabet: Alphabet, rng: RandomState) -> None:
    """Draw a new symbol for `gene[position]`: any symbol in the head, a terminal in the tail."""
    terminal_count, locus = len(alphabet.terminals), gene[position]
    function_count = len(alphabet.functions) if position < alphabet.head else 0
    index = draw_integer(rng, terminal_count + function_count)
    if index < terminal_count:
        locus.symbol = alphabet.terminals[index]
    else:
        locus.symbol = alphabet.functions[index - terminal_count]
    if locus.symbol == CONSTANT:
        locus.number = draw_normal(rng)


@kernel
def resample_chromosome(chromosome: Chromosome, alphabet: Alphabet, rng: RandomState) -> None:
    """Draw a new symbol from `alphabet` for every locus of `chromosome`."""
    for gene_index in range(len(chromosome)):
        for position in range(chromosome.shape[1]):
            resample_symbol(chromosome[gene_index], position, alphabet, rng)


def random_chromosome(genes: int, alphabet: Alphabet, stream: RandomState) -> Chromosome:
    """Return a chromosome of `genes` genes, with random symbols from `alphabet`."""
    chromosome = np.zeros((genes, alphabet.gene_length), LOCUS)
    resample_chromosome(chromosome, alphabet, stream)
    return chromosome


@jitable
def coding_length(gene: Gene, arity: NDArray[np.int32]) -> int:
    """Return the number of coding loci in `gene`: the length of its open reading frame."""
    position, end = 0, 1
    while position < end:
        symbol = gene[position]["symbol"]
        if symbol >= 0:
            end += arity[symbol]
        position += 1
    return end


def decode[Node](
    gene: Gene,
    arity: NDArray[np.int32],
    terminal: Callable[[int, float], Node],
    function: Callable[[int, list[Node]], Node],
) -> Node:
    """Build the tree of `gene` by `terminal(symbol, number)` and `function(symbol, arguments)`."""
    roots: list[Node] = []  # from right to left, a function consumes the last of these
    for symbol, number in reversed(gene[: coding_length(gene, arity)].tolist()):
        if symbol < 0:
            roots.insert(0, terminal(symbol, number))
        else:
            start = len(roots) - arity[symbol]
            roots = [function(symbol, roots[start:]), *roots[:start]]
    return roots[0]
