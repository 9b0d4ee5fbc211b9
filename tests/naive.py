"""Reference implementations of the kernels, Karva text for genes, and random expression trees."""

import itertools
from collections import deque

import numpy as np
from hypothesis import strategies as st

from bharal.expression import tree as trees
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.tree import Call, Parameter, Variable
from bharal.gep.chromosome import CONSTANT, LOCUS, Alphabet, get_column_index, variable
from bharal.gep.evaluator import ARITY

SYMBOLS = {"+": Op.ADD, "-": Op.SUB, "*": Op.MUL, "/": Op.DIV, "Q": Op.SQRT, "?": CONSTANT}
SYMBOLS |= {letter: variable(index) for index, letter in enumerate("abcd")}
LETTERS = {int(symbol): letter for letter, symbol in SYMBOLS.items()}


def parse_chromosome(text, gene_length=None):
    loci = np.array([(SYMBOLS[letter], 0.0) for letter in text], LOCUS)
    return loci.reshape(-1, gene_length or len(text))


def format_karva(loci):
    return "".join(LETTERS[symbol] for symbol in loci["symbol"].ravel().tolist())


def build_alphabet(head_length, functions=tuple(Op), variable_count=3):
    terminals = np.array([CONSTANT, *map(variable, range(variable_count))], np.int32)
    return Alphabet(np.array(functions, np.int32), terminals, ARITY, head_length)


def decode_gene(gene):
    """Decode `gene` to an expression tree, breadth first with a queue."""
    children, queue, next_position = {}, deque([0]), 1
    while queue:
        position = queue.popleft()
        symbol = gene[position]["symbol"]
        arity = ARITY[symbol] if symbol >= 0 else 0
        children[position] = range(next_position, next_position + arity)
        queue.extend(children[position])
        next_position += len(children[position])

    def build_subtree(position):
        symbol, number = gene[position].item()
        if symbol >= 0:
            return Call(Op(symbol), tuple(map(build_subtree, children[position])))
        return number if symbol == CONSTANT else Variable(get_column_index(symbol))

    return build_subtree(0)


def evaluate_tree(node, columns):
    if isinstance(node, Call):
        with np.errstate(all="ignore"):
            return PRIMITIVES[node.op].numpy(*(evaluate_tree(arg, columns) for arg in node.args))
    if isinstance(node, Variable):
        return columns[node.position].astype(float)
    return np.full(columns.shape[1], node)


def generate_expressions(ops=tuple(Op), variable_count=3, max_leaves=8):
    """Return a Hypothesis strategy for expression trees."""
    literals = st.sampled_from([-3.0, -1.0, -0.25, 0.5, 1.0, 2.0, 1.7])
    terminals = literals | st.integers(0, variable_count - 1).map(Variable)

    def generate_calls(children):
        def apply_op(op):
            return st.tuples(*[children] * PRIMITIVES[op].arity).map(lambda args: Call(op, args))

        return st.sampled_from(ops).flatmap(apply_op)

    return st.recursive(terminals, generate_calls, max_leaves=max_leaves)


def convert_literals_to_parameters(node):
    names = (f"p{index}" for index in itertools.count())
    return trees.fold(
        node, lambda x: Parameter(next(names), x), Variable, lambda op, args: Call(op, tuple(args))
    )


def perturb_parameter(expression, name, step):
    return trees.replace_parameters(
        expression, lambda p: p._replace(value=p.value + step * (p.name == name))
    )
