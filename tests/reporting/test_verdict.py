"""The overall status and the advice."""

import numpy as np
import pytest
from samples import is_within_binomial_bound, make_binary
from scipy.special import expit

import calibrant as cb
from calibrant._reporting.blocks import format_loss_difference
from calibrant._reporting.verdict import describe_loss_reduction


def make_shifted(shift, n_samples=6000, logit_mean=0.0, seed=0):
    """Return predictions and labels whose true log-odds exceed the predicted ones by `shift`."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(logit_mean, 1, n_samples)
    return expit(logits), rng.random(n_samples) < expit(logits + shift)


def get_status_text(report):
    """Return the title and the text of the first section."""
    section = report.build_sections()[0]
    return section.title, " ".join(section.lead)


@pytest.mark.parametrize(
    ("shift", "n_samples", "logit_mean", "status"),
    [
        (0, 6000, 0, "calibrated"),
        (0, 100, 0, "undecided"),
        (0, 500, -6.5, "undecided"),
        (0.06, 100_000, 0, "slight"),
        (0.17, 30_000, 0, "miscalibrated"),
        (0.45, 100_000, -5.5, "miscalibrated"),
        (0.6, 6000, 0, "severe"),
        (4.6, 20_000, -10, "severe"),
    ],
)
def test_status_follows_error_size_and_sample_size(shift, n_samples, logit_mean, status):
    report = cb.report(*make_shifted(shift, n_samples, logit_mean))
    assert report.status == report.to_dict()["status"] == status


def test_status_cancelling_group_errors_is_severe():
    group = np.arange(6000) % 2
    probs = np.full(6000, 0.5)
    report = cb.report(probs, np.arange(6000) // 2 % 10 < np.where(group, 7, 3), by=group)
    title, text = get_status_text(report)
    assert not report.models["Model"].error.significant
    assert (report.status, title) == ("severe", "Badly miscalibrated in every group")
    assert "Leave the probabilities alone" not in text and "each faulty group" in text
    assert "No sign" not in report.to_dict()["verdict"]


@pytest.mark.parametrize("shifted_groups", ["C", "BE"])
def test_groups_only_shifted_ones_are_flagged(shifted_groups):
    by = np.array(list("ABCDEF"))[np.arange(18_000) % 6]
    groups = cb.report(*make_shifted(1.5 * np.isin(by, list(shifted_groups)), 18_000), by=by).models["Model"].groups
    assert "".join(group.name for group in groups if group.differs) == shifted_groups
    assert "".join(group.name for group in groups if group.miscalibrated) == shifted_groups


def test_status_shift_in_latest_period_advises_refit():
    day = np.arange(6000) // 20
    report = cb.report(*make_shifted(-1.5 * (day >= 285)), time=day)
    title, text = get_status_text(report)
    assert report.status == "severe"
    assert abs(int(title.removeprefix("Badly miscalibrated since ")) - 285) <= 5
    assert "Fit a calibrator to the rows since" in text


def test_status_shift_in_early_period_advises_against_old_data():
    day = np.arange(6000) // 20
    title, text = get_status_text(cb.report(*make_shifted(-1.5 * (day < 30)), time=day))
    assert title.startswith("Badly miscalibrated in the period 0 to")
    assert "do not recalibrate on the earlier ones" in text


@pytest.mark.simulation
def test_status_groups_and_time_together_control_false_positive_rate():
    indices = np.arange(1500)
    options = {"by": indices % 4, "time": indices // 10}
    statuses = [cb.report(*make_shifted(0, 1500, seed=seed), **options).status for seed in range(60)]
    assert is_within_binomial_bound(sum(status not in ("calibrated", "undecided") for status in statuses), 60, 0.075)


def test_advice_rare_events_recommends_recalibration():
    _, text = get_status_text(cb.report(*make_shifted(2.3, 30_000, -9)))
    assert "times too low" in text and "Recalibrating would help" in text


def make_gain(estimate, margin):
    change = cb.Estimate(estimate, estimate - margin, estimate + margin)
    return cb.Gain(0.2 - estimate, change, 0.2 - estimate, change)


@pytest.mark.parametrize(
    ("estimate", "margin", "expected"),
    [
        (0.01, 0.005, "It helps: it lowers the Brier score by 5.0%."),
        (0.00004, 0.00002, "It changes little: it lowers the Brier score by 0.02%."),
        (-0.0006, 0.0002, "These rows show no clear gain."),
        (-0.01, 0.005, "It makes the probabilities worse: it raises the Brier score by 5.0%."),
    ],
)
def test_describe_loss_reduction_wording_follows_size(estimate, margin, expected):
    assert describe_loss_reduction(make_gain(estimate, margin)) == expected


def test_describe_loss_reduction_infinite_log_loss_is_improvement():
    probs, y, _ = make_binary(400, slope=1)
    probs[y.argmax()] = 0
    gain = cb.report(probs, y).models["Model"].recalibration
    assert "no longer make the log loss infinite" in describe_loss_reduction(gain)


def test_describe_loss_reduction_calibrated_data_never_reports_harm():
    for seed in range(40):
        probs, y, _ = make_binary(400, slope=1, seed=seed)
        assert "worse" not in describe_loss_reduction(cb.report(probs, y).models["Model"].recalibration)


def test_format_loss_difference_keeps_two_significant_digits():
    assert format_loss_difference(make_gain(0.00004, 0.00002).brier_gain) == "0.000040 (0.000020 to 0.000060)"
    assert format_loss_difference(make_gain(0.04, 0.02).brier_gain) == "0.0400 (0.0200 to 0.0600)"


def test_status_several_models_is_worst():
    probs, y = make_shifted(0)
    content = cb.report({"good": probs, "bad": probs**3}, y).to_dict()
    assert [content["status"], content["models"]["good"]["status"]] == ["severe", "calibrated"]


def test_status_few_events_uses_lower_bound_of_ratio():
    report = cb.report([0.001] * 5000, [1] * 15 + [0] * 4985)
    assert report.models["Model"].error.ratio > 2 and report.status in ("slight", "miscalibrated")
    assert cb.report([0.001] * 40_000, [0] * 40_000).status == "severe"


def test_advice_differing_groups_omits_single_calibrator():
    group = np.arange(6000) % 3
    text = cb.report(*make_shifted(1.5 * (group == 0)), by=group).to_text(full=True)
    assert "Recalibrating would help" not in text and "Calibrator(" not in text
