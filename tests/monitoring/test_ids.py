"""With ids, each sample counts once, in whatever order its prediction and its labels arrive."""

import copy
import pickle
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import make_binary, make_multiclass

import calibrant as cb

PROBS, LABELS, _ = make_binary(2000, slope=1)
PROBS, IDS, DAYS = PROBS.round(2), np.arange(2000), np.arange(2000) // 100
ORDER = np.random.default_rng(0).permutation(2000)


@pytest.mark.parametrize("order", [IDS, ORDER, np.argsort(LABELS)], ids=["same", "shuffled", "by label"])
def test_update_with_resent_day_counts_late_labels_once(order):
    partial_labels = np.where(IDS % 10 < 3, np.nan, LABELS)
    monitor = cb.Monitor().update(PROBS, partial_labels, time=1, ids=IDS)
    assert (monitor.n, monitor.waiting) == (1400, 600)
    monitor.update(PROBS[order], LABELS[order], time=1, ids=order)
    assert (monitor.n, monitor.waiting, monitor.status.repeated) == (2000, 0, 1400)


@given(st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 11), min_size=1, max_size=8)), max_size=8))
def test_sample_counts_for_any_call_sequence_match_set_operations(calls):
    monitor, predicted, labeled = cb.Monitor().update([PROBS[0]], ids=[0]), {0}, set()
    for is_label, ids in calls:
        (labeled if is_label else predicted).update(ids)
        status = (monitor.update_labels(ids, LABELS[ids]) if is_label else monitor.update(PROBS[ids], ids=ids)).status
        expected = len(predicted & labeled), len(predicted - labeled), len(labeled - predicted)
        assert (status.n, status.waiting, status.unmatched) == expected


def build_inputs(name):
    """Return the monitor's options, scores, a function from sample indices to outcomes, and other columns."""
    probs, labels, _ = make_multiclass(2000, 3)
    names = np.array(["cat", "dog", "fox"])
    multi_labels = np.eye(3)[labels]
    multi_labels[::7, 0] = -1
    return {
        "binary": ({}, PROBS, LABELS.take, {}),
        "frame": ({}, pd.DataFrame(probs, columns=names), names[labels].take, {}),
        "logits": ({"logits": True, "ignore_label": 2}, np.log(probs), labels.take, {}),
        "counts": ({}, PROBS, lambda indices: cb.Counts(3 * LABELS[indices], 3 + indices % 9), {}),
        "soft labels": ({}, PROBS, lambda indices: cb.SoftLabels(0.2 + LABELS[indices] / 2), {}),
        "multi-label": (
            {"notion": "multi-label", "ignore_label": -1},
            probs,
            lambda indices: multi_labels[indices],
            {"by": IDS % 2},
        ),
        "design": ({}, PROBS, LABELS.take, {"by": names[IDS % 3], "clusters": IDS // 4, "sample_weight": IDS % 5 / 3}),
    }[name]


@pytest.mark.parametrize("name", ["binary", "frame", "logits", "counts", "soft labels", "multi-label", "design"])
def test_update_labels_after_reload_matches_immediate_labels(name, tmp_path):
    options, probs, get_outcomes, columns = build_inputs(name)
    expected = cb.Monitor(**options).update(probs, get_outcomes(IDS), time=DAYS, **columns)
    cb.Monitor(**options).update(probs, time=DAYS, ids=IDS, **columns).save(tmp_path / "m.db")
    monitor = cb.load(tmp_path / "m.db").update_labels(ORDER, get_outcomes(ORDER))
    assert (monitor.n, monitor.waiting) == (expected.n, 0)
    assert monitor.status.evidence == pytest.approx(expected.status.evidence, rel=1e-6)
    assert monitor.calibrator().predict_proba(probs) == pytest.approx(expected.calibrator().predict_proba(probs))
    assert cb.load(tmp_path / "m.db").waiting == 2000  # loading made a copy


@pytest.mark.parametrize("convert", [list, np.array, pd.Series, pl.Series], ids=lambda convert: convert.__module__)
def test_ids_in_any_container_or_type_match(convert):
    text_ids = ["a", "007", "é" * 20, str(uuid.UUID(int=5)), str(2**64 - 1)]
    monitor = cb.Monitor().update([0.5] * 8, ids=[7, 8, -9, *text_ids[:3], uuid.UUID(int=5), 2**64 - 1])
    monitor.update_labels(convert([7.0]), [1]).update_labels(convert(["8", " -9"]), [0, 1])
    monitor.update_labels(convert(text_ids[:2]), [0, 1]).update_labels(convert(text_ids[2:]), [0, 1, 0])
    assert (monitor.n, monitor.waiting, monitor.status.unmatched) == (8, 0, 0)


def test_label_before_maturity_can_be_revised():
    monitor = cb.Monitor(maturity=30).update(PROBS, np.zeros(2000), time=DAYS, ids=IDS)
    assert (monitor.update_labels(IDS, LABELS, now=35).n, monitor.waiting) == (600, 1400)
    assert monitor.update_labels([], [], now=60).n == 2000
    expected = cb.Monitor().update(PROBS, LABELS, time=DAYS).status.evidence
    assert monitor.update_labels(IDS, 1 - LABELS, now=61).status.evidence == pytest.approx(expected)


def test_store_with_millions_of_pending_samples_keeps_all():
    ids = np.arange(2_100_000)
    monitor = cb.Monitor().update(np.full(len(ids), 0.5), ids=ids)
    assert (monitor.update_labels(ids[::10_000], ids[:210] % 2).n, monitor.waiting) == (210, len(ids) - 210)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda monitor: pickle.loads(pickle.dumps(monitor))])
def test_copy_of_monitor_has_independent_store(clone):
    monitor = cb.Monitor().update(PROBS, ids=IDS)
    assert clone(monitor).update_labels(IDS, LABELS).n == monitor.update_labels(IDS, LABELS).n == 2000


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda monitor: monitor.update([0.5, 0.5], [1, 0], time=2, ids=[3, 1]), "different time at row 1"),
        (lambda monitor: monitor.update([0.5, 0.5], [1, 0], time=[1, 2], ids=[3, 3]), "different time"),
        (lambda monitor: monitor.update([0.5], [1], time=1), "ids is required with every batch"),
        (lambda monitor: monitor.update([0.5, 0.5], time=1, ids=["x", None]), "id is missing"),
        (lambda monitor: monitor.update([0.5], time=1, ids=[2.0**60]), "not an exact integer"),
        (lambda monitor: monitor.update([0.5], time=1, ids=[3, 4]), "one value for each"),
        (lambda monitor: monitor.update([1.5], time=1, ids=[3]), "outside"),
        (lambda monitor: monitor.update_labels([1, 2], [1]), "Lengths differ"),
        (lambda monitor: monitor.update_labels([1, 2], [1, 5]), "not 0/1"),
    ],
)
def test_invalid_call_with_ids_leaves_state_unchanged(call, message):
    monitor = cb.Monitor().update([0.5, 0.5], time=1, ids=[1, 2])
    with pytest.raises(ValueError, match=message):
        call(monitor)
    assert monitor.update([0.5], [1], time=5, ids=[3]).update_labels([1, 2], [0, 1]).n == 3


def test_update_labels_without_earlier_ids_raises():
    with pytest.raises(ValueError, match="no predictions with ids"):
        cb.Monitor().update([0.5], [1]).update_labels([1], [1])


def test_update_with_first_ids_excludes_already_counted_times():
    monitor = cb.Monitor().update(PROBS[:500], LABELS[:500], time=DAYS[:500])
    status = monitor.update(PROBS, LABELS, time=DAYS, ids=IDS).status
    assert (status.n, status.set_aside) == (2000, 500)


def test_load_of_damaged_database_raises(tmp_path):
    cb.Monitor().update(PROBS, ids=IDS).save(path := tmp_path / "m.db")
    with pytest.raises(ValueError, match="not a calibrator"):
        cb.load(path, kind=cb.Calibrator)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="damaged"):
        cb.load(path)


@pytest.mark.parametrize("name", ["binary", "frame"])
def test_labels_split_by_class_are_withheld_until_complete(name):
    _, probs, get_outcomes, _ = build_inputs(name)
    labels = get_outcomes(IDS)
    monitor = cb.Monitor().update(probs, time=DAYS // 10, ids=IDS)
    for label in np.unique(labels):
        assert monitor.n == 0
        monitor.update_labels(IDS[labels == label], labels[labels == label])
        assert monitor.n == 2000 or "Send every outcome" in str(monitor)
    assert monitor.status.evidence == pytest.approx(cb.Monitor().update(probs, labels, time=DAYS // 10).status.evidence)


def test_fully_labeled_step_without_events_is_counted():
    assert cb.Monitor().update(PROBS, np.where(DAYS, np.nan, 0), time=DAYS, ids=IDS).n == 100


def test_byte_ids_with_trailing_zeros_match():
    ids = [uuid.UUID(int=number << 64).bytes for number in (255, 256, 32)]
    assert cb.Monitor().update([0.5] * 3, ids=ids).update_labels(pl.Series(ids), [0, 1, 0]).n == 3


def test_alarm_start_with_labels_in_reverse_order_follows_time_order():
    rng, days = np.random.default_rng(0), np.arange(40).repeat(1000)
    probs, ids = rng.uniform(0.1, 0.4, len(days)), np.arange(len(days))
    labels = rng.random(len(days)) < probs + 0.1 * (days >= 30)
    monitor = cb.Monitor().update(probs, time=days, ids=ids)
    for day in range(39, -1, -1):
        monitor.update_labels(ids[days == day], labels[days == day])
    assert (monitor.since, monitor.status.observed) == (30, pytest.approx(labels[days >= 30].mean()))


@pytest.mark.parametrize("interval", [1, 10])
def test_revisions_after_maturing_update_are_counted(interval, tmp_path):
    monitor = cb.Monitor(maturity=interval)
    for day in range(0, 20 + interval, interval):
        is_new = DAYS // interval == day // interval
        is_due = DAYS // interval == day // interval - 1
        monitor.update(PROBS[is_new], np.zeros(is_new.sum()), time=day, ids=IDS[is_new])
        monitor.save(tmp_path / "m.db")
        monitor = cb.load(tmp_path / "m.db")
        for indices in np.array_split(np.flatnonzero(is_due & (LABELS == 1)), 2):
            monitor.update_labels(IDS[indices], LABELS[indices], now=day)
    expected = cb.Monitor().update(PROBS, LABELS, time=DAYS // interval * interval)
    assert (monitor.n, monitor.alarm) == (2000, False)
    assert monitor.status.evidence == pytest.approx(expected.status.evidence)


@pytest.mark.parametrize("labels_first", [False, True])
def test_placeholder_labels_are_replaced_in_either_arrival_order(labels_first):
    monitor = cb.Monitor(maturity=3).update(PROBS[:1], [0], time=0, ids=IDS[:1])
    if labels_first:
        monitor.update_labels(IDS, LABELS)
    for indices in np.split(np.arange(1, 2000), range(99, 1999, 100)):
        monitor.update(PROBS[indices], np.zeros(len(indices)), time=DAYS[indices], ids=IDS[indices])
    if not labels_first:
        monitor.update_labels(IDS, LABELS)
    assert (monitor.n, monitor.alarm) == (1700, False)


@pytest.mark.parametrize("label_delay", [-1, 1, 3])
def test_resent_placeholder_labels_do_not_replace_separate_labels(label_delay, tmp_path):
    monitor = cb.Monitor(maturity=3)
    for day in range(23):
        in_window = (day - 5 < DAYS) & (day >= DAYS)
        monitor.update(PROBS[in_window], np.zeros(in_window.sum()), time=DAYS[in_window], ids=IDS[in_window], now=day)
        is_due = (np.maximum(DAYS + label_delay, 0) == day) & (LABELS == 1)
        monitor.update_labels(IDS[is_due], LABELS[is_due]).save(tmp_path / "m.db")
        monitor = cb.load(tmp_path / "m.db")
    assert (monitor.n, monitor.alarm) == (2000, False)
    assert monitor.status.evidence == pytest.approx(cb.Monitor().update(PROBS, LABELS, time=DAYS).status.evidence)


@pytest.mark.parametrize("now", [1, 5], ids=["pending", "counted"])
@pytest.mark.parametrize(
    ("sources", "expected_index"),
    [("prediction prediction", 1), ("prediction separate prediction", 1), ("prediction separate separate", 2)],
)
def test_last_separate_label_takes_precedence(sources, expected_index, now):
    versions = [LABELS, LABELS if sources.endswith("separate prediction") else LABELS[ORDER], np.zeros(2000)]
    monitor = cb.Monitor(maturity=3)
    for source, labels in zip(sources.split(), versions, strict=False):
        if source == "separate":
            monitor.update_labels(IDS, labels)
        else:
            monitor.update(PROBS, labels, time=1, ids=IDS, now=now)
    monitor.update_labels([], [], now=5)
    expected = cb.Monitor().update(PROBS, versions[expected_index], time=1)
    assert (monitor.n, monitor.status.evidence) == (2000, pytest.approx(expected.status.evidence))


@pytest.mark.parametrize("sign", [1, -1])
def test_label_pages_sorted_by_outcome_raise_no_alarm(sign):
    probs, labels, _ = make_binary(20_000, slope=1)
    ids = np.arange(20_000)
    monitor = cb.Monitor().update(probs[:15_000], labels[:15_000], time=ids[:15_000] // 1000, ids=ids[:15_000])
    monitor.update(probs[15_000:], time=15, ids=ids[15_000:])
    for page in np.array_split(15_000 + np.argsort(sign * labels[15_000:]), 7):
        monitor.update_labels(page, labels[page])
    assert (monitor.n, monitor.alarm) == (20_000, False)


def test_update_with_outlying_time_raises():
    times = np.datetime64("2026-03-01") + DAYS.astype("timedelta64[D]")
    times[5] = np.datetime64("2026-12-03")
    for call in (cb.Monitor(maturity=3).update, cb.OnlineCalibrator().partial_fit):
        with pytest.raises(ValueError, match="time=2026-12-03 is far after the other times, which end at 2026-03-20"):
            call(PROBS, LABELS, time=times)


def test_changed_final_labels_are_reported_once_until_restart(tmp_path):
    monitor = cb.Monitor(maturity=3)
    is_delivered = (LABELS == 1) & ((DAYS != 5) | (IDS % 2 == 0))
    for day in range(20):
        indices = np.flatnonzero(day == DAYS)
        monitor.update(PROBS[indices], np.zeros(100), time=day, ids=indices)
        monitor.update_labels(indices[is_delivered[indices]], LABELS[indices][is_delivered[indices]])
    assert monitor.update(PROBS, np.zeros(2000), time=DAYS, ids=IDS).status.overdue == 0
    expected = np.count_nonzero((LABELS == 1) & ~is_delivered)
    for _ in range(2):
        monitor.update_labels(IDS, LABELS).save(tmp_path / "m.db")
        monitor = cb.load(tmp_path / "m.db")
        assert monitor.status.overdue == expected > 0
    assert f"{expected} labels arrived or changed after the maturity of 3" in str(monitor)
    assert monitor.restart().update_labels(IDS, 1 - LABELS).status.overdue == 0


@pytest.mark.parametrize(("maturity", "expected"), [(2, 180), (3, 0)])
def test_labels_that_arrive_after_maturity_are_reported(maturity, expected):
    monitor, arrival_days = cb.Monitor(maturity=maturity), DAYS + 2 + (IDS % 10 == 0)
    for day in range(21):
        monitor.update(PROBS[day == DAYS], time=day, ids=IDS[day == DAYS])
        monitor.update_labels(IDS[arrival_days == day], LABELS[arrival_days == day], now=day)
    assert monitor.status.overdue == expected
