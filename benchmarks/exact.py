"""Coverage and accuracy on classifiers whose true error is known exactly, with no model standing in for it.

    python benchmarks/exact.py [SUITE...]

A suite's seed draws its populations and trains its classifiers, so another seed gives other tasks of the same
kind. The seed reported here plays no part in tuning.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy.special import expit, logit, logsumexp, softmax
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier

import calibrant as cb
from calibrant._bench.simulations import Simulation, draw_labels

REPORTED_SEED = 0


class Task(NamedTuple):
    name: str
    sample: Callable[[int, np.random.Generator], Simulation]
    sizes: tuple[int, ...]


def make_gaussian_mixture(k, d, rng):
    """Return a sampler of inputs and true probabilities, with a `d`-dimensional Gaussian mixture per class."""
    count = rng.integers(2, 5)
    centers, widths = rng.normal(0, rng.uniform(1.2, 2), (k, count, d)), rng.uniform(0.7, 1.3, (k, count))

    def sample_population(n, rng):
        component = rng.integers(k, size=n), rng.integers(count, size=n)
        x = centers[component] + widths[component][:, None] * rng.normal(size=(n, d))
        squares = np.square(x[:, None, None] - centers).sum(axis=-1)
        return x, softmax(logsumexp(-squares / (2 * widths**2) - d * np.log(widths), axis=2), axis=1)

    return sample_population


def make_random_features(k, d, rng):
    """Return a sampler of uniform inputs, whose logits are a linear function plus random Fourier features."""
    frequencies, phases = rng.normal(0, rng.uniform(2, 4) / np.sqrt(d), (d, 30)), rng.uniform(0, 7, 30)
    cosine_weights, linear_weights = rng.normal(0, 0.45, (30, k)), rng.normal(0, 2.5 / np.sqrt(d), (d, k))

    def sample_population(n, rng):
        x = rng.uniform(-1.7, 1.7, (n, d))
        return x, softmax(np.cos(x @ frequencies + phases) @ cosine_weights + x @ linear_weights, axis=1)

    return sample_population


def fit_classifier(model, sample_population, n, rng):
    x, true_probs = sample_population(n, rng)
    k = true_probs.shape[1]
    y = np.append(draw_labels(true_probs, rng)[: -2 * k], np.arange(2 * k) % k)  # so that every class occurs
    with warnings.catch_warnings(action="ignore"):
        return model.fit(x, y)


def iter_trained_tasks(rng):
    """Yield trained classifiers. A prediction has more dimensions than its input, so it determines the truth."""

    def sample_dataset(model, sample_population, n, rng):
        x, true_probs = sample_population(n, rng)
        return Simulation(model.predict_proba(x), true_probs, draw_labels(true_probs, rng))

    for k, d, make_population in (
        (4, 2, make_random_features),
        (6, 3, make_gaussian_mixture),
        (12, 4, make_random_features),
        (20, 7, make_gaussian_mixture),
    ):
        sample_population = make_population(k, d, rng)
        for name, model in {
            "linear": LogisticRegression(),
            "quadratic": QuadraticDiscriminantAnalysis(reg_param=0.1),
            "network": MLPClassifier((48,), max_iter=120, random_state=0),
            "overfitted network": MLPClassifier((96, 96), max_iter=150, learning_rate_init=4e-3, random_state=0),
        }.items():
            model = fit_classifier(model, sample_population, 120 * k, rng)
            yield Task(f"{k} classes, {name}", partial(sample_dataset, model, sample_population), (1000, 6000))


def iter_pooled_tasks(rng):
    """Yield classifiers with few distinct outputs, on a finite population whose class frequencies are the truth."""

    def sample_dataset(probs, true_probs, n, rng):
        rows = rng.integers(len(probs), size=n)
        return Simulation(probs[rows], true_probs[rows], draw_labels(true_probs[rows], rng))

    for k, d, make_population in (
        (2, 6, make_gaussian_mixture),
        (5, 6, make_random_features),
        (9, 8, make_gaussian_mixture),
    ):
        sample_population = make_population(k, d, rng)
        x, population_probs = sample_population(20_000, rng)
        outcomes = np.eye(k)[draw_labels(population_probs, rng)]
        for name, model in {
            "small tree": DecisionTreeClassifier(max_leaf_nodes=20, random_state=0),
            "large tree": DecisionTreeClassifier(min_samples_leaf=35, random_state=0),
            "neighbours": KNeighborsClassifier(7),
            "tiny forest": ExtraTreesClassifier(4, random_state=0),
        }.items():
            probs = fit_classifier(model, sample_population, 3000, rng).predict_proba(x)
            output = np.unique(probs, axis=0, return_inverse=True)[1].ravel()
            true_probs = np.stack([np.bincount(output, column) for column in outcomes.T], axis=1)[output]
            true_probs /= true_probs.sum(axis=1, keepdims=True)
            yield Task(f"{k} classes, {name}", partial(sample_dataset, probs, true_probs), (500, 5000))


def iter_wide_tasks(rng):
    """Yield tasks with many classes and one dominant logit, as large image models have."""

    def sample_dataset(k, logit_std, distort, n, rng):
        logits = rng.normal(0, logit_std, (n, k))
        logits[np.arange(n), rng.integers(k, size=n)] += np.log(k) + rng.normal(2.5, 2, n)
        true_probs = distort(logits)
        return Simulation(softmax(logits, axis=1), true_probs, draw_labels(true_probs, rng))

    def scale_logits(slope, bias, logits):
        return softmax(slope * logits + bias, axis=1)

    def mix_classes(partner, mixing_rate, logits):
        probs = softmax(logits, axis=1)
        return (1 - mixing_rate) * probs + mixing_rate * probs[:, partner]

    for k in (60, 150, 500):
        for name, distort in {
            "temperature": partial(scale_logits, rng.uniform(0.7, 0.9), 0),
            "biases": partial(scale_logits, 1, rng.normal(0, rng.uniform(0.3, 0.7), k)),
            "slopes": partial(scale_logits, rng.lognormal(0, 0.12, k), 0),
            "confusions": partial(mix_classes, rng.permutation(k), rng.uniform(0.08, 0.25)),
        }.items():
            yield Task(f"{k} classes, {name}", partial(sample_dataset, k, rng.uniform(1.5, 2.2), distort), (12_000,))


def iter_graded_tasks(rng):
    """Yield rating scales, which have one probability per grade."""

    def sample_dataset(probs, true_probs, grade_fractions, n, rng):
        grade = rng.choice(len(probs), n, p=grade_fractions)
        return Simulation(probs[grade], true_probs[grade], draw_labels(true_probs[grade], rng))

    for count, center in ((4, 1.5), (8, -4), (14, 0), (21, -3)):
        probs = expit(center + np.linspace(-3, 3, count)).round(4)
        for name, true_probs in {
            "shifted": expit(logit(probs) + 0.6),
            "flattened": expit(0.7 * logit(probs)),
            "each its own": expit(logit(probs) + rng.normal(0, 0.4, count)),
        }.items():
            grade_fractions = rng.dirichlet(np.full(count, 3))
            yield Task(
                f"{count} grades, {name}", partial(sample_dataset, probs, true_probs, grade_fractions), (5000, 500_000)
            )


SUITES = {
    "trained": (iter_trained_tasks, 4),
    "pooled": (iter_pooled_tasks, 8),
    "wide": (iter_wide_tasks, 3),
    "graded": (iter_graded_tasks, 8),
}  # (task generator, number of repeats)


def iter_datasets(suite, seed, n_repeats):
    for task_index, task in enumerate(SUITES[suite][0](np.random.default_rng(seed))):
        for n in task.sizes:
            for repeat in range(n_repeats):
                yield task.name, task.sample(n, np.random.default_rng([seed, task_index, n, repeat]))


def compute_true_error(data):
    residuals = np.abs(data.true_probs - data.probs).reshape(len(data.y), -1)
    return np.average(residuals.sum(axis=1) / (2 if residuals.shape[1] == 2 else 1), weights=data.weights)


def summarize_suite(suite):
    runs = []
    for name, data in iter_datasets(suite, REPORTED_SEED, SUITES[suite][1]):
        result = cb.calibration_error(data.probs, data.y)
        runs.append((name, compute_true_error(data), result.estimate, result.low, result.high))
    runs = pl.DataFrame(runs, ["task", "truth", "estimate", "low", "high"], orient="row")
    true_error, estimate, low, high = map(pl.col, runs.columns[1:])
    covered, miss_distance = true_error.is_between(low, high), pl.max_horizontal(low - true_error, true_error - high, 0)
    return runs.select(
        suite=pl.lit(suite),
        runs=pl.len(),
        coverage=100 * covered.mean(),
        worst_task=100 * covered.mean().over("task").min(),
        low_above=100 * (low > true_error).mean(),
        width=(high - low).sum() / true_error.sum(),
        score=(high - low + 40 * miss_distance).sum() / true_error.sum(),
        nmae=100 * (estimate - true_error).abs().sum() / true_error.sum(),
    )


if __name__ == "__main__":
    with pl.Config(float_precision=2, tbl_cols=-1, tbl_width_chars=120):
        print(pl.concat(map(summarize_suite, sys.argv[1:] or SUITES)))
