"""Cases for fitting, applying, saving and exporting calibrators."""

import pickle
from functools import partial

from cases_metrics import describe_call, format_variant
from inputs import SMALL_DATASETS, make_dataset, make_segmented
from serialization import read_saved_content

import calibrant as cb

CALIBRATORS = (
    *("Calibrator", "TemperatureScaling", "EnsembleTemperatureScaling", "PlattScaling", "QuadraticScaling"),
    *("BetaCalibration", "IsotonicCalibration", "HistogramBinning", "VectorScaling", "MatrixScaling"),
    *("StructuredVectorScaling", "StructuredMatrixScaling", "PriorShift", "OnlineCalibrator"),
)
COMMON_DATASETS = ("binary", "tied", "logits", "weighted", "counts", "named_classes", "ragged", "multi_label")
FITTED_ATTRIBUTES = (
    *("classes_", "score_classes_", "n_features_in_", "unit_", "temperature_", "weights_", "slope_", "intercept_"),
    *("coefficients_", "a_", "b_", "c_", "knots_", "edges_", "values_", "bias_", "mixing_", "ratio_"),
)
VARIANTS = (
    ("Calibrator", "binary", {"monotone": False}),
    ("Calibrator", "classes_5", {"keep_predicted_class": True}),
    ("Calibrator", "large", {}),
    ("TemperatureScaling", "large_multiclass", {}),
    ("TemperatureScaling", "classes_150", {}),
    ("StructuredVectorScaling", "classes_40", {}),
    ("PlattScaling", "large", {}),
    ("HistogramBinning", "binary", {"bins": 6, "strategy": "quantile"}),
    ("PriorShift", "binary", {"old_prior": 0.5, "new_prior": 0.1}),
)


def fit_calibrator(class_name, dataset, **parameters):
    """Return a calibrator fitted to `dataset`, and the predictions of that dataset."""
    probs, labels, options = make_dataset(dataset)
    return getattr(cb, class_name)(logits=options.pop("logits", False), **parameters).fit(
        probs, labels, **options
    ), probs


def describe_calibrator(calibrator, probs, **options):
    """Return the parameters, predictions and saved content of `calibrator`, and its predictions after loading."""
    return {
        "text": [str(calibrator), repr(calibrator)],
        "parameters": calibrator.get_params(),
        "attributes": {name: getattr(calibrator, name) for name in FITTED_ATTRIBUTES if hasattr(calibrator, name)},
        "predict_proba": calibrator.predict_proba(probs, **options),
        "predict": calibrator.predict(probs, **options),
        "saved": read_saved_content(calibrator),
        "loaded": cb.load("saved.json").predict_proba(probs, **options),
        "unpickled": pickle.loads(pickle.dumps(calibrator)).predict_proba(probs, **options),
    }


def run_calibrator(class_name, dataset, **parameters):
    """Fit and describe a calibrator."""
    return describe_calibrator(*fit_calibrator(class_name, dataset, **parameters))


def run_sql_export(class_name, dataset, columns):
    """Export a calibrator in every SQL dialect."""
    calibrator, _ = fit_calibrator(class_name, dataset)
    dialects = (None, "sqlite", "duckdb", "postgresql", "mysql", "spark", "standard")
    return {dialect: calibrator.to_sql(columns, dialect=dialect) for dialect in dialects}


def run_transformer(class_name):
    """Call the scikit-learn transformer and scoring methods."""
    probs, labels, _ = make_dataset("binary")
    calibrator = getattr(cb, class_name)()
    transformed = calibrator.fit_transform(probs, labels)
    return transformed, calibrator.transform(probs), calibrator.score(probs, labels), calibrator.get_feature_names_out()


def run_features():
    """Fit and export the default calibrator with features."""
    probs, labels, features = make_segmented()
    calibrator = cb.Calibrator().fit(probs, labels, features=features)
    return describe_calibrator(calibrator, probs, features=features), calibrator.to_sql("score", dialect="duckdb")


def run_partial_fit():
    """Fit temperature scaling in two batches."""
    probs, labels, _ = make_dataset("classes_5")
    calibrator = cb.TemperatureScaling().partial_fit(probs[:200], labels[:200]).partial_fit(probs[200:], labels[200:])
    return describe_calibrator(calibrator, probs)


def run_unlabeled_prior_shift():
    """Estimate a new prior from predictions alone."""
    probs = make_dataset("classes_3")[0]
    return describe_calibrator(cb.PriorShift(old_prior=[0.4, 0.3, 0.3]).fit(probs), probs)


def generate_cases():
    """Yield the name and function of each case."""
    for name in CALIBRATORS:
        for dataset in SMALL_DATASETS if name == "Calibrator" else COMMON_DATASETS:
            prefix = "invalid" if (name, dataset) == ("PriorShift", "multi_label") else "calibrators"
            yield f"{prefix}/{name}/{dataset}", partial(run_calibrator, name, dataset)
        yield f"calibrators/{name}/sql", partial(run_sql_export, name, "binary", "score")
        yield f"calibrators/{name}/transformer", partial(run_transformer, name)
    for name, dataset, options in VARIANTS:
        yield (
            f"calibrators/{name}/{format_variant(dataset, options)}",
            partial(run_calibrator, name, dataset, **options),
        )
    for name, dataset in (("TemperatureScaling", "classes_3"), ("PlattScaling", "multi_label")):
        yield f"calibrators/{name}/sql/{dataset}", partial(run_sql_export, name, dataset, ["a", "b", "c"])
    yield "calibrators/Calibrator/features", run_features
    yield "calibrators/TemperatureScaling/partial_fit", run_partial_fit
    yield "calibrators/PriorShift/unlabeled", run_unlabeled_prior_shift
    yield (
        "calibrators/reversed_scores",
        lambda: str(cb.PlattScaling().fit(1 - make_dataset("binary")[0], make_dataset("binary")[1])),
    )
    for dataset in ("binary", "classes_3"):
        yield f"calibrators/compare/{dataset}", partial(describe_call, "compare_calibrators", dataset, n_outer=3)
