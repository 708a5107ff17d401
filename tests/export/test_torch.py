"""The PyTorch module of a calibrator: results, gradients, dtypes, compilation and pickling."""

import copy
import pickle

import numpy as np
import pytest
import scipy.special
from samples import make_binary, make_dataset, make_multiclass

import calibrant as cb
from calibrant._calibration import CALIBRATOR_METHODS
from calibrant._calibration.fitted import get_calibrator_class

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("logits", [False, True])
@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("method", CALIBRATOR_METHODS)
def test_module_for_every_calibrator_matches_python_with_finite_gradients(method, n_classes, logits):
    probs, y, _ = make_dataset(n_classes, 600)
    scores = np.log(probs / (1 - probs) if n_classes == 2 else probs) if logits else probs
    calibrator = get_calibrator_class(method)(logits=logits, classes=list(range(n_classes))[::-1]).fit(
        scores, n_classes - 1 - y
    )
    inputs = torch.tensor(scores, requires_grad=True)
    calibrated = calibrator.to_torch()(inputs)
    assert calibrated.detach().numpy() == pytest.approx(calibrator.predict_proba(scores), abs=1e-6)
    if method != "histogram":  # a step function has no gradient
        assert torch.autograd.grad(calibrated[:, 0].sum(), inputs)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(2, 4, 4), (2, 4, 5, 4)])
def test_module_with_ambiguous_shape_requires_class_axis(shape):
    probs, y, _ = make_multiclass(600)
    calibrator = cb.TemperatureScaling(logits=True).fit(2 * np.log(probs), y)
    logits = np.random.default_rng(0).normal(size=shape)
    with pytest.raises(ValueError, match="class_axis=-1"):
        calibrator.predict_proba(logits)
    with pytest.raises(ValueError, match="class_axis=-1"):
        calibrator.to_torch()(torch.tensor(logits))
    for axis in (1, -1):
        module = copy.deepcopy(calibrator.to_torch(class_axis=axis))
        expected = scipy.special.softmax(logits / calibrator.temperature_, axis=axis)
        assert module(torch.tensor(logits)).numpy() == pytest.approx(expected, abs=1e-3)
        assert calibrator.predict_proba(logits, class_axis=axis) == pytest.approx(expected, abs=1e-3)


def test_module_with_bfloat16_sequences_keeps_shape_and_dtype():
    probs, y, _ = make_multiclass(600)
    calibrator, logits = cb.Calibrator(logits=True).fit(np.log(probs), y), torch.tensor(np.log(probs)).bfloat16()
    calibrated = torch.nn.Sequential(calibrator.to_torch()).bfloat16()(logits.reshape(20, 30, 4))
    assert (calibrated.shape, calibrated.dtype) == ((20, 30, 4), torch.bfloat16)
    expected = calibrator.predict_proba(logits.float())
    assert calibrated.float().reshape(600, 4).numpy() == pytest.approx(expected, abs=4e-3)
    with pytest.raises(ValueError, match="4 classes"):
        calibrator.to_torch()(logits[:, :3])


def test_module_with_features_or_multi_label_matches_python():
    probs, y, _ = make_binary(4000)
    features = {"site": np.array(["a", "b"])[np.arange(4000) % 2], "age": np.arange(4000.0) % 70}
    calibrator = cb.Calibrator().fit(probs, y * (features["site"] == "a"), features=features)
    calibrated = calibrator.to_torch()(torch.tensor(probs), features | {"age": torch.tensor(features["age"])})
    assert calibrated.numpy() == pytest.approx(calibrator.predict_proba(probs, features=features), abs=1e-6)
    probs, y, _ = make_multiclass(600)
    calibrator = cb.Calibrator(notion="multi-label").fit(probs, np.eye(4)[y])
    assert calibrator.to_torch()(torch.tensor(probs)).numpy() == pytest.approx(calibrator.transform(probs), abs=1e-6)


def test_module_by_default_uses_class_axis_of_fit():
    rng = np.random.default_rng(0)
    scores, masks = rng.normal(size=(8, 5, 6, 5)), rng.integers(5, size=(8, 6, 5))
    calibrator = cb.VectorScaling(logits=True).fit(scores, masks)
    assert calibrator.to_torch()(torch.tensor(scores)).numpy() == pytest.approx(calibrator.predict_proba(scores))


def test_module_in_float32_keeps_predicted_class():
    probs, y, _ = make_multiclass(bias=1.5)
    calibrator = cb.Calibrator(keep_predicted_class=True).fit(probs, y)
    float32_probs = probs.astype(np.float32)
    assert np.array_equal(calibrator.predict(float32_probs), probs.argmax(axis=1))
    assert np.array_equal(calibrator.to_torch()(torch.tensor(float32_probs)).argmax(dim=1), probs.argmax(axis=1))


def fit_numeric_features(n_classes):
    probs, y, _ = make_dataset(n_classes, 3000)
    rng = np.random.default_rng(0)
    features = {"age": np.where(rng.random(3000) < 0.1, np.nan, rng.uniform(20, 80, 3000))}
    features["member"] = rng.random(3000) < 0.5
    y = np.where((features["age"] > 50) & features["member"], 0, y)
    return cb.Calibrator().fit(probs, y, features=features), probs, features


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("method", CALIBRATOR_METHODS)
def test_module_for_every_calibrator_compiles_to_one_graph(method, n_classes):
    probs, y, _ = make_dataset(n_classes, 600)
    calibrator = get_calibrator_class(method)().fit(probs, y)
    torch.compiler.reset()
    compiled = torch.compile(calibrator.to_torch(), fullgraph=True, backend="eager")
    for n_samples in (600, 17):
        expected = calibrator.predict_proba(probs[:n_samples])
        assert compiled(torch.tensor(probs[:n_samples])).numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_module_with_numeric_features_compiles_to_one_graph(n_classes):
    calibrator, probs, features = fit_numeric_features(n_classes)
    assert any(correction and len(correction.forest.n_leaves) for correction in calibrator.feature_map_.corrections)
    tensors = {name: torch.tensor(values) for name, values in features.items()}
    expected = calibrator.predict_proba(probs, features=features)
    torch.compiler.reset()
    for module in (calibrator.to_torch(), torch.compile(calibrator.to_torch(), fullgraph=True, backend="eager")):
        assert module(torch.tensor(probs), tensors).numpy() == pytest.approx(expected, abs=1e-6)


def test_module_after_cast_keeps_constants_exact():
    probs, y, _ = make_multiclass(600)
    calibrator = cb.MatrixScaling().fit(probs, y)
    module = torch.nn.Sequential(calibrator.to_torch()).to(torch.bfloat16)
    assert module(torch.tensor(probs)).numpy() == pytest.approx(calibrator.predict_proba(probs), abs=1e-12)


def test_module_pickle_after_refit_is_unchanged_and_has_no_private_paths():
    probs, y, _ = make_multiclass(600)
    calibrator = cb.VectorScaling().fit(probs, y)
    module, expected = torch.nn.Sequential(calibrator.to_torch()), calibrator.predict_proba(probs)
    calibrator.fit(probs[:100], y[:100])
    pickled = pickle.dumps(module)
    assert b"calibrant._" not in pickled
    for restored in (pickle.loads(pickled), copy.deepcopy(module)):
        assert restored(torch.tensor(probs)).numpy() == pytest.approx(expected, abs=1e-12)


def test_module_after_many_refits_stays_within_recompile_limit():
    probs, y, _ = make_multiclass(600)
    torch.compiler.reset()
    for n_samples in range(100, 600, 40):
        calibrator = cb.TemperatureScaling().fit(probs[:n_samples], y[:n_samples])
        compiled = torch.compile(calibrator.to_torch(), fullgraph=True, backend="eager")
        assert compiled(torch.tensor(probs)).numpy() == pytest.approx(calibrator.predict_proba(probs))
