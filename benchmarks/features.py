"""`Calibrator` with features, beside MCGrad, which `make peers` installs.

    python benchmarks/features.py SEGMENTS [gain|settings|speed]...

SEGMENTS has Parquet tables with features, a `label`, and each model's held-out predictions as `p_*`. A calibrator is
fitted to a table's first rows, and scored on those from the 5,000th on.
"""

import sys
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
from peer_client import call_peer
from scipy.special import expit

import calibrant as cb
from calibrant import _tuning
from calibrant._bench.outputs import format_markdown
from calibrant._bench.timing import time_call

SIZES, TEST_START = (500, 2000, 5000), 5000
CANDIDATES = [
    {},
    {"LEAF_PENALTY": 10.0, "MIN_LEAF_SAMPLES": 10},
    {"ADDITIVE_MEDIAN": 0.1},
    {"LEAF_PENALTY": 0.5, "LEARNING_RATE": 0.07},
]


def iter_tasks(directory):
    """Yield the table's name, the predictions, the labels and the features for each model of each table."""
    for path in sorted(Path(directory).glob("*.parquet")):
        table = pl.read_parquet(path)
        for model in table.select("^p_.*$"):
            probs = np.array(model.to_list())
            yield path.stem, probs, table["label"].to_numpy(), table.drop("label", "^p_.*$")


def run_with_features(probs, y, X, new_probs, new_X):
    """Return the calibrated predictions, the seconds of the fit and the seconds of the prediction."""
    calibrator, fit_seconds = time_call(lambda: cb.Calibrator().fit(probs, y, features=X))
    predictions, predict_seconds = time_call(lambda: calibrator.predict_proba(new_probs, features=new_X))
    return predictions, fit_seconds, predict_seconds


def run_without_features(probs, y, X, new_probs, new_X):
    return run_with_features(probs, y, None, new_probs, None)


def run_mcgrad(probs, y, X, new_probs, new_X):
    columns, new_columns = ({column.name: column.to_numpy() for column in frame} for frame in (X, new_X))
    return call_peer("predict_mcgrad", probs, y, columns, new_probs, new_columns)


def measure_gain(method, probs, y, X, n):
    """Return the reduction in test log loss, in percent, and the seconds of the fit to the first `n` rows."""
    new_probs, new_y = probs[TEST_START:], y[TEST_START:]
    predictions, seconds, _ = method(probs[:n], y[:n], X[:n], new_probs, X[TEST_START:])
    return 100 * (1 - cb.log_loss(predictions, new_y) / cb.log_loss(new_probs, new_y)), seconds


def compare_gains(directory):
    rows = []
    for (_, probs, y, X), n in product(iter_tasks(directory), SIZES):
        methods = [run_with_features, run_without_features, run_mcgrad][: 3 if probs.ndim == 1 else 2]
        if not rows:
            for method in methods:  # exclude imports from the timings
                measure_gain(method, probs, y, X, n)
        results = [measure_gain(method, probs, y, X, n) for method in methods]
        for method, (gain, seconds) in zip(methods, results, strict=True):
            is_beaten, is_faster = results[0][0] > gain, results[0][1] > seconds
            rows.append([probs.ndim == 1, method.__name__, n, gain, gain < -1, is_beaten, seconds, is_faster])
    names = ["binary", "method", "rows", "gain", "harmed", "beaten", "seconds", "quicker"]
    frame = pl.DataFrame(rows, names, orient="row").group_by(names[:3], maintain_order=True)
    print(
        format_markdown(
            frame.agg(
                pl.col("gain").mean(),
                pl.col("gain").min().alias("worst"),
                pl.col("harmed", "beaten", "quicker").sum(),
                1000 * pl.col("seconds").mean(),
            )
        )
    )


def cross_validate_hyperparameters(directory):
    """Print each table's gain under the candidate that is best on the other tables."""
    binary = [task for task in iter_tasks(directory) if task[1].ndim == 1]
    results, tables = [], np.array([task[0] for task in binary])
    for candidate in CANDIDATES:
        with ExitStack() as stack:
            for name, value in candidate.items():
                stack.enter_context(patch.object(_tuning.FeatureModel, name, value))
            results.append([[measure_gain(run_with_features, *task[1:], n)[0] for n in SIZES] for task in binary])
        print(candidate, np.mean(results[-1], axis=0).round(2), flush=True)
    results = np.array(results)
    held_out_gains = [
        results[results[:, tables != table].mean(axis=(1, 2)).argmax(), tables == table] for table in set(tables)
    ]
    print("Chosen without the table:", np.concatenate(held_out_gains).mean(axis=0).round(2))


def simulate_large_table(n, seed=0):
    """Return probabilities, labels and 20 features, a few of which the probabilities do not account for."""
    rng = np.random.default_rng(seed)
    X = {f"x{index}": rng.normal(size=n) for index in range(15)}
    X |= {
        f"c{count}": np.array([f"level {index}" for index in range(count)])[rng.integers(count, size=n)]
        for count in (3, 5, 12, 40, 200)
    }
    logits = rng.normal(-1, 1.2, n) + 0.5 * X["x0"]
    error = 0.6 * ((X["c5"] == "level 1") & (X["x1"] > 0)) + 0.2 * np.sin(2 * X["x2"]) + 0.1 * X["x3"] * X["x4"]
    return expit(logits), (rng.random(n) < expit(logits + error)).astype(int), pl.DataFrame(X)


def measure_speed(directory):
    new_probs, new_y, new_X = simulate_large_table(200_000, seed=1)
    for method in (run_with_features, run_mcgrad):
        method(*simulate_large_table(1000), new_probs[:10], new_X[:10])
        for n in (100_000, 1_000_000):
            calibrated, seconds, predict_seconds = method(*simulate_large_table(n), new_probs, new_X)
            gain = 100 * (1 - cb.log_loss(calibrated, new_y) / cb.log_loss(new_probs, new_y))
            print(
                f"{method.__name__}, {n:,} rows: fit {seconds:.1f} s, "
                f"predict {predict_seconds:.1f} s, gain {gain:.2f}%",
                flush=True,
            )


if __name__ == "__main__":
    for step in sys.argv[2:] or ["gain", "settings", "speed"]:
        {"gain": compare_gains, "settings": cross_validate_hyperparameters, "speed": measure_speed}[step](sys.argv[1])
