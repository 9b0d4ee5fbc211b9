"""The tuned numbers reach the kernels at run time."""

import numpy as np
from problems import build_run

from bharal.formula.config import MapElitesConfig, MutationWeights, SearchConfig
from bharal.formula.search.map_elites.engine import MapElitesEngine
from bharal.formula.search.map_elites.evolution import evolve
from bharal.formula.search.map_elites.mutations import MUTATIONS
from bharal.runtime.kernels.rng import spawn_states


def test_mutation_weights_name_the_operators_in_dispatch_order():
    assert MutationWeights._fields == tuple(mutation.__name__ for mutation in MUTATIONS)


def test_new_values_change_the_search_without_recompiling():
    x = np.random.default_rng(0).uniform(1, 3, (40, 2))
    run = build_run(x, np.sin(x[:, 0]) + x[:, 1])

    def evolve_skeletons(config):
        run.problem.config = run.problem.config._replace(search=SearchConfig(map_elites=config))
        engine = MapElitesEngine(run.problem, run.prior)
        elites = engine.step(engine.create_archive(), spawn_states(0, 1)[0], 1e7)
        return set(elites.entries["skeleton_hash"])

    default_skeletons = evolve_skeletons(MapElitesConfig())
    signatures = list(evolve.signatures)
    assert evolve_skeletons(MapElitesConfig()) == default_skeletons
    config = MapElitesConfig(root_probability=1, mutation_weights=MutationWeights(add_term=0))
    assert evolve_skeletons(config) != default_skeletons
    assert evolve.signatures == signatures
