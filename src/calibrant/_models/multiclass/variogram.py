"""The posterior of the nugget: the variance of the part of the offset r that is too fine for the features.

Labels are independent given their true probabilities. So the covariance between the residuals of two neighboring
samples is free of label noise, and measures the error that the fit has left at that distance. Extrapolating it to a
distance of 0 gives the variance of that error.
"""

import math
from dataclasses import dataclass

import numpy as np

from calibrant._kernels.logistic import logsumexp, normalize_log_weights
from calibrant._tuning import DEFAULT_LOG_STD, MulticlassPrior
from calibrant._utils.arrays import Array

_NUGGET_GRID = np.geomspace(1e-6, 10, 65)  # candidate variances, in squared log-odds
_CORRELATION_LENGTHS = 2.0 ** np.arange(0, 3.5, 0.5)[:, None]  # in median distances to the nearest neighbor
# Two samples are often each other's neighbors, so most products of residuals occur twice.
_RECIPROCAL_VARIANCE_FACTOR = 1.7
_DUPLICATE_DISTANCE_FACTOR = 0.5
_N_MOMENT_SAMPLES = 2000  # enough to convert a variance of r to one of C


def _is_near_duplicate(distances: Array) -> Array:
    """Return whether each neighbor is much closer than a nearest neighbor usually is, given the local density.

    Such a pair is often one observation that was recorded twice. Its equal labels say nothing about other samples.
    """
    relative_distances = distances / (distances[:, -1:] + 1e-12)
    return relative_distances < _DUPLICATE_DISTANCE_FACTOR * np.median(relative_distances[:, 0])


@dataclass(frozen=True, eq=False)
class Variogram:
    """The covariance of the residuals of samples and of their neighbors, for each rank of neighbor.

    Attributes:
        covariances: Weighted mean inner product of the two residual vectors, shape (n_neighbors,).
        variances: Sampling variance of each of `covariances`.
        distances: Median distance to the neighbor, relative to the nearest independent one, shape (n_neighbors,).
    """

    covariances: Array
    variances: Array
    distances: Array

    @classmethod
    def from_residuals(
        cls, probs: Array, labels: Array, pair_weights: Array, neighbors: Array, distances: Array
    ) -> Variogram:
        """Return the variogram of the fitted `probs`, shape (n_samples, n_classes).

        The last three arguments have the shape (n_samples, n_neighbors). A pair of dependent samples needs weight 0.
        """
        residuals = np.negative(probs, dtype=np.float32, order="C")
        residuals[np.arange(len(labels)), labels] += 1
        products = np.stack([np.einsum("nk,nk->n", residuals, residuals[indices]) for indices in neighbors.T], axis=1)
        pair_weights = pair_weights * ~_is_near_duplicate(distances)
        totals = pair_weights.sum(axis=0) + 1e-12
        terms = products * pair_weights / totals
        # Pooling over the ranks keeps a few large products from determining one rank's precision.
        variance = _RECIPROCAL_VARIANCE_FACTOR * (np.square(terms).sum(axis=0) @ totals) / totals.sum()
        nearest_distances = np.take_along_axis(distances, (pair_weights > 0).argmax(axis=1, keepdims=True), axis=1)
        relative_distances = np.median(distances, axis=0) / (np.median(nearest_distances) + 1e-12)
        return cls(terms.sum(axis=0), variance * totals.mean() / totals + 1e-12, relative_distances)

    def compute_log_likelihood(self, unresolved_variances: Array, resolved_variance: float) -> Array:
        """Return the log likelihood of each of `unresolved_variances`, averaged over the correlation lengths.

        Both arguments are variances of C, summed over the classes. Fitting the labels lowers the covariance of the
        residuals by the posterior variance, `resolved_variance`.
        """
        correlations = np.exp(-np.square(self.distances / _CORRELATION_LENGTHS))
        expected = (unresolved_variances - resolved_variance)[:, None, None] * correlations
        return logsumexp(-np.square(self.covariances - expected) @ (0.5 / self.variances))


def compute_dispersions(probs: Array, logit_variances: Array | float) -> Array:
    """Return each sample's variance of C by the delta method, as a fraction of its label's variance.

    `probs` has the shape (n_classes, n_samples), and `logit_variances` is broadcast to it.
    """
    squared_norms = np.square(probs).sum(axis=0)
    total_variance = (logit_variances * probs * probs * (1 - 2 * probs + squared_norms)).sum(axis=0)
    return np.maximum(total_variance, 0) / np.maximum(1 - squared_norms, 1e-6)


def _compute_log_prior(median: float, log_std: float) -> Array:
    """Return the log probability of each candidate nugget under a log-normal distribution."""
    log_densities = -np.square(np.log(_NUGGET_GRID / median) / log_std) / 2
    return log_densities - logsumexp(log_densities)


@dataclass(frozen=True, eq=False)
class NuggetPosterior:
    """The posterior probability of each candidate nugget."""

    probabilities: Array

    @classmethod
    def fit(cls, variogram: Variogram | None, probs: Array, logit_variances: Array, weights: Array) -> NuggetPosterior:
        """Update the nugget's prior by `variogram`.

        The prior is a mixture of two log-normals. Usually, the nugget is comparable to the fit's posterior variance.
        Occasionally, C varies on such a short scale that the nugget is about 1, however little the features explain.

        Args:
            variogram: Of the residuals from `probs`. Without one, the result is the prior's usual component.
            probs: The fitted probabilities, shape (n_classes, n_samples).
            logit_variances: Posterior variance of r, in the shape of `probs`.
            weights: Relative sample weights, shape (n_samples,).
        """
        subsample = slice(None, None, math.ceil(len(weights) / _N_MOMENT_SAMPLES))
        probs, logit_variances, weights = probs[:, subsample], logit_variances[:, subsample], weights[subsample]
        resolved, per_unit_nugget = compute_dispersions(probs, logit_variances), compute_dispersions(probs, 1.0)
        label_variances = np.maximum(1 - np.square(probs).sum(axis=0), 0) * weights / weights.sum()
        mean_logit_variance = (resolved @ label_variances + 1e-20) / (per_unit_nugget @ label_variances + 1e-12)
        log_prior = _compute_log_prior(MulticlassPrior.NUGGET_RATIO * mean_logit_variance, 2 * DEFAULT_LOG_STD)
        if variogram is None:
            return cls(np.exp(log_prior))
        large_log_prior = _compute_log_prior(1.0, DEFAULT_LOG_STD) + np.log(MulticlassPrior.LARGE_NUGGET_ODDS)
        dispersions = resolved + np.append(0, _NUGGET_GRID)[:, None] * per_unit_nugget
        variances = (dispersions / (1 + dispersions)) @ label_variances  # those of the Dirichlet draws
        log_likelihood = variogram.compute_log_likelihood(variances[1:] - variances[0], variances[0])
        return cls(normalize_log_weights(np.logaddexp(log_prior, large_log_prior) + log_likelihood))

    def compute_quantile(self, level: float) -> float:
        """Return the nugget at the cumulative probability `level`, interpolated between the candidates."""
        cumulative = np.cumsum(self.probabilities) - self.probabilities / 2
        return float(np.exp(np.interp(level, cumulative, np.log(_NUGGET_GRID))))
