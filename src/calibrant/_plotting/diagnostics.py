"""Plots of calibration over time, of decision curves and of segments."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from calibrant._data.times import Time
from calibrant._plotting import style
from calibrant._plotting.style import COLORS, GRAY
from calibrant._utils.arrays import Array, Label
from calibrant._utils.text import to_printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type TimeSpans = Sequence[tuple[Time, Time]]


def _plot_periods(spans: TimeSpans, change_points: Sequence[Time], intervals: Array, y_label: str, ax: Axes) -> None:
    """Plot one estimate per period in percentage points, and mark the change points.

    Args:
        spans: First and last time of each period.
        intervals: Estimate, lower bound and upper bound for each period, shape (n_periods, 3).
    """
    starts, ends = np.array(spans, object).T
    midpoints = (starts + (ends - starts) / 2).tolist()
    estimates, lows, highs = 100 * intervals.T
    ax.vlines(midpoints, lows, highs, color=COLORS[0], linewidth=5, alpha=0.25)
    ax.plot(midpoints, estimates, color=COLORS[0], marker="o", linewidth=1.2)
    coords = ("data", "axes fraction")
    for time in np.array(change_points, object):
        ax.axvline(time, color=COLORS[1], linestyle="--", linewidth=1.2)
        ax.annotate("change", (time, 1), xycoords=coords, ha="center", va="bottom", color=COLORS[1], fontsize="small")
    if isinstance(starts[0], int):
        ax.locator_params(axis="x", integer=True)
    if isinstance(midpoints[0], float):
        ax.ticklabel_format(axis="x", useOffset=False)
    else:
        style.format_date_axis(ax)
    style.format_axes(ax, "", y_label)


def plot_period_residuals(spans: TimeSpans, change_points: Sequence[Time], residuals: Array, ax: Axes) -> None:
    """Plot each period's observed minus predicted rate, on an axis centered at 0. See `_plot_periods` for shapes."""
    _plot_periods(spans, change_points, residuals, "Seen less stated (points)", ax)
    ax.axhline(0, **style.REFERENCE_LINE_STYLE)
    y_limit = 1.25 * np.abs(ax.get_ylim()).max()
    ax.set_ylim(-y_limit, y_limit)
    ax.text(0.01, 0.98, "stated too low", transform=ax.transAxes, va="top", **style.ANNOTATION_STYLE)
    ax.text(0.01, 0.02, "stated too high", transform=ax.transAxes, va="bottom", **style.ANNOTATION_STYLE)


def plot_period_errors(spans: TimeSpans, change_points: Sequence[Time], errors: Array, ax: Axes) -> None:
    """Plot each period's calibration error. See `_plot_periods` for shapes."""
    _plot_periods(spans, change_points, errors, "Calibration error (points)", ax)
    ax.set_ylim(bottom=0)


def plot_net_benefit(curves: Mapping[Label, Mapping[str, Array]], ax: Axes) -> None:
    """Plot each model's decision curve, with the treat-all and treat-none baselines.

    Args:
        curves: For each model, the columns "threshold", "model" and "treat_all", each of shape (n_thresholds,).
    """
    first_curve = next(iter(curves.values()))
    thresholds, treat_all = first_curve["threshold"], first_curve["treat_all"]
    entries = [
        (ax.plot(thresholds, curve["model"], color=color, linestyle=line_style, linewidth=2)[0], name)
        for (name, curve), color, line_style in zip(curves.items(), cycle(COLORS), cycle(style.LINE_STYLES))
    ]
    entries.append((ax.plot(thresholds, treat_all, color=GRAY, linestyle=":")[0], "Act on all"))
    entries.append((ax.axhline(0, color=GRAY, linewidth=1), "Act on none"))
    max_benefit = max(treat_all.max(), *(curve["model"].max() for curve in curves.values()), 1e-6)
    ax.set(xlim=(0, thresholds[-1]), ylim=(-0.12 * max_benefit, 1.08 * max_benefit))
    ax.xaxis.set_major_formatter(style.format_percent_tick)
    style.add_legend(ax, entries[-style.MAX_LEGEND_ENTRIES :], "upper right")
    style.format_axes(ax, "Act when the probability is at least", "Net benefit")


def get_segments_figsize(n_segments: int) -> tuple[float, float]:
    return 6.2, 1.4 + 0.75 * max(n_segments, 1)


def plot_segments(names: Sequence[str], sizes: Sequence[int], rates: Array, ax: Axes | None) -> Axes:
    """Plot each segment's predicted rate, and its observed rate with a confidence interval.

    Args:
        names: Description of each segment.
        sizes: Number of observations in each segment.
        rates: Predicted rate, observed rate, lower bound and upper bound, shape (n_segments, 4).
    """
    ax = ax or style.create_axes(get_segments_figsize(len(names)))
    for index, (predicted, observed, low, high) in enumerate(rates):
        hollow = ax.plot(predicted, index, "o", color=GRAY, markerfacecolor="white", markeredgewidth=1.5, zorder=3)[0]
        ax.hlines(index, low, high, color=COLORS[1], linewidth=6, alpha=0.3)
        filled = ax.plot(observed, index, "o", color=COLORS[1], zorder=3)[0]
        # The name goes above its interval, because a long tick label would shrink the axes.
        name = textwrap.shorten(to_printable(names[index]), 70, placeholder="…").replace("$", r"\$")
        label = f"{name}  ({sizes[index]:,} rows)"
        ax.text(0.01, index - 0.2, label, transform=ax.get_yaxis_transform(), fontsize="small")
    if names:
        style.add_legend(ax, [(hollow, "Stated"), (filled, "Seen, with its interval")], "lower right", 2, (1, 1))
    else:
        ax.text(0.5, 0.5, "No segment stands out", transform=ax.transAxes, ha="center", color=GRAY)
    ax.set(xlim=(0, None), ylim=(max(len(names), 1) - 0.6, -0.6), yticks=[])
    ax.xaxis.set_major_formatter(style.format_percent_tick)
    style.format_axes(ax, "Rate", "")
    ax.spines["left"].set_visible(False)
    return ax
