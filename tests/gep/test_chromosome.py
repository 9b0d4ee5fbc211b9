import gep_vectors
import naive
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bharal.expression.primitives import Op
from bharal.expression.tree import Call, Variable
from bharal.gep.chromosome import (
    CONSTANT,
    coding_length,
    decode,
    get_column_index,
    random_chromosome,
)
from bharal.gep.evaluator import ARITY
from bharal.runtime.kernels.rng import spawn_states


def format_call(symbol, args):
    letter = naive.LETTERS[symbol]
    return f"sqrt({args[0]})" if letter == "Q" else f"({args[0]}{letter}{args[1]})"


@pytest.mark.parametrize(("text", "length", "last_positions", "formulas"), gep_vectors.DECODING)
def test_decoding_matches_published_examples(text, length, last_positions, formulas):
    genes = naive.parse_chromosome(text, length)
    assert [coding_length(gene, ARITY) - 1 for gene in genes] == last_positions
    decoded = [
        decode(gene, ARITY, lambda symbol, _: naive.LETTERS[symbol], format_call) for gene in genes
    ]
    assert decoded == formulas


@given(st.integers(0, 2**32), st.integers(1, 12))
def test_decoding_matches_naive_breadth_first_queue(seed, head):
    gene = random_chromosome(1, naive.build_alphabet(head), spawn_states(seed, 1)[0])[0]
    decoded = decode(
        gene,
        ARITY,
        lambda symbol, number: number if symbol == CONSTANT else Variable(get_column_index(symbol)),
        lambda op, args: Call(Op(op), tuple(args)),
    )
    assert decoded == naive.decode_gene(gene)
