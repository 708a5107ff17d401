"""The type I error rate and the power of the test of perfect calibration."""

import numpy as np
import pytest
from samples import assert_valid_result, is_within_binomial_bound, make_dataset

import calibrant as cb
from calibrant._bench.simulations import simulate_dataset

pytestmark = pytest.mark.simulation

FAMILIES = ["calibrated", "rare positives", "heavy ties", "weights", "clusters"]


def simulate_null_results(family, shape, n_trials, level=0.95):
    """Yield the results of calibrated data sets whose `shape` is (n_samples, n_classes)."""
    for seed in range(n_trials):
        data = simulate_dataset(family, *shape, seed, calibrated=True)
        options = {"sample_weight": data.weights, "clusters": data.clusters, "confidence_level": level}
        yield cb.calibration_error(data.probs, data.y, seed=seed, **options)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("shape", "n_trials"), [((60, 2), 200), ((2000, 2), 200), ((10_000, 2), 200), ((300, 4), 150)])
def test_pvalue_calibrated_input_controls_type_i_error(family, shape, n_trials):
    results = list(simulate_null_results(family, shape, n_trials))
    for result in results:
        assert_valid_result(result)
    for alpha in (0.05, 0.25):
        assert is_within_binomial_bound(sum(result.pvalue <= alpha for result in results), n_trials, alpha)


@pytest.mark.parametrize(("shape", "n_trials"), [((500, 2), 300), ((200, 3), 60)])
@pytest.mark.parametrize("level", [0.995, 0.999])
def test_pvalue_high_confidence_level_controls_type_i_error(shape, n_trials, level):
    results = [result for family in FAMILIES for result in simulate_null_results(family, shape, n_trials, level)]
    assert is_within_binomial_bound(sum(result.significant for result in results), len(results), 1 - level)


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("level", [0.995, 0.999])
@pytest.mark.parametrize(
    "options", [{}, {"sample_weight": 1 + np.arange(4000) % 3}, {"clusters": np.arange(4000) // 4}]
)
def test_pvalue_large_error_at_high_confidence_level_rejects(n_classes, level, options):
    probs, y, true_probs = make_dataset(n_classes, 4000, slope=0.3)
    result = cb.calibration_error(probs, y, confidence_level=level, **options)
    assert result.significant
    assert 0 < result.low < np.abs(true_probs - probs).sum() / 4000 < result.high


@pytest.mark.parametrize(
    ("class_rates", "n_samples", "n_trials"),
    [((0.1, 1), 4000, 150), ((1, 0.1), 4000, 150), ((0.01, 1), 4000, 150), ((0.1, 1, 1), 600, 80)],
)
def test_pvalue_reweighted_undersampling_controls_type_i_error(class_rates, n_samples, n_trials):
    n_rejections = 0
    for seed in range(n_trials):
        probs, y, _ = make_dataset(len(class_rates), n_samples, slope=1, seed=seed)
        sampling_rates = np.take(class_rates, y)
        mask = np.random.default_rng([1, seed]).random(n_samples) < sampling_rates
        n_rejections += cb.calibration_error(probs[mask], y[mask], sample_weight=1 / sampling_rates[mask]).significant
    assert is_within_binomial_bound(n_rejections, n_trials)
