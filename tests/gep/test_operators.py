import gep_vectors
import naive
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bharal import gep
from bharal.expression.primitives import Op
from bharal.gep import operators
from bharal.runtime.kernels.jit import kernel
from bharal.runtime.kernels.rng import spawn_states

insert, reverse = kernel(operators.insert_transposon), kernel(operators.reverse_loci)
swap_segments, move_to_front = kernel(operators.swap_segments), kernel(operators.move_gene_to_front)

UNARY_OPERATORS = {
    "mutation": lambda genes, alphabet, rng: gep.mutation(genes, 0.2, alphabet, rng),
    "inversion": lambda genes, alphabet, rng: gep.inversion(genes, alphabet.head, rng),
    "is": lambda genes, alphabet, rng: gep.is_transposition(genes, alphabet.head, rng),
    "ris": lambda genes, alphabet, rng: gep.ris_transposition(genes, alphabet.head, rng),
    "gene": lambda genes, alphabet, rng: gep.gene_transposition(genes, rng),
}
RECOMBINATIONS = [gep.one_point_recombination, gep.two_point_recombination, gep.gene_recombination]
given_seed_and_shape = given(st.integers(0, 2**32), st.integers(1, 9), st.integers(1, 4))


def sample_offspring(name, text, head, draw_count=6000):
    before, rng, offspring = (
        naive.parse_chromosome(text, 2 * head + 1),
        spawn_states(0, 1)[0],
        set(),
    )
    for _ in range(draw_count):
        UNARY_OPERATORS[name](child := before.copy(), naive.build_alphabet(head), rng)
        offspring.add(naive.format_karva(child))
    return offspring


@pytest.mark.parametrize(
    ("head", "before", "indices", "after"),
    gep_vectors.IS_TRANSPOSITION + gep_vectors.RIS_TRANSPOSITION,
)
def test_transposon_insertion_matches_published_examples(head, before, indices, after):
    source, start, stop, target, position = indices
    genes = naive.parse_chromosome(before, 2 * head + 1)
    insert(genes[source], start, stop, genes[target, :head], position)
    assert naive.format_karva(genes) == after


@pytest.mark.parametrize(("head", "before", "indices", "after"), gep_vectors.INVERSION)
def test_inversion_matches_published_examples(head, before, indices, after):
    genes = naive.parse_chromosome(before, 2 * head + 1)
    reverse(genes[indices[0]], *indices[1:])
    assert naive.format_karva(genes) == after


@pytest.mark.parametrize(("head", "before", "gene", "after"), gep_vectors.GENE_TRANSPOSITION)
def test_gene_transposition_matches_published_examples(head, before, gene, after):
    genes = naive.parse_chromosome(before, 2 * head + 1)
    move_to_front(genes, gene)
    assert naive.format_karva(genes) == after


@pytest.mark.parametrize(
    ("operator", "vector"), list(zip(RECOMBINATIONS, gep_vectors.RECOMBINATION, strict=True))
)
def test_recombination_matches_published_examples(operator, vector):
    head, before, span, after = vector
    parents = np.stack([naive.parse_chromosome(text, 2 * head + 1) for text in before])
    swap_segments(*(children := parents.copy()), *span)
    assert tuple(map(naive.format_karva, children)) == after

    rng, offspring = spawn_states(0, 1)[0], set()
    for _ in range(3000):
        operator(*(children := parents.copy()), rng)
        offspring.add(tuple(map(naive.format_karva, children)))
    assert after in offspring


@pytest.mark.parametrize(
    ("name", "vector"),
    [("is", vector) for vector in gep_vectors.IS_TRANSPOSITION[:2]]
    + [("ris", vector) for vector in gep_vectors.RIS_TRANSPOSITION]
    + [("inversion", vector) for vector in gep_vectors.INVERSION]
    + [("gene", vector) for vector in gep_vectors.GENE_TRANSPOSITION],
)
def test_operator_can_generate_published_example(name, vector):
    head, before, _, after = vector
    assert after in sample_offspring(
        name, before, head, draw_count=15_000 if name == "is" else 1500
    )


def test_mutation_can_generate_published_changes():
    [(head, before, changes, _)] = gep_vectors.MUTATION
    length, rng = 2 * head + 1, spawn_states(0, 1)[0]
    children = np.repeat(naive.parse_chromosome(before, length)[None], 500, axis=0)
    for child in children:
        gep.mutation(child, 0.3, naive.build_alphabet(head, (Op.ADD, Op.MUL, Op.SQRT), 2), rng)
    for gene, position, letter in changes:
        assert naive.SYMBOLS[letter] in children["symbol"][:, gene, position]


@pytest.mark.parametrize("rate", [0.0, 0.05, 0.5, 1.0])
def test_mutation_changes_each_locus_with_probability_rate(rate):
    genes = np.repeat(naive.parse_chromosome("ddddd"), 20_000, axis=0)
    gep.mutation(genes, rate, naive.build_alphabet(2), spawn_states(1, 1)[0])
    changed = (genes["symbol"] != naive.SYMBOLS["d"]).mean(axis=0)
    assert changed == pytest.approx([rate] * 5, abs=0.012)


def test_is_transposition_preserves_root_and_ris_requires_function():
    assert {text[0] for text in sample_offspring("is", "+-*abcd", 3, 500)} == {"+"}
    assert sample_offspring("ris", "abcabcd", 3, 100) == {"abcabcd"}


@given(st.data())
def test_insertion_within_one_gene_matches_list_slicing(data):
    head = data.draw(st.integers(1, 7))
    gene = np.array([(index, index) for index in range(2 * head + 1)], gep.LOCUS)
    start, position = data.draw(st.integers(0, 2 * head)), data.draw(st.integers(0, head - 1))
    stop = data.draw(st.integers(start + 1, min(start + 3, len(gene))))
    loci = gene.tolist()
    insert(gene, start, stop, gene[:head], position)
    assert (
        gene.tolist() == (loci[:position] + loci[start:stop] + loci[position:])[:head] + loci[head:]
    )


@pytest.mark.parametrize("name", UNARY_OPERATORS)
@given_seed_and_shape
def test_offspring_are_valid_chromosomes(name, seed, head, genes):
    alphabet, rng = naive.build_alphabet(head), spawn_states(seed, 1)[0]
    chromosome = gep.random_chromosome(genes, alphabet, rng)
    for _ in range(10):
        UNARY_OPERATORS[name](chromosome, alphabet, rng)
        assert np.isin(chromosome["symbol"][:, head:], alphabet.terminals).all()
        assert np.isin(chromosome["symbol"], [*alphabet.terminals, *alphabet.functions]).all()


@pytest.mark.parametrize("operator", RECOMBINATIONS)
@given_seed_and_shape
def test_recombination_preserves_locus_positions(operator, seed, head, genes):
    alphabet, rng = naive.build_alphabet(head), spawn_states(seed, 1)[0]
    parents = np.stack([gep.random_chromosome(genes, alphabet, rng) for _ in range(2)])
    operator(*(children := parents.copy()), rng)
    assert ((children == parents).all(axis=0) | (children == parents[::-1]).all(axis=0)).all()
