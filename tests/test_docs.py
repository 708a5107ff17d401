"""Run the examples in the README and docs/, and check the manual's links and coverage of the public API."""

import re
import shlex
import tomllib
from pathlib import Path

import matplotlib as mpl
import numpy as np
import polars as pl
import pytest
from samples import make_binary, make_censored

import calibrant as cb

ROOT = Path(__file__).parent.parent
MANUAL_PAGES = ["README.md", *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))]
ALL_PAGES = [*MANUAL_PAGES, "CHANGELOG.md", "CONTRIBUTING.md"]
COMMAND_TUTORIAL = "docs/tutorials/command-line.md"
DEFAULT_OUTPUT_PATTERN = "calibration error|points|slope"
OUTPUT_PATTERNS = {
    COMMAND_TUTORIAL: "Wrote test.csv",
    "docs/how-to/rating-grades.md": "pvalue",
    "docs/how-to/thresholds.md": "recall",
    "docs/how-to/transformers.md": "eval_error",
    "docs/reference/scikit-learn.md": "test_score",
}


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def extract_code(page, language):
    """Return the page's fenced code blocks in `language`, concatenated."""
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.DOTALL | re.MULTILINE))


def extract_commands(page):
    """Return the arguments of each `calibrant` command in the page's shell blocks."""
    lines = extract_code(page, "sh").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("calibrant ")]


def extract_anchors(path):
    headings = re.findall("^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def write_example_files(page):
    """Write the input files that the page's commands read to the working directory."""
    if page == COMMAND_TUTORIAL:
        exec(extract_code(page, "python"), {})
        return
    probs, y, true_probs = make_binary()
    index = np.arange(len(y))
    scores = pl.DataFrame({"prob": probs, "challenger": true_probs, "label": y, "site": index % 3, "day": index})
    if page == "docs/how-to/scheduled-monitoring.md":
        scores = scores.with_columns(id=index, day=index // 40)
        scores.select("id", "label").write_csv("labels.csv")
    scores.write_csv("scores.csv")
    answers = pl.DataFrame({"confidence": probs, "correct": y == 1, "topic": index % 3, "question": index // 5})
    answers.write_ndjson("answers.jsonl")
    risk, outcomes, _ = make_censored(500)
    pl.DataFrame({"time": outcomes.time, "event": outcomes.event, "risk": risk}).write_csv("study.csv")


@pytest.mark.parametrize("page", [page for page in MANUAL_PAGES if extract_code(page, "python")])
def test_python_examples_run(page, tmp_path, monkeypatch, capsys):
    code = extract_code(page, "python")
    for package in ("torch", "torchmetrics", "transformers"):
        if re.search(f"(from|import) {package}", code):
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    mpl.use("agg")
    probs, y, _ = make_binary()
    # Only the README relies on variables that the reader supplies.
    exec(code, {"probs": probs, "y": y, "new_probs": probs} if page == "README.md" else {})
    assert re.search(OUTPUT_PATTERNS.get(page, DEFAULT_OUTPUT_PATTERN), capsys.readouterr().out)


@pytest.mark.parametrize("page", [page for page in MANUAL_PAGES if extract_commands(page)])
def test_command_examples_run(page, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_example_files(page)
    for arguments in extract_commands(page):
        result = run(*arguments)
        # The example scores are miscalibrated, so the monitor is in alarm until it is restarted.
        expected_status = 1 if arguments[0] == "monitor" and "--restart" not in arguments else 0
        assert result.status == expected_status, result.err


@pytest.mark.parametrize("page", ALL_PAGES)
def test_links_and_images_resolve(page):
    page_path, prose = ROOT / page, re.sub("`[^`\n]+`", "", read_page(page))
    for link in re.findall(r'(?:\]\(|src=")(?!http)([^)"]+)', prose):
        target, _, anchor = link.partition("#")
        target_path = page_path.parent / target if target else page_path
        assert target_path.exists(), link
        assert not anchor or anchor in extract_anchors(target_path), link


def test_readme_and_site_navigation_list_every_page():
    readme, navigation = read_page("README.md"), str(tomllib.loads(read_page("zensical.toml"))["project"]["nav"])
    pages = [page for page in MANUAL_PAGES if page != "README.md"]
    assert [page for page in pages if f"]({page})" not in readme] == []
    assert [page for page in pages if repr(page.removeprefix("docs/")) not in navigation] == []


def test_every_public_name_is_documented():
    manual = "".join(map(read_page, MANUAL_PAGES))
    assert [name for name in cb.__all__ if name not in manual] == []
