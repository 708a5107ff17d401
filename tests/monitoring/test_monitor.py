"""The alarm, the calibrator and the input validation of `Monitor`."""

import copy
import datetime
import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from samples import draw_labels, make_binary, make_multiclass
from scipy.special import expit, logit, softmax

import calibrant as cb
from calibrant._monitoring.monitor import get_engine

FIRST_DATE, DAY = np.datetime64("2026-01-01"), np.timedelta64(1, "D")


def simulate_drift(get_true_logits, n_days=60, drift_day=40, samples_per_day=1000):
    """Return probabilities, labels, dates and sites. The probabilities are calibrated before `drift_day`."""
    rng = np.random.default_rng(0)
    days = np.arange(n_days).repeat(samples_per_day)
    logits = rng.normal(-1, 1.3, len(days))
    sites = rng.choice(list("abcd"), len(days))
    true_logits = np.where(days >= drift_day, get_true_logits(logits, sites), logits)
    return expit(logits), rng.random(len(days)) < expit(true_logits), FIRST_DATE + days * DAY, sites


@pytest.mark.parametrize(
    ("get_true_logits", "direction", "groups"),
    [
        (lambda x, site: x + 0.5, "too low", None),
        (lambda x, site: x - 0.8 * (site == "c"), "too high", ["c"]),
        (lambda x, site: -0.7 + 0.6 * (x + 0.7), "over-confident", None),
    ],
)
def test_alarm_after_drift_reports_start_direction_and_groups(get_true_logits, direction, groups):
    probs, y, day, site = simulate_drift(get_true_logits)
    monitor, is_before = cb.Monitor(), day < FIRST_DATE + 40 * DAY
    assert not monitor.update(probs[is_before], y[is_before], time=day[is_before], by=site[is_before]).alarm
    assert str(monitor).startswith("Quiet: 40,000 rows") and monitor.since is None
    monitor.update(probs[~is_before], y[~is_before], time=day[~is_before], by=site[~is_before])
    assert monitor.alarm and monitor.direction == direction and sorted(monitor.groups) == (groups or list("abcd"))
    assert abs((monitor.since - datetime.date(2026, 2, 10)).days) <= 2 and str(monitor.since) in str(monitor)
    assert json.loads(json.dumps(monitor.to_dict()))["since"] == str(monitor.since)
    assert len(monitor.plot(Figure().subplots()).get_legend().get_texts()) == 4


@pytest.mark.parametrize("logits", [False, True])
def test_calibrator_after_alarm_corrects_shift_and_restart_clears_state(logits):
    probs, y, day, _ = simulate_drift(lambda x, site: x + 0.6, n_days=200, drift_day=150, samples_per_day=300)
    monitor = cb.Monitor(logits=logits).update(logit(probs) if logits else probs, y, time=day)
    x = np.array([-3.0, -1, 1])
    calibrated = monitor.calibrator().predict_proba(x if logits else expit(x))[:, 1]
    assert calibrated == pytest.approx(expit(x + 0.6), abs=0.025)
    assert (monitor.restart().alarm, monitor.n) == (False, 0)
    assert monitor.update(logit(probs) if logits else probs, y, time=day).n == 0


def test_alarm_after_drift_in_one_class_names_that_class():
    probs, _, _ = make_multiclass(20_000)
    is_after = np.arange(20_000) >= 12_000
    true_probs = softmax(np.log(probs) + np.outer(is_after, [0, 0, 0.7, 0]), axis=1)
    y = draw_labels(true_probs, np.random.default_rng(1))
    monitor = cb.Monitor(classes=list("abcd")).update(probs, np.array(list("abcd"))[y], time=np.arange(20_000) // 1000)
    assert (monitor.status.label, monitor.direction, monitor.since) == ("c", "too low", 12)
    observed_rate = np.mean(y[is_after] == 2)
    calibrated = monitor.calibrator().predict_proba(probs[is_after])
    assert abs(calibrated[:, 2].mean() - observed_rate) < abs(probs[is_after, 2].mean() - observed_rate) / 4


def test_alarm_with_many_classes_uses_top_label_confidence():
    probs, y, _ = make_multiclass(3000, 40)
    monitor = cb.Monitor().update(probs, y)
    assert (monitor.direction, monitor.since) == ("over-confident", 1) and "since about batch 1" in str(monitor)
    assert monitor.calibrator().predict_proba([0.6])[0, 1] < 0.45


def test_alarm_with_undersampling_accounts_for_weights():
    for shift in (0, 0.7):
        probs, y, day, _ = simulate_drift(lambda x, site, shift=shift: x + shift)
        weights = np.where(y, 1, 5 * (np.arange(len(y)) % 5 == 0))
        assert cb.Monitor().update(probs, y, time=day, sample_weight=weights).alarm == bool(shift)


def test_update_without_ids_counts_every_labeled_sample():
    probs, y, _ = make_binary(1000, slope=1)
    monitor = cb.Monitor().update(probs, [*y[:600], *[None] * 400])
    assert (monitor.n, monitor.waiting) == (600, 400) and "set a maturity" in str(monitor)
    assert (monitor.update(probs[600:], y[600:]).n, monitor.waiting) == (1000, 0)
    assert monitor.update(probs, y).update(probs, y).n == 3000


def test_future_date_makes_no_label_mature():
    monitor = cb.Monitor(maturity=30).update([0.5, 0.5], [0, 1], time=["2026-01-01", "2206-01-01"])
    assert (monitor.n, monitor.waiting) == (0, 2)


def test_maturity_with_early_positive_labels_prevents_false_alarm():
    """Each update resends all samples. Half of the negative labels arrive after ten days, and all others at once."""
    probs, y, day, _ = simulate_drift(lambda x, site: x, n_days=30, samples_per_day=300)
    immediate, delayed = cb.Monitor(), cb.Monitor(maturity=datetime.timedelta(10))
    for today in FIRST_DATE + np.arange(0, 30, 3) * DAY:
        is_labeled = y | (np.arange(len(y)) % 2 == 0) | (day + 10 * DAY <= today)
        labels, is_sent = np.where(is_labeled, y, np.nan), day <= today
        for monitor in (immediate, delayed):
            monitor.update(probs[is_sent], labels[is_sent], time=day[is_sent], ids=np.flatnonzero(is_sent))
    assert immediate.alarm and not delayed.alarm
    assert (delayed.n, delayed.waiting) == (18 * 300, 10 * 300)
    assert delayed.update(probs, y, time=day, ids=range(len(y)), now="2026-12-31").n == len(y)


def test_saved_monitor_continues_identically_with_bounded_history(tmp_path):
    probs, y, day, site = simulate_drift(lambda x, site: x + 1, n_days=240, drift_day=220, samples_per_day=40)
    monitor, history_lengths = cb.Monitor(), []
    for indices in np.split(np.arange(len(y)), 3):
        unsaved = copy.copy(monitor).update(probs[indices], y[indices], time=day[indices], by=site[indices])
        monitor.save(tmp_path / "m.json")
        monitor = cb.load(tmp_path / "m.json", kind=cb.Monitor)
        monitor.update(probs[indices], y[indices], time=day[indices], by=site[indices])
        assert monitor.status == unsaved.status
        history_lengths.append(len(get_engine(monitor).state.e_process.history))
    assert monitor.alarm and monitor.n == len(y) and history_lengths == [48] * 3


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([0.5], [1]), {}, "times of the same type"),
        (([0.5], [1]), {"time": "2026-01-01"}, "times of the same type"),
        (([0.5], [1]), {"time": 2, "by": "a"}, "groups with every batch"),
        (([[0.2, 0.3, 0.5]], [1]), {"time": 2}, "earlier ones had"),
        (([0.5, 1.5], [1, 0]), {"time": 2}, "outside"),
        (([0.5], [1]), {"time": 2, "now": "2026-01-01"}, "now must be"),
    ],
)
def test_invalid_batch_leaves_state_unchanged(arguments, options, message):
    monitor = cb.Monitor().update([0.5], [0], time=1)
    before = monitor.status
    with pytest.raises(ValueError, match=message):
        monitor.update(*arguments, **options)
    assert monitor.status == before


def test_monitor_with_invalid_options_raises():
    for options in ({"tolerance": -1}, {"false_alarms": 5}, {"maturity": "30d"}):
        with pytest.raises(ValueError, match="must be a number"):
            cb.Monitor(**options)
    with pytest.raises(ValueError, match="require the time of each sample"):
        cb.Monitor(maturity=3).update([0.5], [1])
    with pytest.raises(ValueError, match="no rows yet"):
        cb.Monitor().calibrator()
