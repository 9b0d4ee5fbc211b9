"""The genetic algorithm as Mitchell (1997) and Goldberg (1989) state it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from bharal.data.table import Floats
from bharal.errors import InputError, require_count, require_fraction
from bharal.ga.bits import point_mutation, single_point_crossover
from bharal.ga.genes import Children, Genes
from bharal.models.result import Result
from bharal.runtime import loop
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.selection import Indices, roulette

type SelectionOperator = Callable[[Floats, int, Generator], Indices]


class Generation(NamedTuple):
    """A scored population, as `watch` receives it. The first has the `number` 0."""

    number: int
    population: list[Genes]
    fitness: Floats
    mean_fitness: float  # of the hypotheses whose fitness is not NaN


@dataclass(frozen=True)
class GAResult(Result):
    """A `Result` with the `mean_fitness` of each generation. `history` has the best so far."""

    mean_fitness: tuple[float, ...] = field(default=(), repr=False)


class Hypotheses(Protocol):
    """A representation, with its operators: `BitStrings`, `gabil.RuleSets` or a custom one."""

    def random(self, rng: Generator) -> Genes:
        """Return a random hypothesis."""

    def cross(self, first: Genes, second: Genes, rng: Generator) -> Children:
        """Return two children of the parents `first` and `second`."""

    def mutate(self, hypothesis: Genes, rng: Generator) -> Genes:
        """Return a copy of `hypothesis` with one random bit flipped."""

    def adjust(self, hypothesis: Genes, rng: Generator) -> Genes:
        """Return `hypothesis` after any operators that apply to all of a new generation."""


@dataclass(frozen=True)
class BitStrings:
    """Hypotheses of `length` bits, which are recombined by a mask `crossover`."""

    length: int
    crossover: Callable[[Genes, Genes, Generator], Children] = single_point_crossover

    def __post_init__(self) -> None:
        require_count("The length", self.length)

    def random(self, rng: Generator) -> Genes:
        return rng.integers(0, 2, self.length)

    def cross(self, first: Genes, second: Genes, rng: Generator) -> Children:
        first_children, second_children = self.crossover(first[None], second[None], rng)
        return first_children[0], second_children[0]

    def mutate(self, hypothesis: Genes, rng: Generator) -> Genes:
        return point_mutation(hypothesis[None], rng)[0]

    def adjust(self, hypothesis: Genes, rng: Generator) -> Genes:
        return hypothesis


def GA(
    fitness: Callable[[Genes], float],
    threshold: float,
    p: int,
    r: float,
    m: float,
    *,
    hypotheses: Hypotheses | int,
    selection: SelectionOperator = roulette,
    generations: int = 1000,
    max_time: float | None = None,
    seed: int | None = 0,
    watch: Callable[[Generation], object] | None = None,
) -> GAResult:
    """Run Mitchell's GA until a `fitness` reaches `threshold`, and return the best hypothesis.

    Of `p` hypotheses, crossover replaces a fraction `r`, and a fraction `m` mutates.
    `hypotheses` is the length of the bit strings, or a custom representation. `watch` receives
    each generation.
    """
    require_fraction("r", r)
    require_fraction("m", m)
    operators = _resolve_representation(hypotheses)

    def create_offspring(population: list[Genes], scores: Floats, rng: Generator) -> list[Genes]:
        pair_count = min(round(r * p / 2), p // 2)
        offspring = [population[index] for index in selection(scores, p - 2 * pair_count, rng)]
        for first, second in selection(scores, 2 * pair_count, rng).reshape(pair_count, 2):
            offspring += operators.cross(population[first], population[second], rng)
        mutant_count = math.floor(m * p + rng.random())  # stochastic rounding preserves the mean
        for index in rng.choice(p, mutant_count, replace=False):
            offspring[index] = operators.mutate(offspring[index], rng)
        return [operators.adjust(child, rng) for child in offspring]

    search = _GenerationalSearch(fitness, threshold, p, operators, create_offspring, seed, watch)
    return search.run(generations, max_time)


def simple_ga(
    fitness: Callable[[Genes], float],
    threshold: float,
    p: int,
    pc: float,
    pm: float,
    *,
    hypotheses: Hypotheses | int,
    selection: SelectionOperator = roulette,
    generations: int = 1000,
    max_time: float | None = None,
    seed: int | None = 0,
    watch: Callable[[Generation], object] | None = None,
    per_bit: bool = False,
) -> GAResult:
    """Run Goldberg's simple GA, with the crossover probability `pc`. The rest is as for `GA`.

    With `per_bit`, each bit flips with probability `pm`, as Goldberg states it. Otherwise each
    child has one bit flipped with that probability.
    """
    require_fraction("pc", pc)
    require_fraction("pm", pm)
    operators = _resolve_representation(hypotheses)

    def create_offspring(population: list[Genes], scores: Floats, rng: Generator) -> list[Genes]:
        pool = [population[index] for index in rng.permutation(selection(scores, p, rng))]
        for index in range(0, p - 1, 2):
            if rng.random() < pc:
                pool[index : index + 2] = operators.cross(pool[index], pool[index + 1], rng)
        if per_bit:
            return [child ^ (rng.random(len(child)) < pm) for child in pool]
        return [operators.mutate(child, rng) if rng.random() < pm else child for child in pool]

    search = _GenerationalSearch(fitness, threshold, p, operators, create_offspring, seed, watch)
    return search.run(generations, max_time)


def _resolve_representation(hypotheses: Any) -> Hypotheses:
    return hypotheses if hasattr(hypotheses, "cross") else BitStrings(hypotheses)


@dataclass(eq=False)
class _GenerationalSearch:
    """A GA as a search for the run loop, in which a step is one generation."""

    fitness: Callable[[Genes], float]
    threshold: float
    size: int
    operators: Hypotheses
    create_offspring: Callable[[list[Genes], Floats, Generator], list[Genes]]
    seed: int | None
    watch: Callable[[Generation], object] | None

    def __post_init__(self) -> None:
        require_count("p", self.size)
        if not (self.watch is None or callable(self.watch)):
            raise InputError(f"Expected a function as watch, but got {self.watch!r}.")
        self.mean_fitness: list[float] = []
        self.islands, self.evaluations_per_step = [np.random.default_rng(self.seed)], self.size
        self.population = [self.operators.random(self.islands[0]) for _ in range(self.size)]
        self.scores: Floats | None = None
        self.best, self.best_score = self.population[0], math.nan

    def step(self, rng: Generator, evaluation_budget: int) -> int:
        if self.scores is not None:
            self.population = self.create_offspring(self.population, self.scores, rng)
        self.scores = np.array([self.fitness(genes.copy()) for genes in self.population], float)
        if self.scores.ndim != 1:
            raise InputError(f"Expected one fitness, but got the shape {self.scores.shape[1:]}.")
        best_index = np.fmax(self.scores, -np.inf).argmax()
        if self.scores[best_index] > self.best_score or math.isnan(self.best_score):
            self.best, self.best_score = self.population[best_index], float(self.scores[best_index])
        known = self.scores[~np.isnan(self.scores)].tolist()
        self.mean_fitness.append(mean := sum(known) / len(known) if known else math.nan)
        if self.watch:
            copies = [genes.copy() for genes in self.population]
            self.watch(Generation(len(self.mean_fitness) - 1, copies, self.scores.copy(), mean))
        return len(self.population)

    def synchronize_islands(self, evaluations: int) -> loop.SearchStatus:
        is_solved = self.best_score >= self.threshold
        return loop.SearchStatus(self.best_score, stop=loop.Stop.SOLVED if is_solved else None)

    def run(self, generations: int, max_time: float | None) -> GAResult:
        require_count("generations", generations, minimum=0)
        run = loop.run_search(self, Budget(self.size * (generations + 1), max_time))
        is_solved, message = run.stop == loop.Stop.SOLVED, f"Stopped because {run.stop}."
        fields = self.best, self.best_score, run.evaluations, is_solved, message, run.history
        return GAResult(*fields, mean_fitness=tuple(self.mean_fitness))
