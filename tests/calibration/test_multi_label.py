"""Multi-label input, with and without masked labels, in the metrics, the calibrators and the report."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from samples import make_binary
from scipy.special import logit

import calibrant as cb

MULTI_LABEL = {"notion": "multi-label"}


def make_multi_label(n_labels=3, n_samples=1200, masked=False):
    """Return probabilities and labels, of which only label 0 is miscalibrated. Masked labels are -100."""
    columns = [make_binary(n_samples, slope=1 if label else 0.5, seed=label) for label in range(n_labels)]
    probs, y, _ = np.stack(columns, axis=-1)
    mask_rates = np.linspace(0.1, 0.7, n_labels) if masked else 0
    is_masked = np.random.default_rng(0).random((n_samples, n_labels)) < mask_rates
    return probs, np.where(is_masked, -100, y.astype(int))


def split_labels(probs, y):
    """Return the scores and labels of each column, without its masked samples."""
    return [(scores[labels >= 0], labels[labels >= 0]) for scores, labels in zip(probs.T, y.T, strict=True)]


@pytest.mark.parametrize("metric", ["ece", "mce", "brier_score", "log_loss"])
def test_metric_averages_labels_over_their_observed_samples(metric, tmp_path):
    probs, y = make_multi_label(masked=True)
    expected = pytest.approx(np.mean([getattr(cb, metric)(*problem) for problem in split_labels(probs, y)]))
    assert getattr(cb, metric)(probs, y, ignore_label=-100, **MULTI_LABEL) == expected
    cb.Accumulator(notions="multi-label", ignore_label=-100).update(probs[:2], y[:2]).save(tmp_path / "a.json")
    assert getattr(cb.load(tmp_path / "a.json").update(probs[2:], y[2:]), metric)() == expected


def test_error_oof_and_compare_skip_masked_labels():
    probs, y = make_multi_label(masked=True)
    result = cb.calibration_error(probs, y, ignore_label=-100, **MULTI_LABEL)
    assert result.per_class[2].estimate == cb.calibration_error(*split_labels(probs, y)[2]).estimate
    assert np.array_equal(np.isnan(cb.recalibrate_oof(probs, y, ignore_label=-100, **MULTI_LABEL)), y < 0)
    models = {"a": probs, "b": probs**2}
    brier = cb.compare(models, y, ignore_label=-100, **MULTI_LABEL).differences[1].estimate
    brier_a, brier_b = (cb.brier_score(scores, y, ignore_label=-100, **MULTI_LABEL) for scores in models.values())
    assert brier == pytest.approx(brier_b - brier_a)
    y[:, 1] = -100
    with pytest.raises(ValueError, match="Every row of label 1"):
        cb.ece(probs, y, ignore_label=-100, **MULTI_LABEL)


@pytest.mark.parametrize("method", [cb.Calibrator, cb.PlattScaling, cb.IsotonicCalibration, cb.TemperatureScaling])
@pytest.mark.parametrize("k", [2, 3])
@pytest.mark.parametrize("logits", [False, True])
def test_calibrator_equals_separate_fit_per_label(method, k, logits, tmp_path):
    probs, y = make_multi_label(k, masked=True)
    scores = logit(probs) if logits else probs
    method(logits=logits).fit(scores, y, ignore_label=-100, **MULTI_LABEL).save(tmp_path / "c.json")
    fitted = cb.load(tmp_path / "c.json")
    expected = np.empty(scores.shape)
    for label, problem in enumerate(split_labels(scores, y)):
        expected[:, label] = method(logits=logits).fit(*problem).predict_proba(scores[:, label])[:, 1]
    assert fitted.predict_proba(scores) == pytest.approx(expected)
    assert np.array_equal(fitted.predict(scores), expected > 0.5)
    with closing(sqlite3.connect(":memory:")) as database:
        names = list("abc"[:k])
        query = f"SELECT {', '.join(fitted.to_sql(names))} FROM (SELECT {', '.join(f'? AS {name}' for name in names)})"
        assert database.execute(query, scores[0]).fetchone() == pytest.approx(expected[0])


def test_onnx_export_and_accumulator_match_calibrator():
    probs, y = make_multi_label(2)
    fitted = cb.Calibrator(**MULTI_LABEL).fit(probs, y)
    streamed = cb.Accumulator(notions="multi-label").update(probs, y).calibrator()
    assert streamed.predict_proba(probs) == pytest.approx(fitted.predict_proba(probs))
    session = pytest.importorskip("onnxruntime").InferenceSession(fitted.to_onnx().SerializeToString())
    assert session.run(None, {"scores": probs})[0] == pytest.approx(fitted.predict_proba(probs))


@pytest.mark.parametrize("masked", [False, True])
def test_report_flags_miscalibrated_label_and_suggests_working_code(masked):
    probs, y = make_multi_label(n_samples=3000, masked=masked)
    options = MULTI_LABEL | {"ignore_label": -100}
    report = cb.report(probs, y, by=np.arange(3000) % 2, time=np.arange(3000), **options)
    model, expected = report.models["Model"], cb.calibration_error(probs, y, **options)
    assert (model.error.n, model.error.estimate) == (3000, pytest.approx(expected.estimate))
    assert [label.name for label in model.worst_classes if label.miscalibrated] == [0]
    assert "The worst labels" in report.to_html()
    assert report.to_dict()["metrics"]["brier"] == cb.brier_score(probs, y, **options)
    exec(report.remedies["Model"], scope := {"calibrant": cb, "probs": probs, "y": y})
    assert cb.brier_score(scope["calibrator"].predict_proba(probs), y, **options) < model.metrics["brier"]


def test_multi_label_input_without_notion_raises_with_working_hint():
    probs, y = make_multi_label()
    for call in (cb.report, cb.Calibrator().fit):
        with pytest.raises(ValueError, match='notion="multi-label"'):
            call(probs, y)
        call(probs, y, **MULTI_LABEL)
