import numpy as np
import pandas as pd
import pytest

from bharal import Formula, InputError
from bharal.data.conversion import as_table
from bharal.data.schema import Feature, Schema, read_feature
from bharal.data.table import merge_levels
from bharal.expression.tree import Variable


def read_codes(levels, values):
    return read_feature(as_table({"a": values}), Feature("a", levels)).codes.tolist()


@pytest.mark.parametrize(
    "values",
    [
        pd.Categorical([1, 2, 3, None]),
        [1.0, 2.0, 3.0, np.nan],
        ["1.0", " 2", "03", "NA"],
        pd.array([1, 2, 3, None], "Int64"),
    ],
)
def test_a_number_is_one_level_whatever_its_type(values):
    assert read_codes(("1", "2", "3"), values) == [0, 1, 2, -1]
    assert read_codes(("1.0", "2.0", "3.0"), values) == [0, 1, 2, -1]


@pytest.mark.parametrize("levels", [("FALSE", "TRUE"), ("no", "yes"), ("F", "T"), ("0", "1")])
def test_booleans_match_the_words_that_they_were_loaded_from(levels):
    assert read_codes(levels, [True, False]) == read_codes(levels, ["true", "False"]) == [1, 0]


def test_exact_spelling_matches_and_ambiguous_one_is_unseen():
    assert read_codes(("1.1", "1.10", "A", "a"), ["1.10", "1.1", "1.100", "a", "A"]) == [
        1,
        0,
        4,
        3,
        2,
    ]
    assert read_codes(("f", "m"), [0.0]) == [2]


def test_training_merges_spellings_but_not_grades_or_genotypes():
    def get_levels(values):
        return merge_levels("a", as_table({"a": values})["a"], print).levels

    assert get_levels(["worn", "Worn ", "worn", "3", 3.0]) == ("3", "worn")
    assert get_levels(["AA", "Aa", "aa", "b", "B"]) == ("AA", "Aa", "B", "aa", "b")


def test_numeric_categories_become_levels_in_ascending_order():
    column = as_table({"Tree": [10, 2, np.nan, 2.5]}).with_categories(["tree"])["Tree"]
    assert (column.levels, column.codes.tolist()) == (("2", "2.5", "10"), [2, 0, -1, 1])


def test_an_unseen_level_is_an_error_that_names_the_column_and_the_value():
    formula = Formula(Variable(0), Schema((Feature("seal", ("new", "worn")),)), "y", 0)
    assert formula.predict({"seal": ["WORN", "new"]}).tolist() == [1, 0]
    with pytest.raises(InputError, match=r"'seal'.*row 1.*'wron'.*Did you mean 'worn'"):
        formula.predict({"seal": ["new", "wron"]})
