import functools
import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import limit_logic_library

from bharal import InputError, load, synthesize
from bharal.logic.annealing import anneal_formula, anneal_network
from bharal.logic.config import LogicConfig, ResynthesisConfig
from bharal.logic.mapping import assign_phases
from bharal.models.logic.gates import GATES, Netlist
from bharal.runtime.budget import Budget

XOR_GATES = "and,or,not,xor"
minimize_gates = functools.partial(synthesize, cost="gates")


def to_bits(numbers, bit_count):
    return np.asarray(numbers)[:, None] >> np.arange(bit_count) & 1


def enumerate_inputs(input_count):
    return to_bits(np.arange(2**input_count), input_count)


def make_arithmetic_table(function, width, output_count):
    results = function(*divmod(np.arange(4**width), 2**width))
    return enumerate_inputs(2 * width), to_bits(results, output_count)


FULL_ADDER = enumerate_inputs(3), to_bits(enumerate_inputs(3).sum(axis=1), 2)
ADDER = make_arithmetic_table(np.add, 4, 5)


def collect_gate_names(circuit):
    return {token for prefix in circuit.steps + circuit.formulas for token in prefix} & set(GATES)


@pytest.mark.parametrize(
    ("gates", "gate_count"),
    [
        ("nand", 9),
        ("nor", 9),
        ("and,or,not", 7),
        (XOR_GATES, 5),
        ("and,or,xor", 5),
        ("majority,not", 3),
    ],
)
def test_full_adder_has_the_textbook_gate_count(gates, gate_count):
    circuit = minimize_gates(*FULL_ADDER, gates, max_evaluations=30_000)
    assert (circuit.exact, circuit.gate_count, len(circuit.lines())) == (
        True,
        gate_count,
        gate_count,
    )


def test_4_bit_adder_has_17_gates_and_minimum_depth():
    circuit = minimize_gates(*ADDER, XOR_GATES, max_evaluations=100_000)
    assert (circuit.exact, circuit.gate_count, circuit.depth) == (True, 17, 7)
    assert "~" not in str(circuit)


def test_4_bit_multiplier_has_at_most_64_gates():
    circuit = minimize_gates(
        *make_arithmetic_table(np.multiply, 4, 8), XOR_GATES, max_evaluations=500_000
    )
    assert circuit.exact
    assert circuit.gate_count <= 64


def find_minimum_gate_counts(name, has_not, max_gate_count):
    """Return the minimum gates of each 3-input function, up to `max_gate_count`, by brute force."""
    inputs = frozenset([0xAA, 0xCC, 0xF0, 0, 0xFF])
    layer, minima = {inputs}, {}
    for gate_count in range(max_gate_count + 1):
        next_layer = set()
        for tables in layer:
            signals = tables | {table ^ 0xFF for table in tables if has_not}
            minima |= dict.fromkeys(signals - minima.keys(), gate_count)
            pairs = itertools.combinations(signals, 2) if gate_count < max_gate_count else ()
            next_layer |= {tables | {GATES[name].apply(*pair) & 0xFF} for pair in pairs}
        layer = next_layer
    return minima


@pytest.mark.parametrize(("gates", "max_gate_count"), [("nand", 4), ("and,not", 3)])
def test_small_functions_reach_the_proven_minimum(gates, max_gate_count):
    minima = find_minimum_gate_counts(gates.split(",")[0], "not" in gates, max_gate_count)
    for table in sorted(minima)[::4]:
        circuit = minimize_gates(
            enumerate_inputs(3), to_bits([table], 8)[0], gates, max_evaluations=5000
        )
        assert (circuit.exact, circuit.gate_count) == (True, minima[table])


@settings(max_examples=60, deadline=None)
@given(st.integers(0, 2**32), st.integers(1, 7), st.sets(st.sampled_from(list(GATES)), min_size=1))
def test_circuit_is_exact_and_uses_only_the_allowed_gates(seed, input_count, gates):
    """`gates` generate the table, so they can express it. It has duplicates and don't-cares."""
    rng = np.random.default_rng(seed)
    rows = enumerate_inputs(input_count)[rng.integers(0, 2**input_count, rng.integers(1, 100))]
    signals = [*(rows.T == 1)]
    for name in rng.choice(sorted(gates), 12):
        indices = rng.integers(0, len(signals), GATES[name].arity)
        signals.append(GATES[name].apply(*(signals[index] for index in indices)))
    outputs = np.where(rng.random((len(rows), 3)) < 0.2, np.nan, np.transpose(signals[-3:]))
    circuit = minimize_gates(rows, outputs, gates, seed=seed, max_evaluations=1000)
    assert circuit.exact
    assert ((circuit.predict(rows) == outputs) | np.isnan(outputs)).all()
    assert collect_gate_names(circuit) <= gates
    assert circuit.gate_count == len(circuit.steps)


def test_depth_breaks_ties():
    circuit = minimize_gates(enumerate_inputs(8), enumerate_inputs(8).all(axis=1))
    assert (circuit.gate_count, circuit.depth) == (7, 3)
    circuit = minimize_gates("|".join(f"x{index}" for index in range(16)), max_evaluations=1)
    assert (circuit.gate_count, circuit.depth) == (15, 4)


@pytest.mark.parametrize(("gates", "depth"), [(XOR_GATES, 5), ("nand", 10)])
def test_depth_limit_is_satisfied_with_more_gates(gates, depth):
    circuit = minimize_gates(*ADDER, gates, max_depth=depth, max_evaluations=200_000)
    assert circuit.exact
    assert circuit.depth <= depth
    assert circuit.gate_count > 17


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cost": "gate"}, "Did you mean 'gates'"),
        ({"cost": "literals", "max_depth": 3}, "needs the cost 'gates'"),
        ({"max_depth": 0}, "at least 1"),
        ({"max_depth": 1}, "depends on 3 inputs"),
        ({"max_depth": 2, "max_evaluations": 5000}, "within a depth of 2: the shallowest has 4"),
        ({"gates": "and,or"}, "cannot express 'y0'"),
    ],
)
def test_invalid_or_infeasible_options_raise_input_error(settings, message):
    with pytest.raises(InputError, match=message):
        minimize_gates(*FULL_ADDER, **settings)


def test_outputs_may_be_constants_inputs_negations_and_duplicates():
    a, b = enumerate_inputs(2).T
    outputs = {"on": a | 1, "same": a, "flip": 1 - a, "p": a & b, "q": a & b, "r": 1 - (a & b)}
    circuit = minimize_gates({"a": a, "b": b}, outputs)
    assert circuit.lines() == [
        "p = a & b",
        "on = 1",
        "same = a",
        "flip = ~a",
        "q = p",
        "r = ~p",
    ]
    assert minimize_gates({"a": a, "b": b}, outputs, "nand").gate_count == 3
    assert str(minimize_gates({"a": a}, [np.nan] * 4)) == "y = 0"


def test_printed_steps_evaluate_to_the_outputs():
    outputs = np.random.default_rng(0).integers(0, 2, (32, 3))
    inputs = dict(zip(["t1", "t3", "c", "d", "e"], enumerate_inputs(5).T == 1, strict=True))
    circuit = minimize_gates(inputs, outputs, XOR_GATES, max_evaluations=5000)
    exec(str(circuit), {}, namespace := dict(inputs))
    assert np.array_equal([namespace[f"y{index}"] for index in range(3)], outputs.T)
    assert all(namespace[name] is column for name, column in inputs.items())
    assert len(re.findall("[&|^]", str(circuit))) == circuit.gate_count
    assert not re.search(r"~~|~\w+ \^ ~|~\(\w+ [&|] ~", str(circuit))


def test_phase_assignment_removes_inversions():
    steps = [("and", "not", 0, "not", 1), ("xor", 3, "not", 2), ("and", "not", 4, 3)]
    netlist = Netlist.from_formulas(3, steps, [("not", 5)])
    result = assign_phases(netlist, frozenset(XOR_GATES.split(",")), Budget(), LogicConfig())
    assert result.as_steps() == ((("or", 0, 1), ("xor", 2, 3), ("or", 3, 4)), ((5,),))


@pytest.mark.parametrize("cost", ["gates", "literals"])
def test_threads_and_executors_do_not_change_the_circuit(cost):
    search = functools.partial(synthesize, *make_arithmetic_table(np.multiply, 3, 4), cost=cost)
    with ThreadPoolExecutor(1) as executor, limit_logic_library():
        backends = {}, {"n_jobs": 2}, {"executor": executor}
        assert len({str(search(max_evaluations=10_000, **options)) for options in backends}) == 1


def test_saved_steps_round_trip_and_invalid_steps_are_rejected(tmp_path):
    circuit = minimize_gates(*FULL_ADDER, "nand", max_evaluations=5000)
    circuit.save(path := tmp_path / "adder.json")
    assert load(path) == circuit
    document = json.loads(path.read_text())
    assert document["version"] == 2
    for steps, message in (([["nand", 0, 3]], "under 3"), ([*circuit.steps, [0]], "never used")):
        path.write_text(json.dumps(document | {"steps": steps}))
        with pytest.raises(InputError, match=message):
            load(path)


@pytest.mark.parametrize(
    ("cost", "kernel"), [("gates", anneal_network), ("literals", anneal_formula)]
)
def test_config_changes_the_search_without_recompiling(cost, kernel, monkeypatch):
    outputs = np.random.default_rng(0).integers(0, 2, 64)
    search = functools.partial(synthesize, enumerate_inputs(6), outputs, cost=cost)
    baseline, signatures = search(max_evaluations=3000), kernel.signatures
    resynthesis = ResynthesisConfig(neutral_match_probability=1, match_noise=0)
    config = LogicConfig(resynthesis, formula_merit_noise=1, network_merit_noise=1)
    monkeypatch.setattr("bharal.logic.api.DEFAULT_CONFIG", config)
    circuit = search(max_evaluations=3000)
    assert circuit.exact
    assert circuit != baseline
    assert kernel.signatures == signatures
