"""Parsing columns of text cells: numbers and their units, clock times, dates and missing values.

A numeral is the digits of a number, with its sign and separators but without its unit.
"""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

import polars as pl

from bharal.data.conversion import is_clock_time, parse_clock_times
from bharal.data.levels import MISSING_TOKENS
from bharal.data.table import PERCENT, FileFormat, Floats
from bharal.io.source import ReadOptions

SAMPLE_ROW_COUNT = 200  # enough to infer a column's type
MAX_CODE_COUNT = 12  # a column with more distinct numbers than this is not categorical
_MAX_UNIT_COUNT = 4  # a column with more distinct suffixes has labels such as `12 Main St`
_DEDUPLICATION_THRESHOLD = 20_000  # cells; in a longer column, repeated cells are split only once

_THOUSANDS_MARK = {".": ",", ",": "."}  # by decimal mark
_GROUP_SEPARATOR = "[ '\u00a0\u2009\u202f\u2019]"
_CURRENCY = "(?:[$€£¥₹]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)"
_UNIT = r"(?:[%‰$€£¥₹\x22]|[\p{L}°℃℉][\p{L}°/*^·²³0-9. ]{0,15})"
# Full-width characters and the Unicode minus sign, with their ASCII equivalents.
_TO_ASCII = {chr(ord(char) + 0xFEE0): char for char in "0123456789.-%"} | {"\u2212": "-"}
_AMBIGUOUS_NUMERAL = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"  # a fraction, or thousands
_NUMBER_PREFIX = rf"^[(+\-\u2212\uff0d]*(?:{_CURRENCY}\s*)?[+-]?[.,]?\d"  # a cheap test
# Censored measurements, which imply that their column is numeric.
_CENSORED_VALUE = r"^[<>≤≥~≈]=?\s*[+-]?[\d.,]*\d$"
_BELOW_DETECTION = r"(?i)^[<>]?\s*(?:lod|loq|lloq|bdl|blq|bql|nd|n\.d|trace|tr)$"

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_MONTH = rf"(?i:{'|'.join(_MONTHS)})[a-zA-Z]*"
_YEAR = r"(?P<year>(?:1[6-9]|2[01])\d\d)"
_DATE = rf"(\d{{4}}|\d\d?|{_MONTH})[-./ ]+(\d\d?|{_MONTH})[-./, ]+(\d{{4}}|\d\d?)"
DATE_PATTERN = rf"^{_DATE}($|[ T,]+\d+:\d\d)"
_PERIOD_REPLACEMENTS = {
    rf"^{_YEAR}[-/M](?P<month>0[1-9]|1[0-2])$": "${year}-${month}-01",
    rf"^(?P<month>0?[1-9]|1[0-2])/{_YEAR}$": "${year}-${month}-01",
    rf"^(?P<month>{_MONTH})[- ]{_YEAR}$": "1 ${month} ${year}",
    rf"^{_YEAR}[- ](?P<month>{_MONTH})$": "1 ${month} ${year}",
    rf"^{_YEAR}[- ]?(?P<quarter>Q[1-4])$": "${year}-${quarter}-01",
    rf"^(?P<quarter>Q[1-4])[- ]{_YEAR}$": "${year}-${quarter}-01",
}
PERIOD_PATTERN = re.sub(r"\?P<\w+>", "?:", "|".join(_PERIOD_REPLACEMENTS))
_UNAMBIGUOUS_FORMATS = [f"%Y{mark}%m{mark}%d" for mark in "-/."] + [
    date_format.replace("Y", year)
    for date_format in ("%d M%m %Y", "%d-M%m-%Y", "M%m %d, %Y", "M%m %d %Y")
    for year in "Yy"
]
_DATE_FORMATS = {
    "dmy": _UNAMBIGUOUS_FORMATS + [f"%d{mark}%m{mark}%{year}" for mark in "/-." for year in "Yy"],
    "mdy": _UNAMBIGUOUS_FORMATS + [f"%m{mark}%d{mark}%{year}" for mark in "/-." for year in "Yy"],
}
_TIME_FORMATS = ["", " %H:%M", " %H:%M:%S%.f", " %H:%M:%S%.f%#z", " %I:%M %p", " %I:%M:%S %p"]
_TWO_DIGIT_YEAR = r"^[^:]*[-./, ]\d\d($|[ T,]+\d+:)"
_MICROSECONDS_PER_DAY = 86_400e6
_DEFAULT_PIVOT_YEAR = 1970
_FIRST_AMBIGUOUS_YEAR = 2035  # from here, a two-digit year may equally be 100 years earlier

_NUMERIC_MISSING_TOKENS = ["none", "missing", "nil", "n.a.", "n.d."]  # possible levels in text
DASHES = ("-", "--", "\u2013", "\u2014")
SIGN_LEVEL_PATTERN = r"^[-/]*[+][-+/]*$"  # the result of an assay, such as + or +/-
# For a lower-case missing-value token: the levels of the vocabularies that include it.
_PEER_LEVELS = {
    "na": "eu eur euw eune emea apac apj asia ap latam lac mena mea anz oce oc row",
    "null": "alt alternative wt wild wildtype wild-type het heterozygous mutant hypomorph "
    "string number boolean object array",
}
# Levels that look like codes or names, but whose vocabulary has no member like a token.
_CLOSED_VOCABULARY = re.compile(
    r"(?i)yes|no|y|n|true|false|t|f|m|male|female|man|woman|men|women|pos|neg|positive|negative"
    r"|on|off|ok|pass|fail|good|fair|poor|bad|low|mid|med|medium|high|small|large|up|down|left"
    r"|right|dead|alive|other|[iv]+|x*[sl]|(?-i:[ACGT]{2}|[AB]{1,2}|O)"
)
# For a case-sensitive missing-value token: the pattern of the levels that it resembles.
_TOKEN_STYLES = {
    "NA": r"[A-Z]{2,5}",  # codes of regions and countries
    "NAN": r"[A-Z]{3}",  # codes of airports
    "Na": r"[A-Z][a-z]*",  # chemical symbols, and names
    "Nan": r"[A-Z][a-z]+",
    **dict.fromkeys([*DASHES, "?", "."], r"[^\w\s+-]+"),  # operators and punctuation
}


class CellError(Exception):
    """An invalid or ambiguous cell, at the first row of `mask`. `reason` completes the message."""

    def __init__(self, mask: pl.Series, reason: str) -> None:
        super().__init__(reason)
        self.row_index = int(mask.arg_true()[0])


# Numerals


def _build_numeral_pattern(decimal_mark: str) -> str:
    separator = f"(?:[{_THOUSANDS_MARK[decimal_mark]}]|{_GROUP_SEPARATOR})"
    lakhs = r"|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" if decimal_mark == "." else ""
    integer = rf"(?:[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+{lakhs}|[0-9]+)"
    mantissa = rf"(?:{integer}(?:[{decimal_mark}][0-9]*)?|[{decimal_mark}][0-9]+)"
    return rf"[+-]?{mantissa}(?:[eE][+-]?[0-9]+)?"


_NUMERAL_BY_MARK = {mark: f"^{_build_numeral_pattern(mark)}$" for mark in ".,"}
_NUMERAL = rf"(?:{'|'.join(map(_build_numeral_pattern, '.,'))})"
_NUMBER = re.compile(rf"\s*{_CURRENCY}?{_NUMERAL}\s*(?:%|{_CURRENCY})?\s*")


def is_number(text: str) -> bool:
    """Return whether `text` is a number, with either decimal mark and any currency or % sign."""
    return bool(_NUMBER.fullmatch(text))


def find_numbers(cells: pl.Series) -> pl.Series:
    """Return a mask of the `cells` that are numbers, with no unit but a currency or % sign."""
    numerals, units = split_units(cells)
    has_valid_unit = units.str.contains(f"^(?:%|{_CURRENCY})$").fill_null(True)
    return (numerals.str.contains(f"^{_NUMERAL}$") & has_valid_unit).fill_null(False)


def split_units(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Return the ASCII numerals of `cells`, and their units or null. Other text may be garbled."""
    if not cells.str.contains(r"[^0-9.,+-]|.-$").any():
        return cells, cells.clear(len(cells))
    sample = cells.head(_DEDUPLICATION_THRESHOLD)
    if len(cells) == len(sample) or sample.n_unique() > len(sample) / 2:
        return _split_cells(cells)
    numerals, units = _split_cells(distinct := cells.unique())
    return cells.replace_strict(distinct, numerals), cells.replace_strict(distinct, units)


def _split_cells(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    cells = cells.str.replace_many(_TO_ASCII)
    cells = cells.str.replace(r"^\((.*\d.*)\)$", "-${1}").str.replace(r"^(.*\d)-$", "-${1}")
    cells = cells.str.replace(rf"^([+-]?)({_CURRENCY})\s*(.*)$", "${1}${3}${2}")
    is_numeral = cells.str.contains(f"^{_NUMERAL}$").fill_null(True)
    units = cells.set(is_numeral, None).str.extract(rf"^{_NUMERAL}\s*({_UNIT})$")
    return cells.str.strip_suffix(units.fill_null("")).str.strip_chars_end(), units


def _parse_numerals(
    numerals: pl.Series, decimal_mark: str, is_percent: pl.Series | None = None
) -> pl.Series:
    """Return `numerals` as floats, or null if invalid. Rows of `is_percent` are divided by 100."""
    is_valid = numerals.str.contains(_NUMERAL_BY_MARK[decimal_mark]).fill_null(False)
    digits = numerals.str.replace_all(f"[{_THOUSANDS_MARK[decimal_mark]}]|{_GROUP_SEPARATOR}", "")
    digits = digits.str.replace(",", ".", literal=True).set(~is_valid, None)
    values = digits.cast(pl.Float64, strict=False)
    if is_percent is None or not is_percent.any():
        return values
    # Shifting the exponent gives exactly the float that a workbook stores; division may not.
    fractions = (digits + "e-2").cast(pl.Float64, strict=False).fill_null(values / 100)
    return fractions.zip_with(is_percent.fill_null(False), values)


def estimate_numbers(cells: pl.Series) -> Floats:
    """Return `cells` as floats or NaN, by their majority decimal mark, for layout detection."""
    numerals, _ = split_units(cells)
    return _parse_numerals(numerals, _find_majority_mark(numerals)).to_numpy()


def _count_unambiguous(numerals: pl.Series, decimal_mark: str) -> int:
    """Return how many `numerals` are valid with `decimal_mark`, and invalid with the other."""
    is_valid = numerals.str.contains(_NUMERAL_BY_MARK[decimal_mark])
    is_valid_otherwise = numerals.str.contains(_NUMERAL_BY_MARK[_THOUSANDS_MARK[decimal_mark]])
    return int((is_valid & ~is_valid_otherwise).sum())


def _find_majority_mark(numerals: pl.Series) -> str:
    return max(".,", key=lambda mark: _count_unambiguous(numerals, mark))


def _uses_mark(numerals: pl.Series, decimal_mark: str) -> bool:
    """Return whether one of `numerals` is valid only with `decimal_mark`."""
    if _count_unambiguous(numerals.head(SAMPLE_ROW_COUNT), decimal_mark):
        return True
    two_groups = f"[{_THOUSANDS_MARK[decimal_mark]}].*" * 2
    candidates = numerals.filter(numerals.str.contains(f"[{decimal_mark}]|{two_groups}"))
    return _count_unambiguous(candidates, decimal_mark) > 0


class DecimalMarkResolver:
    """Chooses a decimal mark: the user's, else the one in the file, else that of training."""

    def __init__(
        self,
        iter_text_columns: Callable[[], Iterable[pl.Series]],
        separator: str | None,
        user_mark: str | None,
        training: FileFormat | None,
    ) -> None:
        self._iter_text_columns, self._separator = iter_text_columns, separator
        self._user_mark, self._training_mark = user_mark, training and training.decimal
        self._has_training_separator = training is not None and training.separator == separator
        self.used_mark = user_mark  # None until a column needs one

    def uses_point(self, cells: pl.Series) -> bool:
        """Return whether the point is the decimal mark of `cells`, which are all valid floats."""
        if not self._user_mark and _count_unambiguous(cells.head(SAMPLE_ROW_COUNT), "."):
            self.used_mark = self.used_mark or "."
            return True
        return self.resolve(cells) == "."

    def resolve(self, numerals: pl.Series) -> str:
        """Return the decimal mark of a column of `numerals`, or raise `CellError` if ambiguous."""
        if self._user_mark:
            return self._user_mark
        marked = numerals.filter(numerals.str.contains("[.,]"))
        if marked.is_empty():
            return "."
        ambiguous = marked.filter(marked.str.contains(_AMBIGUOUS_NUMERAL))
        column_marks = [mark for mark in ".," if _uses_mark(marked, mark)]
        training_mark = self._training_mark if self._has_training_separator else None
        if training_mark and column_marks in ([], [training_mark]):
            return training_mark
        if column_marks:  # with both marks, the cells that have the rarer one are rejected later
            mark = column_marks[0] if len(column_marks) == 1 else _find_majority_mark(marked)
            if self._separator != ",":
                self._require_grouping(numerals, ambiguous, mark)
        elif ambiguous.is_empty():
            return "."
        else:
            mark = self._file_mark or self._resolve_by_convention(numerals, ambiguous)
        self.used_mark = self.used_mark if self.used_mark and column_marks else mark
        return mark

    @cached_property
    def _marked_numerals(self) -> list[pl.Series]:
        """For each numeric column of the file, its numerals that have a point or a comma."""
        columns = []
        for cells in self._iter_text_columns():
            sample, _ = split_units(cells.drop_nulls().head(SAMPLE_ROW_COUNT))
            if find_numbers(sample).sum() > len(sample) / 2:
                columns.append(split_units(cells.filter(cells.str.contains("[.,]")))[0])
        return columns

    @cached_property
    def _file_mark(self) -> str | None:
        """The decimal mark of the file's numeric columns, if they agree."""
        columns = self._marked_numerals
        marks = [mark for mark in ".," if any(_uses_mark(column, mark) for column in columns)]
        return marks[0] if len(marks) == 1 else None

    def _require_grouping(self, numerals: pl.Series, ambiguous: pl.Series, mark: str) -> None:
        """Reject 3,125 as a possible typo for 3.125, unless another cell groups thousands."""
        thousands = f"[{_THOUSANDS_MARK[mark]}]"
        if ambiguous.str.contains(thousands).any() and not any(
            _count_unambiguous(column.filter(column.str.contains(thousands)), mark)
            for column in self._marked_numerals
        ):
            raise _make_ambiguity_error(numerals.set(~numerals.str.contains(thousands), None))

    def _resolve_by_convention(self, numerals: pl.Series, ambiguous: pl.Series) -> str:
        """Return the point, unless the file has a trait of the locales with decimal commas."""
        has_small_integers = numerals.str.contains(r"^[+-]?[1-9][0-9]{0,2}$").any()  # 750 by 1.000
        may_use_comma = self._separator != "," and (
            self._separator in (";", "\t") or has_small_integers or self._training_mark == ","
        )
        if may_use_comma or ambiguous.str.contains(",", literal=True).any():
            raise _make_ambiguity_error(numerals)
        return "."


def _make_ambiguity_error(numerals: pl.Series) -> CellError:
    return CellError(
        numerals.str.contains(_AMBIGUOUS_NUMERAL),
        "could have a decimal mark or a thousands separator. "
        "Say which mark is the decimal one with --decimal , or --decimal .",
    )


# Numeric columns


class NumericColumn(NamedTuple):
    """A column parsed as numbers."""

    values: pl.Series  # null where a cell is missing or is text
    is_text: pl.Series  # where a cell is neither missing nor a number in `unit`
    unit: str = ""
    is_measurement: bool = False  # whether text such as `<0.01` shows that it must be numeric

    def is_categorical(self) -> bool:
        """Return whether it is mostly text, or a few integer codes with frequent text."""
        text_count = int(self.is_text.sum())
        if self.is_measurement or not text_count:
            return False
        text_fraction = text_count / (text_count + self.values.count())
        has_codes = text_count > 2 and text_fraction > 0.05 and not (self.values % 1).sum()
        return text_fraction > 0.5 or (has_codes and self.values.n_unique() <= MAX_CODE_COUNT)


def parse_numbers(
    cells: pl.Series, resolver: DecimalMarkResolver, typed_numbers: pl.Series | None = None
) -> NumericColumn:
    """Parse text `cells` as numbers. A workbook's `typed_numbers` take precedence, unparsed."""
    if typed_numbers is not None:
        parsed = parse_numbers(cells.set(typed_numbers.is_not_null(), None), resolver)
        values = typed_numbers.fill_null(parsed.values)
        is_censored = _has_censored_values(cells.filter(parsed.is_text), values.count())
        return parsed._replace(values=values, is_measurement=is_censored)
    values = cells.cast(pl.Float64, strict=False)
    if values.null_count() == cells.null_count() and resolver.uses_point(cells):
        return NumericColumn(values.fill_nan(None), cells.is_null() & False)
    is_present = ~find_missing_cells(cells, _NUMERIC_MISSING_TOKENS)
    if 20 * cells.str.contains(_NUMBER_PREFIX).sum() <= is_present.sum():  # text, such as names
        values = values.fill_nan(None)
        return NumericColumn(values, is_present & values.is_null())
    numerals, units = split_units(cells.set(~is_present, None))
    values = _parse_numerals(numerals, resolver.resolve(numerals), units == PERCENT)
    unit, has_mixed_units = "", False
    if units.count():
        units = units.str.replace(r"^(\p{L}{3,})s$", "${1}")  # 1 year, 2 years
        unit = _infer_unit(cells, units, values)
        has_mixed_units = (  # amounts in several units, and not labels such as 12A
            units.count() > 0.8 * numerals.count()
            and units.n_unique() <= _MAX_UNIT_COUNT
            and values.n_unique() > MAX_CODE_COUNT
            and cells.str.contains(r"\d\s|\d[.,]\d").sum() > values.count() / 2
        )
        # A number may omit a currency sign, and 0 may omit any unit.
        is_optional = pl.Series([not unit or bool(re.search(_CURRENCY, unit))])
        is_valid = (units == unit).fill_null(is_optional) | ((values == 0) & units.is_null())
        values = values.set(~is_valid.fill_null(False), None)
    is_text = is_present & values.is_null()
    is_measurement = has_mixed_units or _has_censored_values(cells.filter(is_text), values.count())
    return NumericColumn(values, is_text, unit, is_measurement)


def _infer_unit(cells: pl.Series, units: pl.Series, values: pl.Series) -> str:
    """Return a currency sign, or the suffix of most numbers. `2WD` and `4WD` are labels."""
    unit: str = units.drop_nulls().mode().sort()[0]
    if re.search(_CURRENCY, unit):
        return unit
    is_quantity = cells.str.contains(f"\\d\\s|\\d[.,]\\d|{PERCENT}").any()
    is_majority = (units == unit).sum() > values.filter(values != 0).count() / 2
    return unit if is_majority and (is_quantity or values.drop_nulls().n_unique() != 2) else ""


def _has_censored_values(texts: pl.Series, number_count: int) -> bool:
    if texts.str.contains(_CENSORED_VALUE).any() and number_count > 0.25 * len(texts):
        return True
    return bool(number_count and texts.str.contains(f"{_CENSORED_VALUE}|{_BELOW_DETECTION}").all())


# Clock times and dates


def are_clock_times(cells: pl.Series) -> bool:
    """Return whether over 80% of the first distinct values of `cells` are clock times."""
    sample = cells.drop_nulls().head(SAMPLE_ROW_COUNT)
    if not sample.str.contains(r"(?i)\d:\d|\d\s*am$").any():  # pm alone may be picometres
        return False
    values = sample.filter(~find_missing_cells(sample, _NUMERIC_MISSING_TOKENS)).unique()
    return sum(map(is_clock_time, values)) > 0.8 * len(values)


def parse_clock_column(cells: pl.Series, unit: str | None) -> NumericColumn:
    """Return the clock times in `cells` as numbers in `unit`, which is inferred if it is None."""
    texts = cells.drop_nulls().unique()
    numbers, unit = parse_clock_times(texts.to_list(), unit)
    values = cells.replace_strict(texts, numbers, return_dtype=pl.Float64).fill_nan(None)
    is_text = ~find_missing_cells(cells, _NUMERIC_MISSING_TOKENS) & values.is_null()
    return NumericColumn(values, is_text, unit, is_measurement=True)


def are_dates(cells: pl.Series) -> bool:
    """Return whether over 80% of the first non-missing `cells` are dates."""
    sample = cells.filter(~find_missing_cells(cells)).head(SAMPLE_ROW_COUNT)
    matches_pattern = sample.str.contains(DATE_PATTERN).sum() > 0.8 * len(sample)
    return matches_pattern and any(_parse_days(sample, order).count() for order in _DATE_FORMATS)


def parse_dates(
    cells: pl.Series, options: ReadOptions, training: FileFormat
) -> tuple[Floats, str | None]:
    """Return `cells` as days since 1970, and "dmy" or "mdy" if the order affected the result."""
    cells = cells.set(find_missing_cells(cells), None)
    cells = cells if (start_dates := expand_periods(cells)) is None else start_dates
    pivot_year = options.pivot_year or training.century
    is_dotted = cells.drop_nulls().str.contains(r"^\d\d?\.").all()  # conventionally day first
    preferred_order = training.dates or ("dmy" if is_dotted else None)
    orders = sorted(_DATE_FORMATS, key=lambda order: order != preferred_order)
    orders = [options.date_order] if options.date_order else orders
    days_by_order = {order: _parse_days(cells, order, pivot_year) for order in orders}
    order, days = max(days_by_order.items(), key=lambda item: item[1].count())
    first, last = days_by_order[orders[0]], days_by_order[orders[-1]]
    if (is_invalid := days.is_null() & cells.is_not_null()).any():
        raise CellError(is_invalid, "is not a date like the others. Correct it.")
    if first.count() == last.count() and not preferred_order and (first != last).any():
        remedy = "Say which with --dates dmy or --dates mdy."
        raise CellError(first != last, f"could have the day or the month first. {remedy}")
    if not pivot_year:
        is_ambiguous = days >= (_FIRST_AMBIGUOUS_YEAR - 1970) * 365.25 - 1
        is_ambiguous &= cells.str.contains(_TWO_DIGIT_YEAR) & ~cells.str.contains(r"\d{4}[-./]")
        if is_ambiguous.any():
            reason = "has a two-digit year, which could be in either century."
            remedy = f"Write four digits, or give the earliest year, as in --dates {order},1930."
            raise CellError(is_ambiguous, f"{reason} {remedy}")
    return days.to_numpy(), None if first.equals(last) else order


def expand_periods(cells: pl.Series) -> pl.Series | None:
    """Return the start dates of `cells`, or None unless all are periods such as 2024-03, 2024Q1."""
    sample = cells.drop_nulls().head(SAMPLE_ROW_COUNT)
    if not sample.str.contains(PERIOD_PATTERN).any():
        return None
    pattern = next(filter(lambda regex: sample.str.contains(regex).any(), _PERIOD_REPLACEMENTS))
    cells = cells.set(find_missing_cells(cells), None)
    if not cells.str.contains(pattern).all():
        return None
    start_dates = cells.str.replace(pattern, _PERIOD_REPLACEMENTS[pattern])
    return start_dates.str.replace_many(["Q1", "Q2", "Q3", "Q4"], ["01", "04", "07", "10"])


def _parse_days(cells: pl.Series, order: str, pivot_year: int | None = None) -> pl.Series:
    """Return days since 1970, or null, with a numeric day and month read in `order`."""
    cells = cells.str.replace(r"(\d)(?:T|, )(\d+:)", "${1} ${2}")
    # A month's name becomes M01 to M12, since some releases of Polars panic on names.
    cells = cells.str.replace(rf"(?i)({'|'.join(_MONTHS)})[a-z]*", "${1}")
    month_codes = [f"M{month:02}" for month in range(1, 13)]
    cells = cells.str.replace_many(_MONTHS, month_codes, ascii_case_insensitive=True)
    days = pl.repeat(None, len(cells), dtype=pl.Float64, eager=True)
    for date_format in (date + time for time in _TIME_FORMATS for date in _DATE_FORMATS[order]):
        unparsed = cells.filter(days.is_null()).drop_nulls()
        if unparsed.is_empty():
            break
        if _parse_format(unparsed.head(SAMPLE_ROW_COUNT), date_format, pivot_year).count():
            days = days.fill_null(_parse_format(cells, date_format, pivot_year))
    return days


def _parse_format(cells: pl.Series, date_format: str, pivot_year: int | None) -> pl.Series:
    times = cells.str.to_datetime(date_format, time_unit="us", strict=False)
    if "%y" in date_format:
        years, pivot = times.dt.year(), pivot_year or _DEFAULT_PIVOT_YEAR
        times = times.dt.offset_by((pivot + (years - pivot) % 100 - years).cast(pl.String) + "y")
    days = times.dt.epoch("us") / _MICROSECONDS_PER_DAY
    return days.set((times.dt.year() < 1000).fill_null(False), None)


# Missing values


def find_missing_cells(cells: pl.Series, extra_tokens: Iterable[str] = ()) -> pl.Series:
    """Return a mask of the `cells` that are empty, a token such as `NA`, or in `extra_tokens`."""
    return cells.str.to_lowercase().is_in([*MISSING_TOKENS, *extra_tokens]).fill_null(True)


def find_level_tokens(column: pl.Series, other_columns: Iterable[pl.Series]) -> list[str]:
    """Return the missing-value tokens in `column` that are category levels.

    A token is a level if it belongs to the vocabulary of the other levels. It is also one if it
    has their style, unless it marks a missing value in one of `other_columns`.
    """
    tokens, levels = _split_tokens(column)
    candidates = {token for token in tokens if _has_level_style(token, levels)}
    for other_column in other_columns if candidates else ():
        if other_column.is_in(candidates).any():
            other_tokens, other_levels = _split_tokens(other_column)
            for token in other_tokens:
                if not (_has_peers(token, other_levels) or _has_level_style(token, other_levels)):
                    candidates.discard(token)
    return [token for token in tokens if token in candidates or _has_peers(token, levels)]


def apply_quoting(cells: pl.DataFrame, quoted: pl.DataFrame, name: str) -> tuple[pl.Series, bool]:
    """Return column `name` with null for each `NA` that its lack of quotes marks as missing.

    R quotes the text "NA", and never a missing value. The second result is whether the file
    makes that distinction, so that each remaining `NA` is a level.
    """
    column, is_quoted = cells[name], quoted[name]
    is_token = (column == "NA").fill_null(False)
    level_quoting = is_quoted.filter(~find_missing_cells(column))
    is_escaped = bool((is_token & is_quoted).any()) and (
        not level_quoting.all()
        or any(((other == "NA") & ~quoted[other.name]).any() for other in cells)
    )
    if is_escaped or (len(level_quoting) and level_quoting.all()):
        column = column.set(is_token & ~is_quoted, None)
    return column, is_escaped


def _split_tokens(column: pl.Series) -> tuple[list[str], pl.Series]:
    """Return the distinct missing-value tokens of `column`, and one spelling of each level."""
    values = column.drop_nulls().unique(maintain_order=True)
    is_token = find_missing_cells(values)
    levels = values.filter(~is_token)
    is_first = levels.str.normalize("NFKC").str.to_lowercase().is_first_distinct()
    return values.filter(is_token).to_list(), levels.filter(is_first)


def _has_peers(token: str, levels: pl.Series) -> bool:
    """Return whether `levels` come from a vocabulary that includes `token`."""
    if token in DASHES:
        return bool(levels.str.contains(SIGN_LEVEL_PATTERN).any())
    is_peer = levels.str.to_lowercase().is_in(_PEER_LEVELS.get(token.lower(), "").split())
    same_case_count = sum(peer.isupper() == token.isupper() for peer in levels.filter(is_peer))
    return same_case_count > 1 or (same_case_count == 1 and len(levels) <= 2)


def _has_level_style(token: str, levels: pl.Series) -> bool:
    """Return whether most of `levels` are codes, names or symbols that are written like `token`."""
    if token not in _TOKEN_STYLES:
        return False
    sample = levels.head(SAMPLE_ROW_COUNT)
    similar_count = sum(bool(re.fullmatch(_TOKEN_STYLES[token], level)) for level in sample)
    closed_count = sum(bool(_CLOSED_VOCABULARY.fullmatch(level)) for level in sample)
    return 2 * similar_count > len(sample) >= 2 * closed_count
