"""Paired comparison of models."""

import numpy as np
import pytest
from samples import is_within_binomial_bound, make_binary, make_censored
from scipy.special import expit, logit

import calibrant as cb


def test_compare_calibrated_model_wins_every_measure():
    probs, y, true_probs = make_binary(5000)
    comparison = cb.compare({"old": probs, "new": true_probs}, y)
    assert [difference.better for difference in comparison.differences] == ["new", "new", "new"]
    error, brier, _ = comparison.differences
    assert error.low < -np.abs(true_probs - probs).mean() < error.high
    assert brier.estimate == pytest.approx(np.mean((true_probs - y) ** 2 - (probs - y) ** 2))


def test_compare_identical_models_finds_no_difference():
    probs, y, _ = make_binary(5000)
    assert cb.compare({"a": probs, "b": probs}, y).findings() == ["No model is clearly better than another."]


def test_compare_length_mismatch_names_the_model():
    probs, y, _ = make_binary(100)
    with pytest.raises(ValueError, match="new: Lengths differ"):
        cb.compare({"old": probs, "new": probs[1:]}, y)


@pytest.mark.parametrize("noise_std", [0.2, 1.5])
def test_compare_equally_noisy_models_controls_false_positive_rate(noise_std):
    n_rejections = 0
    for seed in range(80):
        _, y, true_probs = make_binary(1000, slope=1, seed=seed)
        rngs = {name: np.random.default_rng([seed, name]) for name in (1, 2, 3)}
        models = {name: expit(logit(true_probs) + rng.normal(0, noise_std, 1000)) for name, rng in rngs.items()}
        n_rejections += any(difference.better for difference in cb.compare(models, y).differences)
    assert is_within_binomial_bound(n_rejections, 80)


def test_compare_censored_outcomes_covers_true_brier_difference():
    probs, outcomes, true_probs = make_censored(20_000, censoring_slope=0.6, slope=0.5)
    brier = cb.compare({"old": probs, "new": true_probs}, outcomes).to_frame().row(1, named=True)
    assert brier["low"] < -np.mean((probs - true_probs) ** 2) < brier["high"] < 0


def test_comparison_str_escapes_control_characters():
    probs, y, true_probs = make_binary(300)
    assert "\x1b" not in str(cb.compare({"\x1b[2J": probs, "b": true_probs}, y))
