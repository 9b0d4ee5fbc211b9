"""The table of trials, which every method reads, and its conversion to and from plain columns."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.errors import InputError
from bharal.ga import pareto
from bharal.ga.genes import Genes
from bharal.optimize import scores as scoring
from bharal.optimize.config import OptimizerConfig
from bharal.optimize.genome import Genome
from bharal.optimize.scores import WORST_FEASIBLE_KEY, Scores, compute_sort_keys

MAX_OBJECTIVE_COUNT = 15
_UNLIMITED_BYTE_COUNT = 2.0**60


class TrialRows(NamedTuple):
    """Evaluated candidates, one a row."""

    genes: Genes
    sort_keys: Floats
    scores: Scores

    def take(self, rows: Any) -> TrialRows:
        """Return the trials at the indices, mask or slice `rows`."""
        return TrialRows(self.genes[rows], self.sort_keys[rows], self.scores.take(rows))


def _concatenate_rows(chunks: list[TrialRows]) -> TrialRows:
    if len(chunks) == 1:
        return chunks[0]
    genes, keys, scores = zip(*chunks, strict=True)
    stacked_keys = scoring.stack_sort_keys(keys)
    return TrialRows(np.concatenate(genes), stacked_keys, scoring.concatenate_scores(scores))


class Trials:
    """Every evaluated candidate, up to `capacity` bytes of genes, and always the best.

    `sign` is 1 to minimize and -1 to maximize.
    """

    def __init__(self, sign: float, capacity: float, config: OptimizerConfig) -> None:
        self.sign, self.free_byte_count, self.config = sign, capacity, config
        self.row_count = 0  # including scored starts, and candidates that a precheck rejected
        self.evaluation_count = 0  # calls of the objective
        self.objective_count = 0  # 0 until some candidate has a score
        self.start_count = 0  # the first rows, which came with their scores
        self.best_key = math.inf  # of the first objective
        self.best_value = math.nan  # NaN while no trial is feasible
        self.improved_at = 0  # the number of trials before the best
        self.best_location: tuple[TrialRows, int] | None = None
        self.chunks: list[TrialRows] = []
        self.front_chunks: list[TrialRows] = []  # a superset of the Pareto set
        self.unsorted_count = 0  # rows added to `front_chunks` since it was pruned

    @property
    def readable_count(self) -> int:
        """The number of initial rows that are always stored."""
        return self.start_count + self.config.study.readable_row_count

    @property
    def best(self) -> TrialRows:
        """The best row by the first objective. There must be a trial."""
        assert self.best_location is not None
        rows, index = self.best_location
        return rows.take(slice(index, index + 1))

    def record(self, genes: Genes, scores: Scores, is_evaluated: bool = True) -> Floats:
        """Store trials and return their sort keys. The arrays must not change afterwards.

        Rows that a precheck rejected (not `is_evaluated`) never use up a limited capacity.
        """
        if scores.values.shape[1] != self.objective_count:
            self.validate_objective_count(scores.values)
        if scores.residuals.size:
            scores = scores._replace(residuals=np.empty((len(genes), 0)))
        rows = TrialRows(genes, keys := compute_sort_keys(scores, self.sign), scores)
        self.update_best(rows)
        has_capacity = self.free_byte_count > (0 if is_evaluated else _UNLIMITED_BYTE_COUNT)
        if has_capacity or self.row_count < self.readable_count:
            self.chunks.append(rows)
            self.free_byte_count -= genes.nbytes
        self.row_count += len(genes)
        if keys.shape[1] > 1:
            self.front_chunks.append(rows)
            self.unsorted_count += len(genes)
            if self.unsorted_count > self.config.genetic.front_sort_interval:
                self.front_chunks, self.unsorted_count = [self._find_pareto_set(max_excess=8)], 0
        return keys

    def update_violations(self, update: Callable[[Scores], Scores]) -> bool:
        """Apply `update` to the stored scores. Return whether any feasibility changed."""

        def update_rows(rows: TrialRows) -> TrialRows:
            scores = update(rows.scores)
            # A candidate that was rejected has no value, and so stays infeasible.
            was_rejected = (rows.scores.violations > 0) & np.isnan(scores.values[:, 0])
            is_unchanged = was_rejected & (scores.violations <= 0)
            violations = np.where(is_unchanged, rows.scores.violations, scores.violations)
            scores = scores._replace(violations=violations)
            return TrialRows(rows.genes, compute_sort_keys(scores, self.sign), scores)

        previous = self.get_readable_rows()
        updated, improved_at = update_rows(previous), self.improved_at
        self.chunks = [update_rows(self.get_stored_rows())]
        self.front_chunks = [update_rows(rows) for rows in self.front_chunks]
        self.best_key, self.best_value = math.inf, math.nan
        self.update_best(updated)
        self.improved_at = improved_at
        return bool(((updated.scores.violations > 0) != (previous.scores.violations > 0)).any())

    def restore_rows(self, rows: TrialRows | None) -> None:
        """Replace the stored rows by `rows`, from a checkpoint."""
        self.chunks = [rows] if rows else []
        self.free_byte_count -= rows.genes.nbytes if rows else 0

    def update_best(self, rows: TrialRows) -> None:
        """Make the best of `rows` the best trial, if its sort key is lower."""
        index = rows.sort_keys[:, 0].argmin()
        if (key := rows.sort_keys.item(index, 0)) < self.best_key:
            self.best_key, self.improved_at = key, self.row_count + int(index)
            self.best_location = rows, int(index)
            if key <= WORST_FEASIBLE_KEY:
                self.best_value = rows.scores.values.item(index, 0)

    def get_optimal_rows(self) -> TrialRows:
        """Return the best row, or the Pareto set."""
        return self._find_pareto_set() if self.front_chunks else self.best

    def get_stored_rows(self) -> TrialRows:
        """Return all the rows that were stored."""
        self.chunks = [_concatenate_rows(self.chunks)]
        return self.chunks[0]

    def get_readable_rows(self) -> TrialRows:
        """Return the initial and the optimal rows, which do not depend on the capacity."""
        rows = self.get_stored_rows()
        if self.row_count <= self.readable_count:
            return rows
        return _concatenate_rows([rows.take(slice(self.readable_count)), self.get_optimal_rows()])

    def validate_objective_count(self, values: Floats) -> None:
        """Set `objective_count` from the columns of `values`, or raise if it was different."""
        expected, actual = self.objective_count, values.shape[1]
        if actual == expected or (actual == 1 and np.isnan(values).all()):
            return
        if expected:
            raise InputError(
                f"Expected {expected} score(s) for each candidate, as before, but got {actual}."
            )
        if actual > MAX_OBJECTIVE_COUNT:
            raise InputError(
                f"Expected at most {MAX_OBJECTIVE_COUNT} objectives, but got {actual} numbers. If "
                "they are the residuals of a fit, use residuals=True (--residuals in a command)."
            )
        self.objective_count = actual

    def _find_pareto_set(self, max_excess: int = 1) -> TrialRows:
        """Thin it to `max_front_size` only if it is over `max_excess` times as large."""
        rows, max_size = _concatenate_rows(self.front_chunks), self.config.genetic.max_front_size
        keys = rows.sort_keys
        front = np.flatnonzero(pareto.non_dominated_sort(keys, fronts=1) == 0)
        if len(front) > max_excess * max_size:
            front = front[truncate_front(keys[front], max_size)]
        return rows.take(front[keys[front, 0].argsort(kind="stable")])


def truncate_front(front: Floats, point_count: int) -> Any:
    """Return the indices of `point_count` rows that cover `front` evenly."""
    if front.shape[1] < pareto.MANY_OBJECTIVE_THRESHOLD:
        return pareto.truncate_by_crowding(front, point_count)[0]
    return pareto.select_by_directions(front, point_count)[0]


def find_front_indices(keys: Floats) -> Any:
    """Return the indices of the non-dominated rows of `keys`, sorted by the first column."""
    front = np.flatnonzero(pareto.non_dominated_sort(keys, fronts=1) == 0)
    return front[keys[front, 0].argsort(kind="stable")]


def build_evaluation_table(genome: Genome, rows: TrialRows) -> dict[str, Any]:
    """Return a column for each element of a candidate, for each objective, and for the violation.

    A variable that a candidate lacks is NaN, or None.
    """
    columns: dict[str, Any] = {}
    is_absent = genome.find_absent(rows.genes)
    for name, space, span in genome.variables:
        values = space.decode_genes(rows.genes[:, span]).T
        if name in is_absent:
            missing_value: Any = None if values.dtype.kind == "O" else np.nan
            values = np.where(is_absent[name], missing_value, values)
        columns.update(zip(_list_labels(name, space.shape), values, strict=True))
    fun, violation = _choose_score_names(genome)
    values = rows.scores.values.T
    labels = _list_labels(fun, (len(values),) * (len(values) > 1))
    columns.update(zip(labels, values, strict=True))
    return columns | {violation: np.maximum(rows.scores.violations, 0)}


def read_evaluation_table(genome: Genome, table: Any) -> tuple[Genes, Scores | None]:
    """Return the genes and any scores in `table`, a dict or a data frame of evaluations."""
    header = [str(name) for name in getattr(table, "columns", table)]

    def read_values(name: Any, shape: tuple[int, ...]) -> list[Any]:
        labels = _list_labels(name, shape)
        for label in (label for label in labels if label not in header):
            raise InputError(f"Expected a column {label!r} to start from, but got {header[:9]}.")
        cells = np.stack([np.fromiter(table[label], object) for label in labels], axis=1)
        return list(cells.reshape(len(cells), *shape).tolist())

    values = {name: read_values(name, space.shape) for name, space, _ in genome.variables}
    rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    genes = genome.encode(rows if genome.is_named else values["x"])
    fun, violation = _choose_score_names(genome)
    objective_count = sum(name.startswith(f"{fun}[") for name in header)
    if not objective_count and fun not in header:
        return genes, None
    scores = np.array(read_values(fun, (objective_count,) if objective_count else ()), np.float64)
    scores = scores.reshape(len(genes), -1)
    violations = read_values(violation, ()) if violation in header else np.zeros(len(genes))
    return genes, Scores.from_values(scores)._replace(violations=np.array(violations, np.float64))


def _list_labels(name: Any, shape: tuple[int, ...]) -> list[str]:
    indices = (",".join(map(str, index)) for index in np.ndindex(shape))
    return [f"{name}[{index}]" for index in indices] if shape else [str(name)]


def _choose_score_names(genome: Genome) -> tuple[str, str]:
    """Return `fun` and `violation`, with underscores added while a variable has either name."""
    variable_names, suffix = {str(variable.name) for variable in genome.variables}, ""
    while {"fun" + suffix, "violation" + suffix} & variable_names:
        suffix += "_"
    return "fun" + suffix, "violation" + suffix
