"""Small data sets with a known truth."""

from functools import cache

import numpy as np
import polars as pl
from scipy.special import expit, logit, rel_entr, softmax
from scipy.stats import binom

import calibrant as cb
from calibrant._calibration import CALIBRATOR_METHODS
from calibrant._calibration.fitted import get_calibrator_class
from calibrant._data import validate_inputs
from calibrant._inference.adapters import SubsampledPosterior, fit_posterior, predict_out_of_fold
from calibrant._summary.grid import LogitGrid

CALIBRATOR_CLASSES = [get_calibrator_class(method) for method in CALIBRATOR_METHODS]

_STANDARD_FUNCTION_NAMES = """auroc brier_score calibration_error clinical_panel compare_calibrators decompose ece
estimate_ce hosmer_lemeshow_test ks_test kuiper_test log_loss mce net_benefit recalibrate_oof reliability report
risk_coverage smooth_ece spiegelhalter_test validation_table"""
# Every function of predictions and outcomes, as f(probs, y, **options).
PUBLIC_FUNCTIONS = {name: getattr(cb, name) for name in _STANDARD_FUNCTION_NAMES.split()} | {
    "compare": lambda probs, y, **options: cb.compare({"a": probs, "b": probs**2}, y, **options),
    "find_segments": lambda probs, y, **options: cb.find_segments(
        probs, y, np.arange(len(probs[0] if isinstance(probs, list) else probs)) % 7, **options
    ),
    "threshold": lambda probs, y, **options: cb.threshold(probs, y, costs=(1, 3), **options),
    "grade_table": lambda probs, y, **options: cb.grade_table(np.round(probs, 1), y, **options),
    "proper_loss": lambda probs, y, **options: cb.proper_loss(probs**2, y, probs, **options),
    "estimator": lambda probs, y, **options: cb.estimators["KDE-CV"](probs, y, **options),
}

# Each metric for whole vectors, written out independently.
REFERENCE_DISTANCES = {
    "l1": lambda f, c: np.abs(c - f).sum(axis=1),
    "l2": lambda f, c: np.linalg.norm(c - f, axis=1),
    3.5: lambda f, c: np.linalg.norm(c - f, 3.5, axis=1),
    "linf": lambda f, c: np.abs(c - f).max(axis=1),
    "brier": lambda f, c: np.square(c - f).sum(axis=1),
    "kl": lambda f, c: rel_entr(c, f).sum(axis=1),
}


def make_binary(n=2000, slope=0.6, shift=0.0, seed=0):
    """Return probabilities, labels and true probabilities, whose logit is `slope` * logit + `shift`."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 1.8, n)
    true_probs = expit(slope * x + shift)
    return expit(x), (rng.random(n) < true_probs).astype(int), true_probs


def make_multiclass(n=1500, k=4, slope=0.6, bias=0.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 2, (n, k))
    true_probs = softmax(slope * x + bias * np.linspace(-1, 1, k), axis=1)
    return softmax(x, axis=1), draw_labels(true_probs, rng), true_probs


def make_censored(n, seed=0, censoring_rate=0.6, censoring_slope=0.0, slope=1.0):
    """Return predicted risks at time 5, censored outcomes and the true risks."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0, 0.8, n)
    predicted_hazard, hazard = np.exp(x - 0.9), np.exp(slope * x - 0.9)
    time, censoring_time = 5 * rng.exponential(size=(2, n)) / [hazard, censoring_rate * np.exp(censoring_slope * x)]
    return (
        -np.expm1(-predicted_hazard),
        cb.Censored(np.minimum(time, censoring_time), (time <= censoring_time) * 1, 5),
        -np.expm1(-hazard),
    )


def make_dataset(k, n=600, **options):
    return make_binary(n, **options) if k == 2 else make_multiclass(n, k, **options)


def make_fine_structure():
    """Return probabilities and labels of seven classes, in 150 tight clusters that each have a single label."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1, (150, 7))
    cluster_labels, cluster_ids = np.argmax(logits + rng.gumbel(size=(150, 7)), axis=1), rng.integers(150, size=2500)
    return softmax(logits[cluster_ids] + rng.normal(0, 0.02, (2500, 7)), axis=1), cluster_labels[cluster_ids]


def make_segment_data(n, effect=1.0, seed=0, logit_mean=-0.5):
    """Return probabilities, labels, features, the mask of a segment with a logit shift of `effect`, and the truth."""
    rng = np.random.default_rng([seed, 1])
    X = pl.DataFrame(
        {
            "country": rng.choice(["BR", "DE", "US", "it's\\ ${x}"], n),
            "age": rng.integers(18, 80, n),
            "income": pl.Series(np.where(rng.random(n) < 0.1, np.nan, rng.lognormal(10, 1, n))).fill_nan(None),
            "day": np.datetime64("2026-01-01") + rng.integers(300, size=n).astype("timedelta64[D]"),
            "member": rng.random(n) < 0.3,
            "id": [f"user {row}" for row in range(n)],
        }
    )
    x, rule = rng.normal(logit_mean, 1.2, n), ((X["country"] == "BR") & (X["age"] >= 50)).to_numpy()
    true_probs = expit(x + effect * rule)
    return expit(x), (rng.random(n) < true_probs).astype(int), X, rule, true_probs


@cache
def make_feature_calibrator(k=2):
    """Return a calibrator with every feature type, and new scores and features with missing and unseen values."""
    probs, _, X, rule, _ = make_segment_data(1800)
    X = X.with_columns(pl.col("country").replace("US", None))
    minor_effects = (X["day"] > X["day"][0]).cast(int) + X["member"].cast(int) - 2 * X["income"].is_null().cast(int)
    shift, rng = (
        1.5 * rule + minor_effects.to_numpy() - (X["country"].str.len_chars() > 2).fill_null(False).to_numpy(),
        np.random.default_rng(0),
    )
    logits = np.log(np.column_stack([1 - probs, probs]) if k == 2 else make_multiclass(1800, k)[0])
    shifted_classes = np.eye(k)[1] if k <= 32 else 2 * (logits == logits.max(axis=1, keepdims=True))
    y, scores = (
        draw_labels(softmax(logits + shift[:, None] * shifted_classes, axis=1), rng),
        probs if k == 2 else np.exp(logits),
    )
    X_new = X[1700:].with_columns(pl.col("country").replace("DE", "FR"))
    X_new = X_new.with_columns(pl.when(pl.int_range(100) > 4).then(pl.col(name)).alias(name) for name in X_new.columns)
    return cb.Calibrator().fit(scores[:1700], y[:1700], features=X[:1700]), scores[1700:], X_new


def make_calibration_data(probs, y, **options):
    return validate_inputs(probs, y, options)


def make_posterior(probs, y, seed=0, **options):
    data = make_calibration_data(probs, y, **options)
    return fit_posterior(data, seed, n_folds=5) if data.is_binary else SubsampledPosterior(data, seed)


def predict_held_out(probs, y):
    return predict_out_of_fold(make_calibration_data(probs, y), seed=0, n_folds=5, grid=LogitGrid())


def draw_labels(true_probs, rng):
    return (true_probs.cumsum(axis=1) < rng.random((len(true_probs), 1))).sum(axis=1).clip(max=true_probs.shape[1] - 1)


def make_fitted_calibrator(method, k, logits, **options):
    """Return a fitted calibrator, and new scores that include extreme values."""
    probs, y, _ = make_dataset(k, 900, **{"shift" if k == 2 else "bias": 0.8})
    scores = (logit(probs) if k == 2 else np.log(probs)) if logits else probs
    if k == 2:
        extremes = [-900, -40, 0, 40, 900] if logits else [0, 1e-30, 0.2, 0.6, 1 - 1e-12, 1]
    else:
        extremes = np.eye(k) * (900 if logits else 1)
    return method(logits=logits, **options).fit(scores[:600], y[:600]), np.concatenate([scores[600:], extremes])


def is_within_binomial_bound(n_failures, n_trials, rate=0.05):
    """Return whether `n_failures` is at most the 99th percentile of Binomial(`n_trials`, `rate`)."""
    return n_failures <= binom.ppf(0.99, n_trials, rate)


def assert_valid_result(result):
    assert 0 <= result.low <= result.estimate <= result.high < np.inf
    assert 0 <= result.pvalue <= 1
    assert result.vece >= 0
    assert result.significant or result.low == 0
    assert str(result).endswith(".")
