"""The option `--derive`: functions of a formula's constants, as text and as JSON."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from bharal.cli.terminal import format_table
from bharal.errors import InputError
from bharal.models.display import format_limits, format_with_error
from bharal.models.formula.model import Formula
from bharal.models.formula.quantities import Quantity

MAX_QUANTITY_COUNT = 1000

_DEFINITION = re.compile(r"([^=\[`]*)=(.*)", re.DOTALL)  # a level may contain an equals sign


class DerivedQuantities:
    """The quantities that `--derive` defines, each as `name=expression` or as an expression."""

    def __init__(self, definitions: Sequence[str] = ()) -> None:
        if len(definitions) > MAX_QUANTITY_COUNT:
            raise InputError(f"--derive may be given at most {MAX_QUANTITY_COUNT:,} times.")
        self._expressions: dict[str, str] = {}
        self._errors: dict[str, InputError | None] = {}  # None once any formula gave an estimate
        for definition in definitions:
            match = _DEFINITION.fullmatch(definition)
            name, text = map(str.strip, match.groups() if match else [definition] * 2)
            if not (name and text):
                raise InputError(f"Write --derive as in half_life=log(2)/k. It has {definition!r}.")
            if self._expressions.setdefault(name, text) != text:
                raise InputError(f"--derive defines {name!r} twice. Give each its own name.")

    def summarize(self, formula: Formula) -> dict[str, Any]:
        """Return the `--json` field for those of the quantities whose constants `formula` has."""
        entries = {}
        for name, text in self._expressions.items():
            try:
                entries[name] = {"expression": text} | vars(formula.estimate_quantity(text))
                self._errors[name] = None
            except InputError as error:
                self._errors.setdefault(name, error)
        return {"derived": entries}

    def require_estimated(self) -> None:
        """Raise the error of a quantity that no formula gave. Call it after printing the search."""
        for name, error in self._errors.items():
            if error:
                raise InputError(f"--derive could not estimate {name[:100]!r}. {error}")


def format_quantities(summary: dict[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Yield the definition, estimate and limits of each quantity in a formula's `summary`."""
    for name, entry in summary["derived"].items():
        text, *fields = entry.values()
        quantity = Quantity(*fields)
        definition = name if name == text else f"{name} = {text}"
        if not math.isfinite(quantity.value):
            yield definition, "undefined", ""
        elif math.isnan(quantity.error):
            yield definition, f"{quantity.value:.6g} (its error is not determined)", ""
        else:
            estimate = format_with_error(quantity.value, quantity.error)
            yield definition, estimate, format_limits(quantity)


def describe_quantities(summary: dict[str, Any]) -> list[str]:
    """Return a table of the quantities in a formula's `summary`, or nothing if it has none."""
    if not (rows := [*format_quantities(summary)]):
        return []
    return [*format_table([("Derived quantity", "value", "95% limits"), *rows])]
