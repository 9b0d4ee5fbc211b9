import numpy as np
import pytest

from bharal import InputError
from bharal.io.source import ReadOptions
from bharal.io.truth_tables import ColumnSelection, read_truth_table


@pytest.fixture
def read_outputs(tmp_path):
    def read(text, **options):
        (tmp_path / "t").write_text(text.replace(" / ", "\n") + "\n")
        actual = read_truth_table(tmp_path / "t", ColumnSelection(), print, ReadOptions(**options))[
            1
        ]
        return [column.tolist() for column in actual.columns.values()]

    return read


def test_first_row_of_dont_cares_is_data(read_outputs):
    text = "1,,,1 / 0,1,1,1 / 0,0,1,0 / 0,1,0,0 / 0,0,0,0"
    assert read_outputs(text) == read_outputs(text, header=False) == [[0, 0, 0, 1, 1, 1, 1, 1]]


def test_espresso_digits_are_aliases_of_symbols(read_outputs):
    actual = read_outputs(".i 1 / .o 3 / .type fr / 0 342 / 1 434")
    np.testing.assert_equal(actual, [[0, 1], [1, 0], [np.nan, 1]])


def test_truncated_pla_file_raises_input_error(read_outputs):
    with pytest.raises(InputError, match=r"\.p says 3 terms, but it has 2"):
        read_outputs(".i 2 / .o 1 / .p 3 / 00 1 / 11 1")


def test_full_width_digits_are_bits(read_outputs):
    assert read_outputs("a,y / 0,\uff11 / \uff11,0") == [[1, 0]]
