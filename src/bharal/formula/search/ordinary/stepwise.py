"""The prior over ordinary models, and the stepwise search for the most probable one."""

import math
from collections import Counter
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.formula.config import OrdinaryConfig
from bharal.formula.search.ordinary.terms import (
    Effect,
    Shape,
    Term,
    TermLibrary,
    list_indices,
    pad_blocks,
)
from bharal.inference.sparse_regression import Indices, Posterior, SubsetRegression
from bharal.runtime.budget import Budget


class LinearModel(NamedTuple):
    """The terms of a linear predictor. Keys are positions in the library's `inputs`."""

    effects: dict[int, Effect]
    interactions: dict[tuple[int, int], Term]

    @property
    def terms(self) -> list[Term]:
        """The main effects in the order of the inputs, and then the interactions."""
        main_terms = [term for key in sorted(self.effects) for term in self.effects[key].terms]
        return main_terms + [self.interactions[key] for key in sorted(self.interactions)]

    def remove_input(self, position: int) -> LinearModel:
        """Return a copy without the input at `position`, or any of its interactions."""
        effects = {key: effect for key, effect in self.effects.items() if key != position}
        return LinearModel(
            effects, {k: x for k, x in self.interactions.items() if position not in k}
        )


def compute_structure_cost(model: LinearModel, input_count: int, config: OrdinaryConfig) -> float:
    """Return the negative log prior of `model` in nats, for a table of `input_count` inputs."""
    used_count, interaction_count = len(model.effects), len(model.interactions)
    included, excluded = config.inclusion_weights
    cost = _compute_log_beta(included, excluded)
    cost -= _compute_log_beta(included + used_count, excluded + input_count - used_count)
    shape_counts = Counter(effect.shape for effect in model.effects.values())
    del shape_counts[Shape.LEVELS]
    concentration = config.shape_concentration
    cost += math.lgamma(concentration + shape_counts.total()) - math.lgamma(concentration)
    for shape, shape_count in shape_counts.items():
        weight = concentration * config.shape_weights[shape] / sum(config.shape_weights)
        cost -= math.lgamma(weight + shape_count) - math.lgamma(weight)
    pair_count = max(math.comb(used_count, 2), interaction_count)
    cost += math.log(math.comb(pair_count, interaction_count))
    cost -= interaction_count * math.log(config.interaction_probability)
    return cost + sum(effect.cost for effect in model.effects.values())


@cache
def _compute_log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


class StepwiseSearch:
    """Coordinate descent on the evidence of `regression` plus the prior, over `library`."""

    def __init__(
        self, library: TermLibrary, regression: SubsetRegression, config: OrdinaryConfig
    ) -> None:
        self._library, self._regression, self._config = library, regression, config
        low, high = np.log10(config.variance_ratio_range)
        self._ratios = 10 ** np.arange(low, high, 1 / config.variance_ratios_per_decade)
        self._ratios = np.unique(np.minimum(self._ratios, regression.max_ratio))
        z_scores = (
            np.log(self._ratios / config.typical_variance_ratio) / config.variance_ratio_scale
        )
        dof = config.variance_ratio_dof
        self._ratio_costs = (dof + 1) / 2 * np.log1p(z_scores**2 / dof)
        self._detail_cost = config.detail_rate * regression.row_count
        self._add_new_columns()

    def _add_new_columns(self) -> None:
        if columns := self._library.columns[self._regression.column_count :]:
            self._regression.add_columns(np.array(columns))

    def compute_prior_cost(self, model: LinearModel, ratio: float) -> float:
        """Return the nats of the structure of `model`, and of its prior variance `ratio`."""
        ratio_cost = self._ratio_costs[self._ratios.searchsorted(ratio)] if model.effects else 0.0
        return self._compute_structure_cost(model) + ratio_cost

    def _compute_structure_cost(self, model: LinearModel) -> float:
        detail_count = sum(len(effect.terms) - 1 for effect in model.effects.values())
        detail_cost = self._detail_cost * (detail_count + len(model.interactions))
        return compute_structure_cost(model, self._library.input_count, self._config) + detail_cost

    def fit(self, model: LinearModel) -> tuple[float, Posterior]:
        """Return the total cost of `model` in nats, and its posterior at the likeliest ratio."""
        indices = list_indices(model.terms)
        costs = self._regression.compute_ratio_costs(indices, self._ratios) + self._ratio_costs
        posterior = self._regression.condition(indices, float(self._ratios[costs.argmin()]))
        return costs.min() + self._compute_structure_cost(model), posterior

    def rank_inputs(self, model: LinearModel) -> list[int]:
        """Return the inputs of `model`, the required first, and then by their first term."""
        posterior = self.fit(model)[1]
        squares = posterior.coefficients**2 / (posterior.inverse_factor**2).sum(axis=0)
        by_column = dict(zip(posterior.indices.tolist(), squares.tolist(), strict=True))

        def sum_squared_z_scores(position: int) -> float:
            if self._library.is_required[position]:
                return math.inf
            return sum(map(by_column.__getitem__, model.effects[position].terms[0].indices))

        return sorted(model.effects, key=sum_squared_z_scores, reverse=True)

    def improve(self, model: LinearModel, budget: Budget) -> LinearModel:
        """Return the local optimum that sweeps over the inputs and interactions reach."""
        for sweep_index in range(self._config.max_sweep_count):
            previous, ratio = model, self.fit(model)[1].ratio
            for position in range(len(self._library.inputs)):
                if not budget.is_out_of_time():
                    model = self._choose_effect(model, position, ratio)
            if sweep_index and not budget.is_out_of_time():
                model = self._choose_interactions(model, ratio)
            if sweep_index and model == previous:
                break
        return model

    def _compute_costs(self, base: list[Term], blocks: Indices, ratio: float) -> Floats:
        """Return the evidence costs of `base` with each of `blocks`, and last with none."""
        posterior = self._regression.condition(list_indices(base), ratio)
        costs = self._regression.compute_block_costs(posterior, blocks)
        return np.append(costs, self._regression.compute_cost(posterior))

    def _choose_effect(self, model: LinearModel, position: int, ratio: float) -> LinearModel:
        """Give the input at `position` its best effect, or none unless it is needed."""
        effects, blocks = self._library.inputs[position]
        others = model._replace(effects={k: x for k, x in model.effects.items() if k != position})
        costs = self._compute_costs(others.terms, blocks, ratio)
        shape_costs: dict[Shape, float] = {}
        for index, effect in enumerate(effects):
            if effect.shape not in shape_costs:
                option = others._replace(effects=others.effects | {position: effect})
                shape_costs[effect.shape] = self._compute_structure_cost(option) - effect.cost
            costs[index] += shape_costs[effect.shape] + effect.cost
        is_interacting = any(position in pair for pair in model.interactions)
        is_needed = is_interacting or self._library.is_required[position]
        costs[-1] += math.inf if is_needed else self._compute_structure_cost(others)
        if (best := int(costs.argmin())) == len(effects):
            return others
        return others._replace(effects=others.effects | {position: effects[best]})

    def _choose_interactions(self, model: LinearModel, ratio: float) -> LinearModel:
        """Replace the interactions of `model` by forward selection among its strongest inputs."""
        strongest = sorted(self.rank_inputs(model)[: self._config.max_interacting_count])
        pairs = {
            pair: term
            for pair in sorted({*combinations(strongest, 2), *model.interactions})
            if (term := self._library.find_interaction(*(model.effects[i].terms[0] for i in pair)))
        }
        self._add_new_columns()
        model = model._replace(interactions={})
        while pairs:
            costs = self._compute_costs(
                model.terms, pad_blocks([(x,) for x in pairs.values()]), ratio
            )
            pair = [*pairs][costs[:-1].argmin()]
            larger = model._replace(interactions=model.interactions | {pair: pairs.pop(pair)})
            extra_cost = self._compute_structure_cost(larger) - self._compute_structure_cost(model)
            if costs[:-1].min() + extra_cost >= costs[-1]:
                break
            model = larger
        return model

    def list_starting_models(self) -> list[LinearModel]:
        """Return the empty model, and the full ones that are linear and logarithmic."""
        models = [LinearModel({}, {})]
        for shape in (Shape.LINEAR, Shape.LOG):
            effects = {
                position: next((x for x in options if x.shape == shape), options[0])
                for position, (options, _) in enumerate(self._library.inputs)
            }
            models += [LinearModel(effects, {})] * (effects != models[-1].effects)
        return models
