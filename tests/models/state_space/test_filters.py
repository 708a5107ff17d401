"""The Kalman filters, against Gaussian process regression on all steps at once."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from calibrant._models.state_space.filters import FilterBank


def build_kernel(bank, index, times):
    """Return the prior covariance of a coefficient at `times`, under the filter at `index`."""
    lags = np.abs(times - times[:, None])
    level = bank.level_std[index] ** 2 + bank.walk_std[index] ** 2 * np.minimum(times, times[:, None])
    correlation = np.exp(-lags / bank.reversion_time[index]) * np.cos(bank.frequency[index] * lags)
    return level + bank.reverting_std[index] ** 2 * correlation + bank.noise_std[index] ** 2 * np.eye(len(times))


def test_filters_without_discount_match_gaussian_process_regression():
    bank = replace(FilterBank.build_default(), evidence_discount=1.0)
    times = np.array([0, 1, 1.5, 4, 9, 11])  # five observations, then the forecast
    observations, precision = np.random.default_rng(0).normal(size=5), 4.0
    state = bank.build_prior(2)
    for elapsed, value in zip(np.diff(times[:-1], prepend=0), observations, strict=True):
        state = bank.update(bank.predict(state, elapsed), precision * np.eye(2), precision * np.array([value, 0]))
    forecast = bank.predict(state, times[-1] - times[-2])

    log_evidence = np.empty(len(bank.log_prior))
    for index in range(len(log_evidence)):
        kernel = build_kernel(bank, index, times)
        covariance = kernel[:-1, :-1] + np.eye(5) / precision
        weights = np.linalg.solve(covariance, kernel[-1, :-1])
        expected_variance = kernel[-1, -1] - weights @ kernel[-1, :-1]
        assert forecast.filter_means[0, index] == pytest.approx(weights @ observations, abs=1e-6)
        assert forecast.filter_variances[0, index] == pytest.approx(expected_variance, abs=1e-6)
        log_evidence[index] = multivariate_normal(cov=covariance).logpdf(observations)
    assert state.log_evidence[0] == pytest.approx(log_evidence - log_evidence.max(), abs=1e-5)
