"""Cases for metrics, hypothesis tests and the V-ECE estimators."""

from functools import partial

import numpy as np
from inputs import BINARY_DATASETS, SMALL_DATASETS, call_function, make_dataset, make_segmented
from serialization import describe_result

import calibrant as cb

FUNCTIONS = (
    *("calibration_error", "ece", "mce", "smooth_ece", "brier_score", "log_loss", "decompose", "auroc"),
    *("spiegelhalter_test", "hosmer_lemeshow_test", "ks_test", "kuiper_test"),
)
UNSUPPORTED = {(name, "multi_label") for name in FUNCTIONS if name.endswith("_test")}
METRICS = ["l1", "l2", "linf", 3, "brier", "kl", "over", "under"]
VARIANTS = (
    ("calibration_error", "binary", {"metric": METRICS}),
    ("calibration_error", "classes_5", {"metric": METRICS[:6]}),
    ("calibration_error", "classes_5", {"notion": "top-label"}),
    ("calibration_error", "named_classes", {"notion": "class-wise"}),
    ("calibration_error", "classes_3", {"confidence_level": 0.8, "seed": 3, "n_jobs": 2}),
    ("calibration_error", "large_multiclass", {}),
    ("ece", "binary", {"strategy": "quantile", "bins": 7}),
    ("ece", "tied", {"strategy": "quantile"}),
    ("ece", "weighted", {"norm": "rms", "debiased": True}),
    ("ece", "classes_5", {"notion": "class-wise"}),
    ("mce", "binary", {"strategy": "quantile"}),
    ("decompose", "binary", {"score": "log_loss"}),
    ("decompose", "classes_3", {"method": "binned"}),
    ("hosmer_lemeshow_test", "binary", {"bins": 6, "strategy": "uniform"}),
    ("clinical_panel", "binary", {"smoother": "loess"}),
    ("clinical_panel", "large", {"smoother": "lowess", "span": 0.5}),
    ("clinical_panel", "classes_5", {"notion": "top-label"}),
    ("estimate_ce", "binary", {"metric": ["l1", "brier"]}),
    ("estimate_ce", "classes_3", {"n_outer": 3}),
    ("estimate_ce", "clustered", {}),
    ("estimate_ce", "binary", {"n_outer": 2, "n_inner": 2, "iterations": 20}),
    ("recalibrate_oof", "weighted", {}),
    ("recalibrate_oof", "classes_3", {"notion": "top-label"}),
)


def describe_call(function_name, dataset, **options):
    """Describe the result of one function on `dataset`."""
    return describe_result(call_function(function_name, dataset, **options))


def format_variant(dataset, options):
    """Return the case name suffix for `dataset` with `options`."""
    return "/".join([dataset, *(f"{key}={value}" if np.isscalar(value) else key for key, value in options.items())])


def run_estimator(name, dataset):
    """Evaluate the estimator `name` on the first 150 rows of `dataset`, top-label where it requires that."""
    estimator, (probs, labels, _) = cb.estimators[name], make_dataset(dataset)
    metrics = [metric for metric in ("l1", "brier") if estimator.defines(metric)]
    notion = "full" if probs.ndim == 1 or estimator.multiclass else "top-label"
    return estimator.name, estimator.family, estimator(probs[:150], labels[:150], metrics, notion=notion)


def run_custom_distance():
    """Evaluate a custom distance with an explicit and with a finite-difference gradient."""
    distance = cb.Distance(lambda f, c: (c - f) ** 2, lambda f, c: 2 * (c - f), name="squared")
    errors = [call_function("calibration_error", "binary", metric=metric) for metric in (distance, distance.value)]
    return [[str(error), error.estimate, error.low, error.high, error.vece] for error in errors]


def run_proper_loss():
    """Evaluate the proper loss of out-of-fold predictions from an explicit recalibrator."""
    probs, labels, _ = make_dataset("binary")
    return cb.proper_loss(cb.recalibrate_oof(probs, labels, cb.PlattScaling()), labels, probs, "l2")


def run_feature_error():
    """Estimate the calibration error conditional on features."""
    probs, labels, features = make_segmented()
    return describe_result(cb.calibration_error(probs, labels, features=features))


def generate_cases():
    """Yield the name and function of each case."""
    yield "metrics/exports", lambda: [sorted(cb.__all__), list(cb.estimators), sorted(cb.RowOptions.__optional_keys__)]
    for name in FUNCTIONS:
        for dataset in (*SMALL_DATASETS, "large"):
            prefix = "invalid" if (name, dataset) in UNSUPPORTED else "metrics"
            yield f"{prefix}/{name}/{dataset}", partial(describe_call, name, dataset)
    for dataset in BINARY_DATASETS:
        yield f"metrics/clinical_panel/{dataset}", partial(describe_call, "clinical_panel", dataset)
    for name, dataset, options in VARIANTS:
        yield f"metrics/{name}/{format_variant(dataset, options)}", partial(describe_call, name, dataset, **options)
    # The default WS-CatBoost takes seconds, so an `estimate_ce` variant covers it with fewer folds and iterations.
    for name in sorted(cb.estimators.keys() - {"WS-CatBoost"}):
        for dataset in ("binary", "classes_3"):
            yield f"metrics/estimators/{name}/{dataset}", partial(run_estimator, name, dataset)
    yield "metrics/calibration_error/custom_distance", run_custom_distance
    yield "metrics/calibration_error/features", run_feature_error
    yield "metrics/proper_loss", run_proper_loss
