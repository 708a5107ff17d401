"""The prior on the offset r: its groups of basis functions, and a discrete hyperprior on the groups' scales.

A basis has the shape (n_bins, n_features), and is evaluated at the coarse bins. A scale is the prior standard
deviation of each coefficient in a group.
"""

from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

from calibrant._kernels.logistic import logit
from calibrant._models.binary.bins import CoarseBins, transform_arcsine
from calibrant._models.binary.laplace import combine_kernels
from calibrant._tuning import SIGNIFICANT_SQUARED_Z, WEAK_PRIOR_SCALE, BinaryPrior
from calibrant._utils.arrays import Array

SHIFT_GROUP, SLOPE_GROUP, TAIL_GROUP, LONG_SCALE_GROUP, SHORT_SCALE_GROUP, LOCAL_GROUP = range(6)

_OUTLIER_NODE_STRIDE = 8  # one node in so many models a large error, one a short-scale error and one a local error
_BASE_RATE_NODE_STRIDE = 4  # one node in so many models a changed base rate
_TAIL_KNOTS = 1, 2, 4  # in log-odds from the center
_MAX_LOCAL_SCALE = 10.0  # in log-odds; enough to reverse a prediction of 0.999
_MIN_LOGIT_STD = 1e-3  # predictions whose log-odds vary less than this are treated as constant
_MIN_SMOOTHING = 1e-14  # less would be lost to rounding near a probability of 1


def compute_base_logits(probs: Array, effective_n: float) -> Array:
    """Return the prior mean of logit C: the log-odds of `probs`, smoothed toward 1/2 so that they are finite."""
    smoothing = max(BinaryPrior.PSEUDOCOUNT / (effective_n + 1), _MIN_SMOOTHING)
    return logit(probs * (1 - smoothing) + smoothing / 2)


def _build_rbf_basis(coordinate: Array, length_scale: float) -> Array:
    """Return Gaussian radial basis functions of a `coordinate` in [0, 1], normalized to a prior variance of 1."""
    centers = np.arange(-0.5 * length_scale, 1 + length_scale, length_scale)
    basis = np.exp(-np.minimum(((coordinate[:, None] - centers) / length_scale) ** 2, 50))
    return basis / np.sqrt(np.square(basis).sum(axis=1, keepdims=True))


def _build_bin_basis(n_bins: int) -> Array:
    """Return indicators of single bins, and radial basis functions of the bin index with a length scale of two bins."""
    return np.hstack([np.eye(n_bins), _build_rbf_basis((np.arange(n_bins) + 0.5) / n_bins, 2 / n_bins)])


def _build_tail_basis(centered_logits: Array, smoothing_gap: Array) -> Array:
    """Return hinge functions for the upper tail, the lower tail and both, and terms that undo the smoothing.

    Args:
        centered_logits: Base log-odds minus their center, shape (n_bins,).
        smoothing_gap: The reduction in absolute log-odds by `compute_base_logits`, shape (n_bins,).
    """
    hinges = np.maximum(np.abs(centered_logits)[:, None] - _TAIL_KNOTS, 0) / BinaryPrior.LOGIT_UNIT
    gap = np.clip(smoothing_gap, 0, BinaryPrior.MAX_SMOOTHING_GAP)[:, None]
    upper = (centered_logits > 0)[:, None]
    return np.hstack([hinges * upper, hinges * ~upper, np.where(upper, hinges, -hinges), gap * upper, gap * ~upper])


def build_feature_groups(bins: CoarseBins, base_logits: Array) -> list[Array]:
    """Return the basis of each group from `SHIFT_GROUP` to `SHORT_SCALE_GROUP`. None depends on the labels."""
    n_bins = len(base_logits)
    centered = base_logits - BinaryPrior.CENTER_FRACTION * (bins.information_fraction @ base_logits)
    coordinate = (transform_arcsine(bins.probs) + bins.information_rank) / 2
    # The short-scale group has three resolutions of equal variance: a short length scale, a few bins, and single bins.
    short_scale = np.hstack([_build_rbf_basis(coordinate, BinaryPrior.LONG_LENGTH_SCALE / 4), _build_bin_basis(n_bins)])
    return [
        np.ones((n_bins, 1)),
        centered[:, None] / BinaryPrior.LOGIT_UNIT,
        _build_tail_basis(centered, np.abs(bins.logits) - np.abs(base_logits)),
        _build_rbf_basis(coordinate, BinaryPrior.LONG_LENGTH_SCALE),
        short_scale / np.sqrt(3),
    ]


def build_local_basis(sqrt_precision: Array, raw_residuals: Array, linear_residuals: Array) -> Array:
    """Return the basis of `LOCAL_GROUP`: narrow functions where the residuals are significant, scaled to their size.

    A function must be significant in both residuals. Without this group, one narrow error would inflate the scale of
    `SHORT_SCALE_GROUP`, which would then overfit the other bins.

    Args:
        sqrt_precision: Reciprocal of each bin's standard error, shape (n_bins,).
        raw_residuals: Standardized residuals from the predictions, shape (n_bins,).
        linear_residuals: Standardized residuals from a fit of the shift and the slope, shape (n_bins,).
    """
    candidates = _build_bin_basis(len(sqrt_precision))
    norms = np.sqrt(np.square(sqrt_precision) @ np.square(candidates)) + 1e-9
    z_scores = (sqrt_precision * [raw_residuals, linear_residuals]) @ candidates / norms
    excess = np.square(z_scores).min(axis=0) - SIGNIFICANT_SQUARED_Z
    selected = excess > 0
    return candidates[:, selected] * np.minimum(np.sqrt(excess[selected]) / norms[selected], _MAX_LOCAL_SCALE)


def _get_median_scales() -> Array:
    """Return the prior median of the scale of each group from `SHIFT_GROUP` to `SHORT_SCALE_GROUP`."""
    median = BinaryPrior.MEDIAN
    return np.array([median, median, BinaryPrior.TAIL_MEDIAN, median, BinaryPrior.SHORT_SCALE_MEDIAN])


def build_pilot_kernel(bins: CoarseBins, base_logits: Array, kernels: Array) -> Array:
    """Return a prior covariance that is wide enough for nearly any data, used to locate the posterior mode.

    It includes a slope on the standardized log-odds, which can separate strongly underconfident predictions such as
    those of boosted stumps.

    Args:
        bins: The coarse bins.
        base_logits: Their prior mean log-odds, shape (n_bins,).
        kernels: Covariance at unit scale of each of the first n_groups groups, shape (n_groups, n_bins, n_bins).
    """
    scales = np.exp(2 * BinaryPrior.LOG_STD) * _get_median_scales()[: len(kernels)]  # two standard deviations up
    scales[SHIFT_GROUP] = WEAK_PRIOR_SCALE
    centered = base_logits - bins.information_fraction @ base_logits
    logit_std = np.sqrt(bins.information_fraction @ np.square(centered))
    slope = WEAK_PRIOR_SCALE * centered / logit_std.clip(_MIN_LOGIT_STD, 1)
    return combine_kernels(np.square(scales), kernels) + np.outer(slope, slope)


def _make_quasi_random_normals(n_nodes: int) -> Array:
    """Return standard normal quantiles of a Latin hypercube ordered by a Kronecker sequence, shape (n_nodes, 6)."""
    sequence = (np.arange(n_nodes)[:, None] + 0.5) * np.sqrt([2, 3, 5, 7, 11, 13]) % 1
    ranks = sequence.argsort(axis=0).argsort(axis=0)
    return np.vectorize(NormalDist().inv_cdf)((ranks + 0.5) / n_nodes)


@dataclass(frozen=True, eq=False)
class HyperparameterGrid:
    """A discrete prior on the groups' scales.

    Attributes:
        variances: Squared scale of each group at each node, shape (n_nodes, n_groups).
        log_weights: Unnormalized log prior probability of each node, shape (n_nodes,).
    """

    variances: Array
    log_weights: Array

    def drop_local_group(self) -> HyperparameterGrid:
        """Return the grid without `LOCAL_GROUP` and without the nodes that use it."""
        mask = self.variances[:, LOCAL_GROUP] == 0
        return HyperparameterGrid(self.variances[mask, :LOCAL_GROUP], self.log_weights[mask])


@cache
def build_hyperparameter_grid(n_nodes: int) -> HyperparameterGrid:
    """Return the hyperprior. Node 0 has r = 0, and most other nodes are quasi-random draws of log-normal scales.

    Some nodes model a changed base rate, by a shift whose prior is so wide that a clear shift is hardly shrunk. Others
    have a low prior weight, and exist so that a large, a short-scale or a local error has a node that fits it.
    """
    normals = _make_quasi_random_normals(n_nodes)
    log_stds = np.where(np.arange(LOCAL_GROUP) == SLOPE_GROUP, BinaryPrior.SLOPE_LOG_STD, BinaryPrior.LOG_STD)
    log_factors = BinaryPrior.LOG_STD * normals[:, :1] + normals[:, 1:] * log_stds
    scales = np.column_stack([_get_median_scales() * np.exp(log_factors), np.zeros(n_nodes)])

    is_large, is_short, is_local = (np.arange(n_nodes) % _OUTLIER_NODE_STRIDE == phase for phase in (1, 2, 3))
    scales[is_large, :SHORT_SCALE_GROUP] *= np.geomspace(3, 30, is_large.sum())[:, None]
    scales[is_short, SHORT_SCALE_GROUP] = BinaryPrior.MEDIAN * np.geomspace(1, 10, is_short.sum())
    scales[is_local, :LOCAL_GROUP] *= np.geomspace(0.02, 1, is_local.sum())[:, None]
    scales[is_local, LOCAL_GROUP] = 1
    weights = np.where(is_large | is_short | is_local, BinaryPrior.RARE_CASE_WEIGHT, 1.0)
    scales[::_BASE_RATE_NODE_STRIDE, SHIFT_GROUP] = WEAK_PRIOR_SCALE
    weights[::_BASE_RATE_NODE_STRIDE] = BinaryPrior.BASE_RATE_WEIGHT

    scales[0] = 0
    weights[0] = weights[1:].sum() * BinaryPrior.NULL_PROB / (1 - BinaryPrior.NULL_PROB)
    variances = np.minimum(scales, 2 * WEAK_PRIOR_SCALE) ** 2
    order = variances.sum(axis=1).argsort()  # so that a few systematic draws span both small and large errors
    return HyperparameterGrid(variances[order], np.log(weights[order]))
