"""The JSON schema of reports and of `calibrant check`.

JSON keys are a public interface, so they are listed here and never derived from dataclass fields. A new field does not
appear in the JSON until it is listed. To rename a field, replace its entry by the pair (old key, new attribute).
"""

import datetime
import json
import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from calibrant._calibration.crossfit import Gain
from calibrant._diagnostics.comparison import Comparison, Difference
from calibrant._diagnostics.drift import Period, Timeline
from calibrant._diagnostics.grades import Grade
from calibrant._diagnostics.groups import Group
from calibrant._diagnostics.reliability import Reliability
from calibrant._diagnostics.segments import Segment
from calibrant._inference.conditional import FeatureError
from calibrant._inference.estimate import Estimate
from calibrant._inference.result import CalibrationError
from calibrant._metrics.clinical import Agreement, ClinicalPanel
from calibrant._metrics.discrimination import Performance
from calibrant._metrics.proper import Decomposition
from calibrant._reporting.assessment import Assessment, ClassError, FeatureFindings
from calibrant._reporting.verdict import describe_assessment, get_overall_status
from calibrant._utils.arrays import Label

# A JSON key whose value is the attribute of the same name, or a pair (JSON key, dotted attribute path).
type SchemaEntry = str | tuple[str, str]

_INTERVAL_KEYS = "estimate", "low", "high"
_ERROR_KEYS = (
    *_INTERVAL_KEYS,
    *("vece", "pvalue", "metric", "notion", "confidence_level", "n", "n_classes", "effective_n", "direction"),
    *("enough_rows", "rows_needed", "ratio", "ratio_low", "ratio_high"),
)
_PERFORMANCE_KEYS = "n", "events", "auroc", "brier", "skill"
_AGREEMENT_KEYS = "observed_expected", "intercept", "slope", "certain_rows"
_SUBGROUP_KEYS = "name", "n", "predicted", "observed"

_KEYS_BY_TYPE: dict[type, tuple[SchemaEntry, ...]] = {
    Estimate: _INTERVAL_KEYS,
    Difference: (*_INTERVAL_KEYS, "first", "second", "measure", "better"),
    CalibrationError: _ERROR_KEYS,
    FeatureError: (*_ERROR_KEYS, "needs_features", "features_pvalue", ("plain", "plain.estimate")),
    Decomposition: ("score", "miscalibration", "discrimination", "uncertainty", "within_bins"),
    Performance: _PERFORMANCE_KEYS,
    Agreement: _AGREEMENT_KEYS,
    ClinicalPanel: (*_PERFORMANCE_KEYS, *_AGREEMENT_KEYS, "ici", "e50", "e90", "emax"),
    Gain: ("brier", "brier_gain", "log_loss", "log_loss_gain"),
    Grade: ("grade", "n", "events", "stated", "observed", "low", "high", "pvalue"),
    ClassError: (*_SUBGROUP_KEYS, "miscalibrated", "error"),
    Group: (*_SUBGROUP_KEYS, "miscalibrated", "differs", "differs_pvalue", "events", "agreement", "error"),
    Period: (*_SUBGROUP_KEYS, "start", "end", "gap", "error"),
    Timeline: ("periods", "stretches", "pvalue", "design_effect", "steady", "changes"),
    Segment: ("description", "label", "n", "stated", "observed", "low", "high", "pvalue"),
    Reliability: ("method", "predicted", "observed", "low", "high", "share"),
    FeatureFindings: (
        ("calibration_error", "error"),
        ("pvalue", "segments.pvalue"),
        ("segments", "segments.segments"),
        ("other_rows", "segments.shared"),
        "recalibration",
    ),
}


def to_jsonable(value: object) -> Any:
    """Convert `value` recursively to built-in JSON values.

    JSON has no NaN or infinity, so they become None and the strings "Infinity" and "-Infinity". A user's label of any
    other type becomes its `str`.

    Raises:
        TypeError: If `value` contains one of Calibrant's types that has no schema.
    """
    if type(value) in _KEYS_BY_TYPE:
        entries = [(entry, entry) if isinstance(entry, str) else entry for entry in _KEYS_BY_TYPE[type(value)]]
        value = {key: attrgetter(path)(value) for key, path in entries}
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    if isinstance(value, datetime.date):
        return value.isoformat()
    if type(value).__module__.startswith("calibrant."):
        raise TypeError(f"{type(value).__name__} has no JSON schema in {__name__}.")
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _serialize_assessment(assessment: Assessment) -> dict[str, Any]:
    """Return one model's JSON object. Keys that do not apply to the input are omitted."""
    overall = get_overall_status(assessment)
    content = {
        "n": assessment.error.n,
        "status": overall.status,
        "verdict": " ".join(describe_assessment(assessment)) if overall.scope else str(assessment.error),
        "calibration_error": assessment.error,
        "top_label_error": assessment.top_label,
        "metrics": assessment.metrics,
        "decomposition": assessment.decomposition,
        "performance": assessment.performance,
        "clinical": assessment.clinical,
        "grades": assessment.grades,
        "recalibration": assessment.recalibration,
        "worst_classes": assessment.worst_classes,
        "groups": assessment.groups,
        "time": assessment.timeline,
        "features": assessment.features,
        "reliability": assessment.curve,
        "class_curves": assessment.class_curves or None,
        "net_benefit": assessment.net_benefit,
    }
    return {key: value for key, value in content.items() if value is not None}


def serialize_report(
    assessments: Mapping[Label, Assessment], comparison: Comparison | None, status: str, notes: list[str]
) -> dict[str, Any]:
    """Return a report as JSON values. The top level describes the first model, except that `status` covers all."""
    models = {name: _serialize_assessment(assessment) for name, assessment in assessments.items()}
    first_name = next(iter(models))
    content = models[first_name] | {"status": status, "notes": notes}
    if comparison is not None:
        content |= {"model": first_name, "models": models, "differences": comparison.differences}
    return to_jsonable(content)
