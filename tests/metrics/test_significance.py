"""The classical calibration tests, against tabulated critical values and simulation."""

import numpy as np
import pytest
from samples import is_within_binomial_bound, make_binary
from scipy import stats

import calibrant as cb

TEST_FUNCTIONS = [cb.spiegelhalter_test, cb.hosmer_lemeshow_test, cb.ks_test, cb.kuiper_test]


@pytest.mark.parametrize(
    ("run_test", "critical_value"), [(cb.ks_test, 2.2414), (cb.kuiper_test, 2.4977), (cb.spiegelhalter_test, 1.959964)]
)
def test_pvalue_at_tabulated_critical_value_is_five_percent(run_test, critical_value):
    n_samples, prob = 10**6, 0.2
    n_events = n_samples * prob + critical_value * np.sqrt(n_samples * prob * (1 - prob))
    assert run_test(np.full(n_samples, prob), np.arange(n_samples) < n_events).pvalue == pytest.approx(0.05, abs=4e-4)


@pytest.mark.parametrize("run_test", TEST_FUNCTIONS)
def test_pvalue_calibrated_weighted_input_has_nominal_rejection_rate(run_test):
    weights = np.random.default_rng(0).lognormal(0, 0.5, 800)
    results = [run_test(*make_binary(800, slope=1, seed=seed)[:2], sample_weight=weights) for seed in range(300)]
    n_rejections = sum(result.pvalue <= 0.05 for result in results)
    assert n_rejections >= 3
    assert is_within_binomial_bound(n_rejections, 300)


@pytest.mark.parametrize("run_test", TEST_FUNCTIONS)
def test_statistic_tied_miscalibrated_scores_rejects_in_any_order(run_test):
    probs, y, _ = make_binary()
    probs, order = probs.clip(0.06, 0.94).round(1), np.argsort(y)
    assert run_test(probs, y).pvalue < 1e-3
    assert run_test(probs[order], y[order]).statistic == pytest.approx(run_test(probs, y).statistic)


def test_hosmer_lemeshow_two_bins_has_df_two():
    result = cb.hosmer_lemeshow_test([0.2] * 50 + [0.6] * 50, [1] * 15 + [0] * 35 + [1] * 25 + [0] * 25, bins=2)
    assert result.statistic == pytest.approx(25 / 8 + 25 / 12)
    assert result.pvalue == pytest.approx(stats.chi2.sf(result.statistic, 2))


@pytest.mark.parametrize("n_rare_grades", [2, 16])
def test_hosmer_lemeshow_rare_grades_are_not_merged(n_rare_grades):
    probs = np.array([0.01, 0.02, *np.linspace(0.1, 0.3, n_rare_grades)])
    sizes = np.array([20_000, 20_000] + [200] * n_rare_grades)
    event_counts = np.round(sizes * (probs + np.array([0, 0] + [0.08, -0.08] * (n_rare_grades // 2))))
    y = np.concatenate([np.arange(size) < count for size, count in zip(sizes, event_counts, strict=True)])
    statistic = (np.square(event_counts - sizes * probs) / (sizes * probs * (1 - probs))).sum()
    result = cb.hosmer_lemeshow_test(probs.repeat(sizes), y)
    assert (result.statistic, result.pvalue) == pytest.approx((statistic, stats.chi2.sf(statistic, len(sizes))))
