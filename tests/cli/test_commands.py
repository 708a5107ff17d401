"""The `demo`, `report`, `fit`, `apply` and `export` commands."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import polars as pl
import pytest
from samples import make_binary, make_multiclass

import calibrant as cb
from calibrant._calibration.methods import METHODS


@pytest.fixture
def scores_path(tmp_path):
    probs, y, _ = make_binary(4000)
    frame = pl.DataFrame({"prob": probs, "label": y, "site": np.arange(4000) % 4, "day": np.arange(4000) // 10})
    frame.write_csv(tmp_path / "scores.csv")
    return tmp_path / "scores.csv"


def test_demo_in_subprocess_writes_html_report(tmp_path):
    process = subprocess.run(
        [sys.executable, "-m", "calibrant", "demo"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert "mostly under-confident" in process.stdout
    assert process.stderr == ""
    assert "<svg" in (tmp_path / "calibrant-demo.html").read_text(encoding="utf-8")


def test_report_of_csv_matches_python_api_and_suggests_runnable_fit(run, scores_path, monkeypatch):
    monkeypatch.chdir(scores_path.parent)
    expected = cb.calibration_error(*make_binary(4000)[:2]).to_dict()
    assert run("report", scores_path, "--json").json["calibration_error"] == expected
    stdout = run("report", "scores.csv", "-o", "r.html").out
    assert "Probabilities from 'prob'; outcomes from 'label'." in stdout
    (command,) = [line.split() for line in stdout.splitlines() if "calibrant fit" in line]
    assert run(*command[1:]).status == 0
    assert isinstance(cb.load("calibrator.json"), cb.Calibrator)
    run("report", scores_path, "-o", scores_path).assert_usage_error("overwrite")
    run("report", "absent.csv").assert_usage_error("no such file")


def test_report_with_weights_and_clusters_matches_python_api(run, scores_path):
    frame = pl.read_csv(scores_path)
    expected = cb.calibration_error(frame["prob"], frame["label"], sample_weight=frame["site"], clusters=frame["day"])
    result = run("report", scores_path, "--weight", "site", "--cluster", "day", "--json").json["calibration_error"]
    assert (result["n"], result["low"], result["high"]) == pytest.approx((3000, expected.low, expected.high))


def test_check_with_high_low_and_exact_limits_returns_matching_exit_status(run, scores_path):
    probs, _, true_probs = make_binary(4000)
    true_error = np.abs(probs - true_probs).mean()
    assert [run("check", scores_path, "--max-error", limit).status for limit in (0.2, 0.02, true_error)] == [0, 1, 3]
    assert run("check", scores_path, "--max-error", 0.02, "--json").json["result"] == "above"
    run("check", scores_path, "--max-error", 2).assert_usage_error("0.02")


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize(
    "extra_flags", [[], ["--cluster", "user"], ["--notion", "top-label"], ["--notion", "class-wise"]], ids=str
)
def test_report_of_streamed_file_matches_in_memory_result(run, tmp_path, monkeypatch, n_classes, extra_flags):
    probs, y, _ = make_multiclass(20_000, n_classes)
    frame = pl.DataFrame(probs, schema=[f"p_{c}" for c in range(n_classes)]).with_columns(
        label=y, site=np.arange(20_000) // 7000, day=np.arange(20_000), user=np.arange(20_000) % 1999
    )
    frame.write_csv(path := tmp_path / "big.csv")
    flags = [path, "--by", "site", "--time", "day", "--json", *extra_flags]
    in_memory = run("report", *flags).json
    monkeypatch.setattr("calibrant._io.loading.MAX_ROWS", 3000)
    monkeypatch.setattr("calibrant._io.formats.delimited.BATCH_VALUES", 20_000)
    streamed = run("report", *flags).json
    assert streamed["n"] == 20_000
    assert "random sample" in streamed["notes"][-1]
    # Only the full multiclass error is computed from a subsample.
    error_key = "calibration_error" if n_classes == 2 or "--notion" in extra_flags else "top_label_error"
    for section, key in ((error_key, "estimate"), (error_key, "high"), ("metrics", "ece"), ("metrics", "brier")):
        assert streamed[section][key] == pytest.approx(in_memory[section][key])
    assert [group["error"]["estimate"] for group in streamed["groups"]] == pytest.approx(
        [group["error"]["estimate"] for group in in_memory["groups"]]
    )
    assert run("check", path, "--max-error", 0.01, "--json").json["n"] == 20_000


def test_fit_prints_out_of_fold_scores(run, scores_path, tmp_path):
    probs, y, _ = make_binary(4000)
    stdout = run("fit", scores_path, "--method", "isotonic", "-o", tmp_path / "c.json").out
    assert f"{cb.compare_calibrators(probs, y).gains['isotonic'].brier:.4f}" in stdout
    assert f"{cb.brier_score(cb.load(tmp_path / 'c.json').predict_proba(probs), y):.4f}" not in stdout
    run("fit", scores_path, "--method", "magic", "-o", tmp_path / "c.json").assert_usage_error("platt")


def test_apply_to_csv_preserves_other_content_and_format(run, scores_path, tmp_path):
    run("fit", scores_path, "-o", calibrator_path := tmp_path / "c.json")
    lines = ["Export;;", "id;Prob;note", "007;0,250;=1+1", "", '12345678901234567890;0,90;"é;""b"""', "1e3;;NA"]
    (source := tmp_path / "new.csv").write_bytes("\r\n".join(lines).encode("cp1252"))
    output = tmp_path / "out.csv"
    run("apply", calibrator_path, source, "-o", output).assert_usage_error("line 6", "--keep-missing")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.json", "new.csv", "scores.csv"]
    assert run("apply", calibrator_path, source, "-o", output, "--keep-missing").status == 0
    first, second = (str(p).replace(".", ",") for p in cb.load(calibrator_path).predict_proba([0.25, 0.9])[:, 1])
    expected = [
        lines[0],
        f"{lines[1]};calibrated",
        f"{lines[2]};{first}",
        ";;;",
        f"{lines[4]};{second}",
        f"{lines[5]};",
        "",
    ]
    assert output.read_bytes() == "\r\n".join(expected).encode("cp1252")

    (link := tmp_path / "link.csv").symlink_to(source)
    run("apply", calibrator_path, source, "-o", link).assert_usage_error("overwrite")
    run("apply", calibrator_path, output, "-o", tmp_path / "again.csv").assert_usage_error("--name")
    assert run("apply", calibrator_path, source, "-o", tmp_path / "out.xlsx", "--keep-missing").status == 0
    assert pl.read_excel(tmp_path / "out.xlsx").row(0)[:3] == ("007", "0,250", "=1+1")


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "npz"])
def test_apply_with_reordered_columns_matches_classes_by_name(run, tmp_path, suffix):
    probs, y, _ = make_multiclass(500, 3, bias=1)
    frame = pl.DataFrame(probs, schema=["p_a", "p_b", "p_c"])
    frame.with_columns(label=np.array(list("abc"))[y]).write_csv(tmp_path / "fit.csv")
    run("fit", tmp_path / "fit.csv", "--method", "sms", "-o", calibrator_path := tmp_path / "c.json")
    renamed = frame.select(score_C="p_c", score_A="p_a", score_B="p_b").with_row_index()
    renamed.write_parquet(tmp_path / "new.parquet")
    output = tmp_path / f"out.{suffix}"
    assert run("apply", calibrator_path, tmp_path / "new.parquet", "-o", output).status == 0
    readers = {
        "parquet": pl.read_parquet,
        "jsonl": pl.read_ndjson,
        "npz": lambda path: pl.DataFrame(dict(np.load(path))),
    }
    result = readers[suffix](output)
    assert result.select(renamed.columns).equals(renamed)
    calibrated = result.select("calibrated_a", "calibrated_b", "calibrated_c").to_numpy()
    assert calibrated == pytest.approx(cb.load(calibrator_path).predict_proba(probs))


def test_export_to_sql_matches_predict_proba(run, scores_path, tmp_path):
    run("fit", scores_path, "-o", calibrator_path := tmp_path / "c.json")
    expression = run("export", calibrator_path, "--to", "sql").out
    with closing(sqlite3.connect(":memory:")) as database:
        (value,) = database.execute(f"SELECT {expression} FROM (SELECT 0.9 AS prob)").fetchone()
    assert value == pytest.approx(cb.load(calibrator_path).predict_proba([0.9])[0, 1])
    run("export", scores_path, "--to", "sql").assert_usage_error("not valid JSON")


def test_export_without_onnx_extra_prints_install_command(run, scores_path, tmp_path, monkeypatch):
    run("fit", scores_path, "-o", calibrator_path := tmp_path / "c.json")
    monkeypatch.setitem(sys.modules, "onnx", None)
    result = run("export", calibrator_path, "--to", "onnx", "-o", tmp_path / "c.onnx")
    result.assert_usage_error('pip install ".[onnx]"')


def test_report_with_string_clusters_matches_python_api(run, tmp_path):
    probs, y, _ = make_binary(600)
    users = [f"u{row // 3}" if row % 2 else str(row // 7) for row in range(600)]
    frame = pl.DataFrame({"prob": probs, "label": y, "user": [f" {user}" for user in users]})
    frame.write_csv(path := tmp_path / "a.csv")
    result = run("report", path, "--cluster", "user", "--json").json["calibration_error"]
    assert result == cb.calibration_error(probs, y, clusters=users).to_dict()
    frame.with_columns(frame["user"].scatter(7, " ")).write_csv(path)
    run("report", path, "--cluster", "user").assert_usage_error("'user'", "line 9")
    frame.with_columns(user=1).write_csv(path)
    run("check", path, "--cluster", "user", "--max-error", 0.1).assert_usage_error("one cluster")


def test_suggested_fit_command_reproduces_reported_scores(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    probs, y, _ = make_multiclass(900, 3)
    pl.DataFrame(probs, schema=["p0", "p1", "p2"]).with_columns(label=y).write_csv("a.csv")
    lines = run("report", "a.csv", "--seed", 4, "--full").out.split("Would recalibrating help?")[1].splitlines()
    (command,) = [line.split() for line in lines if "calibrant fit" in line]
    score_lines = [line for line in lines if line.startswith(("  Brier score", "  Log loss"))]
    assert len(score_lines) == 2
    assert set(score_lines) <= set(run(*command[1:]).out.splitlines())


def test_help_lists_every_method_without_importing_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "calibrant", "fit", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "numpy" not in process.stderr
    assert [name for name in METHODS if name not in process.stdout] == ["online"]  # which `update` fits
