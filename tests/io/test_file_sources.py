"""Archives, directories, label files and third-party output: each row is read once, or the error names the cause."""

import bz2
import gzip
import json
import lzma
import tracemalloc
import zipfile
from compression import zstd
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import make_binary

PROBS, LABELS, _ = make_binary(200)
BRIER = np.mean((PROBS - LABELS) ** 2)
FRAME = pl.DataFrame({"prob": PROBS, "label": LABELS})
CSV_TEXT = FRAME.write_csv()
RECORDS = FRAME.to_dicts()
IDS = np.arange(200) + 7
PERMUTATION = np.random.default_rng(0).permutation(200)


def write_zip(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for member in members:
            archive.writestr(member, CSV_TEXT)


def write_r_table(path):
    """Write the sample as R's `write.table` does, with row names that have no header."""
    lines = [f'"{index}" {prob} {label}\n' for index, (prob, label) in enumerate(FRAME.rows())]
    Path(path).write_text('"prob" "label"\n' + "".join(lines))


def write_list_cells(path):
    pd.DataFrame({"probs": list(np.column_stack([1 - PROBS, PROBS])), "label": LABELS}).to_csv(path)


WRITERS = {
    "a.csv.bz2": lambda path: path.write_bytes(bz2.compress(CSV_TEXT.encode())),
    "a.csv.xz": lambda path: path.write_bytes(lzma.compress(CSV_TEXT.encode())),
    "a.zip": lambda path: write_zip(path, ["x/a.csv"]),
    "a.csv.zst": lambda path: path.write_bytes(zstd.compress(CSV_TEXT.encode())),
    "a.jsonl.gz": lambda path: path.write_bytes(gzip.compress(FRAME.write_ndjson().encode())),
    "a.feather": FRAME.write_ipc,
    "stream.arrow": FRAME.write_ipc_stream,
    "savetxt.txt": lambda path: np.savetxt(path, np.column_stack([PROBS, LABELS]), header="prob label"),
    "aligned.txt": lambda path: path.write_text(FRAME.to_pandas().to_string(float_format="{:.12f}".format)),
    "r.txt": write_r_table,
    "columns.json": lambda path: FRAME.to_pandas().to_json(path),
    "split.json": lambda path: FRAME.to_pandas().to_json(path, orient="split"),
    "index.json": lambda path: FRAME.to_pandas().to_json(path, orient="index"),
    "lists.json": lambda path: path.write_text(json.dumps(FRAME.to_dict(as_series=False) | {"seed": 1})),
    "wrapped.json": lambda path: path.write_text(json.dumps({"loss": float("nan"), "rows": RECORDS}, indent=1)),
    "lines.json": FRAME.write_ndjson,
    "cells.csv": write_list_cells,
    "keras.npz": lambda path: np.savez(path, probs=PROBS[:, None], labels=LABELS[:, None]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_report_third_party_output_matches_sample(report_brier, name):
    WRITERS[name](Path(name))
    assert report_brier(name) == BRIER


def test_report_partitioned_directory_skips_empty_and_metadata_files(run):
    FRAME.with_columns(site=pl.Series(["a b", "c"] * 100)).to_pandas().to_parquet("set", partition_cols=["site"])
    FRAME.clear().write_parquet("set/site=c/0.parquet")
    Path("set/_SUCCESS").touch()
    Path("set/README.md").write_text("Scores")
    groups = run("report", "set", "--by", "site", "--json").json["groups"]
    assert [(group["name"], group["error"]["n"]) for group in groups] == [("a b", 100), ("c", 100)]


@pytest.mark.parametrize(
    ("extra_file", "fragment"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("part-00002", "may hold rows"),
        ("a.csv.gz", "twice"),
    ],
)
def test_report_directory_that_could_omit_or_duplicate_rows_fails(run, extra_file, fragment):
    for name in ("a.csv", "b.csv", extra_file):
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(CSV_TEXT)
    run("report", "set").assert_usage_error(fragment)


def test_report_file_matched_by_two_paths_fails(run):
    Path("a.csv").write_text(CSV_TEXT)
    run("report", "a.csv", "a.c?v").assert_usage_error("twice")


def test_report_quotes_that_enclose_rows_require_no_quotes_flag(run, report_brier):
    lines = FRAME.select(pl.lit("fine").alias("note"), pl.all()).write_csv(separator="\t").splitlines()
    lines[60] = lines[60].replace("fine", '"Odd')
    lines[150] = lines[150].replace("fine", 'is 6"')
    Path("t.tsv").write_text("\n".join(lines))
    run("report", "t.tsv").assert_usage_error("line 61", "91 rows", "--no-quotes")
    assert report_brier("t.tsv", "--no-quotes") == BRIER


@pytest.mark.parametrize(
    ("name", "content", "fragments"),
    [
        ("t.csv", "id,prob,label\na,0.2,1\nb,0.6,0\nTotal,0.8,1\n\n", ["totals", "line 4"]),
        ("t.jsonl", '{"prob": 0.2, "label": 1}\n{"prob": NaN, "label": 0}', ["no value in 'prob'", "line 2"]),
        ("t.jsonl", '{"prob": 0.2, "label": 1}\n\n{"prob": 0.3,}', ["not valid JSON on line 3"]),
        ("t.json", '[{"stats": [{"name": "prob", "mean": 0.5}]}]', ["lists of objects"]),
        ("t.json", '{"a": [{"prob": 0.5}], "b": [{"prob": 0.5}]}', ["several lists"]),
        ("t.csv", "truth,answer,confidence\na,b,0.5\nb,,0.6\nc,c,0.7\nb,a,0.9\n", ["no value in 'answer'", "line 3"]),
        ("t.csv", "prob,label,note\n0.5,1,a\n,,b\n0.4,0,c\n", ["no value in", "line 3"]),
        ("t.csv", "id,prob,label\na,0.2,1\nb\0,0.6,0\n", ["NUL", "line 3"]),
        ("t.pt", "x", ["PyTorch"]),
        ("t.dta", "x", ["Stata"]),
    ],
)
def test_report_invalid_file_names_cause(run, name, content, fragments):
    Path(name).write_text(content)
    run("report", name).assert_usage_error(*fragments)


def test_report_zip_with_two_members_fails(run):
    write_zip("two.zip", ["a.csv", "b.csv"])
    run("report", "two.zip").assert_usage_error("2 files")


def test_report_archive_above_size_limit_fails(run, monkeypatch):
    monkeypatch.setattr("calibrant._utils.limits.MAX_UNPACKED_BYTES", 10**6)
    Path("t.csv.gz").write_bytes(gzip.compress(b"prob,label" + b"\n" * 10**7))
    run("report", "t.csv.gz").assert_usage_error("bytes unpacked", "above the limit")


def test_report_json_with_many_rare_keys_uses_bounded_memory(report_brier):
    records = [record | {"top": {f"{row}.{rank}": 0.5 for rank in range(40)}} for row, record in enumerate(RECORDS * 5)]
    Path("t.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert report_brier("t.jsonl") == BRIER  # Also completes the lazy imports before memory is traced.
    tracemalloc.start()
    report_brier("t.jsonl")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 50e6


def test_report_too_many_empty_lines_fails(run):
    Path("t.csv").write_text("prob,label\n0.4,1\n" + "\n" * 2_100_000 + "0.3,0\n")
    run("report", "t.csv").assert_usage_error("empty lines")
    Path("t.csv").write_text("prob,label\n" + "\n" * 20_000 + "0.3,0\n")
    run("report", "t.csv").assert_usage_error("no rows among its first 10,000 lines")


def test_join_common_column_matches_integer_and_float_ids(write_csv, report_brier):
    pl.DataFrame({"ID": IDS[PERMUTATION].astype(float), "label": LABELS[PERMUTATION]}).write_parquet("y.parquet")
    assert report_brier(write_csv(id=IDS, prob=PROBS), "--labels", "y.parquet") == BRIER


def test_join_without_common_column_matches_by_position(write_csv, run, report_brier):
    assert report_brier(write_csv(id=IDS, prob=PROBS), "--labels", write_csv("y.csv", label=LABELS)) == BRIER
    run("report", "t.csv", "--labels", write_csv("y.csv", label=LABELS[1:])).assert_usage_error("Lengths differ")


def test_join_several_common_columns_requires_on_flag(write_csv, run, report_brier):
    write_csv(id=IDS, prob=PROBS)
    write_csv("y.csv", id=IDS[PERMUTATION], prob=PROBS[::-1], label=LABELS[PERMUTATION])
    run("report", "t.csv", "--labels", "y.csv").assert_usage_error("--on id")
    assert report_brier("t.csv", "--labels", "y.csv", "--on", "id", "--prob", "prob") == BRIER


@pytest.mark.parametrize(
    ("prediction_ids", "label_ids", "fragments"),
    [
        (IDS, IDS[1:], ["has no row", "line 2 of t.csv"]),
        (IDS, [*IDS, 7], ["repeated", "line 202 of y.csv"]),
        (IDS, [*IDS, 1], ["has no prediction", "line 202 of y.csv"]),
        ([*IDS, 7], IDS, ["repeated", "line 202 of t.csv"]),
    ],
)
def test_join_ids_not_one_to_one_names_line(write_csv, run, prediction_ids, label_ids, fragments):
    write_csv(id=prediction_ids, prob=np.resize(PROBS, len(prediction_ids)))
    write_csv("y.csv", id=label_ids, label=np.resize(LABELS, len(label_ids)))
    run("report", "t.csv", "--labels", "y.csv").assert_usage_error(*fragments)


def test_join_reordered_ids_under_different_names_fails(write_csv, run, report_brier):
    write_csv(prob=PROBS, id=IDS)
    assert report_brier("t.csv", "--labels", write_csv("y.csv", label=LABELS, row_id=IDS)) == BRIER
    write_csv("y.csv", label=LABELS[::-1], row_id=IDS[::-1])
    run("report", "t.csv", "--labels", "y.csv").assert_usage_error("'id'", "'row_id'", "different orders")


def test_fit_output_equal_to_label_file_fails(write_csv, run):
    write_csv("y.csv", label=LABELS)
    run("fit", write_csv(prob=PROBS), "--labels", "y.csv", "-o", "y.csv").assert_usage_error("overwrite")
