"""The nugget's posterior, and the estimates that depend on it."""

import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.special import softmax

import calibrant as cb
from calibrant._bench.simulations import draw_labels
from calibrant._models.multiclass.variogram import NuggetPosterior, Variogram


def simulate_random_offsets(n_samples, offset_std, frequency, seed=0):
    """Return 3-dimensional inputs, 5-class predictions that are linear in them, true probabilities and labels.

    The true logits add a Gaussian process with the standard deviation `offset_std`.
    """
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(n_samples, 3))
    logits = inputs @ np.linalg.qr(rng.normal(size=(5, 3)))[0].T
    cosines = np.cos(inputs @ rng.normal(0, frequency, (3, 200)) + rng.uniform(0, 2 * np.pi, 200))
    true_probs = softmax(logits + offset_std * cosines @ rng.normal(0, 0.1, (200, 5)), axis=1)
    return inputs, softmax(logits, axis=1), true_probs, draw_labels(true_probs, rng)


def build_variogram(inputs, probs, labels):
    distances, neighbors = KDTree(inputs).query(inputs, range(2, 18))
    return Variogram.from_residuals(probs, labels, np.ones(neighbors.shape), neighbors, distances), neighbors


def test_covariances_match_those_of_true_errors():
    inputs, probs, true_probs, labels = simulate_random_offsets(20_000, 0.8, 4)
    variogram, neighbors = build_variogram(inputs, probs, labels)
    errors = true_probs - probs
    expected = np.einsum("nk,njk->j", errors, errors[neighbors]) / len(labels)
    assert expected[0] - expected[-1] > 5 * np.sqrt(variogram.variances[0])
    assert np.all(np.abs(variogram.covariances - expected) < 3 * np.sqrt(variogram.variances))


@pytest.mark.parametrize(("offset_std", "low", "high"), [(0, 0, 0.01), (0.5, 0.15, 0.35), (0.8, 0.45, 0.85)])
def test_nugget_median_matches_offset_variance(offset_std, low, high):
    inputs, probs, _, labels = simulate_random_offsets(20_000, offset_std, 4)
    variogram, _ = build_variogram(inputs, probs, labels)
    nugget = NuggetPosterior.fit(variogram, probs.T, np.full(probs.T.shape, 1e-3), np.ones(len(labels)))
    assert low < nugget.compute_quantile(0.5) < high


@pytest.mark.parametrize("seed", range(3))
def test_estimate_recovers_error_that_vece_misses(seed):
    _, probs, true_probs, labels = simulate_random_offsets(6000, 1, 4, seed)
    expected, result = np.abs(true_probs - probs).sum(axis=1).mean(), cb.calibration_error(probs, labels)
    assert result.vece < 0.7 * expected
    assert result.low < expected < result.high
    assert result.estimate == pytest.approx(expected, rel=0.2)


def test_duplicated_samples_in_clusters_are_not_mistaken_for_structure():
    _, probs, _, labels = simulate_random_offsets(1500, 0, 4)
    overconfident = softmax(1.5 * np.log(probs), axis=1)
    jitter = np.random.default_rng(1).normal(0, 1e-3, (3000, 5))
    duplicates = softmax(np.log(overconfident).repeat(2, axis=0) + jitter, axis=1)
    result = cb.calibration_error(duplicates, labels.repeat(2), clusters=np.arange(3000) // 2)
    assert result.estimate == pytest.approx(np.abs(overconfident - probs).sum(axis=1).mean(), rel=0.3)


def test_rare_confident_errors_do_not_spread_to_other_predictions():
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(np.ones(3), 100_000)
    labels = draw_labels(probs, rng)
    probs[:300], labels[:300] = [0.999, 0.0005, 0.0005], rng.integers(1, 3, 300)
    result = cb.calibration_error(probs, labels)
    assert result.low < 0.006 < result.estimate < 0.013


@pytest.mark.parametrize("jitter", [0, 0.01])
def test_few_duplicated_samples_barely_change_estimate(jitter):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (3000, 6))
    labels = draw_labels(softmax(0.8 * logits, axis=1), rng)
    expected = cb.calibration_error(logits, labels, logits=True).estimate
    indices = np.arange(3300) % 3000
    result = cb.calibration_error(logits[indices] + rng.normal(0, jitter, (3300, 6)), labels[indices], logits=True)
    assert result.estimate == pytest.approx(expected, rel=0.2)
