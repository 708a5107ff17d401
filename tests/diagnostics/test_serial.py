"""The design effect of serial correlation."""

import numpy as np
import polars as pl
import pytest
from samples import draw_labels, is_within_binomial_bound, make_calibration_data, make_multiclass
from scipy.signal import lfilter
from scipy.special import expit, ndtr

import calibrant as cb
from calibrant._diagnostics.drift import estimate_serial_design_effect

N_DAYS = 400


def make_forecasts(seed, ar_coef=0.7, correlation=0.15, drift=0.0, samples_per_day=15):
    """Return predictions, labels and days, with an AR(1) random effect for each day.

    The effect enters through a Gaussian copula, so every prediction is calibrated except for `drift` in log-odds.
    `correlation` is that of the latent variables within a day.
    """
    rng, day = np.random.default_rng(seed), np.arange(N_DAYS).repeat(samples_per_day)
    day_effects = lfilter([np.sqrt(1 - ar_coef**2)], [1, -ar_coef], rng.normal(size=2 * N_DAYS))[N_DAYS:]
    latent = np.sqrt(correlation) * day_effects[day] + np.sqrt(1 - correlation) * rng.normal(size=len(day))
    logits = rng.normal(-0.7, 1.2, len(day))
    return expit(logits), ndtr(latent) < expit(logits + np.broadcast_to(drift, N_DAYS)[day]), day


def estimate_design_effect(probs, y, day):
    return estimate_serial_design_effect(make_calibration_data(probs, y), day, 0)


@pytest.mark.parametrize("ar_coef", [0, 0.7])
def test_serial_design_effect_matches_monte_carlo_variance(ar_coef):
    datasets = [make_forecasts(seed, ar_coef) for seed in range(300)]
    expected = np.mean([(y - probs).sum() ** 2 / (probs * (1 - probs)).sum() for probs, y, _ in datasets])
    estimates = [estimate_design_effect(*dataset) for dataset in datasets[:15]]
    assert np.median(estimates) == pytest.approx(expected, rel=0.35)


@pytest.mark.parametrize(
    "drift",
    [
        0,
        np.arange(N_DAYS) > 250,
        np.linspace(0, 1.5, N_DAYS),
        abs(np.arange(N_DAYS) - 200) < 40,
        np.sin(np.arange(N_DAYS) / 20) / 2,
    ],
    ids=["none", "step", "trend", "temporary", "seasons"],
)
def test_serial_design_effect_deterministic_drift_is_one(drift):
    estimates = [estimate_design_effect(*make_forecasts(seed, correlation=0, drift=drift)) for seed in range(7)]
    assert np.median(estimates) == 1


@pytest.mark.simulation
def test_report_autocorrelated_outcomes_controls_false_positive_rate():
    datasets = [make_forecasts(seed) for seed in range(40)]
    statuses = [cb.report(probs, y, time=day).status for probs, y, day in datasets]
    assert is_within_binomial_bound(sum(status not in ("calibrated", "undecided") for status in statuses), 40, 0.075)
    assert sum(cb.calibration_error(probs, y).significant for probs, y, _ in datasets) > 10  # Without `time`.


def test_timeline_autocorrelated_outcomes_locates_step_change():
    for seed in range(5):
        probs, y, day = make_forecasts(seed, drift=1.3 * (np.arange(N_DAYS) >= 250))
        assert cb.report(probs, y, time=day).models["Model"].timeline.changes == [pytest.approx(250, abs=30)]


def test_report_multiclass_repeated_days_reduces_effective_n():
    probs, _, true_probs = make_multiclass(N_DAYS, slope=1)
    y, day = draw_labels(true_probs, np.random.default_rng(1)), np.arange(N_DAYS).repeat(10)
    assessment = cb.report(probs[day], y[day], time=day).models["Model"]  # Each day repeats one sample 10 times.
    assert N_DAYS / 2 < assessment.error.effective_n < N_DAYS * 2


def test_report_streamed_file_has_similar_effective_n(run, tmp_path, monkeypatch):
    probs, y, day = make_forecasts(0, samples_per_day=100)
    pl.DataFrame({"prob": probs, "label": y, "day": day}).write_csv(path := tmp_path / "days.csv")
    in_memory = run("report", path, "--time", "day", "--json").json["calibration_error"]
    monkeypatch.setattr("calibrant._io.loading.MAX_ROWS", 8000)
    streamed = run("report", path, "--time", "day", "--json").json["calibration_error"]
    assert in_memory["effective_n"] < 4000
    assert 0.5 < streamed["effective_n"] / in_memory["effective_n"] < 2
