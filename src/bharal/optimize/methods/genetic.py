"""The generational genetic algorithm, with operators of the user's choice."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from bharal.data.table import Floats
from bharal.errors import InputError, make_unknown_name_error, require_count, require_fraction
from bharal.ga import bits, pareto, permutations, reals
from bharal.ga.genes import Genes
from bharal.optimize.context import MAX_BATCH_SIZE, Context
from bharal.optimize.genome import Genome, GenomeVariable
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch, make_proposal
from bharal.optimize.scores import MAX_UNCOMPRESSED_KEY, stack_sort_keys
from bharal.optimize.spaces import Bits, Box, Choice, Permutation, Real, Space, Subset
from bharal.runtime.kernels import selection as selections

Operator = Callable[..., Any]
OperatorOption = Operator | str | Mapping[Any, Operator | str] | None

SELECTIONS: dict[str, Operator] = {
    "tournament": selections.tournament,
    "roulette": selections.roulette,
    "rank": selections.rank,
    "stochastic_universal": selections.stochastic_universal,
}
_MASK_CROSSOVERS: dict[str, Operator] = {
    "uniform": bits.uniform_crossover,
    "single_point": bits.single_point_crossover,
    "two_point": bits.two_point_crossover,
}
# The operators for each family of spaces, with the default first.
CROSSOVERS: dict[str, dict[str, Operator]] = {
    "bits": _MASK_CROSSOVERS,
    "choices": _MASK_CROSSOVERS,
    "numbers": {
        "simulated_binary": reals.simulated_binary_crossover,
        "blend": reals.blend_crossover,
        **_MASK_CROSSOVERS,
    },
    "permutations": {
        "order": permutations.order_crossover,
        "partially_mapped": permutations.partially_mapped_crossover,
        "edge": permutations.edge_crossover,
    },
}
MUTATIONS: dict[str, dict[str, Operator]] = {
    "bits": {"reset": bits.reset_mutation, "point": bits.point_mutation},
    "choices": {"reset": bits.reset_mutation},
    "numbers": {"polynomial": reals.polynomial_mutation, "gaussian": reals.gaussian_mutation},
    "permutations": {
        "inversion": permutations.inversion_mutation,
        "swap": permutations.swap_mutation,
        "insertion": permutations.insertion_mutation,
    },
}
_DISCRETE_FAMILIES = {
    Bits: "bits",
    Choice: "choices",
    Subset: "choices",
    Permutation: "permutations",
}


@dataclass(frozen=True)
class GeneticAlgorithm:
    """Select parents, cross them, mutate the children, and evaluate every one.

    Each operator is a name, or a function over a population array with one individual a row:

        selection(fitness, count, rng) -> indices
        crossover(first, second, rng, space) -> (children, children)
        mutation(population, rng, space) -> population

    For a dict of spaces, `crossover` and `mutation` may be dicts by variable. The best `elitism`
    individuals survive. With several objectives parents and children compete, as in NSGA-II, or
    from four objectives by reference directions.
    """

    population: int = 100
    selection: Operator | str = "tournament"
    crossover: OperatorOption = None
    mutation: OperatorOption = None
    elitism: int = 1
    crossover_rate: float = 0.9

    def __post_init__(self) -> None:
        require_count("population", self.population, minimum=2, maximum=MAX_BATCH_SIZE)
        require_count("elitism", self.elitism, minimum=0)
        require_fraction("crossover_rate", self.crossover_rate)
        if self.elitism >= self.population:
            raise InputError(f"Expected elitism under {self.population}, but got {self.elitism}.")


_DEFAULT_ALGORITHM = GeneticAlgorithm()


class GeneticSearch(Method):
    """A run of a `GeneticAlgorithm`. It starts from the trials so far, and random candidates."""

    # The user's settings determine these, so a checkpoint omits them.
    _select: Operator | None = None
    _operators: list[_VariableOperators]

    def __init__(self, context: Context, population: int, budget: float = math.inf) -> None:
        super().__init__(context, population, budget)
        self.population = population
        self.elitism = (context.algorithm or _DEFAULT_ALGORITHM).elitism
        if context.noise.is_present and not context.algorithm:
            self.elitism = 0  # an elite would be an outlier of the noise, and never be replaced
        self.genes, self.sort_keys = context.genome.encode([]), np.empty((0, 1))
        if context.trials.row_count:
            self.genes, self.sort_keys, _ = context.get_region_trials()
        self.generation_size = max(population - len(self.genes), context.batch_size)
        self.parents, self.fitness = self.genes[:0], np.empty(0)

    def propose(self, context: Context, size: int) -> Proposal:
        rng, genome = context.rng, context.genome
        algorithm = context.algorithm or _DEFAULT_ALGORITHM
        if not self._select:
            self._select = _get_operator("selection", algorithm.selection, SELECTIONS)
            self._operators = [_VariableOperators(v, algorithm, genome) for v in genome.variables]
            # An operator's default rate is one gene per variable, which is too many for a dict.
            for operators in () if context.algorithm else self._operators:
                if operators.family != "permutations" and not operators.binary_coded:
                    operators.mutation = partial(operators.mutation, rate=1 / max(genome.width, 2))
        if not len(self.parents):
            return make_proposal(genome.sample(size, rng))
        children = self.parents.take(self._select(self.fitness, size, rng), axis=0)
        if len(children) != size:
            raise InputError(f"Expected {size} indices from selection, but got {len(children)}.")
        pair_count = rng.binomial(size // 2, algorithm.crossover_rate)
        for operators in self._operators:
            children = operators.apply(children, pair_count, rng)
        return make_proposal(children)

    def update(self, context: Context, scored: ScoredBatch) -> None:
        genes = np.concatenate([self.genes, scored.genes])
        keys = stack_sort_keys([self.sort_keys, scored.sort_keys])
        if keys.shape[1] > 1:
            has_many = keys.shape[1] >= pareto.MANY_OBJECTIVE_THRESHOLD
            select = pareto.select_by_directions if has_many else pareto.select_by_crowding
            survivors, self.fitness = select(keys, self.population)
            self.parents = self.genes = genes[survivors]
            self.sort_keys, self.generation_size = keys[survivors], self.population
        else:
            self.parents, self.fitness = genes, _compute_fitness(keys[:, 0])
            elite_count = min(self.elitism, len(genes) - 1)
            elite = keys[:, 0].argpartition(elite_count)[:elite_count]
            self.genes, self.sort_keys = genes.take(elite, axis=0), keys.take(elite, axis=0)
            self.generation_size = self.population - elite_count
        if context.noise.is_present:
            context.noise.finalists = self.parents[np.argsort(-self.fitness, kind="stable")]
            self.is_done = context.is_on_target(np.median(keys[:, 0]))


def _compute_fitness(keys: Floats) -> Floats:
    """Return `-keys`, with infeasible and unknown candidates ranked just below the rest."""
    if keys.max() <= MAX_UNCOMPRESSED_KEY:
        return -keys
    fitness, is_invalid = -keys, keys > MAX_UNCOMPRESSED_KEY
    ranks, valid = np.unique(keys[is_invalid], return_inverse=True)[1] + 1, fitness[~is_invalid]
    floor, extent = (valid.min(), np.ptp(valid)) if len(valid) else (0.0, 1.0)
    fitness[is_invalid] = floor - (extent or abs(floor) or 1.0) * ranks / ranks.max()
    return fitness


def _get_operator(role: str, operator: Operator | str, by_name: dict[str, Operator]) -> Operator:
    if callable(operator):
        return operator
    if operator not in by_name:
        raise make_unknown_name_error(role, operator, by_name)
    return by_name[operator]


class _VariableOperators:
    """The crossover and mutation of one variable, and the encoding in which they see its genes."""

    def __init__(
        self, variable: GenomeVariable, algorithm: GeneticAlgorithm, genome: Genome
    ) -> None:
        name, space, self.span = variable
        self.is_whole_row, self.is_continuous = len(genome.variables) == 1, space.continuous
        self.space: Space = space  # as the operators see it
        self.family = _DISCRETE_FAMILIES.get(type(space), "numbers")
        self.dtype: type = np.float64
        self.log_scale: Real | None = None
        is_arrangement = isinstance(space, Permutation) and space.limits[1] < space.width - 1
        self.repeated_genes = space.sorted_genes if is_arrangement else None  # type: ignore[attr-defined]
        self.binary_coded = space if isinstance(space, Real) and space.bits else None
        if self.binary_coded:
            self.space, self.family = Bits((self.binary_coded.bits or 0) * space.width), "bits"
        elif self.family != "numbers":
            self.space = Permutation(space.width) if is_arrangement else space
            self.dtype = np.uint8 if self.is_whole_row and self.family == "bits" else np.int32
        elif genome.is_wide(self.span):
            self.space = Box(genome.layout[["low", "high"]][self.span].tolist())
        elif getattr(space, "log", False):
            self.space, self.log_scale = Real(0, 1, space.width), Real(*space.limits, log=True)
        elif not space.continuous:
            self.space = Real(*space.limits, space.width)
        self.is_builtin = True  # if so, the operators' results need no validation
        self.crossover = self._resolve("crossover", algorithm.crossover, CROSSOVERS, name)
        self.mutation = self._resolve("mutation", algorithm.mutation, MUTATIONS, name)

    def _resolve(self, role: str, option: Any, by_family: Any, name: Any) -> Operator:
        by_name = by_family[self.family]
        choice = option.get(name) if isinstance(option, Mapping) else option
        operator = _get_operator(
            f"{role} for {self.family}", choice or next(iter(by_name)), by_name
        )
        self.is_builtin &= operator in by_name.values()
        return operator

    def apply(self, population: Genes, pair_count: int, rng: np.random.Generator) -> Genes:
        """Cross the first `pair_count` pairs and mutate all rows. `population` is overwritten."""
        genes = self._encode(population[:, self.span])
        if pair_count:
            first, second = genes[:pair_count], genes[pair_count : 2 * pair_count]
            children = self.crossover(first, second, rng, self.space)
            if not self.is_builtin:
                children = self._validate("crossover", children, (2, *first.shape))
            first[:], second[:] = children
        mutants = self.mutation(genes, rng, self.space)
        if not self.is_builtin:
            mutants = self._validate("mutation", mutants, genes.shape)
        mutants = self._decode(mutants, rng)
        if self.is_whole_row and self.is_builtin and mutants.dtype == population.dtype:
            return mutants
        population[:, self.span] = mutants
        return population

    def _encode(self, genes: Genes) -> Genes:
        if space := self.binary_coded:
            return bits.to_bits(genes, space.bits or 0, space.gray).reshape(len(genes), -1)
        if self.repeated_genes is not None:  # operators see each copy as another element
            genes = genes.argsort(axis=1, kind="stable").argsort(axis=1)
        genes = self.log_scale.share(genes) if self.log_scale else genes
        return np.ascontiguousarray(genes, self.dtype)

    def _decode(self, genes: Genes, rng: np.random.Generator) -> Genes:
        if space := self.binary_coded:
            return bits.to_integers(genes.reshape(len(genes), space.width, -1), space.gray)
        if self.repeated_genes is not None:
            return self.repeated_genes[genes.astype(np.intp)]
        genes = self.log_scale.at(genes) if self.log_scale else genes
        if self.family != "numbers" or self.is_continuous:
            return genes
        # Stochastic rounding lets a small step sometimes change an integer.
        return np.floor(genes) + (rng.random(genes.shape) < genes % 1)

    def _validate(self, role: str, result: Any, shape: tuple[int, ...]) -> Genes:
        """Return the `result` of a user's operator. Numbers are clipped; others must be valid."""
        if (genes := np.array(result)).shape != shape:
            raise InputError(f"Expected the shape {shape} from {role}, but got {genes.shape}.")
        genes = np.clip(genes, *self.space.limits) if self.family == "numbers" else genes
        rows = genes.reshape(-1, shape[-1])
        # A subset's repeated indices are replaced later, so only their range is checked.
        check_membership = (
            partial(Space.check_membership, self.space)
            if self.family == "choices"
            else self.space.check_membership
        )
        if not (is_valid := check_membership(rows)).all():
            actual = rows[is_valid.argmin()]
            raise InputError(f"Expected {self.space} from {role}, but got {actual}.")
        return genes
