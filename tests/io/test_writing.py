"""`apply` preserves the entire content of its input, or fails without writing the output."""

import datetime
import json
import re
import sqlite3
import zipfile
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from python_calamine import CalamineWorkbook
from samples import make_binary, make_multiclass

import calibrant as cb

PROBS, LABELS, _ = make_binary(400)


@pytest.fixture
def run_apply(run, write_csv):
    """Fit c.json, and return a function that runs the `apply` command with it."""
    run("fit", write_csv("fit.csv", prob=PROBS, label=LABELS), "-o", "c.json")
    return lambda source, output, *flags: run("apply", "c.json", source, "-o", output, *flags)


def calibrate_scores(*scores):
    return cb.load("c.json").predict_proba(scores)[:, 1].tolist()


def test_apply_json_lines_preserves_text_of_records(run_apply):
    lines = ['{"id": 1, "meta": {"a": {}}, "prob": 0.20}', '{"prob": 3e-1, "id": "x", "late": NaN}']
    Path("a.jsonl").write_text("\n".join(lines))
    assert run_apply("a.jsonl", "b.jsonl").status == 0
    values = calibrate_scores(0.2, 0.3)
    expected = [f'{line[:-1]},"calibrated":{value}}}' for line, value in zip(lines, values, strict=True)]
    assert Path("b.jsonl").read_text().splitlines() == expected
    run_apply("a.jsonl", "b.csv").assert_usage_error("'id'", "Write .jsonl")


def test_apply_json_key_after_head_becomes_column(run_apply, monkeypatch):
    monkeypatch.setattr("calibrant._io.formats.records.CHUNK_BYTES", 30)
    records = [{"id": 1, "prob": 0.2}] * 5 + [{"late": "x", "prob": 0.3, "id": 2}]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    for output, read in (("b.csv", pl.read_csv), ("b.parquet", pl.read_parquet)):
        assert run_apply("a.jsonl", output).status == 0
        assert read(output).row(-1, named=True) == records[-1] | {"calibrated": calibrate_scores(0.3)[0]}


def test_apply_json_document_preserves_enclosing_fields(run_apply):
    Path("a.json").write_text(json.dumps({"model": "m", "rows": [{"prob": 0.2, "meta": {}}]}))
    run_apply("a.json", "b.jsonl").assert_usage_error("Write .json")
    run_apply("a.json", "b.json")
    expected_rows = [{"prob": 0.2, "meta": {}, "calibrated": calibrate_scores(0.2)[0]}]
    assert json.loads(Path("b.json").read_text()) == {"model": "m", "rows": expected_rows}


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_apply_json_existing_key_is_not_overwritten(run_apply, suffix):
    # The key holds an object, so it is not itself one of the table's columns.
    record = {"prob": 0.2, "calibrated": {"by": "hand"}}
    Path(f"a.{suffix}").write_text(json.dumps([record] if suffix == "json" else record))
    run_apply(f"a.{suffix}", f"b.{suffix}").assert_usage_error("already has a key 'calibrated'")
    assert not Path(f"b.{suffix}").exists()


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 9, 2, name="customer"), pd.Index([5, 7], name="customer")])
def test_apply_parquet_preserves_pandas_index(run_apply, index):
    pd.DataFrame({"prob": [0.2, 0.3]}, index).to_parquet("a.parquet")
    run_apply("a.parquet", "b.parquet")
    assert pd.read_parquet("b.parquet").reset_index()["customer"].tolist() == [5, 7]


def test_apply_npz_preserves_arrays_that_are_not_columns(run_apply):
    arrays = {"prob": np.array([[0.2], [0.3]], np.float32), "images": np.ones((2, 3, 3)), "epoch": np.array(4)}
    np.savez("a.npz", **arrays)
    run_apply("a.npz", "b.csv").assert_usage_error("'images'", "Write .npz")
    run_apply("a.npz", "b.npz")
    with np.load("b.npz") as output:
        for name, array in arrays.items():
            np.testing.assert_array_equal(output[name], array, strict=True)
        assert output["calibrated"] == pytest.approx(calibrate_scores(0.2, 0.3))


def test_apply_workbook_preserves_cells_and_sheets(run_apply):
    rows = [["Scores", "", ""], ["id", "amount", "prob"], [1001, 3e-11, 0.2], ["=1+1", "n/a", 0.3]]
    with xlsxwriter.Workbook("a.xlsx", {"strings_to_formulas": False}) as workbook:
        workbook.add_worksheet("Notes").write(0, 0, "Read me")
        sheet = workbook.add_worksheet("Data")
        for index, row in enumerate(rows):
            sheet.write_row(index, 0, row)
    run_apply("a.xlsx", "b.xlsx")
    workbook = CalamineWorkbook.from_path("b.xlsx")
    cells = workbook.get_sheet_by_name("Data", load_merged_cells=False).to_python()
    assert (workbook.sheet_names, [row[:3] for row in cells]) == (["Notes", "Data"], rows)
    assert [row[3] for row in cells[2:]] == pytest.approx(calibrate_scores(0.2, 0.3))
    run_apply("a.xlsx", "b.csv")
    assert [row[:2] for row in pl.read_csv("b.csv", infer_schema=False).rows()] == [("1001", "3e-11"), ("=1+1", "n/a")]


def test_apply_preserves_whitespace_and_column_named_file(run_apply):
    Path("a.csv").write_text('file,prob\n"x\ny",0.2\n   z ,0.3\n')
    readers = {"b.npz": lambda path: dict(np.load(path)), "b.csv": pl.read_csv, "b.feather": pl.read_ipc}
    for output, read in readers.items():
        run_apply("a.csv", output)
        assert list(read(output)["file"]) == ["x\ny", "   z "]
    Path("a.csv").write_text("id,prob\n,0.2\n")
    run_apply("a.csv", "c.npz").assert_usage_error("empty cells")
    assert not Path("c.npz").exists()


def test_apply_directory_adds_partition_column_and_rejects_extra_columns(run_apply, write_csv):
    Path("set/day=1").mkdir(parents=True)
    write_csv("set/day=1/a.csv", id=[1], prob=[0.2])
    write_csv("set/day=1/b.csv", prob=[0.3], id=[2])
    run_apply("set", "set/out.csv").assert_usage_error("outside that directory")
    run_apply("set", "out.csv")
    (first,), (second,) = calibrate_scores(0.2), calibrate_scores(0.3)
    assert pl.read_csv("out.csv").rows() == [(1, 0.2, 1, first), (2, 0.3, 1, second)]
    write_csv("set/day=1/c.csv", prob=[0.3], id=[2], more=[3])
    run_apply("set", "other.csv").assert_usage_error("'more'")


@pytest.mark.parametrize(
    ("flag", "to_unit"), [("--percent", lambda p: 100 * p), ("--log-probs", np.log), ("--odds", np.reciprocal)]
)
def test_apply_and_exports_reuse_fitted_unit(run, write_csv, flag, to_unit):
    run("fit", write_csv(s=to_unit(PROBS), label=LABELS), "--prob", "s", flag, "-o", "c.json")
    expected = pytest.approx(cb.Calibrator().fit(PROBS, LABELS).predict_proba(PROBS)[:, 1], abs=1e-6)
    run("apply", "c.json", "t.csv", "-o", "out.csv")
    assert pl.read_csv("out.csv")["calibrated"].to_numpy() == expected
    with closing(sqlite3.connect(":memory:")) as database:
        query = f"SELECT {run('export', 'c.json', '--to', 'sql').out} FROM (SELECT ? AS s)"
        assert [database.execute(query, [score]).fetchone()[0] for score in to_unit(PROBS)] == expected
    assert run("apply", "c.json", write_csv(s=PROBS), "-o", "out.csv").status == 2
    assert run("apply", "c.json", "t.csv", "-o", "from_probs.csv", "--probabilities").status == 0
    assert pl.read_csv("from_probs.csv")["calibrated"].to_numpy() == expected
    session = pytest.importorskip("onnxruntime").InferenceSession(cb.load("c.json").to_onnx().SerializeToString())
    assert session.run(None, {"scores": to_unit(PROBS)[:, None]})[0][:, 1] == expected


def test_apply_probabilities_to_logit_calibrator_requires_flag(run, write_csv):
    probs, y, _ = make_multiclass(300, 3)
    path = write_csv(**{f"logit_{index}": np.log(probs[:, index]) + 3 for index in range(3)}, label=y)
    run("fit", path, "--method", "vector", "-o", "c.json")
    write_csv(**{f"p_{index}": probs[:, index] for index in range(3)})
    run("apply", "c.json", "t.csv", "-o", "out.csv").assert_usage_error("--probabilities")
    run("apply", "c.json", "t.csv", "-o", "out.csv", "--probabilities")
    assert pl.read_csv("out.csv").to_numpy()[:, 3:] == pytest.approx(cb.load("c.json").predict_proba(np.log(probs)))


def test_to_sql_control_character_in_name_raises():
    with pytest.raises(ValueError, match="control character"):
        cb.PlattScaling().fit(PROBS, LABELS).to_sql("p\x1b[2J")


def test_apply_workbook_changes_only_new_column(run_apply):
    with xlsxwriter.Workbook("a.xlsx") as workbook:
        sheet, chart = workbook.add_worksheet("Data"), workbook.add_chart({"type": "line"})
        sheet.write_row(0, 0, ["prob", "ratio", "born"], workbook.add_format({"bold": True}))
        for index, prob in enumerate([0.2, 0.3], 1):
            sheet.write_formula(index, 0, f"={prob}*1", None, prob)
            sheet.write_formula(index, 1, "=1/0", None, "#DIV/0!")
            sheet.write_number(index, 2, -5477, workbook.add_format({"num_format": "yyyy-mm-dd"}))
        chart.add_series({"values": "=Data!$A$2:$A$3"})
        sheet.insert_chart("H2", chart)
        workbook.add_worksheet("Salaries").hide()
    assert run_apply("a.xlsx", "b.xlsx").status == 0
    with zipfile.ZipFile("a.xlsx") as before, zipfile.ZipFile("b.xlsx") as after:
        for name in ("xl/workbook.xml", "xl/styles.xml", "xl/charts/chart1.xml", "xl/worksheets/sheet2.xml"):
            assert after.read(name) == before.read(name)
        old_cells, new_cells = (
            re.findall(rb"<c .*?</c>", archive.read("xl/worksheets/sheet1.xml")) for archive in (before, after)
        )
    assert set(old_cells) < set(new_cells) and len(new_cells) == len(old_cells) + 3
    assert pl.read_excel("b.xlsx")["calibrated"].to_list() == pytest.approx(calibrate_scores(0.2, 0.3))
    run_apply("a.xlsx", "b.csv").assert_usage_error("'born'", "1900 or before")
    run_apply("a.xlsx", "c.xlsx", "--name", "=1+1")
    assert pl.read_excel("c.xlsx").columns[-1] == "=1+1"


def test_apply_new_workbook_stores_unrepresentable_values_as_text(run_apply):
    values = {
        "prob": 0.2,
        "born": datetime.date(1885, 1, 1),
        "amount": Decimal("1234567890123456789.012"),
        "ratio": -np.inf,
    }
    pl.DataFrame([values]).write_parquet("a.parquet")
    run_apply("a.parquet", "b.xlsx")
    assert pl.read_excel("b.xlsx").row(0)[:4] == (0.2, "1885-01-01", "1234567890123456789.012", "-inf")


@pytest.mark.parametrize(
    ("value", "output", "fragment"),
    [
        ([1.0, np.inf], "b.jsonl", "infinities"),
        ({"a": [b"x"]}, "b.jsonl", "bytes"),
        (datetime.timedelta(1), "b.csv", "durations"),
    ],
)
def test_apply_value_unsupported_by_output_format_fails(run_apply, value, output, fragment):
    pl.DataFrame({"prob": [0.2], "extra": [value]}).write_parquet("a.parquet")
    run_apply("a.parquet", output).assert_usage_error("'extra'", fragment)
    assert not Path(output).exists()


def test_apply_totals_row_with_invalid_score_names_cause(run_apply):
    Path("a.csv").write_text("id,prob\na,0.7\nb,0.8\nTotal,1.5\n")
    run_apply("a.csv", "b.csv").assert_usage_error("totals", "line 4")


def test_apply_workbook_midnight_stays_datetime(run_apply):
    times = [datetime.datetime(2025, 1, 1), None, datetime.datetime(2025, 1, 2, 13, 30)]
    pl.DataFrame({"prob": [0.2, 0.3, 0.4], "time": times}).write_excel("a.xlsx")
    run_apply("a.xlsx", "b.parquet")
    assert pl.read_parquet("b.parquet")["time"].to_list() == times


def test_apply_workbook_with_uncalculated_formulas_fails(run_apply):
    with xlsxwriter.Workbook("a.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate([["raw", "prob"], [0.2, "=A2"], [0.3, "=A3"]]):
            sheet.write_row(index, 0, row)
    run_apply("a.xlsx", "b.xlsx").assert_usage_error("never calculated")


@pytest.mark.parametrize("layout", ["table", "filter"])
def test_apply_workbook_extends_table_or_filter_and_unhides_column(run_apply, layout):
    rows = [["a", 0.2], ["b", 0.7]]
    with xlsxwriter.Workbook("t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        if layout == "table":
            totals = [{"header": "id"}, {"header": "prob", "total_function": "average", "total_value": 0.45}]
            sheet.add_table("A1:B4", {"data": rows, "columns": totals, "total_row": True})
        else:
            for index, row in enumerate([["id", "prob"], *rows]):
                sheet.write_row(index, 0, row)
            sheet.autofilter("A1:B3")
        sheet.write_row("C2", ["", "", ""], workbook.add_format({"bold": True}))
        sheet.set_column("C:F", None, None, {"hidden": True})
    assert run_apply("t.xlsx", "out.xlsx").status == 0
    sheet = openpyxl.load_workbook("out.xlsx").active
    assert [sheet["C1"].value, sheet["C2"].value < sheet["C3"].value, sheet["C4"].value] == ["calibrated", True, None]
    assert [(column.min, column.max) for column in sheet.column_dimensions.values() if column.hidden] == [(4, 6)]
    assert sheet["E2"].font.bold
    if layout == "table":
        (table,) = sheet.tables.values()
        assert (table.ref, table.autoFilter.ref, table.column_names) == ("A1:C4", "A1:C3", ["id", "prob", "calibrated"])
    else:
        assert sheet.auto_filter.ref == "A1:C3"
