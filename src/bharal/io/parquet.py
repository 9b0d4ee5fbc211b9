"""Reading Parquet files, whose columns keep their types."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import polars as pl

from bharal.errors import InputError, Notify
from bharal.io import parsing

_MAX_DECIMAL_PRECISION = 38  # digits; the limit of Polars
_TICKS_PER_SECOND = {"ms": 1e3, "us": 1e6, "ns": 1e9}
# For a pandas frequency: NumPy's unit, the period's length in it, and the start of period 0.
_PERIODS = {
    **dict.fromkeys(["Y-DEC", "A-DEC"], ("Y", 1, 0)),
    "Q-DEC": ("M", 3, 0),
    "M": ("M", 1, 0),
    **{
        f"W-{weekday}": ("D", 7, (index + 1) % 7 - 10)
        for index, weekday in enumerate("MON TUE WED THU FRI SAT SUN".split())
    },
    "D": ("D", 1, 0),
    **dict.fromkeys(["h", "H"], ("h", 1, 0)),
    **dict.fromkeys(["min", "T"], ("m", 1, 0)),
    **dict.fromkeys(["s", "S"], ("s", 1, 0)),
}


def is_parquet(content: bytes) -> bool:
    """Return whether `content` starts with the Parquet signature."""
    return content.startswith(b"PAR1") and b"\0" in content[:200]


def read_parquet(
    content: bytes, notify: Notify
) -> tuple[pl.DataFrame, frozenset[str], frozenset[str]]:
    """Return the supported columns of `content`, and the nominal and duration column names."""
    columns, nominal, durations = [], set(), set()
    try:
        with _accept_any_time_zone():
            for raw_column in _read_columns(content, notify):
                if (column := _convert_special_type(raw_column, notify)) is None:
                    continue
                if column.dtype == pl.Duration:
                    durations.add(column.name)
                elif not (column.dtype.is_numeric() or column.dtype.is_temporal()):
                    is_clock = column.dtype == pl.String and parsing.are_clock_times(column)
                    nominal |= set() if is_clock else {column.name}
                columns.append(_convert_to_cells(column))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        raise InputError(f"it is damaged ({str(error).splitlines()[0][:120]}).") from error
    if not columns:
        raise InputError("it has no column of numbers, text or dates.")
    return pl.DataFrame(columns), frozenset(nominal), frozenset(durations)


@contextmanager
def _accept_any_time_zone() -> Iterator[None]:
    """Stop Polars from panicking on a column with a time zone such as +05:30."""
    name = "POLARS_IGNORE_TIMEZONE_PARSE_ERROR"
    previous_value = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if previous_value is None else {name: previous_value})


def _read_columns(content: bytes, notify: Notify) -> pl.DataFrame:
    """Return the scalar columns that Polars can decode, without the unnamed index of pandas."""
    frame = pl.scan_parquet(content)
    names = []
    for name, dtype in frame.collect_schema().items():
        storage = dtype.ext_storage() if isinstance(dtype, pl.BaseExtension) else dtype
        if storage.is_nested():
            notify(f"Left out column {name!r}: it holds lists or records.")
        elif isinstance(storage, pl.Decimal) and storage.precision > _MAX_DECIMAL_PRECISION:
            notify(
                f"Left out column {name!r}: its decimals have {storage.precision} digits, and the "
                f"limit is {_MAX_DECIMAL_PRECISION}. Save it as floating-point numbers to use it."
            )
        elif not name.startswith("__index_level_"):
            names.append(name)
    return frame.select(pl.selectors.by_name(names)).collect()


def _convert_special_type(column: pl.Series, notify: Notify) -> pl.Series | None:
    """Return an extension or binary column as a plain type, or None if it has no such meaning."""
    dtype = column.dtype
    if isinstance(dtype, pl.BaseExtension):
        column = column.ext.storage()
        if dtype.ext_name() == "pandas.period":
            return _convert_periods(column, dtype.ext_metadata() or "", notify)
        if not dtype.ext_name().startswith("arrow."):
            notify(f"Left out column {column.name!r}: its type {dtype.ext_name()!r} is unknown.")
            return None
    return _convert_binary(column, notify) if column.dtype == pl.Binary else column


def _convert_periods(ordinals: pl.Series, metadata: str, notify: Notify) -> pl.Series | None:
    """Return the start of each pandas period, or None if the frequency is unsupported."""
    try:
        unit, length, offset = _PERIODS[json.loads(metadata)["freq"]]
    except KeyError, TypeError, ValueError:
        notify(f"Left out column {ordinals.name!r}: its periods {metadata} are not supported.")
        return None
    notify(f"Column {ordinals.name!r} holds periods, which are read as their start dates.")
    starts = (ordinals.fill_null(0).to_numpy() * length + offset).astype(f"datetime64[{unit}]")
    return pl.Series(ordinals.name, starts.astype("datetime64[ms]")).set(ordinals.is_null(), None)


def _convert_binary(column: pl.Series, notify: Notify) -> pl.Series | None:
    """Return UTF-8 text or UUIDs as strings, or None for other binary data."""
    try:
        text = column.cast(pl.String)
    except pl.exceptions.PolarsError:
        text = None
    if text is not None and not text.str.contains(r"[\x00-\x08]").any():
        notify(f"Column {column.name!r} holds bytes, which are read as UTF-8 text.")
        return text
    if (column.bin.size() == 16).all():
        notify(f"Column {column.name!r} holds UUIDs, which are read as text.")
        return pl.Series(column.name, [cell and str(uuid.UUID(bytes=cell)) for cell in column])
    notify(f"Left out column {column.name!r}: it holds binary data.")
    return None


def _convert_to_cells(column: pl.Series) -> pl.Series:
    """Return `column` as numbers or trimmed text. A duration is in seconds."""
    dtype = column.dtype
    if isinstance(dtype, pl.Duration):
        # NumPy's division is correctly rounded; Polars multiplies by the reciprocal.
        seconds = np.divide(column.to_physical().to_numpy(), _TICKS_PER_SECOND[dtype.time_unit])
        return pl.Series(column.name, seconds, nan_to_null=True)
    if dtype.is_numeric():
        return column
    if dtype == pl.Time:
        return column.dt.to_string("%H:%M:%S%.f")
    if isinstance(dtype, pl.Datetime) and dtype.time_zone:
        column = column.to_physical().cast(pl.Datetime(dtype.time_unit, "UTC"))
    return column.cast(pl.String).str.strip_chars().replace("", None)
