"""Model files: versioned JSON, written atomically, and validated field by field when read."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bharal.data.schema import Feature, Schema
from bharal.data.table import FileFormat, SourceColumns
from bharal.errors import InputError
from bharal.expression.primitives import OPS_BY_NAME, PRIMITIVES
from bharal.expression.tree import (
    MAX_DEPTH,
    Call,
    Expression,
    Parameter,
    ParameterKind,
    Variable,
    iter_nodes,
)
from bharal.runtime.atomic_write import PathLike as PathLike
from bharal.runtime.atomic_write import write_atomically

Document = dict[str, Any]

FORMAT = "bharal model"
VERSION = 2
MAX_FILE_SIZE = 64 * 2**20  # bytes

_VERSION1_MAX_LEVEL_COUNT = 62  # rules listed only the commonest levels, and did not record that


def write_document(path: PathLike, kind: str, schema: Schema, body: Document) -> None:
    """Write a model of `kind`, with its `schema` and the fields in `body`, to `path`."""
    document = {"format": FORMAT, "version": VERSION, "kind": kind}
    document |= serialize_schema(schema) | body
    write_atomically(path, json.dumps(document, ensure_ascii=False, allow_nan=False).encode())


def read_document(path: PathLike) -> Document:
    """Read the model file at `path`, and check its format and version."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > MAX_FILE_SIZE:
        raise InputError(f"{path} is not a bharal model: it is over {MAX_FILE_SIZE >> 20} MB.")
    try:
        document = json.loads(content)
        json.dumps(document, ensure_ascii=False).encode()  # rejects an unpaired surrogate
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged, or not a bharal model: it is not JSON.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a bharal model. Make one with --save or model.save().")
    if document.get("version") not in (1, VERSION):
        raise InputError(
            f"{path} has format version {document.get('version')!r}, and this bharal reads "
            f"up to version {VERSION}. If it comes from a newer release, upgrade bharal."
        )
    return document


def require_type[T](value: object, expected_type: type[T]) -> T:
    """Return `value`, or raise `TypeError` unless its type is exactly `expected_type`."""
    if type(value) is not expected_type:
        raise TypeError(f"expected {expected_type.__name__}, but found {type(value).__name__}")
    return value


def read_strings(value: object) -> tuple[str, ...]:
    """Return the JSON `value`, which must be a list of strings."""
    return tuple(require_type(item, str) for item in require_type(value, list))


def read_number(value: object) -> float:
    """Return the JSON `value`, which must be a finite number."""
    number = float(value) if type(value) is int else require_type(value, float)
    if not math.isfinite(number):
        raise ValueError(f"expected a finite number, but found {number}")
    return number


def read_index(value: object, length: int) -> int:
    """Return the JSON `value`, which must be an index into a sequence of `length`."""
    if not 0 <= (index := require_type(value, int)) < length:
        raise ValueError(f"expected an index under {length}, but found {index}")
    return index


def serialize_labels(classes: NDArray[Any]) -> list[Any]:
    """Return the labels `classes` as JSON values. Those of other types become strings."""
    return [x if isinstance(x, str | int | float) else str(x) for x in classes.tolist()]


def read_labels(value: object) -> NDArray[Any]:
    """Return the class labels that `serialize_labels` wrote as `value`."""
    types = set(map(type, labels := require_type(value, list)))
    if not types or not types <= {str, int, float, bool}:
        raise TypeError("expected a list of class labels")
    return np.array(labels, None if len(types) == 1 and str not in types else object)


def serialize_schema(schema: Schema) -> Document:
    """Return `schema` as the fields that `read_schema` reads."""
    return {
        "named": schema.named,
        "features": [feature._asdict() for feature in schema.features],
        "reading": schema.reading and schema.reading._asdict(),
        "complete": list(schema.complete),
        "abridged": list(schema.abridged),
    } | ({"source_columns": schema.source_columns._asdict()} if schema.source_columns else {})


def read_schema(document: Document) -> Schema:
    """Return the schema in `document`, of either format version."""
    features = tuple(map(_read_feature, document["features"]))
    named = require_type(document["named"], bool)
    if document.get("version") == 1:
        names = (f.name for f in features if len(f.levels or ()) >= _VERSION1_MAX_LEVEL_COUNT)
        return Schema(features, named, FileFormat(whole_percents=True), (), tuple(names))
    complete, abridged = read_strings(document["complete"]), read_strings(document["abridged"])
    reading, source = document["reading"], document.get("source_columns")
    file_format = None if reading is None else _read_file_format(require_type(reading, dict))
    source_columns = None if source is None else _read_source_columns(require_type(source, dict))
    if source_columns and not {feature.name for feature in features} <= {*source_columns.names}:
        raise ValueError("source_columns must name every feature")
    return Schema(features, named, file_format, complete, abridged, source_columns)


def _read_feature(fields: Document) -> Feature:
    levels = None if fields["levels"] is None else read_strings(fields["levels"])
    name = require_type(fields["name"], str)
    return Feature(name, levels, read_number(fields["low"]), read_number(fields["high"]))


def _read_source_columns(fields: Document) -> SourceColumns:
    names = read_strings(fields["names"])
    if fields["labels"] is None:
        return SourceColumns(names)
    labels = tuple(require_type(label, int) for label in require_type(fields["labels"], list))
    if len(labels) != len(names):
        raise ValueError(f"source_columns has {len(names)} names, but {len(labels)} labels")
    return SourceColumns(names, labels)


def _read_file_format(fields: Document) -> FileFormat:
    def read_optional[T](key: str, expected_type: type[T], *choices: T) -> T | None:
        value = None if fields[key] is None else require_type(fields[key], expected_type)
        if choices and value not in (None, *choices):
            raise ValueError(f"{key} cannot be {value!r}")
        return value

    units = map(read_strings, require_type(fields["units"], list))
    return FileFormat(
        read_optional("separator", str),
        read_optional("decimal", str, ".", ","),
        read_optional("dates", str, "dmy", "mdy"),
        read_optional("century", int, *range(1000, 3000)),
        read_optional("encoding", str),
        read_optional("sheet", str),
        tuple((name, unit) for name, unit in units),
        require_type(fields["whole_percents"], bool),
        read_strings(fields["columns"]),
        read_optional("target", str),
    )


def to_prefix(expression: Expression) -> list[Any]:
    """Return `expression` as a list of JSON tokens in prefix order."""

    def serialize_node(node: Expression) -> Any:
        if isinstance(node, Call):
            return node.op.name.lower()
        if isinstance(node, Parameter):
            return {"name": node.name, "value": node.value, "by": node.by, "levels": [*node.levels]}
        return {"input": node.position} if isinstance(node, Variable) else node

    return [serialize_node(node) for node in iter_nodes(expression)]


def from_prefix(value: object, schema: Schema) -> Expression:
    """Return the expression that `to_prefix` wrote as `value`, validated against `schema`."""
    tokens = iter(require_type(value, list))
    expression = _read_node(tokens, schema, 0)
    if list(tokens):
        raise ValueError("a formula has tokens after its end")
    return expression


def _read_node(tokens: Iterator[Any], schema: Schema, depth: int) -> Expression:
    if depth > MAX_DEPTH:
        raise ValueError(f"a formula is nested more than {MAX_DEPTH} deep")
    if isinstance(token := next(tokens, None), str):
        arity = PRIMITIVES[op := OPS_BY_NAME[token]].arity
        return Call(op, tuple(_read_node(tokens, schema, depth + 1) for _ in range(arity)))
    if not isinstance(token, dict):
        return read_number(token)
    if "input" in token:
        return Variable(read_index(token["input"], len(schema.inputs)))
    name, values = require_type(token["name"], str), tuple(map(read_number, token["levels"]))
    feature_index = None if token["by"] is None else read_index(token["by"], len(schema.features))
    levels = () if feature_index is None else schema.features[feature_index].levels
    if levels is None or (name and (len(values) != len(levels) or not name.isidentifier())):
        raise ValueError(f"the constant {name!r} does not match its column")
    kind = ParameterKind.NAMED if name.isidentifier() else ParameterKind.AUXILIARY
    return Parameter(name, read_number(token["value"]), feature_index, values, kind)
