"""The structure cost of a rate, which is that of a formula: see `formula/scoring`."""

import math
from collections.abc import Collection, Iterable

from bharal.expression.normal_form import Application, Product, Sum, get_signature
from bharal.expression.primitives import Op
from bharal.expression.simplifier import build_term
from bharal.expression.tree import Variable, call
from bharal.formula.regression import RegressionSearch

_FREE_COEFFICIENT = 0.5  # any value but 0, 1 and -1, which the prior takes as fixed
_VARIABLE: Product = ((Variable(0), 1.0),)


class RatePrior:
    """The structure prior of `search`, for sums of terms with free coefficients. Costs are in nats.

    A term whose signature is `shared` with another rate need not be described again, so it costs at
    most what a variable does.
    """

    def __init__(self, search: RegressionSearch) -> None:
        self._search = search
        self._sum_costs: dict[tuple[str, ...], float] = {}  # by the terms' signatures
        self._term_costs: dict[str, float] = {}

    def compute_rate_cost(self, terms: Sum, shared: Collection[str]) -> float:
        """Return the cost of a rate with `terms`."""
        if any(self.compute_term_cost(product) == math.inf for product in terms):
            return math.inf
        return self._compute_sum_cost(
            _VARIABLE if self._is_discounted(product, shared) else product for product in terms
        )

    def compute_term_cost(self, product: Product, shared: Collection[str] = ()) -> float:
        """Return the cost of adding `product` to a rate; infinite if the options forbid it."""
        if self._is_discounted(product, shared):
            return self.compute_term_cost(_VARIABLE)
        if (signature := get_signature(product)) not in self._term_costs:
            term = call(Op.MUL, _FREE_COEFFICIENT, build_term(1.0, product))
            cost = math.inf
            if self._search.count_unit_constants(term) is not None:
                cost = self._compute_sum_cost([_VARIABLE, product])
                cost -= self._compute_sum_cost([_VARIABLE])
            self._term_costs[signature] = cost
        return self._term_costs[signature]

    def _is_discounted(self, product: Product, shared: Collection[str]) -> bool:
        if get_signature(product) not in shared:
            return False
        return self.compute_term_cost(_VARIABLE) < self.compute_term_cost(product) < math.inf

    def _compute_sum_cost(self, products: Iterable[Product]) -> float:
        ordered = sorted(products, key=get_signature)
        if ordered and (key := tuple(map(get_signature, ordered))) not in self._sum_costs:
            # The search prices one term, so the sum goes in parentheses, less their coefficient.
            terms = tuple((product, _FREE_COEFFICIENT) for product in ordered)
            total = self._search.score_term(((Application(None, (terms,)), 1.0),))
            coefficient = self._search.score_term(())
            self._sum_costs[key] = total[0] - coefficient[0] if total and coefficient else math.inf
        return float(self._sum_costs[key]) if ordered else 0.0
