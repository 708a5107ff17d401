"""The `--features` flag."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from samples import make_segment_data

import calibrant as cb

PROBS, LABELS, FEATURES, IN_SEGMENT, _ = make_segment_data(2500, 2)
TABLE = FEATURES.with_columns(prob=PROBS, label=LABELS)


@pytest.fixture(autouse=True)
def write_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("t.csv")


def test_report_with_features_finds_segment_and_suggests_runnable_fit(run):
    report = run("report", "t.csv", "--features", "all", "--json").json
    assert report["features"]["segments"][0] == pytest.approx(
        cb.find_segments(PROBS, LABELS, FEATURES).segments[0].to_dict()
    )
    note = "Features: 'age', 'income' (number); 'member' (flag); 'day' (date); 'country', 'id' (text)."
    assert note in report["notes"]
    text = run("report", "t.csv", "--features", "country,age").out
    (command,) = (line.split() for line in text.splitlines() if "calibrant fit" in line)
    assert "It helps" in run(*command[1:]).out
    assert cb.load("calibrator.json").features_ == ["country", "age"]


def test_apply_with_features_in_any_format_matches_python_api(run):
    assert run("fit", "t.csv", "--features", "all", "-o", "c.json").status == 0
    expected = cb.Calibrator().fit(PROBS, LABELS, features=FEATURES).predict_proba(PROBS, features=FEATURES)[:, 1]
    retyped = TABLE.with_columns(
        pl.col("income").cast(str).fill_null("NA"), Country=" " + pl.col("country").str.to_lowercase()
    )
    retyped.drop("country").write_csv("typed.csv")
    TABLE.write_parquet("t.parquet")
    TABLE.write_ndjson("t.jsonl")
    for name in ("t.csv", "typed.csv", "t.parquet", "t.jsonl"):
        assert run("apply", "c.json", name, "-o", "out.jsonl").status == 0
        assert pl.read_ndjson("out.jsonl")["calibrated"].to_numpy() == pytest.approx(expected)
    assert "`country`" in run("export", "c.json", "--to", "sql", "--dialect", "mysql").out
    TABLE.drop("age").write_csv("incomplete.csv")
    run("apply", "c.json", "incomplete.csv", "-o", "o.csv").assert_usage_error("no column 'age'")
    assert not Path("o.csv").exists()


def test_report_with_invalid_features_is_usage_error(run):
    run("report", "t.csv", "--label", "label", "--features", "age,label").assert_usage_error("'label' is the outcome")
    TABLE.with_columns(refund=np.array(["none", "paid"])[LABELS]).write_csv("t.csv")
    result = run("report", "t.csv", "--label", "label", "--features", "all")
    result.assert_usage_error("'refund' is the outcome, or a copy")
    TABLE.with_columns(TABLE["age"].cast(str).scatter(7, "4o")).write_csv("t.csv")
    run("report", "t.csv", "--features", "age").assert_usage_error("'4o'", "line 9")
    TABLE[["prob", "label"]].write_csv("t.csv")
    run("report", "t.csv", "--features", "all").assert_usage_error("no other columns")


def test_fitted_feature_levels_in_any_representation_match_in_python(run):
    zips = np.where(IN_SEGMENT, "01234", "05678")
    city = np.where(IN_SEGMENT, np.array(["Zürich", "ZÜRICH "])[np.arange(2500) % 2], "Bern")
    TABLE.with_columns(zip=zips, city=city, amount=pl.format("${}.50", "age")).write_csv("t.csv")
    assert "'amount' (number)" in run("fit", "t.csv", "--features", "zip,city,amount", "-o", "c.json").out
    run("apply", "c.json", "t.csv", "-o", "out.csv")
    features = {"zip": zips.astype(int), "city": city, "amount": FEATURES["age"] + 0.5}
    expected = pl.read_csv("out.csv")["calibrated"]
    assert cb.load("c.json").predict_proba(PROBS, features=features)[:, 1] == pytest.approx(expected)
