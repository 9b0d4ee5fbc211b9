"""Logic gates, formulas as token lists in prefix order, and structurally hashed netlists."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from bharal.errors import InputError, make_unknown_name_error

Token = str | int  # a gate's name, "0", "1", or an input's index
Prefix = tuple[Token, ...]


class Gate(NamedTuple):
    """A gate. `apply` takes any type with & | ^ ~: Boolean arrays, bitsets or SymPy symbols."""

    arity: int
    apply: Callable[..., Any]


GATES = {
    "and": Gate(2, lambda a, b: a & b),
    "or": Gate(2, lambda a, b: a | b),
    "not": Gate(1, lambda a: ~a),
    "xor": Gate(2, lambda a, b: a ^ b),
    "nand": Gate(2, lambda a, b: ~(a & b)),
    "nor": Gate(2, lambda a, b: ~(a | b)),
    "xnor": Gate(2, lambda a, b: ~(a ^ b)),
    "majority": Gate(3, lambda a, b, c: a & b | c & (a | b)),
    "if": Gate(3, lambda c, a, b: c & a | ~c & b),
}
DEFAULT_GATES = ("and", "or", "not")
FALSE, TRUE = 0, 1  # the constant signals of a netlist

_INFIX_OPERATORS = {"and": "&", "or": "|", "xor": "^"}


def parse_gates(names: str | Iterable[str]) -> frozenset[str]:
    """Return the validated gate `names`, given as a list or a comma-separated string."""
    names = names.split(",") if isinstance(names, str) else names
    if not (gate_names := [str(name).strip().lower() for name in names]):
        raise InputError("No gates were given. Name at least one, such as 'nand'.")
    for name in gate_names:
        if name not in GATES:
            raise make_unknown_name_error("gate", name, GATES)
    return frozenset(gate_names)


def fold[T](
    prefix: Sequence[Token], on_leaf: Callable[[Token], T], on_gate: Callable[[str, list[T]], T]
) -> T:
    """Reduce `prefix` from its leaves up, without recursion, since it may be very deep."""
    stack: list[T] = []
    for token in reversed(prefix):
        if isinstance(token, str) and token in GATES:
            stack.append(on_gate(token, [stack.pop() for _ in range(GATES[token].arity)]))
        else:
            stack.append(on_leaf(token))
    [result] = stack
    return result


def evaluate(prefix: Prefix, inputs: Any, false: Any) -> Any:
    """Return the value of `prefix` on `inputs`. `false` is the constant 0 of the same type."""
    constants = {"0": false, "1": ~false}
    return fold(
        prefix,
        lambda token: constants[token] if isinstance(token, str) else inputs[token],
        lambda name, args: GATES[name].apply(*args),
    )


def format_prefix(prefix: Prefix, get_name: Callable[[int], str]) -> str:
    """Return `prefix` with ~ & | ^ as in Python, and parentheses between different operators."""

    # Each node gives its text, and its gate's name if that is an infix operator.
    def on_gate(name: str, args: list[tuple[str, str]]) -> tuple[str, str]:
        operands = [text if infix in ("", name) else f"({text})" for text, infix in args]
        if name in _INFIX_OPERATORS:
            return f" {_INFIX_OPERATORS[name]} ".join(operands), name
        if name == "not":
            return f"~{operands[0]}", ""
        return f"{name}({', '.join(text for text, _ in args)})", ""

    return fold(prefix, lambda x: (x if isinstance(x, str) else get_name(x), ""), on_gate)[0]


class Netlist(NamedTuple):
    """Structurally hashed gates in topological order, each a name and its input signals.

    Node 0 is the constant 0, and the inputs and then the gates follow. A signal is twice its node,
    plus one if it is inverted, so `not` is not a gate here.
    """

    input_count: int
    gates: list[tuple[str, tuple[int, ...]]]
    outputs: list[int]

    @classmethod
    def from_formulas(
        cls, input_count: int, steps: Sequence[Prefix], formulas: Sequence[Prefix]
    ) -> Netlist:
        """Return the netlist of `formulas`, in which indices from `input_count` are `steps`."""
        gates: dict[tuple[str, tuple[int, ...]], int] = {}
        signals = [2 * (1 + index) for index in range(input_count)]

        def on_leaf(token: Token) -> int:
            return int(token) if isinstance(token, str) else signals[token]

        def on_gate(name: str, args: list[int]) -> int:
            if name == "not":
                return args[0] ^ 1
            if name != "if":
                args.sort(key=lambda signal: (signal <= TRUE, signal))
            return gates.setdefault((name, tuple(args)), 2 * (1 + input_count + len(gates)))

        for step in steps:
            signals.append(fold(step, on_leaf, on_gate))
        outputs = [fold(formula, on_leaf, on_gate) for formula in formulas]
        return cls(input_count, list(gates), outputs)

    def compute_levels(self) -> list[int]:
        """Return each node's level: the gate count of the longest path from an input through it."""
        levels = [0] * (1 + self.input_count)
        for _, args in self.gates:
            levels.append(1 + max(levels[signal >> 1] for signal in args))
        return levels

    @property
    def depth(self) -> int:
        """The gate count of the longest path from an input to an output."""
        levels = self.compute_levels()
        return max(levels[signal >> 1] for signal in self.outputs)

    def sort_by_output(self) -> Netlist:
        """Return the gates in depth-first order from each output in turn, without unused ones."""
        first_gate = 1 + self.input_count
        new_nodes = {node: node for node in range(first_gate)}
        stack = [signal >> 1 for signal in reversed(self.outputs)]
        while stack:
            args = self.gates[stack[-1] - first_gate][1] if stack[-1] not in new_nodes else ()
            if unvisited := [signal >> 1 for signal in args[::-1] if signal >> 1 not in new_nodes]:
                stack += unvisited
            else:
                new_nodes.setdefault(stack.pop(), len(new_nodes))

        def map_signals(signals: Sequence[int]) -> list[int]:
            return [2 * new_nodes[signal >> 1] + signal % 2 for signal in signals]

        used_gates = (self.gates[node - first_gate] for node in list(new_nodes)[first_gate:])
        gates = [(name, tuple(map_signals(args))) for name, args in used_gates]
        return Netlist(self.input_count, gates, map_signals(self.outputs))

    def canonicalize(self) -> Netlist:
        """Return the netlist sorted by output, with equal gates merged and their inputs sorted."""
        merged = Netlist.from_formulas(self.input_count, *self.as_steps()).sort_by_output()
        return Netlist.from_formulas(self.input_count, *merged.as_steps())

    def as_steps(
        self, inverter: Prefix = ("not",)
    ) -> tuple[tuple[Prefix, ...], tuple[Prefix, ...]]:
        """Return a step for each gate and a formula for each output, as `from_formulas` takes.

        `inverter` is the gate that inverts, and any constants that follow its argument.
        """
        fanout = Counter([*(signal for _, args in self.gates for signal in args), *self.outputs])
        first_gate = 1 + self.input_count
        # A gate whose only use is an inverted output takes the inversion into its step.
        outputs = (signal for signal in self.outputs if signal % 2 and signal >> 1 >= first_gate)
        inverted_nodes = {x >> 1 for x in outputs if fanout[x] == 1 and not fanout[x - 1]}

        def invert_prefix(prefix: Prefix) -> Prefix:
            return inverter[0], *prefix, *inverter[1:]

        def convert_signal(signal: int) -> Prefix:
            if signal <= TRUE:
                return (str(signal),)
            leaf = (signal // 2 - 1,)
            return invert_prefix(leaf) if signal % 2 and signal >> 1 not in inverted_nodes else leaf

        steps = []
        for node, (name, args) in enumerate(self.gates, first_gate):
            step = (name, *(token for signal in args for token in convert_signal(signal)))
            steps.append(invert_prefix(step) if node in inverted_nodes else step)
        return tuple(steps), tuple(map(convert_signal, self.outputs))
