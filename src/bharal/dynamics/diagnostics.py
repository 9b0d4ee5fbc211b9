"""The descriptions of a fitted system's noise, and the warnings about it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.dynamics.estimation import SystemEstimator, SystemFit, add_couplings
from bharal.dynamics.sample import SeriesSample, compute_roughness
from bharal.dynamics.selection import StepwiseSelection
from bharal.expression import tree as trees
from bharal.expression.printer import quote_name
from bharal.models.formula.estimates import Constant
from bharal.models.formula.model import Formula
from bharal.models.formula.noise import NoiseModel


def describe_noise(estimator: SystemEstimator, fit: SystemFit) -> Iterator[str]:
    """Yield a description of each state's noise in `fit`."""
    sample = estimator.sample
    for state, is_exact in enumerate(estimator.find_exact_states(fit.noise)):
        scale, asinh_scale = sample.state_scales[state], fit.noise.asinh_scales[state]
        sd = 0.0 if is_exact else fit.noise.total_sds[state] * sample.noise_reduction
        sd = sd if asinh_scale == math.inf else sd / scale / math.hypot(1, asinh_scale)
        min_magnitude = scale if asinh_scale < sample.config.proportional_asinh_scale else 0.0
        outlier_count = sample.outlier_states.count(state)
        yield str(NoiseModel("normal", sd, asinh_scale * scale, min_magnitude, 1.0, outlier_count))


def generate_diagnostics(
    selection: StepwiseSelection,
    fit: SystemFit,
    rates: Sequence[Formula],
    constants: Sequence[Constant],
) -> Iterator[str]:
    """Yield warnings about `fit`, whose printed rates are `rates`, the most severe first."""
    estimator, sample, config = selection.estimator, selection.estimator.sample, selection.config
    is_discrete, state_sds = bool(sample.time_step), sample.state_sds
    is_noisy = ~estimator.find_exact_states(fit.noise) & (state_sds > 0)
    is_null = [
        not trees.list_variables(r.form) if is_discrete else r.expression == 0
        for r in rates[: len(state_sds)]
    ]

    def format_states(mask: NDArray[np.bool_]) -> str:
        return ", ".join(quote_name(sample.series.states[state]) for state in np.flatnonzero(mask))

    if not estimator.can_simulate(fit):
        yield (
            "The equations cannot be simulated from the first row of every run: they blow up, or "
            "a state never leaves 0."
        )
    if unidentified := [constant.name for constant in constants if math.isnan(constant.error)]:
        yield (
            f"The rows do not identify {', '.join(unidentified)}: other values fit as well. "
            "Replace one of them by a number, or measure another state."
        )
    if unexplained := format_states(is_noisy & is_null):
        yield f"No equation does better than a constant for {unexplained}."
    if unresolved := format_states(_find_unresolved(sample, fit, state_sds) & (not is_discrete)):
        yield (
            f"The rows are too far apart to resolve the motion of {unresolved}, or noise hides "
            "it, so these equations are only a guess. Measure more often."
        )
    if unexplained or unresolved:
        return
    if not is_discrete and (disturbed := format_states(is_noisy & _find_disturbed(estimator, fit))):
        yield (
            f"The equations follow {disturbed} from row to row, but not exactly over a "
            "run: the process is disturbed, or a term or a state is missing."
        )
    for state, (candidates, rate) in enumerate(zip(selection.candidates, rates, strict=True)):
        # The same rate plus a term that the rows do not need is no rival.
        terms, rivals = {*selection.best.signatures[state]}, selection.rivals[state]
        others = (pair for signatures, pair in rivals.items() if not terms < {*signatures})
        behind, rival = min(others, key=lambda pair: pair[0], default=(math.inf, 0.0))
        if behind < config.rival_margin:
            rival = candidates.search.simplify(add_couplings([rival] * len(rates), sample)[state])
            rival = trees.replace_parameters(rival, lambda p: float(f"{p.value:.3g}"))
            yield (
                f"The rows fit {rate.target} = {Formula(rival, rate.schema, rate.target, 0.0)} "
                "about as well. A run from another start would tell them apart."
            )


def _find_disturbed(estimator: SystemEstimator, fit: SystemFit) -> NDArray[np.bool_]:
    """Mark the states whose errors build up over a run."""
    config = estimator.config
    if fit.noise.is_deterministic:
        return estimator.find_misfit_states(fit)
    if (is_disturbed := fit.noise.ratios > config.disturbed_noise_ratio).any():
        # A few rows, or very short runs, cannot distinguish process from measurement noise.
        noise = fit.noise.with_ratios(config.min_noise_ratio)._replace(is_deterministic=True)
        other = estimator.fit(fit.rates, replace(fit, noise=noise))
        is_disturbed &= not other or other.nll > fit.nll + config.disturbance_gain
    return is_disturbed


def _find_unresolved(sample: SeriesSample, fit: SystemFit, state_sds: Floats) -> NDArray[np.bool_]:
    """Mark the states that change too much between rows, throughout or in a single step."""
    config, noise_sds = sample.config, fit.noise.total_sds
    roughness = compute_roughness(sample.series)
    is_noisy = noise_sds > config.max_resolved_noise * state_sds
    is_coarse = (roughness > config.coarse_roughness) & is_noisy
    path = fit.path[:, : len(state_sds)]
    changes = np.abs(np.diff(path, axis=0)[sample.series.find_step_rows()]).max(axis=0)
    has_jump = changes > config.max_step_change * np.ptp(path, axis=0)
    has_jump &= changes > config.outlier_threshold * noise_sds
    return (roughness > config.aliased_roughness) | is_coarse | has_jump
