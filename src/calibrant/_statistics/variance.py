"""The sampling variance of a statistic from its influence values, with weights, clusters and autocorrelation.

`estimate_sampling_variance` is the entry point, and `intervals.compute_margins` turns its result into a confidence
interval. The design effect is the ratio of the variance to the variance that independent samples would have.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from calibrant._statistics.sampling import SamplingDesign
from calibrant._tuning import Clusters
from calibrant._utils.arrays import TINY, Array

SERIAL_DF = 12  # The data must span this many autocorrelation times. Slower variation is treated as drift.
_MIN_DF = 0.25  # Reached when all samples are in one cluster.
_LARGE_DF = 100  # From this many degrees of freedom, independent samples use the normal quantile.
_MAX_LEVERAGE = 0.9


@dataclass(frozen=True)
class SamplingVariance:
    """The estimated variance of a statistic, with the degrees of freedom and skewness that an interval requires.

    Attributes:
        variance: The variance, including the design effect.
        design_effect: The ratio of `variance` to the variance under independence; at least 1.
        df: Degrees of freedom of `variance`.
        lower_slope: Increase in the variance per unit by which the true value is below the estimate.
        upper_slope: Increase per unit by which it is above. It is 1 for a Poisson count, whose variance is its mean.
    """

    variance: float
    design_effect: float = 1.0
    df: float = math.inf
    lower_slope: float = 0.0
    upper_slope: float = 0.0


@dataclass(frozen=True, eq=False)
class ClusterSummary:
    """The properties of a clustered data set that limit the precision of any statistic.

    Attributes:
        weights: Total weight of each cluster, shape (n_clusters,).
        squared_weight: Sum of the squared sample weights.
        n_events: Effective number of samples with the rarer outcome.
    """

    weights: Array
    squared_weight: float
    n_events: float = math.inf

    @property
    def df(self) -> float:
        """Kish's effective number of clusters, minus 1."""
        return float(max(self.weights.sum() ** 2 / np.square(self.weights, dtype=float).sum() - 1, _MIN_DF))

    def compute_design_effect(self, variance_ratio: float) -> float:
        """Return the design effect, given the ratio of the cluster-robust variance to the variance under independence.

        Intra-cluster correlation is observable only in pairs of events, so the ratio is inflated when events are few.
        The inflation stops at the effective cluster size, which is the design effect under perfect correlation.
        """
        ratio = max(variance_ratio, 1.0)
        cluster_size = np.square(self.weights, dtype=float).sum() / self.squared_weight
        return float(max(ratio, min(inflate_for_df(ratio, max(self.n_events, _MIN_DF)), cluster_size)))


def inflate_for_df(design_effect: float, df: float) -> float:
    """Multiply `design_effect` by about (t / z)^2, the squared ratio of the Student and normal critical values.

    This accounts for few degrees of freedom in a method that cannot use a t quantile, such as a posterior.
    """
    return design_effect * (1 + Clusters.FEW_CLUSTERS_PENALTY / df) ** 2


def adjust_for_cluster_variance(sampling: SamplingVariance, exponent: float) -> SamplingVariance:
    """Increase a slope for a statistic that is proportional to (between-cluster standard deviation)^`exponent`.

    A sample variance has a skewed chi-square distribution, and with few clusters the empirical third moment misses
    that skewness. A positive `exponent` affects `upper_slope`, and a negative one `lower_slope`.
    """
    slope = exponent * math.sqrt(2 * sampling.variance * (1 - 1 / sampling.design_effect) / sampling.df)
    lower_slope, upper_slope = max(sampling.lower_slope, -slope), max(sampling.upper_slope, slope)
    return replace(sampling, lower_slope=lower_slope, upper_slope=upper_slope)


def count_rarer_outcome(weight_sums: Array, square_sums: Array) -> float:
    """Return the smaller Kish count of two outcomes, from their sums of weights and of squared weights, shape (2,)."""
    return float((np.square(weight_sums) / np.maximum(square_sums, TINY)).min())


def _estimate_sum_moments(terms: Array, fractions: Array | float, multiplicity: Array | float) -> tuple[float, ...]:
    """Return the variance of a sum of independent centered `terms`, its degrees of freedom, and two slope estimates.

    The slope captures the error of the variance estimate that is correlated with the sum, and Satterthwaite's degrees
    of freedom capture the remaining error. The second slope also accounts for the random denominator of a weighted
    mean, as Fieller's interval does. See `estimate_variance` for `fractions` and `multiplicity`.
    """
    scale = float(np.abs(terms).max(initial=0))  # Dividing by it keeps the fourth powers from underflowing.
    if not 0 < scale < math.inf:
        return scale, math.inf, 0.0, 0.0
    scaled = terms / (scale * multiplicity)
    squares = scaled * scaled * multiplicity
    second, third, fourth = squares.sum(), (squares * scaled).sum(), (squares * scaled * scaled).sum()
    n_observations = np.sum(multiplicity) if np.ndim(multiplicity) else len(terms)
    df = 2 * second**2 / max(fourth - second**2 / n_observations - third**2 / second, TINY * second**2, TINY)
    slope = scale * third / second
    return scale**2 * second, df, slope, slope - 2 * scale * float(np.sum(fractions * scaled))


def estimate_variance(
    contributions: Array,
    fractions: Array | float,
    *,
    multiplicity: Array | float = 1.0,
    cluster_codes: Array | None = None,
    clusters: ClusterSummary | None = None,
) -> SamplingVariance:
    """Estimate the variance of a statistic whose error is the sum of `contributions`.

    Args:
        contributions: Each sample's centered influence value times its fraction of the weight, shape (n_samples,).
        fractions: Each sample's fraction of the statistic's denominator.
        multiplicity: The number of independent observations per sample.
        cluster_codes: Integer codes from 0, shape (n_samples,); None for independent samples.
        clusters: The summary of those clusters.
    """
    variance, df, *slopes = _estimate_sum_moments(contributions, fractions, multiplicity)
    if np.ndim(fractions):
        effective_n = 1 / float(np.sum(np.square(fractions) / multiplicity))
        df = min(df, max(effective_n - 1, 1))
    df = 1 / max(1 / df - 1 / _LARGE_DF, TINY)  # Tends to infinity continuously as df approaches _LARGE_DF.
    design_effect = 1.0
    if cluster_codes is not None and clusters is not None:
        # The leverage correction (CR2) removes the downward bias of the cluster-robust variance.
        leverage = np.minimum(clusters.weights / clusters.weights.sum(), _MAX_LEVERAGE)
        cluster_totals = np.bincount(cluster_codes, contributions) / np.sqrt(1 - leverage)
        cluster_fractions = np.bincount(cluster_codes, np.broadcast_to(fractions, contributions.shape))
        cluster_variance, cluster_df, *cluster_slopes = _estimate_sum_moments(cluster_totals, cluster_fractions, 1.0)
        design_effect = clusters.compute_design_effect(cluster_variance / (variance + TINY))
        df = min(df, cluster_df, clusters.df)
        slopes = [*(design_effect * slope for slope in slopes), *cluster_slopes]
    return SamplingVariance(variance * design_effect, design_effect, df, -min(*slopes, 0), max(*slopes, 0))


def summarize_clusters(design: SamplingDesign, labels: Array) -> ClusterSummary | None:
    """Return the summary of the clusters of `design`, or None if it has none.

    For multiclass `labels`, the two outcomes are the most frequent class and its complement.
    """
    if (codes := design.cluster_codes) is None:
        return None
    weights = design.weights_or_ones
    squares, n_events = design.scale_variance(weights * weights), math.inf
    if labels.ndim == 1:
        is_modal = labels == np.bincount(labels, weights).argmax()
        n_events = count_rarer_outcome(np.bincount(is_modal, weights, 2), np.bincount(is_modal, squares, 2))
    return ClusterSummary(np.bincount(codes, weights), float(squares.sum()), n_events)


def estimate_sampling_variance(
    design: SamplingDesign, labels: Array, influence: Array, denominator: Array | None = None
) -> SamplingVariance:
    """Estimate the variance of the weighted mean of `influence`, with the larger of the two design effects.

    Args:
        design: The weights, clusters and serial design effect.
        labels: Observed labels, whose rarer outcome limits the precision of the cluster design effect.
        influence: Each sample's influence value, shape (n_samples,).
        denominator: For a ratio statistic, each sample's term in the denominator, shape (n_samples,); by default 1.
    """
    weights = 1.0 if design.weights is None else design.weights
    fractions: Array | float = weights / design.total_weight
    contributions = (influence - design.mean(influence)) * fractions
    if denominator is not None:
        fractions = weights * denominator / np.sum(weights * denominator)
    multiplicity = 1.0 if design.weights is None else 1 / design.scale_variance(np.ones(design.n_samples))
    clusters = summarize_clusters(design, labels)
    sampling = estimate_variance(
        contributions, fractions, multiplicity=multiplicity, cluster_codes=design.cluster_codes, clusters=clusters
    )
    if (inflation := design.serial_design_effect / sampling.design_effect) <= 1:
        return sampling
    return replace(sampling, variance=sampling.variance * inflation, design_effect=design.serial_design_effect)


def estimate_max_design_effect(design: SamplingDesign, labels: Array, influences: Iterable[Array]) -> float:
    """Return the largest design effect among several statistics, inflated for the clusters' degrees of freedom.

    `influences` has the influence values of each statistic, shape (n_samples,). It is consumed only with clusters.
    """
    if (clusters := summarize_clusters(design, labels)) is None:
        return design.serial_design_effect
    cluster_design = design if design.serial_design_effect == 1 else replace(design, serial_design_effect=1.0)
    effects = [estimate_sampling_variance(cluster_design, labels, influence).design_effect for influence in influences]
    return max(inflate_for_df(max(effects), clusters.df), design.serial_design_effect)
