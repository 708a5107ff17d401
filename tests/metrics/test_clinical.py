"""`clinical_panel` against statsmodels, simulated true values and closed forms."""

from dataclasses import astuple

import numpy as np
import pytest
from samples import make_binary
from scipy.special import expit, logit

import calibrant as cb


def test_clinical_panel_large_sample_matches_statsmodels_and_true_values():
    sm = pytest.importorskip("statsmodels.api")
    probs, y, true_probs = make_binary(40_000, slope=0.7, shift=-0.3)
    panel, logits = cb.clinical_panel(probs, y), logit(probs)
    slope_fit = sm.GLM(y, sm.add_constant(logits), sm.families.Binomial()).fit()
    intercept_fit = sm.GLM(y, np.ones(len(y)), sm.families.Binomial(), offset=logits).fit()
    for actual, fit in ((panel.slope, slope_fit), (panel.intercept, intercept_fit)):
        assert astuple(actual) == pytest.approx((fit.params[-1], *fit.conf_int()[-1]), abs=1e-5)
    errors = np.abs(true_probs - probs)
    true_values = true_probs.mean() / probs.mean(), errors.mean(), np.median(errors), np.quantile(errors, 0.9)
    for actual, expected in zip((panel.observed_expected, panel.ici, panel.e50, panel.e90), true_values, strict=True):
        assert actual.low < expected < actual.high < actual.low + 0.04


def test_slope_constant_or_separating_predictions_is_nan():
    assert np.isnan(cb.clinical_panel([0.3] * 10, [0, 1] * 5).slope.estimate)
    assert np.isnan(cb.clinical_panel([0.2, 0.3, 0.7, 0.8], [0, 0, 1, 1]).slope.estimate)


def test_certain_rows_counts_predictions_of_zero_and_one():
    assert cb.clinical_panel([0, 0.3, 0.5, 0.7, 1], [0, 1, 0, 1, 1]).certain_rows == 2


def test_oe_ratio_no_events_has_poisson_upper_bound():
    assert cb.clinical_panel([0.1] * 30, [0] * 30).observed_expected.high == pytest.approx(3.689 / 3, abs=1e-3)


@pytest.mark.parametrize("seed", range(10))
def test_ici_shifted_predictions_is_at_least_mean_residual(seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(-1, 1, 900)
    probs, y = expit(logits), rng.random(900) < expit(logits + 0.45)
    assert cb.clinical_panel(probs, y).ici.estimate >= abs(y.mean() - probs.mean()) - 1e-12
