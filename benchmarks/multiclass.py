"""Accuracy and coverage of the multiclass L1 estimate on the tasks in families.py, beside WS-CatBoost.

    python benchmarks/multiclass.py CACHE_DIRECTORY [FAMILY...]

WS-CatBoost is slow, so its estimates are cached, and it is skipped on the largest data sets. A held-out
family runs only if it is named.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import polars as pl
from exact import REPORTED_SEED, compute_true_error
from families import FAMILIES, iter_datasets

import calibrant as cb
from calibrant._bench.outputs import format_markdown

MAX_PEER_VALUES = 50_000  # limit on n_samples * n_classes


def load_peer_estimates(family, cache_directory):
    """Return WS-CatBoost's estimate for each run of `family`, or NaN where it is skipped."""
    path = cache_directory / f"{family}.npy"
    if not path.exists():
        estimates = [
            cb.estimate_ce(data.probs, data.y, "l1", "ws-catboost") if data.probs.size <= MAX_PEER_VALUES else np.nan
            for _, data in iter_datasets(family, REPORTED_SEED, 1)
        ]
        np.save(path, estimates)
    return np.load(path)


def run_family(family, cache_directory):
    runs = []
    for _, data in iter_datasets(family, REPORTED_SEED, 1):
        result = cb.calibration_error(data.probs, data.y)
        runs.append((family, compute_true_error(data), result.estimate, result.low, result.high))
    frame = pl.DataFrame(runs, ["family", "truth", "estimate", "low", "high"], orient="row")
    peer_estimates = np.nan if family == "calibrated" else load_peer_estimates(family, cache_directory)
    return frame.with_columns(peer=pl.lit(peer_estimates).fill_nan(None))


def summarize_runs(runs):
    truth, estimate, low, high, peer = map(pl.col, runs.columns[1:])
    errors, miss_distance = (estimate - truth).abs(), pl.max_horizontal(low - truth, truth - high, 0)
    miscalibrated = runs.filter(pl.col("family") != "calibrated").with_columns(family=pl.lit("all miscalibrated"))
    return (
        pl.concat([runs, miscalibrated])
        .group_by("family", maintain_order=True)
        .agg(
            runs=pl.len(),
            truth=100 * truth.mean(),
            error=100 * errors.mean(),
            nmae=100 * errors.sum() / truth.sum(),
            over_peer=errors.filter(peer.is_not_null()).sum() / (peer - truth).abs().sum(),
            coverage=100 * truth.is_between(low, high).mean(),
            score=100 * (high - low + 40 * miss_distance).mean(),
        )
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    directory = Path(sys.argv[1])
    directory.mkdir(parents=True, exist_ok=True)
    frames = [run_family(family, directory) for family in sys.argv[2:] or FAMILIES]
    print(format_markdown(summarize_runs(pl.concat(frames))))
