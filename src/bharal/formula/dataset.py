"""The data and the model specification of one regression, as the search and selection use them."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bharal.data.deduplication import find_distinct_rows, hash_rows
from bharal.data.schema import Schema
from bharal.data.table import Floats, Table
from bharal.errors import InputError
from bharal.expression import tree as trees
from bharal.expression.parser import PLACEHOLDER
from bharal.expression.primitives import Op
from bharal.expression.tree import Expression, Parameter, call
from bharal.formula.config import DEFAULT_CONFIG, FormulaConfig
from bharal.formula.constraints import find_numeric_input
from bharal.formula.dependence_structure import DependenceStructure, find_dependence_structure
from bharal.formula.features import (
    FeatureSet,
    Indices,
    InputPoints,
    find_nearest_rows,
    generate_probe_points,
)
from bharal.formula.options import ModelSpec
from bharal.formula.target import Target, select_likelihood
from bharal.inference.fit_data import FitData, ProbeLayout, RowField
from bharal.inference.likelihoods import Observations
from bharal.inference.program import Program, build_program
from bharal.models.metrics import compute_rms

MAX_SEARCH_ROW_COUNT = 4096  # a longer table is searched and ranked on a random sample


class RegressionProblem:
    """A table's distinct rows in the order of their hashes, so that position has no effect."""

    def __init__(
        self,
        table: Table,
        schema: Schema,
        target: Target,
        spec: ModelSpec,
        max_sample_size: int = MAX_SEARCH_ROW_COUNT,
        config: FormulaConfig = DEFAULT_CONFIG,
    ) -> None:
        self.schema, self.spec, self.name, self.config = schema, spec, target.name, config
        self.likelihood = select_likelihood(target, spec.loss, config.scoring.likelihood)
        self.inputs = inputs = FeatureSet(table, schema, spec, config.scoring)
        row_count = len(target.values)
        self._point_offsets = np.arange(0, table.rows, row_count)[:, None]
        columns = *inputs.raw_columns, *inputs.codes, *target.list_covariates(), target.values
        self._keys = [key for column in columns for key in column.reshape(-1, row_count)]
        self._row_indices = target.row_indices
        self.order, weights = find_distinct_rows(self._keys, target.weights, 0)
        if target.groups is not None:  # the leading rows are those of few, whole groups
            _, first_rows, labels = np.unique(target.groups[self.order], True, True)
            blocks = first_rows.argsort().argsort()[labels] // config.scoring.sampled_group_count
            max_sample_size = min(max_sample_size, int(np.sum(blocks == 0)))
            ranks = np.argsort(blocks, kind="stable")
            self.order, weights = self.order[ranks], weights[ranks]
        elif len(self.order) > max_sample_size:
            ranks = self._rank_rare_levels_first(max_sample_size)
            self.order, weights = self.order[ranks], weights[ranks]
        self.observed = target.take_rows(self.order)._replace(weights=None)
        # Integer weights are frequencies, unless the whole table repeats. Others have no scale.
        self.weights = weights / (weights.mean() if (weights % 1).any() else weights.min())

        self.sample_size = min(len(self.order), max_sample_size)
        sample, all_rows = np.arange(self.sample_size), self._get_table_rows(slice(None))
        inputs.analyze_columns(all_rows, self._get_table_rows(sample), spec)
        self.probe_points = generate_probe_points(inputs, self.get_points(sample), spec.constraints)
        leading = self.get_points(sample[: config.scoring.neighbor_row_count]).columns
        leading = leading[: inputs.raw_count, : leading.shape[1] // len(self._point_offsets)]
        self._neighbors = find_nearest_rows(leading, 1)[0]
        self.sample = self.build_data(sample)
        for name in target.input_sigma or ():
            self.find_raw_column(name)  # so that an error precedes the search
        _ = self.required_inputs  # likewise
        self._dependence_structures: dict[int, DependenceStructure] = {}  # by row count

    def _rank_rare_levels_first(self, sample_size: int) -> Indices:
        """Return a permutation of `order` that puts a few rows of every level in the sample."""
        min_count = self.config.scoring.min_sampled_level_row_count
        is_first = np.zeros(len(self.order), bool)
        for codes, level_count in zip(self.inputs.codes, self.inputs.level_counts, strict=True):
            if 2 * min_count * level_count <= sample_size:
                levels = codes[self.order]
                sampled_counts = np.bincount(levels[:sample_size], minlength=level_count)
                rows = np.flatnonzero((sampled_counts < min_count)[levels])
                is_first[rows[_rank_within_levels(levels[rows]) < min_count]] = True
        return np.argsort(~is_first, kind="stable")

    def find_table_rows(self, rows: Indices) -> tuple[int, ...]:
        """Return the indices in the user's table of the shuffled `rows` and their duplicates."""
        if not len(rows):
            return ()
        hashes = hash_rows(self._keys, 0)
        indices = np.flatnonzero(np.isin(hashes, hashes[self.order[rows]]))
        return (*(indices if self._row_indices is None else self._row_indices[indices]).tolist(),)

    @cached_property
    def is_proportion(self) -> bool:
        """Whether the target is binomial, or lies in [0, 1] on both sides of 0.5."""
        low, high = self.observed.values.min(), self.observed.values.max()
        is_in_range = self.likelihood.predicts_target and 0 <= low < 0.5 < high <= 1
        return bool(is_in_range or self.likelihood.value_range == (0, 1))

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The range of the formula: the user's `bounds`, within the likelihood's own.

        A template is the user's model, whatever its range.
        """
        low, high = (-math.inf, math.inf) if self.spec.template else self.likelihood.value_range
        return max(low, self.spec.constraints.low), min(high, self.spec.constraints.high)

    @cached_property
    def template(self) -> Expression | None:
        """The expression that the search completes: the user's, or one that the units imply."""
        if self.spec.template:
            return self.inputs.from_schema_indices(self.spec.template.expression)
        return None if self.inputs.base is None else call(Op.MUL, PLACEHOLDER, self.inputs.base)

    @cached_property
    def search_columns(self) -> list[int]:
        """The indices of the columns that the search may use."""
        inputs, template = self.inputs, self.spec.template
        if not template:
            return inputs.usable_columns
        allowed = {i for i, x in enumerate(inputs.positions) if x in template.placeholder_inputs}
        return [i for i in inputs.usable_columns if inputs.find_raw_columns([i]) <= allowed]

    @property
    def numeric_feature_count(self) -> int:
        """The number of raw columns on which `search_columns` depend."""
        return len(self.inputs.find_raw_columns(self.search_columns))

    @cached_property
    def search_factors(self) -> list[int]:
        """The indices of the grouping factors on which the search may put a random effect."""
        factors = [i for i, codes in enumerate(self.inputs.codes) if np.ptp(codes[self.order])]
        if not (template := self.spec.template):
            return factors
        positions = template.placeholder_inputs
        indicators = (i for i in positions if self.schema.inputs[i].level is not None)
        return sorted({*map(self.inputs.find_factor_index, indicators)} & {*factors})

    @cached_property
    def required_inputs(self) -> list[int]:
        """The raw column of each of the required features, or for a category `~factor_index`."""
        names, indices = [feature.name for feature in self.schema.features], []
        for name in self.spec.required_features:
            if (position := names.index(name)) in self.inputs.categories:
                indices.append(~self.inputs.categories.index(position))
                column: NDArray[Any] = self.inputs.codes[~indices[-1]]
            else:
                indices.append(self.find_raw_column(name))
                column = self.inputs.raw_columns[indices[-1]]
            if not np.ptp(column):
                raise InputError(f"The required feature {name!r} has the same value on every row.")
        return indices

    def build_program(self, expression: Expression, **options: Any) -> Program:
        """Compile `expression` node for node, applying the user's `starts` and `limits`."""
        starts, limits = self.spec.starts, self.spec.limits

        def initialize_parameter(parameter: Parameter) -> Parameter:
            needs_start = math.isnan(parameter.value) and parameter.name in starts
            return parameter._replace(value=starts[parameter.name]) if needs_start else parameter

        initialized = trees.replace_parameters(expression, initialize_parameter)
        program = build_program(initialized, **options)
        for index, parameter in enumerate(trees.list_parameters(expression)):
            if parameter.name in limits:
                mask = program["parameter_index"] == index
                program["low"][mask], program["high"][mask] = limits[parameter.name]
        return program

    def get_dependence_structure(self, row_count: int) -> DependenceStructure:
        """Return the groups and time axes of the first `row_count` shuffled rows."""
        if row_count not in self._dependence_structures:
            target, rows = self.observed.take_rows(np.arange(row_count)), self.order[:row_count]
            inputs, spec = self.inputs, self.spec
            # Least squares on a template is as requested, and an integral has no one position.
            is_inferred = (
                not (spec.template and spec.loss == "squared") and len(self._point_offsets) == 1
            )
            if row_count > self.sample_size:  # searching a long table's columns again would be slow
                structure = self.get_dependence_structure(self.sample_size)
                is_inferred &= structure.groups is not None or bool(structure.time_axes)
            columns = {
                self.schema.inputs[inputs.positions[index]].name: inputs.raw_columns[index][rows]
                for index in inputs.usable_columns
                if index < inputs.raw_count and is_inferred
            }
            codes = [column[rows] for column in inputs.codes]
            structure = find_dependence_structure(target, columns, codes, self.config.scoring)
            self._dependence_structures[row_count] = structure
        return self._dependence_structures[row_count]

    @property
    def has_kernel_objective(self) -> bool:
        """Whether the kernels compute the objective itself, and not only an approximation."""
        target = self.observed
        return self.spec.is_likelihood and target.censoring is None and not target.input_sigma

    @property
    def has_ordinary_models(self) -> bool:
        """Whether the form is free, and each row is one point, as a linear model needs."""
        return self.template is None and len(self._point_offsets) == 1

    def find_raw_column(self, name: str) -> int:
        """Return the index of the raw column of the numeric input `name`."""
        return self.inputs.positions.index(find_numeric_input(name, self.schema))

    def get_schema_columns(self, row_count: int, loss: Expression) -> list[Floats]:
        """Return the leading rows of each input of the schema. Only those in `loss` have values."""
        used, rows = set(trees.list_variables(loss)), self.order[:row_count]
        columns = dict(zip(self.inputs.positions, self.inputs.raw_columns, strict=True))
        positions = range(len(self.schema.inputs))
        return [columns[i][rows] if i + 1 in used else np.zeros(0) for i in positions]

    def get_points(self, rows: Indices, used: Iterable[int] | None = None) -> InputPoints:
        """Return the inputs of the shuffled `rows`. Columns that are not `used` may be left 0."""
        indices = self._get_table_rows(rows)
        codes = np.array([column[indices] for column in self.inputs.codes], np.int64)
        codes = codes.reshape(len(codes), len(indices))
        return InputPoints(self.inputs.take_rows(indices, used), codes)

    def _get_table_rows(self, rows: Indices | slice) -> Indices:
        return (self._point_offsets + self.order[rows]).ravel()

    def sample_clusters(self, row_count: int) -> FitData:
        """Return `row_count` rows from few enough levels that each recurs, renumbering those."""
        rows = np.arange(min(len(self.order), self.config.scoring.cluster_pool_size))
        parameters = trees.list_parameters(self.template) if self.template is not None else []
        factors = [*self.search_factors, *(x.by for x in parameters if x.by is not None)]
        if factors and len(rows) > row_count:
            widest = max(factors, key=self.inputs.level_counts.__getitem__)
            codes = self.inputs.codes[widest][self.order[rows]]
            _, first_rows, levels = np.unique(codes, return_index=True, return_inverse=True)
            level_ranks = first_rows.argsort().argsort()[levels]
            rows = np.argsort(
                np.maximum(level_ranks / 2, _rank_within_levels(levels)), kind="stable"
            )
        data = self.build_data(np.sort(rows[:row_count]), is_screening=True)
        new_codes, level_counts = data.codes.copy(), data.level_counts.copy()
        for factor, column in enumerate(new_codes):
            present = np.unique(column[: len(data.quadrature_weights)])
            level_counts[factor] = len(present)
            column[:] = present.searchsorted(column) % len(present)
        return data._replace(codes=new_codes, level_counts=level_counts)

    def build_data_for(self, expression: Expression, row_count: int) -> FitData:
        """Return up to `row_count` rows, at least the sample, with the columns of `expression`."""
        if self.observed.groups is not None:
            first_rows = np.sort(np.unique(self.observed.groups, return_index=True)[1])
            row_count = int(
                first_rows[self.config.scoring.max_group_count :].min(initial=row_count)
            )
        if (row_count := min(row_count, len(self.order))) <= self.sample_size:
            return self.sample
        used = trees.list_variables(expression)
        return self.build_data(np.arange(row_count), {*used, *self.inputs.find_raw_columns(used)})

    def build_data(
        self, rows: Indices, used: Iterable[int] | None = None, is_screening: bool = False
    ) -> FitData:
        """Return the constraint points, the shuffled `rows` and the probe points, for kernels.

        Kernels cannot fit a censored row, so it has no weight.
        """
        target, weights = self.observed.take_rows(rows), self.weights[rows]
        if target.censoring is not None and not target.censoring.all():
            weights = weights * (target.censoring == 0)
        probes, config = self.probe_points, self.config.scoring
        observations = Observations(target.values, weights, target.sigma, target.trials)
        arrays = self.likelihood.build_variance_models(observations, is_screening)
        models, precision, transformed = arrays
        offset = np.zeros(len(rows)) if target.offset is None else target.offset
        fields = np.vstack([target.values, weights, precision, offset, transformed])
        exposure = np.atleast_2d(np.ones(len(rows)) if target.exposure is None else target.exposure)

        constraint_count, point_count = len(probes.values), len(exposure)
        required = np.repeat(fields[:, :1], constraint_count, axis=1)
        required[RowField.TARGET], required[[RowField.WEIGHT, RowField.OFFSET]] = probes.values, 0.0
        target_rms = compute_rms(target.values / exposure.sum(axis=0)) or 1.0
        required[RowField.PRECISION] = config.constraint_precision / target_rms
        blocks = zip(*(np.hsplit(x, point_count) for x in self.get_points(rows, used)), strict=True)
        parts = [part for block in blocks for part in (probes.required, block)]
        parts += probes.interior, probes.margin, probes.lines
        columns, codes = map(np.hstack, zip(*parts, strict=True))
        equal_weights = np.full((point_count, constraint_count), 1 / point_count)
        quadrature_weights = np.hstack([equal_weights, exposure]).ravel()
        logs = np.zeros_like(columns)
        with np.errstate(divide="ignore"):
            for column in range(len(columns)) if used is None else used:
                np.log(np.abs(columns[column]), out=logs[column])
        margin_start = len(quadrature_weights) + config.interior_probe_count
        starts = len(quadrature_weights), margin_start, margin_start + config.margin_probe_count
        is_nonnegative = self.observed.values.min() >= 0 and quadrature_weights.min() > 0
        is_leading = not is_screening and len(rows) >= len(self._neighbors)
        return FitData(
            np.ascontiguousarray(columns),
            np.ascontiguousarray(logs),
            np.ascontiguousarray(codes),
            self.inputs.level_counts,
            quadrature_weights,
            np.ascontiguousarray(np.hstack([required, fields])),
            self.inputs.statistics,
            models,
            constraint_count,
            float(weights.sum()),
            bool(is_nonnegative and self.likelihood.predicts_target),
            self._neighbors[: len(self._neighbors) * is_leading],
            ProbeLayout(*starts, probes.signs, *self.bounds),
            config.fit,
        )


def _rank_within_levels(levels: NDArray[np.integer]) -> Indices:
    """Return for each entry of `levels` the number of earlier entries that equal it."""
    order, ranks = np.argsort(levels, kind="stable"), np.empty(len(levels), np.intp)
    ranks[order] = np.arange(len(levels)) - levels[order].searchsorted(levels[order])
    return ranks
