"""Behavior that all calibrators share."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from samples import CALIBRATOR_CLASSES, make_binary, make_dataset, make_multiclass
from scipy.special import logit, softmax
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import calibrant as cb

parametrize_methods = pytest.mark.parametrize("method", CALIBRATOR_CLASSES)
parametrize_n_classes = pytest.mark.parametrize("k", [2, 4])


def as_logits(probs):
    return logit(probs) if probs.ndim == 1 else np.log(probs)


@parametrize_methods
@parametrize_n_classes
def test_calibrator_reduces_held_out_log_loss(method, k):
    distortion = {"shift" if k == 2 else "bias": 0.7}
    probs, y, _ = make_dataset(k, 4000, slope=0.5, seed=0, **distortion)
    new_probs, y_new, _ = make_dataset(k, 4000, slope=0.5, seed=1, **distortion)
    calibrated = method().fit(probs, y).predict_proba(new_probs)
    assert calibrated.shape == (4000, k)
    assert calibrated.sum(axis=1) == pytest.approx(1)
    assert cb.log_loss(calibrated, y_new) < cb.log_loss(new_probs, y_new) - 0.01
    from_logits = method(logits=True).fit(as_logits(probs), y).predict_proba(as_logits(new_probs))
    assert np.abs(from_logits - calibrated).mean() < 2e-3


@parametrize_methods
@parametrize_n_classes
@pytest.mark.parametrize("case", ["separable", "certain", "constant", "absent class"])
def test_calibrator_on_degenerate_input_never_returns_0_or_1(method, k, case):
    probs, y, _ = make_multiclass(200, k)
    if case == "separable":
        y = probs.argmax(axis=1)
    elif case == "certain":
        probs[:100] = np.eye(k)[probs[:100].argmax(axis=1)]
    elif case == "constant":
        probs[:] = 1 / k
    else:
        y = y % max(2, k - 1)
    calibrated = method().fit(probs, y).predict_proba(np.vstack([probs, np.eye(k), softmax(80 * np.eye(k), axis=1)]))
    assert np.all((calibrated > 0) & (calibrated < 1))
    assert calibrated.sum(axis=1) == pytest.approx(1)


@parametrize_methods
@parametrize_n_classes
def test_sample_weight_is_relative_and_reduces_weighted_loss(method, k):
    probs, y, _ = make_dataset(k)
    weights = np.random.default_rng(0).lognormal(size=600) * np.where(y == 1, 4, 1)
    weights[:50] = 0
    calibrated = method().fit(probs, y, weights).predict_proba(probs)
    assert method().fit(probs[50:], y[50:], weights[50:] * 1e-5).predict_proba(probs) == pytest.approx(
        calibrated, abs=1e-4
    )
    unweighted = method().fit(probs, y).predict_proba(probs)
    assert cb.log_loss(calibrated, y, sample_weight=weights) < cb.log_loss(unweighted, y, sample_weight=weights)


@parametrize_methods
@parametrize_n_classes
def test_calibrator_follows_sklearn_conventions(method, k):
    probs, y, _ = make_dataset(k)
    names = np.array(list("zyxw"))[:k]
    calibrator = method(classes=names)
    with pytest.raises(NotFittedError):
        calibrator.predict_proba(probs)
    pipeline = make_pipeline(FunctionTransformer(), clone(calibrator)).fit(probs, names[y])
    calibrated = pickle.loads(pickle.dumps(pipeline)).predict_proba(probs)
    assert np.array_equal(calibrated, calibrator.fit_transform(probs, names[y]))
    assert np.array_equal(pipeline.predict(probs), np.sort(names)[calibrated.argmax(axis=1)])
    assert calibrated == pytest.approx(method().fit(probs, y).predict_proba(probs)[:, ::-1])
    assert calibrator.predict_proba(probs[:1]) == pytest.approx(calibrated[:1])
    with pytest.raises(ValueError, match="fitted on"):
        calibrator.predict_proba(np.full((1, 5), 0.2))
    with pytest.raises(ValueError, match="logits=True"):
        calibrator.predict_proba(as_logits(probs))


@parametrize_methods
def test_fit_on_reversed_scores_warns_at_call_site(method):
    probs, y, _ = make_binary()
    with pytest.warns(cb.ReversedScoresWarning, match="wrong way") as caught:
        method().fit(1 - probs, y)
    assert caught.pop(cb.ReversedScoresWarning).filename == __file__


def test_predict_proba_matches_frame_columns_by_name():
    probs, y, _ = make_multiclass(300, 3)
    frame = pd.DataFrame(probs, columns=["a", "b", "c"])
    calibrator = cb.VectorScaling().fit(frame, y)
    assert np.array_equal(calibrator.predict_proba(frame[["c", "a", "b"]]), calibrator.predict_proba(probs))


@pytest.mark.parametrize("method", [cb.Calibrator, cb.VectorScaling, cb.MatrixScaling, cb.StructuredMatrixScaling])
def test_fit_on_saturated_logits_recovers_true_probabilities(method):
    probs, y, true_probs = make_multiclass(4000)
    scores = 1e3 * np.log(probs)
    assert np.abs(method(logits=True).fit(scores, y).predict_proba(scores) - true_probs).mean() < 0.015


@pytest.fixture
def scores_file(tmp_path):
    probs, y, _ = make_binary(200)
    pd.DataFrame({"prob": probs, "label": y}).to_csv(tmp_path / "scores.csv", index=False)
    return tmp_path / "scores.csv"


@pytest.mark.parametrize("method", [method for method in CALIBRATOR_CLASSES if method is not cb.OnlineCalibrator])
def test_fit_command_matches_estimator_with_default_parameters(method, scores_file, run, tmp_path):
    probs, y, _ = make_binary(200)
    assert run("fit", scores_file, "--method", method.method, "-o", tmp_path / "c.json").status == 0
    loaded = cb.load(tmp_path / "c.json", kind=method)
    assert loaded.predict_proba(probs) == pytest.approx(method().fit(probs, y).predict_proba(probs), rel=1e-9)


def test_fit_and_apply_commands_do_not_import_sklearn(scores_file):
    script = """
import contextlib, sys
from calibrant._cli import main
for command in ("fit scores.csv -o c.json", "apply c.json scores.csv -o out.csv"):
    with contextlib.suppress(SystemExit):
        main(command.split())
assert "sklearn" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=scores_file.parent, check=True)
    assert (scores_file.parent / "out.csv").exists()
