"""The option `required_features`: adding a term for each such input that a formula lacks."""

from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.expression.simplifier import build_sum
from bharal.expression.tree import Expression, Parameter, ParameterKind, Variable, call
from bharal.formula.dataset import RegressionProblem
from bharal.formula.search.results import ModelStructure


def list_missing_inputs(expression: Expression, problem: RegressionProblem) -> list[int]:
    """Return the entries of `problem.required_inputs` on which `expression` does not depend."""
    used = problem.inputs.find_raw_columns(trees.list_variables(expression))
    used |= {~p.by for p in trees.list_parameters(expression) if p.by is not None}
    return [index for index in problem.required_inputs if index not in used]


def add_missing_inputs(structure: ModelStructure, problem: RegressionProblem) -> ModelStructure:
    """Return `structure` plus a slope or a constant by level for each required input it lacks."""
    if not (missing := list_missing_inputs(structure.expression, problem)):
        return structure
    terms, fixed_names = [structure.expression], {*structure.fixed_names}
    for index in missing:
        name, kind = f"#required {index}", ParameterKind.AUXILIARY
        if index < 0:
            terms.append(Parameter(name, 0.0, ~index, kind=kind))
            fixed_names.add(name)
        else:
            slope = problem.observed.values.std() / abs(problem.sample.columns[index]).max()
            terms.append(call(Op.MUL, Parameter(name, float(slope), kind=kind), Variable(index)))
    return ModelStructure(build_sum(terms), frozenset(fixed_names), prior_sds=structure.prior_sds)
