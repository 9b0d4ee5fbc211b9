"""Diagrams of expression trees and circuits, with the inputs at the left.

A circuit whose outputs share gates is drawn as a layered graph, by Sugiyama's method.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patches import Rectangle

from bharal.data.table import Floats
from bharal.expression.primitives import Op
from bharal.expression.printer import format_expression
from bharal.expression.tree import fold
from bharal.models.formula.model import Formula
from bharal.models.logic import gates
from bharal.models.logic.gates import TRUE, Netlist
from bharal.models.logic.model import Circuit
from bharal.report.style import BLACK, BLUE, LIGHT_GRAY, format_label, prepare_axes

MAX_LEAF_COUNT = 80  # in a legible tree
_MINUS, _TIMES = "\u2212", "\u00d7"
_SYMBOLS = {
    Op.ADD: "+",
    Op.SUB: _MINUS,
    Op.MUL: _TIMES,
    Op.DIV: "÷",
    Op.NEG: _MINUS,
    Op.POW: "power",
}
_ASSOCIATIVE_LABELS = {"+", _TIMES, "AND", "OR", "XOR"}
_BOX_COLORS: dict[str, Any] = {"facecolor": "#e8f0fa", "edgecolor": BLUE}
_SWEEP_COUNT = 8  # passes over the layers, to reduce wire crossings
_HALF_WIDTH, _HALF_HEIGHT = 0.27, 0.33  # of a gate, where layers and rows are 1 apart
_WIRE_HEIGHT = 0.35  # the vertical space of a wire that crosses a layer

type Vertex = tuple[int, int]  # a layer, and the node that lies in it or whose wire crosses it


class _TreeNode(NamedTuple):
    label: str
    children: tuple[_TreeNode, ...] = ()
    depth: int = 0


class _CircuitLayout(NamedTuple):
    """The coordinates of a netlist's nodes. Outputs are nodes too, numbered after the gates."""

    layers: dict[int, int]  # by node
    fan_in: dict[int, tuple[int, ...]]  # the input signals of each gate and output
    heights: dict[Vertex, float]


def draw_formula(formula: Formula, ax: Axes | None = None) -> Axes:
    """Draw the expression tree of `formula`. An operation's first argument is the upper one."""
    root = fold(
        formula.expression,
        lambda number: _TreeNode(format_expression(number, str)),
        lambda index: _TreeNode(formula.inputs[index].name),
        lambda op, children: _make_node(_SYMBOLS.get(op, op.name.lower()), children),
    )
    return _draw_tree(root, formula.target, prepare_axes(ax))


def draw_circuit(model: Circuit, output: int | None = None, ax: Axes | None = None) -> Axes:
    """Draw the gates of `output`: by default the first output, or all if they share gates."""
    if model.steps:
        return _draw_schematic(model, output, prepare_axes(ax))
    features = model.schema.features
    root = gates.fold(
        model.formulas[output or 0],
        lambda token: _TreeNode(token if isinstance(token, str) else features[token].name),
        lambda name, children: _make_node(name.upper(), children),
    )
    return _draw_tree(root, model.outputs[output or 0], prepare_axes(ax))


def compute_tree_size(leaf_count: int) -> tuple[float, float]:
    """Return the width and height, in inches, of a figure for a tree of `leaf_count` leaves."""
    return 9.5 if leaf_count > 8 else 6.5, 0.5 + 0.28 * max(leaf_count, 2)


def compute_schematic_size(model: Circuit) -> tuple[float, float]:
    """Return the width and height, in inches, of a figure for the shared gates of `model`."""
    layers, _, heights = _compute_layout(model.netlist(), range(len(model.outputs)))
    return 1.8 + 0.95 * max(layers.values()), 0.9 + 0.52 * float(np.ptp([*heights.values()]))


def _draw_label(ax: Axes, x: float, y: float, text: str, alignment: str, **style: Any) -> None:
    label = format_label(text)
    ax.text(x, y, label, ha=alignment, va="center", color=BLACK, parse_math=False, **style)


def _make_node(label: str, operands: list[_TreeNode]) -> _TreeNode:
    """Return the node for an operation, with nested uses of an associative one flattened."""
    children: list[_TreeNode] = []
    for operand in operands:
        is_nested = operand.children and operand.label == label in _ASSOCIATIVE_LABELS
        children += operand.children if is_nested else [operand]
    return _TreeNode(label, tuple(children), 1 + max(child.depth for child in children))


def _draw_tree(root: _TreeNode, name: str, ax: Axes) -> Axes:
    leaf_count = 0

    def draw_subtree(node: _TreeNode, x: float) -> float:
        nonlocal leaf_count
        if not node.children:
            _draw_label(ax, x - 0.05, leaf_count := leaf_count + 1, node.label, "right")
            return leaf_count
        child_ys = [draw_subtree(child, x - 1) for child in node.children]
        y, xs = (child_ys[0] + child_ys[-1]) / 2, [x - 1, x - 0.5, x - 0.5, x]
        for child_y in child_ys:
            ax.plot(xs, [child_y, child_y, y, y], color=LIGHT_GRAY, linewidth=1)
        box = {"boxstyle": "round,pad=0.3", **_BOX_COLORS}
        _draw_label(ax, x, y, node.label, "center", bbox=box)
        return y

    root_y = draw_subtree(root, 0)
    ax.plot([0, 0.7], [root_y, root_y], color=LIGHT_GRAY, linewidth=1)
    _draw_label(ax, 0.75, root_y, name, "left")
    ax.set(xlim=(-root.depth - 1, 2), ylim=(leaf_count + 0.7, 0.3))
    ax.set_axis_off()
    return ax


def _draw_schematic(model: Circuit, output: int | None, ax: Axes) -> Axes:
    """Draw one `output` or all. A ring inverts, and the upper input of an IF is its condition."""
    netlist, outputs = model.netlist(), range(len(model.outputs))
    layout = _compute_layout(netlist, outputs if output is None else [outputs[output]])
    labels = ["", *model.ports[: netlist.input_count], *(name.upper() for name, _ in netlist.gates)]
    _draw_nodes(ax, layout, labels, model.outputs)
    _draw_wires(ax, layout, labels)
    ys = layout.heights.values()
    ax.set(xlim=(-0.7, max(layout.layers.values()) + 0.7), ylim=(max(ys) + 0.6, min(ys) - 0.6))
    ax.set_axis_off()
    return ax


def _draw_nodes(
    ax: Axes, layout: _CircuitLayout, labels: list[str], outputs: Sequence[str]
) -> None:
    """Draw the nodes. `labels` are those of the constant, the inputs and the gates."""
    for (x, node), y in layout.heights.items():
        if x > layout.layers[node]:  # only its wire is in this layer
            continue
        if not x:
            _draw_label(ax, _HALF_WIDTH - 0.05, y, labels[node], "right", size=10)
        elif node >= len(labels):
            _draw_label(ax, x - _HALF_WIDTH + 0.08, y, outputs[node - len(labels)], "left", size=10)
        else:
            corner, size = (x - _HALF_WIDTH, y - _HALF_HEIGHT), (2 * _HALF_WIDTH, 2 * _HALF_HEIGHT)
            ax.add_patch(Rectangle(corner, *size, zorder=2, **_BOX_COLORS))
            _draw_label(ax, x, y, labels[node].replace("MAJORITY", "MAJ"), "center", size=9)


def _draw_wires(ax: Axes, layout: _CircuitLayout, labels: list[str]) -> None:
    layers, fan_in, heights = layout
    wires, inverters = [], []
    for (x, node), y in heights.items():
        if x > layers[node]:
            wires.append(_interpolate_wire(x - 1, heights[x - 1, node], y))
            wires.append(np.array([[x - _HALF_WIDTH, y], [x + _HALF_WIDTH, y]]))
    for node, signals in fan_in.items():
        x, y = layers[node], heights[layers[node], node]
        if node >= len(labels) or labels[node] != "IF":  # commutative, so avoid a crossing
            signals = tuple(sorted(signals, key=lambda s: heights.get((x - 1, s >> 1), np.inf)))
        pins = np.linspace(y - _HALF_HEIGHT, y + _HALF_HEIGHT, len(signals) + 2)[1:-1]
        for signal, pin in zip(signals, pins, strict=True):
            if signal <= TRUE:
                _draw_label(ax, x - _HALF_WIDTH - 0.02, pin + 0.08, str(signal), "right", size=7)
                continue
            wires.append(_interpolate_wire(x - 1, heights[x - 1, signal >> 1], pin))
            if signal % 2:
                inverters.append((x - _HALF_WIDTH - 0.035, pin))
    ax.add_collection(LineCollection(wires, colors=LIGHT_GRAY, linewidths=1, zorder=1))
    ax.plot(*np.reshape(inverters, (-1, 2)).T, "o", ms=4.5, mfc="white", mec=BLACK, zorder=3)


def _interpolate_wire(layer: int, start_y: float, end_y: float) -> Floats:
    """Return the points of a smoothstep from the right edge of `layer` to the next layer."""
    t = np.linspace(0, 1, 12)
    xs = layer + _HALF_WIDTH + (1 - 2 * _HALF_WIDTH) * t
    return np.c_[xs, start_y + (end_y - start_y) * t**2 * (3 - 2 * t)]


def _compute_layout(netlist: Netlist, outputs: Iterable[int]) -> _CircuitLayout:
    """Lay out the gates that feed `outputs`. A wire has a vertex in each layer that it crosses."""
    first_gate, depths = 1 + netlist.input_count, netlist.compute_levels()
    fan_in: dict[int, tuple[int, ...]] = {len(depths) + i: (netlist.outputs[i],) for i in outputs}
    layers = dict.fromkeys(fan_in, 1 + max(depths[signal >> 1] for (signal,) in fan_in.values()))
    predecessors: dict[Vertex, list[Vertex]] = {(layer, node): [] for node, layer in layers.items()}
    for node in range(max(fan_in), first_gate - 1, -1):
        if node not in layers:
            continue
        fan_in[node] = fan_in.get(node) or netlist.gates[node - first_gate][1]
        for source in (signal >> 1 for signal in fan_in[node] if signal > TRUE):
            # A gate lies just before its first consumer, which keeps the wires short.
            latest = min(layers.get(source, layers[node]), layers[node] - 1)
            layers[source] = latest if source >= first_gate else 0
    for node, signals in fan_in.items():
        predecessors.setdefault((layers[node], node), [])
        for source in (signal >> 1 for signal in signals if signal > TRUE):
            predecessors[layers[node], node].append((layers[node] - 1, source))
            for layer in range(layers[source] + 1, layers[node]):
                predecessors[layer, source] = [(layer - 1, source)]
            predecessors.setdefault((layers[source], source), [])
    return _CircuitLayout(layers, fan_in, _assign_heights(predecessors, layers))


def _assign_heights(
    predecessors: dict[Vertex, list[Vertex]], layers: dict[int, int]
) -> dict[Vertex, float]:
    """Move each vertex toward the barycenter of its neighbors, without overlap within a layer."""
    columns, successors = defaultdict(list), defaultdict(list)
    for vertex in sorted(predecessors):
        columns[vertex[0]].append(vertex)
        for source in predecessors[vertex]:
            successors[source].append(vertex)
    heights = {vertex: float(y) for column in columns.values() for y, vertex in enumerate(column)}
    for sweep in range(_SWEEP_COUNT + 1):
        neighbors = successors if sweep % 2 else predecessors
        for x in sorted(columns, reverse=bool(sweep % 2)):
            centers = {v: np.mean([heights[n] for n in neighbors[v] or [v]]) for v in columns[x]}
            vertices = sorted(centers, key=centers.__getitem__)
            sizes = np.array([1.0 if layers[node] == x else _WIRE_HEIGHT for _, node in vertices])
            packed = sizes.cumsum() - sizes / 2
            shifts = np.array([centers[vertex] for vertex in vertices]) - packed
            # The mean of resolving every overlap downward and resolving it upward.
            down = np.maximum.accumulate(shifts)
            up = np.minimum.accumulate(shifts[::-1])[::-1]
            heights.update(zip(vertices, packed + (down + up) / 2, strict=True))
    return heights
