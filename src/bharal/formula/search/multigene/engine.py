"""The multigene loop: select a parent, perturb it, and improve it by a local search over genes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from bharal.expression.normal_form import normalize
from bharal.expression.primitives import Op
from bharal.expression.tree import Call, Expression, call
from bharal.formula.config import pack_config
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.structure_prior import StructurePrior
from bharal.formula.search.multigene import design_matrix, genes, regression
from bharal.formula.search.multigene.design_matrix import WorkingResponse
from bharal.formula.search.multigene.genes import (
    SINGLE_GENE_SAVING,
    MultigeneIsland,
    MultigeneWorkspace,
    RegressionData,
)
from bharal.formula.search.multigene.variation import VariationContext, create_offspring
from bharal.gep import chromosome, operators
from bharal.gep.chromosome import CONSTANT, Alphabet, get_column_index
from bharal.gep.evaluator import ARITY
from bharal.inference.fit_data import ProbeLayout, RowField
from bharal.inference.program import NO_INDEX, Program, compile_normal_form
from bharal.runtime.kernels import jit
from bharal.runtime.kernels import rng as random
from bharal.runtime.kernels.jit import Record, as_reference, inline_always, jitable, set_item
from bharal.runtime.kernels.rng import RandomState, draw_bernoulli, draw_exponential, draw_integer

_MAX_FRONT_SIZE = 400  # nodes
_MIN_SCORE_CHANGE = 1e-6  # an offspring that changes the score by less duplicates a member
_REDUNDANT_OPS = {Op.ASIN, Op.ACOS, Op.ATAN}  # these approximate nothing that the others cannot


class MultigeneEngine:
    """The read-only data of a multigene search."""

    def __init__(self, problem: RegressionProblem, prior: StructurePrior) -> None:
        self.prior, self.config = prior, problem.config.search.multigene
        self._packed_config = pack_config(self.config)
        self.design_matrix = design_matrix.DesignMatrix(problem)
        self.alphabet = self._build_alphabet(problem)
        # A random effect prints as two nodes fewer than its term has.
        self._max_size = min(prior.max_size + 2 * len(problem.search_factors), _MAX_FRONT_SIZE)

    def _build_alphabet(self, problem: RegressionProblem) -> Alphabet:
        ops, data, design = list(problem.spec.ops), problem.sample, self.design_matrix
        useful_ops = [op for op in ops if op not in _REDUNDANT_OPS] or ops
        op_weights, default = dict(self.config.function_weights), self.config.other_function_weight
        functions = np.repeat(useful_ops, [op_weights.get(op, default) for op in useful_ops])
        arity = np.zeros_like(ARITY)  # 0 for a function outside the set
        arity[ops] = ARITY[ops]
        columns = design.columns[:, : design.row_count]
        target = data.fields[RowField.TARGET, data.constraint_row_count :]
        wide_count = problem.config.search.wide_input_count
        weights = design_matrix.compute_input_weights(columns, target, wide_count)
        terminals = np.repeat([chromosome.variable(i) for i in range(len(columns))], weights)
        symbols = functions.astype(np.int32), terminals.astype(np.int32)
        return Alphabet(*symbols, arity, genes.HEAD_LENGTH)

    def create_front(self) -> NDArray[np.void]:
        """Return an individual for each size, with no genes yet."""
        return genes.allocate_individuals(self._max_size + SINGLE_GENE_SAVING + 1)

    def build_data(self, response: WorkingResponse) -> RegressionData:
        """Return the regression of `response` on the design matrix, as the kernels take it."""
        design, row_count = self.design_matrix, self.design_matrix.row_count
        (target, weights, sqrt_weights), (box, wide_box) = response.vectors, design.boxes
        low, high = response.transform_bounds(design)
        return RegressionData(
            design.columns,
            *(target, weights, sqrt_weights),
            *(box, wide_box),
            design.input_statistics,
            row_count,
            self._convert_prior(),
            self.prior.forbidden_nesting,
            ProbeLayout(row_count, row_count, design.line_start, design.signs, low, high),
            self.prior.penalty_rates,
            self._packed_config,
        )

    def _convert_prior(self) -> genes.GeneCosts:
        costs, function_costs = self.prior.costs, self.prior.function_costs
        scale = 2 * self.config.prior_weight * self.prior.scale
        return genes.GeneCosts(
            scale * (function_costs[Op.ADD] + costs.term),
            scale * (costs.input + math.log(len(self.design_matrix.columns))),
            scale * (costs.constant + self.config.laplace_cost),
            scale * function_costs,
        )

    def step(
        self,
        island: MultigeneIsland,
        response: WorkingResponse,
        offspring_count: int,
        temperature: float,
        is_stale: bool,
    ) -> None:
        """Try `offspring_count` genes on `island`, rescoring it first if its score `is_stale`.

        `temperature` scales how readily a worse chromosome replaces its parent.
        """
        data = self.build_data(response)
        workspace = genes.allocate_workspace(len(data.target))
        _evolve(island, workspace, data, self.alphabet, offspring_count, temperature, is_stale)

    def build_program(self, individual: Record, response: WorkingResponse) -> Program:
        """Return `individual`, which was fitted to `response`, as a program for the target."""
        gene_sum = decode_individual(individual, self.design_matrix.definitions)
        prediction = response.build_prediction(gene_sum, self.design_matrix)
        return compile_normal_form(normalize(prediction))

    def list_pareto_optimal(self, front: NDArray[np.void]) -> list[Record]:
        """Return the nonconstant individuals of `front` that fit better than every smaller one."""
        sizes = np.flatnonzero(np.isfinite(front["score"]))
        errors = front["error"][sizes] + 10 * regression.ERROR_FLOOR
        smaller_errors = np.minimum.accumulate(np.append(np.inf, errors))[:-1]
        sizes = sizes[errors < self.config.pareto_error_ratio * smaller_errors]
        return [front[size] for size in sizes if front[size]["gene_count"]]


def decode_individual(individual: Record, definitions: Sequence[Expression]) -> Expression:
    """Return the weighted sum of the genes of `individual`, with `definitions` as its inputs."""

    def make_terminal(symbol: int, value: float) -> Expression:
        return value if symbol == CONSTANT else definitions[get_column_index(symbol)]

    def make_call(op: int, operands: list[Expression]) -> Expression:
        return Call(Op(op), tuple(operands))

    total: Expression = float(individual["intercept"])
    coefficients = individual["coefficients"][: individual["gene_count"]].tolist()
    for gene, coefficient in zip(individual["genes"], coefficients, strict=False):
        term = chromosome.decode(gene, ARITY, make_terminal, make_call)
        total = call(Op.ADD, total, call(Op.MUL, coefficient, term))
    return total


@jit.kernel
def _evolve(
    island: MultigeneIsland,
    workspace_value: MultigeneWorkspace,
    data_value: RegressionData,
    alphabet: Alphabet,
    offspring_count: int,
    temperature: float,
    is_stale: bool,
) -> None:
    population, front, rng = island
    workspace, data = as_reference(workspace_value), as_reference(data_value)
    model, config, row_count = workspace.model, data.config, data.row_count
    context = as_reference(VariationContext(workspace.tree, data.box, alphabet, rng, config))
    max_size = len(front) - 1 - SINGLE_GENE_SAVING
    # Edits write only a gene's coding region. Terminals fill the rest, for mutation to expose.
    tail_alphabet = Alphabet(alphabet.functions, alphabet.terminals, alphabet.arity, 0)
    chromosome.resample_chromosome(model.genes[:], as_reference(tail_alphabet), rng)
    model.max_size, model.penalty_fraction = max_size, 1.0
    for index in range(len(front) + len(population) if is_stale else 0):
        individual = front[index] if index < len(front) else population[index - len(front)]
        if individual.score < math.inf:
            regression.load_individual(workspace, data, individual)
            regression.store_individual(model, individual)
    small_probability = config.small_search_probability + config.small_search_rows / row_count
    for start in range(0, offspring_count, config.local_search_steps):
        parent = _draw_individual(population, rng)
        model.max_size, model.penalty_fraction = max_size, 1.0
        is_small = draw_bernoulli(rng, min(small_probability, config.max_small_search_probability))
        if is_small:
            parent = _select_small_parent(model, data, front, rng)
        _perturb_individual(workspace, context, parent, _draw_individual(population, rng))
        regression.load_individual(workspace, data, workspace.buffers[0])

        for _ in range(min(config.local_search_steps, offspring_count - start)):
            if _try_offspring(workspace, data, context, _draw_individual(population, rng)):
                regression.prune_terms(workspace, data, False)
                _update_front(model, front)
        regression.prune_terms(workspace, data, True)
        regression.tune_constants(workspace, data)
        _update_front(model, front)

        if not is_small:
            tolerance = config.annealing_tolerance + config.annealing_chi_squared / row_count
            if model.score < parent.score + temperature * tolerance * draw_exponential(rng):
                regression.store_individual(model, parent)
            if draw_bernoulli(rng, config.replace_worst_probability):
                _replace_worst(population, rng)


@inline_always
def _select_small_parent(
    model: Record, data: RegressionData, front: NDArray[np.void], rng: RandomState
) -> Record:
    """Lower `model.max_size` at random, and return the best individual of about that size.

    On a small table, the first term of a formula cannot pay its penalties alone. So most of them
    are waived during this search, though the front still counts them all.
    """
    config, row_count = data.config, data.row_count
    max_size = min(model.max_size, config.small_size_per_row * row_count + config.small_size_base)
    model.max_size = 1 + int(max_size * random.draw_uniform(rng) ** config.small_size_skew)
    model.penalty_fraction = min(1.0, row_count / config.full_penalty_row_count)
    best = max(0, model.max_size - config.small_parent_size_range)
    for size in range(best, min(model.max_size + SINGLE_GENE_SAVING, len(front))):
        if front[size].score < front[best].score:
            best = size
    return front[best]


@inline_always
def _try_offspring(
    workspace: MultigeneWorkspace, data: RegressionData, context: VariationContext, mate: Record
) -> bool:
    """Create one gene, and insert it if the score then improves or rises only slightly."""
    model, rng, config = workspace.model, context.rng, data.config
    slot = model.slots[model.gene_count]
    is_valid, parent = create_offspring(context, model, mate)
    should_tune = draw_bernoulli(rng, config.tuning_probability)
    old_score = regression.compute_training_score(model, data)
    tolerance = config.offspring_chi_squared / data.row_count * draw_exponential(rng)
    for step in range(config.tuning_steps + 1):
        if not (is_valid and regression.evaluate_term(workspace, data, slot)):
            return False
        regression.project_term(workspace, slot)
        position, score = regression.find_best_position(model, data, slot)
        is_accepted = score < old_score + tolerance
        if not model.constant_counts[slot] or step == config.tuning_steps:
            break
        if (is_accepted and step > 0) or not (is_accepted or should_tune):
            break
        dropped = position if position < model.gene_count else NO_INDEX
        can_replace_parent = step == 0 and not is_accepted and parent >= 0
        if can_replace_parent and draw_bernoulli(rng, config.replace_parent_probability):
            dropped = parent
        positions, damping = (model.gene_count, model.gene_count + 1), config.offspring_damping
        error = regression.step_gauss_newton(workspace, data, positions, dropped, damping)
        if not regression.compute_score(model, data, error, dropped, slot) < old_score + tolerance:
            return False
    is_accepted &= abs(score - old_score) > _MIN_SCORE_CHANGE
    return is_accepted and regression.insert_offspring(workspace, data, position, tolerance)


@jitable
def _perturb_individual(
    workspace: MultigeneWorkspace, context: VariationContext, parent: Record, mate: Record
) -> None:
    """Copy `parent` to the first buffer, perhaps swapping in a gene of `mate` or deleting some."""
    set_item(workspace.buffers, 0, parent)
    set_item(workspace.buffers, 1, mate)
    child, other, rng = workspace.buffers[0], workspace.buffers[1], context.rng
    common_count = min(child.gene_count, other.gene_count)
    operators.gene_transposition(child.genes[: child.gene_count], rng)
    if common_count and draw_bernoulli(rng, context.config.recombination_probability):
        operators.gene_recombination(child.genes[:common_count], other.genes[:common_count], rng)
    while child.gene_count and draw_bernoulli(rng, context.config.deletion_probability):
        deleted = draw_integer(rng, child.gene_count)
        child.gene_count -= 1
        jit.copy_into(child.genes[child.gene_count], child.genes[deleted])


@jitable
def _update_front(model: Record, front: NDArray[np.void]) -> None:
    is_too_large = regression.count_excess_nodes(model, model.size, model.gene_count) > 0
    if not is_too_large and model.score + model.waived_penalty < front[model.size].score:
        regression.store_individual(model, front[model.size])


@jitable
def _replace_worst(population: NDArray[np.void], rng: RandomState) -> None:
    """Replace the worst individual by the winner of a binary tournament."""
    worst = 0
    for index in range(len(population)):
        if population[index].score > population[worst].score:
            worst = index
    first, second = _draw_individual(population, rng), _draw_individual(population, rng)
    set_item(population, worst, first if first.score < second.score else second)


@inline_always
def _draw_individual(population: NDArray[np.void], rng: RandomState) -> Record:
    return population[draw_integer(rng, len(population))]
