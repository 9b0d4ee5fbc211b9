"""Reading the formulas in a checkpoint of format version 1, which scaled them to the table.

The numbers here are those of that format, and must not follow the search's configuration.
"""

import math
from dataclasses import dataclass, fields
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np

from bharal.data.deduplication import find_distinct_rows
from bharal.data.schema import Schema, encode_inputs
from bharal.data.table import Floats, Table
from bharal.expression import tree as trees
from bharal.expression.parser import PLACEHOLDER
from bharal.expression.primitives import CLASSICAL_FUNCTIONS, Op
from bharal.expression.tree import Call, Expression, Variable, call
from bharal.formula.dataset import RegressionProblem
from bharal.formula.options import FormulaSettings
from bharal.formula.search.multigene.design_matrix import compute_input_weights
from bharal.formula.search.multigene.engine import decode_individual
from bharal.formula.search.results import PortableResult
from bharal.formula.target import Target
from bharal.gep.chromosome import LOCUS
from bharal.runtime.checkpoint import Checkpoint, Instance

_DIGESTED_SETTINGS = """functions units target_unit dimensionless_constants guesses template ranges
nesting costs snap seed max_size loss islands""".split()
_SEARCH_ROW_COUNT, _ARCHIVE_ROW_COUNT = 4096, 1024
_WIDE_INPUT_COUNT, _ARCHIVE_INPUT_COUNT = 16, 24
_INDIVIDUAL = np.dtype(
    [
        ("genes", LOCUS, (31, 33)),
        ("coefficients", np.float64, 31),
        ("intercept", np.float64),
        ("gene_count", np.int64),
        ("size", np.int64),
        ("error", np.float64),
        ("score", np.float64),
    ],
    align=True,
)


def select_digested_settings(settings: FormulaSettings, **overrides: Any) -> dict[str, Any]:
    """Return the non-default `settings` that version 1 digested, with a job's `overrides`."""
    defaults = {field.name: field.default for field in fields(settings)}
    old_defaults = defaults | {"functions": CLASSICAL_FUNCTIONS, "loss": "squared"}
    values = {name: getattr(settings, name) for name in _DIGESTED_SETTINGS} | overrides

    def is_default(name: str, value: Any) -> bool:
        options = defaults[name], old_defaults[name]
        return any(type(value) is type(default) and value == default for default in options)

    return {name: value for name, value in values.items() if not is_default(name, value)}


def rename_runs(checkpoint: Checkpoint | None, keys: list[str]) -> None:
    """Rename the version 1 runs of `checkpoint` to `keys`. A single key gets the last stage."""
    if checkpoint is None:
        return
    digests = [key for key, run in checkpoint.runs.items() if "version1" in run and key not in keys]
    runs = [checkpoint.runs.pop(key) for key in digests]
    checkpoint.runs |= dict(zip(keys, runs[-1:] if len(keys) == 1 else runs, strict=False))


class _SearchSample(NamedTuple):
    """The rows that version 1 searched."""

    columns: Floats  # by input and row, minus `origins`
    target: Floats
    weights: Floats  # these sum to 1
    origins: Floats  # 0, except for an input whose range lies far from 0


@dataclass
class Version1Reader:
    """Reconstructs how version 1 scaled the table, in order to unscale its formulas."""

    table: Table
    target: Target
    settings: FormulaSettings
    problem: RegressionProblem

    def convert_results(self, attributes: dict[str, Any]) -> list[Any]:
        """Return the results in a version 1 search's `attributes`, as `export_results` would.

        The two best elites come first, since the first results seed the archive.
        """
        _, target, weights, _ = self._sample
        mean = float(weights @ target)
        deviation = math.sqrt(weights @ (target - mean) ** 2)
        front = [] if self.settings.template else self._read_front(attributes["islands"][0])
        sums = [PortableResult(call(Op.ADD, mean, call(Op.MUL, deviation, s))) for s in front]
        elites = self._read_elites(attributes["archives"], math.hypot(mean, deviation))
        results = dict.fromkeys([*elites[:2], *sums, *elites])
        return [result.to_document() for result in results if result.is_finite()]

    @cached_property
    def _schema(self) -> Schema:
        return Schema.from_table(self.table)

    @cached_property
    def _sample(self) -> _SearchSample:
        columns = np.stack(encode_inputs(self.table, self._schema.inputs))
        _, values, weights, sigma = self.target[:4]
        sigma = np.abs(values) if self.settings.loss == "relative" else sigma
        if sigma is not None:
            weights = (1.0 if weights is None else weights) * (sigma.min() / sigma) ** 2
        rows, merged = find_distinct_rows([*columns, values], weights, self.settings.seed)
        rows, merged = rows[:_SEARCH_ROW_COUNT], merged[:_SEARCH_ROW_COUNT]
        low, extent = columns.min(axis=1), np.ptp(columns, axis=1)
        step = 10 ** np.floor(np.log10(extent + (extent == 0)))
        is_shifted = (extent > 0) & (np.abs(low) >= 1e4 * extent)
        origins = np.where(is_shifted, np.floor(low / step) * step, 0.0)
        columns = columns[:, rows] - origins[:, None]
        return _SearchSample(columns, values[rows], merged / merged.sum(), origins)

    @cached_property
    def _mean_logs(self) -> dict[int, float]:
        """The mean logarithm of each input that the archives used, by input index."""
        (columns, target, *_), spec = self._sample, self.problem.spec
        if spec.template:
            inputs = {*trees.list_variables(spec.template.expression)}
            inputs = {*inputs, *spec.template.placeholder_inputs} - {PLACEHOLDER.position}
        else:
            first = {columns[i].tobytes(): i for i in reversed(range(len(columns)))}
            distinct = np.array(sorted(i for i in first.values() if np.ptp(columns[i])))
            weights = compute_input_weights(columns[distinct], target, _WIDE_INPUT_COUNT)
            inputs = {
                *distinct[np.argsort(-weights, kind="stable")[:_ARCHIVE_INPUT_COUNT]].tolist()
            }
            inputs.update(*map(trees.list_variables, spec.guesses[-4:]))
        magnitudes = {i: np.abs(columns[i, :_ARCHIVE_ROW_COUNT]) for i in sorted(inputs)}
        return {
            i: float(np.log(x[x > 0]).mean()) if x.any() else 0.0 for i, x in magnitudes.items()
        }

    def _convert_input(self, index: int) -> Expression:
        """Return the old input `index` in today's schema, where a 0/1 column is a category."""
        old_name = self._schema.inputs[index].name
        names = [column.name for column in self.problem.schema.inputs]
        new_index = next(i for i, name in enumerate(names) if f"{name}=".startswith(f"{old_name}="))
        return call(Op.SUB, Variable(new_index), float(self._sample.origins[index]))

    def _read_front(self, island: Instance) -> list[Expression]:
        """Return the chromosomes of the shared front, best first, for a standardized target."""
        definitions = []
        for index, (feature, _) in enumerate(self._schema.inputs):
            peak = np.abs(np.array([feature.low, feature.high]) - self._sample.origins[index]).max()
            scale = 10 ** np.floor(np.log10(peak)) if peak > 1e4 or 0 < peak < 1e-4 else 1
            definitions.append(call(Op.DIV, self._convert_input(index), float(scale)))
        front = np.frombuffer(island.fields[0].fields[1], _INDIVIDUAL)
        front = front[np.argsort(front["score"])]
        front = front[(front["gene_count"] > 0) & (front["score"] < math.inf)]
        return [decode_individual(individual, definitions) for individual in front]

    def _read_elites(self, archives: list[Instance], target_rms: float) -> list[PortableResult]:
        """Return the formulas in `archives`, best first."""
        scale = 1.0 if 1e-6 < target_rms < 1e6 else 10.0 ** math.floor(math.log10(target_rms))
        bins = [cells for archive in archives for cells in archive.fields[1].values()]
        entries = [cell.fields for cells in bins for cell in cells]
        row_count = min(len(self._sample.target), _ARCHIVE_ROW_COUNT)
        entries.sort(key=lambda entry: row_count * entry[0] + entry[1])  # loss, and structure cost
        return [self._read_elite(entry[5], scale) for entry in entries]

    def _read_elite(self, terms: Any, scale: float) -> PortableResult:
        if not (template := self.problem.spec.template):
            return PortableResult(call(Op.MUL, scale, self._read_sum(terms)))
        placeholder, *constants = terms[0].fields[1][0].fields[1]
        constants = constants[: len(trees.list_parameters(template.expression))]
        values = tuple(float(term.fields[0][0]) for [term] in constants)
        return PortableResult(self._read_sum(placeholder), values)

    def _read_sum(self, terms: Any) -> Expression:
        return reduce(partial(call, Op.ADD), (self._read_term(*term.fields) for term in terms))

    def _read_term(self, monomial: Floats, factors: Any) -> Expression:
        powers = [(i, p) for i, p in zip(self._mean_logs, monomial[1:].tolist(), strict=True) if p]
        log_scale = sum(power * self._mean_logs[index] for index, power in powers)
        term: Expression = float(monomial[0] * np.exp(-log_scale))
        for index, power in powers:
            term = call(Op.MUL, term, call(Op.POW, self._convert_input(index), power))
        for function, arguments, power in (factor.fields for factor in factors):
            sums = [self._read_sum(argument) for argument in arguments]
            base = sums[0]
            if function is not None:
                base = trees.replace_variables(_read_tree(function.fields[2]), sums.__getitem__)
            term = call(Op.MUL, term, call(Op.POW, base, float(power)))
        return term


def _read_tree(node: Any) -> Expression:
    if not isinstance(node, Instance):
        return float(node)
    if node.kind == "Variable":
        return Variable(*node.fields)
    return Call(Op(*node.fields[0].fields), tuple(map(_read_tree, node.fields[1])))
