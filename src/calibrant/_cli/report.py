"""The commands that evaluate a file of predictions: `calibrant report`, `table` and `check`."""

import json
import math
import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from calibrant._cli.common import check_output_path, create_console, list_input_paths, open_input, show_progress
from calibrant._cli.flags import InputFlags, format_flags
from calibrant._data.notions import TOP_LABEL, ClassLayout, Notion, NotionName, resolve_notion
from calibrant._data.times import validate_times
from calibrant._diagnostics import groups as gates
from calibrant._diagnostics.groups import GateDecision, GateLimits, GateStatus
from calibrant._inference.error import InferenceConfig, estimate_summary_errors
from calibrant._inference.result import (
    CalibrationError,
    format_percentage_points,
    format_sample_size_hint,
    has_few_clusters,
)
from calibrant._io.dataset import Dataset
from calibrant._io.loading import summarize_dataset
from calibrant._reporting.assessment import ReportConfig, get_binary_notion
from calibrant._reporting.blocks import ReportSection, ReportTable, format_error_ratio, format_points_interval
from calibrant._reporting.report import build_report, get_report_format
from calibrant._reporting.schema import to_jsonable
from calibrant._reporting.terminal import print_sections
from calibrant._reporting.validation import ValidationTable, build_validation_table
from calibrant._utils import limits
from calibrant._utils.arrays import Label
from calibrant._utils.atomic import write_text

_CHECK_EXIT_STATUSES: dict[GateStatus, int] = {"within": 0, "above": 1, "undecided": 3}
_CHECK_TITLES_AND_TONES: dict[GateStatus, tuple[str, str]] = {
    "within": ("Within the limit of {}", "good"),
    "above": ("Above the limit of {}", "bad"),
    "undecided": ("Too few rows to tell whether the error is within {}", "unsure"),
}
_MAX_DISPLAYED_GROUPS = 40
_TABLE_COLUMN_WIDTH = 30  # characters


def _get_natural_sort_key(name: str) -> list[int | str]:
    """Return a case-insensitive sort key that compares runs of digits as numbers, so that "2" precedes "10"."""
    tokens = re.split(r"([0-9]{1,30})", name.casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def _get_sorted_groups(dataset: Dataset) -> dict[int, Label]:
    """Return the name of each group code, in natural order of the names."""
    return dict(sorted(enumerate(dataset.group_encoder.names), key=lambda item: _get_natural_sort_key(str(item[1]))))


def _resolve_notion(notion: NotionName, dataset: Dataset, layout: ClassLayout, *, fits_model: bool = True) -> Notion:
    """Resolve --notion. A file of confidences has already been reduced to the binary top-label problem."""
    if dataset.is_top_label and notion == "class-wise":
        raise ValueError("--notion class-wise needs a probability for each class, and this file has confidences.")
    return resolve_notion("full" if dataset.is_top_label else notion, layout, fits_model=fits_model)


def _format_fit_command(files: list[str], flags: InputFlags, dataset: Dataset, model: str, seed: int) -> str:
    """Return the `calibrant fit` command line that recalibrates `model` on the same input."""
    spec = dataset.spec
    if spec.task == "models":
        flags = replace(flags, prob=[model], task=None)
    arguments = ["calibrant", "fit", *files, *format_flags(vars(flags))]
    options = {
        "--notion": "multi-label" if spec.task == "multi-label" else "",
        "--features": ",".join(spec.features),
        "--by": ",".join(spec.by) if flags.duration else "",
        "--seed": str(seed) if seed else "",
        "-o": "calibrator.json",
    }
    for name, value in options.items():
        if value:
            arguments += [name, value]
    return shlex.join(arguments)


def run_report(
    files: list[str],
    flags: InputFlags,
    by: list[str] | None,
    time: str | None,
    features: list[str] | None,
    notion: NotionName,
    output: Path | None,
    is_full: bool,
    as_json: bool,
    confidence_level: float,
    seed: int,
) -> None:
    """Print the calibration report, and save it to `output` if given. `app.report` documents the arguments."""
    dataset = open_input(files, flags, notion, by=by, time=time, features=features)
    if output is not None:
        check_output_path(output, list_input_paths(files, flags))
        get_report_format(output)  # rejects an unknown extension before the data are read
    limits.check_confidence_level(confidence_level)
    if dataset.spec.task == "models":
        limits.check_limit(len(dataset.spec.prob), limits.MAX_MODELS, "models")

    def list_notions(layout: ClassLayout) -> list[Notion]:
        primary = _resolve_notion(notion, dataset, layout, fits_model=False)
        if layout.is_multi_label:
            return [primary]
        return [get_binary_notion(primary), primary, resolve_notion("full", layout, fits_model=False)]

    with show_progress("Reading") as progress:
        summaries = summarize_dataset(dataset, list_notions, seed, progress)
    summary = next(iter(summaries.values()))
    if (n_sampled := summary.sample.sampling.n_observations) < summary.n_observations:
        dataset.notes.append(
            "The diagram, the groups, ECE, MCE, the scores and any error but that of whole vectors use every row. "
            f"The rest uses a random sample of {n_sampled:,} rows."
        )
    config = ReportConfig(
        _resolve_notion(notion, dataset, summary, fits_model=False),
        confidence_level,
        group_names=_get_sorted_groups(dataset),
        times=None if time is None else validate_times(dataset.parse_times(summary.sample)),
        features=dataset.add_features(summary.sample).features,
        is_confidence_input=dataset.is_top_label,
    )
    title = f"Calibration of {Path(dataset.table.name if len(files) > 1 else files[0]).name}"
    fit_commands = {name: _format_fit_command(files, flags, dataset, str(name), seed) for name in summaries}
    report = replace(build_report(summaries, config), title=title, notes=dataset.notes, remedies=fit_commands)

    notes = list(report.notes)
    if output is not None:
        report.save(output)
        notes.append(f"Wrote {output}.")
    elif not is_full:
        notes.append("--full prints every measure; -o report.html draws them.")
    if as_json:
        print(report.to_json())
    else:
        print_sections(create_console(), report.build_sections(is_full), notes)


def _format_table_csv(table: ValidationTable) -> str:
    """Return `table` as CSV, with an apostrophe before any string that a spreadsheet would evaluate as a formula."""
    import polars as pl

    return table.to_frame().with_columns(pl.col(pl.String).str.replace(r"^([=+\-@\t\r])", "'$1")).write_csv()


def run_table(
    files: list[str],
    flags: InputFlags,
    by: list[str] | None,
    baseline: str | None,
    notion: NotionName,
    output: Path | None,
    confidence_level: float,
    seed: int,
) -> None:
    """Print the validation table, and save it to `output` if given. `app.table` documents the arguments."""
    formatters = {".md": ValidationTable.to_markdown, ".tex": ValidationTable.to_latex, ".csv": _format_table_csv}
    dataset = open_input(files, flags, notion, by=by)
    limits.check_confidence_level(confidence_level)
    if output is not None:
        check_output_path(output, list_input_paths(files, flags))
        limits.check_choice(output.suffix.lower(), "A table's extension", formatters)

    with show_progress("Reading") as progress:
        summaries = summarize_dataset(dataset, lambda layout: (), seed, progress)
    summary = next(iter(summaries.values()))
    if (n_sampled := summary.sample.sampling.n_observations) < summary.n_observations:
        dataset.notes.append(f"The table is of a random sample of {n_sampled:,} rows.")
    has_model_names = dataset.spec.task == "models" or len(dataset.spec.prob) == 1
    models = {name if has_model_names else "Model": summaries[name].sample for name in summaries}
    baseline = baseline and dataset.table.find_column(baseline, "--baseline")
    primary = _resolve_notion(notion, dataset, summary)
    table = build_validation_table(models, _get_sorted_groups(dataset), baseline, primary, confidence_level, seed)
    if flags.horizon is not None:
        table = table.with_note(f"Each risk is by the time {flags.horizon:g}, allowing for censoring.")

    if output is not None:
        write_text(output, formatters[output.suffix.lower()](table))
        dataset.notes.append(f"Wrote {output}.")
    console = create_console()
    tables = table.to_transposed_tables(max(1, console.width // _TABLE_COLUMN_WIDTH - 1))
    print_sections(console, [ReportSection("Validation table", tables=tables, help=table.note)], dataset.notes)


def _validate_limits(max_error: float | None, max_ratio: float | None) -> GateLimits:
    if max_error is None and max_ratio is None:
        raise ValueError("Pass a limit: --max-error, such as 0.02 for 2 points, or --max-ratio, such as 1.25.")
    if max_error is not None and not 0 < max_error < 1:
        raise ValueError(f"--max-error must be between 0 and 1, such as 0.02 for 2 points; got {max_error:g}.")
    if max_ratio is not None and not 1 < max_ratio < math.inf:
        raise ValueError(f"--max-ratio must be a finite factor above 1, such as 1.25; got {max_ratio:g}.")
    return GateLimits(max_error, max_ratio)


@dataclass(frozen=True)
class _CheckResult:
    """The result of `calibrant check`.

    Attributes:
        gate_limits: The limits that were tested.
        error: The error over all rows, which --max-error applies to.
        ratio_error: The error that --max-ratio applies to. With several classes, it is that of a binary notion.
        decision: The decision for all rows together.
        groups: The name, error and decision of each group.
    """

    gate_limits: GateLimits
    error: CalibrationError
    ratio_error: CalibrationError
    decision: GateDecision
    groups: list[tuple[Label, CalibrationError, GateDecision]]

    @property
    def status(self) -> GateStatus:
        """The worst status among all rows together and the groups."""
        return gates.combine_gate_statuses([self.decision.status, *(decision.status for *_, decision in self.groups)])

    def to_json(self, notes: list[str]) -> str:
        content: dict[str, object] = {"n": self.error.n, "result": self.status}
        content |= {"max_error": self.gate_limits.max_error, "max_ratio": self.gate_limits.max_ratio}
        content |= {"rows_needed": self.decision.rows_needed, "calibration_error": self.error, "notes": notes}
        if self.ratio_error is not self.error:
            content["top_label_error"] = self.ratio_error
        if self.groups:
            content["groups"] = [
                {"name": name, "result": gate.status, "rows_needed": gate.rows_needed, "calibration_error": error}
                for name, error, gate in self.groups
            ]
        return json.dumps(to_jsonable(content), indent=2)

    def _format_title(self, template: str) -> str:
        phrases = []
        if self.gate_limits.max_error is not None:
            phrases.append(f"{format_percentage_points(self.gate_limits.max_error)} points")
        if self.gate_limits.max_ratio is not None:
            phrases.append(f"a factor of {self.gate_limits.max_ratio:g}")
        title = template.format((" or " if self.status == "above" else " and ").join(phrases))
        if has_few_clusters(self.error):
            title = title.replace("rows", "clusters")
        if self.status != self.decision.status:
            group_statuses = [decision.status for *_, decision in self.groups]
            title += f" in {group_statuses.count(self.status)} of {len(self.groups)} groups"
        return title

    def _build_group_table(self) -> ReportTable:
        worst_first = sorted(self.groups, key=lambda group: gates.GATE_STATUS_ORDER.index(group[2].status))
        rows = []
        for name, error, decision in worst_first[:_MAX_DISPLAYED_GROUPS]:
            hint = f"; about {decision.rows_needed:,} rows would do" if decision.rows_needed else ""
            interval, ratio = format_points_interval(error), format_error_ratio(error)
            rows.append([str(name), f"{error.n:,}", interval, ratio, decision.status + hint])
        return ReportTable(["Group", "Rows", "Error, points", "Factor", "Result"], rows)

    def build_section(self) -> ReportSection:
        error = self.error
        # For an inconclusive error, str(error) refers to default limits that may differ from the user's.
        is_conclusive = error.significant or error.enough_rows
        sentence = str(error) if is_conclusive else f"The error is {format_points_interval(error)} points."
        lines = [f"All rows together: {sentence}" if self.groups else sentence]
        if self.gate_limits.max_ratio is not None:
            is_top_label = self.ratio_error.notion == TOP_LABEL.name
            subject = "chance of a mistake" if is_top_label else "rarer outcome's probability"
            lines.append(f"The {subject} is off by a factor of {format_error_ratio(self.ratio_error)}.")
        if self.status == "undecided" and (hint := format_sample_size_hint(error, self.decision.rows_needed)):
            lines.append(hint)
        template, tone = _CHECK_TITLES_AND_TONES[self.status]
        tables = [self._build_group_table()] if self.groups else []
        return ReportSection(self._format_title(template), lines, tables=tables, tone=tone)


def run_check(
    files: list[str],
    flags: InputFlags,
    max_error: float | None,
    max_ratio: float | None,
    by: list[str] | None,
    notion: NotionName,
    as_json: bool,
    confidence_level: float,
    seed: int,
) -> int:
    """Test the error against the limits, and return the exit status. `app.check` documents the arguments."""
    gate_limits = _validate_limits(max_error, max_ratio)
    dataset = open_input(files, flags, notion, allows_models=False, by=by)
    if dataset.spec.task == "multi-label" and (by or max_ratio):
        raise ValueError("--by and --max-ratio support only one label. Select its columns with --prob and --label.")

    def list_notions(layout: ClassLayout) -> list[Notion]:
        """Return the notion for --by and --max-ratio, and then the notion for --max-error, without duplicates."""
        primary = _resolve_notion(notion, dataset, layout)
        return list(dict.fromkeys([get_binary_notion(primary), primary])) if by or max_ratio else [primary]

    with show_progress("Reading") as progress:
        (summary,) = summarize_dataset(dataset, list_notions, seed, progress).values()
    notions = list_notions(summary)
    errors = [estimate_summary_errors(summary, ["l1"], resolved, confidence_level)[0] for resolved in notions]
    error, ratio_error = errors[-1], errors[0]
    groups = []
    if by:
        config = InferenceConfig(notions[0], confidence_level, summary.n_observations)
        groups = gates.evaluate_group_gates(summary, _get_sorted_groups(dataset), config, gate_limits)
        if len(notions) > 1:
            dataset.notes.append("Groups are judged on the confidence in the predicted class.")
    result = _CheckResult(gate_limits, error, ratio_error, gates.evaluate_gate(gate_limits, error, ratio_error), groups)

    if as_json:
        print(result.to_json(dataset.notes))
    else:
        print_sections(create_console(), [result.build_section()], dataset.notes)
    return _CHECK_EXIT_STATUSES[result.status]
