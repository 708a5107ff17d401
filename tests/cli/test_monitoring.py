"""The `monitor` command without ids."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from samples import make_binary

import calibrant as cb


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_day(day, shift=0):
    probs, y, _ = make_binary(800, slope=1, shift=shift, seed=day)
    return pl.DataFrame({"prob": probs, "label": y, "day": f"2026-03-{day:02}", "site": np.arange(800) % 2})


def test_monitor_after_shift_raises_alarm_writes_calibrator_and_restarts(run):
    for day in range(1, 9):
        build_day(day, shift=1.2 * (day > 6)).write_csv(f"{day}.csv")
        result = run("monitor", "m.json", f"{day}.csv", "--time", "day", "--by", "site")
        assert result.status == (day > 6), result
    assert "since about 2026-03-07, probabilities have been too low" in result.out
    assert run("monitor", "m.json", "--fit", "c.json", "--plot", "m.png", "--json").json["n"] == 6400
    assert cb.load("c.json").predict_proba([0.5])[0, 1] > 0.7 and Path("m.png").stat().st_size > 5000
    restarted = run("monitor", "m.json", "*.csv", "--time", "day", "--by", "site", "--restart", "--json")
    assert (restarted.status, restarted.json["n"], restarted.json["repeated"]) == (0, 0, 6400)


@pytest.mark.parametrize("time_flags", [[], ["--time", "day"]])
def test_monitor_skips_counted_file_and_rejects_overlapping_file(run, time_flags):
    partly_labeled = build_day(1).with_columns(pl.when(pl.int_range(800) % 4 > 0).then("label"))
    partly_labeled.write_csv("log.csv")
    partly_labeled.reverse().write_parquet("copy.parquet")
    for name, repeated_count in (("log.csv", 0), ("log.csv", 800), ("copy.parquet", 800)):
        status = run("monitor", "m.json", name, *time_flags, "--json").json
        assert (status["n"], status["repeated"]) == (600, repeated_count)
    for frame in (build_day(1), pl.concat([partly_labeled, build_day(2)])):
        frame.write_csv("log.csv")
        run("monitor", "m.json", "log.csv").assert_usage_error("log.csv", "--id")
    build_day(2).write_csv("log.csv")
    assert run("monitor", "m.json", "log.csv", "--json").json["n"] == 1400


def test_monitor_with_restart_accepts_overlap_with_earlier_rows(run):
    build_day(1).write_csv("log.csv")
    run("monitor", "m.json", "log.csv", "--time", "day")
    pl.concat([build_day(1), build_day(2)]).write_csv("log.csv")
    status = run("monitor", "m.json", "log.csv", "--restart", "--json").json
    assert (status["n"], status["set_aside"]) == (800, 800)


def test_monitor_with_ambiguous_equal_untimed_files_rejects_the_second(run):
    for name in ("1.csv", "2.csv"):
        pl.DataFrame({"prob": [0.002] * 200, "label": 0}).write_csv(name)
    assert [run("monitor", "m.json", "1.csv", "--prob", "prob", "--json").json["n"] for _ in range(2)] == [200, 200]
    run("monitor", "m.json", "2.csv").assert_usage_error("--time")


def test_monitor_with_resent_counts_skips_the_file(run):
    for day, total in ((1, 200), (1, 200), (2, 400)):
        Path("t.csv").write_text(f"prob,k,n,day\n0.3,30,100,{day}\n0.6,60,100,{day}\n0.5,,,{day}\n")
        flags = "--events", "k", "--trials", "n", "--time", "day", "--json"
        assert run("monitor", "m.json", "t.csv", *flags).json["n"] == total


def test_monitor_with_directory_accepts_partitions_with_equal_times(run):
    Path("days").mkdir()
    for site in (0, 1):
        build_day(1).filter(site=site).write_csv(f"days/{site}.csv")
    run("monitor", "m.json", "days/*.csv", "--time", "day").assert_usage_error("directory")
    assert run("monitor", "m.json", "days", "--time", "day", "--json").json["n"] == 800


def test_monitor_with_single_class_files_counts_all_rows(run):
    for day, labels in enumerate([["ok", "fraud"], ["ok", "ok"], ["fraud", "fraud"]], 1):
        pl.DataFrame({"prob": [0.3, 0.4], "label": labels}).write_csv("day.csv")
        assert run("monitor", "m.json", "day.csv", "--positive", "fraud", "--json").json["n"] == 2 * day


def test_monitor_with_new_files_sorted_first_counts_files_once(run):
    Path("days").mkdir()
    for day in range(8, 13):
        build_day(day).write_csv(f"days/{day}.csv")
        assert run("monitor", "m.json", "days", "--json").json["n"] == 800 * (day - 7)


def test_monitor_with_concurrent_jobs_counts_files_once():
    for day in (1, 2, 3):
        build_day(day).write_csv(f"{day}.csv")
    command = [sys.executable, "-m", "calibrant", "monitor", "m.json"]
    jobs = [subprocess.Popen([*command, f"{day}.csv"], stdout=subprocess.DEVNULL) for day in (1, 2, 3, 1)]
    assert [job.wait() for job in jobs] == [0] * 4 and cb.load("m.json").n == 2400


def test_monitor_with_invalid_input_leaves_state_file_unchanged(run):
    build_day(1).write_csv("1.csv")
    build_day(2).with_columns(pl.col("prob") * 2).write_csv("bad.csv")
    run("monitor", "m.json").assert_usage_error("no m.json yet")
    run("monitor", "m.json", "1.csv", "--tolerance", 0.2)
    before = Path("m.json").read_text()
    run("monitor", "m.json", "1.csv", "--tolerance", 0.3).assert_usage_error("started with tolerance 0.2")
    run("monitor", "m.json", "1.csv", "bad.csv", "--prob", "prob").assert_usage_error("bad.csv")
    run("monitor", "m.json", "--fit", "m.json").assert_usage_error("must be different files")
    run("monitor", "m.json", "--fit", "c.json", "--restart").assert_usage_error("--fit first")
    run("monitor", "1.csv", "1.csv").assert_usage_error("overwrite")
    run("monitor", "bad.csv", "1.csv").assert_usage_error("not valid JSON")
    assert Path("m.json").read_text() == before


@pytest.mark.parametrize(
    ("digits", "order"), [(2, "oldest first"), (2, "newest first"), (9, "oldest first"), (9, "by score")]
)
@pytest.mark.parametrize("command", ["monitor", "update"])
def test_rolling_window_without_ids_or_times_is_rejected(run, command, digits, order):
    def write_window(name, days):
        frame = pl.concat(build_day(day) for day in days).select(pl.col("prob").round(digits), "label")
        {"oldest first": frame, "newest first": frame.reverse(), "by score": frame.sort("prob")}[order].write_csv(name)
        return name

    assert run(command, "m.json", write_window("1.csv", [1, 2, 3])).status == 0
    run(command, "m.json", write_window("2.csv", [3, 4, 5])).assert_usage_error("2.csv repeats some rows")
    assert run(command, "m.json", write_window("3.csv", [4, 5, 6])).status == 0


@pytest.mark.parametrize("sort_columns", [[], ["label", "prob"], ["prob", "label"]])
@pytest.mark.parametrize("probs", [np.linspace(0.001, 0.1, 600), np.linspace(0.1, 0.9, 600).round(1)])
def test_monitor_with_fixed_scores_and_new_outcomes_counts_every_file(run, probs, sort_columns):
    for seed in range(8):
        frame = pl.DataFrame({"prob": probs, "label": np.random.default_rng(seed).binomial(1, probs)})
        (frame.sort(sort_columns) if sort_columns else frame).write_csv(f"{seed}.csv")
    assert run("monitor", "m.json", "*.csv", "--json").json["n"] == 8 * 600
