import itertools
from pathlib import Path

import numpy as np
import pytest
import sympy
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import InputError, load, synthesize
from bharal.models.logic.gates import GATES

FIXTURE = Path(__file__).parents[1] / "fixtures" / "circuit-v1.json"
XOR_GATES = ("and", "or", "not", "xor")


def enumerate_inputs(input_count):
    return np.array(list(itertools.product([0, 1], repeat=input_count)))


def find_minimum_sizes(gates, input_count=3):
    """Return the minimum literals of each function that `gates` express, by brute force."""
    all_ones = 2 ** (2**input_count) - 1
    sizes = {0: 0, all_ones: 0} | {
        int("".join(map(str, column)), 2): 1 for column in enumerate_inputs(input_count).T
    }
    while True:
        previous = dict(sizes)
        tables, costs = np.array(list(previous.items())).T
        for name in gates:
            axes = np.ix_(*[np.arange(len(tables))] * GATES[name].arity)
            best = np.full(all_ones + 1, 99)
            np.minimum.at(
                best,
                GATES[name].apply(*(tables[axis] for axis in axes)) & all_ones,
                sum(costs[axis] for axis in axes),
            )
            sizes |= {
                table: int(size) for table, size in enumerate(best) if size < sizes.get(table, 99)
            }
        if sizes == previous:
            return sizes


@pytest.mark.parametrize(
    "gates",
    [
        *((name,) for name in GATES if name != "if"),
        ("and", "or"),
        ("or", "not"),
        ("and", "xor"),
        XOR_GATES,
        ("if",),
    ],
    ids=",".join,
)
def test_small_functions_are_minimal_or_reported_inexpressible(gates):
    input_count = 2 if gates == ("if",) else 3
    minima, rows = find_minimum_sizes(gates, input_count), enumerate_inputs(input_count)
    tables = {*range(0, 2 ** len(rows), 7), *list(minima)[:20]}
    for table in tables:
        outputs = np.array(list(f"{table:0{len(rows)}b}"), int)
        if table not in minima:
            with pytest.raises(InputError, match="cannot express"):
                synthesize(rows, outputs, gates)
            continue
        circuit = synthesize(rows, outputs, gates, max_evaluations=3000)
        assert (circuit.exact, circuit.size) == (True, minima[table])
        assert {token for token in circuit.formulas[0] if token in GATES} <= set(gates)
        if "or" in gates and circuit.size:
            assert not {"0", "1"} & set(circuit.formulas[0])


@settings(max_examples=40)
@given(
    st.integers(0, 2**32),
    st.integers(1, 8),
    st.sets(st.sampled_from(list(GATES))),
    st.sampled_from(["nand", "nor", "if"]),
)
def test_table_with_dont_cares_gives_an_exact_circuit(seed, input_count, gates, universal_gate):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(enumerate_inputs(input_count))[: rng.integers(1, 2**input_count + 1)]
    outputs = rng.choice([0, 1, np.nan], (len(rows), 2))
    circuit = synthesize(rows, outputs, {*gates, universal_gate}, max_evaluations=3000, seed=seed)
    assert circuit.exact
    assert ((circuit.predict(rows) == outputs) | np.isnan(outputs)).all()


def test_multiplexer_parity_and_sparse_support_reach_known_sizes():
    rows = enumerate_inputs(6)
    assert synthesize(rows, rows[np.arange(64), 2 + rows[:, :2] @ [1, 2]]).size == 10
    assert synthesize(rows, rows.sum(axis=1) % 2, XOR_GATES).size == 6
    assert synthesize(rows, rows[:, :5].sum(axis=1) % 2).size == 28
    wide = np.random.default_rng(0).integers(0, 2, (2000, 70))
    assert synthesize(wide, wide[:, 3] & ~wide[:, 69] | wide[:, 20]).size == 3


def test_threads_do_not_change_the_result():
    outputs = np.random.default_rng(0).integers(0, 2, 64)
    serial, parallel = (
        synthesize(enumerate_inputs(6), outputs, max_evaluations=20_000, n_jobs=n_jobs)
        for n_jobs in (1, 2)
    )
    assert serial == parallel


def test_saved_and_exported_circuits_predict_the_same(tmp_path):
    inputs = dict(zip(["a", "b", "carry in"], enumerate_inputs(3).T, strict=True))
    total = sum(inputs.values())
    circuit = synthesize(
        inputs,
        {"sum": total % 2, "carry": total // 2, "on": total * 0 + 1},
        [*XOR_GATES, "majority"],
    )
    assert (circuit.sizes, circuit.lines()[2]) == ([3, 3, 0], "on = 1")
    expected = np.c_[total % 2, total // 2, np.ones(8)]
    circuit.save(tmp_path / "adder.json")
    for model in (circuit, load(tmp_path / "adder.json"), load(FIXTURE)):
        assert (model.predict(inputs) == expected).all()
    exec(circuit.export("python"), namespace := {})
    assert (np.transpose(namespace["predict"](inputs)) == expected).all()
    for row, outputs in zip(enumerate_inputs(3).tolist(), expected, strict=True):
        values = dict(zip(map(sympy.Symbol, inputs), map(bool, row), strict=True))
        assert [bool(formula.subs(values)) for formula in circuit.to_sympy()] == outputs.tolist()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0, 1], [1, 1], [0, 1]], [0, 0, 1]), "Rows 0 and 2, .* contradict"),
        (([[0], [2]], [0, 1]), "'x0' must hold 0 and 1, but has 2.0 in row 1"),
        (([[0], [1]], [0.5, 1]), "has 0.5 in row 0"),
        (([[0], [1]], [0]), "each of 2 rows, but got 1"),
        (([[0], [1]], [1, 0], "and,or"), "never fall when an input rises"),
        (([[0], [1]], [1, 0], "imply"), "no gate 'imply'"),
    ],
)
def test_invalid_table_raises_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        synthesize(*arguments)
