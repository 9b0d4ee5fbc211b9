"""The search's input columns, raw and derived, and the synthetic points that probe a formula."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.schema import Schema, encode_inputs
from bharal.data.table import Floats, Table, Text
from bharal.errors import InputError
from bharal.expression import tree as trees
from bharal.expression.primitives import Op
from bharal.expression.tree import Expression, Parameter, ParameterKind, Variable, call
from bharal.formula.config import ScoringConfig
from bharal.formula.constraints import ShapeConstraints
from bharal.formula.options import ModelSpec
from bharal.formula.units import build_monomial, find_buckingham_groups, find_monomials
from bharal.inference.fit_data import INPUT_STATISTICS

_LINE_LENGTH = 16  # points on one monotonicity probe line; it must divide the block size

Indices = NDArray[np.intp]


class FeatureSet:
    """The numeric columns and grouping factors, in the numbering of the search's expressions.

    The table's raw columns come first. Derived columns follow: a column far from zero minus a round
    number, or the dimensionless groups if no constant may have a unit.
    """

    def __init__(
        self, table: Table, schema: Schema, spec: ModelSpec, config: ScoringConfig
    ) -> None:
        self.schema, self.config, named = schema, config, spec.get_named_inputs()
        self.positions = [i for i, x in enumerate(schema.inputs) if x.level is None or i in named]
        self.raw_columns = encode_inputs(table, (schema.inputs[i] for i in self.positions))
        self.raw_count = len(self.positions)
        levels = {i: x.levels for i, x in enumerate(schema.features) if x.levels is not None}
        self.categories = [*levels]  # the schema position of each grouping factor
        self.level_counts = np.array([*map(len, levels.values())], np.int64)
        columns = ((table[schema.features[i].name], levels[i]) for i in levels)
        self.codes = [x.map_to_levels(names) for x, names in columns if isinstance(x, Text)]
        self.derived: list[Expression] = []
        self.groups = np.zeros((0, 0))  # exponents of dimensionless monomials in the raw columns
        self.base: Expression | None = None  # has the target's unit, if the groups are derived

    def analyze_columns(self, rows: Indices, sample: Indices, spec: ModelSpec) -> None:
        """Derive columns, with ranges from the table's `rows` and statistics from its `sample`."""
        ranges = [[column[rows].min(), column[rows].max()] for column in self.raw_columns]
        for position, value in spec.iter_required_values():
            bounds = ranges[self.positions.index(position)]
            bounds[:] = min(bounds[0], value), max(bounds[1], value)
        first_indices: dict[bytes, int] = {}
        for index, position in enumerate(self.positions):
            values = self.raw_columns[index][sample]
            if self.schema.inputs[position].level is None and np.ptp(values):
                first_indices.setdefault(values.tobytes(), index)
        self.usable_columns = [*first_indices.values()]  # neither constant nor a duplicate
        self._derive_columns(ranges, spec)

        columns, raw_ranges = self.take_rows(sample), np.array(ranges)
        for definition, column in zip(self.derived, columns[self.raw_count :], strict=True):
            values = trees.evaluate(definition, raw_ranges) if self.base is None else column
            ranges.append([values.min(), values.max()])
        pairs = zip(columns, ranges, strict=True)
        boxes = [_widen_range(column, low, high, self.config) for column, (low, high) in pairs]
        self.boxes = np.reshape(boxes, (-1, 2, 2)).transpose(1, 0, 2)  # see `_widen_range`
        self.statistics = np.zeros(len(columns), INPUT_STATISTICS)
        self.statistics["low"], self.statistics["high"] = self.boxes[0].T
        self.statistics["size"] = [1] * self.raw_count + [3] * len(self.derived)
        self.statistics["is_shifted"][self.raw_count :] = self.base is None
        for record, column in zip(self.statistics, columns, strict=True):
            record["mean_log"] = np.log(np.abs(column[column != 0])).mean() if column.any() else 0.0
            record["unique_count"] = len(np.unique(column))
            record["has_zero"] = 0 in (record["low"], record["high"]) or not column.all()

    def _derive_columns(self, ranges: list[list[float]], spec: ModelSpec) -> None:
        if spec.units and not spec.template:
            dimensions, target = spec.units.inputs[self.positions], spec.units.target
            if not spec.units.on_constants:
                self._derive_groups(dimensions[self.usable_columns], target)
                return
            groups = find_monomials(dimensions[self.usable_columns], 0 * target)
            self.groups = self._pad_exponents(groups)
        for column in list(self.usable_columns):
            low, high = ranges[column]
            if origin := _find_round_origin(low, high, self.config):
                self.usable_columns.append(self.raw_count + len(self.derived))
                op = Op.SUB if origin > 0 else Op.ADD
                self.derived.append(call(op, Variable(column), abs(origin)))

    def _derive_groups(self, dimensions: Floats, target: Floats) -> None:
        if (solution := find_buckingham_groups(dimensions, target)) is None:
            raise InputError(
                "No dimensionally consistent formula exists: no product of the columns has the "
                "target's unit. Check the units, or let constants carry them."
            )
        base, groups = map(self._pad_exponents, solution)
        self.base, self.derived = build_monomial(base), [*map(build_monomial, groups)]
        self.usable_columns = [*range(self.raw_count, self.raw_count + len(self.derived))]

    def _pad_exponents(self, exponents: Floats) -> Floats:
        """Extend `exponents` of the usable columns to all raw columns, with zeros."""
        padded = np.zeros((*exponents.shape[:-1], self.raw_count))
        padded[..., self.usable_columns] = exponents
        return padded

    def take_rows(self, rows: Indices, used: Iterable[int] | None = None) -> Floats:
        """Return all columns at the table's `rows`. Columns that are not `used` may be left 0."""
        columns = np.zeros((self.raw_count + len(self.derived), len(rows)))
        for index in range(self.raw_count) if used is None else self.find_raw_columns(used):
            columns[index] = self.raw_columns[index][rows]
        return self.fill_derived_columns(columns)

    @np.errstate(all="ignore")
    def fill_derived_columns(self, columns: Floats) -> Floats:
        """Compute the derived `columns` in place from the raw ones, and return them all."""
        for index, definition in enumerate(self.derived, self.raw_count):
            columns[index] = trees.evaluate(definition, columns)
        return columns

    def get_definition(self, index: int) -> Expression:
        """Return the column at `index` as an expression in the raw columns."""
        return Variable(index) if index < self.raw_count else self.derived[index - self.raw_count]

    def find_raw_columns(self, indices: Iterable[int]) -> set[int]:
        """Return the raw columns on which the columns at `indices` depend."""
        return {raw for i in indices for raw in trees.list_variables(self.get_definition(i))}

    def expand_derived(self, expression: Expression) -> Expression:
        """Replace each derived column in `expression` by its definition."""
        return trees.replace_variables(expression, self.get_definition)

    def to_schema_indices(self, expression: Expression) -> Expression:
        """Renumber the inputs and grouping factors of `expression` as in the schema."""
        expanded = self.expand_derived(expression)
        renumbered = trees.replace_variables(expanded, lambda i: Variable(self.positions[i]))
        return _renumber_factors(renumbered, self.categories.__getitem__)

    def from_schema_indices(self, expression: Expression) -> Expression:
        """Invert `to_schema_indices`. A level indicator with no column becomes a random effect."""

        def convert_input(position: int) -> Expression:
            if position < 0:  # a template's placeholder
                return Variable(position)
            if position in self.positions:
                return Variable(self.positions.index(position))
            factor_index = self.find_factor_index(position)
            return Parameter(f"level {position}", 0.5, factor_index, kind=ParameterKind.AUXILIARY)

        renumbered = _renumber_factors(expression, self.categories.index)
        return trees.replace_variables(renumbered, convert_input)

    def find_factor_index(self, position: int) -> int:
        """Return the grouping factor of the level indicator at the schema's `position`."""
        feature = self.schema.inputs[position].feature
        return self.categories.index(self.schema.features.index(feature))


def _renumber_factors(expression: Expression, renumber: Callable[[int], int]) -> Expression:
    return trees.replace_parameters(
        expression, lambda x: x if x.by is None else x._replace(by=renumber(x.by))
    )


def _find_round_origin(low: float, high: float, config: ScoringConfig) -> float:
    """Return a round number at or below a range that is far from zero, such as years, or else 0."""
    if low == high or abs(low) < config.shift_range_ratio * (high - low):
        return 0.0
    step = 10 ** np.floor(np.log10((high - low) / 2))
    return float(f"{np.floor(low / step) * step:.15g}")


def _widen_range(column: Floats, low: float, high: float, config: ScoringConfig) -> Floats:
    """Return two ranges: as given, and extended by the tails."""
    values, width = np.sort(column), high - low
    if not ((values > low) & (values < high)).any():  # a binary column has no other values
        return np.array([[low, high]] * 2)
    depth = min(config.tail_row_count, len(values) // 2)
    near_zero = _estimate_zero_distance(values, depth, config)
    near_zero = min(near_zero, config.min_margin_fraction * width)
    margin = width * min(config.min_margin_fraction, config.tail_row_count / len(values))

    def extend_downward(bound: float, tail: float) -> float:
        """Lower `bound`. A positive one stays positive unless it is within `near_zero`."""
        extended = bound - max(tail, margin)
        if bound < 0:
            return extended
        if bound <= near_zero:
            return 0.0
        return max(extended, bound * config.min_bound_fractions[0 if tail < bound else 1])

    wide_low = extend_downward(low, values[depth] - values[0])
    wide_high = -extend_downward(-high, values[-1] - values[~depth])
    return np.array([(low, high), (wide_low, wide_high)])


def _estimate_zero_distance(values: Floats, depth: int, config: ScoringConfig) -> float:
    """Return how near to 0 the sorted `values` must come, if a new value may be exactly 0.

    Repeated values were rounded, so the next step may be 0. If the `depth` smallest magnitudes are
    no denser than the rest, the sample may also have missed a few steps. A column that is denser
    near 0 is on a logarithmic scale, and never reaches it.
    """
    if (gaps := np.diff(values)).all():
        return 0.0
    magnitudes = np.sort(np.abs(values))
    tail_gap = (magnitudes[depth] - magnitudes[0]) / depth
    is_even = tail_gap > config.min_tail_gap_ratio * gaps.mean()
    step = gaps.min(where=gaps > 0, initial=np.inf)
    missed = min(config.zero_tail_gap_count * tail_gap, config.zero_range_fraction * gaps.sum())
    return max(config.zero_gap_ratio * step, missed * is_even)


class InputPoints(NamedTuple):
    """Numeric columns by points, and level codes as grouping factors by points."""

    columns: Floats
    codes: NDArray[np.int64]


class ProbePoints(NamedTuple):
    """Synthetic points that show how a formula behaves where the table has no rows."""

    interior: InputPoints  # inside the input ranges
    margin: InputPoints  # slightly outside them
    lines: InputPoints  # increasing steps along each monotonic input
    signs: Floats  # the required sign of each step's change; 0 at the end of a line
    required: InputPoints  # the points that the formula must pass through,
    values: Floats  # and its values there
    interpolated: InputPoints  # between rows and their nearest neighbors


def generate_probe_points(
    inputs: FeatureSet, sample: InputPoints, constraints: ShapeConstraints
) -> ProbePoints:
    """Generate probe points deterministically from the rows in `sample`."""
    rng, raw_count, config = np.random.default_rng(0), inputs.raw_count, inputs.config
    box, wide_box = inputs.boxes[0][:raw_count], inputs.boxes[1][:raw_count]

    def draw_rows(point_count: int) -> InputPoints:
        rows = rng.integers(sample.columns.shape[1], size=point_count)
        return InputPoints(sample.columns[:, rows], sample.codes[:, rows])

    def draw_interior(point_count: int) -> InputPoints:
        """Set each input to a bound of its range, to a uniform value, or to its value in a row."""
        (columns, codes), shape = draw_rows(point_count), (raw_count, point_count)
        fractions = np.clip(rng.uniform(-0.5, 1.5, shape), 0, 1)
        uniform = box[:, :1] * (1 - fractions) + box[:, 1:] * fractions
        is_uniform = rng.random(shape) < config.uniform_probe_probability
        columns[:raw_count] = np.where(is_uniform, uniform, columns[:raw_count])
        return InputPoints(columns, codes)

    def join_points(*parts: InputPoints) -> InputPoints:
        columns, codes = map(np.hstack, zip(*parts, strict=True))
        return InputPoints(inputs.fill_derived_columns(columns), codes)

    margin = draw_rows(config.margin_probe_count)
    if raw_count:  # each point has one input at a bound, and the inputs and bounds alternate
        points = np.arange(config.margin_probe_count)
        cycles, moved = np.divmod(points, raw_count)
        margin.columns[moved, points] = wide_box[moved, (cycles + moved) % 2]

    lines, signs, line_count = [draw_rows(0)], [np.zeros(0)], config.probe_line_count
    for position, direction in constraints.directions.items():
        index = inputs.positions.index(position)
        line = InputPoints(*(np.repeat(x, _LINE_LENGTH, axis=1) for x in draw_interior(line_count)))
        steps = draw_interior(line_count * _LINE_LENGTH).columns[index].reshape(line_count, -1)
        line.columns[index] = np.sort(steps).ravel()
        lines.append(line)
        signs.append(np.tile([direction] * (_LINE_LENGTH - 1) + [0], line_count))

    required, values = [draw_rows(0)], []
    for point in constraints.points:
        has_other_inputs = len(point.inputs) < raw_count or len(sample.codes)
        required.append(draw_rows(config.point_repeat_count if has_other_inputs else 1))
        for position, x in point.inputs.items():
            required[-1].columns[inputs.positions.index(position)] = x
        values += [point.value] * required[-1].columns.shape[1]

    return ProbePoints(
        join_points(draw_interior(config.interior_probe_count)),
        join_points(margin),
        join_points(*lines),
        np.concatenate(signs),
        join_points(*required),
        np.array(values),
        join_points(_interpolate_neighbors(sample, raw_count, config)),
    )


def find_nearest_rows(columns: Floats, count: int) -> NDArray[np.int64]:
    """Return the `count` nearest other rows of each row, as an array of `count` by rows.

    Distances use ranks, so that the long intervals of a skewed column are also crossed.
    """
    ranks = np.array([np.sort(x).searchsorted(x) for x in columns], np.float64)
    ranks = ranks.reshape(columns.shape)
    distances = (ranks**2).sum(axis=0) - 2 * ranks.T @ ranks
    rows, neighbors = np.arange(len(distances)), [np.arange(len(distances))]
    for _ in range(count):
        distances[rows, neighbors[-1]] = np.inf
        neighbors.append(distances.argmin(axis=1))
    return np.array(neighbors[1:], np.int64)


def _interpolate_neighbors(
    sample: InputPoints, raw_count: int, config: ScoringConfig
) -> InputPoints:
    columns, indices = sample.columns[:, :1], np.zeros(1, int)
    if raw_count:
        leading = sample.columns[:, : config.interpolated_row_count]
        columns, indices = np.unique(leading, axis=1, return_index=True)
    neighbors = find_nearest_rows(columns[:raw_count], 2)[: len(indices) - 1]
    weights = config.interpolation_weights
    steps = [w * columns + (1 - w) * columns[:, rows] for rows in neighbors for w in weights]
    codes = np.tile(sample.codes[:, indices], len(steps) + 1)
    return InputPoints(np.hstack([columns, *steps]), codes)
