"""The incremental least squares, against NumPy's."""

import naive
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from problems import build_run

from bharal.formula.search.multigene import regression
from bharal.formula.search.multigene.design_matrix import linearize_likelihood
from bharal.formula.search.multigene.engine import MultigeneEngine
from bharal.formula.search.multigene.genes import allocate_individuals, allocate_workspace
from bharal.formula.selection.ranking import fit_constant_model
from bharal.runtime.kernels.jit import as_reference, kernel

MEMBER_GENES, OFFSPRING_GENE = ["a", "*ab", "/cb", "Qc"], "*c*ab"


@kernel
def try_gene(workspace_value, data_value, individual, gene, errors):
    """Return the best score with `gene`, and the score of `individual`.

    `errors` receives the error of `individual`, and then its error without each member.
    """
    workspace, data = as_reference(workspace_value), as_reference(data_value)
    model = workspace.model
    model.max_size, model.penalty_fraction = 400, 1e-9
    regression.load_individual(workspace, data, individual)
    errors[0], slot = model.error, model.slots[model.gene_count]
    for position in range(model.gene_count):
        errors[1 + position] = regression.compute_error_without(model, position)
    for locus in range(len(gene)):
        model.genes[slot, locus] = gene[locus]
    regression.evaluate_term(workspace, data, slot)
    regression.project_term(workspace, slot)
    return regression.find_best_position(model, data, slot)[1], model.score


@settings(max_examples=20)
@given(st.integers(0, 1000))
def test_gram_updates_match_refitting(seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 4, (3, 90))
    y = np.sin(x[0]) * x[1] + x[2] + rng.normal(0, 0.3, 90)
    run = build_run(x.T, y, {"weights": rng.uniform(1, 2, 90)}, loss="squared")
    engine = MultigeneEngine(run.problem, run.prior)
    constant_fit = fit_constant_model(run.problem, run.prior)
    data = engine.build_data(linearize_likelihood(constant_fit, engine.design_matrix, run.problem))
    [individual] = allocate_individuals(1)
    individual["gene_count"] = len(MEMBER_GENES)
    for gene, text in zip(individual["genes"], MEMBER_GENES, strict=False):
        gene[: len(text)] = naive.parse_chromosome(text)[0]
    workspace, errors = allocate_workspace(len(data.target)), np.zeros(5)
    offspring = naive.parse_chromosome(OFFSPRING_GENE)[0]
    best_score, score = try_gene(workspace, data, individual, offspring, errors)

    (a, b, c), target = data.columns[:, :90].astype(float), data.target[:90].astype(float)
    terms = np.array([np.ones(90), a, a * b, c / b, c**0.5, a * b * c]) * data.sqrt_weights[:90]

    def compute_error(indices):
        return np.linalg.lstsq(terms[indices].T, target)[1][0]

    members = [0, 1, 2, 3, 4]
    subsets = [[index for index in members if index != dropped] for dropped in members[1:]]
    assert errors == pytest.approx([*map(compute_error, [members, *subsets])], rel=1e-3)
    assert np.exp(best_score) == pytest.approx(compute_error([*members, 5]), rel=1e-3)
    assert np.exp(score) == pytest.approx(compute_error(members), rel=1e-3)
