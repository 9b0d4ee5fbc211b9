"""Estimating a system's parameters, noise and integration steps by multiple shooting."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.dynamics import shooting
from bharal.dynamics.sample import SeriesSample
from bharal.dynamics.shooting import Limits, ShootingProblem, solve_shooting_problem
from bharal.dynamics.weak_form import PROPORTIONAL_NOISE_COST, compute_noise_scale
from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.expression.simplifier import build_term, remove_identities
from bharal.expression.tree import Call, Expression, Parameter, call
from bharal.inference.effective_size import estimate_bartlett_fraction
from bharal.inference.fit_data import FitConfig
from bharal.inference.levenberg_marquardt import SolverOptions, allocate_normal_equations
from bharal.inference.serial_correlation import estimate_independent_fraction
from bharal.models.metrics import compute_rms
from bharal.runtime.budget import Budget

_RESOLUTION = 3e-7  # the smallest noise SD, relative to a state's RMS
_FIT_OVERHEAD = 3e5  # the work of one fit outside the kernel
_COEFFICIENT_PRIOR_SD = FitConfig().coefficient_prior_sd  # relative, as in a formula
_EVALUATE = SolverOptions(-1, math.inf, 0.0, 0.0)


class SystemNoise(NamedTuple):
    """The noise model of each measured state. A hidden state shares that of its source."""

    sds: Floats  # of the measurement residuals and of the defects, by state
    asinh_scales: Floats  # see `SmoothedState`
    reference_path: Floats  # gives the proportional part, and the scale of each hidden state
    is_deterministic: bool = False  # whether the ratios are fixed, so that each run is a simulation

    @property
    def total_sds(self) -> Floats:
        """The SD of each state's measurement and process noise together."""
        return np.hypot(*self.sds)

    @property
    def ratios(self) -> Floats:
        """The SD of each state's process noise over that of its measurement noise."""
        return self.sds[1] / self.sds[0]

    def with_ratios(self, ratios: Any) -> SystemNoise:
        """Return the noise with the same `total_sds` and new `ratios`."""
        measurement_sds = self.total_sds / np.hypot(1, ratios)
        return self._replace(sds=np.array([measurement_sds, measurement_sds * ratios]))


@dataclass(frozen=True, eq=False)
class SystemFit:
    """A system's rates with fitted parameters."""

    rates: tuple[Expression, ...]  # without the sample's `couplings`
    path: Floats  # rows by states
    noise: SystemNoise
    substep_counts: NDArray[np.int64]  # of each interval's integration
    nll: float  # the negative log-likelihood, with the path integrated out
    residuals: Floats  # of the measured states; see `ShootingProblem`
    information_root: Floats  # R, where R'R is Fisher's information about the parameters
    projected_residuals: Floats  # z, where R @ step = z gives the Gauss-Newton step
    independent_fraction: float  # the effective sample size over the row count

    @cached_property
    def parameters(self) -> list[Parameter]:
        """The parameters, in the order of `information_root`."""
        return shooting.list_system_parameters(self.rates)

    @cached_property
    def parameter_cost(self) -> float:
        """The Laplace term of a formula's score: the nats that encode the parameters."""
        nodes = trees.iter_nodes(Call(Op.ADD, self.rates))
        exponents = {x.args[1] for x in nodes if isinstance(x, Call) and x.op == Op.POW}
        prior_sds = [
            1.0 if parameter in exponents else _COEFFICIENT_PRIOR_SD * abs(parameter.value)
            for parameter in self.parameters
        ]
        return float(np.log1p(np.linalg.svdvals(self.information_root * prior_sds) ** 2).sum() / 2)

    @cached_property
    def covariance(self) -> Floats:
        """The covariance of `parameters`."""
        norms = np.linalg.norm(self.information_root, axis=0)
        inverse = np.linalg.pinv(self.information_root / norms, 1e-14) / norms[:, None]
        return inverse @ inverse.T / self.independent_fraction

    def find_inert_parameters(self) -> NDArray[np.bool_]:
        """Mark the parameters that barely change the simulation, even when they are doubled."""
        scales = np.array([abs(parameter.value) for parameter in self.parameters])
        return (self.information_root**2).sum(axis=0) * scales**2 < 1

    def discount_parameter_cost(self, independent_fraction: float) -> float:
        """Return `parameter_cost` if only `independent_fraction` of the rows count."""
        digits_saved = len(self.projected_residuals) * math.log(independent_fraction) / 2
        return max(self.parameter_cost + digits_saved, 0.0)

    def compare(self, cost: float, other: SystemFit, other_cost: float) -> float:
        """Return this fit's description length minus that of `other`, given structure costs."""
        closer = min(self, other, key=lambda fit: fit.nll)  # whose residuals are the noise
        fraction = closer.independent_fraction

        def compute_length(fit: SystemFit) -> float:
            return fraction * fit.nll + fit.discount_parameter_cost(fraction)

        return compute_length(self) + cost - compute_length(other) - other_cost


def add_couplings(rates: Sequence[Expression], sample: SeriesSample) -> list[Expression]:
    """Return `rates`, with the term that couples each hidden state of `sample` to its anchor."""
    coupled = [*rates]
    for anchor, product in sample.couplings.items():
        term = remove_identities(build_term(1.0, product))
        coupled[anchor] = term if rates[anchor] == 0 else call(Op.ADD, term, rates[anchor])
    return coupled


class SystemEstimator:
    """Fits any rates to `sample`, within the time of `budget`. `work` estimates nanoseconds."""

    def __init__(
        self, sample: SeriesSample, budget: Budget | None = None, limits: Limits | None = None
    ) -> None:
        series, lags = sample.series, range(sample.lag_count + 1)
        self.sample, self.config = sample, sample.config
        self.budget, self.limits, self.work = budget or Budget(), limits or {}, 0.0
        self.is_measured = ~np.isnan(series.values)
        self._rows = rows = series.find_step_rows(sample.lag_count)
        self._min_sds = _RESOLUTION * sample.state_scales
        self._durations = np.diff(series.times)[rows]
        self._neighbors = np.where(np.isin(rows, series.bounds), rows + 1, rows - 1)
        state_count, input_count = len(sample.state_names), len(series.inputs)
        self._measured_count, self._noise_sources = len(series.states), sample.sources
        padding = np.full((len(series.times), len(sample.hidden)), np.nan)
        self._observed = np.c_[series.values, padding]
        run_indices = {label: index for index, label in enumerate(sample.run_labels)}
        by_segment = np.array([run_indices[label] for label in series.labels], np.int64)
        self._run_indices = by_segment[series.get_run_indices()[rows]]
        self._width = state_count * len(lags)
        self._sources: list[int] = []
        for lag in lags:
            self._sources += [
                (sample.lag_count - lag) * state_count + i for i in range(state_count)
            ]
            self._sources += [self._width + lag * input_count + i for i in range(input_count)]
        self._forcing = np.zeros((input_count * len(lags), 4, len(rows)))
        if sample.time_step:
            self._forcing[:, 0] = np.hstack([series.forcing[rows - lag] for lag in lags]).T
        for power in range(0 if sample.time_step else 4):
            derivatives = sample.evaluate_inputs(rows, 0.5, power)
            self._forcing[:, power] = derivatives * self._durations**power / math.factorial(power)
        self._system = allocate_normal_equations(0)

    def create_initial_fit(
        self, path: Floats, asinh_scales: Floats, noise_ratio: float
    ) -> SystemFit:
        """Return a starting point for `fit`, which has no rates and an infinite NLL."""
        sds = np.outer([0.0, self.config.initial_noise_sd], self.sample.state_scales)
        noise = SystemNoise(sds, asinh_scales, path).with_ratios(noise_ratio)
        counts = np.ceil(
            self.config.initial_substeps * self._durations / np.median(self._durations)
        )
        counts = counts.clip(1, self.config.max_substep_count).astype(np.int64)
        counts, empty = counts * (not self.sample.time_step), np.zeros((0, 0))
        return SystemFit((), path, noise, counts, math.inf, empty, empty, empty, 1.0)

    def find_exact_states(self, noise: SystemNoise) -> NDArray[np.bool_]:
        """Return a mask of the states whose `noise` is at the resolution of the simulation."""
        return noise.total_sds < self.config.exact_noise_factor * self._min_sds

    def find_misfit_states(self, fit: SystemFit) -> NDArray[np.bool_]:
        """Mark the measured states whose errors are more than independent measurement noise."""
        is_disturbed = fit.noise.ratios > self.config.process_noise_ratio
        is_correlated = fit.independent_fraction < self.config.min_white_noise_fraction
        return (is_disturbed | is_correlated) & ~self.find_exact_states(fit.noise)

    def estimate_free_run_fraction(self, errors: Floats) -> float:
        """Return the effective sample size of one state's free-run `errors`, over their count.

        Correlated errors are mostly those of the equations, which more rows do not average out.
        """
        fraction, config = estimate_bartlett_fraction(errors), self.config
        if fraction >= config.min_white_noise_fraction:
            return fraction
        max_count = config.max_correlated_row_count
        if not self.sample.series.inputs:  # nothing repeats a motion, to tell it from a disturbance
            max_count = min(max_count, config.undriven_row_count * len(self.sample.run_labels))
        return min(fraction, max_count / len(errors))

    def simulate(self, fit: SystemFit, path: Floats) -> Floats:
        """Return a free-run simulation of each run, from its first rows in `path`."""
        frequency = (fit.substep_counts / self._durations).max()
        counts = np.rint(frequency * self._durations).clip(max=self.config.max_substep_count)
        counts = np.maximum(counts.astype(np.int64), fit.substep_counts)
        initial = replace(fit, path=path, substep_counts=counts)
        problem = self._build_problem(fit.rates, initial, is_chained=True)
        solve_shooting_problem(problem, _EVALUATE)
        return problem.path.reshape(path.shape)

    def can_simulate(self, fit: SystemFit) -> bool:
        """Return whether each run, from its measured start, is finite and is not trapped at 0."""
        series, measured_count = self.sample.series, self._measured_count
        path, first_rows = self._observed.copy(), series.bounds[:-1]
        path[first_rows, :measured_count] = self.sample.first_values
        simulated = self.simulate(fit, np.where(np.isnan(path), fit.path, path))
        simulated_peaks, fitted_peaks = (
            np.maximum.reduceat(np.abs(values[:, :measured_count]), first_rows)
            for values in (simulated, fit.path)
        )
        leaves_zero = fitted_peaks > self.config.outlier_threshold * fit.noise.sds[0]
        is_trapped = (simulated_peaks == 0) & leaves_zero
        has_rate = [rate != 0 for rate in fit.rates[:measured_count]]
        return bool(np.isfinite(simulated).all() and not (is_trapped & has_rate).any())

    def fit_deterministic(
        self, rates: Sequence[Expression], initial: SystemFit
    ) -> SystemFit | None:
        """Fit `rates` with no process noise, which minimizes the error of a free-run simulation.

        The process noise of `initial` is removed in stages.
        """
        config, constant = self.config, np.full(self._measured_count, math.inf)
        sds = np.maximum(config.initial_noise_sd * self.sample.state_sds, self._min_sds)
        fit: SystemFit | None = replace(initial, rates=tuple(rates))
        *loose_ratios, final_ratio = config.deterministic_ratios
        for ratio in (*(x for x in loose_ratios if x < initial.noise.ratios.max()), final_ratio):
            if fit:
                noise = SystemNoise(np.outer([1, ratio], sds), constant, fit.path, True)
                fit = self.fit(fit.rates, replace(fit, noise=noise))
                sds = fit.noise.sds[0] if fit else sds
        return fit

    def fit_with_fixed(self, fit: SystemFit, name: str, value: float) -> SystemFit | None:
        """Refit with the parameter `name` of `fit.parameters` fixed at `value`, for a profile."""
        problem = self._build_problem(fit.rates, fit)
        index = [parameter.name for parameter in fit.parameters].index(name)
        problem.equations.parameters[index] = problem.equations.limits[index] = value
        steps, rounds = self.config.max_solver_steps, self.config.noise_round_count
        solved = self._solve(problem, fit, math.inf, steps, rounds)
        return solved and self._read_solution(fit.rates, problem, solved)

    def fit(
        self,
        rates: Sequence[Expression],
        initial: SystemFit,
        margin: float = math.inf,
        max_steps: int | None = None,
        round_count: int | None = None,
    ) -> SystemFit | None:
        """Fit `rates` from `initial`, stopping early if the NLL stays `margin` nats above its NLL.

        Each round takes up to `max_steps` and updates the noise. Return None if the fit diverges.
        """
        problem = self._build_problem(rates, initial)
        max_steps = self.config.max_solver_steps if max_steps is None else max_steps
        round_count = round_count or self.config.noise_round_count
        fit = self._solve(problem, initial, margin, max_steps, round_count)
        return fit and self._read_solution(rates, problem, fit)

    def linearize(
        self, rates: Sequence[Expression], initial: SystemFit
    ) -> tuple[Floats, Floats] | None:
        """Return the `information_root` and `projected_residuals` of `rates`, without fitting."""
        problem = self._build_problem(rates, initial)
        is_finite = self._solve(problem, initial, math.inf, max_steps=0, round_count=1)
        return _read_information(problem) if is_finite else None

    def _solve(
        self,
        problem: ShootingProblem,
        initial: SystemFit,
        margin: float,
        max_steps: int,
        round_count: int,
    ) -> SystemFit | None:
        """Solve `problem` in place. Return `initial` with the new noise and NLL, if finite."""
        noise, threshold = initial.noise, self.is_measured.sum() / 2 + 2 * margin
        for _ in range(round_count):
            problem.weights[:] = self._compute_weights(noise).reshape(2, -1)
            step_count = self._limit_steps(max_steps, problem)
            options = SolverOptions(step_count, threshold, self.config.solver_tolerance, 1.0)
            if not solve_shooting_problem(problem, options) < math.inf:
                return None
            (noise, nll, gain), threshold = self._update_noise(problem, noise), math.inf
            is_rejected = nll - 2 * gain > initial.nll + margin
            if gain < self.config.min_noise_gain or is_rejected or self.budget.is_out_of_time():
                break
        self.work += problem.status["pass_count"] * _estimate_pass_work(problem) + _FIT_OVERHEAD
        return replace(initial, noise=noise, nll=nll) if math.isfinite(nll) else None

    def _limit_steps(self, max_steps: int, problem: ShootingProblem) -> int:
        if self.budget.seconds is None:
            return max_steps
        remaining_seconds = max(self.budget.seconds - self.budget.get_elapsed_seconds(), 0.0)
        return min(max_steps, int(1e9 * remaining_seconds / _estimate_pass_work(problem)))

    def _update_noise(
        self, problem: ShootingProblem, noise: SystemNoise
    ) -> tuple[SystemNoise, float, float]:
        """Return MacKay's update of the variances, the NLL that it predicts, and its gain."""
        is_used, config = problem.weights > 0, self.config
        min_ratio, max_ratio = config.min_noise_ratio, config.max_noise_ratio
        squares = self._sum_by_source(problem.residuals**2)
        dof = self._sum_by_source(np.where(is_used, 1 - problem.leverages, 0.0).clip(0, 1))
        if noise.is_deterministic:
            sds = noise.sds * np.sqrt((squares.sum(axis=0) + 1e-9) / (dof.sum(axis=0) + 1e-9))
            sds = sds * np.maximum(self._min_sds / sds[0], 1)
        else:
            sds = noise.sds * np.sqrt((squares + 1e-9) / (dof + 1e-9))
            min_sds = np.maximum([sds[1] / max_ratio, sds[0] * min_ratio], self._min_sds)
            sds = np.maximum(sds, min_sds)
        new, factors = noise._replace(sds=sds), (sds / noise.sds) ** 2
        gain = float((squares - squares / factors - dof * np.log(factors)).sum() / 2)
        # Laplace's method integrates the path out.
        pivots = problem.system.factor.diagonal()[: len(problem.path)]
        nll = np.vdot(problem.residuals, problem.residuals) / 2 + np.log(pivots).sum()
        nll -= np.log(problem.weights[is_used]).sum()
        # A ratio between its extremes is one more parameter, whose information is half the count.
        distances = np.minimum(np.log(new.ratios / min_ratio), np.log(max_ratio / new.ratios))
        costs = np.log1p(dof.sum(axis=0) / 2) / 2 * distances.clip(0, 1)
        costs = costs * (not noise.is_deterministic)
        costs += PROPORTIONAL_NOISE_COST * (new.asinh_scales < math.inf)
        return new, float(nll - gain + costs @ ~self.find_exact_states(new)), gain

    def _sum_by_source(self, values: Floats) -> Floats:
        """Sum `values`, laid out as the residuals, by source. Omit the hidden states' priors."""
        totals = values.reshape(2, *self._observed.shape).sum(axis=1)
        return np.array(
            [totals[0, : self._measured_count], np.bincount(self._noise_sources, totals[1])]
        )

    def _build_problem(
        self, rates: Sequence[Expression], initial: SystemFit, is_chained: bool = False
    ) -> ShootingProblem:
        coupled = add_couplings(rates, self.sample)
        equations = shooting.compile_equations(coupled, self._sources, self.limits)
        lag_count = self.sample.lag_count
        state_count, parameter_count = len(rates), len(equations.parameters)
        path_size, size = initial.path.size, initial.path.size + parameter_count
        if len(self._system.step) <= size:
            self._system = allocate_normal_equations(size + 64)
            first_rows = np.maximum(np.arange(path_size) // state_count - 1 - lag_count, 0)
            self._system.first_columns[:path_size] = first_rows * state_count
        self._system.counts[:] = path_size, size
        order = np.argsort(-initial.substep_counts * (not is_chained), stable=True)
        rows, durations = self._rows[order], self._durations[order]
        forcing, noise = np.ascontiguousarray(self._forcing[:, :, order]), initial.noise
        counts, runs = initial.substep_counts[order], self._run_indices[order]
        return ShootingProblem(
            equations,
            shooting.Intervals(rows, durations, counts, forcing, runs, lag_count, is_chained),
            shooting.allocate_stages(state_count, self._width, parameter_count),
            self._system,
            np.zeros(1, shooting.STATUS)[0],
            np.where(np.isnan(self._observed), noise.reference_path, self._observed).ravel(),
            weights=np.zeros((2, path_size)),
            residuals=np.zeros((2, path_size)),
            leverages=np.zeros((2, path_size)),
            path=initial.path.flatten(),
            step_scales=np.where(equations.parameters == 0, 1.0, np.abs(equations.parameters)),
            base_point=np.zeros(size),
            endpoints=np.zeros((len(order), state_count, 1 + self._width + parameter_count)),
        )

    def _compute_weights(self, noise: SystemNoise) -> Floats:
        """Return the weights of the measurement residuals and of the defects, by row and state."""
        state_scales, rows = self.sample.state_scales, self._rows
        measured_path, hidden_path = np.hsplit(noise.reference_path, [self._measured_count])
        scales = compute_noise_scale(measured_path / state_scales, noise.asinh_scales)
        diffusion = np.sqrt(self._durations / self._durations.mean())[:, None]
        # A defect's SD may not depend on its end row, or proportional noise would explain it away.
        defect_sds = noise.sds[1] * diffusion * np.maximum(scales[rows], scales[self._neighbors])
        weights = np.zeros((2, *noise.reference_path.shape))
        measured, hidden = np.split(weights, [self._measured_count], axis=2)
        measured[1, rows + 1] = 1 / np.maximum(defect_sds, self._min_sds)
        measured_weights = 1 / np.maximum(noise.sds[0] * scales, self._min_sds)
        prior_weights = (measured[1, :, :1] == 0) * self.config.unmeasured_weight
        measured[0] = np.where(self.is_measured, measured_weights, prior_weights / state_scales)
        if sources := self._noise_sources[self._measured_count :]:
            hidden_scales = np.array([compute_rms(values) or 1.0 for values in hidden_path.T])
            is_constant = np.ptp(hidden_path, axis=0) == 0
            hidden_sds = np.where(is_constant, hidden_scales, hidden_path.std(axis=0))
            sds = np.maximum(noise.sds[1] * diffusion, self._min_sds)
            spreads = np.maximum(self.sample.state_sds, self._min_sds)
            hidden[0] = prior_weights / hidden_scales
            hidden[1, rows + 1] = (spreads / sds)[:, sources] / hidden_sds
        return weights

    def _read_solution(
        self, rates: Sequence[Expression], problem: ShootingProblem, fit: SystemFit
    ) -> SystemFit | None:
        if not (information := _read_information(problem)):
            return None
        root, projected_residuals = information
        names = (parameter.name for parameter in shooting.list_system_parameters(rates))
        values = dict(zip(names, problem.equations.parameters.tolist(), strict=True))
        residuals = problem.residuals.reshape(2, *fit.path.shape)
        # A source and its hidden states share their process noise. The largest defects show it.
        is_source = np.equal.outer(range(self._measured_count), self._noise_sources)
        largest = np.where(is_source, (residuals[1] ** 2).sum(axis=0), -1.0).argmax(axis=1)
        defects, residuals = residuals[1][:, largest], residuals[..., : self._measured_count]
        dominant = np.where(fit.noise.ratios > 1, defects, residuals[0])
        inexact = dominant.T[~self.find_exact_states(fit.noise)]
        estimate: Callable[[Floats], float] = estimate_independent_fraction
        if fit.noise.is_deterministic:
            estimate = self.estimate_free_run_fraction
        return replace(
            fit,
            rates=tuple(shooting.set_system_values(rate, values) for rate in rates),
            path=problem.path.reshape(fit.path.shape),
            residuals=residuals,
            information_root=root,
            projected_residuals=projected_residuals,
            independent_fraction=min((estimate(x[x != 0]) for x in inexact), default=1.0),
        )

    def refine(self, fit: SystemFit) -> SystemFit | None:
        """Refit with the best noise ratios, and then with the substeps that the noise requires."""
        fit = self._optimize_noise_ratios(fit)
        if self.sample.time_step or self.budget.is_out_of_time():
            return fit
        weights, config = self._compute_weights(fit.noise).reshape(2, -1), self.config

        def compute_defects(counts: NDArray[np.int64]) -> Floats:
            problem = self._build_problem(fit.rates, replace(fit, substep_counts=counts))
            problem.weights[:] = weights
            solve_shooting_problem(problem, _EVALUATE)
            return problem.residuals[1].reshape(fit.path.shape)[self._rows + 1]

        counts, min_counts = fit.substep_counts, np.ceil(fit.substep_counts / 2)
        for _ in range(config.noise_round_count):  # the error is of fourth order in a short step
            errors = np.abs(compute_defects(counts) - compute_defects(2 * counts)).max(axis=1)
            factors = np.nan_to_num(errors / config.max_integration_error, nan=np.inf) ** 0.25
            max_counts = np.minimum(config.max_substep_growth * counts, config.max_substep_count)
            required = np.ceil(counts * factors).clip(min_counts, max_counts).astype(np.int64)
            if (required == counts).all():
                break
            counts = min_counts = required
        is_similar = counts.sum() > config.substep_refit_fraction * fit.substep_counts.sum()
        if is_similar and (counts <= fit.substep_counts).all():
            return fit
        return self.fit(fit.rates, replace(fit, substep_counts=counts))

    def _optimize_noise_ratios(self, fit: SystemFit) -> SystemFit:
        """Restart from the middle and the extreme ratios, since the variances converge slowly."""
        if self.budget.is_out_of_time() or fit.noise.is_deterministic:
            return fit
        config, round_count = self.config, 2 * self.config.noise_round_count
        best = self.fit(fit.rates, fit, round_count=round_count) or fit
        for ratio in (config.mid_noise_ratio, config.min_noise_ratio, config.max_noise_ratio):
            ratios, is_inexact = best.noise.ratios, ~self.find_exact_states(best.noise)
            if ratio == config.mid_noise_ratio:
                should_try = (ratios > 1).any()
            else:  # an extreme is tried from the middle, but not from the other extreme
                is_low = ratios < config.max_ratio_for_min_restart
                is_near = is_low if ratio == config.min_noise_ratio else ratios > 1
                distances = abs(np.log(ratios / ratio)[is_inexact])
                should_try = is_near.all() & (distances > config.min_ratio_restart_distance).any()
            if should_try and is_inexact.any() and not self.budget.is_out_of_time():
                initial = replace(best, noise=best.noise.with_ratios(ratio))
                margin = config.ratio_restart_margin * len(ratios)
                other = self.fit(best.rates, initial, margin, round_count=round_count)
                best = other if other and other.nll < best.nll else best
        return best

    def optimize_variance_model(self, fit: SystemFit) -> SystemFit:
        """Refit with the likeliest asinh scales, and noise that grows along the fitted path."""
        if self.find_exact_states(fit.noise).all() or fit.noise.is_deterministic:
            return fit
        alternatives, fits = [self._estimate_asinh_scales(fit)], [fit]
        if (fit.noise.ratios < 1).any():  # a weakly weighted path hides how small its errors can be
            alternatives.append(np.minimum(alternatives[0], self.config.asinh_scales[-2]))
        for scales in np.unique(alternatives, axis=0):
            initial = replace(fit, noise=SystemNoise(fit.noise.sds, scales, fit.path))
            if other := self.fit(fit.rates, initial, round_count=2 * self.config.noise_round_count):
                fits.append(other)
        return min(fits, key=lambda fit: fit.nll)

    def _estimate_asinh_scales(self, fit: SystemFit) -> Floats:
        weights = self._compute_weights(fit.noise)[..., : self._measured_count]
        path, state_scales = fit.path[:, : self._measured_count], self.sample.state_scales
        errors = np.where(weights > 0, fit.residuals / weights, 0.0).sum(axis=0) * self.is_measured
        counts, costs = self.is_measured.sum(axis=0), []
        for asinh_scale in self.config.asinh_scales:
            scales = compute_noise_scale(path / state_scales, asinh_scale)
            variance = ((errors / scales / state_scales) ** 2).sum(axis=0) / counts + _RESOLUTION**2
            nll = counts * np.log(variance) / 2 + (np.log(scales) * self.is_measured).sum(axis=0)
            costs.append(nll + PROPORTIONAL_NOISE_COST * (asinh_scale < math.inf))
        return np.array(self.config.asinh_scales)[np.argmin(costs, axis=0)]


def _read_information(problem: ShootingProblem) -> tuple[Floats, Floats] | None:
    """Return the `information_root` and `projected_residuals` of a solved `problem`, if finite."""
    path_size, size = problem.system.counts
    block = problem.system.factor[path_size : size + 1, path_size:size]
    root = np.tril(block[:-1]).T / problem.step_scales
    return (root, block[-1].copy()) if np.isfinite(root).all() else None


def _estimate_pass_work(problem: ShootingProblem) -> float:
    """Estimate the nanoseconds that one linearization of `problem` takes."""
    depth, node_count = problem.endpoints.shape[2], len(problem.equations.tape.steps)
    stage_count = np.maximum(4 * problem.intervals.substep_counts, 1).sum()
    simulation = stage_count * node_count * (3 + depth / 4)
    return float(simulation + len(problem.path) * depth * (30 + depth / 2))
