import numpy as np
import pytest

from bharal import Bits, Integer, Outcome, Subset, minimize
from bharal.optimize.methods.constraint_probe import PairSearch


def list_additive(space, constraints, monkeypatch, max_evaluations=5000):
    """Return which of `constraints` have a model once the probes have ended."""
    annealers, build_annealer = [], PairSearch.build_annealer

    def record_annealer(search, context):
        annealers.append(build_annealer(search, context))
        return annealers[-1]

    monkeypatch.setattr(PairSearch, "build_annealer", record_annealer)
    minimize(
        lambda x: Outcome(0, constraints(x)),
        space,
        max_evaluations=max_evaluations,
        callback=lambda _: bool(annealers),
    )
    return annealers[0].constraints.columns["is_additive"].tolist()


def count_conflicts(x):
    return [x.sum() - 20, 0.1 * (x[1:] == x[:-1]).sum() - 0.3, (x[0] == 3) * (x[9] == 1)]


def test_sums_over_pairs_get_a_model(monkeypatch):
    assert list_additive(Integer(1, 3, 14), count_conflicts, monkeypatch) == [1, 1, 1]


def test_sums_over_pairs_stay_opaque_if_the_budget_is_too_small(monkeypatch):
    assert list_additive(Integer(1, 3, 14), count_conflicts, monkeypatch, 1000) == [1, 0, 0]


def test_terms_of_a_higher_order_stay_opaque(monkeypatch):
    def constraints(x):
        return [x.sum() - 9, np.sin(x @ np.arange(24) ** 2)]

    assert list_additive(Bits(24), constraints, monkeypatch) == [1, 0]


def test_sum_over_a_subset_gets_a_model(monkeypatch):
    weights = np.random.default_rng(0).random(24)
    assert list_additive(Subset(24, 5), lambda x: weights[x].sum() - 2, monkeypatch) == [1]


@pytest.mark.filterwarnings("ignore:Resuming")
def test_interrupted_pair_search_resumes_to_the_same_run(tmp_path):
    def simulate(x):
        return Outcome(-x @ np.arange(1, 21), x[1:] @ x[:-1])

    def run(**options):
        options |= {"max_evaluations": 2500, "keep_evaluations": True}
        return minimize(simulate, Bits(20), target=-110, **options)  # every second bit

    run(checkpoint=tmp_path / "run", callback=lambda result: result.nfev > 200)
    resumed = run(checkpoint=tmp_path / "run")
    assert resumed.evaluations["fun"].tolist() == run().evaluations["fun"].tolist()
    assert resumed.success
