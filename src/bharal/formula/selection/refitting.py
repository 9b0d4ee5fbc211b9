"""Fitting formulas whose structure is fixed: the user's guesses, and a front on other rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from bharal.expression import tree as trees
from bharal.expression.normal_form import is_simple_exponent
from bharal.expression.primitives import Op
from bharal.expression.tree import Call, Expression, Parameter, ParameterKind, Variable
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.dependence import fit_model
from bharal.formula.scoring.structure_prior import StructurePrior
from bharal.formula.search.map_elites.engine import search_initial_values
from bharal.formula.search.results import Candidate, ModelStructure
from bharal.formula.selection import verification
from bharal.formula.selection.finalization import (
    balance_units,
    finalize_structure,
    find_outlier_indices,
    remove_inference,
)
from bharal.inference.fit_data import FitData
from bharal.inference.rounding import set_parameter_values
from bharal.models.formula.model import Formula

_REDUNDANCY_TOLERANCE = 1e-12  # of a derivative that the others leave unexplained, relative


def generate_guess_candidates(
    problem: RegressionProblem, prior: StructurePrior
) -> Iterator[Candidate]:
    """Yield a candidate for each guess, unless the guesses only seed a template's search."""
    for guess in () if problem.spec.template else problem.spec.guesses:
        expression = problem.inputs.from_schema_indices(_free_literals(guess, count()))
        expression = _fix_redundant_literals(expression, problem.sample)
        program, structure = problem.build_program(expression), ModelStructure(expression)
        if np.isnan(program["values"]).any():
            program = search_initial_values(expression, problem, prior)
        if balanced := balance_units(structure, problem):
            yield Candidate(program, None, structure if problem.inputs.base is None else balanced)


def _free_literals(node: Expression, counter: Iterator[int]) -> Expression:
    """Replace each literal by a parameter, except 0, 1, pi and simple exponents."""
    if isinstance(node, Call):
        exponent = node.args[-1]
        if node.op == Op.POW and isinstance(exponent, float) and is_simple_exponent(exponent):
            return Call(node.op, (_free_literals(node.args[0], counter), exponent))
        return Call(node.op, tuple(_free_literals(arg, counter) for arg in node.args))
    if isinstance(node, float) and abs(node) not in (0, 1, math.pi):
        return Parameter(f"#{next(counter)}", node, kind=ParameterKind.GENERATED)
    return node


def _fix_redundant_literals(expression: Expression, data: FitData) -> Expression:
    """Restore each freed literal whose effect the other parameters can reproduce, as typed."""
    parameters = sorted(
        trees.list_parameters(expression), key=lambda p: p.kind == ParameterKind.GENERATED
    )
    generic_values = {
        p.name: 1 / (index + math.pi) for index, p in enumerate(parameters) if math.isnan(p.value)
    }
    generic = set_parameter_values(expression, generic_values)
    gradient = trees.compute_gradient(generic, data.columns[:, data.row_slice])[1]
    basis, redundant_names = np.zeros((0, data.columns[:, data.row_slice].shape[1])), set()
    for parameter in parameters:
        column = gradient[parameter.name] + np.zeros(basis.shape[1])
        if not column.any():
            continue
        column /= np.abs(column).max()
        for _ in range(2):  # Gram-Schmidt, repeated for accuracy
            column -= basis @ column @ basis
        if (norm := np.linalg.norm(column)) > _REDUNDANCY_TOLERANCE:
            basis = np.vstack([basis, column / norm])
        elif parameter.kind == ParameterKind.GENERATED:
            redundant_names.add(parameter.name)
    return trees.replace_parameters(
        expression, lambda p: p.value if p.name in redundant_names else p
    )


def refit_front(formula: Formula, problem: RegressionProblem, prior: StructurePrior) -> Formula:
    """Refit `formula`, its front and its rivals to `problem`.

    If `formula` then fails verification, it is returned unchanged. Any other that fails is dropped.
    """
    if (refitted := _refit_formula(formula, problem, prior, len(problem.order))) is None:
        return formula

    def refit_all(formulas: tuple[Formula, ...]) -> tuple[Formula, ...]:
        return tuple(filter(None, (_refit_formula(old, problem, prior, 0) for old in formulas)))

    return replace(refitted, others=refit_all(formula.others), rivals=refit_all(formula.rivals))


def _refit_formula(
    old: Formula, problem: RegressionProblem, prior: StructurePrior, row_count: int
) -> Formula | None:
    """Refit on `row_count` rows, or at least the sample. Return None if verification fails."""
    names = [column.name for column in problem.schema.inputs]  # the table may have more levels
    expression = trees.replace_variables(
        old.form, lambda index: Variable(names.index(old.schema.inputs[index].name))
    )
    expression = problem.inputs.from_schema_indices(expression)
    data = problem.build_data_for(expression, row_count)
    prior_sds = {}
    if not (problem.spec.template or old.origin == "guess"):
        prior_sds = (
            {f"#{name}": sd for name, sd in old.estimates.prior_sds.items()}
            if old.estimates
            else {}
        )
        expression = trees.replace_parameters(
            expression, lambda p: p._replace(name=f"#{p.name}", kind=ParameterKind.AUXILIARY)
        )
    random_effects = [p for p in trees.list_parameters(expression) if p.by is not None]
    fixed_names = frozenset(
        p.name for i, p in enumerate(random_effects) if p.value == 0 or (i and p.value == 1)
    )
    structure = ModelStructure(expression, fixed_names, prior_sds=prior_sds)
    if not (initial := fit_model(structure.build_program(problem), data, problem, prior)):
        return None
    model = finalize_structure(structure, initial, data, problem, prior)
    if not (model and (model := verification.verify_model(model, problem, old.size))):
        return None
    estimates = model.formula.estimates
    if estimates and old.estimates:
        estimates = replace(estimates, snaps=old.estimates.snaps, part=old.estimates.part)
    noise = model.formula.likelihood
    if noise and old.likelihood:
        noise = noise._replace(smoothness=old.likelihood.smoothness)
    refitted = replace(
        old,
        form=model.formula.form,
        schema=problem.schema,
        rmse=model.formula.rmse,
        estimates=estimates,
        likelihood=noise,
        singularities=model.formula.singularities,
        loo_error=old.loo_error and verification.compute_loo_error(model, problem),
        outlier_indices=find_outlier_indices(model, problem),
    )
    return refitted if problem.spec.is_likelihood else remove_inference(refitted)
