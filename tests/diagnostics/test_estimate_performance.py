"""Performance estimation without labels."""

import json

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.special import expit, softmax
from scipy.stats import norm
from sklearn import metrics

import calibrant as cb


def draw_binary(rng, n_samples, prevalence=0.3, tilt=0.0):
    """Return overconfident scores and labels of two normal classes. `tilt` oversamples the decision boundary."""
    labels = rng.random(n_samples) < prevalence
    x = rng.normal(2 * labels - 1, 1)
    mask = rng.random(n_samples) < np.exp(-tilt * x**2)
    return expit(3 * x[mask] - 0.5), labels[mask]


def compute_binary_metrics(probs, labels, threshold=0.5, weights=None):
    predicted, options = probs >= threshold, {"sample_weight": weights}
    return {
        "accuracy": metrics.accuracy_score(labels, predicted, **options),
        "prevalence": np.average(labels, weights=weights),
        "precision": metrics.precision_score(labels, predicted, **options),
        "recall": metrics.recall_score(labels, predicted, **options),
        "auroc": metrics.roc_auc_score(labels, probs, **options),
        "brier": metrics.brier_score_loss(labels, probs, **options),
    }


SHIFTS = {"none": {}, "label": {"prevalence": 0.6}, "covariate": {"tilt": 0.4}}


@pytest.mark.parametrize("shift", SHIFTS)
def test_estimate_performance_under_shift_matches_withheld_labels(shift):
    rng = np.random.default_rng(0)
    reference, (probs, labels) = draw_binary(rng, 30_000), draw_binary(rng, 30_000, **SHIFTS[shift])
    result = cb.estimate_performance(probs, reference=reference, threshold=0.4)
    expected = compute_binary_metrics(probs, labels, 0.4)
    assert {name: getattr(result, name).estimate for name in expected} == pytest.approx(expected, abs=0.015)
    assert result.reference == pytest.approx(compute_binary_metrics(*reference, 0.4))
    assert result.shift == json.loads(json.dumps(result.to_dict()))["shift"] == shift
    assert "cannot be seen" in str(result) and len(result.plot(Figure().subplots()).get_yticks()) == 6


@pytest.mark.simulation
@pytest.mark.parametrize("shift", SHIFTS)
def test_estimate_performance_intervals_cover_realized_metrics(shift):
    rng, is_covered = np.random.default_rng(1), []
    for _ in range(100):
        reference, (probs, labels) = draw_binary(rng, 1000), draw_binary(rng, 1000, **SHIFTS[shift])
        result, expected = cb.estimate_performance(probs, reference=reference), compute_binary_metrics(probs, labels)
        estimates = {name: getattr(result, name) for name in expected}
        is_covered.append([estimates[name].low <= value <= estimates[name].high for name, value in expected.items()])
    assert np.mean(is_covered, axis=0).min() >= 0.9


def test_psi_normal_shift_matches_closed_form():
    rng = np.random.default_rng(2)
    logits = rng.normal(size=(2, 200_000)) + np.array([[0], [0.5]])
    fractions = np.diff(norm.cdf(norm.ppf(np.linspace(0, 1, 11)) - 0.5))
    reference = logits[0], rng.random(200_000) < expit(logits[0])
    result = cb.estimate_performance(logits[1], reference=reference, logits=True)
    assert result.psi == pytest.approx((fractions - 0.1) @ np.log(fractions / 0.1), rel=0.04)


def test_estimate_performance_undersampled_reference_uses_weights():
    rng = np.random.default_rng(3)
    (probs, labels), (new_probs, _) = draw_binary(rng, 40_000, 0.05), draw_binary(rng, 20_000, 0.05)
    weights = np.where(labels, 1, 10 * (rng.random(40_000) < 0.1))
    result = cb.estimate_performance(new_probs, reference=(probs, labels), reference_weight=weights)
    assert result.shift == "none" and result.prevalence.estimate == pytest.approx(0.05, abs=0.005)
    assert result.reference == pytest.approx(compute_binary_metrics(probs, labels, weights=weights))


def test_estimate_performance_reordered_columns_recovers_multiclass_label_shift():
    rng, names = np.random.default_rng(4), np.array(["cat", "dog", "fox"])

    def draw_frame(prevalences):
        labels = rng.choice(3, 10_000, p=prevalences)
        probs = softmax(rng.normal(np.eye(3)[labels] * [3, 2, 1]) * 2, axis=1)
        return pd.DataFrame(probs, columns=names), names[labels]

    reference, (frame, labels) = draw_frame([0.4, 0.3, 0.3]), draw_frame([0.1, 0.2, 0.7])
    result = cb.estimate_performance(frame[names[::-1]], reference=reference)
    predicted = frame.idxmax(axis=1)
    assert result.shift == "label" and result.to_dict()["prevalence"] is None
    assert result.class_prevalences == pytest.approx({"cat": 0.1, "dog": 0.2, "fox": 0.7}, abs=0.02)
    assert result.accuracy.estimate == pytest.approx(metrics.accuracy_score(labels, predicted), abs=0.02)
    assert result.recall.estimate == pytest.approx(metrics.recall_score(labels, predicted, average="macro"), abs=0.02)
    assert result.auroc.estimate == pytest.approx(metrics.roc_auc_score(labels, frame, multi_class="ovr"), abs=0.02)


def test_estimate_performance_no_positive_prediction_gives_nan_precision():
    result = cb.estimate_performance([0.1] * 50, reference=draw_binary(np.random.default_rng(5), 500))
    assert np.isnan(result.precision.estimate) and result.recall.estimate == 0 and "Precision" not in str(result)


@pytest.mark.parametrize(
    ("probs", "options", "message"),
    [
        ([0.5], {"reference": [0.5, 0.2, 0.1]}, "pair"),
        ([0.5], {"reference": ([0.5] * 20, [0] * 20)}, "outside its majority class"),
        ([0.5], {"threshold": 2}, "threshold must be a probability"),
        ([[0.2, 0.3, 0.5]], {}, "reference has 2 classes"),
        ([50.0], {}, "outside"),
    ],
)
def test_estimate_performance_invalid_input_raises(probs, options, message):
    with pytest.raises(ValueError, match=message):
        cb.estimate_performance(probs, **{"reference": ([0.2, 0.8] * 10, [0, 1] * 10)} | options)


@pytest.mark.parametrize("translation", [0.75, 1.0])
def test_translated_scores_of_weak_classifier_are_covariate_shift(translation):
    rng = np.random.default_rng(0)
    probs, new_probs = expit(rng.normal(-2.5, 1, 20_000)), expit(rng.normal(-2.5 + translation, 1, 10_000))
    result = cb.estimate_performance(new_probs, reference=(probs, rng.random(20_000) < probs))
    assert result.shift == "covariate"
    assert result.prevalence.estimate == pytest.approx(new_probs.mean(), abs=0.02)
