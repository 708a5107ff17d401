"""`find_segments` and the error given the features, on simulated rows with a planted rule.

python benchmarks/segments.py [level|power|rules|error|speed]...
"""

import resource
import sys

import numpy as np
import polars as pl
from features import simulate_large_table
from scipy.special import expit, ndtr

import calibrant as cb
from calibrant._bench.timing import time_call
from calibrant._data import validate_inputs
from calibrant._inference.conditional import compute_search_pvalue

FIRST_SEED = 100_000  # beyond those of tuning


def simulate_segment(n, effect, seed, n_noise_features=0, logit_mean=-0.5):
    """Return probabilities, labels, features, the mask of a miscalibrated segment, and the true probabilities.

    The true log-odds are higher by `effect` where country is B and age is over 50,
    and lower by 0.4 * `effect` for one device.
    """
    rng = np.random.default_rng([seed, n])
    X = {"country": rng.choice(list("ABCDE"), n, p=[0.35, 0.25, 0.2, 0.12, 0.08]), "device": rng.choice(list("xyz"), n)}
    X |= {"age": rng.uniform(18, 80, n), "income": rng.normal(size=n)}
    X |= {f"noise{index}": rng.normal(size=n) for index in range(1 + n_noise_features)}
    logits, rule = rng.normal(logit_mean, 1.2, n) + 0.5 * X["income"], (X["country"] == "B") & (X["age"] > 50)
    true_probs = expit(logits + effect * (rule - 0.4 * (X["device"] == "x")))
    return expit(logits), rng.random(n) < true_probs, pl.DataFrame(X), rule, true_probs


def get_seeds(count):
    return range(FIRST_SEED, FIRST_SEED + count)


def iter_null_designs(seed):
    rng = np.random.default_rng(seed)
    yield "2,000 rows", simulate_segment(2000, 0, seed)[:3], {}
    yield "20,000 rows", simulate_segment(20_000, 0, seed)[:3], {}
    if seed % 2:
        yield "50 features", simulate_segment(2000, 0, seed, n_noise_features=45)[:3], {}
    probs, y, X, _, _ = simulate_segment(20_000, 0, seed, logit_mean=-5)
    yield "rare events", (probs, y, X), {}
    mask = y | (rng.random(len(y)) < 0.1)
    yield "undersampled", (probs[mask], y[mask], X.filter(mask)), {"sample_weight": np.where(y[mask], 1, 10)}
    (probs, _, X, _, _), clusters = simulate_segment(2000, 0, seed), np.arange(2000) // 100
    uniforms = ndtr((rng.normal(size=20)[clusters] + 2 * rng.normal(size=2000)) / np.sqrt(5))
    yield "20 clusters", (probs, uniforms < probs, X.with_columns(site=clusters.astype(str))), {"clusters": clusters}
    yield "a shared error", (probs, rng.random(2000) < np.sqrt(probs), X), {}


def measure_level():
    alarms = {}
    for seed in get_seeds(200):
        for name, data, options in iter_null_designs(seed):
            alarms.setdefault(name, []).append(cb.find_segments(*data, **options).pvalue <= 0.05)
    print("False alarms, %:", {name: round(100 * float(np.mean(flags)), 1) for name, flags in alarms.items()})


def measure_power():
    for effect, n_runs in ((0, 600), (0.5, 600), (1, 100)):
        data = [simulate_segment(2000, effect, seed)[:3] for seed in get_seeds(n_runs)]
        rejection_rate = np.mean([cb.find_segments(*dataset).pvalue <= 0.05 for dataset in data])
        direct_rate = np.mean(
            [compute_search_pvalue(validate_inputs(p, y, {}, features=X), "full", 0.95, 0) <= 0.05 for p, y, X in data]
        )
        print(
            f"Effect {effect}: find_segments rejects {rejection_rate:.1%}, "
            f"and the test against the predictions {direct_rate:.1%}"
        )


def measure_rule_recovery():
    for n, effect, n_runs in ((2000, 0.5, 200), (20_000, 0.5, 40), (20_000, 1, 40)):
        overlaps, covered = [], []
        for seed in get_seeds(n_runs):
            probs, y, X, rule, true_probs = simulate_segment(n, effect, seed)
            segments = [(segment, segment.contains(X)) for segment in cb.find_segments(probs, y, X).segments]
            overlaps.append((segments[0][1] & rule).sum() / (segments[0][1] | rule).sum() if segments else 0)
            covered += [segment.low <= true_probs[mask].mean() <= segment.high for segment, mask in segments]
        print(
            f"{n:,} rows, effect {effect}: overlap of 0.8 in {np.mean(np.array(overlaps) >= 0.8):.0%}, "
            f"median {np.median(overlaps):.2f}; "
            f"{np.mean(covered):.1%} of {len(covered)} intervals cover"
        )


def measure_error():
    for n, effect, n_runs in ((2000, 1, 20), (10_000, 1, 8)):
        results = []
        for seed in get_seeds(n_runs):
            probs, y, X, _, true_probs = simulate_segment(n, effect, seed)
            result, true_error = cb.calibration_error(probs, y, features=X), np.abs(probs - true_probs).mean()
            results.append(
                [
                    result.estimate / true_error,
                    result.plain.estimate / true_error,
                    result.low <= true_error <= result.high,
                ]
            )
        print(
            f"{n:,} rows: share of the truth with features and without, and coverage", np.mean(results, axis=0).round(2)
        )


def measure_speed():
    for n in (100_000, 1_000_000):
        data = simulate_large_table(n)
        result, seconds = time_call(lambda: cb.find_segments(*data))  # noqa: B023
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"{n:,} x 20: {len(result.segments)} segments in {seconds:.1f} s; {megabytes} MB with the data")


if __name__ == "__main__":
    steps = {"speed": measure_speed, "level": measure_level, "power": measure_power}
    steps |= {"rules": measure_rule_recovery, "error": measure_error}
    for step in sys.argv[1:] or steps:
        steps[step]()
