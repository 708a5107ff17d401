"""Write a saved file of every kind, with the results that later releases must reproduce from it.

    python tests/frozen/freeze.py tests/frozen/vN

Run it once, with the release that introduces format N. It never overwrites a file. `rows.npz` holds the input data of
the calibrators and accumulators, and `vN/answers.npz` the expected results.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import calibrant as cb

DATA_PATH = Path(__file__).with_name("rows.npz")
CALIBRATOR_CLASSES = {
    "calibrant": cb.Calibrator,
    "temperature": cb.TemperatureScaling,
    "platt": cb.PlattScaling,
    "quadratic": cb.QuadraticScaling,
    "beta": cb.BetaCalibration,
    "isotonic": cb.IsotonicCalibration,
    "histogram": cb.HistogramBinning,
    "vector": cb.VectorScaling,
    "matrix": cb.MatrixScaling,
    "svs": cb.StructuredVectorScaling,
    "sms": cb.StructuredMatrixScaling,
    "prior-shift": cb.PriorShift,
}
CLASS_NAMES = ["één", "array", "type", "fields", 'a "b"', "", "7"]

# name: (method, n_classes, options, logit_scale), where a logit_scale of None means probabilities
CALIBRATOR_CASES = {
    **{f"{method}-7": (method, 7, {"classes": CLASS_NAMES}, None) for method in CALIBRATOR_CLASSES},
    **{f"{method}-2-logits": (method, 2, {}, 1) for method in CALIBRATOR_CLASSES},
    **{f"{method}-4-logits": (method, 4, {}, 1) for method in CALIBRATOR_CLASSES},
    "calibrant-40": ("calibrant", 40, {}, None),
    "calibrant-300-logits": ("calibrant", 300, {}, 1),
    "calibrant-4-kept": ("calibrant", 4, {"keep_predicted_class": True, "seed": 3}, None),
    "calibrant-2-free": ("calibrant", 2, {"monotone": False, "classes": [False, True]}, None),
    "calibrant-4-huge": ("calibrant", 4, {}, 500),
    "matrix-4-huge": ("matrix", 4, {}, 500),
    "matrix-40": ("matrix", 40, {}, None),
    "histogram-2-quantile": ("histogram", 2, {"bins": 6, "strategy": "quantile"}, None),
    "prior-shift-4-given": ("prior-shift", 4, {"old_prior": [0.25] * 4, "new_prior": [0.1, 0.2, 0.3, 0.4]}, None),
}
# name: (n_classes, options, is_weighted)
ACCUMULATOR_CASES = {
    "accumulator-2-logits": (2, {"logits": True, "bins": 10, "seed": 5}, True),
    "accumulator-4-weights": (4, {"ignore_label": 3}, True),
    "accumulator-4-labels": (4, {"notions": "multi-label"}, False),
    "accumulator-7": (7, {"classes": CLASS_NAMES}, False),
    "accumulator-7-top": (7, {"notions": "top-label", "logits": True}, False),
    "accumulator-40-classes": (40, {"notions": "class-wise"}, False),
}
# Added in format 2. The cluster ids are text in the first case and integers in the second.
CLUSTERED_CASES = {"accumulator-4-clusters": (4, {}, False), "accumulator-2-clusters": (2, {}, True)}
ACCUMULATOR_CASES |= CLUSTERED_CASES


def write_data():
    rng, arrays = np.random.default_rng(0), {}
    for n_classes, n_samples in ((2, 400), (4, 400), (7, 400), (40, 200), (300, 40)):
        logits = rng.normal(0, 2, (n_samples, n_classes)).round(1)
        true_logits = 0.6 * logits + np.sin(2 * np.roll(logits, 1, axis=1)) + np.linspace(-1, 1, n_classes)
        arrays[f"logits{n_classes}"] = logits.astype(np.float16)
        arrays[f"y{n_classes}"] = (true_logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    np.savez_compressed(DATA_PATH, **arrays)


def load_data(n_classes, options, logit_scale):
    """Return scores, labels and weights. The scores are scaled logits, or probabilities if `logit_scale` is None."""
    with np.load(DATA_PATH) as arrays:
        logits, y = arrays[f"logits{n_classes}"].astype(float), arrays[f"y{n_classes}"]
    probs = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    if options.get("notions") == "multi-label":
        y = np.eye(n_classes)[y]
    labels = np.array(options["classes"])[y] if "classes" in options else y
    return probs if logit_scale is None else logit_scale * logits, labels, 1 + np.arange(len(y)) % 3 / 2


def make_query_scores(name):
    """Return the scores whose predictions are recorded: six training samples and two extreme ones."""
    _, n_classes, options, logit_scale = CALIBRATOR_CASES[name]
    extreme_scores = np.eye(n_classes)[:2] * (1 if logit_scale is None else 900)
    return np.vstack([load_data(n_classes, options, logit_scale)[0][:6], extreme_scores])


def fit_calibrator(name):
    method, n_classes, options, logit_scale = CALIBRATOR_CASES[name]
    scores, y, _ = load_data(n_classes, options, logit_scale)
    scores = pl.DataFrame(scores, schema=list("abcd")) if n_classes == 4 else scores
    return CALIBRATOR_CLASSES[method](logits=logit_scale is not None, **options).fit(scores, y)


def update_accumulator(name, accumulator=None):
    """Update `accumulator`, by default a new one, with the data of the case `name` in two batches, and return it."""
    n_classes, options, is_weighted = ACCUMULATOR_CASES[name]
    scores, y, weights = load_data(n_classes, options, 1 if options.get("logits") else None)
    accumulator = accumulator or cb.Accumulator(**options)
    clusters = [f"site {index % 9}" if n_classes == 4 else index % 40 - 3 for index in range(len(y))]
    for batch in (slice(150), slice(150, None)):
        batch_options = {"sample_weight": weights[batch]} if is_weighted else {}
        if name in CLUSTERED_CASES:
            batch_options["clusters"] = clusters[batch]
        accumulator.update(scores[batch], y[batch], **batch_options)
    return accumulator


def list_notions(name):
    """Return the notions for which the accumulator of the case `name` stores binned statistics."""
    n_classes, options, _ = ACCUMULATOR_CASES[name]
    return [options["notions"]] if "notions" in options else ["top-label", "full" if n_classes == 2 else "class-wise"]


def compute_exact_metrics(name, accumulator):
    """Return the metrics that do not depend on a fitted model, shape (n_notions, 4)."""
    metrics = accumulator.ece, accumulator.mce, accumulator.brier_score, accumulator.log_loss
    return np.array([[metric(notion=notion) for metric in metrics] for notion in list_notions(name)])


def iter_format2_cases():
    """Yield (name, unfitted calibrator, probs, y, features) for each calibration map that format 2 added."""
    for n_classes in (2, 4, 40):
        probs, y, _ = load_data(n_classes, {}, None)
        indices = np.arange(len(y))
        features = {
            "site": np.array(["a", "b", ""])[indices % 3],
            "size": np.where(indices % 7, indices, np.nan),
            "day": np.datetime64("2026-01-01") + indices.astype("timedelta64[D]"),
            "member": indices % 2 == 0,
        }
        y = np.where(indices % 3, y, probs.argmax(axis=1))
        yield f"features-{n_classes}", cb.TemperatureScaling(), probs, y, features
    probs, y, _ = load_data(4, {}, None)
    yield "ensemble", cb.EnsembleTemperatureScaling(classes=[3, 2, 1, 0]), probs, 3 - y, None
    yield "per-label", cb.Calibrator(notion="multi-label"), probs, np.eye(4)[y], None
    probs[y < 3, 3] = 0
    yield "offered-options", cb.Calibrator(), probs / probs.sum(axis=1, keepdims=True), y, None


def update_monitor(n_classes, monitor=None, day=0):
    """Update `monitor`, by default a new one, with four days of data from `day`. Every ninth label is pending."""
    probs, y, weights = load_data(n_classes, {}, None)
    indices = np.arange(len(y))
    dates = np.datetime64("2026-01-01") + (day + indices // 100).astype("timedelta64[D]")
    monitor, labels = monitor or cb.Monitor(tolerance=0.05), np.where(indices % 9, y, np.nan)
    return monitor.update(probs, labels, sample_weight=weights, time=dates, by=indices % 3, clusters=indices // 2)


def write_frozen_files(directory):
    if not DATA_PATH.exists():
        write_data()
    if (directory / "answers.npz").exists():
        sys.exit(f"{directory} already contains frozen files.")
    directory.mkdir(exist_ok=True)
    expected = {}
    for name in CALIBRATOR_CASES:
        (calibrator := fit_calibrator(name)).save(directory / f"{name}.json")
        expected[name] = calibrator.predict_proba(make_query_scores(name))
    for name in ACCUMULATOR_CASES:
        (accumulator := update_accumulator(name)).save(directory / f"{name}.json")
        expected[name] = compute_exact_metrics(name, accumulator)
    for name, calibrator, probs, y, features in iter_format2_cases():
        calibrator.fit(probs, y, features=features).save(directory / f"{name}.json")
        expected[name] = calibrator.predict_proba(probs, features=features)[:40]
    for n_classes in (2, 4):
        (monitor := update_monitor(n_classes)).save(directory / f"monitor-{n_classes}.json")
        expected[f"monitor-{n_classes}"] = [monitor.n, update_monitor(n_classes, monitor, day=4).status.evidence]
    cb.Accumulator(bins=7).save(directory / "accumulator-empty.json")
    np.savez_compressed(directory / "answers.npz", **expected)


if __name__ == "__main__":
    write_frozen_files(Path(sys.argv[1]))
