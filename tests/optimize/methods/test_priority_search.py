import numpy as np
import pytest

from bharal import Optimizer, Permutation, minimize

RNG = np.random.default_rng(0)
COSTS, DUE_INDICES = RNG.random((24, 24)), RNG.permutation(24)


def compute_max_displacement(order):
    return np.abs(order.argsort(kind="stable") - DUE_INDICES).max()


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (lambda order: COSTS[0, order] @ np.arange(24), True),
        (lambda order: COSTS[order[1:], order[:-1]].sum(), False),
    ],
    ids=["precedence", "adjacency"],
)
def test_precedence_is_detected(objective, expected):
    optimizer = Optimizer(Permutation(24), max_evaluations=5000, noisy=False)
    hints = optimizer._study.context.hints
    for _ in range(30):
        candidates = optimizer.ask(8)
        optimizer.tell(candidates, [objective(order) for order in candidates])
    assert hints.has_precedence == expected


def test_maximum_with_plateaus_is_minimized():
    result = minimize(compute_max_displacement, Permutation(24), max_evaluations=3000, target=2)
    assert result.success


@pytest.mark.filterwarnings("ignore:Resuming")
def test_interrupted_search_resumes_to_the_same_run(tmp_path):
    def run(**options):
        space, options = Permutation([*range(6)] * 4), options | {"keep_evaluations": True}
        return minimize(lambda x: x @ np.arange(24), space, max_evaluations=1100, **options)

    run(checkpoint=tmp_path / "run", callback=lambda result: result.nfev > 400)
    resumed = run(checkpoint=tmp_path / "run")
    assert resumed.evaluations["fun"].tolist() == run().evaluations["fun"].tolist()
