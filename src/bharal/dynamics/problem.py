"""One choice of hidden states, prepared for selection: its estimator, candidates and starts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from bharal.data.table import Floats
from bharal.dynamics import weak_form
from bharal.dynamics.candidates import RateCandidates, build_rate
from bharal.dynamics.estimation import SystemEstimator, SystemFit
from bharal.dynamics.library import make_monomial
from bharal.dynamics.options import DynamicsOptions
from bharal.dynamics.sample import HiddenState, SeriesSample
from bharal.dynamics.template_fit import fit_templates
from bharal.dynamics.templates import SystemTemplates
from bharal.dynamics.weak_form import SmoothedState
from bharal.expression.normal_form import Sum
from bharal.expression.tree import Expression
from bharal.formula.regression import RegressionSearch
from bharal.runtime.budget import Budget


class SystemProblem:
    """The system of `sample`, whose measured states are `smoothed`."""

    def __init__(
        self,
        sample: SeriesSample,
        smoothed: Sequence[SmoothedState],
        options: DynamicsOptions,
        templates: SystemTemplates,
        budget: Budget,
    ) -> None:
        self.sample, self.smoothed, self.config = sample, smoothed, sample.config
        self.options, self.templates, self.budget = options, templates, budget
        self.estimator = SystemEstimator(sample, budget, templates.limits)
        self.inherited: dict[int, Expression] = {}  # rates to start from, by state
        curves = [*smoothed]
        for hidden in sample.hidden:
            curves.append(_estimate_hidden_state(sample, hidden, curves))
        self.initial = self.estimator.create_initial_fit(
            weak_form.estimate_path(sample, curves),
            np.array([state.asinh_scale for state in smoothed]),
            1.0 if any(state.noise_sd for state in smoothed) else self.config.max_noise_ratio,
        )
        fitted = dict(templates.rates)
        if templates.needs_simulation:
            self.initial = self._fit_templates()
            fitted = {state: self.initial.rates[state] for state in fitted}
            for state in range(len(smoothed), len(curves)):
                source = curves[sample.sources[state]]
                curves[state] = weak_form.interpolate_path(
                    sample, self.initial.path[:, state], source
                )
        starts = self._list_start_values()
        self.candidates = [
            RateCandidates(
                self._create_search(curves, state), sample, state, starts, fitted.get(state)
            )
            for state in range(len(curves))
        ]

    def _fit_templates(self) -> SystemFit:
        """Return the templates' fit, with a noise model that may have process noise again."""
        fit = fit_templates(self.estimator, self.templates, self.initial, self.options.seed)
        asinh_scales = self.initial.noise.asinh_scales
        return replace(
            fit, noise=fit.noise._replace(asinh_scales=asinh_scales, is_deterministic=False)
        )

    def _list_start_values(self) -> Floats:
        """Return each variable's value at the start of each run."""
        sample, rows = self.sample, self.sample.series.bounds[:-1]
        values = np.c_[self.initial.path[rows], sample.series.forcing[rows]]
        measured = values[:, : len(self.smoothed)]
        np.copyto(measured, sample.first_values, where=~np.isnan(sample.first_values))
        return np.tile(values.T, (sample.lag_count + 1, 1))

    def _create_search(self, curves: Sequence[SmoothedState], state: int) -> RegressionSearch:
        sample, name = self.sample, self.sample.state_names[state]
        table, *target = weak_form.build_regression_problem(sample, curves, state)
        hidden_units = {hidden.name: hidden.unit for hidden in sample.hidden}
        options = self.options.build_formula_options(
            sample.series, name, sample.lag_count, hidden_units
        )
        options |= self.templates.build_formula_options(name, options["guesses"])
        options |= {} if options["template"] else {"max_size": self.config.max_rate_size}
        # The name is the search's key in a checkpoint, so it must identify the hidden states.
        if sample.hidden and not self.templates.hidden:
            name += "".join(
                f" {x.anchor}:{len(x.coupling)}:{x.decay_rate:.2g}" for x in sample.hidden
            )
        return RegressionSearch(table, name, *target, **options)  # type: ignore[arg-type]

    def with_sample(self, sample: SeriesSample, smoothed: Sequence[SmoothedState]) -> SystemProblem:
        """Return the problem of another `sample`, with the same options."""
        return SystemProblem(sample, smoothed, self.options, self.templates, self.budget)

    def fit_sums(self, get_terms: Callable[[RateCandidates], Sum]) -> SystemFit | None:
        """Fit the rates of `get_terms`, except for templates, anchors and inherited rates."""
        rates = [
            self.inherited[state]
            if state in self.inherited
            else self._build_start(state, get_terms)
            for state in range(len(self.candidates))
        ]
        return self.estimator.fit(rates, self.initial)

    def _build_start(self, state: int, get_terms: Callable[[RateCandidates], Sum]) -> Expression:
        if (candidates := self.candidates[state]).has_template:
            return candidates.expressions[0]
        for hidden in self.sample.hidden:
            if hidden.anchor == state:
                decay = {make_monomial([state]): -hidden.decay_rate} if hidden.decay_rate else {}
                return build_rate(decay, state)
        return build_rate(get_terms(candidates), state)

    @cached_property
    def linear_rates(self) -> list[Expression] | None:
        """The starting rates of the linear state-space model, in observable canonical form."""
        sample, rates = self.sample, []
        if any(len(x.coupling) != 1 or x.decay_rate for x in sample.hidden):
            return None
        for state, candidates in enumerate(self.candidates):
            if state in sample.couplings:  # an input may also act on an anchor directly
                fraction = self.config.feedthrough_fraction
                inputs = filter(candidates.is_allowed, sample.input_terms)
                terms = {p: fraction * candidates.get_scaled_term(p)[0] for p in inputs}
            else:
                terms = candidates.fit_polynomial(1)
            rates.append(build_rate(terms, state))
        return rates

    @cached_property
    def linear_fit(self) -> SystemFit | None:
        """The fit of `linear_rates`."""
        return self.estimator.fit(self.linear_rates, self.initial) if self.linear_rates else None


def _estimate_hidden_state(
    sample: SeriesSample, hidden: HiddenState, states: Sequence[SmoothedState]
) -> SmoothedState:
    """Solve the coupling of `hidden` for it. Without one, start from its source."""
    if hidden.anchor is None:
        return states[hidden.source]
    derivative = weak_form.differentiate_state(sample, states[hidden.anchor], hidden.decay_rate)
    if len(hidden.coupling) == 1:
        return derivative
    return weak_form.divide_states(
        derivative, states[hidden.anchor], sample.state_scales[hidden.source]
    )
