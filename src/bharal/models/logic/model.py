"""The model that the logic search returns: a formula for each output, and their shared steps."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import sympy

from bharal.data.bitsets import pack, unpack
from bharal.data.schema import Feature, Schema, read_feature
from bharal.data.table import Column, Floats, Text
from bharal.errors import InputError
from bharal.expression.printer import quote_name
from bharal.models import display, storage
from bharal.models.logic.gates import GATES, Netlist, Prefix, evaluate, format_prefix
lazy from bharal import export

_STORED_FIELDS = ("outputs", "steps", "formulas", "flat", "exact")


@dataclass(frozen=True, repr=False)
class Circuit:
    """Logic formulas over inputs of 0 and 1. `exact` is true once verified on every given row.

    An integer in a formula is an input's index, or past the inputs, a step's. A step is a formula
    that later steps and the outputs share.
    """

    formulas: tuple[Prefix, ...]
    schema: Schema
    outputs: tuple[str, ...]
    flat: bool  # whether the outputs were given as a one-dimensional array
    exact: bool
    steps: tuple[Prefix, ...] = ()

    def __str__(self) -> str:
        return "\n".join(self.lines())

    __repr__ = __str__

    def lines(self) -> list[str]:
        """Return an equation for each step and each output."""
        return [f"{name} = {text}" for name, text in self._format_equations()]

    def _format_equations(self) -> list[tuple[str, str]]:
        names, equations = self.equations([quote_name(name) for name in self.ports])
        return [(name, format_prefix(prefix, names.__getitem__)) for name, prefix in equations]

    @property
    def ports(self) -> list[str]:
        """The names of the inputs, and then of the outputs."""
        return [*(feature.name for feature in self.schema.features), *self.outputs]

    def equations(self, ports: Sequence[str]) -> tuple[list[str], list[tuple[str, Prefix]]]:
        """Return a name for each input and step, and the equations, given the names of the `ports`.

        A step that is an output takes the output's name. The others are t1, t2 and so on.
        """
        input_count = len(self.schema.features)
        names, port_names = [*ports[:input_count]], set(ports)
        outputs = [*zip(ports[input_count:], self.formulas, strict=True)]
        output_names = {formula: name for name, formula in outputs[::-1] if name not in names}
        temporaries = (name for n in itertools.count(1) if (name := f"t{n}") not in port_names)
        for index in range(input_count, input_count + len(self.steps)):
            names.append(output_names.get((index,)) or next(temporaries))
        steps = [*zip(names[input_count:], self.steps, strict=True)]
        step_names = set(names[input_count:])
        return names, steps + [output for output in outputs if output[0] not in step_names]

    def netlist(self) -> Netlist:
        """Return the distinct gates as a netlist."""
        return Netlist.from_formulas(len(self.schema.features), self.steps, self.formulas)

    @property
    def gate_count(self) -> int:
        """The number of distinct gates. `not` is free, and `nand(a, 1)` is a gate."""
        return len(self.netlist().gates)

    @property
    def depth(self) -> int:
        """The gate count of the longest path from an input to an output."""
        return self.netlist().depth

    def _list_literals(self, formulas: Sequence[Prefix]) -> list[int]:
        """Return each occurrence of an input in `formulas` and in the steps that they use."""
        input_count, visited = len(self.schema.features), set()
        tokens = [token for formula in formulas for token in formula]
        for token in tokens if self.steps else ():  # the list grows during the loop
            if isinstance(token, int) and token >= input_count and token not in visited:
                visited.add(token)
                tokens += self.steps[token - input_count]
        return [token for token in tokens if isinstance(token, int) and token < input_count]

    @property
    def sizes(self) -> list[int]:
        """The number of literals in each output's formula and in the steps that it uses."""
        return [len(self._list_literals([formula])) for formula in self.formulas]

    @property
    def size(self) -> int:
        """The number of literals: the occurrences of inputs in all the equations."""
        return len(self._list_literals(self.formulas))

    @property
    def features(self) -> list[Feature]:
        """The inputs that the formulas use."""
        used = set(self._list_literals(self.formulas))
        return [feature for index, feature in enumerate(self.schema.features) if index in used]

    def _evaluate_outputs(self, inputs: dict[int, Any], false: Any) -> list[Any]:
        values, prefixes = dict(inputs), (*self.steps, *self.formulas)
        last_uses = {token: index for index, prefix in enumerate(prefixes) for token in prefix}
        for index, step in enumerate(self.steps):
            values[len(self.schema.features) + index] = evaluate(step, values, false)
            for token in step:
                if isinstance(token, int) and last_uses[token] == index:  # frees its memory
                    values.pop(token, None)
        return [evaluate(formula, values, false) for formula in self.formulas]

    def predict(self, X: Any) -> Floats:
        """Return the outputs for `X` as 0.0 or 1.0, in the shape of the training outputs."""
        table, used = self.schema.align(X), self.features
        inputs = {
            index: pack(convert_to_bits(feature.name, read_feature(table, feature)))
            for index, feature in enumerate(self.schema.features)
            if feature in used
        }
        bitsets = np.array(self._evaluate_outputs(inputs, pack(np.zeros(table.rows))))
        values = unpack(bitsets, table.rows).astype(np.float64)
        return values[0] if self.flat else values.T

    def to_sympy(self) -> list[Any]:
        """Return a SymPy expression for each output, with its steps substituted."""
        symbols = [sympy.Symbol(feature.name) for feature in self.schema.features]
        return self._evaluate_outputs(dict(enumerate(symbols)), sympy.false)

    def export(self, language: str) -> str:
        """Return source text in `language`: python, c, verilog, blif or latex."""
        return export.export_model(self, "circuit", language)

    def _repr_html_(self) -> str:
        equations = self._format_equations()
        if self.steps:
            return display.render_table(["name", "formula"], equations)
        rows = zip(self.outputs, (text for _, text in equations), self.sizes, strict=True)
        return display.render_table(["output", "formula", ">literals"], rows)

    def save(self, path: storage.PathLike) -> None:
        """Write the circuit to a JSON file at `path`, which `bharal.load` reads."""
        body = {name: getattr(self, name) for name in _STORED_FIELDS}
        storage.write_document(path, "circuit", self.schema, body)

    @classmethod
    def from_document(cls, document: storage.Document) -> Circuit:
        """Read the `document` that `save` wrote. Format version 1 has no steps."""
        schema = storage.read_schema(document)
        if any(feature.levels is not None for feature in schema.features):
            raise ValueError("an input of a circuit has levels")
        entries = storage.require_type(document.get("steps", []), list)
        indices = range(len(schema.features), len(schema.features) + len(entries))
        steps = tuple(map(_read_prefix, entries, indices, strict=True))
        formulas = tuple(_read_prefix(entry, indices.stop) for entry in document["formulas"])
        outputs = tuple(storage.require_type(name, str) for name in document["outputs"])
        if len(outputs) != len(formulas) or not outputs:
            raise ValueError("expected a formula for each output")
        if not {token for prefix in (*steps, *formulas) for token in prefix}.issuperset(indices):
            raise ValueError("a step is never used")
        flat, exact = (storage.require_type(document[key], bool) for key in ("flat", "exact"))
        return cls(formulas, schema, outputs, flat, exact, steps)


def _read_prefix(value: object, leaf_count: int) -> Prefix:
    """Return the JSON `value`: one complete formula over `leaf_count` inputs and steps."""
    prefix, expected_count = storage.require_type(value, list), 1
    for token in prefix:
        if not expected_count:
            raise ValueError("a formula has tokens after its end")
        if not isinstance(token, str):
            storage.read_index(token, leaf_count)
        is_leaf = token in ("0", "1") or isinstance(token, int)
        expected_count += -1 if is_leaf else GATES[token].arity - 1
    if expected_count:
        raise ValueError("a formula is cut short")
    return tuple(prefix)


def convert_to_bits(name: str, column: Column, allow_missing: bool = False) -> NDArray[np.bool_]:
    """Return where `column` is 1. It must hold only 0, 1 and, if `allow_missing`, NaN."""
    requirement = f"Column {name!r} must hold 0 and 1"
    if isinstance(column, Text):
        raise InputError(f"{requirement}, but holds text such as {column.levels[0]!r}.")
    if (is_invalid := (column != 0) & (column != 1) & ~(allow_missing & np.isnan(column))).any():
        row = is_invalid.argmax()
        raise InputError(
            f"{requirement}{' or NaN' * allow_missing}, but has {column[row]} in row {row}, "
            "counting from 0."
        )
    return column == 1
