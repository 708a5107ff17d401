"""Cases for accumulators, monitors, online calibration and performance estimation without labels."""

from functools import partial

import numpy as np
from cases_calibrators import describe_calibrator
from inputs import START_DATE, make_binary, make_dataset, make_features, make_multi_label, make_multiclass
from serialization import describe_plot, describe_result, read_saved_content

import calibrant as cb

ACCUMULATOR_METHODS = ("calibration_error", "ece", "mce", "brier_score", "log_loss", "reliability")


def run_accumulator(dataset):
    """Merge two accumulators, query the result, and reload and reset it."""
    probs, labels, options = make_dataset(dataset)
    row_options = {key: options.pop(key) for key in ("sample_weight", "clusters") if key in options}
    query = {"notion": options.pop("notion")} if "notion" in options else {}
    options |= {"notions": list(query.values())} if query else {}
    accumulator, other = cb.Accumulator(**options), cb.Accumulator(**options)
    for target, rows in ((accumulator, slice(0, 150)), (other, slice(150, None))):
        target.update(probs[rows], labels[rows], **{key: values[rows] for key, values in row_options.items()})
    accumulator = accumulator.merge(other)
    result = {name: describe_result(getattr(accumulator, name)(**query)) for name in ACCUMULATOR_METHODS}
    result |= {"state": describe_result(accumulator)["repr"], "n": accumulator.n}
    result |= {"calibrated": accumulator.calibrator(**query).predict_proba(probs[:50])}
    result |= {"saved": read_saved_content(accumulator), "loaded": cb.load("saved.json").ece(**query)}
    accumulator.reset()
    return result | {"n_after_reset": accumulator.n}


def run_frames():
    """Accumulate and calibrate a lazy Polars frame."""
    probs, labels, _ = make_binary()
    frame = make_features().with_columns(prob=probs, label=labels).lazy()
    groups = cb.accumulate(frame, "prob", "label", by="site")
    calibrated = cb.apply_calibrator(cb.accumulate(frame, "prob", "label").calibrator(), frame, "prob").collect()
    return {site: accumulator.calibration_error() for site, accumulator in groups.items()}, calibrated


def make_batch(kind, day):
    """Return the predictions, labels and row options of `day`. Binary labels drift from day 4."""
    if kind.startswith("classes_"):
        return make_multiclass(int(kind.removeprefix("classes_")), 300, seed=day)
    if kind == "multi_label":
        probs, labels, _ = make_multi_label()
        return probs[day::2][:150], labels[day::2][:150], {}
    probs, labels, _ = make_binary(300, seed=day, shift=1.5 * (day >= 4))
    options = {"weighted": {"sample_weight": np.where(labels, 1, 2.5)}, "clustered": {"clusters": np.arange(300) // 3}}
    return probs, labels, options.get(kind, {})


def run_monitor(kind):
    """Monitor ten days, then reload and restart. With `kind` "ids", labels arrive two days late."""
    parameters = {"ids": {"maturity": 2}, "multi_label": {"notion": "multi-label", "ignore_label": -1}}
    monitor, history = cb.Monitor(**parameters.get(kind, {})), []
    for day in range(10):
        probs, labels, options = make_batch(kind, day)
        options |= {} if kind == "untimed" else {"time": START_DATE + np.timedelta64(day, "D")}
        if kind == "ids":
            monitor.update(probs, ids=np.arange(300) + 300 * day, by=make_features(300)["site"], **options)
            if day >= 2:
                monitor.update_labels(np.arange(300) + 300 * (day - 2), make_batch(kind, day - 2)[1])
        else:
            monitor.update(probs, labels, **options)
        history.append(monitor.to_dict())
    result = {"history": history, "status": describe_result(monitor.status), "text": [str(monitor), repr(monitor)]}
    result |= {name: getattr(monitor, name) for name in ("alarm", "direction", "groups", "n", "since", "waiting")}
    if monitor.alarm and kind != "classes_40":
        result["calibrated"] = monitor.calibrator().predict_proba(probs)
    if kind == "binary":
        result["plots"] = describe_plot(monitor.plot()), describe_plot(monitor.plot_scores())
    if kind != "ids":
        result["saved"] = read_saved_content(monitor)
    monitor.save("monitor.db")
    result["loaded"] = cb.load("monitor.db", kind=cb.Monitor).to_dict()
    monitor.restart()
    return result | {"restarted": monitor.to_dict()}


def run_online_calibrator(kind):
    """Update an online calibrator with batches out of order, and forecast."""
    calibrator = cb.OnlineCalibrator()
    for day in (0, 1, 2, 4, 3, 7):
        probs, labels, options = make_batch(kind, day)
        calibrator.partial_fit(probs, labels, time=None if kind == "untimed" else day, **options)
    result = describe_calibrator(calibrator, probs)
    if kind != "untimed":
        result["forecast"] = calibrator.forecast(12).predict_proba(probs), calibrator.predict_proba(probs, time=30)
    return result | ({"plot": describe_plot(calibrator.plot())} if kind == "binary" else {})


def run_performance_estimate(dataset, shift):
    """Estimate performance on a resample of `dataset` with the given kind of `shift`."""
    probs, labels, options = make_dataset(dataset)
    scores = probs if probs.ndim == 1 else probs[:, 0]
    weights = {
        "none": np.ones(len(labels)),
        "label": 1 + 5.0 * (labels == 1),
        "covariate": 0.01 + (abs(scores - 0.5) < 0.15),
    }
    rows = np.random.default_rng(0).choice(len(labels), 600, p=weights[shift] / weights[shift].sum())
    result = cb.estimate_performance(
        probs[rows], reference=(probs, labels), reference_weight=options.get("sample_weight")
    )
    return describe_result(result), describe_plot(result.plot()) if shift == "label" else None


def generate_cases():
    """Yield the name and function of each case."""
    for dataset in ("binary", "tied", "logits", "weighted", "clustered", "named_classes", "classes_40", "multi_label"):
        yield f"accumulator/{dataset}", partial(run_accumulator, dataset)
    yield "accumulator/frames", run_frames
    for kind in ("binary", "untimed", "weighted", "clustered", "classes_3", "classes_40"):
        yield f"online/{kind}", partial(run_online_calibrator, kind)
    for kind in ("binary", "untimed", "ids", "weighted", "clustered", "classes_3", "classes_40", "multi_label"):
        yield f"monitor/{kind}", partial(run_monitor, kind)
    for dataset, shift in (
        *(("binary", shift) for shift in ("none", "label", "covariate")),
        ("weighted", "none"),
        ("classes_3", "label"),
    ):
        yield f"performance/{dataset}/{shift}", partial(run_performance_estimate, dataset, shift)
