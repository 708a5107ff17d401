"""A monitor over a model's deployment: score shifts, alarms, recalibration and restarts."""

import datetime

import numpy as np
import pytest
from matplotlib.figure import Figure
from samples import make_binary, make_multiclass
from scipy.special import expit, logit

import calibrant as cb


def run_deployment(get_shift, n_days, *, passes_raw_scores, passes_since=True):
    """Simulate a deployment whose labels mature after 30 days, and return the calibrator deployed at each alarm."""
    rng = np.random.default_rng(0)
    monitor = cb.Monitor(maturity=30)
    calibrators = []
    for day in range(n_days):
        raw_probs = expit(rng.normal(-2.5, 1, 2000))
        probs = calibrators[-1].predict_proba(raw_probs)[:, 1] if calibrators else raw_probs
        labels = rng.random(2000) < expit(logit(raw_probs) + get_shift(day))
        ids = day * 2000 + np.arange(2000)
        if monitor.update(probs, labels, time=day, ids=ids, raw_probs=raw_probs if passes_raw_scores else None).alarm:
            calibrators.append(monitor.calibrator())
            monitor.restart(since=day + 1 if passes_since else None)
    return calibrators


@pytest.mark.parametrize("passes_since", [False, True])
def test_deployment_with_one_shift_yields_one_calibrator(passes_since):
    (calibrator,) = run_deployment(
        lambda day: 0.6 * (day >= 20), 130, passes_raw_scores=False, passes_since=passes_since
    )
    assert logit(calibrator.predict_proba([0.05])[0, 1]) == pytest.approx(logit(0.05) + 0.6, abs=0.15)


def test_calibrator_after_second_shift_maps_raw_scores():
    _, calibrator = run_deployment(lambda day: 0.6 * (day >= 20) + 0.6 * (day >= 80), 120, passes_raw_scores=True)
    assert logit(calibrator.predict_proba([0.05])[0, 1]) == pytest.approx(logit(0.05) + 1.2, abs=0.15)


def test_calibrator_after_restart_without_raw_scores_requires_stack():
    probs, labels, _ = make_binary(3000, slope=1, shift=1.5)
    monitor = cb.Monitor().update(probs, labels)
    expected = monitor.calibrator().predict_proba(probs)
    monitor.restart().update(probs, labels)
    with pytest.raises(ValueError, match="raw_probs"):
        monitor.calibrator()
    assert monitor.calibrator(stack=True).predict_proba(probs) == pytest.approx(expected)


def test_restart_with_since_keeps_later_pending_samples():
    days = np.datetime64("2026-01-01") + np.arange(10).astype("timedelta64[D]")
    monitor = cb.Monitor().update([0.5] * 10, time=days, ids=range(10)).restart(since="2026-01-08")
    assert (monitor.status.set_aside, monitor.waiting) == (7, 3)
    assert (monitor.update_labels(range(10), [0, 1] * 5).n, monitor.status.repeated) == (3, 7)
    with pytest.raises(ValueError, match="since must be a date"):
        monitor.restart(since=3)


@pytest.mark.parametrize("maturity", [60, datetime.timedelta(days=60)])
def test_update_with_maturity_in_days_and_unix_times_raises(maturity):
    with pytest.raises(ValueError, match="Unix time"):
        cb.Monitor(maturity=maturity).update([0.5], [1], time=1_770_000_000)
    assert cb.Monitor(maturity=60 * 86_400).update([0.5], [1], time=1_770_000_000).waiting == 1


@pytest.mark.parametrize("digits", [1, 9])
def test_status_without_labels_reports_score_shift(digits):
    monitor = cb.Monitor()
    for day in range(12):
        assert not monitor.update(make_binary(400, seed=day)[0].round(digits), time=day).status.scores_shifted
    assert str(monitor).startswith("Quiet") and monitor.status.psi < 0.15
    monitor.update(make_binary(400)[0].round(digits) / 100, time=12)
    assert monitor.to_dict()["scores_shifted"] and not monitor.alarm
    assert str(monitor).startswith("The scores have shifted")
    assert monitor.plot(Figure().subplots()).lines[0].get_ydata()[-1] == monitor.status.psi > 2
    assert not monitor.update(make_binary(400)[0].round(digits), time=13).status.scores_shifted


def test_status_after_multiclass_score_shift_names_the_class():
    probs = make_multiclass(1000, 3)[0] * [3, 1, 0.2]
    probs /= probs.sum(axis=1, keepdims=True)
    assert "of class" in str(cb.Monitor().update(probs).update(probs[:, ::-1]))


def test_alarm_for_multi_label_input_names_label_and_group():
    rng, days = np.random.default_rng(0), np.arange(20).repeat(800)
    logits = rng.normal(-1, 1, (len(days), 3))
    sites = rng.choice(["north", "south"], len(days))
    true_probs = expit(logits + np.outer((days >= 15) & (sites == "south"), [0, 0, 1.0]))
    monitor = cb.Monitor(notion="multi-label", classes=["a", "b", "c"])
    status = monitor.update(expit(logits), rng.random(logits.shape) < true_probs, time=days, by=sites).status
    assert (status.label, status.groups, status.direction, status.since) == ("c", ["south"], "too low", 15)
    assert monitor.calibrator().predict_proba([[0.3] * 3])[0] == pytest.approx([0.3, 0.3, 0.42], abs=0.03)
    assert monitor.plot(Figure().subplots()).get_ylabel().startswith("Class c")


def test_score_shift_after_mistyped_year_is_detected():
    probs, monitor = make_binary(400)[0], cb.Monitor()
    monitor.update(probs, time=["2206-01-01", *["2026-01-01"] * 399])
    assert monitor.update(probs / 100, time="2026-01-02").status.scores_shifted


@pytest.mark.parametrize("classes", [["stay", "churn"], ["low", "medium", "high"]])
def test_calibrator_with_unsorted_classes_keeps_monitor_order(classes, tmp_path):
    rng = np.random.default_rng(0)
    probs = rng.dirichlet(np.arange(1, len(classes) + 1) ** 2, (16, 1000))
    labels = np.array(classes)[rng.multinomial(1, probs).argmax(axis=-1)]
    monitor = cb.Monitor(classes=classes).update(probs[0], labels[0], time=0)
    monitor.calibrator().save(tmp_path / "c.json")
    calibrator = cb.load(tmp_path / "c.json")
    for day in range(1, 16):
        monitor.update(calibrator.predict_proba(probs[day]), labels[day], time=day)
        calibrator.partial_fit(probs[day], labels[day], time=day)
    assert calibrator.classes_.tolist() == classes and not monitor.alarm
