"""Models of the objective and of the constraints as sums over the features of a discrete candidate.

A feature is a gene with one of its values, an element of a subset, or two adjacent elements of a
permutation. The constraints' terms are measured by probes, and may also belong to pairs of
features. The objective's are learned from differences between scores by Kaczmarz's method, since
only feasible candidates may have one. A model that does not fit is ignored, so no objective needs
to be additive.
"""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bharal.data.table import Floats
from bharal.optimize.config import DiscreteConfig
from bharal.optimize.genome import GeneKind, Genome
from bharal.optimize.methods.moves import INDEX, Integers, MoveGenerator, find_source
from bharal.optimize.methods.mutation import GeneLayout
from bharal.runtime.kernels.jit import Record, inline_jitable, jitable, kernel
from bharal.runtime.kernels.rng import RandomState, draw_integer
from bharal.runtime.kernels.selection import Indices

NO_PARTNER = -1
_RELATIVE_TOLERANCE = 1e-9  # of a constraint's magnitude, for rounding in the sum of its terms


class Encoding(IntEnum):
    """The features of a permutation. Each encoding has its own model, and the best one is used."""

    POSITION = 0  # each element at each index, as in an assignment
    PATH = 1  # adjacent elements, and the elements at the ends
    CYCLE = 2  # adjacent elements, of which the last and the first are a pair


# Moving averages of an encoding's products of predicted and actual differences.
_FIT_FIELDS = "feature_count", "count", "predicted_square", "product", "actual_square", "error"
# `slope` shrinks the predictions, `error` is their root mean square error, and `scale` is the mean
# magnitude of a nonzero difference. `encoding` is -1 if there are too many features.
# `mean` is the moving average, over `count` differences, whose maximum is `scale`.
_SUMMARY = np.dtype(
    [(name, np.int64) for name in ("encoding", "row_count")]
    + [(name, np.float64) for name in ("slope", "error", "is_precise", "scale", "mean", "count")]
)
# A constraint holds from `lower` to `upper`. A violation of `scale` costs `weight` times
# the objective's scale.
_COLUMN_FIELDS = "lower", "upper", "weight", "scale", "tolerance", "is_additive"


class ObjectiveModel(NamedTuple):
    """The term of each feature of every encoding, and the latest differences between scores."""

    summary: Record  # an array of one record
    fits: Record  # a record for each encoding
    offsets: Integers  # by encoding and gene: the feature of the value 0
    terms: Floats
    rows: NDArray[
        np.int32
    ]  # a ring buffer: a count of features, and each as `collect_features` lists it
    differences: Floats  # of the objective, for each of `rows`
    counts: Integers  # scratch, by feature; zero between uses
    changed: NDArray[np.int32]  # scratch


class ConstraintModel(NamedTuple):
    """The constraints, and the terms of each feature in them as a compressed sparse row."""

    columns: Record  # a record for each inequality, and then for each equality
    starts: Indices
    column_indices: Indices
    terms: Floats
    partners: Integers  # by term: a gene and the value that it needs, or `NO_PARTNER`


def create_objective_model(genome: Genome, config: DiscreteConfig, limit: float) -> ObjectiveModel:
    """Return a model whose terms are 0, of the encodings that have at most `limit` features.

    The features of permutations come after the others.
    """
    encoding_count = len(Encoding) if GeneKind.PERMUTATION in genome.kinds else 1
    fits = np.zeros(encoding_count, [(name, np.float64) for name in _FIT_FIELDS])
    offsets, total = np.zeros((encoding_count, genome.width), np.int64), 0
    is_ordered, low = genome.kinds == GeneKind.PERMUTATION, genome.layout["low"].astype(np.int64)
    order = is_ordered.argsort(kind="stable")
    for encoding, fit in enumerate(fits):
        counts = genome.layout["high"].astype(np.int64) - low + 1
        has_pairs = is_ordered & (encoding != Encoding.POSITION)
        counts = np.where(has_pairs, (counts + 1) * (counts + 2) // 2, counts)
        is_shared = has_pairs | (genome.kinds == GeneKind.SUBSET)  # by all genes of a variable
        owners = np.where(is_shared, genome.layout["start"], np.arange(genome.width))
        counts *= owners == np.arange(genome.width)
        if counts.sum() <= min(limit, config.max_feature_count):
            offsets[encoding, order] = total + counts[order].cumsum() - counts[order]
            offsets[encoding] = offsets[encoding, owners] - low
            fit["feature_count"] = counts.sum()
            total += int(counts.sum())
    summary = np.zeros(1, _SUMMARY)
    summary["encoding"] = next(iter(np.flatnonzero(fits["feature_count"])), -1)
    row_count = min(config.rows_per_feature * total, config.max_row_count)
    return ObjectiveModel(
        summary,
        fits,
        offsets,
        np.zeros(total),
        np.zeros((row_count, 1 + config.max_row_length), np.int32),
        np.zeros(row_count),
        np.zeros(total, np.int64),
        np.zeros(1 + 8 * genome.width, np.int32),
    )


def create_constraint_model(
    base: Floats, terms: Floats, inequality_count: int, equality_tolerance: float
) -> ConstraintModel:
    """Return the model of constraints that have the values `base` at the candidate of the probes.

    `terms` has a row for each feature. A constraint with a term that is not finite is not additive.
    """
    columns = np.zeros(len(base), [(name, np.float64) for name in _COLUMN_FIELDS])
    columns["is_additive"] = np.isfinite(terms).all(axis=0) & np.isfinite(base) & (len(terms) > 0)
    magnitudes = np.where(columns["is_additive"], np.abs(terms), 0)
    columns["tolerance"] = _RELATIVE_TOLERANCE * magnitudes.sum(axis=0)
    columns["upper"] = columns["tolerance"]
    columns["upper"][inequality_count:] += equality_tolerance
    columns["lower"] = np.where(np.arange(len(base)) < inequality_count, -np.inf, -columns["upper"])
    is_term = magnitudes > columns["tolerance"] / max(len(terms), 1)
    columns["weight"] = 1
    columns["scale"] = magnitudes.sum(axis=0) / np.maximum(is_term.sum(axis=0), 1)
    starts = np.r_[0, is_term.sum(axis=1).cumsum()]
    partners = np.full((starts[-1], 2), NO_PARTNER, np.int64)
    return ConstraintModel(columns, starts, is_term.nonzero()[1].copy(), terms[is_term], partners)


def add_pair_terms(
    model: ConstraintModel, offsets: Integers, pairs: Integers, terms: Floats
) -> ConstraintModel:
    """Return `model` with a row of `terms` for each of `pairs`: two rows of a gene and a value."""
    columns, magnitudes = model.columns.copy(), np.abs(terms)
    tolerances = _RELATIVE_TOLERANCE * magnitudes.sum(axis=0)
    columns["tolerance"] += tolerances
    columns["upper"] += tolerances
    columns["lower"] -= tolerances
    columns["scale"] = np.maximum(columns["scale"], magnitudes.max(axis=0))
    edits, partners = pairs.reshape(-1, 2), pairs[:, ::-1].reshape(-1, 2)
    features = offsets[edits[:, 0]] + edits[:, 1]
    order = features.argsort()
    rows, column_indices = terms[order // 2].nonzero()
    rows = order[rows]
    entries = model.starts[features[rows]]
    return ConstraintModel(
        columns,
        model.starts + features[rows].searchsorted(np.arange(len(model.starts))),
        np.insert(model.column_indices, entries, column_indices),
        np.insert(model.terms, entries, terms[rows // 2, column_indices]),
        np.insert(model.partners, entries, partners[rows], axis=0),
    )


@inline_jitable
def measure_violation(column: Record, value: float) -> float:
    """Return how far `value` is outside the range of the constraint `column`."""
    return float(max(value - column.upper, column.lower - value, 0.0))


@jitable
def replace_feature(
    model: ConstraintModel, features: tuple[int, int], genes: Integers, values: Floats
) -> tuple[float, int]:
    """Update the additive constraints' `values`, as the second of `features` replaces the first.

    Returns the change in their weighted violation, and in the number that are violated.
    """
    penalty, violated_count = 0.0, 0
    for feature, sign in ((features[0], -1.0), (features[1], 1.0)):
        for entry in range(model.starts[feature], model.starts[feature + 1]):
            index, partner = model.column_indices[entry], model.partners[entry, 0]
            column = model.columns[index]
            is_active = partner == NO_PARTNER or genes[partner] == model.partners[entry, 1]
            if is_active and column.is_additive:
                before = measure_violation(column, values[index])
                values[index] += sign * model.terms[entry]
                after = measure_violation(column, values[index])
                penalty += column.weight / column.scale * (after - before)
                violated_count += int(after > 0) - int(before > 0)
    return penalty, violated_count


@jitable
def advance_constraints(
    model: ConstraintModel,
    layout: GeneLayout,
    offsets: Integers,
    genes: Integers,
    target: Integers,
    values: Floats,
) -> None:
    """Turn the additive constraints' `values` at `genes` into those at `target`.

    `genes` is overwritten.
    """
    for index in range(len(genes) if len(model.terms) else 0):
        if genes[index] != target[index] and layout[index].kind != GeneKind.PERMUTATION:
            features = offsets[index] + genes[index], offsets[index] + target[index]
            replace_feature(model, features, genes, values)
            genes[index] = target[index]


@kernel
def predict_constraints(
    model: ConstraintModel,
    layout: GeneLayout,
    offsets: Integers,
    origins: Integers,
    targets: Integers,
    values: Floats,
) -> None:
    """Call `advance_constraints` on each row of `origins`, `targets` and `values`."""
    for row in range(len(targets)):
        advance_constraints(model, layout, offsets, origins[row], targets[row], values[row])


@jitable
def predict_move(model: ObjectiveModel, moves: MoveGenerator, genes: Integers) -> float:
    """Return the predicted change in the objective, if the latest move were made on `genes`."""
    summary, move, total = model.summary[0], moves.move[0], 0.0
    if not summary.slope or move.is_exploring:
        return 0.0
    offsets, terms = model.offsets[summary.encoding], model.terms
    for edit in range(move.edit_count):
        index = moves.edits[edit, 0]
        total += terms[offsets[index] + moves.edits[edit, 1]] - terms[offsets[index] + genes[index]]
    length = move.head + move.middle + move.tail if move.direction else 0
    if summary.encoding == Encoding.POSITION:
        offset = 0
        while offset < length:
            index = move.origin + move.direction * offset
            value = genes[move.origin + move.direction * find_source(move, offset)]
            total += terms[offsets[index] + value] - terms[offsets[index] + genes[index]]
            offset += 1 + move.middle * (offset + 1 == move.tail == move.head)  # it stays in place
    elif length:
        gene, is_cycle = moves.layout[moves.summary[INDEX]], summary.encoding == Encoding.CYCLE
        for is_new in (False, True):
            first, previous = move.tail if is_new else move.head, -1
            for cut in (0, first, first + move.middle, length):
                if cut != previous and not (is_cycle and cut == gene.stop - gene.start):
                    left = _get_element(genes, gene, move, cut - 1, is_new, is_cycle)
                    right = _get_element(genes, gene, move, cut, is_new, is_cycle)
                    term = terms[offsets[gene.start] + _encode_pair(left, right)]
                    total += term if is_new else -term
                previous = cut
    return float(summary.slope * total)


@jitable
def update_scale(model: ObjectiveModel, change: float, config: Record) -> None:
    """Make `scale` the largest moving average so far of the nonzero `change` by one move."""
    summary, rate = model.summary[0], config.learning_average_rate
    if change:
        summary.count += 1
        summary.mean += (abs(change) - summary.mean) * max(rate, 1 / summary.count)
        summary.scale = max(summary.mean, summary.scale * (summary.count * rate > 1))


@jitable
def learn_difference(
    model: ObjectiveModel,
    layout: GeneLayout,
    pair: tuple[Integers, Integers],
    difference: float,
    config: Record,
    rng: RandomState,
) -> None:
    """Learn that the second candidate of `pair` scores `difference` more than the first."""
    summary, rate = model.summary[0], config.learning_average_rate
    if summary.encoding < 0:
        return
    for encoding in range(len(model.fits)):
        fit, best = model.fits[encoding], model.fits[summary.encoding]
        is_poor = fit.error > config.max_error_fraction * fit.actual_square
        is_poor &= fit.count > config.trial_factor * fit.feature_count
        is_poor |= fit.error > config.max_error_ratio * best.error and fit.count * rate > 1
        if not fit.feature_count or (is_poor and draw_integer(rng, config.poor_fit_interval)):
            continue
        row = model.changed[: 1 + collect_features(model, layout, pair, encoding)]
        predicted = _project(model.terms, row, difference)
        fit.count += 1
        weight = max(rate, 1 / fit.count)
        fit.predicted_square += weight * (predicted * predicted - fit.predicted_square)
        fit.product += weight * (predicted * difference - fit.product)
        fit.actual_square += weight * (difference * difference - fit.actual_square)
        slope = min(fit.product / fit.predicted_square, 1.0) if fit.product > 0 else 0.0
        fit.error += weight * ((difference - slope * predicted) ** 2 - fit.error)
        is_better = fit.error * best.actual_square < best.error * fit.actual_square
        if is_better or encoding == summary.encoding:
            summary.encoding, summary.error = encoding, math.sqrt(fit.error)
            summary.is_precise = (
                summary.error < config.precise_error_ratio * summary.scale
                and slope > config.min_precise_slope
            )
            summary.slope = 1.0 if summary.is_precise else slope
        if 1 < len(row) <= model.rows.shape[1] and not is_poor:
            slot = summary.row_count % len(model.rows)
            for index in range(len(row)):
                model.rows[slot, index] = row[index]
            model.differences[slot] = difference
            summary.row_count += 1
        is_exact = abs(predicted - difference) <= _RELATIVE_TOLERANCE * summary.scale
        is_promising = (
            slope > config.min_precise_slope
            and fit.error < config.max_promising_error * fit.actual_square
        ) or fit.count < fit.feature_count
        replay_count = config.promising_replay_count if is_promising else config.replay_count
        for _ in range(0 if is_exact or is_poor else replay_count):
            slot = draw_integer(rng, min(summary.row_count, len(model.rows)))
            _project(model.terms, model.rows[slot], model.differences[slot])


@jitable
def _project(terms: Floats, row: NDArray[np.int32], difference: float) -> float:
    """Change `terms` least so that `row` gives `difference`. Return what it gave before."""
    predicted, norm = 0.0, 0.0
    for index in range(1, row[0], 2):
        predicted += row[index + 1] * terms[row[index]]
        norm += row[index + 1] ** 2
    for index in range(1, row[0], 2):
        terms[row[index]] += row[index + 1] * (difference - predicted) / norm
    return predicted


@jitable
def collect_features(
    model: ObjectiveModel, layout: GeneLayout, pair: tuple[Integers, Integers], encoding: int
) -> int:
    """Write to `changed` a length, and then each feature with the change in its count."""
    changed, counts, offsets, length = model.changed, model.counts, model.offsets[encoding], 0
    for index in range(len(layout)):
        gene = layout[index]
        has_pairs = encoding != Encoding.POSITION and gene.kind == GeneKind.PERMUTATION
        left = index - 1 if index > gene.start else gene.stop - 1
        if pair[0][index] == pair[1][index] and (not has_pairs or pair[0][left] == pair[1][left]):
            continue
        is_end = has_pairs and encoding == Encoding.PATH and index == gene.start
        for side in range(2):
            for end in range(1 + is_end):
                feature = pair[side][left if end else index]
                if has_pairs:
                    other = int(gene.high) + 1 if is_end else pair[side][left]
                    feature = _encode_pair(feature, other)
                changed[1 + length] = feature = offsets[index] + feature
                counts[feature] += 2 * side - 1
                length += 2
    stop = 1
    for index in range(1, length, 2):
        feature = changed[index]
        if counts[feature]:
            changed[stop], changed[stop + 1], counts[feature] = feature, counts[feature], 0
            stop += 2
    changed[0] = stop - 1
    return stop - 1


@inline_jitable
def _encode_pair(first: int, second: int) -> int:
    larger = max(first, second)
    return larger * (larger + 1) // 2 + min(first, second)


@inline_jitable
def _get_element(
    genes: Integers, gene: Record, move: Record, offset: int, is_new: bool, is_cycle: bool
) -> int:
    """Return the element at `offset` from the move's origin, before or after the move.

    Beyond the end of a path is an element of its own.
    """
    index = move.origin + move.direction * offset
    if not gene.start <= index < gene.stop:
        if not is_cycle:
            return int(gene.high) + 1
        offset += move.direction * (gene.stop - gene.start) * (1 if index < gene.start else -1)
    return int(
        genes[move.origin + move.direction * (find_source(move, offset) if is_new else offset)]
    )
