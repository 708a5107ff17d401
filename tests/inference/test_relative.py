"""The relative error and the required sample size."""

from functools import partial

import numpy as np
import pytest
from samples import is_within_binomial_bound, make_binary, make_multiclass
from scipy.special import expit

import calibrant as cb


def make_rare_events(n_samples, seed=0):
    """Return calibrated risks with a mean of about 0.7%, and their labels."""
    rng = np.random.default_rng(seed)
    risks = expit(rng.normal(-5.5, 1, n_samples))
    return risks, rng.random(n_samples) < risks


@pytest.mark.parametrize(("factor", "text"), [(0.1, "times too low"), (0.01, "times too low"), (4, "times too high")])
def test_ratio_scaled_risks_recovers_factor(factor, text):
    risks, y = make_rare_events(200_000)
    result = cb.calibration_error(np.minimum(risks * factor, 1), y)
    assert result.ratio == pytest.approx(max(factor, 1 / factor), rel=0.08)
    assert text in str(result)


def test_ratio_swapped_labels_is_unchanged():
    risks, y = make_rare_events(50_000)
    original, swapped = cb.calibration_error(risks / 5, y), cb.calibration_error(1 - risks / 5, ~y)
    assert swapped.ratio == pytest.approx(original.ratio, rel=0.03)
    assert "of the other outcome are about" in str(swapped) and "times too low" in str(swapped)


def test_ratio_opposite_errors_do_not_cancel():
    probs = np.repeat([0.01, 0.02], 10_000)
    y = np.concatenate([np.arange(10_000) < 200, np.arange(10_000) < 100])  # observed / expected is exactly 1
    assert cb.calibration_error(probs, y).ratio == pytest.approx(2, rel=0.1)


def test_ratio_interval_covers_true_factor():
    n_misses = 0
    for seed in range(60):
        risks, y = make_rare_events(10_000, seed)
        result = cb.calibration_error(risks / 3, y)
        n_misses += not result.ratio_low <= 3 <= result.ratio_high
    assert is_within_binomial_bound(n_misses, 60)


def test_ratio_multiclass_is_defined_only_per_class():
    probs, y, _ = make_multiclass()
    assert cb.calibration_error(probs, y).ratio is None
    class_wise = cb.calibration_error(probs, y, notion="class-wise")
    assert class_wise.ratio is None and all(result.ratio > 1 for result in class_wise.per_class.values())


def test_rows_needed_one_expected_event_targets_100_events():
    result = cb.calibration_error([0.002] * 500, [1] + [0] * 499)
    assert not result.enough_rows
    assert result.rows_needed == 50_000
    assert "About 50,000 rows would do" in str(result)


@pytest.mark.parametrize(
    "make_data", [make_rare_events, partial(make_binary, slope=1), partial(make_multiclass, slope=1)]
)
def test_rows_needed_calibrated_input_suffices_and_a_tenth_does_not(make_data):
    def estimate_error(n_samples, seed):
        return cb.calibration_error(*make_data(n_samples, seed=seed)[:2])

    pilot_results = [estimate_error(150, seed) for seed in range(10)]
    sizes = [result.rows_needed for result in pilot_results if not result.enough_rows]
    assert len(sizes) >= 7
    assert np.mean([estimate_error(size, seed).enough_rows for seed, size in enumerate(sizes, 50)]) >= 0.7
    assert np.mean([estimate_error(size // 10, seed).enough_rows for seed, size in enumerate(sizes, 50)]) <= 0.3
