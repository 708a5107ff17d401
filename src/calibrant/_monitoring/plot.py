"""Plots of a monitor's history."""

from typing import TYPE_CHECKING

import numpy as np

from calibrant._data.times import TimeType, assign_time_steps
from calibrant._kernels.logistic import logit
from calibrant._monitoring.batch import StreamSchema
from calibrant._monitoring.eprocess import EProcess
from calibrant._monitoring.score_shift import MAX_PSI
from calibrant._plotting.style import COLORS, GRAY, add_legend, create_axes, escape_plot_label
from calibrant._plotting.time_series import Z_95, convert_for_axis, format_time_axis
from calibrant._summary.bins import BinStatistics
from calibrant._utils.arrays import Array

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes


def _sum_history_by_step(e_process: EProcess, problem_index: int) -> tuple[Array, BinStatistics]:
    """Return the mean time of each nonempty time step, and one problem's statistics of shape (n_steps, n_bins).

    Several history windows fall into the same time step if its labels arrived in several batches.
    """
    times = np.array([(window.start + window.end) / 2 for window in e_process.history])
    steps = assign_time_steps(times, len(times))
    sums = np.zeros((5, steps.max() + 1, e_process.n_bins))
    for step, window in zip(steps, e_process.history, strict=True):
        sums[:, step] += window.bin_stats[:, problem_index]
    is_nonempty = sums[0].any(axis=1)
    return (np.bincount(steps, times) / np.bincount(steps))[is_nonempty], BinStatistics(sums[:, is_nonempty])


def _estimate_logit_shifts(bin_stats: BinStatistics) -> tuple[Array, Array]:
    """Approximate the logit shift and its standard error in each step, from statistics of shape (n_steps, n_bins)."""
    totals = bin_stats.sum(axis=1)
    predicted = totals.mean_prediction.clip(1e-9, 1 - 1e-9)
    observed = (totals.event_rate * totals.effective_n + predicted / 2) / (totals.effective_n + 0.5)
    mean_variance = ((bin_stats.predicted * (1 - bin_stats.mean_prediction)).sum(axis=1) / totals.weight).clip(1e-9)
    # If the predictions vary, a shift of every logit moves the logit of their mean by less.
    attenuation = (predicted * (1 - predicted) / mean_variance).clip(1, 10)
    return (logit(observed) - logit(predicted)) * attenuation, 1 / np.sqrt(totals.effective_n * mean_variance)


def plot_shift_history(e_process: EProcess, schema: StreamSchema, tolerance: float, ax: Axes | None) -> Axes:
    """Plot the logit shift over time, for the binary problem that raised the alarm or else for the first."""
    ax = ax or create_axes((6.8, 3.6))
    alarm = e_process.alarm
    problem_index = alarm.problem_index if alarm else 0
    times, bin_stats = _sum_history_by_step(e_process, problem_index)
    shifts, std_errors = _estimate_logit_shifts(bin_stats)
    x = convert_for_axis(times, schema.time_type)

    ax.axhline(0, color=GRAY, linewidth=0.8)
    ax.vlines(x, shifts - Z_95 * std_errors, shifts + Z_95 * std_errors, color=COLORS[0], alpha=0.3, linewidth=2.5)
    (markers,) = ax.plot(x, shifts, "o", color=COLORS[0], markersize=3.5)
    legend_entries: list[tuple[Artist, str]] = [(markers, "Seen, with its 95% interval")]
    if alarm:
        start_time, raised_time = convert_for_axis([alarm.start_time, alarm.raised_time], schema.time_type)
        legend_entries.append((ax.axvline(start_time, color=GRAY, linestyle=":", linewidth=3), "Fault began"))
        legend_entries.append((ax.axvline(raised_time, color=COLORS[1]), "Alarm"))
    if tolerance:
        legend_entries.append((ax.axhspan(-tolerance, tolerance, color=GRAY, alpha=0.18, linewidth=0), "Tolerance"))

    subject = "Confidence: seen" if schema.is_confidence(problem_index) else "Seen"
    if (label := schema.get_label(problem_index)) is not None:
        subject = f"Class {escape_plot_label(label)}: seen"
    add_legend(ax, legend_entries, "lower left", 4, (0, 1))
    format_time_axis(ax, schema.time_type, f"{subject} less stated log-odds")
    return ax


def plot_psi_history(history: Array, time_type: TimeType, ax: Axes | None) -> Axes:
    """Plot the population stability index over time. `history` holds times and values, shape (n_windows, 2)."""
    ax = ax or create_axes((6.8, 3.0))
    times, psi_values = history.T
    (line,) = ax.plot(convert_for_axis(times, time_type), psi_values, "o-", color=COLORS[0], markersize=3)
    threshold = ax.axhline(MAX_PSI, color=COLORS[1], linestyle="--")
    ax.set_ylim(0, 1.3 * psi_values.max(initial=MAX_PSI))
    add_legend(ax, [(line, "Scores against the first ones"), (threshold, "Major shift")], "upper left", 2)
    format_time_axis(ax, time_type, "PSI")
    return ax
