"""The conversion of weighted samples to binomial trials, compared with known sampling fractions."""

import numpy as np
import pytest

from calibrant._summary.bins import BinStatistics
from calibrant._summary.trials import pool_trials

PROBS = np.array([0.05, 0.3, 0.8])


def make_sample_statistics(weights, y, probs):
    """Return statistics with one bin per sample."""
    squares = weights * weights
    return BinStatistics.from_sums(weights, weights * y, weights * probs, squares, squares * y)


@pytest.mark.parametrize(
    "draw_weights",
    [
        lambda y, rng: rng.lognormal(0, 0.7, y.shape),
        lambda y, rng: np.where(y, 1, 10.0 * (rng.random(y.shape) < 0.1)),
        lambda y, rng: np.where(y, 5.0 * (rng.random(y.shape) < 0.2), 1),
    ],
    ids=["unrelated", "negatives undersampled", "positives undersampled"],
)
def test_pool_trials_over_replications_has_binomial_mean_and_variance(draw_weights):
    rng = np.random.default_rng(0)
    y = rng.random((3000, 1500, 3)) < PROBS
    trials = pool_trials(make_sample_statistics(draw_weights(y, rng), y, PROBS).sum(axis=0), np.arange(3))
    z_scores = (trials.event_rate - trials.probs) * np.sqrt(trials.n_trials / (trials.probs * (1 - trials.probs)))
    assert z_scores.mean(axis=0) == pytest.approx(0, abs=0.1)
    assert z_scores.var(axis=0) == pytest.approx(1, rel=0.15)


@pytest.mark.parametrize("log_std", [0.3, 1.0])
def test_pool_trials_with_label_independent_weights_gives_kish_sample_size(log_std):
    rng, probs = np.random.default_rng(0), np.linspace(0.05, 0.8, 300)
    stats = make_sample_statistics(rng.lognormal(0, log_std, (400, 300)), rng.random((400, 300)) < probs, probs)
    counts, kish_counts = pool_trials(stats, np.zeros(1, int)).n_trials[:, 0], stats.sum(axis=-1).effective_n
    assert np.mean(np.isclose(counts, kish_counts, rtol=0.1)) > 0.95


def test_pool_trials_in_bins_without_negatives_recovers_sampling_fraction():
    probs, y = np.linspace(0.01, 0.3, 200), ~np.isin(np.arange(200), [5, 20, 60])
    trials = pool_trials(make_sample_statistics(np.where(y, 1.0, 500.0), y, probs), np.arange(0, 200, 50))
    assert trials.n_trials == pytest.approx(50) and np.exp(trials.log_ratio) == pytest.approx(1 / 500)
    sampled_probs = 500 * probs / (500 * probs + 1 - probs)
    assert trials.probs == pytest.approx(sampled_probs.reshape(4, 50).mean(axis=1))


def test_pool_trials_with_score_dependent_weights_has_zero_log_ratio():
    probs = np.linspace(0.001, 0.5, 400)
    y = (np.arange(400) % 4 == 0) & (probs > 0.2)
    trials = pool_trials(make_sample_statistics(np.where(probs < 0.1, 100.0, 1.0), y, probs), np.array([0, 60, 240]))
    assert np.take(trials.log_ratio, [0, 2]) == pytest.approx(0, abs=1e-9)
