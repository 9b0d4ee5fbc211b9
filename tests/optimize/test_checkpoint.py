import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from bharal import (
    Bits,
    Choice,
    GeneticAlgorithm,
    InputError,
    Integer,
    Outcome,
    Real,
    maximize,
    minimize,
)
from bharal.optimize import checkpoint
from bharal.optimize.config import DEFAULT_CONFIG
from bharal.optimize.study import Study
from bharal.runtime.checkpoint import SavedRun, pack_array

pytestmark = pytest.mark.filterwarnings("ignore:Resuming")

BOX = [(-5, 5)] * 3
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


class CountingObjective:
    """Counts calls on the class, so that its digest is constant. It can simulate Ctrl-C."""

    call_count, interrupt_at = 0, ()

    def __init__(self, function, interrupt_at=()):
        self.function, CountingObjective.call_count, CountingObjective.interrupt_at = (
            function,
            0,
            interrupt_at,
        )

    def __call__(self, x):
        CountingObjective.call_count += 1
        if CountingObjective.call_count in CountingObjective.interrupt_at:
            raise KeyboardInterrupt
        return self.function(x)


def patch_config(monkeypatch, section, **changes):
    config = DEFAULT_CONFIG._replace(
        **{section: getattr(DEFAULT_CONFIG, section)._replace(**changes)}
    )
    monkeypatch.setattr("bharal.optimize.problem.DEFAULT_CONFIG", config)


def compute_rugged(x):
    return float(np.sum(x**2 - 3 * np.cos(6 * np.cumsum(x))))


def summarize_result(result):
    return repr(
        (result.x, result.fun, result.nfev, result.message, result.constraints, result.evaluations)
    )


MIXED = {"x": Real(0, 1), "n": Integer(0, 99), "c": Choice([1, 2, 3])}
CASES = {
    "reals": (compute_rugged, BOX, {"max_evaluations": 1500}),
    "wide": (compute_rugged, BOX, {"max_evaluations": 1000, "batch_size": 16}),
    "few calls": (compute_rugged, BOX, {"max_evaluations": 30}),
    "bits": (
        compute_rugged,
        Bits(40),
        {"max_evaluations": 1000, "constraints": lambda x: x.sum() - 25},
    ),
    "mixed": (lambda p: np.sin(p["x"] * p["n"]) * p["c"], MIXED, {"max_evaluations": 1000}),
    "equalities": (
        lambda x: Outcome(compute_rugged(x), x[0], x @ x - 9),
        BOX,
        {"max_evaluations": 700},
    ),
    "residuals": (np.cos, BOX, {"max_evaluations": 200, "residuals": True}),
    "noisy": (compute_rugged, BOX, {"max_evaluations": 500, "noisy": True}),
    "front": (lambda x: x[:2] ** 2 - x[1:], BOX, {"max_evaluations": 1000}),
    "GA": (
        compute_rugged,
        BOX,
        {"max_evaluations": 300, "algorithm": GeneticAlgorithm(20, mutation="gaussian")},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_every_method_resumes_exactly_and_repeats_no_evaluation(case, path):
    function, space, options = CASES[case]
    options = options | {"keep_evaluations": True}
    expected, budget = minimize(function, space, **options), options["max_evaluations"]
    objective = CountingObjective(
        function, [int(budget * fraction) for fraction in (0.1, 0.3, 0.55, 0.97)]
    )
    for _ in range(5):
        result = minimize(objective, space, checkpoint=path, **options)
    with np.printoptions(threshold=10**6, precision=17):
        assert summarize_result(result) == summarize_result(expected)
    assert CountingObjective.call_count == budget + 4


@pytest.mark.parametrize("case", CASES)
def test_later_revision_resumes_from_every_evaluation(case, path, monkeypatch):
    function, space, options = CASES[case]
    budget, objective = min(options["max_evaluations"], 150), CountingObjective(function)
    options = options | {"max_evaluations": budget, "checkpoint": path, "keep_evaluations": True}
    if budget == 150 and "algorithm" not in options:  # a surrogate model would be slow
        patch_config(monkeypatch, "surrogate", max_gene_count=0)
    first = minimize(objective, space, **options)
    monkeypatch.setattr(checkpoint, "REVISION", 98)
    with np.printoptions(threshold=10**6, precision=17):
        assert summarize_result(minimize(objective, space, **options)) == summarize_result(first)
    monkeypatch.setattr(checkpoint, "REVISION", 99)
    resumed = minimize(objective, space, **options | {"max_evaluations": budget + 40})
    assert resumed.nfev == CountingObjective.call_count == budget + 40
    for name, column in first.evaluations.items():
        assert np.array_equal(resumed.evaluations[name][: len(column)], column, equal_nan=True)


def test_signal_is_deferred_until_the_study_is_consistent(path, monkeypatch):
    expected, record = minimize(compute_rugged, BOX, max_evaluations=900), Study.record

    def record_with_signal(study, *arguments):
        if study.trials.evaluation_count > 300:
            signal.raise_signal(signal.SIGINT)
        return record(study, *arguments)

    original = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(Study, "record", record_with_signal)
        assert (
            "interrupted"
            in minimize(compute_rugged, BOX, max_evaluations=900, checkpoint=path).message
        )
    signal.signal(signal.SIGINT, original)
    assert summarize_result(
        minimize(compute_rugged, BOX, max_evaluations=900, checkpoint=path)
    ) == summarize_result(expected)


def test_slow_evaluation_blocks_no_worker_and_later_results_are_saved(path):
    options = {"max_evaluations": 900, "batch_size": 32, "checkpoint": path}
    candidates, threshold_reached = [], threading.Event()
    minimize(
        compute_rugged,
        BOX,
        max_evaluations=900,
        batch_size=32,
        on_evaluation=lambda x, _: candidates.append(x),
    )
    slow_candidate, CountingObjective.call_count = candidates[200], 0

    def block_and_fail(x):
        if np.array_equal(x, slow_candidate):
            assert threshold_reached.wait(60)
            raise ZeroDivisionError
        return compute_rugged(x)

    def count_evaluation(x, _):
        CountingObjective.call_count += 1
        if CountingObjective.call_count > 220:
            threshold_reached.set()

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(4) as executor:
        patch_config(patch, "dispatch", min_chunk_seconds=1e-9, task_seconds=0)  # as for slow calls
        with pytest.raises(ZeroDivisionError) as caught:
            minimize(
                block_and_fail, BOX, executor=executor, on_evaluation=count_evaluation, **options
            )
    assert caught.value.result.nfev == 201
    result = minimize(compute_rugged, BOX, on_evaluation=count_evaluation, **options)
    assert (CountingObjective.call_count, result.fun) == (900, min(map(compute_rugged, candidates)))


@pytest.mark.parametrize(
    ("objective", "constraints"),
    [
        (lambda n: 0 - n * n, lambda n: n - 3),
        (lambda n: n * n, lambda n: n - 8),
        (lambda n: Outcome(n * n, n - 1), lambda n: n - 3),
    ],
    ids=["objective", "constraint", "outcome"],
)
def test_edited_function_with_the_same_best_score_is_rejected(objective, constraints, path):
    assert minimize(lambda n: n * n, Integer(0, 9), lambda n: n - 3, checkpoint=path).x == 0
    original = path.read_bytes()
    with pytest.raises(InputError, match=r"another problem: the \w+ gives? other values"):
        minimize(objective, Integer(0, 9), constraints, checkpoint=path)
    assert path.read_bytes() == original


def test_checkpoint_is_rejected_if_depends_on_changes(path, tmp_path):
    (mesh := tmp_path / "mesh").write_text("coarse")
    for _ in range(2):
        minimize(abs, Integer(0, 9), checkpoint=path, depends_on=[mesh, "v1"])
    with pytest.raises(InputError, match="stated otherwise"):
        minimize(abs, Integer(0, 9), checkpoint=path, depends_on=[mesh, "v2"])
    mesh.write_text("fine")
    with pytest.raises(InputError, match="mesh has changed"):
        minimize(abs, Integer(0, 9), checkpoint=path, depends_on=[mesh, "v1"])


def test_version1_front_is_loaded_completely(path):
    shutil.copy(FIXTURES / "optimum-front-v1.checkpoint", path)
    for _ in range(2):
        result = minimize(
            lambda x: (x**2, (x - 2) ** 2),
            Real(-4, 4),
            lambda x: x - 1.5,
            max_evaluations=60,
            checkpoint=path,
        )
        assert (len(result.x), result.fun.sum(), result.nfev) == (
            38,
            pytest.approx(92.7215147734463),
            60,
        )


def test_version1_candidates_are_not_evaluated_again(path, monkeypatch):
    def compute_sine(x):
        return float(np.sin(x @ np.arange(1, 8)))

    shutil.copy(FIXTURES / "optimum-bits-v1.checkpoint", path)
    result = maximize(compute_sine, Bits(7), max_evaluations=100, checkpoint=path)
    assert (result.x.tolist(), result.nfev) == ([1, 1, 0, 0, 1, 1, 0], 100)
    assert result.history[-1].best == result.fun == compute_sine(result.x)
    monkeypatch.setattr(checkpoint, "REVISION", 99)
    result = maximize(compute_sine, Bits(7), checkpoint=path, noisy=False)
    assert (result.nfev, result.message) == (128, "Stopped because every candidate was tried.")


@pytest.mark.parametrize(
    "changes",
    [
        {"leaders": "x"},
        {"trials": None},
        {"files": 3},
        {"noise": "x"},
        {"values": np.zeros(1)},
        {"values": np.zeros((1, 2))},
        {"values": np.array([["x"]])},
        {"violations": np.zeros(5)},
        {"genes": np.zeros((0, 3))},
    ],
    ids=repr,
)
def test_invalid_contents_with_a_valid_checksum_are_reported_as_damage(changes, path, monkeypatch):
    def make_forged_run(results, revision, arrays):
        columns = {
            name: pack_array(value) for name, value in changes.items() if name not in results
        }
        return SavedRun(
            results | {"leaders": results["leaders"] | columns} | replaced_entries, revision, arrays
        )

    replaced_entries = {
        name: value for name, value in changes.items() if not isinstance(value, np.ndarray)
    }
    with monkeypatch.context() as patch:
        patch.setattr("bharal.optimize.checkpoint.SavedRun", make_forged_run)
        minimize(compute_rugged, Bits(3), max_evaluations=6, checkpoint=path)
    with pytest.raises(InputError, match="is damaged"):
        minimize(compute_rugged, Bits(3), max_evaluations=6, checkpoint=path)
