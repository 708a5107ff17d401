"""Cases for scikit-learn, ONNX and PyTorch. Each case imports its own optional dependencies."""

from functools import partial

import numpy as np
from cases_calibrators import fit_calibrator
from inputs import compute_logits, make_binary, make_dataset
from serialization import describe_result

import calibrant as cb

EXPORTS = (("Calibrator", "binary"), ("Calibrator", "classes_3"), ("IsotonicCalibration", "binary"))


def run_classifier(cv, **fit_options):
    """Fit, apply and score a calibrated classifier."""
    from sklearn.naive_bayes import GaussianNB

    probs, labels, _ = make_binary()
    features = np.column_stack([probs, compute_logits(probs)])
    model = cb.CalibratedClassifier(GaussianNB(), cv=cv).fit(features, labels, **fit_options)
    scorers = [
        cb.make_scorer("calibration_error"),
        cb.make_scorer(cb.ece, bins=5),
        cb.make_scorer("clinical_panel", field="slope"),
    ]
    scores = [scorer(model, features, labels) for scorer in scorers]
    return repr(model), model.classes_, model.predict_proba(features), model.predict(features), scores


def run_onnx_export(class_name, dataset):
    """Run an exported ONNX model."""
    import onnxruntime

    calibrator, probs = fit_calibrator(class_name, dataset)
    calibrator.to_onnx("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    return session.get_modelmeta().custom_metadata_map, session.run(
        ["probabilities"], {"scores": probs.reshape(len(probs), -1)}
    )


def run_torch_export(class_name, dataset):
    """Run an exported PyTorch module."""
    import torch

    calibrator, probs = fit_calibrator(class_name, dataset)
    return calibrator.to_torch()(torch.as_tensor(probs)).numpy()


def run_torch_metric(measure):
    """Update a torchmetrics metric by `forward` and `update`."""
    import torch

    from calibrant.torch import CalibrationMetric

    probs, labels = map(torch.as_tensor, make_dataset("classes_3")[:2])
    metric = CalibrationMetric(measure, notion="top-label")
    batch_value = metric(probs[:200], labels[:200]).numpy()
    metric.update(probs[200:], labels[200:])
    return batch_value, metric.compute().numpy(), describe_result(metric.result())


def generate_cases():
    """Yield the name and function of each case."""
    yield "sklearn/cross_fitted", partial(run_classifier, 3)
    yield "sklearn/holdout", partial(run_classifier, 0.25)
    yield "sklearn/groups_time", partial(run_classifier, 3, groups=np.arange(400) // 5, time=np.arange(400) // 20)
    for name, dataset in EXPORTS:
        yield f"onnx/{name}/{dataset}", partial(run_onnx_export, name, dataset)
        yield f"torch/{name}/{dataset}", partial(run_torch_export, name, dataset)
    for measure in ("calibration_error", "ece"):
        yield f"torch/metric/{measure}", partial(run_torch_metric, measure)
