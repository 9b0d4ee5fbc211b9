"""Recognising columns that identify rows or groups, rather than measure them."""

import re

import numpy as np

from bharal.data.table import Column, Floats, Text, find_missing, get_values

_MIN_ROW_COUNT = 20  # with fewer rows, measurements are often all distinct too
_MIN_DISTINCT_FRACTION = 0.9
_MIN_LONG_INTEGER = 100_000

_ID_WORD = r"(^|[\W_])(id|idx|serial)([\W_]|$)|(?-i:[a-z]I[dD]$)"
_NUMBER_SUFFIX = r"[\W_]?(id|no|nr|num|number|code|key|#)\W*$"
_PEOPLE = "subj|subject|patient|participant|customer|user"
_RECORDS = (
    "account|case|claim|client|employee|invoice|loan|member|obs|order|policy|record|ref|reference"
    "|row|sample|student|ticket|transaction"
)
_GROUP_NAME = re.compile(rf"{_ID_WORD}|^({_PEOPLE})({_NUMBER_SUFFIX}|\W*$)", re.IGNORECASE)
_ROW_NAME = re.compile(
    rf"{_GROUP_NAME.pattern}|^({_RECORDS}){_NUMBER_SUFFIX}"
    r"|^(#|index|key|no|nr|row|row\W?names?|unnamed: \d+)\W*$",
    re.IGNORECASE,
)
# A name that may also be that of a measurement, such as the reference value of a calibration.
_AMBIGUOUS_NAME = re.compile(rf"({_RECORDS})\W*$", re.IGNORECASE)


def is_row_identifier(name: str, column: Column) -> bool:
    """Return whether `column` holds mostly distinct integers under an identifier's `name`.

    The values alone never suffice: a temperature or a year may also count 1, 2, 3.
    """
    has_identifier_name = bool(_ROW_NAME.search(name))
    if not (has_identifier_name or _AMBIGUOUS_NAME.match(name)):
        return False
    if not len(values := _get_distinct_integers(column)):
        return False
    return has_identifier_name or np.ptp(values) < len(values) or has_long_integers(column)


def has_long_integers(column: Column) -> bool:
    """Return whether `column` holds mostly distinct integers of six or more digits."""
    values = _get_distinct_integers(column)
    return bool(len(values) and np.median(values) > _MIN_LONG_INTEGER)


def is_group_identifier(name: str, column: Column) -> bool:
    """Return whether `column` is like a `patient_id` with several rows for each patient."""
    if not _GROUP_NAME.search(name):
        return False
    values = get_values(column)[~find_missing(column)]
    distinct_count = len(np.unique(values))
    return _are_integers(values) and 2 < distinct_count <= _MIN_DISTINCT_FRACTION * len(values)


def _get_distinct_integers(column: Column) -> Floats:
    """Return the observed values if they are mostly distinct integers; otherwise no values."""
    if not isinstance(column, Text) and _are_integers(values := column[~find_missing(column)]):
        distinct_count = len(np.unique(values))
        if len(values) >= _MIN_ROW_COUNT and distinct_count > _MIN_DISTINCT_FRACTION * len(values):
            return values
    return np.zeros(0)


def _are_integers(values: Floats) -> bool:
    return bool(np.isfinite(values).all() and (np.rint(values) == values).all())
