"""Detection of a change in the distribution of the scores. It needs no labels and does not affect the alarm.

Scores are stored as stacked `BinStatistics` of shape (5, n_problems, n_bins), called histograms here.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from calibrant._data import CalibrationData
from calibrant._statistics.intervals import compute_homogeneity_pvalue, compute_psi, merge_into_deciles
from calibrant._storage.schema import saved_as
from calibrant._summary.bins import BinStatistics
from calibrant._summary.grid import LogitGrid
from calibrant._utils.arrays import Array

MAX_PSI = 0.25  # the conventional threshold for a major shift in the population stability index
_MAX_SHIFT_PVALUE = 1e-4
_MIN_WINDOW_SIZE = 200  # effective samples
_N_REFERENCE_WINDOWS = 7
_MAX_PSI_HISTORY = 1000
_GRID = LogitGrid(n_bins=256)


class ScoreComparison(NamedTuple):
    """Recent scores compared with the reference, for the binary problem with the largest PSI."""

    psi: float
    is_shifted: bool
    problem_index: int
    reference_mean: float
    recent_mean: float


def bin_scores(problems: list[CalibrationData]) -> Array:
    """Return the histograms of binary `problems`, whose labels may be placeholders."""
    bin_stats = [_GRID.aggregate(problem) for problem in problems]
    return np.concatenate([stats.stacked for stats in bin_stats], axis=1)


def _sum_bins(histograms: Array, problem_index: int = 0) -> BinStatistics:
    return BinStatistics(histograms[:, problem_index].sum(axis=-1))


def _compute_effective_counts(histograms: Array) -> Array:
    """Return the bin weights rescaled to sum to the effective sample size, shape (n_problems, n_bins)."""
    totals = _sum_bins(histograms)
    return BinStatistics(histograms).weight * (totals.effective_n / totals.weight)


def _compare_scores(reference: Array, recent: Array) -> ScoreComparison:
    """Compare two sets of histograms, with a Bonferroni correction over the problems."""
    count_pairs = zip(_compute_effective_counts(reference), _compute_effective_counts(recent), strict=True)
    decile_pairs = [merge_into_deciles(*pair) for pair in count_pairs]
    psi_values = [compute_psi(*pair) for pair in decile_pairs]
    index = int(np.argmax(psi_values))
    max_pvalue = _MAX_SHIFT_PVALUE / len(decile_pairs)
    is_shifted = psi_values[index] > MAX_PSI and compute_homogeneity_pvalue(*decile_pairs[index]) < max_pvalue
    means = [float(_sum_bins(histograms, index).mean_prediction) for histograms in (reference, recent)]
    return ScoreComparison(psi_values[index], is_shifted, index, *means)


@saved_as(
    "score-windows",
    *("current", "time", "previous", "reference"),
    reference_count="n_reference_windows",
    history="psi_history",
)
@dataclass(frozen=True, eq=False)
class ScoreWindows:
    """Histograms of the scores in windows of complete time steps, each with at least 200 effective samples.

    Attributes:
        current: The open window.
        time: The latest step in `current`.
        previous: The last closed window, unless that is the first.
        reference: The sum of the first `n_reference_windows` windows that showed no shift.
        psi_history: The time and the PSI of each closed window, shape (n_windows, 2).
    """

    current: Array
    time: float
    previous: Array | None = None
    reference: Array | None = None
    n_reference_windows: int = 0
    psi_history: Array | None = None

    @property
    def _is_full(self) -> bool:
        return bool(_sum_bins(self.current).effective_n >= _MIN_WINDOW_SIZE)

    @cached_property
    def comparison(self) -> ScoreComparison | None:
        """The latest scores compared with the reference, or None until both have enough samples."""
        if self.reference is None:
            return None
        if self._is_full:
            return _compare_scores(self.reference, self.current)
        return None if self.previous is None else _compare_scores(self.reference, self.current + self.previous)

    def _close_window(self) -> ScoreWindows:
        emptied = replace(self, current=np.zeros_like(self.current))
        if self.comparison is None or self.reference is None:
            return replace(emptied, reference=self.current, n_reference_windows=1, psi_history=np.empty((0, 2)))
        closed = replace(emptied, psi_history=self.get_psi_history()[-_MAX_PSI_HISTORY:], previous=self.current)
        if self.comparison.is_shifted or self.n_reference_windows >= _N_REFERENCE_WINDOWS:
            return closed
        reference = self.reference + self.current
        return replace(closed, reference=reference, n_reference_windows=self.n_reference_windows + 1)

    def add_step(self, histograms: Array, time: float) -> ScoreWindows:
        """Add the scores of the step `time`, unless it is earlier than the latest step."""
        if time < self.time:
            return self
        windows = self._close_window() if time > self.time and self._is_full else self
        return replace(windows, current=windows.current + histograms, time=time)

    def get_psi_history(self) -> Array:
        """Return `psi_history` extended by the open window."""
        history = np.empty((0, 2)) if self.psi_history is None else self.psi_history
        return history if self.comparison is None else np.vstack([history, [self.time, self.comparison.psi]])
