"""Point estimates with confidence intervals, computed from each sample's influence value."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from calibrant._data import CalibrationData
from calibrant._statistics.intervals import compute_margins
from calibrant._statistics.variance import SamplingVariance, estimate_sampling_variance
from calibrant._summary.trials import estimate_label_weights
from calibrant._utils.arrays import TINY, Array

# Maps the data, with observed or counterfactual labels, to influence values of shape (n_samples,). Their centering
# and scale are always those of the observed statistic.
type InfluenceFunction = Callable[[CalibrationData], Array]

# With this many samples of each outcome, in units of the largest weight, one more does not change an interval.
_RARE_OUTCOME_COUNT = 500


@dataclass(frozen=True)
class Estimate:
    """A point estimate with its confidence interval.

    Attributes:
        estimate: The point estimate.
        low: The lower bound, or NaN if there is no interval.
        high: The upper bound, or NaN if there is no interval.
    """

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        if np.isnan(self.low):
            return f"{self.estimate:.4g}"
        return f"{self.estimate:.4g} ({self.low:.4g} to {self.high:.4g})"


NAN_ESTIMATE = Estimate(np.nan, np.nan, np.nan)


def build_interval(estimate: float, variance: SamplingVariance, level: float) -> Estimate:
    """Return `estimate` with its score interval at the confidence `level`."""
    lower_margin, upper_margin = compute_margins(variance, level)
    return Estimate(float(estimate), float(estimate - lower_margin), float(estimate + upper_margin))


def build_log_interval(estimate: float, variance: SamplingVariance, level: float) -> Estimate:
    """Return the score interval of a log count or log-odds.

    One more outcome moves such a statistic by less than its influence value, so the part of each margin that exceeds
    the Wald margin is taken to the log scale.
    """
    wald_margin, _ = compute_margins(replace(variance, lower_slope=0.0), level)
    margins = [wald_margin + math.log1p(margin - wald_margin) for margin in compute_margins(variance, level)]
    return Estimate(float(estimate), float(estimate - margins[0]), float(estimate + margins[1]))


def _iter_counterfactual_labels(data: CalibrationData) -> Iterator[tuple[Array, Array, Array]]:
    """If an outcome is rare, yield alternative labels, their probabilities and their weights, each (n_samples,)."""
    sampling = data.sampling
    if data.is_binary:
        max_weight = 1.0 if sampling.weights is None else sampling.scale_variance(sampling.weights).max()
        if np.bincount(data.labels, sampling.weights, 2).min() < _RARE_OUTCOME_COUNT * max_weight:
            for label, weights in enumerate(estimate_label_weights(data)):
                yield np.full(data.n_samples, label, np.uint8), data.probs if label else 1 - data.probs, weights
    elif data.is_multiclass:
        n_misclassified = sampling.effective_n - sampling.normalized_weights @ data.top_label.labels
        if n_misclassified < _RARE_OUTCOME_COUNT and data.n_classes <= _RARE_OUTCOME_COUNT:
            second_class = np.argpartition(data.probs, -2, axis=1)[:, -2]
            yield second_class, 1 - data.top_label.probs, sampling.scale_variance(sampling.weights_or_ones)


def adjust_for_unobserved_outcomes(
    variance: SamplingVariance, data: CalibrationData, compute_influence: InfluenceFunction
) -> SamplingVariance:
    """Raise the slopes of `variance` to the change that one more rare or heavily weighted outcome would cause.

    The observed influence values underrepresent a rare outcome, but the predictions show where it would occur.
    """
    slopes = np.array([variance.lower_slope, variance.upper_slope])
    for labels, probs, weights in _iter_counterfactual_labels(data):
        with np.errstate(invalid="ignore"):
            influence = np.nan_to_num(compute_influence(replace(data, labels=labels)), posinf=0, neginf=0)
        increments = influence * weights / data.sampling.total_weight
        variances = data.sampling.weights_or_ones * (probs + 1e-12) * influence * increments
        third_moments = np.array([variances @ np.maximum(-increments, 0), variances @ np.maximum(increments, 0)])
        slopes = np.maximum(slopes, variance.design_effect * third_moments / (variances.sum() + TINY))
    return replace(variance, lower_slope=float(slopes[0]), upper_slope=float(slopes[1]))


def estimate_influence_variance(
    data: CalibrationData, compute_influence: InfluenceFunction, denominator: Array | None = None
) -> SamplingVariance:
    """Return a statistic's variance, adjusted for rare outcomes. See `estimate_sampling_variance` for `denominator`."""
    variance = estimate_sampling_variance(data.sampling, data.labels, compute_influence(data), denominator)
    return adjust_for_unobserved_outcomes(variance, data, compute_influence)


def estimate_mean(
    data: CalibrationData, compute_terms: Callable[[CalibrationData], Array], level: float, *, adjust_rare: bool = True
) -> Estimate:
    """Return the weighted mean of one term per sample, with its interval. An infinite mean is also both bounds.

    Args:
        compute_terms: Maps the data to terms of shape (n_samples,).
        adjust_rare: Whether to adjust for rare outcomes, which also calls `compute_terms` with counterfactual labels.
    """
    with np.errstate(invalid="ignore"):
        terms = compute_terms(data)
        mean = data.sampling.mean(terms)
    if not math.isfinite(mean):
        return Estimate(mean, mean, mean)
    variance = estimate_sampling_variance(data.sampling, data.labels, terms)
    if adjust_rare:
        variance = adjust_for_unobserved_outcomes(variance, data, lambda relabeled: compute_terms(relabeled) - mean)
    return build_interval(mean, variance, level)
