"""The options and option groups that several commands share, and parsers of their values."""

import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from bharal.cli.terminal import notify
from bharal.errors import InputError
lazy from bharal.io.source import ReadOptions
lazy from bharal.report.page import write_page
lazy from bharal.runtime.atomic_write import require_outputs


def make_option(metavar: str, help_text: str, *names: str, **settings: Any) -> Any:
    """Return a Typer option. `names` replace the name that Typer derives from the parameter."""
    return Option(*names, metavar=metavar, help=help_text, **settings)


Repeated = list[str] | None  # the values of an option that may be repeated

_TABLE_HELP = "CSV or other text, Excel, Parquet or ARFF; - is standard input."
TablePath = Annotated[Path, Argument(metavar="TABLE", help=_TABLE_HELP)]
ModelPath = Annotated[Path, Argument(metavar="MODEL", help="A file written by --save.")]

Ignore = Annotated[str, make_option("A,B", "Columns to leave out.", show_default=False)]
Features = Annotated[str, make_option("A,B", "Use these columns only.", show_default=False)]
Categorical = Annotated[
    str, make_option("A,B", "Columns of numbers that are only names.", show_default=False)
]
SheetName = Annotated[
    str | None, make_option("NAME", "Of a workbook. [default: the first visible]")
]
Encoding = Annotated[str | None, make_option("NAME", "Such as cp1252, if the guess is wrong.")]
Separator = Annotated[
    str | None, make_option("MARK", "Such as ; or tab or blank, if a file leaves doubt.")
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether the first row is names.", show_default=False),
]
TestPath = Annotated[Path | None, make_option("TABLE", "Score on this table instead.")]
Holdout = Annotated[
    float | None,
    make_option("FRACTION", "The fraction to hold out for scoring; may be 0.", min=0, max=0.9),
]
Time = Annotated[
    float | None, make_option("SECONDS", "Search for this long, unless solved sooner.")
]
Seed = Annotated[int, make_option("N", "The same seed gives the same result.", min=0)]
Cluster = Annotated[
    str | None, make_option("ADDRESS", "Run on the Dask scheduler at this address.")
]
CheckpointPath = Annotated[
    Path | None, make_option("PATH", "Keep the search here; the same command resumes it.")
]
ReportPath = Annotated[Path | None, make_option("PAGE.html", "Write a page with plots here.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Size = Annotated[
    int | None, make_option("N", "Use the best saved formula no larger than this.", min=1)
]
Dimensionless = Annotated[
    bool, Option("--dimensionless-constants", help="Forbid constants to carry units.")
]
Snap = Annotated[bool, Option(help="Set constants to simple values where they fit.")]


@dataclass(frozen=True)
class FileFormatOptions:
    """Overrides for the detected format of a table file."""

    sheet: SheetName = None
    encoding: Encoding = None
    separator: Separator = None
    header: Header = None
    decimal: Annotated[
        str | None, make_option("MARK", "The decimal mark, where a file leaves it in doubt.")
    ] = None
    dates: Annotated[
        str | None, make_option("ORDER", "dmy or mdy; dmy,1930 gives the earliest two-digit year.")
    ] = None

    def as_read_options(self) -> ReadOptions:
        """Return these options in the type that `io` takes."""
        return ReadOptions(**vars(self))


@dataclass(frozen=True)
class ValidationOptions:
    """The options that select the rows on which a model is scored."""

    test: TestPath = None
    group: Annotated[
        str | None, make_option("COLUMN", "Rows of one group are related, and held out together.")
    ] = None
    order: Annotated[
        str | None, make_option("COLUMN", "Each row's time. The latest rows are held out.")
    ] = None
    holdout: Holdout = None


@dataclass(frozen=True)
class RunOptions:
    """The budget, seed, workers and checkpoint of a search."""

    time: Time = None
    evaluations: Annotated[int | None, make_option("N", "Try this many candidates.", min=1)] = None
    seed: Seed = 0
    jobs: Annotated[int, make_option("N", "Cores to use; -1 is all of them.")] = -1
    cluster: Cluster = None
    checkpoint: CheckpointPath = None

    def as_settings(self) -> dict[str, Any]:
        """Return keyword arguments for `SearchSettings`. The caller connects to `cluster`."""
        budget = {"max_evaluations": self.evaluations, "max_time": self.time}
        return budget | {"n_jobs": self.jobs, "seed": self.seed, "checkpoint": self.checkpoint}


@dataclass(frozen=True)
class OutputOptions:
    """The options `--save`, `--report` and `--json`."""

    save: Annotated[Path | None, make_option("MODEL.json", "Save the model here.")] = None
    report: ReportPath = None
    as_json: Json = False

    def check_paths(self, input_paths: list[Path | None], *other_outputs: Path | None) -> None:
        """Raise `InputError` if an output path is not writable or is one of `input_paths`."""
        require_outputs([self.save, self.report, *other_outputs], input_paths)

    def save_model(self, model: Any) -> None:
        """Save `model` if requested. Call this before printing, which a closed pipe can abort."""
        if self.save:
            model.save(self.save)
            notify(f"Saved the model to {self.save}.")

    def write_report(self, title: str, render: Callable[[], Iterable[str]]) -> None:
        """Write the HTML report if requested. Only then is `render` called to load Matplotlib."""
        if self.report:
            write_page(self.report, title, render())
            notify(f"Wrote the report to {self.report}.")


def flatten_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` so that Typer sees each field of a dataclass parameter as one option."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]

    @functools.wraps(command)
    def call_with_groups(**values: Any) -> None:
        instances = {
            name: group(**{field.name: values.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**instances, **values)

    call_with_groups.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call_with_groups.__annotations__ = {item.name: item.annotation for item in parameters}
    return call_with_groups


def split_at_commas(values: Iterable[str] | None) -> list[str]:
    """Return the comma-separated items of all `values` of a repeated option."""
    return [item for value in values or () for item in value.split(",")]


def parse_pairs(option: str, items: Iterable[str] | None, example: str) -> list[tuple[str, str]]:
    """Split each `name=value` in `items` at its last `=`. Errors quote `option` and `example`."""
    pairs = []
    for item in items or ():
        name, separator, value = item.rpartition("=")
        if not separator:
            raise InputError(f"Write {option} as in {example}. It has {item!r}.")
        pairs.append((name.strip(), value.strip()))
    return pairs


def parse_mapping(option: str, items: Iterable[str] | None, example: str) -> dict[str, str]:
    """Parse `name=value` `items` into a dictionary, and reject a name with two values."""
    mapping: dict[str, str] = {}
    for name, value in parse_pairs(option, items, example):
        if (first := mapping.setdefault(name, value)) != value:
            raise InputError(f"{option} gives {name!r} two values: {first} and {value}. Keep one.")
    return mapping


def try_parse_float(text: Any) -> Any:
    """Return `text` as a float, or unchanged if it is not a number."""
    try:
        return float(text)
    except ValueError:
        return text


def parse_interval(option: str, prefix: str, text: str) -> tuple[float | None, float | None]:
    """Parse `low:high`, in which an empty end is None. Errors show `prefix` before the `text`."""
    with suppress(ValueError):
        low, high = (float(bound) if bound.strip() else None for bound in text.split(":"))
        if low is None or high is None or low < high:
            return low, high
    raise InputError(
        f"Write {option} as a low and a higher end, such as {prefix}0:1, or {prefix}0: for no high "
        f"end. It has {prefix + text!r}."
    )


def parse_constant_options(
    start: Repeated, limit: Repeated
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the values of `--start` and of `--limit`, by the name of a template's constant."""
    starts = parse_mapping("--start", split_at_commas(start), "a=1,tau=300")
    limits = parse_mapping("--limit", split_at_commas(limit), "a=0:,tau=1:999")
    return (
        {name: try_parse_float(text) for name, text in starts.items()},
        {name: parse_interval("--limit", f"{name}=", text) for name, text in limits.items()},
    )
