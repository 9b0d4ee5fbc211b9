"""The flat program that kernels fit: an array of nodes in topological order, with the root last.

Every leaf is a monomial, `c * x**p * y**q ...`, whose slot 0 holds the coefficient and whose other
slots hold exponents. A constant is a leaf with no inputs, and a variable is a leaf with no free
parameter. A node may have several parents, which ties its parameters.
"""

import math
from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import partial, reduce

import numpy as np
from numpy.typing import NDArray

from bharal.expression import normal_form
from bharal.expression import tree as trees
from bharal.expression.normal_form import Application, is_simple_exponent
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.tree import Call, Expression, Parameter, ParameterKind, Variable, call
from bharal.runtime.kernels.jit import Record, jitable, to_int64

MAX_SLOT_COUNT = 9  # a leaf's coefficient, and the exponents of up to eight inputs
NO_INDEX = to_int64(-1)

# Negative opcodes are leaves. The others are primitives.
LEAF = to_int64(-1)
EXPONENT = to_int64(-2)  # a constant leaf that is the exponent of a sum or a function
ARGUMENT = to_int64(-3)  # a placeholder in a function body; `left` is the argument's index
ADD, MUL, POW, EXP = (to_int64(op) for op in (Op.ADD, Op.MUL, Op.POW, Op.EXP))


class ParameterRole(IntEnum):
    """Whether a coefficient or an exponent is fitted, and whether it may be snapped."""

    FIXED = 0
    FREE = 1
    UNSNAPPABLE = 2  # fitted, but never snapped


class NodeOrigin(IntEnum):
    """The source of a node. Mutation may replace the first two kinds, and modify only the first."""

    EVOLVED = 0
    FUNCTION_ROOT = 1  # the root of a user-defined function
    FUNCTION_BODY = 2  # any other node of a user-defined function
    TEMPLATE = 3  # in a template, or in an expression that is fitted unchanged


NODE = np.dtype(
    [
        ("op", np.int64),
        ("left", np.int64),
        ("right", np.int64),  # equal to `left` for a unary function
        ("origin", np.int64),
        ("structure_cost", np.float64),  # of a user-defined function, in nats
        # The fields of a leaf.
        ("slot_count", np.int64),
        ("values", np.float64, MAX_SLOT_COUNT),
        ("inputs", np.int64, MAX_SLOT_COUNT),
        ("roles", np.int64, MAX_SLOT_COUNT),
        ("factor_index", np.int64),  # the grouping factor of the coefficient's random effect
        ("random_effect_sd", np.float64),  # 0 until it is estimated
        # If positive: the fixed SD of the random effect, or else of the coefficient's prior.
        ("prior_sd", np.float64),
        ("lognormal", np.int64),  # whether the random effect is on the coefficient's logarithm
        ("parameter_index", np.int64),  # among the named parameters of the source expression
        ("low", np.float64),  # bounds on the coefficient
        ("high", np.float64),
        ("is_new", np.int64),  # created by the last mutation
        # Scratch fields, which any pass over the program may overwrite.
        ("scratch_bits", np.int64),
        ("scratch_count", np.int64),
        ("context", np.int64),
    ]
)
Program = NDArray[np.void]
Slot = tuple[int, float, ParameterRole]  # the input index, the value and the role

_UNIT_COEFFICIENT: Slot = (0, 1.0, ParameterRole.FIXED)
_BLANK_NODE = np.zeros(1, NODE)
_BLANK_NODE[["slot_count", "factor_index", "parameter_index"]] = 1, NO_INDEX, NO_INDEX
_BLANK_NODE[["low", "high"]] = -math.inf, math.inf


@jitable
def clear_node(node: Record) -> None:
    """Reset `node` to the fixed constant 0."""
    node.op, node.left, node.right, node.origin = LEAF, 0, 0, NodeOrigin.EVOLVED
    node.slot_count, node.values[0], node.roles[0] = 1, 0.0, ParameterRole.FIXED
    node.factor_index, node.random_effect_sd, node.lognormal = NO_INDEX, 0.0, False
    node.parameter_index, node.low, node.high = NO_INDEX, -math.inf, math.inf
    node.structure_cost, node.prior_sd, node.scratch_bits = 0.0, 0.0, 0


@jitable
def scale_leaf(leaf: Record, factor: float) -> None:
    """Multiply the coefficient of `leaf`, including its random effect, by `factor`."""
    leaf.values[0] *= factor
    leaf.random_effect_sd *= 1.0 if leaf.lognormal else abs(factor)


@jitable
def has_free_parameter(leaf: Record) -> bool:
    """Return whether `leaf` has a free coefficient, a free exponent or a random effect."""
    is_free = leaf.factor_index != NO_INDEX
    for slot in range(leaf.slot_count):
        is_free |= leaf.roles[slot] >= ParameterRole.FREE
    return is_free


@jitable
def has_shrinkage_prior(leaf: Record) -> bool:
    """Return whether the coefficient of `leaf` has a normal prior about 0."""
    return leaf.prior_sd > 0 and leaf.factor_index == NO_INDEX


class _ProgramWriter:
    """Builds a program in Python. Each `add_` method returns the index of the new node."""

    def __init__(self, origin: NodeOrigin) -> None:
        self._nodes: list[Program] = []
        self._origin = origin

    def add_node(self, op: int, *args: int, **fields: object) -> int:
        node = _BLANK_NODE.copy()
        links = {"left": args[0], "right": args[-1]} if args else {}
        for name, value in ({"op": op, "origin": self._origin} | links | fields).items():
            node[name] = value
        self._nodes.append(node)
        return len(self._nodes) - 1

    def add_leaf(self, op: int, *slots: Slot, by: int | None = None, **fields: object) -> int:
        padded = slots + ((0, 0.0, ParameterRole.FIXED),) * (MAX_SLOT_COUNT - len(slots))
        fields["inputs"], fields["values"], fields["roles"] = zip(*padded, strict=True)
        factor_index = NO_INDEX if by is None else by
        return self.add_node(op, slot_count=len(slots), factor_index=factor_index, **fields)

    def to_program(self) -> Program:
        return np.frombuffer(bytearray().join(node.data for node in self._nodes), NODE)


def build_program(
    expression: Expression,
    role: Callable[[Parameter], ParameterRole] = lambda _: ParameterRole.UNSNAPPABLE,
    origin: NodeOrigin = NodeOrigin.TEMPLATE,
) -> Program:
    """Compile `expression` node for node, with its literals fixed. `Variable(~i)` is argument i."""
    writer, node_indices = _ProgramWriter(origin), {}
    order = {parameter.name: i for i, parameter in enumerate(trees.list_parameters(expression))}
    calls = (node for node in trees.iter_nodes(expression) if isinstance(node, Call))
    exponent_names = {getattr(node.args[1], "name", None) for node in calls if node.op == Op.POW}

    def add_literal(value: float) -> int:
        return writer.add_leaf(LEAF, (0, value, ParameterRole.FIXED))

    def add_variable(position: int) -> int:
        if position < 0:
            return writer.add_node(ARGUMENT, left=~position)
        return writer.add_leaf(LEAF, _UNIT_COEFFICIENT, (position, 1.0, ParameterRole.FIXED))

    def add_parameter(parameter: Parameter) -> int:
        if parameter.name not in node_indices:
            node_indices[parameter.name] = writer.add_leaf(
                EXPONENT if parameter.name in exponent_names else LEAF,
                (0, parameter.value, role(parameter)),
                by=parameter.by,
                parameter_index=order[parameter.name],
                random_effect_sd=float(np.std(parameter.levels)) if parameter.levels else 0.0,
            )
        return node_indices[parameter.name]

    def add_call(op: Op, args: list[int]) -> int:
        return writer.add_node(op, *args)

    trees.fold(expression, add_literal, add_variable, add_call, add_parameter)
    return writer.to_program()


def compile_normal_form(terms: normal_form.Sum) -> Program:
    """Compile `terms`. Coefficients of 0, 1 and -1 and simple exponents are fixed, others free."""
    writer, max_inputs = _ProgramWriter(NodeOrigin.EVOLVED), MAX_SLOT_COUNT - 1

    def make_exponent(position: int, power: float) -> Slot:
        return position, power, ParameterRole(not is_simple_exponent(power))

    def add_sum(items: normal_form.FrozenSum) -> int:
        indices = [add_term(*item) for item in items or (((), 0.0),)]
        return reduce(partial(writer.add_node, ADD), indices)

    def add_term(product: normal_form.Product, coefficient: float) -> int:
        slots = [make_exponent(x.position, p) for x, p in product if isinstance(x, Variable)]
        by, *others = [marker.by for marker in normal_form.get_level_markers(product)] or [None]
        factors = [writer.add_leaf(LEAF, _UNIT_COEFFICIENT, by=other) for other in others]
        for i in range(max_inputs, len(slots), max_inputs):
            factors.append(writer.add_leaf(LEAF, _UNIT_COEFFICIENT, *slots[i : i + max_inputs]))
        factors += [add_power(base, p) for base, p in product if isinstance(base, Application)]
        role = ParameterRole(abs(coefficient) not in (0, 1) or by is not None)
        leaf = writer.add_leaf(LEAF, (0, coefficient, role), *slots[:max_inputs], by=by)
        multiply = partial(writer.add_node, MUL)
        return multiply(leaf, reduce(multiply, factors)) if factors else leaf

    def add_power(base: Application, power: float) -> int:
        args = [add_sum(arg) for arg in base.args]
        node = args[0] if base.op is None else writer.add_node(base.op, *args)
        if power == 1:
            return node
        return writer.add_node(POW, node, writer.add_leaf(EXPONENT, make_exponent(0, power)))

    add_sum(tuple(terms.items()))
    return writer.to_program()


def append_random_effect(program: Program, op: Op, value: float, factor_index: int) -> Program:
    """Return `program` plus or times (`op`) a random effect about `value`, in two more nodes."""
    writer = _ProgramWriter(NodeOrigin.TEMPLATE)
    writer.add_leaf(LEAF, (0, value, ParameterRole.FIXED), by=factor_index)
    writer.add_node(op, len(program) - 1, len(program))
    return np.concatenate([program, writer.to_program()])


def copy_fitted_values(expression: Expression, program: Program) -> Expression:
    """Return `expression` with the parameter values of `program`, which was built from it."""
    names = [parameter.name for parameter in trees.list_parameters(expression)]
    indices, coefficients = program["parameter_index"].tolist(), program["values"][:, 0].tolist()
    values = dict(zip(indices, coefficients, strict=True))
    return trees.replace_parameters(
        expression, lambda parameter: parameter._replace(value=values[names.index(parameter.name)])
    )


def decode_program(
    program: Program, root: int = -1, levels: Mapping[int, tuple[float, ...]] | None = None
) -> Expression:
    """Return the tree at node `root`. Values become literals, and random effects parameters.

    `levels` has the values by level of each random effect, by node index.
    """
    subtrees: list[Expression] = []
    fields = ("op", "left", "right", "slot_count", "values", "inputs", "factor_index")
    columns = (program[field].tolist() for field in fields)
    for op, left, right, slot_count, values, inputs, by in zip(*columns, strict=True):
        if op >= 0:
            args = subtrees[left], subtrees[right]
            subtrees.append(Call(Op(op), args[: PRIMITIVES[Op(op)].arity]))
            continue
        leaf: Expression = values[0]
        if by != NO_INDEX:
            level_values = levels[len(subtrees)] if levels else ()
            leaf = Parameter("", values[0], by, level_values, ParameterKind.AUXILIARY)
        for position, power in zip(inputs[1:slot_count], values[1:slot_count], strict=True):
            leaf = call(Op.MUL, leaf, call(Op.POW, Variable(position), power))
        subtrees.append(leaf)
    return subtrees[root]
