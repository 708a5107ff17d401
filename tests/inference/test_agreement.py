"""Consistency between results that answer related questions."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import make_binary, make_dataset, make_multiclass
from scipy.special import expit, logit

import calibrant as cb

SEEDS, SLOPES = st.integers(0, 1000), st.sampled_from([0.7, 0.85, 0.93, 1.0])


@given(SEEDS, SLOPES, st.sampled_from([2, 2, 3]), st.sampled_from([0.5, 0.8, 0.99, 0.999]))
def test_estimate_any_confidence_level_is_unchanged(seed, slope, n_classes, level):
    options = {"n": 400, "shift": 0.2} if n_classes == 2 else {"n": 300}
    probs, y, _ = make_dataset(n_classes, slope=slope, seed=seed, **options)
    default, result = cb.calibration_error(probs, y), cb.calibration_error(probs, y, confidence_level=level)
    assert (result.estimate, result.ratio) == (default.estimate, default.ratio)
    assert result.low <= result.estimate <= result.high


@settings(max_examples=20)
@given(SEEDS, SLOPES, st.sampled_from([3, 8]), st.booleans())
def test_full_error_is_at_least_twice_top_label_error(seed, slope, n_classes, is_streamed):
    probs, y, _ = make_multiclass(300, n_classes, slope=slope, seed=seed)
    accumulator = cb.Accumulator().update(probs, y)
    estimate_error = accumulator.calibration_error if is_streamed else partial(cb.calibration_error, probs, y)
    full, top_label = estimate_error(notion="full"), estimate_error(notion="top-label")
    assert full.estimate >= 2 * top_label.estimate and full.high >= 2 * top_label.high


def test_pvalue_impossible_outcome_outside_subsample_is_zero(monkeypatch):
    monkeypatch.setattr("calibrant._inference.adapters.get_max_fit_samples", lambda n_classes: 200)
    monkeypatch.setattr("calibrant._streaming.accumulator.get_max_dense_samples", lambda n_classes: 200)
    probs, y, _ = make_multiclass(20_000, 3, slope=1)
    assert cb.calibration_error(probs, y).pvalue > 0
    probs[7], y[7] = [0.5, 0.5, 0], 2
    assert cb.calibration_error(probs, y).pvalue == cb.Accumulator().update(probs, y).calibration_error().pvalue == 0


@pytest.mark.parametrize("notion", ["full", "top-label"])
def test_validation_table_multiclass_matches_functions_and_names_notion(notion):
    probs, y, _ = make_multiclass(600)
    table = cb.validation_table(probs, y, notion=notion)
    row = table.rows["Model", None]
    assert row["auroc"] == cb.auroc(probs, y, notion=notion)
    assert row["brier"].estimate == pytest.approx(cb.brier_score(probs, y, notion=notion))
    assert row["calibration_error"].estimate == cb.calibration_error(probs, y, notion=notion).estimate
    assert ("top-label" in table.note) == (notion == "top-label")


def test_validation_table_small_sample_is_marked():
    table = cb.validation_table([0.0004] * 7, [0] * 7)
    assert "too few rows" in table.to_markdown() and table.to_frame()["enough_rows"].to_list() == [False]
    assert cb.validation_table(*make_binary(5000)[:2]).to_frame()["enough_rows"].to_list() == [True]


@pytest.mark.parametrize("notion", ["full", "multi-label"])
def test_report_metrics_match_functions(notion):
    probs, y, _ = make_multiclass(500)
    y, options = (y, {}) if notion == "full" else (np.eye(4)[y], {"notion": notion})
    metrics = cb.report(probs, y, notion=notion).to_dict()["metrics"]
    for key in ("ece", "mce", "smooth_ece", "brier", "log_loss"):
        function = cb.brier_score if key == "brier" else getattr(cb, key)
        assert metrics[key] == pytest.approx(function(probs, y, **options)), key


@settings(max_examples=8)
@given(SEEDS)
def test_compare_significant_differences_appear_in_text(seed):
    _, y, true_probs = make_binary(1500, seed=seed)
    comparison = cb.compare({f"m{index}": expit(logit(true_probs) + 0.4 * index) for index in range(3)}, y)
    significant = [difference for difference in comparison.differences if difference.better is not None]
    assert significant
    for difference in significant:
        worse = difference.second if difference.better == difference.first else difference.first
        assert any(line.startswith(difference.better) and worse in line for line in comparison.findings())


@settings(max_examples=8)
@given(SEEDS, SLOPES)
def test_compare_calibrators_text_and_frame_name_same_best(seed, slope):
    calibrators = {"platt": cb.PlattScaling(), "temperature": cb.TemperatureScaling()}
    comparison = cb.compare_calibrators(*make_binary(400, slope=slope, seed=seed)[:2], calibrators=calibrators)
    frame = comparison.to_frame()
    (best,) = frame.filter("best")["calibrator"]
    assert f"Best: {best}." in str(comparison)
    assert (best == frame["calibrator"][0]) != ("its gain could be 0" in str(comparison))


def test_report_grouped_by_grade_keeps_status_and_grade_names():
    rng, risks, names = np.random.default_rng(0), np.array([0.01, 0.05, 0.2]), np.array(["A", "B", "C"])
    grade, segment = rng.integers(3, size=30_000), rng.choice(["retail", "corporate"], 30_000)
    y = rng.random(30_000) < risks[grade] * np.where(grade == 0, 3, 1) * np.where(segment == "retail", 1.4, 1.1)
    status = cb.report(risks[grade], y).status
    assert status != "severe" and cb.report(risks[grade], y, by=names[grade]).status == status
    report = cb.report(risks[grade], y, by=segment, grades=names[grade])
    assert [row["grade"] for row in report.to_dict()["grades"]] == list(names)
    flagged = [group.name for group in report.models["Model"].groups if group.miscalibrated]
    assert "retail" in flagged and ("Every group" in str(report) or all(name in str(report) for name in flagged))
