"""Reading a million rows, in CPU time against pandas, which is told how each file is written.

python benchmarks/reading.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl

from bharal.io.reader import read_sheet
from bharal.io.source import ReadOptions

ROW_COUNT = 1_000_000
FORMS = {  # how Polars writes each, and how pandas reads it
    "plain": ({}, {}),
    "quoted text": ({"quote_style": "non_numeric"}, {}),
    "NA for gaps": ({"null_value": "NA"}, {}),
    "decimal commas": ({"separator": ";", "decimal_comma": True}, {"sep": ";", "decimal": ","}),
}


def make_table() -> pl.DataFrame:
    rng = np.random.default_rng(0)
    columns = {
        "share": np.where(rng.random(ROW_COUNT) < 0.01, np.nan, rng.random(ROW_COUNT).round(4)),
        "count": rng.integers(0, 1000, ROW_COUNT),
        "colour": rng.choice(["red", "green", "blue"], ROW_COUNT),
        "noise": rng.normal(size=ROW_COUNT),
        "y": (100 * rng.random(ROW_COUNT)).round(2),
    }
    return pl.DataFrame(columns, nan_to_null=True)


def read(path: Path) -> None:
    sheet = read_sheet(path, print, ReadOptions())
    sheet.read_table(sheet.column_names)


def time_fastest(function, *arguments, **options) -> float:
    times = []
    for _ in range(3):
        start = time.process_time()
        function(*arguments, **options)
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    frame = make_table()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "table.csv"
        for name, (write_options, read_options) in FORMS.items():
            frame.write_csv(path, **write_options)
            bharal_seconds, pandas_seconds = (
                time_fastest(read, path),
                time_fastest(pd.read_csv, path, **read_options),
            )
            ratio = bharal_seconds / pandas_seconds
            print(f"{name:15} {bharal_seconds:5.2f} s, {ratio:.1f} times pandas")


if __name__ == "__main__":
    main()
