"""Censored outcomes, against a reference Aalen-Johansen estimator, simulations and results from R."""

import csv

import numpy as np
import polars as pl
import pytest
from samples import PUBLIC_FUNCTIONS, is_within_binomial_bound, make_censored

import calibrant as cb


def estimate_observed_risk(outcomes, **options):
    """Return Calibrant's estimate of the marginal risk, from the observed/expected ratio of a constant prediction."""
    return 0.5 * cb.clinical_panel([0.5] * len(outcomes.time), outcomes, **options).observed_expected.estimate


def compute_aalen_johansen(time, event, horizon):
    """Return the cumulative incidence of cause 1 at `horizon`."""
    survival, incidence = 1.0, 0.0
    for current_time in np.unique(time[time <= horizon]):
        current_events, n_at_risk = event[time == current_time], (time >= current_time).sum()
        incidence += survival * (current_events == 1).sum() / n_at_risk
        survival *= 1 - (current_events > 0).sum() / n_at_risk
    return incidence


@pytest.mark.parametrize("seed", range(8))
def test_observed_risk_with_ties_matches_aalen_johansen(seed):
    rng = np.random.default_rng(seed)
    time, event, counts = rng.integers(9, size=80), rng.integers(3, size=80), rng.integers(1, 4, size=80)
    outcomes = cb.Censored(time, event, 5, cause=1)
    assert estimate_observed_risk(outcomes) == pytest.approx(compute_aalen_johansen(time, event, 5))
    expected = compute_aalen_johansen(time.repeat(counts), event.repeat(counts), 5)
    assert estimate_observed_risk(outcomes, sample_weight=counts / 7) == pytest.approx(expected)


def test_metrics_without_censoring_match_binary_labels():
    risk, outcomes, _ = make_censored(800, censoring_rate=1e-9)
    y = (outcomes.event == 1) & (outcomes.time <= 5)
    assert cb.calibration_error(risk, outcomes).to_dict() == pytest.approx(cb.calibration_error(risk, y).to_dict())
    assert cb.auroc(risk, outcomes).low == pytest.approx(cb.auroc(risk, y).low)


def test_pseudo_values_with_risk_dependent_censoring_are_unbiased():
    risk, outcomes, true_risk = make_censored(60_000, censoring_slope=0.8, slope=0.6)
    error, true_error = cb.calibration_error(risk, outcomes), np.abs(risk - true_risk).mean()
    assert error.n == 60_000
    assert error.low < true_error < error.high < true_error + 0.01
    true_brier = np.mean((risk - true_risk) ** 2 + true_risk * (1 - true_risk))
    assert cb.brier_score(risk, outcomes) == pytest.approx(true_brier, abs=0.003)
    assert np.abs(cb.Calibrator().fit(risk, outcomes).predict_proba(risk)[:, 1] - true_risk).mean() < 0.008
    ipcw_outcomes = cb.Censored(outcomes.time, outcomes.event, 5, method="ipcw")
    assert abs(cb.brier_score(risk, ipcw_outcomes) - true_brier) > 0.006
    accumulator = cb.Accumulator()
    for batch in np.split(np.arange(60_000), 6):
        accumulator.update(risk[batch], cb.Censored(outcomes.time[batch], outcomes.event[batch], 5))
    assert accumulator.calibration_error().estimate == pytest.approx(true_error, abs=0.006)


@pytest.mark.simulation
def test_rejection_rate_with_risk_dependent_censoring_is_nominal():
    datasets = (make_censored(1000, seed, censoring_slope=0.6) for seed in range(400))
    n_rejections = sum(cb.calibration_error(risk, outcomes).significant for risk, outcomes, _ in datasets)
    assert n_rejections >= 6
    assert is_within_binomial_bound(n_rejections, 400)


@pytest.mark.simulation
def test_interval_with_risk_dependent_censoring_has_nominal_coverage():
    n_misses = 0
    for seed in range(100):
        risk, outcomes, true_risk = make_censored(1000, seed, censoring_slope=0.6, slope=0.6)
        error = cb.calibration_error(risk, outcomes)
        n_misses += not error.low <= np.abs(risk - true_risk).mean() <= error.high
    assert is_within_binomial_bound(n_misses, 100)


@pytest.mark.simulation
@pytest.mark.parametrize("method", ["pseudo-values", "ipcw"])
def test_rejection_rate_with_short_follow_up_does_not_exceed_alpha(method):
    n_rejections = 0
    for seed in range(150):
        risk, outcomes, _ = make_censored(1000, seed, censoring_rate=1e-9)
        censoring_time = np.random.default_rng([1, seed]).uniform(3, 5.1, 1000)
        outcomes = cb.Censored(
            np.minimum(outcomes.time, censoring_time), outcomes.time <= censoring_time, 5, method=method
        )
        n_rejections += cb.calibration_error(risk, outcomes).significant
    assert is_within_binomial_bound(n_rejections, 150)


def test_log_loss_with_zero_risk_for_censored_subject_is_finite():
    risk, outcomes, _ = make_censored(600)
    risk[np.flatnonzero((outcomes.event == 0) & (outcomes.time < 1))[:3]] = 0
    assert np.isfinite(cb.log_loss(risk, outcomes))
    assert cb.calibration_error(risk, outcomes).pvalue > 0


def test_report_with_censoring_counts_only_observed_events():
    risk, outcomes, _ = make_censored(900)
    n_events = ((outcomes.event == 1) & (outcomes.time <= 5)).sum()
    report = cb.report(risk, outcomes)
    assert f"900 rows, {n_events} events" in str(report)
    assert "by the time 5" in report.to_html()
    assert cb.grade_table(risk.round(1), outcomes).select("n", "events").sum().row(0) == (900, n_events)


def test_report_with_group_dependent_censoring_is_calibrated():
    risk_a, site_a, _ = make_censored(6000, 1, censoring_rate=0.1)
    risk_b, site_b, _ = make_censored(6000, 2, censoring_rate=1.5)
    outcomes = cb.Censored(np.append(site_a.time, site_b.time), np.append(site_a.event, site_b.event), 5)
    report = cb.report(np.append(risk_a, risk_b), outcomes, by=np.repeat(["a", "b"], 6000))
    assert report.status == "calibrated"
    observed = [group.observed for group in report.models["Model"].groups]
    assert observed == pytest.approx([risk_a.mean(), risk_b.mean()], abs=0.025)


@pytest.mark.parametrize("name", sorted(set(PUBLIC_FUNCTIONS) - {"find_segments"}))
def test_function_with_censored_outcomes_returns_no_nan(name):
    risk, outcomes, _ = make_censored(500)
    result = PUBLIC_FUNCTIONS[name](risk, outcomes)
    assert np.isfinite(result).all() if isinstance(result, np.ndarray) else "nan" not in repr(result)


@pytest.mark.parametrize(
    ("time", "event", "options", "message"),
    [
        ([1, 2, 3], [1, 0, 0], {}, "No row was followed to the horizon"),
        ([1, 2, 7], [1, 2, 0], {}, "cause="),
        ([1, 2, 7], [1, 2, 1], {}, "subtract 1"),
        ([1, 2, 7], [1, 2, 0], {"cause": 3}, "No event has the cause 3"),
        ([1, -2, 7], [1, 0, 0], {}, "negative at row 1"),
        ([1, 2, 7], [1, np.nan, 0], {}, "missing or not a code at row 1"),
        ([1, 2, 7], [1, np.inf, 0], {}, "missing or not a code at row 1"),
        ([400, 900, 2000], [1, 0, 0], {}, "one unit"),
        ([1, 2, 7], [1, 0, 0], {"by": list("aab")}, "No row of group a"),
        ([1, 7], [1, 0], {}, "Lengths differ"),
        ([1, 2, 7], ["dead", "alive", "alive"], {}, "event must be numbers"),
        (np.array([1, 2, 7], "m8[D]"), [1, 0, 0], {}, "not dates or durations"),
        ([1, 2, 7], [1, 0, 0], {"cause": 0}, "positive integer"),
    ],
)
def test_brier_score_with_invalid_censored_outcomes_raises_value_error(time, event, options, message):
    with pytest.raises(ValueError, match=message):
        cb.brier_score([0.2, 0.3, 0.4], cb.Censored(time, event, 5, **options))


def test_unsupported_analysis_with_censored_outcomes_raises_value_error():
    risk, outcomes, _ = make_censored(200)
    for call in (
        lambda: cb.report(risk, outcomes, time=np.arange(200)),
        lambda: cb.find_segments(risk, outcomes, np.arange(200) % 7),
        lambda: cb.Calibrator().fit(risk, outcomes, features=np.arange(200) % 7),
        lambda: cb.Monitor().update(risk, outcomes),
        lambda: cb.accumulate(pl.DataFrame({"p": risk}), "p", cb.Censored("t", "e", 5)),
    ):
        with pytest.raises(ValueError, match="cannot allow for censoring"):
            call()


def test_brier_score_with_censoring_and_nan_risk_raises_value_error():
    with pytest.raises(ValueError, match="NaN probability at row 1"):
        cb.brier_score([0.2, np.nan, 0.4], cb.Censored([1, 2, 7], [1, 0, 0], 5))


def load_study(shared, file_name):
    """Return a study's table, and the estimate and the confidence interval that R computed for each quantity."""
    with open(shared / "studies" / "values.tsv") as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["file"] == file_name]
    computed = {row["quantity"]: row for row in rows if not row["how_obtained"].startswith("published")}

    def get_value(quantity):
        return float(computed[quantity]["value"])

    def get_interval(quantity):
        return float(computed[quantity]["lower"]), float(computed[quantity]["upper"])

    return pl.read_csv(shared / "studies" / file_name), get_value, get_interval


@pytest.mark.parametrize("model", ["risk", "risk_pgr"])
def test_censored_study_matches_r(shared, model):
    table, get_value, get_interval = load_study(shared, "gbsg_survival_5y.csv")
    outcomes = cb.Censored(table["time"], table["event"], 5, method="ipcw")
    panel = cb.clinical_panel(table[model], outcomes)
    assert panel.events == get_value("events by 5 y")
    expected_risk = get_value("observed risk at 5 y (1-KM), log interval")
    assert estimate_observed_risk(outcomes) == pytest.approx(expected_risk, abs=1e-7)
    for actual, name in ((panel.brier, "IPCW Brier"), (panel.auroc, "time-dependent AUC")):
        assert actual.estimate == pytest.approx(get_value(f"{model}: {name}"), abs=1e-6)
        assert (actual.low, actual.high) == pytest.approx(get_interval(f"{model}: {name}"), abs=0.006)
    assert panel.skill.estimate == pytest.approx(get_value(f"{model}: scaled Brier (IPA)"), abs=1e-6)

    outcomes, thresholds = cb.Censored(table["time"], table["event"], 5), [0.23, 0.4, 0.5]
    ratio = cb.clinical_panel(table[model], outcomes).observed_expected.estimate
    assert ratio == pytest.approx(get_value(f"{model}: O/E, interval exp(+-z/sqrt(events))"), abs=0.01)
    benefits = cb.net_benefit(table[model], outcomes, thresholds=thresholds)["model"]
    expected_benefits = [get_value(f"{model}: net benefit at {threshold}") for threshold in thresholds]
    assert list(benefits) == pytest.approx(expected_benefits, abs=0.005)
    assert cb.report(table[model], outcomes).status == "undecided"


def test_competing_risks_study_matches_r(shared):
    table, get_value, get_interval = load_study(shared, "breast_competing_5y.csv")
    for cause, model in ((2, "risk_competing"), (1, "risk")):
        outcomes = cb.Censored(table["time"], table["event"], 5, cause=cause, method="ipcw")
        expected_risk = get_value(f"observed risk of cause {cause} at 5 y")
        assert estimate_observed_risk(outcomes) == pytest.approx(expected_risk, abs=1e-7)
        panel = cb.clinical_panel(table[model], cb.Censored(table["time"], table["event"], 5, cause=cause))
        expected_ratio = get_value(f"O/E cause {cause} (log scale, AJ standard error)")
        assert panel.observed_expected.estimate == pytest.approx(expected_ratio, abs=0.005)
    panel = cb.clinical_panel(table["risk"], cb.Censored(table["time"], table["event"], 5, cause=1, method="ipcw"))
    for actual, name in ((panel.brier, "IPCW Brier"), (panel.auroc, "time-dependent AUC")):
        assert actual.estimate == pytest.approx(get_value(name), abs=3e-4)
        assert (actual.low, actual.high) == pytest.approx(get_interval(name), abs=3e-4)
    assert panel.skill.estimate == pytest.approx(get_value("scaled Brier (IPA)"), abs=1e-6)


def test_binary_study_matches_r(shared):
    table, get_value, get_interval = load_study(shared, "pima_binary.csv")
    panel = cb.clinical_panel(table["risk"], table["outcome"], smoother="lowess")
    for actual, name in ((panel.brier, "Brier"), (panel.ici, "Eavg"), (panel.e90, "E90"), (panel.emax, "Emax")):
        assert actual.estimate == pytest.approx(get_value(f"val.prob {name}"), abs=1e-6)
    assert cb.spiegelhalter_test(table["risk"], table["outcome"]).statistic == pytest.approx(get_value("val.prob S:z"))
    for actual, name in (
        (panel.auroc, "AUROC, DeLong interval"),
        (panel.intercept, "calibration intercept (slope fixed at 1), Wald"),
        (panel.slope, "calibration slope, Wald"),
    ):
        assert actual.estimate == pytest.approx(get_value(name), abs=2e-4)
        assert (actual.low, actual.high) == pytest.approx(get_interval(name), abs=2e-4)
    # The expected values are from Cleveland's loess code, via scikit-misc 0.5 with surface="direct".
    loess = cb.clinical_panel(table["risk"], table["outcome"], smoother="loess")
    assert (loess.ici.estimate, loess.e90.estimate) == pytest.approx((0.024189, 0.044930), abs=1e-5)
