"""A bank of Kalman filters for each coefficient of a calibration map, averaged by their evidence.

A coefficient is the sum of a random walk (the level), a mean-reverting component that may oscillate, and independent
noise. Coefficients are in units of their prior standard deviation, and time is in units of a typical step.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from calibrant._kernels.logistic import normalize_log_weights
from calibrant._storage.schema import saved_as
from calibrant._utils.arrays import Array

# The bank has a filter for each combination of these roughly geometric grids.
_WALK_STDS = 0.0, 0.01, 0.03, 0.1, 0.3
_REVERTING_STDS_AND_TIMES = (0.0, 1.0), (0.3, 3.0), (1.0, 3.0), (0.5, 15.0)
_NOISE_STDS = 0.0, 0.2, 0.6
# It also has seasonal filters, whose oscillation decays over `_COHERENT_PERIODS` periods.
_SEASONAL_PERIODS = 4, 7, 12, 20, 35, 60
_SEASONAL_STD, _COHERENT_PERIODS = 0.5, 2

_PRIOR_PROB_ZERO = 0.3  # prior probability that a coefficient is 0 apart from its noise
_PRIOR_STEP_STD = 0.15  # a filter's prior weight halves when its combined standard deviation reaches this
_EVIDENCE_DISCOUNT = 0.98  # forgetting factor per step, which lets the best dynamics change
_SHARED_EVIDENCE_WEIGHT = 1.5  # weight of the other coefficients' mean log evidence; a coefficient's own has weight 1
_MIN_FORECAST_VARIANCE = 1e-9


@saved_as("filter-state", "mean", "covariance", "log_evidence")
@dataclass(frozen=True, eq=False)
class FilterState:
    """The posterior of each filter.

    The three state components are the level, the reverting component, and the latter's quadrature component.

    Attributes:
        mean: Shape (3, n_coefficients, n_filters).
        covariance: Shape (3, 3, n_coefficients, n_filters).
        log_evidence: The discounted log marginal likelihood, shape (n_coefficients, n_filters).
    """

    mean: Array
    covariance: Array
    log_evidence: Array


class FilterForecast(NamedTuple):
    """The predictive distribution of the coefficients at a step, before its labels are observed.

    Attributes:
        state: The propagated state of each filter.
        filter_means: Each filter's mean of each coefficient, shape (n_coefficients, n_filters).
        filter_variances: The corresponding variances.
        mean: Mean of the mixture of all filters, shape (n_coefficients,).
        variance: The corresponding variances.
    """

    state: FilterState
    filter_means: Array
    filter_variances: Array
    mean: Array
    variance: Array


def _apply_transition(components: Array, cosine: Array, sine: Array) -> Array:
    """Apply the state transition along axis 0: keep the level, and apply a damped rotation to the other two."""
    result = np.empty(components.shape)
    result[0] = components[0]
    result[1] = cosine * components[1] + sine * components[2]
    result[2] = cosine * components[2] - sine * components[1]
    return result


@saved_as(
    "filter-bank",
    *("level_std", "walk_std", "reverting_std", "reversion_time", "frequency", "noise_std", "log_prior"),
    *("evidence_discount", "shared_evidence"),
)
@dataclass(frozen=True, eq=False)
class FilterBank:
    """The dynamics of each filter. Every array has the shape (n_filters,).

    Attributes:
        level_std: Prior standard deviation of the initial level: 1, or 0 for a filter that holds the level at 0.
        walk_std: Standard deviation of the level's change in one step.
        reverting_std: Stationary standard deviation of the reverting component.
        reversion_time: Number of steps in which that component decays by a factor of e.
        frequency: Its angular frequency, in radians per step.
        noise_std: Standard deviation of the independent noise.
        log_prior: Log prior probability of the filter.
        evidence_discount: Factor by which each update multiplies the log evidence.
        shared_evidence: Weight of the other coefficients' mean log evidence in a coefficient's mixture weights.
    """

    level_std: Array
    walk_std: Array
    reverting_std: Array
    reversion_time: Array
    frequency: Array
    noise_std: Array
    log_prior: Array
    evidence_discount: float
    shared_evidence: float

    @classmethod
    def build_default(cls) -> FilterBank:
        """Return the bank that new trackers use."""
        # Each tuple holds the first six fields of one filter.
        constant = [(0, 0, 0, 1, 0, noise) for noise in _NOISE_STDS]
        drifting = [
            (1, walk, *reverting, 0, noise)
            for walk, reverting, noise in product(_WALK_STDS, _REVERTING_STDS_AND_TIMES, _NOISE_STDS)
        ]
        seasonal = [
            (1, walk, _SEASONAL_STD, _COHERENT_PERIODS * period, 2 * np.pi / period, noise)
            for period, walk, noise in product(_SEASONAL_PERIODS, (0.0, 0.03), (0.0, 0.2))
        ]
        level, walk, reverting, time, frequency, noise = np.array([*constant, *drifting, *seasonal], float).T.copy()
        prior = 1 / (1 + (walk**2 + reverting**2 + noise**2) / _PRIOR_STEP_STD**2)
        prior *= np.where(level > 0, (1 - _PRIOR_PROB_ZERO) / (prior @ level), _PRIOR_PROB_ZERO / (prior @ (1 - level)))
        return cls(
            level, walk, reverting, time, frequency, noise, np.log(prior), _EVIDENCE_DISCOUNT, _SHARED_EVIDENCE_WEIGHT
        )

    def build_prior(self, n_coefficients: int) -> FilterState:
        """Return the state before any labels."""
        variances = np.square([self.level_std, self.reverting_std, self.reverting_std])
        covariance = (np.eye(3)[..., None] * variances)[:, :, None].repeat(n_coefficients, axis=2)
        return FilterState(np.zeros_like(covariance[0]), covariance, np.zeros_like(covariance[0, 0]))

    def predict(self, state: FilterState, n_steps: float, *, is_change_point: bool = False) -> FilterForecast:
        """Propagate `state` over `n_steps` steps without data. A change point adds a variance of 1 to each level."""
        decay, angle = np.exp(-n_steps / self.reversion_time), self.frequency * n_steps
        rotation = decay * np.cos(angle), decay * np.sin(angle)
        state_mean = _apply_transition(state.mean, *rotation)
        covariance = _apply_transition(_apply_transition(state.covariance, *rotation).swapaxes(0, 1), *rotation)
        innovation_variance = self.reverting_std**2 * (1 - decay**2)
        covariance[0, 0] += self.walk_std**2 * n_steps + (1.0 if is_change_point else 0.0)
        covariance[1, 1] += innovation_variance
        covariance[2, 2] += innovation_variance
        means = state_mean[0] + state_mean[1]
        variances = covariance[0, 0] + covariance[1, 1] + 2 * covariance[0, 1] + self.noise_std**2

        log_evidence = state.log_evidence
        shared_weight = self.shared_evidence / (len(log_evidence) - 1)
        shared_log_weights = shared_weight * log_evidence.sum(axis=0) + self.log_prior
        weights = normalize_log_weights((1 - shared_weight) * log_evidence + shared_log_weights)
        mean = np.vecdot(weights, means)
        variance = np.vecdot(weights, variances + (means - mean[:, None]) ** 2) + _MIN_FORECAST_VARIANCE
        return FilterForecast(FilterState(state_mean, covariance, log_evidence), means, variances, mean, variance)

    def update(self, forecast: FilterForecast, information: Array, information_mean: Array) -> FilterState:
        """Condition `forecast` on the log likelihood `information_mean @ w - w @ information @ w / 2`.

        Each of the coefficients w is updated by its marginal likelihood, with the others integrated over their
        forecast (assumed density filtering).
        """
        state, means, variances, mean, variance = forecast
        joint_covariance = np.linalg.inv(information + np.diag(1 / variance))
        joint_step = joint_covariance @ (information_mean - information @ mean)
        # The natural parameters of each coefficient's marginal likelihood, shape (n_coefficients, 1).
        precision = np.maximum(1 / joint_covariance.diagonal() - 1 / variance, 0)[:, None]
        precision_mean = (joint_step / joint_covariance.diagonal())[:, None] + precision * mean[:, None]

        inflation = 1 + precision * variances
        score = precision_mean - precision * means
        scaled_score = score / inflation
        log_likelihood = (means * (precision_mean + score) + score * scaled_score * variances - np.log(inflation)) / 2
        log_evidence = self.evidence_discount * state.log_evidence + log_likelihood
        cross_covariance = state.covariance[0] + state.covariance[1]  # between the state and the coefficient
        return FilterState(
            state.mean + cross_covariance * scaled_score,
            state.covariance - cross_covariance[:, None] * (cross_covariance * (precision / inflation)),
            log_evidence - log_evidence.max(axis=1, keepdims=True),
        )
