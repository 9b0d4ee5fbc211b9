"""Conversion of the caller's arrays, data frames and dicts to tables, and of times to numbers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy import narwhals as nw

from bharal.data.levels import format_level
from bharal.data.table import (
    HOURS,
    MINUTES,
    SECONDS_PER_UNIT,
    Column,
    Floats,
    SourceColumns,
    Table,
    Text,
    require_distinct,
)
from bharal.errors import InputError

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")
_EPOCH = np.datetime64(0, "D")
LIMIT_PREFIX = r"^\s*([<>≤≥])=?\s*"  # of a censored value, as in `<0.5`
_CLOCK_TIME = re.compile(
    r"(?P<sign>[-\u2212])?(?P<first>\d{1,5})"
    r"(?::(?P<second>[0-5]\d)(?::(?P<third>[0-5]\d))?(?P<fraction>[.,]\d+)?)?"
    r"\s*(?:(?P<meridiem>[ap])\.?m\.?)?",
    re.IGNORECASE,
)


def as_table(data: Any, exact_spelling: bool = False) -> Table:
    """Convert a 2-D array, a data frame that Narwhals supports, or a dict of columns.

    Columns are named x0, x1, ... by position unless some label is a string. With
    `exact_spelling`, levels keep their outer whitespace, as in a version 1 checkpoint.
    """
    if isinstance(data, Table):
        return data
    labeled = get_labeled_columns(data)
    labels = list(labeled or ())
    series = _split_array(data) if labeled is None else list(labeled.values())
    named = any(not isinstance(label, Integral) for label in labels)
    names = [str(label) for label in labels] if named else [f"x{i}" for i in range(len(series))]
    require_distinct(names)
    arrays = dict(zip(names, map(as_array, series), strict=True))
    columns = {
        name: _convert_column(name, array, _is_categorical(values), exact_spelling)
        for (name, array), values in zip(arrays.items(), series, strict=True)
    }
    lengths = {len(column) for column in columns.values()}
    if len(lengths) != 1:
        raise InputError(f"Expected columns of one length, but got the lengths {sorted(lengths)}.")
    integer_labels = tuple(map(int, labels)) if labels and not named else None
    return Table(
        columns,
        lengths.pop(),
        named,
        source_columns=SourceColumns(tuple(names), integer_labels),
        date_columns=frozenset(name for name, array in arrays.items() if has_dates(array)),
        level_orders={
            name: order
            for name, values in zip(names, series, strict=True)
            if (order := _get_level_order(values))
        },
    )


def get_labeled_columns(data: Any) -> dict[Any, Any] | None:
    """Return the columns of a data frame, dict or structured array by label; otherwise None."""
    if isinstance(data, Mapping):
        return dict(data)
    if isinstance(data, np.ndarray):
        return {name: data[name] for name in data.dtype.names} if data.dtype.names else None
    if isinstance(data, list | tuple):
        return None
    try:
        frame = nw.from_native(data, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        require_distinct(map(str, data.columns))
        raise InputError(str(error)) from error
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, nw.DataFrame):
        return None
    return {series.name: series for series in frame.iter_columns()}


def as_array(values: Any) -> NDArray[Any]:
    """Convert a series or array-like. A null or masked entry becomes NaN, NaT or None."""
    if (series := _get_series(values)) is not None:
        if not _is_categorical(series):
            return series.to_numpy()
        # `to_numpy` gives the nulls of a PyArrow dictionary array the value of some level.
        return np.fromiter(series.to_list(), object, len(series))
    if not (np.ma.isMaskedArray(values) and np.ma.is_masked(values)):
        return np.asarray(values)
    if values.dtype.kind in "biuf":
        return np.asarray(np.where(values.mask, np.nan, values.data.astype(np.float64)))
    return np.asarray(np.where(values.mask, np.array(None), values.data.astype(object)))


def as_column(name: str, values: Any) -> Column:
    """Convert one column: to `Text` if it has strings or is categorical, and otherwise to float64.

    Dates become days since 1970-01-01, durations become seconds, and times of day become hours.
    """
    return _convert_column(name, as_array(values), _is_categorical(values))


def as_numbers(name: str, values: Any) -> Floats:
    """Convert an array-like of any shape to float64, with NaN for missing entries."""
    array = as_array(values)
    column = _convert_column(name, array.ravel(), is_categorical=False)
    if isinstance(column, Text):
        try:
            column = np.array([*map(float, column.levels), np.nan])[column.codes]
        except ValueError as error:
            raise InputError(f"{name} must hold numbers: {error}.") from None
    return column.reshape(array.shape)


def split_limits(name: str, values: Any) -> tuple[Floats, Floats | None]:
    """Return `as_numbers`, and if any is a limit such as `<0.5`, -1 for `<` and 1 for `>`."""
    array = as_array(values)
    column = _convert_column(name, array.ravel(), is_categorical=False)
    matches = [re.match(LIMIT_PREFIX, x) for x in column.levels] if isinstance(column, Text) else []
    if not (any(matches) and isinstance(column, Text)):
        return as_numbers(name, values), None
    numbers = as_numbers(name, [re.sub(LIMIT_PREFIX, "", level) for level in column.levels])
    signs = [0.0 if not match else -1.0 if match[1] in "<≤" else 1.0 for match in matches]
    codes = column.codes.reshape(array.shape)
    return np.append(numbers, np.nan)[codes], np.array([*signs, 0.0])[codes]


def has_dates(array: NDArray[Any]) -> bool:
    """Return whether the entries of `array` are dates or timestamps."""
    if array.dtype.kind != "O":
        return array.dtype.kind == "M"
    return isinstance(next((cell for cell in array.flat if not is_null(cell)), None), date)


def is_null(cell: object) -> bool:
    """Return whether `cell` is one of the missing values of Python, NumPy or pandas."""
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>", "NaT", "--")


def parse_iso_date(text: str) -> float:
    """Return the days since 1970-01-01 of a text such as 2024-03-31, or raise `ValueError`."""
    if not _ISO_DATE.fullmatch(text):
        raise ValueError(f"{text!r} is not an ISO 8601 date")
    return _convert_cell(datetime.fromisoformat(text))


def _get_series(values: Any) -> nw.Series[Any] | None:
    if isinstance(values, np.ndarray | list | tuple | int | float):
        return None
    series = nw.from_native(values, series_only=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def _is_categorical(values: Any) -> bool:
    if (series := _get_series(values)) is not None:
        return isinstance(series.dtype, nw.Categorical | nw.Enum)
    return str(getattr(values, "dtype", "")) == "category"  # a `pandas.Categorical` is no series


def _get_level_order(values: Any) -> tuple[str, ...]:
    """Return the levels of `values` if it is an ordered pandas category or a Polars `Enum`."""
    series = _get_series(values)
    dtype: Any = getattr(values, "dtype", None) if series is None else series.dtype
    is_ordered = getattr(dtype, "ordered", series is not None and isinstance(dtype, nw.Enum))
    return tuple(dict.fromkeys(map(format_level, dtype.categories))) if is_ordered else ()


def _split_array(data: Any) -> list[NDArray[Any]]:
    # With dtype=object, the numbers of a nested list that also has strings stay numbers.
    array = as_array(data) if isinstance(data, np.ndarray) else np.array(data, dtype=object)
    if array.ndim != 2:
        raise InputError(
            f"Expected a table of rows by columns, but got the shape {array.shape}. "
            "Reshape your data: one column is X.reshape(-1, 1)."
        )
    return list(array.T)


def _convert_column(
    name: str, array: NDArray[Any], is_categorical: bool, exact_spelling: bool = False
) -> Column:
    if array.ndim != 1:
        raise InputError(f"Column {name!r} must hold one value a row, but has shape {array.shape}.")
    match array.dtype.kind:
        case "b" | "i" | "u" | "f" if not is_categorical:
            return array.astype(np.float64, copy=False)
        case "M":
            return (array - _EPOCH) / np.timedelta64(1, "D")
        case "m":
            return array / np.timedelta64(1, "s")
        case "c":
            raise _make_complex_error(name)
    cells = array.tolist()
    cell_types = set(map(type, cells))
    if any(issubclass(cell_type, complex | np.complexfloating) for cell_type in cell_types):
        raise _make_complex_error(name)
    if is_categorical or any(map(_is_label_type, cell_types)):
        return _encode_levels(cells, str if exact_spelling else format_level)
    try:
        return np.fromiter(map(_convert_cell, cells), np.float64, len(cells))
    except TypeError as error:
        raise TypeError(f"Column {name!r}: {error}") from error


def _is_label_type(cell_type: type) -> bool:
    """Return whether values of `cell_type` name a level: strings, intervals, UUIDs and so on."""
    is_quantity = hasattr(cell_type, "__float__") or issubclass(cell_type, date | time | timedelta)
    is_null_type = cell_type.__name__ in ("NoneType", "NAType")
    return issubclass(cell_type, str | bytes) or not (
        is_quantity or is_null_type or issubclass(cell_type, Iterable)
    )


def _convert_cell(cell: Any) -> float:
    if is_null(cell):
        return np.nan
    match cell:
        case datetime():
            return cell.replace(tzinfo=cell.tzinfo or UTC).timestamp() / 86_400
        case date():
            return float((cell - date(1970, 1, 1)).days)
        case timedelta():
            return cell / timedelta(seconds=1)
        case time():
            return cell.hour + cell.minute / 60 + (cell.second + cell.microsecond / 1e6) / 3600
    return float(cell)


def _encode_levels(cells: list[Any], get_spelling: Any) -> Text:
    codes = dict.fromkeys(cells, -1)
    spellings = {cell: get_spelling(cell) for cell in codes if not is_null(cell)}
    levels = sorted(set(spellings.values()))
    level_codes = {level: code for code, level in enumerate(levels)}
    codes |= {cell: level_codes[text] for cell, text in spellings.items()}
    return Text(np.fromiter(map(codes.__getitem__, cells), np.int32, len(cells)), tuple(levels))


def _make_complex_error(name: str) -> InputError:
    return InputError(
        f"Complex data not supported: {name!r} holds complex numbers. Use the real part, the "
        "imaginary part or the magnitude."
    )


class _ClockTime(NamedTuple):
    seconds: float  # if the first field is hours
    has_hours: bool  # whether the first field is known to be hours
    has_fraction: bool


def is_clock_time(text: str) -> bool:
    """Return whether `text` is written like `8:10`, `25:30:05.5` or `8 pm`."""
    return _parse_clock_time(text) is not None


def parse_clock_times(
    texts: Sequence[str], unit: str | None = None
) -> tuple[NDArray[np.float64], str]:
    """Return each text's value, or NaN if it is no clock time, and the unit of the values.

    Two fields are h:mm if `unit` is `HOURS`, and m:ss if it is `MINUTES`. With no `unit`, they
    are h:mm unless `texts` show otherwise.
    """
    times = [_parse_clock_time(text) for text in texts]
    unit = unit or _infer_unit([time for time in times if time])
    values = [
        time.seconds / (SECONDS_PER_UNIT[unit] if time.has_hours else 3600) if time else np.nan
        for time in times
    ]
    return np.array(values, np.float64), unit


def unwrap_midnight(
    hours: NDArray[np.float64], runs: Iterable[NDArray[np.intp]]
) -> NDArray[np.float64]:
    """Return times of day with 24 added after each midnight of a run.

    `runs` has the row indices of each run. One whose times would still not increase is unchanged.
    """
    result = hours.copy()
    for rows in runs:
        observed_rows = rows[~np.isnan(hours[rows])]
        observed = hours[observed_rows]
        unwrapped = observed + 24 * np.cumsum(np.diff(observed, prepend=observed[:1]) < -12)
        if ((observed >= 0) & (observed <= 24)).all() and (np.diff(unwrapped) > 0).all():
            result[observed_rows] = unwrapped
    return result


def _parse_clock_time(text: str) -> _ClockTime | None:
    match = _CLOCK_TIME.fullmatch(text.strip())
    if not match or not (match["second"] or match["meridiem"]):
        return None
    first = int(match["first"])
    if match["meridiem"]:
        # Without minutes, 5 pm is a time but 500 pm is a length.
        if match["sign"] or first > 12:
            return None
        first = first % 12 + 12 * (match["meridiem"].lower() == "p")
    fraction = float("0." + match["fraction"][1:]) if match["fraction"] else 0.0
    remainder = int(match["third"]) + fraction if match["third"] else 60 * fraction
    seconds = 3600 * first + 60 * int(match["second"] or 0) + remainder
    has_hours = bool(match["third"] or match["meridiem"])
    return _ClockTime(-seconds if match["sign"] else seconds, has_hours, bool(match["fraction"]))


def _infer_unit(times: list[_ClockTime]) -> str:
    """Return `MINUTES` for a stopwatch's readings: `1:23.45`, or `59:30` beside `1:02:10`."""
    short_times = [time for time in times if not time.has_hours]
    hours = [time.seconds / 3600 for time in times if time.has_hours]
    if any(time.has_fraction for time in short_times):
        return MINUTES
    longest = max((time.seconds / 3600 for time in short_times), default=0)
    crosses_one_hour = bool(hours) and 1 <= min(hours) < 2 and max(24, *hours) < longest < 60
    return MINUTES if crosses_one_hour else HOURS
