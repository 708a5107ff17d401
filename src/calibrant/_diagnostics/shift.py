"""Distribution shift between a labeled reference and new unlabeled scores: its size (PSI) and its type."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from calibrant._data import CalibrationData
from calibrant._kernels.logistic import logsumexp
from calibrant._statistics.intervals import N_PSI_BINS, compute_psi, merge_into_deciles
from calibrant._utils.arrays import TINY, Array

type ShiftType = Literal["none", "label", "covariate"]

_MIN_BIN_SIZE = 25  # Minimum mean effective count per bin, in the smaller data set.
_MIN_SHIFT_BINS, _MAX_SHIFT_BINS = 4, 16
_SHIFT_TEST_ALPHA = 0.02
_MAX_UNEXPLAINED_FRACTION = 0.02  # Fraction of the chi-square statistic that label shift may leave unexplained.
# Prior standard deviations of a label shift, in log-odds, and of a covariate shift, in normal scores.
_LABEL_SHIFT_STD, _COVARIATE_SHIFT_STD = 1.5, 1.0
_PRIOR_GRID = np.linspace(-5, 5, 801)[:, None]  # In prior standard deviations.


@dataclass(frozen=True, eq=False)
class ShiftDiagnosis:
    """The result of comparing the reference's and the new histogram of scores.

    Attributes:
        pvalue: The p-value for the hypothesis that at most the class frequencies changed.
        reference_bin_sizes: Effective number of reference samples in the bin of each new sample, shape (n_samples,).
        bin_indices: Bin of each new sample, shape (n_samples,).
    """

    shift: ShiftType
    pvalue: float
    reference_bin_sizes: Array
    bin_indices: Array


def compute_weight_fractions(data: CalibrationData) -> Array:
    """Return the sample weights normalized to sum to 1, shape (n_samples,)."""
    return data.sampling.weights_or_ones / data.sampling.total_weight


def _get_scalar_scores(data: CalibrationData) -> Array:
    """Return the positive class's probability or, for multiclass data, the top-label confidence."""
    return data.probs if data.is_binary else data.probs.max(axis=1)


def compute_score_psi(reference: CalibrationData, new: CalibrationData) -> float:
    """Return the population stability index (PSI) over the deciles of the reference's scores.

    For multiclass data, return the larger of the PSI of the confidence and that of the predicted class.
    """
    levels = np.linspace(0, 1, N_PSI_BINS + 1)
    weights = reference.sampling.weights
    edges = np.unique(np.quantile(_get_scalar_scores(reference), levels, weights=weights, method="inverted_cdf"))
    edges = np.append(np.nextafter(edges[0], -1), edges)  # Bins are closed on the right.
    score_counts, class_counts = [], []
    for data in (reference, new):
        weights = data.sampling.normalized_weights
        score_counts.append(np.bincount(edges.searchsorted(_get_scalar_scores(data)), weights, len(edges) + 1))
        if not data.is_binary:
            class_counts.append(np.bincount(data.probs.argmax(axis=1), weights, data.n_classes))
    psi = compute_psi(*merge_into_deciles(*score_counts))
    return max(psi, compute_psi(*class_counts)) if class_counts else psi


def _assign_score_bins(reference: CalibrationData, new: CalibrationData) -> list[Array]:
    """Return the bin indices of both data sets: pooled score quantiles, crossed with any predicted class."""
    datasets = reference, new
    effective_n = min(data.sampling.effective_n for data in datasets)
    n_bins = np.clip(effective_n // _MIN_BIN_SIZE, _MIN_SHIFT_BINS, _MAX_SHIFT_BINS)
    n_quantiles = int(n_bins if reference.is_binary else max(n_bins // reference.n_classes, 2))
    levels = np.linspace(0, 1, n_quantiles + 1)[1:-1]
    scores = [_get_scalar_scores(data) for data in datasets]
    weights = np.concatenate([compute_weight_fractions(data) for data in datasets])
    edges = np.unique(np.quantile(np.concatenate(scores), levels, weights=weights, method="inverted_cdf"))
    offsets = [0 if data.is_binary else data.probs.argmax(axis=1) * n_quantiles for data in datasets]
    return [edges.searchsorted(values) + offset for values, offset in zip(scores, offsets, strict=True)]


def _is_translation_more_probable(joint: Array, observed: Array, variances: Array) -> bool:
    """Return whether a translation of binary scores has a higher marginal likelihood than a label shift.

    For a weak classifier both fit equally well, but a moderate translation corresponds to an extreme label shift.

    Args:
        joint: The reference's distribution of bin and label, shape (n_bins, 2).
        observed: The new fraction in each bin, shape (n_bins,).
        variances: The variance of each residual, shape (n_bins,).
    """
    from scipy.special import ndtr, ndtri

    edges = ndtri(np.append(0, joint.sum(axis=1).cumsum()).clip(0, 1 - 1e-15))
    translated = np.diff(ndtr(edges - _COVARIATE_SHIFT_STD * _PRIOR_GRID))
    reweighted = joint[:, 0] + joint[:, 1] * np.exp(_LABEL_SHIFT_STD * _PRIOR_GRID)
    expected = np.stack([translated, reweighted / reweighted.sum(axis=1, keepdims=True)])
    log_evidence = logsumexp(-(np.square(observed - expected) @ (1 / variances) + _PRIOR_GRID[:, 0] ** 2) / 2)
    return bool(log_evidence[0] > log_evidence[1])


def classify_shift(reference: CalibrationData, new: CalibrationData) -> ShiftDiagnosis:
    """Fit the new histogram as a mixture of the reference's class-conditional histograms, by minimum chi-square.

    The shift is "covariate" if the mixture does not fit, "label" if it fits significantly better than unchanged class
    frequencies do, and otherwise "none". A binary label shift must also be more probable than a translation.
    """
    from scipy.optimize import nnls
    from scipy.special import chdtrc

    reference_bins, new_bins = _assign_score_bins(reference, new)
    n_bins, n_classes = max(reference_bins.max(), new_bins.max()) + 1, reference.n_classes
    n_new = new.sampling.effective_n
    fractions = compute_weight_fractions(reference)
    # The reference's joint distribution of bin and label, and its sampling variance, each (n_bins, n_classes).
    joint, joint_variances = (
        np.bincount(reference_bins * n_classes + reference.labels, values, n_bins * n_classes).reshape(-1, n_classes)
        for values in (fractions, reference.sampling.scale_variance(fractions**2))
    )
    observed = np.bincount(new_bins, new.sampling.normalized_weights, n_bins) / n_new
    bin_sizes = joint.sum(axis=1) ** 2 / (joint_variances.sum(axis=1) + TINY)
    is_nonempty = joint.sum(axis=1) + observed > 0
    joint, joint_variances, observed = joint[is_nonempty], joint_variances[is_nonempty], observed[is_nonempty]

    def compute_variances(class_ratios: Array) -> Array:
        """Return the variance of observed minus expected in each bin, from the pooled estimate of its probability."""
        expected, reference_variances = joint @ class_ratios, joint_variances @ class_ratios**2
        n_reference = 1 / max(reference_variances.sum(), TINY)
        pooled = (expected * n_reference + observed * n_new) / (n_reference + n_new)
        return pooled / n_new + np.maximum(reference_variances, pooled / n_reference / 2) + TINY

    class_ratios = np.ones(n_classes)
    no_shift_statistic = float(np.sum((observed - joint @ class_ratios) ** 2 / compute_variances(class_ratios)))
    for _ in range(2):  # Iteratively reweighted least squares.
        scales = compute_variances(class_ratios) ** -0.5
        class_ratios, residual_norm = nnls(joint * scales[:, None], observed * scales)
    statistic = residual_norm**2
    n_observed_classes = int(joint.any(axis=0).sum())
    df = len(observed) - n_observed_classes
    pvalue = float(chdtrc(df, statistic)) if df > 0 else 1.0
    shift: ShiftType = "none"
    if pvalue < _SHIFT_TEST_ALPHA and statistic - df > _MAX_UNEXPLAINED_FRACTION * no_shift_statistic:
        shift = "covariate"
    elif chdtrc(n_observed_classes - 1, max(no_shift_statistic - statistic, 0)) < _SHIFT_TEST_ALPHA:
        variances = compute_variances(class_ratios) * (1 + _MAX_UNEXPLAINED_FRACTION * no_shift_statistic / max(df, 1))
        shift = "covariate" if n_classes == 2 and _is_translation_more_probable(joint, observed, variances) else "label"
    return ShiftDiagnosis(shift, pvalue, bin_sizes[new_bins], new_bins)
