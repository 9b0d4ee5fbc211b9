"""An unusual Parquet column does not prevent reading the other columns."""

import io
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions

UUID = uuid.UUID("d603cf91-3a75-49f7-88dc-9dde7f7970e3")


def make_parquet(column):
    pq.write_table(pa.table({"x": [1, 2], "unusual": column, "y": [3, 4]}), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("column", "expected", "notice"),
    [
        (pa.array([UUID.bytes, None], pa.uuid()), [str(UUID), None], "UUIDs"),
        (pa.array([b"red", None]), ["red", None], "UTF-8"),
        (pa.array([150, None], pa.duration("ns")), [1.5e-7, np.nan], "seconds"),
        (pa.array([Decimal("1.5"), None], pa.decimal256(10, 2)), [1.5, np.nan], ""),
        (pa.array([1, 0], pa.bool8()), [1, 0], ""),
        (pa.array([b"\xff\x00", b"a"]), None, "binary data"),
        (pa.array([Decimal("1.5"), None], pa.decimal256(50, 2)), None, "50 digits"),
        (pa.array(pd.interval_range(0, 2).array), None, "records"),
        (pa.array(pd.period_range("2020", periods=2, freq="Q-MAR").array), None, "Q-MAR"),
    ],
)
def test_unusual_column_is_read_or_omitted(read, column, expected, notice):
    columns = read(make_parquet(column), notices := [])
    np.testing.assert_equal(columns.pop("unusual", None), expected)
    assert columns == {"x": [1, 2], "y": [3, 4]}
    assert len(notices) == bool(notice)
    assert notice in "".join(notices)


def read_days(tmp_path, column):
    (path := tmp_path / "table.parquet").write_bytes(make_parquet(column))
    return read_sheet(path, print, ReadOptions()).read_numbers("unusual")


@pytest.mark.parametrize("frequency", "Y Q M W W-MON W-WED W-THU W-SAT D h min s".split())
def test_period_is_its_start_date(tmp_path, frequency):
    period = pd.Period("2021-05-17 08:10:30", frequency)
    days = read_days(tmp_path, pa.array(pd.array([period, None], f"period[{frequency}]")))
    np.testing.assert_allclose(days, [period.start_time.timestamp() / 86_400, np.nan], rtol=1e-14)


def test_time_zone_may_be_an_offset(tmp_path):
    column = pa.array([0, 43_200], pa.timestamp("s", "+05:30"))
    assert read_days(tmp_path, column).tolist() == [0, 0.5]
