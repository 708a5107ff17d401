"""The Laplace approximation for a Gaussian process with a binomial likelihood, under any prior covariance.

The unknown is r, the offset to the log-odds of each bin. The bins are the last axis of each array. Likelihoods may
have a leading axis of independent fits, shown as "..." in shapes. A `kernel` is a prior covariance matrix of r.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calibrant._kernels.logistic import logit, sigmoid
from calibrant._kernels.solver import minimize_newton
from calibrant._utils.arrays import Array
from calibrant._utils.threads import make_blocks

# Factoring all covariances at once would allocate new memory, which takes much of a small fit's time.
_CHOLESKY_BATCH_SIZE = 16
_MAX_INITIAL_LOGIT = 30
_MAX_LAPLACE_STEP = 3  # the largest change of a log-odds in one Newton step
_MIN_BERNOULLI_VARIANCE = 1e-14
_MAX_LIKELIHOOD_LOGIT = 40  # above this, the probability rounds to 1


def combine_kernels(variances: Array, kernels: Array) -> Array:
    """Return the sum of `kernels`, shape (n_groups, n_bins, n_bins), weighted by `variances`, shape (..., n_groups)."""
    return (variances @ kernels.reshape(len(kernels), -1)).reshape(*variances.shape[:-1], *kernels.shape[1:])


def resample_systematic(weights: Array, n_draws: int) -> Array:
    """Return `n_draws` indices into `weights`, each repeated in proportion to its weight."""
    return np.searchsorted(weights.cumsum(), (np.arange(n_draws) + 0.5) / n_draws * weights.sum())


@dataclass(frozen=True, eq=False)
class BinomialLikelihood:
    """The likelihood of r when each bin's event count is binomial with log-odds `base_logits + r`.

    Attributes:
        base_logits: Log-odds at r = 0, shape (..., n_bins).
        n_trials: Effective number of trials, shape (..., n_bins).
        event_rate: Fraction of the trials that are events, shape (..., n_bins).
    """

    base_logits: Array
    n_trials: Array
    event_rate: Array

    def compute_log_likelihood(self, offsets: Array) -> Array:
        """Return one fit's log likelihood, up to a constant, at each draw in `offsets`, shape (n_draws, n_bins)."""
        logits = np.minimum(self.base_logits + offsets, _MAX_LIKELIHOOD_LOGIT)
        return logits @ (self.n_trials * self.event_rate) - np.log(1 + np.exp(logits)) @ self.n_trials

    def _expand_at(self, logits: Array) -> GaussianLikelihood:
        """Return the second-order Taylor expansion of the log likelihood at the log-odds `logits`."""
        probs = sigmoid(logits)
        variance = np.maximum(probs * (1 - probs), _MIN_BERNOULLI_VARIANCE)
        sqrt_precision = np.sqrt(self.n_trials * variance)
        working_response = logits - self.base_logits + (self.event_rate - probs) / variance
        return GaussianLikelihood(sqrt_precision, sqrt_precision * working_response)

    def fit_laplace(self, kernel: Array, n_steps: int) -> GaussianLikelihood:
        """Return the Gaussian approximation after `n_steps` Newton steps toward the mode under the prior `kernel`."""

        def compute_step(logits: Array, expansion: GaussianLikelihood) -> tuple[Array, float]:
            mode = self.base_logits + expansion.compute_posterior_mean(kernel)
            return (mode - logits).clip(-_MAX_LAPLACE_STEP, _MAX_LAPLACE_STEP), np.inf

        # Start at the observed rates, smoothed by one pseudo-observation at the predicted rate.
        smoothed_events = self.n_trials * self.event_rate + sigmoid(self.base_logits) + 1e-9
        start = logit(smoothed_events / (self.n_trials + 1 + 2e-9)).clip(-_MAX_INITIAL_LOGIT, _MAX_INITIAL_LOGIT)
        return minimize_newton(self._expand_at, compute_step, start, max_iter=n_steps).state


@dataclass(frozen=True, eq=False)
class GaussianLikelihood:
    """The likelihood of r when `whitened_target = sqrt_precision * r + standard normal noise`.

    Attributes:
        sqrt_precision: Reciprocal of each bin's standard error, shape (..., n_bins).
        whitened_target: Each bin's estimate of r divided by its standard error, shape (..., n_bins).
    """

    sqrt_precision: Array
    whitened_target: Array

    def compute_log_likelihood(self, offsets: Array) -> Array:
        """Return the log likelihood, up to a constant, at each draw in `offsets`, shape (n_draws, n_bins)."""
        return -np.square(self.whitened_target - self.sqrt_precision * offsets).sum(axis=-1) / 2

    @cached_property
    def _sqrt_precision_outer(self) -> Array:
        return self.sqrt_precision[..., :, None] * self.sqrt_precision[..., None, :]

    def _compute_marginal_covariance(self, kernel: Array) -> Array:
        """Return the prior predictive covariance of `whitened_target`, shape (..., n_bins, n_bins)."""
        covariance = kernel * self._sqrt_precision_outer
        diagonal = np.einsum("...ii->...i", covariance)  # a writable view
        diagonal += 1
        return covariance

    def compute_posterior_mean(self, kernel: Array) -> Array:
        """Return the posterior mean of r under the prior `kernel`, shape (..., n_bins)."""
        dual_coef = np.linalg.solve(self._compute_marginal_covariance(kernel), self.whitened_target[..., None])
        return (kernel @ (self.sqrt_precision[..., None] * dual_coef))[..., 0]

    def compute_log_evidence(self, variances: Array, kernels: Array) -> Array:
        """Return the log marginal likelihood, up to a constant, under each of several priors.

        Args:
            variances: Each prior's weight on each kernel, shape (n_priors, n_groups).
            kernels: Shape (n_groups, n_bins, n_bins).

        Returns:
            Shape (..., n_priors).
        """
        target = self.whitened_target
        if target.ndim > 1:
            fits = map(GaussianLikelihood, self.sqrt_precision, target, strict=True)
            return np.stack([fit.compute_log_evidence(variances, kernels) for fit in fits])
        # If a covariance L @ L.T is bordered with the target, the last row of its Cholesky factor is
        # inv(L) @ target. One factorization then gives both the determinant and the quadratic form.
        n_bins = len(target)
        bordered_terms = np.zeros((len(kernels) + 1, n_bins + 1, n_bins + 1))
        np.multiply(kernels, self._sqrt_precision_outer, out=bordered_terms[:-1, :-1, :-1])
        noise_term = bordered_terms[-1]
        np.fill_diagonal(noise_term, 1)
        noise_term[-1, :-1] = noise_term[:-1, -1] = target
        noise_term[-1, -1] += 2 * target @ target  # keeps the bordered matrix positive definite
        term_weights = np.column_stack([variances, np.ones(len(variances))])
        log_evidence = np.empty(len(variances))
        for block in make_blocks(len(variances), _CHOLESKY_BATCH_SIZE):
            factors = np.linalg.cholesky(combine_kernels(term_weights[block], bordered_terms))
            half_log_determinant = np.log(factors.diagonal(axis1=1, axis2=2)[:, :-1]).sum(axis=1)
            log_evidence[block] = -half_log_determinant - np.square(factors[:, -1, :-1]).sum(axis=1) / 2
        return log_evidence

    def sample_posterior(self, kernels: Array, prior_draws: Array, noise: Array) -> Array:
        """Convert each prior draw of r to an antithetic pair of posterior draws, for a single fit.

        By Matheron's rule, a prior draw minus the posterior mean given its own simulated target is distributed as the
        posterior's deviation from its mean.

        Args:
            kernels: Prior covariances, shape (n_priors, n_bins, n_bins).
            prior_draws: Draws from each prior, shape (n_priors, n_pairs, n_bins).
            noise: Standard normal draws in the same shape.

        Returns:
            Shape (n_priors * 2 * n_pairs, n_bins).
        """
        n_priors, _, n_bins = prior_draws.shape
        observed_target = np.broadcast_to(self.whitened_target, (n_priors, 1, n_bins))
        targets = np.concatenate([observed_target, self.sqrt_precision * prior_draws + noise], axis=1)
        dual_coef = np.linalg.solve(self._compute_marginal_covariance(kernels), targets.mT).mT
        means = (dual_coef * self.sqrt_precision) @ kernels
        mean, deviations = means[:, :1], prior_draws - means[:, 1:]
        return np.concatenate([mean + deviations, mean - deviations], axis=1).reshape(-1, n_bins)


def resample_truncated_importance(draws: Array, exact: BinomialLikelihood, approximation: GaussianLikelihood) -> Array:
    """Correct draws from the approximate posterior by importance resampling.

    The largest sqrt(n_draws) weights are capped, so that no few draws dominate.

    Args:
        draws: Draws of r under `approximation`, shape (n_draws, n_bins).
        exact: The likelihood of the target distribution.
        approximation: The likelihood of the proposal distribution, which has the same prior.

    Returns:
        Equally weighted draws, in the shape of `draws`.
    """
    log_weights = exact.compute_log_likelihood(draws) - approximation.compute_log_likelihood(draws)
    cap = np.sort(log_weights)[-round(len(draws) ** 0.5)]
    return draws[resample_systematic(np.exp(np.minimum(log_weights - cap, 0)), len(draws))]
