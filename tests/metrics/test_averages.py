"""Binned and smooth ECE, proper scores and their decomposition, against other libraries and closed forms."""

import warnings
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_binary, make_multiclass
from sklearn.calibration import calibration_curve
from sklearn.isotonic import IsotonicRegression
from sklearn.metrics import brier_score_loss, log_loss

import calibrant as cb

METRICS = {
    "ece": cb.ece,
    "quantile": partial(cb.ece, strategy="quantile", bins=4),
    "rms": partial(cb.ece, norm="rms"),
    "mce": cb.mce,
    "smooth": cb.smooth_ece,
    "brier": cb.brier_score,
    "log": cb.log_loss,
    "corp": lambda probs, y, **options: cb.decompose(probs, y, **options).miscalibration,
}
PROBABILITIES = st.sampled_from([0, 0.1, 0.2, 0.5, 1]) | st.floats(0, 1)
WEIGHTED_SAMPLES = st.lists(st.tuples(PROBABILITIES, st.integers(0, 1), st.integers(1, 4)), min_size=1, max_size=30)


@pytest.mark.parametrize("metric", METRICS.values(), ids=METRICS)
@given(WEIGHTED_SAMPLES)
def test_metric_weights_equal_repeated_samples_in_reverse_order(metric, samples):
    probs, y, counts = map(np.array, zip(*samples, strict=True))
    expected = metric(probs.repeat(counts)[::-1], y.repeat(counts)[::-1])
    assert metric(probs, y, sample_weight=counts / 7) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("score", ["brier", "log_loss"])
@pytest.mark.parametrize("method", ["isotonic", "binned"])
@given(WEIGHTED_SAMPLES)
def test_decompose_binary_components_sum_to_score(score, method, samples):
    probs, y, weights = map(np.array, zip(*samples, strict=True))
    result = cb.decompose(probs, y, score=score, method=method, sample_weight=weights)
    assert result.miscalibration - result.discrimination + result.uncertainty == pytest.approx(result.score, abs=1e-9)
    assert result.miscalibration >= -1e-12


def test_metrics_binary_match_scikit_learn():
    probs, y, _ = make_binary(3000)
    options = {"sample_weight": np.random.default_rng(0).random(3000)}
    assert cb.brier_score(probs, y, **options) == pytest.approx(brier_score_loss(y, probs, **options))
    assert cb.log_loss(probs, y, **options) == pytest.approx(log_loss(y, probs, **options))
    errors = np.abs(np.subtract(*calibration_curve(y, probs, n_bins=15, strategy="quantile")))
    assert cb.ece(probs, y, strategy="quantile") == pytest.approx(errors.mean())
    assert cb.ece(probs, y, strategy="quantile", norm="rms") == pytest.approx(np.sqrt(np.square(errors).mean()))
    event_rates, mean_probs = calibration_curve(y, probs, n_bins=15, strategy="uniform")
    assert cb.mce(probs, y) == pytest.approx(np.abs(event_rates - mean_probs).max())
    isotonic_score = brier_score_loss(y, IsotonicRegression().fit_transform(probs, y))
    assert cb.decompose(probs, y).miscalibration == pytest.approx(brier_score_loss(y, probs) - isotonic_score)


def test_metrics_multiclass_match_scikit_learn_and_binary_reductions():
    probs, y, _ = make_multiclass()
    assert cb.log_loss(probs, y) == pytest.approx(log_loss(y, probs))
    assert cb.brier_score(probs, y) == pytest.approx(np.square(probs - np.eye(4)[y]).sum(axis=1).mean())
    assert cb.ece(probs, y) == pytest.approx(cb.ece(probs.max(axis=1), probs.argmax(axis=1) == y))
    class_errors = [cb.ece(probs[:, label], y == label) for label in range(4)]
    assert cb.ece(probs, y, notion="class-wise") == pytest.approx(np.mean(class_errors))
    for score, compute_score in (("brier", cb.brier_score), ("log_loss", cb.log_loss)):
        result = cb.decompose(probs, y, score=score)
        assert result.miscalibration - result.discrimination + result.uncertainty == pytest.approx(
            compute_score(probs, y)
        )


def test_ece_smooth_and_binned_match_relplot():
    with warnings.catch_warnings(action="ignore"):
        relplot = pytest.importorskip("relplot")
    rng = np.random.default_rng(0)
    probs = rng.beta(4, 4, 20_000)
    y = (rng.random(20_000) < probs + 0.1 * np.sin(9 * probs)).astype(int)
    assert cb.smooth_ece(probs, y) == pytest.approx(relplot.smECE(probs, y), abs=1e-3)
    assert cb.ece(probs, y) == pytest.approx(relplot.metrics.binnedECE(probs, y, 15))


@pytest.mark.parametrize(
    ("prob", "y", "expected"), [(1.0, [1, 1, 1, 0], 0.25), (0.5, [1, 1, 0, 0], 0), (0.0, [1] * 4, 1)]
)
def test_smooth_ece_constant_prediction_equals_mean_residual(prob, y, expected):
    assert cb.smooth_ece([prob] * 4, y) == pytest.approx(expected)


def test_metrics_small_input_match_closed_forms():
    assert cb.log_loss([0.0, 0.5], [1, 1]) == np.inf
    assert cb.ece([0.1] * 4, [1, 1, 0, 0], norm="rms", debiased=True) == pytest.approx(np.sqrt(0.4**2 - 0.25 / 3))
    murphy = cb.decompose([0.2] * 4 + [0.9] * 4, [1, 0, 0, 0, 1, 1, 1, 0], method="binned")
    assert (murphy.miscalibration, murphy.discrimination, murphy.uncertainty) == pytest.approx((0.0125, 0.0625, 0.25))
    benefit = cb.net_benefit([0.1, 0.2, 0.6, 0.9], [0, 0, 1, 1], thresholds=[0.2]).row(0)
    assert benefit == pytest.approx((0.2, (2 - 0.25) / 4, 0.5 - 0.5 * 0.25))
