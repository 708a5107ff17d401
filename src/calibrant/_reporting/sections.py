"""The layout of a report, and its sections on status, metrics, recalibration and model comparison.

The status and the advice come first. Sections with supporting metrics are collapsed, except that censored outcomes
indicate a validation study, whose readers expect the validation measures and the net benefit.

`fit_command` is the code or shell command that fits the calibrator that the report evaluated.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from calibrant._calibration.crossfit import Gain
from calibrant._diagnostics.comparison import COMPARISON_METRICS, Comparison
from calibrant._inference.result import format_percentage_points
from calibrant._reporting import detail_sections, verdict
from calibrant._reporting.assessment import MIN_MCE_BIN_SIZE, Assessment, get_status_groups
from calibrant._reporting.blocks import (
    IntervalCell,
    ReportSection,
    ReportTable,
    build_interval_cells,
    format_error_ratio,
    format_estimate,
    format_loss_difference,
    format_points_interval,
    format_pvalue,
    format_score,
    format_score_interval,
)
from calibrant._reporting.validation import ValidationRows, ValidationTable, collect_validation_metrics
from calibrant._summary.bins import DEFAULT_N_BINS
from calibrant._summary.losses import LOSS_FUNCTIONS
from calibrant._utils import limits
from calibrant._utils.arrays import Label
from calibrant._utils.text import format_count

_MAX_SUMMARY_ROWS = 6
_MAX_SUMMARY_GRADES = 8
_MAX_MODEL_PAIRS = 45
_ERROR_SCALES = {"full": ", summed over classes", "class-wise": ", for each class", "multi-label": ", for each label"}


def _describe_performance(assessment: Assessment) -> str:
    """Describe the sample size, the AUROC and the Brier score."""
    performance = assessment.performance
    text = format_count(assessment.error.n, "row")
    if performance.events is not None and not assessment.sampled:
        noun = "right answer" if assessment.curve.top_label and not assessment.top_label else "event"
        text += f", {format_count(performance.events, noun)}"
    if not math.isnan(performance.auroc.estimate):
        text += f". {'Mean AUROC' if performance.events is None else 'AUROC'} {format_estimate(performance.auroc, 3)}"
    text += f". Brier score {format_score(assessment.metrics['brier'])}"
    if abs(skill := performance.skill.estimate) < 10:
        text += f", {abs(skill):.1%} {'better' if skill > 0 else 'worse'} than the base rate's"
    return f"{text}."


def _describe_null_results(assessment: Assessment) -> str:
    """Describe the requested subgroup analyses that found nothing."""
    sentences = []
    if get_status_groups(assessment) and not assessment.faulty_groups:
        sentences.append("No group stands out.")
    if assessment.timeline and len(assessment.timeline.stretches) == 1:
        sentences.append("No clear change over time.")
    if assessment.features and not assessment.faulty_segments:
        sentences.append("No segment stands out.")
    return " ".join(sentences)


def _build_results_section(assessment: Assessment, is_concise: bool, last_paragraph: str) -> ReportSection:
    """Build a section with the overall status as its title and the explanation as its text."""
    overall = verdict.get_overall_status(assessment)
    paragraphs = verdict.describe_assessment(assessment, is_concise)
    # The `str` of a non-significant error starts with the same words as the title.
    paragraphs[0] = paragraphs[0].removeprefix(f"{overall.title}. ").replace(f"{overall.title}: with", "With")
    if null_results := _describe_null_results(assessment):
        paragraphs.append(null_results)
    return ReportSection(overall.title, [*paragraphs, last_paragraph], tone=overall.tone)


def _build_status_section(assessment: Assessment, fit_command: str) -> ReportSection:
    section = _build_results_section(assessment, is_concise=False, last_paragraph=verdict.get_advice(assessment))
    command = fit_command if verdict.should_show_fit_command(assessment) else ""
    return replace(section, command=command, help=_describe_performance(assessment))


def _build_summary_table(assessment: Assessment) -> ReportTable:
    """Build the one table that best explains the overall status."""
    if assessment.faulty_segments:
        return detail_sections.build_segments_table(assessment.faulty_segments[:_MAX_SUMMARY_ROWS])
    if assessment.timeline and assessment.faulty_stretches:
        return detail_sections.build_regimes_table(assessment.timeline.stretches[-_MAX_SUMMARY_ROWS:])
    groups = get_status_groups(assessment)
    if groups and (verdict.get_overall_status(assessment).scope or any(group.differs for group in groups)):
        return detail_sections.build_groups_table(assessment, _MAX_SUMMARY_ROWS)
    if assessment.grades:
        return detail_sections.build_grades_table(assessment.grades, _MAX_SUMMARY_GRADES)
    if assessment.error_is_in_classes and assessment.worst_classes:
        return detail_sections.build_classes_table(assessment, _MAX_SUMMARY_ROWS)
    return detail_sections.build_reliability_table(assessment)


def _build_comparison_section(assessments: Mapping[Label, Assessment], comparison: Comparison) -> ReportSection:
    errors = [assessment.error for assessment in assessments.values()]
    rows: list[list[str | IntervalCell]] = []
    n_miscalibrated = 0
    for (name, assessment), error_cell in zip(assessments.items(), build_interval_cells(errors), strict=True):
        overall, auroc = verdict.get_overall_status(assessment), assessment.performance.auroc.estimate
        score_cells = format_score(assessment.metrics["brier"]), "" if math.isnan(auroc) else f"{auroc:.3f}"
        rows.append([str(name), error_cell, *score_cells, overall.title[0].lower() + overall.title[1:]])
        n_miscalibrated += overall.status not in ("calibrated", "undecided")
    if n_miscalibrated:
        verb = "shows" if n_miscalibrated == 1 else "show"
        title, tone = f"{n_miscalibrated} of {len(assessments)} models {verb} miscalibration", "bad"
    else:
        title = "No model is clearly miscalibrated"
        tone = "good" if all(error.enough_rows for error in errors) else "unsure"
    table = ReportTable(["Model", "Error, points", "Brier", "AUROC", "Verdict"], rows)
    return ReportSection(title, comparison.findings(), tables=[table], tone=tone)


def _build_model_metrics_section(assessments: Mapping[Label, Assessment]) -> ReportSection:
    undecided = frozenset((name, None) for name, assessment in assessments.items() if not assessment.error.enough_rows)
    rows: ValidationRows = {
        (name, None): collect_validation_metrics(assessment.error, assessment.performance, assessment.clinical)
        for name, assessment in assessments.items()
    }
    tables = ValidationTable(rows, undecided=undecided).to_transposed_tables(4)
    note = "Skill is the Brier score's gain on always stating the base rate."
    is_collapsed = not next(iter(assessments.values())).censored
    return ReportSection("Validation measures", tables=tables, help=note, is_collapsed=is_collapsed)


def _build_differences_section(comparison: Comparison) -> ReportSection:
    cells_by_pair = defaultdict(list)
    for diff in comparison.differences:
        text = format_points_interval(diff) if diff.measure == "calibration_error" else format_loss_difference(diff)
        cells_by_pair[str(diff.first), str(diff.second)].append(text if diff.better is None else f"{text} *")
    header = ["First", "Second", *(title.capitalize() for title in COMPARISON_METRICS.values())]
    rows = [[*pair, *cells] for pair, cells in cells_by_pair.items()][:_MAX_MODEL_PAIRS]
    note = "Each is the second model's less the first's, so a negative one favours the second. "
    note += "The intervals hold together, and * marks those that exclude 0."
    return ReportSection("Paired differences", tables=[ReportTable(header, rows)], help=note, is_collapsed=True)


def _build_measure_section(title: str, rows: Sequence[Sequence[str]], note: str, is_collapsed: bool) -> ReportSection:
    """Build a section with one table of (measure, value, meaning) rows."""
    table = ReportTable(["Measure", "Value", "Meaning"], rows)
    return ReportSection(title, tables=[table], help=note, is_collapsed=is_collapsed)


def _build_binned_metric_rows(assessment: Assessment) -> list[list[str]]:
    prefix = ""
    if assessment.error.notion == "multi-label":
        prefix = "Pooled "
    elif assessment.top_label or assessment.error.notion == "top-label":
        prefix = "Top-label "
    metrics = assessment.metrics
    points = {name: format_percentage_points(metrics[name]) for name in metrics if name not in LOSS_FUNCTIONS}
    null_mean, null_high = points["ece_if_calibrated"], points["ece_if_calibrated_high"]
    null_range = f"a perfect model would show {null_mean}, and rarely over {null_high}"
    rows = [[f"{prefix}ECE, {DEFAULT_N_BINS} bins", points["ece"], null_range]]
    if "mce_of_full_bins" in points:
        rows.append([f"{prefix}MCE", points["mce_of_full_bins"], f"the worst bin of {MIN_MCE_BIN_SIZE} rows or more"])
    return [*rows, [f"{prefix}smooth ECE" if prefix else "Smooth ECE", points["smooth_ece"], "without bins"]]


def _build_errors_section(assessment: Assessment) -> ReportSection:
    error, top_label, log_loss = assessment.error, assessment.top_label, assessment.metrics["log_loss"]
    scale = "" if error.notion == "full" and error.n_classes <= 2 else _ERROR_SCALES.get(error.notion, "")
    meaning = f"mean gap between stated and true probability{scale}"
    rows = [["Calibration error", format_points_interval(error), meaning]]
    if error.ratio is not None and error.notion != "top-label":
        meaning = "the factor by which the rarer outcome's probability is off"
        rows.append(["Relative error", format_error_ratio(error), meaning])
    meaning = "assumes nothing, runs low on average, and is noisy on few rows"
    rows.append(["V-ECE", format_percentage_points(error.vece, error.high), meaning])
    if top_label:
        rows.append(["Top-label error", format_points_interval(top_label), "of the confidence in the predicted class"])
    rows.append(["p-value", format_pvalue(error.pvalue), "of perfect calibration"])
    rows += _build_binned_metric_rows(assessment)
    meaning = "lower is better" if math.isfinite(log_loss) else "something given 0% happened"
    rows.append(["Log loss", format_score(log_loss), meaning])
    note = f"Errors are in percentage points, from {error.n:,} rows. "
    note += "An interval's upper end assumes that the truth varies fairly smoothly."
    return _build_measure_section("Other measures of the error", rows, note, is_collapsed=True)


def _build_decomposition_section(assessment: Assessment) -> ReportSection:
    terms = assessment.decomposition
    rows = [
        ["Uncertainty", f"{terms.uncertainty:.4f}", "the score of always stating the base rate"],
        ["Discrimination", f"-{terms.discrimination:.4f}", "gained by telling cases apart"],
        ["Miscalibration", f"+{terms.miscalibration:.4f}", "lost by misstating probabilities; runs high on few rows"],
        ["Brier score", f"{terms.score:.4f}", ""],
    ]
    score_name = "top-label Brier score" if assessment.error.n_classes > limits.MAX_MODELED_CLASSES else "Brier score"
    table = ReportTable(["Part", "Value", "Meaning"], rows)
    return ReportSection(f"What the {score_name} is made of", tables=[table], is_collapsed=True)


def _build_validation_section(assessment: Assessment) -> ReportSection:
    rows, note = [], ""
    if panel := assessment.clinical:
        rows = [
            ["Events", f"{panel.events:,} in {panel.n:,} rows", "seen by the horizon" if assessment.censored else ""],
            ["Observed / expected", format_estimate(panel.observed_expected), "ideally 1"],
            ["Calibration intercept", format_estimate(panel.intercept), "ideally 0"],
            ["Calibration slope", format_estimate(panel.slope), "ideally 1; less if the probabilities are too extreme"],
            ["ICI, points", format_points_interval(panel.ici), "the mean gap"],
            ["E50, points", format_points_interval(panel.e50), "the median gap"],
            ["E90, points", format_points_interval(panel.e90), "nine rows in ten have a smaller gap"],
        ]
        if panel.certain_rows:
            note = f"The intercept and slope leave out {panel.certain_rows:,} rows at exactly 0% or 100%."
    rows += [
        ["AUROC", format_estimate(assessment.performance.auroc, 3), "how well it ranks; 0.5 is chance"],
        ["Brier score", format_score_interval(assessment.performance.brier), "lower is better"],
        ["Skill", format_estimate(assessment.performance.skill, 3), "the Brier score's gain on stating the base rate"],
    ]
    return _build_measure_section("Validation measures", rows, note, is_collapsed=not assessment.censored)


def build_loss_reduction_section(title: str, summary: str, gain: Gain, command: str = "") -> ReportSection:
    """Build a section with the paragraph `summary` and a table of the scores before and after recalibration."""
    scores = ("Brier score", gain.brier, gain.brier_gain), ("Log loss", gain.log_loss, gain.log_loss_gain)
    rows = [
        [name, format_score(after + reduction.estimate), format_score(after), format_loss_difference(reduction)]
        for name, after, reduction in scores
    ]
    table = ReportTable(["Score", "Before", "After", "Gain"], rows)
    note = "Measured out of fold: no row was recalibrated by a fit that had seen it."
    return ReportSection(title, [summary], tables=[table], command=command, help=note, is_collapsed=True)


def _build_recalibration_section(assessment: Assessment, fit_command: str) -> ReportSection:
    title, gain, advice = "Would recalibrating help?", assessment.recalibration, verdict.get_advice(assessment)
    if gain is None:
        return ReportSection(title, [advice], is_collapsed=True)
    if assessment.features and verdict.get_feature_advice(assessment):
        advice += f" Without them, the gain in log loss is {format_loss_difference(gain.log_loss_gain)}."
        gain = assessment.features.recalibration
    elif verdict.get_subgroup_advice(assessment):
        advice += " The table is of one calibrator for all rows."
    command = fit_command if verdict.should_show_fit_command(assessment) else ""
    return build_loss_reduction_section(title, advice, gain, command)


def _build_detail_sections(assessment: Assessment, fit_command: str) -> list[ReportSection]:
    sections = [
        detail_sections.build_grades_section(assessment),
        detail_sections.build_groups_section(assessment),
        detail_sections.build_timeline_section(assessment),
        detail_sections.build_segments_section(assessment),
        detail_sections.build_classes_section(assessment),
        _build_validation_section(assessment),
        _build_errors_section(assessment),
        _build_decomposition_section(assessment),
        _build_recalibration_section(assessment, fit_command),
    ]
    return [section for section in sections if section is not None]


def build_model_sections(name: Label, assessment: Assessment, fit_command: str, full: bool) -> list[ReportSection]:
    """Build the report on a single model: all sections if `full`, and otherwise a summary that fits one screen."""
    status = _build_status_section(assessment, fit_command)
    if not full:
        return [
            _build_results_section(assessment, is_concise=True, last_paragraph=_describe_performance(assessment)),
            ReportSection("", tables=[_build_summary_table(assessment)]),
            ReportSection("What to do", [verdict.get_advice(assessment)], command=status.command),
        ]
    diagram = detail_sections.build_diagram_section(assessment)
    details = _build_detail_sections(assessment, fit_command)
    if net_benefit := detail_sections.build_net_benefit_section({name: assessment}):
        details.append(net_benefit)
    if verdict.get_overall_status(assessment).scope and not assessment.grades:
        # A subgroup determined the status, so the subgroup sections precede the curve of all samples.
        expanded = [section for section in details if not section.is_collapsed]
        return [status, *expanded, diagram, *(section for section in details if section.is_collapsed)]
    return [status, diagram, *details]


def build_comparison_sections(
    assessments: Mapping[Label, Assessment], comparison: Comparison, fit_commands: Mapping[Label, str], full: bool
) -> list[ReportSection]:
    """Build the report on several models: all sections if `full`, and otherwise only the overview."""
    sections = [_build_comparison_section(assessments, comparison)]
    if not full:
        return sections
    sections.append(detail_sections.build_model_curves_section(assessments))
    sections += [_build_model_metrics_section(assessments), _build_differences_section(comparison)]
    if net_benefit := detail_sections.build_net_benefit_section(assessments):
        sections.append(net_benefit)
    for name, assessment in assessments.items():
        fit_command = fit_commands.get(name, "")
        status = _build_status_section(assessment, fit_command)
        section = ReportSection(f"{name}: {status.title}", status.lead, command=status.command, is_collapsed=True)
        section.subsections.append(detail_sections.build_curve_table_section(assessment))
        section.subsections.extend(_build_detail_sections(assessment, fit_command))
        sections.append(section)
    return sections
