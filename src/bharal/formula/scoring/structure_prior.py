"""The structure prior: the cost of a formula's structure, in nats.

There are very many unconventional structures with few parameters, and one of them fits any small
table by chance. They must therefore cost more than one more parameter in a conventional structure.
The cost of each primitive is in `PRIMITIVES`. All costs are scaled so that the probabilities of the
forms with an input sum to about 1 or less, as `benchmarks/prior.py mass` shows.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.expression.primitives import PERIODIC_OPS, PRIMITIVES, Op
from bharal.formula.config import PenaltyRates, StructureCosts
from bharal.formula.dataset import RegressionProblem
from bharal.inference.program import ADD, EXP, EXPONENT, MUL, NO_INDEX, POW, NodeOrigin, Program
from bharal.inference.program import ParameterRole as Role
from bharal.inference.snapping import SnapCandidates
from bharal.runtime.kernels.jit import Record, jitable

INFEASIBLE_COST = 1e9

# A subtree's bit set has one bit for each opcode, then one for a reciprocal and one for a square.
_RECIPROCAL, _SQUARE = 1 << len(Op), 2 << len(Op)
_NONLINEAR = sum(1 << op for op in Op if op >= Op.POW or op == Op.ABS) | _RECIPROCAL | _SQUARE
_PERIODIC = sum(1 << op for op in PERIODIC_OPS)
_HINGE_OPS = (Op.MIN.value, Op.MAX.value)


class NodeContext(IntEnum):
    """The kind of nonlinear node that most closely encloses a node."""

    TOP = 0  # none
    BRACKET = 1  # a power, log, min or max, whose argument is often 1 + u
    ARGUMENT = 2  # any other function


class StructurePrior(NamedTuple):
    """The costs of the structure prior and the penalties, for one table and one function set."""

    costs: StructureCosts
    function_costs: Floats  # by opcode
    forbidden_nesting: NDArray[np.int64]  # by opcode: a bit for each opcode not allowed inside it
    powers: Floats  # the simple exponents in row 0, and their costs in row 1
    log_input_count: float
    log_factor_count: float
    nesting_weight: float  # multiplies the nesting costs
    scale: float  # multiplies an evolved form's total cost
    is_proportion: bool  # whether the target is, so that an upper asymptote of 1 is expected
    max_size: int
    max_ordinary_size: int  # of a linear model, whose default limit yields to the data
    max_parameter_count: float  # of free parameters; may be infinite
    singularity_rate: float  # nats for each row; infeasible if the user gave `ranges`
    penalty_rates: PenaltyRates


def make_prior(problem: RegressionProblem, max_size: int, is_size_fixed: bool) -> StructurePrior:
    """Return the prior for `problem`, for formulas of up to `max_size` nodes."""
    spec, config, costs = problem.spec, problem.config.scoring, problem.config.scoring.structure
    input_count = max(problem.numeric_feature_count, config.conventional_input_count)
    nesting_weight = (config.conventional_input_count / input_count) ** 2
    costs = costs._replace(
        free_power=costs.free_power if spec.can_express_power(math.pi) else INFEASIBLE_COST,
        # A wide table is more likely to be in units that make its coefficients simple.
        fixed_coefficient=costs.fixed_coefficient * (1 + nesting_weight) / 2,
        term=costs.term * math.log(max(problem.sample.weight_sum / config.free_term_row_count, 1)),
    )
    extra_costs = np.array([spec.get_extra_cost(op.name.lower()) for op in Op])
    powers = [
        (sign * power, cost + costs.reciprocal * (sign < 0))
        for cost, group in config.power_costs
        for power in group
        for sign in (1, -1)
        if spec.can_express_power(sign * power)
    ]
    return StructurePrior(
        costs,
        [PRIMITIVES[op].cost for op in Op] + costs.node * extra_costs,
        np.array([sum(1 << inner for inner in spec.forbidden_nesting.get(op, ())) for op in Op]),
        np.ascontiguousarray(np.transpose(powers)),
        math.log(max(len(problem.search_columns), 1)),
        math.log(max(len(problem.search_factors), 1)),
        nesting_weight,
        1 + config.wide_cost_increase * (1 - math.sqrt(nesting_weight)),
        problem.is_proportion,
        max_size,
        max_size if is_size_fixed else max(max_size, config.max_ordinary_size),
        float(spec.max_parameter_count),
        INFEASIBLE_COST if spec.ranges else config.penalties.singularity,
        config.penalties,
    )


def build_search_snap_candidates(prior: StructurePrior) -> SnapCandidates:
    """Return the simple values that the search treats as structure, with savings under `prior`."""
    (powers, power_costs), costs = prior.powers, prior.costs
    exponents = np.array([[0, *powers], [costs.input + prior.log_input_count, *-power_costs]])
    exponents[1] += costs.free_power
    zero_saving = costs.constant + costs.term + costs.intercept
    unit_saving = costs.constant - costs.fixed_coefficient
    savings = [zero_saving, unit_saving, *[unit_saving - costs.snapped_coefficient] * 2]
    coefficients, scales = np.array([[0, 1, 2, 0.5], savings]), np.array([[1], [prior.scale]])
    return SnapCandidates(exponents * scales, coefficients * scales, costs.constant * prior.scale)


@jitable
def mark_contexts(nodes: Program) -> None:
    """Set each node's `context`, and its `scratch_count` to its number of parents."""
    for index in range(len(nodes)):
        nodes[index].context, nodes[index].scratch_count = NodeContext.TOP, 0
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.op >= 0:
            context = node.context
            if node.op >= POW:
                is_bracket = node.op in (POW, Op.LOG.value, Op.MIN.value, Op.MAX.value)
                context = NodeContext.BRACKET.value if is_bracket else NodeContext.ARGUMENT.value
            nodes[node.left].context = nodes[node.right].context = context
            nodes[node.left].scratch_count += 1
            nodes[node.right].scratch_count += node.right != node.left


@jitable
def compute_structure_cost(
    nodes: Program, prior: StructurePrior, inputs: NDArray[np.void]
) -> float:
    """Return the negative log prior of a program, in nats. The nodes of a template cost nothing."""
    total, nesting_cost, has_input, costs = 0.0, 0.0, False, prior.costs
    factor_bits = 0  # the grouping factors that already have a random effect
    mark_contexts(nodes)
    for index in range(len(nodes)):
        node = nodes[index]
        left, right, parent_count = nodes[node.left], nodes[node.right], node.scratch_count
        inner_bits = left.scratch_bits | right.scratch_bits if node.op >= 0 else 0
        node.scratch_bits, node.scratch_count = inner_bits | _get_op_bit(node, right), 1
        has_input |= node.op < 0 and node.slot_count > 1
        if node.op >= 0 and inner_bits & prior.forbidden_nesting[node.op]:
            return INFEASIBLE_COST
        if node.origin != NodeOrigin.EVOLVED:
            total += node.structure_cost / prior.scale
            continue
        nesting_cost += costs.reuse * max(parent_count - 1, 0)
        if node.op < 0:
            total += _compute_leaf_cost(node, prior, inputs)
            nesting_cost += _compute_leaf_nesting_cost(node, costs, inputs)
            if node.factor_index != NO_INDEX:
                total += costs.repeated_random_effect * (factor_bits >> node.factor_index % 63 & 1)
                factor_bits |= 1 << node.factor_index % 63
        elif node.op == ADD:
            node.scratch_count = left.scratch_count + right.scratch_count  # the number of terms
            if _is_constant(left) or _is_constant(right):
                total = total + costs.intercept + costs.term
            else:  # the order of the terms carries no information
                order_saving = min(math.log(node.scratch_count), prior.log_input_count)
                total += prior.function_costs[ADD] + costs.term - order_saving
        elif node.op == MUL:
            total += 0.0 if left.op < 0 else prior.function_costs[MUL]
            nesting_cost += 0.0 if _is_constant(left) or _is_constant(right) else costs.modulation
        else:
            cost, nested = _compute_function_costs(node, left, right, prior)
            total, nesting_cost = total + cost, nesting_cost + nested
    # One fixed coefficient is evidence that the units suit a law, so further ones cost less.
    fixed_count = _count_fixed_coefficients(nodes, prior.is_proportion)
    total += costs.fixed_coefficient * (1 + math.log(fixed_count)) if fixed_count else 0.0
    nesting_cost *= prior.nesting_weight
    total += nesting_cost * (1 + nesting_cost / costs.compounding_scale)
    return prior.scale * total + (costs.relation if has_input else 0.0)


@jitable
def _compute_function_costs(
    node: Record, left: Record, right: Record, prior: StructurePrior
) -> tuple[float, float]:
    """Return the base cost and the nesting cost of a function or a power."""
    op_bit, inner_bits = _get_op_bit(node, right), left.scratch_bits | right.scratch_bits
    cost = 0.0 if right.op == EXPONENT else prior.function_costs[node.op]
    if inner_bits & _PERIODIC and node.op != EXP and not (op_bit == _SQUARE and left.op > POW):
        cost += prior.costs.nested_periodic * (2 if op_bit & _PERIODIC else prior.nesting_weight)
    nested_bits = inner_bits & _NONLINEAR
    if op_bit == _RECIPROCAL:  # a sigmoid
        nested_bits &= ~(1 << EXP)
    elif node.op == EXP:  # a peak
        nested_bits &= ~_SQUARE
    is_discounted = nested_bits == _RECIPROCAL and node.op == EXP
    nesting_count = prior.costs.inner_discount if is_discounted else 1.0 * (nested_bits > 0)
    nesting_count += node.op in _HINGE_OPS and not (_is_constant(left) or _is_constant(right))
    return cost, prior.costs.nesting * nesting_count


@jitable
def _count_fixed_coefficients(nodes: Program, is_proportion: bool) -> int:
    """Count the terms with no free scale, except one in each bracket, as in `1 + u`.

    `scratch_count` holds the number of such terms in each node's sum.
    """
    total = 0
    for index in range(len(nodes)):
        node, left = nodes[index], nodes[nodes[index].left]
        left_count, right_count = left.scratch_count, nodes[node.right].scratch_count
        if node.op < 0:
            is_fixed = node.roles[0] == Role.FIXED and node.factor_index == NO_INDEX
            node.scratch_count = is_fixed and node.values[0] != 0
        elif node.origin != NodeOrigin.EVOLVED:
            node.scratch_count = node.origin == NodeOrigin.FUNCTION_ROOT
        elif node.op == ADD:
            node.scratch_count = left_count + right_count
        elif node.op == MUL:
            total += max(left_count - 1, 0) + max(right_count - 1, 0)
            node.scratch_count = left_count > 0 and right_count > 0
        elif node.op in _HINGE_OPS:
            total += max(left_count + right_count - 1, 0)
            node.scratch_count = left_count + right_count > 0
        elif node.op in (POW, Op.LOG.value):
            total += max(left_count - 1, 0)
            node.scratch_count = left_count > 0 or node.op != POW
        else:  # an intercept inside an exponential is a coefficient outside it
            total += left_count
            has_constant = _is_constant(nodes[left.left]) or _is_constant(nodes[left.right])
            node.scratch_count = not (node.op == EXP and left.op == ADD and has_constant)
    return total + (0 if is_proportion and nodes[-1].op == POW else nodes[-1].scratch_count)


@jitable
def _get_op_bit(node: Record, right: Record) -> int:
    if node.op == POW and right.op == EXPONENT and right.values[0] in (-1.0, 2.0):
        return _SQUARE if right.values[0] == 2 else _RECIPROCAL
    return 1 << node.op if node.op >= 0 else 0


@jitable
def _is_constant(node: Record) -> bool:
    return node.op < 0 and node.slot_count == 1


@jitable
def _compute_leaf_cost(leaf: Record, prior: StructurePrior, inputs: NDArray[np.void]) -> float:
    costs = prior.costs
    total = 0.0 if leaf.factor_index == NO_INDEX else costs.random_effect + prior.log_factor_count
    if leaf.op == EXPONENT:
        return total + _compute_power_cost(leaf.values[0], leaf.roles[0], prior)
    if leaf.roles[0] != Role.FIXED:
        total += costs.constant
    for slot in range(1, leaf.slot_count):
        power, column = leaf.values[slot], inputs[leaf.inputs[slot]]
        power_cost = _compute_power_cost(power, leaf.roles[slot], prior)
        total += costs.input + prior.log_input_count + power_cost
        is_undefined = column.low < 0 and power % 1
        total += INFEASIBLE_COST if is_undefined else (column.size > 1) * costs.intercept
    return total


@jitable
def _compute_leaf_nesting_cost(
    leaf: Record, costs: StructureCosts, inputs: NDArray[np.void]
) -> float:
    """The conventional arguments are x, 1/x, (x/m)**b in a bracket, and the square in a peak."""
    if leaf.op == EXPONENT:
        is_bracketed_square = leaf.values[0] == 2 and leaf.context == NodeContext.BRACKET
        return 0.0 if leaf.values[0] == -1 or is_bracketed_square else costs.inner_power
    total = 0.0
    for slot in range(1, leaf.slot_count):
        power, is_free = leaf.values[slot], leaf.roles[slot] >= Role.FREE
        if leaf.context == NodeContext.ARGUMENT and power != 1:
            total += costs.inner_power * (costs.inner_discount if is_free or power == -1 else 1.0)
        elif leaf.context == NodeContext.BRACKET and not is_free and abs(power) != 1:
            total += costs.inner_power
        total += costs.shifted_power if inputs[leaf.inputs[slot]].is_shifted and power != 1 else 0.0
    return total


@jitable
def _compute_power_cost(power: float, role: int, prior: StructurePrior) -> float:
    for option in range(prior.powers.shape[1] if role == Role.FIXED else 0):
        if prior.powers[0, option] == power:
            return prior.powers[1, option]
    costs = prior.costs
    fixed_cost = costs.fixed_coefficient if role == Role.FIXED else 0.0
    return costs.free_power + 2 * math.log1p((power / costs.high_power) ** 4) + fixed_cost


@jitable
def estimate_printed_size(nodes: Program, inputs: NDArray[np.void]) -> int:
    """Return the approximate node count of a program's printed formula."""
    for index in range(len(nodes)):
        node = nodes[index]
        left, right = nodes[node.left], nodes[node.right]
        if node.op < 0:
            is_unit = abs(node.values[0]) == 1 and node.factor_index == NO_INDEX
            size = -1 if is_unit and node.op != EXPONENT and node.slot_count > 1 else 1
            for slot in range(1, node.slot_count):
                size += 1 + inputs[node.inputs[slot]].size + 2 * (abs(node.values[slot]) != 1)
        elif node.op == POW and right.op == EXPONENT and right.values[0] == -1:
            size = left.scratch_count
        elif node.op == MUL and _is_constant(left) and abs(left.values[0]) == 1:
            size = right.scratch_count
        else:
            size = 1 + left.scratch_count + (right.scratch_count if node.right != node.left else 0)
        node.scratch_count = size
    return nodes[-1].scratch_count
