"""Draw the manual's pictures again, from the examples in its own pages. It needs Chromium.

python tools/pictures.py
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

import matplotlib as mpl
from PIL import Image
from playwright.sync_api import sync_playwright

from calibrant._cli.demo import run_demo

DOCS = Path(__file__).resolve().parent.parent / "docs"
GUIDES = (
    "tutorials/python",
    "tutorials/clinical-study",
    "tutorials/deployment",
    "how-to/llm-confidence",
    "how-to/features",
    "reference/report",
)
PAGES = {"report": "demo.html", "forecasts": "forecasts.html", "drift": "drift.html"}  # each picture's page


def save_screenshot(browser, page_path, picture):
    """Save an image of a report down to the end of its second section."""
    page = browser.new_page(viewport={"width": 760, "height": 600})
    page.goto(Path(page_path).resolve().as_uri())
    box = page.locator("section").nth(1).bounding_box()
    clip = {"x": 0, "y": 0, "width": 760, "height": box["y"] + box["height"] + 12}
    page.screenshot(path=picture, full_page=True, clip=clip)


def main():
    mpl.use("agg")
    for guide in GUIDES:
        text = (DOCS / f"{guide}.md").read_text(encoding="utf-8")
        exec("\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)), {})
    run_demo(Path("demo.html"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, page in PAGES.items():
            save_screenshot(browser, page, f"{name}.png")
    for picture in Path().glob("*.png"):
        Image.open(picture).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(
            DOCS / "pictures" / picture.name, optimize=True
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        main()
