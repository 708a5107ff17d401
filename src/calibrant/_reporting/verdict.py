"""A report's overall status, the sentences that explain it, and the advice on recalibration."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from calibrant._calibration.crossfit import Gain
from calibrant._diagnostics.drift import Timeline
from calibrant._diagnostics.groups import Group, Part
from calibrant._inference.estimate import Estimate
from calibrant._inference.result import CalibrationError, Severity, classify_severity, format_percentage_points
from calibrant._reporting.assessment import Assessment, get_status_groups
from calibrant._reporting.blocks import format_subgroup_names
from calibrant._utils.text import join_with_and

StatusLevel = Literal["calibrated", "undecided", "slight", "miscalibrated", "severe"]  # From best to worst.

_STATUS_BY_SEVERITY: dict[Severity, StatusLevel] = {
    Severity.SLIGHT: "slight",
    Severity.MISCALIBRATED: "miscalibrated",
    Severity.SEVERE: "severe",
}
_TITLES_AND_TONES: dict[StatusLevel, tuple[str, str]] = {
    "calibrated": ("No sign of miscalibration", "good"),
    "undecided": ("Too few rows to tell", "unsure"),
    "slight": ("Slightly miscalibrated", "fair"),
    "miscalibrated": ("Miscalibrated", "bad"),
    "severe": ("Badly miscalibrated", "bad"),
}
_MAX_DESCRIBED_SUBGROUPS = 3
# At probability 0.5, an error of 2 percentage points accounts for about this fraction of the Brier score.
_MIN_RELATIVE_REDUCTION = 0.002
# Cross-fitting alone causes a smaller increase, because each fit is negatively correlated with its test fold's noise.
_MAX_RELATIVE_INCREASE = 0.01
_FINITE_LOG_LOSS_TEXT = "outcomes that were given probability 0 no longer make the log loss infinite."


@dataclass(frozen=True)
class OverallStatus:
    """A model's status. If a subgroup determined it, `scope` names that subgroup, as in "in group A"."""

    status: StatusLevel
    scope: str = ""

    @property
    def title(self) -> str:
        return f"{_TITLES_AND_TONES[self.status][0]} {self.scope}".rstrip()

    @property
    def tone(self) -> str:
        return _TITLES_AND_TONES[self.status][1]


def _format_group_scope(flagged: list[Part], n_groups: int) -> str:
    if len(flagged) == 1:
        return f"in group {flagged[0].name}"
    return "in every group" if len(flagged) == n_groups else f"in {len(flagged)} of {n_groups} groups"


def _format_time_scope(flagged: list[Part], timeline: Timeline) -> str:
    if timeline.steady:
        return "as it drifts"
    if len(flagged) > 1:
        return "in some periods"
    latest = timeline.stretches[-1]
    return f"since {latest.start}" if flagged[0] is latest else f"in the period {flagged[0].name}"


def get_overall_status(assessment: Assessment) -> OverallStatus:
    """Return the most severe of the results for all samples, groups, time and segments. Ties go to the earliest."""
    errors_by_scope = {"": [assessment.error]} if assessment.error.significant else {}
    if groups := assessment.faulty_groups:
        errors_by_scope[_format_group_scope(groups, len(assessment.groups or ()))] = [group.error for group in groups]
    if assessment.timeline and (regimes := assessment.faulty_stretches):
        errors_by_scope[_format_time_scope(regimes, assessment.timeline)] = [regime.error for regime in regimes]
    if segments := assessment.faulty_segments:
        scope = f"where {segments[0].name}" if len(segments) == 1 else f"in {len(segments)} segments"
        errors_by_scope[scope] = [segment.error for segment in segments]
    if errors_by_scope:
        severities = {scope: max(map(classify_severity, errors)) for scope, errors in errors_by_scope.items()}
        scope, severity = max(severities.items(), key=lambda item: item[1])
        return OverallStatus(_STATUS_BY_SEVERITY[severity], scope)
    if grades := assessment.flagged_grades:
        return OverallStatus("slight", f"in grade {grades[0].grade}")
    return OverallStatus("calibrated" if assessment.error.enough_rows else "undecided")


def _describe_subgroups(prefix: str, subgroups: list[Part]) -> list[str]:
    """Return a sentence for each subgroup with a significant error, the most severe first."""
    ranked = sorted(subgroups, key=lambda group: (classify_severity(group.error), group.error.estimate), reverse=True)
    return [f"{prefix} {subgroup.name}: {subgroup.error}" for subgroup in ranked if subgroup.error.significant]


def describe_group_differences(groups: list[Group]) -> str:
    """Name the groups that differ. At least one of `groups` must."""
    if len(groups) == 2:
        return f"Calibration differs between {groups[0].name} and {groups[1].name}."
    differing = [group for group in groups if group.differs]
    return f"Calibration differs from the rest in {format_subgroup_names(differing)}."


def _format_direction(error: CalibrationError) -> str:
    return "off" if error.direction == "mixed" else error.direction


def _describe_period_error(error: CalibrationError) -> str:
    if not error.significant:
        return "about right"
    return f"{_format_direction(error)} by {format_percentage_points(error.estimate)} points"


def describe_drift(timeline: Timeline) -> str | None:
    """Describe how calibration changed over time, or return None if it did not."""
    if timeline.steady:
        first, last = (_describe_period_error(timeline.stretches[index].error) for index in (0, -1))
        return f"Calibration drifted steadily: probabilities were {first} at first, and {last} at last."
    return f"Calibration changed around {', '.join(map(str, timeline.changes))}." if timeline.changes else None


def _describe_class_errors(assessment: Assessment, top_label: CalibrationError) -> str:
    """Explain why the top-label curve looks better than the status."""
    evidence = "shows little of this" if top_label.significant else "shows no clear error"
    flagged = [result for result in assessment.worst_classes or () if result.miscalibrated][:_MAX_DESCRIBED_SUBGROUPS]
    location = "how the classes share the rest"
    if flagged:
        clauses = [f"{result.name} is {_format_direction(result.error)}" for result in flagged]
        location = f"the classes' own probabilities: {join_with_and(clauses)}"
    return f"The confidence in the predicted class {evidence}. The error is in {location}."


def _describe_group_results(assessment: Assessment, has_scope: bool, max_subgroups: int) -> list[str]:
    groups = get_status_groups(assessment)
    any_differs = any(group.differs for group in groups)
    sentences = []
    if any_differs or has_scope:
        sentences += _describe_subgroups("Group", assessment.faulty_groups)[:max_subgroups]
    miscalibrated = [group for group in groups if group.miscalibrated]
    if len(miscalibrated) > len(sentences):
        listing = f"Miscalibrated groups: {format_subgroup_names(miscalibrated)}."
        sentences.append("Every group is miscalibrated." if miscalibrated == groups else listing)
    if any_differs:
        sentences.append(describe_group_differences(groups))
    return sentences


def _describe_subgroup_results(assessment: Assessment, has_scope: bool, max_subgroups: int) -> list[str]:
    """Describe at most `max_subgroups` each of the flagged groups, periods, segments and grades."""
    sentences = _describe_group_results(assessment, has_scope, max_subgroups)
    if assessment.timeline and (drift := describe_drift(assessment.timeline)):
        sentences.append(drift)
        if not assessment.timeline.steady:
            sentences += _describe_subgroups("Period", assessment.faulty_stretches)[:max_subgroups]
    sentences += map(str, assessment.faulty_segments[:max_subgroups])
    for grade in assessment.flagged_grades[:max_subgroups]:
        predicted, observed = format_percentage_points(grade.stated), format_percentage_points(grade.observed)
        sentences.append(f"Grade {grade.grade} states {predicted}%, and {observed}% is seen.")
    if assessment.features and assessment.faulty_segments and assessment.features.segments.shared.significant:
        sentences.append(assessment.features.segments.on_the_rest())
    return sentences


def describe_assessment(assessment: Assessment, is_concise: bool = False) -> list[str]:
    """Return the sentences that explain the status, starting with the result that determined it.

    Args:
        is_concise: Whether to describe only the worst subgroup of each type.
    """
    error, top_label = assessment.error, assessment.top_label
    has_scope = bool(get_overall_status(assessment).scope)
    overall = [str(error)]
    if has_scope:
        overall = [f"All rows together: {error}" if error.significant else "All rows taken together hide this."]
    if assessment.clinical and assessment.clinical.slope.high < 0:
        overall.append("Higher predictions go with fewer events. Check which label is the positive one.")
    if top_label and assessment.error_is_in_classes:
        overall.append(_describe_class_errors(assessment, top_label))
    elif top_label and top_label.significant:
        overall.append(str(top_label))
    by_subgroup = _describe_subgroup_results(assessment, has_scope, 1 if is_concise else _MAX_DESCRIBED_SUBGROUPS)
    return by_subgroup + overall if has_scope else overall + by_subgroup


def _compute_relative_reductions(gain: Gain) -> dict[str, Estimate]:
    """Return each score's reduction as a fraction of its value before recalibration.

    The log loss is included because the Brier score is insensitive to improvements on rare events.
    """
    scores = {"the Brier score": (gain.brier, gain.brier_gain), "log loss": (gain.log_loss, gain.log_loss_gain)}
    return {
        name: Estimate(reduction.estimate / before, reduction.low / before, reduction.high / before)
        for name, (after, reduction) in scores.items()
        if 0 < (before := after + reduction.estimate) < math.inf
    }


def _format_relative_change(fraction: float) -> str:
    if fraction >= 0.00095:
        return f"{fraction:.1%}"
    return f"{fraction:.2%}" if fraction >= 0.000095 else "under 0.01%"


class _Reduction(NamedTuple):
    description: str
    is_substantial: bool


def _find_significant_reduction(gain: Gain) -> _Reduction | None:
    """Return the first significant reduction that is substantial, or else the first significant one."""
    reductions = []
    for name, relative in _compute_relative_reductions(gain).items():
        if relative.low > 0:
            description = f"it lowers {name} by {_format_relative_change(relative.estimate)}."
            reductions.append(_Reduction(description, relative.estimate >= _MIN_RELATIVE_REDUCTION))
    return max(reductions, key=lambda reduction: reduction.is_substantial, default=None)


def _find_improvement(gain: Gain) -> _Reduction | None:
    """Return a significant reduction or, failing that, the removal of an infinite log loss."""
    reduction = _find_significant_reduction(gain)
    if reduction is None and gain.log_loss_gain.estimate == math.inf:
        return _Reduction(_FINITE_LOG_LOSS_TEXT, is_substantial=True)
    return reduction


def describe_loss_reduction(gain: Gain) -> str:
    """Describe the out-of-fold effect of a fitted calibrator."""
    if reduction := _find_improvement(gain):
        return f"{'It helps' if reduction.is_substantial else 'It changes little'}: {reduction.description}"
    for name, change in _compute_relative_reductions(gain).items():
        if change.high < -_MAX_RELATIVE_INCREASE:
            return f"It makes the probabilities worse: it raises {name} by {_format_relative_change(-change.estimate)}."
    return "These rows show no clear gain."


def _is_substantial(error: CalibrationError) -> bool:
    return error.significant and classify_severity(error) > Severity.SLIGHT


def _get_overall_advice(gain: Gain | None, error: CalibrationError) -> str:
    """Return the advice on one calibrator for all samples. It depends on the size of `gain`, not only its sign."""
    if gain is None:
        return "There are too few rows to try recalibrating."
    if reduction := _find_improvement(gain):
        effect = "would help" if reduction.is_substantial or _is_substantial(error) else "would change little"
        return f"Recalibrating {effect}: {reduction.description}"
    is_gain_plausible = gain.brier_gain.estimate > 0 and (error.significant or not error.enough_rows)
    if is_gain_plausible or _is_substantial(error):
        return "Recalibrating may help, but these rows are too few to be sure of a gain."
    if not error.enough_rows:
        return "Recalibrating shows no gain on so few rows. Collect more before you decide."
    return "Recalibrating shows no gain on these rows. Leave the probabilities alone."


def get_subgroup_advice(assessment: Assessment) -> str | None:
    """Return advice if the error differs between groups or over time, which a single calibrator cannot correct."""
    if assessment.timeline and (flagged := assessment.faulty_stretches):
        last = assessment.timeline.stretches[-1]
        if assessment.timeline.steady:
            return f"Fit a calibrator to the latest rows, since {last.start}, and refit it often: the drift may go on."
        if last in flagged:
            return f"Fit a calibrator to the rows since {last.start} alone, and find out what changed."
        return f"The rows since {last.start} show no clear error, so do not recalibrate on the earlier ones."
    any_differs = any(group.differs for group in assessment.groups or ())
    if assessment.faulty_groups and (any_differs or not assessment.error.significant):
        return "Fit a calibrator to each faulty group's rows. One for all rows cannot fix groups that differ."
    return None


def get_feature_advice(assessment: Assessment) -> str | None:
    """Return advice if the error depends on the features."""
    features = assessment.features
    if features is None or not (assessment.faulty_segments or features.error.needs_features):
        return None
    if reduction := _find_significant_reduction(features.recalibration):
        return f"Fit a calibrator with the features: {reduction.description}"
    return "A calibrator with the features may help, but these rows are too few to be sure of a gain."


def should_show_fit_command(assessment: Assessment) -> bool:
    """Return whether the advice is to fit the calibrator that the report evaluated."""
    if get_feature_advice(assessment):
        return True
    if assessment.recalibration is None or get_subgroup_advice(assessment):
        return False
    return _find_improvement(assessment.recalibration) is not None or _is_substantial(assessment.error)


def get_advice(assessment: Assessment) -> str:
    """Return the most specific advice that applies."""
    specific_advice = get_feature_advice(assessment) or get_subgroup_advice(assessment)
    return specific_advice or _get_overall_advice(assessment.recalibration, assessment.error)
