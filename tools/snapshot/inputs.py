"""Seeded inputs. Each dataset is a tuple of predictions, labels and keyword options."""

from functools import partial

import numpy as np
import polars as pl

import calibrant as cb

ROW_COUNT = 400
START_DATE = np.datetime64("2024-03-01")
CLASS_NAMES = ["dog", "cat", "emu"]


def compute_logits(probs):
    """Return the log-odds of `probs`."""
    return np.log(probs / (1 - probs))


def make_binary(row_count=ROW_COUNT, seed=0, mean=-0.4, shift=0.3):
    """Return overconfident binary predictions with log-odds around `mean`, whose true log-odds add `shift`."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(mean, 1.5, row_count)
    true_logits = mean + 0.7 * (logits - mean) + shift
    return 1 / (1 + np.exp(-logits)), (rng.random(row_count) < 1 / (1 + np.exp(-true_logits))).astype(int), {}


def make_multiclass(class_count, row_count=ROW_COUNT, seed=1):
    """Return overconfident predictions for `class_count` classes."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 2.5, (row_count, class_count))
    labels = (0.6 * logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    return np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True), labels, {}


def make_features(row_count=ROW_COUNT):
    """Return a categorical and a numeric feature."""
    rng = np.random.default_rng(2)
    return pl.DataFrame({"site": rng.choice(["a", "b", "c"], row_count), "age": rng.integers(18, 80, row_count)})


def make_segmented(row_count=900):
    """Return binary predictions that are too low where site is "a", their labels and the features."""
    probs, features = make_binary(row_count)[0], make_features(row_count)
    true_probs = np.where(features["site"].to_numpy() == "a", probs**0.25, probs)
    return probs, (np.random.default_rng(3).random(row_count) < true_probs).astype(int), features


def make_dates(row_count=ROW_COUNT):
    """Return sorted dates that span 20 days."""
    return START_DATE + (np.arange(row_count) * 20 // row_count).astype("timedelta64[D]")


def make_multi_label():
    """Return three independent labels, of which every 11th is unknown."""
    probs, labels, _ = make_binary(3 * ROW_COUNT)
    labels[::11] = -1
    return probs.reshape(-1, 3), labels.reshape(-1, 3), {"notion": "multi-label", "ignore_label": -1}


def make_ragged():
    """Return rows with two to four options."""
    groups = [make_multiclass(count, 100, seed=count) for count in (2, 3, 4)]
    return [row for group in groups for row in group[0].tolist()], np.concatenate([group[1] for group in groups]), {}


def make_repeated():
    """Return 12 distinct prediction vectors, like the leaves of a tree."""
    rng = np.random.default_rng(4)
    probs = rng.multinomial(10, [0.25] * 4, 12)[rng.integers(12, size=ROW_COUNT)] / 10
    return probs, (np.log(probs + 0.05) + rng.gumbel(size=probs.shape)).argmax(axis=1), {}


def make_follow_up():
    """Return risks at time 5, follow-up times and event indicators."""
    rng = np.random.default_rng(5)
    hazard = np.exp(rng.normal(-2.2, 0.8, ROW_COUNT))
    event_time, censoring_time = rng.exponential(0.8 / hazard), rng.uniform(1, 9, ROW_COUNT)
    return 1 - np.exp(-5 * hazard), np.minimum(event_time, censoring_time), (event_time <= censoring_time) * 1


def make_censored(method="pseudo-values", cause=None):
    """Return censored outcomes, with a competing event if `cause` is given."""
    probs, times, events = make_follow_up()
    if cause:
        events[::4] *= 2
    return probs, cb.Censored(times, events, 5, method=method, cause=cause), {}


def make_dataset(name):
    """Return a new copy of the dataset `name`."""
    if name in FACTORIES:
        return FACTORIES[name]()
    rng = np.random.default_rng(6)
    probs, labels, _ = make_binary()
    vectors, indices, _ = make_multiclass(3)
    weights, clusters = rng.lognormal(0, 0.6, ROW_COUNT), np.arange(ROW_COUNT) // 5
    grades = np.array([0.02, 0.1, 0.3, 0.6])
    return {
        "tied": (probs.round(1), labels, {}),
        "logits": (compute_logits(probs), labels, {"logits": True}),
        "weighted": (probs, labels, {"sample_weight": weights}),
        "label_weighted": (probs, labels, {"sample_weight": np.where(labels, 1.0, 7.5)}),
        "clustered": (probs, labels, {"clusters": clusters}),
        "named_binary": (probs, np.array(["no", "yes"])[labels], {"classes": ["no", "yes"]}),
        "counts": (grades, cb.Counts([30, 85, 170, 110], [900, 700, 500, 200]), {}),
        "soft_labels": (probs, cb.SoftLabels(0.7 * labels + 0.3 * rng.random(ROW_COUNT)), {}),
        "class_counts": (vectors[:20], cb.Counts(rng.multinomial(30, 0.8 * vectors[:20] + 0.2 / 3)), {}),
        "class_logits": (np.log(vectors).astype("float32"), indices, {"logits": True}),
        "class_weighted": (vectors, indices, {"sample_weight": weights, "clusters": clusters}),
        "named_classes": (vectors, np.array(CLASS_NAMES)[indices], {"classes": CLASS_NAMES}),
        "class_axis": (vectors.reshape(20, -1, 3), indices.reshape(20, -1), {"class_axis": -1}),
    }[name]


FACTORIES = {
    "binary": make_binary,
    "calibrated": lambda: (
        np.tile([0.2, 0.5, 0.8], 500),
        np.random.default_rng(7).binomial(1, [0.2, 0.5, 0.8] * 500),
        {},
    ),
    "tiny": partial(make_binary, 25),
    "rare": partial(make_binary, 2000, mean=-5.5),
    "large": partial(make_binary, 250_000),
    "large_multiclass": partial(make_multiclass, 3, 110_000),
    "multi_label": make_multi_label,
    "ragged": make_ragged,
    "repeated": make_repeated,
    "censored": make_censored,
    "censored_ipcw": partial(make_censored, "ipcw"),
    "competing_risks": partial(make_censored, cause=1),
} | {f"classes_{count}": partial(make_multiclass, count) for count in (3, 5, 7, 40, 150)}

BINARY_DATASETS = (
    *("binary", "calibrated", "tiny", "rare", "tied", "logits", "weighted", "label_weighted", "clustered"),
    *("named_binary", "counts", "soft_labels", "censored", "censored_ipcw", "competing_risks"),
)
MULTICLASS_DATASETS = (
    *("classes_3", "classes_7", "classes_40", "classes_150", "repeated", "ragged", "class_counts", "class_logits"),
    *("class_weighted", "named_classes", "class_axis"),
)
SMALL_DATASETS = (*BINARY_DATASETS, *MULTICLASS_DATASETS, "multi_label")


def call_function(function_name, dataset, **options):
    """Call `calibrant.<function_name>` on `dataset`, with `options` added to those of the dataset."""
    probs, labels, dataset_options = make_dataset(dataset)
    return getattr(cb, function_name)(probs, labels, **dataset_options | options)
