"""Reliability diagrams: the choice of axis scale, and the drawing of curves with a histogram of the predictions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Protocol, cast

import numpy as np

from calibrant._kernels.logistic import logit, sigmoid
from calibrant._plotting import style
from calibrant._utils.arrays import TINY, Array

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

# A linear axis cannot resolve predictions of which more than this fraction lie within this distance of 0 or 1.
_MIN_ENDPOINT_FRACTION = 0.6
_ENDPOINT_DISTANCE = 0.05
_MIN_AXIS_PROB = 1e-7
_MAX_CLIPPED_FRACTION = 0.002  # Fraction of the expected events that may lie below the axis limits.
_LINEAR_AXIS_MARGIN = 0.012
_LOGIT_AXIS_MARGIN = 0.4
_LINEAR_AXIS_SPANS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 1.0])
_MAX_TICKS = 6
_LONG_LABEL_THRESHOLD = 1e-4  # Ticks nearer than this to 0 or 1 have long labels, so fewer of them fit.
_MAX_CREDIBLE_BANDS = 2  # More bands would occlude each other.
_BAND_SMOOTHING_WIDTH = 0.02  # Kernel bandwidth, as a fraction of the axis, that removes Monte Carlo noise from a band.
_N_PLOT_POINTS = 200
_DISCRETE_METHODS = ("levels", "binned")


class CurveLike(Protocol):
    """The attributes that drawing needs. `calibrant.Reliability` documents them."""

    @property
    def method(self) -> str: ...
    @property
    def predicted(self) -> Array: ...
    @property
    def observed(self) -> Array: ...
    @property
    def low(self) -> Array: ...
    @property
    def high(self) -> Array: ...
    @property
    def share(self) -> Array: ...
    @property
    def top_label(self) -> bool: ...
    @property
    def scores(self) -> Array: ...
    @property
    def density(self) -> Array: ...


def is_concentrated_near(endpoint: int, curve: CurveLike) -> bool:
    """Return whether most predictions lie near `endpoint` (0 or 1), without all being equal to it."""
    distances = np.abs(curve.predicted - endpoint)
    nearby_fraction = curve.share[distances < _ENDPOINT_DISTANCE].sum()
    return bool(nearby_fraction > _MIN_ENDPOINT_FRACTION and curve.share[distances > 0].any())


def _get_visible_values(curve: CurveLike) -> Array:
    """Return the x and y values that the axes must include. A smooth curve's sparse tails are excluded."""
    points = np.stack([curve.predicted, curve.observed])
    if curve.method != "smooth":
        return points.ravel()
    event_mass = curve.share * points.max(axis=0)
    non_event_mass = curve.share * (1 - points.min(axis=0))
    lower_tail = np.cumsum(event_mass) / (event_mass.sum() + TINY)
    upper_tail = np.cumsum(non_event_mass[::-1])[::-1] / (non_event_mass.sum() + TINY)
    is_visible = (lower_tail >= _MAX_CLIPPED_FRACTION) & (upper_tail >= _MAX_CLIPPED_FRACTION / 10)
    return (points[:, is_visible] if is_visible.any() else points).ravel()


@dataclass(frozen=True)
class AxisScale:
    """The limits and the scale (linear or logit) that a diagram's x and y axes have in common."""

    low: float
    high: float
    is_logit: bool

    @classmethod
    def from_curves(cls, curves: Sequence[CurveLike], logit_axis: bool | None = None) -> AxisScale:
        """Return a scale that fits `curves`. If `logit_axis` is None, the logit scale is used for rare events."""
        values = np.concatenate([_get_visible_values(curve) for curve in curves])
        if logit_axis is None:
            logit_axis = all(is_concentrated_near(0, curve) for curve in curves)
        if logit_axis:
            interior = values[(values > 0) & (values < 1)].clip(_MIN_AXIS_PROB, 1 - _MIN_AXIS_PROB)
            logit_limits = logit(np.array([interior.min(), interior.max()] if len(interior) else [0.01, 0.99]))
            low, high = sigmoid(logit_limits + np.array([-1, 1]) * _LOGIT_AXIS_MARGIN).tolist()
            return cls(low, high, is_logit=True)
        # A linear axis has a round length, and starts at 0 or ends at 1.
        error_bars = [np.append(curve.low, curve.high) for curve in curves if curve.method in _DISCRETE_METHODS]
        values = np.concatenate([values, *error_bars])
        extents = np.array([values.max(), 1 - values.min()])
        span_from_zero, span_from_one = _LINEAR_AXIS_SPANS[np.searchsorted(_LINEAR_AXIS_SPANS, extents - 1e-9)]
        low, high = (0.0, span_from_zero) if span_from_zero < 1 else (1 - span_from_one, 1.0)
        margin = _LINEAR_AXIS_MARGIN * (high - low)
        return cls(low - margin, high + margin, is_logit=False)

    def _transform_probs(self, probs: Array) -> Array:
        return logit(probs.clip(1e-12, 1 - 1e-12)) if self.is_logit else probs

    def to_axis_fraction(self, probs: Array) -> Array:
        """Convert probabilities to axes coordinates, in which `low` is 0 and `high` is 1."""
        start, end = self._transform_probs(np.array([self.low, self.high]))
        return (self._transform_probs(probs) - start) / (end - start)

    def to_probability(self, fractions: Array) -> Array:
        """Invert `to_axis_fraction`."""
        start, end = self._transform_probs(np.array([self.low, self.high]))
        values = start + fractions * (end - start)
        return sigmoid(values) if self.is_logit else values

    def compute_bin_edges(self) -> Array:
        """Return the histogram's bin edges. On a linear scale the bins are centered on round values."""
        if self.is_logit:
            return self.to_probability(np.linspace(0, 1, 41))
        return self.to_probability((np.arange(52) / 50 - 0.01 + _LINEAR_AXIS_MARGIN) / (1 + 2 * _LINEAR_AXIS_MARGIN))

    def compute_logit_ticks(self) -> list[float]:
        """Return the densest series of round probabilities that fits on a logit axis."""
        for mantissas in ([1, 2, 5], [1, 3], [1]):
            lower_ticks = np.outer(10.0 ** np.arange(-7, 0), mantissas).ravel()
            lower_ticks = lower_ticks[lower_ticks < 0.3]
            ticks = np.concatenate([lower_ticks, [0.5], 1 - lower_ticks[::-1]])
            ticks = ticks[(ticks >= self.low) & (ticks <= self.high)]
            if len(ticks) <= _MAX_TICKS:
                break
        has_short_labels = self.low > _LONG_LABEL_THRESHOLD and self.high < 1 - _LONG_LABEL_THRESHOLD
        max_ticks = _MAX_TICKS if has_short_labels else _MAX_TICKS * 2 // 3
        return ticks[:: max(1, math.ceil(len(ticks) / max_ticks))].tolist()


def _set_axis_scale(ax: Axes, scale: AxisScale) -> None:
    from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator

    if scale.is_logit:
        ax.set(xscale="logit", yscale="logit")
    for axis in (ax.xaxis, ax.yaxis):
        locator = FixedLocator(scale.compute_logit_ticks()) if scale.is_logit else MaxNLocator(6, steps=[1, 2, 5, 10])
        axis.set_major_locator(locator)
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(style.format_percent_tick)
    ax.set(xlim=(scale.low, scale.high), ylim=(scale.low, scale.high), box_aspect=1)


def _find_histogram_axes(ax: Axes) -> Axes | None:
    """Return the inset that holds the histogram of predictions, or None if `ax` has no diagram yet."""
    return next((cast("Axes", child) for child in ax.child_axes if child.get_label() == "predictions"), None)


def _init_diagram_axes(ax: Axes, is_top_label: bool) -> Axes:
    """Draw the diagonal and the labels, and return a new inset for the histogram."""
    ax.plot([0, 1], [0, 1], transform=ax.transAxes, **style.REFERENCE_LINE_STYLE)
    if is_top_label:
        upper_label, lower_label = "under-confident", "over-confident"
        style.format_axes(ax, "Stated confidence", "How often it was right")
    else:
        upper_label, lower_label = "stated too low", "stated too high"
        style.format_axes(ax, "Predicted probability", "How often it happened")
    ax.text(0.03, 0.97, upper_label, ha="left", va="top", transform=ax.transAxes, **style.ANNOTATION_STYLE)
    ax.text(0.97, 0.03, lower_label, ha="right", va="bottom", transform=ax.transAxes, **style.ANNOTATION_STYLE)
    inset = ax.inset_axes((0, 1.015, 1, 0.1), sharex=ax, label="predictions")
    inset.tick_params(bottom=False, labelbottom=False, left=False, labelleft=False)
    inset.spines[:].set_visible(False)
    inset.grid(False)
    inset.text(-0.03, 0.6, "Rows", transform=inset.transAxes, ha="right", color=style.GRAY, fontsize="small")
    return inset


def _draw_histogram(ax: Axes, curve: CurveLike, edges: Array, color: str, is_filled: bool) -> None:
    heights, _ = np.histogram(curve.scores.clip(edges[0], edges[-1]), edges, weights=curve.density)
    alpha, line_width = (0.45, 0) if is_filled else (0.8, 1)
    ax.stairs(heights, edges, fill=is_filled, color=color, alpha=alpha, linewidth=line_width)


def _resample_curve(curve: CurveLike, scale: AxisScale) -> list[Array]:
    """Return x, y and the smoothed lower and upper band, at points that are evenly spaced on the axis."""
    x, y, low, high = map(scale.to_axis_fraction, (curve.predicted, curve.observed, curve.low, curve.high))
    grid = np.linspace(max(x[0], 0), min(x[-1], 1), _N_PLOT_POINTS)
    kernel = np.exp(-np.square((grid[:, None] - grid) / _BAND_SMOOTHING_WIDTH) / 2)
    mean = np.interp(grid, x, y)
    band = [mean + kernel @ np.interp(grid, x, bound - y) / kernel.sum(axis=1) for bound in (low, high)]
    return [scale.to_probability(values).clip(0, 1) for values in (grid, mean, *band)]


def _draw_points(ax: Axes, curve: CurveLike, scale: AxisScale, color: str, marker: str) -> Artist:
    """Draw markers with error bars. A point off the scale, such as 0 on a logit axis, is hollow and at the edge."""
    x, y, low, high = np.clip([curve.predicted, curve.observed, curve.low, curve.high], scale.low, scale.high)
    ax.vlines(x, low, high, color=color, linewidth=1.4, alpha=0.6)
    sizes = 14 + 60 * np.sqrt(curve.share / curve.share.max())
    face_colors = np.where(y == curve.observed, color, "white").tolist()
    return ax.scatter(x, y, sizes, face_colors, edgecolors=color, marker=marker, zorder=3, clip_on=False)


def _draw_line(ax: Axes, curve: CurveLike, scale: AxisScale, color: str, line_style: str, n_curves: int) -> Artist:
    """Draw a smooth or isotonic curve, which is one of `n_curves` in the diagram."""
    if curve.method == "smooth":
        x, y, low, high = _resample_curve(curve, scale)
        if n_curves <= _MAX_CREDIBLE_BANDS:
            ax.fill_between(x, low, high, color=color, alpha=0.2 if n_curves == 1 else 0.13, linewidth=0)
    else:  # The round trip moves 0 and 1 to finite positions on a logit axis.
        x, y = (scale.to_probability(scale.to_axis_fraction(probs)) for probs in (curve.predicted, curve.observed))
    line_width = 2.2 if n_curves <= style.MAX_LEGEND_ENTRIES else 0.8
    return ax.plot(x, y, color=color, linestyle=line_style, linewidth=line_width)[0]


def select_axis_scale(ax: Axes, curves: Sequence[CurveLike], logit_axis: bool | None) -> AxisScale:
    """Return the scale for drawing `curves` on `ax`. An existing diagram keeps its scale type and never shrinks."""
    if _find_histogram_axes(ax) is None:
        return AxisScale.from_curves(curves, logit_axis)
    scale = AxisScale.from_curves(curves, ax.get_xscale() == "logit")
    low, high = ax.get_xlim()
    return replace(scale, low=min(scale.low, low), high=max(scale.high, high))


def draw_curves(ax: Axes, curves: Sequence[CurveLike], scale: AxisScale) -> list[Artist]:
    """Add `curves` and their histograms to the diagram on `ax`, and return a legend handle for each."""
    _set_axis_scale(ax, scale)
    histogram_ax = _find_histogram_axes(ax) or _init_diagram_axes(ax, curves[0].top_label)
    handles = []
    # Each earlier curve left one patch in the histogram, so the style cycles continue where they stopped.
    for index, curve in enumerate(curves, start=len(histogram_ax.patches)):
        color = style.COLORS[index % len(style.COLORS)]
        if curve.method in _DISCRETE_METHODS:
            handles.append(_draw_points(ax, curve, scale, color, style.MARKERS[index % len(style.MARKERS)]))
        else:
            line_style = style.LINE_STYLES[index % len(style.LINE_STYLES)]
            handles.append(_draw_line(ax, curve, scale, color, line_style, len(curves)))
        _draw_histogram(histogram_ax, curve, scale.compute_bin_edges(), color, is_filled=len(curves) == 1)
    return handles
