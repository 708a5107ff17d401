"""The report sections that locate the error: by grade, class, group, time, segment and predicted probability.

A `build_*_section` function returns None if its section does not apply to the input.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from calibrant._diagnostics.drift import Period, Timeline
from calibrant._diagnostics.grades import Grade
from calibrant._diagnostics.groups import Group, Part
from calibrant._diagnostics.reliability import Reliabilities, Reliability
from calibrant._diagnostics.segments import Segment
from calibrant._inference.result import CalibrationError
from calibrant._plotting.diagnostics import (
    get_segments_figsize,
    plot_net_benefit,
    plot_period_errors,
    plot_period_residuals,
)
from calibrant._plotting.reliability import AxisScale, draw_curves, is_concentrated_near
from calibrant._reporting.assessment import Assessment
from calibrant._reporting.blocks import (
    IntervalCell,
    ReportFigure,
    ReportSection,
    ReportTable,
    build_interval_cells,
    format_estimate,
    format_probability,
    format_pvalue,
    format_subgroup_names,
)
from calibrant._reporting.verdict import describe_drift, describe_group_differences
from calibrant._utils.arrays import Label

_MAX_TABLE_ROWS = 40
_MAX_OVERLAID_MODELS = 2
_MAX_MODEL_PLOTS = 12
_LARGE_FIGSIZE, _SMALL_FIGSIZE, _TIMELINE_FIGSIZE = (5.2, 5.6), (3.7, 4.0), (6.2, 3.2)
_TABULATED_THRESHOLD_INDICES = 9, 29, 49, 69  # 10%, 30%, 50% and 70% of the range of thresholds.
_RELIABILITY_TITLE = "Where the probabilities are off"


def _build_subgroup_table(
    title: str, subgroups: Sequence[Part], statuses: Sequence[str], show_sizes: bool = True
) -> ReportTable:
    error_cells = build_interval_cells([subgroup.error for subgroup in subgroups])
    rows: list[list[str | IntervalCell]] = []
    for subgroup, error_cell, status in zip(subgroups, error_cells, statuses, strict=True):
        size_cells = [f"{subgroup.error.n:,}"] if show_sizes else []
        rate_cells = format_probability(subgroup.predicted), format_probability(subgroup.observed)
        rows.append([str(subgroup.name), *size_cells, *rate_cells, error_cell, status])
    size_header = ["Rows"] if show_sizes else []
    return ReportTable([title, *size_header, "Stated", "Seen", "Error, points", "Finding"], rows)


def _format_subgroup_status(error: CalibrationError, is_miscalibrated: bool) -> str:
    if is_miscalibrated:
        return "miscalibrated" if error.direction == "mixed" else error.direction
    return "" if error.enough_rows else "too few rows"


def _format_rate_cells(predicted: float, observed: float, low: float, high: float) -> list[str]:
    interval = f"{format_probability(low)} to {format_probability(high)}"
    return [format_probability(predicted), format_probability(observed), interval]


def _format_test_cells(result: Grade | Segment) -> list[str]:
    return [*_format_rate_cells(result.stated, result.observed, result.low, result.high), format_pvalue(result.pvalue)]


def build_grades_table(grades: Sequence[Grade], max_rows: int = _MAX_TABLE_ROWS) -> ReportTable:
    """Tabulate the `max_rows` grades with the smallest two-sided p-values, in their original order."""
    selected = sorted(grades, key=lambda grade: min(grade.pvalue, 1 - grade.pvalue))[:max_rows]
    rows = [
        [str(grade.grade), f"{grade.n:,}", f"{grade.events:,}", *_format_test_cells(grade)]
        for grade in grades
        if grade in selected
    ]
    title = "Grade" if len(grades) <= max_rows else f"Grade, {max_rows} of {len(grades)}"
    return ReportTable([title, "Rows", "Events", "Stated", "Seen", "Interval", "p, too low"], rows)


def build_grades_section(assessment: Assessment) -> ReportSection | None:
    if not assessment.grades:
        return None
    note = "A small p-value says that the stated risk is too low. It is Jeffreys' one-sided test of that grade alone."
    return ReportSection("By grade", tables=[build_grades_table(assessment.grades)], help=note)


def build_classes_table(assessment: Assessment, max_rows: int = _MAX_TABLE_ROWS) -> ReportTable:
    classes = (assessment.worst_classes or [])[:max_rows]
    statuses = [_format_subgroup_status(result.error, result.miscalibrated) for result in classes]
    is_multi_label = assessment.error.notion == "multi-label"
    return _build_subgroup_table("Label" if is_multi_label else "Class", classes, statuses, show_sizes=is_multi_label)


def build_classes_section(assessment: Assessment) -> ReportSection | None:
    if not assessment.worst_classes:
        return None
    title, note = "The worst classes", "Each class against all the others. Findings allow for the number of classes."
    if assessment.error.notion == "multi-label":
        title, note = "The worst labels", "Findings allow for the number of labels. Groups and time pool all labels."
    is_collapsed = not any(result.miscalibrated for result in assessment.worst_classes)
    return ReportSection(title, tables=[build_classes_table(assessment)], help=note, is_collapsed=is_collapsed)


def _select_displayed_groups(assessment: Assessment, max_rows: int) -> list[Group]:
    """Return the groups in display order. If there are more than `max_rows`, flagged groups have priority."""
    groups = assessment.groups or []
    if len(groups) > max_rows:
        ranked = sorted(groups, key=lambda group: (not group.differs, not group.miscalibrated, group.pvalue, -group.n))
        return ranked[:max_rows]
    return sorted(groups, key=lambda group: group.predicted) if assessment.groups_are_grades else groups


def _format_group_status(group: Group) -> str:
    status = _format_subgroup_status(group.error, group.miscalibrated)
    if not group.differs:
        return status
    return f"{status}; differs" if status else "differs"


def build_groups_table(assessment: Assessment, max_rows: int = _MAX_TABLE_ROWS) -> ReportTable:
    groups, n_groups = _select_displayed_groups(assessment, max_rows), len(assessment.groups or ())
    title = "Group" if n_groups <= max_rows else f"Group, {max_rows} of {n_groups:,}"
    return _build_subgroup_table(title, groups, [_format_group_status(group) for group in groups])


def build_groups_section(assessment: Assessment) -> ReportSection | None:
    if not (groups := assessment.groups):
        return None
    flagged = [group for group in groups if group.miscalibrated]
    lead = [f"Miscalibrated: {format_subgroup_names(flagged)}." if flagged else "No group is clearly miscalibrated."]
    any_differs = any(group.differs for group in groups)
    lead.append(describe_group_differences(groups) if any_differs else "No group clearly differs from the rest.")
    note = "Findings allow for the number of groups; intervals are for each group alone."
    if assessment.curve.top_label:
        note += " Errors are of the confidence in the predicted class."
    if len(groups) > _MAX_TABLE_ROWS:
        note += f" The JSON has all {len(groups):,} groups."
    agreement_rows = []
    for group in _select_displayed_groups(assessment, _MAX_TABLE_ROWS):
        if agreement := group.agreement:
            estimates = agreement.observed_expected, agreement.intercept, agreement.slope
            agreement_rows.append([str(group.name), f"{group.events:,}", *map(format_estimate, estimates)])
    tables = [build_groups_table(assessment)]
    if agreement_rows:
        tables.append(ReportTable(["Group", "Events", "Observed / expected", "Intercept", "Slope"], agreement_rows))
    return ReportSection("By group", lead, tables=tables, help=note, is_collapsed=assessment.groups_are_grades)


def build_regimes_table(regimes: Sequence[Period]) -> ReportTable:
    statuses = [_format_subgroup_status(regime.error, regime.error.significant) for regime in regimes]
    return _build_subgroup_table("Period", regimes, statuses)


def _build_timeline_figures(timeline: Timeline) -> list[ReportFigure]:
    """Return the plot of residuals and, if residuals of opposite sign cancel in some period, the plot of errors."""
    periods = timeline.periods
    spans = [(period.start, period.end) for period in periods]
    residuals = np.array([(period.gap.estimate, period.gap.low, period.gap.high) for period in periods])
    draw = partial(plot_period_residuals, spans, timeline.changes, residuals)
    figures = [ReportFigure(draw, "Seen less stated, over time", _TIMELINE_FIGSIZE)]
    if any(period.error.low > max(-period.gap.low, period.gap.high) for period in periods):
        errors = np.array([(period.error.estimate, period.error.low, period.error.high) for period in periods])
        draw = partial(plot_period_errors, spans, timeline.changes, errors)
        figures.append(ReportFigure(draw, "Calibration error over time", _TIMELINE_FIGSIZE))
    return figures


def build_timeline_section(assessment: Assessment) -> ReportSection | None:
    if (timeline := assessment.timeline) is None:
        return None
    periods_table = _build_subgroup_table("Period", timeline.periods, ["" for _ in timeline.periods])
    tables = [replace(periods_table, duplicates_figure=True)]
    if timeline.changes:
        tables.append(build_regimes_table(timeline.stretches))
    note = ""
    if timeline.design_effect > 1:
        note = f"Rows that are close in time share their luck, so {timeline.design_effect:,.1f} of them are worth one "
        note += "independent row. Every interval and test allows for this."
    lead = [describe_drift(timeline) or "No clear change over time."]
    return ReportSection("Over time", lead, _build_timeline_figures(timeline), tables, help=note)


def build_segments_table(segments: Sequence[Segment]) -> ReportTable:
    rows = [[segment.name, f"{segment.n:,}", *_format_test_cells(segment)] for segment in segments]
    return ReportTable(["Segment", "Rows", "Stated", "Seen", "Interval", "p-value"], rows)


def build_segments_section(assessment: Assessment) -> ReportSection | None:
    if (features := assessment.features) is None:
        return None
    if not (segments := assessment.faulty_segments):
        return ReportSection("By features", [str(features.error), "No segment stands out."])
    lead = [str(features.error), features.segments.on_the_rest()]
    figsize = get_segments_figsize(len(segments))
    figure = ReportFigure(features.segments.plot, "Stated and seen rates in each segment", figsize)
    note = "Intervals and p-values allow for the search. Segments may overlap."
    return ReportSection("By features", lead, [figure], [build_segments_table(segments)], help=note)


def _describe_largest_gap(assessment: Assessment) -> list[str]:
    """Return a sentence on where the band is furthest from the diagonal, within the central 94% of predictions."""
    curve, error = assessment.curve, assessment.top_label or assessment.error
    cdf = np.cumsum(curve.share)
    is_central = (cdf > 0.03) & (cdf - curve.share < 0.97)
    distances = np.maximum(curve.predicted - curve.high, curve.low - curve.predicted) * is_central
    if distances.max() <= 0 or assessment.error_is_in_classes or not error.significant:
        return []
    index = distances.argmax()
    predicted, observed = format_probability(curve.predicted[index]), format_probability(curve.observed[index])
    return [f"Where it says {predicted}, {'it is right' if curve.top_label else 'it happens'} {observed} of the time."]


def build_reliability_table(assessment: Assessment) -> ReportTable:
    rows = [
        [*_format_rate_cells(predicted, observed, low, high), f"{round(fraction * assessment.curve_rows):,}"]
        for predicted, observed, low, high, fraction in zip(*assessment.bands, strict=True)
    ]
    observed_title = "Right" if assessment.curve.top_label else "Seen"
    size_title = "Rows, by weight" if assessment.weighted else "Rows"
    return ReportTable(["Stated", observed_title, "Interval", size_title], rows)


def _format_diagram_note(assessment: Assessment, has_logit_axes: bool) -> str:
    note = "On the dashed diagonal, things happen as often as stated. "
    note += f"Bands and bars are {assessment.error.confidence_level:.0%} intervals."
    return f"{note} Axes in log-odds spread out the probabilities near 0 and 1." if has_logit_axes else note


def _build_curve_figure(title: str, curve: Reliability, scale: AxisScale, is_only_figure: bool) -> ReportFigure:
    figsize = _LARGE_FIGSIZE if is_only_figure else _SMALL_FIGSIZE
    return ReportFigure(lambda ax: draw_curves(ax, [curve], scale), title, figsize, has_caption=not is_only_figure)


def build_diagram_section(assessment: Assessment) -> ReportSection:
    """Build one model's reliability diagrams: the main curve, and any class curves that are informative."""
    curve, class_curves = assessment.curve, assessment.class_curves
    main_title = "Reliability diagram"
    if class_curves:
        main_title = "Confidence in the predicted class" if curve.top_label else "All labels together"
    plots = [(main_title, curve, AxisScale.from_curves([curve]))]
    if is_concentrated_near(1, curve):
        plots.append(("The same in log-odds", curve, AxisScale.from_curves([curve], logit_axis=True)))
    if assessment.error_is_in_classes or len(class_curves) == assessment.error.n_classes:
        prefix = "Label" if assessment.error.notion == "multi-label" else "Class"
        for name, class_curve in class_curves.items():
            plots.append((f"{prefix} {name}", class_curve, AxisScale.from_curves([class_curve])))
    figures = [_build_curve_figure(*plot, is_only_figure=len(plots) == 1) for plot in plots]
    table = replace(build_reliability_table(assessment), duplicates_figure=True)
    note = _format_diagram_note(assessment, any(scale.is_logit for _, _, scale in plots))
    return ReportSection(_RELIABILITY_TITLE, _describe_largest_gap(assessment), figures, [table], help=note)


def build_curve_table_section(assessment: Assessment) -> ReportSection:
    """Build the equivalent of `build_diagram_section` without figures."""
    table = build_reliability_table(assessment)
    return ReportSection(_RELIABILITY_TITLE, _describe_largest_gap(assessment), tables=[table])


def build_model_curves_section(assessments: Mapping[Label, Assessment]) -> ReportSection:
    """Build one diagram per model on a common scale, or a single diagram if the models are very few or very many."""
    curves = Reliabilities({name: assessment.curve for name, assessment in assessments.items()})
    scale = AxisScale.from_curves(list(curves.values()))
    if _MAX_OVERLAID_MODELS < len(curves) <= _MAX_MODEL_PLOTS:
        figures = [_build_curve_figure(str(name), curve, scale, is_only_figure=False) for name, curve in curves.items()]
    else:
        figures = [ReportFigure(curves.plot, "Reliability diagram", _LARGE_FIGSIZE)]
    note = _format_diagram_note(next(iter(assessments.values())), scale.is_logit)
    return ReportSection(_RELIABILITY_TITLE, figures=figures, help=note)


def build_net_benefit_section(assessments: Mapping[Label, Assessment]) -> ReportSection | None:
    curves = {name: assessment.net_benefit for name, assessment in assessments.items() if assessment.net_benefit}
    if not curves:
        return None
    first_curve = next(iter(curves.values()))
    thresholds = first_curve["threshold"]
    columns = [first_curve["treat_all"], *(curve["model"] for curve in curves.values())]
    decimals = 3 if thresholds[-1] > 0.1 else 5
    rows = [
        [format_probability(thresholds[index]), *(f"{column[index]:.{decimals}f}" for column in columns)]
        for index in _TABULATED_THRESHOLD_INDICES
    ]
    return ReportSection(
        "Net benefit of acting on it",
        figures=[ReportFigure(partial(plot_net_benefit, curves), "Decision curve", (6.2, 3.5))],
        tables=[ReportTable(["Threshold", "Act on all", *map(str, curves)], rows, duplicates_figure=True)],
        help="A model is worth using at thresholds where it beats both acting on all rows and acting on none.",
        is_collapsed=not next(iter(assessments.values())).censored,
    )
