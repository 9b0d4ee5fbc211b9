"""Ferreira's operators. Each modifies its chromosomes in place, and leaves them valid.

`head` is the length of a gene's head, and `stream` is the random state. With random numerical
constants (GEP-RNC), a domain Dc follows each gene's tail. Its symbols are indices into the gene's
array of constants, which is stored in the numbers of the first loci of that domain.
"""

from bharal.gep.chromosome import CONSTANT, Alphabet, Chromosome, Gene, resample_symbol
from bharal.runtime.kernels.jit import jitable, kernel
from bharal.runtime.kernels.rng import (
    RandomState,
    draw_bernoulli,
    draw_integer,
    draw_next_event,
    draw_uniform,
)

type _FloatPair = tuple[float, float]

MAX_TRANSPOSON_LENGTH = 3
MAX_CONSTANT_COUNT = 10  # in a gene's array, so that an index is one digit


@kernel
def mutation(chromosome: Chromosome, rate: float, alphabet: Alphabet, stream: RandomState) -> None:
    """Resample each symbol of `chromosome` with probability `rate`. It may draw the old symbol."""
    gene_count, length = chromosome.shape
    index = draw_next_event(stream, -1.0, rate)
    while index < gene_count * length:
        resample_symbol(chromosome[int(index) // length], int(index) % length, alphabet, stream)
        index = draw_next_event(stream, index, rate)


@kernel
def inversion(chromosome: Chromosome, head: int, stream: RandomState) -> None:
    """Reverse a random segment in the head of a random gene of `chromosome`."""
    gene = chromosome[draw_integer(stream, len(chromosome))]
    first, second = draw_integer(stream, head), draw_integer(stream, head)
    reverse_loci(gene, min(first, second), max(first, second) + 1)


@kernel
def is_transposition(chromosome: Chromosome, head: int, stream: RandomState) -> None:
    """Copy a short random segment of `chromosome` into a head, at any position but the root."""
    if head > 1:
        source = chromosome[draw_integer(stream, len(chromosome))]
        target = chromosome[draw_integer(stream, len(chromosome))]
        start = draw_integer(stream, len(source))
        stop = _draw_transposon_end(source, start, stream)
        insert_transposon(source, start, stop, target[:head], 1 + draw_integer(stream, head - 1))


@kernel
def ris_transposition(chromosome: Chromosome, head: int, stream: RandomState) -> None:
    """Scan a head from a random position to a function, and copy a segment there to the root."""
    gene = chromosome[draw_integer(stream, len(chromosome))]
    for start in range(draw_integer(stream, head), head):
        if gene[start].symbol >= 0:
            stop = _draw_transposon_end(gene, start, stream)
            insert_transposon(gene, start, stop, gene[:head], 0)
            return


@kernel
def gene_transposition(chromosome: Chromosome, stream: RandomState) -> None:
    """Move a random gene other than the first to the front of `chromosome`."""
    if len(chromosome) > 1:
        move_gene_to_front(chromosome, 1 + draw_integer(stream, len(chromosome) - 1))


@kernel
def one_point_recombination(first: Chromosome, second: Chromosome, stream: RandomState) -> None:
    """Swap the loci of `first` and `second` after a random cut."""
    swap_segments(first, second, 1 + draw_integer(stream, first.size - 1), first.size)


@kernel
def two_point_recombination(first: Chromosome, second: Chromosome, stream: RandomState) -> None:
    """Swap the loci of `first` and `second` between two distinct random cuts."""
    cut, other_cut = draw_integer(stream, first.size + 1), draw_integer(stream, first.size)
    other_cut += other_cut >= cut
    swap_segments(first, second, min(cut, other_cut), max(cut, other_cut))


@kernel
def gene_recombination(first: Chromosome, second: Chromosome, stream: RandomState) -> None:
    """Swap the genes of `first` and `second` at one random index."""
    gene_count, length = first.shape
    start = draw_integer(stream, gene_count) * length
    swap_segments(first, second, start, start + length)


@jitable
def reverse_loci(gene: Gene, start: int, stop: int) -> None:
    """Reverse `gene[start:stop]`."""
    for offset in range((stop - start) // 2):
        _swap_loci(gene, start + offset, gene, stop - 1 - offset)


@jitable
def insert_transposon(source: Gene, start: int, stop: int, head: Gene, position: int) -> None:
    """Insert `source[start:stop]` into `head` at `position`, and drop the loci that overflow."""
    # The transposon may overlap `head`, so no locus may be overwritten before it is read:
    # copy it over the loci that will be dropped, and then rotate it into position.
    length = min(stop - start, len(head) - position)
    overflow_start = len(head) - length
    for index in range(length):
        offset = index if start >= overflow_start else length - 1 - index
        head[overflow_start + offset] = source[start + offset]
    reverse_loci(head, position, len(head))
    reverse_loci(head, position, position + length)
    reverse_loci(head, position + length, len(head))


@jitable
def move_gene_to_front(chromosome: Chromosome, gene_index: int) -> None:
    """Make `chromosome[gene_index]` the first gene, and shift the genes before it."""
    for index in range(gene_index, 0, -1):
        for position in range(chromosome.shape[1]):
            _swap_loci(chromosome[index], position, chromosome[index - 1], position)


@jitable
def swap_segments(first: Chromosome, second: Chromosome, start: int, stop: int) -> None:
    """Swap the loci of `first` and `second` at the flat indices from `start` up to `stop`."""
    length = first.shape[1]
    for index in range(start // length, (stop - 1) // length + 1):
        for position in range(max(start - index * length, 0), min(stop - index * length, length)):
            _swap_loci(first[index], position, second[index], position)


@jitable
def _swap_loci(first: Gene, first_position: int, second: Gene, second_position: int) -> None:
    a, b = first[first_position], second[second_position]
    a.symbol, b.symbol = b.symbol, a.symbol
    a.number, b.number = b.number, a.number


@jitable
def _draw_transposon_end(gene: Gene, start: int, rng: RandomState) -> int:
    return min(start + 1 + draw_integer(rng, MAX_TRANSPOSON_LENGTH), len(gene))


@kernel
def bind_constants(genes: Chromosome, gene_length: int) -> None:
    """Give the k-th `?` of each of `genes` the constant that the k-th symbol of its Dc indexes."""
    for index in range(len(genes)):
        gene, domain, bound_count = genes[index], genes[index][gene_length:], 0
        for position in range(gene_length):
            if gene[position].symbol == CONSTANT and bound_count < len(domain):
                gene[position].number = domain[domain[bound_count].symbol].number
                bound_count += 1


@kernel
def mutate_domains(
    genes: Chromosome, offset: int, rates: _FloatPair, bounds: _FloatPair, rng: RandomState
) -> None:
    """Resample each index of the Dc at `offset` at `rates[0]`, and each constant at `rates[1]`."""
    for index in range(len(genes)):
        domain = genes[index][offset:]
        constant_count = min(len(domain), MAX_CONSTANT_COUNT)
        for position in range(len(domain)):
            if draw_bernoulli(rng, rates[0]):
                domain[position].symbol = draw_integer(rng, constant_count)
            if position < constant_count and draw_bernoulli(rng, rates[1]):
                domain[position].number = bounds[0] + draw_uniform(rng) * (bounds[1] - bounds[0])


@jitable
def invert_domain(domain: Gene, rng: RandomState) -> None:
    """Reverse a random segment of the indices in the Dc `domain`."""
    first, second = draw_integer(rng, len(domain)), draw_integer(rng, len(domain))
    start, end = min(first, second), max(first, second)
    for offset in range((end + 1 - start) // 2):
        a, b = domain[start + offset], domain[end - offset]
        a.symbol, b.symbol = b.symbol, a.symbol


@jitable
def transpose_domain(domain: Gene, rng: RandomState) -> None:
    """Insert a copy of up to three indices elsewhere in the Dc `domain`, and drop the overflow."""
    start, target = draw_integer(rng, len(domain)), draw_integer(rng, len(domain))
    length = min(1 + draw_integer(rng, 3), len(domain) - start, len(domain) - target)
    middle, end = start + min(1, length - 1), start + length - 1
    transposon = domain[start].symbol, domain[middle].symbol, domain[end].symbol
    for index in range(len(domain) - 1, target - 1, -1):
        is_shifted = index - target >= length
        symbol = domain[index - length].symbol if is_shifted else transposon[index - target]
        domain[index].symbol = symbol
