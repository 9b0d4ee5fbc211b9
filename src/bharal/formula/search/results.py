"""The results of a search: candidates for selection, and their portable form for checkpoints."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bharal.data.schema import Schema
from bharal.expression.normal_form import normalize
from bharal.expression.tree import Expression, Parameter, ParameterKind, iter_nodes, list_parameters
from bharal.formula.dataset import RegressionProblem
from bharal.inference import program as programs
from bharal.inference.program import NodeOrigin, ParameterRole, Program, decode_program
from bharal.models.storage import from_prefix, read_number, to_prefix


@dataclass(frozen=True)
class ModelStructure:
    """An expression in the search's columns, to be fitted without structural changes."""

    expression: Expression
    fixed_names: frozenset[str] = frozenset()  # of random effects whose mean is not fitted
    subexpression: Expression | None = None  # that replaces a template's placeholder
    prior_sds: Mapping[str, float] = field(default_factory=dict)  # of shrunk parameters, by name

    def with_expression(self, expression: Expression) -> ModelStructure:
        """Return a copy with `expression`, which has the same parameter names."""
        return replace(self, expression=expression)

    def build_program(self, problem: RegressionProblem) -> Program:
        """Compile the expression node for node. Only generated parameters may snap."""

        def get_role(parameter: Parameter) -> ParameterRole:
            if parameter.name in self.fixed_names:
                return ParameterRole.FIXED
            is_snappable = parameter.kind == ParameterKind.GENERATED
            return ParameterRole.FREE if is_snappable else ParameterRole.UNSNAPPABLE

        program = problem.build_program(self.expression, role=get_role)
        sds = [self.prior_sds.get(p.name, 0.0) for p in list_parameters(self.expression)]
        program["prior_sd"] = np.array([*sds, 0.0])[program["parameter_index"]]
        return program


class Candidate(NamedTuple):
    """A program that a search engine or the user proposes."""

    nodes: Program
    noise: Any = None  # the noise estimate that its fit starts from
    guess: ModelStructure | None = None  # for a user's guess, which is printed as it was typed
    ordinary: ModelStructure | None = None  # for a linear model, which is printed as it was built
    is_curve: bool = False  # whether it is a standard curve, the other kind of ordinary model


class PortableResult(NamedTuple):
    """A formula; or a template's placeholder expression, and its constants from left to right."""

    expression: Expression
    constants: tuple[float, ...] = ()

    def is_finite(self) -> bool:
        """Return whether every number in the result is finite."""
        values = [getattr(node, "value", node) for node in iter_nodes(self.expression)]
        values += self.constants
        return all(math.isfinite(value) for value in values if isinstance(value, float))

    def to_document(self) -> dict[str, Any]:
        """Return the result as JSON values."""
        return {"prefix": to_prefix(self.expression), "constants": list(self.constants)}

    @classmethod
    def from_document(cls, document: dict[str, Any], schema: Schema) -> PortableResult:
        """Return the result that `to_document` wrote as `document`, for the inputs of `schema`."""
        constants = tuple(map(read_number, document["constants"]))
        return cls(from_prefix(document["prefix"], schema), constants)


def convert_to_result(program: Program, problem: RegressionProblem) -> PortableResult:
    """Return `program`, from a search of `problem`, in portable form."""
    to_schema_indices = problem.inputs.to_schema_indices
    if not problem.spec.template:
        return PortableResult(to_schema_indices(decode_program(program)))
    evolved = np.flatnonzero(program["origin"] != NodeOrigin.TEMPLATE)
    expression = to_schema_indices(decode_program(program, evolved[-1])) if len(evolved) else 0.0
    parameters = program[program["parameter_index"] >= 0]
    constants = parameters["values"][parameters["parameter_index"].argsort(), 0]
    return PortableResult(expression, tuple(constants.tolist()))


def convert_to_program(result: PortableResult, problem: RegressionProblem) -> Program:
    """Return `result` as a program for a search of `problem`, inside any template."""
    expression = problem.inputs.from_schema_indices(result.expression)
    evolved = programs.compile_normal_form(normalize(expression))
    if not problem.spec.template or problem.template is None:
        return evolved
    template = problem.build_program(problem.template)
    for index, value in enumerate(result.constants):
        template["values"][template["parameter_index"] == index, 0] = value
    is_placeholder = template["op"] == programs.ARGUMENT
    if is_placeholder.all() or not is_placeholder.any():
        return evolved if is_placeholder.all() else template
    new_indices = np.where(is_placeholder, -1, np.arange(len(template))) + len(evolved)
    for side in ("left", "right"):
        template[side] = np.where(template["op"] >= 0, new_indices[template[side]], 0)
    template["op"][is_placeholder] = programs.LEAF  # no node refers to it any longer
    return np.concatenate([evolved, template])
