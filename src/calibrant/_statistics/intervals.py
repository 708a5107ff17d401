"""Confidence intervals, tail probabilities and two-sample comparisons of histograms.

The intervals correct for skewness and for few degrees of freedom, so that they keep their coverage when few events or
clusters dominate the variance. Normal quantiles come from the standard library, because importing SciPy is slow.
"""

import math
from statistics import NormalDist

import numpy as np

from calibrant._statistics.variance import SamplingVariance
from calibrant._utils.arrays import TINY, Array

N_PSI_BINS = 10
_PSI_PSEUDOCOUNT = 0.5  # Replaces the count of an empty bin.
# The normal approximation holds for a sum of 25 rare events (skewness 0.2), and fails for 11 events (skewness 0.3).
_SKEWNESS_RANGE = 0.2, 0.3
_MAX_EXACT_COUNT = 5  # Up to this number of events, the lower bound of the Wilson interval is too high.
_MAX_STUDENT_DF = 1e9  # Above this, the normal distribution replaces Student's t.


def compute_critical_z(level: float) -> float:
    """Return the two-sided standard normal critical value for the confidence `level`."""
    return NormalDist().inv_cdf((1 + level) / 2)


def compute_normal_tail(z: float) -> float:
    """Return P(Z > z) for a standard normal Z."""
    return math.erfc(z / math.sqrt(2)) / 2


def _compute_critical_t(level: float, df: float) -> float:
    """Return the two-sided critical value of Student's t with `df` degrees of freedom."""
    if df > _MAX_STUDENT_DF:
        return compute_critical_z(level)
    from scipy.special import stdtrit

    return float(stdtrit(df, (1 + level) / 2))


def convert_to_normal(t: float, df: float) -> float:
    """Return the z-score with the same tail probability as the t-statistic `t` with `df` degrees of freedom."""
    if df > _MAX_STUDENT_DF or not math.isfinite(t):
        return t
    from scipy.special import ndtri, stdtr

    return math.copysign(ndtri(max(stdtr(df, -abs(t)), TINY)), t)


def compute_skew_weight(skewness: Array | float) -> Array:
    """Return the weight of a skewness correction: 0 where the normal approximation holds, increasing linearly to 1."""
    return np.asarray(np.interp(skewness, _SKEWNESS_RANGE, [0, 1]))


def compute_margins(sampling: SamplingVariance, level: float) -> tuple[float, float]:
    """Return the distances from an estimate to its lower and upper confidence bounds.

    Each margin d solves the score equation d^2 = t^2 (variance + slope * d), where t is the critical value. With
    enough events the slope gets zero weight, which gives the Wald interval.
    """
    t = _compute_critical_t(level, sampling.df)
    slopes = np.array([sampling.lower_slope, sampling.upper_slope])
    half_shifts = t * t * slopes * compute_skew_weight(slopes / math.sqrt(sampling.variance + TINY)) / 2
    lower_margin, upper_margin = (half_shifts + np.hypot(half_shifts, t * math.sqrt(sampling.variance))).tolist()
    return lower_margin, upper_margin


def adjust_for_skewness(z: Array | float, skewness: Array | float) -> Array:
    """Convert standardized values `z` of a skewed sum to z-scores with about the same tail probability.

    The result is the signed root deviance of a Poisson count with that `skewness`. Values in the light tail, where `z`
    and `skewness` have opposite signs, are unchanged.
    """
    relative_excess = np.clip(z * skewness, 1e-4, 1e100)  # (count - mean) / mean
    unit_deviance = 2 * ((1 + relative_excess) * np.log1p(relative_excess) - relative_excess)
    return z * np.where(relative_excess > 1e-4, np.sqrt(unit_deviance) / relative_excess, 1)


def shift_odds(probs: Array, log_factor: Array | float) -> Array:
    """Multiply the odds of `probs` by exp(`log_factor`). Probabilities of 0 and 1 are unchanged."""
    if not np.any(log_factor):
        return probs
    scaled = probs * np.exp(log_factor)
    return scaled / (scaled + (1 - probs))


def _compute_rate_lower_bound(rate: Array, n_trials: Array, z: float) -> Array:
    shrinkage, n_events = z * z / n_trials, rate * n_trials
    wilson = (rate + shrinkage / 2 - np.sqrt(shrinkage * rate * (1 - rate) + shrinkage**2 / 4)) / (1 + shrinkage)
    # The Wilson-Hilferty approximation of the exact Poisson bound (Brown, Cai and DasGupta, 2001).
    poisson = rate * np.maximum(1 - 1 / (9 * n_events + TINY) - z / (3 * np.sqrt(n_events) + TINY), 0) ** 3
    is_rare = (n_events <= _MAX_EXACT_COUNT + 1e-9) & (rate < 0.2)
    return np.where(is_rare, np.minimum(wilson, poisson), wilson).clip(0, rate)


def compute_rate_interval(rate: Array, n_trials: Array, level: float) -> tuple[Array, Array]:
    """Return the lower and upper Wilson bounds for each `rate`, widened to the Poisson bound for very few events."""
    z = compute_critical_z(level)
    upper = 1 - _compute_rate_lower_bound(1 - rate, n_trials, z)
    return _compute_rate_lower_bound(rate, n_trials, z), np.maximum(upper, rate)


def merge_into_deciles(reference: Array, new: Array) -> tuple[Array, Array]:
    """Merge two histograms with the same fine bins into the deciles of `reference`, and drop bins empty in both.

    If ties leave fewer than 10 bins, the scores below and above the range of `reference` get separate bins.
    """
    cdf = np.cumsum(reference) / reference.sum()
    starts = np.searchsorted(cdf, np.arange(1, N_PSI_BINS) / N_PSI_BINS - 1e-9) + 1
    if len(np.unique(starts)) < N_PSI_BINS - 1:
        starts = np.append(starts, np.flatnonzero(reference)[[0, -1]] + [0, 1])
    starts = np.unique(np.append(0, starts[starts < len(reference)]))
    reference, new = np.add.reduceat(reference, starts), np.add.reduceat(new, starts)
    return reference[reference + new > 0], new[reference + new > 0]


def compute_psi(reference: Array, new: Array) -> float:
    """Return the population stability index, sum((q - p) ln(q / p)), of two histograms of effective counts."""
    p, q = (np.where(counts > 0, counts, _PSI_PSEUDOCOUNT) / counts.sum() for counts in (reference, new))
    return float((q - p) @ np.log(q / p))


def compute_homogeneity_pvalue(reference: Array, new: Array) -> float:
    """Return the p-value of Pearson's chi-square test of homogeneity for two histograms of effective counts."""
    from scipy.special import chdtrc

    observed = np.array([reference, new])
    expected = np.outer(observed.sum(axis=1), observed.sum(axis=0)) / observed.sum()
    return float(chdtrc(len(new) - 1, ((observed - expected) ** 2 / expected).sum())) if len(new) > 1 else 1.0
