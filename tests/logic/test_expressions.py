import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import InputError, synthesize
from bharal.models.logic import gates
from bharal.models.logic.parser import parse_circuit

A, B, C = np.array(list(itertools.product([False, True], repeat=3))).T
COLUMNS = {"a": A, "b": B, "c": C}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a&b | a&c", A & (B | C)),
        ("a | b ^ c & ~a", A | (B ^ (C & ~A))),
        ("!a && b || c", ~A & B | C),
        ("NOT a AND b xor c", (~A & B) ^ C),
        ("¬a ∧ (b ⊕ c)", ~A & (B ^ C)),
        ("if(a, b, 0) | nor(majority(a, b, c), False)", A & B | ~(A & B | A & C | B & C)),
        ("t = a ^ b; y = t & c;", (A ^ B) & C),
        ("y = a &\r\n  b\r\n  | `c`\r\n", A & B | C),
    ],
)
def test_parsed_expression_follows_precedence_and_aliases(text, value):
    assert np.array_equal(parse_circuit(text).predict(COLUMNS), value)


def test_outputs_are_the_unread_or_the_named_equations():
    text = "p = a ^ b\nsum = p ^ `carry in`\ncarry = a & b | p & `carry in`"
    assert synthesize(text).outputs == ("sum", "carry")
    assert str(synthesize(text, ["p"], "xor")) in ("p = a ^ b", "p = b ^ a")
    assert parse_circuit("y & y0").outputs == ("y1",)


formulas = st.recursive(
    st.sampled_from([0, 1, 2, 0, 1, 2, "0", "1"]).map(lambda leaf: (leaf,)),
    lambda parts: st.one_of(
        st.tuples(*[parts] * gate.arity).map(lambda args, name=name: sum(args, (name,)))
        for name, gate in gates.GATES.items()
    ),
    max_leaves=12,
)


@settings(max_examples=60, deadline=None)
@given(
    formulas,
    st.sampled_from(["literals", "gates"]),
    st.sampled_from(["nand", "if", "and,xor", "majority,not", ",".join(gates.GATES)]),
)
def test_printed_formula_is_parsed_and_synthesized_exactly(prefix, cost, gate_names):
    prefix = ("xor", 0, *prefix)
    text = gates.format_prefix(prefix, "abc".__getitem__)
    circuit = synthesize(text, gates=gate_names, cost=cost, max_evaluations=1)
    assert np.array_equal(circuit.predict(COLUMNS), gates.evaluate(prefix, (A, B, C), A & False))
    used_tokens = {token for formula in circuit.steps + circuit.formulas for token in formula}
    assert used_tokens & set(gates.GATES) <= set(gate_names.split(","))


def test_result_is_no_larger_than_the_input_expression():
    clauses = (
        " | ".join(f"x{(i * step + 3 * j) % 12}" for j in range(3))
        for i, step in enumerate([1, 5, 2, 7] * 2)
    )
    text = " & ".join(
        f"({clause.replace(' x', ' ~x', index % 3)})" for index, clause in enumerate(clauses)
    )
    assert synthesize(text, max_evaluations=1).size <= 24
    assert synthesize(text, cost="gates", max_evaluations=1).gate_count <= 23


def test_untranslatable_expression_is_synthesized_from_its_truth_table():
    assert str(synthesize("~(~a | ~b) | a & ~a", gates="and")) in ("y = a & b", "y = b & a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a + b", r"found '\+' at character 3. Write ~ for not"),
        ("a b", "expected an operator"),
        ("a & (b", r"expected '\)', but found its end"),
        ("a &", "expected a name"),
        ("a & 2", "found '2'"),
        ("nand(a)", "expected ','"),
        ("imply(a, b)", "no gate 'imply'"),
        ("print('text')", "no gate 'print'"),
        ("", "no input"),
        ("1 & 0", "no input"),
        ("a = a & b", "read before it is defined"),
        ("y = a; y = b", "defined twice"),
        ("a & b; a | b", "needs a name"),
        ("(" * 300 + "a" + ")" * 300, "nested over 200"),
        ("~" * 5000 + "a", "nested over 200"),
        ("a|" * 10_001, "at most 20,000 characters"),
        ("&".join(f"x{index}" for index in range(21)), "limit of 20 inputs"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_expression_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        synthesize(text)


def test_expressions_at_the_length_and_depth_limits_are_parsed():
    assert synthesize("a|b&" * 4999 + "a").size == 1
    assert synthesize("(" * 200 + "a" + ")" * 200).size == 1


@given(st.lists(st.sampled_from([*"ab01&|^~()=;,`\n +", "if", "not ", "&&"]), max_size=14))
def test_arbitrary_text_is_parsed_or_raises_input_error(tokens):
    try:
        circuit = parse_circuit("".join(tokens))
    except InputError:
        return
    assert circuit.outputs
