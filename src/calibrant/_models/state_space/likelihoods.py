"""The likelihood of one time step's labels, as a function of the coefficients of a calibration map.

Coefficients of 0 leave the predictions unchanged. Each is in units of its prior standard deviation. A forecast of the
coefficients is a `mean` and a `variance`, each of shape (n_coefficients,).
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np

from calibrant._kernels.logistic import logit, sigmoid, softmax
from calibrant._kernels.solver import minimize_newton
from calibrant._maps.formulas import LogLinearMap, PiecewiseLogitMap, ScoreScale
from calibrant._statistics.sampling import SamplingDesign
from calibrant._summary.bins import BinStatistics
from calibrant._summary.grid import LogitGrid
from calibrant._utils.arrays import TINY, Array, sum_rows, take_at_labels
from calibrant._utils.limits import MAX_EXPECTED_IF_ABSENT

STEP_GRID = LogitGrid(n_bins=128)  # on which the samples of a binary step are binned
_MAX_ONLINE_LOGIT = 16.0  # binary predictions are clipped at this log-odds
_MIN_ONLINE_PROB = 1e-7  # multiclass predictions are clipped at this probability
_ONLINE_KNOTS = STEP_GRID.invert_softsign(np.linspace(-1, 1, 33) * STEP_GRID.softsign(np.array(_MAX_ONLINE_LOGIT)))
_OUTER_KNOT, _OUTER_INCREMENT = 750.0, 0.5  # outside the knots, the map increases just enough to preserve the ranking
_CURVE_STDS = np.array([1.0, 0.3, 0.15, 0.3])  # prior scales of the shift, slope, curvature and tail slope
_BIAS_STD, _INVERSE_TEMPERATURE_STD = 0.7, 0.3
_MAX_NEWTON_STEPS = 11
_MAX_NEWTON_STEP_SIZE, _NEWTON_TOLERANCE = 1.5, 0.05  # both apply to the largest change in a coefficient
_MAX_RETAINED_VALUES = 1 << 18  # a multiclass step with more values retains a subsample
_PROBIT_FACTOR = np.pi / 8  # for a normal x, E[sigmoid(x)] is about sigmoid(mean / sqrt(1 + this * variance))


class StepLikelihood(Protocol):
    """The weighted log likelihood of the labels of one batch."""

    @property
    def n_coefficients(self) -> int: ...

    def compute_derivatives(self, coefficients: Array) -> tuple[Array, Array]:
        """Return the gradient, shape (n_coefficients,), and the negative Hessian."""

    def score_forecasts(self, mean: Array, variance: Array, strengths: Array) -> tuple[Array, Array]:
        """Return the log likelihood and the weighted sum of calibrated predictions, each of shape (n_strengths,).

        The forecast coefficients are multiplied by each of `strengths` in turn. A multiclass prediction counts as the
        probability of the originally predicted class.
        """

    def sum_by_class(self) -> Array:
        """Return each class's weight, squared weight and contribution to the labels' variance, shape (3, n_classes)."""

    def get_retained_data(self) -> Array | None:
        """Return the argument for `merge_data`, or None if a later batch of the same step will not need it."""

    def merge_data(self, retained_data: Array) -> StepLikelihood:
        """Return the joint likelihood of this batch and of an earlier one's `get_retained_data()`."""

    def sum_outcomes(self) -> tuple[float, float]:
        """Return the total weight, and that of the positive (binary) or correctly predicted (multiclass) samples."""


def _build_curve_basis(logits: Array, logit_center: float) -> Array:
    """Return the shift, slope, curvature and tail slope at `logits`, shape (len(logits), 4).

    The curvature term has a mean of about 0 over a typical distribution of logits.
    """
    x = logits - logit_center
    return np.array([np.ones_like(x), x, np.sqrt(x * x + 0.5) - 1.3, x - 2.5 * np.tanh(x / 2)]).T * _CURVE_STDS


@lru_cache(maxsize=1024)
def _build_knot_basis(logit_center: float) -> Array:
    return _build_curve_basis(_ONLINE_KNOTS, logit_center)


def _predict_logits(logits: Array, basis: Array, mean: Array, variance: Array) -> Array:
    """Return the calibrated log-odds, integrated over the forecast by the probit approximation."""
    return (logits + mean @ basis.T) / np.sqrt(1 + _PROBIT_FACTOR * variance @ (basis * basis).T)


def build_binary_map(mean: Array, variance: Array, logit_center: float, logits: bool) -> PiecewiseLogitMap:
    """Return the binary map for a forecast. It takes logits if `logits`, and otherwise probabilities."""
    values = _predict_logits(_ONLINE_KNOTS, _build_knot_basis(logit_center), mean, variance)
    knots = np.concatenate([[-_OUTER_KNOT], _ONLINE_KNOTS, [_OUTER_KNOT]])
    values = np.concatenate([values[:1] - _OUTER_INCREMENT, values, values[-1:] + _OUTER_INCREMENT])
    return PiecewiseLogitMap(logits, knots, values)


def build_softmax_map(mean: Array, variance: Array, logits: bool) -> LogLinearMap:
    """Return the multiclass map for a forecast. It takes logits if `logits`, and otherwise probabilities."""
    shrinkage = 1 / np.sqrt(1 + _PROBIT_FACTOR * 2 * _BIAS_STD**2 * variance[:-1].mean())
    slopes = np.full(len(mean) - 1, shrinkage * (1 + _INVERSE_TEMPERATURE_STD * mean[-1]))
    return LogLinearMap(ScoreScale(logits, _MIN_ONLINE_PROB), slopes, shrinkage * _BIAS_STD * mean[:-1])


@dataclass(frozen=True, eq=False)
class BinaryStepLikelihood:
    """The `StepLikelihood` of a smooth curve that is added to the log-odds.

    Attributes:
        stats: Statistics of the non-empty bins, shape (n_bins,).
        logits: Log-odds of each bin's mean prediction, shape (n_bins,).
        logit_center: The log-odds at which the basis is centered.
        basis: Shape (n_bins, n_coefficients).
    """

    stats: BinStatistics
    logits: Array
    logit_center: float
    basis: Array
    n_coefficients: int = len(_CURVE_STDS)

    @classmethod
    def from_statistics(cls, stats: BinStatistics, logit_center: float | None) -> BinaryStepLikelihood:
        """Return the likelihood of `stats`. A `logit_center` of None means their information-weighted mean log-odds."""
        stats = stats.drop_empty_bins()
        logits = logit(stats.mean_prediction).clip(-_MAX_ONLINE_LOGIT, _MAX_ONLINE_LOGIT)
        if logit_center is None:
            logit_center = float(np.average(logits, weights=stats.weight_fraction * sigmoid(logits) * sigmoid(-logits)))
        return cls(stats, logits, logit_center, _build_curve_basis(logits, logit_center))

    def compute_derivatives(self, coefficients: Array) -> tuple[Array, Array]:
        probs = sigmoid(self.logits + self.basis @ coefficients)
        expected = self.stats.weight * probs
        return (self.stats.events - expected) @ self.basis, (self.basis.T * (expected * (1 - probs))) @ self.basis

    def score_forecasts(self, mean: Array, variance: Array, strengths: Array) -> tuple[Array, Array]:
        logits = _predict_logits(self.logits, self.basis, strengths[:, None] * mean, strengths[:, None] ** 2 * variance)
        log_likelihoods = logits @ self.stats.events - np.logaddexp(0, logits) @ self.stats.weight
        return log_likelihoods, sigmoid(logits) @ self.stats.weight

    def sum_by_class(self) -> Array:
        weight, event_weight, _, squared_weight, squared_event_weight = self.stats.stacked.sum(axis=1)
        probs = sigmoid(self.logits)
        variances = 2 * self.stats.weight * probs * (1 - probs)
        negatives = weight - event_weight, squared_weight - squared_event_weight, variances @ probs
        positives = event_weight, squared_event_weight, variances @ (1 - probs)
        return np.column_stack([negatives, positives])

    def get_retained_data(self) -> Array:
        return self.stats.stacked

    def merge_data(self, retained_data: Array) -> BinaryStepLikelihood:
        stats = BinStatistics(np.hstack([retained_data, self.stats.stacked]))
        position = STEP_GRID.to_position(logit(stats.mean_prediction))
        bin_index = ((position + 1) * (STEP_GRID.n_bins / 2)).astype(np.intp)
        merged = BinStatistics(np.array([np.bincount(bin_index, statistic) for statistic in stats.stacked]))
        return self.from_statistics(merged, self.logit_center)

    def sum_outcomes(self) -> tuple[float, float]:
        return float(self.stats.weight.sum()), float(self.stats.events.sum())


@dataclass(frozen=True, eq=False)
class MulticlassStepLikelihood:
    """The `StepLikelihood` of a bias for each class, followed by one coefficient for the inverse temperature.

    Attributes:
        probs: Predictions, shape (n_samples, n_classes).
        labels: Class indices, shape (n_samples,).
        sampling: Weights of the samples.
    """

    probs: Array
    labels: Array
    sampling: SamplingDesign

    @property
    def n_coefficients(self) -> int:
        return self.probs.shape[1] + 1

    @cached_property
    def _log_probs(self) -> Array:
        return np.log(np.maximum(self.probs, _MIN_ONLINE_PROB))

    @cached_property
    def _predicted_classes(self) -> Array:
        return self._log_probs.argmax(axis=1)

    def compute_derivatives(self, coefficients: Array) -> tuple[Array, Array]:
        weights, n_classes = self.sampling.weights_or_ones, self.probs.shape[1]
        stds = np.append(np.full(n_classes, _BIAS_STD), _INVERSE_TEMPERATURE_STD)
        probs = softmax(self._log_probs * (1 + stds[-1] * coefficients[-1]) + stds[:-1] * coefficients[:-1])
        centered_log_probs = self._log_probs - sum_rows(probs * self._log_probs)[:, None]
        expected_counts = weights @ probs
        bias_gradient = np.bincount(self.labels, weights, n_classes) - expected_counts
        gradient = np.append(bias_gradient, weights @ take_at_labels(centered_log_probs, self.labels))
        cross_terms = probs * centered_log_probs
        information = np.empty((n_classes + 1, n_classes + 1))
        information[:-1, :-1] = np.diag(expected_counts) - (probs.T * weights) @ probs
        information[-1, :-1] = information[:-1, -1] = weights @ cross_terms
        information[-1, -1] = weights @ sum_rows(cross_terms * centered_log_probs)
        return gradient * stds, information * np.outer(stds, stds)

    def score_forecasts(self, mean: Array, variance: Array, strengths: Array) -> tuple[Array, Array]:
        terms = np.empty((2, len(strengths), self.sampling.n_samples))
        for index, strength in enumerate(strengths):
            softmax_map = build_softmax_map(strength * mean, strength**2 * variance, logits=False)
            probs = softmax(self._log_probs * softmax_map.weights + softmax_map.bias)
            terms[0, index] = np.log(take_at_labels(probs, self.labels) + TINY)
            terms[1, index] = take_at_labels(probs, self._predicted_classes)
        log_likelihoods, prediction_sums = terms @ self.sampling.weights_or_ones
        return log_likelihoods, prediction_sums

    def sum_by_class(self) -> Array:
        probs, weights = self.probs, self.sampling.weights_or_ones
        squared_weights = self.sampling.scale_variance(weights**2)
        totals = [np.bincount(self.labels, values, probs.shape[1]) for values in (weights, squared_weights)]
        return np.array([*totals, weights @ (probs * (1 - 2 * probs + sum_rows(probs * probs)[:, None]))])

    def get_retained_data(self) -> Array | None:
        """Return the samples if a class is absent although the predictions expect it, and otherwise None.

        The columns are the probabilities, the label, the weight and the number of observations.
        """
        counts = self.sampling.observation_counts
        is_absent = np.bincount(self.labels, minlength=self.probs.shape[1]) == 0
        if not ((counts @ self.probs)[is_absent] > MAX_EXPECTED_IF_ABSENT).any():
            return None
        table = np.column_stack([self.probs, self.labels, self.sampling.weights_or_ones, counts])
        stride = math.ceil(table.size / _MAX_RETAINED_VALUES)
        subsample = table[np.argsort(self.labels, kind="stable")[::stride]]  # stratified by label
        subsample[:, -2:] *= len(table) / len(subsample)
        return subsample

    def merge_data(self, retained_data: Array) -> MulticlassStepLikelihood:
        probs = np.concatenate([retained_data[:, :-3], self.probs])
        labels = np.append(retained_data[:, -3].astype(np.intp), self.labels)
        weights = np.append(retained_data[:, -2], self.sampling.weights_or_ones)
        freq_weights = np.append(retained_data[:, -1], self.sampling.freq_weights_or_ones)
        return MulticlassStepLikelihood(probs, labels, SamplingDesign(len(labels), weights, freq_weights=freq_weights))

    def sum_outcomes(self) -> tuple[float, float]:
        weights = self.sampling.weights_or_ones
        return float(weights.sum()), float(weights @ (self._predicted_classes == self.labels))


def fit_step_laplace(
    likelihood: StepLikelihood, scale: float, mean: Array, variance: Array, earlier: tuple[Array, Array] | None
) -> tuple[Array, Array]:
    """Return the Laplace approximation to a step's likelihood, in information form.

    The expansion is at the mode under the prior N(`mean`, `variance` + 1), which is wide enough for a sudden change.

    Args:
        likelihood: The likelihood of one batch.
        scale: Factor on its log likelihood, which allows for weights and clusters.
        mean: Forecast mean of the coefficients.
        variance: Their forecast variance.
        earlier: This function's result for earlier batches of the same step, which the new result includes.

    Returns:
        `information`, shape (n_coefficients, n_coefficients), and `information_mean`, shape (n_coefficients,). The log
        likelihood of the coefficients w is about `information_mean @ w - w @ information @ w / 2`.
    """
    prior_precision = 1 / (variance + 1)

    def compute_derivatives(coefficients: Array) -> tuple[Array, Array]:
        gradient, information = likelihood.compute_derivatives(coefficients)
        if earlier is None:
            return scale * gradient, scale * information
        earlier_information, earlier_mean = earlier
        gradient = scale * gradient + earlier_mean - earlier_information @ coefficients
        return gradient, scale * information + earlier_information

    def compute_step(coefficients: Array, derivatives: tuple[Array, Array]) -> tuple[Array, float]:
        gradient, information = derivatives
        posterior_gradient = gradient - prior_precision * (coefficients - mean)
        step = np.linalg.solve(information + np.diag(prior_precision), posterior_gradient)
        step_size = np.abs(step).max()
        return step / max(1, step_size / _MAX_NEWTON_STEP_SIZE), step_size

    mode, (gradient, information), *_ = minimize_newton(
        compute_derivatives, compute_step, mean, max_iter=_MAX_NEWTON_STEPS, tolerance=_NEWTON_TOLERANCE
    )
    return information, gradient + information @ mode
