"""Temperature scaling in batches, as an ensemble, and with many classes."""

import numpy as np
import pytest
from samples import draw_labels, make_binary, make_multiclass
from scipy.optimize import minimize
from scipy.special import softmax

import calibrant as cb


def make_token_logits(n, k, temperature=1.5):
    """Return float32 logits of `k` tokens with Zipf-like frequencies, and labels drawn at `temperature`."""
    rng = np.random.default_rng(0)
    logits = (rng.normal(0, 3, (n, k)) - np.log1p(np.arange(k))).astype(np.float32)
    return logits, draw_labels(softmax(logits.astype(float) / temperature, axis=1), rng)


@pytest.mark.parametrize(
    ("scores", "y", "logits"),
    [(*make_binary(3000)[:2], False), (*make_multiclass(3000)[:2], False), (*make_token_logits(300, 5000), True)],
)
def test_partial_fit_matches_fit_on_all_batches(scores, y, logits):
    weights, streamed = 1.0 + np.arange(len(y)) % 3, cb.TemperatureScaling(logits=logits)
    for batch in np.array_split(np.arange(len(y)), 7):
        streamed.partial_fit(scores[batch], y[batch], sample_weight=weights[batch])
    expected = cb.TemperatureScaling(logits=logits).fit(scores, y, weights)
    assert streamed.temperature_ == pytest.approx(expected.temperature_, rel=2e-3)
    with pytest.raises(ValueError, match="cannot continue after fit"):
        expected.partial_fit(scores, y)


def test_ensemble_loss_matches_generic_optimizer():
    probs, _, _ = make_multiclass(6000)
    y = draw_labels(0.85 * softmax(1.6 * np.log(probs), axis=1) + 0.15 / 4, np.random.default_rng(0))

    def predict_mixture(temperature, weights):
        return weights[0] * softmax(np.log(probs) / temperature, axis=1) + weights[1] * probs + weights[2] / 4

    def compute_loss(params):
        return cb.log_loss(predict_mixture(np.exp(params[0]), softmax(params[1:])), y)

    best = minimize(compute_loss, np.zeros(4), method="Nelder-Mead")
    fitted = cb.EnsembleTemperatureScaling().fit(probs, y)
    assert fitted.predict_proba(probs) == pytest.approx(predict_mixture(fitted.temperature_, fitted.weights_))
    assert cb.log_loss(fitted.predict_proba(probs), y) < best.fun + 1e-3
    assert fitted.weights_[2] == pytest.approx(0.15, abs=0.04)


def test_calibrators_and_report_handle_50_000_classes():
    logits, y = make_token_logits(300, 50_000)
    assert cb.TemperatureScaling(logits=True).fit(logits, y).temperature_ == pytest.approx(1.5, abs=0.15)
    calibrated = cb.Calibrator(logits=True).fit(logits, y).predict_proba(logits)
    assert cb.log_loss(calibrated, y) < cb.log_loss(logits, y, logits=True) - 0.3
    assert "over-confident" in str(cb.report(logits, y, logits=True))
