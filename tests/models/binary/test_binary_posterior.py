"""The binary model's prior, bins and posterior."""

import numpy as np
import pytest
from samples import make_binary, make_posterior
from scipy.special import expit
from scipy.stats import binom, norm

import calibrant as cb
from calibrant._data.distances import L1
from calibrant._models.binary import prior
from calibrant._tuning import BinaryCalibrator, BinaryPrior


def test_hyperparameter_grid_first_node_is_calibrated_with_tuned_probability():
    grid = prior.build_hyperparameter_grid(48)
    weights = np.exp(grid.log_weights)
    assert not grid.variances[0].any()
    assert weights[0] / weights.sum() == pytest.approx(BinaryPrior.NULL_PROB)


def test_coarse_bins_contain_all_samples_and_are_independent_of_labels():
    probs, y, _ = make_binary(5000)
    probs[:30] = np.tile([0, 0.5, 1], 10)
    bins, flipped_bins = make_posterior(probs, y).bins, make_posterior(probs, 1 - y).bins
    assert (bins.stats.weight.sum(), bins.stats.events.sum()) == (5000, y.sum())
    assert np.array_equal(bins.stats.weight, flipped_bins.stats.weight)
    assert bins.probs[[0, -1]].tolist() == [0, 1]


def test_posterior_mean_with_narrow_error_recovers_error_without_overfitting_elsewhere():
    recovered_fractions, distant_errors = [], []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        probs = rng.random(20_000)
        posterior = make_posterior(probs, rng.random(20_000) < probs + 0.3 * (np.abs(probs - 0.4) < 0.01))
        gaps, is_distant = posterior.mean_probs - posterior.bins.probs, np.abs(posterior.bins.probs - 0.4) > 0.1
        recovered_fractions.append(gaps[~is_distant] @ posterior.bins.weight_fraction[~is_distant] / (0.3 * 0.02))
        distant_errors.append(np.abs(gaps[is_distant]).mean())
    assert np.mean(recovered_fractions) == pytest.approx(1, abs=0.2)
    assert np.mean(distant_errors) < 0.006  # a bin's raw event rate has a mean absolute error of 0.015


def test_robust_prior_with_few_samples_gives_larger_error():
    ratios = []
    for seed in range(10):
        posterior = make_posterior(*make_binary(300, slope=1, seed=seed)[:2])
        robust, default = posterior.compute_distances(L1, is_robust=True), posterior.compute_distances(L1)
        ratios.append(robust.error_draws.mean() / default.error_draws.mean())
    assert np.mean(ratios) > 1.3


@pytest.mark.parametrize(
    ("prob", "n_samples", "n_events"),
    [(0.1, 60, 0), (0.1, 200, 0), (0.001, 200, 4), (0.002, 300, 12), (0.3, 100, 40), (0.5, 30, 28)],
)
def test_posterior_quantiles_for_constant_prediction_match_quadrature(prob, n_samples, n_events, monkeypatch):
    # The local group depends on the labels, so it has no counterpart in the exact posterior.
    monkeypatch.setattr(prior, "build_local_basis", lambda *args: np.zeros((1, 0)))
    probs, y = np.full(n_samples, prob), np.arange(n_samples) < n_events
    posteriors = [make_posterior(probs, y, seed=seed) for seed in range(20)]

    base_logit, grid = prior.compute_base_logits(probs[:1], n_samples), prior.build_hyperparameter_grid(48)
    unit_variances = [np.square(basis).sum() for basis in prior.build_feature_groups(posteriors[0].bins, base_logit)]
    prior_stds = np.sqrt(grid.variances[:, : prior.LOCAL_GROUP] @ unit_variances + 1e-6)
    offsets, levels = np.linspace(-15, 15, 30_001), [0.1, 0.5, 0.975]
    prior_density = np.exp(grid.log_weights) @ norm.pdf(offsets, 0, prior_stds[:, None])
    density = prior_density * binom.pmf(n_events, n_samples, expit(base_logit + offsets))
    expected = expit(base_logit + np.interp(levels, density.cumsum() / density.sum(), offsets))
    actual = np.quantile([posterior.prob_draws for posterior in posteriors], levels)
    assert actual == pytest.approx(expected, abs=0.1 * np.ptp(expected))


def test_map_shrinks_correction_by_binomial_log_likelihood_ratio():
    posterior = make_posterior(np.full(100, 0.3), np.arange(100) < 37)
    (mean_prob,) = posterior.mean_probs
    log_ratio = binom.logpmf(37, 100, mean_prob) - binom.logpmf(37, 100, 0.3)
    expected = (mean_prob - 0.3) * log_ratio / (log_ratio + BinaryCalibrator.HALF_SHRINKAGE_GAIN)
    correction = posterior.to_map(logits=False, keep_order=False)(np.array([0.3]))[0] - 0.3
    assert correction == pytest.approx(expected, rel=0.02)


def test_estimate_and_calibrator_with_clear_shift_are_hardly_shrunk():
    """By Jensen's inequality, the error is at least the difference between the mean outcome and mean prediction."""
    error_ratios, rate_ratios = [], []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        logits = rng.normal(-1, 1, 900)
        probs, y = expit(logits), rng.random(900) < expit(logits + 0.5)
        error_ratios.append(cb.calibration_error(probs, y).estimate / abs(y.mean() - probs.mean()))
        rate_ratios.append(y.mean() / cb.Calibrator().fit(probs, y).predict_proba(probs)[:, 1].mean())
    assert np.median(error_ratios) > 0.95
    assert np.median(rate_ratios) == pytest.approx(1, abs=0.02)
