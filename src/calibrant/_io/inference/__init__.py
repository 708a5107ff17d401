"""Completion of an `InputSpec` from the first rows of a table.

A field is filled in only if the rows allow a single plausible value. Otherwise, `AmbiguousInputError` lists the
alternatives.
"""

import re
from dataclasses import replace
from typing import Any

from calibrant._data.columns import POSITIVE_LABELS, to_label_key
from calibrant._io.ambiguity import AmbiguousInputError, Interpretation
from calibrant._io.inference import classes, sampling_design
from calibrant._io.inference.columns import PredictionColumns, find_label_columns, find_score_columns
from calibrant._io.inference.preview import TablePreview
from calibrant._io.table import InputTable, to_column_key
from calibrant._io.values import is_list_column, update_score_decimal
from calibrant._maps.input_spec import InputSpec
from calibrant._utils import limits
from calibrant._utils.text import format_list

_MISSING_SENTINELS = -999, -9999, -99999
_LOGIT_PATTERN = re.compile(r"logits?($|_)")


def resolve_column_names(table: InputTable, spec: InputSpec) -> InputSpec:
    """Return `spec` with each name, comma-separated list or pattern replaced by column names of `table`."""
    changes: dict[str, Any] = {}
    for field, value in spec.get_specified_fields().items():
        if field in ("pred", "time", "weight", "trials", "duration", "id"):
            changes[field] = table.find_column(value, f"--{field}")
        elif field in ("prob", "label", "by", "cluster") or (field == "features" and value != ("all",)):
            changes[field] = tuple(table.find_columns(value, f"--{field}"))
    return replace(spec, **changes)


def _select_columns(preview: TablePreview, spec: InputSpec) -> InputSpec:
    """Fill in `prob` and `label`, and the `logits` and `score_decimal` that the prediction columns imply."""
    prob = spec.prob or find_score_columns(preview, spec)
    has_logit_names = not spec.unit and all(_LOGIT_PATTERN.match(to_column_key(name)) for name in prob)
    spec = update_score_decimal(spec, (preview.frame[name] for name in prob))
    spec = replace(spec, prob=prob, logits=spec.logits or has_logit_names)
    spec = replace(spec, label=spec.label or find_label_columns(PredictionColumns(preview, spec)))
    if overlap := set(spec.prob) & set(spec.label):
        raise ValueError(f"{overlap.pop()!r} cannot be both the predictions and the outcomes.")
    return spec


def _check_sentinels(preview: TablePreview, spec: InputSpec) -> None:
    """Raise if a measurement is a conventional missing-value code, which `event_if` would compare as a number."""
    for sentinel in _MISSING_SENTINELS:
        if sentinel in preview.get_finite_values(spec.label[0]):
            changes = {"missing": (*spec.missing, str(sentinel)), "drop_missing": True}
            message = f"{spec.label[0]!r} holds {sentinel}, which looks like a marker of missing values."
            raise AmbiguousInputError(message, [Interpretation("leave those rows out", changes)])


def _infer_task(predictions: PredictionColumns, is_inferred: bool, checks_design: bool) -> InputSpec:
    """Fill in `task` and the fields that it requires, for outcomes in a single scalar column."""
    preview, spec = predictions.preview, predictions.spec
    binary = PredictionColumns(preview, replace(spec, task="binary" if predictions.n_scores == 1 else "models"))
    if spec.duration or spec.event_if or spec.outcome != "labels":  # One such column is always a binary outcome.
        if predictions.has_class_scores and (not spec.logits or spec.task or len(spec.prob) == 1):
            raise ValueError(
                f"{format_list(spec.prob)} are classes, but these outcomes are for one probability at a time. "
                "Name its column with --prob, or give each class its own column of outcomes."
            )
        if spec.outcome != "labels" and to_label_key(spec.positive or "1") not in POSITIVE_LABELS:
            raise ValueError(f"The {spec.outcome} are of the predicted class, so --positive does not apply.")
        if spec.event_if:
            _check_sentinels(preview, spec)
        return sampling_design.infer_status_roles(binary) if spec.duration else binary.spec
    if predictions.n_scores == 1 and (pred := classes.find_predicted_class(predictions)):
        return replace(spec, task="top-label", pred=pred)
    if class_names := classes.infer_classes(predictions):
        return replace(spec, task="classes", classes=class_names)
    if checks_design and not (spec.no_censoring or spec.trials):
        sampling_design.check_undeclared_censoring(binary)
    classes.check_positive_label(binary, is_inferred)
    return binary.spec


def _select_features(preview: TablePreview, spec: InputSpec) -> tuple[str, ...]:
    """Return the feature columns. "all" selects each scalar column without a role other than `by`, `time` or `pred`."""
    if overlap := set(spec.features) & set(spec.label):
        raise ValueError(f"{overlap.pop()!r} is the outcome, so it cannot be a feature.")
    features = spec.features
    if features == ("all",):
        excluded = replace(spec, by=(), time=None, pred=None, features=()).columns
        features = tuple(name for name in preview.table.columns if name not in excluded and preview.is_scalar(name))
        if not features:
            raise ValueError(f"--features all: {preview.table.name} has no other columns.")
    limits.check_limit(len(features), limits.MAX_FEATURES, "features")
    return features


def infer_spec(preview: TablePreview, spec: InputSpec, *, checks_design: bool) -> InputSpec:
    """Return `spec` with its columns, task, classes and label roles filled in.

    Args:
        checks_design: Whether to check for censoring and clusters that `spec` does not declare.

    Raises:
        AmbiguousInputError: The rows allow several interpretations.
    """
    spec = resolve_column_names(preview.table, spec)
    if preview.table.default_columns and not (spec.prob or spec.label):
        prob, label = preview.table.default_columns
        class_names = tuple(map(str, range(preview.get_width(prob))))
        spec = replace(spec, prob=(prob,), label=(label,), classes=class_names, logits=True)
    is_inferred = not (spec.prob and spec.label)
    spec = _select_columns(preview, spec)
    if len(spec.label) > 1 or is_list_column(preview.frame[spec.label[0]]):
        spec = classes.infer_paired_outcomes(PredictionColumns(preview, spec))
    else:
        spec = _infer_task(PredictionColumns(preview, spec), is_inferred, checks_design)
    if spec.survival and (spec.classes or spec.pred):
        raise ValueError("--survival is for one probability at a time. Name its column with --prob.")
    # As logits, log-probabilities need no normalization and cannot underflow.
    if spec.task == "classes" and spec.unit == "log-probs":
        spec = replace(spec, logits=True, unit=None)
    spec = replace(classes.move_positive_last(spec), features=_select_features(preview, spec))
    if is_inferred and spec.outcome == "labels" and not (spec.trials or spec.weight):
        sampling_design.check_undeclared_counts(PredictionColumns(preview, spec))
    if checks_design and spec.outcome == "labels" and not (spec.cluster or spec.independent or spec.duration):
        sampling_design.check_undeclared_clusters(PredictionColumns(preview, spec))
    return spec
