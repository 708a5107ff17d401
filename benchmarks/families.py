"""Families of multiclass tasks whose calibration function is known exactly.

The families on real scores treat a network's temperature-scaled output as the true probabilities of its own domain,
and derive those of the changed domain from them. The `HELD_OUT_FAMILIES` must not be used for any design choice.
"""

from functools import cache, partial

import numpy as np
import polars as pl
from drifting_streams import DATA_DIRECTORY
from exact import Task, fit_classifier
from scipy.special import expit, ndtr, softmax, stdtr
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeClassifier

import calibrant as cb
from calibrant._bench.simulations import Simulation, draw_labels

NETWORKS = "ferrer_agnews_gpt2", "ferrer_cifar10_resnet20", "cleanlab_20news"
SIZES = 500, 2000, 6000


@cache
def load_log_probs(name):
    """Return a network's log probabilities after temperature scaling, shape (n_samples, n_classes)."""
    with np.load(DATA_DIRECTORY / "predictions" / f"{name}.npz") as arrays:
        logits = arrays["logits"].astype(float) if "logits" in arrays else np.log(arrays["probs"].astype(float) + 1e-9)
        return np.log(cb.TemperatureScaling(logits=True).fit(logits, arrays["labels"]).predict_proba(logits) + 1e-12)


def sample_rows(probs, true_probs, weights, n, rng):
    """Sample a finite population in proportion to `weights`, without duplicates as far as its size allows."""
    rows = np.argsort(-np.log(weights) - rng.gumbel(size=len(probs)))[:n]
    return Simulation(probs[rows], true_probs[rows], draw_labels(true_probs[rows], rng))


def iter_network_tasks(change_domain, rng):
    """Yield tasks in which `change_domain` maps the true probabilities to new ones and to the rows' weights."""
    for name in NETWORKS:
        for temperature in (1, 0.8):
            log_probs = load_log_probs(name)
            true_probs, weights = change_domain(softmax(log_probs, axis=1), rng)
            sample = partial(sample_rows, softmax(log_probs / temperature, axis=1), true_probs, weights)
            yield Task(f"{name}, temperature {temperature}", sample, SIZES)


def apply_prior_shift(probs, rng):
    joint = probs * rng.lognormal(0, rng.uniform(0.5, 1.2), probs.shape[1])
    return joint / joint.sum(axis=1, keepdims=True), joint.sum(axis=1)


def add_label_noise(probs, rng):
    """Replace some labels by a uniform one, by one from a skewed distribution, or by a fixed other class."""
    k, rate = probs.shape[1], rng.uniform(0.03, 0.15)
    noise = [np.full(k, 1 / k), rng.dirichlet(np.ones(k)), np.roll(probs, 1, axis=1)][rng.choice([0, 0, 1, 2])]
    return (1 - rate) * probs + rate * noise, np.ones(len(probs))


def add_unknown_inputs(probs, rng):
    """Add inputs whose labels are independent of their scores, and on which the network is less confident."""
    uncertainty = np.log(1 - probs.max(axis=1) + 1e-9)
    z_scores = (uncertainty - uncertainty.mean()) / uncertainty.std()
    odds = rng.uniform(0.05, 0.3) * np.exp(rng.uniform(0.5, 1.2) * z_scores)
    label_probs = rng.dirichlet(np.full(probs.shape[1], 5))
    return (probs + odds[:, None] * label_probs) / (1 + odds[:, None]), 1 + odds


def iter_sport_tasks(rng):
    """Yield home, draw and away forecasts from an ordered logit, with slightly wrong parameters."""

    def predict(strength, draw_margin):
        home, away = expit(strength - draw_margin), expit(-strength - draw_margin)
        return np.column_stack([home, 1 - home - away, away])

    def sample_dataset(slope, home_bias, draw_factor, n, rng):
        strength, draw_margin = rng.normal(0.35, 0.8, n), rng.lognormal(-0.55, 0.12, n)
        true_probs = predict(slope * strength + home_bias, draw_factor * draw_margin)
        return Simulation(predict(strength, draw_margin), true_probs, draw_labels(true_probs, rng))

    for scale in np.linspace(0.03, 0.2, 8):
        errors = scale * rng.normal(size=3)
        sample = partial(sample_dataset, np.exp(errors[0]), errors[1], np.exp(errors[2]))
        yield Task(f"errors of scale {scale:.2f}", sample, (1000, 4000, 15_000))


def iter_tree_tasks(rng):
    """Yield trees on real tables. The rows that they were not fitted to are the population."""

    def sample_dataset(probs, true_probs, n, rng):
        rows = rng.integers(len(probs), size=n)
        return Simulation(probs[rows], true_probs[rows], draw_labels(true_probs[rows], rng))

    for table in ("pendigits", "diamonds_cut"):
        frame = pl.read_parquet(DATA_DIRECTORY / "tables" / f"{table}.parquet").sample(fraction=1, shuffle=True, seed=0)
        x = frame.drop("target").select(pl.selectors.numeric()).to_numpy()
        y = np.unique(frame["target"].to_numpy(), return_inverse=True)[1]
        for name, model in {
            "12 leaves": DecisionTreeClassifier(max_leaf_nodes=12),
            "60 leaves": DecisionTreeClassifier(max_leaf_nodes=60),
            "3 shallow trees": RandomForestClassifier(3, max_depth=3),
        }.items():
            model.set_params(random_state=int(rng.integers(1000))).fit(x[:800], y[:800])
            probs = model.predict_proba(x[800:])
            output = np.unique(probs, axis=0, return_inverse=True)[1].ravel()
            counts = np.stack([np.bincount(output, y[800:] == label) for label in range(y.max() + 1)], axis=1)
            true_probs = (counts / counts.sum(axis=1, keepdims=True))[output]
            yield Task(f"{table}, {name}", partial(sample_dataset, probs, true_probs), SIZES)


def iter_many_class_tasks(rng):
    """Yield CIFAR-100 scores with small errors."""
    log_probs = load_log_probs("ferrer_cifar100_resnet20")
    probs = softmax(log_probs, axis=1)
    confusion = np.eye(100) + rng.normal(0, 0.012, (100, 100))
    for name, true_probs in {
        "temperature": softmax(0.92 * log_probs, axis=1),
        "biases": softmax(log_probs + rng.normal(0, 0.2, 100), axis=1),
        "label noise": 0.98 * probs + 0.0002,
        "mixed logits": softmax((log_probs - log_probs.mean(axis=1, keepdims=True)) @ confusion, axis=1),
    }.items():
        yield Task(name, partial(sample_rows, probs, true_probs, np.ones(len(probs))), (1000, 5000))


def iter_fine_structure_tasks(rng):
    """Yield small networks on a truth of high-frequency cosines, which their output determines but does not follow."""

    def sample_dataset(model, sample_population, n, rng):
        x, true_probs = sample_population(n, rng)
        return Simulation(model.predict_proba(x), true_probs, draw_labels(true_probs, rng))

    for k, d, n_train in ((8, 5, 500), (8, 5, 4000), (5, 3, 300), (5, 3, 2000), (12, 6, 3000), (6, 4, 1000)):
        frequencies, phases = rng.normal(0, rng.uniform(0.9, 1.6), (d, 60)), rng.uniform(0, 7, 60)
        weights = rng.normal(0, rng.uniform(0.25, 0.45), (60, k))

        def sample_population(n, rng, d=d, frequencies=frequencies, phases=phases, weights=weights):
            x = rng.normal(size=(n, d))
            return x, softmax(np.cos(x @ frequencies + phases) @ weights, axis=1)

        model = fit_classifier(MLPClassifier((64,), max_iter=100, random_state=0), sample_population, n_train, rng)
        yield Task(f"{k} classes, {n_train} training samples", partial(sample_dataset, model, sample_population), SIZES)


def iter_confident_error_tasks(rng):
    """Yield calibrated predictions, among which a faulty component states a high probability for a wrong class."""

    def sample_dataset(k, rate, confidence, n, rng):
        probs = softmax(rng.normal(0, 1.2, (n, k)), axis=1)
        true_probs, is_error = probs.copy(), rng.random(n) < rate
        one_hot = np.eye(k)[rng.integers(k, size=is_error.sum())]
        probs[is_error] = np.where(one_hot, confidence, (1 - confidence) / (k - 1))
        true_probs[is_error] = (1 - one_hot) / (k - 1)
        return Simulation(probs, true_probs, draw_labels(true_probs, rng))

    for k, rate, confidence in ((3, 0.003, 0.999), (3, 0.02, 0.99), (6, 0.01, 0.9999), (10, 0.03, 0.995)):
        yield Task(f"{k} classes, rate {rate}", partial(sample_dataset, k, rate, confidence), (2000, 20_000))


def iter_calibrated_tasks(rng):
    for name in (*NETWORKS, "ferrer_cifar100_resnet20"):
        probs = softmax(load_log_probs(name), axis=1)
        yield Task(name, partial(sample_rows, probs, probs, np.ones(len(probs))), (500, 1000, 4000))
    for k in (3, 4, 8):
        probs = softmax(rng.normal(0, 1.5, (4000, k)), axis=1)
        yield Task(f"{k} classes", partial(sample_rows, probs, probs, np.ones(len(probs))), (300, 1000, 4000))


def iter_naive_bayes_tasks(rng):
    """Yield naive Bayes on correlated normal inputs. Its logits are normal in each class, which gives the truth."""

    def sample_dataset(means, factor, n, rng):
        x = means[rng.integers(len(means), size=n)] + rng.normal(size=(n, len(factor))) @ factor.T
        covariance = factor @ factor.T
        weights = means / np.diag(covariance)
        logits = x @ weights.T - (weights * means).sum(axis=1) / 2
        contrasts = weights[1:] - weights[0]
        residuals = (x[:, None] - means) @ contrasts.T
        precision = np.linalg.inv(contrasts @ covariance @ contrasts.T)
        true_probs = softmax(-np.einsum("nki,ij,nkj->nk", residuals, precision, residuals) / 2, axis=1)
        return Simulation(softmax(logits, axis=1), true_probs, draw_labels(true_probs, rng))

    for k in (3, 5, 9, 15):
        for loading in (0.3, 0.8):
            loadings = loading * rng.normal(size=(24, 2))
            factor = np.linalg.cholesky(np.eye(24) + loadings @ loadings.T)
            yield Task(
                f"{k} classes, loading {loading}", partial(sample_dataset, rng.normal(0, 0.4, (k, 24)), factor), SIZES
            )


def iter_ordinal_tasks(rng):
    """Yield normal forecasts of ordered categories, for an outcome with heavy tails and a nonlinear mean."""

    def sample_dataset(k, df, curvature, std_factor, n, rng):
        edges = np.array([-np.inf, *np.linspace(-1.8, 1.8, k - 1), np.inf])
        mean, std = rng.normal(0, 1, (n, 1)), rng.lognormal(-0.5, 0.25, (n, 1))
        true_probs = np.diff(stdtr(df, (edges - mean - curvature * np.sin(2 * mean)) / (std_factor * std)))
        return Simulation(np.diff(ndtr((edges - mean) / std)), true_probs, draw_labels(true_probs, rng))

    for k in (4, 5, 7, 11):
        for df in (3, 12):
            sample = partial(sample_dataset, k, df, rng.normal(0, 0.2), rng.lognormal(0, 0.2))
            yield Task(f"{k} categories, {df} degrees of freedom", sample, SIZES)


FAMILIES = {
    "prior shift": partial(iter_network_tasks, apply_prior_shift),
    "label noise": partial(iter_network_tasks, add_label_noise),
    "unknown inputs": partial(iter_network_tasks, add_unknown_inputs),
    "sport": iter_sport_tasks,
    "trees": iter_tree_tasks,
    "100 classes": iter_many_class_tasks,
    "fine structure": iter_fine_structure_tasks,
    "confident errors": iter_confident_error_tasks,
    "calibrated": iter_calibrated_tasks,
}
HELD_OUT_FAMILIES = {"naive Bayes": iter_naive_bayes_tasks, "ordinal": iter_ordinal_tasks}


def iter_datasets(family, seed, n_repeats):
    """Yield the name and the data of each run. The seed draws the tasks' parameters as well as their samples."""
    for task_index, task in enumerate((FAMILIES | HELD_OUT_FAMILIES)[family](np.random.default_rng(seed))):
        for n in task.sizes:
            for repeat in range(n_repeats):
                yield task.name, task.sample(n, np.random.default_rng([seed, task_index, n, repeat]))
