"""The corrections for duplicate predictions and for confused classes."""

import numpy as np
import pytest
from samples import draw_labels, make_multiclass, predict_held_out
from scipy.special import softmax
from scipy.stats import dirichlet_multinomial

import calibrant as cb
from calibrant._models.multiclass import refinements
from calibrant._models.multiclass.refinements import estimate_excess_confusion, find_unique_inverse


def make_tree_data(n_samples, concentration, n_leaves=150, n_classes=4):
    """Return predictions, labels and true probabilities. Each leaf's are Dirichlet around its prediction."""
    rng = np.random.default_rng(0)
    leaf_probs = rng.dirichlet(np.full(n_classes, 3), n_leaves)
    leaf_true_probs = np.array([rng.dirichlet(concentration * probs) for probs in leaf_probs])
    leaves = rng.integers(n_leaves, size=n_samples)
    return leaf_probs[leaves], draw_labels(leaf_true_probs[leaves], rng), leaf_true_probs[leaves]


def make_confused_data(n_samples, n_classes, confusion_rate):
    """Return predictions, labels and true probabilities. Each class loses `confusion_rate` of its mass to the next."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (n_samples, n_classes))
    margins = rng.normal(np.log(n_classes) + 3, 2, (n_samples, 1))
    probs = softmax(logits + margins * np.eye(n_classes)[rng.integers(n_classes, size=n_samples)], axis=1)
    true_probs = (1 - confusion_rate) * probs + confusion_rate * np.roll(probs, 1, axis=1)
    return probs, draw_labels(true_probs, rng), true_probs


def test_dirichlet_evidence_matches_scipy_up_to_constant():
    probs, counts = np.array([[0.2, 0.5, 0.3], [0.6, 0.3, 0.1]]), np.array([[4, 0, 7], [1, 2, 0]])
    expected = [
        dirichlet_multinomial.logpmf(counts, concentration * probs, counts.sum(axis=1)).sum()
        for concentration in refinements._CONCENTRATION_GRID
    ]
    actual = refinements._compute_dirichlet_evidence(probs.T, counts.T)
    assert np.diff(actual) == pytest.approx(np.diff(expected), abs=1e-8)


def test_find_unique_inverse_with_duplicates_indexes_distinct_predictions():
    assert find_unique_inverse(make_tree_data(3000, 10)[0].T, 3000).max() == 149


def test_find_unique_inverse_without_independent_duplicates_returns_none():
    assert find_unique_inverse(make_multiclass(2000)[0].T, 2000) is None
    assert find_unique_inverse(make_multiclass(500)[0].repeat(8, axis=0).T, 4000, np.arange(500).repeat(8)) is None


@pytest.mark.parametrize("concentration", [3, 10])
def test_calibration_error_with_independent_leaf_errors_matches_true_error(concentration):
    probs, y, true_probs = make_tree_data(6000, concentration)
    true_error = np.abs(true_probs - probs).sum(axis=1).mean()
    result = cb.calibration_error(probs, y)
    assert result.estimate == pytest.approx(true_error, rel=0.07)
    assert result.vece > 0.75 * true_error
    assert result.low < true_error < result.high < 1.3 * true_error


def test_oof_prediction_with_duplicates_is_independent_of_its_label():
    probs, y, _ = make_tree_data(1500, 5)
    original = predict_held_out(probs, y)
    relabeled = predict_held_out(probs, np.append((y[0] + 1) % 4, y[1:]))
    assert np.array_equal(original[0], relabeled[0])
    assert not np.array_equal(original, relabeled)


def test_excess_confusion_with_confused_pairs_recovers_pairs_and_rate():
    probs, y, _ = make_confused_data(12_000, 80, 0.2)
    excess = estimate_excess_confusion(probs.argmax(axis=1), y, np.ones(len(y)), 0.8 * probs + 0.2 / 80)
    assert np.array_equal(excess.argmax(axis=1), (np.arange(80) + 1) % 80)
    assert excess.sum(axis=1).mean() == pytest.approx(0.2 * probs.max(axis=1).mean(), rel=0.15)


@pytest.mark.parametrize("n_classes", [40, 600])
def test_excess_confusion_when_calibrated_returns_none(n_classes):
    probs, y, _ = make_confused_data(6000, n_classes, 0)
    assert estimate_excess_confusion(probs.argmax(axis=1), y, np.ones(len(y)), probs) is None


def test_calibration_error_with_confused_pairs_includes_error_that_vece_misses():
    probs, y, true_probs = make_confused_data(9000, 300, 0.2)
    true_error = np.abs(true_probs - probs).sum(axis=1).mean()
    result = cb.calibration_error(probs, y)
    assert result.estimate == pytest.approx(true_error, rel=0.05)
    assert result.vece < 0.93 * true_error
