"""The rows that the search uses. A long series is binned, and then reduced to a few segments."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bharal.data.series import Series, interpolate_input, interpolate_missing, is_piecewise_constant
from bharal.data.table import Floats
from bharal.dynamics.options import DEFAULT_CONFIG, DynamicsConfig
from bharal.expression.normal_form import Product
from bharal.expression.tree import Variable
from bharal.models.dynamics.model import format_lag_name
from bharal.models.metrics import compute_rms

_BIN_DEGREE = 4  # of the polynomial that is fitted to each bin
_BIN_VARIANCE = 3.5  # that polynomial's variance at the center, over that of the bin's mean


class HiddenState(NamedTuple):
    """A state with no measurements.

    Any multiple of it would fit equally well, so `coupling` fixes its scale: the rate of the state
    `anchor` includes that term with the coefficient 1. A template may fix the scale instead.
    """

    name: str
    source: int  # the measured state whose process noise it shares
    anchor: int | None = None
    coupling: Product = ()
    unit: str | None = None  # None if the user gives it, or gives no units
    decay_rate: float = 0.0  # k, if the anchor's rate starts as `coupling - k*anchor`


@dataclass(frozen=True)
class SeriesSample:
    """A series to fit.

    A rate's variables are the measured states, the hidden states and the inputs, for each lag.
    """

    series: Series
    time_step: float | None  # None in continuous time
    lag_count: int
    is_held: tuple[bool, ...]  # whether each input is piecewise constant
    config: DynamicsConfig
    first_values: Floats  # by run and measured state: its first row, before any binning
    hidden: tuple[HiddenState, ...] = ()
    noise_reduction: float = 1.0  # the table's noise SD over the sample's, from binning
    outlier_states: tuple[int, ...] = ()  # the state of each value that was removed

    def remove_outliers(self, mask: Any) -> SeriesSample:
        """Return the sample with the values that `mask` marks, by row and state, set to NaN."""
        series = replace(self.series, values=np.where(mask, np.nan, self.series.values))
        states = (*self.outlier_states, *np.nonzero(mask)[1].tolist())
        return replace(self, series=series, outlier_states=states)

    @property
    def state_names(self) -> list[str]:
        """The names of the measured states, and then of the hidden ones."""
        return [*self.series.states, *(state.name for state in self.hidden)]

    @property
    def sources(self) -> list[int]:
        """For each state, the measured state whose noise model it has."""
        return [*range(len(self.series.states)), *(state.source for state in self.hidden)]

    @property
    def couplings(self) -> dict[int, Product]:
        """The term that each anchor's rate includes beside its fitted terms, by anchor."""
        return {x.anchor: x.coupling for x in self.hidden if x.anchor is not None}

    @property
    def input_terms(self) -> list[Product]:
        """Each input as a term of a rate."""
        indices = range(len(self.state_names), len(self.state_names) + len(self.series.inputs))
        return [((Variable(index), 1.0),) for index in indices]

    def list_driving_states(self, anchor: int) -> list[int]:
        """Return the hidden state coupled to `anchor`, the one coupled to that, and so on."""
        chain = [anchor]
        for index, hidden in enumerate(self.hidden, len(self.series.states)):
            chain += [index] * (hidden.anchor == chain[-1])
        return chain[1:]

    @property
    def run_labels(self) -> list[str]:
        """The labels of the table's runs, of which `series` may have several segments each."""
        return [*dict.fromkeys(self.series.labels)]

    @property
    def variable_names(self) -> list[str]:
        """The names of a rate's variables."""
        names = (*self.state_names, *self.series.inputs)
        return [format_lag_name(name, lag) for lag in range(self.lag_count + 1) for name in names]

    @cached_property
    def state_scales(self) -> Floats:
        """Each measured state's root mean square, or 1 if that is 0."""
        return np.array([compute_rms(x[~np.isnan(x)]) or 1.0 for x in self.series.values.T])

    @cached_property
    def state_sds(self) -> Floats:
        """Each measured state's standard deviation."""
        return np.nanstd(self.series.values / self.state_scales, axis=0) * self.state_scales

    @cached_property
    def angle_indices(self) -> list[int]:
        """The variables that may be angles: of a wide range, and with small steps.

        In a driven system an angle also changes sign, unless it is the time.
        """
        min_range, (quantile, max_step) = self.config.min_angle_range, self.config.max_angle_step
        series = self.series
        columns = (x[~np.isnan(x)] for x in np.c_[series.values, series.forcing].T)
        names, is_driven = series.states + series.inputs, bool({*series.inputs} - {series.time})
        return [
            index + len(self.hidden) * (index >= len(self.series.states))
            for index, x in enumerate(columns)
            if np.ptp(x) > min_range and np.quantile(abs(np.diff(x)), quantile) < max_step
            if not is_driven or names[index] == series.time or x.min() < 0 < x.max()
        ]

    @cached_property
    def input_curves(self) -> list[list[Any]]:
        """The interpolant of each input, by run and input."""
        times, inputs = self.series.times, self.series.forcing.T
        return [
            [interpolate_input(times[run], x[run], self.is_held[i]) for i, x in enumerate(inputs)]
            for run in self.series.iterate_runs()
        ]

    def evaluate_inputs(self, rows: Any, fraction: float, order: int = 0) -> Floats:
        """Return each input's derivative of `order` at `fraction` of the interval after `rows`."""
        series = self.series
        values = np.zeros((len(series.inputs), len(rows)))
        times = series.times[rows] + fraction * np.r_[np.diff(series.times), 0][rows]
        run_indices = series.get_run_indices()[rows]
        for run in np.unique(run_indices) if series.inputs else ():
            in_run = run_indices == run
            values[:, in_run] = [curve(times[in_run], order) for curve in self.input_curves[run]]
        return values


def take_sample(
    series: Series,
    time_step: float | None,
    lag_count: int,
    config: DynamicsConfig = DEFAULT_CONFIG,
    keeps_every_run: bool = False,
) -> SeriesSample:
    """Return a sample of `series`, with missing inputs interpolated."""
    is_held, original = tuple(map(is_piecewise_constant, series.forcing.T)), series
    sample = SeriesSample(series, time_step, lag_count, is_held, config, series.values[:0])
    if (is_missing := np.isnan(series.forcing)).any():
        interpolated = sample.evaluate_inputs(np.arange(len(series.times)), 0.0).T
        series = replace(series, forcing=np.where(is_missing, interpolated, series.forcing))
    row_count = int(np.clip(config.max_value_count // len(series.states), *config.row_count_range))
    width = 1 if time_step else _choose_bin_width(series, row_count, config)
    series = _average_bins(series, width, is_held) if width > 1 else series
    segment_count = max(config.segment_count, len(series.labels) * keeps_every_run)
    segments = _select_segments(series, row_count, lag_count + 2, segment_count, keeps_every_run)
    reduction = max(width / _BIN_VARIANCE, 1.0) ** 0.5 if width > _BIN_DEGREE + 1 else 1.0
    run_indices = {label: index for index, label in enumerate(series.labels)}
    runs, first_rows = [run_indices[label] for label in segments.labels], segments.bounds[:-1]
    begins_run = segments.times[first_rows] == series.times[series.bounds[runs]]
    first_values = segments.values[first_rows]
    first_values[begins_run] = original.values[original.bounds[runs]][begins_run]
    return replace(sample, series=segments, first_values=first_values, noise_reduction=reduction)


def select_dense_rows(sample: SeriesSample) -> SeriesSample | None:
    """Return the segments with the shortest intervals, if a state changes fast between rows."""
    series, step_rows = sample.series, sample.series.find_step_rows()
    if sample.time_step or compute_roughness(series).max() < sample.config.fast_roughness:
        return None
    rows, intervals = np.arange(len(series.times)), np.diff(series.times)[step_rows]
    multiple, quantile = sample.config.dense_interval_limit
    ends = np.setdiff1d(
        rows[:-1], step_rows[intervals < multiple * np.quantile(intervals, quantile)]
    )
    segments = [s for s in np.split(rows, ends + 1) if len(s) > 1 and _has_every_state(series, s)]
    if not segments:
        return None
    dense = series.select_runs(segments)
    return replace(sample, series=dense, first_values=dense.values[dense.bounds[:-1]])


def _has_every_state(series: Series, rows: Any) -> bool:
    return not np.isnan(series.values[rows]).all(axis=0).any()


def is_undersampled(sample: SeriesSample) -> bool:
    """Return whether a state changes so much between rows that smoothing would see only noise."""
    lag1, lag2 = compute_roughness(sample.series), compute_roughness(sample.series, 2)
    is_oscillating = lag2 > sample.config.oscillation_roughness_ratio * lag1
    return bool(((lag1 > sample.config.unsmoothable_roughness) & is_oscillating).any())


def compute_roughness(series: Series, lag: int = 1) -> Floats:
    """Return 1 minus each state's autocorrelation at `lag` rows. It is about 1 for white noise."""
    runs = series.get_run_indices()
    differences = (series.values[lag:] - series.values[:-lag])[runs[lag:] == runs[:-lag]]
    ratios = np.zeros(len(series.states))
    for state, (change, column) in enumerate(zip(differences.T, series.values.T, strict=True)):
        change, column = change[~np.isnan(change)], column[~np.isnan(column)]
        if len(change) and np.ptp(column):
            ratios[state] = (compute_rms(change) / compute_rms(column - column.mean())) ** 2
    return ratios / 2


def _choose_bin_width(series: Series, row_count: int, config: DynamicsConfig) -> int:
    """Return an odd width that approaches `row_count` bins without blurring any column."""
    names, values = series.states + series.inputs, np.c_[series.values, series.forcing]
    combined, total = replace(series, states=names, values=values), len(series.times)
    max_width = min(total / row_count + 2, np.diff(series.bounds).min() / config.segment_count)
    width, noise_roughness = 1, compute_roughness(combined)
    while total > row_count * width:
        if (wider := int(config.bin_width_growth * width + 2) | 1) > max_width:
            break
        if (compute_roughness(combined, wider) - noise_roughness).max() > config.max_bin_roughness:
            break
        width = wider
    return width


def _average_bins(series: Series, width: int, is_held: tuple[bool, ...]) -> Series:
    """Return the center row of each bin of `width` rows, smoothed by a local polynomial."""
    half = width // 2
    rows = [np.arange(run.start + half, run.stop - half, width) for run in series.iterate_runs()]
    centers = series.select_runs(rows)
    # A held input takes its mean until the next center, so that a step keeps its effect.
    areas = series.forcing[:-1] * np.diff(series.times)[:, None]
    steps = centers.find_step_rows()
    means = (
        np.add.reduceat(areas, np.concatenate(rows))[steps] / np.diff(centers.times)[steps, None]
    )
    centers.forcing[steps] = np.where(is_held, means, centers.forcing[steps])
    if width <= _BIN_DEGREE + 1:
        return centers
    bins = np.concatenate(rows)[:, None] + np.arange(-half, half + 1)
    offsets = series.times[bins] - centers.times[:, None]
    offsets = offsets / np.ptp(offsets, axis=1)[:, None]
    powers, values = (
        np.polynomial.polynomial.polyvander(offsets, _BIN_DEGREE),
        centers.values.copy(),
    )
    for smoothed, column in zip(values.T, series.values.T, strict=True):
        is_measured = ~np.isnan(column[bins])
        side_counts = np.minimum(is_measured[:, :half].sum(1), is_measured[:, half:].sum(1))
        usable = side_counts > _BIN_DEGREE / 2
        weights = np.linalg.pinv(powers[usable] * is_measured[usable, :, None])[:, 0]
        smoothed[usable] = (weights * np.nan_to_num(column[bins[usable]])).sum(axis=1)
    return replace(centers, values=values)


def _select_segments(
    series: Series, row_count: int, min_length: int, segment_count: int, keeps_every_run: bool
) -> Series:
    """Return about `row_count` rows, in evenly spaced segments that each measure every state."""
    if len(series.times) <= row_count:
        return series
    runs = [np.arange(run.start, run.stop) for run in series.iterate_runs()]
    splits = (np.array_split(run, -(-len(run) * segment_count // row_count)) for run in runs)
    segments = [rows for split in splits for rows in split if len(rows) >= min_length]
    if not (segments := [rows for rows in segments if _has_every_state(series, rows)]):
        values = [interpolate_missing(series.times[run], series.values[run]) for run in runs]
        filled = replace(series, values=np.concatenate(values))  # a state is rarely measured
        return _select_segments(filled, row_count, min_length, segment_count, keeps_every_run)
    selected_count = max(int(row_count / np.mean([*map(len, segments)])), 1)
    indices = np.unique(np.linspace(0, len(segments) - 1, selected_count, dtype=int))
    if keeps_every_run:
        segment_runs = series.get_run_indices()[[rows[0] for rows in segments]]
        indices = np.union1d(indices, np.unique(segment_runs, return_index=True)[1])
    return series.select_runs([segments[index] for index in indices])
