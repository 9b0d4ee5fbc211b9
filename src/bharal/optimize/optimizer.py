"""Ask and tell: an optimizer whose candidates the caller evaluates."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal

import numpy as np

from bharal.errors import InputError, make_unknown_name_error, require_count
from bharal.ga.genes import Genes
from bharal.models.result import Result
from bharal.optimize.cache import hash_rows
from bharal.optimize.checkpoint import MAX_SAVED_BYTE_COUNT, ProblemFingerprint, StudyStore
from bharal.optimize.genome import Genome
from bharal.optimize.methods.genetic import GeneticAlgorithm
from bharal.optimize.problem import OptimizationProblem
from bharal.optimize.results import build_result, measure_progress
from bharal.optimize.scores import Outcome, Scores
from bharal.optimize.study import PendingBatch
from bharal.runtime.atomic_write import PathLike
from bharal.runtime.budget import Budget
from bharal.runtime.checkpoint import open_checkpoint
from bharal.runtime.loop import Stop

_DEFAULT_BYTE_COUNT = 2**23  # of genes that are stored for a later `save`
_MATCH_TOLERANCE = 0.01  # of each range: a told candidate this near a pending one is that, rounded


class Optimizer:
    """Proposes candidates with `ask`, and learns their scores from `tell`.

    Scores may come late, in any order and any portions, and for candidates that were never asked
    for. `max_evaluations` lets the search plan ahead, and `ask` returns nothing once it is used.
    `batch_size` fixes how many candidates `ask` returns. With a `checkpoint`, the optimizer is
    saved after each `ask` and `tell`, and the same call resumes it. It can also be
    pickled. The rest is as for `minimize`.
    """

    def __init__(
        self,
        space: Any,
        seed: int | None = 0,
        direction: Literal["minimize", "maximize"] = "minimize",
        max_evaluations: int | None = None,
        batch_size: int | None = None,
        *,
        constraints: Any = None,
        equalities: Any = None,
        tolerance: float | None = None,
        noisy: bool | None = None,
        residuals: bool = False,
        target: float | None = None,
        algorithm: GeneticAlgorithm | None = None,
        start: Any = None,
        start_scores: Any = None,
        keep_evaluations: bool = False,
        checkpoint: PathLike | None = None,
    ) -> None:
        if direction not in ("minimize", "maximize"):
            raise make_unknown_name_error("direction", direction, ["minimize", "maximize"])
        problem = OptimizationProblem(
            Genome(space),
            direction == "maximize",
            constraints=constraints,
            equalities=equalities,
            tolerance=tolerance,
            noisy=noisy,
            residuals=residuals,
            vectorized=False,
            algorithm=algorithm,
            batch_size=1 if batch_size is None else batch_size,
            target=target,
            start=start,
            start_scores=start_scores,
        )
        capacity = _DEFAULT_BYTE_COUNT if checkpoint is None else MAX_SAVED_BYTE_COUNT
        budget = Budget(max_evaluations)
        self._study = problem.create_study(budget, seed, math.inf if keep_evaluations else capacity)
        self._store = StudyStore(self._study, ProblemFingerprint(problem, None, ()))
        self._problem, self._seed, self._path = problem, seed, checkpoint
        self._batch_size, self._keep_evaluations = batch_size, keep_evaluations
        self._pending: list[PendingBatch] = []
        if checkpoint is not None:
            with self._open_checkpoint(checkpoint, resuming=True) as file:
                self._pending = self._store.load(file)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_elapsed": self._study.context.budget.get_elapsed_seconds()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        budget = state["_study"].context.budget  # another process has another clock
        budget.start_time += budget.get_elapsed_seconds() - state.pop("_elapsed")
        vars(self).update(state)

    @property
    def done(self) -> bool:
        """Whether the target is reached, or the budget or the space is used up."""
        return self._get_stop() is not None

    @property
    def result(self) -> Result:
        """The best so far."""
        history = list(self._store.history)
        return build_result(self._study, self._get_stop(), history, self._keep_evaluations)

    @property
    def pending(self) -> Any:
        """The candidates that were asked for and not yet told, as after a resume."""
        return self._decode(self._pending)

    def ask(self, count: int | None = None) -> Any:
        """Return candidates to score: `count`, or `batch_size`, or as many as suits the search."""
        if count is not None:
            require_count("count", count)
        study, budget, size = self._study, self._study.context.budget, count or self._batch_size
        committed = study.trials.evaluation_count + sum(len(batch.genes) for batch in self._pending)
        remaining = min(budget.count_remaining_evaluations(committed), size or math.inf)
        batches: list[PendingBatch] = []
        while remaining > 0 and (study.ready or size or not batches) and not study.stop:
            if study.ready:
                batches.append(study.pop_batch(remaining))
                remaining -= len(batches[-1].genes)
            elif not study.propose(int(remaining) if size else 1):
                break
        self._pending += batches
        if self._path is not None:
            self.save(self._path)
        return self._decode(batches)

    def tell(self, candidates: Iterable[Any], scores: Any) -> None:
        """Record `scores` for `candidates`: each a number, one per objective, or an `Outcome`."""
        study, genes = self._study, self._study.genome.encode(candidates)
        if (parsed := self._parse_scores(scores, len(genes))) is None:
            return
        study.trials.validate_objective_count(parsed.values)  # so that an error changes nothing
        if len(self._pending) == 1 and np.array_equal(self._pending[0].genes, genes):
            study.tell(self._pending.pop(), parsed)
        else:
            self._tell_by_batch(genes, parsed)
        self._store.history.append(measure_progress(study))
        if self._path is not None:
            self.save(self._path)

    def save(self, path: PathLike) -> None:
        """Write a checkpoint to `path`, which an `Optimizer` with the same arguments resumes."""
        with self._open_checkpoint(path, resuming=False) as file:
            self._store.save(file, lambda: (self._pending, []), force=True)

    def _open_checkpoint(self, path: PathLike, resuming: bool) -> AbstractContextManager[Any]:
        inputs = self._problem.list_digest_inputs()
        return open_checkpoint(path, "optimizer", self._seed, *inputs, resuming=resuming)

    def _get_stop(self) -> Stop | None:
        study = self._study
        remaining = study.context.budget.count_remaining_evaluations(study.trials.evaluation_count)
        return study.stop or (Stop.EVALUATIONS if remaining <= 0 else None)

    def _decode(self, batches: list[PendingBatch]) -> Any:
        genome = self._study.genome
        genes = np.concatenate([batch.genes for batch in batches]) if batches else genome.encode([])
        return genome.decode(genes, check_overflow=True)

    def _parse_scores(self, scores: Any, size: int) -> Scores | None:
        parser, study = self._study.context.parser, self._study
        if is_list := not isinstance(scores, Outcome):
            if not isinstance(scores, Iterable):
                raise InputError(f"Expected a list of {size} scores, but got {scores!r}.")
            if len(scores := list(scores)) != size:
                raise InputError(f"Expected {size} scores, one a candidate, but got {len(scores)}.")
        if not size:
            return None
        study.names = study.names or getattr(scores[0] if is_list else scores, "names", ())
        return parser.parse_list(scores) if is_list else parser.parse_batch(scores, size)

    def _tell_by_batch(self, genes: Genes, scores: Scores) -> None:
        """Tell each pending batch of its rows in `genes`, and record the other rows."""
        study, matches = self._study, self._match_pending(genes)
        for index, batch in enumerate(self._pending):
            if pairs := matches.get(index):
                rows, told_rows = map(list, zip(*pairs, strict=True))
                part = batch.take(rows)._replace(genes=genes[told_rows])
                if study.context.has_prechecks and (part.genes != batch.genes[rows]).any():
                    part = part._replace(prechecks=study.run_prechecks(part.genes))
                self._pending[index] = batch.take(np.delete(np.arange(len(batch.genes)), rows))
                study.tell(part, scores.take(told_rows))
        older = self._pending[: max((index for index in matches if index is not None), default=0)]
        study.context.is_out_of_order |= any(len(batch.genes) for batch in older)
        self._pending = [batch for batch in self._pending if len(batch.genes)]
        if told_rows := [row for _, row in matches.get(None, [])]:
            study.tell_unproposed(genes[told_rows], scores.take(told_rows))

    def _match_pending(self, genes: Genes) -> dict[int | None, list[tuple[int, int]]]:
        """Return pairs of a batch's row and a row of `genes`, by the batch's index or None."""
        genome, batches = self._study.genome, self._pending
        pending = np.concatenate([genes[:0], *(batch.genes for batch in batches)])
        locations = [(i, row) for i, batch in enumerate(batches) for row in range(len(batch.genes))]
        by_hash, is_unmatched = defaultdict(list), np.ones(len(pending), bool)
        for position, value in enumerate(hash_rows(pending).tolist()):
            by_hash[value].append(position)
        exact = [by_hash[h].pop(0) if by_hash[h] else None for h in hash_rows(genes).tolist()]
        is_unmatched[[match for match in exact if match is not None]] = False
        matches: dict[int | None, list[tuple[int, int]]] = defaultdict(list)
        for told_row, match in enumerate(exact):
            if match is None and genome.real_count and is_unmatched.any():
                offsets = np.abs(genome.to_unit(pending) - genome.to_unit(genes[told_row]))
                distances = np.where(is_unmatched, offsets.max(axis=1), 1)
                if distances.min() <= _MATCH_TOLERANCE:
                    is_unmatched[match := int(distances.argmin())] = False
            index, row = (None, 0) if match is None else locations[match]
            matches[index].append((row, told_row))
        return matches
