"""Symbolic regression by classical GEP, as an alternative to the default formula search."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from bharal.data.schema import Schema
from bharal.data.table import Floats
from bharal.errors import InputError, make_unknown_name_error
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.expression.tree import Call, Variable
from bharal.gep.chromosome import Chromosome, coding_length
from bharal.gep.classical.algorithm import (
    EvolutionResult,
    FitnessCases,
    Rates,
    evolve,
    mean_squared,
    selection_range,
)
from bharal.gep.classical.program import OPS_BY_LETTER, Language, fold_tree
from bharal.gep.evaluator import ARITY
from bharal.models.formula.model import Formula
from bharal.runtime import loop
from bharal.runtime.kernels.jit import kernel
from bharal.runtime.kernels.precompilation import announce_compilation
from bharal.runtime.runner import SearchSettings

_FITNESS_NAMES = ("mean_squared", "absolute", "relative")
_OP_SIZES = np.array([PRIMITIVES[op].size for op in Op])


@dataclass(frozen=True)
class Classical:
    """Ferreira's algorithm, for `SymbolicRegressor(algorithm=...)`.

    `fitness` is "mean_squared", or the "absolute" or "relative" error within a selection range of
    `span`. `constants` is the range of the random numerical constants, or `None` for none.
    """

    head: int = 7
    genes: int = 3
    link: str = "add"
    population: int = 50
    generations: int = 1000
    rates: Rates = field(default_factory=Rates)
    constants: tuple[float, float] | None = (-10.0, 10.0)
    fitness: str = "mean_squared"
    span: float = 100.0
    precision: float = 0.01

    def search(
        self,
        data: tuple[Floats, Floats, Floats | None],
        schema: Schema,
        name: str,
        limits: tuple[list[Op], int],
        settings: SearchSettings,
        observer: loop.Observer | None,
    ) -> tuple[Formula, EvolutionResult]:
        """Return the best formula for the target `name`, and the result of its evolution.

        `data` is the input columns, target and weights. `limits` is the functions and maximum size.
        """
        (columns, target, weights), (ops, max_size) = data, limits
        letters = {op: letter for letter, op in OPS_BY_LETTER.items()}
        functions = {letters.get(op, op.name.lower()): op.name.lower() for op in ops}
        terminals = [f"d{index}" for index in range(len(columns))]
        language = Language(functions, terminals, self.head, self.genes, self.link, self.constants)
        if language.link.op is None:
            message = f"A formula's link must be a function such as add, but is {self.link!r}."
            raise InputError(message)
        unlimited_cases = self._make_cases(columns.T, target, weights)
        cases = _SizeLimitedCases(**vars(unlimited_cases), max_size=max_size)
        generations = self.generations
        if settings.max_evaluations is not None:
            generations = max(settings.max_evaluations // self.population - 1, 0)
        with announce_compilation():
            evolve(language, replace(cases, maximum=np.inf), population=2, generations=1)
        run = partial(evolve, max_time=settings.max_time, seed=settings.seed, observer=observer)
        result = run(language, cases, self.population, generations, self.rates)
        if not result.fitness:
            raise InputError(
                "No chromosome had any fitness: each was over the size limit, divided by zero, or "
                "missed every row by more than the selection range. Raise max_size or the range."
            )
        tree = result.program.tree
        expression = fold_tree(tree, Variable, lambda function, args: Call(function.op, (*args,)))
        residuals = result.program(*columns) - target
        rmse = float(np.sqrt(np.average(residuals**2, weights=weights)))
        return Formula(expression, schema, name, rmse), result

    def _make_cases(self, inputs: Floats, target: Floats, weights: Floats | None) -> FitnessCases:
        if self.fitness not in _FITNESS_NAMES:
            raise make_unknown_name_error("fitness", self.fitness, _FITNESS_NAMES)
        if self.fitness == "mean_squared":
            return mean_squared(inputs, target, weights)
        if weights is not None:
            raise InputError(f"Sample weights need the mean_squared fitness, not {self.fitness}.")
        is_relative = self.fitness == "relative"
        return selection_range(inputs, target, self.span, self.precision, is_relative)


@dataclass(frozen=True)
class _SizeLimitedCases(FitnessCases):
    """Fitness cases on which a chromosome larger than `max_size` scores 0."""

    max_size: int

    def score_population(self, language: Language, population: Chromosome) -> Floats:
        sizes = np.full(len(population), language.genes - 1)
        _add_gene_sizes(population, sizes)
        return super().score_population(language, population) * (sizes <= self.max_size)


@kernel
def _add_gene_sizes(population: Chromosome, sizes: Floats) -> None:
    for index in range(len(population)):
        for gene_index in range(population.shape[1]):
            gene = population[index, gene_index]
            for position in range(coding_length(gene, ARITY)):
                symbol = gene[position].symbol
                sizes[index] += _OP_SIZES[symbol] if symbol >= 0 else 1
