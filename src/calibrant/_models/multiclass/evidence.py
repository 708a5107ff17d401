"""Estimates of the log loss's Hessians, and of the prior scales that follow from them (empirical Bayes).

Each Hessian is estimated from a subsample that is drawn in proportion to curvature. The Hessians give a log Bayes
factor for each candidate scale of each group of features, and a `ScaleEstimator` converts those to a scale.

A leading axis, shown as "..." or n_fits in shapes, indexes independent fits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from calibrant._kernels.logistic import logsumexp, normalize_log_weights, sigmoid
from calibrant._models.multiclass.design import CLASS_BIAS, MulticlassDesign
from calibrant._models.multiclass.features import F32
from calibrant._tuning import DEFAULT_LOG_STD, MulticlassPrior
from calibrant._utils.arrays import Array

# Maps log Bayes factors against a scale of 0, shape (..., n_groups, n_candidates), to scales, shape (..., n_groups).
type ScaleEstimator = Callable[[Array], Array]

DISABLED_SCALE = 1e-3  # the scale of a group that the solver has not enabled yet

_LOG_SCALE_GRID = np.linspace(-5, 2, 22)  # the candidate scales are 0.007 to 7
_COMMON_FACTOR_GRID = np.linspace(-3, 2, 11)  # in standard deviations of the log of the groups' common factor

# Larger subsamples barely change the solver's steps or the scales.
_N_SHARED_HESSIAN_SAMPLES = 400
_HESSIAN_SAMPLES_PER_FEATURE = 4


def compute_scale_evidence(precision: Array, score: Array, curvature_fraction: Array | float = 1.0) -> Array:
    """Return the log Bayes factor of each candidate scale against 0, for each coefficient separately.

    Args:
        precision: The likelihood's precision for each coefficient.
        score: `precision` times the coefficient's maximum likelihood estimate.
        curvature_fraction: Factor on the Occam penalty. Competing classes' coefficients are partly redundant, so they
            split the penalty between them.

    Returns:
        Shape (n_candidates, *score.shape).
    """
    variances = np.exp(2 * _LOG_SCALE_GRID).reshape(-1, *[1] * score.ndim).astype(score.dtype)
    inflation = 1 + variances * precision
    return (variances * np.square(score) / inflation - curvature_fraction * np.log(inflation)) / 2


def _compute_log_prior(log_medians: Array | float, log_std: float = DEFAULT_LOG_STD) -> Array:
    """Return the unnormalized log-normal log prior of the candidate scales, along a new last axis."""
    return -np.square((_LOG_SCALE_GRID - np.expand_dims(log_medians, -1)) / log_std) / 2


def _compute_shared_posterior(log_factors: Array) -> Array:
    """Return the posterior of each shared feature's own scale, in the shape of `log_factors`.

    The prior has heavy tails, so that one large coefficient does not remove the shrinkage of the others.
    """
    log_prior = _compute_log_prior(np.log(MulticlassPrior.LINEAR_MEDIAN), 2 * DEFAULT_LOG_STD)
    return normalize_log_weights(log_prior + log_factors)


def estimate_geometric_shared_scales(log_factors: Array) -> Array:
    return np.exp(_compute_shared_posterior(log_factors) @ _LOG_SCALE_GRID)


def estimate_mean_shared_scales(log_factors: Array) -> Array:
    return _compute_shared_posterior(log_factors) @ np.exp(_LOG_SCALE_GRID)


def _get_log_medians(n_groups: int) -> Array:
    """Return the log of the prior median scale of each group of class features."""
    linear, kernel = MulticlassPrior.LINEAR_MEDIAN, MulticlassPrior.KERNEL_MEDIAN
    medians = [linear, linear, linear, kernel, linear, kernel]  # the bias, the slope, and two groups per embedding
    return np.log(medians[:n_groups])


def estimate_independent_scales(log_factors: Array) -> Array:
    """Return each group's posterior mean scale under independent spike-and-slab priors."""
    log_prior = _compute_log_prior(_get_log_medians(log_factors.shape[-2]))
    log_joint = np.log(normalize_log_weights(log_prior)) + log_factors
    prob_nonzero = sigmoid(logsumexp(log_joint) + np.log(MulticlassPrior.NONZERO_ODDS))
    return np.maximum(prob_nonzero * (normalize_log_weights(log_joint) @ np.exp(_LOG_SCALE_GRID)), 2 * DISABLED_SCALE)


def estimate_hierarchical_scales(log_factors: Array) -> Array:
    """Return each group's posterior root mean square scale, when the scales have a common factor that may be 0.

    Clear structure in one group then raises the other groups' scales, which a small sample could not determine
    separately. No structure in any group shrinks all scales nearly to 0.
    """
    log_medians = _get_log_medians(log_factors.shape[-2]) + DEFAULT_LOG_STD * _COMMON_FACTOR_GRID[:, None]
    # Shape (n_factors, n_groups, n_candidates).
    log_prior = _compute_log_prior(log_medians, MulticlassPrior.GROUP_LOG_STD)
    log_joint = log_prior + log_factors[..., None, :, :]
    factor_log_prior = np.log(normalize_log_weights(-(_COMMON_FACTOR_GRID**2) / 2))
    factor_log_joint = (logsumexp(log_joint) - logsumexp(log_prior)).sum(axis=-1) + factor_log_prior
    prob_nonzero = sigmoid(logsumexp(factor_log_joint) + np.log(MulticlassPrior.NONZERO_ODDS))
    conditional_variances = normalize_log_weights(log_joint) @ np.exp(2 * _LOG_SCALE_GRID)
    variances = np.einsum("...c,...cg->...g", normalize_log_weights(factor_log_joint), conditional_variances)
    return np.maximum(np.sqrt(prob_nonzero[..., None] * variances), 2 * DISABLED_SCALE)


class ScaleEstimators(NamedTuple):
    """The estimators of the scales of the shared features and of the groups of class features."""

    shared: ScaleEstimator
    classes: ScaleEstimator


# Noise in a fit adds to the estimated error, which favors small scales.
ERROR_SCALE_ESTIMATORS = ScaleEstimators(estimate_geometric_shared_scales, estimate_hierarchical_scales)
# For prediction, those scales are too small if the sample is small or the classifier rarely errs.
MAP_SCALE_ESTIMATORS = ScaleEstimators(estimate_mean_shared_scales, estimate_independent_scales)


@dataclass(frozen=True, eq=False)
class HessianBlocks:
    """A block-diagonal quadratic approximation to the log likelihood, with one block for each class.

    The shared features are a single block. The methods take `scales` of shape (..., n_groups).

    Attributes:
        hessians: Shape (..., n_classes, n_features, n_features).
        curvature_fraction: From `estimate_class_hessians`, shape (..., n_classes, 1).
        gradient: Gradient of the log likelihood at `coefficients`, shape (..., n_classes, n_features).
        coefficients: Shape (..., n_classes, n_features).
        group_index: Prior group of each feature, shape (n_features,).
    """

    hessians: Array
    curvature_fraction: Array
    gradient: Array
    coefficients: Array
    group_index: Array

    def _compute_prior_precision(self, scales: Array) -> Array:
        return scales[..., None, self.group_index] ** -2

    def compute_covariance(self, scales: Array) -> Array:
        """Return the Laplace approximation to each class's posterior covariance, in the shape of `hessians`."""
        precision = self.hessians.copy()
        diagonal = np.einsum("...pp->...p", precision)  # a writable view
        diagonal += self._compute_prior_precision(scales)
        return np.linalg.inv(precision)

    def compute_group_evidence(self, scales: Array) -> Array:
        """Return log Bayes factors, shape (..., n_groups, n_candidates).

        Each coefficient contributes its likelihood with all other coefficients integrated out at their `scales`.
        """
        covariance = self.compute_covariance(scales)
        variances = np.einsum("...pp->...p", covariance)
        precision = np.maximum(1 / variances - self._compute_prior_precision(scales), 0)
        gradient_at_zero = self.gradient[..., None] + self.hessians @ self.coefficients[..., None]
        score = (covariance @ gradient_at_zero)[..., 0] / variances
        log_factors = compute_scale_evidence(*(x.astype(F32) for x in (precision, score, self.curvature_fraction)))
        is_in_group = self.group_index == np.arange(scales.shape[-1])[:, None]
        return is_in_group @ np.moveaxis(log_factors.sum(axis=-2), 0, -1).astype(float)

    def update_scales(self, scales: Array, estimate_scales: ScaleEstimator) -> Array:
        """Return new scales. A group that was already enabled moves halfway, in log scale, to its estimate.

        The two embeddings are largely redundant, so undamped updates would oscillate.
        """
        estimates = estimate_scales(self.compute_group_evidence(scales))
        damped = np.where(scales > DISABLED_SCALE, np.sqrt(scales * estimates), estimates)
        is_enabled = np.bincount(self.group_index, minlength=scales.shape[-1]) > 0
        return np.where(is_enabled, damped, DISABLED_SCALE)


def _subsample_by_weight(weights: Array, n_draws: int) -> tuple[Array, Array]:
    """Draw a systematic sample along the last axis of `weights`, in proportion to them.

    Returns:
        The indices, shape (..., n_draws), and the weight that each draw represents, shape (..., 1).
    """
    cumulative = np.cumsum(weights + 1e-12, axis=-1, dtype=float).reshape(-1, weights.shape[-1])
    spacing = cumulative[:, -1:] / n_draws
    positions = (np.arange(n_draws) + 0.5) * spacing
    indices = np.stack([sums.searchsorted(targets) for sums, targets in zip(cumulative, positions, strict=True)])
    return indices.reshape(*weights.shape[:-1], n_draws), spacing.reshape(*weights.shape[:-1], 1)


def estimate_shared_hessians(design: MulticlassDesign, probs: Array, weights: Array) -> Array:
    """Estimate the Hessian for the shared features: their covariance under `probs`, summed over the samples.

    Args:
        design: The features.
        probs: Fitted probabilities, shape (n_fits, n_alternatives, n_samples).
        weights: Sample weights, shape (n_fits, n_samples).

    Returns:
        Shape (n_fits, N_SHARED_FEATURES, N_SHARED_FEATURES).
    """
    impurity = np.maximum(1 - np.einsum("fkn,fkn->fn", probs, probs), 0) + 1e-5
    indices, draw_weight = _subsample_by_weight(impurity * weights, _N_SHARED_HESSIAN_SAMPLES)
    fit_index = np.arange(len(indices))[:, None]
    sampled_probs = probs.swapaxes(0, 1)[:, None, fit_index, indices]
    features = design.shared_features.take(indices, axis=2)
    features -= (features * sampled_probs).sum(axis=0)
    features *= np.sqrt(sampled_probs * (draw_weight / impurity[fit_index, indices]).astype(F32))
    features = features.swapaxes(1, 2)  # (n_alternatives, n_fits, N_SHARED_FEATURES, n_draws)
    return (features @ features.mT).sum(axis=0, dtype=float)


def estimate_class_hessians(
    design: MulticlassDesign, probs: Array, weights: Array, feature_indices: Array
) -> tuple[Array, Array]:
    """Estimate one Hessian block for each class's features.

    The diagonal curvature p (1 - p) of a class with probability p ignores the coupling between classes. It is
    increased by a term that is larger with fewer competing classes, which makes the blocks exact for two classes.

    Args:
        design: The features.
        probs: Fitted probabilities, shape (n_fits, n_alternatives, n_samples).
        weights: Sample weights, shape (n_fits, n_samples).
        feature_indices: The class features to include, shape (n_features,).

    Returns:
        The blocks, shape (n_fits, n_classes, n_features, n_features), and the fraction of each that is diagonal
        curvature, shape (n_fits, n_classes, 1).
    """
    squares, complement, weighted_probs = probs * probs, np.maximum(1 - probs, 1e-6), probs * weights[:, None]
    coupling = np.minimum((squares.sum(axis=1, keepdims=True) - squares) / complement, complement)
    curvature = weighted_probs * (complement + coupling)
    active_curvature = design.gather_active(curvature)
    features = design.class_features
    n_draws = _HESSIAN_SAMPLES_PER_FEATURE * features.shape[1]
    if len(feature_indices) < features.shape[1]:  # indexing makes a copy
        features = features[:, feature_indices]
    if active_curvature.shape[2] > n_draws:
        indices, draw_weight = _subsample_by_weight(active_curvature, n_draws)
        features = np.stack([features[label].take(indices[:, label], axis=1) for label in range(design.n_classes)])
        features = features.transpose(2, 0, 1, 3)  # (n_fits, n_classes, n_features, n_draws)
        hessians = features @ features.mT * draw_weight[..., None]
    else:
        features = features * np.sqrt(active_curvature)[:, :, None]
        hessians = (features @ features.mT).astype(float)
    totals = design.sum_by_class(curvature)  # the bias also applies to inactive entries
    hessians[..., CLASS_BIAS, CLASS_BIAS] = np.maximum(totals, hessians[..., CLASS_BIAS, CLASS_BIAS])
    diagonal = np.einsum("fkpp->fkp", hessians)
    diagonal *= 1 + 1e-5  # float32 rounding must not make a block indefinite
    return hessians, ((design.sum_by_class(weighted_probs * complement) + 1e-9) / (totals + 1e-9))[..., None]
