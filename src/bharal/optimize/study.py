"""The state of one optimization, between the methods and whoever evaluates their candidates.

A proposal is repaired, deduplicated against the cache, and filtered by the prechecks: the
constraint functions, which cost no evaluation of the objective. The rest waits in `ready`. Scores
go into the table of trials, and back to the method that proposed the candidates.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.errors import InputError
from bharal.ga.genes import Genes
from bharal.optimize import repair
from bharal.optimize.cache import EvaluationCache, hash_rows
from bharal.optimize.context import Context
from bharal.optimize.methods.base import ScoredBatch, make_proposal
from bharal.optimize.plans import StageSchedule
from bharal.optimize.region import SearchRegion
from bharal.optimize.scores import Scores, take_rows
from bharal.optimize.tolerances import WARMUP_ROW_COUNT, InteriorDetector
from bharal.optimize.trials import read_evaluation_table
from bharal.runtime.loop import Stop

_NO_METHOD = 0
_MIN_SECANT_FRACTION = 1e-3  # of the magnitude of a candidate, for the scale of an equality


class PendingBatch(NamedTuple):
    """Candidates of one method that await their scores."""

    method_id: int
    genes: Genes
    metadata: Floats
    retry_count: int = 0
    prechecks: Scores | None = None

    def take(self, rows: Any) -> PendingBatch:
        """Return the candidates at the indices, mask or slice `rows`."""
        genes, metadata = take_rows(self.genes, rows), take_rows(self.metadata, rows)
        prechecks = self.prechecks and self.prechecks.take(rows)
        return PendingBatch(self.method_id, genes, metadata, self.retry_count, prechecks)


class Study:
    """One optimization. `evaluate` runs the prechecks; `scores` are those of `start`, if known."""

    scaled_point: Floats  # where the scales of the equalities were last estimated
    constraint_functions: tuple[Any, Any] = (None, None)  # of the inequalities and the equalities

    def __init__(
        self, context: Context, evaluate: Callable[[Genes], Scores], start: Any, scores: Any
    ) -> None:
        self.context, self._evaluate_prechecks = context, evaluate
        self.genome, self.trials = context.genome, context.trials
        self.schedule, self.interior = StageSchedule(), InteriorDetector()
        self._reset_equality_models()
        self.ready: deque[PendingBatch] = deque()
        self.names: tuple[str, ...] = ()  # of the objectives, if an `Outcome` gave any
        self.rejected_count = 0  # candidates that failed a precheck
        self.idle_count = 0  # consecutive proposals with no new candidate
        self.precheck_equality_count = None if context.has_prechecks else 0  # None until known
        self.scaled_key = math.nan  # the best key when the tolerances were last estimated
        genes, scores = self._parse_starts(start, scores)
        self.region = SearchRegion(self.genome, genes, context.config.region)
        self.starts = genes if scores is None else genes[:0]  # those still to be proposed
        context.hints.has_warm_start = len(genes) > 0
        if len(genes) and scores is not None:
            self._record_starts(genes, scores)
        elif not len(genes) and len(self.region.indices):
            budget = context.budget.count_remaining_evaluations(0)
            self.starts = self.region.sample_scales(self.genome, budget, context.rng)

    @property
    def stop(self) -> Stop | None:
        """Whether the target is reached, every candidate is scored, or too many were rejected."""
        context, noise, trials = self.context, self.context.noise, self.trials
        if context.target is not None:
            key = math.inf if noise.is_present else trials.best_key
            if noise.is_present and noise.estimate and noise.is_estimate_complete:
                key = noise.estimate.sort_keys[0, 0]
            if context.is_on_target(key):
                return Stop.SOLVED
        is_rejecting = self.rejected_count > context.config.study.min_rejection_count
        if is_rejecting and self.rejected_count >= self._compute_rejection_limit():
            # Around a tight optimum most new candidates are infeasible, which is not a failure.
            is_stale = trials.improved_at < trials.row_count / 2 < 200 * trials.evaluation_count
            return Stop.STALLED if is_stale and not self.interior.is_missing else Stop.REJECTIONS
        is_large = self.genome.candidate_count > (context.budget.evaluations or 0)
        if context.has_default_budget and is_large and context.compute_used_fraction() >= 1:
            return None if context.pending_count else Stop.EVALUATIONS
        if context.cache and context.cache.scored_count >= self.genome.candidate_count:
            needs_check = noise.needs_check and not np.isnan(trials.best_value)
            return None if needs_check or context.pending_count else Stop.EXHAUSTED
        return None

    def propose(self, size: int) -> bool:
        """Ask for `size` candidates, of which none may reach `ready`. Return False if none can."""
        self._update_region()
        context, cache, config = self.context, self.context.cache, self.context.config.study
        is_exhausted = cache and cache.entry_count >= self.genome.candidate_count
        is_exhausted = is_exhausted and not context.noise.is_present
        if is_exhausted and (context.pending_count or not context.noise.needs_check):
            return False
        if cache and not is_exhausted and self.idle_count >= config.max_idle_proposal_count:
            size = max(config.unseen_sample_size, size)
            unseen = cache.sample_unseen(self.genome, size, context.rng)
            self._prepare(PendingBatch(_NO_METHOD, *make_proposal(unseen)))
        elif len(self.starts):
            starts, self.starts = self.starts, self.starts[:0]
            self._prepare(PendingBatch(_NO_METHOD, *make_proposal(starts)))
        else:
            method_id, (genes, metadata) = self.schedule.ask(context, size)
            self._prepare(PendingBatch(method_id, self.genome.canonicalize(genes), metadata))
        self.update_tolerances()
        return True

    def pop_batch(self, max_size: float) -> PendingBatch:
        """Remove and return the next candidates in `ready`, up to `max_size`."""
        batch = self.ready.popleft()
        if len(batch.genes) <= max_size:
            return batch
        self.ready.appendleft(batch.take(slice(int(max_size), None)))
        return batch.take(slice(int(max_size)))

    def tell(self, batch: PendingBatch, scores: Scores) -> None:
        """Record the objective's `scores` for a `batch` from `pop_batch`."""
        context, equalities = self.context, scores.equalities
        context.pending_count -= len(batch.genes)
        self.trials.evaluation_count += len(batch.genes)
        if scores.constraints.size or equalities.size:
            context.has_outcome_constraints = True
        scores = scores.merge_prechecks(batch.prechecks)
        scored = ScoredBatch(batch.genes, batch.metadata, self.record(batch.genes, scores), scores)
        method = self.schedule.methods.get(batch.method_id)
        if equalities.size and (not method or method.allows_repair):
            self._update_outcome_model(batch.genes, equalities)
            first_column = scores.equalities.shape[1] - equalities.shape[1]
            needs_retry = self._needs_repair(equalities, first_column)
            can_retry = method and method.allows_retries and not method.is_verbatim
            can_retry = can_retry and batch.retry_count < context.config.repair.max_retry_count
            if can_retry and needs_retry.any():
                self._prepare(batch.take(needs_retry)._replace(retry_count=batch.retry_count + 1))
                scored = scored.take(~needs_retry)
        if method and len(scored.genes):
            method.tell(context, scored)
        self.update_tolerances()

    def tell_unproposed(self, genes: Genes, scores: Scores) -> None:
        """Record the objective's `scores` for `genes` that no method proposed."""
        self._update_outcome_model(genes, scores.equalities)
        prechecks = self.run_prechecks(genes) if self.context.has_prechecks else None
        self.record(genes, scores.merge_prechecks(prechecks))
        self.trials.evaluation_count += len(genes)
        self.update_tolerances()

    def record(self, genes: Genes, scores: Scores, is_evaluated: bool = True) -> Floats:
        """Store trials in the table and the cache, and return their sort keys."""
        scores, context = self._apply_tolerances(scores), self.context
        keys = self.trials.record(genes, scores, is_evaluated)
        if context.target is not None and (objective_count := self.trials.objective_count) > 1:
            raise InputError(f"A target needs one objective, but there are {objective_count}.")
        if context.cache:
            context.cache.insert(hash_rows(genes), keys, scores.violations)
        if scores.constraints.size and not self.interior.is_confirmed:
            self.interior.update(self.genome, genes, scores.constraints)
        return keys

    def run_prechecks(self, genes: Genes) -> Scores:
        """Return the scores of the constraint functions at `genes`, under the tolerances."""
        scores = self._evaluate_prechecks(genes)
        if self.precheck_equality_count is None:
            self.precheck_equality_count = scores.equalities.shape[1]
            self._update_scales(genes[0], scores.equalities[0])
            if not self.genome.is_all_real:  # a separate generator leaves the search's unchanged
                sample = self.genome.sample(WARMUP_ROW_COUNT // 2, np.random.default_rng(0))
                self._apply_tolerances(self._evaluate_prechecks(self.genome.canonicalize(sample)))
        return self._apply_tolerances(scores)

    def name_constraints(self, genes: Genes, tables: list[Floats]) -> list[Any]:
        """Return the constraints' and equalities' `tables` for `genes`, as dicts if so given."""
        groups = [getattr(item, "is_named", False) and item for item in self.constraint_functions]
        if any(groups):
            self._evaluate_prechecks(genes[:1])  # which counts each function's values
        pairs = zip(groups, tables, strict=True)
        return [group.split_by_name(table) if group else table for group, table in pairs]

    def is_feasible(self, genes: Genes) -> NDArray[np.bool_]:
        """Return which rows of `genes` pass the prechecks."""
        return self.run_prechecks(genes).violations <= 0

    def discard_starts(self) -> None:
        """Forget the starts, for a run that resumes from trials which include them."""
        self.starts, self.trials.chunks, self.trials.row_count = self.starts[:0], [], 0

    def update_tolerances(self) -> None:
        """Estimate the tolerances at the best candidate, and apply a change to the trials."""
        has_equalities = self.precheck_equality_count or len(self.outcome_model.points)
        if self.trials.row_count and (has_equalities or self.context.tolerances.has_rounding_error):
            # New tolerances may give another best candidate, which must hold at its own scale too.
            while self._update_feasibility() and self.trials.best_key != self.scaled_key:
                pass

    def _parse_starts(self, start: Any, start_scores: Any) -> tuple[Genes, Scores | None]:
        """Return the genes and any scores of a list of candidates, or of a table of them."""
        if start is None:
            if start_scores is not None:
                raise InputError("Expected start with start_scores, but got only the scores.")
            return self.genome.encode([]), None
        scores = None if start_scores is None else self.context.parser.parse_list([*start_scores])
        if isinstance(start, Mapping) or hasattr(start, "columns"):
            genes, scores = read_evaluation_table(self.genome, start)
        else:
            genes = self.genome.encode(start)
        if scores is not None and len(scores.values) != len(genes):
            raise InputError(f"Expected {len(genes)} start_scores, but got {len(scores.values)}.")
        return genes, scores

    def _record_starts(self, genes: Genes, scores: Scores) -> None:
        self.trials.start_count = len(genes)
        self._update_outcome_model(genes, scores.equalities)
        # A table stores only the total violation, which the prechecks must not replace.
        has_columns = bool(scores.constraints.size or scores.equalities.size)
        rows = np.flatnonzero(has_columns | (scores.violations <= 0))
        if self.context.has_prechecks and len(rows):
            checked = scores.take(rows).merge_prechecks(self.run_prechecks(genes[rows]))
            scores = scores.with_rows(rows, checked)
        self.record(genes, scores)
        self.update_tolerances()

    def _compute_rejection_limit(self) -> float:
        config, budget = self.context.config.study, self.context.budget
        evaluation_count = budget.count_remaining_evaluations(0)
        if budget.is_unlimited():
            evaluation_count = self.trials.evaluation_count + config.min_rejection_count
        return config.min_rejection_count + config.rejections_per_evaluation * evaluation_count

    def _update_region(self) -> None:
        """Refit the search region to the best candidates, and restart the methods in it."""
        region, trials, schedule = self.region, self.trials, self.schedule
        if not len(region.indices) or not trials.row_count or not schedule.is_restartable:
            return
        if trials.objective_count > 1:  # finding the Pareto set needs a sort
            if trials.row_count < region.next_front_check:
                return
            region.next_front_check = math.ceil(region.config.front_check_growth * trials.row_count)
        best = self.genome.mask_absent(trials.get_optimal_rows().genes)
        has_changed = region.refit_intervals(best)
        if has_changed or (schedule.has_completed_plan and region.toggle_global_search(best)):
            region.apply_to(self.genome)
            self.context.tolerances.may_increase = True
            schedule.restart(self.context)
            self._reset_equality_models()

    # Tolerances

    def _apply_tolerances(self, scores: Scores) -> Scores:
        tolerances = self.context.tolerances
        has_rounding_error = not self.genome.is_all_real and tolerances.update_resolutions(scores)
        needs_update = has_rounding_error or scores.equalities.size
        return tolerances.update_violations(scores) if needs_update else scores

    def _update_feasibility(self) -> bool:
        """Do one step of `update_tolerances`. Return whether any trial's feasibility changed."""
        trials, context, tolerances = self.trials, self.context, self.context.tolerances
        best, has_new_tolerance = trials.best, False
        is_warmup = trials.row_count <= WARMUP_ROW_COUNT
        if is_warmup or trials.best_key != self.scaled_key:
            has_new_tolerance = self._update_scales(best.genes[0], best.scores.equalities[0])
        self.scaled_key = trials.best_key
        violation = tolerances.update_violations(best.scores).violations[0]
        is_revoked = best.scores.violations[0] <= 0 < violation
        if not (is_warmup or has_new_tolerance or is_revoked):
            return False
        has_changed = trials.update_violations(tolerances.update_violations)
        if has_changed or has_new_tolerance:
            self.schedule.restart(context)
        if is_revoked:
            tolerances.may_increase = False
        if is_revoked and context.cache:
            context.cache = EvaluationCache()
            genes, keys, scores = trials.get_readable_rows()
            context.cache.insert(hash_rows(genes), keys, scores.violations)
        return has_changed

    def _update_scales(self, genes: Genes, equalities: Floats) -> bool:
        """Estimate each equality's scale at one candidate. Return whether a tolerance changed."""
        tolerances, genome, trials = self.context.tolerances, self.genome, self.trials
        if tolerances.absolute is not None or not genome.real_count:
            return False
        magnitudes, point = repair.compute_magnitudes(genome, genes), genome.to_unit(genes)
        has_moved = len(self.scaled_point) != len(point) or bool(
            (np.abs(point - self.scaled_point)[genome.real_indices] > magnitudes / 2).any()
        )
        if has_moved:
            self.scaled_point = point
        # Once a smaller tolerance has revoked a result, a larger one could only bring it back.
        is_early = trials.row_count <= WARMUP_ROW_COUNT or math.isnan(trials.best_value)
        may_increase = tolerances.may_increase and (has_moved or is_early)
        jacobians, has_changed = {}, False  # by first column
        if self.precheck_equality_count and has_moved:
            evaluate = self._evaluate_prechecks
            values = evaluate(genome.canonicalize(genome.from_unit(point[None]))).equalities[0]
            with np.errstate(invalid="ignore"):
                jacobians[0] = repair.differentiate_equalities(genome, point, values, evaluate)
        if len(self.outcome_model.points):
            min_distance = _MIN_SECANT_FRACTION * float(np.linalg.norm(magnitudes))
            jacobian = self.outcome_model.estimate_jacobian(point, min_distance)
            jacobians[self.precheck_equality_count or 0] = jacobian
        for first_column, jacobian in jacobians.items():
            scales = magnitudes @ np.abs(jacobian[genome.real_indices])
            # Where the gradient vanishes, the value is the only measure of the equality's scale.
            if len(values := equalities[first_column : first_column + len(scales)]) == len(scales):
                scales = np.where(scales > 0, np.fmax(scales, np.abs(values)), 0)
            has_changed |= tolerances.update_scales(first_column, scales, may_increase)
        return has_changed

    # From a proposal to `ready`

    def _prepare(self, batch: PendingBatch) -> None:
        context, method = self.context, self.schedule.methods.get(batch.method_id)
        is_verbatim = method is not None and method.is_verbatim
        can_repair = method is not None and method.allows_repair and not is_verbatim
        if can_repair and (len(self.precheck_model.points) or len(self.outcome_model.points)):
            batch = batch._replace(genes=self._repair(batch.genes))
        if context.has_prechecks and method and not method.allows_repair:
            batch = batch._replace(prechecks=self.run_prechecks(batch.genes))
        elif context.has_prechecks:
            batch = self._attach_prechecks(batch, can_repair)
        if context.cache and not is_verbatim:
            batch = self._remove_duplicates(batch, context.cache)
        if batch.prechecks and not (is_feasible := batch.prechecks.violations <= 0).all():
            _, genes, metadata, _, prechecks = batch.take((~is_feasible).nonzero()[0])
            assert prechecks
            self.rejected_count += len(genes)
            keys = self.record(genes, prechecks, is_evaluated=False)
            batch = batch.take(is_feasible.nonzero()[0])
            if method:
                method.tell(context, ScoredBatch(genes, metadata, keys, prechecks))
        if len(batch.genes):
            self.ready.append(batch)
            context.pending_count += len(batch.genes)

    def _remove_duplicates(self, batch: PendingBatch, cache: EvaluationCache) -> PendingBatch:
        """Return the new candidates, and tell the method of the others at once."""
        new_rows, scored_rows, keys = cache.register(batch.genes)
        self.idle_count = 0 if len(new_rows) else self.idle_count + 1
        if len(new_rows) == len(batch.genes):
            return batch
        if method := self.schedule.methods.get(batch.method_id):
            scored = None
            if len(scored_rows):
                metadata = batch.metadata.take(scored_rows, 0)
                scored = ScoredBatch(batch.genes.take(scored_rows, 0), metadata, keys)
            method.tell(self.context, scored, len(batch.genes) - len(new_rows) - len(scored_rows))
        return batch.take(new_rows)

    def _attach_prechecks(self, batch: PendingBatch, can_repair: bool) -> PendingBatch:
        """Return `batch` with its `prechecks`, after as much repair as their equalities need."""
        prechecks = initial = self.run_prechecks(batch.genes)
        if not prechecks.equalities.size:
            return batch._replace(prechecks=prechecks)
        config, genes = self.context.config.repair, batch.genes.copy()
        rows = np.arange(len(genes))
        needs_probes = self.genome.real_count > config.max_neighbor_count
        max_steps = config.steps_before_probing if needs_probes else config.max_precheck_step_count
        for step in range(max_steps + 1):
            equalities = prechecks.equalities[rows]
            self.precheck_model.add_trials(self.genome.to_unit(genes[rows]), equalities)
            rows = rows[self._needs_repair(equalities)]
            is_last = step == max_steps or not can_repair
            if not len(rows) or is_last or self.context.budget.is_out_of_time():
                break
            genes[rows] = self._repair(genes[rows])
            prechecks = prechecks.with_rows(rows, self.run_prechecks(genes[rows]))
        if needs_probes and can_repair and len(rows):
            genes[rows], repaired = self._repair_with_probes(batch.genes[rows], initial.take(rows))
            prechecks = prechecks.with_rows(rows, repaired)
            rows = rows[self._needs_repair(repaired.equalities)]
            step += self.genome.real_count
        self.rejected_count += len(rows) * step // 4  # so that failing repairs soon end the run
        return batch._replace(genes=genes, prechecks=prechecks)

    def _repair_with_probes(self, genes: Genes, prechecks: Scores) -> tuple[Genes, Scores]:
        """Repair by Broyden's method, as far as time allows. `genes` is overwritten."""
        genome, context = self.genome, self.context
        points, values = genome.to_unit(genes), prechecks.equalities
        jacobians = [
            repair.differentiate_equalities(genome, point, row, self.run_prechecks)
            for point, row in zip(points, values, strict=True)
            if not context.budget.is_out_of_time()
        ]
        if not jacobians:
            return genes, prechecks
        self.precheck_model.jacobian, rows = np.mean(jacobians, axis=0), np.arange(len(jacobians))
        model = repair.BroydenModel(points[rows], values[rows], np.array(jacobians))
        models = model, self.outcome_model
        for _ in range(context.config.repair.max_precheck_step_count):
            genes[rows] = repair.project_onto_equalities(context, genes[rows], models)
            prechecks = prechecks.with_rows(rows, self.run_prechecks(genes[rows]))
            is_active = self._needs_repair(prechecks.equalities[rows])
            model.update(genome.to_unit(genes[rows]), prechecks.equalities[rows], is_active)
            if not len(rows := rows[is_active]):
                break
        return genes, prechecks

    def _repair(self, genes: Genes) -> Genes:
        self.context.is_repairing, models = True, (self.precheck_model, self.outcome_model)
        return repair.project_onto_equalities(self.context, genes, models)

    def _needs_repair(self, equalities: Floats, first_column: int = 0) -> Any:
        column_count = first_column + equalities.shape[1]
        tolerances = self.context.tolerances.compute_equality_tolerances(column_count)
        is_violated = (np.abs(equalities) > tolerances[first_column:]).any(axis=1)
        can_move = len(self.genome.numeric_indices) > 0
        return is_violated & np.isfinite(equalities).all(axis=1) & can_move

    def _reset_equality_models(self) -> None:
        self.precheck_model = repair.SecantModel(self.context.config.repair)
        self.outcome_model = repair.SecantModel(self.context.config.repair)
        self.scaled_point = np.empty(0)

    def _update_outcome_model(self, genes: Genes, equalities: Floats) -> None:
        if equalities.size:
            self.outcome_model.add_trials(self.genome.to_unit(genes), equalities)
