"""Measures of predictive performance with confidence intervals: AUROC, the Brier score and Brier skill."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Unpack

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.notions import CLASS_WISE, Notion, NotionName, resolve_notion
from calibrant._inference.estimate import (
    NAN_ESTIMATE,
    Estimate,
    adjust_for_unobserved_outcomes,
    build_interval,
    estimate_influence_variance,
    estimate_mean,
)
from calibrant._statistics.intervals import compute_critical_z
from calibrant._statistics.variance import adjust_for_cluster_variance, count_rarer_outcome, estimate_sampling_variance
from calibrant._summary.losses import compute_gini_terms, compute_sample_losses
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, to_host

_MIN_DELONG_COUNT = 25  # with fewer samples of the rarer outcome, DeLong's variance estimate is unreliable
# Multiclass AUROC sorts every class, so `Performance` subsamples large input, and omits it for a token vocabulary.
_MAX_AUROC_VALUES = 5_000_000
_MAX_AUROC_CLASSES = 1000


@dataclass(frozen=True)
class Performance:
    """Performance measures with confidence intervals. A measure that is undefined for the data is NaN.

    Attributes:
        n: The number of observations, including censored ones.
        events: The number of observed events, or None unless the outcome is binary.
        auroc: The area under the ROC curve. For 3 to 1,000 classes it is the one-vs-rest mean, computed on at most
            5 million probabilities.
        brier: The Brier score.
        skill: 1 minus the ratio of the Brier score to that of the base rate, or of a baseline model. It is also known
            as the scaled Brier score or the index of prediction accuracy.
    """

    n: int
    events: int | None
    auroc: Estimate
    brier: Estimate
    skill: Estimate


class _BinaryAuroc(NamedTuple):
    area: float
    influence: Array  # shape (n_samples,)
    minority_count: float  # the effective number of samples with the rarer outcome


def _compute_placements(scores: Array, reference: Array, weights: Array | None) -> Array:
    """Return the weighted fraction of the sorted `reference` below each of `scores`, with ties counted as half."""
    n_below = np.searchsorted(reference, scores)
    tied = np.flatnonzero(reference.take(n_below, mode="clip") == scores)
    n_below_or_tied = n_below.copy()
    n_below_or_tied[tied] = np.searchsorted(reference, scores[tied], "right")
    if weights is None:
        return (n_below + n_below_or_tied) / (2 * len(reference))
    cumulative_weights = np.append(0, np.cumsum(weights))
    return (cumulative_weights[n_below] + cumulative_weights[n_below_or_tied]) / (2 * cumulative_weights[-1])


def _compute_binary_auroc(binary_data: CalibrationData, keep_order: bool = True) -> _BinaryAuroc:
    """Return the AUROC with DeLong's influence values.

    Args:
        keep_order: Whether the influence values must align with the samples. If not, they are permuted within each
            label, which replaces an argsort by a much faster sort. Weights require True.
    """
    scores, sampling = to_host(binary_data.scores), binary_data.sampling
    indices = [np.flatnonzero(binary_data.labels == label) for label in (0, 1)]  # this and later lists are by label
    if not all(map(len, indices)):
        raise ValueError("AUROC requires both outcomes in y; got only one.")
    if keep_order:
        indices = [group[np.argsort(scores[group])] for group in indices]
    negatives, positives = (scores[group] if keep_order else np.sort(scores[group]) for group in indices)
    weights = [None if sampling.weights is None else sampling.weights[group] for group in indices]
    positive_placements = _compute_placements(positives, negatives, weights[0])
    placements = [1 - _compute_placements(negatives, positives, weights[1]), positive_placements]
    area = float(np.average(positive_placements, weights=weights[1]))

    influence, counts = np.empty(binary_data.n_samples), []
    for group, group_weights, group_placements in zip(indices, weights, placements, strict=True):
        group_weight = len(group) if group_weights is None else group_weights.sum()
        count = sampling.effective_n * group_weight / sampling.total_weight
        # count - 1 is Bessel's correction, limited for a count below 2.
        scale = sampling.effective_n / np.sqrt(count * max(count - 1, count / 2))
        influence[group] = (group_placements - area) * scale
        counts.append(count)
    if sampling.weights is None:
        return _BinaryAuroc(area, influence, min(counts))
    weight_sums = np.bincount(binary_data.labels, sampling.weights, 2)
    squared_weight_sums = np.bincount(binary_data.labels, sampling.scale_variance(sampling.weights**2), 2)
    return _BinaryAuroc(area, influence, count_rarer_outcome(weight_sums, squared_weight_sums))


def _compute_class_aurocs(data: CalibrationData) -> list[_BinaryAuroc]:
    """Return the one-vs-rest result of each class that has both outcomes, with influence values for all samples."""
    # Multi-label logits are ranked directly, because large ones would round to tied probabilities.
    ranked = replace(data, logits=False) if data.is_multi_label else data
    class_results = CLASS_WISE.map_problems(
        ranked, lambda binary: _compute_binary_auroc(binary) if np.ptp(binary.labels) else None
    )
    results = []
    for index, result in enumerate(class_results):
        if result is not None:
            influence = data.expand_masked(index, result.influence, 0) * (data.n_samples / len(result.influence))
            results.append(result._replace(influence=influence))
    if not results:
        raise ValueError("AUROC requires both outcomes in y for at least one class; every class has only one.")
    return results


def _compute_counterfactual_influence(binary_data: CalibrationData, area: float, relabeled: CalibrationData) -> Array:
    """Return the influence on `area` of adding each sample again with the constant label of `relabeled`."""
    label, scores, sampling = int(relabeled.labels[0]), to_host(binary_data.scores), binary_data.sampling
    order, placements = np.argsort(scores), np.empty(binary_data.n_samples)
    opposite = order[binary_data.labels[order] != label]
    placements[order] = _compute_placements(scores[order], scores[opposite], sampling.weights_or_ones[opposite])
    return ((placements if label else 1 - placements) - area) / sampling.mean(binary_data.labels == label)


def _find_newcombe_lower_bound(area: float, minority_count: float, level: float) -> float:
    """Return the score bound with Hanley and McNeil's variance, for few samples of one outcome (Newcombe, 2006)."""
    if area == 1:  # disjoint pairs are independent Bernoulli trials that all succeeded, which gives an exact bound
        return float(((1 - level) / 2) ** (1 / minority_count))
    grid = np.linspace(0, area, 2001)
    variances = grid * (1 - grid) * np.maximum(grid / (1 + grid), (1 - grid) / (2 - grid))
    is_accepted = np.square(area - grid) * minority_count <= compute_critical_z(level) ** 2 * variances
    return float(grid[is_accepted.argmax()])


def _estimate_auroc(data: CalibrationData, notion: Notion, level: float) -> Estimate:
    if notion.is_per_class or notion.is_full_vector:
        results = _compute_class_aurocs(data)
    else:
        data = notion.reduce(data)
        keep_order = data.sampling.weights is not None or data.sampling.cluster_keys is not None
        results = [_compute_binary_auroc(data, keep_order)]
    areas, influences, minority_counts = zip(*results, strict=True)
    area = float(np.mean(areas))
    variance = estimate_sampling_variance(data.sampling, data.labels, sum(influences[1:], influences[0]) / len(results))
    if data.is_binary and data.sampling.weights is not None:
        compute_influence = partial(_compute_counterfactual_influence, data, area)
        variance = adjust_for_unobserved_outcomes(variance, data, compute_influence)
    # The distance from 1/2 grows with the standard deviation of risk between clusters.
    variance = adjust_for_cluster_variance(variance, 1 if area > 0.5 else -1)
    interval = build_interval(area, variance, level)
    low, high = interval.low, interval.high
    minority_count = min(minority_counts) * len(results) / variance.design_effect
    if minority_count < _MIN_DELONG_COUNT or area in (0, 1):
        low = min(low, _find_newcombe_lower_bound(area, minority_count, level))
        high = max(high, 1 - _find_newcombe_lower_bound(1 - area, minority_count, level))
    return Estimate(area, max(low, 0.0), min(high, 1.0))


@add_row_options
def auroc(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    notion: NotionName = "full",
    confidence_level: float = 0.95,
    **options: Unpack[RowOptions],
) -> Estimate:
    """Estimate the area under the ROC curve: the probability that a positive sample outscores a negative one.

    A tie counts as half. With more than two classes, the result is the one-vs-rest mean over the classes that occur.

    Args:
        probs: Predictions, shape (n_samples,) for the positive class or (n_samples, n_classes).
        y: Labels, shape (n_samples,).
        notion: "full", "top-label", "class-wise" or "multi-label". "top-label" measures how well the confidence
            separates correct from incorrect predictions.
        confidence_level: The level of the interval.

    Returns:
        The area, with the interval of DeLong, DeLong and Clarke-Pearson (1988) adjusted for weights and clusters.

    Examples:
        >>> import calibrant as cb
        >>> cb.auroc([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1]).estimate
        0.75
    """
    data = validate_inputs(probs, y, options, notion, purpose="fit")
    level = limits.check_confidence_level(confidence_level)
    return _estimate_auroc(data, resolve_notion(notion, data, fits_model=False), level)


def _estimate_subsampled_auroc(data: CalibrationData, level: float) -> Estimate:
    """Return the AUROC of at most `_MAX_AUROC_VALUES` multiclass probabilities, or NaN if it is unavailable."""
    subsample = data.subsample(1 if data.is_binary else math.ceil(data.n_samples * data.n_classes / _MAX_AUROC_VALUES))
    if data.n_classes > _MAX_AUROC_CLASSES or not np.ptp(subsample.labels, axis=0).any():
        return NAN_ESTIMATE
    return _estimate_auroc(subsample, resolve_notion("full", data, fits_model=False), level)


def count_observed_events(binary_data: CalibrationData) -> int:
    return round(float(binary_data.count_observed()[1].sum()))


def _make_baseline_loss(data: CalibrationData, baseline: CalibrationData | None) -> Callable[[CalibrationData], Array]:
    """Return a function from `data`, with any labels, to the Brier losses of `baseline` or else of the base rate."""
    if baseline is not None:
        return lambda relabeled: compute_sample_losses(replace(baseline, labels=relabeled.labels), "brier")
    if data.is_multiclass:
        rates = data.count_by_class() / data.sampling.effective_n
        return lambda relabeled: rates @ rates - 2 * rates[relabeled.labels] + 1 - compute_gini_terms(relabeled)
    weights = data.sampling.weights
    if data.label_mask is not None:
        weights = data.label_mask * data.sampling.normalized_weights[:, None]
    base_probs = np.broadcast_to(np.average(data.labels, axis=0, weights=weights), data.labels.shape)
    return lambda relabeled: compute_sample_losses(relabeled.replace_probs(base_probs), "brier")


def _estimate_skill(data: CalibrationData, losses: Array, baseline: CalibrationData | None, level: float) -> Estimate:
    """Return 1 minus the ratio of the mean of `losses` to the baseline's Brier score, with a delta method interval."""
    compute_baseline_losses = _make_baseline_loss(data, baseline)
    baseline_losses = compute_baseline_losses(data)
    if (baseline_score := data.sampling.mean(baseline_losses)) <= 1e-15:
        return NAN_ESTIMATE
    ratio = data.sampling.mean(losses) / baseline_score

    def compute_influence(relabeled: CalibrationData) -> Array:
        if relabeled is data:
            return (ratio * baseline_losses - losses) / baseline_score
        return (ratio * compute_baseline_losses(relabeled) - compute_sample_losses(relabeled, "brier")) / baseline_score

    # Skill is a ratio of variances, so it grows with the square of the standard deviation between clusters.
    variance = adjust_for_cluster_variance(estimate_influence_variance(data, compute_influence), 2)
    skill = build_interval(1 - ratio, variance, level)
    return replace(skill, high=min(skill.high, 1.0))


def estimate_performance_metrics(
    data: CalibrationData, level: float, baseline: CalibrationData | None = None
) -> Performance:
    """Return AUROC, the Brier score and skill. `baseline` holds another model's predictions for the same samples."""
    losses = compute_sample_losses(data, "brier")

    def compute_losses(relabeled: CalibrationData) -> Array:
        return losses if relabeled is data else compute_sample_losses(relabeled, "brier")

    brier = estimate_mean(data, compute_losses, level)
    if data.sampling.n_observations <= 1:
        brier = Estimate(brier.estimate, np.nan, np.nan)
    return Performance(
        n=data.sampling.n_observations,
        events=count_observed_events(data) if data.is_binary else None,
        auroc=_estimate_subsampled_auroc(data, level),
        brier=replace(brier, low=max(brier.low, 0.0)),
        skill=_estimate_skill(data, losses, baseline, level),
    )
