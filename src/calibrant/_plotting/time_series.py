"""Time axes, and the plot of an online calibrator's history."""

from typing import TYPE_CHECKING

import numpy as np

from calibrant._data.times import TimeType, assign_time_steps
from calibrant._plotting.style import (
    COLORS,
    GRAY,
    add_legend,
    create_axes,
    escape_plot_label,
    format_axes,
    format_date_axis,
    format_percent_tick,
)
from calibrant._utils.arrays import Array, ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Z_95 = 1.96  # half-width of a 95% normal interval, in standard errors
_MAX_PLOT_POINTS = 120
_SECONDS_PER_DAY = 86_400


def plot_history(history: Array, time_type: TimeType, y_label: str, ax: Axes | None) -> Axes:
    """Plot the observed rate and the mean raw and calibrated probabilities over time.

    Batches with the same day or numeric time are pooled into one point.

    Args:
        history: One row per batch, shape (n_batches, 6). The columns are the time, the total weight, the effective
            sample size, and the weighted sums of the labels, the raw probabilities and the calibrated probabilities.
        time_type: What the times represent.
        y_label: Unescaped label of the y axis.
        ax: The axes to draw on, or None for a new figure.
    """
    ax = ax or create_axes((6.8, 3.6))
    times = history[:, 0]
    steps = times if time_type == "dates" else np.unique(times, return_inverse=True)[1]
    point_indices = assign_time_steps(steps, _MAX_PLOT_POINTS)
    time_sums, weights, sizes, *weighted_sums = (np.bincount(point_indices, column) for column in history.T)
    observed, raw, calibrated = np.array(weighted_sums) / weights
    x = convert_for_axis(time_sums / np.bincount(point_indices), time_type)

    # The Agresti-Coull interval.
    center = (observed * sizes + 2) / (sizes + 4)
    margin = Z_95 * np.sqrt(center * (1 - center) / (sizes + 4))
    ax.vlines(x, (center - margin).clip(0), (center + margin).clip(max=1), color=GRAY, alpha=0.25, linewidth=2)
    legend_entries = [
        (ax.plot(x, observed, "o", color=GRAY, markersize=3)[0], "Observed, with its 95% interval"),
        (ax.plot(x, raw, "--", color=COLORS[1])[0], "Raw scores"),
        (ax.plot(x, calibrated, color=COLORS[0])[0], "Calibrated from earlier labels"),
    ]
    ax.yaxis.set_major_formatter(format_percent_tick)
    add_legend(ax, legend_entries, "lower left", 3, (0, 1))
    format_time_axis(ax, time_type, escape_plot_label(y_label))
    return ax


def convert_for_axis(times: ArrayLike, time_type: TimeType) -> Array:
    """Return `times` as x values for Matplotlib. Dates, given as days since 1970, become datetime64."""
    values = np.asarray(times)
    return (values * _SECONDS_PER_DAY).astype("datetime64[s]") if time_type == "dates" else values


def format_time_axis(ax: Axes, time_type: TimeType, y_label: str) -> None:
    """Format and label the axes of a plot whose x values came from `convert_for_axis`."""
    if time_type == "dates":
        format_date_axis(ax)
    format_axes(ax, {"batches": "Batch", "numbers": "Time", "dates": ""}[time_type], y_label)
