"""Assemble the site's sources in build/manual from docs/, the top-level pages and a generated API reference."""

import inspect
import re
import shutil
from pathlib import Path

import calibrant as cb

ROOT = Path(__file__).parent.parent
TOP_LEVEL_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
PACKAGES_BY_SECTION = {
    "Metrics and tests": ("_metrics", "_inference"),
    "Reports and tables": ("_reporting",),
    "Curves, comparisons and segments": ("_diagnostics",),
    "Outcomes and options": ("_data",),
    "Calibrators": ("_calibration", "_loading"),
    "scikit-learn": ("_sklearn",),
    "Decisions and monitoring": ("_decision", "_monitoring"),
    "Large data": ("_streaming",),
}
# Methods that all calibrators inherit are documented once, on BaseCalibrator.
BASE_CALIBRATOR_MEMBERS = (
    "fit predict_proba predict transform fit_transform score get_feature_names_out save to_sql to_onnx to_torch"
)
HIDDEN_MEMBERS = (
    "restore fit_map fit_data fit_event format_equation format_rows to_transposed_tables to_samples columns "
    "build_sections"
)
API_INTRODUCTION = (
    "# API reference\n\n"
    "Import each name from `calibrant`. `**options` stands for the [shared options](inputs.md#options).\n"
)


def convert_links(markdown):
    """Return a top-level page's text with its links made relative to the site's root."""
    markdown = re.sub(r'(\]\(|src=")docs/', r"\1", markdown)
    for source_name, site_name in TOP_LEVEL_PAGES.items():
        markdown = markdown.replace(f"]({source_name}", f"]({site_name}")
    return markdown


def format_api_entry(qualified_name):
    """Return the mkdocstrings directive that documents one function or class."""
    if qualified_name.endswith(".BaseCalibrator"):
        options = f"members: {BASE_CALIBRATOR_MEMBERS.split()}\n      inherited_members: true"
    else:
        options = f"filters: ['!^_', '!^({HIDDEN_MEMBERS.replace(' ', '|')})$']"
    return f"::: {qualified_name}\n    options:\n      {options}\n"


def build_api_reference():
    """Return the Markdown for all public names, with functions before classes in each section."""
    exports = re.findall(r"from \.(\S+) import (\w+)", (ROOT / "src/calibrant/__init__.pyi").read_text())
    exports.sort(key=lambda export: (inspect.isclass(getattr(cb, export[1])), export[1].lower()))
    section_by_package = {package: title for title, packages in PACKAGES_BY_SECTION.items() for package in packages}
    entries_by_section = {title: [] for title in PACKAGES_BY_SECTION}
    for module, name in exports:
        section = section_by_package[module.partition(".")[0]]
        entries_by_section[section].append(format_api_entry(f"calibrant.{module}.{name}"))
    entries_by_section["PyTorch"] = [
        "Import this class from `calibrant.torch`.\n",
        format_api_entry("calibrant.torch.CalibrationMetric"),
    ]
    sections = [f"## {title}\n\n" + "\n".join(entries) for title, entries in entries_by_section.items()]
    return "\n".join([API_INTRODUCTION, *sections])


def write_sources(output_directory):
    """Replace the contents of `output_directory` with the site's Markdown files and images."""
    shutil.rmtree(output_directory, ignore_errors=True)
    shutil.copytree(ROOT / "docs", output_directory)
    for source_name, site_name in TOP_LEVEL_PAGES.items():
        markdown = convert_links((ROOT / source_name).read_text(encoding="utf-8"))
        (output_directory / site_name).write_text(markdown, encoding="utf-8")
    (output_directory / "reference/api.md").write_text(build_api_reference(), encoding="utf-8")


if __name__ == "__main__":
    write_sources(ROOT / "build/manual")
