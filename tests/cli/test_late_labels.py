"""The `monitor` command with ids and late labels, and the `update` command."""

import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from samples import make_binary, make_multiclass
from scipy.special import expit, logit

import calibrant as cb


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_day(day, shift=0, row_count=600):
    probs, labels, _ = make_binary(row_count, slope=1, shift=shift, seed=day)
    ids = [f"{day}-{index}" for index in range(row_count)]
    return pl.DataFrame({"id": ids, "day": f"2026-03-{day:02}", "prob": probs, "label": labels})


def get_counts(run, *arguments):
    """Run `monitor` on m.db, and return the numbers of counted rows, pending rows and early labels."""
    status = run("monitor", "m.db", *arguments, "--json").json
    return status["n"], status["waiting"], status["unmatched"]


def test_monitor_with_rolling_window_and_ids_counts_rows_once(run):
    for last_day in (3, 5, 5, 6):
        pl.concat(map(build_day, range(last_day - 2, last_day + 1))).sort("prob").write_csv("log.csv")
        assert get_counts(run, "log.csv", "--id", "id", "--time", "day") == (600 * last_day, 0, 0)


@pytest.mark.parametrize("layout", ["binary", "named", "two columns", "classes", "list", "multi-label", "counts"])
def test_monitor_with_cumulative_label_file_matches_immediate_labels(run, layout):
    frame = build_day(1)
    probs, labels, _ = make_multiclass(600, 3)
    names = np.array(["cat", "dog", "fox"])
    binary_scores, binary_labels = {"prob": frame["prob"]}, frame["label"]
    one_hot_labels = {name: labels == index for index, name in enumerate(names)}
    yes_no_labels = np.array(["no", "yes"])[binary_labels]
    class_probs = {f"p_{name}": column for name, column in zip(names, probs.T, strict=True)}
    scores, outcomes, flags = {
        "binary": (binary_scores, {"outcome": binary_labels}, []),
        "named": (binary_scores, {"label": names[binary_labels]}, ["--positive", "dog"]),
        "two columns": ({"p_yes": frame["prob"], "p_no": 1 - frame["prob"]}, {"y": yes_no_labels}, []),
        "classes": (class_probs, {"label": names[labels]}, []),
        "list": ({"probs": probs}, {"label": labels}, []),
        "multi-label": (class_probs, one_hot_labels, ["--notion", "multi-label"]),
        "counts": (binary_scores, {"k": binary_labels, "n": np.ones(600, int)}, ["--events", "k", "--trials", "n"]),
    }[layout]
    predictions = frame.select("id", "day", site=np.array(["north", "south"])[np.arange(600) % 2], **scores)
    predictions.write_parquet("scores.parquet")
    label_frame = frame.select("id", **outcomes).reverse()
    label_frame.head(0).write_csv("labels.csv")
    join = "--labels", "labels.csv", "--on", "id"
    assert get_counts(run, "scores.parquet", "--time", "day", *join, *flags) == (0, 600, 0)
    for count in (200, 200, 600):
        label_frame.head(count).write_csv("labels.csv")
        assert get_counts(run, *join) == (count, 600 - count, 0)
    assert get_counts(run, "scores.parquet") == (600, 0, 0)

    predictions.join(label_frame, on="id").write_parquet("joined.parquet")
    assert run("monitor", "joined.json", "joined.parquet", "--time", "day", *flags).status == 0
    delayed, immediate = (cb.load(path).calibrator() for path in ("m.db", "joined.json"))
    new_scores = frame["prob"] if len(immediate.classes_) == 2 else probs
    assert delayed.predict_proba(new_scores) == pytest.approx(immediate.predict_proba(new_scores), abs=0.02)


def test_monitor_with_now_matures_rows_and_stores_early_labels(run):
    build_day(1).drop("label").write_csv("1.csv")
    pl.concat([build_day(1), build_day(2)]).select("id", "label").write_csv("labels.csv")
    assert get_counts(run, "1.csv", "--id", "id", "--time", "day", "--maturity", 7) == (0, 600, 0)
    assert get_counts(run, "--labels", "labels.csv") == (0, 600, 600)
    assert get_counts(run, "--now", "2026-03-08") == (600, 0, 600)
    build_day(2).drop("label").write_csv("2.csv")
    assert get_counts(run, "2.csv", "--now", "2026-03-09") == (1200, 0, 0)


def test_monitor_with_scores_and_revised_labels_counts_the_revisions(run):
    build_day(1).with_columns(label=0).write_csv("1.csv")
    build_day(20).with_columns(label=0).write_csv("2.csv")
    build_day(1).select("id", "label").write_csv("labels.csv")
    get_counts(run, "1.csv", "--prob", "prob", "--id", "id", "--time", "day", "--maturity", 7)
    assert get_counts(run, "2.csv", "--labels", "labels.csv") == (600, 600, 0)
    assert cb.load("m.db").calibrator().predict_proba([0.5])[0, 1] == pytest.approx(0.5, abs=0.05)


def test_second_calibrator_reads_raw_column_in_its_original_unit(run):
    def write_days(days, shift):
        frame = pl.concat(build_day(day, shift) for day in days)
        frame.with_columns(prob=100 * pl.col("prob")).write_csv("raw.csv")

    write_days(range(1, 9), 0.8)
    assert run("monitor", "m.db", "raw.csv", "--percent", "--id", "id", "--time", "day", "--fit", "c.json").status == 1
    assert run("monitor", "m.db", "--restart", "--since", "2026-03-09").status == 0
    for days, shift, expected_status in ((range(9, 21), 0.8, 0), (range(21, 26), 1.8, 1)):
        write_days(days, shift)
        run("apply", "c.json", "raw.csv", "-o", "served.csv")
        assert run("monitor", "m.db", "served.csv", "--prob", "calibrated", "--fit", "c.json").status == expected_status
    run("apply", "c.json", "raw.csv", "-o", "served.csv")
    served = pl.read_csv("served.csv")
    assert (served["calibrated"] - expit(logit(served["prob"].to_numpy() / 100) + 1.8)).abs().mean() < 0.03


def test_monitor_with_invalid_input_leaves_database_unchanged(run):
    build_day(1).drop("label").write_csv("1.csv")
    run("monitor", "m.db", "--labels", "1.csv", "--on", "id").assert_usage_error("no m.db yet")
    get_counts(run, "1.csv", "--id", "id", "--time", "day")
    pl.concat([build_day(2), build_day(3).with_columns(id=build_day(1)["id"])]).write_csv("2.csv")
    run("monitor", "m.db", "2.csv").assert_usage_error("different time", "line 602 of 2.csv")
    run("monitor", "m.db", "--since", "2026-03-01").assert_usage_error("--restart")
    build_day(2).write_csv("2.csv")
    assert get_counts(run, "2.csv") == (600, 600, 0)


KILL_WHILE_SAVING = """
import os, signal, sys
from calibrant._cli import main
from calibrant._monitoring.store import RecordStore
save = RecordStore.save
def kill_process(*arguments):
    os.kill(os.getpid(), signal.SIGKILL)
def save_and_kill(store, *arguments):
    store._db.execute("PRAGMA cache_size = 1")  # forces the changed pages out to the file
    kill_process(save(store, *arguments))
os.fsync, RecordStore.save = kill_process, save_and_kill
main(sys.argv[1:])
"""


@pytest.mark.parametrize("flags", [[], ["--id", "id"]])
def test_monitor_killed_while_saving_keeps_state_and_cleans_up(run, flags):
    for day in (1, 2):
        build_day(day).write_csv(f"{day}.csv")
    get_counts(run, "1.csv", "--time", "day", *flags)
    names = {path.name for path in Path().iterdir()}
    killed = subprocess.run([sys.executable, "-c", KILL_WHILE_SAVING, "monitor", "m.db", "2.csv"], check=False)
    assert killed.returncode == -signal.SIGKILL and len([*Path().iterdir()]) > len(names)
    assert get_counts(run) == (600, 0, 0) and get_counts(run, "2.csv") == (1200, 0, 0)
    assert {path.name for path in Path().iterdir()} <= names | {"m.db.lock"}


def test_update_with_repeated_file_matches_partial_fit(run):
    expected = cb.OnlineCalibrator()
    for run_index, day in enumerate([1, 2, 4, 4, 3]):
        frame = build_day(day, 0.7)
        label_names = np.array(["ok", "fraud"])[frame["label"]]
        frame.with_columns(prob=100 * pl.col("prob"), label=label_names).write_csv("t.csv")
        flags = ["--time", "day", "--percent", "--positive", "fraud"] if day == 1 else []
        is_repeat = run_index == 3
        assert ("Skipped 600 rows" in run("update", "c.json", "t.csv", *flags).out) == is_repeat
        if not is_repeat:
            expected.partial_fit(frame["prob"], frame["label"], time=frame["day"])
    assert run("update", "c.json", "--now", "2026-04-01").status == 0
    assert run("apply", "c.json", "t.csv", "-o", "o.csv").status == 0
    expected_probs = expected.predict_proba(frame["prob"], time="2026-04-01")[:, 1]
    assert pl.read_csv("o.csv")["calibrated"].to_numpy() == pytest.approx(expected_probs)


def test_update_with_overlapping_times_requires_late_flag(run):
    build_day(1).head(300).write_csv("early.csv")
    build_day(1).tail(300).write_csv("late.csv")
    run("update", "c.json").assert_usage_error("no c.json yet")
    run("update", "c.json", "early.csv", "--time", "day")
    run("update", "c.json", "late.csv").assert_usage_error("--late")
    run("update", "c.json", "late.csv", "--late", "--percent").assert_usage_error("unit")
    assert "Learned from 300 rows" in run("update", "c.json", "late.csv", "--late").out
    run("fit", "late.csv", "--method", "online", "-o", "d.json").assert_usage_error("calibrant update")
