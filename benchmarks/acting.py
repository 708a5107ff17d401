"""Compare `Monitor` with probcal, `threshold` with MAPIE, and `auroc` with scikit-learn. Requires `make peers`.

python benchmarks/acting.py [alarms|delays|thresholds|speed]...
"""

import sys
from functools import partial
from itertools import count

import numpy as np
from peer_client import call_peer
from scipy.special import expit, ndtr
from scipy.stats import beta

import calibrant as cb
from calibrant._bench.timing import measure_median_time

FAULTS = {  # the true log-odds, from the predicted log-odds and the number of batches since the fault began
    "shift 0.2": lambda x, age: x + 0.2,
    "shift 0.4": lambda x, age: x + 0.4,
    "slope 0.7": lambda x, age: -3 + 0.7 * (x + 3),
    "drift of 0.01 a batch": lambda x, age: x + 0.01 * age,
}


def simulate_null_batches(design, rng):
    """Return the probabilities, labels, days and options of 50 batches of 200 samples within the tolerance."""
    n, x = 10_000, rng.normal(-2, 1, 10_000)
    day, uniforms, options = np.arange(n) // 200, rng.random(n), {}
    if design == "groups":
        options["by"] = rng.integers(8, size=n)
    if design == "clusters" or "days" in design:
        clusters, loading = np.arange(n) // 10 if design == "clusters" else day, 0.2 if "weakly" in design else 0.4
        options = {"clusters": clusters} if design == "clusters" else {}
        uniforms = ndtr(loading * rng.normal(size=n)[clusters] + np.sqrt(1 - loading**2) * rng.normal(size=n))
    y = uniforms < expit(x + 0.1 * (design == "at the tolerance"))
    if design == "undersampled":
        options["sample_weight"] = np.where(y, 1, 5 * (rng.random(n) < 0.2))
    return expit(x), y, day, options


def measure_false_alarms(n_runs=100):
    designs = "calibrated", "at the tolerance", "groups", "undersampled", "clusters"
    for design in ("correlated days", "weakly correlated days", "weakly correlated days, tolerance 0.1", *designs):
        n_alarms = 0
        for run in range(n_runs):
            rng, monitor = np.random.default_rng([1, run]), cb.Monitor(tolerance=0.1 * ("tolerance" in design))
            for start in range(0, 100, 50):
                probs, y, day, options = simulate_null_batches(design, rng)
                monitor.update(probs, y, time=start + day, **options)
            n_alarms += monitor.alarm
        print(f"{design}: {n_alarms} false alarms in {n_runs} streams of 100 batches", flush=True)


def start_calibrant():
    monitor = cb.Monitor(tolerance=0)
    days = count()
    return lambda probs, y: monitor.update(probs, y, time=next(days)).alarm


def start_probcal():
    call_peer("start_probcal_monitor")
    return partial(call_peer, "update_probcal_monitor")


def simulate_delay(method, fault, n_null_batches, run):
    """Return the number of batches from the start of `fault` to the alarm, or NaN after a false alarm."""
    rng, update = np.random.default_rng([2, run]), method()
    for batch in range(1, n_null_batches + 200):
        x = rng.normal(-3.4, 1, 2000)
        if update(
            expit(x), (rng.random(2000) < expit(fault(x, batch - n_null_batches) if batch > n_null_batches else x)) * 1
        ):
            return batch - n_null_batches if batch > n_null_batches else np.nan
    return 200


def measure_delays():
    for name, fault in FAULTS.items():
        for n_null_batches in (0, 12, 100):
            n_runs = {start_calibrant: 41, start_probcal: 21 if n_null_batches <= 12 else 5}
            medians = [
                np.nanmedian([simulate_delay(method, fault, n_null_batches, run) for run in range(n_runs[method])])
                for method in n_runs
            ]
            print(f"{name} after {n_null_batches}: {medians[0]:g} batches, and probcal {medians[1]:g}", flush=True)


def measure_thresholds():
    """Evaluate precision thresholds on Beta(4, 2) probabilities, whose precision is known in closed form."""

    def find_threshold(scores, y):
        return cb.threshold(scores, y, precision=0.9, confidence_level=0.9).value

    for n in (2500, 10_000):
        for name, method, power, n_runs in (
            ("calibrant", find_threshold, 1, 1000),
            ("over-confident", find_threshold, 0.5, 300),
            ("under-confident", find_threshold, 3, 300),
            ("MAPIE", partial(call_peer, "find_mapie_threshold"), 1, 40),
        ):
            values = []
            for run in range(n_runs):
                true_probs = (rng := np.random.default_rng([3, n, run])).beta(4, 2, n)
                values.append((method(true_probs**power, rng.random(n) < true_probs) or 1) ** (1 / power))
            fractions = beta.sf(values, 4, 2)
            failure_rate = np.mean(2 / 3 * beta.sf(values, 5, 2) < 0.9 * fractions)
            print(
                f"{n:,} rows, {name}: keeps {fractions.mean():.1%} (median {np.median(fractions):.1%}), "
                f"misses {failure_rate:.1%}",
                flush=True,
            )


def measure_speed():
    from sklearn.metrics import roc_auc_score

    for n in (1000, 1_000_000, 10_000_000):
        probs = (rng := np.random.default_rng(0)).random(n)
        y = rng.random(n) < probs
        calls = {
            "auroc": lambda probs=probs, y=y: cb.auroc(probs, y),
            "scikit-learn": lambda probs=probs, y=y: roc_auc_score(y, probs),
            "costs": lambda probs=probs, y=y: cb.threshold(probs, y, costs=(1, 5)),
            "precision": lambda probs=probs, y=y: cb.threshold(probs, y, precision=0.9),
            "risk_coverage": lambda probs=probs, y=y: cb.risk_coverage(probs, y),
            "Monitor.update": lambda probs=probs, y=y: cb.Monitor().update(probs, y),
        }
        print(
            f"{n:,} rows, ms:", {name: round(1000 * measure_median_time(call, 0.5), 2) for name, call in calls.items()}
        )


if __name__ == "__main__":
    steps = {
        "alarms": measure_false_alarms,
        "delays": measure_delays,
        "thresholds": measure_thresholds,
        "speed": measure_speed,
    }
    for step in sys.argv[1:] or steps:
        steps[step]()
