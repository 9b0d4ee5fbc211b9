"""The records that the multigene kernels work on, and genes as trees with interval bounds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.formula.config import MultigeneConfig, PenaltyRates
from bharal.gep.chromosome import CONSTANT, LOCUS, Alphabet, Gene, coding_length, get_column_index
from bharal.gep.evaluator import ARITY, FloatArray, Tape, allocate_aligned, allocate_tape
from bharal.gep.primitives import PRIMITIVE_KERNELS, UNDEFINED_INTERVAL, Interval
from bharal.gep.primitives import is_finite_interval as is_finite
from bharal.inference.fit_data import ProbeLayout
from bharal.runtime.kernels.jit import Record, jitable, make_jump_table, to_int64
from bharal.runtime.kernels.rng import RandomState

HEAD_LENGTH = 16
GENE_LENGTH = 2 * HEAD_LENGTH + 1
MAX_GENE_COUNT = 31
SLOT_COUNT = MAX_GENE_COUNT + 1  # with one for an offspring
_MAX_CONSTANT_COUNT = 32  # inner constants that are fitted together
TERM_COUNT = SLOT_COUNT + _MAX_CONSTANT_COUNT  # the derivative by a constant is one more term
RESIDUAL, SCRATCH = TERM_COUNT, TERM_COUNT + 1  # rows after the terms
_MAX_TREE_SIZE = 4 * GENE_LENGTH

LINK_SIZE = 3  # nodes: a gene prints as `+ coefficient*gene`
SINGLE_GENE_SAVING = 4  # nodes: a single gene may need neither coefficient nor intercept

PROBE_SQRT_WEIGHT = 1e-8  # too little to affect the fit, but their residuals give its predictions

# A chromosome, with the coefficients that link its genes.
INDIVIDUAL = np.dtype(
    [
        ("genes", LOCUS, (MAX_GENE_COUNT, GENE_LENGTH)),
        ("coefficients", np.float64, MAX_GENE_COUNT),
        ("intercept", np.float64),
        ("gene_count", np.int64),
        ("size", np.int64),  # printed nodes
        ("error", np.float64),  # the unexplained fraction of the target's variance
        ("score", np.float64),  # see `regression`; lower is better
    ],
    align=True,
)

# The chromosome being improved. Genes stay in their slots, and `slots` orders them: the first
# `gene_count` are the members, and the next holds the offspring. A position indexes `slots`.
MODEL = np.dtype(
    [
        ("genes", LOCUS, (SLOT_COUNT, GENE_LENGTH)),
        ("slots", np.int64, SLOT_COUNT),
        ("gene_count", np.int64),
        ("max_size", np.int64),
        ("penalty_fraction", np.float64),  # of the penalties, that this local search applies
        # By slot.
        ("sizes", np.int64, SLOT_COUNT),
        ("constant_counts", np.int64, SLOT_COUNT),
        ("structure_costs", np.float64, SLOT_COUNT),
        # By term.
        ("means", np.float64, TERM_COUNT),
        ("deviations", np.float64, TERM_COUNT),
        ("gram", np.float64, (TERM_COUNT, TERM_COUNT)),
        ("projections", np.float64, (TERM_COUNT, SLOT_COUNT)),  # on the members, by position
        ("residual_products", np.float64, TERM_COUNT),
        ("target_products", np.float64, TERM_COUNT),
        # By position.
        ("inverse_gram", np.float64, (SLOT_COUNT, SLOT_COUNT)),
        ("coefficients", np.float64, SLOT_COUNT),
        # Totals.
        ("size", np.int64),
        ("parameter_count", np.int64),
        ("structure_cost", np.float64),
        ("error", np.float64),
        ("score", np.float64),
        ("waived_penalty", np.float64),  # what `penalty_fraction` leaves out of `score`
        # For fitting the constants.
        ("normal_equations", np.float64, (_MAX_CONSTANT_COUNT + 2, _MAX_CONSTANT_COUNT + 2)),
        ("free_terms", np.int64, _MAX_CONSTANT_COUNT + 1),
        ("steps", np.float64, TERM_COUNT),
    ],
    align=True,
)

# Nodes, with the indices of their operands and bounds on their values.
TREE = np.dtype(
    [
        ("node_count", np.int64),
        ("symbol", np.int64, _MAX_TREE_SIZE),
        ("value", np.float64, _MAX_TREE_SIZE),
        ("left", np.int64, _MAX_TREE_SIZE),
        ("right", np.int64, _MAX_TREE_SIZE),
        ("low", np.float64, _MAX_TREE_SIZE),
        ("high", np.float64, _MAX_TREE_SIZE),
        ("op_mask", np.int64, _MAX_TREE_SIZE),  # a bit for each opcode in the node's subtree
        ("queue", np.int64, _MAX_TREE_SIZE),  # for `encode_gene`
        ("gene_pair", LOCUS, (2, GENE_LENGTH)),  # a parent and a donor, for the GEP operators
    ],
    align=True,
)

_bound_call = make_jump_table([jitable(PRIMITIVE_KERNELS[op].bounds) for op in Op])


class GeneCosts(NamedTuple):
    """The structure prior's costs for the parts of a gene, in units of chi-squared."""

    term: float
    input: float
    parameter: float
    functions: Floats  # by opcode


class RegressionData(NamedTuple):
    """Weighted least squares, as ordinary least squares on rows scaled by `sqrt_weights`."""

    columns: FloatArray  # the rows, then the probe points
    target: FloatArray  # centered, scaled by `sqrt_weights`, and of norm 1
    weights: FloatArray  # 0 at the probe points
    sqrt_weights: FloatArray
    box: Floats  # each input's range
    wide_box: Floats  # extended a little
    input_statistics: Floats  # by input: its printed size, and its count of unique values
    row_count: int  # without the probe points
    costs: GeneCosts
    forbidden_nesting: NDArray[np.int64]  # see `StructurePrior`
    probes: ProbeLayout  # with bounds on the scale of `target`
    penalty_rates: PenaltyRates
    config: MultigeneConfig  # packed by `pack_config`


class MultigeneIsland(NamedTuple):
    """The state that a step changes."""

    population: NDArray[np.void]
    front: NDArray[np.void]  # the best individual of each size
    rng: RandomState


class MultigeneWorkspace(NamedTuple):
    """The buffers of one step."""

    model: Record
    tree: Record
    terms: FloatArray  # centered, weighted and of norm 1; then `RESIDUAL` and `SCRATCH`
    tape: Tape
    buffers: NDArray[np.void]  # two individuals


def allocate_individuals(individual_count: int) -> NDArray[np.void]:
    """Return `individual_count` individuals with no genes and an infinite score."""
    individuals = np.zeros(individual_count, INDIVIDUAL)
    individuals["score"] = np.inf
    return individuals


def allocate_workspace(row_count: int) -> MultigeneWorkspace:
    """Return the buffers for `row_count` rows, including probe points and padding."""
    model, tree = np.zeros(1, MODEL)[0], np.zeros(1, TREE)[0]
    terms, tape = allocate_aligned(SCRATCH + 1, row_count), allocate_tape(GENE_LENGTH)
    return MultigeneWorkspace(model, tree, terms, tape, allocate_individuals(2))


@jitable
def get_width(tree: Record, node: int) -> float:
    """Return the distance between the bounds of `node`."""
    return tree.high[node] - tree.low[node]


@jitable
def is_bounded(tree: Record, node: int) -> bool:
    """Return whether both bounds of `node` are finite."""
    return is_finite((tree.low[node], tree.high[node]))


@jitable
def _add_node(tree: Record, symbol: int, left: int, right: int, bounds: Interval) -> int:
    node = tree.node_count
    tree.node_count += 1
    tree.symbol[node], tree.left[node], tree.right[node] = symbol, left, right
    tree.low[node], tree.high[node] = bounds
    tree.value[node] = bounds[0]
    return node


@jitable
def add_constant(tree: Record, value: float) -> int:
    """Add the constant `value` to `tree`, and return its index."""
    return _add_node(tree, CONSTANT, -1, -1, (np.float64(value), np.float64(value)))


@jitable
def add_variable(tree: Record, symbol: int, box: Floats) -> int:
    """Add the variable `symbol` to `tree`, with its bounds from `box`, and return its index."""
    column = get_column_index(symbol)
    return _add_node(tree, symbol, -1, -1, (box[column, 0], box[column, 1]))


@jitable
def add_function(tree: Record, op: int, left: int, right: int) -> int:
    """Add `op(left, right)` to `tree`, and return its index. A unary `op` takes `left` twice."""
    a, b = (tree.low[left], tree.high[left]), (tree.low[right], tree.high[right])
    bounds = _bound_call(op, (a, b)) if is_finite(a) and is_finite(b) else UNDEFINED_INTERVAL
    return _add_node(tree, op, left, right, bounds)


@jitable
def decode_gene(tree: Record, gene: Gene, box: Floats) -> int:
    """Add the nodes of `gene` to `tree`, last locus first, and return the index of its root."""
    operand = tree.node_count
    for locus in range(coding_length(gene, ARITY) - 1, -1, -1):
        symbol = to_int64(gene[locus].symbol)
        if symbol >= 0:
            add_function(tree, symbol, operand + ARITY[symbol] - 1, operand)
            operand += ARITY[symbol]
        elif symbol == CONSTANT:
            add_constant(tree, np.float64(gene[locus].number))
        else:
            add_variable(tree, symbol, box)
    return tree.node_count - 1


@jitable
def encode_gene(tree: Record, edit: tuple[int, int, int], alphabet: Alphabet, gene: Gene) -> bool:
    """Write `tree` to `gene` in Karva order. `edit` holds its root, a node and its replacement.

    Return False if the tree does not fit a gene, or uses a function outside `alphabet`.
    """
    (root, old, new), queue = edit, tree.queue
    queue[0], locus, end = root, 0, 1
    while locus < end:
        node = queue[locus]
        if node == old:
            node, old = new, -1  # only once, since `new` may contain `old`
        symbol = tree.symbol[node]
        if symbol >= 0:
            if locus >= HEAD_LENGTH or not alphabet.arity[symbol]:
                return False
            queue[end], queue[end + 1] = tree.left[node], tree.right[node]
            end += ARITY[symbol]
        gene[locus].symbol, gene[locus].number = symbol, tree.value[node]
        locus += 1
    return True
