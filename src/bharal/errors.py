"""The exceptions and warnings of every layer, and the argument checks that they share."""

import difflib
import math
import warnings
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from pathlib import Path

_MAX_LISTED_NAME_COUNT = 25

type Notify = Callable[[str], None]  # reports a decision about the user's data


class InputError(ValueError):
    """An argument or input file is invalid. The message names the cause and the remedy."""


class WorkerError(RuntimeError):
    """A worker process died."""


class ClusterLostError(WorkerError):
    """The Dask scheduler no longer responds."""


class ClusterWarning(UserWarning):
    """A search returned its best result so far, because its Dask scheduler was lost."""


class DataWarning(UserWarning):
    """A column or row was left out, or a column was reinterpreted. Commands print a notice."""


def warn_about_data(message: str) -> None:
    """Issue a `DataWarning` that is attributed to the first caller outside this package."""
    warnings.warn(message, DataWarning, skip_file_prefixes=(str(Path(__file__).parent),))


def format_list(items: Iterable[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `items` with commas, and count the others."""
    texts = list(items)
    omitted = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + omitted


def make_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> InputError:
    """Return the error for a `name` that is not in `known`, suggesting the closest match if any."""
    names = list(known)
    by_folded = {candidate.casefold(): candidate for candidate in names}
    if matches := difflib.get_close_matches(str(name).casefold(), by_folded, n=1):
        return InputError(f"There is no {kind} {name!r}. Did you mean {by_folded[matches[0]]!r}?")
    choices = ", ".join([*names[:_MAX_LISTED_NAME_COUNT], "..."][: len(names)])
    return InputError(f"There is no {kind} {name!r}. The choices are: {choices}.")


def require_count(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> None:
    """Refuse a `value` of option `name` that is not an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, but is {value!r}.")
    if int(value) > maximum:
        raise InputError(f"{name} may be at most {maximum:,}, but is {int(value):,}.")


def require_positive(name: str, value: object) -> None:
    """Refuse a `value` of option `name` that is not a finite number above 0."""
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a finite number above 0, but is {value!r}.")


def require_fraction(name: str, value: object) -> None:
    """Refuse a `value` of option `name` that is not a number from 0 to 1."""
    if not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(f"{name} must be a number from 0 to 1, but is {value!r}.")


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural: `1 row`, `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
