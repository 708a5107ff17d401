"""Detection of, and adjustment for, multiclass sample weights that depend on the class, as after undersampling."""

from dataclasses import replace

import numpy as np

from calibrant._data.dataset import CalibrationData
from calibrant._utils.arrays import TINY, Array

# Weights depend on the class if either threshold is exceeded. A typical weight is sum(w^2) / sum(w).
_MIN_F_STATISTIC = 6.0  # For a one-way ANOVA of the log weights by class.
MAX_WEIGHT_RATIO = 3.0  # For the ratio of the overall typical weight to that of any one class.


def _compute_log_weights(data: CalibrationData) -> Array:
    """Return the log weight of a single observation of each sample."""
    return np.log(data.sampling.weights_or_ones / data.sampling.freq_weights_or_ones)


def sum_weights_by_class(data: CalibrationData) -> Array:
    """Return the sums of 1, log w, (log w)^2, w and w^2 over the observations of each class, shape (5, n_classes)."""
    sampling = data.sampling
    if not sampling.is_weighted:  # Every w is 1.
        return np.outer([1.0, 0, 0, 1, 1], np.bincount(data.labels, sampling.freq_weights, data.n_classes))
    weights, counts, log_weights = sampling.weights_or_ones, sampling.freq_weights_or_ones, _compute_log_weights(data)
    terms = counts, counts * log_weights, counts * log_weights * log_weights, weights, np.square(weights) / counts
    return np.stack([np.bincount(data.labels, values, data.n_classes) for values in terms])


def has_class_dependent_weights(class_sums: Array) -> bool:
    """Return whether the mean log weight differs between classes, or some class has a much smaller typical weight.

    Args:
        class_sums: The result of `sum_weights_by_class`.
    """
    counts, log_sums, squared_log_sums, weight_sums, square_sums = class_sums[:, class_sums[0] > 0]
    mean_logs = log_sums / counts
    between_squares = counts @ np.square(mean_logs - log_sums.sum() / counts.sum())
    within_variance = max(squared_log_sums.sum() - log_sums @ mean_logs, 0) / counts.sum()
    has_light_class = MAX_WEIGHT_RATIO * (square_sums / weight_sums).min() < square_sums.sum() / weight_sums.sum()
    return bool(has_light_class or between_squares > _MIN_F_STATISTIC * within_variance * (len(counts) - 1) + 1e-12)


def adjust_for_class_weights(data: CalibrationData) -> CalibrationData:
    """If the weights depend on the class, set a `dispersion` that raises each variance to that of the typical weight.

    A sample with a small weight would have had a large one with another label, so its weight understates its variance.
    """
    sampling = data.sampling
    is_applicable = data.is_multiclass and sampling.is_weighted and sampling.dispersion is None
    if not (is_applicable and has_class_dependent_weights(sum_weights_by_class(data))):
        return data
    observation_weights = sampling.scale_variance(sampling.weights_or_ones)
    dispersion = np.maximum(sampling.mean(observation_weights) / (observation_weights + TINY), 1)
    return replace(data, sampling=replace(sampling, dispersion=dispersion))


def remove_class_weights(data: CalibrationData) -> CalibrationData | None:
    """Return equivalent unweighted data if the weights are a function of the class alone, and None otherwise.

    Each class's probability is divided by its weight, so the result is calibrated if and only if `data` is.
    """
    if data.sampling.dispersion is None:
        return None
    counts, log_sums = sum_weights_by_class(data)[:2]
    class_log_weights = log_sums / np.where(counts > 0, counts, np.nan)
    if np.ptp(_compute_log_weights(data) - class_log_weights[data.labels]) > 1e-6:
        return None
    # For a class without samples, the largest weight is the conservative assumption.
    class_log_weights = np.nan_to_num(class_log_weights, nan=np.nanmax(class_log_weights))
    probs = data.probs * np.exp(class_log_weights.min() - class_log_weights)
    sampling = replace(data.sampling, weights=data.sampling.freq_weights, dispersion=None)
    return replace(data.replace_probs(probs / probs.sum(axis=1, keepdims=True)), sampling=sampling)
