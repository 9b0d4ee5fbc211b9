"""Parsing the options of `bharal formula` into `FormulaSettings`."""

from dataclasses import fields, replace
from typing import Any

from bharal.cli.formula.options import (
    ClassicalOptions,
    ConstraintOptions,
    SeedFormulaOptions,
    StructureOptions,
)
from bharal.cli.options import (
    Repeated,
    parse_constant_options,
    parse_interval,
    parse_mapping,
    split_at_commas,
    try_parse_float,
)
from bharal.cli.terminal import notify
from bharal.data.table import find_name, match_name
from bharal.errors import InputError, make_unknown_name_error
from bharal.formula.api import apply_warm_start
from bharal.formula.options import FormulaSettings
from bharal.formula.units import parse_unit
from bharal.gep.classical.algorithm import Rates
from bharal.gep.classical.regression import Classical
from bharal.models.formula.groups import FormulaSet
from bharal.models.formula.model import Formula
from bharal.models.loading import load
from bharal.validation.dataset import Dataset


def parse_model_options(structure: StructureOptions, seeds: SeedFormulaOptions) -> dict[str, Any]:
    """Return the settings that all targets share. The search validates names and numbers."""
    costs = parse_mapping("--cost", split_at_commas(structure.cost), "sin=5")
    nesting = parse_mapping("--nesting", structure.nesting, "sin=sin,cos")
    starts, limits = parse_constant_options(seeds.start, seeds.limit)
    if (starts or limits) and not (seeds.template or seeds.guess):
        raise InputError("--start and --limit are for the constants of a --template. Give one.")
    return _drop_unset(
        functions=structure.functions,
        max_size=structure.max_size,
        is_size_fixed=structure.max_size is not None,
        max_parameters=structure.max_parameters,
        nesting=nesting or None,
        costs={name: try_parse_float(cost) for name, cost in costs.items()} or None,
        dimensionless_constants=structure.dimensionless_constants,
        snap=structure.snap,
        guesses=seeds.guess or None,
        template=seeds.template,
        starts=starts or None,
        limits=limits or None,
    )


def list_constrained_names(options: ConstraintOptions) -> list[str]:
    """Return every substring of `options` that may be a column name, without validating any."""
    values = (
        options.require,
        options.increasing,
        options.decreasing,
        options.ranges,
        options.through,
    )
    texts = [text for value in values for text in value or ()]
    return [item.partition("=")[0] for text in texts for item in (text, *text.split(","))]


def parse_constraint_options(options: ConstraintOptions, dataset: Dataset) -> dict[str, Any]:
    """Return the settings for the shape constraints, with columns spelled as in `dataset`."""

    def find_feature(text: str) -> str:
        if (name := find_name(text.strip(), dataset.columns)) not in dataset.features:
            raise InputError(f"A requirement names {name!r}, which is not an input.")
        return name

    def find_features(texts: Repeated) -> list[str]:
        lists = ([text] if text in dataset.columns else text.split(",") for text in texts or ())
        return [find_feature(name) for names in lists for name in names]

    def parse_point(text: str) -> tuple[dict[str, float], float]:
        coordinates, _, value = text.rpartition(":")
        try:
            x_texts = parse_mapping("", coordinates.split(","), "")
            point, y = {name: float(x) for name, x in x_texts.items()}, float(value)
        except ValueError:
            raise InputError(
                "Write --through as in x=0:5, for 5 where x is 0, or as in x=0,t=1:5. "
                f"It has {text!r}."
            ) from None
        return {find_feature(name): x for name, x in point.items()}, y

    increasing, decreasing = find_features(options.increasing), find_features(options.decreasing)
    for name in filter(decreasing.__contains__, increasing):
        raise InputError(
            f"The requirements contradict each other: {name!r} is named in both --increasing and "
            "--decreasing."
        )
    ranges = parse_mapping("--range", options.ranges, "x=0:100")
    return _drop_unset(
        required_features=find_features(options.require) or None,
        monotonic=dict.fromkeys(increasing, 1) | dict.fromkeys(decreasing, -1) or None,
        bounds=None if options.bounds is None else parse_interval("--bounds", "", options.bounds),
        through=[*map(parse_point, options.through or ())] or None,
        ranges={name: tuple(text.split(":")) for name, text in ranges.items()} or None,
    )


def make_target_settings(
    settings: FormulaSettings, structure: StructureOptions, seeds: SeedFormulaOptions, data: Dataset
) -> list[FormulaSettings]:
    """Return a copy of `settings` per target, with that target's unit and warm-start formulas."""
    per_target = [settings] * len(data.targets)
    if structure.units:
        units = _parse_units(structure.units, data)
        input_units = {name: units[name] for name in data.features if name in units}
        settings = replace(settings, units=input_units)
        per_target = [replace(settings, target_unit=units[name]) for name in data.targets]
    if not (path := seeds.warm_start):
        return per_target
    if not isinstance(model := load(path), Formula | FormulaSet):
        raise InputError(f"--warm-start needs a formula for a number, and {path} is not.")
    formulas = [model] if isinstance(model, Formula) else model.formulas
    return apply_warm_start(per_target, data.targets, formulas)


def _parse_units(values: list[str], dataset: Dataset) -> dict[str, str]:
    units = parse_mapping("--units", split_at_commas(values), "t=s,speed=m/s")
    units = {find_name(name, dataset.columns): unit for name, unit in units.items()}
    for target in dataset.targets:
        if match_name(target, units) is None:
            raise InputError(f"--units must give the unit of the target {target!r} too.")
    for name, unit in units.items():
        notify(f"The unit of {name!r} is read as {parse_unit(unit, f'column {name!r}').meaning}.")
    return units


def _drop_unset(**settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


def parse_algorithm(options: ClassicalOptions) -> Classical | None:
    """Return the algorithm that `options` configure, or None without `--classical`."""
    settings = {name: value for name, value in vars(options).items() if value is not None}
    if not settings.pop("classical"):
        for name in settings:
            raise InputError(f"--{name} needs --classical.")
        return None
    if options.rates is not None:
        settings["rates"] = _parse_rates(options.rates)
    if (text := options.constants) == "none":
        settings["constants"] = None
    elif text is not None:
        try:
            low, high = map(float, text.split(":"))
        except ValueError:
            raise InputError(f"Write --constants as -1:1 or none. It has {text!r}.") from None
        settings["constants"] = low, high
    return Classical(**settings)


def _parse_rates(text: str) -> Rates:
    try:
        pairs = (item.split("=") for item in text.split(","))
        rates = {name.strip().replace("-", "_"): float(rate) for name, rate in pairs}
    except ValueError:
        message = f"Write --rates as mutation=0.05,one_point=0.2. It has {text!r}."
        raise InputError(message) from None
    valid_names = [field.name for field in fields(Rates)]
    for name in sorted(rates.keys() - valid_names):
        raise make_unknown_name_error("rate", name, valid_names)
    return Rates(**rates)
