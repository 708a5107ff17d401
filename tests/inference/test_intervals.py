"""The interval against exact answers, and a case that requires each of its corrections."""

from dataclasses import replace

import numpy as np
import pytest
from samples import draw_labels, is_within_binomial_bound, make_binary, make_multiclass, make_posterior
from scipy import stats
from scipy.special import expit, softmax

import calibrant as cb
from calibrant._bench.simulations import simulate_dataset
from calibrant._data.distances import L1
from calibrant._inference import intervals
from calibrant._models.multiclass.posterior import MulticlassFitter


def make_graded(n_samples, grade_probs, true_rates, seed=0):
    """Return predictions and labels for equally likely grades."""
    rng = np.random.default_rng(seed)
    grades = rng.integers(len(grade_probs), size=n_samples)
    return np.array(grade_probs)[grades], rng.random(n_samples) < np.array(true_rates)[grades]


def remove_top_label_bound(monkeypatch):
    monkeypatch.setattr(intervals, "_apply_top_label_bound", lambda posterior, interval, level: interval)


@pytest.mark.parametrize("level", [0.8, 0.95])
@pytest.mark.parametrize(("n_samples", "n_events"), [(400, 200), (30_000, 12_000)])
def test_binary_interval_constant_prediction_matches_clopper_pearson(n_samples, n_events, level):
    """With a single prediction below the event rate, the error is a binomial proportion minus a constant."""
    result = cb.calibration_error([0.2] * n_samples, np.arange(n_samples) < n_events, confidence_level=level)
    exact = stats.binomtest(n_events, n_samples).proportion_ci(level)
    tolerance = 0.25 * (exact.high - exact.low) / 2
    assert result.estimate == pytest.approx(n_events / n_samples - 0.2, abs=tolerance)
    assert (result.low, result.high) == pytest.approx((exact.low - 0.2, exact.high - 0.2), abs=tolerance)


@pytest.mark.parametrize("n_samples", [4000, 100_000])
def test_binary_interval_two_grades_includes_sampling_of_predictions(n_samples):
    """Both grades are too low, so the error is the mean of y - f. Much of its variance comes from the mix of grades."""
    probs, y = make_graded(n_samples, [0.05, 0.8], [0.95, 0.95])
    result, exact = cb.calibration_error(probs, y), stats.ttest_1samp(y - probs, 0).confidence_interval()
    assert (result.low, result.high) == pytest.approx((exact.low, exact.high), abs=0.25 * (exact.high - exact.low) / 2)


@pytest.mark.parametrize("n_classes", [3, 8])
def test_multiclass_interval_constant_prediction_matches_binomial_interval(n_classes):
    """Only class 0 is too low, so the L1 error is twice the excess of its frequency, a binomial proportion."""
    y = np.where(np.arange(4000) < 2400, 0, 1 + np.arange(4000) % (n_classes - 1))
    probs = np.tile([0.1, *[0.9 / (n_classes - 1)] * (n_classes - 1)], (4000, 1))
    result = cb.calibration_error(probs, y)
    low, high = 2 * (np.array(stats.binomtest(2400, 4000).proportion_ci()) - 0.1)
    assert (result.estimate, result.low, result.high) == pytest.approx((1, low, high), abs=0.25 * (high - low) / 2)


def test_binary_interval_step_function_covers_true_error():
    """At this sample size, the discretization bias exceeds the posterior's standard deviation."""
    for seed in range(4):
        data = simulate_dataset("steps", 300_000, 2, seed)
        result = cb.calibration_error(data.probs, data.y)
        assert result.low < np.abs(data.true_probs - data.probs).mean() < result.high


@pytest.mark.parametrize(("n_samples", "logit_std", "slope"), [(200, 1, 8), (1000, 0.1, 100), (1000, 0.01, 600)])
def test_binary_interval_extreme_underconfidence_covers_true_error(n_samples, logit_std, slope):
    n_misses = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        logits = rng.normal(0, logit_std, n_samples)
        probs, true_probs = expit(logits), expit(slope * logits)
        result = cb.calibration_error(probs, rng.random(n_samples) < true_probs)
        n_misses += not result.low <= np.abs(true_probs - probs).mean() <= result.high
    assert is_within_binomial_bound(n_misses, 30)


@pytest.mark.parametrize(("family", "is_biased"), [("steps", True), ("far off", False)])
def test_discretization_bias_is_large_only_for_steps(family, is_biased):
    data = simulate_dataset(family, 300_000, 2, 0)
    assert (intervals.estimate_discretization_bias(make_posterior(data.probs, data.y)) > 0.02) == is_biased


@pytest.mark.parametrize("scale", [0.5, 1.5])
def test_multiclass_interval_misscaled_fit_covers_true_error(monkeypatch, scale):
    probs, y, _ = make_multiclass(20_000, 4, slope=0.8)
    reference, fit_batch = cb.calibration_error(probs, y), MulticlassFitter.fit_batch
    remove_top_label_bound(monkeypatch)
    monkeypatch.setattr(intervals, "estimate_top_label_floor", lambda *args: (0, 0))

    def fit_misscaled(*args):
        return [replace(fit, probs=probs.T + scale * (fit.probs - probs.T)) for fit in fit_batch(*args)]

    monkeypatch.setattr(MulticlassFitter, "fit_batch", fit_misscaled)
    misscaled = cb.calibration_error(probs, y)
    assert abs(misscaled.estimate - reference.estimate) > 0.005
    assert misscaled.low < reference.estimate < misscaled.high
    assert misscaled.high > misscaled.vece + 0.005  # the floor at V-ECE is not what gives the coverage


def test_multiclass_interval_unresolved_structure_covers_true_error():
    """The true logits have a high-frequency component that the predictions lack and 1,000 samples cannot resolve."""
    n_misses = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        features = rng.uniform(-2, 2, (1000, 3))
        logits = features @ rng.normal(0, 1, (3, 8))
        offsets = np.cos(features @ rng.normal(0, 1, (3, 30))) @ rng.normal(0, 0.4, (30, 8))
        probs, true_probs = softmax(logits, axis=1), softmax(logits + offsets, axis=1)
        result = cb.calibration_error(probs, draw_labels(true_probs, rng))
        n_misses += not result.low <= np.abs(true_probs - probs).sum(axis=1).mean() <= result.high
    assert is_within_binomial_bound(n_misses, 20)


def test_jensen_margin_multiplies_odds_of_unresolved_error():
    """A gap of 0.1 out of 0.5 has odds 1:4. Four times those odds are even, which is a gap of 0.25."""
    assert intervals.compute_jensen_margin(0.1, 0.5, np.log(4)) == pytest.approx(0.15)
    assert intervals.compute_jensen_margin(0.6, 0.5, np.log(4)) == 0


def test_upper_bound_custom_logarithmic_distance_matches_kl():
    probs, y, _ = make_multiclass()
    custom = cb.calibration_error(probs, y, metric=lambda f, c: (c * np.log(c / f)).sum(axis=1))
    assert custom.high == pytest.approx(cb.calibration_error(probs, y, metric="kl").high, rel=0.01)


def test_top_label_floor_oscillating_confidence_recovers_true_error():
    probs, rng = make_multiclass(20_000, 3)[0], np.random.default_rng(0)
    confidence = probs.max(axis=1, keepdims=True)
    accuracy = confidence + 0.5 * confidence * (1 - confidence) * np.sin(60 * confidence)
    true_probs = np.where(probs == confidence, accuracy, probs * (1 - accuracy) / (1 - confidence))
    result, true_error = (
        cb.calibration_error(probs, draw_labels(true_probs, rng)),
        np.abs(true_probs - probs).sum(1).mean(),
    )
    assert result.estimate == pytest.approx(true_error, rel=0.15)
    assert result.high > true_error


@pytest.mark.simulation
def test_multiclass_estimate_calibrated_input_is_shrunk(monkeypatch):
    remove_top_label_bound(monkeypatch)  # test_agreement.py covers that bound
    datasets = [make_multiclass(500, slope=1, seed=seed)[:2] for seed in range(40)]
    estimates = [cb.calibration_error(*dataset).estimate for dataset in datasets]
    posterior_means = [make_posterior(*dataset).compute_distances(L1).error_draws.mean() for dataset in datasets]
    assert np.median(estimates) < 0.3 * np.median(posterior_means)


def test_prob_miscalibrated_separates_calibrated_from_miscalibrated_input():
    calibrated = [make_posterior(*make_multiclass(5000, slope=1, seed=seed)[:2]) for seed in range(8)]
    assert np.mean([posterior.prob_miscalibrated for posterior in calibrated]) < 0.4
    assert all(posterior.top_label_posterior.log_bayes_factor < 0 for posterior in calibrated)
    miscalibrated = make_posterior(*make_multiclass(5000, slope=0.8)[:2])
    assert miscalibrated.prob_miscalibrated > 0.999 and miscalibrated.top_label_posterior.log_bayes_factor > 5


@pytest.mark.parametrize(
    ("make_data", "compute_interval"),
    [(make_binary, intervals.compute_error_interval), (make_multiclass, intervals.compute_multiclass_interval)],
)
def test_interval_agrees_with_pvalue_and_vece(make_data, compute_interval):
    posterior = make_posterior(*make_data()[:2])
    assert compute_interval(posterior, L1, 0.95, pvalue=0.04, vece=0).low > 0
    assert compute_interval(posterior, L1, 0.95, pvalue=0.06, vece=0).low == 0
    assert compute_interval(posterior, L1, 0.95, pvalue=0.04, vece=0.9).high == 0.9
    assert compute_interval(posterior, L1, 0.95, pvalue=0.06, vece=0.9).high < 0.5


def test_direction_overestimated_small_risks_is_too_high():
    rng = np.random.default_rng(0)
    probs = rng.uniform(0.02, 0.3, 20_000)
    assert cb.calibration_error(probs, rng.random(20_000) < probs / 2).direction == "too high"


def test_interval_width_graded_score_decreases_as_root_n():
    grade_probs, true_rates = [0.01, 0.05, 0.1, 0.2, 0.4], [0.03, 0.02, 0.2, 0.1, 0.5]
    small, large = (cb.calibration_error(*make_graded(size, grade_probs, true_rates)) for size in (10_000, 1_000_000))
    assert (small.high - small.low) / (large.high - large.low) == pytest.approx(10, rel=0.25)
    assert large.estimate == pytest.approx(0.07, abs=0.001)


def test_estimate_adjacent_grades_with_opposite_errors_does_not_cancel():
    grade_probs, true_rates = [0.01, *np.linspace(0.5, 0.51, 8), 0.99], [0.01, *[0.4, 0.6] * 4, 0.99]
    result = cb.calibration_error(*make_graded(20_000, grade_probs, true_rates))
    assert result.estimate == pytest.approx(np.abs(np.subtract(grade_probs, true_rates)).mean(), abs=0.01)


def test_lower_bound_mostly_calibrated_grades_stays_below_true_error():
    grade_probs = np.linspace(0.1, 0.9, 12)
    true_rates = grade_probs + 0.08 * (np.arange(12) == 3) - 0.08 * (np.arange(12) == 8)
    lows = [cb.calibration_error(*make_graded(100_000, grade_probs, true_rates, seed)).low for seed in range(60)]
    assert is_within_binomial_bound(np.sum(np.array(lows) > 0.16 / 12), 60, 0.025)


def test_lower_bound_impossible_outcomes_counts_only_their_error():
    n_misses = 0
    for seed in range(30):
        probs, y, _ = make_binary(20_000, slope=1, seed=seed)
        probs[y.argmax()] = 0
        n_misses += cb.calibration_error(probs, y).low > 1 / 20_000
    assert is_within_binomial_bound(n_misses, 30)
    assert cb.calibration_error([0.0] * 1000, [0, 1] * 500).low > 0.45
