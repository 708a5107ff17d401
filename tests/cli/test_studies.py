"""Censored outcomes on the command line, and the `table` command."""

import numpy as np
import polars as pl
import pytest
from samples import make_binary, make_censored
from sklearn.metrics import brier_score_loss, roc_auc_score

import calibrant as cb

CENSORING_FLAGS = "--duration", "time", "--horizon", 5
RISK, OUTCOMES, _ = make_censored(3000)
SITES = np.arange(3000) % 2
STUDY = pl.DataFrame({"time": OUTCOMES.time, "event": OUTCOMES.event, "risk": RISK})
STUDY_WITH_SITES = STUDY.with_columns(site=SITES)


@pytest.fixture
def write_csv(tmp_path):
    def write(frame):
        frame.write_csv(tmp_path / "study.csv")
        return tmp_path / "study.csv"

    return write


@pytest.mark.parametrize("flags", [(), ("--prob", "risk", "--label", "event"), ("--time", "time")])
@pytest.mark.parametrize("name", ["time", "followup_days", "pyears", "lenfol"])
def test_report_with_possible_follow_up_column_asks_about_censoring(run, write_csv, flags, name):
    flags = [name if argument == "time" else argument for argument in flags]
    path = write_csv(STUDY.rename({"time": name}))
    run("report", path, *flags).assert_usage_error(f"--duration {name} --horizon T", "--no-censoring")
    assert run("report", path, *flags, "--no-censoring", "--json").json["status"] == "severe"


def test_report_with_ordinary_time_column_does_not_ask_about_censoring(run, tmp_path):
    probs, y, _ = make_binary()
    for label, time in (("label", np.random.default_rng(0).random(2000)), ("event", np.arange(2000))):
        pl.DataFrame({"time": time, "prob": probs, label: y}).write_csv(tmp_path / "a.csv")
        assert run("report", tmp_path / "a.csv").status == 0


def test_commands_with_censored_outcomes_match_python_api(run, write_csv, tmp_path):
    expected = cb.report(RISK, OUTCOMES, by=SITES).to_dict()
    for index, partition in enumerate(STUDY_WITH_SITES.iter_slices(1100)):
        partition.write_parquet(tmp_path / f"part{index}.parquet")
    report = run("report", tmp_path / "part*.parquet", *CENSORING_FLAGS, "--by", "site", "--json").json
    assert report["calibration_error"] == pytest.approx(expected["calibration_error"])
    assert report["status"] == "calibrated"
    assert run("check", write_csv(STUDY), *CENSORING_FLAGS, "--max-error", 0.08).status == 0
    assert run("fit", write_csv(STUDY), *CENSORING_FLAGS, "-o", tmp_path / "c.json").status == 0
    expected_probs = cb.Calibrator().fit(RISK, OUTCOMES).predict_proba(RISK)
    assert cb.load(tmp_path / "c.json").predict_proba(RISK) == pytest.approx(expected_probs)


@pytest.mark.parametrize(
    ("column", "flags"),
    [
        (pl.col("event") == 1, ()),
        (pl.col("event").replace_strict({0: "alive", 1: "dead"}), ("--positive", "dead")),
        (pl.col("event") + 1, ("--positive", 2)),
        (pl.col("event") * pl.when(pl.col("time") > 5).then(1).otherwise(2), ("--cause", 2)),
        (pl.col("event").replace_strict({0: "Censored", 1: "relapse"}), ("--cause", "relapse")),
    ],
)
def test_report_with_any_event_encoding_gives_same_brier_score(run, write_csv, column, flags):
    report = run("report", write_csv(STUDY.with_columns(column)), *CENSORING_FLAGS, *flags, "--json").json
    assert report["metrics"]["brier"] == pytest.approx(cb.brier_score(RISK, OUTCOMES))


def test_report_with_censoring_indicator_requires_positive_flag(run, write_csv):
    for time, label in (("AVAL", "CNSR"), ("time", "alive")):
        path = write_csv(STUDY.select("risk", **{time: "time", label: 1 - pl.col("event")}))
        run("report", path, "--positive", 0).assert_usage_error(f"--duration {time}")
        run("report", path, "--duration", time, "--horizon", 5).assert_usage_error("--positive 0")


def test_fit_with_censoring_by_group_matches_suggested_python_code(run, write_csv, tmp_path):
    (command,) = cb.report(RISK, OUTCOMES, by=SITES).remedies.values()
    exec(command, scope := {"calibrant": cb, "probs": RISK, "y": OUTCOMES, "by": SITES})
    assert (
        run("fit", write_csv(STUDY_WITH_SITES), *CENSORING_FLAGS, "--by", "site", "-o", tmp_path / "c.json").status == 0
    )
    expected = scope["calibrator"].transform(RISK)
    assert cb.load(tmp_path / "c.json").transform(RISK) == pytest.approx(expected)


def test_report_with_invalid_censoring_input_is_usage_error(run, write_csv):
    competing_risks = write_csv(STUDY.with_columns(pl.col("event") * (1 + SITES)))
    run("report", competing_risks).assert_usage_error("--duration time --horizon T")
    run("report", competing_risks, *CENSORING_FLAGS).assert_usage_error("--cause")
    run("report", competing_risks, *CENSORING_FLAGS, "--positive", 1).assert_usage_error()
    run("report", competing_risks, "--duration", "time").assert_usage_error("--horizon")
    run("report", write_csv(STUDY_WITH_SITES), *CENSORING_FLAGS, "--features", "site").assert_usage_error(
        "cannot allow for censoring"
    )
    path = write_csv(STUDY_WITH_SITES.rename({"event": "censored"}))
    run("report", path, *CENSORING_FLAGS, "--label", "censored").assert_usage_error("--positive 0")
    path = write_csv(STUDY.with_columns(STUDY["time"].clone().scatter(7, None)))
    run("report", path, *CENSORING_FLAGS).assert_usage_error("line 9", "--drop-missing")


def test_table_in_all_formats_has_expected_values(run, tmp_path):
    probs, y, true_probs = make_binary()
    site = np.array(["=1+1", "b"])[np.arange(2000) % 2]
    pl.DataFrame({"old": probs, "new": true_probs, "label": y, "site": site}).write_csv(path := tmp_path / "a.csv")
    expected = cb.validation_table({"old": probs, "new": true_probs}, y, by=site, baseline="old")
    flags = "--prob", "old,new", "--by", "site", "--baseline", "old"
    for suffix in ("md", "tex", "csv"):
        result = run("table", path, *flags, "-o", tmp_path / f"t.{suffix}")
        assert result.status == 0 and "new: b" in result.out
    assert (tmp_path / "t.md").read_text() == expected.to_markdown()
    assert (tmp_path / "t.tex").read_text() == expected.to_latex()
    table = pl.read_csv(tmp_path / "t.csv")
    assert table["group"][1] == "'=1+1"
    row, in_group = table.filter(model="new", group="b").row(0, named=True), site == "b"
    assert row["auroc"] == pytest.approx(roc_auc_score(y[in_group], true_probs[in_group]))
    assert row["brier"] == pytest.approx(brier_score_loss(y[in_group], true_probs[in_group]))
    run("table", path, "--prob", "old", "-o", tmp_path / "t.html").assert_usage_error(".md")
