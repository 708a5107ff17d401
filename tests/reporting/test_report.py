"""The output formats of a report, and their agreement with the metric functions."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import make_binary, make_dataset, make_fine_structure, make_multiclass

import calibrant as cb

MARKUP = ["<img src=x onerror=alert(1)>", "</svg><script>document.title='hit'</script>", "[bold red]$a^$ \x1b[2J"]


def make_markup_report():
    """Return a report whose title, model names and group names contain markup."""
    probs, y, true_probs = make_binary(900)
    models = dict(zip(MARKUP[1:], (probs, true_probs), strict=True))
    return cb.report(models, y, by=np.array(MARKUP)[np.arange(900) % 3], time=np.arange(900), title=MARKUP[0])


def test_report_text_json_and_html_agree_with_metric_functions(tmp_path):
    probs, y, _ = make_binary()
    report = cb.report(probs, y)
    content, error = report.to_dict(), cb.calibration_error(probs, y)
    assert content["calibration_error"] == error.to_dict()
    assert content["metrics"]["ece"] == pytest.approx(cb.ece(probs, y))
    assert content["clinical"]["slope"]["estimate"] == cb.clinical_panel(probs, y).slope.estimate
    assert str(report).splitlines()[:2] == ["Badly miscalibrated", f"  {error}"]
    report.save(tmp_path / "r.json")
    report.save(tmp_path / "r.html")
    assert json.loads((tmp_path / "r.json").read_text()) == content
    assert str(error) in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert report._repr_html_().startswith("<iframe")


def test_report_null_ece_matches_simulation():
    probs, y, _ = make_binary(1000)
    null_eces = [cb.ece(probs, np.random.default_rng([1, seed]).random(1000) < probs) for seed in range(200)]
    assert cb.report(probs, y).to_dict()["metrics"]["ece_if_calibrated"] == pytest.approx(np.mean(null_eces), rel=0.06)


def test_report_multiclass_lists_worst_class_first():
    probs, y, _ = make_multiclass(4000, 5, slope=1)
    y[(y != 3) & (np.arange(4000) % 8 == 0)] = 3
    worst = cb.report(probs, np.array(list("abcde"))[y], classes=list("abcde")).to_dict()["worst_classes"][0]
    assert (worst["name"], worst["miscalibrated"], worst["error"]["direction"]) == ("d", True, "too low")


@settings(max_examples=25)
@given(
    st.sampled_from([1, 2, 5, 12, 60]),
    st.sampled_from([2, 3]),
    st.sampled_from(["any", "constant", "certain", "tiny"]),
    st.booleans(),
    st.booleans(),
)
def test_report_small_degenerate_input_renders_all_formats(n_samples, n_classes, pattern, has_one_class, is_weighted):
    rng = np.random.default_rng(n_samples)
    probs = rng.dirichlet(np.ones(n_classes), n_samples)
    probs = {
        "any": probs,
        "constant": probs[[0] * n_samples],
        "certain": np.eye(n_classes)[probs.argmax(axis=1)],
        "tiny": np.eye(n_classes)[0] + 1e-9 * probs,
    }[pattern]
    y = np.zeros(n_samples, int) if has_one_class else rng.integers(n_classes, size=n_samples)
    weights = rng.lognormal(size=n_samples) if is_weighted else None
    report = cb.report(probs, y, by=np.arange(n_samples) % 3, time=np.arange(n_samples) // 2, sample_weight=weights)
    assert json.loads(report.to_json())["n"] == n_samples
    assert "nan" not in str(report).split()
    assert report.to_html().count("<svg") >= 2


def test_report_text_escapes_markup():
    text = str(make_markup_report())
    assert "[bold red]$a^$ \\x1b[2J" in text
    assert "\x1b" not in text


def test_report_html_in_browser_is_inert_and_responsive(tmp_path):
    api = pytest.importorskip("playwright.sync_api")
    if not (browser_path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    make_markup_report().save(path := tmp_path / "report.html")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=browser_path, args=["--disable-background-networking", "--disable-component-update"]
        )
        page, requests, console_messages = browser.new_page(viewport={"width": 360, "height": 740}), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: console_messages.append(message.text))
        page.goto(path.as_uri())
        assert (requests, console_messages) == ([path.as_uri()], [])
        assert page.title() == MARKUP[0]
        assert page.locator("script, img").count() == 0
        assert MARKUP[1] in page.inner_text("main")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("figure svg").first.bounding_box()["width"] > 280
        assert page.pdf().count(b"/Type /Page\n") >= 2
        browser.close()


@pytest.mark.parametrize("make_data", [partial(make_binary, 900), make_fine_structure], ids=["binary", "multiclass"])
def test_report_gain_matches_recommended_calibrator(make_data):
    probs, y, *_ = make_data()
    inputs = {"probs": probs, "y": y, "sample_weight": 1 + np.arange(len(y)) % 2, "clusters": np.arange(len(y)) // 2}
    report, namespace = cb.report(**inputs, seed=3), inputs | {"calibrant": cb}
    exec(report.remedies["Model"], namespace)
    comparison = cb.compare_calibrators(**inputs, calibrators={"recommended": namespace["calibrator"]}, seed=3)
    assert report.models["Model"].recalibration == comparison.gains["recommended"]
    refitted = cb.Calibrator(seed=3).fit(probs, y, inputs["sample_weight"], clusters=inputs["clusters"])
    assert np.array_equal(namespace["calibrator"].predict_proba(probs), refitted.predict_proba(probs))


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("notion", ["full", "top-label", "class-wise"])
def test_report_primary_error_follows_notion(n_classes, notion):
    probs, y, _ = make_dataset(n_classes, 1500)
    report = cb.report(probs, y, notion=notion, by=np.arange(1500) % 2)
    error = cb.calibration_error(probs, y, notion=notion)
    assert report.to_dict()["calibration_error"] == error.to_dict()
    assert str(error) in str(report)
    expected_ece = cb.ece(probs, y, notion=notion if n_classes == 2 else None)
    assert report.to_dict()["metrics"]["ece"] == pytest.approx(expected_ece)


def test_report_html_concurrent_rendering_preserves_rcparams():
    report = cb.report(*make_binary(200)[:2])
    with mpl.rc_context({"font.size": 23}), ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: report.to_html(), range(4)))) == 1
        assert mpl.rcParams["font.size"] == 23


def test_report_misaligned_series_raises():
    probs, y, _ = make_binary(60)
    with pytest.raises(ValueError, match="different orders"):
        cb.report(pd.Series(probs), y, by=pd.Series(y)[::-1])


def test_report_top_label_status_names_its_notion():
    probs, y, _ = make_multiclass(4000, 3, slope=1)
    # Swapping the two smaller probabilities miscalibrates the vector but not the confidence.
    rows, smaller_classes = np.arange(4000)[:, None], probs.argsort(axis=1)[:, :2]
    probs[rows, smaller_classes] = probs[rows, smaller_classes[:, ::-1]]
    text = str(cb.report(probs, y, notion="top-label"))
    assert "Any error in the confidence alone" in text.splitlines()[1]
    assert "calibrant.Calibrator().fit(probs, y)" in text


def test_report_text_does_not_import_plotting_or_data_frame_libraries():
    script = (
        "import sys, calibrant as cb; cb.report([0.2, 0.8] * 50, [0, 1] * 50).to_text(full=True); "
        "print({'matplotlib', 'jinja2', 'polars', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
