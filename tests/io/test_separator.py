"""Separator and quote inference, against the dialect that `csv.writer` was given."""

import csv
import io

import pytest

from calibrant._io.formats.delimited import infer_separator_and_quote

TEXT_CELLS = {
    "timestamp": "2026-03-01 10:15",
    "numbers in prose": "Is 4812 more than 977 times 5",
    "semicolon list": "3;14",
    "name": "Surname, Initial",
    "vector": "[0.1, 0.25, 0.65]",
    "line break": 'one\n"two"',
}


def format_lines(rows, separator, title=""):
    buffer = io.StringIO(title, newline="")
    buffer.seek(len(title))
    csv.writer(buffer, delimiter=separator).writerows(rows)
    buffer.seek(0)
    return buffer.readlines()


@pytest.mark.parametrize("text_cell", TEXT_CELLS.values(), ids=TEXT_CELLS)
@pytest.mark.parametrize("decimal_mark", ".,")
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("title", ["", "Scores, week 9; final\n"])
def test_infer_separator_with_text_cells_matches_writer(title, separator, decimal_mark, text_cell):
    rows = [[f"0{decimal_mark}{index}5", index % 2, text_cell] for index in range(10)]
    lines = format_lines([["Predicted risk", "True label", "Free text"], *rows], separator, title)
    assert infer_separator_and_quote(lines) == (separator, '"')


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0,83;1\n0,12;0\n", (";", '"')),
        ("0.83,1\n0.12,0\n", (",", '"')),
        ("prob label\n0,83 1\n0,12 0\n", (" ", '"')),
        ('prob label name\n0.83 1 "a, b"\n0.12 0 "c, d"\n', (" ", '"')),
        ("row id,true label\na1,class 1\na2,class 2\n", (",", '"')),
        ("id\tlabel\na\tcat\nb\tdog\n", ("\t", '"')),
        ('prob\tlabel\ttext\n0.83\t1\t"Yes" she said\n0.12\t0\tplain\n', ("\t", None)),
        ("prob\n0.83\n0.12\n", (",", '"')),
        ('prob,label,item\n0.83,1,5" disk\n0.12,0,3" disk\n', (",", None)),
    ],
)
def test_infer_separator_and_quote_of_small_file_matches_expected(text, expected):
    assert infer_separator_and_quote(text.splitlines(keepends=True)) == expected


def test_apply_backslash_escaped_quotes_fails_although_fit_succeeds(run, tmp_path):
    rows = "".join(f'0.{index % 9 + 1},{index % 2},"say \\"hi\\", ok"\n' for index in range(90))
    (tmp_path / "scores.csv").write_text(f"prob,label,text\n{rows}")
    assert run("fit", "scores.csv", "-o", "calibrator.json").status == 0
    run("apply", "calibrator.json", "scores.csv", "-o", "output.csv").assert_usage_error("quote", "line 2")
    assert not (tmp_path / "output.csv").exists()
