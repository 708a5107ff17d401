"""Calibration over time: change points, linear drift, and the design effect of serial correlation.

Samples are pooled into consecutive time blocks. Throughout, `pooled` is the posterior of the calibration curve of all
samples, and `pooled.bins.fold_stats` has one stratum per block, shape (n_blocks, n_bins).
"""

from dataclasses import dataclass

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.times import Time
from calibrant._diagnostics.groups import Part, compute_bin_residuals, estimate_bernoulli_variance, evaluate_subgroup
from calibrant._diagnostics.reliability import pool_frequencies
from calibrant._inference.binary_test import convert_evalue_to_pvalue
from calibrant._inference.error import InferenceConfig
from calibrant._inference.estimate import Estimate
from calibrant._kernels.logistic import logit, normalize_log_weights
from calibrant._models.binary.posterior import BinaryPosterior
from calibrant._statistics.intervals import shift_odds
from calibrant._statistics.variance import SERIAL_DF
from calibrant._summary.grid import GridStatistics, LogitGrid
from calibrant._summary.summary import aggregate_by_fold
from calibrant._summary.trials import build_subgroup_selector
from calibrant._tuning import ChangeDetection, SerialCorrelation
from calibrant._utils.arrays import TINY, Array, split_by_code
from calibrant._utils.seeds import make_rng
from calibrant._utils.threads import map_parallel, set_serial_blas

_MAX_EXPANDED_TIMES = 1_000_000  # Enough observations to estimate the quantiles of the times.

# Change points and periods.
_N_CHANGE_CANDIDATES = 64
_N_CHANGE_RESAMPLES = 999
_MAX_PERIODS = 12
_MIN_PERIOD_SIZE = 300

# Serial correlation.
_MAX_TIME_BLOCKS = 96
_MIN_TIME_BLOCKS = 12  # With fewer blocks autocorrelation is not identifiable, and all variation counts as drift.
_MIN_TIME_BLOCK_SIZE = 5
_N_AUTOCORRELATIONS = 6
_EXCESS_VARIANCE_GRID = 2.0 ** np.arange(0, 17, 0.5)  # Long-run variance of the AR(1) term over the noise variance.
_MAX_DRIFT_TERMS = 4
_MAX_SEASONAL_CYCLES = 6  # Higher frequencies count as autocorrelated noise.
_MIN_BLOCKS_PER_CYCLE = 8


@dataclass(frozen=True, eq=False)
class Period(Part):
    """The calibration of the samples in a time interval.

    Attributes:
        start: First time in the period.
        end: Last time in the period, inclusive.
        gap: Observed event rate minus mean predicted probability.
    """

    start: Time
    end: Time
    gap: Estimate


@dataclass(frozen=True)
class Timeline:
    """Calibration over time.

    Attributes:
        periods: Consecutive periods of about equal sample size.
        stretches: The periods between the detected change points; a single period if there is none.
        pvalue: The p-value for a calibration curve that is constant over time.
        design_effect: Factor by which serial correlation inflates the variance of a mean.
        steady: Whether a linear trend explains the stretches better than step changes do.
    """

    periods: list[Period]
    stretches: list[Period]
    pvalue: float
    design_effect: float = 1.0
    steady: bool = False

    @property
    def changes(self) -> list[Time]:
        """The approximate time of each step change. It is empty for a steady drift."""
        return [] if self.steady else [regime.start for regime in self.stretches[1:]]


def _sort_observation_times(times: Array, data: CalibrationData) -> Array:
    """Sort `times`, repeating each in approximate proportion to its frequency weight."""
    if data.sampling.freq_weights is None:
        return np.sort(times)
    scale = min(1, _MAX_EXPANDED_TIMES / data.sampling.n_observations)
    return np.sort(times.repeat(np.ceil(data.sampling.freq_weights * scale).astype(int)))


def _assign_time_blocks(times: Array, sorted_times: Array, n_blocks: int) -> Array:
    """Return each sample's index among about `n_blocks` blocks of equal size. Equal times get the same block."""
    starts = sorted_times[np.append(True, sorted_times[1:] != sorted_times[:-1])]
    if len(starts) > 1.5 * n_blocks:
        starts = np.unique(sorted_times[np.arange(n_blocks) * len(sorted_times) // n_blocks])
    return np.searchsorted(starts, times, "right") - 1


def _fit_pooled_posterior(binary_data: CalibrationData, block_indices: Array, seed: int) -> BinaryPosterior:
    n_blocks = int(block_indices.max()) + 1
    return BinaryPosterior(GridStatistics.from_data(binary_data, LogitGrid(), block_indices, n_blocks), seed)


def _compute_block_residuals(pooled: BinaryPosterior, contrast: Array | float = 1.0) -> tuple[Array, Array]:
    """Sum each block's residuals from the pooled curve along `contrast`.

    Args:
        contrast: Coefficient of each bin, shape (n_bins,). The default measures a constant shift in log-odds.

    Returns:
        The z-score and the square root of the Fisher information of each block, each of shape (n_blocks,).
    """
    stats, total, curve = pooled.bins.fold_stats, pooled.bins.stats, pooled.mean_probs
    expected_rates = np.clip(stats.mean_prediction + curve - pooled.bins.probs, 0, 1)
    residuals = ((stats.events - stats.weight * expected_rates) * contrast).sum(axis=1)
    # Each bin's empirical variance remains valid if the weights depend on the labels.
    std = np.sqrt(stats.weight @ (contrast**2 * total.sum_squared_residuals(curve) / total.weight) + TINY)
    return residuals / std, stats.weight @ (contrast**2 * curve * (1 - curve)) / std


def _find_change_point(pooled: BinaryPosterior, start: int, stop: int, rng: np.random.Generator) -> tuple[int, float]:
    """Test blocks `start:stop` for a change of curve, by the maximum of a CUSUM score statistic over all splits.

    Returns:
        The index of the first block after the most likely change, and the p-value for no change.
    """
    stats = pooled.bins.fold_stats[start:stop]
    n_trials, residuals = compute_bin_residuals(pooled, stats, pooled.design_effect)
    bin_trials = np.maximum(n_trials.sum(axis=0), TINY)
    bin_rates = shift_odds(stats.sum(axis=0).event_rate, -pooled.bins.binomial_counts.log_ratio)
    bin_variances = bin_trials * estimate_bernoulli_variance(bin_rates, bin_trials)
    left_fractions = np.cumsum(n_trials, axis=0)[:-1] / bin_trials  # Shape (n_splits, n_bins).
    split_variances = left_fractions * (1 - left_fractions) * bin_variances
    min_variance = max(ChangeDetection.MIN_SIDE_VARIANCE, ChangeDetection.MIN_SIDE_FRACTION * bin_variances.sum())
    splits = np.flatnonzero(split_variances.sum(axis=1) >= min_variance)
    if not len(splits):
        return start, 1.0

    # The alternative is a change in intercept, slope and curvature.
    logits = logit(pooled.bins.probs.clip(0.01, 0.99))
    logits = logits - np.average(logits, weights=bin_variances)
    basis = np.stack([np.ones_like(logits), logits, np.cos(2 * np.pi * pooled.bins.information_rank)])
    precisions = np.linalg.pinv((basis * split_variances[splits, None]) @ basis.T, rcond=1e-8, hermitian=True)

    def compute_statistics(excess_events: Array) -> Array:
        """Map residual counts of shape (..., n_blocks, n_bins) to chi-square statistics of shape (..., n_splits)."""
        cumulative = np.cumsum(excess_events, axis=-2)
        scores = (cumulative[..., splits, :] - left_fractions[splits] * cumulative[..., -1:, :]) @ basis.T
        return np.einsum("...ti,tij,...tj->...t", scores, precisions, scores)

    statistics = compute_statistics(n_trials * residuals * (bin_variances > 0))
    null_std = np.sqrt(n_trials / bin_trials * bin_variances)
    null_draws = rng.standard_normal((_N_CHANGE_RESAMPLES, *n_trials.shape), dtype=np.float32) * null_std
    n_exceedances = int((compute_statistics(null_draws).max(axis=1) >= statistics.max()).sum())
    pvalue = ChangeDetection.SAFETY_FACTOR * (n_exceedances + 1) / (_N_CHANGE_RESAMPLES + 1)
    reduced_statistic = statistics.max() / len(basis)
    if n_exceedances == 0 and reduced_statistic > 1:
        # Below the Monte Carlo resolution, use a union of Chernoff bounds on the chi-square statistics.
        log_evalue = len(basis) / 2 * (reduced_statistic - 1 - np.log(reduced_statistic)) - np.log(len(splits))
        pvalue = min(pvalue, convert_evalue_to_pvalue(log_evalue, pooled.df))
    return start + int(splits[statistics.argmax()]) + 1, min(1.0, pvalue)


def _find_change_points(
    pooled: BinaryPosterior, start: int, stop: int, alpha: float, rng: np.random.Generator
) -> tuple[list[int], float]:
    """Return the change points in blocks `start:stop` by binary segmentation, and the p-value for no change."""
    split, pvalue = _find_change_point(pooled, start, stop, rng)
    if pvalue > alpha:
        return [], pvalue
    earlier, _ = _find_change_points(pooled, start, split, alpha / 2, rng)
    later, _ = _find_change_points(pooled, split, stop, alpha / 2, rng)
    return [*earlier, split, *later], pvalue


def _is_linear_drift(pooled: BinaryPosterior, block_times: Array, change_points: list[int]) -> bool:
    """Return whether a linear trend in intercept and slope has a lower BIC than both step changes and no change.

    Args:
        block_times: Mean time of each block, shape (n_blocks,).
        change_points: Index of the first block after each step change.
    """
    n_blocks, n_changes = len(block_times), len(change_points)
    logits = logit(pooled.bins.probs.clip(1e-4, 1 - 1e-4))
    slope_contrast = logits - pooled.bins.information_fraction @ logits
    block_residuals = [_compute_block_residuals(pooled), _compute_block_residuals(pooled, slope_contrast)]

    def compute_deviance(*regressors: Array) -> float:
        design = np.column_stack([np.ones(n_blocks), *regressors])
        deviance = 0.0
        for z_scores, sqrt_information in block_residuals:
            coef = np.linalg.lstsq(design * sqrt_information[:, None], z_scores)[0]
            deviance += np.square(z_scores - sqrt_information * (design @ coef)).sum()
        return deviance / pooled.design_effect

    # Penalties are relative to the trend model. Each further step adds a time, an intercept and a slope.
    penalty = np.log(n_blocks)
    trend_bic = compute_deviance((block_times - block_times[0]) / np.ptp(block_times))
    steps = [np.arange(n_blocks) >= index for index in change_points]
    steps_bic = compute_deviance(*steps) + 3 * (n_changes - 1) * penalty
    constant_bic = compute_deviance() - 2 * penalty
    return bool(trend_bic < min(steps_bic, constant_bic) and n_blocks > 2 * (n_changes + 1))


def build_timeline(
    binary_data: CalibrationData, times: Array, config: InferenceConfig, alpha: float, seed: int
) -> Timeline:
    """Detect changes of calibration, and evaluate both equal-sized periods and the regimes between changes.

    Args:
        times: Time of each sample, shape (n_samples,).
        alpha: Probability of reporting a change if there is none.
    """
    sorted_times = _sort_observation_times(times, binary_data)
    block_indices = _assign_time_blocks(times, sorted_times, _N_CHANGE_CANDIDATES)
    pooled = _fit_pooled_posterior(binary_data, block_indices, seed)
    block_times = np.bincount(block_indices, (times - times.min()).astype(float)) / np.bincount(block_indices)
    change_points, pvalue = _find_change_points(pooled, 0, len(block_times), alpha, make_rng(seed, "bootstrap"))
    is_steady = bool(change_points) and _is_linear_drift(pooled, block_times, change_points)
    select_subgroup = build_subgroup_selector(binary_data)

    def evaluate_period(indices: Array) -> Period:
        start, end = times[indices].min().item(), times[indices].max().item()
        posterior = BinaryPosterior(aggregate_by_fold(select_subgroup(indices), LogitGrid(), seed), seed)
        subgroup = evaluate_subgroup(str(start) if start == end else f"{start} to {end}", posterior, config)
        rate = pool_frequencies(posterior, np.zeros(1, int), config.level)
        gap = Estimate(*(float(column[0]) - subgroup.predicted for column in (rate.observed, rate.low, rate.high)))
        return Period(**vars(subgroup), start=start, end=end, gap=gap)

    n_periods = int(np.clip(binary_data.sampling.n_observations // _MIN_PERIOD_SIZE, 2, _MAX_PERIODS))
    period_indices = _assign_time_blocks(times, sorted_times, n_periods)
    regime_indices = np.searchsorted(change_points, block_indices, "right")
    periods = map_parallel(evaluate_period, split_by_code(period_indices).values())
    regimes = map_parallel(evaluate_period, split_by_code(regime_indices).values())
    return Timeline(periods, regimes, pvalue, binary_data.sampling.serial_design_effect, is_steady)


def _build_drift_basis(n_blocks: int) -> Array:
    """Return a linear trend, a step at each block and seasonal sinusoids, shape (n_terms, n_blocks)."""
    indices = np.arange(n_blocks)
    cycle_counts = np.arange(1, 4 * min(_MAX_SEASONAL_CYCLES, n_blocks // _MIN_BLOCKS_PER_CYCLE) + 1) / 4
    angles = 2 * np.pi * cycle_counts[:, None] * indices / n_blocks
    return np.vstack([indices / n_blocks, indices >= indices[1:, None], np.cos(angles), np.sin(angles)])


def _compute_drift_log_likelihood(residuals: Array, intercept: Array, basis: Array) -> Array:
    """Return the penalized log likelihood after forward selection of drift terms, shape (n_variances,).

    The arguments are whitened under each candidate variance. `residuals` and `basis` are overwritten.

    Args:
        residuals: Block residuals, shape (n_variances, n_blocks).
        intercept: The regressor that every model includes, shape (n_variances, n_blocks).
        basis: Candidate drift terms, shape (n_variances, n_terms, n_blocks).
    """

    def project_out(direction: Array) -> None:
        unit_vector = direction / (np.linalg.norm(direction, axis=1, keepdims=True) + TINY)
        residuals[:] -= unit_vector * (unit_vector * residuals).sum(axis=1, keepdims=True)
        basis[:] -= (basis @ unit_vector[:, :, None]) * unit_vector[:, None]

    ridge = 1e-9 * np.square(basis).sum(axis=2)
    term_penalty = SerialCorrelation.DRIFT_PENALTY * np.log(residuals.shape[1])
    reml_correction = np.log(np.square(intercept).sum(axis=1))
    project_out(intercept)
    deviances = [np.square(residuals).sum(axis=1)]
    # There is no early stopping: a temporary shift lowers the deviance only once both of its steps are included.
    for n_terms in range(1, _MAX_DRIFT_TERMS + 1):
        reductions = np.square(basis @ residuals[:, :, None])[..., 0] / (np.square(basis).sum(axis=2) + ridge + TINY)
        project_out(basis[np.arange(len(basis)), reductions.argmax(axis=1)])
        deviances.append(np.square(residuals).sum(axis=1) + n_terms * term_penalty)
    return -(np.min(deviances, axis=0) + reml_correction) / 2


@set_serial_blas()
def estimate_serial_design_effect(binary_data: CalibrationData, times: Array, seed: int) -> float:
    """Estimate the factor by which serial correlation inflates the variance of the mean residual.

    A block's mean residual is modeled as independent noise, plus an AR(1) process, plus drift (a trend, steps or
    seasonality). The drift is fitted for each variance and autocorrelation of the AR(1) process on a grid, so that it
    is not mistaken for autocorrelation.

    Args:
        times: Time of each sample, shape (n_samples,).

    Returns:
        The posterior median of the design effect. It is exactly 1 unless there is evidence of serial correlation.
    """
    target_blocks = min(_MAX_TIME_BLOCKS, max(1, binary_data.sampling.n_observations // _MIN_TIME_BLOCK_SIZE))
    block_indices = _assign_time_blocks(times, _sort_observation_times(times, binary_data), target_blocks)
    z_scores, sqrt_information = _compute_block_residuals(_fit_pooled_posterior(binary_data, block_indices, seed))
    n_blocks = len(z_scores)
    has_one_class = binary_data.labels.min() == binary_data.labels.max()
    if n_blocks < _MIN_TIME_BLOCKS or not sqrt_information.any() or has_one_class:
        return 1.0
    intercept = sqrt_information / np.sqrt(np.square(sqrt_information).mean())
    drift_basis = _build_drift_basis(n_blocks) * intercept
    lags = np.abs(np.arange(n_blocks)[:, None] - np.arange(n_blocks))
    excess_variances = np.append(0, _EXCESS_VARIANCE_GRID)
    log_likelihoods = []
    # The integrated autocorrelation time is the sum of the autocorrelations at all lags.
    for autocorrelation_time in np.geomspace(1, 2 * n_blocks / SERIAL_DF, _N_AUTOCORRELATIONS):
        ar_coef = (autocorrelation_time - 1) / (autocorrelation_time + 1)
        covariance = intercept[:, None] * ar_coef**lags * intercept / autocorrelation_time
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        scales = 1 / np.sqrt(1 + excess_variances[:, None] * eigenvalues.clip(0))
        log_likelihood = _compute_drift_log_likelihood(
            z_scores @ eigenvectors * scales,
            intercept @ eigenvectors * scales,
            drift_basis @ eigenvectors * scales[:, None],
        )
        log_likelihoods.append(log_likelihood + np.log(scales).sum(axis=1))
    n_variances = len(_EXCESS_VARIANCE_GRID)
    prior = np.append(SerialCorrelation.INDEPENDENT_ODDS, np.full(n_variances, 1 / n_variances))
    posterior = normalize_log_weights(np.logaddexp.reduce(log_likelihoods) + np.log(prior))
    return float(1 + excess_variances[np.searchsorted(posterior.cumsum(), 0.5)])
