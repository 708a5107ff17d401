"""Cases that must raise an exception."""

import numpy as np
from inputs import call_function, make_binary, make_multiclass

import calibrant as cb


def generate_cases():
    """Yield the name and function of each case."""
    probs, labels, _ = make_binary()
    vectors, indices, _ = make_multiclass(3)
    cases = {
        "empty": lambda: cb.ece([], []),
        "length_mismatch": lambda: cb.ece(probs, labels[1:]),
        "nan_prediction": lambda: cb.ece([0.1, np.nan], [0, 1]),
        "prediction_range": lambda: cb.ece([0.1, 1.5], [0, 1]),
        "text_prediction": lambda: cb.ece(["a", "b"], [0, 1]),
        "row_sum": lambda: cb.ece(vectors / 2, indices),
        "label_range": lambda: cb.ece(vectors, indices + 1),
        "fractional_label": lambda: cb.ece([0.1, 0.5], [0.3, 1]),
        "unnamed_classes": lambda: cb.ece([0.1, 0.5], ["a", "b"]),
        "class_count": lambda: cb.ece(vectors, indices, classes=[0, 1]),
        "probabilities_as_logits": lambda: cb.ece(vectors, indices, logits=True),
        "negative_weight": lambda: cb.ece(probs, labels, sample_weight=-probs),
        "zero_weights": lambda: cb.ece(probs, labels, sample_weight=0 * probs),
        "cluster_length": lambda: cb.calibration_error(probs, labels, clusters=[1, 2]),
        "unknown_option": lambda: cb.ece(probs, labels, weights=probs),
        "bins": lambda: cb.ece(probs, labels, bins=0),
        "strategy": lambda: cb.ece(probs, labels, strategy="absent"),
        "notion": lambda: cb.ece(probs, labels, notion="absent"),
        "metric": lambda: cb.calibration_error(probs, labels, metric="absent"),
        "confidence_level": lambda: cb.calibration_error(probs, labels, confidence_level=95),
        "debiased_clusters": lambda: call_function("ece", "clustered", norm="rms", debiased=True),
        "counts_exceed_trials": lambda: cb.ece([0.5], cb.Counts([5], [3])),
        "soft_label_range": lambda: cb.brier_score([0.5], cb.SoftLabels([1.5])),
        "negative_horizon": lambda: cb.ece(probs, cb.Censored(probs, labels, -1)),
        "censored_time": lambda: call_function("report", "censored", time=np.arange(len(probs))),
        "threshold_without_goal": lambda: cb.threshold(probs, labels),
        "threshold_two_goals": lambda: cb.threshold(probs, labels, precision=0.5, recall=0.5),
        "unfitted": lambda: cb.Calibrator().predict_proba(probs),
        "single_class": lambda: cb.PlattScaling().fit(probs, 0 * labels),
        "prediction_width": lambda: cb.PlattScaling().fit(probs, labels).predict_proba(vectors),
        "sql_dialect": lambda: cb.PlattScaling().fit(probs, labels).to_sql("score", dialect="absent"),
        "missing_file": lambda: cb.load("absent.json"),
        "empty_accumulator": lambda: cb.Accumulator().ece(),
        "accumulator_width": lambda: cb.Accumulator().update(probs, labels).update(vectors, indices),
        "monitor_tolerance": lambda: cb.Monitor(tolerance=-1),
        "monitor_without_alarm": lambda: cb.Monitor().calibrator(),
        "scorer_name": lambda: cb.make_scorer("absent"),
        "reference_width": lambda: cb.estimate_performance(vectors, reference=(probs, labels)),
    }
    for name, function in cases.items():
        yield f"invalid/{name}", function
