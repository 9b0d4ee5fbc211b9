"""A category's levels: their canonical form, and which spellings are one level."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from bharal.errors import Notify, format_list

# What people write for a missing value, in lower case.
MISSING_TOKENS = ("", *"na n/a #n/a nan null ? - -- \u2013 \u2014 . <na> \\n".split())
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}

_INTEGER = re.compile(r"([+-]?[0-9]{1,30})(?:\.0*)?")
_FRACTION = re.compile(r"[+-]?[0-9]*\.[0-9]+")
_CASE_SENSITIVE = re.compile(
    r"[^\W\d]|(?:([^\W\d])\1)+"
)  # grades such as a and A; genotypes such as Aa
# Pairs of levels that pandas, R or a database may load as Booleans, or as 0 and 1.
_BOOLEAN_PAIRS = [("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y"), ("0", "1")]
_MIN_LEVEL_ROW_COUNT = 3
_MAX_SYMBOL_LENGTH = 3
# The fraction of its group's rows from which a letter case is a level of its own. Case often
# distinguishes symbols, such as CO and Co or mW and MW, and seldom distinguishes words.
_MIN_SYMBOL_FRACTION, _MIN_WORD_FRACTION = 0.1, 0.3


def fold_text(text: str) -> str:
    """Return `text` in NFKC form, case-folded and without outer whitespace."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def format_level(value: object) -> str:
    """Return the level name of `value`, whatever its type: both 3 and 3.0 give `3`."""
    if isinstance(value, float | np.floating):
        return str(value + 0.0).removesuffix(".0")  # -0.0 becomes 0.0
    return str(value).strip()


def make_level_key(text: str) -> str:
    """Return the lookup key of `text`: its folded form, or the shortest form of a number."""
    text = fold_text(text)
    if integer := _INTEGER.fullmatch(text):
        return str(int(integer[1]))
    return format_level(float(text)) if _FRACTION.fullmatch(text) else text


def group_spellings(spellings: Iterable[str]) -> list[list[str]]:
    """Group the spellings that differ only in letter case, outer whitespace or a trailing `.0`.

    Case always distinguishes single letters and genotypes, such as `a` and `A`, or `Aa` and `AA`.
    """
    groups: dict[str, list[str]] = {}
    for text in spellings:
        group_key = fold_text(text)
        if group_key[1:2] in ("", group_key[:1]) and _CASE_SENSITIVE.fullmatch(group_key):
            group_key = unicodedata.normalize("NFC", text.strip())
        elif "." in group_key and (integer := _INTEGER.fullmatch(group_key)):
            group_key = integer[1]
        groups.setdefault(group_key, []).append(text)
    return list(groups.values())


def find_commonest(spellings: Iterable[str], counts: Mapping[str, int]) -> str:
    """Return the spelling with the highest count; among equals, the shortest and last."""
    return max(spellings, key=lambda text: (counts[text], -len(text), text))


def map_to_commonest(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each spelling to the commonest spelling of its group."""
    groups = group_spellings(counts)
    return {text: find_commonest(group, counts) for group in groups for text in group}


def is_boolean_vocabulary(levels: Iterable[str]) -> bool:
    """Return whether all `levels` belong to one Boolean pair, such as `yes` and `no`."""
    level_keys = set(map(make_level_key, levels))
    return any(level_keys <= set(pair) for pair in _BOOLEAN_PAIRS)


def index_levels(levels: Sequence[str]) -> dict[str, int]:
    """Map each lookup key to its index in `levels`, omitting keys that two levels have."""
    indices: dict[str, int | None] = {}
    for index, level in enumerate(levels):
        indices[make_level_key(level)] = None if make_level_key(level) in indices else index
    unique = {key: index for key, index in indices.items() if index is not None}
    for pair in _BOOLEAN_PAIRS:
        if indices.keys() <= set(pair):
            for word, *synonyms in zip(pair, ("false", "true"), "01", strict=True):
                unique |= dict.fromkeys(synonyms, unique[word]) if word in unique else {}
    return unique


def match_levels(texts: Sequence[str], levels: Sequence[str]) -> list[int]:
    """Return each text's index in `levels`: -1 if it is missing, and `len(levels)` if unseen."""
    exact = {level: index for index, level in enumerate(levels)}
    by_key, unseen = dict.fromkeys(MISSING_TOKENS, -1) | index_levels(levels), len(levels)
    return [exact[t] if t in exact else by_key.get(make_level_key(t), unseen) for t in texts]


def map_spellings(name: str, counts: Mapping[str, int], notify: Notify) -> dict[str, str]:
    """Map each spelling in column `name` to its level, given the row count of each spelling.

    Spellings that differ in letter case stay distinct if each is common, unless case varies
    throughout the column. Both outcomes are reported through `notify`.
    """
    groups = group_spellings(counts)
    mapping = {text: text for text in counts}
    if len(groups) == len(counts):
        return mapping
    ignores_case = is_boolean_vocabulary(counts) or _has_inconsistent_case(groups)
    distinct: list[str] = []
    for group in (group for group in groups if len(group) > 1):
        levels = [] if ignores_case else _find_common_cases(group, counts)
        by_case = {_get_case_form(level): level for level in levels} if len(levels) > 1 else {}
        default = find_commonest(by_case.values() or group, counts)
        mapping |= {text: by_case.get(_get_case_form(text), default) for text in group}
        distinct += by_case.values()
    if merges := [f"{text!r} as {level!r}" for text, level in mapping.items() if text != level]:
        notify(f"Column {name!r} has several spellings of a level: read {format_list(merges)}.")
    if distinct:
        notify(
            f"Column {name!r} has {format_list(map(repr, distinct))}, which differ only in letter "
            "case. Each is common, so they are distinct levels. To merge them, spell them alike."
        )
    return mapping


def _get_case_form(text: str) -> str:
    """Return what remains of `text` when only letter case tells spellings of a group apart."""
    return "".join(filter(str.isalpha, unicodedata.normalize("NFKC", text)))


def _has_inconsistent_case(groups: Iterable[list[str]]) -> bool:
    """Return whether most levels, and not only two-letter symbols, occur in several cases."""
    cased = [group for group in groups if group[0].lower() != group[0].upper()]
    varying = [group for group in cased if len({*map(_get_case_form, group)}) > 1]
    has_word = any(len(fold_text(group[0])) >= _MAX_SYMBOL_LENGTH for group in varying)
    return has_word and len(varying) > max(1, len(cased) / 2)


def _find_common_cases(group: list[str], counts: Mapping[str, int]) -> list[str]:
    """Return one spelling for each letter case in `group` that is common enough to be a level."""
    case_counts: Counter[str] = Counter()
    for text in group:
        case_counts[_get_case_form(text)] += counts[text]
    is_symbol = len(fold_text(group[0])) <= _MAX_SYMBOL_LENGTH
    min_fraction = _MIN_SYMBOL_FRACTION if is_symbol else _MIN_WORD_FRACTION
    min_count = max(_MIN_LEVEL_ROW_COUNT, min_fraction * case_counts.total())
    return [
        find_commonest((text for text in group if _get_case_form(text) == form), counts)
        for form, count in case_counts.items()
        if count >= min_count
    ]
