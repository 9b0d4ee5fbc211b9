"""The formula search for the run loop: its islands, their step, and their synchronization."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.formula.dataset import RegressionProblem
from bharal.formula.options import FormulaSettings
from bharal.formula.scoring.description_length import FitResult, fit_program
from bharal.formula.scoring.irregularity import compute_irregularity_cost
from bharal.formula.scoring.structure_prior import StructurePrior
from bharal.formula.search.archive import UNTEMPERED, Archive, merge_elites
from bharal.formula.search.map_elites.engine import MapElitesEngine, RestartIsland
from bharal.formula.search.multigene.design_matrix import linearize_likelihood
from bharal.formula.search.multigene.engine import MultigeneEngine
from bharal.formula.search.multigene.genes import MultigeneIsland, allocate_individuals
from bharal.formula.search.results import (
    Candidate,
    PortableResult,
    convert_to_program,
    convert_to_result,
)
from bharal.formula.search.scheduler import Generator, SchedulerState, compute_evaluation_cost
from bharal.formula.search.sparse.engine import SparseEngine, Trial
from bharal.formula.search.sparse.insertions import InsertionSearch
from bharal.formula.search.version1 import Version1Reader
from bharal.inference.fit_data import RowField
from bharal.inference.program import Program
from bharal.models.metrics import compute_rms
from bharal.runtime.budget import Budget
from bharal.runtime.kernels.jit import Record
from bharal.runtime.kernels.rng import RandomState, draw_seed, spawn_states
from bharal.runtime.loop import SearchStatus, Stop, copy_mutable_fields


@dataclass
class IslandState:
    """What an island keeps between steps, and what its last step has to report."""

    index: int
    rng: RandomState
    population: NDArray[np.void]  # of chromosomes
    restart: RestartIsland  # has cells on odd islands; the others evolve the shared archive
    trial: Trial
    allowances: Floats  # by `Generator`: the work that it has been given and has not used
    # The report.
    new_elites: Archive
    new_individuals: NDArray[np.void]  # that improve on the shared front
    gains: Floats  # by `Generator`: its best nats below the shared archive's
    response_count: int = 0  # as in the scheduler, when the chromosomes were scored


class FormulaSearch:
    """Islands that share one front of chromosomes and one MAP-Elites archive.

    Each step is divided between those two engines, sparse regression and insertions. The formulas
    of the last two migrate to the archive. The engines' best formulas are periodically compared by
    description length, and the winner sets the chromosomes' IRLS weights.

    A step changes only its island, and synchronization only the shared state. So with many islands,
    a step may start from the shared state of a round earlier, and need not wait for the others.
    """

    revision = 8
    mutable_fields = (
        *("scheduler", "archive", "front", "response"),
        *("migrants", "migrant_individual", "rng", "restored"),
    )

    def __init__(
        self,
        problem: RegressionProblem,
        prior: StructurePrior,
        settings: FormulaSettings,
        budget: Budget,
        version1_reader: Version1Reader,
        constant_fit: FitResult,
        ordinary_length: float = math.inf,
    ) -> None:
        self.problem, self.prior, self.budget = problem, prior, budget
        self.config = config = problem.config.search.scheduler
        self.constant_fit, self.can_stall = constant_fit, settings.create_budget().is_unlimited()
        self.best_fit = constant_fit  # at the last comparison
        self.ordinary_length = ordinary_length  # of the best linear model, on independent rows
        self.convert_version1_results = version1_reader.convert_results
        self.multigene = MultigeneEngine(problem, prior)
        self._map_elites_engines = [MapElitesEngine(problem, prior, x) for x in (False, True)]
        self.sparse = SparseEngine(problem, draw_seed(spawn_states(settings.seed, 1)[0]))
        screening_data = self._map_elites_engines[0].screening_data
        self.insertions = InsertionSearch(problem, prior, self.sparse, screening_data)
        create_archive = self._map_elites_engines[0].create_archive
        self.archive, self._no_elites = create_archive(), create_archive(0)
        self.front, self.migrants = self.multigene.create_front(), self._no_elites
        self.migrant_individual = self.front[:0].copy()  # one or none, for some islands to adopt
        *rngs, self.rng = spawn_states(settings.seed, settings.islands + 1)
        self.islands = [self._create_island(index, rng) for index, rng in enumerate(rngs)]
        self._island_count = settings.islands
        self.is_lagged = settings.islands > config.max_synchronous_island_count
        self.rounds_before_growth = max(
            config.steps_before_growth // settings.islands, config.min_rounds_before_growth
        )
        self.evaluation_cost = cost = compute_evaluation_cost(problem)
        search_count = round(config.local_searches_per_step * config.evaluation_overhead / cost)
        self.evaluations_per_step = self.multigene.config.local_search_steps * search_count
        design = self.multigene.design_matrix
        self.uses_multigene = not problem.spec.template and bool(design.definitions)
        has_library = self.sparse.is_applicable
        is_applicable = self.uses_multigene, True, has_library, has_library
        self.scheduler = SchedulerState(np.array(is_applicable, np.float64))
        self.response = linearize_likelihood(constant_fit, design, problem)
        self.restored = "[]"  # the results of an earlier run whose state is lost, as JSON
        self.lagged_fields = copy_mutable_fields(self) if self.is_lagged else {}

    def _create_island(self, index: int, rng: RandomState) -> IslandState:
        archive = self._map_elites_engines[0].create_archive() if index % 2 else self._no_elites
        return IslandState(
            index,
            rng,
            allocate_individuals(self.multigene.config.population_size),
            RestartIsland(archive, index // 2),
            Trial(index),
            np.full(len(Generator), -self.config.library_delay_work),
            self._no_elites,
            allocate_individuals(0),
            np.zeros(len(Generator)),
        )

    @property
    def map_elites(self) -> MapElitesEngine:
        """The engine that evolves the shared archive. Restart islands keep the first."""
        return self._map_elites_engines[self.scheduler.is_thorough]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the table and the version 1 reader, which a worker does not need."""
        names = "problem", "constant_fit", "best_fit", "convert_version1_results"
        return vars(self) | dict.fromkeys(names)

    def step(self, island: IslandState, evaluation_budget: int) -> int:
        """Evolve `island` for `evaluation_budget` evaluations, and return that count."""
        fractions = self.scheduler.compute_work_fractions(self.config)
        work = evaluation_budget * self.evaluation_cost * self.config.work_per_row_evaluation
        island.allowances += fractions * work
        island.gains[:] = 0.0
        if self.uses_multigene:
            gene_count = math.ceil(evaluation_budget * fractions[Generator.MULTIGENE])
            self._run_multigene(island, gene_count)
        self._run_map_elites(island, work * fractions[Generator.MAP_ELITES])
        while island.allowances[Generator.SPARSE] >= self.sparse.config.round_work:
            self._run_sparse_round(island)
        while island.allowances[Generator.INSERTION] >= self.insertions.config.work:
            self._run_insertion_chain(island)
        return evaluation_budget

    def _run_multigene(self, island: IslandState, gene_count: int) -> None:
        scheduler, front, population = self.scheduler, self.front.copy(), island.population
        if (island.index + scheduler.round_count) % self.config.migration_interval == 0:
            for individual in self.migrant_individual:
                population[population["score"].argmax()] = individual
        is_stale = island.response_count != scheduler.response_count
        chromosomes = MultigeneIsland(population, front, island.rng)
        self.multigene.step(chromosomes, self.response, gene_count, scheduler.temperature, is_stale)
        island.new_individuals = front[front["score"] < self.front["score"]]
        island.response_count = scheduler.response_count
        for individual in (*population, *island.new_individuals):  # so that they compress well
            individual["genes"][individual["gene_count"] :] = 0

    def _run_map_elites(self, island: IslandState, work: float) -> None:
        """Start the report of new elites. Those of the last one may not have been merged yet."""
        engine, rng, reported = self.map_elites, island.rng, island.new_elites
        island.new_elites = self._no_elites
        if len(island.restart.archive.entries):
            emigrants = island.restart.step(self._map_elites_engines[0], self.archive, rng, work)
            self._add_migrants(island, Generator.MAP_ELITES, emigrants)
        else:
            merge_elites(archive := engine.copy_archive(self.archive), reported)
            elites = engine.step(archive, rng, work, None if island.index else self.migrants)
            self._add_elites(island, Generator.MAP_ELITES, elites)

    def _run_sparse_round(self, island: IslandState) -> None:
        """Advance the trial of `island`, and fit and archive its formula as a migrant."""
        island.allowances[Generator.SPARSE] -= self.sparse.config.round_work
        if island.trial.is_finished:
            island.trial = island.trial.create_successor(island.trial.number + self._island_count)
        island.trial, program = self.sparse.run_round(island.trial)
        migrants = self.map_elites.create_migrants([] if program is None else [program])
        self._add_migrants(island, Generator.SPARSE, migrants)

    def _run_insertion_chain(self, island: IslandState) -> None:
        """Insert terms into a random elite of the shared archive."""
        rng, config, chain = island.rng, self.insertions.config, []
        if indices := self.archive.list_elite_indices(config.parent_count):
            parent = self.archive.get_program(indices[draw_seed(rng) % len(indices)])
            chain = self.insertions.run_chain(parent, draw_seed(rng))
        island.allowances[Generator.INSERTION] -= config.work * max(len(chain), 1)
        self._add_migrants(island, Generator.INSERTION, self.map_elites.create_migrants(chain))

    def _add_migrants(self, island: IslandState, generator: Generator, migrants: Archive) -> None:
        elites = self.map_elites.score_migrants(migrants, self.archive, island.rng)
        self._add_elites(island, generator, elites)

    def _add_elites(self, island: IslandState, generator: Generator, elites: Archive) -> None:
        """Append `elites` to the new ones of `island`, and record their gain for `generator`."""
        if len(elites.entries):
            best = self.archive.get_best_entry()["description_lengths"][UNTEMPERED]
            gain = best - elites.entries["description_lengths"][:, UNTEMPERED].min()
            island.gains[generator] = max(island.gains[generator], gain)
            pairs = zip(island.new_elites, elites, strict=True)
            island.new_elites = Archive(*map(np.concatenate, pairs))

    def synchronize_islands(self, evaluation_count: int) -> SearchStatus:
        """Merge the islands' results, compare the engines when that is due, and report the best."""
        scheduler, config = self.scheduler, self.config
        used_fraction = self.budget.compute_used_fraction(evaluation_count)
        should_compare = scheduler.advance_round(used_fraction, config)
        gains = np.max([island.gains for island in self.islands], axis=0)
        for island in self.islands:
            merge_elites(self.archive, island.new_elites)
        work = evaluation_count * self.evaluation_cost * config.work_per_row_evaluation
        if work > config.thorough_work and not scheduler.is_thorough:
            self._start_thorough_screening()
        self.migrants, front = self._no_elites, self.front
        self._merge_chromosomes()
        if should_compare:
            self._compare_engines(front)
        elite, individual = self.archive.get_best_entry(), front[front["score"].argmin()]
        row_count = self.multigene.design_matrix.row_count
        if scheduler.multigene_score < math.inf:
            score_gain = scheduler.multigene_score - individual["score"]
            gains[Generator.MULTIGENE] = row_count / 2 * score_gain
        scheduler.credit_gains(gains, config)
        stop = scheduler.check_termination(elite, individual, row_count, evaluation_count, config)
        if scheduler.is_trailing and used_fraction > config.trailing_fraction:
            stop = stop or Stop.STALLED
        stop = stop if stop == Stop.SOLVED or self.can_stall else None
        return SearchStatus(scheduler.rmse, scheduler.size, stop)

    def _merge_chromosomes(self) -> None:
        """Update the front from the islands that have the current response, and pick a migrant."""
        scheduler, front = self.scheduler, self.front
        islands = [x for x in self.islands if x.response_count == scheduler.response_count]
        for individual in (x for island in islands for x in island.new_individuals):
            if individual["score"] < front[individual["size"]]["score"]:
                front[individual["size"]] = individual
        if islands:
            population = islands[scheduler.round_count % len(islands)].population
            self.migrant_individual = population[[population["score"].argmin()]]

    def _start_thorough_screening(self) -> None:
        """Change to the engine with more screening rows, if any, and rescore the best elites."""
        quick, thorough = (engine.screening_data for engine in self._map_elites_engines)
        if thorough.weight_sum == quick.weight_sum:
            return
        indices = self.archive.list_elite_indices(self.config.best_elite_count)
        elites = Archive(self.archive.entries[indices], self.archive.programs[indices])
        elites.entries["screening_nll"], self.scheduler.is_thorough = math.inf, True
        self.archive.clear()
        self.map_elites.step(self.archive, self.rng, 0.0, elites)
        # An elite whose new fit failed must not be lost.
        elites.entries["description_lengths"] += self.config.min_length_improvement, math.inf
        merge_elites(self.archive, elites)

    def _compare_engines(self, front: NDArray[np.void]) -> None:
        problem, scheduler, elites = self.problem, self.scheduler, self._list_elites()
        individual, multigene_fit = front[front["score"].argmin()], None
        elite = self._refit(elites[0], problem) if elites else None
        if individual["gene_count"]:
            multigene_fit = self._refit(self._convert_individual(individual), problem)
        fits = [fit for fit in (elite, multigene_fit) if fit] or [self.constant_fit]
        best = min(fits, key=lambda fit: fit.score["description_length"])
        target = problem.sample.fields[RowField.TARGET, problem.sample.constraint_row_count :]
        scheduler.rmse = compute_rms(best.predicted - target)
        scheduler.size, self.best_fit = int(best.score["size"]), best
        weight = self.config.trailing_cost_weight
        costs = [weight * compute_irregularity_cost(fit, problem) for fit in fits]
        lengths = [fit.score["description_length"] for fit in fits]
        scheduler.is_trailing = bool(
            any(costs) and np.add(lengths, costs).min() > self.ordinary_length
        )
        if self.uses_multigene:
            scheduler.record_comparison(elite, best, float(individual["error"]), problem)
            self._send_to_map_elites(front)
            self._update_response(best, min(float(individual["error"]), 1.0))

    def _send_to_map_elites(self, front: NDArray[np.void]) -> None:
        """Make migrants of the largest and of a random short Pareto-optimal chromosome."""
        max_gene_count = self.config.max_migrant_gene_count
        optimal = self.multigene.list_pareto_optimal(front)
        short = [individual for individual in optimal if individual["gene_count"] <= max_gene_count]
        if short and self.problem.template is None:
            selected = short[-1], short[draw_seed(self.rng) % len(short)]
            programs = (self._convert_individual(individual).nodes for individual in selected)
            self.migrants = self.map_elites.create_migrants(programs)

    def _update_response(self, best: FitResult, error: float) -> None:
        """Linearize around `best`, if the change is large beside the best chromosome's `error`."""
        response = linearize_likelihood(best, self.multigene.design_matrix, self.problem)
        squared_change = np.sum((response.vectors[0] - self.response.vectors[0]) ** 2)
        threshold = self.multigene.config.relinearization_threshold**2 * error
        if response.link != self.response.link or squared_change > threshold:
            self.response, self.scheduler.multigene_score = response, math.inf
            self.scheduler.response_count += 1
            self.migrant_individual = no_individuals = allocate_individuals(0)
            chromosomes = MultigeneIsland(no_individuals, self.front, self.rng)
            self.multigene.step(chromosomes, response, 0, 1.0, True)

    def _refit(self, candidate: Candidate, problem: RegressionProblem) -> FitResult | None:
        nodes, noise = candidate.nodes, candidate.noise
        steps, tolerance = self.config.comparison_steps, self.config.comparison_tolerance
        return fit_program(
            nodes, problem.sample, self.prior, noise, max_steps=steps, tolerance=tolerance
        )

    def _list_elites(self) -> list[Candidate]:
        indices = self.archive.list_elite_indices(self.config.best_elite_count)
        return [Candidate(self.archive.get_program(i), self.archive.entries[i]) for i in indices]

    def _convert_individual(self, individual: Record) -> Candidate:
        program = self.multigene.build_program(individual, self.response)
        return Candidate(program, self.scheduler.noise)

    def _iter_restored_programs(self) -> Iterator[Program]:
        for document in json.loads(self.restored):
            result = PortableResult.from_document(document, self.problem.schema)
            yield convert_to_program(result, self.problem)

    def iter_candidates(self) -> Iterator[Candidate]:
        """Yield the candidates of both engines, the most promising first."""
        elites, stride = self._list_elites(), self.config.candidate_stride
        individuals = self.multigene.list_pareto_optimal(self.front)
        individuals.sort(key=lambda individual: individual["score"])
        yield from elites[:1]
        yield from map(self._convert_individual, individuals[:1])
        yield from map(Candidate, self._iter_restored_programs())
        yield from map(self._convert_individual, individuals[1::stride])
        yield from elites[1:]
        del individuals[1::stride]
        yield from map(self._convert_individual, individuals[1:])

    def export_results(self) -> list[Any]:
        """Return every finite candidate as JSON, in terms of the user's inputs."""
        programs = (candidate.nodes for candidate in self.iter_candidates())
        results = (convert_to_result(program, self.problem) for program in programs)
        return [result.to_document() for result in results if result.is_finite()]

    def restore_from_results(self, results: list[Any], _: int) -> None:
        """Seed the archive with the user's guesses and `results`, which also stay candidates."""
        self.restored, problem = json.dumps(results), self.problem
        guesses = map(PortableResult, problem.spec.guesses)
        seeds = [convert_to_program(guess, problem) for guess in guesses]
        seeds += self._iter_restored_programs()
        seeds = [s for s in seeds if not np.isnan(s["values"][s["parameter_index"] < 0]).any()]
        if problem.inputs.base is None:  # otherwise only dimensionless groups may be searched
            self.migrants = self.map_elites.create_migrants(seeds[: self.config.seed_count])
