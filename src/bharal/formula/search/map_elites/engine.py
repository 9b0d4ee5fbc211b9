"""The Python side of MAP-Elites: per-thread buffers, steps on an archive, and restart islands."""

import copy
import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bharal.expression import tree as trees
from bharal.expression.primitives import PRIMITIVES, Op
from bharal.formula.config import pack_config
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.description_length import SCORE
from bharal.formula.scoring.structure_prior import StructurePrior, build_search_snap_candidates
from bharal.formula.search.archive import CELL_COUNT, ENTRY, UNTEMPERED, Archive, allocate_archive
from bharal.formula.search.map_elites import generators
from bharal.formula.search.map_elites.builder import allocate_builder
from bharal.formula.search.map_elites.evolution import EvolutionContext, evolve
from bharal.formula.search.multigene.design_matrix import compute_input_weights
from bharal.inference.fit_data import FitData, RowField
from bharal.inference.program import NO_INDEX, NODE, NodeOrigin, Program, build_program
from bharal.inference.workspace import BLOCK_SIZE, allocate_fit_workspace
from bharal.runtime.kernels.rng import RandomState, spawn_states

_MAX_NODE_COUNT = 48  # in a program, not counting a template or user-defined functions
_MAX_PARAMETER_COUNT = 64
_MAX_LEVEL_COUNT = 256  # of the random effects in one fit, not counting a template's
_STRUCTURAL_OPS = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.SQUARE, Op.CUBE, Op.SQRT, Op.POW}


class MapElitesEngine:
    """The read-only data of a MAP-Elites search, and a workspace for each thread.

    If `is_thorough`, it screens on more rows, which is slower but shows weaker effects under noise.
    """

    def __init__(
        self, problem: RegressionProblem, prior: StructurePrior, is_thorough: bool = False
    ) -> None:
        config = problem.config.search.map_elites
        if is_thorough:
            count = config.thorough_row_count
            config = config._replace(screening_row_count=count, tempered_row_count=float(count))
        self.config = config
        self.prior, self.primitives = prior, _build_primitive_set(problem)
        self.max_node_count = _MAX_NODE_COUNT + len(self.primitives.bodies)
        self.scoring_data = problem.sample_clusters(config.scoring_row_count)
        row_count = config.screening_row_count
        if len(problem.order) <= BLOCK_SIZE:
            row_count = BLOCK_SIZE
        elif len(problem.inputs.level_counts):
            row_count = max(row_count, config.grouped_screening_row_count)
        self.screening_data = problem.sample_clusters(row_count)
        self._contexts: dict[int, EvolutionContext] = {}  # by thread

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_contexts": {}}

    def create_archive(self, cell_count: int = 2 * CELL_COUNT) -> Archive:
        """Return an empty archive, or with `cell_count` a list of that many empty cells."""
        return allocate_archive(self.max_node_count, cell_count)

    def create_migrants(self, programs: Iterable[Program]) -> Archive:
        """Return `programs` as a list of unscored cells, omitting any that are too long."""
        programs = [program for program in programs if len(program) <= self.max_node_count]
        migrants = self.create_archive(len(programs))
        for entry, nodes, program in zip(*migrants, programs, strict=True):
            entry["node_count"], nodes[: len(program)] = len(program), program
        return migrants

    def step(
        self,
        archive: Archive,
        rng: RandomState,
        work: float,
        migrants: Archive | None = None,
        data: FitData | None = None,
    ) -> Archive:
        """Evolve `archive` in place for `work`, on `data` alone if given. Return the new elites."""
        context = self.get_context()._replace(archive=archive)
        if data is not None:
            context = context._replace(screening_data=data, scoring_data=data)
        archive.entries["is_new"] = False
        context.mutation.rng[:] = rng
        evolve(context, float(work), migrants or self.create_archive(0))
        rng[:] = context.mutation.rng
        return Archive(*(array[archive.entries["is_new"] > 0] for array in archive))

    def score_migrants(self, migrants: Archive, archive: Archive, rng: RandomState) -> Archive:
        """Fit and score `migrants`, and return those that would improve `archive`."""
        if not len(migrants.entries):
            return migrants
        return self.step(self.copy_archive(archive), rng, 0.0, migrants)

    def copy_archive(self, archive: Archive) -> Archive:
        """Copy `archive` into the calling thread's buffer, and return that buffer."""
        buffer = self.get_context().archive
        for target, source in zip(buffer, archive, strict=True):
            target.view(np.uint8)[:] = source.view(np.uint8)
        return buffer

    def get_context(self) -> EvolutionContext:
        """Return the calling thread's context, allocating it on first use."""
        if (thread := threading.get_ident()) not in self._contexts:
            self._contexts[thread] = self._allocate_context()
        return self._contexts[thread]

    def _allocate_context(self) -> EvolutionContext:
        builder, config = allocate_builder(self.max_node_count), pack_config(self.config)
        data, factors = self.scoring_data, self.primitives.bodies["factor_index"]
        level_count = _MAX_LEVEL_COUNT + int(data.level_counts[factors[factors != NO_INDEX]].sum())
        workspace = allocate_fit_workspace(  # the score test puts the whole builder on the tape
            len(builder.nodes), _MAX_PARAMETER_COUNT, level_count, data.fields.shape[1]
        )
        state, rng = np.zeros(1, generators.MUTATION_STATE)[0], np.zeros(1, np.uint64)
        arrays = self.screening_data.columns, self.screening_data.inputs, workspace.tape.values
        mutation = generators.MutationContext(builder, self.primitives, state, *arrays, rng, config)
        return EvolutionContext(
            archive=self.create_archive(),
            mutation=mutation,
            screening_data=self.screening_data,
            scoring_data=data,
            workspace=workspace,
            prior=self.prior,
            snap_candidates=build_search_snap_candidates(self.prior),
            offspring=np.zeros(self.max_node_count, NODE),
            entry=np.zeros(1, ENTRY)[0],
            score=np.zeros(1, SCORE)[0],
            config=config,
        )


@dataclass
class RestartIsland:
    """A search from scratch on the screening data alone, which restarts when it stagnates.

    The shared archive fills with variants of its best program, whose structure and variance model
    may both be wrong. So runs cycle through that variance model, proportional noise and constant
    noise.
    """

    archive: Archive
    run_index: int
    variance_model: int = 0
    work: float = 0.0  # spent in this run
    best_length: float = math.inf
    last_improvement_work: float = 0.0

    def step(
        self, engine: MapElitesEngine, shared: Archive, rng: RandomState, work: float
    ) -> Archive:
        """Evolve for `work`, and return the best new elites, to be rescored for `shared`."""
        config, data = engine.config, engine.screening_data
        max_work = config.restart_work * (1 + self.run_index / config.restart_doubling_count)
        if self.work > config.restart_work_ratio * self.last_improvement_work + max_work:
            self.archive.clear()
            self.run_index, self.best_length = self.run_index + 1, math.inf
            self.work = self.last_improvement_work = 0.0
        if not self.work:
            cycle = shared.get_best_entry()["variance_model"], len(data.variance_models) - 1, 0
            self.variance_model = int(cycle[self.run_index % len(cycle)])
        data = data.with_variance_model(self.variance_model)
        new_elites = engine.step(self.archive, rng, work, data=data)
        self.work += work
        best_length = float(self.archive.entries["description_lengths"][:, UNTEMPERED].min())
        if best_length < self.best_length - config.restart_min_improvement:
            self.best_length, self.last_improvement_work = best_length, self.work

        lengths = new_elites.entries["description_lengths"][:, UNTEMPERED]
        lengths, indices = np.unique(lengths, return_index=True)
        indices = indices[lengths < best_length + config.emigrant_margin][: config.emigrant_count]
        emigrants = Archive(new_elites.entries[indices], new_elites.programs[indices])
        emigrants.entries["variance_model"] = self.variance_model
        return emigrants


def search_initial_values(
    expression: trees.Expression, problem: RegressionProblem, prior: StructurePrior
) -> Program:
    """Return `expression` as a program, with the parameter values that a short search finds."""
    subproblem = copy.copy(problem)
    subproblem.template, subproblem.search_columns, subproblem.search_factors = expression, [], []
    engine, [rng] = MapElitesEngine(subproblem, prior), spawn_states(0, 1)
    elites = engine.step(engine.create_archive(), rng, engine.config.initial_value_work)
    if not len(elites.entries):
        return problem.build_program(expression)
    return elites.get_program(int(elites.entries["description_lengths"][:, UNTEMPERED].argmin()))


def _build_primitive_set(problem: RegressionProblem) -> generators.PrimitiveSet:
    """Return the primitives of `problem`. A function is drawn more often the lower its cost."""
    spec, data, config = problem.spec, problem.sample, problem.config.search.map_elites
    inputs = np.array(problem.search_columns, np.int64)
    columns, target = data.columns[inputs, : data.fields.shape[1]], data.fields[RowField.TARGET]
    input_weights = compute_input_weights(columns, target, problem.config.search.wide_input_count)
    ops, functions, bodies = sorted({*spec.ops} - _STRUCTURAL_OPS), list[int](), []
    for op in ops:
        frequency = math.exp(-PRIMITIVES[op].cost / config.function_cost_scale)
        functions += [op] * math.ceil(config.max_function_weight * frequency)
    user_ops = range(generators.FIRST_USER_OP, generators.FIRST_USER_OP + len(spec.user_functions))
    node_cost = problem.config.scoring.structure.node
    for function in spec.user_functions:
        expression = trees.replace_variables(function.body, lambda i: trees.Variable(~i))
        body = build_program(expression, origin=NodeOrigin.FUNCTION_BODY)
        body[-1]["origin"] = NodeOrigin.FUNCTION_ROOT
        body[-1]["structure_cost"] = node_cost + node_cost * spec.get_extra_cost(function.name)
        bodies.append(body)
    if problem.template is not None:
        bodies.append(problem.build_program(problem.template))
    return generators.PrimitiveSet(
        inputs=np.repeat(inputs, input_weights),
        grouping_factors=np.array(problem.search_factors, np.int64),
        functions=np.array(functions + [*user_ops] * config.max_function_weight, np.int64),
        function_mask=sum(1 << op for op in ops),
        sum_exponents=np.array([*filter(spec.can_express_power, config.sum_exponents)]),
        dimensionless_groups=problem.inputs.groups,
        dimensions=_label_dimensions(problem),
        bodies=np.concatenate([np.zeros(0, NODE), *bodies]),
        body_offsets=np.cumsum([0, *map(len, bodies)]),
        has_template=problem.template is not None,
        numeric_feature_count=max(problem.numeric_feature_count, 1),
        is_proportion=problem.is_proportion,
        is_target_signed=bool(problem.observed.values.min() < 0 < problem.observed.values.max()),
    )


def _label_dimensions(problem: RegressionProblem) -> NDArray[np.int64]:
    """Return `PrimitiveSet.dimensions`: empty unless the raw columns are searched, with units."""
    inputs, units = problem.inputs, problem.spec.units
    if units is None or inputs.base is not None:
        return np.zeros(0, np.int64)
    definitions = map(inputs.get_definition, range(len(inputs.statistics)))
    raw_columns = [trees.list_variables(definition)[0] for definition in definitions]
    exponents = [0 * units.target, *units.inputs[inputs.positions][raw_columns]]
    labels = np.unique(exponents, axis=0, return_inverse=True)[1].ravel()
    return (labels[1:] - labels[0]).astype(np.int64)
