import itertools
import json
import re

import numpy as np
import pytest

from bharal import InputError, synthesize


def count_fewest_literals(rows, is_on, is_off):
    """Return the literals of the cheapest sum of products, by trying every cube on every row."""
    cubes = []
    for digits in map(np.array, itertools.product(range(3), repeat=rows.shape[1])):
        is_inside = ((rows == digits) | (digits == 2)).all(axis=1)
        if not (is_inside & is_off).any():
            cubes.append((frozenset(np.flatnonzero(is_inside & is_on)), (digits != 2).sum()))
    costs = {frozenset(): 0}
    for row in np.flatnonzero(is_on):
        previous, costs = costs, {key: cost for key, cost in costs.items() if row in key}
        for (covered, cost), (cube, size) in itertools.product(previous.items(), cubes):
            if row in cube and row not in covered:
                costs[covered | cube] = min(costs.get(covered | cube, np.inf), cost + size)
    return min(costs.values())


@pytest.mark.parametrize("form", ["sop", "pos"])
@pytest.mark.parametrize("seed", range(12))
def test_form_has_two_levels_and_the_fewest_literals(form, seed):
    rows = np.array([*itertools.product([0, 1], repeat=1 + min(seed // 2, 3))])
    output = np.random.default_rng(seed).choice([0, 1, 0, 1, np.nan], len(rows))
    circuit = synthesize(rows, output, form=form)
    is_on, is_off = output == (form == "sop"), output == (form == "pos")
    assert (circuit.exact, circuit.size) == (True, count_fewest_literals(rows, is_on, is_off))
    outer = "|" if form == "sop" else "&"
    assert not any(outer in term for term in re.findall(r"\(.*?\)", str(circuit)))


def test_cyclic_cover_is_exact_even_without_time():
    assert synthesize("m(0,1,2,5,6,7)", form="sop").size == 6
    with pytest.warns(UserWarning, match="may not be the smallest"):
        circuit = synthesize("m(0,1,2,5,6,7)", form="sop", max_time=1e-9)
    assert circuit.exact
    assert circuit.size <= 8


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("m(1,3,7)+d(0,2)", "y = ~a | (b & c)"),
        ("f(x, y) = Σm(2)", "f = x & ~y"),
        ("g(p,q) = ΠM(0) · D(1)", "g = p"),
        ("a = m(2, 3)", "a = b"),
        ("m()", "y = 0"),
        ("xnor(a, b)", "y = (~a & ~b) | (a & b)"),
    ],
)
def test_text_gives_its_sum_of_products(text, expected):
    assert str(synthesize(text, form="sop")) == expected


def test_command_takes_minterms_with_or_without_a_form(bharal):
    for options, size in ((("--form", "sop"), 4), (("--evaluations", 2000), 3)):
        assert json.loads(bharal("logic", "m(5,6,7)", "--json", *options).out)["size"] == size


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("m(1) + m(2)", {}, "Write one function"),
        ("m(1) | a", {}, "Write one function"),
        ("m(1) + d(1)", {}, "Row 1 is listed both"),
        ("f(a,b) = m(4)", {}, "rows 0 to 3"),
        (f"m({'9' * 5000})", {}, "at most 20 inputs"),
        ("f(a,a) = m(1)", {}, "name of their own"),
        ("m(1)", {"form": "cnf"}, "no form 'cnf'"),
        ("m(1)", {"form": "sop", "gates": "nand"}, "its own gates"),
        ("m(70000)", {"form": "sop"}, "at most 16 inputs"),
    ],
    ids=range(9),
)
def test_invalid_list_or_form_is_refused(text, options, message):
    with pytest.raises(InputError, match=message):
        synthesize(text, **options)
