"""`OnlineCalibrator` on streams with a labeled_index drift."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from samples import draw_labels, make_binary, make_multiclass
from scipy.special import expit, logit, softmax

import calibrant as cb

GRID = np.array([0.05, 0.2, 0.5])


def fit_stream(shifts, order=None, n_samples=1000, times=None):
    """Fit one batch per entry of `shifts`, the true offset of its log-odds, passing the batches in `order`."""
    rng, calibrator = np.random.default_rng(0), cb.OnlineCalibrator()
    logits = rng.normal(-1.5, 1.2, (len(shifts), n_samples))
    labels = rng.random(logits.shape) < expit(logits + np.array(shifts)[:, None])
    for index in range(len(shifts)) if order is None else order:
        calibrator.partial_fit(expit(logits[index]), labels[index], time=index if times is None else times[index])
    return calibrator


def get_shift(calibrator, **options):
    """Return the mean offset that `calibrator` adds to the log-odds."""
    return np.mean(logit(calibrator.predict_proba(GRID, **options)[:, 1]) - logit(GRID))


@pytest.mark.parametrize(
    ("shifts", "expected", "tolerance"),
    [
        ([0] * 80, 0, 0.01),
        ([0.5] * 80, 0.5, 0.04),
        ([0] * 70 + [-0.8] * 5, -0.8, 0.12),
        (np.arange(80) / 50, 1.6, 0.15),
    ],
    ids=["calibrated", "constant", "jump", "trend"],
)
def test_map_tracks_true_shift(shifts, expected, tolerance):
    assert get_shift(fit_stream(shifts)) == pytest.approx(expected, abs=tolerance)


def test_weekly_cycle_is_forecast_and_decays():
    shifts = 0.6 * np.sin(2 * np.pi * np.arange(100) / 7)
    calibrator = fit_stream(shifts[:93])
    forecasts = [get_shift(calibrator, time=day) for day in range(93, 100)]
    assert np.corrcoef(forecasts, shifts[93:])[0, 1] > 0.95
    assert np.ptp([get_shift(calibrator, time=day) for day in range(300, 307)]) < 0.02


def test_out_of_order_batches_match_ordered_batches():
    shifts, order = np.arange(90) / 60, np.arange(90).reshape(-1, 10)[:, ::-1].ravel()
    assert get_shift(fit_stream(shifts, order)) == pytest.approx(get_shift(fit_stream(shifts)), abs=0.02)


def test_batch_older_than_retained_steps_is_not_treated_as_recent():
    assert get_shift(fit_stream([3] + [0.5] * 80, [*range(1, 81), 0])) == pytest.approx(0.5, abs=0.06)


def test_map_is_invariant_to_time_unit():
    shifts, days = np.arange(30) / 30, np.cumsum(np.arange(30) % 3 + 1)
    expected = get_shift(fit_stream(shifts, times=days), time=days[-1] + 9)
    assert get_shift(fit_stream(shifts, times=days / 365), time=(days[-1] + 9) / 365) == pytest.approx(expected)
    dates = np.datetime64("2026-01-01") + np.append(days, days[-1] + 9).astype("timedelta64[D]")
    assert get_shift(fit_stream(shifts, times=dates), time=dates[-1]) == pytest.approx(expected)


def test_one_call_with_times_equals_daily_calls():
    (probs, labels, _), days = make_binary(3000), np.arange(3000) % 10
    daily = cb.OnlineCalibrator()
    for day in range(10):
        daily.partial_fit(probs[days == day], labels[days == day], time=day)
    unsplit = cb.OnlineCalibrator().partial_fit(probs, labels, time=days)
    expected = [daily.predict_proba([score], time=day)[0] for score, day in zip(GRID, [30, 10, 12], strict=True)]
    assert unsplit.predict_proba(GRID, time=[30, 10, 12]) == pytest.approx(np.array(expected))


@pytest.mark.parametrize("shift", [0, 0.7])
def test_sample_weight_corrects_undersampling(shift):
    rng, calibrator = np.random.default_rng(1), cb.OnlineCalibrator()
    for _ in range(40):
        logits = rng.normal(-2, 1, 5000)
        labels = rng.random(5000) < expit(logits + shift)
        calibrator.partial_fit(expit(logits), labels, np.where(labels, 1, 50 * (rng.random(5000) < 0.02)))
    assert get_shift(calibrator) == pytest.approx(shift, abs=0.12)


def test_multiclass_tracks_label_shift_with_reordered_frame_columns():
    names, calibrator, rng = np.array(["cat", "dog", "fox"]), cb.OnlineCalibrator(), np.random.default_rng(2)
    for day in range(30):
        probs = make_multiclass(1000, 3, seed=day)[0]
        true_probs = softmax(0.7 * np.log(probs) + [0, 0, 1.0 * (day >= 20)], axis=1)
        frame = pd.DataFrame(probs, columns=names)[np.roll(names, day)]
        calibrator.partial_fit(frame, names[draw_labels(true_probs, rng)], time=day)
    assert np.abs(calibrator.predict_proba(frame, time=30) - true_probs).mean() < 0.015
    assert calibrator.plot(Figure().subplots()).get_ylabel() == "Accuracy"


def test_saved_calibrator_continues_identically(tmp_path):
    calibrator, (probs, labels, _) = fit_stream(np.arange(70) / 50, n_samples=200), make_binary(200)
    calibrator.forecast(80).save(tmp_path / "c.json")
    loaded, unpickled = cb.load(tmp_path / "c.json"), pickle.loads(pickle.dumps(calibrator))
    assert np.array_equal(loaded.predict_proba(probs), calibrator.predict_proba(probs, time=80))
    results = [
        model.partial_fit(probs, labels, time=65).predict_proba(probs) for model in (calibrator, loaded, unpickled)
    ]
    assert np.array_equal(results[0], results[1]) and np.array_equal(results[0], results[2])
    assert len(loaded.plot(Figure().subplots()).lines[0].get_xdata()) == 70


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda calibrator: calibrator.partial_fit([0.5], [1]), "no time, but earlier ones had numbers"),
        (lambda calibrator: calibrator.partial_fit([0.5], [1], time="2026-01-01"), "dates as time"),
        (lambda calibrator: calibrator.partial_fit([[0.2, 0.3, 0.5]], [1], time=5), "classes"),
        (lambda calibrator: calibrator.partial_fit([0.5], [1], time=np.inf), "Infinite time"),
        (lambda calibrator: calibrator.predict_proba([0.5], time="2026-01-01"), "time must be a date if"),
    ],
)
def test_invalid_call_raises_and_preserves_state(call, message):
    expected = get_shift(calibrator := fit_stream([1, 1]))
    with pytest.raises(ValueError, match=message):
        call(calibrator)
    assert get_shift(calibrator) == expected


@pytest.mark.parametrize("delay", [0, 4])
def test_electricity_loss_is_below_that_of_online_platt_scaling(shared, delay):
    frame, calibrator, losses = pl.read_parquet(shared / "streams/electricity.parquet"), cb.OnlineCalibrator(), []
    batches = frame.partition_by("batch")
    for index, batch in enumerate(batches):
        if (labeled_index := index - 1 - delay) >= 0:
            calibrator.partial_fit(
                batches[labeled_index]["p_forest"], batches[labeled_index]["label"], time=labeled_index
            )
        probs = calibrator.predict_proba(batch["p_forest"], time=index) if labeled_index >= 0 else batch["p_forest"]
        losses.append(cb.log_loss(np.clip(probs, 1e-6, 1 - 1e-6), batch["label"]) * len(batch))
    reference = pl.read_csv(shared / "streams/reference.csv").filter(
        stream="electricity", model="p_forest", delay=delay
    )
    assert sum(losses) / len(frame) < reference["online_platt"].item()


@pytest.mark.parametrize("n_classes", [2, 4])
def test_step_split_by_outcome_equals_the_unsplit_step(n_classes):
    probs, labels, _ = make_binary(5000) if n_classes == 2 else make_multiclass(5000, 4)
    unsplit, split = cb.OnlineCalibrator(), cb.OnlineCalibrator()
    for day, indices in enumerate(np.arange(5000).reshape(2, -1)):
        unsplit.partial_fit(probs[indices], labels[indices], time=day)
        for label in range(n_classes):
            split.partial_fit(
                probs[indices][labels[indices] == label], labels[indices][labels[indices] == label], time=day
            )
    assert split.predict_proba(probs) == pytest.approx(unsplit.predict_proba(probs), abs=0.003)
