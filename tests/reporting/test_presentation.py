"""The order, wording and figures of a report."""

import math

import numpy as np
import pytest
from matplotlib.figure import Figure
from samples import draw_labels, make_binary, make_multiclass
from scipy.special import expit, softmax

import calibrant as cb


def make_rare_events(n_samples=60_000):
    rng = np.random.default_rng(0)
    logits = rng.normal(-6.5, 1.2, n_samples)
    return expit(logits), rng.random(n_samples) < expit(logits + 1.4)


def make_drift_report(compute_shift, seed=0, n_samples=20_000):
    """Return a report on 400 days. `compute_shift` maps the elapsed fraction of time to the error in log-odds."""
    rng, day = np.random.default_rng(seed), np.arange(n_samples) * 400 // n_samples
    logits = rng.normal(0, 1.3, n_samples)
    return cb.report(expit(logits), rng.random(n_samples) < expit(logits + compute_shift(day / 400)), time=day)


def find_section(report, title):
    (section,) = [section for section in report.build_sections() if section.title == title]
    return section


def draw_figures(report, title):
    """Draw the figures of the section `title`, and return their axes by description."""
    axes = {}
    for figure in find_section(report, title).figures:
        axes[figure.description] = Figure().subplots()
        figure.draw(axes[figure.description])
    return axes


@pytest.mark.parametrize("scenario", ["binary", "groups", "classes", "models", "time"])
def test_report_summary_fits_one_screen(scenario):
    (probs, y, true_probs), group = make_binary(6000), np.arange(6000) % 50
    report = {
        "binary": lambda: cb.report(probs, y),
        "groups": lambda: cb.report(np.where(group < 9, probs**3, true_probs), y, by=group),
        "classes": lambda: cb.report(*make_multiclass(3000, 20, slope=1, bias=1)[:2]),
        "models": lambda: cb.report({power: probs**power for power in (0.5, 0.8, 1, 2)}, y),
        "time": lambda: make_drift_report(lambda t: 1.2 * (t - 0.5)),
    }[scenario]()
    assert sum(max(1, math.ceil(len(line) / 80)) for line in str(report).splitlines()) <= 24
    full = report.to_text(full=True)
    assert "V-ECE" in full and "V-ECE" not in str(report) and "Clinical" not in full


def test_report_rare_events_uses_unclipped_logit_axes():
    report = cb.report(*make_rare_events())
    (ax,) = draw_figures(report, "Where the probabilities are off").values()
    assert ax.get_xscale() == "logit" and np.diff(ax.lines[-1].get_ydata()).min() > 0
    assert [text.get_text() for text in ax.texts] == ["stated too low", "stated too high"]
    bands = report.models["Model"].bands
    assert len(bands.share) >= 5 and bands.share.max() < 0.5
    counts = [int(line.split()[-1].replace(",", "")) for line in str(report).splitlines() if "% to " in line]
    assert sum(counts) == 60_000


def test_report_linear_drift_is_steady_and_plotted():
    report = make_drift_report(lambda t: 1.4 * (t - 0.5))
    assert report.to_dict()["time"]["steady"] and report.to_dict()["time"]["changes"] == []
    assert "drifted steadily" in str(report) and report.status == "severe"
    residuals = draw_figures(report, "Over time")["Seen less stated, over time"].lines[0].get_ydata()
    assert residuals[0] < -8 and residuals[-1] > 8


@pytest.mark.parametrize("seed", range(4))
def test_report_step_change_is_not_steady(seed):
    timeline = make_drift_report(lambda t: 0.6 * (t > 0.5), seed).models["Model"].timeline
    assert timeline.changes == [pytest.approx(200, abs=20)]


def test_report_non_top_class_error_is_described_and_plotted():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 0.3, (9000, 3)) + np.array([1.2, 0, 0])
    y = np.array(["home", "draw", "away"])[draw_labels(softmax(logits + np.array([0, 0.3, -0.43]), axis=1), rng)]
    report = cb.report(softmax(logits, axis=1), y, classes=["home", "draw", "away"])
    assert all(phrase in str(report) for phrase in ("The confidence in the", "draw is too low", "away is too high"))
    figures = draw_figures(report, "Where the probabilities are off")
    assert list(figures)[1:] == ["Class home", "Class draw", "Class away"]


def test_report_four_models_has_merged_findings_and_separate_plots():
    _, y, true_probs = make_binary(5000)
    models = {"a": true_probs**2, "b": true_probs**0.5, "best": true_probs, "d": true_probs**3}
    report = cb.report(models, y)
    assert report.build_sections()[0].lead == [
        "best has a lower calibration error, Brier score and log loss than every other model.",
        "a has a lower calibration error, Brier score and log loss than d.",
        "b has a lower calibration error, Brier score and log loss than d.",
    ]
    assert list(draw_figures(report, "Where the probabilities are off")) == list(models)
    first, second, cell, *_ = find_section(report, "Paired differences").tables[0].rows[1]
    row = cb.compare(models, y).to_frame().row(1, named=True)
    assert (first, second, float(cell.split()[0])) == (row["first"], row["second"], round(100 * row["difference"], 1))


def test_report_text_mce_excludes_small_bins():
    report = cb.report([0.1] * 1000 + [0.9] * 4, [1] * 120 + [0] * 884)
    assert report.to_dict()["metrics"]["mce"] == pytest.approx(0.9)
    assert next(line for line in report.to_text(full=True).splitlines() if "MCE" in line).split()[1] == "2.0"


def test_report_one_impossible_event_barely_changes_error():
    probs, y, _ = make_binary(20_000, slope=1)
    before = cb.calibration_error(probs, y).estimate
    report = cb.report(np.append(probs, 0), np.append(y, 1))
    assert report.models["Model"].error.estimate == pytest.approx(before + 1 / 20_001, abs=5e-4)
    assert "no longer make the log loss infinite" in str(report)


def test_report_slope_drift_is_steady():
    rng, day = np.random.default_rng(0), np.arange(12_000) // 16
    logits = rng.normal(0, 1.2, 12_000)
    text = str(cb.report(expit(logits), rng.random(12_000) < expit(logits * (1.5 - 1.2 * day / 750)), time=day))
    assert "drifted steadily: probabilities were under-confident by" in text and "and over-confident by" in text


def test_report_small_sample_without_events_does_not_advise_recalibration():
    assert "would help" not in str(cb.report(np.linspace(0.01, 0.1, 25), np.zeros(25, int)))
