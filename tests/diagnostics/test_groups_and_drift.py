"""Differences in calibration between groups, classes and periods."""

import pickle

import numpy as np
import polars as pl
import pytest
from samples import draw_labels, is_within_binomial_bound, make_binary
from scipy.special import expit, logit

import calibrant as cb


def make_covariate_drift(seed, n_samples=1500, late_shift=0.0):
    """Return predictions that increase over time, with labels from one miscalibrated curve.

    `late_shift` is added to the true log-odds of the last third of the samples.
    """
    rng = np.random.default_rng(seed)
    logits = rng.normal(np.linspace(-2, 1, n_samples), 1.2)
    return expit(logits), rng.random(n_samples) < expit(
        0.6 * logits - 0.4 + late_shift * (np.arange(n_samples) >= 2 * n_samples // 3)
    )


@pytest.mark.simulation
def test_report_common_curve_controls_false_group_and_time_differences():
    n_rejections = 0
    for seed in range(60):
        report = cb.report(*make_covariate_drift(seed), by=np.arange(1500) // 250, time=np.arange(1500)).to_dict()
        n_rejections += bool(report["time"]["changes"]) or any(group["differs"] for group in report["groups"])
    assert is_within_binomial_bound(n_rejections, 60)


@pytest.mark.simulation
def test_report_calibrated_groups_controls_false_positive_rate():
    n_rejections = 0
    for seed in range(40):
        groups = cb.report(*make_binary(900, slope=1, seed=seed)[:2], by=np.arange(900) % 9).to_dict()["groups"]
        n_rejections += any(group["miscalibrated"] or group["differs"] for group in groups)
    assert is_within_binomial_bound(n_rejections, 40)


def test_timeline_step_change_is_detected():
    days = np.datetime64("2026-01-01") + (np.arange(9000) // 30).astype("timedelta64[D]")
    timeline = cb.report(*make_covariate_drift(0, 9000, late_shift=0.7), time=days).to_dict()["time"]
    assert len(timeline["changes"]) == 1
    assert abs(np.datetime64(timeline["changes"][0]) - days[6000]) <= np.timedelta64(12, "D")
    assert sum(period["error"]["n"] for period in timeline["periods"]) == 9000


def test_groups_one_shifted_among_100_is_flagged():
    probs, y, _ = make_binary(40_000, slope=1)
    by = np.arange(40_000) % 100
    y[by == 7] = np.random.default_rng(1).random(400) < expit(logit(probs[by == 7]) + 1)
    groups = cb.report(probs, y, by=by).to_dict()["groups"]
    assert [group["name"] for group in groups if group["differs"]] == [7]
    assert [group["name"] for group in groups if group["miscalibrated"]] == [7]


def test_report_ambiguous_date_strings_raises():
    with pytest.raises(ValueError, match="03/04/2026"):
        cb.report([0.2, 0.8], [0, 1], time=["03/04/2026", "04/04/2026"])


def test_group_lazy_error_survives_input_mutation_and_pickling():
    rng = np.random.default_rng(5)
    probs, by = rng.random(6000), rng.integers(60, size=6000)
    y = rng.random(6000) < probs
    first, second = (cb.report(probs, y, by=by).models["Model"].groups for _ in range(2))
    expected = [group.error for group in first]
    probs[:] = 0.5
    assert [group.error for group in pickle.loads(pickle.dumps(second))] == expected
    assert [(group.n, group.pvalue) for group in second] == [(error.n, error.pvalue) for error in expected]


def test_worst_classes_one_shifted_among_120_is_flagged():
    rng = np.random.default_rng(6)
    probs = rng.dirichlet(np.full(120, 0.2), 12_000)
    true_probs = probs * np.where(np.arange(120) == 77, 1.7, 1)
    y = draw_labels(true_probs / true_probs.sum(axis=1, keepdims=True), rng)
    error = cb.calibration_error(probs, y, notion="class-wise")
    assert error.significant and error.per_class[77].pvalue < 0.05 / 120
    worst_classes = cb.report(probs, y, notion="top-label").models["Model"].worst_classes
    assert [result.name for result in worst_classes if result.miscalibrated] == [worst_classes[0].name] == [77]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_groups_with_under_two_undersampled_negatives_are_not_flagged(run, tmp_path, monkeypatch, is_streamed):
    rng = np.random.default_rng(0)
    probs = expit(rng.normal(-2.5, 1.2, 8000))
    y = rng.random(8000) < probs
    mask = y | (rng.random(8000) < 1 / 500)
    frame = pl.DataFrame({"prob": probs, "label": y, "w": np.where(y, 1, 500), "site": np.arange(8000) % 12})
    frame = frame.filter(mask)
    assert {0, 1} <= set(frame.group_by("site").agg((~pl.col("label")).sum())["label"])
    frame.write_csv(tmp_path / "a.csv")
    monkeypatch.setattr("calibrant._io.loading.MAX_ROWS", 400 if is_streamed else 10**6)
    groups = run("report", tmp_path / "a.csv", "--weight", "w", "--by", "site", "--json").json["groups"]
    assert [group["name"] for group in groups if group["miscalibrated"] or group["differs"]] == []
