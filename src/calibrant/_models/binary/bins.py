"""The discretizations of the prediction axis in the binary model.

`FineBins` are the non-empty bins of a `LogitGrid`. They are merged into a few dozen `CoarseBins`, on which the model
is fitted. `Knots` extend those toward 0 and 1 for the piecewise-linear calibration map. A `position` is a log-odds
after the grid's softsign transform, in [-1, 1].
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant._kernels.logistic import logit, sigmoid
from calibrant._kernels.regression import fit_isotonic_blocks
from calibrant._maps.formulas import PiecewiseLogitMap
from calibrant._summary.bins import BinStatistics
from calibrant._summary.grid import GridStatistics, LogitGrid
from calibrant._summary.trials import BinomialCounts, pool_trials
from calibrant._tuning import BinaryPrior
from calibrant._utils.arrays import Array

_MAX_COARSE_BINS = 192  # the fit takes cubic time in the number of bins
_VARIANCE_OFFSET = 1e-9  # gives predictions of exactly 0 or 1 a positive information, and hence a rank

_TAIL_KNOT_LOGITS = np.array([4, 6, 7, 8, 9, 10, 12, 14, 17, 24, 40, 100, 1e3, 1e5, 1e9])  # used with both signs
_MAX_KNOTS = 60  # keeps the exported SQL under 8 KB
_MIN_KNOT_WEIGHT = 3e-4  # lets knots without samples survive pruning, which preserves the shape of the tails
_MAX_PROB_LOGIT = 690  # the logit of a float64 probability near underflow
# An order-preserving map gains this slope, in log-odds per unit of position. It exceeds the rounding error but has
# a negligible effect on the probabilities.
_MIN_MAP_SLOPE = 0.01
_LINEAR_SLOPE_RANGE = 1e3  # the softsign saturates, so a term that is linear up to this log-odds is added to it


def compute_midranks(weights: Array) -> Array:
    """Return the fraction of the total weight below the midpoint of each element of `weights`, shape (n_bins,)."""
    cumulative = np.cumsum(weights)
    return (cumulative - weights / 2) / cumulative[-1]


def transform_arcsine(probs: Array) -> Array:
    """Return the variance-stabilizing transform of a binomial proportion, scaled to [0, 1]."""
    return np.arcsin(np.sqrt(probs)) * (2 / np.pi)


def _compute_bernoulli_variance(probs: Array) -> Array:
    return probs * (1 - probs) + _VARIANCE_OFFSET


@dataclass(frozen=True, eq=False)
class FineBins:
    """The non-empty bins of a grid.

    Attributes:
        grid: The full grid.
        grid_indices: Index of each bin in `grid`, shape (n_fine_bins,).
        fold_stats: Statistics of each fold (or other stratum) and bin, shape (n_folds, n_fine_bins).
    """

    grid: LogitGrid
    grid_indices: Array
    fold_stats: BinStatistics

    @classmethod
    def from_grid(cls, grid_stats: GridStatistics) -> FineBins:
        indices = np.flatnonzero(grid_stats.stats.weight.any(axis=0))
        return cls(grid_stats.grid, indices, grid_stats.stats.take(indices))

    @cached_property
    def stats(self) -> BinStatistics:
        """The statistics of each bin, summed over the folds."""
        return self.fold_stats.sum(axis=0)

    @cached_property
    def probs(self) -> Array:
        """The mean prediction of each bin."""
        return self.stats.mean_prediction

    @cached_property
    def position(self) -> Array:
        """The position of each bin's center."""
        return self.grid.compute_centers(self.grid_indices)

    @cached_property
    def effective_n(self) -> float:
        """Kish's effective sample size of all bins together."""
        return float(self.stats.sum(axis=0).effective_n)

    @cached_property
    def effective_counts(self) -> Array:
        """The effective sample size of each bin. It lays out the coarse bins, as weights may depend on the labels."""
        return self.stats.weight if self.stats.is_unweighted else self.stats.effective_n

    @property
    def has_impossible_outcome(self) -> bool:
        """Whether an outcome with a predicted probability of exactly 0 occurred."""
        weight, events = self.stats.weight, self.stats.events
        return bool((self.probs[0] == 0 and events[0] > 0) or (self.probs[-1] == 1 and events[-1] < weight[-1]))


def _find_bin_starts(fine_bins: FineBins, n_bins: int) -> Array:
    """Return the index of the first fine bin in each of about `n_bins` coarse bins.

    The bins have equal widths in the sum of four coordinates, so that both dense and sparse regions are resolved.
    """
    counts, probs, grid_size = fine_bins.effective_counts, fine_bins.probs, fine_bins.grid.n_bins
    information_rank = compute_midranks(counts * _compute_bernoulli_variance(probs))
    coordinate = transform_arcsine(probs) + (fine_bins.position + 1) / 2 + compute_midranks(counts) + information_rank
    bin_index = ((coordinate - coordinate[0]) * (n_bins / max(coordinate[-1] - coordinate[0], 1))).astype(int)
    forced_edges = [1, grid_size // 2, grid_size // 2 + 1, grid_size - 1]  # isolate the predictions 0, 1/2 and 1
    bin_index += np.searchsorted(forced_edges, fine_bins.grid_indices, "right")
    return np.flatnonzero(np.diff(bin_index, prepend=-1))


@dataclass(frozen=True, eq=False)
class CoarseBins:
    """Runs of adjacent fine bins. Their edges do not depend on the labels.

    Attributes:
        fine_bins: The bins that were merged.
        fold_stats: Statistics of each fold and bin, shape (n_folds, n_bins).
        position: Weighted mean position of each bin, shape (n_bins,).
        is_merged: Whether a bin contains more than one fine bin, shape (n_bins,).
        starts: Index of each bin's first fine bin, shape (n_bins,).
    """

    fine_bins: FineBins
    fold_stats: BinStatistics
    position: Array
    is_merged: Array
    starts: Array

    @classmethod
    def from_fine_bins(cls, fine_bins: FineBins) -> CoarseBins:
        target_count = BinaryPrior.BIN_COUNT_FACTOR * fine_bins.effective_n**BinaryPrior.BIN_COUNT_POWER
        n_bins = int(min(target_count, _MAX_COARSE_BINS))
        weight = fine_bins.stats.weight
        starts = np.arange(len(weight)) if len(weight) <= n_bins else _find_bin_starts(fine_bins, n_bins)
        position = np.add.reduceat(weight * fine_bins.position, starts) / np.add.reduceat(weight, starts)
        is_merged = np.diff(starts, append=len(weight)) > 1
        return cls(fine_bins, fine_bins.fold_stats.merge_bins(starts), position, is_merged, starts)

    @cached_property
    def stats(self) -> BinStatistics:
        """The statistics of each bin, summed over the folds."""
        return self.fold_stats.sum(axis=0)

    @cached_property
    def probs(self) -> Array:
        """The mean prediction of each bin."""
        return self.stats.mean_prediction

    @cached_property
    def binomial_counts(self) -> BinomialCounts:
        """The unweighted counts that carry the same information as `stats`."""
        return pool_trials(self.fine_bins.stats, self.starts)

    @cached_property
    def weight_fraction(self) -> Array:
        """Each bin's fraction of the total sample weight."""
        return self.stats.weight_fraction

    @cached_property
    def information_fraction(self) -> Array:
        """Each bin's fraction of the Fisher information on the log-odds, if the predictions are calibrated."""
        counts = np.add.reduceat(self.fine_bins.effective_counts, self.starts)
        information = counts * _compute_bernoulli_variance(self.probs)
        return information / information.sum()

    @property
    def logits(self) -> Array:
        """The log-odds at each bin's position."""
        return self.fine_bins.grid.invert_softsign(self.position)

    @property
    def information_rank(self) -> Array:
        """A coordinate in [0, 1] along which the Fisher information is uniform."""
        return compute_midranks(self.information_fraction)


@dataclass(frozen=True, eq=False)
class Knots:
    """The candidate knots of a calibration map: one at each coarse bin, and fixed ones in both tails.

    Attributes:
        grid: Defines the softsign transform.
        logits: Increasing log-odds of the prediction, shape (n_knots,).
        position: Shape (n_knots,).
        weight_fraction: Fraction of the total sample weight at each knot, which is 0 for tail knots.
    """

    grid: LogitGrid
    logits: Array
    position: Array
    weight_fraction: Array

    @classmethod
    def from_bins(cls, bins: CoarseBins, from_logits: bool) -> Knots:
        """Return the knots of a map whose inputs are logits if `from_logits`, and otherwise probabilities."""
        grid = bins.fine_bins.grid
        tail_logits = np.append(-_TAIL_KNOT_LOGITS, _TAIL_KNOT_LOGITS)
        bin_logits = bins.logits if from_logits else bins.logits.clip(-_MAX_PROB_LOGIT, _MAX_PROB_LOGIT)
        logits, indices = np.unique(np.append(bin_logits, tail_logits), return_index=True)
        position = np.append(bins.position, grid.softsign(tail_logits))
        weight_fraction = np.append(bins.weight_fraction, np.zeros(len(tail_logits)))
        return cls(grid, logits, position[indices], weight_fraction[indices])

    def build_map(self, probs: Array, from_logits: bool, increasing: bool) -> PiecewiseLogitMap:
        """Return the map through `probs`, shape (n_knots,), or the nearest strictly increasing one if `increasing`."""
        values = self._fit_increasing_logits(probs) if increasing else logit(probs)
        selected = self._select_knots(values)
        return PiecewiseLogitMap(from_logits, self.logits[selected], values[selected])

    def _fit_increasing_logits(self, probs: Array) -> Array:
        """Return the logit of the isotonic regression of `probs`, plus a small slope with a weighted mean of 0."""
        weights = self.weight_fraction + 1e-12
        starts, block_probs, _ = fit_isotonic_blocks(probs * weights, weights)
        linear_term = self.logits.clip(-_LINEAR_SLOPE_RANGE, _LINEAR_SLOPE_RANGE) / _LINEAR_SLOPE_RANGE
        trend = _MIN_MAP_SLOPE * (self.grid.softsign(self.logits) + linear_term)
        return logit(block_probs).repeat(np.diff(starts, append=len(probs))) + (trend - weights @ trend)

    def _select_knots(self, values: Array) -> Array:
        """Return a mask of at most `_MAX_KNOTS` knots that approximate the log-odds `values`.

        This is the Douglas-Peucker algorithm, with each interpolation error divided by the knot's standard error.
        """
        selected = np.full(len(values), len(values) <= _MAX_KNOTS)
        selected[[0, -1]] = True
        weights = np.sqrt(self.weight_fraction * sigmoid(values) * sigmoid(-values)) + _MIN_KNOT_WEIGHT
        for _ in range(min(_MAX_KNOTS, len(values)) - selected.sum()):
            errors = np.abs(values - np.interp(self.logits, self.logits[selected], values[selected]))
            selected[(errors * weights).argmax()] = True
        return selected
