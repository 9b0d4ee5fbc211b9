"""The GEP loop: Ferreira's fitness functions, roulette selection with elitism, and operators."""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.errors import InputError, require_count, require_fraction
from bharal.gep import operators
from bharal.gep.chromosome import LOCUS, Alphabet, Chromosome, random_chromosome
from bharal.gep.classical.program import Language, Program
from bharal.gep.evaluator import evaluate_strictly
from bharal.runtime import loop
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.jit import jitable, kernel
from bharal.runtime.kernels.rng import RandomState, draw_integer, draw_state
from bharal.runtime.kernels.selection import Indices, roulette


@dataclass(frozen=True)
class FitnessCases:
    """A fitness function over training cases. A division by zero at any node scores 0."""

    columns: Floats  # terminals by cases
    target: Floats  # a value for each case, or a row with a value for each cell
    score: Callable[[Floats], Floats]  # from a row of absolute errors per individual
    maximum: float

    def __call__(self, program: Program) -> float:
        """Return the fitness of `program`. With one target, that is the best cell's fitness."""
        if not program.cells:
            return float(self.score_population(program.language, program.chromosome[None])[0])
        if self.target.ndim == 1:
            return float(self.of_cells(program).max())
        return float(self._score_outputs(self._evaluate_cells(program).T[None])[0])

    def of_cells(self, program: Program) -> Floats:
        """Return the fitness of each cell of `program`, for a single target."""
        if self.target.ndim != 1 or not program.cells:
            raise InputError("Cells have a fitness each only with homeotic genes and one target.")
        return self._score_outputs(self._evaluate_cells(program))

    def score_population(self, language: Language, population: Chromosome) -> Floats:
        """Return the fitness of each individual of `population`, whose constants must be bound."""
        self._check_language(language)
        if not language.compiled or language.link.op is None:
            calls = (partial(Program(language, genes), *self.columns) for genes in population)
            return self._score_outputs(self._collect_outputs(calls))
        with np.errstate(all="ignore"):
            values = evaluate_strictly(population.reshape(-1, population.shape[2]), self.columns)
            values_by_gene = values.reshape(*population.shape[:2], -1).swapaxes(0, 1)
            return self._score_outputs(language.join(list(values_by_gene), language.link.apply))

    def _check_language(self, language: Language) -> None:
        if (expected := len(language.terminals)) != len(self.columns):
            raise InputError(f"Expected {expected} input(s) a case, but got {len(self.columns)}.")
        if self.target.shape[1:] not in ((), (language.cells,)):
            raise InputError(
                f"The cases have {self.target.shape[1]} targets, and the language {language.cells} "
                "cell(s). Give it a cell for each."
            )

    def _evaluate_cells(self, program: Program) -> Floats:
        self._check_language(program.language)
        return self._collect_outputs(program.expressed(list(self.columns)))

    def _collect_outputs(self, calls: Iterable[Callable[[], Any]]) -> Floats:
        """Return a row for each of `calls`, which is NaN if it raises an `ArithmeticError`."""
        rows = []
        for call in calls:
            rows.append(np.full(len(self.target), np.nan))
            with contextlib.suppress(ArithmeticError):
                rows[-1][:] = call()
        return np.array(rows)

    def _score_outputs(self, outputs: Floats) -> Floats:
        with np.errstate(all="ignore"):
            errors = np.abs(outputs - self.target).reshape(len(outputs), -1)
            return np.where(errors.sum(axis=1) < np.inf, self.score(errors), 0.0)


def hits(inputs: Any, target: Any) -> FitnessCases:
    """Return a fitness that counts the rows of `inputs` whose output equals `target` exactly."""
    return _make_cases(inputs, target, lambda errors: (errors == 0).sum(1) * 1.0, np.size(target))


def selection_range(
    inputs: Any, target: Any, span: float = 100, precision: float = 0.01, relative: bool = False
) -> FitnessCases:
    """Return a fitness that sums max(0, `span` - error), where an error up to `precision` is 0.

    A `relative` error is a percentage of `target`.
    """
    if relative and not np.all(target):
        raise InputError("A relative error needs a target that is never 0.")
    error_scale = 100 / np.abs(np.asarray(target, float)).ravel() if relative else 1.0

    def score_errors(errors: Floats) -> Floats:
        errors = errors * error_scale
        return np.maximum(span - errors * (errors > precision), 0).sum(axis=1)

    return _make_cases(inputs, target, score_errors, span * np.size(target))


def mean_squared(inputs: Any, target: Any, weights: Any = None) -> FitnessCases:
    """Return a fitness of 1000 / (1 + the mean squared error), with optional case `weights`."""
    weights = np.ones(len(target)) if weights is None else np.asarray(weights, float)
    weights = weights.repeat(math.prod(np.shape(target)[1:]))

    def score_errors(errors: Floats) -> Floats:
        return 1000 / (1 + errors**2 @ weights / weights.sum())

    return _make_cases(inputs, target, score_errors, 1000)


def _make_cases(inputs: Any, target: Any, score: Any, maximum: float) -> FitnessCases:
    inputs, target = np.array(inputs, np.float64), np.array(target, np.float64)
    if target.ndim not in (1, 2) or len(inputs) != len(target) or not target.size:
        expected = f"a target, or a row of them, for each of {len(inputs)} cases"
        raise InputError(f"Expected {expected}, but got {target.shape}.")
    columns = np.ascontiguousarray(inputs.reshape(len(inputs), -1).T)
    return FitnessCases(columns, target, score, maximum)


class _GepOperator(IntEnum):
    """The fields of `Rates` after `mutation`, in order."""

    INVERSION, IS_TRANSPOSITION, RIS_TRANSPOSITION, GENE_TRANSPOSITION = range(4)
    ONE_POINT, TWO_POINT, GENE_RECOMBINATION, DC_INVERSION, DC_TRANSPOSITION = range(4, 9)


@dataclass(frozen=True)
class Rates:
    """The operator rates. The last four apply to random numerical constants.

    A mutation rate is a probability per symbol, by default that of two symbols per chromosome.
    Any other rate is the fraction of chromosomes that the operator changes.
    """

    mutation: float | None = None
    inversion: float = 0.1
    is_transposition: float = 0.1
    ris_transposition: float = 0.1
    gene_transposition: float = 0.1
    one_point: float = 0.3
    two_point: float = 0.3
    gene_recombination: float = 0.1
    dc_inversion: float = 0.1
    dc_transposition: float = 0.1
    dc_mutation: float | None = None
    constant_mutation: float = 0.01

    def __post_init__(self) -> None:
        for name, rate in vars(self).items():
            require_fraction(name, rate or 0)

    def resolved(self, language: Language) -> Rates:
        """Return a copy with the default mutation rates for `language` filled in."""
        default = min(1.0, 2 / (language.genes * language.gene_length))
        return replace(self, **{name: default for name, rate in vars(self).items() if rate is None})

    def counts(self, size: int) -> Indices:
        """Return how many of `size` chromosomes each operator changes, excluding the mutations."""
        fractions = np.array(list(vars(self).values())[1 : 1 + len(_GepOperator)])
        return np.minimum(np.rint(fractions * size).astype(np.intp), size - 1)

    @classmethod
    def only(cls, **rates: float) -> Rates:
        """Return `rates`, with every other operator disabled."""
        return cls(**{field.name: 0.0 for field in fields(cls)} | rates)


class Generation(NamedTuple):
    """A population, with the number of first-generation individuals that it descends from."""

    number: int
    programs: list[Program]
    fitness: Floats
    ancestors: int


class EvolutionResult(NamedTuple):
    """The best program, its fitness, and whether that reached the target."""

    program: Program
    fitness: float
    generations: int
    success: bool
    run: loop.Run


def evolve(
    language: Language,
    fitness: Callable[[Program], float],
    population: int = 30,
    generations: int = 100,
    rates: Rates | None = None,
    *,
    cell_rates: Rates | None = None,
    target: float | None = None,
    max_time: float | None = None,
    seed: int | None = 0,
    watch: Callable[[Generation], object] | None = None,
    observer: loop.Observer | None = None,
) -> EvolutionResult:
    """Run GEP until a fitness reaches `target`, which for a set of cases defaults to its maximum.

    `fitness` receives a callable program; if it raises an `ArithmeticError`, the program scores 0.
    `watch` receives each generation. `cell_rates` sets the homeotic genes' rates of mutation,
    inversion, and IS and RIS transposition. `max_time` is in seconds.
    """
    require_count("population", population, minimum=2)
    require_count("generations", generations, minimum=0)
    if target is None:
        target = fitness.maximum if isinstance(fitness, FitnessCases) else math.inf
    search = _GepSearch(language, fitness, population, rates or Rates(), target, seed, watch)
    if language.homeotic:
        search.add_cells(language.homeotic, cell_rates or rates or Rates())
    budget = Budget(population * (generations + 1), max_time)
    run = loop.run_search(search, budget, observer=observer)
    program = search.make_programs(search.population, search.cells)[search.best_index]
    best_fitness = float(search.scores[search.best_index])
    return EvolutionResult(program, best_fitness, search.generation, best_fitness >= target, run)


class _GepSearch:
    """GEP as a search for the run loop, in which a step is one generation."""

    def __init__(
        self,
        language: Language,
        fitness: Callable[[Program], float],
        size: int,
        rates: Rates,
        target: float,
        seed: int | None,
        watch: Callable[[Generation], object] | None,
    ) -> None:
        self.language, self.fitness, self.target, self.watch = language, fitness, target, watch
        self.islands, self.evaluations_per_step = [np.random.default_rng(seed)], size
        self.rng, self.rates = draw_state(self.islands[0]), rates.resolved(language)
        operator_count = len(_GepOperator) if language.domain else _GepOperator.DC_INVERSION
        self.counts = self.rates.counts(size)[:operator_count]
        self.cells: Chromosome | None = None  # each individual's homeotic genes
        length = language.gene_length
        self.population = np.zeros((size, language.genes, length + language.domain), LOCUS)
        genes = random_chromosome(size * language.genes, language.alphabet, self.rng)
        self.population[:, :, :length] = genes.reshape(size, -1, length)
        self._mutate_constants(self.population, 1.0, 1.0)
        self.ancestors, self.scores = np.arange(size), np.zeros(size)
        self.order = np.arange(1, size)  # the non-elite indices, shuffled to sample from them
        self.best_index, self.generation = 0, -1

    def add_cells(self, cell_language: Language, rates: Rates) -> None:
        size = len(self.population)
        genes = random_chromosome(size * cell_language.genes, cell_language.alphabet, self.rng)
        self.cells = genes.reshape(size, cell_language.genes, -1)
        self.cell_rates = rates.resolved(self.language)
        self.cell_counts = self.cell_rates.counts(size)[: _GepOperator.GENE_TRANSPOSITION]
        # Recombination cuts the whole chromosome, so it runs after both parts have been varied.
        recombinations = slice(_GepOperator.ONE_POINT, _GepOperator.DC_INVERSION)
        self.recombination_counts = self.counts[recombinations].copy()
        self.counts[recombinations] = 0

    def step(self, rng: np.random.Generator, evaluation_budget: int) -> int:
        population, cells, ancestors = self.population, self.cells, self.ancestors
        if self.generation >= 0:
            parents = roulette(self.scores, len(population), rng)
            parents[0] = self.best_index
            population, ancestors = population.take(parents, axis=0), ancestors[parents]
            self._mutate(population, self.language, self.rates, self.counts)
            if cells is not None and self.language.homeotic:
                cells = cells.take(parents, axis=0)
                self._mutate(cells, self.language.homeotic, self.cell_rates, self.cell_counts)
                population, cells = self._recombine(population, cells)
            dc_rates = self.rates.dc_mutation or 0, self.rates.constant_mutation
            self._mutate_constants(population[1:], *dc_rates)
        self.scores = self._score(population, cells)  # first, so an interrupt leaves a valid state
        self.population, self.cells, self.ancestors = population, cells, ancestors
        self.best_index = len(population) - 1 - int(self.scores[::-1].argmax())  # the last of ties
        self.generation += 1
        return len(population)

    def synchronize_islands(self, evaluations: int) -> loop.SearchStatus:
        if self.watch:
            programs = self.make_programs(self.population, self.cells)
            ancestor_count = len(set(self.ancestors))
            self.watch(Generation(self.generation, programs, self.scores.copy(), ancestor_count))
        best = float(self.scores[self.best_index])
        return loop.SearchStatus(best, stop=loop.Stop.SOLVED if best >= self.target else None)

    def _mutate(self, genes: Chromosome, language: Language, rates: Rates, counts: Indices) -> None:
        alphabet, rate = tuple(language.alphabet), float(rates.mutation or 0)
        _apply_operators(genes, alphabet, language.gene_length, rate, counts, self.order, self.rng)

    def _recombine(self, *parts: Chromosome) -> list[Chromosome]:
        """Return `parts`, the ordinary and homeotic genes, recombined as one chromosome."""
        flat_parts = [part.reshape(len(part), 1, -1) for part in parts]
        joined = np.concatenate(flat_parts, axis=2, dtype=LOCUS)
        gene_starts = np.cumsum([0, *(len(gene) for part in parts for gene in part[0])])
        _recombine_flat(joined, gene_starts, self.recombination_counts, self.order, self.rng)
        flat_parts = np.split(joined, [parts[0][0].size], axis=2)
        return [new.copy().reshape(old.shape) for new, old in zip(flat_parts, parts, strict=True)]

    def _mutate_constants(self, population: Chromosome, dc_rate: float, value_rate: float) -> None:
        if bounds := self.language.constants:
            genes, length = population.reshape(-1, population.shape[2]), self.language.gene_length
            rates, (low, high) = (float(dc_rate), float(value_rate)), map(float, bounds)
            operators.mutate_domains(genes, length, rates, (low, high), self.rng)
            operators.bind_constants(genes, length)

    def _score(self, population: Chromosome, cells: Chromosome | None) -> Floats:
        if isinstance(self.fitness, FitnessCases) and cells is None:
            return self.fitness.score_population(self.language, population)
        scores = np.zeros(len(population))
        for index, program in enumerate(self.make_programs(population, cells)):
            with contextlib.suppress(ArithmeticError):
                scores[index] = self.fitness(program)
        return np.fmax(scores, -np.inf)

    def make_programs(self, population: Chromosome, cells: Chromosome | None) -> list[Program]:
        homeotic = [None] * len(population) if cells is None else cells
        return [Program(self.language, *parts) for parts in zip(population, homeotic, strict=True)]


@jitable
def _shuffle_step(order: Indices, index: int, rng: RandomState) -> None:
    """Swap a random element of `order[index:]` into `index`, as in a Fisher-Yates shuffle."""
    other = index + draw_integer(rng, len(order) - index)
    order[index], order[other] = order[other], order[index]


@kernel
def _recombine_flat(
    population: Chromosome, gene_starts: Indices, counts: Indices, order: Indices, rng: RandomState
) -> None:
    """Apply the three recombinations to one-row chromosomes, whose genes begin at `gene_starts`."""
    for kind in range(len(counts)):
        for index in range(counts[kind]):
            _shuffle_step(order, index, rng)
            if index % 2 == 0:
                continue  # its mate is drawn next
            individual, mate = population[order[index]], population[order[index - 1]]
            if kind == 0:
                operators.one_point_recombination(individual, mate, rng)
            elif kind == 1:
                operators.two_point_recombination(individual, mate, rng)
            else:
                gene = draw_integer(rng, len(gene_starts) - 1)
                operators.swap_segments(individual, mate, gene_starts[gene], gene_starts[gene + 1])


@kernel
def _apply_operators(
    population: Chromosome,
    alphabet_fields: Any,  # an Alphabet as a plain tuple, whose type Numba infers much faster
    gene_length: int,
    mutation_rate: float,
    counts: Indices,
    order: Indices,
    rng: RandomState,
) -> None:
    """Apply mutation, then each operator to `counts` distinct chromosomes. Row 0 is the elite."""
    alphabet, head = Alphabet(*alphabet_fields), alphabet_fields[3]
    for index in range(1, len(population)):
        operators.mutation(population[index][:, :gene_length], mutation_rate, alphabet, rng)
    for operator in range(len(counts)):
        for index in range(counts[operator]):
            _shuffle_step(order, index, rng)
            genes, mate = population[order[index]], population[order[max(index - 1, 0)]]
            if operator == _GepOperator.INVERSION:
                operators.inversion(genes, head, rng)
            elif operator == _GepOperator.IS_TRANSPOSITION:
                operators.is_transposition(genes[:, :gene_length], head, rng)
            elif operator == _GepOperator.RIS_TRANSPOSITION:
                operators.ris_transposition(genes[:, :gene_length], head, rng)
            elif operator == _GepOperator.GENE_TRANSPOSITION:
                operators.gene_transposition(genes, rng)
            elif operator == _GepOperator.DC_INVERSION:
                operators.invert_domain(genes[draw_integer(rng, len(genes))][gene_length:], rng)
            elif operator == _GepOperator.DC_TRANSPOSITION:
                operators.transpose_domain(genes[draw_integer(rng, len(genes))][gene_length:], rng)
            elif index % 2 == 0:
                continue  # its mate is drawn next
            elif operator == _GepOperator.ONE_POINT:
                operators.one_point_recombination(genes, mate, rng)
            elif operator == _GepOperator.TWO_POINT:
                operators.two_point_recombination(genes, mate, rng)
            else:
                operators.gene_recombination(genes, mate, rng)
