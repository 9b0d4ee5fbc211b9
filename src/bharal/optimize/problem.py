"""The arguments of an optimization, validated in each form that they may take, such as SciPy's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from bharal.errors import InputError, make_unknown_name_error, require_count, require_positive
from bharal.ga.genes import Genes
from bharal.optimize.cache import EvaluationCache
from bharal.optimize.config import DEFAULT_CONFIG
from bharal.optimize.context import MAX_BATCH_SIZE, Context, NoiseState
from bharal.optimize.genome import Genome
from bharal.optimize.methods.genetic import GeneticAlgorithm
from bharal.optimize.methods.noise import NOISE_CHECK_COUNT
from bharal.optimize.scores import ScoreParser, Scores, parse_numbers
from bharal.optimize.study import Study
from bharal.optimize.tolerances import NOMINAL_TOLERANCE, Tolerances
from bharal.optimize.trials import Trials
from bharal.runtime.budget import Budget

_SCIPY_TYPES = ("ineq", "eq")


class ConstraintGroup:
    """Several functions as one, which returns their values in order."""

    def __init__(self, parts: list[_Part], vectorized: bool) -> None:
        self.parts, self.vectorized = parts, vectorized
        self.counts: list[int] = []  # of each function's values, in the latest call

    def __call__(self, x: Any) -> Any:
        tables = []
        for part in self.parts:
            values = parse_numbers(part.function(_copy_candidate(x)), "constraint")
            if self.vectorized and not values.ndim:
                raise InputError(f"Expected a constraint for each candidate, but got {values}.")
            tables.append(values.reshape((len(values), -1) if self.vectorized else -1))
        self.counts = [table.shape[-1] for table in tables]
        return np.concatenate(tables, axis=-1)

    @property
    def is_named(self) -> bool:
        """Whether the functions came in a dict."""
        return any(part.name is not None for part in self.parts)

    def split_by_name(self, values: Any) -> dict[Any, Any]:
        """Return the columns of `values` by name. Those with no name are under None."""
        names = [*(part.name for part in self.parts), None]
        tables: dict[Any, Any] = {}
        for name, table in zip(names, np.split(values, np.cumsum(self.counts), -1), strict=True):
            if table.shape[-1]:
                tables[name] = np.concatenate([tables.get(name, table[..., :0]), table], axis=-1)
        return tables


class _Part(NamedTuple):
    name: Any  # None if it has none
    function: Callable[[Any], Any]
    is_equality: bool


def parse_constraints(constraints: Any, equalities: Any, vectorized: bool) -> list[Any]:
    """Return one function of the inequalities and one of the equalities, or None for either.

    Each argument is None, a function, one of SciPy's constraints, or a list or dict of these.
    """
    if all(option is None or callable(option) for option in (constraints, equalities)):
        return [constraints, equalities]
    parts: list[_Part] = []
    for role, option in (("constraints", constraints), ("equalities", equalities)):
        if isinstance(option, Mapping) and not _is_scipy_dict(option):
            items = [*option.items()]
        else:
            is_list = isinstance(option, list | tuple)
            items = [
                (None, item) for item in (option if is_list else [option] * (option is not None))
            ]
        parts += [part for name, item in items for part in _parse_item(role, name, item)]
    groups = ([part for part in parts if part.is_equality == kind] for kind in (False, True))
    return [ConstraintGroup(group, vectorized) if group else None for group in groups]


def _is_scipy_dict(option: Any) -> bool:
    return isinstance(option, Mapping) and isinstance(option.get("type"), str)


def _parse_item(role: str, name: Any, item: Any) -> list[_Part]:
    low: Any
    high: Any
    if callable(item):
        return [_Part(name, item, role == "equalities")]
    if _is_scipy_dict(item) and callable(item.get("fun")):
        if (kind := item["type"].lower()) not in _SCIPY_TYPES:
            raise make_unknown_name_error("constraint type", item["type"], _SCIPY_TYPES)
        function = partial(call_with_args, item["fun"], tuple(item.get("args", ())))
        low, high = 0.0, 0.0 if kind == "eq" else np.inf
    elif hasattr(item, "lb") and hasattr(item, "ub"):
        function = getattr(item, "fun", None) or partial(_multiply, getattr(item, "A", None))
        low, high = item.lb, item.ub
    else:
        raise InputError(
            f"Expected a function as {role}, or a list or dict of functions or of SciPy's "
            f"constraints, but got {item!r}."
        )
    low, high = np.broadcast_arrays(np.asarray(low, float), np.asarray(high, float))
    if not (low <= high).all():
        raise InputError(f"Expected lb <= ub in {role}, but got lb={low} and ub={high}.")
    has_range = (low < high) & (np.isfinite(low) | np.isfinite(high))
    kinds = [kind for kind, mask in ((False, has_range), (True, low == high)) if mask.any()]
    return [_Part(name, partial(_compare, function, low, high, kind), kind) for kind in kinds]


def call_with_args(function: Callable[..., Any], args: tuple[Any, ...], x: Any) -> Any:
    """Return `function(x, *args)`."""
    return function(x, *args)


def _multiply(matrix: Any, x: Any) -> Any:
    """Return `matrix` times a candidate, or times each row of `x`. None is the identity."""
    if isinstance(x, dict) or (matrix is not None and np.shape(x)[-1:] != matrix.shape[1:]):
        raise InputError(f"A linear constraint needs a flat array that fits it, but got {x!r}.")
    return x if matrix is None else (matrix @ np.asarray(x, float).T).T


def _compare(function: Any, low: Any, high: Any, is_equality: bool, x: Any) -> Any:
    """Return the misses of the equalities, or the excesses over the other finite bounds."""
    values = np.atleast_1d(parse_numbers(function(x), "constraint"))
    if low.size == 1:
        low, high = low.item(), high.item()
        excesses = [low - values] * (low > -np.inf) + [values - high] * (low < high < np.inf)
        return -excesses[0] if is_equality else np.stack(excesses, axis=-1)
    if values.shape[-1:] != low.shape:
        raise InputError(f"Expected {low.size} constraints for lb and ub, but got {values.shape}.")
    if is_equality:
        return values[..., low == high] - low[low == high]
    has_low, has_high = (low < high) & (low > -np.inf), (low < high) & (high < np.inf)
    excesses = [low[has_low] - values[..., has_low], values[..., has_high] - high[has_high]]
    return np.concatenate(excesses, axis=-1)


def _copy_candidate(x: Any) -> Any:
    """Return a copy of the arrays in `x`, since each function may change its argument."""
    if isinstance(x, dict):
        return {name: _copy_candidate(value) for name, value in x.items()}
    return x.copy() if isinstance(x, np.ndarray) else x


@dataclass(frozen=True)
class OptimizationProblem:
    """The arguments that `minimize` and `Optimizer` have in common."""

    genome: Genome
    maximize: bool
    constraints: Any  # in any form that `parse_constraints` takes; then a function, or None
    equalities: Any
    tolerance: float | None
    noisy: bool | None
    residuals: bool
    vectorized: bool
    algorithm: GeneticAlgorithm | None
    batch_size: int
    target: float | None
    start: Any
    start_scores: Any

    def __post_init__(self) -> None:
        functions = parse_constraints(self.constraints, self.equalities, self.vectorized)
        vars(self).update(constraints=functions[0], equalities=functions[1])
        require_count("batch_size", self.batch_size, maximum=MAX_BATCH_SIZE)
        if self.tolerance is not None:
            require_positive("tolerance", self.tolerance)
        if self.noisy not in (None, True, False):
            raise InputError(f"Expected True, False or None as noisy, but got {self.noisy!r}.")
        if not isinstance(self.algorithm, GeneticAlgorithm | None):
            raise InputError(f"Expected a GeneticAlgorithm or None, but got {self.algorithm!r}.")
        is_number = isinstance(self.target, Real) and not math.isnan(self.target)
        if self.target is not None and not is_number:
            raise InputError(f"Expected a number as the target, but got {self.target!r}.")
        if isinstance(self.start, Real):
            raise InputError(f"Expected a list of candidates as start, such as [{self.start}].")
        if self.residuals and self.maximize:
            raise InputError("A sum of squared residuals can only be minimised. Use minimize.")

    @property
    def parser(self) -> ScoreParser:
        """The parser of what the user's functions return."""
        return ScoreParser(bool(self.residuals), float(self.tolerance or 0))

    def list_digest_inputs(self) -> list[Any]:
        """Return what identifies a checkpoint. Options newer than its format count only if set."""
        spaces = [(name, space) for name, space, _ in self.genome.variables]
        original = self.maximize, spaces, self.vectorized, self.algorithm, self.batch_size
        newer = {
            "tolerance": self.tolerance != NOMINAL_TOLERANCE and self.tolerance,
            "noisy": bool(self.noisy),
            "residuals": bool(self.residuals),
            "equalities": self.equalities is not None,
            "conditions": self.genome.conditions,
        }
        options = [(name, value) for name, value in newer.items() if value]
        return [(*original, self.start, self.start_scores), *options]

    def create_study(
        self, budget: Budget, seed: int | None, capacity: float, is_default: bool = False
    ) -> Study:
        """Return a new study, whose table of trials holds about `capacity` bytes of genes."""
        if seed is not None:
            require_count("The seed", seed, minimum=0)
        genome, size, is_automatic = self.genome, self.genome.candidate_count, not self.algorithm
        is_discrete = size < math.inf or not genome.real_count
        # A budget that just covers the space is for evaluating each candidate once.
        is_exhaustive = size <= (budget.evaluations or 0) < size + NOISE_CHECK_COUNT
        needs_check = self.noisy is None and is_automatic and not is_exhaustive
        context = Context(
            DEFAULT_CONFIG,
            genome,
            Trials(-1.0 if self.maximize else 1.0, capacity, DEFAULT_CONFIG),
            budget,
            np.random.default_rng(seed),
            self.parser,
            Tolerances(None if self.tolerance is None else float(self.tolerance)),
            NoiseState(bool(self.noisy), needs_check),
            self.target,
            self.batch_size,
            self.algorithm,
            EvaluationCache() if is_discrete and is_automatic and not self.noisy else None,
            has_prechecks=bool(self.constraints or self.equalities),
            has_default_budget=is_default,
        )
        study = Study(context, self.evaluate_prechecks, self.start, self.start_scores)
        study.constraint_functions = self.constraints, self.equalities
        if self.constraints and not self.equalities:
            context.is_feasible = study.is_feasible
        return study

    def evaluate_prechecks(self, genes: Genes) -> Scores:
        """Return the scores of the functions `constraints` and `equalities` at `genes`."""

        def call_function(function: Callable[[Any], Any] | None) -> Any:
            if function and self.vectorized:
                return function(self.genome.decode_batch(genes, check_overflow=True))
            if function:
                return [function(x) for x in self.genome.decode(genes, check_overflow=True)]
            return () if self.vectorized else [()] * len(genes)

        constraints, equalities = call_function(self.constraints), call_function(self.equalities)
        if self.vectorized:
            return self.parser.parse_constraint_batch(constraints, equalities, len(genes))
        return self.parser.parse_constraint_lists(constraints, equalities)


def require_function(name: str, function: Any) -> None:
    """Raise `InputError` if `function`, the value of the option `name`, is not callable."""
    if not callable(function):
        raise InputError(f"Expected a function as {name}, but got {function!r}.")
