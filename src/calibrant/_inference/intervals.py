"""Point estimates and intervals of the calibration error: the posterior's summaries and their corrections.

The posterior's quantiles alone have less than nominal frequentist coverage. Each correction below addresses one
cause. docs/method.md lists them, and benchmarks/ablate.py measures the coverage without each.

Notation: f is a prediction, C = E[y | f] its true probability, and d(f, C) a distance. The posterior mean of the
error is the sum of two components:

- The plug-in error, d(f, E[C]), is the distance to the posterior mean of C.
- The Jensen gap, E[d(f, C)] - d(f, E[C]), is error whose position or sign the data do not determine. It depends
  mostly on the prior.
"""

from collections.abc import Callable
from dataclasses import astuple, replace

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.distances import L1, Distance
from calibrant._inference.adapters import SubsampledPosterior
from calibrant._inference.binary_test import compute_binary_pvalue, compute_interior_pvalue, compute_min_pvalue
from calibrant._inference.estimate import Estimate
from calibrant._models.binary.posterior import BinaryPosterior
from calibrant._models.posterior import PosteriorDistances
from calibrant._statistics.intervals import compute_critical_z
from calibrant._statistics.variance import estimate_sampling_variance, inflate_for_df
from calibrant._tuning import DEFAULT_LOG_STD, BinaryInterval, MulticlassInterval
from calibrant._utils.arrays import TINY, Array, gather_blocks, sum_rows

# Tests that a point estimate depends on use this level, so that the estimate is independent of confidence_level.
REFERENCE_LEVEL = 0.95
# For a discrete score value with no true error, noise makes the expected posterior distance sqrt(2) times the plug-in
# distance. All of it is bias, and it is this multiple of the Jensen gap.
_FOLDED_NORMAL_BIAS = 2**0.5 / (2**0.5 - 1)
# The 2.5% quantile of 384 draws has a Monte Carlo standard error of 7% of its margin. This adds two of them.
_DISCRETE_MARGIN_FACTOR = 1.14
_JOINTLY_CONVEX_METRICS = "l1", "l2", "linf", "brier"
_LABEL_SMOOTHING = 1e-9  # a custom distance may take the logarithm of a label indicator
_MAX_TOP_LABEL_VALUES = 20_000  # probabilities that are used to convert a top-label error to a full-vector error
_INFINITE_ERROR = Estimate(np.inf, np.inf, np.inf)


def is_significant(pvalue: float, level: float) -> bool:
    """Return whether a test rejects at the confidence `level`."""
    return pvalue <= 1 - level + 1e-12


def align_interval_with_test(interval: Estimate, is_rejected: bool) -> Estimate:
    """Set the lower bound to 0 unless the test rejects, and otherwise clip it to [0, estimate]."""
    return replace(interval, low=float(np.clip(interval.low, 0, interval.estimate)) if is_rejected else 0.0)


def _constrain_interval(interval: Estimate, is_rejected: bool, vece: float, max_error: float) -> Estimate:
    """Make an interval consistent with the test, with V-ECE and with the range of the distance."""
    # V-ECE is a lower bound in expectation that does not rely on the model.
    high = min(max(interval.high, vece) if is_rejected else interval.high, max_error)
    return align_interval_with_test(Estimate(float(interval.estimate), interval.low, float(high)), is_rejected)


def _is_infinite(distance: Distance, pvalue: float, vece: float) -> bool:
    """Return whether the error is infinite because an outcome with predicted probability 0 occurred."""
    return vece == np.inf or (distance.name == "kl" and pvalue == 0)


def _estimate_covariate_variance(distances: PosteriorDistances, effective_n: float) -> float:
    """Return the variance of the mean distance that comes from sampling the predictions."""
    mean_distances, weights = distances.draws.mean(axis=0), distances.weight_fraction
    return float(np.square(mean_distances - mean_distances @ weights) @ weights) / effective_n


def _compute_hazen_quantiles(values: Array, levels: list[float]) -> Array:
    """Return `np.quantile(values, levels, method="hazen")` without its overhead, which every posterior would pay."""
    return np.interp(np.multiply(levels, len(values)) - 0.5, np.arange(len(values)), np.sort(values))


# Binary problems


def compute_credible_band(posterior: BinaryPosterior, statistic: Callable[[Array], Array], level: float) -> Array:
    """Return pointwise bounds of a statistic, from the pooled draws under the default and the robust prior.

    The bounds move out toward those of the robust prior alone, by the fraction of the information that weights and
    clusters remove.

    Args:
        statistic: Maps log-odds offsets of shape (n_draws, n_bins) to values of shape (n_draws, n_values).

    Returns:
        Lower and upper bounds, shape (2, n_values).
    """
    draws = statistic(np.concatenate([posterior.offset_draws, posterior.robust_offset_draws]))
    quantile_levels = [(1 - level) / 2, (1 + level) / 2]
    bounds = np.quantile(draws, quantile_levels, axis=0)
    if posterior.information_loss:
        robust_low, robust_high = np.quantile(draws[len(posterior.offset_draws) :], quantile_levels, axis=0)
        envelope = np.stack([np.minimum(robust_low, bounds[0]), np.maximum(robust_high, bounds[1])])
        bounds += posterior.information_loss * (envelope - bounds)
    return bounds


def estimate_discretization_bias(posterior: BinaryPosterior) -> float:
    """Return the fraction of the error that binning may average out, from the fitted curve's second differences.

    A bin with a single distinct prediction contributes nothing.
    """
    bins = posterior.bins
    residuals, weights = posterior.mean_probs - bins.probs, bins.weight_fraction
    affected_weights = np.minimum(weights[1:-1], (weights[2:] + weights[:-2]) / 2) * bins.is_merged[1:-1]
    curvature = np.abs(np.diff(residuals, 2)) @ affected_weights
    return float(BinaryInterval.DISCRETIZATION_FACTOR * curvature / (weights @ np.abs(residuals) + TINY))


def _compute_binary_interval(posterior: BinaryPosterior, distance: Distance, level: float) -> Estimate:
    """Return the posterior median of the error, with the credible interval widened by five corrections.

    Margins that are approximately independent are added in quadrature.
    """
    distances, upper_level = posterior.compute_distances(distance), (1 + level) / 2
    low, estimate, high = _compute_hazen_quantiles(distances.error_draws, [1 - upper_level, 0.5, upper_level])

    # 1. Small samples cannot exclude short-scale errors, such as steps, which the default prior shrinks away. The upper
    # bound must also hold under a robust prior that expects them.
    robust_draws = posterior.compute_distances(distance, is_robust=True).error_draws
    high = max(high, *_compute_hazen_quantiles(robust_draws, [upper_level]))

    # 2. The posterior conditions on the predictions, but the target is the mean distance in their population.
    variance = _estimate_covariate_variance(distances, posterior.effective_n)

    # 3. The model has one offset per bin, so it misses variation within a bin at any sample size.
    variance += (estimate * estimate_discretization_bias(posterior)) ** 2

    # 4. The Jensen gap is only as accurate as the prior, so it counts as a further standard error.
    z, jensen_gap = compute_critical_z(level), distances.jensen_gap
    prior_margin = z * np.sqrt(variance + (BinaryInterval.JENSEN_GAP_FACTOR * jensen_gap) ** 2)
    upper_margin = np.hypot(high - estimate, prior_margin)
    if posterior.bins.is_merged.any():
        lower_margin = np.hypot(estimate - low, prior_margin)
    else:
        # 5. A discrete score can have values with no error at all, where noise biases the distance upward. That bias is
        # subtracted in place of the lower standard error of 4. No other term then absorbs the Monte Carlo error.
        lower_margin = np.hypot(estimate - low, z * np.sqrt(variance)) * _DISCRETE_MARGIN_FACTOR
        lower_margin += _FOLDED_NORMAL_BIAS * jensen_gap
    return Estimate(estimate, estimate - lower_margin, estimate + upper_margin)


def _adjust_for_impossible_outcomes(
    posterior: BinaryPosterior, distance: Distance, level: float, joint_interval: Estimate
) -> Estimate:
    """Correct `joint_interval` for the case that only mistakes at predictions of 0 or 1 reject the null.

    Those mistakes are no evidence against the other predictions, but a joint fit would spread the error to them. So
    the interior predictions are refitted alone, and the lower bound counts only the boundary's fraction of the error.
    """
    stats = posterior.fine_bins.stats
    boundary = stats.take(np.flatnonzero(np.isin(posterior.fine_bins.probs, (0, 1))))
    boundary_weights = boundary.weight / stats.weight.sum()
    boundary_error = float(distance.value(boundary.mean_prediction, boundary.event_rate) @ boundary_weights)
    interior = posterior.drop_certain_predictions()
    interior_error = 0.0 if interior is None else _compute_binary_interval(interior, distance, level).estimate
    estimate = boundary_error + (1 - boundary_weights.sum()) * interior_error
    boundary_fraction = min(boundary_error / (joint_interval.estimate + TINY), 1)
    return Estimate(estimate, joint_interval.low * boundary_fraction, max(joint_interval.high, estimate))


def compute_mean_calibration_gap(posterior: BinaryPosterior, distance: Distance) -> float:
    """Return the distance between the mean prediction and the event rate, or 0 unless `distance` is jointly convex.

    By Jensen's inequality, the calibration error is at least the distance between the means.
    """
    if distance.name not in _JOINTLY_CONVEX_METRICS:
        return 0.0
    total = posterior.bins.stats.sum(axis=0)[None]
    return float(distance.value(total.mean_prediction, total.event_rate)[0])


def compute_error_interval(
    posterior: BinaryPosterior, distance: Distance, level: float, pvalue: float, vece: float
) -> Estimate:
    """Return the calibration error of a binary problem, with an interval that agrees with `pvalue` and `vece`."""
    if _is_infinite(distance, pvalue, vece):
        return _INFINITE_ERROR
    interval = _compute_binary_interval(posterior, distance, level)
    has_impossible_outcome, interior_pvalue = posterior.fine_bins.has_impossible_outcome, pvalue
    if has_impossible_outcome:
        interior_pvalue = compute_interior_pvalue(posterior, (1 - REFERENCE_LEVEL) / 4)
    if is_significant(interior_pvalue, REFERENCE_LEVEL):
        # Once the null is rejected, shrinkage must not take the estimate below the observed gap between the means.
        mean_gap = compute_mean_calibration_gap(posterior, distance)
        interval = Estimate(max(interval.estimate, mean_gap), interval.low, max(interval.high, mean_gap))
    elif has_impossible_outcome:
        interval = _adjust_for_impossible_outcomes(posterior, distance, level, interval)
    return _constrain_interval(interval, is_significant(pvalue, level), vece, 1 if distance.linear_gap else np.inf)


def compute_mean_prediction(posterior: BinaryPosterior) -> float:
    return float(posterior.bins.probs @ posterior.bins.weight_fraction)


def estimate_relative_error(posterior: BinaryPosterior, level: float, is_rejected: bool) -> Estimate:
    """Return the factor by which the rarer outcome's probability is wrong. The interval includes 1 unless rejected.

    With r for the predicted and R for the true probability of that outcome, the factor is E max(r, R) / E min(r, R).
    It is 10 if every risk is 10 times too low or too high, and errors in opposite directions do not cancel.
    """
    is_complement, weights = compute_mean_prediction(posterior) > 0.5, posterior.bins.weight_fraction
    predicted = 1 - posterior.bins.probs if is_complement else posterior.bins.probs
    if not predicted.any():
        return _INFINITE_ERROR if is_rejected else Estimate(1.0, 1.0, np.inf)

    def compute_ratios(prob_draws: Array) -> Array:
        draws = 1 - prob_draws if is_complement else prob_draws
        return np.maximum(predicted, draws) @ weights / np.maximum(np.minimum(predicted, draws) @ weights, TINY)

    ratios = compute_ratios(posterior.prob_draws)
    pooled_ratios = np.append(ratios, compute_ratios(posterior.robust_prob_draws))
    (estimate,) = _compute_hazen_quantiles(ratios, [0.5]).tolist()
    low, high = _compute_hazen_quantiles(pooled_ratios, [(1 - level) / 2, (1 + level) / 2]).tolist()
    return Estimate(estimate, min(low, estimate) if is_rejected else 1.0, max(high, estimate))


# Probability vectors


def _estimate_noise_std(posterior: SubsampledPosterior, distance: Distance, distances: PosteriorDistances) -> float:
    """Return the estimate's standard error: that of V-ECE, combined with that of the evaluation subsample."""
    data, eval_data = posterior.data, posterior.eval_data
    vece_variance = estimate_sampling_variance(data.sampling, data.labels, posterior.get_vece_terms(distance))
    label_variance = inflate_for_df(vece_variance.variance, vece_variance.df)
    min_std = 1 / data.sampling.effective_n
    finite_population_factor = 1 - eval_data.n_samples / data.n_samples
    subsample_variance = _estimate_covariate_variance(distances, eval_data.sampling.effective_n)
    return np.sqrt(label_variance + min_std**2 + finite_population_factor * subsample_variance)


def estimate_top_label_floor(posterior: SubsampledPosterior, distance: Distance, level: float) -> tuple[float, float]:
    """Return the estimate and the upper bound of the full-vector error that the top-label fit alone implies.

    The binary model resolves steps and oscillations in the confidence that the multiclass features smooth out.
    """
    top_label = posterior.top_label_posterior
    subsample = posterior.eval_data.subsample(1 + posterior.design.probs.size // _MAX_TOP_LABEL_VALUES)
    probs = subsample.probs
    top_index = np.arange(subsample.n_samples), probs.argmax(axis=1)
    remainder_fractions = probs + 1e-12
    remainder_fractions[top_index] = 0
    remainder_fractions /= sum_rows(remainder_fractions)[:, None]
    residual_draws = np.concatenate([top_label.prob_draws, top_label.robust_prob_draws]) - top_label.bins.probs
    error_draws = np.abs(residual_draws) @ top_label.bins.weight_fraction

    def convert_error(l1_error: float) -> float:
        """Rescale the nearest draw to `l1_error`, and let the other classes absorb the change proportionally."""
        nearest = np.abs(error_draws - l1_error).argmin()
        residuals = np.interp(probs[top_index], top_label.bins.probs, residual_draws[nearest])
        confidence = np.clip(probs[top_index] + residuals * l1_error / (error_draws[nearest] + TINY), 0, 1)
        true_probs = remainder_fractions * (1 - confidence)[:, None]
        true_probs[top_index] = confidence
        return subsample.sampling.mean(distance.value(probs, true_probs))

    interval = _compute_binary_interval(top_label, L1, level)
    return convert_error(interval.estimate), convert_error(interval.high)


def compute_label_distances(data: CalibrationData, distance: Distance) -> Array:
    """Return d(f, y), shape (n_samples,). By Jensen's inequality, its mean is an upper bound on the error."""
    probs, indicators = data.probs, data.get_indicators()

    def compute_block(block: slice) -> Array:
        smoothed_labels = (1 - _LABEL_SMOOTHING) * indicators[block] + _LABEL_SMOOTHING * probs[block]
        return distance.value(probs[block], smoothed_labels)

    return gather_blocks(compute_block, probs)


def compute_jensen_margin(jensen_gap: float, max_gap: float, log_odds_shift: float) -> float:
    """Return how far the error that the model does not resolve may exceed `jensen_gap`.

    Args:
        max_gap: The mean distance to the labels minus the plug-in error. It consists of unresolved error and of label
            noise, with the odds `jensen_gap / (max_gap - jensen_gap)` under the model.
        log_odds_shift: The increase in the log of those odds at the upper bound.
    """
    if not 0 < jensen_gap < max_gap:
        return 0.0
    odds = jensen_gap / (max_gap - jensen_gap) * np.exp(log_odds_shift)
    return float(max_gap * odds / (1 + odds) - jensen_gap)


def _estimate_unresolved_margin(
    posterior: SubsampledPosterior, distance: Distance, distances: PosteriorDistances, level: float
) -> float:
    """Return how far the error that the fit does not resolve may exceed the Jensen gap of `distances`."""
    z, jensen_gap, eval_data = compute_critical_z(level), max(distances.jensen_gap, 0.0), posterior.eval_data
    plugin_error = distances.error_draws.mean() - jensen_gap
    # Repeated predictions separate unresolved error from label noise, so the uncertainty decreases as they repeat.
    max_gap = eval_data.sampling.mean(compute_label_distances(eval_data, distance)) - plugin_error
    log_odds_std = DEFAULT_LOG_STD * posterior.unique_fraction**MulticlassInterval.UNIQUE_FRACTION_POWER
    margin = compute_jensen_margin(jensen_gap, max_gap, z * log_odds_std)
    if posterior.unique_fraction < 1:
        return margin
    return float(np.hypot(margin, posterior.compute_nugget_margin(distance, (1 + level) / 2)))


def _compute_vector_interval(posterior: SubsampledPosterior, distance: Distance, level: float) -> Estimate:
    """Return the shrunken posterior mean of the error, with an interval that is built from standard errors.

    C is drawn independently for each sample, so the quantiles of the draws would understate the uncertainty.
    """
    distances, z = posterior.compute_distances(distance), compute_critical_z(level)
    mean_error, jensen_gap = float(distances.error_draws.mean()), max(distances.jensen_gap, 0.0)
    standard_error = _estimate_noise_std(posterior, distance, distances)
    # The residual term shows whether the fit overstates or understates the error, but adds the labels' noise. The
    # estimate takes a fraction of it, and the interval also covers all of it that exceeds the noise.
    residual_term = posterior.compute_residual_term(distance)
    residual_weight = MulticlassInterval.RESIDUAL_WEIGHT if posterior.unique_fraction == 1 else 0.0
    # V-ECE is a lower bound that also uses the nearest neighbors' labels, which the draws do not.
    min_error = max(posterior.compute_vece(distance) - standard_error, 0)
    corrected_error = max(mean_error + residual_weight * residual_term, min_error)
    misspecification = np.sign(residual_term) * max(abs(residual_term) - standard_error, 0)
    low, high = sorted([corrected_error, mean_error + misspecification])
    low -= z * np.hypot(standard_error, MulticlassInterval.JENSEN_GAP_FACTOR * jensen_gap)
    high += np.hypot(z * standard_error, _estimate_unresolved_margin(posterior, distance, distances, level))
    min_estimate, min_high = estimate_top_label_floor(posterior, distance, level)
    return Estimate(posterior.prob_miscalibrated * max(corrected_error, min_estimate), low, max(high, min_high))


def _apply_top_label_bound(posterior: SubsampledPosterior, interval: Estimate, level: float) -> Estimate:
    """Raise an L1 estimate and its bounds to twice the top-label ones, as the other classes offset the top one."""
    top_label = posterior.top_label_posterior
    pvalue = compute_binary_pvalue(top_label, compute_min_pvalue(level))
    top_label_interval = compute_error_interval(top_label, L1, level, pvalue, top_label.compute_vece(L1))
    return Estimate(*np.maximum(astuple(interval), 2 * np.array(astuple(top_label_interval))))


def compute_multiclass_interval(
    posterior: SubsampledPosterior, distance: Distance, level: float, pvalue: float, vece: float
) -> Estimate:
    """Return the calibration error of probability vectors, with an interval that agrees with `pvalue` and `vece`."""
    if _is_infinite(distance, pvalue, vece):
        return _INFINITE_ERROR
    interval = _compute_vector_interval(posterior, distance, level)
    if distance.name == L1.name:
        interval = _apply_top_label_bound(posterior, interval, level)
    return _constrain_interval(interval, is_significant(pvalue, level), vece, 2 if distance.linear_gap else np.inf)
