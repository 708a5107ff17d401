"""The default calibrator without features."""

import numpy as np
import pytest
from samples import make_binary, make_multiclass
from scipy.special import logit, rel_entr
from sklearn.metrics import roc_auc_score

import calibrant as cb


def test_monotone_map_preserves_ranking_and_auc():
    rng = np.random.default_rng(0)
    probs = rng.random(5000)
    y = rng.random(5000) < 0.5 + 0.2 * np.sin(14 * probs) + 0.3 * (probs - 0.5)
    grid = np.concatenate([[0, 1e-200, 1e-30, 1e-20], np.linspace(1e-6, 1 - 1e-6, 5000), [1 - 1e-12, 1]])
    calibrator = cb.Calibrator().fit(probs, y)
    assert np.all(np.diff(calibrator.predict_proba(grid)[:, 1]) > 0)
    assert roc_auc_score(y, calibrator.predict_proba(probs)[:, 1]) == roc_auc_score(y, probs)
    assert np.diff(cb.Calibrator(monotone=False).fit(probs, y).predict_proba(grid)[:, 1]).min() < 0


def test_calibrated_input_is_barely_changed():
    grid = np.linspace(0.02, 0.98, 49)
    changes = [
        np.abs(cb.Calibrator().fit(*make_binary(30, slope=1, seed=seed)[:2]).predict_proba(grid)[:, 1] - grid).mean()
        for seed in range(20)
    ]
    assert np.mean(changes) < 0.035
    probs = np.random.default_rng(0).uniform(0.4, 0.6, 5000)
    y = np.random.default_rng(1).random(5000) < probs
    extrapolated = cb.Calibrator().fit(probs, y).predict_proba([0.02, 0.98])[:, 1]
    assert extrapolated == pytest.approx([0.02, 0.98], abs=0.01)


@pytest.mark.parametrize("scale", [0.05, 1, 30, 1e8])
def test_decision_scores_on_any_scale_recover_true_probabilities(scale):
    probs, y, true_probs = make_binary(8000, slope=1)
    scores = scale * logit(probs)
    assert np.abs(cb.Calibrator(logits=True).fit(scores, y).predict_proba(scores)[:, 1] - true_probs).mean() < 0.02


def test_keep_predicted_class_preserves_argmax():
    probs, y, _ = make_multiclass(bias=1.5)
    unconstrained = cb.Calibrator().fit(probs, y).predict(probs)
    constrained = cb.Calibrator(keep_predicted_class=True).fit(probs, y).predict(probs)
    assert np.array_equal(constrained, probs.argmax(axis=1))
    assert not np.array_equal(unconstrained, constrained)


def test_pure_temperature_distortion_is_fitted_as_well_as_by_temperature_scaling():
    divergences = []
    for seed in range(8):
        probs, y, true_probs = make_multiclass(2300, k=10, slope=0.4, seed=seed)
        calibrators = (method().fit(probs[:300], y[:300]) for method in (cb.Calibrator, cb.TemperatureScaling))
        predictions = [calibrator.predict_proba(probs[300:]) for calibrator in calibrators]
        divergences.append(rel_entr(true_probs[300:], predictions).sum(axis=2).mean(axis=1))
    default_divergence, temperature_divergence = np.mean(divergences, axis=0)
    assert default_divergence < temperature_divergence + 0.003


def test_calibrated_multiclass_input_keeps_temperature_1():
    probs, y, _ = make_multiclass(slope=1)
    assert cb.Calibrator().fit(probs, y).map_.inverse_temperature == 1


@pytest.mark.parametrize("k", [4, 30, 300])
@pytest.mark.parametrize("logits", [False, True])
def test_float32_scores_match_float64(k, logits):
    probs, y, _ = make_multiclass(3000, k=k, bias=1)
    probs[:50, 0], y[:50] = 0, 1
    probs /= probs.sum(axis=1, keepdims=True)
    with np.errstate(divide="ignore"):
        scores = (np.log(probs) if logits else probs).astype(np.float32)
    calibrator = cb.Calibrator(logits=logits).fit(scores[50:], y[50:])
    float32_probs = calibrator.predict_proba(scores)
    assert float32_probs == pytest.approx(calibrator.predict_proba(scores.astype(float)), rel=1e-4)
    assert float32_probs.sum(axis=1) == pytest.approx(1, abs=1e-12)
