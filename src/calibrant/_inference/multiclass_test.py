"""The test of perfect calibration for probability vectors.

It is a Bonferroni combination of three tests: score tests on resampled labels, the binary test of the top-label
confidence, and an out-of-fold likelihood ratio.
"""

import math

import numpy as np

from calibrant._data.class_weights import remove_class_weights
from calibrant._inference.adapters import SubsampledPosterior
from calibrant._inference.binary_test import compute_binary_pvalue, convert_evalue_to_pvalue
from calibrant._models.multiclass.design import CLASS_BIAS, MulticlassDesign
from calibrant._models.multiclass.features import N_SMOOTH_FEATURES
from calibrant._tuning import MulticlassTest
from calibrant._utils.arrays import TINY, Array
from calibrant._utils.seeds import make_rng
from calibrant._utils.threads import map_parallel

_LABEL_BATCH_SIZE = 200  # label vectors that are scored at once; the first batch includes the observed one
_PVALUE_RESOLUTION = 0.1  # the smallest Monte Carlo p-value, as a fraction of the significance level


def _estimate_variance_inflation(posterior: SubsampledPosterior) -> float:
    """Return the variance ratio of observed to resampled scores, which clusters and label-dependent weights raise."""
    sampling, probs = posterior.data.sampling, posterior.oof_probs
    if sampling.weights is None:
        return posterior.design_effect
    squared_weights = sampling.scale_variance(np.square(sampling.normalized_weights))
    squared_norms = np.einsum("nk,nk->n", probs, probs).astype(float)
    observed_brier = squared_weights @ (1 - 2 * posterior.data.gather_at_labels(probs) + squared_norms)
    expected_brier = squared_weights @ np.maximum(1 - squared_norms, 0)
    return posterior.design_effect * max(1.0, observed_brier / (expected_brier + TINY))


def _compute_likelihood_pvalue(posterior: SubsampledPosterior) -> float:
    """Return the p-value of the folds' mean likelihood ratio, an e-value since each has mean 1 under the null."""
    log_ratios = posterior.log_likelihood_ratios / _estimate_variance_inflation(posterior)
    log_total = np.logaddexp.reduce(np.bincount(posterior.folds, log_ratios, posterior.n_folds))
    df = math.inf if posterior.data.sampling.is_independent else posterior.top_label_posterior.df
    return convert_evalue_to_pvalue(log_total - math.log(posterior.n_folds), df)


def simulate_scores(design: MulticlassDesign, weights: Array, uniforms: Array, labels: Array | None) -> Array:
    """Return the score statistics, weighted sums of residuals times features, of labels drawn from the predictions.

    Args:
        weights: Sample weights, shape (n_samples,).
        uniforms: Uniform variates that select the labels by inverse transform sampling, shape (n_draws, n_samples).
        labels: If given, they replace the first draw. Shape (n_samples,).

    Returns:
        Shape (n_draws, n_classes, n_features). The shared features come first, followed by the leading features of
        each class-specific group.
    """
    n_classes, n_samples = design.probs.shape
    rank_in_group = np.arange(len(design.group_index)) - np.searchsorted(design.group_index, design.group_index)
    leading_indices = np.flatnonzero(rank_in_group < MulticlassTest.N_LEADING_FEATURES)
    cdf = np.cumsum(design.probs, axis=0, dtype=float).astype(np.float32)
    cdf[-1] = np.inf

    def compute_class_scores(label: int) -> Array:
        features = np.zeros((N_SMOOTH_FEATURES + len(leading_indices), n_samples), np.float32)
        active = slice(None) if design.active_indices is None else design.active_indices[label] % n_samples
        features[:N_SMOOTH_FEATURES] = design.shared_features[label, :N_SMOOTH_FEATURES]
        features[N_SMOOTH_FEATURES:, active] = design.class_features[label, leading_indices]
        features[N_SMOOTH_FEATURES + CLASS_BIAS] = 1
        features *= weights
        indicators = (uniforms < cdf[label]) & (uniforms >= (cdf[label - 1] if label else 0))
        if labels is not None:
            indicators[0] = labels == label
        return indicators.astype(np.float32) @ features.T - features @ design.probs[label]

    return np.stack(map_parallel(compute_class_scores, range(n_classes)), axis=1).astype(float)


def _compute_rank_pvalue(scores: Array) -> float:
    """Return the fraction of draws in the output of `simulate_scores` whose statistic reaches that of the first.

    The statistic is the maximum of four standardized sums of squares: of the temperature, of all shared features, of
    the class biases and of all class-specific features. Every step is symmetric in the draws, so they stay
    exchangeable under the null.
    """
    shared_scores = scores[:, :, :N_SMOOTH_FEATURES].sum(axis=1)
    eigenvalues, eigenvectors = np.linalg.eigh(shared_scores.T @ shared_scores)
    precisions = 1 / (np.abs(eigenvalues) + 1e-4 * eigenvalues[-1] + 1e-12)
    class_squares = np.square(scores[:, :, N_SMOOTH_FEATURES:])
    class_variances = class_squares.mean(axis=0)
    class_squares /= class_variances + MulticlassTest.VARIANCE_POOLING * class_variances.mean(axis=0) + 1e-12
    temperature, all_shared = np.square(shared_scores[:, 0]), np.square(shared_scores @ eigenvectors) @ precisions
    biases, all_class_specific = class_squares[:, :, CLASS_BIAS].sum(axis=1), class_squares.sum(axis=(1, 2))
    # The cube root makes a sum of squares approximately normal.
    components = np.cbrt([temperature, all_shared, biases, all_class_specific])
    low, median, high = np.quantile(components, [0.1, 0.5, 0.9], axis=1, keepdims=True)
    statistics = ((components - median) / (high - low + 1e-3 * high + 1e-12)).max(axis=0)
    return float(np.mean(statistics >= statistics[0] - 1e-4 * abs(statistics[0])))


def _compute_resampling_pvalue(posterior: SubsampledPosterior, n_batches: int) -> float:
    """Return the score tests' p-value. Batches after the first run only if it has no exceedance."""
    data, sampling, rng = posterior.eval_data, posterior.eval_data.sampling, make_rng(posterior.seed, "test")
    # These weights give one resampled label the variance of all the observations that its sample represents.
    null_weights = np.sqrt(sampling.scale_variance(np.square(sampling.normalized_weights))).astype(np.float32)

    def simulate_batch(labels: Array | None = None) -> Array:
        uniforms = rng.random((_LABEL_BATCH_SIZE, data.n_samples), dtype=np.float32)
        return simulate_scores(posterior.design, null_weights, uniforms, labels)

    scores = simulate_batch(data.labels)
    if sampling.freq_weights is not None or sampling.dispersion is not None:
        weights = sampling.normalized_weights.astype(np.float32)
        scores[:1] = simulate_scores(posterior.design, weights, np.zeros((1, data.n_samples), np.float32), data.labels)
    scores[0] /= np.sqrt(_estimate_variance_inflation(posterior))
    if (pvalue := _compute_rank_pvalue(scores)) > 1 / _LABEL_BATCH_SIZE:
        return pvalue
    return _compute_rank_pvalue(np.concatenate([scores, *(simulate_batch() for _ in range(n_batches - 1))]))


def compute_multiclass_pvalue(posterior: SubsampledPosterior, level: float, min_pvalue: float) -> float:
    """Return the p-value of perfect calibration.

    Args:
        level: The confidence level. A higher one resolves a small p-value with more resamples.
        min_pvalue: The resolution of the top-label test.
    """
    if posterior.has_impossible_outcome or np.isinf(posterior.log_likelihood_ratios).any():
        return 0.0
    if (unweighted_data := remove_class_weights(posterior.data)) is not None:
        posterior = SubsampledPosterior(unweighted_data, posterior.seed)
    resolution, is_exact = _PVALUE_RESOLUTION * (1 - level), posterior.data.sampling.is_unweighted_iid
    likelihood_pvalue = _compute_likelihood_pvalue(posterior) / MulticlassTest.LIKELIHOOD_FRACTION
    if is_exact and likelihood_pvalue < resolution:
        return likelihood_pvalue
    score_pvalue = _compute_resampling_pvalue(posterior, math.ceil(1 / (resolution * _LABEL_BATCH_SIZE) - 1e-9))
    if not is_exact and score_pvalue > resolution:
        likelihood_pvalue = 1.0  # an approximate e-value only extends a Monte Carlo p-value that is at its resolution
    score_pvalue /= 1 - MulticlassTest.TOP_LABEL_FRACTION - MulticlassTest.LIKELIHOOD_FRACTION
    top_label_pvalue = compute_binary_pvalue(posterior.top_label_posterior, min_pvalue)
    return min(1.0, likelihood_pvalue, score_pvalue, top_label_pvalue / MulticlassTest.TOP_LABEL_FRACTION)
