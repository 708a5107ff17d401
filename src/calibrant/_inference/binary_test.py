"""The test of perfect calibration for a binary problem.

The statistic is a mixture of Bayes factors on the score statistics of a shift, a slope and a cosine basis. Its null
distribution is simulated by resampling each bin's event count from the predictions.

P-values below the Monte Carlo resolution come from an e-value. A likelihood ratio against the predictions has mean 1
under the null, and so has any average of such ratios. By Markov's inequality, its inverse is a p-value.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np

from calibrant._kernels.logistic import logit, logsumexp
from calibrant._models.binary.bins import CoarseBins
from calibrant._models.binary.posterior import BinaryPosterior
from calibrant._summary.trials import estimate_skew_weight_ratios
from calibrant._tuning import BinaryTest
from calibrant._utils.arrays import TINY, Array
from calibrant._utils.seeds import make_rng
from calibrant._utils.threads import make_blocks

DEFAULT_MIN_PVALUE = 2e-3
_PVALUE_RESOLUTION = 0.25  # the smallest Monte Carlo p-value, as a fraction of the significance level
_N_INITIAL_RESAMPLES = 199
_MAX_RESAMPLE_BATCH = 8000
_EARLY_STOP_EXCEEDANCES = 30  # resampling stops once this many null statistics reach the observed one
_REFINE_EXCEEDANCES = 5  # with fewer, it continues below DEFAULT_MIN_PVALUE if the caller requires that
_MAX_RESIDUAL_Z = 1e6  # its square does not overflow float32

# The e-value is used below this fraction of `min_pvalue`. The safety factor covers the added type I error.
_EVALUE_ALPHA_FRACTION = 0.05
_MIN_POSITIVE_PVALUE = 1e-300  # 0 is reserved for an outcome with predicted probability 0
_EFFECT_SIZES = np.array([-64, -16, -8, -5, 5, 8, 16, 64])[:, None]  # of the e-value's alternatives, in standard errors
_MAX_LOGIT_SHIFT = 5.0

# A count's distribution is tabulated this far from its mean, which leaves out a probability below 1e-8.
_SUPPORT_STDS = 5.5
_SUPPORT_PADDING = 6
_MIN_COUNT_STD = 1e-30  # a valid float32 divisor


def _sample_standardized_counts(
    mean: Array,
    variance: Array,
    support: tuple[Array | int, Array],
    compute_pmf_ratio: Callable[[Array], Array],
    n_draws: int,
    rng: np.random.Generator,
) -> Array:
    """Draw standardized counts by inverting tabulated CDFs, which is fast if every variance is small.

    Args:
        mean: The mean of each bin's count, shape (n_bins,).
        variance: Its variance, shape (n_bins,).
        support: The minimum and the maximum count of each bin.
        compute_pmf_ratio: Maps counts j of shape (n_values, n_bins) to P(j + 1) / P(j).

    Returns:
        (count - mean) / std in float32, shape (n_bins, n_draws).
    """
    radius = _SUPPORT_STDS * np.sqrt(variance) + _SUPPORT_PADDING
    first, last = np.maximum(support[0], np.floor(mean - radius)), np.minimum(support[1], np.ceil(mean + radius))
    values = first + np.arange((last - first).max())[:, None]
    log_ratios = np.log(np.where(values < last, compute_pmf_ratio(np.minimum(values, last - 1)), 0) + TINY)
    log_pmf = np.vstack([np.zeros_like(mean), log_ratios]).cumsum(axis=0)
    cumulative = np.exp(log_pmf - log_pmf.max(axis=0)).cumsum(axis=0)
    cdf = (cumulative[:-1] / cumulative[-1]).astype(np.float32)
    exceeds_cdf = rng.random((len(mean), n_draws), np.float32) >= cdf[:, :, None]
    offsets = np.add.reduce(exceeds_cdf.view(np.uint8), axis=0, dtype=np.uint8)
    std = np.sqrt(variance).clip(_MIN_COUNT_STD).astype(np.float32)
    return (offsets + (first - mean).astype(np.float32)[:, None]) / std[:, None]


def sample_standardized_binomial(n_trials: Array, probs: Array, n_draws: int, rng: np.random.Generator) -> Array:
    """Draw standardized binomial counts, shape (n_bins, n_draws), for parameters of shape (n_bins,)."""

    def compute_pmf_ratio(count: Array) -> Array:
        return (n_trials - count) / (count + 1) * probs / (1 - probs)

    mean = n_trials * probs
    return _sample_standardized_counts(mean, mean * (1 - probs), (0, n_trials), compute_pmf_ratio, n_draws, rng)


def sample_standardized_hypergeometric(
    n_events: Array, n_total: Array, n_selected: Array, n_draws: int, rng: np.random.Generator
) -> Array:
    """Draw standardized event counts among `n_selected` of `n_total` samples, shape (n_bins, n_draws)."""
    event_rate, n_negatives = n_events / n_total, n_total - n_events
    variance = event_rate * (1 - event_rate) * n_selected * (n_total - n_selected) / (n_total - 1)
    support = np.maximum(n_selected - n_negatives, 0), np.minimum(n_selected, n_events)

    def compute_pmf_ratio(count: Array) -> Array:
        return (n_events - count) * (n_selected - count) / ((count + 1) * (n_negatives - n_selected + count + 1))

    return _sample_standardized_counts(n_selected * event_rate, variance, support, compute_pmf_ratio, n_draws, rng)


def convert_evalue_to_pvalue(log_evalue: float, df: float) -> float:
    """Return 1 / e-value, at most 1. A finite `df`, as with few clusters, widens the normal tail to Student's."""
    evidence = max(log_evalue, 0.0)
    if df < math.inf:
        evidence = df / 2 * math.log1p(2 * evidence / df)
    return max(math.exp(-evidence), _MIN_POSITIVE_PVALUE)


def _compute_log_mean_exp(log_values: Array) -> Array:
    """Return the log of the mean of exp(`log_values`) over the first axis."""
    return np.logaddexp.reduce(log_values) - math.log(len(log_values))


def compute_binomial_log_evalue(probs: Array, n_trials: Array, event_rate: Array) -> float:
    """Return the log of a mean likelihood ratio against `probs`. All arguments have shape (n_bins,).

    The alternatives are a common shift, a slope, and independent shifts that each bin has with probability 1/2.
    None depends on the labels, so the ratio has mean 1 under the null.
    """
    logits = logit(probs.clip(1e-15, 1 - 1e-15))
    information = n_trials * probs * (1 - probs) + 1e-12

    def compute_log_ratios(shifts: Array) -> Array:
        """Return the log likelihood ratio of `logits + shifts` against `logits`, shape (n_effect_sizes, n_bins)."""
        shifts = shifts.clip(-_MAX_LOGIT_SHIFT, _MAX_LOGIT_SHIFT)
        return n_trials * (event_rate * shifts - np.logaddexp(0, logits + shifts) + np.logaddexp(0, logits))

    log_evalues = []
    for direction in (np.ones_like(logits), logits - logits @ information / information.sum()):
        unit_shift = direction / np.sqrt(np.square(direction) @ information + 1e-12)
        log_evalues.append(_compute_log_mean_exp(compute_log_ratios(_EFFECT_SIZES * unit_shift).sum(axis=1)))
    bin_log_evalues = _compute_log_mean_exp(compute_log_ratios(_EFFECT_SIZES / 2 / np.sqrt(information)))
    log_evalues.append((np.logaddexp(bin_log_evalues, 0) - math.log(2)).sum())
    return float(_compute_log_mean_exp(np.array(log_evalues)))


def compute_min_pvalue(level: float, n_tests: int = 1) -> float:
    """Return the p-value that resampling must resolve for one of `n_tests` tests at the confidence `level`."""
    return min(DEFAULT_MIN_PVALUE, _PVALUE_RESOLUTION * (1 - level) / n_tests)


@cache
def _build_alternatives(n_basis: int) -> tuple[Array, Array]:
    """Return the coefficients of the alternatives' weighted log Bayes factors, `slopes @ scores**2 + offsets`.

    Each alternative is a Gaussian prior on the means of the scores. The first `n_basis` scores are those of a shift,
    a slope and cosines of increasing frequency. The last is that of a temperature.

    Returns:
        Slopes of shape (n_alternatives, n_basis + 1) and offsets of shape (n_alternatives, 1).
    """
    index = np.arange(n_basis + 1)
    is_basis = index < n_basis
    # The alternatives have equal weights. Their score variances decrease with the number of scores that they involve.
    shift, slope, temperature = index == 0, index == 1, ~is_basis
    masks = shift, slope, temperature, index < 2, is_basis & (index < BinaryTest.N_BASIS_FUNCTIONS // 2), is_basis
    sizes = 1, 1, 1, 2, BinaryTest.N_BASIS_FUNCTIONS // 2, BinaryTest.N_BASIS_FUNCTIONS
    smooth = is_basis / (1 + (index / 3) ** 2) / 2  # a decaying spectrum, with about four effective scores
    variances = BinaryTest.PRIOR_VARIANCE * np.vstack([np.array(masks) / np.sqrt(sizes)[:, None], smooth])
    offsets = -np.log(len(variances)) - np.log1p(variances).sum(axis=1) / 2
    return (variances / (1 + variances) / 2).astype(np.float32), offsets[:, None].astype(np.float32)


def _compute_score_statistic(scores: Array) -> Array:
    """Return the log of the mixture's Bayes factor, shape (n_draws,), for `scores` of shape (n_scores, n_draws)."""
    slopes, offsets = _build_alternatives(len(scores) - 1)
    return logsumexp((slopes @ np.square(scores) + offsets).T)


def _build_score_contrasts(probs: Array, ranks: Array, stds: Array) -> Array:
    """Return the unit vectors that project standardized bin residuals to scores, shape (n_bins, n_scores)."""
    logits = logit(probs.clip(1e-15, 1 - 1e-15))
    basis = np.cos(np.pi * ranks[:, None] * (np.arange(min(len(probs), BinaryTest.N_BASIS_FUNCTIONS)) - 1))
    basis[:, 0], basis[:, 1:2] = 1, logits[:, None]
    temperature = stds * logits / (np.linalg.norm(stds * logits) + TINY)
    return np.column_stack([np.linalg.qr(stds[:, None] * basis)[0], temperature]).astype(np.float32)


def compute_sequential_pvalue(count_exceedances: Callable[[int], int], min_pvalue: float) -> float:
    """Return a Monte Carlo p-value. Resampling stops early if it is clearly large, and otherwise at `min_pvalue`.

    Args:
        count_exceedances: Simulates a number of null statistics, and returns how many reach the observed one.
    """
    n_resamples, n_exceedances = _N_INITIAL_RESAMPLES, count_exceedances(_N_INITIAL_RESAMPLES)
    while n_exceedances < _EARLY_STOP_EXCEEDANCES:
        resolution = min_pvalue if n_exceedances < _REFINE_EXCEEDANCES else max(min_pvalue, DEFAULT_MIN_PVALUE)
        if 1 / (n_resamples + 1) <= resolution:
            break
        for batch in make_blocks((n_resamples + 1) * 3 // 2, _MAX_RESAMPLE_BATCH):
            n_exceedances += count_exceedances(batch.stop - batch.start)
            n_resamples += batch.stop - batch.start
    return (n_exceedances + 1) / (n_resamples + 1)


def _clip_z_scores(z_scores: Array) -> Array:
    return z_scores.clip(-_MAX_RESIDUAL_Z, _MAX_RESIDUAL_Z).astype(np.float32, copy=False)


def compute_score_pvalue(
    bins: CoarseBins,
    residuals: Array,
    variances: Array,
    sample_null: Callable[[Array, int], Array],
    rng: np.random.Generator,
    min_pvalue: float,
    increment_sizes: Array | float = 1.0,
) -> float:
    """Return the Monte Carlo p-value of the mixture of score tests, resolved down to `min_pvalue`.

    Args:
        residuals: Observed minus expected event counts, shape (n_bins,).
        variances: Their variances under the null, shape (n_bins,).
        sample_null: Maps bin indices and `n_draws` to standardized null residuals, shape (n_indices, n_draws). It is
            called for the bins that are too sparse for the normal approximation.
        increment_sizes: The typical change in each bin's count from one label, which weights can raise above 1.
    """
    indices = np.flatnonzero(variances > 0)
    if not len(indices):
        return 1.0
    stds = np.sqrt(variances[indices])
    is_sparse = (variances / increment_sizes**2)[indices] < BinaryTest.NORMAL_VARIANCE
    contrasts = _build_score_contrasts(bins.probs[indices], bins.information_rank[indices], stds)
    (observed,) = _compute_score_statistic(contrasts.T @ _clip_z_scores(residuals[indices] / stds)[:, None])
    threshold = observed - 1e-4 * (1 + abs(observed))  # ties count as exceedances despite rounding error

    def count_exceedances(n_draws: int) -> int:
        normal_draws = rng.standard_normal((np.count_nonzero(~is_sparse), n_draws), dtype=np.float32)
        scores = contrasts[~is_sparse].T @ normal_draws
        if is_sparse.any():
            scores += contrasts[is_sparse].T @ _clip_z_scores(sample_null(indices[is_sparse], n_draws))
        return int(np.count_nonzero(_compute_score_statistic(scores) >= threshold))

    return min(1.0, BinaryTest.SAFETY_FACTOR * compute_sequential_pvalue(count_exceedances, min_pvalue))


def compute_binary_pvalue(posterior: BinaryPosterior, min_pvalue: float) -> float:
    """Return the p-value of perfect calibration, which is 0 if an outcome with predicted probability 0 occurred."""
    return 0.0 if posterior.fine_bins.has_impossible_outcome else compute_interior_pvalue(posterior, min_pvalue)


def compute_interior_pvalue(posterior: BinaryPosterior, min_pvalue: float) -> float:
    """Return the p-value of perfect calibration for the predictions that are strictly between 0 and 1."""
    bins, counts = posterior.bins, posterior.bins.binomial_counts
    probs, n_trials = counts.probs, counts.n_trials / posterior.design_effect
    increment_sizes = estimate_skew_weight_ratios(bins.fine_bins.stats, bins.starts, counts)
    interior_trials = n_trials / increment_sizes * (probs * (1 - probs) > 0)
    log_evalue = compute_binomial_log_evalue(probs, interior_trials, counts.event_rate)
    tail_pvalue = convert_evalue_to_pvalue(log_evalue, posterior.df)
    if tail_pvalue <= _EVALUE_ALPHA_FRACTION * min_pvalue:
        return tail_pvalue
    # Seeding by the predictions keeps the Monte Carlo errors of tests that share a seed independent.
    rng = make_rng(posterior.seed ^ int(posterior.fine_bins.grid_indices.sum()), "test")

    def sample_null(indices: Array, n_draws: int) -> Array:
        matched_trials = (n_trials / increment_sizes**2)[indices]  # matches the skewness of the weighted count
        return sample_standardized_binomial(np.round(matched_trials).clip(1), probs[indices], n_draws, rng)

    residuals, variances = n_trials * (counts.event_rate - probs), n_trials * probs * (1 - probs)
    return compute_score_pvalue(bins, residuals, variances, sample_null, rng, min_pvalue, increment_sizes)
