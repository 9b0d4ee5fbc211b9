import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bharal import (
    Bits,
    Choice,
    GeneticAlgorithm,
    InputError,
    Integer,
    Mixture,
    Permutation,
    Real,
    When,
    minimize,
)
from bharal.optimize.genome import Genome

NESTED = {
    "kind": Choice(["plain", "finned", "ribbed"]),
    "fins": When("kind", "finned", Integer(1, 4)),
    "metal": When("kind", ["finned", "ribbed"], Choice(["iron", "tin"])),
    "order": When("metal", "tin", Permutation(3)),
}
SPACES = [
    Real(0.1, 1, step=0.1),
    Real(-1, 1, size=2, step=0.3),
    Integer(10, 100, step=25),
    Integer(1, 10**6, size=2, log=True),
    Mixture(3),
    Bits(5, dtype=bool),
    NESTED,
    {"c": Choice([0, 1]), "proportions": When("c", 1, Mixture(2)), "x": When("c", 0, (2.0, 3.0))},
]


def list_evaluated(space, budget, **options):
    candidates = []
    minimize(
        lambda x: candidates.append(x) or len(str(x)),
        space,
        max_evaluations=budget,
        noisy=False,
        **options,
    )
    return candidates


@settings(max_examples=40)
@given(st.sampled_from(SPACES), st.integers(0, 99))
def test_encode_inverts_decode(space, seed):
    genome = Genome(space)
    genes = genome.canonicalize(genome.sample(9, np.random.default_rng(seed)))
    assert np.array_equal(genome.encode(genome.decode(genes)), genes)
    assert np.allclose(genome.from_unit(genome.to_unit(genes)), genes)


@pytest.mark.parametrize("space", SPACES, ids=str)
@pytest.mark.parametrize(
    ("budget", "algorithm"), [(25, None), (1000, None), (100, GeneticAlgorithm(20))]
)
def test_every_evaluated_candidate_is_in_the_space(space, budget, algorithm):
    candidates = list_evaluated(space, budget, algorithm=algorithm)
    assert (
        len(Genome(space).encode(candidates))
        == len(candidates)
        >= min(budget, Genome(space).candidate_count)
    )


def test_stepped_values_are_exact_decimals():
    assert sorted(list_evaluated(Real(0.1, 0.7, step=0.1), 99)) == [
        0.1,
        0.2,
        0.3,
        0.4,
        0.5,
        0.6,
        0.7,
    ]
    assert sorted(list_evaluated(Integer(10, 100, step=25), 99)) == [10, 35, 60, 85]


def test_log_integers_are_uniform_over_decades():
    space = Integer(1, 9999, log=True)
    genome = Genome(space)
    for genes in (
        genome.sample(4000, np.random.default_rng(0)),
        genome.from_unit(np.linspace(0, 1, 4000)[:, None]),
    ):
        assert np.bincount(np.log10(genes[:, 0]).astype(int)) == pytest.approx([1000] * 4, rel=0.1)
    assert minimize(lambda n: np.log(n / 12) ** 2, space, max_evaluations=30).x == 12


def test_conditional_variable_exists_only_for_its_options_without_duplicates():
    candidates = list_evaluated(NESTED, 1000)
    assert len(candidates) == len(set(map(str, candidates))) == 1 + 4 * 7 + 7
    for candidate in candidates:
        assert ("fins" in candidate) == (candidate["kind"] == "finned")
        assert ("order" in candidate) == (candidate.get("metal") == "tin")


def test_table_with_absent_variables_starts_a_later_run():
    first = minimize(len, NESTED, max_evaluations=20, keep_evaluations=True, noisy=False)
    table = pd.DataFrame(first.evaluations)
    assert (table.fins.isna() == (table.kind != "finned")).all()
    assert len(list_evaluated(NESTED, 1000, start=table)) == 36 - 20


@pytest.mark.parametrize("dtype", [np.uint8, bool, "float32"])
def test_bits_have_the_requested_dtype(dtype):
    assert {
        candidate.dtype
        for candidate in list_evaluated(Bits(9, dtype), 50, algorithm=GeneticAlgorithm(9))
    } == {np.dtype(dtype)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Real(0, 1, step=2), "from 1 to"),
        (lambda: Real(1, 9, log=True, step=1), "cannot go with"),
        (lambda: Integer(0, 9, log=True), "low > 0"),
        (lambda: Integer(0, 9, step=0.5), "whole number"),
        (lambda: Bits(3, dtype=str), "type of numbers"),
        (lambda: Mixture(1), "at least 2"),
        (lambda: minimize(sum, Mixture(2), start=[[0.5, 0.6]]), "but got"),
        (lambda: minimize(abs, Real(0, 1, step=0.5), start=[0.3]), "but got 0.3"),
        (lambda: Genome({"x": When("c", 1, Real(0, 1)), "c": Choice([1])}), "named before it"),
        (lambda: Genome({"c": Choice([1]), "x": When("c", 2, Real(0, 1))}), "but got 2"),
        (lambda: Genome({"kind": Choice([1]), "x": When("knd", 1, Real(0, 1))}), "mean 'kind'"),
    ],
)
def test_invalid_space_is_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()
