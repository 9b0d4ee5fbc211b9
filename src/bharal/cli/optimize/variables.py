"""The decision variables of an optimization: `--var`, `--mixture` and `--start`."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bharal.cli.options import try_parse_float
from bharal.cli.terminal import notify
from bharal.errors import InputError, make_unknown_name_error
from bharal.optimize.genome import Genome
from bharal.optimize.spaces import Choice, Integer, Mixture, Real, Space, Subset, When
lazy from bharal.io.reader import read_sheet
lazy from bharal.io.source import ReadOptions

_EXAMPLES = "x=0:9, t=0:9:0.5, rate=1e-4:1:log, n=1:10:int, sites=subset:20:3 or kind=a,b,c"
_CONDITION = re.compile(r"(.*\S)\s+if\s+(\w+)\s*==?\s*(.+)", re.DOTALL)
_INTEGER = re.compile(r"[-+]?\d+")
_MIXTURE_SUM_TOLERANCE = 0.011  # accepts rounded proportions such as 0.33, 0.33 and 0.33


class DecisionVariables:
    """The search `space`, in which a mixture is one array, and the `names` that the user sees."""

    def __init__(self, definitions: list[str], mixtures: list[str]) -> None:
        if not definitions and not mixtures:
            raise InputError(f"Name at least one variable with --var, as in {_EXAMPLES}.")
        self.space: dict[str, Space | When] = {}
        self.mixtures: dict[str, list[str]] = {}  # component names, by key in `space`
        self.mixture_constraints: list[str] = []  # from the `--var` ranges of components
        for text in definitions:
            self._add_variable(text)
        for text in mixtures:
            self._add_mixture(text)
        self.names = [name for key in self.space for name in self.mixtures.get(key, [key])]
        for name in (name for name, count in Counter(self.names).items() if count > 1):
            raise InputError(f"The variable {name!r} is given twice.")
        # For each conditional variable, the choice variable that it depends on.
        self.parents = {
            name: space.choice for name, space in self.space.items() if isinstance(space, When)
        }
        Genome(self.space)  # validates the conditions

    def expand_mixtures(self, candidates: Mapping[str, Any]) -> dict[str, Any]:
        """Return a candidate, or columns of `candidates`, with an entry per mixture component.

        A subset, which only a program can use, becomes text such as `1,4,7`.
        """
        expanded: dict[str, Any] = {}
        for key, value in candidates.items():
            if key in self.mixtures:
                components = np.transpose(value)
                values = components.tolist() if components.ndim == 1 else components
                expanded.update(zip(self.mixtures[key], values, strict=True))
            elif isinstance(self.get_space(key), Subset) and np.ndim(value) == 1:
                expanded[key] = ",".join(map(str, value))
            else:
                expanded[key] = value
        return expanded

    def is_active(self, name: str, candidates: Mapping[str, Any]) -> Any:
        """Return whether variable `name` applies to a candidate, or a mask for `candidates`."""
        condition = self.space.get(name)
        if not isinstance(condition, When) or name not in candidates:
            return name in candidates
        choices = np.asarray(candidates[condition.choice], str)
        is_chosen = np.isin(choices, [*map(str, condition.option)])
        return is_chosen & self.is_active(condition.choice, candidates)

    def get_space(self, name: str) -> Space | None:
        """Return the space of `name` without its condition, or None for a mixture component."""
        space = self.space.get(name)
        return space.space if isinstance(space, When) else space

    def parse_start_points(self, starts: list[str]) -> list[dict[str, Any]] | None:
        """Return the candidates of `starts`, which are table paths or texts like `x=1,kind=a`."""
        rows = [row for start in starts for row in self._read_start_rows(start)]
        return [*map(self._parse_start_row, rows)] or None

    def _add_variable(self, definition: str) -> None:
        name, _, text = map(str.strip, definition.partition("="))
        if name in self.space:
            raise InputError(f"The variable {name!r} is given twice.")
        try:
            if not name.isidentifier():
                raise ValueError("it needs a name of one word")
            if match := _CONDITION.fullmatch(text):
                options = [_parse_option(option.strip()) for option in match[3].split(",")]
                self.space[name] = When(match[2], options, _parse_space(match[1]))
            else:
                self.space[name] = _parse_space(text)
        except ValueError as error:
            message = f"Cannot read --var {definition!r}: {str(error).rstrip('.')}."
            raise InputError(f"{message} Write {_EXAMPLES}.") from error

    def _add_mixture(self, text: str) -> None:
        names = [name.strip() for name in text.split(",")]
        if len(names) < 2 or not all(map(str.isidentifier, names)):
            raise InputError(f"--mixture needs two or more names, as in a,b,c, but is {text!r}.")
        for name in filter(self.space.__contains__, names):
            real = self.space.pop(name)
            if not (isinstance(real, Real) and real.continuous and 0 <= real.low <= real.high <= 1):
                raise InputError(
                    f"{name} is in --mixture, so its --var must be a range within 0:1."
                )
            self.mixture_constraints += [f"{name} >= {real.low}"] * (real.low > 0)
            self.mixture_constraints += [f"{name} <= {real.high}"] * (real.high < 1)
        if (key := ",".join(names)) in self.mixtures:
            raise InputError(f"The variable {names[0]!r} is given twice.")
        self.mixtures[key], self.space[key] = names, Mixture(len(names))

    def _read_start_rows(self, start: str) -> list[dict[str, Any]]:
        if "=" in start and not os.path.isfile(start):  # noqa: PTH113 (never raises)
            pairs = (item.partition("=") for item in re.split(r"[,;\s]+(?=\w+\s*=)", start.strip()))
            return [{name.strip(): value.strip() for name, _, value in pairs}]
        sheet, columns = read_sheet(Path(start), notify, ReadOptions(header=True)), {}
        for name in self.names:
            if isinstance(space := self.get_space(name), Choice | Subset):
                options = getattr(space, "options", ())
                text = sheet.read_text(sheet.find_column(name), tuple(map(str, options)))
                columns[name] = [[*text.levels, None][code] for code in text.codes]
            else:
                numbers = sheet.read_numbers(sheet.find_column(name)).tolist()
                columns[name] = [None if np.isnan(number) else number for number in numbers]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _parse_start_row(self, row: dict[str, Any]) -> dict[str, Any]:
        for name in sorted(row.keys() - {*self.names}):
            raise make_unknown_name_error("variable", name, self.names)
        values = {name: self._parse_value(name, row[name]) for name in row if row[name] is not None}
        for name in self.names:
            if name not in values and self.is_active(name, values | {name: 0}):
                raise InputError(f"--start needs a value for each variable, but lacks {name}.")
        for key, names in self.mixtures.items():
            proportions = np.array([values.pop(name) for name in names])
            if not abs((total := proportions.sum()) - 1) <= _MIXTURE_SUM_TOLERANCE:
                raise InputError(f"In --start, {key} must sum to 1, but sum to {total:g}.")
            values[key] = proportions / total
        return values

    def _parse_value(self, name: str, cell: Any) -> Any:
        if isinstance(choice := self.get_space(name), Choice):
            options = {str(option): option for option in choice.options}
            for normalize in (str, str.casefold, try_parse_float):
                for text, option in options.items():
                    if normalize(text) == normalize(cell):
                        return option
            raise make_unknown_name_error(f"option of {name}", cell, options)
        if isinstance(choice, Subset):
            if not re.fullmatch(r"\d{1,10}([,;\s]+\d{1,10})*", str(cell).strip()):
                raise InputError(
                    f"In --start, {name} must be indices, as in 1,4,7, but is {cell!r}."
                )
            return [*map(int, re.findall(r"\d+", str(cell)))]
        if isinstance(number := try_parse_float(cell), str) or np.isinf(number):
            raise InputError(f"In --start, {name} must be a number, but is {cell!r}.")
        return number


def _parse_space(text: str) -> Space:
    match [field.strip() for field in text.lower().split(":")]:
        case ["subset", n, k]:
            return Subset(int(n), int(k))
        case [low, high]:
            return Real(*_parse_bounds(low, high, float))
        case [low, high, "log"]:
            return Real(*_parse_bounds(low, high, float), log=True)
        case [low, high, "int" | "integer"]:
            return Integer(*_parse_bounds(low, high, int))
        case [low, high, "int" | "integer", "log"] | [low, high, "log", "int" | "integer"]:
            return Integer(*_parse_bounds(low, high, int), log=True)
        case [low, high, step] if all(map(_INTEGER.fullmatch, (low, high or "0", step))):
            return Integer(*_parse_bounds(low, high, int), step=int(step))
        case [low, high, step] if isinstance(try_parse_float(step), float):
            return Real(*_parse_bounds(low, high, float), step=float(step))
        case [_] if "," in text and all(options := [item.strip() for item in text.split(",")]):
            return Choice([*map(_parse_option, options)])
    raise ValueError("it is neither a range nor a list")


def _parse_bounds(low: str, high: str, number_type: type) -> tuple[Any, Any]:
    """Return both bounds as `number_type`, with None for one that is empty or infinite."""
    return (
        None if low in ("", "-inf", "-infinity") else number_type(low),
        None if high.removeprefix("+") in ("", "inf", "infinity") else number_type(high),
    )


def _parse_option(text: str) -> Any:
    """Return `text` as a number if that converts back to the same text, and else unchanged."""
    if not re.fullmatch(r"-?\d+(\.\d+)?", text):
        return text
    number = float(text) if "." in text else int(text)
    return number if str(number) == text else text
