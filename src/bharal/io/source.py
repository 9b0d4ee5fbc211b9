"""Reading, decompressing and decoding a file, and the options that control how it is parsed."""

import io
import re
import sys
from collections.abc import Callable, Iterator
from compression import bz2, gzip, lzma, zlib, zstd
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import chardet
from chardet.registry import lookup_encoding

from bharal.errors import InputError, Notify

MAX_FILE_BYTES = 2**31
# Separators that are not one literal character.
WHITESPACE = " "  # any run of spaces and tabs
WIDE_WHITESPACE = "  "  # a run of two or more, between aligned cells that contain single spaces
NO_SEPARATOR = ""  # one column

_BLOCK_BYTES = 2**24
_OPENERS: dict[str, Callable[..., Any]]
_OPENERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": zstd.open}
# The candidates for chardet. With its full list, it misdetects short Windows-1252 files.
_UNICODE_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_LEGACY_ENCODINGS = ["cp1252", "gb18030"]
_DATES_OPTION = re.compile(r"(dmy|mdy)?,?([12]\d{3})?")
_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "blank": " ", "space": " ", "none": ""}


@dataclass(frozen=True)
class ReadOptions:
    """The user's overrides of format detection. `None` means to infer it from the file."""

    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    dates: str | None = None
    separator: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark must be . or , but is {self.decimal!r}.")
        if self.dates is not None and not (self.dates and _DATES_OPTION.fullmatch(self.dates)):
            raise InputError(
                f"The order of dates must be dmy or mdy, but is {self.dates!r}. The earliest "
                "two-digit year may follow, as in dmy,1930."
            )
        if (mark := self.resolved_separator) and (len(mark.encode()) > 1 or mark in "\"'\n\r"):
            raise InputError(
                f"The separator must be one mark, or tab, blank or none, but is {self.separator!r}."
            )

    @property
    def date_order(self) -> str | None:
        """The order of day and month in `dates`: "dmy", "mdy" or None."""
        return (self.dates or "").strip(",0123456789") or None

    @property
    def pivot_year(self) -> int | None:
        """The earliest year that a two-digit year may denote, if `dates` has one."""
        return int(self.dates[-4:]) if self.dates and self.dates[-1].isdigit() else None

    @property
    def resolved_separator(self) -> str | None:
        """`separator`, with an alias such as "tab" replaced by its character."""
        return self.separator and _SEPARATOR_ALIASES.get(self.separator.lower(), self.separator)


def get_display_name(path: Path) -> str:
    """Return the name of `path` for messages, where `-` is standard input."""
    return "standard input" if str(path) == "-" else str(path)


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix of `path`, or the one before a compression suffix."""
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


@contextmanager
def open_source(path: Path) -> Iterator[bytes]:
    """Yield the decompressed bytes of `path`, or of standard input for `-`.

    An `InputError` from the `with` block is prefixed with the file's name.
    """
    suffix, is_stdin = path.suffix.lower(), str(path) == "-"
    open_file = _OPENERS.get(suffix, open)
    try:
        _check_size(0 if is_stdin else path.stat().st_size)
        with nullcontext(sys.stdin.buffer) if is_stdin else open_file(path, "rb") as file:
            max_block_count = MAX_FILE_BYTES // _BLOCK_BYTES + 1
            blocks = list(islice(iter(lambda: file.read(_BLOCK_BYTES), b""), max_block_count))
        _check_size(sum(map(len, blocks)))
        content = b"".join(blocks)
        del blocks  # this frame outlives the parsing, which would otherwise need twice the memory
        yield content
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        fallback_cause = f"it is damaged, or is not a {suffix} file ({error})"
        cause = getattr(error, "strerror", None) or fallback_cause
        raise InputError(f"Cannot read {get_display_name(path)}: {cause}.") from error
    except InputError as error:
        raise InputError(f"Cannot read {get_display_name(path)}: {error}") from error


def _check_size(byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise InputError(f"it is over {MAX_FILE_BYTES >> 30} GB. Give a sample of its rows.")


def decode_text(
    content: bytes, path: Path, options: ReadOptions, notify: Notify, prior: str | None = None
) -> str:
    """Return `content` as text with LF line endings, by `options.encoding` or else by chardet.

    `prior`, the encoding of a model's training file, replaces chardet's legacy candidates.
    """
    legacy_encodings = [*filter(None, [lookup_encoding(prior or "")])] or _LEGACY_ENCODINGS
    candidates = _UNICODE_ENCODINGS + legacy_encodings
    encoding = options.encoding or chardet.detect(
        content, include_encodings=candidates, no_match_encoding=None, max_bytes=MAX_FILE_BYTES
    ).get("encoding")
    if encoding is None:
        raise InputError(
            "it is not a text file, a workbook or Parquet. If it is text, name its --encoding."
        )
    try:
        text = io.TextIOWrapper(io.BytesIO(content), encoding).read().removeprefix("\ufeff")
    except LookupError as error:
        raise InputError(f"there is no encoding {encoding!r}. Try utf-8, cp1252 or gbk.") from error
    except UnicodeError as error:
        message = f"it is not valid {encoding}. Name its --encoding, or save it as UTF-8."
        raise InputError(message) from error
    if not (options.encoding or encoding.lower().startswith(("utf", "ascii"))):
        name = get_display_name(path)
        notify(f"{name} is not UTF-8, and was read as {encoding}. --encoding overrules that.")
    if (nul_index := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul_index) + 1
        raise InputError(f"line {line} holds a NUL byte, so the file is damaged or not text.")
    return text
