"""The studies on which tune.py and ablate.py evaluate the hyperparameters.

A study yields trials for each of two halves, which share no data set and no seed. A trial returns a loss, and
whether it violated a guarantee: an interval missed the truth, a test rejected falsely, or a calibrator did harm.
The seeds differ from those of the figures in docs/benchmarks.md.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import NamedTuple

import censored
import exact
import features
import numpy as np
import segments
from scipy.signal import lfilter
from scipy.special import expit, logit, ndtr

import calibrant as cb
from calibrant._bench.corpus import list_tasks
from calibrant._bench.simulations import (
    MULTICLASS_FAMILIES,
    SIMULATION_FAMILIES,
    Simulation,
    draw_labels,
    simulate_dataset,
)
from calibrant._data import validate_inputs
from calibrant._data.notions import POSITIVE_CLASS
from calibrant._diagnostics.drift import build_timeline, estimate_serial_design_effect
from calibrant._inference.error import InferenceConfig

FIRST_SEED = 1_000_000
NULL_DESIGNS = ["calibrated", "rare positives", "heavy ties", "weights", "clusters"]
DRIFTS = {  # in log-odds, over time from 0 to 1
    "none": lambda t: 0 * t,
    "step": lambda t: 0.8 * (t > 0.6),
    "trend": lambda t: 1.2 * t,
    "passing": lambda t: 1.2 * (abs(t - 0.5) < 0.1),
}


class Trial(NamedTuple):
    family: str
    run: Callable[[], tuple[float, bool]]


def get_seeds(half, count):
    return range(FIRST_SEED + half, FIRST_SEED + 2 * count, 2)


def list_corpus_tasks(corpus, task_type, half):
    tasks = list_tasks(corpus, task_type, 0)
    data_sets = sorted({task.dataset for task in tasks})[half::2]
    return [task for task in tasks if task.dataset in data_sets]


def list_families(k):
    return [family for family in SIMULATION_FAMILIES if k > 2 or family not in MULTICLASS_FAMILIES]


def estimate_error(data):
    return cb.calibration_error(data.probs, data.y, sample_weight=data.weights, clusters=data.clusters)


def score_estimate(data):
    """Return the normalized sum of the estimation errors and the interval score, and whether the interval missed."""
    result, n = estimate_error(data), len(data.y)
    true_error = exact.compute_true_error(data)
    miss_distance = max(result.low - true_error, true_error - result.high, 0)
    score_interval = result.high - result.low + 40 * miss_distance  # about six times a good estimate's error
    unit = np.sqrt((result.n_classes - 1) / n) + true_error / 10
    return (
        abs(result.estimate - true_error) + abs(result.vece - true_error) + score_interval / 6
    ) / unit, miss_distance > 0


def score_detection(is_flagged, has_effect):
    """Return 1 as the loss if a real effect is missed, and whether an absent effect is flagged."""
    flagged = is_flagged()
    return float(has_effect and not flagged), flagged and not has_effect


def score_test(data):
    return score_detection(lambda: estimate_error(data).significant, has_effect=data.true_probs is not data.probs)


def iter_estimate_trials(task_type, shapes, n_repeats, n_draws, corpus, half):
    for task in list_corpus_tasks(corpus, task_type, half):
        probs, true_probs = task.load_split("test")[0], task.load_true_probs(corpus / f"ground-truth-{task_type}.h5")
        for seed in get_seeds(half, n_draws):
            y = draw_labels(true_probs, np.random.default_rng([seed, task.test_size]))
            yield Trial("corpus", partial(score_estimate, Simulation(probs, true_probs, y)))
    for n, k in shapes:
        for family in list_families(k):
            yield from (
                Trial(family, partial(score_estimate, simulate_dataset(family, n, k, seed)))
                for seed in get_seeds(half, n_repeats)
            )


def simulate_prior_shift(n, seed):
    """Simulate a model that is applied to a population with another base rate."""
    rng = np.random.default_rng([seed, n])
    x = rng.normal(rng.normal(-1.5, 1.5), rng.uniform(0.6, 1.6), n)
    true_probs = expit(x + rng.normal())
    return Simulation(expit(x), true_probs, rng.random(n) < true_probs)


def iter_binary_trials(corpus, half):
    sizes, n_repeats = (200, 2000, 20_000), 12
    yield from iter_estimate_trials("binary", [(n, 2) for n in sizes], n_repeats, 3, corpus, half)
    for n in sizes:
        yield from (
            Trial("new base rate", partial(score_estimate, simulate_prior_shift(n, seed)))
            for seed in get_seeds(half, n_repeats)
        )


def iter_multiclass_trials(corpus, half):
    return iter_estimate_trials("multiclass", [(300, 3), (2000, 4), (1000, 10)], 2, 1, corpus, half)


def iter_exact_trials(suites, n_repeats, should_include, half):
    for suite in suites:
        for seed in get_seeds(half, n_repeats):
            runs = [data for _, data in exact.iter_datasets(suite, seed, n_repeats=1) if should_include(data)]
            yield from (Trial(suite, partial(score_estimate, data)) for data in runs)


def iter_multiclass_interval_trials(corpus, half):
    """Add exact truths to the corpus, whose model-made truths are smooth and would favor narrow intervals."""
    yield from iter_multiclass_trials(corpus, half)
    yield from iter_exact_trials(("trained", "pooled"), 1, lambda data: data.probs.shape[1] > 2, half)


def simulate_undersampling(n, k, seed):
    """Simulate calibrated data with a tenth of the first class retained, and inverse-probability weights."""
    data = simulate_dataset("calibrated", 2 * n, k, seed)
    sampling_rate = np.where(data.y == 0, 0.1, 1)
    mask = np.random.default_rng(seed).random(len(sampling_rate)) < sampling_rate
    probs = data.probs[mask]
    return Simulation(probs, probs, data.y[mask], 1 / sampling_rate[mask])


def iter_test_trials(shapes, n_repeats, corpus, half):
    for n, k in shapes:
        for seed in get_seeds(half, n_repeats):
            for family in [name for name in list_families(k) if name != "calibrated"]:
                yield Trial(family, partial(score_test, simulate_dataset(family, n, k, seed)))
        for seed in get_seeds(half, 2 * n_repeats):
            for family in NULL_DESIGNS:
                yield Trial(
                    f"null, {family}", partial(score_test, simulate_dataset(family, n, k, seed, calibrated=True))
                )
            yield Trial("null, undersampled", partial(score_test, simulate_undersampling(n, k, seed)))


def simulate_clusters(design, n_clusters, size, seed):
    """Simulate outcomes with a random effect per cluster, through a Gaussian copula."""
    rng, cluster_ids = np.random.default_rng([seed, n_clusters, size]), np.arange(n_clusters).repeat(size)
    x = rng.normal(-4 if design == "rare" else 0, 1.3, len(cluster_ids))
    x, correlation = (x[::size][cluster_ids], 0.7) if design == "one prediction each" else (x, 0.25)
    latent = np.sqrt(correlation) * rng.normal(size=n_clusters)[cluster_ids] + np.sqrt(1 - correlation) * rng.normal(
        size=len(x)
    )
    if design == "a slope each":  # the clusters share no shift, so only a slope contrast detects them
        latent = np.sqrt(correlation) * rng.normal(size=n_clusters)[cluster_ids] * np.sign(x) + np.sqrt(
            1 - correlation
        ) * rng.normal(size=len(x))
    true_probs = expit(x + rng.choice([0, 0.5]))
    return Simulation(expit(x), true_probs, ndtr(latent) < true_probs, clusters=cluster_ids)


def iter_cluster_trials(corpus, half):
    for design in ("mixed", "one prediction each", "rare", "a slope each"):
        for count, size in ((4, 200), (10, 200), (40, 10), (300, 5)):
            for seed in get_seeds(half, 80):
                yield Trial(f"{design}, {count}", partial(score_estimate, simulate_clusters(design, count, size, seed)))


def iter_change_trials(corpus, half):
    def run_trial(probs, has_effect, seed):
        later, rng = np.arange(len(probs)) > 0.6 * len(probs), np.random.default_rng(seed)
        data = validate_inputs(probs, rng.random(len(probs)) < expit(logit(probs) + 0.5 * has_effect * later), {})
        config = InferenceConfig(POSITIVE_CLASS, 0.95, data.n_samples)
        return score_detection(
            lambda: bool(build_timeline(data, np.arange(data.n_samples), config, 0.05, seed).changes), has_effect
        )

    for family, n in (("calibrated", 200), ("calibrated", 1500), ("rare positives", 1500), ("heavy ties", 600)):
        for has_effect, n_repeats in ((False, 120), (True, 30)):
            for seed in get_seeds(half, n_repeats):
                yield Trial(
                    f"{family}, {n}, {has_effect}",
                    partial(run_trial, simulate_dataset(family, n, 2, seed).probs, has_effect, seed),
                )


def iter_serial_trials(corpus, half):
    def run_trial(days, n_per_day, persistence, correlation, drift, seed):
        """Simulate an AR(1) random effect per day, which enters through a Gaussian copula."""
        rng, day = np.random.default_rng([seed, days]), np.arange(days).repeat(n_per_day)
        daily = lfilter([np.sqrt(1 - persistence**2)], [1, -persistence], rng.normal(size=2 * days))[days:]
        latent = np.sqrt(correlation) * daily[day] + np.sqrt(1 - correlation) * rng.normal(size=len(day))
        x = rng.normal(-0.7, 1.2, len(day))
        data = validate_inputs(expit(x), ndtr(latent) < expit(x + DRIFTS[drift](day / days)), {})
        design_effect = estimate_serial_design_effect(data, day, seed)
        data = replace(data, sampling=replace(data.sampling, serial_design_effect=design_effect))
        config = InferenceConfig(POSITIVE_CLASS, 0.95, data.n_samples)
        return score_detection(lambda: bool(build_timeline(data, day, config, 0.05, seed).changes), drift != "none")

    for design in ((200, 10, 0, 0), (200, 20, 0.6, 0.1), (400, 10, 0.9, 0.1), (60, 100, 0.5, 0.05)):
        for drift in DRIFTS:
            for seed in get_seeds(half, 40 if drift == "none" else 8):
                yield Trial(f"{design}, {drift}", partial(run_trial, *design, drift, seed))


def iter_comparison_trials(corpus, half):
    def score_interval(data, slope):
        """Score the interval for the difference from the same model with another slope."""
        other_probs = expit(slope * logit(data.probs))
        true_difference = np.abs(data.true_probs - other_probs).mean() - np.abs(data.true_probs - data.probs).mean()
        difference = cb.compare({"a": data.probs, "b": other_probs}, data.y).differences[0]
        miss_distance = max(difference.low - true_difference, true_difference - difference.high, 0)
        return (difference.high - difference.low + 120 * miss_distance) * np.sqrt(
            len(other_probs)
        ), miss_distance > 0  # it is one of three intervals

    for family in ("calibrated", "slightly off", "far off", "steps", "waves", "rare positives"):
        for slope in (0.97, 0.8):
            for n in (500, 5000):
                for seed in get_seeds(half, 25):
                    yield Trial(
                        f"{family}, {slope}", partial(score_interval, simulate_dataset(family, n, 2, seed), slope)
                    )


def iter_calibrator_trials(task_type, n_repeats, corpus, half):
    def score_calibrator(probs, y, test_probs, y_test):
        calibrated = cb.Calibrator().fit(probs, y).predict_proba(test_probs)
        change = cb.brier_score(calibrated, y_test) / cb.brier_score(test_probs, y_test) - 1
        return change, change > 0.01

    for task in list_corpus_tasks(corpus, task_type, half):
        probs, y = task.load_split("cal")
        for size in (300, 2000):
            for seed in get_seeds(half, n_repeats):
                indices = np.random.default_rng(seed).permutation(len(y))[:size]
                yield Trial(
                    f"{size} rows", partial(score_calibrator, probs[indices], y[indices], *task.load_split("test"))
                )


def iter_censoring_trials(corpus, half):
    def run_trial(design, censoring, n, seed):
        covered, rejected, miss_distance, _ = censored.run_trial(design, censoring, n, seed, with_peer=False)
        is_null = "calibrated" in design or design == "rare"
        return miss_distance * n**0.5 + (not is_null and not rejected), rejected if is_null else not covered

    for n, design, censoring in product((400, 1000, 5000), censored.DESIGNS, censored.CENSORING):
        yield from (Trial(design, partial(run_trial, design, censoring, n, [seed, n])) for seed in get_seeds(half, 15))


def list_feature_trials(corpus, half):
    """Return trials on the tables in the directory `segments` next to the corpus."""

    def run_trial(task, n):
        gain, _ = features.measure_gain(features.run_with_features, *task[1:], n)
        return -gain, gain < -1

    tasks = [task for task in features.iter_tasks(corpus.parent / "segments") if task[1].ndim == 1]
    tables = sorted({task[0] for task in tasks})[half::2]
    return [Trial(f"{n} rows", partial(run_trial, task, n)) for task in tasks if task[0] in tables for n in (500, 2000)]


def iter_segment_trials(corpus, half):
    for n, effect, logit_mean in ((2000, 0.5, -0.5), (500, 1, -0.5), (4000, 0.8, -3.5)):
        for seed in get_seeds(half, 40):
            data = segments.simulate_segment(n, effect, seed, logit_mean=logit_mean)[:3]
            yield Trial(
                f"{n} rows", partial(score_detection, lambda data=data: cb.find_segments(*data).pvalue <= 0.05, True)
            )


STUDIES = {
    "binary": iter_binary_trials,
    "multiclass": iter_multiclass_trials,
    "multiclass interval": iter_multiclass_interval_trials,
    "binary test": partial(iter_test_trials, [(200, 2), (2000, 2)], 35),
    "multiclass test": partial(iter_test_trials, [(300, 3), (600, 6)], 12),
    "clusters": iter_cluster_trials,
    "censoring": iter_censoring_trials,
    "changes": iter_change_trials,
    "serial": iter_serial_trials,
    "comparisons": iter_comparison_trials,
    "binary calibrator": partial(iter_calibrator_trials, "binary", 4),
    "multiclass calibrator": partial(iter_calibrator_trials, "multiclass", 2),
    "features": list_feature_trials,
    "segments": iter_segment_trials,
}
