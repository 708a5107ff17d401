"""The calibration measures of clinical validation studies: O/E ratio, intercept, slope, ICI, E50, E90 and Emax."""

import math
from dataclasses import dataclass, fields, replace
from typing import Literal, Unpack, get_args

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.distances import L1
from calibrant._data.notions import TOP_LABEL, NotionName, resolve_notion
from calibrant._data.validation import validate_models
from calibrant._inference.adapters import map_binary_posteriors
from calibrant._inference.error import InferenceConfig, estimate_l1_error
from calibrant._inference.estimate import (
    NAN_ESTIMATE,
    Estimate,
    build_interval,
    build_log_interval,
    estimate_influence_variance,
)
from calibrant._inference.intervals import align_interval_with_test, compute_credible_band
from calibrant._inference.result import CalibrationError
from calibrant._kernels.logistic import logit, sigmoid
from calibrant._kernels.regression import fit_logistic
from calibrant._metrics.discrimination import Performance, estimate_performance_metrics
from calibrant._models.binary.posterior import BinaryPosterior
from calibrant._statistics.variance import SamplingVariance, estimate_max_design_effect
from calibrant._summary.bins import aggregate_by_score
from calibrant._summary.summary import DataSummary
from calibrant._summary.trials import compute_null_variances, estimate_label_weights
from calibrant._utils import limits
from calibrant._utils.arrays import TINY, Array, ArrayLike, to_host
from calibrant._utils.seeds import make_rng

Smoother = Literal["calibrant", "loess", "lowess"]

_DEGREE_AND_SPAN = {"loess": (2, 0.75), "lowess": (1, 2 / 3)}  # the defaults in R
_MAX_LOESS_POINTS = 20_000  # with more distinct predictions, adjacent ones are pooled
_LOESS_DELTA = 0.01  # the spacing of evaluation points as a fraction of the range, like `delta` in R's lowess
_ERROR_QUANTILE_LEVELS = [0.5, 0.9, 1.0]  # E50, E90 and Emax


@dataclass(frozen=True)
class Agreement:
    """The O/E ratio, calibration intercept and calibration slope. `ClinicalPanel` defines the attributes."""

    observed_expected: Estimate
    intercept: Estimate
    slope: Estimate
    certain_rows: int


@dataclass(frozen=True)
class ClinicalPanel(Agreement, Performance):
    """Validation measures with confidence intervals. A measure that is undefined for the data is NaN.

    The attributes of `Performance` are included. Below, f is the prediction and C the smoothed calibration curve.

    Attributes:
        observed_expected: The ratio of observed to expected events; ideally 1.
        intercept: a in logit P(y = 1) = a + logit f; ideally 0.
        slope: b in logit P(y = 1) = c + b logit f; ideally 1, and below 1 for over-confident predictions.
        ici: The integrated calibration index, which is the mean of |C - f|.
        e50: The median of |C - f|.
        e90: The 90th percentile of |C - f|.
        emax: The maximum of |C - f|.
        certain_rows: The number of predictions of exactly 0 or 1. They have no logit, so the intercept and the slope
            exclude them.
    """

    ici: Estimate
    e50: Estimate
    e90: Estimate
    emax: Estimate

    def __str__(self) -> str:
        return "\n".join(f"{field.name:18} {getattr(self, field.name)}" for field in fields(self))


# O/E ratio, intercept and slope


def _estimate_oe_ratio(data: CalibrationData, level: float) -> Estimate:
    """Return the ratio of observed to expected events, with an interval on the log scale."""
    sampling, indicators = data.sampling, data.get_indicators()
    observed, expected = sampling.mean(indicators), sampling.mean(data.probs)
    if expected == 0:
        return NAN_ESTIMATE
    if observed == 0:  # use the exact Poisson bound, with the expected count in units of independent events
        event_weight = np.average(estimate_label_weights(data)[1], weights=sampling.weights_or_ones * data.probs)
        design_effect = estimate_max_design_effect(sampling, data.labels, [np.zeros(data.n_samples)])
        expected_count = expected * sampling.total_weight / event_weight / design_effect
        return Estimate(0.0, 0.0, float(-np.log((1 - level) / 2) / expected_count))

    def compute_influence(relabeled: CalibrationData) -> Array:
        return relabeled.labels / observed - data.probs / expected

    variance = estimate_influence_variance(data, compute_influence, denominator=indicators)
    log_ratio = build_log_interval(np.log(observed / expected), variance, level)
    with np.errstate(over="ignore"):
        return Estimate(*np.exp([log_ratio.estimate, log_ratio.low, log_ratio.high]).tolist())


def _estimate_last_coefficient(data: CalibrationData, features: Array, offset: Array | None, level: float) -> Estimate:
    """Return the last coefficient of a logistic regression on `features`, shape (n_features, n_samples).

    The interval is Wald's for unweighted independent samples, and otherwise uses the sandwich variance.
    """
    sampling = data.sampling
    weights = None if sampling.weights is None else sampling.normalized_weights
    fit = fit_logistic(features, data.get_indicators(), weights, offset=offset)
    if not fit.has_converged:
        return NAN_ESTIMATE
    covariances = np.linalg.pinv(fit.hessian)[-1]
    if sampling.is_unweighted_iid:
        return build_interval(fit.coefficients[-1], SamplingVariance(covariances[-1]), level)
    fitted_probs = sigmoid(fit.coefficients @ features + (0 if offset is None else offset))
    leverage = covariances @ features * sampling.effective_n
    sandwich = estimate_influence_variance(data, lambda relabeled: leverage * (relabeled.labels - fitted_probs))
    # Samples with large weights pull the fit toward their labels. That shrinks their residuals, and so the sandwich
    # variance, but not the model-based variance.
    model_variance = compute_null_variances(data, fitted_probs) @ np.square(leverage) / sampling.total_weight**2
    variance = max(sandwich.variance, sandwich.design_effect * model_variance)
    return build_log_interval(fit.coefficients[-1], replace(sandwich, variance=variance), level)


def _estimate_intercept_and_slope(data: CalibrationData, logits: Array, level: float) -> tuple[Estimate, Estimate]:
    """Return the calibration intercept and slope. `logits` must be finite, shape (n_samples,)."""
    is_positive, ones = data.get_indicators() == 1, np.ones(len(logits))
    positives, negatives = logits[is_positive], logits[~is_positive]
    if not (len(positives) and len(negatives)):
        return NAN_ESTIMATE, NAN_ESTIMATE
    intercept = _estimate_last_coefficient(data, ones[None], logits, level)
    if positives.min() >= negatives.max() or negatives.min() >= positives.max():  # separation: the slope is infinite
        return intercept, NAN_ESTIMATE
    return intercept, _estimate_last_coefficient(data, np.stack([ones, logits - logits.mean()]), None, level)


def estimate_agreement(binary_data: CalibrationData, level: float) -> Agreement:
    """Return the O/E ratio of all samples, and the intercept and slope of those with finite log-odds."""
    logits = to_host(binary_data.scores).astype(float) if binary_data.logits else logit(binary_data.probs)
    is_finite = np.isfinite(logits)
    interior = binary_data if is_finite.all() else binary_data.take(np.flatnonzero(is_finite))
    n_certain = binary_data.sampling.n_observations - (interior.sampling.n_observations if interior.n_samples else 0)
    intercept, slope = _estimate_intercept_and_slope(interior, logits[is_finite], level)
    return Agreement(_estimate_oe_ratio(binary_data, level), intercept, slope, n_certain)


# ICI, E50, E90 and Emax from the posterior


def _compute_error_quantiles(errors: Array, weights: Array, is_discrete: bool) -> Array:
    """Return E50, E90 and Emax of each draw, shape (n_draws, 3).

    Args:
        errors: |C - f|, shape (n_draws, n_bins).
        weights: Bin weights that sum to 1, shape (n_bins,) or (n_draws, n_bins).
        is_discrete: Whether each bin is a single score value. Its samples then have equal errors, so the quantiles
            are not interpolated.
    """
    order = np.argsort(errors, axis=1)
    weights = np.take_along_axis(np.broadcast_to(weights, errors.shape), order, axis=1)
    errors, cdf = np.take_along_axis(errors, order, axis=1), np.cumsum(weights, axis=1)
    if is_discrete:
        return np.take_along_axis(errors, (cdf[:, :-1, None] < _ERROR_QUANTILE_LEVELS).sum(axis=1), axis=1)
    return np.array([np.interp(_ERROR_QUANTILE_LEVELS, *draw) for draw in zip(cdf - weights / 2, errors, strict=True)])


def estimate_posterior_errors(posterior: BinaryPosterior, l1_error: CalibrationError) -> list[Estimate]:
    """Return ICI, E50, E90 and Emax. ICI is `l1_error`, which must come from the same `posterior`."""
    bins, level, rng = posterior.bins, l1_error.confidence_level, make_rng(posterior.seed, "bootstrap")
    is_discrete = not bins.is_merged.any()

    def compute_errors(offset_draws: Array) -> Array:
        return np.abs(posterior.predict_at_bins(offset_draws) - bins.probs)

    def resample_quantiles(offset_draws: Array) -> Array:
        """Include the sampling variation of the bin weights, by the Bayesian bootstrap."""
        weights = rng.dirichlet(bins.weight_fraction * posterior.effective_n + 1e-3, len(offset_draws))
        return _compute_error_quantiles(compute_errors(offset_draws), weights, is_discrete)

    quantile_draws = _compute_error_quantiles(compute_errors(posterior.offset_draws), bins.weight_fraction, is_discrete)
    medians = np.median(quantile_draws, axis=0)
    low, high = compute_credible_band(posterior, resample_quantiles, level)
    if is_discrete:
        # Independent noise in the bins biases the E50 of a draw low, but not the median of the bins' upper bounds.
        upper_bounds = compute_credible_band(posterior, compute_errors, level)[1]
        high[0] = max(high[0], np.quantile(upper_bounds, 0.5, weights=bins.weight_fraction, method="inverted_cdf"))
    # With weights or clusters, the L1 interval is wider than its credible interval. The quantiles' intervals are scaled
    # by the same factors, in full once half of the information is lost.
    credible_bounds = np.quantile(posterior.compute_distances(L1).error_draws, [(1 - level) / 2, (1 + level) / 2])
    relative_changes = [l1_error.low, l1_error.high] / (credible_bounds + TINY) - 1
    low_factor, high_factor = 1 + min(2 * posterior.information_loss, 1) * relative_changes
    low, high = low * min(low_factor, 1), np.clip(high * max(high_factor, 1), medians, 1)
    intervals = map(Estimate, medians.tolist(), low.tolist(), high.tolist(), strict=True)
    ici = Estimate(l1_error.estimate, l1_error.low, l1_error.high)
    return [ici, *(align_interval_with_test(interval, l1_error.significant) for interval in intervals)]


# ICI, E50, E90 and Emax from Cleveland's local regression without robustness iterations, as in R's lowess and loess


def _select_evaluation_points(x: Array, spacing: float) -> Array:
    """Return a subset of the sorted `x` in which each point is the last one within `spacing` of its predecessor."""
    indices = [0]
    while indices[-1] < len(x) - 1:
        indices.append(max(int(np.searchsorted(x, x[indices[-1]] + spacing, "right")) - 1, indices[-1] + 1))
    return x[indices]


def _fit_local_polynomial(center: float, x: Array, y: Array, counts: Array, n_neighbors: float, degree: int) -> float:
    """Return the value at `center` of a polynomial fit with tricube weights. Point i represents `counts[i]` samples."""
    distances = np.abs(x - center)
    order = np.argsort(distances, kind="stable")
    radius = distances[order[min(int(np.searchsorted(counts[order].cumsum(), n_neighbors - 1e-7)), len(x) - 1)]]
    if radius == 0:
        return float(y[order[0]])
    sqrt_weights = np.sqrt(counts * np.maximum(1 - (distances / radius) ** 3, 0) ** 3)
    n_coefficients = int(np.clip(np.count_nonzero(sqrt_weights), 1, degree + 1))
    design = np.vander((x - center) / radius, n_coefficients, increasing=True)
    return float(np.linalg.lstsq(design * sqrt_weights[:, None], y * sqrt_weights, rcond=1e-10)[0][0])


def _fit_loess(probs: Array, counts: Array, event_counts: Array, span: float, degree: int) -> Array:
    """Return the smoothed event rate at the sorted distinct `probs`. All arrays have shape (n_distinct,)."""
    starts = np.arange(0, len(probs), math.ceil(len(probs) / _MAX_LOESS_POINTS))
    pooled_counts = np.add.reduceat(counts, starts)
    x = probs if len(starts) == len(probs) else np.add.reduceat(probs * counts, starts) / pooled_counts
    y = np.add.reduceat(event_counts, starts) / pooled_counts
    n_neighbors = max(np.floor(span * counts.sum() + 1e-7), degree + 1)
    centers = _select_evaluation_points(probs, _LOESS_DELTA * np.ptp(probs))
    fitted = [_fit_local_polynomial(center, x, y, pooled_counts, n_neighbors, degree) for center in centers]
    return np.interp(probs, centers, fitted)


def _compute_loess_errors(data: CalibrationData, smoother: str, span: float | None) -> list[Estimate]:
    """Return ICI, E50, E90 and Emax from a local regression, without intervals."""
    degree, default_span = _DEGREE_AND_SPAN[smoother]
    probs, weights, event_weights = aggregate_by_score(data.replace_probs(data.probs))
    count_per_weight = data.sampling.n_observations / data.sampling.total_weight
    counts = weights * count_per_weight
    errors = np.abs(_fit_loess(probs, counts, event_weights * count_per_weight, span or default_span, degree) - probs)
    # R's default quantiles interpolate between order statistics. Each distinct error covers a range of their ranks.
    order = np.argsort(errors)
    last_ranks = counts[order].cumsum() - 1
    first_ranks = np.minimum(last_ranks - counts[order] + 1, last_ranks)
    ranks = np.maximum.accumulate(np.column_stack([first_ranks, last_ranks]).ravel())
    quantiles = np.interp(np.multiply(_ERROR_QUANTILE_LEVELS, last_ranks[-1]), ranks, errors[order].repeat(2))
    return [Estimate(float(value), np.nan, np.nan) for value in (np.average(errors, weights=counts), *quantiles)]


def build_clinical_panel(
    binary_data: CalibrationData, performance: Performance, curve_errors: list[Estimate], level: float
) -> ClinicalPanel:
    """Combine `performance` and `curve_errors` (ICI, E50, E90 and Emax) with the `Agreement` of `binary_data`."""
    ici, e50, e90, emax = curve_errors
    agreement = estimate_agreement(binary_data, level)
    return ClinicalPanel(**vars(performance), **vars(agreement), ici=ici, e50=e50, e90=e90, emax=emax)


@add_row_options
def clinical_panel(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    smoother: Smoother = "calibrant",
    span: float | None = None,
    baseline: ArrayLike | None = None,
    notion: NotionName = "full",
    confidence_level: float = 0.95,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> ClinicalPanel:
    """Compute the measures of a clinical validation study for a binary outcome.

    Args:
        probs: Predicted risks, shape (n_samples,), or shape (n_samples, n_classes) with notion="top-label".
        y: Labels, shape (n_samples,), or `Censored` outcomes.
        smoother: The calibration curve for ICI, E50, E90 and Emax. "loess" and "lowess" reproduce the R functions, for
            comparison with published figures, and give no intervals. `rms::val.prob` uses "lowess".
        span: The fraction of the samples in each local fit of "loess" or "lowess". The default is that of R.
        baseline: Another model's predictions. If given, skill is relative to them instead of the base rate.
        notion: "full" for a binary outcome, or "top-label".
        confidence_level: The level of the intervals.
        seed: The random seed of the "calibrant" smoother.

    Returns:
        The event count, AUROC, Brier score, skill, O/E ratio, intercept, slope, ICI, E50, E90 and Emax.

    Examples:
        >>> import calibrant as cb
        >>> panel = cb.clinical_panel([0.1] * 100 + [0.3] * 100, [1] * 20 + [0] * 80 + [1] * 60 + [0] * 40)
        >>> round(panel.observed_expected.estimate, 2)
        2.0
    """
    data, level = validate_inputs(probs, y, options, notion), limits.check_confidence_level(confidence_level)
    reduction = resolve_notion(notion, data)
    binary_data = reduction.reduce_to_single(data, "clinical_panel")
    limits.check_choice(smoother, "smoother", get_args(Smoother))
    if span is not None and (smoother == "calibrant" or not 0 < span <= 1):
        raise ValueError(f'span must be in (0, 1] and requires smoother="loess" or "lowess"; got {span=}, {smoother=}.')
    baseline_data = None
    if baseline is not None:
        baseline_data = validate_models({"baseline": baseline}, y, options, notion)["baseline"]
        if baseline_data.n_classes != data.n_classes or reduction == TOP_LABEL:
            raise ValueError(f"baseline and probs must both be binary predictions, with notion='full'; got {notion=}.")

    def estimate_curve_errors(posterior: BinaryPosterior) -> list[Estimate]:
        config = InferenceConfig(reduction, level, data.sampling.n_observations)
        return estimate_posterior_errors(posterior, estimate_l1_error(posterior, config))

    if smoother == "calibrant":
        (curve_errors,) = map_binary_posteriors(DataSummary.from_data(data, seed), reduction, estimate_curve_errors)
    else:
        curve_errors = _compute_loess_errors(binary_data, smoother, span)
    performance = estimate_performance_metrics(binary_data, level, baseline_data)
    return build_clinical_panel(binary_data, performance, curve_errors, level)
