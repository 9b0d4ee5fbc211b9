"""Weka's attribute-relation file format (ARFF), with dates, sparse rows and row weights."""

import math
import re
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import numpy as np
import polars as pl

from bharal.data.table import Floats, require_distinct
from bharal.errors import InputError
from bharal.io.delimited import MAX_COLUMN_COUNT
from bharal.io.layout import IndexArray

_MAX_SPARSE_CELL_COUNT = 50_000_000  # a short sparse file can expand beyond any memory
_RELATION = re.compile(r"^[ \t]*@relation\b", re.IGNORECASE | re.MULTILINE)
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|%.*|[{}]|[^\s,{}]+""")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}
_NUMERIC_TYPES = ("numeric", "real", "integer")  # all three are real numbers
_DEFAULT_DATE_FORMAT = "yyyy-MM-dd'T'HH:mm:ss"
_DATE_FIELD = re.compile(r"'([^']*)'|([a-zA-Z])\2*|%")
_STRPTIME_CODES = {"yy": "y", "MMM": "b", "MMMM": "B", "EEEE": "A", "y": "Y", "M": "m", "d": "d"}
_STRPTIME_CODES |= dict(zip("HhmsSaEzZXD", "HIMSfpaZzzj", strict=True))


class _ArffAttribute(NamedTuple):
    name: str
    kind: str  # numeric, nominal, string or date
    arguments: list[str]  # the nominal levels, or the date format


def is_arff(text: str) -> bool:
    """Return whether `text` has an ARFF header."""
    return bool(_RELATION.search(text[: 2**16]))


def read_arff(text: str) -> tuple[pl.DataFrame, IndexArray, frozenset[str], Floats | None]:
    """Return the cells of `text`, their line numbers, the nominal columns and any row weights."""
    attributes: list[_ArffAttribute] = []
    rows, weights, line_numbers, is_data_section = [], [], [], False
    for line_number, line in enumerate(lines := text.split("\n"), 1):
        if len(attributes) > MAX_COLUMN_COUNT:
            raise InputError(f"it has over {MAX_COLUMN_COUNT:,} attributes.")
        tokens = [token for token in _TOKEN.findall(line) if token[0] != "%"]
        if not tokens:
            continue
        try:
            if is_data_section:
                has_weight = len(tokens) > 3 and tokens[-3::2] == ["{", "}"]
                weights.append(_parse_weight(tokens[-2]) if has_weight else 1.0)
                rows.append(_parse_row(tokens[:-3] if has_weight else tokens, len(attributes)))
                line_numbers.append(line_number)
            elif is_data_section := tokens[0].lower() == "@data":
                _check_cell_count((len(lines) - line_number) * len(attributes), len(text))
            elif tokens[0].lower() != "@relation":
                attributes.append(_parse_attribute(tokens))
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"it is not valid ARFF: line {line_number} {error}.") from error
    require_distinct(attribute.name for attribute in attributes)
    columns = zip(attributes, zip(*rows, strict=True), strict=False)
    cells = pl.DataFrame([_parse_column(*column, line_numbers) for column in columns])
    nominal = frozenset(name for name, kind, _ in attributes if kind in ("nominal", "string"))
    row_weights = np.array(weights) if set(weights) - {1.0} else None
    return cells, np.array(line_numbers, np.intp), nominal, row_weights


def _check_cell_count(cell_count: int, text_length: int) -> None:
    if cell_count > max(_MAX_SPARSE_CELL_COUNT, text_length):
        raise InputError(
            f"its sparse rows stand for over {_MAX_SPARSE_CELL_COUNT:,} cells. Keep fewer "
            "attributes, or give a sample of its rows."
        )


def _strip_quotes(token: str) -> str:
    if len(token) < 2 or token[0] not in "'\"" or token[-1] != token[0]:
        return token
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), token[1:-1])


def _parse_attribute(tokens: list[str]) -> _ArffAttribute:
    if tokens[0].lower() != "@attribute" or len(tokens) < 3:
        raise ValueError("should be @attribute with a name and a type, or @data")
    name, kind = _strip_quotes(tokens[1]), tokens[2].lower()
    arguments = [*map(_strip_quotes, tokens[3:])]
    if kind == "{" and tokens[-1] == "}":
        return _ArffAttribute(name, "nominal", arguments[:-1])
    if kind == "date":
        java_format = " ".join(arguments) or _DEFAULT_DATE_FORMAT
        return _ArffAttribute(name, kind, [_DATE_FIELD.sub(_translate_date_field, java_format)])
    if kind not in (*_NUMERIC_TYPES, "string"):
        raise ValueError(f"has the type {kind[:20]!r}, which makes no column of a table")
    return _ArffAttribute(name, "numeric" if kind in _NUMERIC_TYPES else kind, [])


def _translate_date_field(match: re.Match[str]) -> str:
    """Return the `strptime` equivalent of a field or literal in a Java date format."""
    if match[2] is None:
        return (match[1] or match[0][0]).replace("%", "%%")
    if (code := _STRPTIME_CODES.get(match[0], _STRPTIME_CODES.get(match[2]))) is None:
        raise ValueError(f"has {match[0]!r} in its date format, which is not supported")
    return f"%{code}"


def _parse_weight(token: str) -> float:
    with suppress(ValueError):
        if 0 <= (weight := float(token)) < math.inf:
            return weight
    raise ValueError(f"has the weight {token[:20]!r}")


def _parse_row(tokens: list[str], attribute_count: int) -> list[str | None]:
    """Return a token for each attribute, or None where a sparse row omits it."""
    if tokens[0] != "{":
        if len(tokens) != attribute_count:
            raise ValueError(f"has {len(tokens)} values for {attribute_count} attributes")
        return [*tokens]
    indices, values = tokens[1:-1:2], tokens[2:-1:2]
    are_in_range = all(index.isdecimal() and int(index) < attribute_count for index in indices)
    if tokens[-1] != "}" or len(indices) != len(values) or not are_in_range:
        raise ValueError("should be pairs of an attribute's index and its value, in braces")
    row: list[str | None] = [None] * attribute_count
    for index, value in zip(indices, values, strict=True):
        row[int(index)] = value
    return row


def _parse_column(
    attribute: _ArffAttribute, tokens: tuple[str | None, ...], line_numbers: list[int]
) -> pl.Series:
    name, kind, arguments = attribute
    levels = set(arguments)

    def parse_value(token: str | None) -> float | str | None:
        if token is None:  # the sparse default is 0, which is a nominal's first level
            return "".join(arguments[:1]) if kind == "nominal" else {"numeric": 0.0}.get(kind)
        if token == "?":
            return None
        text = _strip_quotes(token)
        try:
            if kind == "date":
                return datetime.strptime(text, arguments[0]).isoformat()
            if kind == "nominal" and text not in levels:
                raise ValueError(text)
            return float(text) if kind == "numeric" else text
        except (ValueError, re.error) as error:
            expected = {"date": "date in its format", "nominal": "level of it"}.get(kind, "number")
            raise InputError(
                f"it is not valid ARFF: line {line_numbers[tokens.index(token)]} gives {name!r} "
                f"the value {text[:40]!r}, which is no {expected}."
            ) from error

    values = {token: parse_value(token) for token in dict.fromkeys(tokens)}
    dtype = pl.Float64 if kind == "numeric" else pl.String
    return pl.Series(name, [values[token] for token in tokens], dtype)
