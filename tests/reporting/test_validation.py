"""The validation table, the clinical panel and the table of grades."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from samples import make_binary, make_multiclass
from scipy import stats
from sklearn.metrics import brier_score_loss, roc_auc_score

import calibrant as cb


def test_validation_table_group_row_matches_metrics_of_subset():
    (probs, y, true_probs), site = make_binary(3000), np.array(list("abc"))[np.arange(3000) % 3]
    frame = cb.validation_table({"old": probs, "new": true_probs}, y, by=site, baseline="old").to_frame()
    assert frame.select("model", "group").rows() == list(product(["old", "new"], [None, "a", "b", "c"]))
    row, mask = frame.row(6, named=True), site == "b"
    panel = cb.clinical_panel(true_probs[mask], y[mask], baseline=probs[mask])
    assert (row["n"], row["events"]) == (1000, y[mask].sum())
    assert row["auroc"] == pytest.approx(roc_auc_score(y[mask], true_probs[mask]))
    brier_ratio = brier_score_loss(y[mask], true_probs[mask]) / brier_score_loss(y[mask], probs[mask])
    assert row["skill"] == pytest.approx(1 - brier_ratio)
    assert (row["slope_low"], row["skill_high"]) == (panel.slope.low, panel.skill.high)
    assert row["calibration_error"] == cb.calibration_error(true_probs[mask], y[mask]).estimate
    group = cb.report(true_probs, y, by=site).to_dict()["groups"][1]
    assert (group["events"], group["agreement"]["intercept"]["estimate"]) == (row["events"], row["intercept"])
    with pytest.raises(ValueError, match="one of the models"):
        cb.validation_table({"old": probs}, y, baseline="older")


def test_clinical_panel_brier_and_skill_intervals_match_sampling_std():
    panels = [cb.clinical_panel(*make_binary(500, seed=seed)[:2], smoother="lowess") for seed in range(150)]
    for name in ("brier", "skill"):
        intervals = [getattr(panel, name) for panel in panels]
        mean_width = np.mean([interval.high - interval.low for interval in intervals])
        assert mean_width / 3.92 == pytest.approx(np.std([interval.estimate for interval in intervals]), rel=0.15)


def test_validation_table_multiclass_and_multi_label_skill_match_brier_ratio():
    probs, y, _ = make_multiclass(900)
    base_rate, indicators = np.tile(np.bincount(y) / 900, (900, 1)), np.eye(4)[y]
    skill = 1 - cb.brier_score(probs, y) / cb.brier_score(base_rate, y)
    assert cb.validation_table(probs, y).to_frame()["skill"][0] == pytest.approx(skill)
    assert cb.validation_table(probs, indicators, notion="multi-label").to_frame()["skill"][0] == pytest.approx(skill)


def test_validation_table_markdown_and_latex_escape_names():
    probs, y, _ = make_binary(200)
    table = cb.validation_table({"[a]|b_<i>\n": probs, r"50% \input{x} & $": probs}, y)
    assert table.to_markdown().splitlines()[2].startswith(r"| \[a\]\|b\_\<i\>\\n | 200 |")
    lines = table.to_latex().splitlines()
    assert lines[4].startswith(r"{[}a]\textbar{}b\_\textless{}i")
    assert lines[5].startswith(r"50\% \textbackslash{}input\{x\} \& \$ & 200 &")


def test_clinical_panel_local_regression_on_counts_recovers_parabola():
    probs = np.linspace(0.1, 0.9, 41)
    counts = cb.Counts(np.round(1e6 * probs * probs), np.full(41, 1e6))
    ici = cb.clinical_panel(probs, counts, smoother="loess").ici.estimate
    assert ici == pytest.approx(np.mean(probs - probs * probs), abs=1e-5)
    assert cb.clinical_panel([0.3] * 10, [1, 0] * 5, smoother="lowess").e90.estimate == pytest.approx(0.2)
    with pytest.raises(ValueError, match="span"):
        cb.clinical_panel(probs, counts, span=0.5)


def test_grade_table_sorts_by_risk_and_matches_jeffreys_test():
    names, probs, events, sizes = ["B", "AAA", "BB"], [0.05, 0.001, 0.01], [20, 0, 31], [400, 900, 1500]
    table = cb.grade_table(probs, cb.Counts(events, sizes), grades=names)
    assert table.select("grade", "n", "events").rows() == [("AAA", 900, 0), ("BB", 1500, 31), ("B", 400, 20)]
    expected = stats.beta.cdf([0.001, 0.01, 0.05], [0.5, 31.5, 20.5], [900.5, 1469.5, 380.5])
    assert table["pvalue"].to_list() == pytest.approx(expected)
    report = cb.report(probs, cb.Counts(events, sizes), by=names)
    assert pl.DataFrame(report.to_dict()["grades"])["pvalue"].to_list() == pytest.approx(expected)
    assert [line.split()[0] for line in str(report).splitlines() if "% to " in line] == ["AAA", "BB", "B"]


def test_grade_table_case_control_weights_affect_only_rates():
    y = np.arange(590) < 100
    row = cb.grade_table(np.full(590, 0.01), y, sample_weight=np.where(y, 1, 10)).row(0, named=True)
    assert (row["n"], row["events"], row["observed"]) == (590, 100, pytest.approx(0.02))
    assert row["low"] > 0.015 and row["pvalue"] < 1e-6
    assert cb.grade_table([0.0], cb.Counts([0], [100]))["pvalue"][0] == 1


def test_validation_table_footnote_states_level_and_baseline():
    probs, y, true_probs = make_binary(200)
    table = cb.validation_table({"a": probs, "b": true_probs}, y, baseline="b", confidence_level=0.9)
    assert table.to_markdown().endswith("90% intervals. Skill is the Brier score's gain on b.\n")
    assert r"90\% intervals" in table.to_latex()


def test_report_underpredicted_grade_is_named():
    rng = np.random.default_rng(0)
    codes, names = rng.integers(0, 5, 6000), np.array(["AAA", "AA", "A", "BBB", "B"])
    probs = np.array([0.001, 0.004, 0.01, 0.04, 0.1])[codes]
    y = rng.random(6000) < probs * np.where(codes == 2, 3, 1)
    report = cb.report(probs * rng.uniform(0.8, 1.2, 6000), y, grades=names[codes])
    assert report.status != "calibrated"
    assert "Grade A states 1.0%, and 2.2% is seen." in " ".join(str(report).split())
