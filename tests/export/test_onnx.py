"""ONNX exports, standalone and appended to another model, evaluated with onnxruntime."""

import numpy as np
import polars as pl
import pytest
from samples import CALIBRATOR_CLASSES, make_feature_calibrator, make_fitted_calibrator
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

import calibrant as cb

onnxruntime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
parametrize_score_types = pytest.mark.parametrize(
    ("n_classes", "logits"), [(2, False), (2, True), (3, False), (7, True)]
)


def run_model(model, **inputs):
    onnx.checker.check_model(model, full_check=True)
    return onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, inputs)


@pytest.mark.parametrize("calibrator_class", CALIBRATOR_CLASSES)
@parametrize_score_types
def test_to_onnx_for_every_calibrator_matches_python(calibrator_class, n_classes, logits):
    options = {"keep_predicted_class": True} if calibrator_class is cb.Calibrator and n_classes == 7 else {}
    calibrator, scores = make_fitted_calibrator(calibrator_class, n_classes, logits, **options)
    (result,) = run_model(calibrator.to_onnx(), scores=scores.reshape(len(scores), -1))
    assert result == pytest.approx(calibrator.predict_proba(scores), abs=1e-6)


@parametrize_score_types
def test_to_onnx_in_float32_stays_in_open_unit_interval(n_classes, logits):
    calibrator, scores = make_fitted_calibrator(cb.Calibrator, n_classes, logits)
    scores = scores.astype(np.float32)
    (result,) = run_model(calibrator.to_onnx(dtype="float32"), scores=scores.reshape(len(scores), -1))
    assert result.dtype == np.float32 and 0 < result.min() < result.max() < 1
    assert result == pytest.approx(calibrator.predict_proba(scores), abs=1e-5)


@pytest.mark.parametrize("n_classes", [2, 3, 40])
def test_to_onnx_with_every_feature_type_matches_python(n_classes):
    calibrator, scores, X = make_feature_calibrator(n_classes)
    assert any(calibrator.feature_map_.corrections)
    encoded = X.with_columns(pl.col(pl.String).fill_null(""), pl.exclude(pl.String).to_physical().cast(float))
    inputs = {column.name: column.to_numpy() for column in encoded}
    (result,) = run_model(calibrator.to_onnx(), scores=scores.reshape(len(X), -1), **inputs)
    assert result == pytest.approx(calibrator.predict_proba(scores, features=X), abs=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(
    ("estimator_class", "n_classes"), [(LogisticRegression, 2), (LogisticRegression, 3), (RandomForestClassifier, 3)]
)
def test_to_onnx_after_sklearn_model_appends_calibrated_output(estimator_class, n_classes, zipmap, tmp_path):
    X, y = make_classification(600, n_classes=n_classes, n_informative=4, random_state=0)
    X, model = X.astype(np.float32), estimator_class(random_state=0).fit(X[:300], y[:300])
    onnx_model = pytest.importorskip("skl2onnx").to_onnx(model, X[:1], options={"zipmap": zipmap})
    onnx.save(onnx_model, tmp_path / "model.onnx")
    labels, probs = run_model(onnx_model, X=X[300:])
    probs = np.array([list(row.values()) for row in probs]) if zipmap else probs
    calibrator = cb.Calibrator().fit(probs[:, 1] if n_classes == 2 else probs, y[300:])
    appended_labels, _, calibrated = run_model(calibrator.to_onnx(after=tmp_path / "model.onnx"), X=X[300:])
    assert np.array_equal(appended_labels, labels)
    assert calibrated == pytest.approx(calibrator.predict_proba(probs), abs=1e-4)
    with pytest.raises(ValueError, match="overwrite your model"):
        calibrator.to_onnx(tmp_path / "model.onnx", after=tmp_path / "model.onnx")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "opset"), [(True, None), (False, 11)])
def test_to_onnx_after_torch_model_appends_calibrated_output(dynamo, opset, tmp_path):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnxscript")
    network, x = torch.nn.Linear(3, 7).eval(), torch.randn(50, 3, generator=torch.Generator().manual_seed(0))
    torch.onnx.export(network, (x,), tmp_path / "model.onnx", input_names=["x"], dynamo=dynamo, opset_version=opset)
    calibrator = make_fitted_calibrator(cb.Calibrator, 7, True)[0]
    logits, calibrated = run_model(calibrator.to_onnx(after=tmp_path / "model.onnx"), x=x.numpy())
    assert calibrated == pytest.approx(calibrator.predict_proba(logits), abs=1e-6)


def test_to_onnx_after_model_with_ambiguous_outputs_requires_output_name():
    helper, calibrator = onnx.helper, make_fitted_calibrator(cb.PlattScaling, 2, False)[0]
    x, *outputs = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n"]) for name in "xab")
    nodes = [helper.make_node("Neg", ["x"], ["a"]), helper.make_node("Sigmoid", ["x"], ["b"])]
    graph = helper.make_graph(nodes, "two_outputs", [x], outputs)
    onnx_model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    with pytest.raises(ValueError, match="Name one with output="):
        calibrator.to_onnx(after=onnx_model)
    with pytest.raises(ValueError, match="none has that shape"):
        make_fitted_calibrator(cb.TemperatureScaling, 3, False)[0].to_onnx(after=onnx_model)
    result = run_model(calibrator.to_onnx(after=onnx_model, output="b"), x=np.zeros(1, np.float32))[-1]
    assert result == pytest.approx(calibrator.predict_proba([0.5]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("estimator_class", [LogisticRegression, RandomForestClassifier, MLPClassifier])
def test_to_onnx_after_model_with_named_classes_matches_by_name(estimator_class, zipmap):
    X, y = make_classification(600, random_state=0)
    X, y = X.astype(np.float32), np.array(["fraud", "ok"])[y]
    model = estimator_class(random_state=0).fit(X[:300], y[:300])
    onnx_model = pytest.importorskip("skl2onnx").to_onnx(model, X[:1], options={"zipmap": zipmap})
    fraud_probs = model.predict_proba(X[300:])[:, 0]
    calibrator = cb.PlattScaling(classes=["ok", "fraud"]).fit(fraud_probs, y[300:])
    calibrated = run_model(calibrator.to_onnx(after=onnx_model), X=X[300:])[-1]
    assert calibrated == pytest.approx(calibrator.transform(fraud_probs), abs=0.02)
    with pytest.raises(ValueError, match="could be that of 'fraud' or of 'ok'"):
        cb.PlattScaling().fit(fraud_probs, y[300:] == "fraud").to_onnx(after=onnx_model)
