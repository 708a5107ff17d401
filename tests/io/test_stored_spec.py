"""`apply`, the exports and the monitor read their input as the fit or the first run did."""

import datetime
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from samples import make_binary

import calibrant as cb

N_ROWS = 1500
RNG = np.random.default_rng(0)
PROBS = RNG.uniform(0.2, 0.6, N_ROWS).round(3)
IS_SHIFTED = RNG.random(N_ROWS) < 0.4  # Rows whose event rate exceeds the prediction. A feature encodes it.
LABELS = (RNG.random(N_ROWS) < PROBS + 0.35 * IS_SHIFTED).astype(int)
DAYS = [
    datetime.date(2026, 9, 2) if is_shifted else datetime.date(2026, 2, 9 + index % 9)
    for index, is_shifted in enumerate(IS_SHIFTED)
]


@pytest.fixture
def calibrate_frame(run):
    """Return a function that runs `calibrant apply c.json` on a frame, and returns the calibrated probabilities."""

    def run_apply(frame, *flags, **write_options):
        frame.write_csv("new.csv", **write_options)
        result = run("apply", "c.json", "new.csv", "-o", "out.parquet", *flags)
        assert result.status == 0, result.err
        return pl.read_parquet("out.parquet")["calibrated"].to_numpy()

    return run_apply


def assert_shift_applied(calibrated):
    assert calibrated.mean() == pytest.approx(LABELS[IS_SHIFTED].mean(), abs=0.04)


def test_apply_and_export_reuse_missing_marker(write_csv, run, calibrate_frame):
    incomes = np.where(IS_SHIFTED, -999, RNG.integers(10, 90, N_ROWS))
    path = write_csv(prob=PROBS, label=LABELS, income=incomes)
    run("fit", path, "--features", "income", "--missing", -999, "-o", "c.json")
    calibrated = calibrate_frame(pl.read_csv("t.csv").filter(IS_SHIFTED))
    assert_shift_applied(calibrated)
    with closing(sqlite3.connect(":memory:")) as database:
        query = f"SELECT {run('export', 'c.json', '--to', 'sql').out} FROM (SELECT ? AS prob, -999 AS income)"
        assert database.execute(query, [PROBS[IS_SHIFTED][0]]).fetchone()[0] == pytest.approx(calibrated[0], abs=1e-6)


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        (np.where(IS_SHIFTED, "12.500", "20,5"), []),
        (np.where(IS_SHIFTED, "12.500", "200"), ["--decimal", ","]),
        ([f"{day:%d/%m/%Y}" for day in DAYS], []),
    ],
    ids=["decimal", "decimal flag", "date order"],
)
def test_apply_result_is_independent_of_other_rows(write_csv, run, calibrate_frame, values, flags):
    run("fit", write_csv(prob=PROBS, label=LABELS, x=values), "--features", "x", *flags, "-o", "c.json")
    frame = pl.read_csv("t.csv", infer_schema=False)
    subset = calibrate_frame(frame.filter(IS_SHIFTED))
    assert_shift_applied(subset)
    assert subset.tolist() == calibrate_frame(frame.reverse())[::-1][IS_SHIFTED].tolist()


def test_apply_file_in_other_locale_switches_decimal_mark(run, calibrate_frame):
    frame = pl.DataFrame({"prob": PROBS, "label": LABELS, "x": np.where(IS_SHIFTED, 12.125, 200.5)})
    frame.write_csv("t.csv")
    run("fit", "t.csv", "--features", "x", "--prob", "prob", "-o", "c.json")
    assert_shift_applied(calibrate_frame(frame.filter(IS_SHIFTED), separator=";", decimal_comma=True))


@pytest.mark.parametrize(
    "expression", [pl.col("day").cast(int) + 25_569, pl.col("day").dt.epoch("s")], ids=["serial", "unix"]
)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_apply_numbers_in_date_feature_require_epoch(run, calibrate_frame, run_suggestions, expression, suffix):
    frame = pl.DataFrame({"prob": PROBS, "label": LABELS, "day": DAYS})
    frame.write_csv("t.csv")
    run("fit", "t.csv", "--features", "day", "-o", "c.json")
    expected = calibrate_frame(frame)
    getattr(frame.with_columns(expression), f"write_{suffix}")(f"numbers.{suffix}")
    assert len(run_suggestions("apply", "c.json", f"numbers.{suffix}", "-o", "out.csv")) == 1
    assert pl.read_csv("out.csv")["calibrated"].to_numpy() == pytest.approx(expected)


def test_apply_reuses_encoding_only_for_non_unicode_text(run, calibrate_frame):
    frame = pl.DataFrame({"prob": PROBS, "label": LABELS, "city": np.where(IS_SHIFTED, "Москва", "Казань")})
    Path("t.csv").write_text(frame.write_csv(), "cp1251")
    run("fit", "t.csv", "--features", "city", "--encoding", "cp1251", "-o", "c.json")
    run("apply", "c.json", "t.csv", "-o", "legacy.parquet")
    assert_shift_applied(pl.read_parquet("legacy.parquet")["calibrated"].filter(IS_SHIFTED).to_numpy())
    assert_shift_applied(calibrate_frame(frame.filter(IS_SHIFTED)))


def test_monitor_reuses_spec_and_stores_spec_in_calibrator(write_csv, run, calibrate_frame):
    def write_day(seed):
        probs, y, _ = make_binary(1000, slope=1, shift=1.5, seed=seed)
        return write_csv(champion=probs[::-1], challenger=100 * probs, label=np.array(["ok", "fraud"])[y])

    flags = "--prob", "challenger", "--percent", "--positive", "fraud"
    assert run("monitor", "m.json", write_day(1), *flags).status == 1
    assert run("monitor", "m.json", write_day(2), "--fit", "c.json", "--json").json["n"] == 2000
    assert run("monitor", "m.json", write_day(3), *flags, "--json").json["n"] == 3000
    frame = pl.read_csv("t.csv")
    assert calibrate_frame(frame).mean() == pytest.approx((frame["label"] == "fraud").mean(), abs=0.03)
    run("monitor", "m.json", write_day(4), "--positive", "ok").assert_usage_error("positive 'fraud', not 'ok'")
    run("monitor", "m.json", "t.csv", "--prob", "champion").assert_usage_error("prob", "--restart")
    assert cb.load("m.json").n == 3000


def test_monitor_restart_with_other_column_clears_unit(write_csv, run):
    probs, y, _ = make_binary(1000, slope=1)
    run("monitor", "m.json", write_csv(percent=50 * probs, calibrated=probs, label=y), "--prob", "percent", "--percent")
    assert run("monitor", "m.json", "t.csv", "--prob", "calibrated", "--restart").status == 0


@pytest.mark.parametrize("decimals", [1, 6])
@pytest.mark.parametrize("flags", [[], ["--features", "site"], ["--trials", "n", "--events", "events"]])
def test_fit_on_sampled_file_is_invariant_to_row_order(run, calibrate_frame, monkeypatch, decimals, flags):
    monkeypatch.setattr("calibrant._io.loading.MAX_ROWS", 3000)
    monkeypatch.setattr("calibrant._io.formats.delimited.BATCH_VALUES", 20_000)
    rng = np.random.default_rng(3)
    probs = rng.uniform(0.1, 0.6, 8000).round(decimals)
    outcomes = {"n": 20, "events": rng.binomial(20, probs + 0.2)} if "--trials" in flags else {}
    frame = pl.DataFrame({"prob": probs, "site": rng.choice(list("ab"), 8000)})
    frame = frame.with_columns(**outcomes or {"label": rng.random(8000) < probs + 0.2})
    results = []
    for ordered in (frame, frame.sort("prob", "site")):
        ordered.write_csv("t.csv")
        assert "random sample" in run("fit", "t.csv", "--independent", *flags, "-o", "c.json").out
        results.append(calibrate_frame(frame))
    assert np.abs(results[0] - probs - 0.2).mean() < 0.03
    assert results[1] == pytest.approx(results[0], abs=1e-9)


@pytest.mark.parametrize("has_time_of_day", [False, True])
def test_apply_midnight_uses_fitted_time_zone_conversion(run, calibrate_frame, has_time_of_day):
    shifted, other = ("2026-03-02 00:00", "2026-03-02 05:00") if has_time_of_day else ("2026-03-02", "2026-03-01")
    frame = pl.DataFrame({"prob": PROBS, "label": LABELS, "visit": np.where(IS_SHIFTED, shifted, other)})
    frame.write_csv("t.csv")
    run("fit", "t.csv", "--features", "visit", "--time-zone", "Asia/Tokyo", "-o", "c.json")
    midnight, noon = datetime.datetime(2026, 3, 2), datetime.datetime(2026, 3, 2, 12)
    expected = calibrate_frame(pl.DataFrame({"prob": [0.4], "visit": [shifted]}))[0]
    for times in ([midnight], [midnight, noon]):
        pl.DataFrame({"prob": 0.4, "visit": times}).write_excel("new.xlsx")
        assert run("apply", "c.json", "new.xlsx", "-o", "out.csv").status == 0
        assert pl.read_csv("out.csv")["calibrated"][0] == pytest.approx(expected)
    assert_shift_applied(calibrate_frame(frame.filter(IS_SHIFTED)))


@pytest.mark.parametrize(
    ("outcomes", "flags"),
    [
        ({"y_a": 0, "y_b": 0}, ["--prob", "p_a,p_b", "--label", "y_a,y_b", "--notion", "multi-label"]),
        ({"y_a": LABELS, "y_b": -1}, ["--prob", "p_a,p_b", "--label", "y_a,y_b", "--notion", "multi-label"]),
        ({"y": 0.5}, ["--prob", "p_a", "--label", "y", "--soft"]),
        ({"y": -1}, ["--prob", "p_a", "--label", "y", "--event-if", "<=0"]),
        ({"y": pl.lit("TBD")}, ["--prob", "p_a", "--label", "y"]),
        (
            {"event": 0, "t": 20 * PROBS},
            ["--prob", "p_a", "--label", "event", "--risk", "--duration", "t", "--horizon", "5"],
        ),
        ({"y_a": 1, "y_b": 0}, ["--prob", "p_a,p_b", "--label", "y_a,y_b"]),
        ({"events": 0, "trials": 5}, ["--prob", "p_a", "--events", "events", "--trials", "trials"]),
    ],
)
def test_report_constant_outcome_columns_fail(run, outcomes, flags):
    pl.DataFrame({"p_a": PROBS, "p_b": 1 - PROBS}).with_columns(**outcomes).write_csv("t.csv")
    run("report", "t.csv", *flags).assert_usage_error("placeholder")
    if "multi-label" in flags or "--events" in flags:
        assert run("report", "t.csv", *flags, "--positive", "1").status == 0


def test_apply_timestamps_in_date_feature_stay_in_local_time(run, calibrate_frame):
    dates = np.where(IS_SHIFTED, "2026-06-04", "2026-06-03")
    pl.DataFrame({"prob": PROBS, "label": LABELS, "visit": dates}).write_csv("t.csv")
    run("fit", "t.csv", "--features", "visit", "--time-zone", "Pacific/Auckland", "-o", "c.json")
    times = ["2026-06-03", "2026-06-04", "2026-06-04 00:01", "2026-06-03T12:00:00Z"]
    earlier, *calibrated = calibrate_frame(pl.DataFrame({"prob": 0.4, "visit": times}))
    assert calibrated == pytest.approx([calibrated[0]] * 3, abs=0.02) and calibrated[0] > earlier + 0.2


def test_report_count_columns_suggest_events_and_trials(write_csv, run_suggestions):
    trials = np.random.default_rng(4).integers(1, 30, N_ROWS)
    path = write_csv(prob=PROBS, ev=np.random.default_rng(5).binomial(trials, PROBS), n=trials)
    assert list(run_suggestions("report", path)) == ["--events ev --trials n"]


def test_report_follow_up_without_censoring_is_not_placeholder(write_csv, run):
    times = np.random.default_rng(6).exponential(-5 / np.log1p(-PROBS))
    path = write_csv(risk=PROBS, time=times, event=np.ones(N_ROWS, int))
    metrics = run("report", path, "--duration", "time", "--horizon", 5, "--label", "event", "--json").json["metrics"]
    assert metrics["brier"] == pytest.approx(np.mean((PROBS - (times <= 5)) ** 2), abs=1e-6)
