"""Sufficient statistics of a binary problem on a fixed grid of log-odds, and the design effect of its clusters.

The grid does not depend on the data, so the statistics of different batches can be added. After one pass over the
samples, the cost of every computation is independent of the sample count.

Clusters are summarized in a bounded number of buckets. Each cluster has a separate bucket until that bound is reached,
and from then on clusters are hashed into buckets. No cluster is split, so the buckets are independent whenever the
clusters are, and they can replace the clusters in a variance estimate.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from calibrant._data import CalibrationData
from calibrant._kernels.logistic import logit, sigmoid
from calibrant._statistics.sampling import N_FOLDS
from calibrant._statistics.variance import SERIAL_DF, ClusterSummary, count_rarer_outcome, inflate_for_df
from calibrant._summary.bins import BinStatistics, aggregate_by_bin
from calibrant._summary.trials import pool_trials
from calibrant._tuning import Clusters
from calibrant._utils.arrays import TINY, Array, Tensor, as_dtype
from calibrant._utils.seeds import make_rng

_MAX_FINE_GRID_CLASSES = 16


@dataclass(frozen=True)
class LogitGrid:
    """Bins of equal width in the *position* x / (softsign_scale + |x|) of the log-odds x.

    The bins are narrowest near probability 1/2. A saved file stores its grid, so the defaults can change.

    Attributes:
        max_logit: The finite substitute for the log-odds of probabilities 0 and 1.
        max_buckets: Maximum number of cluster buckets. With 1024, the design effect is accurate to about 5%.
        n_bucket_bins: Number of bins in each cluster bucket.
    """

    n_bins: int = 4096
    softsign_scale: float = 4.0
    max_logit: float = 1e5
    max_buckets: int = 1024
    n_bucket_bins: int = 32

    @classmethod
    def build_per_class(cls, n_classes: int) -> LogitGrid:
        """Return the grid for one-vs-rest problems, which is coarser for many classes to bound the memory."""
        return cls() if n_classes <= _MAX_FINE_GRID_CLASSES else cls(n_bins=1024, max_buckets=128)

    @classmethod
    def build_per_group(cls) -> LogitGrid:
        """Return the grid for a group. Only the buckets are reduced, since its bins must match the overall ones."""
        return cls(max_buckets=256)

    def softsign(self, logits: Tensor) -> Tensor:
        """Map finite log-odds to positions in (-1, 1)."""
        return logits / (self.softsign_scale + abs(logits))

    def invert_softsign(self, position: Array) -> Array:
        """Map positions in [-1, 1] to log-odds of magnitude at most `max_logit`."""
        return self.softsign_scale * position / np.maximum(1 - np.abs(position), self.softsign_scale / self.max_logit)

    def to_position(self, logits: Tensor) -> Tensor:
        """Map log-odds, which may be infinite, to positions in (-1, 1)."""
        return self.softsign(logits.clip(-self.max_logit, self.max_logit))

    def assign_bins(self, data: CalibrationData, block: slice) -> tuple[Tensor, Tensor]:
        """Return the probabilities and the bin indices of the samples in `block`."""
        probs = as_dtype(data.get_probs(block), "float64")
        # Input logits distinguish predictions whose probabilities round to 0 or 1.
        logits = as_dtype(data.scores[block], "float64") if data.logits and data.is_binary else logit(probs)
        return probs, as_dtype((self.to_position(logits) + 1) * (self.n_bins / 2), "int64")

    def aggregate(self, data: CalibrationData, strata: Array | None = None, n_strata: int = 1) -> BinStatistics:
        """Apply `aggregate_by_bin` with the bins of this grid."""
        return aggregate_by_bin(data, partial(self.assign_bins, data), self.n_bins, strata, n_strata)

    def compute_centers(self, bin_indices: Array) -> Array:
        """Return the position of each bin's center."""
        return (bin_indices + 0.5) * (2 / self.n_bins) - 1

    def compute_bounds(self, bin_indices: Array) -> Array:
        """Return the lowest and the highest probability of each bin, shape (2, len(bin_indices))."""
        edge_indices = np.stack([bin_indices, bin_indices + 1])
        return sigmoid(self.invert_softsign(edge_indices * (2 / self.n_bins) - 1))


def _assign_buckets(keys: Array, capacity: int, unique_keys: Array | None = None) -> Array:
    """Return each key's index in `unique_keys` or, without those, its hash bucket in [0, capacity)."""
    return (keys % np.uint64(capacity)).view(np.int64) if unique_keys is None else np.searchsorted(unique_keys, keys)


def _find_unique_keys(keys: Array, capacity: int) -> Array | None:
    """Return the sorted distinct `keys`, or None if there are more than `capacity`."""
    # The number of distinct hashes is a lower bound on the number of distinct keys, and needs no sort.
    if np.count_nonzero(np.bincount(_assign_buckets(keys, 4 * capacity))) > capacity:
        return None
    unique_keys = np.unique(keys)
    return unique_keys if len(unique_keys) <= capacity else None


@dataclass(frozen=True, eq=False)
class ClusterBuckets:
    """Coarsely binned statistics for each bucket of clusters.

    Attributes:
        capacity: Maximum number of buckets.
        cluster_keys: The sorted key of each bucket's only cluster; None if clusters are hashed into buckets.
        stats: Shape (n_buckets, n_bins), or (n_labels, n_buckets, n_bins) for multi-label data.
    """

    capacity: int
    cluster_keys: Array | None
    stats: BinStatistics

    @classmethod
    def from_data(cls, data: CalibrationData, grid: LogitGrid) -> ClusterBuckets | None:
        """Aggregate `data` by bucket, or return None if it has no clusters."""
        keys, capacity = data.sampling.cluster_keys, grid.max_buckets
        if keys is None:
            return None
        unique_keys = _find_unique_keys(keys, capacity)
        buckets = _assign_buckets(keys, capacity, unique_keys)
        n_buckets = capacity if unique_keys is None else len(unique_keys)
        return cls(capacity, unique_keys, replace(grid, n_bins=grid.n_bucket_bins).aggregate(data, buckets, n_buckets))

    def __add__(self, other: ClusterBuckets) -> ClusterBuckets:
        keys = None
        if self.cluster_keys is not None and other.cluster_keys is not None:
            keys = _find_unique_keys(np.append(self.cluster_keys, other.cluster_keys), self.capacity)
        *leading_shape, _, n_bins = self.stats.stacked.shape
        merged = np.zeros((*leading_shape, self.capacity if keys is None else len(keys), n_bins))
        for operand in (self, other):
            if operand.cluster_keys is None:
                merged += operand.stats.stacked
            else:
                buckets = _assign_buckets(operand.cluster_keys, self.capacity, keys)
                np.add.at(np.moveaxis(merged, -2, 0), buckets, np.moveaxis(operand.stats.stacked, -2, 0))
        return ClusterBuckets(self.capacity, keys, BinStatistics(merged))

    def summarize(self) -> ClusterSummary:
        total = self.stats.sum(axis=0).sum(axis=0)
        n_events = count_rarer_outcome(*total.split_by_label())
        return ClusterSummary(self.stats.weight.sum(axis=1), float(total.squared_weight), n_events)

    def estimate_design_effect(self) -> float:
        """Estimate the factor by which clustering inflates the variance of the residuals.

        The estimate is the largest ratio of cluster-robust to independent variance over three contrasts in the
        prediction: a constant, a slope and a cosine. Each bucket's residuals are taken from the calibration curve of
        the other buckets, which separates its random effect from miscalibration that all buckets have.
        """
        stats, bin_totals = self.stats, self.stats.sum(axis=0)
        total, probs = bin_totals.sum(axis=0), stats.mean_prediction
        gap_sums = stats.events - stats.predicted
        prior_weight = Clusters.RESIDUAL_PSEUDOCOUNT * total.squared_weight / total.weight
        leave_one_out_gaps = (gap_sums.sum(axis=0) - gap_sums) / (bin_totals.weight - stats.weight + prior_weight)
        expected = np.clip(probs + leave_one_out_gaps, 0, 1)
        residuals, squared_residuals = stats.events - stats.weight * expected, stats.sum_squared_residuals(expected)

        centered = np.round(probs - total.mean_prediction, 12)  # exactly 0 for a constant prediction
        cosine = np.sign(centered) * np.cos(2 * np.pi * Clusters.CONTRAST_CYCLES * probs)
        contrasts = [np.ones_like(probs), centered, cosine]
        if not bin_totals.is_unweighted:
            # Large weights in one range of scores would hide a correlation in another range.
            label_weights = pool_trials(bin_totals, np.arange(bin_totals.shape[0])).label_weights
            assert label_weights is not None
            bin_probs = bin_totals.mean_prediction
            residual_scales = label_weights[0] * bin_probs + label_weights[1] * (1 - bin_probs)
            contrasts += [contrast / residual_scales for contrast in contrasts]
        ratios = [
            np.square((residuals * contrast).sum(axis=1)).sum() / (np.abs(squared_residuals * contrast**2).sum() + TINY)
            for contrast in contrasts
        ]
        clusters = self.summarize()
        return inflate_for_df(clusters.compute_design_effect(max(ratios)), clusters.df)


def estimate_cluster_design_effect(binary_data: CalibrationData) -> float:
    """Estimate the design effect of the clusters, without computing the rest of `GridStatistics`."""
    buckets = ClusterBuckets.from_data(binary_data, LogitGrid())
    return 1.0 if buckets is None else buckets.estimate_design_effect()


@dataclass(frozen=True, eq=False)
class GridStatistics:
    """The input of the binary model.

    Attributes:
        stats: Shape (n_strata, n_bins), or (n_labels, n_strata, n_bins) for multi-label data. A stratum is a fold,
            a group or a period.
        cluster_buckets: None if the data have no clusters.
        serial_design_effect: Factor by which serial correlation inflates the variance of a mean.
    """

    grid: LogitGrid
    n_observations: int
    stats: BinStatistics
    cluster_buckets: ClusterBuckets | None = None
    serial_design_effect: float = 1.0

    @classmethod
    def from_data(
        cls, data: CalibrationData, grid: LogitGrid, strata: Array | None = None, n_strata: int = 1
    ) -> GridStatistics:
        """Aggregate binary or multi-label `data`. `strata` has each sample's stratum index, shape (n_samples,)."""
        stats, buckets = grid.aggregate(data, strata, n_strata), ClusterBuckets.from_data(data, grid)
        return cls(grid, data.sampling.n_observations, stats, buckets, data.sampling.serial_design_effect)

    @classmethod
    def from_batch(cls, data: CalibrationData, grid: LogitGrid) -> GridStatistics:
        """Aggregate one batch of a stream.

        A cluster's key determines its fold, in every batch. Independent samples get folds later, in `split_by_fold`.
        """
        if data.sampling.cluster_keys is None:
            return cls.from_data(data, grid)
        return cls.from_data(data, grid, _assign_buckets(data.sampling.cluster_keys, N_FOLDS), N_FOLDS)

    def __add__(self, other: GridStatistics) -> GridStatistics:
        buckets = self.cluster_buckets and other.cluster_buckets and self.cluster_buckets + other.cluster_buckets
        return GridStatistics(self.grid, self.n_observations + other.n_observations, self.stats + other.stats, buckets)

    def _transform_stats(self, transform: Callable[[BinStatistics], BinStatistics]) -> GridStatistics:
        buckets = self.cluster_buckets and replace(self.cluster_buckets, stats=transform(self.cluster_buckets.stats))
        return replace(self, stats=transform(self.stats), cluster_buckets=buckets)

    def apply_min_weight(self, min_weight: float) -> GridStatistics:
        """Apply `BinStatistics.apply_min_weight` to the grid and to the cluster buckets."""
        return self._transform_stats(lambda stats: stats.apply_min_weight(min_weight))

    def select_class(self, class_index: int) -> GridStatistics:
        """Return one binary problem of multi-label statistics."""
        return self._transform_stats(lambda stats: stats[class_index])

    @cached_property
    def design_effect(self) -> float:
        """The larger of the cluster and the serial design effect."""
        cluster_effect = 1.0 if self.cluster_buckets is None else self.cluster_buckets.estimate_design_effect()
        return max(cluster_effect, self.serial_design_effect)

    @property
    def df(self) -> float:
        """The degrees of freedom of `design_effect`."""
        serial_df = np.inf if self.serial_design_effect == 1 else SERIAL_DF
        return min(serial_df, np.inf if self.cluster_buckets is None else self.cluster_buckets.summarize().df)

    def split_by_fold(self, seed: int) -> GridStatistics:
        """Split a single stratum into `N_FOLDS` random folds. Statistics with several strata are returned unchanged.

        The negatives and the positives of each bin are split by multinomial draws, which simulates an independent
        fold assignment of each sample.
        """
        if self.stats.shape[0] > 1:
            return self
        rng, nonempty_bins = make_rng(seed, "folds"), np.flatnonzero(self.stats.weight)
        total = self.stats[0].take(nonempty_bins)
        has_integer_counts = total.is_unweighted and not (total.weight % 1).any()

        def split_sums(weights: Array, squares: Array) -> tuple[Array, Array]:
            effective_n = weights**2 / np.maximum(squares, TINY) * (squares > 0)
            counts = np.round(effective_n).clip(1, 2.0**62).astype(np.int64)
            fractions = rng.multinomial(counts, np.full(N_FOLDS, 1 / N_FOLDS)).T / counts
            if has_integer_counts:
                fold_counts = np.round(fractions * weights)
                return fold_counts, fold_counts
            return fractions * weights, fractions * squares

        label_weights, label_squares = total.split_by_label()
        positives, positive_squares = split_sums(label_weights[1], label_squares[1])
        negatives, negative_squares = split_sums(label_weights[0], label_squares[0])
        weights, squares = positives + negatives, positive_squares + negative_squares
        stacked = np.zeros((5, N_FOLDS, self.grid.n_bins))
        stacked[:, :, nonempty_bins] = weights, positives, weights * total.mean_prediction, squares, positive_squares
        return replace(self, stats=BinStatistics(stacked))
