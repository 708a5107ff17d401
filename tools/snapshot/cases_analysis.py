"""Cases for curves, comparisons, segments, tables, reports and decision thresholds."""

import json
from functools import partial

import numpy as np
from cases_metrics import describe_call, format_variant
from inputs import SMALL_DATASETS, call_function, make_dataset, make_dates, make_features, make_segmented
from serialization import describe_plot, describe_result, read_file, read_saved_content, remove_images

import calibrant as cb

REPORT_DATASETS = (
    *("calibrated", "tiny", "rare", "tied", "label_weighted", "clustered", "counts", "soft_labels", "censored"),
    *("named_classes", "classes_40", "ragged", "multi_label"),
)
PLOTS = (
    ("reliability", "binary", {}),
    ("reliability", "rare", {}),
    ("reliability", "tied", {"method": "binned"}),
    ("reliability", "weighted", {"method": "isotonic"}),
    ("reliability", "named_classes", {"notion": "class-wise"}),
    ("risk_coverage", "classes_5", {}),
)


def make_models(dataset):
    """Return two models' predictions for `dataset`, its labels and its options."""
    probs, labels, options = make_dataset(dataset)
    return {"first": probs, "second": 0.7 * probs + 0.3 * probs.mean(axis=0)}, labels, options


def run_plot(function_name, dataset, options):
    """Describe a result and its plot."""
    result = call_function(function_name, dataset, **options)
    return {"result": describe_result(result), "plot": describe_plot(result.plot())}


def run_model_curves():
    """Plot two models' reliability curves on a logit axis."""
    curves = cb.reliability(*make_models("binary")[:2])
    return describe_result(curves), describe_plot(cb.plot_reliability(curves, logit_axis=True))


def run_comparison(dataset):
    """Compare two models."""
    models, labels, options = make_models(dataset)
    return describe_result(cb.compare(models, labels, **options))


def run_segments():
    """Find, apply and plot segments."""
    probs, labels, features = make_segmented()
    result = cb.find_segments(probs, labels, features)
    segments = [[describe_result(segment), segment.contains(features)] for segment in result.segments]
    return describe_result(result), segments, describe_plot(result.plot())


def run_validation_table(dataset):
    """Format a validation table of two models by group."""
    models, labels, options = make_models(dataset)
    table = cb.validation_table(models, labels, by=make_features()["site"], baseline="first", **options)
    return str(table), table.to_frame(), table.to_markdown(), table.to_latex()


def describe_report(report, include_html=False):
    """Return the attributes and output formats of `report`."""
    description = describe_result(report) | {"text": report.to_text(full=True), "json": json.loads(report.to_json())}
    return description | ({"html": remove_images(report.to_html())} if include_html else {})


def run_report(dataset):
    """Describe the report of `dataset`."""
    return describe_report(call_function("report", dataset), include_html=dataset == "named_classes")


def run_grouped_report():
    """Save a report with groups, time and features."""
    probs, labels, features = make_segmented()
    labels[-200:] |= np.arange(200) % 2
    report = cb.report(probs, labels, by=features["site"], time=make_dates(900), features=features, title="A < B")
    report.save("report.html")
    return describe_report(report) | {"html": read_file("report.html"), "saved": read_saved_content(report)}


def run_threshold(dataset, options):
    """Select a threshold and apply it, if one meets the goal."""
    result = call_function("threshold", dataset, **options)
    thresholds = result.values() if isinstance(result, cb.Thresholds) else [result]
    has_values = all(threshold.value is not None for threshold in thresholds)
    return describe_result(result), result.predict(make_dataset(dataset)[0]) if has_values else None


def generate_cases():
    """Yield the name and function of each case."""
    for dataset in SMALL_DATASETS:
        yield f"analysis/reliability/{dataset}", partial(describe_call, "reliability", dataset)
    for name, dataset, options in PLOTS:
        yield f"analysis/plot/{name}/{format_variant(dataset, options)}", partial(run_plot, name, dataset, options)
    yield "analysis/plot/models", run_model_curves
    yield "analysis/segments", run_segments
    for dataset in ("binary", "weighted", "clustered", "censored", "classes_3", "multi_label"):
        yield f"analysis/compare/{dataset}", partial(run_comparison, dataset)
    for dataset in ("binary", "weighted", "counts", "censored"):
        yield f"analysis/net_benefit/{dataset}", partial(describe_call, "net_benefit", dataset)
        yield f"analysis/risk_coverage/{dataset}", partial(describe_call, "risk_coverage", dataset)
    for dataset in ("tied", "counts"):
        yield f"analysis/grade_table/{dataset}", partial(describe_call, "grade_table", dataset)
    for dataset in ("binary", "censored"):
        yield f"analysis/validation_table/{dataset}", partial(run_validation_table, dataset)
    for dataset in REPORT_DATASETS:
        yield f"report/{dataset}", partial(run_report, dataset)
    yield "report/groups_time_features", run_grouped_report
    yield "report/models", lambda: describe_report(cb.report(*make_models("binary")[:2]))
    yield "report/grades", lambda: describe_report(call_function("report", "counts", grades=list("ABCD")))
    for dataset in ("binary", "rare", "tied", "logits", "label_weighted", "clustered", "counts", "multi_label"):
        for options in ({"costs": (1, 4)}, {"precision": 0.6}, {"recall": 0.8}):
            yield f"threshold/{format_variant(dataset, options)}", partial(run_threshold, dataset, options)
    yield "threshold/top_label", partial(run_threshold, "classes_5", {"precision": 0.6, "notion": "top-label"})
