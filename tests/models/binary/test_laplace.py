"""The Laplace approximation of the binary model, against SciPy and closed forms."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import expit
from scipy.stats import binom, multivariate_normal, norm

from calibrant._models.binary import laplace
from calibrant._models.binary.laplace import BinomialLikelihood, GaussianLikelihood

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(3, 6, 8))  # 3 groups, 6 bins and 8 features
KERNELS = FEATURES @ FEATURES.mT / 8
GAUSSIAN = GaussianLikelihood(RNG.uniform(0.5, 3, 6), RNG.normal(0, 2, 6))
BINOMIAL = BinomialLikelihood(
    np.linspace(-2, 2, 6), np.array([5, 40, 100, 80, 20, 3.0]), np.array([0, 0.4, 0.3, 0.7, 0.75, 1])
)


def sample_skewed_posterior():
    """Return Laplace draws and both likelihoods for one bin with no event in 30 trials at 10%, under a wide prior."""
    exact, kernel = BinomialLikelihood(np.array([-2.2]), np.array([30.0]), np.zeros(1)), np.array([[4.0]])
    approximation, rng = exact.fit_laplace(kernel, n_steps=8), np.random.default_rng(0)
    prior_draws, noise = rng.normal(0, 2, (1, 20_000, 1)), rng.normal(size=(1, 20_000, 1))
    return approximation.sample_posterior(kernel[None], prior_draws, noise), exact, approximation


def test_log_evidence_equals_normal_density_of_target():
    variances = np.random.default_rng(1).exponential(size=(30, 3))
    sqrt_precision, target = GAUSSIAN.sqrt_precision, GAUSSIAN.whitened_target
    covariances = np.diag(sqrt_precision) @ np.tensordot(variances, KERNELS, 1) @ np.diag(sqrt_precision) + np.eye(6)
    expected = [multivariate_normal.logpdf(target, cov=cov) + 3 * np.log(2 * np.pi) for cov in covariances]
    assert GAUSSIAN.compute_log_evidence(variances, KERNELS) == pytest.approx(expected)
    batch = GaussianLikelihood(np.stack([np.ones(6), sqrt_precision]), np.stack([np.zeros(6), target]))
    assert batch.compute_log_evidence(variances, KERNELS)[1] == pytest.approx(expected)


def test_sample_posterior_matches_closed_form_mean_and_covariance():
    kernel, rng = laplace.combine_kernels(np.array([1, 0.5, 0.1]), KERNELS), np.random.default_rng(1)
    covariance = np.linalg.inv(np.linalg.inv(kernel) + np.diag(GAUSSIAN.sqrt_precision**2))
    mean = covariance @ (GAUSSIAN.sqrt_precision * GAUSSIAN.whitened_target)
    prior_draws = rng.multivariate_normal(np.zeros(6), kernel, (1, 100_000))
    draws = GAUSSIAN.sample_posterior(kernel[None], prior_draws, rng.normal(size=prior_draws.shape))
    assert GAUSSIAN.compute_posterior_mean(kernel) == pytest.approx(mean)
    assert draws.mean(axis=0) == pytest.approx(mean)
    assert np.cov(draws.T) == pytest.approx(covariance, abs=0.02 * covariance.max())


def test_binomial_log_likelihood_matches_scipy_up_to_constant():
    offsets, n_events = np.random.default_rng(1).normal(size=(5, 6)), np.round(BINOMIAL.n_trials * BINOMIAL.event_rate)
    expected = binom.logpmf(n_events, BINOMIAL.n_trials, expit(BINOMIAL.base_logits + offsets)).sum(axis=1)
    assert np.diff(BINOMIAL.compute_log_likelihood(offsets)) == pytest.approx(np.diff(expected))


def test_fit_laplace_at_convergence_has_exact_mode_and_curvature():
    precision, approximation = np.linalg.inv(KERNELS[0]), BINOMIAL.fit_laplace(KERNELS[0], n_steps=8)
    mode = minimize(lambda r: r @ precision @ r / 2 - BINOMIAL.compute_log_likelihood(r), np.zeros(6), tol=1e-10).x
    assert approximation.compute_posterior_mean(KERNELS[0]) == pytest.approx(mode, abs=1e-5)
    upper, center, lower = (BINOMIAL.compute_log_likelihood(mode + step * np.eye(6)) for step in (1e-3, 0, -1e-3))
    assert approximation.sqrt_precision**2 == pytest.approx((2 * center - upper - lower) / 1e-6, rel=1e-3)


def test_importance_resampling_of_skewed_posterior_matches_quadrature_quantile():
    draws, exact, approximation = sample_skewed_posterior()
    grid = np.linspace(-12, 4, 4001)
    cdf = np.cumsum(np.exp(exact.compute_log_likelihood(grid[:, None])) * norm.pdf(grid, 0, 2))
    expected = np.interp(0.975, cdf / cdf[-1], grid)
    assert np.quantile(draws, 0.975) > expected + 0.3
    resampled = laplace.resample_truncated_importance(draws, exact, approximation)
    assert np.quantile(resampled, 0.975) == pytest.approx(expected, abs=0.06)


def test_importance_resampling_with_outlier_truncates_its_weight():
    draws, exact, approximation = sample_skewed_posterior()
    draws[0] = -12  # extremely improbable under the approximation, so its importance weight is huge
    assert np.count_nonzero(laplace.resample_truncated_importance(draws, exact, approximation) == -12) <= 3


def test_resample_systematic_counts_are_proportional_to_weights():
    assert np.bincount(laplace.resample_systematic(np.array([5.0, 0, 3, 2]), 20)).tolist() == [10, 0, 6, 4]
