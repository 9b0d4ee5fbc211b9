import functools
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import BITS, OUTPUTS, run_logic, run_short_logic

from bharal import InputError, synthesize
from bharal.logic.basis import from_prefix, to_prefix
from bharal.logic.search import LiteralSearch, LogicSearch

VERSION_1_CHECKPOINT = Path(__file__).parents[1] / "fixtures" / "logic-v1.checkpoint"
VERSION_1_OUTPUT = (
    "y0 = (x0 & (x2 | (x3 & ~x5)) & (~x1 | (x4 & ~x5) | (x3 & ~x4 & x2)) & (x1 | ((x3 | ~x4) & "
    "(~x2 | ~x3 | x4 | x5)))) | (((~x3 & x4) | (x1 & ~x4) | (~x5 & ((x2 & ~x4) | x1))) & "
    "(~x1 | ~x2) & (~x0 | x5) & (x0 | x3 | x2 | (~x1 & ~x5)))\n"
    "y1 = (~x5 & ((x1 & x0 & (x3 | ~x2)) | ((~x4 | (x2 & (x0 | x1))) & (~x0 | (~x1 & x4)) & "
    "(~x3 | ~x2)))) | (x5 & (x2 | ~x4 | ~x3) & (x0 | x3 | x1) & "
    "(~x1 | (~x0 & x4) | (x0 & x2 & (x3 | ~x4))))"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


def add_root_gate(formulas):
    pairs = st.builds(lambda code, a, b: [code, *a, *b], st.integers(0, 2), formulas, formulas)
    triples = st.builds(lambda code, a: [code, *a, 7, 8], st.integers(3, 4), formulas)
    return pairs | triples


@given(st.recursive(st.lists(st.integers(5, 40), min_size=1, max_size=1), add_root_gate))
def test_opcodes_round_trip_through_tokens(codes):
    assert from_prefix(to_prefix(codes)) == codes


@pytest.mark.parametrize(
    "results", [[], ["and", 0], [0, 1], [-1], ["not", "or", 0, 1], [0.5], None]
)
def test_invalid_saved_formula_is_reported_as_damage(results, path, monkeypatch):
    monkeypatch.setattr(LiteralSearch, "export_results", lambda _: results)
    run_short_logic(checkpoint=path)
    monkeypatch.setattr(LogicSearch, "revision", LogicSearch.revision + 1)
    with pytest.raises(InputError, match="is damaged"):
        run_short_logic(checkpoint=path)


def test_version_1_checkpoint_restores_every_formula(path, monkeypatch):
    run_short_logic()  # so that nothing is left to compile
    monkeypatch.delattr(LogicSearch, "step")
    assert run_logic(checkpoint=shutil.copy(VERSION_1_CHECKPOINT, path)) == (VERSION_1_OUTPUT, -62)


def test_new_revision_resumes_from_the_saved_formulas(path, monkeypatch):
    first = run_short_logic(checkpoint=path)
    monkeypatch.setattr(LogicSearch, "revision", LogicSearch.revision + 1)
    assert run_short_logic(checkpoint=path) == first
    history = []
    run_short_logic(budget_factor=2, checkpoint=path, observer=history.append)
    assert min(progress.evaluations for progress in history) > 10_000
    assert (
        sum(progress.size for progress in history if progress.evaluations == history[0].evaluations)
        <= -first[1]
    )


def run_gate_search(budget_factor=1, **settings):
    circuit = synthesize(
        BITS, OUTPUTS, cost="gates", max_evaluations=20_000 * budget_factor, **settings
    )
    assert circuit.exact
    return circuit


@pytest.mark.parametrize("gates", ["and,or,not", "nor"])
def test_gate_search_resumes_exactly_after_a_stop(gates, path, monkeypatch):
    monkeypatch.setattr("bharal.runtime.checkpoint._MIN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("bharal.runtime.checkpoint._MAX_WRITE_FRACTION", 1e9)
    run_gate_search(
        gates=gates, checkpoint=path, observer=lambda progress: progress.evaluations > 8000
    )
    history = []
    assert run_gate_search(
        gates=gates, checkpoint=path, observer=history.append
    ) == run_gate_search(gates=gates)
    assert history[0].evaluations > 8000


@pytest.mark.parametrize("gates", ["and,or,not", "nor"])
def test_new_revision_resumes_from_the_saved_network(gates, path, monkeypatch):
    before, after = [], []
    run_gate_search(gates=gates, checkpoint=path, observer=before.append)
    monkeypatch.setattr(LogicSearch, "revision", LogicSearch.revision + 1)
    with monkeypatch.context() as patch:
        patch.setattr(
            LogicSearch, "step", lambda self, island, evaluation_budget: evaluation_budget
        )
        run_gate_search(2, gates=gates, checkpoint=path, observer=after.append)
    assert after[0].evaluations > before[-1].evaluations
    assert after[0].size == before[-1].size < before[0].size


def test_changed_cost_or_depth_rejects_the_checkpoint(path):
    run_gate_search(checkpoint=path)
    for run_other in (run_logic, functools.partial(run_gate_search, max_depth=9)):
        with pytest.raises(InputError, match="another problem"):
            run_other(checkpoint=path)
