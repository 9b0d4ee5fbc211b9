"""A formula search as a component of another job, such as the search for dynamics.

Other packages import only this module of `formula`. Variables are indexed as the table's columns.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from bharal.data.table import Floats, Table
from bharal.expression import tree as trees
from bharal.expression.normal_form import Product
from bharal.expression.tree import Expression, ParameterKind
from bharal.formula.constraints import parse_bounds
from bharal.formula.options import FormulaSettings, parse_function_set
from bharal.formula.regression_run import RegressionRun, precompile_search
from bharal.formula.scoring.description_length import fit_program, predict_rows
from bharal.formula.search.results import ModelStructure
from bharal.formula.selection.finalization import balance_units
from bharal.formula.selection.simplification import simplify_expression
from bharal.formula.target import Target
from bharal.inference.fit_data import RowField
from bharal.inference.program import compile_normal_form
from bharal.inference.rounding import build_snap_candidates
from bharal.runtime import loop
from bharal.runtime.budget import Budget
from bharal.runtime.runner import Runner

__all__ = ["RankedExpression", "RegressionSearch", "parse_bounds", "parse_function_set"]


class RankedExpression(NamedTuple):
    """A result of `RegressionSearch.run`."""

    expression: Expression  # with unrounded parameters if it is the user's, or else with literals
    is_user_defined: bool  # whether it is a guess or has the template's form
    is_singular: bool  # whether it may not be finite within the inputs' ranges
    structure_cost: float  # in nats; 0 for a guess


class RegressionSearch:
    """A search for a formula that predicts `values` from the numeric columns of `table`.

    `sigma` is each value's standard error. With `quadrature_weights` of shape (k, n), each of the n
    values is a weighted sum over k rows. `options` are fields of `FormulaSettings`.
    """

    def __init__(
        self,
        table: Table,
        name: str,
        values: Floats,
        sigma: Floats | None = None,
        quadrature_weights: Floats | None = None,
        **options: Any,
    ) -> None:
        target = Target(name, values, sigma=sigma, exposure=quadrature_weights)
        self._run = RegressionRun(table, table, target, FormulaSettings(**options))
        problem, costs = self._run.problem, self._run.prior.costs
        self.name, self.has_template = name, bool(problem.spec.template)
        self.columns, self.ops = problem.inputs.raw_columns, frozenset(problem.spec.ops)
        snaps = build_snap_candidates(problem.spec.snap, costs.constant, costs.fixed_coefficient)
        self.snap_values, self.snap_savings = snaps.coefficients

    @property
    def target(self) -> Floats:
        """The values to predict, in the row order of `predict`."""
        return self._run.problem.sample.fields[RowField.TARGET]

    @property
    def precisions(self) -> Floats:
        """The reciprocal of the standard error of each value of `target`."""
        return self._run.problem.sample.fields[RowField.PRECISION]

    @staticmethod
    def precompile() -> None:
        """Compile the search's kernels, or load them from disk, before any clock starts."""
        precompile_search()

    def run(
        self, budget: Budget, runner: Runner, seeds: Iterable[Expression] = ()
    ) -> tuple[list[RankedExpression], loop.Run]:
        """Search from `seeds`, and return the results in order of description length."""
        self._run.earlier = [trees.replace_parameters(seed, lambda p: p.value) for seed in seeds]
        candidates, run = self._run.run(budget, runner, self.name)
        results, inputs = [], self._run.problem.inputs
        for candidate in candidates:
            model = candidate.finalized
            assert model
            expression = model.formula.expression
            if is_user_defined := self.has_template or bool(candidate.guess):
                expression = inputs.to_schema_indices(model.structure.expression)
            cost = 0.0 if candidate.guess else float(candidate.fitted.score["structure_cost"])
            is_singular = bool(model.formula.singularities)
            results.append(RankedExpression(expression, is_user_defined, is_singular, cost))
        return results, run

    def predict(self, expression: Expression) -> Floats:
        """Return the prediction of `expression` for each value of `target`."""
        return predict_rows(expression, self._run.problem.sample)

    def score_term(self, product: Product) -> tuple[float, float] | None:
        """Return the structure cost and validity penalty of a multiple of `product`, if allowed."""
        program = compile_normal_form({product: 0.5})
        fit = fit_program(program, self._run.problem.sample, self._run.prior, max_steps=0)
        return (fit.score["structure_cost"], fit.score["validity_penalty"]) if fit else None

    def count_unit_constants(self, expression: Expression) -> int | None:
        """Count the constants that would balance the units of `expression`. None if none can."""
        if not (balanced := balance_units(ModelStructure(expression), self._run.problem)):
            return None
        return sum(p.kind == ParameterKind.UNIT for p in trees.list_parameters(balanced.expression))

    def simplify(self, expression: Expression) -> Expression:
        """Return the shortest form of `expression` that agrees with it on the data."""
        problem = self._run.problem
        return problem.inputs.expand_derived(simplify_expression(expression, problem)[0])
