"""Scores with extra axes, ragged rows or other units are either interpreted correctly or rejected with a valid hint."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import CALIBRATOR_CLASSES, draw_labels, make_binary, make_multiclass
from scipy.special import softmax

import calibrant as cb


@pytest.mark.parametrize("logits", [False, True])
def test_log_loss_with_ambiguous_shape_requires_class_axis(logits):
    probs, y, _ = make_multiclass(50 * 6, 6)
    scores, labels = (np.log(probs) if logits else probs).reshape(50, 6, 6), y.reshape(50, 6)
    with pytest.raises(ValueError, match="class_axis=1, or class_axis=-1"):
        cb.log_loss(scores, labels, logits=logits)
    expected = pytest.approx(cb.log_loss(probs, y))
    assert cb.log_loss(scores, labels, logits=logits, class_axis=-1, clusters=range(50)) == expected
    assert cb.log_loss(scores.swapaxes(1, 2), labels, logits=logits, class_axis=1) == expected
    assert cb.log_loss(scores, np.eye(6)[labels], logits=logits, class_axis=2) == expected
    assert cb.Accumulator(logits=logits, class_axis=-1).update(scores, labels).log_loss() == expected
    assert cb.report(scores, labels, logits=logits, class_axis=-1, by=np.arange(50) % 2).to_dict()["n"] == 300


def test_calibrator_with_class_axis_preserves_input_layout(tmp_path):
    probs, y, _ = make_multiclass(40 * 7, 4)
    scores, labels = probs.reshape(40, 7, 4), y.reshape(40, 7)
    with pytest.raises(ValueError, match="class_axis=-1"):
        cb.VectorScaling().fit(scores, labels)
    cb.VectorScaling().fit(scores, labels, class_axis=-1).save(tmp_path / "calibrator.json")
    expected, fitted = cb.VectorScaling().fit(probs, y).predict_proba(probs), cb.load(tmp_path / "calibrator.json")
    assert fitted.predict_proba(scores) == pytest.approx(expected.reshape(40, 7, 4))
    assert np.array_equal(fitted.predict(scores).ravel(), expected.argmax(axis=1))
    assert fitted.predict_proba(probs.T, class_axis=0) == pytest.approx(expected.T)


def test_probabilities_passed_as_logits_raise_value_error():
    for probs, y, _ in (make_multiclass(), make_binary()):
        with pytest.raises(ValueError, match="Leave out logits=True"):
            cb.calibration_error(probs, y, logits=True)
    probs, y, _ = make_multiclass()
    with pytest.raises(ValueError, match="fitted to logits"):
        cb.Calibrator(logits=True).fit(np.log(probs), y).predict_proba([[0.97, 0.01, 0.01, 0.01]])
    # A binary calibrator accepts any score, including one in [0, 1].
    assert cb.PlattScaling(logits=True).fit(*make_binary()[:2]).predict_proba([0.9])[0, 1] > 0.7


def test_range_error_suggests_only_possible_units():
    probs, y, _ = make_binary(200)
    with pytest.raises(ValueError, match=r"If these are log-probabilities, pass np.exp\(probs\)"):
        cb.ece(np.log(probs), y)
    with pytest.raises(ValueError, match="decimal odds, pass 1 / odds, with each row divided") as error_info:
        cb.ece(1 / (0.95 * make_multiclass(200)[0]), y)
    assert "logits=True" not in str(error_info.value)


def test_missing_probability_mass_is_accepted_only_in_few_samples():
    probs, y, _ = make_multiclass(400, 3)
    incomplete = probs.copy()
    incomplete[7] *= 0.99966
    assert cb.brier_score(incomplete, y) == pytest.approx(cb.brier_score(probs, y))
    with pytest.raises(ValueError, match="sum to"):
        cb.brier_score(probs * 0.99966, y)


def make_multiple_choice(n_samples=900):
    """Return logits for three to five options per question, padded with -inf, and labels."""
    rng = np.random.default_rng(0)
    is_option = np.arange(5) < rng.integers(3, 6, (n_samples, 1))
    logits = np.where(is_option, rng.normal(0, 2, (n_samples, 5)), -np.inf)
    return logits, draw_labels(softmax(0.6 * logits, axis=1), rng)


@pytest.mark.parametrize("container", [list, pd.Series, pl.Series])
def test_brier_score_with_ragged_rows_matches_padded_array(container):
    logits, y = make_multiple_choice()
    for table, options in ((logits, {"logits": True}), (softmax(logits, axis=1), {})):
        ragged = container([row[mask].tolist() for row, mask in zip(table, np.isfinite(logits), strict=True)])
        assert cb.brier_score(ragged, y, **options) == pytest.approx(cb.brier_score(table, y, **options))


@pytest.mark.parametrize("cls", [cls for cls in CALIBRATOR_CLASSES if cls.method not in ("platt", "quadratic", "beta")])
@pytest.mark.parametrize("as_logits", [False, True])
def test_calibrator_with_padded_options_predicts_zero_for_padding(cls, as_logits, tmp_path):
    logits, y = make_multiple_choice()
    scores = logits if as_logits else softmax(logits, axis=1)
    cls(logits=as_logits).fit(scores, y).save(tmp_path / "calibrator.json")
    calibrated = cb.load(tmp_path / "calibrator.json").predict_proba(scores)
    assert calibrated[np.isinf(logits)].max() < 1e-100
    if cls.method not in ("isotonic", "histogram"):  # These can also predict exactly 0 for a valid option.
        assert calibrated[np.isfinite(logits)].min() > 1e-100
    assert calibrated.sum(axis=1) == pytest.approx(1)


def test_calibrator_with_padded_options_supports_narrow_batches_and_onnx():
    logits, y = make_multiple_choice()
    probs = softmax(logits, axis=1)
    fitted, has_three_options = cb.Calibrator().fit(probs, y), probs[:, 3] == 0
    expected = fitted.predict_proba(probs)
    assert fitted.predict_proba(probs[has_three_options, :3]) == pytest.approx(expected[has_three_options])
    session = pytest.importorskip("onnxruntime").InferenceSession(fitted.to_onnx().SerializeToString())
    assert session.run(None, {"scores": probs})[0] == pytest.approx(expected, abs=1e-6)


def test_calibrator_with_observed_zero_probability_class_predicts_positive():
    logits, y = make_multiple_choice()
    probs = softmax(logits, axis=1)
    y[np.flatnonzero(probs[:, 4] == 0)[:30]] = 4
    assert cb.Calibrator().fit(probs, y).predict_proba(probs)[:, 4].min() > 1e-4


def test_single_logit_vector_is_rejected_only_if_sum_is_exactly_one():
    assert cb.log_loss([[0.31, 0.7]], [1], logits=True) == pytest.approx(np.log1p(np.exp(-0.39)))
    with pytest.raises(ValueError, match="sum to 1"):
        cb.log_loss([[0.3, 0.7]], [1], logits=True)
