"""The variation operators for genes: Ferreira's GEP operators, and edits of whole subtrees.

A point mutation in Karva notation can move every later operand to another parent. That explores
well, but seldom adds one factor to a good term, so most offspring come from edits of the decoded
tree. Each new constant is scaled to the bounds of the subtree that it is combined with.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.formula.config import MultigeneConfig
from bharal.formula.search.multigene import genes
from bharal.formula.search.multigene.genes import add_constant, add_function, get_width
from bharal.gep import operators
from bharal.gep.chromosome import CONSTANT, Alphabet, Gene, coding_length
from bharal.gep.evaluator import ARITY
from bharal.inference.program import NO_INDEX
from bharal.runtime.kernels import rng as random
from bharal.runtime.kernels.jit import Record, copy_into, jitable, to_int64
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_integer, draw_normal

ADD, SUB, MUL, DIV, POW = map(to_int64, (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.POW))

_NEEDS_POSITIVE = np.array([op in (Op.LOG, Op.SQRT, Op.DIV, Op.POW) for op in Op])
# A factor inside one of these is equivalent to a factor or an offset outside it.
_IS_SCALE_FREE = _NEEDS_POSITIVE | [op in (Op.SQUARE, Op.CUBE, Op.ABS, Op.NEG) for op in Op]


class _Origin(IntEnum):
    """How an offspring gene is made, in the order of `origin_weights`."""

    RANDOM = 0
    MATE = 1
    GEP_OPERATOR = 2
    SUBTREE_EDIT = 3


class _GepOperator(IntEnum):
    """The textbook operators that act within genes, in the order of `gep_operator_weights`."""

    MUTATION = 0
    INVERSION = 1
    IS = 2
    RIS = 3
    ONE_POINT = 4
    TWO_POINT = 5


class _SubtreeEdit(IntEnum):
    """What replaces a subtree `u`, in the order of `subtree_edit_weights`."""

    COMBINE = 0  # u*v, u + c*v, ...
    WRAP = 1  # f(u), f(c*u), ...
    REPLACE = 2  # v
    SHIFT = 3  # u + c
    HOIST = 4  # an operand of u
    REWRAP = 5  # another function of an operand of u


class VariationContext(NamedTuple):
    """The buffer, symbols and random state that the variation operators use."""

    tree: Record
    box: Floats  # each input's range
    alphabet: Alphabet
    rng: RandomState
    config: MultigeneConfig  # packed by `pack_config`


@jitable
def create_offspring(context: VariationContext, model: Record, mate: Record) -> tuple[bool, int]:
    """Write a new gene to the free slot of `model`, perhaps with a gene of `mate` as donor.

    Return whether that succeeded, and the position of its parent or `NO_INDEX`.
    """
    rng, config, offspring = context.rng, context.config, model.genes[model.slots[model.gene_count]]
    origin = random.draw_weighted_index(rng, config.origin_weights[:])
    if origin == _Origin.RANDOM or not model.gene_count:
        return _create_random_gene(context, offspring), NO_INDEX
    donor = model.genes[model.slots[draw_integer(rng, model.gene_count)]]
    if mate.gene_count and (origin == _Origin.MATE or draw_bernoulli(rng, config.mate_probability)):
        donor = mate.genes[draw_integer(rng, mate.gene_count)]
    if origin == _Origin.MATE:
        copy_into(donor, offspring)
        return True, NO_INDEX
    position = draw_integer(rng, model.gene_count)
    parent = model.genes[model.slots[position]]
    if origin == _Origin.GEP_OPERATOR:
        return _apply_gep_operators(context, parent, donor, offspring), position
    return _replace_subtree(context, parent, donor, offspring), position


@jitable
def _apply_gep_operators(context: VariationContext, parent: Gene, donor: Gene, out: Gene) -> bool:
    """Apply random GEP operators to `parent` and `donor` until its coding region changes."""
    alphabet, rng, config = context.alphabet, context.rng, context.config
    pair = context.tree.gene_pair[:]
    first, second = pair[:1], pair[1:]
    copy_into(parent, pair[0])
    copy_into(donor, pair[1])
    for _ in range(config.gep_operator_attempts):
        operator = random.draw_weighted_index(rng, config.gep_operator_weights[:])
        if operator == _GepOperator.MUTATION:
            rate = config.point_mutation_count / genes.GENE_LENGTH
            operators.mutation(first, rate, alphabet, rng)
        elif operator == _GepOperator.INVERSION:
            operators.inversion(first, alphabet.head, rng)
        elif operator == _GepOperator.IS:
            operators.is_transposition(pair, alphabet.head, rng)
        elif operator == _GepOperator.RIS:
            operators.ris_transposition(first, alphabet.head, rng)
        elif operator == _GepOperator.ONE_POINT:
            operators.one_point_recombination(first, second, rng)
        else:
            operators.two_point_recombination(first, second, rng)
        for locus in range(coding_length(parent, ARITY)):
            if pair[0, locus].symbol != parent[locus].symbol:
                copy_into(pair[0], out)
                return True
    return False


@jitable
def _create_random_gene(context: VariationContext, out: Gene) -> bool:
    context.tree.node_count = 0
    root = _draw_fragment(context)
    for _ in range(context.config.max_growth_steps):
        if draw_bernoulli(context.rng, context.config.growth_probability):
            root = _combine_subtrees(context, root, _draw_fragment(context))
    if draw_bernoulli(context.rng, context.config.wrap_root_probability):
        root = _wrap_subtree(context, root)
    return genes.encode_gene(context.tree, (root, root, root), context.alphabet, out)


@jitable
def _replace_subtree(context: VariationContext, parent: Gene, donor: Gene, out: Gene) -> bool:
    tree, rng, config = context.tree, context.rng, context.config
    tree.node_count = 0
    root = genes.decode_gene(tree, parent, context.box)
    old = root if draw_bernoulli(rng, config.root_probability) else _select_subtree(context, 0)
    edit = random.draw_weighted_index(rng, config.subtree_edit_weights[:])
    if edit == _SubtreeEdit.COMBINE:
        new = _combine_subtrees(context, old, _draw_subtree(context, donor))
    elif edit == _SubtreeEdit.WRAP:
        new = _wrap_subtree(context, old)
    elif edit == _SubtreeEdit.REPLACE:
        new = _draw_subtree(context, donor)
    elif edit == _SubtreeEdit.SHIFT:
        new = _shift_subtree(context, old, draw_bernoulli(rng, config.positive_edit_probability))
    elif edit == _SubtreeEdit.HOIST:
        new = _select_operand(context, old)
    else:
        new = _wrap_subtree(context, _select_operand(context, old))
    return genes.encode_gene(tree, (root, old, new), context.alphabet, out)


@jitable
def _draw_subtree(context: VariationContext, donor: Gene) -> int:
    """Add a new fragment or a subtree of `donor`."""
    if draw_bernoulli(context.rng, context.config.fragment_probability):
        return _draw_fragment(context)
    start = context.tree.node_count
    genes.decode_gene(context.tree, donor, context.box)
    return _select_subtree(context, start)


@jitable
def _select_subtree(context: VariationContext, start: int) -> int:
    """Return a random node from index `start` on, other than a constant."""
    tree = context.tree
    node = start + draw_integer(context.rng, tree.node_count - start)
    while tree.symbol[node] == CONSTANT and node < tree.node_count - 1:
        node += 1
    return node


@jitable
def _select_operand(context: VariationContext, node: int) -> int:
    """Return a random operand of `node` other than a constant, or `node` if it is a terminal."""
    tree = context.tree
    if tree.symbol[node] < 0:
        return node
    left, right = tree.left[node], tree.right[node]
    if tree.symbol[left] == CONSTANT:
        return right
    return right if tree.symbol[right] != CONSTANT and draw_bernoulli(context.rng, 0.5) else left


@jitable
def _draw_fragment(context: VariationContext) -> int:
    """Add a variable, or a simple function of one."""
    terminals, rng, config = context.alphabet.terminals, context.rng, context.config
    symbol = to_int64(terminals[draw_integer(rng, len(terminals))])
    node = genes.add_variable(context.tree, symbol, context.box)
    if draw_bernoulli(rng, config.wrap_variable_probability):
        return _wrap_subtree(context, node)
    if draw_bernoulli(rng, config.shift_variable_probability):
        return _shift_subtree(context, node, draw_bernoulli(rng, config.positive_shift_probability))
    return node


@jitable
def _combine_subtrees(context: VariationContext, node: int, other: int) -> int:
    tree, rng, config, op = context.tree, context.rng, context.config, _draw_function(context, 2)
    if op == DIV and tree.low[other] <= 0 <= tree.high[other]:
        other = _shift_subtree(context, other, True)
    elif op not in (MUL, DIV, POW) and draw_bernoulli(rng, config.scale_operand_probability):
        width = config.operand_scale_sd * draw_normal(rng) * get_width(tree, node)
        other = add_function(tree, MUL, add_constant(tree, width / get_width(tree, other)), other)
    if draw_bernoulli(rng, config.swap_operands_probability):
        node, other = other, node
    return add_function(tree, op, node, other if ARITY[op] == 2 else node)


@jitable
def _wrap_subtree(context: VariationContext, node: int) -> int:
    """Apply a random function to `node`, after moving its values to where that is nonlinear."""
    tree, rng, config, op = context.tree, context.rng, context.config, _draw_function(context, 0)
    if op in (ADD, SUB, MUL):
        op = _draw_function(context, 1)
    if _NEEDS_POSITIVE[op]:
        if tree.low[node] <= 0 or draw_bernoulli(rng, config.shift_positive_probability):
            node = _shift_subtree(context, node, True)
    elif draw_bernoulli(rng, config.centering_probabilities[1 if _IS_SCALE_FREE[op] else 0]):
        node = _shift_subtree(context, node, False)

    if op == DIV:
        return add_function(tree, op, add_constant(tree, 1.0), node)
    if ARITY[op] == 2:
        value = config.exponent_sd * draw_normal(rng) if op == POW else _draw_value(context, node)
        return add_function(tree, op, node, add_constant(tree, value))
    is_moderate = config.moderate_widths[0] < get_width(tree, node) < config.moderate_widths[1]
    probability = config.unscaled_probability
    if not (_IS_SCALE_FREE[op] or (is_moderate and draw_bernoulli(rng, probability))):
        factor = math.exp(config.width_log_mean + draw_normal(rng)) / get_width(tree, node)
        factor = factor if draw_bernoulli(rng, config.positive_scale_probability) else -factor
        node = add_function(tree, MUL, add_constant(tree, factor), node)
    return add_function(tree, op, node, node)


@jitable
def _shift_subtree(context: VariationContext, node: int, make_positive: bool) -> int:
    """Offset `node` by a constant, to make its values positive or else to put 0 among them."""
    tree, rng, config = context.tree, context.rng, context.config
    if not make_positive:
        return add_function(tree, ADD, node, add_constant(tree, -_draw_value(context, node)))
    log_margin = config.margin_log_sd * draw_normal(rng) + config.margin_log_mean
    margin = get_width(tree, node) * math.exp(log_margin)
    if draw_bernoulli(rng, config.increasing_shift_probability):
        return add_function(tree, ADD, node, add_constant(tree, margin - tree.low[node]))
    return add_function(tree, SUB, add_constant(tree, tree.high[node] + margin), node)


@jitable
def _draw_function(context: VariationContext, arity: int) -> int:
    """Return a random opcode, preferably of `arity` unless that is 0."""
    functions = context.alphabet.functions
    for _ in range(context.config.arity_attempts):
        op = to_int64(functions[draw_integer(context.rng, len(functions))])
        if not arity or ARITY[op] == arity:
            break
    return op


@jitable
def _draw_value(context: VariationContext, node: int) -> float:
    """Return a uniformly random value within the bounds of `node`."""
    return context.tree.low[node] + random.draw_uniform(context.rng) * get_width(context.tree, node)
