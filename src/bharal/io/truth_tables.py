"""Reading truth tables: from any table format, Espresso's PLA and ABC's .truth files.

A cube is a row of input values, each 0, 1 or don't-care.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from bharal.data.conversion import as_table
from bharal.data.table import Floats, Table, find_name, require_distinct
from bharal.errors import InputError, Notify
from bharal.io import source
from bharal.io.reader import parse_sheet
from bharal.io.sheet import Sheet

MAX_INPUT_COUNT = 20  # in a file that defines every row
MAX_ROW_COUNT = 2**MAX_INPUT_COUNT
MAX_CELL_COUNT = 2**27  # rows times columns, after don't-care inputs are expanded

_DONT_CARE = 2
_CELL_CODES = dict.fromkeys(["0.0", "false", "f", "no"], 0)
_CELL_CODES |= dict.fromkeys(["1.0", "true", "t", "yes"], 1)
_CELL_CODES |= dict.fromkeys(["-", "x", "d", "?", "*", "", "na", "nan", "n/a"], _DONT_CARE)
_PLA_HEADER = re.compile(rb"^\.i\s+\d+\s", re.MULTILINE)
_PLA_TYPES = ("f", "fd", "fr", "fdr")


class ColumnSelection(NamedTuple):
    """The column names that the user chose. An empty sequence selects the default."""

    outputs: Sequence[str] = ()
    inputs: Sequence[str] = ()
    ignored: Sequence[str] = ()

    def split(self, names: list[str], default_outputs: list[str]) -> tuple[list[str], list[str]]:
        """Return the input columns and the output columns among `names`."""
        outputs, inputs, ignored = ([find_name(name, names) for name in group] for group in self)
        outputs = outputs or [name for name in default_outputs if name not in ignored]
        inputs = [name for name in inputs or names if name not in {*outputs, *ignored}]
        if not (inputs and outputs):
            raise InputError("There must be an input column and an output column.")
        return inputs, outputs


def read_truth_table(
    path: Path, selection: ColumnSelection, notify: Notify, options: source.ReadOptions
) -> tuple[Table, Table]:
    """Return the inputs and the outputs (by default the last column), with NaN for don't-care."""
    with source.open_source(path) as content:
        suffix = ".pla" if _PLA_HEADER.search(content[: 2**16]) else source.get_format_suffix(path)
        if suffix in (".pla", ".truth"):
            lines = source.decode_text(content, path, options, notify).splitlines()
            inputs, outputs = (_read_pla if suffix == ".pla" else _read_abc_truth)(lines)
            all_names = [*inputs.columns, *outputs.columns]
            input_names, output_names = selection.split(all_names, [*outputs.columns])
            input_names = [name for name in input_names if name in inputs.columns]
            return inputs.select(input_names), outputs.select(output_names)
        sheet = parse_sheet(content, path, notify, options)
    ignored = set(map(sheet.find_column, selection.ignored))
    names = [name for name in sheet.column_names if name not in ignored]
    return _convert_sheet(sheet, *selection.split(sheet.column_names, names[-1:]))


def _convert_sheet(sheet: Sheet, inputs: list[str], outputs: list[str]) -> tuple[Table, Table]:
    codes = {}
    for name in [*inputs, *outputs]:
        text = sheet.cells[name].cast(pl.String).str.normalize("NFKC")
        tokens = text.cast(pl.Float64, strict=False).cast(pl.String).fill_null(text).fill_null("")
        codes[name] = tokens.str.to_lowercase().replace_strict(_CELL_CODES, default=-1).to_numpy()
        if (codes[name] < 0).any():
            cell = sheet.describe_cell(name, int(codes[name].argmin()))
            remedy = "Correct it, or --ignore the column."
            raise InputError(f"{cell} is not 0, 1 or - for don't-care. {remedy}")
    for name in outputs:
        if (codes[name] == _DONT_CARE).all():
            message = f"the output {name!r} has no 0 or 1. Name one with --outputs."
            raise InputError(f"{sheet.source_name}: {message}")
    cubes, values = (np.transpose([codes[name] for name in names]) for names in (inputs, outputs))
    rows, values = _expand_cubes(cubes, values == 1, values == 0, sheet.line_numbers)
    return _make_table(inputs, rows), _make_table(outputs, values)


def _read_abc_truth(lines: list[str]) -> tuple[Table, Table]:
    """Parse `lines` that each have one output's bits, with the highest row first."""
    outputs = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
    input_count = len(next(iter(outputs.values()))).bit_length() - 1 if outputs else 0
    for number, bits in (outputs or {1: ""}).items():
        if len(bits) != 2**input_count or not input_count or set(bits) - {"0", "1"}:
            raise InputError(
                f"line {number} must be 0s and 1s, as many as in line 1: a power of 2."
            )
    _check_size(2**input_count, input_count + len(outputs))
    values = [np.frombuffer(bits.encode(), np.uint8)[::-1] - ord("0") for bits in outputs.values()]
    inputs = _make_table(_make_names("x", input_count), _enumerate_rows(input_count))
    return inputs, _make_table(_make_names("y", len(outputs)), np.transpose(values))


def _read_pla(lines: list[str]) -> tuple[Table, Table]:
    directives, terms = _tokenize_pla(lines)
    input_count, output_count = (_parse_count(directives, key) for key in (".i", ".o"))
    if (pla_type := "".join(directives.get(".type", ["fd"]))) not in _PLA_TYPES:
        raise InputError(f".type must be one of {', '.join(_PLA_TYPES)}, but is {pla_type[:20]!r}.")
    if (declared := "".join(directives.get(".p", []))).isdecimal() and len(terms) < float(declared):
        remedy = "It may be cut off; if not, correct that line."
        raise InputError(f".p says {declared} terms, but it has {len(terms)}. {remedy}")
    width = input_count + output_count
    for number, term in terms.items():
        if len(term) != width or set(term[:input_count]) - {*"01-2"} or set(term) - {*"01-~234"}:
            expected = f"{input_count} of 0, 1 or -, then {output_count} of 0, 1, - or ~"
            raise InputError(f"line {number} must have {expected}.")
    symbols = np.array([*map(list, terms.values())], "U1").reshape(-1, width)
    inputs, outputs = symbols[:, :input_count], symbols[:, input_count:]
    cubes = (inputs == "1") + _DONT_CARE * np.isin(inputs, ["-", "2"])
    is_on = np.isin(outputs, ["1", "4"])
    if "r" in pla_type:
        rows, values = _expand_cubes(cubes, is_on, np.isin(outputs, ["0", "3"]), [*terms])
    else:
        is_dont_care = np.isin(outputs, ["-", "2"]) & (pla_type == "fd")
        rows, values = _complete_table(cubes, is_on, is_dont_care)
    input_table = _make_table(_parse_names(directives, ".ilb", "x", input_count), rows)
    return input_table, _make_table(_parse_names(directives, ".ob", "y", output_count), values)


def _tokenize_pla(lines: list[str]) -> tuple[dict[str, list[str]], dict[int, str]]:
    """Return the arguments of each directive, and the product terms by line number."""
    directives, terms = {}, {}
    for number, line in enumerate(lines, 1):
        if not (tokens := line.split("#")[0].replace("|", " ").split()):
            continue
        if (keyword := tokens[0].lower()) in (".e", ".end"):
            break
        if keyword in (".i", ".o", ".p", ".ilb", ".ob", ".type"):
            directives[keyword] = tokens[1:]
        elif keyword.startswith("."):
            message = f"line {number} has the keyword {tokens[0][:20]}, which is not supported."
            raise InputError(message)
        else:
            terms[number] = "".join(tokens)
    return directives, terms


def _parse_count(directives: dict[str, list[str]], key: str) -> int:
    text = "".join(directives.get(key, []))
    if not (text.isdecimal() and len(text) < 5 and int(text) > 0):
        raise InputError(f"it needs a line such as '{key} 4', with a number from 1 to 9999.")
    return int(text)


def _parse_names(directives: dict[str, list[str]], key: str, prefix: str, width: int) -> list[str]:
    if len(names := directives.get(key, _make_names(prefix, width))) != width:
        raise InputError(f"{key} must give {width} names, but gives {len(names)}.")
    require_distinct(names)
    return names


def _make_names(prefix: str, name_count: int) -> list[str]:
    return [f"{prefix}{index}" for index in range(name_count)]


def _enumerate_rows(input_count: int) -> Floats:
    """Return all input combinations. The first input is the lowest bit of the row index."""
    indices = np.arange(2**input_count)
    return np.transpose([(indices >> bit & 1).astype(np.uint8) for bit in range(input_count)])


def _complete_table(cubes: Floats, is_on: Floats, is_dont_care: Floats) -> tuple[Floats, Floats]:
    """Return all input combinations and their outputs, which are 0 where no cube applies."""
    input_count, output_count = cubes.shape[1], is_on.shape[1]
    _check_size(2 ** min(input_count, 99), input_count + output_count)
    values = np.zeros((2,) * input_count + (output_count,))
    for masks, value in ((is_on, 1.0), (is_dont_care, np.nan)):
        for cube, output_mask in zip(cubes.tolist(), masks, strict=True):
            rows = tuple(slice(None) if code == _DONT_CARE else code for code in reversed(cube))
            values[rows][..., output_mask] = value
    return _enumerate_rows(input_count), values.reshape(-1, output_count)


def _expand_cubes(
    cubes: Floats, is_on: Floats, is_off: Floats, line_numbers: Floats | list[int]
) -> tuple[Floats, Floats]:
    """Return the distinct rows that `cubes` cover and their outputs, or reject a conflict."""
    row_count = float((2.0 ** np.minimum((cubes == _DONT_CARE).sum(axis=1), 99)).sum())
    _check_size(row_count, cubes.shape[1] + is_on.shape[1])
    rows, cube_indices = cubes.astype(np.uint8), np.arange(len(cubes))
    for column in np.flatnonzero((cubes == _DONT_CARE).any(axis=0)):
        is_free = rows[:, column] == _DONT_CARE
        new_rows = rows[is_free]
        rows[is_free, column], new_rows[:, column] = 0, 1
        rows = np.concatenate([rows, new_rows])
        cube_indices = np.concatenate([cube_indices, cube_indices[is_free]])
    rows, inverse = np.unique(rows, axis=0, return_inverse=True)
    # By value (0 or 1), row and output: the last cube that assigns that value, or -1.
    sources = np.full((2, len(rows), is_on.shape[1]), -1)
    for value, mask in enumerate((is_off, is_on)):
        assigning_cubes = np.where(mask[cube_indices], cube_indices[:, None], -1)
        np.maximum.at(sources[value], inverse.ravel(), assigning_cubes)
    if (is_conflict := (sources >= 0).all(axis=0)).any():
        first, second = sorted(line_numbers[index] for index in sources[:, is_conflict][:, 0])
        message = f"Lines {first} and {second} contradict each other: one row is both 0 and 1."
        raise InputError(message)
    return rows, np.where(sources[1] >= 0, 1.0, np.where(sources[0] >= 0, 0.0, np.nan))


def _check_size(row_count: float, column_count: int) -> None:
    if row_count > MAX_ROW_COUNT or row_count * column_count > MAX_CELL_COUNT:
        raise InputError(
            f"the table expands past the limit of {MAX_ROW_COUNT:,} rows ({MAX_INPUT_COUNT} "
            f"inputs) or {MAX_CELL_COUNT:,} cells. List only the rows that matter, in CSV or with "
            ".type fr."
        )


def _make_table(names: list[str], values: Floats) -> Table:
    return as_table(dict(zip(names, values.T, strict=True)))
