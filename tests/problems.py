"""Regression problems built from a few columns, for tests of the formula search's parts."""

import numpy as np

from bharal.data.conversion import as_table
from bharal.expression import tree as trees
from bharal.expression.parser import parse_parametric
from bharal.formula.api import find_formula
from bharal.formula.options import FormulaSettings, assign_column_types
from bharal.formula.regression_run import RegressionRun
from bharal.formula.scoring.description_length import fit_program
from bharal.formula.target import Target


def build_run(columns, y, target_options=None, **options):
    table, settings = as_table(columns), FormulaSettings(**options)
    target = Target("y", np.asarray(y, float), **target_options or {})
    return RegressionRun(table, assign_column_types(table, settings), target, settings)


def build_template(text, problem, **values):
    """Return the expression `text` over the inputs of `problem`, with these parameter `values`."""
    names = [column.name for column in problem.schema.inputs]
    features = enumerate(problem.schema.features)
    categories = {feature.name: index for index, feature in features if feature.levels}
    tree = problem.inputs.from_schema_indices(parse_parametric(text, names, categories))
    return trees.replace_parameters(tree, lambda node: node._replace(value=values[node.name]))


def fit_template(text, run, steps=200, **values):
    program = run.problem.build_program(build_template(text, run.problem, **values))
    return fit_program(program, run.problem.sample, run.prior, max_steps=steps, tolerance=1e-10)


def search_formula(columns, y, evaluations=100_000, given=None, **options):
    """Return the best formula for `y`. `given` holds keyword arguments of `Target`."""
    target = Target("y", np.asarray(y, float), **given or {})
    settings = FormulaSettings(max_evaluations=evaluations, **options)
    return find_formula(as_table(columns), target, settings)[0]
