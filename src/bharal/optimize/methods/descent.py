"""Gradient descent on finite differences: SQP with BFGS, and Levenberg-Marquardt for residuals.

It moves the real genes, in the unit cube. One generation of probes gives the Jacobian, and the next
tries steps. A step is accepted by Powell's merit function: the value plus weighted violations.
"""

import math
from abc import abstractmethod

import numpy as np
lazy from scipy.optimize import nnls

from bharal.data.table import Floats
from bharal.optimize.context import Context
from bharal.optimize.genome import GeneKind
from bharal.optimize.methods.base import Method, Proposal, ScoredBatch
from bharal.runtime.kernels.selection import Indices

_MARGIN = 1e-12  # a step aims this far inside each constraint, so that rounding leaves it feasible
_TOLERANCE_FRACTION = 0.99  # of an equality's tolerance, within which it counts as met
_RELAXATIONS = (1, 0.5, 0.1, 0)  # the fractions of the violations that a step tries to remove
_MOVE, _FRACTION, _GENERATION = range(3)  # a candidate's metadata: which move, and how much of it


class Descent(Method):
    """Ends when no step improves, or when progress is too slow to reach the incumbent `key`."""

    is_synchronous = is_verbatim = needs_scores = True
    min_progress: float  # of the excess over `incumbent_key`, which the latest steps must gain
    bound_fraction = 1.0  # of the distance to a bound that one step may cover

    def __init__(self, context: Context, point: Floats, budget: float, key: float) -> None:
        super().__init__(context, 0, budget)
        self.point, self.incumbent_key = point, float(key)
        # The value, each constraint as an inequality, and the residuals: at `point`.
        self.outputs: Floats = np.empty(0)
        self.jacobian: Floats = np.empty((0, 0))
        self.correction: Floats = np.empty(0)  # the linearization error of a rejected step
        self.constraint_count = 0  # an equality counts as two inequalities
        self.tolerances: Floats = np.empty(0)  # of the equalities, as at the first evaluation
        self.penalty_weights = self.multipliers = np.zeros(0)
        self.gains = np.full(4, math.inf)  # of the latest steps
        self.precision = 1e-16  # relative, of the outputs
        self.backtrack_count = self.generation = 0
        self.is_central = False  # whether differences are central rather than forward
        self._schedule_probes(context)

    @abstractmethod
    def _factor_hessian(self, context: Context, backtracks: int) -> Floats:
        """Return a triangular factor of the Hessian. More `backtracks` must shorten the step."""

    @abstractmethod
    def _learn_step(self, context: Context, outputs: Floats, move: Floats, backtracks: int) -> None:
        """Learn from an accepted `move` that gave `outputs`, before `point` changes."""

    @abstractmethod
    def _handle_new_jacobian(self, previous: Floats) -> None: ...

    def _compute_gradient(self, outputs: Floats) -> Floats:
        return self.jacobian[0]

    def propose(self, context: Context, size: int) -> Proposal:
        return self._propose_moves(context, np.arange(size), 1.0)

    def ask(self, context: Context, size: int, is_substitute: bool = False) -> Proposal | None:
        """Also resend late moves, a little shorter, if scores arrive out of order."""
        proposal = super().ask(context, size, is_substitute)
        if proposal or not context.is_out_of_order or is_substitute:
            return proposal
        if not len(late := np.flatnonzero((self.send_counts == 1) & self.moves.any(axis=1))[:size]):
            return None
        self.send_counts[late] = 2
        return self._propose_moves(context, late, context.config.descent.resend_factor)

    def tell(self, context: Context, scored: ScoredBatch | None, duplicate_count: int = 0) -> None:
        """Use only the first score of a move that was sent twice."""
        if scored and scored.scores and context.is_out_of_order:
            rows = np.flatnonzero(scored.metadata[:, _GENERATION] == self.generation)
            moves, first = np.unique(scored.metadata[rows, _MOVE].astype(int), return_index=True)
            rows, self.send_counts[moves] = rows[first[self.send_counts[moves] > 0]], 0
            if not len(rows):
                return
            scored = scored.take(rows)
        elif scored:
            self.send_counts[scored.metadata[:, _MOVE].astype(np.intp)] = 0
        super().tell(context, scored, duplicate_count)

    def update(self, context: Context, scored: ScoredBatch) -> None:
        order = scored.metadata[:, _MOVE].argsort()
        outputs = self._stack_outputs(context, scored)[order]
        self.moves: Floats = self.moves * scored.metadata[order, _FRACTION, None]
        with np.errstate(all="ignore"):
            if len(self.outputs) not in (0, outputs.shape[1]):  # every evaluation failed
                outputs = np.full((len(outputs), len(self.outputs)), math.nan)
            try:
                (self._update_jacobian if self.is_probing else self._select_step)(context, outputs)
            except np.linalg.LinAlgError:
                self.is_done = True
        if self.is_done and self.incumbent_key < math.inf:
            is_same = math.isclose(self.outputs[0], self.incumbent_key, rel_tol=1e-6, abs_tol=1e-12)
            context.hints.rediscovery_count = is_same * (context.hints.rediscovery_count + 1)

    def _propose_moves(self, context: Context, rows: Indices, fraction: float) -> Proposal:
        points = np.tile(self.point, (len(rows), 1))
        points[:, context.genome.real_indices] += fraction * self.moves[rows]
        metadata = np.empty((len(rows), 3))
        metadata[:, _MOVE], metadata[:, _FRACTION:] = rows, (fraction, self.generation)
        return context.genome.from_unit(points), metadata

    def _stack_outputs(self, context: Context, scored: ScoredBatch) -> Floats:
        assert scored.scores
        values, _, constraints, equalities, residuals = scored.scores
        if not len(self.outputs):
            self.constraint_count = constraints.shape[1] + 2 * equalities.shape[1]
            self.penalty_weights = np.zeros(self.constraint_count)
            self.precision = _estimate_precision(residuals if residuals.size else values)
            self.tolerances = context.tolerances.compute_equality_tolerances(equalities.shape[1])
        # The widths differ if every evaluation of this generation, or of the first, has failed.
        is_same_width = len(self.tolerances) == equalities.shape[1]
        band = _TOLERANCE_FRACTION * self.tolerances if is_same_width else 0.0
        columns = [constraints, equalities - band, -equalities - band, residuals]
        return np.concatenate([context.trials.sign * values[:, :1], *columns], axis=1)

    def _schedule_moves(self, moves: Floats, is_probing: bool) -> None:
        self.moves, self.generation_size, self.is_probing = moves, len(moves), is_probing
        self.send_counts: Floats = np.ones(len(moves))  # 0 once a move is scored
        self.generation += 1

    def _schedule_probes(self, context: Context) -> None:
        """Schedule a small move of each gene, or one each way; and at first `point` itself."""
        point = self.point[context.genome.real_indices]
        steps = math.sqrt(self.precision) * _compute_gene_scales(context, self.point)
        if self.is_central:
            up, down = np.minimum(10 * steps, 1 - point), np.minimum(10 * steps, point)
            moves = np.r_[np.diag(up), np.diag(-down)]
        else:
            moves = np.diag(np.where(point + steps > 1, -steps, steps))
        self._schedule_moves(moves if len(self.outputs) else np.r_[moves, 0 * moves[:1]], True)

    def _update_jacobian(self, context: Context, outputs: Floats) -> None:
        n, is_rounded = self.moves.shape[1], False
        if not len(self.outputs):
            self.outputs, outputs, is_rounded = outputs[-1], outputs[:-1], self.precision > 1e-14
        steps = np.diag(self.moves) - (np.diag(self.moves[n:]) if self.is_central else 0)
        differences = outputs[:n] - (outputs[n:] if self.is_central else self.outputs)
        previous, self.jacobian = self.jacobian, differences.T / steps
        if not (np.abs(self.jacobian) < 1e150).all():
            self.is_done = True
        elif is_rounded:  # the objective has few digits, and needs longer probes
            self._schedule_probes(context)
        elif self.jacobian.any():
            self.correction = np.zeros(len(self.outputs))
            self._handle_new_jacobian(previous)
            self._schedule_steps(context)
        else:
            self.is_done = True

    def _handle_stall(self, context: Context) -> None:
        """Forward differences are biased, so continue from a new best point with central ones."""
        is_best = self.outputs[0] < self.incumbent_key
        self.is_done = self.is_central or not is_best or bool(self.constraint_count)
        self.is_central, self.backtrack_count = True, 0
        self._schedule_probes(context)

    def _schedule_steps(self, context: Context) -> None:
        config, first = context.config.descent, self.backtrack_count
        step_count = min(max(context.batch_size // 2, 1), config.max_parallel_step_count)
        # Solve for the longest step last, so that its multipliers remain.
        levels = reversed(range(first, first + step_count))
        steps = [self._compute_step(context, backtracks) for backtracks in levels][::-1]
        weights = 2 * self.multipliers
        self.penalty_weights = np.maximum(weights, (self.penalty_weights + weights) / 2)
        # Where the curvature is far too low, scaling it would leave the step against a bound.
        lengths = np.abs(steps).max(axis=1)
        last_length = lengths[0] / config.backtrack_factor
        if first and not self.correction.any():
            last_length = np.abs(self.moves[-1]).max()
        max_lengths = last_length * config.backtrack_factor ** np.arange(1, step_count + 1)
        self._schedule_moves(steps * np.fmin(max_lengths / lengths, 1)[:, None], False)
        if not lengths[0] > 1e-15:
            self._handle_stall(context)

    def _compute_step(self, context: Context, backtracks: int) -> Floats:
        point, outputs = self.point[context.genome.real_indices], self.outputs + self.correction
        factor = self._factor_hessian(context, backtracks)
        gradient = self._compute_gradient(outputs)
        if not self.constraint_count:
            return solve_bounded_step(factor, gradient, point, self.bound_fraction)
        rows, eye = slice(1, 1 + self.constraint_count), np.eye(len(point))
        # Where an infeasible candidate gets no value, the probes must stay feasible too.
        precision = self.precision
        margin = 2 * math.sqrt(precision) if context.has_prechecks else max(_MARGIN, precision)
        # The two sides of an equality must not cross.
        unlimited = np.full(self.constraint_count - 2 * len(self.tolerances), math.inf)
        max_margins = np.r_[unlimited, self.tolerances / 2, self.tolerances / 2]
        margins = np.minimum(margin * np.linalg.norm(self.jacobian[rows], axis=1), max_margins)
        values, scale = outputs[rows] + margins, context.config.descent.backtrack_factor**backtracks
        for fraction in _RELAXATIONS:
            relaxed = np.where(values > 0, fraction * scale * values, values)
            constraints = np.r_[self.jacobian[rows], eye, -eye], np.r_[relaxed, point - 1, -point]
            if solution := solve_constrained_step(factor, gradient, *constraints):
                self.multipliers = solution[1][: self.constraint_count] * scale
                return np.clip(solution[0], -point, 1 - point)
        self.multipliers = np.zeros(self.constraint_count)
        return np.zeros(len(point))

    def _select_step(self, context: Context, outputs: Floats) -> None:
        merits = np.nan_to_num(self._compute_merits(outputs), nan=math.inf, posinf=math.inf)
        best, merit = int(merits.argmin()), float(self._compute_merits(self.outputs[None])[0])
        if not merits[best] < merit:
            # A step may fail only because the constraints or the residuals are curved. So first
            # try it again with the second-order correction.
            error = outputs[0] - self.outputs - self.jacobian @ self.moves[0]
            can_correct = not self.correction.any() and np.isfinite(error).all() and error[1:].any()
            self.correction = error if can_correct else np.zeros(len(error))
            self.backtrack_count += 0 if can_correct else len(outputs)
            has_stalled = self.backtrack_count >= context.config.descent.max_backtrack_count
            (self._handle_stall if has_stalled else self._schedule_steps)(context)
            return
        self._learn_step(context, outputs[best], self.moves[best], self.backtrack_count + best)
        self.point[context.genome.real_indices] += self.moves[best]
        self.outputs, self.backtrack_count = outputs[best], 0
        self.gains = np.append(self.gains[1:], merit - merits[best])
        is_feasible = (self.outputs[1 : 1 + self.constraint_count] <= 0).all()
        min_gain = max(1e-13 * abs(merit), self.min_progress * (merits[best] - self.incumbent_key))
        self.is_done = bool(is_feasible and self.gains.sum() <= min_gain)
        self._schedule_probes(context)

    def _compute_merits(self, outputs: Floats) -> Floats:
        violations = np.maximum(outputs[:, 1 : 1 + self.constraint_count], 0)
        return outputs[:, 0] + violations @ self.penalty_weights


class QuasiNewton(Descent):
    """Sequential quadratic programming with Powell's damped BFGS. Constraints are optional."""

    def __init__(self, context: Context, point: Floats, budget: float, key: float) -> None:
        super().__init__(context, point, budget, key)
        self.min_progress = context.config.descent.bfgs_min_progress
        self.hessian, self.last_move = np.empty((0, 0)), np.empty(0)

    def _factor_hessian(self, context: Context, backtracks: int) -> Floats:
        scale = context.config.descent.backtrack_factor**backtracks
        return np.linalg.cholesky(self.hessian).T / math.sqrt(scale)

    def _learn_step(self, context: Context, outputs: Floats, move: Floats, backtracks: int) -> None:
        self.last_move = move
        if not self.constraint_count and outputs[0] <= context.trials.best_key:
            # For CMA-ES: the contour that lies one step's gain above the point.
            context.hints.covariance = np.linalg.inv(self.hessian) * (self.outputs[0] - outputs[0])

    def _handle_new_jacobian(self, previous: Floats) -> None:
        if not len(self.hessian):  # the first step is a fifth of the cube's side
            self.hessian = 5 * (np.linalg.norm(self.jacobian[0]) or 1.0) * np.eye(len(self.moves.T))
            return
        if not len(s := self.last_move):  # the same point was probed again
            return
        # Nocedal and Wright's notation: y is the change in the gradient of the Lagrangian.
        y = np.append(1, self.multipliers[: self.constraint_count]) @ (self.jacobian - previous)
        bs = self.hessian @ s
        sbs, sy = s @ bs, s @ y
        if 0 < sy < sbs:  # BFGS is slow to lower a curvature that it overestimates
            scale = max(sy / sbs, 0.1)
            self.hessian, bs, sbs = scale * self.hessian, scale * bs, scale * sbs
        if sy < 0.2 * sbs:
            theta = 0.8 * sbs / (sbs - sy)
            y, sy = theta * y + (1 - theta) * bs, 0.2 * sbs
        self.hessian += np.outer(y, y) / sy - np.outer(bs, bs) / sbs
        self.last_move = np.empty(0)


class GaussNewton(Descent):
    """Levenberg-Marquardt on the residuals.

    Each gene's step is proportional to its magnitude, and shrinks as it nears a bound (Coleman
    and Li), since a parameter at its bound often disables a part of the model.
    """

    def __init__(self, context: Context, point: Floats, budget: float, key: float) -> None:
        super().__init__(context, point, budget, key)
        self.min_progress = context.config.descent.gauss_newton_min_progress
        self.bound_fraction = context.config.descent.gauss_newton_bound_fraction
        self.damping = 0.0

    def _factor_hessian(self, context: Context, backtracks: int) -> Floats:
        jacobian = self.jacobian[1 + self.constraint_count :]
        point = self.point[context.genome.real_indices]
        distance = 1 if self.constraint_count else np.where(self.jacobian[0] > 0, point, 1 - point)
        scales = _compute_gene_scales(context, self.point) * np.sqrt(distance + 1e-9)
        self.damping = self.damping or 1e-2 * float(((jacobian * scales) ** 2).sum(axis=0).max())
        diagonal = math.sqrt(self.damping * _compute_damping_factor(backtracks)) / scales
        return math.sqrt(2) * np.linalg.qr(np.r_[jacobian, np.diag(diagonal)], mode="r")

    def _compute_gradient(self, outputs: Floats) -> Floats:
        rows = slice(1 + self.constraint_count, None)
        return 2 * outputs[rows] @ self.jacobian[rows]

    def _learn_step(self, context: Context, outputs: Floats, move: Floats, backtracks: int) -> None:
        predicted = self.outputs + self.correction + self.jacobian @ move
        residuals = predicted[1 + self.constraint_count :]
        gain_ratio = (self.outputs[0] - outputs[0]) / (self.outputs[0] - residuals @ residuals)
        self.damping *= _compute_damping_factor(backtracks)
        self.damping *= 0.1 if gain_ratio > 0.7 else 0.5 if gain_ratio > 0.25 else 2

    def _handle_new_jacobian(self, previous: Floats) -> None:
        self.jacobian[0] = self._compute_gradient(self.outputs)


def _compute_damping_factor(backtracks: int) -> float:
    """Return the product of 4, 8, 16 and so on, with one factor for each rejected step."""
    return 2 ** (backtracks * (backtracks + 3) / 2)


def _compute_gene_scales(context: Context, point: Floats) -> Floats:
    """Return each real gene's magnitude as a fraction of its range, which may be far too wide."""
    indices = context.genome.real_indices
    genes = context.genome.layout[indices]
    magnitudes = np.abs(point[indices] + genes["low"] / (genes["high"] - genes["low"]))
    return np.where(genes["kind"] == GeneKind.LOG_REAL, 0.2, np.minimum(magnitudes + 0.01, 1))


def _estimate_precision(values: Floats) -> float:
    """Return the relative precision of `values`, which a program may have printed in few digits."""
    sample = values[np.isfinite(values)][:40].tolist()
    digit_counts = (n for n in range(4, 14) if all(float(f"{x:.{n}g}") == x for x in sample))
    return 10.0 ** (1 - next(digit_counts, 17))


def solve_constrained_step(
    factor: Floats, gradient: Floats, jacobian: Floats, values: Floats
) -> tuple[Floats, Floats] | None:
    """Minimize `gradient@d + |factor@d|²/2` subject to `values + jacobian@d <= 0`.

    Returns d and the multipliers, or None if the constraints are inconsistent. It is solved as
    Lawson and Hanson's least-distance problem.
    """
    inverse = np.linalg.inv(factor)
    newton_step = -inverse @ (inverse.T @ gradient)
    normals, violations = -jacobian @ inverse, values + jacobian @ newton_step
    if violations.max() <= 0:
        return newton_step, np.zeros(len(values))
    norms = np.maximum(np.linalg.norm(normals, axis=1), 1e-100)
    distances = violations / norms
    scale = distances.max()
    system = np.r_[normals.T / norms, np.maximum(distances / scale, -1e12)[None]]
    try:
        weights = nnls(system, np.append(np.zeros(len(gradient)), 1.0), maxiter=20 * len(values))[0]
    except RuntimeError, ValueError:  # it did not converge, or the numbers overflowed
        return None
    if (residual := 1 - system[-1] @ weights) < 1e-12:
        return None
    step = newton_step + inverse @ system[:-1] @ weights * scale / residual
    return step, weights / norms * scale / residual


def solve_bounded_step(factor: Floats, gradient: Floats, point: Floats, fraction: float) -> Floats:
    """Return Newton's step from `point`, covering at most `fraction` of the way to each bound.

    A gene that reaches that limit is fixed there, and the others are solved for again.
    """
    hessian, step = factor.T @ factor, np.zeros(len(point))
    is_free = ~(((point <= 0) & (gradient > 0)) | ((point >= 1) & (gradient < 0)))
    while is_free.any():
        reduced_gradient = gradient[is_free] + hessian[is_free][:, ~is_free] @ step[~is_free]
        upper = factor if is_free.all() else np.linalg.qr(factor[:, is_free], mode="r")
        step[is_free] = -np.linalg.solve(upper, np.linalg.solve(upper.T, reduced_gradient))
        clipped = np.clip(step, -fraction * point, fraction * (1 - point))
        is_clipped, step = clipped != step, clipped
        if not (is_clipped & is_free).any():
            break
        is_free &= ~is_clipped
    return step
