"""Estimation of the correlation between the samples of a time step, and the discount that it puts on the evidence.

Each step gives an estimate of the shift and of the slope of the logits. These estimates are modeled as a level, which
may be 0 and may change once, plus noise whose variance the correlation inflates by the design effect
1 + correlation * (n - 1). The level keeps real miscalibration from being attributed to correlation.

Log likelihood ratios are divided by the design effect. During the warm-up, while its estimate is still imprecise, those
of all earlier steps are stored and divided again after each new step.
"""

from dataclasses import dataclass, field

import numpy as np

from calibrant._monitoring.evidence import MAX_CENTERED_LOGIT, EValueMixture
from calibrant._storage.schema import saved_as
from calibrant._summary.bins import BinStatistics
from calibrant._utils.arrays import TINY, Array

# The last axis of a `moments` array: the score (the derivative of the log likelihood), the Fisher information, the
# expected and the observed variance of the score for independent samples, and the effective sample size.
N_MOMENTS = 5
SCORE_INDEX, INFORMATION_INDEX, VARIANCE_INDEX, OBSERVED_VARIANCE_INDEX, EFFECTIVE_SIZE_INDEX = range(N_MOMENTS)

WARMUP_STEPS = 12
_MAX_MOMENT_STEPS = 64
_DESIGN_EFFECT_GRID = 2.0 ** np.arange(17)  # for a step of average size
_INDEPENDENCE_PRIOR = 0.7  # prior probability of the design effect 1
# Relative prior weights of the other design effects. The smallest get less, because a few steps cannot rule them out.
_DESIGN_EFFECT_PRIOR = np.append([1, 2, 3], np.full(13, 4))
# The estimate is the posterior quantile with this upper tail probability, which starts lower during the warm-up.
_TAIL_PROBABILITY = 0.1
# A first batch without times may span any period, so the standard deviation of its random effect is capped, in logits.
_MAX_FIRST_BATCH_STD = 0.15


def compute_score_moments(bin_stats: BinStatistics, centered_logits: Array, max_weights: Array) -> Array:
    """Compute the moments of the score statistics for a shift and for a slope of the logits.

    Args:
        bin_stats: Shape (n_streams, n_bins).
        centered_logits: Logit of each bin minus the problem's logit center, shape (n_bins,).
        max_weights: Largest weight of a negative and of a positive sample, shape (2,).

    Returns:
        Shape (n_streams, 2, N_MOMENTS), with the shift before the slope.
    """
    probs = bin_stats.mean_prediction
    information = bin_stats.predicted * (1 - probs)
    x = centered_logits.clip(-MAX_CENTERED_LOGIT, MAX_CENTERED_LOGIT)
    x = x - (information @ x / (information.sum(axis=1) + TINY))[:, None]
    # Rounding makes the slope feature exactly 0 if all predictions are in one bin.
    features = np.stack([np.ones_like(x), x.round(6)], axis=-1)
    variance = information * (max_weights[1] * (1 - probs) + max_weights[0] * probs)
    second_moments = np.stack([information, variance, bin_stats.sum_squared_residuals(probs)], axis=1) @ features**2
    scores = (bin_stats.events - bin_stats.predicted)[:, None] @ features
    effective_sizes = bin_stats.sum(axis=1).effective_n[:, None, None].repeat(2, axis=2)
    return np.concatenate([scores, second_moments, effective_sizes], axis=1).swapaxes(1, 2)


def _compute_level_log_bayes_factor(weighted_sums: Array, precisions: Array) -> Array:
    """Return the log Bayes factor of a nonzero level, from sums of precision * estimate and of precisions.

    The prior of the level is N(0, 1), with tails that are flat in the logarithm of its magnitude.
    """
    prior_variance = np.maximum((weighted_sums / (precisions + 1e-9)) ** 2, 1)
    variance_ratio = 1 + precisions * prior_variance
    log_penalty = np.log(variance_ratio * (1 + np.log(prior_variance)))
    return (weighted_sums**2 * prior_variance / variance_ratio - log_penalty) / 2


def _compute_log_marginal_likelihood(estimates: Array, precisions: Array, inflation: Array, is_present: Array) -> Array:
    """Integrate out the level and its change point, for each correlation on a grid.

    Args:
        estimates: The shift or slope in each step, shape (n_steps, n_series).
        precisions: Their inverse variances for independent samples, of the same shape.
        inflation: The design effect under each correlation, shape (n_grid, n_steps, n_series).
        is_present: Whether each step has data, shape (n_steps, n_series).

    Returns:
        The log marginal likelihood up to a constant, shape (n_grid, n_series).
    """
    weights = precisions / inflation
    sums = np.cumsum(weights * estimates, axis=1)
    weight_sums = np.cumsum(weights, axis=1)
    log_before = np.logaddexp(0, _compute_level_log_bayes_factor(sums, weight_sums))
    log_after = _compute_level_log_bayes_factor(sums[:, -1:] - sums, weight_sums[:, -1:] - weight_sums)

    # Average over the step after which the level changes.
    log_factors = log_before + log_after
    log_max = log_factors.max(axis=1)
    mean_factor = (np.exp(log_factors - log_max[:, None]) * is_present).sum(axis=1) / is_present.sum(axis=0).clip(1)
    log_bayes_factor = np.logaddexp(log_before[:, -1], log_max + np.log(mean_factor + TINY))
    return log_bayes_factor - (weights * estimates**2 + np.log(inflation) * is_present).sum(axis=1) / 2


def _build_correlation_prior(mean_peer_count: Array) -> tuple[Array, Array]:
    """Return a grid of correlations and their prior probabilities, each of shape (n_grid, n_series).

    Args:
        mean_peer_count: Mean effective size of a step minus 1, shape (n_series,).
    """
    correlations = (_DESIGN_EFFECT_GRID[:, None] - 1) / mean_peer_count
    weights = np.where(correlations[1:] < 2, _DESIGN_EFFECT_PRIOR[:, None], 0)
    weights = weights / weights.sum(axis=0).clip(1) * (1 - _INDEPENDENCE_PRIOR)
    prior = np.vstack([np.full(len(mean_peer_count), _INDEPENDENCE_PRIOR), weights])
    is_possible = prior.any(axis=1)
    return correlations[is_possible].clip(max=1), prior[is_possible]


def estimate_correlation(moments: Array, has_times: bool) -> Array:
    """Estimate the correlation within a step by an upper quantile of its posterior.

    Args:
        moments: Shape (n_steps, n_series, N_MOMENTS). A series is the shift or the slope of one stream.
        has_times: False if the steps are batches without times.

    Returns:
        Shape (n_series,).
    """
    scores, information, variance, observed_variance, effective_sizes = np.moveaxis(moments, -1, 0)
    is_present = variance > 1e-9 * observed_variance + TINY
    step_counts = is_present.sum(axis=0).clip(1)
    # Severe miscalibration increases the variance of independent samples too.
    variance = variance * (observed_variance.sum(axis=0) / (variance.sum(axis=0) + TINY)).clip(1)
    estimates = scores / np.where(is_present, information, np.inf)
    precisions = information**2 / np.where(is_present, variance, np.inf)

    peer_counts = (effective_sizes - 1).clip(0)
    mean_peer_count = (peer_counts.sum(axis=0) / step_counts).clip(1e-9)
    grid, prior = _build_correlation_prior(mean_peer_count)
    inflation = 1 + grid[:, None] * peer_counts
    log_likelihood = _compute_log_marginal_likelihood(estimates, precisions, inflation, is_present)
    log_likelihood[prior == 0] = -np.inf

    cdf = np.cumsum(prior * np.exp(log_likelihood - log_likelihood.max(axis=0)), axis=0)  # unnormalized
    tail_probability = _TAIL_PROBABILITY * np.minimum(step_counts / WARMUP_STEPS, 1) ** 2
    grid_indices = np.where(is_present.any(axis=0), (cdf >= (1 - tail_probability) * cdf[-1]).argmax(axis=0), 0)
    correlations = grid[grid_indices, np.arange(len(grid_indices))]
    if len(moments) == 1 and not has_times:
        return correlations.clip(max=_MAX_FIRST_BATCH_STD**2 * precisions[0] / mean_peer_count)
    return correlations


def compute_step_design_effects(correlations: Array, effective_sizes: Array) -> Array:
    """Compute a batch's design effect, such that the batches of a step together carry the information of that step.

    Args:
        correlations: For the shift and the slope, shape (n_streams, 2).
        effective_sizes: Effective size of the step before and after the batch was added, shape (2, n_streams, 2).

    Returns:
        The larger of the design effects for the shift and the slope, shape (n_streams,).
    """
    return (1 + correlations * (effective_sizes - 1).clip(0)).prod(axis=0).max(axis=1)


@saved_as("step-moments", "steps", "moments")
@dataclass(frozen=True, eq=False)
class StepMoments:
    """The score moments of the most recent time steps.

    Attributes:
        steps: Integer times or days in increasing order, shape (n_steps,).
        moments: Sums of `compute_score_moments`, shape (n_steps, n_streams, 2, N_MOMENTS).
    """

    steps: Array = field(default_factory=lambda: np.empty(0))
    moments: Array = field(default_factory=lambda: np.empty((0, 0, 2, N_MOMENTS)))

    def add_batch(self, step: float, batch_moments: Array, has_times: bool) -> tuple[StepMoments, Array, Array]:
        """Add a batch to `step`. Return the new moments, and the batch's arguments to `compute_step_design_effects`."""
        steps = np.union1d(self.steps, [step])
        moments = np.zeros((len(steps), *batch_moments.shape))
        moments[steps.searchsorted(self.steps), : self.moments.shape[1]] = self.moments
        index = steps.searchsorted(step)
        previous_sizes = moments[index, ..., EFFECTIVE_SIZE_INDEX].copy()
        moments[index] += batch_moments
        effective_sizes = np.stack([previous_sizes, moments[index, ..., EFFECTIVE_SIZE_INDEX]])
        correlations = estimate_correlation(moments.reshape(len(steps), -1, N_MOMENTS), has_times).reshape(-1, 2)
        return StepMoments(steps[-_MAX_MOMENT_STEPS:], moments[-_MAX_MOMENT_STEPS:]), correlations, effective_sizes


@saved_as("payoff", "step", "time", "is_active", log_gains="log_ratios", sizes="effective_sizes")
@dataclass(frozen=True, eq=False)
class BatchLikelihoodRatios:
    """The likelihood ratios of one batch, before the discount for correlation within its time step.

    Attributes:
        step: Index of the batch in the e-process.
        time: Its earliest time.
        log_ratios: Shape (n_streams, n_alternatives).
        is_active: 1.0 for each stream that had samples and 0.0 otherwise, since Boolean arrays cannot be saved.
        effective_sizes: As in `compute_step_design_effects`.
    """

    step: int
    time: float
    log_ratios: Array
    is_active: Array
    effective_sizes: Array

    def update_mixture(self, mixture: EValueMixture, correlations: Array, alternative_weights: Array) -> EValueMixture:
        """Return `mixture` after this batch, discounted for `correlations`. Streams added since then are inactive."""
        n_streams = len(self.log_ratios)
        design_effects = compute_step_design_effects(correlations[:n_streams], self.effective_sizes)
        log_ratios = np.zeros_like(mixture.log_components)
        log_ratios[:n_streams] = self.log_ratios / design_effects[:, None]
        is_active = np.append(self.is_active > 0, np.zeros(len(log_ratios) - n_streams, bool))
        return mixture.add_step(log_ratios, is_active, alternative_weights, self.step, self.time)


@saved_as("warmup", start="initial_mixture", payoffs="batch_ratios")
@dataclass(frozen=True, eq=False)
class Warmup:
    """The mixture at the start of the warm-up, and the likelihood ratios of every batch since."""

    initial_mixture: EValueMixture
    batch_ratios: tuple[BatchLikelihoodRatios, ...] = ()

    def add_batch(self, ratios: BatchLikelihoodRatios, log_stream_weights: Array) -> Warmup:
        """Return the warm-up with one more batch. `log_stream_weights` covers all streams, including new ones."""
        new_weights = np.exp(log_stream_weights[len(self.initial_mixture.log_stream_weights) :])
        return Warmup(self.initial_mixture.add_streams(new_weights), (*self.batch_ratios, ratios))

    def compute_mixture(self, correlations: Array, alternative_weights: Array) -> EValueMixture:
        """Replay all batches with `correlations`, of shape (n_streams, 2)."""
        mixture = self.initial_mixture
        for ratios in self.batch_ratios:
            mixture = ratios.update_mixture(mixture, correlations, alternative_weights)
        return mixture
