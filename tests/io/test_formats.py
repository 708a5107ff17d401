"""Formatting variants of one table give the same report, or an error that names the cause."""

import datetime
import gzip
import io
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from samples import make_binary, make_multiclass

import calibrant as cb
from calibrant._io.columns import parse_scores
from calibrant._io.dates import parse_times
from calibrant._maps.input_spec import InputSpec

PROBS, LABELS, _ = make_binary(300)
PROBS = PROBS.round(3)
BRIER = np.mean((PROBS - LABELS) ** 2)
GROUPS = ["Zürich", "São Paulo", "NA"]
FRAME = pl.DataFrame({"prob": PROBS, "label": LABELS == 1})


def format_csv(header="prob,label,site", row="{p},{y},{g}", format_prob=str, labels=("0", "1"), newline="\n"):
    """Format the sample as text. In the template `row`, `p` is the probability, `y` the label and `g` the group."""
    lines = [row.format(p=format_prob(PROBS[i]), y=labels[LABELS[i]], g=GROUPS[i % 3]) for i in range(len(PROBS))]
    return newline.join([header, *lines, ""])


def format_with_comma(prob):
    return str(prob).replace(".", ",")


def replace_line(line_number, line):
    lines = format_csv().splitlines()
    lines[line_number - 1] = line
    return "\n".join(lines)


def assert_matches_sample(result):
    assert (result.json["n"], result.json["metrics"]["brier"]) == (300, pytest.approx(BRIER))


CSV_VARIANTS = {
    "default": format_csv().encode(),
    "semicolons": format_csv("prob;label;site", "{p};{y};{g}", format_with_comma).encode(),
    "quoted decimal commas": format_csv(row='"{p}",{y},"{g}"', format_prob=format_with_comma).encode(),
    "tabs": format_csv("prob\tlabel\tsite", "{p}\t{y}\t{g}").encode(),
    "bom": format_csv().encode("utf-8-sig"),
    "utf-16": format_csv(newline="\r\n").encode("utf-16"),
    "cp1252": format_csv(newline="\r\n").encode("cp1252"),
    "cr line endings": format_csv(newline="\r").encode(),
    "title lines": ("Model run, March\nExported:,today,\n,,\n" + format_csv()).encode(),
    "sep line": ("sep=;\n" + format_csv("prob;label;site", "{p};{y};{g}")).encode(),
    "blank lines": ("\n" + format_csv(newline="\n\n") + ",,\n  \n").encode(),
    "padding": format_csv(" Prob , LABEL,Site ", ' {p} , {y} , "{g}"').encode(),
    "percent signs": format_csv(format_prob=lambda prob: f"{100 * prob:.1f} %").encode(),
    "yes/no labels": format_csv(labels=("No", " YES")).encode(),
    "boolean labels": format_csv(labels=("FALSE", "true")).encode(),
    "float labels": format_csv(labels=("0.0", "1.00")).encode(),
    "signed labels": format_csv(labels=("-1", "+1")).encode(),
    "trailing comma": format_csv(row="{p},{y},{g},").encode(),
    "index column": format_csv(",prob,label,site", "7,{p},{y},{g}").encode(),
    "multiline values": format_csv("prob,label,site,note", '{p},{y},{g},"two\nlines, ""quoted"""').encode(),
    "literal quotes": format_csv("prob,label,site,note", '{p},{y},{g},5" disk').encode(),
    "no final newline": format_csv().rstrip().encode(),
}


@pytest.fixture
def run_report(run):
    """Return a function that writes `content` to a file and runs `calibrant report --json` on it."""

    def report_content(content, *flags, name="data.csv"):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return run("report", name, "--json", *flags)

    return report_content


@pytest.mark.parametrize("content", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
@pytest.mark.parametrize("has_small_batches", [False, True])
def test_report_csv_variant_matches_sample(run_report, content, has_small_batches, monkeypatch):
    if has_small_batches:
        monkeypatch.setattr("calibrant._io.formats.delimited.BATCH_VALUES", 1)
        monkeypatch.setattr("calibrant._io.formats.delimited._MIN_BATCH_ROWS", 77)
    assert_matches_sample(run_report(content))
    groups = run_report(content, "--prob", "prob", "--label", "label", "--by", "site").json["groups"]
    assert [(group["name"], group["error"]["n"]) for group in groups] == [(name, 100) for name in sorted(GROUPS)]


def write_workbook(path):
    """Write the sample on a second sheet, with a title, an offset, a blank row and a number stored as text."""
    with xlsxwriter.Workbook(path) as workbook:
        workbook.add_worksheet("Read me").write(0, 0, "See the next sheet")
        sheet = workbook.add_worksheet("Scores")
        sheet.write(1, 1, "A title")
        for index, row in enumerate([FRAME.columns, *FRAME.rows()]):
            sheet.write_row(index + (4 if index > 50 else 3), 1, [str(row[0]), row[1]] if index == 9 else row)


WRITERS = {
    "a.parquet": FRAME.write_parquet,
    "a.jsonl": FRAME.write_ndjson,
    "a.json": FRAME.write_json,
    "a.npz": lambda path: np.savez(path, probs=np.column_stack([1 - PROBS, PROBS]), labels=LABELS, seed=3),
    "a.npy": lambda path: np.save(path, np.column_stack([PROBS, LABELS])),
    "a.xlsx": write_workbook,
    "a.csv.gz": lambda path: Path(path).write_bytes(gzip.compress(CSV_VARIANTS["default"])),
}


@pytest.mark.parametrize("path", WRITERS)
def test_report_file_format_matches_sample(run, path):
    WRITERS[path](path)
    assert_matches_sample(run("report", path, "--json"))


def test_report_npy_with_label_file_matches_sample(run):
    np.save("p.npy", PROBS)
    np.save("y.npy", LABELS)
    assert_matches_sample(run("report", "p.npy", "--label", "y.npy", "--json"))


def test_report_stdin_detects_format_from_content(run, monkeypatch):
    FRAME.write_parquet("a.parquet")
    for content in (CSV_VARIANTS["utf-16"], Path("a.parquet").read_bytes(), FRAME.write_ndjson().encode()):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
        assert_matches_sample(run("report", "-", "--json"))


def test_report_directory_or_glob_matches_columns_by_name(run, tmp_path):
    frame = pl.DataFrame({"prob": PROBS, "label": LABELS})
    frame[:100].write_csv("part-1.csv")
    frame[100:].select(Label="label", PROB="prob").write_parquet("part-2.parquet")
    Path("_SUCCESS").touch()
    assert_matches_sample(run("report", tmp_path, "--json"))
    assert_matches_sample(run("report", tmp_path / "part-*", "--json"))


INVALID_CSV_CASES = {
    "missing values": (replace_line(250, "NA,1,x") + "\n\n0.5,,x", ["2 rows", "line 250", "--drop-missing"]),
    "text as probability": (replace_line(250, "high,1,x"), ["'high'", "line 250"]),
    "extra value": (replace_line(250, "0,5,1,x"), ["4 values on line 250"]),
    "unclosed quote": (replace_line(250, '0.5,1,"x'), ["quote", "line 250"]),
    "probability above 1": (replace_line(250, "1.5,1,x"), ["line 250", "--logits"]),
    "single percent sign": (replace_line(250, "50%,1,x"), ["percentages"]),
    "unknown label": (replace_line(250, "0.5,maybe,x"), ["'maybe'", "line 250"]),
    "labels 0 and -1": (replace_line(250, "0.5,-1,x"), ["both 0 and -1"]),
    "labels 1 and 2": (format_csv(labels=("1", "2")), ["--positive"]),
    "percentages": (format_csv(format_prob=lambda prob: 100 * prob), ["--percent"]),
    "duplicate column": (format_csv("prob,label,prob"), ["2 columns named"]),
    "unknown column": (format_csv("score,label,site"), ["no column 'prob'", "'score'"]),
    "header only": ("prob,label\n", ["no rows"]),
    "empty file": ("", ["empty"]),
}


@pytest.mark.parametrize(("content", "fragments"), INVALID_CSV_CASES.values(), ids=INVALID_CSV_CASES)
def test_report_invalid_csv_names_cause(run_report, content, fragments):
    run_report(content, "--prob", "prob", "--label", "label").assert_usage_error(*fragments)


def test_report_invalid_value_in_inferred_column_names_cause(run_report):
    run_report(replace_line(9, "#DIV/0!,1,x")).assert_usage_error("'#DIV/0!'", "line 9")
    run_report(format_csv(format_prob=lambda prob: round(100 * prob))).assert_usage_error("--percent")


@pytest.mark.parametrize("name", ["a.parquet", "a.xlsx", "a.npz", "a.jsonl", "a.csv.gz", "a.csv.zst", "a.csv"])
def test_report_corrupt_file_names_file(run_report, name):
    run_report(np.random.default_rng(0).bytes(3000), name=name).assert_usage_error(name)


def test_positive_flag_ignores_case_and_rejects_unknown_label(run_report):
    assert_matches_sample(run_report(format_csv(labels=("ham", "Spam")), "--positive", "spam"))
    run_report(format_csv(labels=("ham", "spam")), "--positive", "sapm").assert_usage_error("neither")


def test_report_score_named_after_negative_label_requires_positive_flag(run_report):
    run_report(format_csv("p_0,label,site")).assert_usage_error("--positive")


def test_percent_flag_converts_to_probabilities(run_report):
    assert_matches_sample(run_report(format_csv(format_prob=lambda prob: round(100 * prob, 1)), "--percent"))


@pytest.mark.parametrize("row", [[1.1, 98.9], ["1.1%", "98.9%"], "[1.1 98.9]"])
def test_parse_scores_percentages_in_lists_equal_fractions_exactly(row):
    scores = parse_scores(pl.DataFrame({"p": [row, None]}), InputSpec(prob=("p",), unit="percent"))
    np.testing.assert_array_equal(scores, [[0.011, 0.989], [np.nan, np.nan]])


def test_drop_missing_flag_drops_row_and_adds_note(run_report):
    result = run_report(format_csv() + "0.5,NA,x\n", "--drop-missing")
    assert_matches_sample(result)
    assert "1 row with no value in 'label'" in result.json["notes"][-1]


def test_report_weight_with_ambiguous_comma_requires_decimal_flag(run_report):
    content = format_csv("prob;label;w", "{p};{y};1,250")
    run_report(content, "--weight", "w").assert_usage_error("--decimal")
    assert_matches_sample(run_report(content, "--weight", "w", "--decimal", "."))


def test_report_multiclass_layouts_match_classes_by_name(run_report):
    probs, y, _ = make_multiclass(300, 3)
    frame = pl.DataFrame({"p_sea_lion": probs[:, 2], "p_cat": probs[:, 0], "p_cow": probs[:, 1]})
    one_hot = frame.with_columns(is_cat=y == 0, is_cow=y == 1, is_sea_lion=y == 2)
    for result in (
        run_report(frame.with_columns(label=np.array(["Cat", "cow ", "sea lion"])[y]).write_csv()),
        run_report(one_hot.write_csv(), "--prob", "p_*", "--label", "is_*"),
        run_report(frame.with_columns(label=y + 10).write_csv(), "--classes", "12,10,11"),
        run_report(pl.DataFrame({"probs": probs, "label": y}).write_ndjson(), name="a.jsonl"),
        run_report(pl.DataFrame(probs, schema=["p1", "p2", "p3"]).with_columns(label=y + 1).write_csv()),
    ):
        assert result.json["metrics"]["brier"] == pytest.approx(cb.brier_score(probs, y))
    run_report(frame.with_columns(label=y + 10).write_csv()).assert_usage_error("--classes")


def test_report_top_label_layout_matches_ece_and_rejects_class_wise_notion(run_report):
    probs, y, _ = make_multiclass(300, 3)
    actual = np.array(["Cat", "cow ", "sea lion"])[y]
    predicted = np.array(["cat", "COW", "sea lion"])[probs.argmax(axis=1)]
    content = pl.DataFrame({"true_label": actual, "pred_label": predicted, "confidence": probs.max(axis=1)}).write_csv()
    run_report(content, "--notion", "class-wise").assert_usage_error("a probability for each class")
    assert run_report(content).json["metrics"]["ece"] == pytest.approx(cb.ece(probs, y))


def test_report_two_score_columns_distinguishes_models_from_classes(run_report):
    def report_pair(first_name, second_name, first_probs, *flags):
        content = pl.DataFrame({first_name: first_probs, second_name: PROBS, "label": LABELS}).write_csv()
        return run_report(content, "--prob", f"{first_name},{second_name}", *flags)

    assert list(report_pair("old", "new", PROBS**2).json["models"]) == ["old", "new"]
    for names in (("p_0", "p_1"), ("p_no", "p_yes")):
        result = report_pair(*names, 1 - PROBS)
        assert_matches_sample(result)
        assert "models" not in result.json
    report_pair("a", "b", 1 - PROBS).assert_usage_error("--as classes", "--as models")
    report_pair("model_0", "model_1", PROBS**2).assert_usage_error("--as classes", "--as models")
    assert len(report_pair("model_0", "model_1", PROBS**2, "--as", "models").json["models"]) == 2


def test_report_yes_column_first_is_positive_class(run_report):
    result = run_report(pl.DataFrame({"p_yes": PROBS, "p_no": 1 - PROBS, "label": LABELS}).write_csv())
    assert_matches_sample(result)
    assert result.json["clinical"]["observed_expected"]["estimate"] == pytest.approx(LABELS.mean() / PROBS.mean())


NUMERIC_DATE_FORMATS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y"]
MONTH_NAME_FORMATS = ["%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %b %Y", "%Y-%b-%d"]
TIMESTAMP_FORMATS = ["%Y-%m-%dT%H:%M:%SZ", "%m/%d/%Y %I:%M %p", "%Y-%m-%d 02:00:00+02:00"]


@pytest.mark.parametrize("date_format", NUMERIC_DATE_FORMATS + MONTH_NAME_FORMATS + TIMESTAMP_FORMATS)
def test_parse_times_inverts_strftime(date_format):
    dates = [datetime.datetime(2025, 12, 25) + datetime.timedelta(days=9 * step) for step in range(40)]
    times, _ = parse_times(pl.Series("day", [date.strftime(date_format) for date in dates]), InputSpec())
    assert times.to_list() == dates


@pytest.mark.parametrize(
    ("value", "time_zone", "expected"),
    [
        ("20260301T100000Z", None, "2026-03-01 10:00:00"),
        ("20260301T1000+0200", None, "2026-03-01 08:00:00"),
        ("20260301 10:00", None, "2026-03-01 10:00:00"),
        ("Sun Mar 01 2026 10:00:00 GMT+0200 (Eastern European Standard Time)", None, "2026-03-01 08:00:00"),
        ("2026-03-01 10:00 UTC+02:00", None, "2026-03-01 08:00:00"),
        ("2026-03-01T10:00:00.25-05:30", None, "2026-03-01 15:30:00.250000"),
        ("Sun Mar  1 10:00:00 2026", None, "2026-03-01 10:00:00"),
        ("1 March 2026 12:05 AM", None, "2026-03-01 00:05:00"),
        ("2026-07-01 10:00", "Europe/Paris", "2026-07-01 08:00:00"),
        ("2026-07-01 10:00Z", "Europe/Paris", "2026-07-01 10:00:00"),
        ("2026-07-01", "Europe/Paris", "2026-07-01 00:00:00"),
    ],
)
def test_parse_times_converts_timestamps_to_utc(value, time_zone, expected):
    times, _ = parse_times(pl.Series("time", [value]), InputSpec(time_zone=time_zone))
    assert str(times[0]) == expected


@pytest.mark.parametrize("values", [["2026-03-01 10:00 EST"], ["2026-03-01 10:00Z", "2026-03-01 11:00"]])
def test_parse_times_unknown_time_zone_raises(values):
    with pytest.raises(ValueError, match=values[-1]):
        parse_times(pl.Series("time", values), InputSpec())


def test_report_ambiguous_date_requires_date_order_flag(run_report):
    content = format_csv("prob,label,day", "{p},{y},03/04/2026")
    run_report(content, "--time", "day").assert_usage_error("03/04/2026", "line 2", "--date-order")
    result = run_report(content, "--time", "day", "--date-order", "dmy")
    assert result.json["time"]["periods"][0]["start"] == "2026-04-03"


def test_report_invalid_date_names_value(run_report):
    run_report(format_csv("prob,label,day", "{p},{y},soon"), "--time", "day").assert_usage_error("'soon'", "not a date")


@pytest.mark.parametrize(
    ("name", "value", "flags", "expected"),
    [
        ("Date", 20260403, [], "2026-04-03"),
        ("Date", 46115, [], "2026-04-03"),
        ("step", 46115, [], 46115),
        ("step", 46115, ["--epoch", "spreadsheet"], "2026-04-03"),
        ("step", 1775174400, ["--epoch", "unix"], "2026-04-03"),
    ],
)
def test_report_numeric_time_is_date_depending_on_name_and_epoch(run_report, name, value, flags, expected):
    result = run_report(format_csv(f"prob,label,{name}", f"{{p}},{{y}},{value}"), "--time", name, *flags)
    assert result.json["time"]["periods"][0]["start"] == expected


def test_report_time_with_ambiguous_comma_requires_decimal_flag(run_report):
    content = format_csv("prob;label;step", "{p};{y};1,250")
    run_report(content, "--time", "step").assert_usage_error("--decimal")
    assert run_report(content, "--time", "step", "--decimal", ".").json["time"]["periods"][0]["start"] == 1250
