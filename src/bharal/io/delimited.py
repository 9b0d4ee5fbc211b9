"""Delimited text, such as CSV: detecting its separator, splitting it into cells, and writing it."""

import csv
import io
import re
from collections import Counter
from typing import Any, BinaryIO

import numpy as np
import polars as pl
from numpy.typing import NDArray

from bharal.data.schema import Schema
from bharal.data.table import match_name
from bharal.errors import InputError
from bharal.io.layout import BoolArray, Grid, IndexArray
from bharal.io.parsing import is_number
from bharal.io.source import NO_SEPARATOR, WHITESPACE, WIDE_WHITESPACE, ReadOptions

MAX_COLUMN_COUNT = 20_000

_DELIMITERS = ["\t", ";", "|", ","]
_SUBSTITUTE_DELIMITER = "\x1f"  # replaces a separator that is not one character
_LEADING_SAMPLE_LINE_COUNT = 60
_STRIDED_SAMPLE_LINE_COUNT = 200
_MAX_SAMPLE_LINE_LENGTH = 20_000
_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=(.)"?[,;]*\n')  # an Excel convention
_QUOTED_CELL = re.compile(r"""(?<![^,;|\t \n])("[^"]*(?:""[^"]*)*"|'[^'\n]*')(?![^,;|\t \n])""")
_NON_DECIMAL_COMMA = re.compile(r"(?<!\d),|,(?!\d)")
_FORMULA_PREFIX = r"^[=+\-@\t\r]"  # a spreadsheet evaluates such a cell, unless it is a number


def read_delimited(text: str, options: ReadOptions, schema: Schema | None) -> Grid:
    """Return every line of `text` as a row of cells, including titles and empty lines."""
    if text.startswith("```"):  # pasted from Markdown
        text = re.sub(r"(?m)^```\w*$", "", text)
    if not text or text.isspace():
        raise InputError("it is empty.")
    if (directive := _SEPARATOR_DIRECTIVE.match(text)) and directive[1] in _DELIMITERS:
        text, separator, quote = text[directive.end() - 1 :], directive[1], '"'
    else:
        separator, quote = _detect_dialect(text, options, schema)
    text, delimiter = _normalize_separator(text if text.endswith("\n") else text + "\n", separator)
    content = text.encode()
    if not (is_standard := _has_standard_quoting(content, delimiter, quote)):
        content = _normalize_quoting(text, delimiter, quote).encode()
    lines, widths, is_quoted = _scan_rows(content, delimiter, quote)
    if (width := int(widths.max())) > MAX_COLUMN_COUNT:
        raise InputError(f"it has over {MAX_COLUMN_COUNT:,} columns.")
    if width * len(widths) > 10 * len(content) + 10**7:
        raise InputError(f"line {lines[widths.argmax()]} has far more cells than the others.")
    cells = pl.read_csv(
        (delimiter * width + "\n").encode() + content,  # Polars takes the width from the first line
        has_header=False,
        separator=delimiter,
        quote_char=quote,
        schema={str(index): pl.String for index in range(width + 1)},
    )[1:, :width]
    trimmed = pl.all().str.strip_chars()
    cells = cells.select(pl.when(trimmed != "").then(trimmed))
    quoted = _reshape_quoting(is_quoted, widths) if is_standard and is_quoted.any() else None
    return Grid(cells, lines, widths, separator, quoted)


def _reshape_quoting(is_quoted: BoolArray, widths: IndexArray) -> pl.DataFrame:
    """Return the flat mask `is_quoted` by row and column, for rows of `widths` cells."""
    exists = np.arange(widths.max()) < widths[:, None]
    quoted = np.zeros_like(exists)
    quoted[exists] = is_quoted
    return pl.DataFrame({str(index): column for index, column in enumerate(quoted.T)})


def _normalize_separator(text: str, separator: str) -> tuple[str, str]:
    """Return `text` with a single character between its cells, and that character."""
    if separator not in (WHITESPACE, WIDE_WHITESPACE):
        return text, separator or _SUBSTITUTE_DELIMITER
    lines = pl.Series(text.split("\n")).str.strip_chars().str.replace(r"^#\s+", "")
    if separator == WIDE_WHITESPACE:
        lines = lines.str.replace_all(r"[ \t]{2,}", _SUBSTITUTE_DELIMITER)
    else:
        lines = lines.str.extract_all(r'(?:"[^"]*")+|[^ \t]+').list.join(_SUBSTITUTE_DELIMITER)
    return lines.str.join("\n").item(), _SUBSTITUTE_DELIMITER


def _has_standard_quoting(content: bytes, delimiter: str, quote: str) -> bool:
    """Return whether quotes enclose only whole cells, as Polars requires."""
    if quote.encode() not in content:
        return True
    codes = np.frombuffer(content, np.uint8)  # codes[-1] is a line break
    quote_indices = np.flatnonzero(codes == ord(quote))
    adjacent_codes = np.r_[codes[quote_indices[::2] - 1], codes[quote_indices[1::2] + 1]]
    is_boundary = np.isin(adjacent_codes, [*f"{delimiter}\n{quote}".encode()])
    return len(quote_indices) % 2 == 0 and bool(is_boundary.all())


def _normalize_quoting(text: str, delimiter: str, quote: str) -> str:
    """Quote cells such as `2" steel`, and strip the spaces around quoted cells."""
    file = io.StringIO(re.sub(rf"{quote} +(?=[{re.escape(delimiter)}\n])", quote, text))
    dialect: dict[str, Any] = {"delimiter": delimiter, "quotechar": quote}
    rows = csv.reader(file, skipinitialspace=True, strict=True, **dialect)
    writer, line = csv.writer(output := io.StringIO(), lineterminator="\n", **dialect), 1
    try:
        for row in rows:
            writer.writerow(row)
            line = rows.line_num + 1
    except csv.Error as error:
        message = f"line {line} opens a quotation mark that does not close at the end of a cell."
        raise InputError(message) from error
    return output.getvalue()


def _scan_rows(
    content: bytes, delimiter: str, quote: str
) -> tuple[IndexArray, IndexArray, BoolArray]:
    """Return each row's first line number and cell count, and whether each cell is quoted."""
    codes = np.frombuffer(content, np.uint8)
    is_cell_end = (codes == ord(delimiter)) | (codes == ord("\n"))
    if quote.encode() in content:
        is_cell_end &= ~np.logical_xor.accumulate(codes == ord(quote))
    cell_ends = np.flatnonzero(is_cell_end)
    last_cells = np.flatnonzero(codes[cell_ends] == ord("\n"))
    lines = np.arange(1, len(last_cells) + 1)
    if content.count(b"\n") > len(lines):  # some cell contains a line break
        lines[1:] = np.flatnonzero(codes == ord("\n")).searchsorted(cell_ends[last_cells[:-1]]) + 2
    return lines, np.diff(last_cells, prepend=-1), codes[cell_ends - 1] == ord(quote)


def _detect_dialect(text: str, options: ReadOptions, schema: Schema | None) -> tuple[str, str]:
    """Return the separator and the quote character. Whitespace is the last resort."""
    sample = _sample_lines(text)
    quote_counts = Counter(cell[0] for cell in _QUOTED_CELL.findall(sample))
    quote = "'" if quote_counts["'"] > quote_counts['"'] else '"'
    if options.resolved_separator is not None:
        return options.resolved_separator, quote
    masked = _QUOTED_CELL.sub(lambda match: "q" if match[0][0] == quote else match[0], sample)
    lines = [line[:_MAX_SAMPLE_LINE_LENGTH] for line in masked.split("\n") if line.strip()]
    first_line = sample.partition("\n")[0]
    if schema and match_name(first_line, [feature.name for feature in schema.features]):
        return NO_SEPARATOR, quote
    scores = {delimiter: _score_delimiter(lines, delimiter) for delimiter in _DELIMITERS}
    candidates = [char for char in scores if scores[char] and not _is_punctuation(lines, char)]
    if not candidates or (candidates == [","] and _has_decimal_commas(lines, options, schema)):
        return _detect_whitespace(lines), quote
    best, *others = sorted(candidates, key=scores.__getitem__, reverse=True)
    if not others or scores[best] - scores[others[0]] >= 0.05:
        return best, quote
    if schema and schema.reading and schema.reading.separator in (best, others[0]):
        return str(schema.reading.separator), quote
    raise InputError(f"both {best!r} and {others[0]!r} could part its cells. Name the --separator.")


def _sample_lines(text: str) -> str:
    """Return the leading lines of `text`, and others at a regular stride through the rest."""
    lines = text[:100_000].split("\n", _LEADING_SAMPLE_LINE_COUNT)[:_LEADING_SAMPLE_LINE_COUNT]
    offset = len("\n".join(lines))
    stride = max((len(text) - offset) // _STRIDED_SAMPLE_LINE_COUNT, 1)
    while 0 < (offset := text.find("\n", offset) + 1) < len(text):
        lines.append(text[offset : offset + _MAX_SAMPLE_LINE_LENGTH].partition("\n")[0])
        offset += stride
    return "\n".join(lines)


def _find_modal_width(rows: list[list[str]]) -> tuple[int, float]:
    """Return the most common width above 1, and the fraction of `rows` that have it."""
    [(width, count)] = Counter(len(row) for row in rows if len(row) > 1).most_common(1) or [(1, 0)]
    return width, count / max(len(rows), 1)


def _score_delimiter(lines: list[str], delimiter: str) -> float:
    """Score how well `delimiter` yields equal widths and cells with no other delimiter, or 0."""
    rows = [line.split(delimiter) for line in lines]
    title_count = next((index for index, row in enumerate(rows) if len(row) > 1), 0)
    split_rows = [row for row in rows if len(row) > 1]
    if len(split_rows) <= 0.5 * (len(rows) - title_count) or len(split_rows) < min(title_count, 2):
        return 0
    width, modal_fraction = _find_modal_width(rows)
    cells = [cell for row in split_rows for cell in row[:100]]
    clean_count = sum(is_number(cell) or set(cell).isdisjoint(_DELIMITERS) for cell in cells)
    return modal_fraction + clean_count / len(cells) + 0.4 * (len(rows[0]) == width)


def _is_punctuation(lines: list[str], delimiter: str) -> bool:
    """Return whether some `lines` lack `delimiter`, and only whitespace splits off numbers."""
    rows = [line.split() for line in lines]
    is_on_all_lines = all(delimiter in line for line in lines)
    if is_on_all_lines or _find_modal_width(rows)[1] < 1 or delimiter == "\t":
        return False
    cells = [cell for line in lines for cell in line.split(delimiter)]
    return not any(map(is_number, cells)) and any(map(is_number, rows[-1]))


def _has_decimal_commas(lines: list[str], options: ReadOptions, schema: Schema | None) -> bool:
    """Return whether every comma is inside a number, and is more likely a decimal mark."""
    tokens = [token for line in lines for token in line.split()]
    comma_tokens = [token for token in tokens if "," in token]
    if any(not is_number(token) or _NON_DECIMAL_COMMA.search(token) for token in comma_tokens):
        return False
    rows = [line.split(",") for line in lines]
    if options.decimal == "," or _find_modal_width(rows)[1] < 1:
        return True  # a header or an integer has no comma
    if all(map(is_number, tokens)) and len(tokens) > len(lines):
        return not all(is_number(cell) for row in rows for cell in row)
    if schema and len(schema.features) == 1 and len(tokens) == len(lines):
        was_headerless_csv = not schema.named and schema.reading and schema.reading.separator == ","
        if not was_headerless_csv:
            raise InputError(
                f"its first line, {lines[0][:40]!r}, could be one number or two. "
                "Say which with --decimal , or --separator ,"
            )
    return False


def _detect_whitespace(lines: list[str]) -> str:
    """Return the whitespace separator that gives `lines` one width, or else `NO_SEPARATOR`."""
    lines = [line.strip().removeprefix("# ") for line in lines]
    rows = [line.split() for line in lines]
    width, fraction = _find_modal_width(rows)
    wide_width, wide_fraction = _find_modal_width([re.split(r"\s{2,}", line) for line in lines])
    if wide_width > 1 and wide_fraction > max(fraction, 0.6):
        return WIDE_WHITESPACE
    start = next((index for index, row in enumerate(rows) if len(row) == width), 0)
    if width < 2 or fraction * len(rows) <= 0.6 * (len(rows) - start) or fraction <= 0.2:
        return NO_SEPARATOR
    if not start or len(rows[start - 1]) > 1:
        return WHITESPACE
    # A single word is a title above names or numbers, or else the header of cells like `12 kg`.
    is_numeric = [[*map(is_number, row)] for row in rows[start:]]
    has_names = not any(is_numeric[0]) and sum(map(any, is_numeric)) > 0.4 * len(is_numeric)
    has_numbers = all(is_numeric[0]) and not is_number(lines[start])
    return WHITESPACE if has_names or has_numbers else NO_SEPARATOR


def write_csv(
    columns: dict[str, NDArray[Any]], indices: NDArray[np.intp], row_count: int, output: BinaryIO
) -> None:
    """Write `columns` in UTF-8 at `indices` of `row_count` rows. Others, NaN and inf are empty."""
    source_rows = pl.repeat(None, row_count, dtype=pl.Int64, eager=True)
    source_rows = source_rows.scatter(indices, np.arange(len(indices)))
    names = _escape_formulas(pl.Series(list(columns), dtype=pl.String))
    series = [_to_series(values).gather(source_rows) for values in columns.values()]
    frame = pl.DataFrame([*map(pl.Series.alias, series, names, strict=True)])
    # A lone empty cell is quoted, since readers skip empty lines and the rows would shift.
    output.write(frame.write_csv(null_value='""' if len(series) == 1 else "").encode())


def _to_series(values: NDArray[Any]) -> pl.Series:
    if values.dtype.kind == "f":
        return pl.Series(np.where(np.isfinite(values), values, np.nan), nan_to_null=True)
    if values.dtype.kind in "biu":
        return pl.Series(values)
    return _escape_formulas(pl.Series(list(map(str, values.tolist())), dtype=pl.String))


def _escape_formulas(cells: pl.Series) -> pl.Series:
    is_text = cells.cast(pl.Float64, strict=False).is_null()
    is_sign = cells.str.contains(r"^[+-]+$")  # such as the class labels + and -
    return ("'" + cells).zip_with(cells.str.contains(_FORMULA_PREFIX) & is_text & ~is_sign, cells)
