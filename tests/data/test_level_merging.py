import pytest
from hypothesis import given
from hypothesis import strategies as st

from bharal.data.levels import fold_text, map_spellings


@pytest.mark.parametrize(
    ("counts", "expected_levels"),
    [
        ({"CO": 30, "Co": 30, "Fe": 30}, {"CO", "Co", "Fe"}),
        ({"CO": 90, "Co": 12, "co": 1}, {"CO", "Co"}),
        ({"CO": 9, "Co": 9, "NO": 9, "No": 9}, {"CO", "Co", "NO", "No"}),
        ({"mW": 4, "MW": 4, "kW": 4}, {"mW", "MW", "kW"}),
        ({"Polish": 20, "polish": 25, "wax": 20}, {"Polish", "polish", "wax"}),
        ({"CO": 30, "Co": 1, "Fe": 30}, {"CO", "Fe"}),
        ({"worn": 50, "Worn": 8, "new": 50}, {"worn", "new"}),
        ({"worn": 31, "worn ": 30, "new": 50}, {"worn", "new"}),
        ({"male": 31, "Male": 30, "female": 31, "FEMALE": 30}, {"male", "female"}),
        ({"yes": 31, "Yes": 30, "no": 50}, {"yes", "no"}),
        ({"3": 31, "3.0": 30, "4": 50}, {"3", "4"}),
        ({"AA": 90, "Aa": 1, "aa": 1, "b": 1, "B": 50}, {"AA", "Aa", "aa", "b", "B"}),
    ],
)
def test_letter_case_distinguishes_levels_only_with_evidence(counts, expected_levels):
    assert set(map_spellings("a", counts, print).values()) == expected_levels


@given(st.dictionaries(st.text("abAB ", min_size=1, max_size=4), st.integers(1, 40), max_size=8))
def test_every_merge_is_reported_and_independent_of_order(counts):
    notices = []
    mapping = map_spellings("a", counts, notices.append)
    assert mapping == map_spellings("a", dict(reversed(counts.items())), print)
    for spelling, level in mapping.items():
        assert mapping[level] == level
        assert fold_text(spelling) == fold_text(level)
        assert spelling == level or f"{spelling!r} as {level!r}" in notices[0]
