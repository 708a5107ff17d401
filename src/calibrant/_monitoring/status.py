"""The status that a monitor reports, as fields and as text."""

import datetime
import math
from dataclasses import dataclass, field, replace
from typing import Any

from calibrant._data.times import Time, restore_time
from calibrant._inference.result import Direction, format_percentage_points
from calibrant._monitoring.eprocess import MonitorConfig
from calibrant._monitoring.id_tracker import IdCounts
from calibrant._monitoring.state import MonitorState
from calibrant._utils.arrays import Label
from calibrant._utils.text import format_count, get_repr_fields

_MAX_LISTED_GROUPS = 8
_MAX_LOG_E_VALUE = 700  # avoids overflow
_CONFIDENCE_DIRECTIONS: dict[Direction, Direction] = {"too high": "over-confident", "too low": "under-confident"}


@dataclass(frozen=True)
class MonitorStatus:
    """The result of `Monitor.status`. The fields from `raised` to `observed` are set only if there is an alarm.

    Attributes:
        alarm: Whether an alarm has been raised since the last restart.
        n: Number of labeled samples counted since the last restart.
        evidence: The current e-value. Larger values are stronger evidence of miscalibration.
        needed: The e-value that raises the alarm, `1 / false_alarms`.
        tolerance: The monitor's `tolerance`.
        waiting: Number of samples whose label is missing or not yet mature. Without ids, only those of the last call.
        repeated: Number of samples or labels in the last call that were ignored because their id or file had already
            been counted or excluded.
        maturity: The monitor's `maturity`.
        raised: When the alarm was first raised.
        since: The estimated start of the miscalibration.
        direction: "too low", "too high", "over-confident", "under-confident" or "mixed".
        groups: The groups with evidence of miscalibration, strongest first.
        label: The class or label with the strongest evidence, or None for binary input and the top-label confidence.
        stated: The mean predicted probability from `since` on, over all groups.
        observed: The observed event rate in the same samples.
        set_aside: Number of samples in the last call that were ignored because they predate a restart or the first ids.
        unmatched: Number of stored labels whose id matches no prediction yet.
        withheld: Number of waiting samples that have a label, but whose time step has no labels of some outcome yet.
        overdue: Number of labels since the last restart that changed after their sample was final, or that arrived
            after `maturity` had passed. They can bias the test.
        psi: The population stability index of the latest scores against the earliest ones, or None until both have 200
            samples.
        scores_shifted: Whether `psi` exceeds 0.25 and the shift is statistically significant. It raises no alarm.
        inconclusive: Whether the labels disagree with the predictions, but there are too few time steps to distinguish
            miscalibration from correlation within a step.
    """

    alarm: bool
    n: int
    evidence: float
    needed: float
    tolerance: float
    waiting: int
    repeated: int
    maturity: float
    raised: Time | None = None
    since: Time | None = None
    direction: Direction | None = None
    groups: list[str] = field(default_factory=list)
    label: Label | None = None
    stated: float | None = None
    observed: float | None = None
    set_aside: int = 0
    unmatched: int = 0
    withheld: int = 0
    overdue: int = 0
    psi: float | None = None
    scores_shifted: bool = False
    inconclusive: bool = False
    _has_batch_times: bool = field(default=False, repr=False)
    _is_confidence: bool = field(default=False, repr=False)
    _has_ids: bool = field(default=False, repr=False)
    _shift_description: str = field(default="", repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values, with dates in ISO 8601 format."""
        values = get_repr_fields(self)
        return values | {name: value.isoformat() for name, value in values.items() if isinstance(value, datetime.date)}

    def _describe_alarm(self) -> str:
        assert self.stated is not None and self.observed is not None
        start = f"batch {self.since}" if self._has_batch_times else self.since
        subject = "the model has been" if self._is_confidence else "probabilities have been"
        if self.label is not None:
            subject = f"the probability of class {self.label} has been"
        predicate = "off, in both directions" if self.direction == "mixed" else str(self.direction)
        if self.groups:
            noun = "groups" if len(self.groups) > 1 else "group"
            predicate += f" in {noun} {', '.join(self.groups[:_MAX_LISTED_GROUPS])}"
        if len(self.groups) > _MAX_LISTED_GROUPS:
            predicate += f" and {len(self.groups) - _MAX_LISTED_GROUPS} more"
        sentence = f"Alarm: since about {start}, {subject} {predicate}."
        if not (self._is_confidence or self.direction in ("too high", "too low")):
            return sentence  # an error in slope or curvature does not show in the means
        scope = "In all groups together" if self.groups else "Since then"
        predicted, observed = format_percentage_points(self.stated), format_percentage_points(self.observed)
        return f"{sentence} {scope}, {predicted}% was stated and {observed}% seen."

    def _describe_result(self) -> str:
        shift = f"The scores have shifted (PSI {self.psi or 0:.2f}): {self._shift_description}."
        if self.alarm:
            result = self._describe_alarm()
        elif self.inconclusive:
            result = (
                f"No alarm yet: {self.n:,} rows are off beyond the tolerance, but it takes more "
                f"{'batches' if self._has_batch_times else 'time steps'} to tell a fault from a passing fluctuation."
            )
        else:
            reason = f"{self.n:,} rows show no error beyond the tolerance of {self.tolerance:g} in log-odds."
            reason = reason if self.n else "no labeled rows have been counted yet."
            prefix = f"{shift} Check the inputs. No calibration alarm" if self.scores_shifted else "Quiet"
            return f"{prefix}: {reason}"
        return f"{result} {shift}" if self.scores_shifted else result

    def __str__(self) -> str:
        sentences = [self._describe_result()]
        if self.overdue:
            sentences.append(
                f"{format_count(self.overdue, 'label')} arrived or changed after the maturity of {self.maturity:g}, "
                "which can cause a false alarm or hide a true one. If that is usual, use a longer maturity."
            )
        if self.repeated:
            rows = format_count(self.repeated, "row")
            sentences.append(f"Left out {rows} that came before: a repeated row or file counts once.")
        if self.set_aside:
            rows = format_count(self.set_aside, "row")
            sentences.append(f"Set aside {rows} from before the restart or the first ids.")
        if self.withheld:
            sentences.append(
                f"The labels of {format_count(self.withheld, 'row')} lack an outcome, and count once the other rows of "
                "their time have labels. Send every outcome, negative ones too."
            )
        if self.waiting > self.withheld:
            label = "mature label" if self.maturity else "label"
            rows = format_count(self.waiting - self.withheld, "row")
            advice = "" if self._has_ids else ", which a monitor does not keep without ids: send only those again"
            sentences.append(f"There is no {label} yet for {rows}{advice}.")
        if self.waiting and self.n and not self.maturity:
            sentences.append("If one outcome is known sooner than the other, set a maturity, or the rest are biased.")
        if self.unmatched:
            sentences.append(f"No prediction has the id of {format_count(self.unmatched, 'label')} yet.")
        return " ".join(sentences)


def build_status(state: MonitorState, config: MonitorConfig) -> MonitorStatus:
    """Summarize `state` for the user."""
    e_process, schema = state.e_process, state.schema
    id_counts = state.id_counts or IdCounts()
    status = MonitorStatus(
        alarm=False,
        n=e_process.n_samples if e_process else 0,
        evidence=math.exp(min(e_process.mixture.log_e_value, _MAX_LOG_E_VALUE)) if e_process else 0.0,
        needed=1 / config.false_alarms,
        tolerance=config.tolerance,
        waiting=state.n_pending + id_counts.n_pending,
        repeated=state.n_duplicates,
        maturity=config.maturity,
        set_aside=state.n_excluded,
        unmatched=id_counts.n_early_labels,
        withheld=id_counts.n_withheld,
        overdue=id_counts.n_overdue,
        inconclusive=bool(e_process and e_process.is_inconclusive(config.false_alarms)),
        _has_batch_times=bool(schema and schema.time_type == "batches"),
        _has_ids=state.id_counts is not None,
    )
    if schema and state.score_windows and (shift := state.score_windows.comparison):
        subject = "confidence" if schema.is_confidence(shift.problem_index) else "probability"
        if (label := schema.get_label(shift.problem_index)) is not None:
            subject += f" of class {label}"
        change = f"the mean {subject} went from {100 * shift.reference_mean:.3g}% to {100 * shift.recent_mean:.3g}%"
        status = replace(status, psi=shift.psi, scores_shifted=shift.is_shifted, _shift_description=change)
    if not (e_process and schema and e_process.alarm):
        return status

    alarm = e_process.alarm
    totals = e_process.sum_history_since(alarm.start_time, alarm.problem_index)
    is_confidence = schema.is_confidence(alarm.problem_index)
    return replace(
        status,
        alarm=True,
        raised=restore_time(alarm.raised_time, schema.time_type),
        since=restore_time(alarm.start_time, schema.time_type),
        direction=_CONFIDENCE_DIRECTIONS.get(alarm.direction, alarm.direction) if is_confidence else alarm.direction,
        groups=list(alarm.groups),
        label=schema.get_label(alarm.problem_index),
        stated=float(totals.mean_prediction),
        observed=float(totals.event_rate),
        _is_confidence=is_confidence,
    )
