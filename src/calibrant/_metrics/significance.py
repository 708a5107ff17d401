"""Classical tests of perfect calibration for one binary problem.

Each statistic has its textbook form. The p-values also account for weights, clusters and rare events.
"""

import math
from dataclasses import dataclass, replace
from typing import Unpack

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.notions import NotionName, resolve_notion
from calibrant._statistics.intervals import (
    adjust_for_skewness,
    compute_normal_tail,
    compute_skew_weight,
    convert_to_normal,
)
from calibrant._statistics.variance import estimate_sampling_variance, summarize_clusters
from calibrant._summary import trials
from calibrant._summary.bins import BinStrategy, aggregate_by_score, compute_bin_edges
from calibrant._summary.grid import estimate_cluster_design_effect
from calibrant._utils.arrays import TINY, Array, ArrayLike

_N_DECILES = 10
_MAX_MEAN_SQUARED_SKEWNESS = 0.6  # over bins; at this value the statistic has 1.3 times the chi-squared variance
_MAX_GRADES = 30  # credit rating scales have up to about 25
_MIN_SAMPLES_PER_GRADE = 5
_SERIES_INDICES = np.arange(1, 61)  # of the series for the distribution of the extremes of Brownian motion
_MIN_SERIES_STATISTIC = 0.2  # below this the series converge too slowly, and the p-value is 1 to twelve digits


@dataclass(frozen=True)
class Significance:
    """The result of a hypothesis test.

    Attributes:
        statistic: The test statistic.
        pvalue: The p-value of the null hypothesis of perfect calibration.
    """

    statistic: float
    pvalue: float


def _validate_binary_inputs(
    probs: ArrayLike, y: OutcomesLike, options: RowOptions, notion: NotionName | None, test_name: str
) -> CalibrationData:
    """Return one binary problem whose scores are probabilities and whose weights sum to the effective sample size."""
    data = validate_inputs(probs, y, options, notion)
    data = resolve_notion(notion, data).reduce_to_single(data, test_name)
    weights = None if data.sampling.weights is None else data.sampling.normalized_weights
    return replace(data, scores=data.probs, logits=False, sampling=replace(data.sampling, weights=weights))


def _compute_null_moments(data: CalibrationData, coefficients: Array | float = 1.0) -> tuple[float, float, float]:
    """Return null moments of the weighted sum of coefficients * (y - f), for independent samples.

    Returns:
        The variance, and the positive and the negative part of (third moment / variance). The sum of the two parts is
        the typical increment of the full sum, and their difference bounds that of any partial sum.
    """
    label_weights = (1.0, 1.0) if data.sampling.weights is None else trials.estimate_label_weights(data)
    variances = np.square(coefficients) * trials.compute_null_variances(data, data.probs)
    increments = coefficients * ((1 - data.probs) * label_weights[1] - data.probs * label_weights[0])
    variance = float(variances.sum())
    positive_part = float(variances @ np.maximum(increments, 0)) / (variance + TINY)
    negative_part = float(variances @ np.minimum(increments, 0)) / (variance + TINY)
    return variance, positive_part, negative_part


def _compute_z_score(deviation: float, variance: float) -> float:
    """Return `deviation` in standard deviations. If `variance` is 0, a nonzero deviation is infinite."""
    if variance > 0:
        return float(deviation / math.sqrt(variance))
    return math.copysign(math.inf, deviation) if abs(deviation) > 1e-9 else 0.0


def _adjust_z_score(z: float, variance: float, increment_size: float) -> float:
    """Return the normal score with the tail probability of `z`, for a sum with this variance and typical increment."""
    skewness = increment_size / math.sqrt(variance + TINY)
    return float(adjust_for_skewness(z, skewness * compute_skew_weight(abs(skewness)))) if math.isfinite(z) else z


@add_row_options
def spiegelhalter_test(
    probs: ArrayLike, y: OutcomesLike, *, notion: NotionName | None = None, **options: Unpack[RowOptions]
) -> Significance:
    """Run Spiegelhalter's two-sided test of z = sum (y - f)(1 - 2f) / sqrt(sum (1 - 2f)^2 f (1 - f)).

    Args:
        probs: The predictions f, shape (n_samples,) for the positive class or (n_samples, n_classes).
        y: Labels, shape (n_samples,).
        notion: By default the positive class for binary input, and "top-label" for more classes.

    Returns:
        z and its p-value.

    Examples:
        >>> import calibrant as cb
        >>> result = cb.spiegelhalter_test([0.2] * 100, [1] * 28 + [0] * 72)
        >>> round(result.statistic, 2), round(result.pvalue, 3)
        (2.0, 0.046)
    """
    data = _validate_binary_inputs(probs, y, options, notion, "spiegelhalter_test")
    coefficients = 1 - 2 * data.probs
    terms = (data.get_indicators() - data.probs) * coefficients
    variance, positive_part, negative_part = _compute_null_moments(data, coefficients)
    design_effect, df = 1.0, math.inf
    if (clusters := summarize_clusters(data.sampling, data.labels)) is not None:
        design_effect, df = estimate_sampling_variance(data.sampling, data.labels, terms).design_effect, clusters.df
    variance, increment_size = variance * design_effect, (positive_part + negative_part) * design_effect
    z = _compute_z_score(data.sampling.mean(terms) * data.sampling.total_weight, variance)
    adjusted_z = _adjust_z_score(convert_to_normal(z, df), variance, increment_size)
    return Significance(z, 2 * compute_normal_tail(abs(adjusted_z)))


def get_max_grades(n_samples: int) -> int:
    """Return the largest number of distinct scores at which `n_samples` predictions are treated as a rating scale."""
    return min(_MAX_GRADES, n_samples // _MIN_SAMPLES_PER_GRADE)


def _compute_hosmer_lemeshow_edges(data: CalibrationData, n_bins: int | None, strategy: BinStrategy) -> Array:
    """Return bin edges. A rating scale gets one bin per grade, since errors could cancel in merged grades."""
    if np.any(trials.estimate_log_weight_ratios(data)):
        # With label-dependent weights, weighted quantiles would fall on the samples of the upweighted label.
        data = replace(data, sampling=replace(data.sampling, weights=data.sampling.freq_weights))
    edges = compute_bin_edges(data, _N_DECILES if n_bins is None else n_bins, strategy)
    max_grades = get_max_grades(data.sampling.n_observations) if n_bins is None else n_bins
    # Checking a prefix first avoids sorting all of a continuous score.
    if strategy == "quantile" and len(np.unique(data.probs[: _MAX_GRADES**2])) <= max_grades:
        grades = np.unique(data.probs)
        return grades if len(grades) <= max_grades else edges
    return edges


@add_row_options
def hosmer_lemeshow_test(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    bins: int | None = None,
    strategy: BinStrategy = "quantile",
    notion: NotionName | None = None,
    **options: Unpack[RowOptions],
) -> Significance:
    """Run the Hosmer-Lemeshow test of sum (O - E)^2 / (E (1 - E / m)) over bins of m samples.

    O and E are a bin's observed and expected event counts. The data are treated as validation data, so each non-empty
    bin has one degree of freedom. If the expected counts are too small for the chi-squared approximation, the p-value
    uses the deviance of each excess count.

    Args:
        probs: Predictions, shape (n_samples,) for the positive class or (n_samples, n_classes).
        y: Labels, shape (n_samples,).
        bins: The number of bins. The default is 10, or one per value for up to 30 distinct predictions that repeat.
        strategy: "uniform" for bins of equal width, or "quantile" for bins of equal weight. With "quantile" and at
            most `bins` distinct predictions, each gets its own bin.
        notion: By default the positive class for binary input, and "top-label" for more classes.

    Returns:
        The chi-squared statistic and its p-value.

    Examples:
        >>> import calibrant as cb
        >>> round(cb.hosmer_lemeshow_test([0.2] * 100, [1] * 28 + [0] * 72).statistic, 2)
        4.0
    """
    from scipy.special import chdtrc

    data = _validate_binary_inputs(probs, y, options, notion, "hosmer_lemeshow_test")
    stats, counts = trials.count_bin_trials(data, _compute_hosmer_lemeshow_edges(data, bins, strategy))
    is_nonempty = stats.weight > 0
    predicted, observed = counts.probs[is_nonempty], counts.event_rate[is_nonempty]
    n_trials = counts.n_trials[is_nonempty] / estimate_cluster_design_effect(data)
    variances = predicted * (1 - predicted) / n_trials
    z_scores = np.array(list(map(_compute_z_score, observed - predicted, variances, strict=True)))
    statistic, df = float(z_scores @ z_scores), max(1, int(np.count_nonzero(variances)))
    skewness = np.where(variances > 0, (1 - 2 * predicted) / (n_trials * np.sqrt(variances) + TINY), 0)
    if math.isfinite(statistic) and skewness @ skewness > _MAX_MEAN_SQUARED_SKEWNESS * df:
        z_scores = adjust_for_skewness(z_scores, skewness)
    return Significance(statistic, float(chdtrc(df, z_scores @ z_scores)))


def _compute_cusum_range(data: CalibrationData) -> tuple[float, float]:
    """Return the minimum and the maximum of the cumulative sum of y - f, which starts at 0 and is ordered by f."""
    probs, weights, event_counts = aggregate_by_score(data)
    cusum = np.cumsum(event_counts - weights * probs)
    return min(cusum.min(), 0), max(cusum.max(), 0)


def _test_cusum(data: CalibrationData, extreme: float, coefficients: Array | float, multiples: Array) -> Significance:
    """Test an `extreme` of the cumulative sum.

    The tail probability at t is the alternating series with the terms `coefficients` * P(Z > `multiples` * t).
    """
    variance, positive_part, negative_part = _compute_null_moments(data)
    design_effect = estimate_cluster_design_effect(data)
    statistic = _compute_z_score(extreme, variance * design_effect)
    adjusted = _adjust_z_score(statistic, variance * design_effect, (positive_part - negative_part) * design_effect)
    if adjusted < _MIN_SERIES_STATISTIC:
        return Significance(statistic, 1.0)
    tails = np.array([compute_normal_tail(multiple * adjusted) for multiple in multiples])
    return Significance(statistic, float(np.clip((coefficients * tails * (-1.0) ** (_SERIES_INDICES - 1)).sum(), 0, 1)))


@add_row_options
def ks_test(
    probs: ArrayLike, y: OutcomesLike, *, notion: NotionName | None = None, **options: Unpack[RowOptions]
) -> Significance:
    """Run the Kolmogorov-Smirnov test of t = max |S| / sqrt(sum f (1 - f)).

    S is the cumulative sum of y - f in order of the prediction f. The arguments are those of `spiegelhalter_test`.

    Returns:
        t and its p-value.

    Examples:
        >>> import calibrant as cb
        >>> round(cb.ks_test([0.2] * 100, [1] * 28 + [0] * 72).pvalue, 3)
        0.091
    """
    data = _validate_binary_inputs(probs, y, options, notion, "ks_test")
    low, high = _compute_cusum_range(data)
    return _test_cusum(data, max(-low, high), 4, 2 * _SERIES_INDICES - 1)


@add_row_options
def kuiper_test(
    probs: ArrayLike, y: OutcomesLike, *, notion: NotionName | None = None, **options: Unpack[RowOptions]
) -> Significance:
    """Run Kuiper's test of t = (max S - min S) / sqrt(sum f (1 - f)).

    S is the cumulative sum of y - f in order of the prediction f. The arguments are those of `spiegelhalter_test`.

    Returns:
        t and its p-value.

    Examples:
        >>> import calibrant as cb
        >>> round(cb.kuiper_test([0.2] * 100, [1] * 28 + [0] * 72).pvalue, 3)
        0.181
    """
    data = _validate_binary_inputs(probs, y, options, notion, "kuiper_test")
    low, high = _compute_cusum_range(data)
    return _test_cusum(data, high - low, 8 * _SERIES_INDICES, _SERIES_INDICES)
