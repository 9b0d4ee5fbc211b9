"""The colors, axes, labels and legends that all plots share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.ticker import FuncFormatter, NullLocator, ScalarFormatter
lazy from matplotlib import pyplot

from bharal.expression.printer import format_number

BLACK, GRAY, LIGHT_GRAY, BLUE, ORANGE = "#22272e", "#6b7684", "#aab2bd", "#2563a8", "#d9711a"
# Each group has its own marker too, for monochrome print and for color-blind readers.
GROUP_COLORS = BLUE, ORANGE, "#1b8a6b", "#a8479b", "#8a6d1b", BLACK
GROUP_MARKERS = "os^Dv<"

_CHARACTERS_PER_INCH = 11
# By maximum number of points: the area and the opacity of a marker.
_MARKER_STYLES = {100: (26, 0.85), 400: (15, 0.7), np.inf: (9, 0.5)}
# An arrow that starts at a bar through the origin, and points up.
_ARROW = Path(
    [(-0.3, 0), (0.3, 0), (0, 0), (0, 1), (-0.25, 0.65), (0, 1), (0.25, 0.65)],
    [Path.MOVETO, Path.LINETO, Path.MOVETO, Path.LINETO, Path.MOVETO, Path.LINETO, Path.LINETO],
)
_MAX_SUBDIVIDED_RATIO = 70  # of a log axis' ends; a shorter axis also labels 2 and 5
# A dilution series has this many doses, each this many times the one before.
_MIN_DOSE_COUNT, _MIN_DILUTION_FACTOR = 5, 1.7
# On an axis with 0 apart, as fractions of the gap from 0 to the least positive value:
_ZERO_HALF_WIDTH, _BREAK_POSITION = 0.25, 0.55


def prepare_axes(ax: Axes | None, x_label: str = "", y_label: str = "") -> Axes:
    """Label and return `ax`, or the axes of a new figure if it is None."""
    if ax is None:
        ax = pyplot.subplots(layout="constrained")[1]
    ax.set_xlabel(format_label(x_label), parse_math=False)
    ax.set_ylabel(format_label(y_label), parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def format_label(text: Any, max_length: int = 40) -> str:
    """Return `text` as one line of `max_length` at most. Draw it with `parse_math=False`."""
    line = "".join(char if char.isprintable() else " " for char in str(text))
    return line if len(line) <= max_length else line[: max_length - 1] + "…"


def needs_log_scale(values: Any, min_ratio: float = 100) -> bool:
    """Return whether `values` span a factor of `min_ratio`, and not only by an outlier near 0."""
    values = values[np.isfinite(values)]
    if not len(values) or not 0 < min_ratio * values.min() <= values.max():
        return False
    return bool(np.median(values) < values.max() / 4)


def set_scale(ax: Axes, axis_name: str, is_log: bool) -> None:
    """Make axis "x" or "y" logarithmic or linear, with tick labels that are plain numbers."""
    axis, scale = getattr(ax, f"{axis_name}axis"), "log" if is_log else "linear"

    def format_minor_tick(value: float, _: Any) -> str:
        low, high = axis.get_view_interval()
        is_labelled = high < _MAX_SUBDIVIDED_RATIO * low and f"{value:.0e}"[0] in "25"
        return _format_tick(value) if is_labelled else ""

    if axis.get_scale() != scale:
        ax.set(**{f"{axis_name}scale": scale})
    if is_log:
        axis.set_major_formatter(FuncFormatter(_format_tick))
        axis.set_minor_formatter(FuncFormatter(format_minor_tick))
    elif isinstance(formatter := axis.get_major_formatter(), ScalarFormatter):
        formatter.set_useOffset(False)


def _format_tick(value: float, _: Any = None) -> str:
    return format_number(float(f"{value:g}"))


class InputAxis(NamedTuple):
    """The x axis of a numeric input. A logarithmic one shows any 0 apart, left of a break."""

    is_log: bool = False
    has_zero: bool = False
    low: float = 0.0  # on a logarithmic axis, the least positive value
    high: float = 0.0

    @classmethod
    def choose(cls, values: Any) -> InputAxis:
        """Return a logarithmic axis if `values` other than 0 span decades or are dilutions."""
        positive = values[values > 0]
        doses = np.unique(positive)
        is_dilution = len(doses) >= _MIN_DOSE_COUNT
        is_dilution = is_dilution and np.diff(np.log(doses)).min() >= np.log(_MIN_DILUTION_FACTOR)
        if (values < 0).any() or not (is_dilution or needs_log_scale(positive)):
            return cls()
        return cls(True, len(positive) < len(values), doses[0], doses[-1])

    def make_grid(self, values: Any, size: int) -> Any:
        """Return `size` evenly spaced points over `values`, after three zeros if 0 is apart."""
        if not self.is_log:
            return np.linspace(values.min(), values.max(), size)
        positive = values[values > 0] if values.any() else np.array([self.low, self.high])
        grid = np.geomspace(positive.min(), positive.max(), size)
        return np.r_[0.0, 0.0, 0.0, grid] if values.min() == 0 else grid

    def locate_grid(self, grid: Any) -> Any:
        """Return where to draw `grid`. Its zeros become a short segment, and a gap."""
        if not self.has_zero or grid[0] > 0:
            return grid
        return np.r_[np.array([-1, 1, np.nan]) * _ZERO_HALF_WIDTH * self.low, grid[3:]]

    def configure(self, ax: Axes) -> None:
        """Set the scale and the ticks of the x axis of `ax`."""
        if not self.has_zero:
            return set_scale(ax, "x", self.is_log)
        low, high = np.log10([self.low, self.high])
        ax.set_xscale("symlog", linthresh=self.low, linscale=(high - low) / 7)
        exponents = np.arange(np.ceil(low - 1e-9), high + 1e-9)
        max_tick_count = max(_measure_width_in_characters(ax) // 7, 2)
        stride = max(int(np.ceil(len(exponents) / max_tick_count)), 1)
        decades = 10.0 ** exponents[stride // 2 :: stride]  # a narrow axis has no room beside 0
        ticks = [0.0, *(decades if len(exponents) > 1 else (self.low, self.high))]
        ax.set_xticks(ticks, [*map(_format_tick, ticks)])
        ax.xaxis.set_minor_locator(NullLocator())
        ax.set_xlim(-2 * _ZERO_HALF_WIDTH * self.low, 10 ** (high + 0.04 * (high - low)))
        options: dict[str, Any] = {"ha": "center", "va": "center"}
        position = _BREAK_POSITION * self.low
        label = ax.text(position, 0, "//", transform=ax.get_xaxis_transform(), **options)
        label.set_bbox({"facecolor": "white", "linewidth": 0, "pad": 0})
        return None


def set_category_ticks(ax: Axes, names: Sequence[str]) -> None:
    """Label the x positions 0, 1, ... with `names`, rotated if they would overlap."""
    labels = [format_label(name, 18) for name in names]
    overlaps = len(labels) * max(map(len, labels)) > _measure_width_in_characters(ax)
    rotation: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(range(len(labels)), labels, parse_math=False, **(rotation if overlaps else {}))
    ax.set_xlim(-0.6, len(labels) - 0.4)


def draw_points(ax: Axes, x: Any, y: Any, total_count: int, **overrides: Any) -> None:
    """Draw a scatter plot, whose markers shrink and fade as the plot's `total_count` grows."""
    area, alpha = next(style for limit, style in _MARKER_STYLES.items() if total_count <= limit)
    defaults: dict[str, Any] = {"s": area, "color": BLUE, "alpha": alpha, "linewidths": 0}
    ax.scatter(x, y, **defaults | overrides)


def draw_crosses(ax: Axes, x: Any, y: Any, color: Any) -> None:
    """Draw the marker of an outlier at each point."""
    ax.scatter(x, y, 55, color=color, marker="x", linewidths=1.6, zorder=4)


def draw_arrows(ax: Axes, x: Any, y: Any, color: Any, degrees: float) -> None:
    """Draw an arrow from each point, turned by `degrees` counterclockwise from upward."""
    marker = MarkerStyle(_ARROW).rotated(deg=degrees)
    ax.scatter(x, y, 400, marker=marker, facecolors="none", edgecolors=color, linewidths=0.9)


def draw_legend(ax: Axes, handles: Sequence[Any], names: Iterable[str], title: str = "") -> None:
    """Draw a legend above `ax`, in which `names` and `title` are not parsed as math."""
    labels = [*map(format_label, names)]
    legend = ax.legend(
        handles,
        [" "] * len(handles),
        title=format_label(title),
        frameon=False,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=max(int(_measure_width_in_characters(ax)) // (max(map(len, labels)) + 6), 1),
        alignment="left",
        columnspacing=1.2,
        borderaxespad=0,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
    legend.get_title().set_parse_math(False)


def _measure_width_in_characters(ax: Axes) -> float:
    return _CHARACTERS_PER_INCH * ax.bbox.width / ax.figure.dpi
