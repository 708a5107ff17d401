"""The measurements of `calibrant bench`: the V-ECE paper's two experiments, interval coverage and speed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

import calibrant as cb
from calibrant._bench.simulations import (
    MULTICLASS_FAMILIES,
    SIMULATION_FAMILIES,
    Simulation,
    draw_labels,
    simulate_dataset,
)
from calibrant._bench.timing import measure_median_time, time_call
from calibrant._calibration.fit_linear import fit_log_linear
from calibrant._data import validate_inputs
from calibrant._data.distances import resolve_distance
from calibrant._metrics.estimators import Estimator, estimators, make_cv_estimator, make_histogram_fit
from calibrant._utils.arrays import Array

EXPERIMENT_METRICS = ("l1", "l2", "brier")
N_LABEL_DRAWS = 3
PRIMARY_METRICS = {"binary": "l1", "multiclass": "l2"}

_RECALIBRATORS = [
    make_cv_estimator("Hist-uniform", make_histogram_fit(10, "uniform")),
    make_cv_estimator("Hist-quantile", make_histogram_fit(10, "quantile")),
    *(replace(estimators[f"{name}-CV"], name=name) for name in ("Isotonic", "Quadratic", "Beta")),
    replace(estimators["TS-CV"], name="TS", binary=False),
    make_cv_estimator(
        "SVS", partial(fit_log_linear, is_matrix=False, is_structured=True), binary=False, multiclass=True
    ),
    replace(estimators["SMS-CV"], name="SMS"),
    estimators["WS-CatBoost"],
    replace(estimators["Calibrant-CV"], name="Calibrant"),
]
EXPERIMENT_METHODS = {
    "experiment1": {estimator.name: estimator for estimator in _RECALIBRATORS},
    "experiment2": dict(estimators),
}


def _run_estimator(estimator: Estimator, probs: Array, y: Array, seed: int, suffix: str) -> dict[str, float]:
    """Return the run time and each estimate, clipped at 0 and unclipped, under keys that end in `suffix`."""
    metrics = [metric for metric in EXPERIMENT_METRICS if estimator.defines(metric)]
    values, seconds = time_call(
        lambda: estimator.estimate_unclipped(validate_inputs(probs, y, {}), metrics, "full", seed)
    )
    row = {f"seconds{suffix}": seconds}
    for metric, value in zip(metrics, values, strict=True):
        column = f"{estimator.name}_{metric}{suffix}"
        row |= {column: max(value, 0.0), f"{column}_unclipped": value}
    return row


def evaluate_on_real_labels(estimator: Estimator, probs: Array, y: Array, seed: int) -> dict[str, float]:
    """Run experiment 1: measure how much calibration error a recalibrator recovers."""
    return _run_estimator(estimator, probs, y, seed, "")


def draw_corpus_labels(true_probs: Array, seed: int, draw: int) -> Array:
    """Return the labels of one of the `N_LABEL_DRAWS` draws, which are the same for every estimator."""
    return draw_labels(true_probs, np.random.default_rng(seed * N_LABEL_DRAWS + draw))


def evaluate_on_simulated_labels(estimator: Estimator, probs: Array, true_probs: Array, seed: int) -> dict[str, float]:
    """Run experiment 2: return the true errors, and the estimates on labels drawn from `true_probs`."""
    row = {
        f"truth_{metric}": float(resolve_distance(metric).value(probs, true_probs).mean())
        for metric in EXPERIMENT_METRICS
    }
    for draw in range(N_LABEL_DRAWS):
        row |= _run_estimator(estimator, probs, draw_corpus_labels(true_probs, seed, draw), seed, f"_draw{draw}")
    return row


# (n_samples, n_classes, n_repeats)
_COVERAGE_SHAPES = [(100, 2, 40), (1000, 2, 40), (10_000, 2, 40), (100_000, 2, 15), (1_000_000, 2, 6)]
_COVERAGE_SHAPES += [(100, 3, 8), (1000, 3, 8), (10_000, 3, 6), (1_000_000, 3, 1)]
_COVERAGE_SHAPES += [(1000, 10, 8), (10_000, 10, 3), (3000, 100, 2)]
_CLASSIC_TESTS = ("kuiper", "spiegelhalter", "hosmer_lemeshow")


def iter_coverage_cases() -> Iterator[tuple[str, int, int, int]]:
    """Yield the family, the number of samples, of classes and of repeats of each coverage simulation."""
    for family in SIMULATION_FAMILIES:
        for n_samples, n_classes, n_repeats in _COVERAGE_SHAPES:
            if n_classes > 2 or family not in MULTICLASS_FAMILIES:
                yield (
                    family,
                    n_samples,
                    n_classes,
                    n_repeats * (8 if family == "calibrated" and n_samples <= 10_000 else 1),
                )


def evaluate_simulation(data: Simulation, seed: int) -> dict[str, float]:
    """Return the true L1 error of `data`, Calibrant's estimate and interval, each test's decision and the ECE."""
    probs, y = data.probs, data.y
    result = cb.calibration_error(probs, y, sample_weight=data.weights, clusters=data.clusters, seed=seed)
    true_error = float(np.average(resolve_distance("l1").value(probs, data.true_probs), weights=data.weights))
    row = {"truth": true_error, "estimate": result.estimate, "low": result.low, "high": result.high}
    row |= {"rejected": float(result.significant)} | dict.fromkeys(_CLASSIC_TESTS, np.nan)
    if probs.ndim == 1 and data.clusters is None:  # the classic tests assume independent binary samples
        for name in _CLASSIC_TESTS:
            row[name] = float(getattr(cb, f"{name}_test")(probs, y, sample_weight=data.weights).pvalue <= 0.05)
    return row | {"ece": cb.ece(probs, y, sample_weight=data.weights)}


def summarize_coverage(results: pl.DataFrame) -> pl.DataFrame:
    """Aggregate `evaluate_simulation` results by task type and family, in percent or percentage points."""
    error, true_error = (pl.col("estimate") - pl.col("truth")).abs(), pl.col("truth")
    return (
        results.fill_nan(None)
        .group_by("modality", "family", maintain_order=True)
        .agg(
            runs=pl.len(),
            coverage=100 * true_error.is_between("low", "high").mean(),
            half_width=50 * (pl.col("high") - pl.col("low")).mean(),
            mean_error=100 * error.mean(),
            mean_truth=100 * true_error.mean(),
            mean_ece=100 * pl.col("ece").mean(),
            **{name: 100 * pl.col(name).mean() for name in ("rejected", *_CLASSIC_TESTS)},
        )
        .sort("modality", maintain_order=True)
    )


SPEED_SHAPES = [(3000, 2), (300_000, 2), (1_000_000, 2), (4000, 4), (6000, 5), (3000, 10), (8000, 10), (2000, 26)]


def compare_runtimes(n_samples: int, n_classes: int, seed: int) -> dict[str, float]:
    """Time `calibration_error` and WS-CatBoost on the same data.

    A small error is the least favorable case: boosting stops early, and our test needs all its resamples.
    """
    warmup_data = simulate_dataset("slightly off", 300, n_classes, seed)
    cb.estimate_ce(warmup_data.probs, warmup_data.y, recalibrator="ws-catboost")
    data = simulate_dataset("slightly off", n_samples, n_classes, seed)
    calibrant_seconds = measure_median_time(lambda: cb.calibration_error(data.probs, data.y))
    catboost_seconds = measure_median_time(lambda: cb.estimate_ce(data.probs, data.y, recalibrator="ws-catboost"))
    return {
        "calibrant_ms": 1000 * calibrant_seconds,
        "ws_catboost_ms": 1000 * catboost_seconds,
        "times_faster": catboost_seconds / calibrant_seconds,
    }
