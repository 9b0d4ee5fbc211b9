"""Local search by score tests of every term of the library, inserted at every node of a formula.

A node u may become `u + c*term` or `u*(1 + c*term)`. To first order, that changes the prediction by
the term times a vector that depends only on the node, so that all the tests are matrix products.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from bharal.data.table import Floats
from bharal.expression import tree as trees
from bharal.expression.normal_form import Application, Sum, is_simple_exponent, normalize
from bharal.expression.primitives import Op
from bharal.expression.tree import Call, Expression, Parameter, call
from bharal.formula.dataset import RegressionProblem
from bharal.formula.scoring.description_length import FitSettings, fit_program
from bharal.formula.scoring.structure_prior import StructurePrior, build_search_snap_candidates
from bharal.formula.search.sparse.engine import SparseEngine
from bharal.formula.search.sparse.library import Term, find_distinct
from bharal.inference.fit_data import FitData
from bharal.inference.program import Program, compile_normal_form, decode_program
from bharal.inference.sparse_regression import select_columns


class InsertionSearch:
    """Chains of insertions from the library of `sparse`, each fitted to `screening_data`."""

    def __init__(
        self,
        problem: RegressionProblem,
        prior: StructurePrior,
        sparse: SparseEngine,
        screening_data: FitData,
    ) -> None:
        self.config = config = problem.config.search.insertion
        self._prior, self._sparse, self._data = prior, sparse, screening_data
        self._columns = dict(sparse.columns)
        for index, definition in enumerate(problem.inputs.derived, problem.inputs.raw_count):
            if (
                sparse.is_applicable
                and {*trees.list_variables(definition)} <= sparse.columns.keys()
            ):
                self._columns[index] = trees.evaluate(definition, sparse.columns)
        self._settings = FitSettings(build_search_snap_candidates(prior), *config.solver)

    @np.errstate(all="ignore")
    def run_chain(self, parent: Program, seed: int) -> list[Program]:
        """Return successive improvements of `parent`, which may first lose some of its terms."""
        config, rng, chain = self.config, np.random.default_rng(seed), list[Program]()
        expression = decode_program(parent)
        if trees.list_parameters(expression):  # the library has no random effects
            return chain
        if rng.random() < config.deletion_probability:
            terms = self._delete_terms(normalize(expression), rng)
            expression = self._fit_best([terms]) or expression
        with suppress(np.linalg.LinAlgError):
            for _ in range(rng.integers(1, config.max_chain_length, endpoint=True)):
                variants = [*map(normalize, self._generate_variants(expression, rng))]
                if (best := self._fit_best(variants)) is None:
                    break
                chain.append(compile_normal_form(normalize(expression := best)))
        return chain

    def _delete_terms(self, terms: Sum, rng: np.random.Generator) -> Sum:
        """A term with a function or a fitted exponent often only approximates a missing one."""
        kept = {}
        for product, coefficient in terms.items():
            is_plain = all(is_simple_exponent(power) for _, power in product)
            is_plain &= not any(isinstance(base, Application) for base, _ in product)
            if rng.random() < self.config.survival_probabilities[is_plain]:
                kept[product] = coefficient
        return kept or terms

    def _fit_best(self, variants: list[Sum]) -> Expression | None:
        """Fit and snap `variants`, and return the one of the least description length."""
        programs = map(compile_normal_form, variants)
        fits = (fit_program(x, self._data, self._prior, None, *self._settings) for x in programs)
        best = min(filter(None, fits), key=lambda x: x.score["description_length"], default=None)
        return decode_program(best.nodes) if best else None

    def _draw_weights(self, residuals: Floats, rng: np.random.Generator) -> Floats:
        """Return factors on `residuals`, from absolute to relative, and perhaps robust."""
        sizes = np.abs(self._sparse.target)
        weights = 1 / np.hypot(sizes, np.quantile(sizes, rng.uniform(*self.config.size_quantiles)))
        if rng.random() < self.config.robust_probability:
            errors = np.abs(residuals * weights)
            weights /= np.hypot(errors, self._sparse.config.robust_scale * np.median(errors))
        return weights

    def _generate_variants(
        self, expression: Expression, rng: np.random.Generator
    ) -> Iterator[Expression]:
        """Yield `expression` with the best few terms together, and with the best of some sites."""
        config, columns, library = self.config, self._columns, self._sparse.library
        if not set(trees.list_variables(expression)) <= columns.keys():
            return
        predicted, sites, directions, jacobian = _linearize(expression, columns)
        if not np.isfinite(residuals := self._sparse.target - predicted).all():
            return
        weights = self._draw_weights(residuals, rng)
        rows = rng.permutation(len(weights))[: config.row_count]
        chosen = np.r_[0, 1 + rng.permutation(len(sites) - 1)[: config.max_site_count]]
        lengths = library.score_products(directions[chosen], jacobian, residuals, weights, rows)
        ranks = lengths.argpartition(config.terms_per_site, axis=1)[:, : config.terms_per_site]
        order = np.take_along_axis(lengths, ranks, axis=1).argsort(axis=None, stable=True)
        site_indices = chosen[order // config.terms_per_site]
        terms = [library.terms[index] for index in ranks.ravel()[order]]
        changes = (directions[site_indices] * library.evaluate(terms) * weights).T
        axes = np.linalg.qr((jacobian * weights).T)[0]
        changes, response = (x - axes @ (axes.T @ x) for x in (changes, residuals * weights))

        def insert_terms(indices: list[int]) -> Expression:
            norms = np.linalg.norm(changes[:, indices], axis=0)
            coefficients = np.linalg.lstsq(changes[:, indices] / norms, response)[0] / norms
            by_site: dict[int, dict[Term, float]] = {}
            for index, coefficient in zip(indices, coefficients, strict=True):
                by_site.setdefault(sites[site_indices[index]], {})[terms[index]] = coefficient
            sums = {k: library.build_sum([*x], np.array([*x.values()])) for k, x in by_site.items()}
            return fill_sites(expression, sums.get)

        costs = library.compute_costs(terms)
        joint = select_columns(changes.T, response, costs, config.max_joint_count, [len(rows)])
        if len(joint) > 1:
            yield insert_terms(joint.tolist())
        first_indices = sorted(np.unique(site_indices, return_index=True)[1])
        yield from (insert_terms([index]) for index in first_indices[: config.single_count])


def fill_sites(root: Expression, get_term: Callable[[int], Expression | None]) -> Expression:
    """Return `root` with `get_term(site)`, unless that is None, inserted at each site.

    The nodes are numbered in postorder. Node i has the additive site 2i and the relative site 2i+1.
    """
    node_count = 0

    def fill_node(node: Expression) -> Expression:
        nonlocal node_count
        if isinstance(node, Call):
            node = Call(node.op, (*map(fill_node, node.args),))
        summand, change = get_term(2 * node_count), get_term(2 * node_count + 1)
        node_count += 1
        node = node if change is None else call(Op.MUL, node, call(Op.ADD, 1.0, change))
        return node if summand is None else call(Op.ADD, node, summand)

    return fill_node(root)


def _iter_postorder(node: Expression, is_exponent: bool) -> Iterator[tuple[Expression, bool]]:
    if isinstance(node, Call):
        for index, arg in enumerate(node.args):
            yield from _iter_postorder(arg, (node.op, index) == (Op.POW, 1))
    yield node, is_exponent


class _Linearization(NamedTuple):
    predicted: Floats
    sites: list[int]  # the root's additive site is first
    directions: Floats  # the derivative of the prediction by a constant at each of `sites`
    jacobian: Floats  # the same, by each number of the formula that the fitter would vary


def _linearize(expression: Expression, columns: Mapping[int, Floats]) -> _Linearization:
    """Differentiate `expression` at its sites. Of those with one direction, keep the outermost."""
    probe = fill_sites(expression, lambda site: Parameter(str(site), 0.0))
    predicted, gradient = trees.compute_gradient(probe, columns)
    zeros = np.zeros_like(next(iter(columns.values())))
    sites, numbers = list[int](), list[int]()
    for index, (node, is_exponent) in enumerate(_iter_postorder(expression, False)):
        if not isinstance(node, float):
            sites += 2 * index + 1, 2 * index
        elif not (is_exponent and is_simple_exponent(node)):
            numbers.append(2 * index)
    sites = sites[::-1] or [0]
    directions = np.array([gradient[str(site)] + zeros for site in sites])
    distinct = np.r_[0, find_distinct(directions)]  # which omits the root's, as it is constant
    jacobian = np.array([gradient[str(site)] + zeros for site in numbers])
    return _Linearization(
        predicted + zeros,
        [sites[index] for index in distinct],
        directions[distinct],
        jacobian[jacobian.any(axis=1)],
    )
