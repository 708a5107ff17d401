"""Estimation of sample weights that depend on a binary label, as after undersampling the negatives.

A few heavily weighted negatives determine their own variance poorly, but the many positives at the same scores show
where more of them could have been sampled. Using that information requires the weight that each sample would have had
with the other label, that is, the ratio of a positive's weight to a negative's at each score.

Throughout this module:

- `weight_sums` and `square_sums` are the sums of the weights and of the squared weights at each score, shape
  (2, ..., n_scores). Index 0 is for negatives and index 1 for positives, and the scores are in increasing order.
- A typical weight is sum(w^2) / sum(w), the weighted mean of the weights.
- Roughness is the mean squared difference in log weight between adjacent samples with the same label.
"""

import numpy as np

from calibrant._tuning import SIGNIFICANT_SQUARED_Z
from calibrant._utils.arrays import TINY, Array

_MIN_WEIGHT_FRACTION = 1e-12  # A smaller fraction of the weight is rounding error from a subtraction.
_MAX_ROUGHNESS = 0.1  # Below this roughness, weights are treated as a function of score and label.
_ROUGHNESS_NOISE = 8  # For log-normal weights, Kish count * Var(log typical weight) grows by about this per roughness.
_N_STRATA = 32
_MIN_STRATUM_SIZE = 3  # The Kish count required to estimate a typical weight within a stratum.


def _sum_over_scores(values: Array) -> Array:
    return values.sum(axis=-1, keepdims=True)


def _find_previous(values: Array) -> Array:
    """Return the last non-NaN value before each position of the last axis, or NaN if there is none."""
    shifted = np.concatenate([np.full_like(values[..., :1], np.nan), values[..., :-1]], axis=-1)
    indices = np.maximum.accumulate(np.where(np.isnan(shifted), 0, np.arange(shifted.shape[-1])), axis=-1)
    return np.take_along_axis(shifted, indices, axis=-1)


def _estimate_common_log_ratio(weight_sums: Array, square_sums: Array, roughness: Array) -> Array:
    """Estimate one log weight ratio for all scores, shape (..., 1), shrunk to 0 if it is not significant.

    Within each stratum of scores, the weights of the minority label are divided by the typical weight of the majority
    label. The variance of the estimate increases with `roughness`, shape (..., 1).
    """
    starts = np.unique(np.arange(_N_STRATA) * weight_sums.shape[-1] // _N_STRATA)
    totals, squares = np.add.reduceat(weight_sums, starts, axis=-1), np.add.reduceat(square_sums, starts, axis=-1)
    counts = np.square(totals) / np.maximum(squares, TINY) * (totals > _MIN_WEIGHT_FRACTION * totals.sum(axis=0))
    is_positive_rarer = _sum_over_scores(counts[1]) < _sum_over_scores(counts[0])
    # From here on, index 0 is the majority label and index 1 the minority label.
    totals, squares, counts = (np.where(is_positive_rarer, sums, sums[::-1]) for sums in (totals, squares, counts))

    is_usable = (counts[0] >= _MIN_STRATUM_SIZE) & (counts[1] > 0)
    overall_weight = (_sum_over_scores(squares[0]) + TINY) / (_sum_over_scores(totals[0]) + TINY)
    majority_weight = np.where(is_usable, squares[0] / np.maximum(totals[0], TINY), overall_weight)
    is_usable |= ~is_usable.any(axis=-1, keepdims=True) & (counts[1] > 0)
    relative_total = _sum_over_scores(is_usable * (totals[1] / majority_weight))
    relative_square = _sum_over_scores(is_usable * (squares[1] / majority_weight**2))

    log_ratio = np.log((relative_square + TINY) / (relative_total + TINY)) * np.where(is_positive_rarer, 1, -1)
    squared_z = np.square(relative_total * log_ratio) / (relative_square + TINY) / (1 + _ROUGHNESS_NOISE * roughness)
    return log_ratio * np.maximum(1 - np.square(SIGNIFICANT_SQUARED_Z / (squared_z + 1e-30)), 0)


def _interpolate_log_ratio(log_weights: Array, neighbors: Array, fallback: Array) -> Array:
    """Return the log weight ratio at each score, imputing the weight of a label that is absent there.

    Between two samples of the label, the imputed weight is the larger of theirs, which is conservative. Outside their
    range, it is at least the other label's weight times the mean ratio.

    Args:
        log_weights: Log typical weights, NaN where a label is absent, shape (2, ..., n_scores).
        neighbors: The previous and the next non-NaN value of `log_weights`, shape (2, 2, ..., n_scores).
        fallback: The mean log ratio to use if the score ranges of the labels do not overlap, shape (..., 1).
    """
    is_absent = np.isnan(log_weights)
    lower = np.where(is_absent, np.minimum(*neighbors), log_weights)
    upper = np.where(is_absent, np.maximum(*neighbors), log_weights)
    # The log ratio closest to 0 that is consistent with the neighbors. It is NaN outside the range of either label.
    interior_ratio = np.clip(0, lower[1] - upper[0], upper[1] - lower[0])
    is_interior = ~np.isnan(interior_ratio) & ~is_absent.all(axis=0)
    n_interior = _sum_over_scores(is_interior)
    mean_ratio = _sum_over_scores(np.where(is_interior, interior_ratio, 0)) / n_interior.clip(1)
    mean_ratio = np.where(n_interior, mean_ratio, fallback)
    extrapolated = np.fmax(np.fmax(*neighbors), log_weights[::-1] + np.stack([-mean_ratio, mean_ratio]))
    negative, positive = np.where(np.isnan(upper), extrapolated, upper)
    return np.nan_to_num(positive - negative)


def estimate_log_ratio(weight_sums: Array, square_sums: Array) -> Array:
    """Estimate log(weight of a positive / weight of a negative) at each score, shape (..., n_scores).

    If adjacent samples with the same label have similar weights, the weights are a function of score and label, and
    the ratio is interpolated locally. Otherwise one ratio is estimated for all scores.
    """
    is_present = (weight_sums > _MIN_WEIGHT_FRACTION * weight_sums.sum(axis=0)) & (square_sums > 0)
    typical_weights = np.where(is_present, square_sums, np.nan) / np.where(is_present, weight_sums, 1)
    log_weights = np.log(typical_weights)
    neighbors = np.stack([_find_previous(log_weights), _find_previous(log_weights[..., ::-1])[..., ::-1]])

    # The cap of 2 / (Kish count) reflects that many samples at one score determine their weight without neighbors.
    max_squared_steps = 2 * typical_weights / np.maximum(weight_sums, TINY)
    squared_steps = np.nan_to_num(np.fmin(np.fmin(*np.square(neighbors - log_weights)), max_squared_steps))
    roughness = (squared_steps * weight_sums).sum(axis=-1) / np.maximum(weight_sums.sum(axis=-1), TINY)
    # The roughness of a label with a single heavy sample cannot be estimated, so that of the other label is used.
    max_weights, n_present = np.nan_to_num(typical_weights).max(axis=-1), is_present.sum(axis=-1)
    is_single = (n_present == 1) & (n_present[::-1] > 1) & (max_weights > max_weights[::-1])
    roughness = np.where(is_single, roughness[::-1], roughness)
    is_smooth = (roughness < _MAX_ROUGHNESS).all(axis=0)[..., None]

    common_ratio = _estimate_common_log_ratio(weight_sums, square_sums, roughness.max(axis=0)[..., None])
    # A few heavy samples can have the same label at random, so the mean log weights must confirm half of the ratio.
    counts = np.nan_to_num(weight_sums / typical_weights)
    mean_logs = np.nansum(counts * log_weights, axis=-1, keepdims=True) / (_sum_over_scores(counts) + TINY)
    common_ratio = common_ratio * ((mean_logs[1] - mean_logs[0]) * np.sign(common_ratio) > np.abs(common_ratio) / 2)
    return np.where(is_smooth, _interpolate_log_ratio(log_weights, neighbors, common_ratio), common_ratio)


def pool_label_weights(weight_sums: Array, square_sums: Array, log_ratio: Array, probs: Array, starts: Array) -> Array:
    """Return the typical weight of a negative and of a positive in each bin of scores, shape (2, ..., n_bins).

    Args:
        weight_sums: Sums of the weights by label and score, shape (2, ..., n_scores).
        square_sums: Sums of the squared weights, with the same shape.
        log_ratio: The result of `estimate_log_ratio`.
        probs: The predicted probability at each score.
        starts: The index of the first score of each bin, shape (n_bins,).
    """
    ratio = np.exp(log_ratio)
    negative_weight = square_sums.sum(axis=0) / np.maximum(weight_sums[0] + ratio * weight_sums[1], TINY)
    # The expected total weight at each score, estimated from the samples of both labels.
    mass = (weight_sums[0] + weight_sums[1] / ratio) / (1 - probs + probs / ratio)
    bin_mass = np.add.reduceat(mass, starts, axis=-1)
    bin_weights = np.add.reduceat(mass * np.stack([negative_weight, negative_weight * ratio]), starts, axis=-1)
    return np.where(bin_mass > 0, bin_weights / np.maximum(bin_mass, TINY), 1)
