"""Coverage, level and error with censored outcomes, on simulations with a known truth.

    python benchmarks/censored.py [REPEATS [SEED]]

The last column needs `make peers` for SurvivalEVAL, whose ICI is the baseline where there is no competing event.
"""

import sys
from itertools import product

import numpy as np
import polars as pl
from peer_client import PEER_PYTHON, call_peer

import calibrant as cb
from calibrant._bench.outputs import format_markdown

HORIZON = 5.0
DESIGNS = "calibrated", "wrong slope", "wave", "crossing hazards", "competing", "competing, calibrated", "rare"
CENSORING = "even", "by risk", "staggered", "late"


def simulate_study(design, censoring, n, rng):
    """Return predicted risks, censored outcomes and true risks. Up to two thirds of the samples are censored."""
    x = rng.normal(size=n)
    log_hazard = (-3.2 if design == "rare" else -0.9) + 0.8 * x  # the log of the cumulative hazard at the horizon
    true_log_hazard = log_hazard + {"wrong slope": -0.3 * x, "wave": 0.35 * np.sin(3 * x), "competing": 0.25}.get(
        design, 0
    )
    shape = np.exp(0.4 * x) if design == "crossing hazards" else 1.0
    if design == "crossing hazards":  # the model took the hazards at half the horizon to stay in proportion
        true_log_hazard = log_hazard + (shape - 1) * np.log(2)
    time, event = HORIZON * (rng.exponential(size=n) / np.exp(true_log_hazard)) ** (1 / shape), np.ones(n, int)
    competing_hazard = 0.4 * np.exp(0.3 * x) * design.startswith("competing") + 1e-12
    competing_time = HORIZON * rng.exponential(size=n) / competing_hazard
    time, event = np.minimum(time, competing_time), np.where(competing_time < time, 2, 1)
    censoring_time = HORIZON * rng.exponential(size=n) / (0.65 * np.exp(0.6 * x * (censoring == "by risk")))
    risk, true_risk = (
        np.exp(value) / (np.exp(value) + competing_hazard) * -np.expm1(-np.exp(value) - competing_hazard)
        for value in (log_hazard, true_log_hazard)
    )
    if censoring == "staggered":  # entry until shortly before the study ends, so few are followed to the horizon
        censoring_time = HORIZON * rng.uniform(0.3, 1.3, n)
    if censoring == "late":  # the study ends soon after the horizon, which one row in twenty could reach
        censoring_time = HORIZON * rng.uniform(0.6, 1.02, n)
    censoring_time = np.minimum(censoring_time, 2 * HORIZON)
    return (
        risk,
        cb.Censored(np.minimum(time, censoring_time), event * (time <= censoring_time), HORIZON, cause=1),
        true_risk,
    )


def compute_peer_ici(risk, outcomes):
    return call_peer("compute_survivaleval_ici", risk, outcomes.time, outcomes.event, HORIZON)


def run_trial(design, censoring, n, seed, with_peer):
    """Return whether the interval covers, whether the test rejects, and our and the peer's absolute error."""
    risk, outcomes, true_risk = simulate_study(design, censoring, n, np.random.default_rng(seed))
    error, true_error = cb.calibration_error(risk, outcomes), float(np.abs(risk - true_risk).mean())
    peer = abs(float(compute_peer_ici(risk, outcomes)) - true_error) if with_peer else None
    return error.low <= true_error <= error.high, error.significant, abs(error.estimate - true_error), peer


def main(n_repeats=300, seed=2):
    rows, has_peer = [], PEER_PYTHON.exists()
    for index, (n, design, censoring) in enumerate(product((1000, 10_000), DESIGNS, CENSORING)):
        n_peer_repeats = n_repeats // 5 * (has_peer and design in DESIGNS[:4])  # the peer is slow
        for repeat in range(n_repeats):
            covered, rejected, absolute_error, peer = run_trial(
                design, censoring, n, [seed, index, repeat], repeat < n_peer_repeats
            )
            rows.append(
                (n, design, censoring, 100.0 * covered, 100.0 * rejected, absolute_error if peer else None, peer)
            )
    names = ["rows", "design", "censoring", "coverage", "rejected", "calibrant", "peer"]
    frame = pl.DataFrame(rows, names, orient="row", infer_schema_length=None).cast({"calibrant": float, "peer": float})
    is_calibrated = pl.col("design").str.contains("calibrated|rare")
    columns = [
        pl.mean("coverage"),
        pl.col("rejected").filter(is_calibrated).mean().alias("level"),
        pl.col("rejected").filter(~is_calibrated).mean().alias("power"),
        (pl.sum("calibrant") / pl.sum("peer")).alias("error over the peer's"),
    ]
    for keys in (["rows", "design", "censoring"], ["rows", "censoring"], ["rows"]):
        print(format_markdown(frame.group_by(keys, maintain_order=True).agg(*columns)), end="\n\n")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
