"""Conversion of weighted samples to binomial trials with the same information.

If positives have r times the weight of negatives, the odds among the samples are 1 / r times the odds in the
population. Counting each label in units of its weight turns the weighted problem into an unweighted one with those
odds. This module calls log(r) the *log ratio*, and the two units the *label weights*.

The functions that take `BinStatistics` also apply to streams. Those that take `CalibrationData` estimate the label
weights of individual samples.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.class_weights import MAX_WEIGHT_RATIO
from calibrant._statistics.intervals import compute_rate_interval, shift_odds
from calibrant._statistics.outcome_weights import estimate_log_ratio, pool_label_weights
from calibrant._summary.bins import BinStatistics, aggregate_by_bin, aggregate_by_edges, make_bin_indexer
from calibrant._utils.arrays import TINY, Array, Index, to_host

_MAX_RANK_BINS = 4096
# Several statistics of one data set need the same estimate, which requires a sort.
_LOG_RATIO_CACHE: WeakKeyDictionary[CalibrationData, Array | float] = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class BinomialCounts:
    """Binomial trials per bin. Each array has shape (..., n_bins).

    Attributes:
        n_trials: Effective number of trials, before any design effect.
        event_rate: Observed event rate of the trials.
        probs: Event probability of the trials if the predictions are calibrated.
        label_weights: Weight of a negative and of a positive trial, shape (2, ..., n_bins); None if they are equal.
    """

    n_trials: Array
    event_rate: Array
    probs: Array
    label_weights: Array | None = None

    @property
    def log_ratio(self) -> Array | float:
        """The log-odds in the population minus the log-odds of the trials."""
        return 0.0 if self.label_weights is None else np.log(self.label_weights[1] / self.label_weights[0])

    def compute_interval(self, design_effect: float, level: float) -> tuple[Array, Array]:
        """Return the lower and upper confidence bounds on each bin's event rate in the population."""
        low, high = compute_rate_interval(self.event_rate, self.n_trials / design_effect, level)
        return shift_odds(low, self.log_ratio), shift_odds(high, self.log_ratio)


def convert_to_trials(stats: BinStatistics, label_weights: Array | None = None) -> BinomialCounts:
    """Convert `stats` to trials with known `label_weights`. Without those, use Kish's effective sample size."""
    if label_weights is None:
        n_trials = stats.weight if stats.is_unweighted else stats.effective_n
        return BinomialCounts(n_trials, stats.event_rate, stats.mean_prediction)
    (negatives, positives), _ = stats.split_by_label()
    n_trials = negatives / label_weights[0] + positives / label_weights[1]
    log_ratio = np.log(label_weights[1] / label_weights[0])
    event_rate, probs = shift_odds(stats.event_rate, -log_ratio), shift_odds(stats.mean_prediction, -log_ratio)
    return BinomialCounts(n_trials, event_rate, probs, label_weights)


def pool_trials(stats: BinStatistics, starts: Array, log_ratio: Array | None = None) -> BinomialCounts:
    """Merge consecutive fine bins, and convert the merged bins to trials.

    Args:
        stats: The fine bins, shape (..., n_fine_bins).
        starts: Index of the first fine bin in each merged bin, shape (n_bins,).
        log_ratio: Log ratio of each fine bin. By default it is estimated, which requires bins sorted by score.
    """
    merged = stats.merge_bins(starts)
    if stats.is_unweighted:
        return convert_to_trials(merged)
    weights, squares = stats.split_by_label()
    if log_ratio is None:
        log_ratio = estimate_log_ratio(weights, squares)
    trials = convert_to_trials(merged, pool_label_weights(weights, squares, log_ratio, stats.mean_prediction, starts))
    # A few large weights dominate a merged bin's mean prediction, so average the probability over trials instead.
    merged_log_ratio = np.repeat(trials.log_ratio, np.diff(starts, append=stats.shape[-1]), axis=-1)
    counts = weights[0] + weights[1] * np.exp(-merged_log_ratio)
    expected_events = np.add.reduceat(counts * shift_odds(stats.mean_prediction, -merged_log_ratio), starts, axis=-1)
    total_counts = np.add.reduceat(counts, starts, axis=-1)
    return replace(trials, probs=np.minimum(expected_events / np.maximum(total_counts, TINY), 1))


def estimate_skew_weight_ratios(stats: BinStatistics, starts: Array, trials: BinomialCounts) -> Array | float:
    """Return, for each merged bin, the weight that determines its skewness divided by the weight of a trial.

    That weight is sum(w^3) / sum(w^2). The cubes are not stored, so each fine bin contributes the lower bound
    sum(w^2)^2 / sum(w). The result is the larger of the two labels' ratios, and at least 1.

    Args:
        trials: The result of `pool_trials(stats, starts)`.
    """
    if trials.label_weights is None:
        return 1.0
    weights, squares = stats.split_by_label()
    typical_weights = np.where(weights > 1e-9 * stats.weight, squares / np.maximum(weights, TINY), 0)
    cube_sums = np.add.reduceat(squares * typical_weights, starts, axis=-1)
    square_sums = np.add.reduceat(squares, starts, axis=-1)
    return (cube_sums / np.maximum(square_sums, TINY) / trials.label_weights).max(axis=0).clip(1)


def _aggregate_by_code(binary_data: CalibrationData, codes: Array, n_codes: int) -> BinStatistics:
    probs = binary_data.probs
    host_data = binary_data.replace_probs(probs)
    return aggregate_by_bin(host_data, lambda block: (probs[block], codes[block].copy()), n_codes)[0]


def estimate_log_weight_ratios(binary_data: CalibrationData) -> Array | float:
    """Return the log ratio at each sample's score, shape (n_samples,), or the scalar 0.0 if all are 0."""
    if not (binary_data.sampling.is_weighted or binary_data.sampling.is_censored):
        return 0.0
    if binary_data not in _LOG_RATIO_CACHE:
        unique_scores, ranks = binary_data.unique_scores
        n_bins = min(_MAX_RANK_BINS, len(unique_scores))
        bin_indices = ranks * n_bins // len(unique_scores)
        log_ratios = estimate_log_ratio(*_aggregate_by_code(binary_data, bin_indices, n_bins).split_by_label())
        _LOG_RATIO_CACHE[binary_data] = log_ratios[bin_indices] if log_ratios.any() else 0.0
    return _LOG_RATIO_CACHE[binary_data]


def estimate_label_weights(binary_data: CalibrationData) -> tuple[Array, Array]:
    """Return the weight per observation that each sample would have as a negative and as a positive.

    Both have shape (n_samples,). They are the same object if the weights do not depend on the label.
    """
    weights = binary_data.sampling.scale_variance(binary_data.sampling.weights_or_ones)
    log_ratios = estimate_log_weight_ratios(binary_data)
    if np.ndim(log_ratios) == 0:
        return weights, weights
    negative_weights = weights * np.exp(-log_ratios * (binary_data.labels == 1))
    return negative_weights, negative_weights * np.exp(log_ratios)


def build_subgroup_selector(data: CalibrationData) -> Callable[[Index], CalibrationData]:
    """Return a replacement for `data.take`, for subgroups that are tested separately.

    A subgroup that randomly contains no sample of an undersampled label would appear miscalibrated. The selector
    gives such a subgroup the variance that this label's weights imply.
    """
    may_be_undersampled = data.is_binary and data.sampling.is_weighted and data.sampling.dispersion is None
    if not (may_be_undersampled and np.any(estimate_log_weight_ratios(data))):
        return data.take
    max_weights = np.maximum(*estimate_label_weights(data))

    def select_subgroup(index: Index) -> CalibrationData:
        subgroup = data.take(index)
        weights = subgroup.sampling.scale_variance(subgroup.sampling.weights_or_ones)
        if np.mean(max_weights[index]) <= MAX_WEIGHT_RATIO * weights.max():
            return subgroup
        return replace(subgroup, sampling=replace(subgroup.sampling, dispersion=max_weights[index] / weights))

    return select_subgroup


def compute_null_variances(binary_data: CalibrationData, probs: Array) -> Array:
    """Return each sample's term in the variance of sum(w (y - probs)), if y is Bernoulli with mean `probs`."""
    variances, weights = probs * (1 - probs), binary_data.sampling.weights
    if weights is None:
        return variances
    negative, positive = estimate_label_weights(binary_data)
    opposite_weights = positive if positive is negative else np.where(binary_data.labels == 1, negative, positive)
    return variances * weights * opposite_weights


def count_trials(binary_data: CalibrationData, codes: Array, n_codes: int) -> tuple[BinStatistics, BinomialCounts]:
    """Return the statistics and the trials for each code, both of shape (n_codes,).

    Args:
        codes: An integer in [0, n_codes) for each sample.
    """
    stats = _aggregate_by_code(binary_data, codes, n_codes)
    if not np.any(log_ratios := estimate_log_weight_ratios(binary_data)):
        return stats, convert_to_trials(stats)
    # Treat each sample as a fine bin, and merge the samples with equal codes.
    weights, y = binary_data.sampling.weights_or_ones, binary_data.labels
    squares = binary_data.sampling.scale_variance(weights * weights)
    sample_stats = BinStatistics.from_sums(weights, weights * y, weights * binary_data.probs, squares, squares * y)
    order = np.argsort(codes, kind="stable")
    starts = np.flatnonzero(np.diff(codes[order], prepend=-1))
    trials = pool_trials(sample_stats.take(order), starts, np.take(log_ratios, order))
    # A code without samples gets 0 trials and the other values of a neighbor.
    has_samples = stats.weight > 0
    indices = np.maximum(np.cumsum(has_samples) - 1, 0)
    n_trials = trials.n_trials[indices] * has_samples
    label_weights = None if trials.label_weights is None else trials.label_weights[:, indices]
    return stats, BinomialCounts(n_trials, trials.event_rate[indices], trials.probs[indices], label_weights)


def count_bin_trials(binary_data: CalibrationData, edges: Array) -> tuple[BinStatistics, BinomialCounts]:
    """Return the statistics and the trials of the bins with the lower `edges`."""
    if not (binary_data.sampling.is_weighted or binary_data.sampling.is_censored):
        stats = aggregate_by_edges(binary_data, edges)
        return stats, convert_to_trials(stats)
    _, bin_indices = make_bin_indexer(binary_data, edges)(slice(None))
    return count_trials(binary_data, to_host(bin_indices), len(edges))
