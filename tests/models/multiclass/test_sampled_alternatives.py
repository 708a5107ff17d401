"""The fit to sampled alternatives, which is used when a design with all classes would be too large."""

import numpy as np
import pytest
from samples import draw_labels, make_multiclass, predict_held_out
from scipy.special import softmax

import calibrant as cb
from calibrant._models.multiclass import design


def set_low_dense_limit(monkeypatch):
    """Make any input with more than 1,000 samples use sampled alternatives."""
    monkeypatch.setattr(design, "get_max_dense_samples", lambda n_classes: 1000)


def test_sample_classes_conditional_label_distribution_is_weighted_softmax():
    rng, n_samples = np.random.default_rng(0), 400_000
    true_probs, proposal = np.array([0.1, 0.3, 0.4, 0.2]), np.array([0.2, 0.5, 0.05, 0.25])
    labels = rng.choice(4, n_samples, p=true_probs)
    classes, log_weights = design.sample_classes(np.tile(proposal, (n_samples, 1)), labels, rng.random((n_samples, 3)))
    label_positions = (classes == labels[:, None]).argmax(axis=1)
    set_codes = classes @ 4 ** np.arange(4)
    assert len(np.unique(set_codes)) == 10
    for code in np.unique(set_codes):
        indices = np.flatnonzero(set_codes == code)
        expected = softmax(np.log(true_probs[classes[indices[0]]]) + log_weights[indices[0]])
        frequencies = np.bincount(label_positions[indices], minlength=4) / len(indices)
        assert frequencies == pytest.approx(expected, abs=2 / len(indices) ** 0.5)


@pytest.mark.parametrize("n_classes", [40, 300])
def test_sampled_fit_is_nearly_as_accurate_as_dense_fit(monkeypatch, n_classes):
    probs, rng = make_multiclass(9000, n_classes, slope=1)[0], np.random.default_rng(0)
    true_probs = softmax(0.8 * np.log(probs) + rng.normal(0, 0.6, n_classes), axis=1)
    y = draw_labels(true_probs, rng)

    def compute_fit_error(n_samples):
        calibrator = cb.Calibrator().fit(probs[:n_samples], y[:n_samples])
        return np.abs(calibrator.predict_proba(probs) - true_probs).sum()

    dense_error, subsample_error = compute_fit_error(9000), compute_fit_error(1000)
    set_low_dense_limit(monkeypatch)
    assert compute_fit_error(9000) < 1.15 * dense_error < 0.8 * subsample_error
    true_error = np.abs(true_probs - probs).sum(axis=1).mean()
    result = cb.calibration_error(probs, y)
    assert result.effective_n == 9000
    assert result.low < true_error < result.high
    assert result.estimate == pytest.approx(true_error, rel=0.06)


def test_oof_prediction_with_sampled_alternatives_is_independent_of_its_label(monkeypatch):
    set_low_dense_limit(monkeypatch)
    probs, y, _ = make_multiclass(3000, 40)
    original = predict_held_out(probs, y)
    relabeled = predict_held_out(probs, np.append((y[0] + 1) % 40, y[1:]))
    assert np.array_equal(original[0], relabeled[0])
    assert not np.array_equal(original, relabeled)


def test_calibration_error_with_one_hot_predictions_weights_and_clusters_matches_true_error(monkeypatch):
    set_low_dense_limit(monkeypatch)
    rng = np.random.default_rng(0)
    predicted = rng.integers(40, size=4000)
    y = np.where(rng.random(4000) < 0.7, predicted, (predicted + 1) % 40)
    sample_weight, clusters = rng.uniform(0.5, 1.5, 4000), np.arange(4000) // 4
    result = cb.calibration_error(np.eye(40)[predicted], y, sample_weight=sample_weight, clusters=clusters)
    true_error = 2 * 0.3  # a probability of 0.3 is on the wrong class
    assert result.low < true_error < result.high
    assert result.estimate == pytest.approx(true_error, abs=0.06)
