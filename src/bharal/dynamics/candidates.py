"""The terms and whole expressions from which one state's rate is selected."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from bharal.data.table import Floats
from bharal.dynamics.library import TermLibrary
from bharal.dynamics.prior import RatePrior
from bharal.dynamics.sample import SeriesSample
from bharal.expression import tree as trees
from bharal.expression.normal_form import Product, Sum, get_signature, is_monomial
from bharal.expression.primitives import Op
from bharal.expression.simplifier import build_sum, build_term, expand_terms
from bharal.expression.tree import Expression, Parameter, ParameterKind, call
from bharal.formula.regression import RegressionSearch
from bharal.inference.sparse_regression import find_best_subsets
from bharal.models.metrics import compute_rms

Signatures = tuple[str, ...]  # of a rate's terms, sorted


def list_signatures(products: Iterable[Product]) -> Signatures:
    """Return a key for a sum of `products` that ignores their order and their constants."""
    return tuple(sorted(map(get_signature, products)))


def get_structure_key(rate: Expression) -> str:
    """Return a key for `rate` that ignores the values of its parameters."""
    return repr(trees.replace_parameters(rate, lambda p: p._replace(value=0.0, levels=())))


def build_free_term(coefficient: float, product: Product, name: str) -> Expression:
    """Return the tree of a term whose numbers are all parameters, with names that start `name`."""
    return build_term(Parameter(name, coefficient, kind=ParameterKind.GENERATED), product, name)


def build_rate(terms: Sum, state: int) -> Expression:
    """Return the tree of `terms` for fitting, with parameter names that are unique to `state`."""
    return build_sum(build_free_term(terms[p], p, f"#{state}.{i}") for i, p in enumerate(terms))


class RateCandidates:
    """The candidates for the rate of `state`, whose weak form is the problem of `search`.

    `starts` has each variable's value at each run's start. `template` is one that is already
    fitted, and is then the only candidate.
    """

    def __init__(
        self,
        search: RegressionSearch,
        sample: SeriesSample,
        state: int,
        starts: Floats,
        template: Expression | None = None,
    ) -> None:
        self.search, self._state, self._config, self._starts = search, state, sample.config, starts
        self.has_template = search.has_template or template is not None
        self.prior, self._library = RatePrior(search), TermLibrary(sample, state, search.columns)
        self._excluded_variables = sample.list_driving_states(state)
        is_definition = any(x.anchor == state and not x.decay_rate for x in sample.hidden)
        self._only_terms = sample.input_terms if is_definition else None
        self._allowed: dict[Product, bool] = {}
        library = [] if self.has_template else self._library.list_terms(search.ops)
        self.terms = [*filter(self.is_allowed, library)]
        self.library_size = len(self.terms)  # later terms come from the formula search
        self.expressions: list[Expression] = []
        self.user_costs: dict[str, float] = {}  # of guesses and templates, by structure key
        self._scaled_terms: dict[Product, tuple[float, Expression]] = {}
        if template is not None:
            self.add_user_expression(template, 0.0)

    def is_allowed(self, product: Product) -> bool:
        """Return whether the options permit the term `product`, and it is finite at each start.

        A hidden state enters its anchor's rate by the coupling alone, which so fixes its scale.
        Unless it is a compartment, that rate only defines it, and has no other terms but inputs.
        """
        if product not in self._allowed:
            term = build_term(1.0, product, None)
            self._allowed[product] = (
                (self._only_terms is None or product in self._only_terms)
                and not {*trees.list_variables(term)} & {*self._excluded_variables}
                and self.prior.compute_term_cost(product) < math.inf
                and bool(np.isfinite(trees.evaluate(term, self._starts)).all())
            )
        return self._allowed[product]

    def add_expression(self, rate: Expression) -> None:
        """Add the terms of `rate`, and `rate` itself unless it is a polynomial."""
        terms, signatures = expand_terms(rate), {*map(get_signature, self.terms)}
        if len(terms) <= self._config.max_term_count and all(map(self.is_allowed, terms)):
            self.terms += [product for product in terms if get_signature(product) not in signatures]
            if not all(map(is_monomial, terms)):
                self.expressions.append(build_rate(terms, self._state))

    def add_user_expression(self, rate: Expression, structure_cost: float) -> None:
        """Add a guess or a template. Only its named parameters are shared with other states."""

        def rename(p: Parameter) -> Parameter:
            private = p._replace(name=f"#{self._state} {p.name}", kind=ParameterKind.GENERATED)
            return p if p.kind == ParameterKind.NAMED else private

        self.expressions.append(trees.replace_parameters(rate, rename))
        self.user_costs[get_structure_key(self.expressions[-1])] = structure_cost

    def inherit(self, other: RateCandidates) -> None:
        """Add the candidates of `other`, which is for the same state and variables."""
        evolved = filter(self.is_allowed, other.terms[other.library_size :])
        self.terms = [*dict.fromkeys([*self.terms, *evolved])]
        self.expressions += other.expressions
        self.user_costs |= other.user_costs

    def get_scaled_term(self, product: Product) -> tuple[float, Expression]:
        """Return the factor that gives `product` the RMS of the rate, and their product's tree."""
        if product not in self._scaled_terms:
            term, rate_scale = build_term(1.0, product, None), compute_rms(self.search.target)
            scale = float((rate_scale or 1.0) / (compute_rms(self.search.predict(term)) or 1.0))
            scale = scale if 0 < scale < math.inf else 1.0
            self._scaled_terms[product] = scale, call(Op.MUL, scale, term)
        return self._scaled_terms[product]

    def fit_best_subset(self) -> Sum:
        """Return the sum of candidate terms with the shortest description on the weak form."""
        if not self.terms:
            return {}
        config, (design, target) = self._config, self._build_design(self.terms)
        costs = np.array([*map(self.prior.compute_term_cost, self.terms)])
        base_rss = 1e-12 * (target @ target) + 1e-200
        row_count = min(len(target), config.max_effective_row_count)
        max_size = min(config.max_term_count, row_count // config.rows_per_term + 1)
        limits = max_size, config.beam_width
        subsets = find_best_subsets(design, target, base_rss, row_count, costs, *limits)
        _, indices, values = min(subsets, key=lambda subset: subset[0])
        return {self.terms[i]: c for i, c in zip(indices, values.tolist(), strict=True) if c}

    def fit_polynomial(self, degree: int) -> Sum:
        """Fit every allowed monomial up to `degree` on the weak form."""
        monomials = (p for p in self._library.monomials if sum(dict(p).values()) <= degree)
        if not (products := [p for p in monomials if p in self.terms]):
            return {}
        design, target = self._build_design(products)
        norms = np.linalg.norm(design, axis=0)
        values = np.linalg.lstsq(design / norms, target, rcond=1e-8)[0] / norms
        return {p: value for p, value in zip(products, values.tolist(), strict=True) if value}

    def _build_design(self, products: Sequence[Product]) -> tuple[Floats, Floats]:
        search = self.search
        columns = [search.predict(build_term(1.0, product, None)) for product in products]
        return np.transpose(columns * search.precisions), search.target * search.precisions
