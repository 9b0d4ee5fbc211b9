"""The options of the formula job: as the user gives them, and parsed against a table's schema."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np

from bharal.data.schema import Schema
from bharal.data.table import Column, Switch, Table, Text, find_name, match_name, require_finite
from bharal.errors import InputError, make_unknown_name_error, require_count
from bharal.expression import parser
from bharal.expression import tree as trees
from bharal.expression.parser import FunctionDefinition, Template
from bharal.expression.primitives import DEFAULT_FUNCTIONS, OPS_BY_NAME, Op, parse_functions
from bharal.expression.tree import Expression, Parameter, ParameterKind
from bharal.formula import constraints
from bharal.formula.constraints import ShapeConstraints
from bharal.formula.target import LIKELIHOOD_LOSSES, LOSSES
from bharal.formula.units import UnitDimensions, parse_units
from bharal.models.display import GREEK_LETTERS
from bharal.models.formula.model import Formula
from bharal.runtime.runner import SearchSettings

DEFAULT_MAX_SIZE = 60  # nodes
DEFAULT_ISLAND_COUNT, MAX_ISLAND_COUNT = 4, 256
MAX_GUESS_SIZE = 500  # nodes
MAX_GUESS_COUNT, MAX_POINT_COUNT = 1000, 100  # of the options `guesses` and `through`

_LOSS_NAMES = ("observed", "predicted")
_ZERO_START = 1e-6  # replaces a start of 0, since a coefficient's steps are proportional to it
# A Latin letter before x or a Greek letter, optionally with a number: `k`, `c2`, `tau`.
_CONSTANT_NAME = re.compile(rf"([a-w\u03b1-\u03c9]|{'|'.join(GREEK_LETTERS)})_?\d*", re.IGNORECASE)

FunctionDefinitions = tuple[FunctionDefinition, ...]


@dataclass(frozen=True)
class ModelOptions:
    """The options that describe the model, as documented in `SymbolicRegressor`."""

    functions: str | Collection[str] = DEFAULT_FUNCTIONS
    units: Mapping[str, str] | Sequence[str] | None = None
    target_unit: str | None = None
    dimensionless_constants: bool = False
    guesses: str | Sequence[str] | None = None
    template: str | None = None
    ranges: Mapping[str, tuple[float, float]] | None = None
    nesting: Mapping[str, str | Collection[str]] | None = None
    costs: Mapping[str, float] | None = None
    snap: bool = True
    _: KW_ONLY
    loss: str = "auto"
    starts: Mapping[str, float] | None = None
    limits: Mapping[str, tuple[float | None, float | None]] | None = None
    monotonic: Mapping[str, int] | None = None
    bounds: tuple[float | None, float | None] | None = None
    through: Sequence[tuple[Mapping[str, float], float]] | None = None
    shrinkage: bool = True
    max_parameters: int | None = None
    required_features: str | Sequence[str] | None = None


@dataclass(frozen=True)
class FormulaSettings(SearchSettings, ModelOptions):
    """All the options of a formula search."""

    max_size: int = DEFAULT_MAX_SIZE
    islands: int = DEFAULT_ISLAND_COUNT
    # Whether the user set `max_size`. The default limits only evolution, not the ordinary models.
    is_size_fixed: bool = field(default=False, kw_only=True)
    categorical: Sequence[str] | None = field(default=None, kw_only=True)
    # Formulas for a warm start. Unlike guesses, they are not reported as the user's.
    earlier: tuple[str, ...] = field(default=(), kw_only=True)
    on_improvement: Callable[[Formula], object] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_function_set(self.functions)
        require_count("max_size", self.max_size)
        require_count("islands", self.islands, minimum=2, maximum=MAX_ISLAND_COUNT)
        if self.max_parameters is not None:
            require_count("max_parameters", self.max_parameters, minimum=0)
        if not (self.on_improvement is None or callable(self.on_improvement)):
            raise InputError(f"on_improvement must be a function, but is {self.on_improvement!r}.")
        if self.loss not in LOSSES and not re.search(r"\bpredicted\b", str(self.loss)):
            error = make_unknown_name_error("loss", self.loss, LOSSES)
            raise InputError(
                f"{error} A loss of your own is an expression in observed and predicted."
            )

    def get_expressions(self) -> list[str]:
        """Return the text of the template, of each guess, and of the columns' part of a loss."""
        loss = None if self.loss in LOSSES else re.sub(r"\b(observed|predicted)\b", "1", self.loss)
        texts = self.template, *_as_sequence(self.guesses), loss
        return [str(text) for text in texts if text is not None]

    def get_constrained_names(self) -> list[str]:
        """Return the column names in the requirements and in `ranges`, as they were typed."""
        points = self.through if isinstance(self.through, Sequence) else ()
        required = dict.fromkeys(_as_sequence(self.required_features))
        options: list[object] = [self.monotonic, self.ranges, required]
        options += [point[0] for point in points if isinstance(point, Sequence) and point]
        return [str(name) for option in options if isinstance(option, Mapping) for name in option]

    def reject_advanced_options(self, algorithm: str, has_sigma: bool) -> None:
        """Raise `InputError`, naming `algorithm`, for an option that needs the default search."""
        basic = ModelOptions(self.functions, loss="squared" if self.loss == "squared" else "auto")
        names = [name for name, value in vars(basic).items() if getattr(self, name) != value]
        names += ["on_improvement"] * bool(self.on_improvement)
        for name in names + ["sigma"] * has_sigma + ["warm_start"] * bool(self.earlier):
            raise InputError(f"{algorithm} cannot be combined with {name}. Drop one or the other.")

    def with_warm_start(self, formula: Formula) -> FormulaSettings:
        """Return a copy that starts from `formula` and the rest of its Pareto front."""
        front = [formula, *formula.others]
        if not self.template:
            features = dict.fromkeys(lookup.feature for model in front for lookup in model.lookups)
            codes = [
                x.name for x in features if not x.is_binary and "".join(x.levels or ()).isdigit()
            ]
            categorical = [*dict.fromkeys([*_as_sequence(self.categorical), *codes])] or None
            earlier = tuple(
                model.text(typical=True) for model in front if model.size <= MAX_GUESS_SIZE / 2
            )
            return replace(self, earlier=earlier, categorical=categorical)
        parts = (model.estimates.part for model in front if model.estimates)
        return replace(self, earlier=tuple(filter(None, parts)))


@dataclass(frozen=True)
class ModelSpec:
    """`ModelOptions` after parsing, with inputs identified by their positions in the schema."""

    ops: tuple[Op, ...]
    user_functions: FunctionDefinitions
    units: UnitDimensions | None
    guesses: tuple[Expression, ...]
    template: Template | None
    ranges: Mapping[int, tuple[float, float]]
    forbidden_nesting: Mapping[Op, tuple[Op, ...]]  # at any depth inside the key
    costs: Mapping[str, float]
    snap: bool
    loss: str
    starts: Mapping[str, float]
    limits: Mapping[str, tuple[float, float]]
    constraints: ShapeConstraints
    shrinkage: bool
    loss_expression: Expression | None  # in the observed value, the inputs and the prediction
    max_parameter_count: float  # infinite if the user set no limit
    required_features: tuple[str, ...]  # as the schema spells them

    @property
    def is_likelihood(self) -> bool:
        """Whether the loss is a negative log-likelihood, so that evidence and intervals exist."""
        return self.loss in LIKELIHOOD_LOSSES

    def get_named_inputs(self) -> set[int]:
        """Return the positions of the inputs that occur in a guess, the template or the loss."""
        expressions = *self.guesses, self.template.expression if self.template else 0.0
        named = {position for tree in expressions for position in trees.list_variables(tree)}
        return named | {index - 1 for index in trees.list_variables(self.loss_expression or 0.0)}

    def iter_required_values(self) -> Iterator[tuple[int, float]]:
        """Yield the position and value of each input in `ranges` and `through`."""
        yield from ((position, x) for position, bounds in self.ranges.items() for x in bounds)
        for point in self.constraints.points:
            yield from point.inputs.items()

    def get_extra_cost(self, name: str) -> float:
        """Return the user's cost for the function `name`, in nodes, minus the default of 1."""
        return self.costs.get(name, 1.0) - 1.0

    def can_express_power(self, power: float) -> bool:
        """Return whether `ops` can express `x**power`, possibly as `exp(power*log(x))`."""
        ops = set(self.ops)
        if power == 1 or Op.POW in ops or {Op.EXP, Op.LOG, Op.MUL} <= ops:
            return True
        is_product = power % 1 == 0 or (power % 0.5 == 0 and Op.SQRT in ops)
        return is_product and Op.MUL in ops and (power > 0 or Op.DIV in ops)


def parse_model_spec(options: ModelOptions, schema: Schema) -> ModelSpec:
    """Parse and validate `options` against `schema`, so that errors precede the search."""
    ops, functions = parse_function_set(options.functions)
    texts, template = _as_sequence(options.guesses), None
    _require_max_length("guesses", texts, MAX_GUESS_COUNT)
    _require_max_length("points to pass through", options.through, MAX_POINT_COUNT)
    costs = dict(_parse_cost(*item, functions) for item in _get_items(options, "costs"))
    symbols = _list_symbols(schema)
    if options.template is not None:
        template = parser.parse_template(options.template, *symbols, functions)
    guesses = tuple(_parse_guess(str(text), *symbols, functions) for text in texts)
    expressions = *guesses, template.expression if template else 0.0
    constants = [constant.name for tree in expressions for constant in trees.list_parameters(tree)]
    limits = {
        _find_constant(name, constants): constraints.parse_bounds(f"The limits of {name!r}", bounds)
        for name, bounds in _get_items(options, "limits")
    }
    on_constants = not options.dimensionless_constants
    units = parse_units(options.units, options.target_unit, on_constants, schema)
    ranges = dict(_parse_range(*item, schema) for item in _get_items(options, "ranges"))
    nesting = {
        OPS_BY_NAME[_find_function(outer, ())]: tuple(parse_functions(inner))
        for outer, inner in _get_items(options, "nesting")
    }
    starts = {
        _find_constant(name, constants): _parse_start(name, value, limits)
        for name, value in _get_items(options, "starts")
    }
    shape = constraints.parse_constraints(
        options.monotonic, options.bounds, options.through, schema
    )
    structure = ops, functions, units, guesses, template, ranges, nesting, costs
    estimation = bool(options.shrinkage), _parse_loss(options.loss, symbols[0], functions)
    names = [feature.name for feature in schema.features]
    required = (find_name(str(name), names) for name in _as_sequence(options.required_features))
    max_count = math.inf if options.max_parameters is None else options.max_parameters
    requirements = max_count, (*dict.fromkeys(required),)
    return ModelSpec(
        *structure, options.snap, options.loss, starts, limits, shape, *estimation, *requirements
    )


def _parse_loss(loss: str, names: list[str], definitions: FunctionDefinitions) -> Expression | None:
    """Return a loss that is a mean over rows and no likelihood, or else None."""
    if loss in (*LIKELIHOOD_LOSSES, "minimax"):
        return None
    text = "abs(observed - predicted)" if loss == "absolute" else loss
    shadowed = [f"{name} (the column)" if name in _LOSS_NAMES else name for name in names]
    try:
        variables = [_LOSS_NAMES[0], *shadowed, _LOSS_NAMES[1]]
        expression = parser.parse_expression(text, variables, definitions)
        if len(variables) - 1 not in trees.list_variables(expression):
            raise InputError("It must depend on predicted.")
        return parser.require_size_limit(expression, MAX_GUESS_SIZE, "It")
    except InputError as error:
        raise InputError(f"In the loss {text[:200]!r}: {error}") from error


def parse_warm_start(texts: Sequence[str], schema: Schema) -> list[Expression]:
    """Parse the printed formulas `texts` of an earlier fit. Each parameter starts from 1."""

    def reset_parameter(parameter: Parameter) -> Parameter:
        return Parameter("", 1.0, parameter.by, kind=ParameterKind.AUXILIARY)

    symbols = _list_symbols(schema)
    return [trees.replace_parameters(_parse_guess(x, *symbols, ()), reset_parameter) for x in texts]


def parse_function_set(
    functions: str | Collection[str],
) -> tuple[tuple[Op, ...], FunctionDefinitions]:
    """Return the primitives that `functions` names, and the functions that it defines."""
    items = _split_items(functions) if isinstance(functions, str) else [*map(str, functions)]
    definitions: list[FunctionDefinition] = []
    for item in items:
        if "=" in item:
            definitions.append(parser.parse_definition(item, definitions))
    names = [item for item in items if "=" not in item]
    return tuple(parse_functions(names or ["add"] * len(definitions))), tuple(definitions)


def assign_column_types(table: Table, settings: FormulaSettings, binary: bool = True) -> Table:
    """Convert the `categorical` columns, and if `binary` the 0/1 columns not used as numbers."""
    if not table.rows:
        raise InputError("The table has no rows.")
    for name, column in table.columns.items():
        require_finite(f"Column {name!r}", column)
    table = table.with_categories(map(str, _as_sequence(settings.categorical)))
    binary_columns = {
        name: Switch(np.asarray(column, np.int32), ("0", "1"))
        for name, column in table.columns.items()
        if binary and is_binary_column(column) and not is_used_as_number(name, settings)
    }
    return replace(table, columns=table.columns | binary_columns)


def is_binary_column(column: Column) -> bool:
    """Return whether the set of values in `column` is exactly {0, 1}."""
    if isinstance(column, Text) or not np.isin(column[:100], (0, 1)).all():
        return False
    return bool(np.isin(column, (0, 1)).all() and column.min() < column.max())


def is_used_as_number(name: str, settings: FormulaSettings) -> bool:
    """Return whether `name` is in a constraint, a range, or a formula outside square brackets."""
    options = filter(None, (settings.monotonic, settings.ranges, settings.through))
    formulas = *settings.get_expressions(), *settings.earlier
    text = " ".join(map(str, (*formulas, *options)))
    return bool(re.search(rf"(?<![\w\[])(?<!\[`){re.escape(name)}(?![\w=])", text))


def _as_sequence(option: str | Sequence[str] | None) -> Sequence[str]:
    return [option] if isinstance(option, str) else [*(() if option is None else option)]


def _list_symbols(schema: Schema) -> tuple[list[str], dict[str, int]]:
    """Return the input names, and the index of each categorical feature by name."""
    factors = {x.name: index for index, x in enumerate(schema.features) if x.levels is not None}
    return [column.name for column in schema.inputs], factors


def _split_items(text: str) -> list[str]:
    """Split `text` at the commas that are outside parentheses."""
    items, depth = [""], 0
    for character in text:
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            items.append("")
        else:
            items[-1] += character
    return items


def _require_max_length(description: str, option: object, limit: int) -> None:
    if isinstance(option, Sized) and len(option) > limit:
        raise InputError(f"There are {len(option):,} {description}, and the limit is {limit:,}.")


def _get_items(options: ModelOptions, option: str) -> list[tuple[str, Any]]:
    mapping = getattr(options, option) or {}
    if not isinstance(mapping, Mapping):
        raise InputError(f"{option} must be a dict by name, but is {mapping!r}.")
    return [(str(name), value) for name, value in mapping.items()]


def _find_function(name: str, definitions: FunctionDefinitions) -> str:
    known_names = [*OPS_BY_NAME, *(definition.name for definition in definitions)]
    for spelling in (name, name.strip().lower()):
        if spelling in known_names:
            return spelling
    raise make_unknown_name_error("function", name, known_names)


def _find_constant(name: str, constants: list[str]) -> str:
    if name not in constants:
        raise make_unknown_name_error("constant in the template named", name, constants)
    return name


def _parse_cost(name: str, cost: object, definitions: FunctionDefinitions) -> tuple[str, float]:
    function = _find_function(name, definitions)
    if not isinstance(cost, Real) or not 0 <= float(cost) < math.inf:
        raise InputError(f"The cost of {name!r} must be a number of 0 or more, but is {cost!r}.")
    return function, float(cost)


def _parse_guess(
    text: str, names: list[str], factors: dict[str, int], definitions: FunctionDefinitions
) -> Expression:
    try:
        guess = parser.parse_parametric(text, names, factors, definitions)
        guess = parser.require_size_limit(guess, MAX_GUESS_SIZE, "It")
        match trees.list_parameters(guess):
            case [Parameter(name, _, None)]:  # a single new name may be a misspelled column
                is_conventional = _CONSTANT_NAME.fullmatch(name) and not match_name(name, names)
                if not (is_conventional and trees.list_variables(guess)):
                    advice = "For a constant, write a number, or a letter such as k."
                    raise InputError(f"{make_unknown_name_error('variable', name, names)} {advice}")
        return guess
    except InputError as error:
        raise InputError(f"In the guess {text[:200]!r}: {error}") from error


def _parse_range(name: str, bounds: Any, schema: Schema) -> tuple[int, tuple[float, float]]:
    position = constraints.find_numeric_input(name, schema)
    try:
        low, high = map(float, bounds)
    except TypeError, ValueError:
        low = high = math.nan
    if not -math.inf < low <= high < math.inf:
        rule = "must be two finite numbers, low then high"
        raise InputError(f"The range of {name!r} {rule}, but is {bounds!r}.")
    return position, (low, high)


def _parse_start(name: str, value: object, limits: Mapping[str, tuple[float, float]]) -> float:
    low, high = limits.get(name, (-math.inf, math.inf))
    if not isinstance(value, Real) or not math.isfinite(value) or not low <= float(value) <= high:
        rule = f"must be a number within its limits, {low:g} to {high:g}"
        raise InputError(f"The start of {name!r} {rule}, but is {value!r}.")
    return float(value) or math.copysign(_ZERO_START, high - _ZERO_START)
