"""Expression trees: traversal, rewriting, evaluation and differentiation."""

from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from bharal.expression.primitives import PRIMITIVES, Op

MAX_DEPTH = 200  # of a parsed or loaded tree, since the traversals are recursive


class Variable(NamedTuple):
    """A reference to the input with the index `position`."""

    position: int


class ParameterKind(IntEnum):
    """The origin of a parameter. Only the name of a `NAMED` one is shown to the user."""

    NAMED = 0  # by the user, or for printing; its name is an identifier
    GENERATED = 1  # a number that a search found, which may be snapped or removed
    UNIT = 2  # inserted to carry a physical unit
    AUXILIARY = 3  # keeps its role in the formula, but has no name yet


class Parameter(NamedTuple):
    """A fitted constant, which may have a value for each level of a categorical feature."""

    name: str
    value: float  # the typical value, if it varies by level
    by: int | None = None  # the index of the categorical feature
    levels: tuple[float, ...] = ()  # the value at each level
    kind: ParameterKind = ParameterKind.NAMED


class Call(NamedTuple):
    """A primitive applied to its arguments."""

    op: Op
    args: tuple[Expression, ...]


Expression = float | Variable | Parameter | Call


def call(op: Op, *args: Expression) -> Call:
    """Return the node that applies `op` to `args`."""
    return Call(op, args)


def fold[T](
    node: Expression,
    on_number: Callable[[float], T],
    on_variable: Callable[[int], T],
    on_call: Callable[[Op, list[T]], T],
    on_parameter: Callable[[Parameter], T] | None = None,
) -> T:
    """Reduce `node` in post-order. Without `on_parameter`, a parameter counts as its value."""
    if isinstance(node, Call):
        args = [fold(arg, on_number, on_variable, on_call, on_parameter) for arg in node.args]
        return on_call(node.op, args)
    if isinstance(node, Parameter):
        return on_parameter(node) if on_parameter else on_number(node.value)
    return on_variable(node.position) if isinstance(node, Variable) else on_number(node)


def iter_nodes(root: Expression) -> Iterator[Expression]:
    """Yield the nodes of `root` in pre-order."""
    stack = [root]
    while stack:
        yield (node := stack.pop())
        if isinstance(node, Call):
            stack += reversed(node.args)


def count_nodes(root: Expression) -> int:
    """Return the number of operators, variables and numbers in the printed form of `root`."""
    nodes = iter_nodes(root)
    return sum(PRIMITIVES[node.op].size if isinstance(node, Call) else 1 for node in nodes)


def is_within_limits(root: Expression, max_node_count: int) -> bool:
    """Return whether `root` is within `max_node_count` and `MAX_DEPTH`. It stops at the limit."""
    layer, node_count = [root], 0
    for _ in range(MAX_DEPTH + 1):
        if (node_count := node_count + len(layer)) > max_node_count or not layer:
            break
        layer = [arg for node in layer if isinstance(node, Call) for arg in node.args]
    return not layer


def list_variables(root: Expression) -> list[int]:
    """Return the sorted indices of the inputs that `root` uses."""
    return sorted({node.position for node in iter_nodes(root) if isinstance(node, Variable)})


def collect_ops(*roots: Expression) -> set[Op]:
    """Return the primitives that any of `roots` uses."""
    return {node.op for root in roots for node in iter_nodes(root) if isinstance(node, Call)}


def list_literals(root: Expression) -> list[float]:
    """Return the numeric literals of `root`, from left to right."""
    return [node for node in iter_nodes(root) if isinstance(node, float)]


def list_parameters(root: Expression) -> list[Parameter]:
    """Return the parameters of `root` from left to right, with each name once."""
    parameters = {node.name: node for node in iter_nodes(root) if isinstance(node, Parameter)}
    return list(parameters.values())


def replace_parameters(root: Expression, replace: Callable[[Parameter], Expression]) -> Expression:
    """Return `root` with `replace(parameter)` substituted for each parameter."""
    return fold(root, float, Variable, _build_call, replace)


def replace_variables(root: Expression, replace: Callable[[int], Expression]) -> Expression:
    """Return `root` with `replace(index)` substituted for each variable."""
    return fold(root, float, replace, _build_call, lambda parameter: parameter)


def normalize_signs(node: Expression) -> Expression:
    """Rewrite `a + -2*x` as `a - 2*x` throughout `node`. The value is bitwise the same."""

    def strip_minus(term: Expression) -> Expression | None:
        if isinstance(term, Call) and term.op in (Op.MUL, Op.DIV):
            first = strip_minus(term.args[0])
            return None if first is None else Call(term.op, (first, term.args[1]))
        return -term if isinstance(term, float) and term < 0 else None

    if not isinstance(node, Call):
        return node
    args = tuple(map(normalize_signs, node.args))
    if node.op in (Op.ADD, Op.SUB) and (negated := strip_minus(args[1])) is not None:
        return Call(Op.SUB if node.op == Op.ADD else Op.ADD, (args[0], negated))
    return Call(node.op, args)


def evaluate(root: Expression, columns: Any, codes: Any = None) -> Any:
    """Return the value of `root` in float64, with no protected operators.

    `columns` maps input indices to values, and `codes` maps the indices of categorical features to
    level codes. A code past the last level selects the typical value.
    """
    return fold(root, float, columns.__getitem__, _apply_op, lambda node: _get_values(node, codes))


def compute_gradient(
    root: Expression, columns: Any, codes: Any = None
) -> tuple[Any, dict[str, Any]]:
    """Return `evaluate`'s value, and its derivative by each parameter per row, in reverse mode."""
    derivatives: dict[str, Any] = {}

    # Each node gives its value, and a function that takes its adjoint if it contains a parameter.
    def on_parameter(parameter: Parameter) -> tuple[Any, Any]:
        def accumulate_adjoint(adjoint: Any) -> None:
            derivatives[parameter.name] = derivatives.get(parameter.name, 0.0) + adjoint

        return _get_values(parameter, codes), accumulate_adjoint

    def on_call(op: Op, args: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        values, callbacks = zip(*args, strict=True)
        value = PRIMITIVES[op].numpy(*values)

        def propagate_adjoint(adjoint: Any) -> None:
            for derivative, callback in zip(PRIMITIVES[op].derivatives, callbacks, strict=True):
                if callback:
                    callback(adjoint * derivative(values[0], values[-1], value))

        return value, propagate_adjoint if any(callbacks) else None

    value, backpropagate = fold(
        root, lambda x: (np.float64(x), None), lambda i: (columns[i], None), on_call, on_parameter
    )
    if backpropagate:
        backpropagate(np.float64(1))
    # A derivative is 0 times infinity where the value does not depend on it, as in x**b at x = 0.
    return value, {name: np.where(np.isfinite(x), x, 0.0) for name, x in derivatives.items()}


def _build_call(op: Op, args: list[Expression]) -> Expression:
    return Call(op, tuple(args))


def _apply_op(op: Op, args: list[Any]) -> Any:
    return PRIMITIVES[op].numpy(*args)


def _get_values(parameter: Parameter, codes: Any) -> Any:
    if not parameter.levels or codes is None:
        return np.float64(parameter.value)
    return np.array([*parameter.levels, parameter.value])[codes[parameter.by]]
