from itertools import combinations, product

import numpy as np
import pytest

from bharal import InputError
from bharal.formula.units import find_buckingham_groups, find_monomials, parse_unit


@pytest.mark.parametrize(
    "unit", ["W/mK", "W/(mK)", "kg/ms", "J/kg K", "W/m·K", "Pas", "mPas", "pct", "PS", "mb"]
)
def test_ambiguous_unit_is_rejected_with_its_reading(unit):
    with pytest.raises(InputError, match="would be"):
        parse_unit(unit, "column 'a'")


@pytest.mark.parametrize("unit", ["Nm", "kNm", "Nmm", "Nm/rad", "Ns", "kgm"])
def test_product_without_operator_is_rejected_with_correct_spelling(unit):
    with pytest.raises(InputError, match=r"as in N\*m"):
        parse_unit(unit, "column 'a'")


@pytest.mark.parametrize(
    ("unit", "other_unit"),
    [
        ("N*m", "J"),
        ("N m", "kWh"),
        ("W/(m*K)", "W/m/K"),
        ("W/(m K)", "W/m/K"),
        ("Pa*s", "cP"),
        ("pH", "1"),
        ("dBm", "%"),
        ("mK", "degC"),
        ("ms", "hrs"),
        ("mins", "days"),
        ("m/s²", "km/h/s"),
        ("µm", "inches"),
        ("mmol/L", "mM"),
        ("hPa", "mmHg"),
        ("m / s", "mph"),
        ("C", "A*s"),
        ("1/ms", "kHz"),
    ],
)
def test_commensurable_units_have_equal_dimensions(unit, other_unit):
    assert parse_unit(unit, "a").dimensions == parse_unit(other_unit, "b").dimensions


@pytest.mark.parametrize("unit", ["degC", "°F", "dBm"])
def test_offset_unit_is_rejected_with_dimensionless_constants(unit):
    with pytest.raises(InputError, match="no true zero"):
        parse_unit(unit, "a", on_constants=False)


@pytest.mark.parametrize("unit", ["delta_degC", "J/degC", "dB", "K"])
def test_difference_and_ratio_units_are_allowed_with_dimensionless_constants(unit):
    assert parse_unit(unit, "a", on_constants=False) == parse_unit(unit, "a")


def enumerate_monomials(inputs, dimension):
    monomials = []
    for size in range(1, 5 if len(inputs) <= 12 else 3):
        powers = np.array([*product((1, -1, 2, -2), repeat=size)])
        powers = powers[dimension.any() | (np.abs(powers) == 1).any(axis=1)]
        for indices in map(list, combinations(range(len(inputs)), size)):
            is_match = (powers @ inputs[indices] == dimension).all(axis=1)
            monomials += (powers[is_match] @ np.eye(len(inputs))[indices]).tolist()
    return sorted(monomials, key=lambda exponents: sum(map(abs, exponents)))


@pytest.mark.parametrize(
    ("input_count", "dimension_count"), [(1, 1), (4, 4), (7, 3), (20, 20), (70, 1), (90, 2)]
)
def test_find_monomials_matches_exhaustive_enumeration(input_count, dimension_count):
    rng = np.random.default_rng(input_count)
    dimensions = rng.integers(-2, 3, (dimension_count, 3)).astype(float)
    inputs = dimensions[rng.integers(dimension_count, size=input_count)]
    for dimension in (np.zeros(3), inputs[0] + inputs[-1]):
        expected = enumerate_monomials(inputs, dimension)[:60]
        assert find_monomials(inputs, dimension).tolist() == expected


@pytest.mark.parametrize("input_count", [2, 3, 9, 300])
def test_buckingham_group_count_is_input_count_minus_rank(input_count):
    dimensions = np.array([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [1, -2, 0], [1, -2, 1], [-1, -2, 1]])
    inputs, speed = np.resize(dimensions, (input_count, 3)), np.array([1.0, -1, 0])
    base, groups = find_buckingham_groups(inputs, speed)
    assert (base @ inputs == speed).all()
    assert not (groups @ inputs).any()
    assert len(groups) == input_count - np.linalg.matrix_rank(inputs)
    assert not len(groups) or np.linalg.matrix_rank(groups) == len(groups)
